/* One model's part of huggingface_hub's cache:
 *
 *     models--ORG--NAME/blobs/ETAG               a file's contents, named by their hash
 *     models--ORG--NAME/blobs/ETAG.incomplete    as much of them as has been downloaded
 *     models--ORG--NAME/snapshots/COMMIT/FILE    a relative link to a blob, or the file itself if links are impossible
 *     models--ORG--NAME/refs/REVISION            the commit that a branch or a tag last stood for
 *     models--ORG--NAME/.no_exist/COMMIT/FILE    an empty file, which says that the commit has no such file
 *     .locks/models--ORG--NAME/ETAG.lock         held with flock by whoever writes that blob
 *
 * Callers pass only texts that have the forms of hub_name.h. A function that fails sets errno. */
#pragma once
#include "arena.h"

typedef struct hub_cache {
    arena *memory; /* for the paths that these functions make */
    const char *folder, *lock_folder;
} hub_cache;

/* A commit's folder in the cache. It need not exist yet. */
typedef struct hub_snapshot {
    hub_cache cache;
    const char *commit, *folder;
} hub_snapshot;

/* Neither of these touches the disk. */
hub_cache hub_cache_of(arena *memory, const char *root, const char *repo);
hub_snapshot hub_snapshot_of(hub_cache cache, const char *commit);

/* The commit that is recorded for a branch or a tag, or NULL. */
const char *hub_read_ref(hub_cache cache, const char *revision);
/* Records it in one step. Nothing is written if it is recorded already. */
bool hub_write_ref(hub_cache cache, const char *revision, const char *commit);

const char *hub_snapshot_path(hub_snapshot snapshot, const char *file);
bool hub_snapshot_has(hub_snapshot snapshot, const char *file);
bool hub_is_marked_missing(hub_snapshot snapshot, const char *file);
/* A mark only saves a request, so a failure to make it is ignored. */
void hub_mark_missing(hub_snapshot snapshot, const char *file);

/* The right to write one blob. */
typedef struct hub_lock {
    int descriptor;              /* -1 on a file system that has no locks */
    const char *blob_path;       /* which exists only once it is whole and verified */
    const char *incomplete_path; /* where to download it; without locks, each process has its own */
} hub_lock;

/* Makes the folders that a download needs, and takes the blob's lock. If another process has that and `wait` is false,
 * it fails with EWOULDBLOCK. The system releases the lock of a process that dies. */
bool hub_lock_blob(hub_snapshot snapshot, const char *etag, bool wait, hub_lock *lock);
void hub_unlock_blob(hub_lock lock);
/* Makes a blob, whose lock is held, that file of the snapshot. */
bool hub_link_blob(hub_snapshot snapshot, const char *etag, const char *file);
