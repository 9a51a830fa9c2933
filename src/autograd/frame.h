/* The frame: what blocks and ops know of the model that is running. Each model has one, and the scope points to it
 * during that model's passes. */
#pragma once
#include "autograd/hooks.h"
#include "base/names.h"

/* BEGIN PUBLIC */
/* Which of a model's outermost blocks keep only their inputs, and run again in the backward pass. This trades about
 * a third more arithmetic for memory, and changes no bit of the result. */
typedef struct tk_recompute {
    int group; /* Only the inputs of each group of this many blocks are kept. 0 turns recomputation off. */
    int first; /* Only the first so many blocks of the model, or of each pipeline chunk, are recomputed. 0 is all. */
} tk_recompute;
/* END PUBLIC */

/* A place in a pass: inside an outermost block, or among the ops in front of it. */
typedef struct tki_block_position {
    int64_t block; /* the number of outermost blocks that have returned */
    bool inside_block;
} tki_block_position;

static inline bool tki_same_block_position(tki_block_position a, tki_block_position b) {
    return a.block == b.block && a.inside_block == b.inside_block;
}

/* Which blocks are to be recomputed, and how far the pass has got with them. */
typedef struct tki_recompute_state {
    tk_recompute plan;
    int64_t first_block;     /* of the pipeline's chunk, from which the plan counts */
    struct tki_node *latest; /* the node of the latest block of the open group, or NULL */
} tki_recompute_state;

/* What the kit has seen a model do. That decides whether its passes can be packed, and whether generation's cache can
 * serve it. No flag is ever cleared. */
typedef struct tki_habits {
    bool mixes_positions;  /* A token's result depends on other rows, or on its own row's number, in a way that the
                              description of the pass's sequences does not govern. Only passes with a loss count. */
    bool uncachable;       /* A position's result may depend on more than generation's cache keeps. */
    bool asks_shapes;      /* It has called tk_shape_of, so what it does may depend on its length. */
    bool has_sample_loss;  /* It has called tk_sample_loss. */
    bool has_added_head;   /* It has called tk_add_head, whose targets are not the batch's. */
    int64_t short_context; /* Unless this is 0, its RoPE changes in a batch that has a longer sequence. */
    uint64_t *trace;       /* optional: a hash of the ops that have run, and of their arguments */
} tki_habits;

enum { TKI_MOST_LOSS_TERMS = 8 };

/* The sums on the device to which passes add their losses. train/ zeroes and reads them. */
typedef struct tki_loss_totals {
    tki_span *memory;     /* 1 + TKI_MOST_LOSS_TERMS tki_totals: the loss, and then the auxiliary ones */
    tki_names term_names; /* of the auxiliary losses */
} tki_loss_totals;

/* What a frame's observer, such as a watch, is told of. */
typedef enum tki_event {
    TKI_SAW_OUTPUT,          /* a named op or block returned this value */
    TKI_SAW_OUTPUT_GRADIENT, /* this is the whole gradient of such a value */
    TKI_SAW_INPUT_GRADIENT   /* the op's backward pass wrote to this gradient */
} tki_event;

typedef struct tki_frame {
    struct tk_model *model;
    tki_block_position position;
    tki_recompute_state recompute;
    tki_habits habits;
    tki_loss_totals losses;
    bool in_fp8;         /* the model's linear layers are trained in FP8 */
    bool reuses_dropout; /* some dropout's name has been used twice on one tape */

    void (*observe)(struct tki_frame *frame, tki_event event, const char *name, tki_value *value); /* optional */
    void (*enter)(struct tki_frame *frame);   /* optional: called in front of each outermost block */
    const tki_pipeline_hooks *pipeline_hooks; /* NULL unless the model is divided into stages */
    struct tki_stages *stages;                /* their state */
} tki_frame;
