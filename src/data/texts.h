/* The texts of a dataset, for a program that needs them unencoded, such as one that trains a tokenizer. */
#pragma once
#include "data/loader.h"

/* BEGIN PUBLIC */
/* Gives `take` the texts that tk_load would encode, in order: each file of plain text, each document, and each prompt
 * joined to its completion. Empty ones are left out, nothing is cached, and token ids are an error. An error that
 * `take` sets on the context ends the reading.
 *
 * A long text comes in pieces of about 64 KiB. They end between the words of desc.tokenizer, or anywhere if there is
 * none. So tk_split_words finds the same words in the pieces as in the whole, unless it puts a space before each text.
 *
 * The data is that of desc.path, without `datasets` or `held_out`. The options about samples, batches and ids do not
 * apply. `progress` is called on this rank alone. The result has only `format`, `files` and `files_left_out`. */
TK_API tk_loader_info tk_read_texts(tk_context *tk, tk_loader_desc desc, tk_text_fn take, void *user);
/* END PUBLIC */
