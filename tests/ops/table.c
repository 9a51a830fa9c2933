/* The rows of the op table. A row's prepare function makes a kernel's operands and fills in its arguments.
 *
 * An operand's values follow from the seed and its name alone, so every backend gets the same ones. Each has guard
 * bytes around it, which show a stray write and spoil a stray read. The options are few and shared, so a kernel that
 * has other modes borrows one for each, and its function's comment says which. */
#include "ops/table.h"

#include <math.h>
#include <stdlib.h>

enum { GUARD = TKI_ALIGNMENT };
enum { ROW_AXIS = 2, COLUMN_AXIS = 3 }; /* of the kernel `each` */

#define DEFINE_RUN(name, type) \
    static void run_##name(const op_case *c) { tki_run_##name(c->tk->device, &c->args.name); }
TKI_KERNELS(DEFINE_RUN)

/* ---- The values of operands ---- */

/* Makes one element of an operand from 64 random bits. */
typedef double (*maker)(const op_case *c, uint64_t bits);

/* Uniform from 0 to 1. */
static double unit(uint64_t bits) { return (double)(bits >> 40) / (1 << 24); }

/* Bell-shaped, with a deviation of 1. */
static double real(const op_case *c, uint64_t bits) {
    (void)c;
    return 2 * (unit(bits) + unit(bits << 20) + unit(bits << 40) - 1.5);
}

static double positive(const op_case *c, uint64_t bits) { return 0.01 + fabs(real(c, bits)); }
static double sparse(const op_case *c, uint64_t bits) { return bits % 5 ? real(c, bits) : 0; }

/* Keeps the elements of a product at a size of about 1. */
static double by_depth(const op_case *c, uint64_t bits) { return real(c, bits) / sqrt((double)c->shape.k); }
static double wide(const op_case *c, uint64_t bits) { return 4 * real(c, bits) + 3; }

static double near_one(const op_case *c, uint64_t bits) {
    (void)c;
    return 0.5 + unit(bits);
}

/* See embed_of for the two ids that a gap adds. */
static double table_id(const op_case *c, uint64_t bits) {
    return (double)(bits % (uint64_t)(c->shape.k + (c->options.gap ? 2 : 0)));
}

/* A fifth of the targets are ignored. */
static double target(const op_case *c, uint64_t bits) {
    return unit(bits) < 0.2 ? TK_IGNORE : (double)(bits % (uint64_t)c->shape.n);
}

/* Of a vocabulary that three ranks share. */
static double shared_target(const op_case *c, uint64_t bits) {
    return unit(bits) < 0.2 ? TK_IGNORE : (double)(bits % (uint64_t)(3 * c->shape.n));
}

/* ---- Making operands ---- */

typedef struct operand {
    const char *name;
    op_use use;
    tk_type type;
    int64_t rows, columns;
    maker make; /* default: real */
    bool dense; /* it has no stride of its own */
} operand;

static void fill(const op_case *c, const op_buffer *buffer, maker make, char *host) {
    const uint64_t key = tki_key_named(c->options.seed, buffer->name);
    const tki_view view = tki_view_of(host + buffer->front, buffer->view.type, buffer->view.stride);
    for (int64_t r = 0; r < buffer->rows; r++) {
        for (int64_t i = 0; i < buffer->columns; i++) {
            const double value = make(c, tki_key_at(key, (uint64_t)(r * buffer->columns + i)));
            void *to = tki_view_at(view, r, i).data;
            const float single = (float)value;
            if (view.type == TK_I32) {
                *(int32_t *)to = (int32_t)value;
            } else {
                tki_narrow(to, view.type, &single, 1);
            }
        }
    }
}

/* Adds an operand to the case, on its device. Outputs start as guard bytes, so one that is not written shows. */
static tki_view add(op_case *c, operand o) {
    op_buffer *buffer = &c->buffers[c->buffer_count++];
    const int64_t size = tki_type_size(o.type);
    const int64_t stride = o.columns + (o.dense ? 0 : c->options.gap);
    *buffer = (op_buffer){.name = o.name, .use = o.use, .rows = o.rows, .columns = o.columns, .front = GUARD};
    buffer->view = tki_view_of(NULL, o.type, stride);
    if (o.use != OP_SCRATCH) buffer->front += c->options.offset * size;
    buffer->bytes = tki_size_add(tki_size_mul(tki_size_mul(o.rows, stride), size), buffer->front + GUARD);
    buffer->span = tki_pool_take(c->tk->pool, buffer->bytes, TK_MEMORY_WEIGHTS);
    char *host = tki_alloc_raw(&c->tk->env, buffer->bytes, "an operand");
    if (!host) return buffer->view;
    memset(host, OP_GUARD_BYTE, (size_t)buffer->bytes);
    if (o.use == OP_INPUT || o.use == OP_UPDATED) fill(c, buffer, o.make ? o.make : real, host);
    tki_upload(c->tk->device, buffer->span->data, host, buffer->bytes);
    tki_free(&c->tk->env, host);
    buffer->view.data = buffer->span->data + buffer->front;
    return buffer->view;
}

static tki_view input(op_case *c, const char *name, int64_t rows, int64_t columns) {
    return add(c, (operand){.name = name, .use = OP_INPUT, .type = c->options.type, .rows = rows, .columns = columns});
}

/* An output that may be accumulated into. */
static tki_view sum(op_case *c, const char *name, tk_type type, int64_t rows, int64_t columns) {
    tki_view view = add(c, (operand){.name = name,
                                     .use = c->options.accumulate ? OP_UPDATED : OP_OUTPUT,
                                     .type = type,
                                     .rows = rows,
                                     .columns = columns});
    view.accumulate = c->options.accumulate;
    return view;
}

static tki_view output(op_case *c, const char *name, int64_t rows, int64_t columns) {
    return add(c, (operand){.name = name, .use = OP_OUTPUT, .type = c->options.type, .rows = rows, .columns = columns});
}

/* One row with no gap after it. `make` may be NULL. */
static tki_view vector(op_case *c, const char *name, op_use use, tk_type type, int64_t count, maker make) {
    const operand o = {
        .name = name, .use = use, .type = type, .rows = 1, .columns = count, .make = make, .dense = true};
    return add(c, o);
}

static float *floats(op_case *c, const char *name, op_use use, int64_t count, maker make) {
    return vector(c, name, use, TK_F32, count, make).data;
}

static const int32_t *ids(op_case *c, const char *name, maker make) {
    return vector(c, name, OP_INPUT, TK_I32, c->shape.m, make).data;
}

/* It drops a quarter. The offsets are arbitrary, and none is 0, as on a rank that holds a part from the middle. */
static tki_dropout dropout_of(const op_case *c, int64_t positions) {
    if (!c->options.dropout) return (tki_dropout){0};
    return (tki_dropout){.threshold = 1U << 30,
                         .scale = 4.0F / 3,
                         .key = tki_key_at(c->options.seed, 7),
                         .first_sample = 3,
                         .positions = positions,
                         .first_row = 2,
                         .first_column = 5,
                         .position_map = {.first = 4, .half = 3, .skipped = 6},
                         .first_key = 9};
}

static tki_epilogue epilogue_of(op_case *c, tk_type type, bool backward) {
    const int64_t m = c->shape.m, n = c->shape.n;
    tki_epilogue then = {.out = sum(c, "out", type, m, n), .activation = c->options.activation};
    if (c->options.bias && !backward) then.bias = input(c, "bias", 1, n);
    if (c->options.residual) then.residual = input(c, "residual", m, n);
    if (then.activation && backward) then.saved_z = input(c, "z", m, n);
    if (then.activation && !backward) then.save_z = output(c, "z", m, n);
    then.dropout = dropout_of(c, 5);
    return then;
}

/* ---- The kernels ---- */

static void prepare_map(op_case *c) {
    const int64_t m = c->shape.m, n = c->shape.n;
    tki_map_args *args = &c->args.map;
    *args = (tki_map_args){.rows = m, .columns = n, .x = input(c, "x", m, n), .scale = 0.75F};
    const op_options o = c->options;
    /* The gradient of a plain bias has no output but the sums. */
    const bool only_sums = o.variant && o.bias && !o.activation && !o.residual && !o.dropout;
    if (!only_sums) args->then = epilogue_of(c, c->options.type, c->options.variant);
    if (c->options.variant && c->options.bias) {
        args->column_sums = sum(c, "column_sums", TK_F32, 1, n);
        args->workspace = floats(c, "workspace", OP_SCRATCH, tki_most_pieces(m) * n, NULL);
    }
    c->run = run_map;
}

static void prepare_product(op_case *c, bool a_transposed, bool b_transposed, tk_type type) {
    const int64_t m = c->shape.m, n = c->shape.n, k = c->shape.k;
    tki_matmul_args *args = &c->args.matmul;
    *args = (tki_matmul_args){.m = m, .n = n, .k = k, .a_transposed = a_transposed, .b_transposed = b_transposed};
    args->a = input(c, "a", a_transposed ? k : m, a_transposed ? m : k);
    args->b = add(c, (operand){.name = "b",
                               .use = OP_INPUT,
                               .type = c->options.type,
                               .rows = b_transposed ? n : k,
                               .columns = b_transposed ? k : n,
                               .make = by_depth});
    if (c->options.accumulate) /* such a product has no other epilogue */
        c->options = (op_options){.type = c->options.type,
                                  .accumulate = true,
                                  .gap = c->options.gap,
                                  .offset = c->options.offset,
                                  .seed = c->options.seed};
    args->then = epilogue_of(c, type, !b_transposed);
    c->run = run_matmul;
    c->flops = 2.0 * (double)m * (double)n * (double)k;
}

static void prepare_matmul(op_case *c) { prepare_product(c, false, true, c->options.type); }
static void prepare_matmul_dx(op_case *c) { prepare_product(c, false, false, c->options.type); }
static void prepare_matmul_dw(op_case *c) { prepare_product(c, true, false, TK_F32); }

/* The sizes are rounded up to what FP8 takes. The variant has E5M2 on the left, and an fp32 result. */
static void prepare_matmul_fp8(op_case *c) {
    c->shape.n = tki_round_up(c->shape.n, TKI_FP8_MULTIPLE);
    c->shape.k = tki_round_up(c->shape.k, TKI_FP8_MULTIPLE);
    const int64_t m = c->shape.m, n = c->shape.n, k = c->shape.k;
    const op_options o = c->options;
    c->options.gap = o.gap ? 16 : 0;
    c->options.offset = 0;
    if (o.accumulate || o.variant)
        c->options = (op_options){.type = o.type, .accumulate = o.accumulate, .seed = o.seed};
    tki_matmul_args *args = &c->args.matmul;
    *args = (tki_matmul_args){.m = m, .n = n, .k = k, .b_transposed = true, .unscale = (float)(0.3 / sqrt((double)k))};
    args->a =
        add(c, (operand){.name = "a", .use = OP_INPUT, .type = o.variant ? TK_E5M2 : TK_E4M3, .rows = m, .columns = k});
    args->b = add(c, (operand){.name = "b", .use = OP_INPUT, .type = TK_E4M3, .rows = n, .columns = k, .make = wide});
    args->then = epilogue_of(c, o.variant ? TK_F32 : o.type, false);
    c->run = run_matmul;
    c->flops = 2.0 * (double)m * (double)n * (double)k;
}

/* The scale makes some values saturate or, with dropout, subnormal. */
static tki_fp8_output fp8_output_of(op_case *c, tk_type type, int64_t columns, bool plain, bool transposed) {
    const int64_t m = c->shape.m;
    tki_fp8_output fp8 = {.type = type};
    fp8.scale = c->options.dropout ? 7 / tki_fp8_largest(type) : tki_fp8_largest(type) / 2.1F;
    c->options.offset = 0;
    operand form = {.name = "plain", .use = OP_OUTPUT, .type = type, .rows = m, .columns = columns, .dense = true};
    if (plain) fp8.plain = add(c, form).data;
    form.name = "transposed";
    form.rows = columns;
    form.columns = tki_round_up(m, TKI_FP8_MULTIPLE);
    if (transposed) fp8.transposed = add(c, form).data;
    fp8.largest = (uint32_t *)floats(c, "largest", OP_UPDATED, 1, positive);
    c->buffers[c->buffer_count - 1].follows_rounding = true;
    return fp8;
}

/* Bias and a residual each leave out a form. */
static void prepare_quantize(op_case *c) {
    const int64_t m = c->shape.m;
    const int64_t n = tki_round_up(c->shape.n, TKI_FP8_MULTIPLE);
    const op_options o = c->options;
    tki_quantize_args *args = &c->args.quantize;
    *args = (tki_quantize_args){.rows = m, .columns = n, .x = input(c, "x", m, n)};
    args->fp8 = fp8_output_of(c, o.variant ? TK_E5M2 : TK_E4M3, n, !o.bias, o.bias || !o.residual);
    c->run = run_quantize;
}

/* With either ReLU as the activation, a norm has no gain. */
static bool has_gain(const op_case *c) { return c->options.activation != TK_RELU && c->options.activation != TK_RELU2; }

static tki_norm_args norm_of(op_case *c, tki_view x, bool has_y) {
    const int64_t m = c->shape.m, n = c->shape.n;
    tki_norm_args args = {.rows = m, .columns = n, .centered = !c->options.variant, .epsilon = 1e-2F, .x = x};
    if (has_gain(c)) args.gain = input(c, "gain", 1, n);
    if (c->options.bias) args.bias = input(c, "norm_bias", 1, n);
    if (has_y) args.y = output(c, "y", m, n);
    args.stats = floats(c, "stats", OP_OUTPUT, 2 * m, NULL);
    return args;
}

static tki_view norm_input(op_case *c) {
    const int64_t m = c->shape.m, n = c->shape.n;
    return add(c,
               (operand){.name = "x", .use = OP_INPUT, .type = c->options.type, .rows = m, .columns = n, .make = wide});
}

static void prepare_norm(op_case *c) {
    c->args.norm = norm_of(c, norm_input(c), true);
    c->run = run_norm;
}

/* A residual leaves out the transposed form. */
static void prepare_norm_to_fp8(op_case *c) {
    c->shape.n = tki_round_up(c->shape.n, TKI_FP8_MULTIPLE);
    c->args.norm_to_fp8.norm = norm_of(c, norm_input(c), false);
    c->args.norm_to_fp8.fp8 = fp8_output_of(c, TK_E4M3, c->shape.n, true, !c->options.residual);
    c->run = run_norm_to_fp8;
}

static void run_matmul_norm(const op_case *c) {
    tki_matmul_args args = c->args.matmul;
    args.norm = &c->fused_norm;
    tki_run_matmul(c->tk->device, &args);
}

/* The epsilon keeps the norm from magnifying the rounding of its input, which may differ between backends. */
static void prepare_matmul_norm(op_case *c) {
    c->options.accumulate = false;
    prepare_matmul(c);
    c->fused_norm = norm_of(c, c->args.matmul.then.out, true);
    c->fused_norm.epsilon = 16;
    c->buffers[c->buffer_count - 1].follows_rounding = true;
    c->run = run_matmul_norm;
}

/* Runs the forward kernel, whose outputs the backward one reads. */
static void run_forward(op_case *c) {
    c->run(c);
    for (int i = 0; i < c->buffer_count; i++) c->buffers[i].use = OP_INPUT;
}

/* With a residual, it sums dx. */
static void prepare_norm_backward(op_case *c) {
    const int64_t m = c->shape.m, n = c->shape.n;
    tki_norm_args *args = &c->args.norm_backward;
    prepare_norm(c);
    run_forward(c);
    args->dy = input(c, "dy", m, n);
    args->dx = sum(c, "dx", c->options.type, m, n);
    if (has_gain(c)) args->dgain = sum(c, "dgain", TK_F32, 1, n);
    if (c->options.bias) args->dbias = sum(c, "dbias", TK_F32, 1, n);
    if (c->options.residual) args->dx_sums = sum(c, "dx_sums", TK_F32, 1, n);
    args->workspace = floats(c, "workspace", OP_SCRATCH, tki_most_pieces(m) * tki_norm_sums(args) * n, NULL);
    c->run = run_norm_backward;
}

/* With a gap, the table is one rank's, and lacks the first id and the last. */
static tki_embed_args embed_of(op_case *c) {
    const int64_t lacks = c->options.gap > 0 ? 1 : 0;
    return (tki_embed_args){.rows = c->shape.m,
                            .columns = c->shape.n,
                            .lookup = {.ids = c->options.variant ? NULL : ids(c, "ids", table_id),
                                       .positions = c->shape.k + 2 * lacks,
                                       .first_row = c->options.gap,
                                       .first_id = lacks,
                                       .count = c->shape.k,
                                       .position_map = {.half = 2, .skipped = lacks}}};
}

static void prepare_embed(op_case *c) {
    c->args.embed = embed_of(c);
    c->args.embed.table = input(c, "table", c->shape.k, c->shape.n);
    c->args.embed.then = epilogue_of(c, c->options.type, false);
    c->run = run_embed;
}

static void prepare_embed_backward(op_case *c) {
    c->args.embed_backward = embed_of(c);
    c->args.embed_backward.dy = input(c, "dy", c->shape.m, c->shape.n);
    c->args.embed_backward.dtable = add(
        c, (operand){.name = "dtable", .use = OP_UPDATED, .type = TK_F32, .rows = c->shape.k, .columns = c->shape.n});
    c->run = run_embed_backward;
}

/* Scattered blocks within scattered squares of 96 positions, so that whole tiles and whole rows see nothing.
 * No query sees the keys from 128 to 255. */
static bool sees_at_random(const void *user, int64_t head, int64_t query, int64_t key) {
    const op_case *c = user;
    const uint64_t seed = tki_key_at(c->options.seed, (uint64_t)head);
    const uint64_t block = (uint64_t)c->shape.block;
    const uint64_t i = (uint64_t)query, j = (uint64_t)key;
    const bool always_hidden = j * block / 128 == 1;
    const uint64_t square = (i * block / 96) << 16 | (j * block / 96);
    const bool square_seen = tki_key_at(seed, square) % 4 != 0;
    const bool block_seen = tki_key_at(~seed, i << 16 | j) % 3 != 0;
    return !always_hidden && square_seen && block_seen;
}

/* With bias, each head has a layout. With a gap, the kernel has a part from the middle. */
static tki_block_mask mask_of(op_case *c, tki_attention_args args) {
    const op_shape s = c->shape;
    const int64_t gap = c->options.gap;
    const tk_mask_desc desc = {.block = s.block,
                               .length = s.length + 5 * gap,
                               .heads = c->options.bias ? s.heads : 1,
                               .sees = sees_at_random,
                               .user = c};
    if (s.block) c->mask = tk_mask_new(c->tk, desc);
    if (c->mask && tki_graph_of(c->tk)) tki_use_mask(c->tk, "mask", c->mask, s.heads, &args);
    return tki_mask_from(args.mask, 5 * gap, gap);
}

/* The operands of a call whose sizes are set, and that has that many queries and keys in all. */
static void add_attention_operands(op_case *c, int64_t queries, int64_t keys) {
    const op_shape s = c->shape;
    tki_attention_args *args = &c->args.attention;
    args->mask = mask_of(c, *args);
    args->q = input(c, "q", queries, s.heads * s.head_size);
    args->k = input(c, "k", keys, s.kv_heads * s.head_size);
    args->v = input(c, "v", keys, s.kv_heads * s.head_size);
    args->y = output(c, "y", queries, s.heads * s.head_size);
    args->log_sums = floats(c, "log_sums", OP_OUTPUT, queries * s.heads, NULL);
    c->run = run_attention;
}

static tki_attention_args regular_attention(const op_case *c) {
    const op_shape s = c->shape;
    return (tki_attention_args){.samples = s.samples,
                                .length = s.length,
                                .heads = s.heads,
                                .kv_heads = s.kv_heads,
                                .head_size = s.head_size,
                                .window = s.window ? tki_min(s.window, s.length) : s.length,
                                .causal = !c->options.variant,
                                .scale = (float)(1 / sqrt((double)s.head_size)),
                                .dropout = dropout_of(c, s.length)};
}

static void prepare_attention(op_case *c) {
    const op_shape s = c->shape;
    tki_attention_args *args = &c->args.attention;
    *args = regular_attention(c);
    add_attention_operands(c, s.samples * s.length, s.samples * s.length);
    const double behind = (double)args->window * ((double)s.length - (double)(args->window - 1) / 2);
    const double pairs = behind + (args->causal ? 0 : (double)s.length * (double)(s.length - 1) / 2);
    c->flops = 4 * pairs * (1 - args->mask.hidden) * (double)(s.samples * s.heads * s.head_size);
}

/* An input that holds a copy of a table of the host's. */
static const void *table_of(op_case *c, const char *name, const void *host, int64_t bytes) {
    void *device = vector(c, name, OP_INPUT, TK_I32, bytes / (int64_t)sizeof(int32_t), NULL).data;
    tki_upload(c->tk->device, device, host, bytes);
    return device;
}

/* Sequences of a third of the length, of all of it, of one token, and of half of it. */
static void prepare_attention_ragged(op_case *c) {
    enum { COUNT = 4 };
    const int64_t n = c->shape.length;
    const int64_t lengths[COUNT] = {tki_ceil_div(n, 3), n, 1, tki_ceil_div(n, 2)};
    tki_sequence sequences[COUNT];
    int32_t row = 0;
    for (int i = 0; i < COUNT; i++) {
        sequences[i] = (tki_sequence){.row = row, .length = (int32_t)lengths[i], .sample = i / 2, .index = 7 * i};
        row += sequences[i].length;
    }
    tki_attention_args *args = &c->args.attention;
    *args = regular_attention(c);
    args->samples = COUNT;
    args->sequence_rows = row;
    args->sequences = table_of(c, "sequences", sequences, sizeof sequences);
    add_attention_operands(c, row, row);
}

/* There are about a third as many keys as queries or, in the variant, twice as many. */
static void prepare_attention_unequal(op_case *c) {
    const int64_t queries = c->shape.length;
    const int64_t keys = c->options.variant ? 2 * queries + 1 : queries / 3 + 2;
    tki_attention_args *args = &c->args.attention;
    *args = regular_attention(c);
    args->samples = 1;
    args->causal = false;
    args->extra_keys = keys - queries;
    args->window = tki_max(args->window, queries - keys + 1);
    c->shape.length = tki_max(queries, keys); /* for the mask */
    add_attention_operands(c, queries, keys);
    c->shape.length = queries;
}

/* Tensor cores round the softmax, so these are as near as the gradients are. */
static tki_view sums_of(op_case *c, const char *name, int64_t heads) {
    const int64_t rows = tki_sums_row(&c->args.attention, c->shape.samples, 0);
    const tki_view view = sum(c, name, TK_F32, rows, heads * c->shape.head_size);
    c->buffers[c->buffer_count - 1].follows_rounding = true;
    return view;
}

/* Runs the forward kernel that has been prepared, and prepares the backward one. */
static void add_attention_gradients(op_case *c) {
    const op_shape s = c->shape;
    tki_attention_args *args = &c->args.attention_backward;
    const int64_t queries = args->sequences ? args->sequence_rows : args->samples * args->length;
    const int64_t keys = queries + args->extra_keys;
    run_forward(c);
    args->dy = input(c, "dy", queries, s.heads * s.head_size);
    args->dq = sum(c, "dq", c->options.type, queries, s.heads * s.head_size);
    args->dk = sum(c, "dk", c->options.type, keys, s.kv_heads * s.head_size);
    args->dv = sum(c, "dv", c->options.type, keys, s.kv_heads * s.head_size);
    args->workspace = floats(c, "workspace", OP_SCRATCH, tki_attention_workspace(args), NULL);
    c->run = run_attention_backward;
}

static void prepare_attention_ragged_backward(op_case *c) {
    prepare_attention_ragged(c);
    add_attention_gradients(c);
}

static void prepare_attention_unequal_backward(op_case *c) {
    prepare_attention_unequal(c);
    add_attention_gradients(c);
}

/* With a residual, it sums the gradients. */
static void prepare_attention_backward(op_case *c) {
    const op_shape s = c->shape;
    tki_attention_args *args = &c->args.attention_backward;
    prepare_attention(c);
    add_attention_gradients(c);
    if (c->options.residual && !c->options.accumulate && s.head_size <= TKI_MAX_SUMMED_HEAD_SIZE) {
        args->dq_sums = sums_of(c, "dq_sums", s.heads);
        args->dk_sums = sums_of(c, "dk_sums", s.kv_heads);
        args->dv_sums = sums_of(c, "dv_sums", s.kv_heads);
    }
    c->flops *= 2.5; /* five products, where the forward pass has two */
}

static void prepare_merge(op_case *c) {
    const op_shape s = c->shape;
    tki_merge_args *args = &c->args.merge;
    *args = (tki_merge_args){.length = s.length, .heads = s.heads, .head_size = s.head_size};
    args->part = input(c, "part", s.length, s.heads * s.head_size);
    args->y = sum(c, "y", TK_F32, s.length, s.heads * s.head_size);
    args->part_log_sums = floats(c, "part_log_sums", OP_INPUT, s.heads * s.length, wide);
    args->log_sums = sum(c, "log_sums", TK_F32, s.heads, s.length);
    args->log_sums.accumulate = false;
    c->run = run_merge;
}

/* The first sequence has filled its room, and each later one has half as many keys. They take the cache from its end.
 */
static void prepare_decode(op_case *c) {
    const op_shape s = c->shape;
    const int64_t samples = tki_max(s.samples, 1);
    tki_decode_args *args = &c->args.decode;
    *args = (tki_decode_args){.samples = samples, .heads = s.heads, .kv_heads = s.kv_heads, .head_size = s.head_size};
    args->room = s.length;
    args->window = s.window ? tki_min(s.window, s.length) : s.length;
    args->scale = (float)(1 / sqrt((double)s.head_size));
    const tki_attention_args one_sample = {.samples = 1, .length = s.length, .heads = s.heads, .window = s.length};
    args->mask = mask_of(c, one_sample).by_query;
    tki_sequence *sequences = calloc((size_t)samples, sizeof *sequences);
    if (!sequences) abort();
    for (int64_t i = 0; i < samples; i++)
        sequences[i] =
            (tki_sequence){.sample = (int32_t)(samples - 1 - i), .position = (int32_t)((s.length - 1) >> (i % 4))};
    args->sequences = table_of(c, "sequences", sequences, samples * (int64_t)sizeof *sequences);
    free(sequences);
    args->q = input(c, "q", samples, s.heads * s.head_size);
    args->k = input(c, "k", samples * s.length, s.kv_heads * s.head_size);
    args->v = input(c, "v", samples * s.length, s.kv_heads * s.head_size);
    args->y = output(c, "y", samples, s.heads * s.head_size);
    args->workspace = floats(c, "workspace", OP_SCRATCH, samples * s.heads * args->window, NULL);
    c->run = run_decode;
}

/* With bias, it rotates about half of each head. */
static void prepare_rope(op_case *c) {
    const op_shape s = c->shape;
    tki_rope_args *args = &c->args.rope;
    *args = (tki_rope_args){
        .rows = s.samples * s.length,
        .heads = s.heads,
        .head_size = s.head_size,
        .pairs = s.head_size / (c->options.bias ? 4 : 2),
        .positions = s.length,
        .position_map = {.first = 100000 * (int64_t)c->options.gap, .half = s.length / 2, .skipped = c->options.gap},
        .interleaved = c->options.variant,
        .scale = c->options.residual ? 1.125F : 1};
    for (int64_t i = 0; i < args->pairs; i++) args->frequencies[i] = (uint32_t)tki_key_at(c->options.seed, (uint64_t)i);
    args->x = input(c, "x", args->rows, s.heads * s.head_size);
    args->y = sum(c, "y", c->options.type, args->rows, s.heads * s.head_size);
    c->run = run_rope;
}

/* With a residual, there is no factor. */
static void prepare_gate(op_case *c) {
    const int64_t m = c->shape.m, n = c->shape.n;
    tki_gate_args *args = &c->args.gate;
    *args = (tki_gate_args){.rows = m, .columns = n, .activation = c->options.activation, .z = input(c, "z", m, n)};
    if (!c->options.residual) args->factor = input(c, "factor", m, n);
    if (c->options.variant) {
        args->dy = input(c, "dy", m, n);
        args->dz = sum(c, "dz", c->options.type, m, n);
        if (!c->options.residual) args->dfactor = sum(c, "dfactor", c->options.type, m, n);
    } else {
        args->y = output(c, "y", m, n);
    }
    c->run = run_gate;
}

/* With a residual, there is no factor. Bias asks the backward pass for sums. Accumulating leaves out a form. */
static void prepare_gate_to_fp8(op_case *c) {
    const int64_t m = c->shape.m;
    const int64_t n = tki_round_up(c->shape.n, TKI_FP8_MULTIPLE);
    const op_options o = c->options;
    tki_gate_to_fp8_args *args = &c->args.gate_to_fp8;
    *args = (tki_gate_to_fp8_args){.gate = {.rows = m, .columns = n, .activation = o.activation}};
    args->gate.z = input(c, "z", m, n);
    if (!o.residual) args->gate.factor = input(c, "factor", m, n);
    if (o.variant) args->gate.dy = input(c, "dy", m, n);
    const int64_t columns = o.variant && !o.residual ? 2 * n : n;
    const bool plain = !o.accumulate || !o.variant;
    const bool transposed = !o.accumulate || o.variant;
    args->fp8 = fp8_output_of(c, o.variant ? TK_E5M2 : TK_E4M3, columns, plain, transposed);
    if (o.variant && o.bias) args->sums = floats(c, "sums", OP_OUTPUT, tki_ceil_div(m, 128) * columns, NULL);
    c->run = run_gate_to_fp8;
}

static int32_t *whole_numbers(op_case *c, const char *name, int64_t count) {
    return vector(c, name, OP_OUTPUT, TK_I32, count, NULL).data;
}

/* m tokens each choose 2 of 8 experts or, with a gap, 1 or 3 of 5. Bias picks the balanced router, and an odd m
 * weights that are not normalized. */
static void prepare_route(op_case *c) {
    const int64_t m = c->shape.m;
    int64_t experts = 8;
    int64_t active = 2;
    if (c->options.gap) {
        experts = 5;
        active = c->options.dropout ? 1 : 3;
    }
    tki_route_args *args = &c->args.route;
    *args = (tki_route_args){
        .tokens = m, .experts = experts, .active = active, .aux_loss = 0.5F, .z_loss = 0.25F, .loss_weight = 1.5F};
    if (c->options.variant) {
        args->router = TK_ROUTER_SINKHORN;
    } else if (c->options.bias) {
        args->router = TK_ROUTER_BALANCED;
    } else {
        args->router = m % 2 ? TK_ROUTER_TOP_UNNORMALIZED : TK_ROUTER_TOP;
    }
    args->logits = floats(c, "logits", OP_INPUT, m * experts, NULL);
    if (c->options.residual) args->targets = ids(c, "targets", target);
    /* Balancing a few tokens leaves ties, which rounding would break. */
    if (c->options.variant && m > 16)
        args->workspace = floats(c, "workspace", OP_SCRATCH, (m + 1) * (experts + 1), NULL);
    args->choices = whole_numbers(c, "choices", m * active);
    args->weights = floats(c, "weights", OP_OUTPUT, m * active, NULL);
    args->slots = whole_numbers(c, "slots", m * active);
    args->sources = whole_numbers(c, "sources", m * active);
    args->counts = whole_numbers(c, "counts", 2 * experts);
    args->terms = floats(c, "terms", OP_OUTPUT, 2 * m, NULL);
    c->run = run_route;
}

static void prepare_route_backward(op_case *c) {
    tki_route_args *args = &c->args.route_backward;
    prepare_route(c);
    run_forward(c);
    args->dweights = floats(c, "dweights", OP_INPUT, args->tokens * args->active, NULL);
    args->dlogits = floats(c, "dlogits", OP_OUTPUT, args->tokens * args->experts, NULL);
    c->run = run_route_backward;
}

static tki_combine_args combine_of(op_case *c, bool weighted) {
    const int64_t active = c->options.gap ? 3 : 2;
    const int64_t routes = c->shape.m * active;
    int32_t *slots = (int32_t *)vector(c, "slots", OP_INPUT, TK_I32, routes, NULL).data;
    int32_t *order = tki_alloc(&c->tk->env, routes, sizeof *order, "an operand");
    for (int64_t i = 0; order && i < routes; i++) order[i] = (int32_t)tki_permute(c->options.seed, i, routes);
    tki_upload(c->tk->device, slots, order, routes * (int64_t)sizeof *order);
    tki_free(&c->tk->env, order);
    tki_combine_args args = {.tokens = c->shape.m, .active = active, .columns = c->shape.n, .slots = slots};
    args.x = input(c, "x", routes, c->shape.n);
    if (weighted) args.weights = floats(c, "weights", OP_INPUT, routes, NULL);
    return args;
}

static void prepare_combine(op_case *c) {
    c->args.combine = combine_of(c, !c->options.variant);
    c->args.combine.then = epilogue_of(c, c->options.type, false);
    c->run = run_combine;
}

static void prepare_combine_backward(op_case *c) {
    tki_combine_args *args = &c->args.combine_backward;
    *args = combine_of(c, true);
    args->dy = input(c, "dy", args->tokens, args->columns);
    args->dx = output(c, "dx", args->tokens * args->active, args->columns);
    args->dweights = floats(c, "dweights", OP_OUTPUT, args->tokens * args->active, NULL);
    c->run = run_combine_backward;
}

static void prepare_cross_entropy(op_case *c) {
    const int64_t m = c->shape.m;
    const int64_t padded = tki_round_up(c->shape.n, c->options.gap ? 1 : 128);
    tki_cross_entropy_args *args = &c->args.cross_entropy;
    *args = (tki_cross_entropy_args){
        .rows = m, .vocab = c->shape.n, .padded = padded, .gradient = !c->options.variant, .weight = 1.5F};
    args->logits = add(c, (operand){.name = "logits",
                                    .use = args->gradient ? OP_UPDATED : OP_INPUT,
                                    .type = c->options.type,
                                    .rows = m,
                                    .columns = padded,
                                    .make = wide});
    args->targets = ids(c, "targets", target);
    args->losses = floats(c, "losses", OP_OUTPUT, m, NULL);
    if (c->options.bias) args->weights = floats(c, "weights", OP_INPUT, m, positive);
    c->run = run_cross_entropy;
}

static void run_both_soft_kernels(const op_case *c) {
    run_logit_stats(c);
    run_soft_loss(c);
}

/* Bias gives weights and a cap, a residual gives a teacher, and dropout gives label smoothing and a z-loss. */
static void prepare_soft_loss(op_case *c) {
    const int64_t m = c->shape.m, n = c->shape.n;
    const op_options o = c->options;
    const int64_t padded = tki_round_up(n, o.gap ? 1 : 128);
    tki_soft_loss_args *args = &c->args.soft_loss;
    *args = (tki_soft_loss_args){.rows = m, .vocab = n, .padded = padded, .ranks = 1, .weight = 1.5F};
    args->loss = (tki_soft_loss){.vocab = n, .temperature = 1, .cap = o.bias ? 6 : 0};
    operand logits = {.name = "logits", .use = OP_INPUT, .type = TK_F32, .rows = m, .columns = padded, .make = wide};
    args->logits = add(c, logits);
    if (o.residual) {
        logits.name = "teacher";
        logits.type = o.type;
        args->teacher = add(c, logits);
        args->loss.teacher_cap = o.accumulate ? 9 : 0;
        args->loss.teacher_share = 0.75F;
        args->loss.temperature = 2;
    }
    if (o.dropout) {
        args->loss.smoothing = 0.1F;
        args->loss.z_loss = 0.01F;
    }
    args->targets = ids(c, "targets", target);
    if (o.bias) args->weights = floats(c, "weights", OP_INPUT, m, NULL);
    args->stats =
        (tki_logit_stats *)floats(c, "stats", OP_SCRATCH, m * (int64_t)(sizeof(tki_logit_stats) / sizeof(float)), NULL);
    args->losses = floats(c, "losses", OP_OUTPUT, m, NULL);
    args->log_probs = floats(c, "log_probs", OP_OUTPUT, m, NULL);
    if (!o.variant) args->dlogits = output(c, "dlogits", m, padded);
    c->run = run_both_soft_kernels;
}

/* As the middle one of three ranks. The variant is the first run, and else the ranks' statistics are made up. */
static void prepare_cross_entropy_part(op_case *c) {
    const int64_t m = c->shape.m;
    const int64_t padded = tki_round_up(c->shape.n, c->options.gap ? 1 : 128);
    const bool first_run = c->options.variant;
    tki_cross_entropy_args *args = &c->args.cross_entropy;
    *args = (tki_cross_entropy_args){.rows = m,
                                     .vocab = c->shape.n,
                                     .padded = padded,
                                     .gradient = true,
                                     .weight = 1.5F,
                                     .first_id = c->shape.n,
                                     .ranks = 3};
    args->logits = add(c, (operand){.name = "logits",
                                    .use = first_run ? OP_INPUT : OP_UPDATED,
                                    .type = c->options.type,
                                    .rows = m,
                                    .columns = padded});
    args->targets = ids(c, "targets", shared_target);
    if (first_run) {
        args->stats = (tki_softmax_stats *)floats(c, "stats", OP_OUTPUT, 3 * m, NULL);
    } else {
        args->rank_stats = (const tki_softmax_stats *)floats(c, "rank_stats", OP_INPUT, 9 * m, positive);
        args->losses = floats(c, "losses", OP_OUTPUT, m, NULL);
    }
    c->run = run_cross_entropy;
}

static void prepare_measure(op_case *c) {
    const int64_t count = c->shape.m * c->shape.n;
    double power = 2;
    if (c->options.variant) power = c->options.bias ? 0 : 3.5;
    const tki_view x = vector(c, "x", OP_INPUT, c->options.residual ? c->options.type : TK_F32, count, sparse);
    c->args.measure = (tki_measure_args){.count = count, .x = x, .power = power, .unit = 2};
    c->args.measure.totals = (tki_totals *)floats(c, "totals", OP_SCRATCH, sizeof(tki_totals) / sizeof(float), NULL);
    tki_zero(c->tk->device, c->args.measure.totals, sizeof(tki_totals));
    c->run = run_measure;
}

static void prepare_init(op_case *c) {
    const int64_t count = c->shape.m * c->shape.n;
    const tk_type type = c->options.type;
    tki_init_args *args = &c->args.init;
    *args = (tki_init_args){.count = count,
                            .first = c->options.offset,
                            .mean = 0.5F,
                            .deviation = c->options.variant ? 0 : 1,
                            .key = c->options.seed,
                            .uniform = c->options.bias};
    args->weights.type = type;
    args->weights.data = vector(c, "weights", OP_OUTPUT, type, count, NULL).data;
    if (type != TK_F32)
        args->weights.master = vector(c, "masters", OP_OUTPUT, type == TK_BF16 ? type : TK_F32, count, NULL).data;
    c->run = run_init;
}

/* Makes weights and masters for an optimizer's kernel to update, by running the init kernel. */
static tki_init_args weights_to_update(op_case *c) {
    c->options.variant = false;
    prepare_init(c);
    c->run(c);
    for (int i = 0; i < c->buffer_count; i++) c->buffers[i].use = OP_UPDATED;
    return c->args.init;
}

/* With a residual, its gradients have the weights' type. */
static void prepare_adam(op_case *c) {
    const bool l2 = c->options.variant;
    const tki_init_args init = weights_to_update(c);
    tki_adam_args *args = &c->args.adam;
    *args = (tki_adam_args){.count = init.count,
                            .weights = init.weights,
                            .gradient_scale = 0.5F,
                            .l2 = l2 ? 0.25F : 0,
                            .one_minus_beta1 = 0.1F,
                            .one_minus_beta2 = 0.05F,
                            .shrink = l2 ? 1 : 0.9F,
                            .rate = 0.2F,
                            .v_correction = 1.5F,
                            .epsilon = 1e-2F};
    args->gradient_type = c->options.residual ? c->options.type : TK_F32;
    args->gradients = vector(c, "gradients", OP_UPDATED, args->gradient_type, init.count, sparse).data;
    args->m = floats(c, "m", OP_UPDATED, init.count, NULL);
    args->v = floats(c, "v", OP_UPDATED, init.count, positive);
    c->run = run_adam;
}

/* With a residual, its gradients have the direction's type. With bias, it writes no direction. */
static void prepare_momentum(op_case *c) {
    const int64_t count = c->shape.m * c->shape.n;
    tki_momentum_args *args = &c->args.momentum;
    *args = (tki_momentum_args){.count = count, .gradient_scale = 0.5F, .one_minus_momentum = 0.1F};
    if (!c->options.variant) args->look_ahead = 0.3F;
    args->gradients = vector(c, "gradients", OP_UPDATED, c->options.residual ? c->options.type : TK_F32, count, sparse);
    args->m = floats(c, "m", OP_UPDATED, count, NULL);
    if (!c->options.bias) args->direction = vector(c, "direction", OP_OUTPUT, c->options.type, count, NULL);
    c->run = run_momentum;
}

static void prepare_normalize(op_case *c) {
    const int64_t count = c->shape.m * c->shape.n;
    const tki_totals totals = {.sum = c->options.variant ? 0 : 7};
    void *on_device = floats(c, "totals", OP_SCRATCH, sizeof totals / sizeof(float), NULL);
    tki_upload(c->tk->device, on_device, &totals, sizeof totals);
    tki_normalize_args *args = &c->args.normalize;
    *args = (tki_normalize_args){.count = count, .totals = on_device, .least = 0.25F};
    args->x = vector(c, "x", OP_INPUT, c->options.type, count, NULL);
    args->y = vector(c, "y", OP_OUTPUT, c->options.type, count, NULL);
    c->run = run_normalize;
}

static void prepare_descend(op_case *c) {
    const tki_init_args init = weights_to_update(c);
    const tk_type type = c->options.type == TK_F32 ? TK_F32 : TK_BF16;
    c->args.descend = (tki_descend_args){.count = init.count, .weights = init.weights, .shrink = 0.9F, .rate = 0.2F};
    c->args.descend.direction = vector(c, "direction", OP_INPUT, type, init.count, NULL);
    c->run = run_descend;
}

/* A matrix, as the last two of four axes. */
static tki_strided strided(tki_view view, bool transposed) {
    tki_strided x = {.data = view.data, .type = view.type};
    x.step[ROW_AXIS] = transposed ? 1 : view.stride;
    x.step[COLUMN_AXIS] = transposed ? view.stride : 1;
    return x;
}

/* The seeds go round the formulas, starting at addition. Those after TKI_AT_LEAST have no derivative. */
static int formula_of(op_options o) {
    const int end = o.variant ? TKI_AT_LEAST + 1 : TKI_FORMULAS;
    return TK_EXP + (int)((o.seed + TKI_ADD - TK_EXP) % (end - TK_EXP));
}

/* The seed picks the formula. Bias reduces over the rows and residual over the columns: to their sum or, with dropout,
 * to their largest. An activation transposes a, and makes c one row. */
static void prepare_each(op_case *c) {
    const int64_t m = c->shape.m, n = c->shape.n;
    const op_options o = c->options;
    const int formula = formula_of(o);
    const bool transposed = o.activation != TK_IDENTITY;
    tki_each_args *args = &c->args.each;
    *args = (tki_each_args){.size = {1, 1, m, n}, .formula = formula, .largest = o.dropout, .accumulate = o.accumulate};
    if (o.variant) {
        const bool reads_b = formula > TKI_COPY;
        const bool coin = (o.seed >> 40) & 1;
        args->derivative = reads_b && coin ? TKI_BY_B : TKI_BY_A;
    }

    /* Some formulas need a positive a, and a reduction gets one so that it does not cancel. */
    const bool positive_a = o.bias || o.residual || formula == TK_LOG || formula == TK_SQRT || formula == TKI_POWER;
    const operand a = {.name = "a",
                       .use = OP_INPUT,
                       .type = o.type,
                       .rows = transposed ? n : m,
                       .columns = transposed ? m : n,
                       .make = positive_a ? near_one : real};
    const operand b = {.name = "b", .use = OP_INPUT, .type = o.type, .rows = m, .columns = n, .make = near_one};
    const operand third = {
        .name = "c", .use = OP_INPUT, .type = TK_F32, .rows = transposed ? 1 : m, .columns = n, .make = near_one};
    args->in[0] = strided(add(c, a), transposed);
    args->in[1] = strided(add(c, b), false);
    if (formula == TKI_SELECT) args->in[1] = (tki_strided){.step = {0, 0, 1, -1}, .constant = 2}; /* row - column + 2 */
    if (o.variant || formula > TKI_AT_LEAST) args->in[2] = strided(add(c, third), false);
    args->out = strided(sum(c, "out", o.type, o.bias ? 1 : m, o.residual ? 1 : n), false);

    /* A step of 0 repeats an input along that axis, and reduces an output over it. */
    if (transposed) args->in[2].step[ROW_AXIS] = 0;
    if (o.bias) args->out.step[ROW_AXIS] = 0;
    if (o.residual) args->out.step[COLUMN_AXIS] = 0;
    c->run = run_each;
}

/* Picks k of each row's n elements or, as the variant, adds k numbers to them. Ids repeat, and some are ignored. */
static void prepare_each_indexed(op_case *c) {
    const int64_t m = c->shape.m, n = c->shape.n, k = c->shape.k;
    const tk_type type = c->options.type;
    const operand picks = {.name = "ids", .use = OP_INPUT, .type = TK_I32, .rows = m, .columns = k, .make = target};
    tki_each_args *args = &c->args.each;
    *args = (tki_each_args){.size = {1, 1, m, k}, .formula = TKI_COPY, .index_step = 1};
    args->in[1] = strided(add(c, picks), false);
    if (c->options.variant) {
        const operand rows = {.name = "out", .use = OP_UPDATED, .type = type, .rows = m, .columns = n};
        args->indexing = TKI_INDEXED_OUTPUT;
        args->accumulate = true;
        args->in[0] = strided(input(c, "a", m, k), false);
        args->out = strided(add(c, rows), false);
        args->out.step[COLUMN_AXIS] = 0;
    } else {
        args->indexing = TKI_INDEXED_INPUT;
        args->accumulate = c->options.accumulate;
        args->in[0] = strided(input(c, "a", m, n), false);
        args->in[0].step[COLUMN_AXIS] = 0;
        args->out = strided(sum(c, "out", type, m, k), false);
    }
    c->run = run_each;
}

const op_row op_table[] = {
    {"map", "mn", "the backward pass of an epilogue", prepare_map},
    {"matmul", "mnk", NULL, prepare_matmul},
    {"matmul_dx", "mnk", NULL, prepare_matmul_dx},
    {"matmul_dw", "mnk", NULL, prepare_matmul_dw},
    {"matmul_norm", "mnk", "RMSNorm", prepare_matmul_norm},
    {"matmul_fp8", "mnk", "as for a weight's gradient", prepare_matmul_fp8},
    {"quantize", "mn", "E5M2", prepare_quantize},
    {"norm", "mn", "RMSNorm", prepare_norm},
    {"norm_to_fp8", "mn", "RMSNorm", prepare_norm_to_fp8},
    {"norm_backward", "mn", "RMSNorm", prepare_norm_backward},
    {"embed", "mnk", "by position", prepare_embed},
    {"embed_backward", "mnk", "by position", prepare_embed_backward},
    {"attention", "a", "not causal", prepare_attention},
    {"attention_backward", "a", "not causal", prepare_attention_backward},
    {"attention_ragged", "a", "not causal", prepare_attention_ragged},
    {"attention_ragged_backward", "a", "not causal", prepare_attention_ragged_backward},
    {"attention_unequal", "a", "more keys than queries", prepare_attention_unequal},
    {"attention_unequal_backward", "a", "more keys than queries", prepare_attention_unequal_backward},
    {"merge", "a", NULL, prepare_merge},
    {"decode", "a", NULL, prepare_decode},
    {"rope", "a", "interleaved", prepare_rope},
    {"gate", "mn", "the backward pass", prepare_gate},
    {"gate_to_fp8", "mn", "the backward pass", prepare_gate_to_fp8},
    {"route", "m", "Sinkhorn", prepare_route},
    {"route_backward", "m", "Sinkhorn", prepare_route_backward},
    {"combine", "mn", "no weights", prepare_combine},
    {"combine_backward", "mn", NULL, prepare_combine_backward},
    {"cross_entropy", "mn", "no gradient", prepare_cross_entropy},
    {"cross_entropy_part", "mn", "the statistics that come first", prepare_cross_entropy_part},
    {"soft_loss", "mn", "no gradient", prepare_soft_loss},
    {"measure", "mn", "a power of 3.5 or, with bias, the plain sum", prepare_measure},
    {"init", "mn", "a constant", prepare_init},
    {"adam", "mn", "L2 decay", prepare_adam},
    {"momentum", "mn", "no Nesterov", prepare_momentum},
    {"normalize", "mn", "a norm of 0", prepare_normalize},
    {"descend", "mn", NULL, prepare_descend},
    {"each", "mn", "a derivative", prepare_each},
    {"each_indexed", "mnk", "adding to the output", prepare_each_indexed},
};
const int op_table_size = TKI_COUNT(op_table);

op_case op_prepare(tk_context *tk, const op_row *row, op_shape shape, op_options options) {
    op_case c = {.tk = tk, .shape = shape, .options = options};
    row->prepare(&c);
    return c;
}

void op_release(op_case *c) {
    tk_mask_free(c->mask);
    c->mask = NULL;
    for (int i = c->buffer_count - 1; i >= 0; i--) tki_pool_give(c->tk->pool, c->buffers[i].span);
    c->buffer_count = 0;
}
