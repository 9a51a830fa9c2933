/* Losses of the caller's own. See objective.h. */
#include "ops/objective.h"

const tki_value *tki_batch_weights(const tk_context *tk, tk_shape shape) {
    const tki_sequences *sequences = tki_sequences_of(tk, shape);
    return sequences && !tk->graph->scope.nested ? sequences->weights : NULL;
}

/* ---- A loss for each position ---- */

typedef struct tki_objective_state {
    double loss_weight;
    const tki_value *weights; /* optional; the pass's description keeps them */
} tki_objective_state;

/* A dense value with one element for each position, as an operand of that shape. */
static tki_strided tki_in_shape(const tki_value *x, tk_shape shape) {
    tki_value reshaped = *x;
    reshaped.shape = shape;
    return tki_strided_of(&reshaped);
}

/* Returns x times the weights where there is a target, and 0 elsewhere, in fp32. */
static tki_value *tki_weighted_where_counted(tk_context *tk, tk_shape shape, tki_strided x, const tki_value *targets,
                                             const tki_value *weights) {
    tki_value *result = tki_value_new(tk, TK_F32, shape);
    const tki_strided out = tki_strided_of(result);
    tki_each_args select = tki_formula_of(TKI_SELECT, shape, x, tki_in_shape(targets, shape));
    select.in[2] = tki_strided_constant(0);
    tki_compute(tk, out, select);
    if (weights) tki_compute(tk, out, tki_formula_of(TKI_MULTIPLY, shape, out, tki_in_shape(weights, shape)));
    return result;
}

/* dx = the tape's loss weight, times the batch's, where there is a target. */
static void tki_objective_backward(tk_context *tk, tki_node *node) {
    const tki_objective_state *state = (const tki_objective_state *)node->state;
    tki_value *x = node->inputs[0].value;
    const tki_strided weight = tki_strided_constant(state->loss_weight);
    const tki_value *dx = tki_weighted_where_counted(tk, x->shape, weight, node->extras[0].value, state->weights);
    tki_compute_gradient(tk, x, tki_copy_of(x->shape, tki_strided_of(dx)));
}

static tki_value *tki_objective_forward(tk_context *tk, const char *name, tk_tensor input, bool takes_weights) {
    static const tki_op op = {tki_objective_backward, NULL, true};
    tki_value *x = tki_whole(tk, name, tki_use_any_real(tk, name, input));
    if (!x) return NULL;
    tki_value *targets = tk->graph->scope.targets;
    if (!targets) {
        tki_fail(&tk->env, "%s: a loss needs a model's pass with targets", name);
        return NULL;
    }
    if (tki_elements(x->shape) != tki_elements(targets->shape) || x->shape.size[0] != targets->shape.size[0])
        tki_fail(&tk->env, "%s: %s is not one number for each of the targets %s", name, tki_describe(x->shape).text,
                 tki_describe(targets->shape).text);
    const tki_value *weights = takes_weights ? tki_batch_weights(tk, targets->shape) : NULL;
    tki_value *losses = tki_weighted_where_counted(tk, x->shape, tki_strided_of(x), targets, weights);
    if (!losses) return NULL;
    losses->terminal = true;
    losses->shape = targets->shape;

    tki_node_desc desc = tki_node_desc_of(&op, name, &x, 1, &losses);
    desc.extra_count = 1;
    desc.state_bytes = sizeof(tki_objective_state);
    tki_node *node = tki_record(tk, desc);
    if (node) {
        const tki_objective_state state = {tk->graph->scope.tape->desc.loss_weight, weights};
        *(tki_objective_state *)node->state = state;
        tki_save_extra(node, 0, targets);
    }
    return losses;
}

tk_tensor tk_loss(tk_context *tk, tk_tensor x) {
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "loss");
    return tki_finish_op(tk, mark, name, tki_objective_forward(tk, name, x, true));
}

void tk_add_loss(tk_context *tk, const char *name, tk_tensor x) {
    const int64_t mark = tki_mark(tk);
    const char *full_name = tki_full_name(tk, name);
    if (!tki_peek_any_real(tk, full_name, x)) return;
    if (tk->graph->scope.frame && !tk->graph->scope.targets) return;
    const tki_value *losses = tki_objective_forward(tk, full_name, x, false);
    if (losses) tki_report_loss(tk, name, (const float *)losses->data, tki_elements(losses->shape));
    tki_unwind(tk, mark);
}

/* ---- A loss on whole samples ---- */

static void tki_sample_loss_backward(tk_context *tk, tki_node *node) {
    tki_value *x = node->inputs[0].value;
    tki_compute_gradient(tk, x, tki_copy_of(x->shape, tki_strided_constant(*(const double *)node->state)));
}

/* What each element of x counts for, if a target's loss counts for 1. A frozen model's caller gets x as it is. */
static double tki_sample_loss_factor(const tk_context *tk, const tki_value *x) {
    if (tk->graph->scope.nested) return 1;
    const tki_sequences *sequences = tk->graph->scope.sequences;
    const int64_t samples = sequences ? sequences->samples : x->shape.size[0];
    const double weight = sequences ? sequences->sample_weight : 1;
    return weight * (double)samples / (double)tki_elements(x->shape);
}

tk_tensor tk_sample_loss(tk_context *tk, tk_tensor input) {
    static const tki_op op = {tki_sample_loss_backward, NULL, true};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "sample_loss");
    tki_value *x = tki_whole(tk, name, tki_use_any_real(tk, name, input));
    if (!tk || !x) return tki_finish_op(tk, mark, name, NULL);
    const tki_scope *scope = &tk->graph->scope;
    if (!tki_is_tokenless(x) && !(scope->frame && scope->frame->habits.mixes_positions))
        tki_fail(&tk->env, "%s: %s has positions; reduce them by tk_per_sample, or end the model with tk_loss", name,
                 tki_describe(x->shape).text);
    if (scope->sequences && scope->sequences->weights && !scope->nested)
        tki_fail(&tk->env, "%s: the batch's weights are for targets; give the samples' weights as a named input", name);
    if (scope->frame) scope->frame->habits.has_sample_loss = true;

    const double factor = tki_sample_loss_factor(tk, x);
    tki_value *losses = tki_value_new(tk, TK_F32, x->shape);
    if (!losses) return tki_finish_op(tk, mark, name, NULL);
    const tki_strided terms = factor > 0 ? tki_strided_of(x) : tki_strided_constant(0); /* A stand-in's may be NaN. */
    tki_compute(tk, tki_strided_of(losses),
                tki_formula_of(TKI_MULTIPLY, x->shape, terms, tki_strided_constant(factor)));
    losses->terminal = true;

    tki_node_desc desc = tki_node_desc_of(&op, name, &x, 1, &losses);
    desc.state_bytes = sizeof(double);
    tki_node *node = tki_record(tk, desc);
    if (node) *(double *)node->state = factor * scope->tape->desc.loss_weight;
    return tki_finish_op(tk, mark, name, losses);
}
