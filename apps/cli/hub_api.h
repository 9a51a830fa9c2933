/* What the Hub's answers mean: a file's description, the reason for a refusal, and whether to ask again. */
#pragma once
#include "hub_http.h"
#include "hub_job.h"

/* How often a request is made before it is given up. */
enum { HUB_MOST_TRIES = 5 };

/* What the Hub says about a file. The commit and the ETag have been checked, and are safe in a path. */
typedef struct hub_file {
    const char *name;
    bool exists;
    const char *commit; /* NULL if the file does not exist and the server does not say in which commit it looked */
    const char *etag;   /* its SHA-256 if it is kept in Git LFS, and otherwise git's SHA-1 of it */
    int64_t size;       /* -1 if the server does not say */
} hub_file;

const char *hub_file_url(const hub_job *job, const char *revision, const char *name);
/* Asks about a file, up to `tries` times. That the file does not exist is no failure. */
bool hub_describe_file(hub_job *job, const char *revision, const char *name, int tries, hub_file *file);

/* Each sets the job's problem, and returns false. The first is for a reply that brought no file. */
bool hub_fail_with_reply(hub_job *job, const char *name, const hub_reply *reply);
bool hub_fail_as_unknown(hub_job *job);

/* Gives a notice and sleeps, for longer after each of the failures in a row. */
void hub_wait_to_retry(const hub_job *job, const char *name, const hub_reply *reply, int failures);
