/* Working with several ranks. */
#pragma once
#include "context/context.h"

/* BEGIN PUBLIC */
/* With several ranks, all of them make the same calls in the same order, with the same arguments unless a call says
 * otherwise, and all get the same results. An error on one ends them all: each call returns within the timeout. */

/* Opens a context, calls `run` with it even if it has an error, closes it, and returns what tk_close does. If
 * desc.ranks.count is above 1, it does so for that many ranks, each on a thread of its own and a GPU of its own if
 * there are enough, and returns 1 if any failed. The allocator then has to be thread-safe. */
TK_API int tk_run_ranks(tk_context_desc desc, void (*run)(tk_context *tk, void *user), void *user);

/* This rank among all. The strings last for good. Rank 0 of 1 for NULL. */
TK_API tk_world tk_world_of(const tk_context *tk);
/* Rank 0 of 1 if the context did not open. */
TK_API tk_place tk_place_in(const tk_context *tk, tk_group group);

typedef struct tk_range {
    int64_t first, count;
} tk_range;

/* The samples of a batch that this rank reads. The others may hold anything. */
TK_API tk_range tk_share_of(const tk_context *tk, int64_t samples);

typedef struct tk_ticket {
    tk_group group;
    int64_t number;
} tk_ticket;

/* Starts exchanges among a group, after the device's work so far and in any order among themselves. Start a send and
 * a receive together if the peer sends too. The array is read during the call, and the buffers until the wait.
 * A group's exchanges end in order, trainkit's own among them, so the peers must not put theirs off until after a step.
 */
TK_API tk_ticket tk_exchange_start(tk_context *tk, tk_group group, const tk_exchange *exchanges, int64_t count);
/* The device's later work comes after those exchanges, and after the group's earlier ones. */
TK_API void tk_exchange_wait(tk_context *tk, tk_ticket ticket);
/* Replaces numbers in host memory by their sums over a group, taken in the ranks' order. */
TK_API void tk_sum_over(tk_context *tk, tk_group group, double *values, int64_t count);
/* The same with their largest. */
TK_API void tk_largest_over(tk_context *tk, tk_group group, double *values, int64_t count);
/* END PUBLIC */

/* NULL after an error, and while ops run on shapes alone: to find a model's parameters, or in another stage's blocks.
 */
static inline tki_comm *tki_comm_of(tk_context *tk, int group) {
    return tk && tk_ok(tk) && tk->device == &tk->own_device ? tk->mesh.comms[group] : NULL;
}

/* tki_gather, or NULL when that is. */
static inline const void *tki_gather_over(tk_context *tk, tk_group group, const void *own, int64_t bytes) {
    return tki_comm_of(tk, group) ? tki_gather(&tk->mesh, group, own, bytes) : NULL;
}
