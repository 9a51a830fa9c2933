#include "cpu/blas.h"

#if defined(TRAINKIT_CBLAS) && defined(__APPLE__)
#include <Accelerate/Accelerate.h>
#elif defined(TRAINKIT_CBLAS)
#include <cblas.h>
#endif

bool tki_blas_multiply(const tki_matmul_args *args) {
#ifdef TRAINKIT_CBLAS
    const tki_view a = args->a, b = args->b, out = args->then.out;
    const int64_t sizes[] = {args->m, args->n, args->k, a.stride, b.stride, out.stride};
    for (int i = 0; i < TKI_COUNT(sizes); i++)
        if (sizes[i] > INT32_MAX || a.type != TK_F32) return false;
    cblas_sgemm(CblasRowMajor, args->a_transposed ? CblasTrans : CblasNoTrans,
                args->b_transposed ? CblasTrans : CblasNoTrans, (int)args->m, (int)args->n, (int)args->k, 1,
                (const float *)a.data, (int)a.stride, (const float *)b.data, (int)b.stride, out.accumulate ? 1 : 0,
                (float *)out.data, (int)out.stride);
    return true;
#else
    return (void)args, false;
#endif
}
