/* PEFT's folders, in and out. tests/reference/check_adapters.py compares them with PEFT itself. */
#include "adapters.h"
#include "store/peft_export.h"
#include "store/peft_import.h"

static const tk_peft_base no_base = {0};
static const tk_hf_desc plainly = {0};

/* Saves the model without its adapters as "base", and returns it with adapters that have left their zeros. */
static tk_model *adapted_model(tk_context *tk, tk_gpt_desc gpt) {
    tk_model *model = tk_gpt(tk, gpt);
    tk_hf_save(model, test_path("base"), plainly);
    tk_hf_load(model, test_path("base"));
    if (model) tiny_scramble_trained(model, 1);
    return model;
}

static tk_model *loaded_adapter(tk_context *tk, const char *folder) {
    tk_model *model = tk_gpt(tk, tk_peft_config(tk, test_path(folder), test_path("base")));
    tk_peft_load(model, test_path(folder), test_path("base"));
    return model;
}

static bool config_has(tk_context *tk, const char *text) {
    tki_file file = {0};
    char copy[2048] = "";
    if (tki_file_map(&tk->env, &file, test_path("adapter/adapter_config.json")))
        snprintf(copy, sizeof copy, "%.*s", (int)file.size, file.bytes);
    tki_file_close(&tk->env, &file);
    return CHECKF(strstr(copy, text), "no %s in %s", text, copy);
}

TEST(an_adapter_comes_back_as_the_same_function) {
    static const struct {
        tk_family family;
        const char *layers, *trained, *in_config;
    } cases[] = {
        {TK_LLAMA, "q_proj|v_proj", NULL, "\"target_modules\": [\"q_proj\", \"v_proj\"]"},
        {TK_MISTRAL, "block.1.qkv.k|up_proj", "head.*", "[\"up_proj\", \"model.layers.1.self_attn.k_proj\"]"},
        {TK_QWEN2, "v_proj", "*.qkv.bias", "\"bias\": \"all\""},
        {TK_GPT2, "c_attn|attn.c_proj", "*.qkv.bias", "\"bias\": \"lora_only\""},
        {TK_GPT2, "all-linear", "tokens.*|block.0.out.*", "[\"wte\", \"lm_head\"],\n  \"ensure_weight_tying\": true"},
        {TK_GPT_NEOX, NULL, "norm.weight|head.*", "[\"final_layer_norm\", \"embed_out\", \"lm_head\"]"},
        {TK_GEMMA3, NULL, "norm.*", "\"modules_to_save\": [\"model.norm\"]"},
        {TK_PHI3, "gate_up_proj", NULL, "\"r\": 3,\n  \"lora_alpha\": 5,"},
    };
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tiny_adapted(tk, cases[i].family, cases[i].layers);
        gpt.lora.trained = cases[i].trained;
        tk_model *model = adapted_model(tk, gpt);
        tk_peft_save(model, test_path("adapter"), (tk_peft_base){"org/name", "v2"},
                     (tk_hf_desc){.base = test_path("base")});
        config_has(tk, cases[i].in_config);
        const tiny_values want = tiny_outputs(tk, model);
        const tiny_values got = tiny_outputs(tk, loaded_adapter(tk, "adapter"));
        CHECKF(tiny_distance(&got, &want) < 1e-6, "case %d: %g", i, tiny_distance(&got, &want));
        const tk_peft_base base = tk_peft_base_of(tk, test_path("adapter"));
        CHECK(base.name && strcmp(base.name, "org/name") == 0 && base.revision && strcmp(base.revision, "v2") == 0);
        CHECK_OK(tk);
        tk_close(tk);
    }
}

TEST(a_shared_a_is_saved_as_a_copy_for_each_module) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_adapted(tk, TK_MISTRAL, NULL);
    gpt.lora.separate_a = false;
    tk_model *shared = adapted_model(tk, gpt);
    tk_peft_save(shared, test_path("adapter"), no_base, plainly);
    const tiny_values want = tiny_outputs(tk, shared);
    const tiny_values got = tiny_outputs(tk, loaded_adapter(tk, "adapter"));
    CHECK(tiny_distance(&got, &want) < 1e-6);
    CHECK_OK(tk);
    tk_peft_load(shared, test_path("adapter"), NULL);
    CHECK_ERROR(tk, "has an A for model.layers.0.self_attn.q_proj alone");
    tk_close(tk);
}

TEST(options_of_peft_are_followed_or_named) {
    static const char *const refused[][2] = {
        {"\"use_dora\": true", "use_dora"},
        {"\"rank_pattern\": {\"q_proj\": 2}", "rank_pattern"},
        {"\"alpha_pattern\": {\"q_proj\": 2}", "alpha_pattern"},
        {"\"a_later_variant\": \"on\"", "a_later_variant"},
        {"\"init_lora_weights\": \"pissa\"", "pissa"},
        {"\"task_type\": \"SEQ_CLS\"", "SEQ_CLS"},
    };
    tk_context *tk = tiny_open(TK_F32);
    tk_peft_save(adapted_model(tk, tiny_adapted(tk, TK_LLAMA, "v_proj")), test_path("adapter"), no_base, plainly);
    for (int i = 0; i < TKI_COUNT(refused); i++) {
        char config[256];
        snprintf(config, sizeof config, "{\"peft_type\": \"LORA\", \"r\": 3, %s}", refused[i][0]);
        test_text("adapter/adapter_config.json", config);
        loaded_adapter(tk, "adapter");
        CHECK(tk_error_code(tk) == TK_ERROR_UNSUPPORTED);
        CHECK_ERROR(tk, "adapter_config.json", refused[i][1]);
    }
    test_text(
        "adapter/adapter_config.json",
        "{\"peft_type\": \"LORA\", \"r\": 4, \"lora_alpha\": 3, \"use_rslora\": true, \"lora_dropout\": 0.25, "
        "\"use_dora\": false, \"rank_pattern\": {}, \"a_later_variant\": null, \"target_modules\": \".*v_proj\"}");
    const tk_lora lora = tk_peft_config(tk, test_path("adapter"), test_path("base")).lora;
    CHECK_OK(tk);
    CHECK(lora.rank == 4 && lora.alpha == 6 && lora.dropout == 0.25 && lora.separate_a && !lora.trained);
    CHECK(lora.layers && strcmp(lora.layers, "block.*.qkv.v") == 0);
    loaded_adapter(tk, "adapter");
    CHECK_ERROR(tk, "v_proj.lora_A.weight is [3, 16], but the model needs [4, 16]");
    tk_close(tk);
}

TEST(an_adapter_that_does_not_fit_changes_no_weight) {
    tk_context *tk = tiny_open(TK_F32);
    tk_peft_save(adapted_model(tk, tiny_adapted(tk, TK_LLAMA, "q_proj|v_proj")), test_path("adapter"), no_base,
                 plainly);
    tk_gpt_desc other_alpha = tiny_adapted(tk, TK_LLAMA, "q_proj|v_proj");
    other_alpha.lora.alpha = 6;
    const struct {
        tk_gpt_desc gpt;
        const char *message;
    } cases[] = {{other_alpha, "the alpha 5, but the model has 3 and 6"},
                 {tiny_adapted(tk, TK_LLAMA, "q_proj"),
                  "no place for the tensor base_model.model.model.layers.0.self_attn.v_proj"},
                 {tiny_adapted(tk, TK_LLAMA, "*.qkv"), "has no tensor model.layers.0.self_attn.k_proj.lora_A.weight"}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        tk_gpt_desc gpt = cases[i].gpt;
        gpt.init_deviation = 0.1; /* so that loading the base would show */
        tk_model *model = tk_gpt(tk, gpt);
        const tiny_values before = tiny_weights(tk_params_of(model));
        tk_peft_load(model, test_path("adapter"), test_path("base"));
        CHECK_ERROR(tk, cases[i].message);
        CHECK(tiny_weights_are(tk_params_of(model), &before));
    }
    tk_close(tk);
}

TEST(what_an_adapter_cannot_hold_is_refused) {
    tk_context *tk = tiny_open(TK_F32);
    const char *base = test_path("base");
    tk_gpt_desc gpt = tiny_adapted(tk, TK_MIXTRAL, NULL);
    gpt.lora.trained = "*.router.*";
    tk_peft_check(tk_gpt(tk, gpt), NULL);
    CHECK_ERROR(tk, "block.0.experts.router.weight is trained");
    gpt = tiny_adapted(tk, TK_GPT2, NULL);
    gpt.lora.separate_a = true;
    tk_peft_check(tk_gpt(tk, gpt), NULL);
    CHECK_ERROR(tk, "one A for all of transformer.h.0.attn.c_attn");
    tk_peft_check(tk_gpt(tk, tiny_gpt(1)), NULL);
    CHECK_ERROR(tk, "no adapters");

    gpt = tiny_adapted(tk, TK_LLAMA, NULL);
    tk_model *model = adapted_model(tk, gpt);
    CHECK(tk_peft_check(tk_gpt(tk, gpt), base)); /* It has the base's weights without having read them. */
    tk_peft_save(model, base, no_base, plainly);
    CHECK_ERROR(tk, "never replaces a model");
    tk_write_weights(tk_params_of(model), "block.1.down.weight", 7, 1, &(float){3});
    CHECK(!tk_peft_check(model, base) && tk_error_code(tk) == TK_ERROR_BASE);
    CHECK_ERROR(tk, "model.layers.1.mlp.down_proj.weight has other values");
    gpt.rope.base = 500;
    tk_peft_check(tk_gpt(tk, gpt), base);
    CHECK_ERROR(tk, "RoPE");
    tk_close(tk);
}

static tk_gpt_desc smallest_adapted(tk_context *tk) {
    tk_gpt_desc gpt = tiny_adapted(tk, TK_LLAMA, "v_proj");
    gpt.layers = 1;
    gpt.lora.trained = "norm.*";
    return gpt;
}

static void load_adapter(tk_context *tk) { loaded_adapter(tk, "adapter"); }

/* A failed export may leave a rescued folder behind, so each attempt gets a place of its own. */
static void save_adapter(tk_context *tk) {
    static int attempts;
    char folder[32];
    snprintf(folder, sizeof folder, "attempt-%d", attempts++);
    tk_peft_save(tk_gpt(tk, smallest_adapted(tk)), test_path(folder), no_base, (tk_hf_desc){.base = test_path("base")});
}

TEST(folders_of_adapters_survive_each_failed_allocation) {
    tk_context *tk = tiny_open(TK_F32);
    tk_peft_save(adapted_model(tk, smallest_adapted(tk)), test_path("adapter"), no_base, plainly);
    CHECK_OK(tk);
    tk_close(tk);
    test_each_allocation((tk_context_desc){.seed = 1, .threads = 1}, load_adapter);
    test_each_allocation((tk_context_desc){.seed = 1, .threads = 1}, save_adapter);
}
