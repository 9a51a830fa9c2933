/* Ring attention, for positions that the context group divides.
 *
 * A line is 2 n equal pieces, and rank r of n holds pieces r and 2 n - 1 - r, so that a causal mask gives every rank
 * the same work. The queries stay where they are. Each rank's keys and values make one KV block [rows, 2 x width], and
 * the blocks either go round the ring of ranks, one hop a step, or are all gathered at the start. For each sequence,
 * each piece of queries meets each piece of keys in one call of the kernel, and the results are merged by their
 * log_sums. */
#pragma once
#include "ops/operands.h"

/* Both take the arguments that a single rank would give the kernel, but with views of this rank's own rows. */
TKI_API void tki_ring_attention(tk_context *tk, const tki_attention_args *args);
TKI_API void tki_ring_attention_backward(tk_context *tk, const tki_attention_args *args);
