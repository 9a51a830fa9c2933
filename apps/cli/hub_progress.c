/* Any rank may be the one that downloads, so these lines are not notices, which only rank 0 prints. */
#define _POSIX_C_SOURCE 200809L
#include "hub_progress.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

typedef struct pace {
    double before_first_line, between_lines; /* in seconds */
} pace;

static pace pace_of(const hub_progress *progress) {
    if (progress->on_terminal) return (pace){.before_first_line = 1, .between_lines = 0.2};
    return (pace){.before_first_line = 5, .between_lines = 30};
}

double hub_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void print_line(const hub_progress *progress, int64_t bytes, double now) {
    char amount[64];
    if (progress->size > 0) {
        const int percent = (int)(100.0 * (double)bytes / (double)progress->size);
        snprintf(amount, sizeof amount, "%d%% of %.1f MB", percent, (double)progress->size / 1e6);
    } else {
        snprintf(amount, sizeof amount, "%.1f MB", (double)bytes / 1e6);
    }
    const double speed = (double)(bytes - progress->first_bytes) / 1e6 / (now - progress->started);
    if (progress->on_terminal) {
        /* A line that wraps cannot be redrawn, so this one keeps within 80 columns. */
        fprintf(stderr, "\rdownloading %.34s: %s, %.1f MB/s\033[K", progress->file, amount, speed);
    } else {
        fprintf(stderr, "downloading %s of %s: %s, %.1f MB/s\n", progress->file, progress->repo, amount, speed);
    }
}

void hub_start_progress(hub_progress *progress, const char *repo, const char *file, int64_t bytes, int64_t size) {
    const bool is_first = !progress->file;
    progress->repo = repo;
    progress->file = file;
    progress->size = size;
    progress->first_bytes = bytes;
    progress->started = hub_seconds();
    progress->shown = false;
    if (is_first) {
        progress->on_terminal = isatty(STDERR_FILENO);
        progress->next_line = progress->started + pace_of(progress).before_first_line;
    }
}

void hub_show_progress(hub_progress *progress, int64_t bytes) {
    if (bytes < progress->first_bytes) progress->first_bytes = 0; /* The server has started again. */
    const double now = hub_seconds();
    /* A transfer's first moments say nothing about its speed, and a small file is over by then. */
    const double shortest_transfer = 0.2;
    if (now < progress->next_line || now - progress->started < shortest_transfer) return;
    print_line(progress, bytes, now);
    progress->shown = true;
    progress->next_line = now + pace_of(progress).between_lines;
}

void hub_end_progress(hub_progress *progress, int64_t bytes) {
    if (!progress->shown) return;
    print_line(progress, bytes, hub_seconds());
    if (progress->on_terminal) fputc('\n', stderr);
}
