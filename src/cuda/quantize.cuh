/* Writing FP8: the kernel that only casts, and the steps with which a norm or a gate casts its own results.
 *
 * cuBLASLt takes FP8 operands in only one layout, so the backward products need a tensor's transpose too. A thread
 * therefore has a *square* of 8 x 8 elements, which it writes by rows and by columns. A warp is 4 squares down and 8
 * across, so that it fills whole 32-byte sectors either way, and a block is a *tile* of 16 squares each way. The same
 * pass finds the tensor's largest magnitude (amax), for a later step's scale. */
#pragma once
#include "cuda/packs.cuh"

#include <cuda_fp8.h>

TKI_API void tki_cuda_quantize(tki_device *device, const tki_quantize_args *args);
/* Writes the transposed form of a result [rows, columns] from its plain form. */
TKI_API void tki_cuda_transpose_fp8(tki_device *device, const tki_fp8_output &fp8, int64_t rows, int64_t columns);

enum { TKI_CAST_TILE = 16 * TKI_PACK };

static inline tki_grid tki_grid_of_tiles(const char *name, int64_t rows, int64_t columns) {
    return {name, tki_ceil_div(rows, TKI_CAST_TILE) * tki_ceil_div(columns, TKI_CAST_TILE), dim3(TKI_BLOCK), 0};
}

/* The first row and column of a thread's square, in such a grid. */
struct tki_corner {
    int64_t top, left;
};

TKI_DEVICE tki_corner tki_corner_of_square(int64_t columns) {
    const unsigned across = (unsigned)tki_ceil_div(columns, TKI_CAST_TILE);
    const unsigned lane = threadIdx.x % TKI_WARP, warp = threadIdx.x / TKI_WARP;
    const int64_t top = (int64_t)(blockIdx.x / across) * TKI_CAST_TILE + (warp / 2 * 4 + lane / 8) * TKI_PACK;
    const int64_t left = (int64_t)(blockIdx.x % across) * TKI_CAST_TILE + (warp % 2 * 8 + lane % 8) * TKI_PACK;
    return {top, left};
}

/* Returns fp8(scale x) as 8 bytes, and raises `largest` to the bits of max |x|. What is too large for the type becomes
 * its largest finite value. */
template <tk_type TYPE> TKI_DEVICE uint2 tki_cast_pack(const tki_pack &x, float scale, uint32_t &largest) {
    uint32_t words[2] = {};
    TKI_EACH (i, TKI_PACK) largest = max(largest, __float_as_uint(x.v[i]) & TKI_MAGNITUDE_BITS);
    TKI_EACH (i, TKI_PACK / 2) {
        const float2 scaled = make_float2(x.v[2 * i] * scale, x.v[2 * i + 1] * scale);
        const uint32_t pair = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, TYPE == TK_E4M3 ? __NV_E4M3 : __NV_E5M2);
        words[i / 2] |= pair << (i % 2 * 16);
    }
    return make_uint2(words[0], words[1]);
}

/* The bytes of a square, gathered by column. */
struct tki_fp8_square {
    uint32_t by_column[TKI_PACK][2] = {};

    __device__ __forceinline__ void set_row(int r, uint2 bytes) {
        TKI_EACH (i, TKI_PACK) {
            const uint32_t word = i < 4 ? bytes.x : bytes.y;
            const uint32_t byte = (word >> (i % 4 * 8)) & 0xFFU;
            by_column[i][r / 4] |= byte << (r % 4 * 8);
        }
    }

    /* Stores the square in the transposed form of a result with that many rows, if there is such a form. */
    __device__ __forceinline__ void store_transposed(const tki_fp8_output &fp8, int64_t rows, tki_corner at) const {
        if (!fp8.transposed) return;
        const int64_t padded = tki_round_up(rows, TKI_FP8_MULTIPLE);
        TKI_EACH (i, TKI_PACK)
            *(uint2 *)(fp8.transposed + (at.left + i) * padded + at.top) = make_uint2(by_column[i][0], by_column[i][1]);
    }
};

/* Stores one row of a square in the plain form of a result with that many columns, if there is such a form. */
TKI_DEVICE void tki_store_plain(const tki_fp8_output &fp8, int64_t row, int64_t column, int64_t columns, uint2 bytes) {
    if (fp8.plain) *(uint2 *)(fp8.plain + row * columns + column) = bytes;
}

/* Raises the tensor's amax to the largest of the block's threads. All of the block has to call it, once. */
TKI_DEVICE void tki_note_largest(const tki_fp8_output &fp8, uint32_t largest) {
    __shared__ uint32_t of_warps[TKI_WARP];
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    largest = tki_reduce_lanes<TKI_WARP>(largest, tki_larger());
    if (thread % TKI_WARP == 0) of_warps[thread / TKI_WARP] = largest;
    __syncthreads();
    if (thread > 0) return;
    for (unsigned warp = 1; warp < blockDim.x * blockDim.y / TKI_WARP; warp++) largest = max(largest, of_warps[warp]);
    atomicMax(fp8.largest, largest);
}
