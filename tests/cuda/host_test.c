/* What the CUDA backend asks of the runtime and of cuBLASLt, as the emulator counts it. */
#include "cuda/cuda.cuh"
#include "emulator/cublaslt_counts.h"
#include "emulator/emulator.h"
#include "ops/compare.h"
#include "unit/models.h"

#include <stdlib.h>

static tk_context_desc bf16_gpu(void) { return (tk_context_desc){.precision = TK_BF16, .backend = tk_cuda()}; }

static void take_step(tk_model *model, tk_optimizer *adamw, int64_t samples) {
    tiny_rows rows;
    tk_batch batch = tiny_batch(&rows, 0, samples, 4);
    batch.micro_batch = 1;
    tk_forward_backward(model, batch);
    tk_step(adamw, (tk_step_desc){.lr = 1e-3, .clip = 1});
}

TEST(a_step_waits_only_for_its_two_metrics_and_sets_nothing_up_again) {
    tk_context *tk = tk_open(bf16_gpu());
    tk_model *model = tk_gpt(tk, tiny_gpt_without_dropout(2));
    tk_optimizer *adamw = tk_adam(tk_params_of(model), tk_adamw_defaults());
    take_step(model, adamw, 3);
    const emulator_counts before = emulator_counted();
    const emulator_cublas_counts lt_before = emulator_cublas_counted();
    take_step(model, adamw, 3);
    const emulator_counts after = emulator_counted();
    const emulator_cublas_counts lt = emulator_cublas_counted();
    CHECKF(after.waits - before.waits == 2, "%lld waits", (long long)(after.waits - before.waits));
    CHECK(after.allocations == before.allocations && after.pageable_copies == before.pageable_copies);
    CHECK(after.ranges > before.ranges && after.open_ranges == 0);
    CHECK(lt.heuristics == lt_before.heuristics);
    const char *mode = getenv("EMULATOR_CUBLAS");
    const int64_t layers_run =
        mode && (strcmp(mode, "no-epilogues") == 0 || strcmp(mode, "late-refusal") == 0) ? 0 : 3 * 2;
    CHECK(lt.gelu_aux_bias - lt_before.gelu_aux_bias == layers_run && lt.bias - lt_before.bias == 3 * layers_run);
    CHECK(tk_close(tk) == 0 && emulator_cublas_counted().handles == 0);
}

static bool on_hopper(void) {
    const char *capability = getenv("EMULATOR_CAPABILITY");
    return capability && strcmp(capability, "90") == 0;
}

static int64_t count_in(const char *name, op_shape shape, op_options options, bool mmas) {
    tk_context *tk = tk_open(bf16_gpu());
    op_case c = op_prepare(tk, op_named(name), shape, options);
    float ignored;
    tki_download(tk->device, &ignored, c.buffers[0].view.data, 2);
    const emulator_counts before = emulator_counted();
    c.run(&c);
    CHECK(tk_close(tk) == 0);
    const emulator_counts after = emulator_counted();
    if (!mmas) return after.launches - before.launches;
    if (on_hopper() && shape.head_size <= 128) return after.wgmmas - before.wgmmas;
    return after.mmas - before.mmas;
}

TEST(the_usual_head_sizes_run_on_tensor_cores_in_16_bits) {
    for (int64_t size = 16; size <= 272; size += 16) {
        const op_shape shape = {.samples = 1, .length = 3, .heads = 1, .kv_heads = 1, .head_size = size};
        for (tk_type type = TK_F32; type <= TK_F16; type++) {
            const bool usual = size == 32 || size == 64 || size == 80 || size == 96 || size == 128;
            const bool has_engine = usual || size == 256 || (on_hopper() && size <= 128);
            const bool served = type != TK_F32 && has_engine;
            CHECK((count_in("attention", shape, (op_options){.type = type}, true) > 0) == served);
            CHECK((count_in("attention_backward", shape, (op_options){.type = type}, true) > 0) == served);
        }
    }
}

TEST(irregular_calls_with_wide_heads_run_on_tensor_cores) {
    static const char *const rows[] = {"attention_ragged", "attention_ragged_backward", "attention_unequal",
                                       "attention_unequal_backward"};
    const op_shape shape = {.samples = 1, .length = 5, .heads = 2, .kv_heads = 1, .head_size = 256, .block = 2};
    const op_options options = {.type = TK_BF16, .dropout = true};
    for (int i = 0; i < TKI_COUNT(rows); i++) CHECKF(count_in(rows[i], shape, options, true) > 0, "%s", rows[i]);
}

TEST(bias_dropout_residual_and_norm_are_one_kernel) {
    const op_options options = {.type = TK_BF16, .bias = true, .dropout = true, .residual = true};
    CHECK(count_in("matmul_norm", (op_shape){.m = 8, .n = 16, .k = 8}, options, false) == 1);
}

/* Four bytes that hold the value, on the device or pinned. */
static void *word_in(tki_pool *pool, int32_t value) {
    tki_span *span = tki_pool_take(pool, sizeof value, TK_MEMORY_ACTIVATIONS);
    if (!span) abort();
    tki_upload(pool->device, span->data, &value, sizeof value);
    return span->data;
}

static int32_t word_at(tk_context *tk, const void *memory) {
    int32_t value = 0;
    tki_download(tk->device, &value, memory, sizeof value);
    return value;
}

TEST(a_move_does_not_wait_for_one_in_the_other_direction) {
    tk_context *tk = tk_open(bf16_gpu());
    void *coming = word_in(&tk->host_pool, 1);
    void *come = word_in(tk->pool, 0);
    void *going = word_in(tk->pool, 2);
    void *gone = word_in(&tk->host_pool, 0);
    emulator_stall_copies(coming, 2);
    const tki_move_ticket upload = tki_move(tk->device, TKI_TO_DEVICE, come, coming, 4);
    tki_wait_for_move(tk->device, tki_move(tk->device, TKI_TO_HOST, gone, going, 4));
    CHECK(word_at(tk, gone) == 2 && word_at(tk, come) == 0);
    CHECK(emulator_resume_copies());
    tki_wait_for_move(tk->device, upload);
    CHECK(word_at(tk, come) == 1);
    CHECK(tk_close(tk) == 0);
}

TEST(a_move_follows_one_in_the_other_direction_that_was_waited_for) {
    tk_context *tk = tk_open(bf16_gpu());
    void *going = word_in(tk->pool, 3);
    void *on_host = word_in(&tk->host_pool, 0);
    void *back = word_in(tk->pool, 0);
    emulator_stall_copies(going, 0.1);
    tki_wait_for_move(tk->device, tki_move(tk->device, TKI_TO_HOST, on_host, going, 4));
    tki_wait_for_move(tk->device, tki_move(tk->device, TKI_TO_DEVICE, back, on_host, 4));
    CHECK(word_at(tk, back) == 3);
    emulator_resume_copies();
    CHECK(tk_close(tk) == 0);
}

static void whole_run(tk_context *tk) {
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    take_step(model, tk_adam(tk_params_of(model), tk_adamw_defaults()), 1);
}

/* The emulator itself ends the process if device memory, a stream or an event is left behind. */
TEST(each_call_that_fails_becomes_the_contexts_error) {
    for (int64_t nth = 1;; nth++) {
        emulator_fail_call(nth);
        tk_context *tk = tk_open(bf16_gpu());
        whole_run(tk);
        const char *message = tk_error(tk);
        CHECKF(tk_ok(tk) || strstr(message, "CUDA") || strstr(message, "cuBLASLt") || strstr(message, "out of memory"),
               "%s", message);
        if (strstr(message, " failed ")) CHECK(!tk_clear_error(tk));
        const int status = tk_close(tk);
        const bool reached = emulator_fail_call(0) >= nth;
        CHECKF(status == reached && emulator_counted().open_ranges == 0, "call %lld", (long long)nth);
        if (!reached) return;
    }
}

TEST(each_host_allocation_may_fail) { test_each_allocation(bf16_gpu(), whole_run); }

TEST(a_backend_of_another_version_is_refused) {
    tk_backend other = *tk_cuda();
    other.version++;
    tk_context *tk = tk_open((tk_context_desc){.backend = &other});
    CHECK_ERROR(tk, "another version of trainkit.h");
    tk_close(tk);
}

TEST(emulated_fp8_equals_the_cpus) {
    static tiny_values cpu, gpu;
    for (tk_family family = TK_GPT2; family <= TK_MIXTRAL; family += TK_MIXTRAL) {
        cpu = tiny_fp8_gradients(tiny_open(TK_F32), tiny_gpt_for_fp8(family), 8, 0);
        gpu = tiny_fp8_gradients(tk_open((tk_context_desc){.seed = 1, .backend = tk_cuda()}), tiny_gpt_for_fp8(family),
                                 8, 0);
        CHECK_NEAR(tiny_distance(&gpu, &cpu), 0, 1e-5);
    }
}
