/* One compilation or rendering of a template: its memory, its limits and its error.
 *
 * An error leaves the interpreter at once, by longjmp. That leaks nothing, because all memory comes from an arena.
 * Time is counted in steps rather than seconds, so a template fails in the same way on every machine. */
#pragma once
#include "apps/cli/arena.h"

#include <setjmp.h>

enum {
    JINJA_MOST_DEPTH = 500,  /* of statements, expressions, calls and values, all taken together */
    JINJA_BYTES_PER_STEP = 8 /* Reading or copying this many bytes counts as one step. */
};

typedef struct jinja_limits {
    int64_t steps;
    int64_t memory, output; /* in bytes */
} jinja_limits;

typedef struct jinja_run {
    arena *memory;
    jinja_limits most;
    int64_t steps, bytes_taken;
    int depth;
    int line;          /* the template's line that an error names, or 0 for none */
    const char *error; /* It lies in the arena. */
    jmp_buf on_error;
} jinja_run;

/* Calls `work`, and returns whether it ended without an error. The functions below may only be called inside it. */
bool jinja_try(jinja_run *run, void (*work)(jinja_run *run, void *context), void *context);

_Noreturn void jinja_fail(jinja_run *run, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* A copy of a text's start, for the %s of a message. */
const char *jinja_excerpt(jinja_run *run, tk_bytes text);

/* Zeroed memory for `count` items. */
void *jinja_take(jinja_run *run, int64_t count, int64_t item_size);
/* An array that has room for `needed` items, and starts with the `*capacity` items of the old one. */
void *jinja_grow(jinja_run *run, void *items, int64_t *capacity, int64_t needed, int64_t item_size);

static inline void jinja_spend(jinja_run *run, int64_t steps) {
    run->steps += steps;
    if (run->steps > run->most.steps)
        jinja_fail(run, "the template takes more than %lld steps", (long long)run->most.steps);
}

static inline void jinja_spend_on_bytes(jinja_run *run, int64_t bytes) {
    jinja_spend(run, 1 + bytes / JINJA_BYTES_PER_STEP);
}

/* Every recursion passes through these two, which keeps the interpreter within a small stack. */
static inline void jinja_descend(jinja_run *run) {
    jinja_spend(run, 1);
    if (++run->depth > JINJA_MOST_DEPTH)
        jinja_fail(run, "macros, expressions or values are nested more than %d levels deep", JINJA_MOST_DEPTH);
}

static inline void jinja_ascend(jinja_run *run) { run->depth--; }
