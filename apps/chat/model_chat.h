/* Finds a model's chat template, and the special tokens that templates use as variables. */
#pragma once
#include "apps/cli/json.h"

#define CHAT_TEMPLATE_HELP \
    "the chat template: a Jinja file, a model to take it from, or the built-in chatml or plain [the model's own]"
#define CHAT_TEMPLATE_KWARGS_HELP "variables for the template, such as '{\"enable_thinking\": false}'"
#define NO_CHAT_TEMPLATE \
    "the model has no chat template: give it one with --chat_template, such as --chat_template plain"

/* Where to look. Each is optional. */
typedef struct chat_request {
    const char *given;     /* --chat_template */
    const char *variables; /* --chat_template_kwargs */
    const char *tokenizer; /* its path */
    const char *base;      /* a folder to look in if the tokenizer has no template */
    const char *end_token; /* the text of eos_token, in place of the tokenizer's */
} chat_request;

typedef struct model_chat {
    const char *source; /* of the template; NULL if there is none */
    const char *origin; /* where that is from, for messages */
    bool is_tokenizers; /* It is in the tokenizer's own files, and so goes wherever those do. */
    json variables;     /* the special tokens, and those of the request */
    uint64_t hash;      /* of the source, and of the variables of the request */
    const char *error;  /* why the files could not be read */
} model_chat;

/* The result lies in the arena. A request that is itself wrong is a usage error. */
model_chat find_model_chat(arena *memory, chat_request request, tk_tokenizer *tokenizer);
/* FNV-1a of the bytes, continued from an earlier hash or from 0. */
uint64_t hash_bytes(uint64_t hash, tk_bytes bytes);
