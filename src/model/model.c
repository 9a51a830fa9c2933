/* A model is the caller's forward function, and the parameters that the function names.
 *
 * Nothing declares them ahead. tk_model_new runs the function once on the shape-only backend, which computes nothing,
 * and notes each parameter as it is first asked for. That run is called discovery. Only then is memory allocated, and
 * each rank takes only its own part. After discovery the set is closed: a new name, or another shape, is an error. */
#include "model/model.h"

#include "device/shapes.h"
#include "parallel/offload.h"

#include <float.h>
#include <stdio.h>

static void tki_model_destroy(tki_object *object) {
    tk_model *model = (tk_model *)object;
    tk_context *tk = object->tk;
    tki_pool_give(tk->pool, model->frame.losses.memory);
    tki_names_close(&tk->env, &model->frame.losses.term_names);
    tki_names_close(&tk->env, &model->discovery.linears);
    tki_names_close(&tk->env, &model->discovery.activations);
    tki_names_close(&tk->env, &model->discovery.outputs);
    tki_free(&tk->env, model->discovery.costs);
    tki_stages_close(tk, &model->stages);
    tki_free(&tk->env, model->own_args);
}

/* ---- Running a model ---- */

/* The outermost block. It takes the tokens and the targets, and returns the function's result. Unless
 * another model has called this one, that is whole on each rank. */
static void tki_model_body(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const tk_model *model = (const tk_model *)args;
    const tk_inputs inputs = {in[0], in[1]};
    const tki_scope *scope = &tk->graph->scope;
    tki_habits *habits = &scope->frame->habits;
    const bool only_for_logits = !scope->targets && !scope->nested;
    const bool mixed_positions = habits->mixes_positions;
    out[0] = model->desc.forward(tk, inputs, model->desc.args);
    if (only_for_logits) habits->mixes_positions = mixed_positions;
    if (!out[0].id || tk->graph->scope.nested) return;
    tki_value *result = tki_use(tk, "the model", out[0]);
    out[0] = tki_handle(tk, tki_whole(tk, "the model", result));
}

tk_tensor tki_run_model(tk_model *model, tk_inputs inputs) {
    const tk_tensor in[2] = {inputs.tokens, inputs.targets};
    tk_tensor output = TK_ZERO;
    tk_block_desc body = TK_ZERO;
    body.run = tki_model_body;
    body.inputs = in;
    body.input_count = TKI_COUNT(in);
    body.outputs = &output;
    body.output_count = 1;
    body.args = model;
    model->frame.in_fp8 = model->params->fp8 != NULL;
    tki_run_frame(model->object.tk, &model->frame, body, inputs.targets);
    return output;
}

/* The regions that smaller passes left in the pool would be too small for this one, and stay unused beside its own. */
static void tki_make_room(tk_context *tk, tk_model *model, tk_tensor ids) {
    const tki_value *value = ids.id ? tki_use(tk, "tk_forward", ids) : NULL;
    const tki_sequences *sequences = tk->graph->scope.sequences;
    int64_t tokens = value ? tki_elements(value->shape) : 0;
    if (sequences) tokens = sequences->lines * sequences->positions;
    int64_t *most = tk->graph->scope.tape ? &model->most_tokens_on_tape : &model->most_tokens_without_tape;
    if (*most && tokens > tki_max(*most, model->most_tokens_on_tape)) tki_pool_trim(tk->pool);
    *most = tki_max(*most, tokens);
}

static tki_pass *tki_begin_training_pass(tk_context *tk, tk_model *model, tk_inputs inputs) {
    tki_keep_sequences(tk, tk->graph->scope.sequences);
    tki_params_need_gradients(model->params);
    tki_pass *pass = tki_begin_pass(model->params);
    if (!tk->graph->scope.tape->carries_scale) return pass;
    const tk_tensor both[2] = {inputs.tokens, inputs.targets};
    for (int i = 0; i < TKI_COUNT(both); i++)
        if (both[i].id && tki_wants_gradient(tki_use(tk, "tk_forward", both[i])))
            tki_fail(&tk->env, "tk_forward: an input needs a gradient, which would carry the tape's loss scale; open "
                               "the tape with tk_record");
    return pass;
}

tk_tensor tki_forward(tk_model *model, tk_inputs inputs) {
    tk_context *tk = tki_model_context(model);
    const tk_tensor none = TK_ZERO;
    if (!tki_outside_blocks(tk, "tk_forward")) return none;
    if (!model->discovery.running) tki_make_room(tk, model, inputs.tokens);
    tki_pass *pass = tk->graph->scope.tape ? tki_begin_training_pass(tk, model, inputs) : NULL;
    const tk_tensor output = tki_run_model(model, inputs);
    tki_end_forward(pass);
    return output;
}

tk_inputs tki_blank_inputs(tk_context *tk, tki_pass_kind kind) {
    tki_sequences *sequences = tk->graph->scope.sequences;
    tki_value *ids = tki_value_new(tk, TK_I32, tki_shape_2d(sequences->lines, sequences->positions));
    tk_inputs inputs = TK_ZERO;
    if (kind.has_tokens) inputs.tokens = tki_handle(tk, ids);
    if (kind.has_targets) inputs.targets = tki_handle(tk, ids);
    if (kind.has_loss && !kind.has_targets) sequences->counted = tki_retain(ids);
    return inputs;
}

bool tki_stage_has_results(const tk_model *model) {
    const tk_place stage = tk_place_in(model->object.tk, TK_GROUP_PIPELINE);
    return model->frame.stages || stage.rank == stage.size - 1;
}

/* Broadcasts a pipeline's result from its last stage. The others have only its shape until then. */
static tk_tensor tki_from_last_stage(tk_context *tk, int64_t mark, tk_tensor output) {
    const tk_place place = tk_place_in(tk, TK_GROUP_PIPELINE);
    const int last_stage = place.size - 1;
    tki_value *own = tki_use(tk, "the model", output);
    tki_value *shared = own ? tki_value_new(tk, own->type, own->shape) : NULL;
    if (!shared) return tki_finish_op(tk, mark, NULL, NULL);
    if (place.rank == last_stage) tki_copy(tk, shared, own, false);

    tk_exchange broadcast = TK_ZERO;
    broadcast.kind = TK_BROADCAST;
    broadcast.from = shared->data;
    broadcast.to = shared->data;
    broadcast.count = tki_elements(shared->shape);
    broadcast.type = shared->type;
    broadcast.peer = last_stage;
    tki_exchange_now(tki_comm_of(tk, TK_GROUP_PIPELINE), broadcast);
    shared->terminal = own->terminal;
    return tki_finish_op(tk, mark, NULL, shared);
}

tk_tensor tk_forward(tk_model *model, tk_inputs inputs) {
    tk_context *tk = tki_model_context(model);
    if (!model || !model->frame.stages) return tki_forward(model, inputs);
    if (tk->graph->scope.tape)
        tki_fail(&tk->env, "tk_forward: a pipeline is trained by tk_forward_backward, and not on a tape of yours");
    const int64_t mark = tki_mark(tk);
    return tki_from_last_stage(tk, mark, tki_forward(model, inputs));
}

/* ---- Discovery ---- */

/* Notes the FLOPs so far. It is called in front of each outermost block, and once after the last. */
static void tki_note_cost(tki_frame *frame) {
    tk_model *model = frame->model;
    tk_context *tk = model->object.tk;
    model->discovery.costs = (double *)tki_grow(&tk->env, model->discovery.costs, &model->discovery.cost_capacity,
                                                frame->position.block + 1, sizeof(double), "the model");
    if (tk_ok(tk)) model->discovery.costs[frame->position.block] = tk->device->flops;
}

static void tki_note_activation(tki_frame *frame, tki_event event, const char *name, tki_value *value) {
    (void)event;
    (void)value;
    tki_names_add(&frame->model->object.tk->env, &frame->model->discovery.activations, name);
}

/* A first run tells the blocks and their costs, from which the stages are balanced. A second finds which stages use
 * each parameter. */
static void tki_discover_pipeline(tk_context *tk, tk_model *model, tk_inputs inputs) {
    model->frame.enter = tki_note_cost;
    tki_forward(model, inputs);
    tki_note_cost(&model->frame);
    model->frame.enter = NULL;
    if (!tk_ok(tk)) return;

    tki_divide_stages(tk, &model->stages, model->discovery.costs, model->frame.position.block);
    if (tk_ok(tk)) tki_install_stages(&model->frame, &model->stages);
    model->stages.computed = TKI_NO_CHUNK;
    tki_forward(model, inputs);
    model->stages.computed = TKI_EVERY_CHUNK;
}

/* Runs one group of samples of the full length, with no tape, and with the context's device swapped for the shape-only
 * one. */
static void tki_discover(tk_context *tk, tk_model *model) {
    tki_device device = TK_ZERO;
    device.backend = tk_shapes_only();
    device.env = &tk->env;
    tki_pool pool = TK_ZERO;
    pool.device = &device;
    tk_tape *const tape = tk->graph->scope.tape;
    tk->device = &device;
    tk->pool = &pool;
    tk->graph->scope.tape = NULL;
    model->discovery.running = true;
    model->frame.observe = tki_note_activation;

    const int64_t mark = tki_mark(tk);
    tk->graph->scope.sequences = tki_plain_rectangle(tk, model->desc.group, model->desc.context);
    if (tk->graph->scope.sequences) {
        const tki_pass_kind kind = {model->desc.vocab > 0, model->desc.vocab > 0, true};
        const tk_inputs inputs = tki_blank_inputs(tk, kind);
        if (tk->mesh.layout.pipeline > 1 && !model->desc.frozen) {
            tki_discover_pipeline(tk, model, inputs);
        } else {
            tki_forward(model, inputs);
        }
    }
    tki_release_sequences(tk, tk->graph->scope.sequences);
    tk->graph->scope.sequences = NULL;
    tki_unwind(tk, mark);

    model->discovery.running = false;
    model->frame.observe = NULL;
    tk->device = &tk->own_device;
    tk->pool = &tk->own_pool;
    tk->graph->scope.tape = tape;
    tki_pool_close(&pool);
}

/* ---- Making and freeing a model ---- */

void tki_model_defaults(tk_model_desc *desc) {
    if (tki_is_within(desc->init_deviation, 0, 0)) desc->init_deviation = 0.02;
    if (tki_is_within(desc->norm_epsilon, 0, 0)) desc->norm_epsilon = 1e-5;
    if (desc->vocab_multiple == 0) desc->vocab_multiple = 128;
    if (desc->group == 0) desc->group = 1;
    if (tki_is_within(desc->lora.alpha, 0, 0)) desc->lora.alpha = (double)desc->lora.rank;
    if (desc->lora.rank && !desc->lora.layers) desc->lora.layers = "*";
}

static bool tki_check_model(tk_context *tk, const tk_model_desc *desc) {
    if (!desc->forward || (desc->args_size && !desc->args))
        tki_fail(&tk->env, "the model lacks its function or its args");
    if (desc->vocab < 0 || desc->vocab > INT32_MAX || desc->context < 1 || desc->context > INT32_MAX)
        tki_fail(&tk->env,
                 "a model's vocabulary and context are 1 to 2^31 - 1, or 0 for no vocabulary, not %lld and %lld",
                 (long long)desc->vocab, (long long)desc->context);
    if (desc->vocab_multiple < 1 || desc->vocab_multiple > INT32_MAX)
        tki_fail(&tk->env, "a vocabulary cannot be padded to a multiple of %lld", (long long)desc->vocab_multiple);
    if (!tki_is_positive(desc->init_deviation) || !tki_is_positive(desc->norm_epsilon))
        tki_fail(&tk->env, "a model's initial deviation and norm epsilon must be positive, not %g and %g",
                 desc->init_deviation, desc->norm_epsilon);
    if (desc->group < 1) tki_fail(&tk->env, "a group cannot have %lld samples", (long long)desc->group);
    const tk_lora *lora = &desc->lora;
    if (lora->rank < 0 || (lora->rank && !(tki_is_positive(lora->alpha) && tki_is_within(lora->dropout, 0, 1))))
        tki_fail(&tk->env, "LoRA needs a positive rank and alpha and a dropout of 0 to 1, not %lld, %g and %g",
                 (long long)lora->rank, lora->alpha, lora->dropout);
    return tk_ok(tk);
}

const char *tki_kept_text(tk_context *tk, const char *text) {
    const int64_t number = text && tki_graph_of(tk) ? tki_names_add(&tk->env, &tk->graph->names, text) : -1;
    return number < 0 ? NULL : tk->graph->names.text[number];
}

static void tki_freeze_all_but_adapters(tk_model *model) {
    const tk_lora *lora = &model->desc.lora;
    const char *of_parts = lora->separate_a ? " and block.0.qkv.q" : ", whose parts share one adapter";
    if (!tki_names_match(&model->discovery.linears, lora->layers))
        tki_fail_as(
            &model->object.tk->env, TK_ERROR_NO_MATCH,
            "LoRA's layers: a choice of the pattern \"%s\" matches no linear layer; names look like block.0.qkv%s",
            lora->layers, of_parts);
    if (lora->trained) tki_params_match(model->params, "LoRA's trained parameters", lora->trained);
    for (int64_t i = 0; i < model->params->count; i++) {
        tki_param *param = &model->params->list[i];
        const bool asked_for = lora->trained && tki_matches(lora->trained, param->info.name);
        param->info.frozen = !param->adapter && !asked_for;
    }
}

/* Each stage of a pipeline then holds every parameter, as it does one that is tied between stages. */
static void tki_freeze_model(tk_model *model) {
    const int stages = model->object.tk->mesh.layout.pipeline;
    for (tki_param *p = model->params->list; p < model->params->list + model->params->count; p++) {
        p->info.frozen = true;
        p->stages = UINT64_MAX >> (64 - stages);
    }
}

static void tki_model_discard(tk_model *model, tk_params *params) {
    if (model) tki_object_free((tki_object *)model->watcher);
    if (model) tki_object_free((tki_object *)model->trainer);
    if (params) tki_object_free((tki_object *)params->fp8);
    tki_object_free((tki_object *)model);
    tki_object_free((tki_object *)params);
}

/* Keeps the description, with copies of all that it points to and that the caller may free. */
static void tki_model_keep_desc(tk_context *tk, tk_model *model, const tk_model_desc *desc) {
    model->desc = *desc;
    model->desc.lora.layers = tki_kept_text(tk, desc->lora.layers);
    model->desc.lora.trained = tki_kept_text(tk, desc->lora.trained);
    if (!desc->args_size) return;
    model->own_args = tki_alloc_raw(&tk->env, (int64_t)desc->args_size, "the model");
    if (!model->own_args) return;
    memcpy(model->own_args, desc->args, desc->args_size);
    model->desc.args = model->own_args;
}

tk_model *tk_model_new(tk_context *tk, tk_model_desc desc) {
    tki_model_defaults(&desc);
    if (!tki_outside_blocks(tk, "tk_model_new") || !tki_check_model(tk, &desc)) return NULL;
    tk_params *params = tki_params_new(tk);
    tk_model *model = (tk_model *)tki_object_new(tk, sizeof *model, tki_model_destroy, "the model");
    if (model) {
        tki_model_keep_desc(tk, model, &desc);
        model->params = params;
        model->frame.model = model;
        params->users++;
        if (tk->precision == TK_F16) params->scaler = tk_dynamic_scaler();
        const int64_t totals = 1 + TKI_MOST_LOSS_TERMS; /* the main loss, and the auxiliary ones */
        model->frame.losses.memory = tki_take_zeros(tk->pool, totals, sizeof(tki_totals), TK_MEMORY_OPTIMIZER);
        tki_install_offload(tk);

        tki_discover(tk, model);
        if (!params->count) tki_fail(&tk->env, "the model has no parameters");
        if (desc.lora.rank && tk_ok(tk)) tki_freeze_all_but_adapters(model);
        if (desc.frozen) tki_freeze_model(model);
        if (tk_ok(tk)) tki_params_initialize(params);
    }
    if (tk_ok(tk)) return model;
    tki_model_discard(model, params);
    return NULL;
}

void tk_model_free(tk_model *model) {
    if (!model) return;
    tk_context *tk = model->object.tk;
    if (model->params->users > 1 || tk->graph->tapes.live || tk->graph->scope.depth) {
        tki_fail(&tk->env,
                 "tk_model_free: the model is running, or an optimizer, a tape or a KV cache may still use it");
    } else {
        tki_model_discard(model, model->params);
    }
}

tk_params *tk_params_of(tk_model *model) { return model ? model->params : NULL; }

void tk_set_recompute(tk_model *model, tk_recompute recompute) {
    tk_context *tk = tki_model_context(model);
    if (!tki_outside_blocks(tk, "tk_set_recompute")) return;
    if (recompute.group < 0 || recompute.first < 0 || (recompute.first && !recompute.group))
        tki_fail(&tk->env, "cannot recompute the first %d blocks in groups of %d", recompute.first, recompute.group);
    if (tk_ok(tk)) model->frame.recompute.plan = recompute;
}

/* ---- Parameters ---- */

tk_model *tki_running_model(tk_context *tk, const char *op) {
    const tki_graph *graph = tki_graph_of(tk);
    if (!graph) return NULL;
    if (graph->scope.frame) return graph->scope.frame->model;
    tki_fail(&tk->env, "%s: parameters exist only in a model's forward function", op);
    return NULL;
}

tk_init tk_normal(double mean, double deviation) {
    tk_init init = TK_ZERO;
    init.given = true;
    init.mean = mean;
    init.deviation = deviation;
    return init;
}

static tk_init tki_init_of_role(const tk_model *model, tk_role role) {
    if (role == TK_ROLE_WEIGHT) return tk_normal(0, model->desc.init_deviation);
    if (role == TK_ROLE_GAIN) return tk_normal(1, 0);
    return tk_normal(0, 0);
}

/* sqrt(2 / (fan in + fan out)) */
static double tki_xavier_factor(tk_shape shape) {
    int64_t fans = shape.size[shape.rank - 1];
    if (shape.rank > 1) fans += shape.size[shape.rank - 2];
    return sqrt(2 / (double)fans);
}

/* Gives this rank its share of a stack of experts, and returns the shape of that share. */
static tk_shape tki_divide_experts(tk_context *tk, tki_param *param, tk_shape shape) {
    const tk_place place = tk_place_in(tk, TK_GROUP_EXPERT);
    if (shape.size[0] % place.size)
        tki_fail(&tk->env, "%s: the expert degree, %d, does not divide %lld experts", param->info.name, place.size,
                 (long long)shape.size[0]);
    if (place.size == 1 || !tk_ok(tk)) return shape;
    shape.size[0] /= place.size;
    param->expert = true;
    param->held.count = tki_elements(shape);
    param->held.first = place.rank * param->held.count;
    return shape;
}

/* Decides which part of a parameter this rank holds, and how many elements that takes, padding included. */
static void tki_place_param(const tk_model *model, tki_param *param, tk_shape shape, tki_param_placement placement) {
    tk_context *tk = model->object.tk;
    const int64_t multiple = model->desc.vocab_multiple;
    if (placement.experts) shape = tki_divide_experts(tk, param, shape);
    if (placement.split) param->split = tki_split_evenly(tk, param->info.name, shape, placement.axis, placement.pieces);
    if (placement.vocabulary) param->split = tki_split_padded(tk, shape, 0, multiple);
    tk_shape stored = tki_part_shape(&param->split, shape);
    if (placement.vocabulary) stored.size[0] = tki_round_up(stored.size[0], multiple);
    param->stored = tki_elements(stored);
    param->vocabulary = placement.vocabulary;
}

/* Adds a parameter at its first use. Returns NULL on failure. */
static tki_param *tki_declare(tk_model *model, const char *name, tk_param_desc desc, tki_param_placement placement) {
    tki_env *env = &model->object.tk->env;
    if (!model->discovery.running)
        tki_fail(env, "%s is a new parameter: a model has to name the same ones in every run", name);
    const tk_init init = desc.init.given ? desc.init : tki_init_of_role(model, desc.role);
    if (!tki_is_within(init.mean, -FLT_MAX, FLT_MAX) || !tki_is_within(init.deviation, 0, FLT_MAX))
        tki_fail(env, "%s cannot start with mean %g and deviation %g", name, init.mean, init.deviation);
    tki_param *param = tki_params_add(model->params, name, desc.shape, desc.role);
    if (!param) return NULL;
    param->mean = (float)init.mean;
    param->deviation = (float)(init.xavier ? init.deviation * tki_xavier_factor(desc.shape) : init.deviation);
    param->uniform = init.uniform;
    param->adapter = placement.adapter_of != NULL;
    if (placement.adapter_of) param->parts = *placement.adapter_of;
    if (placement.fused_rows) memcpy(param->fused_rows, placement.fused_rows, sizeof param->fused_rows);
    param->first_use = model->frame.position;
    tki_place_param(model, param, desc.shape, placement);
    return param;
}

/* What discovery learns from each use of a parameter: whether several blocks share it, whether it is in a product
 * within a block, which may then be in FP8, and which stages of a pipeline need it. */
static void tki_note_param_use(const tk_model *model, tki_param *param, tki_param_placement placement) {
    const tk_context *tk = model->object.tk;
    if (!tki_same_block_position(param->first_use, model->frame.position)) param->tied = true;
    const bool inside_block = tk->graph->scope.depth > 1; /* The model's own body is at depth 1. */
    if (placement.in_product && inside_block) param->in_product = true;
    if (tk->graph->pipeline.chunk) { /* Chunks count from 1, and go to the stages in turn. */
        const int64_t stage = (tk->graph->pipeline.chunk - 1) % tk->mesh.layout.pipeline;
        param->stages |= (uint64_t)1 << stage;
    }
}

/* The parameter of that full name, as a tensor. */
static tk_tensor tki_param_named(tk_context *tk, const char *name, tk_param_desc desc, tki_param_placement placement) {
    const int64_t mark = tki_mark(tk);
    tk_model *model = tki_running_model(tk, name);
    if (!model || !tki_check_shape(tk, name, desc.shape)) return tki_finish_op(tk, mark, NULL, NULL);
    tki_param *param = tki_params_find(model->params, name);
    if (!param) param = tki_declare(model, name, desc, placement);
    if (!param) return tki_finish_op(tk, mark, NULL, NULL);

    if (!tki_same_shape(param->info.shape, desc.shape))
        tki_fail(&tk->env, "%s is used as %s, but its shape is %s", name, tki_describe(desc.shape).text,
                 tki_describe(param->info.shape).text);
    if (param->expert && !placement.experts)
        tki_fail(&tk->env, "%s is divided among the expert group, so only its mixture can use it", name);
    if (model->discovery.running) tki_note_param_use(model, param, placement);
    return tki_finish_op(tk, mark, NULL, tki_param_value(param));
}

tk_tensor tk_param(tk_context *tk, const char *name, tk_param_desc desc) {
    const tki_param_placement whole = TK_ZERO;
    return tki_param_named(tk, tki_full_name(tk, name), desc, whole);
}

tk_tensor tki_param_of(tk_context *tk, const char *owner, const char *leaf, tk_param_desc desc,
                       tki_param_placement placement) {
    char name[TKI_MAX_NAME + 16];
    snprintf(name, sizeof name, "%s.%s", owner, leaf);
    return tki_param_named(tk, name, desc, placement);
}
