/* The cache of converted data. A shard's name is a hash of all that it depends on, and it gets that name only once it
 * is whole. So any number of processes may build it at once, and the lock file only saves work.
 *
 * Until every rank has the shard, the ranks exchange their status about ten times a second. A rank that is building
 * does so between pieces of its work, so no rank waits long enough for a collective to time out. */
#include "data/cache.h"

#include "base/lock.h"
#include "base/monitor.h"
#include "base/random.h"
#include "base/system.h"
#include "context/ranks.h"
#include "data/fingerprint.h"

#include <stdio.h>
#include <string.h>

enum { TKI_MOST_UNCACHED = 4 << 20 };   /* bytes of data; less is converted in memory */
enum { TKI_STATUS_MILLISECONDS = 100 }; /* between two exchanges of status */
enum { TKI_PATIENCE_SECONDS = 600 };    /* after this, another job's lock or temporary file counts as abandoned */
enum { TKI_HASHED_BETWEEN_HEARTBEATS = 1 << 22 }; /* bytes */

/* One rank's search for a shard, during which it may build it. */
typedef struct tki_build {
    const tki_conversion *conversion;
    tki_cached *cached;
    uint64_t key;
    char *folder, *path; /* NULL for a shard in memory */
    bool is_public;      /* every user may read the source, and so the shard too */

    double status_time;    /* of the last exchange of status */
    bool any_lacking;      /* whether any rank had no shard then */
    bool any_building;     /* whether any was building it */
    bool reports_progress; /* some rank has had to wait, so the caller is told how far it is */
} tki_build;

/* A collective of all ranks. `share` is how much of its conversion a building rank has done. */
static void tki_exchange_build_status(tki_build *build, bool building, double share) {
    const tki_conversion *c = build->conversion;
    enum { LACKING, BUILDING, SHARE, SUMS };
    double sums[SUMS];
    sums[LACKING] = build->cached->shard.bytes ? 0 : 1;
    sums[BUILDING] = building ? 1 : 0;
    sums[SHARE] = share;
    tk_sum_over(c->tk, TK_GROUP_WORLD, sums, SUMS);
    build->any_lacking = sums[LACKING] > 0;
    build->any_building = sums[BUILDING] > 0;
    if (build->any_lacking) build->reports_progress = true;

    const double almost_done = 0.999; /* a share of 1 is reported only once, when every rank has the shard */
    double reported = 0;
    if (build->any_building) reported = almost_done * sums[SHARE] / sums[BUILDING];
    if (!build->any_lacking) reported = 1;
    if (c->desc->progress && build->reports_progress && tk_ok(c->tk))
        c->desc->progress(c->desc->progress_user, c->source->path, reported);
    build->status_time = tki_seconds();
}

/* A tki_conversion_progress, by which a building rank joins the exchange whenever one is due. */
static void tki_build_heartbeat(void *user, double share) {
    tki_build *build = (tki_build *)user;
    const double waited = tki_seconds() - build->status_time;
    if (waited < 0 || waited * 1000 > TKI_STATUS_MILLISECONDS) tki_exchange_build_status(build, true, share);
}

/* Maps the shard if the cache has it. One with an id outside the vocabulary is passed over, since converting again
 * tells where that id is. */
static bool tki_find_shard(tki_env *env, const tki_build *build) {
    tki_cached *cached = build->cached;
    if (env->failed || !build->path || tki_path_kind_of(build->path) != TKI_PATH_FILE) return false;
    tki_env own;
    tki_env_init(&own, env->allocator);
    const bool found = tki_file_open(&own, &cached->file, build->path) && tki_file_add_mapping(&own, &cached->file) &&
                       tki_shard_open(&cached->shard, cached->file.bytes, cached->file.size, build->key) &&
                       cached->shard.footer.largest < build->conversion->desc->vocab;
    tki_adopt_cache_error(env, &own);
    if (found) {
        tki_file_spare_descriptor(&cached->file);
    } else {
        tki_cached_close(env, cached);
    }
    return found;
}

/* Stands between the converter and a callback, so that one pass over the records gives their fingerprint too. */
typedef struct tki_hashing_reader {
    const tk_dataset *source;
    int64_t hashed; /* the records so far */
    tki_checksum sum;
} tki_hashing_reader;

static tk_data_record tki_read_and_hash(void *user, int64_t number) {
    tki_hashing_reader *reader = (tki_hashing_reader *)user;
    const tk_data_record record = reader->source->read(reader->source->user, number);
    if (number == reader->hashed) {
        tki_hash_record(&reader->sum, record);
        reader->hashed++;
    }
    return record;
}

static void tki_convert_records(tki_build *build, tki_shard_writer *writer) {
    tki_hashing_reader reader = TK_ZERO;
    reader.source = build->conversion->source;
    tk_dataset source = *reader.source;
    source.read = tki_read_and_hash;
    source.user = &reader;
    tki_conversion conversion = *build->conversion;
    conversion.source = &source;
    tki_convert(&conversion, writer, tki_build_heartbeat, build);
    writer->footer.fingerprint = tki_hash_value(&reader.sum);
}

/* Hashes a file of any size, and keeps up the exchange of status on the way. */
static uint64_t tki_hash_with_heartbeats(tki_env *env, tki_build *build, const tki_part *part) {
    tki_checksum sum = TK_ZERO;
    tki_file file;
    tki_part_visit(env, &file, part, NULL);
    for (int64_t done = 0; done < part->file.size && !env->failed; done += TKI_HASHED_BETWEEN_HEARTBEATS) {
        tki_hash_range(env, &sum, &file, done, tki_min(part->file.size - done, TKI_HASHED_BETWEEN_HEARTBEATS));
        tki_build_heartbeat(build, 0);
    }
    tki_file_leave(&file, &part->file);
    return tki_hash_value(&sum);
}

/* The shard keeps the fingerprint of the whole files, even if only pieces of them went into its key. */
static void tki_convert_corpus(tki_env *env, tki_build *build, tki_shard_writer *writer) {
    const tki_corpus *corpus = build->conversion->corpus;
    for (int64_t i = 0; i < corpus->count; i++) {
        const tki_part *part = &corpus->parts[i];
        const uint64_t hash = corpus->sampled ? tki_hash_with_heartbeats(env, build, part) : part->hash;
        writer->footer.fingerprint = tki_fold_file_hash(writer->footer.fingerprint, hash);
    }
    if (!env->failed) tki_convert(build->conversion, writer, tki_build_heartbeat, build);
    /* The tokens of a file that was rewritten meanwhile must not be kept under the key of its old content. */
    for (int64_t i = 0; i < corpus->count; i++) tki_part_check(env, &corpus->parts[i], NULL);
}

static void tki_fill_shard(tki_env *env, tki_build *build, tki_shard_writer *writer) {
    if (build->conversion->source->read) {
        tki_convert_records(build, writer);
    } else {
        tki_convert_corpus(env, build, writer);
    }
    tki_shard_finish(env, writer, build->key);
}

static void tki_make_shard_in_memory(tki_env *env, tki_build *build) {
    tki_shard_writer writer = TK_ZERO;
    tki_fill_shard(env, build, &writer);
    build->cached->memory = writer.bytes;
    if (!env->failed) tki_shard_open(&build->cached->shard, writer.bytes, writer.used, build->key);
}

static void tki_make_shard_in_file(tki_env *env, tki_build *build) {
    tki_shard_writer writer = TK_ZERO;
    tki_env own;
    tki_env_init(&own, env->allocator);
    tki_remove_abandoned(&own, build->folder, TKI_PATIENCE_SECONDS);
    if (build->is_public) {
        tki_writer_open(&own, &writer.file, build->path);
    } else {
        tki_writer_open_private(&own, &writer.file, build->path);
    }
    tki_adopt_cache_error(env, &own);
    if (!env->failed) tki_fill_shard(env, build, &writer);
    tki_free(env, writer.bytes);
    /* Over NFS, replacing a rival's shard would break the mappings of other machines. A writer that is closed with an
     * error set drops its file. */
    const bool another_was_faster = tki_find_shard(env, build);
    if (another_was_faster || env->failed) own.failed = true;
    tki_writer_close(&own, &writer.file);
    if (another_was_faster || env->failed) return;
    tki_adopt_cache_error(env, &own);
    if (!tki_find_shard(env, build))
        tki_fail_as(env, TK_ERROR_CACHE, "%s: changed as soon as it was written", build->path);
}

/* Builds the shard unless another process has the lock. With `ignores_lock` it does so anyway. */
static void tki_try_building(tki_env *env, tki_build *build, bool ignores_lock) {
    if (!build->path) {
        tki_make_shard_in_memory(env, build);
        return;
    }
    tki_folder_lock lock = TK_ZERO;
    tki_env own;
    tki_env_init(&own, env->allocator);
    char lock_name[32];
    snprintf(lock_name, sizeof lock_name, "%016llx.lock", (unsigned long long)build->key);
    /* The folder is made first, so that it outlasts the lock. */
    const bool locked = tki_make_folders(&own, build->folder) && tki_lock_folder(&own, &lock, build->folder, lock_name);
    /* Another user's lock file that cannot even be read must not stop the build. */
    const bool unreadable =
        own.failed && own.code == TK_ERROR_FILE && lock.path && tki_path_kind_of(lock.path) == TKI_PATH_FILE;
    if (unreadable) own.failed = false;
    const bool builds = !own.failed && (locked || unreadable || ignores_lock);
    tki_adopt_cache_error(env, &own);
    if (builds) {
        const bool found = tki_find_shard(env, build); /* the lock's last holder may just have finished it */
        if (!found && !env->failed) tki_make_shard_in_file(env, build);
        if (!locked) tki_remove_file(&own, lock.path); /* one that stays does no harm */
    }
    tki_unlock_folder(env, &lock);
}

/* Whether the shard is kept in memory and not in the cache. A packed file may unpack to any size. */
static bool tki_fits_memory(const tki_conversion *c) {
    if (c->source->read) return !c->source->version;
    if (c->source->read_line && !c->source->version) return !c->desc->cache;
    int64_t size = 0;
    for (int64_t i = 0; i < c->corpus->count; i++) {
        const tki_part *part = &c->corpus->parts[i];
        size += tki_is_packed(part->packing) ? (int64_t)TKI_MOST_UNCACHED : part->file.size;
    }
    return !c->desc->cache && size < TKI_MOST_UNCACHED / c->desc->dataset_count;
}

/* Changes with the options of the conversion, and with the files. Those that were hashed whole are known by their
 * content. For the others, the time of the last change of status tells of an edit between the hashed pieces. */
static uint64_t tki_shard_key(const tki_conversion *conversion) {
    const tki_corpus *corpus = conversion->corpus;
    uint64_t key = tki_conversion_key(conversion);
    for (int64_t i = 0; i < corpus->count; i++) {
        const tki_part *part = &corpus->parts[i];
        key = tki_key_named(key, part->file.path);
        key = tki_key_at(key, part->format);
        if (part->packing.decoder) key = tki_key_named(key, part->packing.decoder->name);
        key = tki_key_at(key, part->hash);
        if (corpus->sampled) {
            key = tki_key_at(key, (uint64_t)part->file.modified);
            key = tki_key_at(key, (uint64_t)part->file.changed);
        }
    }
    return key;
}

/* Nothing is known of who may read a callback's texts, so they count as private. */
static bool tki_source_is_public(const tki_conversion *conversion) {
    for (int64_t i = 0; i < conversion->corpus->count; i++)
        if (!tki_is_public(conversion->corpus->parts[i].file.path)) return false;
    return !conversion->source->read;
}

static char *tki_path_in_cache(tki_env *env, const tki_build *build, const char *suffix) {
    char name[32];
    snprintf(name, sizeof name, "%016llx%s", (unsigned long long)build->key, suffix);
    return tki_join_path(env, build->folder, name);
}

/* Users who share a folder cannot read each other's private shards, so each has a name of their own for one. A shard
 * from a time when the source was public is removed. */
static void tki_place_in_cache(tki_env *env, tki_build *build) {
    const char *named = build->conversion->desc->cache;
    build->folder = named ? tki_copy_string(env, named) : tki_cache_home(env);
    build->is_public = tki_source_is_public(build->conversion);
    if (!build->is_public) {
        char *public_path = tki_path_in_cache(env, build, ".shard");
        tki_env ignored_errors;
        tki_env_init(&ignored_errors, env->allocator);
        if (public_path) tki_remove_file(&ignored_errors, public_path);
        tki_free(env, public_path);
        build->key = tki_key_at(build->key, (uint64_t)tki_user());
    }
    build->path = tki_path_in_cache(env, build, ".shard");
}

bool tki_cached_open(const tki_conversion *conversion, tki_cached *cached) {
    tki_env *env = &conversion->tk->env;
    tki_build build = TK_ZERO;
    build.conversion = conversion;
    build.cached = cached;
    build.key = tki_shard_key(conversion);
    build.status_time = tki_seconds();
    build.any_lacking = true;
    if (!tki_fits_memory(conversion)) tki_place_in_cache(env, &build);
    double idle_since = build.status_time; /* when one of our ranks was last seen building */
    for (int64_t attempt = 0; build.any_lacking && !env->failed; attempt++) {
        /* One rank of each machine goes first, in case the file system has no locks. */
        const bool may_build = attempt > 0 || !build.path || tk_world_of(conversion->tk).local_rank == 0;
        if (!cached->shard.bytes && !build.any_building) {
            const bool found = tki_find_shard(env, &build);
            const bool waited_too_long = build.status_time - idle_since > TKI_PATIENCE_SECONDS;
            if (!found && may_build) tki_try_building(env, &build, waited_too_long);
        }
        tki_exchange_build_status(&build, false, 0);
        if (build.any_building) idle_since = build.status_time;
        if (build.any_lacking && !env->failed) tki_pause(TKI_STATUS_MILLISECONDS / 2);
    }
    tki_free(env, build.folder);
    tki_free(env, build.path);
    return !env->failed;
}

void tki_cached_close(tki_env *env, tki_cached *cached) {
    tki_file_close(env, &cached->file);
    tki_free(env, cached->memory);
    memset(cached, 0, sizeof *cached);
}
