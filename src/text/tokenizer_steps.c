/* Reads the steps around a tokenizer's model, as tokenizer_steps.h describes. */
#include "text/tokenizer_steps.h"

#include <string.h>

/* The bytes with which the file spells a scalar; 0 for an array or an object. The text is known to be valid JSON. */
static int64_t tki_scalar_spelling_size(tki_json value) {
    if (value.kind == TKI_JSON_ARRAY || value.kind == TKI_JSON_OBJECT) return 0;
    const char *end = value.at + 1;
    if (value.kind == TKI_JSON_STRING) {
        while (*end != '"') end += *end == '\\' ? 2 : 1;
        return end + 1 - value.at;
    }
    while (*end > ' ' && *end != ',' && *end != '}' && *end != ']') end++;
    return end - value.at;
}

bool tki_not_implemented(tki_json value, const char *what) {
    enum { TKI_MOST_QUOTED_BYTES = 300 };
    if (value.env->failed) return false;
    if (!value.kind) return tki_json_expect(value, TKI_JSON_STRING); /* which says that it is missing */
    const int size = (int)tki_min(tki_scalar_spelling_size(value), TKI_MOST_QUOTED_BYTES);
    return tki_json_fail_as(value, TK_ERROR_UNSUPPORTED, "%s%s%.*s is not implemented", what, size ? " " : "", size,
                            value.at);
}

bool tki_json_bool_or(tki_json value, bool fallback) { return tki_json_given(value) ? tki_json_bool(value) : fallback; }

int32_t tki_json_char(tki_json value) {
    char *text = tki_json_string(value);
    if (!text) return 0;
    const int64_t size = (int64_t)strlen(text);
    const tki_char first = tki_char_at(text, text + size + 1);
    if (first.size != size) tki_json_fail(value, "expected one character, not \"%.100s\"", text);
    tki_free(value.env, text);
    return first.code;
}

static bool tki_step_is(tki_json step, const char *type) { return tki_json_is(tki_json_get(step, "type"), type); }

/* Refuses any value but that string. */
static void tki_need_text(tki_json value, const char *wanted, const char *what) {
    if (!tki_json_is(value, wanted)) tki_not_implemented(value, what);
}

/* A cursor over the steps of one member of the file. */
typedef struct tki_step_cursor {
    tki_json next; /* absent after the last step */
    tki_json step; /* the one that was taken last */
} tki_step_cursor;

/* `member` is null, one step, or a Sequence that lists its steps under `list_key`. */
static tki_step_cursor tki_steps_of(tki_json member, const char *list_key) {
    tki_json first = member;
    if (tki_step_is(member, "Sequence")) {
        first = tki_json_first(tki_json_get(member, list_key));
    } else if (member.kind == TKI_JSON_NULL) {
        first.kind = TKI_JSON_ABSENT;
    }
    const tki_step_cursor steps = {first, first};
    return steps;
}

/* Takes the next step if it is of that type. */
static bool tki_take_step(tki_step_cursor *steps, const char *type) {
    if (!tki_step_is(steps->next, type)) return false;
    steps->step = steps->next;
    if (steps->next.is_member) steps->next.kind = TKI_JSON_ABSENT; /* it stands alone, and not in a Sequence */
    tki_json_next(&steps->next);
    return true;
}

/* Refuses the next step, if there is one. `known` tells the user which steps are implemented. */
static void tki_no_more_steps(const tki_step_cursor *steps, const char *what, const char *known) {
    const tki_json next = steps->next;
    if (!next.kind) return;
    char *type = tki_json_string(tki_json_get(next, "type"));
    if (type)
        tki_json_fail_as(next, TK_ERROR_UNSUPPORTED,
                         "the %s \"%.100s\" is not implemented here; the steps that work are %s", what, type, known);
    tki_free(next.env, type);
}

static void tki_read_replace(tki_json step, const char *from, const char *to) {
    const tki_json pattern = tki_json_get(step, "pattern");
    const tki_json regex = tki_json_get(pattern, "Regex");
    if (regex.kind) tki_not_implemented(regex, "Replace with the Regex");
    tki_need_text(tki_json_get(pattern, "String"), from, "Replace with the pattern");
    tki_need_text(tki_json_get(step, "content"), to, "Replace with the content");
}

void tki_read_normalizer(tki_encoding *encoding, tki_json normalizer) {
    tki_step_cursor steps = tki_steps_of(normalizer, "normalizers");
    encoding->nfc = tki_take_step(&steps, "NFC");
    for (;;) { /* these two give the same text in either order */
        if (!encoding->prepend && tki_take_step(&steps, "Prepend")) {
            encoding->prepend = true;
            tki_need_text(tki_json_get(steps.step, "prepend"), TKI_METASPACE, "Prepend with");
        } else if (tki_take_step(&steps, "Replace")) {
            encoding->replace = true;
            tki_read_replace(steps.step, " ", TKI_METASPACE);
        } else {
            break;
        }
    }
    if (encoding->prepend || encoding->replace) encoding->space_mark = TKI_METASPACE_CODE;
    tki_no_more_steps(&steps, "normalizer", "NFC, then Prepend and Replace");
}

tki_prefix tki_read_prepend_scheme(tki_json step) {
    const tki_json scheme = tki_json_get(step, "prepend_scheme");
    if (!tki_json_bool_or(tki_json_get(step, "add_prefix_space"), true) || tki_json_is(scheme, "never"))
        return TKI_PREFIX_NEVER;
    if (tki_json_is(scheme, "first")) return TKI_PREFIX_FIRST;
    if (tki_json_given(scheme)) tki_need_text(scheme, "always", "Metaspace with the prepend_scheme");
    return TKI_PREFIX_ALWAYS;
}

static bool tki_removes_text(const tki_pre_tokenizer *pre_tokenizer) {
    for (int i = 0; i < pre_tokenizer->count; i++)
        if (pre_tokenizer->steps[i].behavior == TKI_SPLIT_REMOVED) return true;
    return false;
}

/* With no decoder, we undo the marks for spaces. If the pre-tokenizer left no trace of them, we put a space between
 * tokens, as `tokenizers` does. */
static void tki_choose_default_decoder(tki_encoding *encoding) {
    const bool has_marks = encoding->space_mark != TKI_NO_SPACE_MARK;
    encoding->spaces_tokens = !has_marks && !encoding->bpe.byte_fallback && tki_removes_text(&encoding->pre_tokenizer);
    encoding->strip = encoding->spaces_tokens || encoding->prepend || tki_adds_prefix(&encoding->pre_tokenizer);
}

/* Reads the decoder of a vocabulary of characters. Returns whether it drops a text's first space. */
static bool tki_read_char_decoder(tki_encoding *encoding, tki_step_cursor *steps) {
    if (tki_take_step(steps, "Metaspace")) {
        encoding->space_mark = tki_json_char(tki_json_get(steps->step, "replacement"));
        return tki_read_prepend_scheme(steps->step) != TKI_PREFIX_NEVER;
    }
    if (tki_take_step(steps, "Replace")) {
        encoding->space_mark = TKI_METASPACE_CODE;
        tki_read_replace(steps->step, TKI_METASPACE, " ");
    }
    tki_take_step(steps, "ByteFallback");
    if (!tki_take_step(steps, "Fuse")) return false;
    if (!tki_take_step(steps, "Strip")) return false;
    const tki_json strip = steps->step;
    tki_need_text(tki_json_get(strip, "content"), " ", "Strip with the content");
    if (tki_json_integer(tki_json_get(strip, "start")) != 1 || tki_json_integer(tki_json_get(strip, "stop")) != 0)
        tki_not_implemented(strip, "Strip with other than start 1 and stop 0");
    return true;
}

/* Decoding always undoes the vocabulary's spelling, even if the file's decoder leaves out a step for that. */
void tki_read_decoder(tki_encoding *encoding, tki_json decoder) {
    tki_step_cursor steps = tki_steps_of(decoder, "decoders");
    if (encoding->bpe.byte_level) {
        encoding->space_mark = TKI_NO_SPACE_MARK;
        tki_take_step(&steps, "ByteLevel");
        tki_no_more_steps(&steps, "decoder", "ByteLevel");
    } else if (steps.next.kind) {
        encoding->strip = tki_read_char_decoder(encoding, &steps);
        tki_no_more_steps(&steps, "decoder", "Metaspace alone, or Replace, ByteFallback, Fuse, then Strip");
    } else {
        tki_choose_default_decoder(encoding);
    }
}

/* Sets `id` if the template for a single text begins with a special token. */
static void tki_read_template(tki_json step, tki_json *id) {
    tki_json item = tki_json_first(tki_json_get(step, "single"));
    const tki_json token = tki_json_get(item, "SpecialToken");
    if (!token.kind) return;
    char *name = tki_json_string(tki_json_get(token, "id"));
    if (!name) return;
    const tki_json definition = tki_json_get(tki_json_get(step, "special_tokens"), name);
    tki_free(step.env, name);
    *id = tki_json_first(tki_json_get(definition, "ids"));

    tki_json second_id = *id;
    tki_json_next(&second_id);
    tki_json_next(&item);
    if (second_id.kind || tki_json_get(item, "SpecialToken").kind)
        tki_not_implemented(step, "TemplateProcessing with several tokens in front of a text");
}

/* What a post-processor puts after a text is no concern of ours, and ByteLevel only moves offsets. */
tki_json tki_read_post_processor(tki_json post_processor) {
    tki_step_cursor steps = tki_steps_of(post_processor, "processors");
    tki_json id = steps.next;
    id.kind = TKI_JSON_ABSENT;
    tki_take_step(&steps, "ByteLevel");
    if (tki_take_step(&steps, "RobertaProcessing")) {
        id = tki_json_first(tki_json_get(steps.step, "cls")); /* which is [text, id] */
        tki_json_next(&id);
    } else if (tki_take_step(&steps, "TemplateProcessing")) {
        tki_read_template(steps.step, &id);
    }
    tki_take_step(&steps, "ByteLevel");
    tki_no_more_steps(&steps, "post-processor", "ByteLevel, with TemplateProcessing or RobertaProcessing");
    return id;
}
