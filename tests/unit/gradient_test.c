/* Every differentiable op against finite differences, through the public API. */
#include "autograd/block.h"
#include "model/layers.h"
#include "models.h"
#include "ops/loss.h"
#include "ops/read.h"

#include <math.h>

enum { SAMPLES = 2, LENGTH = 5, WIDTH = 12, VOCAB = 7, COUNT = SAMPLES * LENGTH, MOST = 512 };

typedef tk_tensor (*op_fn)(tk_context *tk, tk_tensor x, tk_inputs inputs);

static const tk_layer layer = {.width = WIDTH, .heads = 4, .kv_heads = 2, .head_size = 3, .attention_dropout = 0.25};
static const int32_t tokens[COUNT] = {1, 6, 1, 0, 3, 3, 2, 5, 1, 4},
                     targets[COUNT] = {6, TK_IGNORE, 0, 3, 2, 2, 5, 1, TK_IGNORE, 0};

/* The op's input is an embedding, so that one loop over the parameters checks every gradient. */
static tk_tensor forward(tk_context *tk, tk_inputs inputs, const void *args) {
    const tk_tensor x = tk_embedding(tk, "x", inputs.tokens, (tk_embedding_desc){.width = WIDTH});
    return (*(const op_fn *)args)(tk, x, inputs);
}

/* The sum of the losses, or a fixed random projection of any other output. With `backward`, also its gradient. */
static double objective(tk_context *tk, tk_model *model, bool backward) {
    const tk_shape ids = {2, {SAMPLES, LENGTH}};
    const tk_inputs inputs = {tk_tensor_new(tk, (tk_tensor_desc){ids, .ids = tokens}),
                              tk_tensor_new(tk, (tk_tensor_desc){ids, .ids = targets})};
    tk_tape *tape = tk_record(tk, (tk_tape_desc){.iteration = 3});
    const tk_tensor y = tk_forward(model, inputs);
    const tk_shape shape = tk_shape_of(tk, y);
    const bool loss = shape.rank == 2;
    float values[MOST] = {0}, weights[MOST];
    tki_normals(weights, 99, 0, MOST);
    tk_read(tk, y, 0, tki_elements(shape), values);
    const tk_tensor dy = tk_tensor_new(tk, (tk_tensor_desc){shape, .values = weights});
    if (backward) tk_backward(tape, loss ? (tk_tensor){0} : y, loss ? (tk_tensor){0} : dy);
    if (!backward) tk_tape_free(tape);
    tki_unwind(tk, 0);
    double sum = 0;
    for (int i = 0; i < MOST; i++) sum += loss ? values[i] : (double)values[i] * weights[i];
    return sum;
}

static double objective_at(tk_context *tk, tk_model *model, const char *name, int64_t index, float value) {
    tk_write_weights(tk_params_of(model), name, index, 1, &value);
    return objective(tk, model, false);
}

static void check_gradients(op_fn op) {
    tk_context *tk = tk_open((tk_context_desc){.seed = 5, .threads = 1});
    tk_model *model = tk_model_new(tk, (tk_model_desc){forward, &op, sizeof op, .vocab = VOCAB, .context = LENGTH});
    tk_params *params = tk_params_of(model);
    float weights[MOST], gradients[MOST];
    tk_param_info param;
    for (int p = 0; (param = tk_param_at(params, p)).name; p++) {
        tki_normals(weights, (uint64_t)p, 0, param.count);
        for (int i = 0; i < param.count; i++)
            weights[i] = weights[i] / 2 + (weights[i] > 0 ? 0.05F : -0.05F); /* off ReLU's kink */
        tk_write_weights(params, param.name, 0, param.count, weights);
    }
    double size = 0;
    for (int p = 0; (param = tk_param_at(params, p)).name; p++) {
        tk_read_weights(params, param.name, 0, param.count, weights);
        tk_zero_gradients(params);
        objective(tk, model, true);
        tk_read_gradients(params, param.name, 0, param.count, gradients);
        for (int i = 0; i < param.count; i++) {
            const float step = 0x1p-8F, w = weights[i];
            const double up = objective_at(tk, model, param.name, i, w + step),
                         down = objective_at(tk, model, param.name, i, w - step);
            const double slope = (up - down) / (2 * step);
            tk_write_weights(params, param.name, i, 1, &w);
            CHECKF(fabs(gradients[i] - slope) <= 2e-3 * (1 + fabs(slope)), "%s[%d]: %g, not %g", param.name, i,
                   gradients[i], slope);
            size += fabs(slope);
        }
    }
    CHECK(size > 1);
    CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0);
    CHECK_OK(tk);
    tk_close(tk);
}

#define GRADIENT_TEST(name)                                                    \
    static tk_tensor op_##name(tk_context *tk, tk_tensor x, tk_inputs inputs); \
    TEST(gradient_of_##name) { check_gradients(op_##name); }                   \
    static tk_tensor op_##name(tk_context *tk, tk_tensor x, __attribute__((unused)) tk_inputs inputs)

GRADIENT_TEST(embedding_and_scale) { return tk_scale(tk, x, -1.5); }
GRADIENT_TEST(positions) { return tk_add_positions(tk, "positions", x); }
GRADIENT_TEST(dropout) { return tk_dropout(tk, "dropout", x, 0.5); }
GRADIENT_TEST(gelu) { return tk_activate(tk, x, TK_GELU_TANH); }
GRADIENT_TEST(relu) { return tk_activate(tk, x, TK_RELU); }
GRADIENT_TEST(relu2) { return tk_activate(tk, x, TK_RELU2); }
GRADIENT_TEST(silu) { return tk_activate(tk, x, TK_SILU); }
GRADIENT_TEST(exact_gelu) { return tk_activate(tk, x, TK_GELU); }
GRADIENT_TEST(sigmoid_gelu) { return tk_activate(tk, x, TK_GELU_SIGMOID); }
GRADIENT_TEST(partial_rope) { return tk_rope(tk, x, &(tk_layer){.head_size = 6, .rope = {.share = 0.7, .base = 3}}); }
GRADIENT_TEST(interleaved_rope) { return tk_rope(tk, x, &(tk_layer){.head_size = 4, .rope.interleaved = true}); }
GRADIENT_TEST(layernorm) { return tk_layernorm(tk, "norm", x); }
GRADIENT_TEST(rmsnorm) { return tk_rmsnorm(tk, "norm", x); }
GRADIENT_TEST(a_value_added_to_itself) { return tk_add(tk, tk_add(tk, x, x), tk_activate(tk, x, TK_SILU)); }
GRADIENT_TEST(a_plain_linear) { return tk_linear(tk, "linear", x, (tk_linear_desc){.width = 5, .no_bias = true}); }

GRADIENT_TEST(a_fused_linear_whose_input_is_its_residual) {
    return tk_linear(tk, "linear", x,
                     (tk_linear_desc){.width = WIDTH, .activation = TK_GELU_TANH, .dropout = 0.25, .residual = x});
}

GRADIENT_TEST(a_gated_linear) {
    return tk_linear(
        tk, "linear", x,
        (tk_linear_desc){.width = WIDTH, .activation = TK_SILU, .dropout = 0.25, .residual = x, .gated = true});
}

/* The routes of these cannot change under a small step. */
GRADIENT_TEST(balanced_experts) {
    return tk_experts(
        tk, "experts", x,
        (tk_experts_desc){{3, 2, .router = TK_ROUTER_BALANCED}, WIDTH, 4, TK_SILU, true, 0.25, .residual = x});
}

GRADIENT_TEST(all_of_two_plain_experts) {
    return tk_experts(tk, "experts", x,
                      (tk_experts_desc){{2, 2, .router = TK_ROUTER_SINKHORN}, 5, 4, .activation = TK_GELU});
}

GRADIENT_TEST(a_linear_with_a_fused_norm) {
    tk_tensor normed;
    x = tk_linear(tk, "linear", x,
                  (tk_linear_desc){.width = WIDTH, .dropout = 0.25, .residual = x, .norm = "norm", .normed = &normed});
    return tk_add(tk, x, normed);
}

GRADIENT_TEST(a_layer_used_twice) {
    const tk_linear_desc desc = {.width = WIDTH, .activation = TK_SILU};
    return tk_linear(tk, "linear", tk_linear(tk, "linear", x, desc), desc);
}

GRADIENT_TEST(a_parameter_used_as_an_activation) {
    const tk_tensor p = tk_param(tk, "p", (tk_param_desc){.shape = {3, {SAMPLES, LENGTH, WIDTH}}});
    return tk_shape_of(tk, x).size[0] == SAMPLES ? tk_add(tk, tk_layernorm(tk, "norm", p), tk_add(tk, x, p))
                                                 : tk_layernorm(tk, "norm", p);
}

GRADIENT_TEST(grouped_attention) { return tk_attention(tk, "attn", tk_qkv_project(tk, "qkv", x, &layer), &layer); }

GRADIENT_TEST(windowed_bidirectional_attention_of_one_tensor) {
    return tk_attention(tk, "attn", (tk_qkv){x, x, x}, &(tk_layer){.head_size = 4, .window = 2, .bidirectional = true});
}

GRADIENT_TEST(normed_queries_and_unused_values) {
    tk_qkv qkv = tk_qkv_project(tk, "qkv", x, &layer);
    qkv.q = tk_rmsnorm(tk, "q_norm", qkv.q);
    qkv.v = tk_scale(tk, qkv.k, 2);
    return tk_attention(tk, "attn", qkv, &layer);
}

/* In these, a bias's gradient comes from the sums that a norm or attention leaves, unless those have gone stale. */

static tk_tensor biased(tk_context *tk, const char *name, tk_tensor x, tk_tensor residual) {
    return tk_linear(tk, name, x, (tk_linear_desc){.width = WIDTH, .residual = residual});
}

GRADIENT_TEST(two_biases_on_one_normed_stream) {
    x = biased(tk, "second", x, biased(tk, "first", x, x));
    return tk_add(tk, tk_layernorm(tk, "norm", x), x);
}

GRADIENT_TEST(a_bias_whose_sums_are_added_to) {
    x = biased(tk, "linear", x, x);
    const tk_tensor earlier = tk_activate(tk, x, TK_SILU);
    return tk_add(tk, earlier, tk_rmsnorm(tk, "norm", x));
}

GRADIENT_TEST(a_bias_whose_sums_are_scaled_in_place) {
    return tk_rmsnorm(tk, "norm", biased(tk, "second", x, tk_scale(tk, biased(tk, "first", x, x), -2)));
}

GRADIENT_TEST(a_bias_whose_sums_are_of_the_wrong_side_of_dropout) {
    const tk_tensor first = tk_linear(tk, "first", x, (tk_linear_desc){.width = WIDTH, .dropout = 0.5});
    return tk_rmsnorm(tk, "norm", biased(tk, "second", x, first));
}

GRADIENT_TEST(attention_with_keys_and_values_swapped) {
    const tk_qkv qkv = tk_qkv_project(tk, "qkv", x, &layer);
    return tk_attention(tk, "attn", (tk_qkv){qkv.q, qkv.v, qkv.k}, &layer);
}

GRADIENT_TEST(two_attentions_of_one_projection) {
    const tk_qkv qkv = tk_qkv_project(tk, "qkv", x, &layer);
    const tk_tensor first = tk_attention(tk, "first", qkv, &layer);
    return tk_add(tk, first, tk_attention(tk, "second", qkv, &layer));
}

GRADIENT_TEST(attention_across_two_projections) {
    const tk_qkv own = tk_qkv_project(tk, "own", x, &layer), other = tk_qkv_project(tk, "other", x, &layer);
    const tk_tensor first = tk_attention(tk, "first", (tk_qkv){other.q, own.k, own.v}, &layer);
    return tk_add(tk, first, tk_attention(tk, "second", (tk_qkv){own.q, other.k, other.v}, &layer));
}

GRADIENT_TEST(logits) { return tk_head(tk, "head", x, (tk_tensor){0}, (tk_head_desc){0}); }
GRADIENT_TEST(the_loss) { return tk_head(tk, "head", x, inputs.targets, (tk_head_desc){0}); }
GRADIENT_TEST(a_tied_loss) { return tk_head(tk, "head", x, inputs.targets, (tk_head_desc){.tied_to = "x"}); }

GRADIENT_TEST(a_loss_in_chunks_of_three_rows) {
    const tk_tensor table = tk_param(tk, "table", (tk_param_desc){.shape = {2, {VOCAB, WIDTH}}});
    return tki_head_loss(tk, (tki_head_operands){"head", x, table, inputs.targets, (int64_t)3 * VOCAB},
                         (tki_head_loss_desc){.factor = 1});
}

static void project(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const tk_qkv qkv = tk_qkv_project(tk, "qkv", tk_layernorm(tk, "norm", in[0]), args);
    out[0] = qkv.q, out[1] = qkv.k, out[2] = qkv.v;
}

static void attend(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    out[0] = biased(tk, "out", tk_attention(tk, "attn", (tk_qkv){in[0], in[1], in[2]}, args), (tk_tensor){0});
}

static tk_tensor projects_and_attends_in_two_blocks(tk_context *tk, tk_inputs inputs, const void *args) {
    tk_tensor x = tk_embedding(tk, "x", inputs.tokens, (tk_embedding_desc){.width = WIDTH}), qkv[3];
    tk_block(tk, "project",
             (tk_block_desc){.run = project,
                             .inputs = &x,
                             .input_count = 1,
                             .outputs = qkv,
                             .output_count = 3,
                             .args = &layer,
                             .args_size = sizeof layer});
    tk_block(tk, "attend",
             (tk_block_desc){.run = attend,
                             .inputs = qkv,
                             .input_count = 3,
                             .outputs = &x,
                             .output_count = 1,
                             .args = &layer,
                             .args_size = sizeof layer});
    (void)args;
    return tk_head(tk, "head", tk_layernorm(tk, "norm", x), inputs.targets, (tk_head_desc){0});
}

/* In 16 bits, since sums are taken before a gradient is rounded, and a pass over it comes after. */
TEST(recomputation_changes_no_bit_of_a_gradient_that_comes_from_sums) {
    static tiny_values gradients[3];
    for (int own = 0; own < 2; own++) {
        for (int group = 0; group < 3; group++) {
            tk_context *tk = tiny_open(TK_BF16);
            tk_model *model = own ? tiny_model(tk, projects_and_attends_in_two_blocks, NULL)
                                  : tk_gpt(tk, tiny_gpt_without_dropout(3));
            tiny_rows rows;
            tk_set_recompute(model, (tk_recompute){.group = group});
            tk_forward_backward(model, tiny_batch(&rows, 1, 2, 21));
            gradients[group] = tiny_gradients(tk_params_of(model));
            CHECKF(tiny_same(&gradients[group], &gradients[0]), "model %d in groups of %d", own, group);
            CHECK(tk_close(tk) == 0);
        }
    }
}
