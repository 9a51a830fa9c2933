#include "train/step.h"

#include "model/watch.h"

#include <math.h>

static int64_t tki_sample_length(const tk_batch *batch, int64_t sample) {
    return batch->lengths ? batch->lengths[sample] : batch->length;
}

static void tki_check_sample(const tk_model *model, const tk_batch *batch, int64_t sample) {
    tki_env *env = &model->object.tk->env;
    const int64_t length = tki_sample_length(batch, sample), vocab = model->desc.vocab;
    if (length < 0 || length > batch->length)
        tki_fail(env, "sample %lld has a length of %lld in a batch of length %lld", (long long)sample,
                 (long long)length, (long long)batch->length);
    if (length > model->desc.context)
        tki_fail(env, "a sample of %lld positions is longer than the model's context of %lld", (long long)length,
                 (long long)model->desc.context);
    for (int64_t i = 0; i < length && !env->failed; i++) {
        const int32_t token = batch->tokens[sample * batch->length + i],
                      target = batch->targets[sample * batch->length + i];
        const bool bad_token = token < 0 || token >= vocab;
        if (bad_token || (target != TK_IGNORE && (target < 0 || target >= vocab)))
            tki_fail(env, "sample %lld, position %lld: the %s %d is outside the vocabulary of %lld", (long long)sample,
                     (long long)i, bad_token ? "id" : "target", bad_token ? token : target, (long long)vocab);
    }
}

static bool tki_check_batch(const tk_model *model, const tk_batch *batch, const char *call) {
    tk_context *tk = tki_model_context(model);
    if (!tki_outside_blocks(tk, call)) return false;
    if (!batch->tokens || !batch->targets || batch->samples < 1 || batch->length < 1 || batch->micro_batch < 0)
        return tki_fail(&tk->env, "%s: the batch is empty: %lld samples of length %lld, in micro-batches of %lld", call,
                        (long long)batch->samples, (long long)batch->length, (long long)batch->micro_batch);
    const tk_range share = tk_share_of(tk, batch->samples);
    for (int64_t i = 0; i < share.count && tk_ok(tk); i++) tki_check_sample(model, batch, share.first + i);
    return tk_ok(tk);
}

static int64_t tki_count_targets(const tk_batch *batch) {
    int64_t count = 0;
    for (int64_t sample = 0; sample < batch->samples; sample++)
        for (int64_t i = 0; i < tki_sample_length(batch, sample); i++)
            count += batch->targets[sample * batch->length + i] != TK_IGNORE;
    return count;
}

/* The batch's tokens or targets as a tensor, only as long as its longest sample. */
static tk_tensor tki_ids_tensor(tk_model *model, const tk_batch *batch, const int32_t *ids, int32_t padding) {
    tk_context *tk = model->object.tk;
    int64_t longest = 1;
    for (int64_t sample = 0; sample < batch->samples; sample++)
        longest = tki_max(longest, tki_sample_length(batch, sample));
    model->staging = (int32_t *)tki_grow(&tk->env, model->staging, &model->staging_capacity, batch->samples * longest,
                                         sizeof(int32_t), "a micro-batch");
    for (int64_t sample = 0; sample < batch->samples && tk_ok(tk); sample++)
        for (int64_t i = 0, length = tki_sample_length(batch, sample); i < longest; i++)
            model->staging[sample * longest + i] = i < length ? ids[sample * batch->length + i] : padding;
    const tk_tensor_desc desc = {tki_shape_2d(batch->samples, longest), NULL, model->staging, false, NULL};
    return tk_tensor_new(tk, desc);
}

/* Runs the model, and adds its losses to its totals on the device. */
static void tki_forward_loss(tk_model *model, const tk_batch *micro) {
    tk_context *tk = model->object.tk;
    const int64_t mark = tki_mark(tk);
    tk_inputs inputs;
    inputs.tokens = tki_ids_tensor(model, micro, micro->tokens, 0);
    inputs.targets = tki_ids_tensor(model, micro, micro->targets, TK_IGNORE);
    const tki_value *losses = tki_use(tk, "the model", tk_forward(model, inputs));
    if (losses && !losses->terminal)
        tki_fail(&tk->env, "the model was given targets, but did not return tk_head's losses");
    if (losses) {
        const tki_measure_args sum = {
            tki_elements(losses->shape), tki_matrix(losses), 0, 1, (tki_totals *)model->totals->data, NULL};
        tki_run_measure(tk->device, &sum);
    }
    tki_unwind(tk, mark);
}

/* In each round, every rank runs one micro-batch of its share. */
typedef struct tki_rounds {
    tk_range share;
    int64_t micro_batch, count;
    int64_t last; /* that has a target on some rank */
    double targets;
} tki_rounds;

static tk_batch tki_micro_batch(const tk_batch *batch, const tki_rounds *rounds, int64_t round) {
    const int64_t before = tki_min(round * rounds->micro_batch, rounds->share.count),
                  first = rounds->share.first + before;
    tk_batch micro = *batch;
    micro.tokens += first * batch->length, micro.targets += first * batch->length;
    if (micro.lengths) micro.lengths += first;
    micro.samples = tki_min(rounds->micro_batch, rounds->share.count - before);
    return micro;
}

static tki_rounds tki_plan_rounds(tk_model *model, const tk_batch *batch) {
    tk_context *tk = model->object.tk;
    const int64_t most = tki_ceil_div(batch->samples, tk_place_in(tk, TK_GROUP_DATA).size);
    tki_rounds rounds = {tk_share_of(tk, batch->samples), batch->micro_batch ? tki_min(batch->micro_batch, most) : most,
                         0, 0, 0};
    rounds.count = tki_ceil_div(most, rounds.micro_batch);
    model->round_targets = (double *)tki_grow(&tk->env, model->round_targets, &model->round_capacity, rounds.count,
                                              sizeof(double), "micro-batches");
    for (int64_t i = 0; i < rounds.count && tk_ok(tk); i++) {
        const tk_batch micro = tki_micro_batch(batch, &rounds, i);
        model->round_targets[i] = (double)tki_count_targets(&micro);
    }
    tk_sum(tk, TK_GROUP_DATA, model->round_targets, rounds.count);
    for (int64_t i = 0; i < rounds.count && tk_ok(tk); i++)
        if (model->round_targets[i] > 0) rounds.last = i, rounds.targets += model->round_targets[i];
    return rounds;
}

/* Returns the sum of the losses. With `training`, each micro-batch is recorded and run backward at once. */
static double tki_run_rounds(tk_model *model, const tk_batch *batch, const tki_rounds *rounds,
                             const tk_tape_desc *training) {
    static const int32_t token = 0, no_target = TK_IGNORE;
    const tk_batch padding = {&token, &no_target, 1, 1, NULL, 0}; /* a rank with no targets still joins each exchange */
    tk_context *tk = model->object.tk;
    const tk_tensor none = TKI_ZERO;
    tk_tape *const callers = tk->graph->scope.tape;
    tk->graph->scope.tape = NULL;
    tki_totals totals[1 + TKI_MOST_LOSS_TERMS];
    memset(totals, 0, sizeof totals);
    tki_zero(tk->device, model->totals->data, sizeof totals);
    for (int64_t i = 0; i < rounds->count && tk_ok(tk); i++) {
        if (model->round_targets[i] == 0) continue;
        const tk_batch micro = tki_micro_batch(batch, rounds, i);
        tk_tape *tape = training ? tk_record(tk, *training) : NULL;
        if (tape)
            tape->desc.first_sample = rounds->share.first + i * rounds->micro_batch,
            tape->desc.last = i == rounds->last;
        tki_forward_loss(model, tki_count_targets(&micro) ? &micro : &padding);
        tk_backward(tape, none, none);
    }
    tk->graph->scope.tape = callers;
    if (training) tki_settle_gradients(model->params);
    tki_download(tk->device, totals, model->totals->data, sizeof totals);
    double sums[TKI_COUNT(totals)];
    for (int i = 0; i < TKI_COUNT(totals); i++) sums[i] = totals[i].sum;
    tk_sum(tk, TK_GROUP_DATA, sums, TKI_COUNT(sums));
    for (int i = 0; training && i < TKI_MOST_LOSS_TERMS; i++)
        model->terms[i] = rounds->targets > 0 ? sums[1 + i] / rounds->targets : tki_nan();
    return sums[0];
}

tk_loss_term tk_loss_term_at(const tk_model *model, int64_t index) {
    tk_loss_term term = TKI_ZERO;
    if (model && index >= 0 && index < tki_min(model->frame.terms.count, TKI_MOST_LOSS_TERMS))
        term.name = model->frame.terms.text[index], term.value = model->terms[index];
    return term;
}

double tk_forward_backward(tk_model *model, tk_batch batch) {
    if (!tki_check_batch(model, &batch, "tk_forward_backward")) return tki_nan();
    const tki_rounds rounds = tki_plan_rounds(model, &batch);
    const double targets = rounds.targets;
    const tk_tape_desc training = {model->iteration++, 0, targets > 0 ? model->params->scaler.scale / targets : 0,
                                   false};
    model->params->fed = true;
    const double sum = tki_run_rounds(model, &batch, &rounds, &training);
    tki_watch_params(model);
    return tk_ok(model->object.tk) && targets > 0 ? sum / targets : tki_nan();
}

void tk_evaluate(tk_model *model, tk_batch batch, tk_score *score) {
    if (!score) tk_fail(tki_model_context(model), "tk_evaluate: there is no score to add to");
    if (!score || !tki_check_batch(model, &batch, "tk_evaluate")) return;
    const tki_rounds rounds = tki_plan_rounds(model, &batch);
    const double sum = tki_run_rounds(model, &batch, &rounds, NULL);
    if (!tk_ok(model->object.tk)) return;
    score->loss_sum += sum;
    score->targets += (int64_t)rounds.targets;
    score->samples += batch.samples;
    score->loss = score->targets ? score->loss_sum / (double)score->targets : tki_nan();
    score->perplexity = exp(score->loss);
}
