/* A download holds its blob's lock throughout. It adds to the blob's incomplete file, which outlives a failure or a
 * killed process, so that the next one resumes it. That file gets the blob's name only when its hash is the ETag. */
#define _POSIX_C_SOURCE 200809L
#define _DARWIN_C_SOURCE /* Without this, macOS hides O_NOFOLLOW. */
#include "hub_download.h"

#ifdef TRAINKIT_CURL
#include "hub_checksum.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct download {
    hub_job *job;
    hub_file file;
    int descriptor; /* of the incomplete file, positioned at its end */
    int64_t bytes;  /* that it has */
    bool resumed;   /* they did not all come in one answer */
    /* The rest is about the present request. */
    bool body_started;
    bool body_misfits; /* it starts at the wrong byte, or goes past the file's size */
    int write_error;   /* a value of errno, or 0 */
} download;

/* ---- Writing the incomplete file ---- */

static bool start_over(download *d) {
    d->bytes = 0;
    d->resumed = false;
    return ftruncate(d->descriptor, 0) == 0 && lseek(d->descriptor, 0, SEEK_SET) == 0;
}

static bool append(download *d, const char *bytes, int64_t count) {
    while (count > 0) {
        const ssize_t written = write(d->descriptor, bytes, (size_t)count);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return false;
        bytes += written;
        count -= written;
        d->bytes += written;
    }
    return true;
}

static bool take_piece(void *context, const hub_reply *reply, const char *bytes, int64_t count) {
    download *d = context;
    if (!d->body_started) {
        d->body_started = true;
        const bool ignores_range = reply->status == 200 && d->bytes > 0;
        if (ignores_range && !start_over(d)) d->write_error = errno;
        if (reply->status == 206 && reply->range_start != d->bytes) d->body_misfits = true;
    }
    if (d->file.size >= 0 && count > d->file.size - d->bytes) d->body_misfits = true;
    if (d->write_error || d->body_misfits) return false;
    if (!append(d, bytes, count)) d->write_error = errno;
    return !d->write_error;
}

static void show_progress(void *context) {
    download *d = context;
    hub_show_progress(&d->job->progress, d->bytes);
}

/* ---- Requests ---- */

/* Each request starts at the Hub, since the URL of its CDN is valid only for a while. */
static hub_reply request_rest(download *d) {
    hub_job *job = d->job;
    const char *url = hub_file_url(job, d->file.commit, d->file.name);
    const hub_receiver receiver = {.take = take_piece, .tick = show_progress, .context = d};
    d->resumed = d->bytes > 0;
    d->body_started = false;
    d->body_misfits = false;
    hub_start_progress(&job->progress, job->name.repo, d->file.name, d->bytes, d->file.size);
    hub_reply reply = hub_get(job->client, url, d->bytes, receiver);
    hub_end_progress(&job->progress, d->bytes);
    return reply;
}

/* Asks until the server has no more to give. Whether that is the right file is left to the hash. */
static bool receive_rest(download *d) {
    int64_t most_bytes = d->bytes;
    int failures = 0; /* since the download last got further than before */
    while (d->file.size < 0 || d->bytes < d->file.size) {
        hub_reply reply = request_rest(d);
        if (d->write_error) return hub_fail_to_store(d->job, d->file.name, d->write_error);
        const bool is_past_end = reply.status == 416 && d->resumed;
        if (d->body_misfits || is_past_end || d->bytes == d->file.size) break;
        if (!reply.failure && (reply.status == 200 || reply.status == 206)) {
            if (d->file.size < 0) break;
            reply.failure = "the answer ended before the file did";
            reply.is_transient = true;
        }
        if (d->bytes > most_bytes) {
            most_bytes = d->bytes;
            failures = 0;
        }
        failures++;
        if (!reply.is_transient || failures == HUB_MOST_TRIES) return hub_fail_with_reply(d->job, d->file.name, &reply);
        hub_wait_to_retry(d->job, d->file.name, &reply, failures);
    }
    return true;
}

/* ---- Verification ---- */

/* Completes the incomplete file, and finds whether it has the right hash. */
static bool receive_and_verify(download *d, bool *is_right) {
    if (!receive_rest(d)) return false;
    const char *hash = hub_hash_file(d->job->memory, d->descriptor, d->file.etag);
    if (!hash) return hub_fail(d->job, "cannot compute the hash of %s: %s", d->file.name, strerror(errno));
    *is_right = strcmp(hash, d->file.etag) == 0;
    return true;
}

static bool complete_blob(download *d, hub_lock lock) {
    hub_job *job = d->job;
    const char *name = d->file.name;
    d->bytes = lseek(d->descriptor, 0, SEEK_END);
    if (d->bytes < 0) return hub_fail_to_store(job, name, errno);
    d->resumed = d->bytes > 0;

    bool is_right = false;
    if (!receive_and_verify(d, &is_right)) return false;
    if (!is_right && d->resumed) {
        hub_notice(job, "the resumed download of %s is damaged, so it starts again", name);
        if (!start_over(d)) return hub_fail_to_store(job, name, errno);
        if (!receive_and_verify(d, &is_right)) return false;
    }
    if (!is_right) {
        unlink(lock.incomplete_path);
        return hub_fail(job, "the download of %s is damaged: its hash is not %s", name, d->file.etag);
    }
    /* Nobody verifies a blob again, so a crash must not leave its name without its contents. */
    if (fsync(d->descriptor) != 0) return hub_fail_to_store(job, name, errno);
    if (rename(lock.incomplete_path, lock.blob_path) == 0) return true;
    /* Where locks hold only within a machine, another machine may have written the same bytes, and renamed the file. */
    if (errno == ENOENT && access(lock.blob_path, F_OK) == 0) return true;
    return hub_fail_to_store(job, name, errno);
}

/* ---- Under the lock ---- */

static int open_incomplete_file(const char *path) {
    const int flags = O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC;
    const int descriptor = open(path, flags, 0666);
    if (descriptor >= 0 || errno != EACCES) return descriptor;
    /* Another user of a shared cache may have left it. */
    unlink(path);
    return open(path, flags, 0666);
}

static bool download_blob(hub_job *job, hub_file file, hub_lock lock) {
    download d = {.job = job, .file = file};
    d.descriptor = open_incomplete_file(lock.incomplete_path);
    if (d.descriptor < 0) return hub_fail_to_store(job, file.name, errno);
    const bool done = complete_blob(&d, lock);
    close(d.descriptor);
    return done;
}

static bool add_to_snapshot(hub_job *job, hub_snapshot snapshot, hub_file file, hub_lock lock) {
    /* Whoever held the lock before may have done all of it. */
    if (hub_snapshot_has(snapshot, file.name)) return true;
    const bool has_blob = access(lock.blob_path, F_OK) == 0;
    if (!has_blob && !download_blob(job, file, lock)) return false;
    if (!hub_link_blob(snapshot, file.etag, file.name)) return hub_fail_to_store(job, file.name, errno);
    return true;
}

bool hub_download(hub_job *job, hub_snapshot snapshot, hub_file file) {
    hub_lock lock;
    bool locked = hub_lock_blob(snapshot, file.etag, false, &lock);
    if (!locked && errno == EWOULDBLOCK) {
        if (!job->said_waiting) hub_notice(job, "waiting for another process, which is downloading it");
        job->said_waiting = true;
        locked = hub_lock_blob(snapshot, file.etag, true, &lock);
    }
    if (!locked) return hub_fail_to_store(job, file.name, errno);
    const bool done = add_to_snapshot(job, snapshot, file, lock);
    hub_unlock_blob(lock);
    return done;
}
#endif
