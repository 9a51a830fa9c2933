/* A model's description as a Hugging Face config.json, in both directions. See hf_config.c. */
#pragma once
#include "format/json.h"
#include "model/gpt.h"

/* BEGIN PUBLIC */
/* The model that a folder's config.json describes, as transformers 4 or 5 writes it. Its model_type has to be that of a
 * family (see tk_family_at), and an option that trainkit does not implement is an error. Of a Gemma 3 that sees images,
 * it is the text model. The end tokens include those of generation_config.json. As in transformers 5, the head is not
 * tied if the folder stores one that differs from the embedding. */
TK_API tk_gpt_desc tk_hf_config(tk_context *tk, const char *folder);
/* Sets an error that names the option, and returns false, if the model's family in transformers would compute another
 * function: with a block of your own, for example, or a window on a Llama. tk_hf_save checks this too. */
TK_API bool tk_hf_check(tk_context *tk, tk_gpt_desc gpt);
/* END PUBLIC */

/* Adds the end tokens of the folder's generation_config.json, if it has one. */
TKI_API void tki_hf_read_generation_file(tki_env *env, const char *folder, tk_end_tokens *tokens);
/* The first option with which a model computes another function than its base does with the same weights, in words; or
 * NULL. The model may have another vocabulary, and a head of its own in place of a tied one. */
TKI_API const char *tki_hf_difference_from_base(tk_gpt_desc gpt, tk_gpt_desc base);
/* Adds a comma and the member eos_token_id. */
TKI_API void tki_hf_write_end_tokens(tki_env *env, tki_text *text, const tk_end_tokens *tokens);
/* The text of a config.json, for the caller to close, or an error if transformers could not represent the model. It
 * keeps the members of `base`, the config that the model came from, that still apply. `base` may be absent. */
TKI_API tki_text tki_hf_config_text(tki_env *env, tk_gpt_desc gpt, tk_type type, tki_json base);
