/* The queue of exchanges in front of a transport, and the sum that the transports on the host share. */
#include "comm/comm.h"

int64_t tki_bytes_read(const tki_channel *channel, const tk_exchange *exchange) {
    if (exchange->kind == TK_RECEIVE) return 0;
    if (exchange->kind == TK_BROADCAST && exchange->peer != channel->rank) return 0;
    const int64_t rows = tki_reads_all_rows(exchange->kind) ? channel->size : 1;
    return tki_size_mul(exchange->count, rows * tki_type_size(exchange->type));
}

int64_t tki_bytes_written(const tki_channel *channel, const tk_exchange *exchange) {
    if (exchange->kind == TK_SEND) return 0;
    const int64_t rows = tki_writes_all_rows(exchange->kind) ? channel->size : 1;
    return tki_size_mul(exchange->count, rows * tki_type_size(exchange->type));
}

/* The bytes that an exchange among so many ranks adds to tk_work, which counts collectives as rings. */
static int64_t tki_ring_traffic(const tk_exchange *exchange, int ranks) {
    if (ranks == 1) return 0;
    const int64_t bytes = tki_size_mul(exchange->count, tki_type_size(exchange->type));
    if (exchange->kind == TK_ALL_REDUCE) return 2 * (bytes - bytes / ranks);
    if (exchange->kind == TK_BROADCAST || tki_is_point_to_point(exchange->kind)) return bytes;
    return tki_size_mul(bytes, ranks - 1);
}

int64_t tki_post(tki_comm *comm, tk_exchange exchange) {
    if (!comm || !exchange.count) return 0;
    const tki_channel *channel = &comm->channel;
    comm->sent[exchange.kind] = tki_size_add(comm->sent[exchange.kind], tki_ring_traffic(&exchange, channel->size));
    /* In a group of one, every collective is a copy. */
    if (channel->size == 1 && exchange.from != exchange.to)
        tki_copy_bytes(channel->device, exchange.to, exchange.from, tki_bytes_written(channel, &exchange));
    if (!channel->transport) return 0;

    tki_env *env = channel->device->env;
    comm->posted =
        (tk_exchange *)tki_grow(env, comm->posted, &comm->capacity, comm->count + 1, sizeof exchange, "exchanges");
    if (env->failed) return 0;
    comm->posted[comm->count++] = exchange;
    return comm->started + 1;
}

/* The room that a buffer takes in the staging memory, which keeps the next one aligned. */
static int64_t tki_staged_bytes(int64_t bytes) { return tki_round_up(bytes, 16); }

/* Copies the batch's inputs to the host, and returns the same exchanges on host buffers, or NULL on failure. Those are
 * kept behind the device's own in the array. */
static const tk_exchange *tki_stage_on_host(tki_comm *comm) {
    const tki_channel *channel = &comm->channel;
    tki_env *env = channel->device->env;
    int64_t bytes = 0;
    for (int64_t i = 0; i < comm->count; i++) {
        bytes += tki_staged_bytes(tki_bytes_read(channel, &comm->posted[i]));
        bytes += tki_staged_bytes(tki_bytes_written(channel, &comm->posted[i]));
    }
    comm->staging = (char *)tki_grow(env, comm->staging, &comm->staging_capacity, bytes, 1, "exchanges");
    comm->posted =
        (tk_exchange *)tki_grow(env, comm->posted, &comm->capacity, 2 * comm->count, sizeof(tk_exchange), "exchanges");
    if (env->failed) return NULL;

    tk_exchange *staged = comm->posted + comm->count;
    char *next = comm->staging;
    for (int64_t i = 0; i < comm->count; i++) {
        const tk_exchange *on_device = &comm->posted[i];
        const int64_t input_bytes = tki_bytes_read(channel, on_device);
        tki_download(channel->device, next, on_device->from, input_bytes);
        staged[i] = *on_device;
        staged[i].from = next;
        next += tki_staged_bytes(input_bytes);
        staged[i].to = next;
        next += tki_staged_bytes(tki_bytes_written(channel, on_device));
    }
    return env->failed ? NULL : staged;
}

/* Runs the batch to its end on host copies, for a GPU whose ranks are connected only by threads or MPI. */
static void tki_flush_through_host(tki_comm *comm) {
    tki_channel *channel = &comm->channel;
    tki_wait_for_move(channel->device, channel->upload);
    const tk_exchange *staged = tki_stage_on_host(comm);
    if (!staged) return;
    channel->transport->start(channel, staged, comm->count, comm->started);
    if (channel->device->env->failed) return;
    comm->awaited = comm->started;
    channel->transport->wait(channel, comm->awaited);
    for (int64_t i = 0; i < comm->count; i++)
        tki_upload(channel->device, comm->posted[i].to, staged[i].to, tki_bytes_written(channel, &staged[i]));
}

/* Whether the transport may be called. In the child of a fork this sets an error. */
static bool tki_may_exchange(const tki_channel *channel) {
    tki_env *env = channel->device->env;
    if (tki_is_inherited(channel))
        tki_fail(env, "the child of a fork cannot exchange with other ranks, since the connections are its parent's");
    return !env->failed;
}

void tki_flush(tki_comm *comm) {
    if (!comm || !comm->count || !tki_may_exchange(&comm->channel)) return;
    tki_channel *channel = &comm->channel;
    comm->started++;
    const bool has_own_memory = channel->device->backend->devices != NULL;
    const bool is_host_transport = channel->transport->open == NULL;
    if (has_own_memory && is_host_transport) {
        tki_flush_through_host(comm);
    } else if (comm->start_in_rounds) {
        comm->start_in_rounds(comm);
    } else {
        channel->transport->start(channel, comm->posted, comm->count, comm->started);
    }
    comm->count = 0;
    channel->upload.number = 0;
}

void tki_await(tki_comm *comm, int64_t ticket) {
    if (!comm) return;
    if (ticket > comm->started) tki_flush(comm);
    if (ticket <= comm->awaited || !tki_may_exchange(&comm->channel)) return;
    comm->awaited = ticket;
    comm->channel.transport->wait(&comm->channel, ticket);
}

void tki_comm_close(tki_comm *comm) {
    if (!comm || !comm->channel.device) return;
    if (comm->channel.transport) comm->channel.transport->close(&comm->channel);
    if (comm->host.transport) comm->host.transport->close(&comm->host);
    tki_free(comm->channel.device->env, comm->posted);
    tki_free(comm->channel.device->env, comm->staging);
    memset(comm, 0, sizeof *comm);
}

/* A sum goes a block at a time. Its loops cover the whole block, since a fixed length lets them be vectorised. */
enum { TKI_SUM_BLOCK = 512 };
typedef union tki_sum_block {
    float reals[TKI_SUM_BLOCK];
    uint32_t integers[TKI_SUM_BLOCK];
} tki_sum_block;

void tki_sum_terms(void *to, const tk_exchange *terms, int term_count, int64_t first, int64_t count) {
    const bool integers = terms->type == TK_I32;
    const tk_type type = integers ? TK_F32 : terms->type; /* Integers pass as fp32, which is copied bit for bit. */
    const int64_t size = tki_type_size(type);
    for (int64_t done = 0; done < count; done += TKI_SUM_BLOCK) {
        const int64_t piece = tki_min(TKI_SUM_BLOCK, count - done);
        tki_sum_block sum = TK_ZERO;
        tki_sum_block term = TK_ZERO;
        for (int t = 0; t < term_count; t++) {
            tki_widen(term.reals, (const char *)terms[t].from + (first + done) * size, type, piece);
            if (integers) {
                for (int i = 0; i < TKI_SUM_BLOCK; i++) sum.integers[i] += term.integers[i];
            } else {
                for (int i = 0; i < TKI_SUM_BLOCK; i++) sum.reals[i] += term.reals[i];
            }
        }
        tki_narrow((char *)to + done * size, type, sum.reals, piece);
    }
}
