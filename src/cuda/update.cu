/* These kernels work on flat arrays of any alignment. A model has many small tensors, so measuring and Adam are
 * multi-tensor kernels: one launch takes a list of *runs* of elements, and each block finds its own run. */
#include "cuda/update.cuh"

/* The first element of this thread's pack of a flat array. */
TKI_DEVICE int64_t tki_flat_index() { return ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) * TKI_PACK; }

/* A thread for each pack of a flat array. */
static tki_grid tki_flat_grid(const char *name, int64_t count) {
    const int64_t threads = tki_min(TKI_BLOCK, TKI_WARP * tki_ceil_div(count, TKI_WARP_COLUMNS));
    return {name, tki_ceil_div(count, threads * TKI_PACK), dim3((unsigned)threads), 0};
}

/* Thread 0 writes the block's totals, or adds them. */
TKI_DEVICE void tki_reduce_totals(const tki_totals &own, tki_totals *to, bool accumulate) {
    const double sum = tki_reduce_block(own.sum, tki_plus());
    const long long zeros = tki_reduce_block((long long)own.zeros, tki_plus());
    const uint32_t largest = tki_reduce_block(own.largest, tki_larger());
    if (threadIdx.x > 0) return;
    const tki_totals before = accumulate ? *to : tki_totals();
    *to = {before.sum + sum, before.zeros + zeros, max(before.largest, largest)};
}

/* The runs of one launch. Each has blocks of its own, in order. */
template <class Args> struct tki_list_job {
    Args runs[TKI_MOST_LISTED];
    int64_t ends[TKI_MOST_LISTED]; /* the block after each run's last. Unused entries repeat the total. */
    int64_t share;                 /* the elements of a block */
    tki_totals *block_totals;      /* only for measuring */

    /* Finds this block's run by bisection, and sets `first` to the block's first element in it. */
    __device__ __forceinline__ const Args &find(int64_t &first) const {
        int run = 0;
        for (int span = TKI_MOST_LISTED / 2; span; span /= 2) run += blockIdx.x >= ends[run + span - 1] ? span : 0;
        first = (blockIdx.x - (run ? ends[run - 1] : 0)) * share;
        return runs[run];
    }
    __host__ __device__ int64_t blocks() const { return ends[TKI_MOST_LISTED - 1]; }
};

template <class Args> static tki_list_job<Args> tki_list_job_of(const Args *run, int64_t share) {
    tki_list_job<Args> job = {};
    job.share = share;
    int64_t blocks = 0;
    for (int i = 0; i < TKI_MOST_LISTED; i++) {
        if (run) {
            job.runs[i] = *run;
            blocks += tki_ceil_div(run->count, share);
            run = run->next;
        }
        job.ends[i] = blocks;
    }
    return job;
}

typedef tki_list_job<tki_measure_args> tki_measure_job;

/* The sum, the zeros and the largest magnitude of a block's elements, into block_totals[block]. A block that is alone
 * adds them to the result itself. Sums are in double precision, where no square of a float overflows. SQUARES is the
 * usual case of a 2-norm, which needs no pow. */
template <bool SQUARES>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_measure_kernel(const __grid_constant__ tki_measure_job job) {
    int64_t first;
    const tki_measure_args args = job.find(first);
    const int64_t end = tki_min(args.count, first + job.share);
    tki_totals own = {};
    for (int64_t at = first + threadIdx.x * TKI_PACK; at < end; at += blockDim.x * TKI_PACK) {
        const tki_pack x = tki_load_pack(args.x, 0, at, end);
        int zeros = (int)tki_min(TKI_PACK, end - at); /* the zeros past the end do not count */
        TKI_EACH (i, TKI_PACK) {
            const uint32_t size = __float_as_uint(x.v[i]) & TKI_MAGNITUDE_BITS;
            const double wide = x.v[i];
            if (SQUARES) {
                own.sum += wide * wide;
            } else {
                own.sum += args.power == 0 ? wide : pow(fabs(wide) / args.unit, args.power);
            }
            own.largest = max(own.largest, size);
            zeros -= size != 0 ? 1 : 0;
        }
        own.zeros += zeros;
    }
    if (SQUARES) own.sum /= args.unit * args.unit;
    tki_reduce_totals(own, gridDim.x == 1 ? args.totals : job.block_totals + blockIdx.x, gridDim.x == 1);
}

/* Adds all the blocks' totals to the result, in one block. */
static __global__ void __launch_bounds__(TKI_BLOCK)
    tki_measure_finish_kernel(const __grid_constant__ tki_measure_job job) {
    tki_totals own = {};
    for (int64_t block = threadIdx.x; block < job.blocks(); block += blockDim.x) {
        const tki_totals other = job.block_totals[block];
        own = {own.sum + other.sum, own.zeros + other.zeros, max(own.largest, other.largest)};
    }
    tki_reduce_totals(own, job.runs[0].totals, true);
}

void tki_cuda_measure(tki_device *device, const tki_measure_args *args) {
    int64_t count = 0;
    for (const tki_measure_args *run = args; run; run = run->next) count += run->count;
    /* Each run may end in a block that is not full, and block_totals has to have room for those too. */
    const int64_t share = tki_ceil_div(count, TKI_MEASURE_BLOCKS - TKI_MOST_LISTED);
    enum { LEAST_PACKS = 4 }; /* of a thread */
    tki_measure_job job = tki_list_job_of(args, tki_round_up(share, (int64_t)LEAST_PACKS * TKI_BLOCK * TKI_PACK));
    job.block_totals = tki_cuda_of(device)->block_totals;
    tki_grid grid = tki_flat_grid("measure", count);
    grid.blocks = job.blocks();
    tki_launch(device, args->power == 2 ? tki_measure_kernel<true> : tki_measure_kernel<false>, grid, job);
    if (grid.blocks > 1) tki_launch(device, tki_measure_finish_kernel, {"measure", 1, dim3(TKI_BLOCK), 0}, job);
}

/* The fp32 master weights of the pack at `at`. A master of bf16 is stored as the bf16 weight, which is its high half
 * rounded, and a signed 16-bit remainder: see tki_weights_split. */
TKI_DEVICE tki_pack tki_load_masters(const tki_weights &weights, int64_t at, int64_t count) {
    if (weights.type != TK_BF16)
        return tki_load_floats((const float *)(weights.master ? weights.master : weights.data) + at, count - at);
    const tki_halves high = tki_load_halves((const uint16_t *)weights.data + at, count - at);
    const tki_halves low = tki_load_halves((const uint16_t *)weights.master + at, count - at);
    tki_pack w;
    TKI_EACH (i, TKI_PACK) {
        const uint32_t rounded = (high.v[i / 2] >> (i % 2 * 16)) << 16;
        const int16_t remainder = (int16_t)(low.v[i / 2] >> (i % 2 * 16));
        w.v[i] = __uint_as_float(rounded + (uint32_t)remainder);
    }
    return w;
}

/* Stores master weights, and the rounded weights that the model computes with. */
TKI_DEVICE void tki_store_masters(const tki_weights &weights, int64_t at, int64_t count, const tki_pack &w) {
    if (weights.type != TK_BF16) {
        if (weights.master) tki_store_floats((float *)weights.master + at, count - at, w);
        tki_any_packs::store(tki_view_of(weights.data, weights.type, 0), 0, at, count, w);
        return;
    }
    tki_halves high = {}, low = {};
    TKI_EACH (i, TKI_PACK) {
        /* A GPU's NaN is 0x7FFFFFFF, which would round to -0, so the usual quiet NaN takes its place. */
        const uint32_t bits = isnan(w.v[i]) ? 0x7FC00000U : __float_as_uint(w.v[i]);
        high.v[i / 2] |= ((bits + TKI_HALF_BF16_STEP) >> 16) << (i % 2 * 16);
        low.v[i / 2] |= (bits & 0xFFFFU) << (i % 2 * 16);
    }
    tki_store_halves((uint16_t *)weights.data + at, count - at, high);
    tki_store_halves((uint16_t *)weights.master + at, count - at, low);
}

/* weights[i] = mean + deviation x draw number first + i. The product and the sum round separately, as on the CPU. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_init_kernel(const tki_init_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    tki_pack w;
    float pair[2] = {0, 0}; /* normal draws come two at a time */
    TKI_EACH (i, TKI_PACK) {
        const int64_t draw = args.first + at + i;
        if (args.deviation != 0 && (i == 0 || draw % 2 == 0)) tki_normal_pair(pair, args.key, draw - draw % 2);
        float unit;
        if (args.uniform) {
            unit = tki_flat_draw(args.key, draw);
        } else {
            unit = draw % 2 ? pair[1] : pair[0];
        }
        w.v[i] = __fadd_rn(args.mean, __fmul_rn(args.deviation, unit));
    }
    tki_store_masters(args.weights, at, args.count, w);
}

void tki_cuda_init(tki_device *device, const tki_init_args *args) {
    tki_launch(device, tki_init_kernel, tki_flat_grid("init", args->count), *args);
}

/* Adam on a pack a thread. One pass unscales and clips the gradients, updates the moments and the masters, rounds the
 * weights, and zeroes the gradients. tki_adam_args gives the formulas. ALL_FP32 is the usual case, in which no
 * run has 16-bit gradients. */
template <bool ALL_FP32>
static __global__ void __launch_bounds__(TKI_BLOCK)
    tki_adam_kernel(const __grid_constant__ tki_list_job<tki_adam_args> job) {
    int64_t first;
    const tki_adam_args &args = job.find(first);
    const int64_t at = first + threadIdx.x * TKI_PACK;
    const int64_t left = args.count - at;
    if (left <= 0) return;
    const tki_view gradient_view = tki_view_of(args.gradients, ALL_FP32 ? TK_F32 : args.gradient_type, 0);
    const tki_pack gradients = tki_any_packs::load(gradient_view, 0, at, args.count);
    tki_pack m = tki_load_floats(args.m + at, left);
    tki_pack v = tki_load_floats(args.v + at, left);
    tki_pack w = tki_load_masters(args.weights, at, args.count);
    TKI_EACH (i, TKI_PACK) {
        const float g = args.gradient_scale * gradients.v[i] + args.l2 * w.v[i];
        m.v[i] += args.one_minus_beta1 * (g - m.v[i]);
        v.v[i] += args.one_minus_beta2 * (g * g - v.v[i]);
        w.v[i] = args.shrink * w.v[i] - args.rate * (m.v[i] / (sqrtf(v.v[i]) * args.v_correction + args.epsilon));
    }
    tki_store_masters(args.weights, at, args.count, w);
    tki_store_floats(args.m + at, left, m);
    tki_store_floats(args.v + at, left, v);
    tki_any_packs::store(gradient_view, 0, at, args.count, tki_pack());
}

void tki_cuda_adam(tki_device *device, const tki_adam_args *args) {
    const tki_list_job<tki_adam_args> job = tki_list_job_of(args, (int64_t)TKI_BLOCK * TKI_PACK);
    bool all_fp32 = true;
    for (const tki_adam_args *run = args; run; run = run->next)
        if (run->gradient_type != TK_F32) all_fp32 = false;
    const tki_grid grid = {"adam", job.blocks(), dim3(TKI_BLOCK), 0};
    tki_launch(device, all_fp32 ? tki_adam_kernel<true> : tki_adam_kernel<false>, grid, job);
}

/* Updates Muon's momentum, writes the direction that follows from it, and zeroes the gradients. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_momentum_kernel(const tki_momentum_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    const tki_pack gradients = tki_any_packs::load(args.gradients, 0, at, args.count);
    tki_pack m = tki_load_floats(args.m + at, args.count - at);
    tki_pack direction;
    TKI_EACH (i, TKI_PACK) {
        const float g = args.gradient_scale * gradients.v[i];
        m.v[i] += args.one_minus_momentum * (g - m.v[i]);
        direction.v[i] = m.v[i] + args.look_ahead * (g - m.v[i]);
    }
    tki_store_floats(args.m + at, args.count - at, m);
    tki_any_packs::store(args.gradients, 0, at, args.count, tki_pack());
    if (args.direction.data) tki_any_packs::store(args.direction, 0, at, args.count, direction);
}

void tki_cuda_momentum(tki_device *device, const tki_momentum_args *args) {
    tki_launch(device, tki_momentum_kernel, tki_flat_grid("momentum", args->count), *args);
}

static __global__ void __launch_bounds__(TKI_BLOCK) tki_normalize_kernel(const tki_normalize_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    const float factor = tki_normalizing_factor(&args);
    tki_pack x = tki_any_packs::load(args.x, 0, at, args.count);
    TKI_EACH (i, TKI_PACK) x.v[i] *= factor;
    tki_any_packs::store(args.y, 0, at, args.count, x);
}

void tki_cuda_normalize(tki_device *device, const tki_normalize_args *args) {
    tki_launch(device, tki_normalize_kernel, tki_flat_grid("normalize", args->count), *args);
}

static __global__ void __launch_bounds__(TKI_BLOCK) tki_descend_kernel(const tki_descend_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    const tki_pack direction = tki_any_packs::load(args.direction, 0, at, args.count);
    tki_pack w = tki_load_masters(args.weights, at, args.count);
    TKI_EACH (i, TKI_PACK) w.v[i] = args.shrink * w.v[i] - args.rate * direction.v[i];
    tki_store_masters(args.weights, at, args.count, w);
}

void tki_cuda_descend(tki_device *device, const tki_descend_args *args) {
    tki_launch(device, tki_descend_kernel, tki_flat_grid("descend", args->count), *args);
}
