/* Splits of tensors, and the collectives that change them. See split.h. */
#include "parallel/split.h"

/* Any split tensor can be seen as [outer, length, inner], split along its middle axis. A rank's part is then
 * [outer, part_length, inner]. */
typedef struct tki_split_axes {
    int64_t outer, length, inner;
    int64_t part_length;
} tki_split_axes;

static tki_split_axes tki_split_axes_of(const tki_tensor_split *split) {
    tki_split_axes axes = TK_ZERO;
    axes.outer = 1;
    axes.length = 1;
    axes.inner = 1;
    for (int i = 0; i < split->whole.rank; i++) {
        const bool is_split = split->axis == TKI_TOKENS ? i + 1 < split->whole.rank : i == split->axis;
        if (is_split) {
            axes.length *= split->whole.size[i];
        } else if (i < split->axis) {
            axes.outer *= split->whole.size[i];
        } else {
            axes.inner *= split->whole.size[i];
        }
    }
    for (int i = 0; i < TKI_MOST_PIECES; i++) axes.part_length += split->shares[i];
    return axes;
}

tki_tensor_split tki_split_padded(tk_context *tk, tk_shape whole, int axis, int64_t multiple) {
    const tk_place place = tk_place_in(tk, TK_GROUP_TENSOR);
    tki_tensor_split split = TK_ZERO;
    if (place.size == 1 || !tki_check_shape(tk, "a tensor to be split", whole)) return split;
    split.ranks = place.size;
    split.rank = place.rank;
    split.axis = axis;
    split.whole = whole;
    split.pieces[0] = tki_split_axes_of(&split).length;
    split.shares[0] = tki_round_up(tki_ceil_div(split.pieces[0], split.ranks), multiple);
    return split;
}

tki_tensor_split tki_split_evenly(tk_context *tk, const char *what, tk_shape whole, int axis, const int64_t *pieces) {
    tki_tensor_split split = tki_split_padded(tk, whole, axis, 1);
    for (int i = 0; split.ranks && i < TKI_MOST_PIECES; i++) {
        if (pieces) split.pieces[i] = pieces[i];
        split.shares[i] = split.pieces[i] / split.ranks;
        if (split.pieces[i] % split.ranks)
            tki_fail(&tk->env, "%s: the tensor degree, %d, does not divide a width of %lld", what, split.ranks,
                     (long long)split.pieces[i]);
    }
    return split;
}

tki_tensor_split tki_split_like(tki_tensor_split split, tk_shape whole, int axis) {
    if (!split.ranks) return split;
    split.whole = whole;
    split.axis = axis;
    return split;
}

tk_shape tki_part_shape(const tki_tensor_split *split, tk_shape whole) {
    if (!split->ranks) return whole;
    const tki_split_axes axes = tki_split_axes_of(split);
    if (split->axis == TKI_TOKENS) return tki_shape_2d(axes.part_length, axes.inner);
    whole.size[split->axis] = axes.part_length;
    return whole;
}

/* Where a rank's share starts in a piece, and its length without padding. */
static tk_range tki_share_of_piece(const tki_tensor_split *split, int piece, int rank) {
    const int64_t first = rank * split->shares[piece];
    const tk_range range = {first, tki_max(0, tki_min(split->shares[piece], split->pieces[piece] - first))};
    return range;
}

tk_range tki_split_range(const tki_tensor_split *split) { return tki_share_of_piece(split, 0, split->rank); }

tk_range tki_locate(const tki_tensor_split *split, int64_t index) {
    tk_range run = {index, TKI_TOO_LARGE};
    if (!split->ranks) return run;
    const tki_split_axes axes = tki_split_axes_of(split);
    const int64_t row = index / (axes.length * axes.inner);
    int64_t in_piece = index % (axes.length * axes.inner);
    int64_t earlier_shares = 0; /* the length of a rank's shares of the pieces before this one */
    int piece = 0;
    while (in_piece >= split->pieces[piece] * axes.inner) {
        in_piece -= split->pieces[piece] * axes.inner;
        earlier_shares += split->shares[piece];
        piece++;
    }
    const int64_t share_elements = split->shares[piece] * axes.inner;
    const int64_t holder = in_piece / share_elements;
    const int64_t in_share = in_piece % share_elements;
    run.count = tki_min(share_elements - in_share, split->pieces[piece] * axes.inner - in_piece);
    run.first = holder == split->rank ? (row * axes.part_length + earlier_shares) * axes.inner + in_share : -1;
    return run;
}

tki_value *tki_part_without_data(tk_context *tk, tk_type type, tk_shape whole, tki_tensor_split split) {
    tki_value *part = tki_value_over(tk, type, tki_part_shape(&split, whole), NULL);
    if (part) part->split = split;
    return part;
}

tki_value *tki_part_new(tk_context *tk, tk_type type, tk_shape whole, tki_tensor_split split) {
    tki_value *part = tki_part_without_data(tk, type, whole, split);
    if (part) tki_value_allocate(tk, part);
    return tk_ok(tk) ? part : NULL;
}

typedef enum tki_part_direction { TKI_PART_TO_WHOLE, TKI_WHOLE_TO_PART } tki_part_direction;

/* Copies one rank's part to its place in the whole, or back, a piece at a time. Both are dense. */
static void tki_copy_part(tk_context *tk, const tki_tensor_split *split, int rank, tki_view part, tki_view whole,
                          tki_part_direction direction) {
    const tki_split_axes axes = tki_split_axes_of(split);
    part.stride = axes.part_length * axes.inner;
    whole.stride = axes.length * axes.inner;
    for (int i = 0; i < TKI_MOST_PIECES; i++) {
        const tk_range share = tki_share_of_piece(split, i, rank);
        if (share.count) {
            const tki_view place = tki_view_at(whole, 0, share.first * axes.inner);
            if (direction == TKI_PART_TO_WHOLE) {
                tki_copy_rows(tk, place, part, axes.outer, share.count * axes.inner);
            } else {
                tki_copy_rows(tk, part, place, axes.outer, share.count * axes.inner);
            }
        }
        part = tki_view_at(part, 0, split->shares[i] * axes.inner);
        whole = tki_view_at(whole, 0, split->pieces[i] * axes.inner);
    }
}

tki_value *tki_gathered(tk_context *tk, tki_value *x) {
    if (!x || !x->split.ranks) return x;
    tki_materialize(tk, x);
    const tki_tensor_split *split = &x->split;
    const int64_t count = tki_elements(x->shape);
    const tki_value *own = tki_dense(tk, x);
    tki_value *parts = tki_value_new(tk, x->type, tki_shape_2d(split->ranks, count));
    if (!own || !parts) return NULL;
    tki_exchange_now(tki_comm_of(tk, TK_GROUP_TENSOR),
                     tki_exchange_of(TK_ALL_GATHER, own->data, parts->data, count, x->type));
    /* With one piece and no outer axis, the parts end to end are the whole, and any padding comes last. */
    if (tki_split_axes_of(split).outer == 1 && !split->pieces[1]) {
        parts->shape = split->whole;
        return parts;
    }
    tki_value *whole = tki_value_new(tk, x->type, split->whole);
    for (int rank = 0; rank < split->ranks; rank++)
        tki_copy_part(tk, split, rank, tki_view_at(tki_matrix(parts), rank, 0), tki_matrix(whole), TKI_PART_TO_WHOLE);
    return whole;
}

static bool tki_same_split(const tki_tensor_split *a, const tki_tensor_split *b) {
    if (a->ranks != b->ranks) return false;
    if (!a->ranks) return true;
    return a->axis == b->axis && memcmp(a->pieces, b->pieces, sizeof a->pieces) == 0 &&
           memcmp(a->shares, b->shares, sizeof a->shares) == 0;
}

/* Changes a split without recording that: it gathers the whole, and takes this rank's new part of it. */
static tki_value *tki_redistribute(tk_context *tk, tki_value *x, tki_tensor_split split) {
    tki_value *whole = tki_gathered(tk, x);
    if (!whole || !split.ranks) return whole;
    tki_value *part = tki_part_new(tk, x->type, split.whole, split);
    const bool padded = tki_split_range(&split).count < split.shares[0];
    if (padded) tki_copy(tk, part, NULL, false);
    const tki_value *dense = tki_dense(tk, whole);
    tki_copy_part(tk, &split, split.rank, tki_matrix(part), tki_matrix(dense), TKI_WHOLE_TO_PART);
    return part;
}

/* A reduce-scatter reads `count` elements for each rank. This returns the term, or a copy with zeros to fill it up. */
static const tki_value *tki_pad_for_scatter(tk_context *tk, const tki_value *term, int ranks, int64_t count) {
    const int64_t size = tki_type_size(term->type);
    const int64_t bytes = tki_elements(term->shape) * size;
    const int64_t padding = ranks * count * size - bytes;
    if (padding <= 0) return term;
    const tki_value *padded = tki_value_new(tk, term->type, tki_shape_2d(ranks, count));
    if (!padded) return NULL;
    tki_copy_bytes(tk->device, padded->data, term->data, bytes);
    tki_zero(tk->device, (char *)padded->data + bytes, padding);
    return padded;
}

tki_value *tki_start_sum(tk_context *tk, tki_value *term, tki_tensor_split split) {
    if (!term) return NULL;
    tki_value *sum = split.ranks ? tki_part_new(tk, term->type, term->shape, split) : term;
    if (!sum) return NULL;
    const int64_t count = tki_elements(sum->shape);
    const tki_value *from = split.ranks ? tki_pad_for_scatter(tk, term, split.ranks, count) : term;
    if (!from) return NULL;
    const tk_exchange_kind kind = split.ranks ? TK_REDUCE_SCATTER : TK_ALL_REDUCE;
    tki_comm *comm = tki_comm_of(tk, TK_GROUP_TENSOR);
    tki_post(comm, tki_exchange_of(kind, from->data, sum->data, count, term->type));
    tki_flush(comm);
    return sum;
}

/* The gradient is brought to the input's split. That serves a sum too, whose terms each get the whole gradient. */
static void tki_resplit_backward(tk_context *tk, tki_node *node) {
    tki_value *x = node->inputs[0].value;
    tki_add_gradient(tk, x, tki_redistribute(tk, node->outputs[0].value->gradient, x->split));
}

static tki_value *tki_record_resplit(tk_context *tk, const char *name, tki_value *x, tki_value *y) {
    static const tki_op op = {tki_resplit_backward, NULL, false};
    tki_node_desc node = TK_ZERO;
    node.op = &op;
    node.name = name;
    node.inputs = &x;
    node.input_count = 1;
    node.outputs = &y;
    node.output_count = 1;
    if (x && y) y->known.tokenless = tki_is_tokenless(x);
    if (x != y) tki_record(tk, node); /* A sum in place needs no node. */
    return tk_ok(tk) ? y : NULL;
}

tki_value *tki_resplit(tk_context *tk, const char *name, tki_value *x, tki_tensor_split split) {
    if (!x || !tk_ok(tk)) return NULL;
    if (tki_same_split(&x->split, &split)) return x;
    tki_materialize(tk, x);
    return tki_record_resplit(tk, name, x, tki_redistribute(tk, x, split));
}

tki_value *tki_whole(tk_context *tk, const char *name, tki_value *x) {
    const tki_tensor_split none = TK_ZERO;
    return tki_resplit(tk, name, x, none);
}

tki_value *tki_summed(tk_context *tk, const char *name, tki_value *term) {
    tki_tensor_split split = TK_ZERO;
    if (term && tk->mesh.layout.sequence_parallel) split = tki_split_padded(tk, term->shape, TKI_TOKENS, 1);
    tki_value *sum = tki_start_sum(tk, term, split);
    tki_end_sum(tk);
    return tki_record_resplit(tk, name, term, sum);
}

tki_value *tki_applied_to(tk_context *tk, const char *name, tki_value *param, const tki_tensor_split *split) {
    if (!param || !split->ranks) return tki_whole(tk, name, param);
    if (param->split.ranks)
        tki_fail(&tk->env, "%s: a parameter that another layer splits cannot serve a split input", name);
    param->param.skips_gradient = false; /* each rank's rows add a term of their own */
    return tk_ok(tk) ? param : NULL;
}
