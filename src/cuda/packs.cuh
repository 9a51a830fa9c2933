/* What the kernels share: loads, stores and reductions.
 *
 * A thread works on a *pack*: 8 neighbouring elements of a row, as floats, whatever type they are stored in. So one
 * kernel serves every type, alignment and width. A whole, aligned pack moves in 16-byte accesses, and any other moves
 * element by element. Elements past the end of a row read as 0 and are never written.
 *
 * Every reduction adds in one fixed order, so that a run repeats bit for bit. */
#pragma once
#include "cuda/device.cuh"
#include "cuda/hardware.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>

#define TKI_DEVICE static __device__ __forceinline__

enum {
    TKI_PACK = 8,
    TKI_PACK_ALIGNMENT = 16, /* in bytes */
    TKI_WARP = 32,
    TKI_WARPS = 8,                         /* of a usual block */
    TKI_BLOCK = TKI_WARP * TKI_WARPS,      /* its threads */
    TKI_WARP_COLUMNS = TKI_WARP * TKI_PACK /* that a warp covers with a pack for each lane */
};
#define TKI_ALL_LANES 0xFFFFFFFFU
#define TKI_LOG2_E 1.44269504F
#define TKI_MAGNITUDE_BITS 0x7FFFFFFFU /* all of a float but its sign. As integers, they sort as magnitudes do. */
#define TKI_HALF_BF16_STEP 0x8000U     /* added to a float's bits, it rounds their high half to the nearest */

/* A loop from 0 to count - 1 that is fully unrolled, so that the arrays which it indexes stay in registers. */
#define TKI_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

struct tki_pack {
    float v[TKI_PACK];
};

/* ---- Loading and storing a pack ---- */

/* Two floats rounded to 16 bits each, the first in the low half. */
TKI_DEVICE uint32_t tki_narrow_pair(tk_type type, float low, float high) {
    uint32_t bits;
    const __nv_bfloat162 as_bf16 = __floats2bfloat162_rn(low, high);
    const __half2 as_f16 = __floats2half2_rn(low, high);
    if (type == TK_BF16) {
        memcpy(&bits, &as_bf16, sizeof bits);
    } else {
        memcpy(&bits, &as_f16, sizeof bits);
    }
    return bits;
}

/* The value of the low 16 bits. */
TKI_DEVICE float tki_widen_half(tk_type type, uint32_t bits) {
    __half_raw half;
    half.x = (unsigned short)bits;
    return type == TK_BF16 ? __uint_as_float(bits << 16) : __half2float(half);
}

/* A pack of 16-bit elements as they are stored. Element i is at bit i % 2 * 16 of v[i / 2]. */
struct tki_halves {
    uint32_t v[TKI_PACK / 2];
};

/* Here and below, `count` is the number of elements that are left in the row. */
TKI_DEVICE bool tki_is_whole_pack(const void *at, int64_t count) {
    return count >= TKI_PACK && (uintptr_t)at % TKI_PACK_ALIGNMENT == 0;
}

TKI_DEVICE tki_halves tki_load_halves(const uint16_t *from, int64_t count) {
    if (tki_is_whole_pack(from, count)) {
        const uint4 words = *(const uint4 *)from;
        return {{words.x, words.y, words.z, words.w}};
    }
    tki_halves pairs = {};
    TKI_EACH (i, TKI_PACK) pairs.v[i / 2] |= i < count ? (uint32_t)from[i] << (i % 2 * 16) : 0;
    return pairs;
}

TKI_DEVICE void tki_store_halves(uint16_t *to, int64_t count, const tki_halves &pairs) {
    if (tki_is_whole_pack(to, count)) {
        *(uint4 *)to = make_uint4(pairs.v[0], pairs.v[1], pairs.v[2], pairs.v[3]);
        return;
    }
    TKI_EACH (i, TKI_PACK)
        if (i < count) to[i] = (uint16_t)(pairs.v[i / 2] >> (i % 2 * 16));
}

TKI_DEVICE tki_pack tki_load_floats(const float *from, int64_t count) {
    if (tki_is_whole_pack(from, count)) {
        const float4 low = ((const float4 *)from)[0], high = ((const float4 *)from)[1];
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    tki_pack x;
    TKI_EACH (i, TKI_PACK) x.v[i] = i < count ? from[i] : 0;
    return x;
}

TKI_DEVICE void tki_store_floats(float *to, int64_t count, const tki_pack &x) {
    if (tki_is_whole_pack(to, count)) {
        ((float4 *)to)[0] = make_float4(x.v[0], x.v[1], x.v[2], x.v[3]);
        ((float4 *)to)[1] = make_float4(x.v[4], x.v[5], x.v[6], x.v[7]);
        return;
    }
    TKI_EACH (i, TKI_PACK)
        if (i < count) to[i] = x.v[i];
}

TKI_DEVICE tki_pack tki_widen_halves(tk_type type, const tki_halves &pairs) {
    tki_pack x;
    TKI_EACH (i, TKI_PACK) x.v[i] = tki_widen_half(type, pairs.v[i / 2] >> (i % 2 * 16));
    return x;
}

TKI_DEVICE tki_halves tki_narrow_pack(tk_type type, const tki_pack &x) {
    tki_halves pairs;
    TKI_EACH (i, TKI_PACK / 2) pairs.v[i] = tki_narrow_pair(type, x.v[2 * i], x.v[2 * i + 1]);
    return pairs;
}

/* ---- The two kinds of packs ----
 *
 * Most kernels are templates over `Packs`, which is a general kind or a fast one. For a view whose rows have `columns`
 * elements, each kind supplies:
 *
 *     stored    The type of a pack that has been loaded.
 *     load      Loads the pack at [row, column].
 *     widen     Turns a loaded pack into floats.
 *     store     Rounds floats, and stores them at [row, column].
 *     rounded   Gives floats as they would be after a store and a load.
 *     within    Says whether element i of the pack at `column` is inside the row.
 *     AT_ONCE   The number of loads that a kernel should start before it uses the first.
 */

/* The general kind takes any type, alignment and width. */
struct tki_any_packs {
    enum { AT_ONCE = 1 };
    typedef tki_pack stored;

    TKI_DEVICE stored load(const tki_view &view, int64_t row, int64_t column, int64_t columns) {
        const int64_t at = row * view.stride + column;
        if (view.type == TK_F32) return tki_load_floats((const float *)view.data + at, columns - column);
        const tki_halves pairs = tki_load_halves((const uint16_t *)view.data + at, columns - column);
        return view.type == TK_BF16 ? tki_widen_halves(TK_BF16, pairs) : tki_widen_halves(TK_F16, pairs);
    }

    TKI_DEVICE tki_pack widen(const stored &x) { return x; }

    TKI_DEVICE stored ones() { return {{1, 1, 1, 1, 1, 1, 1, 1}}; }

    TKI_DEVICE void store(const tki_view &view, int64_t row, int64_t column, int64_t columns, const tki_pack &x) {
        const int64_t at = row * view.stride + column;
        if (view.type == TK_F32) {
            tki_store_floats((float *)view.data + at, columns - column, x);
        } else {
            tki_store_halves((uint16_t *)view.data + at, columns - column,
                             view.type == TK_BF16 ? tki_narrow_pack(TK_BF16, x) : tki_narrow_pack(TK_F16, x));
        }
    }

    TKI_DEVICE tki_pack rounded(const tki_view &view, const tki_pack &x) {
        if (view.type == TK_F32) return x;
        if (view.type == TK_BF16) return tki_widen_halves(TK_BF16, tki_narrow_pack(TK_BF16, x));
        return tki_widen_halves(TK_F16, tki_narrow_pack(TK_F16, x));
    }

    TKI_DEVICE bool within(int64_t column, int i, int64_t columns) { return column + i < columns; }
};

/* The fast kind takes whole, aligned packs of one 16-bit type. No load has a branch, so several can be in flight. */
template <tk_type TYPE> struct tki_whole_packs {
    enum { AT_ONCE = 4 };
    typedef uint4 stored;

    TKI_DEVICE stored load(const tki_view &view, int64_t row, int64_t column, int64_t) {
        return *(const uint4 *)((const uint16_t *)view.data + row * view.stride + column);
    }

    TKI_DEVICE tki_pack widen(const stored &x) { return tki_widen_halves(TYPE, {{x.x, x.y, x.z, x.w}}); }

    TKI_DEVICE stored ones() {
        const uint32_t pair = TYPE == TK_BF16 ? 0x3F803F80U : 0x3C003C00U;
        return make_uint4(pair, pair, pair, pair);
    }

    TKI_DEVICE void store(const tki_view &view, int64_t row, int64_t column, int64_t, const tki_pack &x) {
        const tki_halves pairs = tki_narrow_pack(TYPE, x);
        *(uint4 *)((uint16_t *)view.data + row * view.stride + column) =
            make_uint4(pairs.v[0], pairs.v[1], pairs.v[2], pairs.v[3]);
    }

    TKI_DEVICE tki_pack rounded(const tki_view &, const tki_pack &x) {
        return tki_widen_halves(TYPE, tki_narrow_pack(TYPE, x));
    }

    TKI_DEVICE bool within(int64_t, int, int64_t) { return true; }
};

typedef std::initializer_list<tki_view> tki_views;

/* Whether tki_whole_packs<type> can take all the views that are present. */
static bool tki_has_whole_packs(tk_type type, int64_t columns, tki_views views) {
    for (const tki_view &view : views) {
        const bool aligned = view.stride % TKI_PACK == 0 && (uintptr_t)view.data % TKI_PACK_ALIGNMENT == 0;
        if (view.data && (view.type != type || !aligned)) return false;
    }
    return columns % TKI_PACK == 0;
}

/* Calls launch(packs), with the fastest kind that suits all the views that are present. */
template <class Launch> static void tki_with_packs(int64_t columns, tki_views views, Launch launch) {
    if (tki_has_whole_packs(TK_BF16, columns, views)) {
        launch(tki_whole_packs<TK_BF16>());
    } else if (tki_has_whole_packs(TK_F16, columns, views)) {
        launch(tki_whole_packs<TK_F16>());
    } else {
        launch(tki_any_packs());
    }
}

template <class Packs = tki_any_packs>
TKI_DEVICE tki_pack tki_load_pack(const tki_view &view, int64_t row, int64_t column, int64_t columns) {
    return Packs::widen(Packs::load(view, row, column, columns));
}

TKI_DEVICE void tki_add_pack(tki_pack &x, const tki_pack &y) {
    TKI_EACH (i, TKI_PACK) x.v[i] += y.v[i];
}

/* Stores to an output, which may be absent or accumulating. */
template <class Packs = tki_any_packs>
TKI_DEVICE void tki_store_output(const tki_view &view, int64_t row, int64_t column, int64_t columns, tki_pack x) {
    if (!view.data) return;
    if (view.accumulate) tki_add_pack(x, tki_load_pack<Packs>(view, row, column, columns));
    Packs::store(view, row, column, columns, x);
}

/* ---- Reductions. Every thread that takes part gets the result. ---- */

struct tki_plus {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct tki_larger {
    template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

/* Reduces over each group of LANES neighbouring lanes. The whole warp has to call it. */
template <int LANES, class T, class Op> TKI_DEVICE T tki_reduce_lanes(T x, Op op) {
#pragma unroll
    for (int span = LANES / 2; span > 0; span /= 2) x = op(x, __shfl_xor_sync(TKI_ALL_LANES, x, span));
    return x;
}

/* Reduces over a one-dimensional block, all of which has to call it. */
template <class T, class Op> TKI_DEVICE T tki_reduce_block(T x, Op op) {
    __shared__ T of_warps[TKI_WARP];
    x = tki_reduce_lanes<TKI_WARP>(x, op);
    __syncthreads();
    if (threadIdx.x % TKI_WARP == 0) of_warps[threadIdx.x / TKI_WARP] = x;
    __syncthreads();
    x = of_warps[0];
    for (unsigned warp = 1; warp < blockDim.x / TKI_WARP; warp++) x = op(x, of_warps[warp]);
    return x;
}

/* to[c] = the sum over threadIdx.y of the threads' sums of column c, for c < count; or += with `accumulate`. A thread
 * has the pack of columns number threadIdx.x. The whole block has to call it. */
TKI_DEVICE void tki_reduce_columns(tki_pack sums, float *to, int64_t count, bool accumulate) {
    __shared__ __align__(16) tki_pack of_rows[TKI_BLOCK];
    if (blockDim.y > 1) {
        __syncthreads();
        of_rows[threadIdx.y * blockDim.x + threadIdx.x] = sums;
        __syncthreads();
    }
    const unsigned column = threadIdx.x * TKI_PACK;
    if (threadIdx.y > 0 || column >= count) return;
    for (unsigned row = 1; row < blockDim.y; row++) tki_add_pack(sums, of_rows[row * blockDim.x + threadIdx.x]);
    if (accumulate) tki_add_pack(sums, tki_load_floats(to + column, count - column));
    tki_store_floats(to + column, count - column, sums);
}
