/* The CPU backend: its memory, its threads, and how each kernel is split into tasks.
 *
 * A kernel here describes a job (isa.h), hands its tasks to the thread pool, and returns when all are done. The tasks
 * themselves are in cpu/vector, and come from the table of the instruction set that the device was opened with.
 *
 * The bits never depend on the number of threads. Most results are computed by one task alone. Where a sum crosses
 * tasks, the split depends on the shape alone, each task leaves a partial sum, and those pieces are then added in
 * order. */
#include "cpu/cpu.h"

#include "base/system.h"
#include "cpu/blas.h"
#include "cpu/blocking.h"
#include "cpu/casts.h"
#include "cpu/choice.h"
#include "cpu/each.h"
#include "cpu/ragged.h"
#include "cpu/route.h"

#include <stdio.h>

enum {
    TKI_MOST_THREADS = 1024,
    TKI_TASK_ELEMENTS = 1 << 14, /* about the least work that is worth a task */
    TKI_MOST_FLAT_TASKS = 256,   /* for one flat array */
    TKI_CPU_MOST_PIECES = 64,    /* of a sum over rows */
    TKI_CPU_SUM_COLUMNS = 1024   /* for one task of such a sum */
};

static tki_cpu *tki_cpu_of(const tki_device *device) { return (tki_cpu *)device->state; }
static const tki_vector_kernels *tki_vectors(const tki_device *device) { return tki_cpu_of(device)->isa.vectors; }

/* ---- The device and its memory ---- */

/* Aligns memory by asking for more. The allocator's own pointer is kept just in front of the aligned one. The rest of
 * what is skipped is never touched, so it takes no physical memory. */
static void *tki_cpu_allocate(tki_device *device, int64_t bytes, const char *what) {
    const int64_t alignment = bytes < TKI_HUGE_PAGE ? (int64_t)TKI_ALIGNMENT : (int64_t)TKI_HUGE_PAGE;
    char *raw = (char *)tki_alloc_raw(device->env, bytes + alignment, what);
    if (!raw) return NULL;
    char *aligned = raw + (alignment - (int64_t)((uintptr_t)raw % (uintptr_t)alignment));
    memcpy(aligned - sizeof raw, &raw, sizeof raw);
    tki_prefer_huge_pages(aligned, bytes);
    return aligned;
}

static void tki_cpu_release(tki_device *device, void *memory) {
    void *raw = NULL;
    if (memory) memcpy(&raw, (char *)memory - sizeof raw, sizeof raw);
    tki_free(device->env, raw);
}

static void tki_cpu_open(tki_device *device, tki_device_options options) {
    if (options.threads < 0 || options.threads > TKI_MOST_THREADS)
        tki_fail(device->env, "%d threads were asked for; the most is %d", options.threads, TKI_MOST_THREADS);
    if (options.ordinal || options.stream) tki_fail(device->env, "a device number or a stream was given for the CPU");
    tki_cpu *cpu = (tki_cpu *)tki_alloc(device->env, 1, sizeof *cpu, "the CPU backend");
    device->state = cpu;
    if (!cpu) return;
    cpu->isa = tki_choose_isa(device->env, options.isa, options.precision);
    cpu->thread_count = options.threads ? options.threads : (int)tki_min(options.cores, TKI_MOST_THREADS);
    cpu->threads = tki_threads_open(device->env, cpu->thread_count);
    const int64_t bytes = (int64_t)sizeof(float) * TKI_SCRATCH * cpu->thread_count;
    cpu->scratch = (float *)tki_cpu_allocate(device, bytes, "the threads' scratch memory");
    if (!cpu->scratch) return; /* also after any error above, since allocation then fails */
    memset(cpu->scratch, 0, (size_t)bytes);
    const char *remark = cpu->isa.engine && options.precision != TK_BF16 ? " with its bf16 unit idle" : "";
    snprintf(device->description, sizeof device->description, "CPU (%s%s, %d thread%s)", cpu->isa.name, remark,
             cpu->thread_count, cpu->thread_count == 1 ? "" : "s");
}

static void tki_cpu_close(tki_device *device) {
    tki_cpu *cpu = tki_cpu_of(device);
    if (!cpu) return;
    tki_threads_close(device->env, cpu->threads);
    tki_cpu_release(device, cpu->scratch);
    tki_free(device->env, cpu);
}

static int64_t tki_cpu_available(tki_device *device) {
    (void)device;
    return tki_available_memory();
}

static double tki_cpu_lap(tki_device *device) {
    tki_cpu *cpu = tki_cpu_of(device);
    const double before = cpu->last_lap;
    cpu->last_lap = tki_seconds();
    return cpu->last_lap - before;
}

/* ---- Jobs ---- */

/* A job of one row, whose tasks are ranges of its columns. */
static tki_job tki_job_by_columns(const void *args, int64_t columns, int64_t task_columns) {
    return tki_job_grid(args, 1, columns, 1, task_columns);
}

/* Each task has enough rows to be worth it. Rows wider than any norm's are split too, to fit in scratch memory. */
static tki_job tki_job_by_rows(const void *args, int64_t rows, int64_t columns) {
    const int64_t task_rows = tki_ceil_div(TKI_TASK_ELEMENTS, columns);
    return tki_job_grid(args, rows, columns, task_rows, tki_min(columns, TKI_MAX_NORM_WIDTH));
}

/* The same for a sum over the rows, with few enough ranges of rows that each can leave a piece in the workspace. */
static tki_job tki_job_by_pieces(const void *args, int64_t rows, int64_t columns) {
    const int64_t most_pieces = tki_min(tki_most_pieces(rows), TKI_CPU_MOST_PIECES);
    tki_job job = tki_job_by_rows(args, rows, columns);
    job.task_rows = tki_max(job.task_rows, tki_ceil_div(rows, most_pieces));
    return job;
}

/* Each task has enough rows to be worth it, and a row is never split. */
static tki_job tki_job_by_whole_rows(const void *args, int64_t rows, int64_t row_elements) {
    return tki_job_grid(args, rows, 1, tki_ceil_div(TKI_TASK_ELEMENTS, row_elements), 1);
}

/* At most TKI_MOST_FLAT_TASKS ranges of a flat array. */
static tki_job tki_job_flat(const void *args, int64_t count) {
    return tki_job_by_columns(args, count, tki_round_up(tki_ceil_div(count, TKI_MOST_FLAT_TASKS), TKI_TASK_ELEMENTS));
}

/* A job that uses an engine, and its task function. */
typedef struct tki_engine_job {
    const tki_job *job;
    tki_task_fn task;
} tki_engine_job;

static void tki_cpu_engine_task(const void *engine_job, int64_t task, int thread) {
    const tki_engine_job *run = (const tki_engine_job *)engine_job;
    const tki_engine *engine = run->job->engine;
    if (engine->begin) engine->begin();
    run->task(run->job, task, thread);
    if (engine->end) engine->end();
}

/* Runs all of a job's tasks, and waits for them. */
static void tki_cpu_run(tki_device *device, tki_task_fn task, tki_job job) {
    const tki_cpu *cpu = tki_cpu_of(device);
    job.threads = cpu->thread_count;
    job.scratch = cpu->scratch;
    if (job.engine) {
        const tki_engine_job run = {&job, task};
        tki_threads_run(cpu->threads, tki_cpu_engine_task, &run, tki_job_task_count(&job));
    } else {
        tki_threads_run(cpu->threads, task, &job, tki_job_task_count(&job));
    }
}

/* Adds up the pieces that the job `producer` has left, which lie `stride` floats apart. `out` may be absent. */
static void tki_cpu_sum_pieces(tki_device *device, const tki_job *producer, const float *pieces, int64_t stride,
                               tki_view out) {
    if (!out.data) return;
    tki_sum_pieces_args args;
    args.pieces = pieces;
    args.count = tki_ceil_div(producer->rows, producer->task_rows);
    args.stride = stride;
    args.out = out;
    const tki_job job = tki_job_by_columns(&args, producer->columns, TKI_CPU_SUM_COLUMNS);
    tki_cpu_run(device, tki_vectors(device)->sum_pieces, job);
}

/* ---- The peak ---- */

typedef struct tki_spin_args {
    double (*spin)(int64_t rounds);
    int64_t rounds;
} tki_spin_args;

/* All tasks do the same work, and the first leaves its FLOPs in the job's results. */
static void tki_cpu_spin_task(const void *job, int64_t task, int thread) {
    const tki_spin_args *args = (const tki_spin_args *)tki_job_args(job);
    const double flops = args->spin(args->rounds);
    (void)thread;
    if (task == 0) *(double *)tki_job_results(job) = flops;
}

/* The best of a few trials on all threads at once. A trial grows until it is long enough to time. */
static double tki_cpu_peak(tki_device *device, tk_type type) {
    const double enough_seconds = 2e-3;
    const tki_cpu *cpu = tki_cpu_of(device);
    const tki_engine *engine = type == TK_BF16 ? cpu->isa.engine : NULL;
    tki_spin_args args = {engine ? engine->spin : cpu->isa.vectors->spin, 1 << 10};
    double flops = 0;
    tki_job job = tki_job_by_columns(&args, cpu->thread_count, 1);
    job.engine = engine;
    job.results = &flops;
    double best = 0;
    for (int trials = 0; trials < 5;) {
        const double start = tki_seconds();
        tki_cpu_run(device, tki_cpu_spin_task, job);
        const double seconds = tki_seconds() - start;
        if (seconds < enough_seconds) {
            args.rounds *= 2;
            continue;
        }
        best = fmax(best, flops * cpu->thread_count / seconds);
        trials++;
    }
    return best;
}

/* ---- Copies ---- */

/* The job's `args` are the source, or NULL for zeros, and its `results` are the destination. */
static void tki_cpu_copy_task(const void *job, int64_t task, int thread) {
    const tki_job_part part = tki_job_part_of(job, task);
    const char *from = (const char *)tki_job_args(job);
    char *to = (char *)tki_job_results(job);
    (void)thread;
    if (from) {
        memcpy(to + part.column, from + part.column, (size_t)part.columns);
    } else {
        memset(to + part.column, 0, (size_t)part.columns);
    }
}

static void tki_cpu_copy(tki_device *device, void *to, const void *from, int64_t bytes) {
    tki_job job = tki_job_flat(from, bytes);
    job.results = to;
    tki_cpu_run(device, tki_cpu_copy_task, job);
}

static void tki_cpu_zero(tki_device *device, void *memory, int64_t bytes) { tki_cpu_copy(device, memory, NULL, bytes); }

/* ---- Kernels that work row by row ---- */

static void tki_cpu_map(tki_device *device, const tki_map_args *args) {
    if (!args->column_sums.data) {
        tki_cpu_run(device, tki_vectors(device)->map, tki_job_by_rows(args, args->rows, args->columns));
        return;
    }
    tki_job job = tki_job_by_pieces(args, args->rows, args->columns);
    job.task_columns = tki_min(job.task_columns, TKI_CPU_SUM_COLUMNS);
    tki_cpu_run(device, tki_vectors(device)->map, job);
    tki_cpu_sum_pieces(device, &job, args->workspace, args->columns, args->column_sums);
}

static void tki_cpu_norm(tki_device *device, const tki_norm_args *args) {
    tki_cpu_run(device, tki_vectors(device)->norm, tki_job_by_rows(args, args->rows, args->columns));
}

static void tki_cpu_norm_backward(tki_device *device, const tki_norm_args *args) {
    const tki_job job = tki_job_by_pieces(args, args->rows, args->columns);
    tki_cpu_run(device, tki_vectors(device)->norm_backward, job);
    const tki_view sums[] = {args->dgain, args->dbias, args->dx_sums};
    const int64_t count = tki_norm_sums(args);
    for (int64_t i = 0; i < count; i++)
        tki_cpu_sum_pieces(device, &job, args->workspace + i * args->columns, count * args->columns, sums[i]);
}

static void tki_cpu_embed(tki_device *device, const tki_embed_args *args) {
    tki_cpu_run(device, tki_vectors(device)->embed, tki_job_by_rows(args, args->rows, args->columns));
}

static void tki_cpu_embed_backward(tki_device *device, const tki_embed_args *args) {
    const int64_t multiple = 32; /* whole cache lines in any type, so that threads do not write to the same one */
    const int64_t per_thread = tki_round_up(tki_ceil_div(args->columns, tki_cpu_of(device)->thread_count), multiple);
    const tki_job job = tki_job_by_columns(args, args->columns, tki_min(per_thread, TKI_SCRATCH));
    tki_cpu_run(device, tki_vectors(device)->embed_backward, job);
}

static void tki_cpu_rope(tki_device *device, const tki_rope_args *args) {
    const tki_job job = tki_job_by_whole_rows(args, args->rows, args->heads * args->head_size);
    tki_cpu_run(device, tki_vectors(device)->rope, job);
}

static void tki_cpu_gate(tki_device *device, const tki_gate_args *args) {
    tki_cpu_run(device, tki_vectors(device)->gate, tki_job_by_rows(args, args->rows, args->columns));
}

static void tki_cpu_combine(tki_device *device, const tki_combine_args *args) {
    tki_cpu_run(device, tki_vectors(device)->combine, tki_job_by_rows(args, args->tokens, args->columns));
}

static void tki_cpu_combine_backward(tki_device *device, const tki_combine_args *args) {
    const tki_job job = tki_job_by_whole_rows(args, args->tokens, args->active * args->columns);
    tki_cpu_run(device, tki_vectors(device)->combine_backward, job);
}

static void tki_cpu_cross_entropy(tki_device *device, const tki_cross_entropy_args *args) {
    tki_cpu_run(device, tki_vectors(device)->cross_entropy, tki_job_by_whole_rows(args, args->rows, args->padded));
}

static void tki_cpu_logit_stats(tki_device *device, const tki_soft_loss_args *args) {
    tki_cpu_run(device, tki_vectors(device)->logit_stats, tki_job_by_whole_rows(args, args->rows, args->padded));
}

static void tki_cpu_soft_loss(tki_device *device, const tki_soft_loss_args *args) {
    tki_cpu_run(device, tki_vectors(device)->soft_loss, tki_job_by_whole_rows(args, args->rows, args->padded));
}

static void tki_cpu_each(tki_device *device, const tki_each_args *args) {
    const int64_t terms = tki_each_count(args, true);
    const int64_t results = tki_each_count(args, false);
    /* Results along the last axis are computed side by side, which pays only if a task has several. */
    const int64_t least = args->out.step[TK_MAX_RANK - 1] != 0 ? 64 : 1;
    const int64_t per_task = tki_max(tki_ceil_div(TKI_TASK_ELEMENTS, terms), least);
    tki_cpu_run(device, tki_cpu_each_task, tki_job_by_columns(args, results, per_task));
}

/* ---- Matrix products ---- */

enum { TKI_FEW_ROWS = 16 };

/* Whether packing would cost more than it saves. In 16 bits it pays from two rows on, since it widens b only once. */
static bool tki_is_row_product(const tki_matmul_args *args) {
    if (!args->b_transposed || tki_is_fp8(args->a.type)) return false;
    return args->m == 1 || (args->m <= TKI_FEW_ROWS && args->a.type == TK_F32 && !args->a_transposed);
}

/* Splits the columns of a product of few rows into about four tasks for each thread, if that leaves each enough work.
 */
static tki_job tki_job_for_row_product(const tki_cpu *cpu, const tki_matmul_args *args) {
    const int64_t tasks_per_thread = 4;
    const int64_t widest_vector = 16;
    const int64_t most_columns = 2048;
    const int64_t worth_a_task = tki_ceil_div(TKI_TASK_ELEMENTS, args->k);
    const int64_t even_share = tki_ceil_div(args->n / tasks_per_thread, cpu->thread_count);
    const int64_t columns = tki_round_up(tki_max(worth_a_task, even_share), widest_vector);
    return tki_job_by_columns(args, args->n, tki_min(columns, most_columns));
}

/* Applies the epilogue, as a pass of its own, to a product that is already in the output. */
static void tki_cpu_epilogue_in_place(tki_device *device, const tki_matmul_args *args) {
    if (tki_epilogue_only_stores(&args->then)) return;
    tki_map_args pass = TK_ZERO;
    pass.rows = args->m;
    pass.columns = args->n;
    pass.x = args->then.out;
    pass.scale = 1;
    pass.then = args->then;
    tki_cpu_map(device, &pass);
}

/* A product takes one of four ways: vector/row_product.inc, an engine, a BLAS, or the tiles of vector/matmul.inc. */
static void tki_cpu_matmul(tki_device *device, const tki_matmul_args *args) {
    const tki_cpu *cpu = tki_cpu_of(device);
    if (tki_is_row_product(args)) {
        tki_cpu_run(device, cpu->isa.vectors->row_product, tki_job_for_row_product(cpu, args));
    } else if (cpu->isa.engine && args->a.type == TK_BF16) {
        tki_cpu_run(device, cpu->isa.vectors->engine_product,
                    tki_job_for_engine(args, cpu->isa.engine, cpu->thread_count));
    } else if (tki_blas_multiply(args)) {
        tki_cpu_epilogue_in_place(device, args);
    } else {
        tki_cpu_run(device, cpu->isa.vectors->matmul, tki_job_for_tiles(args, cpu->isa.vectors, cpu->thread_count));
    }
    if (args->norm) tki_cpu_norm(device, args->norm);
}

/* ---- Kernels that write FP8 ---- */

static void tki_cpu_quantize(tki_device *device, const tki_quantize_args *args) {
    tki_cpu_run(device, tki_cpu_quantize_task, tki_job_for_cast(args, args->rows, args->columns));
}

static void tki_cpu_norm_to_fp8(tki_device *device, const tki_norm_to_fp8_args *args) {
    const tki_cast_job cast = {args, tki_vectors(device)->norm};
    tki_cpu_run(device, tki_cpu_norm_to_fp8_task, tki_job_by_rows(&cast, args->norm.rows, args->norm.columns));
}

static void tki_cpu_gate_to_fp8(tki_device *device, const tki_gate_to_fp8_args *args) {
    const tki_cast_job cast = {args, tki_vectors(device)->gate};
    tki_cpu_run(device, tki_cpu_gate_to_fp8_task, tki_job_for_cast(&cast, args->gate.rows, args->gate.columns));
}

/* ---- Attention ---- */

/* Runs one of attention's tasks on each block of each head. The job's rows are the heads of all samples, and its
 * columns are the queries or, `by_keys`, the keys. */
static void tki_cpu_attend(tki_device *device, const tki_attention_args *args, tki_task_fn task, bool by_keys,
                           int64_t block) {
    const int64_t heads = by_keys ? args->kv_heads : args->heads;
    tki_job job = tki_job_grid(args, args->samples * heads, by_keys ? tki_key_count(args) : args->length, 1, block);
    const bool dy_is_bf16 = !args->dy.data || args->dy.type == TK_BF16;
    if (args->q.type == TK_BF16 && args->k.type == TK_BF16 && args->v.type == TK_BF16 && dy_is_bf16)
        job.engine = tki_cpu_of(device)->isa.engine;
    const tki_ragged_job ragged = {args, task};
    if (args->sequences) {
        job.args = &ragged;
        task = tki_cpu_ragged_task;
    }
    tki_cpu_run(device, task, job);
}

static void tki_cpu_attention(tki_device *device, const tki_attention_args *args) {
    tki_cpu_attend(device, args, tki_vectors(device)->attention, false, TKI_QUERY_BLOCK);
}

/* One pass over whole KV heads is the least work. Where that would leave a third of the threads idle, two passes over
 * smaller blocks are faster, though each forms the scores. Both ways give the same bits. */
static void tki_cpu_attention_backward(tki_device *device, const tki_attention_args *args) {
    const tki_cpu *cpu = tki_cpu_of(device);
    const int64_t full_samples = args->sequences ? args->sequence_rows / args->length : args->samples;
    const int64_t kv_heads = full_samples * args->kv_heads;
    const bool keeps_threads_busy = 3 * kv_heads > 2 * tki_round_up(kv_heads, cpu->thread_count);
    if (keeps_threads_busy || tki_key_count(args) <= TKI_KEY_BLOCK) {
        tki_cpu_attend(device, args, cpu->isa.vectors->attention_backward, true, tki_key_count(args));
        return;
    }
    if (args->dq.data) tki_cpu_attend(device, args, cpu->isa.vectors->attention_dq, false, TKI_QUERY_BLOCK);
    tki_cpu_attend(device, args, cpu->isa.vectors->attention_dkv, true, TKI_KEY_BLOCK);
}

static void tki_cpu_merge(tki_device *device, const tki_merge_args *args) {
    const tki_job job = tki_job_by_whole_rows(args, args->length, args->heads * args->head_size);
    tki_cpu_run(device, tki_vectors(device)->merge, job);
}

static void tki_cpu_decode(tki_device *device, const tki_decode_args *args) {
    tki_cpu_run(device, tki_vectors(device)->decode, tki_job_by_columns(args, args->samples * args->heads, 1));
}

/* ---- Kernels over flat arrays ---- */

static void tki_cpu_measure(tki_device *device, const tki_measure_args *args) {
    tki_totals *totals = args->totals;
    tki_totals by_task[TKI_MOST_FLAT_TASKS];
    for (; args; args = args->next) {
        tki_job job = tki_job_flat(args, args->count);
        job.results = by_task;
        const int64_t tasks = tki_job_task_count(&job);
        tki_cpu_run(device, tki_vectors(device)->measure, job);
        for (int64_t i = 0; i < tasks; i++) {
            totals->sum += by_task[i].sum;
            totals->zeros += by_task[i].zeros;
            totals->largest = (uint32_t)tki_max(totals->largest, by_task[i].largest);
        }
    }
}

/* values[count] = the initial weights from number `start` on. */
static void tki_cpu_draw_weights(float *values, const tki_init_args *args, int64_t start, int64_t count) {
    if (args->deviation == 0) {
        for (int64_t i = 0; i < count; i++) values[i] = args->mean;
        return;
    }
    if (args->uniform) {
        for (int64_t i = 0; i < count; i++) values[i] = tki_flat_draw(args->key, args->first + start + i);
    } else {
        tki_normals(values, args->key, args->first + start, count);
    }
    for (int64_t i = 0; i < count; i++) values[i] = args->mean + args->deviation * values[i];
}

static void tki_cpu_init_task(const void *job, int64_t task, int thread) {
    const tki_init_args *args = (const tki_init_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const int64_t end = part.column + part.columns;
    float *values = tki_job_scratch(job, thread);
    for (int64_t start = part.column; start < end; start += TKI_TASK_ELEMENTS) {
        const int64_t count = tki_min(TKI_TASK_ELEMENTS, end - start);
        tki_cpu_draw_weights(values, args, start, count);
        tki_weights_split(tki_weights_at(args->weights, start), values, count);
    }
}

static void tki_cpu_init(tki_device *device, const tki_init_args *args) {
    tki_cpu_run(device, tki_cpu_init_task, tki_job_flat(args, args->count));
}

static void tki_cpu_adam(tki_device *device, const tki_adam_args *args) {
    for (; args; args = args->next) tki_cpu_run(device, tki_vectors(device)->adam, tki_job_flat(args, args->count));
}

static void tki_cpu_momentum(tki_device *device, const tki_momentum_args *args) {
    tki_cpu_run(device, tki_vectors(device)->momentum, tki_job_flat(args, args->count));
}

static void tki_cpu_normalize(tki_device *device, const tki_normalize_args *args) {
    tki_cpu_run(device, tki_vectors(device)->normalize, tki_job_flat(args, args->count));
}

static void tki_cpu_descend(tki_device *device, const tki_descend_args *args) {
    tki_cpu_run(device, tki_vectors(device)->descend, tki_job_flat(args, args->count));
}

#define TKI_CPU_ENTRY(name, type) tki_cpu_##name,

const tk_backend *tki_cpu_backend(void) {
    static const tk_backend table = {TKI_BACKEND_VERSION,
                                     tki_cpu_open,
                                     tki_cpu_close,
                                     tki_cpu_available,
                                     tki_cpu_allocate,
                                     tki_cpu_release,
                                     tki_cpu_zero,
                                     tki_cpu_copy, /* upload */
                                     tki_cpu_copy, /* download */
                                     tki_cpu_copy,
                                     tki_cpu_lap,
                                     tki_cpu_peak,
                                     NULL, /* annotate */
                                     NULL, /* devices */
                                     NULL, /* transport */
                                     NULL, /* mover */
                                     TKI_KERNELS(TKI_CPU_ENTRY)};
    return &table;
}
