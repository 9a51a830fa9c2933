/* Low-rank adapters. tests/reference compares their training with PyTorch's. */
#include "adapters.h"
#include "model/lora.h"
#include "store/hf_export.h"
#include "store/hf_import.h"
#include "store/saver.h"

static const int32_t tokens[] = {1, 5, 2, 7, 3};

TEST(adapters_start_as_nothing_train_alone_and_are_merged_on_export) {
    static const tk_family families[] = {TK_GPT2, TK_GPT_NEOX, TK_LLAMA};
    for (int i = 0; i < TKI_COUNT(families); i++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tiny_family(families[i], 2);
        tk_model *plain = tk_gpt(tk, gpt);
        gpt.lora = (tk_lora){.rank = 3, .alpha = 5, .dropout = 0.1};
        tk_run run = {.model = tk_gpt(tk, gpt)};
        const tiny_values before = tiny_logits(tk, plain, tokens, 1, 5),
                          fresh = tiny_logits(tk, run.model, tokens, 1, 5);
        CHECK(tiny_distance(&fresh, &before) < 1e-6);
        run.optimizer = tk_adam(tk_params_of(run.model), tk_adamw_defaults());
        tiny_rows rows;
        for (uint64_t step = 0; step < 3; step++) {
            tk_forward_backward(run.model, tiny_batch(&rows, step, 2, 6));
            tk_step(run.optimizer, (tk_step_desc){.lr = 0.05});
        }
        const tiny_values trained = tiny_logits(tk, run.model, tokens, 1, 5);
        CHECK(tiny_distance(&trained, &before) > 0.05);

        tk_hf_save(plain, test_path("base"), (tk_hf_desc){0});
        tk_hf_load(run.model, test_path("base")); /* which changes nothing, unless a frozen weight has moved */
        const tiny_values reloaded = tiny_logits(tk, run.model, tokens, 1, 5);
        CHECK(tiny_same(&reloaded, &trained));
        tk_hf_save(run.model, test_path("merged"), (tk_hf_desc){0});
        tk_hf_load(plain, test_path("merged"));
        const tiny_values merged = tiny_logits(tk, plain, tokens, 1, 5);
        CHECKF(tiny_distance(&merged, &trained) < 1e-5, "family %d: %g", i, tiny_distance(&merged, &trained));

        tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){.folder = test_path("saves")});
        tk_save(saver, run);
        const tk_checkpoint *saved = tk_checkpoint_open(tk, test_path("saves"));
        run = (tk_run){.model = tk_gpt(tk, tk_checkpoint_info_of(saved).gpt)};
        tk_resume(saved, run);
        const tiny_values resumed = tiny_logits(tk, run.model, tokens, 1, 5);
        CHECK(tiny_same(&resumed, &trained));
        gpt.lora.alpha = 6;
        tk_resume(saved, (tk_run){.model = tk_gpt(tk, gpt)}), CHECK_ERROR(tk, "lora.alpha 5", "has 6");
        tk_close(tk);
    }
}

static tk_shape shape_of_param(tk_model *model, const char *name) {
    return tki_params_find(tk_params_of(model), name)->info.shape;
}

/* With an adapter's term in the wrong rows, or its gradient in the wrong place, the merged model would differ. */
TEST(adapters_on_parts_have_the_function_and_the_gradients_of_the_merged_weights) {
    enum { RANK = 3, Q = 24, KV = 12 };
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_adapted(tk, TK_MISTRAL, "q_proj|v_proj|block.0.up|block.1.up.up");
    tk_model *model = tk_gpt(tk, gpt);
    CHECK(tki_same_shape(shape_of_param(model, "block.0.qkv.lora_a"), tki_shape_2d(RANK + RANK, TINY_WIDTH)));
    CHECK(tki_same_shape(shape_of_param(model, "block.0.qkv.lora_b"), tki_shape_2d(Q + KV, RANK)));
    tiny_scramble_trained(model, 1);
    tk_hf_save(model, test_path("merged"), (tk_hf_desc){0});
    gpt.lora = (tk_lora){0};
    tk_model *merged = tk_gpt(tk, gpt);
    tk_hf_load(merged, test_path("merged"));
    tiny_rows rows;
    const tk_batch batch = tiny_ragged_batch(&rows, 1, 3, 7);
    const double loss = tk_forward_backward(merged, batch);
    CHECK_NEAR(tk_forward_backward(model, batch), loss, 1e-5);

    /* For v's rows dw of the merged weight's gradient, da = scale b^T dw, and db = scale dw a^T. */
    float dw[KV * TINY_WIDTH], a[RANK * TINY_WIDTH], b[KV * RANK];
    tk_read_gradients(tk_params_of(merged), "block.0.qkv.weight", (int64_t)(Q + KV) * TINY_WIDTH, TKI_COUNT(dw), dw);
    tk_read_weights(tk_params_of(model), "block.0.qkv.lora_a", TKI_COUNT(a), TKI_COUNT(a), a);
    tk_read_weights(tk_params_of(model), "block.0.qkv.lora_b", (int64_t)Q * RANK, TKI_COUNT(b), b);
    tiny_values want = {.count = TKI_COUNT(a) + TKI_COUNT(b)};
    tiny_values got = want;
    for (int row = 0; row < KV; row++)
        for (int r = 0; r < RANK; r++)
            for (int c = 0; c < TINY_WIDTH; c++) {
                const float scaled = dw[row * TINY_WIDTH + c] * 5 / RANK;
                want.at[r * TINY_WIDTH + c] += b[row * RANK + r] * scaled;
                want.at[TKI_COUNT(a) + row * RANK + r] += scaled * a[r * TINY_WIDTH + c];
            }
    tk_read_gradients(tk_params_of(model), "block.0.qkv.lora_a", TKI_COUNT(a), TKI_COUNT(a), got.at);
    tk_read_gradients(tk_params_of(model), "block.0.qkv.lora_b", (int64_t)Q * RANK, TKI_COUNT(b),
                      got.at + TKI_COUNT(a));
    CHECKF(tiny_distance(&got, &want) < 1e-5, "%g", tiny_distance(&got, &want));
    CHECK_OK(tk);
    tk_close(tk);
}

TEST(adapters_resume_only_on_the_parts_that_they_were_trained_on) {
    tk_context *tk = tiny_open(TK_F32);
    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){.folder = test_path("saves")});
    tk_save(saver, (tk_run){.model = tk_gpt(tk, tiny_adapted(tk, TK_LLAMA, "q_proj|v_proj"))});
    const tk_checkpoint *saved = tk_checkpoint_open(tk, test_path("saves"));
    tk_resume(saved, (tk_run){.model = tk_gpt(tk, tiny_adapted(tk, TK_LLAMA, "*.v|*.q"))});
    CHECK_OK(tk);
    tk_resume(saved, (tk_run){.model = tk_gpt(tk, tiny_adapted(tk, TK_LLAMA, "q_proj|k_proj"))});
    CHECK_ERROR(tk, "only this model has an adapter on block.0.qkv.k");
    tk_close(tk);
}

static tk_tensor one_linear(tk_context *tk, tk_inputs in, const void *args) {
    const tk_tensor x = tk_embedding(tk, "tokens", in.tokens, (tk_embedding_desc){.width = *(const int *)args});
    return tk_head(tk, "head", tk_linear(tk, "mix", x, (tk_linear_desc){.width = 4}), in.targets, (tk_head_desc){0});
}

static tk_tensor one_output(tk_context *tk, tk_inputs in, const void *args) {
    (void)args;
    const tk_tensor x = tk_embedding(tk, "tokens", in.tokens, (tk_embedding_desc){.width = 2});
    return tk_linear(tk, "mix", x, (tk_linear_desc){.width = 1});
}

/* The base gives 1 + 2^-8, which is halfway between two bf16 numbers and by itself would round down to 1. */
TEST(a_small_adapter_is_added_before_the_base_is_rounded) {
    tk_context *tk = tiny_open(TK_BF16);
    tk_model *model = tk_model_new(tk, (tk_model_desc){one_output, .vocab = 2, .context = 1, .lora = {.rank = 1}});
    tk_params *params = tk_params_of(model);
    tk_write_weights(params, "tokens.weight", 2, 2, (const float[]){1, 1});
    tk_write_weights(params, "mix.weight", 0, 2, (const float[]){1, 0x1p-8F});
    tk_write_weights(params, "mix.lora_a", 0, 2, (const float[]){1, 0});
    tk_write_weights(params, "mix.lora_b", 0, 1, (const float[]){0x1p-12F});
    CHECK(tiny_logits(tk, model, tokens, 1, 1).at[0] == 1 + 0x1p-7F);
    CHECK_OK(tk);
    tk_close(tk);
}

TEST(a_model_of_ones_own_resumes_only_with_its_alpha) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model_desc desc = {one_linear, &(int){4}, .vocab = 5, .context = 2, .lora = {.rank = 2, .alpha = 3}};
    tk_save(tk_saver_open(tk, (tk_saver_desc){.folder = test_path("saves")}),
            (tk_run){tk_model_new(tk, desc), .step = 7});
    const tk_checkpoint *saved = tk_checkpoint_open(tk, test_path("saves"));
    CHECK(tk_resume(saved, (tk_run){.model = tk_model_new(tk, desc)}) == 7);
    desc.lora.alpha = 32;
    tk_resume(saved, (tk_run){.model = tk_model_new(tk, desc)}), CHECK_ERROR(tk, "lora.alpha 3", "has 32");
    tk_close(tk);
}

TEST(only_adapters_and_chosen_parameters_cost_gradients_and_moments) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt(2);
    char layers[] = "*.1.qkv|block.0.down";
    gpt.lora = (tk_lora){.rank = 2, .layers = layers, .trained = "norm.weight"};
    tk_model *model = tk_gpt(tk, gpt);
    layers[0] = 0;
    tk_adam(tk_params_of(model), tk_adamw_defaults());
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 1, 2, 6));
    int64_t trained = 0;
    tk_param_info param;
    for (int64_t i = 0; (param = tk_param_at(tk_params_of(model), i)).name; i++)
        trained += param.frozen ? 0 : param.count;
    CHECK(trained == 2 * (16 + 48) + 2 * (64 + 16) + 16);
    CHECK(tk_memory_of(tk, TK_MEMORY_GRADIENTS).now == 5 * tki_flat_size(1) * 4);
    CHECK(tk_memory_of(tk, TK_MEMORY_OPTIMIZER).now < 11 * tki_flat_size(1) * 4 + 1024);
    CHECK_OK(tk);
    gpt.lora = (tk_lora){2, .layers = "*.qkv|*.q_proj"}, tk_gpt(tk, gpt),
    CHECK_ERROR(tk, "q_proj", "matches no linear");
    gpt.lora = (tk_lora){2, .trained = "ln_f.*"}, tk_gpt(tk, gpt), CHECK_ERROR(tk, "ln_f.*", "matches no parameter");
    gpt.lora = (tk_lora){.rank = -1}, tk_gpt(tk, gpt), CHECK_ERROR(tk, "positive rank");
    tk_close(tk);
}

static void export_with_adapters(tk_context *tk) {
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.lora = (tk_lora){2, .layers = "*.up"};
    float row[TINY_WIDTH];
    tk_model *model = tk_gpt(tk, gpt);
    if (model) tki_read_merged(model, "block.0.up.weight", 3, TINY_WIDTH, row);
}

TEST(adapters_survive_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, export_with_adapters);
}
