/* Surveys a row of logits. With `exponentials`, it keeps there the terms of the sum. */
TKV_FUNCTION tki_survey TKV(survey)(tki_view row, int64_t vocab, int64_t target, float *exponentials) {
    tkv_float top = tkv_all(-FLT_MAX), sum = tkv_all(0);
    double earlier = 0; /* fp32 alone would lose the small terms of a long row */
    for (int64_t i = 0; i < vocab; i += TKV_LANES)
        top = tkv_max(top, tkv_first(tkv_get(row, i, vocab), vocab - i, -FLT_MAX));
    for (int span = 1; span < TKV_LANES; span *= 2) top = tkv_max(tkv_zip_low(top, top), tkv_zip_high(top, top));
    for (int64_t i = 0; i < vocab; i += TKV_LANES) {
        tkv_float exponential = tkv_first(tkv_exp(tkv_get(row, i, vocab) - top), vocab - i, 0);
        if (exponentials) tkv_store(exponentials + i, exponential);
        sum += exponential;
        if ((i + TKV_LANES) % 4096 == 0) earlier += tkv_total(sum), sum = tkv_all(0);
    }
    const tkv_float at_target = target >= 0 && target < vocab ? tkv_get(row, target, target + 1) : tkv_all(0);
    const tki_survey survey = {top[0], (float)(earlier + tkv_total(sum)), at_target[0]};
    return survey;
}

/* Cross-entropy, and its gradient weight (softmax - one-hot) in place of the logits. A task is some rows. */
TKV_FUNCTION void TKV(cross_entropy)(const void *job, int64_t task, int thread) {
    const tki_cross_entropy_args *args = (const tki_cross_entropy_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t vocab = args->vocab, padded = args->padded;
    /* The exponentials are computed twice if they do not fit. */
    float *kept = vocab < TKI_SCRATCH - TKV_LANES && !args->surveys ? tki_job_scratch(job, thread) : NULL;
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const tki_view row = tki_view_at(args->logits, r, 0);
        const bool counts = args->targets[r] != TK_IGNORE;
        const int64_t target = args->targets[r] - args->first_id;
        tki_survey all = TK_ZERO;
        if (counts) all = args->surveys ? tki_merge_surveys(args, r) : TKV(survey)(row, vocab, target, kept);
        if (args->survey) {
            args->survey[r] = all;
            continue;
        }
        args->losses[r] = counts ? logf(all.sum) - (all.at_target - all.top) : 0;
        if (!args->gradient) continue;
        const float factor = counts ? args->weight / all.sum : 0;
        const bool has_target = counts && target >= 0 && target < vocab;
        const tkv_float at_target = has_target ? tkv_get(row, target, target + 1) - all.top : tkv_all(0);
        int64_t done = 0;
        for (; counts && done < vocab; done += TKV_LANES) {
            tkv_float exponential =
                kept ? tkv_load(kept + done) : tkv_first(tkv_exp(tkv_get(row, done, vocab) - all.top), vocab - done, 0);
            tkv_put(row, done, padded, exponential * factor);
        }
        if (has_target) tkv_put(row, target, target + 1, (tkv_exp(at_target) / all.sum - 1.0F) * args->weight);
        if (done < padded)
            memset(tki_view_at(row, 0, done).data, 0, (size_t)((padded - done) * tki_type_size(row.type)));
    }
}
