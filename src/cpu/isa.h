/* The vector kernels of one instruction set, as tasks for the thread pool. */
#pragma once
#include "base/threads.h"
#include "device/kernels.h"

/* A product is cut into blocks of at most ROWS x COLUMNS results, and k into slices of at most DEPTH. Each thread
 * packs for itself and k is never shared out, so the bits do not depend on the cut or on the number of threads. */
enum { TKI_GEMM_ROWS = 1056, TKI_GEMM_COLUMNS = 384, TKI_GEMM_DEPTH = 384, TKI_GEMM_BAND = 48 };
/* Attention works on this many queries and keys at a time. */
enum { TKI_QUERY_BLOCK = 256, TKI_KEY_BLOCK = 128 };
/* Floats of scratch memory for each thread: enough for either of the two. */
enum { TKI_SCRATCH = 15 << 16 };

/* A kernel's arguments, and the cut of its rows x columns into tasks. */
typedef struct tki_job {
    const void *args;
    int64_t rows, columns;
    int64_t task_rows, task_columns;
    float *scratch; /* [threads, TKI_SCRATCH] */
    void *results;  /* one for each task, where a kernel has them */
} tki_job;

typedef struct tki_share {
    int64_t row, rows, column, columns;
} tki_share;

static inline tki_share tki_job_share(const void *job_pointer, int64_t task) {
    const tki_job *job = (const tki_job *)job_pointer;
    int64_t across = tki_ceil_div(job->columns, job->task_columns);
    int64_t row = task / across * job->task_rows, column = task % across * job->task_columns;
    tki_share part = {row, tki_min(job->task_rows, job->rows - row), column,
                      tki_min(job->task_columns, job->columns - column)};
    return part;
}

static inline const void *tki_job_args(const void *job) { return ((const tki_job *)job)->args; }
static inline float *tki_job_scratch(const void *job, int thread) {
    return ((const tki_job *)job)->scratch + (int64_t)thread * TKI_SCRATCH;
}

/* out[columns] = the sum of pieces[count, columns], whose rows are `stride` apart. */
typedef struct tki_sum_pieces_args {
    const float *pieces;
    int64_t count, stride;
    tki_view out;
} tki_sum_pieces_args;

typedef struct tki_isa {
    const char *name;
    int64_t tile_rows, tile_columns;
    tki_task_fn map, sum_pieces, matmul, norm, norm_backward, embed, embed_backward;
    tki_task_fn attention, attention_backward, cross_entropy, measure, adam;
    tki_task_fn decode, rope, gate, combine, combine_backward, merge;
    tki_task_fn row_product, attention_dq, attention_dkv;
} tki_isa;

enum { TKI_MOST_ISAS = 3 };

/* Lists the instruction sets that this processor can run, best first, and returns their number. */
TKI_API int tki_usable_isas(const tki_isa *isas[TKI_MOST_ISAS]);
