/* Running the output layer chunk by chunk. See head_chunks.h. */
#include "ops/head_chunks.h"

/* ---- The rows that have a target ---- */

/* Arrays by *counted row* leave out the positions that have no target. If none is known to lack one, the lists stay
 * empty, and counted rows are simply positions. */
typedef struct tki_counted_rows {
    int64_t count;
    tki_row_list positions;    /* of each counted row */
    tki_row_list of_positions; /* each position's counted row, or TKI_NO_ROW */
    const int32_t *targets;    /* by counted row, on the device */
} tki_counted_rows;

/* There is always one, even if its target is TK_IGNORE, so that every rank runs the same products and exchanges. */
static tki_counted_rows tki_count_rows(tk_context *tk, const tki_value *targets) {
    const int32_t *ids = targets->known.targets;
    const int64_t positions = tki_elements(targets->shape);
    tki_counted_rows rows = TK_ZERO;
    rows.count = positions;
    rows.targets = (const int32_t *)targets->data;
    if (!ids) return rows;
    int64_t counted = 0;
    for (int64_t i = 0; i < positions; i++)
        if (ids[i] != TK_IGNORE) counted++;

    rows.count = tki_max(counted, 1);
    rows.positions = tki_row_list_new(tk, rows.count);
    rows.of_positions = tki_row_list_new(tk, positions);
    tki_row_list counted_targets = tki_row_list_new(tk, rows.count);
    if (counted_targets.host) counted_targets.host[0] = TK_IGNORE;
    int32_t next = 0;
    for (int64_t i = 0; i < positions && rows.positions.host && rows.of_positions.host && counted_targets.host; i++) {
        if (ids[i] == TK_IGNORE) continue;
        rows.positions.host[next] = (int32_t)i;
        rows.of_positions.host[i] = next;
        counted_targets.host[next] = ids[i];
        next++;
    }
    tki_upload_row_list(tk, &rows.positions);
    tki_upload_row_list(tk, &rows.of_positions);
    tki_upload_row_list(tk, &counted_targets);
    rows.targets = counted_targets.device;
    return rows;
}

/* Those counted rows of an array by position. They are copied if they are not side by side. */
static tki_view tki_read_counted(tk_context *tk, const tki_counted_rows *rows, tki_view by_position, int64_t columns,
                                 tk_range range) {
    if (!rows->positions.count) return tki_view_at(by_position, range.first, 0);
    const tki_view copy = tki_matrix(tki_value_new(tk, by_position.type, tki_shape_2d(range.count, columns)));
    tki_gather_rows(tk, copy, by_position, tki_part_of_list(rows->positions, range.first, range.count), columns);
    return copy;
}

/* Where to write an optional output by counted row. tki_spread_counted then brings that to its positions. */
static tki_view tki_room_by_counted_row(tk_context *tk, const tki_counted_rows *rows, tki_view by_position) {
    if (!by_position.data || !rows->positions.count) return by_position;
    return tki_matrix(tki_value_new(tk, by_position.type, tki_shape_2d(rows->count, by_position.stride)));
}

static void tki_spread_counted(tk_context *tk, const tki_counted_rows *rows, tki_view by_position, tki_view counted) {
    if (rows->positions.count) tki_gather_rows(tk, by_position, counted, rows->of_positions, by_position.stride);
}

/* ---- One chunk ---- */

typedef struct tki_head_run {
    const tki_head_job *job;
    const tki_value *x; /* whole */
    tki_counted_rows rows;
    int64_t width, padded; /* of x, and of this rank's vocabulary */
    int64_t most_rows;     /* of a chunk, which its buffers have room for */
    tki_view logits, dlogits;
    tki_view weights, losses, log_probs, dx; /* by counted row; each may be absent */
} tki_head_run;

static float *tki_floats_at(tki_view view, int64_t row) { return (float *)tki_view_at(view, row, 0).data; }

/* The tensor group's ranks exchange their statistics [ranks, floats], of which this rank has written its own. */
static void tki_share_statistics(tk_context *tk, const tki_tensor_split *split, float *all, int64_t floats) {
    if (!split->ranks || !all) return;
    tki_exchange_now(tki_comm_of(tk, TK_GROUP_TENSOR),
                     tki_exchange_of(TK_ALL_GATHER, all + split->rank * floats, all, floats, TK_F32));
}

/* This rank's ids of the vocabulary. */
static tk_range tki_own_vocabulary(const tki_value *table) {
    const tk_range all = {0, table->shape.size[0]};
    return table->split.ranks ? tki_split_range(&table->split) : all;
}

static void tki_plain_loss_of_chunk(tk_context *tk, const tki_head_run *run, tk_range chunk) {
    const tki_tensor_split *split = &run->job->table->split;
    tki_cross_entropy_args args = TK_ZERO;
    args.rows = chunk.count;
    args.first_id = tki_own_vocabulary(run->job->table).first;
    args.vocab = tki_own_vocabulary(run->job->table).count;
    args.padded = run->padded;
    args.logits = run->logits;
    args.targets = run->rows.targets + chunk.first;
    args.weights = tki_floats_at(run->weights, chunk.first);
    args.losses = tki_floats_at(run->losses, chunk.first);
    args.gradient = run->job->gradient;
    args.weight = run->job->gradient_weight;
    const int64_t floats = args.rows * (int64_t)(sizeof(tki_softmax_stats) / sizeof(float));
    float *all_stats = split->ranks ? tki_workspace(tk, split->ranks, floats) : NULL;
    if (all_stats) {
        args.stats = (tki_softmax_stats *)all_stats + split->rank * args.rows;
        tki_run_cross_entropy(tk->device, &args);
        tki_share_statistics(tk, split, all_stats, floats);
        args.stats = NULL;
        args.rank_stats = (tki_softmax_stats *)all_stats;
        args.ranks = split->ranks;
    }
    tki_run_cross_entropy(tk->device, &args);
}

/* The teacher's logits for a chunk, before any cap that is still to come. */
static tki_view tki_teacher_chunk(tk_context *tk, const tki_head_run *run, tk_range chunk) {
    const tki_value *teacher = run->job->teacher;
    const tki_logits_source source = tki_source_of_logits(teacher);
    if (!source.x) return tki_read_counted(tk, &run->rows, tki_matrix(teacher), tki_columns(teacher), chunk);
    const int64_t width = tki_columns(source.x);
    const int64_t padded = tki_max(tki_columns(teacher), source.table->param.padded_rows);
    const tki_view x = tki_read_counted(tk, &run->rows, tki_matrix(source.x), width, chunk);
    const tki_view logits = tki_matrix(tki_value_new(tk, TK_F32, tki_shape_2d(run->most_rows, padded)));
    tki_multiply(tk, logits, x, tki_matrix(source.table), TKI_B_TRANSPOSED, chunk.count, padded, width);
    return logits;
}

static void tki_soft_loss_of_chunk(tk_context *tk, const tki_head_run *run, tk_range chunk) {
    const tki_head_job *job = run->job;
    tki_soft_loss_args args = TK_ZERO;
    args.rows = chunk.count;
    args.first_id = tki_own_vocabulary(job->table).first;
    args.vocab = tki_own_vocabulary(job->table).count;
    args.padded = run->padded;
    args.loss = *job->soft;
    args.loss.teacher_cap = tki_source_of_logits(job->teacher).cap;
    args.logits = run->logits;
    if (job->teacher) args.teacher = tki_teacher_chunk(tk, run, chunk);
    args.targets = run->rows.targets + chunk.first;
    args.rank = job->table->split.rank;
    args.ranks = tki_max(job->table->split.ranks, 1);
    args.weights = tki_floats_at(run->weights, chunk.first);
    args.losses = tki_floats_at(run->losses, chunk.first);
    args.log_probs = tki_floats_at(run->log_probs, chunk.first);
    if (job->gradient) args.dlogits = run->dlogits;
    args.weight = job->gradient_weight;
    const int64_t floats = args.rows * (int64_t)(sizeof(tki_logit_stats) / sizeof(float));
    float *all_stats = tki_workspace(tk, args.ranks, floats);
    args.stats = (tki_logit_stats *)all_stats;
    tki_run_logit_stats(tk->device, &args);
    tki_share_statistics(tk, &job->table->split, all_stats, floats);
    tki_run_soft_loss(tk->device, &args);
}

/* ---- All chunks ---- */

/* The most rows in a chunk. It depends on the positions and not on the targets, and never falls as they grow, so that
 * the pool's memory from a full batch serves every other. Logits in fp32 take more room, so they are fewer. */
static int64_t tki_most_chunk_rows(const tki_head_run *run) {
    const int64_t positions = tki_elements(run->job->targets->shape);
    const int64_t quarter = tki_min(tki_ceil_div(positions, 4), TKI_MOST_CHUNK_ROWS);
    int64_t most = tki_max(run->job->most_logits / run->padded, quarter);
    if (run->job->soft) most = tki_ceil_div(most, run->job->teacher ? 4 : 2);
    return tki_min(positions, most);
}

/* The factor on each counted row's loss. It is absent if they are all 1. */
static tki_view tki_weights_by_counted_row(tk_context *tk, const tki_head_run *run) {
    const tki_head_job *job = run->job;
    const tk_range all = {0, run->rows.count};
    tki_view weights = tki_matrix(NULL);
    if (job->weights) weights = tki_read_counted(tk, &run->rows, tki_view_by(job->weights, 1), 1, all);
    if (job->factor == 1) return weights;
    const tk_shape shape = tki_shape_2d(all.count, 1);
    tki_strided given = tki_strided_constant(1);
    if (weights.data) given = tki_strided_of(tki_value_over(tk, TK_F32, shape, weights.data));
    const tki_value *product = tki_value_new(tk, TK_F32, shape);
    tki_compute(tk, tki_strided_of(product),
                tki_formula_of(TKI_MULTIPLY, shape, given, tki_strided_constant(job->factor)));
    return tki_matrix(product);
}

/* Fills in the room for a chunk's logits and for their gradient, which the products take in x's type. */
static void tki_make_room_for_logits(tk_context *tk, tki_head_run *run) {
    const tk_shape shape = tki_shape_2d(run->most_rows, run->padded);
    run->logits = tki_matrix(tki_value_new(tk, run->job->soft ? TK_F32 : run->x->type, shape));
    run->dlogits = run->logits;
    if (run->job->gradient && run->logits.type != run->x->type)
        run->dlogits = tki_matrix(tki_value_new(tk, run->x->type, shape));
}

/* Returns the chunk's rows of x, which last until the stack is unwound. */
static tki_view tki_loss_of_chunk(tk_context *tk, const tki_head_run *run, tk_range chunk) {
    const tki_view table = tki_matrix(run->job->table);
    const tki_view x = tki_read_counted(tk, &run->rows, tki_matrix(run->x), run->width, chunk);
    tki_multiply(tk, run->logits, x, table, TKI_B_TRANSPOSED, chunk.count, run->padded, run->width);
    if (run->job->soft) {
        tki_soft_loss_of_chunk(tk, run, chunk);
    } else {
        tki_plain_loss_of_chunk(tk, run, chunk);
    }
    return x;
}

tki_value *tki_run_head(tk_context *tk, const tki_head_job *job) {
    tki_head_run run = TK_ZERO;
    run.job = job;
    run.x = tki_gathered(tk, job->x);
    if (!run.x) return NULL;
    run.width = tki_columns(run.x);
    run.padded = tki_max(job->table->shape.size[0], job->table->param.padded_rows);
    run.most_rows = tki_most_chunk_rows(&run);
    tki_make_room_for_logits(tk, &run); /* first, so that nothing whose size varies takes a part of their region */
    run.rows = tki_count_rows(tk, job->targets);
    run.weights = tki_weights_by_counted_row(tk, &run);
    tki_value *dx = job->gradient && job->x->needs_gradient ? tki_value_new(tk, run.x->type, run.x->shape) : NULL;
    run.dx = tki_room_by_counted_row(tk, &run.rows, tki_matrix(dx));
    run.losses = tki_room_by_counted_row(tk, &run.rows, tki_view_by(job->losses, 1));
    run.log_probs = tki_room_by_counted_row(tk, &run.rows, tki_view_by(job->log_probs, 1));
    const int64_t chunks = tki_ceil_div(run.rows.count, run.most_rows);
    const int64_t chunk_rows = tki_ceil_div(run.rows.count, chunks); /* so that they are of about one size */

    const bool vocab_parallel = job->table->split.ranks;
    for (int64_t first = 0; first < run.rows.count && tk_ok(tk); first += chunk_rows) {
        const int64_t mark = tki_mark(tk);
        const tk_range chunk = {first, tki_min(chunk_rows, run.rows.count - first)};
        const bool is_last = first + chunk.count == run.rows.count;
        const tki_view x = tki_loss_of_chunk(tk, &run, chunk);
        if (job->gradient) {
            /* dx = dlogits table, and dtable += dlogits^T x. The ranks sum their dx during the last of the products. */
            const tki_view table = tki_matrix(job->table);
            tki_multiply(tk, tki_view_at(run.dx, first, 0), run.dlogits, table, TKI_NEITHER, chunk.count, run.width,
                         run.padded);
            if (is_last) tki_spread_counted(tk, &run.rows, tki_matrix(dx), run.dx);
            if (is_last && vocab_parallel) dx = tki_start_sum(tk, dx, job->x->split);
            const tki_view dtable = tki_gradient_view(tk, job->table, run.width);
            tki_multiply(tk, dtable, run.dlogits, x, TKI_A_TRANSPOSED, run.padded, run.width, chunk.count);
        }
        if (!is_last) tki_unwind(tk, mark);
    }
    if (vocab_parallel) tki_end_sum(tk);
    tki_spread_counted(tk, &run.rows, tki_view_by(job->losses, 1), run.losses);
    tki_spread_counted(tk, &run.rows, tki_view_by(job->log_probs, 1), run.log_probs);
    return tk_ok(tk) ? dx : NULL;
}
