/* A norm makes several passes over a row, so the row stays in registers between them. The threads with one threadIdx.y
 * share a row, or a few rows at a time, and each holds one pack of it.
 *
 * A row of more than 4096 columns does not fit, and takes the WIDE kernels. Those split it into *slabs* of a pack for
 * each thread, and load the slabs again in each pass. */
#include "cuda/norm.cuh"

#include "cuda/quantize.cuh"

enum {
    TKI_NORM_THREADS = 512,
    TKI_NORM_PIECES = 528 /* blocks of the backward pass: four on each of an H100's multiprocessors */
};

static bool tki_norm_is_wide(const tki_norm_args &args) { return args.columns > TKI_NORM_THREADS * TKI_PACK; }

/* Enough warps across for a row, and as many rows down as fill a usual block. */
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
    const unsigned warps = blockDim.x / TKI_WARP;
    const unsigned first = threadIdx.y * warps;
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
    tki_epilogue first; /* if it has an output, which is x, then x goes through it before the norm */
    tki_fp8_output fp8; /* takes the place of y in the TO_FP8 kernels */
};

/* y[rows, columns] = gain (x - mean) / deviation + bias. Keeps the means and 1 / deviation in stats[rows, 2]. */
template <class Packs, bool WIDE, bool TO_FP8>
static __global__ void __launch_bounds__(TKI_NORM_THREADS, WIDE ? 1 : 0) tki_norm_kernel(const tki_norm_job job) {
    enum { ROWS = Packs::AT_ONCE };
    const tki_norm_args &args = job.args;
    const int64_t top = ((int64_t)blockIdx.x * blockDim.y + threadIdx.y) * ROWS;
    const int width = (int)args.columns;
    const int own = (int)threadIdx.x * TKI_PACK; /* this thread's first column in a slab */
    const int slab = (int)blockDim.x * TKI_PACK;
    const int slabs = WIDE ? (width + slab - 1) / slab : 1;

    /* A thread later reads just the packs that it writes here, so no barrier follows. */
    const bool has_epilogue = !TO_FP8 && job.first.out.data;
    for (int64_t row = top; has_epilogue && row < tki_min(top + ROWS, args.rows); row++)
        for (int c = own; c < width; c += slab)
            tki_apply_epilogue<Packs>(job.first, row, c, width, tki_load_pack<Packs>(args.x, row, c, width));

    /* The means, which stay 0 in RMSNorm. */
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

    /* The sums of squares, which then become 1 / deviation. */
    for (int s = 0, c = own; s < slabs && c < width; s++, c += slab) {
        if (WIDE) x.load(args, args.x, top, c);
        TKI_EACH (r, ROWS)
            TKI_EACH (i, TKI_PACK)
                if (Packs::within(c, i, width)) inverses[r] += (x[r].v[i] - means[r]) * (x[r].v[i] - means[r]);
    }
    tki_sum_across(inverses);
    TKI_EACH (r, ROWS) inverses[r] = rsqrtf(__fdividef(inverses[r], (float)width) + args.epsilon);

    /* The output. */
    uint32_t largest = 0;
    for (int s = 0, c = own; s < slabs && c < width; s++, c += slab) {
        if (WIDE) x.load(args, args.x, top, c);
        const tki_pack gain = Packs::widen(args.gain.data ? Packs::load(args.gain, 0, c, width) : Packs::ones());
        const tki_pack bias = args.bias.data ? tki_load_pack<Packs>(args.bias, 0, c, width) : tki_pack();
        TKI_EACH (r, ROWS) {
            tki_pack y = x[r];
            TKI_EACH (i, TKI_PACK) y.v[i] = (y.v[i] - means[r]) * inverses[r] * gain.v[i] + bias.v[i];
            if (top + r >= args.rows) continue;
            if (TO_FP8) {
                const uint2 bytes = tki_cast_pack<TK_E4M3>(Packs::rounded(args.x, y), job.fp8.scale, largest);
                tki_store_plain(job.fp8, top + r, c, width, bytes);
            } else {
                Packs::store(args.y, top + r, c, width, y);
            }
        }
    }
    TKI_EACH (r, ROWS)
        if (threadIdx.x < 2 && top + r < args.rows)
            args.stats[2 * (top + r) + threadIdx.x] = threadIdx.x ? inverses[r] : means[r];
    if (TO_FP8) tki_note_largest(job.fp8, largest);
}

template <bool TO_FP8> static void tki_launch_norm(tki_device *device, const tki_norm_job &job) {
    const tki_norm_args &args = job.args;
    const tki_epilogue &first = job.first;
    const dim3 threads = tki_norm_threads(args);
    const tki_views views = {args.x,     args.y,         args.gain,    args.bias,
                             first.bias, first.residual, first.save_z, first.saved_z};
    tki_with_packs(args.columns, views, [&](auto packs) {
        typedef decltype(packs) Packs;
        const auto kernel =
            tki_norm_is_wide(args) ? tki_norm_kernel<Packs, true, TO_FP8> : tki_norm_kernel<Packs, false, TO_FP8>;
        const int64_t block_rows = (int64_t)Packs::AT_ONCE * threads.y;
        tki_launch(device, kernel, {"norm", tki_ceil_div(args.rows, block_rows), threads, 0}, job);
    });
}

void tki_cuda_epilogue_and_norm(tki_device *device, const tki_epilogue *then, const tki_norm_args *args) {
    tki_launch_norm<false>(device, {*args, *then, {}});
}

/* A block has too few rows to write whole sectors of the transposed form, so that is a pass of its own. */
void tki_cuda_norm_to_fp8(tki_device *device, const tki_norm_to_fp8_args *args) {
    tki_launch_norm<true>(device, {args->norm, {}, args->fp8});
    if (args->fp8.transposed) tki_cuda_transpose_fp8(device, args->fp8, args->norm.rows, args->norm.columns);
}

void tki_cuda_norm(tki_device *device, const tki_norm_args *args) {
    const tki_epilogue nothing = {};
    tki_cuda_epilogue_and_norm(device, &nothing, args);
}

/* With n = (x - mean) / deviation and dn = dy gain,
 *     dx[rows, columns] = (dn - mean(dn) - n mean(dn n)) / deviation,
 * where RMSNorm has no mean(dn). A block also sums dy n, dy and dx over its rows, into workspace[block, 2 or 3,
 * columns]. tki_cuda_sum_pieces turns those into dgain, dbias and dx_sums. */
template <class Packs, bool WIDE>
static __global__ void __launch_bounds__(TKI_NORM_THREADS, WIDE || Packs::AT_ONCE == 1 ? 1 : TKI_ONE_ON_SM_120_ELSE(2))
    tki_norm_backward_kernel(const tki_norm_args args) {
    const int width = (int)args.columns;
    const int own = (int)threadIdx.x * TKI_PACK;
    const int slab = (int)blockDim.x * TKI_PACK;
    const int slabs = WIDE ? (width + slab - 1) / slab : 1;
    const int64_t first = (int64_t)blockIdx.x * blockDim.y;
    tki_pack dgain = {}, dbias = {}, dx_sums = {};

    /* Moves the threads' sums for the slab at column `left` to the workspace. WIDE does so after every slab. */
    const auto leave_sums = [&](int left, bool accumulate) {
        float *const sums = args.workspace + (int64_t)blockIdx.x * tki_norm_sums(&args) * width + left;
        tki_reduce_columns(dgain, sums, width - left, accumulate);
        if (args.dbias.data) tki_reduce_columns(dbias, sums + width, width - left, accumulate);
        if (args.dx_sums.data) tki_reduce_columns(dx_sums, sums + 2 * width, width - left, accumulate);
        dx_sums = tki_pack();
        dbias = tki_pack();
        dgain = tki_pack();
    };

    for (int64_t top = first; top < args.rows; top += (int64_t)gridDim.x * blockDim.y) {
        const int64_t row = top + threadIdx.y;
        tki_held_rows<Packs, 1> x, dy, gain, dx = {};
        const auto load = [&](int c) {
            x.load(args, args.x, row, c);
            dy.load(args, args.dy, row, c);
            gain.packs[0] = Packs::ones();
            if (args.gain.data) gain.load(args, args.gain, 0, c);
        };
        if (!WIDE) load(own);
        if (!WIDE && args.dx.accumulate) dx.load(args, args.dx, row, own);
        const float *stats = args.stats + 2 * tki_min(row, args.rows - 1);
        const float mean = stats[0];
        const float inverse = stats[1];

        /* The first pass sums dn and dn (x - mean) over the row. */
        float sums[2] = {};
        for (int s = 0; s < slabs; s++) {
            if (WIDE) load(own + s * slab);
            TKI_EACH (i, TKI_PACK) {
                const float dn = dy[0].v[i] * gain[0].v[i];
                sums[0] += dn;
                sums[1] += dn * (x[0].v[i] - mean);
            }
        }
        tki_sum_across(sums);
        const float mean_dn = args.centered ? __fdividef(sums[0], (float)width) : 0;
        const float mean_dn_n = __fdividef(sums[1] * inverse, (float)width);

        /* The second writes dx, and adds to the sums over rows. */
        for (int s = 0, c = own; s < slabs; s++, c += slab) {
            if (WIDE) load(c);
            if (WIDE && args.dx.accumulate) dx.load(args, args.dx, row, c);
            tki_pack out = dx[0];
            TKI_EACH (i, TKI_PACK) {
                const float n = (x[0].v[i] - mean) * inverse;
                dgain.v[i] += dy[0].v[i] * n;
                dbias.v[i] += dy[0].v[i];
                out.v[i] += (dy[0].v[i] * gain[0].v[i] - mean_dn - n * mean_dn_n) * inverse;
            }
            tki_add_pack(dx_sums, out);
            if (args.dx.data && row < args.rows && c < width) Packs::store(args.dx, row, c, width, out);
            if (WIDE) leave_sums(s * slab, top > first);
        }
    }
    if (!WIDE) leave_sums(0, false);
}

void tki_cuda_norm_backward(tki_device *device, const tki_norm_args *args) {
    const tki_grid grid = {"norm_backward", tki_min(tki_most_pieces(args->rows), TKI_NORM_PIECES),
                           tki_norm_threads(*args), 0};
    const bool wide = tki_norm_is_wide(*args);
    tki_with_packs(args->columns, {args->x, args->gain, args->dy, args->dx}, [&](auto packs) {
        typedef decltype(packs) Packs;
        const auto kernel = wide ? tki_norm_backward_kernel<Packs, true> : tki_norm_backward_kernel<Packs, false>;
        tki_launch(device, kernel, grid, *args);
    });

    tki_sum_job sum = {};
    sum.out[0] = args->dgain;
    sum.out[1] = args->dbias;
    sum.out[2] = args->dx_sums;
    sum.pieces = args->workspace;
    sum.count = grid.blocks;
    sum.parts = tki_norm_sums(args);
    sum.columns = args->columns;
    tki_cuda_sum_pieces(device, sum);
}
