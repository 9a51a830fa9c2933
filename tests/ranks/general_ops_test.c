/* The general ops on any backend, in each precision, on wide tensors and on split ones. */
#include "ops/clamp.h"
#include "ops/concat.h"
#include "ops/constants.h"
#include "ops/cumulative.h"
#include "ops/gather.h"
#include "ops/matmul.h"
#include "ops/objective.h"
#include "ops/reduction.h"
#include "ops/scope.h"
#include "ops/softmax.h"
#include "ops/triangle.h"
#include "ranks/ranks.h"
#include "unit/models.h"

#include <math.h>

/* ---- Running one op, forward and backward ---- */

/* Every op here gets an x of [SAMPLES, LENGTH, WIDTH]. */
enum { SAMPLES = 2, LENGTH = 3, WIDTH = 14, ROWS = SAMPLES * LENGTH, COUNT = ROWS * WIDTH };
enum { MOST_RESULTS = SAMPLES * WIDTH * WIDTH }; /* of a product of x's transpose and x */

typedef enum split_kind { WHOLE, BY_CHANNELS, BY_PADDED_CHANNELS, BY_TOKENS } split_kind;

typedef struct setting {
    tk_type precision;
    bool wide;
    split_kind split;
} setting;

typedef struct outcome {
    int count; /* of y */
    double y[MOST_RESULTS], dx[COUNT];
} outcome;

typedef tk_tensor (*op_fn)(tk_context *tk, tk_tensor x, int which);

/* An operand's element is the sum of two numbers that every precision holds exactly. Only a wide one has the second,
 * which 16 bits would lose. The first is never 0, and no two in a row are equal. */
static float coarse_part(int i) { return (float)(i * 37 % 101 - 50) / 16 + 1.0F / 32; }
static float fine_part(int i) { return (float)(1 + i % 7) * 0x1p-14F; }
static double operand_at(int i, bool wide) { return wide ? coarse_part(i) + fine_part(i) : coarse_part(i); }

/* Those elements from number `first` on. */
static tk_tensor operand_of(tk_context *tk, tk_shape shape, int first, bool wide) {
    float coarse[MOST_RESULTS], fine[MOST_RESULTS];
    for (int i = 0; i < MOST_RESULTS; i++) {
        coarse[i] = coarse_part(first + i);
        fine[i] = fine_part(first + i);
    }
    const tk_tensor x = tk_tensor_new(tk, (tk_tensor_desc){shape, .values = coarse});
    if (!wide) return x;
    return tk_add(tk, tk_widen(tk, x), tk_tensor_new(tk, (tk_tensor_desc){shape, .values = fine}));
}

static tk_tensor split_as(tk_context *tk, tk_tensor x, split_kind kind) {
    tki_tensor_split split = {0};
    if (kind != WHOLE) {
        const int axis = kind == BY_TOKENS ? TKI_TOKENS : 2;
        split = tki_split_padded(tk, tk_shape_of(tk, x), axis, kind == BY_PADDED_CHANNELS ? 4 : 1);
    }
    return tki_handle(tk, tki_resplit(tk, "split", tki_use(tk, "split", x), split));
}

static void read_doubles(tk_context *tk, tk_tensor x, int count, double *out) {
    float floats[MOST_RESULTS] = {0};
    tk_read(tk, x, 0, count, floats);
    for (int i = 0; i < count; i++) out[i] = floats[i];
}

/* dy goes on where x ends, in the sequence of operands' elements. */
static outcome run_op(tk_context *tk, op_fn op, int which, setting s) {
    outcome result = {0};
    const tk_scope scope = tk_scope_begin(tk);
    const tk_tensor x = operand_of(tk, (tk_shape){3, {SAMPLES, LENGTH, WIDTH}}, 0, s.wide);
    tki_value *value = tki_use(tk, "x", x);
    if (value) { /* As a leaf, a wide x shows its gradient unrounded. */
        value->leaf = true;
        value->needs_gradient = true;
    }
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    const tk_tensor y = split_as(tk, op(tk, split_as(tk, x, s.split), which), WHOLE);
    CHECKF(tk_type_of(tk, y) == (s.wide ? TK_F32 : s.precision), "op %d gave the wrong type", which);
    tk_backward(tape, y, operand_of(tk, tk_shape_of(tk, y), COUNT, s.wide));
    result.count = (int)tki_elements(tk_shape_of(tk, y));
    read_doubles(tk, y, result.count, result.y);
    read_doubles(tk, tk_gradient_of(tk, x), COUNT, result.dx);
    tk_scope_end(tk, scope, (tk_tensor){0});
    CHECK_OK(tk);
    return result;
}

/* The largest difference, as a share of the largest wanted element. It is NaN if any difference is. */
static double relative_error(const double *got, const double *want, int count) {
    double error = 0;
    double largest = 0;
    for (int i = 0; i < count; i++) {
        if (!tki_is_finite(got[i])) return tki_nan();
        error = fmax(error, fabs(got[i] - want[i]));
        largest = fmax(largest, fabs(want[i]));
    }
    return error / largest;
}

/* A 16-bit result may be off by one step of its type, and one in fp32 by what tests/ops/tolerance.c allows for that. */
static void check_outcome(const outcome *got, const outcome *want, int which, setting s) {
    double tolerance = 0x1p-17;
    if (!s.wide && s.precision != TK_F32) tolerance = s.precision == TK_BF16 ? 0x1p-7 : 0x1p-10;
    const double y_error = relative_error(got->y, want->y, want->count);
    const double dx_error = relative_error(got->dx, want->dx, COUNT);
    CHECKF(got->count == want->count && y_error <= tolerance && dx_error <= tolerance,
           "op %d in precision %d, wide %d, split %d: y is off by %g, and dx by %g", which, s.precision, s.wide,
           s.split, y_error, dx_error);
}

/* Runs `check` on one rank in each precision, and on two that split the operand. */
static void in_each_precision(void (*check)(tk_context *tk, void *user), void *user) {
    for (tk_type precision = TK_F32; precision <= TK_F16; precision++)
        on_ranks(1, (tk_context_desc){.precision = precision}, check, user);
    on_ranks(2, (tk_context_desc){.precision = TK_BF16, .layout.tensor = 2}, check, user);
}

static split_kind last_split_of(tk_context *tk) {
    return tk_place_in(tk, TK_GROUP_TENSOR).size > 1 ? BY_TOKENS : WHOLE;
}

/* ---- The ops of losses, against plain loops ---- */

enum {
    SOFTPLUS,
    LOG_SIGMOID,
    MINIMUM,
    CLAMP,
    LOG_SOFTMAX_OF_CHANNELS,
    LOG_SOFTMAX_OF_POSITIONS,
    SUM_OF_CHANNELS,
    SUM_OF_POSITIONS,
    GATHER_ONE,
    GATHER_SEVERAL,
    CONCAT_THREE,
    LOSS_OPS
};

enum { PICKS = 3 };
static const int32_t picks[ROWS * PICKS] = {13, 0, TK_IGNORE, 7, 7, 6, 2, 2, 2, TK_IGNORE, 5, 9, 1, 12, 1, 8, 3, 4};

static tk_tensor picks_of(tk_context *tk, tk_shape shape) {
    return tk_tensor_new(tk, (tk_tensor_desc){shape, .ids = picks});
}

static tk_tensor loss_op(tk_context *tk, tk_tensor x, int which) {
    switch (which) {
    case SOFTPLUS: return tk_apply(tk, x, TK_SOFTPLUS);
    case LOG_SIGMOID: return tk_apply(tk, x, TK_LOG_SIGMOID);
    case MINIMUM: return tk_minimum(tk, x, tk_scale(tk, x, -1));
    case CLAMP: return tk_clamp(tk, x, -0.8, 1.2);
    case LOG_SOFTMAX_OF_CHANNELS: return tk_log_softmax(tk, x, -1);
    case LOG_SOFTMAX_OF_POSITIONS: return tk_log_softmax(tk, x, 1);
    case SUM_OF_CHANNELS: return tk_cumulative_sum(tk, x, -1);
    case SUM_OF_POSITIONS: return tk_cumulative_sum(tk, x, 1);
    case GATHER_ONE: return tk_gather(tk, x, picks_of(tk, tki_shape_2d(SAMPLES, LENGTH)));
    case GATHER_SEVERAL: return tk_gather(tk, x, picks_of(tk, (tk_shape){3, {SAMPLES, LENGTH, PICKS}}));
    default: return tk_concat_many(tk, (const tk_tensor[]){x, tk_scale(tk, x, 2), x}, 3, -1);
    }
}

static int result_count(int which) {
    if (which == GATHER_ONE) return ROWS;
    if (which == GATHER_SEVERAL) return ROWS * PICKS;
    return which == CONCAT_THREE ? 3 * COUNT : COUNT;
}

/* The axis through element i has `length` elements, which are `step` apart. */
static double plain_log_softmax(const double *x, int i, int length, int step) {
    const int first = i - i / step % length * step;
    double sum = 0;
    for (int j = 0; j < length; j++) sum += exp(x[first + j * step]);
    return log(exp(x[i]) / sum);
}

static double plain_cumulative_sum(const double *x, int i, int length, int step) {
    double sum = 0;
    for (int back = 0; back <= i / step % length; back++) sum += x[i - back * step];
    return sum;
}

static double plain_gather(const double *x, int i, int per_row) {
    return picks[i] == TK_IGNORE ? 0 : x[i / per_row * WIDTH + picks[i]];
}

static double plain_concat(const double *x, int i) {
    const double element = x[i / (3 * WIDTH) * WIDTH + i % WIDTH];
    return i / WIDTH % 3 == 1 ? 2 * element : element;
}

/* Element i of loss_op's result. */
static double plain_loss_op(const double *x, int i, int which) {
    switch (which) {
    case SOFTPLUS: return log(1 + exp(x[i]));
    case LOG_SIGMOID: return log(1 / (1 + exp(-x[i])));
    case MINIMUM: return -fabs(x[i]);
    case CLAMP: return fmin(fmax(x[i], -0.8), 1.2);
    case LOG_SOFTMAX_OF_CHANNELS: return plain_log_softmax(x, i, WIDTH, 1);
    case LOG_SOFTMAX_OF_POSITIONS: return plain_log_softmax(x, i, LENGTH, WIDTH);
    case SUM_OF_CHANNELS: return plain_cumulative_sum(x, i, WIDTH, 1);
    case SUM_OF_POSITIONS: return plain_cumulative_sum(x, i, LENGTH, WIDTH);
    case GATHER_ONE: return plain_gather(x, i, 1);
    case GATHER_SEVERAL: return plain_gather(x, i, PICKS);
    default: return plain_concat(x, i);
    }
}

/* The gradient is by forward differences in double precision. */
static outcome plain_outcome(int which, bool wide) {
    const double step = 0x1p-26;
    outcome want = {.count = result_count(which)};
    double x[COUNT];
    for (int j = 0; j < COUNT; j++) x[j] = operand_at(j, wide);
    for (int i = 0; i < want.count; i++) want.y[i] = plain_loss_op(x, i, which);
    for (int j = 0; j < COUNT; j++) {
        x[j] += step;
        for (int i = 0; i < want.count; i++)
            want.dx[j] += operand_at(COUNT + i, wide) * (plain_loss_op(x, i, which) - want.y[i]) / step;
        x[j] -= step;
    }
    return want;
}

static void check_loss_ops(tk_context *tk, void *user) {
    (void)user;
    for (int which = 0; which < LOSS_OPS; which++) {
        for (int wide = 0; wide < 2; wide++) {
            const outcome want = plain_outcome(which, wide);
            for (split_kind split = WHOLE; split <= last_split_of(tk); split++) {
                const setting s = {tk->precision, wide, split};
                const outcome got = run_op(tk, loss_op, which, s);
                check_outcome(&got, &want, which, s);
            }
        }
    }
}

TEST(the_ops_of_losses_equal_plain_loops) { in_each_precision(check_loss_ops, NULL); }

/* Sums of small whole numbers are exact in any order. */
static void check_cumulative_sums_of_each_length(tk_context *tk, void *user) {
    enum { LONGEST = 35 };
    float counting[LONGEST];
    (void)user;
    for (int i = 0; i < LONGEST; i++) counting[i] = (float)(i + 1);
    for (int n = 1; n <= LONGEST; n++) {
        const tk_tensor x = tk_tensor_new(tk, (tk_tensor_desc){{1, {n}}, counting, .needs_gradient = true});
        tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
        const tk_tensor y = tk_cumulative_sum(tk, x, 0);
        tk_backward(tape, y, tk_detach(tk, x));
        double sums[LONGEST], dx[LONGEST];
        read_doubles(tk, y, n, sums);
        read_doubles(tk, tk_gradient_of(tk, x), n, dx);
        for (int i = 0; i < n; i++)
            CHECKF(2 * sums[i] == (i + 1) * (i + 2) && 2 * dx[i] == n * (n + 1) - i * (i + 1), "%d of %d", i, n);
    }
}

TEST(cumulative_sums_are_right_at_every_length) {
    on_ranks(1, (tk_context_desc){0}, check_cumulative_sums_of_each_length, NULL);
}

/* Each element is compared by its own size, so a tiny result may not be rounded to 0. */
static void check_extremes(tk_context *tk, tk_function function) {
    static const float extremes[] = {-1e30F, -200, -80, -20, 0, 20, 80, 200, 1e30F};
    enum { N = TKI_COUNT(extremes) };
    const tk_tensor x = tk_tensor_new(tk, (tk_tensor_desc){{1, {N}}, extremes, .needs_gradient = true});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    const tk_tensor y = tk_apply(tk, x, function);
    tk_backward(tape, y, tk_filled(tk, tk_shape_of(tk, x), 1));
    double values[N], slopes[N];
    read_doubles(tk, y, N, values);
    read_doubles(tk, tk_gradient_of(tk, x), N, slopes);
    const double sign = function == TK_SOFTPLUS ? 1 : -1;
    for (int i = 0; i < N; i++) {
        const double a = sign * extremes[i];
        const double value = a > 700 ? a : log1p(exp(a));
        const double slope = 1 / (1 + exp(-a));
        const double smallest_normal = 0x1p-126;
        CHECK_NEAR(values[i], sign * value, 0x1p-20 * value + smallest_normal);
        CHECK_NEAR(slopes[i], slope, 0x1p-20 * slope + smallest_normal);
    }
}

/* The first row has a masked logit and one whose probability underflows. The second row is ignored. */
static void check_masked_logits(tk_context *tk) {
    const float logits[] = {-INFINITY, 1000, 0, -INFINITY, 1, 2};
    const tk_tensor x = tk_tensor_new(tk, (tk_tensor_desc){{2, {2, 3}}, logits, .needs_gradient = true});
    const tk_tensor ids = tk_tensor_new(tk, (tk_tensor_desc){{1, {2}}, .ids = (const int32_t[]){2, TK_IGNORE}});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    const tk_tensor y = tk_gather(tk, tk_log_softmax(tk, x, -1), ids);
    tk_backward(tape, y, tk_filled(tk, tki_shape_2d(2, 1), 1));
    double picked[2], dx[6];
    read_doubles(tk, y, 2, picked);
    read_doubles(tk, tk_gradient_of(tk, x), 6, dx);
    CHECK(relative_error(picked, (const double[]){-1000, 0}, 2) == 0);
    CHECK(relative_error(dx, (const double[]){0, -1, 1, 0, 0, 0}, 6) == 0);
}

static void check_large_magnitudes(tk_context *tk, void *user) {
    (void)user;
    check_extremes(tk, TK_SOFTPLUS);
    check_extremes(tk, TK_LOG_SIGMOID);
    check_masked_logits(tk);
}

TEST(the_ops_of_losses_are_exact_at_large_magnitudes) {
    on_ranks(1, (tk_context_desc){0}, check_large_magnitudes, NULL);
}

/* ---- Wide operands, against a context in fp32 ---- */

enum { OTHER_OPS = 19 };

static tk_tensor other_op(tk_context *tk, tk_tensor x, int which) {
    const tk_tensor narrow = operand_of(tk, tk_shape_of(tk, x), 5, false);
    switch (which) {
    case 0: return tk_add(tk, x, tk_apply(tk, x, TK_SIN));
    case 1: return tk_add(tk, narrow, x);
    case 2: return tk_scale(tk, x, 0.3);
    case 3: return tk_activate(tk, x, TK_SILU);
    case 4: return tk_dropout(tk, "dropout", x, 0.25);
    case 5: return tk_multiply(tk, tk_detach(tk, x), x);
    case 6: return tk_divide(tk, tk_constant(tk, 0.3), x);
    case 7: return tk_reduce(tk, x, 1, TK_MEAN);
    case 8: return tk_reduce(tk, x, -1, TK_MAX);
    case 9: return tk_softmax(tk, x, -1);
    case 10: return tk_slice(tk, x, 2, 3, 5);
    case 11: return tk_transpose(tk, x, 0, 2);
    case 12: return tk_reshape(tk, x, tki_shape_2d(-1, 4));
    case 13: return tk_concat(tk, narrow, x, 1);
    case 14: return tk_lower_triangle(tk, x, 0.3);
    case 15: return tk_matmul(tk, x, tk_transpose(tk, narrow, 1, 2));
    case 16: return tk_matmul(tk, tk_transpose(tk, narrow, 1, 2), x);
    case 17: return tk_matmul(tk, x, tk_transpose(tk, x, 1, 2));
    default: return tk_widen(tk, x);
    }
}

static void check_wide_ops(tk_context *tk, void *user) {
    const outcome *wanted = user;
    for (int which = 0; which < OTHER_OPS; which++) {
        for (split_kind split = WHOLE; split <= last_split_of(tk); split++) {
            const setting s = {tk->precision, true, split};
            const outcome got = run_op(tk, other_op, which, s);
            check_outcome(&got, &wanted[which], which, s);
        }
    }
    /* A narrow operand's gradient comes back through tk_widen, in its own type. */
    const tk_tensor x = tk_tensor_new(tk, (tk_tensor_desc){{1, {1}}, (const float[]){3}, .needs_gradient = true});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_backward(tape, tk_multiply(tk, tk_widen(tk, x), x), tk_widen(tk, tk_constant(tk, 1)));
    double dx = 0;
    read_doubles(tk, tk_gradient_of(tk, x), 1, &dx);
    CHECK(dx == 6);
}

TEST(wide_operands_give_the_results_and_gradients_of_fp32) {
    static outcome wanted[OTHER_OPS];
    tk_context *tk = tk_open((tk_context_desc){.threads = 1, .ranks.count = 1});
    for (int which = 0; which < OTHER_OPS; which++)
        wanted[which] = run_op(tk, other_op, which, (setting){TK_F32, true, WHOLE});
    tk_close(tk);
    in_each_precision(check_wide_ops, wanted);
}

/* ---- In models ---- */

/* Takes an offset away from its input, and adds it to its wide output. */
static void offset_block(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *offset) {
    const tk_linear_desc up = {TINY_WIDTH, .init = tk_normal(0, 0.25), .split = TK_COLUMNS};
    const tk_linear_desc down = {TINY_WIDTH, .init = tk_normal(0, 0.25), .split = TK_ROWS};
    const tk_tensor shift = tk_constant(tk, *(const double *)offset);
    const tk_scope scope = tk_scope_begin(tk);
    const tk_tensor y = tk_linear(tk, "down", tk_linear(tk, "up", tk_subtract(tk, in[0], shift), up), down);
    out[0] = tk_scope_end(tk, scope, tk_add(tk, tk_widen(tk, y), shift));
}

/* The stream between the blocks carries the offset. With none the loss is the head's, and otherwise of general ops. */
static tk_tensor offset_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    static const char *const names[] = {"a", "b", "c", "d"};
    const double offset = *(const double *)args;
    const tk_embedding_desc table = {.width = TINY_WIDTH, .init = tk_normal(0, 1)};
    const tk_scope scope = tk_scope_begin(tk);
    tk_tensor x = tk_widen(tk, tk_embedding(tk, "tokens", inputs.tokens, table));
    x = tk_add(tk, x, tk_constant(tk, offset));
    for (int i = 0; i < TKI_COUNT(names); i++)
        tk_block(tk, names[i], (tk_block_desc){offset_block, &x, 1, &x, 1, args, 0});
    x = tk_scope_end(tk, scope, tk_subtract(tk, x, tk_constant(tk, offset)));
    if (offset == 0 || !inputs.targets.id) return tk_head(tk, "head", x, inputs.targets, (tk_head_desc){0});
    const tk_tensor logits = tk_head(tk, "head", x, (tk_tensor){0}, (tk_head_desc){0});
    const tk_tensor picked = tk_gather(tk, tk_log_softmax(tk, tk_widen(tk, logits), -1), inputs.targets);
    return tk_loss(tk, tk_scale(tk, picked, -1));
}

/* At an offset of 256, bf16 would keep only even numbers of the stream, and fp32 keeps it to 2^-15. So the two models
 * differ by no more than a few of their bf16 roundings. */
static void compare_offsets(tk_context *tk, void *user) {
    static const double offsets[] = {0, 256};
    tk_model *plain = tiny_model(tk, offset_forward, &offsets[0]);
    tk_model *shifted = tiny_model(tk, offset_forward, &offsets[1]);
    tk_set_recompute(shifted, *(const tk_recompute *)user);
    tiny_rows rows;
    const tk_batch batch = tiny_ragged_batch(&rows, 1, 3, 7);
    const double loss = tk_forward_backward(plain, batch);
    CHECK_NEAR(tk_forward_backward(shifted, batch), loss, 0x1p-8 * loss);
    const tiny_values want = tiny_gradients(tk_params_of(plain));
    const tiny_values got = tiny_gradients(tk_params_of(shifted));
    CHECK_NEAR(tiny_distance(&got, &want), 0, 0x1p-6);
}

TEST(wide_tensors_and_scopes_cross_blocks_recomputation_and_stages) {
    static const tk_layout layouts[] = {{.pipeline = 2, .tensor = 2, .sequence_parallel = true},
                                        {.pipeline = 2, .zero_stage = 3},
                                        {.context = 2, .tensor = 2, .offload_activations = true}};
    for (int i = 0; i < TKI_COUNT(layouts); i++) {
        tk_recompute recompute = {.group = 2 - i};
        on_ranks(4, (tk_context_desc){.precision = TK_BF16, .layout = layouts[i]}, compare_offsets, &recompute);
    }
}
