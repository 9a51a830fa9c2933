/* One rank's run: begin, take the steps, and finish.
 *
 * An error on one rank aborts all of them, after which nothing can be saved. So whatever can end a run from outside the
 * model, be it a signal, unreadable data or a full disk under the metrics, is first only noted. The ranks compare notes
 * between steps, save together, and only then report the error. */
#include "run.h"

#include "apps/cli/text.h"
#include "best.h"
#include "fit.h"
#include "layout.h"
#include "model.h"
#include "plan.h"
#include "pretrained.h"
#include "sample.h"
#include "settings.h"
#include "signals.h"
#include "summary.h"
#include "validation.h"

#include <string.h>

/* What any of the ranks has noted. */
typedef struct news {
    int signal;
    bool bad_data;    /* The next batch cannot be read. */
    bool bad_metrics; /* They cannot be written. */
    bool save_overdue;
} news;

typedef struct trainer {
    const options *o;
    options sized; /* the same, with the lengths and the micro-batches that suit the data and the memory */
    tk_context *tk;
    tk_gpt_desc gpt; /* as the data has settled it */
    learner l;
    feeds feeds;
    checkpoints saves;
    best best;
    destination result, adapter;
    tk_companions *companions;
    report r;
    health health;
    tk_schedule schedule;
    flop_rule flops;
    int64_t first_step, step, steps; /* that were done at the start, that are done, and in all */
    running_totals totals;
    validator validator;
    int64_t validation_freq;
    tk_score first_score;        /* before the first step of a fine-tune */
    validation early_validation; /* the one that stopped the run early */
    timers times;
    int64_t timed; /* the step since which those run */
    news news;
    tk_loader *polled; /* the loader that `bad_data` is about */
} trainer;

static bool is_interrupted(const trainer *t) { return t->news.signal || t->news.bad_data || t->news.bad_metrics; }

/* The ranks tell each other whether to stop before the loader's next batch. The loader may be NULL. */
static void compare_notes(trainer *t, tk_loader *loader) {
    if (is_interrupted(t)) return;
    double notes[] = {caught_signal(), loader && tk_next_problem(loader), t->r.files.unwritable != NULL,
                      is_save_overdue(&t->saves)};
    tk_largest_over(t->tk, TK_GROUP_WORLD, notes, sizeof notes / sizeof *notes);
    t->news = (news){
        .signal = (int)notes[0], .bad_data = notes[1] > 0, .bad_metrics = notes[2] > 0, .save_overdue = notes[3] > 0};
    t->polled = loader;
}

/* ---- Validation ---- */

static int64_t steps_of_epoch(const trainer *t) {
    const int64_t samples = tk_loader_info_of(t->feeds.train.loader).samples;
    return tk_steps_for(t->o->batching, samples, 1, t->o->train_limit, (tk_progress){0});
}

static void schedule_validation(trainer *t) {
    const options *o = t->o;
    t->validation_freq = o->validation_freq;
    const bool after_each_epoch = o->eval_strategy == EVERY_EPOCH || (o->dataset_path && !o->validation_freq);
    if (after_each_epoch) t->validation_freq = steps_of_epoch(t);
    if (o->load_best_model_at_end && !t->validation_freq) t->validation_freq = t->steps < 10 ? 1 : t->steps / 10;
    if (flag_given(o->table, &o->eval_strategy) && o->eval_strategy == NEVER) t->validation_freq = 0;
}

static bool must_stop_validation(void *user, tk_loader *loader) {
    trainer *t = user;
    compare_notes(t, loader);
    return is_interrupted(t);
}

static validation validate(trainer *t) {
    const validation result = run_validation(&t->validator, (stop_check){must_stop_validation, t});
    if (result.complete) report_validation(&t->r, t->step, totals_now(&t->totals), &result);
    return result;
}

static validation validate_for_best(trainer *t) {
    const validation result = validate(t);
    const tk_score score = result.score;
    if (score.targets && keep_if_best(&t->best, &t->saves, t->step, score.loss, &t->health) && tk_ok(t->tk))
        report_line(&t->r, "that is the lowest so far, so step %lld is kept", (long long)t->step);
    return result;
}

static bool is_validation_due(const trainer *t) {
    return t->validation_freq && t->step > 0 && t->step % t->validation_freq == 0 && t->step < t->steps;
}

/* Validates, and makes this step the run's last if its patience has run out. */
static void validate_on_the_way(trainer *t) {
    const validation result = validate_for_best(t);
    const int64_t patience = t->o->early_stopping_patience;
    if (!result.score.targets || !is_out_of_patience(&t->best, t->step, t->validation_freq, patience)) return;
    report_line(&t->r, "stopping early, as the held-out loss has not fallen since step %lld", (long long)t->best.step);
    t->steps = t->step;
    t->early_validation = result;
}

/* ---- Saving ---- */

static void announce_save(trainer *t, bool wait) {
    const int64_t saved = newly_saved(&t->saves, wait);
    if (saved >= 0) report_line(&t->r, "saved the checkpoint of step %lld", (long long)saved);
}

static void check_weights(trainer *t) { note_weights(&t->health, tk_weight_norm(tk_params_of(t->l.model))); }

/* Weights that are beyond use are not worth a checkpoint. */
static void save_if_sound(trainer *t) {
    check_weights(t);
    if (!t->saves.saver || divergence_of(&t->health)) return;
    announce_save(t, true);
    save(&t->saves, t->step, &t->health);
}

/* One more overflow makes tk_step give up. The weights may well be sound then, since such steps are skipped. */
static bool is_about_to_give_up(const trainer *t) {
    const tk_scaler scaler = tk_scaler_of(tk_params_of(t->l.model));
    return scaler.stuck > 0 && scaler.stuck == scaler.patience - 1;
}

/* ---- Steps ---- */

static void count_work(trainer *t, tk_batch batch, step_record *record) {
    double counts[] = {0, 0};
    for (int64_t i = 0; i < batch.samples; i++) {
        counts[0] += (double)batch.lengths[i];
        counts[1] += flops_of(t->flops, batch.lengths[i]);
    }
    tk_sum_over(t->tk, TK_GROUP_DATA, counts, sizeof counts / sizeof *counts);
    record->samples = (double)batch.samples;
    record->tokens = counts[0];
    record->flops = counts[1];
}

/* Sizes the next batch of training, if there is one, and finds out whether the run may go on to it. */
static void prepare_step(trainer *t) {
    tk_loader *data = t->step < t->steps ? t->feeds.train.loader : NULL;
    tk_set_batch(data, tk_batch_after(t->o->batching, tk_loader_info_of(data).consumed));
    compare_notes(t, data);
}

static void read_timers(trainer *t, step_record *record) {
    for (int p = 0; p < PHASES; p++) t->times.spent[p] /= (double)(t->step - t->timed);
    range_over_ranks(t->tk, t->times, &record->least, &record->most);
    t->times = (timers){0};
    t->timed = t->step;
}

static void take_step(trainer *t) {
    const options *o = t->o;
    tk_loader *data = t->feeds.train.loader;
    const double start = seconds_now();
    double since = start;
    step_record record = {.step = ++t->step, .lr = tk_lr(t->schedule, tk_updates(t->l.optimizer)), .model = t->l.model};
    tk_batch batch = tk_next(data);
    batch.micro_batch = trained_at_once(&t->sized);
    end_phase(o, t->tk, &t->times, PHASE_DATA, &since);

    count_work(t, batch, &record);
    const tk_work before = tk_work_of(t->tk);
    record.loss = tk_forward_backward(t->l.model, batch);
    end_phase(o, t->tk, &t->times, PHASE_PASSES, &since);

    record.result = update(o, t->l, record.lr);
    end_phase(o, t->tk, &t->times, PHASE_UPDATE, &since);
    record.work = add_work(tk_work_of(t->tk), before, -1);
    record.consumed = tk_loader_info_of(data).consumed;
    note_step(&t->health, record.loss, record.result);

    prepare_step(t);
    end_phase(o, t->tk, &t->times, PHASE_DATA, &since);
    record.logged = is_interrupted(t) || is_logged(&t->r, t->step);
    if (record.logged) record.weight_norm = tk_weight_norm(tk_params_of(t->l.model));
    record.seconds = seconds_now() - start;
    t->totals.tokens += (int64_t)record.tokens;
    record.so_far = totals_now(&t->totals);
    if (record.logged && o->timers) read_timers(t, &record);
    if (tk_ok(t->tk)) report_step(&t->r, &record);
}

static void sample_on_the_way(trainer *t) {
    const int64_t freq = t->o->sample_freq;
    if (!freq || t->step % freq != 0 || t->step >= t->steps || is_interrupted(t) || t->health.unstable) return;
    report_line(&t->r, "sample after step %lld:", (long long)t->step);
    print_sample(t->o, t->l, &t->feeds, &t->gpt, !t->r.silent);
}

static void run_steps(trainer *t) {
    const options *o = t->o;
    if (t->saves.saver) catch_signals();
    if (t->step == 0 && is_save_due(&t->saves, 0)) save_if_sound(t);
    if (t->step == 0 && t->steps > 0 && is_fine_tuning(o)) t->first_score = validate(t).score;
    /* A checkpoint is saved before its step's validation, which may not have finished. */
    if (t->best.saver && is_validation_due(t)) validate_on_the_way(t);
    prepare_step(t);
    t->timed = t->step;
    while (t->step < t->steps && !is_interrupted(t) && tk_ok(t->tk)) {
        take_step(t);
        if (t->step == t->first_step + 1) report_memory(&t->r, "after one step");
        double since = seconds_now();
        if (is_save_due(&t->saves, t->step) || t->news.save_overdue || is_about_to_give_up(t)) save_if_sound(t);
        announce_save(t, false);
        end_phase(o, t->tk, &t->times, PHASE_CHECKPOINT, &since);
        if (is_validation_due(t)) validate_on_the_way(t);
        sample_on_the_way(t);
        end_phase(o, t->tk, &t->times, PHASE_VALIDATION, &since);
    }
    /* A temporary checkpoint of the last step would only take room from the model, which comes next. But fp16 may turn
     * out too narrow for a weight. */
    const bool model_follows = t->saves.temporary && o->save_dtype != TK_F16;
    if (model_follows) {
        check_weights(t);
    } else {
        save_if_sound(t);
    }
    announce_save(t, true);
}

/* ---- The start ---- */

static void note_idle_steps(const trainer *t) {
    enum { FEW_STEPS = 20 };
    const int64_t end = t->schedule.steps;
    const bool has_default_length =
        is_fine_tuning(t->o) && !flag_given(t->o->table, &t->o->max_steps) && !flag_typed(t->o->table, &t->o->epochs);
    if (t->step == 0 && t->steps > 0 && t->steps < FEW_STEPS && has_default_length)
        notice("%lld steps will change the model very little: for so little data, try --train_batch_size 2 "
               "--epochs 10, or raise --lr",
               (long long)t->steps);
    if (t->step > t->steps && t->steps)
        notice("the checkpoint is past the run's last step already; raise --max_steps to go on");
    if (t->step == 0 && t->steps > end + 1 && t->schedule.peak > 0 && tk_lr(t->schedule, t->steps - 1) == 0)
        notice("the rate is 0 after step %lld, so later steps have no effect; see --lr_decay_iters and --min_lr",
               (long long)end);
}

/* The one that has the run's checkpoints, unless there is a --checkpoint_dir. */
static const destination *main_destination(const trainer *t) {
    return t->o->adapter_dir && !t->o->model_dir ? &t->adapter : &t->result;
}

/* Whether the run has a result to write, and all of it is in its folders already. */
static bool has_all_results(const trainer *t) {
    if (t->result.model_dir && !t->result.has_result) return false;
    if (t->adapter.model_dir && !t->adapter.has_result) return false;
    return t->result.has_result || t->adapter.has_result;
}

/* Settles the run's length, and takes the folders that it writes to. */
static run_identity settle_course(trainer *t) {
    const options *o = t->o;
    const tk_loader_info data = training_data_of(o, &t->feeds);
    const run_identity identity = identify_run(o, t->tk, data);
    settle_unasked_resume(&t->saves, &identity);
    const tk_progress done = progress_of(&t->saves);
    t->first_step = done.steps;
    t->step = done.steps;
    t->steps = steps_of(o, data.samples, done);
    t->schedule = schedule_of(o, t->steps);
    if (goes_on(&t->saves) && tk_ok(t->tk)) {
        const bool saves = o->checkpoint_dir || o->model_dir || o->adapter_dir;
        const run_course course = {t->step, t->steps, t->schedule, saves};
        check_resume(o, t->tk, tk_checkpoint_info_of(t->saves.resumed), &identity, data, course);
    }
    t->result = choose_destination(o, t->tk, t->step < t->steps);
    const int64_t last_step = t->step > t->steps ? t->step : t->steps;
    const char *result_id = formatted("%s at step %lld", identity.recipe, (long long)last_step);
    claim_destination(&t->result, o, t->tk, identity.id, result_id);
    t->adapter = adapter_destination(o);
    claim_destination(&t->adapter, o, t->tk, identity.id, result_id);
    save_beside_result(&t->saves, main_destination(t)->model_dir);
    return identity;
}

/* A full disk would otherwise show only when there is work to lose. */
static void check_room(const trainer *t, tk_gpt_desc gpt) {
    if (!t->saves.saver || t->step >= t->steps || tk_world_of(t->tk).rank > 0) return;
    const plan size = make_plan(&t->sized, t->tk, gpt, 0);
    const int64_t saved = leave_out_base(&t->saves) ? size.trained : size.parameters;
    const double copies = t->o->load_best_model_at_end ? 2 : 1;
    const double exported_bytes = t->o->save_dtype == TK_F32 ? 4 : 2;
    check_disk_space(t->tk, t->saves.folder,
                     copies * (4 * (double)saved + least_state_bytes(t->o) * (double)size.trained));
    if (t->result.exports) check_disk_space(t->tk, t->result.model_dir, exported_bytes * (double)size.parameters);
    if (t->adapter.exports) check_disk_space(t->tk, t->adapter.model_dir, exported_bytes * (double)size.trained);
}

static void load_weights(trainer *t, const run_identity *identity) {
    const options *o = t->o;
    if (!t->saves.resumed) load_pretrained(o, t->l.model);
    const tk_run run = {.model = t->l.model,
                        .optimizer = t->l.optimizer,
                        .loader = t->feeds.train.loader,
                        .schedule = t->schedule,
                        .companions = t->companions};
    resume(&t->saves, run, (run_facts){*identity, t->steps, t->sized.train_batch_size, &t->totals});
    if (o->adapter_dir && tk_ok(t->tk)) tk_peft_check(t->l.model, base_to_compare(&o->pretrained.base));
}

/* Returns false if there is nothing to do, since the folder holds the very model that this run would train. */
static bool begin(trainer *t, tk_gpt_desc gpt) {
    const options *o = t->o;
    tk_context *tk = t->tk;
    t->saves = open_checkpoints(o, tk);
    if (o->save_final_model || o->checkpoint_dir || o->adapter_dir)
        t->companions = tk_companions_load(tk, o->pretrained.config, o->tokenizer);
    t->validator.questions.set = read_questions(o, tk, gpt.vocab); /* before the data, which may take long */
    t->feeds = open_feeds(o, tk, &gpt);
    carry_chat_template(o, &t->feeds, t->companions);
    t->sized.longest_sample = fit_to_data(o, tk, &gpt, &t->feeds);
    const run_identity identity = settle_course(t);
    if (has_all_results(t) && !(goes_on(&t->saves) && t->step >= t->steps)) return false;

    t->gpt = gpt;
    t->sized.longest_question = plan_validation(&t->validator, o, tk, &t->feeds, &gpt);
    schedule_validation(t);
    if (o->save_strategy == EVERY_EPOCH) t->saves.period = steps_of_epoch(t);
    fit_to_memory(o, &t->sized, tk, gpt);
    check_room(t, gpt);
    t->l = make_learner(&t->sized, tk, gpt);
    ready_validator(&t->validator, &t->sized, t->l);
    t->flops = flop_rule_of(&t->sized, t->l, gpt);
    load_weights(t, &identity);
    if (t->steps) t->best = open_best(&t->saves, &identity, tk_loader_info_of(t->feeds.test.loader).fingerprint);
    const tk_checkpoint_info saved = tk_checkpoint_info_of(goes_on(&t->saves) ? t->saves.resumed : NULL);
    t->health =
        start_health(setting_named(saved.settings, RUN_HEALTH), gpt.vocab, tk_weight_norm(tk_params_of(t->l.model)));
    t->r = open_report(o, tk, t->step, t->steps);
    if (!tk_ok(tk)) return true;
    t->totals = start_totals(saved, tk_loader_info_of(t->feeds.train.loader));
    if (t->r.silent) return true;

    const run_course course = {t->step, t->steps, t->schedule, t->saves.saver};
    if (goes_on(&t->saves)) note_changes(o, saved, &identity, tk_loader_info_of(t->feeds.train.loader), course);
    print_summary(&t->r, t->l, &gpt, &t->feeds, course);
    print_fit(&t->r, &t->sized);
    print_places(&t->r, &t->saves, &t->result);
    if (o->adapter_dir) report_line(&t->r, "result: an adapter in %s", o->adapter_dir);
    if (leave_out_base(&t->saves))
        report_line(&t->r, "the checkpoints leave out the frozen weights, and need %s", o->pretrained.base.name);
    print_samples(&t->r, &t->feeds);
    note_idle_steps(t);
    report_memory(&t->r, "before training");
    return true;
}

/* ---- The three endings ---- */

static const char *resume_command(const trainer *t, const char *checkpoint) {
    return formatted("%s --resume_from_checkpoint %s%s", shell_word(t->o->program), shell_word(checkpoint),
                     t->o->overwrite ? " --overwrite 1" : "");
}

static void end_diverged(trainer *t, const char *why) {
    const int64_t sound = tk_saver_sound_step(t->saves.saver);
    const char *advice = "lower --lr";
    if (sound >= 0 && sound < t->step) {
        const char *checkpoint = formatted("%s/step-%lld", t->saves.folder, (long long)sound);
        const destination *result = main_destination(t);
        const char *place = t->o->checkpoint_dir
                                ? formatted(" --checkpoint_dir %s", shell_word(t->o->checkpoint_dir))
                                : formatted(" --%s_dir %s", kind_of_result(result), shell_word(result->model_dir));
        advice =
            formatted("to go back to before that, add a lower --lr to: %s%s", resume_command(t, checkpoint), place);
    }
    /* Only rank 0 knows the checkpoints, so the others wait for its error. */
    if (!t->r.silent)
        fail(t->tk, "the run has diverged by step %lld: %s, so it is not saved; %s", (long long)t->step, why, advice);
    tk_largest_over(t->tk, TK_GROUP_WORLD, &(double){0}, 1);
}

static void end_interrupted(trainer *t) {
    if (t->step > t->first_step) save_if_sound(t);
    announce_save(t, true);
    const char *cause = signal_name(t->news.signal);
    if (!t->news.signal) cause = t->news.bad_data ? "an error in the data" : "an error in writing the metrics";
    report_parting(&t->r, formatted("stopped by %s after step %lld", cause, (long long)t->step));
    if (t->saves.announced >= 0) {
        const char *command = resume_command(t, t->saves.folder);
        if (t->news.bad_data && t->polled == t->feeds.train.loader) command = formatted("%s --new_data 1", command);
        const char *when = t->news.bad_data ? " once the data is mended" : "";
        const char *where = *t->o->world.launcher ? ", under the same launcher" : "";
        report_parting(&t->r, formatted("to go on%s%s: %s", when, where, command));
    }
    if (t->news.signal) return;
    tk_largest_over(t->tk, TK_GROUP_WORLD, &(double){0}, 1); /* Rank 0 has printed that before any rank fails. */
    if (t->news.bad_data) tk_next(t->polled);                /* This sets the error on the rank that has it. */
    check_metrics(&t->r.files);
    tk_largest_over(t->tk, TK_GROUP_WORLD, &(double){0}, 1);
}

static void write_result(trainer *t, destination *d) {
    if (d->has_result) {
        report_line(&t->r, "its %s is in %s", kind_of_result(d), d->model_dir);
    } else if (d->exports) {
        export_model(d, t->o, t->l.model, t->companions);
        report_line(&t->r, "saved the %s in %s", kind_of_result(d), d->model_dir);
    }
}

static void take_best(trainer *t) {
    if (!t->best.step) return;
    const char *place = t->saves.temporary ? "" : formatted(", in %s", path_of_best(&t->best));
    report_line(&t->r, "the result is that of step %lld, whose held-out loss of %.4f is the lowest%s",
                (long long)t->best.step, t->best.loss, place);
    if (t->best.step != t->step) load_best(&t->best, &t->saves);
}

static void keep_result(trainer *t) {
    const bool trained = t->step > t->first_step;
    if (!trained && t->steps > 0 && had_finished(&t->saves))
        report_line(&t->r, "the run had finished already, so nothing was trained");
    take_best(t);
    write_result(t, &t->adapter); /* It is the smaller, so a full disk is less likely to lose both. */
    write_result(t, &t->result);
    /* A command that only looked at an unfinished run must not end it. */
    const bool has_finished = trained || had_finished(&t->saves) || t->early_validation.complete;
    if (!t->saves.temporary || !has_finished) return;
    tk_saver_discard(t->best.saver);
    tk_saver_discard(t->saves.saver);
}

static void end_finished(trainer *t, tk_score score, double seconds) {
    const options *o = t->o;
    if (t->best.step) score.loss = t->best.loss;
    if (t->first_score.targets && score.loss > t->first_score.loss)
        notice(
            "the held-out loss rose from %.4f to %.4f, so the model may have become worse: try a lower --lr, or fewer "
            "steps",
            t->first_score.loss, score.loss);
    keep_result(t);
    release_signals();
    tk_unwatch(t->l.model);
    if (o->sample_tokens) {
        report_line(&t->r, "sample:");
        print_sample(o, t->l, &t->feeds, &t->gpt, !t->r.silent);
    }
    report_memory(&t->r, "at the end");
    report_ci(&t->r, seconds, !o->load_full && !goes_on(&t->saves));
}

/* Returns the signal that cut the run short, or 0. */
static int finish(trainer *t) {
    const double seconds = seconds_now() - t->r.started;
    report_end(&t->r);
    const char *divergence = t->steps > 0 ? divergence_of(&t->health) : NULL;
    const bool validates = has_validation(&t->validator) && !divergence;
    validation last = t->early_validation;
    if (validates && t->step >= t->steps && !last.complete) last = validate_for_best(t);
    const tk_score score = last.score;
    if (score.targets && !is_finite(score.loss) && t->steps > 0) divergence = "its held-out loss is infinite or NaN";
    const bool cut_short = is_interrupted(t) && (t->step < t->steps || (validates && !last.complete));
    if (!tk_ok(t->tk)) return 0;
    if (divergence) {
        end_diverged(t, divergence);
    } else if (cut_short) {
        end_interrupted(t);
        return t->news.signal;
    } else {
        end_finished(t, score, seconds);
    }
    return 0;
}

int train(const options *o, tk_context *tk, tk_gpt_desc gpt) {
    trainer t = {.o = o, .sized = *o, .tk = tk};
    int signal_number = 0;
    if (!begin(&t, gpt)) {
        t.r = (report){.o = o, .tk = tk, .silent = tk_world_of(tk).rank > 0};
        const destination *result = main_destination(&t);
        report_line(&t.r, "this run has finished already, and its %s is in %s; --overwrite 1 trains it again",
                    kind_of_result(result), result->model_dir);
    } else if (tk_ok(tk)) {
        run_steps(&t);
        signal_number = finish(&t);
    }
    close_report(&t.r);
    tk_saver_free(t.best.saver);
    tk_saver_free(t.saves.saver);
    release_destination(&t.adapter, tk);
    release_destination(&t.result, tk);
    close_validator(&t.validator);
    close_feeds(t.feeds);
    close_learner(t.l);
    return signal_number;
}
