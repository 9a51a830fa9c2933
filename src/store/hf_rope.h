/* The keys of a config.json that describe RoPE and its scaling. */
#pragma once
#include "store/hf_keys.h"

/* The family's own keys have to have been read, the context among them. */
TKI_API void tki_hf_read_rope(tki_json config, const tki_hf_family *family, tk_gpt_desc *gpt);
/* Adds the members for the model's scaling, if it has any. */
TKI_API void tki_hf_write_rope_scaling(tki_env *env, tki_text *text, const tki_hf_family *family,
                                       const tk_gpt_desc *gpt);

/* LongRoPE's factors[TK_MAX_ROPE_FACTORS] as a list, which leaves out the zeros at their end. */
TKI_API void tki_read_rope_factors(tki_json list, float *factors);
TKI_API void tki_write_rope_factors(tki_env *env, tki_text *text, const float *factors);
