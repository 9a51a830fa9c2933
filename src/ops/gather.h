/* Picking elements by their ids along the last axis: y[r, j] = x[r, ids[r, j]]. The backward pass adds dy[r, j] to
 * dx[r, ids[r, j]]. Both are indexed copies, so neither reads an element that no id names. It saves the ids. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* Picks from each row of x[..., n] the elements that its ids name. ids[...] gives [..., 1], and ids[..., k] gives
 * [..., k]. An id is from 0 to n - 1 and may repeat, or it is TK_IGNORE, which gives 0 and takes no gradient. Elements
 * that are not picked have no effect, even if they are infinite or NaN. */
TK_API tk_tensor tk_gather(tk_context *tk, tk_tensor x, tk_tensor ids);
/* END PUBLIC */
