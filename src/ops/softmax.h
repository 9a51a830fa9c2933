/* Softmax along any one axis, y = exp(x - max x) / the sum of that, and its logarithm. Each saves y. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* Divides e^x by its sum along the axis, in a way that cannot overflow. */
TK_API tk_tensor tk_softmax(tk_context *tk, tk_tensor x, int axis);
/* The logarithm of that, which stays finite where the softmax would round to 0. An x of -INFINITY gives -INFINITY, and
 * spoils neither the other results nor a gradient. In a 16-bit context, pass x through tk_widen to get fp32. */
TK_API tk_tensor tk_log_softmax(tk_context *tk, tk_tensor x, int axis);
/* END PUBLIC */
