/* A rank's memory and work, from the real code on the shape-only backend. */
#pragma once
#include "options.h"

typedef struct plan {
    int64_t parameters, trained;
    int64_t peaks[TK_MEMORY_HOST + 1];
    tk_work work; /* of a step */
} plan;

/* For the first rank of a pipeline's stage, which is its fullest. Errors are set on `tk`. */
plan make_plan(const options *o, tk_context *tk, tk_gpt_desc gpt, int stage);
