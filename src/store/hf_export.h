/* Writes Hugging Face folders. See hf_export.c. */
#pragma once
#include "store/companions_read.h"
#include "store/hf_claim.h"
#include "store/hf_config.h"
#include "store/hf_names.h"

/* BEGIN PUBLIC */
typedef struct tk_hf_desc {
    tk_type type;                 /* of the stored weights, which are rounded from the masters */
    int64_t shard_bytes;          /* the most in one file, unless a single tensor has more; default 5e9 */
    const char *tokenizer, *base; /* optional: without `companions`, these are read as by tk_companions_load */
    /* Optional: the tokenizer's files and the base model's configs. The export keeps all of them that still apply. */
    const tk_companions *companions;
    tk_hf_claim *claim; /* optional: the claim on the folder */
    const char *label;  /* optional: says which model this is, for tk_hf_label_of */
    /* Optional: the text of the token that followed the documents, as in tk_loader_desc. If it is one of the
     * tokenizer's added tokens, it becomes the eos_token and the first of the model's end tokens. Without it, the
     * tokenizer keeps the eos_token that its files name, or else gets the first of the model's. */
    const char *end_token;
} tk_hf_desc;

/* Writes a folder that transformers 4 and 5 load, making it if need be. LoRA's adapters are merged into what is
 * written. A model of 256 tokens with no tokenizer gets one whose ids are bytes. The ranks join one tensor at a time,
 * and rank 0 writes. A weight that is not finite is an error.
 *
 * Nothing in the folder changes until all of the new model is on the disk. If that cannot then be moved in, it stays in
 * a subfolder that the error names. With a claim, the export replaces only what the claim allows. Without one, it
 * replaces any model that the folder holds, but not a config.json that describes no model; and if it has no tokenizer
 * and more than 256 tokens, the folder keeps its own. The earlier model's other files get ".old" after their names, or
 * ".old2" and so on, apart from its safetensors, which are removed. */
TK_API void tk_hf_save(tk_model *model, const char *folder, tk_hf_desc desc);
/* END PUBLIC */

/* What a PEFT adapter's folder holds in place of a model's weights and its config.json. */
typedef struct tki_hf_adapter {
    const tki_hf_tensor *tensors;
    int64_t count;
    const char *config; /* the text of adapter_config.json */
} tki_hf_adapter;

/* Sets an error that names `call`, unless the model's weights can be written to the folder in that way. */
TKI_API bool tki_hf_check_destination(tk_model *model, const char *call, const char *folder, const tk_hf_desc *desc);
/* tk_hf_save after its checks. If `adapter` is not NULL, it writes that in place of the model. */
TKI_API void tki_hf_export_folder(tk_model *model, const char *folder, tk_hf_desc desc, const tki_hf_adapter *adapter);
