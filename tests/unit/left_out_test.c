/* Checkpoints that leave their frozen weights to a base model. */
#include "adapters.h"
#include "store/hf_export.h"
#include "store/hf_import.h"
#include "store/saver.h"

static const tk_hf_desc plainly = {0};

static tk_gpt_desc adapted(tk_context *tk, tk_family family) {
    tk_gpt_desc gpt = tiny_adapted(tk, family, NULL);
    gpt.layers = 1;
    gpt.lora.trained = "norm.*";
    return gpt;
}

/* A model whose own initial weights are not the base's. */
static tk_model *blank_model(tk_context *tk, tk_family family) {
    tk_gpt_desc gpt = adapted(tk, family);
    gpt.init_deviation = 0.1;
    return tk_gpt(tk, gpt);
}

static tk_model *model_on_new_base(tk_context *tk, tk_family family) {
    tk_hf_save(tk_gpt(tk, adapted(tk, family)), test_path("base"), plainly);
    tk_model *model = blank_model(tk, family);
    tk_hf_load(model, test_path("base"));
    tiny_scramble_trained(model, 1);
    return model;
}

static tk_checkpoint *saved(tk_context *tk, tk_model *model, const char *folder, const char *base) {
    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){.folder = test_path(folder), .background = true});
    tk_save(saver, (tk_run){.model = model, .base = base ? test_path(base) : NULL});
    tk_saver_wait(saver);
    tk_saver_free(saver);
    return tk_checkpoint_open(tk, test_path(folder));
}

static bool holds_weights_of(tk_context *tk, const tk_checkpoint *checkpoint, const char *tensor) {
    char path[4096];
    snprintf(path, sizeof path, "%s/rank-00000.safetensors", tk_checkpoint_info_of(checkpoint).path);
    tki_safetensors file;
    const bool found = tki_safetensors_open(&tk->env, &file, path) && tki_safetensors_find(&file, tensor);
    tki_safetensors_close(&tk->env, &file);
    return found;
}

static bool resumes_as(tk_context *tk, const tk_checkpoint *checkpoint, tk_model *model, tk_family family) {
    tk_model *resumed = blank_model(tk, family);
    tk_resume(checkpoint, (tk_run){.model = resumed});
    const tiny_values want = tiny_weights(tk_params_of(model));
    return CHECK_OK(tk) && tiny_weights_are(tk_params_of(resumed), &want);
}

TEST(frozen_weights_come_back_from_the_base_bit_for_bit) {
    static const tk_family families[] = {TK_GPT2, TK_GPT_NEOX, TK_GEMMA3, TK_MIXTRAL};
    for (int i = 0; i < TKI_COUNT(families); i++) {
        tk_context *tk = tiny_open(i % 2 ? TK_BF16 : TK_F32);
        tk_model *model = model_on_new_base(tk, families[i]);
        const tk_checkpoint *checkpoint = saved(tk, model, "saves", "base");
        CHECK(!holds_weights_of(tk, checkpoint, "weights/block.0.qkv.weight"));
        CHECK(holds_weights_of(tk, checkpoint, "weights/norm.weight"));
        CHECK(resumes_as(tk, checkpoint, model, families[i]));
        tk_close(tk);
    }
}

TEST(a_checkpoint_keeps_whatever_the_base_might_not_give_back) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = model_on_new_base(tk, TK_LLAMA);
    CHECK(!tk_checkpoint_info_of(saved(tk, model, "unasked", NULL)).base);
    CHECK(!tk_checkpoint_info_of(saved(tk, blank_model(tk, TK_LLAMA), "never-loaded", "base")).base);
    CHECK(!tk_checkpoint_info_of(saved(tk, model, "missing", "elsewhere")).base);

    tk_write_weights(tk_params_of(model), "block.0.out.weight", 5, 1, &(float){2});
    const tk_checkpoint *edited = saved(tk, model, "edited", "base");
    CHECK(tk_checkpoint_info_of(edited).base && holds_weights_of(tk, edited, "weights/block.0.out.weight"));
    CHECK(resumes_as(tk, edited, model, TK_LLAMA));

    tk_hf_save(model, test_path("base"), plainly);
    const tk_checkpoint *replaced = saved(tk, model, "replaced", "base");
    CHECK(!tk_checkpoint_info_of(replaced).base && resumes_as(tk, replaced, model, TK_LLAMA));
    tk_close(tk);
}

TEST(a_base_that_has_moved_or_changed_is_an_error_until_it_is_named) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = model_on_new_base(tk, TK_LLAMA);
    const tk_checkpoint *checkpoint = saved(tk, model, "saves", "base");
    CHECK(rename(test_path("base"), test_path("moved")) == 0);
    tk_model *resumed = blank_model(tk, TK_LLAMA);
    const tiny_values before = tiny_weights(tk_params_of(resumed));
    tk_resume(checkpoint, (tk_run){.model = resumed});
    CHECK(tk_error_code(tk) == TK_ERROR_BASE);
    CHECK_ERROR(tk, test_path("base"), "no such folder");

    tk_model *other = tk_gpt(tk, adapted(tk, TK_LLAMA));
    tk_write_weights(tk_params_of(other), "block.0.up.weight", 700, 1, &(float){2});
    tk_hf_save(other, test_path("base"), plainly);
    tk_resume(checkpoint, (tk_run){.model = resumed});
    CHECK_ERROR(tk, "other values for block.0.up.weight");
    tk_checkpoint_load_some(checkpoint, tk_params_of(resumed), "block.0.up.*");
    CHECK_ERROR(tk, "leaves block.0.up.weight to the base");
    CHECK(tiny_weights_are(tk_params_of(resumed), &before));

    tk_checkpoint_load_some(checkpoint, tk_params_of(resumed), "*.lora_?");
    tk_resume(checkpoint, (tk_run){.model = resumed, .base = test_path("moved")});
    const tiny_values want = tiny_weights(tk_params_of(model));
    CHECK(tiny_weights_are(tk_params_of(resumed), &want));
    CHECK(!holds_weights_of(tk, saved(tk, resumed, "later", "moved"), "weights/tokens.weight"));
    CHECK_OK(tk);
    tk_close(tk);
}

static void resume_from_base(tk_context *tk) {
    tk_resume(tk_checkpoint_open(tk, test_path("saves")), (tk_run){.model = blank_model(tk, TK_LLAMA)});
}

TEST(loading_a_base_survives_each_failed_allocation) {
    tk_context *tk = tiny_open(TK_F32);
    saved(tk, model_on_new_base(tk, TK_LLAMA), "saves", "base");
    tk_close(tk);
    test_each_allocation((tk_context_desc){.threads = 1}, resume_from_base);
}
