/* Matrices and their owners. See owners.h. */
#include "optim/owners.h"

#include <stdlib.h>

/* ---- The matrices of a parameter ---- */

static bool tki_is_wrapped(const tki_param *param) { return param->owner->wrapped; }

const char *tki_matrix_problem(const tki_param *param) {
    if (tki_is_wrapped(param)) {
        if (!param->place.whole_count) return "is a segment that does not give its whole_count and its rows";
        return param->place.whole_count == param->count ? NULL : "is a segment with only a part of its matrix";
    }
    if (param->info.shape.rank < 2) return "is not a matrix";
    return param->vocabulary ? "is an embedding or a head" : NULL;
}

/* The sizes [stack, rows, columns] of what this rank holds, before the tensor group splits it. */
static tk_shape tki_stack_shape(const tki_param *param) {
    if (tki_is_wrapped(param)) {
        const tk_shape one = {3, {1, param->place.rows, param->count / param->place.rows}};
        return one;
    }
    const tk_shape shape = param->info.shape;
    const int64_t rows = shape.size[shape.rank - 2];
    const int64_t columns = shape.size[shape.rank - 1];
    const tk_shape stack = {3, {param->held.count / (rows * columns), rows, columns}};
    return stack;
}

static int64_t tki_share_size(const tki_param_matrix *matrix) {
    return matrix->rows * matrix->columns / tki_max(matrix->param->split.ranks, 1);
}

int64_t tki_list_matrices(const tki_param *param, tki_param_matrix *list) {
    const tk_shape stack = tki_stack_shape(param);
    const int64_t unfused[TKI_MOST_PIECES] = {stack.size[1]};
    const int64_t *rows = param->fused_rows[0] ? param->fused_rows : unfused;
    tki_param_matrix next = TK_ZERO;
    next.param = param;
    next.columns = stack.size[2];
    int64_t count = 0;
    for (int64_t i = 0; i < stack.size[0]; i++) {
        for (int piece = 0; piece < TKI_MOST_PIECES && rows[piece]; piece++) {
            next.rows = rows[piece];
            if (list) list[count] = next;
            next.share_first += tki_share_size(&next);
            count++;
        }
    }
    return count;
}

/* Matrices of one kind are held by the same groups of ranks. */
static int tki_kind_of_matrix(const tki_param_matrix *matrix) { return tki_kind_of_copies(matrix->param); }

static int tki_compare_matrices(const void *left, const void *right) {
    const tki_param_matrix *a = (const tki_param_matrix *)left;
    const tki_param_matrix *b = (const tki_param_matrix *)right;
    const int64_t a_size = a->rows * a->columns;
    const int64_t b_size = b->rows * b->columns;
    if (tki_kind_of_matrix(a) != tki_kind_of_matrix(b)) return tki_kind_of_matrix(a) - tki_kind_of_matrix(b);
    if (a_size != b_size) return a_size > b_size ? -1 : 1;
    if (a->param != b->param) return a->param < b->param ? -1 : 1;
    if (a->share_first != b->share_first) return a->share_first < b->share_first ? -1 : 1;
    return 0;
}

void tki_order_matrices(tki_param_matrix *list, int64_t count) {
    if (count > 1) qsort(list, (size_t)count, sizeof *list, tki_compare_matrices);
}

/* The fragment of that rank of the shard group, as a range of the share. */
static tk_range tki_fragment_of(const tki_param_matrix *matrix, int shard) {
    const int64_t slice_size = matrix->param->slice_size;
    const int64_t first = tki_max(shard * slice_size - matrix->share_first, 0);
    const int64_t end = tki_min((shard + 1) * slice_size - matrix->share_first, tki_share_size(matrix));
    const tk_range none = {0, 0};
    const tk_range fragment = {first, end - first};
    return first < end ? fragment : none;
}

/* ---- Starting a turn ---- */

/* Finds the three levels on which ranks hold this parameter. A caller's segment is all on this rank. */
static void tki_find_levels(tki_owners_turn *turn, const tki_param *param) {
    const tki_holder alone = {1, 1, 1};
    turn->sizes = alone;
    if (tki_is_wrapped(param)) return;
    const tk_place *places = turn->tk->mesh.places;
    const int shard_group = tki_shard_group(param->expert);
    const int copy_group = tki_group_of_copies(tki_kind_of_copies(param));
    if (param->split.ranks) {
        turn->tensor = tki_comm_of(turn->tk, TK_GROUP_TENSOR);
        turn->self.tensor = param->split.rank;
        turn->sizes.tensor = param->split.ranks;
    }
    turn->shard = tki_comm_of(turn->tk, shard_group);
    turn->self.shard = places[shard_group].rank;
    turn->sizes.shard = places[shard_group].size;
    turn->copy = tki_comm_of(turn->tk, copy_group);
    turn->self.copy = places[copy_group].rank;
    turn->sizes.copy = places[copy_group].size;
}

static bool tki_has_column_shares(const tki_param_matrix *matrix) {
    const tki_tensor_split *split = &matrix->param->split;
    return split->ranks && split->axis == matrix->param->info.shape.rank - 1;
}

static tki_view tki_turn_memory(const tki_owners_turn *turn, int64_t rows, int64_t columns) {
    if (!columns) return tki_view_of(NULL, turn->type, 0);
    return tki_matrix(tki_value_new(turn->tk, turn->type, tki_shape_2d(rows, columns)));
}

/* This rank's fragment lies within its share if it has one, and the share within the whole if it is the owner. */
static void tki_give_matrix_memory(tki_owners_turn *turn, tki_param_matrix *matrix) {
    const tki_param *param = matrix->param;
    const tk_range fragment = tki_fragment_of(matrix, turn->self.shard);
    matrix->in_slice.first = fragment.count ? matrix->share_first + fragment.first - param->first : 0;
    matrix->in_slice.count = fragment.count;
    matrix->sends = matrix->owner.copy == turn->self.copy;
    if (!matrix->sends) {
        /* The gradients are spent by the time that the result comes, and have room for it in any type. */
        matrix->fragment = tki_view_of(param->gradients + matrix->in_slice.first, turn->type, 0);
        return;
    }
    if (matrix->owner.shard != turn->self.shard) {
        matrix->fragment = tki_turn_memory(turn, 1, fragment.count);
        return;
    }
    if (matrix->owner.tensor != turn->self.tensor) {
        matrix->share = tki_turn_memory(turn, 1, tki_share_size(matrix));
    } else {
        turn->owned = matrix;
        turn->whole = tki_turn_memory(turn, matrix->rows, matrix->columns);
        turn->shares = turn->whole;
        if (tki_has_column_shares(matrix)) turn->shares = tki_turn_memory(turn, matrix->rows, matrix->columns);
        matrix->share = tki_view_at(turn->shares, 0, turn->self.tensor * tki_share_size(matrix));
    }
    matrix->fragment = tki_view_at(matrix->share, 0, fragment.first);
}

tki_owners_turn tki_begin_turn(tki_param_matrix *matrices, int64_t left, tk_type type) {
    tki_owners_turn turn = TK_ZERO;
    turn.tk = matrices->param->owner->object.tk;
    turn.matrices = matrices;
    turn.type = type;
    tki_find_levels(&turn, matrices->param);
    const int64_t most = tki_min(left, (int64_t)turn.sizes.tensor * turn.sizes.shard * turn.sizes.copy);
    for (int i = 0; i < most && tki_kind_of_matrix(&matrices[i]) == tki_kind_of_matrix(matrices); i++) {
        matrices[i].owner.tensor = i % turn.sizes.tensor;
        matrices[i].owner.shard = i / turn.sizes.tensor % turn.sizes.shard;
        matrices[i].owner.copy = i / turn.sizes.tensor / turn.sizes.shard;
        tki_give_matrix_memory(&turn, &matrices[i]);
        turn.count++;
    }
    return turn;
}

/* ---- Moving the matrices ---- */

/* Each step runs towards the owners if it `joins`, and otherwise away from them. A rank sends in one of those
 * directions what it receives in the other. */

static void tki_post_message(tki_comm *comm, bool sends, tki_view memory, int64_t count, int peer) {
    tk_exchange message = tki_exchange_of(TK_RECEIVE, NULL, memory.data, count, memory.type);
    if (sends) message = tki_exchange_of(TK_SEND, memory.data, NULL, count, memory.type);
    message.peer = peer;
    tki_post(comm, message);
}

/* Joins fragments into shares, or takes shares apart again. */
static void tki_exchange_fragments(const tki_owners_turn *turn, bool joins) {
    for (const tki_param_matrix *m = turn->matrices; m < turn->matrices + turn->count; m++) {
        if (!m->sends) continue;
        if (m->owner.shard != turn->self.shard) {
            tki_post_message(turn->shard, joins, m->fragment, m->in_slice.count, m->owner.shard);
            continue;
        }
        for (int peer = 0; peer < turn->sizes.shard; peer++) {
            if (peer == turn->self.shard) continue;
            const tk_range theirs = tki_fragment_of(m, peer);
            tki_post_message(turn->shard, !joins, tki_view_at(m->share, 0, theirs.first), theirs.count, peer);
        }
    }
    tki_drain(turn->shard);
}

/* Brings shares to their owners, or back. */
static void tki_exchange_shares(const tki_owners_turn *turn, bool joins) {
    for (const tki_param_matrix *m = turn->matrices; m < turn->matrices + turn->count; m++) {
        if (!m->sends || m->owner.shard != turn->self.shard) continue;
        const int64_t size = tki_share_size(m);
        if (m != turn->owned) {
            tki_post_message(turn->tensor, joins, m->share, size, m->owner.tensor);
            continue;
        }
        for (int peer = 0; peer < turn->sizes.tensor; peer++) {
            if (peer == turn->self.tensor) continue;
            tki_post_message(turn->tensor, !joins, tki_view_at(turn->shares, 0, peer * size), size, peer);
        }
    }
    tki_drain(turn->tensor);
}

/* Copies shares of columns to their places in the whole, or back. Shares of rows are in their places already. */
static void tki_arrange_shares(const tki_owners_turn *turn, bool joins) {
    const tki_param_matrix *matrix = turn->owned;
    if (!matrix || !tki_has_column_shares(matrix)) return;
    const int64_t width = matrix->columns / turn->sizes.tensor;
    for (int rank = 0; rank < turn->sizes.tensor; rank++) {
        tki_view share = tki_view_at(turn->shares, 0, rank * tki_share_size(matrix));
        share.stride = width;
        const tki_view place = tki_view_at(turn->whole, 0, rank * width);
        if (joins) {
            tki_copy_rows(turn->tk, place, share, matrix->rows, width);
        } else {
            tki_copy_rows(turn->tk, share, place, matrix->rows, width);
        }
    }
}

static void tki_broadcast_fragments(const tki_owners_turn *turn) {
    if (turn->sizes.copy == 1) return;
    for (const tki_param_matrix *m = turn->matrices; m < turn->matrices + turn->count; m++) {
        tk_exchange broadcast =
            tki_exchange_of(TK_BROADCAST, m->fragment.data, m->fragment.data, m->in_slice.count, turn->type);
        broadcast.peer = m->owner.copy;
        tki_post(turn->copy, broadcast);
    }
    tki_drain(turn->copy);
}

void tki_send_to_owners(const tki_owners_turn *turn) {
    tki_exchange_fragments(turn, true);
    tki_exchange_shares(turn, true);
    tki_arrange_shares(turn, true);
}

void tki_send_from_owners(const tki_owners_turn *turn) {
    tki_arrange_shares(turn, false);
    tki_exchange_shares(turn, false);
    tki_exchange_fragments(turn, false);
    tki_broadcast_fragments(turn);
}
