/* Turns conversations into a model's tokens, with its template and its tokenizer. */
#pragma once
#include "conversation.h"
#include "model_chat.h"
#include "template.h"

typedef struct chat_encoder {
    const chat_template *template;
    const char *origin; /* of the template, for messages */
    tk_tokenizer *tokenizer;
    const char *error; /* why the template cannot be used at all */

    /* What trial conversations have shown of the template. */
    int32_t turn_end;        /* the token that ends an answer, or -1 */
    const char *untrainable; /* why its answers cannot be learned, or NULL */
    bool shows_system, shows_later_system, shows_tools, shows_results;
    bool shows_developer;      /* Otherwise such a message becomes a system prompt. */
    bool takes_text_arguments; /* It wants a tool call's arguments as JSON text, and not as an object. */
    bool takes_null_content;   /* It shows a tool call only if the message's content is null. */
} chat_encoder;

/* Compiles the template and tries it out. The result lies in the arena, and uses the tokenizer. */
chat_encoder open_chat_encoder(arena *memory, const model_chat *found, tk_tokenizer *tokenizer);

/* A row whose targets are the answers to learn or, with `all_tokens`, everything. The result lies in the arena. */
tk_data_record encode_conversation(const chat_encoder *encoder, arena *memory, conversation c, bool all_tokens);
/* The tokens that ask for the next answer. The record has no labels. */
tk_data_record encode_chat_prompt(const chat_encoder *encoder, arena *memory, json messages);
