#define _POSIX_C_SOURCE 200809L
#include "data.h"

#include "layout.h"
#include "model.h"
#include "printable.h"
#include "speed.h"
#include "text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST_PATH = 4096, QUIET_SECONDS = 1, SECONDS_BETWEEN_LINES = 10 };

/* A path with a comma in it is one path if it exists. */
static path_list split_paths(const char *flag_name, const char *text) {
    path_list list = {needed(calloc(strlen(text), sizeof(char *))), 0};
    const char *separator = access(text, F_OK) == 0 ? "" : ",";
    for (const char *at = text;; at++) {
        const size_t length = strcspn(at, separator);
        if (!length) usage_error("--%s has an empty path in \"%s\"", flag_name, text);
        list.paths[list.count++] = needed(strndup(at, length));
        if (!*(at += length)) return list;
    }
}

static void derive_weights(options *o) {
    const int64_t count = o->train_paths.count;
    if (!count) usage_error("--train_data_weights needs --training_dir");
    const number_list weights = parse_numbers("train_data_weights", o->train_data_weights);
    const int64_t given = weights.count;
    o->weights = weights.values;
    if (given != count)
        usage_error("--train_data_weights has %lld weights, and --training_dir has %lld paths", (long long)given,
                    (long long)count);
    for (int64_t i = 0; i < count; i++)
        if (o->weights[i] == 0)
            usage_error("--train_data_weights has a 0: leave out %s instead", o->train_paths.paths[i]);
}

static void derive_split(options *o) {
    const number_list given = parse_numbers("split", o->split);
    double shares[3] = {0, 0, 0};
    for (int64_t i = 0; i < given.count && i < 3; i++) shares[i] = given.values[i];
    if (given.count < 2 || given.count > 3 || shares[0] == 0)
        usage_error("--split takes the shares of training, of validation and optionally of what is left unused, "
                    "such as 98,2, not \"%s\"",
                    o->split);
    if (o->test_dir) usage_error("--split and --test_dir contradict each other");
    if (o->use_synthetic_data) usage_error("--split and --use_synthetic_data contradict each other");
    const double total = shares[0] + shares[1] + shares[2];
    o->split_ends[0] = shares[0] / total, o->split_ends[1] = (shares[0] + shares[1]) / total;
    if (shares[1] > 0) o->test_dir = o->training_dir;
}

/* A model's own tokenizer that cannot be loaded is an error only where there is text. */
static void derive_tokens(options *o) {
    const bool named = o->tokenizer;
    if (!named && has_tokenizer(o->hf_pretrained_model_name_or_dir)) o->tokenizer = o->hf_pretrained_model_name_or_dir;
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .threads = 1, .ranks.count = 1});
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, o->tokenizer);
    const tk_tokenizer_info info = tk_tokenizer_info_of(tokenizer);
    if (!flag_given(o->table, &o->vocab_size)) o->vocab_size = info.vocab;
    o->tokens = info;
    const char *prompt = o->sample_prompt ? o->sample_prompt : "\n";
    const tk_tokens tokens = tk_encode(tokenizer, prompt, (int64_t)strlen(prompt));
    int32_t *ids = needed(calloc((size_t)tokens.count + 1, sizeof *ids));
    ids[0] = info.begin_token;
    if (tokens.count) memcpy(ids + info.adds_begin, tokens.ids, (size_t)tokens.count * sizeof *ids);
    o->prompt = (tk_tokens){ids, info.adds_begin + tokens.count};
    if (!tk_ok(tk)) o->tokenizer_problem = needed(strdup(tk_error(tk)));
    if (tk_close(tk) && (named || o->sample_tokens || !o->tokenizer)) {
        print_error("%s", o->tokenizer_problem);
        exit(1);
    }
}

void derive_data(options *o) {
    o->split_ends[0] = o->split_ends[1] = 1;
    if (o->split) derive_split(o);
    if (o->val_limit.kind && o->val_limit.amount == 0) o->test_dir = NULL, o->validation_freq = 0;
    if (o->training_dir) o->train_paths = split_paths("training_dir", o->training_dir);
    if (o->test_dir) o->test_paths = split_paths("test_dir", o->test_dir);
    if (o->train_data_weights) derive_weights(o);
    derive_tokens(o);
}

typedef struct meter {
    double started, drawn; /* 0 until then */
} meter;

static void show_progress(void *user, const char *path, double share) {
    meter *m = user;
    const double now = seconds_now();
    const bool terminal = isatty(STDERR_FILENO), done = share >= 1;
    if (m->started == 0) m->started = now;
    const bool due = m->drawn > 0 ? done || terminal || now - m->drawn > SECONDS_BETWEEN_LINES
                                  : !done && now - m->started > QUIET_SECONDS;
    if (due) {
        const char *const clear = terminal ? "\r\033[K" : "", *const end = terminal && !done ? "\r" : "\n";
        const int skipped =
            terminal && strlen(path) > 40 ? (int)strlen(path) - 40 : 0; /* so that the line does not wrap */
        char name[4096];
        snprintf(name, sizeof name, "%s%s", skipped ? "..." : "", path + skipped);
        fprintf(stderr, "%sconverting %s: %d%% in %.0f s%s", clear, make_printable(name), (int)(100 * share),
                now - m->started, end);
        m->drawn = now;
    }
    if (done) *m = (meter){0};
}

/* Says what of the data goes unused, and refuses data that the model could learn nothing from. */
static void inspect(const options *o, tk_context *tk, tk_loader_desc desc, tk_loader_info info) {
    const char *path = desc.once ? o->test_dir : o->training_dir;
    const char *first = info.checked < info.samples ? "the first " : "";
    char message[LONGEST_PATH + 256];
    if (info.has_text && o->tokenizer_problem) tk_fail(tk, o->tokenizer_problem);
    if (info.has_text && o->hf_pretrained_model_name_or_dir && !o->tokenizer && desc.vocab > 256)
        tk_fail(tk, NO_TOKENIZER);
    if (info.checked && info.without_targets == info.checked) {
        snprintf(message, sizeof message, "%s: none of %s%lld rows has a token to predict%s", path,
                 *first ? first : "its ", (long long)info.checked, info.truncated ? " within --max_context_width" : "");
        tk_fail(tk, message);
    }
    if (!tk_ok(tk)) return;
    if (info.files_left_out && !(desc.once && o->split))
        notice("%s: %lld of %lld files are left out for their format, such as %s", path, (long long)info.files_left_out,
               (long long)info.files_left_out + info.files, info.left_out);
    if (info.truncated)
        notice("%s: %lld of %s%lld rows are cut to --max_context_width %lld", path, (long long)info.truncated, first,
               (long long)info.checked, (long long)desc.length);
    if (info.without_targets)
        notice("%s: %lld of %s%lld rows have no token to predict", path, (long long)info.without_targets, first,
               (long long)info.checked);
}

/* With no paths, the data is synthetic. */
static feed open_feed(const options *o, tk_context *tk, path_list list, tk_loader_desc desc) {
    feed f = {.arrows = calloc((size_t)list.count + 1, sizeof(arrow *))};
    tk_dataset *datasets = calloc((size_t)list.count + 1, sizeof *datasets);
    if (!f.arrows || !datasets) tk_fail(tk, "out of memory: could not list the datasets");
    for (; f.arrows && datasets && f.count < list.count && tk_ok(tk); f.count++) {
        tk_dataset *d = &datasets[f.count];
        *d = (tk_dataset){
            .path = list.paths[f.count], .format = (tk_data_format)o->dataset_type, .text_column = o->text_column};
        if (o->weights && !desc.once) d->weight = o->weights[f.count];
        if (o->dataset_type ? o->dataset_type == DATASET_ARROW : is_arrow(d->path))
            f.arrows[f.count] = open_arrow(tk, d, desc.once && !o->split);
    }
    if (list.count) desc.datasets = datasets, desc.dataset_count = list.count;
    if (!list.count) desc.format = TK_DATA_SYNTHETIC;
    f.loader = tk_load(tk, desc);
    free(datasets);

    if (f.loader) inspect(o, tk, desc, tk_loader_info_of(f.loader));
    return f;
}

feeds open_feeds(const options *o, tk_context *tk, const tk_gpt_desc *gpt) {
    meter m = {0};
    tk_loader_desc desc = {.batch = o->global_batch_size,
                           .length = sample_length(o, gpt),
                           .micro_batch = trained_at_once(o),
                           .vocab = gpt->vocab,
                           .in_order = !o->shuffle,
                           .to = o->split_ends[0],
                           .tokenizer = o->tokenizer_problem ? NULL : tk_tokenizer_load(tk, o->tokenizer),
                           .end_token = o->end_token,
                           .cache = o->cache_dir,
                           .progress = tk_world_of(tk).rank == 0 ? show_progress : NULL,
                           .progress_user = &m};
    feeds f = {.train = open_feed(o, tk, o->use_synthetic_data ? (path_list){0} : o->train_paths, desc)};
    desc.batch = micro_batch_of(o, o->val_batch_size) * o->data_ranks, desc.micro_batch = 0;
    desc.in_order = desc.once = true;
    desc.from = o->split ? o->split_ends[0] : 0, desc.to = o->split_ends[1];
    if (o->test_dir) f.test = open_feed(o, tk, o->test_paths, desc);
    const bool documents =
        tk_loader_info_of(f.train.loader).end_token >= 0 || tk_loader_info_of(f.test.loader).end_token >= 0;
    if (o->text_column && !documents && !o->use_synthetic_data)
        tk_fail(tk, "--text_column needs JSONL or Arrow, but the data is plain text or ids; save a table as JSONL");
    if (o->end_token && !documents && tk_ok(tk)) notice("--end_token has no effect on plain text or ids");
    if (m.drawn > 0 && isatty(STDERR_FILENO)) fputc('\n', stderr); /* an error follows */
    tk_tokenizer_free(desc.tokenizer);
    return f;
}

static void close_feed(feed f) {
    tk_loader_free(f.loader);
    for (int64_t i = 0; i < f.count; i++) close_arrow(f.arrows[i]);
    free(f.arrows);
}

void close_feeds(feeds f) {
    close_feed(f.train);
    close_feed(f.test);
}

void print_sample(const options *o, tk_context *tk, int32_t *tokens, int64_t count) {
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, o->tokenizer);
    const tk_tokenizer_info info = tk_tokenizer_info_of(tokenizer);
    const tk_tokens mark = tk_encode(tokenizer, "?", 1);
    for (int64_t i = 0; i < count && mark.count; i++)
        if (tokens[i] >= info.vocab) tokens[i] = mark.ids[mark.count - 1];
    const tk_bytes text = tk_decode(tokenizer, tokens + info.adds_begin, count - info.adds_begin);
    print_safely(text);
    if (tk_ok(tk)) putchar('\n');
    tk_tokenizer_free(tokenizer);
}
