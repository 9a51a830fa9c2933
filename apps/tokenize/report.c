/* Progress and errors share standard error, so an error first ends the line that progress has left open. */
#define _POSIX_C_SOURCE 200809L
#include "report.h"

#include "apps/cli/flags.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { LONGEST_MESSAGE = 2048 };
enum { QUIET_SECONDS = 1, SECONDS_BETWEEN_LINES = 10 };
#define SECONDS_BETWEEN_REDRAWS 0.1

static atomic_bool line_is_open; /* Any thread may fail. */
static double next_progress;     /* the time from which it is due; 0 until that is first asked */

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool is_progress_due(void) {
    if (next_progress == 0) next_progress = seconds_now() + QUIET_SECONDS;
    return seconds_now() >= next_progress;
}

void show_progress(const char *line) {
    if (isatty(STDERR_FILENO)) {
        fprintf(stderr, "\r%s\033[K", line);
        line_is_open = true;
        next_progress = seconds_now() + SECONDS_BETWEEN_REDRAWS;
    } else {
        fprintf(stderr, "%s\n", line);
        next_progress = seconds_now() + SECONDS_BETWEEN_LINES;
    }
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
