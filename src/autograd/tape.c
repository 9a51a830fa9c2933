/* Recording nodes, accumulating gradients, and running a tape backward. See tape.h. */
#include "autograd/tape.h"

enum { TKI_NODE_STATE_ALIGNMENT = 16 };

/* ---- Recording ---- */

tki_node *tki_append(tk_context *tk, tki_node_desc desc) {
    tki_graph *graph = tki_graph_of(tk);
    if (!graph) return NULL;
    const int64_t edges = (int64_t)desc.input_count + desc.output_count + desc.extra_count;
    const int64_t state_at =
        tki_round_up((int64_t)sizeof(tki_node) + edges * (int64_t)sizeof(tki_edge), TKI_NODE_STATE_ALIGNMENT);
    tki_node *node = (tki_node *)tki_recycler_take(&tk->env, &graph->records, state_at + (int64_t)desc.state_bytes);
    if (!node) return NULL;
    node->op = desc.op;
    node->name = desc.name;
    node->frame = graph->scope.frame;
    node->sequences = graph->scope.sequences;
    node->input_count = desc.input_count;
    node->output_count = desc.output_count;
    node->extra_count = desc.extra_count;
    node->inputs = (tki_edge *)(node + 1);
    node->outputs = node->inputs + desc.input_count;
    node->extras = node->outputs + desc.output_count;
    node->state = (char *)node + state_at;
    for (int i = 0; i < desc.input_count; i++) node->inputs[i].value = tki_retain_record(desc.inputs[i]);
    for (int i = 0; i < desc.output_count; i++) node->outputs[i].value = tki_retain_record(desc.outputs[i]);
    node->earlier = graph->scope.tape->latest;
    graph->scope.tape->latest = node;
    return node;
}

tki_node *tki_append_marker(tk_context *tk, const tki_op *op, const char *name, size_t state_bytes) {
    tki_node_desc desc = TK_ZERO;
    desc.op = op;
    desc.name = name;
    desc.state_bytes = state_bytes;
    return tki_append(tk, desc);
}

static void tki_kept_sequences_dispose(tk_context *tk, tki_node *node) { tki_release_sequences(tk, node->sequences); }

void tki_keep_sequences(tk_context *tk, tki_sequences *sequences) {
    static const tki_op op = {NULL, tki_kept_sequences_dispose, false};
    if (!sequences || !tk_ok(tk) || !tk->graph->scope.tape) return;
    tki_node *node = tki_append_marker(tk, &op, "sequences", 0);
    if (!node) return;
    node->sequences = sequences;
    sequences->refs++;
}

static bool tki_any_input_wants_gradient(const tki_node_desc *desc) {
    for (int i = 0; i < desc->input_count; i++)
        if (tki_wants_gradient(desc->inputs[i])) return true;
    return false;
}

tki_node *tki_record(tk_context *tk, tki_node_desc desc) {
    tki_graph *graph = tki_graph_of(tk);
    if (!graph || !graph->scope.tape || graph->pipeline.shapes_only) return NULL;
    if (!tki_any_input_wants_gradient(&desc)) return NULL;
    for (int i = 0; i < desc.output_count; i++) desc.outputs[i]->needs_gradient = true;
    if (graph->scope.no_grad) {
        graph->tapes.skipped_nodes++;
        return NULL;
    }
    return tki_append(tk, desc);
}

void tki_save(tki_edge *edge) {
    if (!edge->value || edge->saved) return;
    /* To hold on to gathered weights would undo their sharding. */
    const tki_param_provider *provider = edge->value->param.provider;
    edge->fetched_again = provider && provider->data;
    if (edge->fetched_again) return;
    edge->saved = true;
    edge->value->refs.data++; /* The edge has its reference to the record already. */
}

void tki_fetch_param_inputs(tk_context *tk, tki_node *node) {
    for (const tki_edge *edge = node->inputs; edge < node->outputs; edge++) {
        if (!edge->fetched_again) continue;
        edge->value->param.provider->data(tk, edge->value);
        tki_handle(tk, edge->value);
    }
}

void tki_save_extra(tki_node *node, int index, tki_value *x) {
    node->extras[index].value = tki_retain(x);
    node->extras[index].saved = true;
}

/* ---- Gradients ---- */

static void tki_set_gradient(tk_context *tk, tki_value *x, tki_value *gradient) {
    if (gradient) gradient->split = x->split;
    tki_retain(gradient);
    tki_release(tk, x->gradient);
    x->gradient = gradient;
}

/* Gives x a gradient that nothing shares, with the contents of the one that it has, if any. */
static void tki_unshare_gradient(tk_context *tk, tki_value *x) {
    const tki_value *shared = x->gradient;
    tki_value *buffer = x->packed.buffer;
    const int64_t mark = tki_mark(tk);
    tki_value *own;
    if (buffer) {
        if (!buffer->data) tki_value_allocate(tk, buffer);
        own = tki_value_part(tk, buffer, x->shape, x->packed.column, x->run);
    } else {
        own = tki_value_new(tk, shared ? shared->type : x->type, x->shape);
    }
    if (shared) tki_copy(tk, own, shared, false);
    tki_set_gradient(tk, x, own);
    tki_unwind(tk, mark);
}

/* Makes x's gradient one that may be written, and returns whether it has contents to add to. */
static bool tki_make_gradient_writable(tk_context *tk, tki_value *x) {
    tki_value *before = x->gradient;
    if (x->param.provider) x->param.provider->gradient(tk, x);
    const bool in_place = x->param.provider || (before && before->refs.data == 1);
    if (x->packed.buffer) {
        tki_drop_attachment(tk, x->packed.buffer);
    } else if (in_place) {
        tki_drop_attachment(tk, before);
    }
    if (in_place) return true;
    tki_unshare_gradient(tk, x);
    return before != NULL;
}

tki_view tki_gradient_view(tk_context *tk, tki_value *x, int64_t columns) {
    if (!tk_ok(tk) || !tki_wants_gradient(x)) return tki_matrix(NULL);
    const bool accumulate = tki_make_gradient_writable(tk, x);
    tki_view view = tki_view_by(x->param.skips_gradient ? NULL : x->gradient, columns);
    view.accumulate = accumulate;
    return view;
}

void tki_add_gradient(tk_context *tk, tki_value *x, tki_value *gradient) {
    if (!tk_ok(tk) || !tki_wants_gradient(x)) return;
    const bool can_share = !x->gradient && !x->packed.buffer && (gradient->memory.span || tki_is_deferred(gradient));
    if (can_share) {
        tki_set_gradient(tk, x, gradient);
    } else {
        const bool accumulate = tki_make_gradient_writable(tk, x);
        if (!x->param.skips_gradient) tki_copy(tk, x->gradient, gradient, accumulate);
    }
}

/* ---- Showing values to the model's observer ---- */

static void tki_observe(tk_context *tk, tki_frame *frame, tki_event event, const char *name, tki_value *x) {
    if (x && frame && frame->observe && tk_ok(tk)) frame->observe(frame, event, name, x);
}

/* A probe is a node that stands just after the op that made a value, and so runs when the value's gradient is whole. */
static void tki_probe_backward(tk_context *tk, tki_node *node) {
    tki_observe(tk, node->frame, TKI_SAW_OUTPUT_GRADIENT, node->name, node->inputs[0].value->gradient);
}

static const tki_op tki_probe_op = {tki_probe_backward, NULL, true};

void tki_publish(tk_context *tk, const char *name, tki_value *result) {
    if (!result || !name || !tk || !tk_ok(tk)) return;
    const tki_scope *scope = &tk->graph->scope;
    if (!scope->frame || !scope->frame->observe || tk->graph->pipeline.shapes_only) return;
    tki_materialize(tk, result);
    if (!scope->replaying) tki_observe(tk, scope->frame, TKI_SAW_OUTPUT, name, result);
    tki_node_desc probe = TK_ZERO;
    probe.op = &tki_probe_op;
    probe.name = name;
    probe.inputs = &result;
    probe.input_count = 1;
    tki_record(tk, probe);
}

tk_tensor tki_finish_op(tk_context *tk, int64_t mark, const char *name, tki_value *result) {
    tki_retain(result);
    tki_unwind(tk, mark);
    if (tk) tki_mesh_poll(&tk->mesh);
    tki_publish(tk, name, result);
    tk_tensor handle = tki_handle(tk, result);
    tki_release(tk, result);
    return handle;
}

/* Shows the gradients that an op's backward rule has written. Markers and probes have no outputs, and write none. */
static void tki_observe_input_gradients(tk_context *tk, const tki_node *node) {
    if (!node->output_count || !node->frame || !node->frame->observe) return;
    for (int i = 0; i < node->input_count; i++) {
        tki_value *x = node->inputs[i].value;
        if (!x || tki_is_deferred(x->gradient)) continue; /* A deferred one is inside an op, which shows its effect. */
        if (x->needs_gradient && x->param.provider) x->param.provider->gradient(tk, x);
        tki_observe(tk, node->frame, TKI_SAW_INPUT_GRADIENT, node->name, x->gradient);
    }
}

/* ---- The backward pass ---- */

/* Frees the latest node, with its outputs' gradients and all that it saved. */
static void tki_tape_pop(tk_tape *tape) {
    tk_context *tk = tape->tk;
    tki_node *node = tape->latest;
    tape->latest = node->earlier;
    if (node->op->dispose) node->op->dispose(tk, node);
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i].value) tki_set_gradient(tk, node->outputs[i].value, NULL);
    for (tki_edge *edge = node->inputs; edge < node->extras + node->extra_count; edge++) {
        if (edge->saved) {
            tki_release(tk, edge->value);
        } else {
            tki_release_record(tk, edge->value);
        }
    }
    tki_recycler_give(&tk->graph->records, node);
}

static bool tki_any_output_has_gradient(const tki_node *node) {
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i].value && node->outputs[i].value->gradient) return true;
    return false;
}

static void tki_run_backward_rule(tk_context *tk, tki_node *node) {
    const int64_t mark = tki_mark(tk);
    tki_annotate(tk->device, node->name);
    tki_fetch_param_inputs(tk, node);
    tki_sequences *const outer_sequences = tk->graph->scope.sequences;
    tk->graph->scope.sequences = node->sequences;
    if (tk_ok(tk)) node->op->backward(tk, node);
    tk->graph->scope.sequences = outer_sequences;
    tki_annotate(tk->device, NULL);
    tki_unwind(tk, mark);
    tki_observe_input_gradients(tk, node);
    tki_mesh_poll(&tk->mesh);
}

void tki_tape_run(tk_tape *tape) {
    while (tape->latest && tk_ok(tape->tk)) {
        tki_node *node = tape->latest;
        if (node->op->always || tki_any_output_has_gradient(node)) tki_run_backward_rule(tape->tk, node);
        tki_tape_pop(tape);
    }
}

/* ---- Opening, running and freeing tapes ---- */

tk_tape *tki_tape_new(tk_context *tk, tk_tape_desc desc) {
    tki_graph *graph = tki_graph_of(tk);
    tk_tape *tape = graph ? (tk_tape *)tki_recycler_take(&tk->env, &graph->records, sizeof *tape) : NULL;
    if (!tape) return NULL;
    tape->tk = tk;
    tape->desc = desc;
    tape->dropouts.latest = &tape->dropouts.start;
    graph->tapes.opened++;
    tape->serial = graph->tapes.opened;
    graph->tapes.live++;
    return tape;
}

bool tki_outside_blocks(tk_context *tk, const char *call) {
    const tki_graph *graph = tki_graph_of(tk);
    if (!graph) return false;
    if (graph->scope.depth > 0) return tki_fail(&tk->env, "%s cannot be called in a model or a block", call);
    return true;
}

static tk_tape *tki_open_tape(tk_context *tk, const char *call, tk_tape_desc desc, tki_tape_scaling scaling) {
    if (!tk || !tki_outside_blocks(tk, call)) return NULL;
    if (!tki_is_finite(desc.loss_weight)) tki_fail(&tk->env, "%s: the loss's weight is not finite", call);
    tk_tape *tape = tki_tape_new(tk, desc);
    tk->graph->scope.tape = tape;
    if (!tape) return NULL;
    tape->scaling = scaling;
    tape->weight = desc.loss_weight;
    return tape;
}

/* This holds for NaN too, even under -Ofast, so that it is refused. */
static bool tki_gives_loss_weight(tk_tape_desc desc) { return !tki_is_within(desc.loss_weight, 0, 0); }

tk_tape *tk_record(tk_context *tk, tk_tape_desc desc) {
    if (tki_gives_loss_weight(desc)) return tki_open_tape(tk, "tk_record", desc, TKI_SCALED_BY_CALLER);
    desc.loss_weight = 1;
    return tki_open_tape(tk, "tk_record", desc, TKI_NOT_SCALED);
}

tk_tape *tk_record_weighted(tk_context *tk, tk_tape_desc desc, double weight) {
    if (tk && tki_gives_loss_weight(desc))
        tki_fail(&tk->env, "tk_record_weighted: the weight is given twice; leave loss_weight 0");
    desc.loss_weight = weight;
    return tki_open_tape(tk, "tk_record_weighted", desc, TKI_SCALED_BY_KIT);
}

void tk_record_end(tk_context *tk) {
    if (tki_outside_blocks(tk, "tk_record_end")) tk->graph->scope.tape = NULL;
}

void tk_tape_free(tk_tape *tape) {
    if (!tape) return;
    tki_graph *graph = tape->tk->graph;
    if (graph->scope.depth) {
        tki_outside_blocks(tape->tk, "tk_tape_free"); /* for its error */
        return;
    }
    while (tape->latest) tki_tape_pop(tape);
    if (graph->scope.tape == tape) graph->scope.tape = NULL;
    graph->tapes.live--;
    tki_dropout_uses_close(graph, &tape->dropouts);
    tki_recycler_give(&graph->records, tape);
}

/* Adds the incoming gradient that the caller of tk_backward gave. */
static void tki_seed_gradient(const tk_tape *tape, tk_tensor output, tk_tensor gradient) {
    tk_context *tk = tape->tk;
    tki_value *y = tki_use(tk, "tk_backward", output);
    tki_value *dy = tki_use(tk, "tk_backward", gradient);
    if (!y || !dy) return;
    if (y->terminal)
        tki_fail(&tk->env, "tk_backward: a loss takes no incoming gradient; weight it by tk_record_weighted");
    if (tape->carries_scale)
        tki_fail(
            &tk->env,
            "tk_backward: the tape applies a loss scale, which an incoming gradient lacks; open it with tk_record");
    if (!y->needs_gradient) tki_fail(&tk->env, "tk_backward: the output depends on nothing that needs a gradient");
    if (!tki_same_shape(y->shape, dy->shape) || y->type != dy->type)
        tki_fail(&tk->env, "tk_backward: the gradient %s does not have the shape and type of the output %s",
                 tki_describe(dy->shape).text, tki_describe(y->shape).text);
    tki_add_gradient(tk, y, dy);
}

void tk_backward(tk_tape *tape, tk_tensor output, tk_tensor gradient) {
    if (tape && tki_outside_blocks(tape->tk, "tk_backward")) {
        if (output.id || gradient.id) tki_seed_gradient(tape, output, gradient);
        tki_annotate(tape->tk->device, "backward");
        tape->tk->graph->tapes.going_backward = true;
        tki_tape_run(tape);
        tape->tk->graph->tapes.going_backward = false;
        tki_annotate(tape->tk->device, NULL);
    }
    tk_tape_free(tape);
}

tk_tensor tk_gradient_of(tk_context *tk, tk_tensor x) {
    const int64_t mark = tki_mark(tk);
    const tki_value *value = tki_use(tk, "tk_gradient_of", x);
    if (value && !(value->leaf && value->needs_gradient))
        tki_fail(&tk->env, "tk_gradient_of: the tensor was not made with needs_gradient");
    tki_value *copy = value ? tki_value_new(tk, value->type, value->shape) : NULL;
    if (copy) tki_copy(tk, copy, value->gradient, false);
    return tki_finish_op(tk, mark, NULL, copy);
}
