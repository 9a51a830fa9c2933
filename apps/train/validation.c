/* One pass over the held-out data gives both its loss and, from each target's log-probability, its bits a byte. The
 * multiple-choice questions follow. The ranks agree before each batch on whether to go on, so a signal never has to
 * wait for a long validation. */
#include "validation.h"

#include "bits_per_byte.h"
#include "layout.h"
#include "metrics.h"

#include <stdlib.h>

enum { BYTE_VALUES = 256 };

/* The samples in a batch of held-out data, over all ranks. */
static int64_t batch_size_of(const options *o) { return micro_batch_of(o, o->val_batch_size) * o->data_ranks; }

static void *zeros_for_batch(tk_context *tk, int64_t samples, int64_t length, size_t item_size) {
    void *items = calloc((size_t)samples, (size_t)length * item_size);
    if (!items) tk_fail_as(tk, TK_ERROR_MEMORY, "out of memory: a batch of validation does not fit");
    return items;
}

static int64_t count_batches(const options *o, tk_context *tk, const tk_loader *held_out) {
    if (!held_out) return 0;
    if (o->validation_batches) return o->validation_batches;
    const int64_t size = batch_size_of(o);
    const int64_t available = (tk_loader_info_of(held_out).samples + size - 1) / size;
    const int64_t batches = tk_validation_batches(o->batching, available, o->val_limit);
    if (batches < 0)
        fail(tk, "--limit_val_batches %s of %lld batches is less than one", o->limit_val_batches, (long long)available);
    return batches;
}

/* With no tokenizer the questions were read as bytes, which would mean nothing to a model that learns other ids. */
static void check_questions_suit_model(const options *o, tk_context *tk, const feeds *data, int64_t vocab) {
    const bool takes_bytes = vocab <= BYTE_VALUES || tk_loader_info_of(data->train.loader).has_text;
    if (!o->tokenizer && !takes_bytes)
        fail(tk, "--multiple_choice_file needs --tokenizer, since the model's %lld tokens are not bytes",
             (long long)vocab);
}

int64_t plan_validation(validator *v, const options *o, tk_context *tk, const feeds *data, const tk_gpt_desc *gpt) {
    v->data = data;
    v->batches = count_batches(o, tk, data->test.loader);
    const tk_loader_info held_out = tk_loader_info_of(data->test.loader);
    if (v->batches > 0) v->log_probs = zeros_for_batch(tk, batch_size_of(o), held_out.longest, sizeof *v->log_probs);
    if (asks_questions(o)) check_questions_suit_model(o, tk, data, gpt->vocab);
    return tk_ok(tk) ? cut_into_windows(&v->questions, o, gpt->context) : 0;
}

void ready_validator(validator *v, const options *sized, learner l) {
    if (!tk_ok(l.tk)) return;
    v->o = sized;
    v->l = l;
    size_question_batches(&v->questions, sized);
}

bool has_validation(const validator *v) { return v->batches > 0 || v->questions.window_count > 0; }

/* Adds a batch to the score, and writes each target's log-probability to log_probs[samples, length]. */
static void evaluate(tk_model *model, tk_batch batch, tk_score *score, float *log_probs) {
    tk_batch_output output = {.name = "log_probs"};
    output.values = log_probs;
    batch.outputs = &output;
    batch.output_count = 1;
    tk_evaluate(model, batch, score);
}

/* Returns false if it had to stop. */
static bool measure_held_out(validator *v, stop_check check, validation *result) {
    tk_loader *loader = v->data->test.loader;
    text_sums text = start_text_sums(v->o, v->data);
    tk_seek(loader, 0);
    for (int64_t done = 0; done < v->batches; done++) {
        if (check.must_stop(check.user, loader)) return false;
        tk_batch batch = tk_next(loader);
        if (!batch.samples) break;
        batch.micro_batch = micro_batch_of(v->o, v->o->val_batch_size);
        evaluate(v->l.model, batch, &result->score, v->log_probs);
        add_text_of_batch(&text, v->l.tk, batch, v->log_probs);
    }
    result->has_bits_per_byte = find_bits_per_byte(&text, v->l.tk, &result->bits_per_byte);
    return true;
}

/* Scores the multiple-choice questions. Returns false if the run was told to stop first. */
static bool answer_questions(validator *v, stop_check check, validation *result) {
    multiple_choice *questions = &v->questions;
    for (int64_t next = 0; next < questions->window_count && tk_ok(v->l.tk);) {
        if (check.must_stop(check.user, NULL)) return false;
        next = score_windows(questions, v->o, v->l.model, next);
    }
    result->questions = questions;
    result->accuracy = accuracy_of(questions);
    return true;
}

validation run_validation(validator *v, stop_check check) {
    const validation none = {0};
    if (!has_validation(v)) return none;
    validation result = {.complete = true};
    if (v->batches > 0 && !measure_held_out(v, check, &result)) return none;
    if (v->questions.window_count > 0 && !answer_questions(v, check, &result)) return none;
    return tk_ok(v->l.tk) ? result : none;
}

void close_validator(validator *v) {
    free(v->log_probs);
    arena_clear(&v->questions.set.memory);
}

/* The head needs more memory if it has to pick out the positions that have a target, and most if all but one do. */
static void rehearse_batch(const options *o, learner l, int64_t length, bool has_all_targets) {
    const int64_t own_samples = micro_batch_of(o, o->val_batch_size);
    int32_t *tokens = zeros_for_batch(l.tk, own_samples, length, sizeof *tokens);
    int32_t *targets = zeros_for_batch(l.tk, own_samples, length, sizeof *targets);
    float *log_probs = zeros_for_batch(l.tk, batch_size_of(o), length, sizeof *log_probs);
    if (tokens && targets && log_probs) {
        if (!has_all_targets) targets[0] = TK_IGNORE;
        const tk_batch batch = {.tokens = tokens, .targets = targets, .samples = batch_size_of(o), .length = length};
        evaluate(l.model, batch, &(tk_score){0}, log_probs);
    }
    free(tokens);
    free(targets);
    free(log_probs);
}

void rehearse_validation(const options *o, learner l) {
    if (o->validates) rehearse_batch(o, l, o->longest_sample, true);
    if (asks_questions(o)) rehearse_batch(o, l, planned_question_length(o), false);
}
