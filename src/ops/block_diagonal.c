/* The product of activations and a block-diagonal weight. See block_diagonal.h. Each block is one matrix product on
 * views, so neither pass copies a part or multiplies a zero. */
#include "ops/block_diagonal.h"

enum { TKI_DIAGONAL_X, TKI_DIAGONAL_WEIGHT, TKI_DIAGONAL_INPUTS };

int tki_blocks_before(const tki_output_parts *parts, int part) {
    int blocks = 0;
    for (int i = 0; i < part; i++)
        if (parts->has_block[i]) blocks++;
    return blocks;
}

int64_t tki_block_rows_before(const tki_output_parts *parts, int part) {
    int64_t rows = 0;
    for (int i = 0; i < part; i++)
        if (parts->has_block[i]) rows += parts->widths[i];
    return rows;
}

static int64_t tki_channels_before(const tki_output_parts *parts, int part) {
    int64_t channels = 0;
    for (int i = 0; i < part; i++) channels += parts->widths[i];
    return channels;
}

/* Where a part starts in each operand. */
typedef struct tki_part_start {
    int64_t x_column, weight_row, y_column;
} tki_part_start;

static tki_part_start tki_start_of_part(const tki_output_parts *parts, int part, int64_t in) {
    tki_part_start start;
    start.x_column = tki_blocks_before(parts, part) * in;
    start.weight_row = tki_block_rows_before(parts, part);
    start.y_column = tki_channels_before(parts, part);
    return start;
}

/* For each block, dx[rows, in] = dy weight, and dweight[width, in] = dy^T x. With a split weight, each rank has a
 * partial dx, and the ranks sum those. */
static void tki_block_diagonal_backward(tk_context *tk, tki_node *node) {
    const tki_output_parts *parts = (const tki_output_parts *)node->state;
    tki_value *x = node->inputs[TKI_DIAGONAL_X].value;
    tki_value *weight = node->inputs[TKI_DIAGONAL_WEIGHT].value;
    const int64_t rows = tki_rows(x);
    const int64_t in = tki_columns(weight);
    tki_value *partial_dx = NULL;
    if (weight->split.ranks && x->needs_gradient) partial_dx = tki_value_new(tk, x->type, x->shape);
    const tki_view all_of_dx = partial_dx ? tki_matrix(partial_dx) : tki_gradient_view(tk, x, tki_columns(x));
    const tki_view all_of_dweight = tki_gradient_view(tk, weight, in);

    for (int i = 0; i < parts->count; i++) {
        if (!parts->has_block[i]) continue;
        const tki_part_start start = tki_start_of_part(parts, i, in);
        const int64_t width = parts->widths[i];
        const tki_view dy = tki_view_at(tki_matrix(node->outputs[0].value->gradient), 0, start.y_column);
        const tki_view block = tki_view_at(tki_matrix(weight), start.weight_row, 0);
        const tki_view share_of_x = tki_view_at(tki_matrix(x), 0, start.x_column);
        const tki_view dx = tki_view_at(all_of_dx, 0, start.x_column);
        const tki_view dblock = tki_view_at(all_of_dweight, start.weight_row, 0);
        tki_multiply(tk, dx, dy, block, TKI_NEITHER, rows, in, width);
        tki_multiply(tk, dblock, dy, share_of_x, TKI_A_TRANSPOSED, width, in, rows);
    }

    tki_value *summed_dx = tki_start_sum(tk, partial_dx, x->split);
    if (!summed_dx) return;
    tki_end_sum(tk);
    tki_add_gradient(tk, x, summed_dx);
}

/* `parts` has the widths of this rank's shares. */
static void tki_multiply_by_blocks(tk_context *tk, const tki_value *y, const tki_value *x, const tki_value *weight,
                                   const tki_output_parts *parts) {
    const int64_t rows = tki_rows(x);
    const int64_t in = tki_columns(weight);
    for (int i = 0; i < parts->count; i++) {
        const tki_part_start start = tki_start_of_part(parts, i, in);
        const tki_view out = tki_view_at(tki_matrix(y), 0, start.y_column);
        if (parts->has_block[i]) {
            const tki_view block = tki_view_at(tki_matrix(weight), start.weight_row, 0);
            const tki_view share_of_x = tki_view_at(tki_matrix(x), 0, start.x_column);
            tki_multiply(tk, out, share_of_x, block, TKI_B_TRANSPOSED, rows, parts->widths[i], in);
        } else {
            tki_copy_rows(tk, out, tki_matrix(NULL), rows, parts->widths[i]);
        }
    }
}

static bool tki_check_blocks(tk_context *tk, const char *name, const tki_value *x, const tki_value *weight,
                             const tki_output_parts *parts) {
    const tk_shape shape = tki_whole_shape(weight);
    const bool has_the_rows = shape.rank == 2 && shape.size[0] == tki_block_rows_before(parts, parts->count);
    if (has_the_rows && tki_columns(x) == shape.size[1] * tki_blocks_before(parts, parts->count)) return true;
    return tki_fail(&tk->env, "%s: the blocks %s do not fit the input %s", name, tki_describe(shape).text,
                    tki_describe(x->shape).text);
}

tk_tensor tki_block_diagonal(tk_context *tk, const char *name, tk_tensor input, tk_tensor blocks,
                             tki_output_parts parts) {
    static const tki_op op = {tki_block_diagonal_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    tki_value *x = tki_as_rows(tk, name, tki_whole(tk, name, tki_use_real(tk, name, input)));
    tki_value *weight = tki_use_real(tk, name, blocks);
    if (!x || !weight || !tki_check_blocks(tk, name, x, weight, &parts)) return tki_finish_op(tk, mark, name, NULL);

    tk_shape shape = x->shape;
    const int last = shape.rank - 1;
    shape.size[last] = tki_channels_before(&parts, parts.count);
    tki_tensor_split split = TK_ZERO;
    if (weight->split.ranks) {
        split = tki_split_evenly(tk, name, shape, last, parts.widths);
        memcpy(parts.widths, split.shares, sizeof parts.widths);
    }
    tki_value *y = tki_part_new(tk, x->type, shape, split);
    if (!y) return tki_finish_op(tk, mark, name, NULL);
    y->known.tokenless = tki_has_no_positions(x);
    tki_multiply_by_blocks(tk, y, x, weight, &parts);

    tki_value *const inputs[TKI_DIAGONAL_INPUTS] = {x, weight};
    tki_node_desc desc = tki_node_desc_of(&op, name, inputs, TKI_DIAGONAL_INPUTS, &y);
    desc.state_bytes = sizeof parts;
    tki_node *node = tki_record(tk, desc);
    if (node) {
        *(tki_output_parts *)node->state = parts;
        tki_save(&node->inputs[TKI_DIAGONAL_WEIGHT]);
        if (weight->needs_gradient) tki_save(&node->inputs[TKI_DIAGONAL_X]);
    }
    return tki_finish_op(tk, mark, name, y);
}
