/* Communicators: a channel with its queue of exchanges. Every call accepts NULL, and then does nothing. */
#pragma once
#include "comm/transport.h"

typedef struct tki_comm {
    tki_channel channel; /* with no transport if there is one rank, or if the others are imaginary */
    tk_exchange *posted; /* the batch that has yet to start */
    int64_t count, capacity;
    int64_t started, awaited; /* tickets */
    char *staging;            /* host memory, for a transport that cannot reach the device's */
    int64_t staging_capacity;
    int64_t sent[TK_RECEIVE + 1]; /* bytes so far, by kind */
} tki_comm;

/* Adds an exchange to the next batch, and returns that batch's ticket. */
TKI_API int64_t tki_post(tki_comm *comm, tk_exchange exchange);
/* Starts the batch. */
TKI_API void tki_flush(tki_comm *comm);
/* Starts that batch if need be, and waits for it and all earlier ones. */
TKI_API void tki_await(tki_comm *comm, int64_t ticket);
static inline void tki_drain(tki_comm *comm) { tki_await(comm, comm ? comm->started + (comm->count > 0) : 0); }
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
