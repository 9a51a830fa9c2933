/* One GPU: its stream, its memory, and the launch of kernels.
 *
 * All of a context's work is queued on one stream, in order, and the host waits only when it needs numbers back. A
 * failed CUDA call becomes the context's error. Work begins with tki_cuda_enter, and does nothing once there is an
 * error. Only the calls that release something go on regardless. */
#pragma once
#include "device/backend.h"

#include <cuda_runtime.h>

#if !defined(TKI_BACKEND_VERSION) || TKI_BACKEND_VERSION != 11
#error "trainkit_cuda.cuh needs the trainkit.h that it came with"
#endif

enum {
    TKI_STAGING_SLOTS = 4,
    TKI_STAGING_SLOT_BYTES = 2 << 20,
    TKI_MEASURE_BLOCKS = 1024,          /* the most blocks in a launch of the measure kernel */
    TKI_DEFAULT_SHARED_BYTES = 32 << 10 /* of dynamic shared memory that surely fit without asking for more */
};

/* The backend's state for one context. */
struct tki_cuda {
    int ordinal;
    cudaStream_t stream;
    bool owns_stream; /* false if it is the caller's */
    bool tf32;
    int multiprocessors;
    void *encode_tensor_map; /* the driver's function if the kernels that run here were built for sm_90a, or NULL */

    /* Uploads pass through a ring of pinned slots, so the host stages the next micro-batches while the GPU works. */
    char *staging;
    cudaEvent_t slot_read[TKI_STAGING_SLOTS]; /* each fires once the GPU has read all that its slot holds */
    int64_t slots_filled;                     /* so far. The current slot is this modulo TKI_STAGING_SLOTS. */
    int64_t slot_used;                        /* the bytes that are taken in the current slot */

    cudaEvent_t laps[2]; /* the latest lap and the one before, in turn */
    int64_t lap_count;
    tki_totals *block_totals;    /* [TKI_MEASURE_BLOCKS], on the device */
    struct tki_lt_state *cublas; /* see matmul.cu */
    struct tki_moves *moves;     /* see mover.cu. It is NULL until pinned memory is first used. */
    /* Atomic: NULL, or the error of NCCL's watchdog thread, after which the GPU's results are void. */
    const tki_env *alert;
};

static inline tki_cuda *tki_cuda_of(const tki_device *device) { return (tki_cuda *)device->state; }

/* The runtime remembers a failure, and would report it again to the caller's own next check. */
static inline void tki_cuda_clear_status(void) { cudaGetLastError(); }

/* Turns a status into the context's error, and returns whether the call succeeded. */
TKI_API bool tki_cuda_check(tki_device *device, cudaError_t status, const char *what);
#define TKI_CUDA(device, call, ...) tki_cuda_check(device, call(__VA_ARGS__), #call)
/* Makes the watchdog's error, if there is one, the context's. Returns whether the context has no error. */
TKI_API bool tki_cuda_poll_errors(tki_device *device);
/* Does the same, and makes the context's GPU the calling thread's current device. */
TKI_API bool tki_cuda_enter(tki_device *device);

/* These fill the backend table, and device/backend.h gives their contracts. */
TKI_API int tki_cuda_devices(tki_device *device);
TKI_API void tki_cuda_open_device(tki_device *device, tki_device_options options);
TKI_API void tki_cuda_close_device(tki_device *device);
TKI_API int64_t tki_cuda_available(tki_device *device);
TKI_API void *tki_cuda_allocate(tki_device *device, int64_t bytes, const char *what);
TKI_API void tki_cuda_release(tki_device *device, void *memory);
TKI_API void tki_cuda_zero(tki_device *device, void *memory, int64_t bytes);
TKI_API void tki_cuda_upload(tki_device *device, void *to, const void *from, int64_t bytes);
TKI_API void tki_cuda_download(tki_device *device, void *to, const void *from, int64_t bytes);
TKI_API void tki_cuda_copy(tki_device *device, void *to, const void *from, int64_t bytes);
TKI_API double tki_cuda_lap(tki_device *device);
TKI_API void tki_cuda_annotate(tki_device *device, const char *name);

/* The shape of a launch. Every kernel has a one-dimensional grid. No result depends on the size of the GPU. */
struct tki_grid {
    const char *name; /* for error messages */
    int64_t blocks;
    dim3 threads;
    int shared_bytes;           /* of dynamic shared memory */
    cudaStream_t stream = NULL; /* NULL for the context's */
};

/* Queues a kernel. Its one argument is either its struct from device/kernels.h or a *job*, which is that struct and
 * what the host has worked out for the launch. */
template <class Job> static void tki_launch(tki_device *device, void (*kernel)(Job), tki_grid grid, const Job &job) {
    if (grid.blocks > INT32_MAX)
        tki_fail_as(device->env, TK_ERROR_UNSUPPORTED, "%s: %lld blocks are too many for one launch", grid.name,
                    (long long)grid.blocks);
    if (!tki_cuda_enter(device)) return;
    if (grid.shared_bytes > TKI_DEFAULT_SHARED_BYTES) {
        const cudaError_t status =
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes);
        if (!tki_cuda_check(device, status, grid.name)) return;
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)grid.blocks);
    config.blockDim = grid.threads;
    config.dynamicSmemBytes = (size_t)grid.shared_bytes;
    config.stream = grid.stream ? grid.stream : tki_cuda_of(device)->stream;
    tki_cuda_check(device, cudaLaunchKernelEx(&config, kernel, job), grid.name);
}
