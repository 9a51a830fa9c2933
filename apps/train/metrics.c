/* Each number goes to both the metrics file and TensorBoard through one call, so the two cannot disagree. */
#define _POSIX_C_SOURCE 200809L
#include "metrics.h"

#include "settings.h"
#include "tensorboard.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>

enum { LONGEST_PATH = 4096 };

const char *const memory_kinds[TK_MEMORY_HOST + 1] = {"weights",     "gradients", "optimizer",
                                                      "activations", "total",     "host"};

bool is_finite(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    const volatile uint64_t exponent = bits >> 52 & 0x7FF;
    return exponent != 0x7FF;
}

void fail(tk_context *tk, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    tk_fail(tk, message);
}

/* The run still has to save its work, so the error waits for check_metrics. */
static void note_unwritable(metrics *m, const char *path) {
    if (m->unwritable) return;
    m->unwritable = path;
    m->reason = errno;
}

void check_metrics(const metrics *m) {
    if (m->unwritable) fail(m->tk, "%s: cannot write the metrics: %s", m->unwritable, strerror(m->reason));
}

/* Makes the folders on the way to a file. One that cannot be made shows when the file is opened. */
static void make_folders_above(const char *file) {
    char *path = formatted("%s", file);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
}

/* Each start of a run adds its flags to a file, as a record of how the run was made. */
static void record_flags(const metrics *m, const char *folder, int64_t first) {
    char path[LONGEST_PATH];
    snprintf(path, sizeof path, "%s/trainkit-flags.txt", folder);
    FILE *file = fopen(path, "a");
    bool written = false;
    if (file) {
        fprintf(file, "# from step %lld\n", (long long)first);
        print_flags(file, m->o);
        written = !ferror(file);
        if (fclose(file) != 0) written = false;
    }
    if (!written) fail(m->tk, "%s: cannot write it: %s", path, strerror(errno));
}

static FILE *open_to_append(metrics *m, const char *path) {
    make_folders_above(path);
    FILE *file = fopen(path, "a");
    if (!file) note_unwritable(m, path);
    return file;
}

static bool has_content(FILE *file) {
    struct stat status;
    return fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0;
}

metrics open_metrics(const options *o, tk_context *tk, int64_t first) {
    metrics m = {.o = o, .tk = tk};
    if (!tk_ok(tk) || tk_world_of(tk).rank > 0) return m;
    if (o->metrics_file) m.lines = open_to_append(&m, o->metrics_file);
    if (m.lines && first == 1 && o->max_steps > 0 && has_content(m.lines))
        notice("%s has the metrics of an earlier run, and this run's will follow them", o->metrics_file);
    if (o->multiple_choice_scores && asks_questions(o)) m.scores = open_to_append(&m, o->multiple_choice_scores);
    if (o->tensorboard_dir) {
        make_folders_above(formatted("%s/", o->tensorboard_dir));
        m.events = open_events(o->tensorboard_dir, first);
        if (!m.events) note_unwritable(&m, o->tensorboard_dir);
    }
    check_metrics(&m);
    const char *folder = o->checkpoint_dir ? o->checkpoint_dir : o->tensorboard_dir;
    if (folder && tk_ok(tk)) record_flags(&m, folder, first);
    return m;
}

/* JSON has no spelling for infinity and NaN. */
static void print_number(FILE *file, double value) {
    if (is_finite(value)) {
        fprintf(file, "%.9g", value);
    } else {
        fputs("null", file);
    }
}

/* A number with its key in the metrics and its tag in TensorBoard. Either may be NULL. */
static void put(const metrics *m, int64_t step, const char *key, const char *tag, double value) {
    if (m->lines && key) {
        fprintf(m->lines, ", \"%s\": ", key);
        print_number(m->lines, value);
    }
    if (m->events && tag) write_scalar(m->events, step, tag, value);
}

static void begin_object(const metrics *m, int64_t step) {
    if (m->lines) fprintf(m->lines, "{\"step\": %lld", (long long)step);
}

static void end_object(metrics *m) {
    if (m->lines && (fputs("}\n", m->lines) < 0 || fflush(m->lines) != 0)) note_unwritable(m, m->o->metrics_file);
    if (m->events && (fflush(m->events) != 0 || ferror(m->events))) note_unwritable(m, m->o->tensorboard_dir);
}

void print_peaks(FILE *file, const int64_t peaks[TK_MEMORY_HOST + 1]) {
    for (int kind = 0; kind <= TK_MEMORY_HOST; kind++)
        fprintf(file, ", \"%s_bytes\": %lld", kind == TK_MEMORY_TOTAL ? "peak" : memory_kinds[kind],
                (long long)peaks[kind]);
}

void print_work(FILE *file, tk_work work) {
    static const char *const kinds[TK_SEND + 1] = {"all_reduce", "reduce_scatter", "all_gather",
                                                   "broadcast",  "all_to_all",     "send"};
    fprintf(file, ", \"flops\": %.9g, \"sent\": {", work.flops);
    for (int kind = 0; kind <= TK_SEND; kind++)
        fprintf(file, "%s\"%s\": %lld", kind ? ", " : "", kinds[kind], (long long)work.bytes[kind]);
    fputc('}', file);
}

/* Counts are not rounded to 9 digits. */
static void put_counts(const metrics *m, const step_record *record) {
    fprintf(m->lines, ", \"skipped\": %s, \"zero_gradients\": %lld, \"consumed_samples\": %lld",
            record->result.skipped ? "true" : "false", (long long)record->result.gradients.zeros,
            (long long)record->consumed);
    if (m->o->precision == PRECISION_FP16) fprintf(m->lines, ", \"loss_scale\": %.17g", record->result.loss_scale);
    int64_t peaks[TK_MEMORY_HOST + 1];
    for (int kind = 0; kind <= TK_MEMORY_HOST; kind++) peaks[kind] = tk_memory_of(m->tk, (tk_memory_kind)kind).peak;
    if (!m->o->enable_memory_profiling) return;
    print_peaks(m->lines, peaks);
    print_work(m->lines, record->work);
}

static void put_totals(const metrics *m, totals so_far) {
    if (!m->lines) return;
    fprintf(m->lines, ", \"consumed_tokens\": %lld, \"wall_seconds\": %.9g", (long long)so_far.tokens, so_far.seconds);
}

void record_step(metrics *m, const step_record *record, double peak) {
    const int64_t step = record->step;
    char tag[64];
    begin_object(m, step);
    put(m, step, "loss", "Loss/train", record->loss);
    put(m, step, "lr", "LR/learning_rate", record->lr);
    put(m, step, "grad_norm", "Norms/grad_norm", record->result.gradients.norm);
    put(m, step, "step_ms", "Perf/StepMs", record->seconds * 1000);
    put(m, step, NULL, "Perf/SeqPerSec", record->samples / record->seconds);
    put(m, step, NULL, "Perf/TokensPerSec", record->tokens / record->seconds);
    put(m, step, NULL, "Perf/ModelTFLOPs", record->flops / record->seconds / 1e12);
    if (peak > 0) put(m, step, NULL, "Perf/MFU", record->flops / record->seconds / peak);
    put(m, step, NULL, "Norms/zero_gradients", (double)record->result.gradients.zeros);
    if (m->o->precision == PRECISION_FP16) put(m, step, NULL, "Loss/scale", record->result.loss_scale);
    if (record->logged)
        put(m, step, step % m->o->logging_freq ? NULL : "param_norm", "Norms/param_norm", record->weight_norm);
    for (int64_t i = 0; tk_loss_term_at(record->model, i).name; i++) {
        const tk_loss_term term = tk_loss_term_at(record->model, i);
        snprintf(tag, sizeof tag, "Loss/%s", term.name);
        put(m, step, term.name, tag, term.value);
    }
    for (int p = 0; p < PHASES && record->logged && m->o->timers; p++) {
        snprintf(tag, sizeof tag, "Timers/%s_ms", phase_names[p]);
        put(m, step, NULL, tag, record->most.spent[p] * 1000);
    }
    put(m, step, NULL, "Progress/consumed_tokens", (double)record->so_far.tokens);
    put(m, step, NULL, "Progress/wall_seconds", record->so_far.seconds);
    put_totals(m, record->so_far);
    if (m->lines) put_counts(m, record);
    end_object(m);
}

static void print_question(FILE *file, const multiple_choice *all, int64_t index) {
    const question *q = &all->set.questions[index];
    const choice chosen = choice_for(all, q);
    fprintf(file, ", \"question\": %lld, \"label\": %lld, \"choice\": %lld, \"choice_norm\": %lld", (long long)index,
            (long long)q->label, (long long)chosen.by_sum, (long long)chosen.by_mean);
    fputs(", \"log_likelihoods\": [", file);
    for (int64_t i = 0; i < q->ending_count; i++) {
        if (i) fputs(", ", file);
        print_number(file, all->log_likelihoods[q->first_ending + i]);
    }
    fputs("], \"tokens\": [", file);
    for (int64_t i = 0; i < q->ending_count; i++)
        fprintf(file, "%s%lld", i ? ", " : "", (long long)all->set.endings[q->first_ending + i].scored);
    fputc(']', file);
}

static void record_questions(metrics *m, int64_t step, const multiple_choice *all) {
    for (int64_t i = 0; i < all->set.question_count; i++) {
        fprintf(m->scores, "{\"step\": %lld", (long long)step);
        print_question(m->scores, all, i);
        fputs("}\n", m->scores);
    }
    if (fflush(m->scores) != 0 || ferror(m->scores)) note_unwritable(m, m->o->multiple_choice_scores);
}

void record_validation(metrics *m, int64_t step, totals so_far, const validation *result) {
    begin_object(m, step);
    if (result->score.samples) {
        put(m, step, "val_loss", "Loss/val", result->score.loss);
        put(m, step, "val_perplexity", "Loss/perplexity", result->score.perplexity);
    }
    if (result->has_bits_per_byte) put(m, step, "val_bits_per_byte", "Loss/val_bits_per_byte", result->bits_per_byte);
    if (result->questions) {
        put(m, step, "acc", "MultipleChoice/acc", result->accuracy.by_sum);
        put(m, step, "acc_norm", "MultipleChoice/acc_norm", result->accuracy.by_mean);
    }
    put_totals(m, so_far);
    end_object(m);
    if (result->questions && m->scores) record_questions(m, step, result->questions);
}

void close_metrics(metrics *m) {
    if (m->lines && fclose(m->lines) != 0) note_unwritable(m, m->o->metrics_file);
    if (m->events && fclose(m->events) != 0) note_unwritable(m, m->o->tensorboard_dir);
    if (m->scores && fclose(m->scores) != 0) note_unwritable(m, m->o->multiple_choice_scores);
    check_metrics(m);
}
