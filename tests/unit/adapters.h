/* Tiny models with adapters that have left their zeros, for the tests of LoRA. */
#pragma once
#include "models.h"

/* Gives every parameter that is not frozen values that depend only on its name and on the seed. */
void tiny_scramble_trained(tk_model *model, uint64_t seed);
/* A tiny family of two layers and no dropout, with adapters of rank 3 on the `layers` as PEFT would have them. */
tk_gpt_desc tiny_adapted(tk_context *tk, tk_family family, const char *layers);
/* The logits of five fixed tokens. */
tiny_values tiny_outputs(tk_context *tk, tk_model *model);
