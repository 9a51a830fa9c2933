/* The mesh arranges the ranks in a grid, and makes a communicator for each kind of group, like Megatron's
 * parallel_state. Every rank derives the same groups from the layout alone. Groups of the same ranks share one
 * communicator, and a group of one rank has no transport. */
#pragma once
#include "base/launcher.h"
#include "comm/comm.h"
#include "device/pool.h"

/* BEGIN PUBLIC */
/* The ranks form a grid with three axes: tensor, middle and pipeline. Ranks that differ only on the middle axis work on
 * the same part of the model. That axis is factored in three separate ways: as context x data, as expert x the rest,
 * and as shard x replica. In each, the first factor varies fastest. */
typedef enum tk_group {
    TK_GROUP_WORLD,   /* all ranks */
    TK_GROUP_TENSOR,  /* Each computes a part of every layer. */
    TK_GROUP_CONTEXT, /* Each takes a share of every sample's positions. */
    TK_GROUP_DATA,    /* Each takes a share of the batch. */
    TK_GROUP_EXPERT,  /* Each holds a share of a mixture's experts. */
    TK_GROUP_SHARD,   /* Each keeps a slice of every parameter's state. */
    TK_GROUP_REPLICA, /* All keep the same slice. */
    TK_GROUP_PIPELINE /* Each runs a share of the outermost blocks. */
} tk_group;

/* How the ranks share the work. Every layout gives one process's numbers, up to rounding, unless an op says that it
 * looks at padding or at the rest of its micro-batch. */
typedef struct tk_layout {
    /* The sizes of the groups of these names. Each is 1 by default, and the ranks left over are data-parallel. */
    int tensor;
    int context;
    int expert;
    int pipeline;
    /* The order of the grid's axes from the slowest to the fastest: P for pipeline, D for the middle and T for tensor.
     * The default is "PDT", as in Megatron. */
    const char *placement;
    bool sequence_parallel; /* The tensor group divides the tokens wherever it does not divide the channels. */
    int zero_stage;         /* 1 shards master weights and optimizer state, 2 gradients too, and 3 weights too. */
    int shard_degree;       /* The number of ranks among which ZeRO shards. The default is the whole middle axis. */
    int64_t bucket_bytes;   /* Gradients are summed once this many bytes of them are ready. The default is 25 MiB. */

    /* A pipeline divides the blocks into chunks, this many for each stage. Chunk c runs on stage c mod pipeline. */
    int virtual_stages;
    /* The number of blocks in each chunk. Only the first may have none. By default the chunks are equal, and the last
     * ones take one more block each if some are left over. */
    const int *partition;
    bool balanced; /* In place of a partition, this evens out the chunks' FLOPs, counting those of the head. */
    /* The most micro-batches that may wait for their backward pass. The default is enough to fill the pipeline. */
    int active_micro_batches;

    bool context_gathers; /* Attention gathers all keys and values, rather than passing them round a ring. */
    bool shuffle_tokens;  /* In training, the expert group deals its tokens out among itself before they are routed. */

    /* Offloading keeps things in pinned host memory. It changes no bit of a result. */
    bool offload_activations; /* Offloads what the backward pass needs. */
    int offload_horizon;      /* The backward pass fetches that this many blocks ahead. The default is 1. */
    bool offload_optimizer;   /* Offloads master weights and moments. */
    bool offload_weights;     /* Offloads the weights, which are then fetched a block at a time, as at ZeRO stage 3. */

    /* The type in which the ranks sum their gradients, like FSDP's reduce_dtype: TK_F32, the default, or TK_BF16, which
     * sends half the bytes and rounds each rank's term and the sum. A rank's own passes always accumulate in fp32, and
     * the stages of a pipeline always sum a tied parameter in fp32. */
    tk_type reduce_type;
} tk_layout;

/* A rank's number in a group, and the group's size. A group's ranks are in the world's order. */
typedef struct tk_place {
    int rank, size;
} tk_place;
/* END PUBLIC */

/* The private groups, which are numbered after those of tk_group. */
enum {
    /* replica x tensor: they hold the same slice of a parameter that tensor parallelism does not split */
    TKI_GROUP_COPIES = TK_GROUP_PIPELINE + 1,
    TKI_GROUP_EXPERT_SHARD,   /* the shard group among the ranks that have the same experts */
    TKI_GROUP_EXPERT_REPLICA, /* the replica group among them */
    TKI_GROUPS
};

enum { TKI_MOST_STAGES = 64, TKI_MOST_VIRTUAL_STAGES = 1024 };

typedef struct tki_mesh {
    tki_pool *pool;
    tk_world world;
    tk_layout layout;  /* with its defaults filled in; shard_degree is 1 at stage 0 */
    char placement[4]; /* the copy that layout.placement points to */
    int *partition;    /* likewise */
    tk_place places[TKI_GROUPS];
    tki_comm *comms[TKI_GROUPS]; /* Each points into own_comms. Groups of the same ranks share one. */
    tki_comm own_comms[TKI_GROUPS];
    tki_comm side;  /* the host's connection, while a device's transport opens or for rounds and failures */
    char *gathered; /* the result of tki_gather */
    int64_t gathered_capacity;
} tki_mesh;

static inline tki_channel *tki_world_channel(tki_mesh *mesh) { return &mesh->own_comms[TK_GROUP_WORLD].channel; }

/* Fills in the defaults of a layout's pipeline, and checks it. */
TKI_API bool tki_settle_pipeline(tki_env *env, tk_layout *layout);
/* Checks the layout against the world, whose channel is open, and makes the world's group. */
TKI_API void tki_mesh_arrange(tki_mesh *mesh, tk_layout layout);
/* Makes the other groups. The ranks have to agree on the layout first. */
TKI_API void tki_mesh_divide(tki_mesh *mesh);
/* Whether this is the first of the ranks that hold the same part of something. `split` has the bit 1 << group for each
 * group whose ranks hold different parts. */
TKI_API bool tki_is_first_copy(const tki_mesh *mesh, unsigned split);
/* Moves exchanges along, and learns of a failure of another rank. It does not block. */
TKI_API void tki_mesh_poll(tki_mesh *mesh);
/* Waits for every exchange. */
TKI_API void tki_mesh_drain(tki_mesh *mesh);
TKI_API void tki_mesh_close(tki_mesh *mesh);
