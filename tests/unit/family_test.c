/* RoPE, routers and initial weights against worked numbers, and the families' folders. */
#include "device/shapes.h"
#include "model/generate.h"
#include "model/watch.h"
#include "models.h"
#include "store/hf_export.h"
#include "store/hf_import.h"

#include <math.h>
#include <stdlib.h>

/* Turns the pairs (1, 0) of one head at each of `length` positions, and reads one position. */
static tiny_values rotated(tk_type type, int64_t length, int64_t position, tk_layer layer) {
    tk_context *tk = tiny_open(type);
    const int64_t size = layer.head_size;
    float *ones = calloc((size_t)(length * size), sizeof *ones);
    if (!ones) abort();
    for (int64_t i = 0; i < length * size; i++) ones[i] = (float)(i % size < size / 2);
    const tk_tensor x = tk_tensor_new(tk, (tk_tensor_desc){{3, {1, length, size}}, .values = ones});
    tiny_values out = {.count = size};
    tk_read(tk, tk_rope(tk, x, &layer), position * size, size, out.at);
    CHECK(tk_close(tk) == 0);
    free(ones);
    return out;
}

TEST(rope_in_bf16_keeps_far_positions_apart) {
    const int64_t positions[] = {256, 257, 8191, 131071};
    tiny_values got[4];
    for (int p = 0; p < 4; p++) {
        got[p] = rotated(TK_BF16, positions[p] + 1, positions[p], (tk_layer){.head_size = 4});
        for (int i = 0; i < 2; i++) {
            CHECK_NEAR(got[p].at[i], cos((double)positions[p] * pow(1e4, -i / 2.0)), 0x1p-8);
            CHECK_NEAR(got[p].at[2 + i], sin((double)positions[p] * pow(1e4, -i / 2.0)), 0x1p-8);
        }
    }
    CHECK(!tiny_same(&got[0], &got[1]));
}

TEST(llama_3_scaling_gives_the_published_frequencies) {
    const tk_rope_desc rope = {.base = 5e5, .factor = 8, .low = 1, .high = 4, .original_context = 8192};
    const tiny_values got = rotated(TK_F32, 101, 100, (tk_layer){.head_size = 128, .rope = rope});
    const int pairs[] = {28, 29, 32, 35};
    const double frequencies[] = {3.211446e-3, 2.166571e-3, 5.248460e-4, 9.556212e-5};
    for (int i = 0; i < 4; i++)
        CHECK_NEAR(atan2((double)got.at[64 + pairs[i]], (double)got.at[pairs[i]]) / 100, frequencies[i], 2e-9);
}

/* Token t's logits are column t of the router, and expert e writes its weight to channel e. */
static tk_tensor routed(tk_context *tk, tk_inputs inputs, const void *args) {
    const tk_tensor x =
        tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = 4, .init = tk_normal(0, 0)});
    const tk_experts_desc desc = {*(const tk_mixture *)args, 3, 1, .init = tk_normal(1, 0),
                                  .output_init = tk_normal(0, 0)};
    return tk_head(tk, "head", tk_experts(tk, "experts", x, desc), inputs.targets, (tk_head_desc){0});
}

static const float logits[4][3] = {{2, 0, 1}, {1.5F, 1, 0}, {3, 0, 0.5F}, {1, 0.2F, 0.8F}};
static const int32_t four_tokens[6] = {0, 1, 2, 3, 2, 2}, four_targets[6] = {0, 0, 0, 0, TK_IGNORE, TK_IGNORE};
static const tk_batch four = {four_tokens, four_targets, 1, .length = 6};

static tk_model *worked_example(tk_context *tk, const tk_mixture *mixture) {
    tk_model *model = tiny_model(tk, routed, mixture);
    for (int64_t t = 0; t < 4; t++) {
        tk_write_weights(tk_params_of(model), "tokens.weight", 5 * t, 1, &(float){1});
        for (int64_t e = 0; e < 3; e++)
            tk_write_weights(tk_params_of(model), "experts.router.weight", 4 * e + t, 1, &logits[t][e]);
        if (t < 3) tk_write_weights(tk_params_of(model), "experts.down.weight", 4 * t, 1, &(float){1});
    }
    tk_watch(model, "experts", NULL, NULL);
    return model;
}

static void check_choices(tk_model *model, const char *wanted, bool by_sigmoid) {
    const tk_array y = tk_fetch(model, "experts", false);
    for (int i = 0; y.values && i < 12; i++) {
        const double weight = by_sigmoid ? 1 / (1 + exp(-(double)logits[i / 3][i % 3])) : 1;
        CHECK_NEAR(y.values[i], wanted[i / 3] == '0' + i % 3 ? weight : 0, 1e-6);
    }
}

TEST(each_router_follows_the_worked_example) {
    const char *const choices[] = {"0000", "2102", "0120"};
    for (tk_router router = TK_ROUTER_TOP; router <= TK_ROUTER_BALANCED; router++) {
        tk_context *tk = tiny_open(TK_F32);
        const tk_mixture mixture = {3, 1, .router = router};
        tk_model *model = worked_example(tk, &mixture);
        tk_forward_backward(model, four);
        check_choices(model, choices[router], router == TK_ROUTER_SINKHORN);
        tk_evaluate(model, four, &(tk_score){0});
        check_choices(model, choices[router == TK_ROUTER_BALANCED ? router : 0], router == TK_ROUTER_SINKHORN);
        CHECK(!tk_loss_term_at(model, 0).name && tk_close(tk) == 0);
    }
}

static double total_loss(tk_model *model) {
    const double loss = tk_forward_backward(model, four);
    return loss + tk_loss_term_at(model, 0).value + tk_loss_term_at(model, 1).value;
}

TEST(the_auxiliary_losses_follow_the_worked_example_and_are_trained_on) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_mixture mixture = {3, 2, .aux_loss = 2, .z_loss = 0.5};
    tk_model *model = worked_example(tk, &mixture);
    tk_forward_backward(model, four);
    const tk_loss_term aux = tk_loss_term_at(model, 0), z = tk_loss_term_at(model, 1);
    CHECK(aux.name && strcmp(aux.name, "aux_loss") == 0 && z.name && strcmp(z.name, "z_loss") == 0);
    CHECK_NEAR(aux.value / 2, 1.2383, 1e-4);
    CHECK_NEAR(z.value / 0.5, 5.8228, 1e-4);
    float gradients[12], step = 0.01F;
    tk_read_gradients(tk_params_of(model), "experts.router.weight", 0, 12, gradients);
    for (int i = 0; i < 12; i++) {
        double sides[3];
        for (int side = 0; side < 3; side++) {
            const float logit = logits[i % 4][i / 4] + (side == 2 ? 0 : side ? step : -step);
            tk_write_weights(tk_params_of(model), "experts.router.weight", i, 1, &logit);
            sides[side] = total_loss(model);
        }
        CHECK_NEAR(gradients[i], (sides[1] - sides[0]) / (2 * step), 1e-4);
    }
    CHECK(tk_close(tk) == 0);
}

TEST(recomputation_changes_no_bit_of_a_mixture_and_counts_its_losses_once) {
    tiny_values gradients[2];
    double terms[2];
    for (int group = 0; group < 2; group++) {
        tk_context *tk = tiny_open(TK_BF16);
        tk_gpt_desc gpt = tiny_family(TK_MIXTRAL, 2);
        gpt.mixture.aux_loss = 0.1, gpt.mixture.router = TK_ROUTER_SINKHORN;
        tk_model *model = tk_gpt(tk, gpt);
        tk_set_recompute(model, (tk_recompute){.group = 2 * group});
        tiny_rows rows;
        tk_forward_backward(model, tiny_ragged_batch(&rows, 1, 4, 9));
        gradients[group] = tiny_gradients(tk_params_of(model)), terms[group] = tk_loss_term_at(model, 0).value;
        CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0 && tk_close(tk) == 0);
    }
    CHECK(tiny_same(&gradients[0], &gradients[1]) && terms[0] == terms[1] && terms[0] > 0.15);
}

TEST(each_init_method_has_its_deviation) {
    const double deviations[] = {0.2,      0.2 / sqrt(6),   0.2 / sqrt(3),   sqrt(2.0 / 80),
                                 2.0 / 12, sqrt(2.0 / 616), sqrt(2.0 / 616), 0};
    for (tk_init_method method = TK_INIT_NORMAL; method <= TK_INIT_ZERO; method++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tiny_family(TK_GPT_NEOX, 3);
        gpt.hidden = 600, gpt.output_init = method;
        const tk_array w = tk_fetch(tk_gpt(tk, gpt), "block.2.down.weight", false);
        double squares = 0, largest = 0;
        for (int64_t i = 0; i < w.count; i++)
            squares += pow(w.values[i], 2), largest = fmax(largest, fabsf(w.values[i]));
        CHECK_NEAR(sqrt(squares / (double)w.count), deviations[method], 0.03 * deviations[method]);
        CHECK((largest <= sqrt(3) * deviations[method]) == (method >= TK_INIT_XAVIER_UNIFORM) && tk_close(tk) == 0);
    }
}

TEST(impossible_families_are_refused) {
    tk_gpt_desc gpt[7];
    for (int i = 0; i < TKI_COUNT(gpt); i++) gpt[i] = tiny_family(TK_MIXTRAL, 1);
    gpt[0].kv_heads = 3, gpt[1].rope.share = 0.5, gpt[2].rope.factor = 8, gpt[3].mixture.active = 4;
    gpt[4].mixture.z_loss = -1, gpt[5].rope.base = 0.5, gpt[6].init = (tk_init_method)99;
    const char *const causes[] = {"3 heads of keys and values do not divide 4",
                                  "0.5 of a head of 6 is 3",
                                  "RoPE's scaling needs",
                                  "4 of 3 experts",
                                  "finite factors",
                                  "base at least 1",
                                  "no init method is numbered 99"};
    tk_context *tk = tiny_open(TK_F32);
    for (int i = 0; i < TKI_COUNT(gpt); i++) {
        CHECK(!tk_gpt(tk, gpt[i]));
        CHECK_ERROR(tk, causes[i]);
    }
    tk_close(tk);
}

TEST(each_family_has_names_of_its_own_and_only_keys_of_declared_options) {
    tki_family family, other;
    for (int i = 0; tki_family_row(i, &family); i++) {
        for (int j = 0; j < i && tki_family_row(j, &other); j++) {
            CHECK(family.id != other.id);
            CHECK(strcmp(family.name, other.name) != 0 && strcmp(family.stored_name, other.stored_name) != 0);
        }
        for (int k = 0; k < family.hf.key_count; k++) {
            const tki_gpt_option *option = tki_gpt_option_of(family.hf.keys[k].option);
            CHECK(option && (family.hf.keys[k].name || option->config_key));
        }
        CHECK(tki_layer_names_of(&family.hf.tensors, "tokens.") && tki_layer_names_of(&family.hf.tensors, "head."));
    }
    CHECK(!tk_family_at(-1).name);
}

TEST(each_family_makes_the_round_trip_in_each_type_in_one_file_or_in_shards) {
    const int32_t tokens[8] = {3, 1, 4, 1, 5, 9, 2, 6};
    test_text("source/tokenizer.json", "{}");
    for (int i = 0; tk_family_at(i / 2).name; i++) {
        const tk_family family = tk_family_at(i / 2).family;
        tk_context *tk = tiny_open(TK_F32);
        const tk_hf_desc desc = {(tk_type)(i % 3), i % 2 ? 3000 : 0, .tokenizer = test_path("source")};
        tk_model *model = tk_gpt(tk, tiny_family(family, 2));
        tk_hf_save(model, test_path("saved"), desc);
        CHECK((tki_path_kind_of(test_path("saved/model.safetensors")) == TKI_PATH_FILE) == !desc.shard_bytes);
        CHECK((tki_path_kind_of(test_path("saved/model.safetensors.index.json")) == TKI_PATH_FILE) ==
              !!desc.shard_bytes);
        CHECK(tki_path_kind_of(test_path("saved/tokenizer.json")) == TKI_PATH_FILE);
        tk_gpt_desc gpt = tk_hf_config(tk, test_path("saved"));
        CHECK(gpt.family == family);
        tk_model *again = tk_gpt(tk, gpt);
        tk_hf_load(again, test_path("saved"));
        tiny_values want = tiny_weights(tk_params_of(model)), narrowed;
        tki_narrow(narrowed.at, desc.type, want.at, want.count);
        tki_widen(want.at, narrowed.at, desc.type, want.count);
        CHECK(tiny_weights_are(tk_params_of(again), &want));
        tk_hf_load(model, test_path("saved"));
        const tiny_values ours = tiny_logits(tk, model, tokens, 1, 8), theirs = tiny_logits(tk, again, tokens, 1, 8);
        CHECK(tiny_same(&ours, &theirs) && tk_close(tk) == 0);
    }
}

TEST(a_model_that_its_family_cannot_represent_is_not_exported) {
    tk_gpt_desc gpt[] = {tiny_family(TK_GPT2, 1),     tiny_family(TK_GPT2, 1),    tiny_family(TK_GPT_NEOX, 1),
                         tiny_family(TK_GPT_NEOX, 1), tiny_family(TK_LLAMA, 1),   tiny_family(TK_LLAMA, 1),
                         tiny_family(TK_LLAMA, 1),    tiny_family(TK_LLAMA, 1),   tiny_family(TK_MISTRAL, 1),
                         tiny_family(TK_MISTRAL, 1),  tiny_family(TK_MIXTRAL, 1), tiny_family(TK_MIXTRAL, 1)};
    gpt[0].kv_heads = 2, gpt[1].rms = true, gpt[2].gated = true, gpt[3].rope.interleaved = true;
    gpt[4].window = 3, gpt[5].rope.share = 0.5, gpt[6].parallel_residual = true, gpt[7].mixture = gpt[10].mixture;
    gpt[8].no_bias = false, gpt[9].positions = TK_POSITIONS_NONE, gpt[10].mixture.router = TK_ROUTER_SINKHORN,
    gpt[11].mixture.experts = 0;
    const char *const causes[] = {"grouped heads",  "kind of norm",      "a gated MLP",       "kind of positions",
                                  "sliding window", "part of each head", "parallel residual", "mixture of experts",
                                  "biases",         "kind of positions", "Sinkhorn",          "a dense MLP"};
    tk_context *tk = tiny_open(TK_F32);
    for (int i = 0; i < TKI_COUNT(gpt); i++) {
        CHECK(!tk_hf_check(tk, gpt[i]));
        CHECK_ERROR(tk, "cannot be exported as", causes[i]);
    }
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tiny_fill(model, "norm.weight", 1e5F);
    tk_hf_save(model, test_path(""), (tk_hf_desc){.type = TK_F16});
    CHECK_ERROR(tk, "norm.weight has a weight of 100000, which fp16 cannot hold");
    tk_close(tk);
}

TEST(an_export_that_fails_leaves_the_earlier_one_whole) {
    tk_context *tk = tiny_open(TK_F32);
    const char *folder = test_path("saved");
    tk_hf_desc desc = {TK_F16, .shard_bytes = 1000};
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_hf_save(model, folder, desc);
    tk_hf_load(model, folder);
    const tiny_values earlier = tiny_weights(tk_params_of(model));
    tiny_fill(model, "tokens.weight", 1);
    tiny_fill(model, "norm.weight", 1e5F);
    tk_hf_save(model, folder, desc);
    CHECK_ERROR(tk, "fp16 cannot hold");
    tk_hf_load(model, folder);
    CHECK(tiny_weights_are(tk_params_of(model), &earlier) && !tki_path_kind_of(test_path("saved/.trainkit-export")));

    test_text("other/.trainkit-export/tokenizer.json", "of an export that was killed");
    desc.tokenizer = test_path("missing.json");
    tk_hf_save(model, test_path("other"), desc);
    CHECK_ERROR(tk, "missing.json: cannot open", "the weights are saved");
    tk_hf_load(model, test_path("other"));
    CHECK(!tki_path_kind_of(test_path("other/tokenizer.json")) && tk_close(tk) == 0);
}

static tk_gpt_desc config_of(tk_context *tk, const char *type, const char *members) {
    char text[512];
    snprintf(text, sizeof text, "{\"model_type\": \"%s\"%s%s}", type, *members ? ", " : "", members);
    test_text("config.json", text);
    return tk_hf_config(tk, test_path(""));
}

TEST(absent_keys_give_the_published_models) {
    const char *const types[] = {"gpt_neox", "llama", "mistral", "mixtral"};
    const int64_t counts[] = {20554567680, 6738415616, 7241732096, 46702792704};
    for (int i = 0; i < 4; i++) {
        tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only()});
        CHECK_NEAR((double)tk_weight_count(tk_params_of(tk_gpt(tk, config_of(tk, types[i], "")))), (double)counts[i],
                   0);
        CHECK(tk_close(tk) == 0);
    }
}

#define LLAMA3                                                                                     \
    "{\"rope_type\": \"llama3\", \"factor\": 8, \"low_freq_factor\": 1, \"high_freq_factor\": 4, " \
    "\"original_max_position_embeddings\": 16}"

TEST(configs_of_both_versions_are_read_and_unknown_options_refused) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = config_of(tk, "gpt_neox", "\"rotary_emb_base\": 500, \"rotary_pct\": 1, \"hidden_dropout\": 0.5");
    CHECK(gpt.rope.base == 500 && gpt.rope.share == 1 && gpt.embedding_dropout == 0.5 && gpt.residual_dropout == 0.5);
    gpt =
        config_of(tk, "mistral",
                  "\"sliding_window\": null, \"num_key_value_heads\": null, \"rope_parameters\": {\"rope_theta\": 7}");
    CHECK(!gpt.window && !gpt.kv_heads && gpt.rope.base == 7 && gpt.norm_epsilon == 1e-6);
    CHECK(config_of(tk, "mistral", "").window == 4096 && config_of(tk, "mixtral", "").rope.base == 1e6);
    CHECK(config_of(tk, "mixtral", "\"router_aux_loss_coef\": 0.02").mixture.aux_loss == 0);
    CHECK(config_of(tk, "mixtral", "\"router_aux_loss_coef\": 0.5, \"output_router_logits\": true").mixture.aux_loss ==
          1.0 / 32);
    CHECK(config_of(tk, "llama", "\"rope_scaling\": " LLAMA3 ", \"rope_parameters\": " LLAMA3).rope.factor == 8);
    CHECK_OK(tk);
    config_of(tk, "gpt_neox", "\"partial_rotary_factor\": 1");
    CHECK_ERROR(tk, "partial_rotary_factor contradicts", "0.25");
    const char *const cases[][2] = {
        {"\"rope_scaling\": {\"type\": \"dynamic\", \"factor\": 2}", "\"dynamic\" is not supported"},
        {"\"rope_parameters\": {\"rope_type\": \"llama3\"}", "factor"},
        {"\"partial_rotary_factor\": 0.5", "partial_rotary_factor"},
        {"\"rope_scaling\": " LLAMA3 ", \"rope_parameters\": {\"rope_theta\": 7}", "contradicts rope_parameters"},
        {"\"rope_scaling\": {\"type\": \"default\"}, \"rope_parameters\": " LLAMA3, "contradicts rope_parameters"},
        {"\"rope_scaling\": " LLAMA3 ", \"original_max_position_embeddings\": 32", "which make it 16"},
        {"\"rope_parameters\": {\"full_attention\": {\"rope_theta\": 7}}", "each type of layer"},
        {"\"quantization_config\": {\"bits\": 4}", "quantization_config is set"},
        {"\"router_jitter_noise\": 0.01", "router_jitter_noise is set"},
        {"\"layer_types\": [\"full_attention\", \"sliding_attention\"]", "\"sliding_attention\" is not"}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        config_of(tk, "mixtral", cases[i][0]);
        CHECK_ERROR(tk, "config.json", cases[i][1]);
    }
    tk_close(tk);
}

static void use_a_mixtral(tk_context *tk) {
    tk_gpt_desc gpt = tiny_family(TK_MIXTRAL, 1);
    gpt.mixture.aux_loss = 0.1;
    tk_model *model = tk_gpt(tk, gpt);
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 1, 2, 3));
    tk_generate(model, (tk_generate_desc){rows.tokens, 2, .count = 2});
    test_text("base/generation_config.json", "{\"top_k\": 3}");
    const char *tokenizer = test_text("base/tokenizer.json", "{}");
    tk_hf_save(model, test_path("saved"), (tk_hf_desc){TK_F32, 10000, tokenizer, .base = test_path("base")});
    tki_remove_folder(test_path("saved/rescued-model")); /* or each run would have one more name to list */
    tk_hf_load(model, test_path("saved"));
}

TEST(a_mixtral_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, use_a_mixtral);
}
