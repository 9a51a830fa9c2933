/* Prints values as Python and its json module do, to the byte. */
#include "jinja_print.h"

#include "jinja_operators.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_FLOAT_DIGITS = 17, STEPS_PER_PRINTF = 16 };

/* ---- Numbers ---- */

static void add_integer(jinja_run *run, jinja_value *text, int64_t integer) {
    char digits[24];
    jinja_spend(run, STEPS_PER_PRINTF);
    snprintf(digits, sizeof digits, "%lld", (long long)integer);
    jinja_add_text(run, text, digits);
}

/* A positive number as d.ddd times a power of ten. */
typedef struct decimal {
    char digits[24];
    int exponent;
} decimal;

static double value_of(long long significand, int exponent) {
    char spelling[48];
    snprintf(spelling, sizeof spelling, "%llde%d", significand, exponent);
    return strtod(spelling, NULL);
}

/* The fewest digits that are read back as the same double. */
static decimal shortest_decimal(jinja_run *run, double magnitude) {
    decimal result = {0};
    for (int count = 1; count <= MOST_FLOAT_DIGITS; count++) {
        jinja_spend(run, (int64_t)4 * STEPS_PER_PRINTF);
        char spelling[48];
        snprintf(spelling, sizeof spelling, "%.*e", count - 1, magnitude);
        long long significand = 0;
        const char *at = spelling;
        for (; *at != 'e'; at++)
            if (*at >= '0' && *at <= '9') significand = 10 * significand + (*at - '0');
        result.exponent = (int)strtol(at + 1, NULL, 10);
        const int scale = result.exponent - (count - 1);
        /* Doubles lie closer together below a power of two, so the decimal above may do where the nearest does not. */
        if (value_of(significand, scale) < magnitude) significand++;
        snprintf(result.digits, sizeof result.digits, "%lld", significand);
        if (value_of(significand, scale) == magnitude) break;
    }
    return result;
}

static void add_zeros(jinja_run *run, jinja_value *text, int count) {
    for (int i = 0; i < count; i++) jinja_add_text(run, text, "0");
}

static void add_finite_float(jinja_run *run, jinja_value *text, double real) {
    if (signbit(real)) jinja_add_text(run, text, "-");
    const decimal number = shortest_decimal(run, fabs(real));
    const int count = (int)strlen(number.digits);
    const int before_point = number.exponent + 1;
    if (number.exponent < -4 || number.exponent >= 16) {
        char spelling[48];
        const char *point = count > 1 ? "." : "";
        snprintf(spelling, sizeof spelling, "%c%s%se%+03d", number.digits[0], point, number.digits + 1,
                 number.exponent);
        jinja_add_text(run, text, spelling);
    } else if (before_point <= 0) {
        jinja_add_text(run, text, "0.");
        add_zeros(run, text, -before_point);
        jinja_add_text(run, text, number.digits);
    } else if (before_point >= count) {
        jinja_add_text(run, text, number.digits);
        add_zeros(run, text, before_point - count);
        jinja_add_text(run, text, ".0");
    } else {
        jinja_add_bytes(run, text, (tk_bytes){number.digits, before_point});
        jinja_add_text(run, text, ".");
        jinja_add_text(run, text, number.digits + before_point);
    }
}

static void add_float(jinja_run *run, jinja_value *text, double real, const char *nan, const char *infinity) {
    if (jinja_is_finite(real)) {
        add_finite_float(run, text, real);
    } else if (jinja_is_nan(real)) {
        jinja_add_text(run, text, nan);
    } else {
        if (signbit(real)) jinja_add_text(run, text, "-");
        jinja_add_text(run, text, infinity);
    }
}

/* ---- Strings in quotes ---- */

typedef enum quoting { PYTHON_SINGLE, PYTHON_DOUBLE, JSON_UNICODE, JSON_ASCII } quoting;

static bool is_json(quoting style) { return style == JSON_UNICODE || style == JSON_ASCII; }

static bool needs_escape(int32_t code, quoting style) {
    if (code < ' ' || code == '\\' || code == (style == PYTHON_SINGLE ? '\'' : '"')) return true;
    if (code <= '~' || style == JSON_UNICODE) return false;
    return style == JSON_ASCII || !jinja_is_printable(code);
}

static void add_hexadecimal_escape(jinja_run *run, jinja_value *text, const char *start, int digits, int32_t code) {
    jinja_add_text(run, text, start);
    for (int i = digits - 1; i >= 0; i--) jinja_add_character(run, text, "0123456789abcdef"[code >> 4 * i & 0xF]);
}

static void add_escape(jinja_run *run, jinja_value *text, int32_t code, quoting style) {
    const char *special = is_json(style) ? "\\'\"\n\r\t\b\f" : "\\'\"\n\r\t";
    const char *letters = "\\'\"nrtbf";
    const char *found = code > 0 && code < 0x80 ? strchr(special, code) : NULL;
    if (found) {
        jinja_add_text(run, text, "\\");
        jinja_add_character(run, text, letters[found - special]);
    } else if (code < 0x100 && !is_json(style)) {
        add_hexadecimal_escape(run, text, "\\x", 2, code);
    } else if (code < 0x10000) {
        add_hexadecimal_escape(run, text, "\\u", 4, code);
    } else if (is_json(style)) {
        /* JSON spells it as a high surrogate and a low one. */
        add_hexadecimal_escape(run, text, "\\u", 4, 0xD800 + (code - 0x10000) / 0x400);
        add_hexadecimal_escape(run, text, "\\u", 4, 0xDC00 + (code - 0x10000) % 0x400);
    } else {
        add_hexadecimal_escape(run, text, "\\U", 8, code);
    }
}

static void add_quoted(jinja_run *run, jinja_value *text, jinja_value string, quoting style) {
    const tk_bytes source = jinja_bytes(string);
    const char *quote = style == PYTHON_SINGLE ? "'" : "\"";
    jinja_add_text(run, text, quote);
    int64_t added = 0;
    for (int64_t at = 0; at < source.count;) {
        jinja_character next = {source.bytes[at] & 0xFF, 1};
        if (next.code >= 0x80) next = jinja_character_at(source, at);
        if (needs_escape(next.code, style)) {
            jinja_add_bytes(run, text, jinja_between(source, added, at));
            add_escape(run, text, next.code, style);
            added = at + next.size;
        }
        at += next.size;
    }
    jinja_add_bytes(run, text, jinja_between(source, added, source.count));
    jinja_add_text(run, text, quote);
    if (string.is_from_prompt) text->is_from_prompt = true;
}

static void add_string_repr(jinja_run *run, jinja_value *text, jinja_value string) {
    const bool has_single_quote = memchr(string.bytes, '\'', (size_t)string.count);
    const bool has_double_quote = memchr(string.bytes, '"', (size_t)string.count);
    if (string.is_markup) jinja_add_text(run, text, "Markup(");
    add_quoted(run, text, string, has_single_quote && !has_double_quote ? PYTHON_DOUBLE : PYTHON_SINGLE);
    if (string.is_markup) jinja_add_text(run, text, ")");
}

/* ---- Python's repr and str ---- */

/* NOLINTNEXTLINE(misc-no-recursion): jinja_descend limits the depth */
static void add_items_repr(jinja_run *run, jinja_value *text, jinja_value items, const char *open, const char *close) {
    jinja_add_text(run, text, open);
    for (int64_t i = 0; i < items.count; i++) {
        if (i > 0) jinja_add_text(run, text, ", ");
        jinja_add_repr(run, text, items.items[i]);
    }
    jinja_add_text(run, text, close);
}

/* NOLINTNEXTLINE(misc-no-recursion): jinja_descend limits the depth */
static void add_dict_repr(jinja_run *run, jinja_value *text, const jinja_dict *dict, const char *open,
                          const char *close) {
    jinja_add_text(run, text, open);
    for (int64_t i = 0; i < dict->count; i++) {
        if (i > 0) jinja_add_text(run, text, ", ");
        jinja_add_repr(run, text, jinja_dict_key(dict, i));
        jinja_add_text(run, text, ": ");
        jinja_add_repr(run, text, jinja_dict_value(dict, i));
    }
    jinja_add_text(run, text, close);
}

/* NOLINTNEXTLINE(misc-no-recursion): jinja_descend limits the depth */
void jinja_add_repr(jinja_run *run, jinja_value *text, jinja_value value) {
    jinja_descend(run);
    switch (value.kind) {
    case JINJA_UNDEFINED: jinja_add_text(run, text, "Undefined"); break;
    case JINJA_NONE: jinja_add_text(run, text, "None"); break;
    case JINJA_BOOL: jinja_add_text(run, text, value.integer ? "True" : "False"); break;
    case JINJA_INTEGER: add_integer(run, text, value.integer); break;
    case JINJA_FLOAT: add_float(run, text, value.real, "nan", "inf"); break;
    case JINJA_STRING: add_string_repr(run, text, value); break;
    case JINJA_LIST: add_items_repr(run, text, value, "[", "]"); break;
    case JINJA_TUPLE: add_items_repr(run, text, value, "(", value.count == 1 ? ",)" : ")"); break;
    case JINJA_KEYS: add_items_repr(run, text, value, "dict_keys([", "])"); break;
    case JINJA_VALUES: add_items_repr(run, text, value, "dict_values([", "])"); break;
    case JINJA_ITEMS: add_items_repr(run, text, value, "dict_items([", "])"); break;
    case JINJA_DICT: add_dict_repr(run, text, value.dict, "{", "}"); break;
    case JINJA_NAMESPACE: add_dict_repr(run, text, value.dict, "<Namespace {", "}>"); break;
    /* For most of the others Python prints an address, which no template can want. */
    default: jinja_fail(run, "printing %s is not implemented", jinja_kind_name(value));
    }
    jinja_ascend(run);
}

jinja_value jinja_to_string(jinja_run *run, jinja_value value) {
    if (value.kind == JINJA_STRING) return value;
    jinja_value text = jinja_literal("");
    if (value.kind != JINJA_UNDEFINED) jinja_add_repr(run, &text, value);
    return text;
}

/* ---- JSON ---- */

typedef struct json_writer {
    jinja_run *run;
    const jinja_json_style *style;
    jinja_value text;
    int level;
} json_writer;

static void write_scalar(json_writer *writer, jinja_value value) {
    jinja_run *run = writer->run;
    jinja_value *text = &writer->text;
    jinja_need_defined(run, value);
    switch (value.kind) {
    case JINJA_NONE: jinja_add_text(run, text, "null"); break;
    case JINJA_BOOL: jinja_add_text(run, text, value.integer ? "true" : "false"); break;
    case JINJA_INTEGER: add_integer(run, text, value.integer); break;
    case JINJA_FLOAT: add_float(run, text, value.real, "NaN", "Infinity"); break;
    case JINJA_STRING: add_quoted(run, text, value, writer->style->is_ascii ? JSON_ASCII : JSON_UNICODE); break;
    default: jinja_fail(run, "%s cannot be written as JSON", jinja_kind_name(value));
    }
}

static void write_key(json_writer *writer, jinja_value key) {
    const char *quote = key.kind == JINJA_STRING ? "" : "\"";
    jinja_add_text(writer->run, &writer->text, quote);
    write_scalar(writer, key);
    jinja_add_text(writer->run, &writer->text, quote);
    jinja_add_bytes(writer->run, &writer->text, writer->style->key_separator);
}

static void start_line(json_writer *writer) {
    if (!writer->style->is_indented) return;
    jinja_spend(writer->run, writer->level);
    jinja_add_text(writer->run, &writer->text, "\n");
    for (int i = 0; i < writer->level; i++) jinja_add_bytes(writer->run, &writer->text, writer->style->indent);
}

/* A dict's keys and values in the order in which they are written. */
static const jinja_value *entries_to_write(json_writer *writer, const jinja_dict *dict) {
    if (!writer->style->sorts_keys) return dict->entries;
    return jinja_sort_entries(writer->run, dict->entries, dict->count, false);
}

/* NOLINTNEXTLINE(misc-no-recursion): jinja_descend limits the depth */
static void write_value(json_writer *writer, jinja_value value) {
    jinja_run *run = writer->run;
    const bool is_dict = value.kind == JINJA_DICT;
    if (!is_dict && !jinja_is_list_or_tuple(value)) {
        write_scalar(writer, value);
        return;
    }
    const int64_t count = is_dict ? value.dict->count : value.count;
    const jinja_value *next = is_dict ? entries_to_write(writer, value.dict) : value.items;
    jinja_descend(run);
    jinja_add_text(run, &writer->text, is_dict ? "{" : "[");
    writer->level++;
    for (int64_t i = 0; i < count; i++) {
        if (i > 0) jinja_add_bytes(run, &writer->text, writer->style->item_separator);
        start_line(writer);
        if (is_dict) write_key(writer, *next++);
        write_value(writer, *next++);
    }
    writer->level--;
    if (count > 0) start_line(writer);
    jinja_add_text(run, &writer->text, is_dict ? "}" : "]");
    jinja_ascend(run);
}

jinja_value jinja_to_json(jinja_run *run, jinja_value value, const jinja_json_style *style) {
    json_writer writer = {.run = run, .style = style, .text = jinja_literal("")};
    write_value(&writer, value);
    return writer.text;
}
