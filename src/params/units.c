/* Forming units, gathering their weights, and making the values of parameters. See units.h. */
#include "params/units.h"

#include "params/fp8.h"

static bool tki_joins_unit(const tki_param *param, const tki_unit *unit) {
    return !param->tied && !unit->first->tied && tki_same_block_position(param->first_use, unit->first->first_use);
}

void tki_form_units(tk_params *params) {
    params->units = (tki_unit *)tki_alloc(&params->object.tk->env, params->count, sizeof(tki_unit), "parameters");
    if (!params->units) return;
    tki_unit *unit = NULL;
    for (tki_param *p = params->list; p < params->list + params->count; p++) {
        if (!unit || !tki_joins_unit(p, unit)) {
            unit = &params->units[params->unit_count++];
            unit->first = p;
        }
        p->unit = unit;
        p->offset = unit->count;
        unit->end = p + 1;
        unit->count = tki_size_add(unit->count, tki_room(p, false));
    }
}

/* ---- Gathering weights ---- */

/* Whether weights ever have to be gathered. If not, each rank has all of its part, always up to date. */
static bool tki_gathers_weights(const tk_params *params) { return params->zero_stage > 0 || params->gathers_on_demand; }

/* Posts the all-gather of a parameter's slices into `part`. An offloaded slice is first uploaded to its place there,
 * since NCCL takes only the device's own memory. */
static void tki_post_param_gather(tk_context *tk, tki_param *param, void *part) {
    tki_unit *unit = param->unit;
    void *own = param->weights.data;
    if (tk->mesh.layout.offload_weights) {
        const int64_t size = tki_type_size(tk->precision);
        own = (char *)part + param->first * size;
        unit->upload_ticket = tki_move(tk->device, TKI_TO_DEVICE, own, param->weights.data, param->slice_size * size);
        tki_follow_upload(tki_comm_of(tk, tki_shard_group(param->expert)), unit->upload_ticket);
    }
    tki_post_to_shards(param, &unit->gather_tickets,
                       tki_exchange_of(TK_ALL_GATHER, own, part, param->slice_size, tk->precision));
    param->stale = false;
}

static void *tki_weights_in_unit(const tki_param *param, const tki_value *gathered) {
    return tki_view_at(tki_matrix(gathered), 0, param->offset).data;
}

/* Starts to gather a unit into new memory, unless something still holds the last gather's. Returns it, retained. */
static tki_value *tki_gather_on_demand(tk_context *tk, tki_unit *unit) {
    if (unit->gathered && unit->gathered->data) return tki_retain(unit->gathered);
    tki_release_record(tk, unit->gathered);
    const int64_t mark = tki_mark(tk);
    tki_value *memory = tki_retain(tki_value_new(tk, tk->precision, tki_shape_2d(1, unit->count)));
    tki_unwind(tk, mark);
    unit->gathered = tki_retain_record(memory);
    if (!memory) return NULL;
    for (tki_param *p = unit->first; p < unit->end; p++) tki_post_param_gather(tk, p, tki_weights_in_unit(p, memory));
    tki_flush_shards(tk);
    return memory;
}

/* Starts to gather what is missing of a unit's weights. Returns their memory, retained; NULL for resident ones. */
static tki_value *tki_start_gather(tk_params *params, tki_unit *unit) {
    tk_context *tk = params->object.tk;
    if (params->gathers_on_demand) return tki_gather_on_demand(tk, unit);
    for (tki_param *p = unit->first; p < unit->end; p++)
        if (p->stale) tki_post_param_gather(tk, p, tki_resident_weights(p));
    tki_flush_shards(tk);
    return NULL;
}

static void tki_await_gather(tk_context *tk, const tki_unit *unit) {
    tki_await_shards(tk, unit->gather_tickets);
    tki_wait_for_move(tk->device, unit->upload_ticket);
}

/* It waits first, since a prefetch that was never used may still be writing to the memory. */
static void tki_release_kept_unit(tk_context *tk, tki_kept_unit *kept) {
    if (kept->unit) tki_await_gather(tk, kept->unit);
    tki_release(tk, kept->memory);
    kept->unit = NULL;
    kept->memory = NULL;
}

/* The unit that is likely to be wanted after this one, or NULL. Going back, only blocks are sure to read weights. */
static tki_unit *tki_unit_to_prefetch(const tk_params *params, const tki_unit *current) {
    const bool going_backward = params->object.tk->graph->tapes.going_backward;
    const int step = going_backward ? -1 : 1;
    for (int64_t i = current - params->units + step; i >= 0 && i < params->unit_count; i += step) {
        tki_unit *unit = &params->units[i];
        if (!unit->count || unit->first->tied) continue;
        if (!going_backward || unit->first->first_use.inside_block) return unit;
    }
    return NULL;
}

/* Keeps this unit and prefetches the next, in place of the two kept so far. An op that still uses one of those has its
 * own reference. */
static void tki_make_unit_current(tk_params *params, tki_unit *unit) {
    tk_context *tk = params->object.tk;
    tki_unit *next = tki_unit_to_prefetch(params, unit);
    tki_kept_unit old[] = {params->current, params->next};
    /* What is not wanted goes first, so that its memory is reused. The rest goes last, and is not gathered twice. */
    for (int i = 0; i < TKI_COUNT(old); i++)
        if (old[i].unit != unit && old[i].unit != next) tki_release_kept_unit(tk, &old[i]);
    params->current.unit = unit;
    params->current.memory = tki_start_gather(params, unit);
    params->next.unit = next;
    params->next.memory = next ? tki_start_gather(params, next) : NULL;
    for (int i = 0; i < TKI_COUNT(old); i++) tki_release(tk, old[i].memory);
}

bool tki_weights_will_change(tk_params *params, tki_param *param) {
    tk_context *tk = params->object.tk;
    if (!tki_check_no_pass_waits(params, "the weights cannot change")) return false;
    if (param) param->origin.stamp = 0; /* Only a frozen one has an origin, and an optimizer's step changes none. */
    tki_fp8_expire_forms(params);
    if (!tki_gathers_weights(params)) return true;
    tki_release_kept_unit(tk, &params->current);
    tki_release_kept_unit(tk, &params->next);
    tki_param *const first = param ? param : params->list;
    const int64_t count = param ? 1 : params->count;
    for (tki_param *p = first; p < first + count; p++) {
        if (param || tki_is_trained(p)) p->stale = true;
        tki_release_record(tk, p->unit->gathered);
        p->unit->gathered = NULL;
    }
    return true;
}

/* ---- A parameter as an operand ---- */

/* Gives a parameter's value its data: when it is made, and again for each node that reads it in the backward pass. */
static void tki_provide_weights(tk_context *tk, tki_value *x) {
    const tki_param *param = (const tki_param *)x->param.provider;
    tk_params *params = param->owner;
    tki_unit *unit = param->unit;
    const bool gathers = tki_gathers_weights(params);
    if (gathers && !param->tied && unit != params->current.unit) tki_make_unit_current(params, unit);
    if (x->memory.base) return; /* It still holds the gathered weights. */
    if (gathers) x->memory.base = tki_start_gather(params, unit);
    tki_await_gather(tk, unit);
    x->data = params->gathers_on_demand ? tki_weights_in_unit(param, x->memory.base) : tki_resident_weights(param);
}

static void tki_provide_gradient(tk_context *tk, tki_value *x) {
    (void)tk;
    x->gradient->data = tki_open_gradient((tki_param *)x->param.provider);
}

/* A node in front of a unit's first use on a tape, which therefore runs after its last use in the backward pass. */
typedef struct tki_unit_marker {
    tki_unit *unit;
    bool last_tape; /* of the step */
} tki_unit_marker;

static void tki_unit_marker_backward(tk_context *tk, tki_node *node) {
    const tki_unit_marker *marker = (const tki_unit_marker *)node->state;
    (void)tk;
    tki_close_unit(marker->unit->first->owner, marker->unit, marker->last_tape);
}

/* A recomputed block's marker is appended by its first run, although that records no ops. */
static void tki_append_unit_marker(tk_context *tk, tki_unit *unit) {
    static const tki_op op = {tki_unit_marker_backward, NULL, true};
    const tk_tape *tape = tk->graph->scope.tape;
    if (!tape || tk->graph->scope.replaying || unit->marked_tape == tape->serial || tk->mesh.world.size == 1) return;
    unit->marked_tape = tape->serial;
    tki_node *node = tki_append_marker(tk, &op, "gradients", sizeof(tki_unit_marker));
    if (!node) return;
    tki_unit_marker *marker = (tki_unit_marker *)node->state;
    marker->unit = unit;
    marker->last_tape = tape->desc.last;
}

/* Gives a parameter's value a gradient, which tki_provide_gradient points at its memory before each write. */
static void tki_prepare_param_gradient(tk_context *tk, const tki_param *param, tki_value *x) {
    x->needs_gradient = true;
    /* The gradient of a parameter that is not split is always summed over the tensor group. Every rank would add the
     * same term, so only the first does, unless an op finds that the terms differ (tki_applied_to). */
    x->param.skips_gradient = !param->split.ranks && tk->mesh.places[TK_GROUP_TENSOR].rank != 0;
    x->gradient = tki_retain(tki_value_over(tk, TK_F32, x->shape, NULL));
    if (x->gradient) x->gradient->split = param->split;
    tki_append_unit_marker(tk, param->unit);
}

tki_value *tki_param_value(tki_param *param) {
    tk_context *tk = param->owner->object.tk;
    tki_value *x = tki_value_over(tk, tk->precision, tki_held_shape(param), NULL);
    if (!x) return NULL;
    x->split = param->split;
    x->leaf = true;
    x->param.padded_rows = param->stored / tki_columns(x);

    /* While the model's parameters are still being found, they have no units, and only shapes matter then too. */
    const bool shapes_only = !param->unit || tk->graph->pipeline.shapes_only;
    if (!shapes_only && !param->stored)
        tki_fail(&tk->env, "%s is used in another stage of the pipeline than in the model's first pass",
                 param->info.name);
    if (shapes_only || !param->stored) {
        x->data = param->owner->totals->data; /* Any address will do. */
        return x;
    }
    param->provider.data = tki_gathers_weights(param->owner) ? tki_provide_weights : NULL;
    param->provider.gradient = tki_provide_gradient;
    x->param.provider = &param->provider;
    tki_provide_weights(tk, x);
    if (tki_is_trained(param)) tki_prepare_param_gradient(tk, param, x);
    return x;
}
