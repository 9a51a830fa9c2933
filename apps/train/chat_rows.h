/* Gives the loader the rows of a dataset that are conversations, and leaves all other rows to it. */
#pragma once
#include "apps/chat/encode.h"
#include "options.h"

/* What the datasets of one rank share. It starts as {o, tokenizer}. */
typedef struct chats {
    const options *o;
    tk_tokenizer *tokenizer;
    arena memory;
    bool is_open; /* The encoder is opened only when it is needed, so a template never stops a run on other data. */
    chat_encoder encoder;
} chats;

/* One dataset's reader. It starts as {all}. */
typedef struct chat_rows {
    chats *all;
    bool has_begun;
    row_form form; /* of the first row, which decides whether the dataset is one of conversations */
    arena memory;  /* of the latest row */
} chat_rows;

/* Checks the flags of conversations, and finds the template. The tokenizer may be NULL. */
void derive_chat(options *o, tk_tokenizer *tokenizer);
/* Lets the reader see the dataset's lines during tk_load. Clear its arena after that. */
void offer_chat_rows(chat_rows *rows, tk_dataset *dataset);
const chat_encoder *encoder_of(chats *all);
