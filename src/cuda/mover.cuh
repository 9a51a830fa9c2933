/* Pinned host memory for offload, and *moves*: copies to and from it that run beside the context's other work.
 * tki_mover in device/backend.h gives the contracts. */
#pragma once
#include "cuda/device.cuh"

TKI_API void *tki_cuda_pin(tki_device *device, int64_t bytes, const char *what);
TKI_API void tki_cuda_unpin(tki_device *device, void *memory);
TKI_API tki_move_ticket tki_cuda_move(tki_device *device, tki_move_direction direction, void *to, const void *from,
                                      int64_t bytes);
TKI_API void tki_cuda_wait_for_move(tki_device *device, tki_move_ticket ticket);
/* Makes any stream of the current device wait for a move, and returns whether that succeeded. */
TKI_API bool tki_cuda_follow_move(tki_device *device, cudaStream_t stream, tki_move_ticket ticket);
TKI_API void tki_cuda_close_mover(tki_device *device);
