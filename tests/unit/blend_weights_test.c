/* tk_blend_weights on one rank: its errors, and segments. tests/ranks/average_test.c has the layouts. */
#include "models.h"
#include "params/average.h"

TEST(a_blend_of_unlike_sets_is_refused_before_any_weight_changes) {
    tk_context *tk = tiny_open(TK_F32);
    tk_context *other = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt(2);
    tk_model *model = tk_gpt(tk, gpt);
    tk_params *to = tk_params_of(model);
    gpt.hidden = 8;
    gpt.init_deviation *= 2;
    tk_params *narrow = tk_params_of(tk_gpt(tk, gpt));
    gpt = tiny_gpt(1);
    gpt.init_deviation *= 2;
    tk_params *shallow = tk_params_of(tk_gpt(tk, gpt));
    const tiny_values before = tiny_weights(to);
    tk_blend_weights(to, shallow, "*", 1);
    CHECK(tk_error_code(tk) == TK_ERROR_MISMATCH);
    CHECK_ERROR(tk, "the target has block.1.", "the source does not");
    tk_blend_weights(to, narrow, "*", 1);
    CHECK_ERROR(tk, "block.0.up.weight is [64, 16]", "[8, 16]");
    tk_blend_weights(to, narrow, "absent", 1);
    CHECK_ERROR(tk, "matches no parameter");
    tk_blend_weights(to, narrow, "norm.*", 1.5);
    CHECK_ERROR(tk, "from 0 to 1");
    tk_blend_weights(to, to, "*", 1);
    CHECK_ERROR(tk, "the target itself");
    tk_blend_weights(NULL, to, "*", 1);
    CHECK_ERROR(tk, "a target and a source");
    tk_blend_weights(to, tk_params_of(tk_gpt(other, tiny_gpt(2))), "*", 1);
    CHECK_ERROR(tk, "the target's context");

    tiny_rows rows;
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_forward(model, tiny_inputs(tk, tiny_batch(&rows, 0, 1, 4)));
    tk_blend_weights(to, narrow, "tokens.*", 1);
    CHECK_ERROR(tk, "the weights cannot change");
    tk_tape_free(tape);
    CHECK(tiny_weights_are(to, &before));
    tk_close(other);
    tk_close(tk);
}

TEST(segments_of_different_types_are_averaged) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers to = tiny_wrap(tk, TK_F16, 50);
    const tiny_buffers from = tiny_wrap(tk, TK_BF16, 50);
    float source[50];
    tki_normals(source, 7, 0, 50);
    tk_write_weights(from.params, "matrix", 0, 50, source);
    const tiny_values before = tiny_weights(to.params);
    tk_blend_weights(to.params, from.params, "matrix", 0.75);
    const tiny_values after = tiny_weights(to.params);
    for (int i = 0; i < 50; i++) {
        CHECK_NEAR(after.at[i], 0.25 * before.at[i] + 0.75 * source[i], 5e-7);
        CHECK(((const uint16_t *)to.segments[0].weights)[i] == tki_f16_from(after.at[i]));
    }
    for (int64_t i = 50; i < after.count; i++) CHECK(after.at[i] == before.at[i]);
    tk_blend_weights(to.params, tk_params_of(tk_gpt(tk, tiny_gpt(1))), "*", 1);
    CHECK_ERROR(tk, "made of segments");
    tk_close(tk);
    tiny_unwrap(&to);
    tiny_unwrap(&from);
}

/* A set of one parameter, of which this lone rank has all or, if `half`, only the first half. */
static tk_params *lone_parameter(tk_context *tk, bool half) {
    tk_params *params = tki_params_new(tk);
    tki_param *param = params ? tki_params_add(params, "w", (tk_shape){1, {16}}, TK_ROLE_WEIGHT) : NULL;
    if (!param) return NULL;
    if (half) param->held.count = 8;
    tki_params_initialize(params);
    return params;
}

static void blend_through_the_host(tk_context *tk) {
    tk_params *to = lone_parameter(tk, true);
    tk_blend_weights(to, lone_parameter(tk, false), "*", 0.5);
}

TEST(a_blend_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, blend_through_the_host);
}
