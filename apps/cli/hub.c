/* Decides where a model comes from: from an earlier call, from the Hub, or from the cache alone. The other files are:
 *
 *     hub_name       the forms of names, commits, ETags and file names
 *     hub_settings   the environment variables
 *     hub_cache      the cache's layout and its locks
 *     hub_contents   the files that trainkit reads
 *     hub_job        the state of one call, and its messages
 *     hub_fetch      a commit's files, by way of hub_download, hub_api, hub_http, hub_checksum and hub_progress */
#define _POSIX_C_SOURCE 200809L
#include "hub.h"

#include "flags.h"
#include "hub_contents.h"
#include "hub_fetch.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* A model that this process has found. It keeps that commit, even if the branch moves on. */
typedef struct found_model {
    struct found_model *older;
    hub_name name;
    const char *commit, *folder;
    hub_files files;
} found_model;

static found_model *newest_model;
/* Ranks may be threads. They take turns, so all but the first find the model in the list. */
static pthread_mutex_t models_mutex = PTHREAD_MUTEX_INITIALIZER;

static bool starts_with_folder(const char *path) {
    char first[sizeof(hub_name)];
    snprintf(first, sizeof first, "%.*s", (int)strcspn(path, "/"), path);
    struct stat status;
    return stat(first, &status) == 0 && S_ISDIR(status.st_mode);
}

bool is_hub_name(const char *path) {
    hub_name name;
    if (!path || !hub_parse_name(path, &name)) return false;
    const char *extension = strrchr(path, '.');
    if (extension && strcmp(extension, ".json") == 0) return false; /* a tokenizer's file that is missing */
    struct stat status;
    return lstat(path, &status) != 0 && !starts_with_folder(path);
}

/* ---- Choosing the commit ---- */

/* The commit that the cache has for the order, whether or not its snapshot is complete. It may be NULL. */
static const char *recorded_commit(const hub_job *job, hub_order order) {
    return order.commit ? order.commit : hub_read_ref(job->cache, job->name.revision);
}

/* Does without the Hub. `obstacle` says why. */
static const char *use_cache_alone(hub_job *job, hub_order order, const char *obstacle) {
    if (order.cached_commit) return order.cached_commit;
    const char *commit = recorded_commit(job, order);
    if (commit && hub_is_complete(hub_snapshot_of(job->cache, commit), HUB_SMALL_FILES)) {
        hub_fail(job, "the cache %s lacks some of the model's files, and %s", job->settings.cache, obstacle);
    } else {
        hub_fail(job, "there is no such folder here and no such model in the cache %s, and %s", job->settings.cache,
                 obstacle);
    }
    return NULL;
}

#ifdef TRAINKIT_CURL
static const char *use_hub(hub_job *job, hub_order order) {
    const char *commit = hub_fetch(job, order);
    if (commit || !order.cached_commit) return commit;
    /* Another rank may succeed in the download that failed here, and the two would then have different models. That
     * cannot happen in a cache that takes no writes. */
    if (job->cache_is_behind && !job->cache_is_read_only) return NULL;
    hub_notice(job, "using commit %.7s from the cache: %s", order.cached_commit, job->problem);
    return order.cached_commit;
}
#else
static const char *use_hub(hub_job *job, hub_order order) {
    return use_cache_alone(job, order,
                           "a download from the Hub needs libcurl and libcrypto; install them (libcurl4-openssl-dev "
                           "and libssl-dev on Debian) and build again from clean");
}
#endif

/* The commit whose snapshot has the files, or NULL. `earlier` is the same model with only its small files, or NULL. */
static const char *provide_files(hub_job *job, hub_files files, const found_model *earlier) {
    job->settings = hub_read_settings(job->memory);
    if (!job->settings.cache) {
        hub_fail(job, "there is no such folder here, and no home folder for the Hub's cache; set HF_HOME");
        return NULL;
    }
    job->cache = hub_cache_of(job->memory, job->settings.cache, job->name.repo);

    hub_order order = {.files = files};
    if (earlier) {
        order.commit = earlier->commit;
        order.has_small_files = true;
    } else if (hub_is_commit(job->name.revision)) {
        order.commit = job->name.revision;
    }
    const char *recorded = recorded_commit(job, order);
    if (recorded && hub_is_complete(hub_snapshot_of(job->cache, recorded), files)) order.cached_commit = recorded;

    if (earlier && order.cached_commit) return order.cached_commit;
    if (job->settings.offline) return use_cache_alone(job, order, "HF_HUB_OFFLINE forbids asking the Hub");
    return use_hub(job, order);
}

/* ---- Remembering it ---- */

static const found_model *find_earlier(const hub_name *name) {
    for (const found_model *model = newest_model; model; model = model->older)
        if (strcmp(model->name.repo, name->repo) == 0 && strcmp(model->name.revision, name->revision) == 0)
            return model;
    return NULL;
}

static const found_model *remember(const hub_job *job, const char *commit, hub_files files) {
    found_model *model = kept_memory(sizeof *model);
    model->older = newest_model;
    model->name = job->name;
    model->commit = formatted("%s", commit);
    model->folder = formatted("%s", hub_snapshot_of(job->cache, commit).folder);
    model->files = files;
    newest_model = model;
    return model;
}

/* On failure it prints the error, and returns NULL. */
static const found_model *find_model(const char *given, hub_files files) {
    arena memory = {0};
    hub_job job = {.memory = &memory, .given = given};
    hub_parse_name(given, &job.name);
    const found_model *earlier = find_earlier(&job.name);
    if (earlier && (earlier->files == HUB_ALL_FILES || files == HUB_SMALL_FILES)) return earlier;

    const found_model *model = NULL;
    const char *commit = provide_files(&job, files, earlier);
    if (commit) {
        model = remember(&job, commit, files);
    } else {
        print_error("%s: %s", given, job.problem);
    }
    arena_clear(&memory);
    return model;
}

const char *model_folder(const char *path, hub_files files) {
    if (!is_hub_name(path)) return path;
    pthread_mutex_lock(&models_mutex);
    const found_model *model = find_model(path, files);
    pthread_mutex_unlock(&models_mutex);
    if (!model) exit(1);
    return model->folder;
}
