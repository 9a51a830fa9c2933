/* Formulas on the CPU. */
#pragma once
#include "cpu/isa.h"

/* A task is a run of the results, which are the job's columns. */
TKI_API void tki_cpu_each_task(const void *job, int64_t task, int thread);
