/* Clamping: y = min(max(x, low), high). It saves x, and an x that is split stays split. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* Limits each element to the range from low to high, of which either may be infinite. A NaN stays one. As in PyTorch,
 * the whole gradient passes where low <= x <= high, and none elsewhere. The bounds are rounded to fp32 only. */
TK_API tk_tensor tk_clamp(tk_context *tk, tk_tensor x, double low, double high);
/* END PUBLIC */
