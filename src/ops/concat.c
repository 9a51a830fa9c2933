/* Concatenation. See concat.h. */
#include "ops/concat.h"

/* The part of y, or of dy, that belongs to one operand. */
typedef struct tki_concat_part {
    tk_shape shape;
    tki_strided elements;
} tki_concat_part;

/* x's part, which starts at index `first` of y's axis. */
static tki_concat_part tki_concat_part_of(const tki_value *y, const tki_value *x, int axis, int64_t first) {
    const int added_axes = y->shape.rank - x->shape.rank;
    tki_concat_part part;
    part.shape = y->shape;
    part.shape.size[axis] = x->shape.size[axis - added_axes];
    part.elements = tki_strided_from(tki_strided_of(y), y->shape.rank, axis, first);
    return part;
}

static void tki_concat_backward(tk_context *tk, tki_node *node) {
    const int axis = *(const int *)node->state;
    int64_t first = 0;
    for (int i = 0; i < node->input_count; i++) {
        tki_value *x = node->inputs[i].value;
        const tki_concat_part part = tki_concat_part_of(node->outputs[0].value->gradient, x, axis, first);
        tki_compute_gradient(tk, x, tki_copy_of(part.shape, part.elements));
        first += part.shape.size[axis];
    }
}

static void tki_copy_concat_parts(tk_context *tk, tki_value *const *x, int count, const tki_value *y, int axis) {
    int64_t first = 0;
    for (int i = 0; i < count; i++) {
        const tki_concat_part part = tki_concat_part_of(y, x[i], axis, first);
        tki_compute(tk, part.elements, tki_copy_of(part.shape, tki_strided_unrounded(x[i])));
        first += part.shape.size[axis];
    }
}

/* The shape of a and b joined along an axis that counts from the end, or one with no axes if they do not fit. */
static tk_shape tki_concat_shape(tk_shape a, tk_shape b, int from_end) {
    const int64_t length = a.size[a.rank + from_end] + b.size[b.rank + from_end];
    a.size[a.rank + from_end] = 1;
    b.size[b.rank + from_end] = 1;
    tk_shape shape = tki_broadcast(a, b, 0);
    if (shape.rank) shape.size[shape.rank + from_end] = length;
    return shape;
}

/* Gathers the operands, and sets the result's shape. Returns the axis counted from the result's start, or -1. */
static int tki_use_concat_axis(tk_context *tk, const char *name, tki_value **x, int count, int axis, tk_shape *shape) {
    /* The operands are aligned at their ends, so the axis is the same in all only when counted from there. */
    int rank = 0;
    for (int i = 0; i < count; i++) rank = (int)tki_max(rank, tki_whole_shape(x[i]).rank);
    const int from_end = axis >= 0 && axis < rank ? axis - rank : axis;
    for (int i = 0; i < count; i++)
        if (tki_use_axis(tk, name, &x[i], from_end) < 0) return -1;

    *shape = x[0]->shape;
    for (int i = 1; i < count && tk_ok(tk); i++) {
        const tk_shape so_far = *shape;
        *shape = tki_concat_shape(so_far, x[i]->shape, from_end);
        if (!shape->rank)
            tki_fail(&tk->env, "%s: %s and %s do not fit along axis %d; the second is tensor %d", name,
                     tki_describe(so_far).text, tki_describe(x[i]->shape).text, axis, i);
        tki_check_shape(tk, name, *shape);
    }
    return tk_ok(tk) ? rank + from_end : -1;
}

static tki_value *tki_concat_forward(tk_context *tk, const char *name, tki_value **x, int count, int axis) {
    static const tki_op op = {tki_concat_backward, NULL, false};
    tk_shape shape = TK_ZERO;
    axis = tki_use_concat_axis(tk, name, x, count, axis, &shape);
    if (axis < 0) return NULL;
    bool tokenless = true;
    for (int i = 0; i < count; i++)
        if (!tki_is_tokenless(x[i])) tokenless = false;
    for (int i = 0; i < count && !tokenless; i++) tki_note_broadcast(tk, name, x[i], shape.rank);

    tki_value *y = tki_value_new(tk, tki_result_type(tk, x, count), shape);
    if (!y) return NULL;
    tki_note_origin(tk, name, y, tokenless);
    tki_copy_concat_parts(tk, x, count, y, axis);
    tki_node_desc desc = tki_node_desc_of(&op, name, x, count, &y);
    desc.state_bytes = sizeof axis;
    tki_node *node = tki_record(tk, desc);
    if (node) *(int *)node->state = axis;
    return y;
}

tk_tensor tk_concat_many(tk_context *tk, const tk_tensor *tensors, int count, int axis) {
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "concat");
    if (tk && (!tensors || count < 1))
        tki_fail(&tk->env, "%s: it needs an array of 1 or more tensors, and the count is %d", name, count);
    if (!tk || !tensors || !tk_ok(tk)) return tki_finish_op(tk, mark, name, NULL);
    tki_value **x = (tki_value **)tki_recycler_take(&tk->env, &tk->graph->records, count * (int64_t)sizeof(void *));
    if (!x) return tki_finish_op(tk, mark, name, NULL);
    for (int i = 0; i < count; i++) x[i] = tki_use_any_real(tk, name, tensors[i]);
    tki_value *y = tk_ok(tk) ? tki_concat_forward(tk, name, x, count, axis) : NULL;
    tki_recycler_give(&tk->graph->records, (void *)x);
    return tki_finish_op(tk, mark, name, y);
}

tk_tensor tk_concat(tk_context *tk, tk_tensor a, tk_tensor b, int axis) {
    const tk_tensor both[2] = {a, b};
    return tk_concat_many(tk, both, 2, axis);
}
