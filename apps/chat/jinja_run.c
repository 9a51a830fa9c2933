/* Errors and counted memory. */
#include "jinja_run.h"

#include <string.h>

enum { MOST_EXCERPT_BYTES = 1000 };

bool jinja_try(jinja_run *run, void (*work)(jinja_run *run, void *context), void *context) {
    if (setjmp(run->on_error)) return false;
    work(run, context);
    return true;
}

void jinja_fail(jinja_run *run, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    run->error = arena_vformat(run->memory, format, arguments);
    va_end(arguments);
    if (run->line) run->error = arena_format(run->memory, "line %d: %s", run->line, run->error);
    longjmp(run->on_error, 1);
}

const char *jinja_excerpt(jinja_run *run, tk_bytes text) {
    const int64_t count = text.count < MOST_EXCERPT_BYTES ? text.count : MOST_EXCERPT_BYTES;
    return arena_copy(run->memory, text.bytes, count).bytes;
}

void *jinja_take(jinja_run *run, int64_t count, int64_t item_size) {
    int64_t bytes;
    if (__builtin_mul_overflow(count, item_size, &bytes) || bytes > run->most.memory - run->bytes_taken)
        jinja_fail(run, "the template needs more than %lld MiB of memory", (long long)(run->most.memory >> 20));
    run->bytes_taken += bytes;
    return arena_take(run->memory, bytes);
}

void *jinja_grow(jinja_run *run, void *items, int64_t *capacity, int64_t needed, int64_t item_size) {
    if (items && needed <= *capacity) return items;
    const int64_t larger = needed > 2 * *capacity ? needed : 2 * *capacity;
    void *grown = jinja_take(run, larger, item_size);
    if (items) memcpy(grown, items, (size_t)(*capacity * item_size));
    *capacity = larger;
    return grown;
}
