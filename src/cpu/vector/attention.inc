/* Attention, y = dropout(softmax(scale q k^T)) v, in the manner of FlashAttention. Read scores.inc first.
 *
 * The forward pass uses the online softmax. Each query keeps the largest score so far, the sum of its exponentials and
 * an unnormalised y, and a patch that raises the largest score scales the other two down to match. It saves only the
 * log of each query's denominator. From that, the backward pass forms each patch's probabilities p again, and then:
 *
 *     dv += dropout(p)^T dy;   ds = scale p (dropout(dy v^T) - dy . y);   dk += ds^T q;   dq += ds k
 *
 * Every element of y, dq, dk and dv is summed by one task, in an order that depends on the shapes and mask alone. */

/* The fields that all the blocks of a task share. It starts with all the keys. */
TKV_INLINE tkv_query_block TKV(attention_task)(const void *job, bool backward) {
    tkv_query_block task = TK_ZERO;
    task.args = (const tki_attention_args *)tki_job_args(job);
    task.engine = tki_job_engine(job);
    task.products = task.engine ? &TKV(products_by_engine) : &TKV(products_by_tiles);
    task.backward = backward;
    task.size = tki_round_up(task.args->head_size, TKI_SQUARE);
    task.keys_end = tki_key_count(task.args);
    return task;
}

/* Writes from[positions, size] to one head of an output, and their sums to that output's column sums. Either may be
 * absent. The positions start at a multiple of TKI_SUMMED_POSITIONS. */
#define tkv_write_head TKV(write_head)
TKV_FUNCTION void tkv_write_head(const tki_attention_args *args, const tki_view *to, const tki_view *sums,
                                 int64_t sample, int64_t head, tki_range positions, const float *from) {
    const int64_t size = args->head_size;
    const int64_t stride = tki_round_up(size, TKI_SQUARE);
    const int64_t rows = positions.end - positions.begin;
    const int64_t first_row = sample * args->length + positions.begin;
    if (to->data) tkv_write_rows(tki_view_at(*to, first_row, head * size), from, stride, rows, size);
    if (!sums || !sums->data) return;
    for (int64_t first = 0; first < rows; first += TKI_SUMMED_POSITIONS) {
        const tki_view row = tki_view_at(*sums, tki_sums_row(args, sample, positions.begin + first), head * size);
        const int64_t end = tki_min(rows, first + TKI_SUMMED_POSITIONS);
        for (int64_t c = 0; c < size; c += TKV_LANES) {
            tkv_float sum = tkv_all(0);
            for (int64_t r = first; r < end; r++) sum += tkv_load(from + r * stride + c);
            tkv_put(row, c, size, sum);
        }
    }
}

/* Transposes out_t back, and writes it to its queries' rows of y or dq. */
TKV_FUNCTION void TKV(write_queries)(const tkv_query_block *block, tki_view to, const tki_view *sums) {
    float *rows = block->k; /* the keys are no longer needed */
    for (int64_t lane = 0; lane < block->queries; lane += TKV_STRIP) {
        const tki_view strip = tki_view_of(block->out_t + tkv_strip_offset(block, lane), TK_F32, TKV_STRIP);
        tkv_transpose(rows, block->size, strip, block->args->head_size, TKV_STRIP);
        const int64_t end = tki_min(lane + TKV_STRIP, block->queries);
        const tki_range queries = tki_range_of(block->first_query + lane, block->first_query + end);
        tkv_write_head(block->args, &to, sums, block->sample, block->head, queries, rows);
    }
}

/* The saved logs of the denominators of the block's queries. */
TKV_INLINE float *TKV(saved_log_sums)(const tkv_query_block *block) {
    const tki_attention_args *args = block->args;
    return args->log_sums + (block->sample * args->heads + block->head) * args->length + block->first_query;
}

/* Multiplies the results of a vector of queries, which start at `offset` in out_t, by a factor for each. */
TKV_INLINE void TKV(rescale_results)(const tkv_query_block *block, int64_t offset, tkv_float factor) {
    float *out = block->out_t + offset;
    for (int64_t c = block->args->head_size; c > 0; c--, out += TKV_STRIP) tkv_store(out, tkv_load(out) * factor);
}

/* One step of the online softmax: p = dropout(exp(scale (p - new maximum))), and what was summed before shrinks to
 * match the new maximum. */
TKV_FUNCTION void TKV(softmax_step)(const tkv_query_block *block, tkv_patch patch) {
    const tkv_float scale = tkv_all(block->args->scale);
    const bool dropout = block->args->dropout.threshold;
    for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
        const int64_t lane = patch.lane + i;
        float *p = block->p + i;
        const tkv_float old_max = tkv_load(block->running_max + lane);
        tkv_float new_max = old_max;
        for (int64_t j = 0; j < patch.keys; j++) new_max = tkv_max(new_max, tkv_load(p + j * TKV_STRIP));

        tkv_float sum = tkv_all(0);
        for (int64_t j = 0; j < patch.keys; j++) {
            tkv_float weight = tkv_exp((tkv_load(p + j * TKV_STRIP) - new_max) * scale);
            sum += weight;
            if (dropout) weight *= tkv_score_dropout(block, lane, patch.key + j);
            tkv_store(p + j * TKV_STRIP, weight);
        }

        const tkv_float shrink = tkv_exp((old_max - new_max) * scale);
        tkv_store(block->running_max + lane, new_max);
        tkv_store(block->running_sum + lane, tkv_fma(tkv_load(block->running_sum + lane), shrink, sum));
        TKV(rescale_results)(block, patch.offset + i, shrink);
    }
}

/* Divides the results by their denominators, and writes y and log_sums. A query that saw no key has a sum of 0. */
TKV_INLINE void TKV(finish_queries)(const tkv_query_block *block) {
    const tki_attention_args *args = block->args;
    for (int64_t i = 0; i < block->queries; i += TKV_LANES) {
        const tkv_float sum = tkv_load(block->running_sum + i);
        const tkv_float inverse = tkv_select(sum == 0, sum, 1.0F / sum);
        const int64_t within_strip = i % TKV_STRIP;
        TKV(rescale_results)(block, tkv_strip_offset(block, i - within_strip) + within_strip, inverse);
    }
    TKV(write_queries)(block, args->y, NULL);
    float *log_sums = TKV(saved_log_sums)(block);
    for (int64_t i = 0; i < block->queries; i++) {
        const float sum = block->running_sum[i];
        log_sums[i] = sum == 0 ? TKI_LOG_OF_NOTHING : block->running_max[i] * args->scale + logf(sum);
    }
}

/* The forward pass. A task is one block of queries of one head. A head's last block comes first, since it sees the most
 * keys, and threads finish closer together if the short tasks are left for the end. */
TKV_FUNCTION void TKV(attention)(const void *job, int64_t task, int thread) {
    const tkv_query_block shared = TKV(attention_task)(job, false);
    const tki_attention_args *args = shared.args;
    const int64_t blocks = tki_ceil_div(args->length, TKI_QUERY_BLOCK);
    const int64_t sample_head = task / blocks;
    const int64_t first_query = (blocks - 1 - task % blocks) * TKI_QUERY_BLOCK;
    float *scratch = tki_job_scratch(job, thread);
    tkv_query_block block = tkv_open_queries(&shared, scratch, sample_head, first_query, args->length);
    for (int64_t i = 0; i < tki_round_up(block.queries, TKV_STRIP); i++) {
        block.running_max[i] = TKV_MASKED / 2; /* far above a masked score, whose weight is thus always 0 */
        block.running_sum[i] = 0;
    }
    while (tkv_next_keys(&block)) {
        tkv_patch patch = TK_ZERO;
        while (tkv_next_patch(&block, &patch)) {
            tkv_prefetch_step(&block.next_k, false);
            tkv_masked_scores(&block, patch);
            tkv_prefetch_step(&block.next_v, false);
            TKV(softmax_step)(&block, patch);
            block.products->add_to_queries(&block, patch, block.v, block.p);
        }
    }
    TKV(finish_queries)(&block);
}

/* On entry, p holds a patch's scores and ds holds dy . v. On return, p = dropout(softmax), and ds is the gradient of
 * the scores, scale softmax (dropout(dy . v) - dy . y). */
TKV_FUNCTION void TKV(softmax_backward)(const tkv_query_block *block, tkv_patch patch) {
    const tkv_float scale = tkv_all(block->args->scale);
    const bool dropout = block->args->dropout.threshold;
    for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
        const int64_t lane = patch.lane + i;
        const tkv_float minus_log_sum = -tkv_load(block->log_sum + lane);
        const tkv_float dy_dot_y = tkv_load(block->dy_dot_y + lane);
        float *p = block->p + i;
        float *ds = block->ds + i;
        for (int64_t j = 0; j < patch.keys; j++, p += TKV_STRIP, ds += TKV_STRIP) {
            const tkv_float weight = tkv_exp(tkv_fma(tkv_load(p), scale, minus_log_sum));
            const tkv_float kept = dropout ? weight * tkv_score_dropout(block, lane, patch.key + j) : weight;
            tkv_store(p, kept);
            tkv_store(ds, tkv_fma(kept, tkv_load(ds), -weight * dy_dot_y) * scale);
        }
    }
}

/* Fills dy_dot_y and log_sum. The lanes past the last query get zeros, so that their weights are finite. */
TKV_INLINE void TKV(load_softmax_terms)(const tkv_query_block *block) {
    const tki_attention_args *args = block->args;
    const float *log_sums = TKV(saved_log_sums)(block);
    for (int64_t i = 0; i < block->queries; i++) {
        const tki_view y = tkv_query_rows(block, args->y, i);
        const tki_view dy = tkv_query_rows(block, args->dy, i);
        tkv_float dot = tkv_all(0);
        for (int64_t c = 0; c < args->head_size; c += TKV_LANES)
            dot = tkv_fma(tkv_get(y, c, args->head_size), tkv_get(dy, c, args->head_size), dot);
        block->dy_dot_y[i] = tkv_sum_lanes(dot);
        /* The log of a query that sees nothing would cancel TKV_MASKED, and give its hidden keys a weight. */
        block->log_sum[i] = log_sums[i] <= TKI_LOG_OF_NOTHING ? 0 : log_sums[i];
    }
    for (int64_t i = block->queries; i < tki_round_up(block->queries, TKV_STRIP); i++) {
        block->dy_dot_y[i] = 0;
        block->log_sum[i] = 0;
    }
}

/* The backward pass of one block of queries. Writes their dq if it is present, and adds their terms to the block's dk
 * and dv, unless those are NULL. */
TKV_FUNCTION void TKV(queries_backward)(tkv_query_block *block, tki_view dq) {
    const tkv_attention_products *products = block->products;
    TKV(load_softmax_terms)(block);
    while (tkv_next_keys(block)) {
        tkv_patch patch = TK_ZERO;
        while (tkv_next_patch(block, &patch)) {
            tkv_prefetch_step(&block->next_k, false);
            tkv_masked_scores(block, patch);
            tkv_prefetch_step(&block->next_v, false);
            products->dots(block, patch, block->ds, block->v, block->dy_t);
            TKV(softmax_backward)(block, patch);
            if (block->dk) products->add_to_keys(block, patch);
            if (dq.data) products->add_to_queries(block, patch, block->k, block->ds);
        }
        if (block->dk && products->finish_keys) products->finish_keys(block);
    }
    if (dq.data) TKV(write_queries)(block, dq, &block->args->dq_sums);
}

/* The backward pass of some keys of one KV head, with all the queries that see them, in all the heads that share it.
 * The task's row is sample x kv_heads + KV head, and its columns are the keys. dq must be absent unless those are all
 * the keys. `sums` has `sums_size` floats in which to gather dk, and as many after them for dv. */
#define tkv_keys_backward TKV(keys_backward)
TKV_FUNCTION void tkv_keys_backward(const void *job, float *scratch, tki_job_part part, tki_view dq, float *sums,
                                    int64_t sums_size) {
    tkv_query_block shared = TKV(attention_task)(job, true);
    const tki_attention_args *args = shared.args;
    const int64_t group = args->heads / args->kv_heads;
    const tki_range keys = tki_range_of(part.column, part.column + part.columns);
    const int64_t queries_end = tki_min(args->length, keys.end + args->window);
    shared.keys_begin = keys.begin;
    shared.keys_end = keys.end;
    shared.dk = sums;
    shared.dv = sums + sums_size;
    memset(sums, 0, (size_t)(2 * sums_size) * sizeof *sums);

    for (int64_t sample_head = part.row * group; sample_head < (part.row + 1) * group; sample_head++) {
        int64_t query = args->causal ? keys.begin : 0;
        while (query < queries_end) {
            /* Queries that see none of these keys are skipped, unless their dq of 0 has to be written. */
            tki_range queries = tki_range_of(query, queries_end);
            if (!dq.data) queries = tki_next_allowed(&args->mask.by_key, sample_head % args->heads, keys, queries);
            if (queries.begin == queries_end) break;
            /* Strips always start at multiples of TKV_STRIP, so that skipping does not change the order of any sum. */
            const int64_t begin = queries.begin - queries.begin % TKV_STRIP;
            const int64_t end = tki_round_up(queries.end, TKV_STRIP);
            tkv_query_block block = tkv_open_queries(&shared, scratch, sample_head, begin, end);
            TKV(queries_backward)(&block, dq);
            query = block.first_query + block.queries;
        }
    }

    const int64_t sample = part.row / args->kv_heads;
    const int64_t kv_head = part.row % args->kv_heads;
    tkv_write_head(args, &args->dk, &args->dk_sums, sample, kv_head, keys, shared.dk);
    tkv_write_head(args, &args->dv, &args->dv_sums, sample, kv_head, keys, shared.dv);
}

/* The backward pass in one piece. A task is one whole KV head, whose dk and dv gather in the workspace. Each thread
 * keeps to one part of that, which stays in its cache, unless there are fewer parts than threads. */
TKV_FUNCTION void TKV(attention_backward)(const void *job, int64_t task, int thread) {
    const tki_attention_args *args = (const tki_attention_args *)tki_job_args(job);
    const int64_t sums_size = tki_attention_half_workspace(args);
    const bool has_own_part = tki_job_threads(job) <= args->samples * args->kv_heads;
    float *sums = args->workspace + 2 * (has_own_part ? thread : task) * sums_size;
    tkv_keys_backward(job, tki_job_scratch(job, thread), tki_job_part_of(job, task), args->dq, sums, sums_size);
}

/* With too few heads for the threads, the backward pass is run as two. The first writes dq alone, and its task is one
 * block of queries. */
TKV_FUNCTION void TKV(attention_dq)(const void *job, int64_t task, int thread) {
    const tkv_query_block shared = TKV(attention_task)(job, true);
    const tki_job_part part = tki_job_part_of(job, task);
    float *scratch = tki_job_scratch(job, thread);
    tkv_query_block block = tkv_open_queries(&shared, scratch, part.row, part.column, shared.args->length);
    TKV(queries_backward)(&block, shared.args->dq);
}

/* The second writes dk and dv. Its task is one block of keys, whose sums gather at the end of the scratch memory. */
TKV_FUNCTION void TKV(attention_dkv)(const void *job, int64_t task, int thread) {
    const tki_attention_args *args = (const tki_attention_args *)tki_job_args(job);
    const int64_t sums_size = (TKI_KEY_BLOCK + TKI_SQUARE) * tki_round_up(args->head_size, TKI_SQUARE);
    const tki_view no_dq = tki_view_of(NULL, TK_F32, 0);
    float *scratch = tki_job_scratch(job, thread);
    float *sums = scratch + TKI_SCRATCH - 2 * sums_size;
    tkv_keys_backward(job, scratch, tki_job_part_of(job, task), no_dq, sums, sums_size);
}

/* Merges attention over a further part of the keys into y: y = old_share y + new_share part. A task is some rows. */
TKV_FUNCTION void TKV(merge)(const void *job, int64_t task, int thread) {
    const tki_merge_args *args = (const tki_merge_args *)tki_job_args(job);
    const tki_job_part rows = tki_job_part_of(job, task);
    const int64_t size = args->head_size;
    (void)thread;
    for (int64_t row = rows.row; row < rows.row + rows.rows; row++) {
        for (int64_t head = 0; head < args->heads; head++) {
            const tki_view part = tki_view_at(args->part, row, head * size);
            const tki_view y = tki_view_at(args->y, row, head * size);
            float old_share;
            const float new_share = tki_merge_share(args, row, head, &old_share);
            for (int64_t c = 0; c < size; c += TKV_LANES) {
                const tkv_float old = y.accumulate ? tkv_get(y, c, size) * old_share : tkv_all(0);
                tkv_put(y, c, size, tkv_get(part, c, size) * new_share + old);
            }
        }
    }
}
