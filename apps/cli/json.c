/* A recursive descent over JSON. The first error is kept and moves the parser to the text's end, so that every loop
 * then stops by itself. */
#include "json.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct parser {
    arena *memory;
    const char *start, *at, *end;
    const char *error;
} parser;

static json refuse(parser *p, const char *cause) {
    if (!p->error) {
        long long line = 1;
        const char *line_start = p->start;
        for (const char *c = p->start; c < p->at; c++) {
            if (*c != '\n') continue;
            line++;
            line_start = c + 1;
        }
        p->error =
            arena_format(p->memory, "line %lld, column %lld: %s", line, (long long)(p->at - line_start) + 1, cause);
    }
    p->at = p->end;
    return (json){0};
}

static bool is_one_of(char c, const char *set) { return c && strchr(set, c); }

/* The next character that is not white space, or NUL at the end. */
static char peek(parser *p) {
    while (p->at < p->end && is_one_of(*p->at, " \t\r\n")) p->at++;
    if (p->at == p->end) return '\0';
    return *p->at;
}

/* Moves past the word if it comes next. */
static bool take(parser *p, const char *word) {
    const size_t length = strlen(word);
    if ((size_t)(p->end - p->at) < length || memcmp(p->at, word, length) != 0) return false;
    p->at += length;
    return true;
}

static bool take_mark(parser *p, const char *mark) { return peek(p) && take(p, mark); }

/* ---- Strings ---- */

static int64_t take_hexadecimal(parser *p, int count) {
    char digits[9] = "";
    if (p->end - p->at >= count) memcpy(digits, p->at, (size_t)count);
    if (strspn(digits, "0123456789abcdefABCDEF") != (size_t)count) {
        refuse(p, "an escape lacks its hexadecimal digits");
        return 0;
    }
    p->at += count;
    return strtoll(digits, NULL, 16);
}

/* JSON spells a character above U+FFFF as two escapes, a high surrogate and a low one. */
static int32_t take_code_point(parser *p, int digits) {
    enum { HIGH = 0xD800, LOW = 0xDC00, AFTER_SURROGATES = 0xE000 };
    int64_t code = take_hexadecimal(p, digits);
    if (code >= HIGH && code < LOW && take(p, "\\u")) {
        const int64_t low = take_hexadecimal(p, 4);
        if (low >= LOW && low < AFTER_SURROGATES) code = 0x10000 + (code - HIGH) * 0x400 + (low - LOW);
    }
    if ((code < HIGH || code >= AFTER_SURROGATES) && code <= 0x10FFFF) return (int32_t)code;
    refuse(p, "an escape is half of a surrogate pair, or no character at all");
    return 0;
}

static int32_t take_escape(parser *p) {
    static const char letters[] = "\"'\\/bfnrt";
    static const char meanings[] = "\"'\\/\b\f\n\r\t";
    if (take(p, "x")) return take_code_point(p, 2);
    if (take(p, "u")) return take_code_point(p, 4);
    if (take(p, "U")) return take_code_point(p, 8);
    if (p->at < p->end && is_one_of(*p->at, letters)) return meanings[strchr(letters, *p->at++) - letters];
    refuse(p, "a backslash starts no known escape; write a plain one as \\\\");
    return 0;
}

static tk_bytes take_string(parser *p) {
    const char quote = *p->at++;
    text_builder text = {.memory = p->memory};
    while (p->at < p->end && *p->at != quote) {
        const char *plain = p->at;
        while (p->at < p->end && *p->at != quote && *p->at != '\\' && (unsigned char)*p->at >= ' ') p->at++;
        add_bytes(&text, plain, p->at - plain);
        if (take(p, "\\")) {
            add_character(&text, take_escape(p));
        } else if (p->at < p->end && *p->at != quote) {
            refuse(p, "a string holds a line break or another control character, which has to be escaped");
        }
    }
    if (p->at == p->end) {
        refuse(p, "a string does not end");
    } else {
        p->at++;
    }
    return built_text(&text);
}

/* ---- Other values ---- */

static json take_number(parser *p) {
    const char *start = p->at;
    while (p->at < p->end && is_one_of(*p->at, "+-.0123456789eE")) p->at++;
    const tk_bytes spelling = arena_copy(p->memory, start, p->at - start);
    char *end;
    json number = {.kind = JSON_REAL, .real = strtod(spelling.bytes, &end)};
    if (!spelling.count || *end) {
        p->at = start;
        return refuse(p, "expected a value");
    }
    errno = 0;
    number.integer = strtoll(spelling.bytes, &end, 10);
    if (!*end && !errno) number.kind = JSON_INTEGER;
    return number;
}

/* NumPy prints an array of objects with a line break and a space between them, and no comma. */
static bool starts_line_with_object(const parser *p) {
    return p->at - p->start >= 3 && p->at < p->end && memcmp(p->at - 3, "}\n {", 4) == 0;
}

static json take_value(parser *p, int depth);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static json take_container(parser *p, int depth) {
    if (depth == JSON_MOST_DEPTH) return refuse(p, "arrays and objects are nested too deeply");
    const bool is_object = *p->at++ == '{';
    const char *closing = is_object ? "}" : "]";
    json container = {.kind = is_object ? JSON_OBJECT : JSON_ARRAY};
    if (take_mark(p, closing)) return container;
    int64_t capacity = 0;
    do {
        tk_bytes key = {0};
        if (is_object) {
            if (!is_one_of(peek(p), "\"'")) return refuse(p, "expected a key in quotes");
            key = take_string(p);
            if (!take_mark(p, ":")) return refuse(p, "expected a colon");
        }
        json item = take_value(p, depth + 1);
        item.key = key;
        container.items = arena_grow(p->memory, container.items, &capacity, container.count + 1, sizeof item);
        container.items[container.count++] = item;
    } while (take_mark(p, ",") || (!is_object && starts_line_with_object(p)));
    if (!take_mark(p, closing)) return refuse(p, is_object ? "expected a comma or }" : "expected a comma or ]");
    return container;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static json take_value(parser *p, int depth) {
    const char first = peek(p);
    if (is_one_of(first, "{[")) return take_container(p, depth);
    if (is_one_of(first, "\"'")) return (json){.kind = JSON_STRING, .text = take_string(p)};
    if (take(p, "null") || take(p, "None")) return (json){.kind = JSON_NULL};
    if (take(p, "true") || take(p, "True")) return (json){.kind = JSON_BOOL, .integer = 1};
    if (take(p, "false") || take(p, "False")) return (json){.kind = JSON_BOOL};
    if (take(p, "NaN")) return (json){.kind = JSON_REAL, .real = NAN};
    if (take(p, "Infinity")) return (json){.kind = JSON_REAL, .real = INFINITY};
    if (take(p, "-Infinity")) return (json){.kind = JSON_REAL, .real = -INFINITY};
    return take_number(p);
}

parsed_json parse_json(arena *memory, tk_bytes text) {
    parser p = {.memory = memory, .start = text.bytes, .at = text.bytes, .end = text.bytes + text.count};
    take(&p, "\xEF\xBB\xBF");
    const json value = take_value(&p, 0);
    peek(&p);
    if (p.at < p.end) refuse(&p, "there is more text after the value");
    return p.error ? (parsed_json){.error = p.error} : (parsed_json){.value = value};
}

parsed_json read_json_file(arena *memory, const char *path) {
    const tk_bytes text = read_whole_file(memory, path);
    if (!text.bytes && (errno == ENOENT || errno == ENOTDIR)) return (parsed_json){0};
    if (!text.bytes) return (parsed_json){.error = arena_format(memory, "%s: %s", path, strerror(errno))};
    parsed_json parsed = parse_json(memory, text);
    if (parsed.error) parsed.error = arena_format(memory, "%s, %s", path, parsed.error);
    return parsed;
}

/* ---- Looking at values, and making them ---- */

static bool spells(tk_bytes text, const char *string) {
    return (size_t)text.count == strlen(string) && memcmp(text.bytes, string, (size_t)text.count) == 0;
}

json json_get(json object, const char *key) {
    if (object.kind != JSON_OBJECT) return (json){0};
    for (int64_t i = object.count - 1; i >= 0; i--)
        if (spells(object.items[i].key, key)) return object.items[i];
    return (json){0};
}

bool json_is(json value, const char *string) { return value.kind == JSON_STRING && spells(value.text, string); }

json json_string(const char *string) { return (json){.kind = JSON_STRING, .text = {string, (int64_t)strlen(string)}}; }

json json_appended(arena *memory, json array, json item) {
    json longer = {.kind = JSON_ARRAY, .items = arena_take(memory, (array.count + 1) * (int64_t)sizeof item)};
    for (int64_t i = 0; i < array.count; i++) longer.items[longer.count++] = array.items[i];
    longer.items[longer.count++] = item;
    return longer;
}

json json_with(arena *memory, json object, const char *key, json value) {
    json changed = {.kind = JSON_OBJECT, .items = arena_take(memory, (object.count + 1) * (int64_t)sizeof value)};
    value.key = json_string(key).text;
    bool is_placed = value.kind == JSON_ABSENT;
    for (int64_t i = 0; i < object.count; i++) {
        if (!spells(object.items[i].key, key)) {
            changed.items[changed.count++] = object.items[i];
        } else if (!is_placed) {
            changed.items[changed.count++] = value;
            is_placed = true;
        }
    }
    if (!is_placed) changed.items[changed.count++] = value;
    return changed;
}

void add_json_string(text_builder *text, tk_bytes string) {
    static const char special[] = "\"\\\b\f\n\r\t";
    static const char letters[] = "\"\\bfnrt";
    add_text(text, "\"");
    int64_t plain = 0; /* where the bytes start that need no escape, and have not been added */
    for (int64_t i = 0; i < string.count; i++) {
        const char c = string.bytes[i];
        if ((unsigned char)c >= ' ' && c != '"' && c != '\\') continue;
        char escape[8];
        if (is_one_of(c, special)) {
            snprintf(escape, sizeof escape, "\\%c", letters[strchr(special, c) - special]);
        } else {
            snprintf(escape, sizeof escape, "\\u%04x", c & 0xFF);
        }
        add_bytes(text, string.bytes + plain, i - plain);
        add_text(text, escape);
        plain = i + 1;
    }
    add_bytes(text, string.bytes + plain, string.count - plain);
    add_text(text, "\"");
}
