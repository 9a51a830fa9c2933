/* Writes a PEFT adapter's folder. See peft_export.c. */
#pragma once
#include "store/hf_export.h"
#include "store/peft_config.h"

/* BEGIN PUBLIC */
/* Sets an error, and returns false, unless an adapter's folder can hold all that the model trains. `base` is optional.
 * With it, the model also has to compute what the one in that Hugging Face folder does, apart from its adapters and its
 * trained parameters. Other frozen weights than that folder's are TK_ERROR_BASE. Every rank calls it, once the weights
 * are loaded and before training. */
TK_API bool tk_peft_check(tk_model *model, const char *base);
/* Writes the model's adapters and its other trained parameters as a folder that PEFT loads, with the tokenizer's files.
 * It first calls tk_peft_check with desc.base. All else is as in tk_hf_save, except that there is one file of weights,
 * and that a folder with a config.json is always refused: it may be the base. */
TK_API void tk_peft_save(tk_model *model, const char *folder, tk_peft_base base, tk_hf_desc desc);
/* END PUBLIC */
