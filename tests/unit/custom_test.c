/* Ops and losses of the caller's own, and the gradient checker. */
#include "device/shapes.h"
#include "models.h"
#include "ops/checker.h"
#include "ops/concat.h"
#include "ops/constants.h"
#include "ops/custom.h"
#include "ops/objective.h"

#include <math.h>

/* Two outputs: factor a b, and the sum of a. The second argument spoils element 2 of db. */
static void product_forward(tk_context *tk, const tk_op_call *call) {
    const float *a = call->inputs[0].data, *b = call->inputs[1].data, *args = call->args;
    float *y = call->outputs[0].data, *sum = call->outputs[1].data;
    if (call->inputs[0].type != TK_F32) tk_fail(tk, "the kernel got 16 bits");
    for (int64_t i = 0; tk_ok(tk) && i < call->inputs[0].count; i++) y[i] = args[0] * a[i] * b[i], *sum += a[i];
}

static void product_backward(tk_context *tk, const tk_op_call *call) {
    const float *a = call->inputs[0].data, *b = call->inputs[1].data, *args = call->args;
    const float *dy = call->output_gradients[0].data, *dsum = call->output_gradients[1].data;
    float *da = call->input_gradients[0].data, *db = call->input_gradients[1].data;
    (void)tk;
    for (int64_t i = 0; i < call->inputs[0].count; i++) {
        if (da) da[i] = args[0] * b[i] * dy[i] + *dsum;
        if (db) db[i] = args[0] * a[i] * dy[i] + (i == 2 ? args[1] : 0);
    }
}

static tk_op_desc product_of(tk_context *tk, tk_tensor a, tk_tensor b, const float args[2]) {
    return (tk_op_desc){{product_forward, product_backward},
                        .inputs = {a, b},
                        .shapes = {tk_shape_of(tk, a), {1, {1}}},
                        .args = args,
                        .args_size = 2 * sizeof(float)};
}

/* The arguments die with this call, so the backward kernel needs its copy. */
static void product_block(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *fault) {
    float args[2] = {1.5F, *(const float *)fault};
    tk_op_desc op = product_of(tk, in[0], in[1], args);
    op.more_outputs = out + 1;
    out[0] = tk_op(tk, "product", op);
    memset(args, 0, sizeof args);
}

static tk_tensor four(tk_context *tk, float first, bool needs_gradient) {
    return tk_tensor_new(
        tk, (tk_tensor_desc){{1, {4}}, (const float[]){first, -2, 0.5F, 3}, .needs_gradient = needs_gradient});
}

static void check_a_right_op(tk_context *tk) {
    const tk_tensor inputs[] = {four(tk, 1, true), four(tk, 4, true)};
    const tk_check_result result =
        tk_check_gradients(tk, (tk_check_desc){{product_block, inputs, 2, NULL, 2, &(float){0}, 0}, .probes = 2});
    CHECK(!tk_ok(tk) || result.error < 1e-4);
}

/* The factor, 1 + 2^-10, would be lost in bf16. */
TEST(a_custom_op_keeps_a_wide_input_wide) {
    const float args[2] = {1 + 0x1p-10F, 0};
    for (int native = 0; native < 2; native++) {
        tk_context *tk = tiny_open(TK_BF16);
        const tk_tensor a = four(tk, 1, true);
        tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
        const tk_tensor wide = tk_widen(tk, a);
        tk_op_desc op = product_of(tk, wide, four(tk, 4, false), args);
        op.native = native;
        /* Subtracting 4 a leaves only what the factor adds, in the result and in the gradient. */
        const tk_tensor y = tk_subtract(tk, tk_op(tk, "product", op), tk_scale(tk, wide, 4));
        tk_backward(tape, y, tk_widen(tk, four(tk, 1, false)));
        float result = 0;
        float gradient = 0;
        tk_read(tk, y, 0, 1, &result);
        tk_read(tk, tk_gradient_of(tk, a), 0, 1, &gradient);
        CHECK_OK(tk);
        CHECK(result == 0x1p-8F && gradient == 0x1p-8F);
        tk_close(tk);
    }
}

TEST(a_custom_op_and_its_check_survive_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, check_a_right_op);
}

TEST(the_checker_finds_the_wrong_element_and_leaves_its_inputs_alone) {
    tk_context *tk = tiny_open(TK_F32);
    tk_tensor inputs[] = {four(tk, 1, true), four(tk, 4, true)};
    float fault = 0.1F, after[8];
    const tk_check_desc check = {.block = {product_block, inputs, 2, NULL, 2, &fault, 0}};
    const tk_check_result result = tk_check_gradients(tk, check);
    CHECK(result.error > 0.01 && result.input == 1 && result.element == 2);
    CHECK_NEAR(result.analytic - result.numeric, 0.1, 1e-3);
    tk_read(tk, tk_concat(tk, inputs[1], tk_gradient_of(tk, inputs[1]), 0), 0, 8, after);
    CHECK(after[0] == 4 && after[2] == 0.5F && after[4] == 0 && after[6] == 0);
    fault = (float)tki_nan();
    CHECK(!tki_is_finite(tk_check_gradients(tk, check).error) && tk_ok(tk));
    inputs[1] = four(tk, 4, false);
    CHECK(tk_check_gradients(tk, check).error < 1e-4);
    inputs[0] = inputs[1];
    tk_check_gradients(tk, check), CHECK_ERROR(tk, "no input was made with needs_gradient");
    tk_close(tk);
    tk_check_gradients(tk = tiny_open(TK_BF16), check), CHECK_ERROR(tk, "need a context in fp32");
    tk_close(tk);
}

TEST(custom_ops_name_what_is_missing) {
    tk_context *tk = tiny_open(TK_BF16);
    const tk_tensor x = four(tk, 1, true);
    const tk_op_desc good = product_of(tk, x, x, (const float[]){1, 0});
    tk_op_desc op = good;
    op.native = true, tk_op(tk, "mine", op), CHECK_ERROR(tk, "the kernel got 16 bits");
    op = good, op.cpu.forward = NULL, tk_op(tk, "mine", op), CHECK_ERROR(tk, "mine", "no forward kernel for the CPU");
    op = good, op.inputs[0].id = 0, tk_op(tk, "mine", op), CHECK_ERROR(tk, "mine", "a tensor is missing");
    op = good, op.reach = TK_REACH_ELEMENT, tk_op(tk, "mine", op), CHECK_ERROR(tk, "has one shape");
    op = good, op.shapes[1].size[0] = 0, tk_op(tk, "mine", op), CHECK_ERROR(tk, "mine", "empty");
    op = good, op.cpu.backward = NULL;
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_backward(tape, tk_op(tk, "mine", op), x), CHECK_ERROR(tk, "no backward kernel");
    tk_close(tk);
}

/* x times a parameter, by the custom op or by general ones. */
static tk_tensor scaled_block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_tensor p = tk_param(tk, "p", (tk_param_desc){{1, {TINY_WIDTH}}, .init = tk_normal(1, 0.5)});
    const tk_tensor spread = tk_multiply(tk, p, tk_filled(tk, tk_shape_of(tk, x), 1));
    const tk_op_desc squares = product_of(tk, p, p, (const float[]){1, 0});
    x = layer->user ? tk_op(tk, "product", product_of(tk, x, spread, (const float[]){1, 0}))
                    : tk_multiply(tk, x, spread);
    return tk_gpt_block(tk, tk_add(tk, x, layer->user ? tk_op(tk, "square", squares) : tk_multiply(tk, p, p)), layer);
}

static tiny_values scaled_gradients(tk_context_desc desc, bool custom, int recompute) {
    tk_context *tk = tk_open(desc);
    tk_gpt_desc gpt = tiny_gpt(2);
    gpt.block = scaled_block, gpt.user = custom ? "" : NULL;
    tk_model *model = tk_gpt(tk, gpt);
    tk_set_recompute(model, (tk_recompute){.group = recompute});
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 1, 2, 5));
    const tiny_values gradients = tiny_gradients(tk_params_of(model));
    CHECK_OK(tk);
    tk_close(tk);
    return gradients;
}

TEST(a_custom_op_trains_in_any_precision_recomputed_and_offloaded) {
    for (tk_type type = TK_F32; type <= TK_BF16; type++) {
        tk_context_desc desc = {.precision = type, .threads = 1};
        const tiny_values want = scaled_gradients(desc, false, 0), got = scaled_gradients(desc, true, 0);
        CHECK(tiny_distance(&got, &want) < 1e-6);
        desc.layout.offload_activations = true;
        for (int recompute = 0; recompute < 2; recompute++) {
            const tiny_values again = scaled_gradients(desc, true, recompute);
            CHECK(tiny_same(&again, &got));
        }
    }
    scaled_gradients((tk_context_desc){.backend = tk_shapes_only()}, true, 0); /* whose memory no kernel may touch */
}

/* The loss is w^2 at each target, and a block adds 3 w. */
static void adding_block(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    tk_add_loss(tk, "extra", tk_scale(tk, in[0], 3));
    out[0] = in[0];
}

static tk_tensor squared_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    tk_tensor w = tk_embedding(tk, "w", inputs.tokens, (tk_embedding_desc){.width = *(const int *)args});
    tk_block(tk, "block", (tk_block_desc){adding_block, &w, 1, &w, 1, NULL, 0});
    return inputs.targets.id ? tk_loss(tk, tk_multiply(tk, w, w)) : w;
}

TEST(losses_of_ones_own_are_means_over_the_counted_targets) {
    for (int recompute = 0; recompute < 2; recompute++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_model *model = tiny_model(tk, squared_forward, &(int){1});
        tk_set_recompute(model, (tk_recompute){.group = recompute});
        tk_write_weights(tk_params_of(model), "w.weight", 0, 3, (const float[]){1, 2, 100});
        const tk_batch batch = {(const int32_t[]){0, 1, 2, 1}, (const int32_t[]){0, 0, TK_IGNORE, 0}, 2, 2,
                                .micro_batch = 1};
        CHECK_NEAR(tk_forward_backward(model, batch), (1 + 4 + 4) / 3.0, 1e-6);
        CHECK(tk_loss_term_at(model, 0).name && strcmp(tk_loss_term_at(model, 0).name, "extra") == 0);
        CHECK_NEAR(tk_loss_term_at(model, 0).value, (3 + 6 + 6) / 3.0, 1e-6);
        const tiny_values gradients = tiny_gradients(tk_params_of(model));
        CHECK_NEAR(gradients.at[0], (2 + 3) / 3.0, 1e-6), CHECK_NEAR(gradients.at[1], 2 * (4 + 3) / 3.0, 1e-6);
        CHECK(gradients.at[2] == 0 && tiny_logits(tk, model, batch.tokens, 1, 2).at[1] == 2);
        tiny_model(tk, squared_forward, &(int){2}),
            CHECK_ERROR(tk, "block.extra", "not one number for each of the targets");
        tk_loss(tk, tk_constant(tk, 1)), CHECK_ERROR(tk, "needs a model's pass with targets");
        tk_close(tk);
    }
}
