/* Single keys of a config.json. See hf_keys.h. */
#include "store/hf_keys.h"

#include <math.h>

typedef struct tki_hf_activation {
    const char *name;
    tk_activation activation;
} tki_hf_activation;

/* An export uses the first of an activation's names. */
static const tki_hf_activation tki_hf_activations[] = {{"gelu", TK_GELU},
                                                       {"gelu_python", TK_GELU},
                                                       {"gelu_new", TK_GELU_TANH},
                                                       {"gelu_pytorch_tanh", TK_GELU_TANH},
                                                       {"gelu_fast", TK_GELU_TANH},
                                                       {"gelu_accurate", TK_GELU_TANH},
                                                       {"quick_gelu", TK_GELU_SIGMOID},
                                                       {"relu", TK_RELU},
                                                       {"relu2", TK_RELU2},
                                                       {"silu", TK_SILU},
                                                       {"swish", TK_SILU},
                                                       {"linear", TK_IDENTITY}};

const char *tki_hf_key_name(const tki_config_key *key) {
    return key->name ? key->name : tki_gpt_option_of(key->option)->config_key;
}

/* ---- Reading ---- */

bool tki_hf_is_set(tki_json value) {
    if (value.kind == TKI_JSON_BOOL) return tki_json_bool(value);
    if (value.kind == TKI_JSON_NUMBER) return tki_json_double(value) != 0;
    return tki_json_given(value) && tki_json_first(value).kind;
}

void tki_hf_refuse(tki_json value, const char *key, const char *supported) {
    char *name = tki_json_string(value);
    tki_json_fail_as(value, TK_ERROR_UNSUPPORTED, "%s \"%s\" is not supported; there is %s", key, name ? name : "",
                     supported);
    tki_free(value.env, name);
}

static tk_activation tki_hf_activation_of(tki_json value, const char *key) {
    for (int i = 0; i < TKI_COUNT(tki_hf_activations); i++)
        if (tki_json_is(value, tki_hf_activations[i].name)) return tki_hf_activations[i].activation;
    tki_hf_refuse(value, key, "gelu, gelu_new, quick_gelu, relu, relu2 or silu");
    return TK_IDENTITY;
}

void tki_hf_read_key(tki_json object, const char *name, tki_field_kind kind, void *field) {
    const tki_json value = tki_json_get(object, name);
    if (kind == TKI_FIELD_SIZE_OR_NULL && value.kind == TKI_JSON_NULL) *(int64_t *)field = 0;
    if (kind == TKI_FIELD_TOKEN && value.kind == TKI_JSON_NULL) *(int64_t *)field = -1;
    if (kind == TKI_FIELD_REAL_OR_NULL && value.kind == TKI_JSON_NULL) *(double *)field = 0;
    if (!tki_json_given(value)) return;
    switch (kind) {
    case TKI_FIELD_INTEGER:
    case TKI_FIELD_TOKEN: *(int64_t *)field = tki_json_integer(value); break;
    case TKI_FIELD_SIZE:
    case TKI_FIELD_SIZE_OR_NULL: {
        const int64_t size = tki_json_integer(value);
        if (size < 1) tki_json_fail(value, "%s must be at least 1, not %lld", name, (long long)size);
        *(int64_t *)field = size;
        break;
    }
    case TKI_FIELD_REAL: *(double *)field = tki_json_double(value); break;
    case TKI_FIELD_REAL_OR_NULL:
    case TKI_FIELD_POSITIVE: {
        const double real = tki_json_double(value);
        if (!tki_is_positive(real)) tki_json_fail(value, "%s must be positive", name);
        *(double *)field = real;
        break;
    }
    case TKI_FIELD_BOOL: *(bool *)field = tki_json_bool(value); break;
    case TKI_FIELD_NEGATED: *(bool *)field = !tki_json_bool(value); break;
    case TKI_FIELD_ACTIVATION: *(tk_activation *)field = tki_hf_activation_of(value, name); break;
    case TKI_FIELD_TEXT:
    case TKI_FIELD_LAYERS:
    case TKI_FIELD_FACTORS:
    case TKI_FIELD_ENUM:
    case TKI_FIELD_FAMILY: tki_fail(value.env, "%s is of a kind that no config can hold", name); break;
    }
}

/* ---- Writing ---- */

static const char *tki_hf_activation_name(tk_activation activation) {
    int i = 0;
    while (tki_hf_activations[i].activation != activation) i++;
    return tki_hf_activations[i].name;
}

static void tki_hf_write_or_null(tki_env *env, tki_text *text, int64_t value, int64_t least) {
    if (value >= least) {
        tki_text_add(env, text, "%lld", (long long)value);
    } else {
        tki_text_add(env, text, "null");
    }
}

/* For such keys transformers wants a float, so a whole number gets a decimal point. */
static void tki_hf_write_real_or_null(tki_env *env, tki_text *text, double value) {
    if (!(value > 0)) {
        tki_text_add(env, text, "null");
    } else if (value < 1e15 && value == floor(value)) {
        tki_text_add(env, text, "%lld.0", (long long)value);
    } else {
        tki_text_number(env, text, value);
    }
}

void tki_hf_write_key(tki_env *env, tki_text *text, const char *name, tki_field_kind kind, const void *field) {
    tki_text_add(env, text, ",\n  \"%s\": ", name);
    switch (kind) {
    case TKI_FIELD_INTEGER: tki_text_add(env, text, "%lld", (long long)*(const int64_t *)field); break;
    case TKI_FIELD_TOKEN: tki_hf_write_or_null(env, text, *(const int64_t *)field, 0); break;
    case TKI_FIELD_SIZE:
    case TKI_FIELD_SIZE_OR_NULL: tki_hf_write_or_null(env, text, *(const int64_t *)field, 1); break;
    case TKI_FIELD_REAL:
    case TKI_FIELD_POSITIVE: tki_text_number(env, text, *(const double *)field); break;
    case TKI_FIELD_REAL_OR_NULL: tki_hf_write_real_or_null(env, text, *(const double *)field); break;
    case TKI_FIELD_BOOL: tki_text_add(env, text, *(const bool *)field ? "true" : "false"); break;
    case TKI_FIELD_NEGATED: tki_text_add(env, text, *(const bool *)field ? "false" : "true"); break;
    case TKI_FIELD_ACTIVATION: tki_text_string(env, text, tki_hf_activation_name(*(const tk_activation *)field)); break;
    case TKI_FIELD_TEXT:
    case TKI_FIELD_LAYERS:
    case TKI_FIELD_FACTORS:
    case TKI_FIELD_ENUM:
    case TKI_FIELD_FAMILY: tki_fail(env, "%s is of a kind that no config can hold", name); break;
    }
}
