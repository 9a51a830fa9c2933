/* The reference for the kernel `each`: a formula of up to three strided inputs, reduced over the axes along which the
 * output has a step of 0. */
#include "ops/reference_each.h"

static double value(int formula, double a, double b, double c) {
    const double values[TKI_FORMULAS] = {[TK_EXP] = exp(a),
                                         [TK_LOG] = log(a),
                                         [TK_SQRT] = sqrt(a),
                                         [TK_TANH] = tanh(a),
                                         [TK_SIGMOID] = (1 + tanh(a / 2)) / 2,
                                         [TK_SIN] = sin(a),
                                         [TK_COS] = cos(a),
                                         [TK_ABS] = fabs(a),
                                         [TK_SIGN] = a == 0 ? 0 : copysign(1, a),
                                         [TK_FLOOR] = floor(a),
                                         [TK_SOFTPLUS] = log(1 + exp(a)),
                                         [TK_LOG_SIGMOID] = log(1 / (1 + exp(-a))),
                                         [TKI_COPY] = a,
                                         [TKI_ADD] = a + b,
                                         [TKI_SUBTRACT] = a - b,
                                         [TKI_MULTIPLY] = a * b,
                                         [TKI_DIVIDE] = a / b,
                                         [TKI_POWER] = pow(a, b),
                                         [TKI_MAXIMUM] = fmax(a, b),
                                         [TKI_MINIMUM] = fmin(a, b),
                                         [TKI_AT_LEAST] = a >= b,
                                         [TKI_SELECT] = b < 0 ? c : a,
                                         [TKI_SOFTMAX] = exp(a) / exp(b) / c,
                                         [TKI_SOFTMAX_SLOPE] = a * b - a * c,
                                         [TKI_SHARE] = c * (a == b),
                                         [TKI_LOG_SOFTMAX] = a - (b + c),
                                         [TKI_LOG_SOFTMAX_SLOPE] = b - c * exp(a),
                                         [TKI_CLAMP] = fmin(fmax(a, b), c)};
    return values[formula];
}

/* By central differences, which know nothing of the kernel's derivatives. */
static double slope(int formula, bool by_b, double a, double b) {
    const double step = 0x1p-26;
    const double da = by_b ? 0 : step;
    const double db = by_b ? step : 0;
    if (formula == TK_SIGN || formula == TK_FLOOR || formula == TKI_AT_LEAST) return 0;
    return (value(formula, a + da, b + db, 1) - value(formula, a - da, b - db, 1)) / (2 * step);
}

static int64_t offset(const tki_strided *x, const int64_t point[TK_MAX_RANK]) {
    int64_t at = 0;
    for (int i = 0; i < TK_MAX_RANK; i++) at += point[i] * x->step[i];
    return at;
}

static tki_weights element(const tki_strided *x, const int64_t point[TK_MAX_RANK]) {
    return tki_weights_at((tki_weights){x->data, x->remainders, x->type}, offset(x, point));
}

static double get(const tki_strided *x, const int64_t point[TK_MAX_RANK]) {
    if (!x->data) return x->constant + (double)offset(x, point);
    const tki_weights at = element(x, point);
    if (at.type == TK_I32) return (float)*(const int32_t *)at.data;
    float wide;
    if (at.master) {
        tki_weights_join(&wide, at, 1);
    } else {
        tki_widen(&wide, at.data, at.type, 1);
    }
    return wide;
}

static void put(const tki_strided *x, const int64_t point[TK_MAX_RANK], float result) {
    const tki_weights at = element(x, point);
    if (at.type == TK_I32) {
        *(int32_t *)at.data = (int32_t)result;
    } else if (at.master) {
        tki_weights_split(at, &result, 1);
    } else {
        tki_narrow(at.data, at.type, &result, 1);
    }
}

/* Moves to the next point along the reduced axes, or along the others. Returns false once it has wrapped round. */
static bool advance(const tki_each_args *args, int64_t point[TK_MAX_RANK], bool reduced) {
    for (int i = 0; i < TK_MAX_RANK; i++) {
        const bool axis_is_reduced = args->out.step[i] == 0;
        if (axis_is_reduced != reduced) continue;
        point[i]++;
        if (point[i] < args->size[i]) return true;
        point[i] = 0;
    }
    return false;
}

static double term_at(const tki_each_args *args, const int64_t point[TK_MAX_RANK]) {
    const double a = get(&args->in[0], point);
    const double b = get(&args->in[1], point);
    const double c = get(&args->in[2], point);
    if (args->derivative) return c * slope(args->formula, args->derivative == TKI_BY_B, a, b);
    return value(args->formula, a, b, c);
}

/* The operand, moved on by a number of elements. */
static tki_strided shifted(tki_strided x, int64_t elements) {
    x.data = (char *)x.data + elements * tki_type_size(x.type);
    return x;
}

static void copy_indexed_point(const tki_each_args *args, const int64_t point[TK_MAX_RANK]) {
    const int32_t id = *(const int32_t *)element(&args->in[1], point).data;
    tki_strided from = args->in[0];
    tki_strided to = args->out;
    if (args->indexing == TKI_INDEXED_OUTPUT) {
        if (id < 0) return;
        to = shifted(to, id * args->index_step);
    } else {
        from = id < 0 ? (tki_strided){0} : shifted(from, id * args->index_step);
    }
    const double before = args->accumulate ? get(&to, point) : 0;
    put(&to, point, (float)(before + get(&from, point)));
}

static void copy_indexed(const tki_each_args *args) {
    int64_t point[TK_MAX_RANK] = {0};
    do {
        do {
            copy_indexed_point(args, point);
        } while (advance(args, point, true));
    } while (advance(args, point, false));
}

void plain_each(const tki_each_args *args) {
    if (!args->out.data) return;
    if (args->indexing) {
        copy_indexed(args);
        return;
    }
    int64_t point[TK_MAX_RANK] = {0};
    do {
        double result = args->largest ? -1e300 : 0;
        do {
            const double term = term_at(args, point);
            result = args->largest ? fmax(result, term) : result + term;
        } while (advance(args, point, true));
        if (args->accumulate) result += get(&args->out, point);
        put(&args->out, point, (float)result);
    } while (advance(args, point, false));
}
