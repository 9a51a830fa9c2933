/* Sets of named parameters, and how ranks divide them.
 *
 * A parameter is divided in three steps:
 *   1. A rank *holds* a range of its elements: all, or some of the experts, or none if only other stages use it.
 *   2. The tensor group may split that. What is left is the rank's *part*, which its ops see.
 *   3. ZeRO divides the part into equal *slices* over the shard group. A rank keeps master weights and optimizer state
 *      for its own slice, and updates only that. Other ranks that have the same slice hold *copies*.
 * With one rank, the slice is the whole parameter. Optimizers, norms and checkpoints see only slices.
 *
 *     ZeRO stage   weights                          gradients
 *     0            the part                         the part
 *     1            the part                         the part, reduce-scattered once a step
 *     2            the part                         the slice; a unit's part exists only around its backward pass
 *     3            the slice, gathered on demand    as at stage 2
 *
 * storage.h lays out the memory, units.h gathers weights, and reduce.h sums gradients. */
#pragma once
#include "ops/block_diagonal.h"
#include "ops/product.h"
#include "parallel/split.h"
#include "params/scaler.h"

/* BEGIN PUBLIC */
/* A set of named parameters with their gradients: a model's (tk_params_of), or buffers of your own.
 * Calls that take a pattern match it against whole names: * is any run of characters, dots too, ? is any one, and |
 * separates choices, as in "*.up.*|*.down.*". A choice that matches nothing is an error. */
typedef struct tk_params tk_params;

/* Only TK_ROLE_WEIGHT is decayed by default. */
typedef enum tk_role { TK_ROLE_WEIGHT, TK_ROLE_BIAS, TK_ROLE_GAIN } tk_role;

/* Frees a set that tk_params_wrap made, before tk_close would. It is an error while an optimizer uses it. */
TK_API void tk_params_free(tk_params *params);

typedef struct tk_param_info {
    const char *name; /* lives as long as the set; NULL past the last parameter */
    tk_shape shape;
    int64_t count;
    tk_role role;
    bool frozen;
} tk_param_info;

/* Parameter number `index`, from 0 and in the order of first use. */
TK_API tk_param_info tk_param_at(const tk_params *params, int64_t index);
/* The number of elements on all ranks, with copies and tied tensors counted once and padding never. */
TK_API int64_t tk_weight_count(const tk_params *params);

/* Stops training the matching parameters, for good. Done before the first tk_adam and the first backward pass, it
 * saves their gradients' and their optimizer state's memory too. */
TK_API void tk_freeze(tk_params *params, const char *pattern);

/* The set's gradients are taken to carry this scaler's scale. tk_forward_backward and tk_record_weighted put it in.
 * Norms, clipping and tk_step allow for it, and tk_step updates the scaler. They also know that the gradients of a
 * tk_record tape with no loss_weight carry no scale. With buffers of your own, multiply your loss by the scale.
 * A model in fp16 starts with tk_dynamic_scaler(), and any other set with tk_static_scaler(1). */
TK_API tk_scaler tk_scaler_of(const tk_params *params);
TK_API void tk_set_scaler(tk_params *params, tk_scaler scaler);
/* END PUBLIC */

/* Where a segment of the caller's lies among those of the other ranks. The fields are those of tk_segment. */
typedef struct tki_segment_place {
    unsigned split;
    int64_t whole_count; /* 0 if the caller has not said */
    int64_t first, rows;
} tki_segment_place;

/* The stored weights that a frozen parameter was loaded from. store/origin.h explains it. */
typedef struct tki_param_origin {
    uint64_t stamp; /* of their files; 0 if it was not loaded, or has been written since */
    uint64_t checksum;
} tki_param_origin;

typedef struct tki_param {
    tki_param_provider provider; /* It comes first, so that a value's provider can be cast to its parameter. */
    tk_params *owner;
    tk_param_info info;     /* of the whole */
    float mean, deviation;  /* of its initial values */
    bool uniform;           /* those are drawn uniformly, rather than from a normal distribution */
    bool in_product;        /* it is the weight of a matrix product within a block, so FP8 may apply */
    bool adapter;           /* it is one of LoRA's */
    bool vocabulary;        /* it has a row for each token */
    tki_output_parts parts; /* for an adapter: the parts of its linear, and which of them it serves */
    /* If it stacks several matrices, as q, k and v or the halves of a gated linear, the rows of each. Otherwise 0. */
    int64_t fused_rows[TKI_MOST_PIECES];
    tki_param_origin origin;

    /* This rank's part. */
    uint64_t stages; /* a bit for each pipeline stage that uses it */
    bool expert;     /* the expert group divides it */
    tk_range held;   /* elements of the whole, before the split */
    tki_tensor_split split;
    int64_t stored; /* elements of the part, with the padding that follows them */

    /* This rank's slice. */
    int shards;          /* the number of slices */
    int64_t slice_size;  /* elements of each slice, with padding */
    int64_t first;       /* where this one starts in the part */
    int64_t count;       /* its elements, without padding */
    tki_weights weights; /* its weights and their masters */
    union {
        float *gradients;        /* its gradients; NULL until they are needed */
        void *segment_gradients; /* the same for a segment, whose type may differ; see tki_gradients_of */
    };
    bool counted; /* of the ranks that have a copy of it, this one counts it in norms */

    /* A segment is its own whole and its own slice, and has these besides. */
    tk_type gradient_type;
    tki_segment_place place;

    /* Its place in its unit. */
    tki_block_position first_use; /* in the model's pass */
    bool tied;                    /* it is used at another position too */
    struct tki_unit *unit;
    int64_t offset;       /* in the unit's gathered weights */
    int64_t local_offset; /* in the unit's local gradients */
    bool stale;           /* the slices have changed since they were last gathered */
    bool scattered;       /* it takes part in the unit's latest reduce-scatter */
} tki_param;

/* How far the sum of a unit's gradients has got. An exchange counts as soon as it has started. */
typedef enum tki_gradient_state {
    TKI_GRADIENTS_ZERO,
    TKI_GRADIENTS_LOCAL,     /* this rank's passes have added terms that no other rank has seen */
    TKI_GRADIENTS_SCATTERED, /* those have been reduce-scattered into the slices of the shard group */
    TKI_GRADIENTS_SUMMED     /* the slices have been all-reduced over their copies */
} tki_gradient_state;

/* Experts have a shard group of their own, so one exchange of a unit may run on two communicators. */
typedef struct tki_shard_tickets {
    int64_t dense, experts;
} tki_shard_tickets;

/* Parameters that are gathered and summed together, like an FSDP unit: an outermost block's, those that are used
 * between two blocks, or a single tied one. */
typedef struct tki_unit {
    tki_param *first, *end; /* a range of the set's list */

    int64_t count;       /* elements of its gathered weights */
    tki_value *gathered; /* those, if they are gathered on demand; a reference to the record, whose data may be gone */
    tki_shard_tickets gather_tickets;
    tki_move_ticket upload_ticket; /* of the latest copy of its offloaded weights from the host */

    int64_t local_count; /* elements of its local gradients */
    tki_span *local;     /* those, from ZeRO stage 2 on: from the first write until their reduce-scatter has ended */
    tki_gradient_state state;
    bool all_reduce_due; /* it is to start once the reduce-scatter has ended */
    int64_t marked_tape; /* the serial number of the latest tape that has a marker for the unit */
} tki_unit;

/* A unit whose weights are kept gathered. */
typedef struct tki_kept_unit {
    tki_unit *unit;
    tki_value *memory; /* the unit's `gathered`, retained; NULL unless weights are gathered on demand */
} tki_kept_unit;

/* Which group of ranks holds the copies of a slice depends on the kind of the parameter. */
enum { TKI_COPIES_OF_EXPERTS, TKI_COPIES_OF_SPLIT, TKI_COPIES_OF_UNSPLIT, TKI_KINDS_OF_COPIES };

/* A run of adjacent slices that is being all-reduced in a 16-bit copy. */
typedef struct tki_narrowed_run {
    float *start;
    int64_t count;
    tki_span *copy;
    int64_t ticket; /* of its all-reduce */
} tki_narrowed_run;

/* Gradients whose all-reduce has yet to start. */
typedef struct tki_bucket {
    float *start;               /* of the latest run of adjacent slices, which may still grow */
    int64_t count;              /* its elements */
    int64_t bytes;              /* of that run and of the earlier ones, which have been posted */
    tki_narrowed_run *narrowed; /* the runs of this bucket and of the last whose sums have yet to be copied back */
    int64_t narrowed_count, narrowed_capacity;
    int64_t narrowed_started; /* how many of those, from the first, are the last bucket's */
} tki_bucket;

struct tk_params {
    tki_object object;
    tki_param *list;
    int64_t count, capacity;
    tki_names names;                         /* numbered as the list is */
    int64_t total;                           /* see tk_weight_count */
    tki_span *weights, *masters, *gradients; /* the flat buffers */
    tki_pool *weight_pool, *master_pool;     /* the device's, or with offload the host's */
    tki_span *totals;                        /* two tki_totals on the device, in which norms are summed */
    tk_scaler scaler;
    int64_t users; /* its model and its optimizers */
    bool wrapped;  /* it is made of the caller's segments, and has no model */

    /* Each of these is an object of the context, and is NULL until the set is first saved or resumed. */
    struct tki_catalog *catalog; /* store/catalog.c; only for segments, and it is freed with the set */
    struct tki_lineage *lineage; /* store/lineage.c; it outlives the set */

    /* What has happened to the gradients since they were zeroed. See passes.h. */
    bool has_batch;       /* a batch has been given */
    bool has_pass;        /* a pass has been recorded */
    bool unscaled;        /* they are a default tape's, and do not carry the loss scale */
    bool incomplete;      /* they lack a part of some pass */
    int64_t waiting;      /* passes whose backward pass has not ended, and other work on the gradients */
    int64_t wrote_early;  /* those passes whose forward pass has added to the gradients */
    int64_t writes;       /* to the gradients */
    int64_t whole_writes; /* that count when no pass was last in progress */

    /* The rest is a model's only. */
    uint64_t base_stamp;    /* The checkpoint that is being saved leaves out the parameters of this origin. */
    struct tki_fp8 *fp8;    /* optional; an object of its own */
    int zero_stage;         /* ZeRO's, from 0 to 3 */
    bool local;             /* gradients are not summed over the replicas, as the optimizer's rule does that */
    bool gathers_on_demand; /* weights are kept as slices, and are whole only while their unit is in use */
    tki_unit *units;
    int64_t unit_count;
    tki_kept_unit current, next; /* the unit in use, and the one that is being prefetched */

    tki_unit *scattering; /* the unit whose reduce-scatter is in flight, or NULL */
    tki_span *slices;     /* the buffer that it fills, followed by any 16-bit copies that it reads */
    tki_shard_tickets scatter_tickets;
    tki_bucket buckets[TKI_KINDS_OF_COPIES];
};

static inline int tki_shard_group(bool expert) { return expert ? (int)TKI_GROUP_EXPERT_SHARD : (int)TK_GROUP_SHARD; }

static inline int tki_kind_of_copies(const tki_param *param) {
    if (param->expert) return TKI_COPIES_OF_EXPERTS;
    return param->split.ranks ? TKI_COPIES_OF_SPLIT : TKI_COPIES_OF_UNSPLIT;
}

/* The ranks of a pipeline stage that hold the same slice. If it is not split, they span the tensor group. */
static inline int tki_group_of_copies(int kind) {
    switch (kind) {
    case TKI_COPIES_OF_EXPERTS: return (int)TKI_GROUP_EXPERT_REPLICA;
    case TKI_COPIES_OF_SPLIT: return (int)TK_GROUP_REPLICA;
    default: return (int)TKI_GROUP_COPIES;
    }
}

static inline tk_context *tki_params_context(const tk_params *params) { return params ? params->object.tk : NULL; }
/* The factor that the gradients carry. */
static inline double tki_gradient_scale(const tk_params *params) { return params->unscaled ? 1 : params->scaler.scale; }
/* The replicas whose gradients are kept apart; 1 if they are summed. */
static inline int tki_unsummed_replicas(const tk_params *params) {
    return params->local ? params->object.tk->mesh.places[TK_GROUP_REPLICA].size : 1;
}
static inline bool tki_is_trained(const tki_param *param) { return param->gradients && !param->info.frozen; }
static inline bool tki_came_from(const tki_param *param, uint64_t stamp) {
    return stamp && param->origin.stamp == stamp;
}
static inline bool tki_is_left_to_base(const tki_param *param) {
    return tki_came_from(param, param->owner->base_stamp);
}
/* The gradients of this rank's slice, in their type. A model's are always fp32, and a segment's may have 16 bits. */
static inline tki_view tki_gradients_of(const tki_param *param) {
    return tki_view_of(param->segment_gradients, param->gradient_type, 0);
}
static inline bool tki_stage_uses(const tki_param *param, int stage) { return (param->stages >> stage & 1) != 0; }
/* The first pipeline stage that uses the parameter. */
static inline int tki_first_stage(const tki_param *param) { return param->stages ? __builtin_ctzll(param->stages) : 0; }
/* Elements from the start of one tensor of a flat buffer to the next, which keeps any type at TKI_ALIGNMENT. */
static inline int64_t tki_flat_size(int64_t count) { return tki_round_up(count, TKI_ALIGNMENT / 2); }
/* The elements that a parameter takes in a flat buffer: its own slice if that is `sliced`, and otherwise all slices. */
static inline int64_t tki_room(const tki_param *param, bool sliced) {
    return tki_flat_size(param->slice_size * (sliced ? 1 : param->shards));
}
/* The weights of the whole part, which lie around the own slice unless they are gathered on demand. */
static inline void *tki_resident_weights(const tki_param *param) {
    return (char *)param->weights.data - param->first * tki_type_size(param->weights.type);
}

TKI_API tk_params *tki_params_new(tk_context *tk);
/* A new entry with no memory yet, or NULL. It stays valid until the next one is added. */
TKI_API tki_param *tki_params_add(tk_params *params, const char *name, tk_shape shape, tk_role role);
/* This rank's part of a parameter, before it is sliced. */
TKI_API tk_shape tki_held_shape(const tki_param *param);
/* Zeroes the gradients of this rank's slice. */
TKI_API void tki_zero_slice_gradients(const tki_param *param);
/* NULL, and no error, if there is none. */
TKI_API tki_param *tki_params_find(const tk_params *params, const char *name);
/* Whether some parameter matches; if none does, it sets an error that names `call`. */
TKI_API bool tki_params_match(const tk_params *params, const char *call, const char *pattern);
/* Whether a scaler's fields are valid; if not, it sets an error. */
TKI_API bool tki_check_scaler(tk_context *tk, tk_scaler scaler);
/* Zeroed memory from a pool, or NULL. */
TKI_API tki_span *tki_take_zeros(tki_pool *pool, int64_t count, int64_t size, tk_memory_kind kind);

/* Post, start and wait for a unit's exchanges, each over the shard group of its parameter. */
TKI_API void tki_post_to_shards(const tki_param *param, tki_shard_tickets *tickets, tk_exchange exchange);
TKI_API void tki_flush_shards(tk_context *tk);
TKI_API void tki_await_shards(tk_context *tk, tki_shard_tickets tickets);
