/* Maps a model's adapters to the modules and tensors of PEFT, for import and export alike.
 *
 * PEFT adapts a *module* of transformers, such as model.layers.0.self_attn.q_proj, whose weight is one tensor of a
 * Hugging Face folder. So the walk follows those tensors (hf_names.h), and finds the rows of lora_a and lora_b that go
 * with each. If several modules share one A, each gets a copy of it. */
#pragma once
#include "model/lora.h"
#include "store/hf_names.h"

/* BEGIN PUBLIC */
/* The same options as PEFT would take them for that family. It sets `separate_a` if transformers keeps q, k and v
 * apart. Among the choices of `layers`, it translates the names of target_modules, such as "q_proj|attn.c_proj" or
 * "all-linear", and leaves all others as they are. The new pattern lives as long as the context. */
TK_API tk_lora tk_peft_lora(tk_context *tk, tk_family family, tk_lora lora);
/* END PUBLIC */

/* A tensor of the base model, and an iterator over all of them. Start with all zero, and call tki_peft_next. */
typedef struct tki_peft_tensor {
    tki_hf_tensor of_base;
    char module[2 * TKI_MAX_NAME]; /* its name without ".weight" or ".bias" */
    bool is_bias, is_frozen;
    bool is_adapted;  /* Its module has an adapter. */
    bool has_adapter; /* It is the weight of such a module. Only then are the other fields set. */

    tki_hf_tensor a, b; /* the module's lora_A.weight and lora_B.weight */
    tki_lora_name part; /* what tk_lora.layers calls the module */
    bool shares_a;      /* with another module */
} tki_peft_tensor;

/* Moves on to the next tensor. Returns false after the last, or after an error. */
TKI_API bool tki_peft_next(tk_model *model, tki_peft_tensor *tensor);
/* Whether each name among `all` that matches the pattern is among `chosen`. */
TKI_API bool tki_matches_only(const char *pattern, const tki_names *all, const tki_names *chosen);
