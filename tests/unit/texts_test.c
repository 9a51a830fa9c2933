/* Reading a dataset's texts unencoded, and splitting texts into words. */
#include "data/texts.h"
#include "unit/data.h"

#include <string.h>

/* What a tk_text_fn has been given. */
typedef struct taken {
    char listed[256]; /* the first of them, each with a | after it */
    int64_t count;
    uint64_t hash; /* of all, with the places between them */
} taken;

static void take(void *user, const char *bytes, int64_t count) {
    taken *all = user;
    const size_t used = strlen(all->listed);
    if (used + 1 < sizeof all->listed)
        snprintf(all->listed + used, sizeof all->listed - used, "%.*s|", (int)count, bytes);
    for (int64_t i = 0; i < count; i++) all->hash = 31 * all->hash + (unsigned char)bytes[i];
    all->hash = 31 * all->hash + 256;
    all->count++;
}

static bool splits_into(tk_tokenizer *tokenizer, const char *text, const char *listed) {
    taken words = {0};
    tk_split_words(tokenizer, text, (int64_t)strlen(text), take, &words);
    return strcmp(words.listed, listed) == 0;
}

TEST(words_are_what_the_pre_tokenizer_leaves_between_added_tokens) {
    tk_context *tk = open_seeded(0);
    tk_tokenizer *neox = tk_tokenizer_load(tk, NEOX_TOKENIZER);
    const int64_t ids_before = tk_encode(neox, "it's", 4).count;
    CHECK(splits_into(neox, "it's 12<s>cafe\xCC\x81!", "it|'s| 12|caf\xC3\xA9|!|"));
    CHECK(splits_into(neox, "", ""));
    CHECK(tk_encode(neox, "it's", 4).count == ids_before);
    CHECK(splits_into(tk_tokenizer_load(tk, NULL), "ab", "a|b|"));
    tk_split_words(neox, "a", 1, NULL, NULL);
    CHECK_ERROR(tk, "needs a function");
    CHECK(tk_close(tk) == 0);
}

typedef struct splitting {
    tk_tokenizer *tokenizer;
    int64_t pieces;
    taken words;
} splitting;

static void split_piece(void *user, const char *bytes, int64_t count) {
    splitting *s = user;
    s->pieces++;
    tk_split_words(s->tokenizer, bytes, count, take, &s->words);
}

/* The text is longer than one read of a file. Its ids would allow cuts inside "zqzq", since no merge joins those. */
TEST(the_pieces_of_a_long_text_have_the_words_of_the_whole) {
    enum { SIZE = 300000 };
    static char text[SIZE + 1];
    static char row[SIZE + 32];
    const char phrase[] = "zqzqzqzqzqzqzqzqzq   it's<s>";
    for (size_t i = 0; i < SIZE; i++) text[i] = phrase[i % strlen(phrase)];
    snprintf(row, sizeof row, "{\"text\": \"%s\"}", text);
    tk_context *tk = open_seeded(0);
    const char *no_merges = "{\"added_tokens\": [{\"id\": 2, \"content\": \"<s>\"}],"
                            " \"pre_tokenizer\": {\"type\": \"WhitespaceSplit\"},"
                            " \"model\": {\"vocab\": {\"z\": 0, \"q\": 1}, \"merges\": []}}";
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, test_text("no_merges.json", no_merges));
    taken whole = {0};
    tk_split_words(tokenizer, text, SIZE, take, &whole);
    const char *const contents[] = {text, row};
    for (int i = 0; i < TKI_COUNT(contents); i++) {
        splitting s = {.tokenizer = tokenizer};
        tk_read_texts(tk, (tk_loader_desc){.path = test_text("long", contents[i]), .tokenizer = tokenizer}, split_piece,
                      &s);
        CHECK(s.pieces == 5 && s.words.count == whole.count && s.words.hash == whole.hash);
    }
    CHECK(tk_close(tk) == 0);
}

static void keep_share(void *user, const char *path, double share) {
    (void)path;
    *(double *)user = share;
}

static void read_prompts(tk_context *tk) {
    const char *rows = "{\"prompt\": \"a\", \"completion\": \"b\"}\n{\"prompt\": \"\", \"completion\": \"\"}\n"
                       "{\"prompt\": \"c\\n\", \"completion\": \"\"}\n";
    double share = 0;
    const tk_loader_desc desc = {.path = test_text("rows", rows), .progress = keep_share, .progress_user = &share};
    taken texts = {0};
    const tk_loader_info info = tk_read_texts(tk, desc, take, &texts);
    if (tk_ok(tk))
        CHECK(strcmp(texts.listed, "ab|c\n|") == 0 && share == 1 && info.files == 1 && info.format == TK_DATA_JSONL);
}

TEST(a_prompt_is_read_with_its_completion_whichever_allocation_fails) {
    test_each_allocation((tk_context_desc){.threads = 1}, read_prompts);
}

static void stop_reading(void *user, const char *bytes, int64_t count) {
    tk_fail(user, count == 1 && *bytes == 'a' ? "stopped at the first" : "went on");
}

TEST(reading_texts_refuses_what_is_not_text) {
    tk_context *tk = open_seeded(0);
    taken texts = {0};
    tk_read_texts(tk, (tk_loader_desc){.path = test_text("ids.bin", "abcd")}, take, &texts);
    CHECK_ERROR(tk, "ids.bin: holds token ids");
    const char *rows = test_text("rows", "{\"text\": \"a\"}\n{\"text\": \"b\"}\n");
    tk_read_texts(tk, (tk_loader_desc){.path = rows, .format = TK_DATA_SYNTHETIC}, take, &texts);
    CHECK_ERROR(tk, "the format must be");
    tk_read_texts(tk, (tk_loader_desc){0}, take, &texts);
    CHECK_ERROR(tk, "needs a path");
    tk_read_texts(tk, (tk_loader_desc){.path = rows, .decoder_count = 1}, take, &texts);
    CHECK_ERROR(tk, "tk_read_texts: decoder 0");
    CHECK(tk_read_texts(tk, (tk_loader_desc){.path = rows}, stop_reading, tk).files == 0);
    CHECK_ERROR(tk, "stopped at the first");
    CHECK(texts.count == 0 && tk_close(tk) == 0);
}

TEST(a_context_tells_its_threads) {
    tk_context *asked = tk_open((tk_context_desc){.threads = 3});
    tk_context *usual = tk_open((tk_context_desc){0});
    CHECK(tk_threads_of(asked) == 3 && tk_threads_of(usual) >= 1 && tk_threads_of(NULL) == 0);
    CHECK(tk_close(asked) == 0 && tk_close(usual) == 0);
}
