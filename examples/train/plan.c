#include "plan.h"

#include "layout.h"
#include "learner.h"
#include "model.h"
#include "report.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct plan {
    int64_t parameters, trained;
    int64_t peaks[TK_MEMORY_TOTAL + 1];
} plan;

/* Takes rank 0 through a step, a validation and a sample in the real run's order, with samples of the full length. Only
 * the last micro-batch differs from the first. */
static void rehearse(const options *o, learner l, int64_t length) {
    const int64_t micro_batch = micro_batch_of(o, o->train_batch_size);
    const int64_t trained = micro_batch * (o->gradient_accumulation_steps > 1 && o->world.size > 1 ? 2 : 1);
    const int64_t validated = o->test_dir ? micro_batch_of(o, o->val_batch_size) : 0;
    int32_t *ids = calloc((size_t)(trained > validated ? trained : validated) + 1, (size_t)length * sizeof *ids);
    if (!ids) tk_fail(l.tk, "out of memory: not even the ids of one micro-batch fit");
    tk_batch batch = {.tokens = ids,
                      .targets = ids,
                      .samples = trained * o->data_ranks,
                      .length = length,
                      .micro_batch = micro_batch};
    tk_forward_backward(l.model, batch);
    update(o, l, 0);
    batch.samples = validated * o->data_ranks, batch.micro_batch = 0;
    if (o->test_dir) tk_evaluate(l.model, batch, &(tk_score){0});
    int64_t count;
    if (o->sample_tokens) free(generate_sample(o, l, &count));
    free(ids);
}

static plan make_plan(options o, tk_context *tk, tk_gpt_desc gpt) {
    plan p = {0};
    if (!tk_ok(tk)) return p;
    tk_context_desc desc = context_of(&o);
    desc.backend = tk_shapes_only(), desc.ranks.count = o.world.size;
    const learner l = make_learner(&o, tk_open(desc), gpt);
    tk_unwatch(l.model);
    tk_check_finite(l.model, false);
    if (tk_ok(l.tk)) rehearse(&o, l, sample_length(&o, &gpt));
    p.parameters = tk_params_count(tk_params_of(l.model));
    tk_param_info param;
    for (int64_t i = 0; (param = tk_param_at(tk_params_of(l.model), i)).name; i++)
        p.trained += param.frozen ? 0 : param.count;
    for (int kind = 0; kind <= TK_MEMORY_TOTAL; kind++) p.peaks[kind] = tk_memory_of(l.tk, (tk_memory_kind)kind).peak;
    if (!tk_ok(l.tk)) tk_fail(tk, tk_error(l.tk));
    tk_close(l.tk);
    return p;
}

void print_plan(const options *o, tk_context *tk, tk_gpt_desc gpt) {
    const plan p = make_plan(*o, tk, gpt);
    if (!tk_ok(tk)) return;
    printf(
        "{\"parameters\": %lld, \"trained_parameters\": %lld, \"global_batch_size\": %lld, \"train_batch_size\": %lld, "
        "\"gradient_accumulation_steps\": %lld, \"max_context_width\": %lld, \"precision\": \"%s\", \"ranks\": %d",
        (long long)p.parameters, (long long)p.trained, (long long)o->global_batch_size, (long long)o->train_batch_size,
        (long long)o->gradient_accumulation_steps, (long long)sample_length(o, &gpt), precision_name(o), o->world.size);
    print_peaks(stdout, p.peaks);
    printf("}\n");
}

void check_plan(const options *o, tk_context *tk, tk_gpt_desc gpt) { make_plan(*o, tk, gpt); }

typedef struct advice {
    char text[900];
    int64_t room, bytes; /* what there is, and what the run needs with all that was advised so far */
} advice;

/* Keeps the changed options, and mentions them, if they make the run fit or save 2% of its memory. */
static void advise(advice *a, options *o, options changed, const char *flags, tk_context *tk, tk_gpt_desc gpt) {
    const int64_t bytes = make_plan(changed, tk, gpt).peaks[TK_MEMORY_TOTAL];
    const size_t used = strlen(a->text);
    if (bytes > a->room && bytes > a->bytes - a->bytes / 50) return;
    snprintf(a->text + used, sizeof a->text - used, " Adding %s brings it to %s.", flags, size_text(bytes).text);
    a->bytes = bytes;
    *o = changed;
}

/* Advises the largest micro-batch that fits and keeps the global batch, or else single samples. */
static void advise_accumulation(advice *a, options *o, tk_context *tk, tk_gpt_desc gpt) {
    options changed = *o;
    const long long samples = o->train_batch_size * o->gradient_accumulation_steps;
    long long size = o->train_batch_size;
    for (; size > 1 && tk_ok(tk); size--) {
        changed.train_batch_size = changed.val_batch_size = size, changed.gradient_accumulation_steps = samples / size;
        if (samples % size == 0 && make_plan(changed, tk, gpt).peaks[TK_MEMORY_TOTAL] <= a->room) break;
    }
    changed.train_batch_size = changed.val_batch_size = size, changed.gradient_accumulation_steps = samples / size;
    char flags[160];
    const int used = snprintf(flags, sizeof flags, "--train_batch_size %lld --gradient_accumulation_steps %lld", size,
                              samples / size);
    if (o->test_dir) snprintf(flags + used, sizeof flags - (size_t)used, " --val_batch_size %lld", size);
    advise(a, o, changed, flags, tk, gpt);
}

void check_fit(const options *o, tk_context *tk, tk_gpt_desc gpt) {
    const bool limited = flag_given(o->table, &o->memory_limit_gib);
    const int sharers = o->backend ? 1 : o->world.local_size;
    const int64_t room = limited ? (int64_t)(o->memory_limit_gib * (1 << 30)) : tk_memory_available(tk) / sharers;
    const plan p = make_plan(*o, tk, gpt);
    advice a = {.room = room, .bytes = p.peaks[TK_MEMORY_TOTAL]};
    if (!room || a.bytes <= room) return;
    snprintf(a.text, sizeof a.text,
             "%s needs %lld bytes (%s: weights %s, gradients %s, optimizer %s, activations %s), but %s %s.",
             o->world.size > 1 ? "a rank" : "the run", (long long)a.bytes, size_text(a.bytes).text,
             size_text(p.peaks[TK_MEMORY_WEIGHTS]).text, size_text(p.peaks[TK_MEMORY_GRADIENTS]).text,
             size_text(p.peaks[TK_MEMORY_OPTIMIZER]).text, size_text(p.peaks[TK_MEMORY_ACTIVATIONS]).text,
             limited       ? "--memory_limit_gib allows"
             : sharers > 1 ? "its share of the free memory is"
                           : "the free memory is",
             size_text(room).text);

    options best = *o, changed = *o;
    const bool by_name = flag_given(o->table, &o->sharding_strategy);
    changed.layout.zero_stage = 3;
    if (o->data_ranks > 1)
        advise(&a, &best, changed, by_name ? "--sharding_strategy full_shard" : "--zero_stage 3", tk, gpt);
    if (a.bytes > room) advise_accumulation(&a, &best, tk, gpt);
    changed = best;
    changed.activation_checkpointing = true;
    if (a.bytes > room) advise(&a, &best, changed, "--activation_checkpointing 1", tk, gpt);
    changed = best;
    changed.precision = PRECISION_BF16;
    if (a.bytes > room) advise(&a, &best, changed, o->fp16 ? "--fp16 0 --precision bf16" : "--precision bf16", tk, gpt);
    const size_t used = strlen(a.text);
    if (a.bytes > room)
        snprintf(a.text + used, sizeof a.text - used, " To fit, it takes a smaller model or context, or --freeze.");
    tk_fail(tk, a.text);
}
