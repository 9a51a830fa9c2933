/* Elementwise functions and arithmetic. See elementwise.h. */
#include "ops/elementwise.h"

#include "ops/map.h"

typedef struct tki_elementwise_desc {
    const char *name;
    int formula;
    bool widens;   /* the result is in fp32 whatever the operands are */
    bool detaches; /* no gradient flows back */
} tki_elementwise_desc;

/* An input that was not saved reads as 0. The derivative does not depend on it. */
static tki_strided tki_saved_operand(tki_edge edge) {
    const bool has_data = edge.saved || edge.fetched_again;
    return tki_strided_unrounded(has_data ? edge.value : NULL);
}

/* da = dy x the formula's derivative by a, summed over the axes along which a was broadcast. Likewise for b. */
static void tki_elementwise_backward(tk_context *tk, tki_node *node) {
    const int formula = *(const int *)node->state;
    const tki_strided a = tki_saved_operand(node->inputs[0]);
    const tki_strided b = tki_saved_operand(node->inputs[node->input_count - 1]);
    tki_each_args args = tki_formula_of(formula, node->outputs[0].value->shape, a, b);
    args.in[2] = tki_strided_dy(node);
    for (int i = 0; i < node->input_count; i++) {
        args.derivative = i == 0 ? TKI_BY_A : TKI_BY_B;
        tki_compute_gradient(tk, node->inputs[i].value, args);
    }
}

static int tki_formula_inputs(int formula) { return formula > TKI_COPY ? 2 : 1; }

static void tki_record_elementwise(tk_context *tk, const char *name, int formula, tki_value *const *x, tki_value *y) {
    static const tki_op op = {tki_elementwise_backward, NULL, false};
    tki_node_desc desc = tki_node_desc_of(&op, name, x, tki_formula_inputs(formula), &y);
    desc.state_bytes = sizeof formula;
    tki_node *node = tki_record(tk, desc);
    if (!node) return;
    *(int *)node->state = formula;
    if (formula == TKI_COPY || formula == TKI_ADD || formula == TKI_SUBTRACT) return;
    for (int i = 0; i < node->input_count; i++) tki_save(&node->inputs[i]);
}

static tk_shape tki_elementwise_shape(tk_context *tk, const char *name, const tki_value *a, const tki_value *b) {
    const tk_shape shape = tki_broadcast(tki_whole_shape(a), tki_whole_shape(b), 0);
    if (!shape.rank)
        tki_fail(&tk->env, "%s: the shapes %s and %s do not broadcast", name, tki_describe(tki_whole_shape(a)).text,
                 tki_describe(tki_whole_shape(b)).text);
    if (!tki_is_tokenless(a) || !tki_is_tokenless(b)) {
        tki_note_broadcast(tk, name, a, shape.rank);
        tki_note_broadcast(tk, name, b, shape.rank);
    }
    return shape;
}

/* A formula of one input ignores b. */
static tk_tensor tki_run_elementwise(tk_context *tk, tki_elementwise_desc desc, tk_tensor a, tk_tensor b) {
    const int64_t mark = tki_mark(tk);
    const int formula = desc.formula;
    const int count = tki_formula_inputs(formula);
    const int last = count - 1;
    const char *name = tki_full_name(tk, desc.name);
    tki_value *x[2] = {NULL, NULL};
    x[0] = tki_use_any_real(tk, name, a);
    if (count == 2) x[1] = tki_use_any_real(tk, name, b);
    if (!tk || !x[0] || !x[last]) return tki_finish_op(tk, mark, name, NULL);

    const tk_shape shape = tki_elementwise_shape(tk, name, x[0], x[last]);
    const tk_type type = desc.widens ? TK_F32 : tki_result_type(tk, x, count);
    const tki_tensor_split split = tki_share_elements(tk, name, x, count);
    tki_value *y = tki_check_shape(tk, name, shape) ? tki_part_new(tk, type, shape, split) : NULL;
    if (!y) return tki_finish_op(tk, mark, name, NULL);
    tki_compute(tk, tki_strided_of(y),
                tki_formula_of(formula, y->shape, tki_strided_unrounded(x[0]), tki_strided_unrounded(x[1])));
    tki_note_origin(tk, name, y, tki_is_tokenless(x[0]) && tki_is_tokenless(x[last]));
    if (!desc.detaches) tki_record_elementwise(tk, name, formula, x, y);
    return tki_finish_op(tk, mark, name, y);
}

static tki_elementwise_desc tki_elementwise_desc_of(const char *name, int formula) {
    tki_elementwise_desc desc = TK_ZERO;
    desc.name = name;
    desc.formula = formula;
    return desc;
}

static tk_tensor tki_elementwise(tk_context *tk, const char *name, int formula, tk_tensor a, tk_tensor b) {
    return tki_run_elementwise(tk, tki_elementwise_desc_of(name, formula), a, b);
}

tk_tensor tk_apply(tk_context *tk, tk_tensor x, tk_function function) {
    if (tk && (function < TK_EXP || (int)function >= TKI_COPY))
        tki_fail(&tk->env, "tk_apply: no function is numbered %d; activations are for tk_activate", function);
    tki_trace_number(tk, function);
    return tki_elementwise(tk, "apply", (int)function, x, x);
}

/* Whether b can be added as an epilogue's residual, which has faster kernels and passes its gradient on with no copy.
 * That does not broadcast, would round a constant, has one type for all, and does not notice a model's tokens being
 * mixed. */
static bool tki_adds_as_residual(const tk_context *tk, const tki_value *a, const tki_value *b) {
    if (!a || !b || !tki_same_shape(tki_whole_shape(a), tki_whole_shape(b))) return false;
    if (a->known.constant || b->known.constant || a->type != b->type) return false;
    const bool in_a_model = tk->graph->scope.frame;
    return !in_a_model || (!tki_is_tokenless(a) && !tki_is_tokenless(b));
}

tk_tensor tk_add(tk_context *tk, tk_tensor a, tk_tensor b) {
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "add");
    tki_value *x = tki_use_any_real(tk, name, a);
    const tki_value *other = tki_use_any_real(tk, name, b);
    if (!tki_adds_as_residual(tk, x, other)) return tki_elementwise(tk, "add", TKI_ADD, a, b);
    tki_epilogue_desc epilogue = TK_ZERO;
    epilogue.residual = b;
    return tki_finish_op(tk, mark, name, tki_general_map(tk, name, x, 1, epilogue));
}

tk_tensor tk_subtract(tk_context *tk, tk_tensor a, tk_tensor b) {
    return tki_elementwise(tk, "subtract", TKI_SUBTRACT, a, b);
}

tk_tensor tk_multiply(tk_context *tk, tk_tensor a, tk_tensor b) {
    return tki_elementwise(tk, "multiply", TKI_MULTIPLY, a, b);
}

tk_tensor tk_divide(tk_context *tk, tk_tensor a, tk_tensor b) {
    return tki_elementwise(tk, "divide", TKI_DIVIDE, a, b);
}

tk_tensor tk_power(tk_context *tk, tk_tensor a, tk_tensor b) { return tki_elementwise(tk, "power", TKI_POWER, a, b); }

tk_tensor tk_maximum(tk_context *tk, tk_tensor a, tk_tensor b) {
    return tki_elementwise(tk, "maximum", TKI_MAXIMUM, a, b);
}

tk_tensor tk_minimum(tk_context *tk, tk_tensor a, tk_tensor b) {
    return tki_elementwise(tk, "minimum", TKI_MINIMUM, a, b);
}

tk_tensor tk_at_least(tk_context *tk, tk_tensor a, tk_tensor b) {
    return tki_elementwise(tk, "at_least", TKI_AT_LEAST, a, b);
}

tk_tensor tk_detach(tk_context *tk, tk_tensor x) {
    tki_elementwise_desc desc = tki_elementwise_desc_of("detach", TKI_COPY);
    desc.detaches = true;
    return tki_run_elementwise(tk, desc, x, x);
}

tk_tensor tk_widen(tk_context *tk, tk_tensor x) {
    const char *name = tki_full_name(tk, "widen");
    tki_value *value = tki_use_any_real(tk, name, x);
    if (value && value->type == TK_F32) return tki_finish_op(tk, tki_mark(tk), name, value);
    tki_elementwise_desc desc = tki_elementwise_desc_of("widen", TKI_COPY);
    desc.widens = true;
    return tki_run_elementwise(tk, desc, x, x);
}
