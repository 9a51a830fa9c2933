#include "model/watch.h"
#include "models.h"

#include <math.h>

static tiny_values copy_of(tk_array array) {
    tiny_values values = {.count = array.count};
    if (array.values) memcpy(values.at, array.values, (size_t)array.count * sizeof(float));
    return values;
}

TEST(fetched_activations_and_gradients_agree_with_the_parameters) {
    enum { LENGTH = 6 };
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        const double rounding = type == TK_F32 ? 0 : type == TK_BF16 ? 0x1p-8 : 0x1p-11;
        tk_context *tk = tiny_open(type);
        tk_model *model = tk_gpt(tk, tiny_gpt(2));
        tk_set_scaler(tk_params_of(model), tk_static_scaler(256));
        tk_watch(model, "tokens", NULL, NULL);
        tk_watch(model, "pos*", NULL, NULL);
        tiny_rows rows;
        tk_forward_backward(model, tiny_batch(&rows, 1, 1, LENGTH));

        const tk_array array = tk_fetch(model, "tokens", false);
        CHECK(array.name && !strcmp(array.name, "tokens") && !array.is_gradient);
        CHECK(tki_same_shape(array.shape, (tk_shape){3, {1, LENGTH, TINY_WIDTH}}));
        const tiny_values embedded = copy_of(array), table = copy_of(tk_fetch(model, "tokens.weight", false));
        for (int i = 0; i < embedded.count; i++) {
            const float weight = table.at[rows.tokens[i / TINY_WIDTH] * TINY_WIDTH + i % TINY_WIDTH];
            CHECK_NEAR(embedded.at[i], weight, rounding * fabsf(weight) + 0x1p-25);
        }
        /* With one sample, the gradient of the sum is that of the positions' first rows. */
        const tiny_values flowing = copy_of(tk_fetch(model, "positions", true));
        tiny_values landed = copy_of(tk_fetch(model, "positions.weight", true));
        landed.count = flowing.count;
        CHECK_NEAR(tiny_distance(&flowing, &landed), 0, 0);
        CHECK(tki_is_within(tiny_norm(&flowing), 0.1, 10));
        CHECK(tk_close(tk) == 0);
    }
}

/* All that a watch was shown, summed up in a way that the order of the calls does not change. */
typedef struct sightings {
    int calls[2]; /* with values, and with gradients */
    uint64_t digest;
} sightings;

static void note(void *user, tk_array array) {
    sightings *seen = user;
    uint64_t key = tki_key_named(array.is_gradient, array.name);
    for (int64_t i = 0; i < array.count; i++) key = tki_key_at(key, tki_bits_of(array.values[i]));
    seen->calls[array.is_gradient]++;
    seen->digest += key;
}

TEST(a_watch_sees_each_tensor_once_for_each_micro_batch_and_changes_nothing) {
    tiny_rows rows;
    tk_batch batch = tiny_batch(&rows, 1, 3, 5);
    batch.micro_batch = 1;
    tk_context *tk = tiny_open(TK_BF16);
    tk_model *unwatched = tk_gpt(tk, tiny_gpt(3));
    const double loss = tk_forward_backward(unwatched, batch);
    const tiny_values gradients = tiny_gradients(tk_params_of(unwatched));
    uint64_t digest = 0;
    for (int group = 0; group <= 3; group++) {
        tk_model *model = tk_gpt(tk, tiny_gpt(3));
        tk_set_recompute(model, (tk_recompute){.group = group});
        sightings inner = {0}, blocks = {0}, biases = {0}, all = {0};
        tk_watch(model, "block.1.attn", note, &inner);
        tk_watch(model, "block.?", note, &blocks);
        tk_watch(model, "*.up.bias", note, &biases);
        tk_watch(model, "*", note, &all);
        tk_watch_finite(model, group % 2);
        CHECK(tk_forward_backward(model, batch) == loss && tiny_gradients_are(tk_params_of(model), &gradients));
        for (int gradient = 0; gradient < 2; gradient++)
            CHECK(inner.calls[gradient] == 3 && blocks.calls[gradient] == 9 && biases.calls[gradient] == 3);
        if (!group) digest = all.digest;
        CHECK(all.digest == digest);

        tk_evaluate(model, batch, &(tk_score){0});
        CHECK(inner.calls[0] == 6 && inner.calls[1] == 3 && biases.calls[0] == 3);
        tk_unwatch(model);
        tk_forward_backward(model, batch);
        CHECK(inner.calls[0] == 6 && biases.calls[0] == 3);
    }
    CHECK(tk_close(tk) == 0);
}

static void object(void *user, tk_array array) {
    if (array.is_gradient) tk_fail(user, array.name);
}

TEST(a_watch_can_stop_the_pass) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(3));
    tk_set_recompute(model, (tk_recompute){.group = 3});
    tk_watch(model, "*.up", object, tk);
    tiny_rows rows;
    CHECK(!tki_is_finite(tk_forward_backward(model, tiny_batch(&rows, 1, 2, 5))));
    CHECK_ERROR(tk, "block.2.up");
    CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0);
    tk_model_free(model); /* which no tape is left to prevent */
    CHECK(tk_close(tk) == 0);
}

TEST(names_that_are_unknown_or_unseen_are_errors) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tiny_rows rows;
    tk_watch(model, "block.1.*", NULL, NULL);
    CHECK_ERROR(tk, "tk_watch", "\"block.1.*\"", "names look like block.0.");
    for (int gradient = 0; gradient < 2; gradient++) {
        CHECK(!tk_fetch(model, "block.1", gradient).values);
        CHECK_ERROR(tk, "no parameter or activation is named \"block.1\"");
    }
    tk_fetch(model, NULL, false);
    CHECK_ERROR(tk, "is named \"\"");
    tk_watch(model, "norm", NULL, NULL);
    tk_evaluate(model, tiny_batch(&rows, 1, 2, 5), &(tk_score){0});
    CHECK(tk_fetch(model, "norm", false).values);
    CHECK(!tk_fetch(model, "norm", true).values);
    CHECK_ERROR(tk, "the gradient of norm has not been seen");
    tk_unwatch(model);
    CHECK(!tk_fetch(model, "norm", false).values);
    CHECK_ERROR(tk, "norm has not been seen", "tk_watch");
    tk_close(tk);
}

TEST(the_first_non_finite_value_of_the_forward_pass_is_named) {
    for (int variant = 0; variant < 6; variant++) {
        const bool nan = variant % 2;
        tk_context *tk = tiny_open((tk_type)(variant / 2));
        tk_model *model = tk_gpt(tk, tiny_gpt(2));
        tk_set_recompute(model, (tk_recompute){.group = nan});
        const float bad = tki_float_of(nan ? 0x7FC00000 : 0xFF800000);
        tk_write_weights(tk_params_of(model), "block.1.qkv.bias", 7, 1, &bad);
        tiny_rows rows;
        const tk_batch batch = tiny_batch(&rows, 1, 2, 5);
        tk_watch_finite(model, true);
        tk_forward_backward(model, batch);
        CHECK_ERROR(tk, nan ? "a NaN" : "an infinity", "forward pass of block.1.qkv,", "element 7 of [2, 5, 48]");
        tk_watch_finite(model, false);
        CHECK(!tki_is_finite(tk_forward_backward(model, batch)));
        CHECK(tk_close(tk) == 0);
    }
}

/* Finite on the way forward. On the way back, the gradient passes fp16's range between the two linears. */
static tk_tensor steep_layer(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_tensor small = tk_linear(tk, "shrink", x, (tk_linear_desc){layer->width, .init = tk_normal(0, 1e-5)});
    return tk_linear(tk, "grow", small, (tk_linear_desc){layer->width, .residual = x, .init = tk_normal(0, 1e4)});
}

TEST(the_first_non_finite_value_of_the_backward_pass_is_named) {
    for (int group = 0; group < 3; group++) {
        tk_context *tk = tiny_open(TK_F16);
        tk_gpt_desc gpt = tiny_gpt(2);
        gpt.block = steep_layer;
        tk_model *model = tk_gpt(tk, gpt);
        tk_set_scaler(tk_params_of(model), tk_static_scaler(1024));
        tk_set_recompute(model, (tk_recompute){.group = group});
        tk_watch_finite(model, true);
        tiny_rows rows;
        tk_forward_backward(model, tiny_batch(&rows, 1, 2, 5));
        CHECK_ERROR(tk, "an infinity in the backward pass of block.1.grow,");
        tk_close(tk);
    }
}
