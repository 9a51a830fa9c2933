/* Progress and errors share standard error, so an error first ends the line that progress has left open. */
#define _POSIX_C_SOURCE 200809L
#include "report.h"

#include "apps/cli/flags.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { LONGEST_MESSAGE = 2048 };

static atomic_bool line_is_open; /* Any thread may fail. */

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void draw_progress(const char *line) {
    fprintf(stderr, "\r%s\033[K", line);
    line_is_open = true;
}

void end_progress(void) {
    if (line_is_open) fputc('\n', stderr);
    line_is_open = false;
}

void fail(const char *format, ...) {
    char message[LONGEST_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    end_progress();
    print_error("%s", message);
    exit(1);
}
