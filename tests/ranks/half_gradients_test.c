/* Segments with 16-bit gradients, and betas by group, against Adam in doubles. The buffers are the device's. */
#include "ops/constants.h"
#include "ops/elementwise.h"
#include "ranks/ranks.h"
#include "unit/models.h"

#include <math.h>

enum { SEGMENTS = 3, COUNT = 301, GUARD_BITS = 0xA5A5, LOSS_SCALE = 64 };
static const char *const names[SEGMENTS] = {"bf16", "fp16", "fp32"};
static const tk_type gradient_types[SEGMENTS] = {TK_BF16, TK_F16, TK_F32};

typedef struct wrapped {
    tk_context *tk;
    tk_params *params;
    char *gradients[SEGMENTS];
    double given[SEGMENTS][COUNT]; /* this rank's gradients */
    double norm;                   /* of all ranks' */
} wrapped;

/* Each buffer of gradients starts one element past an aligned address, among guards. The weights start as ones. */
static void wrap(wrapped *w, tk_context *tk, tk_type weight_type) {
    float ones[COUNT], weights[COUNT];
    uint16_t guards[2 * (COUNT + 2)];
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    for (int i = 0; i < TKI_COUNT(guards); i++) guards[i] = GUARD_BITS;
    tki_narrow(weights, weight_type, ones, COUNT);
    tk_segment segments[SEGMENTS];
    for (int s = 0; s < SEGMENTS; s++) {
        char *memory = tki_pool_take(tk->pool, sizeof guards, TK_MEMORY_GRADIENTS)->data;
        tki_upload(tk->device, memory, guards, sizeof guards);
        w->gradients[s] = memory + tki_type_size(gradient_types[s]);
        segments[s] = (tk_segment){.name = names[s], .count = COUNT, .type = weight_type};
        segments[s].split = TK_SPLIT_OVER(TK_GROUP_WORLD);
        segments[s].weights = tki_pool_take(tk->pool, sizeof weights, TK_MEMORY_WEIGHTS)->data;
        tki_upload(tk->device, segments[s].weights, weights, COUNT * tki_type_size(weight_type));
        segments[s].gradient_type = gradient_types[s];
        if (gradient_types[s] == TK_F32) {
            segments[s].gradients = (void *)w->gradients[s];
        } else {
            segments[s].gradients16 = w->gradients[s];
        }
    }
    w->tk = tk;
    w->params = tk_params_wrap(tk, segments, SEGMENTS);
}

/* Small integers, which every type holds exactly. */
static double gradient_at(int step, int rank, int segment, int i) {
    return (double)tiny_draw((uint64_t)step * 64 + (uint64_t)rank * 8 + (uint64_t)segment, (uint64_t)i, -100, 100);
}

static void give_gradients(wrapped *w, int step) {
    const tk_world world = tk_world_of(w->tk);
    double squares = 0;
    for (int s = 0; s < SEGMENTS; s++) {
        float wide[COUNT], narrow[COUNT];
        for (int i = 0; i < COUNT; i++) {
            w->given[s][i] = gradient_at(step, world.rank, s, i);
            wide[i] = (float)w->given[s][i];
            for (int rank = 0; rank < world.size; rank++) squares += pow(gradient_at(step, rank, s, i), 2);
        }
        tki_narrow(narrow, gradient_types[s], wide, COUNT);
        tki_upload(w->tk->device, w->gradients[s], narrow, COUNT * tki_type_size(gradient_types[s]));
    }
    w->norm = sqrt(squares);
}

/* The buffers hold `factor` times what they were given, to within their types' rounding, and the guards are whole. */
static void check_gradients(const wrapped *w, double factor) {
    const double rounding[SEGMENTS] = {0x1p-8, 0x1p-11, 1e-6};
    for (int s = 0; s < SEGMENTS; s++) {
        const int64_t size = tki_type_size(gradient_types[s]);
        uint16_t stored[2 * (COUNT + 2)] = {0};
        float values[COUNT];
        tki_download(w->tk->device, stored, w->gradients[s] - size, sizeof stored);
        CHECK(stored[size / 2 - 1] == GUARD_BITS && stored[(COUNT + 1) * size / 2] == GUARD_BITS);
        tki_widen(values, (char *)stored + size, gradient_types[s], COUNT);
        for (int i = 0; i < COUNT; i++) {
            const double want = factor * w->given[s][i];
            CHECK_NEAR(values[i], want, rounding[s] * fabs(want));
        }
    }
}

static void measure_clip_and_unscale(tk_context *tk, void *user) {
    (void)user;
    wrapped w;
    wrap(&w, tk, TK_F32);
    give_gradients(&w, 0);
    for (int s = 0; s < SEGMENTS; s++) {
        float read[5];
        tk_read_gradients(w.params, names[s], 7, 5, read);
        for (int i = 0; i < 5; i++) CHECK(read[i] == w.given[s][7 + i]);
    }
    CHECK_NEAR(tk_clip(w.params, 300, 2).norm, w.norm, 1e-6 * w.norm);
    check_gradients(&w, 300 / w.norm);

    give_gradients(&w, 1);
    tk_scaler scaler = tk_static_scaler(LOSS_SCALE);
    CHECK_NEAR(tk_unscale(w.params, &scaler).norm, w.norm / LOSS_SCALE, 1e-6 * w.norm / LOSS_SCALE);
    check_gradients(&w, 1.0 / LOSS_SCALE);
    tk_zero_gradients(w.params);
    check_gradients(&w, 0);
}

TEST(gradients_of_16_bits_are_read_measured_clipped_and_unscaled) {
    on_ranks(2, (tk_context_desc){0}, measure_clip_and_unscale, NULL);
}

/* Plain gradient descent, scaled by the group's epsilon and betas to show that a rule sees them. */
static void descend(tk_context *tk, tk_update *update, const void *args) {
    (void)args;
    const double rate = update->lr * (update->beta1 + 2 * update->beta2 + 4 * update->epsilon);
    update->weights = tk_subtract(tk, update->weights, tk_scale(tk, update->gradient, rate));
}

typedef struct update_case {
    tk_type weight_type;
    bool by_rule;
} update_case;

static void check_overflow_is_skipped(wrapped *w, tk_optimizer *adam, int segment) {
    const uint16_t infinity = gradient_types[segment] == TK_BF16 ? 0x7F80 : 0x7C00;
    give_gradients(w, 9);
    if (tk_world_of(w->tk).rank == 1)
        tki_upload(w->tk->device, w->gradients[segment] + sizeof infinity * (COUNT - 1), &infinity, sizeof infinity);
    CHECK(tk_step(adam, (tk_step_desc){.lr = 1}).skipped);
    check_gradients(w, 0);
}

static void update_in_groups(tk_context *tk, void *user) {
    const update_case *c = user;
    const double beta1[SEGMENTS] = {0.5, 0, 0.9}, beta2[SEGMENTS] = {0.7, 0.99, 0.95};
    const double epsilon[SEGMENTS] = {1e-3, 0.05, 0.05};
    const double lr = 0.02, limit = 3;
    wrapped w;
    wrap(&w, tk, c->weight_type);
    tk_set_scaler(w.params, tk_static_scaler(LOSS_SCALE));
    tk_optimizer *adam = tk_adam(w.params, (tk_adam_desc){.beta1 = 0.9, .beta2 = 0.95, .epsilon = 1e-3});
    tk_set_betas(adam, "*16", 0.5, 0.7);
    tk_set_betas(adam, "fp16", 0, 0.99);
    tk_set_epsilon(adam, "fp*", 0.05);
    if (c->by_rule) tk_set_rule(adam, "*", (tk_rule){.name = "descent", .update = descend});

    double moved[SEGMENTS][COUNT] = {{0}}, m[SEGMENTS][COUNT] = {{0}}, v[SEGMENTS][COUNT] = {{0}};
    for (int step = 1; step <= 3; step++) {
        check_overflow_is_skipped(&w, adam, step % 2);
        give_gradients(&w, step);
        CHECK(!tk_step(adam, (tk_step_desc){.lr = lr, .clip = limit}).skipped);
        check_gradients(&w, 0);
        for (int s = 0; s < SEGMENTS; s++) {
            float weights[COUNT];
            tk_read_weights(w.params, names[s], 0, COUNT, weights);
            for (int i = 0; i < COUNT; i++) {
                const double g = w.given[s][i] / LOSS_SCALE * limit / (w.norm / LOSS_SCALE + 1e-6);
                m[s][i] = beta1[s] * m[s][i] + (1 - beta1[s]) * g;
                v[s][i] = beta2[s] * v[s][i] + (1 - beta2[s]) * g * g;
                const double mean = m[s][i] / (1 - pow(beta1[s], step));
                const double root = sqrt(v[s][i] / (1 - pow(beta2[s], step)));
                const double by_rule = (beta1[s] + 2 * beta2[s] + 4 * epsilon[s]) * g;
                moved[s][i] += lr * (c->by_rule ? by_rule : mean / (root + epsilon[s]));
                CHECK_NEAR(weights[i], 1 - moved[s][i], 3e-7);
            }
        }
    }
}

TEST(adam_and_rules_take_gradients_of_16_bits_and_betas_by_group) {
    for (int i = 0; i < 6; i++) {
        update_case c = {(tk_type)(i % 3), i >= 3};
        on_ranks(2, (tk_context_desc){0}, update_in_groups, &c);
    }
}
