/* Models: a forward function, and the parameters that it names. See model.c. */
#pragma once
#include "autograd/block.h"
#include "parallel/stages.h"
#include "params/access.h"

/* BEGIN PUBLIC */
typedef struct tk_model tk_model;

typedef struct tk_inputs {
    tk_tensor tokens;  /* ids [sample, position]; no tensor if the model has no vocabulary */
    tk_tensor targets; /* the same shape; no tensor when logits are wanted, or if the batch has none */
} tk_inputs;

/* A model's forward pass. It returns what tk_head returns: each position's loss or, with no targets, its logits.
 * It has to take any length from 1 to the context.
 *
 * Samples of unequal length are *packed*: the pass is [1, all of their tokens], with no padding. Attention, RoPE,
 * position embeddings, dropout, tk_causal_convolution and tk_per_sample still tell the samples apart. A model that
 * mixes positions by other ops, chooses its ops by its shapes, or is being watched, gets padded rectangles instead. To
 * find that out, the kit first runs the function on shapes alone. */
typedef tk_tensor (*tk_model_fn)(tk_context *tk, tk_inputs inputs, const void *args);

/* Low-rank adapters. A chosen linear adds alpha / rank x dropout(x) a^T b^T to its product, with the parameters
 * "name.lora_a" [rank, in] and "name.lora_b" [out, rank], which starts as 0. All others are frozen. */
typedef struct tk_lora {
    int64_t rank; /* 0 for none */
    double alpha; /* default: the rank */
    double dropout;
    /* A pattern of the names of tk_linear and tk_qkv_project, such as "*.qkv|*.out". The default is all of them. */
    const char *layers;
    const char *trained; /* optional: a pattern of parameters that are not to be frozen */
    /* The parts of a fused linear each get an adapter, as PEFT gives them where transformers keeps them apart. They are
     * "name.q", "name.k" and "name.v" of a tk_qkv_project, and "name.gate" and "name.up" of a gated linear, and
     * `layers` may choose them one by one. lora_a then has `rank` rows for each chosen part, and lora_b has the rows of
     * those parts. They still share one dropout mask. */
    bool separate_a;
} tk_lora;

typedef struct tk_model_desc {
    tk_model_fn forward;
    const void *args; /* is passed on to `forward` */
    size_t args_size; /* The model keeps a copy of this many bytes of `args`. If this is 0, it keeps the pointer. */
    int64_t vocab;    /* 0 for a model that reads only named inputs */
    int64_t context;  /* the most positions in a sample */
    double init_deviation;  /* of weights that give no tk_init; default 0.02 */
    double norm_epsilon;    /* default 1e-5 */
    int64_t vocab_multiple; /* tables are padded to it in memory, which no result shows; default 128 */
    tk_lora lora;
    /* How many consecutive samples its loss takes together, such as the 2 of a preference; default 1. Micro-batches and
     * ranks get whole groups, so a rank reads the groups that tk_share_of gives it for the number of groups. */
    int64_t group;
    /* It is never trained, and a pipeline does not divide it: each stage has all of it. See tk_call_frozen. */
    bool frozen;
} tk_model_desc;

/* Runs `forward` once on shapes alone to find its parameters, then allocates and initialises them. An initial value
 * depends only on the seed, the parameter's name and its index. Returns NULL on failure. */
TK_API tk_model *tk_model_new(tk_context *tk, tk_model_desc desc);
/* Frees a model before tk_close would. It is an error while an optimizer uses it or any tape is live. */
TK_API void tk_model_free(tk_model *model);
/* The model's parameters, which live as long as the model. */
TK_API tk_params *tk_params_of(tk_model *model);
/* Chooses the blocks to recompute, in the passes that follow. A new model recomputes none. */
TK_API void tk_set_recompute(tk_model *model, tk_recompute recompute);
/* Runs the model, on the open tape if there is one. The result is yours to drop. Under context parallelism, give
 * every rank the whole samples. In a pipeline no tape may be open, and every stage gets the result. */
TK_API tk_tensor tk_forward(tk_model *model, tk_inputs inputs);

/* How a parameter starts. All zero is its role's default: random weights, biases of 0 and gains of 1. */
typedef struct tk_init {
    bool given;
    double mean, deviation;
    bool uniform; /* with that mean and deviation; otherwise normal */
    bool xavier;  /* the deviation is multiplied by sqrt(2 / the sum of the last two axes) */
} tk_init;

/* Normally distributed, or constant if the deviation is 0. */
TK_API tk_init tk_normal(double mean, double deviation);

typedef struct tk_param_desc {
    tk_shape shape;
    tk_role role;
    tk_init init;
} tk_param_desc;

/* The running model's parameter of that name, under the current block or, after a leading slash, from the top.
 * Using a name twice ties the uses. A name that tk_model_new did not meet is an error. */
TK_API tk_tensor tk_param(tk_context *tk, const char *name, tk_param_desc desc);
/* END PUBLIC */

/* What tk_model_new learns, beside the parameters, by running the model on shapes only. */
typedef struct tki_discovery {
    bool running;
    tki_names linears;     /* with LoRA: the names of the linears, and of their parts */
    tki_names activations; /* the names of the ops and blocks */
    tki_names outputs;     /* the names that a batch can ask for */
    double *costs;         /* for a pipeline: the FLOPs in front of each outermost block */
    int64_t cost_capacity;
} tki_discovery;

struct tk_model {
    tki_object object;
    tk_model_desc desc;
    void *own_args; /* the copy of desc.args, if there is one */
    tk_params *params;
    tki_frame frame;
    tki_discovery discovery;
    tki_stages stages;
    bool is_built_in;  /* None of its code is the caller's, so discovery has shown all of its habits. */
    int64_t iteration; /* batches trained on */
    int64_t most_tokens_on_tape, most_tokens_without_tape; /* in one forward pass so far */

    /* The state of other modules. Each is an object of the context, and is NULL until its owner first needs it. */
    struct tki_watcher *watcher;        /* model/watch.c; it is freed with the model */
    const struct tk_hf_names *hf_names; /* store/hf_names.c; it is the caller's, and not an object */
    struct tki_trainer *trainer;        /* train/trainer.h; it is freed with the model */
};

static inline tk_context *tki_model_context(const tk_model *model) { return model ? model->object.tk : NULL; }

/* tk_forward, but only the last stage of a pipeline gets a result that has data. Both take the description of the pass
 * from the scope. */
TKI_API tk_tensor tki_forward(tk_model *model, tk_inputs inputs);
/* Only runs the model's function, as the outermost block of its frame. */
TKI_API tk_tensor tki_run_model(tk_model *model, tk_inputs inputs);

/* What a pass is given. */
typedef struct tki_pass_kind {
    bool has_tokens, has_targets;
    bool has_loss; /* with or without targets */
} tki_pass_kind;

/* Inputs for the pass that the scope describes, with no contents, for a run on shapes alone. */
TKI_API tk_inputs tki_blank_inputs(tk_context *tk, tki_pass_kind kind);
/* Whether this rank's stage adds to the results of the model's passes. Each stage runs all of a frozen one. */
TKI_API bool tki_stage_has_results(const tk_model *model);
/* Fills in the fields that were left zero. */
TKI_API void tki_model_defaults(tk_model_desc *desc);
/* A copy that lives as long as the context. It is NULL for NULL, and on failure. */
TKI_API const char *tki_kept_text(tk_context *tk, const char *text);
/* The running model, or NULL and an error that names `op`. */
TKI_API tk_model *tki_running_model(tk_context *tk, const char *op);

/* How the layer that first names a parameter wants it placed on the ranks. All zero is whole on every rank. */
typedef struct tki_param_placement {
    bool vocabulary; /* Its rows are padded, and the tensor group divides them. */
    bool split;      /* The tensor group divides it along `axis`. */
    int axis;
    const int64_t *pieces;     /* Optional: the axis is TKI_MOST_PIECES pieces of these sizes, and each is divided. */
    const int64_t *fused_rows; /* Optional: as in tki_param. */
    bool experts;              /* The expert group divides the first axis. */
    bool in_product;           /* It is the weight of a linear layer or of experts. */
    const tki_output_parts *adapter_of; /* Optional: it is one of LoRA's, for a linear with these parts. */
} tki_param_placement;

/* The parameter "owner.leaf", where `owner` is a full name. */
TKI_API tk_tensor tki_param_of(tk_context *tk, const char *owner, const char *leaf, tk_param_desc desc,
                               tki_param_placement placement);
