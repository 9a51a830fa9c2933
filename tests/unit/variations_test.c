/* The options of the newer families: how they are stored and refused, names of one's own, and new tokens. */
#include "model/generate.h"
#include "models.h"
#include "store/hf_export.h"
#include "store/hf_import.h"
#include "store/resume.h"
#include "store/saver.h"

#include <string.h>

static const int32_t tokens[8] = {3, 1, 4, 1, 5, 9, 2, 6};

static bool compute_alike(tk_context *tk, tk_model *a, tk_model *b) {
    const tiny_values of_a = tiny_logits(tk, a, tokens, 1, 8), of_b = tiny_logits(tk, b, tokens, 1, 8);
    return tiny_distance(&of_a, &of_b) < 1e-6;
}

TEST(a_set_of_layers_repeats_its_shortest_pattern) {
    const bool members[7] = {0, 0, 1, 0, 0, 1, 0};
    tk_layer_set set;
    CHECK(tki_layer_set_of(members, 7, &set) && strcmp(set.pattern, "001") == 0);
    CHECK(tk_has_layer(&set, 8) && !tk_has_layer(&set, 9) && !tk_has_layer(&set, -1) && !tk_has_layer(NULL, 0));
    CHECK(tki_layer_set_of(members, 2, &set) && !set.pattern[0]);
    bool only_the_last[TK_MAX_LAYER_PATTERN + 1] = {0};
    only_the_last[TK_MAX_LAYER_PATTERN] = true;
    CHECK(!tki_layer_set_of(only_the_last, TKI_COUNT(only_the_last), &set));
}

TEST(a_checkpoint_keeps_every_option_and_has_version_2_only_if_it_needs_to) {
    for (int i = 0; tk_family_at(i).name; i++) {
        const tk_family family = tk_family_at(i).family;
        tk_context *tk = tiny_open(TK_F32);
        tk_model *model = tk_gpt(tk, tiny_family(family, 2));
        const char *folder = test_path(tk_family_at(i).name);
        tk_save(tk_saver_open(tk, (tk_saver_desc){.folder = folder}), (tk_run){.model = model});
        const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, folder);
        const tk_checkpoint_info info = tk_checkpoint_info_of(checkpoint);
        tk_model *again = tk_gpt(tk, info.gpt);
        tk_resume(checkpoint, (tk_run){.model = again});
        CHECK(compute_alike(tk, model, again));

        tki_manifest manifest;
        if (CHECK(tki_manifest_open(&tk->env, &manifest, info.path)))
            CHECK(strstr(manifest.text, family < TK_QWEN2 ? "\"version\": 1," : "\"version\": 2,"));
        tki_manifest_close(&tk->env, &manifest);
        tk_gpt_desc other = info.gpt;
        other.residual_scale = 0.5;
        tk_resume(checkpoint, (tk_run){.model = tk_gpt(tk, other)});
        CHECK_ERROR(tk, "residual_scale", "but this one has 0.5");
        tk_close(tk);
    }
}

TEST(an_option_that_the_family_lacks_is_not_exported) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_layer_set first = {"10"};
    const char *const causes[] = {"QK-norm",
                                  "placement of norms",
                                  "layers without RoPE",
                                  "layers without its window",
                                  "a dense MLP",
                                  "experts of another size",
                                  "not normalized",
                                  "multiplier of the embedding",
                                  "scale of attention",
                                  "residual branches",
                                  "divisor",
                                  "a cap",
                                  "base or its scaling",
                                  "base or its scaling",
                                  "scale of attention",
                                  "biases"};
    tk_gpt_desc gpt[TKI_COUNT(causes)];
    for (int i = 0; i < TKI_COUNT(gpt); i++) gpt[i] = tiny_family(TK_MIXTRAL, 2);
    gpt[0].qk_norm = true;
    gpt[1].norm_placement = TK_NORM_AFTER;
    gpt[2].unrotated_layers = first;
    gpt[3].full_layers = first;
    gpt[4].dense_layers = first;
    gpt[5].expert_hidden = 8;
    gpt[6].mixture.router = TK_ROUTER_TOP_UNNORMALIZED;
    gpt[7].embedding_sqrt_width = true;
    gpt[8].attention_scale = 0.3;
    gpt[9].residual_scale = 0.3;
    gpt[10].logit_divisor = 3;
    gpt[11].logit_cap = 3;
    gpt[12].window_rope_base = 3;
    gpt[13] = tiny_family(TK_PHI3, 2);
    gpt[13].rope.scaling = TK_ROPE_YARN;
    gpt[14] = tiny_family(TK_GEMMA3, 2);
    gpt[14].attention_scale = 0.3;
    gpt[15] = tiny_family(TK_QWEN2, 2);
    gpt[15].no_out_bias = false;
    for (int i = 0; i < TKI_COUNT(gpt); i++) {
        CHECKF(!tk_hf_check(tk, gpt[i]), "case %d", i);
        CHECK_ERROR(tk, "cannot be exported as", causes[i]);
    }
    tk_close(tk);
}

TEST(a_config_with_an_option_that_we_lack_is_refused_by_its_name) {
    const char *const cases[][2] = {
        {"\"gemma3_text\", \"attn_logit_softcapping\": 50.0", "attn_logit_softcapping is set"},
        {"\"gemma3_text\", \"use_bidirectional_attention\": true", "use_bidirectional_attention is true"},
        {"\"gemma3_text\", \"layer_types\": [\"full_attention\"]", "has 1 entries, but there are 26 layers"},
        {"\"gemma3_text\", \"rope_parameters\": {\"sliding_attention\": {\"rope_type\": \"linear\", \"factor\": 2}}",
         "in sliding_attention"},
        {"\"gemma3\", \"quantization_config\": {\"bits\": 4}, \"text_config\": {}", "quantization_config"},
        {"\"gemma3_text\", \"rope_scaling\": {\"rope_type\": \"longrope\"}", "\"longrope\" is not supported"},
        {"\"gemma3\"", "text_config"},
        {"\"qwen3\", \"num_hidden_layers\": 1, \"layer_types\": [\"linear_attention\"]", "\"linear_attention\""},
        {"\"qwen3\", \"rope_scaling\": {\"type\": \"dynamic\", \"factor\": 2}", "\"dynamic\" is not supported"},
        {"\"qwen3\", \"rope_scaling\": {\"type\": \"yarn\", \"factor\": 2, \"truncate\": false}", "truncate"},
        {"\"phi3\", \"rope_scaling\": {\"type\": \"linear\", \"factor\": 2}", "there is default or longrope"},
        {"\"phi3\", \"rope_scaling\": {\"type\": \"su\", \"short_factor\": [0], \"long_factor\": [1]}",
         "must be positive"},
        {"\"smollm3\", \"no_rope_layers\": [1]", "no_rope_layers has 1 entries"}};
    tk_context *tk = tiny_open(TK_F32);
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        char text[256];
        snprintf(text, sizeof text, "{\"model_type\": %s}", cases[i][0]);
        test_text("config.json", text);
        tk_hf_config(tk, test_path(""));
        CHECK_ERROR(tk, cases[i][1]);
    }
    tk_gpt_desc gpt = tiny_family(TK_PHI3, 1);
    gpt.rope.long_factors[1] = 0;
    tk_gpt(tk, gpt);
    CHECK_ERROR(tk, "a short and a long factor", "each of the 2 pairs");
    gpt = tiny_gpt(1);
    gpt.full_layers = (tk_layer_set){"012"};
    tk_gpt(tk, gpt);
    CHECK_ERROR(tk, "zeros and ones");
    tk_close(tk);
}

/* The formula, on layers and general ops alone. */
static tk_tensor normed_after(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_linear_desc back = {.width = layer->width};
    tk_tensor y = tk_linear(tk, "out", tk_attention(tk, "attn", tk_qkv_project(tk, "qkv", x, layer), layer), back);
    x = tk_add(tk, x, tk_scale(tk, tk_layernorm(tk, "out_norm", y), 0.5));
    y = tk_linear(tk, "up", x, (tk_linear_desc){.width = layer->hidden, .activation = layer->activation});
    y = tk_linear(tk, "down", y, back);
    return tk_add(tk, x, tk_scale(tk, tk_layernorm(tk, "down_norm", y), 0.5));
}

TEST(norms_can_follow_the_branches_alone) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_family(TK_GPT2, 2);
    gpt.norm_placement = TK_NORM_AFTER;
    gpt.residual_scale = 0.5;
    tk_model *model = tk_gpt(tk, gpt);
    gpt.block = normed_after;
    CHECK(compute_alike(tk, model, tk_gpt(tk, gpt)) && tk_close(tk) == 0);
}

/* ---- Names of one's own ---- */

static tk_tensor own_qk_norm(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_qkv a = tk_qkv_project(tk, "qkv", tk_rmsnorm(tk, "norm1", x), layer);
    a.q = tk_rope(tk, tk_rmsnorm(tk, "q_norm", a.q), layer);
    a.k = tk_rope(tk, tk_rmsnorm(tk, "keys", a.k), layer);
    const tk_linear_desc back = {.width = layer->width, .no_bias = true, .residual = x};
    x = tk_linear(tk, "out", tk_attention(tk, "attn", a, layer), back);
    return tk_gpt_mlp(tk, tk_rmsnorm(tk, "norm2", x), x, layer);
}

TEST(a_block_of_ones_own_is_saved_as_the_family_that_it_matches) {
    static const tk_hf_name name = {"block.#.keys", .theirs = {"model.layers.#.self_attn.k_norm"}};
    static const tk_hf_names none = {0}, names = {&name, .count = 1};
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_family(TK_QWEN3, 2);
    gpt.block = own_qk_norm;
    tk_model *model = tk_gpt(tk, gpt);
    tiny_fill(model, "block.1.keys.weight", 2);
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){0});
    CHECK_ERROR(tk, "a block of its own");
    tk_hf_set_names(model, &none);
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){0});
    CHECK_ERROR(tk, "block.0.keys.weight has no counterpart");
    tk_hf_set_names(model, &names);
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){0});
    tk_model *standard = tk_gpt(tk, tk_hf_config(tk, test_path("saved")));
    tk_hf_load(standard, test_path("saved"));
    CHECK(compute_alike(tk, model, standard) && tk_close(tk) == 0);
}

static tk_tensor without_qk_norm(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_layer own = *layer;
    own.qk_norm = false;
    return tk_gpt_block(tk, x, &own);
}

TEST(a_named_gain_keeps_its_familys_offset_and_a_missing_tensor_is_refused) {
    static const tk_hf_name name = {"norm", .theirs = {"model.norm"}}, misspelled = {"nrom", .theirs = {"model.norm"}};
    static const tk_hf_names none = {0}, names = {&name, .count = 1}, wrong = {&misspelled, .count = 1};
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_family(TK_GEMMA3, 1));
    tk_hf_set_names(model, &wrong);
    CHECK_ERROR(tk, "no layer or parameter nrom");
    tk_hf_set_names(model, &names);
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){0});
    CHECK(tiny_stored(test_path("saved/model.safetensors"), "model.norm.weight").at[0] == 0);

    tk_gpt_desc gpt = tiny_family(TK_QWEN3, 1);
    gpt.block = without_qk_norm;
    model = tk_gpt(tk, gpt);
    tk_hf_set_names(model, &none);
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){0});
    CHECK_ERROR(tk, "lacks a tensor of its family", "q_norm.weight [4]");
    tk_close(tk);
}

static tk_tensor two_tables(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    tk_tensor x = tk_embedding(tk, "table", inputs.tokens, (tk_embedding_desc){.width = 4});
    x = tk_linear(tk, "mix.12.fused", x, (tk_linear_desc){.width = 5});
    return tk_head(tk, "output", x, inputs.targets, (tk_head_desc){0});
}

TEST(any_model_is_saved_and_loaded_under_its_own_names) {
    tk_hf_name list[] = {{"table.weight", .theirs = {"embeddings"}},
                         {"mix.#.fused", {"h.#.left", "h.#.right"}, {2, 3}, .transposed = true},
                         {"output", .theirs = {"lm_head"}}};
    tk_hf_names names = {list, .count = TKI_COUNT(list)};
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tiny_model(tk, two_tables, NULL);
    tk_hf_load(model, test_path(""));
    CHECK_ERROR(tk, "needs tk_hf_set_names");
    tk_hf_set_names(model, &names);
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){0});
    CHECK_ERROR(tk, "needs the text of its config");
    names.config = "{\"model_type\": \"mine\"}";
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){0});

    tki_safetensors file;
    if (CHECK(tki_safetensors_open(&tk->env, &file, test_path("saved/model.safetensors")))) {
        const tki_stored *right = tki_safetensors_find(&file, "h.12.right.weight");
        float stored = 0, own = 1;
        tk_read_weights(tk_params_of(model), "mix.12.fused.weight", (int64_t)3 * 4, 1, &own);
        if (CHECK(right && right->shape[0] == 4 && right->shape[1] == 3))
            tki_safetensors_read(&tk->env, &file, right, 1, 1, &stored);
        CHECK(stored == own && tki_safetensors_find(&file, "h.12.left.bias") &&
              tki_safetensors_find(&file, "embeddings"));
    }
    tki_safetensors_close(&tk->env, &file);
    const tiny_values before = tiny_weights(tk_params_of(model));
    tiny_fill(model, "mix.12.fused.weight", 0);
    tk_hf_load(model, test_path("saved"));
    CHECK(tiny_weights_are(tk_params_of(model), &before));

    list[1].rows[1] = 2;
    tk_hf_set_names(model, &names);
    CHECK_ERROR(tk, "are not the 5 rows of mix.12.fused.weight");
    list[1].theirs[0] = "h.left";
    tk_hf_set_names(model, &names);
    CHECK_ERROR(tk, "the same number of #");
    tk_close(tk);
}

TEST(new_tokens_start_at_the_mean_of_the_old_rows) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_family(TK_LLAMA, 1);
    tk_model *old = tk_gpt(tk, gpt);
    tk_hf_save(old, test_path("saved"), (tk_hf_desc){0});
    gpt.vocab += 2;
    tk_model *grown = tk_gpt(tk, gpt);
    tk_hf_load(grown, test_path("saved"));
    CHECK_ERROR(tk, "embed_tokens.weight is [11, 16], but the model needs [13, 16]");
    tk_hf_load_adding_tokens(grown, test_path("saved"), (tk_range){TINY_VOCAB + 1, 1});
    CHECK_ERROR(tk, "but the model needs [13, 16]");
    tk_hf_load_adding_tokens(grown, test_path("saved"), (tk_range){TINY_VOCAB, 3});
    CHECK_ERROR(tk, "do not fit");
    tk_hf_load_adding_tokens(grown, test_path("saved"), (tk_range){TINY_VOCAB, 2});

    /* A new token's logit is then the mean of the old ones'. */
    const tiny_values logits = tiny_logits(tk, grown, tokens, 1, 1), before = tiny_logits(tk, old, tokens, 1, 1);
    double mean = 0;
    for (int i = 0; i < TINY_VOCAB; i++) mean += before.at[i] / TINY_VOCAB;
    for (int i = 0; i < TINY_VOCAB + 2; i++) CHECK_NEAR(logits.at[i], i < TINY_VOCAB ? before.at[i] : mean, 1e-6);
    CHECK(tk_close(tk) == 0);
}
