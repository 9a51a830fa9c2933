/* LayerNorm and RMSNorm over the last axis: y[r, :] = (x[r, :] - mean) / sqrt(variance + epsilon) gain + bias.
 * It saves x, the gain, and each row's mean and 1 / deviation. */
#pragma once
#include "ops/operands.h"

typedef struct tki_norm_desc {
    const char *name;     /* a full one */
    tk_tensor gain, bias; /* Both are optional. */
    bool centered;        /* LayerNorm; RMSNorm takes the mean to be 0 */
    double epsilon;
} tki_norm_desc;

TKI_API tk_tensor tki_norm(tk_context *tk, tk_tensor x, tki_norm_desc desc);

enum { TKI_NORM_X, TKI_NORM_GAIN, TKI_NORM_BIAS, TKI_NORM_INPUTS };

/* The same op in steps, so that a linear's kernel can take it in: plan it, run its `args`, and record it. */
typedef struct tki_norm_plan {
    const char *name;
    tki_value *inputs[TKI_NORM_INPUTS];
    tki_value *y, *stats; /* NULL on failure, or if there was no x */
    tki_norm_args args;
} tki_norm_plan;

TKI_API tki_norm_plan tki_plan_norm(tk_context *tk, tki_value *x, const tki_norm_desc *desc);
/* It records nothing for a plan that is all zeros. */
TKI_API void tki_record_norm(tk_context *tk, const tki_norm_plan *plan);
