/* The layout of ranks, and the groups that it makes. */
#pragma once
#include "base/launcher.h"
#include "comm/comm.h"
#include "device/pool.h"

/* BEGIN PUBLIC */
/* The ranks form a grid of tensor x middle x pipeline. Those of the middle hold the same weights, and they are divided
 * in three ways: into context x data, into expert x the rest, and into shard x replica, with the first the fastest. */
typedef enum tk_group {
    TK_GROUP_WORLD,
    TK_GROUP_TENSOR,
    TK_GROUP_CONTEXT,
    TK_GROUP_DATA, /* each takes a share of the batch */
    TK_GROUP_EXPERT,
    TK_GROUP_SHARD,   /* each keeps a slice of every parameter's state */
    TK_GROUP_REPLICA, /* they keep the same slice */
    TK_GROUP_PIPELINE
} tk_group;

/* How the ranks share the work. Every layout gives one process's numbers, up to rounding, unless an op says that it
 * looks at padding or at the rest of its micro-batch. */
typedef struct tk_layout {
    int tensor; /* the sizes of those groups, by default 1; the ranks left over are data-parallel */
    int context, expert,
        pipeline; /* these divide each sample's positions, a mixture's experts, and the outermost blocks */
    /* P, D and T, for pipeline, middle and tensor, from the slowest to the fastest. Default: "PDT", as in Megatron. */
    const char *placement;
    bool sequence_parallel; /* the tensor group divides the tokens wherever it does not divide the channels */
    int zero_stage;         /* 1 shards masters and optimizer state, 2 gradients too, and 3 weights too, */
    int shard_degree;       /* among this many ranks; default: the whole middle */
    int64_t bucket_bytes;   /* gradients are summed once this many are ready; default 25 MiB */

    int virtual_stages;   /* chunks of blocks for each stage of a pipeline; chunk c is on stage c mod pipeline */
    const int *partition; /* the blocks of each chunk, of which the first may have none. By default they are equal, */
    bool balanced;        /* with one more for the last chunks; this evens out their FLOPs, the head's among them */
    int active_micro_batches; /* the most that wait for their backward pass; by default, enough to fill the pipeline */

    bool context_gathers; /* attention gathers all keys and values, rather than passing them round a ring */
    bool shuffle_tokens;  /* in training, the expert group deals its tokens out among itself before they are routed */

    /* These keep things in pinned host memory, and change no bit of a result. */
    bool offload_activations; /* what the backward pass needs, */
    int offload_horizon;      /* which it fetches this many blocks ahead; default 1 */
    bool offload_optimizer;   /* masters and moments */
    bool offload_weights;     /* which are then brought a block at a time, as at ZeRO stage 3 */
} tk_layout;

/* A rank's number in a group, whose ranks are in the world's order. */
typedef struct tk_place {
    int rank, size;
} tk_place;
/* END PUBLIC */

enum {
    TKI_GROUP_COPIES =
        TK_GROUP_PIPELINE + 1, /* replica x tensor: they hold the same slice of a parameter with no cut */
    TKI_GROUP_EXPERT_SHARD,    /* shard and replica among the ranks that have the same experts */
    TKI_GROUP_EXPERT_REPLICA,
    TKI_GROUPS
};

enum { TKI_MOST_STAGES = 64, TKI_MOST_VIRTUAL_STAGES = 1024 };

typedef struct tki_mesh {
    tki_pool *pool;
    tk_world world;
    tk_layout layout; /* with its defaults filled in; shard_degree is 1 at stage 0 */
    char placement[4];
    int *partition;
    tk_place places[TKI_GROUPS];
    tki_comm *comms[TKI_GROUPS]; /* groups of the same ranks share one */
    tki_comm own_comms[TKI_GROUPS];
    tki_comm side;  /* the host's connection, while a device's transport opens or to hear of failures */
    char *gathered; /* by tki_gather */
    int64_t gathered_capacity;
} tki_mesh;

/* Fills in the defaults of a layout's pipeline, and checks it. */
TKI_API bool tki_settle_pipeline(tki_env *env, tk_layout *layout);
/* Checks the layout against the world, whose channel is open, and makes the world's group. */
TKI_API void tki_mesh_arrange(tki_mesh *mesh, tk_layout layout);
/* Makes the other groups. The ranks have to agree on the layout first. */
TKI_API void tki_mesh_divide(tki_mesh *mesh);
/* Whether this is the first of the ranks that hold the same part of something. `split` has the bit 1 << group for each
 * group whose ranks hold different parts. */
TKI_API bool tki_is_first_copy(const tki_mesh *mesh, unsigned split);
TKI_API void tki_mesh_poll(tki_mesh *mesh);
/* Waits for every exchange. */
TKI_API void tki_mesh_drain(tki_mesh *mesh);
TKI_API void tki_mesh_close(tki_mesh *mesh);
