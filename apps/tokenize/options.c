/* The table of flags, and the checks of which go together. */
#include "options.h"

#include "apps/cli/flags.h"

enum { MOST_THREADS = 1024 };

static options chosen;

#define ROW(kind_, name_, ...) \
    { .kind = (kind_), .name = #name_, .value = &chosen.name_, __VA_ARGS__ }

static flag flags[] = {
    ROW(FLAG_TEXT, input, .choices = "PATH", .help = "the text; - is standard input"),
    ROW(FLAG_TEXT, output, .choices = "FILE", .help = "the token shard to write, in llm.c's format"),
    ROW(FLAG_SWITCH, overwrite, .standard = "0", .help = "lets the output replace a file that holds something else"),
    ROW(FLAG_COUNT, threads, .most = MOST_THREADS, .help = "the result does not depend on them [one for each core]"),
    ROW(FLAG_TEXT, tokenizer, .choices = "PATH",
        .help = "a tokenizer.json, a vocab.json beside its merges.txt, or their folder\n[one token a byte]"),
};

static const char usage[] =
    "Prints a file's token ids as a JSON array, or writes them to a shard. It adds no special tokens.\n"
    "  tokenize --tokenizer gpt2/ --input book.txt\n"
    "  tokenize --tokenizer gpt2/ --input book.txt --output book.bin\n\n";

options parse_options(int argc, char **argv) {
    const flag_table table = {.flags = flags, .count = sizeof flags / sizeof *flags, .usage = usage};
    parse_flags(table, argc, argv);
    if (!chosen.input) usage_error("--input is needed; see --help");
    return chosen;
}
