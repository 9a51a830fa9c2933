/* The stored tensors of a Hugging Face folder, whether they are in one safetensors file or in shards. */
#pragma once
#include "context/context.h"
#include "format/safetensors.h"

/* BEGIN PUBLIC */
/* Identifies the model in a folder by its content, and not by its path, its dates or how it is divided into shards. It
 * reads config.json and up to 1 MiB of each tensor, so it may miss an edit to a small part of a large tensor. The
 * number is the same in every release. Rank 0 reads, and all ranks get the result. It is 0 after an error. A folder
 * that holds a PEFT adapter and no model is identified in the same way, by the adapter's two files. */
TK_API uint64_t tk_hf_fingerprint(tk_context *tk, const char *folder);
/* END PUBLIC */

#define TKI_HF_SINGLE "model.safetensors"
#define TKI_HF_INDEX "model.safetensors.index.json"
#define TKI_PEFT_CONFIG "adapter_config.json"
#define TKI_PEFT_WEIGHTS "adapter_model.safetensors"
/* PEFT puts the first in front of each name, and the second between an adapted module and its own tensors. */
#define TKI_PEFT_PREFIX "base_model.model."
#define TKI_PEFT_BASE_LAYER ".base_layer"

typedef struct tki_hf_stored {
    const tki_safetensors *file;
    const tki_stored *tensor;
    bool used; /* for the caller to set */
} tki_hf_stored;

typedef struct tki_hf_weights {
    char *path; /* of the one file, or of the index */
    tki_names file_names;
    tki_safetensors *files; /* numbered as their names are */
    tki_names names;
    tki_hf_stored *stored; /* numbered as `names` is */
    int64_t capacity;
    bool of_adapter;
} tki_hf_weights;

/* Reads the headers. Close the weights whether or not this succeeds. */
TKI_API bool tki_hf_weights_open(tki_env *env, tki_hf_weights *weights, const char *folder);
/* The same for a PEFT adapter's folder. Its tensors are then found by their names without PEFT's additions. */
TKI_API bool tki_hf_adapter_open(tki_env *env, tki_hf_weights *weights, const char *folder);
TKI_API void tki_hf_weights_close(tki_env *env, tki_hf_weights *weights);
/* NULL, and no error, if there is no tensor of that name. */
TKI_API tki_hf_stored *tki_hf_weights_find(const tki_hf_weights *weights, const char *name);
/* The output head, which a model that ties it to the token embedding need not store; otherwise NULL. */
TKI_API tki_hf_stored *tki_hf_stored_head(const tki_hf_weights *weights);
TKI_API tki_hf_stored *tki_hf_stored_embedding(const tki_hf_weights *weights);
/* A number that is never 0, and that changes when one of the files is written or replaced. */
TKI_API uint64_t tki_hf_weights_stamp(const tki_hf_weights *weights);
/* It compares them as floats, whatever their types. */
TKI_API bool tki_hf_values_differ(tki_env *env, const tki_hf_stored *a, const tki_hf_stored *b);
/* Whether the head and the token embedding are both stored, and with different values. */
TKI_API bool tki_hf_head_differs(tki_env *env, const tki_hf_weights *weights);
