/* LayerNorm and RMSNorm. See norm.h. */
#include "ops/norm.h"

#include "ops/bias_sums.h"

static tki_value *tki_use_norm_param(tk_context *tk, const char *name, tk_tensor param, const tki_value *x) {
    return tki_applied_to(tk, name, tki_use_real(tk, name, param), &x->split);
}

/* If it is to be `deferred`, y gets no memory. */
static tki_norm_plan tki_prepare_norm(tk_context *tk, tki_value *x, const tki_norm_desc *desc, bool deferred) {
    tki_norm_plan plan = TK_ZERO;
    if (!x) return plan;
    plan.name = desc->name;
    plan.inputs[TKI_NORM_X] = x;
    if (desc->gain.id) plan.inputs[TKI_NORM_GAIN] = tki_use_norm_param(tk, desc->name, desc->gain, x);
    if (desc->bias.id) plan.inputs[TKI_NORM_BIAS] = tki_use_norm_param(tk, desc->name, desc->bias, x);
    if (tki_columns(x) > TKI_MAX_NORM_WIDTH)
        tki_fail(&tk->env, "%s: a norm's width is at most %d, not %lld", desc->name, TKI_MAX_NORM_WIDTH,
                 (long long)tki_columns(x));
    if (deferred) {
        plan.y = tki_part_without_data(tk, x->type, tki_whole_shape(x), x->split);
    } else {
        plan.y = tki_part_new(tk, x->type, tki_whole_shape(x), x->split);
    }
    if (plan.y) plan.y->known.tokenless = tki_has_no_positions(x);
    plan.stats = tki_value_new(tk, TK_F32, tki_shape_2d(tki_rows(x), 2));

    plan.args.rows = tki_rows(x);
    plan.args.columns = tki_columns(x);
    plan.args.centered = desc->centered;
    plan.args.epsilon = (float)desc->epsilon;
    plan.args.x = tki_matrix(x);
    plan.args.gain = tki_matrix(plan.inputs[TKI_NORM_GAIN]);
    plan.args.bias = tki_matrix(plan.inputs[TKI_NORM_BIAS]);
    plan.args.y = tki_matrix(plan.y);
    plan.args.stats = (float *)tki_matrix(plan.stats).data;
    return plan;
}

tki_norm_plan tki_plan_norm(tk_context *tk, tki_value *x, const tki_norm_desc *desc) {
    return tki_prepare_norm(tk, x, desc, false);
}

static void tki_run_deferred_norm(tk_context *tk, tki_value *y, const tki_fp8_output *fp8) {
    tki_norm_args norm = y->memory.recipe->args.norm;
    if (fp8) {
        const tki_norm_to_fp8_args args = {norm, *fp8};
        tki_run_norm_to_fp8(tk->device, &args);
    } else {
        norm.y = tki_matrix(y);
        tki_run_norm(tk->device, &norm);
    }
}

static void tki_defer_norm(tk_context *tk, const tki_norm_plan *plan) {
    tki_recipe recipe = TK_ZERO;
    recipe.run = tki_run_deferred_norm;
    recipe.writes_fp8 = true;
    recipe.args.norm = plan->args;
    for (int i = 0; i < TKI_NORM_INPUTS; i++) recipe.operands[i] = plan->inputs[i];
    recipe.operands[TKI_NORM_INPUTS] = plan->stats;
    tki_defer(tk, plan->y, &recipe);
}

/* Saved values may have moved since the forward pass, so their addresses are read again. */
static void tki_norm_backward(tk_context *tk, tki_node *node) {
    tki_norm_args args = *(const tki_norm_args *)node->state;
    tki_value *x = node->inputs[TKI_NORM_X].value;
    tki_value *gain = node->inputs[TKI_NORM_GAIN].value;
    args.x = tki_matrix(x);
    args.gain = tki_matrix(gain);
    args.stats = (float *)node->extras[0].value->data;
    args.dy = tki_matrix(node->outputs[0].value->gradient);
    args.dx = tki_gradient_view(tk, x, args.columns);
    tki_offer_norm_bias_sums(tk, x, &args);
    args.dgain = tki_gradient_view(tk, gain, args.columns);
    args.dbias = tki_gradient_view(tk, node->inputs[TKI_NORM_BIAS].value, args.columns);
    args.workspace = tki_workspace(tk, tki_most_pieces(args.rows), tki_norm_sums(&args) * args.columns);
    tki_run_norm_backward(tk->device, &args);
}

void tki_record_norm(tk_context *tk, const tki_norm_plan *plan) {
    static const tki_op op = {tki_norm_backward, NULL, false};
    tki_node_desc desc = tki_node_desc_of(&op, plan->name, plan->inputs, TKI_NORM_INPUTS, &plan->y);
    desc.extra_count = 1;
    desc.state_bytes = sizeof plan->args;
    tki_node *node = tki_record(tk, desc);
    if (!node) return;
    *(tki_norm_args *)node->state = plan->args;
    tki_save(&node->inputs[TKI_NORM_X]);
    tki_save(&node->inputs[TKI_NORM_GAIN]);
    tki_save_extra(node, 0, plan->stats);
}

tk_tensor tki_norm(tk_context *tk, tk_tensor x, tki_norm_desc desc) {
    const int64_t mark = tki_mark(tk);
    tki_value *rows = tki_use_rows(tk, desc.name, x);
    const bool deferred = rows && tki_may_feed_fp8(tk, tki_columns(rows));
    const tki_norm_plan plan = tki_prepare_norm(tk, rows, &desc, deferred);
    if (deferred) {
        tki_defer_norm(tk, &plan);
    } else if (plan.y) {
        tki_run_norm(tk->device, &plan.args);
    }
    tki_record_norm(tk, &plan);
    return tki_finish_op(tk, mark, desc.name, plan.y);
}
