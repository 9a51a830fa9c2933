/* Three independent kernels. RoPE rotates queries and keys, and with negated angles it is its own backward pass. Merge
 * joins attention over two sets of keys, for context parallelism. Decode is attention for one new token. */
#include "cuda/position.cuh"

#include <float.h>

/* The channels that those of the pack at c are paired with, half of the rotated channels away. A channel that is not
 * rotated may get anything. */
template <class Packs>
TKI_DEVICE typename Packs::stored tki_load_partners(const tki_rope_args &args, const tki_view &head, int c) {
    const int pairs = (int)args.pairs;
    return Packs::load(head, 0, c < pairs ? c + pairs : c - pairs, args.head_size);
}

/* The same for a pack that may have channels of both halves. */
template <>
__device__ __forceinline__ tki_pack tki_load_partners<tki_any_packs>(const tki_rope_args &args, const tki_view &head,
                                                                     int c) {
    const int pairs = (int)args.pairs;
    if (c + TKI_PACK <= pairs || c >= pairs)
        return tki_load_pack(head, 0, c < pairs ? c + pairs : c - pairs, args.head_size);
    tki_pack partners;
    TKI_EACH (i, TKI_PACK) {
        const int partner = c + i < pairs ? c + i + pairs : c + i - pairs;
        partners.v[i] = tki_load_pack(head, 0, partner, partner + 1).v[0];
    }
    return partners;
}

/* y[rows, heads, head_size] = x cos(angle) + partner sin(angle), where the first of a pair has the negative angle.
 * A thread has the same pack of every head of a row, since those share their angles. */
template <class Packs>
static __global__ void __launch_bounds__(TKI_BLOCK, TKI_ONE_ON_SM_120_ELSE(0))
    tki_rope_kernel(const __grid_constant__ tki_rope_args args) {
    const int64_t thread = (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x;
    const int64_t packs = tki_ceil_div(args.head_size, TKI_PACK);
    const int64_t row = thread / packs;
    const int c = (int)(thread % packs) * TKI_PACK;
    const int rotated = 2 * (int)args.pairs;
    if (row >= args.rows) return;
    const uint32_t position = (uint32_t)tki_position_of_row(&args.position_map, row, args.positions);
    tki_pack sines, cosines;
    TKI_EACH (i, TKI_PACK) {
        /* A phase counts 2^-32 of a circle, so the product wraps round at whole circles. */
        const uint32_t phase = c + i < rotated ? tki_channel_frequency(&args, c + i) * position : 0;
        sincospif((float)(int32_t)phase * 0x1p-31F, &sines.v[i], &cosines.v[i]);
        sines.v[i] *= args.scale;
        cosines.v[i] *= args.scale;
    }
    for (int64_t first = 0; first < args.heads; first += Packs::AT_ONCE) {
        typename Packs::stored own[Packs::AT_ONCE], others[Packs::AT_ONCE] = {};
        TKI_EACH (h, Packs::AT_ONCE) {
            const tki_view head = tki_view_at(args.x, row, tki_min(first + h, args.heads - 1) * args.head_size);
            own[h] = Packs::load(head, 0, c, args.head_size);
            if (c < rotated && !args.interleaved) others[h] = tki_load_partners<Packs>(args, head, c);
        }
        TKI_EACH (h, Packs::AT_ONCE) {
            const tki_pack x = Packs::widen(own[h]), partners = Packs::widen(others[h]);
            const int64_t left = (first + h) * args.head_size;
            tki_pack y;
            TKI_EACH (i, TKI_PACK) {
                const float partner = args.interleaved ? x.v[i ^ 1] : partners.v[i];
                y.v[i] = c + i < rotated ? x.v[i] * cosines.v[i] + partner * sines.v[i] : x.v[i];
            }
            if (first + h < args.heads) tki_store_output<Packs>(args.y, row, left + c, left + args.head_size, y);
        }
    }
}

void tki_cuda_rope(tki_device *device, const tki_rope_args *args) {
    const int64_t threads = args->rows * tki_ceil_div(args->head_size, TKI_PACK);
    const tki_grid grid = {"rope", tki_ceil_div(threads, TKI_BLOCK), dim3(TKI_BLOCK), 0};
    /* The head and each half of its rotated channels must be whole packs. The `or` is a multiple of 8 if both are. */
    const int64_t widths = args->head_size | (args->interleaved ? 0 : args->pairs);
    tki_with_packs(widths, {args->x, args->y},
                   [&](auto packs) { tki_launch(device, tki_rope_kernel<decltype(packs)>, grid, *args); });
}

/* y[length, heads, head_size] = kept y + share part, by the shares of the two in the softmax's new denominator.
 * A thread has one head of a row. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_merge_kernel(const __grid_constant__ tki_merge_args args) {
    const int64_t thread = (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x;
    const int64_t row = thread / args.heads;
    const int64_t left = thread % args.heads * args.head_size;
    const int64_t end = left + args.head_size;
    if (row >= args.length) return;
    float kept;
    const float share = tki_merge_share(&args, row, thread % args.heads, &kept);
    for (int64_t c = left; c < end; c += TKI_PACK) {
        const tki_pack part = tki_load_pack(args.part, row, c, end);
        tki_pack y = args.y.accumulate ? tki_load_pack(args.y, row, c, end) : tki_pack();
        TKI_EACH (i, TKI_PACK) y.v[i] = y.v[i] * kept + part.v[i] * share;
        tki_any_packs::store(args.y, row, c, end, y);
    }
}

void tki_cuda_merge(tki_device *device, const tki_merge_args *args) {
    const tki_grid grid = {"merge", tki_ceil_div(args->length * args->heads, TKI_BLOCK), dim3(TKI_BLOCK), 0};
    tki_launch(device, tki_merge_kernel, grid, *args);
}

/* y[heads, head_size] = softmax(scale q k^T) v for one query. A block has one head of one sequence. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_decode_kernel(const __grid_constant__ tki_decode_args args) {
    __shared__ tki_pack sums[TKI_BLOCK];
    const int size = (int)args.head_size;
    const int packs = (size + TKI_PACK - 1) / TKI_PACK;
    const int own = (int)threadIdx.x;
    const unsigned head = blockIdx.x % (unsigned)args.heads;
    const tki_decode_query query = tki_decode_query_of(&args, blockIdx.x / (unsigned)args.heads, head);
    float *scores = query.scores;

    /* The softmax, in which a thread takes whole keys. */
    float top = -FLT_MAX;
    float total = 0;
    for (int64_t j = own; j < query.keys; j += TKI_BLOCK) {
        const bool seen = tki_mask_allows(&query.mask, head, 0, j);
        float dot = 0;
        for (int c = 0; seen && c < size; c += TKI_PACK) {
            const tki_pack q = tki_load_pack(query.q, 0, c, size);
            const tki_pack k = tki_load_pack(query.k, j, c, size);
            TKI_EACH (i, TKI_PACK) dot += q.v[i] * k.v[i];
        }
        const float score = seen ? dot * args.scale : -INFINITY;
        scores[j] = score;
        top = fmaxf(top, score);
    }
    top = tki_reduce_block(top, tki_larger());
    for (int64_t j = own; j < query.keys; j += TKI_BLOCK) {
        const float weight = __expf(scores[j] - top);
        scores[j] = weight;
        total += weight;
    }
    total = tki_reduce_block(total, tki_plus());

    /* The weighted sum. The keys are dealt into shares, and a thread sums one pack of the values of one share. */
    const int c = own % packs * TKI_PACK;
    const int shares = TKI_BLOCK / packs;
    tki_pack y = {};
    for (int64_t j = own / packs; j < query.keys && own < shares * packs; j += shares) {
        if (!tki_mask_allows(&query.mask, head, 0, j)) continue;
        const tki_pack v = tki_load_pack(query.v, j, c, size);
        TKI_EACH (i, TKI_PACK) y.v[i] += scores[j] * v.v[i];
    }
    sums[own] = y;
    __syncthreads();
    if (own >= packs) return;
    for (int share = 1; share < shares; share++) tki_add_pack(y, sums[share * packs + own]);
    TKI_EACH (i, TKI_PACK) y.v[i] /= total == 0 ? 1 : total;
    tki_store_output(query.y, 0, c, size, y);
}

void tki_cuda_decode(tki_device *device, const tki_decode_args *args) {
    tki_launch(device, tki_decode_kernel, {"decode", args->samples * args->heads, dim3(TKI_BLOCK), 0}, *args);
}
