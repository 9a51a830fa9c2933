#include "base/file.h"
#include "base/random.h"
#include "format/json.h"
#include "text/tokenizer.h"
#include "unit/check.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* tests/reference/tokenizer_styles.py writes these. The first three are byte-level, and smollm lacks some bytes.
 * The next three have byte fallback, and the two after those only characters. */
static const char *const styles[] = {"neox",  "llama3",    "smollm",     "llama2",   "mistral",
                                     "gemma", "metaspace", "whitespace", "deepseek", "falcon"};

static tk_tokenizer *load(tk_context *tk, const char *style) {
    char path[100];
    snprintf(path, sizeof path, "tests/fixtures/tokenizers/%s.json", style);
    return tk_tokenizer_load(tk, path);
}

static tk_context *open_with(int threads) { return tk_open((tk_context_desc){.threads = threads}); }

static tki_json open_cases(tk_context *tk, tki_file *file) {
    tki_file_map(&tk->env, file, "tests/fixtures/tokenizers/cases.json");
    return tki_json_parse(&tk->env, "cases.json", file->bytes, file->size);
}

static bool same_ids(tk_tokens got, const int32_t *ids, int64_t count) {
    return got.ids && ids && got.count == count && memcmp(got.ids, ids, (size_t)count * sizeof *ids) == 0;
}

static bool same_text(tk_bytes got, const char *text, int64_t size) {
    return got.bytes && got.count == size && memcmp(got.bytes, text, (size_t)size) == 0 && !got.bytes[size];
}

/* Pieces on which the splitting rules, NFC and the added tokens all have something to say, and some stray bytes. */
static char *hard_text(int64_t size, uint64_t seed) {
    const char *const pieces[] = {" the",   "the",    " other",   " and",   "other and", "ing",    " ",
                                  "  ",     "\n",     "\r\n",     "'s",     "'",         "re",     "1",
                                  "234",    ".",      "?!",       "<s>",    "<l>",       "<r>",    "<lr>",
                                  "<n>",    ">",      "<nr>",     "cat",    "e",         "\u0301", "\u0323",
                                  "\u212B", "\u00C5", "\u0958",   "\u1100", "\u1161",    "\u11A8", "\u65E5\u672C",
                                  "\u2581", "\u3000", "\xE2\x96", "\x80",   "\x04",      "_",      "caf"};
    char *text = malloc((size_t)size + 16);
    for (int64_t at = 0; at < size;)
        at += sprintf(text + at, "%s", pieces[tki_key_at(seed, (uint64_t)at) % TKI_COUNT(pieces)]);
    return text;
}

TEST(ids_are_those_of_hugging_face) {
    tk_context *tk = open_with(1);
    tki_file file;
    const tki_json cases = open_cases(tk, &file);
    int compared = 0;
    for (int style = 0; style < TKI_COUNT(styles); style++) {
        tk_tokenizer *tokenizer = load(tk, styles[style]);
        tki_json ids = tki_json_first(tki_json_get(cases, styles[style]));
        for (tki_json item = tki_json_first(tki_json_get(cases, "texts")); item.kind; tki_json_next(&item)) {
            char *text = tki_json_string(item);
            int32_t want[4096];
            int64_t count = 0;
            for (tki_json id = tki_json_first(ids); id.kind;) want[count++] = (int32_t)tki_json_take_integer(&id);
            for (int again = 0; again < 2; again++) /* then from the recent words */
                CHECKF(same_ids(tk_encode(tokenizer, text, (int64_t)strlen(text)), want, count), "%s: %.60s",
                       styles[style], text);
            tki_free(&tk->env, text);
            tki_json_next(&ids);
            compared++;
        }
        const tk_tokenizer_info info = tk_tokenizer_info_of(tokenizer);
        CHECK(same_text(tk_decode(tokenizer, &info.begin_token, 1), "<s>", 3));
        CHECK(same_text(tk_decode(tokenizer, &info.end_token, 1), "</s>", 4));
        CHECK(info.adds_begin == (style == 1 || style == 3 || style == 4));
    }
    CHECK(compared > 200);
    CHECK_OK(tk);
    tki_file_close(&tk->env, &file);
    tk_close(tk);
}

TEST(a_vocabulary_of_characters_decodes_as_hugging_face_does) {
    tk_context *tk = open_with(1);
    tki_file file;
    const tki_json cases = open_cases(tk, &file);
    for (int style = 3; style < TKI_COUNT(styles); style++) {
        char key[100];
        snprintf(key, sizeof key, "%s decoded", styles[style]);
        if (!tki_json_get(cases, key).kind) continue;
        tk_tokenizer *tokenizer = load(tk, styles[style]);
        tki_json text = tki_json_first(tki_json_get(cases, key));
        for (tki_json ids = tki_json_first(tki_json_get(cases, styles[style])); ids.kind; tki_json_next(&ids)) {
            int32_t list[4096];
            int64_t count = 0;
            for (tki_json id = tki_json_first(ids); id.kind;) list[count++] = (int32_t)tki_json_take_integer(&id);
            const tk_bytes got = tk_decode(tokenizer, list, count);
            CHECKF(got.bytes && tki_json_is(text, got.bytes), "%s: %.60s", styles[style], text.at);
            tki_json_next(&text);
        }
    }
    CHECK_OK(tk);
    tki_file_close(&tk->env, &file);
    tk_close(tk);
}

TEST(the_bytes_of_a_texts_tokens_add_up_to_its_size) {
    tk_context *tk = open_with(1);
    const char *const text = "the other and cat \u65E5\u672C\n"; /* with plain added tokens, and single bytes */
    const struct {
        const char *style;
        int64_t added_space;
    } cases[] = {{"neox", 0}, {"llama3", 0}, {"llama2", 1}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        tk_tokenizer *tokenizer = load(tk, cases[i].style);
        const tk_tokenizer_info info = tk_tokenizer_info_of(tokenizer);
        const tk_tokens tokens = tk_encode(tokenizer, text, (int64_t)strlen(text));
        int64_t bytes = 0;
        for (int64_t k = 0; k < tokens.count; k++) bytes += tk_token_bytes(tokenizer, tokens.ids[k]);
        const int64_t decoded = tk_decode(tokenizer, tokens.ids, tokens.count).count;
        CHECKF(bytes == decoded + cases[i].added_space, "%s: %lld bytes", cases[i].style, (long long)bytes);
        CHECK(tk_token_bytes(tokenizer, info.begin_token) == 0 && tk_token_bytes(tokenizer, info.end_token) == 0);
        CHECK(tk_token_bytes(tokenizer, (int32_t)info.vocab) == -1 && tk_token_bytes(tokenizer, -1) == -1);
    }
    tk_tokenizer *bytewise = tk_tokenizer_load(tk, NULL);
    CHECK(tk_token_bytes(bytewise, 0) == 1 && tk_token_bytes(bytewise, 256) == -1 && tk_token_bytes(NULL, 0) == -1);
    CHECK(tk_close(tk) == 0);
}

/* Checkpoints and caches hold these numbers, which the code before compiled patterns gave for the first five styles. */
TEST(fingerprints_stay_as_they_were_stored) {
    const uint64_t stored[][2] = {{0x3E4C15175920E066, 0xAA8229D19A862B61},
                                  {0x6E6958870EF4D94A, 0x175AEC88801004FD},
                                  {0x6B04B2FF19565D0E, 0xD73AC7B95ABC1819},
                                  {0xBC5AA587E3A80EFB, 0x56D716B8C87215E3},
                                  {0x77935D0406FD4EB3, 0x120FCE34EBC7559B}};
    tk_context *tk = open_with(1);
    for (int style = 0; style < TKI_COUNT(stored); style++) {
        const tk_tokenizer_info info = tk_tokenizer_info_of(load(tk, styles[style]));
        CHECKF(info.fingerprint == stored[style][0] && info.ids_fingerprint == stored[style][1], "%s", styles[style]);
    }
    CHECK(tk_tokenizer_info_of(load(tk, "metaspace")).ids_fingerprint == 0x099F003E0093DAB4); /* told step by step */
    CHECK(tk_close(tk) == 0);
}

TEST(every_string_of_one_or_two_bytes_comes_back) {
    tk_context *tk = open_with(1);
    tk_tokenizer *const tokenizers[] = {load(tk, "neox"), load(tk, "llama3"), tk_tokenizer_load(tk, NULL)};
    for (int i = 0; i < TKI_COUNT(tokenizers); i++) {
        for (int code = 0; code < 256 + 65536; code++) {
            const char bytes[2] = {(char)(code & 0xFF), (char)(code >> 8 & 0xFF)};
            const int size = code < 65536 ? 2 : 1;
            const bool changed_by_nfc = i == 0 && size == 2 && (code & 0xFE) == 0xCC && (code & 0xC000) == 0x8000;
            const bool greek = i == 0 && size == 2 && code == 0x87CE; /* U+0387, likewise */
            const tk_tokens tokens = tk_encode(tokenizers[i], bytes, size);
            if (changed_by_nfc || greek) continue;
            if (!CHECKF(same_text(tk_decode(tokenizers[i], tokens.ids, tokens.count), bytes, size), "%d: %X", i, code))
                break;
        }
    }
    CHECK_OK(tk);
    tk_close(tk);
}

TEST(no_path_gives_one_token_a_byte) {
    tk_context *tk = open_with(2);
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, NULL);
    const tk_tokenizer_info info = tk_tokenizer_info_of(tokenizer);
    CHECK(info.vocab == 256 && info.begin_token == -1 && info.end_token == -1 && !info.adds_begin);
    CHECK(same_ids(tk_encode(tokenizer, "a\0\xFF", 3), (int32_t[]){'a', 0, 255}, 3));
    CHECK(same_ids(tk_encode_piece(tokenizer, "ab", 2, false), (int32_t[]){'a', 'b'}, 2));
    tk_tokenizer_free(tokenizer);
    CHECK(tk_close(tk) == 0);
}

/* Pieces of one byte make the tokenizer cut wherever it believes that it may. A text this short is not cut otherwise.
 */
TEST(pieces_give_the_ids_of_the_whole) {
    enum { SIZE = 16000 };
    tk_context *tk = open_with(1);
    for (int style = 0; style < TKI_COUNT(styles); style++) {
        tk_tokenizer *whole = load(tk, styles[style]), *in_pieces = load(tk, styles[style]);
        for (int seed = 0; seed < 8; seed++) {
            char *text = hard_text(SIZE, (uint64_t)seed);
            const tk_tokens want = tk_encode(whole, text, SIZE);
            int64_t done = 0, held_back = 0;
            for (int64_t at = 0, size = 0; at < SIZE && want.ids; at += size) {
                size = tki_min(seed < 6 ? 1 : at * 7 % 50 + 1, SIZE - at);
                const tk_tokens got = tk_encode_piece(in_pieces, text + at, size, at + size == SIZE);
                if (!CHECKF(done + got.count <= want.count && same_ids(got, want.ids + done, got.count),
                            "%s, before byte %lld", styles[style], (long long)at))
                    break;
                done += got.count, held_back = got.count;
            }
            CHECK(done == want.count && held_back < 200);
            free(text);
        }
    }
    CHECK_OK(tk);
    tk_close(tk);
}

static void *allocate_on_one_thread(void *owner, size_t bytes) {
    return pthread_equal(*(pthread_t *)owner, pthread_self()) ? malloc(bytes) : NULL;
}

static void release(void *owner, void *memory) {
    (void)owner;
    free(memory);
}

/* The long word is more than a worker has room for. */
TEST(ids_do_not_depend_on_threads) {
    enum { SIZE = 400000, TEXTS = 300 };
    pthread_t self = pthread_self();
    tk_context *one = open_with(1);
    tk_context *three = tk_open((tk_context_desc){.threads = 3, .allocator = {allocate_on_one_thread, release, &self}});
    char *text = hard_text(SIZE, 9);
    memset(text + 100000, 'a', 100000);
    tk_bytes texts[TEXTS];
    int64_t counts[TEXTS];
    for (int64_t i = 0; i < TEXTS; i++) texts[i] = (tk_bytes){i ? text + i * 300 : NULL, i == 7 ? 250000 : i % 50 * 9};
    for (int style = 0; style < TKI_COUNT(styles); style++) {
        tk_tokenizer *alone = load(one, styles[style]), *shared = load(three, styles[style]);
        const tk_tokens want = tk_encode(alone, text, SIZE);
        CHECK(same_ids(tk_encode(shared, text, SIZE), want.ids, want.count));
        const tk_tokens all = tk_encode_many(shared, texts, TEXTS, counts);
        int64_t done = 0;
        for (int i = 0; i < TEXTS && all.ids; done += counts[i++])
            CHECK(same_ids(tk_encode(alone, texts[i].bytes, texts[i].count), all.ids + done, counts[i]));
        CHECK(done == all.count);
    }
    free(text);
    CHECK(tk_close(one) == 0);
    CHECK(tk_close(three) == 0);
}

TEST(decoded_pieces_have_their_spaces_and_whole_characters) {
    tk_context *tk = open_with(1);
    const char *const text = "the \U0001F9A9 and \u00FE\u0E01 rain";
    const char *const lossless[] = {"neox", "llama3", "llama2", "mistral", "gemma", "deepseek"};
    for (int style = 0; style < TKI_COUNT(lossless); style++) {
        tk_tokenizer *tokenizer = load(tk, lossless[style]);
        const tk_tokens tokens = tk_encode(tokenizer, text, (int64_t)strlen(text));
        for (int again = 0; again < 2; again++) {
            int64_t done = 0, empty = 0;
            for (int64_t i = 0; i < tokens.count; i++) {
                const tk_bytes got = tk_decode_piece(tokenizer, tokens.ids + i, 1, i == tokens.count - 1);
                if (!CHECK(same_text(got, text + done, got.count))) break;
                done += got.count, empty += !got.count;
                CHECK((text[done] & 0xC0) != 0x80);
            }
            CHECK(!text[done] && empty >= 4);
        }
    }
    tk_tokenizer *bytes = tk_tokenizer_load(tk, NULL);
    CHECK(same_text(tk_decode_piece(bytes, (int32_t[]){'a', 0xE2, 0x96}, 3, false), "a", 1));
    CHECK(same_text(tk_decode_piece(bytes, NULL, 0, true), "\xE2\x96", 2));
    CHECK(tk_close(tk) == 0);
}

/* Were the time quadratic, 16 times the bytes would take 256 times as long. */
TEST(a_long_word_takes_linear_time) {
    enum { SHORT = 12000, LONG = 16 * SHORT };
    const char *const units[] = {"a", "the", " ", "\n ", "1", "\u0301\u0323"};
    tk_context *tk = open_with(1);
    char *text = malloc(LONG);
    for (int style = 0; style < TKI_COUNT(styles); style++) {
        tk_tokenizer *tokenizer = load(tk, styles[style]);
        for (int unit = 0; unit < TKI_COUNT(units); unit++) {
            for (size_t i = 0, size = strlen(units[unit]); i < LONG; i++) text[i] = units[unit][i % size];
            const clock_t start = clock();
            tk_encode(tokenizer, text, SHORT);
            const clock_t middle = clock();
            tk_encode(tokenizer, text, LONG);
            CHECKF(clock() - middle < 64 * (middle - start) + CLOCKS_PER_SEC / 20, "%s, unit %d", styles[style], unit);
        }
    }
    free(text);
    CHECK(tk_close(tk) == 0);
}

TEST(bad_arguments_are_errors) {
    tk_context *tk = open_with(1);
    tk_tokenizer *tokenizer = load(tk, "llama2");
    const int32_t vocab = (int32_t)tk_tokenizer_info_of(tokenizer).vocab;
    CHECK(!tk_decode(tokenizer, (int32_t[]){5, vocab}, 2).bytes);
    CHECK_ERROR(tk, "no token has the id", "at place 1");
    tk_decode_piece(tokenizer, (int32_t[]){-1}, 1, false);
    CHECK_ERROR(tk, "no token has the id -1");
    CHECK(!tk_encode(tokenizer, "a", -1).ids);
    CHECK_ERROR(tk, "tk_encode", "count of -1");
    tk_encode_piece(tokenizer, "the", 3, false);
    tk_encode_piece(tokenizer, NULL, 1, false);
    CHECK_ERROR(tk, "tk_encode_piece", "NULL");
    CHECK(tk_encode_piece(tokenizer, NULL, 0, true).count == 0);
    int64_t count = 5;
    tk_encode_many(tokenizer, (tk_bytes[]){{NULL, 2}}, 1, &count);
    CHECK_ERROR(tk, "tk_encode_many", "NULL");
    CHECK(count == 0 && tk_encode(tokenizer, "the", 3).count > 0);
    CHECK(!tk_tokenizer_load(NULL, NULL) && !tk_encode(NULL, "a", 1).ids && !tk_encode_piece(NULL, "a", 1, true).ids);
    CHECK(!tk_decode(NULL, &vocab, 1).bytes && !tk_decode_piece(NULL, &vocab, 1, true).bytes);
    CHECK(tk_tokenizer_info_of(NULL).vocab == 0);
    tk_tokenizer_free(NULL);
    CHECK(tk_close(tk) == 0);
}

/* Only the calls fail here, and each failure is cleared: the tokenizer has to stay usable. */
TEST(encoding_survives_each_failed_allocation) {
    enum { SIZE = 40000 };
    char *text = hard_text(SIZE, 3);
    tk_context *plain = open_with(1);
    const tk_tokens want = tk_encode(load(plain, "llama2"), text, SIZE);
    for (int64_t fail_after = 1, failed = true; failed; fail_after++) {
        test_heap heap = {0};
        tk_context *tk = tk_open((tk_context_desc){.threads = 2, .allocator = test_allocator(&heap)});
        tk_tokenizer *tokenizer = load(tk, "llama2");
        heap.fail_at = heap.calls + fail_after;
        const tk_tokens tokens = tk_encode_piece(tokenizer, text, SIZE, true);
        tk_decode(tokenizer, tokens.ids, tokens.count);
        failed = heap.calls >= heap.fail_at;
        if (failed) CHECK_ERROR(tk, "out of memory");
        heap.fail_at = 0;
        CHECK(same_ids(tk_encode_piece(tokenizer, text, SIZE, true), want.ids, want.count));
        CHECK(tk_close(tk) == 0 && heap.live == 0);
    }
    free(text);
    tk_close(plain);
}
