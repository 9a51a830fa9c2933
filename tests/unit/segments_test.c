/* tk_params_wrap refuses segments that would update or count an element twice. */
#include "context/ranks.h"
#include "models.h"

#include <math.h>

TEST(buffers_may_touch_but_not_overlap) {
    tk_context *tk = tiny_open(TK_F32);
    float memory[16] = {0};
    float *w = memory, *g = memory + 8;
    const struct {
        tk_segment second;
        const char *cause;
    } cases[] = {{{"b", w, g, .count = 4}, "overlap"},
                 {{"b", w, g + 4, 4, .duplicate = true}, "overlap the weights"},
                 {{"b", w + 3, g + 4, .count = 1}, "the weights of segment a overlap the weights of segment b"},
                 {{"b", w + 4, g + 3, .count = 4}, "the gradients of segment a overlap the gradients of segment b"},
                 {{"b", w + 4, w + 5, .count = 2}, "the weights of segment b overlap the gradients of segment b"},
                 {{"b", w + 4, g + 4, .count = 4}, NULL},
                 {{"b", w + 6, g + 4, 4, .type = TK_BF16}, NULL}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        const tk_params *params = tk_params_wrap(tk, (const tk_segment[]){{"a", w, g, .count = 4}, cases[i].second}, 2);
        CHECKF(!params == !!cases[i].cause, "case %d", i);
        if (cases[i].cause) CHECK_ERROR(tk, cases[i].cause);
    }
    tk_close(tk);
}

typedef struct split_case {
    unsigned split;
    int distinct; /* the ranks' parts that count, or 0 if the split is refused */
} split_case;

static void measure_split(tk_context *tk, void *user) {
    const split_case *c = (const split_case *)user;
    float weight = 0, gradient = 2;
    tk_params *params = tk_params_wrap(tk, &(tk_segment){"w", &weight, &gradient, 1, .split = c->split}, 1);
    const double norm = tk_measure_gradients(params, 2).norm;
    if (c->distinct) {
        CHECK_NEAR(norm, 2 * sqrt(c->distinct), 1e-6);
    } else {
        CHECKF(strstr(tk_error(tk), "TK_SPLIT_OVER"), "a split of %u: \"%s\"", c->split, tk_error(tk));
    }
}

TEST(a_group_that_is_not_shifted_gives_no_wrong_norm) {
    split_case cases[] = {{TK_SPLIT_OVER(TK_GROUP_TENSOR), 2},
                          {TK_SPLIT_OVER(TK_GROUP_WORLD), 4},
                          {TK_SPLIT_OVER(TK_GROUP_TENSOR) | TK_SPLIT_OVER(TK_GROUP_DATA), 4},
                          {1U << TK_GROUP_TENSOR, 2},
                          {1U << TK_GROUP_EXPERT, 2},
                          {TK_GROUP_TENSOR, 0},
                          {TK_GROUP_DATA, 0},
                          {TK_GROUP_EXPERT, 0},
                          {TK_GROUP_SHARD, 0},
                          {TK_GROUP_REPLICA, 0},
                          {TK_GROUP_PIPELINE, 0}};
    const tk_context_desc desc = {.threads = 1, .ranks.count = 4, .layout = {.tensor = 2, .expert = 2}};
    for (int i = 0; i < TKI_COUNT(cases); i++)
        CHECK(tk_run_ranks(desc, measure_split, &cases[i]) == !cases[i].distinct);
}

TEST(wrong_gradients_of_16_bits_and_wrong_betas_are_refused) {
    tk_context *tk = tiny_open(TK_F32);
    float memory[8] = {0};
    const struct {
        tk_segment segment;
        const char *cause;
    } cases[] = {
        {{.gradients = memory + 4, .gradients16 = memory + 6}, "both gradients and gradients16"},
        {{.gradients = memory + 4, .gradient_type = TK_BF16}, "as gradients16"},
        {{.gradients16 = memory + 4}, "TK_BF16 or TK_F16"},
        {{.gradients16 = memory + 4, .gradient_type = TK_I32}, "TK_BF16 or TK_F16"},
        {{.gradients16 = (char *)memory + 6, .gradient_type = TK_F16}, "overlap"},
    };
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        tk_segment segment = cases[i].segment;
        segment.weights = memory + 2;
        segment.count = 2;
        CHECK(!tk_params_wrap(tk, &segment, 1));
        CHECK_ERROR(tk, cases[i].cause);
    }
    const tk_segment touching = {"w", memory + 1, .count = 2, .gradients16 = memory, .gradient_type = TK_F16};
    tk_optimizer *adam = tk_adam(tk_params_wrap(tk, &touching, 1), tk_adamw_defaults());
    CHECK_OK(tk);
    tk_set_betas(adam, "w", 0.9, 1);
    CHECK_ERROR(tk, "betas", "below 1");
    tk_set_betas(adam, "w", tki_nan(), 0.9);
    CHECK_ERROR(tk, "betas");
    tk_set_betas(adam, "x", 0.9, 0.9);
    CHECK_ERROR(tk, "tk_set_betas", "matches no parameter");
    tk_set_epsilon(adam, "w", 0);
    CHECK_ERROR(tk, "epsilon must be positive");
    tk_close(tk);
}
