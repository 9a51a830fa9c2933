/* Reducing each sample's tokens. See per_sample.h. */
#include "ops/per_sample.h"

#include "ops/rows.h"

/* For each of this rank's tokens, the sample whose result it is a term of. */
static tki_row_list tki_samples_of_terms(tk_context *tk, const tki_sequences *sequences,
                                         tk_sample_reduction reduction) {
    tki_row_list samples = tki_row_list_new(tk, sequences->lines * sequences->positions);
    const tki_sequence *end = sequences->list + sequences->count;
    for (const tki_sequence *s = sequences->list; samples.host && s < end; s++) {
        const bool ends_sample = s + 1 == end || s[1].is_padding || s[1].sample != s->sample;
        if (s->is_padding || (reduction == TK_SAMPLE_LAST && !ends_sample)) continue;
        for (int32_t i = reduction == TK_SAMPLE_LAST ? s->length - 1 : 0; i < s->length; i++) {
            const int64_t row = tki_own_row(sequences, s->row + i);
            if (row >= 0) samples.host[row] = s->sample;
        }
    }
    tki_upload_row_list(tk, &samples);
    return samples;
}

/* sums[sample, :] /= the sample's length */
static void tki_divide_by_lengths(tk_context *tk, const tki_sequences *sequences, const tki_value *sums) {
    tki_row_list lengths = tki_row_list_new(tk, sequences->samples);
    for (int64_t i = 0; lengths.host && i < sequences->samples; i++) lengths.host[i] = 1; /* An empty one stays 0. */
    for (const tki_sequence *s = sequences->list; lengths.host && s < sequences->list + sequences->count; s++)
        if (!s->is_padding) lengths.host[s->sample] = s->index + s->length;
    tki_upload_row_list(tk, &lengths);
    const tki_value *column = tki_value_over(tk, TK_I32, tki_shape_2d(sequences->samples, 1), (void *)lengths.device);
    const tki_strided in_place = tki_strided_of(sums);
    tki_compute(tk, in_place, tki_formula_of(TKI_DIVIDE, sums->shape, in_place, tki_strided_of(column)));
}

/* What both directions do to [samples, width]: they add up the terms of the context group, and take the mean. */
static void tki_finish_per_sample(tk_context *tk, const tki_sequences *sequences, tk_sample_reduction reduction,
                                  const tki_value *sums) {
    if (tki_is_divided(sequences))
        tki_exchange_now(tki_comm_of(tk, TK_GROUP_CONTEXT),
                         tki_exchange_of(TK_ALL_REDUCE, sums->data, sums->data, tki_elements(sums->shape), TK_F32));
    if (reduction == TK_SAMPLE_MEAN) tki_divide_by_lengths(tk, sequences, sums);
}

/* dx[token, :] = dy[its sample, :], if the token is a term. */
static void tki_per_sample_backward(tk_context *tk, tki_node *node) {
    const tk_sample_reduction reduction = *(const tk_sample_reduction *)node->state;
    tki_value *x = node->inputs[0].value;
    const tki_value *y = node->outputs[0].value;
    tki_sequences *sequences = tki_take_sequences(tk, x->shape);
    const tki_value *dy = tki_value_new(tk, TK_F32, y->shape);
    if (sequences && dy) {
        tki_copy(tk, dy, y->gradient, false);
        tki_finish_per_sample(tk, sequences, reduction, dy);
        const tki_row_list samples = tki_samples_of_terms(tk, sequences, reduction);
        tki_gather_rows(tk, tki_gradient_view(tk, x, tki_columns(x)), tki_matrix(dy), samples, tki_columns(x));
    }
    tki_release_sequences(tk, sequences);
}

static tki_value *tki_per_sample_forward(tk_context *tk, const tki_value *x, tk_sample_reduction reduction) {
    tki_sequences *sequences = tki_take_sequences(tk, x->shape);
    tki_value *y = sequences ? tki_value_new(tk, TK_F32, tki_shape_2d(sequences->samples, tki_columns(x))) : NULL;
    if (y) {
        y->known.tokenless = true;
        tki_copy(tk, y, NULL, false);
        const tki_row_list samples = tki_samples_of_terms(tk, sequences, reduction);
        tki_add_to_rows(tk, tki_matrix(y), tki_matrix(x), samples, tki_columns(x));
        tki_finish_per_sample(tk, sequences, reduction, y);
    }
    tki_release_sequences(tk, sequences);
    return y;
}

tk_tensor tk_per_sample(tk_context *tk, tk_tensor input, tk_sample_reduction reduction) {
    static const tki_op op = {tki_per_sample_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "per_sample");
    if (tk && (unsigned)reduction > TK_SAMPLE_LAST)
        tki_fail(&tk->env, "%s: no reduction is numbered %d", name, reduction);
    tki_value *x = tki_as_rows(tk, name, tki_whole(tk, name, tki_use_any_real(tk, name, input)));
    if (x && x->shape.rank != 3)
        tki_fail(&tk->env, "%s: %s is not [sample, position, channel]", name, tki_describe(x->shape).text);
    if (!tk || !x || !tk_ok(tk)) return tki_finish_op(tk, mark, name, NULL);
    tki_trace_number(tk, reduction);
    tki_forbid_cache(tk);

    tki_value *y = tki_per_sample_forward(tk, x, reduction);
    tki_node_desc desc = tki_node_desc_of(&op, name, &x, 1, &y);
    desc.state_bytes = sizeof reduction;
    tki_node *node = tki_record(tk, desc);
    if (node) *(tk_sample_reduction *)node->state = reduction;
    return tki_finish_op(tk, mark, name, y);
}
