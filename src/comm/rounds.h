/* Launching a device transport's exchanges in rounds, for ranks that are threads of one process.
 *
 * An NCCL kernel runs until its peers' kernels have run too. A CUDA call that allocates, frees or loads a kernel may
 * wait for it, while it holds a lock of the driver that a peer's thread needs in order to launch. That is a deadlock,
 * and any thread of the process can cause it, in code of ours, of cuBLASLt's or of the program's.
 *
 * So no kernel is ever left waiting for a launch. A thread that starts a batch only announces it to the team. Once
 * every thread has done so or has ended, there is a *round*: the ranks of one group launch the exchanges that all of
 * their peers have announced, and no thread goes on until they have finished launching. A round serves a single group
 * because NCCL allocates too, whenever a communicator needs a new connection.
 *
 * The threads wait only for each other, and so still run ahead of their GPUs. */
#pragma once
#include "comm/team.h"

/* Makes a communicator launch in rounds. `team` is the world's channel among the threads. Every rank calls this for the
 * same communicators in the same order, with a color as for a split. */
TKI_API void tki_use_rounds(tki_comm *comm, tki_channel *team, int color);
