/* Picking elements by their ids. See gather.h. */
#include "ops/gather.h"

/* The first element of each row of x, repeated along the last axis. The kernel moves it along the row by an id. */
static tki_strided tki_row_starts(const tki_value *x) {
    tki_strided starts = tki_strided_of(x);
    starts.step[TK_MAX_RANK - 1] = 0;
    return starts;
}

/* A copy of `from` over y's shape, in which the ids choose among the elements of the rows of `indexed`. */
static tki_each_args tki_indexed_copy_of(tk_shape shape, tki_strided from, const tki_value *ids,
                                         const tki_value *indexed) {
    tki_value reshaped_ids = *ids;
    reshaped_ids.shape = shape;
    tki_each_args args = tki_formula_of(TKI_COPY, shape, from, tki_strided_of(&reshaped_ids));
    args.index_step = tki_strided_of(indexed).step[TK_MAX_RANK - 1];
    return args;
}

/* dx[r, ids[r, j]] += dy[r, j] */
static void tki_scatter_add_dy(tk_context *tk, const tki_node *node, const tki_value *dx) {
    const tk_shape shape = node->outputs[0].value->shape;
    tki_each_args args = tki_indexed_copy_of(shape, tki_strided_dy(node), node->inputs[1].value, dx);
    args.indexing = TKI_INDEXED_OUTPUT;
    args.accumulate = true;
    tki_compute(tk, tki_row_starts(dx), args);
}

/* The gradient of an element that several ids may name is summed in fp32. */
static void tki_gather_op_backward(tk_context *tk, tki_node *node) {
    tki_value *x = node->inputs[0].value;
    if (!tki_gradient_so_far(tk, x).data) return;
    const bool one_id_a_row = tki_columns(node->outputs[0].value) == 1;
    if (one_id_a_row || x->gradient->type == TK_F32) {
        tki_scatter_add_dy(tk, node, x->gradient);
        return;
    }
    const tki_value *sum = tki_value_new(tk, TK_F32, x->shape);
    if (!sum) return;
    tki_copy(tk, sum, x->gradient, false);
    tki_scatter_add_dy(tk, node, sum);
    tki_copy(tk, x->gradient, sum, false);
}

/* The shape of the result. It sets an error unless the ids have x's leading axes, and at most one more. */
static tk_shape tki_gather_op_shape(tk_context *tk, const char *name, tk_shape x, tk_shape ids) {
    const int last = x.rank - 1;
    tk_shape rows = x;
    rows.rank = last;
    tk_shape shape = x;
    shape.size[last] = ids.rank == x.rank ? ids.size[last] : 1;
    if (!tki_same_shape(ids, rows) && !tki_same_shape(ids, shape))
        tki_fail(&tk->env, "%s: the ids %s are neither one nor a list for each row of %s", name, tki_describe(ids).text,
                 tki_describe(x).text);
    return shape;
}

tk_tensor tk_gather(tk_context *tk, tk_tensor input, tk_tensor indices) {
    static const tki_op op = {tki_gather_op_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "gather");
    tki_value *x = tki_use_any_real(tk, name, input);
    tki_use_axis(tk, name, &x, -1);
    tki_value *ids = x ? tki_use_ids(tk, name, indices, tki_columns(x), true) : NULL;
    if (!ids) return tki_finish_op(tk, mark, name, NULL);
    const tk_shape shape = tki_gather_op_shape(tk, name, x->shape, ids->shape);
    const bool tokenless = tki_is_tokenless(x) && tki_is_tokenless(ids);
    if (!tokenless) tki_note_broadcast(tk, name, x, shape.rank);
    tki_value *y = tki_value_new(tk, tki_result_type(tk, &x, 1), shape);
    if (!y) return tki_finish_op(tk, mark, name, NULL);
    tki_note_origin(tk, name, y, tokenless);

    tki_each_args args = tki_indexed_copy_of(shape, tki_row_starts(x), ids, x);
    args.indexing = TKI_INDEXED_INPUT;
    tki_compute(tk, tki_strided_of(y), args);
    tki_value *const inputs[2] = {x, ids};
    tki_node *node = tki_record(tk, tki_node_desc_of(&op, name, inputs, 2, &y));
    if (node) tki_save(&node->inputs[1]);
    return tki_finish_op(tk, mark, name, y);
}
