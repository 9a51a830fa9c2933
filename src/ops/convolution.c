/* The causal convolution. See convolution.h. */
#include "ops/convolution.h"

#include "ops/rows.h"

/* What both directions work with. */
typedef struct tki_convolution {
    tki_sequences *sequences;
    int64_t rows, channels, taps; /* The rows are this rank's. */
    tki_view all_of_x;            /* the rows of every rank of the context group, end to end */
    const tki_value *shifted;     /* [rows, channels] in fp32: the rows that one tap reads */
} tki_convolution;

/* Its `sequences` are to be released, even if it fails. */
static tki_convolution tki_convolution_open(tk_context *tk, tki_value *x, const tki_value *weight) {
    tki_convolution c = TK_ZERO;
    c.sequences = tki_take_sequences(tk, x->shape);
    c.rows = tki_rows(x);
    c.channels = tki_columns(x);
    c.taps = tki_columns(weight);
    c.all_of_x = tki_matrix(x);
    c.shifted = tki_value_new(tk, TK_F32, tki_shape_2d(c.rows, c.channels));
    if (!tki_is_divided(c.sequences)) return c;
    const tki_view own = tki_matrix(tki_dense(tk, x));
    c.all_of_x = tki_matrix(tki_value_new(tk, x->type, tki_shape_2d(c.sequences->context.size * c.rows, c.channels)));
    tki_exchange_now(tki_comm_of(tk, TK_GROUP_CONTEXT),
                     tki_exchange_of(TK_ALL_GATHER, own.data, c.all_of_x.data, c.rows * c.channels, x->type));
    return c;
}

/* Fills `shifted` for a tap, and returns where in `all_of_x` its rows came from. */
static tki_row_list tki_read_tap(tk_context *tk, const tki_convolution *c, int64_t tap) {
    const tki_sequences *sequences = c->sequences;
    const int64_t back = c->taps - 1 - tap;
    tki_row_list sources = tki_row_list_new(tk, c->rows);
    for (const tki_sequence *s = sequences->list; sources.host && s < sequences->list + sequences->count; s++) {
        for (int64_t i = back; i < s->length; i++) {
            const int64_t row = tki_own_row(sequences, s->row + i);
            const tki_row_home source = tki_home_of_row(sequences, s->row + i - back);
            if (row >= 0) sources.host[row] = (int32_t)(source.rank * c->rows + source.row);
        }
    }
    tki_upload_row_list(tk, &sources);
    tki_gather_rows(tk, tki_matrix(c->shifted), c->all_of_x, sources, c->channels);
    return sources;
}

/* Column `tap` of an operand [channels, taps], as one that is broadcast over rows. */
static tki_strided tki_tap_of(tki_strided weight, int64_t tap) {
    weight = tki_strided_from(weight, 2, 1, tap);
    weight.step[TK_MAX_RANK - 1] = weight.step[TK_MAX_RANK - 2];
    weight.step[TK_MAX_RANK - 2] = 0;
    return weight;
}

/* out += a b, over [rows, channels] */
static void tki_add_product(tk_context *tk, const tki_convolution *c, tki_strided out, tki_strided a, tki_strided b) {
    tki_each_args args = tki_formula_of(TKI_MULTIPLY, c->shifted->shape, a, b);
    args.accumulate = true;
    tki_compute(tk, out, args);
}

static tki_value *tki_new_sums(tk_context *tk, int64_t rows, int64_t channels) {
    tki_value *sums = tki_value_new(tk, TK_F32, tki_shape_2d(rows, channels));
    tki_copy(tk, sums, NULL, false);
    return sums;
}

/* dweight[c, t] = the sum over the rows of dy shifted. Each row that a tap read gets dy weight[:, t]. */
static void tki_convolve_backward(tk_context *tk, const tki_convolution *c, tki_node *node) {
    tki_value *x = node->inputs[0].value;
    tki_value *weight = node->inputs[1].value;
    const int ranks = c->sequences->context.size;
    tki_value dy = *node->outputs[0].value->gradient; /* It is dense, as y is. */
    dy.shape = c->shifted->shape;
    const tki_strided dweight = tki_gradient_so_far(tk, weight);
    const tki_strided shifted = tki_strided_of(c->shifted);
    const tki_view all_of_dx = tki_matrix(tki_new_sums(tk, ranks * c->rows, c->channels));
    for (int64_t tap = 0; tap < c->taps; tap++) {
        const tki_row_list sources = tki_read_tap(tk, c, tap);
        tki_add_product(tk, c, tki_tap_of(dweight, tap), tki_strided_of(&dy), shifted);
        const tki_strided factors = tki_tap_of(tki_strided_of(weight), tap);
        tki_compute(tk, shifted, tki_formula_of(TKI_MULTIPLY, dy.shape, tki_strided_of(&dy), factors));
        tki_add_to_rows(tk, all_of_dx, tki_matrix(c->shifted), sources, c->channels);
    }
    tki_view dx = all_of_dx;
    if (ranks > 1) {
        dx = tki_matrix(c->shifted);
        tki_exchange_now(tki_comm_of(tk, TK_GROUP_CONTEXT),
                         tki_exchange_of(TK_REDUCE_SCATTER, all_of_dx.data, dx.data, c->rows * c->channels, TK_F32));
    }
    tki_copy_rows(tk, tki_gradient_view(tk, x, c->channels), dx, c->rows, c->channels);
}

static void tki_convolution_backward(tk_context *tk, tki_node *node) {
    const tki_convolution c = tki_convolution_open(tk, node->inputs[0].value, node->inputs[1].value);
    if (c.sequences && c.shifted) tki_convolve_backward(tk, &c, node);
    tki_release_sequences(tk, c.sequences);
}

/* The taps are summed in fp32, and rounded once. */
static tki_value *tki_convolution_forward(tk_context *tk, tki_value *x, const tki_value *weight) {
    tki_value *y = tki_value_new(tk, x->type, x->shape);
    const tki_convolution c = tki_convolution_open(tk, x, weight);
    const tki_value *sums = tki_new_sums(tk, c.rows, c.channels);
    for (int64_t tap = 0; c.sequences && c.shifted && tap < c.taps; tap++) {
        tki_read_tap(tk, &c, tap);
        tki_add_product(tk, &c, tki_strided_of(sums), tki_strided_of(c.shifted),
                        tki_tap_of(tki_strided_of(weight), tap));
    }
    tki_copy_rows(tk, tki_matrix(y), tki_matrix(sums), c.rows, c.channels);
    tki_release_sequences(tk, c.sequences);
    return y;
}

tk_tensor tk_causal_convolution(tk_context *tk, tk_tensor input, tk_tensor weights) {
    static const tki_op op = {tki_convolution_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "convolution");
    tki_value *x = tki_as_rows(tk, name, tki_whole(tk, name, tki_use_any_real(tk, name, input)));
    tki_value *weight = tki_whole(tk, name, tki_use_any_real(tk, name, weights));
    if (!tk || !x || !weight) return tki_finish_op(tk, mark, name, NULL);
    if (x->shape.rank != 3 || weight->shape.rank != 2 || weight->shape.size[0] != tki_columns(x)) {
        tki_fail(&tk->env, "%s: %s and %s are not [sample, position, channels] and [channels, taps]", name,
                 tki_describe(x->shape).text, tki_describe(weight->shape).text);
        return tki_finish_op(tk, mark, name, NULL);
    }
    tki_forbid_cache(tk);

    tki_value *const inputs[2] = {x, weight};
    tki_value *y = tki_convolution_forward(tk, x, weight);
    tki_node *node = tki_record(tk, tki_node_desc_of(&op, name, inputs, TKI_COUNT(inputs), &y));
    for (int i = 0; node && i < TKI_COUNT(inputs); i++) tki_save(&node->inputs[i]);
    return tki_finish_op(tk, mark, name, y);
}
