/* Dividing a batch into micro-batches, and summing their losses. See step.h. */
#include "train/step.h"

#include "comm/host.h"
#include "model/feed.h"
#include "model/watch.h"
#include "train/batch_checks.h"
#include "train/micro_batch.h"
#include "train/pipeline.h"

#include <math.h>

/* ---- A batch's rounds ---- */

/* In each round, every rank runs one micro-batch of its share. */
typedef struct tki_rounds {
    tk_model *model;
    const tk_batch *batch;
    tk_range share;      /* this rank's samples */
    int64_t micro_batch; /* the samples of one rank in one round */
    int64_t count;       /* of the rounds that some rank has work in; the others are skipped */
    double targets;      /* of the whole batch */
    int64_t iteration;
    int64_t longest_in_batch; /* as in tki_sequences */
} tki_rounds;

/* This rank's samples of a round. There are fewer, or none, where its share runs out. */
static tk_range tki_samples_of_round(const tki_rounds *rounds, int64_t round) {
    const int64_t done = tki_min(round * rounds->micro_batch, rounds->share.count);
    const tk_range samples = {rounds->share.first + done, tki_min(rounds->micro_batch, rounds->share.count - done)};
    return samples;
}

/* Samples with no target add nothing to the usual loss. They may count in other losses, though, and have outputs. */
static bool tki_runs_every_sample(const tki_rounds *rounds) {
    const tki_habits *habits = &rounds->model->frame.habits;
    return habits->has_sample_loss || habits->has_added_head || rounds->batch->output_count > 0;
}

static tki_micro_batch tki_micro_batch_of_round(const tki_rounds *rounds, int64_t round) {
    tki_micro_batch micro = {rounds->batch, tki_samples_of_round(rounds, round), 0, rounds->longest_in_batch};
    if (!tki_runs_every_sample(rounds) && tki_count_targets(micro.batch, micro.samples) == 0) micro.samples.count = 0;
    micro.sample_weight = rounds->targets / (double)rounds->batch->samples;
    return micro;
}

/* Counts the targets of each round over all ranks, and lists in the trainer the rounds that have to run. */
static tki_rounds tki_plan_rounds(tk_model *model, const tk_batch *batch) {
    tk_context *tk = model->object.tk;
    tki_trainer *trainer = model->trainer;
    const int64_t group = model->desc.group;
    const int64_t largest_share = group * tki_ceil_div(batch->samples / group, tk_place_in(tk, TK_GROUP_DATA).size);
    tki_rounds rounds = TK_ZERO;
    rounds.model = model;
    rounds.batch = batch;
    rounds.share = tki_share_of_batch(model, batch);
    rounds.micro_batch = batch->micro_batch ? tki_min(batch->micro_batch, largest_share) : largest_share;
    const int64_t all = tki_ceil_div(largest_share, rounds.micro_batch);
    trainer->rounds =
        (double *)tki_grow(&tk->env, trainer->rounds, &trainer->round_capacity, all, sizeof(double), "micro-batches");

    double *targets = trainer->rounds; /* The list overwrites these counts, each after it has been read. */
    for (int64_t round = 0; round < all && tk_ok(tk); round++)
        targets[round] = (double)tki_count_targets(batch, tki_samples_of_round(&rounds, round));
    tk_sum_over(tk, TK_GROUP_DATA, targets, all);
    for (int64_t round = 0; round < all && tk_ok(tk); round++) {
        if (targets[round] == 0 && !tki_runs_every_sample(&rounds)) continue;
        rounds.targets += targets[round];
        trainer->rounds[rounds.count++] = (double)round;
    }
    /* A loss on whole samples needs no targets, and their count cancels out of it. */
    if (model->frame.habits.has_sample_loss && rounds.targets == 0) rounds.targets = (double)batch->samples;
    if (model->frame.habits.short_context) {
        double longest = (double)tki_longest_sequence(batch, rounds.share);
        tk_largest_over(tk, TK_GROUP_DATA, &longest, 1);
        rounds.longest_in_batch = (int64_t)longest;
    }
    return rounds;
}

static int64_t tki_listed_round(const tki_rounds *rounds, int64_t index) {
    return (int64_t)rounds->model->trainer->rounds[index];
}

/* The pipeline calls this for each forward pass. */
static tk_tape *tki_record_round(void *user, int64_t index) {
    const tki_rounds *rounds = (const tki_rounds *)user;
    const int64_t round = tki_listed_round(rounds, index);
    tk_tape_desc desc = TK_ZERO;
    desc.iteration = rounds->iteration;
    desc.first_sample = rounds->share.first + round * rounds->micro_batch;
    desc.loss_weight = rounds->model->params->scaler.scale / fmax(rounds->targets, 1);
    desc.last = index == rounds->count - 1;
    tk_tape *tape = tk_record(rounds->model->object.tk, desc);
    tki_forward_loss(rounds->model, tki_micro_batch_of_round(rounds, round));
    return tape;
}

enum { TKI_LOSS_SUMS = 1 + TKI_MOST_LOSS_TERMS }; /* the loss, and then the auxiliary ones */

/* Reads the losses from the device, and sums them over the ranks. Those of a tensor group all have the same. */
static void tki_read_loss_sums(tk_model *model, double *sums) {
    tk_context *tk = model->object.tk;
    tki_totals totals[TKI_LOSS_SUMS];
    memset(totals, 0, sizeof totals);
    tki_download(tk->device, totals, model->frame.losses.memory->data, sizeof totals);
    for (int i = 0; i < TKI_LOSS_SUMS; i++) sums[i] = tki_stage_has_results(model) ? totals[i].sum : 0;
    tk_sum_over(tk, TK_GROUP_DATA, sums, TKI_LOSS_SUMS);
    tk_sum_over(tk, TK_GROUP_CONTEXT, sums, TKI_LOSS_SUMS);
    tk_sum_over(tk, TK_GROUP_PIPELINE, sums, TKI_LOSS_SUMS);
}

static void tki_clear_outputs(const tk_batch *batch) {
    for (int64_t i = 0; i < batch->output_count; i++)
        memset(batch->outputs[i].values, 0, (size_t)tki_output_elements(batch, &batch->outputs[i]) * sizeof(float));
}

static void tki_merge_outputs(tk_context *tk, const tk_batch *batch) {
    for (int64_t i = 0; i < batch->output_count && tk->mesh.world.size > 1 && tk_ok(tk); i++)
        tki_merge_over_ranks(&tk->mesh, batch->outputs[i].values, tki_output_elements(batch, &batch->outputs[i]));
}

/* Returns the sum of the targets' losses. A tape that the caller has open records none of this. */
static double tki_run_rounds(tki_rounds *rounds, bool training) {
    tk_model *model = rounds->model;
    tk_context *tk = model->object.tk;
    tk_tape *const callers_tape = tk->graph->scope.tape;
    tk->graph->scope.tape = NULL;
    tki_clear_outputs(rounds->batch);
    tki_zero(tk->device, model->frame.losses.memory->data, TKI_LOSS_SUMS * sizeof(tki_totals));
    if (training) {
        tki_run_pipeline(model, rounds->count, tki_record_round, rounds);
    } else {
        for (int64_t i = 0; i < rounds->count && tk_ok(tk); i++)
            tki_forward_loss(model, tki_micro_batch_of_round(rounds, tki_listed_round(rounds, i)));
    }
    tk->graph->scope.tape = callers_tape;
    tki_merge_outputs(tk, rounds->batch);

    double sums[TKI_LOSS_SUMS];
    tki_read_loss_sums(model, sums);
    if (training) {
        for (int i = 0; i < TKI_MOST_LOSS_TERMS; i++)
            model->trainer->term_means[i] = rounds->targets > 0 ? sums[1 + i] / rounds->targets : tki_nan();
    }
    return sums[0];
}

/* ---- The public calls ---- */

tk_loss_term tk_loss_term_at(const tk_model *model, int64_t index) {
    tk_loss_term term = TK_ZERO;
    if (model && index >= 0 && index < tki_min(model->frame.losses.term_names.count, TKI_MOST_LOSS_TERMS)) {
        term.name = model->frame.losses.term_names.text[index];
        term.value = model->trainer ? model->trainer->term_means[index] : 0;
    }
    return term;
}

double tk_forward_backward(tk_model *model, tk_batch batch) {
    if (!tki_check_batch(model, &batch, "tk_forward_backward") || !tki_need_trainer(model)) return tki_nan();
    if (model->desc.frozen) {
        tki_fail(&model->object.tk->env, "tk_forward_backward: the model is frozen");
        return tki_nan();
    }
    tki_rounds rounds = tki_plan_rounds(model, &batch);
    if (rounds.targets == 0) rounds.count = 0;
    rounds.iteration = model->iteration;
    model->params->has_batch = true;
    tki_begin_gradient_work(model->params);
    const double sum = tki_run_rounds(&rounds, true);
    tki_watch_params(model);
    tki_end_gradient_work(model->params);
    if (!tk_ok(model->object.tk)) return tki_nan();
    model->iteration++;
    return rounds.targets > 0 ? sum / rounds.targets : tki_nan();
}

void tk_evaluate(tk_model *model, tk_batch batch, tk_score *score) {
    if (!score) tk_fail(tki_model_context(model), "tk_evaluate: there is no score to add to");
    if (!score || !tki_check_batch(model, &batch, "tk_evaluate") || !tki_need_trainer(model)) return;
    tki_rounds rounds = tki_plan_rounds(model, &batch);
    const double sum = tki_run_rounds(&rounds, false);
    if (!tk_ok(model->object.tk)) return;
    if (model->frame.habits.has_sample_loss && rounds.targets > 0) {
        score->loss_sum += sum / rounds.targets * (double)batch.samples;
        score->targets += batch.samples;
    } else {
        score->loss_sum += sum;
        score->targets += (int64_t)rounds.targets;
    }
    score->samples += batch.samples;
    score->loss = score->targets ? score->loss_sum / (double)score->targets : tki_nan();
    score->perplexity = exp(score->loss);
}

void tk_log_probs(tk_model *model, tk_batch batch, float *of_targets, float *of_samples) {
    tk_context *tk = tki_model_context(model);
    if (!tk) return;
    if (!batch.targets) tki_fail(&tk->env, "tk_log_probs: the batch has no targets");
    batch.output_count = 0;
    if (!tki_check_batch(model, &batch, "tk_log_probs")) return;
    const int64_t count = tki_size_mul(batch.samples, batch.length);
    float *own = NULL;
    if (!of_targets) {
        own = (float *)tki_recycler_take(&tk->env, &tk->graph->records, tki_size_mul(count, sizeof(float)));
        of_targets = own;
    }
    tk_batch_output output = TK_ZERO;
    output.name = TKI_LOG_PROBS_OUTPUT;
    output.values = of_targets;
    batch.outputs = &output;
    batch.output_count = 1;
    tk_score unused = TK_ZERO;
    tk_evaluate(model, batch, &unused);
    for (int64_t sample = 0; sample < batch.samples && of_samples && output.values && tk_ok(tk); sample++) {
        double sum = 0;
        for (int64_t i = 0; i < batch.length; i++) sum += output.values[sample * batch.length + i];
        of_samples[sample] = (float)sum;
    }
    tki_recycler_give(&tk->graph->records, own);
}
