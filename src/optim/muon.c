/* Muon's update. See muon.h. */
#include "optim/muon.h"

#include "optim/orthogonalize.h"

#include <float.h>
#include <math.h>

enum { TKI_MOST_MUON_ROUNDS = 99 };

tk_muon_desc tk_muon_defaults(void) {
    tk_muon_desc desc = TK_ZERO;
    desc.momentum = 0.95;
    desc.nesterov = true;
    desc.ns_steps = 5;
    desc.lr_scale = 1;
    desc.weight_decay = 0.1;
    return desc;
}

bool tki_check_muon(tk_context *tk, tk_muon_desc desc) {
    tki_env *env = &tk->env;
    if (desc.ns_steps < 1 || desc.ns_steps > TKI_MOST_MUON_ROUNDS)
        tki_fail(env, "Muon's ns_steps are 1 to %d, not %d; start from tk_muon_defaults()", TKI_MOST_MUON_ROUNDS,
                 desc.ns_steps);
    if (!tki_is_within(desc.momentum, 0, 1) || desc.momentum == 1)
        tki_fail(env, "Muon's momentum must be at least 0 and below 1, not %g", desc.momentum);
    if ((unsigned)desc.scaling > TK_MUON_MATCH_ADAMW) tki_fail(env, "no scaling of Muon is numbered %d", desc.scaling);
    if (!tki_is_within(desc.lr_scale, 0, FLT_MAX) || !tki_is_within(desc.weight_decay, 0, FLT_MAX))
        tki_fail(env, "Muon's lr_scale and weight decay must be finite and at least 0, not %g and %g", desc.lr_scale,
                 desc.weight_decay);
    return tk_ok(tk);
}

tk_rule tki_muon_rule(const tk_muon_desc *desc) {
    tk_rule rule = TK_ZERO;
    rule.name = "tk_muon"; /* A checkpoint knows state by this name, and a rule of the user may be called muon. */
    rule.args = desc;
    rule.args_size = sizeof *desc;
    rule.states = 1;
    return rule;
}

/* What all matrices share in one update. */
typedef struct tki_muon_step {
    const tk_params *params;
    const tki_entry *entries;
    double lr;
    float gradient_scale;
} tki_muon_step;

static const tki_entry *tki_entry_of_matrix(const tki_muon_step *step, const tki_param_matrix *matrix) {
    return &step->entries[matrix->param - step->params->list];
}

static const tk_muon_desc *tki_muon_desc_of(const tki_entry *entry) { return (const tk_muon_desc *)entry->rule->args; }

/* Takes the gradient of this rank's fragment into its momentum, and leaves the direction for the owner. */
static void tki_update_momentum(const tki_muon_step *step, const tki_param_matrix *matrix) {
    if (!matrix->in_slice.count) return;
    const tki_entry *entry = tki_entry_of_matrix(step, matrix);
    const tk_muon_desc *desc = tki_muon_desc_of(entry);
    tki_momentum_args args = TK_ZERO;
    args.count = matrix->in_slice.count;
    args.gradients = tki_view_at(tki_gradients_of(matrix->param), 0, matrix->in_slice.first);
    args.m = entry->states[0] + matrix->in_slice.first;
    if (matrix->sends) args.direction = matrix->fragment;
    args.gradient_scale = step->gradient_scale;
    args.one_minus_momentum = (float)(1 - desc->momentum);
    args.look_ahead = desc->nesterov ? args.one_minus_momentum : 0;
    tki_run_momentum(step->params->object.tk->device, &args);
}

static double tki_factor_of_shape(tk_muon_scaling scaling, double rows, double columns) {
    if (scaling == TK_MUON_MATCH_ADAMW) return 0.2 * sqrt(fmax(rows, columns));
    return sqrt(fmax(1, rows / columns));
}

/* Moves the weights of this rank's fragment along the direction that the owner has sent back. */
static void tki_move_weights(const tki_muon_step *step, const tki_param_matrix *matrix) {
    if (!matrix->in_slice.count) return;
    tki_device *device = step->params->object.tk->device;
    const tki_entry *entry = tki_entry_of_matrix(step, matrix);
    const tk_muon_desc *desc = tki_muon_desc_of(entry);
    const double lr = step->lr * desc->lr_scale * entry->lr_scale;
    tki_descend_args args = TK_ZERO;
    args.count = matrix->in_slice.count;
    args.weights = tki_weights_at(matrix->param->weights, matrix->in_slice.first);
    args.direction = matrix->fragment;
    args.shrink = (float)(1 - lr * entry->weight_decay);
    args.rate = (float)(lr * tki_factor_of_shape(desc->scaling, (double)matrix->rows, (double)matrix->columns));
    tki_run_descend(device, &args);
    const bool came_into_gradients = !matrix->sends;
    if (came_into_gradients) tki_zero(device, matrix->fragment.data, args.count * tki_type_size(matrix->fragment.type));
}

static void tki_take_turn(const tki_muon_step *step, const tki_owners_turn *turn) {
    for (int i = 0; i < turn->count; i++) tki_update_momentum(step, &turn->matrices[i]);
    tki_send_to_owners(turn);
    const tki_param_matrix *owned = turn->owned;
    if (owned) {
        const int rounds = tki_muon_desc_of(tki_entry_of_matrix(step, owned))->ns_steps;
        tki_orthogonalize(turn->tk, turn->whole, owned->rows, owned->columns, rounds);
    }
    tki_send_from_owners(turn);
    for (int i = 0; i < turn->count; i++) tki_move_weights(step, &turn->matrices[i]);
}

/* The list is made anew in each step, since a parameter may be frozen at any time. */
static void tki_find_muon_matrices(const tk_params *params, const tki_entry *entries, tki_muon_matrices *matrices) {
    tki_env *env = &params->object.tk->env;
    matrices->count = 0;
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *param = &params->list[i];
        if (!tki_is_trained(param) || !tki_uses_muon(&entries[i])) continue;
        const int64_t needed = matrices->count + tki_list_matrices(param, NULL);
        if (needed == matrices->count) continue; /* Only other stages of the pipeline have it. */
        matrices->list = (tki_param_matrix *)tki_grow(env, matrices->list, &matrices->capacity, needed,
                                                      sizeof *matrices->list, "Muon's matrices");
        if (env->failed) return;
        matrices->count += tki_list_matrices(param, matrices->list + matrices->count);
    }
    tki_order_matrices(matrices->list, matrices->count);
}

void tki_apply_muon(const tk_params *params, const tki_entry *entries, tki_muon_matrices *matrices, double lr,
                    float gradient_scale) {
    tk_context *tk = params->object.tk;
    tki_find_muon_matrices(params, entries, matrices);
    if (!matrices->count || !tki_graph_of(tk)) return;
    const tki_muon_step step = {params, entries, lr, gradient_scale};
    const tk_type type = tk->precision == TK_F32 ? TK_F32 : TK_BF16; /* fp16 lacks the range */
    tki_annotate(tk->device, "muon");
    for (int64_t done = 0; done < matrices->count && tk_ok(tk);) {
        const int64_t mark = tki_mark(tk);
        const tki_owners_turn turn = tki_begin_turn(matrices->list + done, matrices->count - done, type);
        if (tk_ok(tk)) tki_take_turn(&step, &turn);
        tki_unwind(tk, mark);
        done += turn.count;
    }
    tki_annotate(tk->device, NULL);
}
