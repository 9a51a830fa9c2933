/* The families; see families.h. A row is a function, so that it can set its fields by name and can start from the row
 * of a relative. The order of a row's config keys is their order in an exported config.json. */
#include "model/families.h"

/* An option under its usual config key, and under another. */
#define TKI_KEY(field) \
    { offsetof(tk_gpt_desc, field), NULL, TKI_KEY_READ_AND_WRITTEN }
#define TKI_KEY_NAMED(field, name) \
    { offsetof(tk_gpt_desc, field), name, TKI_KEY_READ_AND_WRITTEN }
/* The same for a key that is not both read and written. `name` is NULL for the usual one. */
#define TKI_KEY_THAT_IS(use, field, name) \
    { offsetof(tk_gpt_desc, field), name, TKI_KEY_##use }

/* Runs of keys that several families have. */
#define TKI_SHAPE_KEYS                                                                                       \
    TKI_KEY(layers), TKI_KEY(width), TKI_KEY(heads), TKI_KEY(context), TKI_KEY(hidden), TKI_KEY(activation), \
        TKI_KEY(attention_dropout)
#define TKI_LLAMA_KEYS                                                                                          \
    TKI_KEY(rope.base), TKI_KEY_THAT_IS(ONLY_READ, rope.share, NULL), TKI_KEY(norm_epsilon), TKI_KEY(kv_heads), \
        TKI_KEY(head_size)
#define TKI_COMMON_KEYS TKI_KEY(vocab), TKI_KEY(tied), TKI_KEY(init_deviation), TKI_KEY(begin_token), TKI_KEY(pad_token)

/* Llama's tensors. The first entry for a layer counts, so a relative puts those that differ in front of these. */
/* clang-format off */
#define TKI_LLAMA_NAMES                                                      \
    {"tokens.", {"embed_tokens"}},                                           \
    {"norm1.", {"input_layernorm"}},                                         \
    {"qkv.", {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},  \
    {"out.", {"self_attn.o_proj"}},                                          \
    {"norm2.", {"post_attention_layernorm"}},                                \
    {"up.", {"mlp.gate_proj", "mlp.up_proj"}},                               \
    {"down.", {"mlp.down_proj"}},                                            \
    {"norm.", {"norm"}},                                                     \
    {"head.", {"lm_head"}}
#define TKI_QK_NORM_NAMES {"q_norm.", {"self_attn.q_norm"}}, {"k_norm.", {"self_attn.k_norm"}}
/* clang-format on */

/* What a row with no relative starts from. */
static tki_family tki_blank_family(void) {
    tki_family family = TK_ZERO;
    family.preset.init_deviation = 0.02;
    family.preset.norm_epsilon = 1e-5;
    family.preset.output_init = TK_INIT_SCALED;
    family.preset.begin_token = -1;
    family.preset.pad_token = -1;
    family.hf.defaults.norm_epsilon = 1e-5;
    family.hf.defaults.output_init = TK_INIT_NORMAL;
    return family;
}

static tki_family tki_gpt2_family(void) {
    static const tki_config_key keys[] = {
        TKI_KEY_NAMED(layers, "n_layer"),
        TKI_KEY_NAMED(width, "n_embd"),
        TKI_KEY_NAMED(heads, "n_head"),
        TKI_KEY_NAMED(context, "n_positions"),
        TKI_KEY_NAMED(hidden, "n_inner"),
        TKI_KEY_NAMED(activation, "activation_function"),
        TKI_KEY_NAMED(norm_epsilon, "layer_norm_epsilon"),
        TKI_KEY(embedding_dropout),
        TKI_KEY_NAMED(attention_dropout, "attn_pdrop"),
        TKI_KEY(residual_dropout),
        TKI_KEY_THAT_IS(ONLY_READ, layers, NULL),
        TKI_KEY_THAT_IS(ONLY_READ, width, NULL),
        TKI_KEY_THAT_IS(ONLY_READ, heads, NULL),
        TKI_KEY_THAT_IS(ONLY_READ, context, NULL),
        TKI_COMMON_KEYS,
        TKI_KEY_THAT_IS(ONLY_WRITTEN, context, "n_ctx"), /* llama.cpp's converter reads this older name. */
    };
    static const tki_layer_names layers[] = {
        {"tokens.", {"wte"}},      {"positions.", {"wpe"}}, {"norm1.", {"ln_1"}},  {"qkv.", {"attn.c_attn"}},
        {"out.", {"attn.c_proj"}}, {"norm2.", {"ln_2"}},    {"up.", {"mlp.c_fc"}}, {"down.", {"mlp.c_proj"}},
        {"norm.", {"ln_f"}},       {"head.", {"lm_head"}},
    };
    tki_family family = tki_blank_family();
    family.id = TK_GPT2;
    family.name = "gpt2";
    family.stored_name = "gpt2";

    family.preset.context = 1024;
    family.preset.activation = TK_GELU_TANH;
    family.preset.tied = true;
    family.preset.embedding_dropout = 0.1;
    family.preset.attention_dropout = 0.1;
    family.preset.residual_dropout = 0.1;

    family.hf.model_type = "gpt2";
    family.hf.class_name = "GPT2LMHeadModel";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.defaults.layers = 12;
    family.hf.defaults.width = 768;
    family.hf.defaults.heads = 12;
    family.hf.defaults.vocab = 50257;
    family.hf.defaults.context = 1024;
    family.hf.defaults.output_init = TK_INIT_SCALED;
    family.hf.tensors.prefix = "transformer.";
    family.hf.tensors.blocks = "h";
    family.hf.tensors.layers = layers;
    family.hf.tensors.layer_count = TKI_COUNT(layers);
    family.hf.tensors.transposed = true;
    return family;
}

static tki_family tki_gpt_neox_family(void) {
    static const tki_config_key keys[] = {
        TKI_SHAPE_KEYS,
        TKI_KEY(no_bias),
        TKI_KEY_NAMED(rope.base, "rotary_emb_base"),
        TKI_KEY_NAMED(rope.share, "rotary_pct"),
        TKI_KEY_THAT_IS(MUST_AGREE, rope.base, NULL),
        TKI_KEY_THAT_IS(MUST_AGREE, rope.share, NULL),
        TKI_KEY_NAMED(norm_epsilon, "layer_norm_eps"),
        TKI_KEY(parallel_residual),
        TKI_KEY_THAT_IS(ONLY_READ, embedding_dropout, "hidden_dropout"),
        TKI_KEY_NAMED(residual_dropout, "hidden_dropout"),
        TKI_COMMON_KEYS,
    };
    static const tki_layer_names layers[] = {
        {"tokens.", {"embed_in"}},
        {"norm1.", {"input_layernorm"}},
        {"qkv.", {"attention.query_key_value"}},
        {"out.", {"attention.dense"}},
        {"norm2.", {"post_attention_layernorm"}},
        {"up.", {"mlp.dense_h_to_4h"}},
        {"down.", {"mlp.dense_4h_to_h"}},
        {"norm.", {"final_layer_norm"}},
        {"head.", {"embed_out"}},
    };
    tki_family family = tki_blank_family();
    family.id = TK_GPT_NEOX;
    family.name = "gpt_neox";
    family.stored_name = "gpt_neox";

    family.preset.context = 2048;
    family.preset.positions = TK_POSITIONS_ROTARY;
    family.preset.rope.share = 0.25;
    family.preset.rope.base = 1e4;
    family.preset.activation = TK_GELU;
    family.preset.parallel_residual = true;
    family.preset.init = TK_INIT_SMALL;
    family.preset.output_init = TK_INIT_WANG;

    family.hf.model_type = "gpt_neox";
    family.hf.class_name = "GPTNeoXForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.partial_rope = true;
    family.hf.defaults.layers = 44;
    family.hf.defaults.width = 6144;
    family.hf.defaults.heads = 64;
    family.hf.defaults.vocab = 50432;
    family.hf.defaults.hidden = 24576;
    family.hf.defaults.context = 2048;
    family.hf.tensors.prefix = "gpt_neox.";
    family.hf.tensors.blocks = "layers";
    family.hf.tensors.layers = layers;
    family.hf.tensors.layer_count = TKI_COUNT(layers);
    family.hf.tensors.qkv_by_head = true;
    return family;
}

static tki_family tki_llama_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS, TKI_KEY(no_bias), TKI_KEY(no_mlp_bias), TKI_LLAMA_KEYS,
                                          TKI_COMMON_KEYS};
    /* Its relatives use these names too, and Mixtral those of the experts. */
    static const tki_layer_names layers[] = {
        TKI_LLAMA_NAMES,
        {"experts.router.", {"block_sparse_moe.gate"}},
        {"experts.up.", {"w1", "w3"}},
        {"experts.down.", {"w2"}},
    };
    tki_family family = tki_blank_family();
    family.id = TK_LLAMA;
    family.name = "llama_v2";
    family.stored_name = "llama";

    family.preset.context = 4096;
    family.preset.positions = TK_POSITIONS_ROTARY;
    family.preset.rope.share = 1;
    family.preset.rope.base = 1e4;
    family.preset.activation = TK_SILU;
    family.preset.gated = true;
    family.preset.rms = true;
    family.preset.no_bias = true;
    family.preset.no_mlp_bias = true;

    family.hf.model_type = "llama";
    family.hf.class_name = "LlamaForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.defaults.layers = 32;
    family.hf.defaults.width = 4096;
    family.hf.defaults.heads = 32;
    family.hf.defaults.vocab = 32000;
    family.hf.defaults.hidden = 11008;
    family.hf.defaults.context = 2048;
    family.hf.defaults.norm_epsilon = 1e-6;
    family.hf.tensors.prefix = "model.";
    family.hf.tensors.blocks = "layers";
    family.hf.tensors.experts = "block_sparse_moe.experts";
    family.hf.tensors.layers = layers;
    family.hf.tensors.layer_count = TKI_COUNT(layers);
    return family;
}

static tki_family tki_llama3_family(void) {
    tki_family family = tki_llama_family();
    family.id = TK_LLAMA3;
    family.name = "llama_v3";
    family.stored_name = "llama3";

    family.preset.context = 8192;
    family.preset.kv_heads = 8;
    family.preset.rope.base = 5e5;
    family.hidden_numerator = 7;
    family.hidden_denominator = 2;

    family.hf.chosen_by_scaled_rope = true;
    return family;
}

static tki_family tki_mistral_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS, TKI_LLAMA_KEYS, TKI_KEY(window), TKI_COMMON_KEYS};
    tki_family family = tki_llama_family();
    family.id = TK_MISTRAL;
    family.name = "mistral";
    family.stored_name = "mistral";

    family.preset.context = 32768;
    family.preset.kv_heads = 8;
    family.preset.window = 4096;
    family.hidden_numerator = 7;
    family.hidden_denominator = 2;

    family.hf.model_type = "mistral";
    family.hf.class_name = "MistralForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.any_head_count = true;
    family.hf.defaults.hidden = 14336;
    family.hf.defaults.context = 131072;
    return family;
}

static tki_family tki_mixtral_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS,           TKI_LLAMA_KEYS,          TKI_KEY(window),
                                          TKI_KEY(mixture.experts), TKI_KEY(mixture.active), TKI_COMMON_KEYS};
    tki_family family = tki_mistral_family();
    family.id = TK_MIXTRAL;
    family.name = "mixtral";
    family.stored_name = "mixtral";

    family.preset.window = 0;
    family.preset.rope.base = 1e6;
    family.preset.mixture.experts = 8;
    family.preset.mixture.active = 2;

    family.hf.model_type = "mixtral";
    family.hf.class_name = "MixtralForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.defaults.norm_epsilon = 1e-5;
    return family;
}

static void tki_qwen2_defaults(tk_gpt_desc *gpt) {
    gpt->kv_heads = 32;
    gpt->rope.base = 1e4;
    gpt->window = 4096;
}

static tki_family tki_qwen2_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS, TKI_LLAMA_KEYS, TKI_COMMON_KEYS};
    tki_family family = tki_llama_family();
    family.id = TK_QWEN2;
    family.name = "qwen2";
    family.stored_name = "qwen2";

    family.preset.context = 32768;
    family.preset.kv_heads = 4;
    family.preset.rope.base = 1e6;
    family.preset.norm_epsilon = 1e-6;
    family.preset.no_bias = false;
    family.preset.no_out_bias = true;

    family.hf.model_type = "qwen2";
    family.hf.class_name = "Qwen2ForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.any_head_count = true;
    family.hf.windows = TKI_WINDOW_IN_LATER_LAYERS;
    family.hf.has_window_switch = true;
    family.hf.defaults.vocab = 151936;
    family.hf.defaults.hidden = 22016;
    family.hf.defaults.context = 32768;
    family.hf.defaults.set_others = tki_qwen2_defaults;
    return family;
}

static void tki_qwen3_defaults(tk_gpt_desc *gpt) {
    tki_qwen2_defaults(gpt);
    gpt->head_size = 128;
}

static tki_family tki_qwen3_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS, TKI_KEY(no_bias), TKI_LLAMA_KEYS, TKI_COMMON_KEYS};
    static const tki_layer_names layers[] = {
        TKI_QK_NORM_NAMES,
        TKI_LLAMA_NAMES,
    };
    tki_family family = tki_qwen2_family();
    family.id = TK_QWEN3;
    family.name = "qwen3";
    family.stored_name = "qwen3";

    family.preset.kv_heads = 8;
    family.preset.no_bias = true;
    family.preset.no_out_bias = false;
    family.preset.qk_norm = true;
    family.hidden_numerator = 3;
    family.hidden_denominator = 1;

    family.hf.model_type = "qwen3";
    family.hf.class_name = "Qwen3ForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.defaults.set_others = tki_qwen3_defaults;
    family.hf.tensors.layers = layers;
    family.hf.tensors.layer_count = TKI_COUNT(layers);
    return family;
}

static void tki_qwen3_moe_sizes(tk_gpt_desc *gpt) { gpt->expert_hidden = tki_ceil_div(tki_size_mul(gpt->width, 3), 8); }

static void tki_qwen3_moe_defaults(tk_gpt_desc *gpt) {
    gpt->rope.base = 1e4;
    gpt->window = 4096;
}

static tki_family tki_qwen3_moe_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS,
                                          TKI_KEY(no_bias),
                                          TKI_LLAMA_KEYS,
                                          TKI_KEY_NAMED(mixture.experts, "num_experts"),
                                          TKI_KEY_THAT_IS(ONLY_READ, mixture.experts, NULL),
                                          TKI_KEY(mixture.active),
                                          TKI_KEY(expert_hidden),
                                          TKI_COMMON_KEYS};
    static const tki_layer_names layers[] = {
        {"experts.router.", {"mlp.gate"}},
        {"experts.up.", {"gate_proj", "up_proj"}},
        {"experts.down.", {"down_proj"}},
        TKI_QK_NORM_NAMES,
        TKI_LLAMA_NAMES,
    };
    tki_family family = tki_qwen3_family();
    family.id = TK_QWEN3_MOE;
    family.name = "qwen3_moe";
    family.stored_name = "qwen3_moe";

    family.preset.kv_heads = 4;
    family.preset.mixture.experts = 128;
    family.preset.mixture.active = 8;
    family.follow_width = tki_qwen3_moe_sizes;

    family.hf.model_type = "qwen3_moe";
    family.hf.class_name = "Qwen3MoeForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.windows = TKI_WINDOW_IN_ALL_LAYERS;
    family.hf.has_dense_list = true;
    family.hf.defaults.layers = 24;
    family.hf.defaults.width = 2048;
    family.hf.defaults.hidden = 6144;
    family.hf.defaults.set_others = tki_qwen3_moe_defaults;
    family.hf.tensors.experts = "mlp.experts";
    family.hf.tensors.layers = layers;
    family.hf.tensors.layer_count = TKI_COUNT(layers);
    return family;
}

static void tki_gemma3_defaults(tk_gpt_desc *gpt) {
    gpt->begin_token = 2;
    gpt->pad_token = 0;
    gpt->head_size = 256;
    gpt->attention_scale = 1.0 / 16;
    gpt->window = 4096;
}

static tki_family tki_gemma3_family(void) {
    static const tki_config_key keys[] = {TKI_KEY(layers),
                                          TKI_KEY(width),
                                          TKI_KEY(heads),
                                          TKI_KEY(context),
                                          TKI_KEY(hidden),
                                          TKI_KEY_NAMED(activation, "hidden_activation"),
                                          TKI_KEY(attention_dropout),
                                          TKI_KEY(no_bias),
                                          TKI_LLAMA_KEYS,
                                          TKI_KEY(window_rope_base),
                                          TKI_KEY(logit_cap),
                                          TKI_COMMON_KEYS};
    static const tki_layer_names layers[] = {
        {"out_norm.", {"post_attention_layernorm"}},
        {"norm2.", {"pre_feedforward_layernorm"}},
        {"down_norm.", {"post_feedforward_layernorm"}},
        TKI_QK_NORM_NAMES,
        TKI_LLAMA_NAMES,
    };
    tki_family family = tki_llama_family();
    family.id = TK_GEMMA3;
    family.name = "gemma3_text";
    family.stored_name = "gemma3_text";

    family.preset.context = 131072;
    family.preset.kv_heads = 4;
    family.preset.window = 1024;
    family.preset.full_layers = tki_every_nth_layer(6);
    family.preset.rope.base = 1e6;
    family.preset.window_rope_base = 1e4;
    family.preset.activation = TK_GELU_TANH;
    family.preset.norm_epsilon = 1e-6;
    family.preset.norm_placement = TK_NORM_AROUND;
    family.preset.qk_norm = true;
    family.preset.embedding_sqrt_width = true;
    family.preset.tied = true;
    family.hidden_numerator = 4;
    family.hidden_denominator = 1;

    family.hf.model_type = "gemma3_text";
    family.hf.class_name = "Gemma3ForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.outer_type = "gemma3";
    family.hf.tanh_gelu = "gelu_pytorch_tanh";
    family.hf.windows = TKI_WINDOW_BY_PATTERN;
    family.hf.has_query_scalar = true;
    family.hf.rope_by_layer_type = true;
    family.hf.defaults.layers = 26;
    family.hf.defaults.width = 2304;
    family.hf.defaults.heads = 8;
    family.hf.defaults.vocab = 262208;
    family.hf.defaults.hidden = 9216;
    family.hf.defaults.context = 131072;
    family.hf.defaults.set_others = tki_gemma3_defaults;
    family.hf.tensors.gain_offset = 1;
    family.hf.tensors.layers = layers;
    family.hf.tensors.layer_count = TKI_COUNT(layers);
    return family;
}

static void tki_smollm3_defaults(tk_gpt_desc *gpt) { gpt->rope.base = 2e6; }

static tki_family tki_smollm3_family(void) {
    tki_family family = tki_llama_family();
    family.id = TK_SMOLLM3;
    family.name = "smollm3";
    family.stored_name = "smollm3";

    family.preset.context = 65536;
    family.preset.kv_heads = 4;
    family.preset.rope.base = 5e6;
    family.preset.unrotated_layers = tki_every_nth_layer(4);
    family.preset.norm_epsilon = 1e-6;
    family.preset.tied = true;
    family.hidden_numerator = 43;
    family.hidden_denominator = 8;

    family.hf.model_type = "smollm3";
    family.hf.class_name = "SmolLM3ForCausalLM";
    family.hf.any_head_count = true;
    family.hf.windows = TKI_WINDOW_IN_UNROTATED_LAYERS;
    family.hf.has_window_switch = true;
    family.hf.has_unrotated_list = true;
    family.hf.defaults.layers = 36;
    family.hf.defaults.width = 2048;
    family.hf.defaults.heads = 16;
    family.hf.defaults.vocab = 128256;
    family.hf.defaults.context = 32768;
    family.hf.defaults.set_others = tki_smollm3_defaults;
    return family;
}

static tki_family tki_phi3_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS,        TKI_KEY(rope.base),        TKI_KEY(rope.share),
                                          TKI_KEY(norm_epsilon), TKI_KEY(kv_heads),         TKI_KEY(head_size),
                                          TKI_KEY(window),       TKI_KEY(residual_dropout), TKI_COMMON_KEYS};
    static const tki_layer_names layers[] = {
        {"qkv.", {"self_attn.qkv_proj"}},
        {"up.", {"mlp.gate_up_proj"}},
        TKI_LLAMA_NAMES,
    };
    tki_family family = tki_llama_family();
    family.id = TK_PHI3;
    family.name = "phi3";
    family.stored_name = "phi3";

    family.hf.model_type = "phi3";
    family.hf.class_name = "Phi3ForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.partial_rope = true;
    family.hf.any_head_count = true;
    family.hf.only_longrope = true;
    family.hf.defaults.width = 3072;
    family.hf.defaults.vocab = 32064;
    family.hf.defaults.hidden = 8192;
    family.hf.defaults.context = 4096;
    family.hf.defaults.norm_epsilon = 1e-5;
    family.hf.tensors.layers = layers;
    family.hf.tensors.layer_count = TKI_COUNT(layers);
    return family;
}

/* As maximal update parametrization has it, the divisor grows with the width. */
static void tki_granite_sizes(tk_gpt_desc *gpt) {
    gpt->logit_divisor = gpt->width > 256 ? (double)gpt->width / 256 : 1;
}

static void tki_granite_defaults(tk_gpt_desc *gpt) {
    gpt->kv_heads = 0;
    gpt->embedding_scale = 1;
    gpt->attention_scale = 1;
    gpt->residual_scale = 1;
    gpt->logit_divisor = 1;
    gpt->tied = false;
}

static tki_family tki_granite_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS,          TKI_KEY(no_bias),         TKI_KEY(no_mlp_bias),
                                          TKI_LLAMA_KEYS,          TKI_KEY(embedding_scale), TKI_KEY(attention_scale),
                                          TKI_KEY(residual_scale), TKI_KEY(logit_divisor),   TKI_COMMON_KEYS};
    tki_family family = tki_llama_family();
    family.id = TK_GRANITE;
    family.name = "granite";
    family.stored_name = "granite";

    family.preset.kv_heads = 8;
    family.preset.embedding_scale = 12;
    family.preset.residual_scale = 0.22;
    family.follow_width = tki_granite_sizes;
    family.preset.tied = true;
    family.hidden_numerator = 4;
    family.hidden_denominator = 1;

    family.hf.model_type = "granite";
    family.hf.class_name = "GraniteForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.any_head_count = true;
    family.hf.defaults.set_others = tki_granite_defaults;
    return family;
}

static void tki_nanochat_defaults(tk_gpt_desc *gpt) {
    gpt->begin_token = 0;
    gpt->pad_token = 1;
}

static tki_family tki_nanochat_family(void) {
    static const tki_config_key keys[] = {TKI_SHAPE_KEYS, TKI_KEY(no_bias), TKI_LLAMA_KEYS, TKI_KEY(logit_cap),
                                          TKI_COMMON_KEYS};
    static const tki_layer_names layers[] = {
        {"up.", {"mlp.fc1"}},
        {"down.", {"mlp.fc2"}},
        TKI_LLAMA_NAMES,
    };
    tki_family family = tki_llama_family();
    family.id = TK_NANOCHAT;
    family.name = "nanochat";
    family.stored_name = "nanochat";

    family.preset.context = 2048;
    family.preset.rope.reversed = true;
    family.preset.activation = TK_RELU2;
    family.preset.gated = false;
    family.preset.norm_epsilon = 1e-6;
    family.preset.no_gain = true;
    family.preset.embedding_norm = true;
    family.preset.qk_norm = true;
    family.preset.logit_cap = 15;
    family.preset.init = TK_INIT_NANOCHAT;
    family.preset.output_init = TK_INIT_ZERO;

    family.hf.model_type = "nanochat";
    family.hf.class_name = "NanoChatForCausalLM";
    family.hf.keys = keys;
    family.hf.key_count = TKI_COUNT(keys);
    family.hf.any_head_count = true;
    family.hf.defaults.layers = 12;
    family.hf.defaults.width = 768;
    family.hf.defaults.heads = 6;
    family.hf.defaults.vocab = 50304;
    family.hf.defaults.hidden = 8192;
    family.hf.defaults.output_init = TK_INIT_SCALED;
    family.hf.defaults.set_others = tki_nanochat_defaults;
    family.hf.tensors.layers = layers;
    family.hf.tensors.layer_count = TKI_COUNT(layers);
    return family;
}

typedef tki_family (*tki_family_fn)(void);

static const tki_family_fn tki_families[] = {
    tki_gpt2_family,    tki_gpt_neox_family, tki_llama_family,   tki_llama3_family,    tki_mistral_family,
    tki_mixtral_family, tki_qwen2_family,    tki_qwen3_family,   tki_qwen3_moe_family, tki_gemma3_family,
    tki_smollm3_family, tki_phi3_family,     tki_granite_family, tki_nanochat_family,
};

/* ---- Looking things up ---- */

bool tki_family_row(int64_t index, tki_family *family) {
    if (index < 0 || index >= TKI_COUNT(tki_families)) return false;
    *family = tki_families[index]();
    return true;
}

tki_family tki_family_of(tk_family id) {
    tki_family family;
    for (int i = 0; tki_family_row(i, &family); i++)
        if (family.id == id) return family;
    return tki_families[0]();
}

bool tki_is_family(tk_family id) { return tki_family_of(id).id == id; }

tk_family_info tk_family_at(int64_t index) {
    tk_family_info info = TK_ZERO;
    tki_family family;
    if (!tki_family_row(index, &family)) return info;
    info.family = family.id;
    info.name = family.name;
    info.hf_type = family.hf.model_type;
    return info;
}

tk_gpt_desc tk_gpt_preset(tk_family family, int64_t layers, int64_t width, int64_t heads, int64_t vocab) {
    const tki_family row = tki_family_of(family);
    tk_gpt_desc gpt = row.preset;
    gpt.family = family; /* If there is no such family, tk_gpt says so. */
    gpt.layers = layers;
    gpt.width = width;
    gpt.heads = heads;
    gpt.vocab = vocab;
    if (row.hidden_numerator && width > 0)
        gpt.hidden = tki_size_mul(width, row.hidden_numerator) / row.hidden_denominator;
    if (row.follow_width && width > 0) row.follow_width(&gpt);
    if (gpt.kv_heads && heads % gpt.kv_heads != 0) gpt.kv_heads = heads;
    return gpt;
}

const tki_layer_names *tki_layer_names_of(const tki_hf_layout *layout, const char *ours) {
    for (int i = 0; i < layout->layer_count; i++)
        if (tki_starts_with(ours, layout->layers[i].ours)) return &layout->layers[i];
    return NULL;
}
