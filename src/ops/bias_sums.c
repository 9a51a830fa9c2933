/* Column sums that travel with a gradient to the bias that needs them. See bias_sums.h. */
#include "ops/bias_sums.h"

void tki_request_bias_sums(tki_value *y, bool wanted) { y->attachment.requested = wanted; }

void tki_forward_bias_sums_request(const tki_value *x, tki_value *buffer) {
    buffer->attachment.requested = x->attachment.requested;
}

/* Attaches room for that many rows of sums to a gradient, and returns it. */
static tki_view tki_attach_bias_sums(tk_context *tk, tki_value *gradient, int64_t rows) {
    if (!tk_ok(tk)) return tki_matrix(NULL);
    tki_value *sums = tki_value_new(tk, TK_F32, tki_shape_2d(rows, tki_columns(gradient)));
    tki_attach(gradient, sums);
    return tki_matrix(sums);
}

void tki_offer_norm_bias_sums(tk_context *tk, const tki_value *x, tki_norm_args *args) {
    if (x->attachment.requested) args->dx_sums = tki_attach_bias_sums(tk, x->gradient, 1);
}

/* The sums are those of the buffer only if dq, dk and dv are packed in it, and are all of its gradient so far. */
void tki_offer_attention_bias_sums(tk_context *tk, const tki_node *node, tki_attention_args *args) {
    const tki_packed_gradient q = node->inputs[0].value->packed;
    const tki_packed_gradient k = node->inputs[1].value->packed;
    const tki_packed_gradient v = node->inputs[2].value->packed;
    if (!q.buffer || !q.buffer->attachment.requested || k.buffer != q.buffer || v.buffer != q.buffer) return;
    if (args->dq.accumulate || args->dk.accumulate || args->dv.accumulate) return;
    const bool is_regular = !args->sequence_rows && !tki_is_divided(tk->graph->scope.sequences);
    if (!is_regular || args->head_size > TKI_MAX_SUMMED_HEAD_SIZE) return;
    const tki_view sums = tki_attach_bias_sums(tk, q.buffer, tki_sums_row(args, args->samples, 0));
    args->dq_sums = tki_view_at(sums, 0, q.column);
    args->dk_sums = tki_view_at(sums, 0, k.column);
    args->dv_sums = tki_view_at(sums, 0, v.column);
}

void tki_offer_gate_bias_sums(tk_context *tk, tki_value *dz, tki_gate_to_fp8_args *args) {
    if (!dz->attachment.requested) return;
    args->sums = (float *)tki_attach_bias_sums(tk, dz, tki_ceil_div(args->gate.rows, TKI_FP8_SUMMED_ROWS)).data;
}

const tki_value *tki_bias_gradient_rows(const tki_value *dy) {
    return dy->attachment.value ? dy->attachment.value : dy;
}
