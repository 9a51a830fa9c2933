/* The cumulative sum along one axis: y[i] = x[0] + ... + x[i]. Its gradient is the same sum of dy, taken from the
 * axis's end. It saves nothing.
 *
 * It is a Brent-Kung scan, in place and in fp32. An axis of n elements takes about 2 log2(n) strided additions, which
 * together make fewer than 2 n sums. The order in which y[i] is summed depends on i alone, not on n or the backend. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* The sum of each element and all those before it along the axis. The sums are formed in fp32, in linear time. */
TK_API tk_tensor tk_cumulative_sum(tk_context *tk, tk_tensor x, int axis);
/* END PUBLIC */
