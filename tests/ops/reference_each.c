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
                                         [TKI_COPY] = a,
                                         [TKI_ADD] = a + b,
                                         [TKI_SUBTRACT] = a - b,
                                         [TKI_MULTIPLY] = a * b,
                                         [TKI_DIVIDE] = a / b,
                                         [TKI_POWER] = pow(a, b),
                                         [TKI_MAXIMUM] = fmax(a, b),
                                         [TKI_AT_LEAST] = a >= b,
                                         [TKI_SELECT] = b < 0 ? c : a,
                                         [TKI_SOFTMAX] = exp(a) / exp(b) / c,
                                         [TKI_SOFTMAX_SLOPE] = a * b - a * c,
                                         [TKI_SHARE] = c * (a == b)};
    return values[formula];
}

/* By central differences, which know nothing of the kernel's derivatives. */
static double slope(int formula, bool by_b, double a, double b) {
    const double step = 0x1p-26, da = by_b ? 0 : step, db = step - da;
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
    float wide = at.type == TK_I32 ? (float)*(const int32_t *)at.data : 0;
    if (at.master) tki_weights_join(&wide, at, 1);
    if (!at.master) tki_widen(&wide, at.data, at.type, 1);
    return wide;
}

/* Moves to the next point along the folded axes, or along the others. Returns false once it has wrapped round. */
static bool advance(const tki_each_args *args, int64_t point[TK_MAX_RANK], bool folded) {
    for (int i = 0; i < TK_MAX_RANK; i++)
        if ((args->out.step[i] == 0) == folded && (point[i] = (point[i] + 1) % args->size[i])) return true;
    return false;
}

void plain_each(const tki_each_args *args) {
    if (!args->out.data) return;
    int64_t point[TK_MAX_RANK] = {0};
    do {
        double fold = args->largest ? -1e300 : 0;
        do {
            const double a = get(&args->in[0], point), b = get(&args->in[1], point), c = get(&args->in[2], point);
            const double term = args->derivative ? c * slope(args->formula, args->derivative == TKI_BY_B, a, b)
                                                 : value(args->formula, a, b, c);
            fold = args->largest ? fmax(fold, term) : fold + term;
        } while (advance(args, point, true));
        const float result = (float)(fold + (args->accumulate ? get(&args->out, point) : 0));
        const tki_weights to = element(&args->out, point);
        if (to.type == TK_I32) *(int32_t *)to.data = (int32_t)result;
        if (to.master) tki_weights_split(to, &result, 1);
        if (!to.master) tki_narrow(to.data, to.type, &result, 1);
    } while (advance(args, point, false));
}
