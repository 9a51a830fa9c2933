/* Finds the assistant's answers in a rendering, from the marks that the interpreter has left in it. */
#pragma once
#include "template_probe.h"

typedef struct answer_search {
    const jinja_chat_program *template;
    const turn_format *usual_formats; /* for each turn_context, when a conversation has no variables */
    chat conversation;
    const jinja_output *output;
} answer_search;

typedef struct found_answers {
    answer_span *spans;
    int64_t count;
    const char *error;
} found_answers;

/* The result lies in the arena. */
found_answers find_answers(arena *memory, answer_search search);
