/* Matrix products, in FP8 where a weight has scalings. See product.h. */
#include "ops/product.h"

/* The FP8 form [size, k] of a factor that is stored that way or, if `k_first`, as [k, size]. */
static tki_view tki_fp8_operand(tk_context *tk, tki_factor factor, int64_t size, int64_t k, bool k_first) {
    if (k_first) {
        if (!factor.transposed) tki_quantize(tk, &factor, k, size, false, true);
        return tki_matrix(factor.transposed);
    }
    if (!factor.plain) tki_quantize(tk, &factor, size, k, true, false);
    return tki_matrix(factor.plain);
}

void tki_run_product(tk_context *tk, tki_matmul_args args, tki_factor a, tki_factor b) {
    const int64_t mark = tki_mark(tk);
    tk->device->flops += 2 * (double)args.m * (double)args.n * (double)args.k;
    args.a = a.x;
    args.b = b.x;
    args.m_varies = a.rows_vary && !args.a_transposed;
    args.k_varies = a.rows_vary && args.a_transposed;
    if (a.scaling && b.scaling) {
        args.a = tki_fp8_operand(tk, a, args.m, args.k, args.a_transposed);
        args.b = tki_fp8_operand(tk, b, args.n, args.k, !args.b_transposed);
        args.a_transposed = false;
        args.b_transposed = true;
        args.k = tki_round_up(args.k, TKI_FP8_MULTIPLE);
        args.unscale = (float)(1 / ((double)a.scaling->scale * b.scaling->scale));
    }
    tki_run_matmul(tk->device, &args);
    tki_unwind(tk, mark);
}

void tki_multiply_factors(tk_context *tk, tki_view out, tki_factor a, tki_factor b, tki_transposed transposed,
                          int64_t m, int64_t n, int64_t k) {
    if (!out.data) return;
    tki_matmul_args args = TK_ZERO;
    args.m = m;
    args.n = n;
    args.k = k;
    args.a_transposed = transposed == TKI_A_TRANSPOSED;
    args.b_transposed = transposed == TKI_B_TRANSPOSED;
    args.then.out = out;
    tki_run_product(tk, args, a, b);
}

void tki_multiply(tk_context *tk, tki_view out, tki_view a, tki_view b, tki_transposed transposed, int64_t m, int64_t n,
                  int64_t k) {
    tki_multiply_factors(tk, out, tki_factor_of(a, NULL, 0), tki_factor_of(b, NULL, 0), transposed, m, n, k);
}
