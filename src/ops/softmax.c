/* Softmax and log-softmax. See softmax.h. */
#include "ops/softmax.h"

/* dx = y (dy - the sum of y dy) */
static void tki_softmax_backward(tk_context *tk, tki_node *node) {
    const int axis = *(const int *)node->state;
    const tki_value *y = node->outputs[0].value;
    const tki_each_args y_dy = tki_formula_of(TKI_MULTIPLY, y->shape, tki_strided_of(y), tki_strided_dy(node));
    const tki_value *sums = tki_compute_reduced(tk, y, axis, TK_F32, y_dy);
    tki_each_args dx = tki_formula_of(TKI_SOFTMAX_SLOPE, y->shape, tki_strided_of(y), tki_strided_dy(node));
    dx.in[2] = tki_strided_of(sums);
    tki_compute_gradient(tk, node->inputs[0].value, dx);
}

/* dx = dy - exp(y) times the sum of dy */
static void tki_log_softmax_backward(tk_context *tk, tki_node *node) {
    const int axis = *(const int *)node->state;
    const tki_value *y = node->outputs[0].value;
    const tki_value *sums = tki_compute_reduced(tk, y, axis, TK_F32, tki_copy_of(y->shape, tki_strided_dy(node)));
    tki_each_args dx = tki_formula_of(TKI_LOG_SOFTMAX_SLOPE, y->shape, tki_strided_of(y), tki_strided_dy(node));
    dx.in[2] = tki_strided_of(sums);
    tki_compute_gradient(tk, node->inputs[0].value, dx);
}

/* `formula` is TKI_SOFTMAX or TKI_LOG_SOFTMAX. */
static tki_value *tki_softmax_forward(tk_context *tk, tki_value *x, int axis, int formula) {
    tki_each_args largest = tki_copy_of(x->shape, tki_strided_of(x));
    largest.largest = true;
    const tki_value *maxima = tki_compute_reduced(tk, x, axis, TK_F32, largest);

    /* TKI_SOFTMAX is exp(x - maxima) / c, so with c = 1 it gives the terms of the sums. */
    tki_each_args args = tki_formula_of(TKI_SOFTMAX, x->shape, tki_strided_of(x), tki_strided_of(maxima));
    const tki_value *sums = tki_compute_reduced(tk, x, axis, TK_F32, args);
    if (!sums) return NULL;
    const tki_strided c = tki_strided_of(sums);
    if (formula == TKI_LOG_SOFTMAX) tki_compute(tk, c, tki_formula_of(TK_LOG, sums->shape, c, tki_strided_of(NULL)));

    args.formula = formula;
    args.in[2] = c;
    tki_value *y = tki_value_new(tk, tki_result_type(tk, &x, 1), x->shape);
    tki_compute(tk, tki_strided_of(y), args);
    return y;
}

static tk_tensor tki_softmax_op(tk_context *tk, const char *name, int formula, tk_tensor input, int axis) {
    static const tki_op softmax = {tki_softmax_backward, NULL, false};
    static const tki_op log_softmax = {tki_log_softmax_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    name = tki_full_name(tk, name);
    tki_value *x = tki_use_any_real(tk, name, input);
    axis = tki_use_axis(tk, name, &x, axis);
    tki_value *y = x ? tki_softmax_forward(tk, x, axis, formula) : NULL;
    if (!y) return tki_finish_op(tk, mark, name, NULL);
    tki_note_origin(tk, name, y, tki_is_tokenless(x));

    const tki_op *op = formula == TKI_SOFTMAX ? &softmax : &log_softmax;
    tki_node_desc desc = tki_node_desc_of(op, name, &x, 1, &y);
    desc.state_bytes = sizeof axis;
    tki_node *node = tki_record(tk, desc);
    if (node) {
        *(int *)node->state = axis;
        tki_save(&node->outputs[0]);
    }
    return tki_finish_op(tk, mark, name, y);
}

tk_tensor tk_softmax(tk_context *tk, tk_tensor x, int axis) {
    return tki_softmax_op(tk, "softmax", TKI_SOFTMAX, x, axis);
}

tk_tensor tk_log_softmax(tk_context *tk, tk_tensor x, int axis) {
    return tki_softmax_op(tk, "log_softmax", TKI_LOG_SOFTMAX, x, axis);
}
