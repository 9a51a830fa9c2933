/* General ops that make a tensor of constants. They have no gradient, and record nothing. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* The general ops. Each computes in fp32, with its result rounded to the context's precision. But if an operand
 * other than a tk_constant is in fp32, as tk_widen's result is, then the result and its gradient stay in fp32.
 * A negative axis counts from the end. In a model, an op that works along an activation's first two axes, or broadcasts
 * a parameter over them, turns generation's cache off and is refused under context parallelism. */

/* A tensor whose elements are all that value. With three axes or more, a model takes it for an activation. */
TK_API tk_tensor tk_filled(tk_context *tk, tk_shape shape, double value);
/* A tensor of the shape [1]. The elementwise ops of two operands, tk_widen, tk_concat and tk_op read its number in
 * fp32, whatever the precision. */
TK_API tk_tensor tk_constant(tk_context *tk, double value);
/* Turns ids[...] into [..., count], with 1 at each id and 0 elsewhere, or all 0 for TK_IGNORE. To pick each target's
 * logit, tk_gather is cheaper. */
TK_API tk_tensor tk_one_hot(tk_context *tk, tk_tensor ids, int64_t count);
/* END PUBLIC */
