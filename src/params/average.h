/* Copying and averaging weights between two sets of parameters. See average.c. */
#pragma once
#include "params/access.h"

/* BEGIN PUBLIC */
/* Sets to = (1 - share) to + share from, on the fp32 masters of the parameters of `to` that match, frozen ones too. A
 * share of 1 copies them bit for bit, and a small one after each step keeps a moving average. The sets are those of two
 * models of one context, or two from tk_params_wrap. Each of those parameters has to be in `from` with the same name
 * and shape; otherwise it is an error (TK_ERROR_MISMATCH), and no weight changes. The work stays on the device, except
 * for a parameter that the two models divide differently among the ranks. No tape that ran `to` may be waiting. */
TK_API void tk_blend_weights(tk_params *to, tk_params *from, const char *pattern, double share);
/* END PUBLIC */
