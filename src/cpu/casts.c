/* Casts to FP8. The CPU has FP8 to serve as a reference, and gains no speed by it, so these are plain loops.
 *
 * A kernel that is fused with a cast runs its usual task on one part, with the second half of the thread's scratch
 * memory as an fp32 output, and then casts that. So it has the bits of the two kernels run one after the other. */
#include "cpu/casts.h"

enum { TKI_CAST_COLUMNS = 64 }; /* of a task's part */

tki_job tki_job_for_cast(const void *args, int64_t rows, int64_t columns) {
    return tki_job_grid(args, rows, columns, TKI_FP8_SUMMED_ROWS, TKI_CAST_COLUMNS);
}

/* *largest = max(*largest, value), while other threads do the same. A failed exchange updates `seen`. */
static void tki_cpu_atomic_max(uint32_t *largest, uint32_t value) { /* NOLINT(readability-non-const-parameter) */
    uint32_t seen = 0;
    while (seen < value) {
        if (__atomic_compare_exchange_n(largest, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return;
    }
}

/* A result [rows, columns] that is being written in FP8. */
typedef struct tki_cast {
    tki_fp8_output fp8;
    int64_t rows, columns;
    tk_type rounded_to; /* the type that the result would have been stored in */
} tki_cast;

/* One element of a view, as it would be after it was stored in `type`. */
static float tki_element_as(tki_view x, int64_t row, int64_t column, tk_type type) {
    float value;
    tki_widen(&value, tki_view_at(x, row, column).data, x.type, 1);
    if (type == x.type) return value;
    uint32_t stored; /* room for any type */
    tki_narrow(&stored, type, &value, 1);
    tki_widen(&value, &stored, type, 1);
    return value;
}

/* Casts one part of the result, whose elements are `x`. The part that has the last row also writes the padding. */
static void tki_cast_part(const tki_cast *cast, tki_job_part part, tki_view x) {
    const tki_fp8_output fp8 = cast->fp8;
    const int64_t padded_rows = tki_round_up(cast->rows, TKI_FP8_MULTIPLE);
    uint32_t largest = 0;
    for (int64_t r = 0; r < part.rows; r++) {
        for (int64_t c = 0; c < part.columns; c++) {
            const float value = tki_element_as(x, r, c, cast->rounded_to);
            const uint8_t byte = tki_fp8_from(value * fp8.scale, fp8.type);
            largest = (uint32_t)tki_max(largest, tki_bits_of(value) & TKI_ALL_BUT_SIGN);
            if (fp8.plain) fp8.plain[(part.row + r) * cast->columns + part.column + c] = byte;
            if (fp8.transposed) fp8.transposed[(part.column + c) * padded_rows + part.row + r] = byte;
        }
    }
    tki_cpu_atomic_max(fp8.largest, largest);
    if (!fp8.transposed || part.row + part.rows < cast->rows) return;
    for (int64_t c = part.column; c < part.column + part.columns; c++)
        memset(fp8.transposed + c * padded_rows + cast->rows, 0, (size_t)(padded_rows - cast->rows));
}

void tki_cpu_quantize_task(const void *job, int64_t task, int thread) {
    const tki_quantize_args *args = (const tki_quantize_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const tki_cast cast = {args->fp8, args->rows, args->columns, args->x.type};
    (void)thread;
    tki_cast_part(&cast, part, tki_view_at(args->x, part.row, part.column));
}

/* Room for a part's results, clear of the scratch memory that the first task uses. */
static tki_view tki_room_for_results(const void *job, int thread, int64_t stride) {
    return tki_view_of(tki_job_scratch(job, thread) + TKI_SCRATCH / 2, TK_F32, stride);
}

/* Runs the first task, with arguments that describe this part alone. */
static void tki_run_first_task(const void *job, int thread, tki_job_part part, const void *part_args) {
    const tki_cast_job *cast_job = (const tki_cast_job *)tki_job_args(job);
    tki_job alone = tki_job_grid(part_args, part.rows, part.columns, part.rows, part.columns);
    alone.scratch = ((const tki_job *)job)->scratch;
    cast_job->first(&alone, 0, thread);
}

void tki_cpu_norm_to_fp8_task(const void *job, int64_t task, int thread) {
    const tki_norm_to_fp8_args *args = (const tki_norm_to_fp8_args *)((const tki_cast_job *)tki_job_args(job))->args;
    const tki_job_part part = tki_job_part_of(job, task);
    tki_norm_args norm = args->norm;
    norm.rows = part.rows;
    norm.x = tki_view_at(norm.x, part.row, 0);
    norm.stats += 2 * part.row;
    norm.y = tki_room_for_results(job, thread, norm.columns);
    tki_run_first_task(job, thread, part, &norm);
    const tki_cast cast = {args->fp8, args->norm.rows, norm.columns, norm.x.type};
    tki_cast_part(&cast, part, norm.y);
}

/* Casts a part of a gate's result, and leaves its column sums if they are wanted. */
static void tki_cast_gate_part(const tki_gate_to_fp8_args *args, tki_job_part part, tki_view results) {
    const tki_cast cast = {args->fp8, args->gate.rows, tki_gate_result_columns(&args->gate), args->gate.z.type};
    tki_cast_part(&cast, part, results);
    if (!args->sums) return;
    float *sums = args->sums + part.row / TKI_FP8_SUMMED_ROWS * cast.columns + part.column;
    for (int64_t c = 0; c < part.columns; c++) {
        sums[c] = 0;
        for (int64_t r = 0; r < part.rows; r++) sums[c] += tki_element_as(results, r, c, TK_F32);
    }
}

void tki_cpu_gate_to_fp8_task(const void *job, int64_t task, int thread) {
    const tki_gate_to_fp8_args *args = (const tki_gate_to_fp8_args *)((const tki_cast_job *)tki_job_args(job))->args;
    tki_job_part part = tki_job_part_of(job, task);
    const tki_view results = tki_room_for_results(job, thread, 2 * part.columns);
    tki_gate_args gate = args->gate;
    gate.rows = part.rows;
    gate.columns = part.columns;
    gate.z = tki_view_at(gate.z, part.row, part.column);
    gate.factor = tki_view_at(gate.factor, part.row, part.column);
    gate.dy = tki_view_at(gate.dy, part.row, part.column);
    gate.y = results; /* Each direction writes only its own of these two. */
    gate.dz = results;
    if (gate.dy.data && gate.factor.data) gate.dfactor = tki_view_at(results, 0, part.columns);
    tki_run_first_task(job, thread, part, &gate);

    tki_cast_gate_part(args, part, results);
    if (!gate.dfactor.data) return;
    part.column += args->gate.columns;
    tki_cast_gate_part(args, part, gate.dfactor);
}
