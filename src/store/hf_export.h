/* Writing Hugging Face folders. */
#pragma once
#include "store/hf_config.h"

/* BEGIN PUBLIC */
typedef struct tk_hf_desc {
    tk_type type;          /* of the stored weights, which are rounded from the masters */
    int64_t shard_bytes;   /* the most in one file, unless a single tensor has more; default 5e9 */
    const char *tokenizer; /* optional: as for tk_tokenizer_load; its files are copied into the folder */
    const char *base;      /* optional: the folder that the model came from; its generation_config.json is copied */
} tk_hf_desc;

/* Writes a folder that transformers loads, making it if need be. A model that it holds is replaced only once all of the
 * new one is on the disk. Files of that model's tokenizer and settings get ".old" after their names, unless they are
 * replaced; with no `tokenizer` and more than 256 tokens, the folder keeps its tokenizer.
 * LoRA's adapters are merged into what is written. The ranks join one tensor at a time, and rank 0 writes. */
TK_API void tk_hf_save(tk_model *model, const char *folder, tk_hf_desc desc);
/* END PUBLIC */
