/* Finds the checkpoint that a run starts from, before the ranks meet, since it supplies flags.
 *
 * A run either goes on in its own folder of checkpoints, or branches off from a checkpoint that lies elsewhere. A
 * branch never writes beside the checkpoint that it came from. */
#define _XOPEN_SOURCE 700
#include "start.h"

#include "apps/cli/text.h"
#include "destination.h"
#include "paths.h"
#include "settings.h"

#include <stdlib.h>
#include <string.h>

bool names_data(const options *o) { return o->training_dir || o->use_synthetic_data; }

static bool is_auto(const options *o) {
    return o->resume_from_checkpoint && strcmp(o->resume_from_checkpoint, "auto") == 0;
}

/* The manifest of that checkpoint, or of the latest in that folder. Its path is NULL if there is none. */
static tk_checkpoint_info peek(const char *path) {
    static tk_context *reader; /* It stays open, since the options point into its manifests. */
    if (!reader) reader = tk_open((tk_context_desc){.backend = tk_shapes_only(), .threads = 1, .ranks.count = 1});
    const tk_checkpoint_info info = tk_checkpoint_info_of(tk_checkpoint_peek(reader, path));
    if (tk_ok(reader)) return info;
    print_error("%s", tk_error(reader));
    exit(1);
}

const char *identity_of_checkpoint(tk_checkpoint_info info) {
    const char *id = setting_named(info.settings, RUN_ID);
    const char *recipe = setting_named(info.settings, RUN_RECIPE);
    if (!id || !recipe) return formatted("%s step %lld", real_path_of(info.path), (long long)info.step);
    return formatted("%s %s step %lld", id, recipe, (long long)info.step);
}

static bool is_in_folder(tk_checkpoint_info checkpoint, const char *folder) {
    const char *step = formatted("%s/step-%lld", folder, (long long)checkpoint.step);
    return is_same_file(checkpoint.path, step);
}

/* The checkpoint that --resume_from_checkpoint names. A --model_dir or an --adapter_dir stands for the checkpoints in
 * it. */
static run_start named_start(const options *o) {
    run_start start = {.path = o->resume_from_checkpoint, .weights_alone = o->finetune};
    start.info = peek(start.path);
    if (!start.info.path) {
        start.path = checkpoints_in(start.path);
        start.info = peek(start.path);
    }
    if (start.info.path) return start;
    if (o->dry_run) return (run_start){0};
    const char *path = o->resume_from_checkpoint;
    print_error("%s: there is no checkpoint to resume from; a run without --checkpoint_dir removes its checkpoints "
                "once it has finished, and --model_id starts from its model",
                path);
    exit(1);
}

/* Makes the folder of the run's starting checkpoint its own, if nothing that is newer lies there. */
static void go_on_in_place(options *o) {
    const char *const origin = "--resume_from_checkpoint";
    const tk_checkpoint_info saved = o->start.info;
    const char *folder = is_in_folder(saved, o->start.path) ? o->start.path : parent_of(saved.path);
    if (!folder || !is_in_folder(saved, folder) || peek(folder).step != saved.step) return;
    const char *result_dir = parent_of(folder);
    const char *given = saved_setting(o, GIVEN_FLAGS);
    const bool was_named = !given || place_of_word(given, "checkpoint_dir") >= 0;
    const bool is_adapters = saved_setting(o, "adapter_dir") && !saved_setting(o, "model_dir");
    if (!was_named && result_dir && is_same_file(checkpoints_in(result_dir), folder)) {
        offer_flag(o->table, is_adapters ? "adapter_dir" : "model_dir", result_dir, origin);
    } else {
        offer_flag(o->table, "checkpoint_dir", folder, origin);
    }
}

static _Noreturn void refuse_to_push_out(const char *folder) {
    print_error("%s has checkpoints already: go on from them with --resume_from_checkpoint auto, or name another "
                "--checkpoint_dir",
                folder);
    exit(1);
}

static void check_same_parent(const options *o, tk_checkpoint_info latest) {
    const char *parent = setting_named(latest.settings, RUN_PARENT);
    if (!parent || strcmp(parent, identity_of_checkpoint(o->start.info)) == 0) return;
    print_error("%s is no longer the checkpoint that %s began from: to go on, give --resume_from_checkpoint auto; to "
                "start afresh, name another --checkpoint_dir and --model_dir",
                o->start.info.path, latest.path);
    exit(1);
}

/* A run that did not go on from the checkpoints in its folder would push them out. */
static void meet_own_checkpoints(options *o, const char *folder) {
    const tk_checkpoint_info latest = peek(folder);
    if (!latest.path) return;
    /* If they began from the checkpoint that this run names, this is that run, started again. */
    const char *began = setting_named(latest.settings, "resume_from_checkpoint");
    const bool restarted =
        o->start.path && began && o->resume_from_checkpoint && strcmp(began, o->resume_from_checkpoint) == 0;
    if (restarted && !o->dry_run) check_same_parent(o, latest);
    const bool asked = is_auto(o) || restarted;
    if (!asked && o->dry_run) return;
    if (!asked && (o->checkpoint_dir || o->start.path)) refuse_to_push_out(folder);
    o->start = (run_start){.path = folder, .info = latest, .own = true, .unasked = !asked};
}

void find_start(options *o) {
    const bool named = o->resume_from_checkpoint && !is_auto(o);
    if (o->finetune && !named) {
        notice("--finetune has no effect unless --resume_from_checkpoint names a folder");
        o->finetune = false;
    }
    if (named) o->start = named_start(o);
    const bool may_go_on = o->start.path && !o->finetune;
    const bool names_places = names_data(o) || o->checkpoint_dir || o->model_dir || o->adapter_dir;
    if (may_go_on && !names_places && o->max_steps > 0) go_on_in_place(o);

    const char *folder = checkpoint_folder(o);
    if (is_auto(o) && !folder)
        usage_error("--resume_from_checkpoint auto needs --checkpoint_dir or --model_dir, or an --adapter_dir");
    if (!folder) return;
    o->start.own = may_go_on && is_in_folder(o->start.info, folder);
    if (!o->start.own) meet_own_checkpoints(o, folder);
}
