/* The one kernel behind all the general ops and their gradients, and the scalar arithmetic that its backends share.
 *
 * It evaluates a formula of up to three strided inputs at every point of a shape. A step of 0 along an axis broadcasts
 * an input. In the output, it reduces that axis to a sum or a maximum. So elementwise ops, broadcasts, transposes,
 * reductions and their gradients differ only in their formula and their steps. A copy can also take part of an offset
 * from a tensor of ids, which gives a gather and its gradient. */
#pragma once
#include "base/floats.h"

#include <math.h>

/* BEGIN PUBLIC */
/* The functions that tk_apply takes. TK_SIGN and TK_FLOOR have a gradient of 0. No tk_activation has any of these
 * values, so passing one in place of the other is reported as an error. */
typedef enum tk_function {
    TK_EXP = 64,
    TK_LOG,
    TK_SQRT,
    TK_TANH,
    TK_SIGMOID,
    TK_SIN,
    TK_COS,
    TK_ABS,
    TK_SIGN,
    TK_FLOOR,
    TK_SOFTPLUS,   /* log(1 + e^x), which neither overflows nor loses a tiny result */
    TK_LOG_SIGMOID /* -softplus(-x) */
} tk_function;
/* END PUBLIC */

/* Formulas of the inputs a, b and c. Each tk_function is also a formula, of a. The order matters: formulas up to
 * TKI_COPY have one input, those up to TKI_AT_LEAST have two, and the rest have three. */
enum {
    TKI_COPY = TK_LOG_SIGMOID + 1, /* a */
    TKI_ADD,                       /* a + b, and so on */
    TKI_SUBTRACT,
    TKI_MULTIPLY,
    TKI_DIVIDE,
    TKI_POWER,
    TKI_MAXIMUM,
    TKI_MINIMUM,
    TKI_AT_LEAST,          /* 1 if a >= b, else 0 */
    TKI_SELECT,            /* a if b >= 0, else c */
    TKI_SOFTMAX,           /* exp(a - b) / c */
    TKI_SOFTMAX_SLOPE,     /* a (b - c), the gradient of a softmax */
    TKI_SHARE,             /* c if a = b, else 0; for the gradient of a maximum */
    TKI_LOG_SOFTMAX,       /* (a - b) - c */
    TKI_LOG_SOFTMAX_SLOPE, /* b - exp(a) c, the gradient of a log-softmax */
    TKI_CLAMP,             /* min(max(a, b), c) */
    TKI_FORMULAS
};

/* What to compute: the formula itself, or c times its derivative by a or by b. Here c is the incoming gradient, so only
 * formulas of one or two inputs have derivatives. */
typedef enum tki_derivative { TKI_VALUE, TKI_BY_A, TKI_BY_B } tki_derivative;

/* An operand. An element's offset is the sum of its coordinates times `step`. An operand with no data stands for that
 * offset plus `constant`, which gives constants and ranges. Ids are read and written as floats, exactly up to 2^24. */
typedef struct tki_strided {
    void *data;
    tk_type type;
    int64_t step[TK_MAX_RANK];
    float constant;
    int16_t *remainders; /* optional, for bf16: with them, the operand is the fp32 master, as in tki_weights */
} tki_strided;

/* An indexed copy, whose formula is TKI_COPY. in[1] holds ids, which are read exactly, and at each point the id times
 * `index_step` is added to the offset of one operand. */
typedef enum tki_indexing {
    TKI_NOT_INDEXED,
    /* That operand is in[0], and a negative id reads 0. Nothing is reduced. */
    TKI_INDEXED_INPUT,
    /* That operand is `out`, and a negative id writes nothing. Each term of a result is stored on its own, in order, so
     * with `accumulate` equal ids add up. Two results may not reach the same element. */
    TKI_INDEXED_OUTPUT
} tki_indexing;

/* In an array for all operands, the inputs come first and the output last. */
enum { TKI_EACH_INPUTS = 3, TKI_EACH_OUTPUT = 3, TKI_EACH_OPERANDS = 4 };

/* out = formula(in[0], in[1], in[2]) at each point of `size`. The axes where out's step is 0 are reduced. Each point
 * along the other axes is a "result", and each point along the reduced ones is one of its "terms". An input may overlap
 * `out` only if it is exactly the same elements. */
typedef struct tki_each_args {
    int64_t size[TK_MAX_RANK];
    int formula;
    tki_derivative derivative;
    bool largest;    /* reduce to the maximum instead of the sum */
    bool accumulate; /* add to `out` */
    tki_indexing indexing;
    int64_t index_step;
    tki_strided out, in[TKI_EACH_INPUTS];
} tki_each_args;

/* The number of terms of each result if `reduced`, and otherwise the number of results. */
TKI_INLINE int64_t tki_each_count(const tki_each_args *args, bool reduced) {
    int64_t count = 1;
    for (int axis = 0; axis < TK_MAX_RANK; axis++) {
        const bool axis_is_reduced = args->out.step[axis] == 0;
        count *= axis_is_reduced == reduced ? args->size[axis] : 1;
    }
    return count;
}

/* Sets each operand's offset for term number `term` of result number `result`. Both numbers are taken apart into
 * coordinates, from the last axis to the first. */
TKI_INLINE void tki_each_offsets(const tki_each_args *args, int64_t result, int64_t term,
                                 int64_t at[TKI_EACH_OPERANDS]) {
    for (int i = 0; i < TKI_EACH_OPERANDS; i++) at[i] = 0;
    for (int axis = TK_MAX_RANK - 1; axis >= 0; axis--) {
        if (args->size[axis] == 1) continue;
        const bool kept = args->out.step[axis] != 0;
        const int64_t number = kept ? result : term;
        const int64_t rest = number / args->size[axis];
        const int64_t coordinate = number - rest * args->size[axis];
        if (kept) {
            result = rest;
        } else {
            term = rest;
        }
        for (int i = 0; i < TKI_EACH_INPUTS; i++) at[i] += coordinate * args->in[i].step[axis];
        at[TKI_EACH_OUTPUT] += coordinate * args->out.step[axis];
    }
}

/* For an indexed copy, adds a point's id to the offsets that tki_each_offsets gave. Returns false if it is negative. */
TKI_INLINE bool tki_each_follow_id(const tki_each_args *args, int64_t at[TKI_EACH_OPERANDS]) {
    const int32_t id = ((const int32_t *)args->in[1].data)[at[1]];
    if (id < 0) return false;
    if (args->indexing == TKI_INDEXED_INPUT) {
        at[0] += id * args->index_step;
    } else {
        at[TKI_EACH_OUTPUT] += id * args->index_step;
    }
    return true;
}

/* Unlike fmaxf, it returns a NaN if either number is one. */
TKI_INLINE float tki_larger_of(float a, float b) {
    if (a > b) return a;
    if (a <= b) return b;
    return a + b;
}

TKI_INLINE float tki_smaller_of(float a, float b) { return -tki_larger_of(-a, -b); }

/* log(1 + e^a) = max(a, 0) + log(1 + e^-|a|), whose exponential is at most 1. */
TKI_INLINE float tki_softplus(float a) { return tki_larger_of(a, 0) + log1pf(expf(-fabsf(a))); }

/* 1, -1, or 0 for zero and NaN. */
TKI_INLINE float tki_sign_of(float a) {
    if (a > 0) return 1;
    return a < 0 ? -1.0F : 0.0F;
}

/* A GPU's sinf keeps a table in local memory for huge angles, so there the angle is reduced in double precision. */
TKI_INLINE float tki_sin_or_cos(float angle, bool cosine) {
#ifdef __CUDA_ARCH__
    const double circles = angle * 0.15915494309189535; /* 1 / (2 pi) */
    const float over_pi = (float)(2 * (circles - rint(circles)));
    return cosine ? cospif(over_pi) : sinpif(over_pi);
#else
    return cosine ? cosf(angle) : sinf(angle);
#endif
}

TKI_INLINE float tki_formula_value(int formula, float a, float b, float c) {
    switch (formula) {
    case TK_EXP: return expf(a);
    case TK_LOG: return logf(a);
    case TK_SQRT: return sqrtf(a);
    case TK_TANH: return tanhf(a);
    case TK_SIGMOID: return 1 / (1 + expf(-a));
    case TK_SIN:
    case TK_COS: return tki_sin_or_cos(a, formula == TK_COS);
    case TK_ABS: return fabsf(a);
    case TK_SIGN: return tki_sign_of(a);
    case TK_FLOOR: return floorf(a);
    case TK_SOFTPLUS: return tki_softplus(a);
    case TK_LOG_SIGMOID: return -tki_softplus(-a);
    case TKI_ADD: return a + b;
    case TKI_SUBTRACT: return a - b;
    case TKI_MULTIPLY: return a * b;
    case TKI_DIVIDE: return a / b;
    case TKI_POWER: return powf(a, b);
    case TKI_MAXIMUM: return tki_larger_of(a, b);
    case TKI_MINIMUM: return tki_smaller_of(a, b);
    case TKI_AT_LEAST: return a >= b ? 1.0F : 0.0F;
    case TKI_SELECT: return b >= 0 ? a : c;
    case TKI_SOFTMAX: return expf(a - b) / c;
    case TKI_SOFTMAX_SLOPE: return a * (b - c);
    case TKI_SHARE: return a == b ? c : 0;
    case TKI_LOG_SOFTMAX: return (a - b) - c;
    case TKI_LOG_SOFTMAX_SLOPE: return b - expf(a) * c;
    case TKI_CLAMP: return tki_smaller_of(tki_larger_of(a, b), c);
    default: return a;
    }
}

/* The derivative of a^b. As in PyTorch, it is 0 at the edges where its formula would give a NaN or an infinity. */
TKI_INLINE float tki_power_slope(bool by_b, float a, float b) {
    if (by_b) return a == 0 && b >= 0 ? 0 : powf(a, b) * logf(a);
    return b == 0 ? 0 : b * powf(a, b - 1);
}

/* The derivative of max(a, b). As in PyTorch, a tie gives half to each. */
TKI_INLINE float tki_maximum_slope(bool by_b, float a, float b) {
    if (a == b) return 0.5F;
    const bool b_is_larger = a < b;
    return b_is_larger == by_b ? 1.0F : 0.0F;
}

/* A formula's derivative by a, or by b. */
TKI_INLINE float tki_formula_slope(int formula, bool by_b, float a, float b) {
    switch (formula) {
    case TK_EXP: return expf(a);
    case TK_LOG: return 1 / a;
    case TK_SQRT: return 0.5F / sqrtf(a);
    case TK_TANH: {
        const float y = tanhf(a);
        return 1 - y * y;
    }
    case TK_SIGMOID: {
        const float y = 1 / (1 + expf(-a));
        return y * (1 - y);
    }
    case TK_SIN: return tki_sin_or_cos(a, true);
    case TK_COS: return -tki_sin_or_cos(a, false);
    case TK_ABS: return tki_sign_of(a);
    case TK_SOFTPLUS: return 1 / (1 + expf(-a));
    case TK_LOG_SIGMOID: return 1 / (1 + expf(a));
    case TKI_COPY:
    case TKI_ADD: return 1;
    case TKI_SUBTRACT: return by_b ? -1.0F : 1.0F;
    case TKI_MULTIPLY: return by_b ? a : b;
    case TKI_DIVIDE: return by_b ? -a / b / b : 1 / b;
    case TKI_POWER: return tki_power_slope(by_b, a, b);
    case TKI_MAXIMUM: return tki_maximum_slope(by_b, a, b);
    case TKI_MINIMUM: return tki_maximum_slope(by_b, -a, -b);
    default: return 0;
    }
}

TKI_INLINE float tki_formula_at(int formula, tki_derivative derivative, float a, float b, float c) {
    if (derivative != TKI_VALUE) return c * tki_formula_slope(formula, derivative == TKI_BY_B, a, b);
    return tki_formula_value(formula, a, b, c);
}
