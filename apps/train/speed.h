/* Where the time goes, and how much arithmetic it buys. */
#pragma once
#include "learner.h"

typedef enum phase { PHASE_DATA, PHASE_PASSES, PHASE_UPDATE, PHASE_VALIDATION, PHASE_CHECKPOINT, PHASES } phase;
extern const char *const phase_names[PHASES];

/* Seconds by phase. It starts as all zero. */
typedef struct timers {
    double spent[PHASES];
} timers;

double seconds_now(void);
/* work + times x more */
tk_work add_work(tk_work work, tk_work more, int64_t times);
/* Adds the time since *since to a phase, and moves *since on. With --timers it waits for the device first. */
void end_phase(const options *o, tk_context *tk, timers *t, phase p, double *since);
/* On every rank together: the least and the most over the ranks. */
void range_over_ranks(tk_context *tk, timers own, timers *least, timers *most);

/* Of the matrix products of a sample of that length, forward and backward, without masked scores or recomputation. */
typedef struct flop_rule {
    double per_token, per_pair;
    double per_pair_in_window; /* of the layers that have the window */
    int64_t window;
} flop_rule;

flop_rule flop_rule_of(const options *o, learner l, tk_gpt_desc gpt);
double flops_of(flop_rule rule, int64_t length);
/* Of all ranks' devices, for MFU; 0 if it is not known. */
double peak_flops(const options *o, tk_context *tk);
