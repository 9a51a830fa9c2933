/* The table of a GPT's options; see gpt_options.h. Names and words are stored in checkpoints, so they never change. */
#include "model/gpt_options.h"

#define TKI_OPTION(field, kind, fixed, config_key) \
    { TKI_FIELD_OF(tk_gpt_desc, field, kind, NULL), fixed, config_key, 1 }
#define TKI_WORD_OPTION(field, kind, fixed, config_key, words) \
    { TKI_FIELD_OF(tk_gpt_desc, field, kind, words), fixed, config_key, 1 }
#define TKI_OPTION_OF_VERSION_2(field, kind, fixed, config_key, words) \
    { TKI_FIELD_OF(tk_gpt_desc, field, kind, words), fixed, config_key, 2 }

#define TKI_FIXED true
#define TKI_MAY_CHANGE false
#define TKI_INIT_WORDS "normal scaled single_residual small wang xavier_normal xavier_uniform zero nanochat "

/* end_tokens is a list, which its readers and writers handle apart. block and user are never stored. */
static const tki_gpt_option tki_gpt_options[] = {
    TKI_OPTION(family, FAMILY, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(layers, SIZE, TKI_FIXED, "num_hidden_layers"),
    TKI_OPTION(width, SIZE, TKI_FIXED, "hidden_size"),
    TKI_OPTION(heads, SIZE, TKI_FIXED, "num_attention_heads"),
    TKI_OPTION(vocab, SIZE, TKI_FIXED, "vocab_size"),
    TKI_OPTION(hidden, SIZE, TKI_FIXED, "intermediate_size"),
    TKI_OPTION(kv_heads, SIZE_OR_NULL, TKI_FIXED, "num_key_value_heads"),
    TKI_OPTION(head_size, SIZE_OR_NULL, TKI_FIXED, "head_dim"),
    TKI_OPTION(tied, BOOL, TKI_FIXED, "tie_word_embeddings"),
    TKI_OPTION(rms, BOOL, TKI_FIXED, NULL),
    TKI_OPTION(parallel_residual, BOOL, TKI_FIXED, "use_parallel_residual"),
    TKI_OPTION(gated, BOOL, TKI_FIXED, NULL),
    TKI_OPTION(no_bias, NEGATED, TKI_FIXED, "attention_bias"),
    TKI_OPTION(no_mlp_bias, NEGATED, TKI_FIXED, "mlp_bias"),
    TKI_OPTION(mixture.experts, SIZE, TKI_FIXED, "num_local_experts"),
    TKI_WORD_OPTION(activation, ACTIVATION, TKI_FIXED, "hidden_act",
                    "identity gelu_tanh relu relu2 silu gelu gelu_sigmoid "),
    TKI_WORD_OPTION(positions, ENUM, TKI_FIXED, NULL, "learned rotary none "),
    TKI_OPTION(rope.share, POSITIVE, TKI_FIXED, "partial_rotary_factor"),
    TKI_OPTION(rope.interleaved, BOOL, TKI_FIXED, NULL),
    TKI_OPTION(rope.base, POSITIVE, TKI_MAY_CHANGE, "rope_theta"),
    /* A config has these four in an object of their own, rope_scaling, which store/hf_rope.c reads and writes. */
    TKI_OPTION(rope.factor, REAL, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(rope.low, REAL, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(rope.high, REAL, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(rope.original_context, SIZE, TKI_MAY_CHANGE, NULL),

    TKI_OPTION(context, SIZE, TKI_MAY_CHANGE, "max_position_embeddings"),
    TKI_OPTION(window, SIZE_OR_NULL, TKI_MAY_CHANGE, "sliding_window"),
    TKI_OPTION(embedding_dropout, REAL, TKI_MAY_CHANGE, "embd_pdrop"),
    TKI_OPTION(attention_dropout, REAL, TKI_MAY_CHANGE, "attention_dropout"),
    TKI_OPTION(residual_dropout, REAL, TKI_MAY_CHANGE, "resid_pdrop"),
    TKI_OPTION(init_deviation, POSITIVE, TKI_MAY_CHANGE, "initializer_range"),
    TKI_OPTION(norm_epsilon, POSITIVE, TKI_MAY_CHANGE, "rms_norm_eps"),
    TKI_WORD_OPTION(init, ENUM, TKI_MAY_CHANGE, NULL, TKI_INIT_WORDS),
    TKI_WORD_OPTION(output_init, ENUM, TKI_MAY_CHANGE, NULL, TKI_INIT_WORDS),
    TKI_OPTION(vocab_multiple, SIZE, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(begin_token, TOKEN, TKI_MAY_CHANGE, "bos_token_id"),
    TKI_OPTION(pad_token, TOKEN, TKI_MAY_CHANGE, "pad_token_id"),
    TKI_OPTION(mixture.active, SIZE, TKI_MAY_CHANGE, "num_experts_per_tok"),
    TKI_WORD_OPTION(mixture.router, ENUM, TKI_MAY_CHANGE, NULL, "top sinkhorn balanced top_unnormalized "),
    TKI_OPTION(mixture.aux_loss, REAL, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(mixture.z_loss, REAL, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(lora.rank, INTEGER, TKI_FIXED, NULL),
    TKI_OPTION(lora.alpha, REAL, TKI_FIXED, NULL),
    TKI_OPTION(lora.dropout, REAL, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(lora.layers, TEXT, TKI_MAY_CHANGE, NULL),
    TKI_OPTION(lora.trained, TEXT, TKI_MAY_CHANGE, NULL),

    TKI_OPTION_OF_VERSION_2(qk_norm, BOOL, TKI_FIXED, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(no_out_bias, BOOL, TKI_FIXED, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(norm_placement, ENUM, TKI_FIXED, NULL, "before after around "),
    TKI_OPTION_OF_VERSION_2(dense_layers, LAYERS, TKI_FIXED, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(unrotated_layers, LAYERS, TKI_FIXED, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(expert_hidden, SIZE, TKI_FIXED, "moe_intermediate_size", NULL),
    TKI_OPTION_OF_VERSION_2(embedding_sqrt_width, BOOL, TKI_FIXED, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(embedding_scale, POSITIVE, TKI_FIXED, "embedding_multiplier", NULL),
    TKI_OPTION_OF_VERSION_2(attention_scale, POSITIVE, TKI_FIXED, "attention_multiplier", NULL),
    TKI_OPTION_OF_VERSION_2(residual_scale, POSITIVE, TKI_FIXED, "residual_multiplier", NULL),
    TKI_OPTION_OF_VERSION_2(logit_divisor, POSITIVE, TKI_FIXED, "logits_scaling", NULL),
    TKI_OPTION_OF_VERSION_2(logit_cap, REAL_OR_NULL, TKI_MAY_CHANGE, "final_logit_softcapping", NULL),
    TKI_OPTION_OF_VERSION_2(full_layers, LAYERS, TKI_MAY_CHANGE, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(window_rope_base, POSITIVE, TKI_MAY_CHANGE, "rope_local_base_freq", NULL),
    TKI_OPTION_OF_VERSION_2(rope.scaling, ENUM, TKI_MAY_CHANGE, NULL, "llama3 linear yarn longrope "),
    TKI_OPTION_OF_VERSION_2(rope.attention_factor, REAL, TKI_MAY_CHANGE, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(rope.short_factors, FACTORS, TKI_MAY_CHANGE, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(rope.long_factors, FACTORS, TKI_MAY_CHANGE, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(lora.separate_a, BOOL, TKI_FIXED, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(no_gain, BOOL, TKI_FIXED, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(embedding_norm, BOOL, TKI_FIXED, NULL, NULL),
    TKI_OPTION_OF_VERSION_2(rope.reversed, BOOL, TKI_FIXED, NULL, NULL),
};

const tki_gpt_option *tki_gpt_option_at(int index) {
    return index < TKI_COUNT(tki_gpt_options) ? &tki_gpt_options[index] : NULL;
}

const tki_gpt_option *tki_gpt_option_of(size_t offset) {
    for (int i = 0; i < TKI_COUNT(tki_gpt_options); i++)
        if (tki_gpt_options[i].field.offset == offset) return &tki_gpt_options[i];
    return NULL;
}
