/* A rank's memory and work, from the real code on the shape-only backend. */
#pragma once
#include "options.h"

typedef struct plan {
    int64_t parameters, trained;
    int64_t peaks[TK_MEMORY_HOST + 1];
    int64_t nccl; /* the bytes to leave free for NCCL, beside the peak */
    tk_work work; /* of a step */
} plan;

/* For the first rank of a pipeline's stage, which is its fullest. Errors are set on `tk`. */
plan make_plan(const options *o, tk_context *tk, tk_gpt_desc gpt, int stage);

enum { MOST_STAGES = 64 };

/* That of the stage with the highest peak, but with the most host memory of any. `stages` gets them all, or is NULL. */
plan fullest_plan(const options *o, tk_context *tk, tk_gpt_desc gpt, plan stages[MOST_STAGES]);
