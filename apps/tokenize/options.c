/* The table of flags, and the checks of which go together. */
#include "options.h"

#include "alphabet.h"
#include "apps/train/paths.h"

#include <string.h>

/* These are the library's limits. */
enum { MOST_THREADS = 1024, MOST_TOKENS = 1 << 24, LONGEST_SPECIAL_TOKEN = 1024 };

enum { FOR_TRAINING = 1 }; /* an attribute of a flag */

static options chosen;

#define ROW(kind_, name_, ...) \
    { .kind = (kind_), .name = #name_, .value = &chosen.name_, __VA_ARGS__ }

static flag flags[] = {
    ROW(FLAG_TEXT, input, .choices = "PATH",
        .help = "the text's file, or - for standard input. With --train it may also be a folder, a glob or JSONL, like "
                "the trainer's --training_dir"),
    ROW(FLAG_TEXT, output, .choices = "FILE",
        .help = "the file of token ids to write, in llm.c's format; with --train, the tokenizer to write"),
    ROW(FLAG_SWITCH, overwrite, .standard = "0", .help = "replace --output even if it holds something else"),
    ROW(FLAG_COUNT, threads, .most = MOST_THREADS,
        .help = "CPU threads, which do not change the result [one for each core]"),
    {.kind = FLAG_HEADING, .name = "Encoding a text"},
    ROW(FLAG_TEXT, tokenizer, .choices = "PATH",
        .help = "a tokenizer.json, a vocab.json beside its merges.txt, or their folder [one token a byte]"),
    {.kind = FLAG_HEADING, .name = "Training a tokenizer"},
    ROW(FLAG_SWITCH, train, .standard = "0", .help = "train a byte-level BPE tokenizer on the input"),
    ROW(FLAG_COUNT, vocab_size, .standard = "8192", .least = BYTE_TOKENS + 1, .most = MOST_TOKENS,
        .attributes = FOR_TRAINING, .help = "tokens in the vocabulary, counting the 256 bytes and the special tokens"),
    ROW(FLAG_TEXT, special_tokens, .choices = "TEXT,...", .attributes = FOR_TRAINING,
        .help = "special tokens to add beside " END_TOKEN ", which is always there"),
    ROW(FLAG_TEXT, text_column, .choices = "NAME", .attributes = FOR_TRAINING,
        .help = "the column that holds the text, in JSONL or a table [detected]"),
    ROW(FLAG_CHOICE, dataset_type, .standard = "auto", .choices = "auto|text|gpt_jsonl", .attributes = FOR_TRAINING,
        .help = "the input's format; auto detects it"),
};

static const char usage[] =
    "Turns a text into token ids, with no special tokens added, or trains a tokenizer. For example:\n"
    "  build/tokenize --tokenizer gpt2/ --input book.txt                    # prints a JSON array\n"
    "  build/tokenize --tokenizer gpt2/ --input book.txt --output book.bin  # writes a file to train on\n"
    "  build/tokenize --train --input books/ --vocab_size 4096 --output tokenizer.json\n";

/* A tokenizer.json spells each byte as one character, many of them outside ASCII. A special token that could be read as
 * such a spelling would take the place of an ordinary token, or be decoded as other bytes. */
static void check_special_token(const char *name) {
    const size_t size = strlen(name);
    bool is_valid = size >= 2 && size <= LONGEST_SPECIAL_TOKEN;
    for (size_t i = 0; i < size; i++)
        if (name[i] <= ' ' || name[i] > '~') is_valid = false;
    if (!is_valid)
        usage_error("--special_tokens takes tokens of 2 to %d ASCII characters, with commas between them and no "
                    "spaces, not \"%s\"",
                    LONGEST_SPECIAL_TOKEN, name);
}

static bool has_token(token_list list, const char *name) {
    for (int64_t i = 0; i < list.count; i++)
        if (strcmp(list.names[i], name) == 0) return true;
    return false;
}

/* A token that is named twice is taken once. */
static token_list list_special_tokens(const char *given) {
    const char *all = given ? formatted("%s,%s", END_TOKEN, given) : END_TOKEN;
    token_list list = {.names = kept_memory(strlen(all) * sizeof *list.names)};
    for (const char *at = all;; at++) {
        const int size = (int)strcspn(at, ",");
        const char *name = formatted("%.*s", size, at);
        check_special_token(name);
        if (!has_token(list, name)) list.names[list.count++] = name;
        at += size;
        if (!*at) return list;
    }
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static void derive_training(void) {
    if (chosen.tokenizer)
        usage_error("--train makes a new tokenizer, so it takes no --tokenizer; --output names the new one");
    if (!chosen.output) usage_error("--train needs --output, such as tokenizer.json");
    if (ends_with(chosen.output, "vocab.json"))
        usage_error("--output %s would be read as a vocabulary that has a merges.txt; name it tokenizer.json",
                    chosen.output);

    chosen.inputs = split_paths(chosen.input);
    for (int64_t i = 0; i < chosen.inputs.count; i++) {
        const char *path = chosen.inputs.paths[i];
        if (!*path) usage_error("--input has an empty path in \"%s\"", chosen.input);
        if (strcmp(path, "-") == 0) path = "/dev/stdin";
        if (is_same_file(path, chosen.output)) usage_error("--output is the input, %s", chosen.output);
    }

    chosen.special = list_special_tokens(chosen.special_tokens);
    const long long least_size = BYTE_TOKENS + chosen.special.count;
    if (chosen.vocab_size < least_size)
        usage_error("--vocab_size must be at least %lld, for the bytes and the special tokens, not %lld", least_size,
                    (long long)chosen.vocab_size);
}

static void refuse_flags_of_training(flag_table table) {
    for (const flag *f = table.flags; f < table.flags + table.count; f++)
        if (f->attributes == FOR_TRAINING && f->origin) usage_error("--%s needs --train", f->name);
}

options parse_options(int argc, char **argv) {
    const flag_table table = {.flags = flags, .count = sizeof flags / sizeof *flags, .usage = usage};
    parse_flags(table, argc, argv);
    if (!chosen.input) usage_error("--input is needed; --help has examples");
    if (chosen.train) {
        derive_training();
    } else {
        refuse_flags_of_training(table);
    }
    return chosen;
}
