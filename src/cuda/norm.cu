#include "cuda/norm.cuh"

/* A row of a block's threads takes one row or a few at a time, and a thread one pack of each. If the rows are too wide
 * for that, it takes a pack of each slab of columns, and loads all but the last again in each later pass. */
enum {
    TKI_NORM_THREADS = 512,
    TKI_NORM_PIECES = 528 /* blocks of the backward pass: four on each of an H100's multiprocessors */
};

static dim3 tki_norm_threads(const tki_norm_args &args) {
    const int64_t across = tki_min(TKI_NORM_THREADS, TKI_WARP * tki_ceil_div(args.columns, TKI_WARP_COLUMNS));
    return dim3((unsigned)across, (unsigned)tki_max(1, TKI_BLOCK / across));
}

/* A thread's packs of some rows of a view. Those outside it are zeros. */
template <class Packs, int ROWS> struct tki_held_rows {
    typename Packs::stored packs[ROWS];

    __device__ __forceinline__ void load(const tki_norm_args &args, const tki_view &view, int64_t top, int column) {
        TKI_EACH (r, ROWS) {
            packs[r] = {};
            if (top + r < args.rows && column < args.columns)
                packs[r] = Packs::load(view, top + r, column, args.columns);
        }
    }

    __device__ __forceinline__ tki_pack operator[](int r) const { return Packs::widen(packs[r]); }
};

/* Replaces each of the sums by its total over a row of the block's threads. */
template <int COUNT> TKI_DEVICE void tki_sum_across(float (&sums)[COUNT]) {
    __shared__ __align__(16) float of_warps[TKI_NORM_THREADS / TKI_WARP][COUNT];
    const unsigned warps = blockDim.x / TKI_WARP, first = threadIdx.y * warps;
    TKI_EACH (i, COUNT) sums[i] = tki_reduce_lanes<TKI_WARP>(sums[i], tki_plus());
    if (warps == 1) return;
    __syncthreads();
    if (threadIdx.x % TKI_WARP == 0)
        TKI_EACH (i, COUNT) of_warps[first + threadIdx.x / TKI_WARP][i] = sums[i];
    __syncthreads();
    TKI_EACH (i, COUNT) sums[i] = 0;
    for (unsigned warp = first; warp < first + warps; warp++)
        TKI_EACH (i, COUNT) sums[i] += of_warps[warp][i];
}

struct tki_norm_job {
    tki_norm_args args;
    tki_epilogue first; /* optional */
};

/* y = n gain + bias, where n = (x - mean) / deviation. */
template <class Packs, bool WIDE>
static __global__ void __launch_bounds__(TKI_NORM_THREADS, WIDE ? 1 : 0) tki_norm_kernel(const tki_norm_job job) {
    enum { ROWS = Packs::AT_ONCE };
    const tki_norm_args &args = job.args;
    const int64_t top = ((int64_t)blockIdx.x * blockDim.y + threadIdx.y) * ROWS;
    const int width = (int)args.columns, own = (int)threadIdx.x * TKI_PACK, slab = (int)blockDim.x * TKI_PACK;
    const int slabs = WIDE ? (width + slab - 1) / slab : 1;
    for (int64_t row = top; job.first.out.data && row < tki_min(top + ROWS, args.rows); row++)
        for (int c = own; c < width; c += slab)
            tki_finish<Packs>(job.first, row, c, width, tki_get<Packs>(args.x, row, c, width));
    tki_held_rows<Packs, ROWS> x;
    float means[ROWS] = {}, inverses[ROWS] = {};
    if (!WIDE) x.load(args, args.x, top, own);
    for (int s = 0; args.centered && s < slabs; s++) {
        if (WIDE) x.load(args, args.x, top, own + s * slab);
        TKI_EACH (r, ROWS)
            TKI_EACH (i, TKI_PACK) means[r] += x[r].v[i];
    }
    if (args.centered) tki_sum_across(means);
    TKI_EACH (r, ROWS) means[r] = __fdividef(means[r], (float)width);
    for (int s = 0, c = own; s < slabs && c < width; s++, c += slab) {
        if (WIDE) x.load(args, args.x, top, c);
        TKI_EACH (r, ROWS)
            TKI_EACH (i, TKI_PACK)
                if (Packs::within(c, i, width)) inverses[r] += (x[r].v[i] - means[r]) * (x[r].v[i] - means[r]);
    }
    tki_sum_across(inverses);
    TKI_EACH (r, ROWS) inverses[r] = rsqrtf(__fdividef(inverses[r], (float)width) + args.epsilon);
    for (int s = 0, c = own; s < slabs && c < width; s++, c += slab) {
        if (WIDE) x.load(args, args.x, top, c);
        const tki_pack gain = tki_get<Packs>(args.gain, 0, c, width);
        const tki_pack bias = args.bias.data ? tki_get<Packs>(args.bias, 0, c, width) : tki_pack();
        TKI_EACH (r, ROWS) {
            tki_pack y = x[r];
            TKI_EACH (i, TKI_PACK) y.v[i] = (y.v[i] - means[r]) * inverses[r] * gain.v[i] + bias.v[i];
            if (top + r < args.rows) Packs::store(args.y, top + r, c, width, y);
        }
    }
    TKI_EACH (r, ROWS)
        if (threadIdx.x < 2 && top + r < args.rows)
            args.stats[2 * (top + r) + threadIdx.x] = threadIdx.x ? inverses[r] : means[r];
}

void tki_cuda_finish_and_norm(tki_device *device, const tki_epilogue *then, const tki_norm_args *args) {
    const dim3 threads = tki_norm_threads(*args);
    tki_with_packs(args->columns,
                   {args->x, args->y, args->gain, args->bias, then->bias, then->residual, then->keep_z, then->slope_at},
                   [&](auto packs) {
                       typedef decltype(packs) Packs;
                       const bool wide = args->columns > TKI_NORM_THREADS * TKI_PACK;
                       tki_launch(device, wide ? tki_norm_kernel<Packs, true> : tki_norm_kernel<Packs, false>,
                                  {"norm", tki_ceil_div(args->rows, (int64_t)Packs::AT_ONCE * threads.y), threads, 0},
                                  tki_norm_job{*args, *then});
                   });
}

void tki_cuda_norm(tki_device *device, const tki_norm_args *args) {
    const tki_epilogue nothing = {};
    tki_cuda_finish_and_norm(device, &nothing, args);
}

/* With dn = dy gain: dx = (dn - mean(dn) - n mean(dn n)) / deviation, where RMSNorm has no mean(dn).
 * A block leaves its sums of dy n, of dy and of dx in the workspace. */
template <class Packs, bool WIDE>
static __global__ void __launch_bounds__(TKI_NORM_THREADS, WIDE || Packs::AT_ONCE == 1 ? 1 : 2)
    tki_norm_backward_kernel(const tki_norm_args args) {
    const int width = (int)args.columns, own = (int)threadIdx.x * TKI_PACK, slab = (int)blockDim.x * TKI_PACK;
    const int slabs = WIDE ? (width + slab - 1) / slab : 1;
    const int64_t first = (int64_t)blockIdx.x * blockDim.y;
    tki_pack dgain = {}, dbias = {}, dx_sums = {};
    const auto leave_sums = [&](int left, bool accumulate) {
        float *const sums = args.workspace + (int64_t)blockIdx.x * tki_norm_sums(&args) * width + left;
        tki_fold_columns(dgain, sums, width - left, accumulate);
        if (args.dbias.data) tki_fold_columns(dbias, sums + width, width - left, accumulate);
        if (args.dx_sums.data) tki_fold_columns(dx_sums, sums + 2 * width, width - left, accumulate);
        dgain = dbias = dx_sums = tki_pack();
    };
    for (int64_t top = first; top < args.rows; top += (int64_t)gridDim.x * blockDim.y) {
        const int64_t row = top + threadIdx.y;
        tki_held_rows<Packs, 1> x, dy, gain, dx = {};
        const auto load = [&](int c) {
            x.load(args, args.x, row, c), dy.load(args, args.dy, row, c), gain.load(args, args.gain, 0, c);
        };
        if (!WIDE) load(own);
        if (!WIDE && args.dx.accumulate) dx.load(args, args.dx, row, own);
        const float *stats = args.stats + 2 * tki_min(row, args.rows - 1), mean = stats[0], inverse = stats[1];
        float sums[2] = {};
        for (int s = 0; s < slabs; s++) {
            if (WIDE) load(own + s * slab);
            TKI_EACH (i, TKI_PACK) {
                const float dn = dy[0].v[i] * gain[0].v[i];
                sums[0] += dn, sums[1] += dn * (x[0].v[i] - mean);
            }
        }
        tki_sum_across(sums);
        const float mean_dn = args.centered ? __fdividef(sums[0], (float)width) : 0,
                    mean_dn_n = __fdividef(sums[1] * inverse, (float)width);
        for (int s = 0, c = own; s < slabs; s++, c += slab) {
            if (WIDE) load(c);
            if (WIDE && args.dx.accumulate) dx.load(args, args.dx, row, c);
            tki_pack out = dx[0];
            TKI_EACH (i, TKI_PACK) {
                const float n = (x[0].v[i] - mean) * inverse;
                dgain.v[i] += dy[0].v[i] * n, dbias.v[i] += dy[0].v[i];
                out.v[i] += (dy[0].v[i] * gain[0].v[i] - mean_dn - n * mean_dn_n) * inverse;
            }
            tki_add(dx_sums, out);
            if (args.dx.data && row < args.rows && c < width) Packs::store(args.dx, row, c, width, out);
            if (WIDE) leave_sums(s * slab, top > first);
        }
    }
    if (!WIDE) leave_sums(0, false);
}

void tki_cuda_norm_backward(tki_device *device, const tki_norm_args *args) {
    const tki_grid grid = {"norm_backward", tki_min(tki_most_pieces(args->rows), TKI_NORM_PIECES),
                           tki_norm_threads(*args), 0};
    const bool wide = args->columns > TKI_NORM_THREADS * TKI_PACK;
    tki_with_packs(args->columns, {args->x, args->gain, args->dy, args->dx}, [&](auto packs) {
        typedef decltype(packs) Packs;
        tki_launch(device, wide ? tki_norm_backward_kernel<Packs, true> : tki_norm_backward_kernel<Packs, false>, grid,
                   *args);
    });
    tki_cuda_sum_pieces(
        device,
        {{args->dgain, args->dbias, args->dx_sums}, args->workspace, grid.blocks, tki_norm_sums(args), args->columns});
}
