/* What the trainer records in files: the metrics, TensorBoard's events, the scores of questions, and its flags. Only
 * rank 0 does. */
#pragma once
#include "speed.h"
#include "totals.h"
#include "validation.h"

#include <stdio.h>

typedef struct step_record {
    int64_t step; /* from 1 */
    double loss, lr, seconds;
    double samples, tokens, flops; /* on all ranks */
    int64_t consumed;
    totals so_far; /* with this step */
    tk_step_result result;
    tk_work work;          /* of this rank */
    const tk_model *model; /* has the auxiliary losses */

    bool logged; /* it gets a line of progress, and so has these: */
    double weight_norm;
    timers least, most; /* with --timers: seconds a step since the last such line */
} step_record;

typedef struct metrics {
    const options *o;
    tk_context *tk; /* takes the error if a file cannot be written */
    FILE *lines, *events, *scores;
    const char *unwritable; /* the first of those that could not be written */
    int reason;             /* its errno */
} metrics;

/* `first` is the first step that the run will take. */
metrics open_metrics(const options *o, tk_context *tk, int64_t first);
void record_step(metrics *m, const step_record *record, double peak);
void record_validation(metrics *m, int64_t step, totals so_far, const validation *result);
/* Sets an error if a write has failed. Recording never does, so that the run can save its work first. */
void check_metrics(const metrics *m);
void close_metrics(metrics *m);

/* Prints the JSON members that give peak bytes by kind, each after a comma. */
void print_peaks(FILE *file, const int64_t peaks[TK_MEMORY_HOST + 1]);
void print_work(FILE *file, tk_work work);
extern const char *const memory_kinds[TK_MEMORY_HOST + 1];

/* By the bits, which -Ofast cannot reason away. */
bool is_finite(double x);
/* tk_fail, with printf's format. */
void fail(tk_context *tk, const char *format, ...) __attribute__((format(printf, 2, 3)));
