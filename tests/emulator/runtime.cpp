/* The CUDA runtime's entry points. What the real one refuses gets its status; what it might let pass is a fault. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <string.h>

#include <chrono>
#include <map>
#include <utility>
#include <vector>

#include "driver.h"
#include "grid.h"
#include "heap.h"
#include "hopper.h"
#include "process.h"
#include "shared.h"
#include "streams.h"

using namespace emulator;
using streams::current_device;
using Clock = std::chrono::steady_clock;

struct Event {
    int device;
    bool timed;
    bool polled = false;
    streams::Point point = {};
    std::shared_ptr<Clock::time_point> time = {}; /* null until recorded */
};

/* These outlive static destructors, which may still call the runtime. */
static auto &events = *new std::map<cudaEvent_t, Event>;
static auto &shared_limits = *new std::map<std::pair<int, const void *>, size_t>; /* by device and kernel */
static uintptr_t last_event;
static thread_local cudaError_t last_error;

/* Runs the body of a call under the lock, unless there is no driver or a test has asked for this call to fail. */
template <class Body> static cudaError_t call(Body body, cudaError_t injected = cudaErrorUnknown) {
    Lock lock(mutex);
    driver::wait_until_unlocked(current_device());
    cudaError_t status = cudaSuccess;
    if (!settings().devices)
        status = cudaErrorInsufficientDriver;
    else if (emulator_call_fails())
        status = injected;
    else if constexpr (std::is_void_v<decltype(body())>)
        body();
    else
        status = body();
    if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
    return status;
}

/* For calls that free or destroy, which do their work even when they are made to fail. */
template <class Body> static cudaError_t releasing_call(Body body) {
    {
        Lock lock(mutex);
        driver::wait_until_unlocked(current_device());
        if (settings().devices) body();
    }
    return call([] {});
}

/* Errors */

struct ErrorText {
    cudaError_t status;
    const char *name, *text;
};

static ErrorText describe(cudaError_t status) {
#define ROW(status, text) \
    { status, #status, text }
    static const ErrorText table[] = {
        ROW(cudaSuccess, "no error"),
        ROW(cudaErrorInvalidValue, "invalid argument"),
        ROW(cudaErrorMemoryAllocation, "out of memory"),
        ROW(cudaErrorInvalidConfiguration, "invalid configuration argument"),
        ROW(cudaErrorInsufficientDriver, "CUDA driver version is insufficient for CUDA runtime version"),
        ROW(cudaErrorNoDevice, "no CUDA-capable device is detected"),
        ROW(cudaErrorInvalidDevice, "invalid device ordinal"),
        ROW(cudaErrorInvalidResourceHandle, "invalid resource handle"),
        ROW(cudaErrorNotReady, "device not ready"),
        ROW(cudaErrorUnknown, "unknown error"),
    };
    for (const ErrorText &row : table)
        if (row.status == status) return row;
    return {status, "unrecognized error code", "unrecognized error code"};
}

const char *cudaGetErrorName(cudaError_t status) { return describe(status).name; }
const char *cudaGetErrorString(cudaError_t status) { return describe(status).text; }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

/* Devices */

static bool exists(int device) { return device >= 0 && device < settings().devices; }

static cudaDeviceProp properties() {
    cudaDeviceProp p = {};
    snprintf(p.name, sizeof p.name, "Emulated GPU");
    p.major = settings().capability / 10, p.minor = settings().capability % 10;
    p.totalGlobalMem = settings().memory;
    p.sharedMemPerBlock = shared::default_limit, p.sharedMemPerBlockOptin = shared::opt_in_limit();
    p.sharedMemPerMultiprocessor = shared::opt_in_limit() + 1024;
    p.multiProcessorCount = 4, p.l2CacheSize = 1 << 20; /* small, so that work sized by them stays small */
    p.warpSize = 32, p.maxThreadsPerBlock = max_threads, p.maxThreadsPerMultiProcessor = 1536;
    p.maxThreadsDim[0] = p.maxThreadsDim[1] = max_threads, p.maxThreadsDim[2] = 64;
    p.maxGridSize[0] = INT32_MAX, p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    return p;
}

cudaError_t cudaGetDeviceCount(int *count) {
    return call([&] { *count = settings().devices; });
}

cudaError_t cudaGetDevice(int *device) {
    return call([&] { *device = current_device(); });
}

cudaError_t cudaSetDevice(int device) {
    return call(
        [&] { return exists(device) ? (streams::select_device(device), cudaSuccess) : cudaErrorInvalidDevice; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *result, int device) {
    return call([&] { return exists(device) ? (*result = properties(), cudaSuccess) : cudaErrorInvalidDevice; });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return call([&] {
        if (!exists(device)) return cudaErrorInvalidDevice;
        cudaDeviceProp p = properties();
        switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
        case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
        case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
        case cudaDevAttrL2CacheSize: *value = p.l2CacheSize; break;
        case cudaDevAttrWarpSize: *value = p.warpSize; break;
        case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
        case cudaDevAttrMaxThreadsPerMultiProcessor: *value = p.maxThreadsPerMultiProcessor; break;
        case cudaDevAttrMaxSharedMemoryPerBlock: *value = (int)p.sharedMemPerBlock; break;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = (int)p.sharedMemPerBlockOptin; break;
        default: emulator_fault("device attribute %d is not emulated", attribute);
        }
        return cudaSuccess;
    });
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *) {
#else
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long,
                                    cudaDriverEntryPointQueryResult *) {
#endif
    if (strcmp(name, "cuTensorMapEncodeTiled")) emulator_fault("the driver's %s is not emulated", name);
    return call([&] { *function = (void *)hopper::encode_tensor_map; });
}

cudaError_t cudaDeviceSynchronize() {
    return call([] { streams::wait_for_device(current_device()); });
}

/* Memory */

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    return call([&] { *total = settings().memory, *free = *total - heap::used(current_device()); });
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    auto body = [&] {
        driver::change_mappings(current_device());
        *memory = bytes ? heap::allocate(current_device(), bytes) : nullptr;
        return bytes && !*memory ? cudaErrorMemoryAllocation : cudaSuccess;
    };
    return call(body, cudaErrorMemoryAllocation);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    auto body = [&] {
        driver::change_mappings(current_device());
        *memory = bytes ? heap::allocate_pinned(bytes) : nullptr;
        return bytes && !*memory ? cudaErrorMemoryAllocation : cudaSuccess;
    };
    return call(body, cudaErrorMemoryAllocation);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) { return cudaHostAlloc(memory, bytes, 0); }

cudaError_t cudaFree(void *memory) {
    return releasing_call([&] {
        if (!memory) return;
        streams::wait_for_device(heap::owner(memory));
        driver::change_mappings(current_device());
        heap::release(memory);
    });
}

cudaError_t cudaFreeHost(void *memory) {
    return releasing_call([&] {
        if (!memory) return;
        streams::wait_for_device(current_device());
        driver::change_mappings(current_device());
        heap::release_pinned(memory);
    });
}

static void check_range(const char *what, const void *memory, size_t bytes, bool on_device, cudaStream_t stream) {
    if (on_device && emulator_device_of(memory, bytes) != emulator_stream_device(stream))
        emulator_fault("%s: %zu bytes at %p are not inside an allocation of the stream's device", what, bytes, memory);
    if (!on_device && heap::owner(memory) >= 0) emulator_fault("%s: %p is not host memory", what, memory);
}

static const void *stalled_source;
static Clock::time_point stalled_until;

void emulator_stall_copies(const void *from, double seconds) {
    Lock lock(mutex);
    stalled_source = from;
    stalled_until = Clock::now() + std::chrono::milliseconds((int64_t)(1000 * seconds));
}

bool emulator_resume_copies(void) {
    Lock lock(mutex);
    stalled_source = nullptr;
    return Clock::now() < stalled_until;
}

static bool stall_is_over(void *) { return !stalled_source || Clock::now() >= stalled_until; }

/* Even cudaMemcpy may return before a copy from pageable memory, or within the device, has arrived. */
static void copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream, bool async) {
    if (!bytes) return;
    bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    if (kind == cudaMemcpyDefault) to_device = heap::owner(to) >= 0, from_device = heap::owner(from) >= 0;
    check_range("target of a copy", to, bytes, to_device, stream);
    check_range("source of a copy", from, bytes, from_device, stream);
    if ((uintptr_t)to < (uintptr_t)from + bytes && (uintptr_t)from < (uintptr_t)to + bytes)
        emulator_fault("the source and target of a copy overlap");
    if (to_device && !from_device && !heap::is_pinned(from, bytes)) {
        counts.pageable_copies++;
        if (!async) streams::wait_for_stream(stream);
        std::vector<char> staged((const char *)from, (const char *)from + bytes);
        streams::enqueue(stream, [to, staged = std::move(staged)] { memcpy(to, staged.data(), staged.size()); });
        return;
    }
    if (async && from == stalled_source) emulator_enqueue_joint(stream, stall_is_over, nullptr, "a stalled copy");
    streams::Point end = streams::enqueue(stream, [=] { memcpy(to, from, bytes); });
    bool later = to_device ? async || from_device : async && from_device && heap::is_pinned(to, bytes);
    if (!later) streams::wait(end);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    return call([&] { copy(to, from, bytes, kind, nullptr, false); });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return call([&] { copy(to, from, bytes, kind, stream, true); });
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    return call([&] {
        if (!bytes) return;
        check_range("target of a memset", memory, bytes, true, stream);
        streams::enqueue(stream, [=] { memset(memory, value, bytes); });
    });
}

cudaError_t cudaMemset(void *memory, int value, size_t bytes) { return cudaMemsetAsync(memory, value, bytes, nullptr); }

/* Streams and events */

static Event &find(cudaEvent_t handle) {
    auto found = events.find(handle);
    if (found == events.end()) emulator_fault("use of %p, which is not a live event", (void *)handle);
    return found->second;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    return call([&] {
        if (lowest) *lowest = streams::lowest_priority;
        if (highest) *highest = streams::highest_priority;
    });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return call([&] { *stream = streams::create(!(flags & cudaStreamNonBlocking), priority); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, streams::lowest_priority);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return releasing_call([&] { streams::destroy(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return call([&] { streams::wait_for_stream(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    return call([&] { streams::enqueue(stream, nullptr, find(event).point); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return call([&] {
        *event = (cudaEvent_t)++last_event;
        events[*event] = {current_device(), !(flags & cudaEventDisableTiming)};
    });
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return releasing_call([&] { find(event), events.erase(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
    return call([&] {
        Event &event = find(handle);
        if (event.device != emulator_stream_device(stream)) return cudaErrorInvalidResourceHandle;
        event.polled = false;
        event.time = std::make_shared<Clock::time_point>();
        event.point = streams::enqueue(stream, [time = event.time] { *time = Clock::now(); });
        return cudaSuccess;
    });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return call([&] { streams::wait(find(event).point); });
}

/* Pending work is "not ready" once and then runs if it can, so that a caller sees both answers and a polling loop
 * ends. */
cudaError_t cudaEventQuery(cudaEvent_t handle) {
    return call([&] {
        Event &event = find(handle);
        if (!streams::passed(event.point) && !std::exchange(event.polled, true)) return cudaErrorNotReady;
        return streams::poll(event.point) ? cudaSuccess : cudaErrorNotReady;
    });
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return call([&] {
        const Event &a = find(start), &b = find(end);
        if (!a.timed || !b.timed || !a.time || !b.time) return cudaErrorInvalidResourceHandle;
        if (!streams::passed(a.point) || !streams::passed(b.point)) return cudaErrorNotReady;
        *milliseconds = std::chrono::duration<float, std::milli>(*b.time - *a.time).count();
        return cudaSuccess;
    });
}

__attribute__((destructor)) static void check_leaks() {
    if (!events.empty()) emulator_fault("leaked %zu events", events.size());
}

/* Kernels */

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    return call([&] {
        if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
        if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
            emulator_fault("function attribute %d is not emulated", attribute);
        if ((size_t)value > shared::opt_in_limit()) return cudaErrorInvalidValue;
        shared_limits[{current_device(), kernel}] = value;
        return cudaSuccess;
    });
}

static bool fits(dim3 size, const int most[3]) {
    return size.x - 1 < (unsigned)most[0] && size.y - 1 < (unsigned)most[1] && size.z - 1 < (unsigned)most[2];
}

cudaError_t emulator::launch(const cudaLaunchConfig_t &config, const void *kernel, size_t parameter_bytes,
                             std::function<void()> thread) {
    return call([&] {
        static const cudaDeviceProp p = properties();
        dim3 block = config.blockDim;
        if (settings().launch_error) return (cudaError_t)settings().launch_error;
        if (config.numAttrs) emulator_fault("launch attributes are not emulated");
        if (!fits(config.gridDim, p.maxGridSize) || !fits(block, p.maxThreadsDim) ||
            block.x * block.y * block.z > max_threads)
            return cudaErrorInvalidConfiguration;
        auto limit = shared_limits.find({current_device(), kernel});
        bool opted_in = limit != shared_limits.end();
        if (config.dynamicSmemBytes > (opted_in ? limit->second : shared::default_limit) || parameter_bytes > 4096)
            return cudaErrorInvalidValue;
        if (emulator_stream_device(config.stream) != current_device()) return cudaErrorInvalidResourceHandle;
        driver::load_kernel(current_device(), kernel);
        Grid grid = {kernel, config.gridDim, block, config.dynamicSmemBytes, opted_in, std::move(thread)};
        streams::enqueue(config.stream, [grid = std::move(grid)] { run_grid(grid); });
        counts.launches++;
        return cudaSuccess;
    });
}

void emulator::check_kernel_pointer(const void *pointer) {
    Lock lock(mutex);
    if (pointer && heap::owner(pointer) < 0 && !heap::is_pinned(pointer, 0))
        emulator_fault("the kernel argument %p points to pageable host memory", pointer);
}
