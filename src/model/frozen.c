/* A model as a part of another. See frozen.h. */
#include "model/frozen.h"

static bool tki_check_callee(tk_context *tk, const tk_model *callee) {
    const tki_scope *scope = &tk->graph->scope;
    if (!scope->frame) return tki_fail(&tk->env, "tk_call_frozen: no model is running; outside one, call tk_forward");
    if (tki_model_context(callee) != tk) return tki_fail(&tk->env, "tk_call_frozen: that is no model of this context");
    if (&callee->frame == scope->frame || scope->nested)
        return tki_fail(&tk->env,
                        "tk_call_frozen: a model cannot call itself, and one that was called can call no other");
    if (callee->frame.stages)
        return tki_fail(&tk->env, "tk_call_frozen: the pipeline divides that model; make it with `frozen` set");
    return true;
}

/* What the callee does to its tokens, its caller does too. */
static void tki_inherit_habits(tki_habits *caller, const tki_habits *callee) {
    if (callee->mixes_positions) caller->mixes_positions = true;
    if (callee->uncachable) caller->uncachable = true;
    if (callee->short_context) caller->short_context = callee->short_context;
    if (callee->asks_shapes) caller->asks_shapes = true;
}

/* Makes a loss a tensor like any other. One for each position gets an axis of channels. */
static void tki_reopen_loss(const tk_model *callee, tki_value *result) {
    if (!result || !result->terminal) return;
    result->terminal = false;
    if (callee->frame.habits.has_sample_loss) {
        result->known.tokenless = true;
    } else if (result->shape.rank < TK_MAX_RANK) {
        result->shape.size[result->shape.rank++] = 1;
    }
}

tk_tensor tk_call_frozen(tk_context *tk, tk_model *model, tk_inputs inputs) {
    const tk_tensor none = TK_ZERO;
    tki_graph *graph = tki_graph_of(tk);
    if (!graph || !tki_check_callee(tk, model)) return none;
    const tki_scope outer_scope = graph->scope;
    tki_frame *caller = outer_scope.frame;
    const bool was_shapes_only = graph->pipeline.shapes_only;
    /* The callee has its weights already, and must not gather them for a caller that is still finding its own. */
    if (caller->model->discovery.running) graph->pipeline.shapes_only = true;
    graph->scope.depth = 0;
    graph->scope.tape = NULL;
    graph->scope.no_grad = false;
    graph->scope.nested = true;
    model->frame.habits.trace = caller->habits.trace;

    const tk_tensor output = tki_run_model(model, inputs);

    model->frame.habits.trace = NULL;
    graph->scope = outer_scope;
    tki_inherit_habits(&caller->habits, &model->frame.habits);
    tki_value *result = tki_peek(tk, "tk_call_frozen", output);
    if (result && result->needs_gradient)
        tki_fail(&tk->env, "tk_call_frozen: the model returned a parameter or an input, and no result of its own");
    tki_reopen_loss(model, result);
    graph->pipeline.shapes_only = was_shapes_only;
    return tk_ok(tk) ? output : none;
}
