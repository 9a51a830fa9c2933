/* Ranks are the copies of a program that train one model together. A launcher (torchrun, mpirun or srun) starts them,
 * and tells each its place through environment variables, which this module reads. */
#pragma once
#include "base/api.h"

/* BEGIN PUBLIC */
/* One rank's place among all the ranks of a job. */
typedef struct tk_world {
    int rank, size;             /* this rank's number, from 0, and the number of ranks */
    int local_rank, local_size; /* the same among the ranks on this machine */
    const char *launcher;       /* "mpirun", "srun" or "torchrun"; "" for none */
    const char *transport;      /* "NCCL", "MPI" or "threads"; "" for none */
} tk_world;

/* Reads this process's place from its launcher's environment variables. With no launcher it is rank 0 of 1. The
 * transport is "", since only tk_open chooses one. */
TK_API tk_world tk_launched(void);
/* END PUBLIC */

/* Rank 0 of 1, with no launcher and no transport. */
TKI_API tk_world tki_world_of_one(void);

/* What the launcher has set up for MPI_Init to find the other ranks with. PMI and PMIx are two protocols for that. srun
 * offers the one that --mpi or the cluster's MpiDefault names, whether or not the program's MPI speaks it. */
typedef enum tki_mpi_offer {
    TKI_OFFER_NONE,
    TKI_OFFER_MPIRUN,
    TKI_OFFER_SLURM_PMI,
    TKI_OFFER_SLURM_PMIX
} tki_mpi_offer;

TKI_API tki_mpi_offer tki_offered_mpi(void);
/* A number that the ranks of one job share, and that jobs which run at the same time do not. */
TKI_API uint64_t tki_job_key(void);
/* A number that no earlier call, in any process, has returned. */
TKI_API uint64_t tki_nonce(void);
