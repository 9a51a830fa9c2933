/* The log on standard output, which only rank 0 writes. A terminal also gets a progress bar, which is cleared before
 * each full line, so a log in a file never holds control codes. */
#define _POSIX_C_SOURCE 200809L
#include "report.h"

#include "apps/cli/text.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#define GIVEN(name) flag_given(r->o->table, &r->o->name)

enum { BAR_WIDTH = 20, LONGEST_LINE = 8192 };
static const double seconds_between_bars = 0.2;

short_text size_text(int64_t bytes) {
    short_text out;
    const char *prefix = "KMGTPE";
    double size = (double)bytes / 1024;
    while (size >= 1024) {
        size /= 1024;
        prefix++;
    }
    snprintf(out.text, sizeof out.text, "%.*f %ciB", size < 10 ? 2 : 1, size, *prefix);
    return out;
}

const char *precision_name(const options *o) {
    switch (o->precision) {
    case PRECISION_BF16: return o->fp8 ? "fp8" : "bf16";
    case PRECISION_FP16: return o->fp8 ? "fp16+fp8" : "fp16";
    default: return o->fp8 ? "fp32+fp8" : "fp32";
    }
}

report open_report(const options *o, tk_context *tk, int64_t done, int64_t steps) {
    report r = {
        .o = o, .tk = tk, .files = open_metrics(o, tk, done + 1), .silent = tk_world_of(tk).rank > 0, .steps = steps};
    /* Under mpirun, even a log in a file looks like a terminal. */
    r.terminal = !r.silent && isatty(STDOUT_FILENO) && !o->watch && !*o->world.launcher;
    r.peak = peak_flops(o, tk);
    r.started = seconds_now();
    return r;
}

/* Removes the bar that a terminal shows between full lines. */
static void clear_line(const report *r) {
    if (r->terminal) printf("\r\033[K");
}

void report_line(report *r, const char *format, ...) {
    if (r->silent || !tk_ok(r->tk)) return;
    clear_line(r);
    char line[LONGEST_LINE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    print_safely((tk_bytes){line, (int64_t)strlen(line)});
    printf("\n");
    fflush(stdout);
}

void report_parting(report *r, const char *line) {
    report_line(r, "%s", line);
    if (!r->silent && ferror(stdout)) notice("%s", line);
}

static void add_step(tally *t, const step_record *record) {
    t->steps++;
    t->seconds += record->seconds;
    t->samples += record->samples;
    t->tokens += record->tokens;
    t->flops += record->flops;
    if (record->result.skipped) t->skipped++;
    if (!is_finite(record->loss)) return;
    t->loss += record->loss;
    t->losses++;
}

static void print_loss(tally t) {
    if (t.losses) {
        printf("loss %.4f", t.loss / (double)t.losses);
    } else {
        printf("loss none");
    }
}

static void print_speed(const report *r, tally t) {
    printf("  %.0f tokens/s  %.3g TFLOP/s", t.tokens / t.seconds, t.flops / t.seconds / 1e12);
    if (r->peak > 0) printf("  MFU %.1f%%", 100 * t.flops / t.seconds / r->peak);
}

static void print_time_left(const report *r, int64_t step) {
    const long long left =
        llround(fmin(1e15, (seconds_now() - r->started) / (double)r->all.steps * (double)(r->steps - step)));
    printf("  %lld:%02lld:%02lld left", left / 3600, left / 60 % 60, left % 60);
}

static void print_progress(const report *r, const step_record *record) {
    printf("step %lld/%lld  ", (long long)record->step, (long long)r->steps);
    print_loss(r->recent);
    printf("  lr %.2e  grad %.3g  weights %.4g  zeros %lld", record->lr, record->result.gradients.norm,
           record->weight_norm, (long long)record->result.gradients.zeros);
    print_speed(r, r->recent);
    print_time_left(r, record->step);
    for (int64_t i = 0; tk_loss_term_at(record->model, i).name; i++) {
        const tk_loss_term term = tk_loss_term_at(record->model, i);
        printf("  %s %.3g", term.name, term.value);
    }
    if (r->recent.skipped) printf("  %lld skipped", (long long)r->recent.skipped);
    if (r->o->precision == PRECISION_FP16) printf("  scale %.10g", record->result.loss_scale);
    if (r->o->timers) printf("\n  ms a step:");
    for (int p = 0; p < PHASES && r->o->timers; p++) {
        printf("  %s %.2f", phase_names[p], 1000 * record->least.spent[p]);
        if (r->o->world.size > 1) printf(" to %.2f", 1000 * record->most.spent[p]);
    }
    printf("\n");
}

/* With no wrapping, since clear_line could not remove the upper row of a narrow terminal. */
static void draw_bar(const report *r, int64_t step) {
    const double share = (double)step / (double)r->steps;
    printf("\033[?7l[");
    for (int i = 0; i < BAR_WIDTH; i++) putchar(i < (int)(share * BAR_WIDTH) ? '#' : '.');
    printf("] %d%%  step %lld/%lld  ", (int)(100 * share), (long long)step, (long long)r->steps);
    print_loss(r->recent.steps ? r->recent : r->all);
    print_time_left(r, step);
    printf("\033[?7h");
}

static void print_average(const report *r, tally t, int64_t step) {
    printf("average of steps %lld to %lld  ", (long long)(step - t.steps) + 1, (long long)step);
    print_loss(t);
    printf("  %.4g samples/s", t.samples / t.seconds);
    print_speed(r, t);
    printf("\n");
}

bool is_logged(const report *r, int64_t step) {
    return step == 1 || step == r->steps || step % r->o->logging_freq == 0;
}

void report_step(report *r, const step_record *record) {
    if (r->silent) return;
    record_step(&r->files, record, r->peak);
    add_step(&r->recent, record);
    add_step(&r->averaged, record);
    add_step(&r->all, record);
    r->last_loss = record->loss;
    r->last_step = record->step;
    if (is_finite(record->loss)) add_to_curve(&r->losses, record->step, record->loss);

    const bool averages = r->o->logging_freq_for_avg && record->step % r->o->logging_freq_for_avg == 0;
    const bool redrawn = r->terminal && (record->logged || averages || seconds_now() - r->drawn > seconds_between_bars);
    if (redrawn) {
        clear_line(r);
        r->drawn = seconds_now();
    }
    if (record->logged) print_progress(r, record);
    if (averages) {
        print_average(r, r->averaged, record->step);
        r->averaged = (tally){0};
    }
    if (redrawn) draw_bar(r, record->step);
    if (record->logged) r->recent = (tally){0};
    fflush(stdout);
}

static void report_held_out(report *r, int64_t step, const validation *result) {
    const tk_score score = result->score;
    short_text bits = {""};
    if (result->has_bits_per_byte) snprintf(bits.text, sizeof bits.text, "  %.5g bits/byte", result->bits_per_byte);
    report_line(r, "validation at step %lld  loss %.4f  perplexity %.6g%s  on %lld tokens", (long long)step, score.loss,
                score.perplexity, bits.text, (long long)score.targets);
}

void report_validation(report *r, int64_t step, totals so_far, const validation *result) {
    if (result->score.samples) report_held_out(r, step, result);
    if (result->questions)
        report_line(r, "multiple choice at step %lld  acc %.4f  acc_norm %.4f  on %lld questions", (long long)step,
                    result->accuracy.by_sum, result->accuracy.by_mean,
                    (long long)result->questions->set.question_count);
    record_validation(&r->files, step, so_far, result);
}

void report_memory(report *r, const char *when) {
    if (r->silent || !r->o->enable_memory_profiling || !tk_ok(r->tk)) return;
    clear_line(r);
    printf("memory %-20s %12s %12s %16s\n", when, "now", "peak", "peak in bytes");
    for (int kind = 0; kind <= TK_MEMORY_HOST; kind++) {
        const tk_memory memory = tk_memory_of(r->tk, (tk_memory_kind)kind);
        if (kind == TK_MEMORY_HOST && !memory.peak) continue;
        printf("  %-25s %12s %12s %16lld\n", memory_kinds[kind], size_text(memory.now).text,
               size_text(memory.peak).text, (long long)memory.peak);
    }
}

void report_end(report *r) {
    if (r->silent || !tk_ok(r->tk) || !r->all.steps) return;
    clear_line(r);
    draw_curve(&r->losses);
    print_average(r, r->all, r->last_step);
}

void report_ci(report *r, double seconds, bool judged) {
    if (r->silent || !r->o->ci || !tk_ok(r->tk)) return;
    const double rate = r->all.steps ? r->all.samples / r->all.seconds : 0;
    const double loss = r->last_loss;
    report_line(r,
                "[SMP_METRIC]__GPT2__Time_to_train__%.9g\n[SMP_METRIC]__GPT2__samples/"
                "second__%.9g\n[SMP_METRIC]__GPT2__Loss__%.9g",
                seconds, rate, loss);
    if (!judged) notice("the thresholds of --ci are not applied to a run that was resumed");
    if (judged && GIVEN(time_to_train) && seconds >= r->o->time_to_train)
        fail(r->tk, "training took %.4g s, and --time_to_train is %g", seconds, r->o->time_to_train);
    if (judged && GIVEN(throughput) && rate <= r->o->throughput)
        fail(r->tk, "training ran at %.4g samples a second, and --throughput is %g", rate, r->o->throughput);
    if (judged && r->o->loss > 0 && (!r->all.steps || !is_finite(loss) || loss >= r->o->loss))
        fail(r->tk, "the last step's loss was %.6g, and --loss is %g", loss, r->o->loss);
}

void close_report(report *r) {
    clear_line(r);
    close_metrics(&r->files);
}

/* The library knows nothing of flags, so the trainer adds the one that bears on each kind of error. */
static const char *hint_for(const options *o, tk_error_kind code) {
    switch (code) {
    case TK_ERROR_VOCABULARY:
        return o->hf_pretrained_model_name_or_dir ? "the pretrained model sets that size" : "raise --vocab_size";
    case TK_ERROR_DATA_SIZE:
        return o->split ? "see --split and --max_context_width" : "give more text, or lower --max_context_width";
    case TK_ERROR_DATA_FORMAT: return "see --dataset_type";
    case TK_ERROR_DATA_COLUMN: return "see --text_column, --messages_column, --prompt_column and --completion_column";
    case TK_ERROR_END_TOKEN: return "see --end_token";
    case TK_ERROR_CACHE: return "see --cache_dir";
    case TK_ERROR_NOT_FINITE: return "see --lr and --check_finite";
    case TK_ERROR_TIMEOUT: return "see --distributed_timeout";
    case TK_ERROR_NOT_BUILT:
        return o->world.size > 1 ? "make builds in MPI and NCCL where it finds them; --nproc needs neither" : NULL;
    case TK_ERROR_BUSY: return "name another --model_dir or --checkpoint_dir";
    case TK_ERROR_EXISTS:
        return formatted(
            "a run with other flags, data or base model is another run: name another %s, or give --overwrite 1",
            o->adapter_dir ? "folder" : "--model_dir");
    case TK_ERROR_BASE: return BASE_HINT;
    case TK_ERROR_MEMORY: return "--dry_run 1 tells what a run needs, and --memory_limit_gib how to fit it";
    case TK_ERROR_MISMATCH:
        if (o->lora_rank && o->start.path && !o->start.info.gpt.lora.rank)
            return "to adapt a checkpoint, start from the folder that build/export makes of it";
        if (!o->start.path || o->finetune) return NULL;
        return "if you changed a flag, change it back; to load only the weights, into a model of the same shape, give "
               "--finetune 1 and a new --checkpoint_dir";
    default: return NULL;
    }
}

void report_error(const options *o, const tk_context *tk) {
    const char *hint = hint_for(o, tk_error_code(tk));
    if (hint) {
        print_error("%s (%s)", tk_error(tk), hint);
    } else {
        print_error("%s", tk_error(tk));
    }
}

void report_array(void *user, tk_array array) {
    double sum = 0, squares = 0, largest = 0;
    int64_t finite = 0;
    const char *leaf = strrchr(array.name, '.');
    if (tk_world_of(user).rank > 0 && leaf && place_of_word(".weight|.bias", leaf) >= 0) return; /* rank 0 sees those */
    for (int64_t i = 0; i < array.count; i++) {
        const double x = array.values[i];
        if (!is_finite(x)) continue;
        sum += x;
        squares += x * x;
        largest = fmax(largest, fabs(x));
        finite++;
    }
    const double count = fmax(1, (double)finite);
    printf("watch %-24s %-8s  mean %10.3e  rms %.3e  max %.3e  non-finite %lld\n", array.name,
           array.is_gradient ? "gradient" : "value", sum / count, sqrt(squares / count), largest,
           (long long)(array.count - finite));
}
