/* --dry_run: prints a run's plan as JSON and, under --memory_limit_gib, searches for the layouts that fit.
 *
 * The search tries each combination of degrees by planning it, and lists first those that send the fewest bytes. */
#include "planner.h"

#include "layout.h"
#include "plan.h"
#include "report.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The search keeps tensor and context groups within a machine. */
enum { MOST_TRIED_DEGREE = USUAL_MACHINE, MOST_LISTED = 20 };

static const char left_out[] = "the memory of the CUDA driver and cuBLASLt; uneven loads on experts; and, in the "
                               "bubble, uneven stages and the time of exchanges";

static int64_t bytes_sent(tk_work work) {
    int64_t bytes = 0;
    for (int kind = 0; kind <= TK_SEND; kind++) bytes += work.bytes[kind];
    return bytes;
}

/* A layout that fits. */
typedef struct candidate {
    tk_layout layout;
    bool recomputed;
    int64_t batch, accumulation, micro_batches;
    int64_t peak, sent; /* the most bytes of any stage */
    int64_t nccl;       /* the bytes that it leaves free for NCCL */
    int64_t order;      /* in which it was found, which settles ties */
} candidate;

typedef struct search {
    const options *o;
    tk_gpt_desc gpt;
    int64_t limit;   /* bytes on a rank */
    int64_t trained; /* parameters */
    candidate *found;
    int64_t count;
} search;

/* With equal chunks, the first stage has the most activations, the last has the head, and those between send the most
 * to their neighbours. Returns false if the layout is too large or impossible. */
static bool fits(const search *s, const options *o, candidate *c) {
    const int stages = o->layout.pipeline;
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .ranks.count = 1});
    *c = (candidate){.layout = o->layout,
                     .recomputed = o->activation_checkpointing,
                     .batch = o->train_batch_size,
                     .accumulation = o->gradient_accumulation_steps,
                     .micro_batches = micro_batches_of(o),
                     .order = s->count};
    /* If the layers do not divide evenly, this stage is the first to have one more. */
    const int64_t first_longer = stages - s->gpt.layers % stages;
    for (int stage = 0; stage < stages && c->peak + c->nccl <= s->limit && tk_ok(tk); stage++) {
        if (stage > 1 && stage != first_longer && stage != stages - 1) continue;
        const plan p = make_plan(o, tk, s->gpt, stage);
        if (p.peaks[TK_MEMORY_TOTAL] > c->peak) c->peak = p.peaks[TK_MEMORY_TOTAL];
        if (bytes_sent(p.work) > c->sent) c->sent = bytes_sent(p.work);
        c->nccl = p.nccl;
    }
    return tk_close(tk) == 0 && c->peak + c->nccl <= s->limit;
}

/* A bound from below on a rank's weights, gradients and moments, which spares most rehearsals that would fail. */
static double least_state(const search *s, const options *o) {
    const tk_layout *l = &o->layout;
    const double shards = (double)(o->data_ranks * l->context);
    const double weight_bytes = o->precision == PRECISION_FP32 ? 4 : 2;
    double bytes_each = 4 / (l->zero_stage >= 2 ? shards : l->expert); /* the gradient */
    if (!l->offload_weights) bytes_each += weight_bytes / (l->zero_stage >= 3 ? shards : l->expert);
    if (!l->offload_optimizer) bytes_each += least_state_bytes(o) / shards;
    return bytes_each * (double)s->trained / l->tensor / l->pipeline;
}

/* Adds the layout to those that were found, if it fits. */
static bool try_layout(search *s, const options *o) {
    candidate c;
    if (layout_problem(o, &s->gpt) || least_state(s, o) > (double)s->limit || !fits(s, o, &c)) return false;
    s->found = needed(realloc(s->found, (size_t)(s->count + 1) * sizeof c));
    s->found[s->count++] = c;
    return true;
}

/* Takes the first way to fit these degrees: the lowest ZeRO stage, and recomputation before a higher one. */
static void try_degrees(search *s, int tensor, int pipeline, int context, int expert) {
    options o = *s->o;
    const int replicas = o.world.size / tensor / pipeline; /* the ranks that have the same part of the model */
    if (o.world.size % (tensor * pipeline * context) || replicas % expert || pipeline > s->gpt.layers) return;
    o.tensor_parallel_degree = tensor;
    o.data_ranks = replicas / context;
    o.sample_tokens = 0;
    const int64_t samples_at_once = micro_batch_of(&o, o.train_batch_size) * o.data_ranks;
    if (o.global_batch_size % samples_at_once) return;
    o.gradient_accumulation_steps = o.global_batch_size / samples_at_once;

    tk_layout *l = &o.layout;
    l->tensor = tensor;
    l->pipeline = pipeline;
    l->context = context;
    l->expert = expert;
    l->sequence_parallel = tensor > 1;
    l->virtual_stages = 0;
    l->shard_degree = 0;
    l->partition = NULL;
    l->balanced = false;
    const bool can_shard = replicas > 1 && o.optimizer != OPTIMIZER_ONEBIT_ADAM;
    const int highest_stage = can_shard ? 3 : 0;
    for (l->zero_stage = can_shard ? 1 : 0; l->zero_stage <= highest_stage; l->zero_stage++) {
        o.activation_checkpointing = false;
        if (try_layout(s, &o)) return;
        o.activation_checkpointing = true;
        if (try_layout(s, &o)) return;
    }
}

static int by_bytes_sent(const void *first, const void *second) {
    const candidate *a = first;
    const candidate *b = second;
    if (a->sent != b->sent) return a->sent < b->sent ? -1 : 1;
    if (a->order != b->order) return a->order < b->order ? -1 : 1;
    return 0;
}

static void print_candidate(const candidate *c) {
    const tk_layout *l = &c->layout;
    printf("{\"flags\": \"--tensor_parallel_degree %d --sequence_parallel %d --pipeline_parallel_degree %d "
           "--context_parallel_degree %d --expert_parallel_degree %d --zero_stage %d --activation_checkpointing %d "
           "--virtual_pipeline_degree 1 --train_batch_size %lld --gradient_accumulation_steps %lld\", ",
           l->tensor, l->sequence_parallel, l->pipeline, l->context, l->expert, l->zero_stage, c->recomputed,
           (long long)c->batch, (long long)c->accumulation);
    printf("\"peak\": %lld, \"sent\": %lld, \"idle\": %.4f, \"nccl_reserve\": %lld}", (long long)c->peak,
           (long long)c->sent, tk_pipeline_bubble(*l, c->micro_batches), (long long)c->nccl);
}

static void print_layouts(const options *o, tk_gpt_desc gpt, int64_t trained) {
    search s = {.o = o, .gpt = gpt, .limit = (int64_t)(o->memory_limit_gib * (1 << 30)), .trained = trained};
    const int64_t experts = gpt.mixture.experts ? gpt.mixture.experts : 1;
    for (int tensor = 1; tensor <= MOST_TRIED_DEGREE; tensor++)
        for (int pipeline = 1; pipeline <= MOST_STAGES; pipeline++)
            for (int context = 1; context <= MOST_TRIED_DEGREE; context *= 2)
                for (int expert = 1; expert <= experts; expert++)
                    if (experts % expert == 0) try_degrees(&s, tensor, pipeline, context, expert);
    if (s.count) qsort(s.found, (size_t)s.count, sizeof *s.found, by_bytes_sent);
    printf(",\n \"layouts_that_fit\": %lld, \"layouts\": [", (long long)s.count);
    for (int64_t i = 0; i < s.count && i < MOST_LISTED; i++) {
        printf("%s\n  ", i ? "," : "");
        print_candidate(&s.found[i]);
    }
    printf("]");
    free(s.found);
}

static void print_stage(const plan *p) {
    printf("{\"memory\": {");
    for (int kind = 0; kind <= TK_MEMORY_HOST; kind++)
        printf("%s\"%s\": %lld", kind ? ", " : "", memory_kinds[kind], (long long)p->peaks[kind]);
    printf("}, \"calls\": %.0f, \"traffic\": %.0f", p->work.calls, p->work.traffic);
    print_work(stdout, p->work);
    printf("}");
}

void print_plan(const options *o, tk_context *tk, tk_gpt_desc gpt) {
    plan stages[MOST_STAGES] = {{0}};
    const plan fullest = fullest_plan(o, tk, gpt, stages);
    const plan *p = &fullest;
    if (!tk_ok(tk)) return;
    printf(
        "{\"parameters\": %lld, \"trained_parameters\": %lld, \"global_batch_size\": %lld, \"train_batch_size\": %lld, "
        "\"gradient_accumulation_steps\": %lld, \"max_context_width\": %lld, \"precision\": \"%s\", \"ranks\": %d",
        (long long)p->parameters, (long long)p->trained, (long long)o->global_batch_size,
        (long long)o->train_batch_size, (long long)o->gradient_accumulation_steps, (long long)o->longest_sample,
        precision_name(o), o->world.size);
    print_peaks(stdout, p->peaks);
    printf(", \"nccl_reserve\": %lld", (long long)p->nccl);
    printf(", \"bubble\": %.4f,\n \"stages\": [",
           o->layout.pipeline > 1 ? tk_pipeline_bubble(o->layout, micro_batches_of(o)) : 0);
    for (int i = 0; i < o->layout.pipeline; i++) {
        printf("%s\n  ", i ? "," : "");
        print_stage(&stages[i]);
    }
    printf("],\n \"left_out\": \"%s\"", left_out);
    if (o->memory_limit_gib > 0) print_layouts(o, gpt, p->trained);
    printf("}\n");
}
