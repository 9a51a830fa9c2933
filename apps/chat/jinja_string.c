/* Python's operations on strings, which count characters, over UTF-8. */
#include "jinja_string.h"

#include <string.h>

jinja_value jinja_substring(jinja_value string, int64_t first, int64_t end) {
    string.bytes += first;
    string.count = end - first;
    return string;
}

/* An empty string with the same flags, to which a changed copy can be added. */
static jinja_value empty_like(jinja_value string) {
    string.count = 0;
    string.buffer = NULL;
    return string;
}

int64_t jinja_count_characters(jinja_run *run, tk_bytes text) {
    jinja_spend_on_bytes(run, text.count);
    int64_t count = 0;
    for (int64_t at = 0; at < text.count; count++) at += text.bytes[at] & 0x80 ? jinja_character_at(text, at).size : 1;
    return count;
}

int64_t jinja_move(jinja_run *run, tk_bytes text, int64_t at, int64_t characters) {
    const int64_t start = at;
    for (; characters > 0 && at < text.count; characters--) at += jinja_character_at(text, at).size;
    for (; characters < 0 && at > 0; characters++) at -= jinja_character_before(text, at).size;
    jinja_spend_on_bytes(run, at > start ? at - start : start - at);
    return characters == 0 ? at : -1;
}

/* ---- Searching ---- */

static bool matches_at(jinja_run *run, tk_bytes text, tk_bytes part, int64_t at) {
    int64_t same = 0;
    while (same < part.count && text.bytes[at + same] == part.bytes[same]) same++;
    jinja_spend(run, same / JINJA_BYTES_PER_STEP);
    return same == part.count;
}

int64_t jinja_find(jinja_run *run, tk_bytes text, tk_bytes part, int64_t from) {
    const int64_t last = text.count - part.count;
    if (from > last) return -1;
    if (part.count == 0) return from;
    for (int64_t at = from; at <= last; at++) {
        const char *candidate = memchr(text.bytes + at, part.bytes[0], (size_t)(last - at + 1));
        if (!candidate) break;
        at = candidate - text.bytes;
        if (!matches_at(run, text, part, at)) continue;
        jinja_spend_on_bytes(run, at - from);
        return at;
    }
    jinja_spend_on_bytes(run, last - from);
    return -1;
}

int64_t jinja_find_last(jinja_run *run, tk_bytes text, tk_bytes part) {
    if (part.count > text.count) return -1;
    int64_t at = text.count - part.count;
    while (at >= 0 && !matches_at(run, text, part, at)) at--;
    jinja_spend_on_bytes(run, text.count - at);
    return at;
}

/* ---- Changed copies ---- */

static bool is_stripped(jinja_run *run, int32_t code, jinja_value characters) {
    jinja_spend(run, 1);
    if (characters.kind != JINJA_STRING) return jinja_is_space(code);
    char bytes[4];
    const int size = jinja_encode(bytes, code);
    return jinja_find(run, jinja_bytes(characters), (tk_bytes){bytes, size}, 0) >= 0;
}

jinja_value jinja_strip(jinja_run *run, jinja_value string, jinja_value characters, jinja_side sides) {
    while (sides & JINJA_LEFT && string.count > 0) {
        const jinja_character first = jinja_character_at(jinja_bytes(string), 0);
        if (!is_stripped(run, first.code, characters)) break;
        string = jinja_substring(string, first.size, string.count);
    }
    while (sides & JINJA_RIGHT && string.count > 0) {
        const jinja_character last = jinja_character_before(jinja_bytes(string), string.count);
        if (!is_stripped(run, last.code, characters)) break;
        string.count -= last.size;
    }
    return string;
}

jinja_value jinja_replace(jinja_run *run, jinja_value string, tk_bytes old, jinja_value replacement, int64_t most) {
    const tk_bytes text = jinja_bytes(string);
    jinja_value result = empty_like(string);
    int64_t copied = 0;
    int64_t from = 0;
    for (int64_t replaced = 0; replaced != most; replaced++) {
        jinja_spend(run, 1);
        const int64_t found = jinja_find(run, text, old, from);
        if (found < 0 && replaced == 0) return string;
        if (found < 0) break;
        jinja_add_bytes(run, &result, jinja_between(text, copied, found));
        jinja_add_string(run, &result, replacement);
        copied = found + old.count;
        /* An empty string is found before every character, and at the end. */
        from = old.count ? copied : jinja_move(run, text, copied, 1);
        if (from < 0) break;
    }
    jinja_add_bytes(run, &result, jinja_between(text, copied, text.count));
    return result;
}

jinja_value jinja_split_lines(jinja_run *run, jinja_value string, bool keeps_breaks) {
    const tk_bytes text = jinja_bytes(string);
    jinja_spend_on_bytes(run, text.count);
    jinja_value lines = jinja_empty_list();
    int64_t start = 0;
    for (int64_t at = 0; at < text.count;) {
        const int64_t line_end = at;
        const jinja_character next = jinja_character_at(text, at);
        at += next.size;
        if (!jinja_is_line_break(next.code)) continue;
        if (next.code == '\r' && at < text.count && text.bytes[at] == '\n') at++;
        jinja_add_item(run, &lines, jinja_substring(string, start, keeps_breaks ? at : line_end));
        start = at;
    }
    if (start < text.count) jinja_add_item(run, &lines, jinja_substring(string, start, text.count));
    return lines;
}

static jinja_case case_at(tk_bytes text, int64_t at, jinja_recasing recasing) {
    if (recasing == JINJA_ALL_LOWER) return JINJA_LOWER;
    if (recasing == JINJA_ALL_UPPER) return JINJA_UPPER;
    if (recasing == JINJA_CAPITALIZED) return at == 0 ? JINJA_TITLE : JINJA_LOWER;
    const int32_t before = at == 0 ? ' ' : jinja_character_before(text, at).code;
    if (recasing == JINJA_TITLE_METHOD) return jinja_is_cased(before) ? JINJA_LOWER : JINJA_TITLE;
    const bool is_separator = before > 0 && before < 0x80 && strchr("-({[<", before);
    return is_separator || jinja_is_space(before) ? JINJA_UPPER : JINJA_LOWER;
}

jinja_value jinja_recase(jinja_run *run, jinja_value string, jinja_recasing recasing) {
    const tk_bytes text = jinja_bytes(string);
    jinja_value result = empty_like(string);
    jinja_reserve(run, &result, text.count);
    int64_t context_start = 0;
    for (int64_t at = 0; at < text.count;) {
        const int64_t end = at + jinja_character_at(text, at).size;
        const jinja_case wanted = case_at(text, at, recasing);
        const tk_bytes context = jinja_between(text, context_start, text.count);
        int32_t becomes[JINJA_MOST_CASE_CHARACTERS];
        const int count = jinja_change_case(context, at - context_start, wanted, becomes);
        for (int i = 0; i < count; i++) jinja_add_character(run, &result, becomes[i]);
        /* The filter lowers the rest of a word apart from its first letter, which matters to a sigma. */
        if (recasing == JINJA_TITLE_FILTER && wanted == JINJA_UPPER) context_start = end;
        at = end;
    }
    return result;
}

jinja_value jinja_escape(jinja_run *run, jinja_value string) {
    static const char special[] = "&<>'\"";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (string.is_markup) return string;
    for (int i = 0; special[i]; i++)
        string = jinja_replace(run, string, (tk_bytes){&special[i], 1}, jinja_literal(entities[i]), -1);
    string.is_markup = true;
    return string;
}
