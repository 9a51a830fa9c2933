/* Turns the flags into the description of a model. See model.c. */
#pragma once
#include "options.h"

/* The choices of --model_type and of --activation, as "a|b|c". */
const char *family_words(void);
const char *activation_words(void);
/* In the order of tk_init_method. */
#define INIT_WORDS                                                                                               \
    "normal|scaled_normal|single_residual_scaled_normal|small_init|wang_init|xavier_normal|xavier_uniform|zero|" \
    "nanochat"

/* The family's preset or the pretrained model, as the flags change it. It exits if they contradict its weights. */
tk_gpt_desc model_of(const options *o, tk_context *tk);
/* Why a Hugging Face folder cannot hold the model, or NULL. */
const char *export_problem_of(tk_gpt_desc gpt);
/* Adds a token to the model's end tokens, unless it is negative or is one already. */
void add_end_token(tk_gpt_desc *gpt, int64_t id);

/* The positions in a sample that is taken from a stream of tokens. It is --max_context_width if that is given. */
int64_t stream_window(const options *o, const tk_gpt_desc *gpt);
/* The most positions that a row of a dataset may keep. It too is --max_context_width if that is given. */
int64_t longest_row(const options *o, const tk_gpt_desc *gpt);
/* Whether the model is new, and nothing has set its context, which can then grow to hold the longest row. */
bool context_follows_rows(const options *o);
