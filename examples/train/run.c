#define _POSIX_C_SOURCE 200809L
#include "run.h"

#include "checkpoints.h"
#include "data.h"
#include "fit.h"
#include "layout.h"
#include "model.h"
#include "report.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LONGEST_PATH = 4096 };

/* Finds out now, and not after the last step, whether the model's folder could be made and written to. */
static void check_model_dir(tk_context *tk, const char *folder, const char *pretrained) {
    char path[LONGEST_PATH];
    struct stat status, base;
    if (pretrained && !stat(pretrained, &base) && !stat(folder, &status) && base.st_dev == status.st_dev &&
        base.st_ino == status.st_ino)
        notice("the trained model will replace the pretrained one in %s", folder);
    snprintf(path, sizeof path, "%s%s", folder[0] == '/' ? "" : "./", folder);
    int failure;
    while ((failure = stat(path, &status) ? errno : 0) == ENOENT) {
        char *slash = strrchr(path, '/');
        if (!slash || strcmp(path, "/") == 0) break;
        slash[slash == path] = '\0';
    }
    if (!failure) failure = !S_ISDIR(status.st_mode) ? ENOTDIR : access(path, W_OK | X_OK) ? errno : 0;
    if (failure) fail(tk, "%s: cannot write the model there: %s", folder, strerror(failure));
}

/* One rank's run. */
typedef struct trainer {
    const options *o;
    tk_context *tk;
    learner l;
    feeds feeds;
    checkpoints saves;
    report r;
    tk_schedule schedule;
    flop_rule flops;
    int64_t step, steps; /* that are done, and in all */
    int64_t validation_freq, validation_batches;
    timers times;
    int64_t timed; /* the step since which */
    int stop;      /* the signal that some rank has caught */
} trainer;

static void plan_validation(trainer *t) {
    const options *o = t->o;
    const int64_t size = micro_batch_of(o, o->val_batch_size) * o->data_ranks;
    const int64_t available = (tk_loader_info_of(t->feeds.test.loader).samples + size - 1) / size;
    t->validation_batches =
        o->validation_batches ? o->validation_batches : tk_validation_batches(o->batching, available, o->val_limit);
    if (t->validation_batches < 0 && t->feeds.test.loader)
        fail(t->tk, "--limit_val_batches %s of %lld batches is less than one", o->limit_val_batches,
             (long long)available);
    t->validation_freq = o->validation_freq;
    if (o->dataset_path && !o->validation_freq)
        t->validation_freq = tk_steps_for(o->batching, tk_loader_info_of(t->feeds.train.loader).samples, 1,
                                          o->train_limit, (tk_progress){0});
}

/* The ranks learn whether any of them has been told to stop. */
static bool is_stopped(trainer *t) {
    double signal_number = caught_signal();
    if (t->saves.saver && !t->stop)
        tk_largest_over(t->tk, TK_GROUP_WORLD, &signal_number, 1), t->stop = (int)signal_number;
    return t->stop;
}

static void validate(trainer *t) {
    tk_loader *data = t->feeds.test.loader;
    tk_score score = {0};
    tk_seek(data, 0);
    for (int64_t done = 0; done < t->validation_batches; done++) {
        const tk_batch batch = tk_next(data);
        if (!batch.samples) break;
        if (t->step < t->steps && is_stopped(t)) return;
        tk_evaluate(t->l.model, batch, &score);
    }
    if (data && tk_ok(t->tk)) report_validation(&t->r, t->step, score);
}

static void count_work(trainer *t, tk_batch batch, step_record *record) {
    double counts[] = {0, 0};
    for (int64_t i = 0; i < batch.samples; i++)
        counts[0] += (double)batch.lengths[i], counts[1] += flops_of(t->flops, batch.lengths[i]);
    tk_sum_over(t->tk, TK_GROUP_DATA, counts, sizeof counts / sizeof *counts);
    record->samples = (double)batch.samples, record->tokens = counts[0], record->flops = counts[1];
}

static void take_step(trainer *t) {
    const options *o = t->o;
    tk_loader *data = t->feeds.train.loader;
    const double start = seconds_now();
    double since = start;
    step_record record = {.step = ++t->step, .lr = tk_lr(t->schedule, tk_updates(t->l.optimizer)), .model = t->l.model};
    tk_set_batch(data, tk_batch_after(o->batching, tk_loader_info_of(data).consumed));
    const tk_batch batch = tk_next(data);
    end_phase(o, t->tk, &t->times, PHASE_DATA, &since);
    count_work(t, batch, &record);
    const tk_work before = tk_work_of(t->tk);
    record.loss = tk_forward_backward(t->l.model, batch);
    end_phase(o, t->tk, &t->times, PHASE_PASSES, &since);
    record.result = update(o, t->l, record.lr);
    end_phase(o, t->tk, &t->times, PHASE_UPDATE, &since);
    record.work = add_work(tk_work_of(t->tk), before, -1);
    record.consumed = tk_loader_info_of(data).consumed;
    if ((record.logged = is_stopped(t) || is_logged(&t->r, t->step)))
        record.weight_norm = tk_weight_norm(tk_params_of(t->l.model));
    record.seconds = seconds_now() - start;
    if (record.logged && o->timers) {
        for (int p = 0; p < PHASES; p++) t->times.spent[p] /= (double)(t->step - t->timed);
        spread_of(t->tk, t->times, &record.least, &record.most);
        t->times = (timers){0}, t->timed = t->step;
    }
    if (tk_ok(t->tk)) report_step(&t->r, &record);
}

static void tend_checkpoints(trainer *t, bool due, bool wait) {
    for (int turn = 0; turn <= due; turn++) { /* the save before is announced first */
        if (turn) save(&t->saves, t->step);
        const int64_t saved = newly_saved(&t->saves, wait || turn < due);
        if (saved >= 0) report_line(&t->r, "saved the checkpoint of step %lld", (long long)saved);
    }
}

static void run_steps(trainer *t) {
    if (t->saves.saver) catch_signals();
    tend_checkpoints(t, !t->step && is_save_due(t->o, 0), false);
    for (const int64_t first = (t->timed = t->step) + 1; t->step < t->steps && !t->stop && tk_ok(t->tk);) {
        take_step(t);
        if (t->step == first) report_memory(&t->r, "after one step");
        double since = seconds_now();
        tend_checkpoints(t, is_save_due(t->o, t->step), false);
        end_phase(t->o, t->tk, &t->times, PHASE_CHECKPOINT, &since);
        if (t->validation_freq && t->step % t->validation_freq == 0 && t->step < t->steps && !t->stop) validate(t);
        end_phase(t->o, t->tk, &t->times, PHASE_VALIDATION, &since);
    }
    tend_checkpoints(t, true, true);
    release_signals();
}

static void begin(trainer *t, tk_gpt_desc gpt) {
    const options *o = t->o;
    tk_context *tk = t->tk;
    check_fit(o, tk, gpt);
    if (o->save_final_model && tk_world_of(tk).rank == 0)
        check_model_dir(tk, o->model_dir, o->hf_pretrained_model_name_or_dir);
    t->saves = open_checkpoints(o, tk);
    t->feeds = open_feeds(o, tk, &gpt);
    const tk_loader_info data = tk_loader_info_of(t->feeds.train.loader);
    t->step = progress_of(&t->saves).steps;
    t->steps = steps_of(o, data.samples, progress_of(&t->saves)), t->schedule = schedule_of(o, t->steps);
    plan_validation(t);
    add_end_token(&gpt, data.end_token);
    t->l = make_learner(o, tk, gpt), t->flops = flop_rule_of(o, t->l, gpt);
    if (o->hf_pretrained_model_name_or_dir && !t->saves.resumed)
        tk_hf_load(t->l.model, o->hf_pretrained_model_name_or_dir);
    resume(&t->saves, t->l, t->feeds.train.loader, t->schedule);
    t->r = open_report(o, tk, t->step, t->steps);
    if (!tk_ok(tk) || t->r.silent) return;
    if (o->print_config) printf("the configuration, beside the defaults of --help, is\n"), print_flags(stdout, o);
    print_layout(o, tk);
    note_layers_without_fp8(o, t->l);
    report_line(&t->r, "%lld parameters in %s on %s\nsteps: %lld, samples in a step: %lld, in an epoch: %lld",
                (long long)tk_weight_count(tk_params_of(t->l.model)), precision_name(o), tk_device_name(tk),
                (long long)t->steps, (long long)o->global_batch_size, (long long)data.samples);
    const int64_t trained = trained_count(t->l), all = tk_weight_count(tk_params_of(t->l.model));
    if (trained < all)
        report_line(&t->r, "%lld of the parameters are trained (%.3g%%)", (long long)trained,
                    100 * (double)trained / (double)all);
    if (t->saves.resumed)
        report_line(&t->r, "%s %s", t->saves.weights_alone ? "starting from the weights of" : "resuming from",
                    tk_checkpoint_info_of(t->saves.resumed).path);
    if (t->step > t->steps) notice("the checkpoint is past the run's last step already; raise --max_steps to go on");
    report_memory(&t->r, "before training");
}

static void finish(trainer *t, double seconds) {
    const options *o = t->o;
    const tk_hf_desc saved = {(tk_type)o->save_dtype, 1 + (int64_t)(o->max_shard_size_gb * 1e9), o->tokenizer,
                              o->hf_pretrained_model_name_or_dir};
    if (o->save_final_model) tk_hf_save(t->l.model, o->model_dir, saved);
    validate(t);
    tk_unwatch(t->l.model);
    int64_t count;
    int32_t *sample = o->sample_tokens ? generate_sample(o, t->l, &count) : NULL;
    if (sample && !t->r.silent) print_sample(o, t->tk, sample, count);
    free(sample);
    if (o->save_final_model) report_line(&t->r, "saved the model in %s", o->model_dir);
    report_memory(&t->r, "at the end");
    report_ci(&t->r, seconds, !o->load_full && (!t->saves.resumed || t->saves.weights_alone));
}

int train(const options *o, tk_context *tk, tk_gpt_desc gpt) {
    trainer t = {.o = o, .tk = tk};
    begin(&t, gpt);
    run_steps(&t);
    const bool cut_short = t.step < t.steps;
    report_end(&t.r);
    if (cut_short)
        report_line(&t.r, "stopped by %s after step %lld; --resume_from_checkpoint auto goes on",
                    t.stop == SIGINT    ? "SIGINT"
                    : t.stop == SIGTERM ? "SIGTERM"
                                        : "SIGPIPE",
                    (long long)t.step);
    if (!cut_short) finish(&t, seconds_now() - t.r.started);
    close_report(&t.r);
    close_feeds(t.feeds);
    close_learner(t.l);
    return cut_short ? t.stop : 0;
}
