/* Ops with kernels of the caller's. See custom.h. */
#include "ops/custom.h"

#include "device/shapes.h"

/* A node's state. A copy of the op's arguments follows it, and is aligned for any type. */
typedef struct __attribute__((aligned(16))) tki_custom {
    tk_kernels kernels;
    const void *args;
    tk_type type;                       /* in which the kernels get real numbers */
    bool is_parameter[TK_MAX_OPERANDS]; /* for each input as it was given, before any gathering or splitting */
} tki_custom;

/* The operands of one forward pass. */
typedef struct tki_custom_operands {
    tki_value *inputs[TK_MAX_OPERANDS];
    tki_value *outputs[TK_MAX_OPERANDS]; /* retained */
    int input_count, output_count;
    tk_type type;           /* of the outputs */
    tki_tensor_split split; /* of the outputs */
} tki_custom_operands;

static tk_buffer tki_buffer_of(const tki_value *x) {
    tk_buffer buffer = TK_ZERO;
    if (!x) return buffer;
    buffer.data = x->data;
    buffer.type = x->type;
    buffer.shape = x->shape;
    buffer.count = tki_elements(x->shape);
    return buffer;
}

static tki_value *tki_new_zeros(tk_context *tk, tk_type type, tk_shape shape) {
    tki_value *zeros = tki_value_new(tk, type, shape);
    tki_copy(tk, zeros, NULL, false);
    return zeros;
}

/* x if it holds ids or is dense and of that type, and otherwise a copy that is. */
static tki_value *tki_converted(tk_context *tk, tki_value *x, tk_type type) {
    if (x->type == TK_I32 || (x->type == type && !x->run)) return x;
    tki_value *copy = tki_value_new(tk, type, x->shape);
    if (x->known.constant) {
        tki_compute(tk, tki_strided_of(copy), tki_copy_of(x->shape, tki_strided_unrounded(x)));
    } else {
        tki_copy(tk, copy, x, false);
    }
    return copy;
}

static void tki_call_custom_kernel(tk_context *tk, const char *name, const tki_custom *custom, tk_op_call *call,
                                   bool backward) {
    if (!tk_ok(tk) || tk->device->backend == tk_shapes_only()) return;
    void (*kernel)(tk_context *, const tk_op_call *) = backward ? custom->kernels.backward : custom->kernels.forward;
    if (!kernel) {
        tki_fail_as(&tk->env, TK_ERROR_UNSUPPORTED, "%s: the op has no %s kernel for %s", name,
                    backward ? "backward" : "forward", tk->device->backend->devices ? "CUDA" : "the CPU");
        return;
    }
    call->args = custom->args;
    call->stream = tk->device->stream;
    kernel(tk, call);
}

/* The kernel writes into zeroed buffers, which are then added to the inputs' gradients. */
static void tki_custom_backward(tk_context *tk, tki_node *node) {
    const tki_custom *custom = (const tki_custom *)node->state;
    const tk_type type = custom->type;
    tki_value *gradients[TK_MAX_OPERANDS] = {NULL};
    tk_op_call call = TK_ZERO;
    for (int i = 0; i < node->input_count; i++) {
        tki_value *x = node->inputs[i].value;
        if (x->needs_gradient) gradients[i] = tki_new_zeros(tk, custom->is_parameter[i] ? TK_F32 : type, x->shape);
        call.inputs[i] = tki_buffer_of(tki_converted(tk, x, type));
        call.input_gradients[i] = tki_buffer_of(gradients[i]);
    }
    for (int i = 0; i < node->output_count; i++) {
        tki_value *y = node->outputs[i].value;
        call.outputs[i] = tki_buffer_of(tki_converted(tk, y, type));
        const tki_value *dy = y->gradient ? tki_converted(tk, y->gradient, type) : tki_new_zeros(tk, type, y->shape);
        call.output_gradients[i] = tki_buffer_of(dy);
    }
    tki_call_custom_kernel(tk, node->name, custom, &call, true);
    for (int i = 0; i < node->input_count && tk_ok(tk); i++) {
        if (!gradients[i]) continue;
        tki_value *x = node->inputs[i].value;
        tki_add_gradient(tk, x, x->param.provider ? gradients[i] : tki_converted(tk, gradients[i], x->type));
    }
}

/* Whether every input, and every output whose shape is given, has the first input's shape. */
static bool tki_has_one_shape(const tk_op_desc *desc, const tki_custom_operands *operands) {
    const tk_shape first = tki_whole_shape(operands->inputs[0]);
    for (int i = 0; i < operands->input_count; i++)
        if (!tki_same_shape(tki_whole_shape(operands->inputs[i]), first)) return false;
    for (int i = 0; i < TK_MAX_OPERANDS; i++)
        if (desc->shapes[i].rank && !tki_same_shape(desc->shapes[i], first)) return false;
    return true;
}

/* Looks up the inputs, gathers them as far as the op's reach needs, and sets the type and split of the outputs. */
static bool tki_use_custom_inputs(tk_context *tk, const char *name, const tk_op_desc *desc,
                                  tki_custom_operands *operands) {
    tki_value **x = operands->inputs;
    int count = 1;
    while (count < TK_MAX_OPERANDS && desc->inputs[count].id) count++;
    operands->input_count = count;
    for (int i = 0; i < count; i++) {
        x[i] = tki_use_any_real_or_ids(tk, name, desc->inputs[i]);
        if (!x[i]) return false;
    }
    operands->type = tki_result_type(tk, x, count);
    if (desc->reach == TK_REACH_ELEMENT) {
        if (!tki_has_one_shape(desc, operands))
            return tki_fail(&tk->env, "%s: with TK_REACH_ELEMENT, every input and output has one shape", name);
        operands->split = tki_share_elements(tk, name, x, count);
    } else {
        for (int i = 0; i < count; i++) x[i] = tki_whole(tk, name, x[i]);
    }
    return tk_ok(tk);
}

/* Runs the forward kernel, and sets the outputs to its results in their own type. */
static void tki_custom_forward(tk_context *tk, const char *name, const tk_op_desc *desc, const tki_custom *custom,
                               tki_custom_operands *operands) {
    const tk_type type = custom->type;
    tk_op_call call = TK_ZERO;
    bool tokenless = true;
    for (int i = 0; i < operands->input_count; i++) {
        if (!tki_is_tokenless(operands->inputs[i])) tokenless = false;
        call.inputs[i] = tki_buffer_of(tki_converted(tk, operands->inputs[i], type));
    }
    if (!tokenless && desc->reach == TK_REACH_ALL) tki_mix_tokens(tk, name);

    tki_value *results[TK_MAX_OPERANDS] = {NULL};
    for (int i = 0; i < operands->output_count; i++) {
        if (!tki_check_shape(tk, name, desc->shapes[i])) return;
        results[i] = tki_new_zeros(tk, type, tki_part_shape(&operands->split, desc->shapes[i]));
        call.outputs[i] = tki_buffer_of(results[i]);
    }
    tki_call_custom_kernel(tk, name, custom, &call, false);
    for (int i = 0; i < operands->output_count && results[i] && tk_ok(tk); i++) {
        tki_value *y = tki_converted(tk, results[i], operands->type);
        if (!y) return;
        y->split = operands->split;
        tki_note_origin(tk, name, y, tokenless);
        operands->outputs[i] = tki_retain(y);
    }
}

static void tki_record_custom(tk_context *tk, const char *name, const tki_custom *custom, size_t args_size,
                              const tki_custom_operands *operands) {
    static const tki_op op = {tki_custom_backward, NULL, false};
    tki_node_desc desc = tki_node_desc_of(&op, name, operands->inputs, operands->input_count, operands->outputs);
    desc.output_count = operands->output_count;
    desc.state_bytes = sizeof *custom + args_size;
    tki_node *node = tki_record(tk, desc);
    if (!node) return;
    tki_custom *state = (tki_custom *)node->state;
    *state = *custom;
    if (args_size) state->args = memcpy(state + 1, custom->args, args_size);
    for (int i = 0; i < node->input_count; i++) tki_save(&node->inputs[i]);
    for (int i = 0; i < node->output_count; i++) tki_save(&node->outputs[i]);
}

tk_tensor tk_op(tk_context *tk, const char *name, tk_op_desc desc) {
    const int64_t mark = tki_mark(tk);
    name = tki_full_name(tk, name);
    const bool lacks_args = desc.args_size && !desc.args;
    if (tk && ((unsigned)desc.reach > TK_REACH_ELEMENT || lacks_args))
        tki_fail(&tk->env, "%s: no reach is numbered %d, or the args are missing", name, desc.reach);
    tki_custom_operands operands = TK_ZERO;
    const bool has_inputs = tki_use_custom_inputs(tk, name, &desc, &operands);
    int outputs = 1;
    while (outputs < TK_MAX_OPERANDS && desc.shapes[outputs].rank) outputs++;
    operands.output_count = outputs;
    if (desc.more_outputs) memset(desc.more_outputs, 0, (size_t)(outputs - 1) * sizeof(tk_tensor));
    if (!tk || lacks_args || !has_inputs) return tki_finish_op(tk, mark, name, NULL);
    for (size_t i = 0; i < desc.args_size; i++) tki_trace_number(tk, ((const unsigned char *)desc.args)[i]);
    if (!desc.shapes[0].rank) desc.shapes[0] = tki_whole_shape(operands.inputs[0]);

    tki_custom custom = TK_ZERO;
    custom.kernels = tk->own_device.backend->devices ? desc.cuda : desc.cpu;
    custom.args = desc.args;
    custom.type = desc.native ? operands.type : TK_F32;
    for (int i = 0; i < operands.input_count; i++) {
        const tki_value *given = tki_use(tk, name, desc.inputs[i]);
        custom.is_parameter[i] = given && given->param.provider;
    }
    tki_custom_forward(tk, name, &desc, &custom, &operands);
    tki_record_custom(tk, name, &custom, desc.args_size, &operands);

    const tk_tensor first = tki_finish_op(tk, mark, name, operands.outputs[0]);
    if (desc.more_outputs)
        for (int i = 1; i < outputs; i++) desc.more_outputs[i - 1] = tki_handle(tk, operands.outputs[i]);
    for (int i = 0; i < outputs; i++) tki_release(tk, operands.outputs[i]);
    return first;
}
