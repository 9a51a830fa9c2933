/* Reductions along an axis. See reduction.h. */
#include "ops/reduction.h"

typedef struct tki_reduction_state {
    tk_reduction reduction;
    int axis;
} tki_reduction_state;

/* The factor on each element: 1 / n for a mean, and otherwise 1. */
static tki_strided tki_reduction_factor(const tki_value *x, tki_reduction_state state) {
    return tki_strided_constant(state.reduction == TK_MEAN ? 1 / (double)x->shape.size[state.axis] : 1);
}

/* dx = dy / ties where x is the maximum, and 0 elsewhere. */
static void tki_maximum_backward(tk_context *tk, tki_node *node, int axis) {
    tki_value *x = node->inputs[0].value;
    const tki_value *y = node->outputs[0].value;
    tki_each_args where_largest = tki_formula_of(TKI_SHARE, x->shape, tki_strided_of(x), tki_strided_of(y));
    const tki_strided ties = tki_strided_of(tki_compute_reduced(tk, x, axis, TK_F32, where_largest));
    const tki_strided dy_per_tie = ties; /* divided in place */
    tki_compute(tk, dy_per_tie, tki_formula_of(TKI_DIVIDE, y->shape, tki_strided_dy(node), ties));
    where_largest.in[2] = dy_per_tie;
    tki_compute_gradient(tk, x, where_largest);
}

static void tki_reduction_backward(tk_context *tk, tki_node *node) {
    const tki_reduction_state state = *(const tki_reduction_state *)node->state;
    tki_value *x = node->inputs[0].value;
    if (state.reduction == TK_MAX) {
        tki_maximum_backward(tk, node, state.axis);
    } else {
        const tki_strided factor = tki_reduction_factor(x, state);
        tki_compute_gradient(tk, x, tki_formula_of(TKI_MULTIPLY, x->shape, tki_strided_dy(node), factor));
    }
}

tk_tensor tk_reduce(tk_context *tk, tk_tensor input, int axis, tk_reduction reduction) {
    static const tki_op op = {tki_reduction_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "reduce");
    if (tk && (unsigned)reduction > TK_MAX) tki_fail(&tk->env, "%s: no reduction is numbered %d", name, reduction);
    tki_value *x = tki_use_any_real(tk, name, input);
    axis = tki_use_axis(tk, name, &x, axis);
    if (!tk || !x) return tki_finish_op(tk, mark, name, NULL);
    tki_trace_number(tk, reduction);

    const tki_reduction_state state = {reduction, axis};
    tki_each_args args = tki_formula_of(TKI_MULTIPLY, x->shape, tki_strided_of(x), tki_reduction_factor(x, state));
    args.largest = reduction == TK_MAX;
    tki_value *y = tki_compute_reduced(tk, x, axis, tki_result_type(tk, &x, 1), args);
    if (!y) return tki_finish_op(tk, mark, name, NULL);
    tki_note_origin(tk, name, y, tki_is_tokenless(x));

    tki_node_desc desc = tki_node_desc_of(&op, name, &x, 1, &y);
    desc.state_bytes = sizeof state;
    tki_node *node = tki_record(tk, desc);
    if (node) *(tki_reduction_state *)node->state = state;
    if (node && reduction == TK_MAX) {
        tki_save(&node->inputs[0]);
        tki_save(&node->outputs[0]);
    }
    return tki_finish_op(tk, mark, name, y);
}
