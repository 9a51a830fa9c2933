/* The one kernel behind the general ops: a formula of up to three operands of any strides, with an optional fold. */
#pragma once
#include "base/floats.h"

#include <math.h>

/* BEGIN PUBLIC */
/* For tk_apply. TK_SIGN and TK_FLOOR have a gradient of 0. The numbers are no tk_activation's, so a mix-up is an error.
 */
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
    TK_FLOOR
} tk_function;
/* END PUBLIC */

/* Formulas of a, b and c. Those below the first of these are the tk_functions of a. */
enum {
    TKI_COPY = TK_FLOOR + 1, /* a */
    TKI_ADD,                 /* a + b, and so on */
    TKI_SUBTRACT,
    TKI_MULTIPLY,
    TKI_DIVIDE,
    TKI_POWER,
    TKI_MAXIMUM,
    TKI_AT_LEAST,      /* 1 if a >= b, else 0 */
    TKI_SELECT,        /* a if b >= 0, else c */
    TKI_SOFTMAX,       /* exp(a - b) / c */
    TKI_SOFTMAX_SLOPE, /* a (b - c) */
    TKI_SHARE,         /* c if a = b, else 0 */
    TKI_FORMULAS
};

/* A formula itself or, up to TKI_AT_LEAST, c times its derivative by a or by b. */
typedef enum tki_derivative { TKI_VALUE, TKI_BY_A, TKI_BY_B } tki_derivative;

/* An element lies at the sum of its coordinates times `step`. With no data it is that sum plus `constant`. Ids are
 * read and written as floats, which holds them up to 2^24. */
typedef struct tki_strided {
    void *data;
    tk_type type;
    int64_t step[TK_MAX_RANK];
    float constant;
    int16_t *remainders; /* optional, for bf16: they make it the fp32 master, as in tki_weights */
} tki_strided;

/* out = formula(in[0], in[1], in[2]) at each point of `size`. Along the axes where out's step is 0, the results are
 * folded into their sum or their largest. An input overlaps `out` only if it is the same elements. */
typedef struct tki_each_args {
    int64_t size[TK_MAX_RANK];
    int formula;
    tki_derivative derivative;
    bool largest, accumulate;
    tki_strided out, in[3];
} tki_each_args;

/* The points along the axes that are folded, or along the others. */
TKI_INLINE int64_t tki_each_count(const tki_each_args *args, bool folded) {
    int64_t count = 1;
    for (int i = 0; i < TK_MAX_RANK; i++) count *= !args->out.step[i] == folded ? args->size[i] : 1;
    return count;
}

/* Where the inputs, and then `out`, have term number `term` of result number `result`. */
TKI_INLINE void tki_each_offsets(const tki_each_args *args, int64_t result, int64_t term, int64_t at[4]) {
    at[0] = at[1] = at[2] = at[3] = 0;
    for (int i = TK_MAX_RANK - 1; i >= 0; i--) {
        if (args->size[i] == 1) continue;
        const bool kept = args->out.step[i];
        const int64_t rest = (kept ? result : term) / args->size[i], x = (kept ? result : term) - rest * args->size[i];
        result = kept ? rest : result, term = kept ? term : rest;
        for (int j = 0; j < 3; j++) at[j] += x * args->in[j].step[i];
        at[3] += x * args->out.step[i];
    }
}

/* Unlike fmaxf, it keeps a NaN. */
TKI_INLINE float tki_larger_of(float a, float b) { return a > b ? a : a <= b ? b : a + b; }

/* A GPU's sinf keeps a table in local memory for huge angles, so there the angle is reduced in double precision. */
TKI_INLINE float tki_wave(float angle, bool cosine) {
#ifdef __CUDA_ARCH__
    const double turns = angle * 0.15915494309189535;
    const float half_turns = (float)(2 * (turns - rint(turns)));
    return cosine ? cospif(half_turns) : sinpif(half_turns);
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
    case TK_COS: return tki_wave(a, formula == TK_COS);
    case TK_ABS: return fabsf(a);
    case TK_SIGN: return (float)((a > 0) - (a < 0));
    case TK_FLOOR: return floorf(a);
    case TKI_ADD: return a + b;
    case TKI_SUBTRACT: return a - b;
    case TKI_MULTIPLY: return a * b;
    case TKI_DIVIDE: return a / b;
    case TKI_POWER: return powf(a, b);
    case TKI_MAXIMUM: return tki_larger_of(a, b);
    case TKI_AT_LEAST: return (float)(a >= b);
    case TKI_SELECT: return b >= 0 ? a : c;
    case TKI_SOFTMAX: return expf(a - b) / c;
    case TKI_SOFTMAX_SLOPE: return a * (b - c);
    case TKI_SHARE: return a == b ? c : 0;
    default: return a;
    }
}

/* Ties and the edges of a power follow PyTorch. */
TKI_INLINE float tki_formula_slope(int formula, bool by_b, float a, float b) {
    switch (formula) {
    case TK_EXP: return expf(a);
    case TK_LOG: return 1 / a;
    case TK_SQRT: return 0.5F / sqrtf(a);
    case TK_TANH: return a = tanhf(a), 1 - a * a;
    case TK_SIGMOID: return a = 1 / (1 + expf(-a)), a * (1 - a);
    case TK_SIN: return tki_wave(a, true);
    case TK_COS: return -tki_wave(a, false);
    case TK_ABS: return (float)((a > 0) - (a < 0));
    case TKI_COPY:
    case TKI_ADD: return 1;
    case TKI_SUBTRACT: return by_b ? -1.0F : 1.0F;
    case TKI_MULTIPLY: return by_b ? a : b;
    case TKI_DIVIDE: return by_b ? -a / b / b : 1 / b;
    case TKI_POWER: return by_b ? (a == 0 && b >= 0 ? 0 : powf(a, b) * logf(a)) : b == 0 ? 0 : b * powf(a, b - 1);
    case TKI_MAXIMUM: return a == b ? 0.5F : (float)((a < b) == by_b);
    default: return 0;
    }
}

TKI_INLINE float tki_formula_at(int formula, tki_derivative derivative, float a, float b, float c) {
    return derivative ? c * tki_formula_slope(formula, derivative == TKI_BY_B, a, b)
                      : tki_formula_value(formula, a, b, c);
}
