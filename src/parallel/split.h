/* Tensor parallelism: where the parts of a split tensor lie, and the collectives that move between parts and wholes.
 *
 * Each value carries its split (tki_tensor_split in autograd/value.h), and a rank's *part* is its shares end to end. An
 * op either works on parts, or first changes the split with tki_resplit. A gradient is always split as its value is,
 * and every rank has the whole gradient of a tensor that is not split. */
#pragma once
#include "autograd/tape.h"
#include "context/ranks.h"

/* A split into equal shares of an axis, or of each of its `pieces` if they are given. If the tensor group is one rank,
 * this and the next return no split. A length that the ranks do not divide is an error that names `what`. */
TKI_API tki_tensor_split tki_split_evenly(tk_context *tk, const char *what, tk_shape whole, int axis,
                                          const int64_t *pieces);
/* A split into equal shares that are a multiple of `multiple`, with zeros after the axis's end. */
TKI_API tki_tensor_split tki_split_padded(tk_context *tk, tk_shape whole, int axis, int64_t multiple);
/* A split with the same pieces and shares, of an axis of another tensor. */
TKI_API tki_tensor_split tki_split_like(tki_tensor_split split, tk_shape whole, int axis);

static inline bool tki_is_split_along(const tki_value *x, int axis) {
    return x && x->split.ranks && x->split.axis == axis;
}
/* The shape of a rank's part of a tensor. */
TKI_API tk_shape tki_part_shape(const tki_tensor_split *split, tk_shape whole);
/* The first index on the axis that this rank holds, and how many of its share lie before the axis's end. */
TKI_API tk_range tki_split_range(const tki_tensor_split *split);
/* Finds element `index` of the whole. `first` is its index in this rank's part, or -1 if another rank has it. `count`
 * is how many elements from there on are consecutive both in the whole and in that rank's part. */
TKI_API tk_range tki_locate(const tki_tensor_split *split, int64_t index);
/* A new, uninitialised value for this rank's part of a tensor. */
TKI_API tki_value *tki_part_new(tk_context *tk, tk_type type, tk_shape whole, tki_tensor_split split);
/* The same with no memory yet. */
TKI_API tki_value *tki_part_without_data(tk_context *tk, tk_type type, tk_shape whole, tki_tensor_split split);

/* ---- Collectives that record nothing ---- */

/* All-gathers x. It returns x itself if that is not split. */
TKI_API tki_value *tki_gathered(tk_context *tk, tki_value *x);
/* Starts to sum every rank's `term`: by an all-reduce in place or, with a split of the tokens, by a reduce-scatter. The
 * result is there after tki_end_sum. */
TKI_API tki_value *tki_start_sum(tk_context *tk, tki_value *term, tki_tensor_split split);
static inline void tki_end_sum(tk_context *tk) { tki_drain(tki_comm_of(tk, TK_GROUP_TENSOR)); }

/* ---- Differentiable collectives ---- */

/* x with another split, or x itself if it has that one already. tki_whole is the same with no split. */
TKI_API tki_value *tki_resplit(tk_context *tk, const char *name, tki_value *x, tki_tensor_split split);
TKI_API tki_value *tki_whole(tk_context *tk, const char *name, tki_value *x);
/* The sum of every rank's `term`, as after a row-parallel linear layer. It may be formed in place, so nothing else may
 * have read the term. Under sequence parallelism it is split by tokens. */
TKI_API tki_value *tki_summed(tk_context *tk, const char *name, tki_value *term);
/* Prepares a parameter, fresh from tk_param, for an op that applies all of it to each row of a split tensor. */
TKI_API tki_value *tki_applied_to(tk_context *tk, const char *name, tki_value *param, const tki_tensor_split *split);
