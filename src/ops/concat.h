/* Concatenation: y[..., m + n + ..., ...] from a[..., m, ...], b[..., n, ...] and so on. Each operand's gradient is its
 * part of dy, summed over the axes along which it was broadcast. It saves nothing. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* Copies one or more tensors, in order, along an axis. Their other axes broadcast. */
TK_API tk_tensor tk_concat_many(tk_context *tk, const tk_tensor *tensors, int count, int axis);
/* The same for a and then b. */
TK_API tk_tensor tk_concat(tk_context *tk, tk_tensor a, tk_tensor b, int axis);
/* END PUBLIC */
