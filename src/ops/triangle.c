/* The lower triangle. See triangle.h. */
#include "ops/triangle.h"

/* x where i - j >= 0, and `fill` elsewhere. */
static tki_each_args tki_triangle_of(const tki_value *x, double fill) {
    tki_strided i_minus_j = tki_strided_constant(0);
    i_minus_j.step[TK_MAX_RANK - 2] = 1;
    i_minus_j.step[TK_MAX_RANK - 1] = -1;
    tki_each_args args = tki_formula_of(TKI_SELECT, x->shape, tki_strided_of(x), i_minus_j);
    args.in[2] = tki_strided_constant(fill);
    return args;
}

static void tki_triangle_backward(tk_context *tk, tki_node *node) {
    tki_compute_gradient(tk, node->inputs[0].value, tki_triangle_of(node->outputs[0].value->gradient, 0));
}

tk_tensor tk_lower_triangle(tk_context *tk, tk_tensor input, double fill) {
    static const tki_op op = {tki_triangle_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "lower_triangle");
    tki_trace_number(tk, fill);
    tki_value *x = tki_use_any_real(tk, name, input);
    tki_use_axis(tk, name, &x, -2);
    tki_value *y = x ? tki_value_new(tk, tki_result_type(tk, &x, 1), x->shape) : NULL;
    if (!y) return tki_finish_op(tk, mark, name, NULL);
    tki_compute(tk, tki_strided_of(y), tki_triangle_of(x, fill));
    tki_note_origin(tk, name, y, tki_is_tokenless(x));
    tki_record(tk, tki_node_desc_of(&op, name, &x, 1, &y));
    return tki_finish_op(tk, mark, name, y);
}
