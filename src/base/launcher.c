/* Reads the environment variables of launchers. Several may have set theirs, so the order of the table matters. */
#include "base/launcher.h"

#include "base/random.h"
#include "base/system.h"

#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

/* A launcher, and the names of the variables that it sets. */
typedef struct tki_launcher {
    const char *name;
    const char *rank, *size;
    const char *local_rank, *local_size;
    const char *job[3]; /* Together these tell jobs apart. Each has the same value, or none, on all ranks of a job. */
} tki_launcher;

/* One launcher may start another, so the innermost come first. An outer launcher's variables do not name the job, since
 * they can differ between machines: Open MPI starts the first machine's ranks itself and the others in a Slurm step,
 * and each machine's torchrun may be a Slurm job of its own. */
static const tki_launcher tki_launchers[] = {
    {"torchrun",
     "RANK",
     "WORLD_SIZE",
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     {"TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"}},
    /* Open MPI. Before version 5, only 16 bits of its namespace vary, but the second variable is a random key. */
    {"mpirun",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", NULL}},
    /* MPICH. It has no name for a job, but under Slurm it starts all ranks in one step. */
    {"mpirun",
     "PMI_RANK",
     "PMI_SIZE",
     "MPI_LOCALRANKID",
     "MPI_LOCALNRANKS",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"}},
    /* A batch script has SLURM_PROCID too, but no step. */
    {"srun",
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID",
     "SLURM_STEP_TASKS_PER_NODE",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", NULL}},
    /* The mpiexec of Cray's PALS. It comes after srun, which sets some of its variables on Cray machines. */
    {"mpirun", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", {"PALS_APID", NULL, NULL}}};

/* The number that an environment variable starts with, or -1. */
static int tki_getenv_number(const char *name) {
    const char *text = getenv(name);
    if (!text || *text < '0' || *text > '9') return -1;
    return (int)tki_min(strtoll(text, NULL, 10), INT32_MAX - 1);
}

static bool tki_launcher_is_present(const tki_launcher *launcher) {
    const int size = tki_getenv_number(launcher->size);
    /* Images and job templates export a WORLD_SIZE of 1, which must not hide the ranks of a real launcher. */
    if (strcmp(launcher->name, "torchrun") == 0 && size == 1 && !getenv("TORCHELASTIC_RUN_ID")) return false;
    return size >= 0 && tki_getenv_number(launcher->rank) >= 0;
}

/* Prefers a launcher that gives a local rank, since srun may set PMI's rank too, but not its local one. */
static const tki_launcher *tki_find_launcher(void) {
    const tki_launcher *first_present = NULL;
    for (int i = 0; i < TKI_COUNT(tki_launchers); i++) {
        const tki_launcher *launcher = &tki_launchers[i];
        if (!tki_launcher_is_present(launcher)) continue;
        if (tki_getenv_number(launcher->local_rank) >= 0) return launcher;
        if (!first_present) first_present = launcher;
    }
    return first_present;
}

tk_world tki_world_of_one(void) {
    tk_world world = TK_ZERO;
    world.size = 1;
    world.local_size = 1;
    world.launcher = "";
    world.transport = "";
    return world;
}

tk_world tk_launched(void) {
    tk_world world = tki_world_of_one();
    const tki_launcher *launcher = tki_find_launcher();
    if (!launcher) return world;
    world.launcher = launcher->name;
    world.rank = tki_getenv_number(launcher->rank);
    world.size = tki_getenv_number(launcher->size);
    world.local_rank = (int)tki_max(tki_getenv_number(launcher->local_rank), 0);
    world.local_size = (int)tki_max(tki_getenv_number(launcher->local_size), (int64_t)world.local_rank + 1);
    return world;
}

tki_mpi_offer tki_offered_mpi(void) {
    const int size = tk_launched().size;
    if (tki_getenv_number("OMPI_COMM_WORLD_SIZE") == size) return TKI_OFFER_MPIRUN;

    const bool in_slurm_step = tki_getenv_number("SLURM_STEP_NUM_TASKS") == size;
    /* PMI is reached through an open descriptor. torchrun passes on the variables, but closes that. */
    const bool has_pmi = tki_getenv_number("PMI_SIZE") == size && !getenv("TORCHELASTIC_RUN_ID");
    const bool by_mpich = getenv("MPI_LOCALRANKID") != NULL;
    if (has_pmi && (by_mpich || !in_slurm_step)) return TKI_OFFER_MPIRUN;
    if (has_pmi) return TKI_OFFER_SLURM_PMI;
    if (in_slurm_step && getenv("PMIX_RANK")) return TKI_OFFER_SLURM_PMIX;
    return TKI_OFFER_NONE;
}

static uint64_t tki_key_with_variable(uint64_t key, const char *name) {
    const char *text = getenv(name);
    return tki_key_named(key, text ? text : "");
}

uint64_t tki_job_key(void) {
    const tki_launcher *launcher = tki_find_launcher();
    uint64_t key = 0;
    /* These ranks were given their numbers by the program, which a batch script may have started. */
    if (!launcher) return tki_key_with_variable(key, "SLURM_JOB_ID");

    /* Jobs of one machine each may have the same loopback address and port. This asks the launcher and not tk_launched,
     * whose guess at a missing local size differs between ranks. */
    const int size = tki_getenv_number(launcher->size);
    const bool on_one_machine = size > 1 && tki_getenv_number(launcher->local_size) == size;
    struct utsname machine;
    if (on_one_machine && uname(&machine) >= 0) key = tki_key_named(key, machine.nodename);

    for (int i = 0; i < TKI_COUNT(launcher->job) && launcher->job[i]; i++)
        key = tki_key_with_variable(key, launcher->job[i]);
    return key;
}

uint64_t tki_nonce(void) {
    uint64_t key = tki_key_at(0, (uint64_t)(tki_seconds() * 1e9));
    key = tki_key_at(key, (uint64_t)getpid());
    return tki_key_at(key, (uintptr_t)&key); /* An address on the stack tells threads apart. */
}
