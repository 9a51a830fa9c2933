/* Making, searching and freeing a set of parameters. See params.h. */
#include "params/params.h"

#include <float.h>

static void tki_params_destroy(tki_object *object) {
    tk_params *params = (tk_params *)object;
    tk_context *tk = object->tk;
    /* Exchanges and copies in flight may still use the memory. */
    tki_mesh_drain(&tk->mesh);
    for (int64_t i = 0; i < params->unit_count; i++) tki_wait_for_move(tk->device, params->units[i].upload_ticket);
    tki_release(tk, params->current.memory);
    tki_release(tk, params->next.memory);
    for (int64_t i = 0; i < params->unit_count; i++) {
        tki_release_record(tk, params->units[i].gathered);
        tki_pool_give(tk->pool, params->units[i].local);
    }
    tki_pool_give(params->weight_pool, params->weights);
    tki_pool_give(params->master_pool, params->masters);
    tki_pool_give(tk->pool, params->gradients);
    tki_pool_give(tk->pool, params->totals);
    tki_pool_give(tk->pool, params->slices);
    for (const tki_bucket *bucket = params->buckets; bucket < params->buckets + TKI_KINDS_OF_COPIES; bucket++) {
        for (int64_t i = 0; i < bucket->narrowed_count; i++) tki_pool_give(tk->pool, bucket->narrowed[i].copy);
        tki_free(&tk->env, bucket->narrowed);
    }
    tki_object_free((tki_object *)params->catalog);
    tki_free(&tk->env, params->units);
    tki_names_close(&tk->env, &params->names);
    tki_free(&tk->env, params->list);
}

tki_span *tki_take_zeros(tki_pool *pool, int64_t count, int64_t size, tk_memory_kind kind) {
    tki_span *span = tki_pool_take(pool, tki_size_mul(count, size), kind);
    if (span && !pool->mover) tki_zero(pool->device, span->data, span->bytes); /* no pinned state is ever reused */
    return span;
}

tk_params *tki_params_new(tk_context *tk) {
    if (!tk) return NULL;
    tk_params *params = (tk_params *)tki_object_new(tk, sizeof *params, tki_params_destroy, "parameters");
    if (!params) return NULL;
    params->scaler = tk_static_scaler(1);
    params->weight_pool = tk->mesh.layout.offload_weights ? &tk->host_pool : tk->pool;
    params->master_pool = tk->mesh.layout.offload_optimizer ? &tk->host_pool : tk->pool;
    params->totals = tki_take_zeros(tk->pool, 2, sizeof(tki_totals), TK_MEMORY_OPTIMIZER);
    return params;
}

tki_param *tki_params_find(const tk_params *params, const char *name) {
    const int64_t index = name ? tki_names_find(&params->names, name) : -1;
    return index < 0 ? NULL : &params->list[index];
}

tk_shape tki_held_shape(const tki_param *param) {
    tk_shape shape = param->info.shape;
    if (param->expert) shape.size[0] /= param->owner->object.tk->mesh.layout.expert;
    return tki_part_shape(&param->split, shape);
}

void tki_zero_slice_gradients(const tki_param *param) {
    const tki_view gradients = tki_gradients_of(param);
    tki_zero(param->owner->object.tk->device, gradients.data, param->count * tki_type_size(gradients.type));
}

tki_param *tki_params_add(tk_params *params, const char *name, tk_shape shape, tk_role role) {
    tki_env *env = &params->object.tk->env;
    if (tki_params_find(params, name)) tki_fail(env, "two parameters are named %s", name);
    if ((unsigned)role > TK_ROLE_GAIN) tki_fail(env, "%s: no role is numbered %d", name, role);
    params->list =
        (tki_param *)tki_grow(env, params->list, &params->capacity, params->count + 1, sizeof(tki_param), "parameters");
    if (env->failed || tki_names_add(env, &params->names, name) < 0) return NULL;
    tki_param *param = &params->list[params->count];
    param->info.name = params->names.text[params->count];
    param->info.shape = shape;
    param->info.count = tki_elements(shape);
    param->info.role = role;
    param->held.count = param->info.count;
    param->stored = param->info.count;
    param->shards = 1;
    param->owner = params;
    params->count++;
    return param;
}

void tk_params_free(tk_params *params) {
    if (!params) return;
    if (params->users) {
        tki_fail(&params->object.tk->env, "tk_params_free: a model or an optimizer still uses these parameters");
    } else {
        tki_object_free(&params->object);
    }
}

tk_param_info tk_param_at(const tk_params *params, int64_t index) {
    const tk_param_info none = TK_ZERO;
    return params && index >= 0 && index < params->count ? params->list[index].info : none;
}

int64_t tk_weight_count(const tk_params *params) { return params ? params->total : 0; }

bool tki_params_match(const tk_params *params, const char *call, const char *pattern) {
    if (!tk_ok(tki_params_context(params))) return false;
    if (pattern && tki_names_match(&params->names, pattern)) return true;
    return tki_fail_as(&params->object.tk->env, TK_ERROR_NO_MATCH,
                       "%s: the pattern \"%s\" matches no parameter; names look like %s", call, pattern ? pattern : "",
                       params->count ? params->list[params->count / 2].info.name : "");
}

void tk_freeze(tk_params *params, const char *pattern) {
    if (!tki_params_match(params, "tk_freeze", pattern)) return;
    for (tki_param *p = params->list; p < params->list + params->count; p++)
        if (tki_matches(pattern, p->info.name)) p->info.frozen = true;
}

bool tki_check_scaler(tk_context *tk, tk_scaler scaler) {
    if (!tki_is_within(scaler.scale, FLT_MIN, FLT_MAX))
        return tki_fail(&tk->env, "the loss scale, %g, is not a positive fp32 number", scaler.scale);
    if (scaler.window < 0 || scaler.hysteresis < 0 || scaler.patience < 0)
        return tki_fail(&tk->env, "a scaler's window, hysteresis and patience cannot be negative");
    if (scaler.window && !tki_is_within(scaler.min_scale, FLT_MIN, scaler.scale))
        return tki_fail(&tk->env, "the least loss scale, %g, is not above 0 and at most the scale, %g",
                        scaler.min_scale, scaler.scale);
    return true;
}

tk_scaler tk_scaler_of(const tk_params *params) { return params ? params->scaler : tk_static_scaler(1); }

void tki_post_to_shards(const tki_param *param, tki_shard_tickets *tickets, tk_exchange exchange) {
    tki_comm *comm = tki_comm_of(param->owner->object.tk, tki_shard_group(param->expert));
    int64_t *ticket = param->expert ? &tickets->experts : &tickets->dense;
    *ticket = tki_post(comm, exchange);
}

void tki_flush_shards(tk_context *tk) {
    tki_flush(tki_comm_of(tk, TK_GROUP_SHARD));
    tki_flush(tki_comm_of(tk, TKI_GROUP_EXPERT_SHARD));
}

void tki_await_shards(tk_context *tk, tki_shard_tickets tickets) {
    tki_await(tki_comm_of(tk, TK_GROUP_SHARD), tickets.dense);
    tki_await(tki_comm_of(tk, TKI_GROUP_EXPERT_SHARD), tickets.experts);
}
