/* Training has three steps: count the words of the texts, learn the merges from those counts, and write the file.
 *
 * The words have to be the ones that encoding will later find. So the tokenizer is first written with no merges, to a
 * temporary file, and the library splits the texts with that. */
#define _POSIX_C_SOURCE 200809L
#include "train.h"

#include "alphabet.h"
#include "apps/cli/printable.h"
#include "output.h"
#include "report.h"
#include "temporary.h"
#include "texts.h"
#include "tokenizer_json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A path in the folder for temporary files. That is the output's, unless nothing needs to be written there. */
static const char *place_for_scratch(const output *to) {
    if (!to->compares) return to->name;
    const char *folder = getenv("TMPDIR");
    return formatted("%s/", folder && *folder ? folder : "/tmp");
}

/* Returns the path of a tokenizer with no merges. */
static const char *write_untrained(arena *memory, token_list special, const char *beside) {
    const temporary untrained = create_temporary_beside(beside);
    const tk_bytes head = tokenizer_head(memory, special);
    const tk_bytes model = tokenizer_model(memory, special, (learned_merges){0});
    if (fputs(head.bytes, untrained.file) < 0 || fputs(model.bytes, untrained.file) < 0 || fclose(untrained.file))
        fail("%s: cannot write: %s", beside, strerror(errno));
    return untrained.path;
}

static word_counts count_words(const options *chosen, const char *untrained_path, const char *scratch_beside) {
    text_reader reader = {.chosen = chosen, .scratch_beside = scratch_beside};
    reader.tk =
        tk_open((tk_context_desc){.backend = tk_shapes_only(), .threads = (int)chosen->threads, .ranks.count = 1});
    reader.tokenizer = tk_tokenizer_load(reader.tk, untrained_path);
    if (!tk_ok(reader.tk)) fail("%s", tk_error(reader.tk));
    const int32_t end_token = tk_tokenizer_info_of(reader.tokenizer).end_token;
    if (end_token != 0) notice("%s is the end token, in place of %s", chosen->special.names[end_token], END_TOKEN);
    reader.counter = start_counting(untrained_path, tk_threads_of(reader.tk));
    read_texts(&reader);
    tk_close(reader.tk);
    return finish_counting(reader.counter);
}

static void print_summary(const options *chosen, learned_merges learned, double seconds) {
    const long long vocab_size = chosen->special.count + BYTE_TOKENS + learned.count;
    if (vocab_size < chosen->vocab_size)
        notice("the text is enough for only %lld tokens, not %lld, since each of its words is one token by then",
               vocab_size, (long long)chosen->vocab_size);
    printf("%s: %lld tokens, learned in %.1f s from %lld bytes with %lld distinct words, at %.2f bytes a token\n",
           make_printable(formatted("%s", chosen->output)), vocab_size, seconds, (long long)learned.text_bytes,
           (long long)learned.distinct_words, (double)learned.text_bytes / (double)learned.text_tokens);
}

void train(const options *chosen) {
    const double started = seconds_now();
    arena memory = {0};
    const output to = open_output(chosen, "tokenizer");
    /* The head is written now, so that an existing file of another kind is refused before the work. */
    const tk_bytes head = tokenizer_head(&memory, chosen->special);
    write_output(&to, head.bytes, (size_t)head.count);

    const char *scratch_beside = place_for_scratch(&to);
    const char *untrained_path = write_untrained(&memory, chosen->special, scratch_beside);
    word_counts words = count_words(chosen, untrained_path, scratch_beside);
    const learned_merges learned = learn_merges(&words, chosen->vocab_size - chosen->special.count - BYTE_TOKENS);
    end_progress();
    if (learned.distinct_words == 0) fail("--input %s holds no text to learn from", chosen->input);

    const tk_bytes model = tokenizer_model(&memory, chosen->special, learned);
    write_output(&to, model.bytes, (size_t)model.count);
    close_output(&to, S_IRWXU | S_IRWXG | S_IRWXO);
    print_summary(chosen, learned, seconds_now() - started);
    free(learned.merges);
    arena_clear(&memory);
}
