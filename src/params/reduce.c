/* The reduce-scatter and the all-reduce of gradients, and their sum over pipeline stages. See reduce.h. */
#include "params/reduce.h"

static tk_type tki_reduce_type(const tk_params *params) { return params->object.tk->mesh.layout.reduce_type; }

static void tki_narrow_gradients(const tk_params *params, void *to, float *from, int64_t count) {
    tki_copy_rows(params->object.tk, tki_view_of(to, tki_reduce_type(params), 0), tki_view_of(from, TK_F32, 0), 1,
                  count);
}

/* ---- The all-reduce over a slice's copies ---- */

/* The group over which one kind of slice is summed. If replicas keep their gradients apart, it is the tensor group. */
static int tki_summing_group(const tk_params *params, int kind) {
    return params->local ? (int)TK_GROUP_TENSOR : tki_group_of_copies(kind);
}

/* This rank's place among those over which the parameter's slice is summed. */
static tk_place tki_place_among_copies(const tki_param *param) {
    const tk_params *params = param->owner;
    const tk_place alone = {0, 1};
    if (params->local && param->split.ranks) return alone;
    return params->object.tk->mesh.places[tki_summing_group(params, tki_kind_of_copies(param))];
}

static tki_comm *tki_summing_comm(const tk_params *params, int kind) {
    return tki_comm_of(params->object.tk, tki_summing_group(params, kind));
}

/* Posts the all-reduce of a narrowed copy of the bucket's latest run. */
static void tki_post_narrowed_run(tk_params *params, int kind) {
    tk_context *tk = params->object.tk;
    tki_bucket *bucket = &params->buckets[kind];
    const tk_type type = tki_reduce_type(params);
    bucket->narrowed = (tki_narrowed_run *)tki_grow(&tk->env, bucket->narrowed, &bucket->narrowed_capacity,
                                                    bucket->narrowed_count + 1, sizeof(tki_narrowed_run), "gradients");
    if (!tk_ok(tk)) return;
    tki_span *copy = tki_pool_take(tk->pool, bucket->count * tki_type_size(type), TK_MEMORY_ACTIVATIONS);
    if (!copy) return;
    tki_narrow_gradients(params, copy->data, bucket->start, bucket->count);
    tki_narrowed_run *run = &bucket->narrowed[bucket->narrowed_count++];
    run->start = bucket->start;
    run->count = bucket->count;
    run->copy = copy;
    run->ticket = tki_post(tki_summing_comm(params, kind),
                           tki_exchange_of(TK_ALL_REDUCE, copy->data, copy->data, run->count, type));
}

/* Waits for so many of the oldest narrowed runs, copies their sums back to the gradients, and frees them. */
static void tki_widen_runs(tk_params *params, int kind, int64_t count) {
    tk_context *tk = params->object.tk;
    tki_bucket *bucket = &params->buckets[kind];
    if (count == 0) return;
    for (const tki_narrowed_run *run = bucket->narrowed; run < bucket->narrowed + count; run++) {
        tki_await(tki_summing_comm(params, kind), run->ticket);
        const tki_view sum = tki_view_of(run->copy->data, tki_reduce_type(params), 0);
        tki_copy_rows(tk, tki_view_of(run->start, TK_F32, 0), sum, 1, run->count);
        tki_pool_give(tk->pool, run->copy);
    }
    bucket->narrowed_count -= count;
    bucket->narrowed_started = 0;
    memmove(bucket->narrowed, bucket->narrowed + count, (size_t)bucket->narrowed_count * sizeof *bucket->narrowed);
}

/* Posts the all-reduce of the bucket's latest run, which then starts with the rest of the bucket. */
static void tki_post_bucket(tk_params *params, int kind) {
    tki_bucket *bucket = &params->buckets[kind];
    if (bucket->count == 0) return;
    if (tki_reduce_type(params) == TK_F32) {
        tki_post(tki_summing_comm(params, kind),
                 tki_exchange_of(TK_ALL_REDUCE, bucket->start, bucket->start, bucket->count, TK_F32));
    } else {
        tki_post_narrowed_run(params, kind);
    }
    bucket->count = 0;
}

/* The previous bucket's narrowed runs have had the time that this one took to fill, and now make room. */
static void tki_start_bucket(tk_params *params, int kind) {
    tki_bucket *bucket = &params->buckets[kind];
    tki_post_bucket(params, kind);
    tki_flush(tki_summing_comm(params, kind));
    tki_widen_runs(params, kind, bucket->narrowed_started);
    bucket->narrowed_started = bucket->narrowed_count;
    bucket->bytes = 0;
}

/* The backward pass meets parameters from the last to the first, so most slices join the bucket's run at its start. */
static void tki_add_to_bucket(tk_params *params, const tki_param *param) {
    const tki_mesh *mesh = &params->object.tk->mesh;
    const int kind = tki_kind_of_copies(param);
    if (tki_place_among_copies(param).size == 1) return;
    tki_bucket *bucket = &params->buckets[kind];
    /* The padding after a slice is summed too, so that runs join. At stage 1, other ranks' slices lie there instead. */
    const int64_t count = params->zero_stage == 1 ? param->slice_size : tki_flat_size(param->slice_size);
    if (param->gradients + count != bucket->start) tki_post_bucket(params, kind);
    bucket->start = param->gradients;
    bucket->count += count;
    bucket->bytes += count * tki_type_size(tki_reduce_type(params));
    if (bucket->bytes >= mesh->layout.bucket_bytes) tki_start_bucket(params, kind);
}

static void tki_finish_buckets(tk_params *params) {
    for (int kind = 0; kind < TKI_KINDS_OF_COPIES; kind++) tki_start_bucket(params, kind);
    for (int kind = 0; kind < TKI_KINDS_OF_COPIES; kind++) {
        tki_drain(tki_summing_comm(params, kind));
        tki_widen_runs(params, kind, params->buckets[kind].narrowed_count);
    }
}

static void tki_all_reduce_if_due(tk_params *params, tki_unit *unit) {
    if (!unit->all_reduce_due) return;
    for (int64_t i = unit->end - unit->first - 1; i >= 0; i--)
        if (tki_is_trained(&unit->first[i])) tki_add_to_bucket(params, &unit->first[i]);
    unit->all_reduce_due = false;
    unit->state = TKI_GRADIENTS_SUMMED;
}

/* Prepares a summed unit for more passes. Every copy holds the sum so far, and only the first keeps it, so that the
 * next all-reduce counts it once. */
static void tki_leave_sum_to_first_copy(tk_params *params, const tki_unit *unit) {
    tk_context *tk = params->object.tk;
    tki_finish_buckets(params);
    for (const tki_param *p = unit->first; p < unit->end; p++)
        if (tki_is_trained(p) && tki_place_among_copies(p).rank != 0)
            tki_zero(tk->device, p->gradients, p->slice_size * (int64_t)sizeof(float));
}

/* ---- The reduce-scatter over the shard group ---- */

/* The local gradient of the whole part. Below stage 2 it lies in the flat buffer, around the own slice. */
static float *tki_local_gradient(const tki_param *param) {
    const tki_span *local = param->unit->local;
    return local ? (float *)local->data + param->local_offset : param->gradients - param->first;
}

static void tki_add_to_slice(const tki_param *param, void *term, tk_type type, int64_t count) {
    tki_view sum = tki_view_of(param->gradients, TK_F32, 0);
    sum.accumulate = true;
    tki_copy_rows(param->owner->object.tk, sum, tki_view_of(term, type, 0), 1, count);
}

/* Adds what a unit's reduce-scatter has brought to this rank's slices. */
static void tki_add_received_slices(tk_context *tk, const tki_unit *unit, char *received) {
    const tk_type type = tk->mesh.layout.reduce_type;
    for (const tki_param *p = unit->first; p < unit->end; p++) {
        if (p->scattered) {
            /* At stage 1 the own slice lies in the local gradient, and so is in the sum already. */
            const int64_t local_bytes = p->slice_size * p->shards * (int64_t)sizeof(float);
            if (!unit->local) tki_zero(tk->device, tki_local_gradient(p), local_bytes);
            tki_add_to_slice(p, received, type, p->slice_size);
        }
        received += tki_room(p, true) * tki_type_size(type);
    }
}

/* Ends the reduce-scatter in flight, if there is one, and frees the local gradients that it read. */
static void tki_finish_reduce_scatter(tk_params *params) {
    tk_context *tk = params->object.tk;
    tki_unit *unit = params->scattering;
    if (!unit) return;
    params->scattering = NULL;
    tki_await_shards(tk, params->scatter_tickets);
    if (params->slices) tki_add_received_slices(tk, unit, params->slices->data);
    tki_pool_give(tk->pool, params->slices);
    tki_pool_give(tk->pool, unit->local);
    params->slices = NULL;
    unit->local = NULL;
    tki_all_reduce_if_due(params, unit);
}

/* `narrowed` has room for the unit's local gradients in the type of the sum, unless that is fp32. */
static void tki_post_reduce_scatter(const tki_param *param, void *received, char *narrowed) {
    tk_params *params = param->owner;
    const tk_type type = tki_reduce_type(params);
    void *terms = tki_local_gradient(param);
    if (type != TK_F32) {
        terms = narrowed + param->local_offset * tki_type_size(type);
        tki_narrow_gradients(params, terms, tki_local_gradient(param), param->slice_size * param->shards);
    }
    tki_post_to_shards(param, &params->scatter_tickets,
                       tki_exchange_of(TK_REDUCE_SCATTER, terms, received, param->slice_size, type));
}

/* The sums arrive in a buffer of their own, since the slices may already hold those of earlier passes. */
static void tki_start_reduce_scatter(tk_params *params, tki_unit *unit) {
    tk_context *tk = params->object.tk;
    tki_finish_reduce_scatter(params);
    const tk_type type = tki_reduce_type(params);
    const int64_t size = tki_type_size(type);
    const int64_t narrowed_count = type == TK_F32 ? 0 : unit->local_count;
    int64_t count = 0;
    for (const tki_param *p = unit->first; p < unit->end; p++) count += tki_room(p, true);
    params->slices = tki_pool_take(tk->pool, (count + narrowed_count) * size, TK_MEMORY_ACTIVATIONS);
    if (!params->slices) return;

    char *received = params->slices->data;
    char *narrowed = received + count * size;
    for (tki_param *p = unit->first; p < unit->end; p++) {
        p->scattered = tki_is_trained(p);
        if (p->scattered) tki_post_reduce_scatter(p, received, narrowed);
        received += tki_room(p, true) * size;
    }
    tki_flush_shards(tk);
    params->scattering = unit;
    unit->state = TKI_GRADIENTS_SCATTERED;
}

/* ---- Taking a unit through both steps ---- */

float *tki_open_gradient(tki_param *param) {
    tk_params *params = param->owner;
    tk_context *tk = params->object.tk;
    tki_unit *unit = param->unit;
    if (unit == params->scattering) tki_finish_reduce_scatter(params);
    if (unit->state == TKI_GRADIENTS_SUMMED) tki_leave_sum_to_first_copy(params, unit);
    if (params->zero_stage >= 2 && !unit->local)
        unit->local = tki_take_zeros(tk->pool, unit->local_count, sizeof(float), TK_MEMORY_ACTIVATIONS);
    unit->state = TKI_GRADIENTS_LOCAL;
    params->writes++;
    return tk_ok(tk) ? tki_local_gradient(param) : NULL;
}

void tki_close_unit(tk_params *params, tki_unit *unit, bool last) {
    const bool scatters_now = params->zero_stage >= 2 || (params->zero_stage == 1 && last);
    if (scatters_now && unit->state == TKI_GRADIENTS_LOCAL) tki_start_reduce_scatter(params, unit);
    const bool has_new_terms = unit->state == TKI_GRADIENTS_LOCAL || unit->state == TKI_GRADIENTS_SCATTERED;
    if (last && has_new_terms) unit->all_reduce_due = true;
    if (unit != params->scattering) tki_all_reduce_if_due(params, unit);
}

void tki_settle_gradients(tk_params *params) {
    if (!params->units || !tk_ok(params->object.tk)) return;
    for (int64_t i = params->unit_count - 1; i >= 0; i--) tki_close_unit(params, &params->units[i], true);
    tki_finish_reduce_scatter(params);
    tki_finish_buckets(params);
}

/* ---- Parameters that several pipeline stages use, such as a tied embedding ---- */

static bool tki_is_summed_over_stages(const tki_param *param) {
    return __builtin_popcountll(param->stages) > 1 && param->count && tki_is_trained(param);
}

void tki_leave_sum_to_first_stage(tk_params *params) {
    tk_context *tk = params->object.tk;
    for (const tki_param *p = params->list; p < params->list + params->count; p++)
        if (tki_is_summed_over_stages(p) && tki_first_stage(p) != tk_place_in(tk, TK_GROUP_PIPELINE).rank)
            tki_zero(tk->device, p->gradients, p->count * (int64_t)sizeof(float));
}

static void tki_send_gradient(const tki_param *param, int stage) {
    tk_exchange exchange = tki_exchange_of(TK_SEND, param->gradients, NULL, param->count, TK_F32);
    exchange.peer = stage;
    tki_exchange_now(tki_comm_of(param->owner->object.tk, TK_GROUP_PIPELINE), exchange);
}

static void tki_receive_gradient(const tki_param *param, void *to, int stage) {
    tk_exchange exchange = tki_exchange_of(TK_RECEIVE, NULL, to, param->count, TK_F32);
    exchange.peer = stage;
    tki_exchange_now(tki_comm_of(param->owner->object.tk, TK_GROUP_PIPELINE), exchange);
}

/* The first stage that uses a parameter adds the others' terms to its own, and sends them the sum. */
static void tki_sum_on_first_stage(tk_context *tk, const tki_param *param, tk_place place) {
    tki_span *term = tki_pool_take(tk->pool, param->count * (int64_t)sizeof(float), TK_MEMORY_ACTIVATIONS);
    if (!term) return;
    for (int stage = place.rank + 1; stage < place.size; stage++) {
        if (!tki_stage_uses(param, stage)) continue;
        tki_receive_gradient(param, term->data, stage);
        tki_add_to_slice(param, term->data, TK_F32, param->count);
    }
    for (int stage = place.rank + 1; stage < place.size; stage++)
        if (tki_stage_uses(param, stage)) tki_send_gradient(param, stage);
    tki_pool_give(tk->pool, term);
}

/* One stage forms the sum, so all get the same bits. */
void tki_sum_over_stages(tk_params *params) {
    tk_context *tk = params->object.tk;
    const tk_place place = tk_place_in(tk, TK_GROUP_PIPELINE);
    for (const tki_param *p = params->list; p < params->list + params->count; p++) {
        if (!tki_is_summed_over_stages(p)) continue;
        const int first = tki_first_stage(p);
        if (place.rank == first) {
            tki_sum_on_first_stage(tk, p, place);
        } else {
            tki_send_gradient(p, first);
            tki_receive_gradient(p, p->gradients, first);
        }
    }
}

/* ---- Starting afresh ---- */

void tki_forget_gradients(tk_params *params) {
    for (int64_t i = 0; i < params->unit_count; i++) params->units[i].state = TKI_GRADIENTS_ZERO;
    params->has_batch = false;
    params->has_pass = false;
    params->unscaled = false;
    params->incomplete = false;
    params->writes = 0;
    params->whole_writes = 0;
}

void tki_clear_gradients(tk_params *params) {
    /* The buffer is zeroed whole, since an overflow may have reached the padding. */
    if (params->gradients) tki_zero(params->object.tk->device, params->gradients->data, params->gradients->bytes);
    tki_forget_gradients(params);
}
