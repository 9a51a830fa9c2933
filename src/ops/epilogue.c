/* Bias, activation, dropout and residual, fused into another op. See epilogue.h. */
#include "ops/epilogue.h"

#include "ops/bias_sums.h"

bool tki_split_allows_epilogue(const tki_tensor_split *split, tki_epilogue_desc epilogue) {
    const bool one_range_of_columns = split->axis == split->whole.rank - 1 && !split->pieces[1];
    return !split->ranks || epilogue.dropout == 0 || split->axis == TKI_TOKENS || one_range_of_columns;
}

static tk_type tki_fused_type(const tk_context *tk, const tki_fused_desc *desc) {
    return desc->wide ? TK_F32 : tk->precision;
}

/* Checks the bias and the residual, splits them as the output is split, and puts them among the node's inputs. */
static void tki_use_bias_and_residual(tk_context *tk, const tki_fused_desc *desc, tki_value *inputs[TKI_FUSED_INPUTS]) {
    const char *name = desc->name;
    const tk_shape shape = desc->shape;
    tki_value *bias = desc->epilogue.bias.id ? tki_use_real(tk, name, desc->epilogue.bias) : NULL;
    tki_value *residual = desc->epilogue.residual.id ? tki_use_any_real(tk, name, desc->epilogue.residual) : NULL;
    residual = tki_as_type(tk, name, residual, tki_fused_type(tk, desc));
    const tk_shape row = {1, {shape.size[shape.rank - 1]}};
    if (bias && !tki_same_shape(tki_whole_shape(bias), row))
        tki_fail(&tk->env, "%s: the bias %s does not fit %s", name, tki_describe(tki_whole_shape(bias)).text,
                 tki_describe(shape).text);
    if (residual && !tki_same_shape(tki_whole_shape(residual), shape))
        tki_fail(&tk->env, "%s: cannot add %s and %s", name, tki_describe(shape).text,
                 tki_describe(tki_whole_shape(residual)).text);

    const bool columns_are_split = desc->split.ranks && desc->split.axis == shape.rank - 1;
    if (columns_are_split) {
        inputs[TKI_BIAS] = tki_resplit(tk, name, bias, tki_split_like(desc->split, row, 0));
    } else {
        inputs[TKI_BIAS] = tki_applied_to(tk, name, bias, &desc->split);
    }
    inputs[TKI_RESIDUAL] = tki_as_rows(tk, name, tki_resplit(tk, name, residual, desc->split));
}

/* The dropout of this rank's part of the output. */
static tki_dropout tki_epilogue_dropout(tk_context *tk, const tki_fused_desc *desc) {
    const int64_t rows = tki_elements(desc->shape) / desc->shape.size[desc->shape.rank - 1];
    const int64_t rows_per_line = tki_max(1, rows / desc->shape.size[0]);
    const tki_sequences *sequences = desc->shape.rank > 2 ? tki_sequences_of(tk, desc->shape) : NULL;
    tki_dropout dropout = tki_dropout_for(tk, desc->name, desc->epilogue.dropout);
    dropout.position_map = tki_position_map_of(sequences, rows_per_line);
    dropout.positions = dropout.position_map.places ? rows_per_line / desc->shape.size[1] : rows_per_line;
    const int64_t first = tki_split_range(&desc->split).first;
    if (desc->split.axis == TKI_TOKENS) {
        dropout.first_row = first;
    } else {
        dropout.first_column = first;
    }
    return dropout;
}

tki_fused_op tki_begin_fused_op(tk_context *tk, const tki_fused_desc *desc) {
    tki_fused_op fused = TK_ZERO;
    if (!tki_check_shape(tk, desc->name, desc->shape)) return fused;
    tki_value *inputs[TKI_FUSED_INPUTS] = {NULL};
    inputs[TKI_X] = desc->x;
    inputs[TKI_WEIGHT] = desc->weight;
    tki_use_bias_and_residual(tk, desc, inputs);

    tki_fused_state state = TK_ZERO;
    state.activation = desc->epilogue.activation;
    tki_trace_number(tk, state.activation);
    if (!tki_is_activation(state.activation))
        tki_fail(&tk->env, "%s: no activation is numbered %d", desc->name, state.activation);
    state.dropout = tki_epilogue_dropout(tk, desc);
    state.scale = 1;

    tki_value *y = tki_part_new(tk, tki_fused_type(tk, desc), desc->shape, desc->split);
    tki_value *z = NULL;
    tki_node_desc node_desc = tki_node_desc_of(desc->op, desc->name, inputs, TKI_FUSED_INPUTS, &y);
    node_desc.extra_count = TKI_FUSED_EXTRAS;
    node_desc.state_bytes = sizeof state;
    fused.node = tki_record(tk, node_desc);
    if (fused.node) {
        *(tki_fused_state *)fused.node->state = state;
        if (state.activation) z = tki_part_new(tk, tki_fused_type(tk, desc), desc->shape, desc->split);
        tki_save_extra(fused.node, TKI_Z, z);
    }
    const bool dz_is_dy = !state.activation && !state.dropout.threshold;
    if (tki_wants_gradient(y)) tki_request_bias_sums(y, dz_is_dy && tki_wants_gradient(inputs[TKI_BIAS]));

    fused.then.out = tki_matrix(y);
    fused.then.bias = tki_matrix(inputs[TKI_BIAS]);
    fused.then.residual = tki_matrix(inputs[TKI_RESIDUAL]);
    fused.then.save_z = tki_matrix(z);
    fused.then.activation = state.activation;
    fused.then.dropout = state.dropout;
    fused.y = tk_ok(tk) ? y : NULL;
    return fused;
}

/* dresidual = dy;  dz = dropout(scale dy activation'(z));  dbias = the column sums of dz */
tki_value *tki_epilogue_backward(tk_context *tk, const tki_node *node) {
    const tki_fused_state *state = (const tki_fused_state *)node->state;
    tki_value *dy = node->outputs[0].value->gradient;
    tki_add_gradient(tk, node->inputs[TKI_RESIDUAL].value, dy);

    const bool dz_is_dy = !state->activation && !state->dropout.threshold && state->scale == 1;
    const tki_value *source = dz_is_dy ? tki_bias_gradient_rows(dy) : dy;
    tki_map_args map = TK_ZERO;
    map.rows = tki_rows(source);
    map.columns = tki_columns(source);
    map.x = tki_matrix(source);
    map.scale = state->scale;
    tki_value *dz = dy;
    if (!dz_is_dy) {
        const bool dy_is_shared = dy->refs.data > 1; /* if not, it is overwritten */
        if (dy_is_shared) dz = tki_value_new(tk, dy->type, dy->shape);
        tki_drop_attachment(tk, dz);
        map.then.out = tki_matrix(dz);
        map.then.activation = state->activation;
        map.then.saved_z = tki_matrix(node->extras[TKI_Z].value);
        map.then.dropout = state->dropout;
    }
    map.column_sums = tki_gradient_view(tk, node->inputs[TKI_BIAS].value, map.columns);
    if (map.column_sums.data) map.workspace = tki_workspace(tk, tki_most_pieces(map.rows), map.columns);
    if (map.then.out.data || map.column_sums.data) tki_run_map(tk->device, &map);
    return tk_ok(tk) ? dz : NULL;
}
