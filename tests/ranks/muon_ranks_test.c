/* Muon gives one process's weights in every layout, and the ranks share its work. */
#include "ranks/ranks.h"
#include "unit/models.h"

#include <math.h>
#include <stdlib.h>

typedef struct muon_run {
    tk_gpt_desc gpt;
    tiny_values moved;
    double flops; /* of one update, on all ranks together */
} muon_run;

static void run_muon(tk_context *tk, muon_run *run) {
    tk_model *model = tk_gpt(tk, run->gpt);
    tk_params *params = tk_params_of(model);
    tk_optimizer *optimizer = tk_muon(params, tk_muon_defaults(), (tk_adam_desc){0.9, 0.95, 1e-2, 0.5, false});
    const tiny_values start = tiny_weights(params);
    tiny_rows rows;
    for (int step = 0; step < 2; step++) {
        tk_batch batch = tiny_batch(&rows, (uint64_t)step, 8, 8);
        batch.micro_batch = 2;
        tk_forward_backward(model, batch);
        const double before = tk_work_of(tk).flops;
        CHECK(!tk_step(optimizer, (tk_step_desc){.lr = 0.05, .clip = 0.3}).skipped);
        if (!CHECK_OK(tk)) return;
        run->flops = tk_work_of(tk).flops - before;
        CHECK(tk_measure_gradients(params, 2).norm == 0);
    }
    run->moved = tiny_weights(params);
    for (int64_t i = 0; i < start.count; i++) run->moved.at[i] -= start.at[i];
}

static void compare_with_one_process(tk_context *tk, void *user) {
    const muon_run *alone = user;
    muon_run *run = calloc(1, sizeof *run);
    if (!run) abort();
    run->gpt = alone->gpt;
    run_muon(tk, run);
    /* The rounds magnify an error up to 3.44^5 = 484 times, which for fp32 gives 3e-5. In bf16 it is 64 roundings. */
    CHECK_NEAR(tiny_distance(&run->moved, &alone->moved), 0, tk->precision == TK_F32 ? 1e-4 : 0.125);

    double all = run->flops;
    tk_sum_over(tk, TK_GROUP_WORLD, &all, 1);
    CHECKF(all == alone->flops, "the ranks did %g FLOPs, and one process %g", all, alone->flops);
    CHECK(run->flops > 0 && run->flops < 2 * all / tk_world_of(tk).size);
    free(run);
}

static void check_layout(tk_family family, int ranks, tk_type precision, tk_layout layout) {
    static muon_run alone;
    alone.gpt = tiny_family(family, 2);
    if (alone.gpt.mixture.experts) alone.gpt.mixture = (tk_mixture){.experts = 4, .active = 2};
    tk_context *tk = tiny_open(precision);
    run_muon(tk, &alone);
    CHECK(tk_close(tk) == 0);
    on_ranks(ranks, (tk_context_desc){.seed = 1, .precision = precision, .layout = layout}, compare_with_one_process,
             &alone);
}

TEST(muon_equals_one_process_under_zero_and_tensor_parallelism) {
    check_layout(TK_NANOCHAT, 4, TK_F32, (tk_layout){.tensor = 2, .zero_stage = 3, .sequence_parallel = true});
    check_layout(TK_LLAMA3, 3, TK_F32, (tk_layout){.zero_stage = 1}); /* Slices end in the middle of rows. */
    check_layout(TK_GPT2, 8, TK_F32, (tk_layout){.tensor = 2, .zero_stage = 2, .shard_degree = 2});
    check_layout(TK_LLAMA, 4, TK_BF16, (tk_layout){.tensor = 2, .offload_optimizer = true});
}

TEST(muon_equals_one_process_with_experts_and_stages) {
    check_layout(TK_MIXTRAL, 8, TK_F32, (tk_layout){.tensor = 2, .expert = 2, .zero_stage = 3});
    check_layout(TK_MIXTRAL, 4, TK_F32, (tk_layout){.expert = 2});
    check_layout(TK_NANOCHAT, 4, TK_F32, (tk_layout){.pipeline = 2, .context = 2, .offload_weights = true});
}
