/* Named inputs and outputs, models with no vocabulary, and losses on whole samples. */
#include "model/feed.h"
#include "ops/objective.h"
#include "ops/per_sample.h"
#include "ops/reduction.h"
#include "ranks/scenario.h"

#include <math.h>

static scenario_result got, want;

enum { SAMPLES = 6, LENGTH = 5, FEATURES = 2 };
static const int64_t lengths[SAMPLES] = {5, 1, 3, 4, 2, 5};

static float feature(int64_t sample, int64_t position, int64_t channel) {
    return (float)tiny_draw(9, (uint64_t)((sample * LENGTH + position) * FEATURES + channel), -8, 8) / 8;
}

static float label_of(int64_t sample) { return (float)sample / 4 - 1; }

typedef struct float_rows {
    float features[SAMPLES][LENGTH][FEATURES];
    float labels[SAMPLES];
    tk_batch_input inputs[2];
    tk_batch_output outputs[2];
} float_rows;

/* Its outputs are each position's prediction, and then each sample's score. Its padding is NaN. */
static tk_batch float_batch(float_rows *rows, int64_t micro_batch, tiny_values *outputs) {
    for (int sample = 0; sample < SAMPLES; sample++) {
        rows->labels[sample] = label_of(sample);
        for (int i = 0; i < LENGTH; i++)
            for (int c = 0; c < FEATURES; c++)
                rows->features[sample][i][c] = i < lengths[sample] ? feature(sample, i, c) : (float)tki_nan();
    }
    rows->inputs[0] = (tk_batch_input){"features", &rows->features[0][0][0], .width = FEATURES};
    rows->inputs[1] = (tk_batch_input){"label", rows->labels, .per_sample = true};
    rows->outputs[0] = (tk_batch_output){.name = "prediction", .values = outputs->at};
    rows->outputs[1] = (tk_batch_output){"score", outputs->at + (int64_t)SAMPLES * LENGTH, .per_sample = true};
    outputs->count = SAMPLES * LENGTH + SAMPLES;
    return (tk_batch){.samples = SAMPLES,
                      .length = LENGTH,
                      .lengths = lengths,
                      .micro_batch = micro_batch,
                      .inputs = rows->inputs,
                      .input_count = 2,
                      .outputs = rows->outputs,
                      .output_count = 2};
}

/* ---- A model of two weights, whose results are worked out by hand ---- */

static const double weights[FEATURES] = {0.5, -2};
static tk_sample_reduction reduction; /* These are set before any rank starts. */
static bool on_pairs;

static void predict(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)in;
    (void)args;
    const tk_tensor features = tk_input(tk, "features", (tk_input_desc){.width = FEATURES});
    out[0] = tk_linear(tk, "predict", features, (tk_linear_desc){.width = 1, .no_bias = true});
    tk_output(tk, "prediction", out[0]);
}

static void pass_on(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    out[0] = tk_scale(tk, in[0], 1);
}

/* The loss is (prediction - label)^2 at each position or, on pairs, (the first score - the second - its label)^2. */
static tk_tensor regression(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    CHECK(!inputs.tokens.id && !inputs.targets.id);
    tk_tensor y;
    tk_block(tk, "first", (tk_block_desc){predict, .outputs = &y, .output_count = 1});
    tk_block(tk, "second", (tk_block_desc){pass_on, &y, 1, &y, .output_count = 1});
    const tk_tensor scores = tk_per_sample(tk, y, reduction);
    tk_output(tk, "score", scores);
    if (!on_pairs) {
        const tk_tensor error = tk_subtract(tk, y, tk_input(tk, "label", (tk_input_desc){0}));
        return tk_loss(tk, tk_multiply(tk, error, error));
    }
    const tk_tensor labels = tk_input(tk, "label", (tk_input_desc){.per_sample = true});
    const tk_tensor pairs = tk_reshape(tk, scores, (tk_shape){2, {-1, 2}});
    const tk_tensor first_labels = tk_slice(tk, tk_reshape(tk, labels, (tk_shape){2, {-1, 2}}), 1, 0, 1);
    const tk_tensor margin = tk_subtract(tk, tk_slice(tk, pairs, 1, 0, 1), tk_slice(tk, pairs, 1, 1, 1));
    const tk_tensor error = tk_subtract(tk, margin, first_labels);
    return tk_sample_loss(tk, tk_multiply(tk, error, error));
}

static tk_model *new_regression(tk_context *tk) {
    tk_model *model = tk_model_new(tk, (tk_model_desc){regression, .context = LENGTH, .group = on_pairs ? 2 : 1});
    const float values[FEATURES] = {(float)weights[0], (float)weights[1]};
    tk_write_weights(tk_params_of(model), "first.predict.weight", 0, FEATURES, values);
    tk_set_recompute(model, (tk_recompute){.group = 1});
    return model;
}

static void by_the_kit(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    float_rows rows;
    tk_model *model = new_regression(tk);
    const tk_batch batch = float_batch(&rows, micro_batch, &result->outputs);
    tk_score score = {0};
    tk_evaluate(model, batch, &score);
    scenario_train(model, batch, result);
    if (!tk_ok(tk)) return;
    CHECK_NEAR(score.loss, result->loss, 1e-6);
    CHECK(score.targets == (on_pairs ? SAMPLES : 20) && !model->frame.habits.mixes_positions);
}

static double reduced_feature(int64_t sample, int64_t channel) {
    if (reduction == TK_SAMPLE_LAST) return feature(sample, lengths[sample] - 1, channel);
    double sum = 0;
    for (int64_t i = 0; i < lengths[sample]; i++) sum += feature(sample, i, channel);
    return reduction == TK_SAMPLE_MEAN ? sum / (double)lengths[sample] : sum;
}

/* Adds (weights . x - label)^2 / count to the loss, and its derivative to the gradients. */
static void add_square(scenario_result *result, const double x[FEATURES], double label, double count) {
    const double error = weights[0] * x[0] + weights[1] * x[1] - label;
    result->loss += error * error / count;
    for (int c = 0; c < FEATURES; c++) result->gradients.at[c] += (float)(2 * error * x[c] / count);
}

static void by_hand(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    (void)tk;
    (void)micro_batch;
    result->gradients.count = FEATURES;
    result->outputs.count = SAMPLES * LENGTH + SAMPLES;
    for (int sample = 0; sample < SAMPLES; sample++) {
        for (int i = 0; i < lengths[sample]; i++) {
            const double x[FEATURES] = {feature(sample, i, 0), feature(sample, i, 1)};
            result->outputs.at[sample * LENGTH + i] = (float)(weights[0] * x[0] + weights[1] * x[1]);
            if (!on_pairs) add_square(result, x, label_of(sample), 20);
        }
        result->outputs.at[SAMPLES * LENGTH + sample] =
            (float)(weights[0] * reduced_feature(sample, 0) + weights[1] * reduced_feature(sample, 1));
        if (!on_pairs || sample % 2) continue;
        const double difference[FEATURES] = {reduced_feature(sample, 0) - reduced_feature(sample + 1, 0),
                                             reduced_feature(sample, 1) - reduced_feature(sample + 1, 1)};
        add_square(result, difference, label_of(sample), SAMPLES / 2.0);
    }
}

TEST(a_model_on_floats_has_the_worked_results_in_every_layout) {
    static const struct {
        bool on_pairs;
        tk_sample_reduction reduction;
    } cases[] = {{false, TK_SAMPLE_SUM}, {true, TK_SAMPLE_SUM}, {true, TK_SAMPLE_MEAN}, {true, TK_SAMPLE_LAST}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        on_pairs = cases[i].on_pairs;
        reduction = cases[i].reduction;
        scenario_alone(by_hand, &want);
        scenario_alone(by_the_kit, &got);
        scenario_compare(&got, &want, 1e-6, "by hand");
        scenario_in_every_layout(by_the_kit);
    }
}

/* ---- Layers after the reduction ---- */

static tk_tensor classifier(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    (void)inputs;
    (void)standard;
    (void)user;
    const tk_tensor last = tk_rmsnorm(tk, "last", tk_per_sample(tk, x, TK_SAMPLE_LAST));
    const tk_tensor scores = tk_linear(tk, "score", last, (tk_linear_desc){.width = 3, .dropout = 0.25});
    return tk_sample_loss(tk, tk_multiply(tk, scores, scores));
}

static void classify(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tk_gpt_desc gpt = tiny_gpt(2);
    gpt.head = classifier;
    tiny_rows rows;
    tk_batch batch = scenario_batch(&rows, micro_batch);
    batch.document_mask = true;
    batch.end_token = 3;
    for (int i = 0; i < 2 * 13; i++) rows.targets[i] = TK_IGNORE; /* These samples count all the same. */
    scenario_train(tk_gpt(tk, gpt), batch, result);
}

TEST(layers_after_a_samples_reduction_are_alike_in_every_layout) { scenario_in_every_layout(classify); }

/* ---- Errors ---- */

TEST(a_batch_that_does_not_fit_its_model_is_refused) {
    on_pairs = true;
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = new_regression(tk);
    float_rows rows;
    tk_forward_backward(model, float_batch(&rows, 3, &got.outputs));
    CHECK_ERROR(tk, "groups of 2 samples", "micro-batches of 3");

    tk_batch batch = float_batch(&rows, 0, &got.outputs);
    batch.input_count = 1;
    tk_forward_backward(model, batch);
    CHECK_ERROR(tk, "the input \"label\", which the batch does not have");
    batch = float_batch(&rows, 0, &got.outputs);
    rows.inputs[0].width = 1;
    tk_forward_backward(model, batch);
    CHECK_ERROR(tk, "has a width of 1, but the model reads 2");
    batch = float_batch(&rows, 0, &got.outputs);
    rows.inputs[1].name = "features";
    tk_forward_backward(model, batch);
    CHECK_ERROR(tk, "two inputs named \"features\"");
    batch = float_batch(&rows, 0, &got.outputs);
    rows.outputs[1].name = "scores";
    tk_forward_backward(model, batch);
    CHECK_ERROR(tk, "the output \"scores\", which the model does not have");
    batch = float_batch(&rows, 0, &got.outputs);
    rows.outputs[0].per_sample = true;
    tk_forward_backward(model, batch);
    CHECK_ERROR(tk, "the output \"prediction\" has room for 1 numbers for each sample");
    batch = float_batch(&rows, 0, &got.outputs);
    batch.weights = (const float[SAMPLES * LENGTH]){0};
    tk_forward_backward(model, batch);
    CHECK_ERROR(tk, "the batch's weights are for targets");
    tk_forward(model, (tk_inputs){0});
    CHECK_ERROR(tk, "only tk_forward_backward and tk_evaluate have any");
    CHECK(tk_close(tk) == 0);
}

static void regress_once(tk_context *tk) {
    on_pairs = true;
    reduction = TK_SAMPLE_MEAN;
    by_the_kit(tk, 0, &got);
}

TEST(named_inputs_survive_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, regress_once);
}
