/* The state of one call of model_folder, and how its parts report problems. */
#pragma once
#include "hub_cache.h"
#include "hub_name.h"
#include "hub_progress.h"
#include "hub_settings.h"

typedef struct hub_job {
    arena *memory;
    const char *given; /* the name as the user wrote it, which starts every message */
    hub_name name;
    hub_settings settings;
    hub_cache cache;
    struct hub_client *client; /* open only while files are fetched */
    hub_progress progress;
    const char *problem;     /* why the last step failed */
    bool found_on_hub;       /* the Hub has answered with a commit of the model */
    bool cache_is_behind;    /* the Hub is known to have a commit or a file that the cache lacks */
    bool cache_is_read_only; /* a write was refused */
    bool said_waiting;       /* the notice about another process's download has been given */
} hub_job;

/* Sets the job's problem, and returns false. */
bool hub_fail(hub_job *job, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The same for a file that cannot be written to the cache. `error` is a value of errno. */
bool hub_fail_to_store(hub_job *job, const char *file, int error);
/* Prints a notice about the model, on rank 0 only. */
void hub_notice(const hub_job *job, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* A text from a server, as a message may quote it: short, printable and without the token. */
const char *hub_quotable(const hub_job *job, const char *text);
