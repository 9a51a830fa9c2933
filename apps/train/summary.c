/* A wrong end token, mask or rate is cheap to see before a run, and dear to find after it. */
#include "summary.h"

#include "apps/cli/printable.h"
#include "apps/cli/text.h"
#include "layout.h"
#include "muon.h"
#include "settings.h"

#include <math.h>

/* Prints a text on one line, so that its line breaks and control characters can be seen. */
static void print_escaped(tk_bytes text) {
    for (int64_t i = 0; i < text.count;) {
        const int64_t size = printable_size(text.bytes + i, text.count - i);
        if (size) {
            fwrite(text.bytes + i, 1, (size_t)size, stdout);
        } else if (text.bytes[i] == '\n') {
            fputs("\\n", stdout);
        } else {
            printf("\\x%02x", text.bytes[i] & 0xFF);
        }
        i += size ? size : 1;
    }
}

static const char *format_name(const feed *data) {
    static const char *const names[] = {
        [TK_DATA_TEXT] = "plain text",      [TK_DATA_JSONL] = "JSONL",       [TK_DATA_MEGATRON] = "Megatron shards",
        [TK_DATA_LLMC] = "llm.c shards",    [TK_DATA_UINT16] = "16-bit ids", [TK_DATA_UINT32] = "32-bit ids",
        [TK_DATA_SYNTHETIC] = "random ids", [TK_DATA_CALLBACK] = "Arrow"};
    const tk_loader_info info = tk_loader_info_of(data->loader);
    return info.table_format ? info.table_format : names[info.format];
}

static const char *sample_name(tk_loader_info info) {
    if (info.has_own_ids) return "conversation";
    return info.has_rows ? "row" : "sample";
}

static void print_data(report *r, const char *title, const char *path, const feed *data) {
    if (!data->loader) return;
    const tk_loader_info info = tk_loader_info_of(data->loader);
    const char *source = format_name(data);
    if (data->count > 1)
        source = formatted("a blend of %lld datasets, the first of %s", (long long)data->count, source);
    if (info.files) source = formatted("%s in %lld file%s", source, (long long)info.files, info.files > 1 ? "s" : "");
    if (data->count) source = formatted("%s, which is %s", path, source);
    const char *total = info.tokens >= 0 ? formatted(", %lld tokens in all", (long long)info.tokens) : "";
    const char *samples =
        formatted("%lld %s%s", (long long)info.samples, sample_name(info), info.samples > 1 ? "s" : "");
    report_line(r, "%s: %s, %s of %s%lld positions%s", title, source, samples, info.has_rows ? "up to " : "",
                (long long)info.longest, total);
}

static void print_end_token(const feeds *data) {
    const int32_t id = data->has_chats ? data->chats.encoder.turn_end : tk_loader_info_of(data->train.loader).end_token;
    if (id < 0) return;
    printf("end token: %d, which is \"", id);
    print_escaped(tk_decode(data->tokenizer, &id, 1));
    printf("\"\n");
}

static void print_course(report *r, const tk_gpt_desc *gpt, int64_t samples, run_course course) {
    const options *o = r->o;
    if (!course.steps || !samples) return;
    const double epochs = (double)course.steps * (double)o->global_batch_size / (double)samples;
    report_line(r, "steps: %lld, samples in a step: %lld, in an epoch: %lld, epochs: %s%.4g", (long long)course.steps,
                (long long)o->global_batch_size, (long long)samples, o->rampup_batch_size ? "under " : "", epochs);
    report_line(r, "learning rate: %g, %s, warm-up steps: %.0f", course.schedule.peak,
                setting_named(o->settings, "lr_decay_style"), ceil(course.schedule.warmup));
    if (o->optimizer != OPTIMIZER_MUON) return;
    const adam_rates rates = adam_rates_of(o, gpt);
    report_line(r, "Muon's rate: %g, the embedding's: %.3g, and the others': %.3g", o->lr, o->lr * rates.embedding,
                o->lr * rates.others);
}

void print_summary(report *r, learner l, const tk_gpt_desc *gpt, const feeds *data, run_course course) {
    const options *o = r->o;
    if (o->print_config) {
        printf("the configuration, beside the defaults that --help all shows, is\n");
        print_flags(stdout, o);
    }
    print_layout(o, l.tk);
    note_layers_without_fp8(o, l);
    const int64_t all = tk_weight_count(tk_params_of(l.model));
    const int64_t trained = trained_count(l);
    report_line(r, "%lld parameters in %s on %s", (long long)all, precision_name(o), tk_device_name(l.tk));
    if (trained < all)
        report_line(r, "%lld of the parameters are trained (%.3g%%)", (long long)trained,
                    100 * (double)trained / (double)all);
    print_data(r, "data", o->training_dir, &data->train);
    print_data(r, "held out", o->test_dir, &data->test);
    if (data->has_chats)
        report_line(r, "chat template: %s, with %s as targets",
                    o->model_chat.is_tokenizers ? "the model's" : o->model_chat.origin,
                    o->assistant_only_loss ? "the answers" : "all tokens");
    print_end_token(data);
    print_course(r, gpt, tk_loader_info_of(data->train.loader).samples, course);
}

void print_fit(report *r, const options *sized) {
    if (trained_at_once(sized) < trained_at_once(r->o))
        report_line(r, "to fit the memory, the batch is cut into micro-batches of %lld",
                    (long long)trained_at_once(sized));
    if (sized->activation_checkpointing && !r->o->activation_checkpointing)
        report_line(r, "to fit the memory, activations are recomputed");
}

void print_places(report *r, const checkpoints *saves, const destination *result) {
    const options *o = r->o;
    if (saves->resumed)
        report_line(r, "%s %s", goes_on(saves) ? "resuming from" : "starting from the weights of",
                    tk_checkpoint_info_of(saves->resumed).path);
    if (result->exports && saves->temporary) {
        report_line(r, "result: a model in %s", result->model_dir);
    } else if (result->exports) {
        report_line(r, "result: a model in %s, and checkpoints in %s", result->model_dir, saves->folder);
    } else if (saves->saver && !saves->temporary) {
        report_line(r, "result: checkpoints in %s", saves->folder);
    } else if (!o->adapter_dir) {
        report_line(r, "result: nothing is saved");
    }
    if (o->export_problem && o->model_dir) notice("the result is a checkpoint: %s", o->export_problem);
}

/* Ids that the tokenizer cannot spell are shown as numbers. */
static void print_token(tk_tokenizer *tokenizer, int32_t id) {
    if (id < tk_tokenizer_info_of(tokenizer).vocab) {
        print_escaped(tk_decode_piece(tokenizer, &id, 1, false));
    } else {
        printf("<%d>", id);
    }
}

/* Position i predicts targets[i], so a sample's text is its first token and then, for each position, what follows. */
static void print_sample_text(tk_tokenizer *tokenizer, const int32_t *tokens, const int32_t *targets, int64_t length) {
    bool marked = false;
    if (length) print_token(tokenizer, tokens[0]);
    for (int64_t i = 0; i < length; i++) {
        const bool is_target = targets[i] != TK_IGNORE;
        if (is_target != marked) fputs(is_target ? "[[" : "]]", stdout);
        marked = is_target;
        if (is_target) {
            print_token(tokenizer, targets[i]);
        } else if (i + 1 < length) {
            print_token(tokenizer, tokens[i + 1]);
        }
    }
    if (tokenizer) print_escaped(tk_decode_piece(tokenizer, tokens, 0, true));
    if (marked) fputs("]]", stdout);
}

void print_samples(report *r, const feeds *data) {
    const options *o = r->o;
    tk_loader *loader = data->train.loader;
    const tk_loader_info info = tk_loader_info_of(loader);
    const bool is_spelled = o->tokenizer || info.has_text;
    for (int64_t shown = 0; loader && shown < o->show_samples && tk_ok(r->tk);) {
        const tk_batch batch = tk_next(loader);
        const tk_range share = tk_share_of(r->tk, batch.samples);
        for (int64_t i = share.first; i < share.first + share.count && shown < o->show_samples; i++) {
            printf("sample %lld: ", (long long)++shown);
            print_sample_text(is_spelled ? data->tokenizer : NULL, batch.tokens + i * batch.length,
                              batch.targets + i * batch.length, batch.lengths[i]);
            putchar('\n');
        }
    }
    if (o->show_samples) tk_seek(loader, info.consumed);
}
