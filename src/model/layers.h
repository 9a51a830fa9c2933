/* Layers, which are ops that own their parameters. See layers.c. */
#pragma once
#include "model/model.h"
#include "ops/arrange.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/mask.h"
#include "ops/mixture.h"
#include "ops/rope.h"

/* BEGIN PUBLIC */
/* A layer called `name` has the parameters "name.weight" and, if it has a bias, "name.bias". */

/* How the tensor group divides a linear's weight. Any op takes any tensor, gathering it if it has to, so this changes
 * only the cost. TK_COLUMNS and then TK_ROWS, with ops on single channels or heads between them, exchange the least. */
typedef enum tk_split {
    TK_WHOLE,   /* every rank has all of it */
    TK_COLUMNS, /* each computes a share of the output's channels */
    TK_ROWS     /* each reads a share of the input's, and they sum their results */
} tk_split;

typedef struct tk_linear_desc {
    int64_t width; /* of the output */
    bool no_bias;
    tk_activation activation;
    double dropout;
    tk_tensor residual;
    tk_init init; /* of the weight */
    /* These three fuse a norm of the result with the linear. Both results are then available. */
    const char *norm;  /* the norm's name, or NULL for no norm */
    bool rms;          /* It is an RMSNorm, and not a LayerNorm. */
    tk_tensor *normed; /* receives the norm's result */
    tk_split split;
    bool gated;   /* the weight has 2 x width rows, and the activation of the first half multiplies the second */
    bool no_gain; /* The fused norm has no parameters, as in tk_norm_desc. */
} tk_linear_desc;

/* dropout(activation(x[..., in] weight[width, in]^T + bias)) + residual, fused as far as the backend can. */
TK_API tk_tensor tk_linear(tk_context *tk, const char *name, tk_tensor x, tk_linear_desc desc);

/* Over the last axis, with the model's epsilon. LayerNorm has a gain and a bias, and RMSNorm a gain. */
TK_API tk_tensor tk_layernorm(tk_context *tk, const char *name, tk_tensor x);
TK_API tk_tensor tk_rmsnorm(tk_context *tk, const char *name, tk_tensor x);

typedef struct tk_norm_desc {
    bool rms;     /* RMSNorm in place of LayerNorm */
    bool no_gain; /* It has no parameters, neither a gain nor a bias. */
} tk_norm_desc;

/* Either of those two, with options. */
TK_API tk_tensor tk_norm(tk_context *tk, const char *name, tk_tensor x, tk_norm_desc desc);

typedef struct tk_embedding_desc {
    int64_t width;
    int64_t count; /* of rows; default: the model's vocabulary */
    tk_init init;
} tk_embedding_desc;

/* weight[ids[sample, position], :]. The tensor group divides the rows of a vocabulary, here and in tk_head. */
TK_API tk_tensor tk_embedding(tk_context *tk, const char *name, tk_tensor ids, tk_embedding_desc desc);
/* x[sample, position, :] + weight[position, :], with a row for each position of the model's context. */
TK_API tk_tensor tk_add_positions(tk_context *tk, const char *name, tk_tensor x);

typedef struct tk_experts_desc {
    tk_mixture mixture;
    int64_t width, hidden; /* of the output, and inside an expert */
    tk_activation activation;
    bool gated;
    double dropout;
    tk_tensor residual;
    tk_init init, output_init; /* of "name.router.weight" and "name.up.weight", and of "name.down.weight" */
} tk_experts_desc;

/* dropout(the weighted sum of each token's experts) + residual, where an expert is two linears with no bias. The
 * experts' weights are stacked, and the tensor group divides their hidden channels. */
TK_API tk_tensor tk_experts(tk_context *tk, const char *name, tk_tensor x, tk_experts_desc desc);

/* Where a block has its norms: on the inputs of attention and the MLP, on their results before those join the residual
 * stream, or on both. */
typedef enum tk_norm_placement { TK_NORM_BEFORE, TK_NORM_AFTER, TK_NORM_AROUND } tk_norm_placement;

/* What a transformer block is told about itself. */
typedef struct tk_layer {
    int64_t index, count;  /* its place among the model's layers */
    int64_t width, hidden; /* of the residual stream, and inside the MLP */
    int64_t context;       /* the most positions in a sample */

    int64_t heads, head_size;
    int64_t kv_heads;       /* each serves heads / kv_heads query heads; default: heads */
    int64_t window;         /* query i sees only the keys after i - window; 0 for all */
    bool bidirectional;     /* A query sees later keys too. It never sees padding. */
    const tk_mask *mask;    /* optional: a query sees only these blocks of keys */
    double attention_scale; /* of the scores; default 1 / sqrt(head_size) */
    bool rotary;            /* tk_gpt_block rotates q and k */
    tk_rope_desc rope;

    /* The rest is as in tk_gpt_desc. */
    tk_activation activation;
    bool gated;
    tk_mixture mixture;
    bool rms, parallel_residual, no_bias, no_mlp_bias;
    double attention_dropout, residual_dropout;
    tk_init init, output_init;
    const void *user;
    bool qk_norm, no_out_bias;
    tk_norm_placement norm_placement;
    double residual_scale;
    bool no_gain;
} tk_layer;

/* Each is [sample, position, heads, head_size], or has those two as one axis. */
typedef struct tk_qkv {
    tk_tensor q, k, v;
} tk_qkv;

/* One linear whose rows are all of q, then k, then v. The three results are views of its output. The tensor
 * group divides the heads. */
TK_API tk_qkv tk_qkv_project(tk_context *tk, const char *name, tk_tensor x, const tk_layer *layer);
/* Rotates each head of q or k by its position, as layer->rope says. */
TK_API tk_tensor tk_rope(tk_context *tk, tk_tensor x, const tk_layer *layer);
/* dropout(softmax(attention_scale q k^T)) v, as [sample, position, heads x head_size]. Scores are never stored.
 * If v has heads as an axis, they may be narrower than head_size, and then so are the result's. */
TK_API tk_tensor tk_attention(tk_context *tk, const char *name, tk_qkv qkv, const tk_layer *layer);
/* END PUBLIC */

/* The size of x's last axis, or 0 and an error that names the layer. */
TKI_API int64_t tki_width_of(tk_context *tk, const char *name, tk_tensor x);
