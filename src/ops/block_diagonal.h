/* A linear whose weight is block-diagonal, and is stored as its blocks alone, one below the other.
 *
 * The output's channels are a few *parts* end to end, such as q, k and v. Each part that has a block is the product of
 * that block and of its own share of x's channels. The other parts are 0. With blocks for q and v:
 *
 *     x[..., 2 in] = x0 x1      weight[q + v, in] = w0 over w1      y[..., q + k + v] = x0 w0^T, 0, x1 w1^T
 *
 * That is the second half of the adapters of a fused linear. It saves the weight and, if that needs a gradient, x. */
#pragma once
#include "ops/operands.h"

typedef struct tki_output_parts {
    int count;
    int64_t widths[TKI_MOST_PIECES]; /* 0 past the last part */
    bool has_block[TKI_MOST_PIECES];
} tki_output_parts;

/* The number of blocks, and the number of their rows, in front of that part. With `count` it gives those of all. */
TKI_API int tki_blocks_before(const tki_output_parts *parts, int part);
TKI_API int64_t tki_block_rows_before(const tki_output_parts *parts, int part);

/* It takes a full name. If the tensor group divides the rows of each block, it divides each part of the result too. */
TKI_API tk_tensor tki_block_diagonal(tk_context *tk, const char *name, tk_tensor input, tk_tensor blocks,
                                     tki_output_parts parts);
