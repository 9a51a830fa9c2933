/* Checks the data's flags, opens the loaders for training and validation, and says what of the data goes unused. */
#define _POSIX_C_SOURCE 200809L
#include "data.h"

#include "apps/chat/talk.h"
#include "apps/cli/printable.h"
#include "apps/cli/text.h"
#include "apps/formats/decoders.h"
#include "destination.h"
#include "layout.h"
#include "model.h"
#include "paths.h"
#include "settings.h"
#include "speed.h"
#include "start.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST_PATH = 4096, SHOWN_PATH = 40, QUIET_SECONDS = 1, SECONDS_BETWEEN_LINES = 10 };

static path_list paths_of_flag(const char *flag_name, const char *text) {
    const path_list list = split_paths(text);
    for (int64_t i = 0; i < list.count; i++)
        if (!*list.paths[i]) usage_error("--%s has an empty path in \"%s\"", flag_name, text);
    return list;
}

const char *equal_weights(int64_t count) {
    char *list = kept_memory(2 * (size_t)count);
    for (int64_t i = 0; i < count; i++) {
        list[2 * i] = '1';
        list[2 * i + 1] = i + 1 < count ? ',' : '\0';
    }
    return list;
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
    o->split_ends[0] = shares[0] / total;
    o->split_ends[1] = (shares[0] + shares[1]) / total;
    if (shares[1] > 0) o->test_dir = o->training_dir;
}

/* Where the tokenizer is that the weights were trained with, or NULL if that is not known. */
static const char *weights_tokenizer(const options *o) {
    if (o->start.info.companions && !o->start.unasked)
        return saved_setting(o, "tokenizer") ? o->start.info.companions : NULL;
    return has_tokenizer(o->hf_pretrained_model_name_or_dir) ? o->hf_pretrained_model_name_or_dir : NULL;
}

/* With other ids for the same text, trained weights are of little use. */
static void check_tokenizer(const options *o, tk_context *tk) {
    const char *own = weights_tokenizer(o);
    if (!own || own == o->tokenizer || o->replace_tokenizer) return;
    const tk_tokenizer *tokenizer = tk_tokenizer_load(tk, own);
    if (!tokenizer || tk_tokenizer_info_of(tokenizer).ids_fingerprint == o->tokens.ids_fingerprint) return;
    print_error("%s is not the tokenizer that the weights were trained with, which is in %s: leave out --tokenizer, or "
                "add --replace_tokenizer 1",
                o->tokenizer, own);
    exit(1);
}

static tk_tokens kept_prompt(const options *o, tk_tokenizer *tokenizer) {
    const char *text = o->sample_prompt ? o->sample_prompt : "\n";
    const tk_tokens prompt = tk_encode_prompt(tokenizer, text, (int64_t)strlen(text));
    int32_t *ids = kept_memory((size_t)prompt.count * sizeof *ids);
    for (int64_t i = 0; i < prompt.count; i++) ids[i] = prompt.ids[i];
    return (tk_tokens){ids, prompt.count};
}

/* A model's own tokenizer that cannot be loaded is an error only where there is text. */
static void derive_tokens(options *o) {
    const char *base = o->hf_pretrained_model_name_or_dir;
    if (!o->tokenizer && has_tokenizer(base)) o->tokenizer = base;
    const bool is_models_own = base && o->tokenizer == base;
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .threads = 1, .ranks.count = 1});
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, o->tokenizer);
    o->tokens = tk_tokenizer_info_of(tokenizer);
    if (!flag_given(o->table, &o->vocab_size)) o->vocab_size = o->tokens.vocab;
    o->prompt = kept_prompt(o, tokenizer);
    if (tk_ok(tk)) {
        check_tokenizer(o, tk);
    } else if (is_models_own && !o->sample_tokens && tk_error_code(tk) != TK_ERROR_MEMORY) {
        o->tokenizer_problem = formatted("%s", tk_error(tk));
    } else {
        print_error("%s", tk_error(tk));
        exit(1);
    }
    derive_chat(o, tokenizer);
    tk_close(tk);
}

void derive_data(options *o) {
    o->split_ends[0] = 1;
    o->split_ends[1] = 1;
    if (o->split) derive_split(o);
    if (o->document_mask && o->use_synthetic_data)
        usage_error("--document_mask and --use_synthetic_data contradict each other");
    const bool is_turned_off = o->val_limit.kind && o->val_limit.amount == 0;
    o->validates = o->test_dir && !is_turned_off;
    o->train_paths = paths_of_flag("training_dir", o->training_dir);
    o->test_paths = paths_of_flag("test_dir", o->test_dir);
    if (o->train_paths.count > 1 && find_flag(o->table, "train_data_paths")->origin) /* as GPT-NeoX blends them */
        offer_flag(o->table, "train_data_weights", equal_weights(o->train_paths.count), "--train_data_paths");
    if (o->train_data_weights) derive_weights(o);
    derive_tokens(o);
}

/* The times at which a conversion began, and at which its progress was last shown. Each is 0 until then. */
typedef struct meter {
    double started, drawn;
} meter;

/* A short conversion shows nothing. A long one redraws its line on a terminal, and adds a line now and then to a log.
 */
static bool is_progress_due(const meter *m, double now, bool done, bool terminal) {
    if (m->drawn == 0) return !done && now - m->started > QUIET_SECONDS;
    return done || terminal || now - m->drawn > SECONDS_BETWEEN_LINES;
}

static void show_progress(void *user, const char *path, double share) {
    meter *m = user;
    const double now = seconds_now();
    const bool terminal = isatty(STDERR_FILENO);
    const bool done = share >= 1;
    if (m->started == 0) m->started = now;
    if (is_progress_due(m, now, done, terminal)) {
        const bool would_wrap = terminal && strlen(path) > SHOWN_PATH;
        char name[LONGEST_PATH];
        snprintf(name, sizeof name, "%s%s", would_wrap ? "..." : "",
                 would_wrap ? path + strlen(path) - SHOWN_PATH : path);
        if (terminal) fputs("\r\033[K", stderr);
        fprintf(stderr, "converting %s: %d%% in %.0f s%s", make_printable(name), (int)(100 * share), now - m->started,
                terminal && !done ? "\r" : "\n");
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
    if (info.files_held_out)
        notice("%s: its held-out files, %lld in all, are left out of training", path, (long long)info.files_held_out);
    if (info.truncated)
        notice("%s: %lld of %s%lld rows are cut to --max_context_width %lld", path, (long long)info.truncated, first,
               (long long)info.checked, (long long)desc.length);
    if (info.without_targets)
        notice("%s: %lld of %s%lld rows have no token to predict", path, (long long)info.without_targets, first,
               (long long)info.checked);
}

/* With no paths, the data is synthetic. Training leaves out the Arrow files of `held_out`. */
static feed open_feed(chats *all, tk_context *tk, path_list list, tk_loader_desc desc, feed held_out) {
    const options *o = all->o;
    feed f = {.arrows = calloc((size_t)list.count + 1, sizeof(arrow *))};
    tk_dataset *datasets = calloc((size_t)list.count + 1, sizeof *datasets);
    chat_rows *readers = calloc((size_t)list.count + 1, sizeof *readers);
    const bool has_memory = f.arrows && datasets && readers;
    if (!has_memory) tk_fail_as(tk, TK_ERROR_MEMORY, "out of memory: could not list the datasets");
    for (; has_memory && f.count < list.count && tk_ok(tk); f.count++) {
        tk_dataset *d = &datasets[f.count];
        *d = (tk_dataset){
            .path = list.paths[f.count], .format = (tk_data_format)o->dataset_type, .text_column = o->text_column};
        if (o->weights && !desc.once) d->weight = o->weights[f.count];
        const bool reads_arrow = o->dataset_type ? o->dataset_type == DATASET_ARROW : is_arrow(d->path);
        if (!reads_arrow) {
            readers[f.count].all = all;
            offer_chat_rows(&readers[f.count], d);
        } else if (o->chat || o->messages_column || o->prompt_column || o->completion_column) {
            tk_fail(tk, formatted("%s: " NO_CHATS_IN_ARROW, d->path));
        } else if (desc.once) {
            f.arrows[f.count] = open_arrow(tk, d, !o->split);
        } else {
            f.arrows[f.count] = open_arrow_without(tk, d, held_out.arrows, held_out.count);
        }
    }
    if (list.count) {
        desc.datasets = datasets;
        desc.dataset_count = list.count;
    } else {
        desc.format = TK_DATA_SYNTHETIC;
    }
    f.loader = tk_load(tk, desc);
    for (int64_t i = 0; i < f.count; i++) arena_clear(&readers[i].memory);
    free(readers);
    free(datasets);

    tk_loader_info info = tk_loader_info_of(f.loader);
    for (int64_t i = 0; i < f.count; i++) info.files_held_out += arrow_files_held_out(f.arrows[i]);
    if (f.loader) inspect(o, tk, desc, info);
    return f;
}

static void close_feed(feed f) {
    tk_loader_free(f.loader);
    for (int64_t i = 0; i < f.count; i++) close_arrow(f.arrows[i]);
    free(f.arrows);
}

/* Held-out files have to be known even to a run that does not validate, if its training data could include them. */
static bool may_train_on_held_out(const options *o) {
    if (!o->test_dir || o->split || o->use_synthetic_data) return false;
    for (int64_t i = 0; i < o->train_paths.count; i++)
        if (selects_files(o->train_paths.paths[i])) return true;
    return false;
}

/* A flag that asks for conversations must not leave the data to be read as something else. */
static void check_chat_flags(const feeds *f, tk_context *tk) {
    const options *o = f->chats.o;
    const tk_loader_info data = tk_loader_info_of(f->train.loader ? f->train.loader : f->test.loader);
    const bool names_columns = o->messages_column || o->prompt_column || o->completion_column;
    if (f->has_chats || !data.samples) return;
    if (o->chat || (names_columns && !data.has_rows))
        tk_fail(tk,
                "--chat 1 and the columns of conversations need rows of JSON, CSV or Parquet that have messages, or "
                "questions and answers");
    const bool joins_prompts = data.has_rows && data.end_token >= 0 && !flag_given(o->table, &o->chat);
    if (joins_prompts && o->model_chat.source && tk_ok(tk))
        notice("each prompt is joined to its completion as it is; --chat 1 puts them through the chat template");
}

feeds open_feeds(const options *o, tk_context *tk, const tk_gpt_desc *gpt) {
    meter m = {0};
    feeds f = {.tokenizer = o->tokenizer_problem ? NULL : tk_tokenizer_load(tk, o->tokenizer)};
    f.chats = (chats){.o = o, .tokenizer = f.tokenizer};
    const tk_file_decoder decoders[] = {parquet_decoder(), csv_decoder(), json_array_decoder(), zstd_decoder()};
    const tk_loader_desc common = {.length = longest_row(o, gpt),
                                   .window = stream_window(o, gpt),
                                   .vocab = gpt->vocab,
                                   .tokenizer = f.tokenizer,
                                   .end_token = o->end_token,
                                   .document_mask = o->document_mask,
                                   .cache = o->cache_dir,
                                   .ignored = outputs_of(o),
                                   .progress = tk_world_of(tk).rank == 0 ? show_progress : NULL,
                                   .progress_user = &m,
                                   .decoders = decoders,
                                   .decoder_count = sizeof decoders / sizeof *decoders};

    tk_loader_desc test = common;
    test.batch = micro_batch_of(o, o->val_batch_size) * o->data_ranks;
    test.in_order = true;
    test.once = true;
    test.from = o->split ? o->split_ends[0] : 0;
    test.to = o->split_ends[1];
    if (o->validates || may_train_on_held_out(o)) f.test = open_feed(&f.chats, tk, o->test_paths, test, (feed){0});

    tk_loader_desc train = common;
    train.batch = o->global_batch_size;
    train.in_order = !o->shuffle;
    train.to = o->split_ends[0];
    train.held_out = o->split ? NULL : f.test.loader;
    if (names_data(o))
        f.train = open_feed(&f.chats, tk, o->use_synthetic_data ? (path_list){0} : o->train_paths, train, f.test);
    if (!o->validates) {
        close_feed(f.test);
        f.test = (feed){0};
    }

    f.has_chats = tk_loader_info_of(f.train.loader).has_own_ids || tk_loader_info_of(f.test.loader).has_own_ids;
    if (f.has_chats) encoder_of(&f.chats); /* Rows that came from the cache have not opened it. */
    if (tk_ok(tk)) check_chat_flags(&f, tk);

    const bool documents =
        tk_loader_info_of(f.train.loader).end_token >= 0 || tk_loader_info_of(f.test.loader).end_token >= 0;
    const tk_data_format format = tk_loader_info_of(f.train.loader).format;
    const bool masks_without_columns = o->document_mask && format != TK_DATA_JSONL && format != TK_DATA_CALLBACK;
    if (o->text_column && (!documents || masks_without_columns) && !o->use_synthetic_data)
        tk_fail(tk, "--text_column needs JSONL, Arrow or a table, but the data is plain text or ids");
    if (o->end_token && !documents && !f.has_chats && tk_ok(tk))
        notice("--end_token is not added to plain text or ids; it only names the saved model's end token");
    if (m.drawn > 0 && isatty(STDERR_FILENO)) fputc('\n', stderr); /* an error follows */
    return f;
}

/* Adapters cannot change an embedding, and a base model has not learned those of a template's special tokens. */
static void check_turn_end_can_be_learned(const options *o, tk_context *tk, const tk_gpt_desc *gpt, const feeds *f) {
    const bool has_frozen_embeddings = o->lora_rank && !o->lora_trained && o->hf_pretrained_model_name_or_dir;
    if (!has_frozen_embeddings || o->max_steps == 0 || is_end_token(gpt, f->tokenizer, NULL, f->chats.encoder.turn_end))
        return;
    const char *problem =
        formatted("the template ends a turn with a token that is not one of the model's end tokens, and "
                  "LoRA alone may never learn it: add --lora_trained '%s', or give --chat_template plain",
                  gpt->tied ? "tokens.*" : "tokens.*,head.*");
    if (o->model_chat.is_tokenizers) {
        notice("%s", problem); /* A tuned model may only have left that token out of its config. */
    } else {
        tk_fail(tk, problem);
    }
}

int64_t fit_to_data(const options *o, tk_context *tk, tk_gpt_desc *gpt, const feeds *f) {
    const tk_loader_info train = tk_loader_info_of(f->train.loader);
    const tk_loader_info test = tk_loader_info_of(f->test.loader);
    int64_t longest = train.longest > test.longest ? train.longest : test.longest;
    if (longest < 1) longest = 1;
    if (context_follows_rows(o) && longest > gpt->context) gpt->context = longest;
    add_end_token(gpt, train.end_token);
    if (f->has_chats) check_turn_end_can_be_learned(o, tk, gpt, f);
    if (f->has_chats) add_end_token(gpt, f->chats.encoder.turn_end);
    return longest;
}

tk_loader_info training_data_of(const options *o, const feeds *f) {
    tk_loader_info data = tk_loader_info_of(f->train.loader);
    if (data.has_own_ids) data.fingerprint ^= o->model_chat.hash;
    return data;
}

void carry_chat_template(const options *o, const feeds *f, tk_companions *companions) {
    const model_chat *found = &o->model_chat;
    const bool belongs_to_run = f->has_chats || o->chat_template || o->start.info.companions;
    if (found->source && !found->is_tokenizers && belongs_to_run)
        tk_companions_set_chat_template(companions, found->source);
}

void close_feeds(feeds f) {
    close_feed(f.train);
    close_feed(f.test);
    arena_clear(&f.chats.memory);
}
