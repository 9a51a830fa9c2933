/* The record behind a tensor's handle. Each concern that has a say in a value has a small struct of its own here.
 * tensor.h makes, shares and frees these records. */
#pragma once
#include "context/context.h"

/* BEGIN PUBLIC */
/* A handle to a tensor, whose elements never change. An id of 0 is no tensor, which is what a failed op returns.
 * A handle made in a block lasts until the block returns, and any other until tk_drop. Using it later is an error. */
typedef struct tk_tensor {
    uint64_t id;
} tk_tensor;

/* The most inputs, and the most outputs, that tk_op and tk_check_gradients take. */
#define TK_MAX_OPERANDS 8

/* Activations are [sample, position, channel...]. */
typedef struct tk_shape {
    int rank;
    int64_t size[TK_MAX_RANK];
} tk_shape;
/* END PUBLIC */

enum { TKI_MOST_PIECES = 3, TKI_TOKENS = -1 };

/* How tensor parallelism splits a tensor along one axis. The axis consists of one or more *pieces* end to end, such as
 * q, k and v, and each rank holds an equal *share* of each piece. With 2 ranks, [q0 q1 k0 k1 v0 v1] is held as
 * [q0 k0 v0] and [q1 k1 v1]. What a share has past its piece's end is padding, whose gradient is 0. */
typedef struct tki_tensor_split {
    int ranks; /* 0 if it is not split, so that every rank has all of it */
    int rank;  /* this one */
    int axis;  /* TKI_TOKENS is all axes but the last, as one: the split of sequence parallelism */
    tk_shape whole;
    int64_t pieces[TKI_MOST_PIECES]; /* the length of each; 0 for those that are not used */
    int64_t shares[TKI_MOST_PIECES]; /* the length of one rank's share of each */
} tki_tensor_split;

struct tki_value;

/* How a parameter's value gets at memory that is there only while it is needed. params/ fills it. */
typedef struct tki_param_provider {
    void (*data)(tk_context *tk, struct tki_value *x);     /* optional: gives it its data again, if that has gone */
    void (*gradient)(tk_context *tk, struct tki_value *x); /* before each write: points its gradient at the place */
    const struct tki_scaling *scalings;                    /* if it is trained in FP8 */
} tki_param_provider;

enum { TKI_RECIPE_OPERANDS = 4 };

/* How to compute a *deferred* value, which has no data because its kernel has not run yet. In FP8, the next op is often
 * a product that needs only the value's FP8 forms, and the kernel can write those instead. So the op that makes such a
 * value leaves the choice to the op that reads it. Either way gives the same bits. A teacher's logits are deferred too,
 * since its student needs only a chunk of them at a time. */
typedef struct tki_recipe {
    /* Runs the kernel. It writes to `fp8` if that is given, and otherwise to x's data. */
    void (*run)(tk_context *tk, struct tki_value *x, const tki_fp8_output *fp8);
    bool writes_fp8;                                 /* If not, `fp8` is never given. */
    struct tki_value *operands[TKI_RECIPE_OPERANDS]; /* what the kernel's arguments point into, retained; or NULL */
    union {
        tki_norm_args norm;
        tki_gate_args gate;
        float cap; /* of logits */
    } args;
} tki_recipe;

/* What keeps a value's data alive: a span of its own, or another value. With neither, the memory is someone else's. */
typedef struct tki_value_memory {
    tki_span *span;
    struct tki_value *base;             /* the value whose memory it shares, retained */
    int64_t base_offset;                /* bytes from the base's data to its own */
    struct tki_offload_record *offload; /* NULL unless parallel/offload.c, which owns it, has visited the value */
    tki_recipe *recipe;                 /* NULL unless the value is deferred */
} tki_value_memory;

/* A tape may need a value's record, to reach the gradient, for longer than it needs the data. So each has a count. */
typedef struct tki_ref_counts {
    int64_t record; /* all users */
    int64_t data;   /* those among them that use the data */
} tki_ref_counts;

/* What only the value of a parameter has. */
typedef struct tki_value_param {
    tki_param_provider *provider;
    int64_t padded_rows; /* of a vocabulary's table, whose data and gradient go on with rows of zeros */
    bool skips_gradient; /* another rank adds the same gradient to this parameter, so this one adds none */
} tki_value_param;

typedef struct tki_id_range {
    int32_t lowest, highest; /* of the ids other than TK_IGNORE */
    bool has_ignored;
} tki_id_range;

/* What the host knows of a value's elements with no look at device memory. */
typedef struct tki_known_contents {
    bool tokenless; /* it was made of parameters and constants alone */
    bool constant;  /* it is the one number below */
    float number;
    tki_id_range ids;
    int32_t *targets; /* optional: a copy of ids among which some are TK_IGNORE, freed with the record */
} tki_known_contents;

/* Where in a model's pass a value was made. Each is 0 if there is none. */
typedef struct tki_value_origin {
    int chunk;                /* of the pipeline, from 1 */
    uint64_t recompute_group; /* the run of recomputed blocks that can make its data again */
} tki_value_origin;

/* Views of one tensor, such as q, k and v, have their gradients written side by side into one buffer. */
typedef struct tki_packed_gradient {
    struct tki_value *buffer; /* a reference to its record; NULL for a value whose gradient stands alone */
    int64_t column;           /* where this value's gradient starts in it */
} tki_packed_gradient;

/* An op that writes a gradient may attach a by-product of it, for the op that will read it. The attachment goes
 * wherever the gradient is shared, and any write to the gradient, or to a part of it, drops it. Only ops know what it
 * means. */
typedef struct tki_attachment {
    bool requested;          /* on a value: the op that made it could use an attachment on its gradient */
    struct tki_value *value; /* on a gradient: the attachment, retained, or NULL */
} tki_attachment;

/* What a handle refers to. */
typedef struct tki_value {
    tk_shape shape; /* of this rank's part */
    tki_tensor_split split;
    tk_type type;
    void *data;
    int64_t run, stride; /* a view's elements lie in runs of `run`, `stride` apart; both are 0 if it is dense */

    bool needs_gradient;
    bool leaf;                  /* its gradient outlives the backward pass */
    bool terminal;              /* a loss: its gradient has been formed already */
    struct tki_value *gradient; /* NULL until something flows back */
    tki_packed_gradient packed;
    tki_attachment attachment;

    tki_value_memory memory;
    tki_ref_counts refs;
    tki_value_param param;
    tki_known_contents known;
    tki_value_origin origin;
} tki_value;
