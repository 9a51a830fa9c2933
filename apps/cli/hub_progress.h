/* Shows on stderr how a download is going: a redrawn line on a terminal, and an occasional line in a log. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* It starts as all zero, and serves all the files of one model, so that many short downloads count as a long one. */
typedef struct hub_progress {
    const char *repo, *file;
    int64_t size;        /* of the file, or -1 if that is unknown */
    int64_t first_bytes; /* that the file had when this transfer started */
    double started, next_line;
    bool on_terminal;
    bool shown; /* this transfer has been shown */
} hub_progress;

/* These three frame one transfer. `bytes` is how much of the file is there. Nothing is shown for a quick download. */
void hub_start_progress(hub_progress *progress, const char *repo, const char *file, int64_t bytes, int64_t size);
void hub_show_progress(hub_progress *progress, int64_t bytes);
void hub_end_progress(hub_progress *progress, int64_t bytes);

/* Seconds on a clock that never goes back. */
double hub_seconds(void);
