/* Loading only some weights, from a Hugging Face folder and from a checkpoint. */
#include "context/ranks.h"
#include "models.h"
#include "store/hf_import.h"
#include "store/saver.h"

static const char *const llama = "tests/fixtures/llama";    /* in shards */
static const char *const gpt2 = "tests/fixtures/gpt2_tied"; /* of two layers */

enum { MOST_ELEMENTS = 1 << 14 };

static tk_tensor block_with_a_gain(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    return tk_rmsnorm(tk, "extra", tk_gpt_block(tk, x, layer));
}

/* The folder's first layer, with a parameter that the folder lacks. */
static tk_model *shallow_model(tk_context *tk, const char *folder) {
    tk_gpt_desc gpt = tk_hf_config(tk, folder);
    gpt.layers = 1;
    gpt.block = block_with_a_gain;
    return tk_gpt(tk, gpt);
}

/* Each parameter has the bits of `loaded`'s if it matches and is there, and otherwise those of `fresh`'s. */
static void check_mix(tk_model *model, const char *pattern, tk_model *loaded, tk_model *fresh) {
    float got[MOST_ELEMENTS], want[MOST_ELEMENTS];
    for (int64_t i = 0; i < model->params->count; i++) {
        const tk_param_info param = tk_param_at(model->params, i);
        const bool taken = tki_matches(pattern, param.name) && tki_params_find(loaded->params, param.name);
        tk_read_weights(model->params, param.name, 0, param.count, got);
        tk_read_weights(taken ? loaded->params : fresh->params, param.name, 0, param.count, want);
        CHECKF(!memcmp(got, want, (size_t)param.count * sizeof(float)), "%s", param.name);
    }
}

static void load_parts(tk_context *tk, void *user) {
    const char *folder = user;
    tk_model *whole = tk_gpt(tk, tk_hf_config(tk, folder));
    tk_hf_load(whole, folder);
    tk_model *fresh = shallow_model(tk, folder);
    tk_model *model = shallow_model(tk, folder);
    if (!CHECK_OK(tk)) return;
    tk_hf_load_some(model, folder, "*.qkv.*|tokens.*");
    check_mix(model, "*.qkv.*|tokens.*", whole, fresh);
    tk_hf_load_some(model, folder, NULL);
    check_mix(model, "*", whole, fresh);
    CHECK_OK(tk);
}

TEST(a_trunk_is_loaded_under_parameters_of_ones_own_on_any_layout) {
    tk_context_desc desc = {.threads = 1};
    CHECK(tk_run_ranks(desc, load_parts, (void *)llama) == 0);
    desc.precision = TK_BF16;
    desc.ranks.count = 4;
    desc.layout = (tk_layout){.tensor = 2, .zero_stage = 3};
    CHECK(tk_run_ranks(desc, load_parts, (void *)gpt2) == 0);
}

TEST(the_loaded_weights_are_the_files_own) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = shallow_model(tk, gpt2);
    tk_hf_load_some(model, gpt2, "tokens.weight");
    const tiny_values want = tiny_stored("tests/fixtures/gpt2_tied/model.safetensors", "transformer.wte.weight");
    tiny_values got = {.count = want.count};
    tk_read_weights(model->params, "tokens.weight", 0, got.count, got.at);
    CHECK(tiny_same(&got, &want) && tk_close(tk) == 0);
}

TEST(a_folder_that_lacks_a_chosen_weight_changes_none) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc deeper = tk_hf_config(tk, gpt2);
    tk_gpt_desc narrower = deeper;
    tk_gpt_desc adapted = deeper;
    deeper.layers++;
    narrower.hidden = 3;
    adapted.lora.rank = 2;
    const struct {
        tk_model *model;
        const char *pattern, *cause;
    } cases[] = {{tk_gpt(tk, deeper), NULL, "has no tensor transformer.h."},
                 {tk_gpt(tk, narrower), "tokens.*|*.down.weight", "but the model needs [3, "},
                 {shallow_model(tk, gpt2), "*", "block.0.extra.weight has no counterpart"},
                 {shallow_model(tk, gpt2), "tokens.*|absent", "matches no parameter"},
                 {tk_gpt(tk, adapted), "*.lora_a", "none of the chosen parameters"}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        const tiny_values before = tiny_weights(cases[i].model->params);
        tk_hf_load_some(cases[i].model, gpt2, cases[i].pattern);
        CHECK_ERROR(tk, cases[i].cause);
        CHECKF(tiny_weights_are(cases[i].model->params, &before), "case %d", i);
    }
    tk_close(tk);
}

static void load_from_a_checkpoint(tk_context *tk, void *user) {
    const char *saves = user;
    tk_model *whole = tk_gpt(tk, tk_hf_config(tk, gpt2));
    tk_hf_load(whole, gpt2);
    tk_save(tk_saver_open(tk, (tk_saver_desc){.folder = saves}), (tk_run){.model = whole});
    const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, saves);
    tk_model *fresh = shallow_model(tk, gpt2);
    tk_model *model = shallow_model(tk, gpt2);
    if (!CHECK_OK(tk)) return;
    if (tk_world_of(tk).size == 1) {
        tk_checkpoint_load_some(checkpoint, model->params, "tokens.*|block.*");
        CHECK_ERROR(tk, "this model has block.0.extra.weight, but the checkpoint does not");
        tk_checkpoint_load_some(tk_checkpoint_peek(tk, saves), model->params, "tokens.*");
        CHECK_ERROR(tk, "have not been checked");
        tk_checkpoint_load_some(NULL, model->params, "tokens.*");
        CHECK_ERROR(tk, "there is no checkpoint");
        tk_checkpoint_load_some(checkpoint, tk_gpt(tk, tiny_gpt(1))->params, "tokens.*");
        CHECK_ERROR(tk, "but this model's is [11, 16]");
    }
    tk_checkpoint_load_some(checkpoint, model->params, "*.qkv.*|norm.*");
    check_mix(model, "*.qkv.*|norm.*", whole, fresh);
    CHECK_OK(tk);
}

TEST(some_weights_are_loaded_from_the_checkpoint_of_another_model) {
    tk_context_desc desc = {.threads = 1};
    CHECK(tk_run_ranks(desc, load_from_a_checkpoint, (void *)test_path("one")) == 0);
    desc.ranks.count = 4;
    desc.layout = (tk_layout){.tensor = 2, .zero_stage = 1};
    CHECK(tk_run_ranks(desc, load_from_a_checkpoint, (void *)test_path("four")) == 0);
}

static void load_the_trunk(tk_context *tk) { tk_hf_load_some(shallow_model(tk, gpt2), gpt2, NULL); }

TEST(loading_some_weights_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, load_the_trunk);
}
