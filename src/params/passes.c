/* The loss scale of the gradients, the count of passes that wait, and recovery from a failed one. See passes.h. */
#include "params/passes.h"

#include "params/fp8.h"

void tki_multiply_gradients(tk_params *params, double factor) {
    if (factor == 1) return;
    for (const tki_param *p = params->list; p < params->list + params->count; p++) {
        if (!tki_is_trained(p) || !p->count) continue;
        tki_map_args map = TK_ZERO;
        map.rows = 1;
        map.columns = p->count;
        map.scale = (float)factor;
        map.x = tki_gradients_of(p);
        map.then.out = map.x;
        tki_run_map(params->object.tk->device, &map);
    }
}

void tki_reset_gradients(tk_params *params) {
    if (!params->wrapped) {
        tki_clear_gradients(params);
        return;
    }
    for (const tki_param *p = params->list; p < params->list + params->count; p++)
        if (tki_is_trained(p)) tki_zero_slice_gradients(p);
    tki_forget_gradients(params);
}

/* Brings the gradients so far to a new factor, so that passes with and without the loss scale can add up. */
static void tki_rescale_gradients(tk_params *params, double scale) {
    const double factor = scale / tki_gradient_scale(params);
    if (factor == 1 || !params->has_pass) return;
    tki_settle_gradients(params);
    tki_multiply_gradients(params, factor);
}

/* Makes the gradients so far carry the same factor as the ones that this pass adds. */
static void tki_prepare_gradients_for(const tki_pass *pass) {
    tk_params *params = pass->params;
    tki_rescale_gradients(params, pass->unscaled ? 1 : params->scaler.scale);
    params->unscaled = pass->unscaled;
    params->has_pass = true;
}

void tk_set_scaler(tk_params *params, tk_scaler scaler) {
    tk_context *tk = tki_params_context(params);
    if (!tk_ok(tk) || !tki_check_scaler(tk, scaler)) return;
    if (scaler.scale != params->scaler.scale && !tki_check_no_pass_waits(params, "tk_set_scaler")) return;
    if (!params->unscaled) tki_rescale_gradients(params, scaler.scale);
    params->scaler = scaler;
}

/* ---- Failures. No kernel runs while an error is set, so tk_clear_error discards what a failure left. ---- */

/* Zeroes the gradients and returns the memory of sums in progress. It allocates nothing, as that may be what failed.
 * An error can be cleared only on a lone rank, so no exchange is in flight. */
static void tki_discard_gradients(tki_object *object) {
    tk_params *params = (tk_params *)object;
    tk_context *tk = object->tk;
    const bool lost_whole_passes = params->whole_writes > 0 || params->waiting > 0;
    object->recover = NULL;
    for (tki_unit *unit = params->units; unit && unit < params->units + params->unit_count; unit++) {
        tki_pool_give(tk->pool, unit->local);
        unit->local = NULL;
        unit->all_reduce_due = false;
    }
    tki_pool_give(tk->pool, params->slices);
    params->slices = NULL;
    params->scattering = NULL;
    tki_reset_gradients(params);
    tki_fp8_forget(params);
    params->incomplete = lost_whole_passes;
}

void tki_note_failed_step(tk_params *params) {
    params->whole_writes = 0;
    params->object.recover = tki_discard_gradients;
}

/* A failure spoils the gradients only if the work that failed has written to them. */
static void tki_note_failure(tk_params *params) {
    if (params->writes != params->whole_writes) params->object.recover = tki_discard_gradients;
}

void tki_begin_gradient_work(tk_params *params) { params->waiting++; }

void tki_end_gradient_work(tk_params *params) {
    params->waiting--;
    if (!tk_ok(params->object.tk)) {
        tki_note_failure(params);
    } else if (!params->waiting) {
        params->whole_writes = params->writes;
    }
}

bool tki_check_no_pass_waits(const tk_params *params, const char *call) {
    if (!params->waiting) return true;
    return tki_fail(&params->object.tk->env,
                    "%s: a tape has run the model forward and still waits for its backward pass, whose gradient would "
                    "be wrong; call tk_backward or tk_tape_free first",
                    call);
}

bool tki_check_gradients_are_whole(const tk_params *params, const char *call) {
    if (!params->incomplete) return true;
    return tki_fail(&params->object.tk->env,
                    "%s: the gradients are incomplete, because a pass failed or a tape with a loss was freed without "
                    "its backward pass; call tk_zero_gradients and run the step's passes again",
                    call);
}

/* ---- A pass is two nodes of its tape. The one in front of its ops holds the tki_pass, and runs last. ---- */

static void tki_pass_finish(tk_context *tk, tki_node *node) {
    (void)tk;
    ((tki_pass *)node->state)->finished = true;
}

static void tki_pass_dispose(tk_context *tk, tki_node *node) {
    const tki_pass *pass = (const tki_pass *)node->state;
    tk_params *params = pass->params;
    if (pass->wrote_early) params->wrote_early--;
    if (pass->wrote_early && !pass->finished && tk_ok(tk)) params->incomplete = true;
    tki_end_gradient_work(params);
}

/* The node after the pass's ops, which runs first. Other tapes may have changed the gradients' factor meanwhile. */
static void tki_pass_start_backward(tk_context *tk, tki_node *node) {
    (void)tk;
    tki_prepare_gradients_for(*(const tki_pass **)node->state);
}

tki_pass *tki_begin_pass(tk_params *params) {
    static const tki_op op = {tki_pass_finish, tki_pass_dispose, true};
    tk_context *tk = params->object.tk;
    tki_node *node = tki_append_marker(tk, &op, "pass", sizeof(tki_pass));
    if (!node) return NULL;
    tk_tape *tape = tk->graph->scope.tape;
    tki_pass *pass = (tki_pass *)node->state;
    pass->params = params;
    pass->writes_before = params->writes;
    pass->unscaled = tape->scaling == TKI_NOT_SCALED;
    tki_begin_gradient_work(params);
    tki_prepare_gradients_for(pass);
    if (tape->scaling == TKI_SCALED_BY_KIT) {
        tape->desc.loss_weight = tape->weight * params->scaler.scale;
        if (params->scaler.scale != 1) tape->carries_scale = true;
    }
    return pass;
}

void tki_end_forward(tki_pass *pass) {
    static const tki_op op = {tki_pass_start_backward, NULL, true};
    if (!pass) return;
    tk_params *params = pass->params;
    tk_context *tk = params->object.tk;
    pass->wrote_early = params->writes != pass->writes_before;
    if (pass->wrote_early) params->wrote_early++;
    tki_node *node = tki_append_marker(tk, &op, "pass", sizeof(tki_pass *));
    if (node) {
        *(const tki_pass **)node->state = pass;
    } else if (pass->wrote_early) {
        tki_note_failure(params);
    }
}
