/* Tiled attention. A block of queries is cut into strips one tile wide, and each strip meets a block of keys at a
 * time. Scores are held as [keys, strip], a query to a lane, so that the softmax needs no sums across lanes.
 * Under a mask, the blocks and the meetings shrink to the stretches of keys that some of their queries see. */

#define TKV_MASKED (-1e30F)

/* One thread's buffers for one block of queries of one head. */
#define tkv_head TKV(head)
typedef struct tkv_head {
    const tki_attention_args *args;
    int64_t sample, head, first_query, queries;
    int64_t size;             /* the head size, rounded up to whole tiles */
    int64_t first_key, keys;  /* the block of keys in k and v */
    int64_t key_from, key_to; /* the keys that concern this task */
    tkv_ahead next_k, next_v;
    float *k, *v;              /* [keys, size] */
    float *q_t, *dy_t, *out_t; /* [strips, size + tile rows, strip]; out_t gathers y forward and dq backward */
    float *q, *dy;             /* [queries, size] */
    float *p, *ds;             /* [keys, strip] */
    float *shift, *total;      /* [queries]: the running maximum and sum; backward, the log of the sum and dy . y */
    float *key_low, *key_high; /* [queries]: the bits of each query's dropout key */
} tkv_head;

/* A stretch of keys that a strip sees in the current block. */
#define tkv_meeting TKV(meeting)
typedef struct tkv_meeting {
    int64_t query, lane; /* the strip's first query, in the sample and in the block */
    int64_t key, keys;
    int64_t offset; /* of the strip in q_t, dy_t and out_t */
} tkv_meeting;

TKV_INLINE int64_t TKV(strip_offset)(const tkv_head *h, int64_t lane) { return lane * (h->size + TKV_STRIP_ROWS); }

TKV_INLINE tki_view TKV(query_rows)(const tkv_head *h, tki_view view, int64_t lane) {
    return tki_view_at(view, h->sample * h->args->length + h->first_query + lane, h->head * h->args->head_size);
}

TKV_INLINE int64_t TKV(keys_begin)(const tkv_head *h, int64_t query) { return tki_max(0, query - h->args->window + 1); }
TKV_INLINE int64_t TKV(keys_end)(const tkv_head *h, int64_t queries_end) {
    return h->args->causal ? tki_min(queries_end, h->args->length) : h->args->length;
}

TKV_FUNCTION void TKV(transpose_strips)(const tkv_head *h, float *to, tki_view from) {
    for (int64_t lane = 0; lane < h->queries; lane += TKV_STRIP)
        tkv_transpose(to + TKV(strip_offset)(h, lane), TKV_STRIP, TKV(query_rows)(h, from, lane),
                      tki_min(TKV_STRIP, h->queries - lane), h->args->head_size);
}

TKV_FUNCTION tkv_head TKV(open_queries)(const tki_attention_args *args, float *scratch, int64_t sample_head,
                                        int64_t first_query, int64_t end) {
    tkv_head h = TK_ZERO;
    h.args = args;
    h.sample = sample_head / args->heads;
    h.head = sample_head % args->heads;
    h.first_query = first_query, h.key_to = args->length;
    h.queries = tki_min(TKI_QUERY_BLOCK, tki_min(end, args->length) - first_query);
    h.size = tki_round_up(args->head_size, TKV_STRIP);
    const int64_t keys = TKI_KEY_BLOCK + TKV_STRIP_ROWS, lanes = tki_round_up(h.queries, TKV_STRIP);
    const int64_t strips = TKV(strip_offset)(&h, lanes);
    h.shift = scratch, h.total = h.shift + lanes, h.key_low = h.total + lanes, h.key_high = h.key_low + lanes;
    h.p = h.key_high + lanes, h.ds = h.p + keys * TKV_STRIP;
    h.k = h.ds + keys * TKV_STRIP, h.v = h.k + keys * h.size;
    h.out_t = h.v + keys * h.size, h.q_t = h.out_t + strips, h.dy_t = h.q_t + strips;
    h.q = h.dy_t + strips, h.dy = h.q + lanes * h.size;
    memset(h.out_t, 0, (size_t)strips * sizeof(float));
    TKV(transpose_strips)(&h, h.q_t, args->q);
    for (int64_t i = 0; args->dropout.threshold && i < h.queries; i++) {
        uint64_t key = tki_dropout_query_key(&args->dropout, h.sample, h.head, first_query + i);
        uint32_t halves[2] = {(uint32_t)key, (uint32_t)(key >> 32)};
        memcpy(h.key_low + i, &halves[0], sizeof(float));
        memcpy(h.key_high + i, &halves[1], sizeof(float));
    }
    return h;
}

/* The first stretch of keys, from `from` to before `to`, that some of the queries in a run of lanes see. */
TKV_INLINE tki_stretch TKV(keys_seen)(const tkv_head *h, int64_t lane, int64_t lanes, int64_t from, int64_t to) {
    const int64_t first = h->first_query + lane, end = h->first_query + tki_min(lane + lanes, h->queries);
    return tki_next_met(&h->args->mask.by_query, h->head, tki_stretch_of(first, end),
                        tki_stretch_of(tki_max(from, TKV(keys_begin)(h, first)), tki_min(to, TKV(keys_end)(h, end))));
}

/* Moves on to the next block of keys that these queries see. Returns false after the last. */
TKV_FUNCTION bool TKV(next_keys)(tkv_head *h) {
    const tki_attention_args *args = h->args;
    tki_stretch seen = TKV(keys_seen)(h, 0, h->queries, tki_max(h->key_from, h->first_key + h->keys), h->key_to);
    h->first_key = seen.begin, h->keys = tki_min(TKI_KEY_BLOCK, seen.end - seen.begin);
    if (h->keys <= 0) return false;
    int64_t row = h->sample * args->length + h->first_key;
    int64_t column = h->head / (args->heads / args->kv_heads) * args->head_size;
    tkv_unpack(h->k, h->size, tki_view_at(args->k, row, column), h->keys, args->head_size, 0);
    tkv_unpack(h->v, h->size, tki_view_at(args->v, row, column), h->keys, args->head_size, 0);
    seen = TKV(keys_seen)(h, 0, h->queries, h->first_key + h->keys, h->key_to), row += seen.begin - h->first_key;
    const int64_t more = tki_min(TKI_KEY_BLOCK, seen.end - seen.begin), turns = tki_ceil_div(h->queries, TKV_STRIP);
    h->next_k = tkv_look_ahead(args->k, row, column, more, args->head_size, turns);
    h->next_v = tkv_look_ahead(args->v, row, column, more, args->head_size, turns);
    return true;
}

/* Moves on to the next meeting in the current block, from one of all zeros. Returns false after the last. */
TKV_INLINE bool TKV(meet)(const tkv_head *h, tkv_meeting *m) {
    for (; m->lane < h->queries; m->lane += TKV_STRIP, m->key = m->keys = 0) {
        const tki_stretch seen =
            TKV(keys_seen)(h, m->lane, TKV_STRIP, tki_max(h->first_key, m->key + m->keys), h->first_key + h->keys);
        m->query = h->first_query + m->lane, m->offset = TKV(strip_offset)(h, m->lane);
        m->key = seen.begin, m->keys = seen.end - seen.begin;
        if (m->keys > 0) return true;
    }
    return false;
}

/* scores[keys, strip] = by_key[keys, size] strips_t[size, strip] */
TKV_FUNCTION void TKV(scores)(const tkv_head *h, tkv_meeting m, float *scores, const float *by_key,
                              const float *strips_t) {
    const tkv_operands tile = {h->args->head_size, h->size, 1, TKV_STRIP, TKV_STRIP, false};
    for (int64_t j = 0; j < m.keys; j += TKV_STRIP_ROWS)
        tkv_strip_tile(&tile, by_key + (m.key - h->first_key + j) * h->size, strips_t + m.offset,
                       scores + j * TKV_STRIP);
}

/* Where a strip has queries of several of the mask's blocks, hides from each the keys that only the others see. */
TKV_FUNCTION void TKV(hide_blocks)(const tkv_head *h, tkv_meeting m) {
    const tki_mask_side *mask = &h->args->mask.by_query;
    const int64_t lanes = tki_min(TKV_STRIP, h->queries - m.lane);
    for (int64_t lane = 0, end; lane < lanes; lane = end) {
        end = lane + mask->block.value - tki_remainder(mask->first_own + (uint32_t)(m.query + lane), mask->block);
        if (lane == 0 && end >= lanes) return;
        for (int64_t j = 0; j < m.keys; j++) {
            if (tki_meets(mask, h->head, m.query + lane, m.key + j)) continue;
            for (int64_t i = lane; i < tki_min(end, lanes); i++) h->p[j * TKV_STRIP + i] = TKV_MASKED;
        }
    }
}

/* p = q . k where the query sees the key, and TKV_MASKED elsewhere. */
TKV_FUNCTION void TKV(masked_scores)(const tkv_head *h, tkv_meeting m) {
    TKV(scores)(h, m, h->p, h->k, h->q_t);
    if (h->args->mask.by_query.bits) TKV(hide_blocks)(h, m);
    const int64_t window = h->args->window, nearest = h->args->causal ? 0 : -h->args->length;
    for (int64_t j = 0; j < m.keys; j++) {
        int64_t back = m.query - (m.key + j); /* how far the key lies behind the strip's first query */
        if (back >= nearest && back + TKV_STRIP <= window) continue;
        for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
            tkv_int distance = tkv_count_from(back + i);
            tkv_int seen = (distance >= (int32_t)nearest) & (distance < (int32_t)window);
            float *score = h->p + j * TKV_STRIP + i;
            tkv_store(score, tkv_select(seen, tkv_load(score), tkv_all(TKV_MASKED)));
        }
    }
}

/* out_t[size, strip] += by_key[keys, size]^T weights[keys, strip] */
TKV_FUNCTION void TKV(gather_by_query)(const tkv_head *h, tkv_meeting m, const float *by_key, const float *weights) {
    const tkv_operands tile = {m.keys, 1, h->size, TKV_STRIP, TKV_STRIP, true};
    for (int64_t c = 0; c < h->args->head_size; c += TKV_STRIP_ROWS)
        tkv_strip_tile(&tile, by_key + (m.key - h->first_key) * h->size + c, weights,
                       h->out_t + m.offset + c * TKV_STRIP);
}

/* sheet[keys, size] += weights[keys, strip] by_query[strip, size] */
TKV_FUNCTION void TKV(gather_by_key)(const tkv_head *h, tkv_meeting m, float *sheet, float *weights,
                                     const float *by_query) {
    const tkv_operands tile = {tki_min(TKV_STRIP, h->queries - m.lane), TKV_STRIP, 1, h->size, h->size, true};
    memset(weights + m.keys * TKV_STRIP, 0,
           (size_t)((tki_round_up(m.keys, TKV_STRIP_ROWS) - m.keys) * TKV_STRIP) * sizeof(float));
    for (int64_t j = 0; j < m.keys; j += TKV_STRIP_ROWS)
        for (int64_t c = 0; c < h->size; c += TKV_STRIP)
            tkv_strip_tile(&tile, weights + j * TKV_STRIP, by_query + m.lane * h->size + c,
                           sheet + (m.key - h->key_from + j) * h->size + c);
}

TKV_INLINE tkv_float TKV(score_dropout)(const tkv_head *h, int64_t lane, int64_t key) {
    return tkv_dropout((tkv_bits)tkv_load(h->key_low + lane) + (uint32_t)key, (tkv_bits)tkv_load(h->key_high + lane),
                       h->args->dropout.threshold, h->args->dropout.scale);
}

/* out_t[:, lanes] *= factor */
TKV_INLINE void TKV(rescale)(const tkv_head *h, int64_t offset, tkv_float factor) {
    float *out = h->out_t + offset;
    for (int64_t c = h->args->head_size; c > 0; c--, out += TKV_STRIP) tkv_store(out, tkv_load(out) * factor);
}

/* Writes one head of a position to an output and to its sums, either of which may be absent. */
TKV_INLINE void TKV(emit_head)(const tki_attention_args *args, const tki_view *to, const tki_view *sums, int64_t sample,
                               int64_t head, int64_t position, const float *from) {
    const int64_t size = args->head_size;
    if (to->data) tkv_emit(tki_view_at(*to, sample * args->length + position, head * size), from, size);
    if (!sums || !sums->data) return;
    tki_view sum = tki_view_at(*sums, tki_sums_row(args, sample, position), head * size);
    sum.accumulate = position % TKI_SUMMED_POSITIONS;
    tkv_emit(sum, from, size);
}

/* Writes out_t to the rows of its queries. */
TKV_FUNCTION void TKV(emit_queries)(const tkv_head *h, tki_view to, const tki_view *sums) {
    for (int64_t lane = 0; lane < h->queries; lane += TKV_STRIP) {
        tki_view strip = tki_view_of(h->out_t + TKV(strip_offset)(h, lane), TK_F32, TKV_STRIP);
        tkv_transpose(h->k, h->size, strip, h->args->head_size, TKV_STRIP);
        for (int64_t i = 0; i < tki_min(TKV_STRIP, h->queries - lane); i++)
            TKV(emit_head)(h->args, &to, sums, h->sample, h->head, h->first_query + lane + i, h->k + i * h->size);
    }
}

/* The online softmax: p = exp(scale p - new maximum), and all that was summed so far shrinks to that maximum. */
TKV_FUNCTION void TKV(softmax_step)(const tkv_head *h, tkv_meeting m) {
    const tkv_float scale = tkv_all(h->args->scale);
    const bool dropout = h->args->dropout.threshold;
    for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
        float *p = h->p + i;
        tkv_float before = tkv_load(h->shift + m.lane + i), top = before, sum = tkv_all(0);
        for (int64_t j = 0; j < m.keys; j++) top = tkv_max(top, tkv_load(p + j * TKV_STRIP));
        for (int64_t j = 0; j < m.keys; j++) {
            tkv_float weight = tkv_exp((tkv_load(p + j * TKV_STRIP) - top) * scale);
            sum += weight;
            tkv_store(p + j * TKV_STRIP, dropout ? weight * TKV(score_dropout)(h, m.lane + i, m.key + j) : weight);
        }
        tkv_float shrink = tkv_exp((before - top) * scale);
        tkv_store(h->shift + m.lane + i, top);
        tkv_store(h->total + m.lane + i, tkv_fma(tkv_load(h->total + m.lane + i), shrink, sum));
        TKV(rescale)(h, m.offset + i, shrink);
    }
}

/* A task is one block of queries of one head, the blocks with the most keys first. */
TKV_FUNCTION void TKV(attention)(const void *job, int64_t task, int thread) {
    const tki_attention_args *args = (const tki_attention_args *)tki_job_args(job);
    const int64_t blocks = tki_ceil_div(args->length, TKI_QUERY_BLOCK), sample_head = task / blocks;
    tkv_head h = TKV(open_queries)(args, tki_job_scratch(job, thread), sample_head,
                                   (blocks - 1 - task % blocks) * TKI_QUERY_BLOCK, args->length);
    for (int64_t i = 0; i < tki_round_up(h.queries, TKV_STRIP); i++) h.shift[i] = TKV_MASKED / 2, h.total[i] = 0;
    while (TKV(next_keys)(&h)) {
        for (tkv_meeting m = TK_ZERO; TKV(meet)(&h, &m);) {
            tkv_prefetch(&h.next_k, false);
            TKV(masked_scores)(&h, m);
            tkv_prefetch(&h.next_v, false);
            TKV(softmax_step)(&h, m);
            TKV(gather_by_query)(&h, m, h.v, h.p);
        }
    }
    for (int64_t i = 0; i < h.queries; i += TKV_LANES) {
        const tkv_float total = tkv_load(h.total + i), inverse = tkv_select(total == 0, total, 1.0F / total);
        TKV(rescale)(&h, TKV(strip_offset)(&h, i - i % TKV_STRIP) + i % TKV_STRIP, inverse);
    }
    TKV(emit_queries)(&h, args->y, NULL);
    float *log_sums = args->log_sums + sample_head * args->length + h.first_query;
    for (int64_t i = 0; i < h.queries; i++)
        log_sums[i] = h.total[i] == 0 ? TKI_LOG_OF_NOTHING : h.shift[i] * args->scale + logf(h.total[i]);
}

/* From the scores p and ds = dy . v: p = dropout(softmax), and ds = scale softmax (dropout(ds) - dy . y). */
TKV_FUNCTION void TKV(softmax_backward)(const tkv_head *h, tkv_meeting m) {
    const tkv_float scale = tkv_all(h->args->scale);
    const bool dropout = h->args->dropout.threshold;
    for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
        const tkv_float shift = -tkv_load(h->shift + m.lane + i), dy_y = tkv_load(h->total + m.lane + i);
        float *p = h->p + i, *ds = h->ds + i;
        for (int64_t j = 0; j < m.keys; j++, p += TKV_STRIP, ds += TKV_STRIP) {
            tkv_float weight = tkv_exp(tkv_fma(tkv_load(p), scale, shift));
            tkv_float kept = dropout ? weight * TKV(score_dropout)(h, m.lane + i, m.key + j) : weight;
            tkv_store(p, kept);
            tkv_store(ds, tkv_fma(kept, tkv_load(ds), -weight * dy_y) * scale);
        }
    }
}

/* Writes dq for one block of queries if it is present. Adds their share to the sheets dk and dv, if there are any. */
TKV_FUNCTION void TKV(queries_backward)(tkv_head *h, tki_view dq, float *dk, float *dv) {
    const tki_attention_args *args = h->args;
    TKV(transpose_strips)(h, h->dy_t, args->dy);
    tkv_unpack(h->q, h->size, TKV(query_rows)(h, args->q, 0), h->queries, args->head_size, h->size);
    tkv_unpack(h->dy, h->size, TKV(query_rows)(h, args->dy, 0), h->queries, args->head_size, h->size);
    for (int64_t i = 0; i < h->queries; i++) {
        tki_view y = TKV(query_rows)(h, args->y, i);
        tkv_float dot = tkv_all(0);
        for (int64_t c = 0; c < args->head_size; c += TKV_LANES)
            dot = tkv_fma(tkv_get(y, c, args->head_size), tkv_load(h->dy + i * h->size + c), dot);
        h->total[i] = tkv_total(dot);
        h->shift[i] = args->log_sums[(h->sample * args->heads + h->head) * args->length + h->first_query + i];
        if (h->shift[i] <= TKI_LOG_OF_NOTHING) h->shift[i] = 0; /* or it would cancel TKV_MASKED */
    }
    while (TKV(next_keys)(h)) {
        for (tkv_meeting m = TK_ZERO; TKV(meet)(h, &m);) {
            tkv_prefetch(&h->next_k, false);
            TKV(masked_scores)(h, m);
            tkv_prefetch(&h->next_v, false);
            TKV(scores)(h, m, h->ds, h->v, h->dy_t);
            TKV(softmax_backward)(h, m);
            if (dv) TKV(gather_by_key)(h, m, dv, h->p, h->dy);
            if (dk) TKV(gather_by_key)(h, m, dk, h->ds, h->q);
            if (dq.data) TKV(gather_by_query)(h, m, h->k, h->ds);
        }
    }
    if (dq.data) TKV(emit_queries)(h, dq, &args->dq_sums);
}

/* Some keys of one head of keys and values, with all the queries that see them. `dk` has room for two sheets. */
TKV_FUNCTION void TKV(keys_backward)(const tki_attention_args *args, float *scratch, tki_share keys, tki_view dq,
                                     float *dk, int64_t sheet) {
    const int64_t group = args->heads / args->kv_heads, size = tki_round_up(args->head_size, TKV_STRIP);
    const tki_stretch own = tki_stretch_of(keys.column, keys.column + keys.columns);
    const int64_t end = tki_min(args->length, own.end + args->window);
    float *dv = dk + sheet;
    memset(dk, 0, (size_t)(2 * sheet) * sizeof *dk);
    for (int64_t sample_head = keys.row * group; sample_head < (keys.row + 1) * group; sample_head++) {
        for (int64_t query = args->causal ? own.begin : 0; query < end;) {
            tki_stretch seeing = tki_stretch_of(query, end); /* a dq is written even if it is 0 */
            if (!dq.data) seeing = tki_next_met(&args->mask.by_key, sample_head % args->heads, own, seeing);
            if (seeing.begin == end) break;
            tkv_head h = TKV(open_queries)(args, scratch, sample_head, seeing.begin - seeing.begin % TKV_STRIP,
                                           tki_round_up(seeing.end, TKV_STRIP));
            h.key_from = own.begin, h.key_to = own.end, query = h.first_query + h.queries;
            TKV(queries_backward)(&h, dq, dk, dv);
        }
    }
    const int64_t sample = keys.row / args->kv_heads, head = keys.row % args->kv_heads;
    for (int64_t j = 0; j < keys.columns; j++) {
        TKV(emit_head)(args, &args->dk, &args->dk_sums, sample, head, own.begin + j, dk + j * size);
        TKV(emit_head)(args, &args->dv, &args->dv_sums, sample, head, own.begin + j, dv + j * size);
    }
}

/* A task is one whole head of keys and values. */
TKV_FUNCTION void TKV(attention_backward)(const void *job, int64_t task, int thread) {
    const tki_attention_args *args = (const tki_attention_args *)tki_job_args(job);
    const int64_t sheet = tki_attention_sheet(args);
    TKV(keys_backward)
    (args, tki_job_scratch(job, thread), tki_job_share(job, task), args->dq, args->workspace + 2 * task * sheet, sheet);
}

/* Or one block of queries, for dq alone, */
TKV_FUNCTION void TKV(attention_dq)(const void *job, int64_t task, int thread) {
    const tki_attention_args *args = (const tki_attention_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    tkv_head h = TKV(open_queries)(args, tki_job_scratch(job, thread), part.row, part.column, args->length);
    TKV(queries_backward)(&h, args->dq, NULL, NULL);
}

/* and then one block of keys, whose sheets lie at the end of the scratch memory. */
TKV_FUNCTION void TKV(attention_dkv)(const void *job, int64_t task, int thread) {
    const tki_attention_args *args = (const tki_attention_args *)tki_job_args(job);
    const int64_t sheet = (TKI_KEY_BLOCK + TKV_STRIP_ROWS) * tki_round_up(args->head_size, TKV_STRIP);
    float *scratch = tki_job_scratch(job, thread);
    TKV(keys_backward)
    (args, scratch, tki_job_share(job, task), tki_view_of(NULL, TK_F32, 0), scratch + TKI_SCRATCH - 2 * sheet, sheet);
}
