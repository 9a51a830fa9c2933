/* What attention's forward and backward passes share: the walk over the matrix of scores, and its masks.
 *
 * That matrix is never stored. It is visited in three levels:
 *     a block of queries    up to TKI_QUERY_BLOCK queries of one head, which are copied to scratch memory once;
 *     a block of keys       up to TKI_KEY_BLOCK keys and values, which are copied once for each block of queries;
 *     a patch               a strip of TKV_STRIP of those queries, by a range of those keys.
 * Blocks of keys and patches shrink to the keys that some of their queries see, so the work that the causal rule, a
 * window or a block mask hides is skipped.
 *
 * A patch's scores are held transposed, as [keys, strip], with one query to a lane. The softmax then runs down the rows
 * and needs no sum across lanes. To match, q, dy and the result are held as transposed strips too.
 *
 * The products are formed in one of two ways, attention_tiles.inc and attention_engine.inc, behind one table. */

#define TKV_STRIP ((int64_t)TKI_SQUARE)
#define TKV_MOST_STRIPS (TKI_QUERY_BLOCK / TKV_STRIP)

/* The score of a key that a query does not see. It is finite, so that differences of scores are never NaN. */
#define TKV_MASKED (-1e30F)

/* A block of queries of one head, the current block of keys, and their buffers in the thread's scratch memory.
 * The shapes are those of attention_tiles.inc. For an engine, k, v, q, dy, q_t and dy_t hold packed squares instead. */
#define tkv_query_block TKV(query_block)
#define tkv_attention_products TKV(attention_products)
typedef struct tkv_query_block {
    const tki_attention_args *args;
    const tki_engine *engine; /* or NULL */
    const struct tkv_attention_products *products;
    bool backward;
    int64_t sample, head;
    int64_t first_query, queries;
    int64_t size;                 /* the head size, rounded up to whole squares */
    int64_t first_key, keys;      /* the current block of keys */
    int64_t keys_begin, keys_end; /* the keys that this task is concerned with */
    tkv_prefetcher next_k, next_v;

    float *k, *v;              /* [keys, size] */
    float *q_t;                /* [strips, size + TKV_STRIP_ROWS, strip]; the extra rows take a tile's overhang */
    float *out_t;              /* likewise. It gathers y in the forward pass, and dq in the backward pass. */
    float *p;                  /* [keys, strip]: a patch's scores, and then its probabilities */
    float *key_low, *key_high; /* [queries]: the halves of each query's dropout key, as bits */

    /* For the forward pass: */
    float *running_max, *running_sum; /* [queries]: of the online softmax */

    /* For the backward pass: */
    float *log_sum, *dy_dot_y; /* [queries], in the memory of the two above */
    float *dy_t;               /* like q_t */
    float *q, *dy;             /* [queries, size] */
    float *ds;                 /* [keys, strip]: the gradient of a patch's probabilities, and then of its scores */
    float *dk, *dv;            /* [keys from keys_begin on, size]: their sums; NULL if the task forms only dq */

    /* For an engine: */
    tki_bf16_pair *packed_weights;                                 /* a patch's p or ds */
    tki_bf16_pair *kept_p, *kept_ds;                               /* those of all the patches of a block of keys */
    bool kept_strips[TKI_KEY_BLOCK / TKI_SQUARE][TKV_MOST_STRIPS]; /* which of their squares have been written */
} tkv_query_block;

#define tkv_patch TKV(patch)
typedef struct tkv_patch {
    int64_t query;     /* the strip's first query, counted in the sample */
    int64_t lane;      /* the same query, counted in the block */
    int64_t key, keys; /* the first key, counted in the sample, and their number */
    int64_t offset;    /* of the strip in q_t, dy_t and out_t */
} tkv_patch;

/* These may overwrite the margins of up to 31 rows that p and ds have before and after a patch. */
typedef struct tkv_attention_products {
    /* These fill the buffers of the block's queries, and those of its current keys. */
    void (*load_queries)(tkv_query_block *block);
    void (*load_keys)(tkv_query_block *block, tki_view k, tki_view v);
    /* scores[keys, strip] = by_key[keys, head size] strips_t[head size, strip]. It forms k . q, and v . dy. */
    void (*dots)(const tkv_query_block *block, tkv_patch patch, float *scores, const float *by_key,
                 const float *strips_t);
    /* out_t[head size, strip] += by_key[keys, head size]^T weights[keys, strip]. It forms y from v, and dq from k. */
    void (*add_to_queries)(const tkv_query_block *block, tkv_patch patch, const float *by_key, float *weights);
    /* dv += p dy, and dk += ds q. If there is a finish_keys, it completes that after the block of keys' last patch. */
    void (*add_to_keys)(tkv_query_block *block, tkv_patch patch);
    void (*finish_keys)(tkv_query_block *block);
} tkv_attention_products;

/* Where the strip that starts with the block's query number `lane` lies in q_t, dy_t and out_t. */
#define tkv_strip_offset TKV(strip_offset)
TKV_INLINE int64_t tkv_strip_offset(const tkv_query_block *block, int64_t lane) {
    return lane * (block->size + TKV_STRIP_ROWS);
}

/* The block's head of a tensor that is shaped like q, from the block's query number `lane` on. */
#define tkv_query_rows TKV(query_rows)
TKV_INLINE tki_view tkv_query_rows(const tkv_query_block *block, tki_view view, int64_t lane) {
    const int64_t row = block->sample * block->args->length + block->first_query + lane;
    return tki_view_at(view, row, block->head * block->args->head_size);
}

TKV_INLINE void TKV(place_buffers)(tkv_query_block *block, float *scratch) {
    const int64_t keys = TKI_KEY_BLOCK + TKV_STRIP_ROWS; /* with room for a tile's overhang */
    const int64_t margin = TKI_SQUARE * TKV_STRIP;       /* an engine's squares reach before and after a patch */
    const int64_t kept_size = TKI_KEY_BLOCK * TKI_QUERY_BLOCK / 2;
    const int64_t lanes = tki_round_up(block->queries, TKV_STRIP);
    const int64_t all_strips = tkv_strip_offset(block, lanes);
    block->running_max = scratch;
    block->running_sum = block->running_max + lanes;
    block->key_low = block->running_sum + lanes;
    block->key_high = block->key_low + lanes;
    block->p = block->key_high + lanes + margin;
    block->ds = block->p + keys * TKV_STRIP + margin;
    block->k = block->ds + keys * TKV_STRIP;
    block->v = block->k + keys * block->size;
    block->out_t = block->v + keys * block->size;
    block->q_t = block->out_t + all_strips;
    block->dy_t = block->q_t + all_strips;
    block->q = block->dy_t + all_strips;
    block->dy = block->q + lanes * block->size;
    block->packed_weights = (tki_bf16_pair *)(block->dy + lanes * block->size);
    block->kept_p = block->packed_weights + TKI_KEY_BLOCK * TKV_STRIP / 2;
    block->kept_ds = block->kept_p + kept_size;
    block->log_sum = block->running_max;
    block->dy_dot_y = block->running_sum;
}

TKV_INLINE void TKV(set_dropout_keys)(const tkv_query_block *block) {
    for (int64_t i = 0; i < block->queries; i++) {
        const int64_t query = block->first_query + i;
        const uint64_t key = tki_dropout_query_key(&block->args->dropout, block->sample, block->head, query);
        const uint32_t low = (uint32_t)key;
        const uint32_t high = (uint32_t)(key >> 32);
        memcpy(block->key_low + i, &low, sizeof low);
        memcpy(block->key_high + i, &high, sizeof high);
    }
}

/* Starts a block with as many of the queries from `first_query` to before `end` as fit, and a result of zeros.
 * `sample_head` is sample x heads + head. `task` has the fields that all of a task's blocks share. */
#define tkv_open_queries TKV(open_queries)
TKV_FUNCTION tkv_query_block tkv_open_queries(const tkv_query_block *task, float *scratch, int64_t sample_head,
                                              int64_t first_query, int64_t end) {
    const tki_attention_args *args = task->args;
    tkv_query_block block = *task;
    block.sample = sample_head / args->heads;
    block.head = sample_head % args->heads;
    block.first_query = first_query;
    block.queries = tki_min(TKI_QUERY_BLOCK, tki_min(end, args->length) - first_query);
    TKV(place_buffers)(&block, scratch);
    const int64_t all_strips = tkv_strip_offset(&block, tki_round_up(block.queries, TKV_STRIP));
    memset(block.out_t, 0, (size_t)all_strips * sizeof(float));
    block.products->load_queries(&block);
    if (args->dropout.threshold) TKV(set_dropout_keys)(&block);
    return block;
}

/* Among the keys from `from` to before `to`, the first unbroken range that some of `lanes` queries see. Those start
 * with the block's query number `lane`. The range is empty if they see none. */
TKV_INLINE tki_range TKV(visible_keys)(const tkv_query_block *block, int64_t lane, int64_t lanes, int64_t from,
                                       int64_t to) {
    const tki_attention_args *args = block->args;
    const int64_t first_query = block->first_query + lane;
    const int64_t queries_end = block->first_query + tki_min(lane + lanes, block->queries);
    const int64_t window_begin = tki_max(0, first_query - args->window + 1);
    const int64_t causal_end = args->causal ? tki_min(queries_end, args->length) : tki_key_count(args);
    const tki_range keys = tki_range_of(tki_max(from, window_begin), tki_min(to, causal_end));
    return tki_next_allowed(&args->mask.by_query, block->head, tki_range_of(first_query, queries_end), keys);
}

/* Loads the next block of keys and values that these queries see, and plans to prefetch the one after it.
 * Returns false if none is left. */
#define tkv_next_keys TKV(next_keys)
TKV_FUNCTION bool tkv_next_keys(tkv_query_block *block) {
    const tki_attention_args *args = block->args;
    const int64_t from = tki_max(block->keys_begin, block->first_key + block->keys);
    const tki_range now = TKV(visible_keys)(block, 0, block->queries, from, block->keys_end);
    block->first_key = now.begin;
    block->keys = tki_min(TKI_KEY_BLOCK, now.end - now.begin);
    if (block->keys <= 0) return false;

    const int64_t kv_head = block->head / (args->heads / args->kv_heads);
    const int64_t column = kv_head * args->head_size;
    const int64_t row = block->sample * args->length + block->first_key;
    block->products->load_keys(block, tki_view_at(args->k, row, column), tki_view_at(args->v, row, column));

    const tki_range next = TKV(visible_keys)(block, 0, block->queries, block->first_key + block->keys, block->keys_end);
    const int64_t next_row = block->sample * args->length + next.begin;
    const int64_t next_keys = tki_min(TKI_KEY_BLOCK, next.end - next.begin);
    const int64_t strips = tki_ceil_div(block->queries, TKV_STRIP);
    block->next_k = tkv_plan_prefetch(args->k, next_row, column, next_keys, args->head_size, strips);
    block->next_v = tkv_plan_prefetch(args->v, next_row, column, next_keys, args->head_size, strips);
    return true;
}

/* Moves on to the next patch in the current block of keys: this strip's next range of keys, or else the first range of
 * a later strip. The patch starts as all zeros. Returns false if none is left. */
#define tkv_next_patch TKV(next_patch)
TKV_INLINE bool tkv_next_patch(const tkv_query_block *block, tkv_patch *patch) {
    for (; patch->lane < block->queries; patch->lane += TKV_STRIP) {
        const int64_t from = tki_max(block->first_key, patch->key + patch->keys);
        const tki_range keys = TKV(visible_keys)(block, patch->lane, TKV_STRIP, from, block->first_key + block->keys);
        patch->query = block->first_query + patch->lane;
        patch->offset = tkv_strip_offset(block, patch->lane);
        patch->key = keys.begin;
        patch->keys = keys.end - keys.begin;
        if (patch->keys > 0) return true;
        patch->key = 0;
        patch->keys = 0;
    }
    return false;
}

/* Where a strip spans several rows of the block mask, hides from each query the keys that only the others see. */
TKV_FUNCTION void TKV(apply_block_mask)(const tkv_query_block *block, tkv_patch patch) {
    const tki_mask_side *mask = &block->args->mask.by_query;
    const int64_t lanes = tki_min(TKV_STRIP, block->queries - patch.lane);
    int64_t lane = 0;
    while (lane < lanes) {
        /* The lanes from `lane` to before `end` share one row of the mask. */
        const int64_t query = patch.query + lane;
        const int64_t end = lane + mask->block.value - tki_remainder(mask->first_own + (uint32_t)query, mask->block);
        if (lane == 0 && end >= lanes) return;
        for (int64_t j = 0; j < patch.keys; j++) {
            if (tki_mask_allows(mask, block->head, query, patch.key + j)) continue;
            for (int64_t i = lane; i < tki_min(end, lanes); i++) block->p[j * TKV_STRIP + i] = TKV_MASKED;
        }
        lane = end;
    }
}

/* p[keys, strip] = k . q where the query sees the key, and TKV_MASKED elsewhere. */
#define tkv_masked_scores TKV(masked_scores)
TKV_FUNCTION void tkv_masked_scores(const tkv_query_block *block, tkv_patch patch) {
    block->products->dots(block, patch, block->p, block->k, block->q_t);
    if (block->args->mask.by_query.bits) TKV(apply_block_mask)(block, patch);

    /* A query sees a key if nearest <= query - key < window. */
    const int64_t nearest = block->args->causal ? 0 : -tki_key_count(block->args);
    const int64_t window = block->args->window;
    for (int64_t j = 0; j < patch.keys; j++) {
        const int64_t first_distance = patch.query - (patch.key + j);
        const bool seen_by_all = first_distance >= nearest && first_distance + TKV_STRIP <= window;
        if (seen_by_all) continue;
        for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
            const tkv_int distance = tkv_count_from(first_distance + i);
            const tkv_int seen = (distance >= (int32_t)nearest) & (distance < (int32_t)window);
            float *score = block->p + j * TKV_STRIP + i;
            tkv_store(score, tkv_select(seen, tkv_load(score), tkv_all(TKV_MASKED)));
        }
    }
}

/* The dropout factors of one key, for a vector of queries that starts with the block's query number `lane`. */
#define tkv_score_dropout TKV(score_dropout)
TKV_INLINE tkv_float tkv_score_dropout(const tkv_query_block *block, int64_t lane, int64_t key) {
    const tkv_bits index_plus_key = (tkv_bits)tkv_load(block->key_low + lane) + (uint32_t)key;
    const tkv_bits key_high = (tkv_bits)tkv_load(block->key_high + lane);
    return tkv_dropout(index_plus_key, key_high, block->args->dropout.threshold, block->args->dropout.scale);
}
