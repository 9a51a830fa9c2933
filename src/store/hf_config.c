/* Reads and writes a Hugging Face config.json. The family's list of keys (model/families.c) serves both directions.
 *
 * Nothing is silently lost in either. A config with an option that we lack is refused. A model is exported only if
 * reading the config that was written for it gives a model that computes the same function. */
#include "store/hf_config.h"

#include "format/members.h"
#include "store/hf_layers.h"
#include "store/hf_rope.h"
#include "store/hf_weights.h"

#include <math.h>
#include <string.h>

/* Keys that would change what the model computes, or how it trains, if they were false, and if they were set. */
static const char *const tki_hf_needed[] = {"scale_attn_weights", "is_causal"};
static const char *const tki_hf_unwanted[] = {"scale_attn_by_inverse_layer_idx",
                                              "add_cross_attention",
                                              "is_encoder_decoder",
                                              "rope_interleaved",
                                              "quantization_config",
                                              "pruned_heads",
                                              "router_jitter_noise",
                                              "attn_logit_softcapping",
                                              "use_bidirectional_attention"};

static tki_field_kind tki_hf_key_kind(const tki_config_key *key) { return tki_gpt_option_of(key->option)->field.kind; }

static bool tki_hf_key_is_read(const tki_config_key *key) {
    return key->use == TKI_KEY_READ_AND_WRITTEN || key->use == TKI_KEY_ONLY_READ;
}

static bool tki_hf_key_is_written(const tki_config_key *key) {
    return key->use == TKI_KEY_READ_AND_WRITTEN || key->use == TKI_KEY_ONLY_WRITTEN;
}

static bool tki_hf_has_rope(const tki_family *family) { return family->preset.positions == TK_POSITIONS_ROTARY; }

/* ---- Reading ---- */

static void tki_hf_add_end_token(tki_json value, tk_end_tokens *tokens) {
    const int64_t id = tki_json_integer(value);
    for (int64_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] == id) return;
    if (tokens->count == TK_MAX_END_TOKENS) {
        tki_json_fail_as(value, TK_ERROR_UNSUPPORTED, "a model has at most %d end tokens", TK_MAX_END_TOKENS);
    } else if (id >= 0) {
        tokens->ids[tokens->count++] = id;
    }
}

/* Adds the end tokens that are not listed yet. eos_token_id is one id or a list. */
static void tki_hf_read_end_tokens(tki_json object, tk_end_tokens *tokens) {
    const tki_json ids = tki_json_get(object, "eos_token_id");
    if (ids.kind == TKI_JSON_ARRAY) {
        for (tki_json id = tki_json_first(ids); tki_json_given(id); tki_json_next(&id))
            tki_hf_add_end_token(id, tokens);
    } else if (tki_json_given(ids)) {
        tki_hf_add_end_token(ids, tokens);
    }
}

static int64_t tki_hf_layers_with_experts(const tk_gpt_desc *gpt) {
    int64_t count = 0;
    for (int64_t i = 0; i < tki_min(gpt->layers, TKI_MAX_LAYERS); i++)
        if (!tk_has_layer(&gpt->dense_layers, i)) count++;
    return tki_max(count, 1);
}

/* transformers takes the mean of this loss over the layers, and does not divide the load by the active experts. */
static void tki_hf_read_aux_loss(tki_json config, tk_gpt_desc *gpt) {
    bool balances = false;
    double factor = 0.001;
    tki_hf_read_key(config, "output_router_logits", TKI_FIELD_BOOL, &balances);
    tki_hf_read_key(config, "router_aux_loss_coef", TKI_FIELD_REAL, &factor);
    if (balances)
        gpt->mixture.aux_loss = factor * (double)gpt->mixture.active / (double)tki_hf_layers_with_experts(gpt);
}

/* The keys whose values are not just those of an option. */
static void tki_hf_read_derived_keys(tki_json config, const tki_hf_family *family, tk_gpt_desc *gpt) {
    if (family->has_query_scalar) {
        double scalar = 1 / (gpt->attention_scale * gpt->attention_scale);
        tki_hf_read_key(config, "query_pre_attn_scalar", TKI_FIELD_POSITIVE, &scalar);
        gpt->attention_scale = 1 / sqrt(scalar);
    }
    if (family->has_dense_list && !tki_hf_is_set(tki_json_get(config, "norm_topk_prob")))
        gpt->mixture.router = TK_ROUTER_TOP_UNNORMALIZED;
    if (gpt->mixture.experts) tki_hf_read_aux_loss(config, gpt);
}

/* auto_map points to code that comes with the model. Unless it is told to trust that, transformers runs its own class
 * of the model_type, as we do. That is the same model only if the config names no other class. */
static void tki_hf_refuse_custom_class(tki_json config, const tki_hf_family *family) {
    const tki_json classes = tki_json_get(config, "architectures");
    if (!tki_hf_is_set(tki_json_get(config, "auto_map")) || !tki_json_given(classes)) return;
    for (tki_json item = tki_json_first(classes); item.kind; tki_json_next(&item))
        if (!tki_json_is(item, family->class_name))
            tki_json_fail_as(item, TK_ERROR_UNSUPPORTED,
                             "auto_map is set for a class other than %s, and custom code is not supported",
                             family->class_name);
}

static void tki_hf_refuse_options(tki_json config) {
    for (int i = 0; i < TKI_COUNT(tki_hf_needed); i++) {
        const tki_json value = tki_json_get(config, tki_hf_needed[i]);
        if (tki_json_given(value) && !tki_json_bool(value))
            tki_json_fail_as(value, TK_ERROR_UNSUPPORTED, "%s is false, which is not supported", tki_hf_needed[i]);
    }
    for (int i = 0; i < TKI_COUNT(tki_hf_unwanted); i++) {
        const tki_json value = tki_json_get(config, tki_hf_unwanted[i]);
        if (tki_hf_is_set(value))
            tki_json_fail_as(value, TK_ERROR_UNSUPPORTED, "%s is %s, which is not supported", tki_hf_unwanted[i],
                             value.kind == TKI_JSON_BOOL ? "true" : "set");
    }
}

/* The index of the first family that has this model_type. */
static int tki_hf_first_with_type(const char *model_type) {
    int index = 0;
    while (strcmp(tk_family_at(index).hf_type, model_type) != 0) index++;
    return index;
}

/* Sets an error that lists the model types that there are, as "a, b or c". */
static void tki_hf_refuse_model_type(tki_json type) {
    tki_text known = TK_ZERO;
    const char *last = tk_family_at(0).hf_type;
    for (int i = 1; tk_family_at(i).name; i++) {
        if (tki_hf_first_with_type(tk_family_at(i).hf_type) != i) continue;
        tki_text_add(type.env, &known, "%s%s", known.size ? ", " : "", last);
        last = tk_family_at(i).hf_type;
    }
    tki_text_add(type.env, &known, " or %s", last);
    if (!type.env->failed) tki_hf_refuse(type, "model_type", known.bytes);
    tki_text_close(type.env, &known);
}

/* Whether the config is of a model that sees images too, and has the family's inside it. */
static bool tki_hf_is_outer_config(tki_json config, const tki_hf_family *family) {
    return family->outer_type && tki_json_is(tki_json_get(config, "model_type"), family->outer_type);
}

/* The first family with the config's model_type. If there is none, it sets an error and returns any. */
static tki_family tki_hf_family_of_config(tki_json config) {
    const tki_json type = tki_json_get(config, "model_type");
    tki_family family = TK_ZERO;
    for (int i = 0; tki_family_row(i, &family); i++)
        if (tki_json_is(type, family.hf.model_type) || tki_hf_is_outer_config(config, &family.hf)) return family;
    tki_hf_refuse_model_type(type);
    return family;
}

/* Tells apart families that share a model_type, as Llama 2 and Llama 3 do. */
static tk_family tki_hf_family_for_scaled_rope(const tki_family *first) {
    tki_family other;
    for (int i = 0; tki_family_row(i, &other); i++)
        if (other.hf.chosen_by_scaled_rope && strcmp(other.hf.model_type, first->hf.model_type) == 0) return other.id;
    return first->id;
}

/* The model of a config that has no key but its model_type. */
static tk_gpt_desc tki_hf_default_model(const tki_family *family) {
    const tki_hf_defaults *defaults = &family->hf.defaults;
    tk_gpt_desc gpt = tk_gpt_preset(family->id, defaults->layers, defaults->width, defaults->heads, defaults->vocab);
    gpt.hidden = defaults->hidden;
    gpt.context = defaults->context;
    gpt.norm_epsilon = defaults->norm_epsilon;
    gpt.init = TK_INIT_NORMAL;
    gpt.output_init = defaults->output_init;
    if (defaults->set_others) defaults->set_others(&gpt);
    return gpt;
}

static void tki_hf_read_model(tki_json config, const tki_family *family, tk_gpt_desc *gpt) {
    for (int i = 0; i < family->hf.key_count; i++) {
        const tki_config_key *key = &family->hf.keys[i];
        if (tki_hf_key_is_read(key))
            tki_hf_read_key(config, tki_hf_key_name(key), tki_hf_key_kind(key), (char *)gpt + key->option);
    }
    tki_hf_read_end_tokens(config, &gpt->end_tokens);
    if (config.env->failed) return;
    if (tki_hf_has_rope(family)) tki_hf_read_rope(config, &family->hf, gpt);
    if (gpt->rope.factor > 0 && gpt->rope.scaling == TK_ROPE_LLAMA3)
        gpt->family = tki_hf_family_for_scaled_rope(family);
    tki_hf_read_layers(config, &family->hf, gpt);
    tki_hf_read_derived_keys(config, &family->hf, gpt);
    tki_hf_refuse_options(config);
    tki_hf_refuse_custom_class(config, &family->hf);
    if (tki_hf_has_rope(family) && !family->hf.partial_rope && gpt->rope.share != 1)
        tki_json_fail_as(config, TK_ERROR_UNSUPPORTED, "partial_rotary_factor is not supported for this model_type");
}

static tk_gpt_desc tki_hf_parse_config(tki_json config) {
    const tki_family family = tki_hf_family_of_config(config);
    tk_gpt_desc gpt = tki_hf_default_model(&family);
    if (!tki_hf_is_outer_config(config, &family.hf)) {
        tki_hf_read_model(config, &family, &gpt);
        return gpt;
    }
    tki_hf_refuse_options(config);
    tki_hf_read_end_tokens(config, &gpt.end_tokens);
    const tki_json text_config = tki_json_get(config, "text_config");
    if (tki_json_expect(text_config, TKI_JSON_OBJECT)) tki_hf_read_model(text_config, &family, &gpt);
    tki_hf_read_key(config, "tie_word_embeddings", TKI_FIELD_BOOL, &gpt.tied);
    return gpt;
}

static void tki_hf_read_config_file(tki_env *env, const char *folder, tk_gpt_desc *gpt) {
    char *path = tki_join_path(env, folder, "config.json");
    tki_file file = TK_ZERO;
    if (path && tki_file_map(env, &file, path))
        *gpt = tki_hf_parse_config(tki_json_parse(env, path, file.bytes, file.size));
    tki_file_close(env, &file);
    tki_free(env, path);
}

void tki_hf_read_generation_file(tki_env *env, const char *folder, tk_end_tokens *tokens) {
    char *path = tki_join_path(env, folder, "generation_config.json");
    tki_file file = TK_ZERO;
    if (path && tki_path_kind_of(path) != TKI_PATH_MISSING && tki_file_map(env, &file, path))
        tki_hf_read_end_tokens(tki_json_parse(env, path, file.bytes, file.size), tokens);
    tki_file_close(env, &file);
    tki_free(env, path);
}

/* Whether the folder stores a head that is not its embedding. Weights that cannot be read are left to tk_hf_load, since
 * a config may stand alone. */
static bool tki_hf_has_own_head(tki_env *env, const char *folder) {
    tki_env trial;
    tki_env_init(&trial, env->allocator);
    tki_hf_weights weights;
    const bool differs = tki_hf_weights_open(&trial, &weights, folder) && tki_hf_head_differs(&trial, &weights);
    tki_hf_weights_close(&trial, &weights);
    if (trial.failed && trial.code == TK_ERROR_MEMORY) tki_adopt_error(env, &trial);
    return differs;
}

tk_gpt_desc tk_hf_config(tk_context *tk, const char *folder) {
    const tki_family fallback = tki_family_of(TK_GPT2); /* so that even a failure returns sizes that are not 0 */
    tk_gpt_desc gpt = tki_hf_default_model(&fallback);
    if (!tk_ok(tk)) return gpt;
    if (!folder || tki_path_kind_of(folder) != TKI_PATH_FOLDER) {
        tki_fail_as(&tk->env, TK_ERROR_FILE,
                    "%s: not a folder; download the model, and give the folder that holds its config.json",
                    folder ? folder : "");
        return gpt;
    }
    tki_hf_read_config_file(&tk->env, folder, &gpt);
    tki_hf_read_generation_file(&tk->env, folder, &gpt.end_tokens);
    if (tk_ok(tk) && gpt.tied && tki_hf_has_own_head(&tk->env, folder)) gpt.tied = false;
    return gpt;
}

/* ---- Writing, in the keys of transformers 4, which 5 reads too ---- */

void tki_hf_write_end_tokens(tki_env *env, tki_text *text, const tk_end_tokens *tokens) {
    tki_text_add(env, text, ",\n  \"eos_token_id\": ");
    if (tokens->count == 0) tki_text_add(env, text, "null");
    if (tokens->count > 1) tki_text_add(env, text, "[");
    for (int64_t i = 0; i < tokens->count; i++)
        tki_text_add(env, text, "%s%lld", i ? ", " : "", (long long)tokens->ids[i]);
    if (tokens->count > 1) tki_text_add(env, text, "]");
}

/* Replaces each 0 that stands for a default by that default, so that it can be written and compared. */
static void tki_hf_spell_out(tk_gpt_desc *gpt) {
    tki_gpt_defaults(gpt);
    if (!gpt->expert_hidden) gpt->expert_hidden = gpt->hidden;
    if (gpt->attention_scale == 0) gpt->attention_scale = 1 / sqrt((double)gpt->head_size);
    if (gpt->embedding_scale == 0) gpt->embedding_scale = 1;
    if (gpt->residual_scale == 0) gpt->residual_scale = 1;
    if (gpt->logit_divisor == 0) gpt->logit_divisor = 1;
}

/* These return the first option that changes the function, and that `theirs`, which was read back from the config,
 * lacks; or NULL. */
static const char *tki_hf_layer_difference(const tk_layer *ours, const tk_layer *theirs) {
    const bool has_experts = ours->mixture.experts != 0;
    if (ours->rotary != theirs->rotary) return "layers without RoPE";
    if (ours->window != theirs->window) return ours->window ? "a sliding window" : "layers without its window";
    if (ours->rotary && ours->rope.share != theirs->rope.share) return "RoPE on a part of each head";
    if (ours->rotary && !tki_same_rope(&ours->rope, &theirs->rope)) return "its base or its scaling of RoPE";
    if (ours->mixture.experts != theirs->mixture.experts) return has_experts ? "a mixture of experts" : "a dense MLP";
    if (ours->hidden != theirs->hidden) return "experts of another size than its MLP";
    if (!has_experts && ours->no_mlp_bias != theirs->no_mlp_bias) return "its choice of biases";
    if (!has_experts || ours->mixture.router == theirs->mixture.router) return NULL;
    if (ours->mixture.router == TK_ROUTER_TOP_UNNORMALIZED) return "experts' weights that are not normalized";
    return "the Sinkhorn or the balanced router";
}

static const char *tki_hf_multiplier_difference(const tk_gpt_desc *ours, const tk_gpt_desc *theirs) {
    if (ours->embedding_sqrt_width != theirs->embedding_sqrt_width || ours->embedding_scale != theirs->embedding_scale)
        return "its multiplier of the embedding";
    if (ours->attention_scale != theirs->attention_scale) return "its scale of attention";
    if (ours->residual_scale != theirs->residual_scale) return "a multiplier of the residual branches";
    if (ours->logit_divisor != theirs->logit_divisor) return "a divisor of the logits";
    return ours->logit_cap != theirs->logit_cap ? "a cap on the logits" : NULL;
}

static const char *tki_hf_difference(const tki_hf_family *family, const tk_gpt_desc *ours, const tk_gpt_desc *theirs) {
    const bool rotary = ours->positions == TK_POSITIONS_ROTARY;
    if (ours->block != theirs->block)
        return "a block of its own (save a checkpoint, or call tk_hf_set_names if it computes the same)";
    if (ours->positions != theirs->positions || (rotary && ours->rope.interleaved)) return "its kind of positions";
    if (rotary && ours->rope.reversed != theirs->rope.reversed) return "its direction of RoPE";
    if (ours->kv_heads != theirs->kv_heads) return "grouped heads of keys and values";
    if (ours->head_size != theirs->head_size) return "its head size";
    if (ours->width % ours->heads != 0 && !family->any_head_count) return "its head size";
    if (ours->rms != theirs->rms) return "its kind of norm";
    if (ours->no_gain != theirs->no_gain) return ours->no_gain ? "norms without gains" : "norms with gains";
    if (ours->embedding_norm != theirs->embedding_norm) return "its choice of a norm on the embedding";
    if (ours->qk_norm != theirs->qk_norm) return ours->qk_norm ? "QK-norm" : "attention without QK-norm";
    if (ours->norm_placement != theirs->norm_placement) return "its placement of norms";
    if (ours->parallel_residual != theirs->parallel_residual) return "a parallel residual";
    if (ours->gated != theirs->gated) return ours->gated ? "a gated MLP" : "an MLP with no gate";
    if (ours->no_bias != theirs->no_bias) return "its choice of biases";
    if (!ours->no_bias && ours->no_out_bias != theirs->no_out_bias) return "its choice of biases";
    for (int64_t i = 0; i < ours->layers; i++) {
        const tk_layer our_layer = tki_gpt_layer_of(ours, i);
        const tk_layer their_layer = tki_gpt_layer_of(theirs, i);
        const char *difference = tki_hf_layer_difference(&our_layer, &their_layer);
        if (difference) return difference;
    }
    return tki_hf_multiplier_difference(ours, theirs);
}

const char *tki_hf_difference_from_base(tk_gpt_desc gpt, tk_gpt_desc base) {
    tki_hf_spell_out(&gpt);
    tki_hf_spell_out(&base);
    if (gpt.layers != base.layers || gpt.width != base.width || gpt.heads != base.heads) return "its shape";
    if (gpt.tied && !base.tied) return "a tied head";
    if (gpt.activation != base.activation) return "its activation";
    if (gpt.norm_epsilon != base.norm_epsilon) return "the epsilon of its norms";
    if (gpt.mixture.experts && gpt.mixture.active != base.mixture.active) return "its number of experts for each token";
    const tki_family family = tki_family_of(base.family);
    return tki_hf_difference(&family.hf, &gpt, &base);
}

/* The inverse of tki_hf_read_derived_keys. */
static void tki_hf_write_derived_keys(tki_env *env, tki_text *text, const tki_hf_family *family,
                                      const tk_gpt_desc *gpt) {
    if (family->has_query_scalar) { /* transformers takes only a whole number. */
        const int64_t scalar = llround(fmax(1, fmin(pow(gpt->attention_scale, -2), 1e15)));
        tki_hf_write_key(env, text, "query_pre_attn_scalar", TKI_FIELD_SIZE, &scalar);
    }
    const bool normalizes = gpt->mixture.router != TK_ROUTER_TOP_UNNORMALIZED;
    if (family->has_dense_list) tki_hf_write_key(env, text, "norm_topk_prob", TKI_FIELD_BOOL, &normalizes);
    if (gpt->mixture.experts && gpt->mixture.aux_loss > 0) {
        const double layers = (double)tki_hf_layers_with_experts(gpt);
        const double factor = gpt->mixture.aux_loss * layers / (double)gpt->mixture.active;
        tki_hf_write_key(env, text, "router_aux_loss_coef", TKI_FIELD_REAL, &factor);
    }
}

static const char *tki_hf_dtype_name(tk_type type) {
    if (type == TK_BF16) return "bfloat16";
    return type == TK_F16 ? "float16" : "float32";
}

/* The members that describe the model, as tki_members_finish takes them. */
static void tki_hf_write_members(tki_env *env, tki_text *text, const tk_gpt_desc *gpt, tk_type type) {
    const tki_family family = tki_family_of(gpt->family);
    tki_text_add(env, text, ",\n  \"model_type\": \"%s\"", family.hf.model_type);
    tki_text_add(env, text, ",\n  \"architectures\": [\"%s\"]", family.hf.class_name);
    tki_text_add(env, text, ",\n  \"torch_dtype\": \"%s\"", tki_hf_dtype_name(type));
    tki_text_add(env, text, ",\n  \"dtype\": \"%s\"", tki_hf_dtype_name(type));
    for (int i = 0; i < family.hf.key_count; i++) {
        const tki_config_key *key = &family.hf.keys[i];
        if (!tki_hf_key_is_written(key)) continue;
        if (tki_hf_key_kind(key) == TKI_FIELD_ACTIVATION && gpt->activation == TK_GELU_TANH && family.hf.tanh_gelu) {
            tki_text_add(env, text, ",\n  \"%s\": \"%s\"", tki_hf_key_name(key), family.hf.tanh_gelu);
        } else {
            tki_hf_write_key(env, text, tki_hf_key_name(key), tki_hf_key_kind(key), (const char *)gpt + key->option);
        }
    }
    tki_hf_write_end_tokens(env, text, &gpt->end_tokens);
    tki_hf_write_derived_keys(env, text, &family.hf, gpt);
    tki_hf_write_layers(env, text, &family.hf, gpt);
    if (tki_hf_has_rope(&family)) tki_hf_write_rope_scaling(env, text, &family.hf, gpt);
}

/* A pattern of the base config's keys that could contradict the export, for the caller to close. They are the other
 * names of what we write, the options that the model does not have, and pointers to the base and its code. */
static tki_text tki_hf_outdated_keys(tki_env *env, tki_json base, const tki_hf_family *family) {
    static const char *const outdated_if_set[] = {"rope_scaling", "sliding_window", "output_router_logits"};
    tki_text keys = TK_ZERO;
    if (!base.kind || !tki_json_is(tki_json_get(base, "model_type"), family->model_type)) {
        tki_text_add(env, &keys, "*"); /* Nothing carries over from another kind of model. */
        return keys;
    }
    tki_text_add(env, &keys, "_name_or_path|auto_map|tokenizer_class|transformers_weights|layer_types");
    tki_text_add(env, &keys, "|rope_parameters|rope_theta|partial_rotary_factor|original_max_position_embeddings");
    for (int i = 0; i < family->key_count; i++)
        if (tki_hf_key_is_read(&family->keys[i])) tki_text_add(env, &keys, "|%s", tki_hf_key_name(&family->keys[i]));
    for (int i = 0; i < TKI_COUNT(outdated_if_set); i++)
        if (tki_hf_is_set(tki_json_get(base, outdated_if_set[i]))) tki_text_add(env, &keys, "|%s", outdated_if_set[i]);
    for (int i = 0; i < TKI_COUNT(tki_hf_unwanted); i++)
        if (tki_hf_is_set(tki_json_get(base, tki_hf_unwanted[i]))) tki_text_add(env, &keys, "|%s", tki_hf_unwanted[i]);
    for (int i = 0; i < TKI_COUNT(tki_hf_needed); i++)
        if (!tki_hf_is_set(tki_json_get(base, tki_hf_needed[i]))) tki_text_add(env, &keys, "|%s", tki_hf_needed[i]);
    return keys;
}

tki_text tki_hf_config_text(tki_env *env, tk_gpt_desc gpt, tk_type type, tki_json base) {
    tki_text text = TK_ZERO;
    if (!tki_is_family(gpt.family) || !tki_is_activation(gpt.activation) || gpt.heads < 1)
        tki_fail(env, "cannot export family %d with activation %d and %lld heads", gpt.family, gpt.activation,
                 (long long)gpt.heads);
    if (gpt.layers > TKI_MAX_LAYERS) tki_fail(env, "cannot export %lld layers", (long long)gpt.layers);
    if ((uint64_t)gpt.end_tokens.count > TK_MAX_END_TOKENS)
        tki_fail(env, "a model has at most %d end tokens, not %lld", TK_MAX_END_TOKENS,
                 (long long)gpt.end_tokens.count);
    if (env->failed) return text;

    const tki_family family = tki_family_of(gpt.family);
    tki_hf_spell_out(&gpt);
    tk_gpt_desc written = gpt;
    if (written.window_rope_base == 0) written.window_rope_base = gpt.rope.base;
    tki_hf_write_members(env, &text, &written, type);
    tki_text outdated = tki_hf_outdated_keys(env, base, &family.hf);
    tki_members_finish(env, &text, base, outdated.bytes);
    tki_text_close(env, &outdated);
    if (env->failed) return text;

    tk_gpt_desc theirs = tki_hf_parse_config(tki_json_parse(env, "config.json", text.bytes, text.size));
    if (env->failed) return text;
    tki_hf_spell_out(&theirs);
    const char *difference = tki_hf_difference(&family.hf, &gpt, &theirs);
    if (difference)
        tki_fail_as(env, TK_ERROR_UNSUPPORTED,
                    "the model cannot be exported as %s, since transformers would not give it %s", family.hf.model_type,
                    difference);
    return text;
}

bool tk_hf_check(tk_context *tk, tk_gpt_desc gpt) {
    if (!tk_ok(tk)) return false;
    const tki_json no_base = TK_ZERO;
    tki_text text = tki_hf_config_text(&tk->env, gpt, TK_F32, no_base);
    tki_text_close(&tk->env, &text);
    return tk_ok(tk);
}
