/* What cpu.c and the vector kernels have in common: jobs, block sizes, and the table of one instruction set.
 *
 * One call of a kernel is a job. Its work is a rectangle of rows x columns, whose meaning is up to the kernel, and
 * which is split into a grid of parts. A task computes one part on one thread, with that thread's scratch memory. */
#pragma once
#include "base/threads.h"
#include "cpu/engine.h"
#include "device/kernels.h"

/* The matrix product's blocking, which vector/matmul.inc explains. All but the depth are whole numbers of tiles. */
enum {
    TKI_GEMM_ROWS = 1056,   /* the most rows of a block of the result */
    TKI_GEMM_COLUMNS = 384, /* the most columns of a block */
    TKI_GEMM_DEPTH = 384,   /* the longest slice of k */
    TKI_GEMM_BAND = 48      /* the rows of a transposed a that are packed at once */
};

/* The same for a product on an engine, which vector/engine_product.inc explains. All are whole numbers of squares. */
enum {
    TKI_ENGINE_DEPTH = 1024, /* the longest slice of k */
    TKI_ENGINE_BAND = 128,   /* the rows of a transposed a that are packed at once */
    TKI_ENGINE_GROUP = 128   /* the columns that go through the epilogue at once, from the first-level cache */
};

/* Slices are about equal, so that the last is not tiny. */
static inline int64_t tki_engine_slice_depth(int64_t k) {
    return tki_round_up(tki_ceil_div(k, tki_ceil_div(k, TKI_ENGINE_DEPTH)), TKI_SQUARE);
}

/* Which operand of a product a stored matrix is, and how it lies. */
typedef enum tki_operand_form {
    TKI_FORM_A,            /* [m, k] */
    TKI_FORM_TRANSPOSED_A, /* [k, m] */
    TKI_FORM_B,            /* [k, n] */
    TKI_FORM_TRANSPOSED_B  /* [n, k] */
} tki_operand_form;

static inline bool tki_k_is_rows(tki_operand_form form) { return form == TKI_FORM_TRANSPOSED_A || form == TKI_FORM_B; }

/* Attention works on this many queries and keys at a time. */
enum { TKI_QUERY_BLOCK = 256, TKI_KEY_BLOCK = 128 };

/* Floats of scratch memory for each thread. That is enough for a block of a product, for attention with the largest
 * head, and for six rows of the widest norm. */
enum { TKI_SCRATCH = 1 << 20 };

/* A long sum takes this many terms in fp32, and then adds them to a double. */
enum { TKI_FP32_SUM_TERMS = 4096 };

/* Leaves the bits of a float's magnitude. */
#define TKI_ALL_BUT_SIGN 0x7FFFFFFFU

typedef struct tki_job {
    const void *args;                /* the kernel's */
    int64_t rows, columns;           /* of all the work */
    int64_t task_rows, task_columns; /* of one task's part; those at the edges are smaller */
    int64_t threads;
    float *scratch;           /* [threads, TKI_SCRATCH] */
    const tki_engine *engine; /* for the job's products, or NULL if they are formed in fp32 */
    void *results;            /* an output that `args` does not name, such as each task's totals */
} tki_job;

typedef struct tki_job_part {
    int64_t row, rows;
    int64_t column, columns;
} tki_job_part;

/* A job of rows x columns, whose tasks have at most task_rows x task_columns. */
static inline tki_job tki_job_grid(const void *args, int64_t rows, int64_t columns, int64_t task_rows,
                                   int64_t task_columns) {
    tki_job job = TK_ZERO;
    job.args = args;
    job.rows = rows;
    job.columns = columns;
    job.task_rows = task_rows;
    job.task_columns = task_columns;
    return job;
}

static inline int64_t tki_job_task_count(const tki_job *job) {
    return tki_ceil_div(job->rows, job->task_rows) * tki_ceil_div(job->columns, job->task_columns);
}

/* Tasks are numbered along the rows of the grid. */
static inline tki_job_part tki_job_part_of(const void *job_pointer, int64_t task) {
    const tki_job *job = (const tki_job *)job_pointer;
    const int64_t tasks_across = tki_ceil_div(job->columns, job->task_columns);
    tki_job_part part;
    part.row = task / tasks_across * job->task_rows;
    part.rows = tki_min(job->task_rows, job->rows - part.row);
    part.column = task % tasks_across * job->task_columns;
    part.columns = tki_min(job->task_columns, job->columns - part.column);
    return part;
}

static inline const void *tki_job_args(const void *job) { return ((const tki_job *)job)->args; }
static inline void *tki_job_results(const void *job) { return ((const tki_job *)job)->results; }
static inline int64_t tki_job_threads(const void *job) { return ((const tki_job *)job)->threads; }
static inline const tki_engine *tki_job_engine(const void *job) { return ((const tki_job *)job)->engine; }
static inline float *tki_job_scratch(const void *job, int thread) {
    return ((const tki_job *)job)->scratch + (int64_t)thread * TKI_SCRATCH;
}

/* Whether an epilogue does nothing to the results but write them to its output, or add them to it. */
static inline bool tki_epilogue_only_stores(const tki_epilogue *then) {
    return !then->bias.data && !then->save_z.data && then->activation == TK_IDENTITY && !then->dropout.threshold &&
           !then->residual.data;
}

/* out[columns] = the sum of pieces[count, columns], whose rows are `stride` apart. */
typedef struct tki_sum_pieces_args {
    const float *pieces;
    int64_t count, stride;
    tki_view out;
} tki_sum_pieces_args;

/* The task functions that are compiled for each instruction set. */
#define TKI_VECTOR_TASKS(X) \
    X(map)                  \
    X(sum_pieces)           \
    X(matmul)               \
    X(engine_product)       \
    X(row_product)          \
    X(norm)                 \
    X(norm_backward)        \
    X(embed)                \
    X(embed_backward)       \
    X(attention)            \
    X(attention_backward)   \
    X(attention_dq)         \
    X(attention_dkv)        \
    X(merge)                \
    X(decode)               \
    X(rope)                 \
    X(gate)                 \
    X(combine)              \
    X(combine_backward)     \
    X(cross_entropy)        \
    X(logit_stats)          \
    X(soft_loss)            \
    X(measure)              \
    X(adam)                 \
    X(momentum)             \
    X(normalize)            \
    X(descend)

#define TKI_VECTOR_TASK_FIELD(name) tki_task_fn name;

/* The kernels of cpu/vector, as compiled for one width of vector. */
typedef struct tki_vector_kernels {
    int64_t tile_rows, tile_columns; /* of the matrix product's register tile */
    double (*spin)(int64_t rounds);  /* as an engine's, for fp32 multiply-adds */
    TKI_VECTOR_TASKS(TKI_VECTOR_TASK_FIELD)
} tki_vector_kernels;

/* What bf16 products gain by an engine on this processor, against fp32 by the vector kernels. */
typedef enum tki_engine_gain {
    TKI_NO_GAIN,       /* It is used only if it is asked for by name. */
    TKI_REPORTED_GAIN, /* Others have measured one, so it is the default for bf16. */
    TKI_MEASURED_GAIN  /* Our own whole steps are faster, so bf16 is the faster precision too. */
} tki_engine_gain;

/* An instruction set, as users choose it. */
typedef struct tki_isa {
    const char *name;
    const tki_vector_kernels *vectors;
    const tki_engine *engine; /* optional */
    tki_engine_gain gain;
} tki_isa;

enum { TKI_MOST_ISAS = 5 };

/* Lists the instruction sets whose vectors this processor has, best first, and returns their number. Whether an engine
 * is usable is left to the caller, since asking that can change the process. */
TKI_API int tki_list_isas(tki_isa isas[TKI_MOST_ISAS]);

/* Whether the instruction set has no engine, or one that can be used. */
static inline bool tki_isa_usable(const tki_isa *isa) { return !isa->engine || isa->engine->usable(); }
