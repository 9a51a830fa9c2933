/* Attention for one new query over a KV cache, as in generation. One query has only one row of scores, so that row is
 * stored, and the three steps are plain loops: scores, softmax, and the weighted sum of the values. */

/* Steps keys->begin to the next key that the query sees. `keys` starts as all zeros. Returns false if none is left. */
TKV_INLINE bool TKV(next_key)(const tki_decode_query *query, int64_t head, tki_range *keys) {
    keys->begin++;
    if (keys->begin >= keys->end) {
        const tki_range the_query = tki_range_of(0, 1);
        *keys = tki_next_allowed(&query->mask, head, the_query, tki_range_of(keys->end, query->keys));
    }
    return keys->begin < keys->end;
}

/* scores[count] = exp(scores - largest). Returns their sum. */
TKV_INLINE float TKV(exponentiate)(float *scores, int64_t count, float largest) {
    const tki_view row = tki_view_of(scores, TK_F32, 0);
    tkv_float sum = tkv_all(0);
    for (int64_t j = 0; j < count; j += TKV_LANES) {
        const tkv_float weight = tkv_keep_first(tkv_exp(tkv_get(row, j, count) - largest), count - j, 0);
        tkv_put(row, j, count, weight);
        sum += weight;
    }
    return tkv_sum_lanes(sum);
}

/* y[head, :] = softmax(scale q[head, :] k^T) v. A task is one head of one sequence. */
TKV_FUNCTION void TKV(decode)(const void *job, int64_t task, int thread) {
    const tki_decode_args *args = (const tki_decode_args *)tki_job_args(job);
    const int64_t size = args->head_size;
    const int64_t head = task % args->heads;
    const tki_decode_query query = tki_decode_query_of(args, task / args->heads, head);
    float *q = tki_job_scratch(job, thread);
    float *y = q + TKI_MAX_HEAD_SIZE;
    float *scores = query.scores; /* of the visible keys only, with no gaps */
    tkv_read_row(q, query.q, size);

    float largest = -FLT_MAX;
    int64_t visible = 0;
    for (tki_range keys = TK_ZERO; TKV(next_key)(&query, head, &keys); visible++) {
        const tki_view k = tki_view_at(query.k, keys.begin, 0);
        tkv_float dot = tkv_all(0);
        for (int64_t c = 0; c < size; c += TKV_LANES) dot = tkv_fma(tkv_load(q + c), tkv_get(k, c, size), dot);
        scores[visible] = tkv_sum_lanes(dot) * args->scale;
        largest = scores[visible] > largest ? scores[visible] : largest;
    }

    const float inverse_sum = 1 / TKV(exponentiate)(scores, visible, largest);

    memset(y, 0, TKI_MAX_HEAD_SIZE * sizeof *y);
    const float *weight = scores;
    for (tki_range keys = TK_ZERO; TKV(next_key)(&query, head, &keys); weight++) {
        const tki_view v = tki_view_at(query.v, keys.begin, 0);
        for (int64_t c = 0; c < size; c += TKV_LANES)
            tkv_store(y + c, tkv_fma(tkv_all(*weight * inverse_sum), tkv_get(v, c, size), tkv_load(y + c)));
    }
    tkv_write_row(query.y, y, size);
}
