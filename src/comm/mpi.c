/* Each exchange becomes one or more non-blocking MPI calls, and every wait is a loop of MPI_Test, so that it can time
 * out and hear of failures. A rank that fails sends its message to every other, on a communicator that carries nothing
 * else. MPI cannot cancel a collective, so once an error is set and that notice is sent, MPI is never called again. */
#include "comm/mpi.h"

#ifdef TRAINKIT_MPI
#include "base/monitor.h"
#include "base/system.h"

#include <limits.h>
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX /* its C++ bindings need a library of their own */
#endif
#include <mpi.h>

/* What all channels of one rank share. */
typedef struct tki_mpi_job {
    bool initialized_here;    /* MPI_Init was called for this job, so closing calls MPI_Finalize. */
    bool another_failed;      /* The error came from another rank, which has told everyone already. */
    MPI_Comm notices;         /* carries the messages of ranks that fail */
    MPI_Request listening;    /* the receive that waits for one */
    char notice[1024];        /* its buffer */
    MPI_Op sum_bf16, sum_f16; /* MPI has no 16-bit floats of its own. */
} tki_mpi_job;

typedef struct tki_mpi_request {
    MPI_Request handle;
    int64_t ticket;
} tki_mpi_request;

/* The state of a channel. */
typedef struct tki_mpi {
    tki_mpi_job *job;    /* points to the world's own_job */
    tki_mpi_job own_job; /* used only in the world's channel */
    MPI_Comm comm;
    tki_mpi_request *requests; /* those that have not ended, oldest first */
    int64_t count, capacity;
} tki_mpi;

enum { TKI_MPI_TAG = 0 }; /* Messages are matched by their order alone. */

/* ---- Errors and waiting ---- */

static bool tki_mpi_check(const tki_channel *channel, int status, const char *call) {
    if (status == MPI_SUCCESS) return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(status, text, &length);
    return tki_fail_as(channel->device->env, TK_ERROR_RANKS, "%s failed: %s", call, text);
}

/* Makes an MPI call unless an error is set already, and is true if the call was made and succeeded. */
#define TKI_MPI(channel, call, ...) \
    (!(channel)->device->env->failed && tki_mpi_check(channel, call(__VA_ARGS__), #call))

/* Looks for another rank's notice. Any test also moves all of MPI's requests along. */
static void tki_mpi_poll(tki_channel *channel) {
    tki_mpi_job *job = ((tki_mpi *)channel->state)->job;
    if (job->listening == MPI_REQUEST_NULL) return;
    MPI_Status status;
    int arrived = 0;
    if (!TKI_MPI(channel, MPI_Test, &job->listening, &arrived, &status) || !arrived) return;
    job->another_failed = true;
    tki_fail_as(channel->device->env, TK_ERROR_RANKS, "rank %d failed: %s", status.MPI_SOURCE, job->notice);
}

/* MPI_Wait with a timeout. */
static bool tki_mpi_finish(tki_channel *channel, MPI_Request *request) {
    const double began = tki_seconds();
    for (;;) {
        int done = 0;
        if (!TKI_MPI(channel, MPI_Test, request, &done, MPI_STATUS_IGNORE)) return false;
        if (done) return true;
        tki_mpi_poll(channel);
        if (tki_seconds() - began > channel->timeout) tki_fail_to_wait(channel);
        tki_pause(0);
    }
}

/* Goes before a call that blocks, to give it a timeout. */
static bool tki_mpi_barrier(tki_channel *channel, MPI_Comm comm) {
    MPI_Request request;
    if (!TKI_MPI(channel, MPI_Ibarrier, comm, &request)) return false;
    return tki_mpi_finish(channel, &request);
}

/* ---- Exchanges ---- */

/* inout[count] += in[count] */
static void tki_mpi_add(const void *in, void *inout, int count, tk_type type) {
    const tk_exchange terms[2] = {tki_exchange_of(TK_ALL_REDUCE, in, NULL, count, type),
                                  tki_exchange_of(TK_ALL_REDUCE, inout, NULL, count, type)};
    tki_sum_terms(inout, terms, 2, 0, count);
}

/* NOLINTBEGIN(readability-non-const-parameter): MPI sets these signatures */
static void tki_mpi_add_bf16(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    tki_mpi_add(in, inout, *count, TK_BF16);
}

static void tki_mpi_add_f16(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    tki_mpi_add(in, inout, *count, TK_F16);
}
/* NOLINTEND(readability-non-const-parameter) */

static MPI_Datatype tki_mpi_type(tk_type type) {
    if (type == TK_BF16 || type == TK_F16) return MPI_UINT16_T;
    return type == TK_F32 ? MPI_FLOAT : MPI_UINT32_T;
}

static MPI_Op tki_mpi_sum(const tki_mpi_job *job, tk_type type) {
    if (type == TK_BF16) return job->sum_bf16;
    return type == TK_F16 ? job->sum_f16 : MPI_SUM;
}

/* Makes the MPI call for an exchange whose count fits an int. */
static bool tki_mpi_issue(tki_channel *channel, tk_exchange e, MPI_Request *request) {
    const tki_mpi *mpi = (const tki_mpi *)channel->state;
    MPI_Comm comm = mpi->comm;
    MPI_Datatype type = tki_mpi_type(e.type);
    MPI_Op sum = tki_mpi_sum(mpi->job, e.type);
    const int count = (int)e.count;
    const int64_t bytes = e.count * tki_type_size(e.type);
    const char *own_row = (const char *)e.to + (e.kind == TK_ALL_GATHER ? channel->rank * bytes : 0);
    const void *from = e.from == own_row ? MPI_IN_PLACE : e.from;
    switch (e.kind) {
    case TK_ALL_REDUCE: return TKI_MPI(channel, MPI_Iallreduce, from, e.to, count, type, sum, comm, request);
    case TK_REDUCE_SCATTER:
        return TKI_MPI(channel, MPI_Ireduce_scatter_block, e.from, e.to, count, type, sum, comm, request);
    case TK_ALL_GATHER: return TKI_MPI(channel, MPI_Iallgather, from, count, type, e.to, count, type, comm, request);
    case TK_BROADCAST:
        /* MPI's broadcast has only one buffer. */
        if (e.peer == channel->rank && e.from && e.to && e.from != e.to) memcpy(e.to, e.from, (size_t)bytes);
        return TKI_MPI(channel, MPI_Ibcast, e.to, count, type, e.peer, comm, request);
    case TK_ALL_TO_ALL: return TKI_MPI(channel, MPI_Ialltoall, e.from, count, type, e.to, count, type, comm, request);
    case TK_SEND: return TKI_MPI(channel, MPI_Isend, e.from, count, type, e.peer, TKI_MPI_TAG, comm, request);
    case TK_RECEIVE: return TKI_MPI(channel, MPI_Irecv, e.to, count, type, e.peer, TKI_MPI_TAG, comm, request);
    }
    return false;
}

/* MPI counts in an int, and its sums take scratch memory of the message's size. So an exchange of one row goes in
 * pieces of this many elements. One with a row for each rank cannot, since a piece of it would not be contiguous. */
enum { TKI_MPI_MOST_ELEMENTS = 1 << 24 };

static void tki_mpi_start_exchange(tki_channel *channel, tk_exchange whole, int64_t ticket) {
    tki_mpi *mpi = (tki_mpi *)channel->state;
    tki_env *env = channel->device->env;
    const bool has_rows = tki_reads_all_rows(whole.kind) || tki_writes_all_rows(whole.kind);
    if (has_rows && whole.count > INT_MAX / channel->size)
        tki_fail_as(env, TK_ERROR_UNSUPPORTED, "MPI cannot exchange %d rows of %lld elements at once", channel->size,
                    (long long)whole.count);
    const int64_t most = has_rows ? whole.count : (int64_t)TKI_MPI_MOST_ELEMENTS;
    const int64_t size = tki_type_size(whole.type);
    for (int64_t done = 0; done < whole.count; done += most) {
        mpi->requests = (tki_mpi_request *)tki_grow(env, mpi->requests, &mpi->capacity, mpi->count + 1,
                                                    sizeof(tki_mpi_request), "exchanges");
        if (env->failed) return;
        tk_exchange piece = whole;
        piece.count = tki_min(most, whole.count - done);
        if (piece.from) piece.from = (const char *)whole.from + done * size;
        if (piece.to) piece.to = (char *)whole.to + done * size;
        tki_mpi_request *request = &mpi->requests[mpi->count++];
        request->ticket = ticket;
        tki_mpi_issue(channel, piece, &request->handle);
    }
}

static void tki_mpi_start(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket) {
    for (int64_t i = 0; i < count && !channel->device->env->failed; i++)
        tki_mpi_start_exchange(channel, batch[i], ticket);
}

static void tki_mpi_wait(tki_channel *channel, int64_t ticket) {
    tki_mpi *mpi = (tki_mpi *)channel->state;
    int64_t ended = 0;
    for (; ended < mpi->count && mpi->requests[ended].ticket <= ticket; ended++)
        tki_mpi_finish(channel, &mpi->requests[ended].handle);
    mpi->count -= ended;
    if (ended) memmove(mpi->requests, mpi->requests + ended, (size_t)mpi->count * sizeof *mpi->requests);
}

/* ---- Opening and closing ---- */

/* Gives a channel its state, which has no communicator yet. */
static tki_mpi *tki_mpi_new(tki_channel *channel, tki_mpi_job *job) {
    tki_mpi *mpi = (tki_mpi *)tki_alloc(channel->device->env, 1, sizeof *mpi, "a group of ranks");
    if (!mpi) return NULL;
    mpi->job = job;
    mpi->comm = MPI_COMM_NULL;
    channel->state = mpi;
    return mpi;
}

static void tki_mpi_split(tki_channel *world, tki_channel *part, int color) {
    const tki_mpi *whole = (const tki_mpi *)world->state;
    tki_mpi *mpi = tki_mpi_new(part, whole->job);
    if (!mpi || !tki_mpi_barrier(world, whole->comm)) return;
    (void)TKI_MPI(world, MPI_Comm_split, whole->comm, color, world->rank, &mpi->comm);
}

/* Tries until the deadline to send a notice. Returns false if MPI would not even start the send. */
static bool tki_mpi_send_notice(const tki_mpi_job *job, int rank, const char *message, double deadline) {
    MPI_Request request;
    const int status = MPI_Isend(message, (int)strlen(message), MPI_CHAR, rank, TKI_MPI_TAG, job->notices, &request);
    if (status != MPI_SUCCESS) return false;
    for (;;) {
        int sent = 0;
        if (MPI_Test(&request, &sent, MPI_STATUS_IGNORE) != MPI_SUCCESS) return true;
        if (sent || tki_seconds() >= deadline) return true;
        tki_pause(0);
    }
}

/* Tells the other ranks, for at most a second in all. The requests of unfinished exchanges stay where they are. */
static void tki_mpi_abort(tki_channel *world) {
    const tki_mpi *mpi = (const tki_mpi *)world->state;
    if (!mpi || mpi->job->listening == MPI_REQUEST_NULL) return;
    MPI_Cancel(&mpi->job->listening);
    if (mpi->job->another_failed) return;
    const double deadline = tki_seconds() + 1;
    for (int rank = 0; rank < world->size; rank++) {
        if (rank == world->rank) continue;
        if (!tki_mpi_send_notice(mpi->job, rank, world->device->env->message, deadline)) return;
    }
}

/* Whether this MPI is an MPICH before 4.2 that runs over UCX. Its MPI_Finalize needs an answer from each rank that this
 * one has sent to over TCP, and then stops answering. So a rank that enters it late waits for ever. */
static bool tki_mpi_must_finalize_together(void) {
#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION < 40200000
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int length;
    MPI_Get_library_version(version, &length);
    return strstr(version, "ch4:ucx") != NULL;
#else
    return false;
#endif
}

/* Keeps any rank from getting through such an MPI_Finalize before all have entered it. Each rank sends to every other,
 * so it will need an answer from all. The pause then lets all leave MPI, so that none answers before it has asked. */
static bool tki_mpi_line_up(tki_channel *world, MPI_Comm comm) {
    for (int distance = 1; distance < world->size; distance++) {
        const int receiver = (world->rank + distance) % world->size;
        const int sender = (world->rank + world->size - distance) % world->size;
        MPI_Request send;
        MPI_Request receive;
        if (!TKI_MPI(world, MPI_Isend, NULL, 0, MPI_CHAR, receiver, TKI_MPI_TAG, comm, &send)) return false;
        if (!TKI_MPI(world, MPI_Irecv, NULL, 0, MPI_CHAR, sender, TKI_MPI_TAG, comm, &receive)) return false;
        if (!tki_mpi_finish(world, &send) || !tki_mpi_finish(world, &receive)) return false;
    }
    if (!tki_mpi_barrier(world, comm)) return false;
    const double until = tki_seconds() + 1;
    while (tki_seconds() < until) tki_pause(10); /* A signal would cut one long pause short. */
    return true;
}

/* The barrier lets a rank that has finished learn of a failure, and keeps MPI_Finalize from waiting for ever.
 * On the communicator of the exchanges, it could match one that a rank which is still at work starts. */
static void tki_mpi_end_job(tki_channel *world, tki_mpi *mpi) {
    tki_mpi_job *job = mpi->job;
    if (!tki_mpi_barrier(world, job->notices)) return;
    const bool lines_up = job->initialized_here && tki_mpi_must_finalize_together();
    if (lines_up && !tki_mpi_line_up(world, mpi->comm)) return;
    MPI_Cancel(&job->listening);
    MPI_Wait(&job->listening, MPI_STATUS_IGNORE);
    MPI_Op_free(&job->sum_bf16);
    MPI_Op_free(&job->sum_f16);
    MPI_Comm_free(&job->notices);
    MPI_Comm_free(&mpi->comm);
    if (job->initialized_here) MPI_Finalize();
}

static void tki_mpi_close(tki_channel *channel) {
    tki_mpi *mpi = (tki_mpi *)channel->state;
    if (!mpi) return;
    const bool is_world = mpi->job == &mpi->own_job;
    if (is_world) {
        tki_mpi_end_job(channel, mpi);
    } else {
        (void)TKI_MPI(channel, MPI_Comm_free, &mpi->comm);
    }
    channel->state = NULL;
    tki_free(channel->device->env, mpi->requests);
    tki_free(channel->device->env, mpi);
}

/* Duplicates a communicator, with a timeout. The copy returns its errors instead of ending the process. */
static bool tki_mpi_copy_comm(tki_channel *world, MPI_Comm from, MPI_Comm *to) {
    MPI_Request request;
    if (!TKI_MPI(world, MPI_Comm_idup, from, to, &request)) return false;
    if (!tki_mpi_finish(world, &request)) return false;
    return TKI_MPI(world, MPI_Comm_set_errhandler, *to, MPI_ERRORS_RETURN);
}

bool tki_mpi_usually_accepts(tki_mpi_offer offer) {
    if (offer == TKI_OFFER_MPIRUN) return true;
#ifdef OPEN_MPI
    return offer == TKI_OFFER_SLURM_PMIX;
#else
    return offer == TKI_OFFER_SLURM_PMI;
#endif
}

/* Calls MPI_Init unless the program has. Returns whether it did. */
static bool tki_mpi_initialize(tki_channel *world) {
    int initialized = 0;
    int finalized = 0;
    MPI_Initialized(&initialized);
    MPI_Finalized(&finalized);
    if (finalized)
        tki_fail(world->device->env, "MPI has been finalized; to open contexts in turn, call MPI_Init yourself first");
    if (initialized) return false;
    int thread_level;
    return TKI_MPI(world, MPI_Init_thread, NULL, NULL, MPI_THREAD_SERIALIZED, &thread_level);
}

static const tki_transport tki_mpi_transport = {
    /* name */ "MPI",
    /* split */ tki_mpi_split,
    /* start */ tki_mpi_start,
    /* wait */ tki_mpi_wait,
    /* poll */ tki_mpi_poll,
    /* abort */ tki_mpi_abort,
    /* close */ tki_mpi_close,
    /* identify */ NULL,
    /* open */ NULL,
};

void tki_mpi_open(tki_channel *world, const void *callers) {
    tki_mpi *mpi = tki_mpi_new(world, NULL);
    if (!mpi) return;
    world->transport = &tki_mpi_transport;
    tki_mpi_job *job = &mpi->own_job;
    mpi->job = job;
    job->listening = MPI_REQUEST_NULL;
    job->notices = MPI_COMM_NULL;
    job->initialized_here = tki_mpi_initialize(world);

    MPI_Comm original = callers ? *(const MPI_Comm *)callers : MPI_COMM_WORLD;
    if (!tki_mpi_copy_comm(world, original, &mpi->comm)) return;
    if (!tki_mpi_copy_comm(world, mpi->comm, &job->notices)) return;
    MPI_Comm_rank(mpi->comm, &world->rank);
    MPI_Comm_size(mpi->comm, &world->size);

    const int commutative = 1;
    (void)TKI_MPI(world, MPI_Op_create, tki_mpi_add_bf16, commutative, &job->sum_bf16);
    (void)TKI_MPI(world, MPI_Op_create, tki_mpi_add_f16, commutative, &job->sum_f16);
    const int longest_notice = (int)sizeof job->notice - 1; /* The zeroed buffer keeps a terminator. */
    (void)TKI_MPI(world, MPI_Irecv, job->notice, longest_notice, MPI_CHAR, MPI_ANY_SOURCE, TKI_MPI_TAG, job->notices,
                  &job->listening);
}
#endif /* TRAINKIT_MPI */
