/* Matrix products for the ops, in the operands' own type or in FP8. All of them go through tki_run_product, which
 * counts their FLOPs. */
#pragma once
#include "ops/fp8_forms.h"

/* Runs the kernel with a and b as its operands. */
TKI_API void tki_run_product(tk_context *tk, tki_matmul_args args, tki_factor a, tki_factor b);

/* out[m, n] = a[m, k] b[k, n], where one operand may be stored transposed. Nothing runs if `out` is absent. */
typedef enum tki_transposed { TKI_NEITHER, TKI_A_TRANSPOSED, TKI_B_TRANSPOSED } tki_transposed;
TKI_API void tki_multiply_factors(tk_context *tk, tki_view out, tki_factor a, tki_factor b, tki_transposed transposed,
                                  int64_t m, int64_t n, int64_t k);
TKI_API void tki_multiply(tk_context *tk, tki_view out, tki_view a, tki_view b, tki_transposed transposed, int64_t m,
                          int64_t n, int64_t k);
