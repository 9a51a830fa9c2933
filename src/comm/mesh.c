/* A rank has a coordinate on each of the grid's three axes. The middle coordinate is read as a number in a mixed radix,
 * and each group along that axis is one of its digits. So four numbers describe any group: see tki_extent. */
#include "comm/mesh.h"

#include "comm/rounds.h"

#include <stdio.h>

enum { TKI_DEFAULT_BUCKET_BYTES = 25 << 20 };

/* ---- The grid ---- */

typedef struct tki_coordinates {
    int tensor, middle, pipeline;
} tki_coordinates;

/* How far a group extends along each axis. On the middle one, its ranks agree on middle % low and on middle / high, and
 * differ in the digit between. With context 2 on a middle axis of 8, the context group has low 1 and high 2, and the
 * data group has low 2 and high 8. */
typedef struct tki_extent {
    int tensor; /* the size of that axis, or 1 if the group does not extend along it */
    int low, high;
    int pipeline; /* likewise */
} tki_extent;

static int tki_middle_size(const tki_mesh *mesh) {
    return mesh->world.size / mesh->layout.tensor / mesh->layout.pipeline;
}

static tki_coordinates tki_coordinates_of(const tki_mesh *mesh, int rank) {
    tki_coordinates at = TK_ZERO;
    for (int i = 2; i >= 0; i--) { /* The placement's last letter is the fastest axis. */
        if (mesh->placement[i] == 'T') {
            at.tensor = rank % mesh->layout.tensor;
            rank /= mesh->layout.tensor;
        } else if (mesh->placement[i] == 'P') {
            at.pipeline = rank % mesh->layout.pipeline;
            rank /= mesh->layout.pipeline;
        } else {
            at.middle = rank % tki_middle_size(mesh);
            rank /= tki_middle_size(mesh);
        }
    }
    return at;
}

/* A group along the middle axis alone. An empty digit is always written as 1 to 1, so equal groups compare equal. */
static tki_extent tki_middle_extent(int low, int high) {
    tki_extent extent;
    extent.tensor = 1;
    extent.low = low == high ? 1 : low;
    extent.high = low == high ? 1 : high;
    extent.pipeline = 1;
    return extent;
}

/* The least common multiple of the shard and the expert degree. So many neighbours hold one copy of all experts. */
static int tki_expert_shard_span(const tk_layout *layout) {
    int span = layout->shard_degree;
    while (span % layout->expert) span += layout->shard_degree;
    return span;
}

static tki_extent tki_extent_of(const tki_mesh *mesh, int group) {
    const tk_layout *layout = &mesh->layout;
    const int middle = tki_middle_size(mesh);
    tki_extent extent;
    switch (group) {
    case TK_GROUP_WORLD: extent = tki_middle_extent(1, middle); break;
    case TK_GROUP_CONTEXT: extent = tki_middle_extent(1, layout->context); break;
    case TK_GROUP_DATA: extent = tki_middle_extent(layout->context, middle); break;
    case TK_GROUP_EXPERT: extent = tki_middle_extent(1, layout->expert); break;
    case TK_GROUP_SHARD: extent = tki_middle_extent(1, layout->shard_degree); break;
    case TK_GROUP_REPLICA:
    case TKI_GROUP_COPIES: extent = tki_middle_extent(layout->shard_degree, middle); break;
    case TKI_GROUP_EXPERT_SHARD: extent = tki_middle_extent(layout->expert, tki_expert_shard_span(layout)); break;
    case TKI_GROUP_EXPERT_REPLICA: extent = tki_middle_extent(tki_expert_shard_span(layout), middle); break;
    default: extent = tki_middle_extent(1, 1); break; /* the tensor group and the pipeline */
    }
    if (group == TK_GROUP_WORLD || group == TK_GROUP_TENSOR || group == TKI_GROUP_COPIES)
        extent.tensor = layout->tensor;
    if (group == TK_GROUP_WORLD || group == TK_GROUP_PIPELINE) extent.pipeline = layout->pipeline;
    return extent;
}

static bool tki_in_same_group(tki_extent extent, tki_coordinates a, tki_coordinates b) {
    if (a.tensor / extent.tensor != b.tensor / extent.tensor) return false;
    if (a.pipeline / extent.pipeline != b.pipeline / extent.pipeline) return false;
    return a.middle % extent.low == b.middle % extent.low && a.middle / extent.high == b.middle / extent.high;
}

/* The first copy is the one whose coordinates are 0 wherever no group of `split` extends. */
bool tki_is_first_copy(const tki_mesh *mesh, unsigned split) {
    const int middle = tki_middle_size(mesh);
    tki_coordinates at = tki_coordinates_of(mesh, mesh->world.rank);
    /* The middle's digits below `below` and from `above` on are split. Those between them number the copies. */
    int below = 1;
    int above = middle;
    for (int group = 0; group < TKI_GROUPS; group++) {
        if (!(split & (1U << group))) continue;
        const tki_extent extent = tki_extent_of(mesh, group);
        at.tensor /= extent.tensor;
        at.pipeline /= extent.pipeline;
        if (extent.low == 1) below = (int)tki_max(below, extent.high);
        if (extent.high == middle) above = (int)tki_min(above, extent.low);
    }
    return at.tensor == 0 && at.pipeline == 0 && at.middle % above < below;
}

/* ---- Checking a layout ---- */

static bool tki_check_pipeline_partition(tki_env *env, const tk_layout *layout) {
    if (!layout->partition) return true;
    if (layout->balanced) return tki_fail(env, "a pipeline is either balanced or has a partition");
    for (int chunk = 0; chunk < layout->pipeline * layout->virtual_stages; chunk++) {
        const int fewest = chunk == 0 ? 0 : 1;
        if (layout->partition[chunk] < fewest)
            return tki_fail(env, "chunk %d of the pipeline cannot have %d blocks; only the first may have none", chunk,
                            layout->partition[chunk]);
    }
    return true;
}

bool tki_settle_pipeline(tki_env *env, tk_layout *layout) {
    if (layout->pipeline == 0) layout->pipeline = 1;
    if (layout->pipeline < 0 || layout->virtual_stages < 0 || layout->active_micro_batches < 0)
        return tki_fail(env, "a pipeline's degree, virtual stages and active micro-batches cannot be negative");
    if (layout->pipeline > TKI_MOST_STAGES || layout->virtual_stages > TKI_MOST_VIRTUAL_STAGES)
        return tki_fail(env, "a pipeline has at most %d stages of %d chunks, not %d of %d", TKI_MOST_STAGES,
                        TKI_MOST_VIRTUAL_STAGES, layout->pipeline, layout->virtual_stages);
    if (layout->pipeline == 1) {
        layout->virtual_stages = 1;
        layout->partition = NULL;
    }
    if (layout->virtual_stages == 0) layout->virtual_stages = 1;
    const int needed = 2 * layout->pipeline;
    if (layout->virtual_stages > 1 && layout->active_micro_batches && layout->active_micro_batches < needed)
        return tki_fail(env, "virtual stages keep up to %d micro-batches active on %d stages, and cannot do with %d",
                        needed, layout->pipeline, layout->active_micro_batches);
    return tki_check_pipeline_partition(env, layout);
}

static bool tki_check_divides_middle(tki_env *env, const tk_layout *layout, int ranks, const char *name, int degree) {
    const int middle = ranks / layout->tensor / layout->pipeline;
    if (degree == 0 || middle % degree == 0) return true;
    return tki_fail(env,
                    "the %s degree, %d, does not divide the %d ranks that are left of %d after tensor %d x pipeline %d",
                    name, degree, middle, ranks, layout->tensor, layout->pipeline);
}

static bool tki_is_placement(const char *text) {
    return strlen(text) == 3 && strchr(text, 'D') && strchr(text, 'P') && strchr(text, 'T');
}

static bool tki_check_layout(tki_env *env, const tk_layout *layout, int ranks) {
    if (layout->tensor < 1 || layout->context < 1 || layout->expert < 1 || layout->shard_degree < 0 ||
        layout->bucket_bytes < 0 || layout->offload_horizon < 0)
        return tki_fail(env, "a layout's degrees, its bucket size and its offload horizon cannot be negative");
    if (!tki_is_placement(layout->placement))
        return tki_fail(env, "the placement \"%s\" is not the letters D, P and T in some order", layout->placement);
    if (layout->zero_stage < 0 || layout->zero_stage > 3)
        return tki_fail(env, "the ZeRO stage is 0 to 3, not %d", layout->zero_stage);
    if (layout->reduce_type != TK_F32 && layout->reduce_type != TK_BF16)
        return tki_fail(env, "a layout's reduce_type must be TK_F32 or TK_BF16");
    if (layout->shard_degree > 1 && layout->zero_stage == 0)
        return tki_fail(env, "a shard degree of %d needs a ZeRO stage from 1 to 3", layout->shard_degree);
    const int64_t model_ranks = tki_size_mul(tki_size_mul(layout->tensor, layout->pipeline), layout->context);
    if (ranks % model_ranks != 0)
        return tki_fail(env, "the degrees tensor %d x context %d x pipeline %d do not divide the number of ranks, %d",
                        layout->tensor, layout->context, layout->pipeline, ranks);
    if (!tki_check_divides_middle(env, layout, ranks, "expert", layout->expert)) return false;
    return tki_check_divides_middle(env, layout, ranks, "shard", layout->shard_degree);
}

/* ---- Making the groups ---- */

/* The first group that has the same ranks as this one, which may be itself. That one owns their communicator. */
static int tki_first_equal_group(const tki_mesh *mesh, int group) {
    const tki_extent extent = tki_extent_of(mesh, group);
    for (int earlier = 0; earlier < group; earlier++) {
        const tki_extent other = tki_extent_of(mesh, earlier);
        if (memcmp(&other, &extent, sizeof extent) == 0) return earlier;
    }
    return group;
}

/* Whether the ranks are threads that exchange over their devices' transport. Only then is a team's channel left on the
 * side. */
static bool tki_mesh_needs_rounds(const tki_mesh *mesh) { return tki_is_team_channel(&mesh->side.channel); }

static void tki_split_world(tki_channel *world, tki_channel *part, tk_place place, int color) {
    *part = *world;
    part->state = NULL;
    part->rank = place.rank;
    part->size = place.size;
    if (part->size == 1) part->transport = NULL;
    if (part->transport) part->transport->split(world, part, color);
}

/* Finds this rank's place in a group, and gives the group a communicator. */
static void tki_make_group(tki_mesh *mesh, int group) {
    const tki_extent extent = tki_extent_of(mesh, group);
    const tki_coordinates own = tki_coordinates_of(mesh, mesh->world.rank);
    tk_place *place = &mesh->places[group];
    place->size = extent.tensor * (extent.high / extent.low) * extent.pipeline;
    place->rank = 0;
    int lowest_member = mesh->world.rank; /* All members find the same, so it serves as the split's color. */
    for (int rank = mesh->world.rank - 1; rank >= 0; rank--) {
        if (!tki_in_same_group(extent, own, tki_coordinates_of(mesh, rank))) continue;
        place->rank++;
        lowest_member = rank;
    }

    const int owner = tki_first_equal_group(mesh, group);
    mesh->comms[group] = &mesh->own_comms[owner];
    if (owner != group) return;

    tki_comm *comm = &mesh->own_comms[group];
    if (group != TK_GROUP_WORLD) tki_split_world(tki_world_channel(mesh), &comm->channel, *place, lowest_member);
    if (place->size > 1 && tki_mesh_needs_rounds(mesh)) tki_use_rounds(comm, &mesh->side.channel, lowest_member);
}

/* Stores a checked layout, with copies of the caller's placement and partition. */
static bool tki_mesh_keep_layout(tki_env *env, tki_mesh *mesh, tk_layout layout) {
    if (layout.partition) {
        const int64_t bytes = (int64_t)sizeof(int) * layout.pipeline * layout.virtual_stages;
        mesh->partition = (int *)tki_alloc_raw(env, bytes, "the pipeline");
        if (!mesh->partition) return false;
        memcpy(mesh->partition, layout.partition, (size_t)bytes);
        layout.partition = mesh->partition;
    }
    snprintf(mesh->placement, sizeof mesh->placement, "%s", layout.placement);
    layout.placement = mesh->placement;
    mesh->layout = layout;
    return true;
}

void tki_mesh_arrange(tki_mesh *mesh, tk_layout layout) {
    tki_env *env = mesh->pool->device->env;
    if (env->failed) return;
    if (layout.tensor == 0) layout.tensor = 1;
    if (layout.context == 0) layout.context = 1;
    if (layout.expert == 0) layout.expert = 1;
    if (layout.offload_horizon == 0) layout.offload_horizon = 1;
    if (layout.bucket_bytes == 0) layout.bucket_bytes = TKI_DEFAULT_BUCKET_BYTES;
    if (!layout.placement) layout.placement = "PDT";
    if (!tki_settle_pipeline(env, &layout)) return;
    if (!tki_check_layout(env, &layout, mesh->world.size)) return;
    if (!tki_mesh_keep_layout(env, mesh, layout)) return;

    if (layout.shard_degree == 0) mesh->layout.shard_degree = layout.zero_stage ? tki_middle_size(mesh) : 1;
    /* An option that has no other rank to work with is turned off, so that later code has one case less. */
    if (mesh->layout.shard_degree == 1) mesh->layout.zero_stage = 0;
    if (layout.tensor == 1) mesh->layout.sequence_parallel = false;
    tki_make_group(mesh, TK_GROUP_WORLD);
}

void tki_mesh_divide(tki_mesh *mesh) {
    const tki_env *env = mesh->pool->device->env;
    for (int group = 0; group < TKI_GROUPS && !env->failed; group++)
        if (group != TK_GROUP_WORLD) tki_make_group(mesh, group);
}

/* ---- Using and closing the mesh ---- */

static void tki_poll_channel(tki_channel *channel) {
    if (!channel->transport || !channel->transport->poll) return;
    if (!channel->device->env->failed && !tki_is_inherited(channel)) channel->transport->poll(channel);
}

void tki_mesh_poll(tki_mesh *mesh) {
    tki_poll_channel(tki_world_channel(mesh));
    tki_poll_channel(&mesh->side.channel);
}

void tki_mesh_drain(tki_mesh *mesh) {
    for (int group = 0; group < TKI_GROUPS; group++) tki_drain(mesh->comms[group]);
}

void tki_mesh_close(tki_mesh *mesh) {
    tki_env *env = mesh->pool->device->env;
    /* Closing frees device memory and waits for the other ranks, so it must not begin while they still exchange. */
    if (tki_mesh_needs_rounds(mesh)) tki_team_leave_rounds(&mesh->side.channel);
    for (int group = TKI_GROUPS - 1; group >= 0; group--) tki_comm_close(&mesh->own_comms[group]);
    tki_comm_close(&mesh->side);
    env->on_failure = NULL;
    tki_free(env, mesh->gathered);
    tki_free(env, mesh->partition);
}
