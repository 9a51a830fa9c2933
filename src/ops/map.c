/* Scaling, activations and dropout as ops of their own. See map.h. */
#include "ops/map.h"

#include "ops/strided.h"

static void tki_map_backward(tk_context *tk, tki_node *node) {
    tki_add_gradient(tk, node->inputs[TKI_X].value, tki_epilogue_backward(tk, node));
}

/* The result is split as x is or, if x is whole, as the residual is. */
static tki_tensor_split tki_map_split(tk_context *tk, const char *name, const tki_value *x,
                                      tki_epilogue_desc epilogue) {
    const tki_tensor_split none = TK_ZERO;
    tki_tensor_split split = x->split;
    if (!split.ranks && epilogue.residual.id) {
        const tki_value *residual = tki_use(tk, name, epilogue.residual);
        if (residual && tki_same_shape(tki_whole_shape(residual), tki_whole_shape(x))) split = residual->split;
    }
    return tki_split_allows_epilogue(&split, epilogue) ? split : none;
}

static tki_value *tki_map_forward(tk_context *tk, const char *name, tki_value *x, double scale,
                                  tki_epilogue_desc epilogue) {
    static const tki_op op = {tki_map_backward, NULL, false};
    if (!x) return NULL;
    tki_materialize(tk, x);
    tki_fused_desc desc = TK_ZERO;
    desc.op = &op;
    desc.name = name;
    desc.shape = tki_whole_shape(x);
    desc.wide = x->type == TK_F32;
    desc.split = tki_map_split(tk, name, x, epilogue);
    desc.x = tki_as_rows(tk, name, tki_resplit(tk, name, x, desc.split));
    desc.epilogue = epilogue;
    const tki_fused_op fused = tki_begin_fused_op(tk, &desc);
    if (!desc.x || !fused.y) return NULL;
    fused.y->known.tokenless = tki_is_tokenless(desc.x) && !epilogue.residual.id;
    if (fused.node) ((tki_fused_state *)fused.node->state)->scale = (float)scale;

    tki_map_args args = TK_ZERO;
    args.rows = tki_rows(desc.x);
    args.columns = tki_columns(desc.x);
    args.x = tki_matrix(desc.x);
    args.scale = (float)scale;
    args.then = fused.then;
    tki_run_map(tk->device, &args);
    return fused.y;
}

tki_value *tki_unfused_epilogue(tk_context *tk, const char *name, tki_value *x, tki_epilogue_desc epilogue) {
    const bool no_dropout = tki_is_within(epilogue.dropout, 0, 0);
    if (no_dropout && !epilogue.bias.id && !epilogue.residual.id && !epilogue.activation) return x;
    return tki_map_forward(tk, name, x, 1, epilogue);
}

tki_value *tki_general_map(tk_context *tk, const char *name, tki_value *x, double scale, tki_epilogue_desc epilogue) {
    if (!x) return NULL;
    return tki_map_forward(tk, name, tki_as_type(tk, name, x, tki_result_type(tk, &x, 1)), scale, epilogue);
}

static tk_tensor tki_map(tk_context *tk, const char *name, tk_tensor input, double scale, tki_epilogue_desc epilogue) {
    const int64_t mark = tki_mark(tk);
    name = tki_full_name(tk, name);
    tki_trace_number(tk, scale);
    tki_value *x = tki_use_any_real(tk, name, input);
    return tki_finish_op(tk, mark, name, tki_general_map(tk, name, x, scale, epilogue));
}

tk_tensor tk_scale(tk_context *tk, tk_tensor x, double factor) {
    const tki_epilogue_desc none = TK_ZERO;
    return tki_map(tk, "scale", x, factor, none);
}

tk_tensor tk_activate(tk_context *tk, tk_tensor x, tk_activation activation) {
    tki_epilogue_desc epilogue = TK_ZERO;
    epilogue.activation = activation;
    return tki_map(tk, "activate", x, 1, epilogue);
}

tk_tensor tk_dropout(tk_context *tk, const char *name, tk_tensor x, double probability) {
    tki_epilogue_desc epilogue = TK_ZERO;
    epilogue.dropout = probability;
    return tki_map(tk, name, x, 1, epilogue);
}
