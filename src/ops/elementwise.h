/* The elementwise op: y = formula(a) or formula(a, b), with broadcasting. It saves its inputs, except for a copy, a sum
 * or a difference, whose derivatives are constant. Operands that are split alike stay split. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* Applies the function to each element. */
TK_API tk_tensor tk_apply(tk_context *tk, tk_tensor x, tk_function function);

/* These broadcast as NumPy does: shapes are aligned at their ends, and an axis of size 1 stretches. */
TK_API tk_tensor tk_add(tk_context *tk, tk_tensor a, tk_tensor b);
TK_API tk_tensor tk_subtract(tk_context *tk, tk_tensor a, tk_tensor b);
TK_API tk_tensor tk_multiply(tk_context *tk, tk_tensor a, tk_tensor b);
TK_API tk_tensor tk_divide(tk_context *tk, tk_tensor a, tk_tensor b);
TK_API tk_tensor tk_power(tk_context *tk, tk_tensor a, tk_tensor b);
/* Where a and b are equal, each gets half of the gradient. */
TK_API tk_tensor tk_maximum(tk_context *tk, tk_tensor a, tk_tensor b);
TK_API tk_tensor tk_minimum(tk_context *tk, tk_tensor a, tk_tensor b);
/* 1 where a >= b, and 0 elsewhere. */
TK_API tk_tensor tk_at_least(tk_context *tk, tk_tensor a, tk_tensor b);
/* A copy of x through which no gradient flows back. */
TK_API tk_tensor tk_detach(tk_context *tk, tk_tensor x);
/* x in fp32, with a gradient. What the general ops compute from it stays in fp32, and a layer rounds it again to the
 * context's precision. It copies nothing if x is in fp32 already. */
TK_API tk_tensor tk_widen(tk_context *tk, tk_tensor x);
/* END PUBLIC */
