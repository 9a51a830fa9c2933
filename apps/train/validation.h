/* A validation: the loss on the held-out data, and the accuracy on multiple-choice questions. */
#pragma once
#include "data.h"
#include "multiple_choice.h"

typedef struct validator {
    const options *o; /* as fitted to the data and the memory */
    learner l;
    const feeds *data;
    int64_t batches;  /* the most that are taken from the held-out data */
    float *log_probs; /* of one such batch's targets */
    multiple_choice questions;
} validator;

typedef struct validation {
    bool complete;  /* If not, it was interrupted or there was nothing to do, and all else is zero. */
    tk_score score; /* It has no samples if there is no held-out data. */
    bool has_bits_per_byte;
    double bits_per_byte;
    const multiple_choice *questions; /* NULL if there are none; its scores last until the next validation */
    accuracy accuracy;
} validation;

/* Is asked on every rank together before each batch. It gets the loader that the batch will come from, or NULL. */
typedef struct stop_check {
    bool (*must_stop)(void *user, tk_loader *loader);
    void *user;
} stop_check;

/* Sets the held-out data's number of batches, and fits the questions, which have been read already, to the model. It
 * comes before memory is planned, and returns the positions of the longest question. */
int64_t plan_validation(validator *v, const options *o, tk_context *tk, const feeds *data, const tk_gpt_desc *gpt);
/* Gives it the model, and room for the batches that were planned. */
void ready_validator(validator *v, const options *sized, learner l);
bool has_validation(const validator *v);
/* On every rank together. */
validation run_validation(validator *v, stop_check check);
void close_validator(validator *v);

/* For a plan: runs the largest batches of a validation, as the first data-parallel rank would. */
void rehearse_validation(const options *o, learner l);
