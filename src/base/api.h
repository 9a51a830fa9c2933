/* The version, the linkage of public and private functions, and the few helpers for sizes that every module uses. */
#pragma once

/* BEGIN PUBLIC */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A program that builds with one release builds and works with every later one, and so do its stored files. Only a
 * wrong result or an unsafe default may change, and CHANGELOG.md then gives the upgrade step. */
#define TK_VERSION "2.0.0"
#define TK_VERSION_NUMBER 20000 /* 10000 * major + 100 * minor + patch */

/* The linkage of every public function. */
#if defined(TRAINKIT_STATIC)
#define TK_API static __attribute__((unused))
#elif defined(__cplusplus)
#define TK_API extern "C"
#else
#define TK_API extern
#endif

/* The largest number of axes that a tensor can have. A later release may raise each TK_MAX_ limit. */
#define TK_MAX_RANK 4

/* The loss ignores each position whose target has this value, like PyTorch's ignore_index. */
#define TK_IGNORE (-100)

/* Initialises a struct to all zero with no warning, in C and in C++. */
/* clang-format off */
#ifdef __cplusplus
#define TK_ZERO {}
#else
#define TK_ZERO {0}
#endif
/* clang-format on */
/* END PUBLIC */

/* Internal names start with tki_. They are static in the joined header, and linkable when a module is built alone. */
#ifdef TKI_JOINED
#define TKI_API static __attribute__((unused))
#elif defined(__cplusplus)
#define TKI_API extern "C"
#else
#define TKI_API extern
#endif

/* For the helpers that CUDA kernels call too. */
#ifdef __CUDACC__
#define TKI_INLINE static inline __host__ __device__
#else
#define TKI_INLINE static inline
#endif

#define TKI_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define TKI_PRINTF(string, first) __attribute__((format(printf, string, first)))

TKI_INLINE int64_t tki_min(int64_t a, int64_t b) { return a < b ? a : b; }
TKI_INLINE int64_t tki_max(int64_t a, int64_t b) { return a > b ? a : b; }
TKI_INLINE int64_t tki_ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }
TKI_INLINE int64_t tki_round_up(int64_t a, int64_t multiple) { return tki_ceil_div(a, multiple) * multiple; }

/* Sums and products of sizes (never negative) stop at TKI_TOO_LARGE, which every allocator refuses. */
#define TKI_TOO_LARGE ((int64_t)1 << 61)
static inline int64_t tki_size_add(int64_t a, int64_t b) { return a >= TKI_TOO_LARGE - b ? TKI_TOO_LARGE : a + b; }
static inline int64_t tki_size_mul(int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product)) return TKI_TOO_LARGE;
    return tki_min(product, TKI_TOO_LARGE);
}
