/* The table of model families. A family is a preset of a GPT's options, with all that is needed to store it as a
 * Hugging Face folder: its model_type and class, its config keys and its tensors' names.
 *
 * All that differs between families is a field of tki_family. No other file asks which family a model is of.
 * docs/models.md says how to add one. */
#pragma once
#include "model/gpt_options.h"

/* BEGIN PUBLIC */
/* A family's published choices, its context among them, at the given size. Only GPT-2 has dropout, of 0.1. */
TK_API tk_gpt_desc tk_gpt_preset(tk_family family, int64_t layers, int64_t width, int64_t heads, int64_t vocab);

typedef struct tk_family_info {
    tk_family family;
    const char *name;    /* as the trainer's --model_type takes it, such as "llama_v3" */
    const char *hf_type; /* the model_type of its config.json, such as "llama", which families may share */
} tk_family_info;

/* Lists the families, from index 0 on. Past the last one, the name is NULL. */
TK_API tk_family_info tk_family_at(int64_t index);
/* END PUBLIC */

typedef enum tki_key_use {
    TKI_KEY_READ_AND_WRITTEN,
    TKI_KEY_ONLY_READ,
    TKI_KEY_ONLY_WRITTEN,
    TKI_KEY_MUST_AGREE /* It sets nothing, but a config that has it must agree with the keys of RoPE that do. */
} tki_key_use;

/* A key of a family's config.json. Keys are read and written in order, so of two for one option the later wins. */
typedef struct tki_config_key {
    size_t option;    /* its offset in tk_gpt_desc */
    const char *name; /* NULL for the option's usual key */
    tki_key_use use;
} tki_config_key;

enum { TKI_MOST_HF_PARTS = 3 };

/* What transformers calls one of our layers. If it keeps apart what we fuse, it has a name for each part, in the order
 * of our rows. */
typedef struct tki_layer_names {
    const char *ours; /* without "block.N.", and with a dot at its end */
    const char *theirs[TKI_MOST_HF_PARTS];
} tki_layer_names;

/* A tensor's name is prefix + "blocks.N." + "experts.E." + its layer's name + ".weight" or ".bias". */
typedef struct tki_hf_layout {
    const char *prefix;  /* of all but the head */
    const char *blocks;  /* the list of transformer layers */
    const char *experts; /* a layer's list of experts */
    const tki_layer_names *layers;
    int layer_count;
    bool transposed;   /* The blocks' matrices are stored as [in, out]. */
    float gain_offset; /* A norm's gain is this plus what the file has. */
    bool qkv_by_head;  /* The fused rows are ordered as [head, q or k or v, channel]. */
} tki_hf_layout;

/* What transformers takes for a key that a config leaves out. Any other option is as in the preset. */
typedef struct tki_hf_defaults {
    int64_t layers, width, heads, vocab, hidden, context;
    double norm_epsilon;
    tk_init_method output_init;
    void (*set_others)(tk_gpt_desc *gpt); /* optional: for further options in which it differs from the preset */
} tki_hf_defaults;

/* Which layers have the window, in a config with no layer_types. */
typedef enum tki_hf_windows {
    TKI_WINDOW_IN_ALL_LAYERS,   /* The class does not read layer_types at all. */
    TKI_WINDOW_IN_LATER_LAYERS, /* those from max_window_layers on */
    TKI_WINDOW_BY_PATTERN,      /* all but the last in each run of sliding_window_pattern */
    TKI_WINDOW_IN_UNROTATED_LAYERS
} tki_hf_windows;

typedef struct tki_hf_family {
    const char *model_type, *class_name;
    const char *outer_type; /* optional: the model_type of a config that has this one as its text_config */
    const char *tanh_gelu;  /* optional: its word for TK_GELU_TANH, which servers insist on */
    const tki_config_key *keys;
    int key_count;
    tki_hf_defaults defaults;
    tki_hf_layout tensors;
    bool partial_rope;          /* The class can rotate a part of each head. */
    bool any_head_count;        /* The class takes a number of heads that does not divide the width. */
    bool chosen_by_scaled_rope; /* A config is of the first family with its model_type or, if it scales RoPE, this. */

    /* Keys that are not just the value of one option. store/hf_layers.c and store/hf_rope.c have them. */
    tki_hf_windows windows;
    bool has_window_switch;  /* use_sliding_window */
    bool has_unrotated_list; /* no_rope_layers, or no_rope_layer_interval */
    bool has_dense_list;     /* mlp_only_layers and decoder_sparse_step, and norm_topk_prob */
    bool has_query_scalar;   /* query_pre_attn_scalar */
    bool rope_by_layer_type; /* rope_parameters has an object for each type of layer. */
    bool only_longrope;      /* The class has no other scaling, and takes the word "yarn" for this one. */
} tki_hf_family;

typedef struct tki_family {
    tk_family id;
    const char *name;        /* for people; see tk_family_info */
    const char *stored_name; /* in a checkpoint's manifest */
    /* All options but the sizes. Its kv_heads, unless 0, is taken if it divides the heads. */
    tk_gpt_desc preset;
    /* The preset's hidden size is width x this fraction. If the numerator is 0, that is left to tk_gpt. */
    int64_t hidden_numerator, hidden_denominator;
    void (*follow_width)(
        tk_gpt_desc *gpt); /* optional: sets the preset's other options that depend on a positive width */
    tki_hf_family hf;
} tki_family;

/* Walks the table. Returns false past the last row. */
TKI_API bool tki_family_row(int64_t index, tki_family *family);
TKI_API bool tki_is_family(tk_family id);
/* The row of that family, or the first row if there is no such family. */
TKI_API tki_family tki_family_of(tk_family id);
/* The entry for a parameter whose name, after any "block.N.", starts as `ours` does; NULL if there is none. */
TKI_API const tki_layer_names *tki_layer_names_of(const tki_hf_layout *layout, const char *ours);
