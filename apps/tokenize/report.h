/* What the program says on standard error while it works: a line of progress, and the error that ends it. */
#pragma once
#include <stdbool.h>

/* The time on a clock that never goes back. */
double seconds_now(void);

/* Whether it is time to show the progress again: several times a second on a terminal, and now and then in a log. It is
 * never due in the first second, so short work shows none. */
bool is_progress_due(void);
/* Shows a line of progress. On a terminal it takes the place of the last one. */
void show_progress(const char *line);
/* Moves on from that line, if there is one, so that other messages can follow. */
void end_progress(void);

/* Prints an error, and exits with 1. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
