/* Gated activations. See gate.h. */
#include "ops/gate.h"

#include "ops/bias_sums.h"

tki_gate_args tki_gate_of(const tki_value *z, tk_activation activation, bool gated) {
    tki_gate_args args = TK_ZERO;
    if (!z) return args;
    args.rows = tki_rows(z);
    args.columns = gated ? tki_columns(z) / 2 : tki_columns(z);
    args.activation = activation;
    args.z = tki_matrix(z);
    if (gated) args.factor = tki_view_at(args.z, 0, args.columns);
    return args;
}

void tki_run_gate_backward(tk_context *tk, tki_gate_args args, tki_view dy, tki_view dz) {
    args.dy = dy;
    args.dz = dz;
    if (args.factor.data) args.dfactor = tki_view_at(dz, 0, args.columns);
    tki_run_gate(tk->device, &args);
}

/* The recipe of y or, if its arguments have a dy, of dz. */
static void tki_run_deferred_gate(tk_context *tk, tki_value *result, const tki_fp8_output *fp8) {
    tki_gate_args gate = result->memory.recipe->args.gate;
    if (fp8) {
        tki_gate_to_fp8_args args = {gate, *fp8, NULL};
        if (gate.dy.data) tki_offer_gate_bias_sums(tk, result, &args);
        tki_run_gate_to_fp8(tk->device, &args);
    } else if (gate.dy.data) {
        tki_run_gate_backward(tk, gate, gate.dy, tki_matrix(result));
    } else {
        gate.y = tki_matrix(result);
        tki_run_gate(tk->device, &gate);
    }
}

/* Makes `result` a deferred y or, if there is a dy, a deferred dz. */
static void tki_defer_gate(tk_context *tk, tki_value *result, tki_gate_desc desc, tki_value *z, tki_value *dy) {
    tki_recipe recipe = TK_ZERO;
    recipe.run = tki_run_deferred_gate;
    recipe.writes_fp8 = true;
    recipe.args.gate = tki_gate_of(z, desc.activation, desc.gated);
    recipe.args.gate.dy = tki_matrix(dy);
    recipe.operands[0] = z;
    recipe.operands[1] = dy;
    tki_defer(tk, result, &recipe);
}

static void tki_gate_backward(tk_context *tk, tki_node *node) {
    const tki_gate_desc desc = *(const tki_gate_desc *)node->state;
    tki_value *z = node->inputs[0].value;
    tki_value *dy = node->outputs[0].value->gradient;
    if (!desc.defers_dz) {
        const tki_view dz = tki_gradient_view(tk, z, tki_columns(z));
        tki_run_gate_backward(tk, tki_gate_of(z, desc.activation, desc.gated), tki_matrix(dy), dz);
        return;
    }
    tki_value *dz = tki_value_over(tk, z->type, z->shape, NULL);
    if (!dz) return;
    tki_forward_bias_sums_request(z, dz);
    tki_defer_gate(tk, dz, desc, z, dy);
    tki_add_gradient(tk, z, dz);
}

/* The columns of a gated z can stay split only if each rank has the same share of both halves. */
static bool tki_splits_halves_alike(const tki_value *z) {
    const tk_shape whole = tki_whole_shape(z);
    const int last = whole.rank - 1;
    if (!tki_is_split_along(z, last)) return true;
    return z->split.pieces[0] == whole.size[last] / 2 && !z->split.pieces[2];
}

/* This rank's part of y, with no memory yet. */
static tki_value *tki_gate_output(tk_context *tk, const char *name, const tki_value *z, bool gated) {
    tk_shape shape = tki_whole_shape(z);
    const int last = shape.rank - 1;
    if (gated) shape.size[last] /= 2;
    tki_tensor_split split = tki_split_like(z->split, shape, z->split.axis);
    if (gated && tki_is_split_along(z, last)) split = tki_split_evenly(tk, name, shape, last, NULL);
    return tki_part_without_data(tk, z->type, shape, split);
}

tki_value *tki_gate(tk_context *tk, const char *name, tki_value *z, tki_gate_desc desc) {
    static const tki_op op = {tki_gate_backward, NULL, false};
    if (!z) return NULL;
    if (!tki_is_activation(desc.activation))
        tki_fail(&tk->env, "%s: no activation is numbered %d", name, desc.activation);
    if (desc.gated && !tki_splits_halves_alike(z)) {
        z = tki_whole(tk, name, z);
        desc.defers_dz = false;
    }
    tki_value *y = z ? tki_gate_output(tk, name, z, desc.gated) : NULL;
    if (!y) return NULL;
    if (tki_may_feed_fp8(tk, tki_columns(y))) {
        tki_defer_gate(tk, y, desc, z, NULL);
    } else {
        desc.defers_dz = false;
        tki_value_allocate(tk, y);
        tki_gate_args args = tki_gate_of(z, desc.activation, desc.gated);
        args.y = tki_matrix(y);
        tki_run_gate(tk->device, &args);
    }

    tki_node_desc node_desc = tki_node_desc_of(&op, name, &z, 1, &y);
    node_desc.state_bytes = sizeof desc;
    tki_node *node = tki_record(tk, node_desc);
    if (node) {
        *(tki_gate_desc *)node->state = desc;
        tki_save(&node->inputs[0]);
    }
    return tk_ok(tk) ? y : NULL;
}
