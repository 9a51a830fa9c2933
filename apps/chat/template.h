/* Chat templates: a conversation becomes the text that a model sees, as in transformers' apply_chat_template, and the
 * assistant's answers are found in that text. */
#pragma once
#include "apps/cli/json.h"

/* It does not change once it is compiled, so threads may share one. */
typedef struct chat_template chat_template;

typedef struct compiled_template {
    const chat_template *template; /* NULL after an error */
    const char *error;             /* NULL, or such as "line 12: the filter \"foo\" is not implemented" */
} compiled_template;

/* Compiles a template's Jinja source. `special_tokens` is an object such as {"bos_token": "<s>"}, whose members every
 * rendering gets as variables. It has to last as long as the result, which lies in the arena. */
compiled_template compile_chat_template(arena *memory, tk_bytes source, json special_tokens);

typedef struct chat {
    json messages;              /* an array of objects, each with a "role" */
    json tools;                 /* optional */
    json variables;             /* optional: an object of further variables, such as enable_thinking */
    bool add_generation_prompt; /* The text ends with the header of an answer that is still to come. */
    bool finds_answers;
} chat;

/* Bytes `first` to end - 1 of a rendering, which the model has to produce for the message of that number. */
typedef struct answer_span {
    int64_t first, end;
    int64_t message;
} answer_span;

typedef struct rendered_chat {
    tk_bytes text;
    /* With `finds_answers`: the assistant's turns, in order, each from after its header to its end. A message may have
     * several. They are what {% generation %} marks, if the template uses that. */
    const answer_span *answers;
    int64_t answer_count;
    const char *error; /* NULL, or such as "line 3: the template says: roles must alternate" */
} rendered_chat;

/* The result lies in the arena. */
rendered_chat render_chat(const chat_template *template, arena *memory, chat conversation);
