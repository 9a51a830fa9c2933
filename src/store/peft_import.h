/* Loads a PEFT adapter's folder. See peft_import.c. */
#pragma once
#include "store/hf_import.h"
#include "store/peft_config.h"

/* BEGIN PUBLIC */
/* The model that the adapter in `folder` makes of the model in the Hugging Face folder `base`. Its `lora` has adapters
 * on the linears that the folder has them for, and trains each parameter of which the folder holds a tensor. Its
 * patterns live as long as the context. An adapter that holds the embedding or the head may also untie the two, or
 * change the vocabulary. An option of PEFT or a stored tensor that trainkit does not implement is an error. */
TK_API tk_gpt_desc tk_peft_config(tk_context *tk, const char *folder, const char *base);
/* Loads the base's weights as tk_hf_load does, unless `base` is NULL, and then the adapter's. The model has to have
 * just the folder's adapters, with their rank and alpha. That is checked before any weight changes. */
TK_API void tk_peft_load(tk_model *model, const char *folder, const char *base);
/* END PUBLIC */
