/* Attention under context parallelism. See ring.h. */
#include "ops/ring.h"

typedef struct tki_ring {
    tk_context *tk;
    tki_comm *comm;
    tk_place place;
    tki_attention_args args;
    const tki_sequences *sequences;
    int64_t piece_length;
    int64_t rows, width; /* of this rank's k, and of its v */
    bool gathered;
    tki_view blocks;      /* every rank's KV block if they are gathered, and otherwise two buffers that alternate */
    tki_view part;        /* forward: the result of one call of the kernel */
    float *part_log_sums; /* in both directions: that call's log_sums */
} tki_ring;

static tki_view tki_new_kv_blocks(const tki_ring *ring, int64_t count) {
    return tki_matrix(tki_value_new(ring->tk, ring->args.k.type, tki_shape_2d(count * ring->rows, 2 * ring->width)));
}

static int64_t tki_kv_block_elements(const tki_ring *ring) { return ring->rows * 2 * ring->width; }

static tki_view tki_kv_block_at(const tki_ring *ring, tki_view blocks, int64_t index) {
    return tki_view_at(blocks, index * ring->rows, 0);
}

/* The rank whose block this one attends to in a step. That is its own in step 0, and then those before it. */
static int tki_ring_source(const tki_ring *ring, int step) {
    return (ring->place.rank + ring->place.size - step) % ring->place.size;
}

static tki_view tki_kv_block_of_step(const tki_ring *ring, int step) {
    return tki_kv_block_at(ring, ring->blocks, ring->gathered ? tki_ring_source(ring, step) : step % 2);
}

/* Starts to send a block to the next rank, and to receive the previous rank's. Returns the ticket to await. */
static int64_t tki_ring_pass_on(const tki_ring *ring, tki_view from, tki_view to) {
    tk_exchange send = tki_exchange_of(TK_SEND, from.data, NULL, tki_kv_block_elements(ring), from.type);
    send.peer = (ring->place.rank + 1) % ring->place.size;
    tk_exchange receive = tki_exchange_of(TK_RECEIVE, NULL, to.data, tki_kv_block_elements(ring), to.type);
    receive.peer = tki_ring_source(ring, 1);
    tki_post(ring->comm, send);
    const int64_t ticket = tki_post(ring->comm, receive);
    tki_flush(ring->comm);
    return ticket;
}

/* Packs this rank's block, and gathers those of the others if the layout asks for that. */
static tki_ring tki_ring_open(tk_context *tk, const tki_attention_args *args) {
    tki_ring ring = TK_ZERO;
    ring.tk = tk;
    ring.comm = tki_comm_of(tk, TK_GROUP_CONTEXT);
    ring.place = tk_place_in(tk, TK_GROUP_CONTEXT);
    ring.args = *args;
    ring.sequences = tk->graph->scope.sequences;
    ring.piece_length = ring.sequences->positions / 2;
    ring.rows = ring.sequences->lines * ring.sequences->positions;
    ring.width = args->kv_heads * args->head_size;
    ring.gathered = tk->mesh.layout.context_gathers;
    ring.blocks = tki_new_kv_blocks(&ring, ring.gathered ? ring.place.size : 2);
    ring.part_log_sums = tki_workspace(tk, args->heads, ring.piece_length);
    if (args->dy.data) {
        const int64_t floats = tki_half_workspace_for(args, ring.piece_length, 1);
        ring.args.workspace = tki_workspace(tk, 2 * args->kv_heads, floats);
    }

    const tki_view own = tki_kv_block_of_step(&ring, 0);
    tki_copy_rows(tk, own, args->k, ring.rows, ring.width);
    tki_copy_rows(tk, tki_view_at(own, 0, ring.width), args->v, ring.rows, ring.width);
    if (ring.gathered) {
        const int64_t count = tki_kv_block_elements(&ring);
        tki_exchange_now(ring.comm, tki_exchange_of(TK_ALL_GATHER, own.data, ring.blocks.data, count, own.type));
    }
    return ring;
}

/* One piece of a line's queries and one piece of its keys, of which only the tokens of one sequence take part. A `half`
 * is 0 or 1, for a rank's first or second piece. */
typedef struct tki_piece_pair {
    int step;
    tki_sequence sequence;
    int query_half, key_half;
} tki_piece_pair;

/* The tokens of a sequence that lie in one of a rank's pieces. */
typedef struct tki_piece_part {
    int64_t first; /* counted from the sequence's start */
    int64_t count; /* It is not positive if there are none. */
    int64_t row;   /* of the first, among that rank's */
} tki_piece_part;

static tki_piece_part tki_part_in_piece(const tki_ring *ring, tki_sequence sequence, int rank, int half) {
    const int64_t line = sequence.row / ring->sequences->line_length;
    const int64_t piece = half == 0 ? rank : 2 * (int64_t)ring->place.size - 1 - rank;
    const int64_t piece_start = line * ring->sequences->line_length + piece * ring->piece_length;
    const int64_t begin = tki_max(sequence.row, piece_start);
    const int64_t end = tki_min((int64_t)sequence.row + sequence.length, piece_start + ring->piece_length);
    tki_piece_part part;
    part.first = begin - sequence.row;
    part.count = end - begin;
    part.row = (2 * line + half) * ring->piece_length + begin - piece_start;
    return part;
}

/* Attends from the queries of a pair to its keys: forward, or backward into `dblock` if that is present. The sliding
 * window may hide the first keys from every query, and every key from the last queries. Those are left out. */
static void tki_attend_to_piece(const tki_ring *ring, tki_piece_pair pair, tki_view dblock) {
    const tki_attention_args *all = &ring->args;
    const tki_piece_part queries = tki_part_in_piece(ring, pair.sequence, ring->place.rank, pair.query_half);
    const tki_piece_part keys = tki_part_in_piece(ring, pair.sequence, tki_ring_source(ring, pair.step), pair.key_half);
    if (queries.count <= 0 || (all->causal && keys.first > queries.first)) return;
    const int64_t hidden_keys = tki_max(0, queries.first - keys.first - all->window + 1);
    const int64_t key_count = keys.count - hidden_keys;
    if (key_count <= 0) return;
    const int64_t first_key = keys.first + hidden_keys;
    const int64_t window = all->window - (queries.first - first_key); /* as it is between the call's own indices */

    tki_attention_args call = *all;
    call.sequences = NULL;
    call.sequence_rows = 0;
    call.samples = 1;
    call.length = tki_min(queries.count, key_count + window - 1);
    call.extra_keys = key_count - call.length;
    call.window = tki_min(call.length, window);
    call.causal = all->causal && queries.first == keys.first;
    call.dropout.first_sample += pair.sequence.sample;
    call.dropout.first_row = pair.sequence.index + queries.first;
    call.dropout.first_key = first_key;
    call.mask = tki_mask_from(all->mask, queries.first, first_key);

    const int64_t query_row = queries.row;
    const int64_t key_row = keys.row + hidden_keys;
    call.q = tki_view_at(all->q, query_row, 0);
    call.y = tki_view_at(all->y, query_row, 0);
    call.k = tki_view_at(tki_kv_block_of_step(ring, pair.step), key_row, 0);
    call.v = tki_view_at(call.k, 0, ring->width);
    call.log_sums = ring->part_log_sums;
    const tki_view log_sums = tki_view_of(all->log_sums + query_row, TK_F32, ring->rows); /* they are [heads, rows] */
    const bool first_for_these_queries = pair.step == 0 && pair.query_half == pair.key_half;

    if (dblock.data) {
        call.dy = tki_view_at(all->dy, query_row, 0);
        call.dq = tki_view_at(all->dq, query_row, 0);
        call.dk = tki_view_at(dblock, key_row, 0);
        call.dv = tki_view_at(call.dk, 0, ring->width);
        if (!first_for_these_queries) call.dq.accumulate = true;
        call.dk.accumulate = true;
        call.dv.accumulate = true;
        tki_copy_rows(ring->tk, tki_view_of(call.log_sums, TK_F32, call.length), log_sums, call.heads, call.length);
        tki_attend(ring->tk, &call);
    } else {
        tki_merge_args merge = TK_ZERO;
        merge.length = call.length;
        merge.heads = call.heads;
        merge.head_size = call.head_size;
        merge.part = ring->part;
        merge.part_log_sums = call.log_sums;
        merge.y = call.y;
        merge.y.accumulate = !first_for_these_queries;
        merge.log_sums = log_sums;
        call.y = ring->part;
        tki_attend(ring->tk, &call);
        tki_run_merge(ring->tk->device, &merge);
    }
}

/* One of the call's sequences or, if it has none, one of its lines. */
static tki_sequence tki_ring_sequence(const tki_ring *ring, int64_t index) {
    if (ring->args.sequence_rows) return ring->sequences->list[index];
    tki_sequence line = TK_ZERO;
    line.row = (int32_t)(index * ring->args.length);
    line.length = (int32_t)ring->args.length;
    line.sample = (int32_t)index;
    return line;
}

/* Attends to one step's block while the next is on its way. Each piece meets its like first. In step 0 that is itself,
 * so all later results have something to merge with. */
static void tki_ring_step(const tki_ring *ring, int step, tki_view dblock) {
    int64_t ticket = 0;
    if (!ring->gathered && step + 1 < ring->place.size)
        ticket = tki_ring_pass_on(ring, tki_kv_block_of_step(ring, step), tki_kv_block_of_step(ring, step + 1));
    tki_piece_pair pair = TK_ZERO;
    pair.step = step;
    for (int64_t i = 0; i < ring->args.samples; i++) {
        pair.sequence = tki_ring_sequence(ring, i);
        for (pair.query_half = 0; pair.query_half < 2; pair.query_half++) {
            pair.key_half = pair.query_half;
            if (tk_ok(ring->tk)) tki_attend_to_piece(ring, pair, dblock);
            pair.key_half = 1 - pair.query_half;
            if (tk_ok(ring->tk)) tki_attend_to_piece(ring, pair, dblock);
        }
    }
    tki_await(ring->comm, ticket);
}

/* The results are merged in fp32, and rounded once at the end. */
void tki_ring_attention(tk_context *tk, const tki_attention_args *args) {
    const int64_t mark = tki_mark(tk);
    const int64_t columns = args->heads * args->head_size;
    tki_ring ring = tki_ring_open(tk, args);
    ring.part = tki_matrix(tki_value_new(tk, args->y.type, tki_shape_2d(ring.piece_length, columns)));
    if (args->y.type != TK_F32) ring.args.y = tki_view_of(tki_workspace(tk, ring.rows, columns), TK_F32, columns);
    for (int step = 0; step < ring.place.size; step++) tki_ring_step(&ring, step, tki_matrix(NULL));
    if (args->y.type != TK_F32) tki_copy_rows(tk, args->y, ring.args.y, ring.rows, columns);
    tki_unwind(tk, mark);
}

/* A block's gradient follows it round the ring, one step behind, and each rank adds its own term. After the last step
 * it is back with its owner. Returns the gradient of this rank's block. */
static tki_view tki_backward_round_ring(const tki_ring *ring) {
    const tki_view dblocks = tki_new_kv_blocks(ring, 3); /* two that alternate, and one to receive into */
    const tki_view received = tki_kv_block_at(ring, dblocks, 2);
    int64_t ticket = 0;
    for (int step = 0; step < ring->place.size; step++) {
        tki_view dblock = tki_kv_block_at(ring, dblocks, step % 2);
        tki_copy_rows(ring->tk, dblock, tki_matrix(NULL), ring->rows, 2 * ring->width);
        tki_ring_step(ring, step, dblock);
        tki_await(ring->comm, ticket);
        dblock.accumulate = true;
        if (step > 0) tki_copy_rows(ring->tk, dblock, received, ring->rows, 2 * ring->width);
        ticket = tki_ring_pass_on(ring, dblock, received);
    }
    tki_await(ring->comm, ticket);
    return received;
}

/* The same for gathered blocks: each rank forms its term of every block's gradient, and a reduce-scatter sums them. */
static tki_view tki_backward_over_gathered(const tki_ring *ring) {
    const tki_view dblocks = tki_new_kv_blocks(ring, ring->place.size);
    const tki_view own = tki_new_kv_blocks(ring, 1);
    tki_copy_rows(ring->tk, dblocks, tki_matrix(NULL), ring->place.size * ring->rows, 2 * ring->width);
    for (int step = 0; step < ring->place.size; step++)
        tki_ring_step(ring, step, tki_kv_block_at(ring, dblocks, tki_ring_source(ring, step)));
    const int64_t count = tki_kv_block_elements(ring);
    tki_exchange_now(ring->comm, tki_exchange_of(TK_REDUCE_SCATTER, dblocks.data, own.data, count, own.type));
    return own;
}

void tki_ring_attention_backward(tk_context *tk, const tki_attention_args *args) {
    const tki_ring ring = tki_ring_open(tk, args);
    const tki_view own = ring.gathered ? tki_backward_over_gathered(&ring) : tki_backward_round_ring(&ring);
    tki_copy_rows(tk, args->dk, own, ring.rows, ring.width);
    tki_copy_rows(tk, args->dv, tki_view_at(own, 0, ring.width), ring.rows, ring.width);
}
