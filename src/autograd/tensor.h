/* Tensors: their handles, their memory and the scopes that free them.
 *
 * A caller has a handle (tk_tensor), and the kit works on the value behind it (value.h). Values are reference-counted,
 * and a new one starts with a single reference, from a handle on top of the context's stack. An op or a block takes a
 * *mark* of the stack as it starts and *unwinds* to the mark as it ends. That frees its temporaries, on the path of an
 * error too, and leaves only what something has retained. A handle carries a serial number, so a stale one is found. */
#pragma once
#include "autograd/frame.h"

/* BEGIN PUBLIC */
typedef struct tk_tensor_desc {
    tk_shape shape;
    const float *values; /* row-major; they are copied, and rounded to the context's precision */
    const int32_t *ids;  /* instead of values, for a TK_I32 tensor */
    bool needs_gradient; /* see tk_gradient_of */
    void *memory;        /* instead of either: device memory of yours in the context's precision, used in place */
} tk_tensor_desc;

/* A tensor from exactly one of values, ids and memory. In a model it counts as mixing positions, as tk_filled explains;
 * that and tk_input do not. */
TK_API tk_tensor tk_tensor_new(tk_context *tk, tk_tensor_desc desc);
/* Ends a handle early. The memory goes back to the pool unless a tape still needs it. Works after an error too. */
TK_API void tk_drop(tk_context *tk, tk_tensor x);
/* The shape of the whole tensor, even if it is split among ranks. After an error it has no axes. */
TK_API tk_shape tk_shape_of(tk_context *tk, tk_tensor x);
/* The context's precision, TK_I32 for ids, or TK_F32 for a loss and for a wide tensor; see tk_widen. */
TK_API tk_type tk_type_of(tk_context *tk, tk_tensor x);
/* END PUBLIC */

enum {
    TKI_MAX_NAME = 256,
    TKI_STAGING = 4096 /* the elements that are converted on the host at a time, on their way to or from the device */
};

/* The state that a block changes on entry and restores on exit. */
typedef struct tki_scope {
    int64_t first_slot; /* handles below it belong to enclosing blocks */
    int depth;          /* the blocks that are running; a model's forward function counts as one */
    size_t path_length;
    tki_frame *frame;                /* of the model that is running, if one is */
    struct tk_tape *tape;            /* there is one exactly while training */
    struct tki_sequences *sequences; /* of the model's pass, if it has a description */
    bool nested;                     /* The running model is a frozen one, which another has called. */
    tki_value *targets;              /* of the model's pass, if it has any */
    bool no_grad;                    /* in the first run of a recomputed block: nothing is recorded */
    bool replaying;                  /* in its second run: nothing is observed */
} tki_scope;

typedef struct tki_slot {
    uint64_t id;
    tki_value *value;
} tki_slot;

/* Handles form a stack, so leaving a block or an op is unwinding it to a mark. */
typedef struct tki_handle_stack {
    tki_slot *slots;
    int64_t count, capacity;
    uint64_t serial; /* of the latest handle */
} tki_handle_stack;

/* What a context's tapes have in common. */
typedef struct tki_tape_state {
    int64_t opened;            /* so far */
    int64_t live;              /* those that have not been freed */
    int64_t skipped_nodes;     /* that no-grad runs have left out so far */
    uint64_t recompute_groups; /* recorded so far */
    bool going_backward;       /* the block that runs next is the one before this one */
} tki_tape_state;

/* Where the running pass is in a pipeline. parallel/stages.c sets it. */
typedef struct tki_pipeline_state {
    int chunk;        /* from 1; 0 outside a pass that has any */
    bool shapes_only; /* this rank does not compute the chunk, so values have no memory and nothing is recorded */
} tki_pipeline_state;

/* A context's tensors, and the state of the computation on them. */
typedef struct tki_graph {
    tki_object object;
    tki_handle_stack handles;
    tki_scope scope;
    char path[TKI_MAX_NAME]; /* "block.3.", of scope.path_length */
    tki_names names;         /* of every op so far */
    tki_recycler records;    /* the host memory of values, nodes and tapes */
    tki_tape_state tapes;
    tki_pipeline_state pipeline;
    const tki_offload_hooks *offload_hooks; /* NULL unless activations are offloaded */
    struct tki_offloader *offloader;        /* their state, which is an object of the context */
} tki_graph;

/* The context's graph, which is made on first use. NULL once an error is set. */
TKI_API tki_graph *tki_graph_of(tk_context *tk);

static inline void tki_end_offload_group(tk_context *tk, bool send) {
    if (tk->graph->offload_hooks) tk->graph->offload_hooks->end_group(tk, send);
}

/* Notes that generation cannot use a KV cache for the running model. */
static inline void tki_forbid_cache(const tk_context *tk) {
    if (tk && tk->graph && tk->graph->scope.frame) tk->graph->scope.frame->habits.uncachable = true;
}

/* For a call through which a model could mix its positions, or tell them apart, without the kit's knowing. Such a model
 * gets rectangles, and cannot use generation's cache. It is an error under context parallelism. sequences.c has it. */
TKI_API void tki_expose_positions(tk_context *tk, const char *call);

/* Adds an op's name, or an argument of it that is no tensor, to the running model's trace if one is being taken. */
TKI_API void tki_trace_name(const tk_context *tk, const char *name);
TKI_API void tki_trace_number(const tk_context *tk, double number);

/* The name under the current block, or `name` itself after a leading slash. It lives as long as the context.
 * Returns "" on failure. */
TKI_API const char *tki_full_name(tk_context *tk, const char *name);

/* tk_shape_of for the kit's own ops. It does not mark the model as one whose ops may depend on its length. */
TKI_API tk_shape tki_shape_of(tk_context *tk, tk_tensor x);
TKI_API int64_t tki_elements(tk_shape shape); /* stops at TKI_TOO_LARGE */
TKI_API bool tki_same_shape(tk_shape a, tk_shape b);
TKI_API bool tki_check_shape(tk_context *tk, const char *op, tk_shape shape);
TKI_API tk_shape tki_shape_2d(int64_t rows, int64_t columns);

typedef struct tki_shape_text {
    char text[TK_MAX_RANK * 24];
} tki_shape_text;
TKI_API tki_shape_text tki_describe(tk_shape shape); /* "[2, 64, 128]" */

static inline tk_shape tki_whole_shape(const tki_value *x) { return x->split.ranks ? x->split.whole : x->shape; }
/* Whether it is known to have no axis of positions. */
static inline bool tki_is_tokenless(const tki_value *x) { return x->known.tokenless || (x->leaf && x->type != TK_I32); }
static inline int64_t tki_columns(const tki_value *x) { return x->shape.size[x->shape.rank - 1]; }
static inline int64_t tki_rows(const tki_value *x) { return tki_elements(x->shape) / tki_columns(x); }

/* The value as rows of `columns`, which must be its run if it is a view. No value gives an absent view. */
TKI_API tki_view tki_view_by(const tki_value *x, int64_t columns);
TKI_API tki_view tki_matrix(const tki_value *x); /* by its last axis */

/* A handle's value, or NULL and an error that names `op`. A deferred value is computed first. */
TKI_API tki_value *tki_use(tk_context *tk, const char *op, tk_tensor x);
/* The same, but the value may still be deferred. */
TKI_API tki_value *tki_peek(tk_context *tk, const char *op, tk_tensor x);
/* A new handle, on top of the stack, which retains the value. */
TKI_API tk_tensor tki_handle(tk_context *tk, tki_value *x);
/* The height of the stack. Unwinding to it releases every handle that has been made since. */
TKI_API int64_t tki_mark(tk_context *tk);
TKI_API void tki_unwind(tk_context *tk, int64_t mark);

/* Each of these makes a value that lasts until the stack is unwound, unless something has retained it by then. */
TKI_API tki_value *tki_value_over(tk_context *tk, tk_type type, tk_shape shape, void *data); /* on others' memory */
TKI_API tki_value *tki_value_new(tk_context *tk, tk_type type, tk_shape shape);
/* This one is a view of `base` from element `offset` on: `run` elements of each row, or dense if `run` is 0. */
TKI_API tki_value *tki_value_part(tk_context *tk, tki_value *base, tk_shape shape, int64_t offset, int64_t run);
/* This one holds a copy of those ids. */
TKI_API tki_value *tki_ids_new(tk_context *tk, tk_shape shape, const int32_t *ids);
/* Uninitialised fp32 memory on the device, until the stack is unwound. */
TKI_API float *tki_workspace(tk_context *tk, int64_t rows, int64_t columns);
/* Gives a dense value that has no data its own, uninitialised. */
TKI_API void tki_value_allocate(tk_context *tk, tki_value *x);

/* Makes a dense value that has no data a deferred one. It retains the recipe's operands. */
TKI_API void tki_defer(tk_context *tk, tki_value *x, const tki_recipe *recipe);
static inline bool tki_is_deferred(const tki_value *x) { return x && x->memory.recipe; }
/* Gives x its data if it is deferred. It accepts NULL. */
TKI_API void tki_materialize(tk_context *tk, tki_value *x);
/* Frees x's recipe, if it has one, without running it. */
TKI_API void tki_drop_recipe(tk_context *tk, tki_value *x);

/* The first two count a reference to the record alone, and the other two one to the data too. All accept NULL. */
TKI_API tki_value *tki_retain_record(tki_value *x);
TKI_API void tki_release_record(tk_context *tk, tki_value *x);
TKI_API tki_value *tki_retain(tki_value *x);
TKI_API void tki_release(tk_context *tk, tki_value *x);

/* Gives a gradient that has just been written its attachment. */
TKI_API void tki_attach(tki_value *gradient, tki_value *attachment);
/* Call it for a write that does not go through tki_gradient_view or tki_add_gradient. It accepts NULL. */
TKI_API void tki_drop_attachment(tk_context *tk, tki_value *gradient);

/* to = from, or to += from, where either may be a view; with no `from`, zeros. */
TKI_API void tki_copy(tk_context *tk, const tki_value *to, const tki_value *from, bool accumulate);
/* The same for views. Nothing runs if `to` is absent. */
TKI_API void tki_copy_rows(tk_context *tk, tki_view to, tki_view from, int64_t rows, int64_t columns);
/* x, or a copy if it is a view. It records nothing. */
TKI_API tki_value *tki_dense(tk_context *tk, tki_value *x);
