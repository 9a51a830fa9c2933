/* The ops of the output layer. See loss.h. */
#include "ops/loss.h"

#include "ops/objective.h"

/* Looks up and checks the operands, and splits x as the table needs. On failure, the job has no x. */
static tki_head_job tki_head_job_of(tk_context *tk, const tki_head_operands *operands) {
    const char *name = operands->name;
    tki_head_job job = TK_ZERO;
    tki_value *x = tki_use_real(tk, name, operands->x);
    job.table = tki_use_table(tk, name, operands->table);
    /* Then the sum of the ranks' dx can go straight into x's split. */
    const bool stays_split = tki_is_split_along(job.table, 0) && tki_is_split_along(x, TKI_TOKENS);
    if (!stays_split) x = tki_as_rows(tk, name, tki_whole(tk, name, x));
    job.targets = tki_use_ids(tk, name, operands->targets, tki_shape_of(tk, operands->table).size[0], true);
    if (!x || !job.table || !job.targets) return job;

    tk_shape positions = tki_whole_shape(x);
    positions.rank--;
    if (!tki_same_shape(positions, job.targets->shape)) {
        tki_fail(&tk->env, "%s: the targets %s do not fit the input %s", name, tki_describe(job.targets->shape).text,
                 tki_describe(tki_whole_shape(x)).text);
        return job;
    }
    job.x = x;
    job.most_logits = operands->most_logits;
    job.factor = 1;
    return job;
}

static tki_value *tki_new_log_probs(tk_context *tk, const tki_head_job *job) {
    tk_shape shape = tki_whole_shape(job->x);
    shape.size[shape.rank - 1] = 1;
    return tki_value_new(tk, TK_F32, shape);
}

/* ---- The loss ---- */

/* The forward pass has formed dx already. */
static void tki_head_loss_backward(tk_context *tk, tki_node *node) {
    tki_add_gradient(tk, node->inputs[0].value, node->extras[0].value);
}

/* The teacher's logits, as tki_head_job takes them. They stay deferred if the ranks divide them as the student's. */
static tki_value *tki_use_teacher(tk_context *tk, const char *name, const tki_head_job *job, tk_tensor teacher) {
    tki_value *logits = tki_peek_any_real(tk, name, teacher);
    if (!logits) return NULL;
    tk_shape shape = tki_whole_shape(job->x);
    shape.size[shape.rank - 1] = tki_whole_shape(job->table).size[0];
    if (!tki_same_shape(tki_whole_shape(logits), shape))
        tki_fail(&tk->env, "%s: the teacher's logits are %s, but the student's are %s", name,
                 tki_describe(tki_whole_shape(logits)).text, tki_describe(shape).text);
    if (!tki_source_of_logits(logits).x) tki_materialize(tk, logits);
    return tki_as_rows(tk, name,
                       tki_resplit(tk, name, logits, tki_split_like(job->table->split, shape, shape.rank - 1)));
}

static bool tki_is_plain_loss(const tki_head_loss_desc *desc) {
    const tki_soft_loss *loss = &desc->loss;
    if (desc->is_wide || desc->log_probs || desc->teacher.id) return false;
    return loss->cap == 0 && loss->smoothing == 0 && loss->z_loss == 0;
}

tk_tensor tki_head_loss(tk_context *tk, tki_head_operands operands, tki_head_loss_desc desc) {
    static const tki_op op = {tki_head_loss_backward, NULL, true};
    const int64_t mark = tki_mark(tk);
    tki_head_job job = tki_head_job_of(tk, &operands);
    tki_value *losses = job.x ? tki_value_new(tk, TK_F32, job.targets->shape) : NULL;
    if (!losses) return tki_finish_op(tk, mark, operands.name, NULL);
    losses->terminal = true;
    desc.loss.vocab = tki_whole_shape(job.table).size[0];
    if (!tki_is_plain_loss(&desc)) job.soft = &desc.loss;
    if (desc.teacher.id) job.teacher = tki_use_teacher(tk, operands.name, &job, desc.teacher);
    if (desc.takes_weights) job.weights = tki_batch_weights(tk, job.targets->shape);
    job.factor = (float)desc.factor;
    job.losses = losses;
    tki_value *log_probs = desc.log_probs ? tki_retain(tki_new_log_probs(tk, &job)) : NULL;
    job.log_probs = log_probs;

    tki_value *const inputs[2] = {job.x, job.table};
    tki_node_desc node_desc = tki_node_desc_of(&op, operands.name, inputs, TKI_COUNT(inputs), &losses);
    node_desc.extra_count = 1;
    tki_node *node = tki_record(tk, node_desc);
    job.gradient = node != NULL;
    if (node) job.gradient_weight = (float)tk->graph->scope.tape->desc.loss_weight;
    tki_value *dx = tki_run_head(tk, &job);
    if (node) tki_save_extra(node, 0, dx);

    const tk_tensor result = tki_finish_op(tk, mark, operands.name, losses);
    if (desc.log_probs) *desc.log_probs = tki_handle(tk, log_probs);
    tki_release(tk, log_probs);
    return result;
}

/* ---- Log-probabilities ---- */

typedef struct tki_log_probs_state {
    tki_soft_loss loss;
    int64_t most_logits;
} tki_log_probs_state;

/* A log-probability is minus the cross-entropy, so its gradient is that of a loss with the weights -dy. */
static void tki_log_probs_backward(tk_context *tk, tki_node *node) {
    const tki_log_probs_state *state = (const tki_log_probs_state *)node->state;
    tki_head_job job = TK_ZERO;
    job.x = node->inputs[0].value;
    job.table = node->inputs[1].value;
    job.targets = node->extras[0].value;
    job.most_logits = state->most_logits;
    job.soft = &state->loss;
    job.weights = node->outputs[0].value->gradient;
    job.factor = 1;
    job.gradient = true;
    job.gradient_weight = -1;
    tki_value *dx = tki_run_head(tk, &job);
    if (dx) tki_add_gradient(tk, job.x, dx);
}

tk_tensor tki_head_log_probs(tk_context *tk, tki_head_operands operands, double cap) {
    static const tki_op op = {tki_log_probs_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    tki_head_job job = tki_head_job_of(tk, &operands);
    tki_value *log_probs = job.x ? tki_new_log_probs(tk, &job) : NULL;
    if (!log_probs) return tki_finish_op(tk, mark, operands.name, NULL);
    tki_log_probs_state state = TK_ZERO;
    state.loss.cap = (float)cap;
    state.loss.temperature = 1;
    state.loss.vocab = tki_whole_shape(job.table).size[0];
    state.most_logits = operands.most_logits;
    job.soft = &state.loss;
    job.log_probs = log_probs;
    tki_run_head(tk, &job);

    tki_value *const inputs[2] = {job.x, job.table};
    tki_node_desc desc = tki_node_desc_of(&op, operands.name, inputs, TKI_COUNT(inputs), &log_probs);
    desc.extra_count = 1;
    desc.state_bytes = sizeof state;
    tki_node *node = tki_record(tk, desc);
    if (node) {
        *(tki_log_probs_state *)node->state = state;
        for (int i = 0; i < TKI_COUNT(inputs); i++) tki_save(&node->inputs[i]);
        tki_save_extra(node, 0, tki_use(tk, operands.name, operands.targets));
    }
    return tki_finish_op(tk, mark, operands.name, log_probs);
}
