/* GPT models. They are built on public calls alone. */
#pragma once
#include "model/layers.h"

/* BEGIN PUBLIC */
typedef enum tk_family { TK_GPT2, TK_GPT_NEOX, TK_LLAMA, TK_LLAMA3, TK_MISTRAL, TK_MIXTRAL } tk_family;

typedef enum tk_positions { TK_POSITIONS_LEARNED, TK_POSITIONS_ROTARY, TK_POSITIONS_NONE } tk_positions;

/* GPT-NeoX's ways to start a weight, each with its deviation. s is init_deviation. */
typedef enum tk_init_method {
    TK_INIT_NORMAL,          /* s */
    TK_INIT_SCALED,          /* s / sqrt(2 layers) */
    TK_INIT_SINGLE_RESIDUAL, /* s / sqrt(layers) */
    TK_INIT_SMALL,           /* sqrt(2 / (5 width)) */
    TK_INIT_WANG,            /* 2 / (layers sqrt(width)) */
    TK_INIT_XAVIER_NORMAL,   /* sqrt(2 / (rows + columns)) */
    TK_INIT_XAVIER_UNIFORM,  /* the same, and uniform */
    TK_INIT_ZERO             /* 0, which saves time if the weights are to be loaded */
} tk_init_method;

/* One layer: from the residual stream x[sample, position, width] to the next. It runs as the block "block.N". */
typedef tk_tensor (*tk_layer_fn)(tk_context *tk, tk_tensor x, const tk_layer *layer);

#define TK_MAX_END_TOKENS 16

/* The tokens that end a text. tk_generate does not look at them: stop it through go_on. */
typedef struct tk_end_tokens {
    int64_t count;
    int64_t ids[TK_MAX_END_TOKENS];
} tk_end_tokens;

/* Start from tk_gpt_preset. Every field works in every family, which decides only the preset and the export. */
typedef struct tk_gpt_desc {
    tk_family family;
    int64_t layers, width, heads, vocab;
    int64_t context;
    int64_t hidden;              /* default: 4 width or, if gated, 8/3 width rounded up to a multiple of 64 */
    int64_t kv_heads, head_size; /* default: heads, and width / heads */
    int64_t window;              /* as in tk_layer */
    tk_positions positions;
    tk_rope_desc rope;

    tk_activation activation;
    bool gated;                /* as in tk_linear_desc: SwiGLU is this with TK_SILU */
    tk_mixture mixture;        /* with no experts, the MLP is dense */
    bool rms;                  /* RMSNorm in place of LayerNorm */
    bool parallel_residual;    /* x + attention(norm1(x)) + MLP(norm2(x)) */
    bool no_bias, no_mlp_bias; /* on the linears of attention, and of the MLP */
    bool tied;                 /* the head shares the token embedding's weight */
    double embedding_dropout, attention_dropout, residual_dropout;
    tk_init_method init, output_init; /* the second is for the linears that write to the residual stream */

    /* These four are as in tk_model_desc. */
    double init_deviation, norm_epsilon;
    int64_t vocab_multiple;
    tk_lora lora;

    int64_t begin_token, pad_token; /* only carried between folders; -1 for none */
    tk_end_tokens end_tokens;       /* likewise */

    tk_layer_fn block; /* default: tk_gpt_block */
    const void *user;  /* for a block of yours, as layer->user; it has to outlive the model */
} tk_gpt_desc;

/* A family's published choices, its context among them, at the given size. Only GPT-2 has dropout, of 0.1. */
TK_API tk_gpt_desc tk_gpt_preset(tk_family family, int64_t layers, int64_t width, int64_t heads, int64_t vocab);
/* Its layers are tokens, positions if they are learned, block.N.{norm1, qkv, out, norm2}, block.N.{up, down} or
 * block.N.experts, norm and, if untied, head. */
TK_API tk_model *tk_gpt(tk_context *tk, tk_gpt_desc desc);
/* The standard layer, which a block of yours may call. */
TK_API tk_tensor tk_gpt_block(tk_context *tk, tk_tensor x, const tk_layer *layer);
/* Its second half, after the norm: up and down, or experts, plus the residual. */
TK_API tk_tensor tk_gpt_mlp(tk_context *tk, tk_tensor x, tk_tensor residual, const tk_layer *layer);
/* END PUBLIC */

/* Fills in the fields that were left zero. */
TKI_API void tki_gpt_defaults(tk_gpt_desc *gpt);
/* What tk_gpt made the model from, with the defaults filled in; NULL for any other model. */
TKI_API const tk_gpt_desc *tki_gpt_desc_of(const tk_model *model);
