#include "data/loader.h"
#include "device/shapes.h"
#include "model/generate.h"
#include "model/watch.h"
#include "models.h"
#include "store/hf_export.h"
#include "store/hf_import.h"

typedef struct accounts {
    tk_memory of[TK_MEMORY_TOTAL + 1];
    int64_t parameters;
} accounts;

typedef struct setup {
    tk_type precision;
    tk_gpt_desc gpt;
    tk_recompute recompute;
    const char *frozen;
    tk_batch batch;
} setup;

/* After two steps and an evaluation. */
static accounts measure(setup s, const tk_backend *backend) {
    tk_context *tk = tk_open((tk_context_desc){.precision = s.precision, .backend = backend, .threads = 1});
    tk_model *model = tk_gpt(tk, s.gpt);
    tk_set_recompute(model, s.recompute);
    if (s.frozen) tk_freeze(tk_params_of(model), s.frozen);
    tk_optimizer *adam = tk_adam(tk_params_of(model), tk_adamw_defaults());
    for (int step = 0; step < 2; step++) {
        tk_forward_backward(model, s.batch);
        CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0);
        tk_step(adam, (tk_step_desc){.lr = 1e-3, .clip = 1});
    }
    tk_evaluate(model, s.batch, &(tk_score){0});
    accounts result = {.parameters = tk_weight_count(tk_params_of(model))};
    for (int kind = 0; kind <= TK_MEMORY_TOTAL; kind++) result.of[kind] = tk_memory_of(tk, (tk_memory_kind)kind);
    CHECK_OK(tk);
    tk_close(tk);
    return result;
}

static setup gpt2_124m(tk_type precision) {
    static const int32_t zeros[4 * 1024];
    return (setup){precision, tk_gpt_preset(TK_GPT2, 12, 768, 12, 50257), .batch = {zeros, zeros, 4, .length = 1024}};
}

TEST(recomputation_cuts_the_activations_of_gpt2_at_least_four_times) {
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        setup s = gpt2_124m(type);
        const accounts plain = measure(s, tk_shapes_only());
        s.recompute.group = 1;
        const int64_t all = plain.of[TK_MEMORY_ACTIVATIONS].peak;
        const int64_t least = measure(s, tk_shapes_only()).of[TK_MEMORY_ACTIVATIONS].peak;
        s.recompute.first = 6;
        const int64_t half = measure(s, tk_shapes_only()).of[TK_MEMORY_ACTIVATIONS].peak;
        CHECK(plain.parameters == 124439808);
        CHECKF(least > 0 && all >= 4 * least, "%lld and %lld bytes", (long long)all, (long long)least);
        CHECK_NEAR((double)half / (double)all, 0.55, 0.05);
    }
}

TEST(each_parameter_takes_the_documented_bytes) {
    const double weight_bytes[] = {[TK_F32] = 4, [TK_BF16] = 2 + 2, [TK_F16] = 2 + 4};
    for (tk_type type = TK_F32; type <= TK_F16; type++)
        for (int frozen = 0; frozen < 2; frozen++) {
            setup s = gpt2_124m(type);
            s.frozen = frozen ? "block.*" : NULL;
            const accounts a = measure(s, tk_shapes_only());
            const double all = (double)a.parameters, trained = frozen ? (50257 + 1024 + 2) * 768 : all;
            CHECK_NEAR((double)a.of[TK_MEMORY_WEIGHTS].peak / all, weight_bytes[type], 0.01);
            CHECK_NEAR((double)a.of[TK_MEMORY_GRADIENTS].peak / trained, 4, 0.01);
            CHECK_NEAR((double)a.of[TK_MEMORY_OPTIMIZER].peak / trained, 8, 0.01);
        }
}

static setup random_setup(tiny_rows *rows, uint64_t seed) {
    const char *const frozen[] = {NULL, NULL, "*s.weight", "block.0.*"};
    setup s = {(tk_type)(seed % 3), tiny_gpt(tiny_draw(seed, 0, 1, 3)), .frozen = frozen[tiny_draw(seed, 1, 0, 3)]};
    s.gpt.heads = tiny_draw(seed, 2, 1, 3), s.gpt.width = s.gpt.heads * tiny_draw(seed, 3, 1, 9);
    s.gpt.tied = tiny_draw(seed, 4, 0, 1), s.gpt.residual_dropout *= (double)tiny_draw(seed, 5, 0, 1);
    s.gpt.vocab = tiny_draw(seed, 6, TINY_VOCAB, 1500); /* whose logits may need a region of their own */
    s.recompute.group = (int)tiny_draw(seed, 7, 0, 2);
    s.batch = tiny_ragged_batch(rows, seed, tiny_draw(seed, 8, 1, 12), tiny_draw(seed, 9, 1, TINY_CONTEXT));
    s.batch.micro_batch = tiny_draw(seed, 10, 0, 8);
    return s;
}

TEST(shapes_alone_give_the_real_peaks_exactly) {
    for (uint64_t seed = 0; seed < 24; seed++) {
        tiny_rows rows;
        const setup s = random_setup(&rows, seed);
        const accounts real = measure(s, NULL), dry = measure(s, tk_shapes_only());
        for (int kind = 0; kind <= TK_MEMORY_TOTAL; kind++)
            CHECKF(real.of[kind].peak > 0 && real.of[kind].peak == dry.of[kind].peak &&
                       real.of[kind].now == dry.of[kind].now,
                   "seed %d, kind %d", (int)seed, kind);
    }
}

/* A step on the largest batch, and then steps on smaller ones, which have to find room on the device in what the first
 * one left. The host's tables of a packed pass are recycled by size, so they are allocated only until sizes repeat. */
static void check_no_more_allocations(setup s, const tk_backend *backend, uint64_t seed) {
    test_heap heap = {0};
    tk_context *tk = tk_open((tk_context_desc){
        .precision = s.precision, .backend = backend, .threads = 1, .allocator = test_allocator(&heap)});
    tk_model *model = tk_gpt(tk, s.gpt);
    tk_set_recompute(model, s.recompute);
    tk_optimizer *adam = tk_adam(tk_params_of(model), tk_adamw_defaults());
    int64_t calls = 0, total = 0, lengths[TINY_MOST_SAMPLES];
    tk_batch batch = s.batch;
    batch.lengths = NULL;
    enum { FIRST_PACKED_STEP = 2, SHAPES = 10 };
    for (uint64_t step = 0; step < FIRST_PACKED_STEP + 2 * SHAPES; step++) {
        tk_forward_backward(model, batch);
        tk_step(adam, (tk_step_desc){.lr = 1e-3, .clip = 1});
        if (step) tk_evaluate(model, batch, &(tk_score){0});
        if (!step) calls = heap.calls, total = tk_memory_of(tk, TK_MEMORY_TOTAL).peak;
        if (!step) continue;
        if (step == 1) CHECK(heap.calls == calls);
        if (step == FIRST_PACKED_STEP + SHAPES - 1) calls = heap.calls;
        const int64_t longest = tiny_draw(seed, 1 + (step - 1) % SHAPES, 1, batch.length);
        for (int64_t i = 0; i < batch.samples; i++) lengths[i] = tki_max(1, longest - i);
        batch.lengths = lengths;
    }
    CHECKF(heap.calls == calls, "seed %d: %d more allocations", (int)seed, (int)(heap.calls - calls));
    CHECKF(tk_memory_of(tk, TK_MEMORY_TOTAL).peak == total, "seed %d: the pool grew from %lld to %lld bytes", (int)seed,
           (long long)total, (long long)tk_memory_of(tk, TK_MEMORY_TOTAL).peak);
    CHECK(tk_close(tk) == 0);
}

TEST(once_the_largest_shapes_have_been_seen_a_step_allocates_nothing) {
    for (uint64_t seed = 0; seed < 6; seed++) {
        tiny_rows rows;
        check_no_more_allocations(random_setup(&rows, seed), NULL, seed);
    }
}

TEST(shorter_rows_fit_in_a_pool_of_many_regions) {
    for (uint64_t seed = 0; seed < 12; seed++) {
        setup s = gpt2_124m((tk_type)(seed % 2));
        s.recompute.group = (int)(seed % 3);
        check_no_more_allocations(s, tk_shapes_only(), seed);
    }
}

TEST(batches_that_grow_leave_no_outgrown_memory_behind) {
    for (int training = 0; training < 2; training++) {
        int64_t peaks[2];
        for (int growing = 0; growing < 2; growing++) {
            setup s = gpt2_124m(TK_F32);
            s.gpt.layers = 2, s.gpt.width = 96;
            tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only()});
            tk_model *model = tk_gpt(tk, s.gpt);
            for (s.batch.length = growing ? 8 : 128; s.batch.length <= 128; s.batch.length += 8) {
                if (training) tk_forward_backward(model, s.batch);
                if (!training) tk_evaluate(model, s.batch, &(tk_score){0});
            }
            peaks[growing] = tk_memory_of(tk, TK_MEMORY_TOTAL).peak;
            CHECK(tk_close(tk) == 0);
        }
        CHECK_NEAR((double)peaks[1], (double)peaks[0], 0.01 * (double)peaks[0]);
    }
}

static void whole_run(tk_context *tk) {
    const char *folder = "tests/fixtures/gpt2_untied";
    tk_loader *data = tk_load(tk, (tk_loader_desc){"tests/fixtures/gpt2_untied/rows.jsonl", 2, 4, .micro_batch = 1});
    tk_gpt_desc gpt = tk_hf_config(tk, folder);
    gpt.residual_dropout = 0.1;
    tk_model *model = tk_gpt(tk, gpt);
    tk_hf_load(model, folder);
    tk_set_recompute(model, (tk_recompute){.group = 1});
    tk_watch(model, "*.up*", NULL, NULL);
    tk_watch_finite(model, true);
    tk_optimizer *adam = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_forward_backward(model, tk_next(data));
    tk_step(adam, (tk_step_desc){.lr = 1e-3, .clip = 1});
    tk_evaluate(model, tk_next(data), &(tk_score){0});
    tk_generate(model, (tk_generate_desc){(int32_t[3]){1}, 1, 2, .temperature = 1});
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){0});
    tki_remove_folder(test_path("saved/rescued-model")); /* or each run would have one more name to list */
    CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0);
}

TEST(a_whole_run_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.precision = TK_BF16, .threads = 1}, whole_run);
}
