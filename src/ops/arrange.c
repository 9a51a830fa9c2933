/* Slices, transposes and reshapes. See arrange.h. */
#include "ops/arrange.h"

typedef enum tki_arrangement_kind { TKI_SLICED, TKI_SWAPPED, TKI_RESHAPED } tki_arrangement_kind;

typedef struct tki_arrangement {
    tki_arrangement_kind kind;
    int axis;       /* of a slice or a transpose */
    int other_axis; /* of a transpose */
    int64_t first;  /* of a slice */
} tki_arrangement;

/* Changes an operand of x's rank so that it visits the elements in y's order. */
static tki_strided tki_arranged_view(tki_arrangement how, tki_strided x, int rank) {
    if (how.kind == TKI_SLICED) return tki_strided_from(x, rank, how.axis, how.first);
    if (how.kind == TKI_SWAPPED) {
        int64_t *steps = x.step + TK_MAX_RANK - rank;
        const int64_t step = steps[how.axis];
        steps[how.axis] = steps[how.other_axis];
        steps[how.other_axis] = step;
    }
    return x;
}

/* y or dy in the shape over which the copy runs. For a reshape that is x's shape, since only y is sure to be dense. */
static tki_value tki_in_copy_shape(tki_arrangement how, const tki_value *y, const tki_value *x) {
    tki_value dense = *y;
    if (how.kind == TKI_RESHAPED) dense.shape = x->shape;
    return dense;
}

static void tki_arrange_backward(tk_context *tk, tki_node *node) {
    const tki_arrangement how = *(const tki_arrangement *)node->state;
    tki_value *x = node->inputs[0].value;
    const tki_strided dx = tki_arranged_view(how, tki_gradient_so_far(tk, x), x->shape.rank);
    const tki_value dy = tki_in_copy_shape(how, node->outputs[0].value->gradient, x);
    tki_each_args args = tki_copy_of(dy.shape, tki_strided_of(&dy));
    args.accumulate = true;
    tki_compute(tk, dx, args);
}

/* Makes y in that shape, and concludes the op. */
static tk_tensor tki_arrange(tk_context *tk, int64_t mark, const char *name, tki_value *x, tk_shape shape,
                             tki_arrangement how) {
    static const tki_op op = {tki_arrange_backward, NULL, false};
    if (tki_max(x->known.ids.highest, -(int64_t)x->known.ids.lowest) > TKI_MAX_EXACT_ID)
        tki_fail(&tk->env, "%s: an id is past 2^24", name);
    const tk_type type = x->type == TK_I32 ? TK_I32 : tki_result_type(tk, &x, 1);
    tki_value *y = tki_value_new(tk, type, shape);
    if (!y) return tki_finish_op(tk, mark, name, NULL);
    tki_note_origin(tk, name, y, tki_is_tokenless(x));
    y->known.ids = x->known.ids;
    const tki_value to = tki_in_copy_shape(how, y, x);
    const tki_strided from = tki_arranged_view(how, tki_strided_of(x), x->shape.rank);
    tki_compute(tk, tki_strided_of(&to), tki_copy_of(to.shape, from));

    tki_node_desc desc = tki_node_desc_of(&op, name, &x, 1, &y);
    desc.state_bytes = sizeof how;
    tki_node *node = tki_record(tk, desc);
    if (node) *(tki_arrangement *)node->state = how;
    const char *watched_name = y->type == TK_I32 ? NULL : name; /* observers see only real numbers */
    return tki_finish_op(tk, mark, watched_name, y);
}

tk_tensor tk_slice(tk_context *tk, tk_tensor input, int axis, int64_t first, int64_t count) {
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "slice");
    tki_value *x = tki_use_any_real_or_ids(tk, name, input);
    tki_arrangement how = TK_ZERO;
    how.kind = TKI_SLICED;
    how.axis = tki_use_axis(tk, name, &x, axis);
    how.first = first;
    if (!x) return tki_finish_op(tk, mark, name, NULL);
    tk_shape shape = x->shape;
    if (first < 0 || count < 1 || count > shape.size[how.axis] - first)
        tki_fail(&tk->env, "%s: %lld indices from %lld on do not lie in axis %d of %s", name, (long long)count,
                 (long long)first, axis, tki_describe(shape).text);
    tki_trace_number(tk, (double)first);
    tki_trace_number(tk, (double)count);
    shape.size[how.axis] = count;
    return tki_arrange(tk, mark, name, x, shape, how);
}

tk_tensor tk_transpose(tk_context *tk, tk_tensor input, int axis, int other) {
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "transpose");
    tki_value *x = tki_use_any_real_or_ids(tk, name, input);
    tki_arrangement how = TK_ZERO;
    how.kind = TKI_SWAPPED;
    how.axis = tki_use_axis(tk, name, &x, axis);
    how.other_axis = tki_use_axis(tk, name, &x, other);
    if (!x) return tki_finish_op(tk, mark, name, NULL);
    tk_shape shape = x->shape;
    shape.size[how.axis] = x->shape.size[how.other_axis];
    shape.size[how.other_axis] = x->shape.size[how.axis];
    return tki_arrange(tk, mark, name, x, shape, how);
}

/* The first axis whose size is -1, or -1 if there is none. */
static int tki_inferred_axis(tk_shape shape) {
    for (int axis = 0; axis < tki_min(shape.rank, TK_MAX_RANK); axis++)
        if (shape.size[axis] == -1) return axis;
    return -1;
}

tk_tensor tk_reshape(tk_context *tk, tk_tensor input, tk_shape shape) {
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "reshape");
    tki_value *x = tki_whole(tk, name, tki_use_any_real_or_ids(tk, name, input));
    const int inferred = tki_inferred_axis(shape);
    if (inferred >= 0) shape.size[inferred] = 1;
    if (!x || !tki_check_shape(tk, name, shape)) return tki_finish_op(tk, mark, name, NULL);

    const int64_t given = tki_elements(shape);
    const int64_t count = tki_elements(x->shape);
    const bool fits = inferred >= 0 ? count % given == 0 : count == given;
    if (inferred >= 0) shape.size[inferred] = fits ? count / given : -1;
    if (!fits)
        tki_fail(&tk->env, "%s: %s cannot become %s", name, tki_describe(x->shape).text, tki_describe(shape).text);
    const bool keeps_token_axes =
        shape.rank >= TKI_TOKEN_AXES && shape.size[0] == x->shape.size[0] && shape.size[1] == x->shape.size[1];
    if (!tki_is_tokenless(x) && !keeps_token_axes) tki_mix_tokens(tk, name);
    tki_arrangement how = TK_ZERO;
    how.kind = TKI_RESHAPED;
    return tki_arrange(tk, mark, name, x, shape, how);
}
