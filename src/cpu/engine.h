/* The contract of a product engine: a processor's unit for multiplying bf16 matrices into fp32 sums.
 *
 * An engine does one thing. It adds up the products of a row of squares and a column of squares, where a square is
 * 32 x 32 bf16 numbers in the order that the units read. Blocking, packing, edges and epilogues are left to
 * vector/engine_*.inc, which serve all engines alike. So a new unit needs one short file and a row in isa.c.
 *
 * The units take k two at a time, so the unit of storage is a pair: the numbers for an even k and the next, in the low
 * and the high half of 32 bits.
 *     a square of a is [32 rows, 16 pairs];  a square of b is [16 pairs, 32 columns]
 *
 * Each unit rounds its sums in its own way, and may take subnormal numbers as 0. But a result depends only on its own
 * row of a and column of b, and stopping after a square and going on later changes no bit. */
#pragma once
#include "base/env.h"

#ifdef __CUDACC__
#pragma nv_diag_suppress 1675 /* nvcc passes the pragma on to the host compiler, but warns that it does not know it */
#endif
#define TKI_UNROLL _Pragma("GCC unroll 16")

enum {
    TKI_SQUARE = 32,                                /* the side of a square */
    TKI_SQUARE_PAIRS = TKI_SQUARE / 2,              /* the pairs along its k */
    TKI_SQUARE_SIZE = TKI_SQUARE * TKI_SQUARE_PAIRS /* all of its pairs */
};

/* Whether the engines are built. Older compilers come with assemblers that lack their instructions. */
#if defined(TRAINKIT_NO_MATRIX_UNITS) || !defined(__linux__)
#define TKI_HAS_ENGINES 0
#elif defined(__clang__) && defined(__aarch64__)
#define TKI_HAS_ENGINES (__clang_major__ >= 16)
#elif defined(__clang__)
#define TKI_HAS_ENGINES (__clang_major__ >= 12)
#else
#define TKI_HAS_ENGINES (__GNUC__ >= 11)
#endif

/* AVX-512, for a target attribute. These versions of clang have a separate feature for its full width, which they turn
 * off if they are given a complete list of a lesser processor's features, as zig cc does. */
#if defined(__clang__) && !defined(__apple_build_version__) && __clang_major__ >= 18 && __clang_major__ <= 20
#define TKI_AVX512 "avx512f,evex512"
#else
#define TKI_AVX512 "avx512f"
#endif

/* Pairs lie among floats in scratch memory, so this type only measures addresses, and is never dereferenced. */
typedef uint32_t tki_bf16_pair;

/* c[32, 32] = the sum over i < squares of a[i] b[i], or +=. The squares of each operand follow one another. */
typedef struct tki_square_product {
    const tki_bf16_pair *a, *b;
    int64_t squares;
    float *c;
    int64_t c_stride; /* in floats */
    bool accumulate;
} tki_square_product;

typedef struct tki_engine {
    /* Whether this processor has the unit, and the system lets this process use it. */
    bool (*usable)(void);
    /* Optional. A thread calls these before and after the products of a task. */
    void (*begin)(void);
    void (*end)(void);
    void (*multiply)(const tki_square_product *product);
    /* Runs the unit's instruction on registers alone, for `rounds` rounds, and returns the FLOPs that were done. */
    double (*spin)(int64_t rounds);
    /* The bytes of packed operands that the second-level cache can keep, on the processors that have this unit. */
    int64_t cache_bytes;
} tki_engine;
