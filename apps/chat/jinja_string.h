/* What operators, filters and methods do with strings. Places are in bytes, unless they are said to be characters. */
#pragma once
#include "jinja_value.h"

typedef enum jinja_side { JINJA_LEFT = 1, JINJA_RIGHT = 2, JINJA_BOTH_SIDES = 3 } jinja_side;

typedef enum jinja_recasing {
    JINJA_ALL_LOWER,
    JINJA_ALL_UPPER,
    JINJA_CAPITALIZED,
    JINJA_TITLE_METHOD, /* A word starts after anything that has no case. */
    JINJA_TITLE_FILTER  /* A word starts after white space, a hyphen or an opening bracket. */
} jinja_recasing;

/* Bytes `first` to end - 1. Like the other results here, it is markup or from the prompt if the string is. */
jinja_value jinja_substring(jinja_value string, int64_t first, int64_t end);
int64_t jinja_count_characters(jinja_run *run, tk_bytes text);
/* The place that is `characters` further on from `at`, or back if that is negative. It is -1 beyond either end. */
int64_t jinja_move(jinja_run *run, tk_bytes text, int64_t at, int64_t characters);

/* The first place from `from` on where the part starts, and the last place of all. Each is -1 if there is none. */
int64_t jinja_find(jinja_run *run, tk_bytes text, tk_bytes part, int64_t from);
int64_t jinja_find_last(jinja_run *run, tk_bytes text, tk_bytes part);

/* Without those characters at its sides, or without white space if `characters` is not a string. */
jinja_value jinja_strip(jinja_run *run, jinja_value string, jinja_value characters, jinja_side sides);
/* A negative `most` replaces every occurrence. */
jinja_value jinja_replace(jinja_run *run, jinja_value string, tk_bytes old, jinja_value replacement, int64_t most);
jinja_value jinja_split_lines(jinja_run *run, jinja_value string, bool keeps_breaks);
jinja_value jinja_recase(jinja_run *run, jinja_value string, jinja_recasing recasing);
/* The string as markup, with HTML's five special characters escaped unless it is markup already. */
jinja_value jinja_escape(jinja_run *run, jinja_value string);
