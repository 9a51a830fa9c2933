/* The CUDA backend against the reference and the CPU. These run on a GPU and on the emulator alike. */
#include "cuda/cuda.cuh"
#include "model/generate.h"
#include "model/watch.h"
#include "ops/compare.h"
#include "unit/models.h"

#include <math.h>
#include <stdlib.h>

static tk_context *open_gpu(tk_type precision) {
    return tk_open((tk_context_desc){.seed = 1, .precision = precision, .backend = tk_cuda()});
}

TEST(every_kernel_equals_the_reference) {
    tk_context *tk = open_gpu(TK_F32);
    for (int i = 0; i < op_table_size; i++)
        if (!tk->device->lacks_fp8 || &op_table[i] != op_named("matmul_fp8")) compare_row(tk, &op_table[i], 30);
    CHECK(tk_close(tk) == 0);
}

/* Lengths on both sides of a step and of a block, with each mask, for each head size that tensor cores serve. */
TEST(tensor_core_attention_equals_the_reference) {
    static const int64_t head_sizes[] = {32, 64, 80, 96, 128, 256}, lengths[] = {1, 63, 65, 128, 200, 130};
    tk_context *tk = open_gpu(TK_F32);
    for (int h = 0; h < TKI_COUNT(head_sizes); h++) {
        for (int i = 0; i < TKI_COUNT(lengths); i++) {
            const op_shape shape = {.samples = i < 2 ? 2 : 1,
                                    .length = lengths[i],
                                    .heads = i == 1 ? 4 : 2,
                                    .kv_heads = i % 2 + 1,
                                    .head_size = head_sizes[h],
                                    .window = i == 2   ? 7
                                              : i == 5 ? 70
                                                       : 0};
            const op_options options = {.type = (h + i) % 2 ? TK_F16 : TK_BF16,
                                        .residual = true,
                                        .dropout = (h + i) % 3 == 0,
                                        .variant = i == 3 || (i == 5 && h % 2),
                                        .accumulate = i == 1,
                                        .gap = i % 2 * 8,
                                        .seed = (uint64_t)i};
            compare_case(tk, op_named("attention"), shape, options);
            compare_case(tk, op_named("attention_backward"), shape, options);
        }
    }
    CHECK(tk_close(tk) == 0);
}

/* Heads of 256 have their own steps and layout in shared memory, so they meet every kind of call here. The lengths lie
 * on both sides of those steps, and the last case has a mask that hides whole tiles. */
TEST(tensor_core_attention_takes_every_kind_of_call_with_wide_heads) {
    static const char *const rows[] = {"attention",         "attention_backward",
                                       "attention_ragged",  "attention_ragged_backward",
                                       "attention_unequal", "attention_unequal_backward"};
    static const struct {
        op_shape shape;
        op_options options;
    } cases[] = {
        {{.samples = 2, .length = 15, .heads = 2, .kv_heads = 2}, {.type = TK_F16, .accumulate = true}},
        {{.samples = 1, .length = 33, .heads = 2, .kv_heads = 1, .block = 3},
         {.type = TK_F16, .bias = true, .dropout = true, .variant = true, .gap = 8}},
        {{.samples = 1, .length = 81, .heads = 2, .kv_heads = 1, .window = 17}, {.type = TK_BF16, .dropout = true}},
        {{.samples = 1, .length = 140, .heads = 1, .kv_heads = 1, .window = 40, .block = 16}, {.type = TK_BF16}}};
    tk_context *tk = open_gpu(TK_F32);
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        op_shape shape = cases[i].shape;
        shape.head_size = 256;
        for (int row = 0; row < TKI_COUNT(rows); row++) compare_case(tk, op_named(rows[row]), shape, cases[i].options);
    }
    CHECK(tk_close(tk) == 0);
}

/* Hopper's blocks each work through many tiles, round a ring of steps, and pad a head of any whole packs. */
TEST(long_and_many_heads_equal_the_reference) {
    static const op_shape shapes[] = {
        {.samples = 1, .length = 600, .heads = 2, .kv_heads = 1, .head_size = 8},
        {.samples = 1, .length = 390, .heads = 1, .kv_heads = 1, .head_size = 72, .window = 140},
        {.samples = 45, .length = 3, .heads = 3, .kv_heads = 3, .head_size = 32}};
    tk_context *tk = open_gpu(TK_F32);
    for (int i = 0; i < TKI_COUNT(shapes); i++) {
        compare_case(tk, op_named("attention"), shapes[i], (op_options){.type = TK_BF16});
        compare_case(tk, op_named("attention_backward"), shapes[i], (op_options){.type = TK_BF16, .residual = true});
    }
    CHECK(tk_close(tk) == 0);
}

/* Only a few cases, for the sake of the emulator's slow modes, unless ALL_MASKS is set. */
TEST(masked_attention_equals_the_reference) {
    tk_context *tk = open_gpu(TK_F32);
    compare_masked_cases(tk, getenv("ALL_MASKS") == NULL);
    check_hidden_blocks(tk);
    CHECK(tk_close(tk) == 0);
}

/* Sizes that take several blocks, pieces, rounds or buckets. */
static uint64_t compare_large_cases(tk_context *tk) {
    static const struct {
        const char *name;
        op_shape shape;
    } cases[] = {
        {"map", {.m = 2200, .n = 9}},
        {"map", {.m = 2, .n = 4500}},
        {"map", {.m = 70, .n = 520}},
        {"quantize", {.m = 290, .n = 272}},
        {"norm_to_fp8", {.m = 5, .n = 4112}},
        {"gate_to_fp8", {.m = 290, .n = 272}},
        {"norm_backward", {.m = 70, .n = 520}},
        {"norm_backward", {.m = 33000, .n = 3}},
        {"norm", {.m = 5, .n = 4104}},
        {"norm", {.m = 3, .n = 4099}},
        {"norm_backward", {.m = 37, .n = 4104}},
        {"norm_backward", {.m = 3, .n = 4099}},
        {"embed_backward", {.m = 300, .n = 264, .k = 40}},
        {"embed_backward", {.m = 17000, .n = 8, .k = 700}},
        {"embed_backward", {.m = 9, .n = 2056, .k = 4}},
        {"attention_backward",
         {.samples = 1, .length = 70, .heads = 1, .kv_heads = 1, .head_size = TKI_MAX_HEAD_SIZE, .window = 5}},
        {"attention_backward", {.samples = 1, .length = 9, .heads = 80, .kv_heads = 1, .head_size = 2}},
        {"attention_backward",
         {.samples = 1, .length = 330, .heads = 1, .kv_heads = 1, .head_size = 64, .window = 260}},
        {"decode", {.length = 700, .heads = 4, .kv_heads = 2, .head_size = 80}},
        {"rope", {.samples = 2, .length = 40, .heads = 3, .kv_heads = 1, .head_size = 128}},
        {"route_backward", {.m = 700, .n = 1}},
        {"combine_backward", {.m = 9, .n = 520}},
        {"cross_entropy", {.m = 5, .n = 50257}},
        {"cross_entropy", {.m = 3, .n = 70001}},
        {"measure", {.m = 1, .n = 70001}},
        {"adam", {.m = 1, .n = 70001}},
        {"momentum", {.m = 1, .n = 20001}},
        {"normalize", {.m = 1, .n = 20001}},
        {"descend", {.m = 1, .n = 20001}},
    };
    uint64_t hash = 0;
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        const op_options options = {.type = TK_BF16,
                                    .bias = true,
                                    .residual = true,
                                    .dropout = true,
                                    .variant = i == 0 || i == 2,
                                    .seed = (uint64_t)i};
        hash = tki_key_at(hash, compare_case(tk, op_named(cases[i].name), cases[i].shape, options));
    }
    const op_options only_sums = {.type = TK_BF16, .bias = true, .variant = true};
    /* For these two, the same options give every output: both forms in FP8, and the gate's two halves and sums. */
    hash = tki_key_at(hash, compare_case(tk, op_named("norm_to_fp8"), (op_shape){.m = 290, .n = 272}, only_sums));
    hash = tki_key_at(hash, compare_case(tk, op_named("gate_to_fp8"), (op_shape){.m = 290, .n = 272}, only_sums));
    return tki_key_at(hash, compare_case(tk, op_named("map"), (op_shape){.m = 301, .n = 264}, only_sums));
}

/* On the emulator a second run can differ only if the order of threads does, so it is left out unless that is shuffled.
 */
TEST(kernels_equal_the_reference_across_their_blocks_and_repeat_their_bits) {
    tk_context *tk = open_gpu(TK_F32);
    const char *order = getenv("EMULATOR_ORDER");
    const bool fixed = strstr(tk_device_name(tk), "Emulated GPU") && !(order && strcmp(order, "shuffle") == 0);
    const uint64_t first = compare_large_cases(tk);
    if (!fixed) CHECK(compare_large_cases(tk) == first);
    CHECK(tk_close(tk) == 0);
}

/* Every combination that cuBLASLt may be given, and its neighbours that it may not. */
TEST(each_epilogue_of_a_product_equals_the_reference) {
    tk_context *tk = open_gpu(TK_F32);
    for (int i = 0; i < 3 * 16; i++) {
        const op_options options = {.type = (tk_type)(i / 16),
                                    .bias = i & 1,
                                    .residual = i & 2,
                                    .activation = i & 4 ? TK_GELU_TANH : TK_IDENTITY,
                                    .gap = i & 8 ? 4 : 0};
        compare_case(tk, op_named("matmul"), (op_shape){.m = 20, .n = 40, .k = 24}, options);
    }
    const op_options unfused = {.type = TK_BF16, .bias = true, .residual = true, .dropout = true};
    compare_case(tk, op_named("matmul_norm"), (op_shape){.m = 20, .n = 520, .k = 24}, unfused);
    CHECK(tk_close(tk) == 0);
}

/* A block that will be recomputed does not keep z the first time, and has to give the bits of one that does. */
TEST(keeping_z_does_not_change_a_product) {
    enum { ROWS = 20, MOST_COLUMNS = 44 };
    tk_context *tk = open_gpu(TK_F32);
    for (int64_t columns = 40; columns <= MOST_COLUMNS; columns += 4) {
        const op_options options = {.type = TK_BF16, .bias = true, .activation = TK_GELU_TANH};
        op_case c = op_prepare(tk, op_named("matmul"), (op_shape){.m = ROWS, .n = columns, .k = 24}, options);
        uint16_t results[2][ROWS * MOST_COLUMNS] = {{0}};
        for (int i = 0; i < 2; i++) {
            c.run(&c);
            tki_download(tk->device, results[i], c.args.matmul.then.out.data, ROWS * columns * 2);
            c.args.matmul.then.save_z = (tki_view){0};
        }
        CHECKF(memcmp(results[0], results[1], sizeof results[0]) == 0, "%d columns", (int)columns);
        op_release(&c);
    }
    CHECK(tk_close(tk) == 0);
}

/* More segments than one launch takes, from one element to several blocks, each with a rate of its own. */
static tk_gradient_stats update_segments(tk_context *tk, float *values, int64_t count) {
    enum { SEGMENTS = 2 * TKI_MOST_LISTED + 3 };
    const tki_span *span = tki_pool_take(tk->pool, 2 * count * 4, TK_MEMORY_WEIGHTS);
    tk_segment segments[SEGMENTS];
    if (!CHECK(span)) return (tk_gradient_stats){0};
    float *weights = (float *)span->data;
    for (int64_t i = 0; i < 2 * count; i++) values[i] = (float)(i * i % 7 - 2);
    tki_upload(tk->device, weights, values, 2 * count * 4);
    for (int64_t i = 0, first = 0; i < SEGMENTS; first += segments[i++].count)
        segments[i] = (tk_segment){.weights = weights + first,
                                   .gradients = weights + count + first,
                                   .count = i == SEGMENTS - 1 ? count - first
                                            : i % 16 == 5     ? 9000
                                                              : 1 + i};
    tk_optimizer *adamw = tk_adam(tk_params_wrap(tk, segments, SEGMENTS), tk_adamw_defaults());
    tk_set_lr_scale(adamw, "*3", 0.5);
    const tk_step_result result = tk_step(adamw, (tk_step_desc){.lr = 0.25});
    tki_download(tk->device, values, weights, 2 * count * 4);
    CHECK(tk_close(tk) == 0);
    return result.gradients;
}

TEST(many_segments_are_measured_and_updated_as_on_the_cpu) {
    enum { COUNT = 50000 };
    static float cpu[2 * COUNT], gpu[2 * COUNT];
    const tk_gradient_stats want = update_segments(tiny_open(TK_F32), cpu, COUNT);
    const tk_gradient_stats got = update_segments(open_gpu(TK_F32), gpu, COUNT);
    double squares = 0;
    int64_t zeros = 0, wrong = 0;
    for (int64_t i = 0; i < COUNT; i++) {
        const int64_t weight = i * i % 7 - 2, gradient = (COUNT + i) * (COUNT + i) % 7 - 2;
        squares += (double)(gradient * gradient), zeros += gradient == 0;
        wrong += fabsf(gpu[i] - cpu[i]) > 1e-6F || gpu[COUNT + i] != 0 || (gradient && gpu[i] == (float)weight);
    }
    CHECK(wrong == 0 && got.zeros == zeros && want.zeros == zeros);
    CHECK_NEAR(got.norm, sqrt(squares), 1e-9);
    CHECK_NEAR(want.norm, sqrt(squares), 1e-9);
}

TEST(non_finite_values_pass_through_kernels) {
    tk_context *tk = open_gpu(TK_F32);
    check_non_finite_values(tk);
    tk_close(tk);
}

/* Every NaN that a GPU computes has these bits, which carry into the sign if they are rounded like a number's. */
TEST(a_non_finite_update_shows_in_the_weight) {
    const uint32_t nan_bits = 0x7FFFFFFF;
    tk_context *tk = open_gpu(TK_F32);
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        op_case c = op_prepare(tk, op_named("adam"), (op_shape){.m = 1, .n = 1}, (op_options){.type = type});
        float stored = 0, weight;
        tki_upload(tk->device, c.args.adam.gradients, &nan_bits, sizeof nan_bits);
        c.run(&c);
        tki_download(tk->device, &stored, c.args.adam.weights.data, tki_type_size(type));
        tki_widen(&weight, &stored, type, 1);
        CHECKF(!tki_is_finite(weight), "type %d has %g", type, weight);
        op_release(&c);
    }
    CHECK(tk_close(tk) == 0);
}

typedef struct outcome {
    tiny_values start, gradients, end;
    double loss;
} outcome;

/* Two steps with dropout, on rows of unequal length in micro-batches. The one head is wide enough for tensor cores. */
static void train(tk_context *tk, int recompute_group, outcome *out) {
    tk_gpt_desc gpt = tiny_gpt(2);
    gpt.width = 32, gpt.heads = 1, gpt.hidden = 40, gpt.init_deviation = 0.1;
    tk_model *model = tk_gpt(tk, gpt);
    tk_params *params = tk_params_of(model);
    tk_optimizer *adamw = tk_adam(params, (tk_adam_desc){0.9, 0.95, 1e-3, 0.1, false});
    tk_set_recompute(model, (tk_recompute){.group = recompute_group});
    tk_set_scaler(params, tk_static_scaler(64));
    out->start = tiny_weights(params);
    for (uint64_t step = 0; step < 2; step++) {
        tiny_rows rows;
        tk_batch batch = tiny_ragged_batch(&rows, step, 4, TINY_CONTEXT);
        batch.micro_batch = 3;
        out->loss = tk_forward_backward(model, batch);
        out->gradients = tiny_gradients(params);
        CHECK(!tk_step(adamw, (tk_step_desc){.lr = 1e-3, .clip = 0.5}).skipped);
    }
    out->end = tiny_weights(params);
    CHECK_OK(tk);
    CHECK(tk_close(tk) == 0);
}

/* Other dropout masks would put the gradients off by about half of their norm. */
TEST(training_starts_from_the_cpus_weights_and_follows_it) {
    static outcome cpu, gpu, recomputed;
    const double limits[] = {1e-5, 3e-2, 4e-3};
    train(tiny_open(TK_F32), 0, &cpu);
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        train(open_gpu(type), 0, &gpu);
        CHECK(tiny_same(&gpu.start, &cpu.start));
        CHECK_NEAR(gpu.loss, cpu.loss, limits[type] / 4);
        CHECK_NEAR(tiny_distance(&gpu.gradients, &cpu.gradients), 0, limits[type]);
        CHECK_NEAR(tiny_distance(&gpu.end, &cpu.end), 0, limits[type] / 50);
        train(open_gpu(type), 2, &recomputed);
        CHECK(tiny_same(&recomputed.gradients, &gpu.gradients) && tiny_same(&recomputed.end, &gpu.end));
    }
}

static tiny_values gradients_with_one_head(tk_context *tk, int64_t head_size) {
    tk_gpt_desc gpt = tiny_gpt_without_dropout(1);
    gpt.width = head_size, gpt.heads = 1, gpt.hidden = 8, gpt.init_deviation = 0.1;
    tk_model *model = tk_gpt(tk, gpt);
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 1, 2, 21));
    const tiny_values gradients = tiny_gradients(tk_params_of(model));
    CHECK(tk_close(tk) == 0);
    return gradients;
}

/* With no dropout the norms sum for the biases, and so does attention, unless its head is too large. */
TEST(gradients_that_come_from_sums_are_the_cpus) {
    static tiny_values cpu, gpu;
    for (int64_t size = TKI_MAX_SUMMED_HEAD_SIZE; size <= TKI_MAX_SUMMED_HEAD_SIZE + 16; size += 16) {
        cpu = gradients_with_one_head(tiny_open(TK_F32), size);
        gpu = gradients_with_one_head(open_gpu(TK_F16), size);
        CHECK_NEAR(tiny_distance(&gpu, &cpu), 0, 4e-3);
    }
}

/* cuBLASLt is free not to use TF32, so only the bound is certain. */
TEST(tf32_stays_near_fp32) {
    static outcome exact, rounded;
    train(open_gpu(TK_F32), 0, &exact);
    train(tk_open((tk_context_desc){.seed = 1, .backend = tk_cuda(), .tf32 = true}), 0, &rounded);
    CHECK_NEAR(tiny_distance(&rounded.gradients, &exact.gradients), 0, 4e-3);
}

TEST(generation_and_watches_give_the_cpus_results) {
    tk_context *contexts[] = {tiny_open(TK_F32), open_gpu(TK_F32)};
    int32_t tokens[2][8] = {{3}, {3}};
    float last[2] = {0, 1};
    for (int i = 0; i < 2; i++) {
        tk_model *model = tk_gpt(contexts[i], tiny_gpt(1));
        tk_watch(model, "block.0.attn", NULL, NULL);
        tk_generate(model, (tk_generate_desc){.tokens = tokens[i], .prompt = 1, .count = 7, .temperature = 1});
        const tk_array attended = tk_fetch(model, "block.0.attn", false);
        if (CHECK_OK(contexts[i])) last[i] = attended.values[attended.count - 1];
        tk_close(contexts[i]);
    }
    CHECK(memcmp(tokens[0], tokens[1], sizeof tokens[0]) == 0);
    CHECK_NEAR(last[1], last[0], 1e-5);
}

/* More than the whole ring of pinned slots, from a buffer that changes at once. */
TEST(uploads_arrive_whole_and_in_order) {
    enum { COUNT = 700000, ROUNDS = 7 };
    static uint32_t words[COUNT];
    tk_context *tk = open_gpu(TK_F32);
    const tki_span *span =
        tk_ok(tk) ? tki_pool_take(tk->pool, ROUNDS * (int64_t)sizeof words, TK_MEMORY_WEIGHTS) : NULL;
    for (uint32_t round = 0; span && round < ROUNDS; round++) {
        for (uint32_t i = 0; i < COUNT; i++) words[i] = round * COUNT + i;
        tki_upload(tk->device, span->data + round * sizeof words, words, sizeof words);
    }
    int wrong = 0;
    for (uint32_t round = 0; span && round < ROUNDS; round++) {
        tki_download(tk->device, words, span->data + round * sizeof words, sizeof words);
        for (uint32_t i = 0; i < COUNT; i++) wrong += words[i] != round * COUNT + i;
    }
    CHECK(wrong == 0);
    CHECK(tk_close(tk) == 0);
}

TEST(running_out_of_device_memory_is_an_error_that_can_be_cleared) {
    tk_context *tk = open_gpu(TK_F32);
    CHECK(tk_memory_available(tk) > 0 && tk_stream_of(tk));
    CHECK(!tki_pool_take(tk->pool, (int64_t)1 << 45, TK_MEMORY_OPTIMIZER));
    CHECK(strstr(tk_error(tk), "out of memory") && strstr(tk_error(tk), "optimizer state on GPU 0") &&
          tk_clear_error(tk));
    compare_case(tk, op_named("map"), (op_shape){.m = 3, .n = 3}, (op_options){0});
    CHECK(tk_close(tk) == 0);
}

TEST(a_missing_gpu_is_named) {
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_cuda(), .device = tk_cuda_count()});
    CHECK(!tk_clear_error(tk));
    CHECK_ERROR(tk, "there is no GPU number");
    tk_close(tk);
}

/* The gradients of a batch, and then the logits of the last of some generated tokens. */
static void run_family(tk_context *tk, tk_family family, tiny_values *gradients, tiny_values *logits) {
    tk_gpt_desc gpt = tiny_family(family, 1);
    gpt.mixture.router = TK_ROUTER_SINKHORN, gpt.mixture.aux_loss = gpt.mixture.z_loss = 0.1;
    tk_model *model = tk_gpt(tk, gpt);
    tiny_rows rows;
    tk_forward_backward(model, tiny_ragged_batch(&rows, 1, 4, 12));
    *gradients = tiny_gradients(tk_params_of(model));
    tk_watch(model, "head", NULL, NULL);
    tk_generate(model, (tk_generate_desc){rows.tokens, 6, .count = 3});
    const tk_array last = tk_fetch(model, "head", false);
    for (logits->count = 0; logits->count < last.count; logits->count++)
        logits->at[logits->count] = last.values[logits->count];
    CHECK(tk_close(tk) == 0);
}

TEST(other_families_train_and_generate_as_on_the_cpu) {
    static tiny_values gradients[2], logits[2];
    for (tk_family family = TK_GPT_NEOX; family <= TK_MIXTRAL; family += 2) {
        run_family(tiny_open(TK_F32), family, &gradients[0], &logits[0]);
        run_family(open_gpu(TK_F32), family, &gradients[1], &logits[1]);
        CHECK_NEAR(tiny_distance(&gradients[1], &gradients[0]), 0, 1e-5);
        CHECK_NEAR(tiny_distance(&logits[1], &logits[0]), 0, 1e-5);
    }
}

typedef struct offloaded {
    tiny_values weights;
    int64_t peaks[TK_MEMORY_HOST + 1];
} offloaded;

static void train_offloaded(tk_layout layout, bool mixture, offloaded *out) {
    tk_context *tk =
        tk_open((tk_context_desc){.seed = 1, .precision = TK_BF16, .backend = tk_cuda(), .layout = layout});
    tk_model *model = tk_gpt(tk, tiny_family(mixture ? TK_MIXTRAL : TK_GPT2, 5));
    tk_optimizer *adamw = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_set_recompute(model, (tk_recompute){.group = 2 * mixture, .first = 2 * mixture});
    tiny_rows rows;
    for (uint64_t step = 0; step < 2; step++) {
        tk_forward_backward(model, tiny_batch(&rows, step, 2, 16));
        tk_step(adamw, (tk_step_desc){.lr = 0.01});
    }
    out->weights = tiny_weights(tk_params_of(model));
    for (tk_memory_kind kind = 0; kind <= TK_MEMORY_HOST; kind++) out->peaks[kind] = tk_memory_of(tk, kind).peak;
    CHECK_OK(tk);
    CHECK(tk_close(tk) == 0);
}

TEST(offload_lowers_the_peak_and_changes_no_bit) {
    static offloaded plain, away;
    for (int mixture = 0; mixture < 2; mixture++) {
        train_offloaded((tk_layout){0}, mixture, &plain);
        train_offloaded(
            (tk_layout){.offload_activations = true, .offload_optimizer = true, .offload_weights = !mixture}, mixture,
            &away);
        CHECK(tiny_same(&away.weights, &plain.weights) && plain.peaks[TK_MEMORY_HOST] == 0 &&
              away.peaks[TK_MEMORY_HOST] > 0);
        CHECK(away.peaks[TK_MEMORY_ACTIVATIONS] < plain.peaks[TK_MEMORY_ACTIVATIONS]);
        CHECK(away.peaks[TK_MEMORY_WEIGHTS] == (mixture ? plain.peaks[TK_MEMORY_WEIGHTS] / 2 : 0));
        CHECK(away.peaks[TK_MEMORY_OPTIMIZER] < 1024 && away.peaks[TK_MEMORY_TOTAL] < plain.peaks[TK_MEMORY_TOTAL]);
    }
}

/* Tensor cores sum FP8's products in fewer bits, so a GPU rounds the next layer's inputs otherwise than the CPU. */
TEST(fp8_is_as_near_fp32_as_on_the_cpu) {
    static tiny_values exact, cpu, gpu, recomputed;
    tk_context *tk = open_gpu(TK_BF16);
    const bool lacks_fp8 = tk && tk->device->lacks_fp8;
    tk_set_fp8(tk_params_of(tk_gpt(tk, tiny_gpt(1))), (tk_fp8){.history = 1});
    if (lacks_fp8) CHECK_ERROR(tk, "FP8 needs a GPU of sm_89 or later");
    CHECK(tk_close(tk) == 0);
    for (tk_family family = TK_GPT2; family <= TK_MIXTRAL && !lacks_fp8; family += TK_MIXTRAL) {
        const tk_gpt_desc gpt = tiny_gpt_for_fp8(family);
        exact = tiny_fp8_gradients(tiny_open(TK_F32), gpt, 0, 0);
        cpu = tiny_fp8_gradients(tiny_open(TK_BF16), gpt, 8, 0);
        gpu = tiny_fp8_gradients(open_gpu(TK_BF16), gpt, 8, 0);
        recomputed = tiny_fp8_gradients(open_gpu(TK_BF16), gpt, 8, 2);
        CHECK_NEAR(tiny_distance(&gpu, &exact) / tiny_distance(&cpu, &exact), 1, 0.3);
        CHECK(tiny_same(&gpu, &recomputed));
    }
}
