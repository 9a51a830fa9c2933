/* The three layers of a head. See heads.h. */
#include "model/heads.h"

#include "model/feed.h"
#include "ops/loss.h"

#include <float.h>

static void tki_check_head(tk_context *tk, const char *name, const tk_head_desc *desc) {
    if (!tki_is_within(desc->cap, 0, FLT_MAX) || !tki_is_within(desc->z_loss, 0, FLT_MAX) ||
        !tki_is_within(desc->temperature, 0, FLT_MAX))
        tki_fail(&tk->env, "%s: a cap, a z-loss and a temperature are finite and not negative, not %g, %g and %g", name,
                 desc->cap, desc->z_loss, desc->temperature);
    if (!tki_is_within(desc->label_smoothing, 0, 1) || !tki_is_within(desc->target_share, 0, 1))
        tki_fail(&tk->env, "%s: label smoothing and the targets' share are 0 to 1, not %g and %g", name,
                 desc->label_smoothing, desc->target_share);
}

/* Checks the options, and finds the weight. */
static tki_head_operands tki_head_operands_of(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets,
                                              const tk_head_desc *desc) {
    tki_head_operands operands = TK_ZERO;
    operands.name = tki_full_name(tk, name);
    operands.x = x;
    operands.targets = targets;
    operands.most_logits = TKI_LOGITS_CHUNK;
    const tk_model *model = tki_running_model(tk, operands.name);
    if (!model) return operands;
    tki_check_head(tk, operands.name, desc);
    if (!model->desc.vocab) tki_fail(&tk->env, "%s: the model has no vocabulary", operands.name);
    const double options[] = {desc->cap, desc->label_smoothing, desc->z_loss, desc->temperature, desc->target_share};
    for (int i = 0; i < TKI_COUNT(options); i++) tki_trace_number(tk, options[i]);

    const char *owner = desc->tied_to ? tki_full_name(tk, desc->tied_to) : operands.name;
    const int64_t params_before = model->params->count;
    const tk_shape shape = tki_shape_2d(model->desc.vocab, tki_width_of(tk, operands.name, x));
    const tk_param_desc table = {shape, TK_ROLE_WEIGHT, desc->init};
    tki_param_placement placement = TK_ZERO;
    placement.vocabulary = true;
    operands.table = tki_param_of(tk, owner, "weight", table, placement);
    if (desc->tied_to && model->params->count > params_before)
        tki_fail(&tk->env, "%s is tied to %s, but no earlier layer has that name", operands.name, owner);
    return operands;
}

static tki_head_loss_desc tki_head_loss_desc_of(const tk_head_desc *desc) {
    tki_head_loss_desc loss = TK_ZERO;
    loss.loss.cap = (float)desc->cap;
    loss.loss.smoothing = (float)desc->label_smoothing;
    loss.loss.z_loss = (float)desc->z_loss;
    loss.loss.temperature = 1;
    loss.factor = 1;
    if (!desc->teacher.id) return loss;
    loss.teacher = desc->teacher;
    loss.loss.teacher_share = (float)(1 - desc->target_share);
    if (desc->temperature > 0) loss.loss.temperature = (float)desc->temperature;
    return loss;
}

/* ---- Logits ---- */

/* Each sequence's last row of x[1, position, width]. A tensor with other positions than the pass's is left as it is. */
static tk_tensor tki_last_positions(tk_context *tk, const char *name, tk_tensor input) {
    const tki_value *x = tki_as_rows(tk, name, tki_whole(tk, name, tki_use_real(tk, name, input)));
    const tki_sequences *sequences = x && x->shape.rank == 3 ? tki_sequences_of(tk, x->shape) : NULL;
    if (!sequences || sequences->count == sequences->line_length) return input;
    tki_row_list rows = tki_row_list_new(tk, sequences->count);
    for (int64_t i = 0; rows.host && i < rows.count; i++)
        rows.host[i] = sequences->list[i].row + sequences->list[i].length - 1;
    tki_upload_row_list(tk, &rows);
    const tk_shape shape = {3, {1, rows.count, tki_columns(x)}};
    tki_value *last = tki_value_new(tk, x->type, shape);
    tki_gather_rows(tk, tki_matrix(last), tki_matrix(x), rows, tki_columns(x));
    return tki_handle(tk, last);
}

static tk_tensor tki_head_logits(tk_context *tk, const tki_head_operands *operands, double cap) {
    const char *name = operands->name;
    if (tki_running_cache(tk))
        return tki_deferred_logits(tk, name, tki_last_positions(tk, name, operands->x), operands->table, cap);
    if (tk->graph->scope.nested) return tki_deferred_logits(tk, name, operands->x, operands->table, cap);
    const tki_epilogue_desc nothing = TK_ZERO;
    const tk_tensor logits = tki_linear(tk, name, operands->x, operands->table, nothing, false, NULL, NULL);
    if (cap == 0) return logits;
    return tk_scale(tk, tk_apply(tk, tk_scale(tk, logits, 1 / cap), TK_TANH), cap);
}

/* ---- The public calls ---- */

tk_tensor tk_head(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets, tk_head_desc desc) {
    const tk_tensor none = TK_ZERO;
    const tki_head_operands operands = tki_head_operands_of(tk, name, x, targets, &desc);
    if (!tk || !tk_ok(tk)) return none;
    if (!targets.id) return tki_head_logits(tk, &operands, desc.cap);

    tk_tensor log_probs = none;
    tki_head_loss_desc loss = tki_head_loss_desc_of(&desc);
    loss.takes_weights = true;
    loss.is_wide = tk->graph->scope.nested; /* Its caller will compare them with log-probabilities of its own. */
    if (tki_wanted_output(tk, TKI_LOG_PROBS_OUTPUT)) loss.log_probs = &log_probs;
    const tk_tensor losses = tki_head_loss(tk, operands, loss);
    if (log_probs.id) tk_output(tk, TKI_LOG_PROBS_OUTPUT, log_probs);
    return losses;
}

tk_tensor tk_head_log_probs(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets, tk_head_desc desc) {
    const tki_head_operands operands = tki_head_operands_of(tk, name, x, targets, &desc);
    if (tk && (desc.label_smoothing > 0 || desc.z_loss > 0 || desc.teacher.id))
        tki_fail(&tk->env, "%s: log-probabilities take no label smoothing, z-loss or teacher", operands.name);
    const tk_tensor log_probs = tki_head_log_probs(tk, operands, desc.cap);
    tk_output(tk, TKI_LOG_PROBS_OUTPUT, log_probs);
    return log_probs;
}

void tk_add_head(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets, double weight, tk_head_desc desc) {
    const int64_t mark = tki_mark(tk);
    const tki_head_operands operands = tki_head_operands_of(tk, name, x, targets, &desc);
    if (tk && !tki_is_within(weight, -FLT_MAX, FLT_MAX))
        tki_fail(&tk->env, "%s: the head's weight is not finite", operands.name);
    tki_trace_number(tk, weight);
    if (tk && targets.id && tk_ok(tk)) {
        tk->graph->scope.frame->habits.has_added_head = true;
        tki_head_loss_desc loss = tki_head_loss_desc_of(&desc);
        loss.factor = weight;
        const tki_value *losses = tki_use(tk, operands.name, tki_head_loss(tk, operands, loss));
        if (losses) tki_report_loss(tk, name, (const float *)losses->data, tki_elements(losses->shape));
    }
    tki_unwind(tk, mark);
}
