/* Cross-entropy, with its gradient in the same pass, while a row of logits is in the cache. */

/* The largest of a row's logits, in every lane. Two chains hide part of the time that one maximum takes. */
TKV_INLINE tkv_float TKV(largest_logit)(tki_view row, int64_t vocab) {
    tkv_float even = tkv_all(-FLT_MAX);
    tkv_float odd = even;
    int64_t i = 0;
    for (; i + 2 * (int64_t)TKV_LANES <= vocab; i += 2 * (int64_t)TKV_LANES) {
        even = tkv_max(even, tkv_get_whole(row.type, row.data, i));
        odd = tkv_max(odd, tkv_get_whole(row.type, row.data, i + TKV_LANES));
    }
    for (; i < vocab; i += TKV_LANES) even = tkv_max(even, tkv_keep_first(tkv_get(row, i, vocab), vocab - i, -FLT_MAX));
    return tkv_max_lanes(tkv_max(even, odd));
}

/* The sum of exp(logit - largest) from column `first` to before `end`. They are kept in `exponentials`, if given. */
TKV_INLINE float TKV(sum_exponentials)(tki_view row, int64_t first, int64_t end, tkv_float largest,
                                       float *exponentials) {
    tkv_float sum = tkv_all(0);
    int64_t i = first;
    for (; i + TKV_LANES <= end; i += TKV_LANES) {
        const tkv_float exponential = tkv_exp(tkv_get_whole(row.type, row.data, i) - largest);
        if (exponentials) tkv_store(exponentials + i, exponential);
        sum += exponential;
    }
    if (i < end) {
        const tkv_float exponential = tkv_keep_first(tkv_exp(tkv_get(row, i, end) - largest), end - i, 0);
        if (exponentials) tkv_store(exponentials + i, exponential);
        sum += exponential;
    }
    return tkv_sum_lanes(sum);
}

/* The body of softmax_stats, where the row's type is a constant. */
TKV_INLINE tki_softmax_stats TKV(softmax_stats_as)(tki_view row, int64_t vocab, int64_t target, float *exponentials) {
    const tkv_float largest = TKV(largest_logit)(row, vocab);
    double sum = 0; /* fp32 alone would lose the small terms of a long row */
    for (int64_t first = 0; first < vocab; first += TKI_FP32_SUM_TERMS)
        sum += TKV(sum_exponentials)(row, first, tki_min(vocab, first + TKI_FP32_SUM_TERMS), largest, exponentials);

    const tkv_float at_target = target >= 0 && target < vocab ? tkv_get(row, target, target + 1) : tkv_all(0);
    tki_softmax_stats stats;
    stats.top = largest[0];
    stats.sum = (float)sum;
    stats.at_target = at_target[0];
    return stats;
}

/* The softmax statistics of a row of logits. If `exponentials` is not NULL, it receives exp(logit - the largest). */
TKV_FUNCTION tki_softmax_stats TKV(softmax_stats)(tki_view row, int64_t vocab, int64_t target, float *exponentials) {
    if (row.type == TK_F32) return TKV(softmax_stats_as)(tki_view_of(row.data, TK_F32, 0), vocab, target, exponentials);
    if (row.type == TK_F16) return TKV(softmax_stats_as)(tki_view_of(row.data, TK_F16, 0), vocab, target, exponentials);
    return TKV(softmax_stats_as)(tki_view_of(row.data, TK_BF16, 0), vocab, target, exponentials);
}

/* row[from : to] = 0 */
TKV_INLINE void TKV(zero_columns)(tki_view row, int64_t from, int64_t to) {
    if (from < to) memset(tki_view_at(row, 0, from).data, 0, (size_t)((to - from) * tki_type_size(row.type)));
}

/* Overwrites a row of logits with weight (softmax - one-hot of the target), and its padding with zeros. The target may
 * be outside this rank's columns. If `exponentials` is NULL, they are computed again. */
TKV_INLINE void TKV(logits_gradient)(const tki_cross_entropy_args *args, tki_view row, int64_t target,
                                     tki_softmax_stats stats, float weight, const float *exponentials) {
    const int64_t vocab = args->vocab;
    const int64_t padded = args->padded;
    const float factor = weight / stats.sum;
    const bool has_target = target >= 0 && target < vocab;
    const tkv_float at_target = has_target ? tkv_get(row, target, target + 1) - stats.top : tkv_all(0);
    for (int64_t i = 0; i < vocab; i += TKV_LANES) {
        tkv_float exponential;
        if (exponentials) {
            exponential = tkv_load(exponentials + i);
        } else {
            exponential = tkv_keep_first(tkv_exp(tkv_get(row, i, vocab) - stats.top), vocab - i, 0);
        }
        tkv_put(row, i, padded, exponential * factor);
    }
    if (has_target) tkv_put(row, target, target + 1, (tkv_exp(at_target) / stats.sum - 1.0F) * weight);
    TKV(zero_columns)(row, tki_round_up(vocab, TKV_LANES), padded);
}

/* losses[r] = -log softmax(logits[r, :])[targets[r]], and its gradient in place of the logits. A task is some rows. */
TKV_FUNCTION void TKV(cross_entropy)(const void *job, int64_t task, int thread) {
    const tki_cross_entropy_args *args = (const tki_cross_entropy_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const bool keeps_exponentials = args->vocab < TKI_SCRATCH - TKV_LANES && !args->rank_stats;
    float *exponentials = keeps_exponentials ? tki_job_scratch(job, thread) : NULL;
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const tki_view row = tki_view_at(args->logits, r, 0);
        const bool ignored = args->targets[r] == TK_IGNORE;
        const int64_t target = args->targets[r] - args->first_id;
        tki_softmax_stats stats = TK_ZERO;
        if (!ignored && args->rank_stats) {
            stats = tki_merge_softmax_stats(args, r);
        } else if (!ignored) {
            stats = TKV(softmax_stats)(row, args->vocab, target, exponentials);
        }

        if (args->stats) {
            args->stats[r] = stats;
        } else if (ignored) {
            args->losses[r] = 0;
            if (args->gradient) TKV(zero_columns)(row, 0, args->padded);
        } else {
            const float weight = args->weights ? args->weights[r] : 1;
            args->losses[r] = weight * (logf(stats.sum) - (stats.at_target - stats.top));
            if (args->gradient) TKV(logits_gradient)(args, row, target, stats, weight * args->weight, exponentials);
        }
    }
}
