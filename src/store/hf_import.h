/* Loads the weights of a Hugging Face folder. See hf_import.c. */
#pragma once
#include "context/ranks.h"
#include "store/hf_config.h"
#include "store/hf_names.h"

/* BEGIN PUBLIC */
/* Reads the folder's safetensors (fp32, fp16 or bf16; one file or shards) into a model from tk_gpt, or one with
 * tk_hf_set_names. They have to hold exactly the model's parameters, apart from LoRA's, which stay as they are; that is
 * checked before any weight changes. The tensors of a Gemma 3's vision are passed over. Each rank keeps its slices as
 * it reads. */
TK_API void tk_hf_load(tk_model *model, const char *folder);
/* The same for only the parameters that match. The model's others stay as they are, and the folder's other tensors are
 * ignored. A NULL pattern stands for all the parameters that have a name in transformers, which leaves out
 * those that you added. So it loads the trunk under a head of your own, or the first layers of a deeper model. */
TK_API void tk_hf_load_some(tk_model *model, const char *folder, const char *pattern);
/* tk_hf_load for a model that has more tokens than the folder's. The rows of the new `tokens`, in the embedding and in
 * the head, start as the mean of the rows before them. They may be spare rows of the folder's, or lie past its last. */
TK_API void tk_hf_load_adding_tokens(tk_model *model, const char *folder, tk_range tokens);
/* END PUBLIC */
