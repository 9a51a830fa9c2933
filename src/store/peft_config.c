/* Reads and writes adapter_config.json. PEFT has many variants of LoRA and keeps adding more, each with a key that is
 * null, false or empty unless it is used. So any key that is not known here has to be one of those. */
#include "store/peft_config.h"

#include "store/hf_keys.h"
#include "store/hf_weights.h"
#include "store/peft_names.h"

#include <stdio.h>

/* ---- Reading ---- */

/* The keys that are followed, those whose effect the stored tensors show, and those that have none on a trained one. */
#define TKI_PEFT_KNOWN_KEYS                                                                                        \
    "peft_type|task_type|base_model_name_or_path|revision|r|lora_alpha|lora_dropout|use_rslora|init_lora_weights|" \
    "ensure_weight_tying|"                                                                                         \
    "target_modules|exclude_modules|layers_to_transform|layers_pattern|bias|modules_to_save|modules_to_tie|"       \
    "fan_in_fan_out|"                                                                                              \
    "auto_mapping|peft_version|inference_mode|runtime_config|eva_config|megatron_core|qalora_group_size"

static bool tki_peft_is_set(tki_json value) {
    return value.kind == TKI_JSON_STRING ? !tki_json_is(value, "") : tki_hf_is_set(value);
}

static void tki_peft_refuse_unknown_keys(tki_json config) {
    for (tki_json member = tki_json_first(config); member.kind; tki_json_next(&member)) {
        char *key = tki_json_string(tki_json_key(member));
        if (key && !tki_matches(TKI_PEFT_KNOWN_KEYS, key) && tki_peft_is_set(member))
            tki_json_fail_as(member, TK_ERROR_UNSUPPORTED, "trainkit does not implement PEFT's %s", key);
        tki_free(config.env, key);
    }
}

/* If the key's value is a string, it has to be one of the `words`, which are a pattern. */
static void tki_peft_expect_word(tki_json config, const char *key, const char *words) {
    const tki_json value = tki_json_get(config, key);
    char *word = value.kind == TKI_JSON_STRING ? tki_json_string(value) : NULL;
    if (word && !tki_matches(words, word))
        tki_json_fail_as(value, TK_ERROR_UNSUPPORTED, "%s is \"%s\", but trainkit implements only %s", key, word,
                         words);
    tki_free(config.env, word);
}

/* NULL for a text that is absent, null or empty. */
static const char *tki_peft_kept_string(tk_context *tk, tki_json value) {
    char *text = tki_peft_is_set(value) ? tki_json_string(value) : NULL;
    const char *kept = tki_kept_text(tk, text);
    tki_free(&tk->env, text);
    return kept;
}

static tk_lora tki_peft_read_lora(tki_json config) {
    tk_lora lora = TK_ZERO;
    lora.rank = 8; /* These two are PEFT's defaults. */
    lora.alpha = 8;
    bool rank_stabilized = false;
    tki_hf_read_key(config, "r", TKI_FIELD_SIZE, &lora.rank);
    tki_hf_read_key(config, "lora_alpha", TKI_FIELD_POSITIVE, &lora.alpha);
    tki_hf_read_key(config, "lora_dropout", TKI_FIELD_REAL, &lora.dropout);
    tki_hf_read_key(config, "use_rslora", TKI_FIELD_BOOL, &rank_stabilized);
    /* rsLoRA's scale is alpha / sqrt(rank), which is the usual one with a larger alpha. */
    if (rank_stabilized) lora.alpha *= sqrt((double)lora.rank);
    return lora;
}

static tki_peft_options tki_peft_parse_config(tk_context *tk, tki_json config) {
    tki_json_expect(tki_json_get(config, "peft_type"), TKI_JSON_STRING);
    tki_peft_expect_word(config, "peft_type", "LORA");
    tki_peft_expect_word(config, "task_type", "CAUSAL_LM");
    tki_peft_expect_word(config, "bias", "none|all|lora_only");
    /* With the others, such as pissa, PEFT changes the base's weights when it loads the adapter. */
    tki_peft_expect_word(config, "init_lora_weights", "gaussian|orthogonal|eva");
    tki_peft_refuse_unknown_keys(config);

    tki_peft_options options = TK_ZERO;
    options.base.name = tki_peft_kept_string(tk, tki_json_get(config, "base_model_name_or_path"));
    options.base.revision = tki_peft_kept_string(tk, tki_json_get(config, "revision"));
    options.lora = tki_peft_read_lora(config);
    options.may_untie_head = tki_peft_is_set(tki_json_get(config, "modules_to_save")) &&
                             !tki_peft_is_set(tki_json_get(config, "ensure_weight_tying"));
    return options;
}

tki_peft_options tki_peft_read_config(tk_context *tk, const char *folder) {
    tki_env *env = &tk->env;
    tki_peft_options options = TK_ZERO;
    if (!folder || !*folder) {
        tki_fail(env, "the adapter's folder was not given");
        return options;
    }
    char *path = tki_join_path(env, folder, TKI_PEFT_CONFIG);
    tki_file file = TK_ZERO;
    if (path && tki_file_map(env, &file, path))
        options = tki_peft_parse_config(tk, tki_json_parse(env, path, file.bytes, file.size));
    tki_file_close(env, &file);
    tki_free(env, path);
    return options;
}

tk_peft_base tk_peft_base_of(tk_context *tk, const char *folder) {
    const tk_peft_base none = TK_ZERO;
    if (!tk_ok(tk)) return none;
    const tk_peft_base base = tki_peft_read_config(tk, folder).base;
    return tk_ok(tk) ? base : none;
}

/* ---- Writing ---- */

static void tki_peft_write_string(tki_env *env, tki_text *text, const char *key, const char *value) {
    tki_text_add(env, text, ",\n  \"%s\": ", key);
    if (value) {
        tki_text_string(env, text, value);
    } else {
        tki_text_add(env, text, "null");
    }
}

/* PEFT declares alpha an integer, and some readers insist on that. */
static void tki_peft_write_alpha(tki_env *env, tki_text *text, double alpha) {
    tki_text_add(env, text, ",\n  \"lora_alpha\": ");
    if (alpha == floor(alpha) && alpha < 1e15) {
        tki_text_add(env, text, "%lld", (long long)alpha);
    } else {
        tki_text_number(env, text, alpha);
    }
}

/* Older versions of PEFT take "norm" to mean "input_layernorm" too, so the word has to end no other module's name. */
static const char *tki_peft_short_name(const char *module, const tki_names *chosen, const tki_names *modules) {
    const char *last_dot = strrchr(module, '.');
    if (!modules || !last_dot) return module;
    char pattern[2 * TKI_MAX_NAME + 1];
    snprintf(pattern, sizeof pattern, "*%s", last_dot + 1);
    return tki_matches_only(pattern, modules, chosen) ? last_dot + 1 : module;
}

static void tki_peft_write_modules(tki_env *env, tki_text *text, const char *key, const tki_names *chosen,
                                   const tki_names *modules) {
    tki_names names = TK_ZERO;
    for (int64_t i = 0; i < chosen->count; i++)
        tki_names_add(env, &names, tki_peft_short_name(chosen->text[i], chosen, modules));
    tki_text_add(env, text, ",\n  \"%s\": %s", key, names.count ? "[" : "null");
    for (int64_t i = 0; i < names.count; i++) {
        tki_text_string(env, text, names.text[i]);
        tki_text_add(env, text, "%s", i + 1 < names.count ? ", " : "]");
    }
    tki_names_close(env, &names);
}

/* It has only the keys that old versions of PEFT know too, unless the adapter needs a newer one. */
tki_text tki_peft_config_text(tki_env *env, const tki_peft_description *adapter, const tki_names *modules) {
    static const char *const bias_words[] = {"none", "lora_only", "all"};
    tki_text text = TK_ZERO;
    tki_text_add(env, &text, "{\n  \"peft_type\": \"LORA\",\n  \"task_type\": \"CAUSAL_LM\"");
    tki_peft_write_string(env, &text, "base_model_name_or_path", adapter->base.name);
    tki_peft_write_string(env, &text, "revision", adapter->base.revision);
    tki_text_add(env, &text, ",\n  \"r\": %lld", (long long)adapter->lora.rank);
    tki_peft_write_alpha(env, &text, adapter->lora.alpha);
    tki_hf_write_key(env, &text, "lora_dropout", TKI_FIELD_REAL, &adapter->lora.dropout);
    tki_peft_write_modules(env, &text, "target_modules", &adapter->targets, modules);
    tki_peft_write_modules(env, &text, "modules_to_save", &adapter->saved, modules);
    if (adapter->ties_head) tki_text_add(env, &text, ",\n  \"ensure_weight_tying\": true");
    tki_peft_write_string(env, &text, "bias", bias_words[adapter->biases]);
    tki_hf_write_key(env, &text, "fan_in_fan_out", TKI_FIELD_BOOL, &adapter->transposed);
    tki_text_add(env, &text, ",\n  \"inference_mode\": true\n}\n");
    return text;
}
