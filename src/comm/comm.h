/* A communicator is a channel with a queue. Exchanges are posted to the queue, and start together as one batch when it
 * is flushed or awaited. Batches are numbered from 1 by their tickets and end in order, so ticket 0 is always done.
 * Every call accepts a NULL communicator, and then does nothing. */
#pragma once
#include "comm/transport.h"

enum { TKI_EXCHANGE_KINDS = TK_RECEIVE + 1 };

typedef struct tki_comm {
    tki_channel channel; /* It has no transport if there is one rank, or in a dry run, where the others do not exist. */
    tk_exchange *posted; /* the batch that has yet to start */
    int64_t count, capacity;
    int64_t started, awaited; /* the tickets of the last batch that was started, and of the last that was waited for */
    char *staging;            /* host memory, for a transport that cannot reach the device's */
    int64_t staging_capacity;
    int64_t sent[TKI_EXCHANGE_KINDS]; /* bytes so far, by kind */

    /* These are set only if the ranks are threads that use their devices' transport. See rounds.h. */
    tki_channel host; /* connects the same ranks' threads */
    void (*start_in_rounds)(struct tki_comm *comm);
} tki_comm;

/* Adds an exchange to the next batch, and returns that batch's ticket. */
TKI_API int64_t tki_post(tki_comm *comm, tk_exchange exchange);
/* Makes the next batch wait for a copy to the device, and for the earlier ones. The device's other work does not. */
static inline void tki_follow_upload(tki_comm *comm, tki_move_ticket ticket) {
    if (comm) comm->channel.upload = ticket;
}
/* Starts the batch. */
TKI_API void tki_flush(tki_comm *comm);
/* Starts that batch if need be, and waits for it and all earlier ones. */
TKI_API void tki_await(tki_comm *comm, int64_t ticket);
/* Waits for all that has been posted. */
static inline void tki_drain(tki_comm *comm) {
    if (comm) tki_await(comm, comm->count > 0 ? comm->started + 1 : comm->started);
}
static inline void tki_exchange_now(tki_comm *comm, tk_exchange exchange) { tki_await(comm, tki_post(comm, exchange)); }
TKI_API void tki_comm_close(tki_comm *comm);

static inline tk_exchange tki_exchange_of(tk_exchange_kind kind, const void *from, void *to, int64_t count,
                                          tk_type type) {
    const tk_exchange exchange = {kind, from, to, count, type, 0};
    return exchange;
}

/* The bytes that this rank reads from `from`, and that it writes to `to`. */
TKI_API int64_t tki_bytes_read(const tki_channel *channel, const tk_exchange *exchange);
TKI_API int64_t tki_bytes_written(const tki_channel *channel, const tk_exchange *exchange);

/* to[count] = the sum, in order and in fp32, of each term's `from` from element `first` on. All is in host memory. */
TKI_API void tki_sum_terms(void *to, const tk_exchange *terms, int term_count, int64_t first, int64_t count);
