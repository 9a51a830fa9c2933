/* An exchange is a collective, a send or a receive. A transport is the table of functions that carries exchanges:
 * threads, MPI and NCCL each fill one. A channel is one rank's end of a transport's connection among a group.
 *
 * Exchanges are started in batches, and each batch has a ticket to wait for. No wait is longer than the channel's
 * timeout, and the first error of a rank aborts its channels, so that the other ranks do not hang. */
#pragma once
#include "base/system.h"
#include "device/backend.h"

/* BEGIN PUBLIC */
/* What an exchange does in a group of n ranks, of which this one is number r. Brackets give the shapes of the buffers.
 * A sum of 16-bit elements may be rounded after each rank's term. */
typedef enum tk_exchange_kind {
    TK_ALL_REDUCE,     /* to[count] = the sum of every from[count]; they may be the same buffer */
    TK_REDUCE_SCATTER, /* to[count] = the sum of row r of every from[n, count] */
    TK_ALL_GATHER,     /* row i of to[n, count] = rank i's from[count], which may be that very row */
    TK_BROADCAST,      /* to[count] = the peer's from[count]; they may be the same buffer */
    TK_ALL_TO_ALL,     /* row i of to[n, count] = row r of rank i's from[n, count] */
    TK_SEND,           /* from[count] goes to the peer, which must be another rank */
    TK_RECEIVE         /* to[count] = what the peer sent; messages arrive in the order of sending */
} tk_exchange_kind;

typedef struct tk_exchange {
    tk_exchange_kind kind;
    const void *from; /* Both buffers are in the device's memory. They must not overlap unless the kind allows it. */
    void *to;
    int64_t count;
    tk_type type;
    int peer; /* a rank of the group: the source of a broadcast, or the other end of a send or a receive */
} tk_exchange;
/* END PUBLIC */

static inline bool tki_is_point_to_point(tk_exchange_kind kind) { return kind == TK_SEND || kind == TK_RECEIVE; }
/* Whether `from`, or `to`, has a row for each rank. */
static inline bool tki_reads_all_rows(tk_exchange_kind kind) {
    return kind == TK_REDUCE_SCATTER || kind == TK_ALL_TO_ALL;
}
static inline bool tki_writes_all_rows(tk_exchange_kind kind) { return kind == TK_ALL_GATHER || kind == TK_ALL_TO_ALL; }

/* What a device's transport needs all ranks to share before it can open: NCCL's ncclUniqueId. */
typedef struct tki_unique_id {
    int32_t words[32];
} tki_unique_id;

/* One rank's end of a connection among some ranks. Errors go to its device's env. */
typedef struct tki_channel {
    const struct tki_transport *transport;
    tki_device *device;
    void *state; /* the transport's own */
    int rank, size;
    double timeout;           /* the seconds after which any wait for another rank is an error */
    const char *const *alarm; /* optional, atomic: NULL until a rank in this process has failed, and then its error */
    int64_t process;          /* the process that opened it */
    tki_move_ticket upload;   /* a device's own transport starts the next batch only after this copy too */
} tki_channel;

/* The child of a fork shares the parent's connections but has none of its threads, so it must not call a transport. */
static inline bool tki_is_inherited(const tki_channel *channel) { return channel->process != tki_process(); }

/* Only `abort` and `close` are called once an error is set. A channel stays at one address while it is open. */
typedef struct tki_transport {
    const char *name;
    /* Like MPI_Comm_split: connects the ranks that give the same color, in the world's order. It sets the state of
     * `part`, whose other fields are set already. */
    void (*split)(tki_channel *world, tki_channel *part, int color);
    /* Starts exchanges that may run in any order, after the device's work so far. Tickets count a channel's batches
     * from 1. Counts are positive. The array is read only during the call. A device's own transport may be given a
     * batch in several parts, each with the batch's ticket. */
    void (*start)(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket);
    /* The device's later work comes after the batches up to that one. */
    void (*wait)(tki_channel *channel, int64_t ticket);
    /* Optional: moves exchanges along, and finds out whether a rank has failed. It does not block. A device's own
     * transport must have it, and accepts any of its channels. */
    void (*poll)(tki_channel *world);
    /* Ends the exchanges of the world and its parts, and tells the other ranks if it can. It is called once, by the
     * tki_fail that sets the first error, even if that is within another of these calls. */
    void (*abort)(tki_channel *world);
    /* Parts close first, in the same order on every rank. The state may be NULL or half made. */
    void (*close)(tki_channel *channel);

    /* A device's own transport has these two as well. One rank makes an id, and all open the world with it; or they
     * give the caller's own communicator, and `open` sets the rank and the size. */
    void (*identify)(tki_device *device, tki_unique_id *id);
    void (*open)(tki_channel *world, const tki_unique_id *id, void *callers);
} tki_transport;

/* Sets the error of a wait that timed out. */
static inline bool tki_fail_to_wait(const tki_channel *channel) {
    return tki_fail_as(channel->device->env, TK_ERROR_TIMEOUT,
                       "timed out after %g s of waiting for the other ranks (%s)", channel->timeout,
                       channel->transport->name);
}
