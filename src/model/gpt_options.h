/* The options of a GPT: the struct that holds them, and the one declaration of each, from which follow its key in a
 * checkpoint's manifest, whether saved weights depend on it, and its key in a Hugging Face config.json.
 *
 * A new option takes a field at the end of tk_gpt_desc, a row in gpt_options.c, and the code that uses it. */
#pragma once
#include "model/heads.h"
#include "model/layer_set.h"

#include <stddef.h>

/* BEGIN PUBLIC */
typedef enum tk_family {
    TK_GPT2,
    TK_GPT_NEOX,
    TK_LLAMA,
    TK_LLAMA3,
    TK_MISTRAL,
    TK_MIXTRAL,
    TK_QWEN2,
    TK_QWEN3,
    TK_QWEN3_MOE,
    TK_GEMMA3,
    TK_SMOLLM3,
    TK_PHI3,
    TK_GRANITE,
    TK_NANOCHAT
} tk_family;

typedef enum tk_positions { TK_POSITIONS_LEARNED, TK_POSITIONS_ROTARY, TK_POSITIONS_NONE } tk_positions;

/* GPT-NeoX's ways to initialise a weight. Each comment gives the standard deviation, where s is init_deviation. */
typedef enum tk_init_method {
    TK_INIT_NORMAL,          /* s */
    TK_INIT_SCALED,          /* s / sqrt(2 layers) */
    TK_INIT_SINGLE_RESIDUAL, /* s / sqrt(layers) */
    TK_INIT_SMALL,           /* sqrt(2 / (5 width)) */
    TK_INIT_WANG,            /* 2 / (layers sqrt(width)) */
    TK_INIT_XAVIER_NORMAL,   /* sqrt(2 / (rows + columns)) */
    TK_INIT_XAVIER_UNIFORM,  /* the same, and uniform */
    TK_INIT_ZERO,            /* 0, which saves time if the weights are to be loaded */
    /* nanochat's way, for `init`: 1 / sqrt(width), and uniform. An embedding that is not tied has 1 instead, and the
     * head 0.001. */
    TK_INIT_NANOCHAT
} tk_init_method;

/* One layer, which takes the residual stream x[sample, position, width] and returns its next value. Layer N runs as the
 * block "block.N". */
typedef tk_tensor (*tk_layer_fn)(tk_context *tk, tk_tensor x, const tk_layer *layer);

/* The model's end, which takes the last norm's result x[sample, position, width] and returns what the model does. The
 * standard one is tk_head(tk, "head", x, inputs.targets, standard). */
typedef tk_tensor (*tk_head_fn)(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user);

#define TK_MAX_END_TOKENS 16

/* The tokens that end a text. Generation does not look at them: give it stop tokens, or go_on. */
typedef struct tk_end_tokens {
    int64_t count;
    int64_t ids[TK_MAX_END_TOKENS];
} tk_end_tokens;

/* Start from tk_gpt_preset. Every field works in every family: the family decides only the preset, and how the model is
 * stored in a Hugging Face folder. */
typedef struct tk_gpt_desc {
    tk_family family;
    int64_t layers, width, heads, vocab;
    int64_t context;             /* the most positions in a sample */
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
    bool no_bias, no_mlp_bias; /* no biases on the linears of attention, and on those of the MLP */
    bool tied;                 /* the head shares the token embedding's weight */
    double embedding_dropout, attention_dropout, residual_dropout;
    tk_init_method init, output_init; /* the second is for the linears that write to the residual stream */

    /* These four are as in tk_model_desc. */
    double init_deviation, norm_epsilon;
    int64_t vocab_multiple;
    tk_lora lora;

    int64_t begin_token, pad_token; /* They are only copied from an import to an export; -1 for none. */
    tk_end_tokens end_tokens;       /* These too are only copied. */

    tk_layer_fn block; /* default: tk_gpt_block */
    const void *user;  /* for a block of yours, as layer->user, and for a head; it has to outlive the model */
    tk_head_fn head;   /* default: the standard head */

    /* These two are as in tk_model_desc. */
    int64_t group;
    bool frozen;

    bool qk_norm;     /* a norm of each head of q and k before RoPE, with one gain for all heads */
    bool no_out_bias; /* Of attention's linears, only q, k and v have biases, unless `no_bias` takes those too. */
    tk_norm_placement norm_placement;

    /* What differs from layer to layer. */
    tk_layer_set full_layers;      /* see all keys, whatever the window */
    tk_layer_set unrotated_layers; /* have no RoPE */
    tk_layer_set dense_layers;     /* have an MLP of `hidden` channels in place of the experts */
    double window_rope_base;       /* Unless this is 0, layers with a window have this base, and no scaling of RoPE. */
    int64_t expert_hidden;         /* the channels inside an expert; default: hidden */

    /* Multipliers, for each of which 0 means none. */
    bool embedding_sqrt_width; /* The embedding is multiplied by sqrt(width), rounded to the context's precision. */
    double embedding_scale;
    double attention_scale; /* in place of 1 / sqrt(head_size) */
    double residual_scale;  /* on the results of attention and of the MLP */
    double logit_divisor;   /* It is applied to the last norm's result, so a head of yours gets that divided too. */
    double logit_cap;       /* as in tk_head_desc */

    bool no_gain;        /* No norm has parameters. QK-norm then comes after RoPE, as in nanochat. */
    bool embedding_norm; /* a norm in front of the first block */
} tk_gpt_desc;
/* END PUBLIC */

/* A field's C type, and how a config.json spells it. A manifest stores the plain value of every kind. */
typedef enum tki_field_kind {
    TKI_FIELD_INTEGER,      /* int64_t */
    TKI_FIELD_SIZE,         /* int64_t, which in a config is at least 1 */
    TKI_FIELD_SIZE_OR_NULL, /* the same, but a config's null is our 0 */
    TKI_FIELD_TOKEN,        /* int64_t, which a config has as null if it is negative */
    TKI_FIELD_REAL,         /* double */
    TKI_FIELD_POSITIVE,     /* double, which in a config is above 0 */
    TKI_FIELD_REAL_OR_NULL, /* the same, but a config's null is our 0 */
    TKI_FIELD_BOOL,         /* bool */
    TKI_FIELD_NEGATED,      /* bool, whose opposite a config has */
    TKI_FIELD_TEXT,         /* const char *, which may be NULL */
    TKI_FIELD_LAYERS,       /* tk_layer_set, stored as its pattern */
    TKI_FIELD_FACTORS,      /* float[TK_MAX_ROPE_FACTORS], stored as a list without the zeros at its end */
    TKI_FIELD_ENUM,         /* an enum, stored as one of the field's words */
    TKI_FIELD_ACTIVATION,   /* the same for a tk_activation, for which a config has words of its own */
    TKI_FIELD_FAMILY        /* tk_family, stored as the family's name */
} tki_field_kind;

/* A field of a struct that is stored as JSON. */
typedef struct tki_field {
    const char *name; /* as C spells it, such as "rope.base" */
    size_t offset;
    tki_field_kind kind;
    const char *words; /* the names of an enum's values, in order, each followed by a space */
} tki_field;

#define TKI_FIELD_OF(type, field, kind, words) \
    { #field, offsetof(type, field), TKI_FIELD_##kind, words }

typedef struct tki_gpt_option {
    tki_field field;        /* of tk_gpt_desc; its key in a manifest is "gpt." and its name */
    bool fixed;             /* Saved weights mean something else under another value, so a resumed run must keep it. */
    const char *config_key; /* its usual key in a config.json, or NULL; a family may use another */
    int version;            /* The first format of checkpoints that has it. One that does not use it can be older. */
} tki_gpt_option;

/* Walks the options in the order of a manifest. Returns NULL past the last. */
TKI_API const tki_gpt_option *tki_gpt_option_at(int index);
/* The option at that offset in tk_gpt_desc, or NULL. */
TKI_API const tki_gpt_option *tki_gpt_option_of(size_t offset);
