/* Brings a model's files from the Hub into the cache, all from one commit. */
#pragma once
#include "hub.h"
#include "hub_job.h"

typedef struct hub_order {
    hub_files files;
    const char *commit;        /* the one to fetch, or NULL for the one that the job's revision now stands for */
    bool has_small_files;      /* those of that commit have been fetched already */
    const char *cached_commit; /* of a complete snapshot that could serve instead, or NULL */
} hub_order;

/* Returns the commit, whose snapshot then has the files. On failure it returns NULL and sets the job's problem. Like
 * all that it calls on the network, it is compiled only with TRAINKIT_CURL. */
const char *hub_fetch(hub_job *job, hub_order order);
