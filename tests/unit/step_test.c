#include "model/watch.h"
#include "models.h"

#include <math.h>

typedef struct outcome {
    double loss;
    tiny_values gradients;
} outcome;

/* The first pass of a new model. */
static outcome run(tk_gpt_desc gpt, tk_batch batch) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, gpt);
    outcome result;
    result.loss = tk_forward_backward(model, batch);
    result.gradients = tiny_gradients(tk_params_of(model));
    CHECK_OK(tk);
    tk_close(tk);
    return result;
}

static void check_alike(const outcome *want, tk_gpt_desc gpt, tk_batch batch) {
    const outcome got = run(gpt, batch);
    CHECK_NEAR(got.loss / want->loss, 1, 1e-6);
    CHECK_NEAR(tiny_distance(&got.gradients, &want->gradients), 0, 1e-6);
}

static tk_batch sample_of(tk_batch batch, int64_t index) {
    batch.tokens += index * batch.length, batch.targets += index * batch.length, batch.lengths += index;
    batch.samples = 1;
    return batch;
}

static void mask_sample(tiny_rows *rows, int64_t index, int64_t length) {
    for (int64_t i = 0; i < length; i++) rows->targets[index * length + i] = TK_IGNORE;
}

TEST(the_loss_is_the_mean_over_targets_and_not_over_samples) {
    const tk_gpt_desc gpt = tiny_gpt_without_dropout(1);
    tiny_rows rows;
    tk_batch batch = tiny_batch(&rows, 1, 2, 29);
    rows.lengths[0] = 3;
    const outcome few = run(gpt, sample_of(batch, 0));
    outcome want = run(gpt, sample_of(batch, 1));
    want.loss = (3 * few.loss + 29 * want.loss) / 32;
    for (int64_t i = 0; i < want.gradients.count; i++)
        want.gradients.at[i] = (3 * few.gradients.at[i] + 29 * want.gradients.at[i]) / 32;
    for (batch.micro_batch = 0; batch.micro_batch <= 3; batch.micro_batch++) check_alike(&want, gpt, batch);
}

TEST(a_micro_batch_with_every_label_masked_counts_for_nothing) {
    const tk_gpt_desc gpt = tiny_gpt_without_dropout(1);
    tiny_rows rows;
    tk_batch batch = tiny_batch(&rows, 1, 3, 9);
    const outcome want = run(gpt, sample_of(batch, 1));
    mask_sample(&rows, 0, 9);
    rows.lengths[2] = 0;
    for (batch.micro_batch = 1; batch.micro_batch <= 3; batch.micro_batch++) check_alike(&want, gpt, batch);
}

TEST(a_batch_with_no_target_is_a_skipped_step_that_changes_nothing) {
    tk_context *tk = tiny_open(TK_F16);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_params *params = tk_params_of(model);
    tk_optimizer *adam = tk_adam(params, tk_adamw_defaults());
    tk_set_scaler(params, (tk_scaler){.scale = 8, .window = 10, .min_scale = 1});
    tiny_rows rows, masked_rows;
    const tk_batch batch = tiny_batch(&rows, 1, 1, 9), masked = tiny_batch(&masked_rows, 1, 1, 9);
    mask_sample(&masked_rows, 0, 9);
    tk_forward_backward(model, batch);
    tk_forward_backward(model, masked); /* which does not spoil the batch before it */
    CHECK(!tk_step(adam, (tk_step_desc){.lr = 0.1}).skipped);
    const tiny_values weights = tiny_weights(params);
    CHECK(!tki_is_finite(tk_forward_backward(model, masked)));
    const tk_step_result result = tk_step(adam, (tk_step_desc){.lr = 0.1});
    CHECK(result.skipped && !result.gradients.overflow && tiny_weights_are(params, &weights));
    CHECK(tk_updates(adam) == 1 && tk_scaler_of(params).clean == 1 && tk_scaler_of(params).scale == 8);
    tk_forward_backward(model, batch);
    CHECK(!tk_step(adam, (tk_step_desc){.lr = 0.1}).skipped);
    CHECK(tk_close(tk) == 0);
}

TEST(the_padding_of_the_vocabulary_stays_out_of_the_softmax) {
    for (int64_t padded = 8; padded <= 128; padded *= 16) {
        tk_context *tk = tiny_open(TK_F32);
        tk_model *model = tiny_five_token_model(tk, padded);
        const int32_t tokens[] = {0, 4, 2}, targets[] = {4, 2, 2};
        CHECK_NEAR(tk_forward_backward(model, (tk_batch){tokens, targets, 1, .length = 3}), log(5), 1e-6);
        const tki_param *head = tki_params_find(tk_params_of(model), "head.weight");
        const double want[] = {0.2, 0.2, 0.2 - 2 / 3.0, 0.2, 0.2 - 1 / 3.0};
        for (int64_t i = 0, row; tk_ok(tk) && (row = i / TINY_WIDTH) < padded; i++)
            CHECK_NEAR(head->gradients[i], row < 5 ? want[row] : 0, row < 5 ? 1e-6 : 0);
        CHECK(tk_close(tk) == 0);
    }
}

TEST(the_same_micro_batch_twice_gives_twice_the_gradient) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt_without_dropout(2);
    gpt.tied = false;
    tk_model *model = tk_gpt(tk, gpt);
    tiny_rows rows;
    const tk_batch batch = tiny_ragged_batch(&rows, 1, 3, 17);
    tk_forward_backward(model, batch);
    const tiny_values once = tiny_gradients(tk_params_of(model));
    tk_forward_backward(model, batch);
    const tiny_values twice = tiny_gradients(tk_params_of(model));
    /* The two tables come first. They add one position at a time, so the second pass rounds in its own way. */
    const int tables = (TINY_VOCAB + TINY_CONTEXT) * TINY_WIDTH;
    for (int i = 0; i < once.count; i++) CHECK_NEAR(twice.at[i], 2 * once.at[i], i < tables ? 2e-7 : 0);
    CHECK(tiny_norm(&once) > 1);
    CHECK(tk_close(tk) == 0);
}

/* The same samples in wider rows. The padding is either masked, or past the lengths and not even ids. */
static tk_batch widened(tiny_rows *rows, tk_batch batch, int64_t length, bool by_lengths) {
    for (int64_t sample = 0; sample < batch.samples; sample++)
        for (int64_t i = 0; i < length; i++) {
            const bool real = i < batch.lengths[sample];
            rows->tokens[sample * length + i] = real ? batch.tokens[sample * batch.length + i] : by_lengths ? -7 : 3;
            rows->targets[sample * length + i] = real         ? batch.targets[sample * batch.length + i]
                                                 : by_lengths ? 999
                                                              : TK_IGNORE;
        }
    return (tk_batch){rows->tokens, rows->targets, batch.samples, length, .lengths = by_lengths ? batch.lengths : NULL};
}

TEST(no_cut_and_no_padding_changes_loss_or_gradients_with_dropout_on) {
    for (uint64_t seed = 0; seed < 16; seed++) {
        tiny_rows rows, wide_rows;
        tk_gpt_desc gpt = tiny_gpt(tiny_draw(seed, 0, 1, 2));
        gpt.tied = seed % 2;
        const tk_batch batch = tiny_ragged_batch(&rows, seed, tiny_draw(seed, 1, 2, 7), tiny_draw(seed, 2, 1, 20));
        const outcome want = run(gpt, batch);
        for (int by_lengths = 0; by_lengths < 2; by_lengths++) {
            tk_batch other = widened(&wide_rows, batch, batch.length + tiny_draw(seed, 3, 0, 12), by_lengths);
            other.micro_batch = tiny_draw(seed, 4 + by_lengths, 1, batch.samples);
            gpt.vocab_multiple = tiny_draw(seed, 6 + by_lengths, 1, 130);
            check_alike(&want, gpt, other);
        }
    }
}

TEST(any_number_of_threads_trains_to_the_same_bits) {
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.width = 40, gpt.vocab = 150; /* large enough that every kernel has several tasks */
    tiny_rows rows;
    const tk_batch batch = tiny_batch(&rows, 1, TINY_MOST_SAMPLES, TINY_CONTEXT);
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        outcome want;
        tiny_values weights;
        for (int threads = 1; threads <= 3; threads++) {
            tk_context *tk = tk_open((tk_context_desc){.precision = type, .threads = threads});
            tk_model *model = tk_gpt(tk, gpt);
            tk_params *params = tk_params_of(model);
            const double loss = tk_forward_backward(model, batch);
            if (threads == 1) want.loss = loss, want.gradients = tiny_gradients(params);
            CHECK(loss == want.loss && tiny_gradients_are(params, &want.gradients));
            CHECK(!tk_step(tk_adam(params, tk_adamw_defaults()), (tk_step_desc){.lr = 0.1, .clip = 0.1}).skipped);
            if (threads == 1) weights = tiny_weights(params);
            CHECK(tiny_weights_are(params, &weights));
            tk_close(tk);
        }
    }
}

static tk_tensor dropping_layer(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    (void)layer;
    return tk_add(tk, x, tk_dropout(tk, "mask", x, 0.5));
}

TEST(dropout_masks_are_independent_between_samples_layers_and_steps) {
    enum { COUNT = TINY_CONTEXT * TINY_WIDTH };
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt_without_dropout(2);
    gpt.block = dropping_layer;
    tk_model *model = tk_gpt(tk, gpt);
    tk_watch(model, "*.mask", NULL, NULL);
    tiny_rows rows;
    bool kept[8][COUNT] = {{false}};
    for (int i = 0; i < 8; i++) {
        if (i % 4 == 0) tk_forward_backward(model, tiny_batch(&rows, 1, 2, TINY_CONTEXT));
        const float *values = tk_fetch(model, i & 2 ? "block.1.mask" : "block.0.mask", false).values;
        for (int j = 0; values && j < COUNT; j++) kept[i][j] = values[i % 2 * COUNT + j] != 0;
    }
    for (int a = 0; a < 8; a++)
        for (int b = 0; b < a; b++) {
            int both = 0;
            for (int j = 0; j < COUNT; j++) both += kept[a][j] && kept[b][j];
            CHECK_NEAR(both, COUNT / 4.0, 4 * sqrt(COUNT * 3 / 16.0));
        }
    CHECK(tk_close(tk) == 0);
}

TEST(evaluation_has_no_dropout_no_gradients_and_adds_up_over_batches) {
    tiny_rows rows;
    tk_batch batch = tiny_batch(&rows, 1, 3, 9);
    rows.lengths[0] = 2, rows.targets[10] = TK_IGNORE;
    const outcome plain = run(tiny_gpt_without_dropout(1), batch), dropped = run(tiny_gpt(1), batch);
    CHECK(fabs(plain.loss - dropped.loss) > 1e-3);
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_score score = {0};
    tk_tape *open = tk_record(tk, (tk_tape_desc){0});
    for (int i = 0; i < 3; i++) tk_evaluate(model, sample_of(batch, i), &score);
    CHECK(open && !open->latest && tk->graph->scope.tape == open);
    tk_tape_free(open);
    CHECK(score.targets == 2 + 8 + 9 && score.samples == 3);
    CHECK_NEAR(score.loss, plain.loss, 1e-6);
    CHECK_NEAR(score.perplexity, exp(plain.loss), 1e-4);
    CHECK(tk_memory_of(tk, TK_MEMORY_GRADIENTS).peak == 0);
    CHECK(tk_forward_backward(model, batch) == dropped.loss); /* the masks are still the first iteration's */

    tk_score nothing = {0};
    rows.lengths[0] = 0;
    tk_evaluate(model, sample_of(batch, 0), &nothing);
    CHECK(nothing.samples == 1 && nothing.targets == 0 && !tki_is_finite(nothing.perplexity));
    CHECK(tk_close(tk) == 0);
}

TEST(freezing_some_parameters_leaves_the_gradients_of_the_rest) {
    const char *const patterns[] = {"tokens.*", "*.weight", "*.bias", "block.1.*", "*.qkv.*", "*norm*"};
    tiny_rows rows;
    const tk_batch batch = tiny_ragged_batch(&rows, 1, 3, 9);
    for (int i = 0; i < TKI_COUNT(patterns); i++) {
        outcome want = run(tiny_gpt(2), batch);
        tk_context *tk = tiny_open(TK_F32);
        tk_model *model = tk_gpt(tk, tiny_gpt(2));
        tk_freeze(tk_params_of(model), patterns[i]);
        tk_param_info param;
        for (int64_t j = 0, at = 0; (param = tk_param_at(tk_params_of(model), j)).name; j++, at += param.count)
            if (param.frozen) memset(want.gradients.at + at, 0, (size_t)param.count * sizeof(float));
        CHECK(tk_forward_backward(model, batch) == want.loss);
        CHECKF(tiny_gradients_are(tk_params_of(model), &want.gradients), "with %s frozen", patterns[i]);
        tk_close(tk);
    }
}

TEST(a_bad_batch_is_refused_before_any_of_it_runs) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tiny_rows rows;
    const int32_t ids[] = {TINY_VOCAB, 15, 65535, -1, INT32_MIN}; /* the table has 16 rows in memory */
    tk_batch batch;
    for (int i = 0; i < 2 * TKI_COUNT(ids); i++) {
        batch = tiny_batch(&rows, 1, 3, 5);
        batch.micro_batch = 1;
        (i % 2 ? rows.targets : rows.tokens)[14] = ids[i / 2];
        char cause[64];
        snprintf(cause, sizeof cause, "sample 2, position 4: the %s %d is", i % 2 ? "target" : "id", ids[i / 2]);
        CHECK(!tki_is_finite(tk_forward_backward(model, batch)));
        CHECK_ERROR(tk, cause, "vocabulary of 11");
        tk_evaluate(model, batch, &(tk_score){0});
        CHECK_ERROR(tk, cause);
    }
    tk_forward_backward(model, tiny_batch(&rows, 1, 2, TINY_CONTEXT + 1));
    CHECK_ERROR(tk, "33 positions", "context of 32");
    batch = tiny_batch(&rows, 1, 2, 5);
    rows.lengths[1] = 6;
    tk_forward_backward(model, batch);
    CHECK_ERROR(tk, "sample 1 has a length of 6", "length 5");
    tk_forward_backward(model, (tk_batch){0});
    CHECK_ERROR(tk, "tk_forward_backward: the batch is empty");
    tk_evaluate(model, batch, NULL);
    CHECK_ERROR(tk, "no score");
    CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).peak == 0);
    tk_close(tk);
}
