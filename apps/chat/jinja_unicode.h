/* Characters as Python's strings know them, over UTF-8. Any bytes are accepted: one that is not valid UTF-8 reads as a
 * character of its own. */
#pragma once
#include "trainkit.h"

enum {
    JINJA_INVALID_BYTE = 0xDC00, /* A byte that is not UTF-8 reads as this surrogate plus its value, as in Python. */
    JINJA_MOST_CASE_CHARACTERS = 3
};

typedef struct jinja_character {
    int32_t code;
    int size; /* in bytes */
} jinja_character;

typedef enum jinja_case { JINJA_LOWER, JINJA_UPPER, JINJA_TITLE } jinja_case;

/* The character that starts at byte `at`, and the one that ends before it. There has to be one. */
jinja_character jinja_character_at(tk_bytes text, int64_t at);
jinja_character jinja_character_before(tk_bytes text, int64_t at);
/* Writes a character's 1 to 4 bytes, and returns their number. */
int jinja_encode(char *to, int32_t code);

/* These four are Python's isspace, isprintable, isdigit, and the line breaks of splitlines. */
bool jinja_is_space(int32_t code);
bool jinja_is_printable(int32_t code);
bool jinja_is_digit(int32_t code);
bool jinja_is_line_break(int32_t code);
/* Whether it is a letter that has a case. */
bool jinja_is_cased(int32_t code);

/* Writes what the character at byte `at` becomes in that case, and returns the number of characters. It needs the text,
 * because a Greek sigma has another small form at the end of a word. */
int jinja_change_case(tk_bytes text, int64_t at, jinja_case wanted, int32_t becomes[JINJA_MOST_CASE_CHARACTERS]);

/* The first place from `at` on where there is no white space, or the text's end. */
int64_t jinja_skip_space(tk_bytes text, int64_t at);
tk_bytes jinja_without_trailing_space(tk_bytes text);

/* Bytes `first` to end - 1. */
static inline tk_bytes jinja_between(tk_bytes text, int64_t first, int64_t end) {
    return (tk_bytes){text.bytes + first, end - first};
}

bool jinja_starts_with(tk_bytes text, tk_bytes start);
bool jinja_ends_with(tk_bytes text, tk_bytes end);
bool jinja_spells(tk_bytes text, const char *string);
