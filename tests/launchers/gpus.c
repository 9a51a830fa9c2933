/* Stands in for the CUDA backend and NCCL, so that processes with no GPU can meet as ranks with GPUs do.
 *
 * The trainer finds tk_cuda in its own program. The backend is the CPU's, but it claims eight devices and a transport
 * of its own, which opens only with rank 0's id. The id names a folder. In it, the messages from one rank to another
 * are appended to a file, so a send never waits and a receive waits for the file to grow. */
#define _POSIX_C_SOURCE 200809L
#include "base/file.h"
#include "base/launcher.h"
#include "base/monitor.h"
#include "comm/comm.h"
#include "cpu/cpu.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

enum { GPUS = 8, MOST_RANKS = 16, MOST_PENDING = 256, PATH_BYTES = 512, LONGEST_PAUSE = 50 /* milliseconds */ };

/* Ranks may order their transfers and their collectives differently, so each kind has its own files. */
enum { COLLECTIVES, TRANSFERS, KINDS };

typedef struct pending_exchange {
    tk_exchange exchange;
    int64_t ticket;
} pending_exchange;

/* The state of a channel. */
typedef struct group {
    char name[32];
    int splits;                            /* how often it has been split */
    int64_t bytes_read[KINDS][MOST_RANKS]; /* from each sender's file */
    pending_exchange pending[MOST_PENDING];
    int pending_count;
} group;

/* A process is one rank, with one GPU. */
static char folder[sizeof(tki_unique_id)];
static int own_gpu;

/* ---- Messages ---- */

static int kind_of(const tk_exchange *exchange) {
    return tki_is_point_to_point(exchange->kind) ? TRANSFERS : COLLECTIVES;
}

static int64_t row_bytes(const tk_exchange *exchange) { return exchange->count * tki_type_size(exchange->type); }

static int open_messages(const tki_channel *channel, int kind, int sender, int receiver) {
    const group *g = channel->state;
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s-%d-%d-%d", folder, g->name, kind, sender, receiver);
    return open(path, O_RDWR | O_CREAT | O_APPEND, TKI_MODE_PRIVATE);
}

static void send_row(tki_channel *channel, const tk_exchange *exchange, int receiver, int row) {
    const int64_t bytes = row_bytes(exchange);
    const int file = open_messages(channel, kind_of(exchange), channel->rank, receiver);
    if (write(file, (const char *)exchange->from + row * bytes, (size_t)bytes) != bytes)
        tki_fail(channel->device->env, "%s: cannot write to rank %d", folder, receiver);
    close(file);
}

static void check_other_ranks(tki_channel *channel) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/aborted", folder);
    if (tki_path_kind_of(path) != TKI_PATH_MISSING)
        tki_fail_as(channel->device->env, TK_ERROR_RANKS, "another rank has failed");
}

static void receive_row(tki_channel *channel, const tk_exchange *exchange, int sender, void *to) {
    group *g = channel->state;
    const int64_t bytes = row_bytes(exchange);
    int64_t *offset = &g->bytes_read[kind_of(exchange)][sender];
    const int file = open_messages(channel, kind_of(exchange), sender, channel->rank);
    const double began = tki_seconds();
    for (int polls = 0; !channel->device->env->failed && pread(file, to, (size_t)bytes, *offset) != bytes; polls++) {
        check_other_ranks(channel);
        if (tki_seconds() - began > channel->timeout) tki_fail_to_wait(channel);
        tki_pause((int)tki_min(1 + polls / 10, LONGEST_PAUSE));
    }
    *offset += bytes;
    close(file);
}

/* ---- Exchanges ---- */

static void send_own_part(tki_channel *channel, const tk_exchange *exchange) {
    if (tki_bytes_read(channel, exchange) == 0) return;
    if (exchange->kind == TK_SEND) {
        send_row(channel, exchange, exchange->peer, 0);
        return;
    }
    for (int receiver = 0; receiver < channel->size; receiver++)
        send_row(channel, exchange, receiver, tki_reads_all_rows(exchange->kind) ? receiver : 0);
}

static void receive_all_rows(tki_channel *channel, const tk_exchange *exchange, char *rows) {
    for (int sender = 0; sender < channel->size; sender++)
        receive_row(channel, exchange, sender, rows + sender * row_bytes(exchange));
}

static void receive_sum(tki_channel *channel, const tk_exchange *exchange) {
    char *rows = tki_alloc(channel->device->env, channel->size, row_bytes(exchange), "a sum");
    if (!rows) return;
    receive_all_rows(channel, exchange, rows);
    tk_exchange terms[MOST_RANKS];
    for (int sender = 0; sender < channel->size; sender++) {
        terms[sender] = *exchange;
        terms[sender].from = rows + sender * row_bytes(exchange);
    }
    tki_sum_terms(exchange->to, terms, channel->size, 0, exchange->count);
    tki_free(channel->device->env, rows);
}

static void receive_result(tki_channel *channel, const tk_exchange *exchange) {
    switch (exchange->kind) {
    case TK_ALL_REDUCE:
    case TK_REDUCE_SCATTER: receive_sum(channel, exchange); break;
    case TK_ALL_GATHER:
    case TK_ALL_TO_ALL: receive_all_rows(channel, exchange, exchange->to); break;
    case TK_BROADCAST:
    case TK_RECEIVE: receive_row(channel, exchange, exchange->peer, exchange->to); break;
    case TK_SEND: break;
    }
}

static void start_batch(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket) {
    group *g = channel->state;
    if (g->pending_count + count > MOST_PENDING) tki_fail(channel->device->env, "too many exchanges are pending");
    for (int64_t i = 0; i < count && !channel->device->env->failed; i++) {
        send_own_part(channel, &batch[i]);
        g->pending[g->pending_count++] = (pending_exchange){batch[i], ticket};
    }
}

static void wait_for_batch(tki_channel *channel, int64_t ticket) {
    group *g = channel->state;
    int ended = 0;
    for (; ended < g->pending_count && g->pending[ended].ticket <= ticket; ended++)
        receive_result(channel, &g->pending[ended].exchange);
    g->pending_count -= ended;
    memmove(g->pending, g->pending + ended, (size_t)g->pending_count * sizeof *g->pending);
}

/* ---- Opening and closing ---- */

static void make_id(tki_device *device, tki_unique_id *id) {
    char *name = (char *)id->words;
    snprintf(name, sizeof *id, "messages/%016llx", (unsigned long long)tki_nonce());
    tki_make_folders(device->env, name);
}

/* Returns false if a rank has made that file in the folder before. */
static bool make_new_file(const char *name) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    const int file = open(path, O_WRONLY | O_CREAT | O_EXCL, TKI_MODE_PRIVATE);
    return file >= 0 && close(file) == 0;
}

/* Like NCCL, this refuses two ranks on one GPU. */
static void open_world(tki_channel *world, const tki_unique_id *id, void *callers) {
    (void)callers;
    tki_env *env = world->device->env;
    memcpy(folder, id, sizeof folder - 1);
    if (world->size > MOST_RANKS) tki_fail(env, "the stand-in for NCCL takes at most %d ranks", MOST_RANKS);
    if (tki_path_kind_of(folder) != TKI_PATH_FOLDER) tki_fail(env, "the id is not one that rank 0 made");

    struct utsname machine;
    uname(&machine);
    char gpu[128];
    snprintf(gpu, sizeof gpu, "GPU %d of %s", own_gpu, machine.nodename);
    if (!env->failed && !make_new_file(gpu)) tki_fail(env, "two ranks share %s", gpu);
    world->state = tki_alloc(env, 1, sizeof(group), "a group");
}

static void split_world(tki_channel *world, tki_channel *part, int color) {
    group *whole = world->state;
    group *g = tki_alloc(world->device->env, 1, sizeof *g, "a group");
    if (!g) return;
    whole->splits++;
    snprintf(g->name, sizeof g->name, "%d.%d", whole->splits, color);
    part->state = g;
}

static void abort_world(tki_channel *world) {
    (void)world;
    if (*folder) make_new_file("aborted");
}

/* Like the emulator's ncclCommFinalize, this waits for the other ranks. */
static void close_channel(tki_channel *channel) {
    int32_t word = 0;
    const tk_exchange barrier = tki_exchange_of(TK_ALL_REDUCE, &word, &word, 1, TK_I32);
    if (!channel->device->env->failed) {
        send_own_part(channel, &barrier);
        receive_result(channel, &barrier);
    }
    tki_free(channel->device->env, channel->state);
    channel->state = NULL;
}

static const tki_transport transport = {.name = "NCCL",
                                        .split = split_world,
                                        .start = start_batch,
                                        .wait = wait_for_batch,
                                        .abort = abort_world,
                                        .close = close_channel,
                                        .identify = make_id,
                                        .open = open_world};

/* ---- The backend ---- */

static void open_gpu(tki_device *device, tki_device_options options) {
    own_gpu = options.ordinal;
    options.ordinal = 0;
    tki_cpu_backend()->open(device, options);
}

static int count_gpus(tki_device *device) {
    (void)device;
    return GPUS;
}

int tk_cuda_count(void) { return GPUS; }

bool tk_cuda_supports(int device, char *why_not, size_t size) {
    snprintf(why_not, size, "there are %d GPUs", GPUS);
    return device < GPUS;
}

const tk_backend *tk_cuda(void) {
    static tk_backend backend;
    backend = *tki_cpu_backend();
    backend.open = open_gpu;
    backend.devices = count_gpus;
    backend.transport = &transport;
    return &backend;
}
