/* The replay node of a recomputed block. See recompute.h. */
#include "autograd/recompute.h"

/* The node's state, which a copy of the block's arguments follows. Its inputs and outputs are those of the first run.
 * Its extras are the outputs of the second run, and then the targets of the model's pass. */
typedef struct __attribute__((aligned(16))) tki_replay {
    tk_block_desc desc;
    tk_tape_desc tape_desc;
    tki_dropout_use *dropout_before;
    uint64_t group; /* its serial number */
    tki_node *first_in_group, *next_in_group;
    tk_tape *tape; /* of the second run; NULL until then */
} tki_replay;

static tki_replay *tki_replay_of(const tki_node *node) { return (tki_replay *)node->state; }

/* Pairs an output of the first run with the second run's. If the first has lost its data, it shares the second's, since
 * the group's next block is about to read it. */
static void tki_match_replayed_output(tk_context *tk, tki_node *node, int index, tki_value *second) {
    tki_value *first = node->outputs[index].value;
    if (!first) return;
    if (!tki_same_shape(first->shape, second->shape) || first->run != second->run || first->type != second->type) {
        tki_fail(&tk->env, "%s returned %s, but %s when it was recomputed", node->name, tki_describe(first->shape).text,
                 tki_describe(second->shape).text);
        return;
    }
    if (!first->data) {
        first->data = second->data;
        first->memory.base = tki_retain(second);
    }
    tki_save(&node->outputs[index]);
    node->extras[index].value = tki_retain_record(second);
}

/* The second run, which is recorded on a new tape. */
static void tki_replay_forward(tk_context *tk, tki_node *node) {
    tki_replay *replay = tki_replay_of(node);
    replay->tape = tki_tape_new(tk, replay->tape_desc);
    const tki_block_call call = tki_call_open(tk, node->name, replay->desc);
    if (!call.inputs) return;
    replay->tape->dropouts.latest = replay->dropout_before;
    /* This tells ZeRO-3 whose weights to prefetch: the next block's until the group ends, and then an earlier one's. */
    tk->graph->tapes.going_backward = !replay->next_in_group;
    tki_fetch_param_inputs(tk, node);
    for (int i = 0; i < node->input_count; i++) call.inputs[i] = tki_retain(node->inputs[i].value);

    tki_scope scope = TK_ZERO;
    scope.depth = 1; /* as in the model's forward function */
    scope.frame = node->frame;
    scope.sequences = node->sequences;
    scope.tape = replay->tape;
    scope.replaying = true;
    scope.targets = node->extras[node->output_count].value;
    tki_call_run(tk, &call, scope);

    for (int i = 0; tk_ok(tk) && i < node->output_count; i++) tki_match_replayed_output(tk, node, i, call.outputs[i]);
    tki_call_close(tk, &call);
}

/* Moves the gradient of an output of the first run to the second run's. Nothing reads the first any more, so it is
 * released now, before the block's backward pass takes memory. */
static void tki_hand_gradient_to_replay(tk_context *tk, tki_node *node, int index) {
    tki_value *first = node->outputs[index].value;
    if (!first) return;
    if (first->gradient) tki_add_gradient(tk, node->extras[index].value, first->gradient);
    tki_release(tk, first->gradient);
    first->gradient = NULL;
    tki_release(tk, first);
    node->outputs[index].value = NULL;
}

static void tki_replay_backward(tk_context *tk, tki_node *node) {
    const tki_replay *replay = tki_replay_of(node);
    /* Only the group's last node finds that it has no tape yet. Each block that it runs makes the next one's inputs. */
    tki_node *next = replay->first_in_group;
    while (!replay->tape && tk_ok(tk)) {
        tki_replay_forward(tk, next);
        next = tki_replay_of(next)->next_in_group;
    }
    for (int i = 0; tk_ok(tk) && i < node->output_count; i++) tki_hand_gradient_to_replay(tk, node, i);
    if (tk_ok(tk)) tki_tape_run(replay->tape);
}

static void tki_replay_dispose(tk_context *tk, tki_node *node) {
    (void)tk;
    tk_tape_free(tki_replay_of(node)->tape);
}

static const tki_op tki_replay_op = {tki_replay_backward, tki_replay_dispose, true};

/* Adds the node to the frame's open group, or opens one with it. */
static void tki_join_recompute_group(tk_context *tk, tki_frame *frame, tki_node *node) {
    tki_replay *replay = tki_replay_of(node);
    if (frame->recompute.latest) {
        tki_replay *previous = tki_replay_of(frame->recompute.latest);
        previous->next_in_group = node;
        replay->first_in_group = previous->first_in_group;
        replay->group = previous->group;
    } else {
        tk->graph->tapes.recompute_groups++;
        replay->first_in_group = node;
        replay->group = tk->graph->tapes.recompute_groups;
    }
    frame->recompute.latest = node;
}

/* Whether the block made this output: it is not an input handed through, an earlier output again, or a parameter. */
static bool tki_is_new_output(const tki_block_call *call, int index) {
    const tki_value *output = call->outputs[index];
    for (int i = 0; i < call->desc.input_count; i++)
        if (call->inputs[i] == output) return false;
    for (int i = 0; i < index; i++)
        if (call->outputs[i] == output) return false;
    return !output->leaf;
}

void tki_record_replay(tk_context *tk, const tki_block_call *call, tki_frame *frame, tki_dropout_use *dropout_before) {
    const tk_block_desc *block = &call->desc;
    tki_node_desc desc = TK_ZERO;
    desc.op = &tki_replay_op;
    desc.name = call->name;
    desc.inputs = call->inputs;
    desc.input_count = block->input_count;
    desc.outputs = call->outputs;
    desc.output_count = block->output_count;
    desc.extra_count = block->output_count + 1;
    desc.state_bytes = sizeof(tki_replay) + block->args_size;
    tki_node *node = tki_append(tk, desc);
    if (!node) return;
    tki_save_extra(node, block->output_count, tk->graph->scope.targets);

    tki_replay *replay = tki_replay_of(node);
    replay->desc = *block;
    if (block->args_size) replay->desc.args = memcpy(replay + 1, block->args, block->args_size);
    replay->tape_desc = tk->graph->scope.tape->desc;
    replay->dropout_before = dropout_before;
    tki_join_recompute_group(tk, frame, node);

    /* An input that an earlier block of the group made will be made again, so only the others are saved. */
    for (int i = 0; i < block->input_count; i++)
        if (call->inputs[i] && call->inputs[i]->origin.recompute_group != replay->group) tki_save(&node->inputs[i]);
    for (int i = 0; i < block->output_count; i++) {
        if (tki_is_new_output(call, i)) {
            node->outputs[i].value->origin.recompute_group = replay->group;
        } else { /* Its gradient is not this node's to pass on. */
            tki_release_record(tk, node->outputs[i].value);
            node->outputs[i].value = NULL;
        }
    }
}
