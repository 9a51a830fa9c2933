/* Attention over sequences of unequal length, by the tasks that serve samples of one length. */
#pragma once
#include "cpu/isa.h"

/* The arguments of such a job. Its rows are the heads of all sequences, and its columns the longest one's positions. */
typedef struct tki_ragged_job {
    const tki_attention_args *args;
    tki_task_fn regular; /* the task for a call that has no sequences */
} tki_ragged_job;

/* Runs the regular task as if its sequence were the whole call. A part past the sequence's end has nothing to do. */
TKI_API void tki_cpu_ragged_task(const void *job, int64_t task, int thread);
