/* Rotary position embeddings. See rope.h. */
#include "ops/rope.h"

/* dx is dy rotated the other way. */
static void tki_rope_backward(tk_context *tk, tki_node *node) {
    tki_rope_args *args = (tki_rope_args *)node->state;
    for (int64_t i = 0; i < args->pairs; i++) args->frequencies[i] = 0 - args->frequencies[i];
    args->x = tki_view_by(node->outputs[0].value->gradient, args->heads * args->head_size);
    args->y = tki_gradient_view(tk, node->inputs[0].value, args->heads * args->head_size);
    if (args->y.data) tki_run_rope(tk->device, args);
}

static void tki_trace_rope(const tk_context *tk, const tk_rope_desc *desc) {
    const double numbers[] = {desc->share,
                              desc->base,
                              (double)desc->interleaved,
                              desc->factor,
                              desc->low,
                              desc->high,
                              (double)desc->original_context,
                              (double)desc->scaling,
                              desc->attention_factor,
                              (double)desc->reversed};
    for (int i = 0; i < TKI_COUNT(numbers); i++) tki_trace_number(tk, numbers[i]);
}

/* The length by which LongRoPE chooses its factors. It also tells the model's later passes that they have to know it.
 */
static int64_t tki_longest_for_rope(const tk_context *tk, const tk_rope_desc *desc, tk_shape shape) {
    tki_frame *frame = tk->graph->scope.frame;
    if (frame && desc->scaling == TK_ROPE_LONGROPE && desc->factor > 0)
        frame->habits.short_context = desc->original_context;
    const tki_sequences *sequences = tki_sequences_of(tk, shape);
    return sequences ? tki_max(sequences->end_position, sequences->longest_in_batch) : shape.size[1];
}

static bool tki_has_heads_of_size(tk_shape shape, int64_t head_size) {
    if (head_size < 1 || head_size > TKI_MAX_HEAD_SIZE || shape.rank < 3) return false;
    return shape.rank == 4 ? shape.size[3] == head_size : shape.size[2] % head_size == 0;
}

/* Whether each rank has one range of whole heads, which it can rotate by itself. */
static bool tki_is_split_by_heads(const tki_value *x, int64_t head_size) {
    if (!tki_is_split_along(x, 2) || x->split.pieces[1]) return false;
    return x->split.whole.rank == 4 || x->split.shares[0] % head_size == 0;
}

tk_tensor tki_rope(tk_context *tk, tk_tensor input, int64_t head_size, const tk_rope_desc *desc) {
    static const tki_op op = {tki_rope_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "rope");
    tki_value *x = tki_use_real(tk, name, input);
    if (!x) return tki_finish_op(tk, mark, name, NULL);
    tki_trace_rope(tk, desc);
    const tk_shape shape = tki_whole_shape(x);
    if (!tki_has_heads_of_size(shape, head_size)) {
        tki_fail(&tk->env, "%s: %s is not [sample, position, heads, head_size] with a head size of %lld, from 1 to %d",
                 name, tki_describe(shape).text, (long long)head_size, TKI_MAX_HEAD_SIZE);
        return tki_finish_op(tk, mark, name, NULL);
    }
    if (!tki_is_split_by_heads(x, head_size)) x = tki_whole(tk, name, x);

    tki_rope_args args = TK_ZERO;
    args.head_size = head_size;
    const int64_t longest = tki_longest_for_rope(tk, desc, shape);
    if (!x || !tki_set_frequencies(&tk->env, name, desc, longest, &args)) return tki_finish_op(tk, mark, name, NULL);
    args.positions = shape.size[1];
    args.position_map = tki_position_map_of(tki_sequences_of(tk, shape), args.positions);
    args.rows = shape.size[0] * shape.size[1];
    args.heads = tki_elements(x->shape) / args.rows / head_size;
    tki_value *y = tki_part_new(tk, x->type, shape, x->split);
    args.x = tki_view_by(x, args.heads * head_size);
    args.y = tki_view_by(y, args.heads * head_size);
    tki_run_rope(tk->device, &args);

    tki_node_desc node_desc = tki_node_desc_of(&op, name, &x, 1, &y);
    node_desc.state_bytes = sizeof args;
    tki_node *node = tki_record(tk, node_desc);
    if (node) *(tki_rope_args *)node->state = args;
    return tki_finish_op(tk, mark, name, y);
}
