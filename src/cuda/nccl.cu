/* Each channel, which is a group of ranks, has a *link*: a nonblocking communicator and a stream of its own. A batch of
 * exchanges is one NCCL group call on that stream. One event makes it follow the context's stream, and another lets
 * that stream wait for it. These streams have the highest priority, so that an exchange does not queue behind the
 * blocks of the kernel that it is meant to overlap.
 *
 * Kernels of two communicators deadlock if two GPUs start them in opposite orders and cannot run both at once. So each
 * batch also follows the one before it on any other link, unless NCCL has been asked to keep that order itself.
 *
 * An NCCL kernel whose peer has died never ends, and the rank's thread may be stuck waiting for the GPU. So each rank
 * has a watchdog thread, which aborts all of its communicators after a timeout or an error. That frees the GPU.
 * The stuck thread may hold a lock of the driver, as a kernel's first launch does, and then any CUDA call would block.
 * So the watchdog makes none while it watches. It reads counters in pinned memory, which the links' streams write.
 *
 * One lock guards all the state here, and every use of a communicator. It is never held in a call that may wait for the
 * GPU or set the context's error. A failure under the lock goes to a separate tki_env, whose first error aborts every
 * communicator. The rank's thread then adopts that error through tki_cuda_poll_errors. */
#include "cuda/nccl.cuh"

#include "base/monitor.h"
#include "base/system.h"
#include "cuda/mover.cuh"

#ifdef TRAINKIT_NCCL
#include <nccl.h>
#include <stdlib.h>

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 18, 0)
#error "TRAINKIT_NCCL needs NCCL 2.18 or later, for ncclCommSplit"
#endif

enum { TKI_NCCL_RING = 64 }; /* the batches of a channel by which the host may run ahead of the GPU */

#define TKI_NCCL_WATCH_SECONDS 0.01 /* between the watchdog's rounds */
/* A wait spins for this long before it sleeps, since a launch takes microseconds and a new connection far longer. */
#define TKI_NCCL_SPIN_SECONDS 0.01

/* How far a link's stream has got, in launches. The GPU writes it, and the watchdog reads it. */
struct tki_nccl_progress {
    int64_t reached;
    int64_t finished;
};

/* A channel's state. */
struct tki_nccl_link {
    ncclComm_t comm; /* atomic: a thread of NCCL's sets it at the end of a split */
    bool ended;      /* it has been aborted, or is being destroyed */
    struct tki_nccl *nccl;
    tki_nccl_link *next;
    cudaStream_t stream;
    /* A batch's events, by its ticket modulo the ring. */
    cudaEvent_t reached[TKI_NCCL_RING]; /* on the context's stream, before the batch */
    cudaEvent_t done[TKI_NCCL_RING];    /* on this stream, after it */
    int64_t started;                    /* the latest ticket that is on the stream */
    int64_t launches;                   /* so far. A batch that comes in parts takes several. */
    tki_nccl_progress *progress;        /* in pinned memory */
    int64_t watched;                    /* the latest launch that the watchdog has seen running */
    double deadline;                    /* of that launch */
};

/* What all of a rank's channels share with its watchdog. */
struct tki_nccl {
    tki_nccl_link first; /* the world's link, which heads the list of all */
    tki_monitor monitor; /* the lock */
    tki_thread watchdog;
    bool watching;         /* the watchdog has made its one CUDA call */
    tki_env env;           /* takes the failures that happen under the lock */
    tki_device device;     /* a copy of the rank's device, whose errors go to that env */
    tki_channel world;     /* likewise, of the rank's world */
    ncclComm_t awaited;    /* the communicator whose call may be in progress */
    bool orders_launches;  /* NCCL itself keeps the host's order among communicators */
    tki_nccl_link *latest; /* the open link that launched last, or NULL. Only the rank's thread uses it. */
    bool must_leak;        /* a split that we cannot abort may yet write to first.comm, so this is never freed */
};

static tki_nccl_link *tki_link_of(const tki_channel *channel) { return (tki_nccl_link *)channel->state; }
static ncclComm_t tki_nccl_comm(tki_nccl_link *link) { return __atomic_load_n(&link->comm, __ATOMIC_ACQUIRE); }

static bool tki_nccl_check(tki_env *env, ncclResult_t status, const char *what) {
    if (status == ncclSuccess || status == ncclInProgress) return true;
    const char *detail = ncclGetLastError(NULL);
    return tki_fail_as(env, TK_ERROR_RANKS, "NCCL failed at or before %s: %s%s%s", what, ncclGetErrorString(status),
                       *detail ? ": " : "", detail);
}

/* These are for the holder of the lock. After a failure the communicators are gone, so no call is made. */
#define TKI_NCCL(nccl, call, ...) (!(nccl)->env.failed && tki_nccl_check(&(nccl)->env, call(__VA_ARGS__), #call))

/* Whether a communicator's last call is still in progress. An asynchronous error becomes a failure here. */
static bool tki_nccl_is_busy(tki_nccl *nccl, ncclComm_t comm, const char *what) {
    ncclResult_t state = ncclSuccess;
    if (!TKI_NCCL(nccl, ncclCommGetAsyncError, comm, &state)) return false;
    if (!tki_nccl_check(&nccl->env, state, what)) return false;
    return state == ncclInProgress;
}

/* An error is already set, so the status has nowhere to go. */
static void tki_nccl_abort_link(tki_nccl_link *link) {
    const ncclComm_t comm = tki_nccl_comm(link);
    if (!comm || link->ended) return;
    link->ended = true;
    ncclCommAbort(comm);
}

/* Called, with the lock held, by the first failure in nccl->env. */
static void tki_nccl_abort_all(void *listener) {
    tki_nccl *nccl = (tki_nccl *)listener;
    /* The rank's thread is told first, because an aborted exchange looks like a finished one. */
    __atomic_store_n(&tki_cuda_of(&nccl->device)->alert, &nccl->env, __ATOMIC_SEQ_CST);

    /* Within a group call, all kernels are told to stop before NCCL waits for any. */
    const bool grouped = ncclGroupStart() == ncclSuccess;
    /* NCCL does wait for a call in progress, which the others' kernels may be holding up, so the others come first. */
    for (tki_nccl_link *link = &nccl->first; link; link = link->next)
        if (tki_nccl_comm(link) != nccl->awaited) tki_nccl_abort_link(link);
    /* If that call is a split, it may yet produce a communicator, which comes after the world's in the list. */
    for (tki_nccl_link *link = &nccl->first; link; link = link->next) tki_nccl_abort_link(link);
    if (grouped) ncclGroupEnd();
}

/* The caller holds the lock. This waits for a communicator to complete its last call, releases the lock, and returns
 * whether the context has no error. */
static bool tki_nccl_wait_and_unlock(tki_channel *channel, ncclComm_t comm, const char *what) {
    tki_nccl *nccl = tki_link_of(channel)->nccl;
    nccl->awaited = comm;
    const double began = tki_seconds();
    while (tki_nccl_is_busy(nccl, comm, what)) {
        const double waited = tki_seconds() - began;
        if (waited > channel->timeout) tki_fail_to_wait(&nccl->world);
        tki_unlock(&nccl->monitor);
        tki_pause(waited > TKI_NCCL_SPIN_SECONDS);
        tki_lock(&nccl->monitor);
    }
    tki_unlock(&nccl->monitor);
    return tki_cuda_poll_errors(channel->device);
}

/* The watchdog's look at one link. A launch's time counts from when the GPU reaches it, so that a long queue of other
 * work is not taken for a hang. */
static void tki_nccl_inspect(tki_nccl *nccl, tki_nccl_link *link) {
    if (tki_nccl_comm(link)) tki_nccl_is_busy(nccl, tki_nccl_comm(link), "an exchange");
    const int64_t reached = __atomic_load_n(&link->progress->reached, __ATOMIC_ACQUIRE);
    const int64_t finished = __atomic_load_n(&link->progress->finished, __ATOMIC_ACQUIRE);
    if (finished >= reached) return;
    if (link->watched != reached) {
        link->watched = reached;
        link->deadline = tki_seconds() + nccl->world.timeout;
    } else if (tki_seconds() > link->deadline) {
        tki_fail_to_wait(&nccl->world);
    }
}

/* The watchdog thread. It ends when the world closes, or after a failure. */
static void *tki_nccl_watch(void *argument) {
    tki_nccl *nccl = (tki_nccl *)argument;
    tki_lock(&nccl->monitor);
    tki_cuda_enter(&nccl->device); /* An abort on a thread with no current device would open GPU 0. */
    nccl->watching = true;
    tki_notify(&nccl->monitor);
    while (!nccl->first.ended && !nccl->env.failed) {
        const char *alarm = nccl->world.alarm ? __atomic_load_n(nccl->world.alarm, __ATOMIC_ACQUIRE) : NULL;
        if (alarm) tki_fail_as(&nccl->env, TK_ERROR_RANKS, "%s", alarm);
        for (tki_nccl_link *link = &nccl->first; link; link = link->next) tki_nccl_inspect(nccl, link);
        tki_monitor_wait(&nccl->monitor, tki_seconds() + TKI_NCCL_WATCH_SECONDS);
    }
    tki_unlock(&nccl->monitor);
    return NULL;
}

struct tki_progress_job {
    int64_t *counter;
    int64_t value;
};

static __global__ void tki_progress_kernel(tki_progress_job job) { *job.counter = job.value; }

/* Sets one of a link's counters to its number of launches, once its stream gets here. */
static void tki_nccl_report_progress(tki_device *device, const tki_nccl_link *link, int64_t *counter) {
    const tki_progress_job job = {counter, link->launches};
    tki_launch(device, tki_progress_kernel, {"an exchange", 1, dim3(1), 0, link->stream}, job);
}

/* Creates a link's stream, its counters and its events. */
static bool tki_nccl_create_stream(tki_device *device, tki_nccl_link *link) {
    int lowest = 0;
    int highest = 0;
    if (!tki_cuda_enter(device)) return false;
    if (!TKI_CUDA(device, cudaDeviceGetStreamPriorityRange, &lowest, &highest)) return false;
    if (!TKI_CUDA(device, cudaStreamCreateWithPriority, &link->stream, cudaStreamNonBlocking, highest)) return false;
    if (!TKI_CUDA(device, cudaMallocHost, (void **)&link->progress, sizeof *link->progress)) return false;
    memset(link->progress, 0, sizeof *link->progress);
    tki_nccl_report_progress(device, link, &link->progress->reached); /* This loads the kernel before any exchange. */
    for (int i = 0; i < TKI_NCCL_RING; i++) {
        if (!TKI_CUDA(device, cudaEventCreateWithFlags, &link->reached[i], cudaEventDisableTiming)) return false;
        if (!TKI_CUDA(device, cudaEventCreateWithFlags, &link->done[i], cudaEventDisableTiming)) return false;
    }
    return !device->env->failed;
}

static void tki_nccl_destroy_stream(tki_device *device, tki_nccl_link *link) {
    for (int i = 0; i < TKI_NCCL_RING; i++) {
        if (link->reached[i]) TKI_CUDA(device, cudaEventDestroy, link->reached[i]);
        if (link->done[i]) TKI_CUDA(device, cudaEventDestroy, link->done[i]);
    }
    if (!link->stream) return;
    TKI_CUDA(device, cudaStreamSynchronize, link->stream); /* It may have yet to write a counter. */
    TKI_CUDA(device, cudaStreamDestroy, link->stream);
    if (link->progress) TKI_CUDA(device, cudaFreeHost, link->progress);
}

/* Refuses the release whose nonblocking communicators hang at random, and finds out who keeps the order of launches. It
 * asks the library that was loaded, which need not be the header's. */
static bool tki_nccl_check_release(tki_env *env, tki_nccl *nccl) {
    int version = 0;
    if (!tki_nccl_check(env, ncclGetVersion(&version), "ncclGetVersion")) return false;
    const int first_that_hangs = NCCL_VERSION(2, 26, 0);
    const int first_that_is_mended = NCCL_VERSION(2, 27, 0);
    if (version >= first_that_hangs && version < first_that_is_mended)
        return tki_fail_as(env, TK_ERROR_UNSUPPORTED,
                           "NCCL 2.26.%d can hang with the nonblocking communicators that trainkit uses: install 2.27 "
                           "or later",
                           version - first_that_hangs);
    const char *setting = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    const bool knows_the_setting = version >= NCCL_VERSION(2, 26, 0);
    nccl->orders_launches = knows_the_setting && setting && strcmp(setting, "1") == 0;
    return true;
}

void tki_nccl_identify(tki_device *device, tki_unique_id *id) {
    static_assert(sizeof(ncclUniqueId) == sizeof *id, "an id is passed on whole");
    if (tki_cuda_enter(device)) tki_nccl_check(device->env, ncclGetUniqueId((ncclUniqueId *)id), "ncclGetUniqueId");
}

/* Makes the world a duplicate of the caller's communicator, which is never ours to abort. The split blocks if that one
 * does. It is called with the lock held, and releases it. */
static void tki_nccl_duplicate(tki_nccl *nccl, tki_channel *world, ncclComm_t callers, ncclConfig_t *config) {
    const int ours = tki_cuda_of(world->device)->ordinal;
    int theirs = ours;
    if (TKI_NCCL(nccl, ncclCommCuDevice, callers, &theirs) && theirs != ours)
        tki_fail(&nccl->env, "the ncclComm_t is on GPU %d, but the context is on GPU %d", theirs, ours);
    (void)TKI_NCCL(nccl, ncclCommCount, callers, &world->size);
    (void)TKI_NCCL(nccl, ncclCommUserRank, callers, &world->rank);
    const bool began = TKI_NCCL(nccl, ncclCommSplit, callers, 0, world->rank, &nccl->first.comm, config);
    tki_nccl_wait_and_unlock(world, callers, "ncclCommSplit");
    nccl->must_leak = began && !tki_nccl_comm(&nccl->first);
}

void tki_nccl_open(tki_channel *world, const tki_unique_id *id, void *callers) {
    tki_device *device = world->device;
    tki_nccl *nccl = (tki_nccl *)tki_alloc(device->env, 1, sizeof *nccl, "NCCL");
    if (!nccl) return;
    tki_monitor_open(&nccl->monitor);
    nccl->env.on_failure = tki_nccl_abort_all;
    nccl->env.listener = nccl;
    nccl->device = *device;
    nccl->device.env = &nccl->env;
    nccl->world = *world;
    nccl->world.device = &nccl->device;
    nccl->first.nccl = nccl;
    world->state = &nccl->first;
    if (!tki_nccl_check_release(device->env, nccl)) return;
    if (!tki_nccl_create_stream(device, &nccl->first)) return;
    if (!tki_thread_start(device->env, &nccl->watchdog, tki_nccl_watch, nccl, "NCCL's watchdog")) return;

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclUniqueId unique;
    memcpy(&unique, id, sizeof unique);
    tki_lock(&nccl->monitor);
    while (!nccl->watching) tki_monitor_wait(&nccl->monitor, tki_seconds() + TKI_NCCL_WATCH_SECONDS);
    if (callers) {
        tki_nccl_duplicate(nccl, world, (ncclComm_t)callers, &config);
        return;
    }
    (void)TKI_NCCL(nccl, ncclCommInitRankConfig, &nccl->first.comm, world->size, unique, world->rank, &config);
    tki_nccl_wait_and_unlock(world, nccl->first.comm, "ncclCommInitRankConfig");
}

void tki_nccl_split(tki_channel *world, tki_channel *part, int color) {
    tki_nccl *nccl = tki_link_of(world)->nccl;
    tki_nccl_link *link = (tki_nccl_link *)tki_alloc(world->device->env, 1, sizeof *link, "a group of ranks");
    if (!link) return;
    link->nccl = nccl;
    part->state = link;
    if (!tki_nccl_create_stream(world->device, link)) return;
    tki_lock(&nccl->monitor);
    link->next = nccl->first.next;
    nccl->first.next = link;
    (void)TKI_NCCL(nccl, ncclCommSplit, nccl->first.comm, color, world->rank, &link->comm, NULL);
    tki_nccl_wait_and_unlock(world, nccl->first.comm, "ncclCommSplit");
}

static ncclDataType_t tki_nccl_type(tk_type type) {
    switch (type) {
    case TK_BF16: return ncclBfloat16;
    case TK_F16: return ncclFloat16;
    case TK_I32: return ncclInt32;
    default: return ncclFloat32;
    }
}

/* Adds one exchange to the open group call. An all-to-all is a send and a receive for each peer. */
static ncclResult_t tki_nccl_post(const tki_channel *channel, tk_exchange e) {
    const ncclDataType_t type = tki_nccl_type(e.type);
    const ncclComm_t comm = tki_link_of(channel)->comm;
    const cudaStream_t stream = tki_link_of(channel)->stream;
    const size_t count = (size_t)e.count;
    switch (e.kind) {
    case TK_ALL_REDUCE: return ncclAllReduce(e.from, e.to, count, type, ncclSum, comm, stream);
    case TK_REDUCE_SCATTER: return ncclReduceScatter(e.from, e.to, count, type, ncclSum, comm, stream);
    case TK_ALL_GATHER: return ncclAllGather(e.from, e.to, count, type, comm, stream);
    case TK_BROADCAST: return ncclBroadcast(e.from, e.to, count, type, e.peer, comm, stream);
    case TK_SEND: return ncclSend(e.from, count, type, e.peer, comm, stream);
    case TK_RECEIVE: return ncclRecv(e.to, count, type, e.peer, comm, stream);
    case TK_ALL_TO_ALL: break;
    }
    const size_t row = count * (size_t)tki_type_size(e.type);
    ncclResult_t status = ncclSuccess;
    for (int peer = 0; peer < channel->size && status == ncclSuccess; peer++) {
        status = ncclSend((const char *)e.from + peer * row, count, type, peer, comm, stream);
        if (status == ncclSuccess) status = ncclRecv((char *)e.to + peer * row, count, type, peer, comm, stream);
    }
    return status;
}

/* Makes a link's stream wait for all that a batch has to follow. */
static bool tki_nccl_order_batch(const tki_channel *channel, int64_t ticket) {
    tki_device *device = channel->device;
    const tki_nccl_link *link = tki_link_of(channel);
    const cudaEvent_t reached = link->reached[ticket % TKI_NCCL_RING];
    if (!TKI_CUDA(device, cudaEventRecord, reached, tki_cuda_of(device)->stream)) return false;
    if (!TKI_CUDA(device, cudaStreamWaitEvent, link->stream, reached, 0)) return false;
    if (!tki_cuda_follow_move(device, link->stream, channel->upload)) return false;

    const tki_nccl_link *latest = link->nccl->latest;
    if (link->nccl->orders_launches || !latest || latest == link) return true;
    return TKI_CUDA(device, cudaStreamWaitEvent, link->stream, latest->done[latest->started % TKI_NCCL_RING], 0);
}

/* Makes a batch one group call. The caller holds the lock. */
static void tki_nccl_post_batch(const tki_channel *channel, const tk_exchange *batch, int64_t count) {
    tki_nccl *nccl = tki_link_of(channel)->nccl;
    if (nccl->env.failed) return;
    if (!tki_nccl_check(&nccl->env, ncclGroupStart(), "ncclGroupStart")) return;
    ncclResult_t status = ncclSuccess;
    for (int64_t i = 0; i < count && status == ncclSuccess; i++) status = tki_nccl_post(channel, batch[i]);
    const ncclResult_t end_status = ncclGroupEnd(); /* before any abort, which an open group would put off */
    tki_nccl_check(&nccl->env, status == ncclSuccess ? end_status : status, "an exchange");
}

/* It returns only once the batch is on its stream, so all ranks launch in one order across communicators. */
void tki_nccl_start(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket) {
    tki_device *device = channel->device;
    tki_nccl_link *link = tki_link_of(channel);
    tki_nccl *nccl = link->nccl;
    const cudaEvent_t done = link->done[ticket % TKI_NCCL_RING];
    if (!tki_cuda_enter(device)) return;
    /* A new batch takes over the events of the one a whole ring ago, so it waits if that is unfinished. */
    const bool is_new_batch = ticket != link->started;
    if (is_new_batch && !TKI_CUDA(device, cudaEventSynchronize, done)) return;
    if (!tki_nccl_order_batch(channel, ticket)) return;
    link->launches++;
    tki_nccl_report_progress(device, link, &link->progress->reached);

    tki_lock(&nccl->monitor);
    tki_nccl_post_batch(channel, batch, count);
    if (!tki_nccl_wait_and_unlock(channel, link->comm, "an exchange")) return;
    if (!TKI_CUDA(device, cudaEventRecord, done, link->stream)) return;
    tki_nccl_report_progress(device, link, &link->progress->finished);
    link->started = ticket;
    nccl->latest = link;
}

void tki_nccl_wait(tki_channel *channel, int64_t ticket) {
    tki_device *device = channel->device;
    const tki_nccl_link *link = tki_link_of(channel);
    if (ticket <= link->started - TKI_NCCL_RING) return; /* it finished before its events were reused */
    if (!tki_cuda_enter(device)) return;
    TKI_CUDA(device, cudaStreamWaitEvent, tki_cuda_of(device)->stream, link->done[ticket % TKI_NCCL_RING], 0);
}

void tki_nccl_poll(tki_channel *world) { tki_cuda_poll_errors(world->device); }

/* Adopting the context's error aborts every communicator. NCCL's abort may return before its kernels have left the
 * buffers, so this then waits for the streams. */
void tki_nccl_abort(tki_channel *world) {
    if (!world->state) return;
    tki_nccl *nccl = tki_link_of(world)->nccl;
    tki_lock(&nccl->monitor);
    tki_adopt_error(&nccl->env, world->device->env);
    tki_unlock(&nccl->monitor);
    for (const tki_nccl_link *link = &nccl->first; link; link = link->next)
        if (link->stream) TKI_CUDA(world->device, cudaStreamSynchronize, link->stream);
}

/* Lets a link's exchanges complete, under the watchdog's timeout, unless there has been an error. */
static void tki_nccl_finalize(tki_channel *channel) {
    tki_nccl_link *link = tki_link_of(channel);
    if (!tki_cuda_enter(channel->device)) return;
    if (!TKI_CUDA(channel->device, cudaStreamSynchronize, link->stream)) return;
    tki_lock(&link->nccl->monitor);
    (void)TKI_NCCL(link->nccl, ncclCommFinalize, link->comm);
    tki_nccl_wait_and_unlock(channel, link->comm, "ncclCommFinalize");
}

/* Takes a link away from the watchdog. Returns its communicator, or NULL if an abort has already destroyed that. */
static ncclComm_t tki_nccl_unlink(tki_nccl_link *link) {
    tki_nccl *nccl = link->nccl;
    tki_lock(&nccl->monitor);
    const ncclComm_t comm = nccl->env.failed ? NULL : link->comm;
    for (tki_nccl_link *before = &nccl->first; before; before = before->next)
        if (before->next == link) before->next = link->next;
    link->ended = true;
    tki_notify(&nccl->monitor);
    tki_unlock(&nccl->monitor);
    return comm;
}

void tki_nccl_close(tki_channel *channel) {
    tki_device *device = channel->device;
    tki_nccl_link *link = tki_link_of(channel);
    if (!link) return;
    tki_nccl *nccl = link->nccl;
    const bool is_world = link == &nccl->first;
    tki_nccl_finalize(channel);
    if (nccl->latest == link) nccl->latest = NULL;
    const ncclComm_t comm = tki_nccl_unlink(link);
    if (is_world) {
        tki_thread_join(&nccl->watchdog);
        tki_cuda_poll_errors(device); /* the last chance, since the alert points into what is about to be freed */
        tki_cuda_of(device)->alert = NULL;
        tki_monitor_close(&nccl->monitor);
    }
    channel->state = NULL;
    if (comm) tki_nccl_check(device->env, ncclCommDestroy(comm), "ncclCommDestroy");
    tki_nccl_destroy_stream(device, link);
    if (!nccl->must_leak) tki_free(device->env, is_world ? (void *)nccl : link);
}
#endif /* TRAINKIT_NCCL */
