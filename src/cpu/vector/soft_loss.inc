/* The head's loss with its options. device/soft_loss.h has the formulas and their letters. A task is some rows. */

/* A vector of logits from column i on, after the cap. */
TKV_INLINE tkv_float TKV(capped_logits)(tki_view row, int64_t i, int64_t count, float cap) {
    const tkv_float x = tkv_get(row, i, count);
    if (cap == 0) return x;
    const tkv_float decay = tkv_exp(tkv_max(x, -x) * (-2 / cap));
    const tkv_float size = (1.0F - decay) / (1.0F + decay) * cap; /* cap tanh(|x| / cap) */
    return tkv_select(x < 0, -size, size);
}

TKV_INLINE float TKV(largest_capped)(tki_view row, int64_t count, float cap) {
    tkv_float top = tkv_all(-FLT_MAX);
    for (int64_t i = 0; i < count; i += TKV_LANES)
        top = tkv_max(top, tkv_keep_first(TKV(capped_logits)(row, i, count, cap), count - i, -FLT_MAX));
    return tkv_max_lanes(top)[0];
}

/* The sums of a row so far. fp32 alone would lose the small terms of a long one. */
typedef struct TKV(logit_sums) {
    double sum, total, warm_sum, teacher_sum, gap;
} TKV(logit_sums);

/* Adds the columns from `first` to before `end` of row r, whose tops are known. */
TKV_INLINE void TKV(add_logits)(const tki_soft_loss_args *args, int64_t r, tki_range columns,
                                const tki_logit_stats *tops, TKV(logit_sums) * sums) {
    const tki_view logits = tki_view_at(args->logits, r, 0);
    const tki_view teacher = tki_view_at(args->teacher, r, 0);
    const float cooling = 1 / args->loss.temperature;
    const int64_t end = columns.end;
    tkv_float sum = tkv_all(0), total = sum, warm_sum = sum, teacher_sum = sum, gap = sum;
    for (int64_t i = columns.begin; i < end; i += TKV_LANES) {
        const tkv_float z = TKV(capped_logits)(logits, i, end, args->loss.cap);
        sum += tkv_keep_first(tkv_exp(z - tops->top), end - i, 0);
        total += tkv_keep_first(z, end - i, 0);
        if (!teacher.data) continue;
        const tkv_float u = TKV(capped_logits)(teacher, i, end, args->loss.teacher_cap);
        const tkv_float share = tkv_keep_first(tkv_exp((u - tops->teacher_top) * cooling), end - i, 0);
        warm_sum += tkv_keep_first(tkv_exp((z - tops->top) * cooling), end - i, 0);
        teacher_sum += share;
        gap += tkv_select(share == 0, share, share * (u - z) * cooling); /* u may be -infinity */
    }
    sums->sum += tkv_sum_lanes(sum);
    sums->total += tkv_sum_lanes(total);
    sums->warm_sum += tkv_sum_lanes(warm_sum);
    sums->teacher_sum += tkv_sum_lanes(teacher_sum);
    sums->gap += tkv_sum_lanes(gap);
}

TKV_INLINE tki_logit_stats TKV(stats_of_row)(const tki_soft_loss_args *args, int64_t r) {
    const tki_view logits = tki_view_at(args->logits, r, 0);
    const int64_t target = args->targets[r] - args->first_id;
    tki_logit_stats stats = TK_ZERO;
    stats.top = TKV(largest_capped)(logits, args->vocab, args->loss.cap);
    if (args->teacher.data)
        stats.teacher_top = TKV(largest_capped)(tki_view_at(args->teacher, r, 0), args->vocab, args->loss.teacher_cap);
    if (target >= 0 && target < args->vocab)
        stats.at_target = TKV(capped_logits)(logits, target, target + 1, args->loss.cap)[0];

    TKV(logit_sums) sums = TK_ZERO;
    for (int64_t first = 0; first < args->vocab; first += TKI_FP32_SUM_TERMS)
        TKV(add_logits)(args, r, tki_range_of(first, tki_min(args->vocab, first + TKI_FP32_SUM_TERMS)), &stats, &sums);
    stats.sum = (float)sums.sum;
    stats.total = (float)sums.total;
    stats.warm_sum = (float)sums.warm_sum;
    stats.teacher_sum = (float)sums.teacher_sum;
    stats.gap = (float)sums.gap;
    return stats;
}

TKV_FUNCTION void TKV(logit_stats)(const void *job, int64_t task, int thread) {
    const tki_soft_loss_args *args = (const tki_soft_loss_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const tki_logit_stats zeros = TK_ZERO;
    (void)thread;
    for (int64_t r = part.row; r < part.row + part.rows; r++)
        args->stats[args->rank * args->rows + r] = args->targets[r] == TK_IGNORE ? zeros : TKV(stats_of_row)(args, r);
}

/* dlogits[r, :vocab] = dz (1 - (z / cap)^2) */
TKV_INLINE void TKV(soft_gradient)(const tki_soft_loss_args *args, int64_t r, const tki_logit_stats *stats,
                                   float weight) {
    const tki_view logits = tki_view_at(args->logits, r, 0);
    const tki_view teacher = tki_view_at(args->teacher, r, 0);
    const tki_view dlogits = tki_view_at(args->dlogits, r, 0);
    const tki_soft_slopes slopes = tki_soft_slopes_of(&args->loss, stats, weight);
    const float cooling = 1 / args->loss.temperature;
    const float inverse_cap = args->loss.cap > 0 ? 1 / args->loss.cap : 0;
    const int32_t target = (int32_t)(args->targets[r] - args->first_id);
    for (int64_t i = 0; i < args->vocab; i += TKV_LANES) {
        const tkv_float z = TKV(capped_logits)(logits, i, args->vocab, args->loss.cap);
        tkv_float dz = tkv_exp(z - stats->top) * slopes.plain - slopes.even;
        dz = tkv_select(tkv_count_from(i) == target, dz - slopes.hot, dz);
        if (teacher.data) {
            const tkv_float u = TKV(capped_logits)(teacher, i, args->vocab, args->loss.teacher_cap);
            dz += tkv_exp((z - stats->top) * cooling) * slopes.warm;
            dz -= tkv_exp((u - stats->teacher_top) * cooling) * slopes.teacher;
        }
        if (inverse_cap > 0) dz *= 1.0F - (z * inverse_cap) * (z * inverse_cap);
        tkv_put(dlogits, i, args->vocab, dz);
    }
}

TKV_FUNCTION void TKV(soft_loss)(const void *job, int64_t task, int thread) {
    const tki_soft_loss_args *args = (const tki_soft_loss_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    (void)thread;
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const bool counts = args->targets[r] != TK_IGNORE;
        const float weight = args->weights ? args->weights[r] : 1;
        const tki_logit_stats stats = tki_merge_logit_stats(&args->loss, args->stats + r, args->ranks, args->rows);
        if (args->losses) args->losses[r] = counts ? weight * tki_soft_loss_of(&args->loss, &stats) : 0;
        if (args->log_probs) args->log_probs[r] = counts ? tki_target_log_prob(&stats) : 0;
        if (!args->dlogits.data) continue;
        if (counts) TKV(soft_gradient)(args, r, &stats, weight * args->weight);
        TKV(zero_columns)(tki_view_at(args->dlogits, r, 0), counts ? args->vocab : 0, args->padded);
    }
}
