/* Batched matrix products. See matmul.h. */
#include "ops/matmul.h"

/* `count` products of [m, k] by [k, n]. They are numbered along y's leading axes, of which there are at most two. */
typedef struct tki_matmul_batch {
    int64_t count;
    int64_t inner; /* the size of the last leading axis */
    int64_t m, n, k;
} tki_matmul_batch;

static tki_matmul_batch tki_matmul_batch_of(const tki_value *a, const tki_value *b, const tki_value *y) {
    tki_matmul_batch batch;
    batch.n = tki_columns(b);
    batch.k = tki_columns(a);
    if (b->shape.rank == 2) { /* all of a's rows make one matrix */
        batch.m = tki_rows(a);
        batch.inner = 1;
    } else {
        batch.m = y->shape.size[y->shape.rank - 2];
        batch.inner = y->shape.size[y->shape.rank - 3];
    }
    batch.count = tki_rows(y) / batch.m;
    return batch;
}

/* Matrix number `index` of x, whose rows are evenly spaced. */
static tki_view tki_matrix_at(const tki_value *x, tki_matmul_batch batch, int64_t index) {
    const tki_strided all = tki_strided_of(x);
    const int64_t offset = index / batch.inner * all.step[0] + index % batch.inner * all.step[1];
    return tki_view_at(tki_view_of(all.data, all.type, tki_matrix(x).stride), 0, offset);
}

/* Adds dy b^T to `sum` for the gradient of a, and otherwise a^T dy. */
static void tki_add_matmul_gradients(tk_context *tk, const tki_node *node, tki_matmul_batch batch, bool of_a,
                                     const tki_value *sum) {
    for (int64_t i = 0; i < batch.count; i++) {
        const tki_view dy = tki_matrix_at(node->outputs[0].value->gradient, batch, i);
        tki_view out = tki_matrix_at(sum, batch, i);
        out.accumulate = true;
        if (of_a) {
            const tki_view b = tki_matrix_at(node->inputs[1].value, batch, i);
            tki_multiply(tk, out, dy, b, TKI_B_TRANSPOSED, batch.m, batch.k, batch.n);
        } else {
            const tki_view a = tki_matrix_at(node->inputs[0].value, batch, i);
            tki_multiply(tk, out, a, dy, TKI_A_TRANSPOSED, batch.k, batch.n, batch.m);
        }
    }
}

/* The gradient of a matrix that several products share is summed in fp32. */
static void tki_matmul_operand_backward(tk_context *tk, const tki_node *node, tki_matmul_batch batch, bool of_a) {
    tki_value *x = of_a ? node->inputs[0].value : node->inputs[1].value;
    if (!tki_gradient_so_far(tk, x).data) return;
    const int64_t rows_per_matrix = of_a ? batch.m : batch.k;
    const bool was_broadcast = tki_rows(x) < batch.count * rows_per_matrix;
    if (!was_broadcast || x->gradient->type == TK_F32) {
        tki_add_matmul_gradients(tk, node, batch, of_a, x->gradient);
        return;
    }
    const tki_value *sum = tki_value_new(tk, TK_F32, x->shape);
    if (!sum) return;
    tki_copy(tk, sum, x->gradient, false);
    tki_add_matmul_gradients(tk, node, batch, of_a, sum);
    tki_copy(tk, x->gradient, sum, false);
}

static void tki_matmul_backward(tk_context *tk, tki_node *node) {
    const tki_matmul_batch batch =
        tki_matmul_batch_of(node->inputs[0].value, node->inputs[1].value, node->outputs[0].value);
    tki_matmul_operand_backward(tk, node, batch, true);
    tki_matmul_operand_backward(tk, node, batch, false);
}

tk_tensor tk_matmul(tk_context *tk, tk_tensor first, tk_tensor second) {
    static const tki_op op = {tki_matmul_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "matmul");
    tki_value *a = tki_use_any_real(tk, name, first);
    tki_value *b = tki_use_any_real(tk, name, second);
    const int a_summed_axis = tki_use_axis(tk, name, &a, -1);
    const int b_summed_axis = tki_use_axis(tk, name, &b, -2);
    if (!a || !b) return tki_finish_op(tk, mark, name, NULL);
    tk_shape shape = tki_broadcast(a->shape, b->shape, 2);
    if (!shape.rank || a->shape.rank < 2 || a->shape.size[a_summed_axis] != b->shape.size[b_summed_axis]) {
        tki_fail(&tk->env, "%s: cannot multiply %s by %s", name, tki_describe(a->shape).text,
                 tki_describe(b->shape).text);
        return tki_finish_op(tk, mark, name, NULL);
    }
    shape.size[shape.rank - 1] = tki_columns(b);
    const bool tokenless = tki_is_tokenless(a) && tki_is_tokenless(b);
    if (!tokenless) tki_note_broadcast(tk, name, a, shape.rank);
    if (!tokenless && b->shape.rank > 2) tki_note_broadcast(tk, name, b, shape.rank);

    tki_value *const given[2] = {a, b};
    const tk_type type = tki_result_type(tk, given, 2); /* The kernel needs both operands in one type. */
    a = tki_as_rows(tk, name, tki_as_type(tk, name, a, type));
    b = tki_as_rows(tk, name, tki_as_type(tk, name, b, type));
    tki_value *y = tki_check_shape(tk, name, shape) ? tki_value_new(tk, type, shape) : NULL;
    if (!y || !a || !b) return tki_finish_op(tk, mark, name, NULL);
    tki_note_origin(tk, name, y, tokenless);
    const tki_matmul_batch batch = tki_matmul_batch_of(a, b, y);
    for (int64_t i = 0; i < batch.count; i++)
        tki_multiply(tk, tki_matrix_at(y, batch, i), tki_matrix_at(a, batch, i), tki_matrix_at(b, batch, i),
                     TKI_NEITHER, batch.m, batch.n, batch.k);

    tki_value *const inputs[2] = {a, b};
    tki_node *node = tki_record(tk, tki_node_desc_of(&op, name, inputs, 2, &y));
    if (node && b->needs_gradient) tki_save(&node->inputs[0]);
    if (node && a->needs_gradient) tki_save(&node->inputs[1]);
    return tki_finish_op(tk, mark, name, y);
}
