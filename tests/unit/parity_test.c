/* Each family against transformers and torch.optim, whose results tests/reference/make_fixtures.py stored. */
#include "data/loader.h"
#include "models.h"
#include "store/hf_export.h"
#include "store/hf_import.h"

/* The relative error allowed in one pass: a few roundings of the type for each op on the way. */
static const double tolerances[] = {[TK_F32] = 16 * 0x1p-24, [TK_BF16] = 8 * 0x1p-9, [TK_F16] = 8 * 0x1p-12};

typedef struct fixture {
    tk_context *tk;
    tk_model *model;
    tk_params *params;
    tk_batch batch;
    const char *folder;
    char expected[64];
    double tolerance;
} fixture;

enum { GPT2_FIXTURES = 2, FIXTURES = 8 };

/* The last is a mixture, where 16 bits may tip a token to another expert. */
static void each_fixture(int first, int end, void (*check)(const fixture *f)) {
    const char *const folders[FIXTURES] = {
        "tests/fixtures/gpt2_tied", "tests/fixtures/gpt2_untied", "tests/fixtures/gpt_neox",  "tests/fixtures/llama",
        "tests/fixtures/heads_6_2", "tests/fixtures/heads_8_1",   "tests/fixtures/heads_4_4", "tests/fixtures/mixtral"};
    for (int i = first; i < end; i++)
        for (tk_type type = TK_F32; type <= (i == FIXTURES - 1 ? TK_F32 : TK_F16); type++) {
            fixture f = {.tk = tiny_open(type), .folder = folders[i], .tolerance = tolerances[type]};
            char rows[64];
            snprintf(rows, sizeof rows, "%s/rows.jsonl", folders[i]);
            snprintf(f.expected, sizeof f.expected, "%s/expected.safetensors", folders[i]);
            f.model = tk_gpt(f.tk, tk_hf_config(f.tk, folders[i]));
            f.params = tk_params_of(f.model);
            tk_hf_load(f.model, folders[i]);
            f.batch = tk_next(tk_load(f.tk, (tk_loader_desc){rows, 5, 11, .micro_batch = 2, .in_order = true}));
            if (CHECK_OK(f.tk)) check(&f);
            CHECK_OK(f.tk);
            tk_close(f.tk);
        }
}

static tiny_values expected_of(const fixture *f, const char *prefix, const char *name) {
    char full[64];
    snprintf(full, sizeof full, "%s.%s", prefix, name);
    return tiny_stored(f->expected, full);
}

static void check_close(const fixture *f, const char *what, const tiny_values *got, const tiny_values *want,
                        double tolerance) {
    const double distance = tiny_distance(got, want);
    CHECKF(tki_is_within(distance, 0, tolerance), "%s, type %d: %s is off by %g of its norm, more than %g", f->expected,
           f->tk->precision, what, distance, tolerance);
}

static void check_logits(const fixture *f) {
    const tk_batch batch = f->batch;
    tiny_values got = tiny_logits(f->tk, f->model, batch.tokens, batch.samples, batch.length);
    tiny_values want = tiny_stored(f->expected, "logits");
    for (int64_t i = 0; i < want.count; i++) {
        const int64_t row = i / f->model->desc.vocab;
        if (row % batch.length >= batch.lengths[row / batch.length]) got.at[i] = want.at[i] = 0;
    }
    check_close(f, "the logits", &got, &want, f->tolerance);
    tk_score score = {0};
    tk_evaluate(f->model, batch, &score);
    want = tiny_stored(f->expected, "loss");
    CHECK_NEAR(score.loss / want.at[0], 1, f->tolerance / 4);
}

TEST(logits_and_loss_equal_those_of_transformers) { each_fixture(0, FIXTURES, check_logits); }

static void check_gradients(const fixture *f) {
    tiny_values got, want = tiny_stored(f->expected, "loss");
    CHECK_NEAR(tk_forward_backward(f->model, f->batch) / want.at[0], 1, f->tolerance / 4);
    tk_param_info param;
    for (int64_t i = 0; (param = tk_param_at(f->params, i)).name; i++) {
        tk_read_gradients(f->params, param.name, 0, got.count = param.count, got.at);
        want = expected_of(f, "gradient", param.name);
        check_close(f, param.name, &got, &want, 2 * f->tolerance);
    }
}

static void check_stored_gradients(const fixture *f) {
    char folder[64];
    snprintf(folder, sizeof folder, "%s/gradients", f->folder);
    tk_model *holder = tk_gpt(f->tk, tk_hf_config(f->tk, f->folder));
    tk_hf_load(holder, folder);
    tk_forward_backward(f->model, f->batch);
    tiny_values got, want;
    tk_param_info param;
    for (int64_t i = 0; (param = tk_param_at(f->params, i)).name; i++) {
        tk_read_gradients(f->params, param.name, 0, got.count = param.count, got.at);
        tk_read_weights(tk_params_of(holder), param.name, 0, want.count = param.count, want.at);
        check_close(f, param.name, &got, &want, 2 * f->tolerance);
    }
}

TEST(every_gradient_equals_that_of_transformers) {
    each_fixture(0, GPT2_FIXTURES, check_gradients);
    each_fixture(GPT2_FIXTURES, FIXTURES, check_stored_gradients);
}

static void check_training(const fixture *f, const char *name, bool l2) {
    const double rates[] = {0.01, 0.02, 0.015, 0.005};
    const tiny_values start = tiny_weights(f->params);
    const tiny_values losses = expected_of(f, name, "losses"), norms = expected_of(f, name, "norms");
    tk_freeze(f->params, "norm.bias");
    tk_optimizer *adam = tk_adam(f->params, (tk_adam_desc){0.8, 0.95, 1e-3, 0.1, l2});
    tk_set_lr_scale(adam, "block.0.*", 0.5);
    tk_set_weight_decay(adam, "positions.weight", 0.3);
    for (int step = 0; step < TKI_COUNT(rates); step++) {
        CHECK_NEAR(tk_forward_backward(f->model, f->batch) / losses.at[step], 1, f->tolerance / 4);
        CHECK_NEAR(tk_step(adam, (tk_step_desc){rates[step], 1, 2}).gradients.norm / norms.at[step], 1, f->tolerance);
    }
    /* What is compared is how far the weights moved. That is a tenth of their size, which is what fp32 rounds. */
    tiny_values got = tiny_weights(f->params), want = {0};
    tk_param_info param;
    for (int64_t i = 0; (param = tk_param_at(f->params, i)).name; i++) {
        const tiny_values end = expected_of(f, name, param.name);
        for (int64_t j = 0; j < end.count; j++, want.count++) {
            want.at[want.count] = end.at[j] - start.at[want.count];
            got.at[want.count] -= start.at[want.count];
        }
    }
    check_close(f, name, &got, &want, (f->tk->precision == TK_F32 ? 10 : 2) * f->tolerance);
}

static void check_adamw(const fixture *f) { check_training(f, "adamw", false); }
static void check_adam(const fixture *f) { check_training(f, "adam", true); }

TEST(clipped_adamw_steps_with_groups_equal_torchs) { each_fixture(0, GPT2_FIXTURES, check_adamw); }
TEST(clipped_adam_steps_with_groups_equal_torchs) { each_fixture(0, GPT2_FIXTURES, check_adam); }
