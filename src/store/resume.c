#include "store/resume.h"

#include "device/shapes.h"
#include "format/content.h"
#include "params/fp8.h"

#include <stdio.h>
#include <stdlib.h>

enum { TKI_CHECKED_AT_ONCE = 1 << 20 };

struct tk_checkpoint {
    tki_object object;
    char *folder;
    tki_manifest manifest;
    int64_t passed_over;
    char damage[sizeof(((tki_env *)0)->message)];
};

char *tki_step_path(tki_env *env, const char *folder, int64_t step, const char *ending) {
    char name[64];
    snprintf(name, sizeof name, "step-%lld%s", (long long)step, ending);
    return tki_join_path(env, folder, name);
}

/* Whether a folder has any file of a checkpoint. One that cannot be listed may have. */
static bool tki_is_checkpoint(tki_env *env, const char *path) {
    if (!path || tki_path_kind_of(path) != TKI_PATH_FOLDER) return false;
    tki_listing listing;
    bool found = !tki_list_folder(env, &listing, path);
    for (int64_t i = 0; i < listing.count; i++)
        found |=
            strcmp(listing.names[i], TKI_MANIFEST) == 0 || tki_matches("rank-?????*.safetensors", listing.names[i]);
    tki_listing_close(env, &listing);
    return found;
}

static int tki_compare_steps(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

int64_t tki_highest_step(tki_env *env, tki_step_walk *walk, const char *folder) {
    walk->folder = folder, walk->steps = NULL, walk->count = 0;
    if (tki_path_kind_of(folder) != TKI_PATH_FOLDER) return -1;
    tki_listing listing;
    tki_list_folder(env, &listing, folder);
    walk->steps = (int64_t *)tki_alloc(env, listing.count, sizeof *walk->steps, "a folder's steps");
    for (int64_t i = 0; walk->steps && i < listing.count; i++) {
        const char *digits = tki_starts_with(listing.names[i], "step-") ? listing.names[i] + strlen("step-") : "";
        const size_t length = strspn(digits, "0123456789");
        if (length && length <= 18 && !digits[length] && (*digits != '0' || length == 1))
            walk->steps[walk->count++] = strtoll(digits, NULL, 10);
    }
    tki_listing_close(env, &listing);
    if (walk->count) qsort(walk->steps, (size_t)walk->count, sizeof *walk->steps, tki_compare_steps);
    return tki_lower_step(env, walk);
}

int64_t tki_lower_step(tki_env *env, tki_step_walk *walk) {
    while (walk->count && !env->failed) {
        const int64_t step = walk->steps[--walk->count];
        char *path = tki_step_path(env, walk->folder, step, "");
        const bool found = tki_is_checkpoint(env, path);
        tki_free(env, path);
        if (found && !env->failed) return step;
    }
    return -1;
}

int64_t tk_latest_step(tk_context *tk, const char *folder) {
    if (tk && !folder) tki_fail(&tk->env, "tk_latest_step: there is no folder");
    if (!tk || !tk_ok(tk) || !folder) return -1;
    tki_step_walk walk;
    const int64_t step = tki_highest_step(&tk->env, &walk, folder);
    tki_free(&tk->env, walk.steps);
    return step;
}

static void tki_check_file(tki_env *env, const char *folder, int64_t rank, tki_json entry, char *room) {
    char *path = tki_join_path(env, folder, tki_rank_file(rank, ".safetensors").text);
    const int64_t bytes = tki_json_integer(tki_json_get(entry, "bytes"));
    tki_checksum sum = TK_ZERO;
    tki_file file;
    if (tki_file_open(env, &file, path) && file.size != bytes) {
        const int64_t head = tki_min(file.size, 32);
        const char *foreign = tki_file_read(env, &file, 0, room, head) ? tki_foreign_content(room, head) : NULL;
        tki_fail(env, "%s: is damaged: it has %lld bytes, and was written with %lld%s%s", path, (long long)file.size,
                 (long long)bytes, foreign ? "; it seems to be " : "", foreign ? foreign : "");
    }
    while (sum.size < bytes &&
           tki_file_read(env, &file, sum.size, room, tki_min(bytes - sum.size, TKI_CHECKED_AT_ONCE)))
        tki_checksum_add(&sum, room, tki_min(bytes - sum.size, TKI_CHECKED_AT_ONCE));
    if (!env->failed && !tki_json_is(tki_json_get(entry, "xxh64"), tki_checksum_digest(&sum).text))
        tki_fail(env, "%s: is damaged: its checksum is wrong", path);
    tki_file_close(env, &file);
    tki_free(env, path);
}

/* Tries the checkpoint's folder, on every rank together. Damage is no error: it is noted, and the answer is false. */
static bool tki_try_checkpoint(tk_checkpoint *checkpoint, int64_t named_step) {
    tk_context *tk = checkpoint->object.tk;
    char *room = (char *)tki_alloc_raw(&tk->env, TKI_CHECKED_AT_ONCE, "checking a checkpoint");
    if (!room) return false;
    tki_env trial;
    tki_env_init(&trial, tk->env.allocator);
    memset(trial.message, 0, sizeof trial.message);
    tki_manifest_close(&tk->env, &checkpoint->manifest);
    const bool readable = tki_manifest_open(&trial, &checkpoint->manifest, checkpoint->folder);
    if (readable) {
        if (named_step >= 0 && named_step != checkpoint->manifest.info.step)
            tki_fail(&trial, "%s: is misnamed: it holds step %lld", checkpoint->folder,
                     (long long)checkpoint->manifest.info.step);
        int64_t rank = 0;
        for (tki_json entry = tki_json_first(checkpoint->manifest.files); entry.kind; tki_json_next(&entry), rank++)
            if (rank % tk->mesh.world.size == tk->mesh.world.rank)
                tki_check_file(&trial, checkpoint->folder, rank, entry, room);
    }
    tki_free(&tk->env, room);
    if ((checkpoint->manifest.sealed && !readable) || tki_starts_with(trial.message, "out of memory"))
        tki_fail(&tk->env, "%s", trial.message);
    const char *all = (const char *)tki_gather(&tk->mesh, TK_GROUP_WORLD, trial.message, sizeof trial.message);
    for (int rank = 0; all && rank < tk->mesh.world.size; rank++, all += sizeof trial.message) {
        if (!*all) continue;
        if (!checkpoint->passed_over++) memcpy(checkpoint->damage, all, sizeof checkpoint->damage);
        return false;
    }
    return tk_ok(tk);
}

static void tki_checkpoint_destroy(tki_object *object) {
    tki_manifest_close(&object->tk->env, &((tk_checkpoint *)object)->manifest);
    tki_free(&object->tk->env, ((tk_checkpoint *)object)->folder);
}

tk_checkpoint *tk_checkpoint_open(tk_context *tk, const char *path) {
    if (tk && (!path || !*path)) tki_fail(&tk->env, "tk_checkpoint_open: there is no path");
    tk_checkpoint *checkpoint =
        (tk_checkpoint *)tki_object_new(tk, sizeof *checkpoint, tki_checkpoint_destroy, "a checkpoint");
    if (!tk || !checkpoint || !path) return NULL;
    tki_env *env = &tk->env;
    const tki_path_kind kind = tki_path_kind_of(path);
    if (kind != TKI_PATH_MISSING && kind != TKI_PATH_FOLDER)
        tki_fail(env, "%s: is a file, and a checkpoint is a folder", path);
    tki_step_walk walk;
    int64_t step = tki_highest_step(env, &walk, path);
    const bool alone = step < 0 && tki_is_checkpoint(env, path);
    tki_agree(&tk->mesh, (uint64_t)(step - alone), "the checkpoints that they see; they need a shared folder");
    bool whole = alone && (checkpoint->folder = tki_copy_string(env, path)) && tki_try_checkpoint(checkpoint, -1);
    for (; step >= 0 && !whole; step = tki_lower_step(env, &walk)) {
        tki_free(env, checkpoint->folder);
        checkpoint->folder = tki_step_path(env, path, step, "");
        whole = tki_try_checkpoint(checkpoint, step);
    }
    tki_free(env, walk.steps);
    if (!whole && checkpoint->passed_over)
        tki_fail(env, "%s%s", checkpoint->damage, alone ? "" : "; no checkpoint beside it is whole");
    if (whole && tk_ok(tk)) return checkpoint;
    tk_checkpoint_free(checkpoint);
    return NULL;
}

tk_checkpoint_info tk_checkpoint_info_of(const tk_checkpoint *checkpoint) {
    tk_checkpoint_info info = TK_ZERO;
    if (!checkpoint) return info;
    info = checkpoint->manifest.info;
    info.path = checkpoint->folder, info.passed_over = checkpoint->passed_over, info.damage = checkpoint->damage;
    return info;
}

void tk_checkpoint_free(tk_checkpoint *checkpoint) { tki_object_free((tki_object *)checkpoint); }

bool tki_check_run(tk_context *tk, const char *call, tk_run run) {
    if (!tk || !tk_ok(tk)) return false;
    if (tki_model_context(run.model) != tk)
        return tki_fail(&tk->env, "%s: the run needs a model of this context", call);
    if (run.optimizer && run.optimizer->params != run.model->params)
        return tki_fail(&tk->env, "%s: the optimizer is not the model's", call);
    if (tk->device->backend == tk_shapes_only()) return tki_fail(&tk->env, "%s: shapes have no weights", call);
    return tki_outside_blocks(tk, call);
}

static tk_scaler tki_resumed_scaler(const tk_params *params, const tk_checkpoint_info *info) {
    tk_scaler scaler = params->scaler;
    if (scaler.window && info->scaler.window) {
        scaler.scale = fmax(info->scaler.scale, scaler.min_scale);
        scaler.clean = tki_min(info->scaler.clean, scaler.window - 1), scaler.forgiven = info->scaler.forgiven;
    }
    if (scaler.scale == info->scaler.scale) scaler.stuck = info->scaler.stuck;
    return scaler;
}

/* Goes through the files, to load this rank's slices or only to see that they are all there. */
static void tki_visit_files(const tk_checkpoint *checkpoint, tk_run run, bool load) {
    tki_env *env = &checkpoint->object.tk->env;
    tk_params *params = run.model->params;
    const tk_checkpoint_info *info = &checkpoint->manifest.info;
    int64_t *found = (int64_t *)tki_alloc(env, TKI_SLICE_KINDS * params->count, sizeof *found, "reading a checkpoint");
    for (int64_t rank = 0; rank < info->ranks && !env->failed; rank++) {
        char *path = tki_join_path(env, checkpoint->folder, tki_rank_file(rank, ".safetensors").text);
        if (path) tki_slices_read(path, run, load, tki_resumed_scaler(params, info).scale / info->scaler.scale, found);
        tki_free(env, path);
    }
    for (int64_t i = 0; found && i < TKI_SLICE_KINDS * params->count; i++) {
        const tki_param *p = &params->list[i / TKI_SLICE_KINDS];
        const bool masters = i % TKI_SLICE_KINDS == TKI_MASTERS;
        if (found[i] == p->count || !tki_slice_of(run, i / TKI_SLICE_KINDS, (int)(i % TKI_SLICE_KINDS)).data) continue;
        tki_fail(
            env,
            masters ? "%s: its files do not hold all of %s"
                    : "%s: has no optimizer state for %s, which was frozen or had another rule; load the weights alone",
            checkpoint->folder, p->info.name);
    }
    tki_free(env, found);
}

int64_t tk_resume(const tk_checkpoint *checkpoint, tk_run run) {
    if (!checkpoint || !tki_check_run(checkpoint->object.tk, "tk_resume", run)) return 0;
    tk_context *tk = checkpoint->object.tk;
    const tk_checkpoint_info *info = &checkpoint->manifest.info;
    if ((run.optimizer && info->updates < 0) || (run.loader && info->consumed < 0))
        tki_fail(&tk->env, "%s: was saved with no %s", checkpoint->folder,
                 run.optimizer && info->updates < 0 ? "optimizer" : "loader");
    if (!tk_ok(tk) || !tki_manifest_fits(&checkpoint->manifest, run.model)) return 0;
    tk_params *params = run.model->params;
    tki_visit_files(checkpoint, run, false);
    tk_zero_gradients(params);
    for (int64_t i = 0; i < params->count && tk_ok(tk); i++) tki_weights_will_change(params, &params->list[i]);
    for (int64_t i = 0; run.optimizer && i < params->count; i++)
        tki_zero(tk->device, run.optimizer->entries[i].own,
                 run.optimizer->entries[i].own_count * (int64_t)sizeof(float));
    tki_visit_files(checkpoint, run, true);
    tk_seek(run.loader, info->consumed);
    if (tki_goes_on(run) && tk_ok(tk)) {
        tk_set_scaler(params, tki_resumed_scaler(params, info));
        tki_fp8_adopt(params);
        run.model->iteration = info->iteration;
    }
    if (run.optimizer && tk_ok(tk)) tki_set_updates(run.optimizer, info->updates);
    run.model->checkpointed = info->step;
    tki_agree(&tk->mesh, 0, "resuming");
    return tk_ok(tk) ? info->step : 0;
}
