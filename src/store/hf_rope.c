/* RoPE in a config.json. transformers 4 has keys at the top and the object rope_scaling. Version 5 has the object
 * rope_parameters, and reads the older form too, so that is the one that is written. */
#include "store/hf_rope.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define TKI_ORIGINAL_CONTEXT_KEY "original_max_position_embeddings"

void tki_read_rope_factors(tki_json list, float *factors) {
    memset(factors, 0, TK_MAX_ROPE_FACTORS * sizeof *factors);
    if (!tki_json_expect(list, TKI_JSON_ARRAY)) return;
    tki_json item = tki_json_first(list);
    for (int i = 0; item.kind && i < TK_MAX_ROPE_FACTORS; i++) {
        const double factor = tki_json_double(item);
        if (!tki_is_within(factor, FLT_MIN, FLT_MAX)) tki_json_fail(item, "a factor of RoPE must be positive");
        factors[i] = list.env->failed ? 0 : (float)factor;
        tki_json_next(&item);
    }
    if (item.kind)
        tki_json_fail_as(item, TK_ERROR_UNSUPPORTED, "LongRoPE takes at most %d factors", TK_MAX_ROPE_FACTORS);
}

void tki_write_rope_factors(tki_env *env, tki_text *text, const float *factors) {
    tki_text_add(env, text, "[");
    for (int i = 0; i < TK_MAX_ROPE_FACTORS && factors[i] > 0; i++) {
        if (i > 0) tki_text_add(env, text, ", ");
        tki_text_number(env, text, factors[i]);
    }
    tki_text_add(env, text, "]");
}

/* ---- Reading ---- */

/* What an object of RoPE's keys is read against. */
typedef struct tki_rope_source {
    tki_json config;
    const tki_hf_family *family;
    int64_t context;
} tki_rope_source;

/* Versions of transformers differ in which of two keys for one thing they follow, so such keys have to agree. */
static void tki_hf_check_agrees(tki_json object, const char *key, double used) {
    const tki_json value = tki_json_get(object, key);
    if (tki_json_given(value) && tki_json_double(value) != used)
        tki_json_fail(value, "%s contradicts the other keys of RoPE, or their defaults, which make it %g", key, used);
}

/* A number that is 0 or null stands for the default there, as 0 does for us. */
static double tki_hf_optional_number(tki_json object, const char *key) {
    const tki_json value = tki_json_get(object, key);
    return tki_json_given(value) ? tki_json_double(value) : 0;
}

static void tki_hf_read_llama3(tki_json object, tk_rope_desc *rope) {
    rope->scaling = TK_ROPE_LLAMA3;
    rope->factor = tki_json_double(tki_json_get(object, "factor"));
    rope->low = tki_json_double(tki_json_get(object, "low_freq_factor"));
    rope->high = tki_json_double(tki_json_get(object, "high_freq_factor"));
    rope->original_context = tki_json_integer(tki_json_get(object, TKI_ORIGINAL_CONTEXT_KEY));
}

static void tki_hf_read_yarn(const tki_rope_source *source, tki_json object, tk_rope_desc *rope) {
    rope->scaling = TK_ROPE_YARN;
    rope->original_context = source->context;
    tki_hf_read_key(object, TKI_ORIGINAL_CONTEXT_KEY, TKI_FIELD_SIZE, &rope->original_context);
    rope->factor = (double)source->context / (double)rope->original_context;
    tki_hf_read_key(object, "factor", TKI_FIELD_REAL, &rope->factor);
    rope->low = tki_hf_optional_number(object, "beta_slow");
    rope->high = tki_hf_optional_number(object, "beta_fast");

    /* DeepSeek gives the attention factor as a ratio of two. */
    const double numerator = tki_hf_optional_number(object, "mscale");
    const double denominator = tki_hf_optional_number(object, "mscale_all_dim");
    if (numerator != 0 && denominator != 0)
        rope->attention_factor =
            (1 + 0.1 * numerator * log(rope->factor)) / (1 + 0.1 * denominator * log(rope->factor));
    tki_hf_read_key(object, "attention_factor", TKI_FIELD_POSITIVE, &rope->attention_factor);

    const tki_json truncate = tki_json_get(object, "truncate");
    if (truncate.kind && !tki_hf_is_set(truncate))
        tki_json_fail_as(truncate, TK_ERROR_UNSUPPORTED, "YaRN's truncate is false, which is not supported");
}

static double tki_hf_usual_longrope_factor(int64_t context, int64_t original_context) {
    return fmax(1, (double)context / (double)original_context);
}

static void tki_hf_read_longrope(const tki_rope_source *source, tki_json object, tk_rope_desc *rope) {
    const int64_t phi3_original_context = 4096;
    rope->scaling = TK_ROPE_LONGROPE;
    rope->original_context = source->context;
    tki_hf_read_key(object, TKI_ORIGINAL_CONTEXT_KEY, TKI_FIELD_SIZE, &rope->original_context);
    if (source->family->only_longrope) rope->original_context = phi3_original_context;
    tki_hf_read_key(source->config, TKI_ORIGINAL_CONTEXT_KEY, TKI_FIELD_SIZE, &rope->original_context);
    tki_hf_check_agrees(object, TKI_ORIGINAL_CONTEXT_KEY, (double)rope->original_context);
    rope->factor = tki_hf_usual_longrope_factor(source->context, rope->original_context);
    tki_hf_read_key(object, "factor", TKI_FIELD_REAL, &rope->factor);
    tki_hf_read_key(object, "attention_factor", TKI_FIELD_POSITIVE, &rope->attention_factor);
    tki_read_rope_factors(tki_json_get(object, "short_factor"), rope->short_factors);
    tki_read_rope_factors(tki_json_get(object, "long_factor"), rope->long_factors);
}

/* Reads an object of one kind of RoPE. Returns false if it is absent or empty. */
static bool tki_hf_read_rope_object(const tki_rope_source *source, tki_json object, tk_rope_desc *rope) {
    if (!tki_json_given(object) || !tki_json_first(object).kind) return false;
    for (tki_json item = tki_json_first(object); item.kind; tki_json_next(&item))
        if (item.kind == TKI_JSON_OBJECT)
            tki_json_fail_as(item, TK_ERROR_UNSUPPORTED,
                             "RoPE for each type of layer is not supported for this model_type");
    tki_json type = tki_json_get(object, "rope_type");
    if (!tki_json_given(type)) {
        type = tki_json_get(object, "type");
        if (source->family->rope_by_layer_type && tki_json_given(type) && !tki_json_is(type, "default"))
            tki_json_fail(type,
                          "versions of transformers differ in whether they follow this key; rename it to rope_type");
    }
    tki_hf_read_key(object, "rope_theta", TKI_FIELD_POSITIVE, &rope->base);
    tki_hf_read_key(object, "partial_rotary_factor", TKI_FIELD_POSITIVE, &rope->share);
    if (!tki_json_given(type) || tki_json_is(type, "default")) return true;

    const bool only_longrope = source->family->only_longrope;
    const bool has_older_name = only_longrope && (tki_json_is(type, "su") || tki_json_is(type, "yarn"));
    if (tki_json_is(type, "longrope") && source->family->rope_by_layer_type) { /* transformers cannot run that. */
        tki_hf_refuse(type, "rope_type", "default, linear, llama3 or yarn");
    } else if (tki_json_is(type, "longrope") || has_older_name) {
        tki_hf_read_longrope(source, object, rope);
    } else if (only_longrope) {
        tki_hf_refuse(type, "rope_type", "default or longrope");
    } else if (tki_json_is(type, "llama3")) {
        tki_hf_read_llama3(object, rope);
    } else if (tki_json_is(type, "yarn")) {
        tki_hf_read_yarn(source, object, rope);
    } else if (tki_json_is(type, "linear")) {
        rope->scaling = TK_ROPE_LINEAR;
        rope->factor = tki_json_double(tki_json_get(object, "factor"));
    } else {
        tki_hf_refuse(type, "rope_type", "default, linear, llama3, yarn or longrope");
    }
    if (rope->factor < 1) return tki_json_fail(object, "RoPE's factor must be at least 1");
    return true;
}

/* Reads the object for the layers with a window, and returns that of the others. */
static tki_json tki_hf_read_window_rope(const tki_rope_source *source, tki_json parameters, tk_gpt_desc *gpt) {
    if (!tki_json_given(parameters)) return parameters;
    for (tki_json item = tki_json_first(parameters); item.kind; tki_json_next(&item)) {
        const tki_json key = tki_json_key(item);
        if (!tki_json_is(key, "full_attention") && !tki_json_is(key, "sliding_attention"))
            tki_hf_refuse(key, "the member of rope_parameters", "full_attention or sliding_attention");
    }
    const tki_json object = tki_json_get(parameters, "sliding_attention");
    tk_rope_desc rope = TK_ZERO;
    rope.base = gpt->window_rope_base;
    tki_hf_read_rope_object(source, object, &rope);
    if (rope.factor > 0 || (rope.share > 0 && rope.share != 1))
        tki_json_fail_as(object, TK_ERROR_UNSUPPORTED,
                         "a scaled or partial RoPE in sliding_attention is not supported");
    gpt->window_rope_base = rope.base;
    tki_hf_check_agrees(source->config, "rope_local_base_freq", rope.base);
    return tki_json_get(parameters, "full_attention");
}

/* Either object overrides the keys at the top. */
void tki_hf_read_rope(tki_json config, const tki_hf_family *family, tk_gpt_desc *gpt) {
    const tki_rope_source source = {config, family, gpt->context};
    const tki_json scaling = tki_json_get(config, "rope_scaling");
    tki_json parameters = tki_json_get(config, "rope_parameters");
    if (family->rope_by_layer_type) parameters = tki_hf_read_window_rope(&source, parameters, gpt);
    tk_rope_desc from_scaling = gpt->rope;
    const bool has_scaling = tki_hf_read_rope_object(&source, scaling, &from_scaling);
    const bool has_parameters = tki_hf_read_rope_object(&source, parameters, &gpt->rope);
    if (!has_parameters) gpt->rope = from_scaling;
    if (has_scaling && !tki_same_rope(&from_scaling, &gpt->rope))
        tki_json_fail(scaling, "rope_scaling contradicts rope_parameters: keep only one of them");

    if (gpt->rope.original_context > 0)
        tki_hf_check_agrees(config, TKI_ORIGINAL_CONTEXT_KEY, (double)gpt->rope.original_context);
    for (int i = 0; i < family->key_count; i++) {
        const tki_config_key *key = &family->keys[i];
        if (key->use == TKI_KEY_MUST_AGREE)
            tki_hf_check_agrees(config, tki_hf_key_name(key), *(const double *)((const char *)gpt + key->option));
    }
}

/* ---- Writing ---- */

/* transformers 4's Phi-3 takes only three members, so the attention factor is left out if it is the usual one. */
static void tki_hf_write_longrope(tki_env *env, tki_text *text, const tki_hf_family *family, const tk_rope_desc *rope,
                                  int64_t context) {
    tk_rope_desc usual = *rope;
    usual.factor = tki_hf_usual_longrope_factor(context, rope->original_context);
    usual.attention_factor = 0;
    tki_hf_write_key(env, text, TKI_ORIGINAL_CONTEXT_KEY, TKI_FIELD_SIZE, &rope->original_context);
    tki_text_add(env, text, ",\n  \"rope_scaling\": {\"%s\": \"longrope\",\n  \"short_factor\": ",
                 family->only_longrope ? "type" : "rope_type");
    tki_write_rope_factors(env, text, rope->short_factors);
    tki_text_add(env, text, ",\n  \"long_factor\": ");
    tki_write_rope_factors(env, text, rope->long_factors);
    if (!tki_same_rope(rope, &usual))
        tki_hf_write_key(env, text, "attention_factor", TKI_FIELD_REAL_OR_NULL, &rope->attention_factor);
    tki_text_add(env, text, "}");
}

void tki_hf_write_rope_scaling(tki_env *env, tki_text *text, const tki_hf_family *family, const tk_gpt_desc *gpt) {
    const tk_rope_desc rope = tki_resolved_rope(gpt->rope);
    if (!(rope.factor > 0)) return;
    if (rope.scaling == TK_ROPE_LONGROPE) {
        tki_hf_write_longrope(env, text, family, &rope, gpt->context);
        return;
    }
    if (family->only_longrope) return; /* Reading the config back will show what is lost. */

    const char *type = "linear";
    if (rope.scaling == TK_ROPE_LLAMA3) type = "llama3";
    if (rope.scaling == TK_ROPE_YARN) type = "yarn";
    tki_text_add(env, text, ",\n  \"rope_scaling\": {\"rope_type\": \"%s\"", type);
    tki_hf_write_key(env, text, "factor", TKI_FIELD_REAL_OR_NULL, &rope.factor);
    if (rope.scaling == TK_ROPE_LLAMA3) {
        tki_hf_write_key(env, text, "low_freq_factor", TKI_FIELD_REAL_OR_NULL, &rope.low);
        tki_hf_write_key(env, text, "high_freq_factor", TKI_FIELD_REAL_OR_NULL, &rope.high);
    }
    if (rope.scaling == TK_ROPE_YARN) {
        tki_hf_write_key(env, text, "beta_slow", TKI_FIELD_REAL_OR_NULL, &rope.low);
        tki_hf_write_key(env, text, "beta_fast", TKI_FIELD_REAL_OR_NULL, &rope.high);
        if (gpt->rope.attention_factor > 0)
            tki_hf_write_key(env, text, "attention_factor", TKI_FIELD_REAL_OR_NULL, &rope.attention_factor);
    }
    if (rope.scaling != TK_ROPE_LINEAR)
        tki_hf_write_key(env, text, TKI_ORIGINAL_CONTEXT_KEY, TKI_FIELD_SIZE, &rope.original_context);
    tki_text_add(env, text, "}");
}
