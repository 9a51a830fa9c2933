/* Spares a bias's gradient a pass of its own over dy.
 *
 * For y = x + bias, dbias is the column sums of dy. The kernel that writes dy can sum its columns on the way, into a
 * few fp32 rows that have the same column sums as dy. Norm, attention and the gate in FP8 do so. Those rows are dy's
 * attachment, so they go wherever dy is shared, and are dropped if it is written again. The bias is then summed from dy
 * itself. */
#pragma once
#include "autograd/tape.h"

/* Forward: says whether the column sums of y's gradient are a bias's gradient. */
TKI_API void tki_request_bias_sums(tki_value *y, bool wanted);
/* Hands x's request on to a value that will become x's gradient, such as the buffer in which its parts are packed. */
TKI_API void tki_forward_bias_sums_request(const tki_value *x, tki_value *buffer);

/* Backward, after tki_gradient_view: these point a kernel's arguments at room for the sums, if they were requested. */
TKI_API void tki_offer_norm_bias_sums(tk_context *tk, const tki_value *x, tki_norm_args *args);
TKI_API void tki_offer_attention_bias_sums(tk_context *tk, const tki_node *node, tki_attention_args *args);
TKI_API void tki_offer_gate_bias_sums(tk_context *tk, tki_value *dz, tki_gate_to_fp8_args *args);

/* Backward: the rows to sum for the bias's gradient. They are dy's attachment if it has one, and otherwise dy. */
TKI_API const tki_value *tki_bias_gradient_rows(const tki_value *dy);
