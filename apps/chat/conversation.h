/* Reads a row of a dataset as a conversation in the form that chat templates take, whichever form it was saved in:
 * `messages`, ShareGPT, a prompt and a completion that are lists of messages, or a question and its answer as Alpaca
 * and many tables have them. */
#pragma once
#include "apps/cli/json.h"

/* The columns that the user has named. Each is optional. */
typedef struct column_names {
    const char *messages, *prompt, *completion;
} column_names;

typedef enum row_form {
    NO_CONVERSATION,
    MESSAGE_LIST,    /* one column has all the messages */
    MESSAGE_LISTS,   /* the prompt and the completion are each a list of them */
    INSTRUCTION,     /* Alpaca's columns, or two that the user has named */
    QUESTION,        /* another usual pair of names */
    PLAIN_COMPLETION /* "prompt" and "completion" as texts, which by default are joined with no template */
} row_form;

typedef struct conversation {
    json messages;    /* Each has a "role" in the usual spelling, and a "content" that is a string. */
    bool *trained;    /* for each message, whether it is an answer to learn */
    bool has_weights; /* The row itself has marked an answer as one not to learn. */
    json tools;       /* optional */
    json variables;   /* optional: the row's chat_template_kwargs */
    const char *error;
} conversation;

row_form form_of_row(json row, column_names names);
/* The result lies in the arena. */
conversation conversation_of_row(arena *memory, json row, row_form form, column_names names);
/* The columns with a text that conversation_of_row passes over in a row of a question and its answer, as a list for a
 * message; NULL if there are none. */
const char *unused_columns(arena *memory, json row, column_names names);
/* A message with that role and text. */
json new_message(arena *memory, const char *role, tk_bytes content);
/* The column with one of these names, such as "system|system_prompt", however a header spells it, as
 * in "System Prompt (optional)". The first name wins, and a column that is null does not count. */
json find_column(json row, const char *names);
