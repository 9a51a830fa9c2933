/* What the cuBLASLt stand-in has been asked to do, for tests in C and C++. */
#pragma once
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Totals since the process began. */
typedef struct emulator_cublas_counts {
    int64_t handles;                                               /* created and not yet destroyed */
    int64_t heuristics;                                            /* calls, whether or not they found an algorithm */
    int64_t products;                                              /* enqueued */
    int64_t plain, bias, gelu, gelu_bias, gelu_aux, gelu_aux_bias; /* the products again, by epilogue */
    int64_t fast_sums;                                             /* those among them with FP8's fast accumulation */
} emulator_cublas_counts;
emulator_cublas_counts emulator_cublas_counted(void);

#ifdef __cplusplus
}
#endif
