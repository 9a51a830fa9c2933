/* Makes the model's description. It starts as the family's preset or as a pretrained folder's config, and then each
 * flag that was given changes it. A flag that the pretrained weights depend on has to agree with them instead, and a
 * flag that has no effect gets a notice. */
#include "model.h"

#include "layers.h"
#include "layout.h"
#include "settings.h"

#include <string.h>

#define GIVEN(name) flag_given(o->table, &o->name)

/* Positions, where --max_context_width is not given. */
enum { PRETRAINED_WINDOW = 1024, LONGEST_ROW_OF_A_NEW_MODEL = 2048 };

/* The words of --norm, of --rope_scaling_type and of --moe_load_balancing. */
enum { NORM_LAYER, NORM_RMS };
enum { ROPE_UNSCALED, ROPE_LLAMA3, ROPE_LINEAR, ROPE_YARN };
enum { BALANCING_NONE, BALANCING_AUX_LOSS, BALANCING_SINKHORN, BALANCING_CIRCLE };

typedef struct activation_choice {
    const char *word;
    tk_activation activation;
    bool gated;
} activation_choice;

static const activation_choice activation_choices[] = {
    {"gelu", TK_GELU, false},
    {"openai_gelu", TK_GELU_TANH, false},
    {"approx-gelu", TK_GELU_SIGMOID, false},
    {"relu", TK_RELU, false},
    {"squared-relu", TK_RELU2, false},
    {"silu", TK_SILU, false},
    {"geglu", TK_GELU, true},
    {"reglu", TK_RELU, true},
    {"swiglu", TK_SILU, true},
    {"fast-geglu", TK_GELU, true},
    {"fast-reglu", TK_RELU, true},
    {"fast-swiglu", TK_SILU, true},
};

const char *activation_words(void) {
    const char *words = activation_choices[0].word;
    for (size_t i = 1; i < sizeof activation_choices / sizeof *activation_choices; i++)
        words = formatted("%s|%s", words, activation_choices[i].word);
    return words;
}

const char *family_words(void) {
    const char *words = tk_family_at(0).name;
    for (int i = 1; tk_family_at(i).name; i++) words = formatted("%s|%s", words, tk_family_at(i).name);
    return words;
}

static bool is_pretrained(const options *o) { return o->hf_pretrained_model_name_or_dir != NULL; }

/* Whether the run was asked to start from a checkpoint of a model that tk_gpt made. */
static bool starts_from_gpt(const options *o) { return o->start.info.gpt.layers && !o->start.unasked; }

static void agree(const options *o, const char *name, int64_t asked, int64_t stored) {
    if (is_pretrained(o) && asked != stored)
        usage_error("--%s is %lld, but the pretrained model has %lld", name, (long long)asked, (long long)stored);
}

/* The value of an option that weights depend on: the flag's if it was given, which a pretrained model must share. */
#define AGREED(name, current) agreed_value(o, #name, GIVEN(name), o->name, (current))

static int64_t agreed_value(const options *o, const char *name, bool given, int64_t asked, int64_t current) {
    if (!given) return current;
    agree(o, name, asked, current);
    return asked;
}

/* A pretrained model's context may grow, unless its positions are learned, and never shrinks. */
static void set_context(const options *o, tk_gpt_desc *gpt) {
    if (!is_pretrained(o)) {
        const bool inherited = !GIVEN(max_context_width) && starts_from_gpt(o);
        gpt->context = inherited ? o->start.info.gpt.context : o->max_context_width;
        return;
    }
    if (!GIVEN(max_context_width) || o->max_context_width <= gpt->context) return;
    if (gpt->positions == TK_POSITIONS_LEARNED)
        usage_error("--max_context_width is %lld, but the pretrained model has learned only %lld positions",
                    (long long)o->max_context_width, (long long)gpt->context);
    gpt->context = o->max_context_width;
}

static void set_shape(const options *o, tk_gpt_desc *gpt) {
    if (is_pretrained(o)) { /* The sizes that its config leaves to their defaults have to agree too. */
        if (!gpt->hidden) gpt->hidden = 4 * gpt->width;
        if (!gpt->kv_heads) gpt->kv_heads = gpt->heads;
        if (!gpt->head_size && gpt->width % gpt->heads == 0) gpt->head_size = gpt->width / gpt->heads;
    }
    gpt->layers = AGREED(num_layers, gpt->layers);
    gpt->width = AGREED(hidden_width, gpt->width);
    gpt->heads = AGREED(num_heads, gpt->heads);
    gpt->vocab = AGREED(vocab_size, gpt->vocab);
    gpt->hidden = AGREED(intermediate_size, gpt->hidden);
    gpt->kv_heads = AGREED(num_key_value_heads, gpt->kv_heads);
    gpt->head_size = AGREED(head_dim, gpt->head_size);
    if (!is_pretrained(o) && !gpt->head_size && gpt->width % gpt->heads)
        usage_error("--num_heads %lld does not divide --hidden_width %lld", (long long)gpt->heads,
                    (long long)gpt->width);
    set_context(o, gpt);
}

static void set_block(const options *o, tk_gpt_desc *gpt) {
    const tk_gpt_desc before = *gpt;
    if (GIVEN(activation)) {
        gpt->activation = activation_choices[o->activation].activation;
        gpt->gated = activation_choices[o->activation].gated;
    }
    if (GIVEN(norm)) gpt->rms = o->norm == NORM_RMS;
    if (GIVEN(pos_emb)) gpt->positions = (tk_positions)o->pos_emb;
    const bool other_weights =
        gpt->gated != before.gated || gpt->rms != before.rms || gpt->positions != before.positions;
    if (is_pretrained(o) && other_weights)
        usage_error("--activation, --norm or --pos_emb needs other weights than the pretrained model has");

    if (GIVEN(norm_epsilon)) gpt->norm_epsilon = o->norm_epsilon;
    if (GIVEN(sliding_window)) gpt->window = o->sliding_window;
    if (GIVEN(parallel_residual)) gpt->parallel_residual = o->parallel_residual;
    gpt->no_bias = !AGREED(attention_bias, !gpt->no_bias);
    gpt->no_mlp_bias = !AGREED(mlp_bias, !gpt->no_mlp_bias);
    gpt->tied = AGREED(tie_word_embeddings, gpt->tied);
}

/* Sets `set` if the flag with this pattern was given. With `fixed`, a pretrained model has to have the same layers. */
static void set_layer_set(const options *o, const char *const *pattern, const tk_gpt_desc *gpt, tk_layer_set *set,
                          bool fixed) {
    if (!*pattern) return;
    const char *label = flag_label(o->table, pattern);
    const size_t length = strlen(*pattern);
    if (!length || length > TK_MAX_LAYER_PATTERN || strspn(*pattern, "01") != length)
        usage_error("%s takes up to %d zeros and ones, a digit for each layer, which repeat", label,
                    TK_MAX_LAYER_PATTERN);
    tk_layer_set asked = {{0}};
    if (strchr(*pattern, '1')) memcpy(asked.pattern, *pattern, length);
    if (!fixed || !is_pretrained(o)) {
        *set = asked;
        return;
    }
    /* Both patterns have repeated by then. */
    const int64_t common_period = (int64_t)TK_MAX_LAYER_PATTERN * TK_MAX_LAYER_PATTERN;
    for (int64_t i = 0; i < gpt->layers && i < common_period; i++)
        if (tk_has_layer(&asked, i) != tk_has_layer(set, i))
            usage_error("%s differs from the pretrained model in layer %lld", label, (long long)i);
}

/* QK-norm, the placement of norms, the multipliers and the layers with a window. */
static void set_variations(const options *o, tk_gpt_desc *gpt) {
    gpt->qk_norm = AGREED(qk_norm, gpt->qk_norm);
    gpt->no_gain = !AGREED(norm_gains, !gpt->no_gain);
    gpt->embedding_norm = AGREED(embedding_norm, gpt->embedding_norm);
    if (GIVEN(norm_placement) && is_pretrained(o) && o->norm_placement != (int)gpt->norm_placement)
        usage_error("--norm_placement needs other weights than the pretrained model has");
    if (GIVEN(norm_placement)) gpt->norm_placement = (tk_norm_placement)o->norm_placement;
    if (GIVEN(embedding_multiplier)) {
        gpt->embedding_scale = o->embedding_multiplier;
        gpt->embedding_sqrt_width = false;
    }
    if (GIVEN(attention_multiplier)) gpt->attention_scale = o->attention_multiplier;
    if (GIVEN(residual_multiplier)) gpt->residual_scale = o->residual_multiplier;
    if (GIVEN(logits_scaling)) gpt->logit_divisor = o->logits_scaling;
    if (GIVEN(final_logit_softcapping)) gpt->logit_cap = o->final_logit_softcapping;
    set_layer_set(o, &o->full_attention_layers, gpt, &gpt->full_layers, false);
    if (o->full_attention_layers && !gpt->window)
        notice("--full_attention_layers has no effect without --sliding_window");
}

/* Starts another kind of scaling than the model has. The defaults are Llama 3.1's. */
static void begin_rope_scaling(tk_rope_desc *rope, tk_rope_scaling scaling, int64_t pretrained_context) {
    if (rope->factor > 0 && rope->scaling == scaling) return;
    *rope = (tk_rope_desc){.share = rope->share,
                           .base = rope->base,
                           .interleaved = rope->interleaved,
                           .reversed = rope->reversed,
                           .factor = 8,
                           .scaling = scaling};
    if (scaling == TK_ROPE_LINEAR) return;
    rope->low = 1;
    rope->high = scaling == TK_ROPE_YARN ? 32 : 4;
    rope->original_context = scaling == TK_ROPE_YARN && pretrained_context ? pretrained_context : 8192;
}

static void set_rope_scaling(const options *o, tk_rope_desc *rope, int64_t pretrained_context) {
    if (o->rope_scaling_type == ROPE_LLAMA3) begin_rope_scaling(rope, TK_ROPE_LLAMA3, pretrained_context);
    if (o->rope_scaling_type == ROPE_LINEAR) begin_rope_scaling(rope, TK_ROPE_LINEAR, pretrained_context);
    if (o->rope_scaling_type == ROPE_YARN) begin_rope_scaling(rope, TK_ROPE_YARN, pretrained_context);
    if (GIVEN(rope_scaling_type) && o->rope_scaling_type == ROPE_UNSCALED) rope->factor = 0;
    if (GIVEN(rope_scaling_factor) && rope->factor > 0) rope->factor = o->rope_scaling_factor;
    if (GIVEN(rope_scaling_low_freq_factor)) rope->low = o->rope_scaling_low_freq_factor;
    if (GIVEN(rope_scaling_high_freq_factor)) rope->high = o->rope_scaling_high_freq_factor;
    if (GIVEN(rope_scaling_original_max_position_embeddings))
        rope->original_context = o->rope_scaling_original_max_position_embeddings;
}

/* Whether rope_local_base_freq takes the place of the other flags of RoPE in every layer. */
static bool has_only_local_rope(const tk_gpt_desc *gpt) {
    for (int64_t i = 0; i < gpt->layers && i < TK_MAX_LAYER_PATTERN; i++)
        if (tk_has_layer(&gpt->full_layers, i)) return false;
    return gpt->window && gpt->window_rope_base > 0;
}

static void set_rope(const options *o, tk_gpt_desc *gpt, int64_t pretrained_context) {
    if (GIVEN(rotary_pct)) gpt->rope.share = o->rotary_pct;
    if (GIVEN(rotary_emb_base)) gpt->rope.base = o->rotary_emb_base;
    if (GIVEN(rotary_interleaved)) gpt->rope.interleaved = o->rotary_interleaved;
    if (GIVEN(rope_local_base_freq)) gpt->window_rope_base = o->rope_local_base_freq;
    set_rope_scaling(o, &gpt->rope, pretrained_context);
    set_layer_set(o, &o->unrotated_layers, gpt, &gpt->unrotated_layers, true);

    const bool asks_for_rope = GIVEN(rotary_pct) || GIVEN(rotary_emb_base) || o->rotary_interleaved ||
                               o->rope_scaling_type != ROPE_UNSCALED || o->unrotated_layers ||
                               GIVEN(rope_local_base_freq);
    const bool asks_for_scaling = GIVEN(rope_scaling_factor) || GIVEN(rope_scaling_low_freq_factor) ||
                                  GIVEN(rope_scaling_high_freq_factor) ||
                                  GIVEN(rope_scaling_original_max_position_embeddings);
    if (asks_for_rope && gpt->positions != TK_POSITIONS_ROTARY)
        notice("the flags of RoPE have no effect on a model without it; see --pos_emb");
    if ((GIVEN(rotary_emb_base) || o->rope_scaling_type != ROPE_UNSCALED) && has_only_local_rope(gpt))
        notice("RoPE's base and scaling have no effect, as every layer has the window; see --rope_local_base_freq");
    if (o->rope_scaling_type == ROPE_YARN && gpt->rope.original_context > gpt->context)
        notice(
            "YaRN's original context is longer than the model's; see --rope_scaling_original_max_position_embeddings");
    if (asks_for_scaling && gpt->rope.factor == 0) notice("RoPE is not scaled without --rope_scaling_type");
}

static void set_router(const options *o, tk_mixture *mixture) {
    const int balancing = o->moe_load_balancing;
    if (balancing == BALANCING_SINKHORN) mixture->router = TK_ROUTER_SINKHORN;
    if (balancing == BALANCING_CIRCLE) mixture->router = TK_ROUTER_BALANCED;
    mixture->aux_loss = balancing == BALANCING_AUX_LOSS ? o->moe_aux_loss_coeff : 0;
    if (balancing != BALANCING_AUX_LOSS && GIVEN(moe_aux_loss_coeff))
        notice("--moe_aux_loss_coeff has no effect on this router");

    const bool learns_routing = mixture->experts == 1 || mixture->active > 1 || mixture->router != TK_ROUTER_TOP;
    const bool trains_from_scratch = !is_pretrained(o) && !o->start.path && o->max_steps > 0 && !o->dry_run;
    if (!learns_routing && trains_from_scratch)
        usage_error("with --num_experts_per_tok 1 the chosen expert always has the weight 1, so the loss cannot train "
                    "this router: give --moe_load_balancing sinkhorn, or --num_experts_per_tok 2 for a model that can "
                    "be exported");
}

static void set_mixture(const options *o, tk_gpt_desc *gpt) {
    tk_mixture *mixture = &gpt->mixture;
    if (o->moe && !mixture->experts) {
        agree(o, "moe", 1, 0);
        mixture->experts = o->num_local_experts;
        mixture->active = o->num_experts_per_tok;
    }
    if (!mixture->experts) {
        if (GIVEN(num_local_experts) || GIVEN(num_experts_per_tok) || GIVEN(moe_load_balancing) ||
            GIVEN(moe_aux_loss_coeff) || GIVEN(moe_z_loss_coeff) || GIVEN(moe_intermediate_size) ||
            GIVEN(norm_topk_prob) || o->dense_layers)
            notice("the flags of experts have no effect without --moe 1 or --model_type mixtral");
        return;
    }
    if (GIVEN(moe) && !o->moe)
        notice("--moe 0 has no effect on a family with experts; the dense ones are mistral and qwen3");
    if (GIVEN(mlp_bias) && o->mlp_bias) notice("--mlp_bias has no effect on experts");
    mixture->experts = AGREED(num_local_experts, mixture->experts);
    if (GIVEN(num_experts_per_tok)) mixture->active = o->num_experts_per_tok;
    if (mixture->active > mixture->experts && !GIVEN(num_experts_per_tok) && gpt->expert_hidden)
        usage_error("each token takes %lld experts, but there are only %lld; give --num_experts_per_tok",
                    (long long)mixture->active, (long long)mixture->experts);
    if (GIVEN(intermediate_size) && gpt->expert_hidden && !o->dense_layers && !is_pretrained(o))
        notice("--intermediate_size has no effect on this family's experts; see --moe_intermediate_size");
    if (GIVEN(moe_intermediate_size) && is_pretrained(o)) {
        agree(o, "moe_intermediate_size", o->moe_intermediate_size,
              gpt->expert_hidden ? gpt->expert_hidden : gpt->hidden);
    } else if (GIVEN(moe_intermediate_size)) {
        gpt->expert_hidden = o->moe_intermediate_size;
    }
    set_layer_set(o, &o->dense_layers, gpt, &gpt->dense_layers, true);
    if (GIVEN(norm_topk_prob)) mixture->router = o->norm_topk_prob ? TK_ROUTER_TOP : TK_ROUTER_TOP_UNNORMALIZED;
    mixture->z_loss = o->moe_z_loss_coeff;
    if (!is_pretrained(o) || GIVEN(moe_load_balancing) || GIVEN(moe_aux_loss_coeff)) set_router(o, mixture);
}

static void set_init(const options *o, tk_gpt_desc *gpt) {
    if (is_pretrained(o)) { /* Its weights are about to be loaded. */
        gpt->init = TK_INIT_ZERO;
        gpt->output_init = TK_INIT_ZERO;
        if (GIVEN(initializer_range) || GIVEN(use_scaled_init_method) || GIVEN(init_method) ||
            GIVEN(output_layer_init_method))
            notice("the flags of initial weights have no effect on a pretrained model");
        return;
    }
    gpt->init_deviation = o->initializer_range;
    if (GIVEN(initializer_range)) gpt->init = TK_INIT_NORMAL;
    if (GIVEN(initializer_range) || GIVEN(use_scaled_init_method))
        gpt->output_init = o->use_scaled_init_method ? TK_INIT_SCALED : TK_INIT_NORMAL;
    if (GIVEN(init_method)) gpt->init = (tk_init_method)o->init_method;
    if (GIVEN(output_layer_init_method)) gpt->output_init = (tk_init_method)o->output_layer_init_method;
}

/* A new model takes the flags' defaults, and not its preset's. */
static void set_dropouts(const options *o, tk_gpt_desc *gpt) {
    const bool is_new = !is_pretrained(o);
    if (is_new || GIVEN(resid_pdrop)) gpt->residual_dropout = o->resid_pdrop;
    if (is_new || GIVEN(embd_pdrop)) gpt->embedding_dropout = o->embd_pdrop;
    if (is_new || GIVEN(attn_pdrop)) gpt->attention_dropout = o->attn_pdrop;
}

/* The flags' "a, b" as the library's "a|b". NULL stays NULL. */
static const char *pattern_of_list(const char *list) {
    if (!list) return NULL;
    char *pattern = formatted("%s", list);
    size_t length = 0;
    for (const char *at = list; *at; at++)
        if (*at != ' ') pattern[length++] = (char)(*at == ',' ? '|' : *at);
    pattern[length] = '\0';
    return pattern;
}

static void set_lora(const options *o, tk_context *tk, tk_gpt_desc *gpt) {
    if (!o->lora_rank) {
        if (GIVEN(lora_alpha) || GIVEN(lora_dropout) || GIVEN(lora_shared_a) || o->lora_layers || o->lora_trained)
            notice("the flags of LoRA have no effect without --lora_rank");
        return;
    }
    const tk_lora asked = {.rank = o->lora_rank,
                           .alpha = o->lora_alpha,
                           .dropout = o->lora_dropout,
                           .layers = pattern_of_list(o->lora_layers),
                           .trained = pattern_of_list(o->lora_trained)};
    gpt->lora = tk_peft_lora(tk, gpt->family, asked);
    if (gpt->lora.layers) gpt->lora.layers = formatted("%s", gpt->lora.layers); /* It has to outlive the context. */
    if (GIVEN(lora_shared_a)) {
        gpt->lora.separate_a = !o->lora_shared_a;
    } else if (starts_from_gpt(o)) {
        gpt->lora.separate_a = o->start.info.gpt.lora.separate_a;
    }
    if (!is_pretrained(o) && !o->resume_from_checkpoint && !o->dry_run)
        notice("LoRA adapts random weights without --hf_pretrained_model_name_or_dir");
    if (gpt->mixture.experts) notice("experts and their routers get no adapters; --lora_trained can name them");
}

void add_end_token(tk_gpt_desc *gpt, int64_t id) {
    tk_end_tokens *ends = &gpt->end_tokens;
    if (id < 0) return;
    for (int64_t i = 0; i < ends->count; i++)
        if (ends->ids[i] == id) return;
    if (ends->count == TK_MAX_END_TOKENS) {
        notice("the model has no room to list the end token %lld, so it takes the place of %lld", (long long)id,
               (long long)ends->ids[ends->count - 1]);
        ends->count--;
    }
    ends->ids[ends->count++] = id;
}

/* The ids of special tokens mean something only with the tokenizer that they came from. */
static void set_special_tokens(const options *o, tk_gpt_desc *gpt) {
    if (starts_from_gpt(o) && !o->replace_tokenizer) {
        gpt->begin_token = o->start.info.gpt.begin_token;
        gpt->end_tokens = o->start.info.gpt.end_tokens;
    } else if (!is_pretrained(o) || o->replace_tokenizer) {
        gpt->begin_token = o->tokens.begin_token;
        gpt->end_tokens.count = 0;
        add_end_token(gpt, o->tokens.end_token);
    }
}

static const char *hf_type_of(tk_family family) {
    int index = 0;
    while (tk_family_at(index).family != family) index++;
    return tk_family_at(index).hf_type;
}

static tk_gpt_desc pretrained_model(const options *o, tk_context *tk) {
    tk_gpt_desc gpt = o->pretrained.adapter ? o->pretrained.adapted : tk_hf_config(tk, o->pretrained.config);
    if (!tk_ok(tk)) return gpt;
    /* A config does not always tell apart the families that share its model_type, so any of them will do. */
    if (GIVEN(model_type) && strcmp(tk_family_at(o->model_type).hf_type, hf_type_of(gpt.family)) != 0)
        usage_error("--model_type is not the pretrained model's");
    /* Whether a pretrained model is tied can depend on its weights, and a checkpoint has a copy of its config alone. */
    if (starts_from_gpt(o)) gpt.tied = o->start.info.gpt.tied;
    /* So can its vocabulary, if the run began from an adapter that holds the embedding. */
    if (starts_from_gpt(o) && saved_setting(o, UNDER_ADAPTER_FINGERPRINT)) gpt.vocab = o->start.info.gpt.vocab;
    return gpt;
}

static tk_gpt_desc new_model(const options *o) {
    const tk_family family = tk_family_at(o->model_type).family;
    return tk_gpt_preset(family, o->num_layers, o->hidden_width, o->num_heads, o->vocab_size);
}

/* The context that the weights were trained with before any YaRN, or 0 if they are new. */
static int64_t trained_context(const options *o, const tk_gpt_desc *gpt) {
    if (!starts_from_gpt(o)) return is_pretrained(o) ? gpt->context : 0;
    const tk_gpt_desc *saved = &o->start.info.gpt;
    return saved->rope.factor > 0 && saved->rope.scaling == TK_ROPE_YARN ? saved->rope.original_context
                                                                         : saved->context;
}

tk_gpt_desc model_of(const options *o, tk_context *tk) {
    tk_gpt_desc gpt = is_pretrained(o) ? pretrained_model(o, tk) : new_model(o);
    if (!tk_ok(tk)) return gpt;
    const int64_t pretrained_context = trained_context(o, &gpt);
    set_block(o, &gpt);
    set_shape(o, &gpt);
    set_variations(o, &gpt);
    set_rope(o, &gpt, pretrained_context);
    set_mixture(o, &gpt);
    set_lora(o, tk, &gpt);
    if (o->expert_parallel_degree > 1 && !gpt.mixture.experts)
        notice("--expert_parallel_degree has no effect on a model with no experts");
    set_init(o, &gpt);
    set_special_tokens(o, &gpt);
    set_dropouts(o, &gpt);
    gpt.vocab_multiple = o->make_vocab_size_divisible_by;
    set_layers(o, &gpt);
    if (layout_problem(o, &gpt)) usage_error("%s", layout_problem(o, &gpt));
    if (o->save_final_model && flag_typed(o->table, &o->save_final_model)) tk_hf_check(tk, gpt);
    return gpt;
}

const char *export_problem_of(tk_gpt_desc gpt) {
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .threads = 1, .ranks.count = 1});
    tk_hf_check(tk, gpt);
    const char *problem = tk_ok(tk) ? NULL : formatted("%s", tk_error(tk));
    if (tk_error_code(tk) == TK_ERROR_MEMORY) needed(NULL);
    tk_close(tk);
    return problem;
}

int64_t stream_window(const options *o, const tk_gpt_desc *gpt) {
    if (GIVEN(max_context_width)) return o->max_context_width;
    const int64_t usual = is_pretrained(o) ? PRETRAINED_WINDOW : o->max_context_width;
    return usual < gpt->context ? usual : gpt->context;
}

bool context_follows_rows(const options *o) {
    return !GIVEN(max_context_width) && !is_pretrained(o) && !starts_from_gpt(o) && !o->attention_config;
}

int64_t longest_row(const options *o, const tk_gpt_desc *gpt) {
    if (GIVEN(max_context_width)) return o->max_context_width;
    return context_follows_rows(o) ? LONGEST_ROW_OF_A_NEW_MODEL : gpt->context;
}
