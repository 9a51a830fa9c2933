/* A plan is no formula. It runs the trainer's own step on the backend that has only shapes, and reads off the memory
 * and the work, so it cannot drift away from the real run. */
#include "plan.h"

#include "layout.h"
#include "learner.h"
#include "report.h"
#include "sample.h"
#include "validation.h"

#include <stdlib.h>
#include <string.h>

/* Returns the work of a step with that many micro-batches. */
static tk_work rehearse_step(const options *o, learner l, tk_batch batch, int64_t micro_batches) {
    const tk_work before = tk_work_of(l.tk);
    batch.micro_batch = trained_at_once(o);
    batch.samples = micro_batches * batch.micro_batch * o->data_ranks;
    tk_forward_backward(l.model, batch);
    update(o, l, 0);
    return add_work(tk_work_of(l.tk), before, -1);
}

/* Once a pipeline is full, each further group of one micro-batch a stage adds the same work and no memory. So a long
 * step is extrapolated from a short one and from one that is a group longer. This is the short one's length. */
static int64_t short_step_of(const options *o) {
    const int64_t stages = o->layout.pipeline;
    const int64_t all = micro_batches_of(o);
    return all <= 4 * stages ? all : 2 * stages + all % stages;
}

static tk_work rehearse_training(const options *o, learner l, tk_batch batch) {
    const int64_t stages = o->layout.pipeline;
    const int64_t played = short_step_of(o);
    /* The first step is unlike the others if it gathers frozen weights, or stands for 1-bit Adam's warm-up. */
    if (o->freeze || o->lora_rank || o->optimizer == OPTIMIZER_ONEBIT_ADAM) rehearse_step(o, l, batch, played);
    const tk_work short_step = rehearse_step(o, l, batch, played);
    if (played == micro_batches_of(o)) return short_step;
    const tk_work one_group = add_work(rehearse_step(o, l, batch, played + stages), short_step, -1);
    return add_work(short_step, one_group, (micro_batches_of(o) - played) / stages);
}

/* Takes a rank through a step, its validations and a sample in the real run's order, with samples of that length. */
static tk_work rehearse(const options *o, learner l, int64_t length) {
    int64_t most_micro_batches = short_step_of(o);
    if (most_micro_batches < micro_batches_of(o)) most_micro_batches += o->layout.pipeline;
    const int64_t trained = trained_at_once(o) * most_micro_batches;
    int32_t *ids = calloc((size_t)trained + 1, (size_t)length * sizeof *ids);
    if (!ids) tk_fail_as(l.tk, TK_ERROR_MEMORY, "out of memory: not even the ids of a few micro-batches fit");
    const tk_batch batch = {.tokens = ids, .targets = ids, .length = length};

    if (is_fine_tuning(o)) rehearse_validation(o, l);
    const tk_work work = rehearse_training(o, l, batch);
    rehearse_validation(o, l);
    if (o->sample_tokens) rehearse_sample(o, l);
    free(ids);
    return work;
}

/* The placement lists the axes of the mesh of ranks from the slowest to the fastest. */
static int first_rank_of(const options *o, int stage) {
    const tk_layout *l = &o->layout;
    const int data_axis = o->world.size / l->tensor / l->pipeline;
    int stride = 1;
    for (const char *faster = strchr(l->placement, 'P') + 1; *faster; faster++)
        stride *= *faster == 'T' ? l->tensor : data_axis;
    return stage * stride;
}

plan make_plan(const options *o, tk_context *tk, tk_gpt_desc gpt, int stage) {
    plan p = {0};
    if (!tk_ok(tk)) return p;
    tk_context_desc desc = context_of(o);
    desc.backend = tk_shapes_only();
    desc.ranks.count = o->world.size;
    desc.ranks.rank = first_rank_of(o, stage);
    options brief = *o;
    brief.freeze_step = 1; /* 1-bit Adam is planned as it runs after its warm-up. */
    const learner l = make_learner(&brief, tk_open(desc), gpt);
    tk_unwatch(l.model);
    tk_watch_finite(l.model, false);
    if (tk_ok(l.tk)) p.work = rehearse(o, l, o->longest_sample);
    p.parameters = tk_weight_count(tk_params_of(l.model));
    p.trained = trained_count(l);
    if (o->device == DEVICE_CUDA) p.nccl = tk_nccl_reserve_of(l.tk);
    for (int kind = 0; kind <= TK_MEMORY_HOST; kind++) p.peaks[kind] = tk_memory_of(l.tk, (tk_memory_kind)kind).peak;
    if (!tk_ok(l.tk)) tk_fail_as(tk, tk_error_code(l.tk), tk_error(l.tk));
    close_learner(l);
    tk_close(l.tk);
    return p;
}

plan fullest_plan(const options *o, tk_context *tk, tk_gpt_desc gpt, plan stages[MOST_STAGES]) {
    plan fullest = {0};
    int64_t host = 0;
    for (int i = 0; i < o->layout.pipeline; i++) {
        const plan p = make_plan(o, tk, gpt, i);
        if (stages) stages[i] = p;
        if (p.peaks[TK_MEMORY_TOTAL] > fullest.peaks[TK_MEMORY_TOTAL]) fullest = p;
        if (p.peaks[TK_MEMORY_HOST] > host) host = p.peaks[TK_MEMORY_HOST];
    }
    fullest.peaks[TK_MEMORY_HOST] = host;
    return fullest;
}
