/* What a model's steps keep from one to the next, so that a step of a shape that has been seen allocates nothing. */
#pragma once
#include "model/model.h"
#include "train/actions.h"

/* One micro-batch in one chunk, from its forward pass until its input's gradient has left. */
typedef struct tki_chunk_run {
    tk_tape *tape;
    tki_boundary in, out;
} tki_chunk_run;

typedef struct tki_trainer {
    tki_object object;

    /* These are step.c's. */
    double *rounds; /* the rounds that have to run; see tki_plan_rounds */
    int64_t round_capacity;
    double term_means[TKI_MOST_LOSS_TERMS]; /* of the auxiliary losses, in the latest batch that was trained on */

    /* These are pipeline.c's. */
    tki_actions actions; /* this stage's, for a step of that many micro-batches */
    int64_t planned_micro_batches;
    tki_chunk_run *chunk_runs; /* [micro-batches, this stage's chunks] */
    int64_t chunk_run_capacity;
} tki_trainer;

/* Gives the model its trainer, unless it has one. Returns false on failure. */
TKI_API bool tki_need_trainer(tk_model *model);
