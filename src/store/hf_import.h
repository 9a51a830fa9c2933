/* Loads the weights of a Hugging Face folder. See hf_import.c. */
#pragma once
#include "context/ranks.h"
#include "store/digest.h"
#include "store/hf_config.h"
#include "store/hf_names.h"
#include "store/hf_weights.h"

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

/* A folder that is open for a model to read. It starts as all zero, and the caller may set the first four fields. */
typedef struct tki_hf_import {
    tki_hf_tensor start; /* of each walk, with the choice of parameters */
    tk_range new_tokens;
    bool of_adapter; /* The folder is a PEFT adapter's. */
    /* The folder may tie the head although the model does not, because an adapter has trained one of the two. */
    bool embedding_may_be_head;

    tki_env *env; /* gets the errors of the folder, and need not be the context's */
    tk_model *model;
    const tk_gpt_desc *gpt; /* NULL unless tk_gpt made the model */
    tki_hf_weights weights;
    bool bare; /* the names lack the prefix, such as "model.", that a model with a head gives them */
    float *buffer;
} tki_hf_import;

/* Close it whether or not this succeeds. */
TKI_API void tki_hf_import_open(tki_hf_import *import, tki_env *env, tk_model *model, const char *folder);
TKI_API void tki_hf_import_close(tki_hf_import *import);
/* The stored tensor for one of the model's, or NULL and an error unless it has the right shape and can be read. */
TKI_API const tki_hf_stored *tki_hf_find(const tki_hf_import *import, const tki_hf_tensor *wanted);
/* Sets an error unless the folder has each chosen tensor, and no others that are not marked as used. */
TKI_API void tki_hf_check_all(const tki_hf_import *import);
/* Reads some elements of a tensor into the buffer, as floats. */
TKI_API bool tki_hf_read(const tki_hf_import *import, const tki_hf_stored *stored, int64_t first, int64_t count);
/* Turns a run of `count` elements in the buffer into the parameter's own values and order, and returns them. */
TKI_API const float *tki_hf_converted(const tki_hf_import *import, const tki_hf_tensor *tensor, int64_t count);
/* Copies one tensor into the model. `sum` is optional, and gets its floats as they are read. */
TKI_API void tki_hf_load_tensor(const tki_hf_import *import, const tki_hf_tensor *tensor, tki_checksum *sum);
/* Copies each chosen tensor, and notes the origin of the frozen parameters (origin.h). */
TKI_API void tki_hf_load_all(const tki_hf_import *import);
