/* A shard's name is its key, and it gets that name only when whole, so any number of builders are safe. The lock only
 * saves work. Until all have the shard, the ranks meet in rounds, which a builder joins between pieces of its work, so
 * that no rank waits long for another. */
#include "data/cache.h"

#include "base/monitor.h"
#include "base/system.h"
#include "context/ranks.h"

#include <stdio.h>
#include <string.h>

enum { TKI_MOST_UNCACHED = 4 << 20, TKI_ROUND_MILLISECONDS = 100, TKI_PATIENCE_SECONDS = 600 };

typedef struct tki_build {
    const tki_conversion *conversion;
    tki_cached *cached;
    uint64_t key;
    char *folder, *path, *lock_path; /* NULL for a shard in memory */
    double met;                      /* the time of the last round, */
    bool lacking, building;          /* and whether any rank was then */
    bool reported;
} tki_build;

static void tki_meet(tki_build *build, bool building, double share) {
    const tki_conversion *c = build->conversion;
    double sums[] = {(double)!build->cached->shard.bytes, (double)building, share};
    tk_sum_over(c->tk, TK_GROUP_WORLD, sums, TKI_COUNT(sums));
    build->lacking = sums[0] > 0, build->building = sums[1] > 0;
    build->reported |= build->lacking;
    share = !build->lacking ? 1 : build->building ? 0.999 * sums[2] / sums[1] : 0;
    if (c->desc->progress && build->reported && tk_ok(c->tk))
        c->desc->progress(c->desc->progress_user, c->source->path, share);
    build->met = tki_seconds();
}

static void tki_beat(void *listener, double share) {
    tki_build *build = (tki_build *)listener;
    const double waited = tki_seconds() - build->met;
    if (waited < 0 || waited * 1000 > TKI_ROUND_MILLISECONDS) tki_meet(build, true, share);
}

/* A shard with an id outside the vocabulary is passed over, since converting again tells where that id is. */
static bool tki_find_shard(tki_env *env, const tki_build *build) {
    tki_cached *cached = build->cached;
    if (!build->path || tki_path_kind_of(build->path) != TKI_PATH_FILE) return false;
    if (tki_file_map(env, &cached->file, build->path) &&
        tki_shard_open(&cached->shard, cached->file.bytes, cached->file.size, build->key) &&
        cached->shard.end.largest < build->conversion->desc->vocab)
        return true;
    tki_cached_close(env, cached);
    return false;
}

static void tki_make_shard(tki_env *env, tki_build *build) {
    tki_shard_writer writer = TK_ZERO;
    if (build->path) tki_remove_abandoned(env, build->folder, TKI_PATIENCE_SECONDS);
    if (build->path) tki_writer_open(env, &writer.file, build->path);
    tki_convert(build->conversion, &writer, tki_beat, build);
    tki_shard_finish(env, &writer, build->key);
    if (!build->path) {
        build->cached->memory = writer.bytes;
        if (!env->failed) tki_shard_open(&build->cached->shard, writer.bytes, writer.used, build->key);
        return;
    }
    tki_free(env, writer.bytes);
    tki_env dropping = *env; /* over NFS, replacing a rival's shard would break the mappings of other machines */
    dropping.failed = true;
    const bool beaten = tki_find_shard(env, build);
    tki_writer_close(beaten ? &dropping : env, &writer.file);
    if (!beaten && !tki_find_shard(env, build)) tki_fail(env, "%s: changed as soon as it was written", build->path);
}

/* Builds unless another has the lock, or does so anyway once that has taken too long. */
static void tki_try_building(tki_env *env, tki_build *build, bool impatient) {
    tki_file lock = TK_ZERO;
    tki_env own;
    tki_env_init(&own, env->allocator);
    const bool chosen = !build->path || (tki_make_folders(&own, build->folder) &&
                                         (tki_file_try_lock(&own, &lock, build->lock_path) || impatient));
    if (own.failed) tki_fail(env, "cannot use the cache folder: %s", own.message);
    if (chosen && !tki_find_shard(env, build)) tki_make_shard(env, build);
    if (chosen && build->path) tki_remove_file(&own, build->lock_path); /* one that stays does no harm */
    tki_file_close(env, &lock);
}

static bool tki_fits_memory(const tki_conversion *c) {
    int64_t size = 0;
    for (const tki_part *part = c->corpus->parts; part && part < c->corpus->parts + c->corpus->count; part++)
        size += part->zipped ? (int64_t)TKI_MOST_UNCACHED : part->file.size;
    if (c->source->read) return !c->source->version;
    return !c->desc->cache && size < TKI_MOST_UNCACHED / c->desc->dataset_count;
}

bool tki_cached_open(const tki_conversion *conversion, tki_cached *cached) {
    tki_env *env = &conversion->tk->env;
    tki_build build = TK_ZERO;
    build.conversion = conversion, build.cached = cached, build.key = tki_conversion_key(conversion);
    build.met = tki_seconds(), build.lacking = true;
    if (!tki_fits_memory(conversion)) {
        char name[32];
        build.folder = conversion->desc->cache ? tki_copy_string(env, conversion->desc->cache) : tki_cache_home(env);
        snprintf(name, sizeof name, "%016llx.shard", (unsigned long long)build.key);
        build.path = tki_join_path(env, build.folder, name);
        snprintf(name, sizeof name, "%016llx.lock", (unsigned long long)build.key);
        build.lock_path = tki_join_path(env, build.folder, name);
    }
    double idle_since = build.met;
    for (bool first = true; build.lacking && !env->failed; first = false) {
        /* One rank of each machine goes first, in case the file system has no locks. */
        const bool may_build = !first || !build.path || tk_world_of(conversion->tk).local_rank == 0;
        if (!cached->shard.bytes && !build.building && !tki_find_shard(env, &build) && may_build)
            tki_try_building(env, &build, build.met - idle_since > TKI_PATIENCE_SECONDS);
        tki_meet(&build, false, 0);
        if (build.building) idle_since = build.met;
        if (build.lacking && !env->failed) tki_pause(TKI_ROUND_MILLISECONDS / 2);
    }
    tki_free(env, build.folder);
    tki_free(env, build.path);
    tki_free(env, build.lock_path);
    return !env->failed;
}

void tki_cached_close(tki_env *env, tki_cached *cached) {
    tki_file_close(env, &cached->file);
    tki_free(env, cached->memory);
    memset(cached, 0, sizeof *cached);
}
