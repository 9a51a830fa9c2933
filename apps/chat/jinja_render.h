/* Runs a compiled template. jinja_render.c has the statements, and jinja_evaluate.c the expressions. */
#pragma once
#include "jinja_output.h"
#include "jinja_tree.h"

/* `slots` has the program's slot_count values, with those of its globals filled in. Only with `keeps_marks` does the
 * result have marks for generation blocks and iterations. */
jinja_output jinja_render(jinja_run *run, const jinja_program *program, jinja_value *slots, bool keeps_marks);

/* ---- What those two files share ---- */

typedef enum jinja_flow { JINJA_GOES_ON, JINJA_BREAKS, JINJA_CONTINUES } jinja_flow;

/* One run of a loop's body. */
typedef struct jinja_iteration {
    const jinja_node *target;
    int32_t message; /* the one that it is for, as in jinja_value */
    const struct jinja_iteration *outer;
} jinja_iteration;

typedef struct jinja_renderer {
    jinja_run *run;
    jinja_value *slots;
    jinja_output output;
    jinja_flow flow; /* After `break` or `continue`, no statement runs until the loop has seen this. */
    bool keeps_marks;
    jinja_iteration *iteration; /* the innermost, or NULL */
    jinja_capture *captures;
    /* A macro's variables have fixed slots, so a call puts their values aside here, in case it is recursive. */
    jinja_value *saved;
    int64_t saved_count, saved_capacity;
    int64_t calls; /* of macros so far */
} jinja_renderer;

jinja_value jinja_evaluate(jinja_renderer *r, const jinja_node *node);
/* These return the output as a string. */
jinja_value jinja_capture_scope(jinja_renderer *r, const jinja_node *block);
jinja_value jinja_call_macro(jinja_renderer *r, jinja_value macro, jinja_arguments arguments);
/* To be told of every subscript, so that a loop over indices is known to be for `messages[index]`. */
void jinja_note_subscript(jinja_renderer *r, const jinja_node *index, jinja_value item);
