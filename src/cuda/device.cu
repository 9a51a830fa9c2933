/* Opens and closes a GPU, and allocates, copies and times on it. */
#include "cuda/device.cuh"

#include "cuda/cuda.cuh"
#include "cuda/hopper.cuh"

#include <stdio.h>
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

#if CUDART_VERSION < 12000
#error "trainkit needs CUDA 12.0 or later"
#endif

/* Compute capabilities, as 10 major + minor. */
enum { TKI_OLDEST_CAPABILITY = 80, TKI_FP8_CAPABILITY = 89, TKI_HOPPER_MAJOR = 9 };

/* Why the kernels cannot start on a GPU, in words that follow its name. It is NULL if the status has another cause. */
static const char *tki_cuda_mismatch(cudaError_t status) {
    switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
        return "has no code in this build of trainkit: compile the CUDA backend for its architecture";
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorCallRequiresNewerDriver:
        return "has a driver that is too old for this build of trainkit: update it, or compile the CUDA backend for "
               "this GPU with a toolkit that is no newer than the driver";
    default: return NULL;
    }
}

bool tki_cuda_check(tki_device *device, cudaError_t status, const char *what) {
    if (status == cudaSuccess) return true;
    tki_cuda_clear_status();
    device->broken = true;
    const char *mismatch = tki_cuda_mismatch(status);
    if (mismatch)
        return tki_fail_as(device->env, TK_ERROR_DEVICE, "%s %s (%s)", device->description, mismatch,
                           cudaGetErrorName(status));
    return tki_fail_as(device->env, TK_ERROR_DEVICE, "CUDA failed at or before %s: %s (%s)", what,
                       cudaGetErrorString(status), cudaGetErrorName(status));
}

bool tki_cuda_poll_errors(tki_device *device) {
    if (device->env->failed) return false;
    const tki_env *alert = __atomic_load_n(&tki_cuda_of(device)->alert, __ATOMIC_ACQUIRE);
    if (!alert) return true;
    return tki_adopt_error(device->env, alert);
}

bool tki_cuda_enter(tki_device *device) {
    if (!tki_cuda_poll_errors(device)) return false;
    return TKI_CUDA(device, cudaSetDevice, tki_cuda_of(device)->ordinal);
}

int tki_cuda_devices(tki_device *device) {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess) return count;
    tki_cuda_clear_status();
    if (status == cudaErrorInsufficientDriver) { /* which the runtime also says when there is no driver at all */
        tki_fail_as(device->env, TK_ERROR_DEVICE,
                    "CUDA finds no GPU, or no driver for one: the driver is missing, or is too old for CUDA %d",
                    CUDART_VERSION / 1000);
    } else {
        tki_fail_as(device->env, TK_ERROR_DEVICE, "CUDA finds no GPU, or no driver for one: %s",
                    cudaGetErrorString(status));
    }
    return 0;
}

static int tki_cuda_capability(const cudaDeviceProp &gpu) { return 10 * gpu.major + gpu.minor; }

/* The masks and precisions show the compiler that the text fits. */
static void tki_cuda_describe(tki_device *device, int ordinal, const cudaDeviceProp &gpu, const char *suffix) {
    snprintf(device->description, sizeof device->description, "GPU %d (%.64s, sm_%d%.1s)", ordinal & 0xFFFF, gpu.name,
             tki_cuda_capability(gpu) & 0xFFFF, suffix);
}

/* Describes the GPU, or says why it cannot be used. */
static bool tki_cuda_inspect(tki_device *device, int ordinal, cudaDeviceProp &gpu) {
    const int count = tki_cuda_devices(device);
    if (ordinal < 0 || ordinal >= count)
        return tki_fail_as(device->env, TK_ERROR_DEVICE, "there is no GPU number %d; CUDA finds %d", ordinal, count);
    if (!TKI_CUDA(device, cudaGetDeviceProperties, &gpu, ordinal)) return false;
    tki_cuda_describe(device, ordinal, gpu, "");
    if (tki_cuda_capability(gpu) >= TKI_OLDEST_CAPABILITY) return true;
    return tki_fail_as(device->env, TK_ERROR_DEVICE, "%s is too old: trainkit needs sm_80 or later",
                       device->description);
}

static __global__ void tki_empty_kernel(int) {}

/* Only the driver knows whether it can use any of the machine code or PTX in this build, so a kernel is started. */
static cudaError_t tki_cuda_try_a_kernel(int ordinal) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(1);
    config.blockDim = dim3(1);
    cudaError_t status = cudaSetDevice(ordinal);
    if (status == cudaSuccess) status = cudaLaunchKernelEx(&config, tki_empty_kernel, 0);
    if (status == cudaSuccess) status = cudaStreamSynchronize(config.stream);
    tki_cuda_clear_status();
    return status;
}

/* Sets an error that says why, and returns false, if this build cannot run on a GPU. A GPU that is merely full or taken
 * passes, since that is no reason to do without it. */
static bool tki_cuda_check_support(tki_device *device, int ordinal) {
    cudaDeviceProp gpu;
    if (!tki_cuda_inspect(device, ordinal, gpu)) return false;
    const cudaError_t status = tki_cuda_try_a_kernel(ordinal);
    if (!tki_cuda_mismatch(status)) return true;
    return tki_cuda_check(device, status, "the first kernel");
}

bool tk_cuda_supports(int device, char *why_not, size_t size) {
    tki_env env = {};
    tki_device trial = {};
    trial.env = &env;
    if (tki_cuda_check_support(&trial, device)) return true;
    snprintf(why_not, size, "%s", env.message);
    return false;
}

static __global__ void tki_target_kernel(bool *has_hopper) { *has_hopper = TKI_HAS_HOPPER; }

/* Whether Hopper's kernels can run. Only device code knows whether it was built for sm_90a, so a kernel is asked. The
 * driver's function is looked up by name, so that programs need not link libcuda. */
static bool tki_cuda_find_hopper(tki_device *device) {
    tki_cuda *cuda = tki_cuda_of(device);
    bool built = false;
    tki_launch(device, tki_target_kernel, {"the first kernel", 1, dim3(1), 0}, (bool *)cuda->block_totals);
    tki_cuda_download(device, &built, cuda->block_totals, sizeof built);
    if (!built) return false;
    const char *name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050 /* CUDA 12.5 added this call, and 13 deprecates the other */
    enum { CUDA_12_0 = 12000 };
    TKI_CUDA(device, cudaGetDriverEntryPointByVersion, name, &cuda->encode_tensor_map, CUDA_12_0, cudaEnableDefault,
             NULL);
#else
    TKI_CUDA(device, cudaGetDriverEntryPoint, name, &cuda->encode_tensor_map, cudaEnableDefault, NULL);
#endif
    return cuda->encode_tensor_map != NULL;
}

void tki_cuda_open_device(tki_device *device, tki_device_options options) {
    cudaDeviceProp gpu;
    if (!tki_cuda_inspect(device, options.ordinal, gpu)) return;
    tki_cuda *cuda = (tki_cuda *)tki_alloc(device->env, 1, sizeof *cuda, "the CUDA backend");
    if (!cuda) return;
    device->state = cuda;
    cuda->ordinal = options.ordinal;
    cuda->tf32 = options.tf32;
    cuda->multiprocessors = gpu.multiProcessorCount;
    device->lacks_fp8 = tki_cuda_capability(gpu) < TKI_FP8_CAPABILITY;
    cuda->stream = (cudaStream_t)options.stream;
    if (!tki_cuda_enter(device)) return;
    /* A blocking stream, so that work of the caller's on the default stream keeps its order with ours. */
    if (!cuda->stream) cuda->owns_stream = TKI_CUDA(device, cudaStreamCreate, &cuda->stream);
    device->stream = cuda->stream;
    for (cudaEvent_t &event : cuda->slot_read)
        TKI_CUDA(device, cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
    for (cudaEvent_t &event : cuda->laps) TKI_CUDA(device, cudaEventCreate, &event);
    TKI_CUDA(device, cudaMallocHost, (void **)&cuda->staging, (size_t)TKI_STAGING_SLOTS * TKI_STAGING_SLOT_BYTES);
    cuda->block_totals = (tki_totals *)tki_cuda_allocate(device, TKI_MEASURE_BLOCKS * sizeof(tki_totals), "sums");
    if (gpu.major != TKI_HOPPER_MAJOR) return;
    if (tki_cuda_find_hopper(device)) tki_cuda_describe(device, options.ordinal, gpu, "a");
}

void tki_cuda_close_device(tki_device *device) {
    tki_cuda *cuda = tki_cuda_of(device);
    if (!cuda) return;
    TKI_CUDA(device, cudaSetDevice, cuda->ordinal);
    if (cuda->stream) TKI_CUDA(device, cudaStreamSynchronize, cuda->stream);
    tki_cuda_release(device, cuda->block_totals);
    if (cuda->staging) TKI_CUDA(device, cudaFreeHost, cuda->staging);
    for (cudaEvent_t event : cuda->slot_read)
        if (event) TKI_CUDA(device, cudaEventDestroy, event);
    for (cudaEvent_t event : cuda->laps)
        if (event) TKI_CUDA(device, cudaEventDestroy, event);
    if (cuda->owns_stream) TKI_CUDA(device, cudaStreamDestroy, cuda->stream);
    tki_free(device->env, cuda);
}

int64_t tki_cuda_available(tki_device *device) {
    size_t free_bytes = 0, total = 0;
    if (!tki_cuda_enter(device)) return 0;
    if (!TKI_CUDA(device, cudaMemGetInfo, &free_bytes, &total)) return 0;
    return (int64_t)free_bytes;
}

void *tki_cuda_allocate(tki_device *device, int64_t bytes, const char *what) {
    void *memory = NULL;
    if (!tki_cuda_enter(device)) return NULL;
    const cudaError_t status = cudaMalloc(&memory, (size_t)bytes);
    if (status == cudaErrorMemoryAllocation) { /* the only failure that leaves the device usable */
        tki_cuda_clear_status();
        tki_fail_as(device->env, TK_ERROR_MEMORY, "out of memory: could not allocate %lld bytes for %s on %s",
                    (long long)bytes, what, device->description);
        return NULL;
    }
    if (!tki_cuda_check(device, status, "cudaMalloc")) return NULL;
    return memory;
}

/* cudaFree need not wait for the work that still uses the memory, so this does. */
void tki_cuda_release(tki_device *device, void *memory) {
    if (!memory) return;
    TKI_CUDA(device, cudaSetDevice, tki_cuda_of(device)->ordinal);
    TKI_CUDA(device, cudaStreamSynchronize, tki_cuda_of(device)->stream);
    TKI_CUDA(device, cudaFree, memory);
}

void tki_cuda_zero(tki_device *device, void *memory, int64_t bytes) {
    if (tki_cuda_enter(device))
        TKI_CUDA(device, cudaMemsetAsync, memory, 0, (size_t)bytes, tki_cuda_of(device)->stream);
}

static bool tki_cuda_transfer(tki_device *device, void *to, const void *from, int64_t bytes, cudaMemcpyKind kind) {
    /* With offload, what the caller takes for device memory may be pinned host memory, so CUDA has to look. */
    if (tki_cuda_of(device)->moves) kind = cudaMemcpyDefault;
    if (!tki_cuda_enter(device)) return false;
    return TKI_CUDA(device, cudaMemcpyAsync, to, from, (size_t)bytes, kind, tki_cuda_of(device)->stream);
}

/* Moves on to the next slot. That waits only if the GPU has yet to read what was put there a whole ring ago. */
static bool tki_cuda_next_slot(tki_device *device) {
    tki_cuda *cuda = tki_cuda_of(device);
    const cudaEvent_t left_behind = cuda->slot_read[cuda->slots_filled % TKI_STAGING_SLOTS];
    cuda->slots_filled++;
    if (!TKI_CUDA(device, cudaEventRecord, left_behind, cuda->stream)) return false;
    cuda->slot_used = 0;
    return TKI_CUDA(device, cudaEventSynchronize, cuda->slot_read[cuda->slots_filled % TKI_STAGING_SLOTS]);
}

void tki_cuda_upload(tki_device *device, void *to, const void *from, int64_t bytes) {
    tki_cuda *cuda = tki_cuda_of(device);
    for (int64_t done = 0; done < bytes && tki_cuda_enter(device); done += TKI_STAGING_SLOT_BYTES) {
        const int64_t piece = tki_min(bytes - done, TKI_STAGING_SLOT_BYTES);
        if (cuda->slot_used + piece > TKI_STAGING_SLOT_BYTES) {
            if (!tki_cuda_next_slot(device)) return;
        }
        const int64_t slot = cuda->slots_filled % TKI_STAGING_SLOTS;
        char *pinned = cuda->staging + slot * TKI_STAGING_SLOT_BYTES + cuda->slot_used;
        cuda->slot_used += tki_round_up(piece, TKI_ALIGNMENT);
        memcpy(pinned, (const char *)from + done, (size_t)piece);
        tki_cuda_transfer(device, (char *)to + done, pinned, piece, cudaMemcpyHostToDevice);
    }
}

void tki_cuda_download(tki_device *device, void *to, const void *from, int64_t bytes) {
    if (tki_cuda_transfer(device, to, from, bytes, cudaMemcpyDeviceToHost))
        TKI_CUDA(device, cudaStreamSynchronize, tki_cuda_of(device)->stream);
    tki_cuda_poll_errors(device);
}

void tki_cuda_copy(tki_device *device, void *to, const void *from, int64_t bytes) {
    tki_cuda_transfer(device, to, from, bytes, cudaMemcpyDeviceToDevice);
}

double tki_cuda_lap(tki_device *device) {
    tki_cuda *cuda = tki_cuda_of(device);
    const cudaEvent_t now = cuda->laps[cuda->lap_count % 2];
    const cudaEvent_t before = cuda->laps[(cuda->lap_count + 1) % 2];
    const bool is_first = cuda->lap_count == 0;
    cuda->lap_count++;
    if (!tki_cuda_enter(device)) return 0;
    if (!TKI_CUDA(device, cudaEventRecord, now, cuda->stream)) return 0;
    if (!TKI_CUDA(device, cudaEventSynchronize, now)) return 0;
    if (!tki_cuda_poll_errors(device) || is_first) return 0;
    float milliseconds = 0;
    TKI_CUDA(device, cudaEventElapsedTime, &milliseconds, before, now);
    return milliseconds / 1000.0;
}

void tki_cuda_annotate(tki_device *device, const char *name) {
    (void)device;
#if __has_include(<nvtx3/nvToolsExt.h>)
    if (name) {
        nvtxRangePushA(name);
    } else {
        nvtxRangePop();
    }
#else
    (void)name;
#endif
}
