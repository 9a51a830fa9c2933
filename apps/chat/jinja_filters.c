/* The filters for strings, numbers and single values. Those for sequences are in jinja_sequence_filters.c. */
#include "jinja_builtins.h"
#include "jinja_iterate.h"
#include "jinja_operators.h"
#include "jinja_print.h"
#include "jinja_string.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ROUNDED_DIGITS = 20, MOST_ROUNDED_BYTES = 384 };

static jinja_value filter_default(const jinja_call *call) {
    const bool replaces_false = jinja_truth(call->parameters[1]);
    const bool is_replaced = call->subject.kind == JINJA_UNDEFINED || (replaces_false && !jinja_truth(call->subject));
    if (!is_replaced) return call->subject;
    return call->parameters[0].kind == JINJA_OMITTED ? jinja_literal("") : call->parameters[0];
}

/* ---- Strings ---- */

static jinja_value filter_string(const jinja_call *call) { return jinja_to_string(call->run, call->subject); }

static jinja_value filter_safe(const jinja_call *call) {
    jinja_value string = filter_string(call);
    string.is_markup = true;
    return string;
}

static jinja_value filter_escape(const jinja_call *call) { return jinja_escape(call->run, filter_string(call)); }

static jinja_value filter_trim(const jinja_call *call) {
    const jinja_value characters = call->parameters[0];
    if (jinja_is_given(characters)) jinja_string_argument(call, characters);
    return jinja_strip(call->run, filter_string(call), characters, JINJA_BOTH_SIDES);
}

/* The variant is the recasing. */
static jinja_value filter_recase(const jinja_call *call) {
    const jinja_recasing recasing = (jinja_recasing)call->builtin->variant;
    jinja_value result = jinja_recase(call->run, filter_string(call), recasing);
    if (recasing == JINJA_TITLE_FILTER) result.is_markup = false;
    return result;
}

static jinja_value filter_replace(const jinja_call *call) {
    jinja_value string = filter_string(call);
    string.is_markup = false;
    const jinja_value old = jinja_to_string(call->run, call->parameters[0]);
    const jinja_value replacement = jinja_to_string(call->run, call->parameters[1]);
    const jinja_value count = call->parameters[2];
    const int64_t most = jinja_is_given(count) ? jinja_integer_argument(call, count, -1) : -1;
    return jinja_replace(call->run, string, jinja_bytes(old), replacement, most);
}

static jinja_value filter_format(const jinja_call *call) {
    const jinja_arguments given = call->arguments;
    if (given.positional_count && given.keyword_count)
        jinja_fail(call->run, "\"format\" takes arguments with names or without, but not both");
    jinja_value values = jinja_tuple(given.positional, given.positional_count);
    if (given.keyword_count) values = jinja_keyword_dict(call);
    return jinja_percent_format(call->run, filter_string(call), values);
}

/* An indent is given as a string, or as a number of spaces. */
static tk_bytes indent_of(const jinja_call *call, jinja_value width) {
    if (width.kind == JINJA_STRING) return jinja_bytes(width);
    const jinja_value count = jinja_integer(jinja_integer_argument(call, width, 4));
    return jinja_bytes(jinja_calculate(call->run, JINJA_MULTIPLY, jinja_literal(" "), count));
}

static jinja_value filter_indent(const jinja_call *call) {
    jinja_run *run = call->run;
    const tk_bytes indent = indent_of(call, call->parameters[0]);
    const bool indents_first = jinja_truth(call->parameters[1]);
    const bool indents_blank = jinja_truth(call->parameters[2]);
    jinja_value string = jinja_string_argument(call, call->subject);
    /* With one more line break, one that ends the string is kept. */
    jinja_add_text(run, &string, "\n");
    const jinja_value lines = jinja_split_lines(run, string, false);
    jinja_value result = jinja_substring(string, 0, 0);
    for (int64_t i = 0; i < lines.count; i++) {
        const bool is_indented = i == 0 ? indents_first : indents_blank || lines.items[i].count > 0;
        if (i > 0) jinja_add_text(run, &result, "\n");
        if (is_indented) jinja_add_bytes(run, &result, indent);
        jinja_add_string(run, &result, lines.items[i]);
    }
    return result;
}

/* This is the filter of transformers, which is Python's json.dumps. Jinja's own escapes HTML. */
static jinja_value filter_tojson(const jinja_call *call) {
    const jinja_value indent = call->parameters[1];
    const jinja_value separators = call->parameters[2];
    jinja_json_style style = {.is_ascii = jinja_truth(call->parameters[0]),
                              .sorts_keys = jinja_truth(call->parameters[3]),
                              .is_indented = jinja_is_given(indent),
                              .item_separator = {", ", 2},
                              .key_separator = {": ", 2}};
    if (style.is_indented) {
        style.indent = indent_of(call, indent);
        style.item_separator = (tk_bytes){",", 1};
    }
    if (jinja_is_given(separators)) {
        const jinja_value pair = jinja_to_list(call->run, separators);
        if (pair.count != 2) jinja_fail(call->run, "\"tojson\" takes two separators");
        style.item_separator = jinja_bytes(jinja_string_argument(call, pair.items[0]));
        style.key_separator = jinja_bytes(jinja_string_argument(call, pair.items[1]));
    }
    return jinja_to_json(call->run, call->subject, &style);
}

/* ---- Numbers ---- */

static bool is_decimal_digit(char c) { return c >= '0' && c <= '9'; }

/* The string as C would spell the number: without white space around it, or underscores between its digits. It is
 * empty if it has a character that C takes in a number and Python does not. */
static const char *number_spelling(jinja_run *run, jinja_value string) {
    const tk_bytes text = jinja_bytes(jinja_strip(run, string, jinja_none(), JINJA_BOTH_SIDES));
    char *spelling = jinja_take(run, text.count + 1, 1);
    jinja_spend(run, text.count);
    int64_t count = 0;
    for (int64_t i = 0; i < text.count; i++) {
        const char c = text.bytes[i];
        if (c & 0x80 && jinja_is_digit(jinja_character_at(text, i).code))
            jinja_fail(run, "reading a number whose digits are not ASCII is not implemented");
        const bool is_inside = i > 0 && i + 1 < text.count;
        if (c == '_' && is_inside && is_decimal_digit(text.bytes[i - 1]) && is_decimal_digit(text.bytes[i + 1]))
            continue;
        if (c == '\0' || c == 'x' || c == 'X' || c == '(') return "";
        spelling[count++] = c;
    }
    return spelling;
}

/* Python's float(value). Returns false if the value is no number, and spells none. */
static bool read_float(jinja_run *run, jinja_value value, double *real) {
    jinja_need_defined(run, value);
    if (jinja_is_number(value)) {
        *real = jinja_real(value);
        return true;
    }
    if (value.kind != JINJA_STRING) return false;
    const char *spelling = number_spelling(run, value);
    char *end;
    *real = strtod(spelling, &end);
    return *spelling && !*end;
}

static jinja_value filter_float(const jinja_call *call) {
    double real;
    if (read_float(call->run, call->subject, &real)) return jinja_float(real);
    return call->parameters[0].kind == JINJA_OMITTED ? jinja_float(0) : call->parameters[0];
}

static jinja_value filter_int(const jinja_call *call) {
    jinja_run *run = call->run;
    const jinja_value value = call->subject;
    if (jinja_is_integral(value)) return jinja_integer(value.integer);
    if (value.kind == JINJA_STRING) {
        if (jinja_integer_argument(call, call->parameters[1], 10) != 10)
            jinja_fail(run, "\"int\" is not implemented for other bases than 10");
        const char *spelling = number_spelling(run, value);
        char *end;
        errno = 0;
        const long long integer = strtoll(spelling, &end, 10);
        if (*spelling && !*end && errno) jinja_fail(run, "integers of more than 64 bits are not implemented");
        if (*spelling && !*end) return jinja_integer(integer);
    }
    double real;
    const bool is_read = read_float(run, value, &real);
    /* Jinja gives the default for the string "inf", but fails for an infinite float. */
    if (!is_read || jinja_is_nan(real) || (!jinja_is_finite(real) && value.kind == JINJA_STRING))
        return call->parameters[0].kind == JINJA_OMITTED ? jinja_integer(0) : call->parameters[0];
    if (!jinja_is_finite(real) || fabs(real) >= 0x1p63)
        jinja_fail(run, "integers of more than 64 bits are not implemented");
    return jinja_integer((int64_t)real);
}

static jinja_value number_subject(const jinja_call *call) {
    if (jinja_is_number(call->subject)) return jinja_apply_sign(call->run, JINJA_ADD, call->subject);
    jinja_need_defined(call->run, call->subject);
    jinja_fail(call->run, "\"%s\" takes a number, not %s", call->builtin->name, jinja_kind_name(call->subject));
}

static jinja_value filter_abs(const jinja_call *call) {
    const jinja_value number = number_subject(call);
    return signbit(jinja_real(number)) ? jinja_apply_sign(call->run, JINJA_SUBTRACT, number) : number;
}

/* Rounds to the nearest number with that many decimals, and a tie to the even one. */
static jinja_value round_to_nearest(jinja_run *run, jinja_value number, int decimals) {
    if (number.kind != JINJA_FLOAT || !jinja_is_finite(number.real)) return number;
    char spelling[MOST_ROUNDED_BYTES];
    jinja_spend_on_bytes(run, sizeof spelling);
    snprintf(spelling, sizeof spelling, "%.*f", decimals, number.real);
    return jinja_float(strtod(spelling, NULL));
}

static jinja_value filter_round(const jinja_call *call) {
    const jinja_value number = number_subject(call);
    const int64_t decimals = jinja_integer_argument(call, call->parameters[0], 0);
    if (decimals < 0 || decimals > MOST_ROUNDED_DIGITS)
        jinja_fail(call->run, "\"round\" is only implemented for 0 to %d decimals", MOST_ROUNDED_DIGITS);
    tk_bytes method = jinja_bytes(jinja_literal("common"));
    if (call->parameters[1].kind != JINJA_OMITTED)
        method = jinja_bytes(jinja_string_argument(call, call->parameters[1]));
    if (jinja_spells(method, "common")) return round_to_nearest(call->run, number, (int)decimals);
    if (!jinja_spells(method, "ceil") && !jinja_spells(method, "floor"))
        jinja_fail(call->run, "the method of \"round\" has to be common, ceil or floor");
    const double scale = pow(10, (double)decimals);
    const double scaled = jinja_real(number) * scale;
    if (!jinja_is_finite(scaled)) jinja_fail(call->run, "\"round\" takes a finite number");
    const double whole = jinja_spells(method, "ceil") ? ceil(scaled) : floor(scaled);
    /* Python goes by way of an integer, which has no negative zero. */
    return jinja_float(whole == 0 ? 0 : whole / scale);
}

static const jinja_builtin filters[] = {
    {"default", filter_default, .most = 2, .keywords = {"default_value", "boolean"}},
    {"d", filter_default, .most = 2, .keywords = {"default_value", "boolean"}},
    {"string", filter_string, .most = 0},
    {"safe", filter_safe, .most = 0},
    {"escape", filter_escape, .most = 0},
    {"e", filter_escape, .most = 0},
    {"trim", filter_trim, .most = 1, .keywords = {"chars"}},
    {"lower", filter_recase, .variant = JINJA_ALL_LOWER},
    {"upper", filter_recase, .variant = JINJA_ALL_UPPER},
    {"capitalize", filter_recase, .variant = JINJA_CAPITALIZED},
    {"title", filter_recase, .variant = JINJA_TITLE_FILTER},
    {"replace", filter_replace, .least = 2, .most = 3, .keywords = {"old", "new", "count"}},
    {"format", filter_format, .most = JINJA_ANY_ARGUMENTS},
    {"indent", filter_indent, .most = 3, .keywords = {"width", "first", "blank"}},
    {"tojson", filter_tojson, .most = 4, .keywords = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"float", filter_float, .most = 1, .keywords = {"default"}},
    {"int", filter_int, .most = 2, .keywords = {"default", "base"}},
    {"abs", filter_abs, .most = 0},
    {"round", filter_round, .most = 2, .keywords = {"precision", "method"}},
    {0},
};

const jinja_builtin *jinja_find_filter(tk_bytes name) {
    const jinja_builtin *filter = jinja_find_in_table(filters, name);
    return filter ? filter : jinja_find_sequence_filter(name);
}
