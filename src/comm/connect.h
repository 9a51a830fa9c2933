/* Finding the other ranks, in two steps around the opening of the device.
 *
 * First the hosts connect, by threads or MPI, on the mesh's side channel. Then, if the device has a transport of its
 * own (NCCL), the side channel passes that its id and stays open to carry news of failures. Otherwise the side channel
 * becomes the world's channel. */
#pragma once
#include "comm/host.h"
#include "comm/team.h"

/* BEGIN PUBLIC */
/* Where a context finds the other ranks. If it is all zero, they are those that the launcher started, if there is one.
 * They connect over NCCL on GPUs (TRAINKIT_NCCL), and otherwise over MPI (TRAINKIT_MPI). With neither built in, having
 * several ranks is an error. MPI_Init has no timeout, and under MPI tk_close waits for the other ranks to close too. */
typedef struct tk_ranks {
    int count, rank;              /* These replace the launcher's. With a count of 1, the context works alone. */
    const void *mpi_comm_address; /* The address of an MPI_Comm of yours, which is duplicated. */
    void *nccl_comm;              /* An ncclComm_t of yours, which is duplicated. */
    const char *folder;           /* A folder that all ranks share, through which NCCL starts if MPI cannot. */
    double timeout;               /* Waiting this many seconds for another rank is an error. The default is 600. */
} tk_ranks;
/* END PUBLIC */

/* Before the device opens: sets the world, and opens the host's connection if there is one. From here on, an error
 * ends every rank. */
TKI_API void tki_mesh_meet(tki_mesh *mesh, tki_pool *pool, tk_ranks ranks, tki_team *team);
/* After it: opens the world's channel, on the device's own transport if it can. */
TKI_API void tki_mesh_connect(tki_mesh *mesh, tk_ranks ranks, const tki_team *team);
