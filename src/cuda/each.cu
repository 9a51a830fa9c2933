/* One kernel for every formula, type and stride. It has two modes. If nothing is reduced and the output's rows are
 * contiguous, a thread computes a pack of results. Otherwise a team of threads shares the terms of each result.
 * An indexed copy has a small kernel of its own. */
#include "cuda/each.cuh"

/* tki_each_offsets gives the offsets of the three inputs, and then that of the output. */
enum { TKI_FORMULA_INPUTS = 3, TKI_OUTPUT_OFFSET = TKI_FORMULA_INPUTS, TKI_FORMULA_OFFSETS };

/* One element. A tensor with no data is a constant or a ramp, and one with remainders is a split master weight. */
TKI_DEVICE float tki_load_element(const tki_strided &x, int64_t at) {
    if (!x.data) return x.constant + (float)at;
    if (x.type == TK_F32) return ((const float *)x.data)[at];
    if (x.type == TK_I32) return (float)((const int32_t *)x.data)[at];
    const uint32_t bits = ((const uint16_t *)x.data)[at];
    return x.remainders ? __uint_as_float((bits << 16) + x.remainders[at]) : tki_widen_half(x.type, bits);
}

TKI_DEVICE void tki_store_element(const tki_strided &x, int64_t at, float value) {
    const uint32_t bits = __float_as_uint(value);
    if (x.type == TK_F32) ((float *)x.data)[at] = value;
    if (x.type == TK_I32) ((int32_t *)x.data)[at] = (int32_t)value;
    if (x.remainders) x.remainders[at] = (int16_t)bits;
    if (tki_type_size(x.type) == 2) {
        const uint32_t half = x.remainders ? (bits + TKI_HALF_BF16_STEP) >> 16 : tki_narrow_pair(x.type, value, 0);
        ((uint16_t *)x.data)[at] = (uint16_t)half;
    }
}

/* Whether neighbours along the last axis can move as a pack. */
static __host__ __device__ bool tki_lies_in_packs(const tki_strided &x) {
    return x.data && x.step[TK_MAX_RANK - 1] == 1 && x.type != TK_I32 && !x.remainders;
}

/* Up to a pack of neighbours along the last axis, of which `count` are left. */
TKI_DEVICE tki_pack tki_load_neighbours(const tki_strided &x, int64_t at, int64_t count) {
    if (tki_lies_in_packs(x)) return tki_load_pack(tki_view_of(x.data, x.type, 0), 0, at, at + count);
    tki_pack values;
    TKI_EACH (i, TKI_PACK) values.v[i] = i < count ? tki_load_element(x, at + i * x.step[TK_MAX_RANK - 1]) : 0;
    return values;
}

/* The results of one pack of a row, which have one term each. */
TKI_DEVICE void tki_each_of_pack(const tki_each_args &args, int64_t row, int64_t column) {
    const int64_t columns = args.size[TK_MAX_RANK - 1];
    const int64_t count = columns - column;
    int64_t at[TKI_FORMULA_OFFSETS];
    tki_each_offsets(&args, row * columns + column, 0, at);
    tki_pack in[TKI_FORMULA_INPUTS], out;
    TKI_EACH (j, TKI_FORMULA_INPUTS) in[j] = tki_load_neighbours(args.in[j], at[j], count);
    TKI_EACH (i, TKI_PACK) out.v[i] = tki_formula_at(args.formula, args.derivative, in[0].v[i], in[1].v[i], in[2].v[i]);
    tki_view to = tki_view_of(args.out.data, args.out.type, 0);
    to.accumulate = args.accumulate;
    tki_store_output(to, 0, at[TKI_OUTPUT_OFFSET], at[TKI_OUTPUT_OFFSET] + count, out);
}

struct tki_each_job {
    tki_each_args args;
    int64_t results, terms;
    int team;          /* the threads that share a result's terms: a power of two */
    int64_t row_packs; /* if not 0, a thread takes a pack of results instead, and `results` counts those */
};

/* out[result] = the sum or the maximum, over its terms, of the formula. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_each_kernel(const tki_each_job job) {
    __shared__ float folds[TKI_BLOCK];
    const tki_each_args &args = job.args;
    const int teams = TKI_BLOCK / job.team;
    /* Neighbouring threads read neighbours along the last axis. If that axis is reduced, they are members of one team.
     * If it is not, they are in different teams, and a team's members are `apart`. */
    const int apart = args.out.step[TK_MAX_RANK - 1] ? teams : 1;
    const int member = (int)threadIdx.x / apart % job.team;
    const int64_t result = (int64_t)blockIdx.x * teams + (apart > 1 ? threadIdx.x % teams : threadIdx.x / job.team);
    if (job.row_packs) {
        if (result < job.results) tki_each_of_pack(args, result / job.row_packs, result % job.row_packs * TKI_PACK);
        return;
    }

    int64_t at[TKI_FORMULA_OFFSETS] = {};
    float fold = 0;
    for (int64_t term = member; result < job.results && term < job.terms; term += job.team) {
        tki_each_offsets(&args, result, term, at);
        const float x = tki_formula_at(args.formula, args.derivative, tki_load_element(args.in[0], at[0]),
                                       tki_load_element(args.in[1], at[1]), tki_load_element(args.in[2], at[2]));
        if (term == member) {
            fold = x;
        } else {
            fold = args.largest ? tki_larger_of(fold, x) : fold + x;
        }
    }

    /* A tree reduction, which leaves the team's result with its member 0. */
    for (int half = job.team / 2; half; half /= 2) {
        folds[threadIdx.x] = fold;
        __syncthreads();
        const float other = member < half ? folds[threadIdx.x + half * apart] : 0;
        fold = args.largest ? tki_larger_of(fold, other) : fold + other;
        __syncthreads();
    }
    if (member || result >= job.results) return;
    const int64_t out = at[TKI_OUTPUT_OFFSET];
    tki_store_element(args.out, out, args.accumulate ? fold + tki_load_element(args.out, out) : fold);
}

/* An indexed copy. One thread takes all the terms of a result in order, so equal ids need no atomic additions. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_indexed_copy_kernel(const tki_each_job job) {
    const tki_each_args &args = job.args;
    const int64_t result = (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x;
    if (result >= job.results) return;
    for (int64_t term = 0; term < job.terms; term++) {
        int64_t at[TKI_FORMULA_OFFSETS];
        tki_each_offsets(&args, result, term, at);
        const bool has_id = tki_each_follow_id(&args, at);
        if (!has_id && args.indexing == TKI_INDEXED_OUTPUT) continue;
        float value = has_id ? tki_load_element(args.in[0], at[0]) : 0;
        if (args.accumulate) value += tki_load_element(args.out, at[TKI_OUTPUT_OFFSET]);
        tki_store_element(args.out, at[TKI_OUTPUT_OFFSET], value);
    }
}

void tki_cuda_each(tki_device *device, const tki_each_args *args) {
    tki_each_job job = {};
    job.args = *args;
    job.results = tki_each_count(args, false);
    job.terms = tki_each_count(args, true);
    if (args->indexing != TKI_NOT_INDEXED) {
        const tki_grid grid = {"indexed copy", tki_ceil_div(job.results, TKI_BLOCK), dim3(TKI_BLOCK), 0};
        tki_launch(device, tki_indexed_copy_kernel, grid, job);
        return;
    }
    job.team = 1;
    const int64_t columns = args->size[TK_MAX_RANK - 1];
    if (job.terms == 1 && columns >= TKI_PACK && tki_lies_in_packs(args->out)) {
        job.row_packs = tki_ceil_div(columns, TKI_PACK);
        job.results = job.results / columns * job.row_packs;
    }
    /* A team grows while each member keeps four terms. Where the last axis is kept, a block keeps eight teams, so that
     * neighbouring threads still read neighbouring elements. */
    enum { LEAST_TERMS = 4, LEAST_TEAMS = 8 };
    const int largest_team = args->out.step[TK_MAX_RANK - 1] ? TKI_BLOCK / LEAST_TEAMS : TKI_BLOCK;
    while (job.team < largest_team && 2 * job.team * LEAST_TERMS <= job.terms) job.team *= 2;
    const tki_grid grid = {"each", tki_ceil_div(job.results, TKI_BLOCK / job.team), dim3(TKI_BLOCK), 0};
    tki_launch(device, tki_each_kernel, grid, job);
}
