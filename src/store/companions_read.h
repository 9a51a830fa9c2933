/* Finding a model's companions in the base model's folder and beside its tokenizer. */
#pragma once
#include "store/companions.h"

/* BEGIN PUBLIC */
/* Reads a model's companions from the disk. `base` is the Hugging Face folder that the model came from, which gives
 * config.json and generation_config.json. `tokenizer` is a path as for tk_tokenizer_load, which gives the tokenizer's
 * files and its chat template. Either may be NULL. One folder may be both, and then it need not hold a tokenizer.
 * Returns NULL on failure. */
TK_API tk_companions *tk_companions_load(tk_context *tk, const char *base, const char *tokenizer);
/* Gives the tokenizer this chat template, which is Jinja source, in place of any that it has. */
TK_API void tk_companions_set_chat_template(tk_companions *companions, const char *source);
/* Optional: tk_close frees them too. It accepts NULL. */
TK_API void tk_companions_free(tk_companions *companions);
/* END PUBLIC */

/* The two halves of tk_companions_load, for a struct that no context owns. */
TKI_API void tki_companions_read_base(tki_env *env, tk_companions *companions, const char *base);
/* `base` may be NULL. */
TKI_API void tki_companions_read_tokenizer(tki_env *env, tk_companions *companions, const char *tokenizer,
                                           const char *base);
/* Whether a reader of a folder would take a file of that name for a part of the folder's tokenizer. */
TKI_API bool tki_is_tokenizer_file(const char *name);
