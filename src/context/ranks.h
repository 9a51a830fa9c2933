/* The public face of comm/: running ranks as threads, a rank's place in its groups, and exchanges of the caller's. */
#pragma once
#include "context/context.h"

/* BEGIN PUBLIC */
/* With several ranks, all of them make the same calls in the same order, with the same arguments unless a call says
 * otherwise, and all get the same results. An error on one ends them all: each call returns within the timeout. */

/* Opens a context, calls `run` with it even if it has an error, closes it, and returns what tk_close does. If
 * desc.ranks.count is above 1, it does so for that many ranks, each on a thread of its own and a GPU of its own if
 * there are enough, and returns 1 if any failed. The allocator then has to be thread-safe. */
TK_API int tk_run_ranks(tk_context_desc desc, void (*run)(tk_context *tk, void *user), void *user);

/* This rank's place among all ranks. The strings are never freed. For NULL it is rank 0 of 1. */
TK_API tk_world tk_world_of(const tk_context *tk);
/* This rank's place in a group. It is rank 0 of 1 if the context failed to open. */
TK_API tk_place tk_place_in(const tk_context *tk, tk_group group);

typedef struct tk_range {
    int64_t first, count;
} tk_range;

/* Which samples of a global batch this rank reads. The rest of the batch may hold anything on this rank. */
TK_API tk_range tk_share_of(const tk_context *tk, int64_t samples);

/* Names exchanges that have been started, in order to wait for them. */
typedef struct tk_ticket {
    tk_group group;
    int64_t number;
} tk_ticket;

/* Starts exchanges among a group. They run after the device's work so far, in any order among themselves. If the peer
 * sends too, start the send and the receive in one call. The array is read only during the call, but the buffers are in
 * use until the wait. A group's exchanges end in order, and trainkit's own are among them, so the other ranks must not
 * put their matching exchanges off until after a step. Ranks that are threads with GPUs wait here until their
 * peers have started too, and until every other rank has come to an exchange or to its end. */
TK_API tk_ticket tk_exchange_start(tk_context *tk, tk_group group, const tk_exchange *exchanges, int64_t count);
/* Makes the device's later work wait for those exchanges, and for the group's earlier ones. */
TK_API void tk_exchange_wait(tk_context *tk, tk_ticket ticket);
/* Replaces numbers in host memory by their sums over a group, taken in the ranks' order. */
TK_API void tk_sum_over(tk_context *tk, tk_group group, double *values, int64_t count);
/* Replaces numbers in host memory by their maxima over a group. */
TK_API void tk_largest_over(tk_context *tk, tk_group group, double *values, int64_t count);
/* END PUBLIC */

/* A group's communicator. It is NULL after an error, and while ops run on shapes alone, as they do to find a model's
 * parameters and in the blocks of another pipeline stage. */
static inline tki_comm *tki_comm_of(tk_context *tk, int group) {
    return tk && tk_ok(tk) && tk->device == &tk->own_device ? tk->mesh.comms[group] : NULL;
}

/* tki_gather, or NULL whenever tki_comm_of gives NULL. */
static inline const void *tki_gather_over(tk_context *tk, tk_group group, const void *own, int64_t bytes) {
    return tki_comm_of(tk, group) ? tki_gather(&tk->mesh, group, own, bytes) : NULL;
}
