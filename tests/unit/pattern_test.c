/* Patterns and pre-tokenizers, by the words that they make. The expected words are those of `tokenizers` 0.23. */
#include "base/random.h"
#include "text/pre_tokenizer_json.h"
#include "unit/check.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

/* A pattern, a text, and its matches. */
static const char *const matches[][3] = {{"a|ab|abc", "abc ab", "a|a"},
                                         {"(a|ab)(c|bcd)", "abcd", "abcd"},
                                         {"\\d{1,3}", "1234567", "123|456|7"},
                                         {"a{2}|b{2,}|c{,2}d", "aaa bbb cccd", "aa|bbb|ccd"},
                                         {"a{1,2}?b?\?", "aab", "a|a"},
                                         {"<.+?>", "<a><b>\n<\n>", "<a>|<b>"},
                                         {"a{1,2}+", "aaaaa", "aaaaa"},
                                         {"ba{2}?", "ba baa", "b|baa"},
                                         {"ab{1}+|(?:(?:cd){1})+", "abb cdcdd", "abb|cdcd"},
                                         {"a{x|{,}", "a{x {,}", "a{x|{,}"},
                                         {"a++a|b?+b|c*+d", "aaa b bb ccd", "bb|ccd"},
                                         {"\\s+(?!\\S)|\\s", "a   b  ", "  | |  "},
                                         {"\\d{1,3}(?=(\\d{3})*(?!\\d))", "1234567 12", "1|234|567|12"},
                                         {"a(?=b(?!c))", "abc ab a", "a"},
                                         {"\\w$|!\\z", "ab\ncd!\ne!", "b|!"},
                                         {"(?i:'s|k)", "'S 'ſ K K", "'S|'ſ|K|K"},
                                         {"(?i:é[^σ])", "Éς éa", "éa"},
                                         {"a(?i)b|c", "aB C aC", "aB|aC"},
                                         {"(?i:a(?-i:b))", "Ab AB", "Ab"},
                                         {"\\p{Lu}\\p{Ll}+|\\p{Han}+", "HelloÉté日本あ", "Hello|Été|日本"},
                                         {"\\P{L}\\p{^N}", "a1b22", "1b"},
                                         {"[\\p{L}&&[^a-c]]+", "abdéc", "dé"},
                                         {"[]a-]+|[^[^x]y]", "]-a x y", "]-a|x"},
                                         {"[a-c-e]+", "b-e d", "b-e"},
                                         {"\\x41\\x{1F642}\\u00e9\\t\\.", "A🙂é\t.", "A🙂é\t."},
                                         {"\\w+", "a²_1-", "a²_1"},
                                         {"[\\w]+", "a²_1-", "a|_1"},
                                         {"\\h+", "fg0A", "f|0A"},
                                         {"a*", "baab", "aa"}};

/* The texts and patterns for these are in the test that uses them. */
static const struct {
    const char *behavior, *words, *inverted, *at_empty_matches;
} behaviors[] = {{"Isolated", "-|a|-|-|bc|-", "-|a|-|-|bc|-", "a|c|-|c|c"},
                 {"Removed", "a|bc", "-|-|-|-", "a|c|c|c"},
                 {"MergedWithPrevious", "-|a-|-|bc-", "-a|-|-bc|-", "a|c-|c|c"},
                 {"MergedWithNext", "-a|-|-bc|-", "-|a-|-|bc-", "a|c|-c|c"},
                 {"Contiguous", "-|a|--|bc|-", "-|a|--|bc|-", "a|c|-|c|c"}};

typedef struct splitter {
    tki_env env;
    tki_encoding encoding;
    tki_scratch scratch;
    tki_text words;
} splitter;

static splitter *open_steps(const char *json) {
    splitter *s = calloc(1, sizeof *s);
    tki_env_init(&s->env, (tk_allocator){0});
    s->scratch.env = &s->env;
    tki_read_pre_tokenizer(&s->encoding, tki_json_parse(&s->env, "steps", json, (int64_t)strlen(json)));
    return s;
}

static splitter *open_split(const char *pattern, const char *behavior, bool invert) {
    tki_env env;
    tki_env_init(&env, (tk_allocator){0});
    tki_text json = {0};
    tki_text_add(&env, &json, "{\"type\":\"Split\",\"behavior\":\"%s\",\"invert\":%s,\"pattern\":{\"Regex\":", behavior,
                 invert ? "true" : "false");
    tki_text_string(&env, &json, pattern);
    tki_text_add(&env, &json, "}}");
    splitter *s = open_steps(json.bytes);
    tki_text_close(&env, &json);
    return s;
}

static void close_splitter(splitter *s) {
    tki_encoding_close(&s->env, &s->encoding);
    tki_scratch_close(&s->env, &s->scratch);
    tki_text_close(&s->env, &s->words);
    free(s);
}

/* Appends the words of a piece to s->words, with a | between each two. */
static void add_words(splitter *s, tki_text_piece piece) {
    const tki_words words = tki_pre_tokenize(&s->encoding.pre_tokenizer, &s->scratch, piece);
    for (int64_t i = 0; i < words.count; i++) {
        const tki_match word = words.ranges[i];
        tki_text_add(&s->env, &s->words, "%s%.*s", s->words.size ? "|" : "", (int)(word.to - word.from),
                     words.text + word.from);
    }
}

static const char *words_of(splitter *s, const char *text) {
    s->words.size = 0;
    add_words(s, (tki_text_piece){text, text + strlen(text), TKI_AT_START});
    return s->words.size ? s->words.bytes : "";
}

/* It closes the splitter. */
static void check_words(splitter *s, const char *text, const char *want) {
    const char *got = words_of(s, text);
    CHECKF(strcmp(got, want) == 0, "\"%s\" gives \"%s\", not \"%s\" %s", text, got, want, s->env.message);
    close_splitter(s);
}

TEST(patterns_match_as_in_oniguruma) {
    for (int i = 0; i < TKI_COUNT(matches); i++)
        check_words(open_split(matches[i][0], "Removed", true), matches[i][1], matches[i][2]);
}

TEST(each_behavior_places_its_delimiters) {
    for (int i = 0; i < TKI_COUNT(behaviors); i++) {
        check_words(open_split("-", behaviors[i].behavior, false), "-a--bc-", behaviors[i].words);
        check_words(open_split("-", behaviors[i].behavior, true), "-a--bc-", behaviors[i].inverted);
        check_words(open_split("-|(?=c)", behaviors[i].behavior, false), "ac-cc", behaviors[i].at_empty_matches);
    }
}

TEST(each_step_works_on_the_words_of_the_one_before) {
    check_words(open_steps("{\"type\":\"Whitespace\"}"), " it's_1 ?!", "it|'|s_1|?!");
    check_words(open_steps("{\"type\":\"BertPreTokenizer\"}"), "a$b ?!", "a|$|b|?|!");
    check_words(open_steps("{\"type\":\"Split\",\"pattern\":{\"String\":\".\"},\"behavior\":\"Removed\"}"), "a.b",
                "a|b");
    check_words(
        open_steps("{\"type\":\"Sequence\",\"pretokenizers\":[{\"type\":\"Digits\",\"individual_digits\":false},"
                   "{\"type\":\"Metaspace\",\"replacement\":\"_\"}]}"),
        "a b12 c", "_a|_b|_12|_c");
    /* ByteLevel spells the second byte of this sign as a superscript two, which is a digit. */
    check_words(
        open_steps("{\"type\":\"Sequence\",\"pretokenizers\":[{\"type\":\"ByteLevel\",\"add_prefix_space\":false},"
                   "{\"type\":\"Digits\",\"individual_digits\":true}]}"),
        "\u00F2", "\xC3|\xB2");
}

static void check_refused(const char *pattern, tk_error_kind code, const char *message) {
    splitter *s = open_split(pattern, "Isolated", false);
    CHECKF(s->env.code == code, "%.60s", pattern);
    CHECK_ERROR(&s->env, "steps, line 1", message);
    close_splitter(s);
}

TEST(a_pattern_that_is_wrong_or_not_implemented_is_named) {
    const char *const wrong[][2] = {{"a(b", "byte 1 of the pattern, \"(b\": the group is not closed"},
                                    {"a)", "closes no group"},
                                    {"[a", "class is not closed"},
                                    {"[b-a]", "ends before it begins"},
                                    {"a|+", "nothing to repeat"},
                                    {"a\\", "ends too early"},
                                    {"\\x{110000}", "not the code"},
                                    {"\\u12", "not the code"}};
    const char *const missing[][2] = {{"(?<=a)b", "look-behind"},
                                      {"^a", "anchor ^"},
                                      {"a\\b", "\"\\b\": this escape"},
                                      {"(a)\\1", "this escape"},
                                      {"(?>a)", "kind of group"},
                                      {"(?x) a", "kind of group"},
                                      {"\\p{Emoji}", "\"\\p{Emoji}\": this property"},
                                      {"[[:alpha:]]", "POSIX class"},
                                      {"[a&&]", "nothing on one side"},
                                      {"(a*)+", "can be empty"},
                                      {"(ab)++", "possessive"},
                                      {"(?:ab){1}+", "after {1}"},
                                      {"(?:ab){1,1}?{2}", "after {1}"},
                                      {"a{3,1}", "larger end first"},
                                      {"\\xE9", "above 7F"},
                                      {"(?i:\u00DF)", "folds to several"},
                                      {"(?i:[\\w])", "folds to several"},
                                      {"(?i:ss)", "two letters"},
                                      {"(?i:\\x73t)", "byte 4 of the pattern, \"\\x73t)\""},
                                      {"(?i:\u017Fs)", "byte 4 of the pattern, \"\u017Fs)\""}};
    for (int i = 0; i < TKI_COUNT(wrong); i++) check_refused(wrong[i][0], TK_ERROR_CONTENT, wrong[i][1]);
    for (int i = 0; i < TKI_COUNT(missing); i++) check_refused(missing[i][0], TK_ERROR_UNSUPPORTED, missing[i][1]);
}

TEST(a_pattern_past_a_limit_is_refused) {
    char text[TKI_REGEX_MOST_BYTES + 2] = "";
    check_refused("((a{99}){99}){99999999999}", TK_ERROR_UNSUPPORTED, "more than 2048 parts");
    check_refused(".{20}a", TK_ERROR_UNSUPPORTED, "more than 1024 states");
    for (int i = 0; i < TKI_MOST_CHAR_CLASSES; i++) sprintf(text + strlen(text), "\\x{%x}", 0x100 + i);
    check_refused(text, TK_ERROR_UNSUPPORTED, "more than 256 kinds");
    for (const char *c = "([?"; *c; c++) {
        text[0] = 'a';
        memset(text + 1, *c, 1000);
        check_refused(text, TK_ERROR_UNSUPPORTED, "nested more than 32 deep");
    }
    memset(text, 'a', TKI_REGEX_MOST_BYTES + 1);
    check_refused(text, TK_ERROR_UNSUPPORTED, "longer than 8192 bytes");

    int size = sprintf(text, "{\"type\":\"Sequence\",\"pretokenizers\":[");
    for (int i = 0; i < TKI_MOST_PRE_STEPS; i++) size += sprintf(text + size, "{\"type\":\"WhitespaceSplit\"},");
    sprintf(text + size, "{\"type\":\"WhitespaceSplit\"}]}");
    splitter *s = open_steps(text);
    CHECK_ERROR(&s->env, "more than 16 steps");
    close_splitter(s);
}

/* Backtracking takes exponential time on the first, and a forward automaton quadratic time on the others. */
TEST(any_pattern_takes_linear_time) {
    enum { SHORT = 20000, LONG = 16 * SHORT };
    const char *const patterns[] = {"(a|aa)+b", "a*b|a", "a(?=a*$)"};
    char *text = malloc(LONG);
    memset(text, 'a', LONG);
    for (int i = 0; i < TKI_COUNT(patterns); i++) {
        splitter *s = open_split(patterns[i], "Isolated", false);
        const clock_t start = clock();
        tki_pre_tokenize(&s->encoding.pre_tokenizer, &s->scratch, (tki_text_piece){text, text + SHORT, TKI_AT_START});
        const clock_t middle = clock();
        const tki_text_piece whole = {text, text + LONG, TKI_AT_START};
        CHECK(tki_pre_tokenize(&s->encoding.pre_tokenizer, &s->scratch, whole).count == (i ? LONG : 1));
        CHECKF(clock() - middle < 64 * (middle - start) + CLOCKS_PER_SEC / 20, "%s", patterns[i]);
        close_splitter(s);
    }
    free(text);
}

/* Tries each cut that is said to keep the words, and returns their number. */
static int check_cuts(splitter *s, const char *text, const char *pattern) {
    char whole[100];
    snprintf(whole, sizeof whole, "%s", words_of(s, text));
    const char *end = text + strlen(text);
    int cuts = 0;
    for (const char *at = text + 1; at < end; at++) {
        tki_neighbours neighbours = {at[-1], *at};
        if (tki_effect_of_cut(&s->encoding.pre_tokenizer, &neighbours) != TKI_CUT_KEEPS_WORDS) continue;
        s->words.size = 0;
        add_words(s, (tki_text_piece){text, at, TKI_AT_START});
        add_words(s, (tki_text_piece){at, end, TKI_AFTER_CUT});
        CHECKF(strcmp(s->words.size ? s->words.bytes : "", whole) == 0, "%s on %s, before %s", pattern, text, at);
        cuts++;
    }
    return cuts;
}

TEST(a_cut_that_is_allowed_keeps_the_words_of_any_pattern) {
    const char *const terms[] = {"a",    "b",      "c+",    "[ab]",    "[^a]*", ".", "a?",
                                 "b{2}", "[bc]+?", "(?!a)", "(?=b+c)", "$",     "|", "|"};
    int cuts = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        char pattern[100] = "", text[25] = "";
        for (uint64_t i = 0; i <= seed % 7; i++)
            sprintf(pattern + strlen(pattern), "%s", terms[tki_key_at(seed, i) % TKI_COUNT(terms)]);
        splitter *s = open_split(pattern, behaviors[seed % TKI_COUNT(behaviors)].behavior, seed % 3 == 0);
        for (uint64_t round = 1; round <= 6 && CHECKF(!s->env.failed, "%s", s->env.message); round++) {
            for (uint64_t i = 0; i < sizeof text - 1; i++) text[i] = "abcd"[tki_key_at(seed, 100 * round + i) % 4];
            cuts += check_cuts(s, text, pattern);
        }
        close_splitter(s);
    }
    CHECKF(cuts > 3000, "only %d cuts", cuts);
}
