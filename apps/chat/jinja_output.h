/* The text that a template puts out, and marks that say what its parts are.
 *
 * The output of a macro or a set block becomes a string first. Its marks go with that string, and are placed if it is
 * printed unchanged. */
#pragma once
#include "jinja_value.h"

typedef enum jinja_mark_kind {
    JINJA_MARK_GENERATION, /* the output of a {% generation %} block */
    JINJA_MARK_ITERATION,  /* the output of a loop's body for one of the messages */
    JINJA_MARK_PROMPT      /* a printed value that holds content of a message that is not the assistant's */
} jinja_mark_kind;

typedef struct jinja_mark {
    jinja_mark_kind kind;
    int32_t message; /* as in jinja_value */
    int64_t first, end;
    bool starts_with_prompt; /* likewise, for JINJA_MARK_PROMPT */
} jinja_mark;

/* The marks are in the order in which they end, so one that lies inside another comes before it. */
typedef struct jinja_output {
    jinja_value text;
    jinja_mark *marks;
    int64_t mark_count, mark_capacity;
} jinja_output;

typedef struct jinja_capture {
    jinja_output output;
    int generation_line; /* where it was made, while it has a generation mark and has not been printed; otherwise 0 */
    struct jinja_capture *older;
} jinja_capture;

/* Adds a string to the output, with its marks. */
void jinja_emit(jinja_run *run, jinja_output *output, jinja_value string);
/* Marks the text from `first` to its end so far. */
void jinja_add_mark(jinja_run *run, jinja_output *output, jinja_mark_kind kind, int64_t first, int32_t message);
/* The output as a string that carries its marks. If it has any, it joins the list of captures that `newest` starts. */
jinja_value jinja_captured(jinja_run *run, jinja_output output, jinja_capture **newest);
/* Fails if a generation mark in the list was never printed unchanged, so that its place is not known. */
void jinja_check_captures(jinja_run *run, const jinja_capture *newest);
