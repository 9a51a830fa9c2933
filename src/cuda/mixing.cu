/* A *route* is one token's choice of one expert. Routing sorts the routes by expert and then by token, and a route's
 * place in that order is its *slot*. The arithmetic for one token is in device/routing.h, which the CPU shares. The
 * sort counts and uses no atomic, so the slots are the same on every run. */
#include "cuda/mixing.cuh"

#include "device/routing.h"

TKI_DEVICE int64_t tki_thread_number() { return (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x; }

static tki_grid tki_grid_of(const char *name, int64_t threads) {
    return {name, tki_ceil_div(threads, TKI_BLOCK), dim3(TKI_BLOCK), 0};
}

/* Sinkhorn's iteration, which rescales the affinities[tokens, experts] by token and by expert in turn. It leaves the
 * experts' factors at the start of the workspace. It is one block, so that it can tell when to stop, and a thread keeps
 * to its own tokens. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_balance_kernel(const tki_route_args args) {
    float counted = 0; /* the tokens that are not ignored */
    float change = 1;  /* of the experts' factors in the last round, on average */
    for (int64_t t = threadIdx.x; t < args.tokens; t += TKI_BLOCK) {
        tki_set_affinities(&args, t);
        counted += (float)tki_token_counts(&args, t);
    }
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

/* Runs a function of device/routing.h on every token. */
template <void (*STEP)(const tki_route_args *, int64_t)>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_token_kernel(const tki_route_args args) {
    if (tki_thread_number() < args.tokens) STEP(&args, tki_thread_number());
}

/* A counting sort of choices[tokens x active], which writes slots, sources and counts. A block has one expert, and a
 * thread a range of the routes. A thread's first slot comes after all routes to lower experts, and after those to this
 * expert in earlier threads. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_sort_kernel(const tki_route_args args) {
    __shared__ int found[TKI_BLOCK];
    const int expert = (int)blockIdx.x;
    const int routes = (int)(args.tokens * args.active);
    const int share = (int)tki_ceil_div(routes, TKI_BLOCK);
    const int first = (int)tki_min((int64_t)threadIdx.x * share, routes);
    const int end = (int)tki_min((int64_t)first + share, routes);

    int lower = 0;   /* routes to lower experts */
    int own = 0;     /* routes to this one */
    int counted = 0; /* those of them whose token is not ignored */
    for (int i = first; i < end; i++) {
        lower += args.choices[i] < expert ? 1 : 0;
        own += args.choices[i] == expert ? 1 : 0;
        counted += args.choices[i] == expert && tki_token_counts(&args, i / (int)args.active) ? 1 : 0;
    }
    found[threadIdx.x] = own;
    int slot = tki_reduce_block(lower, tki_plus());
    own = tki_reduce_block(own, tki_plus());
    counted = tki_reduce_block(counted, tki_plus());
    if (threadIdx.x == 0) {
        args.counts[expert] = own;
        args.counts[args.experts + expert] = counted;
    }

    for (unsigned earlier = 0; earlier < threadIdx.x; earlier++) slot += found[earlier];
    for (int i = first; i < end; i++) {
        if (args.choices[i] != expert) continue;
        const int token = i / (int)args.active;
        const int taken = slot++;
        args.slots[i] = taken;
        args.sources[taken] = token;
    }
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

/* out[t, :] = epilogue(the sum over the token's routes of weight x[slot, :]). A thread has one pack of a token. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_combine_kernel(const tki_combine_args args) {
    const int64_t packs = tki_ceil_div(args.columns, TKI_PACK);
    const int64_t t = tki_thread_number() / packs;
    const int64_t c = tki_thread_number() % packs * TKI_PACK;
    if (t >= args.tokens) return;
    tki_pack sum = {};
    for (int64_t route = t * args.active; route < (t + 1) * args.active; route++) {
        const tki_pack x = tki_load_pack(args.x, args.slots[route], c, args.columns);
        const float weight = args.weights ? args.weights[route] : 1;
        TKI_EACH (i, TKI_PACK) sum.v[i] += weight * x.v[i];
    }
    tki_apply_epilogue<tki_any_packs>(args.then, t, c, args.columns, sum);
}

void tki_cuda_combine(tki_device *device, const tki_combine_args *args) {
    tki_launch(device, tki_combine_kernel, tki_grid_of("combine", args->tokens * tki_ceil_div(args->columns, TKI_PACK)),
               *args);
}

/* dx[slot, :] = weight dy[t, :], and dweights[route] = dy[t, :] . x[slot, :]. A warp has one route. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_combine_backward_kernel(const tki_combine_args args) {
    const int64_t route = tki_thread_number() / TKI_WARP;
    if (route >= args.tokens * args.active) return;
    const int64_t slot = args.slots[route];
    const int64_t t = route / args.active;
    const float weight = args.weights[route];
    float dot = 0;
    for (int64_t c = threadIdx.x % TKI_WARP * TKI_PACK; c < args.columns; c += TKI_WARP_COLUMNS) {
        tki_pack dy = tki_load_pack(args.dy, t, c, args.columns);
        const tki_pack x = tki_load_pack(args.x, slot, c, args.columns);
        TKI_EACH (i, TKI_PACK) {
            dot += dy.v[i] * x.v[i];
            dy.v[i] *= weight;
        }
        tki_any_packs::store(args.dx, slot, c, args.columns, dy);
    }
    dot = tki_reduce_lanes<TKI_WARP>(dot, tki_plus());
    if (threadIdx.x % TKI_WARP == 0) args.dweights[route] = dot;
}

void tki_cuda_combine_backward(tki_device *device, const tki_combine_args *args) {
    tki_launch(device, tki_combine_backward_kernel,
               tki_grid_of("combine_backward", args->tokens * args->active * TKI_WARP), *args);
}
