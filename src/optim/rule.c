/* Update rules of the caller's own. See rule.h. */
#include "optim/rule.h"

#include "autograd/block.h"
#include "params/masters.h"

/* A rule with local_after takes the place of the replicas' sum of gradients, for the whole model. */
static void tki_check_local_rule(const tk_params *params, const char *pattern, const char *name) {
    tk_context *tk = params->object.tk;
    if (!params->units || params->zero_stage || tk->mesh.layout.expert > 1)
        tki_fail(&tk->env, "%s exchanges gradients itself, so it needs a model at ZeRO stage 0 with no expert group",
                 name);
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *param = &params->list[i];
        if (tki_is_trained(param) && !tki_matches(pattern, param->info.name))
            tki_fail(&tk->env, "%s exchanges gradients itself, so it has to cover %s too", name, param->info.name);
    }
}

bool tki_check_rule(const tk_params *params, const char *pattern, const tk_rule *rule) {
    tk_context *tk = params->object.tk;
    const char *name = rule->name ? rule->name : "";
    const size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
    if (!length || length > TKI_MAX_RULE_NAME || name[length])
        tki_fail(&tk->env, "tk_set_rule: a rule's name is 1 to %d letters, digits and underscores, not \"%s\"",
                 TKI_MAX_RULE_NAME, name);
    if (!rule->update || (rule->args_size && !rule->args) || rule->states < 0 || rule->states > TK_MAX_STATES)
        tki_fail(&tk->env, "%s: a rule needs its function and its args, and has 0 to %d states", name, TK_MAX_STATES);
    if (rule->local_after < 0 || ((rule->local_after || rule->own_count) && !rule->sliced))
        tki_fail(&tk->env, "%s: local_after, which is not negative, and own_count are for a sliced rule", name);
    if (rule->local_after) tki_check_local_rule(params, pattern, name);
    return tk_ok(tk);
}

/* A rule changes the weights, its states and any own state, in that order. */
enum { TKI_MOST_RULE_OUTPUTS = 1 + TK_MAX_STATES + 1 };

/* This rank's slice of one of those, or of the gradient. */
typedef struct tki_rule_buffer {
    tki_weights memory;
    int64_t count;
} tki_rule_buffer;

static tki_rule_buffer tki_fp32_rule_buffer(float *data, int64_t count) {
    tki_rule_buffer buffer = TK_ZERO;
    buffer.memory.data = data;
    buffer.memory.type = TK_F32;
    buffer.count = count;
    return buffer;
}

/* to[count] = scale from[count] */
static void tki_copy_flat(tk_context *tk, tki_strided to, tki_strided from, int64_t count, double scale) {
    if (!count) return;
    const tk_shape shape = {1, {count}};
    const int formula = scale == 1 ? TKI_COPY : TKI_MULTIPLY;
    tki_compute(tk, to, tki_formula_of(formula, shape, from, tki_strided_constant(scale)));
}

/* scale x the buffer, as an fp32 tensor. Unless the rule is `sliced`, that is gathered into the parameter's shape:
 * first over the ranks that shard it, and then over the tensor group. */
static tk_tensor tki_fetch_rule_buffer(const tki_param *param, bool sliced, tki_rule_buffer buffer, double scale) {
    tk_context *tk = param->owner->object.tk;
    const int64_t mark = tki_mark(tk);
    const tk_shape flat = {1, {sliced ? buffer.count : param->slice_size * param->shards}};
    tki_value *x = tki_value_new(tk, TK_F32, flat);
    if (!x) return tki_finish_op(tk, mark, NULL, NULL);
    float *own = (float *)x->data + (sliced ? 0 : param->first);
    tki_copy_flat(tk, tki_flat_operand(own, TK_F32), tki_masters_of(buffer.memory), buffer.count, scale);
    if (sliced) return tki_finish_op(tk, mark, NULL, x);

    const int64_t padding = param->slice_size - buffer.count;
    tki_zero(tk->device, own + buffer.count, padding * (int64_t)sizeof *own);
    if (param->shards > 1)
        tki_exchange_now(tki_comm_of(tk, tki_shard_group(param->expert)),
                         tki_exchange_of(TK_ALL_GATHER, own, x->data, param->slice_size, TK_F32));
    x->shape = tki_held_shape(param);
    x->split = param->split;
    return tki_finish_op(tk, mark, NULL, tki_gathered(tk, x));
}

/* The way back: keeps this rank's slice of the rule's result. */
static void tki_write_rule_buffer(const tki_param *param, bool sliced, tki_rule_buffer buffer, tk_tensor result) {
    tk_context *tk = param->owner->object.tk;
    const int64_t mark = tki_mark(tk);
    tki_value *x = tki_dense(tk, tki_use(tk, param->info.name, result));
    if (!sliced) x = tki_resplit(tk, param->info.name, x, param->split);
    const int64_t first = sliced || !buffer.count ? 0 : param->first;
    const tki_strided from = tki_flat_operand(tki_view_at(tki_matrix(x), 0, first).data, TK_F32);
    const tk_shape shape = {1, {buffer.count}};
    tki_compute_masters(tk, buffer.memory, buffer.count, tki_copy_of(shape, from));
    tki_unwind(tk, mark);
}

/* The arguments of the block in which a rule runs. Its inputs are like its outputs, with the gradient after them. */
typedef struct tki_rule_call {
    const tk_rule *rule;
    tk_update update; /* with no tensors yet */
    int output_count;
} tki_rule_call;

/* The field of `update` that is the block's input and output number `index`. */
static tk_tensor *tki_update_field(tk_update *update, const tk_rule *rule, int index) {
    if (index == 0) return &update->weights;
    return index <= rule->states ? &update->states[index - 1] : &update->own_state;
}

/* The block's body. `inputs` and `outputs` are one array. */
static void tki_run_rule(tk_context *tk, const tk_tensor *inputs, tk_tensor *outputs, const void *args) {
    const tki_rule_call *call = (const tki_rule_call *)args;
    const tk_rule *rule = call->rule;
    tk_update update = call->update;
    tk_shape shapes[TKI_MOST_RULE_OUTPUTS];
    for (int i = 0; i < call->output_count; i++) {
        *tki_update_field(&update, rule, i) = inputs[i];
        shapes[i] = tk_shape_of(tk, inputs[i]);
    }
    update.gradient = inputs[call->output_count];
    rule->update(tk, &update, rule->args);
    for (int i = 0; i < call->output_count; i++) {
        outputs[i] = *tki_update_field(&update, rule, i);
        const tki_value *x = tki_use_real(tk, rule->name, outputs[i]);
        if (x && (!tki_same_shape(x->shape, shapes[i]) || x->type != TK_F32))
            tki_fail(&tk->env, "%s turned %s %s from %s into %s", rule->name, i == 0 ? "the weights of" : "a state of",
                     update.param.name, tki_describe(shapes[i]).text, tki_describe(x->shape).text);
    }
}

/* Lists the buffers that the entry's rule changes, and returns their number. */
static int tki_list_rule_buffers(const tki_param *param, const tki_entry *entry, tki_rule_buffer *buffers) {
    buffers[0].memory = param->weights;
    buffers[0].count = param->count;
    int count = 1;
    for (int i = 0; i < entry->rule->states; i++)
        buffers[count++] = tki_fp32_rule_buffer(entry->states[i], param->count);
    if (entry->own_count) buffers[count++] = tki_fp32_rule_buffer(entry->own, entry->own_count);
    return count;
}

void tki_apply_rule(const tki_param *param, const tki_entry *entry, int64_t number, double lr, double gradient_scale) {
    tk_context *tk = param->owner->object.tk;
    tki_graph *graph = tki_graph_of(tk);
    const tk_rule *rule = entry->rule;
    /* A rank whose slice is empty still has to take part in the gathering. */
    const bool takes_part = rule->sliced ? param->count != 0 : param->stored != 0;
    if (!graph || !takes_part) return;
    tki_rule_buffer buffers[TKI_MOST_RULE_OUTPUTS];
    const int count = tki_list_rule_buffers(param, entry, buffers);
    tki_rule_call call = TK_ZERO;
    call.rule = rule;
    call.output_count = count;
    call.update.param = param->info;
    call.update.number = number;
    call.update.lr = lr * entry->lr_scale;
    call.update.weight_decay = entry->weight_decay;
    call.update.beta1 = entry->beta1;
    call.update.beta2 = entry->beta2;
    call.update.epsilon = entry->epsilon;
    call.update.local = param->owner->local;

    /* The rule's ops run in fp32, and are not recorded. */
    const int64_t mark = tki_mark(tk);
    const tk_type precision = tk->precision;
    tk_tape *const tape = graph->scope.tape;
    tk->precision = TK_F32;
    graph->scope.tape = NULL;

    tk_tensor tensors[TKI_MOST_RULE_OUTPUTS + 1];
    for (int i = 0; i < count; i++) tensors[i] = tki_fetch_rule_buffer(param, rule->sliced, buffers[i], 1);
    /* A local gradient is stored as this replica's term of the mean, and the rule gets the replica's own. */
    const double scale = gradient_scale * (double)tki_unsummed_replicas(param->owner);
    const tki_rule_buffer gradient = {{tki_gradients_of(param).data, NULL, param->gradient_type}, param->count};
    tensors[count] = tki_fetch_rule_buffer(param, rule->sliced, gradient, scale);

    tk_block_desc block = TK_ZERO;
    block.run = tki_run_rule;
    block.inputs = tensors;
    block.input_count = count + 1;
    block.outputs = tensors;
    block.output_count = count;
    block.args = &call;
    tk_block(tk, rule->name, block);
    for (int i = 0; i < count; i++) tki_write_rule_buffer(param, rule->sliced, buffers[i], tensors[i]);
    tki_zero_slice_gradients(param);

    tk->precision = precision;
    graph->scope.tape = tape;
    tki_unwind(tk, mark);
}
