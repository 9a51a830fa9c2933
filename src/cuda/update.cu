#include "cuda/update.cuh"

/* The first element of this thread's pack of a flat array. */
TKI_DEVICE int64_t tki_flat_index() { return ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) * TKI_PACK; }

static tki_grid tki_flat_grid(const char *name, int64_t count) {
    const int64_t threads = tki_min(TKI_BLOCK, TKI_WARP * tki_ceil_div(count, TKI_WARP_COLUMNS));
    return {name, tki_ceil_div(count, threads * TKI_PACK), dim3((unsigned)threads), 0};
}

/* Thread 0 writes the block's totals, or adds them. */
TKI_DEVICE void tki_fold_totals(const tki_totals &own, tki_totals *to, bool accumulate) {
    const double sum = tki_reduce_block(own.sum, tki_plus());
    const long long zeros = tki_reduce_block((long long)own.zeros, tki_plus());
    const uint32_t largest = tki_reduce_block(own.largest, tki_larger());
    if (threadIdx.x > 0) return;
    const tki_totals before = accumulate ? *to : tki_totals();
    *to = {before.sum + sum, before.zeros + zeros, max(before.largest, largest)};
}

/* Some runs of a list, in one launch. Each has its own blocks, of `share` elements. */
template <class Args> struct tki_list_job {
    Args runs[TKI_MOST_LISTED];
    int64_t ends[TKI_MOST_LISTED], share; /* of each run's blocks */
    tki_totals *block_totals;

    /* This block's run, and the first element of its share of that. */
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
    for (int i = 0; i < TKI_MOST_LISTED; i++, run = run ? run->next : NULL) {
        job.ends[i] = (i ? job.ends[i - 1] : 0) + (run ? tki_ceil_div(run->count, share) : 0);
        if (run) job.runs[i] = *run;
    }
    return job;
}

typedef tki_list_job<tki_measure_args> tki_measure_job;

/* Sums are in double precision, where no square of a float overflows. A single block finishes the job itself. */
template <bool SQUARES>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_measure_kernel(const __grid_constant__ tki_measure_job job) {
    int64_t first;
    const tki_measure_args args = job.find(first);
    const int64_t end = tki_min(args.count, first + job.share);
    tki_totals own = {};
    for (int64_t at = first + threadIdx.x * TKI_PACK; at < end; at += blockDim.x * TKI_PACK) {
        const tki_pack x = tki_get(args.x, 0, at, end);
        int zeros = (int)tki_min(TKI_PACK, end - at);
        TKI_EACH (i, TKI_PACK) {
            const uint32_t size = __float_as_uint(x.v[i]) & 0x7FFFFFFFU;
            const double wide = x.v[i];
            own.sum += SQUARES ? wide * wide : args.power == 0 ? wide : pow(fabs(wide) / args.unit, args.power);
            own.largest = max(own.largest, size);
            zeros -= size != 0;
        }
        own.zeros += zeros;
    }
    if (SQUARES) own.sum /= args.unit * args.unit;
    tki_fold_totals(own, gridDim.x == 1 ? args.totals : job.block_totals + blockIdx.x, gridDim.x == 1);
}

static __global__ void __launch_bounds__(TKI_BLOCK)
    tki_measure_finish_kernel(const __grid_constant__ tki_measure_job job) {
    tki_totals own = {};
    for (int64_t block = threadIdx.x; block < job.blocks(); block += blockDim.x) {
        const tki_totals other = job.block_totals[block];
        own = {own.sum + other.sum, own.zeros + other.zeros, max(own.largest, other.largest)};
    }
    tki_fold_totals(own, job.runs[0].totals, true);
}

void tki_cuda_measure(tki_device *device, const tki_measure_args *args) {
    int64_t count = 0;
    for (const tki_measure_args *run = args; run; run = run->next) count += run->count;
    const int64_t share = tki_ceil_div(count, TKI_MEASURE_BLOCKS - TKI_MOST_LISTED);
    tki_measure_job job = tki_list_job_of(args, tki_round_up(share, (int64_t)4 * TKI_BLOCK * TKI_PACK));
    job.block_totals = tki_cuda_of(device)->block_totals;
    tki_grid grid = tki_flat_grid("measure", count);
    grid.blocks = job.blocks();
    tki_launch(device, args->power == 2 ? tki_measure_kernel<true> : tki_measure_kernel<false>, grid, job);
    if (grid.blocks > 1) tki_launch(device, tki_measure_finish_kernel, {"measure", 1, dim3(TKI_BLOCK), 0}, job);
}

/* See tki_weights_split for how a master is stored. */
TKI_DEVICE tki_pack tki_get_masters(const tki_weights &weights, int64_t at, int64_t count) {
    if (weights.type != TK_BF16)
        return tki_get_floats((const float *)(weights.master ? weights.master : weights.data) + at, count - at);
    const tki_halves high = tki_get_halves((const uint16_t *)weights.data + at, count - at);
    const tki_halves low = tki_get_halves((const uint16_t *)weights.master + at, count - at);
    tki_pack w;
    TKI_EACH (i, TKI_PACK)
        w.v[i] = __uint_as_float((high.v[i / 2] >> i % 2 * 16 << 16) + (uint32_t)(int16_t)(low.v[i / 2] >> i % 2 * 16));
    return w;
}

TKI_DEVICE void tki_put_masters(const tki_weights &weights, int64_t at, int64_t count, const tki_pack &w) {
    if (weights.type != TK_BF16) {
        if (weights.master) tki_put_floats((float *)weights.master + at, count - at, w);
        return tki_any_packs::store(tki_view_of(weights.data, weights.type, 0), 0, at, count, w);
    }
    tki_halves high = {}, low = {};
    TKI_EACH (i, TKI_PACK) {
        /* A GPU's NaN is 0x7FFFFFFF, which would round to -0. */
        const uint32_t bits = isnan(w.v[i]) ? 0x7FC00000U : __float_as_uint(w.v[i]);
        high.v[i / 2] |= (bits + 0x8000U) >> 16 << i % 2 * 16;
        low.v[i / 2] |= (bits & 0xFFFFU) << i % 2 * 16;
    }
    tki_put_halves((uint16_t *)weights.data + at, count - at, high);
    tki_put_halves((uint16_t *)weights.master + at, count - at, low);
}

static __global__ void __launch_bounds__(TKI_BLOCK) tki_init_kernel(const tki_init_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    tki_pack w;
    float pair[2] = {0, 0};
    TKI_EACH (i, TKI_PACK) {
        const int64_t draw = args.first + at + i;
        if (args.deviation != 0 && (i == 0 || draw % 2 == 0)) tki_normal_pair(pair, args.key, draw - draw % 2);
        const float unit = args.uniform ? tki_flat_draw(args.key, draw) : draw % 2 ? pair[1] : pair[0];
        w.v[i] = __fadd_rn(args.mean, __fmul_rn(args.deviation, unit));
    }
    tki_put_masters(args.weights, at, args.count, w);
}

void tki_cuda_init(tki_device *device, const tki_init_args *args) {
    tki_launch(device, tki_init_kernel, tki_flat_grid("init", args->count), *args);
}

/* Unscales, clips, updates, casts and zeroes, in one pass. */
static __global__ void __launch_bounds__(TKI_BLOCK)
    tki_adam_kernel(const __grid_constant__ tki_list_job<tki_adam_args> job) {
    int64_t first;
    const tki_adam_args &args = job.find(first);
    const int64_t at = first + threadIdx.x * TKI_PACK, left = args.count - at;
    if (left <= 0) return;
    const tki_pack gradients = tki_get_floats(args.gradients + at, left);
    tki_pack m = tki_get_floats(args.m + at, left), v = tki_get_floats(args.v + at, left);
    tki_pack w = tki_get_masters(args.weights, at, args.count);
    TKI_EACH (i, TKI_PACK) {
        const float g = args.gradient_scale * gradients.v[i] + args.l2 * w.v[i];
        m.v[i] += args.one_minus_beta1 * (g - m.v[i]);
        v.v[i] += args.one_minus_beta2 * (g * g - v.v[i]);
        w.v[i] = args.shrink * w.v[i] - args.rate * (m.v[i] / (sqrtf(v.v[i]) * args.v_correction + args.epsilon));
    }
    tki_put_masters(args.weights, at, args.count, w);
    tki_put_floats(args.m + at, left, m);
    tki_put_floats(args.v + at, left, v);
    tki_put_floats(args.gradients + at, left, tki_pack());
}

void tki_cuda_adam(tki_device *device, const tki_adam_args *args) {
    const tki_list_job<tki_adam_args> job = tki_list_job_of(args, (int64_t)TKI_BLOCK * TKI_PACK);
    tki_launch(device, tki_adam_kernel, {"adam", job.blocks(), dim3(TKI_BLOCK), 0}, job);
}
