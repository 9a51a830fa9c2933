#include "optim/adam.h"

#include "params/fp8.h"

#include <float.h>
#include <math.h>

tk_adam_desc tk_adamw_defaults(void) {
    const tk_adam_desc desc = {0.9, 0.999, 1e-8, 0.01, false};
    return desc;
}

static void tki_adam_destroy(tki_object *object) {
    tk_optimizer *optimizer = (tk_optimizer *)object;
    optimizer->params->users--;
    tki_pool_give(optimizer->params->master_pool, optimizer->moments);
    tki_free(&object->tk->env, optimizer->entries);
}

static bool tki_check_rate(tk_context *tk, const char *what, double value) {
    return tki_is_within(value, 0, FLT_MAX) ||
           tki_fail(&tk->env, "%s must be finite and at least 0, not %g", what, value);
}

static void tki_check_adam(tk_context *tk, tk_adam_desc desc) {
    if (!tki_is_within(desc.beta1, 0, 1) || !tki_is_within(desc.beta2, 0, 1) || desc.beta1 == 1 || desc.beta2 == 1)
        tki_fail(&tk->env, "Adam's betas must be at least 0 and below 1, not %g and %g", desc.beta1, desc.beta2);
    if (!tki_is_within(desc.epsilon, FLT_MIN, FLT_MAX))
        tki_fail(&tk->env, "Adam's epsilon must be positive, not %g; start from tk_adamw_defaults()", desc.epsilon);
    tki_check_rate(tk, "the weight decay", desc.weight_decay);
}

tk_optimizer *tk_adam(tk_params *params, tk_adam_desc desc) {
    tk_context *tk = tki_params_context(params);
    if (tk) tki_check_adam(tk, desc);
    tk_optimizer *optimizer = (tk_optimizer *)tki_object_new(tk, sizeof *optimizer, tki_adam_destroy, "the optimizer");
    if (!optimizer) return NULL;
    optimizer->params = params;
    optimizer->desc = desc;
    params->users++;
    tki_params_need_gradients(params);
    int64_t total = 0, trained = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++)
        if (tki_is_trained(p)) total += tki_flat_size(p->count), trained++;
    if (!trained && params->count) tki_fail(&tk->env, "tk_adam: every parameter is frozen");
    optimizer->moments = tki_take_zeros(params->master_pool, total, 2 * sizeof(float), TK_MEMORY_OPTIMIZER);
    optimizer->entries = (tki_adam_entry *)tki_alloc(&tk->env, params->count, sizeof(tki_adam_entry), "the optimizer");
    if (!tk_ok(tk)) {
        tk_optimizer_free(optimizer);
        return NULL;
    }
    float *next = (float *)optimizer->moments->data;
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *p = &params->list[i];
        if (!tki_is_trained(p)) continue;
        const tki_adam_entry entry = {1, p->info.role == TK_ROLE_WEIGHT ? desc.weight_decay : 0, next, next + total};
        optimizer->entries[i] = entry;
        next += tki_flat_size(p->count);
    }
    return optimizer;
}

void tk_optimizer_free(tk_optimizer *optimizer) { tki_object_free((tki_object *)optimizer); }

void tk_set_lr_scale(tk_optimizer *optimizer, const char *pattern, double scale) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_lr_scale", pattern)) return;
    if (!tki_check_rate(optimizer->object.tk, "a factor on the learning rate", scale)) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].lr_scale = scale;
}

void tk_set_weight_decay(tk_optimizer *optimizer, const char *pattern, double decay) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_weight_decay", pattern)) return;
    if (!tki_check_rate(optimizer->object.tk, "the weight decay", decay)) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].weight_decay = decay;
}

static void tki_adam_update(tk_optimizer *optimizer, double lr, double gradient_scale) {
    const tk_adam_desc desc = optimizer->desc;
    const double count = (double)++optimizer->updates, m_correction = 1 / (1 - pow(desc.beta1, count));
    tki_adam_args args = TKI_ZERO;
    if (gradient_scale < FLT_MIN) tki_scale_gradients(optimizer->params, gradient_scale);
    args.gradient_scale = gradient_scale < FLT_MIN ? 1 : (float)gradient_scale;
    args.one_minus_beta1 = (float)(1 - desc.beta1);
    args.one_minus_beta2 = (float)(1 - desc.beta2);
    args.v_correction = (float)(1 / sqrt(1 - pow(desc.beta2, count)));
    args.epsilon = (float)desc.epsilon;
    tki_weights_will_change(optimizer->params, NULL);
    tki_annotate(optimizer->object.tk->device, "adam");
    tki_adam_args list[TKI_MOST_LISTED];
    for (int64_t i = 0; i < optimizer->params->count;) {
        int listed = 0;
        for (; i < optimizer->params->count && listed < TKI_MOST_LISTED; i++) {
            const tki_param *p = &optimizer->params->list[i];
            const tki_adam_entry *entry = &optimizer->entries[i];
            if (!tki_is_trained(p) || !p->count) continue;
            args.count = p->count;
            args.weights = p->weights, args.gradients = p->gradients, args.m = entry->m, args.v = entry->v;
            args.l2 = (float)(desc.l2 ? entry->weight_decay : 0);
            args.shrink = (float)(desc.l2 ? 1 : 1 - lr * entry->lr_scale * entry->weight_decay);
            args.rate = (float)(lr * entry->lr_scale * m_correction);
            if (listed) list[listed - 1].next = &list[listed];
            list[listed++] = args;
        }
        if (listed) tki_run_adam(optimizer->object.tk->device, list);
    }
    tki_annotate(optimizer->object.tk->device, NULL);
}

tk_step_result tk_step(tk_optimizer *optimizer, tk_step_desc desc) {
    tk_step_result result = {{0, 0, false}, 1, true};
    if (!optimizer || !tki_check_rate(optimizer->object.tk, "the learning rate", desc.lr)) return result;
    tk_context *tk = optimizer->object.tk;
    tk_params *params = optimizer->params;
    double largest = 0;
    result.gradients = tki_measure_gradients(params, desc.norm_p, &largest);
    result.loss_scale = params->scaler.scale;
    const double gradient_scale = tki_clip_factor(tk, desc.clip, result.gradients.norm) / result.loss_scale;
    const bool saturated = !tki_fp8_update(params);
    if (!tk_ok(tk)) return result;
    /* An infinite square would stay in the second moment for good. */
    if (saturated || largest * gradient_scale > 1e19)
        result.gradients.overflow = true, result.gradients.norm = tki_nan();
    const bool empty = params->fed && !params->reached;
    result.skipped = empty || result.gradients.overflow;
    if (result.skipped) tk_zero_gradients(params);
    if (!result.skipped) tki_adam_update(optimizer, desc.lr, gradient_scale);
    if (!empty) tki_update_scaler(tk, &params->scaler, result.gradients.overflow);
    tki_forget_gradients(params);
    return result;
}

int64_t tk_updates(const tk_optimizer *optimizer) { return optimizer ? optimizer->updates : 0; }
