/* Finding ranks, refusing layouts, and ending all ranks when one fails. */
#define _POSIX_C_SOURCE 200809L
#include "base/monitor.h"
#include "base/system.h"
#include "comm/folder.h"
#include "device/shapes.h"
#include "models.h"
#include "ranks/ranks.h"

#include <stdlib.h>

/* Sets or unsets "NAME=VALUE NAME=VALUE...". */
static void change_variables(const char *settings, bool set) {
    char name[64], value[64];
    for (int used; sscanf(settings, " %63[^=]=%63s%n", name, value, &used) == 2; settings += used)
        CHECK((set ? setenv(name, value, 1) : unsetenv(name)) == 0);
}

#define SRUN "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x3) "

TEST(each_launcher_gives_the_rank) {
    const struct {
        const char *settings;
        tk_world world;
        tki_mpi_offer offer;
    } cases[] = {
        {"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", {0, 1, 0, 1, "", ""}, TKI_OFFER_NONE}, /* a batch script */
        {SRUN "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", {5, 6, 1, 2, "srun", ""}, TKI_OFFER_NONE},
        {SRUN "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none",
         {0, 1, 0, 1, "torchrun", ""},
         TKI_OFFER_NONE},
        {"RANK=3", {0, 1, 0, 1, "", ""}, TKI_OFFER_NONE},
        {SRUN, {5, 6, 1, 2, "srun", ""}, TKI_OFFER_NONE},
        {SRUN "PMIX_RANK=5", {5, 6, 1, 2, "srun", ""}, TKI_OFFER_SLURM_PMIX},
        {SRUN "PMI_RANK=5 PMI_SIZE=6", {5, 6, 1, 2, "srun", ""}, TKI_OFFER_SLURM_PMI},
        {SRUN "PMI_RANK=9 PMI_SIZE=12 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=3",
         {9, 12, 0, 3, "mpirun", ""},
         TKI_OFFER_MPIRUN},
        {SRUN "PMIX_RANK=5 RANK=46 WORLD_SIZE=48 LOCAL_RANK=6 LOCAL_WORLD_SIZE=8",
         {46, 48, 6, 8, "torchrun", ""},
         TKI_OFFER_NONE},
        {SRUN "PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1",
         {5, 6, 0, 1, "mpirun", ""},
         TKI_OFFER_MPIRUN},
        {SRUN "PMI_RANK=5 PMI_SIZE=6 RANK=5 WORLD_SIZE=6 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none",
         {5, 6, 0, 1, "torchrun", ""},
         TKI_OFFER_NONE},
        {"PMI_RANK=6 PMI_SIZE=8 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=4", {6, 8, 2, 4, "mpirun", ""}, TKI_OFFER_MPIRUN},
        {SRUN "PMI_RANK=5 PMI_SIZE=6 PMI_LOCAL_RANK=1", {5, 6, 1, 2, "srun", ""}, TKI_OFFER_SLURM_PMI},
        {"RANK=1 WORLD_SIZE=2", {1, 2, 0, 1, "torchrun", ""}, TKI_OFFER_NONE},
        {"OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2",
         {3, 4, 1, 2, "mpirun", ""},
         TKI_OFFER_MPIRUN}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        change_variables(cases[i].settings, true);
        const tk_world got = tk_launched(), want = cases[i].world;
        CHECKF(got.rank == want.rank && got.size == want.size && got.local_rank == want.local_rank &&
                   got.local_size == want.local_size && strcmp(got.launcher, want.launcher) == 0 &&
                   tki_offered_mpi() == cases[i].offer,
               "%s", cases[i].settings);
        change_variables(cases[i].settings, false);
    }
}

static uint64_t job_key_with(const char *shared, const char *own) {
    change_variables(shared, true);
    change_variables(own, true);
    const uint64_t key = tki_job_key();
    change_variables(shared, false);
    change_variables(own, false);
    return key;
}

TEST(a_job_key_is_shared_by_its_ranks_and_by_no_other_job) {
    const struct {
        const char *shared;
        const char *first_rank, *last_rank, *other_job;
    } cases[] = {{"WORLD_SIZE=4 MASTER_PORT=1", "RANK=0 LOCAL_RANK=0", "RANK=3 LOCAL_RANK=3", "RANK=0 MASTER_PORT=2"},
                 {"OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 PMIX_NAMESPACE=7 SLURM_JOB_ID=5",
                  "OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_RANK=3 SLURM_STEP_ID=0",
                  "OMPI_COMM_WORLD_RANK=0 OMPI_MCA_orte_precondition_transports=1-2"},
                 {SRUN "SLURM_JOB_ID=5 SLURM_STEP_ID=0", "SLURM_PROCID=0 SLURM_LOCALID=0", "", "SLURM_STEP_ID=1"},
                 {"PMI_SIZE=4 PMI_LOCAL_RANK=0 PALS_APID=a", "PMI_RANK=0", "PMI_RANK=3", "PMI_RANK=0 PALS_APID=b"}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        const uint64_t key = job_key_with(cases[i].shared, cases[i].first_rank);
        CHECKF(key == job_key_with(cases[i].shared, cases[i].last_rank), "%s", cases[i].shared);
        CHECKF(key != job_key_with(cases[i].shared, cases[i].other_job), "%s", cases[i].shared);
    }
}

TEST(several_ranks_with_no_transport_are_an_error) {
    change_variables(SRUN, true);
    tk_context *tk = tk_open((tk_context_desc){0}), *alone = tk_open((tk_context_desc){.ranks.count = 1});
    change_variables(SRUN, false);
    CHECK(!tk_clear_error(tk));
    CHECK_ERROR(tk, "srun started 6 ranks", "TRAINKIT_MPI");
    tk_close(tk);
    CHECK(tk_world_of(alone).size == 1 && tk_close(alone) == 0);
}

TEST(impossible_layouts_are_refused_with_their_numbers) {
    const struct {
        tk_ranks ranks;
        tk_layout layout;
        const char *message;
    } cases[] = {
        {{.count = 6}, {.tensor = 4}, "tensor 4 x context 1 x pipeline 1 do not divide the number of ranks, 6"},
        {{.count = 1}, {.tensor = 2}, "do not divide the number of ranks, 1"},
        {{.count = 8}, {.tensor = 1 << 30, .pipeline = 64, .context = 1 << 30}, "do not divide"},
        {{.count = 65}, {.pipeline = 65}, "at most 64 stages"},
        {{.count = 2}, {.pipeline = 2, .virtual_stages = 2, .active_micro_batches = 3}, "cannot do with 3"},
        {{.count = 2}, {.pipeline = 2, .partition = (int[]){1, 0}}, "chunk 1 of the pipeline cannot have 0 blocks"},
        {{.count = 2}, {.pipeline = 2, .partition = (int[]){1, 1}}, "partition has 2 blocks, but the model has 1"},
        {{.count = 2}, {.pipeline = 2, .partition = (int[]){0, 1}, .balanced = true}, "either balanced or"},
        {{.count = 8},
         {.tensor = 2, .zero_stage = 3, .shard_degree = 8},
         "shard degree, 8, does not divide the 4 ranks"},
        {{.count = 8}, {.expert = 3}, "expert degree, 3, does not divide the 8"},
        {{.count = 4}, {.shard_degree = 2}, "needs a ZeRO stage"},
        {{.count = 4}, {.zero_stage = 4}, "0 to 3, not 4"},
        {{.count = 4}, {.tensor = -2}, "negative"},
        {{.count = 4}, {.placement = "DDT"}, "\"DDT\" is not the letters"},
        {{.count = 4, .rank = 4}, {0}, "no rank 4 of 4"},
        {{.timeout = -1}, {0}, "timeout"},
        {{.nccl_comm = stdout}, {0}, "TRAINKIT_NCCL"},
        {{.count = 2, .mpi_comm_address = stdout}, {0}, "only one of"},
        {{.count = 2}, {.pipeline = 2}, "1 blocks are too few for a pipeline of 2 stages"},
        {{.count = 4}, {.tensor = 4}, "block.0.qkv: the tensor degree, 4, does not divide 2 heads"},
        {{.count = 2}, {.tensor = 2}, "block.0.up.weight: the tensor degree, 2, does not divide a width of 7"}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        tk_context *tk =
            tk_open((tk_context_desc){.backend = tk_shapes_only(), .ranks = cases[i].ranks, .layout = cases[i].layout});
        tk_gpt_desc gpt = tiny_gpt(1);
        gpt.hidden = 7;
        CHECK(!tk_gpt(tk, gpt));
        CHECK_ERROR(tk, cases[i].message);
        tk_close(tk);
    }
}

TEST(bad_exchanges_are_refused_and_one_rank_copies) {
    float x[4] = {1, 2, 3, 4};
    const struct {
        tk_exchange exchange;
        const char *message;
    } cases[] = {{{TK_SEND, x, NULL, 1, TK_F32, 0}, "cannot have the peer 0"},
                 {{TK_BROADCAST, x, x, 1, TK_F32, 1}, "cannot have the peer 1"},
                 {{TK_ALL_REDUCE, x, NULL, 1, TK_F32, 0}, "no buffer"},
                 {{TK_ALL_REDUCE, x, x + 1, 2, TK_F32, 0}, "overlap"},
                 {{TK_ALL_TO_ALL, x, x, 2, TK_F32, 0}, "overlap"},
                 {{TK_ALL_GATHER, x, x, -1, TK_F32, 0}, "count -1"}};
    tk_context *tk = tiny_open(TK_F32);
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        tk_exchange_start(tk, TK_GROUP_WORLD, &cases[i].exchange, 1);
        CHECK_ERROR(tk, cases[i].message);
    }
    tk_exchange_wait(tk, (tk_ticket){TK_GROUP_DATA, 1});
    CHECK_ERROR(tk, "no exchange has that ticket");
    tk_sum_over(tk, (tk_group)9, NULL, 0);
    CHECK_ERROR(tk, "no group is numbered 9");
    tk_exchange_wait(tk,
                     tk_exchange_start(tk, TK_GROUP_DATA, &(tk_exchange){TK_ALL_TO_ALL, x, x + 2, 2, TK_F32, 0}, 1));
    CHECK(x[2] == 1 && x[3] == 2 && tk_close(tk) == 0);
}

typedef enum mishap { FAILS, ENDS, STALLS, DIFFERS_IN_MODEL, DIFFERS_IN_EXCHANGE, DIFFERS_IN_GROUP } mishap;

typedef struct accident {
    mishap mishap;
    const char *message;
    _Atomic int stopped;
} accident;

/* Rank 1 has the mishap. */
static void meet_with_accident(tk_context *tk, void *user) {
    accident *a = user;
    const bool victim = tk_world_of(tk).rank == 1;
    tk_model *model = tk_gpt(tk, tiny_gpt(1 + (victim && a->mishap == DIFFERS_IN_MODEL)));
    tk_optimizer *adamw = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tiny_rows rows;
    for (int step = 0; step < 3; step++) {
        tk_forward_backward(model, tiny_batch(&rows, 1, 3, 5));
        if (victim && step == 1) {
            if (a->mishap == ENDS) return;
            if (a->mishap == FAILS) tk_fail(tk, "cannot read the file");
            if (a->mishap == DIFFERS_IN_EXCHANGE) tk_sum_over(tk, TK_GROUP_WORLD, (double[5]){0}, 5);
            if (a->mishap == DIFFERS_IN_GROUP)
                tk_exchange_wait(tk, tk_exchange_start(tk, TK_GROUP_WORLD,
                                                       &(tk_exchange){TK_RECEIVE, NULL, &rows, 1, TK_I32, 0}, 1));
            while (a->mishap == STALLS && a->stopped < 2) tki_pause(1);
        }
        tk_step(adamw, (tk_step_desc){.lr = 0.1});
    }
    CHECKF(strstr(tk_error(tk), a->message) && !tk_clear_error(tk), "mishap %d: \"%s\"", a->mishap, tk_error(tk));
    a->stopped++;
}

TEST(a_mishap_on_one_of_three_ranks_ends_all_with_its_cause) {
    accident accidents[] = {{FAILS, "cannot read the file", 0},
                            {ENDS, "rank 1 has ended, but others wait for it", 0},
                            {STALLS, "timed out after 2 s", 0},
                            {DIFFERS_IN_MODEL, "ranks 0 and 1 differ in the model's parameters", 0},
                            {DIFFERS_IN_EXCHANGE, "all-gather of 6 int32 (peer 0), and all-gather of 10 int32", 0},
                            {DIFFERS_IN_GROUP, "wait for each other in different exchanges", 0}};
    for (int i = 0; i < TKI_COUNT(accidents); i++) {
        const tk_ranks ranks = {.count = 3, .timeout = accidents[i].mishap == STALLS ? 2 : 600};
        const tk_context_desc desc = {.threads = 1, .ranks = ranks, .layout.zero_stage = 3};
        CHECK(tk_run_ranks(desc, meet_with_accident, &accidents[i]) == 1);
        CHECK(accidents[i].stopped == (accidents[i].mishap == ENDS ? 2 : 3));
    }
}

typedef struct shared_heap {
    _Atomic int64_t calls, live;
    int64_t fail_at;
} shared_heap;

static void *shared_allocate(void *user, size_t bytes) {
    shared_heap *heap = user;
    void *memory = ++heap->calls == heap->fail_at ? NULL : test_malloc(bytes);
    heap->live += memory != NULL;
    return memory;
}

static void shared_release(void *user, void *memory) {
    ((shared_heap *)user)->live--;
    test_free(memory);
}

static void train_a_little(tk_context *tk, void *user) {
    (void)user;
    tk_gpt_desc gpt = tiny_gpt(2);
    if (tk_place_in(tk, TK_GROUP_EXPERT).size > 1) gpt.mixture = (tk_mixture){.experts = 2, .active = 1};
    tk_model *model = tk_gpt(tk, gpt);
    tk_set_recompute(model, (tk_recompute){.group = 1, .first = 1});
    tk_optimizer *adamw = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 1, 2, 3));
    tk_step(adamw, (tk_step_desc){.lr = 0.1});
    tk_read_weights(tk_params_of(model), "tokens.weight", 0, 1, &(float){0});
    CHECKF(tk_ok(tk) || strstr(tk_error(tk), "out of memory"), "%s", tk_error(tk));
}

static void fail_each_allocation(tk_layout layout) {
    for (int64_t fail_at = 1;; fail_at++) {
        shared_heap heap = {.fail_at = fail_at};
        const int status = tk_run_ranks((tk_context_desc){.threads = 1,
                                                          .allocator = {shared_allocate, shared_release, &heap},
                                                          .ranks.count = 4,
                                                          .layout = layout},
                                        train_a_little, NULL);
        CHECKF(heap.live == 0 && status == (heap.calls >= fail_at), "allocation %lld: status %d, %lld leaked",
               (long long)fail_at, status, (long long)heap.live);
        if (heap.calls < fail_at) return;
    }
}

TEST(any_failed_allocation_ends_every_rank_with_no_leak) {
    fail_each_allocation((tk_layout){.tensor = 2, .sequence_parallel = true, .zero_stage = 3});
    fail_each_allocation((tk_layout){.pipeline = 2,
                                     .partition = (int[]){1, 1},
                                     .context = 2,
                                     .expert = 2,
                                     .shuffle_tokens = true,
                                     .offload_activations = true,
                                     .offload_weights = true});
}

typedef struct visitor {
    tki_thread thread;
    tki_env env;
    int rank, delay;
    double timeout;
    const char *folder;
    tki_unique_id id;
} visitor;

static void *visit_folder(void *argument) {
    visitor *v = argument;
    tki_env_init(&v->env, (tk_allocator){0});
    tki_device device = {.env = &v->env};
    tki_pause(v->delay);
    tki_pass_through_folder(&(tki_channel){.device = &device, .rank = v->rank, .size = 3, .timeout = v->timeout},
                            v->folder, &v->id);
    return NULL;
}

TEST(a_rank_that_waits_in_vain_says_what_the_ranks_must_share) {
    const char *torchrun = "RANK=1 WORLD_SIZE=3 MASTER_ADDR=localhost";
    visitor alone = {.rank = 1, .timeout = 0.01, .folder = test_path("meeting")};
    change_variables(torchrun, true);
    visit_folder(&alone);
    change_variables(torchrun, false);
    CHECK_ERROR(&alone.env, "for rank 0", "share that folder", "MASTER_ADDR");
}

TEST(an_id_from_an_earlier_launch_is_never_used) {
    const char *folder = test_path("shared/meeting");
    for (int late = 0; late < 3; late++) {
        /* An earlier launch leaves a question of rank 1, and an answer to it with the old id. */
        visitor early[2] = {{.rank = 1, .timeout = 0.01, .folder = folder},
                            {.timeout = 0.01, .folder = folder, .id = {{666}}}};
        for (int i = 0; i < 2; i++) {
            visit_folder(&early[i]);
            CHECK_ERROR(&early[i].env, folder, "timed out", i ? "for rank 1" : "for rank 0");
        }
        visitor ranks[3];
        tki_env *env = &early[0].env;
        for (int i = 0; i < 3; i++) {
            ranks[i] = (visitor){
                .rank = i, .delay = i == late ? 100 : 0, .timeout = 60, .folder = folder, .id = {{i ? 0 : 7}}};
            tki_thread_start(env, &ranks[i].thread, visit_folder, &ranks[i], "the test");
        }
        for (int i = 0; i < 3; i++) {
            tki_thread_join(&ranks[i].thread);
            CHECKF(!ranks[i].env.failed && ranks[i].id.words[0] == 7, "rank %d: %s", i, ranks[i].env.message);
        }
        tki_listing left = {0};
        CHECK(tki_list_folder(env, &left, folder) && left.count == 0);
        tki_listing_close(env, &left);
    }
}
