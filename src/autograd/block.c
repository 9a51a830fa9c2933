/* Deciding how each block runs. See block.h. */
#include "autograd/block.h"

#include "autograd/recompute.h"

static tki_block_entry tki_block_entry_of(const tki_block_call *call, const tki_frame *frame) {
    tki_block_entry entry;
    entry.index = frame->position.block;
    entry.inputs = call->inputs;
    entry.input_count = call->desc.input_count;
    return entry;
}

/* Enters an outermost block, and returns whether it is to be recomputed. */
static bool tki_enter_block(tk_context *tk, const tki_block_call *call, tki_frame *frame) {
    const tki_block_entry entry = tki_block_entry_of(call, frame);
    frame->position.inside_block = true;
    if (frame->enter) frame->enter(frame);
    if (frame->pipeline_hooks) {
        const bool starts_chunk = frame->pipeline_hooks->enter_block(tk, frame->stages, entry);
        if (starts_chunk) frame->recompute.first_block = entry.index;
    }
    const tk_recompute plan = frame->recompute.plan;
    const int64_t index_in_chunk = entry.index - frame->recompute.first_block;
    const bool recomputed = plan.group && tk->graph->scope.tape && (!plan.first || index_in_chunk < plan.first);
    /* A group of recomputed blocks is a single offload group, since its last block runs them all again. */
    const bool continues_group = recomputed && index_in_chunk % plan.group != 0;
    if (!continues_group) {
        frame->recompute.latest = NULL;
        tki_end_offload_group(tk, true);
    }
    return recomputed;
}

/* Another stage's block is run only to learn the shape of its output, and to keep count of a cache's layers and of the
 * uses of a dropout's name. If only the shape matters, the pipeline may remember it from an earlier pass. */
static void tki_infer_block_outputs(tk_context *tk, const tki_block_call *call, tki_scope scope) {
    const tki_frame *frame = scope.frame;
    if (call->desc.output_count != 1 || tki_running_cache(tk) || frame->reuses_dropout) {
        tki_call_run(tk, call, scope);
        return;
    }
    const tki_block_entry entry = tki_block_entry_of(call, frame);
    const int64_t mark = tki_mark(tk);
    call->outputs[0] = tki_retain(frame->pipeline_hooks->recall_output(tk, frame->stages, entry));
    tki_unwind(tk, mark);
    if (call->outputs[0]) return;
    tki_call_run(tk, call, scope);
    frame->pipeline_hooks->note_output(tk, frame->stages, entry, call->outputs[0]);
}

static void tki_run_outermost_block(tk_context *tk, const tki_block_call *call, tki_scope scope) {
    tki_frame *frame = scope.frame;
    const bool recomputed = tki_enter_block(tk, call, frame);
    const int64_t skipped_before = tk->graph->tapes.skipped_nodes;
    tki_dropout_use *dropout_before = NULL;
    if (recomputed) {
        scope.no_grad = true;
        dropout_before = scope.tape->dropouts.latest;
    }
    if (frame->pipeline_hooks && tk->graph->pipeline.shapes_only) {
        tki_infer_block_outputs(tk, call, scope);
    } else {
        tki_call_run(tk, call, scope);
    }
    frame->position.inside_block = false;
    frame->position.block++;
    /* A block that would have recorded nothing, such as a frozen one, has no backward pass to be run again for. */
    const bool has_backward = tk->graph->tapes.skipped_nodes > skipped_before;
    if (recomputed && has_backward && tk_ok(tk)) tki_record_replay(tk, call, frame, dropout_before);
}

/* Returns whether it got far enough to set the outputs. */
static bool tki_run_block(tk_context *tk, const char *name, tk_block_desc desc, tki_scope scope) {
    const tki_block_call call = tki_call_open(tk, name, desc);
    if (!call.inputs) return false;
    for (int i = 0; tk_ok(tk) && i < desc.input_count; i++)
        if (desc.inputs[i].id) call.inputs[i] = tki_retain(tki_use(tk, name ? name : "tk_forward", desc.inputs[i]));
    const bool outermost = scope.frame && scope.depth == 1;
    if (outermost) {
        tki_run_outermost_block(tk, &call, scope);
    } else {
        tki_call_run(tk, &call, scope);
    }
    for (int i = 0; i < desc.output_count; i++) {
        tki_value *output = tk_ok(tk) ? call.outputs[i] : NULL;
        const char *observed_as = i == 0 ? name : NULL;
        desc.outputs[i] = tki_finish_op(tk, tki_mark(tk), observed_as, output);
    }
    tki_call_close(tk, &call);
    return true;
}

static bool tki_check_block(tk_context *tk, const char *name, const tk_block_desc *desc) {
    if (!desc->run) return tki_fail(&tk->env, "%s: the block has no function", name);
    const bool bad_inputs = desc->input_count < 0 || (desc->input_count && !desc->inputs);
    const bool bad_outputs = desc->output_count < 0 || (desc->output_count && !desc->outputs);
    const bool bad_args = desc->args_size && !desc->args;
    if (bad_inputs || bad_outputs || bad_args)
        return tki_fail(&tk->env, "%s: the block's inputs, outputs or args do not agree with their counts", name);
    return tk_ok(tk);
}

void tk_block(tk_context *tk, const char *name, tk_block_desc desc) {
    name = tki_full_name(tk, name);
    bool outputs_set = false;
    if (tk && tki_check_block(tk, name, &desc)) outputs_set = tki_run_block(tk, name, desc, tk->graph->scope);
    if (!outputs_set && desc.outputs && desc.output_count > 0)
        memset(desc.outputs, 0, (size_t)desc.output_count * sizeof *desc.outputs);
}

void tki_run_frame(tk_context *tk, tki_frame *frame, tk_block_desc desc, tk_tensor targets) {
    tki_scope scope = tk->graph->scope;
    scope.frame = frame;
    scope.targets = targets.id ? tki_use(tk, "tk_forward", targets) : NULL;
    if (scope.targets && scope.targets->type != TK_I32) scope.targets = NULL;
    if (!targets.id && scope.sequences && !scope.nested) scope.targets = scope.sequences->counted;
    frame->position.block = 0;
    frame->position.inside_block = false;
    frame->recompute.first_block = 0;

    if (frame->pipeline_hooks) frame->pipeline_hooks->begin_pass(tk, frame->stages);
    tki_run_block(tk, NULL, desc, scope);
    tki_end_offload_group(tk, false); /* The backward pass starts with the last group, so that stays on the device. */
    if (frame->pipeline_hooks) frame->pipeline_hooks->end_pass(tk, frame->stages);
}
