/* Renders a conversation with the variables that transformers gives a chat template, and with limits to fit its size.
 */
#pragma once
#include "jinja_output.h"
#include "jinja_tree.h"
#include "template.h"

typedef struct jinja_chat_program {
    const jinja_program *program;
    json special_tokens;
} jinja_chat_program;

typedef struct jinja_rendering {
    jinja_output output; /* It has marks if the conversation has `finds_answers`. */
    const char *error;
} jinja_rendering;

/* The result lies in the arena, along with all that the template computed on the way. */
jinja_rendering jinja_render_chat(const jinja_chat_program *template, arena *memory, chat conversation);
