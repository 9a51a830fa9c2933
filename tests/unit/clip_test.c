#include "models.h"

#include <math.h>

static double infinity(void) { return tki_float_of(0x7F800000); }

/* Doubles have the range for any float to these powers. */
static double plain_norm(const tiny_values *values, double p) {
    double sum = 0, largest = 0;
    for (int64_t i = 0; i < values->count; i++) {
        largest = fmax(largest, fabsf(values->at[i]));
        if (tki_is_finite(p)) sum += pow(fabsf(values->at[i]), p);
    }
    return tki_is_finite(p) ? pow(sum, 1 / p) : largest;
}

static void check_clipping(tk_type type, int64_t count, float size, double p) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, type, count);
    tiny_values want = tiny_fill_gradients(&buffers, 3, size);
    const double norm = plain_norm(&want, p);
    tk_gradient_stats stats = tk_clip(buffers.params, 2 * norm + 1e-6, p);
    CHECK_NEAR(stats.norm / norm, 1, 1e-6);
    CHECK(stats.zeros == count / 7 + 33 / 7 && !stats.overflow);
    CHECK(tiny_gradients_are(buffers.params, &want));

    const double limit = size < 1 ? 1e-7 : 0.3;
    stats = tk_clip(buffers.params, limit, p);
    CHECK_NEAR(stats.norm / norm, 1, 1e-6);
    for (int64_t i = 0; i < want.count; i++) want.at[i] = (float)(want.at[i] * limit / (norm + 1e-6));
    const tiny_values got = tiny_gradients(buffers.params);
    CHECK_NEAR(tiny_distance(&got, &want), 0, 1e-6);
    CHECK_OK(tk);
    tk_close(tk);
    tiny_unwrap(&buffers);
}

TEST(norms_of_any_order_and_size_are_measured_and_clipped) {
    const double orders[] = {1, 2, 3.5, infinity()};
    const float sizes[] = {1, 1e-30F, 1e30F};
    for (int p = 0; p < TKI_COUNT(orders); p++) {
        for (int size = 0; size < TKI_COUNT(sizes); size++)
            for (tk_type type = TK_F32; type <= TK_F16; type++)
                check_clipping(type, 127 + type, sizes[size], orders[p]);
        check_clipping(TK_F32, 20001, 1, orders[p]);
    }
}

TEST(gradients_near_the_largest_float_are_clipped_to_the_limit) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, TK_F32, 5000);
    tiny_fill_gradients(&buffers, 1, 5e37F);
    CHECK(tk_clip(buffers.params, 1e-3, 1).norm > 1e41);
    CHECK_NEAR(tk_measure_gradients(buffers.params, 1).norm, 1e-3, 1e-9);

    /* With no momentum and this epsilon, a step of rate 1 takes the clipped gradient off the weight. */
    tiny_fill_gradients(&buffers, 1, 5e37F);
    float *weights = memset(buffers.segments[0].weights, 0, 5000 * sizeof(float));
    const double share = buffers.segments[0].gradients[0] / tk_measure_gradients(buffers.params, 1).norm;
    tk_step(tk_adam(buffers.params, (tk_adam_desc){0, 0, 1, 0, false}), (tk_step_desc){1, 1e-3, 1});
    CHECK_NEAR(weights[0] / (1e-3 * share), -1, 1e-5);
    tk_close(tk);
    tiny_unwrap(&buffers);
}

TEST(norms_of_3_and_4_make_5) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, TK_F32, 9);
    const tk_gradient_stats none = tk_clip(buffers.params, 1, 3);
    CHECK(none.norm == 0 && none.zeros == 9 + 1 + 33 && !none.overflow);
    buffers.segments[0].gradients[8] = 3, buffers.segments[1].gradients[0] = -4;
    const double no_limits[] = {0, -1, infinity(), -infinity()};
    for (int i = 0; i < TKI_COUNT(no_limits); i++) CHECK_NEAR(tk_clip(buffers.params, no_limits[i], 0).norm, 5, 0);
    CHECK_NEAR(tk_measure_gradients(buffers.params, 1000).norm, 4, 1e-9);
    tk_freeze(buffers.params, "bias");
    CHECK_NEAR(tk_clip(buffers.params, 1, 2).norm, 3, 0);
    CHECK(buffers.segments[1].gradients[0] == -4);
    CHECK_OK(tk);
    tk_close(tk);
    tiny_unwrap(&buffers);
}

TEST(the_norm_and_its_limit_are_free_of_the_loss_scale) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, TK_F16, 9);
    tk_set_scaler(buffers.params, tk_static_scaler(1024));
    buffers.segments[0].gradients[0] = 4096;
    CHECK_NEAR(tk_clip(buffers.params, 1, 2).norm, 4, 0);
    CHECK_NEAR(buffers.segments[0].gradients[0], 1024, 1e-3);
    tk_close(tk);
    tiny_unwrap(&buffers);
}

TEST(a_non_finite_gradient_anywhere_is_an_overflow_that_is_not_clipped) {
    const uint32_t bad[] = {0x7F800000, 0xFF800000, 0x7FC00000, 0xFFFFFFFF};
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, TK_F32, 37);
    for (int i = 0; i < 37; i++) {
        const tiny_values before = tiny_fill_gradients(&buffers, 1, 10);
        buffers.segments[0].gradients[i] = tki_float_of(bad[i % 4]);
        const tk_gradient_stats stats = tk_clip(buffers.params, 1, i % 3 ? i % 3 : infinity());
        CHECK(stats.overflow && !tki_is_finite(stats.norm) && buffers.segments[1].gradients[0] == before.at[37]);
    }
    tk_close(tk);
    tiny_unwrap(&buffers);
}

TEST(each_parameter_counts_once_and_padding_never) {
    for (int tied = 0; tied < 2; tied++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tiny_gpt(2);
        gpt.tied = tied, gpt.vocab_multiple = 128;
        tk_params *params = tk_params_of(tk_gpt(tk, gpt));
        if (tk_adam(params, tk_adamw_defaults()))
            for (int64_t i = 0; i < params->gradients->bytes / 4; i++) ((float *)params->gradients->data)[i] = 1;
        const int width = TINY_WIDTH, layer = 12 * width * width + 13 * width;
        const int distinct = ((2 - tied) * TINY_VOCAB + TINY_CONTEXT + 2) * width + 2 * layer;
        CHECK(tk_weight_count(params) == distinct);
        CHECK_NEAR(tk_measure_gradients(params, 2).norm, sqrt(distinct), 1e-9);
        tk_zero_gradients(params);
        CHECK(tk_measure_gradients(params, 2).zeros == distinct);
        tk_close(tk);
    }
}

TEST(impossible_orders_and_limits_are_refused) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, TK_F32, 9);
    const tiny_values before = tiny_fill_gradients(&buffers, 1, 10);
    tk_clip(buffers.params, 1, -2);
    CHECK_ERROR(tk, "order", "-2");
    tk_clip(buffers.params, 1, tki_nan());
    CHECK_ERROR(tk, "order");
    tk_clip(buffers.params, tki_nan(), 2);
    CHECK_ERROR(tk, "limit", "not a number");
    CHECK(tiny_gradients_are(buffers.params, &before));
    tk_close(tk);
    tiny_unwrap(&buffers);
}
