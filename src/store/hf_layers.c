/* A config lists layers one by one, or gives a rule for them. Either is first read into a flag for each layer, and
 * those then become a tk_layer_set. An export always lists them. */
#include "store/hf_layers.h"

/* ---- Reading ---- */

/* What transformers takes for no_rope_layer_interval, max_window_layers and sliding_window_pattern. */
enum { TKI_USUAL_NO_ROPE_INTERVAL = 4, TKI_USUAL_FIRST_WINDOW = 28, TKI_USUAL_WINDOW_PERIOD = 6 };

typedef struct tki_layer_flags {
    int64_t count;
    bool of[TKI_MAX_LAYERS];
} tki_layer_flags;

static void tki_hf_make_layer_set(tki_json config, const char *key, const tki_layer_flags *flags, tk_layer_set *set) {
    if (!tki_layer_set_of(flags->of, flags->count, set))
        tki_json_fail_as(config, TK_ERROR_UNSUPPORTED, "%s does not repeat within %d layers, which is not supported",
                         key, TK_MAX_LAYER_PATTERN);
}

/* The first item of a list that has to have one for each layer. */
static tki_json tki_hf_first_layer(tki_json list, const char *key, int64_t layers) {
    int64_t count = 0;
    tki_json_expect(list, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(list); item.kind; tki_json_next(&item)) count++;
    if (count < layers)
        tki_json_fail(list, "%s has %lld entries, but there are %lld layers", key, (long long)count, (long long)layers);
    return tki_json_first(list);
}

/* In no_rope_layers, a 1 means that the layer has RoPE. */
static void tki_hf_read_unrotated_layers(tki_json config, tki_layer_flags *unrotated, tk_gpt_desc *gpt) {
    int64_t interval = TKI_USUAL_NO_ROPE_INTERVAL;
    tki_hf_read_key(config, "no_rope_layer_interval", TKI_FIELD_SIZE, &interval);
    const tki_json list = tki_json_get(config, "no_rope_layers");
    tki_json item = TK_ZERO;
    if (tki_json_given(list)) item = tki_hf_first_layer(list, "no_rope_layers", gpt->layers);
    for (int64_t i = 0; i < gpt->layers && !config.env->failed; i++) {
        unrotated->of[i] = item.kind ? !tki_hf_is_set(item) : (i + 1) % interval == 0;
        if (item.kind) tki_json_next(&item);
    }
    tki_hf_make_layer_set(config, "no_rope_layers", unrotated, &gpt->unrotated_layers);
}

static void tki_hf_read_dense_layers(tki_json config, tki_layer_flags *dense, tk_gpt_desc *gpt) {
    int64_t step = 1;
    tki_hf_read_key(config, "decoder_sparse_step", TKI_FIELD_SIZE, &step);
    if (config.env->failed) return;
    for (int64_t i = 0; i < gpt->layers; i++) dense->of[i] = (i + 1) % step != 0;
    const tki_json list = tki_json_get(config, "mlp_only_layers");
    if (tki_json_given(list)) {
        for (tki_json item = tki_json_first(list); item.kind;) {
            const int64_t layer = tki_json_take_integer(&item);
            if (layer >= 0 && layer < gpt->layers) dense->of[layer] = true;
        }
    }
    tki_hf_make_layer_set(config, "mlp_only_layers", dense, &gpt->dense_layers);
}

/* The layers that see all keys, if the config does not list them. */
static void tki_hf_usual_full_layers(tki_json config, const tki_hf_family *family, const tk_gpt_desc *gpt,
                                     tki_layer_flags *full) {
    int64_t first_window = TKI_USUAL_FIRST_WINDOW;
    int64_t period = TKI_USUAL_WINDOW_PERIOD;
    if (family->windows == TKI_WINDOW_IN_LATER_LAYERS)
        tki_hf_read_key(config, "max_window_layers", TKI_FIELD_INTEGER, &first_window);
    if (family->windows == TKI_WINDOW_BY_PATTERN)
        tki_hf_read_key(config, "sliding_window_pattern", TKI_FIELD_SIZE, &period);
    for (int64_t i = 0; i < gpt->layers && !config.env->failed; i++) {
        switch (family->windows) {
        case TKI_WINDOW_IN_ALL_LAYERS: full->of[i] = false; break;
        case TKI_WINDOW_IN_LATER_LAYERS: full->of[i] = i < first_window; break;
        case TKI_WINDOW_BY_PATTERN: full->of[i] = (i + 1) % period == 0; break;
        case TKI_WINDOW_IN_UNROTATED_LAYERS: full->of[i] = !tk_has_layer(&gpt->unrotated_layers, i); break;
        }
        if (!gpt->window) full->of[i] = true;
    }
}

static const char *tki_hf_layer_type(bool is_full) { return is_full ? "full_attention" : "sliding_attention"; }

/* A list for a class that does not read it has to say what the class does anyway. */
static void tki_hf_read_layer_types(tki_json types, const tki_hf_family *family, const tk_gpt_desc *gpt,
                                    tki_layer_flags *full) {
    const bool may_differ = family->windows != TKI_WINDOW_IN_ALL_LAYERS && gpt->window;
    tki_json type = may_differ ? tki_hf_first_layer(types, "layer_types", gpt->layers) : tki_json_first(types);
    for (int64_t i = 0; i < gpt->layers && tki_json_given(type); i++) {
        if (may_differ) full->of[i] = tki_json_is(type, "full_attention");
        const char *const expected = tki_hf_layer_type(full->of[i]);
        if (!tki_json_is(type, expected))
            tki_hf_refuse(type, "the layer type", may_differ ? "full_attention or sliding_attention" : expected);
        tki_json_next(&type);
    }
}

static void tki_hf_read_windows(tki_json config, const tki_hf_family *family, tki_layer_flags *full, tk_gpt_desc *gpt) {
    if (family->has_window_switch || family->windows != TKI_WINDOW_IN_ALL_LAYERS)
        tki_hf_read_key(config, "sliding_window", TKI_FIELD_SIZE_OR_NULL, &gpt->window);
    if (family->has_window_switch && !tki_hf_is_set(tki_json_get(config, "use_sliding_window"))) gpt->window = 0;
    tki_hf_usual_full_layers(config, family, gpt, full);
    const tki_json types = tki_json_get(config, "layer_types");
    if (tki_json_given(types)) tki_hf_read_layer_types(types, family, gpt, full);

    bool has_window = false;
    for (int64_t i = 0; i < gpt->layers; i++)
        if (!full->of[i]) has_window = true;
    const tk_layer_set none = TK_ZERO;
    gpt->full_layers = none;
    if (has_window) {
        tki_hf_make_layer_set(config, "layer_types", full, &gpt->full_layers);
    } else {
        gpt->window = 0;
    }
}

void tki_hf_read_layers(tki_json config, const tki_hf_family *family, tk_gpt_desc *gpt) {
    if (gpt->layers > TKI_MAX_LAYERS) return; /* tk_gpt will refuse it. */
    tki_layer_flags flags = TK_ZERO;
    flags.count = gpt->layers;
    if (family->has_unrotated_list) tki_hf_read_unrotated_layers(config, &flags, gpt);
    if (family->has_dense_list) tki_hf_read_dense_layers(config, &flags, gpt);
    tki_hf_read_windows(config, family, &flags, gpt);
}

/* ---- Writing ---- */

static void tki_hf_write_windows(tki_env *env, tki_text *text, const tki_hf_family *family, const tk_gpt_desc *gpt) {
    const bool has_window = gpt->window > 0;
    const bool lists_types = family->windows != TKI_WINDOW_IN_ALL_LAYERS;
    if (family->has_window_switch) {
        tki_hf_write_key(env, text, "use_sliding_window", TKI_FIELD_BOOL, &has_window);
        tki_hf_write_key(env, text, "sliding_window", TKI_FIELD_SIZE_OR_NULL, &gpt->window);
    } else if (lists_types) { /* Such a class needs a number, even if no layer has the window. */
        tki_hf_write_key(env, text, "sliding_window", TKI_FIELD_SIZE, has_window ? &gpt->window : &gpt->context);
    }
    if (!lists_types) return;
    tki_text_add(env, text, ",\n  \"layer_types\": [");
    for (int64_t i = 0; i < gpt->layers; i++) {
        const bool is_full = !has_window || tk_has_layer(&gpt->full_layers, i);
        tki_text_add(env, text, "%s\"%s\"", i ? ", " : "", tki_hf_layer_type(is_full));
    }
    tki_text_add(env, text, "]");
}

static void tki_hf_write_unrotated_layers(tki_env *env, tki_text *text, const tk_gpt_desc *gpt) {
    tki_text_add(env, text, ",\n  \"no_rope_layers\": [");
    for (int64_t i = 0; i < gpt->layers; i++)
        tki_text_add(env, text, "%s%d", i ? ", " : "", tk_has_layer(&gpt->unrotated_layers, i) ? 0 : 1);
    tki_text_add(env, text, "]");
}

static void tki_hf_write_dense_layers(tki_env *env, tki_text *text, const tk_gpt_desc *gpt) {
    tki_text_add(env, text, ",\n  \"decoder_sparse_step\": 1,\n  \"mlp_only_layers\": [");
    const char *separator = "";
    for (int64_t i = 0; i < gpt->layers; i++) {
        if (!tk_has_layer(&gpt->dense_layers, i)) continue;
        tki_text_add(env, text, "%s%lld", separator, (long long)i);
        separator = ", ";
    }
    tki_text_add(env, text, "]");
}

void tki_hf_write_layers(tki_env *env, tki_text *text, const tki_hf_family *family, const tk_gpt_desc *gpt) {
    tki_hf_write_windows(env, text, family, gpt);
    if (family->has_unrotated_list) tki_hf_write_unrotated_layers(env, text, gpt);
    if (family->has_dense_list) tki_hf_write_dense_layers(env, text, gpt);
}
