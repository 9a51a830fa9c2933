/* Pipeline parallelism: dividing a model's pass among the stages. train/actions.h has the schedule.
 *
 * Consecutive outermost blocks form *chunks*, and chunk c belongs to stage c % stages. With virtual stages, each stage
 * has several. Every stage runs the model's whole forward function, so a model needs no code for pipelines. But outside
 * the chunk that a stage computes, its device is the shape-only one: values have no memory and nothing is recorded.
 * That is also how a stage knows the shapes of what it is to receive.
 *
 * The *boundary* between two chunks is the inputs of the later chunk's first block. No other value may cross it. */
#pragma once
#include "parallel/split.h"

enum { TKI_MOST_BOUNDARY_VALUES = 8 };

/* The values at one end of a chunk. */
typedef struct tki_boundary {
    int count;
    tki_value *records[TKI_MOST_BOUNDARY_VALUES];   /* the values that the tape knows; references to their records */
    tki_value *data[TKI_MOST_BOUNDARY_VALUES];      /* the same as dense values, retained until they have been sent */
    tki_value *gradients[TKI_MOST_BOUNDARY_VALUES]; /* that are being sent or received, retained */
} tki_boundary;

/* What a block of one output returned when it last ran on shapes only. For like inputs it need not run again. */
typedef struct tki_known_output {
    uint64_t key; /* a hash of the pass's size, and the inputs' types, shapes and splits; 0 if nothing is known */
    tk_shape shape;
    tki_tensor_split split;
    tk_type type;
    bool tokenless;
} tki_known_output;

/* What a pass may compute, other than the one chunk that training's schedule names. */
enum {
    TKI_EVERY_CHUNK = -1, /* each of this stage's in turn, with blocking exchanges, as in evaluation */
    TKI_NO_CHUNK = -2     /* nothing: the whole pass is on shapes only */
};

typedef struct tki_stages {
    int chunks;                      /* 0 if there is no pipeline */
    int64_t *first_blocks;           /* [chunks + 1]: the block that starts each chunk, and then the number of blocks */
    tki_known_output *known_outputs; /* [blocks] */
    int computed;                    /* the chunk that passes compute, TKI_EVERY_CHUNK or TKI_NO_CHUNK */

    /* These are set while one chunk is computed. The pass then only fills in the chunk's two boundaries, and its caller
     * exchanges them. The pass calls receive_inputs as it enters the chunk, to have the data of `in` filled. */
    tki_boundary *in, *out;
    void (*receive_inputs)(void *user);
    void *user;

    tki_device shapes_device; /* the context's device outside the chunks that are computed */
    tki_device *real_device;
} tki_stages;

/* Divides the blocks into chunks as the layout says. costs[i] is the work before block i, and costs[blocks] is all. */
TKI_API void tki_divide_stages(tk_context *tk, tki_stages *stages, const double *costs, int64_t blocks);
/* Has the frame's passes follow the stages from now on. */
TKI_API void tki_install_stages(tki_frame *frame, tki_stages *stages);
TKI_API void tki_stages_close(tk_context *tk, tki_stages *stages);

/* Posts a dense value's send to, or receive from, the stage that has `chunk`. Returns its ticket, or 0 if x is NULL. */
TKI_API int64_t tki_post_to_stage(tk_context *tk, tk_exchange_kind kind, const tki_value *x, int chunk);
/* Releases all that a boundary holds, and empties it. */
TKI_API void tki_boundary_close(tk_context *tk, tki_boundary *boundary);
