/* UTF-8, and searches in the tables of characters. */
#include "jinja_unicode.h"

#include "jinja_tables.h"

#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum { CAPITAL_SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };

static bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

jinja_character jinja_character_at(tk_bytes text, int64_t at) {
    static const int32_t least_code[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const int32_t lead = text.bytes[at] & 0xFF;
    if (lead < 0x80) return (jinja_character){lead, 1};
    const jinja_character invalid = {JINJA_INVALID_BYTE + lead, 1};
    int size = 2;
    if (lead >= 0xE0) size = 3;
    if (lead >= 0xF0) size = 4;
    if (lead < 0xC2 || lead > 0xF4 || size > text.count - at) return invalid;
    int32_t code = lead & (0x7F >> size);
    for (int i = 1; i < size; i++) {
        if (!is_continuation(text.bytes[at + i])) return invalid;
        code = code << 6 | (text.bytes[at + i] & 0x3F);
    }
    const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
    if (code < least_code[size] || code > 0x10FFFF || is_surrogate) return invalid;
    return (jinja_character){code, size};
}

jinja_character jinja_character_before(tk_bytes text, int64_t at) {
    int64_t start = at - 1;
    while (start > 0 && at - start < 4 && is_continuation(text.bytes[start])) start--;
    const jinja_character found = jinja_character_at(text, start);
    if (start + found.size == at) return found;
    return (jinja_character){JINJA_INVALID_BYTE + (text.bytes[at - 1] & 0xFF), 1};
}

int jinja_encode(char *to, int32_t code) {
    static const unsigned char lead_bits[] = {[1] = 0x00, [2] = 0xC0, [3] = 0xE0, [4] = 0xF0};
    if (code >= JINJA_INVALID_BYTE + 0x80 && code <= JINJA_INVALID_BYTE + 0xFF) {
        to[0] = (char)(code - JINJA_INVALID_BYTE);
        return 1;
    }
    int size = 1;
    if (code >= 0x80) size = 2;
    if (code >= 0x800) size = 3;
    if (code >= 0x10000) size = 4;
    for (int i = size - 1; i > 0; i--) {
        to[i] = (char)(0x80 | (code & 0x3F));
        code >>= 6;
    }
    to[0] = (char)(lead_bits[size] | code);
    return size;
}

/* ---- Classes of characters ---- */

static bool is_in_set(const int32_t *edges, int count, int32_t code) {
    int low = 0;
    int high = count;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (edges[middle] <= code) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low % 2 == 1;
}

bool jinja_is_line_break(int32_t code) {
    if (code < 0x80) return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E);
    return code == 0x85 || code == 0x2028 || code == 0x2029;
}

bool jinja_is_space(int32_t code) {
    if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    if (jinja_is_line_break(code) || (code >= 0x2000 && code <= 0x200A)) return true;
    return code == 0xA0 || code == 0x1680 || code == 0x202F || code == 0x205F || code == 0x3000;
}

bool jinja_is_printable(int32_t code) {
    if (code < 0x80) return code >= ' ' && code <= '~';
    return is_in_set(printable_edges, COUNT(printable_edges), code);
}

bool jinja_is_digit(int32_t code) { return is_in_set(digit_edges, COUNT(digit_edges), code); }

bool jinja_is_cased(int32_t code) { return is_in_set(cased_edges, COUNT(cased_edges), code); }

static bool is_case_ignorable(int32_t code) {
    return is_in_set(case_ignorable_edges, COUNT(case_ignorable_edges), code);
}

/* ---- Case ---- */

typedef struct case_mapping {
    const case_run *runs;
    int run_count;
    const case_expansion *expansions;
    int expansion_count;
} case_mapping;

static const case_mapping mappings[] = {
    [JINJA_LOWER] = {lower_runs, COUNT(lower_runs), lower_expansions, COUNT(lower_expansions)},
    [JINJA_UPPER] = {upper_runs, COUNT(upper_runs), upper_expansions, COUNT(upper_expansions)},
    [JINJA_TITLE] = {title_runs, COUNT(title_runs), title_expansions, COUNT(title_expansions)}};

/* Whether the nearest character before byte `at` has a case, if accents and the like are passed over. */
static bool follows_cased(tk_bytes text, int64_t at) {
    while (at > 0) {
        const jinja_character before = jinja_character_before(text, at);
        if (!is_case_ignorable(before.code)) return jinja_is_cased(before.code);
        at -= before.size;
    }
    return false;
}

static bool precedes_cased(tk_bytes text, int64_t at) {
    while (at < text.count) {
        const jinja_character after = jinja_character_at(text, at);
        if (!is_case_ignorable(after.code)) return jinja_is_cased(after.code);
        at += after.size;
    }
    return false;
}

int jinja_change_case(tk_bytes text, int64_t at, jinja_case wanted, int32_t becomes[JINJA_MOST_CASE_CHARACTERS]) {
    const jinja_character character = jinja_character_at(text, at);
    const int32_t code = character.code;
    becomes[0] = code;
    if (code >= 0x80 && !jinja_is_cased(code)) return 1;
    if (wanted == JINJA_LOWER && code == CAPITAL_SIGMA && follows_cased(text, at) &&
        !precedes_cased(text, at + character.size)) {
        becomes[0] = FINAL_SIGMA;
        return 1;
    }
    const case_mapping *mapping = &mappings[wanted];
    for (int i = 0; i < mapping->expansion_count && mapping->expansions[i].code <= code; i++) {
        if (mapping->expansions[i].code != code) continue;
        memcpy(becomes, mapping->expansions[i].becomes, sizeof mapping->expansions[i].becomes);
        return becomes[2] ? 3 : 2;
    }
    for (int i = 0; i < mapping->run_count && mapping->runs[i].first <= code; i++) {
        const case_run run = mapping->runs[i];
        if (code <= run.last && (code - run.first) % run.stride == 0) becomes[0] = code + run.shift;
    }
    return 1;
}

/* ---- Texts ---- */

int64_t jinja_skip_space(tk_bytes text, int64_t at) {
    while (at < text.count) {
        const jinja_character next = jinja_character_at(text, at);
        if (!jinja_is_space(next.code)) break;
        at += next.size;
    }
    return at;
}

tk_bytes jinja_without_trailing_space(tk_bytes text) {
    while (text.count > 0) {
        const jinja_character last = jinja_character_before(text, text.count);
        if (!jinja_is_space(last.code)) break;
        text.count -= last.size;
    }
    return text;
}

bool jinja_starts_with(tk_bytes text, tk_bytes start) {
    if (start.count == 0) return true;
    return start.count <= text.count && memcmp(text.bytes, start.bytes, (size_t)start.count) == 0;
}

bool jinja_ends_with(tk_bytes text, tk_bytes end) {
    return end.count <= text.count && jinja_starts_with(jinja_between(text, text.count - end.count, text.count), end);
}

bool jinja_spells(tk_bytes text, const char *string) {
    for (int64_t i = 0; i < text.count; i++)
        if (!string[i] || string[i] != text.bytes[i]) return false;
    return !string[text.count];
}
