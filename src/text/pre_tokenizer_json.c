/* One small reader for each kind of pre-tokenizer, and a table of them at the end. */
#include "text/pre_tokenizer_json.h"

#include "base/random.h"
#include "text/tokenizer_steps.h"

#include <string.h>

uint64_t tki_hash_pattern(const char *text, int64_t size, bool is_literal) {
    uint64_t hash = is_literal ? 1 : 0;
    for (int64_t i = 0; i < size; i++) hash = tki_key_at(hash, (unsigned char)text[i]);
    return hash;
}

/* Returns a zeroed step at the end of the list, or NULL after an error. */
static tki_pre_step *tki_add_pre_step(tki_encoding *encoding, tki_json place) {
    tki_pre_tokenizer *list = &encoding->pre_tokenizer;
    if (list->count == TKI_MOST_PRE_STEPS)
        tki_json_fail_as(place, TK_ERROR_UNSUPPORTED, "the pre-tokenizer has more than %d steps", TKI_MOST_PRE_STEPS);
    if (place.env->failed) return NULL;
    return &list->steps[list->count++];
}

static void tki_add_split(tki_encoding *encoding, tki_regex_source source, tki_behavior behavior, bool invert) {
    tki_pre_step *step = tki_add_pre_step(encoding, source.place);
    if (!step) return;
    step->splits = true;
    step->source_hash = tki_hash_pattern(source.text, source.size, source.is_literal);
    step->behavior = behavior;
    step->invert = invert;
    step->reads_bytes = encoding->bpe.byte_level;
    tki_pattern_compile(&step->pattern, source);
    if (!step->reads_bytes || source.place.env->failed) return;
    int32_t spellings[256];
    for (int byte = 0; byte < 256; byte++) spellings[byte] = tki_byte_spelling(byte);
    tki_pattern_read_bytes_as(&step->pattern, spellings);
}

static tki_regex_source tki_built_in_pattern(tki_json place, const char *text) {
    const tki_regex_source source = {text, (int64_t)strlen(text), false, place};
    return source;
}

static void tki_add_split_at_char(tki_encoding *encoding, tki_json place, int32_t code, tki_behavior behavior) {
    char text[4];
    const tki_regex_source source = {text, tki_put_char(text, code), true, place};
    tki_add_split(encoding, source, behavior, false);
}

static void tki_add_marking(tki_encoding *encoding, tki_json place, int32_t mark, tki_prefix prefix) {
    tki_pre_step *step = tki_add_pre_step(encoding, place);
    if (!step) return;
    step->mark = mark;
    step->prefix = prefix;
}

static tki_behavior tki_read_behavior(tki_json value) {
    const char *const names[] = {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
    for (int i = 0; i < TKI_COUNT(names); i++)
        if (tki_json_is(value, names[i])) return (tki_behavior)i;
    tki_not_implemented(value, "the behavior");
    return TKI_SPLIT_ISOLATED;
}

static void tki_read_split(tki_encoding *encoding, tki_json step) {
    const tki_json pattern = tki_json_get(step, "pattern");
    const tki_json literal = tki_json_get(pattern, "String");
    const tki_json value = literal.kind ? literal : tki_json_get(pattern, "Regex");
    if (!tki_json_expect(value, TKI_JSON_STRING)) return;
    char *text = (char *)tki_alloc_raw(step.env, tki_json_size(value), "a pattern");
    if (!text) return;
    const tki_regex_source source = {text, tki_json_unquote(value, text), literal.kind != TKI_JSON_ABSENT, value};
    const tki_behavior behavior = tki_read_behavior(tki_json_get(step, "behavior"));
    const bool invert = tki_json_bool_or(tki_json_get(step, "invert"), false);
    tki_add_split(encoding, source, behavior, invert);
    tki_free(step.env, text);
}

/* Its own pattern sees the characters, and only later steps see the bytes. */
void tki_add_byte_level(tki_encoding *encoding, tki_json place, bool add_prefix_space, bool use_regex) {
    if (add_prefix_space) tki_add_marking(encoding, place, ' ', TKI_PREFIX_ALWAYS);
    if (use_regex)
        tki_add_split(encoding, tki_built_in_pattern(place, TKI_BYTE_LEVEL_PATTERN), TKI_SPLIT_ISOLATED, false);
    encoding->bpe.byte_level = true;
}

static void tki_read_byte_level(tki_encoding *encoding, tki_json step) {
    if (encoding->bpe.byte_level) tki_not_implemented(step, "a second ByteLevel");
    const bool add_prefix_space = tki_json_bool(tki_json_get(step, "add_prefix_space"));
    const bool use_regex = tki_json_bool_or(tki_json_get(step, "use_regex"), true);
    tki_add_byte_level(encoding, step, add_prefix_space, use_regex);
}

/* To `tokenizers`, a word is the first if it comes from the start of the original text. We keep no such offsets, so we
 * cannot tell once the text has been both rewritten and split. */
static bool tki_knows_first_word(const tki_encoding *encoding) {
    bool is_rewritten = encoding->prepend;
    bool is_split = false;
    for (int i = 0; i < encoding->pre_tokenizer.count; i++) {
        is_split |= encoding->pre_tokenizer.steps[i].splits;
        is_rewritten |= !encoding->pre_tokenizer.steps[i].splits;
    }
    return !is_rewritten || !is_split;
}

static void tki_read_metaspace(tki_encoding *encoding, tki_json step) {
    const int32_t mark = tki_json_char(tki_json_get(step, "replacement"));
    const tki_prefix prefix = tki_read_prepend_scheme(step);
    if (encoding->bpe.byte_level) tki_not_implemented(step, "Metaspace after ByteLevel");
    if (prefix == TKI_PREFIX_FIRST && !tki_knows_first_word(encoding))
        tki_not_implemented(step, "after both a split and a step that adds spaces, the prepend_scheme \"first\"");
    encoding->space_mark = mark;
    tki_add_marking(encoding, step, mark, prefix);
    if (tki_json_bool_or(tki_json_get(step, "split"), true))
        tki_add_split_at_char(encoding, step, mark, TKI_SPLIT_MERGED_WITH_NEXT);
}

static void tki_read_digit_split(tki_encoding *encoding, tki_json step) {
    const bool individual = tki_json_bool(tki_json_get(step, "individual_digits"));
    const tki_behavior behavior = individual ? TKI_SPLIT_ISOLATED : TKI_SPLIT_CONTIGUOUS;
    tki_add_split(encoding, tki_built_in_pattern(step, TKI_DIGITS_PATTERN), behavior, false);
}

static void tki_read_punctuation(tki_encoding *encoding, tki_json step) {
    const tki_json given = tki_json_get(step, "behavior");
    const tki_behavior behavior = given.kind ? tki_read_behavior(given) : TKI_SPLIT_ISOLATED;
    tki_add_split(encoding, tki_built_in_pattern(step, "\\p{step.punctuation}"), behavior, false);
}

static void tki_read_whitespace(tki_encoding *encoding, tki_json step) {
    const char *const words_and_signs = "\\p{step.word}+|[^\\p{step.word}\\s]+";
    tki_add_split(encoding, tki_built_in_pattern(step, words_and_signs), TKI_SPLIT_REMOVED, true);
}

static void tki_read_whitespace_split(tki_encoding *encoding, tki_json step) {
    tki_add_split(encoding, tki_built_in_pattern(step, "\\s"), TKI_SPLIT_REMOVED, false);
}

static void tki_read_bert_splits(tki_encoding *encoding, tki_json step) {
    tki_read_whitespace_split(encoding, step);
    tki_read_punctuation(encoding, step);
}

static void tki_read_char_delimiter(tki_encoding *encoding, tki_json step) {
    tki_add_split_at_char(encoding, step, tki_json_char(tki_json_get(step, "delimiter")), TKI_SPLIT_REMOVED);
}

/* NOLINTNEXTLINE(misc-no-recursion): the JSON reader limits the depth */
static void tki_read_pre_tokenizer_sequence(tki_encoding *encoding, tki_json step) {
    for (tki_json item = tki_json_first(tki_json_get(step, "pretokenizers")); item.kind; tki_json_next(&item))
        tki_read_pre_tokenizer(encoding, item);
}

void tki_read_pre_tokenizer(tki_encoding *encoding, tki_json pre_tokenizer) {
    const struct {
        const char *type;
        void (*read)(tki_encoding *encoding, tki_json step);
    } readers[] = {{"Sequence", tki_read_pre_tokenizer_sequence},
                   {"Split", tki_read_split},
                   {"ByteLevel", tki_read_byte_level},
                   {"Metaspace", tki_read_metaspace},
                   {"Digits", tki_read_digit_split},
                   {"Punctuation", tki_read_punctuation},
                   {"Whitespace", tki_read_whitespace},
                   {"WhitespaceSplit", tki_read_whitespace_split},
                   {"BertPreTokenizer", tki_read_bert_splits},
                   {"CharDelimiterSplit", tki_read_char_delimiter}};
    if (!tki_json_given(pre_tokenizer)) return;
    const tki_json type = tki_json_get(pre_tokenizer, "type");
    for (int i = 0; i < TKI_COUNT(readers); i++) {
        if (!tki_json_is(type, readers[i].type)) continue;
        readers[i].read(encoding, pre_tokenizer);
        return;
    }
    tki_not_implemented(type, "the pre-tokenizer");
}
