/* FP8's formats, its scales, and training with them. tests/reference/check_fp8.py compares whole runs with PyTorch. */
#include "models.h"
#include "store/saver.h"

#include <float.h>
#include <math.h>

static float from_fp8(unsigned byte, tk_type type) {
    float x;
    tki_widen(&x, &(uint8_t){(uint8_t)byte}, type, 1);
    return x;
}

TEST(fp8_has_the_worked_encodings_and_saturates_non_finite_sizes) {
    CHECK(tki_fp8_from(0.3F, TK_E4M3) == 0x2A && tki_fp8_from(0.3F, TK_E5M2) == 0x35);
    CHECK(from_fp8(0x7E, TK_E4M3) == 448 && from_fp8(0x7B, TK_E5M2) == 57344);
    CHECK(from_fp8(1, TK_E4M3) == 0x1p-9F && from_fp8(0x81, TK_E5M2) == -0x1p-16F);
    CHECK(tki_fp8_from(1e9F, TK_E4M3) == 0x7E && tki_fp8_from(tki_float_of(0xFF800000), TK_E5M2) == 0xFB);
    for (tk_type type = TK_E4M3; type <= TK_E5M2; type++)
        CHECK(!tki_is_finite(from_fp8(tki_fp8_from((float)tki_nan(), type), type)) && tki_fp8_from(1e-40F, type) == 0);
}

TEST(fp8_rounds_to_the_nearest_and_ties_to_even) {
    for (tk_type type = TK_E4M3; type <= TK_E5M2; type++) {
        for (unsigned byte = 0; byte < tki_fp8_from(FLT_MAX, type); byte++) {
            const float low = from_fp8(byte, type), middle = (low + from_fp8(byte + 1, type)) / 2;
            CHECK(tki_fp8_from(low, type) == byte && tki_fp8_from(-middle, type) == (0x80 | (byte + byte % 2)));
            CHECK(tki_fp8_from(nextafterf(middle, 0), type) == byte);
            CHECK(tki_fp8_from(nextafterf(middle, FLT_MAX), type) == byte + 1);
        }
    }
}

static void one_linear(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    out[0] = tk_linear(tk, "wide", in[0], (tk_linear_desc){.width = 32, .no_bias = true});
    out[0] = tk_linear(tk, "odd", out[0], (tk_linear_desc){.width = 24});
}

static tk_tensor one_block(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    tk_tensor x = tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = 16});
    tk_block(tk, "block", (tk_block_desc){one_linear, &x, 1, &x, 1, NULL, 0});
    x = tk_linear(tk, "outside", tk_linear(tk, "back", x, (tk_linear_desc){.width = 16}),
                  (tk_linear_desc){.width = 16});
    return tk_head(tk, "head", x, inputs.targets, (tk_head_desc){0});
}

static tk_step_result step_on(tk_model *model, tk_optimizer *adam, float input) {
    tiny_rows rows;
    tiny_fill(model, "tokens.weight", input);
    tk_forward_backward(model, tiny_batch(&rows, 0, 2, 5));
    return tk_step(adam, (tk_step_desc){0});
}

TEST(maxima_of_2_8_and_1_give_the_worked_scales) {
    static const struct {
        tk_fp8 fp8;
        double scales[5];
    } cases[] = {{{1024, false}, {224, 56, 56, 56, 56}},
                 {{1024, true}, {224, 56, 448, 448, FLT_MAX}},
                 {{2, false}, {224, 56, 56, 448, FLT_MAX}}};
    static const float maxima[5] = {2, -8, 1, 0, 1e-37F};
    for (int c = 0; c < TKI_COUNT(cases); c++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_model *model = tiny_model(tk, one_block, NULL);
        tk_params *params = tk_params_of(model);
        tk_optimizer *adam = tk_adam(params, tk_adamw_defaults());
        tiny_fill(model, "block.wide.weight", 0.5F);
        tk_set_fp8(params, cases[c].fp8);
        CHECK(tk_fp8_scales_of(params, "block.wide.weight").input == 1);
        for (int i = 0; i < TKI_COUNT(maxima); i++) {
            CHECK(!step_on(model, adam, maxima[i]).skipped);
            const tk_fp8_scales scales = tk_fp8_scales_of(params, "block.wide.weight");
            CHECKF(scales.input == cases[c].scales[i] && scales.weight == 896, "case %d, step %d: %g", c, i,
                   scales.input);
        }
        CHECK(tk_fp8_scales_of(params, "block.odd.weight").input == 0);
        CHECK(tk_fp8_scales_of(params, "outside.weight").input == 0);
        CHECK(tk_close(tk) == 0);
    }
}

TEST(a_non_finite_input_that_fp8_saturates_skips_the_step) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tiny_model(tk, one_block, NULL);
    tk_optimizer *adam = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_set_fp8(tk_params_of(model), (tk_fp8){.history = 4});
    step_on(model, adam, 2);
    CHECK(step_on(model, adam, tki_float_of(0x7F800000)).gradients.overflow);
    CHECK(tk_fp8_scales_of(tk_params_of(model), "block.wide.weight").input == 224);
    CHECK(!step_on(model, adam, 8).skipped && tk_fp8_scales_of(tk_params_of(model), "block.wide.weight").input == 56);
    CHECK(tk_close(tk) == 0);
}

TEST(fp8_is_near_fp32_and_recomputation_changes_no_bit) {
    static tiny_values exact, rounded, recomputed;
    for (tk_family family = TK_GPT2; family <= TK_MIXTRAL; family += TK_MIXTRAL) {
        const tk_gpt_desc gpt = tiny_gpt_for_fp8(family);
        exact = tiny_fp8_gradients(tiny_open(TK_F32), gpt, 0, 0);
        rounded = tiny_fp8_gradients(tiny_open(TK_F32), gpt, 8, 0);
        recomputed = tiny_fp8_gradients(tiny_open(TK_F32), gpt, 8, 2);
        const double distance = tiny_distance(&rounded, &exact);
        CHECKF(distance > 0.01 && distance < 0.25, "family %d is off by %g", family, distance);
        CHECK(tiny_same(&rounded, &recomputed));
    }
}

static tk_run start(tk_context *tk, int history) {
    tk_run run = {.model = tk_gpt(tk, tiny_gpt_for_fp8(TK_GPT2))};
    run.optimizer = tk_adam(tk_params_of(run.model), tk_adamw_defaults());
    tk_set_fp8(tk_params_of(run.model), (tk_fp8){.history = history});
    return run;
}

static void advance(tk_run *run, int64_t until) {
    for (tiny_rows rows; run->step < until; run->step++) {
        tk_forward_backward(run->model, tiny_batch(&rows, (uint64_t)run->step, 3, 9));
        tk_step(run->optimizer, (tk_step_desc){.lr = 0.01});
    }
}

TEST(a_checkpoint_keeps_the_scales_and_their_history) {
    static const char *const name = "block.1.qkv.weight";
    for (int background = 0; background < 2; background++) {
        const char *folder = test_path(background ? "async" : "sync");
        tk_context *tk = tiny_open(TK_BF16);
        tk_run run = start(tk, 3);
        tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){folder, 0, background});
        advance(&run, 4);
        const double scale = tk_fp8_scales_of(tk_params_of(run.model), name).gradient;
        tk_save(saver, run);
        advance(&run, 8);
        tk_saver_wait(saver);
        const tiny_values unbroken = tiny_weights(tk_params_of(run.model));
        for (int history = 0; history <= 5; history++) {
            tk_run next = start(tk, history);
            next.step = tk_resume(tk_checkpoint_open(tk, folder), next);
            CHECK(tk_fp8_scales_of(tk_params_of(next.model), name).gradient == (history ? scale : 0) && scale > 1);
            advance(&next, 8);
            CHECKF(tiny_weights_are(tk_params_of(next.model), &unbroken) == (history == 3), "a history of %d", history);
        }
        CHECK(tk_close(tk) == 0);
    }
}

TEST(resumed_scales_follow_the_loss_scale_and_weights_alone_have_none) {
    tk_context *tk = tiny_open(TK_F32);
    tk_run saved = start(tk, 3), scaled = start(tk, 3);
    const tk_run alone = {.model = start(tk, 3).model};
    advance(&saved, 3);
    tk_save(tk_saver_open(tk, (tk_saver_desc){.folder = test_path("saves")}), saved);
    tk_set_scaler(tk_params_of(scaled.model), tk_static_scaler(1024));
    scaled.step = tk_resume(tk_checkpoint_open(tk, test_path("saves")), scaled);
    tk_resume(tk_checkpoint_open(tk, test_path("saves")), alone);
    advance(&saved, 5), advance(&scaled, 5);
    const tiny_values weights = tiny_weights(tk_params_of(saved.model));
    CHECK(tiny_weights_are(tk_params_of(scaled.model), &weights));
    CHECK(tk_fp8_scales_of(tk_params_of(alone.model), "block.1.up.weight").input == 1 && tk_close(tk) == 0);
}

TEST(a_discarded_pass_sets_no_scale_and_tk_unscale_sets_them) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tiny_model(tk, one_block, NULL);
    tk_scaler scaler = tk_static_scaler(1);
    tiny_rows rows;
    tk_set_fp8(tk_params_of(model), (tk_fp8){.history = 4});
    for (int input = 8; input >= 2; input -= 6) {
        tk_zero_gradients(tk_params_of(model));
        tiny_fill(model, "tokens.weight", (float)input);
        tk_forward_backward(model, tiny_batch(&rows, 0, 2, 5));
    }
    CHECK(!tk_unscale(tk_params_of(model), &scaler).overflow);
    CHECK(tk_fp8_scales_of(tk_params_of(model), "block.wide.weight").input == 224 && tk_close(tk) == 0);
}

TEST(evaluation_leaves_fp8_out) {
    tk_context *tk = tiny_open(TK_F32);
    tiny_rows rows;
    tk_score scores[2] = {{0}};
    for (int i = 0; i < 2; i++) tk_evaluate(start(tk, i).model, tiny_batch(&rows, 0, 2, 9), &scores[i]);
    CHECK(scores[0].loss == scores[1].loss && tk_close(tk) == 0);
}

TEST(what_fp8_cannot_do_is_refused) {
    tk_context *tk = tiny_open(TK_F32);
    tk_params *params = tk_params_of(tk_gpt(tk, tiny_gpt(1)));
    tk_set_fp8(params, (tk_fp8){.history = -1});
    CHECK_ERROR(tk, "history is 0 to 65536");
    tk_fp8_scales_of(params, "nothing");
    CHECK_ERROR(tk, "no parameter is named nothing");
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_set_fp8(params, (tk_fp8){.history = 1});
    CHECK_ERROR(tk, "a tape may still use");
    tk_tape_free(tape);
    const tk_run run = start(tk, 2);
    tiny_rows rows;
    tk_forward_backward(run.model, tiny_batch(&rows, 0, 1, 4));
    tape = tk_record(tk, (tk_tape_desc){0});
    tk_step(run.optimizer, (tk_step_desc){0});
    CHECK_ERROR(tk, "scales cannot change while a tape");
    tk_tape_free(tape);
    tk_set_fp8(tk_params_of(tk_gpt(tk, tk_gpt_preset(TK_GPT2, 1, 24, 2, 16))), (tk_fp8){.history = 1});
    CHECK_ERROR(tk, "multiples of 16");
    tk_close(tk);
}

static void train_a_block(tk_context *tk) {
    tk_model *model = tiny_model(tk, one_block, NULL);
    tiny_rows rows;
    for (int history = 2; history < 4; history++) tk_set_fp8(tk_params_of(model), (tk_fp8){.history = history});
    tk_forward_backward(model, tiny_batch(&rows, 0, 2, 5));
    tk_step(tk_adam(tk_params_of(model), tk_adamw_defaults()), (tk_step_desc){0});
}

TEST(fp8_survives_each_failed_allocation) { test_each_allocation((tk_context_desc){.threads = 1}, train_a_block); }
