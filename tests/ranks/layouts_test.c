/* What is special to pipelines, context and expert groups, and offload. */
#include "device/shapes.h"
#include "ranks/ranks.h"
#include "unit/models.h"

#include <math.h>

static tk_optimizer *adamw_for(tk_model *model) {
    return tk_adam(tk_params_of(model), (tk_adam_desc){0.9, 0.95, 1e-2, 0.5, false});
}

static void take_steps(tk_model *model, tk_optimizer *adamw, int steps, int64_t samples) {
    tiny_rows rows;
    for (int step = 0; step < steps; step++) {
        tk_batch batch = tiny_batch(&rows, (uint64_t)step, samples, 12);
        batch.micro_batch = 1;
        tk_forward_backward(model, batch);
        tk_step(adamw, (tk_step_desc){.lr = 0.05, .clip = 0.3});
    }
}

static tiny_values weights_alone(tk_gpt_desc gpt, int steps, int64_t samples) {
    tk_context *tk = tk_open((tk_context_desc){.seed = 1, .threads = 1, .ranks.count = 1});
    tk_model *model = tk_gpt(tk, gpt);
    take_steps(model, adamw_for(model), steps, samples);
    const tiny_values weights = tiny_weights(tk_params_of(model));
    CHECK(tk_close(tk) == 0);
    return weights;
}

static void compare_tied_copies(tk_context *tk, void *user) {
    tk_model *model = tk_gpt(tk, tiny_gpt(2));
    take_steps(model, adamw_for(model), 3, 6);
    const tki_param *tokens = tki_params_find(tk_params_of(model), "tokens.weight");
    float own[TINY_VOCAB * TINY_WIDTH] = {0};
    tki_download(tk->device, own, tokens->weights.data, tokens->count * (int64_t)sizeof(float));
    const char *both = tki_gather(&tk->mesh, TK_GROUP_PIPELINE, own, sizeof own);
    CHECK(both && own[0] != 0 && memcmp(both, both + sizeof own, sizeof own) == 0);
    const tiny_values weights = tiny_weights(tk_params_of(model));
    CHECK_NEAR(tiny_distance(&weights, user), 0, 1e-5);
}

TEST(tied_embeddings_on_two_stages_keep_the_same_bits) {
    static tiny_values alone;
    alone = weights_alone(tiny_gpt(2), 3, 6);
    tk_context_desc desc = {.seed = 1, .layout = {.pipeline = 2, .zero_stage = 3}};
    on_ranks(4, desc, compare_tied_copies, &alone);
}

static tk_tensor two_experts(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    const tk_tensor x = tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = 1});
    const tk_experts_desc experts = {.mixture = {2, 1}, .width = 1, .hidden = 1};
    return tk_head(tk, "head", tk_experts(tk, "mix", x, experts), inputs.targets, (tk_head_desc){0});
}

static void measure_experts(tk_context *tk, void *user) {
    (void)user;
    tk_params *params = tk_params_of(tiny_model(tk, two_experts, NULL));
    tki_params_need_gradients(params);
    const tki_param *up = tki_params_find(params, "mix.up.weight");
    for (int64_t e = 0; e < 2; e++) {
        const tk_range run = tki_find_in_slice(up, e);
        if (run.first >= 0) tki_upload(tk->device, up->gradients + run.first, &(float){3 + (float)e}, sizeof(float));
    }
    CHECK(tk_measure_gradients(params, 2).norm == 5 && up->count == 2 / tk_place_in(tk, TK_GROUP_EXPERT).size);
}

TEST(experts_with_norms_3_and_4_make_5) {
    on_ranks(2, (tk_context_desc){0}, measure_experts, NULL);
    on_ranks(2, (tk_context_desc){.layout.expert = 2}, measure_experts, NULL);
    on_ranks(4, (tk_context_desc){.layout.expert = 2}, measure_experts, NULL);
}

static void carry(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    const tk_layer layer = {
        .width = TINY_WIDTH, .heads = 2, .head_size = 8, .bidirectional = true, .window = 5, .attention_dropout = 0.2};
    const tk_tensor seen =
        tk_attention(tk, "attn", tk_qkv_project(tk, "qkv", tk_add(tk, in[0], in[1]), &layer), &layer);
    out[0] = tk_add(tk, seen, tk_embedding(tk, "/tokens", in[2], (tk_embedding_desc){.width = TINY_WIDTH}));
}

/* Each block takes a stream, a memory and the ids, and the model itself adds the residual. With args, the memory skips
 * the blocks instead. */
static tk_tensor with_a_memory(tk_context *tk, tk_inputs inputs, const void *args) {
    static const char *const names[] = {"a", "b", "c"};
    const tk_embedding_desc table = {.width = TINY_WIDTH, .init = tk_normal(0, 1)};
    tk_tensor in[3] = {tk_embedding(tk, "tokens", inputs.tokens, table), {0}, inputs.tokens};
    const tk_tensor memory = tk_add_positions(tk, "positions", in[0]);
    for (int i = 0; i < TKI_COUNT(names); i++) {
        tk_tensor out;
        in[1] = args ? in[0] : memory;
        tk_block(tk, names[i], (tk_block_desc){carry, in, 3, &out, 1, NULL, 0});
        in[0] = tk_add(tk, in[0], out);
    }
    return tk_head(tk, "head", tk_add(tk, in[0], memory), inputs.targets, (tk_head_desc){.tied_to = "tokens"});
}

static void train_with_a_memory(tk_context *tk, void *user) {
    tiny_values *alone = user;
    tk_model *model = tiny_model(tk, with_a_memory, NULL);
    take_steps(model, adamw_for(model), 2, 3);
    const tiny_values weights = tiny_weights(tk_params_of(model));
    if (tk_world_of(tk).size == 1) *alone = weights;
    CHECK_NEAR(tiny_distance(&weights, alone), 0, 1e-5);
}

TEST(a_model_of_ones_own_passes_its_blocks_inputs_from_stage_to_stage) {
    static tiny_values alone;
    CHECK(tk_run_ranks((tk_context_desc){.threads = 1, .ranks.count = 1}, train_with_a_memory, &alone) == 0);
    on_ranks(6, (tk_context_desc){.layout = {.pipeline = 3, .context = 2, .offload_activations = true}},
             train_with_a_memory, &alone);
}

static tk_tensor reads_a_tensor(tk_context *tk, tk_inputs inputs, const void *args) {
    const tk_tensor losses = two_experts(tk, inputs, args);
    tk_read(tk, losses, 0, 1, &(float){0});
    return losses;
}

static tk_context *imagined(int ranks, tk_layout layout) {
    return tk_open((tk_context_desc){.backend = tk_shapes_only(), .ranks.count = ranks, .layout = layout});
}

TEST(what_a_layout_cannot_do_is_refused_with_its_reason) {
    tiny_rows rows;
    tk_context *tk = imagined(3, (tk_layout){.pipeline = 3});
    CHECK(!tiny_model(tk, with_a_memory, "skipping"));
    CHECK_ERROR(tk, "add: a tensor is from an earlier stage");
    tk_close(tk);
    tk_model *model = tk_gpt(tk = imagined(2, (tk_layout){.pipeline = 2}), tiny_gpt(2));
    tk_record(tk, (tk_tape_desc){0});
    tk_forward(model, tiny_inputs(tk, tiny_batch(&rows, 0, 1, 4)));
    CHECK_ERROR(tk, "a pipeline is trained by tk_forward_backward");
    tk_close(tk);
    CHECK(!tiny_model(tk = imagined(2, (tk_layout){.context = 2}), reads_a_tensor, NULL));
    CHECK_ERROR(tk, "tk_read cannot be called in a model whose positions");
    tk_close(tk);
    CHECK(!tiny_model(tk = imagined(2, (tk_layout){.pipeline = 2}), reads_a_tensor, NULL));
    CHECK_ERROR(tk, "tk_read cannot be called between a pipeline's blocks");
    tk_close(tk);
    CHECK(!tiny_model(tk = imagined(4, (tk_layout){.expert = 4}), two_experts, NULL));
    CHECK_ERROR(tk, "the expert degree, 4, does not divide 2 experts");
    tk_close(tk);
}

/* The balanced router sends a token by its place in the micro-batch, so dealing shows; and every token still counts. */
static void route_by_place(tk_context *tk, void *user) {
    tiny_rows rows;
    tk_gpt_desc gpt = tiny_family(TK_MIXTRAL, 1);
    gpt.mixture = (tk_mixture){4, 1, TK_ROUTER_BALANCED, 0, 0.1};
    tk_model *model = tk_gpt(tk, gpt);
    double results[2] = {tk_forward_backward(model, tiny_batch(&rows, 3, 4, 7)), tk_loss_term_at(model, 0).value};
    tk_context *alone = tk_open((tk_context_desc){.threads = 1, .ranks.count = 1});
    tk_batch batch = tiny_batch(&rows, 3, 4, 7);
    batch.micro_batch = 2;
    const double loss = tk_forward_backward(model = tk_gpt(alone, gpt), batch);
    CHECK((fabs(results[0] / loss - 1) > 1e-4) == *(const bool *)user);
    CHECK_NEAR(results[1] / tk_loss_term_at(model, 0).value, 1, 1e-5);
    tk_close(alone);
}

TEST(shuffled_tokens_are_routed_on_other_ranks) {
    for (int i = 0; i < 2; i++)
        on_ranks(2, (tk_context_desc){.layout = {.expert = 2, .shuffle_tokens = i}}, route_by_place, &(bool){i});
}

typedef struct fp8_run {
    tk_gpt_desc gpt;
    tiny_values gradients;
} fp8_run;

static void compare_fp8(tk_context *tk, void *user) {
    const fp8_run *alone = user;
    const tiny_values gradients = tiny_train_in_fp8(tk, alone->gpt, 8, 1);
    CHECK_NEAR(tiny_distance(&gradients, &alone->gradients), 0, 1e-5);
}

/* A rank with scales of its own would round otherwise, and be off by several percent. */
TEST(ranks_agree_on_the_scales_of_fp8) {
    static fp8_run alone;
    static const tk_layout layouts[] = {{.tensor = 2, .sequence_parallel = true, .zero_stage = 3},
                                        {.pipeline = 2, .context = 2, .offload_activations = true},
                                        {.tensor = 2, .expert = 2}};
    for (int i = 0; i < TKI_COUNT(layouts); i++) {
        alone.gpt = tiny_gpt_for_fp8(layouts[i].expert ? TK_MIXTRAL : TK_GPT2);
        alone.gradients =
            tiny_fp8_gradients(tk_open((tk_context_desc){.seed = 1, .threads = 1, .ranks.count = 1}), alone.gpt, 8, 0);
        on_ranks(4, (tk_context_desc){.seed = 1, .layout = layouts[i]}, compare_fp8, &alone);
    }
}
