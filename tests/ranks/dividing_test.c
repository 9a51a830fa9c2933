/* Unusual models whose results must not depend on how their batch is divided. */
#include "data/loader.h"
#include "device/shapes.h"
#include "model/feed.h"
#include "model/frozen.h"
#include "model/generate.h"
#include "ops/arrange.h"
#include "ops/objective.h"
#include "ops/per_sample.h"
#include "ranks/scenario.h"

enum { SAMPLES = 3, LENGTH = 4 };
static const int64_t lengths[SAMPLES] = {4, 2, 2};
static const int32_t tokens[SAMPLES * LENGTH] = {1, 2, 3, 4, 5, 6, 0, 0, 7, 8, 0, 0};
static const float series[SAMPLES * LENGTH] = {1, 2, 3, 4, 5, 6, 0, 0, 7, 8, 0, 0};
static const tk_batch_input series_input = {.name = "x", .values = series};

static tk_batch series_batch(int64_t micro_batch) {
    return (tk_batch){.samples = SAMPLES,
                      .length = LENGTH,
                      .lengths = lengths,
                      .micro_batch = micro_batch,
                      .inputs = &series_input,
                      .input_count = 1};
}

static tk_tensor run_block(tk_context *tk, const char *name, tk_block_fn run, tk_tensor x) {
    tk_tensor y = {0};
    tk_block(tk, name, (tk_block_desc){run, &x, x.id ? 1 : 0, &y, .output_count = 1});
    return y;
}

static void read_and_project(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)in;
    (void)args;
    out[0] = tk_linear(tk, "linear", tk_input(tk, "x", (tk_input_desc){0}), (tk_linear_desc){.width = 4});
}

static void project(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    out[0] = tk_linear(tk, "linear", in[0], (tk_linear_desc){.width = 1});
}

static void pool(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    out[0] = tk_per_sample(tk, in[0], TK_SAMPLE_MEAN);
}

typedef enum series_kind { RELATIVE_ERROR, POOLED_FIRST, POOLED_LAST, SERIES_KINDS } series_kind;
static series_kind kind; /* It is set before any rank starts. */

static tk_tensor series_model(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)inputs;
    (void)args;
    const tk_tensor x = run_block(tk, "first", read_and_project, (tk_tensor){0});
    if (kind == POOLED_FIRST)
        return tk_sample_loss(tk, run_block(tk, "third", project, run_block(tk, "second", pool, x)));
    const tk_tensor y = run_block(tk, "second", project, x);
    if (kind == POOLED_LAST) return tk_sample_loss(tk, run_block(tk, "third", pool, y));
    const tk_tensor prediction = run_block(tk, "third", project, y);
    const tk_tensor error = tk_divide(tk, prediction, tk_input(tk, "x", (tk_input_desc){0}));
    return tk_loss(tk, tk_multiply(tk, error, error));
}

typedef struct outcome {
    double loss, norm;
} outcome;

static outcome train_once(tk_model *model, tk_batch batch) {
    outcome result = {tk_forward_backward(model, batch), 0};
    result.norm = tk_measure_gradients(tk_params_of(model), 2).norm;
    return result;
}

static outcome train_series(tk_context *tk, int64_t micro_batch) {
    const tk_model_desc desc = {series_model, .context = LENGTH, .init_deviation = 0.5};
    return train_once(tk_model_new(tk, desc), series_batch(micro_batch));
}

static void check_series(tk_context *tk, void *user) {
    const outcome *want = user;
    const outcome got = train_series(tk, 1);
    CHECKF(tk_ok(tk), "%s", tk_error(tk));
    CHECK_NEAR(got.loss / want->loss, 1, 1e-5);
    CHECK_NEAR(got.norm / want->norm, 1, 1e-5);
}

TEST(named_inputs_and_pooled_tensors_survive_padding_stand_ins_and_pipelines) {
    const tk_layout layouts[] = {{.tensor = 1}, {.context = 2}, {.pipeline = 2}, {.pipeline = 3}};
    for (kind = RELATIVE_ERROR; kind < SERIES_KINDS; kind++) {
        tk_context *tk = tiny_open(TK_F32);
        outcome want = train_series(tk, 0);
        CHECK(tk_close(tk) == 0);
        for (int i = 0; i < TKI_COUNT(layouts); i++)
            on_ranks(layouts[i].pipeline == 3 ? 3 : 2, (tk_context_desc){.seed = 1, .layout = layouts[i]}, check_series,
                     &want);
    }
}

static tk_data_record row_of_length(void *user, int64_t number) {
    (void)user;
    return (tk_data_record){.ids = tokens, .count = 2 + 3 * number};
}

static void sum_log_probs(tk_context *tk, float sums[2]) {
    const tk_dataset rows = {.read = row_of_length, .records = 2};
    const tk_loader_desc desc = {.batch = 2, .length = 8, .in_order = true, .datasets = &rows, .dataset_count = 1};
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_log_probs(model, tk_next(tk_load(tk, desc)), NULL, sums);
}

static void check_log_probs(tk_context *tk, void *user) {
    const float *want = user;
    float got[2] = {0};
    sum_log_probs(tk, got);
    for (int i = 0; i < 2; i++) CHECK_NEAR(got[i], want[i], 1e-5);
}

TEST(ranks_whose_loaded_rows_differ_in_length_get_all_log_probabilities) {
    float want[2] = {0};
    tk_context *tk = tiny_open(TK_F32);
    sum_log_probs(tk, want);
    CHECK(want[1] < want[0] && tk_close(tk) == 0);
    on_ranks(2, (tk_context_desc){.seed = 1}, check_log_probs, want);
}

static tk_gpt_desc with_head(tk_head_fn head, const void *user) {
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.head = head;
    gpt.user = user;
    return gpt;
}

static tk_tensor two_heads(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    (void)user;
    tk_add_head(tk, "tags", x, tk_input(tk, "tags", (tk_input_desc){.kind = TK_INPUT_TARGETS}), 1, (tk_head_desc){0});
    return tk_head(tk, "head", x, inputs.targets, standard);
}

TEST(an_added_head_trains_on_samples_that_have_no_other_target) {
    int32_t targets[SAMPLES * LENGTH];
    for (int i = 0; i < SAMPLES * LENGTH; i++) targets[i] = i < LENGTH ? 1 : TK_IGNORE;
    const tk_batch_input tags = {.name = "tags", .ids = tokens};
    tk_batch batch = {tokens, targets, SAMPLES, LENGTH, lengths, .inputs = &tags, .input_count = 1};
    tk_context *tk = tiny_open(TK_F32);
    const outcome whole = train_once(tk_gpt(tk, with_head(two_heads, NULL)), batch);
    batch.micro_batch = 1;
    CHECK_NEAR(train_once(tk_gpt(tk, with_head(two_heads, NULL)), batch).norm / whole.norm, 1, 1e-5);
    CHECK(tk_close(tk) == 0);
}

static tk_tensor scorer(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    (void)inputs;
    (void)standard;
    (void)user;
    const tk_tensor scores = tk_per_sample(tk, tk_linear(tk, "score", x, (tk_linear_desc){.width = 1}), TK_SAMPLE_LAST);
    tk_output(tk, "scores", scores);
    return tk_sample_loss(tk, scores);
}

static tk_tensor asks_scorer(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    tk_output(tk, "asked", tk_call_frozen(tk, *(tk_model *const *)user, inputs));
    return tk_head(tk, "head", x, inputs.targets, standard);
}

TEST(a_loss_on_samples_needs_no_targets_and_reaches_a_caller_unscaled) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, with_head(scorer, NULL));
    int32_t ignored[SAMPLES * LENGTH];
    for (int i = 0; i < SAMPLES * LENGTH; i++) ignored[i] = TK_IGNORE;
    float scores[SAMPLES] = {0}, asked[SAMPLES] = {0};
    tk_batch_output output = {"scores", scores, .per_sample = true};
    tk_batch batch = {tokens, ignored, SAMPLES, LENGTH, lengths, .outputs = &output, .output_count = 1};
    tk_score score = {0};
    tk_evaluate(model, batch, &score);
    CHECK_NEAR(score.loss, (scores[0] + scores[1] + scores[2]) / 3, 1e-6);

    output = (tk_batch_output){"asked", asked, .per_sample = true};
    batch.targets = tokens;
    tk_evaluate(tk_gpt(tk, with_head(asks_scorer, (const void *)&model)), batch, &score);
    for (int i = 0; i < SAMPLES; i++) CHECK(scores[i] != 0 && asked[i] == scores[i]);
    CHECK(tk_close(tk) == 0);
}

static tk_tensor last_only(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    (void)user;
    if (!inputs.targets.id) x = tk_slice(tk, x, 1, tk_shape_of(tk, x).size[1] - 1, 1);
    return tk_head(tk, "head", x, inputs.targets, standard);
}

TEST(what_a_model_does_only_in_generation_leaves_its_training_alone) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, with_head(last_only, NULL));
    int32_t text[4] = {1, 2};
    CHECK(tk_generate(model, (tk_generate_desc){text, 2, .count = 2}) == 2);
    tk_forward_backward(model,
                        (tk_batch){tokens, tokens, SAMPLES, LENGTH, lengths, .document_mask = true, .end_token = 2});
    CHECK(tk_close(tk) == 0);
}

static tk_tensor both_ways_if_long(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_layer own = *layer;
    own.bidirectional = tk_shape_of(tk, x).size[1] > LENGTH;
    return tk_gpt_block(tk, x, &own);
}

TEST(a_model_that_chooses_its_attention_by_its_length_is_not_packed) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt(1);
    const tk_batch batch = {tokens, tokens, SAMPLES, LENGTH, .lengths = lengths};
    const double causal = tk_forward_backward(tk_gpt(tk, gpt), batch);
    gpt.block = both_ways_if_long;
    CHECK_NEAR(tk_forward_backward(tk_gpt(tk, gpt), batch), causal, 1e-6);
    CHECK(tk_close(tk) == 0);
}

TEST(batches_with_fewer_targets_stay_in_the_memory_of_a_full_one) {
    enum { ROWS = 8, POSITIONS = 1024 };
    static int32_t ids[ROWS * POSITIONS], targets[ROWS * POSITIONS];
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .ranks.count = 1});
    tk_model *model = tk_gpt(tk, tk_gpt_preset(TK_GPT2, 2, 768, 12, 50257));
    tk_forward_backward(model, (tk_batch){ids, ids, ROWS, .length = POSITIONS});
    const double full = (double)tk_memory_of(tk, TK_MEMORY_TOTAL).peak;
    for (uint64_t step = 0; step < 60; step++) {
        const int64_t prompt = tiny_draw(step, 0, 1, POSITIONS - 1);
        for (int i = 0; i < ROWS * POSITIONS; i++) targets[i] = i % POSITIONS < prompt ? TK_IGNORE : 0;
        tk_forward_backward(model, (tk_batch){ids, targets, ROWS, .length = POSITIONS});
    }
    /* A copy of the rows that have a target may take one more region. */
    CHECK_NEAR((double)tk_memory_of(tk, TK_MEMORY_TOTAL).peak, full, 64 << 20);
    CHECK(tk_close(tk) == 0);
}
