/* Running a block's body in a scope of its own. See call.h. */
#include "autograd/call.h"

#include <stdio.h>

tki_block_call tki_call_open(tk_context *tk, const char *name, tk_block_desc desc) {
    tki_block_call call = TK_ZERO;
    call.name = name;
    call.desc = desc;
    /* One record holds the handles and then the pointers to the values, which are no larger. */
    const int64_t count = (int64_t)desc.input_count + desc.output_count;
    const int64_t bytes = 2 * count * (int64_t)sizeof(tk_tensor);
    call.handles = (tk_tensor *)tki_recycler_take(&tk->env, &tk->graph->records, bytes);
    if (!call.handles) return call;
    call.inputs = (tki_value **)(call.handles + count);
    call.outputs = call.inputs + desc.input_count;
    return call;
}

void tki_call_close(tk_context *tk, const tki_block_call *call) {
    for (int i = 0; i < call->desc.input_count; i++) tki_release(tk, call->inputs[i]);
    for (int i = 0; i < call->desc.output_count; i++) tki_release(tk, call->outputs[i]);
    tki_recycler_give(&tk->graph->records, call->handles);
}

/* Retains the values that the body returned, so that they outlive its handles. */
static void tki_call_take_outputs(tk_context *tk, const tki_block_call *call, const tk_tensor *returned) {
    const char *name = call->name ? call->name : "the model";
    for (int i = 0; i < call->desc.output_count; i++) {
        if (!returned[i].id) tki_fail(&tk->env, "%s did not return its output %d", name, i);
        tki_value *output = tki_peek(tk, name, returned[i]);
        /* A frozen model's logits may stay deferred, so that its caller's head can form them a chunk at a time. */
        if (call->name || !tk->graph->scope.nested) tki_materialize(tk, output);
        call->outputs[i] = tki_retain(output);
        /* A packed gradient whose parts leave a recomputed block can get no attachment. Recomputation is to change no
         * bit, so it gets none from any block. */
        if (output && output->packed.buffer) output->packed.buffer->attachment.requested = false;
    }
}

void tki_call_run(tk_context *tk, const tki_block_call *call, tki_scope scope) {
    tki_graph *graph = tki_graph_of(tk);
    if (!graph) return;
    const tki_scope outer_scope = graph->scope;
    char outer_path[TKI_MAX_NAME];
    memcpy(outer_path, graph->path, sizeof outer_path);

    scope.first_slot = graph->handles.count;
    scope.depth++;
    scope.path_length = 0;
    if (call->name) scope.path_length = (size_t)snprintf(graph->path, sizeof graph->path, "%s.", call->name);
    graph->scope = scope;
    for (int i = 0; i < call->desc.input_count; i++) call->handles[i] = tki_handle(tk, call->inputs[i]);

    tk_tensor *returned = call->handles + call->desc.input_count;
    tki_device *device = tk->device; /* A pipeline may change tk->device while the body runs. */
    tki_annotate(device, call->name ? call->name : "forward");
    if (tk_ok(tk)) call->desc.run(tk, call->handles, returned, call->desc.args);
    tki_annotate(device, NULL);
    tki_call_take_outputs(tk, call, returned);

    tki_unwind(tk, scope.first_slot);
    graph->scope = outer_scope;
    memcpy(graph->path, outer_path, sizeof outer_path);
}
