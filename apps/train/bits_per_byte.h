/* The held-out loss in bits for each byte of text, which does not depend on how a tokenizer cuts the text up. */
#pragma once
#include "data.h"

/* Sums over the targets that stand for text. */
typedef struct text_sums {
    tk_tokenizer *tokenizer; /* NULL if nothing tells what text the ids stand for */
    bool nul_is_end_token;   /* Tokens are bytes, and a NUL marks where a document ends. */
    double nats, bytes;
    double unknown_targets; /* whose ids the tokenizer lacks */
} text_sums;

/* Empty sums for the held-out data. */
text_sums start_text_sums(const options *o, const feeds *data);
/* Adds this rank's share of a batch. `log_probs` has those of its targets, as [samples, length]. */
void add_text_of_batch(text_sums *sums, const tk_context *tk, tk_batch batch, const float *log_probs);
/* On every rank together. Returns false if there is no figure, since the text is not known or there is none. */
bool find_bits_per_byte(const text_sums *sums, tk_context *tk, double *bits_per_byte);
