/* Python's two ways to fill in a format: the % operator, and the method `format`. */
#include "jinja_print.h"

#include "jinja_string.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MOST_FIELD_NUMBER = 500, MOST_NUMBER_BYTES = 1024 };

typedef struct formatter {
    jinja_run *run;
    tk_bytes format;
    int64_t at;
    jinja_value text;
} formatter;

static formatter start_formatting(jinja_run *run, jinja_value format) {
    if (format.is_markup) jinja_fail(run, "a format that has been marked as safe is not implemented");
    formatter f = {.run = run, .format = jinja_bytes(format), .text = jinja_literal("")};
    f.text.is_from_prompt = format.is_from_prompt;
    return f;
}

/* The next byte, or NUL at the end. */
static char peek(const formatter *f) {
    if (f->at == f->format.count) return '\0';
    return f->format.bytes[f->at];
}

static bool is_one_of(char c, const char *set) { return c && strchr(set, c); }

static bool take(formatter *f, char wanted) {
    if (peek(f) != wanted) return false;
    f->at++;
    return true;
}

/* Moves up to the next of those bytes, or to the end, and returns what it has passed. */
static tk_bytes take_until(formatter *f, const char *stops) {
    const int64_t start = f->at;
    while (f->at < f->format.count && !is_one_of(peek(f), stops)) f->at++;
    jinja_spend_on_bytes(f->run, f->at - start);
    return jinja_between(f->format, start, f->at);
}

static int take_number(formatter *f) {
    int number = 0;
    while (is_one_of(peek(f), "0123456789")) {
        jinja_spend(f->run, 1);
        number = 10 * number + (f->format.bytes[f->at++] - '0');
        if (number > MOST_FIELD_NUMBER)
            jinja_fail(f->run, "a number above %d in a format is not implemented", MOST_FIELD_NUMBER);
    }
    return number;
}

/* ---- The % operator ---- */

/* What follows a %, such as -8.3f. */
typedef struct conversion {
    bool aligns_left, pads_with_zeros;
    const char *plus; /* what goes before a number that is not negative */
    int width;
    int precision; /* -1 if there is none */
    char letter;
} conversion;

static conversion take_conversion(formatter *f) {
    conversion c = {.plus = "", .precision = -1};
    while (is_one_of(peek(f), "-0+ ")) {
        jinja_spend(f->run, 1);
        const char flag = f->format.bytes[f->at++];
        if (flag == '-') c.aligns_left = true;
        if (flag == '0') c.pads_with_zeros = true;
        if (flag == '+') c.plus = "+";
        if (flag == ' ' && !*c.plus) c.plus = " ";
    }
    c.width = take_number(f);
    if (take(f, '.')) c.precision = take_number(f);
    c.letter = peek(f);
    if (!is_one_of(c.letter, "srdixfeg"))
        jinja_fail(f->run, "of the conversions in a format, only %%s, r, d, i, x, f, e and g are implemented");
    f->at++;
    return c;
}

static void add_padding(formatter *f, const char *pad, int64_t count) {
    for (int64_t i = 0; i < count; i++) jinja_add_text(f->run, &f->text, pad);
}

static void add_padded(formatter *f, conversion c, const char *sign, jinja_value body) {
    const int64_t padding = c.width - (int64_t)strlen(sign) - jinja_count_characters(f->run, jinja_bytes(body));
    if (!c.aligns_left && !c.pads_with_zeros) add_padding(f, " ", padding);
    jinja_add_text(f->run, &f->text, sign);
    if (!c.aligns_left && c.pads_with_zeros) add_padding(f, "0", padding);
    jinja_add_string(f->run, &f->text, body);
    if (c.aligns_left) add_padding(f, " ", padding);
}

static void convert_to_text(formatter *f, conversion c, jinja_value value) {
    jinja_value body = jinja_literal("");
    if (c.letter == 'r') {
        jinja_add_repr(f->run, &body, value);
    } else {
        body = jinja_to_string(f->run, value);
    }
    const int64_t end = c.precision < 0 ? -1 : jinja_move(f->run, jinja_bytes(body), 0, c.precision);
    if (end >= 0) body.count = end;
    c.pads_with_zeros = false;
    add_padded(f, c, "", body);
}

static void convert_number(formatter *f, conversion c, jinja_value value) {
    const bool is_finite = jinja_is_number(value) && jinja_is_finite(jinja_real(value));
    if (!is_finite || (c.letter == 'x' && !jinja_is_integral(value)))
        jinja_fail(f->run, "%%%c cannot print %s", c.letter, jinja_kind_name(value));
    jinja_spend_on_bytes(f->run, MOST_NUMBER_BYTES);
    char digits[MOST_NUMBER_BYTES];
    double real = jinja_real(value);
    if (is_one_of(c.letter, "feg")) {
        const char format[] = {'%', '.', '*', c.letter, '\0'};
        snprintf(digits, sizeof digits, format, c.precision, fabs(real));
    } else if (jinja_is_integral(value)) {
        const unsigned long long bits = (unsigned long long)value.integer;
        const unsigned long long magnitude = value.integer < 0 ? -bits : bits;
        const int least_digits = c.precision < 1 ? 1 : c.precision;
        snprintf(digits, sizeof digits, c.letter == 'x' ? "%.*llx" : "%.*llu", least_digits, magnitude);
    } else {
        real = fabs(real) < 1 ? 0 : trunc(real);
        snprintf(digits, sizeof digits, "%0*.0f", c.precision, fabs(real));
    }
    add_padded(f, c, signbit(real) ? "-" : c.plus, jinja_literal(digits));
}

/* The value that %(name)s stands for. */
static jinja_value take_named_value(formatter *f, jinja_value values) {
    const tk_bytes name = take_until(f, ")");
    const jinja_value *found = NULL;
    if (take(f, ')') && values.kind == JINJA_DICT) found = jinja_dict_find(f->run, values.dict, jinja_string(name));
    if (!found) jinja_fail(f->run, "a format has no value for \"%s\"", jinja_excerpt(f->run, name));
    return *found;
}

jinja_value jinja_percent_format(jinja_run *run, jinja_value format, jinja_value values) {
    formatter f = start_formatting(run, format);
    const jinja_value positional = values.kind == JINJA_TUPLE ? values : jinja_tuple(&values, 1);
    int64_t used = 0;
    while (f.at < f.format.count) {
        jinja_add_bytes(run, &f.text, take_until(&f, "%"));
        if (!take(&f, '%')) break;
        if (take(&f, '%')) {
            jinja_add_text(run, &f.text, "%");
            continue;
        }
        jinja_value value;
        if (take(&f, '(')) {
            value = take_named_value(&f, values);
            used = positional.count;
        } else if (used < positional.count) {
            value = positional.items[used++];
        } else {
            jinja_fail(run, "a format has more fields than values");
        }
        const conversion c = take_conversion(&f);
        if (is_one_of(c.letter, "sr")) {
            convert_to_text(&f, c, value);
        } else {
            convert_number(&f, c, value);
        }
    }
    /* Python takes whatever has subscripts for a table of named values, which need not be used. */
    const bool has_subscripts = values.kind == JINJA_DICT || values.kind == JINJA_LIST || values.kind == JINJA_RANGE ||
                                values.kind == JINJA_UNDEFINED;
    if (used < positional.count && !has_subscripts) jinja_fail(run, "a format has more values than fields");
    return f.text;
}

/* ---- The method ---- */

typedef struct field_values {
    jinja_value positional;
    const jinja_dict *keywords;
    int64_t unnumbered_fields;
    bool has_numbered_field;
} field_values;

/* Reads a field after its opening brace, and returns its value. */
static jinja_value take_field(formatter *f, field_values *values) {
    const jinja_value *found = NULL;
    int64_t number = -1;
    if (peek(f) == '}') {
        number = values->unnumbered_fields++;
    } else if (is_one_of(peek(f), "0123456789")) {
        number = take_number(f);
        values->has_numbered_field = true;
    } else {
        found = jinja_dict_find(f->run, values->keywords, jinja_string(take_until(f, "{}:!.[")));
    }
    if (!take(f, '}')) jinja_fail(f->run, "of the fields in a format, only {}, {0} and {name} are implemented");
    if (values->has_numbered_field && values->unnumbered_fields)
        jinja_fail(f->run, "a format has fields with numbers and fields without");
    if (number >= 0 && number < values->positional.count) found = &values->positional.items[number];
    if (!found) jinja_fail(f->run, "a format has no value for one of its fields");
    return *found;
}

jinja_value jinja_brace_format(jinja_run *run, jinja_value format, jinja_value positional, const jinja_dict *keywords) {
    formatter f = start_formatting(run, format);
    field_values values = {.positional = positional, .keywords = keywords};
    for (;;) {
        jinja_add_bytes(run, &f.text, take_until(&f, "{}"));
        if (f.at == f.format.count) return f.text;
        const char brace = f.format.bytes[f.at++];
        if (take(&f, brace)) {
            jinja_add_character(run, &f.text, brace);
        } else if (brace == '{') {
            jinja_add_string(run, &f.text, jinja_to_string(run, take_field(&f, &values)));
        } else {
            jinja_fail(run, "a format has a single }");
        }
    }
}
