/* Tapes, and the flow of gradients back along them.
 *
 * An op computes its result at once, and appends a *node* to the open tape. The node has an *edge* to each operand. An
 * edge always keeps the operand's record, to reach its gradient, but keeps its data only if the op *saves* it. The
 * backward pass takes the nodes off the tape, latest first. It runs each one's backward rule, which adds to the inputs'
 * gradients, and frees what the node held, so memory is returned as the pass goes.
 *
 * Gradients are copied on write: one that passes through an op unchanged, as along a residual, is shared. So a rule
 * writes to a gradient only through tki_gradient_view or tki_add_gradient. It takes data pointers from its edges and
 * never from its state, because offload and ZeRO-3 bring data back at another address. */
#pragma once
#include "autograd/dropout_uses.h"
#include "autograd/sequences.h"

/* BEGIN PUBLIC */
/* A record of ops, to be run backward. tk_forward_backward makes its own; these calls are for other schedules. */
typedef struct tk_tape tk_tape;

typedef struct tk_tape_desc {
    int64_t iteration;    /* Dropout masks depend on it. */
    int64_t first_sample; /* The place of the first sample in the global batch. Dropout masks depend on that too. */
    double loss_weight;   /* For a program that applies the loss scale itself: the factor on each target's loss, with
                             that scale in it. 0 means that none is given; for a weight of 0, see tk_record_weighted. */
    bool last; /* No other tape of the step runs backward later, so ranks may sum each gradient once it is whole. */
} tk_tape_desc;

/* Opens a tape. Ops are recorded on it, with dropout on, until the next tk_record or tk_record_end, or until it is
 * freed. Any number of tapes can wait for their backward pass, but a model's weights cannot change while one that ran
 * the model does. None of these calls may be made in a block.
 * With no loss_weight, each target's loss has the weight 1, and the tape uses no loss scale in any precision. */
TK_API tk_tape *tk_record(tk_context *tk, tk_tape_desc desc);
/* The same for a tape on which each target's loss is multiplied by `weight`, which may be 0 or negative: an advantage,
 * or 1 / the global batch's targets. `desc` gives no loss_weight. The tape applies the model's loss scale, as
 * tk_forward_backward does. Unless that is 1, gradients cannot enter by tk_backward or leave by the model's inputs. */
TK_API tk_tape *tk_record_weighted(tk_context *tk, tk_tape_desc desc, double weight);
/* Stops recording. The tape stays, for tk_backward or tk_tape_free. */
TK_API void tk_record_end(tk_context *tk);
/* Runs the tape backward from each tk_head on it and, unless both are no tensor, from `output` with the incoming
 * `gradient`. Adds to the gradients of parameters and of tk_tensor_new's tensors. Always frees the tape. */
TK_API void tk_backward(tk_tape *tape, tk_tensor output, tk_tensor gradient);
/* Frees a tape without running it. If a tk_head on it has added to its weight's gradient already, tk_step is an
 * error until tk_zero_gradients. */
TK_API void tk_tape_free(tk_tape *tape);
/* A new handle to the gradient so far of a tensor that was made with needs_gradient; zeros if nothing reached it. */
TK_API tk_tensor tk_gradient_of(tk_context *tk, tk_tensor x);
/* END PUBLIC */

typedef struct tki_edge {
    tki_value *value;   /* NULL for an absent operand */
    bool saved;         /* the backward pass reads its data, which the edge retains */
    bool fetched_again; /* instead: it is a sharded parameter, whose data is gathered again for the backward pass */
} tki_edge;

/* One op on a tape. Its edges and its state follow it in the same record. */
typedef struct tki_node {
    struct tki_node *earlier;
    const struct tki_op *op;
    const char *name;
    tki_frame *frame;
    tki_sequences *sequences; /* of its pass, which an earlier node keeps alive; the scope has them during its rule */
    int input_count, output_count, extra_count;
    tki_edge *inputs, *outputs, *extras; /* one array, in this order */
    void *state;                         /* whatever else the backward rule needs */
} tki_node;

/* A kind of node. */
typedef struct tki_op {
    void (*backward)(tk_context *tk, tki_node *node); /* runs if an output has a gradient, or if `always` */
    void (*dispose)(tk_context *tk,
                    tki_node *node); /* optional: runs when the node is freed, even if `backward` has not */
    bool always;
} tki_op;

/* Who puts a model's loss scale into the gradients of a tape. */
typedef enum tki_tape_scaling { TKI_NOT_SCALED, TKI_SCALED_BY_CALLER, TKI_SCALED_BY_KIT } tki_tape_scaling;

struct tk_tape {
    tk_context *tk;
    tk_tape_desc desc; /* its loss_weight is the whole factor that the losses apply, even if that is 0 */
    tki_tape_scaling scaling;
    double weight;      /* tk_record_weighted's, before a model's loss scale */
    bool carries_scale; /* the kit has put in a scale other than 1 */
    tki_dropout_uses dropouts;
    tki_node *latest;
    int64_t serial; /* among the context's tapes, from 1 */
};

typedef struct tki_node_desc {
    const tki_op *op;
    const char *name;
    tki_value *const *inputs, *const *outputs;
    int input_count, output_count;
    int extra_count;    /* values of the op's own making that it will save */
    size_t state_bytes; /* of node->state, which starts as zeros */
} tki_node_desc;

/* Marks the outputs as needing gradients if an input does and a tape is open. Returns the new node, or NULL if there
 * is nothing to record. */
TKI_API tki_node *tki_record(tk_context *tk, tki_node_desc desc);
/* Appends a node to the open tape, whatever its inputs need. */
TKI_API tki_node *tki_append(tk_context *tk, tki_node_desc desc);
/* Appends a node with no operands, whose op is `always`, to act at this point of the backward pass. */
TKI_API tki_node *tki_append_marker(tk_context *tk, const tki_op *op, const char *name, size_t state_bytes);
/* Makes the open tape, if there is one, keep a description alive for the nodes that follow. */
TKI_API void tki_keep_sequences(tk_context *tk, tki_sequences *sequences);
/* Keeps an edge's data until the node has run. */
TKI_API void tki_save(tki_edge *edge);
/* Saves a value that is neither an input nor an output, such as a norm's statistics. */
TKI_API void tki_save_extra(tki_node *node, int index, tki_value *x);
/* Gives the parameters among the node's inputs their data again, until the stack is unwound. */
TKI_API void tki_fetch_param_inputs(tk_context *tk, tki_node *node);

static inline bool tki_wants_gradient(const tki_value *x) { return x && x->needs_gradient; }

/* Where a kernel is to put x's gradient, as rows of `columns`; absent if x needs none. */
TKI_API tki_view tki_gradient_view(tk_context *tk, tki_value *x, int64_t columns);
/* Adds a finished gradient to x's. It is shared if it is the first, and copied only if it has to change.
 * It may be deferred only if it is all of x's gradient, and the rule that will read it expects that. */
TKI_API void tki_add_gradient(tk_context *tk, tki_value *x, tki_value *gradient);

/* Shows a result, and later its gradient, to the model's observer, if it has a name. */
TKI_API void tki_publish(tk_context *tk, const char *name, tki_value *result);
/* Ends an op or a block: unwinds to the mark, publishes the result, and returns its handle. */
TKI_API tk_tensor tki_finish_op(tk_context *tk, int64_t mark, const char *name, tki_value *result);

TKI_API tk_tape *tki_tape_new(tk_context *tk, tk_tape_desc desc);
/* Runs the nodes, latest first, freeing each as it goes. */
TKI_API void tki_tape_run(tk_tape *tape);
/* Whether no error is set and no block is running; if one is, it sets an error that names `call`. */
TKI_API bool tki_outside_blocks(tk_context *tk, const char *call);
