#include "cuda/mixing.cuh"

#include "device/routing.h"

TKI_DEVICE int64_t tki_thread_number() { return (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x; }

static tki_grid tki_grid_of(const char *name, int64_t threads) {
    return {name, tki_ceil_div(threads, TKI_BLOCK), dim3(TKI_BLOCK), 0};
}

/* A warp is some columns of a row, and a thread a pack. */
template <class Packs> static __global__ void __launch_bounds__(TKI_BLOCK) tki_gate_kernel(const tki_gate_args args) {
    const unsigned across = (unsigned)tki_ceil_div(args.columns, TKI_WARP_COLUMNS);
    const int64_t row = (int64_t)(blockIdx.x / across) * TKI_WARPS + threadIdx.y,
                  c = (int64_t)(blockIdx.x % across) * TKI_WARP_COLUMNS + threadIdx.x * TKI_PACK;
    if (row >= args.rows || c >= args.columns) return;
    typename Packs::stored loaded[3] = {Packs::load(args.z, row, c, args.columns)};
    if (args.factor.data) loaded[1] = Packs::load(args.factor, row, c, args.columns);
    if (args.dy.data) loaded[2] = Packs::load(args.dy, row, c, args.columns);
    const tki_pack ones = {{1, 1, 1, 1, 1, 1, 1, 1}}, factor = args.factor.data ? Packs::widen(loaded[1]) : ones;
    const tki_pack back = args.dy.data ? Packs::widen(loaded[2]) : factor;
    tki_pack x = Packs::widen(loaded[0]), slope = args.activation ? tki_activate(args.activation, x) : ones;
    TKI_EACH (i, TKI_PACK) x.v[i] *= back.v[i], slope.v[i] *= back.v[i] * factor.v[i];
    if (!args.dy.data) return tki_emit<Packs>(args.y, row, c, args.columns, x);
    tki_emit<Packs>(args.dfactor, row, c, args.columns, x);
    tki_emit<Packs>(args.dz, row, c, args.columns, slope);
}

void tki_cuda_gate(tki_device *device, const tki_gate_args *args) {
    const tki_grid grid = {"gate", tki_ceil_div(args->rows, TKI_WARPS) * tki_ceil_div(args->columns, TKI_WARP_COLUMNS),
                           dim3(TKI_WARP, TKI_WARPS), 0};
    tki_with_packs(args->columns, {args->z, args->factor, args->y, args->dy, args->dz, args->dfactor},
                   [&](auto packs) { tki_launch(device, tki_gate_kernel<decltype(packs)>, grid, *args); });
}

/* Sinkhorn's rounds, in one block so that it can tell when to stop. A thread keeps to its own tokens. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_balance_kernel(const tki_route_args args) {
    float counted = 0, change = 1;
    for (int64_t t = threadIdx.x; t < args.tokens; t += TKI_BLOCK)
        tki_set_affinities(&args, t), counted += (float)tki_token_counts(&args, t);
    for (int64_t e = threadIdx.x; e < args.experts; e += TKI_BLOCK) args.workspace[e] = 1;
    counted = tki_reduce_block(counted, tki_plus());
    for (int round = 0; round < TKI_SINKHORN_ROUNDS && change > TKI_SINKHORN_TOLERANCE; round++) {
        for (int64_t t = threadIdx.x; t < args.tokens; t += TKI_BLOCK) tki_balance_token(&args, t, counted);
        change = 0;
        for (int64_t e = 0; e < args.experts; e++) {
            const float before = args.workspace[e];
            float sum = 0;
            for (int64_t t = threadIdx.x; t < args.tokens; t += TKI_BLOCK)
                sum += tki_affinities(&args, t)[e] * tki_token_factors(&args)[t];
            const float factor = 1 / ((tki_reduce_block(sum, tki_plus()) + TKI_SINKHORN_EPSILON) * (float)args.experts);
            change += fabsf(factor - before) / (float)args.experts;
            if (threadIdx.x == 0) args.workspace[e] = factor;
        }
        __syncthreads();
    }
}

template <void (*STEP)(const tki_route_args *, int64_t)>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_token_kernel(const tki_route_args args) {
    if (tki_thread_number() < args.tokens) STEP(&args, tki_thread_number());
}

/* A block is an expert, and a thread a run of the routes. Each counts those that go in front of its own. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_sort_kernel(const tki_route_args args) {
    __shared__ int found[TKI_BLOCK];
    const int expert = (int)blockIdx.x, routes = (int)(args.tokens * args.active),
              share = (int)tki_ceil_div(routes, TKI_BLOCK);
    const int first = (int)tki_min((int64_t)threadIdx.x * share, routes),
              end = (int)tki_min((int64_t)first + share, routes);
    int lower = 0, own = 0, counted = 0;
    for (int i = first; i < end; i++) {
        lower += args.choices[i] < expert, own += args.choices[i] == expert;
        counted += args.choices[i] == expert && tki_token_counts(&args, i / (int)args.active);
    }
    found[threadIdx.x] = own;
    int slot = tki_reduce_block(lower, tki_plus());
    own = tki_reduce_block(own, tki_plus()), counted = tki_reduce_block(counted, tki_plus());
    if (threadIdx.x == 0) args.counts[expert] = own, args.counts[args.experts + expert] = counted;
    for (unsigned earlier = 0; earlier < threadIdx.x; earlier++) slot += found[earlier];
    for (int i = first; i < end; i++)
        if (args.choices[i] == expert) args.sources[args.slots[i] = slot++] = i / (int)args.active;
}

void tki_cuda_route(tki_device *device, const tki_route_args *args) {
    const tki_grid tokens = tki_grid_of("route", args->tokens);
    if (args->workspace) tki_launch(device, tki_route_balance_kernel, tki_grid_of("route", 1), *args);
    tki_launch(device, tki_route_token_kernel<tki_route_token>, tokens, *args);
    tki_launch(device, tki_route_sort_kernel, tki_grid_of("route", args->experts * TKI_BLOCK), *args);
    if (args->terms) tki_launch(device, tki_route_token_kernel<tki_route_terms>, tokens, *args);
}

void tki_cuda_route_backward(tki_device *device, const tki_route_args *args) {
    tki_launch(device, tki_route_token_kernel<tki_route_token_backward>, tki_grid_of("route_backward", args->tokens),
               *args);
}

/* A thread is a pack of a token. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_combine_kernel(const tki_combine_args args) {
    const int64_t packs = tki_ceil_div(args.columns, TKI_PACK), t = tki_thread_number() / packs,
                  c = tki_thread_number() % packs * TKI_PACK;
    if (t >= args.tokens) return;
    tki_pack sum = {};
    for (int64_t route = t * args.active; route < (t + 1) * args.active; route++) {
        const tki_pack x = tki_get(args.x, args.slots[route], c, args.columns);
        const float weight = args.weights ? args.weights[route] : 1;
        TKI_EACH (i, TKI_PACK) sum.v[i] += weight * x.v[i];
    }
    tki_finish<tki_any_packs>(args.then, t, c, args.columns, sum);
}

void tki_cuda_combine(tki_device *device, const tki_combine_args *args) {
    tki_launch(device, tki_combine_kernel, tki_grid_of("combine", args->tokens * tki_ceil_div(args->columns, TKI_PACK)),
               *args);
}

/* A warp is a route. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_combine_backward_kernel(const tki_combine_args args) {
    const int64_t route = tki_thread_number() / TKI_WARP;
    if (route >= args.tokens * args.active) return;
    const int64_t slot = args.slots[route], t = route / args.active;
    const float weight = args.weights[route];
    float dot = 0;
    for (int64_t c = threadIdx.x % TKI_WARP * TKI_PACK; c < args.columns; c += TKI_WARP_COLUMNS) {
        tki_pack dy = tki_get(args.dy, t, c, args.columns);
        const tki_pack x = tki_get(args.x, slot, c, args.columns);
        TKI_EACH (i, TKI_PACK) dot += dy.v[i] * x.v[i], dy.v[i] *= weight;
        tki_any_packs::store(args.dx, slot, c, args.columns, dy);
    }
    dot = tki_reduce_lanes<TKI_WARP>(dot, tki_plus());
    if (threadIdx.x % TKI_WARP == 0) args.dweights[route] = dot;
}

void tki_cuda_combine_backward(tki_device *device, const tki_combine_args *args) {
    tki_launch(device, tki_combine_backward_kernel,
               tki_grid_of("combine_backward", args->tokens * args->active * TKI_WARP), *args);
}
