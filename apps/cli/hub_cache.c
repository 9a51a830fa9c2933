/* Other processes, Python's among them, read the cache without a lock. So whatever they could read appears in one step,
 * by rename or by symlink. */
#define _POSIX_C_SOURCE 200809L
#define _DARWIN_C_SOURCE /* Without this, macOS hides flock and O_NOFOLLOW. */
#include "hub_cache.h"

#include "hub_name.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

/* The group may take a lock too, whatever the umask. This is the mode that huggingface_hub gives its locks. */
enum { LOCK_MODE = 0664 };

hub_cache hub_cache_of(arena *memory, const char *root, const char *repo) {
    const char *slash = strchr(repo, '/');
    if (slash) repo = arena_format(memory, "%.*s--%s", (int)(slash - repo), repo, slash + 1);
    hub_cache cache = {.memory = memory};
    cache.folder = arena_format(memory, "%s/models--%s", root, repo);
    cache.lock_folder = arena_format(memory, "%s/.locks/models--%s", root, repo);
    return cache;
}

hub_snapshot hub_snapshot_of(hub_cache cache, const char *commit) {
    const char *folder = arena_format(cache.memory, "%s/snapshots/%s", cache.folder, commit);
    return (hub_snapshot){.cache = cache, .commit = commit, .folder = folder};
}

/* ---- Files and folders ---- */

static bool is_file(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

/* Makes every folder that is followed by a slash in the path. */
static bool make_folders_above(arena *memory, const char *path) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        const char *folder = arena_copy(memory, path, slash - path).bytes;
        if (access(folder, F_OK) == 0) continue;
        if (mkdir(folder, 0777) != 0 && errno != EEXIST) return false;
    }
    return true;
}

static bool write_file(arena *memory, const char *path, const char *text) {
    if (!make_folders_above(memory, path)) return false;
    FILE *file = fopen(path, "w");
    if (!file) return false;
    const bool written = fputs(text, file) >= 0;
    return fclose(file) == 0 && written;
}

/* A path beside this one that no other process uses, on any machine that shares the cache. */
static const char *private_path(arena *memory, const char *path, const char *extension) {
    struct utsname machine = {0};
    uname(&machine);
    return arena_format(memory, "%s.%.32s-%ld.%s", path, machine.nodename, (long)getpid(), extension);
}

/* An NFS client remembers for a while which names a folder lacks. Opening the folder makes it ask the server again. */
static void refresh_folder(const char *folder) {
    const int descriptor = open(folder, O_RDONLY | O_CLOEXEC);
    if (descriptor >= 0) close(descriptor);
}

/* ---- Refs ---- */

static const char *ref_path(hub_cache cache, const char *revision) {
    return arena_format(cache.memory, "%s/refs/%s", cache.folder, revision);
}

const char *hub_read_ref(hub_cache cache, const char *revision) {
    const char *text = read_whole_file(cache.memory, ref_path(cache, revision)).bytes;
    if (!text) return NULL;
    const char *commit = arena_copy(cache.memory, text, (int64_t)strcspn(text, "\r\n")).bytes;
    return hub_is_commit(commit) ? commit : NULL;
}

bool hub_write_ref(hub_cache cache, const char *revision, const char *commit) {
    const char *recorded = hub_read_ref(cache, revision);
    if (recorded && strcmp(recorded, commit) == 0) return true;
    const char *path = ref_path(cache, revision);
    const char *temporary = private_path(cache.memory, path, "tmp");
    /* Python would take a line end for a part of the commit. */
    if (write_file(cache.memory, temporary, commit) && rename(temporary, path) == 0) return true;
    const int problem = errno;
    unlink(temporary);
    errno = problem;
    return false;
}

/* ---- What a snapshot has and lacks ---- */

const char *hub_snapshot_path(hub_snapshot snapshot, const char *file) {
    return arena_format(snapshot.cache.memory, "%s/%s", snapshot.folder, file);
}

bool hub_snapshot_has(hub_snapshot snapshot, const char *file) { return is_file(hub_snapshot_path(snapshot, file)); }

static const char *mark_path(hub_snapshot snapshot, const char *file) {
    return arena_format(snapshot.cache.memory, "%s/.no_exist/%s/%s", snapshot.cache.folder, snapshot.commit, file);
}

bool hub_is_marked_missing(hub_snapshot snapshot, const char *file) { return is_file(mark_path(snapshot, file)); }

void hub_mark_missing(hub_snapshot snapshot, const char *file) {
    /* `hf cache` calls a model corrupted if it has no folder of snapshots. */
    if (!make_folders_above(snapshot.cache.memory, snapshot.folder)) return;
    write_file(snapshot.cache.memory, mark_path(snapshot, file), "");
}

/* ---- Blobs ---- */

static const char *blob_path(hub_cache cache, const char *etag) {
    return arena_format(cache.memory, "%s/blobs/%s", cache.folder, etag);
}

static int open_lock_file(const char *path) {
    const int flags = O_RDWR | O_NOFOLLOW | O_CLOEXEC;
    /* In a sticky folder, O_CREAT is refused for a file that another user owns. */
    const int existing = open(path, flags);
    if (existing >= 0 || errno != ENOENT) return existing;
    const int created = open(path, flags | O_CREAT, LOCK_MODE);
    if (created >= 0) fchmod(created, LOCK_MODE);
    return created;
}

/* Some versions of Python's filelock remove the file as they release it. A lock on that file then excludes no one. */
static bool was_removed(int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) return errno == ESTALE;
    return status.st_nlink == 0;
}

/* The descriptor of the locked file, or -1. */
static int lock_file(const char *path, bool wait) {
    for (;;) {
        const int descriptor = open_lock_file(path);
        if (descriptor < 0) return -1;
        const bool locked = flock(descriptor, wait ? LOCK_EX : LOCK_EX | LOCK_NB) == 0;
        const int problem = errno;
        if (locked && !was_removed(descriptor)) return descriptor;
        close(descriptor);
        errno = problem;
        if (!locked && problem != EINTR) return -1;
    }
}

bool hub_lock_blob(hub_snapshot snapshot, const char *etag, bool wait, hub_lock *lock) {
    arena *memory = snapshot.cache.memory;
    const char *lock_path = arena_format(memory, "%s/%s.lock", snapshot.cache.lock_folder, etag);
    lock->blob_path = blob_path(snapshot.cache, etag);
    if (!make_folders_above(memory, hub_snapshot_path(snapshot, ""))) return false;
    if (!make_folders_above(memory, lock->blob_path)) return false;
    if (!make_folders_above(memory, lock_path)) return false;

    lock->descriptor = lock_file(lock_path, wait);
    if (lock->descriptor >= 0) {
        lock->incomplete_path = arena_format(memory, "%s.incomplete", lock->blob_path);
    } else if (errno == ENOSYS || errno == ENOLCK || errno == ENOTSUP) {
        /* Where flock is not implemented, Python takes the file's existence to mean that the lock is held. */
        if (errno == ENOSYS) unlink(lock_path);
        lock->incomplete_path = private_path(memory, lock->blob_path, "incomplete");
    } else {
        return false;
    }
    refresh_folder(blob_path(snapshot.cache, ""));
    refresh_folder(snapshot.folder);
    return true;
}

void hub_unlock_blob(hub_lock lock) {
    if (lock.descriptor >= 0) {
        close(lock.descriptor);
    } else {
        unlink(lock.incomplete_path); /* No other process would resume it. */
    }
}

bool hub_link_blob(hub_snapshot snapshot, const char *etag, const char *file) {
    const char *path = hub_snapshot_path(snapshot, file);
    const char *target = arena_format(snapshot.cache.memory, "../../blobs/%s", etag);
    if (symlink(target, path) == 0) return true;
    if (errno == EEXIST) {
        if (is_file(path)) return true;
        /* It is a link to some other blob, which has been deleted. */
        return unlink(path) == 0 && symlink(target, path) == 0;
    }
    const bool has_no_links = errno == EPERM || errno == ENOTSUP || errno == ENOSYS;
    return has_no_links && rename(blob_path(snapshot.cache, etag), path) == 0;
}
