/* Evaluates a formula over strided operands, in plain C.
 *
 * Elements are handled in runs along the last axis: a run of each operand is loaded into a buffer of floats, and the
 * formula is applied to the buffers. If the last axis is reduced, a run is several terms of one result. Otherwise it is
 * one term of several results. Either way, one task reduces each result, in the order of its terms, in a double. */
#include "cpu/each.h"

enum { TKI_EACH_RUN = 256, TKI_EACH_LAST_AXIS = TK_MAX_RANK - 1 };

/* Loads `count` elements of x along the last axis, from offset `at` on. */
static void tki_each_load(float *to, const tki_strided *x, int64_t at, int64_t count) {
    const int64_t step = x->step[TKI_EACH_LAST_AXIS];
    if (!x->data) {
        for (int64_t i = 0; i < count; i++) to[i] = x->constant + (float)(at + i * step);
    } else if (x->type == TK_I32) {
        for (int64_t i = 0; i < count; i++) to[i] = (float)((const int32_t *)x->data)[at + i * step];
    } else if (x->type == TK_F32 && step != 1) {
        for (int64_t i = 0; i < count; i++) to[i] = ((const float *)x->data)[at + i * step];
    } else {
        const tki_weights all = {x->data, x->remainders, x->type};
        const int64_t contiguous = step == 1 ? count : 1;
        for (int64_t i = 0; i < count; i += contiguous) {
            const tki_weights from = tki_weights_at(all, at + i * step);
            if (from.master) {
                tki_weights_join(to + i, from, contiguous);
            } else {
                tki_widen(to + i, from.data, from.type, contiguous);
            }
        }
    }
}

/* Writes or adds `count` values to the output along the last axis, from offset `at` on. It may change the values. */
static void tki_each_store(const tki_each_args *args, int64_t at, float *values, int64_t count) {
    const tki_strided *out = &args->out;
    const int64_t step = out->step[TKI_EACH_LAST_AXIS];
    if (args->accumulate) {
        float before[TKI_EACH_RUN];
        tki_each_load(before, out, at, count);
        for (int64_t i = 0; i < count; i++) values[i] += before[i];
    }
    if (out->type == TK_I32) {
        for (int64_t i = 0; i < count; i++) ((int32_t *)out->data)[at + i * step] = (int32_t)values[i];
        return;
    }
    const tki_weights all = {out->data, out->remainders, out->type};
    const int64_t contiguous = step == 1 ? count : 1;
    for (int64_t i = 0; i < count; i += contiguous) {
        const tki_weights to = tki_weights_at(all, at + i * step);
        if (to.master) {
            tki_weights_split(to, values + i, contiguous);
        } else {
            tki_narrow(to.data, to.type, values + i, contiguous);
        }
    }
}

/* How many of its inputs the formula reads. The formulas are listed in the order of that number. */
static int tki_each_input_count(const tki_each_args *args) {
    if (args->derivative != TKI_VALUE || args->formula > TKI_AT_LEAST) return 3;
    return args->formula > TKI_COPY ? 2 : 1;
}

/* Evaluates a run of `count` points, from the given term of the given result on. The values are left in in[0]. */
static void tki_each_evaluate(const tki_each_args *args, int64_t result, int64_t term, int64_t count,
                              float in[TKI_EACH_INPUTS][TKI_EACH_RUN]) {
    int64_t at[TKI_EACH_OPERANDS];
    tki_each_offsets(args, result, term, at);
    const int inputs = tki_each_input_count(args);
    for (int i = 0; i < inputs; i++) tki_each_load(in[i], &args->in[i], at[i], count);

    /* The commonest formulas have loops of a fixed length with no branch, which a compiler turns into vectors. */
    const bool value = args->derivative == TKI_VALUE;
    if (value && args->formula == TKI_COPY) return;
    if (value && args->formula == TKI_ADD && count == TKI_EACH_RUN) {
        for (int i = 0; i < TKI_EACH_RUN; i++) in[0][i] += in[1][i];
    } else if (value && args->formula == TKI_MULTIPLY && count == TKI_EACH_RUN) {
        for (int i = 0; i < TKI_EACH_RUN; i++) in[0][i] *= in[1][i];
    } else {
        for (int64_t i = 0; i < count; i++)
            in[0][i] = tki_formula_at(args->formula, args->derivative, in[0][i], in[1][i], in[2][i]);
    }
}

/* Takes one more term into a sum or a maximum. */
static double tki_each_reduce(const tki_each_args *args, double so_far, float term) {
    return args->largest ? tki_larger_of((float)so_far, term) : so_far + term;
}

/* Computes one result into in[0][0], where the last axis is reduced. */
static void tki_each_one_result(const tki_each_args *args, int64_t result, int64_t terms,
                                float in[TKI_EACH_INPUTS][TKI_EACH_RUN]) {
    const int64_t axis_size = args->size[TKI_EACH_LAST_AXIS];
    double reduced = 0;
    int64_t term = 0;
    while (term < terms) {
        const int64_t count = tki_min(TKI_EACH_RUN, axis_size - term % axis_size);
        tki_each_evaluate(args, result, term, count, in);
        if (terms == 1) return;
        reduced = term == 0 ? in[0][0] : tki_each_reduce(args, reduced, in[0][0]);
        for (int64_t i = 1; i < count; i++) reduced = tki_each_reduce(args, reduced, in[0][i]);
        term += count;
    }
    in[0][0] = (float)reduced;
}

/* Computes `count` neighbouring results into in[0], where the last axis is kept. */
static void tki_each_several_results(const tki_each_args *args, int64_t result, int64_t count, int64_t terms,
                                     float in[TKI_EACH_INPUTS][TKI_EACH_RUN]) {
    tki_each_evaluate(args, result, 0, count, in);
    if (terms == 1) return;
    double reduced[TKI_EACH_RUN];
    for (int64_t i = 0; i < count; i++) reduced[i] = in[0][i];
    for (int64_t term = 1; term < terms; term++) {
        tki_each_evaluate(args, result, term, count, in);
        for (int64_t i = 0; i < count; i++) reduced[i] = tki_each_reduce(args, reduced[i], in[0][i]);
    }
    for (int64_t i = 0; i < count; i++) in[0][i] = (float)reduced[i];
}

/* One point of an indexed copy. */
static void tki_each_copy_indexed(const tki_each_args *args, int64_t result, int64_t term) {
    int64_t at[TKI_EACH_OPERANDS];
    tki_each_offsets(args, result, term, at);
    const bool has_id = tki_each_follow_id(args, at);
    float value = 0;
    if (has_id) tki_each_load(&value, &args->in[0], at[0], 1);
    if (has_id || args->indexing == TKI_INDEXED_INPUT) tki_each_store(args, at[TKI_EACH_OUTPUT], &value, 1);
}

void tki_cpu_each_task(const void *job, int64_t task, int thread) {
    const tki_each_args *args = (const tki_each_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const int64_t end = part.column + part.columns;
    const int64_t terms = tki_each_count(args, true);
    if (args->indexing != TKI_NOT_INDEXED) {
        for (int64_t result = part.column; result < end; result++)
            for (int64_t term = 0; term < terms; term++) tki_each_copy_indexed(args, result, term);
        return;
    }
    const int64_t axis_size = args->size[TKI_EACH_LAST_AXIS];
    const bool last_axis_reduced = args->out.step[TKI_EACH_LAST_AXIS] == 0;
    float in[TKI_EACH_INPUTS][TKI_EACH_RUN] = {{0}};
    (void)thread;
    int64_t result = part.column;
    while (result < end) {
        int64_t count = 1;
        if (last_axis_reduced) {
            tki_each_one_result(args, result, terms, in);
        } else {
            count = tki_min(tki_min(TKI_EACH_RUN, axis_size - result % axis_size), end - result);
            tki_each_several_results(args, result, count, terms, in);
        }
        int64_t at[TKI_EACH_OPERANDS];
        tki_each_offsets(args, result, 0, at);
        tki_each_store(args, at[TKI_EACH_OUTPUT], in[0], count);
        result += count;
    }
}
