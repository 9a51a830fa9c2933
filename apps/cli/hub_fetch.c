/* The revision is resolved once, and every later request names the commit. The files come in an order in which an
 * interrupted download does not pass for a complete one: the extra files, the main files, the weights, and last the
 * ref. Until then the ref still leads to the snapshot that worked before. */
#include "hub_fetch.h"

#ifdef TRAINKIT_CURL
#include "hub_contents.h"
#include "hub_download.h"

#include <errno.h>
#include <string.h>

/* The commit that the job's revision stands for, or NULL. The Hub names it in its first answer. Other servers name it
 * only for a file that exists. */
static const char *resolve_revision(hub_job *job, int tries) {
    for (const char *const *name = hub_main_files; *name; name++) {
        hub_file file;
        if (!hub_describe_file(job, job->name.revision, *name, tries, &file)) return NULL;
        if (file.commit) return file.commit;
    }
    hub_fail_as_unknown(job);
    return NULL;
}

/* Brings the file into the snapshot, if the commit has such a file. */
static bool fetch_file(hub_job *job, hub_snapshot snapshot, const char *name) {
    if (hub_snapshot_has(snapshot, name) || hub_is_marked_missing(snapshot, name)) return true;
    hub_file file;
    if (!hub_describe_file(job, snapshot.commit, name, HUB_MOST_TRIES, &file)) return false;
    if (!file.exists) {
        /* A mark is believed for ever, by Python too, so a bare 404 is not enough for one. */
        if (file.commit) hub_mark_missing(snapshot, name);
        return true;
    }
    job->cache_is_behind = true;
    return hub_download(job, snapshot, file);
}

static bool fetch_list(hub_job *job, hub_snapshot snapshot, const char *const *names) {
    for (const char *const *name = names; *name; name++)
        if (!fetch_file(job, snapshot, *name)) return false;
    return true;
}

static bool fetch_small_files(hub_job *job, hub_snapshot snapshot) {
    if (!fetch_list(job, snapshot, hub_extra_files) || !fetch_list(job, snapshot, hub_main_files)) return false;
    if (hub_is_complete(snapshot, HUB_SMALL_FILES)) return true;
    if (!job->found_on_hub) return hub_fail_as_unknown(job);
    return hub_fail(job, "the model on the Hub has neither " HUB_CONFIG " nor a tokenizer");
}

static bool fetch_shards(hub_job *job, hub_snapshot snapshot) {
    const hub_shards shards = hub_list_shards(snapshot);
    if (shards.error) return hub_fail(job, HUB_WEIGHTS_INDEX " is not valid: %s", hub_quotable(job, shards.error));
    for (int64_t i = 0; i < shards.count; i++) {
        const char *name = shards.names[i];
        if (!fetch_file(job, snapshot, name)) return false;
        if (!hub_snapshot_has(snapshot, name))
            return hub_fail(job, HUB_WEIGHTS_INDEX " lists %s, which is not on the Hub", hub_quotable(job, name));
    }
    return true;
}

/* As in the reader of the weights, a single file comes before an index. */
static bool fetch_model_weights(hub_job *job, hub_snapshot snapshot) {
    if (hub_has_model(snapshot)) return true;
    if (!fetch_file(job, snapshot, HUB_WEIGHTS)) return false;
    if (hub_snapshot_has(snapshot, HUB_WEIGHTS)) return true;
    if (!fetch_file(job, snapshot, HUB_WEIGHTS_INDEX)) return false;
    return !hub_snapshot_has(snapshot, HUB_WEIGHTS_INDEX) || fetch_shards(job, snapshot);
}

static bool fail_for_lack_of_weights(hub_job *job, hub_snapshot snapshot) {
    if (!hub_snapshot_has(snapshot, HUB_CONFIG) && !hub_snapshot_has(snapshot, HUB_ADAPTER_CONFIG))
        return hub_fail(job, "the model on the Hub has no " HUB_CONFIG);
    static const char *const pickles[] = {"pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"};
    for (size_t i = 0; i < sizeof pickles / sizeof *pickles; i++) {
        hub_file file;
        if (!hub_describe_file(job, snapshot.commit, pickles[i], HUB_MOST_TRIES, &file)) return false;
        if (file.exists)
            return hub_fail(job,
                            "the Hub has the weights in %s, not in safetensors; convert them in Python with "
                            "from_pretrained(name).save_pretrained(folder), and give that folder",
                            pickles[i]);
    }
    return hub_fail(job, "the model on the Hub has no weights: none of " HUB_WEIGHTS ", " HUB_WEIGHTS_INDEX
                         " and " HUB_ADAPTER_WEIGHTS);
}

static bool fetch_weights(hub_job *job, hub_snapshot snapshot) {
    if (hub_snapshot_has(snapshot, HUB_CONFIG) && !fetch_model_weights(job, snapshot)) return false;
    if (hub_snapshot_has(snapshot, HUB_ADAPTER_CONFIG) && !fetch_file(job, snapshot, HUB_ADAPTER_WEIGHTS)) return false;
    return hub_is_complete(snapshot, HUB_ALL_FILES) || fail_for_lack_of_weights(job, snapshot);
}

static const char *fetch_order(hub_job *job, hub_order order) {
    /* With a snapshot to fall back on, a Hub that is down should not hold up the start. */
    const int tries = order.cached_commit ? 1 : HUB_MOST_TRIES;
    const char *commit = order.commit ? order.commit : resolve_revision(job, tries);
    if (!commit) return NULL;
    job->cache_is_behind = !order.cached_commit || strcmp(commit, order.cached_commit) != 0;

    const hub_snapshot snapshot = hub_snapshot_of(job->cache, commit);
    if (!order.has_small_files && !fetch_small_files(job, snapshot)) return NULL;
    if (order.files == HUB_ALL_FILES && !fetch_weights(job, snapshot)) return NULL;
    if (!order.commit && !hub_write_ref(job->cache, job->name.revision, commit))
        hub_notice(job, "cannot record its commit in the cache (%s); offline, give it as %s@%s", strerror(errno),
                   job->name.repo, commit);
    return commit;
}

const char *hub_fetch(hub_job *job, hub_order order) {
    job->client = hub_open_client(job->memory, job->settings);
    if (!job->client) {
        hub_fail(job, "there is no such folder here, and HF_ENDPOINT is not an http or https URL");
        return NULL;
    }
    /* Its small files show that the model exists. */
    job->found_on_hub = order.has_small_files;
    const char *commit = fetch_order(job, order);
    hub_close_client(job->client);
    job->client = NULL;
    return commit;
}
#endif
