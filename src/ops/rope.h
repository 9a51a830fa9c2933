/* Rotary position embeddings (RoPE): y is x with pairs of each head's channels rotated by an angle that grows with the
 * position. It saves no tensor, since the backward pass is the opposite rotation. */
#pragma once
#include "ops/frequencies.h"
#include "ops/operands.h"

/* x is [sample, position, heads, head_size], or has those two as one axis. */
TKI_API tk_tensor tki_rope(tk_context *tk, tk_tensor x, int64_t head_size, const tk_rope_desc *desc);
