/* The tokens and the time that a run has behind it, over all of its starts. */
#pragma once
#include "trainkit.h"

typedef struct totals {
    int64_t tokens; /* the positions of all samples that were trained on, without padding */
    double seconds; /* on the wall clock */
} totals;

/* The totals of a run while it goes on. */
typedef struct running_totals {
    int64_t tokens;
    double earlier_seconds; /* of the run's earlier starts */
    double started;         /* the clock's reading at this start */
} running_totals;

/* Starts the clock, and goes on from a checkpoint's totals. `saved` is all zero for a new run. */
running_totals start_totals(tk_checkpoint_info saved, tk_loader_info data);
totals totals_now(const running_totals *running);
