/* The tasks of the CPU's kernels that write FP8. */
#pragma once
#include "cpu/isa.h"

/* The arguments of a job that runs another kernel's task, and casts its results. */
typedef struct tki_cast_job {
    const void *args;  /* the kernel's */
    tki_task_fn first; /* the task whose results are cast */
} tki_cast_job;

/* A job whose parts are small in both directions, so that a part's transpose stays in the cache. */
TKI_API tki_job tki_job_for_cast(const void *args, int64_t rows, int64_t columns);

/* This takes such a job. */
TKI_API void tki_cpu_quantize_task(const void *job, int64_t task, int thread);
/* This takes such a job too, over the gate's own columns, with a tki_cast_job as its arguments. */
TKI_API void tki_cpu_gate_to_fp8_task(const void *job, int64_t task, int thread);
/* This takes the norm's usual job, with a tki_cast_job as its arguments. */
TKI_API void tki_cpu_norm_to_fp8_task(const void *job, int64_t task, int thread);
