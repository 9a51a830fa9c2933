/* Faults that other trainers have had on several ranks, with worked answers. */
#include "model/watch.h"
#include "ranks/ranks.h"
#include "unit/models.h"

#include <math.h>

static const struct {
    int ranks;
    tk_layout layout;
} layouts[] = {{2, {.tensor = 1}},
               {2, {.tensor = 2, .sequence_parallel = true}},
               {3, {.zero_stage = 1}},
               {4, {.zero_stage = 2, .shard_degree = 2}},
               {4, {.tensor = 2, .zero_stage = 3}}};

static void in_each_layout(void (*run)(tk_context *tk, void *user), void *user) {
    for (int i = 0; i < TKI_COUNT(layouts); i++)
        on_ranks(layouts[i].ranks, (tk_context_desc){.seed = 1, .layout = layouts[i].layout}, run, user);
}

static tk_context *open_alone(void) { return tk_open((tk_context_desc){.seed = 1, .threads = 1, .ranks.count = 1}); }

typedef struct batch_case {
    tiny_rows rows;
    tk_batch batch;
    double loss;
    tiny_values gradients;
} batch_case;

static void check_batch(tk_context *tk, void *user) {
    const batch_case *c = user;
    tk_model *model = tk_gpt(tk, tiny_gpt_without_dropout(1));
    CHECK_NEAR(tk_forward_backward(model, c->batch), c->loss, 1e-6);
    const tiny_values gradients = tiny_gradients(tk_params_of(model));
    CHECK_NEAR(tiny_distance(&gradients, &c->gradients), 0, 1e-6);
}

/* One process runs the first `kept` samples. */
static void compare_batch(batch_case *c, int64_t kept) {
    tk_context *tk = open_alone();
    tk_model *model = tk_gpt(tk, tiny_gpt_without_dropout(1));
    tk_batch shorter = c->batch;
    shorter.samples = kept;
    c->loss = tk_forward_backward(model, shorter), c->gradients = tiny_gradients(tk_params_of(model));
    CHECK(tk_close(tk) == 0);
    in_each_layout(check_batch, c);
}

TEST(ranks_weigh_3_and_29_targets_as_32) {
    batch_case c;
    c.batch = tiny_batch(&c.rows, 1, 2, 29);
    c.rows.lengths[0] = 3;
    compare_batch(&c, 2);
}

TEST(a_rank_with_every_label_masked_adds_nothing) {
    batch_case c;
    c.batch = tiny_batch(&c.rows, 1, 4, 6);
    for (int i = 2 * 6; i < 4 * 6; i++) c.rows.targets[i] = TK_IGNORE;
    compare_batch(&c, 2);
}

static void step_without_targets(tk_context *tk, void *user) {
    (void)user;
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_optimizer *adamw = tk_adam(tk_params_of(model), tk_adamw_defaults());
    const tiny_values before = tiny_weights(tk_params_of(model));
    tiny_rows rows;
    const tk_batch batch = tiny_batch(&rows, 1, 4, 6);
    for (int i = 0; i < 4 * 6; i++) rows.targets[i] = TK_IGNORE;
    CHECK(!tki_is_finite(tk_forward_backward(model, batch)));
    CHECK(tk_step(adamw, (tk_step_desc){.lr = 1}).skipped && tk_updates(adamw) == 0);
    CHECK(tiny_weights_are(tk_params_of(model), &before));
}

TEST(no_target_on_any_rank_skips_the_step) { in_each_layout(step_without_targets, NULL); }

static void fill_floats(tk_context *tk, float *to, int64_t count, float value) {
    for (int64_t i = 0; i < count; i++) tki_upload(tk->device, to + i, &value, sizeof value);
}

static void check_padded_vocabulary(tk_context *tk, void *user) {
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.vocab = 5, gpt.vocab_multiple = *(const int64_t *)user, gpt.tied = false;
    tk_model *model = tk_gpt(tk, gpt);
    if (!CHECK_OK(tk)) return;
    const tki_param *head = tki_params_find(model->params, "head.weight");
    fill_floats(tk, head->weights.data, head->stored, 100.0F / TINY_WIDTH);
    tiny_fill(model, "head.weight", 0);
    tiny_fill(model, "norm.weight", 0);
    tiny_fill(model, "norm.bias", 1);
    const int32_t ids[] = {0, 4, 2, 3};
    CHECK_NEAR(tk_forward_backward(model, (tk_batch){.tokens = ids, .targets = ids, .samples = 2, .length = 2}), log(5),
               1e-6);
    float gradients[128 * TINY_WIDTH];
    tki_download(tk->device, gradients, head->gradients, head->stored * (int64_t)sizeof(float));
    for (int64_t i = head->count; i < head->stored; i++) CHECK(gradients[i] == 0);
    CHECK(tiny_logits(tk, model, ids, 1, 4).count == 20);
}

TEST(padding_of_a_shared_vocabulary_stays_out_of_the_softmax) {
    for (int64_t multiple = 4; multiple <= 128; multiple *= 32)
        on_ranks(2, (tk_context_desc){.layout = {.tensor = 2}}, check_padded_vocabulary, &multiple);
}

static void measure_ones(tk_context *tk, void *user) {
    (void)user;
    /* Tokens and positions, four norm vectors, four linears with their biases, and the last norm. The head is tied. */
    const int64_t w = TINY_WIDTH, count = (TINY_VOCAB + TINY_CONTEXT) * w + 4 * w + 12 * w * w + 9 * w + 2 * w;
    tk_params *params = tk_params_of(tk_gpt(tk, tiny_gpt(1)));
    tk_adam(params, tk_adamw_defaults());
    if (!CHECK_OK(tk)) return;
    CHECK(tk_weight_count(params) == count && tk_measure_gradients(params, 2).zeros == count);
    fill_floats(tk, (float *)params->gradients->data, params->gradients->bytes / 4, 1);
    CHECK_NEAR(tk_measure_gradients(params, 1).norm, (double)count, 1e-3);
    CHECK_NEAR(tk_clip(params, 1, 2).norm, sqrt((double)count), 1e-6);
    CHECK_NEAR(tk_measure_gradients(params, INFINITY).norm, 1 / sqrt((double)count), 1e-7);
}

TEST(gradients_of_1_have_the_root_of_the_count_as_their_norm) { in_each_layout(measure_ones, NULL); }

static tk_tensor masks(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    const tk_tensor x =
        tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = 8, .init = tk_normal(1, 0)});
    const tk_linear_desc up = {.width = 8, .split = TK_COLUMNS, .dropout = 0.5, .init = tk_normal(1, 0)};
    return tk_head(tk, "head", tk_linear(tk, "dropped", tk_dropout(tk, "first", x, 0.5), up), inputs.targets,
                   (tk_head_desc){0});
}

static tk_array dropped(tk_context *tk) {
    tk_model *model = tiny_model(tk, masks, NULL);
    tiny_rows rows;
    tk_watch(model, "dropped", NULL, NULL);
    tk_forward_backward(model, tiny_batch(&rows, 1, 12, 5));
    return tk_fetch(model, "dropped", false);
}

static void compare_masks(tk_context *tk, void *user) {
    const tk_range share = tk_share_of(tk, 12);
    const tk_array own = dropped(tk), *all = user;
    CHECK(own.count == share.count * 40 &&
          memcmp(own.values, all->values + share.first * 40, (size_t)own.count * 4) == 0);
}

TEST(dropout_masks_are_the_same_bits_on_any_ranks) {
    tk_context *tk = open_alone();
    tk_array all = dropped(tk);
    if (CHECK_OK(tk) &&
        CHECK(memcmp((const void *)all.values, (const void *)(all.values + 40), 40 * sizeof(float)) != 0))
        in_each_layout(compare_masks, &all);
    tk_close(tk);
}

/* Tensor 2 x expert 2 x pipeline 2. Every segment has two elements, of which the second is 0. */
static void reduce_own_buffers(tk_context *tk, void *user) {
    (void)user;
    enum { STAGE = 1 << TK_GROUP_PIPELINE };
    const int stage = tk_place_in(tk, TK_GROUP_PIPELINE).rank, expert = tk_place_in(tk, TK_GROUP_EXPERT).rank;
    const tki_span *span = tki_take_zeros(tk->pool, 16, sizeof(float), TK_MEMORY_WEIGHTS);
    if (!CHECK_OK(tk)) return;
    float *w = (float *)span->data, *g = w + 8;
    const tk_segment segments[] = {
        {.name = "expert", .weights = w, .gradients = g, .count = 2, .split = STAGE | 1 << TK_GROUP_EXPERT},
        {.name = "matrix", .weights = w + 2, .gradients = g + 2, .count = 2, .split = STAGE | 1 << TK_GROUP_TENSOR},
        {.name = "gain", .weights = w + 4, .gradients = g + 4, .count = 2, .split = STAGE},
        {.name = "tied", .weights = w + 6, .gradients = g + 6, .count = 2, .split = STAGE, .duplicate = stage == 1}};
    tk_params *experts = tk_params_wrap(tk, segments, stage == 0), *all = tk_params_wrap(tk, segments, 4);
    const float values[8] = {3.0F + (float)expert, 0, 1, 0, 2, 0, 3, 0};
    tki_upload(tk->device, g, values, sizeof values);
    CHECK_NEAR(tk_measure_gradients(experts, 2).norm, 5, 1e-6);

    const double norm = sqrt(2 * 25 + 4 * 1 + 2 * 4 + 9);
    const tk_gradient_stats stats = tk_clip(all, 1, 2);
    CHECK_NEAR(stats.norm, norm, 1e-6);
    CHECK(stats.zeros == 4 + 4 + 2 + 1 && tk_weight_count(all) == 2 * stats.zeros && !stats.overflow);
    float tied = 0;
    tk_read_gradients(all, "tied", 0, 1, &tied);
    CHECK_NEAR(tied, 3 / norm, 1e-6);

    if (tk_world_of(tk).rank == 7) fill_floats(tk, g + 7, 1, tki_float_of(0x7F800000));
    CHECK(tk_step(tk_adam(all, tk_adamw_defaults()), (tk_step_desc){.lr = 1}).gradients.overflow);
    CHECK_OK(tk);
}

TEST(a_callers_buffers_count_each_element_once) {
    on_ranks(8, (tk_context_desc){.layout = {.tensor = 2, .expert = 2, .pipeline = 2}}, reduce_own_buffers, NULL);
}
