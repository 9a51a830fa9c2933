/* The trainer's data and tokenizer. */
#pragma once
#include "arrow.h"
#include "chat_rows.h"
#include "learner.h"

/* In the order of --dataset_type's words, after those that are a tk_data_format. */
enum { DATASET_ARROW = TK_DATA_UINT32 + 1 };

/* A loader, and the Arrow files behind it. */
typedef struct feed {
    tk_loader *loader;
    arrow **arrows;
    int64_t count;
} feed;

typedef struct feeds {
    feed train, test;        /* Each has no loader if the run has no such data. */
    tk_tokenizer *tokenizer; /* NULL if the pretrained model's cannot be loaded */
    chats chats;
    bool has_chats; /* Some of the rows are conversations, and the encoder is open. */
} feeds;

/* Checks the data flags, and fills in what follows from them and from the tokenizer. Exits if they are wrong. */
void derive_data(options *o);
/* "1,1,1", as --train_data_weights takes it. */
const char *equal_weights(int64_t count);
/* On every rank together. Close the result, also after an error. */
feeds open_feeds(const options *o, tk_context *tk, const tk_gpt_desc *gpt);
void close_feeds(feeds f);
/* Gives the model the data's end tokens and, where that is open, a context that holds its rows. Returns the positions
 * in the longest sample. */
int64_t fit_to_data(const options *o, tk_context *tk, tk_gpt_desc *gpt, const feeds *f);
/* What tells the training data from any other. For conversations that includes their template. */
tk_loader_info training_data_of(const options *o, const feeds *f);
/* Adds the run's chat template to the files that go with its weights, unless the tokenizer's files have it. */
void carry_chat_template(const options *o, const feeds *f, tk_companions *companions);
