/* The transport over MPI, which TRAINKIT_MPI builds in. */
#pragma once
#include "base/launcher.h"
#include "comm/comm.h"

#ifdef TRAINKIT_MPI
/* Opens the world's channel, whose device and timeout are set, on a copy of the MPI_Comm at that address, or else of
 * MPI_COMM_WORLD. It sets the rank and the size. If it has to call MPI_Init, closing calls MPI_Finalize. */
TKI_API void tki_mpi_open(tki_channel *world, const void *callers);
/* Whether this kind of MPI speaks the offered protocol when it is built in the usual way. If it does not, MPI_Init may
 * end the process. */
TKI_API bool tki_mpi_usually_accepts(tki_mpi_offer offer);
#endif
