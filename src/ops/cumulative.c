/* Cumulative sums. See cumulative.h. */
#include "ops/cumulative.h"

typedef struct tki_prefix_scan {
    const tki_value *sums; /* dense and in fp32 */
    int axis;
    bool reversed; /* the indices of the scan count from the axis's end */
} tki_prefix_scan;

/* sums[i] += sums[i - distance], for i = first, first + 2 distance, and so on to the end. */
static void tki_add_earlier_sums(tk_context *tk, tki_prefix_scan scan, int64_t first, int64_t distance) {
    tk_shape shape = scan.sums->shape;
    const int64_t length = shape.size[scan.axis];
    if (first >= length) return;
    const int64_t period = 2 * distance;
    const int64_t count = tki_ceil_div(length - first, period);
    shape.size[scan.axis] = count;

    /* The lowest index in memory that is written, and the lowest that is read. */
    int64_t written = first;
    int64_t read = first - distance;
    if (scan.reversed) {
        const int64_t last = first + (count - 1) * period;
        written = length - 1 - last;
        read = written + distance;
    }
    const tki_strided all = tki_strided_of(scan.sums);
    tki_strided to = tki_strided_from(all, shape.rank, scan.axis, written);
    tki_strided from = tki_strided_from(all, shape.rank, scan.axis, read);
    const int kernel_axis = TK_MAX_RANK - shape.rank + scan.axis;
    to.step[kernel_axis] *= period;
    from.step[kernel_axis] *= period;
    tki_each_args args = tki_copy_of(shape, from);
    args.accumulate = true;
    tki_compute(tk, to, args);
}

/* Returns x's cumulative sums, as a new value in fp32. */
static tki_value *tki_cumulative_sums_of(tk_context *tk, const tki_value *x, int axis, bool reversed) {
    tki_value *sums = tki_value_new(tk, TK_F32, x->shape);
    if (!sums) return NULL;
    tki_copy(tk, sums, x, false);
    const tki_prefix_scan scan = {sums, axis, reversed};
    /* Going up, the last element of each aligned run of 2, 4, 8, ... elements gets the sum of that run. */
    int64_t distance = 1;
    for (; 2 * distance <= x->shape.size[axis]; distance *= 2)
        tki_add_earlier_sums(tk, scan, 2 * distance - 1, distance);
    /* Going down, the element in the middle of each such run gets the finished sum of all that is before the run. */
    for (distance /= 2; distance >= 1; distance /= 2) tki_add_earlier_sums(tk, scan, 3 * distance - 1, distance);
    return sums;
}

/* dx[i] = dy[i] + ... + dy[n - 1] */
static void tki_cumulative_sum_backward(tk_context *tk, tki_node *node) {
    const int axis = *(const int *)node->state;
    tki_value *x = node->inputs[0].value;
    const tki_value *sums = tki_cumulative_sums_of(tk, node->outputs[0].value->gradient, axis, true);
    tki_compute_gradient(tk, x, tki_copy_of(x->shape, tki_strided_of(sums)));
}

static tki_value *tki_cumulative_sum_forward(tk_context *tk, tki_value *x, int axis) {
    tki_value *sums = tki_cumulative_sums_of(tk, x, axis, false);
    const tk_type type = tki_result_type(tk, &x, 1);
    if (type == TK_F32) return sums;
    tki_value *rounded = tki_value_new(tk, type, x->shape);
    tki_copy(tk, rounded, sums, false);
    return rounded;
}

tk_tensor tk_cumulative_sum(tk_context *tk, tk_tensor input, int axis) {
    static const tki_op op = {tki_cumulative_sum_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "cumulative_sum");
    tki_value *x = tki_use_any_real(tk, name, input);
    axis = tki_use_axis(tk, name, &x, axis);
    tki_value *y = x ? tki_cumulative_sum_forward(tk, x, axis) : NULL;
    if (!y) return tki_finish_op(tk, mark, name, NULL);
    tki_note_origin(tk, name, y, tki_is_tokenless(x));

    tki_node_desc desc = tki_node_desc_of(&op, name, &x, 1, &y);
    desc.state_bytes = sizeof axis;
    tki_node *node = tki_record(tk, desc);
    if (node) *(int *)node->state = axis;
    return tki_finish_op(tk, mark, name, y);
}
