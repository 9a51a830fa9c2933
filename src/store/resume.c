/* Finds the latest checkpoint that is whole, and loads it. Every byte is checked when a checkpoint is opened, and every
 * name and shape before it is loaded, so a checkpoint that is refused has changed nothing. */
#include "store/resume.h"

#include "device/shapes.h"
#include "format/content.h"
#include "params/fp8.h"
#include "store/digest.h"
#include "store/left_out.h"
#include "store/lineage.h"

#include <stdio.h>
#include <stdlib.h>

enum { TKI_CHECKED_AT_ONCE = 1 << 20 };

/* What one rank finds wrong with a checkpoint. */
typedef struct tki_damage {
    tk_error_kind code; /* TK_ERROR_NONE if it finds nothing. */
    char message[sizeof(((tki_env *)0)->message)];
} tki_damage;

struct tk_checkpoint {
    tki_object object;
    char *folder;
    tki_manifest manifest;
    bool peeked; /* Only the manifest has been checked. */
    int64_t passed_over;
    tki_damage damage; /* Of the newest that was passed over. */
};

char *tki_step_path(tki_env *env, const char *folder, int64_t step, const char *suffix) {
    char name[64];
    snprintf(name, sizeof name, "step-%lld%s", (long long)step, suffix);
    return tki_join_path(env, folder, name);
}

/* Whether a folder has any file of a checkpoint. One that cannot be listed may have. */
static bool tki_is_checkpoint(tki_env *env, const char *path) {
    if (!path || tki_path_kind_of(path) != TKI_PATH_FOLDER) return false;
    tki_listing listing;
    bool found = !tki_list_folder(env, &listing, path);
    for (int64_t i = 0; i < listing.count && !found; i++)
        found = tki_matches(TKI_MANIFEST "|rank-?????*.safetensors", listing.names[i]);
    tki_listing_close(env, &listing);
    return found;
}

static int tki_compare_steps(const void *a, const void *b) {
    const int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    if (left == right) return 0;
    return left < right ? -1 : 1;
}

/* The N of "step-N", as tki_step_path would spell it, or -1 for any other name. */
static int64_t tki_step_in_name(const char *name) {
    const size_t most_digits = 18;
    if (!tki_starts_with(name, "step-")) return -1;
    const char *digits = name + strlen("step-");
    const size_t length = strlen(digits);
    if (length == 0 || length > most_digits || strspn(digits, "0123456789") != length) return -1;
    if (digits[0] == '0' && length > 1) return -1;
    return strtoll(digits, NULL, 10);
}

int64_t tki_highest_step(tki_env *env, tki_step_walk *walk, const char *folder) {
    walk->folder = folder;
    walk->steps = NULL;
    walk->count = 0;
    if (tki_path_kind_of(folder) != TKI_PATH_FOLDER) return -1;
    tki_listing listing;
    tki_list_folder(env, &listing, folder);
    walk->steps = (int64_t *)tki_alloc(env, listing.count, sizeof *walk->steps, "a folder's steps");
    for (int64_t i = 0; walk->steps && i < listing.count; i++) {
        const int64_t step = tki_step_in_name(listing.names[i]);
        if (step >= 0) walk->steps[walk->count++] = step;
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

/* `room` has TKI_CHECKED_AT_ONCE bytes. */
static void tki_check_file(tki_env *env, const tki_listed_file *listed, char *room) {
    tki_file file;
    if (tki_file_open(env, &file, listed->path) && file.size != listed->bytes) {
        const int64_t head = tki_min(file.size, 32);
        const char *foreign = tki_file_read(env, &file, 0, room, head) ? tki_foreign_content(room, head) : NULL;
        tki_fail_as(env, TK_ERROR_CONTENT, "%s: is damaged: it has %lld bytes, and was written with %lld%s%s",
                    listed->path, (long long)file.size, (long long)listed->bytes, foreign ? "; it seems to be " : "",
                    foreign ? foreign : "");
    }
    const tki_digest digest = tki_digest_of_file(env, &file, room, TKI_CHECKED_AT_ONCE);
    if (strtoull(digest.text, NULL, 16) != listed->checksum)
        tki_fail_as(env, TK_ERROR_CONTENT, "%s: is damaged: its checksum is wrong", listed->path);
    tki_file_close(env, &file);
}

/* The ranks take the files in turn, from number `first` on. */
static void tki_check_share_of_files(tki_env *env, const tki_manifest *manifest, int64_t first, tk_world world) {
    char *room = (char *)tki_alloc_raw(env, TKI_CHECKED_AT_ONCE, "checking a checkpoint");
    for (int64_t i = first + world.rank; room && i < manifest->file_count && !env->failed; i += world.size)
        tki_check_file(env, &manifest->files[i], room);
    tki_free(env, room);
}

/* Tells all ranks what each has found. If any found damage, the checkpoint is passed over, and the answer is false. */
static bool tki_share_findings(tk_checkpoint *checkpoint, const tki_env *trial) {
    tk_context *tk = checkpoint->object.tk;
    tki_damage own = TK_ZERO;
    if (trial->failed) {
        own.code = trial->code;
        memcpy(own.message, trial->message, sizeof own.message);
    }
    const tki_damage *all = (const tki_damage *)tki_gather(&tk->mesh, TK_GROUP_WORLD, &own, sizeof own);
    for (int rank = 0; all && rank < tk->mesh.world.size; rank++) {
        if (all[rank].code == TK_ERROR_NONE) continue;
        if (checkpoint->passed_over == 0) checkpoint->damage = all[rank];
        checkpoint->passed_over++;
        return false;
    }
    return tk_ok(tk);
}

/* Tries the checkpoint's folder, on every rank together. Damage is no error: it is noted, and the answer is false. */
static bool tki_try_checkpoint(tk_checkpoint *checkpoint, int64_t named_step) {
    tk_context *tk = checkpoint->object.tk;
    if (!tk_ok(tk)) return false;
    tki_manifest *manifest = &checkpoint->manifest;
    tki_env trial;
    tki_env_init(&trial, tk->env.allocator);
    tki_manifest_close(&tk->env, manifest);
    const bool readable = tki_manifest_open(&trial, manifest, checkpoint->folder);
    if (readable && named_step >= 0 && named_step != manifest->info.step)
        tki_fail_as(&trial, TK_ERROR_CONTENT, "%s: is misnamed: it holds step %lld", checkpoint->folder,
                    (long long)manifest->info.step);
    /* The ranks' files come first in the list, and the companions after them. */
    tki_check_share_of_files(&trial, manifest, checkpoint->peeked ? manifest->info.ranks : 0, tk->mesh.world);
    const bool not_understood = manifest->sealed && !readable;
    if (not_understood || trial.code == TK_ERROR_MEMORY) tki_adopt_error(&tk->env, &trial);
    return tki_share_findings(checkpoint, &trial);
}

static void tki_checkpoint_destroy(tki_object *object) {
    tki_manifest_close(&object->tk->env, &((tk_checkpoint *)object)->manifest);
    tki_free(&object->tk->env, ((tk_checkpoint *)object)->folder);
}

/* Tries the folder's checkpoints from the highest step down or, if it has none, the folder itself. */
static bool tki_find_whole(tk_checkpoint *checkpoint, const char *path) {
    tk_context *tk = checkpoint->object.tk;
    tki_env *env = &tk->env;
    tki_step_walk walk;
    int64_t step = tki_highest_step(env, &walk, path);
    const bool alone = step < 0 && tki_is_checkpoint(env, path);
    const int64_t seen = alone ? -2 : step; /* -1 says that there is none. */
    tki_agree(&tk->mesh, (uint64_t)seen, "the checkpoints that they see; they need a shared folder");
    bool whole = false;
    if (alone) {
        checkpoint->folder = tki_copy_string(env, path);
        whole = tki_try_checkpoint(checkpoint, -1);
    }
    for (; step >= 0 && !whole; step = tki_lower_step(env, &walk)) {
        tki_free(env, checkpoint->folder);
        checkpoint->folder = tki_step_path(env, path, step, "");
        whole = tki_try_checkpoint(checkpoint, step);
    }
    tki_free(env, walk.steps);
    if (!whole && checkpoint->passed_over)
        tki_fail_as(env, checkpoint->damage.code, "%s%s", checkpoint->damage.message,
                    alone ? "" : "; no checkpoint beside it is whole");
    return whole && tk_ok(tk);
}

static tk_checkpoint *tki_open_checkpoint(tk_context *tk, const char *call, const char *path, bool peek) {
    if (tk && (!path || !*path)) tki_fail(&tk->env, "%s: there is no path", call);
    tk_checkpoint *checkpoint =
        (tk_checkpoint *)tki_object_new(tk, sizeof *checkpoint, tki_checkpoint_destroy, "a checkpoint");
    if (!tk || !checkpoint || !path) return NULL;
    checkpoint->peeked = peek;
    const tki_path_kind kind = tki_path_kind_of(path);
    if (kind != TKI_PATH_MISSING && kind != TKI_PATH_FOLDER)
        tki_fail_as(&tk->env, TK_ERROR_FILE, "%s: is a file, and a checkpoint is a folder", path);
    if (tki_find_whole(checkpoint, path)) return checkpoint;
    tk_checkpoint_free(checkpoint);
    return NULL;
}

tk_checkpoint *tk_checkpoint_open(tk_context *tk, const char *path) {
    return tki_open_checkpoint(tk, "tk_checkpoint_open", path, false);
}

tk_checkpoint *tk_checkpoint_peek(tk_context *tk, const char *path) {
    return tki_open_checkpoint(tk, "tk_checkpoint_peek", path, true);
}

tk_checkpoint_info tk_checkpoint_info_of(const tk_checkpoint *checkpoint) {
    tk_checkpoint_info info = TK_ZERO;
    if (!checkpoint) return info;
    info = checkpoint->manifest.info;
    info.path = checkpoint->folder;
    info.passed_over = checkpoint->passed_over;
    info.damage = checkpoint->damage.message;
    return info;
}

void tk_checkpoint_free(tk_checkpoint *checkpoint) { tki_object_free((tki_object *)checkpoint); }

/* Whether the set has weights that may be saved or loaded now. */
static bool tki_check_stored_params(tk_params *params, const char *call) {
    tk_context *tk = params->object.tk;
    if (tk->device->backend == tk_shapes_only()) return tki_fail(&tk->env, "%s: shapes have no weights", call);
    return tki_outside_blocks(tk, call) && tki_need_catalog(params);
}

bool tki_check_run(tk_context *tk, const char *call, tk_run *run) {
    if (!tk || !tk_ok(tk)) return false;
    if (!run->params && run->model) run->params = run->model->params;
    if (!run->params && run->optimizer) run->params = run->optimizer->params;
    if (tki_params_context(run->params) != tk)
        return tki_fail(&tk->env, "%s: the run needs a model, an optimizer or parameters of this context", call);
    if (run->model && run->model->params != run->params)
        return tki_fail(&tk->env, "%s: the parameters are not the model's", call);
    if (!run->model && !run->params->wrapped)
        return tki_fail(&tk->env, "%s: the parameters are a model's, so the run needs that model", call);
    if (run->optimizer && run->optimizer->params != run->params)
        return tki_fail(&tk->env, "%s: the optimizer is not the %s's", call, run->model ? "model" : "set");
    return tki_check_stored_params(run->params, call);
}

/* The scaler keeps the run's settings, and takes the checkpoint's state as far as those allow. */
static tk_scaler tki_resumed_scaler(const tk_params *params, const tk_checkpoint_info *info) {
    tk_scaler scaler = params->scaler;
    if (scaler.window && info->scaler.window) {
        scaler.scale = fmax(info->scaler.scale, scaler.min_scale);
        scaler.clean = tki_min(info->scaler.clean, scaler.window - 1);
        scaler.forgiven = info->scaler.forgiven;
    }
    if (scaler.scale == info->scaler.scale) scaler.stuck = info->scaler.stuck;
    return scaler;
}

/* Goes through the files, to load this rank's slices or only to see that they are all there. */
static void tki_visit_files(const tk_checkpoint *checkpoint, tki_slice_request request) {
    tki_env *env = &checkpoint->object.tk->env;
    const tk_run run = request.run;
    tk_params *params = run.params;
    const tk_checkpoint_info *info = &checkpoint->manifest.info;
    int64_t *found =
        (int64_t *)tki_alloc(env, TKI_SLICES_OF_PARAM * params->count, sizeof *found, "reading a checkpoint");
    request.growth = tki_resumed_scaler(params, info).scale / info->scaler.scale;
    for (int64_t rank = 0; rank < info->ranks && !env->failed; rank++)
        tki_slices_read(checkpoint->manifest.files[rank].path, &request, found);
    for (int64_t i = 0; found && i < params->count; i++) {
        const tki_param *param = &params->list[i];
        if (!tki_is_requested(&request, param)) continue;
        for (int slice = 0; slice < TKI_SLICES_OF_PARAM; slice++) {
            if (found[i * TKI_SLICES_OF_PARAM + slice] == param->count || !tki_slice_of(run, i, slice).data) continue;
            if (slice == TKI_MASTERS && request.left_out && request.left_out[i]) continue;
            if (slice == TKI_MASTERS) {
                tki_fail_as(env, TK_ERROR_CONTENT, "%s: its files do not hold all of %s", checkpoint->folder,
                            param->info.name);
            } else {
                tki_fail_as(
                    env, TK_ERROR_MISMATCH,
                    "%s: has no optimizer state for %s, which was frozen or had another rule or optimizer; load the "
                    "weights alone",
                    checkpoint->folder, param->info.name);
            }
        }
    }
    tki_free(env, found);
}

/* Loads the run's slices of the parameters that match, or of all, once it has seen that the files or the base have
 * them. */
static void tki_load_checkpoint_files(const tk_checkpoint *checkpoint, tk_run run, const char *pattern) {
    tk_context *tk = checkpoint->object.tk;
    tk_params *params = run.params;
    tki_left_out left_out = TK_ZERO;
    tki_left_out_open(&left_out, &checkpoint->manifest, run, pattern);
    tki_slice_request request = {run, pattern, false, 1, left_out.params};
    tki_visit_files(checkpoint, request);
    if (pattern) tki_agree(&tk->mesh, 0, "loading weights"); /* A rank compares only the segments that it has. */
    if (!pattern) tk_zero_gradients(params);
    for (int64_t i = 0; i < params->count && tk_ok(tk); i++)
        if (tki_is_requested(&request, &params->list[i])) tki_weights_will_change(params, &params->list[i]);
    for (int64_t i = 0; run.optimizer && i < params->count; i++)
        tki_zero(tk->device, run.optimizer->entries[i].own,
                 run.optimizer->entries[i].own_count * (int64_t)sizeof(float));
    request.load = true;
    tki_visit_files(checkpoint, request);
    tki_left_out_load(&left_out);
    tki_left_out_close(&tk->env, &left_out);
}

static bool tki_check_not_peeked(const tk_checkpoint *checkpoint, const char *call) {
    if (!checkpoint->peeked) return true;
    return tki_fail(&checkpoint->object.tk->env,
                    "%s: the files of %s have not been checked; open it with tk_checkpoint_open", call,
                    checkpoint->folder);
}

/* Whether the checkpoint has what the run asks for, as far as the manifest tells. */
static bool tki_can_resume(const tk_checkpoint *checkpoint, tk_run run) {
    tk_context *tk = checkpoint->object.tk;
    tki_env *env = &tk->env;
    const tk_checkpoint_info *info = &checkpoint->manifest.info;
    if (run.optimizer && info->updates < 0)
        return tki_fail_as(env, TK_ERROR_MISMATCH, "%s: was saved with no optimizer", checkpoint->folder);
    if (run.loader && info->consumed < 0)
        return tki_fail_as(env, TK_ERROR_MISMATCH, "%s: was saved with no loader", checkpoint->folder);
    if (!tki_manifest_fits(&checkpoint->manifest, run, NULL)) return false;
    if (tki_continues_training(run) && tk->seed != info->seed && !run.new_seed)
        return tki_fail_as(env, TK_ERROR_MISMATCH,
                           "%s: was saved with the seed %llu, but this run has %llu, which would change the order of "
                           "the samples and the dropout masks",
                           checkpoint->folder, (unsigned long long)info->seed, (unsigned long long)tk->seed);
    return true;
}

/* A set that takes only the weights of a checkpoint that has more begins a run of its own. */
static void tki_note_lineage(const tki_manifest *manifest, tk_run run) {
    const bool has_only_weights = manifest->info.updates < 0 && manifest->info.consumed < 0;
    if (tki_continues_training(run) || has_only_weights) {
        tki_join_run(run.params, manifest->standing.run_id, manifest->info.step);
    } else {
        tki_leave_run(run.params);
    }
}

int64_t tk_resume(const tk_checkpoint *checkpoint, tk_run run) {
    if (!checkpoint || !tki_check_not_peeked(checkpoint, "tk_resume")) return 0;
    tk_context *tk = checkpoint->object.tk;
    if (!tki_check_run(tk, "tk_resume", &run) || !tki_can_resume(checkpoint, run)) return 0;
    const tk_checkpoint_info *info = &checkpoint->manifest.info;
    tk_params *params = run.params;
    tki_load_checkpoint_files(checkpoint, run, NULL);
    tk_seek(run.loader, info->consumed);
    if (tki_continues_training(run) && tk_ok(tk)) {
        tk_set_scaler(params, tki_resumed_scaler(params, info));
        tki_fp8_adopt(params);
        if (run.model) run.model->iteration = info->iteration;
    }
    if (run.optimizer && tk_ok(tk)) tki_set_updates(run.optimizer, info->updates);
    if (tk_ok(tk)) tki_note_lineage(&checkpoint->manifest, run);
    tki_agree(&tk->mesh, 0, "resuming");
    return tk_ok(tk) ? info->step : 0;
}

void tk_checkpoint_load_some(const tk_checkpoint *checkpoint, tk_params *params, const char *pattern) {
    const char *const call = "tk_checkpoint_load_some";
    tk_context *tk = checkpoint ? checkpoint->object.tk : tki_params_context(params);
    if (!tk || !tk_ok(tk)) return;
    if (!checkpoint) {
        tki_fail_as(&tk->env, TK_ERROR_FILE, "%s: there is no checkpoint", call);
        return;
    }
    if (tki_params_context(params) != tk) {
        tki_fail(&tk->env, "%s: it needs parameters of the checkpoint's context", call);
        return;
    }
    if (!tki_check_not_peeked(checkpoint, call) || !tki_params_match(params, call, pattern)) return;
    tk_run run = TK_ZERO;
    run.params = params;
    if (!tki_check_stored_params(params, call) || !tki_manifest_fits(&checkpoint->manifest, run, pattern)) return;
    tki_load_checkpoint_files(checkpoint, run, pattern);
    tki_agree(&tk->mesh, 0, "loading weights");
}
