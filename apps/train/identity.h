/* What a run is, by the content of its inputs, and whether it is the run that a checkpoint came from. */
#pragma once
#include "options.h"

/* All but `parent` are hashes, as 16 hexadecimal digits. */
typedef struct run_identity {
    const char *data;          /* of the training data */
    const char *base;          /* of the pretrained model or the adapter; NULL without one */
    const char *under_adapter; /* of that adapter's base; NULL without one */
    const char *recipe; /* of those three, the tokenizer, the flags that decide the result and the run's length */
    const char *parent; /* the identity of the other run's checkpoint that this run began from, or NULL */
    const char *id;     /* of the parent and the recipe that the run began with; it stays through resumes */
} run_identity;

run_identity identify_run(const options *o, tk_context *tk, tk_loader_info data);

/* The steps and the rates that a run has ahead. */
typedef struct run_course {
    int64_t done, steps;
    tk_schedule schedule;
    bool saves; /* It has a place for a result. */
} run_course;

/* Sets an error if going on from the checkpoint would train on the wrong thing, or train nothing that the command
 * asks for. */
void check_resume(const options *o, tk_context *tk, tk_checkpoint_info saved, const run_identity *now,
                  tk_loader_info data, run_course course);
/* Gives a notice for each other change that moves the numbers. */
void note_changes(const options *o, tk_checkpoint_info saved, const run_identity *now, tk_loader_info data,
                  run_course course);
