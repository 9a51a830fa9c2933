/* tk_blend_weights, against the same sums in doubles. */
#include "params/average.h"
#include "ranks/ranks.h"
#include "unit/models.h"

#include <math.h>

enum { TARGET_SEED = 1, SOURCE_SEED = 2, MOST_ELEMENTS = 4096 };

/* Every bit of these matters, and they depend on the seed, the name and the index alone. */
static void draw_weights(tk_param_info param, uint64_t seed, float *values) {
    tki_normals(values, tki_key_named(seed, param.name), 0, param.count);
    for (int64_t i = 0; i < param.count; i++) values[i] *= 0.3F;
}

static void fill(tk_params *params, uint64_t seed) {
    float values[MOST_ELEMENTS];
    for (int64_t i = 0; i < params->count; i++) {
        const tk_param_info param = tk_param_at(params, i);
        draw_weights(param, seed, values);
        tk_write_weights(params, param.name, 0, param.count, values);
    }
}

/* The matching parameters are that share of the way from the target's draws to the source's. The rest have not moved.
 */
static void check_blend(tk_params *params, const char *pattern, double share, double tolerance) {
    float got[MOST_ELEMENTS], target[MOST_ELEMENTS], source[MOST_ELEMENTS];
    for (int64_t p = 0; p < params->count; p++) {
        const tk_param_info param = tk_param_at(params, p);
        const bool matches = tki_matches(pattern, param.name);
        const double own_share = matches ? share : 0;
        draw_weights(param, TARGET_SEED, target);
        draw_weights(param, SOURCE_SEED, source);
        tk_read_weights(params, param.name, 0, param.count, got);
        int64_t wrong = 0;
        for (int64_t i = 0; i < param.count; i++) {
            const double want = (1 - own_share) * target[i] + own_share * source[i];
            if (!(fabs(got[i] - want) <= (matches ? tolerance : 0))) wrong++;
        }
        CHECKF(wrong == 0, "%s at a share of %g has %lld wrong", param.name, share, (long long)wrong);
    }
}

static double loss_of(tk_model *model) {
    tiny_rows rows;
    return tk_forward_backward(model, tiny_batch(&rows, 0, 4, 4));
}

static tk_gpt_desc model_for(tk_context *tk, int64_t layers) {
    tk_gpt_desc gpt = tiny_gpt_without_dropout(layers);
    if (tk->mesh.layout.expert > 1) {
        gpt.mixture = tiny_family(TK_MIXTRAL, layers).mixture;
        gpt.mixture.experts = 4;
        gpt.hidden = 16;
        gpt.no_mlp_bias = true;
    }
    return gpt;
}

/* With `user`, the source is deeper and pads its vocabulary otherwise, so that the ranks divide it differently. */
static void blend_models(tk_context *tk, void *user) {
    tk_gpt_desc gpt = model_for(tk, 2);
    tk_model *target = tk_gpt(tk, gpt);
    tk_model *twin = tk_gpt(tk, gpt);
    if (user) {
        gpt.layers = 4;
        gpt.vocab_multiple = 6;
    }
    tk_params *to = tk_params_of(target);
    tk_params *from = tk_params_of(tk_gpt(tk, gpt));
    if (!CHECK_OK(tk)) return;
    fill(to, TARGET_SEED);
    fill(from, SOURCE_SEED);
    fill(tk_params_of(twin), SOURCE_SEED);

    tk_blend_weights(to, from, "*", 0);
    tk_blend_weights(to, from, "block.1.*|tokens.*", 0.25);
    check_blend(to, "block.1.*|tokens.*", 0.25, 2e-7);

    /* Both run first, so that the target has gathered weights that the copy has to replace. */
    CHECK(loss_of(target) != loss_of(twin));
    tk_blend_weights(to, from, "*", 1);
    check_blend(to, "*", 1, 0);
    CHECK(loss_of(target) == loss_of(twin));
}

TEST(weights_are_averaged_and_copied_in_every_layout) {
    const struct {
        int ranks;
        tk_layout layout;
    } cases[] = {{1, {.zero_stage = 0}},
                 {1, {.offload_weights = true, .offload_optimizer = true}},
                 {2, {.zero_stage = 1}},
                 {4, {.tensor = 2, .zero_stage = 3}},
                 {4, {.pipeline = 2, .zero_stage = 2}},
                 {4, {.expert = 2, .zero_stage = 3, .offload_weights = true}}};
    for (int i = 0; i < 2 * TKI_COUNT(cases); i++) {
        const tk_context_desc desc = {.seed = 1, .precision = (tk_type)(i % 3), .layout = cases[i / 2].layout};
        on_ranks(cases[i / 2].ranks, desc, blend_models, i % 2 ? &i : NULL);
    }
}

/* A set like the model's that every stage holds whole. */
static tk_params *undivided_copy_of(tk_context *tk, const tk_params *model) {
    tk_params *params = tki_params_new(tk);
    for (int64_t i = 0; i < model->count; i++) {
        const tk_param_info info = tk_param_at(model, i);
        tki_params_add(params, info.name, info.shape, info.role)->stages = (1U << tk->mesh.layout.pipeline) - 1;
    }
    tki_params_initialize(params);
    return params;
}

static void blend_with_undivided(tk_context *tk, void *user) {
    (void)user;
    tk_params *divided = tk_params_of(tk_gpt(tk, tiny_gpt(2)));
    tk_params *whole = undivided_copy_of(tk, divided);
    fill(divided, SOURCE_SEED);
    tk_blend_weights(whole, divided, "*", 1);
    for (const tki_param *p = whole->list; p < whole->list + whole->count; p++) { /* Each stage reads its own copy. */
        float got[MOST_ELEMENTS], want[MOST_ELEMENTS];
        tki_download(tk->device, got, p->weights.data, p->info.count * (int64_t)sizeof(float));
        draw_weights(p->info, SOURCE_SEED, want);
        CHECKF(!memcmp(got, want, (size_t)p->info.count * sizeof(float)), "%s", p->info.name);
    }
    fill(divided, TARGET_SEED);
    tk_blend_weights(divided, whole, "*", 0.5);
    check_blend(divided, "*", 0.5, 2e-7);
}

TEST(every_stage_gets_a_copy_of_a_model_that_a_pipeline_divides) {
    on_ranks(2, (tk_context_desc){.layout.pipeline = 2}, blend_with_undivided, NULL);
}

/* Each call moves a weight by a small part of bf16's step, so only the masters can follow. */
static void keep_moving_average(tk_context *tk, void *user) {
    enum { STEPS = 100 };
    (void)user;
    tk_params *average = tk_params_of(tk_gpt(tk, tiny_gpt(1)));
    tk_params *trained = tk_params_of(tk_gpt(tk, tiny_gpt(1)));
    tk_freeze(average, "*");
    fill(average, TARGET_SEED);
    fill(trained, SOURCE_SEED);
    for (int step = 0; step < STEPS; step++) tk_blend_weights(average, trained, "*.out.weight", 1e-4);
    check_blend(average, "*.out.weight", 1 - pow(1 - 1e-4, STEPS), STEPS * 0x1p-24);
}

TEST(a_slow_moving_average_works_in_bf16) {
    on_ranks(1, (tk_context_desc){.precision = TK_BF16}, keep_moving_average, NULL);
}
