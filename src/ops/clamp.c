/* Clamping. See clamp.h. */
#include "ops/clamp.h"

typedef struct tki_clamp_bounds {
    double low, high;
} tki_clamp_bounds;

static tki_each_args tki_clamp_of(const tki_value *x, tki_clamp_bounds bounds) {
    tki_each_args args = tki_formula_of(TKI_CLAMP, x->shape, tki_strided_of(x), tki_strided_constant(bounds.low));
    args.in[2] = tki_strided_constant(bounds.high);
    return args;
}

/* dx = dy where clamping leaves x as it is. y cannot tell that, since a bound may have been rounded to x. */
static void tki_clamp_backward(tk_context *tk, tki_node *node) {
    tki_value *x = node->inputs[0].value;
    const tki_strided unrounded_y = tki_strided_of(tki_value_new(tk, TK_F32, x->shape));
    tki_compute(tk, unrounded_y, tki_clamp_of(x, *(const tki_clamp_bounds *)node->state));
    tki_each_args dx = tki_formula_of(TKI_SHARE, x->shape, tki_strided_of(x), unrounded_y);
    dx.in[2] = tki_strided_dy(node);
    tki_compute_gradient(tk, x, dx);
}

/* Anything but a NaN is one. */
static bool tki_is_clamp_bound(double bound) { return tki_is_finite(bound) || tki_is_infinity(fabs(bound)); }

tk_tensor tk_clamp(tk_context *tk, tk_tensor input, double low, double high) {
    static const tki_op op = {tki_clamp_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "clamp");
    if (tk && (!tki_is_clamp_bound(low) || !tki_is_clamp_bound(high) || low > high))
        tki_fail(&tk->env, "%s: the bounds need low <= high, but they are %g and %g", name, low, high);
    tki_trace_number(tk, low);
    tki_trace_number(tk, high);
    tki_value *x = tki_use_any_real(tk, name, input);
    if (!x) return tki_finish_op(tk, mark, name, NULL);
    const tki_tensor_split split = tki_share_elements(tk, name, &x, 1);
    tki_value *y = x ? tki_part_new(tk, tki_result_type(tk, &x, 1), tki_whole_shape(x), split) : NULL;
    if (!y) return tki_finish_op(tk, mark, name, NULL);

    const tki_clamp_bounds bounds = {low, high};
    tki_compute(tk, tki_strided_of(y), tki_clamp_of(x, bounds));
    tki_note_origin(tk, name, y, tki_is_tokenless(x));
    tki_node_desc desc = tki_node_desc_of(&op, name, &x, 1, &y);
    desc.state_bytes = sizeof bounds;
    tki_node *node = tki_record(tk, desc);
    if (node) {
        *(tki_clamp_bounds *)node->state = bounds;
        tki_save(&node->inputs[0]);
    }
    return tki_finish_op(tk, mark, name, y);
}
