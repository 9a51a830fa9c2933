/* The built-in transformer. gpt.c says how it is put together. */
#pragma once
#include "model/families.h"

/* BEGIN PUBLIC */
/* Builds the model. Its layers are named tokens, positions (if they are learned), block.N.{norm1, qkv, out, norm2},
 * block.N.{up, down} or block.N.experts, norm, and head (if it is not tied). Options add block.N.{q_norm, k_norm},
 * block.N.{out_norm, down_norm} for the norms of results, and embedding_norm. Returns NULL on failure. */
TK_API tk_model *tk_gpt(tk_context *tk, tk_gpt_desc desc);
/* The standard layer, which a block of yours may call. */
TK_API tk_tensor tk_gpt_block(tk_context *tk, tk_tensor x, const tk_layer *layer);
/* The standard layer's second half. It takes x after the norm, applies up and down or else the experts, then any norm
 * and scale of the result, and adds the residual. */
TK_API tk_tensor tk_gpt_mlp(tk_context *tk, tk_tensor x, tk_tensor residual, const tk_layer *layer);
/* END PUBLIC */

enum { TKI_MAX_LAYERS = 1 << 14 };

/* What the layer of that number is told about itself, by a description whose defaults are filled in. */
TKI_API tk_layer tki_gpt_layer_of(const tk_gpt_desc *gpt, int64_t index);
/* Fills in the fields that were left zero. */
TKI_API void tki_gpt_defaults(tk_gpt_desc *gpt);
/* What tk_gpt made the model from, with the defaults filled in; NULL for any other model. */
TKI_API const tk_gpt_desc *tki_gpt_desc_of(const tk_model *model);
