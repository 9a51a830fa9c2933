/* Runs a row of the op table on a backend and on the reference, from the same operands, and compares all that they
 * wrote. tolerance.c says how near they have to be. Any other change, to an input or to the guard bytes around an
 * output, is a stray write. The hashes let callers check that two runs gave the same bits. */
#include "ops/compare.h"

#include "ops/tolerance.h"
#include "unit/check.h"

#include <math.h>
#include <stdlib.h>

enum { PLUS_INFINITY_BITS = 0x7F800000, NAN_BITS = 0x7FC00000 };
static const tk_type real_types[] = {TK_F32, TK_BF16, TK_F16};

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

/* A copy on the host of all operands of a case, with their guard bytes. */
typedef struct snapshot {
    const op_case *source;
    char *bytes[OP_MOST_BUFFERS];
} snapshot;

static snapshot take_snapshot(const op_case *c) {
    snapshot s = {.source = c};
    for (int i = 0; i < c->buffer_count; i++) s.bytes[i] = download(c, &c->buffers[i]);
    return s;
}

static void free_snapshot(snapshot *s) {
    for (int i = 0; i < OP_MOST_BUFFERS; i++) free(s->bytes[i]);
}

static tki_view view_in(const snapshot *s, int index) {
    const op_buffer *buffer = &s->source->buffers[index];
    return tki_view_of(s->bytes[index] + buffer->front, buffer->view.type, buffer->view.stride);
}

static bool is_masters(const op_buffer *buffer) { return strcmp(buffer->name, "masters") == 0; }

/* Masters are read together with the weights, which are the operand before them. */
static float element(const snapshot *s, int index, int64_t row, int64_t column) {
    const tki_view view = tki_view_at(view_in(s, index), row, column);
    if (!view.data) abort();
    float value;
    if (is_masters(&s->source->buffers[index])) {
        const tki_view weight = tki_view_at(view_in(s, index - 1), row, column);
        tki_weights_join(&value, (tki_weights){weight.data, view.data, weight.type}, 1);
    } else if (view.type == TK_I32) {
        value = (float)*(const int32_t *)view.data;
    } else {
        tki_widen(&value, view.data, view.type, 1);
    }
    return value;
}

static bool is_result(const op_buffer *buffer) { return buffer->use == OP_OUTPUT || buffer->use == OP_UPDATED; }

static double largest_magnitude(const snapshot *s, int index) {
    const op_buffer *buffer = &s->source->buffers[index];
    double largest = 0;
    for (int64_t row = 0; row < buffer->rows; row++) {
        for (int64_t column = 0; column < buffer->columns; column++) {
            const double value = element(s, index, row, column);
            if (value != TKI_LOG_OF_NOTHING) largest = fmax(largest, fabs(value));
        }
    }
    return largest;
}

/* The element of an output that uses up most of its tolerance. */
typedef struct deviation {
    double share; /* of the allowed error, so that more than 1 fails */
    double got, wanted;
} deviation;

static deviation worst_deviation(const op_row *op, const snapshot *got, const snapshot *want, int index) {
    const op_buffer *buffer = &got->source->buffers[index];
    const tolerance limits = tolerance_of(op, got->source, buffer);
    const double largest = largest_magnitude(want, index);
    deviation worst = {0};
    for (int64_t row = 0; row < buffer->rows; row++) {
        for (int64_t column = 0; column < buffer->columns; column++) {
            deviation d = {.got = element(got, index, row, column), .wanted = element(want, index, row, column)};
            if (!tki_is_finite(d.got) || !tki_is_finite(d.wanted)) {
                d.share = 1e30;
            } else if (d.got != d.wanted) {
                d.share = fabs(d.got - d.wanted) / fmax(allowed_error(limits, d.wanted, largest), 1e-300);
            }
            if (d.share > worst.share) worst = d;
        }
    }
    return worst;
}

/* Whether the bytes before, between and after the rows of an output are as they were. Of an input, all have to be. */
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

/* A case that has run on the backend under test. */
typedef struct trial {
    const op_row *row;
    op_options options; /* as they were asked for; preparing a case may drop some */
    snapshot before, after;
} trial;

typedef struct verdict {
    bool tolerable;
    deviation worst[OP_MOST_BUFFERS];
    tki_totals wanted_totals; /* of the kernel `measure` */
} verdict;

static verdict judge_by(const tk_backend *reference, const trial *t) {
    tk_context *tk = tk_open((tk_context_desc){.backend = reference});
    op_case c = op_prepare(tk, t->row, t->after.source->shape, t->options);
    /* A backward kernel's inputs come from its own backend's forward kernel, and both sides must get the same ones. */
    for (int i = 0; i < c.buffer_count; i++) {
        const op_buffer *buffer = &c.buffers[i];
        if (buffer->use == OP_INPUT) tki_upload(tk->device, buffer->span->data, t->before.bytes[i], buffer->bytes);
    }
    c.run(&c);
    snapshot want = take_snapshot(&c);
    verdict v = {.tolerable = CHECK_OK(tk)};
    for (int i = 0; i < c.buffer_count; i++) {
        if (is_result(&c.buffers[i])) v.worst[i] = worst_deviation(t->row, &t->after, &want, i);
        if (v.worst[i].share > 1) v.tolerable = false;
    }
    if (t->row == op_named("measure")) v.wanted_totals = totals_of(&c);
    free_snapshot(&want);
    tk_close(tk);
    return v;
}

/* A GPU may round a product before its epilogue, so it has a second reference that does. */
static verdict judge(const trial *t) {
    const verdict fused = judge_by(reference_backend(), t);
    const bool on_gpu = t->after.source->tk->device->backend->devices != NULL;
    if (fused.tolerable || !on_gpu) return fused;
    return judge_by(unfused_reference_backend(), t);
}

static trial run_trial(const op_row *row, op_options options, const op_case *c) {
    trial t = {.row = row, .options = options, .before = take_snapshot(c)};
    c->run(c);
    t.after = take_snapshot(c);
    return t;
}

static void free_trial(trial *t) {
    free_snapshot(&t->before);
    free_snapshot(&t->after);
}

/* Reports each failure of the trial under the name `what`, and returns a hash of its results. */
static uint64_t check_trial(const trial *t, const char *what) {
    const op_case *c = t->after.source;
    const verdict v = judge(t);
    uint64_t hash = 0;
    for (int i = 0; i < c->buffer_count; i++) {
        const op_buffer *buffer = &c->buffers[i];
        CHECKF(only_elements_changed(buffer, t->before.bytes[i], t->after.bytes[i]), "%s: a stray write at %s", what,
               buffer->name);
        if (!is_result(buffer)) continue;
        const deviation d = v.worst[i];
        CHECKF(d.share <= 1, "%s: %s has %.9g for %.9g, which is %.3g times the allowed error", what, buffer->name,
               d.got, d.wanted, d.share);
        hash = hash_bytes(hash, t->after.bytes[i], buffer->bytes);
    }
    if (t->row == op_named("measure")) {
        const tki_totals got = totals_of(c);
        const tki_totals want = v.wanted_totals;
        CHECKF(fabs(got.sum - want.sum) <= 1e-6 * fabs(want.sum), "%s: the sum is %.9g, not %.9g", what, got.sum,
               want.sum);
        CHECKF(got.zeros == want.zeros && got.largest == want.largest, "%s: the zeros or the largest differ", what);
        hash = hash_bytes(hash, &got.sum, sizeof got.sum);
    }
    return hash;
}

uint64_t compare_case(tk_context *tk, const op_row *row, op_shape s, op_options o) {
    char what[256];
    snprintf(what, sizeof what,
             "%s on %s: m %d n %d k %d; %d x %d, heads %d/%d of %d, window %d, block %d; type %d activation %d bias %d "
             "residual %d dropout %d accumulate %d variant %d gap %d offset %d",
             row->name, tk_device_name(tk), (int)s.m, (int)s.n, (int)s.k, (int)s.samples, (int)s.length, (int)s.heads,
             (int)s.kv_heads, (int)s.head_size, (int)s.window, (int)s.block, o.type, o.activation, o.bias, o.residual,
             o.dropout, o.accumulate, o.variant, o.gap, o.offset);
    op_case tested = op_prepare(tk, row, s, o);
    trial t = run_trial(row, o, &tested);
    uint64_t hash = 0;
    if (CHECKF(tk_ok(tk), "%s: %s", what, tk_error(tk))) hash = check_trial(&t, what);
    free_trial(&t);
    op_release(&tested);
    return hash;
}

static int index_of(const op_case *c, const char *name) {
    for (int i = 0; i < c->buffer_count; i++)
        if (strcmp(c->buffers[i].name, name) == 0) return i;
    abort();
}

bool notices_planted_error(tk_context *tk, const op_row *row, op_shape shape, op_options options, planted_error error) {
    op_case tested = op_prepare(tk, row, shape, options);
    trial t = run_trial(row, options, &tested);
    const int index = index_of(&tested, error.output);
    for (int64_t r = 0; r < tested.buffers[index].rows; r++) {
        for (int64_t column = 0; column < tested.buffers[index].columns; column++) {
            const float right = element(&t.after, index, r, column);
            const float wrong = right * error.factor;
            const tki_view place = tki_view_at(view_in(&t.after, index), r, column);
            if (fabsf(right) < error.below) tki_narrow(place.data, place.type, &wrong, 1);
        }
    }
    const bool noticed = !judge(&t).tolerable;
    free_trial(&t);
    op_release(&tested);
    return noticed;
}

/* A number from 0 to count - 1. */
static int64_t draw(uint64_t *state, int64_t count) {
    *state = tki_key_at(*state, 0);
    return (int64_t)(*state % (uint64_t)count);
}

/* The sizes of case number i. They go round at different paces, so any ten cases have every size on every axis. */
static op_shape draw_shape(uint64_t *state, int i) {
    enum { SIZES = 10 };
    static const int64_t sizes[SIZES] = {1, 3, 7, 31, 33, 127, 129, 8, 64, 96};
    static const int64_t head_sizes[SIZES] = {1, 3, 7, 31, 33, 32, 64, 80, 96, 128};
    static const struct { int64_t heads, kv_heads; } groupings[] = {{1, 1}, {2, 2}, {2, 1}, {6, 2}, {4, 1}};
    const int64_t grouping = draw(state, TKI_COUNT(groupings));
    const int lap = i / SIZES;
    op_shape s = {.heads = groupings[grouping].heads, .kv_heads = groupings[grouping].kv_heads};
    s.m = sizes[i % SIZES];
    s.n = sizes[(3 * i + lap) % SIZES];
    s.k = sizes[(7 * i + 3 * lap + 5) % SIZES];
    s.length = s.m;
    s.head_size = head_sizes[(3 * i + lap) % SIZES];
    s.samples = s.length > 64 ? 1 : 2;
    const bool windowed = draw(state, 3) == 0;
    if (windowed) s.window = 1 + draw(state, s.length);
    return s;
}

/* Each option is read from bits of its own in one random number. */
static op_options draw_options(uint64_t *state, const op_row *row, tk_type type) {
    enum { PLAIN = 1, BIAS = 2, RESIDUAL = 4, DROPOUT = 8, ACCUMULATE = 16, VARIANT = 32 };
    enum { DENSE = 64, ALIGNED_GAP = 128, BOTH_FOR_AN_OFFSET = 256 | 512 };
    static const tk_activation activations[] = {TK_GELU_TANH, TK_RELU, TK_RELU2, TK_SILU, TK_GELU, TK_GELU_SIGMOID};
    const int64_t bits = draw(state, 1 << 12);
    op_options o = {.type = type,
                    .bias = bits & BIAS,
                    .residual = bits & RESIDUAL,
                    .dropout = bits & DROPOUT,
                    .accumulate = bits & ACCUMULATE,
                    .variant = row->variant && (bits & VARIANT),
                    .seed = *state};
    if (!(bits & PLAIN)) o.activation = activations[(bits >> 1) % TKI_COUNT(activations)];
    if (!(bits & DENSE)) o.gap = bits & ALIGNED_GAP ? 8 : 3;
    if ((bits & BOTH_FOR_AN_OFFSET) == BOTH_FOR_AN_OFFSET) o.offset = 1;
    return o;
}

uint64_t compare_row(tk_context *tk, const op_row *row, int count) {
    uint64_t state = tki_key_named(0, row->name);
    uint64_t hash = 0;
    for (int i = 0; i < count; i++) {
        const op_shape shape = draw_shape(&state, i);
        const op_options options = draw_options(&state, row, real_types[i % TKI_COUNT(real_types)]);
        hash = tki_key_at(hash, compare_case(tk, row, shape, options));
    }
    return hash;
}

/* Overwrites one element of the named operand with the float that has these bits. */
static void poison(const op_case *c, const char *name, int64_t index, uint32_t bits) {
    const tki_view view = c->buffers[index_of(c, name)].view;
    const float wide = tki_float_of(bits);
    char narrow[sizeof(float)];
    tki_narrow(narrow, view.type, &wide, 1);
    tki_upload(c->tk->device, tki_view_at(view, 0, index).data, narrow, tki_type_size(view.type));
}

/* Looks at the first row of each output. */
static bool has_non_finite_output(const op_case *c) {
    snapshot s = take_snapshot(c);
    bool found = false;
    for (int i = 0; i < c->buffer_count; i++) {
        if (c->buffers[i].use != OP_OUTPUT) continue;
        for (int64_t column = 0; column < c->buffers[i].columns; column++)
            if (!tki_is_finite(element(&s, i, 0, column))) found = true;
    }
    free_snapshot(&s);
    return found;
}

static const char *const masked_rows[] = {"attention", "attention_backward", "decode"};

static const char *const irregular_rows[] = {"attention_ragged", "attention_ragged_backward", "attention_unequal",
                                             "attention_unequal_backward"};

uint64_t compare_masked_cases(tk_context *tk, bool few) {
    static const struct {
        op_shape shape;
        op_options options;
    } cases[] = {
        {{.samples = 1, .length = 40, .heads = 2, .kv_heads = 1, .head_size = 3, .block = 1},
         {.type = TK_F32, .bias = true, .variant = true, .gap = 3}},
        {{.samples = 1, .length = 260, .heads = 1, .kv_heads = 1, .head_size = 32, .block = 16}, {.type = TK_BF16}},
        {{.samples = 1, .length = 40, .heads = 2, .kv_heads = 1, .head_size = 80, .window = 30, .block = 3},
         {.type = TK_F16, .bias = true, .dropout = true, .gap = 8}},
        {{.samples = 2, .length = 70, .heads = 4, .kv_heads = 2, .head_size = 7, .block = 1},
         {.type = TK_F32, .bias = true, .dropout = true, .variant = true}},
        {{.samples = 1, .length = 400, .heads = 2, .kv_heads = 1, .head_size = 8, .block = 16},
         {.type = TK_BF16, .bias = true}},
        {{.samples = 1, .length = 300, .heads = 1, .kv_heads = 1, .head_size = 32, .block = 5},
         {.type = TK_F16, .variant = true, .accumulate = true, .gap = 8}},
        {{.samples = 1, .length = 290, .heads = 2, .kv_heads = 1, .head_size = 3, .window = 150, .block = 24},
         {.type = TK_F32, .accumulate = true}},
        {{.samples = 2, .length = 130, .heads = 2, .kv_heads = 2, .head_size = 32, .block = 100},
         {.type = TK_F16, .bias = true, .dropout = true}},
    };
    const int count = few ? 3 : TKI_COUNT(cases);
    uint64_t hash = 0;
    uint64_t seed = 0;
    for (int i = 0; i < count; i++) {
        for (int row = 0; row < TKI_COUNT(masked_rows); row++) {
            op_options options = cases[i].options;
            options.seed = seed++;
            options.residual = true;
            hash = tki_key_at(hash, compare_case(tk, op_named(masked_rows[row]), cases[i].shape, options));
        }
        for (int row = 0; row < TKI_COUNT(irregular_rows) && cases[i].shape.length < 200; row++)
            hash = tki_key_at(hash, compare_case(tk, op_named(irregular_rows[row]), cases[i].shape, cases[i].options));
    }
    return hash;
}

/* The table's masks hide the keys from 128 on, so nothing may read the last value. */
void check_hidden_blocks(tk_context *tk) {
    const op_shape shape = {.samples = 1, .length = 130, .heads = 1, .kv_heads = 1, .head_size = 32, .block = 16};
    for (int i = 0; i < TKI_COUNT(masked_rows); i++) {
        op_case c = op_prepare(tk, op_named(masked_rows[i]), shape, (op_options){.type = TK_BF16, .variant = true});
        poison(&c, "v", (shape.length - 1) * shape.head_size, NAN_BITS);
        c.run(&c);
        CHECKF(!has_non_finite_output(&c), "%s read a hidden block", masked_rows[i]);
        op_release(&c);
    }
}

/* At the start, in the middle and at the end of a gradient. */
static void check_that_measure_sees(tk_context *tk, uint32_t bits) {
    enum { COUNT = 20003 };
    for (int64_t place = 0; place < COUNT; place += COUNT / 2) {
        op_case c = op_prepare(tk, op_named("measure"), (op_shape){.m = 1, .n = COUNT}, (op_options){0});
        poison(&c, "x", place, bits);
        c.run(&c);
        CHECKF(totals_of(&c).largest >= PLUS_INFINITY_BITS, "%x at %d went unseen", bits, (int)place);
        op_release(&c);
    }
}

static void check_that_kernels_pass_on(tk_context *tk, uint32_t bits, op_shape shape, int64_t place) {
    static const struct {
        const char *kernel, *operand;
    } inputs[] = {{"matmul", "a"}, {"matmul_dw", "b"}, {"norm", "x"}, {"map", "x"}, {"norm_backward", "dy"}};
    for (int i = 0; i < TKI_COUNT(inputs); i++) {
        for (int t = 0; t < TKI_COUNT(real_types); t++) {
            op_case c = op_prepare(tk, op_named(inputs[i].kernel), shape, (op_options){.type = real_types[t]});
            poison(&c, inputs[i].operand, place, bits);
            c.run(&c);
            CHECKF(has_non_finite_output(&c), "%s in type %d lost %x", inputs[i].kernel, real_types[t], bits);
            op_release(&c);
        }
    }
}

void check_non_finite_values(tk_context *tk) {
    static const uint32_t poisons[] = {PLUS_INFINITY_BITS, 0xFF800000 /* minus infinity */, NAN_BITS, 0xFFFFFFFF};
    const op_shape shape = {.m = 3, .n = 19, .k = 19};
    for (int i = 0; i < TKI_COUNT(poisons); i++) {
        const int64_t first_or_last = i % 2 ? shape.n - 1 : 0;
        check_that_measure_sees(tk, poisons[i]);
        check_that_kernels_pass_on(tk, poisons[i], shape, first_or_last);
    }
    CHECK_OK(tk);
}
