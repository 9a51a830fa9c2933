/* The driver's locks, which turn a wait for NCCL into a wait of other threads. Callers hold the emulator's lock exactly
 * once.
 *
 * An allocation or a free changes what every GPU of the process has mapped. It waits for the NCCL kernels of all those
 * GPUs, and meanwhile holds up every other thread's calls on them. A kernel's first launch loads it, as lazy loading
 * does. That waits for the NCCL kernels of one GPU, and holds up the calls on that GPU.
 *
 * A real driver may wait for other kernels too, but those end by themselves. */
#pragma once
#include "streams.h"

namespace emulator::driver {

/* Notes that the device has an NCCL kernel, which ends at that point. */
void note_nccl_kernel(int device, const streams::Point &end);

/* Whether a thread is waiting with the device's lock held. */
bool is_locked(int device);
/* Every call on a device starts with this. */
void wait_until_unlocked(int device);

/* These go before an allocation or a free, and before a launch. */
void change_mappings(int device);
void load_kernel(int device, const void *kernel);

} // namespace emulator::driver
