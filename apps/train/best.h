/* The checkpoint with the lowest held-out loss, and early stopping. */
#pragma once
#include "checkpoints.h"

typedef struct best {
    tk_saver *saver; /* NULL if the run keeps no best checkpoint */
    const char *folder;
    const char *course; /* tells this run and its held-out data from any others, whose losses cannot be compared */
    int64_t step;       /* 0 until there is one */
    double loss;
} best;

/* Finds what an earlier start of this run has kept. `held_out` is the fingerprint of the validation's data. */
best open_best(const checkpoints *c, const run_identity *identity, uint64_t held_out);
/* Saves the run if that loss is the lowest so far, and returns whether it was. */
bool keep_if_best(best *b, const checkpoints *c, int64_t step, double loss, const health *h);
/* Whether so many validations in a row, up to this step, have found no lower loss. */
bool is_out_of_patience(const best *b, int64_t step, int64_t validation_freq, int64_t patience);
const char *path_of_best(const best *b);
/* Takes the run back to the best checkpoint. */
void load_best(const best *b, const checkpoints *c);
