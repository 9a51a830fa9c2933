/* vdpbf16ps is a multiply-add whose operands are pairs: each of 16 sums gains the dot product of two pairs. So this is
 * the register tile of vector/tile.inc with pairs in place of floats, on 8 rows of a square at a time. */
#include "cpu/avx512_bf16.h"

#include <string.h>

#if defined(__x86_64__) && TKI_HAS_ENGINES
#include <immintrin.h>

#define TKI_DOT_TARGET __attribute__((target(TKI_AVX512 ",avx512bf16")))

enum { TKI_DOT_ROWS = 8, TKI_DOT_LANES = 16 };

static bool tki_dot_usable(void) { return __builtin_cpu_supports("avx512bf16"); }

/* The product's rows from `row` on. */
static TKI_DOT_TARGET void tki_dot_rows(const tki_square_product *product, int64_t row) {
    float *c = product->c + row * product->c_stride;
    __m512 left[TKI_DOT_ROWS];
    __m512 right[TKI_DOT_ROWS];
    TKI_UNROLL
    for (int i = 0; i < TKI_DOT_ROWS; i++) {
        const float *before = c + i * product->c_stride;
        left[i] = product->accumulate ? _mm512_loadu_ps(before) : _mm512_setzero_ps();
        right[i] = product->accumulate ? _mm512_loadu_ps(before + TKI_DOT_LANES) : _mm512_setzero_ps();
    }

    for (int64_t square = 0; square < product->squares; square++) {
        const tki_bf16_pair *a = product->a + square * TKI_SQUARE_SIZE + row * TKI_SQUARE_PAIRS;
        const tki_bf16_pair *b = product->b + square * TKI_SQUARE_SIZE;
        for (int p = 0; p < TKI_SQUARE_PAIRS; p++, a++, b += TKI_SQUARE) {
            const __m512bh b_left = (__m512bh)_mm512_loadu_si512(b);
            const __m512bh b_right = (__m512bh)_mm512_loadu_si512(b + TKI_DOT_LANES);
            TKI_UNROLL
            for (int64_t i = 0; i < TKI_DOT_ROWS; i++) {
                int32_t pair;
                memcpy(&pair, a + i * TKI_SQUARE_PAIRS, sizeof pair);
                const __m512bh a_pair = (__m512bh)_mm512_set1_epi32(pair);
                left[i] = _mm512_dpbf16_ps(left[i], a_pair, b_left);
                right[i] = _mm512_dpbf16_ps(right[i], a_pair, b_right);
            }
        }
    }

    TKI_UNROLL
    for (int i = 0; i < TKI_DOT_ROWS; i++) {
        _mm512_storeu_ps(c + i * product->c_stride, left[i]);
        _mm512_storeu_ps(c + i * product->c_stride + TKI_DOT_LANES, right[i]);
    }
}

static void tki_dot_multiply(const tki_square_product *product) {
    for (int64_t row = 0; row < TKI_SQUARE; row += TKI_DOT_ROWS) tki_dot_rows(product, row);
}

static TKI_DOT_TARGET double tki_dot_spin(int64_t rounds) {
    enum { CHAINS = 2 * TKI_DOT_ROWS };
    const __m512 zeros = _mm512_setzero_ps();
    __m512 sums[CHAINS];
    TKI_UNROLL
    for (int i = 0; i < CHAINS; i++) sums[i] = zeros;
    for (int64_t round = 0; round < rounds; round++) {
        TKI_UNROLL
        for (int i = 0; i < CHAINS; i++) __asm__ volatile("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(zeros));
    }
    return 4.0 * TKI_DOT_LANES * CHAINS * (double)rounds;
}

const tki_engine *tki_avx512_bf16_engine(void) {
    enum { CACHE_BYTES = 512 << 10 }; /* Half of the second-level cache of Zen 4. */
    static const tki_engine engine = {tki_dot_usable, NULL, NULL, tki_dot_multiply, tki_dot_spin, CACHE_BYTES};
    return &engine;
}

#else
const tki_engine *tki_avx512_bf16_engine(void) { return NULL; }
#endif
