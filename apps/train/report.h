/* What the trainer shows on standard output. */
#pragma once
#include "curve.h"
#include "metrics.h"

/* Sums over some steps. */
typedef struct tally {
    double loss, seconds, samples, tokens, flops;
    int64_t steps, losses, skipped;
} tally;

typedef struct report {
    const options *o;
    tk_context *tk;
    metrics files;
    bool silent; /* on every rank but the first */
    bool terminal;
    int64_t steps, last_step;
    double peak; /* FLOP/s, or 0 */
    double started, drawn, last_loss;
    tally recent, averaged, all; /* since the last line of progress, since the last of averages, and since the start */
    curve losses;
} report;

/* For the steps after `done`, up to `steps`. */
report open_report(const options *o, tk_context *tk, int64_t done, int64_t steps);
/* Whether a step gets a line of progress. */
bool is_logged(const report *r, int64_t step);
void report_step(report *r, const step_record *record);
void report_validation(report *r, int64_t step, totals so_far, const validation *result);
void report_memory(report *r, const char *when);
/* A line of text, in the place of the progress bar. */
void report_line(report *r, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The same for a line that must be seen. It goes to stderr if standard output has lost its reader. */
void report_parting(report *r, const char *line);
/* The averages and the loss curve. */
void report_end(report *r);
/* With --ci: prints the three metrics and, if `judged`, sets an error for one that misses its threshold. */
void report_ci(report *r, double seconds, bool judged);
void close_report(report *r);
/* Prints an error to stderr, with the flag that would mend it if there is one. */
void report_error(const options *o, const tk_context *tk);

/* A tk_watch_fn that prints the array's statistics. `user` is the context. */
void report_array(void *user, tk_array array);

typedef struct short_text {
    char text[32];
} short_text;
short_text size_text(int64_t bytes); /* "1.50 GiB" */
const char *precision_name(const options *o);
