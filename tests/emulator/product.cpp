#include "product.h"

#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>
#include <memory>
#include <vector>

/* The caller has checked every operand's range, and instrumented inner loops are tens of times slower. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined", "thread")))
#define INLINE UNCHECKED __attribute__((always_inline)) inline

namespace emulator {
namespace {

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 6;
typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));

const std::vector<float> half_table = [] {
    std::vector<float> table(65536);
    for (int bits = 0; bits < 65536; bits++) table[bits] = __half2float(__half_raw{(unsigned short)bits});
    return table;
}();
const float *const halves = half_table.data();

union Word {
    uint32_t bits;
    float value;
};

/* Keeps the top `kept` bits of the fraction, rounding to nearest even. */
INLINE Word shorten(float value, int kept) {
    Word word;
    word.value = value;
    uint32_t unit = 1u << (23 - kept);
    word.bits = value != value ? 0x7fffffff : word.bits + unit / 2 - !(word.bits & unit);
    word.bits &= ~(unit - 1);
    return word;
}

INLINE float load(const Matrix &matrix, int64_t at) {
    if (matrix.type == CUDA_R_32F) return ((const float *)matrix.data)[at];
    if (is_fp8(matrix.type)) {
        __nv_fp8_interpretation_t format = matrix.type == CUDA_R_8F_E4M3 ? __NV_E4M3 : __NV_E5M2;
        return halves[__nv_cvt_fp8_to_halfraw(((const uint8_t *)matrix.data)[at], format).x];
    }
    uint32_t bits = ((const uint16_t *)matrix.data)[at];
    return matrix.type == CUDA_R_16F ? halves[bits] : Word{bits << 16}.value;
}

INLINE void store(const Matrix &matrix, int64_t at, float value) {
    if (matrix.type == CUDA_R_32F)
        ((float *)matrix.data)[at] = value;
    else if (matrix.type == CUDA_R_16BF)
        ((uint16_t *)matrix.data)[at] = (uint16_t)(shorten(value, 7).bits >> 16);
    else
        ((__half *)matrix.data)[at] = __float2half(value);
}

/* panel[depth, width] = lines first to first + width of the operand, and zero past its last. A line runs along k. */
INLINE void pack(float *panel, Matrix from, bool lines_are_columns, int64_t first, int width, bool tf32) {
    int64_t lines = lines_are_columns ? from.columns : from.rows, depth = lines_are_columns ? from.rows : from.columns;
    int64_t across = lines_are_columns ? from.ld : 1, along = lines_are_columns ? 1 : from.ld;
    for (int64_t k = 0; k < depth; k++)
        for (int64_t i = first; i < first + width; i++) {
            float value = i < lines ? load(from, i * across + k * along) : 0;
            *panel++ = tf32 ? shorten(value, 10).value : value;
        }
}

INLINE void multiply_tile(float *tile, const float *a, const float *b, int64_t depth) {
    Lanes low[TILE_COLUMNS] = {}, high[TILE_COLUMNS] = {};
    for (int64_t k = 0; k < depth; k++, a += TILE_ROWS, b += TILE_COLUMNS) {
#pragma GCC unroll 6
        for (int j = 0; j < TILE_COLUMNS; j++) {
            low[j] += *(const Lanes *)a * b[j];
            high[j] += *(const Lanes *)(a + 8) * b[j];
        }
    }
#pragma GCC unroll 6
    for (int j = 0; j < TILE_COLUMNS; j++) {
        *(Lanes *)(tile + j * TILE_ROWS) = low[j];
        *(Lanes *)(tile + j * TILE_ROWS + 8) = high[j];
    }
}

INLINE void finish(const Product &p, int64_t row, int64_t column, float sum) {
    float x = p.alpha * sum;
    if (p.beta != 0) x += p.beta * load(p.c, row + column * p.c.ld);
    if (p.bias.data) x += load(p.bias, row);
    if (p.aux.data) store(p.aux, row + column * p.aux.ld, x);
    if (p.gelu == Gelu::tanh) x = 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
    if (p.gelu == Gelu::erf) x = 0.5f * x * (1 + erff(0.7071067812f * x));
    store(p.d, row + column * p.d.ld, x);
}

/* `a` has room for one panel of A, and `b` for all the panels of B. */
INLINE void multiply_panels(const Product &p, float *a, float *b, int64_t depth) {
    for (int64_t column = 0; column < p.d.columns; column += TILE_COLUMNS)
        pack(b + column * depth, p.b, !p.transpose_b, column, TILE_COLUMNS, p.tf32);
    for (int64_t row = 0; row < p.d.rows; row += TILE_ROWS) {
        pack(a, p.a, p.transpose_a, row, TILE_ROWS, p.tf32);
        for (int64_t column = 0; column < p.d.columns; column += TILE_COLUMNS) {
            float tile[TILE_COLUMNS * TILE_ROWS];
            multiply_tile(tile, a, b + column * depth, depth);
            for (int j = 0; j < TILE_COLUMNS && column + j < p.d.columns; j++)
                for (int i = 0; i < TILE_ROWS && row + i < p.d.rows; i++)
                    finish(p, row + i, column + j, tile[j * TILE_ROWS + i]);
        }
    }
}

UNCHECKED void multiply_portably(Product p, float *a, float *b, int64_t depth) { multiply_panels(p, a, b, depth); }

#ifdef __x86_64__
UNCHECKED __attribute__((target("avx2,fma"))) void multiply_avx2(Product p, float *a, float *b, int64_t depth) {
    multiply_panels(p, a, b, depth);
}
#endif

} // namespace

void multiply(const Product &p) {
    int64_t depth = p.transpose_a ? p.a.rows : p.a.columns;
    std::unique_ptr<float[]> panels(new float[(TILE_ROWS + p.d.columns + TILE_COLUMNS) * depth]);
    auto run = multiply_portably;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) run = multiply_avx2;
#endif
    run(p, &panels[0], &panels[TILE_ROWS * depth], depth);
}

} // namespace emulator
