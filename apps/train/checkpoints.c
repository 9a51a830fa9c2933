/* start.c has decided which checkpoint the run starts from. Here each rank loads it, and saves further ones with all
 * that a later start needs to know. */
#define _XOPEN_SOURCE 700
#include "checkpoints.h"

#include "apps/cli/text.h"
#include "destination.h"
#include "metrics.h"
#include "paths.h"
#include "pretrained.h"
#include "settings.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GIVEN(name) flag_given(o->table, &o->name)

static void open_saver(checkpoints *c, const char *folder) {
    const options *o = c->o;
    const bool is_async =
        o->checkpoint_type == CHECKPOINT_ASYNC_SHARDED || o->checkpoint_type == CHECKPOINT_ASYNC_LOCAL;
    c->folder = folder;
    c->saver = tk_saver_open(
        c->tk, (tk_saver_desc){.folder = folder, .keep = o->num_kept_checkpoints, .background = is_async});
}

checkpoints open_checkpoints(const options *o, tk_context *tk) {
    checkpoints c = {.o = o, .tk = tk, .begun = -1, .announced = -1, .period = o->checkpoint_freq};
    if (GIVEN(save_strategy) && o->save_strategy == NEVER) c.period = 0;
    if (o->checkpoint_dir) open_saver(&c, o->checkpoint_dir);
    if (!o->start.path) return c;
    c.resumed = tk_checkpoint_open(tk, o->start.path);
    if (!c.resumed) fail(tk, "%s: there is no checkpoint to resume from", o->start.path);
    const tk_checkpoint_info info = tk_checkpoint_info_of(c.resumed);
    if (info.passed_over)
        notice("passing over %lld damaged checkpoint%s: %s", (long long)info.passed_over,
               info.passed_over > 1 ? "s" : "", info.damage);
    if (c.resumed && !o->start.unasked) compare_layers(o, tk, info, o->start.weights_alone);
    if (c.resumed && o->start.own) {
        c.begun = info.step;
        c.announced = info.step;
    }
    return c;
}

/* --overwrite starts afresh where another run was unfinished. Its checkpoints cost work, so they only step aside. */
static void set_folder_aside(tk_context *tk, const char *folder) {
    const char *aside = formatted("%s.old", folder);
    for (int number = 2; access(aside, F_OK) == 0; number++) aside = formatted("%s.old%d", folder, number);
    if (rename(folder, aside) == 0) {
        notice("the earlier run's checkpoints are now in %s", aside);
    } else {
        fail(tk, "%s: cannot move it to %s: %s", folder, aside, strerror(errno));
    }
}

void save_beside_result(checkpoints *c, const char *result_dir) {
    const options *o = c->o;
    if (o->checkpoint_dir || !result_dir) return;
    const bool replaces_run = o->start.unasked && !c->resumed;
    if (replaces_run && tk_ok(c->tk) && tk_world_of(c->tk).rank == 0) set_folder_aside(c->tk, o->start.path);
    open_saver(c, checkpoints_in(result_dir));
    const bool asked_for = GIVEN(checkpoint_freq) || GIVEN(extra_save_iters) || GIVEN(num_kept_checkpoints) ||
                           o->save_strategy == EVERY_EPOCH;
    const bool were_kept = c->resumed && o->start.own && !saved_setting(o, TEMPORARY);
    c->temporary = !asked_for && !were_kept && !o->export_problem;
}

void settle_unasked_resume(checkpoints *c, const run_identity *identity) {
    const options *o = c->o;
    const char *id = saved_setting(o, RUN_ID);
    const char *recipe = saved_setting(o, RUN_RECIPE);
    const bool is_this_run = id && recipe && strcmp(id, identity->id) == 0 && strcmp(recipe, identity->recipe) == 0;
    if (!o->start.unasked || is_this_run) return;
    if (!o->overwrite)
        fail(c->tk,
             "%s holds a run with other flags or data: to go on with it, give --resume_from_checkpoint auto; to "
             "start afresh, name another %s, or give --overwrite 1",
             o->start.path, o->model_dir ? "--model_dir" : "--adapter_dir");
    tk_checkpoint_free(c->resumed);
    c->resumed = NULL;
    c->begun = -1;
    c->announced = -1;
}

bool had_finished(const checkpoints *c) {
    const char *planned = saved_setting(c->o, PLANNED_STEPS);
    return goes_on(c) && (!planned || progress_of(c).steps >= strtoll(planned, NULL, 10));
}

bool leave_out_base(const checkpoints *c) {
    const bool is_loaded_from_base = !c->resumed || tk_checkpoint_info_of(c->resumed).base;
    return c->saver && is_loaded_from_base && base_for_checkpoints(c->o);
}

bool goes_on(const checkpoints *c) { return c->resumed && !c->o->start.weights_alone; }

tk_progress progress_of(const checkpoints *c) {
    const tk_checkpoint_info info = tk_checkpoint_info_of(goes_on(c) ? c->resumed : NULL);
    return (tk_progress){info.step, info.consumed};
}

static void record_facts(checkpoints *c, run_facts run) {
    const base_model *base = &c->o->pretrained.base;
    const char *base_folder = real_path_of(base->folder);
    c->totals = run.totals;
    c->state = kept_memory(sizeof *c->state);
    *c->state = (state_texts){0};
    const tk_setting facts[] = {{RUN_HEALTH, c->state->health.text},
                                {RUN_TOKENS, c->state->tokens},
                                {RUN_SECONDS, c->state->seconds},
                                {RUN_ID, run.identity.id},
                                {RUN_PARENT, run.identity.parent},
                                {RUN_RECIPE, run.identity.recipe},
                                {DATA_FINGERPRINT, run.identity.data},
                                {BASE_FINGERPRINT, run.identity.base},
                                {UNDER_ADAPTER_FINGERPRINT, run.identity.under_adapter},
                                {BASE_NAME, base->name},
                                {BASE_PINNED, base->pinned},
                                {BASE_FOLDER, base_folder ? base_folder : base->folder},
                                {PLANNED_STEPS, formatted("%lld", (long long)run.steps)},
                                {FITTED_MICRO_BATCH, formatted("%lld", (long long)run.micro_batch)},
                                {STARTED_IN, real_path_of(".")},
                                {SAVED_IN, real_path_of(c->folder)},
                                {TEMPORARY, c->temporary ? "1" : NULL},
                                {NULL, NULL}};
    c->run.settings = joined_settings(facts, c->o->settings);
}

void resume(checkpoints *c, tk_run run, run_facts facts) {
    c->run = run;
    c->run.new_seed = true; /* check_resume has refused another seed where it matters. */
    record_facts(c, facts);
    tk_run loaded = goes_on(c) ? c->run : (tk_run){.model = run.model};
    loaded.base = c->o->pretrained.base.folder;
    tk_resume(c->resumed, loaded);
    c->run.base = base_for_checkpoints(c->o);
    tk_saver_reserve(c->saver, c->run);
    c->saved_at = seconds_now();
}

static bool is_asked_for_by_number(const options *o, int64_t step) {
    for (int64_t i = 0; i < o->extra_saves.count; i++)
        if (o->extra_saves.values[i] == (double)step) return true;
    return false;
}

bool is_save_due(const checkpoints *c, int64_t step) {
    const bool periodic = step > 0 && c->period && step % c->period == 0 && !c->temporary;
    return c->saver && (periodic || is_asked_for_by_number(c->o, step));
}

bool is_save_overdue(const checkpoints *c) {
    const double limit = 60 * c->o->checkpoint_minutes;
    return c->saver && limit > 0 && seconds_now() - c->saved_at >= limit;
}

void record_state(const checkpoints *c, const health *h) {
    const totals so_far = totals_now(c->totals);
    c->state->health = text_of_health(h);
    snprintf(c->state->tokens, sizeof c->state->tokens, "%lld", (long long)so_far.tokens);
    snprintf(c->state->seconds, sizeof c->state->seconds, "%.9g", so_far.seconds);
}

void save(checkpoints *c, int64_t step, const health *h) {
    if (step == c->begun) return;
    record_state(c, h);
    c->begun = step;
    c->run.step = step;
    c->run.pinned = is_asked_for_by_number(c->o, step);
    c->run.diverged = h->unstable;
    tk_save(c->saver, c->run);
    c->saved_at = seconds_now();
}

int64_t newly_saved(checkpoints *c, bool wait) {
    if (wait) tk_saver_wait(c->saver);
    const int64_t step = tk_saved_step(c->saver);
    if (step < 0 || step == c->announced) return -1;
    c->announced = step;
    return step;
}
