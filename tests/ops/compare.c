#include "ops/compare.h"

#include "unit/check.h"

#include <math.h>
#include <stdlib.h>

const op_row *op_named(const char *name) {
    for (int i = 0; i < op_table_size; i++)
        if (strcmp(op_table[i].name, name) == 0) return &op_table[i];
    abort();
}

static char *download(const op_case *c, const op_buffer *buffer) {
    char *host = calloc((size_t)buffer->bytes, 1);
    if (!host) abort();
    if (buffer->span) tki_download(c->tk->device, host, buffer->span->data, buffer->bytes);
    return host;
}

/* The operands of a case, on the host. */
typedef struct snapshot {
    const op_case *of;
    char *bytes[OP_MOST_BUFFERS];
} snapshot;

static snapshot take_snapshot(const op_case *c) {
    snapshot s = {.of = c};
    for (int i = 0; i < c->buffer_count; i++) s.bytes[i] = download(c, &c->buffers[i]);
    return s;
}

static void free_snapshot(snapshot *s) {
    for (int i = 0; i < OP_MOST_BUFFERS; i++) free(s->bytes[i]);
}

static tki_view view_in(const snapshot *s, int index) {
    const op_buffer *buffer = &s->of->buffers[index];
    return tki_view_of(s->bytes[index] + buffer->front, buffer->view.type, buffer->view.stride);
}

static bool is_masters(const op_buffer *buffer) { return strcmp(buffer->name, "masters") == 0; }

/* Masters are read together with the weights, which are the operand before them. */
static float element(const snapshot *s, int index, int64_t row, int64_t column) {
    const tki_view view = tki_view_at(view_in(s, index), row, column);
    if (!view.data) abort();
    float value;
    if (is_masters(&s->of->buffers[index])) {
        const tki_view weight = tki_view_at(view_in(s, index - 1), row, column);
        tki_weights_join(&value, (tki_weights){weight.data, view.data, weight.type}, 1);
    } else if (view.type == TK_I32) {
        value = (float)*(const int32_t *)view.data;
    } else {
        tki_widen(&value, view.data, view.type, 1);
    }
    return value;
}

/* The largest difference, as a share of the largest wanted value or of 1. */
static double difference(const snapshot *got, const snapshot *want, int index) {
    const op_buffer *buffer = &got->of->buffers[index];
    double largest = 1, worst = 0;
    for (int64_t r = 0; r < buffer->rows; r++) {
        for (int64_t c = 0; c < buffer->columns; c++) {
            const double a = element(got, index, r, c), b = element(want, index, r, c);
            if (b != TKI_LOG_OF_NOTHING) largest = fmax(largest, fabs(b));
            worst = fmax(worst, tki_is_finite(a) && tki_is_finite(b) ? fabs(a - b) : 1e30);
        }
    }
    return worst / largest;
}

/* Two of a 16-bit type's steps. Attention gets four, since tensor cores round the softmax too. A cast to FP8 is
 * exact, and tensor cores keep only about 14 bits while they sum its products. */
static double tolerance(const op_row *row, const op_buffer *buffer, tk_type case_type) {
    const tk_type type = buffer->follows_rounding ? case_type : buffer->view.type;
    if (row == op_named("quantize")) return 0;
    if (row == op_named("matmul_fp8") && type == TK_F32) return 0x1p-10;
    if (type == TK_F32 || type == TK_I32 || is_masters(buffer)) return 1e-5;
    return (type == TK_BF16 ? 0x1p-7 : 0x1p-10) * (row->sizes[0] == 'a' ? 2 : 1);
}

static bool only_elements_changed(const op_buffer *buffer, const char *before, const char *after) {
    const int64_t size = tki_type_size(buffer->view.type), rows = buffer->use == OP_INPUT ? 0 : buffer->rows;
    int64_t from = 0;
    for (int64_t r = 0; r <= rows; r++) {
        const int64_t to = r < rows ? buffer->front + r * buffer->view.stride * size : buffer->bytes;
        if (memcmp(before + from, after + from, (size_t)(to - from)) != 0) return false;
        from = to + buffer->columns * size;
    }
    return true;
}

static tki_totals totals_of(const op_case *c) {
    tki_totals totals = {0};
    tki_download(c->tk->device, &totals, c->args.measure.totals, sizeof totals);
    return totals;
}

static uint64_t hash_bytes(uint64_t hash, const void *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i++) hash = hash * 0x100000001B3 + ((const unsigned char *)bytes)[i];
    return hash;
}

/* Runs the case on a reference. Leaves each output's difference in `errors`, and returns whether all are tolerable. */
static bool follows(const tk_backend *backend, const op_row *row, op_options o, const snapshot *before,
                    const snapshot *got, double errors[OP_MOST_BUFFERS], tki_totals *totals) {
    tk_context *plain = tk_open((tk_context_desc){.backend = backend});
    op_case reference = op_prepare(plain, row, got->of->shape, o);
    /* A backward kernel's inputs come from its own backend's forward kernel, and both sides must get the same ones. */
    for (int i = 0; i < reference.buffer_count; i++)
        if (reference.buffers[i].use == OP_INPUT)
            tki_upload(plain->device, reference.buffers[i].span->data, before->bytes[i], reference.buffers[i].bytes);
    reference.run(&reference);
    snapshot want = take_snapshot(&reference);
    bool tolerable = CHECK_OK(plain);
    for (int i = 0; i < reference.buffer_count; i++) {
        const op_buffer *buffer = &reference.buffers[i];
        errors[i] = buffer->use == OP_INPUT || buffer->use == OP_SCRATCH ? 0 : difference(got, &want, i);
        tolerable &= errors[i] <= tolerance(row, buffer, o.type);
    }
    if (row == op_named("measure")) *totals = totals_of(&reference);
    free_snapshot(&want);
    tk_close(plain);
    return tolerable;
}

uint64_t compare_case(tk_context *tk, const op_row *row, op_shape s, op_options o) {
    char what[256];
    snprintf(what, sizeof what,
             "%s on %s: m %d n %d k %d; %d x %d, heads %d/%d of %d, window %d, block %d; type %d activation %d bias %d "
             "residual %d "
             "dropout %d accumulate %d variant %d gap %d offset %d",
             row->name, tk_device_name(tk), (int)s.m, (int)s.n, (int)s.k, (int)s.samples, (int)s.length, (int)s.heads,
             (int)s.kv_heads, (int)s.head_size, (int)s.window, (int)s.block, o.type, o.activation, o.bias, o.residual,
             o.dropout, o.accumulate, o.variant, o.gap, o.offset);
    op_case tested = op_prepare(tk, row, s, o);
    snapshot before = take_snapshot(&tested);
    tested.run(&tested);
    snapshot got = take_snapshot(&tested);
    uint64_t hash = 0;
    double errors[OP_MOST_BUFFERS] = {0};
    tki_totals b = {0};
    const bool ran = CHECKF(tk_ok(tk), "%s: %s", what, tk_error(tk));
    if (ran && !follows(reference_backend(), row, o, &before, &got, errors, &b) && tk->device->backend->devices)
        follows(unfused_reference_backend(), row, o, &before, &got, errors, &b);
    for (int i = 0; ran && i < tested.buffer_count; i++) {
        const op_buffer *buffer = &tested.buffers[i];
        CHECKF(only_elements_changed(buffer, before.bytes[i], got.bytes[i]), "%s: a stray write at %s", what,
               buffer->name);
        if (buffer->use == OP_INPUT || buffer->use == OP_SCRATCH) continue;
        CHECKF(errors[i] <= tolerance(row, buffer, o.type), "%s: %s is off by %g", what, buffer->name, errors[i]);
        hash = hash_bytes(hash, got.bytes[i], buffer->bytes);
    }
    if (ran && row == op_named("measure")) {
        const tki_totals a = totals_of(&tested);
        CHECKF(fabs(a.sum - b.sum) <= 1e-6 * fabs(b.sum) && a.zeros == b.zeros && a.largest == b.largest,
               "%s: the sum is %.9g, not %.9g, or the zeros or the largest differ", what, a.sum, b.sum);
        hash = hash_bytes(hash, &a.sum, sizeof a.sum);
    }
    free_snapshot(&before), free_snapshot(&got);
    op_release(&tested);
    return hash;
}

static int64_t draw(uint64_t *state, int64_t count) {
    return (int64_t)((*state = tki_key_at(*state, 0)) % (uint64_t)count);
}

uint64_t compare_row(tk_context *tk, const op_row *row, int count) {
    static const int64_t sizes[] = {1, 3, 7, 31, 33, 127, 129, 8, 64, 96},
                         head_sizes[] = {1, 3, 7, 31, 33, 32, 64, 80, 96, 128};
    static const int64_t groups[][2] = {{1, 1}, {2, 2}, {2, 1}, {6, 2}, {4, 1}};
    uint64_t state = tki_key_named(0, row->name), hash = 0;
    for (int i = 0; i < count; i++) {
        const int64_t *group = groups[draw(&state, TKI_COUNT(groups))];
        op_shape s = {.heads = group[0], .kv_heads = group[1]};
        s.m = s.length = sizes[i % 10]; /* any ten cases in a row have every size on every axis */
        s.n = sizes[(3 * i + i / 10) % 10];
        s.k = sizes[(7 * i + 3 * (i / 10) + 5) % 10];
        s.head_size = head_sizes[(3 * i + i / 10) % 10];
        s.samples = s.length > 64 ? 1 : 2;
        s.window = draw(&state, 3) ? 0 : 1 + draw(&state, s.length);
        const int64_t bits = draw(&state, 1 << 12);
        const op_options o = {.type = (tk_type)(i % 3),
                              .activation = bits & 1 ? TK_IDENTITY : (tk_activation)(1 + (bits >> 1) % TK_GELU_SIGMOID),
                              .bias = bits & 2,
                              .residual = bits & 4,
                              .dropout = bits & 8,
                              .accumulate = bits & 16,
                              .variant = row->variant && bits & 32,
                              .gap = bits & 64    ? 0
                                     : bits & 128 ? 8
                                                  : 3,
                              .offset = (bits & 768) == 768,
                              .seed = state};
        hash = tki_key_at(hash, compare_case(tk, row, s, o));
    }
    return hash;
}

static void poison(const op_case *c, const char *name, int64_t index, uint32_t bits) {
    for (const op_buffer *buffer = c->buffers; buffer < c->buffers + c->buffer_count; buffer++) {
        if (strcmp(buffer->name, name) != 0) continue;
        char value[sizeof(float)];
        tki_narrow(value, buffer->view.type, &(float){tki_float_of(bits)}, 1);
        tki_upload(c->tk->device, tki_view_at(buffer->view, 0, index).data, value, tki_type_size(buffer->view.type));
    }
}

static bool has_non_finite_output(const op_case *c) {
    snapshot s = take_snapshot(c);
    bool found = false;
    for (int i = 0; i < c->buffer_count; i++)
        for (int64_t column = 0; c->buffers[i].use == OP_OUTPUT && column < c->buffers[i].columns; column++)
            found |= !tki_is_finite(element(&s, i, 0, column));
    free_snapshot(&s);
    return found;
}

static const char *const masked_rows[] = {"attention", "attention_backward", "decode"};

uint64_t compare_masked_cases(tk_context *tk, bool few) {
    static const struct {
        op_shape shape;
        op_options options;
    } cases[] = {
        {{.samples = 1, 40, 2, 1, 3, 0, 1}, {.type = TK_F32, .bias = true, .variant = true, .gap = 3}},
        {{.samples = 1, 260, 1, 1, 32, 0, 16}, {.type = TK_BF16}},
        {{.samples = 1, 40, 2, 1, 80, 30, 3}, {.type = TK_F16, .bias = true, .dropout = true, .gap = 8}},
        {{.samples = 2, 70, 4, 2, 7, 0, 1}, {.type = TK_F32, .bias = true, .dropout = true, .variant = true}},
        {{.samples = 1, 400, 2, 1, 8, 0, 16}, {.type = TK_BF16, .bias = true}},
        {{.samples = 1, 300, 1, 1, 32, 0, 5}, {.type = TK_F16, .variant = true, .accumulate = true, .gap = 8}},
        {{.samples = 1, 290, 2, 1, 3, 150, 24}, {.type = TK_F32, .accumulate = true}},
        {{.samples = 2, 130, 2, 2, 32, 0, 100}, {.type = TK_F16, .bias = true, .dropout = true}},
    };
    uint64_t hash = 0;
    for (int i = 0; i < 3 * (few ? 3 : TKI_COUNT(cases)); i++) {
        op_options options = cases[i / 3].options;
        options.seed = (uint64_t)i, options.residual = true;
        hash = tki_key_at(hash, compare_case(tk, op_named(masked_rows[i % 3]), cases[i / 3].shape, options));
    }
    return hash;
}

void check_hidden_blocks(tk_context *tk) {
    const op_shape shape = {.samples = 1, .length = 130, .heads = 1, .kv_heads = 1, .head_size = 32, .block = 16};
    for (int i = 0; i < TKI_COUNT(masked_rows); i++) {
        op_case c = op_prepare(tk, op_named(masked_rows[i]), shape, (op_options){.type = TK_BF16, .variant = true});
        poison(&c, "v", 129 * shape.head_size, 0x7FC00000);
        c.run(&c);
        CHECKF(!has_non_finite_output(&c), "%s read a hidden block", masked_rows[i]);
        op_release(&c);
    }
}

void check_non_finite_values(tk_context *tk) {
    static const uint32_t poisons[] = {0x7F800000, 0xFF800000, 0x7FC00000, 0xFFFFFFFF};
    static const char *const spreaders[][2] = {
        {"matmul", "a"}, {"matmul_dw", "b"}, {"norm", "x"}, {"map", "x"}, {"norm_backward", "dy"}};
    for (int p = 0; p < TKI_COUNT(poisons); p++) {
        for (int64_t place = 0; place < 20003; place += 10001) {
            op_case c = op_prepare(tk, op_named("measure"), (op_shape){.m = 1, .n = 20003}, (op_options){0});
            poison(&c, "x", place, poisons[p]);
            c.run(&c);
            CHECKF(totals_of(&c).largest >= 0x7F800000, "%x at %d went unseen", poisons[p], (int)place);
            op_release(&c);
        }
        for (int i = 0; i < 3 * TKI_COUNT(spreaders); i++) {
            const op_options options = {.type = (tk_type)(i % 3)};
            op_case c = op_prepare(tk, op_named(spreaders[i / 3][0]), (op_shape){.m = 3, .n = 19, .k = 19}, options);
            poison(&c, spreaders[i / 3][1], p % 2 ? 18 : 0, poisons[p]);
            c.run(&c);
            CHECKF(has_non_finite_output(&c), "%s in type %d lost %x", spreaders[i / 3][0], i % 3, poisons[p]);
            op_release(&c);
        }
    }
    CHECK_OK(tk);
}
