/* What dpo.c, grpo.c, distill.c and reward_model.c share: their flags, and loading a pretrained model. */
#pragma once
#include "trainkit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Each field is a flag of the same name. An example takes the text flags that it sets to REQUIRED. */
typedef struct options {
    const char *model, *teacher; /* Hugging Face folders */
    const char *data;            /* a file or a folder, as tk_load takes it */
    const char *output;          /* the folder for the result */
    double lr;
    int steps;
    int batch;       /* rows in a step */
    int micro_batch; /* rows that a rank runs at once; 0 is all */
    int length;      /* the most tokens in a row */
    int bf16, threads;
    int nproc, tensor, pipeline, context; /* ranks, which are threads, and the sizes of their groups */
    time_t started;                       /* This is no flag. It tells one run from another. */
} options;

#define REQUIRED ""

static inline bool set_option(options *o, const char *flag, const char *value) {
    const struct {
        const char *flag;
        const char **text;
        int *count;
    } flags[] = {{"--model", .text = &o->model},      {"--teacher", .text = &o->teacher},
                 {"--data", .text = &o->data},        {"--output", .text = &o->output},
                 {"--steps", .count = &o->steps},     {"--batch", .count = &o->batch},
                 {"--length", .count = &o->length},   {"--micro_batch", .count = &o->micro_batch},
                 {"--bf16", .count = &o->bf16},       {"--nproc", .count = &o->nproc},
                 {"--tensor", .count = &o->tensor},   {"--pipeline", .count = &o->pipeline},
                 {"--context", .count = &o->context}, {"--threads", .count = &o->threads}};
    char *end;
    const double number = strtod(value, &end);
    const bool is_number = end != value && *end == '\0' && number >= 0 && number <= 1e9;
    if (strcmp(flag, "--lr") == 0) {
        o->lr = number;
        return is_number;
    }
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++) {
        if (strcmp(flag, flags[i].flag) != 0) continue;
        if (flags[i].text && *flags[i].text) {
            *flags[i].text = value;
            return true;
        }
        if (flags[i].count == &o->length && !o->length) return false; /* The example has no use for it. */
        if (flags[i].count && is_number && number == (int)number) {
            *flags[i].count = (int)number;
            return true;
        }
    }
    return false;
}

static inline bool read_flags(options *o, int argc, char **argv) {
    for (int i = 1; i < argc; i += 2) {
        const char *value = i + 1 < argc ? argv[i + 1] : "";
        if (set_option(o, argv[i], value)) continue;
        if (strcmp(argv[i], "--help") != 0) fprintf(stderr, "cannot take %s %s\n", argv[i], value);
        return false;
    }
    const char *const texts[] = {o->model, o->teacher, o->data, o->output};
    bool complete = o->steps > 0;
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
        if (texts[i] && !*texts[i]) complete = false;
    if (!complete) fprintf(stderr, "the flags without brackets are required, and --steps is at least 1\n");
    return complete;
}

static inline bool is_first_rank(const tk_context *tk) { return tk_world_of(tk).rank == 0; }

typedef struct example {
    const char *usage; /* its required flags */
    void (*train)(tk_context *tk, const options *o);
    options settings; /* its defaults, until the flags are read */
} example;

static inline void run_rank(tk_context *tk, void *user) {
    const example *e = (const example *)user;
    e->train(tk, &e->settings);
    const char *hint = tk_error_code(tk) == TK_ERROR_EXISTS ? "; choose another --output" : "";
    if (!tk_ok(tk) && is_first_rank(tk)) fprintf(stderr, "%s%s\n", tk_error(tk), hint);
}

/* The whole of an example's main. */
static inline int run_example(example e, int argc, char **argv) {
    const options defaults = e.settings;
    options *o = &e.settings;
    if (!read_flags(o, argc, argv)) {
        fprintf(stderr, "usage: %s\n", e.usage);
        fprintf(stderr, "  [--steps %d] [--lr %g] [--batch %d] [--micro_batch %d]", defaults.steps, defaults.lr,
                defaults.batch, defaults.micro_batch);
        if (defaults.length) fprintf(stderr, " [--length %d]", defaults.length);
        fprintf(stderr, "\n  [--bf16 0] [--threads N] [--nproc 1] [--tensor 1] [--pipeline 1] [--context 1]\n");
        return 2;
    }
    o->started = time(NULL);
    setvbuf(stdout, NULL, _IOLBF, 0);
    const tk_context_desc desc = {.seed = 1,
                                  .precision = o->bf16 ? TK_BF16 : TK_F32,
                                  .threads = o->threads,
                                  .ranks = {.count = o->nproc},
                                  .layout = {.tensor = o->tensor, .context = o->context, .pipeline = o->pipeline}};
    return tk_run_ranks(desc, run_rank, &e);
}

/* Locks --output before any work is done. No earlier model is ever replaced, since no run has another's owner. */
static inline tk_hf_claim *claim_output(tk_context *tk, const options *o) {
    char owner[64];
    snprintf(owner, sizeof owner, "%lld steps from %lld", (long long)o->steps, (long long)o->started);
    return tk_hf_claim_open(tk, o->output, (tk_hf_claim_desc){.owner = owner});
}

/* A folder's model. It has no dropout, which would make a model differ from its own reference. */
static inline tk_gpt_desc config_of(tk_context *tk, const char *folder) {
    tk_gpt_desc gpt = tk_hf_config(tk, folder);
    gpt.embedding_dropout = 0;
    gpt.attention_dropout = 0;
    gpt.residual_dropout = 0;
    return gpt;
}

/* A folder's model as one that is only called, by tk_call_frozen. */
static inline tk_model *load_frozen(tk_context *tk, const char *folder) {
    tk_gpt_desc gpt = config_of(tk, folder);
    gpt.frozen = true;
    tk_model *model = tk_gpt(tk, gpt);
    tk_hf_load(model, folder);
    return model;
}

/* Opens --data for a model, in groups of that many rows, and says so if rows do not fit. */
static inline tk_loader *load_data(tk_context *tk, const options *o, tk_gpt_desc gpt, int64_t group) {
    const int64_t length = o->length < gpt.context ? o->length : gpt.context;
    tk_loader *data = tk_load(tk, (tk_loader_desc){.path = o->data,
                                                   .batch = o->batch,
                                                   .length = length,
                                                   .micro_batch = o->micro_batch,
                                                   .vocab = gpt.vocab,
                                                   .tokenizer = tk_tokenizer_load(tk, o->model),
                                                   .group = group});
    const tk_loader_info info = tk_loader_info_of(data);
    if (info.truncated > 0 && is_first_rank(tk))
        fprintf(stderr, "%lld of %lld rows are cut to %lld tokens, which is %s\n", (long long)info.truncated,
                (long long)info.checked, (long long)length, length < gpt.context ? "--length" : "the model's context");
    if (info.without_targets > 0)
        tk_fail(tk, "some rows have no room left for their completions; drop or shorten them");
    return data;
}

/* One AdamW step, at a rate that warms up for a tenth of the run and then falls along a cosine. */
static inline void update(tk_optimizer *adamw, const options *o, int64_t updates) {
    const tk_schedule schedule = {.style = TK_COSINE, .peak = o->lr, .warmup = 0.1 * (double)updates, .steps = updates};
    tk_step(adamw, (tk_step_desc){.lr = tk_lr(schedule, tk_updates(adamw)), .clip = 1});
}
