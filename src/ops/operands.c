/* What all ops share. See operands.h. */
#include "ops/operands.h"

static void tki_convert_backward(tk_context *tk, tki_node *node) {
    tki_value *x = node->inputs[0].value;
    tki_value *dx = node->outputs[0].value->gradient;
    if (!x->param.provider) { /* A parameter's gradient is in fp32 whatever its type. */
        const tki_value *dy = dx;
        dx = tki_value_new(tk, x->type, x->shape);
        tki_copy(tk, dx, dy, false);
    }
    if (dx) tki_add_gradient(tk, x, dx);
}

tki_value *tki_as_type(tk_context *tk, const char *op, tki_value *x, tk_type type) {
    static const tki_op convert = {tki_convert_backward, NULL, false};
    if (!x || x->type == type) return x;
    tki_materialize(tk, x);
    tki_value *y = tki_part_new(tk, type, tki_whole_shape(x), x->split);
    if (!y) return NULL;
    tki_copy(tk, y, x, false);
    y->known.tokenless = tki_is_tokenless(x);
    tki_record(tk, tki_node_desc_of(&convert, op, &x, 1, &y));
    return tk_ok(tk) ? y : NULL;
}

tki_value *tki_peek_any_real(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *value = tki_peek(tk, op, x);
    if (value && value->type == TK_I32) tki_fail(&tk->env, "%s: an operand holds ids, not real numbers", op);
    if (value && value->terminal) tki_fail(&tk->env, "%s: an operand is a loss, and no op can follow a loss", op);
    return tk_ok(tk) ? value : NULL;
}

tki_value *tki_use_any_real(tk_context *tk, const char *op, tk_tensor x) {
    return tki_peek_any_real(tk, op, x) ? tki_use(tk, op, x) : NULL;
}

tki_value *tki_peek_real(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *value = tki_peek_any_real(tk, op, x);
    return value ? tki_as_type(tk, op, value, tk->precision) : NULL;
}

tki_value *tki_use_real(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *value = tki_peek_real(tk, op, x);
    tki_materialize(tk, value);
    return tk_ok(tk) ? value : NULL;
}

/* The id that is out of range, if any is. */
static int32_t tki_most_extreme_id(tki_id_range ids, bool may_ignore) {
    if (ids.has_ignored && !may_ignore) return TK_IGNORE;
    return ids.lowest < 0 ? ids.lowest : ids.highest;
}

tki_value *tki_use_ids(tk_context *tk, const char *op, tk_tensor x, int64_t count, bool may_ignore) {
    tki_value *ids = tki_use(tk, op, x);
    if (!ids) return NULL;
    if (ids->type != TK_I32) tki_fail(&tk->env, "%s: expected ids, but got real numbers", op);
    const int32_t extreme = tki_most_extreme_id(ids->known.ids, may_ignore);
    if (extreme < 0 || extreme >= count)
        tki_fail_as(&tk->env, TK_ERROR_VOCABULARY, "%s: id %d is outside the vocabulary of %lld", op, extreme,
                    (long long)count);
    return tk_ok(tk) ? ids : NULL;
}

static void tki_as_rows_backward(tk_context *tk, tki_node *node) {
    tki_add_gradient(tk, node->inputs[0].value, node->outputs[0].value->gradient);
}

tki_value *tki_as_rows(tk_context *tk, const char *op, tki_value *x) {
    static const tki_op copy = {tki_as_rows_backward, NULL, false};
    if (!x || !x->run || x->run == tki_columns(x)) return x;
    tki_value *dense = tki_part_new(tk, x->type, tki_whole_shape(x), x->split);
    tki_copy(tk, dense, x, false);
    tki_record(tk, tki_node_desc_of(&copy, op, &x, 1, &dense));
    return dense;
}

tki_value *tki_use_rows(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *value = tki_use_real(tk, op, x);
    if (value && tki_is_split_along(value, value->shape.rank - 1)) value = tki_whole(tk, op, value);
    return tki_as_rows(tk, op, value);
}

tki_value *tki_use_table(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *table = tki_use_real(tk, op, x);
    const bool one_range_each = tki_is_split_along(table, 0) && !table->split.pieces[1];
    return one_range_each ? table : tki_whole(tk, op, table);
}

/* A hash of the seed, the iteration, the op's name and how often the tape has used that name before. */
static uint64_t tki_next_dropout_key(tk_context *tk, tk_tape *tape, const char *name) {
    const uint64_t iteration_key = tki_key_at(tki_key_named(tk->seed, "dropout"), (uint64_t)tape->desc.iteration);
    const uint64_t key = tki_key_named(iteration_key, name);
    const int64_t use = tki_next_dropout_use(tk->graph, &tape->dropouts, name);
    return use ? tki_key_at(tki_key_named(key, "use"), (uint64_t)use) : key;
}

tki_dropout tki_dropout_for(tk_context *tk, const char *name, double probability) {
    tki_dropout dropout = TK_ZERO;
    if (!tki_is_within(probability, 0, 1) || probability == 1)
        tki_fail(&tk->env, "%s: a dropout probability is at least 0 and below 1, not %g", name, probability);
    tk_tape *tape = tk_ok(tk) ? tk->graph->scope.tape : NULL;
    if (!tape || probability == 0) return dropout;
    dropout.threshold = (uint32_t)(probability * 0x1p32); /* out of the 2^32 values of a random word */
    dropout.scale = (float)(1 / (1 - probability));
    dropout.key = tki_next_dropout_key(tk, tape, name);
    dropout.first_sample = tape->desc.first_sample;
    return dropout;
}

void tki_report_loss(tk_context *tk, const char *name, const float *terms, int64_t count) {
    if (!tk_ok(tk) || tk->graph->scope.replaying || !tk->graph->scope.frame) return;
    tki_loss_totals *losses = &tk->graph->scope.frame->losses;
    const int64_t index = tki_names_add(&tk->env, &losses->term_names, name);
    if (index >= TKI_MOST_LOSS_TERMS)
        tki_fail(&tk->env, "%s: a model has at most %d auxiliary losses", name, TKI_MOST_LOSS_TERMS);
    if (index < 0 || !terms || !tk_ok(tk)) return;
    tki_totals *auxiliary_totals = (tki_totals *)losses->memory->data + 1; /* they follow the main loss's */
    tki_measure_args sum = TK_ZERO;
    sum.count = count;
    sum.x = tki_view_of((void *)terms, TK_F32, 0);
    sum.unit = 1;
    sum.totals = auxiliary_totals + index;
    tki_run_measure(tk->device, &sum);
}

/* The pairs of a query and a key that a sequence of that length has. */
static double tki_attended_pairs(const tki_attention_args *args, int64_t length) {
    const double n = (double)length;
    const double window = (double)tki_min(args->window, length);
    const double pairs_ahead = args->causal ? 0 : n * (n - 1) / 2; /* whose key comes after their query */
    return window * (n - (window - 1) / 2) + pairs_ahead + n * (double)args->extra_keys;
}

void tki_attend(tk_context *tk, const tki_attention_args *args) {
    const bool backward = args->dy.data;
    double pairs = 0;
    for (int64_t i = 0; i < args->samples; i++)
        pairs +=
            tki_attended_pairs(args, args->sequence_rows ? tk->graph->scope.sequences->list[i].length : args->length);
    const double channels = (double)(args->heads * args->head_size);
    /* Forward there are two products and backward five, each with a multiply and an add for a pair and a channel. */
    const double flops_each = backward ? 10 : 4;
    tk->device->flops += flops_each * pairs * (1 - args->mask.hidden) * channels;
    if (backward) {
        tki_run_attention_backward(tk->device, args);
    } else {
        tki_run_attention(tk->device, args);
    }
}
