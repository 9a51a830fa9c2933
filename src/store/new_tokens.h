/* Adding tokens to a model's tokenizer. */
#pragma once
#include "context/ranks.h"
#include "store/companions.h"
#include "text/tokenizer.h"

/* BEGIN PUBLIC */
/* Adds special tokens to the companions' tokenizer.json, and returns their ids. `tokenizer` has to have been loaded
 * from that file, and stays as it is. A text that is a token already is an error. Give the ids to
 * tk_hf_load_adding_tokens, for a model with room for them, and the companions to tk_hf_save. */
TK_API tk_range tk_companions_add_tokens(tk_companions *companions, tk_tokenizer *tokenizer, const char *const *texts,
                                         int64_t count);
/* END PUBLIC */
