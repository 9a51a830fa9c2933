#define _XOPEN_SOURCE 700
#include "checkpoints.h"

#include "metrics.h"
#include "text.h"

#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GIVEN(name) flag_given(o->table, &o->name)

static bool is_auto(const options *o) {
    return o->resume_from_checkpoint && strcmp(o->resume_from_checkpoint, "auto") == 0;
}

void derive_checkpoints(options *o) {
    if (is_auto(o) && !o->checkpoint_dir) usage_error("--resume_from_checkpoint auto needs --checkpoint_dir");
    if (o->finetune && (!o->resume_from_checkpoint || is_auto(o))) {
        notice("--finetune has no effect unless --resume_from_checkpoint names a folder");
        o->finetune = false;
    }
    if (!o->checkpoint_dir && !o->dry_run &&
        (GIVEN(checkpoint_freq) || GIVEN(extra_save_iters) || GIVEN(checkpoint_type)))
        notice("no checkpoints are written without --checkpoint_dir");
    if (o->save_final_model && o->checkpoint_dir)
        offer_flag(o->table, "model_dir", formatted("%s/model", o->checkpoint_dir), "--checkpoint_dir");
    if (o->extra_save_iters) o->extra_saves = parse_numbers("extra_save_iters", o->extra_save_iters);
}

/* Whether the path is the folder, or one of its checkpoints. */
static bool is_within(const char *path, const char *folder) {
    char inner[PATH_MAX], outer[PATH_MAX];
    if (!realpath(path, inner) || !realpath(folder, outer) || strncmp(inner, outer, strlen(outer)) != 0) return false;
    const char *rest = inner + strlen(outer);
    return !*rest || (strncmp(rest, "/step-", 6) == 0 && !strchr(rest + 1, '/'));
}

/* A run that does not go on from its folder's checkpoints would push them out, so it is refused. But if they began from
 * the same place as this run would, it is that run, started again. */
static tk_checkpoint *restarted(const options *o, tk_context *tk, const char *from) {
    tk_checkpoint *latest = from ? tk_checkpoint_open(tk, o->checkpoint_dir) : NULL;
    const char *began = setting_named(tk_checkpoint_info_of(latest).settings, "resume_from_checkpoint");
    if (began && from && strcmp(began, from) == 0) return latest;
    fail(tk,
         "%s has checkpoints already: go on from them with --resume_from_checkpoint auto, or name another "
         "--checkpoint_dir",
         o->checkpoint_dir);
    return NULL;
}

checkpoints open_checkpoints(const options *o, tk_context *tk) {
    checkpoints c = {.o = o, .tk = tk, .begun = -1, .announced = -1};
    const char *from = is_auto(o) ? o->checkpoint_dir : o->resume_from_checkpoint;
    const tk_saver_desc desc = {o->checkpoint_dir, o->num_kept_checkpoints, o->checkpoint_type >= CHECKPOINT_ASYNC};
    if (o->checkpoint_dir) c.saver = tk_saver_open(tk, desc);
    const bool own = from && c.saver && !o->finetune && is_within(from, o->checkpoint_dir);
    const bool again = c.saver && !own && tk_latest_step(tk, o->checkpoint_dir) >= 0;
    c.resumed = again ? restarted(o, tk, from) : from ? tk_checkpoint_open(tk, from) : NULL;
    c.weights_alone = o->finetune && !again;
    const tk_checkpoint_info info = tk_checkpoint_info_of(c.resumed);
    if (from && !c.resumed && !is_auto(o)) fail(tk, "%s: there is no checkpoint to resume from", from);
    if (info.passed_over)
        notice("passing over %lld damaged checkpoint%s: %s", (long long)info.passed_over,
               info.passed_over > 1 ? "s" : "", info.damage);
    if (c.resumed) compare_layers(o, tk, info, c.weights_alone);
    if ((own || again) && c.resumed) c.begun = c.announced = info.step;
    return c;
}

/* Names the flags that change the numbers from here on. compare_layers has seen to attention_config. */
static void compare_flags(const options *o, tk_checkpoint_info saved, tk_run run) {
    static const char free_to_change[] = "attention_config|max_steps|epochs|train_batch_size|gradient_accumulation_"
                                         "steps|cache_dir|device|gpu|threads|isa|bf16|fp16";
    char changes[1024] = "";
    for (const flag *f = o->table.flags; f->value != &o->nproc; f++) {
        if (!f->value || f->value == &o->print_config || place_of_word(free_to_change, f->name) >= 0) continue;
        const char *before = setting_named(saved.settings, f->name), *now = setting_named(run.settings, f->name);
        const size_t used = strlen(changes);
        if (!before && now && is_default(o->table, f->name, now)) continue; /* the flag is newer than the checkpoint */
        if (strcmp(before ? before : "", now ? now : "") != 0)
            snprintf(changes + used, sizeof changes - used, "%s--%s %s (was %s)", used ? ", " : "", f->name,
                     now ? now : "unset", before ? before : "unset");
    }
    if (*changes && setting_named(saved.settings, "seed")) notice("these differ from the checkpoint's: %s", changes);
    if (saved.schedule.steps != run.schedule.steps && !o->lr_decay_iters &&
        (run.schedule.style != TK_CONSTANT || o->warmup > 0))
        notice("the schedule now ends at step %lld and not %lld, which moves the rate; --lr_decay_iters holds it still",
               (long long)run.schedule.steps, (long long)saved.schedule.steps);
    if (saved.samples != tk_loader_info_of(run.loader).samples)
        notice("the data has %lld samples, and had %lld, so their order is not the checkpoint's",
               (long long)tk_loader_info_of(run.loader).samples, (long long)saved.samples);
}

tk_progress progress_of(const checkpoints *c) {
    const tk_checkpoint_info info = tk_checkpoint_info_of(c->weights_alone ? NULL : c->resumed);
    return (tk_progress){info.step, info.consumed};
}

void resume(checkpoints *c, learner l, tk_loader *data, tk_schedule schedule) {
    c->run = (tk_run){l.model, l.optimizer, data, 0, schedule, c->o->settings};
    const tk_checkpoint_info info = tk_checkpoint_info_of(c->resumed);
    tk_resume(c->resumed, c->weights_alone ? (tk_run){.model = l.model} : c->run);
    if (c->resumed && tk_ok(c->tk) && !c->weights_alone) compare_flags(c->o, info, c->run);
    tk_saver_reserve(c->saver, c->run);
}

bool is_save_due(const options *o, int64_t step) {
    bool due = step > 0 && step % o->checkpoint_freq == 0;
    for (int64_t i = 0; i < o->extra_saves.count; i++) due |= o->extra_saves.values[i] == (double)step;
    return due && o->checkpoint_dir;
}

void save(checkpoints *c, int64_t step) {
    if (step == c->begun) return;
    c->run.step = c->begun = step;
    tk_save(c->saver, c->run);
}

int64_t newly_saved(checkpoints *c, bool wait) {
    if (wait) tk_saver_wait(c->saver);
    const int64_t step = tk_saved_step(c->saver);
    return step < 0 || step == c->announced ? -1 : (c->announced = step);
}

static atomic_int caught;

static void note_signal(int number) { atomic_compare_exchange_strong(&caught, &(int){0}, number); }

void catch_signals(void) {
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    sigaction(SIGTERM, &action, NULL); /* launchers pass this on more than once */
    sigaction(SIGPIPE, &action, NULL); /* the others may have ended the program that reads the log */
    action.sa_flags |= SA_RESETHAND;
    sigaction(SIGINT, &action, NULL);
}

/* After a signal, its repeats stay harmless until the process ends. */
void release_signals(void) {
    if (!caught_signal()) signal(SIGTERM, SIG_DFL), signal(SIGINT, SIG_DFL), signal(SIGPIPE, SIG_DFL);
}

int caught_signal(void) { return atomic_load(&caught); }
