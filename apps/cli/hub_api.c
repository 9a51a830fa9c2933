/* Everything is learnt from the headers of ENDPOINT/REPO/resolve/REVISION/FILE, which is all that some servers with the
 * Hub's interface offer. Those may also answer with a bare 404, both for a missing file and for a missing model. */
#define _POSIX_C_SOURCE 200809L
#include "hub_api.h"

#ifdef TRAINKIT_CURL
#include <string.h>
#include <time.h>

enum { LONGEST_WAIT = 60 }; /* in seconds, whatever Retry-After asks for */

const char *hub_file_url(const hub_job *job, const char *revision, const char *name) {
    text_builder escaped = {.memory = job->memory};
    for (const char *at = revision; *at; at++) {
        if (*at == '/' || *at == '+') {
            add_text(&escaped, arena_format(job->memory, "%%%02X", (unsigned)*at));
        } else {
            add_bytes(&escaped, at, 1);
        }
    }
    const char *endpoint = job->settings.endpoint;
    return arena_format(job->memory, "%s/%s/resolve/%s/%s", endpoint, job->name.repo, built_text(&escaped).bytes, name);
}

/* ---- Failures ---- */

static bool has_error_code(const hub_reply *reply, const char *code) {
    return reply->error_code && strcmp(reply->error_code, code) == 0;
}

static const char *reason_of(const hub_job *job, const hub_reply *reply) {
    if (reply->failure) return hub_quotable(job, reply->failure);
    if (!reply->error_message) return arena_format(job->memory, "HTTP status %d", reply->status);
    return arena_format(job->memory, "HTTP status %d: %s", reply->status, hub_quotable(job, reply->error_message));
}

static const char *advice_on_access(const hub_job *job) {
    if (job->settings.token) return "accept its licence on the Hub and set HF_TOKEN to a token that may read it";
    return "accept its licence on the Hub and set HF_TOKEN";
}

bool hub_fail_as_unknown(hub_job *job) {
    return hub_fail(job, "there is no such folder here, and no such model on the Hub; if it is private or gated, %s",
                    advice_on_access(job));
}

bool hub_fail_with_reply(hub_job *job, const char *name, const hub_reply *reply) {
    if (has_error_code(reply, "GatedRepo")) return hub_fail(job, "the model is gated; %s", advice_on_access(job));
    if (has_error_code(reply, "RevisionNotFound"))
        return hub_fail(job, "the model has no branch, tag or commit \"%s\" on the Hub", job->name.revision);
    if (reply->error_message && strcmp(reply->error_message, "Invalid credentials in Authorization header") == 0)
        return hub_fail(job, "there is no such folder here, and the Hub does not accept the token; set HF_TOKEN to a "
                             "valid one, or run `hf auth login`");
    const bool is_refused = !reply->failure && (reply->status == 401 || reply->status == 403);
    /* Once the Hub has shown the model, the name is no mistyped folder. */
    if (job->found_on_hub && is_refused)
        return hub_fail(job, "the Hub refuses %s (%s); if the model is gated, %s", name, reason_of(job, reply),
                        advice_on_access(job));
    if (job->found_on_hub) return hub_fail(job, "cannot download %s (%s)", name, reason_of(job, reply));
    /* The Hub does not tell a private model from a missing one. */
    if (is_refused || has_error_code(reply, "RepoNotFound")) return hub_fail_as_unknown(job);
    return hub_fail(job, "there is no such folder here, and the Hub cannot be reached (%s)", reason_of(job, reply));
}

void hub_wait_to_retry(const hub_job *job, const char *name, const hub_reply *reply, int failures) {
    int64_t seconds = (int64_t)1 << (failures - 1);
    if (reply->retry_after > seconds) seconds = reply->retry_after;
    if (seconds > LONGEST_WAIT) seconds = LONGEST_WAIT;
    hub_notice(job, "asking for %s again in %d s (%s)", name, (int)seconds, reason_of(job, reply));
    const struct timespec pause = {.tv_sec = (time_t)seconds};
    nanosleep(&pause, NULL);
}

/* ---- Descriptions ---- */

/* An ETag without its quotes, and without the W/ that a proxy may have put before them. */
static const char *bare_etag(arena *memory, const char *etag) {
    if (strncmp(etag, "W/", 2) == 0) etag += 2;
    const size_t length = strlen(etag);
    const bool is_quoted = length >= 2 && etag[0] == '"' && etag[length - 1] == '"';
    return is_quoted ? arena_copy(memory, etag + 1, (int64_t)length - 2).bytes : etag;
}

static bool read_commit(hub_job *job, const char *revision, const hub_reply *reply, hub_file *file) {
    if (!reply->commit)
        return hub_fail(job, "the server's answer has no X-Repo-Commit, so it is not from a Hub; check HF_ENDPOINT and "
                             "any proxy");
    if (!hub_is_commit(reply->commit))
        return hub_fail(job, "the Hub's commit is not a hash: \"%s\"", hub_quotable(job, reply->commit));
    if (hub_is_commit(revision) && strcmp(revision, reply->commit) != 0)
        return hub_fail(job, "the Hub offers %s from commit %s, and not from %s", file->name, reply->commit, revision);
    file->commit = reply->commit;
    job->found_on_hub = true;
    return true;
}

static bool read_description(hub_job *job, const hub_reply *reply, hub_file *file) {
    const char *etag = reply->linked_etag ? reply->linked_etag : reply->etag;
    file->etag = bare_etag(job->memory, etag ? etag : "");
    if (!hub_is_etag(file->etag))
        return hub_fail(job, "%s cannot be verified, since its ETag is not a hash: \"%s\"", file->name,
                        hub_quotable(job, file->etag));
    file->size = reply->linked_size;
    /* The length of a redirect is that of its own few words. */
    if (file->size < 0 && reply->status == 200) file->size = reply->length;
    file->exists = true;
    return true;
}

bool hub_describe_file(hub_job *job, const char *revision, const char *name, int tries, hub_file *file) {
    const char *url = hub_file_url(job, revision, name);
    hub_reply reply = hub_head(job->client, url);
    for (int failures = 1; reply.is_transient && failures < tries; failures++) {
        hub_wait_to_retry(job, name, &reply, failures);
        reply = hub_head(job->client, url);
    }
    *file = (hub_file){.name = name, .size = -1};
    if (reply.failure) return hub_fail_with_reply(job, name, &reply);
    if (reply.status == 404 && !reply.error_code) return true;
    if (reply.status == 404 && has_error_code(&reply, "EntryNotFound"))
        return !reply.commit || read_commit(job, revision, &reply, file);
    const bool is_redirect = reply.status / 100 == 3;
    if (reply.status != 200 && !is_redirect) return hub_fail_with_reply(job, name, &reply);
    return read_commit(job, revision, &reply, file) && read_description(job, &reply, file);
}
#endif
