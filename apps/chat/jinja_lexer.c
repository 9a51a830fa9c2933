/* The lexer, with the two settings that transformers gives Jinja. With trim_blocks, a {% %} tag or a comment removes
 * the line break after it. With lstrip_blocks, it removes the white space before it if that starts a line. Inside a
 * tag's edge, a - removes all white space on that side, and a + removes none. */
#include "jinja_lexer.h"

#include "jinja_string.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct lexer {
    jinja_run *run;
    tk_bytes source;
    int64_t at;
    int64_t counted; /* The run's line is that of this place. */
    jinja_token *tokens;
    int64_t count, capacity;
} lexer;

/* The byte at that place, or NUL outside the source. */
static char byte_at(const lexer *l, int64_t at) {
    if (at < 0 || at >= l->source.count) return '\0';
    return l->source.bytes[at];
}

static bool is_one_of(char c, const char *set) { return c && strchr(set, c); }

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

static bool starts_name(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

static bool comes_at(const lexer *l, int64_t at, const char *word) {
    return jinja_starts_with(jinja_between(l->source, at, l->source.count), jinja_bytes(jinja_literal(word)));
}

static int64_t find(const lexer *l, const char *word, int64_t from) {
    return jinja_find(l->run, l->source, jinja_bytes(jinja_literal(word)), from);
}

static void count_lines(lexer *l) {
    for (; l->counted < l->at; l->counted++)
        if (l->source.bytes[l->counted] == '\n') l->run->line++;
}

static void add_token(lexer *l, jinja_token_kind kind, jinja_value value) {
    /* Threads share the template's strings, so nothing may be added to them in place. */
    value.buffer = NULL;
    l->tokens = jinja_grow(l->run, l->tokens, &l->capacity, l->count + 1, sizeof *l->tokens);
    l->tokens[l->count++] = (jinja_token){kind, l->run->line, value};
}

/* ---- Strings and numbers ---- */

static int digit_value(char c) {
    if (is_digit(c)) return c - '0';
    if (c >= 'a' && c <= 'f') return c - 'a' + 10;
    if (c >= 'A' && c <= 'F') return c - 'A' + 10;
    return 16;
}

static int32_t take_code(lexer *l, int base, int least_digits, int most_digits) {
    int64_t code = 0;
    int digits = 0;
    for (; digits < most_digits && digit_value(byte_at(l, l->at)) < base; digits++)
        code = code * base + digit_value(byte_at(l, l->at++));
    if (digits < least_digits) jinja_fail(l->run, "an escape lacks its hexadecimal digits");
    if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
        jinja_fail(l->run, "an escape is half of a surrogate pair, or no character at all");
    return (int32_t)code;
}

/* Reads what follows a backslash, as Python does. */
static void take_escape(lexer *l, jinja_value *string) {
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char letter = byte_at(l, l->at);
    if (letter == 'N' || letter & 0x80) jinja_fail(l->run, "a string has an escape that is not implemented");
    if (letter == '\n') {
        l->at++;
    } else if (is_one_of(letter, letters)) {
        l->at++;
        jinja_add_character(l->run, string, meanings[strchr(letters, letter) - letters]);
    } else if (is_one_of(letter, "xuU")) {
        l->at++;
        int digits = 2;
        if (letter == 'u') digits = 4;
        if (letter == 'U') digits = 8;
        jinja_add_character(l->run, string, take_code(l, 16, digits, digits));
    } else if (digit_value(letter) < 8) {
        jinja_add_character(l->run, string, take_code(l, 8, 1, 3));
    } else {
        jinja_add_text(l->run, string, "\\");
    }
}

static void take_string(lexer *l) {
    const char quote = l->source.bytes[l->at++];
    jinja_value string = jinja_literal("");
    for (;;) {
        const int64_t start = l->at;
        while (l->at < l->source.count && byte_at(l, l->at) != quote && byte_at(l, l->at) != '\\') l->at++;
        if (l->at == l->source.count) jinja_fail(l->run, "a string does not end");
        jinja_add_bytes(l->run, &string, jinja_between(l->source, start, l->at));
        if (l->source.bytes[l->at++] == quote) break;
        take_escape(l, &string);
    }
    add_token(l, JINJA_TOKEN_STRING, string);
}

/* Copies digits, which single underscores may separate. */
static void take_digits(lexer *l, jinja_value *spelling, int base) {
    for (;;) {
        const int64_t next = byte_at(l, l->at) == '_' ? l->at + 1 : l->at;
        if (digit_value(byte_at(l, next)) >= base) return;
        jinja_add_character(l->run, spelling, byte_at(l, next));
        l->at = next + 1;
    }
}

/* Moves past 0b, 0o or 0x if one comes next, and returns the number's base. */
static int take_base(lexer *l) {
    const char letter = byte_at(l, l->at + 1);
    int base = 10;
    if (is_one_of(letter, "bB")) base = 2;
    if (is_one_of(letter, "oO")) base = 8;
    if (is_one_of(letter, "xX")) base = 16;
    if (base == 10 || byte_at(l, l->at) != '0' || digit_value(byte_at(l, l->at + 2)) >= base) return 10;
    l->at += 2;
    return base;
}

/* Copies a fraction and an exponent, and returns whether there was either. */
static bool take_rest_of_float(lexer *l, jinja_value *spelling) {
    const int64_t start = l->at;
    if (byte_at(l, l->at) == '.' && is_digit(byte_at(l, l->at + 1))) {
        jinja_add_character(l->run, spelling, byte_at(l, l->at++));
        take_digits(l, spelling, 10);
    }
    const int64_t exponent = l->at + (is_one_of(byte_at(l, l->at + 1), "+-") ? 2 : 1);
    if (is_one_of(byte_at(l, l->at), "eE") && is_digit(byte_at(l, exponent))) {
        jinja_add_bytes(l->run, spelling, jinja_between(l->source, l->at, exponent));
        l->at = exponent;
        take_digits(l, spelling, 10);
    }
    return l->at > start;
}

static void take_number(lexer *l) {
    /* In items.0.1 the numbers are two indices. */
    const bool is_index = byte_at(l, l->at - 1) == '.';
    const int base = take_base(l);
    jinja_value spelling = jinja_literal("");
    take_digits(l, &spelling, base);
    const bool is_float = base == 10 && !is_index && take_rest_of_float(l, &spelling);
    jinja_add_character(l->run, &spelling, '\0');
    if (is_float) {
        add_token(l, JINJA_TOKEN_NUMBER, jinja_float(strtod(spelling.bytes, NULL)));
        return;
    }
    errno = 0;
    const long long integer = strtoll(spelling.bytes, NULL, base);
    if (errno) jinja_fail(l->run, "integers of more than 64 bits are not implemented");
    if (base == 10 && integer != 0 && spelling.bytes[0] == '0') jinja_fail(l->run, "an integer starts with a zero");
    add_token(l, JINJA_TOKEN_NUMBER, jinja_integer(integer));
}

/* ---- Tags ---- */

static void take_name(lexer *l) {
    const int64_t start = l->at;
    while (starts_name(byte_at(l, l->at)) || is_digit(byte_at(l, l->at))) l->at++;
    add_token(l, JINJA_TOKEN_NAME, jinja_string(jinja_between(l->source, start, l->at)));
}

static void take_symbol(lexer *l) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">=", NULL};
    int64_t size = is_one_of(byte_at(l, l->at), "+-*/%~[](){}<>=.:|,") ? 1 : 0;
    for (int i = 0; pairs[i]; i++)
        if (comes_at(l, l->at, pairs[i])) size = 2;
    if (size == 0) {
        const int64_t end = l->at + jinja_character_at(l->source, l->at).size;
        jinja_fail(l->run, "unexpected character \"%s\"", jinja_excerpt(l->run, jinja_between(l->source, l->at, end)));
    }
    add_token(l, JINJA_TOKEN_SYMBOL, jinja_string(jinja_between(l->source, l->at, l->at + size)));
    l->at += size;
}

/* Moves past the tag's end, and the white space that it removes, if that comes next. */
static bool take_tag_end(lexer *l, const char *closing) {
    const bool is_output = closing[0] == '}';
    const char sign = byte_at(l, l->at);
    const bool has_sign = sign == '-' || (sign == '+' && !is_output);
    if (!comes_at(l, l->at + has_sign, closing)) return false;
    l->at += has_sign + 2;
    if (sign == '-') l->at = jinja_skip_space(l->source, l->at);
    if (!has_sign && !is_output && byte_at(l, l->at) == '\n') l->at++;
    return true;
}

static void take_tag(lexer *l, const char *opening, const char *closing) {
    const int first_line = l->run->line;
    add_token(l, JINJA_TOKEN_SYMBOL, jinja_literal(opening));
    int64_t open_braces = 0; /* of dicts, inside which }} does not end the tag */
    for (;;) {
        l->at = jinja_skip_space(l->source, l->at);
        count_lines(l);
        if (l->at == l->source.count) {
            l->run->line = first_line;
            jinja_fail(l->run, "\"%s\" has no \"%s\"", opening, closing);
        }
        if (open_braces == 0 && take_tag_end(l, closing)) break;
        const char next = byte_at(l, l->at);
        if (next == '{') open_braces++;
        if (next == '}' && --open_braces < 0) jinja_fail(l->run, "unexpected \"}\"");
        if (is_digit(next)) {
            take_number(l);
        } else if (starts_name(next)) {
            take_name(l);
        } else if (next == '"' || next == '\'') {
            take_string(l);
        } else {
            take_symbol(l);
        }
    }
    add_token(l, JINJA_TOKEN_SYMBOL, jinja_literal(closing));
}

static void skip_comment(lexer *l) {
    const int64_t end = find(l, "#}", l->at);
    if (end < 0) jinja_fail(l->run, "a comment does not end");
    const bool has_sign = end > l->at && is_one_of(byte_at(l, end - 1), "-+");
    l->at = end - has_sign;
    take_tag_end(l, "#}");
}

/* The place after the tag's opening at `tag`, with its sign. */
static int64_t inside_of(const lexer *l, int64_t tag) { return tag + (is_one_of(byte_at(l, tag + 2), "-+") ? 3 : 2); }

/* Adds the text up to the tag at `tag`, without the white space that the tag removes, and moves to the tag. */
static void take_text(lexer *l, int64_t tag) {
    const tk_bytes whole = jinja_between(l->source, l->at, tag);
    const char sign = byte_at(l, tag + 2);
    const int64_t space_start = l->at + jinja_without_trailing_space(whole).count;
    int64_t end = tag;
    if (sign == '-') {
        end = space_start;
    } else if (sign != '+' && is_one_of(byte_at(l, tag + 1), "%#")) {
        int64_t line_start = tag;
        while (line_start > space_start && byte_at(l, line_start - 1) != '\n') line_start--;
        if (line_start == 0 || byte_at(l, line_start - 1) == '\n') end = line_start;
    }
    count_lines(l);
    if (end > l->at) add_token(l, JINJA_TOKEN_TEXT, jinja_string(jinja_between(l->source, l->at, end)));
    l->at = tag;
    count_lines(l);
}

/* If the {% at `tag` holds only that word, the place of its end, with the sign. Otherwise -1. */
static int64_t end_of_word_tag(const lexer *l, int64_t tag, const char *word) {
    const int64_t start = jinja_skip_space(l->source, inside_of(l, tag));
    if (!comes_at(l, start, word)) return -1;
    const int64_t end = jinja_skip_space(l->source, start + (int64_t)strlen(word));
    return comes_at(l, end + is_one_of(byte_at(l, end), "-+"), "%}") ? end : -1;
}

/* From the end of a {% raw %} tag on, everything up to {% endraw %} is text. */
static void take_raw(lexer *l) {
    if (byte_at(l, l->at) == '+') jinja_fail(l->run, "unexpected \"+\"");
    /* This is the one tag that keeps the line break after it. */
    l->at = byte_at(l, l->at) == '-' ? jinja_skip_space(l->source, l->at + 3) : l->at + 2;
    int64_t tag = find(l, "{%", l->at);
    while (tag >= 0 && end_of_word_tag(l, tag, "endraw") < 0) tag = find(l, "{%", tag + 2);
    if (tag < 0) jinja_fail(l->run, "\"raw\" has no \"endraw\"");
    take_text(l, tag);
    l->at = end_of_word_tag(l, tag, "endraw");
    take_tag_end(l, "%}");
}

/* The place of the next tag or comment, or the source's end. */
static int64_t next_tag(const lexer *l) {
    int64_t at = l->at;
    while (at < l->source.count && (byte_at(l, at) != '{' || !is_one_of(byte_at(l, at + 1), "{%#"))) at++;
    return at;
}

/* A copy in which every line break is \n, and that lacks one at its end. */
static tk_bytes with_plain_line_breaks(jinja_run *run, tk_bytes source) {
    char *copy = jinja_take(run, source.count + 1, 1);
    int64_t count = 0;
    for (int64_t i = 0; i < source.count; i++) {
        if (source.bytes[i] == '\n' && i > 0 && source.bytes[i - 1] == '\r') continue;
        copy[count] = source.bytes[i];
        if (copy[count] == '\r') copy[count] = '\n';
        count++;
    }
    if (count > 0 && copy[count - 1] == '\n') count--;
    return (tk_bytes){copy, count};
}

const jinja_token *jinja_tokenize(jinja_run *run, tk_bytes source) {
    lexer l = {.run = run, .source = with_plain_line_breaks(run, source)};
    run->line = 1;
    for (;;) {
        const int64_t tag = next_tag(&l);
        take_text(&l, tag);
        if (tag == l.source.count) break;
        const char kind = byte_at(&l, tag + 1);
        const int64_t end_of_raw_tag = kind == '%' ? end_of_word_tag(&l, tag, "raw") : -1;
        l.at = inside_of(&l, tag);
        if (end_of_raw_tag >= 0) {
            l.at = end_of_raw_tag;
            take_raw(&l);
        } else if (kind == '%') {
            take_tag(&l, "{%", "%}");
        } else if (kind == '{') {
            take_tag(&l, "{{", "}}");
        } else {
            skip_comment(&l);
        }
    }
    add_token(&l, JINJA_TOKEN_END, jinja_literal(""));
    return l.tokens;
}
