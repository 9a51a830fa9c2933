/* Block-sparse masks for attention. A mask asks the caller's function about every pair of blocks once, and keeps the
 * answers as bits, laid out as device/blocks.h describes. It never changes after that. */
#pragma once
#include "autograd/tensor.h"

/* BEGIN PUBLIC */
/* Which blocks of keys each block of queries sees, for tk_layer.mask. Attention skips the others. Its causal mask, its
 * window and dropout apply on top. A query that sees no key gets zeros, and passes no gradient. */
typedef struct tk_mask tk_mask;

typedef struct tk_mask_desc {
    int64_t block;  /* positions in a block; any size from 1; default 16 */
    int64_t length; /* the longest sample that it serves, which need not be a multiple of `block` */
    int64_t heads;  /* 1, the default, if all query heads share one layout, and otherwise their number */
    /* Called only during tk_mask_new, once for each pair of blocks. Heads and positions are those of the whole model
     * and sample, so it has to answer alike on every rank. */
    bool (*sees)(const void *user, int64_t head, int64_t query_block, int64_t key_block);
    const void *user;
} tk_mask_desc;

/* The context owns the mask, and only its attention can use it. A model needs one that covers its context length. It
 * has at most 65,536 blocks a side, and takes two bits for each pair, on the host and among the device's weights. */
TK_API tk_mask *tk_mask_new(tk_context *tk, tk_mask_desc desc);
/* Frees a mask before tk_close would. That is an error while a block runs or a tape exists. It accepts NULL. */
TK_API void tk_mask_free(tk_mask *mask);
/* END PUBLIC */

enum { TKI_MAX_LENGTH = 1 << 30 };

/* Checks that the mask suits this attention, and puts it in `args`. Those have the longest sequence's whole length,
 * and this rank's share of the `heads` query heads. */
TKI_API void tki_use_mask(tk_context *tk, const char *name, const tk_mask *mask, int64_t heads,
                          tki_attention_args *args);
