/* The optimizer and its step. See adam.h. */
#include "optim/adam.h"

#include "params/fp8.h"

#include <float.h>
#include <math.h>

tk_adam_desc tk_adamw_defaults(void) {
    tk_adam_desc desc = TK_ZERO;
    desc.beta1 = 0.9;
    desc.beta2 = 0.999;
    desc.epsilon = 1e-8;
    desc.weight_decay = 0.01;
    return desc;
}

static void tki_adam_destroy(tki_object *object) {
    tk_optimizer *optimizer = (tk_optimizer *)object;
    optimizer->params->users--;
    if (optimizer->rules) tki_set_updates(optimizer, 0); /* so that the replicas sum their gradients again */
    tki_pool_give(optimizer->params->master_pool, optimizer->moments);
    tki_free(&object->tk->env, optimizer->entries);
    tki_free(&object->tk->env, optimizer->muon.list);
    while (optimizer->rules) {
        tki_kept_rule *rule = optimizer->rules;
        optimizer->rules = rule->older;
        tki_free(&object->tk->env, rule);
    }
}

void tki_set_updates(tk_optimizer *optimizer, int64_t updates) {
    const int64_t local_after = optimizer->rules ? optimizer->rules->rule.local_after : 0;
    optimizer->updates = updates;
    if (local_after) optimizer->params->local = updates >= local_after;
}

/* The size of the own_state that a parameter's rule asks for. */
static int64_t tki_own_state_count(const tk_context *tk, const tki_param *param, const tk_rule *rule) {
    if (!tki_is_trained(param) || !param->count || !rule || !rule->own_count) return 0;
    const int64_t wanted = rule->own_count(tk, param->count, rule->args);
    return tki_max(0, tki_min(wanted, TKI_TOO_LARGE));
}

/* Gives every entry its states, as zeros in one flat buffer. Any earlier buffer is freed. */
static void tki_allocate_states(tk_optimizer *optimizer) {
    const tk_params *params = optimizer->params;
    int64_t total = 0;
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *param = &params->list[i];
        tki_entry *entry = &optimizer->entries[i];
        entry->own_count = tki_own_state_count(optimizer->object.tk, param, entry->rule);
        if (!tki_is_trained(param)) continue;
        const int64_t floats = tki_state_count(entry) * tki_flat_size(param->count) + tki_flat_size(entry->own_count);
        total = tki_size_add(total, floats);
    }
    tki_pool_give(params->master_pool, optimizer->moments);
    optimizer->moments = tki_take_zeros(params->master_pool, total, sizeof(float), TK_MEMORY_OPTIMIZER);

    float *next = optimizer->moments ? (float *)optimizer->moments->data : NULL;
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *param = &params->list[i];
        tki_entry *entry = &optimizer->entries[i];
        memset(entry->states, 0, sizeof entry->states);
        if (!next || !tki_is_trained(param)) continue;
        for (int state = 0; state < tki_state_count(entry); state++) {
            entry->states[state] = next;
            next += tki_flat_size(param->count);
        }
        entry->own = next;
        next += tki_flat_size(entry->own_count);
    }
}

static bool tki_check_rate(tk_context *tk, const char *what, double value) {
    if (tki_is_within(value, 0, FLT_MAX)) return true;
    return tki_fail(&tk->env, "%s must be finite and at least 0, not %g", what, value);
}

static bool tki_check_betas(tk_context *tk, double beta1, double beta2) {
    if (tki_is_within(beta1, 0, 1) && tki_is_within(beta2, 0, 1) && beta1 < 1 && beta2 < 1) return true;
    return tki_fail(&tk->env, "Adam's betas must be at least 0 and below 1, not %g and %g", beta1, beta2);
}

/* `advice` ends the message. */
static bool tki_check_adam_epsilon(tk_context *tk, double epsilon, const char *advice) {
    if (tki_is_within(epsilon, FLT_MIN, FLT_MAX)) return true;
    return tki_fail(&tk->env, "Adam's epsilon must be positive, not %g%s", epsilon, advice);
}

static void tki_check_adam(tk_context *tk, tk_adam_desc desc) {
    tki_check_betas(tk, desc.beta1, desc.beta2);
    tki_check_adam_epsilon(tk, desc.epsilon, "; start from tk_adamw_defaults()");
    tki_check_rate(tk, "the weight decay", desc.weight_decay);
}

/* Gives each parameter its entry, with the default group. */
static void tki_make_optimizer_entries(tk_optimizer *optimizer) {
    tk_context *tk = optimizer->object.tk;
    const tk_params *params = optimizer->params;
    optimizer->entries = (tki_entry *)tki_alloc(&tk->env, params->count, sizeof(tki_entry), "the optimizer");
    int64_t trained = 0;
    for (int64_t i = 0; optimizer->entries && i < params->count; i++) {
        if (tki_is_trained(&params->list[i])) trained++;
        const bool decays = params->list[i].info.role == TK_ROLE_WEIGHT;
        optimizer->entries[i].lr_scale = 1;
        optimizer->entries[i].weight_decay = decays ? optimizer->desc.weight_decay : 0;
        optimizer->entries[i].beta1 = optimizer->desc.beta1;
        optimizer->entries[i].beta2 = optimizer->desc.beta2;
        optimizer->entries[i].epsilon = optimizer->desc.epsilon;
    }
    if (params->count && !trained) tki_fail(&tk->env, "tk_adam: every parameter is frozen");
}

/* An optimizer that has no states yet. It may be returned although an error is set. */
static tk_optimizer *tki_begin_optimizer(tk_params *params, tk_adam_desc desc) {
    tk_context *tk = tki_params_context(params);
    if (tk) tki_check_adam(tk, desc);
    tk_optimizer *optimizer = (tk_optimizer *)tki_object_new(tk, sizeof *optimizer, tki_adam_destroy, "the optimizer");
    if (!optimizer) return NULL;
    optimizer->params = params;
    optimizer->desc = desc;
    params->users++;
    tki_params_need_gradients(params);
    tki_make_optimizer_entries(optimizer);
    return optimizer;
}

/* Returns the optimizer with its states, or frees it after an error. */
static tk_optimizer *tki_finish_optimizer(tk_optimizer *optimizer) {
    if (!optimizer) return NULL;
    tk_context *tk = optimizer->object.tk;
    if (tk_ok(tk)) tki_allocate_states(optimizer);
    if (tk_ok(tk)) return optimizer;
    tk_optimizer_free(optimizer);
    return NULL;
}

tk_optimizer *tk_adam(tk_params *params, tk_adam_desc desc) {
    return tki_finish_optimizer(tki_begin_optimizer(params, desc));
}

void tk_optimizer_free(tk_optimizer *optimizer) { tki_object_free((tki_object *)optimizer); }

/* Adds a copy of the rule, its name and its arguments to the optimizer's list. Returns the copy, or NULL. */
static const tk_rule *tki_keep_rule(tk_optimizer *optimizer, tk_rule rule) {
    const int64_t bytes = tki_size_add(sizeof(tki_kept_rule), (int64_t)rule.args_size);
    tki_kept_rule *kept = (tki_kept_rule *)tki_alloc(&optimizer->object.tk->env, 1, bytes, "a rule");
    if (!kept) return NULL;
    kept->rule = rule;
    memcpy(kept->name, rule.name, strlen(rule.name) + 1);
    kept->rule.name = kept->name;
    if (rule.args_size) kept->rule.args = memcpy(kept + 1, rule.args, rule.args_size);
    kept->older = optimizer->rules;
    optimizer->rules = kept;
    return &kept->rule;
}

static bool tki_may_change_rules(const tk_optimizer *optimizer, const char *call) {
    tki_env *env = &optimizer->object.tk->env;
    if (optimizer->updates)
        tki_fail(env, "%s: the optimizer has made updates or been resumed, and would lose its state", call);
    if (optimizer->rules && optimizer->rules->rule.local_after)
        tki_fail(env, "%s: %s has to cover every parameter", call, optimizer->rules->name);
    return !env->failed;
}

void tk_set_rule(tk_optimizer *optimizer, const char *pattern, tk_rule rule) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_rule", pattern)) return;
    if (!tki_may_change_rules(optimizer, "tk_set_rule")) return;
    if (!tki_check_rule(optimizer->params, pattern, &rule)) return;
    const tk_rule *kept = tki_keep_rule(optimizer, rule);
    if (!kept) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].rule = kept;
    tki_allocate_states(optimizer);
}

/* With no pattern, Muon takes the blocks' matrices. */
static bool tki_is_chosen_for_muon(const tki_param *param, const char *pattern) {
    if (pattern) return tki_matches(pattern, param->info.name);
    return param->in_product && !param->info.frozen && !tki_matrix_problem(param);
}

/* Gives Muon to the entries of the chosen parameters, whose states then have to be allocated. Returns their number. */
static int64_t tki_assign_muon(tk_optimizer *optimizer, const char *pattern, tk_muon_desc desc) {
    if (!tki_check_muon(optimizer->object.tk, desc)) return 0;
    const tk_rule *kept = tki_keep_rule(optimizer, tki_muon_rule(&desc));
    int64_t chosen = 0;
    for (int64_t i = 0; kept && i < optimizer->params->count; i++) {
        if (!tki_is_chosen_for_muon(&optimizer->params->list[i], pattern)) continue;
        optimizer->entries[i].rule = kept;
        optimizer->entries[i].weight_decay = desc.weight_decay;
        chosen++;
    }
    return chosen;
}

tk_optimizer *tk_muon(tk_params *params, tk_muon_desc muon, tk_adam_desc adam) {
    tk_optimizer *optimizer = tki_begin_optimizer(params, adam);
    if (optimizer && !tki_assign_muon(optimizer, NULL, muon))
        tki_fail_as(&params->object.tk->env, TK_ERROR_NO_MATCH, "tk_muon: no block has a linear layer that is trained");
    return tki_finish_optimizer(optimizer);
}

void tk_set_muon(tk_optimizer *optimizer, const char *pattern, tk_muon_desc desc) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_muon", pattern)) return;
    if (!tki_may_change_rules(optimizer, "tk_set_muon")) return;
    const tk_params *params = optimizer->params;
    for (const tki_param *param = params->list; param < params->list + params->count; param++) {
        const char *problem = tki_matches(pattern, param->info.name) ? tki_matrix_problem(param) : NULL;
        if (problem) tki_fail(&params->object.tk->env, "tk_set_muon: %s %s", param->info.name, problem);
    }
    if (tki_assign_muon(optimizer, pattern, desc)) tki_allocate_states(optimizer);
}

void tk_set_lr_scale(tk_optimizer *optimizer, const char *pattern, double scale) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_lr_scale", pattern)) return;
    if (!tki_check_rate(optimizer->object.tk, "a factor on the learning rate", scale)) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].lr_scale = scale;
}

void tk_multiply_lr_scale(tk_optimizer *optimizer, const char *pattern, double factor) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_multiply_lr_scale", pattern)) return;
    if (!tki_check_rate(optimizer->object.tk, "a factor on the learning rate", factor)) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].lr_scale *= factor;
}

void tk_set_weight_decay(tk_optimizer *optimizer, const char *pattern, double decay) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_weight_decay", pattern)) return;
    if (!tki_check_rate(optimizer->object.tk, "the weight decay", decay)) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].weight_decay = decay;
}

void tk_set_betas(tk_optimizer *optimizer, const char *pattern, double beta1, double beta2) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_betas", pattern)) return;
    if (!tki_check_betas(optimizer->object.tk, beta1, beta2)) return;
    for (int64_t i = 0; i < optimizer->params->count; i++) {
        if (!tki_matches(pattern, optimizer->params->list[i].info.name)) continue;
        optimizer->entries[i].beta1 = beta1;
        optimizer->entries[i].beta2 = beta2;
    }
}

void tk_set_epsilon(tk_optimizer *optimizer, const char *pattern, double epsilon) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_epsilon", pattern)) return;
    if (!tki_check_adam_epsilon(optimizer->object.tk, epsilon, "")) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].epsilon = epsilon;
}

/* What all parameters share in one update. */
typedef struct tki_adam_step {
    double lr;
    float gradient_scale; /* unscales and clips */
    int64_t number;       /* of the update, from 1 */
} tki_adam_step;

static tki_adam_args tki_adam_args_of(const tk_adam_desc *desc, const tki_adam_step *step, const tki_param *param,
                                      const tki_entry *entry) {
    const double lr = step->lr * entry->lr_scale;
    const double m_correction = 1 / (1 - pow(entry->beta1, (double)step->number)); /* Adam's bias corrections */
    const double v_correction = 1 / sqrt(1 - pow(entry->beta2, (double)step->number));
    tki_adam_args args = TK_ZERO;
    args.count = param->count;
    args.weights = param->weights;
    args.gradients = tki_gradients_of(param).data;
    args.gradient_type = param->gradient_type;
    args.m = entry->states[0];
    args.v = entry->states[1];
    args.gradient_scale = step->gradient_scale;
    args.one_minus_beta1 = (float)(1 - entry->beta1);
    args.one_minus_beta2 = (float)(1 - entry->beta2);
    args.l2 = (float)(desc->l2 ? entry->weight_decay : 0);
    args.shrink = (float)(desc->l2 ? 1 : 1 - lr * entry->weight_decay);
    args.rate = (float)(lr * m_correction);
    args.v_correction = (float)v_correction;
    args.epsilon = (float)entry->epsilon;
    return args;
}

/* Updates each trained parameter that is not Muon's by its rule or by Adam, and zeroes its gradient. Adam's kernel
 * takes them in lists. */
static void tki_update_each_param(tk_optimizer *optimizer, const tki_adam_step *step) {
    tki_adam_args list[TKI_MOST_LISTED];
    int listed = 0;
    for (int64_t i = 0; i < optimizer->params->count; i++) {
        const tki_param *param = &optimizer->params->list[i];
        const tki_entry *entry = &optimizer->entries[i];
        if (!tki_is_trained(param) || tki_uses_muon(entry)) continue;
        if (entry->rule) {
            tki_apply_rule(param, entry, step->number, step->lr, step->gradient_scale);
        } else if (param->count) {
            list[listed] = tki_adam_args_of(&optimizer->desc, step, param, entry);
            if (listed > 0) list[listed - 1].next = &list[listed];
            listed++;
        }
        if (listed == TKI_MOST_LISTED) {
            tki_run_adam(optimizer->object.tk->device, list);
            listed = 0;
        }
    }
    if (listed > 0) tki_run_adam(optimizer->object.tk->device, list);
}

static void tki_adam_update(tk_optimizer *optimizer, double lr, double gradient_scale) {
    tk_context *tk = optimizer->object.tk;
    if (gradient_scale < FLT_MIN) { /* the kernel's float cannot hold it, so it takes passes of its own */
        tki_scale_gradients(optimizer->params, gradient_scale);
        gradient_scale = 1;
    }
    tki_adam_step step;
    step.lr = lr;
    step.gradient_scale = (float)gradient_scale;
    step.number = optimizer->updates + 1;

    tki_weights_will_change(optimizer->params, NULL);
    tki_annotate(tk->device, "adam");
    tki_update_each_param(optimizer, &step);
    tki_annotate(tk->device, NULL);
    tki_apply_muon(optimizer->params, optimizer->entries, &optimizer->muon, lr, step.gradient_scale);
    if (tk_ok(tk)) tki_set_updates(optimizer, optimizer->updates + 1);
}

static bool tki_check_step(const tk_optimizer *optimizer, double lr) {
    tk_context *tk = optimizer->object.tk;
    if (!tki_check_rate(tk, "the learning rate", lr)) return false;
    if (tk->graph && !tki_outside_blocks(tk, "tk_step")) return false;
    if (!optimizer->moments) tki_fail(&tk->env, "tk_step: the optimizer lost its state when it failed to take a rule");
    return tki_check_no_pass_waits(optimizer->params, "tk_step") &&
           tki_check_gradients_are_whole(optimizer->params, "tk_step");
}

tk_step_result tk_step(tk_optimizer *optimizer, tk_step_desc desc) {
    tk_step_result result = TK_ZERO;
    result.loss_scale = 1;
    result.skipped = true;
    if (!optimizer || !tki_check_step(optimizer, desc.lr)) return result;
    tk_context *tk = optimizer->object.tk;
    tk_params *params = optimizer->params;

    double largest = 0;
    result.gradients = tki_measure_gradients(params, desc.norm_p, &largest);
    result.loss_scale = tki_gradient_scale(params);
    const double gradient_scale = tki_clip_factor(tk, desc.clip, result.gradients.norm) / result.loss_scale;
    const bool fp8_saturated = !tki_fp8_update(params);
    if (!tk_ok(tk)) return result;
    /* Above about sqrt(FLT_MAX), a gradient's square is infinite, and would stay in the second moment for good. */
    const bool too_large_to_square = largest * gradient_scale > 1e19;
    if (fp8_saturated || too_large_to_square) tki_mark_overflow(&result.gradients);

    const bool had_no_targets = params->has_batch && !params->has_pass;
    result.skipped = had_no_targets || result.gradients.overflow;
    if (result.skipped) {
        tk_zero_gradients(params);
    } else {
        tki_adam_update(optimizer, desc.lr, gradient_scale);
    }
    if (!tk_ok(tk)) tki_note_failed_step(params);
    if (!had_no_targets) tki_update_scaler(tk, &params->scaler, result.gradients.overflow);
    tki_forget_gradients(params);
    return result;
}

int64_t tk_updates(const tk_optimizer *optimizer) { return optimizer ? optimizer->updates : 0; }
