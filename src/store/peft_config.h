/* A PEFT adapter's adapter_config.json, in both directions. */
#pragma once
#include "base/names.h"
#include "format/text.h"
#include "model/model.h"

/* BEGIN PUBLIC */
/* What an adapter's folder says of the model that it goes on. */
typedef struct tk_peft_base {
    const char *name;     /* base_model_name_or_path: a folder, or a name on the Hugging Face Hub; may be NULL */
    const char *revision; /* of such a name; may be NULL */
} tk_peft_base;

/* Reads those from the folder's adapter_config.json. They live as long as the context. */
TK_API tk_peft_base tk_peft_base_of(tk_context *tk, const char *folder);
/* END PUBLIC */

/* What is read of a config. The stored tensors tell the rest: which linears have adapters, and what else was trained.
 */
typedef struct tki_peft_options {
    tk_peft_base base;
    tk_lora lora;        /* its rank, alpha and dropout */
    bool may_untie_head; /* PEFT trains a copy of the embedding or of the head, even if the base ties the two. */
} tki_peft_options;

/* An option that trainkit does not implement is an error that names it. */
TKI_API tki_peft_options tki_peft_read_config(tk_context *tk, const char *folder);

/* Which biases PEFT trains. Each takes in the one before. */
typedef enum tki_peft_biases { TKI_NO_BIASES, TKI_BIASES_OF_TARGETS, TKI_ALL_BIASES } tki_peft_biases;

/* What is written. It starts as all zero. */
typedef struct tki_peft_description {
    tk_peft_base base;
    tk_lora lora;
    tki_names targets; /* the modules that have adapters */
    tki_names saved;   /* the modules that are trained as a whole */
    tki_peft_biases biases;
    bool transposed; /* The targets have their weights as [in, out]. */
    bool ties_head;  /* The embedding is among `saved`, and is the head too. */
} tki_peft_description;

/* For the caller to close. `modules` has all of the model's. A name in the lists is cut to its last word wherever that
 * word stands for no other module. If `modules` is NULL, the names stay whole. */
TKI_API tki_text tki_peft_config_text(tki_env *env, const tki_peft_description *adapter, const tki_names *modules);
