/* Stored fingerprints describe the commonest pre-tokenizers by five numbers, which are called their short form here.
 * One that has a short form must keep it. Any other is described step by step. Nothing here decides any id. */
#include "text/tokenizer_facts.h"

#include "base/random.h"
#include "text/pre_tokenizer_json.h"

#include <string.h>

uint64_t tki_hash_fact(const char *name, int64_t a, int64_t b) {
    return tki_key_at(tki_key_at(tki_key_named(0, name), (uint64_t)a), (uint64_t)b);
}

typedef struct tki_short_form {
    bool exists;      /* if not, the rest is zero */
    bool metaspace;   /* Metaspace with U+2581 */
    bool split;       /* its option of that name */
    int prefix;       /* a tki_prefix */
    int digits;       /* 1 for Digits in runs, and 2 for Digits one by one */
    int number_width; /* 3 for Llama 3's pattern, 1 for Qwen 2's, and 0 for ByteLevel's own */
} tki_short_form;

/* Llama 3's pattern has {1,3} for `numbers`, and Qwen 2's has nothing. */
#define TKI_SHORT_FORM_PATTERN(numbers)                                         \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}" numbers \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static bool tki_is_split_by(const tki_pre_step *step, const char *text, bool is_literal, tki_behavior behavior) {
    const bool is_plain = step->splits && !step->invert && !step->reads_bytes;
    const uint64_t hash = tki_hash_pattern(text, (int64_t)strlen(text), is_literal);
    return is_plain && step->behavior == behavior && step->source_hash == hash;
}

/* One of three patterns, after Digits or nothing; or ByteLevel's own after a space in front. */
static tki_short_form tki_byte_level_short_form(const tki_pre_tokenizer *list) {
    tki_short_form form = TK_ZERO;
    if (list->count != 1 && list->count != 2) return form;
    const tki_pre_step *first = &list->steps[0];
    const tki_pre_step *last = &list->steps[list->count - 1];
    const bool has_own_pattern = tki_is_split_by(last, TKI_BYTE_LEVEL_PATTERN, false, TKI_SPLIT_ISOLATED);
    if (tki_is_split_by(last, TKI_SHORT_FORM_PATTERN(""), false, TKI_SPLIT_ISOLATED)) form.number_width = 1;
    if (tki_is_split_by(last, TKI_SHORT_FORM_PATTERN("{1,3}"), false, TKI_SPLIT_ISOLATED)) form.number_width = 3;
    if (tki_is_split_by(first, TKI_DIGITS_PATTERN, false, TKI_SPLIT_CONTIGUOUS)) form.digits = 1;
    if (tki_is_split_by(first, TKI_DIGITS_PATTERN, false, TKI_SPLIT_ISOLATED)) form.digits = 2;
    if (has_own_pattern && first->mark == ' ' && first->prefix == TKI_PREFIX_ALWAYS) form.prefix = TKI_PREFIX_ALWAYS;
    const bool knows_first = first == last || form.digits || form.prefix;
    form.exists = knows_first && (has_own_pattern || form.number_width);
    return form;
}

/* Metaspace, or nothing. */
static tki_short_form tki_metaspace_short_form(const tki_pre_tokenizer *list) {
    tki_short_form form = TK_ZERO;
    form.metaspace = list->steps[0].mark == TKI_METASPACE_CODE;
    form.prefix = list->steps[0].prefix;
    form.split = form.metaspace && tki_is_split_by(&list->steps[1], TKI_METASPACE, true, TKI_SPLIT_MERGED_WITH_NEXT);
    form.exists = list->count == (int)form.metaspace + (int)form.split;
    return form;
}

static tki_short_form tki_short_form_of(const tki_encoding *encoding) {
    const tki_short_form none = TK_ZERO;
    const tki_pre_tokenizer *list = &encoding->pre_tokenizer;
    const tki_short_form form =
        encoding->bpe.byte_level ? tki_byte_level_short_form(list) : tki_metaspace_short_form(list);
    return form.exists ? form : none;
}

static uint64_t tki_hash_pre_steps(const tki_pre_tokenizer *list) {
    uint64_t hash = tki_hash_fact(" steps", list->count, 0);
    for (int i = 0; i < list->count; i++) {
        const tki_pre_step *step = &list->steps[i];
        const uint64_t fields[] = {step->source_hash, (uint64_t)step->behavior, step->invert,
                                   step->reads_bytes, (uint64_t)step->mark,     (uint64_t)step->prefix};
        for (int k = 0; k < TKI_COUNT(fields); k++) hash = tki_key_at(hash, fields[k]);
    }
    return hash;
}

uint64_t tki_hash_options(const tki_encoding *encoding) {
    const tki_bpe *bpe = &encoding->bpe;
    const tki_short_form form = tki_short_form_of(encoding);
    const int32_t unknown = bpe->lacks_bytes ? bpe->unknown : -1;
    /* An option's place in this list is part of its fact, so the order has to stay. */
    const int64_t options[] = {encoding->nfc,
                               encoding->prepend,
                               encoding->replace,
                               form.metaspace,
                               form.split,
                               form.prefix,
                               form.digits,
                               form.number_width,
                               bpe->byte_level,
                               bpe->ignore_merges,
                               unknown,
                               unknown >= 0 && bpe->fuse_unknown,
                               bpe->ignore_merges ? bpe->model_names : 0};
    uint64_t sum = 0;
    for (int i = 0; i < TKI_COUNT(options); i++) sum += tki_hash_fact(" option", i, options[i]);
    if (!form.exists) sum += tki_hash_pre_steps(&encoding->pre_tokenizer);
    if (!bpe->byte_level && !bpe->byte_fallback) sum += tki_hash_fact(" no byte_fallback", 0, 0);
    return sum;
}

/* The classes that the short forms use are all told by the tables of unicode.h. */
uint64_t tki_hash_unicode_tables(const tki_encoding *encoding) {
    if (tki_short_form_of(encoding).exists) return encoding->unicode.fingerprint;
    return encoding->unicode.fingerprint + tki_char_tables_fingerprint();
}
