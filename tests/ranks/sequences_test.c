/* Samples of unequal length, and documents: packed passes against samples that run alone, and in every layout. */
#include "model/watch.h"
#include "ops/checker.h"
#include "ops/constants.h"
#include "ops/convolution.h"
#include "ops/reduction.h"
#include "ranks/scenario.h"

#include <math.h>

static scenario_result got, want;

/* ---- Models ---- */

static tk_tensor both_ways(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_layer changed = *layer;
    changed.bidirectional = true;
    return tk_gpt_block(tk, x, &changed);
}

static tk_tensor with_convolution(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_tensor taps = tk_param(tk, "taps", (tk_param_desc){.shape = {2, {TINY_WIDTH, 3}}});
    return tk_gpt_block(tk, tk_add(tk, x, tk_causal_convolution(tk, x, taps)), layer);
}

/* It reshapes by the shape that it is given, and drops out a tensor of four axes. Neither depends on the length. */
static tk_tensor by_heads(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_shape shape = tk_shape_of(tk, x);
    const tk_tensor heads = tk_reshape(tk, x, (tk_shape){4, {shape.size[0], shape.size[1], 2, -1}});
    return tk_gpt_block(tk, tk_reshape(tk, tk_dropout(tk, "drop", heads, layer->residual_dropout), shape), layer);
}

static bool sees_two_in_three(const void *user, int64_t head, int64_t query, int64_t key) {
    (void)user;
    return query == key || (head + query + key) % 3 > 0;
}

static tk_tensor with_mask(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_layer changed = *layer;
    changed.mask = layer->user;
    return tk_gpt_block(tk, x, &changed);
}

static const struct {
    tk_family family;
    tk_layer_fn block;
} kinds[] = {{TK_GPT2, NULL},       {TK_MIXTRAL, NULL},  {TK_LLAMA, both_ways},       {TK_MISTRAL, both_ways},
             {TK_LLAMA, with_mask}, {TK_GPT2, by_heads}, {TK_LLAMA, with_convolution}};

static int kind; /* The tests set it before any rank starts. */

static tk_model *model_of_kind(tk_context *tk, bool dropout) {
    tk_gpt_desc gpt = tiny_family(kinds[kind].family, 2);
    gpt.block = kinds[kind].block;
    gpt.mixture.aux_loss = 0; /* It looks at the whole micro-batch. */
    if (!dropout) {
        gpt.embedding_dropout = 0;
        gpt.attention_dropout = 0;
        gpt.residual_dropout = 0;
    }
    const tk_mask_desc mask = {.block = 2, .length = TINY_CONTEXT, .heads = gpt.heads, .sees = sees_two_in_three};
    if (gpt.block == with_mask) gpt.user = tk_mask_new(tk, mask);
    return tk_gpt(tk, gpt);
}

/* ---- Packing ---- */

static void packed(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tiny_rows rows;
    tk_model *model = model_of_kind(tk, true);
    tk_set_recompute(model, (tk_recompute){.group = micro_batch ? 1 : 0});
    scenario_train(model, scenario_batch(&rows, micro_batch), result);
}

static void one_by_one(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tiny_rows rows;
    (void)micro_batch;
    scenario_train(model_of_kind(tk, true), scenario_batch(&rows, 1), result);
}

/* A watch makes the pass a rectangle with padding. */
static void padded(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tiny_rows rows;
    tk_model *model = model_of_kind(tk, true);
    tk_watch(model, "block.0", NULL, NULL);
    scenario_train(model, scenario_batch(&rows, micro_batch), result);
    const tk_shape shape = tk_fetch(model, "block.0", false).shape;
    CHECK(shape.size[0] == 6 && shape.size[1] == 13);
}

static double flops_of(scenario_fn scenario) {
    tk_context *tk = tiny_open(TK_F32);
    scenario(tk, 0, &got);
    const double flops = tk->device->flops;
    CHECK(tk_close(tk) == 0);
    return flops;
}

TEST(a_packed_batch_has_the_results_and_the_work_of_its_samples_alone) {
    for (kind = 0; kind < TKI_COUNT(kinds); kind++) {
        scenario_alone(one_by_one, &want);
        scenario_alone(packed, &got);
        scenario_compare(&got, &want, 1e-5, "packed");
        scenario_alone(padded, &got);
        scenario_compare(&got, &want, 1e-5, "padded");
        /* The share that a mask hides is estimated at the longest length. */
        const double tolerance = kinds[kind].block == with_mask ? 0.01 : 0;
        CHECK_NEAR(flops_of(packed) / flops_of(one_by_one), 1, tolerance);
    }
}

TEST(packed_batches_are_alike_in_every_layout) {
    for (kind = 0; kind < TKI_COUNT(kinds); kind++) scenario_in_every_layout(packed);
}

/* The head's three products are all that a target adds. */
TEST(the_head_runs_only_on_rows_that_have_a_target) {
    double flops[2];
    for (int64_t targets = 1; targets <= 2; targets++) {
        tk_context *tk = tiny_open(TK_F32);
        tiny_rows rows;
        const tk_batch batch = tiny_batch(&rows, 0, 2, 9);
        for (int64_t i = targets; i < 18; i++) rows.targets[i] = TK_IGNORE;
        tk_forward_backward(tk_gpt(tk, tiny_gpt(1)), batch);
        flops[targets - 1] = tk->device->flops;
        CHECK(tk_close(tk) == 0);
    }
    CHECK(flops[1] - flops[0] == 3 * 2 * TINY_WIDTH * 16); /* The vocabulary is padded to 16. */
}

/* ---- Models that cannot be packed ---- */

static tk_tensor adds_the_mean(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    return tk_gpt_block(tk, tk_add(tk, x, tk_reduce(tk, x, 1, TK_MEAN)), layer);
}

static tk_tensor scales_by_its_length(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    return tk_gpt_block(tk, tk_scale(tk, x, (double)tk_shape_of(tk, x).size[1] / 10), layer);
}

static tk_tensor refuses_long_lines(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    if (tk_shape_of(tk, x).size[1] > layer->context) tk_fail(tk, "too long");
    return tk_gpt_block(tk, x, layer);
}

/* Discovery cannot see this, since it starts to mix later. */
static tk_tensor mixes_when_told(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    return *(const bool *)layer->user ? adds_the_mean(tk, x, layer) : tk_gpt_block(tk, x, layer);
}

TEST(a_model_that_mixes_positions_or_reads_its_length_gets_the_padded_batch) {
    static const tk_layer_fn blocks[] = {adds_the_mean, scales_by_its_length, refuses_long_lines, mixes_when_told};
    for (int i = 0; i < TKI_COUNT(blocks); i++) {
        for (int watched = 0; watched < 2; watched++) {
            tk_context *tk = tiny_open(TK_F32);
            bool mixes = false;
            tk_gpt_desc gpt = tiny_gpt(1);
            gpt.block = blocks[i];
            gpt.user = &mixes;
            tk_model *model = tk_gpt(tk, gpt);
            mixes = true;
            if (watched) tk_watch_finite(model, true);
            tiny_rows rows;
            scenario_train(model, scenario_batch(&rows, 0), watched ? &want : &got);
            CHECK(tk_close(tk) == 0);
        }
        CHECKF(got.loss == want.loss && tiny_same(&got.gradients, &want.gradients), "block %d", i);
    }
}

/* ---- Documents ---- */

enum { END = 4 };

/* Two full samples. There are documents of one token, at a sample's start and at its end. */
static tk_batch batch_of_documents(tiny_rows *rows, int64_t micro_batch) {
    static const int ends[] = {0, 7, 8, 22, 23 + 5, 23 + 21};
    tk_batch batch = tiny_batch(rows, 3, 2, 23);
    for (int i = 0; i < 2 * 23; i++)
        if (rows->tokens[i] == END) rows->tokens[i] = END + 1;
    for (int i = 0; i < TKI_COUNT(ends); i++) rows->tokens[ends[i]] = END;
    batch.document_mask = true;
    batch.end_token = END;
    batch.micro_batch = micro_batch;
    return batch;
}

static void documents_together(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tiny_rows rows;
    scenario_train(model_of_kind(tk, false), batch_of_documents(&rows, micro_batch), result);
}

static void documents_apart(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tiny_rows joined, rows = {0};
    batch_of_documents(&joined, micro_batch);
    tk_batch batch = {rows.tokens, rows.targets, .length = 23, .lengths = rows.lengths, .micro_batch = 1};
    for (int i = 0; i < 2 * 23; i++) {
        const int64_t at = batch.samples * 23 + rows.lengths[batch.samples]++;
        rows.tokens[at] = joined.tokens[i];
        rows.targets[at] = joined.targets[i];
        if (joined.tokens[i] == END || i % 23 == 22) batch.samples++;
    }
    CHECK(batch.samples == 7);
    scenario_train(model_of_kind(tk, false), batch, result);
}

TEST(documents_have_the_results_of_separate_samples) {
    for (kind = 0; kind < TKI_COUNT(kinds); kind++) {
        scenario_alone(documents_apart, &want);
        scenario_alone(documents_together, &got);
        scenario_compare(&got, &want, 1e-5, "documents");
    }
}

/* The second sample is cut short, so the documents are packed too. */
static void documents_with_dropout(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tiny_rows rows;
    const tk_batch batch = batch_of_documents(&rows, micro_batch);
    rows.lengths[1] = 20;
    scenario_train(model_of_kind(tk, true), batch, result);
}

TEST(documents_are_alike_in_every_layout) {
    for (kind = 0; kind < TKI_COUNT(kinds); kind++) scenario_in_every_layout(documents_with_dropout);
}

TEST(a_document_mask_that_cannot_be_kept_is_refused) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.block = adds_the_mean;
    tiny_rows rows;
    tk_batch batch = batch_of_documents(&rows, 0);
    tk_forward_backward(tk_gpt(tk, gpt), batch);
    CHECK_ERROR(tk, "cannot keep documents apart");
    batch.end_token = TINY_VOCAB;
    tk_forward_backward(tk_gpt(tk, tiny_gpt(1)), batch);
    CHECK_ERROR(tk, "end token 11 is outside the vocabulary");
    CHECK(tk_close(tk) == 0);
}

/* ---- The convolution ---- */

static void convolve(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    out[0] = tk_causal_convolution(tk, in[0], in[1]);
}

/* The kernel is longer than the samples, so every tap meets a sample's start. */
TEST(the_convolution_has_the_worked_values_and_their_gradients) {
    static const float x[2][3][2] = {{{1, 1}, {2, 0}, {3, -1}}, {{4, 2}, {5, 0}, {6, 0}}};
    static const float taps[2][4] = {{1000, 100, 10, 1}, {7, 0, -1, 2}};
    static const float wanted[2][3][2] = {{{1, 2}, {12, -1}, {123, -2}}, {{4, 4}, {45, -2}, {456, 0}}};
    tk_context *tk = tiny_open(TK_F32);
    const tk_tensor in[2] = {tk_tensor_new(tk, (tk_tensor_desc){{3, {2, 3, 2}}, &x[0][0][0], .needs_gradient = true}),
                             tk_tensor_new(tk, (tk_tensor_desc){{2, {2, 4}}, &taps[0][0], .needs_gradient = true})};
    float y[12] = {0};
    tk_read(tk, tk_causal_convolution(tk, in[0], in[1]), 0, 12, y);
    for (int i = 0; i < 12; i++) CHECK(y[i] == wanted[i / 6][i / 2 % 3][i % 2]);
    CHECK(tk_check_gradients(tk, (tk_check_desc){.block = {convolve, in, 2, .output_count = 1}}).error < 1e-3);
    tk_causal_convolution(tk, in[1], in[0]);
    CHECK_ERROR(tk, "[channels, taps]");
    CHECK(tk_close(tk) == 0);
}

static void train_on_documents(tk_context *tk) {
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.block = with_convolution;
    tiny_rows rows;
    const tk_batch batch = batch_of_documents(&rows, 0);
    rows.lengths[1] = 20;
    rows.targets[3] = TK_IGNORE;
    tk_forward_backward(tk_gpt(tk, gpt), batch);
}

TEST(packing_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, train_on_documents);
}
