/* The keys of a config.json that choose layers: those with a window, those with RoPE and those with experts. */
#pragma once
#include "model/gpt.h"
#include "store/hf_keys.h"

/* The family's own keys have to have been read, the number of layers among them. */
TKI_API void tki_hf_read_layers(tki_json config, const tki_hf_family *family, tk_gpt_desc *gpt);
/* Adds those members that the family's class reads. */
TKI_API void tki_hf_write_layers(tki_env *env, tki_text *text, const tki_hf_family *family, const tk_gpt_desc *gpt);
