#include "store/saver.h"

#include "base/monitor.h"
#include "base/system.h"

#include <stdio.h>

/* The ranks write their files into a hidden folder, each followed by a receipt that holds its checksum. Rank 0 collects
 * those into the manifest and renames the folder. So a save in the background needs no communicator. */
struct tk_saver {
    tki_object object;
    char *folder, *stage;
    tk_saver_desc desc;
    tki_file lock;
    tk_world world;
    double timeout;

    /* These are the writer's until it has been joined. */
    tki_env env;
    tki_slices slices;
    tki_text manifest;
    int64_t step, previous; /* checkpoints after the previous step of this run are another's */
    tki_thread thread;
    bool pending;

    int64_t saved;         /* these three are atomic */
    bool ended, abandoned; /* the writer has; and it should not wait for other ranks, as they have failed */
};

static void tki_collect_receipt(tk_saver *saver, int rank, double deadline) {
    tki_env *env = &saver->env;
    char *path = tki_join_path(env, saver->stage, tki_rank_file(rank, ".receipt").text);
    while (!env->failed && !tki_path_kind_of(path)) {
        if (tki_seconds() > deadline || __atomic_load_n(&saver->abandoned, __ATOMIC_ACQUIRE))
            tki_fail(env, "%s: timed out while waiting for the file of rank %d", saver->stage, rank);
        tki_pause(2);
    }
    tki_checksum sum;
    tki_file file;
    if (tki_file_open(env, &file, path) && tki_file_read(env, &file, 0, &sum, sizeof sum))
        tki_manifest_add_file(env, &saver->manifest, rank, &sum);
    tki_file_close(env, &file);
    tki_remove_file(env, path);
    tki_free(env, path);
}

static void tki_set_step_aside(tki_env *env, const char *folder, int64_t step) {
    char *path = tki_step_path(env, folder, step, "");
    for (int attempt = 1; !env->failed && tki_path_kind_of(path); attempt++) {
        char ending[24];
        snprintf(ending, sizeof ending, attempt == 1 ? ".old" : ".old%d", attempt);
        char *aside = tki_step_path(env, folder, step, ending);
        if (aside && !tki_path_kind_of(aside)) tki_rename(env, path, aside);
        tki_free(env, aside);
    }
    tki_free(env, path);
}

/* Removes the files that the manifest lists, and it last, so that a removal that is cut short is taken up again.
 * A folder with no manifest to vouch for it stays, and so does one behind a link, or one that is protected. */
static void tki_remove_checkpoint(tki_env *env, const char *folder) {
    tki_env trial;
    tki_env_init(&trial, env->allocator);
    tki_manifest manifest;
    const bool ours = tki_manifest_open(&trial, &manifest, folder) && tki_remove_if_empty(folder);
    for (int64_t rank = 0; ours && rank <= manifest.info.ranks; rank++) {
        char *path = tki_join_path(
            env, folder, rank < manifest.info.ranks ? tki_rank_file(rank, ".safetensors").text : TKI_MANIFEST);
        if (path) tki_remove_file(&trial, path);
        tki_free(env, path);
    }
    if (ours) tki_remove_if_empty(folder);
    if (trial.failed && tki_starts_with(trial.message, "out of memory")) tki_fail(env, "%s", trial.message);
    tki_manifest_close(&trial, &manifest);
}

static void tki_commit(tk_saver *saver) {
    tki_env *env = &saver->env;
    const char *folder = saver->folder;
    tki_manifest_add_file(env, &saver->manifest, 0, &saver->slices.sum);
    const double deadline = tki_seconds() + saver->timeout;
    for (int rank = 1; rank < saver->world.size; rank++) tki_collect_receipt(saver, rank, deadline);
    tki_manifest_end(env, &saver->manifest);
    tki_write_into(env, saver->stage, TKI_MANIFEST, saver->manifest.bytes, saver->manifest.size);
    tki_set_step_aside(env, folder, saver->step);
    char *path = tki_step_path(env, folder, saver->step, "");
    tki_rename(env, saver->stage, path);
    tki_free(env, path);
    tki_step_walk walk;
    int64_t step = tki_highest_step(env, &walk, folder);
    for (; step > saver->previous; step = tki_lower_step(env, &walk))
        if (step != saver->step) tki_set_step_aside(env, folder, step);
    tki_sync_folder(env, folder);
    if (!env->failed) __atomic_store_n(&saver->saved, saver->step, __ATOMIC_RELEASE);
    for (int64_t kept = 1; saver->desc.keep && step >= 0; step = tki_lower_step(env, &walk)) {
        path = step == saver->step || kept++ < saver->desc.keep ? NULL : tki_step_path(env, folder, step, "");
        if (path) tki_remove_checkpoint(env, path);
        tki_free(env, path);
    }
    tki_free(env, walk.steps);
}

/* Nothing may follow the receipt, as rank 0 may then move the stage and prune. */
static void tki_write_own_part(tk_saver *saver) {
    tki_env *env = &saver->env;
    if (!tki_slices_write(env, &saver->slices) || saver->world.rank == 0) return;
    char *path = tki_join_path(env, saver->stage, tki_rank_file(saver->world.rank, ".receipt").text);
    tki_writer receipt;
    tki_writer_open(env, &receipt, path);
    receipt.fleeting = true;
    tki_writer_write(env, &receipt, &saver->slices.sum, sizeof saver->slices.sum);
    tki_writer_close(env, &receipt);
    tki_free(env, path);
}

static void *tki_writer_main(void *argument) {
    tk_saver *saver = (tk_saver *)argument;
    tki_write_own_part(saver);
    if (saver->world.rank == 0) tki_commit(saver);
    __atomic_store_n(&saver->ended, true, __ATOMIC_RELEASE);
    return NULL;
}

static void tki_join_writer(tk_saver *saver) {
    tki_env *env = &saver->object.tk->env;
    if (env->failed) __atomic_store_n(&saver->abandoned, true, __ATOMIC_RELEASE);
    tki_thread_join(&saver->thread);
    if (saver->env.failed) tki_fail(env, "%s", saver->env.message);
    saver->env.failed = false;
}

/* Rank 0 hears from the others before it waits for its writer, which would otherwise wait for one that has failed. */
void tk_saver_wait(tk_saver *saver) {
    if (!saver || !saver->pending) return;
    tk_context *tk = saver->object.tk;
    if (saver->world.rank > 0 || !saver->thread.running) tki_join_writer(saver);
    tki_agree(&tk->mesh, (uint64_t)saver->step, "the step that they save");
    if (saver->world.rank == 0 && !saver->desc.background && tk_ok(tk)) tki_commit(saver);
    tki_join_writer(saver);
    if (saver->world.rank == 0 && !tk_ok(tk)) tki_remove_folder(saver->stage);
    tki_agree(&tk->mesh, 0, "saving");
    if (tk_ok(tk)) saver->saved = saver->step;
    tki_text_close(&saver->env, &saver->manifest);
    saver->pending = false;
}

int64_t tk_saved_step(tk_saver *saver) {
    if (saver && saver->thread.running && __atomic_load_n(&saver->ended, __ATOMIC_ACQUIRE)) tki_join_writer(saver);
    return saver ? __atomic_load_n(&saver->saved, __ATOMIC_ACQUIRE) : -1;
}

/* Gives the ranks an empty stage, and makes sure that they all see it. */
static bool tki_clear_stage(tk_saver *saver) {
    tk_context *tk = saver->object.tk;
    if (saver->world.rank == 0 && tk_ok(tk)) tki_remove_folder(saver->stage), tki_make_folders(&tk->env, saver->stage);
    tki_agree(&tk->mesh, 0, "saving");
    /* A network file system may remember for a minute that it was missing. */
    for (const double deadline = tki_seconds() + fmin(saver->timeout / 2, 90);
         tk_ok(tk) && !tki_path_kind_of(saver->stage); tki_pause(2))
        if (tki_seconds() > deadline)
            tki_fail(&tk->env, "%s: rank %d does not see what rank 0 puts there; checkpoints need a shared folder",
                     saver->folder, saver->world.rank);
    return tk_ok(tk);
}

static bool tki_get_ready(tk_saver *saver, const char *call, tk_run run) {
    tk_context *tk = saver->object.tk;
    tk_saver_wait(saver);
    if (tki_check_run(tk, call, run) && saver->desc.background) tki_slices_reserve(tk, &saver->slices, run);
    return tk_ok(tk);
}

void tk_saver_reserve(tk_saver *saver, tk_run run) {
    if (saver) tki_get_ready(saver, "tk_saver_reserve", run);
}

void tk_save(tk_saver *saver, tk_run run) {
    if (!saver) return;
    tk_context *tk = saver->object.tk;
    if (run.step < 0) tki_fail(&tk->env, "tk_save: the step, %lld, is negative", (long long)run.step);
    if (!tki_get_ready(saver, "tk_save", run) || !tki_clear_stage(saver)) return;
    saver->pending = true, saver->ended = saver->abandoned = false, saver->step = run.step;
    saver->previous = tki_min(run.model->checkpointed, run.step), run.model->checkpointed = run.step;
    if (saver->world.rank == 0) tki_manifest_begin(&saver->env, &saver->manifest, run);
    char *path = tki_join_path(&saver->env, saver->stage, tki_rank_file(saver->world.rank, ".safetensors").text);
    tki_slices_begin(&saver->env, &saver->slices, path, run);
    tki_free(&saver->env, path);
    if (saver->desc.background) tki_slices_copy(tk, &saver->slices);
    if (saver->desc.background &&
        tki_thread_start(&tk->env, &saver->thread, tki_writer_main, saver, "writing checkpoints"))
        return;
    if (!tk_ok(tk)) tki_fail(&saver->env, "%s", tk_error(tk));
    tki_write_own_part(saver);
    tk_saver_wait(saver);
}

static void tki_saver_destroy(tki_object *object) {
    tk_saver *saver = (tk_saver *)object;
    tki_env *env = &object->tk->env;
    tki_join_writer(saver);
    if (saver->pending && saver->world.rank == 0) tki_remove_folder(saver->stage);
    tki_text_close(&saver->env, &saver->manifest);
    tki_file_close(env, &saver->lock);
    tki_free(env, saver->slices.copy);
    tki_free(env, saver->stage);
    tki_free(env, saver->folder);
}

tk_saver *tk_saver_open(tk_context *tk, tk_saver_desc desc) {
    if (tk && (!desc.folder || !*desc.folder || desc.keep < 0))
        tki_fail(&tk->env, "tk_saver_open: needs a folder, and a count to keep of 0 or more");
    tk_saver *saver = (tk_saver *)tki_object_new(tk, sizeof *saver, tki_saver_destroy, "a saver");
    if (!tk || !saver) return NULL;
    tki_env *env = &tk->env;
    const tk_allocator standard = TK_ZERO;
    tki_env_init(&saver->env, desc.background ? standard : env->allocator);
    saver->desc = desc, saver->saved = -1, saver->world = tk->mesh.world;
    saver->timeout = tk->mesh.comms[TK_GROUP_WORLD]->channel.timeout;
    saver->folder = tki_copy_string(env, desc.folder),
    saver->stage = tki_join_path(env, desc.folder, ".trainkit-saving");
    char *lock = saver->world.rank == 0 && tki_make_folders(env, desc.folder)
                     ? tki_join_path(env, desc.folder, ".trainkit-lock")
                     : NULL;
    if (lock && !tki_file_try_lock(env, &saver->lock, lock))
        tki_fail(env, "%s: another run is saving its checkpoints there", desc.folder);
    tki_free(env, lock);
    tki_clear_stage(saver);
    tki_agree(&tk->mesh, 0, "saving");
    if (saver->world.rank == 0 && tk_ok(tk)) tki_remove_folder(saver->stage);
    if (tk_ok(tk)) return saver;
    tk_saver_free(saver);
    return NULL;
}

void tk_saver_free(tk_saver *saver) { tki_object_free((tki_object *)saver); }
