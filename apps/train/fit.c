/* Each candidate is planned on shapes alone, so what is found to fit does fit. A run that cannot is refused with advice
 * that was planned the same way. */
#include "fit.h"

#include "inherit.h"
#include "layout.h"
#include "plan.h"
#include "questions.h"
#include "report.h"

#include <stdio.h>
#include <string.h>

#define GIVEN(name) flag_given(o->table, &o->name)

static int64_t peak_of(options o, tk_context *tk, tk_gpt_desc gpt) {
    return fullest_plan(&o, tk, gpt, NULL).peaks[TK_MEMORY_TOTAL];
}

/* The message of a refusal, as it grows. */
typedef struct advice {
    char text[900];
    int64_t room, bytes; /* what there is, and what the run needs with all that was advised so far */
} advice;

/* Keeps the changed options, and mentions them, if they make the run fit or save 2% of its memory. */
static void advise(advice *a, options *o, options changed, const char *flags, tk_context *tk, tk_gpt_desc gpt) {
    const int64_t bytes = peak_of(changed, tk, gpt);
    const size_t used = strlen(a->text);
    if (bytes > a->room && bytes > a->bytes - a->bytes / 50) return;
    snprintf(a->text + used, sizeof a->text - used, " Adding %s brings it to %s.", flags, size_text(bytes).text);
    a->bytes = bytes;
    *o = changed;
}

/* Gives `sized` micro-batches of that many samples, and as many of them as keep the global batch. */
static void set_micro_batch(options *sized, int64_t size) {
    const int64_t samples = sized->train_batch_size * sized->gradient_accumulation_steps;
    sized->train_batch_size = size;
    sized->gradient_accumulation_steps = samples / size;
}

/* Advises the largest micro-batch that fits and keeps the global batch, or else the smallest. */
static void advise_accumulation(advice *a, options *o, tk_context *tk, tk_gpt_desc gpt) {
    options changed = *o;
    const int64_t samples = o->train_batch_size * o->gradient_accumulation_steps;
    for (int64_t size = o->train_batch_size; size > 0 && tk_ok(tk); size -= o->microbatches) {
        if (samples % size) continue;
        set_micro_batch(&changed, size);
        changed.val_batch_size = size;
        if (peak_of(changed, tk, gpt) <= a->room) break;
    }
    const long long size = changed.train_batch_size;
    const char *flags =
        formatted("--train_batch_size %lld --gradient_accumulation_steps %lld", size, (long long)samples / size);
    if (o->validates || asks_questions(o)) flags = formatted("%s --val_batch_size %lld", flags, size);
    advise(a, o, changed, flags, tk, gpt);
}

/* The bytes that a rank may use beside NCCL's, or 0 for any number. */
static int64_t room_of(const options *o, tk_context *tk) {
    if (!GIVEN(memory_limit_gib)) return tk_memory_available(tk) / (o->backend ? 1 : o->world.local_size);
    const int64_t limit = (int64_t)(o->memory_limit_gib * (1 << 30));
    if (limit == 0) return 0;
    const int64_t room = limit - tk_nccl_reserve_of(tk);
    return room > 0 ? room : 1;
}

/* The share of its room that the fullest rank needs. */
static double fullness(const options *sized, tk_context *tk, tk_gpt_desc gpt, int64_t room) {
    const plan p = make_plan(sized, tk, gpt, tk_place_in(tk, TK_GROUP_PIPELINE).rank);
    double share = room ? (double)p.peaks[TK_MEMORY_TOTAL] / (double)room : 0;
    tk_largest_over(tk, TK_GROUP_WORLD, &share, 1);
    return share;
}

/* Takes the largest micro-batch that divides the flags' one and fits, or else the smallest. Returns its fullness. */
static double shrink_micro_batch(const options *o, options *sized, tk_context *tk, tk_gpt_desc gpt, int64_t room) {
    /* The free memory also has to hold what no plan counts, such as the data and a GPU's libraries. */
    const double wanted = GIVEN(memory_limit_gib) ? 1 : 0.9;
    double share = 0;
    for (int64_t size = o->train_batch_size; size > 0 && tk_ok(tk); size -= o->microbatches) {
        if (o->train_batch_size % size) continue;
        set_micro_batch(sized, size);
        if (!GIVEN(val_batch_size)) sized->val_batch_size = size;
        share = fullness(sized, tk, gpt, room);
        if (share <= wanted) break;
    }
    return share;
}

static bool is_micro_batch_open(const options *o) {
    if (GIVEN(train_batch_size)) return is_inherited(o, &o->train_batch_size);
    return !GIVEN(global_batch_size) || !GIVEN(gradient_accumulation_steps);
}

static const char *who_needs(const options *o) {
    if (o->layout.pipeline > 1) return "a rank of the fullest stage";
    return o->world.size > 1 ? "a rank" : "the run";
}

static const char *what_limits(const options *o) {
    if (GIVEN(memory_limit_gib)) return "--memory_limit_gib allows";
    const bool is_shared = !o->backend && o->world.local_size > 1;
    return is_shared ? "its share of the free memory is" : "the free memory is";
}

static const char *what_nccl_takes(const tk_context *tk) {
    const int64_t reserve = tk_nccl_reserve_of(tk);
    return reserve ? formatted(" once %s is left for NCCL", size_text(reserve).text) : "";
}

/* The remedies are tried from the cheapest to the dearest, each on top of those before, until the run fits. */
static void refuse(const options *o, const options *sized, tk_context *tk, tk_gpt_desc gpt, int64_t room) {
    const plan p = fullest_plan(sized, tk, gpt, NULL);
    advice a = {.room = room, .bytes = p.peaks[TK_MEMORY_TOTAL]};
    snprintf(a.text, sizeof a.text,
             "%s needs %lld bytes (%s: weights %s, gradients %s, optimizer %s, activations %s), but %s %s%s.",
             who_needs(o), (long long)a.bytes, size_text(a.bytes).text, size_text(p.peaks[TK_MEMORY_WEIGHTS]).text,
             size_text(p.peaks[TK_MEMORY_GRADIENTS]).text, size_text(p.peaks[TK_MEMORY_OPTIMIZER]).text,
             size_text(p.peaks[TK_MEMORY_ACTIVATIONS]).text, what_limits(o), size_text(room).text, what_nccl_takes(tk));

    options best = *sized;
    options changed = *sized;
    const bool by_name = flag_given(o->table, &o->sharding_strategy);
    changed.layout.zero_stage = 3;
    if (o->data_ranks * o->layout.context > 1 && !layout_problem(&changed, &gpt))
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
        snprintf(a.text + used, sizeof a.text - used, " To fit, it takes a smaller model or context%s.",
                 o->lora_rank ? "" : ", or --freeze or --lora_rank");
    tk_fail(tk, a.text);
}

void fit_to_memory(const options *o, options *sized, tk_context *tk, tk_gpt_desc gpt) {
    const int64_t room = room_of(o, tk);
    const bool open = is_micro_batch_open(o);
    double share = open ? shrink_micro_batch(o, sized, tk, gpt, room) : fullness(sized, tk, gpt, room);
    if (share > 1 && open && !GIVEN(activation_checkpointing) && !o->activation_checkpointing) {
        sized->activation_checkpointing = true;
        share = shrink_micro_batch(o, sized, tk, gpt, room);
    }
    if (share > 1 && tk_ok(tk)) refuse(o, sized, tk, gpt, room);
}
