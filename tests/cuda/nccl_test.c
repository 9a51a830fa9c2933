/* How ranks on emulated GPUs meet, fail and end. The emulator ends the process if a stream, an event or device memory
 * is left behind. */
#define _POSIX_C_SOURCE 200809L
#include "base/monitor.h"
#include "base/system.h"
#include "cuda/cuda.cuh"
#include "device/shapes.h"
#include "emulator/emulator.h"
#include "ranks/ranks.h"
#include "unit/models.h"

#include <dirent.h>
#include <nccl.h>
#include <stdlib.h>

/* For the tests of tests/ranks/ too. */
__attribute__((constructor)) static void install_gpus(void) { setenv("EMULATOR_DEVICES", "8", 0); }

enum { RANKS = 3, LONG_TIMEOUT = 30 };
static const double short_timeout = 1, slack = 5;

/* Ranks on threads. Each does as `act` says with its own context. */
typedef struct fixture {
    void (*act)(struct fixture *s, tk_context *tk, int rank);
    tk_context_desc desc;
    ncclComm_t comms[RANKS];
    bool absent[RANKS];
    _Atomic int arrived, ended, live; /* the last counts host allocations */
    int statuses[RANKS];
    char errors[RANKS][200];
    double seconds;
} fixture;

static void *counted_allocate(void *user, size_t bytes) {
    ((fixture *)user)->live++;
    return malloc(bytes);
}

static void counted_release(void *user, void *memory) {
    ((fixture *)user)->live--;
    free(memory);
}

static tk_context_desc desc_of(fixture *s) {
    tk_context_desc desc = s->desc;
    desc.backend = tk_cuda(), desc.allocator = (tk_allocator){counted_allocate, counted_release, s};
    if (!desc.ranks.timeout) desc.ranks.timeout = LONG_TIMEOUT;
    return desc;
}

static void wait_until(const _Atomic int *count, int wanted) {
    while (*count < wanted) tki_pause(1);
}

static void perform(fixture *s, tk_context *tk, int rank) {
    s->act(s, tk, rank);
    if (rank < RANKS) snprintf(s->errors[rank], sizeof s->errors[rank], "%s", tk_error(tk));
    s->ended++;
}

static void perform_in_team(tk_context *tk, void *user) { perform(user, tk, tk_world_of(tk).rank); }

static int play_as_team(fixture *s, int count) {
    tk_context_desc desc = desc_of(s);
    desc.ranks.count = count;
    const double began = tki_seconds();
    const int status = tk_run_ranks(desc, perform_in_team, s);
    s->seconds = tki_seconds() - began;
    CHECK(s->live == 0 && emulator_nccl_communicators() == 0);
    return status;
}

typedef struct actor {
    fixture *fixture;
    int rank;
    pthread_t thread;
} actor;

/* Each thread stands for a process. */
static void on_threads(fixture *s, void *(*run)(void *)) {
    actor actors[RANKS];
    emulator_separate_processes(true);
    for (int i = 0; i < RANKS; i++) {
        actors[i] = (actor){.fixture = s, .rank = i};
        if (pthread_create(&actors[i].thread, NULL, run, &actors[i])) abort();
    }
    for (int i = 0; i < RANKS; i++) pthread_join(actors[i].thread, NULL);
    emulator_separate_processes(false);
}

static void *perform_alone(void *argument) {
    const actor *a = argument;
    fixture *s = a->fixture;
    if (s->absent[a->rank]) return NULL;
    tk_context_desc desc = desc_of(s);
    desc.device = a->rank, desc.ranks.nccl_comm = s->comms[a->rank];
    if (!desc.ranks.nccl_comm) desc.ranks.count = RANKS, desc.ranks.rank = a->rank;
    tk_context *tk = tk_open(desc);
    perform(s, tk, a->rank);
    s->statuses[a->rank] = tk_close(tk);
    return NULL;
}

/* As separate processes would: with no alarm between them. */
static void play_apart(fixture *s) {
    const int communicators = emulator_nccl_communicators();
    const double began = tki_seconds();
    on_threads(s, perform_alone);
    s->seconds = tki_seconds() - began;
    CHECK(emulator_nccl_communicators() == communicators);
}

static void check_failed(const fixture *s, int rank, const char *text) {
    CHECKF(strstr(s->errors[rank], text), "rank %d has \"%s\", not \"%s\"", rank, s->errors[rank], text);
}

static void check_timed_out(const fixture *s, int rank) {
    check_failed(s, rank, "timed out after 1 s of waiting");
    CHECK(s->statuses[rank] == 1);
    CHECKF(s->seconds >= short_timeout && s->seconds < short_timeout + slack, "it took %g s", s->seconds);
}

static tki_span *holding(tk_context *tk, int32_t value) {
    tki_span *span = tki_pool_take(tk->pool, 4, TK_MEMORY_ACTIVATIONS);
    if (span) tki_upload(tk->device, span->data, &value, 4);
    return span;
}

static tk_ticket start_sum(tk_context *tk, tk_group group, const tki_span *from, const tki_span *to) {
    const tk_exchange sum = {TK_ALL_REDUCE, from ? from->data : NULL, to ? to->data : NULL, 1, TK_I32, 0};
    return tk_exchange_start(tk, group, &sum, 1);
}

static int32_t taken(tk_context *tk, tki_span *span) {
    int32_t value = 0;
    if (span) tki_download(tk->device, &value, span->data, 4);
    tki_pool_give(tk->pool, span);
    return value;
}

/* No poll follows the download, so it alone has to tell that its result is void. */
static void add_up(fixture *s, tk_context *tk, int rank) {
    (void)s;
    const int size = tk_world_of(tk).size;
    tki_span *span = holding(tk, rank + 1);
    tk_exchange_wait(tk, start_sum(tk, TK_GROUP_WORLD, span, span));
    const int32_t sum = taken(tk, span);
    CHECKF(!tk_ok(tk) || sum == size * (size + 1) / 2, "the sum is %d, with no error", sum);
}

static void add_up_over_nccl(fixture *s, tk_context *tk, int rank) {
    const tk_world world = tk_world_of(tk);
    add_up(s, tk, rank);
    CHECK(CHECK_OK(tk) && world.rank == rank && world.size == RANKS && strcmp(world.transport, "NCCL") == 0);
}

static void add_up_through_the_host(fixture *s, tk_context *tk, int rank) {
    char gpu[32];
    snprintf(gpu, sizeof gpu, "GPU %d ", rank % tk_cuda_count());
    add_up(s, tk, rank);
    CHECK(strcmp(tk_world_of(tk).transport, "threads") == 0 && strstr(tk_device_name(tk), gpu));
}

TEST(more_ranks_than_gpus_exchange_through_the_host) {
    fixture s = {.act = add_up_through_the_host};
    CHECK(play_as_team(&s, tk_cuda_count() + 1) == 0);
}

static int files_in(const char *folder) {
    DIR *listing = opendir(folder);
    int count = 0;
    for (struct dirent *entry; listing && (entry = readdir(listing));) count += entry->d_name[0] != '.';
    if (listing) closedir(listing);
    return count;
}

TEST(ranks_meet_in_a_folder_that_holds_an_earlier_launchs_files) {
    const uint64_t letter[17] = {77, 1, 2, 3}; /* a nonce, and an id that the emulator refuses */
    for (int i = 0; i < 4; i++) {
        char name[80];
        snprintf(name, sizeof name, "meeting/trainkit-%016llx-%d.%s", (unsigned long long)tki_job_key(), 1 + i / 2,
                 i % 2 ? "answer" : "question");
        test_file(name, letter, sizeof letter);
    }
    fixture s = {.act = add_up_over_nccl, .desc.ranks.folder = test_path("meeting")};
    play_apart(&s);
    CHECK(!s.statuses[0] && !s.statuses[1] && !s.statuses[2] && s.live == 0 && files_in(s.desc.ranks.folder) == 0);
}

TEST(ranks_with_no_folder_are_told_what_they_need) {
    fixture s = {.act = add_up};
    play_apart(&s);
    for (int i = 0; i < RANKS; i++) check_failed(&s, i, "3 ranks need a way to start NCCL: a folder that they share");
    CHECK(s.live == 0);
}

/* The caller's communicators */

static ncclUniqueId callers_id;
static int callers_blocking;

static bool settles(ncclComm_t comm) {
    ncclResult_t state = ncclInProgress;
    while (state == ncclInProgress && ncclCommGetAsyncError(comm, &state) == ncclSuccess) tki_pause(0);
    return state == ncclSuccess;
}

static void *make_comm(void *argument) {
    const actor *a = argument;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = callers_blocking;
    cudaSetDevice(a->rank);
    ncclCommInitRankConfig(&a->fixture->comms[a->rank], RANKS, callers_id, a->rank, &config);
    CHECK(settles(a->fixture->comms[a->rank]));
    return NULL;
}

static void make_comms(fixture *s, bool blocking) {
    CHECK(ncclGetUniqueId(&callers_id) == ncclSuccess);
    callers_blocking = blocking;
    on_threads(s, make_comm);
}

static void *use_and_destroy_comm(void *argument) {
    const actor *a = argument;
    ncclComm_t comm = a->fixture->comms[a->rank];
    int32_t value = a->rank + 1;
    void *memory = NULL;
    CHECK(!cudaSetDevice(a->rank) && !cudaMalloc(&memory, 4) && !cudaMemcpy(memory, &value, 4, cudaMemcpyDefault));
    ncclAllReduce(memory, memory, 1, ncclInt32, ncclSum, comm, NULL);
    CHECK(settles(comm) && !cudaMemcpy(&value, memory, 4, cudaMemcpyDefault) && value == 6);
    CHECK(!cudaFree(memory) && !ncclCommDestroy(comm));
    return NULL;
}

static void give_up(fixture *s, tk_context *tk, int rank) {
    add_up_over_nccl(s, tk, rank);
    tk_fail(tk, "given up");
}

TEST(a_callers_communicator_is_still_usable_after_a_close_and_after_a_failure) {
    for (int i = 0; i < 4; i++) {
        fixture s = {.act = i / 2 ? give_up : add_up_over_nccl};
        make_comms(&s, i % 2);
        play_apart(&s);
        for (int rank = 0; rank < RANKS; rank++) CHECK(s.statuses[rank] == i / 2);
        on_threads(&s, use_and_destroy_comm);
        CHECK(s.live == 0);
    }
}

TEST(a_callers_communicator_on_another_gpu_is_refused) {
    fixture s = {0};
    make_comms(&s, true);
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_cuda(), .ranks.nccl_comm = s.comms[2]});
    CHECK(strcmp(tk_error(tk), "the ncclComm_t is on GPU 2, but the context is on GPU 0") == 0);
    CHECK(tk_close(tk) == 1);
    on_threads(&s, use_and_destroy_comm);
}

/* Keeps its blocks until the test ends, since NCCL writes to one of them after the context has closed. */
typedef struct keeper {
    void *blocks[16];
    int count;
} keeper;

static void *kept_allocate(void *user, size_t bytes) {
    keeper *k = user;
    return k->count < TKI_COUNT(k->blocks) ? k->blocks[k->count++] = malloc(bytes) : NULL;
}

static void kept_release(void *user, void *memory) {
    keeper *k = user;
    for (int i = 0; i < k->count; i++)
        if (k->blocks[i] == memory) k->blocks[i--] = k->blocks[--k->count];
    free(memory);
}

TEST(a_split_of_the_callers_that_times_out_keeps_its_address_valid) {
    fixture s = {0};
    keeper k = {0};
    make_comms(&s, false);
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_cuda(),
                                               .allocator = {kept_allocate, kept_release, &k},
                                               .ranks = {.nccl_comm = s.comms[0], .timeout = 0.1}});
    CHECK(strstr(tk_error(tk), "timed out after 0.1 s") && tk_close(tk) == 1);
    if (!CHECK(k.count == 1)) abort();
    for (int i = 0; i < RANKS; i++) CHECK(ncclCommAbort(s.comms[i]) == ncclSuccess);
    ncclComm_t *half_made = (ncclComm_t *)k.blocks[0]; /* it heads the record */
    CHECK(*half_made && ncclCommAbort(*half_made) == ncclSuccess && emulator_nccl_communicators() == 0);
    free(k.blocks[0]);
}

/* One of three goes wrong */

static void one_fails(fixture *s, tk_context *tk, int rank) {
    tki_span *span = holding(tk, 0);
    s->arrived++;
    if (rank == 1) wait_until(&s->arrived, tk_world_of(tk).size), tki_pause(50), tk_fail(tk, "the disk is full");
    start_sum(tk, TK_GROUP_TENSOR, span, span);
    add_up(s, tk, rank);
    tki_pool_give(tk->pool, span);
}

TEST(a_rank_that_fails_ends_its_team_at_once_and_with_the_cause) {
    fixture s = {.act = one_fails, .desc.layout.tensor = 2};
    CHECK(play_as_team(&s, 4) == 1 && s.seconds < slack);
    for (int rank = 0; rank < RANKS; rank += 2) check_failed(&s, rank, "rank 1 failed: the disk is full");
}

static void one_stalls(fixture *s, tk_context *tk, int rank) {
    if (rank == 1) wait_until(&s->ended, RANKS - 1);
    add_up(s, tk, rank);
}

static void one_ends_early(fixture *s, tk_context *tk, int rank) {
    if (rank != 1) add_up(s, tk, rank);
}

static fixture impatient(void (*act)(fixture *s, tk_context *tk, int rank)) {
    return (fixture){.act = act, .desc.ranks = {.folder = test_path("meeting"), .timeout = short_timeout}};
}

TEST(a_rank_that_fails_stalls_or_ends_early_times_the_others_out) {
    void (*const acts[])(fixture *, tk_context *, int) = {one_fails, one_stalls, one_ends_early};
    for (int i = 0; i < TKI_COUNT(acts); i++) {
        fixture s = impatient(acts[i]);
        play_apart(&s);
        check_timed_out(&s, 0), check_timed_out(&s, 2);
        CHECK(s.statuses[1] == 1 && s.live == 0);
    }
}

TEST(a_rank_that_never_arrives_times_the_others_out) {
    fixture s = impatient(add_up);
    s.absent[1] = true;
    play_apart(&s);
    check_timed_out(&s, 0), check_timed_out(&s, 2); /* in the folder, and with the id in NCCL */
    check_failed(&s, 0, "for rank 1"), check_failed(&s, 2, "(NCCL)");
    CHECK(s.live == 0);
}

/* A part of all the ranks, which no layout makes. */
static void split_world(tk_context *tk, tki_comm *part) {
    if (!tk_ok(tk)) return;
    tki_channel *world = &tk->mesh.own_comms[TK_GROUP_WORLD].channel;
    part->channel = *world, part->channel.state = NULL;
    world->transport->split(world, &part->channel, 0);
}

static void one_skips_a_split(fixture *s, tk_context *tk, int rank) {
    tki_comm part = {0};
    if (rank == 1) wait_until(&s->ended, RANKS - 1);
    if (rank != 1 && CHECK_OK(tk)) split_world(tk, &part);
    tki_comm_close(&part);
}

TEST(a_split_that_lacks_a_rank_times_out) {
    fixture s = impatient(one_skips_a_split);
    play_apart(&s);
    check_timed_out(&s, 0), check_timed_out(&s, 2);
    CHECK(s.live == 0);
}

/* The others go on starting exchanges, far more than there are events for. */
static void one_stalls_under_a_flood(fixture *s, tk_context *tk, int rank) {
    tki_span *span = holding(tk, 0);
    for (int i = 0; rank != 1 && i < 300; i++) tk_exchange_wait(tk, start_sum(tk, TK_GROUP_WORLD, span, span));
    taken(tk, span);
    if (rank == 1) wait_until(&s->ended, RANKS - 1), tk_fail(tk, "too late");
}

TEST(a_stall_is_found_however_far_ahead_the_host_is) {
    fixture s = impatient(one_stalls_under_a_flood);
    play_apart(&s);
    check_timed_out(&s, 0), check_timed_out(&s, 2);
}

static bool has_come(void *user) { return tki_seconds() > *(double *)user; }

/* The GPU is busy for longer than the timeout before it gets to an exchange, and the host is idle as long after it. */
static void all_are_slow(fixture *s, tk_context *tk, int rank) {
    double until = tki_seconds() + 1.5 * short_timeout;
    emulator_enqueue_joint(tk_stream_of(tk), has_come, &until, "a long kernel");
    add_up_over_nccl(s, tk, rank);
    tki_span *span = holding(tk, 1);
    const tk_ticket ticket = start_sum(tk, TK_GROUP_WORLD, span, span);
    tki_pause((int)(1500 * short_timeout));
    tk_exchange_wait(tk, ticket);
    CHECK(taken(tk, span) == RANKS);
    CHECK_OK(tk);
}

TEST(only_the_wait_for_other_ranks_counts_towards_the_timeout) {
    fixture s = impatient(all_are_slow);
    play_apart(&s);
    CHECK(!s.statuses[0] && !s.statuses[1] && !s.statuses[2]);
}

static void one_is_cut_off(fixture *s, tk_context *tk, int rank) {
    s->arrived++;
    if (rank != 1) add_up(s, tk, rank);
    if (rank == 1) wait_until(&s->arrived, RANKS), tki_pause(50), emulator_nccl_disconnect(0);
    for (const double began = tki_seconds(); tk_ok(tk) && tki_seconds() - began < slack; tki_pause(1))
        tki_mesh_poll(&tk->mesh);
}

TEST(an_asynchronous_error_ends_a_wait_for_the_gpu) {
    fixture s = {.act = one_is_cut_off};
    CHECK(play_as_team(&s, RANKS) == 1 && s.seconds < slack);
    for (int rank = 0; rank < RANKS; rank++) check_failed(&s, rank, "NCCL failed at or before an exchange");
}

static void exchange_every_way(fixture *s, tk_context *tk, int rank) {
    tki_comm part = {0};
    split_world(tk, &part);
    tki_span *span = tki_pool_take(tk->pool, 64, TK_MEMORY_ACTIVATIONS);
    for (tk_exchange_kind kind = TK_ALL_REDUCE; span && kind <= TK_SEND; kind++) {
        const tk_exchange_kind own = kind == TK_SEND && rank ? TK_RECEIVE : kind;
        tki_exchange_now(&part, (tk_exchange){own, span->data, span->data + 32, 1, TK_I32, own == TK_SEND});
    }
    add_up(s, tk, rank);
    tki_comm_close(&part);
    tki_pool_give(tk->pool, span);
}

/* The threads interleave their calls differently each time, so it goes on until several runs have had too few. */
TEST(each_call_that_fails_ends_every_rank) {
    for (int64_t nth = 1, clean = 0; clean < 5; nth++) {
        fixture s = {.act = exchange_every_way};
        emulator_fail_call(nth);
        const int status = play_as_team(&s, 2);
        const bool reached = emulator_fail_call(0) >= nth;
        CHECKF(status == reached && s.seconds < slack, "call %lld: status %d after %g s", (long long)nth, status,
               s.seconds);
        for (const char *e = s.errors[0]; e <= s.errors[1]; e += sizeof s.errors[0])
            CHECKF(!*e || strstr(e, "CUDA f") || strstr(e, "NCCL failed") || strstr(e, "cuBLASLt") ||
                       strstr(e, "out of memory"),
                   "call %lld: %s", (long long)nth, e);
        clean += !reached;
    }
}

/* Waiting */

/* Rank 0 starts and awaits all of its exchanges before the others start any. */
static void one_runs_ahead(fixture *s, tk_context *tk, int rank) {
    tki_span *span = holding(tk, 1);
    s->arrived++;
    wait_until(&s->arrived, rank ? RANKS + 1 : RANKS);
    const emulator_counts before = emulator_counted();
    for (int i = 0; i < 10; i++) tk_exchange_wait(tk, start_sum(tk, TK_GROUP_WORLD, span, span));
    const emulator_counts after = emulator_counted();
    if (!rank) CHECK(after.waits == before.waits && after.allocations == before.allocations), s->arrived++;
    CHECK(taken(tk, span) == 59049);
}

static bool succeeds_apart(void (*act)(fixture *s, tk_context *tk, int rank)) {
    fixture s = {.act = act, .desc.ranks = {.folder = test_path("meeting"), .timeout = slack}};
    play_apart(&s);
    return !s.statuses[0] && !s.statuses[1] && !s.statuses[2];
}

TEST(exchanges_between_processes_cause_no_wait_on_the_host) { CHECK(succeeds_apart(one_runs_ahead)); }

/* Rank 0 waits for its first ticket while the slot is that of an exchange which the others start only afterwards. */
static void wait_for_an_old_ticket(fixture *s, tk_context *tk, int rank) {
    tki_span *one = holding(tk, 1), *first = holding(tk, 0), *last = holding(tk, 0);
    const tk_ticket old = start_sum(tk, TK_GROUP_WORLD, one, first);
    for (int i = 1; i < 256; i++) start_sum(tk, TK_GROUP_WORLD, one, last);
    if (rank) wait_until(&s->arrived, 1);
    const tk_ticket newest = start_sum(tk, TK_GROUP_WORLD, one, last);
    tk_exchange_wait(tk, old);
    CHECK(taken(tk, first) == RANKS);
    s->arrived++;
    tk_exchange_wait(tk, newest);
    CHECK(taken(tk, last) == RANKS && taken(tk, one) == 1);
}

TEST(an_old_ticket_does_not_wait_for_a_later_exchange) { CHECK(succeeds_apart(wait_for_an_old_ticket)); }

/* The driver's locks */

static void launch_for_the_first_time(tk_context *tk) {
    tki_span *span = holding(tk, 0);
    if (!span) return;
    tki_copy_rows(tk, tki_view_of(span->data + 16, TK_F32, 0), tki_view_of(span->data, TK_F32, 0), 1, 1);
    tki_pool_give(tk->pool, span);
}

/* Each of these waits for NCCL's kernels. Weights get a region of their own, which is freed with them. */
static void make_blocking_calls(tk_context *tk) {
    tki_pool_give(tk->pool, tki_pool_take(tk->pool, 4, TK_MEMORY_WEIGHTS));
    tki_pool_give(&tk->host_pool, tki_pool_take(&tk->host_pool, 4, TK_MEMORY_WEIGHTS));
    launch_for_the_first_time(tk);
    void *programs_own = NULL;
    CHECK(!cudaMalloc(&programs_own, 4) && !cudaFree(programs_own));
}

/* Each rank in turn is late for a sum over its pair and for one over all, and allocates on its way. */
static void each_allocates_late(fixture *s, tk_context *tk, int rank) {
    for (int late = 0; late < tk_world_of(tk).size; late++) {
        tki_span *span = holding(tk, 1);
        if (rank == late) {
            tki_pause(50);
            make_blocking_calls(tk);
        }
        tk_exchange_wait(tk, start_sum(tk, TK_GROUP_TENSOR, span, span));
        add_up(s, tk, rank);
        CHECK(taken(tk, span) == 2);
    }
}

TEST(a_thread_that_is_late_for_a_collective_may_allocate_free_and_load_kernels) {
    fixture s = {.act = each_allocates_late, .desc = {.layout.tensor = 2, .ranks.timeout = slack}};
    emulator_unload_kernels();
    CHECKF(play_as_team(&s, 4) == 0, "%s", s.errors[0]);
}

/* Ranks 0 and 1 sum again and again. Ranks 2 and 3 have no part in that, and could get between their launches. */
static void bystanders_allocate(fixture *s, tk_context *tk, int rank) {
    tki_span *span = holding(tk, 1);
    for (int i = 0; i < 10; i++) {
        if (rank < 2) {
            tk_exchange_wait(tk, start_sum(tk, TK_GROUP_TENSOR, span, span));
        } else {
            make_blocking_calls(tk);
            tki_pause(1);
        }
    }
    CHECK(taken(tk, span) == (rank < 2 ? 1024 : 1));
    (void)s;
}

TEST(threads_that_have_no_part_in_an_exchange_may_allocate_and_close) {
    fixture s = {.act = bystanders_allocate, .desc = {.layout.tensor = 2, .ranks.timeout = slack}};
    CHECKF(play_as_team(&s, 4) == 0, "%s", s.errors[0]);
}

/* As in a pipeline, rank 0 sends and receives in one batch, while rank 1 works between its receive and its send. */
static void answer_after_allocating(fixture *s, tk_context *tk, int rank) {
    (void)s;
    tki_span *question = holding(tk, rank == 0 ? 7 : 0);
    tki_span *answer = holding(tk, 0);
    if (!CHECK_OK(tk)) return;
    const tk_exchange send = {TK_SEND, question->data, NULL, 1, TK_I32, !rank};
    const tk_exchange receive = {TK_RECEIVE, NULL, rank == 0 ? answer->data : question->data, 1, TK_I32, !rank};
    if (rank == 0) {
        const tk_exchange both[] = {send, receive};
        tk_exchange_wait(tk, tk_exchange_start(tk, TK_GROUP_WORLD, both, 2));
    } else {
        tk_exchange_wait(tk, tk_exchange_start(tk, TK_GROUP_WORLD, &receive, 1));
        make_blocking_calls(tk);
        tk_exchange_wait(tk, tk_exchange_start(tk, TK_GROUP_WORLD, &send, 1));
    }
    CHECK(taken(tk, question) == 7 && taken(tk, answer) == (rank == 0 ? 7 : 0));
}

TEST(a_thread_may_allocate_between_the_two_halves_of_its_peers_batch) {
    fixture s = {.act = answer_after_allocating, .desc.ranks.timeout = slack};
    CHECKF(play_as_team(&s, 2) == 0, "%s", s.errors[0]);
}

TEST(threads_are_told_at_once_of_a_rank_that_has_ended_early) {
    fixture s = {.act = one_ends_early};
    CHECK(play_as_team(&s, RANKS) == 1 && s.seconds < slack);
    check_failed(&s, 0, "rank 1 has ended, but others wait for it");
}

TEST(threads_time_out_while_they_wait_for_a_round) {
    fixture s = {.act = one_stalls, .desc.ranks.timeout = short_timeout};
    CHECK(play_as_team(&s, RANKS) == 1 && s.seconds >= short_timeout && s.seconds < short_timeout + slack);
    for (int rank = 0; rank < RANKS; rank++) check_failed(&s, rank, "timed out after 1 s of waiting");
}

static void one_stalls_behind_a_first_launch(fixture *s, tk_context *tk, int rank) {
    if (rank == 1) {
        wait_until(&s->ended, RANKS - 1);
        tk_fail(tk, "too late");
    }
    tki_span *span = holding(tk, 0);
    start_sum(tk, TK_GROUP_WORLD, span, span);
    launch_for_the_first_time(tk);
    taken(tk, span);
}

TEST(a_stall_is_found_while_a_first_launch_holds_the_drivers_lock) {
    fixture s = impatient(one_stalls_behind_a_first_launch);
    emulator_unload_kernels();
    play_apart(&s);
    check_timed_out(&s, 0);
    check_timed_out(&s, 2);
}

/* Orders, versions and priorities */

/* Only the later sum is awaited, so the emulator would run it first if nothing kept it behind the earlier one. */
static void sum_in_two_groups(fixture *s, tk_context *tk, int rank) {
    tki_span *span = holding(tk, 1);
    const tk_ticket earlier = start_sum(tk, TK_GROUP_TENSOR, span, span);
    add_up(s, tk, rank);
    tk_exchange_wait(tk, earlier);
    CHECK(taken(tk, span) == 2);
}

TEST(two_groups_keep_their_order_with_or_without_nccls_help) {
    const char *const settings[] = {"1", "0"};
    for (int i = 0; i < TKI_COUNT(settings); i++) {
        fixture s = {.act = sum_in_two_groups, .desc.layout.tensor = 2};
        setenv("NCCL_LAUNCH_ORDER_IMPLICIT", settings[i], 1);
        CHECK(play_as_team(&s, 4) == 0);
    }
    unsetenv("NCCL_LAUNCH_ORDER_IMPLICIT");
}

TEST(exchanges_run_at_the_highest_priority) {
    fixture s = {.act = sum_in_two_groups, .desc.layout.tensor = 2};
    const int64_t before = emulator_counted().low_priority_nccl;
    CHECK(play_as_team(&s, 4) == 0 && emulator_counted().low_priority_nccl == before);
}

TEST(the_release_of_nccl_that_hangs_is_refused) {
    const int versions[] = {NCCL_VERSION(2, 25, 1), NCCL_VERSION(2, 26, 5), NCCL_VERSION(2, 27, 3)};
    for (int i = 0; i < TKI_COUNT(versions); i++) {
        fixture s = {.act = add_up};
        const bool hangs = i == 1;
        emulator_nccl_set_version(versions[i]);
        CHECK(play_as_team(&s, RANKS) == hangs);
        if (hangs) check_failed(&s, 0, "NCCL 2.26.5 can hang");
    }
    emulator_nccl_set_version(NCCL_VERSION_CODE);
}

/* With tensor 2 on 4 ranks there are three different groups: the world, the tensor group and the data group. */
static void measure_the_reserve(fixture *s, tk_context *tk, int rank) {
    (void)rank;
    const int64_t wanted = strcmp(tk_world_of(tk).transport, "NCCL") == 0 ? 3 * (768LL << 20) : 0;
    size_t free_bytes = 0;
    size_t total = 0;
    CHECK(cudaMemGetInfo(&free_bytes, &total) == cudaSuccess && tk_nccl_reserve_of(tk) == wanted);
    if (!wanted) return;
    CHECK(tk_memory_available(tk) == (int64_t)free_bytes - wanted);
    tk_context *plan =
        tk_open((tk_context_desc){.backend = tk_shapes_only(), .ranks.count = 4, .layout = s->desc.layout});
    CHECK(tk_nccl_reserve_of(plan) == wanted && tk_memory_available(plan) == 0);
    tk_close(plan);
}

TEST(the_available_memory_leaves_room_for_each_communicator) {
    fixture s = {.act = measure_the_reserve, .desc.layout.tensor = 2};
    CHECK(play_as_team(&s, 4) == 0);
    CHECK(play_as_team(&s, tk_cuda_count() + 2) == 0);
}

/* Offload */

static void project(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    out[0] = tk_linear(tk, "linear", in[0], (tk_linear_desc){.width = TINY_WIDTH});
}

/* What the model does between its blocks, once `armed` is set. */
typedef struct interlude {
    bool armed;
    bool overlapped; /* the first block had been computed while the second's weights were still on their way */
} interlude;

static _Thread_local interlude between_blocks;

static tk_tensor two_blocks(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    const tk_tensor embedded = tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = TINY_WIDTH});
    tk_tensor first, second;
    tk_block(tk, "first", (tk_block_desc){project, &embedded, 1, &first, 1, NULL, 0});
    if (between_blocks.armed) {
        tk_wait(tk);
        between_blocks.overlapped = emulator_resume_copies();
    }
    tk_block(tk, "second", (tk_block_desc){project, &first, 1, &second, 1, NULL, 0});
    return tk_head(tk, "head", second, inputs.targets, (tk_head_desc){0});
}

/* The first pass allocates and loads kernels, which waits for all exchanges. The second is the one that is watched. */
static void stall_the_next_units_upload(fixture *s, tk_context *tk, int rank) {
    (void)s;
    tiny_rows rows;
    tk_model *model = tiny_model(tk, two_blocks, NULL);
    const double first_loss = tk_forward_backward(model, tiny_batch(&rows, 0, 2, 4));
    tki_weights_will_change(tk_params_of(model), NULL);
    if (!CHECK_OK(tk)) return;
    between_blocks = (interlude){.armed = rank == 0};
    if (rank == 0) emulator_stall_copies(tki_params_find(tk_params_of(model), "second.linear.weight")->weights.data, 2);
    CHECK(tk_forward_backward(model, tiny_batch(&rows, 0, 2, 4)) == first_loss);
    CHECK(between_blocks.overlapped == between_blocks.armed);
    between_blocks.armed = false;
}

TEST(a_block_is_computed_while_the_next_ones_offloaded_weights_are_uploaded) {
    fixture s = {.act = stall_the_next_units_upload, .desc.layout = {.zero_stage = 3, .offload_weights = true}};
    CHECKF(play_as_team(&s, 2) == 0, "%s", s.errors[0]);
}
