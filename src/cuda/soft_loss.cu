/* device/soft_loss.h has the formulas and their letters. A block has one row of logits, and a thread every 256th pack
 * of it. The statistics take one pass, in which a thread's sums shrink whenever its maximum rises. */
#include "cuda/soft_loss.cuh"

#include <float.h>

/* A pack of the block's row, after the cap. */
TKI_DEVICE tki_pack tki_load_capped(const tki_view &view, int64_t column, int64_t columns, float cap) {
    tki_pack x = tki_load_pack(view, blockIdx.x, column, columns);
    if (cap > 0)
        TKI_EACH (i, TKI_PACK) x.v[i] = cap * tanhf(__fdividef(x.v[i], cap));
    return x;
}

/* Shrinks the sums to fit new tops, which are at least the old ones. */
TKI_DEVICE void tki_raise_tops(tki_logit_stats &stats, float top, float teacher_top, float cooling) {
    const float teacher_shrink = __expf((stats.teacher_top - teacher_top) * cooling);
    stats.sum *= __expf(stats.top - top);
    stats.warm_sum *= __expf((stats.top - top) * cooling);
    stats.teacher_sum *= teacher_shrink;
    stats.gap *= teacher_shrink;
    stats.top = top;
    stats.teacher_top = teacher_top;
}

TKI_DEVICE void tki_add_logits(const tki_soft_loss_args &args, int64_t column, float cooling, tki_logit_stats &stats) {
    const int64_t count = args.vocab - column;
    const int64_t target = args.targets[blockIdx.x] - args.first_id;
    const tki_pack z = tki_load_capped(args.logits, column, args.vocab, args.loss.cap);
    tki_pack u = {};
    if (args.teacher.data) u = tki_load_capped(args.teacher, column, args.vocab, args.loss.teacher_cap);
    float top = stats.top, teacher_top = stats.teacher_top;
    TKI_EACH (i, TKI_PACK) {
        if (i >= count) continue;
        top = fmaxf(top, z.v[i]);
        teacher_top = fmaxf(teacher_top, u.v[i]);
    }
    tki_raise_tops(stats, top, teacher_top, cooling);
    TKI_EACH (i, TKI_PACK) {
        if (i >= count) continue;
        stats.sum += __expf(z.v[i] - top);
        stats.total += z.v[i];
        if (column + i == target) stats.at_target = z.v[i];
        if (!args.teacher.data) continue;
        const float share = __expf((u.v[i] - teacher_top) * cooling);
        stats.warm_sum += __expf((z.v[i] - top) * cooling);
        stats.teacher_sum += share;
        if (share != 0) stats.gap += share * (u.v[i] - z.v[i]) * cooling; /* u may be -infinity */
    }
}

static __global__ void __launch_bounds__(TKI_BLOCK) tki_logit_stats_kernel(const tki_soft_loss_args args) {
    tki_logit_stats *out = args.stats + args.rank * args.rows + blockIdx.x;
    if (args.targets[blockIdx.x] == TK_IGNORE) {
        if (threadIdx.x == 0) *out = tki_logit_stats();
        return;
    }
    const float cooling = __fdividef(1, args.loss.temperature);
    tki_logit_stats stats = {-FLT_MAX, 0, 0, 0, 0, args.teacher.data ? -FLT_MAX : 0, 0, 0};
    for (int64_t c = threadIdx.x * TKI_PACK; c < args.vocab; c += TKI_BLOCK * TKI_PACK)
        tki_add_logits(args, c, cooling, stats);
    const float top = tki_reduce_block(stats.top, tki_larger());
    const float teacher_top = tki_reduce_block(stats.teacher_top, tki_larger());
    tki_raise_tops(stats, top, teacher_top, cooling);
    stats.sum = tki_reduce_block(stats.sum, tki_plus());
    stats.at_target = tki_reduce_block(stats.at_target, tki_plus());
    stats.total = tki_reduce_block(stats.total, tki_plus());
    stats.warm_sum = tki_reduce_block(stats.warm_sum, tki_plus());
    stats.teacher_sum = tki_reduce_block(stats.teacher_sum, tki_plus());
    stats.gap = tki_reduce_block(stats.gap, tki_plus());
    if (threadIdx.x == 0) *out = stats;
}

/* A pack of dlogits = dz (1 - (z / cap)^2), which is 0 past the vocabulary. */
TKI_DEVICE tki_pack tki_soft_gradient(const tki_soft_loss_args &args, const tki_logit_stats &stats,
                                      const tki_soft_slopes &slopes, int64_t column) {
    const float cooling = __fdividef(1, args.loss.temperature);
    const float inverse_cap = args.loss.cap > 0 ? __fdividef(1, args.loss.cap) : 0;
    const int64_t target = args.targets[blockIdx.x] - args.first_id;
    const tki_pack z = tki_load_capped(args.logits, column, args.vocab, args.loss.cap);
    tki_pack u = {}, dlogits;
    if (args.teacher.data) u = tki_load_capped(args.teacher, column, args.vocab, args.loss.teacher_cap);
    TKI_EACH (i, TKI_PACK) {
        float dz = __expf(z.v[i] - stats.top) * slopes.plain - slopes.even;
        if (column + i == target) dz -= slopes.hot;
        if (args.teacher.data) {
            dz += __expf((z.v[i] - stats.top) * cooling) * slopes.warm;
            dz -= __expf((u.v[i] - stats.teacher_top) * cooling) * slopes.teacher;
        }
        if (inverse_cap > 0) dz *= 1 - (z.v[i] * inverse_cap) * (z.v[i] * inverse_cap);
        dlogits.v[i] = column + i < args.vocab ? dz : 0;
    }
    return dlogits;
}

static __global__ void __launch_bounds__(TKI_BLOCK)
    tki_soft_loss_kernel(const __grid_constant__ tki_soft_loss_args args) {
    const bool counts = args.targets[blockIdx.x] != TK_IGNORE;
    const float weight = args.weights ? args.weights[blockIdx.x] : 1;
    const tki_logit_stats stats = tki_merge_logit_stats(&args.loss, args.stats + blockIdx.x, args.ranks, args.rows);
    if (threadIdx.x == 0) {
        if (args.losses) args.losses[blockIdx.x] = counts ? weight * tki_soft_loss_of(&args.loss, &stats) : 0;
        if (args.log_probs) args.log_probs[blockIdx.x] = counts ? tki_target_log_prob(&stats) : 0;
    }
    if (!args.dlogits.data) return;
    const tki_soft_slopes slopes = tki_soft_slopes_of(&args.loss, &stats, weight * args.weight);
    for (int64_t c = threadIdx.x * TKI_PACK; c < args.padded; c += TKI_BLOCK * TKI_PACK) {
        tki_pack dlogits = {};
        if (counts && c < args.vocab) dlogits = tki_soft_gradient(args, stats, slopes, c);
        tki_any_packs::store(args.dlogits, blockIdx.x, c, args.padded, dlogits);
    }
}

void tki_cuda_logit_stats(tki_device *device, const tki_soft_loss_args *args) {
    tki_launch(device, tki_logit_stats_kernel, {"logit_stats", args->rows, dim3(TKI_BLOCK), 0}, *args);
}

void tki_cuda_soft_loss(tki_device *device, const tki_soft_loss_args *args) {
    tki_launch(device, tki_soft_loss_kernel, {"soft_loss", args->rows, dim3(TKI_BLOCK), 0}, *args);
}
