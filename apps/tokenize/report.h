/* What the program says on standard error while it works: a line of progress, and the error that ends it. */
#pragma once

/* The time on a clock that never goes back. */
double seconds_now(void);

/* Draws the line of progress in place of the last one. It is for a terminal. */
void draw_progress(const char *line);
/* Moves on from that line, if there is one, so that other messages can follow. */
void end_progress(void);

/* Prints an error, and exits with 1. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
