/* The arithmetic of the cuBLASLt stand-in. It trusts its arguments. */
#pragma once
#include <library_types.h>
#include <stdint.h>

namespace emulator {

/* Column-major, of fp32, bf16 or fp16; or FP8, for A and B. */
struct Matrix {
    void *data;
    cudaDataType_t type;
    int64_t rows, columns, ld;
};

inline bool is_fp8(cudaDataType_t type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }

enum class Gelu { none, tanh, erf };

/* aux = alpha op(a) op(b) + beta c + bias, and d = gelu(aux), each rounded once from fp32. Every element is summed in
 * fp32 in order of k. `bias` and `aux` may have no data, and `c` is not read when beta is 0. */
struct Product {
    Matrix a, b, c, d, bias, aux;
    bool transpose_a, transpose_b, tf32;
    float alpha, beta;
    Gelu gelu;
};

void multiply(const Product &product);

} // namespace emulator
