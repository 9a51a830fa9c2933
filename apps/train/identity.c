/* Paths and dates say nothing about what a file holds, so a checkpoint records fingerprints of the content. An equal
 * copy is then no change, and an edit under the same name is one. */
#define _XOPEN_SOURCE 700
#include "identity.h"

#include "apps/cli/text.h"
#include "destination.h"
#include "inherit.h"
#include "metrics.h"
#include "paths.h"
#include "settings.h"
#include "start.h"
#include "table.h"

#include <stdlib.h>
#include <string.h>

static const char start_afresh[] = "to start afresh, name another --checkpoint_dir and --model_dir";

static const char *hexadecimal(uint64_t hash) { return formatted("%016llx", (unsigned long long)hash); }

static bool is_same_text(const char *a, const char *b) { return a && b ? strcmp(a, b) == 0 : a == b; }

/* A run that starts from a checkpoint does not need the pretrained model, which may be gone. */
static const char *base_fingerprint(const options *o, tk_context *tk) {
    const bool from_checkpoint = o->start.path && !o->start.unasked;
    const char *folder = o->named_base ? o->pretrained.folder : NULL;
    if (from_checkpoint && !folder) return saved_setting(o, BASE_FINGERPRINT);
    return folder ? hexadecimal(tk_hf_fingerprint(tk, folder)) : NULL;
}

static const char *fingerprint_under_adapter(const options *o, tk_context *tk) {
    if (o->pretrained.adapter) return hexadecimal(tk_hf_fingerprint(tk, o->pretrained.base.folder));
    return o->start.unasked ? NULL : saved_setting(o, UNDER_ADAPTER_FINGERPRINT);
}

static void trace_ancestry(const options *o, run_identity *run) {
    run->id = run->recipe;
    if (!o->start.path || o->start.unasked) return;
    if (o->start.own) {
        run->parent = saved_setting(o, RUN_PARENT);
        if (saved_setting(o, RUN_ID)) run->id = saved_setting(o, RUN_ID);
    } else {
        run->parent = identity_of_checkpoint(o->start.info);
        run->id = hexadecimal(hash_text(hash_text(0, run->recipe), run->parent));
    }
}

run_identity identify_run(const options *o, tk_context *tk, tk_loader_info data) {
    run_identity run = {.data = hexadecimal(data.fingerprint), .base = base_fingerprint(o, tk)};
    const char *parts = formatted("%s %s %s %s %lld", run.data, run.base ? run.base : "",
                                  hexadecimal(o->tokens.ids_fingerprint), hexadecimal(hash_flags(o, DECIDES_RESULT, 0)),
                                  (long long)steps_of(o, data.samples, (tk_progress){0}));
    run.under_adapter = fingerprint_under_adapter(o, tk);
    if (run.under_adapter) parts = formatted("%s %s", parts, run.under_adapter);
    run.recipe = hexadecimal(hash_text(0, parts));
    trace_ancestry(o, &run);
    return run;
}

static void check_base(const options *o, tk_context *tk, tk_checkpoint_info saved, const run_identity *now) {
    const bool recorded = setting_named(saved.settings, RUN_RECIPE);
    if (recorded && !is_same_text(setting_named(saved.settings, BASE_FINGERPRINT), now->base))
        fail(tk, "%s is not the model that %s began from, so it would be ignored: to go on, leave out --model_id; %s",
             o->named_base, saved.path, start_afresh);
}

static void check_seed(const options *o, tk_context *tk, tk_checkpoint_info saved) {
    if (saved.seed != (uint64_t)o->seed && !o->new_seed)
        fail(tk,
             "%s has the seed %llu, and --seed %lld would repeat some samples and skip others: to go on so, add "
             "--new_seed 1; %s",
             saved.path, (unsigned long long)saved.seed, (long long)o->seed, start_afresh);
}

static bool has_new_data(tk_checkpoint_info saved, const run_identity *now, tk_loader_info data) {
    const char *before = setting_named(saved.settings, DATA_FINGERPRINT);
    return before ? strcmp(before, now->data) != 0 : saved.samples != data.samples;
}

/* Data under another name is a change that the command asks for. */
static void check_data(const options *o, tk_context *tk, tk_checkpoint_info saved, const run_identity *now) {
    const char *before = setting_named(saved.settings, DATA_FINGERPRINT);
    if (!before || strcmp(before, now->data) == 0) return;
    const char *name = o->training_dir;
    const char *saved_name = setting_named(saved.settings, "training_dir");
    const bool same_name = name && saved_name && !o->use_synthetic_data &&
                           (strcmp(name, saved_name) == 0 || is_same_file(name, saved_name));
    if ((same_name || is_inherited(o, &o->training_dir)) && !o->new_data && !o->replace_tokenizer)
        fail(tk, "the data in %s has changed since %s was saved: to go on with it, add --new_data 1; %s", name,
             saved.path, start_afresh);
}

/* The flags that change the numbers from here on, in words, or "". compare_layers has seen to --attention_config. */
static const char *changed_flags(const options *o, tk_checkpoint_info saved) {
    const char *changes = "";
    if (!setting_named(saved.settings, "seed")) return changes; /* Another program wrote the checkpoint. */
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++) {
        if (!(f->attributes & DECIDES_RESULT) || f->value == &o->attention_config || is_inherited(o, f->value))
            continue;
        const char *before = setting_named(saved.settings, f->name);
        const char *now = setting_named(o->settings, f->name);
        if (!before && now && is_default(o->table, f->name, now)) continue; /* The flag is newer than the checkpoint. */
        if (is_same_text(before, now)) continue;
        changes = formatted("%s%s--%s %s (was %s)", changes, *changes ? ", " : "", f->name, now ? now : "unset",
                            before ? before : "unset");
    }
    return changes;
}

/* Steps that are added after the schedule's end would be taken at a rate of 0. */
static void check_extension(const options *o, tk_context *tk, tk_checkpoint_info saved, run_course course) {
    const char *planned = setting_named(saved.settings, PLANNED_STEPS);
    if (!planned) planned = setting_named(saved.settings, "max_steps");
    const int64_t first_added = planned ? strtoll(planned, NULL, 10) : saved.step;
    if (course.steps <= first_added || course.schedule.peak == 0) return;
    const int64_t from = first_added > course.schedule.steps ? first_added : course.schedule.steps;
    if (course.steps > from && o->lr_decay_iters && tk_lr(course.schedule, course.steps - 1) == 0)
        fail(tk,
             "the rate is 0 after step %lld, so the steps up to %lld would change nothing: to extend the run, raise "
             "--lr_decay_iters with its length, or give a --min_lr to go on at",
             (long long)course.schedule.steps, (long long)course.steps);
}

void check_resume(const options *o, tk_context *tk, tk_checkpoint_info saved, const run_identity *now,
                  tk_loader_info data, run_course course) {
    const bool trains = course.done < course.steps;
    if (!course.steps || (!trains && !course.saves)) return; /* It only validates or samples. */
    check_base(o, tk, saved, now);
    check_seed(o, tk, saved);
    check_data(o, tk, saved, now);
    check_extension(o, tk, saved, course);
    const char *changes = changed_flags(o, saved);
    if (!trains && (*changes || has_new_data(saved, now, data)))
        fail(tk,
             "%s has taken all its steps, so nothing would be trained with %s: to go on, raise --max_steps or "
             "--epochs; %s",
             saved.path, *changes ? changes : "the new data", start_afresh);
}

void note_changes(const options *o, tk_checkpoint_info saved, const run_identity *now, tk_loader_info data,
                  run_course course) {
    if (course.done >= course.steps) return;
    const char *changes = changed_flags(o, saved);
    if (*changes) notice("these differ from the checkpoint's: %s", changes);
    const double rate = tk_lr(course.schedule, saved.updates);
    const double earlier_rate = tk_lr(saved.schedule, saved.updates);
    if (saved.schedule.steps != course.schedule.steps && rate != earlier_rate)
        notice("the schedule now ends at step %lld and not %lld, so the rate goes on from %.3g and not %.3g",
               (long long)course.schedule.steps, (long long)saved.schedule.steps, rate, earlier_rate);
    if (saved.samples != data.samples) {
        notice("the data has %lld samples, and had %lld, so their order is not the checkpoint's",
               (long long)data.samples, (long long)saved.samples);
    } else if (has_new_data(saved, now, data)) {
        notice("the data is not what the checkpoint was trained on");
    }
}
