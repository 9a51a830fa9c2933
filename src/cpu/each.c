#include "cpu/each.h"

enum { TKI_EACH_RUN = 256 };

/* `count` elements along the last axis, from offset `at` on. */
static void tki_each_load(float *to, const tki_strided *x, int64_t at, int64_t count) {
    const int64_t step = x->step[TK_MAX_RANK - 1];
    if (!x->data || x->type == TK_I32) {
        for (int64_t i = 0; i < count; i++, at += step)
            to[i] = x->data ? (float)((const int32_t *)x->data)[at] : x->constant + (float)at;
    } else if (x->type == TK_F32 && step != 1) {
        for (int64_t i = 0; i < count; i++) to[i] = ((const float *)x->data)[at + i * step];
    } else {
        const tki_weights all = {x->data, x->remainders, x->type};
        for (int64_t i = 0, run = step == 1 ? count : 1; i < count; i += run) {
            const tki_weights from = tki_weights_at(all, at + i * step);
            if (from.master) tki_weights_join(to + i, from, run);
            if (!from.master) tki_widen(to + i, from.data, from.type, run);
        }
    }
}

static void tki_each_store(const tki_each_args *args, int64_t at, float *values, int64_t count) {
    const tki_strided *out = &args->out;
    const int64_t step = out->step[TK_MAX_RANK - 1];
    const tki_weights all = {out->data, out->remainders, out->type};
    float before[TKI_EACH_RUN];
    if (args->accumulate) tki_each_load(before, out, at, count);
    for (int64_t i = 0; args->accumulate && i < count; i++) values[i] += before[i];
    for (int64_t i = 0, run = step == 1 && out->type != TK_I32 ? count : 1; i < count; i += run) {
        const tki_weights to = tki_weights_at(all, at + i * step);
        if (to.type == TK_I32) *(int32_t *)to.data = (int32_t)values[i];
        if (to.master) tki_weights_split(to, values + i, run);
        if (!to.master && to.type != TK_I32) tki_narrow(to.data, to.type, values + i, run);
    }
}

/* The commonest formulas get whole runs with no branch, which a compiler turns into vectors. */
static void tki_each_run(const tki_each_args *args, const int64_t at[4], int64_t count, float in[3][TKI_EACH_RUN]) {
    const int formula = args->derivative ? (int)TKI_FORMULAS : args->formula;
    const int operands = formula <= TKI_COPY ? 1 : formula <= TKI_AT_LEAST ? 2 : 3;
    for (int i = 0; i < operands; i++) tki_each_load(in[i], &args->in[i], at[i], count);
    if (formula == TKI_ADD && count == TKI_EACH_RUN) {
        for (int i = 0; i < TKI_EACH_RUN; i++) in[0][i] += in[1][i];
    } else if (formula == TKI_MULTIPLY && count == TKI_EACH_RUN) {
        for (int i = 0; i < TKI_EACH_RUN; i++) in[0][i] *= in[1][i];
    } else if (formula != TKI_COPY) {
        for (int64_t i = 0; i < count; i++)
            in[0][i] = tki_formula_at(args->formula, args->derivative, in[0][i], in[1][i], in[2][i]);
    }
}

/* A run lies along the last axis, so it is several results or several terms of one. Terms are folded in order. */
void tki_cpu_each_task(const void *job, int64_t task, int thread) {
    const tki_each_args *args = (const tki_each_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t terms = tki_each_count(args, true), last = args->size[TK_MAX_RANK - 1];
    const bool along_terms = !args->out.step[TK_MAX_RANK - 1];
    float in[3][TKI_EACH_RUN] = {{0}};
    double folds[TKI_EACH_RUN];
    (void)thread;
    for (int64_t result = part.column, end = result + part.columns, results, at[4]; result < end; result += results) {
        results = along_terms ? 1 : tki_min(tki_min(TKI_EACH_RUN, last - result % last), end - result);
        for (int64_t term = 0, run; term < terms; term += along_terms ? run : 1) {
            run = along_terms ? tki_min(TKI_EACH_RUN, last - term % last) : results;
            tki_each_offsets(args, result, term, at);
            tki_each_run(args, at, run, in);
            for (int64_t i = 0; terms > 1 && i < run; i++) {
                double *fold = &folds[along_terms ? 0 : i];
                const bool first = !term && !(along_terms && i);
                *fold = first ? in[0][i] : args->largest ? tki_larger_of((float)*fold, in[0][i]) : *fold + in[0][i];
            }
        }
        for (int64_t i = 0; terms > 1 && i < results; i++) in[0][i] = (float)folds[i];
        tki_each_offsets(args, result, 0, at);
        tki_each_store(args, at[3], in[0], results);
    }
}
