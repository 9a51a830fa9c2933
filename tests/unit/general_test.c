/* The general ops: worked numbers, gradients, errors, and what they mean for generation. */
#include "model/generate.h"
#include "models.h"
#include "ops/all_to_all.h"
#include "ops/checker.h"
#include "ops/clamp.h"
#include "ops/compare.h"
#include "ops/concat.h"
#include "ops/constants.h"
#include "ops/cumulative.h"
#include "ops/gather.h"
#include "ops/matmul.h"
#include "ops/reduction.h"
#include "ops/scope.h"
#include "ops/softmax.h"
#include "ops/triangle.h"

#include <math.h>

static tk_tensor tensor_of(tk_context *tk, tk_shape shape, const float *values) {
    return tk_tensor_new(tk, (tk_tensor_desc){shape, .values = values, .needs_gradient = true});
}

static void check_values(tk_context *tk, int line, tk_tensor x, tk_shape shape, const float want[64]) {
    float got[64] = {0};
    CHECKF(tki_same_shape(tk_shape_of(tk, x), shape), "line %d: %s %s", line, tki_describe(tk_shape_of(tk, x)).text,
           tk_error(tk));
    tk_read(tk, x, 0, tki_elements(shape), got);
    for (int i = 0; i < 64; i++)
        CHECKF(fabsf(got[i] - want[i]) <= 1e-6F * (1 + fabsf(want[i])), "line %d: [%d] is %.9g, not %.9g", line, i,
               got[i], want[i]);
}

#define MATRIX(x, rows, columns, ...) \
    check_values(tk, __LINE__, x, tki_shape_2d(rows, columns), (const float[64]){__VA_ARGS__})

TEST(general_ops_give_worked_numbers) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_tensor x = tensor_of(tk, tki_shape_2d(2, 3), (const float[]){1, -2, 3, -4, 0, 6.5F});
    const tk_tensor row = tensor_of(tk, (tk_shape){1, {3}}, (const float[]){1, 2, 4});
    const tk_tensor column = tensor_of(tk, tki_shape_2d(2, 1), (const float[]){10, 20});
    MATRIX(tk_add(tk, row, column), 2, 3, 11, 12, 14, 21, 22, 24);
    MATRIX(tk_subtract(tk, x, column), 2, 3, -9, -12, -7, -24, -20, -13.5F);
    MATRIX(tk_multiply(tk, x, row), 2, 3, 1, -4, 12, -4, 0, 26);
    MATRIX(tk_divide(tk, x, row), 2, 3, 1, -1, 0.75F, -4, 0, 1.625F);
    MATRIX(tk_power(tk, x, tk_constant(tk, 2)), 2, 3, 1, 4, 9, 16, 0, 42.25F);
    MATRIX(tk_maximum(tk, x, row), 2, 3, 1, 2, 4, 1, 2, 6.5F);
    MATRIX(tk_at_least(tk, x, row), 2, 3, 1, 0, 0, 0, 0, 1);
    MATRIX(tk_apply(tk, x, TK_SIGN), 2, 3, 1, -1, 1, -1, 0, 1);
    MATRIX(tk_apply(tk, tk_scale(tk, x, 0.5), TK_FLOOR), 2, 3, 0, -1, 1, -2, 0, 3);
    MATRIX(tk_reduce(tk, x, 0, TK_SUM), 1, 3, -3, -2, 9.5F);
    MATRIX(tk_reduce(tk, x, -1, TK_MEAN), 2, 1, 2.0F / 3, 2.5F / 3);
    MATRIX(tk_reduce(tk, tk_subtract(tk, x, column), 1, TK_MAX), 2, 1, -7, -13.5F);
    const tk_tensor logs = tk_add(tk, tk_apply(tk, row, TK_LOG), tk_filled(tk, tki_shape_2d(2, 1), 0));
    MATRIX(tk_softmax(tk, logs, -1), 2, 3, 1.0F / 7, 2.0F / 7, 4.0F / 7, 1.0F / 7, 2.0F / 7, 4.0F / 7);
    MATRIX(tk_softmax(tk, tk_scale(tk, x, 1000), 0), 2, 3, 1, 0, 0, 0, 1, 1);
    MATRIX(tk_softmax(tk, tk_lower_triangle(tk, logs, -INFINITY), 1), 2, 3, 1, 0, 0, 1.0F / 3, 2.0F / 3, 0);
    MATRIX(tk_slice(tk, x, 1, 1, 2), 2, 2, -2, 3, 0, 6.5F);
    MATRIX(tk_transpose(tk, x, 0, -1), 3, 2, 1, -4, -2, 0, 3, 6.5F);
    MATRIX(tk_reshape(tk, x, tki_shape_2d(-1, 2)), 3, 2, 1, -2, 3, -4, 0, 6.5F);
    MATRIX(tk_concat(tk, column, row, -1), 2, 4, 10, 1, 2, 4, 20, 1, 2, 4);
    MATRIX(tk_concat(tk, column, x, 1), 2, 4, 10, 1, -2, 3, 20, -4, 0, 6.5F);
    MATRIX(tk_matmul(tk, tk_transpose(tk, column, 0, 1), x), 1, 3, -70, -20, 160);
    const tk_tensor ids = tk_tensor_new(tk, (tk_tensor_desc){{1, {3}}, .ids = (const int32_t[]){1, TK_IGNORE, 0}});
    MATRIX(tk_one_hot(tk, ids, 2), 3, 2, 0, 1, 0, 0, 1, 0);
    const tk_tensor rows = tk_reshape(tk, x, (tk_shape){4, {2, 1, 1, 3}}),
                    columns = tk_reshape(tk, x, (tk_shape){3, {2, 3, 1}});
    MATRIX(tk_reshape(tk, tk_matmul(tk, rows, columns), tki_shape_2d(2, 2)), 2, 2, 14, 15.5F, 15.5F, 58.25F);
    CHECK_OK(tk);
    tk_close(tk);
}

TEST(equal_maxima_share_a_gradient_and_a_detached_tensor_has_none) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_tensor x = tensor_of(tk, tki_shape_2d(1, 3), (const float[]){5, 2, 5});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    const tk_tensor y = tk_reduce(tk, tk_multiply(tk, x, tk_detach(tk, x)), 1, TK_MAX);
    tk_backward(tape, y, tk_filled(tk, tki_shape_2d(1, 1), 1));
    MATRIX(tk_gradient_of(tk, x), 1, 3, 2.5F, 0, 2.5F);
    tk_close(tk);
}

TEST(a_constant_is_not_rounded_to_sixteen_bits) {
    tk_context *tk = tiny_open(TK_BF16);
    MATRIX(tk_subtract(tk, tk_filled(tk, tki_shape_2d(1, 1), 256), tk_constant(tk, 257)), 1, 1, -1);
    tk_close(tk);
}

/* Sums in bf16 would stop growing at 256. */
TEST(a_matrix_that_many_products_share_gets_all_of_their_gradients) {
    tk_context *tk = tiny_open(TK_BF16);
    const tk_tensor shared = tensor_of(tk, tki_shape_2d(1, 1), (const float[]){1});
    const tk_tensor many = tk_filled(tk, (tk_shape){3, {1024, 1, 1}}, 1);
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_backward(tape, tk_matmul(tk, tk_matmul(tk, shared, many), tk_reshape(tk, shared, (tk_shape){3, {1, 1, 1}})),
                many);
    MATRIX(tk_gradient_of(tk, shared), 1, 1, 2048);
    tk_close(tk);
}

static tk_tensor ids_of(tk_context *tk, tk_shape shape, const int32_t *ids) {
    return tk_tensor_new(tk, (tk_tensor_desc){shape, .ids = ids});
}

/* A row of the op table picks its formula by the seed, so consecutive seeds visit them all. */
TEST(every_formula_and_derivative_equals_the_reference) {
    tk_context *tk = tiny_open(TK_F32);
    for (uint64_t i = 0; i < TKI_FORMULAS - TK_EXP; i++) {
        const op_shape shape = {.m = 3, .n = 33};
        const uint64_t by_b = (uint64_t)1 << 40;
        compare_case(tk, op_named("each"), shape, (op_options){.type = TK_BF16, .seed = i});
        compare_case(tk, op_named("each"), shape, (op_options){.type = TK_F32, .seed = i});
        compare_case(tk, op_named("each"), shape, (op_options){.type = TK_F32, .variant = true, .seed = i});
        compare_case(tk, op_named("each"), shape, (op_options){.type = TK_F32, .variant = true, .seed = by_b + i});
    }
    tk_close(tk);
}

TEST(a_clamp_passes_the_gradient_at_its_bounds_and_a_minimum_halves_it_at_a_tie) {
    tk_context *tk = tiny_open(TK_F32);
    const float values[] = {-3, -1, 0, 2, 5};
    const tk_tensor ones = tk_filled(tk, tki_shape_2d(1, 5), 1);
    const tk_tensor x = tensor_of(tk, tki_shape_2d(1, 5), values);
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_backward(tape, tk_clamp(tk, x, -1, 2), ones);
    MATRIX(tk_gradient_of(tk, x), 1, 5, 0, 1, 1, 1, 0);
    MATRIX(tk_clamp(tk, x, -INFINITY, 1), 1, 5, -3, -1, 0, 1, 1);
    MATRIX(tk_clamp(tk, x, 1, 1), 1, 5, 1, 1, 1, 1, 1);

    const tk_tensor a = tensor_of(tk, tki_shape_2d(1, 5), values);
    const tk_tensor b = tensor_of(tk, tki_shape_2d(1, 1), (const float[]){0});
    tape = tk_record(tk, (tk_tape_desc){0});
    tk_backward(tape, tk_minimum(tk, a, b), ones);
    MATRIX(tk_gradient_of(tk, a), 1, 5, 1, 1, 0.5F, 0, 0);
    MATRIX(tk_gradient_of(tk, b), 1, 1, 2.5F);
    tk_close(tk);
}

/* In bf16, the bound 1.2 rounds to the first element, which nevertheless lies above it. */
TEST(a_clamps_bounds_are_not_rounded_to_sixteen_bits) {
    tk_context *tk = tiny_open(TK_BF16);
    const tk_tensor x = tensor_of(tk, tki_shape_2d(1, 2), (const float[]){1.203125F, 1.1953125F});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_backward(tape, tk_clamp(tk, x, 0.8, 1.2), tk_filled(tk, tki_shape_2d(1, 2), 1));
    MATRIX(tk_gradient_of(tk, x), 1, 2, 0, 1);
    tk_close(tk);
}

/* Sums in bf16 would stop growing at 256. */
TEST(long_cumulative_sums_and_repeated_ids_add_up_in_fp32) {
    static const int32_t zeros[1024];
    tk_context *tk = tiny_open(TK_BF16);
    const tk_tensor ones = tk_filled(tk, tki_shape_2d(1, 1024), 1);
    MATRIX(tk_slice(tk, tk_cumulative_sum(tk, ones, 1), 1, 999, 1), 1, 1, 1000);
    const tk_tensor x = tensor_of(tk, tki_shape_2d(1, 2), (const float[]){1, 2});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_backward(tape, tk_gather(tk, x, ids_of(tk, tki_shape_2d(1, 1024), zeros)), ones);
    MATRIX(tk_gradient_of(tk, x), 1, 2, 1024, 0);
    tk_close(tk);
}

TEST(a_constant_is_exact_beside_a_wide_tensor_and_makes_nothing_wide) {
    tk_context *tk = tiny_open(TK_BF16);
    const tk_tensor narrow = tk_filled(tk, tki_shape_2d(1, 1), 1);
    const tk_tensor constant = tk_constant(tk, 257);
    MATRIX(tk_concat(tk, tk_widen(tk, narrow), constant, -1), 1, 2, 1, 257);
    MATRIX(tk_multiply(tk, narrow, tk_widen(tk, constant)), 1, 1, 257);
    CHECK(tk_type_of(tk, tk_multiply(tk, narrow, constant)) == TK_BF16);
    tk_close(tk);
}

enum { MANY_PARTS = 100 };

static void concatenate_many_parts(tk_context *tk) {
    const tk_tensor x = tensor_of(tk, tki_shape_2d(1, 1), (const float[]){1});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_tensor parts[MANY_PARTS];
    for (int i = 0; i < MANY_PARTS; i++) parts[i] = tk_scale(tk, x, i);
    const tk_tensor y = tk_concat_many(tk, parts, MANY_PARTS, 0);
    tk_backward(tape, y, tk_filled(tk, tki_shape_2d(MANY_PARTS, 1), 1));
    const tk_tensor last = tk_slice(tk, y, 0, MANY_PARTS - 2, 2);
    const tk_tensor results = tk_concat(tk, tk_concat_many(tk, &last, 1, 1), tk_gradient_of(tk, x), 0);
    if (tk_ok(tk)) MATRIX(results, 3, 1, 98, 99, 4950);
}

TEST(many_parts_concatenate_and_survive_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, concatenate_many_parts);
}

/* x is [2, 3, 4], and y is [3, 1] and positive. */
static void many_ops(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const tk_tensor x = in[0], y = in[1], z = tk_multiply(tk, x, y);
    const int which = TK_EXP + *(const int *)args;
    const tk_tensor heads = tk_reshape(tk, z, (tk_shape){4, {2, 3, 2, 2}});
    const tk_tensor picks =
        ids_of(tk, (tk_shape){3, {2, 3, 2}}, (const int32_t[]){0, 3, 1, 1, TK_IGNORE, 2, 3, 0, 2, 2, 1, 0});
    const tk_tensor others[] = {tk_add(tk, x, y),
                                tk_subtract(tk, y, x),
                                tk_multiply(tk, z, z),
                                tk_divide(tk, x, y),
                                tk_power(tk, y, x),
                                tk_maximum(tk, x, y),
                                tk_reduce(tk, z, 0, TK_SUM),
                                tk_reduce(tk, z, 1, TK_MEAN),
                                tk_reduce(tk, z, 2, TK_MAX),
                                tk_softmax(tk, z, 1),
                                tk_softmax(tk, tk_lower_triangle(tk, z, -INFINITY), -1),
                                tk_concat(tk, tk_slice(tk, z, 2, 1, 2), tk_slice(tk, z, 2, 2, 2), 1),
                                tk_concat(tk, y, x, -1),
                                tk_transpose(tk, heads, 0, 2),
                                tk_matmul(tk, tk_transpose(tk, x, 1, 2), y),
                                tk_matmul(tk, tk_transpose(tk, y, 0, 1), x),
                                tk_matmul(tk, heads, tk_slice(tk, heads, 1, 0, 1)),
                                tk_matmul(tk, heads, heads),
                                tk_apply(tk, z, TK_SOFTPLUS),
                                tk_apply(tk, z, TK_LOG_SIGMOID),
                                tk_minimum(tk, x, y),
                                tk_multiply(tk, tk_clamp(tk, x, -0.5, 0.25), y),
                                tk_log_softmax(tk, z, 1),
                                tk_log_softmax(tk, z, -1),
                                tk_gather(tk, z, picks),
                                tk_cumulative_sum(tk, z, 1),
                                tk_cumulative_sum(tk, z, -1),
                                tk_concat_many(tk, (const tk_tensor[]){y, z, y, x}, 4, -1),
                                tk_widen(tk, z)};
    if (which > TK_ABS + TKI_COUNT(others)) return;
    out[0] = which > TK_ABS
                 ? others[which - TK_ABS - 1]
                 : tk_apply(tk, which == TK_LOG || which == TK_SQRT ? tk_add(tk, tk_multiply(tk, x, x), y) : z,
                            (tk_function)which);
}

TEST(general_ops_have_the_gradients_of_finite_differences) {
    tk_context *tk = tiny_open(TK_F32);
    float x[24];
    for (int i = 0; i < 24; i++) x[i] = (float)(i * 7 % 24) / 12 - 0.96F;
    const tk_tensor inputs[] = {tensor_of(tk, (tk_shape){3, {2, 3, 4}}, x),
                                tensor_of(tk, tki_shape_2d(3, 1), (const float[]){0.5F, 0.9F, 1.3F})};
    int which = 0;
    for (;; which++) {
        const tk_check_result result =
            tk_check_gradients(tk, (tk_check_desc){.block = {many_ops, inputs, 2, NULL, 1, &which, 0}});
        if (!tk_ok(tk)) break;
        CHECKF(result.error < 5e-4, "op %d, input %d[%d]: %g, not %g", which, result.input, (int)result.element,
               result.analytic, result.numeric);
    }
    CHECK(which == 37);
    CHECK_ERROR(tk, "did not return its output");
    tk_close(tk);
}

TEST(general_ops_name_what_does_not_fit) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_tensor x = tk_filled(tk, tki_shape_2d(2, 3), 1), y = tk_filled(tk, tki_shape_2d(3, 2), 1);
    const tk_tensor ids = tk_tensor_new(tk, (tk_tensor_desc){{1, {2}}, .ids = (const int32_t[]){1, (1 << 24) + 1}});
    tk_multiply(tk, x, y), CHECK_ERROR(tk, "multiply", "[2, 3] and [3, 2] do not broadcast");
    tk_apply(tk, x, (tk_function)76), CHECK_ERROR(tk, "no function is numbered 76");
    tk_apply(tk, x, (tk_function)TK_RELU), CHECK_ERROR(tk, "activations are for tk_activate");
    tk_activate(tk, x, (tk_activation)TK_TANH), CHECK_ERROR(tk, "no activation is numbered");
    tk_reduce(tk, x, -3, TK_SUM), CHECK_ERROR(tk, "[2, 3] has no axis -3");
    tk_reduce(tk, x, 0, (tk_reduction)3), CHECK_ERROR(tk, "no reduction is numbered 3");
    tk_softmax(tk, ids, 0), CHECK_ERROR(tk, "holds ids");
    tk_lower_triangle(tk, tk_constant(tk, 1), 0), CHECK_ERROR(tk, "[1] has no axis -2");
    tk_slice(tk, x, 1, 2, 2), CHECK_ERROR(tk, "2 indices from 2 on", "[2, 3]");
    tk_slice(tk, x, 1, INT64_MAX, INT64_MAX), CHECK_ERROR(tk, "do not lie in axis 1");
    tk_slice(tk, ids, 0, 0, 1), CHECK_ERROR(tk, "past 2^24");
    tk_transpose(tk, x, 0, 2), CHECK_ERROR(tk, "no axis 2");
    tk_reshape(tk, x, tki_shape_2d(-1, 4)), CHECK_ERROR(tk, "[2, 3] cannot become [-1, 4]");
    tk_reshape(tk, x, (tk_shape){5, {1, 1, 1, 1}}), CHECK_ERROR(tk, "1 to 4 axes");
    tk_concat(tk, x, y, 0), CHECK_ERROR(tk, "do not fit along axis 0");
    tk_concat(tk, x, x, 2), CHECK_ERROR(tk, "no axis 2");
    tk_matmul(tk, x, x), CHECK_ERROR(tk, "cannot multiply [2, 3] by [2, 3]");
    tk_all_to_all(tk, x, TK_GROUP_DATA), CHECK_ERROR(tk, "does not start with the group's size, 1");
    tk_one_hot(tk, x, 2), CHECK_ERROR(tk, "expected ids");
    tk_one_hot(tk, ids, 2), CHECK_ERROR(tk, "id 16777217 is outside");
    tk_one_hot(tk, ids, 1 << 25), CHECK_ERROR(tk, "1 to 2^24");
    tk_one_hot(tk, tk_tensor_new(tk, (tk_tensor_desc){{4, {1, 1, 1, 1}}, .ids = (const int32_t[]){0}}), 2);
    CHECK_ERROR(tk, "no room for another axis");
    tk_filled(tk, tki_shape_2d(0, 1), 1), CHECK_ERROR(tk, "empty");
    CHECK(tki_mark(tk) == 5);
    tk_close(tk);
    CHECK(!tk_matmul(NULL, tk_concat(NULL, tk_constant(NULL, 1), tk_add(NULL, x, x), 0),
                     tk_softmax(NULL, tk_reshape(NULL, x, (tk_shape){0}), 0))
               .id);
}

TEST(gathers_clamps_and_concatenations_name_what_does_not_fit) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_tensor x = tk_filled(tk, tki_shape_2d(2, 3), 1);
    const tk_tensor parts[] = {x, x, tk_filled(tk, tki_shape_2d(3, 2), 1), {0}};
    const tk_tensor three_ids = ids_of(tk, (tk_shape){1, {3}}, (const int32_t[]){0, 1, 2});
    const tk_tensor past_the_end = ids_of(tk, (tk_shape){1, {2}}, (const int32_t[]){0, 3});
    const tk_tensor negative = ids_of(tk, (tk_shape){1, {2}}, (const int32_t[]){0, -7});
    const int64_t handles = tki_mark(tk);
    tk_gather(tk, x, three_ids), CHECK_ERROR(tk, "gather", "the ids [3]", "each row of [2, 3]");
    tk_gather(tk, x, past_the_end), CHECK_ERROR(tk, "id 3 is outside");
    tk_gather(tk, x, negative), CHECK_ERROR(tk, "id -7 is outside");
    tk_gather(tk, x, x), CHECK_ERROR(tk, "expected ids");
    tk_gather(tk, three_ids, three_ids), CHECK_ERROR(tk, "holds ids");
    tk_clamp(tk, x, 2, 1), CHECK_ERROR(tk, "low <= high", "2 and 1");
    tk_clamp(tk, x, 0, tki_nan()), CHECK_ERROR(tk, "low <= high");
    tk_log_softmax(tk, x, 2), CHECK_ERROR(tk, "log_softmax", "no axis 2");
    tk_cumulative_sum(tk, x, -3), CHECK_ERROR(tk, "cumulative_sum", "no axis -3");
    tk_widen(tk, three_ids), CHECK_ERROR(tk, "widen", "holds ids");
    tk_concat_many(tk, parts, 3, 0), CHECK_ERROR(tk, "[4, 3] and [3, 2] do not fit", "tensor 2");
    tk_concat_many(tk, parts, 4, 0), CHECK_ERROR(tk, "a tensor is missing");
    tk_concat_many(tk, parts, 0, 0), CHECK_ERROR(tk, "1 or more tensors");
    tk_concat_many(tk, NULL, 2, 0), CHECK_ERROR(tk, "1 or more tensors");
    CHECK(tki_mark(tk) == handles);
    tk_close(tk);
    const tk_tensor none = tk_cumulative_sum(NULL, tk_clamp(NULL, tk_widen(NULL, x), 0, 1), 0);
    CHECK(!tk_gather(NULL, tk_log_softmax(NULL, none, 0), three_ids).id);
}

/* Works along the channels, in a scope. */
static tk_tensor ops_along_channels(tk_context *tk, tk_tensor x) {
    const tk_scope scope = tk_scope_begin(tk);
    const tk_tensor sums = tk_cumulative_sum(tk, tk_log_softmax(tk, tk_widen(tk, x), -1), -1);
    return tk_scope_end(tk, scope, tk_add(tk, tk_clamp(tk, x, -0.1, 0.1), tk_scale(tk, sums, 0.01)));
}

/* From 5 on, a token's result depends on other tokens or on its position. */
static tk_tensor block_of_kind(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_tensor p =
        tk_param(tk, "p", (tk_param_desc){.shape = {2, {TINY_CONTEXT, TINY_WIDTH}}, .init = tk_normal(0, 1)});
    const int64_t length = tk_shape_of(tk, x).size[1];
    const int kind = *(const int *)layer->user;
    const tk_tensor places = kind >= 5 ? tk_slice(tk, p, 0, 0, length) : p;
    const tk_shape one_sample = {3, {1, length, TINY_WIDTH}};
    switch (kind) {
    case 0: x = tk_multiply(tk, tk_softmax(tk, x, -1), tk_reduce(tk, tk_scale(tk, p, 2), 0, TK_SUM)); break;
    case 1: x = tk_matmul(tk, x, tk_matmul(tk, tk_transpose(tk, p, 0, 1), p)); break;
    case 2: x = tk_concat(tk, tk_slice(tk, x, 2, 4, 12), tk_filled(tk, (tk_shape){1, {4}}, 1), 2); break;
    case 3: x = tk_maximum(tk, x, tk_filled(tk, tk_shape_of(tk, x), 0)); break;
    case 4: x = ops_along_channels(tk, x); break;
    case 5: x = tk_add(tk, x, places); break;
    case 6: x = tk_subtract(tk, x, tk_reduce(tk, x, 1, TK_MEAN)); break;
    case 7: x = tk_matmul(tk, tk_filled(tk, tki_shape_2d(length, length), 0.1), x); break;
    case 8: x = tk_add(tk, x, tk_rmsnorm(tk, "places", tk_reshape(tk, places, one_sample))); break;
    case 9:
        x = tk_linear(
            tk, "placed", x,
            (tk_linear_desc){TINY_WIDTH, .residual = tk_add(tk, tk_filled(tk, tk_shape_of(tk, x), 0), places)});
        break;
    case 10: x = tk_cumulative_sum(tk, x, 1); break;
    case 11: x = tk_log_softmax(tk, x, 1); break;
    default: x = tk_reshape(tk, tk_softmax(tk, tk_reshape(tk, x, (tk_shape){3, {1, 1, -1}}), 2), tk_shape_of(tk, x));
    }
    return tk_gpt_block(tk, x, layer);
}

TEST(only_ops_that_mix_positions_turn_the_cache_off) {
    for (int kind = 0; kind < 13; kind++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tiny_gpt(1);
        gpt.block = block_of_kind, gpt.user = &kind;
        tk_model *model = tk_gpt(tk, gpt);
        int32_t text[12] = {1, 2};
        tk_generate(model, (tk_generate_desc){.tokens = text, .prompt = 2, .count = 10});
        CHECKF(model && model->frame.habits.uncachable == (kind >= 5), "kind %d", kind);
        for (int length = 2; length < 12; length++) {
            const tiny_values logits = tiny_logits(tk, model, text, 1, length);
            const float *last = logits.at + (int64_t)(length - 1) * TINY_VOCAB;
            for (int i = 0; i < TINY_VOCAB; i++) CHECK(last[i] <= last[text[length]] + 1e-5F);
        }
        CHECK_OK(tk);
        tk_close(tk);
    }
}
