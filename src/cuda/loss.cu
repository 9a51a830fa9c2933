/* A block takes one row of logits in two passes. The first finds the row's maximum and its sum of exponentials
 * together, by the online softmax. The second overwrites the row with its gradient. Between them, the start of the row
 * stays in shared memory and the rest in the L2 cache, so the logits are read from DRAM only once. */
#include "cuda/loss.cuh"

#include <float.h>

/* Two blocks fit on any multiprocessor, and so few rows are in progress that the rest of each stays in the cache. */
enum { TKI_LOSS_THREADS = 512, TKI_MOST_KEPT_LOGITS = 24 << 10 };

struct tki_loss_job {
    tki_cross_entropy_args args;
    int kept; /* columns of a row that stay in shared memory between its two passes */
};

/* Calls visit(column, logits) for each of a thread's packs in a range of a row. From `vocab` on they are -infinity. */
template <class Packs, class Visit>
TKI_DEVICE void tki_each_logits(const tki_view &row, int begin, int end, int vocab, Visit visit) {
    enum { AT_ONCE = Packs::AT_ONCE };
    const int slab = (int)blockDim.x * TKI_PACK; /* the columns that the block covers with a pack a thread */
    for (int first = begin + (int)threadIdx.x * TKI_PACK; first < end; first += AT_ONCE * slab) {
        typename Packs::stored loaded[AT_ONCE] = {};
        TKI_EACH (j, AT_ONCE)
            if (first + j * slab < min(end, vocab)) loaded[j] = Packs::load(row, 0, first + j * slab, vocab);
        TKI_EACH (j, AT_ONCE) {
            const int column = first + j * slab;
            if (column >= end) break;
            tki_pack x = Packs::widen(loaded[j]);
            if (column > vocab - TKI_PACK)
                TKI_EACH (i, TKI_PACK) x.v[i] = i < vocab - column ? x.v[i] : -INFINITY;
            visit(column, x);
        }
    }
}

/* losses[row] = -log softmax(logits[row, :vocab])[target], and then logits[row, :] = weight (softmax - one-hot).
 * A thread reads only those of the kept columns that it copied itself, so they need no barrier. */
template <class Packs>
static __global__ void __launch_bounds__(TKI_LOSS_THREADS, 2) tki_cross_entropy_kernel(const tki_loss_job job) {
    TKI_DYNAMIC_SHARED(memory);
    const tki_cross_entropy_args &args = job.args;
    const tki_view row = tki_view_at(args.logits, blockIdx.x, 0);
    const tki_view copy = tki_view_of(memory, row.type, 0);
    const int kept = Packs::AT_ONCE > 1 ? job.kept : 0; /* cp.async takes only whole packs */
    for (int c = (int)threadIdx.x * TKI_PACK; c < kept; c += (int)blockDim.x * TKI_PACK)
        tki_copy_async((uint16_t *)memory + c, (const uint16_t *)row.data + c, true);

    const bool counts = args.targets[blockIdx.x] != TK_IGNORE;
    const int64_t target = args.targets[blockIdx.x] - args.first_id;
    const int vocab = counts ? (int)args.vocab : 0;                   /* an ignored row is all padding */
    const int hot = target >= 0 && target < vocab ? (int)target : -1; /* the target's column, if this rank has it */
    /* The kept columns come last, which gives their copy time to arrive. */
    const auto each_pack = [&](int end, auto visit) {
        tki_each_logits<Packs>(row, kept, end, vocab, visit);
        tki_copy_wait();
        tki_each_logits<Packs>(copy, 0, min(kept, end), vocab, visit);
    };

    /* The first pass, unless the ranks that share the vocabulary have made it already. */
    tki_softmax_stats all = {};
    if (counts && args.rank_stats) all = tki_merge_softmax_stats(&args, blockIdx.x);
    if (counts && !args.rank_stats) {
        if (hot >= 0) all.at_target = tki_load_pack(row, 0, hot, hot + 1).v[0];
        float top = -FLT_MAX, sum = 0;
        each_pack(vocab, [&](int, const tki_pack &x) {
            const float before = top;
            TKI_EACH (i, TKI_PACK) top = fmaxf(top, x.v[i]);
            sum *= tki_exp2((before - top) * TKI_LOG2_E);
            TKI_EACH (i, TKI_PACK) sum += tki_exp2((x.v[i] - top) * TKI_LOG2_E);
        });
        all.top = tki_reduce_block(top, tki_larger());
        all.sum = tki_reduce_block(sum * __expf(top - all.top), tki_plus());
    }
    if (threadIdx.x == 0 && args.stats) args.stats[blockIdx.x] = all;
    const float row_weight = args.weights ? args.weights[blockIdx.x] : 1;
    if (threadIdx.x == 0 && !args.stats)
        args.losses[blockIdx.x] = counts ? row_weight * (logf(all.sum) - (all.at_target - all.top)) : 0;

    /* The second pass. Only the target's pack and those with padding need more than the softmax. */
    const float weight = row_weight * args.weight;
    const float factor = counts ? weight / all.sum : 0;
    const int gradient_columns = args.gradient && !args.stats ? (int)args.padded : 0;
    each_pack(gradient_columns, [&](int column, tki_pack x) {
        TKI_EACH (i, TKI_PACK) x.v[i] = tki_exp2((x.v[i] - all.top) * TKI_LOG2_E) * factor;
        if (column == (hot & -TKI_PACK) || column > vocab - TKI_PACK) {
            TKI_EACH (i, TKI_PACK) {
                const float one_hot = column + i == hot ? weight : 0;
                x.v[i] = i >= vocab - column ? 0 : x.v[i] - one_hot;
            }
        }
        Packs::store(row, 0, column, args.padded, x);
    });
}

void tki_cuda_cross_entropy(tki_device *device, const tki_cross_entropy_args *args) {
    if (args->padded > 1 << 30)
        tki_fail_as(device->env, TK_ERROR_UNSUPPORTED, "a GPU holds at most 2^30 ids of a vocabulary");
    enum { LEAST_PACKS = 4 }; /* of a thread, before a block gets another warp */
    const int64_t warps = tki_ceil_div(args->padded, (int64_t)LEAST_PACKS * TKI_WARP_COLUMNS);
    const dim3 threads((unsigned)tki_min(TKI_LOSS_THREADS, TKI_WARP * warps));
    tki_with_packs(args->padded, {args->logits}, [&](auto packs) {
        const int kept = packs.AT_ONCE > 1 ? (int)tki_min(args->padded, TKI_MOST_KEPT_LOGITS) : 0;
        const tki_grid grid = {"cross_entropy", args->rows, threads, kept * (int)sizeof(uint16_t)};
        tki_launch(device, tki_cross_entropy_kernel<decltype(packs)>, grid, tki_loss_job{*args, kept});
    });
}
