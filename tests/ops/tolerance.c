/* The tolerances of the kernel tests. Each is relative, and follows from the roundings that a correct kernel makes.
 *
 * A kernel computes in fp32 and rounds once to its output's type. So an element may be off by
 *   - one step of that type at its own size, since a tiny difference can tip the rounding;
 *   - the error of the fp32 arithmetic. That of a sum follows its terms and not its result, so it is measured against
 *     the output's largest element, however small that is.
 * Products and attention may also round in 16 bits midway, and then that error takes the place of fp32's. */
#include "ops/tolerance.h"

#include <math.h>

/* A rounding is off by up to 2^-24, and n of them add up to about sqrt(n) times that. This allows for 2^14. */
#define FP32_ARITHMETIC 0x1p-17
/* Tensor cores keep only about 14 bits while they sum FP8 products. This allows for 2^8 such roundings. */
#define FP8_SUMS 0x1p-10

enum { KEYS_IN_A_SUM = 16 }; /* attention's backward kernel sums its gradients over that many positions */

static bool starts_with(const char *name, const char *start) { return strncmp(name, start, strlen(start)) == 0; }

/* The distance between neighbouring numbers, as a share of their size at most. fp32's is part of its arithmetic. */
static double step_of(tk_type type) {
    switch (type) {
    case TK_BF16: return 0x1p-7;
    case TK_F16: return 0x1p-10;
    case TK_E4M3: return 0x1p-3;
    case TK_E5M2: return 0x1p-2;
    default: return 0;
    }
}

/* The error from values that are rounded to 16 bits before the output is, in steps of that type. */
static double steps_midway(const op_row *row) {
    if (starts_with(row->name, "attention")) return 2; /* tensor cores take the softmax and its gradient in 16 bits */
    if (starts_with(row->name, "matmul")) return 1;    /* a GPU may store a product before its epilogue or its norm */
    return 0;
}

/* Some gradients are differences that vanish in small cases, which leaves no largest element to measure by. The
 * table's operands are of size 1, and so are the terms that cancel. */
static bool can_cancel(const op_row *row, const op_case *c, const op_buffer *output) {
    /* The norm of one number hardly depends on it. */
    if (strcmp(row->name, "norm_backward") == 0) return c->shape.n == 1 && starts_with(output->name, "dx");
    /* The loss over one word is its logit less itself. */
    if (strcmp(row->name, "cross_entropy") == 0 || strcmp(row->name, "soft_loss") == 0) return c->shape.n == 1;
    /* The softmax over one key is 1, whatever the query and the key are. */
    if (strcmp(row->name, "attention_backward") == 0 || strcmp(row->name, "attention_ragged_backward") == 0) {
        const bool one_key = c->shape.length == 1 || (c->shape.window == 1 && c->args.attention_backward.causal);
        /* A softmax's gradient adds up to 0 over all keys, and a short sample has them all in one row of sums. */
        if (strcmp(output->name, "dk_sums") == 0 && c->shape.length <= KEYS_IN_A_SUM) return true;
        return one_key && (starts_with(output->name, "dq") || starts_with(output->name, "dk"));
    }
    return false;
}

tolerance tolerance_of(const op_row *row, const op_case *c, const op_buffer *output) {
    const bool exact = output->view.type == TK_I32 || strcmp(row->name, "quantize") == 0;
    if (exact) return (tolerance){0};

    tk_type type = output->follows_rounding ? c->options.type : output->view.type;
    if (strcmp(output->name, "masters") == 0) type = TK_F32; /* they are read together with their weights */
    tolerance t = {.of_largest = FP32_ARITHMETIC};
    const double midway = steps_midway(row) * step_of(type);
    if (midway > 0) {
        t.of_largest = midway;
    } else {
        t.of_itself = step_of(type);
    }
    if (strcmp(row->name, "matmul_fp8") == 0) t.of_largest = fmax(t.of_largest, FP8_SUMS);
    if (type == TK_F16) t.least = 0x1p-24;
    if (type == TK_E4M3) t.least = 0x1p-9; /* the distance between subnormal numbers, as for fp16 */
    if (type == TK_E5M2) t.least = 0x1p-16;
    if (can_cancel(row, c, output)) t.term_size = 1;
    t.softmax = strcmp(row->name, "cross_entropy") == 0 && strcmp(output->name, "logits") == 0;
    return t;
}

double allowed_error(tolerance t, double wanted, double largest) {
    if (t.softmax && wanted > 0) largest = wanted;
    return t.of_itself * fabs(wanted) + t.of_largest * fmax(largest, t.term_size) + t.least;
}
