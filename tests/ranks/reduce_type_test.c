/* Summing gradients over the ranks in bf16. */
#include "device/shapes.h"
#include "ranks/ranks.h"
#include "unit/models.h"

enum { SAMPLES = 8, LENGTH = 6 };

/* A step's gradients, and the bytes that were sent in order to sum them. */
typedef struct summed {
    tiny_values gradients;
    int64_t all_reduced, scattered;
} summed;

typedef struct reduce_trial {
    int ranks;
    tk_layout layout;
    int batches; /* A second one adds to gradients that have been summed already. */
    summed alone, in_fp32;
} reduce_trial;

static void sum_gradients(tk_context *tk, const reduce_trial *trial, summed *result) {
    tk_gpt_desc gpt = trial->layout.expert ? tiny_family(TK_MIXTRAL, 2) : tiny_gpt(2);
    if (trial->layout.expert) gpt.mixture.experts = 4;
    tk_model *model = tk_gpt(tk, gpt);
    for (int i = 0; i < trial->batches; i++) {
        tiny_rows rows;
        tk_batch batch = tiny_batch(&rows, (uint64_t)i, SAMPLES, LENGTH);
        batch.micro_batch = 1;
        tk_forward_backward(model, batch);
        tk_measure_gradients(tk_params_of(model), 2);
    }
    result->all_reduced = tk_work_of(tk).bytes[TK_ALL_REDUCE];
    result->scattered = tk_work_of(tk).bytes[TK_REDUCE_SCATTER];
    result->gradients = tiny_gradients(tk_params_of(model));
    CHECK_OK(tk);
}

static void sum_elsewhere(tk_context_desc desc, const reduce_trial *trial, summed *result) {
    tk_context *tk = tk_open(desc);
    sum_gradients(tk, trial, result);
    tk_close(tk);
}

static bool are_all_bf16(const tiny_values *values) {
    for (int64_t i = 0; i < values->count; i++) {
        uint32_t bits;
        memcpy(&bits, &values->at[i], sizeof bits);
        if (bits & 0xFFFF) return false;
    }
    return true;
}

static void compare_sums(tk_context *tk, void *user) {
    static _Thread_local summed result;
    const reduce_trial *trial = user;
    const tk_layout *layout = &trial->layout;
    sum_gradients(tk, trial, &result);

    /* One rounding to bf16 is off by at most 2^-8, and fp32's differences are below 1e-5. */
    const double error = tiny_distance(&result.gradients, &trial->alone.gradients);
    CHECKF(error > 1e-4 && error < 0x1p-7, "stage %d on %d ranks is off by %g", layout->zero_stage, trial->ranks,
           error);

    const bool only_data_parallel = !layout->tensor && !layout->pipeline && !layout->expert;
    if (!only_data_parallel) return;
    CHECK(result.all_reduced + result.scattered > 0);
    CHECK(2 * result.all_reduced == trial->in_fp32.all_reduced && 2 * result.scattered == trial->in_fp32.scattered);
    /* From stage 2 on, each micro-batch's sum is added to the slices in fp32. Only an all-reduce rounds them again. */
    const bool ends_in_fp32 = layout->zero_stage >= 2 && !layout->shard_degree;
    CHECK(are_all_bf16(&result.gradients) != ends_in_fp32);
}

static void run_reduce_trial(int ranks, tk_layout layout, int batches) {
    static reduce_trial trial;
    trial.ranks = ranks;
    trial.layout = layout;
    trial.batches = batches;
    sum_elsewhere((tk_context_desc){.seed = 1, .threads = 1, .ranks.count = 1}, &trial, &trial.alone);
    sum_elsewhere((tk_context_desc){.backend = tk_shapes_only(), .ranks.count = ranks, .layout = layout}, &trial,
                  &trial.in_fp32);
    layout.reduce_type = TK_BF16;
    on_ranks(ranks, (tk_context_desc){.seed = 1, .layout = layout}, compare_sums, &trial);
}

TEST(bf16_sums_send_half_the_bytes_at_each_stage) {
    for (int stage = 0; stage <= 3; stage++) run_reduce_trial(2, (tk_layout){.zero_stage = stage}, 1);
}

TEST(bf16_sums_work_with_small_buckets_replicas_and_a_second_batch) {
    run_reduce_trial(2, (tk_layout){.bucket_bytes = 1000}, 2);
    for (int stage = 1; stage <= 3; stage++)
        run_reduce_trial(4, (tk_layout){.zero_stage = stage, .shard_degree = 2, .bucket_bytes = 1000}, 2);
}

TEST(bf16_sums_work_with_a_model_that_is_divided) {
    run_reduce_trial(4, (tk_layout){.tensor = 2, .sequence_parallel = true, .bucket_bytes = 1000}, 1);
    run_reduce_trial(4, (tk_layout){.pipeline = 2, .zero_stage = 1}, 2);
    run_reduce_trial(4, (tk_layout){.expert = 2, .zero_stage = 2}, 1);
}

static int64_t activation_peak_with_buckets_of(int64_t bytes) {
    const tk_layout layout = {.bucket_bytes = bytes, .reduce_type = TK_BF16};
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .ranks.count = 2, .layout = layout});
    tk_gpt_desc gpt = tiny_gpt(32);
    gpt.width = 256;
    tk_model *model = tk_gpt(tk, gpt);
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 0, 2, 1));
    tk_measure_gradients(tk_params_of(model), 2);
    CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0);
    const int64_t peak = tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).peak;
    CHECK(tk_close(tk) == 0);
    return peak;
}

TEST(bf16_sums_keep_copies_of_only_the_last_buckets) {
    CHECK(8 * activation_peak_with_buckets_of(1 << 18) < activation_peak_with_buckets_of(1 << 30));
}

TEST(bf16_sums_are_the_only_ones_beside_fp32) {
    tk_context *tk = tk_open((tk_context_desc){.layout.reduce_type = TK_F16, .ranks.count = 1});
    CHECK_ERROR(tk, "reduce_type must be TK_F32 or TK_BF16");
    tk_close(tk);
}
