/* The readers' limits, and their growth below them. docs/limits.md lists the limits. */
#define _POSIX_C_SOURCE 200809L
#include "data.h"
#include "data/jsonl.h"
#include "store/resume.h"

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#ifdef TRAINKIT_ZLIB
#include <zlib.h>
#endif

static void *allocate_within(void *most, size_t bytes) { return bytes <= *(size_t *)most ? malloc(bytes) : NULL; }

static void release(void *most, void *memory) {
    (void)most;
    free(memory);
}

/* It refuses any block of over `bytes`. */
static tk_context *open_within(size_t bytes) {
    static size_t most;
    most = bytes;
    return tk_open((tk_context_desc){.threads = 1, .allocator = {allocate_within, release, &most}});
}

/* The text, and a hole up to that size. */
static const char *sparse_file(const char *name, const char *text, int64_t size) {
    const char *path = test_text(name, text);
    CHECK(truncate(path, size) == 0);
    return path;
}

TEST(a_line_or_a_manifest_past_its_limit_is_refused_in_little_memory) {
    tk_context *tk = open_within(8 << 20);
    const char *rows = sparse_file("a.jsonl", "{\"text\": \"a\"}\n{\"text\": \"", (int64_t)1 << 32);
    load_with(tk, (tk_loader_desc){.path = rows, .cache = test_path("cache")});
    CHECK_ERROR(tk, "a.jsonl, line 2", "longer than 128 MiB");
    sparse_file("saved/manifest.json", "{", TKI_MOST_MANIFEST_BYTES + 1);
    tk_checkpoint_open(tk, test_path("saved"));
    CHECK_ERROR(tk, "manifest.json: is too large", "64 MiB");
    tk_close(tk);
}

TEST(a_text_that_cannot_be_cut_into_words_is_refused_in_little_memory) {
    tk_context *tk = open_within(64 << 20);
    load_with(tk, (tk_loader_desc){.path = sparse_file("a.txt", "", 256 << 20),
                                   .format = TK_DATA_TEXT,
                                   .tokenizer = tk_tokenizer_load(tk, NEOX_TOKENIZER),
                                   .cache = test_path("cache")});
    CHECK_ERROR(tk, "a.txt, offset 0: a word or a run of white space is longer than 32 MiB");
    tk_close(tk);
}

#ifdef TRAINKIT_ZLIB
TEST(gzip_is_unpacked_no_further_than_the_longest_line) {
    static char spaces[1 << 20], member[1 << 14];
    memset(spaces, ' ', sizeof spaces);
    gzFile packed = gzopen(test_path("member"), "wb");
    CHECK(packed && gzwrite(packed, spaces, sizeof spaces) > 0 && gzclose(packed) == Z_OK);
    FILE *from = fopen(test_path("member"), "rb"), *to = fopen(test_path("a.jsonl"), "wb");
    const size_t size = fread(member, 1, sizeof member, from);
    for (int i = 0; i < 8 * TKI_MOST_LINE_MIB; i++) fwrite(member, 1, size, to);
    CHECK((fclose(from) | fclose(to)) == 0);
    tk_context *tk = open_within(TKI_MOST_LINE_BYTES);
    load_with(tk, (tk_loader_desc){.path = test_path("a.jsonl"), .cache = test_path("cache")});
    CHECK_ERROR(tk, "a.jsonl, line 1", "longer than 128 MiB");
    tk_close(tk);
}
#endif

/* Their names have at least `digits`, and come in the falling order of their ids. */
static tk_tokenizer *load_added(tk_context *tk, int count, int digits) {
    tki_text text = {0};
    for (int id = count; id > 0; id--)
        tki_text_add(&tk->env, &text, "%s\"%0*d\": %d%s", id == count ? "{" : "", digits, id, id, id > 1 ? "," : "}");
    test_text("vocab.json", "{\"a\": 0}"), test_text("merges.txt", "\n"), test_text("added_tokens.json", text.bytes);
    tki_text_close(&tk->env, &text);
    return tk_tokenizer_load(tk, test_path(""));
}

TEST(added_tokens_load_in_linear_time_in_any_order_and_have_a_limited_length) {
    enum { FEW = 500, MANY = 16 * FEW };
    tk_context *tk = open_seeded(1);
    const clock_t start = clock();
    load_added(tk, FEW, 6);
    const clock_t middle = clock();
    const tk_tokens tokens = tk_encode(load_added(tk, MANY, 6), "001234", 6);
    CHECK(clock() - middle < 48 * (middle - start) + CLOCKS_PER_SEC / 20);
    CHECK(tokens.count == 1 && tokens.ids[0] == 1234);
    CHECK(load_added(tk, 1, 1024) && !load_added(tk, 1, 1025));
    CHECK_ERROR(tk, "added_tokens.json", "longer than 1024 bytes");
    tk_close(tk);
}

TEST(a_folder_of_checkpoints_is_listed_once) {
    enum { STEPS = 100 };
    for (int step = 0; step < STEPS; step++) {
        char name[64];
        snprintf(name, sizeof name, "saves/step-%d/manifest.json", step);
        test_text(name, "");
    }
    test_heap heap = {0};
    tk_context *tk = tk_open((tk_context_desc){.threads = 1, .allocator = test_allocator(&heap)});
    tk_checkpoint_open(tk, test_path("saves"));
    CHECK_ERROR(tk, "step-99/manifest.json", "no checkpoint beside it is whole");
    CHECKF(heap.calls < (int64_t)20 * STEPS, "%lld allocations", (long long)heap.calls);
    tk_close(tk);
}
