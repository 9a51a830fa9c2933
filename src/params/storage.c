/* Laying out a model's flat buffers, and wrapping the caller's. See storage.h. */
#include "params/storage.h"

#include <stdio.h>
#include <stdlib.h>

static tk_range tki_absent_run(int64_t count) {
    const tk_range run = {-1, count};
    return run;
}

/* It follows params.h's three steps: from the whole to the held range, to the part, and to the slice. */
tk_range tki_find_in_slice(const tki_param *param, int64_t index) {
    const int64_t in_held = index - param->held.first;
    if (in_held < 0) return tki_absent_run(-in_held);
    if (in_held >= param->held.count) return tki_absent_run(param->info.count - index);

    const tk_range in_part = tki_locate(&param->split, in_held);
    const int64_t count = tki_min(in_part.count, param->held.count - in_held);
    if (in_part.first < 0) return tki_absent_run(count);

    const int64_t in_slice = in_part.first - param->first;
    if (in_slice < 0) return tki_absent_run(tki_min(count, -in_slice));
    if (in_slice >= param->slice_size) return tki_absent_run(count);
    const tk_range run = {in_slice, tki_min(count, param->slice_size - in_slice)};
    return run;
}

/* Gives each entry's slice its masters, as zeros. Sizes are in bytes here, as the types may differ. */
static void tki_params_add_masters(tk_params *params) {
    int64_t bytes = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++)
        bytes = tki_size_add(bytes, tki_room(p, true) * tki_master_size(p->weights.type));
    if (bytes) params->masters = tki_take_zeros(params->master_pool, bytes, 1, TK_MEMORY_WEIGHTS);
    char *next = params->masters ? params->masters->data : NULL;
    for (tki_param *p = params->list; next && p < params->list + params->count; p++) {
        if (p->weights.type != TK_F32) p->weights.master = next;
        next += tki_room(p, true) * tki_master_size(p->weights.type);
    }
}

/* ---- A model's parameters ---- */

enum { TKI_SLICE_MULTIPLE = 8 }; /* elements, so that each slice starts at a multiple of 16 bytes in its part */

/* The elements of this rank's part before any padding. A split of several pieces is always even, and has none. */
static int64_t tki_unpadded_part_size(const tki_param *p) {
    if (!p->split.ranks) return p->held.count;
    if (p->split.pieces[1]) return p->stored;
    return p->stored / p->split.shares[0] * tki_split_range(&p->split).count;
}

/* Works out which elements of a parameter are this rank's slice. */
static void tki_slice_param(tk_params *params, tki_param *p) {
    const tki_mesh *mesh = &params->object.tk->mesh;
    const int stage = mesh->places[TK_GROUP_PIPELINE].rank;
    if (mesh->layout.pipeline == 1) p->stages = 1;
    if (!tki_stage_uses(p, stage)) {
        p->held.first = 0;
        p->held.count = 0;
        p->stored = 0;
    }
    const tk_place shard = mesh->places[tki_shard_group(p->expert)];
    p->shards = shard.size;
    p->slice_size = p->shards == 1 ? p->stored : tki_round_up(tki_ceil_div(p->stored, p->shards), TKI_SLICE_MULTIPLE);
    p->first = p->slice_size * shard.rank;
    p->count = tki_max(0, tki_min(p->slice_size, tki_unpadded_part_size(p) - p->first));
    const tk_place copy = mesh->places[tki_group_of_copies(tki_kind_of_copies(p))];
    p->counted = copy.rank == 0 && tki_first_stage(p) == stage;
    p->weights.type = params->object.tk->precision;
    p->stale = true; /* The other slices have yet to be gathered. */
}

static void tki_initialize_param(tk_context *tk, const tki_param *p) {
    tki_init_args init = TK_ZERO;
    init.mean = p->mean;
    init.deviation = p->deviation;
    init.uniform = p->uniform;
    init.key = tki_key_named(tki_key_named(tk->seed, "init"), p->info.name);
    for (int64_t index = 0; index < p->info.count && tk_ok(tk);) {
        const tk_range run = tki_find_in_slice(p, index);
        if (run.first >= 0) {
            init.first = index;
            init.count = run.count;
            init.weights = tki_weights_at(p->weights, run.first);
            tki_run_init(tk->device, &init);
        }
        index += run.count;
    }
}

/* Ranks that found different parameters would exchange the wrong bytes, so they compare a hash of what they found. */
static void tki_agree_on_params(const tk_params *params) {
    uint64_t key = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++) {
        key = tki_key_named(key, p->info.name);
        key = tki_key_at(key, (uint64_t)p->stored);
        key = tki_key_at(key, p->stages);
        for (int i = 0; i < p->info.shape.rank; i++) key = tki_key_at(key, (uint64_t)p->info.shape.size[i]);
    }
    tki_agree(&params->object.tk->mesh, key, "the model's parameters");
}

void tki_params_initialize(tk_params *params) {
    tk_context *tk = params->object.tk;
    params->zero_stage = tk->mesh.layout.zero_stage;
    params->gathers_on_demand = params->zero_stage == 3 || tk->mesh.layout.offload_weights;
    tki_agree_on_params(params);

    const bool sliced = params->gathers_on_demand;
    int64_t buffer_count = 0;
    for (tki_param *p = params->list; p < params->list + params->count; p++) {
        tki_slice_param(params, p);
        buffer_count = tki_size_add(buffer_count, tki_room(p, sliced));
        params->total = tki_size_add(params->total, p->info.count);
    }
    tki_form_units(params);
    const int64_t size = tki_type_size(tk->precision);
    params->weights = tki_take_zeros(params->weight_pool, buffer_count, size, TK_MEMORY_WEIGHTS);
    tki_params_add_masters(params);
    if (!tk_ok(tk)) return;

    char *next = params->weights->data;
    for (tki_param *p = params->list; p < params->list + params->count; p++) {
        p->weights.data = sliced ? next : next + p->first * size;
        next += tki_room(p, sliced) * size;
        tki_initialize_param(tk, p);
    }
}

/* The buffer has a section for each kind of copies, so that slices which one group sums are adjacent. */
void tki_params_need_gradients(tk_params *params) {
    tk_context *tk = params->object.tk;
    const bool sliced = params->zero_stage >= 2;
    int64_t section_counts[TKI_KINDS_OF_COPIES] = {0};
    bool any_lacks_gradients = false;
    uint64_t key = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++) {
        if (p->gradients || p->info.frozen) continue;
        any_lacks_gradients = true;
        section_counts[tki_kind_of_copies(p)] += tki_room(p, sliced);
        key = tki_key_named(key, p->info.name);
    }
    if (!any_lacks_gradients) return;
    tki_agree(&tk->mesh, key, "which parameters are frozen");

    int64_t next[TKI_KINDS_OF_COPIES]; /* the next free element of each section */
    int64_t buffer_count = 0;
    for (int kind = 0; kind < TKI_KINDS_OF_COPIES; kind++) {
        next[kind] = buffer_count;
        buffer_count += section_counts[kind];
    }
    params->gradients = tki_take_zeros(tk->pool, buffer_count, sizeof(float), TK_MEMORY_GRADIENTS);
    if (!params->gradients) return;
    for (tki_param *p = params->list; p < params->list + params->count; p++) {
        if (p->info.frozen) continue;
        const int kind = tki_kind_of_copies(p);
        p->gradients = (float *)params->gradients->data + next[kind] + (sliced ? 0 : p->first);
        next[kind] += tki_room(p, sliced);
        p->local_offset = p->unit->local_count;
        p->unit->local_count += tki_room(p, false);
    }
}

/* ---- The caller's buffers ---- */

/* A split of 1 to 7 may be a set of bits, or a tk_group that was not shifted. It is refused if the two readings count
 * different ranks. 2 is always 1 << TK_GROUP_TENSOR, since the ranks of a context group hold the same weights. */
static void tki_check_split(tk_context *tk, const char *name, unsigned split) {
    unsigned known_bits = 0;
    for (int group = 0; group <= TK_GROUP_PIPELINE; group++) known_bits |= TK_SPLIT_OVER(group);
    if (split & ~known_bits) tki_fail(&tk->env, "segment %s: its split, %u, has the bit of no group", name, split);
    const bool may_be_group = split > 0 && split <= TK_GROUP_PIPELINE && split != 1U << TK_GROUP_TENSOR;
    if (may_be_group && tk_ok(tk) && tki_is_first_copy(&tk->mesh, split) != tki_is_first_copy(&tk->mesh, 1U << split))
        tki_fail(
            &tk->env,
            "segment %s: its split, %u, could be a tk_group or a set of their bits, and the norm depends on which; "
            "write TK_SPLIT_OVER(group)",
            name, split);
}

/* The addresses of a segment's weights or of its gradients. */
typedef struct tki_segment_buffer {
    uintptr_t start, end;
    const char *segment, *kind;
} tki_segment_buffer;

static tki_segment_buffer tki_segment_buffer_of(const tki_param *param, const char *kind, const void *data,
                                                tk_type type) {
    tki_segment_buffer buffer;
    buffer.start = (uintptr_t)data;
    buffer.end = buffer.start + (uintptr_t)(param->count * tki_type_size(type));
    buffer.segment = param->info.name;
    buffer.kind = kind;
    return buffer;
}

static int tki_compare_buffers(const void *a, const void *b) {
    const uintptr_t first = ((const tki_segment_buffer *)a)->start;
    const uintptr_t second = ((const tki_segment_buffer *)b)->start;
    if (first == second) return 0;
    return first < second ? -1 : 1;
}

/* An element that is in two segments would be counted, clipped, decayed and updated twice. */
static void tki_check_no_overlap(const tk_params *params) {
    tki_env *env = &params->object.tk->env;
    const int64_t count = 2 * params->count;
    tki_segment_buffer *buffers = (tki_segment_buffer *)tki_alloc(env, count, sizeof *buffers, "checking the segments");
    if (!buffers) return;
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *param = &params->list[i];
        buffers[2 * i] = tki_segment_buffer_of(param, "weights", param->weights.data, param->weights.type);
        buffers[2 * i + 1] = tki_segment_buffer_of(param, "gradients", param->segment_gradients, param->gradient_type);
    }
    qsort(buffers, (size_t)count, sizeof *buffers, tki_compare_buffers);
    for (int64_t i = 1; i < count; i++) {
        const tki_segment_buffer *before = &buffers[i - 1];
        if (buffers[i].start >= before->end) continue;
        tki_fail(env, "tk_params_wrap: the %s of segment %s overlap the %s of segment %s; give each element once",
                 before->kind, before->segment, buffers[i].kind, buffers[i].segment);
    }
    tki_free(env, buffers);
}

static void tki_check_segment_buffers(tk_context *tk, const char *name, const tk_segment *segment) {
    if (!segment->weights || (!segment->gradients && !segment->gradients16))
        tki_fail(&tk->env, "segment %s lacks its weights or its gradients", name);
    if (!tki_is_real_type(segment->type)) tki_fail(&tk->env, "segment %s: weights are TK_F32, TK_BF16 or TK_F16", name);
    if (segment->gradients && segment->gradients16)
        tki_fail(&tk->env, "segment %s has both gradients and gradients16; give one of them", name);
    if (segment->gradients && segment->gradient_type != TK_F32)
        tki_fail(&tk->env, "segment %s: its gradients are floats; give those of another type as gradients16", name);
    if (segment->gradients16 && segment->gradient_type != TK_BF16 && segment->gradient_type != TK_F16)
        tki_fail(&tk->env, "segment %s: gradients16 needs a gradient_type of TK_BF16 or TK_F16", name);
}

/* The segment's place, with its default filled in. It sets an error unless the segment lies within its whole. */
static tki_segment_place tki_place_of_segment(tk_context *tk, const char *name, const tk_segment *segment) {
    tki_segment_place place;
    place.split = segment->split;
    place.whole_count = segment->whole_count;
    place.first = segment->first;
    place.rows = segment->rows ? segment->rows : 1;
    if (!place.whole_count) {
        if (segment->first || segment->rows) tki_fail(&tk->env, "segment %s: first and rows need a whole_count", name);
        return place;
    }
    const tk_shape whole = {1, {place.whole_count}};
    if (!tki_check_shape(tk, name, whole)) return place;
    if (place.rows < 0 || place.whole_count % place.rows || segment->count % place.rows) {
        tki_fail(&tk->env, "segment %s: its count, %lld, and its whole_count, %lld, do not both divide into %lld rows",
                 name, (long long)segment->count, (long long)place.whole_count, (long long)place.rows);
        return place;
    }
    const int64_t width = segment->count / place.rows;
    const int64_t row_length = place.whole_count / place.rows;
    if (place.first < 0 || place.first > row_length - width)
        tki_fail(&tk->env, "segment %s: %lld elements from %lld on do not lie in a row of %lld", name, (long long)width,
                 (long long)place.first, (long long)row_length);
    return place;
}

static void tki_params_add_segment(tk_params *params, tk_segment segment) {
    tk_context *tk = params->object.tk;
    char number[24];
    snprintf(number, sizeof number, "%lld", (long long)params->count);
    const char *name = segment.name ? segment.name : number;
    const tk_shape shape = {1, {segment.count}};
    tki_check_segment_buffers(tk, name, &segment);
    tki_check_split(tk, name, segment.split);
    if (!tki_check_shape(tk, name, shape)) return;
    const tki_segment_place place = tki_place_of_segment(tk, name, &segment);
    tki_param *param = tki_params_add(params, name, shape, segment.role);
    if (!param) return;
    param->weights.data = segment.weights;
    param->weights.type = segment.type;
    param->segment_gradients = segment.gradients16 ? segment.gradients16 : segment.gradients;
    param->gradient_type = segment.gradient_type;
    param->place = place;
    param->count = segment.count;
    param->slice_size = segment.count;
    param->counted = !segment.duplicate && tki_is_first_copy(&tk->mesh, segment.split);
    if (param->counted) params->total += segment.count;
}

/* Starts the masters at the caller's weights. Those of bf16 are remainders, which are right as zeros. */
static void tki_fill_fp16_masters(const tk_params *params) {
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *p = &params->list[i];
        if (p->weights.type != TK_F16) continue;
        tki_copy_rows(params->object.tk, tki_view_of(p->weights.master, TK_F32, 0),
                      tki_view_of(p->weights.data, TK_F16, 0), 1, p->info.count);
    }
}

tk_params *tk_params_wrap(tk_context *tk, const tk_segment *segments, int64_t count) {
    if (!tk) return NULL;
    const int64_t fewest = tk->mesh.world.size == 1 ? 1 : 0;
    if (count < fewest || (count && !segments)) tki_fail(&tk->env, "tk_params_wrap: there are no segments");
    tk_params *params = tki_params_new(tk);
    if (!params) return NULL;
    params->wrapped = true;
    for (int64_t i = 0; segments && i < count && tk_ok(tk); i++) tki_params_add_segment(params, segments[i]);
    tki_check_no_overlap(params);
    if (tk_ok(tk)) tki_params_add_masters(params);
    if (tk_ok(tk)) tki_fill_fp16_masters(params);
    double total = (double)params->total;
    tk_sum_over(tk, TK_GROUP_WORLD, &total, 1);
    params->total = (int64_t)total;
    if (tk_ok(tk)) return params;
    tki_object_free(&params->object);
    return NULL;
}
