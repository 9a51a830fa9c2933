/* The product of activations and a weight. See linear.h. */
#include "ops/linear.h"

static bool tki_is_column_parallel(const tki_value *weight) { return tki_is_split_along(weight, 0); }
static bool tki_is_row_parallel(const tki_value *weight) { return tki_is_split_along(weight, 1); }

/* Takes dy back through the epilogue, and sets `factor` to the result dz, with the FP8 forms that the products need. A
 * deferred dy has no epilogue but a bias, whose gradient comes from the kernel that writes those forms. */
static bool tki_linear_dz(tk_context *tk, const tki_node *node, const tki_scaling *scalings, tki_factor *factor) {
    tki_value *dy = node->outputs[0].value->gradient;
    const bool deferred = tki_is_deferred(dy);
    tki_value *dz = deferred ? dy : tki_epilogue_backward(tk, node);
    if (!dz) return false;
    *factor = tki_factor_of_value(dz, scalings, TKI_OF_GRADIENT);
    const bool for_dx = node->inputs[TKI_X].value->needs_gradient;
    const bool for_dweight = node->inputs[TKI_WEIGHT].value->needs_gradient;
    tki_quantize(tk, factor, tki_rows(dz), tki_columns(dz), for_dx, for_dweight);
    if (deferred) {
        factor->deferred = NULL;
        tki_drop_recipe(tk, dy); /* which frees its operands before the products take memory */
        tki_epilogue_backward(tk, node);
    }
    return tk_ok(tk);
}

/* dx[rows, in] = dz weight, and dweight[out, in] = dz^T x. With a column-parallel weight, each rank has a partial dx,
 * and the ranks sum those while they form dweight. */
static void tki_linear_backward(tk_context *tk, tki_node *node) {
    tki_value *x = node->inputs[TKI_X].value;
    tki_value *weight = node->inputs[TKI_WEIGHT].value;
    const tki_scaling *scalings = ((const tki_fused_state *)node->state)->scalings;
    tki_factor dz_factor = TK_ZERO;
    if (!tki_linear_dz(tk, node, scalings, &dz_factor)) return;
    const bool column_parallel = tki_is_column_parallel(weight);
    const int64_t rows = tki_rows(node->outputs[0].value);
    const int64_t in = tki_columns(x);
    const int64_t out = weight->shape.size[0];

    tki_value *x_in_fp8 = node->extras[TKI_TRANSPOSED_X].value;
    const bool gathers_x = column_parallel && weight->needs_gradient && !x_in_fp8;
    const tki_value *all_of_x = gathers_x ? tki_gathered(tk, x) : x;
    tki_factor x_factor = tki_factor_of(tki_matrix(all_of_x), scalings, TKI_OF_INPUT);
    x_factor.transposed = x_in_fp8;

    tki_value *partial_dx = NULL;
    if (column_parallel && x->needs_gradient) partial_dx = tki_value_new(tk, x->type, tki_whole_shape(x));
    const tki_view dx = column_parallel ? tki_matrix(partial_dx) : tki_gradient_view(tk, x, in);
    const tki_factor weight_factor = tki_factor_of_weight(tk, weight, scalings, 0);
    tki_multiply_factors(tk, dx, dz_factor, weight_factor, TKI_NEITHER, rows, in, out);

    tki_value *summed_dx = tki_start_sum(tk, partial_dx, x->split);
    const tki_view dweight = tki_gradient_view(tk, weight, in);
    tki_multiply_factors(tk, dweight, dz_factor, x_factor, TKI_A_TRANSPOSED, out, in, rows);
    if (summed_dx) {
        tki_end_sum(tk);
        tki_add_gradient(tk, x, summed_dx);
    }
}

/* Gathers or splits x and the weight so that they fit each other, and sets the split of the result. */
static void tki_fit_linear_splits(tk_context *tk, tki_fused_desc *desc) {
    const int last = desc->shape.rank - 1;
    const tki_tensor_split none = TK_ZERO;
    tki_tensor_split input = desc->x->split;
    tki_tensor_split output = none;
    if (tki_is_row_parallel(desc->weight)) {
        input = tki_split_like(desc->weight->split, tki_whole_shape(desc->x), last);
    } else if (tki_is_column_parallel(desc->weight)) {
        output = tki_split_like(desc->weight->split, desc->shape, last);
        if (!tki_split_allows_epilogue(&output, desc->epilogue)) {
            desc->weight = tki_whole(tk, desc->name, desc->weight);
            input = none;
            output = none;
        }
        /* A split of the tokens stays: they are gathered for the product only, and saved as parts. */
        if (input.axis != TKI_TOKENS) input = none;
    } else {
        if (input.axis == last || !tki_split_allows_epilogue(&input, desc->epilogue)) input = none;
        output = tki_split_like(input, desc->shape, input.axis);
        desc->weight = tki_applied_to(tk, desc->name, desc->weight, &input);
    }
    desc->x = tki_as_rows(tk, desc->name, tki_resplit(tk, desc->name, desc->x, input));
    desc->split = output;
}

/* Saves what the backward pass needs. In FP8, that is the transposed FP8 form of x in place of x, unless x had to be
 * gathered, since this rank's part then takes less room. `x_factor` gets any FP8 forms that are made here. */
static void tki_save_linear_inputs(tk_context *tk, tki_node *node, const tki_value *all_of_x, tki_factor *x_factor) {
    tki_save(&node->inputs[TKI_WEIGHT]);
    if (!node->inputs[TKI_WEIGHT].value->needs_gradient) return;
    const bool was_gathered = all_of_x != node->inputs[TKI_X].value;
    tki_quantize(tk, x_factor, tki_rows(all_of_x), tki_columns(all_of_x), true, !was_gathered);
    tki_save_extra(node, TKI_TRANSPOSED_X, x_factor->transposed);
    if (!x_factor->transposed) tki_save(&node->inputs[TKI_X]);
}

/* Computes epilogue(x weight^T). If the kernel can take `norm` in, it runs that too, and fills in `fused_norm`. */
static tki_value *tki_linear_forward(tk_context *tk, tki_fused_desc desc, const tki_norm_desc *norm,
                                     tki_norm_plan *fused_norm) {
    const tki_scaling *scalings = tki_scalings_of(tk, desc.weight);
    const bool takes_fp8_forms = scalings && tki_is_deferred(desc.x) && desc.x->memory.recipe->writes_fp8;
    if (!takes_fp8_forms) tki_materialize(tk, desc.x);
    tki_fit_linear_splits(tk, &desc);
    const tki_value *weight = desc.weight;
    const tki_epilogue_desc epilogue = desc.epilogue;
    const tki_epilogue_desc none = TK_ZERO;
    const bool row_parallel = tki_is_row_parallel(weight);
    if (row_parallel) desc.epilogue = none;
    const tki_fused_op fused = tki_begin_fused_op(tk, &desc);
    tki_value *x = tki_is_column_parallel(weight) ? tki_gathered(tk, desc.x) : desc.x;
    if (!fused.y || !x || !weight) return NULL;

    tki_matmul_args args = TK_ZERO;
    args.m = tki_rows(x);
    args.n = weight->shape.size[0];
    args.k = tki_columns(x);
    args.b_transposed = true;
    args.then = fused.then;
    /* In FP8, the norm is better fused with the cast that follows it. */
    if (norm && !weight->split.ranks && !tki_may_feed_fp8(tk, args.n)) {
        *fused_norm = tki_plan_norm(tk, fused.y, norm);
        args.norm = &fused_norm->args;
    }
    tki_factor x_factor = tki_factor_of_value(x, scalings, TKI_OF_INPUT);
    if (fused.node) {
        ((tki_fused_state *)fused.node->state)->scalings = scalings;
        tki_save_linear_inputs(tk, fused.node, x, &x_factor);
    }
    tki_run_product(tk, args, x_factor, tki_factor_of_weight(tk, weight, scalings, 0));
    if (!row_parallel) return fused.y;
    return tki_unfused_epilogue(tk, desc.name, tki_summed(tk, desc.name, fused.y), epilogue);
}

tki_value *tki_gate_and_epilogue(tk_context *tk, const char *name, tki_value *z, tki_epilogue_desc epilogue,
                                 bool gated) {
    if (gated) {
        const tki_gate_desc gate = {epilogue.activation, true, false};
        z = tki_gate(tk, name, z, gate);
        epilogue.activation = TK_IDENTITY;
    }
    return tki_unfused_epilogue(tk, name, z, epilogue);
}

/* An FP8 product cannot take an activation in. As a gate, that is at least fused with the casts on either side. */
static bool tki_activation_is_a_gate(const tk_context *tk, const tki_fused_desc *desc) {
    const tki_epilogue_desc *epilogue = &desc->epilogue;
    const bool ends_with_it = tki_is_within(epilogue->dropout, 0, 0) && !epilogue->residual.id;
    return epilogue->activation && ends_with_it && tki_scalings_of(tk, desc->weight);
}

/* Only the bias is fused into the product. The rest of the epilogue follows the gate. */
static tki_value *tki_linear_and_gate(tk_context *tk, tki_fused_desc desc, bool gated) {
    tki_gate_desc gate = {desc.epilogue.activation, gated, false};
    const bool has_backward_product = desc.x->needs_gradient || desc.weight->needs_gradient;
    gate.defers_dz = has_backward_product && tki_scalings_of(tk, desc.weight) && !tki_is_row_parallel(desc.weight);
    tki_epilogue_desc before_gate = TK_ZERO;
    before_gate.bias = desc.epilogue.bias;
    tki_epilogue_desc after_gate = desc.epilogue;
    after_gate.bias.id = 0;
    after_gate.activation = TK_IDENTITY;

    desc.epilogue = before_gate;
    tki_value *z = tki_linear_forward(tk, desc, NULL, NULL);
    return tki_unfused_epilogue(tk, desc.name, tki_gate(tk, desc.name, z, gate), after_gate);
}

/* The shape of x with `out` in place of its last axis. It is an error if the weight does not fit x. */
static tk_shape tki_linear_shape(tk_context *tk, const char *name, tk_shape x, tk_shape weight) {
    if (weight.rank != 2 || weight.size[1] != x.size[x.rank - 1])
        tki_fail(&tk->env, "%s: the weight %s does not fit the input %s", name, tki_describe(weight).text,
                 tki_describe(x).text);
    x.size[x.rank - 1] = weight.size[0];
    return x;
}

tk_tensor tki_linear(tk_context *tk, const char *name, tk_tensor x, tk_tensor weight, tki_epilogue_desc epilogue,
                     bool gated, const tki_norm_desc *norm, tk_tensor *normed) {
    static const tki_op op = {tki_linear_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    tki_fused_desc desc = TK_ZERO;
    desc.op = &op;
    desc.name = name;
    desc.x = tki_peek_real(tk, name, x);
    desc.weight = tki_use_real(tk, name, weight);
    if (!desc.x || !desc.weight) return tki_finish_op(tk, mark, name, NULL);
    desc.shape = tki_linear_shape(tk, name, tki_whole_shape(desc.x), tki_whole_shape(desc.weight));
    desc.epilogue = epilogue;

    tki_norm_plan fused_norm = TK_ZERO;
    tki_value *result;
    if (gated || tki_activation_is_a_gate(tk, &desc)) {
        result = tki_linear_and_gate(tk, desc, gated);
    } else {
        result = tki_linear_forward(tk, desc, norm, &fused_norm);
    }
    if (!result) return tki_finish_op(tk, mark, name, NULL);
    result->known.tokenless = tki_has_no_positions(desc.x) && !epilogue.residual.id;
    /* The result is published before the norm is recorded, as if the norm were an op of its own. */
    tki_publish(tk, name, result);
    tki_record_norm(tk, &fused_norm);
    tki_retain(fused_norm.y); /* so that it outlasts the unwinding */
    const tk_tensor y = tki_finish_op(tk, mark, NULL, result);
    if (norm && fused_norm.y) {
        *normed = tki_finish_op(tk, tki_mark(tk), norm->name, fused_norm.y);
    } else if (norm) {
        *normed = tki_norm(tk, y, *norm);
    }
    tki_release(tk, fused_norm.y);
    return y;
}
