#include "model/generate.h"
#include "model/watch.h"
#include "models.h"
#include "store/hf_export.h"
#include "store/hf_import.h"

#include <math.h>

static tiny_values values_of(tk_model *model, const char *name) {
    const tk_array array = tk_fetch(model, name, false);
    tiny_values values = {.count = array.count};
    if (CHECK(array.values && array.count <= TINY_MOST_VALUES))
        memcpy(values.at, array.values, (size_t)array.count * 4);
    return values;
}

TEST(a_gpt_has_the_documented_parameters) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.tied = false, gpt.hidden = 20;
    tk_params *params = tk_params_of(tk_gpt(tk, gpt));
    char listing[1024] = "";
    tk_param_info p;
    for (int64_t i = 0; (p = tk_param_at(params, i)).name; i++) {
        snprintf(listing + strlen(listing), sizeof listing - strlen(listing), "%s %c%s ", p.name, "wbg"[p.role],
                 tki_describe(p.shape).text);
        CHECK((uintptr_t)params->list[i].weights.data % TKI_ALIGNMENT == 0);
    }
    CHECKF(!strcmp(listing, "tokens.weight w[11, 16] positions.weight w[32, 16] "
                            "block.0.norm1.weight g[16] block.0.norm1.bias b[16] "
                            "block.0.qkv.weight w[48, 16] block.0.qkv.bias b[48] "
                            "block.0.out.weight w[16, 16] block.0.out.bias b[16] "
                            "block.0.norm2.weight g[16] block.0.norm2.bias b[16] "
                            "block.0.up.weight w[20, 16] block.0.up.bias b[20] "
                            "block.0.down.weight w[16, 20] block.0.down.bias b[16] "
                            "norm.weight g[16] norm.bias b[16] head.weight w[11, 16] "),
           "%s", listing);
    tk_close(tk);
}

TEST(initial_weights_have_their_roles_mean_and_deviation) {
    for (int scaled = 0; scaled < 2; scaled++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tk_gpt_preset(TK_GPT2, 3, 48, 2, 100);
        gpt.context = 64, gpt.output_init = scaled ? TK_INIT_SCALED : TK_INIT_NORMAL;
        tk_model *model = tk_gpt(tk, gpt);
        tk_param_info p;
        for (int64_t i = 0; (p = tk_param_at(tk_params_of(model), i)).name; i++) {
            const tiny_values values = values_of(model, p.name);
            const bool output = scaled && (strstr(p.name, ".out.") || strstr(p.name, ".down."));
            const double mean = p.role == TK_ROLE_GAIN, n = (double)p.count;
            const double deviation = p.role != TK_ROLE_WEIGHT ? 0 : output ? 0.02 / sqrt(6) : 0.02;
            double sum = 0, squares = 0;
            for (int64_t j = 0; j < p.count; j++) sum += values.at[j], squares += pow(values.at[j] - mean, 2);
            CHECK_NEAR(sum / n, mean, 4 * deviation / sqrt(n)); /* four standard errors */
            CHECK_NEAR(sqrt(squares / n), deviation, 4 * deviation / sqrt(2 * n));
        }
        CHECK_OK(tk);
        tk_close(tk);
    }
}

TEST(an_initial_weight_depends_only_on_seed_name_and_index) {
    const char *const names[] = {"tokens.weight", "positions.weight", "block.0.up.weight"};
    tk_context *tk = tiny_open(TK_F32), *reseeded = tk_open((tk_context_desc){.seed = 2, .threads = 1});
    tk_model *model = tk_gpt(tk, tiny_gpt(2)), *unlike = tk_gpt(reseeded, tiny_gpt(2));
    tk_gpt_desc larger = tiny_gpt(3);
    larger.vocab = 1500, larger.context = 40, larger.hidden = 100, larger.vocab_multiple = 7, larger.tied = false;
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        tk_context *other = tk_open((tk_context_desc){.seed = 1, .precision = type, .threads = 1 + (int)type});
        tk_model *alike = tk_gpt(other, larger);
        for (int i = 0; i < TKI_COUNT(names); i++) {
            const tiny_values want = values_of(model, names[i]);
            tiny_values got = values_of(alike, names[i]);
            got.count = want.count;
            CHECK(tiny_same(&got, &want));
        }
        tk_close(other);
    }
    const tiny_values first = values_of(model, names[2]), second = values_of(model, "block.1.up.weight");
    const tiny_values third = values_of(unlike, names[2]);
    CHECK_NEAR(tiny_distance(&second, &first), sqrt(2), 0.15); /* as far apart as independent draws */
    CHECK_NEAR(tiny_distance(&third, &first), sqrt(2), 0.15);
    tk_close(reseeded);
    tk_close(tk);
}

static tk_tensor shared_layer(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_linear_desc desc = {layer->width, .no_bias = true, .activation = TK_SILU, .residual = x};
    return tk_linear(tk, layer->count == 2 ? "/shared" : "own", x, desc);
}

static tk_tensor separate_layer(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    return shared_layer(tk, x, &(tk_layer){.width = layer->width});
}

TEST(using_a_name_twice_ties_the_uses_and_sums_their_gradients) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt(2);
    gpt.block = shared_layer;
    tk_model *tied = tk_gpt(tk, gpt);
    gpt.block = separate_layer;
    tk_model *apart = tk_gpt(tk, gpt);
    const char *const names[] = {"block.0.own.weight", "block.1.own.weight"};
    tiny_values got = values_of(tied, "shared.weight"), sum = {.count = got.count};
    for (int i = 0; i < 2; i++) tk_write_weights(tk_params_of(apart), names[i], 0, got.count, got.at);
    tiny_rows rows;
    const tk_batch batch = tiny_batch(&rows, 1, 2, 5);
    CHECK(tk_forward_backward(tied, batch) == tk_forward_backward(apart, batch));
    for (int i = 0; i < 2; i++) {
        tk_read_gradients(tk_params_of(apart), names[i], 0, got.count, got.at);
        for (int j = 0; j < got.count; j++) sum.at[j] += got.at[j];
    }
    tk_read_gradients(tk_params_of(tied), "shared.weight", 0, got.count, got.at);
    CHECK_NEAR(tiny_distance(&got, &sum), 0, 1e-7);
    CHECK(tk_close(tk) == 0);
}

TEST(impossible_gpts_are_refused_with_their_numbers) {
    tk_context *tk = tiny_open(TK_F32);
    const struct {
        tk_gpt_desc gpt;
        const char *cause;
    } cases[] = {{{TK_GPT2, 1, 16, 3, 5, .context = 4}, "3 heads do not divide a width of 16"},
                 {{TK_GPT2, 1, 16, 0, 5, .context = 4}, "0 heads"},
                 {{TK_GPT2, 0, 16, 2, 5, .context = 4}, "layers, not 0"},
                 {{TK_GPT2, 1, -16, 2, 5, .context = 4}, "not -16"},
                 {{TK_GPT2, 1, 1024, 1, 5, .context = 4}, "a head's size is 1 to 512, not 1024"},
                 {{TK_GPT2, 1, 16, 2, 0, .context = 4}, "vocabulary is 1 to 2^31 - 1, not 0"},
                 {{TK_GPT2, 1, 16, 2, 5, .context = INT64_MAX}, "vocabulary and context"},
                 {{TK_GPT2, 1, 16, 2, 5, 4, .hidden = -1}, "block.0.up.weight: the shape [-1, 16] is empty"},
                 {{TK_GPT2, 1, 16, 2, 5, 4, .hidden = INT64_MAX}, "2^53"},
                 {{TK_GPT2, 1, 16, 2, 5, 4, .activation = (tk_activation)9}, "no activation is numbered 9"},
                 {{TK_GPT2, 1, 16, 2, 5, 4, .attention_dropout = 1}, "block.0.attn: a dropout probability"},
                 {{TK_GPT2, 1, 16, 2, 5, 4, .embedding_dropout = tki_nan()}, "dropout probability"},
                 {{TK_GPT2, 1, 16, 2, 5, 4, .init_deviation = -1}, "must be positive"},
                 {{TK_GPT2, 1, 16, 2, 5, 4, .init_deviation = 1e39}, "cannot start with"},
                 {{TK_GPT2, 1, 16, 2, 5, 4, .vocab_multiple = -8}, "multiple of -8"},
                 {{(tk_family)99, 1, 16, 2, 5, .context = 4}, "family is numbered 99"}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        CHECK(!tk_gpt(tk, cases[i].gpt));
        CHECK_ERROR(tk, cases[i].cause);
        CHECK(tk_memory_of(tk, TK_MEMORY_TOTAL).now == 0);
    }
    CHECK(tk_gpt(tk, tiny_gpt(1)));
    CHECK(tk_close(tk) == 0);
}

typedef enum fault { SOUND, NEW_NAME, NEW_SHAPE, LOOSE_TIE, NO_LOSS, OP_AFTER_LOSS, NO_OUTPUT, NO_LAYER, OWN } fault;

static tk_tensor faulty_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    const fault which = *(const fault *)args;
    if (which == NO_OUTPUT) return (tk_tensor){0};
    tk_tensor x = tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = 4});
    x = tk_linear(tk, which == NEW_NAME ? "late" : "mix", x, (tk_linear_desc){.width = which == NEW_SHAPE ? 5 : 4});
    if (which == NO_LAYER) tk_qkv_project(tk, "qkv", x, NULL);
    if (which == OWN) tk_fail(tk, "a message of the model's");
    if (which == NO_LOSS) return x;
    x = tk_head(tk, "head", x, inputs.targets, (tk_head_desc){.tied_to = which == LOOSE_TIE ? "tokns" : "tokens"});
    return which == OP_AFTER_LOSS ? tk_scale(tk, x, 2) : x;
}

TEST(a_faulty_forward_function_is_an_error_and_leaves_nothing_behind) {
    const char *const causes[] = {[NEW_NAME] = "late.weight is a new parameter",
                                  [NEW_SHAPE] = "mix.weight is used as [5, 4], but its shape is [4, 4]",
                                  [LOOSE_TIE] = "tokns.weight is a new parameter",
                                  [NO_LOSS] = "did not return tk_head's losses",
                                  [OP_AFTER_LOSS] = "no op can follow a loss",
                                  [NO_OUTPUT] = "the model did not return",
                                  [NO_LAYER] = "qkv: the layer has to give its heads",
                                  [OWN] = "a message of the model's"};
    tk_context *tk = tiny_open(TK_F32);
    fault which = LOOSE_TIE;
    CHECK(!tiny_model(tk, faulty_forward, &which));
    CHECK_ERROR(tk, "head is tied to tokns");
    which = SOUND;
    tk_model *model = tiny_model(tk, faulty_forward, &which);
    tiny_rows rows;
    const tk_batch batch = tiny_batch(&rows, 1, 2, 5);
    const double loss = tk_forward_backward(model, batch);
    const tiny_values gradients = tiny_gradients(tk_params_of(model));
    for (which = NEW_NAME; which <= OWN; which++) {
        CHECK(!tki_is_finite(tk_forward_backward(model, batch)));
        CHECK_ERROR(tk, causes[which]);
        CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0);
    }
    which = SOUND;
    tk_zero_gradients(tk_params_of(model));
    CHECK(tk_forward_backward(model, batch) == loss && tiny_gradients_are(tk_params_of(model), &gradients));
    CHECK(tk_close(tk) == 0);
}

static tk_tensor empty_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)tk, (void)args;
    return inputs.tokens;
}

static tk_tensor nesting_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)tk;
    return tk_forward((tk_model *)args, inputs);
}

TEST(models_and_parameters_are_refused_out_of_place) {
    tk_context *tk = tiny_open(TK_F32);
    CHECK(!tiny_model(tk, NULL, NULL));
    CHECK_ERROR(tk, "lacks its function");
    CHECK(!tiny_model(tk, empty_forward, NULL));
    CHECK_ERROR(tk, "has no parameters");
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    CHECK(!tiny_model(tk, nesting_forward, model));
    CHECK_ERROR(tk, "tk_forward cannot be called in a model");
    CHECK(!tk_param(tk, "w", (tk_param_desc){.shape = {1, {1}}}).id);
    CHECK_ERROR(tk, "w: parameters exist only in a model");
    tk_set_recompute(model, (tk_recompute){.first = 2});
    CHECK_ERROR(tk, "first 2 blocks in groups of 0");
    tiny_logits(tk, model, (const int32_t[]){1, TINY_VOCAB}, 1, 2);
    CHECK_ERROR(tk, "tokens: id 11 is outside the vocabulary of 11");
    tiny_logits(tk, model, (const int32_t[TINY_CONTEXT + 1]){0}, 1, TINY_CONTEXT + 1);
    CHECK_ERROR(tk, "33", "32 learned positions");
    tk_close(tk);
}

TEST(a_model_is_freed_only_after_its_optimizers_and_tapes) {
    tk_context *tk = tiny_open(TK_BF16);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_watch(model, "*", NULL, NULL);
    tk_optimizer *adam = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_model_free(model);
    CHECK_ERROR(tk, "tk_model_free", "optimizer");
    tk_optimizer_free(adam);
    tk_params_free(tk_params_of(model));
    CHECK_ERROR(tk, "tk_params_free", "a model");
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_model_free(model);
    CHECK_ERROR(tk, "tk_model_free", "tape");
    tk_tape_free(tape);
    tk_model_free(model);
    CHECK(tk_memory_of(tk, TK_MEMORY_TOTAL).now == 0);
    CHECK(tk_close(tk) == 0);
}

/* Makes every call that does work. None may do any, as the handles are NULL or an error is set. */
static void check_that_nothing_happens(tk_context *tk, tk_model *model, tk_optimizer *adam) {
    tk_params *params = tk_params_of(model);
    tiny_rows rows;
    const tk_batch batch = tiny_batch(&rows, 1, 2, 5);
    const tk_tensor none = {0};
    const tk_layer layer = {.width = 4, .hidden = 4, .heads = 1, .head_size = 4};
    float value = 7;
    int32_t tokens[2] = {1, -5};
    tk_score score = {0};
    tk_scaler scaler = tk_dynamic_scaler();
    CHECK(!tk_gpt(tk, tiny_gpt(1)) && !tiny_model(tk, empty_forward, NULL) && !tk_adam(params, tk_adamw_defaults()));
    CHECK(!tk_params_wrap(tk, &(tk_segment){.weights = &value, .gradients = &value, .count = 1}, 1));
    CHECK(!tk_forward(model, (tk_inputs){none, none}).id && !tk_gpt_block(tk, none, &layer).id);
    CHECK(!tk_embedding(tk, "e", none, (tk_embedding_desc){.width = 4}).id && !tk_add_positions(tk, "p", none).id);
    CHECK(!tk_linear(tk, "l", none, (tk_linear_desc){.width = 4}).id && !tk_rmsnorm(tk, "n", none).id);
    CHECK(!tk_attention(tk, "a", (tk_qkv){none, none, none}, &layer).id);
    CHECK(!tk_head(tk, "h", none, none, (tk_head_desc){.tied_to = "e"}).id);
    CHECK(!tk_param(tk, "w", (tk_param_desc){.shape = {1, {1}}}).id);
    CHECK(!tki_is_finite(tk_forward_backward(model, batch)) && tk_step(adam, (tk_step_desc){.lr = 1}).skipped);
    CHECK(tk_clip(params, 1e-3, 2).norm == 0 && tk_unscale(params, &scaler).norm == 0 && scaler.clean == 0);
    tk_evaluate(model, batch, &score);
    tk_generate(model, (tk_generate_desc){tokens, 1, .count = 1});
    tk_read_weights(params, "norm.bias", 0, 1, &value);
    tk_read_gradients(params, "norm.bias", 0, 1, &value);
    tk_write_weights(params, "norm.bias", 0, 1, &value);
    tk_zero_gradients(params);
    tk_freeze(params, "*");
    tk_set_scaler(params, scaler);
    tk_set_lr_scale(adam, "*", 0);
    tk_set_weight_decay(adam, "*", 1);
    tk_set_recompute(model, (tk_recompute){.group = 1});
    tk_watch(model, "*", NULL, NULL);
    tk_watch_finite(model, true);
    tk_unwatch(model);
    tk_hf_load(model, "tests/fixtures/gpt2_tied");
    tk_hf_save(model, test_path("never"), (tk_hf_desc){0});
    CHECK(tk_hf_config(tk, "tests/fixtures/gpt2_tied").layers == 12 && !tk_fetch(model, "norm.bias", false).values);
    CHECK(score.targets == 0 && tokens[1] == -5 && value == 7 && tk_updates(adam) == 0);
    CHECK(tk_scaler_of(params).scale == 1 && !tk_param_at(params, 0).frozen);
    CHECK(tki_path_kind_of(test_path("never")) == TKI_PATH_MISSING);
}

TEST(null_handles_are_accepted_everywhere) {
    check_that_nothing_happens(NULL, NULL, NULL);
    tk_optimizer_free(NULL);
    tk_params_free(NULL);
    tk_model_free(NULL);
    CHECK(tk_weight_count(NULL) == 0 && !tk_param_at(NULL, 0).name);
}

TEST(an_error_stops_every_call_until_it_is_cleared) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_params *params = tk_params_of(model);
    tk_optimizer *adam = tk_adam(params, tk_adamw_defaults());
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 1, 2, 5));
    const tiny_values weights = tiny_weights(params), gradients = tiny_gradients(params);
    tk_fail(tk, "the first");
    check_that_nothing_happens(tk, model, adam);
    CHECK(!strcmp(tk_error(tk), "the first") && tk_clear_error(tk));
    CHECK(tiny_weights_are(params, &weights) && tiny_gradients_are(params, &gradients));
    CHECK(!tk_step(adam, (tk_step_desc){.lr = 0.1}).skipped && !tiny_weights_are(params, &weights));
    CHECK(tk_close(tk) == 0);
}
