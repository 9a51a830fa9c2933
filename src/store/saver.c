/* Saves checkpoints. The ranks write their files into a hidden folder, the stage, each followed by a receipt that holds
 * its checksum. Rank 0 collects those into the manifest and renames the folder. So a save in the background needs no
 * communicator. */
#include "store/saver.h"

#include "base/lock.h"
#include "base/monitor.h"
#include "base/system.h"
#include "store/lineage.h"
#include "store/origin.h"
#include "store/retention.h"

struct tk_saver {
    tki_object object;
    char *folder, *stage, *staged_companions;
    bool background;
    tki_folder_lock lock; /* Only rank 0 has one. */
    bool discarded;
    tk_world world;
    double timeout;

    /* These are the writer's until it has been joined. */
    tki_env env;
    tki_slices slices;
    tki_text manifest;
    tki_standing standing;
    tk_companions companions; /* A copy of the run's, which the caller may free during the save. */
    tki_history history;
    int64_t step;
    int64_t previous; /* The run's step before this one. Checkpoints after it were abandoned. */
    tki_thread thread;
    bool pending;

    /* These are atomic. */
    int64_t saved;
    bool ended;     /* The writer has returned. */
    bool abandoned; /* The writer should not wait for other ranks, as they have failed. */
};

static void tki_collect_receipt(tk_saver *saver, int rank, double deadline) {
    tki_env *env = &saver->env;
    char *path = tki_join_path(env, saver->stage, tki_rank_file(rank, ".receipt").text);
    while (!env->failed && !tki_path_kind_of(path)) {
        if (tki_seconds() > deadline || __atomic_load_n(&saver->abandoned, __ATOMIC_ACQUIRE))
            tki_fail_as(env, TK_ERROR_TIMEOUT, "%s: timed out while waiting for the file of rank %d", saver->stage,
                        rank);
        tki_pause(2);
    }
    tki_receipt receipt;
    tki_file file;
    if (tki_file_open(env, &file, path) && tki_file_read(env, &file, 0, &receipt, sizeof receipt)) {
        tki_manifest_add_file(env, &saver->manifest, rank, &receipt.sum);
        if (receipt.not_finite) saver->standing.diverged = true;
    }
    tki_file_close(env, &file);
    tki_remove_file(env, path);
    tki_free(env, path);
}

/* Whether this run has saved this step before, and pinned it. */
static bool tki_step_is_pinned(tk_saver *saver) {
    const tki_standing earlier = tki_summary_of(&saver->env, saver->folder, saver->step).standing;
    return earlier.pinned && earlier.run_id == saver->standing.run_id;
}

static void tki_stage_companions(tk_saver *saver) {
    tki_env *env = &saver->env;
    const tk_companions *companions = &saver->companions;
    tki_manifest_add_companions(env, &saver->manifest, companions); /* This checks their names. */
    if (companions->count) tki_make_folders(env, saver->staged_companions);
    for (int64_t i = 0; i < companions->count; i++) {
        const tki_companion *file = &companions->files[i];
        tki_write_into(env, saver->staged_companions, file->name, file->bytes, file->size);
    }
}

/* Waits for the other ranks' files, and writes the companions and the manifest beside them. */
static void tki_complete_stage(tk_saver *saver) {
    tki_env *env = &saver->env;
    tki_manifest_add_file(env, &saver->manifest, 0, &saver->slices.receipt.sum);
    if (saver->slices.receipt.not_finite) saver->standing.diverged = true;
    const double deadline = tki_seconds() + saver->timeout;
    for (int rank = 1; rank < saver->world.size; rank++) tki_collect_receipt(saver, rank, deadline);
    if (tki_step_is_pinned(saver)) saver->standing.pinned = true;
    tki_manifest_add_standing(env, &saver->manifest, saver->standing);
    tki_stage_companions(saver);
    tki_manifest_end(env, &saver->manifest);
    tki_write_into(env, saver->stage, TKI_MANIFEST, saver->manifest.bytes, saver->manifest.size);
}

/* Rank 0's part of a save. Nothing is pruned until the new checkpoint is on the disk under its name. */
static void tki_commit(tk_saver *saver) {
    tki_env *env = &saver->env;
    tki_complete_stage(saver);
    tki_set_step_aside(env, saver->folder, saver->step);
    char *path = tki_step_path(env, saver->folder, saver->step, "");
    tki_rename(env, saver->stage, path);
    tki_free(env, path);
    tki_history_add(env, &saver->history, saver->step, saver->previous, saver->standing);
    tki_sync_folder(env, saver->folder);
    if (env->failed) return;
    __atomic_store_n(&saver->saved, saver->step, __ATOMIC_RELEASE);
    tki_history_prune(env, &saver->history);
}

/* Nothing may follow the receipt, as rank 0 may then move the stage and prune. */
static void tki_write_own_part(tk_saver *saver) {
    tki_env *env = &saver->env;
    if (!tki_slices_write(env, &saver->slices) || saver->world.rank == 0) return;
    char *path = tki_join_path(env, saver->stage, tki_rank_file(saver->world.rank, ".receipt").text);
    tki_writer writer;
    tki_writer_open(env, &writer, path);
    writer.skip_sync = true;
    tki_writer_write(env, &writer, &saver->slices.receipt, sizeof saver->slices.receipt);
    tki_writer_close(env, &writer);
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
    tki_adopt_error(env, &saver->env);
    saver->env.failed = false;
}

/* It works whether or not an error is set. */
static void tki_remove_stage(const tk_saver *saver) {
    if (!tki_remove_if_empty(saver->stage)) return;
    tki_remove_folder(saver->staged_companions);
    tki_remove_folder(saver->stage);
}

/* Sets an error in the child of a fork, which has no writer, and would take the parent's stage for its own. */
static bool tki_check_saver_is_own(const tk_saver *saver) {
    if (saver->object.process == tki_process()) return true;
    return tki_fail(&saver->object.tk->env, "%s: the child of a fork cannot use its parent's saver", saver->folder);
}

/* Rank 0 hears from the others before it waits for its writer, which would otherwise wait for one that has failed. */
void tk_saver_wait(tk_saver *saver) {
    if (!saver || !tki_check_saver_is_own(saver) || !saver->pending) return;
    tk_context *tk = saver->object.tk;
    if (saver->world.rank > 0 || !saver->thread.running) tki_join_writer(saver);
    tki_agree(&tk->mesh, (uint64_t)saver->step, "the step that they save");
    if (saver->world.rank == 0 && !saver->background && tk_ok(tk)) tki_commit(saver);
    tki_join_writer(saver);
    if (saver->world.rank == 0 && !tk_ok(tk)) tki_remove_stage(saver);
    tki_agree(&tk->mesh, 0, "saving");
    if (tk_ok(tk)) saver->saved = saver->step;
    tki_text_close(&saver->env, &saver->manifest);
    tki_companions_close(&saver->env, &saver->companions);
    saver->pending = false;
}

int64_t tk_saved_step(tk_saver *saver) {
    if (!saver || !tki_check_saver_is_own(saver)) return -1;
    if (saver->thread.running && __atomic_load_n(&saver->ended, __ATOMIC_ACQUIRE)) tki_join_writer(saver);
    return __atomic_load_n(&saver->saved, __ATOMIC_ACQUIRE);
}

int64_t tk_saver_sound_step(tk_saver *saver) {
    if (!saver) return -1;
    tki_env *env = &saver->object.tk->env;
    tki_env own; /* The answer is wanted most when the context has an error. */
    tki_env_init(&own, env->allocator);
    const int64_t step = tki_latest_sound_step(&own, saver->folder);
    tki_adopt_error(env, &own);
    return step;
}

void tk_saver_discard(tk_saver *saver) {
    if (!saver) return;
    tk_context *tk = saver->object.tk;
    tk_saver_wait(saver);
    tki_agree(&tk->mesh, 0, "discarding checkpoints"); /* Nothing is removed if any rank has failed. */
    if (saver->world.rank == 0 && tk_ok(tk)) {
        tki_discard_checkpoints(tk, saver->folder);
        tki_history_forget(&saver->env, &saver->history);
        saver->discarded = true;
    }
    tki_agree(&tk->mesh, 0, "discarding checkpoints");
}

static void tki_make_stage(tk_saver *saver) {
    tki_env *env = &saver->object.tk->env;
    tki_remove_stage(saver);
    if (tki_remove_if_empty(saver->stage))
        tki_fail_as(env, TK_ERROR_FILE, "%s: cannot remove what an unfinished save left there", saver->stage);
    tki_make_folders(env, saver->stage);
}

/* Gives the ranks an empty stage, and makes sure that they all see it. */
static bool tki_clear_stage(tk_saver *saver) {
    tk_context *tk = saver->object.tk;
    if (saver->world.rank == 0 && tk_ok(tk)) tki_make_stage(saver);
    tki_agree(&tk->mesh, 0, "saving");
    /* A network file system may remember for a minute that it was missing. */
    const double deadline = tki_seconds() + fmin(saver->timeout / 2, 90);
    while (tk_ok(tk) && !tki_path_kind_of(saver->stage)) {
        if (tki_seconds() > deadline)
            tki_fail_as(&tk->env, TK_ERROR_TIMEOUT,
                        "%s: rank %d does not see what rank 0 puts there; checkpoints need a shared folder",
                        saver->folder, saver->world.rank);
        tki_pause(2);
    }
    return tk_ok(tk);
}

static bool tki_get_ready(tk_saver *saver, const char *call, tk_run *run) {
    tk_context *tk = saver->object.tk;
    tk_saver_wait(saver);
    if (!tki_check_run(tk, call, run)) return false;
    run->params->base_stamp = tki_stamp_of_base(run->params, run->base);
    if (saver->background) tki_slices_reserve(tk, &saver->slices, *run);
    return tk_ok(tk);
}

void tk_saver_reserve(tk_saver *saver, tk_run run) {
    if (saver) tki_get_ready(saver, "tk_saver_reserve", &run);
}

/* Takes from the run all that the writer needs, but for the tensors' elements. */
static void tki_begin_save(tk_saver *saver, tk_run run) {
    tki_env *env = &saver->env;
    saver->pending = true;
    saver->ended = false;
    saver->abandoned = false;
    saver->step = run.step;
    saver->previous = tki_min(tki_checkpointed_step(run.params), run.step);
    const tki_standing standing = {tki_run_id_of(run.params), run.pinned, run.diverged};
    saver->standing = standing;
    tki_join_run(run.params, standing.run_id, run.step);
    if (saver->world.rank == 0) {
        tki_manifest_begin(env, &saver->manifest, run);
        for (int64_t i = 0; run.companions && i < run.companions->count; i++) {
            const tki_companion *file = &run.companions->files[i];
            tki_companions_put(env, &saver->companions, file->name, file->bytes, file->size);
        }
    }
    char *path = tki_join_path(env, saver->stage, tki_rank_file(saver->world.rank, ".safetensors").text);
    tki_slices_begin(env, &saver->slices, path, run);
    tki_free(env, path);
}

void tk_save(tk_saver *saver, tk_run run) {
    if (!saver) return;
    tk_context *tk = saver->object.tk;
    if (run.step < 0) tki_fail(&tk->env, "tk_save: the step, %lld, is negative", (long long)run.step);
    if (!tki_get_ready(saver, "tk_save", &run) || !tki_clear_stage(saver)) return;
    tki_begin_save(saver, run);
    if (saver->background) {
        tki_slices_copy(tk, &saver->slices);
        if (tk_ok(tk) && tki_thread_start(&tk->env, &saver->thread, tki_writer_main, saver, "writing checkpoints"))
            return;
    }
    tki_adopt_error(&saver->env, &tk->env);
    tki_write_own_part(saver);
    tk_saver_wait(saver);
}

static void tki_saver_destroy(tki_object *object) {
    tk_saver *saver = (tk_saver *)object;
    tki_env *env = &object->tk->env;
    tki_join_writer(saver);
    if (saver->lock.held) tki_remove_stage(saver);
    tki_text_close(&saver->env, &saver->manifest);
    tki_companions_close(&saver->env, &saver->companions);
    tki_history_forget(&saver->env, &saver->history);
    tki_unlock_folder(env, &saver->lock);
    if (saver->discarded) tki_remove_if_empty(saver->folder);
    tki_free(env, saver->slices.copy);
    tki_free(env, saver->staged_companions);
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
    saver->background = desc.background;
    saver->saved = -1;
    saver->world = tk->mesh.world;
    saver->timeout = tk->mesh.comms[TK_GROUP_WORLD]->channel.timeout;
    saver->folder = tki_copy_string(env, desc.folder);
    saver->stage = tki_join_path(env, desc.folder, ".trainkit-saving");
    saver->staged_companions = tki_join_path(env, saver->stage, TKI_COMPANIONS_FOLDER);
    saver->history.folder = saver->folder;
    saver->history.keep = desc.keep;
    if (saver->world.rank == 0 && !tki_lock_folder(env, &saver->lock, desc.folder, ".trainkit-lock"))
        tki_fail_as(env, TK_ERROR_BUSY, "%s: another run is saving there", desc.folder);
    /* A trial of the stage shows now whether the folder can be written to, and whether all ranks see it. */
    tki_clear_stage(saver);
    tki_agree(&tk->mesh, 0, "saving");
    if (saver->lock.held) tki_remove_stage(saver);
    if (tk_ok(tk)) return saver;
    tk_saver_free(saver);
    return NULL;
}

void tk_saver_free(tk_saver *saver) { tki_object_free((tki_object *)saver); }
