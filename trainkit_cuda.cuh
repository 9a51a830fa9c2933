/*
trainkit_cuda.cuh: the CUDA backend of trainkit.h, for sm_80 and later. Generated from src/cuda/ by tools/join.awk.

BUILDING

    Keep it beside the trainkit.h that it came with. Any C or C++ file may include it for its declarations.
    Either add a file of two lines to a C program,

        #define TRAINKIT_CUDA_IMPLEMENTATION
        #include "trainkit_cuda.cuh"

        cc -O2 -c main.c  &&  nvcc -O2 -arch=native main.o cuda.cu -lcublasLt

    or put everything in one .cu file, which defines TRAINKIT_IMPLEMENTATION too:

        nvcc -O2 -arch=native main.cu -lcublasLt

    On Hopper, write -gencode arch=compute_90a,code=sm_90a in place of -arch=native, which would leave out the faster
    attention kernels. Without -O2, nvcc leaves host code unoptimised. For several GPUs, add -DTRAINKIT_NCCL and -lnccl
    to nvcc's command.

USING

    Open the context with this backend. The rest of a program stays as it is.

        tk_context *tk = tk_open((tk_context_desc){.precision = TK_BF16, .backend = tk_cuda()});

    Calls queue their work on one stream and return. Only those that give back numbers wait for the GPU. Calls make the
    context's GPU the current device of the calling thread. The pointers in a tk_segment, and tk_tensor_desc.memory, are
    device pointers.

    Initial weights and dropout masks are the same as on the CPU. A run repeats bit for bit on the same model of GPU
    with the same build and version of cuBLAS. Beside the pool of tensors, a context takes 32 MiB of device memory for
    cuBLASLt and 8 MiB of pinned host memory.

    With TRAINKIT_NCCL, ranks that have a GPU each exchange over NCCL (see tk_ranks and tk_run_ranks). Each rank then
    has a watchdog thread, which aborts its communicators after a timeout or another rank's failure. If you are waiting
    for the stream yourself, an abort ends that wait too, and what the exchanges wrote is invalid. The error shows in
    the next call that uses the GPU.

MIT License

Copyright (c) 2026 The trainkit authors

Permission is hereby granted, free of charge, to any person obtaining a copy
of this software and associated documentation files (the "Software"), to deal
in the Software without restriction, including without limitation the rights
to use, copy, modify, merge, publish, distribute, sublicense, and/or sell
copies of the Software, and to permit persons to whom the Software is
furnished to do so, subject to the following conditions:

The above copyright notice and this permission notice shall be included in all
copies or substantial portions of the Software.

THE SOFTWARE IS PROVIDED "AS IS", WITHOUT WARRANTY OF ANY KIND, EXPRESS OR
IMPLIED, INCLUDING BUT NOT LIMITED TO THE WARRANTIES OF MERCHANTABILITY,
FITNESS FOR A PARTICULAR PURPOSE AND NONINFRINGEMENT. IN NO EVENT SHALL THE
AUTHORS OR COPYRIGHT HOLDERS BE LIABLE FOR ANY CLAIM, DAMAGES OR OTHER
LIABILITY, WHETHER IN AN ACTION OF CONTRACT, TORT OR OTHERWISE, ARISING FROM,
OUT OF OR IN CONNECTION WITH THE SOFTWARE OR THE USE OR OTHER DEALINGS IN THE
SOFTWARE.
*/
#include "trainkit.h"

#ifndef TRAINKIT_CUDA_CUH
#define TRAINKIT_CUDA_CUH

/* The CUDA backend, to be given as tk_context_desc.backend. If there is no driver, or no GPU with the number that was
 * asked for, tk_open sets an error that says so. */
TK_API const tk_backend *tk_cuda(void);
/* The number of GPUs that this process can see. It is 0 if there is no driver. */
TK_API int tk_cuda_count(void);
/* Whether this build can run on the GPU with that number. It cannot if the GPU is missing or older than sm_80, if the
 * build has no code for it, or if the driver is too old. The reason is then written to `why_not`, which holds `size`
 * bytes. This may start an empty kernel on the GPU's default stream, and make it the thread's current device. */
TK_API bool tk_cuda_supports(int device, char *why_not, size_t size);

#endif /* TRAINKIT_CUDA_CUH */

#if defined(TRAINKIT_CUDA_IMPLEMENTATION) && !defined(TKI_CUDA_IMPLEMENTED)
#define TKI_CUDA_IMPLEMENTED

/* ======== cuda/hardware =========================================================================================== */

/* The inline PTX that every GPU from sm_80 on has, and dynamic shared memory. Each function is one instruction. The
 * tests' emulator has a twin of each, so a new one needs a twin in tests/emulator/. */
#include <cuda_runtime.h>
#include <stdint.h>

/* The second argument of __launch_bounds__ for a kernel that needs a few more registers on sm_120 than elsewhere. That
 * argument is the number of blocks that must fit on a multiprocessor, and 0 leaves it to the compiler. With 1, the
 * compiler takes the registers that it needs, and does not spill to make room for another block. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
#define TKI_ONE_ON_SM_120_ELSE(blocks) 1
#else
#define TKI_ONE_ON_SM_120_ELSE(blocks) (blocks)
#endif

/* The same for one that does on sm_100, where it gets the registers that three blocks leave it. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
#define TKI_THREE_FROM_SM_100_ON 3
#else
#define TKI_THREE_FROM_SM_100_ON 0
#endif

#ifndef TKI_CUDA_EMULATED

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "trainkit needs sm_80 or later: build with -arch=sm_80, for example"
#endif

/* Declares `char *name`, the block's dynamic shared memory, aligned to 16 bytes. */
#define TKI_DYNAMIC_SHARED(name)                 \
    extern __shared__ uint4 tki_shared_memory[]; \
    char *const name = (char *)tki_shared_memory

/* d[16, 8] += a[16, 16] b[16, 8] on tensor cores, with the matrices spread over a warp's registers. With g = lane / 4
 * and t = 2 (lane % 4), a lane holds these elements, two to a word where they are 16 bits:
 *     d[i]   is d[g + 8 (i / 2), t + i % 2]
 *     a[i]   is a[g + 8 (i % 2), t + 8 (i / 2) + {0, 1}]
 *     b0     is b[t + {0, 1}, g]
 *     b1     is b[t + 8 + {0, 1}, g] */
static __device__ __forceinline__ void tki_mma_bf16(float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

static __device__ __forceinline__ void tki_mma_f16(float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8 i + j gives the address of row j of matrix i.
 * A lane gets [g, t + {0, 1}] of matrix i in r[i] or, transposed, [t + {0, 1}, g]. */
static __device__ __forceinline__ void tki_ldmatrix(uint32_t r[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"((uint32_t)__cvta_generic_to_shared(row))
                 : "memory");
}

static __device__ __forceinline__ void tki_ldmatrix_transposed(uint32_t r[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"((uint32_t)__cvta_generic_to_shared(row))
                 : "memory");
}

/* Starts to copy 16 aligned bytes to shared memory or, unless `valid`, to zero them without reading. */
static __device__ __forceinline__ void tki_copy_async(void *shared, const void *global, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"((uint32_t)__cvta_generic_to_shared(shared)), "l"(__cvta_generic_to_global(global)),
                   "r"(valid ? 16 : 0)
                 : "memory");
}

/* Waits for all of this thread's copies. Other threads see them after a barrier. */
static __device__ __forceinline__ void tki_copy_wait(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }

/* 2^x in one instruction, where exp2f takes four for the sake of subnormal results. */
static __device__ __forceinline__ float tki_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

#endif /* TKI_CUDA_EMULATED */

/* ======== cuda/hopper ============================================================================================= */

/* The inline PTX of sm_90a: barriers in shared memory (mbarrier), asynchronous copies of a box of a tensor (TMA), and
 * asynchronous matrix products (wgmma). A product is made by a warpgroup, which is four warps, of which the first has a
 * number that is a multiple of four. The tests' emulator has a twin of each function. */
#include <cuda.h>
#include <stdint.h>

#ifndef TKI_CUDA_EMULATED

/* Whether the device code is being built for sm_90a. Only then may it call the rest. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TKI_HAS_HOPPER true
#else
#define TKI_HAS_HOPPER false
#endif

static __device__ __forceinline__ uint32_t tki_shared_address(const void *memory) {
    return (uint32_t)__cvta_generic_to_shared(memory);
}

/* A barrier goes through phases. Each ends when there have been that many arrivals and all the expected bytes have
 * come. No other thread may use the barrier before a __syncthreads. */
static __device__ __forceinline__ void tki_barrier_init(uint64_t *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                 "fence.mbarrier_init.release.cluster;" ::"r"(tki_shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

static __device__ __forceinline__ void tki_barrier_arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(tki_shared_address(barrier)) : "memory");
}

/* Arrives, and makes the phase wait for copies of so many bytes. */
static __device__ __forceinline__ void tki_barrier_expect(uint64_t *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(tki_shared_address(barrier)), "r"(bytes)
                 : "memory");
}

/* Waits while the number of the current phase has this parity. */
static __device__ __forceinline__ void tki_barrier_wait(uint64_t *barrier, int parity) {
    asm volatile("{\n.reg .pred ended;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                 "@!ended bra again;\n}" ::"r"(tki_shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

/* Starts to copy the map's box from `corner` to shared memory, with zeros for what is outside the tensor. The bytes
 * count toward the barrier's phase. */
static __device__ __forceinline__ void tki_copy_box(void *shared, const CUtensorMap *map, int4 corner,
                                                    uint64_t *barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
                 "%5}], [%6];"
                 :
                 : "r"(tki_shared_address(shared)), "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z),
                   "r"(corner.w), "r"(tki_shared_address(barrier))
                 : "memory");
}

/* Sets the registers of each of a warpgroup's threads to COUNT. One warpgroup can take what another has given up. */
template <int COUNT> static __device__ __forceinline__ void tki_lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> static __device__ __forceinline__ void tki_raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* A batch of products goes between these two, and runs while the warpgroup goes on. */
static __device__ __forceinline__ void tki_wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
static __device__ __forceinline__ void tki_wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all batches but the latest PENDING. */
template <int PENDING> static __device__ __forceinline__ void tki_wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a register's other uses across the calls above. */
static __device__ __forceinline__ void tki_pin(float &x) { asm volatile("" : "+f"(x)::"memory"); }
static __device__ __forceinline__ void tki_pin(uint32_t &x) { asm volatile("" : "+r"(x)::"memory"); }

/* The descriptor of an operand in shared memory, which is given as its address / 16. The operand lies in a panel that
 * is aligned to 1024 bytes and has rows of 128. The 16 bytes number c of row r are at place c ^ (r % 8) in that row. */
static __device__ __forceinline__ uint64_t tki_wgmma_descriptor(uint32_t operand) {
    const uint32_t eight_rows = 1024 / 16; /* both the leading offset, at bit 16, and the stride offset, at bit 32 */
    const uint32_t swizzle_128_bytes = 1U << 30; /* at bit 62 */
    const uint32_t low = operand + (eight_rows << 16);
    const uint32_t high = swizzle_128_bytes | eight_rows;
    return (uint64_t)high << 32 | low;
}

/* wgmma names every register of its result, and these macros write those lists. TKI_PIECE(n) is a thread's four sums in
 * the 8 columns number n, as operands of asm, and TKI_SUMS(n) is its 32 sums in the 64 columns from there on. TKI_FIRST
 * and TKI_SECOND refer to the first and second 32 operands in the instruction's text. */
#define TKI_PIECE(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define TKI_SUMS(n)                                                                                                   \
    TKI_PIECE(n), TKI_PIECE((n) + 1), TKI_PIECE((n) + 2), TKI_PIECE((n) + 3), TKI_PIECE((n) + 4), TKI_PIECE((n) + 5), \
        TKI_PIECE((n) + 6), TKI_PIECE((n) + 7)
#define TKI_FIRST                                                                                                     \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%" \
    "30,%31"
#define TKI_SECOND                                                                                                     \
    "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59," \
    "%60,%61,%62,%63"
#define TKI_WGMMA(shape, text, ...)                                                               \
    if constexpr (BF16)                                                                           \
        asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " text : __VA_ARGS__); \
    else                                                                                          \
        asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " text : __VA_ARGS__)

/* d[64, N] = a[64, 16] b[N, 16]^T, or += with ADD. Each warp has 16 rows of d, in pieces as tki_mma holds them.
 * The last five operands say whether to add, give the signs of a and b, and say whether each is transposed. */
template <bool BF16, int N, bool ADD>
static __device__ __forceinline__ void tki_wgmma_transposed(float (*d)[4], uint32_t a, uint32_t b) {
    const uint64_t left = tki_wgmma_descriptor(a), right = tki_wgmma_descriptor(b);
    if constexpr (N == 64) {
        TKI_WGMMA("m64n64k16", "{" TKI_FIRST "}, %32, %33, %34, 1, 1, 0, 0;", TKI_SUMS(0)
                  : "l"(left), "l"(right), "n"((int)ADD));
    } else {
        TKI_WGMMA("m64n128k16", "{" TKI_FIRST "," TKI_SECOND "}, %64, %65, %66, 1, 1, 0, 0;", TKI_SUMS(0), TKI_SUMS(8)
                  : "l"(left), "l"(right), "n"((int)ADD));
    }
}

/* d[64, 64] += a[64, 16] b[16, 64], with a as tki_mma holds it. Compute a just before: if a loop keeps it from one turn
 * to the next, ptxas 13.0 may give its registers to another product's a. */
template <bool BF16> static __device__ __forceinline__ void tki_wgmma(float (*d)[4], const uint32_t a[4], uint32_t b) {
    TKI_WGMMA("m64n64k16", "{" TKI_FIRST "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;", TKI_SUMS(0)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(tki_wgmma_descriptor(b)));
}

#undef TKI_WGMMA
#undef TKI_SECOND
#undef TKI_FIRST
#undef TKI_SUMS
#undef TKI_PIECE

#endif /* TKI_CUDA_EMULATED */

/* ======== cuda/device ============================================================================================= */

/* One GPU: its stream, its memory, and the launch of kernels.
 *
 * All of a context's work is queued on one stream, in order, and the host waits only when it needs numbers back. A
 * failed CUDA call becomes the context's error. Work begins with tki_cuda_enter, and does nothing once there is an
 * error. Only the calls that release something go on regardless. */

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
/* Opens and closes a GPU, and allocates, copies and times on it. */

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

/* ======== cuda/mover ============================================================================================== */

/* Pinned host memory for offload, and *moves*: copies to and from it that run beside the context's other work.
 * tki_mover in device/backend.h gives the contracts. */

TKI_API void *tki_cuda_pin(tki_device *device, int64_t bytes, const char *what);
TKI_API void tki_cuda_unpin(tki_device *device, void *memory);
TKI_API tki_move_ticket tki_cuda_move(tki_device *device, tki_move_direction direction, void *to, const void *from,
                                      int64_t bytes);
TKI_API void tki_cuda_wait_for_move(tki_device *device, tki_move_ticket ticket);
/* Makes any stream of the current device wait for a move, and returns whether that succeeded. */
TKI_API bool tki_cuda_follow_move(tki_device *device, cudaStream_t stream, tki_move_ticket ticket);
TKI_API void tki_cuda_close_mover(tki_device *device);
/* Each direction has a stream of its own, since a GPU can copy both ways at once. One event makes a move follow the
 * context's work so far, and another lets later work wait for it. The host waits for neither. The two directions are
 * ordered only through the context's stream: once that waits for a move, all later moves follow it. */

enum { TKI_MOVE_RING = 256 };

/* The moves in one direction. */
struct tki_move_queue {
    cudaStream_t stream;
    cudaEvent_t reached; /* on the context's stream, where the latest move was asked for */
    /* By number, modulo the ring. If a later move has taken an event over, that only makes a wait longer. */
    cudaEvent_t done[TKI_MOVE_RING];
    int64_t started; /* the latest move's number */
    int64_t landed;  /* that of the latest which the context's stream waits for */
};

struct tki_moves {
    tki_move_queue queues[TKI_MOVE_DIRECTIONS];
};

static bool tki_open_move_queue(tki_device *device, tki_move_queue *queue) {
    if (!TKI_CUDA(device, cudaStreamCreateWithFlags, &queue->stream, cudaStreamNonBlocking)) return false;
    if (!TKI_CUDA(device, cudaEventCreateWithFlags, &queue->reached, cudaEventDisableTiming)) return false;
    for (cudaEvent_t &event : queue->done)
        if (!TKI_CUDA(device, cudaEventCreateWithFlags, &event, cudaEventDisableTiming)) return false;
    return true;
}

static void tki_close_move_queue(tki_device *device, const tki_move_queue *queue) {
    for (cudaEvent_t event : queue->done)
        if (event) TKI_CUDA(device, cudaEventDestroy, event);
    if (queue->reached) TKI_CUDA(device, cudaEventDestroy, queue->reached);
    if (queue->stream) TKI_CUDA(device, cudaStreamDestroy, queue->stream);
}

/* Creates the state on its first use. Returns NULL after an error. */
static tki_moves *tki_moves_of(tki_device *device) {
    tki_cuda *cuda = tki_cuda_of(device);
    if (!tki_cuda_enter(device)) return NULL;
    if (cuda->moves) return cuda->moves;
    tki_moves *moves = (tki_moves *)tki_alloc(device->env, 1, sizeof *moves, "the CUDA backend");
    if (!moves) return NULL;
    cuda->moves = moves;
    for (tki_move_queue &queue : moves->queues)
        if (!tki_open_move_queue(device, &queue)) return NULL;
    return moves;
}

void *tki_cuda_pin(tki_device *device, int64_t bytes, const char *what) {
    void *memory = NULL;
    if (!tki_moves_of(device)) return NULL;
    const cudaError_t status = cudaMallocHost(&memory, (size_t)bytes);
    if (status == cudaErrorMemoryAllocation) {
        tki_cuda_clear_status();
        tki_fail_as(device->env, TK_ERROR_MEMORY, "out of memory: could not pin %lld bytes of host memory for %s",
                    (long long)bytes, what);
        return NULL;
    }
    if (!tki_cuda_check(device, status, "cudaMallocHost")) return NULL;
    memset(memory, 0, (size_t)bytes);
    return memory;
}

void tki_cuda_unpin(tki_device *device, void *memory) {
    const tki_cuda *cuda = tki_cuda_of(device);
    TKI_CUDA(device, cudaSetDevice, cuda->ordinal);
    TKI_CUDA(device, cudaStreamSynchronize, cuda->stream);
    for (const tki_move_queue &queue : cuda->moves->queues) TKI_CUDA(device, cudaStreamSynchronize, queue.stream);
    TKI_CUDA(device, cudaFreeHost, memory);
}

tki_move_ticket tki_cuda_move(tki_device *device, tki_move_direction direction, void *to, const void *from,
                              int64_t bytes) {
    const tki_move_ticket none = {direction, 0};
    tki_moves *moves = tki_moves_of(device);
    if (!moves) return none;
    tki_move_queue *queue = &moves->queues[direction];
    const tki_move_ticket ticket = {direction, queue->started + 1};
    if (!TKI_CUDA(device, cudaEventRecord, queue->reached, tki_cuda_of(device)->stream)) return none;
    if (!TKI_CUDA(device, cudaStreamWaitEvent, queue->stream, queue->reached, 0)) return none;
    if (!TKI_CUDA(device, cudaMemcpyAsync, to, from, (size_t)bytes, cudaMemcpyDefault, queue->stream)) return none;
    if (!TKI_CUDA(device, cudaEventRecord, queue->done[ticket.number % TKI_MOVE_RING], queue->stream)) return none;
    queue->started = ticket.number;
    return ticket;
}

bool tki_cuda_follow_move(tki_device *device, cudaStream_t stream, tki_move_ticket ticket) {
    if (!ticket.number) return true;
    const tki_move_queue *queue = &tki_cuda_of(device)->moves->queues[ticket.direction];
    return TKI_CUDA(device, cudaStreamWaitEvent, stream, queue->done[ticket.number % TKI_MOVE_RING], 0);
}

/* Makes later work wait for a move. It runs after an error too, since the move's memory is about to be freed. */
void tki_cuda_wait_for_move(tki_device *device, tki_move_ticket ticket) {
    const tki_cuda *cuda = tki_cuda_of(device);
    tki_move_queue *queue = &cuda->moves->queues[ticket.direction];
    if (ticket.number <= queue->landed) return;
    if (!TKI_CUDA(device, cudaSetDevice, cuda->ordinal)) return;
    queue->landed = ticket.number;
    tki_cuda_follow_move(device, cuda->stream, ticket);
}

void tki_cuda_close_mover(tki_device *device) {
    tki_moves *moves = device->state ? tki_cuda_of(device)->moves : NULL;
    if (!moves) return;
    TKI_CUDA(device, cudaSetDevice, tki_cuda_of(device)->ordinal);
    for (const tki_move_queue &queue : moves->queues) tki_close_move_queue(device, &queue);
    tki_free(device->env, moves);
}

/* ======== cuda/packs ============================================================================================== */

/* What the kernels share: loads, stores and reductions.
 *
 * A thread works on a *pack*: 8 neighbouring elements of a row, as floats, whatever type they are stored in. So one
 * kernel serves every type, alignment and width. A whole, aligned pack moves in 16-byte accesses, and any other moves
 * element by element. Elements past the end of a row read as 0 and are never written.
 *
 * Every reduction adds in one fixed order, so that a run repeats bit for bit. */

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>

#define TKI_DEVICE static __device__ __forceinline__

enum {
    TKI_PACK = 8,
    TKI_PACK_ALIGNMENT = 16, /* in bytes */
    TKI_WARP = 32,
    TKI_WARPS = 8,                         /* of a usual block */
    TKI_BLOCK = TKI_WARP * TKI_WARPS,      /* its threads */
    TKI_WARP_COLUMNS = TKI_WARP * TKI_PACK /* that a warp covers with a pack for each lane */
};
#define TKI_ALL_LANES 0xFFFFFFFFU
#define TKI_LOG2_E 1.44269504F
#define TKI_MAGNITUDE_BITS 0x7FFFFFFFU /* all of a float but its sign. As integers, they sort as magnitudes do. */
#define TKI_HALF_BF16_STEP 0x8000U     /* added to a float's bits, it rounds their high half to the nearest */

/* A loop from 0 to count - 1 that is fully unrolled, so that the arrays which it indexes stay in registers. */
#define TKI_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

struct tki_pack {
    float v[TKI_PACK];
};

/* ---- Loading and storing a pack ---- */

/* Two floats rounded to 16 bits each, the first in the low half. */
TKI_DEVICE uint32_t tki_narrow_pair(tk_type type, float low, float high) {
    uint32_t bits;
    const __nv_bfloat162 as_bf16 = __floats2bfloat162_rn(low, high);
    const __half2 as_f16 = __floats2half2_rn(low, high);
    if (type == TK_BF16) {
        memcpy(&bits, &as_bf16, sizeof bits);
    } else {
        memcpy(&bits, &as_f16, sizeof bits);
    }
    return bits;
}

/* The value of the low 16 bits. */
TKI_DEVICE float tki_widen_half(tk_type type, uint32_t bits) {
    __half_raw half;
    half.x = (unsigned short)bits;
    return type == TK_BF16 ? __uint_as_float(bits << 16) : __half2float(half);
}

/* A pack of 16-bit elements as they are stored. Element i is at bit i % 2 * 16 of v[i / 2]. */
struct tki_halves {
    uint32_t v[TKI_PACK / 2];
};

/* Here and below, `count` is the number of elements that are left in the row. */
TKI_DEVICE bool tki_is_whole_pack(const void *at, int64_t count) {
    return count >= TKI_PACK && (uintptr_t)at % TKI_PACK_ALIGNMENT == 0;
}

TKI_DEVICE tki_halves tki_load_halves(const uint16_t *from, int64_t count) {
    if (tki_is_whole_pack(from, count)) {
        const uint4 words = *(const uint4 *)from;
        return {{words.x, words.y, words.z, words.w}};
    }
    tki_halves pairs = {};
    TKI_EACH (i, TKI_PACK) pairs.v[i / 2] |= i < count ? (uint32_t)from[i] << (i % 2 * 16) : 0;
    return pairs;
}

TKI_DEVICE void tki_store_halves(uint16_t *to, int64_t count, const tki_halves &pairs) {
    if (tki_is_whole_pack(to, count)) {
        *(uint4 *)to = make_uint4(pairs.v[0], pairs.v[1], pairs.v[2], pairs.v[3]);
        return;
    }
    TKI_EACH (i, TKI_PACK)
        if (i < count) to[i] = (uint16_t)(pairs.v[i / 2] >> (i % 2 * 16));
}

TKI_DEVICE tki_pack tki_load_floats(const float *from, int64_t count) {
    if (tki_is_whole_pack(from, count)) {
        const float4 low = ((const float4 *)from)[0], high = ((const float4 *)from)[1];
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    tki_pack x;
    TKI_EACH (i, TKI_PACK) x.v[i] = i < count ? from[i] : 0;
    return x;
}

TKI_DEVICE void tki_store_floats(float *to, int64_t count, const tki_pack &x) {
    if (tki_is_whole_pack(to, count)) {
        ((float4 *)to)[0] = make_float4(x.v[0], x.v[1], x.v[2], x.v[3]);
        ((float4 *)to)[1] = make_float4(x.v[4], x.v[5], x.v[6], x.v[7]);
        return;
    }
    TKI_EACH (i, TKI_PACK)
        if (i < count) to[i] = x.v[i];
}

TKI_DEVICE tki_pack tki_widen_halves(tk_type type, const tki_halves &pairs) {
    tki_pack x;
    TKI_EACH (i, TKI_PACK) x.v[i] = tki_widen_half(type, pairs.v[i / 2] >> (i % 2 * 16));
    return x;
}

TKI_DEVICE tki_halves tki_narrow_pack(tk_type type, const tki_pack &x) {
    tki_halves pairs;
    TKI_EACH (i, TKI_PACK / 2) pairs.v[i] = tki_narrow_pair(type, x.v[2 * i], x.v[2 * i + 1]);
    return pairs;
}

/* ---- The two kinds of packs ----
 *
 * Most kernels are templates over `Packs`, which is a general kind or a fast one. For a view whose rows have `columns`
 * elements, each kind supplies:
 *
 *     stored    The type of a pack that has been loaded.
 *     load      Loads the pack at [row, column].
 *     widen     Turns a loaded pack into floats.
 *     store     Rounds floats, and stores them at [row, column].
 *     rounded   Gives floats as they would be after a store and a load.
 *     within    Says whether element i of the pack at `column` is inside the row.
 *     AT_ONCE   The number of loads that a kernel should start before it uses the first.
 */

/* The general kind takes any type, alignment and width. */
struct tki_any_packs {
    enum { AT_ONCE = 1 };
    typedef tki_pack stored;

    TKI_DEVICE stored load(const tki_view &view, int64_t row, int64_t column, int64_t columns) {
        const int64_t at = row * view.stride + column;
        if (view.type == TK_F32) return tki_load_floats((const float *)view.data + at, columns - column);
        const tki_halves pairs = tki_load_halves((const uint16_t *)view.data + at, columns - column);
        return view.type == TK_BF16 ? tki_widen_halves(TK_BF16, pairs) : tki_widen_halves(TK_F16, pairs);
    }

    TKI_DEVICE tki_pack widen(const stored &x) { return x; }

    TKI_DEVICE stored ones() { return {{1, 1, 1, 1, 1, 1, 1, 1}}; }

    TKI_DEVICE void store(const tki_view &view, int64_t row, int64_t column, int64_t columns, const tki_pack &x) {
        const int64_t at = row * view.stride + column;
        if (view.type == TK_F32) {
            tki_store_floats((float *)view.data + at, columns - column, x);
        } else {
            tki_store_halves((uint16_t *)view.data + at, columns - column,
                             view.type == TK_BF16 ? tki_narrow_pack(TK_BF16, x) : tki_narrow_pack(TK_F16, x));
        }
    }

    TKI_DEVICE tki_pack rounded(const tki_view &view, const tki_pack &x) {
        if (view.type == TK_F32) return x;
        if (view.type == TK_BF16) return tki_widen_halves(TK_BF16, tki_narrow_pack(TK_BF16, x));
        return tki_widen_halves(TK_F16, tki_narrow_pack(TK_F16, x));
    }

    TKI_DEVICE bool within(int64_t column, int i, int64_t columns) { return column + i < columns; }
};

/* The fast kind takes whole, aligned packs of one 16-bit type. No load has a branch, so several can be in flight. */
template <tk_type TYPE> struct tki_whole_packs {
    enum { AT_ONCE = 4 };
    typedef uint4 stored;

    TKI_DEVICE stored load(const tki_view &view, int64_t row, int64_t column, int64_t) {
        return *(const uint4 *)((const uint16_t *)view.data + row * view.stride + column);
    }

    TKI_DEVICE tki_pack widen(const stored &x) { return tki_widen_halves(TYPE, {{x.x, x.y, x.z, x.w}}); }

    TKI_DEVICE stored ones() {
        const uint32_t pair = TYPE == TK_BF16 ? 0x3F803F80U : 0x3C003C00U;
        return make_uint4(pair, pair, pair, pair);
    }

    TKI_DEVICE void store(const tki_view &view, int64_t row, int64_t column, int64_t, const tki_pack &x) {
        const tki_halves pairs = tki_narrow_pack(TYPE, x);
        *(uint4 *)((uint16_t *)view.data + row * view.stride + column) =
            make_uint4(pairs.v[0], pairs.v[1], pairs.v[2], pairs.v[3]);
    }

    TKI_DEVICE tki_pack rounded(const tki_view &, const tki_pack &x) {
        return tki_widen_halves(TYPE, tki_narrow_pack(TYPE, x));
    }

    TKI_DEVICE bool within(int64_t, int, int64_t) { return true; }
};

typedef std::initializer_list<tki_view> tki_views;

/* Whether tki_whole_packs<type> can take all the views that are present. */
static bool tki_has_whole_packs(tk_type type, int64_t columns, tki_views views) {
    for (const tki_view &view : views) {
        const bool aligned = view.stride % TKI_PACK == 0 && (uintptr_t)view.data % TKI_PACK_ALIGNMENT == 0;
        if (view.data && (view.type != type || !aligned)) return false;
    }
    return columns % TKI_PACK == 0;
}

/* Calls launch(packs), with the fastest kind that suits all the views that are present. */
template <class Launch> static void tki_with_packs(int64_t columns, tki_views views, Launch launch) {
    if (tki_has_whole_packs(TK_BF16, columns, views)) {
        launch(tki_whole_packs<TK_BF16>());
    } else if (tki_has_whole_packs(TK_F16, columns, views)) {
        launch(tki_whole_packs<TK_F16>());
    } else {
        launch(tki_any_packs());
    }
}

template <class Packs = tki_any_packs>
TKI_DEVICE tki_pack tki_load_pack(const tki_view &view, int64_t row, int64_t column, int64_t columns) {
    return Packs::widen(Packs::load(view, row, column, columns));
}

TKI_DEVICE void tki_add_pack(tki_pack &x, const tki_pack &y) {
    TKI_EACH (i, TKI_PACK) x.v[i] += y.v[i];
}

/* Stores to an output, which may be absent or accumulating. */
template <class Packs = tki_any_packs>
TKI_DEVICE void tki_store_output(const tki_view &view, int64_t row, int64_t column, int64_t columns, tki_pack x) {
    if (!view.data) return;
    if (view.accumulate) tki_add_pack(x, tki_load_pack<Packs>(view, row, column, columns));
    Packs::store(view, row, column, columns, x);
}

/* ---- Reductions. Every thread that takes part gets the result. ---- */

struct tki_plus {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct tki_larger {
    template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

/* Reduces over each group of LANES neighbouring lanes. The whole warp has to call it. */
template <int LANES, class T, class Op> TKI_DEVICE T tki_reduce_lanes(T x, Op op) {
#pragma unroll
    for (int span = LANES / 2; span > 0; span /= 2) x = op(x, __shfl_xor_sync(TKI_ALL_LANES, x, span));
    return x;
}

/* Reduces over a one-dimensional block, all of which has to call it. */
template <class T, class Op> TKI_DEVICE T tki_reduce_block(T x, Op op) {
    __shared__ T of_warps[TKI_WARP];
    x = tki_reduce_lanes<TKI_WARP>(x, op);
    __syncthreads();
    if (threadIdx.x % TKI_WARP == 0) of_warps[threadIdx.x / TKI_WARP] = x;
    __syncthreads();
    x = of_warps[0];
    for (unsigned warp = 1; warp < blockDim.x / TKI_WARP; warp++) x = op(x, of_warps[warp]);
    return x;
}

/* to[c] = the sum over threadIdx.y of the threads' sums of column c, for c < count; or += with `accumulate`. A thread
 * has the pack of columns number threadIdx.x. The whole block has to call it. */
TKI_DEVICE void tki_reduce_columns(tki_pack sums, float *to, int64_t count, bool accumulate) {
    __shared__ __align__(16) tki_pack of_rows[TKI_BLOCK];
    if (blockDim.y > 1) {
        __syncthreads();
        of_rows[threadIdx.y * blockDim.x + threadIdx.x] = sums;
        __syncthreads();
    }
    const unsigned column = threadIdx.x * TKI_PACK;
    if (threadIdx.y > 0 || column >= count) return;
    for (unsigned row = 1; row < blockDim.y; row++) tki_add_pack(sums, of_rows[row * blockDim.x + threadIdx.x]);
    if (accumulate) tki_add_pack(sums, tki_load_floats(to + column, count - column));
    tki_store_floats(to + column, count - column, sums);
}

/* ======== cuda/epilogue =========================================================================================== */

/* The epilogue that any kernel can apply to a pack of its results before it stores them: bias, activation, dropout and
 * residual. tki_epilogue gives the formulas. All of it runs in fp32, and only the stores round. */

/* Replaces z by activation(z), and returns the derivative at z. The compiler drops that work if it is not used. */
TKI_DEVICE tki_pack tki_activate(tk_activation activation, tki_pack &pack) {
    const float a = tki_sigmoid_a(activation), b = tki_sigmoid_b(activation);
    tki_pack slope;
    if (activation == TK_RELU || activation == TK_RELU2) {
        TKI_EACH (i, TKI_PACK) {
            const float z = pack.v[i];
            const float positive = z < 0 ? 0 : z;
            slope.v[i] = activation == TK_RELU ? (float)(z > 0) : 2 * positive;
            pack.v[i] = activation == TK_RELU ? positive : positive * positive;
        }
    } else if (activation == TK_GELU) {
        TKI_EACH (i, TKI_PACK) {
            const float z = pack.v[i];
            const float density = TKI_DENSITY_AT_0 * tki_exp2(-0.5F * TKI_LOG2_E * z * z);
            const float t = __fdividef(1, 1 + TKI_TAIL_STEP * fabsf(z));
            const float tail = density * TKI_TAIL_RATIO(t);
            const float cdf = z < 0 ? tail : 1 - tail;
            slope.v[i] = cdf + z * density;
            pack.v[i] = z * cdf;
        }
    } else {
        /* SiLU and the approximate GELUs are z sigmoid(z (a + b z^2)). */
        TKI_EACH (i, TKI_PACK) {
            const float z = pack.v[i];
            const float gate = __fdividef(1, 1 + tki_exp2(z * (-TKI_LOG2_E * a - TKI_LOG2_E * b * (z * z))));
            slope.v[i] = gate + z * gate * (1 - gate) * (a + 3 * b * (z * z));
            pack.v[i] = z * gate;
        }
    }
    return slope;
}

/* 0 if element `index` of the row with this key is dropped, and else the scale. */
TKI_DEVICE float tki_dropout_factor(const tki_dropout &dropout, uint64_t key, int64_t index) {
    return tki_mask_bits(key, (uint32_t)index) < dropout.threshold ? 0 : dropout.scale;
}

/* What an epilogue reads at a pack, other than the bias. A kernel loads that along with its own inputs. */
template <class Packs> struct tki_epilogue_inputs { typename Packs::stored z, residual; };

template <class Packs>
TKI_DEVICE tki_epilogue_inputs<Packs> tki_load_epilogue_inputs(const tki_epilogue &then, int64_t row, int64_t column,
                                                               int64_t columns) {
    tki_epilogue_inputs<Packs> inputs = {};
    if (then.saved_z.data) inputs.z = Packs::load(then.saved_z, row, column, columns);
    if (then.residual.data) inputs.residual = Packs::load(then.residual, row, column, columns);
    return inputs;
}

/* Takes a pack of results through the epilogue, writes it, and returns it unrounded. */
template <class Packs>
TKI_DEVICE tki_pack tki_apply_epilogue(const tki_epilogue &then, int64_t row, int64_t column, int64_t columns,
                                       tki_pack x, const tki_epilogue_inputs<Packs> &inputs) {
    if (then.bias.data) tki_add_pack(x, tki_load_pack<Packs>(then.bias, 0, column, columns));
    if (then.save_z.data) Packs::store(then.save_z, row, column, columns, x);
    if (then.activation && then.saved_z.data) {
        tki_pack z = Packs::widen(inputs.z);
        const tki_pack slope = tki_activate(then.activation, z);
        TKI_EACH (i, TKI_PACK) x.v[i] *= slope.v[i];
    } else if (then.activation) {
        tki_activate(then.activation, x);
    }
    if (then.dropout.threshold) {
        const uint64_t key = tki_dropout_row_key(&then.dropout, row);
        TKI_EACH (i, TKI_PACK) x.v[i] *= tki_dropout_factor(then.dropout, key, column + i);
    }
    if (then.residual.data) tki_add_pack(x, Packs::widen(inputs.residual));
    tki_store_output<Packs>(then.out, row, column, columns, x);
    return x;
}

template <class Packs>
TKI_DEVICE tki_pack tki_apply_epilogue(const tki_epilogue &then, int64_t row, int64_t column, int64_t columns,
                                       const tki_pack &x) {
    return tki_apply_epilogue(then, row, column, columns, x,
                              tki_load_epilogue_inputs<Packs>(then, row, column, columns));
}

/* ======== cuda/elementwise ======================================================================================== */

/* The kernels that are little more than an epilogue, map and embed, and the second stage of every sum over rows.
 *
 * No sum uses an atomic. A first kernel splits the rows into pieces and leaves each piece's column sums in a workspace,
 * and tki_cuda_sum_pieces adds those in a fixed order. */

TKI_API void tki_cuda_map(tki_device *device, const tki_map_args *args);
TKI_API void tki_cuda_embed(tki_device *device, const tki_embed_args *args);
TKI_API void tki_cuda_embed_backward(tki_device *device, const tki_embed_args *args);

/* Sums pieces[count, parts, columns] over its first axis, into out[part][columns]. An output may be absent. */
struct tki_sum_job {
    tki_view out[3];
    const float *pieces;
    int64_t count;
    int64_t parts; /* at most 3 */
    int64_t columns;
};
TKI_API void tki_cuda_sum_pieces(tki_device *device, const tki_sum_job &job);
/* Map, column sums, and the embedding with its gradient. */

enum {
    TKI_MAP_ROWS = 2,     /* that a thread takes at a time */
    TKI_MAP_BLOCKS = 1056 /* about as many as a map with sums launches: two waves of an H100 */
};

struct tki_map_job {
    tki_map_args args;
    tki_lookup lookup;  /* says which row of x each row reads. If its `positions` is 0, each reads its own. */
    int64_t piece_rows; /* the rows of a block */
    unsigned across;    /* the blocks that lie side by side in those rows */
};

/* out[rows, columns] = epilogue(scale x), and workspace[piece, columns] = the sum of those over a piece's rows. A block
 * has one piece, and a pack of columns for each threadIdx.x. With ONLY_SUMS the epilogue is empty and has no output. */
template <class Packs, bool ONLY_SUMS>
static __global__ void __launch_bounds__(TKI_BLOCK, TKI_ONE_ON_SM_120_ELSE(TKI_THREE_FROM_SM_100_ON))
    tki_map_kernel(const tki_map_job job) {
    enum { AT_ONCE = ONLY_SUMS || Packs::AT_ONCE == 1 ? (int)Packs::AT_ONCE : (int)TKI_MAP_ROWS };
    const tki_map_args &args = job.args;
    const int64_t piece = blockIdx.x / job.across;
    const int64_t left = (int64_t)(blockIdx.x % job.across) * blockDim.x * TKI_PACK;
    const int64_t column = left + threadIdx.x * TKI_PACK;
    /* A thread past the last column has no rows, but stays for the barriers of the sum. */
    const int64_t end = column < args.columns ? tki_min(args.rows, (piece + 1) * job.piece_rows) : 0;
    tki_pack sums = {};
    for (int64_t top = piece * job.piece_rows + threadIdx.y * AT_ONCE; top < end; top += blockDim.y * AT_ONCE) {
        typename Packs::stored loaded[AT_ONCE] = {};
        tki_epilogue_inputs<Packs> inputs[AT_ONCE];
        TKI_EACH (r, AT_ONCE) {
            const int64_t row = tki_min(top + r, end - 1);
            const int64_t source = !ONLY_SUMS && job.lookup.positions ? tki_look_up(&job.lookup, row) : row;
            if (ONLY_SUMS || (args.x.data && source >= 0))
                loaded[r] = Packs::load(args.x, source, column, args.columns);
            if (!ONLY_SUMS) inputs[r] = tki_load_epilogue_inputs<Packs>(args.then, row, column, args.columns);
        }
        TKI_EACH (r, AT_ONCE) {
            tki_pack x = Packs::widen(loaded[r]);
            TKI_EACH (i, TKI_PACK) x.v[i] *= args.scale;
            if (top + r < end)
                tki_add_pack(
                    sums, ONLY_SUMS ? x : tki_apply_epilogue(args.then, top + r, column, args.columns, x, inputs[r]));
        }
    }
    if (args.column_sums.data)
        tki_reduce_columns(sums, args.workspace + piece * args.columns + left, args.columns - left, false);
}

/* out[part][columns] = the sum of pieces[:, part, columns]. A block has one pack of one part, so that even a narrow
 * output makes many blocks. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_sum_pieces_kernel(const tki_sum_job job) {
    __shared__ tki_pack of_warps[TKI_WARPS];
    const int64_t part = blockIdx.x % (unsigned)job.parts;
    const int64_t column = (int64_t)(blockIdx.x / (unsigned)job.parts) * TKI_PACK;
    /* This is job.out[part]. A variable index or a named reference would make nvcc copy the job to local memory. */
    const tki_view out = part == 2 ? job.out[2] : (part ? job.out[1] : job.out[0]);
    if (!out.data) return;
    tki_pack sums = {};
    for (int64_t piece = threadIdx.x; piece < job.count; piece += blockDim.x)
        tki_add_pack(sums, tki_load_floats(job.pieces + (piece * job.parts + part) * job.columns + column,
                                           job.columns - column));
    TKI_EACH (i, TKI_PACK) sums.v[i] = tki_reduce_lanes<TKI_WARP>(sums.v[i], tki_plus());
    if (threadIdx.x % TKI_WARP == 0) of_warps[threadIdx.x / TKI_WARP] = sums;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (unsigned warp = 1; warp < blockDim.x / TKI_WARP; warp++) tki_add_pack(sums, of_warps[warp]);
    tki_store_output(out, 0, column, job.columns, sums);
}

void tki_cuda_sum_pieces(tki_device *device, const tki_sum_job &job) {
    const dim3 threads((unsigned)tki_min(tki_round_up(job.count, TKI_WARP), TKI_BLOCK));
    const tki_grid grid = {"sum_pieces", job.parts * tki_ceil_div(job.columns, TKI_PACK), threads, 0};
    if (job.out[0].data || job.out[1].data || job.out[2].data) tki_launch(device, tki_sum_pieces_kernel, grid, job);
}

/* The map kernel, reading x through a lookup if there is one. */
static void tki_cuda_map_rows(tki_device *device, const tki_map_args &args, tki_lookup lookup) {
    const tki_epilogue &then = args.then;
    const bool sums = args.column_sums.data;
    const bool only_sums = args.x.data && !then.out.data && !then.bias.data && !then.residual.data &&
                           !then.save_z.data && !then.activation && !then.dropout.threshold;
    const dim3 threads = sums || args.rows >= TKI_WARPS ? dim3(TKI_WARP, TKI_WARPS) : dim3(TKI_BLOCK);
    const int64_t across = tki_ceil_div(args.columns, (int64_t)threads.x * TKI_PACK);
    const int64_t rows_at_once = (int64_t)TKI_MAP_ROWS * threads.y;
    int64_t piece_rows = rows_at_once;
    if (sums) {
        const int64_t most_pieces = tki_min(tki_most_pieces(args.rows), tki_ceil_div(TKI_MAP_BLOCKS, across));
        /* The kernel that only sums takes twice as many rows at once. */
        piece_rows = tki_round_up(tki_ceil_div(args.rows, most_pieces), 2 * rows_at_once);
    }
    const int64_t pieces = tki_ceil_div(args.rows, piece_rows);

    const tki_map_job job = {args, lookup, piece_rows, (unsigned)across};
    const tki_grid grid = {"map", pieces * across, threads, 0};
    const tki_views views = {args.x, then.out, then.bias, then.residual, then.save_z, then.saved_z};
    tki_with_packs(args.columns, views, [&](auto packs) {
        typedef decltype(packs) Packs;
        tki_launch(device, only_sums ? tki_map_kernel<Packs, true> : tki_map_kernel<Packs, false>, grid, job);
    });

    tki_sum_job sum = {};
    sum.out[0] = args.column_sums;
    sum.pieces = args.workspace;
    sum.count = pieces;
    sum.parts = 1;
    sum.columns = args.columns;
    tki_cuda_sum_pieces(device, sum);
}

void tki_cuda_map(tki_device *device, const tki_map_args *args) { tki_cuda_map_rows(device, *args, {}); }

void tki_cuda_embed(tki_device *device, const tki_embed_args *args) {
    tki_map_args map = {};
    map.rows = args->rows;
    map.columns = args->columns;
    map.x = args->table;
    map.scale = 1;
    map.then = args->then;
    tki_cuda_map_rows(device, map, args->lookup);
}

struct tki_scatter_job {
    tki_embed_args args;
    unsigned buckets; /* a power of two. A row of the table is in the bucket that its low bits name. */
};

enum { TKI_SCATTER_ROWS = 2048 /* that a warp looks through at a time */, TKI_MOST_BUCKETS = 512 };

/* A warp looks through TKI_SCATTER_ROWS rows from `top` on, and lists in order those whose ids are in this block's
 * bucket. Returns how many there are. */
TKI_DEVICE int tki_list_bucket(const tki_scatter_job &job, int64_t top, uint16_t *list) {
    const int rows = (int)tki_min(TKI_SCATTER_ROWS, job.args.rows - top);
    const int lane = (int)threadIdx.x;
    int count = 0;
    for (int row = lane; row - lane < rows; row += TKI_WARP) {
        const int id = row < rows ? (int)tki_look_up(&job.args.lookup, top + row) : -1;
        const bool mine = id >= 0 && ((id ^ blockIdx.x) & (job.buckets - 1)) == 0;
        const unsigned lanes = __ballot_sync(TKI_ALL_LANES, mine);
        if (mine) {
            const int in_lower_lanes = __popc(lanes & ((1U << lane) - 1));
            list[count + in_lower_lanes] = (uint16_t)row;
        }
        count += __popc(lanes);
    }
    return count;
}

/* Adds one pack of each listed row of dy to the table, in order. Several rows are loaded at once, so one that repeats
 * an id among them continues from the earlier one's sum. */
template <class Packs>
TKI_DEVICE void tki_add_listed(const tki_embed_args &args, int64_t top, const uint16_t *list, int count,
                               int64_t column) {
    for (int first = 0; first < count; first += Packs::AT_ONCE) {
        typename Packs::stored dy[Packs::AT_ONCE];
        int64_t ids[Packs::AT_ONCE];
        tki_pack sums[Packs::AT_ONCE];
        TKI_EACH (i, Packs::AT_ONCE) {
            const int64_t row = top + list[min(first + i, count - 1)];
            dy[i] = Packs::load(args.dy, row, column, args.columns);
            ids[i] = tki_look_up(&args.lookup, row);
        }
        TKI_EACH (i, Packs::AT_ONCE) sums[i] = tki_load_pack(args.dtable, ids[i], column, args.columns);
        TKI_EACH (i, Packs::AT_ONCE) {
            TKI_EACH (earlier, i)
                if (ids[earlier] == ids[i]) sums[i] = sums[earlier];
            tki_add_pack(sums[i], Packs::widen(dy[i]));
            if (first + i < count) tki_any_packs::store(args.dtable, ids[i], column, args.columns, sums[i]);
        }
    }
}

/* dtable[id of row r, :] += dy[r, :]. A block owns some columns of one bucket of the table's rows. Its warps look
 * through all the ids, and then it adds its own rows in order, so there is no atomic and no sort. */
template <class Packs>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_embed_backward_kernel(const tki_scatter_job job) {
    __shared__ uint16_t lists[TKI_WARPS][TKI_SCATTER_ROWS];
    __shared__ int counts[TKI_WARPS];
    const int64_t column =
        ((int64_t)(blockIdx.x / job.buckets) * TKI_BLOCK + threadIdx.y * TKI_WARP + threadIdx.x) * TKI_PACK;
    for (int64_t top = 0; top < job.args.rows; top += TKI_WARPS * TKI_SCATTER_ROWS) {
        const int count = tki_list_bucket(job, top + threadIdx.y * TKI_SCATTER_ROWS, lists[threadIdx.y]);
        if (threadIdx.x == 0) counts[threadIdx.y] = count;
        __syncthreads();
        for (int warp = 0; warp < TKI_WARPS && column < job.args.columns; warp++)
            tki_add_listed<Packs>(job.args, top + warp * TKI_SCATTER_ROWS, lists[warp], counts[warp], column);
        __syncthreads();
    }
}

void tki_cuda_embed_backward(tki_device *device, const tki_embed_args *args) {
    unsigned buckets = 1;
    while (buckets < tki_min(TKI_MOST_BUCKETS, tki_most_pieces(args->rows))) buckets *= 2;
    const tki_grid grid = {"embed_backward", buckets * tki_ceil_div(args->columns, (int64_t)TKI_BLOCK * TKI_PACK),
                           dim3(TKI_WARP, TKI_WARPS), 0};
    tki_with_packs(args->columns, {args->dy}, [&](auto packs) {
        tki_launch(device, tki_embed_backward_kernel<decltype(packs)>, grid, tki_scatter_job{*args, buckets});
    });
}

/* ======== cuda/each =============================================================================================== */

/* The general ops: any formula of up to three strided tensors, with an optional sum or maximum over some axes. */

TKI_API void tki_cuda_each(tki_device *device, const tki_each_args *args);
/* One kernel for every formula, type and stride. It has two modes. If nothing is reduced and the output's rows are
 * contiguous, a thread computes a pack of results. Otherwise a team of threads shares the terms of each result.
 * An indexed copy has a small kernel of its own. */

/* tki_each_offsets gives the offsets of the three inputs, and then that of the output. */
enum { TKI_FORMULA_INPUTS = 3, TKI_OUTPUT_OFFSET = TKI_FORMULA_INPUTS, TKI_FORMULA_OFFSETS };

/* One element. A tensor with no data is a constant or a ramp, and one with remainders is a split master weight. */
TKI_DEVICE float tki_load_element(const tki_strided &x, int64_t at) {
    if (!x.data) return x.constant + (float)at;
    if (x.type == TK_F32) return ((const float *)x.data)[at];
    if (x.type == TK_I32) return (float)((const int32_t *)x.data)[at];
    const uint32_t bits = ((const uint16_t *)x.data)[at];
    return x.remainders ? __uint_as_float((bits << 16) + x.remainders[at]) : tki_widen_half(x.type, bits);
}

TKI_DEVICE void tki_store_element(const tki_strided &x, int64_t at, float value) {
    const uint32_t bits = __float_as_uint(value);
    if (x.type == TK_F32) ((float *)x.data)[at] = value;
    if (x.type == TK_I32) ((int32_t *)x.data)[at] = (int32_t)value;
    if (x.remainders) x.remainders[at] = (int16_t)bits;
    if (tki_type_size(x.type) == 2) {
        const uint32_t half = x.remainders ? (bits + TKI_HALF_BF16_STEP) >> 16 : tki_narrow_pair(x.type, value, 0);
        ((uint16_t *)x.data)[at] = (uint16_t)half;
    }
}

/* Whether neighbours along the last axis can move as a pack. */
static __host__ __device__ bool tki_lies_in_packs(const tki_strided &x) {
    return x.data && x.step[TK_MAX_RANK - 1] == 1 && x.type != TK_I32 && !x.remainders;
}

/* Up to a pack of neighbours along the last axis, of which `count` are left. */
TKI_DEVICE tki_pack tki_load_neighbours(const tki_strided &x, int64_t at, int64_t count) {
    if (tki_lies_in_packs(x)) return tki_load_pack(tki_view_of(x.data, x.type, 0), 0, at, at + count);
    tki_pack values;
    TKI_EACH (i, TKI_PACK) values.v[i] = i < count ? tki_load_element(x, at + i * x.step[TK_MAX_RANK - 1]) : 0;
    return values;
}

/* The results of one pack of a row, which have one term each. */
TKI_DEVICE void tki_each_of_pack(const tki_each_args &args, int64_t row, int64_t column) {
    const int64_t columns = args.size[TK_MAX_RANK - 1];
    const int64_t count = columns - column;
    int64_t at[TKI_FORMULA_OFFSETS];
    tki_each_offsets(&args, row * columns + column, 0, at);
    tki_pack in[TKI_FORMULA_INPUTS], out;
    TKI_EACH (j, TKI_FORMULA_INPUTS) in[j] = tki_load_neighbours(args.in[j], at[j], count);
    TKI_EACH (i, TKI_PACK) out.v[i] = tki_formula_at(args.formula, args.derivative, in[0].v[i], in[1].v[i], in[2].v[i]);
    tki_view to = tki_view_of(args.out.data, args.out.type, 0);
    to.accumulate = args.accumulate;
    tki_store_output(to, 0, at[TKI_OUTPUT_OFFSET], at[TKI_OUTPUT_OFFSET] + count, out);
}

struct tki_each_job {
    tki_each_args args;
    int64_t results, terms;
    int team;          /* the threads that share a result's terms: a power of two */
    int64_t row_packs; /* if not 0, a thread takes a pack of results instead, and `results` counts those */
};

/* out[result] = the sum or the maximum, over its terms, of the formula. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_each_kernel(const tki_each_job job) {
    __shared__ float folds[TKI_BLOCK];
    const tki_each_args &args = job.args;
    const int teams = TKI_BLOCK / job.team;
    /* Neighbouring threads read neighbours along the last axis. If that axis is reduced, they are members of one team.
     * If it is not, they are in different teams, and a team's members are `apart`. */
    const int apart = args.out.step[TK_MAX_RANK - 1] ? teams : 1;
    const int member = (int)threadIdx.x / apart % job.team;
    const int64_t result = (int64_t)blockIdx.x * teams + (apart > 1 ? threadIdx.x % teams : threadIdx.x / job.team);
    if (job.row_packs) {
        if (result < job.results) tki_each_of_pack(args, result / job.row_packs, result % job.row_packs * TKI_PACK);
        return;
    }

    int64_t at[TKI_FORMULA_OFFSETS] = {};
    float fold = 0;
    for (int64_t term = member; result < job.results && term < job.terms; term += job.team) {
        tki_each_offsets(&args, result, term, at);
        const float x = tki_formula_at(args.formula, args.derivative, tki_load_element(args.in[0], at[0]),
                                       tki_load_element(args.in[1], at[1]), tki_load_element(args.in[2], at[2]));
        if (term == member) {
            fold = x;
        } else {
            fold = args.largest ? tki_larger_of(fold, x) : fold + x;
        }
    }

    /* A tree reduction, which leaves the team's result with its member 0. */
    for (int half = job.team / 2; half; half /= 2) {
        folds[threadIdx.x] = fold;
        __syncthreads();
        const float other = member < half ? folds[threadIdx.x + half * apart] : 0;
        fold = args.largest ? tki_larger_of(fold, other) : fold + other;
        __syncthreads();
    }
    if (member || result >= job.results) return;
    const int64_t out = at[TKI_OUTPUT_OFFSET];
    tki_store_element(args.out, out, args.accumulate ? fold + tki_load_element(args.out, out) : fold);
}

/* An indexed copy. One thread takes all the terms of a result in order, so equal ids need no atomic additions. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_indexed_copy_kernel(const tki_each_job job) {
    const tki_each_args &args = job.args;
    const int64_t result = (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x;
    if (result >= job.results) return;
    for (int64_t term = 0; term < job.terms; term++) {
        int64_t at[TKI_FORMULA_OFFSETS];
        tki_each_offsets(&args, result, term, at);
        const bool has_id = tki_each_follow_id(&args, at);
        if (!has_id && args.indexing == TKI_INDEXED_OUTPUT) continue;
        float value = has_id ? tki_load_element(args.in[0], at[0]) : 0;
        if (args.accumulate) value += tki_load_element(args.out, at[TKI_OUTPUT_OFFSET]);
        tki_store_element(args.out, at[TKI_OUTPUT_OFFSET], value);
    }
}

void tki_cuda_each(tki_device *device, const tki_each_args *args) {
    tki_each_job job = {};
    job.args = *args;
    job.results = tki_each_count(args, false);
    job.terms = tki_each_count(args, true);
    if (args->indexing != TKI_NOT_INDEXED) {
        const tki_grid grid = {"indexed copy", tki_ceil_div(job.results, TKI_BLOCK), dim3(TKI_BLOCK), 0};
        tki_launch(device, tki_indexed_copy_kernel, grid, job);
        return;
    }
    job.team = 1;
    const int64_t columns = args->size[TK_MAX_RANK - 1];
    if (job.terms == 1 && columns >= TKI_PACK && tki_lies_in_packs(args->out)) {
        job.row_packs = tki_ceil_div(columns, TKI_PACK);
        job.results = job.results / columns * job.row_packs;
    }
    /* A team grows while each member keeps four terms. Where the last axis is kept, a block keeps eight teams, so that
     * neighbouring threads still read neighbouring elements. */
    enum { LEAST_TERMS = 4, LEAST_TEAMS = 8 };
    const int largest_team = args->out.step[TK_MAX_RANK - 1] ? TKI_BLOCK / LEAST_TEAMS : TKI_BLOCK;
    while (job.team < largest_team && 2 * job.team * LEAST_TERMS <= job.terms) job.team *= 2;
    const tki_grid grid = {"each", tki_ceil_div(job.results, TKI_BLOCK / job.team), dim3(TKI_BLOCK), 0};
    tki_launch(device, tki_each_kernel, grid, job);
}

/* ======== cuda/quantize =========================================================================================== */

/* Writing FP8: the kernel that only casts, and the steps with which a norm or a gate casts its own results.
 *
 * cuBLASLt takes FP8 operands in only one layout, so the backward products need a tensor's transpose too. A thread
 * therefore has a *square* of 8 x 8 elements, which it writes by rows and by columns. A warp is 4 squares down and 8
 * across, so that it fills whole 32-byte sectors either way, and a block is a *tile* of 16 squares each way. The same
 * pass finds the tensor's largest magnitude (amax), for a later step's scale. */

#include <cuda_fp8.h>

TKI_API void tki_cuda_quantize(tki_device *device, const tki_quantize_args *args);
/* Writes the transposed form of a result [rows, columns] from its plain form. */
TKI_API void tki_cuda_transpose_fp8(tki_device *device, const tki_fp8_output &fp8, int64_t rows, int64_t columns);

enum { TKI_CAST_TILE = 16 * TKI_PACK };

static inline tki_grid tki_grid_of_tiles(const char *name, int64_t rows, int64_t columns) {
    return {name, tki_ceil_div(rows, TKI_CAST_TILE) * tki_ceil_div(columns, TKI_CAST_TILE), dim3(TKI_BLOCK), 0};
}

/* The first row and column of a thread's square, in such a grid. */
struct tki_corner {
    int64_t top, left;
};

TKI_DEVICE tki_corner tki_corner_of_square(int64_t columns) {
    const unsigned across = (unsigned)tki_ceil_div(columns, TKI_CAST_TILE);
    const unsigned lane = threadIdx.x % TKI_WARP, warp = threadIdx.x / TKI_WARP;
    const int64_t top = (int64_t)(blockIdx.x / across) * TKI_CAST_TILE + (warp / 2 * 4 + lane / 8) * TKI_PACK;
    const int64_t left = (int64_t)(blockIdx.x % across) * TKI_CAST_TILE + (warp % 2 * 8 + lane % 8) * TKI_PACK;
    return {top, left};
}

/* Returns fp8(scale x) as 8 bytes, and raises `largest` to the bits of max |x|. What is too large for the type becomes
 * its largest finite value. */
template <tk_type TYPE> TKI_DEVICE uint2 tki_cast_pack(const tki_pack &x, float scale, uint32_t &largest) {
    uint32_t words[2] = {};
    TKI_EACH (i, TKI_PACK) largest = max(largest, __float_as_uint(x.v[i]) & TKI_MAGNITUDE_BITS);
    TKI_EACH (i, TKI_PACK / 2) {
        const float2 scaled = make_float2(x.v[2 * i] * scale, x.v[2 * i + 1] * scale);
        const uint32_t pair = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, TYPE == TK_E4M3 ? __NV_E4M3 : __NV_E5M2);
        words[i / 2] |= pair << (i % 2 * 16);
    }
    return make_uint2(words[0], words[1]);
}

/* The bytes of a square, gathered by column. */
struct tki_fp8_square {
    uint32_t by_column[TKI_PACK][2] = {};

    __device__ __forceinline__ void set_row(int r, uint2 bytes) {
        TKI_EACH (i, TKI_PACK) {
            const uint32_t word = i < 4 ? bytes.x : bytes.y;
            const uint32_t byte = (word >> (i % 4 * 8)) & 0xFFU;
            by_column[i][r / 4] |= byte << (r % 4 * 8);
        }
    }

    /* Stores the square in the transposed form of a result with that many rows, if there is such a form. */
    __device__ __forceinline__ void store_transposed(const tki_fp8_output &fp8, int64_t rows, tki_corner at) const {
        if (!fp8.transposed) return;
        const int64_t padded = tki_round_up(rows, TKI_FP8_MULTIPLE);
        TKI_EACH (i, TKI_PACK)
            *(uint2 *)(fp8.transposed + (at.left + i) * padded + at.top) = make_uint2(by_column[i][0], by_column[i][1]);
    }
};

/* Stores one row of a square in the plain form of a result with that many columns, if there is such a form. */
TKI_DEVICE void tki_store_plain(const tki_fp8_output &fp8, int64_t row, int64_t column, int64_t columns, uint2 bytes) {
    if (fp8.plain) *(uint2 *)(fp8.plain + row * columns + column) = bytes;
}

/* Raises the tensor's amax to the largest of the block's threads. All of the block has to call it, once. */
TKI_DEVICE void tki_note_largest(const tki_fp8_output &fp8, uint32_t largest) {
    __shared__ uint32_t of_warps[TKI_WARP];
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    largest = tki_reduce_lanes<TKI_WARP>(largest, tki_larger());
    if (thread % TKI_WARP == 0) of_warps[thread / TKI_WARP] = largest;
    __syncthreads();
    if (thread > 0) return;
    for (unsigned warp = 1; warp < blockDim.x * blockDim.y / TKI_WARP; warp++) largest = max(largest, of_warps[warp]);
    atomicMax(fp8.largest, largest);
}
/* The kernels that only cast or only transpose. quantize.cuh says how threads divide the work. */

/* Writes fp8(scale x) as [rows, columns] and as [columns, padded rows], and raises the amax to max |x|. */
template <class Packs, tk_type TYPE>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_quantize_kernel(const tki_quantize_args args) {
    const tki_corner at = tki_corner_of_square(args.columns);
    uint32_t largest = 0;
    if (at.top < tki_round_up(args.rows, TKI_FP8_MULTIPLE) && at.left < args.columns) {
        typename Packs::stored loaded[TKI_PACK];
        TKI_EACH (r, TKI_PACK)
            loaded[r] = Packs::load(args.x, tki_min(at.top + r, args.rows - 1), at.left, args.columns);
        tki_fp8_square square;
        TKI_EACH (r, TKI_PACK) {
            const uint2 bytes = tki_cast_pack<TYPE>(Packs::widen(loaded[r]), args.fp8.scale, largest);
            if (at.top + r >= args.rows) continue; /* The padding stays zeros. */
            tki_store_plain(args.fp8, at.top + r, at.left, args.columns, bytes);
            square.set_row(r, bytes);
        }
        square.store_transposed(args.fp8, args.rows, at);
    }
    tki_note_largest(args.fp8, largest);
}

void tki_cuda_quantize(tki_device *device, const tki_quantize_args *args) {
    tki_with_packs(args->columns, {args->x}, [&](auto packs) {
        typedef decltype(packs) Packs;
        const auto kernel =
            args->fp8.type == TK_E4M3 ? tki_quantize_kernel<Packs, TK_E4M3> : tki_quantize_kernel<Packs, TK_E5M2>;
        tki_launch(device, kernel, tki_grid_of_tiles("quantize", args->rows, args->columns), *args);
    });
}

struct tki_transpose_job {
    tki_fp8_output fp8;
    int64_t rows, columns;
};

/* A thread has two squares side by side, so that it loads 16 bytes at a time. To the grid, they are one.
 * The bound on blocks keeps ptxas from spilling for the sake of a fourth. */
static __global__ void __launch_bounds__(TKI_BLOCK, 2) tki_transpose_fp8_kernel(const tki_transpose_job job) {
    tki_corner at = tki_corner_of_square(job.columns / 2);
    at.left *= 2;
    if (at.top >= tki_round_up(job.rows, TKI_FP8_MULTIPLE) || at.left >= job.columns) return;
    uint4 loaded[TKI_PACK];
    TKI_EACH (r, TKI_PACK)
        loaded[r] = *(const uint4 *)(job.fp8.plain + tki_min(at.top + r, job.rows - 1) * job.columns + at.left);
    tki_fp8_square first, second;
    TKI_EACH (r, TKI_PACK) {
        if (at.top + r >= job.rows) continue; /* The padding stays zeros. */
        first.set_row(r, make_uint2(loaded[r].x, loaded[r].y));
        second.set_row(r, make_uint2(loaded[r].z, loaded[r].w));
    }
    first.store_transposed(job.fp8, job.rows, at);
    second.store_transposed(job.fp8, job.rows, {at.top, at.left + TKI_PACK});
}

void tki_cuda_transpose_fp8(tki_device *device, const tki_fp8_output &fp8, int64_t rows, int64_t columns) {
    const tki_grid grid = tki_grid_of_tiles("transpose_fp8", rows, columns / 2);
    tki_launch(device, tki_transpose_fp8_kernel, grid, tki_transpose_job{fp8, rows, columns});
}

/* ======== cuda/norm =============================================================================================== */

/* LayerNorm and RMSNorm. */

TKI_API void tki_cuda_norm(tki_device *device, const tki_norm_args *args);
/* The same, after taking x through an epilogue in place: bias, dropout, residual and norm in one pass. */
TKI_API void tki_cuda_epilogue_and_norm(tki_device *device, const tki_epilogue *then, const tki_norm_args *args);
TKI_API void tki_cuda_norm_to_fp8(tki_device *device, const tki_norm_to_fp8_args *args);
TKI_API void tki_cuda_norm_backward(tki_device *device, const tki_norm_args *args);
/* A norm makes several passes over a row, so the row stays in registers between them. The threads with one threadIdx.y
 * share a row, or a few rows at a time, and each holds one pack of it.
 *
 * A row of more than 4096 columns does not fit, and takes the WIDE kernels. Those split it into *slabs* of a pack for
 * each thread, and load the slabs again in each pass. */

enum {
    TKI_NORM_THREADS = 512,
    TKI_NORM_PIECES = 528 /* blocks of the backward pass: four on each of an H100's multiprocessors */
};

static bool tki_norm_is_wide(const tki_norm_args &args) { return args.columns > TKI_NORM_THREADS * TKI_PACK; }

/* Enough warps across for a row, and as many rows down as fill a usual block. */
static dim3 tki_norm_threads(const tki_norm_args &args) {
    const int64_t across = tki_min(TKI_NORM_THREADS, TKI_WARP * tki_ceil_div(args.columns, TKI_WARP_COLUMNS));
    return dim3((unsigned)across, (unsigned)tki_max(1, TKI_BLOCK / across));
}

/* A thread's packs of some rows of a view. Those outside it are zeros. */
template <class Packs, int ROWS> struct tki_held_rows {
    typename Packs::stored packs[ROWS];

    __device__ __forceinline__ void load(const tki_norm_args &args, const tki_view &view, int64_t top, int column) {
        TKI_EACH (r, ROWS) {
            packs[r] = {};
            if (top + r < args.rows && column < args.columns)
                packs[r] = Packs::load(view, top + r, column, args.columns);
        }
    }

    __device__ __forceinline__ tki_pack operator[](int r) const { return Packs::widen(packs[r]); }
};

/* Replaces each of the sums by its total over a row of the block's threads. */
template <int COUNT> TKI_DEVICE void tki_sum_across(float (&sums)[COUNT]) {
    __shared__ __align__(16) float of_warps[TKI_NORM_THREADS / TKI_WARP][COUNT];
    const unsigned warps = blockDim.x / TKI_WARP;
    const unsigned first = threadIdx.y * warps;
    TKI_EACH (i, COUNT) sums[i] = tki_reduce_lanes<TKI_WARP>(sums[i], tki_plus());
    if (warps == 1) return;
    __syncthreads();
    if (threadIdx.x % TKI_WARP == 0)
        TKI_EACH (i, COUNT) of_warps[first + threadIdx.x / TKI_WARP][i] = sums[i];
    __syncthreads();
    TKI_EACH (i, COUNT) sums[i] = 0;
    for (unsigned warp = first; warp < first + warps; warp++)
        TKI_EACH (i, COUNT) sums[i] += of_warps[warp][i];
}

struct tki_norm_job {
    tki_norm_args args;
    tki_epilogue first; /* if it has an output, which is x, then x goes through it before the norm */
    tki_fp8_output fp8; /* takes the place of y in the TO_FP8 kernels */
};

/* y[rows, columns] = gain (x - mean) / deviation + bias. Keeps the means and 1 / deviation in stats[rows, 2]. */
template <class Packs, bool WIDE, bool TO_FP8>
static __global__ void __launch_bounds__(TKI_NORM_THREADS, WIDE ? 1 : 0) tki_norm_kernel(const tki_norm_job job) {
    enum { ROWS = Packs::AT_ONCE };
    const tki_norm_args &args = job.args;
    const int64_t top = ((int64_t)blockIdx.x * blockDim.y + threadIdx.y) * ROWS;
    const int width = (int)args.columns;
    const int own = (int)threadIdx.x * TKI_PACK; /* this thread's first column in a slab */
    const int slab = (int)blockDim.x * TKI_PACK;
    const int slabs = WIDE ? (width + slab - 1) / slab : 1;

    /* A thread later reads just the packs that it writes here, so no barrier follows. */
    const bool has_epilogue = !TO_FP8 && job.first.out.data;
    for (int64_t row = top; has_epilogue && row < tki_min(top + ROWS, args.rows); row++)
        for (int c = own; c < width; c += slab)
            tki_apply_epilogue<Packs>(job.first, row, c, width, tki_load_pack<Packs>(args.x, row, c, width));

    /* The means, which stay 0 in RMSNorm. */
    tki_held_rows<Packs, ROWS> x;
    float means[ROWS] = {}, inverses[ROWS] = {};
    if (!WIDE) x.load(args, args.x, top, own);
    for (int s = 0; args.centered && s < slabs; s++) {
        if (WIDE) x.load(args, args.x, top, own + s * slab);
        TKI_EACH (r, ROWS)
            TKI_EACH (i, TKI_PACK) means[r] += x[r].v[i];
    }
    if (args.centered) tki_sum_across(means);
    TKI_EACH (r, ROWS) means[r] = __fdividef(means[r], (float)width);

    /* The sums of squares, which then become 1 / deviation. */
    for (int s = 0, c = own; s < slabs && c < width; s++, c += slab) {
        if (WIDE) x.load(args, args.x, top, c);
        TKI_EACH (r, ROWS)
            TKI_EACH (i, TKI_PACK)
                if (Packs::within(c, i, width)) inverses[r] += (x[r].v[i] - means[r]) * (x[r].v[i] - means[r]);
    }
    tki_sum_across(inverses);
    TKI_EACH (r, ROWS) inverses[r] = rsqrtf(__fdividef(inverses[r], (float)width) + args.epsilon);

    /* The output. */
    uint32_t largest = 0;
    for (int s = 0, c = own; s < slabs && c < width; s++, c += slab) {
        if (WIDE) x.load(args, args.x, top, c);
        const tki_pack gain = Packs::widen(args.gain.data ? Packs::load(args.gain, 0, c, width) : Packs::ones());
        const tki_pack bias = args.bias.data ? tki_load_pack<Packs>(args.bias, 0, c, width) : tki_pack();
        TKI_EACH (r, ROWS) {
            tki_pack y = x[r];
            TKI_EACH (i, TKI_PACK) y.v[i] = (y.v[i] - means[r]) * inverses[r] * gain.v[i] + bias.v[i];
            if (top + r >= args.rows) continue;
            if (TO_FP8) {
                const uint2 bytes = tki_cast_pack<TK_E4M3>(Packs::rounded(args.x, y), job.fp8.scale, largest);
                tki_store_plain(job.fp8, top + r, c, width, bytes);
            } else {
                Packs::store(args.y, top + r, c, width, y);
            }
        }
    }
    TKI_EACH (r, ROWS)
        if (threadIdx.x < 2 && top + r < args.rows)
            args.stats[2 * (top + r) + threadIdx.x] = threadIdx.x ? inverses[r] : means[r];
    if (TO_FP8) tki_note_largest(job.fp8, largest);
}

template <bool TO_FP8> static void tki_launch_norm(tki_device *device, const tki_norm_job &job) {
    const tki_norm_args &args = job.args;
    const tki_epilogue &first = job.first;
    const dim3 threads = tki_norm_threads(args);
    const tki_views views = {args.x,     args.y,         args.gain,    args.bias,
                             first.bias, first.residual, first.save_z, first.saved_z};
    tki_with_packs(args.columns, views, [&](auto packs) {
        typedef decltype(packs) Packs;
        const auto kernel =
            tki_norm_is_wide(args) ? tki_norm_kernel<Packs, true, TO_FP8> : tki_norm_kernel<Packs, false, TO_FP8>;
        const int64_t block_rows = (int64_t)Packs::AT_ONCE * threads.y;
        tki_launch(device, kernel, {"norm", tki_ceil_div(args.rows, block_rows), threads, 0}, job);
    });
}

void tki_cuda_epilogue_and_norm(tki_device *device, const tki_epilogue *then, const tki_norm_args *args) {
    tki_launch_norm<false>(device, {*args, *then, {}});
}

/* A block has too few rows to write whole sectors of the transposed form, so that is a pass of its own. */
void tki_cuda_norm_to_fp8(tki_device *device, const tki_norm_to_fp8_args *args) {
    tki_launch_norm<true>(device, {args->norm, {}, args->fp8});
    if (args->fp8.transposed) tki_cuda_transpose_fp8(device, args->fp8, args->norm.rows, args->norm.columns);
}

void tki_cuda_norm(tki_device *device, const tki_norm_args *args) {
    const tki_epilogue nothing = {};
    tki_cuda_epilogue_and_norm(device, &nothing, args);
}

/* With n = (x - mean) / deviation and dn = dy gain,
 *     dx[rows, columns] = (dn - mean(dn) - n mean(dn n)) / deviation,
 * where RMSNorm has no mean(dn). A block also sums dy n, dy and dx over its rows, into workspace[block, 2 or 3,
 * columns]. tki_cuda_sum_pieces turns those into dgain, dbias and dx_sums. */
template <class Packs, bool WIDE>
static __global__ void __launch_bounds__(TKI_NORM_THREADS, WIDE || Packs::AT_ONCE == 1 ? 1 : TKI_ONE_ON_SM_120_ELSE(2))
    tki_norm_backward_kernel(const tki_norm_args args) {
    const int width = (int)args.columns;
    const int own = (int)threadIdx.x * TKI_PACK;
    const int slab = (int)blockDim.x * TKI_PACK;
    const int slabs = WIDE ? (width + slab - 1) / slab : 1;
    const int64_t first = (int64_t)blockIdx.x * blockDim.y;
    tki_pack dgain = {}, dbias = {}, dx_sums = {};

    /* Moves the threads' sums for the slab at column `left` to the workspace. WIDE does so after every slab. */
    const auto leave_sums = [&](int left, bool accumulate) {
        float *const sums = args.workspace + (int64_t)blockIdx.x * tki_norm_sums(&args) * width + left;
        tki_reduce_columns(dgain, sums, width - left, accumulate);
        if (args.dbias.data) tki_reduce_columns(dbias, sums + width, width - left, accumulate);
        if (args.dx_sums.data) tki_reduce_columns(dx_sums, sums + 2 * width, width - left, accumulate);
        dx_sums = tki_pack();
        dbias = tki_pack();
        dgain = tki_pack();
    };

    for (int64_t top = first; top < args.rows; top += (int64_t)gridDim.x * blockDim.y) {
        const int64_t row = top + threadIdx.y;
        tki_held_rows<Packs, 1> x, dy, gain, dx = {};
        const auto load = [&](int c) {
            x.load(args, args.x, row, c);
            dy.load(args, args.dy, row, c);
            gain.packs[0] = Packs::ones();
            if (args.gain.data) gain.load(args, args.gain, 0, c);
        };
        if (!WIDE) load(own);
        if (!WIDE && args.dx.accumulate) dx.load(args, args.dx, row, own);
        const float *stats = args.stats + 2 * tki_min(row, args.rows - 1);
        const float mean = stats[0];
        const float inverse = stats[1];

        /* The first pass sums dn and dn (x - mean) over the row. */
        float sums[2] = {};
        for (int s = 0; s < slabs; s++) {
            if (WIDE) load(own + s * slab);
            TKI_EACH (i, TKI_PACK) {
                const float dn = dy[0].v[i] * gain[0].v[i];
                sums[0] += dn;
                sums[1] += dn * (x[0].v[i] - mean);
            }
        }
        tki_sum_across(sums);
        const float mean_dn = args.centered ? __fdividef(sums[0], (float)width) : 0;
        const float mean_dn_n = __fdividef(sums[1] * inverse, (float)width);

        /* The second writes dx, and adds to the sums over rows. */
        for (int s = 0, c = own; s < slabs; s++, c += slab) {
            if (WIDE) load(c);
            if (WIDE && args.dx.accumulate) dx.load(args, args.dx, row, c);
            tki_pack out = dx[0];
            TKI_EACH (i, TKI_PACK) {
                const float n = (x[0].v[i] - mean) * inverse;
                dgain.v[i] += dy[0].v[i] * n;
                dbias.v[i] += dy[0].v[i];
                out.v[i] += (dy[0].v[i] * gain[0].v[i] - mean_dn - n * mean_dn_n) * inverse;
            }
            tki_add_pack(dx_sums, out);
            if (args.dx.data && row < args.rows && c < width) Packs::store(args.dx, row, c, width, out);
            if (WIDE) leave_sums(s * slab, top > first);
        }
    }
    if (!WIDE) leave_sums(0, false);
}

void tki_cuda_norm_backward(tki_device *device, const tki_norm_args *args) {
    const tki_grid grid = {"norm_backward", tki_min(tki_most_pieces(args->rows), TKI_NORM_PIECES),
                           tki_norm_threads(*args), 0};
    const bool wide = tki_norm_is_wide(*args);
    tki_with_packs(args->columns, {args->x, args->gain, args->dy, args->dx}, [&](auto packs) {
        typedef decltype(packs) Packs;
        const auto kernel = wide ? tki_norm_backward_kernel<Packs, true> : tki_norm_backward_kernel<Packs, false>;
        tki_launch(device, kernel, grid, *args);
    });

    tki_sum_job sum = {};
    sum.out[0] = args->dgain;
    sum.out[1] = args->dbias;
    sum.out[2] = args->dx_sums;
    sum.pieces = args->workspace;
    sum.count = grid.blocks;
    sum.parts = tki_norm_sums(args);
    sum.columns = args->columns;
    tki_cuda_sum_pieces(device, sum);
}

/* ======== cuda/gate =============================================================================================== */

/* Gated activations, such as SwiGLU, with their results in 16 or 32 bits or in FP8. */

TKI_API void tki_cuda_gate(tki_device *device, const tki_gate_args *args);
TKI_API void tki_cuda_gate_to_fp8(tki_device *device, const tki_gate_to_fp8_args *args);
/* Over [rows, columns], y = activation(z) factor. With dy, the kernels run backward instead:
 *     dfactor = dy activation(z)    and    dz = dy factor activation'(z). */

/* What a gate reads at one pack. */
template <class Packs> struct tki_gate_inputs { typename Packs::stored z, factor, dy; };

template <class Packs>
TKI_DEVICE tki_gate_inputs<Packs> tki_load_gate_inputs(const tki_gate_args &args, bool backward, int64_t row,
                                                       int64_t column) {
    tki_gate_inputs<Packs> inputs = {};
    inputs.z = Packs::load(args.z, row, column, args.columns);
    if (args.factor.data) inputs.factor = Packs::load(args.factor, row, column, args.columns);
    if (backward) inputs.dy = Packs::load(args.dy, row, column, args.columns);
    return inputs;
}

struct tki_gate_results {
    tki_pack product; /* y going forward, and dfactor going backward */
    tki_pack dz;
};

template <class Packs>
TKI_DEVICE tki_gate_results tki_apply_gate(const tki_gate_args &args, bool backward,
                                           const tki_gate_inputs<Packs> &inputs) {
    const tki_pack ones = {{1, 1, 1, 1, 1, 1, 1, 1}};
    const tki_pack factor = args.factor.data ? Packs::widen(inputs.factor) : ones;
    const tki_pack multiplier = backward ? Packs::widen(inputs.dy) : factor;
    tki_pack x = Packs::widen(inputs.z);
    tki_pack slope = args.activation ? tki_activate(args.activation, x) : ones;
    TKI_EACH (i, TKI_PACK) {
        x.v[i] *= multiplier.v[i];
        slope.v[i] *= multiplier.v[i] * factor.v[i];
    }
    return {x, slope};
}

/* A warp has some columns of a row, and a thread one pack. */
template <class Packs> static __global__ void __launch_bounds__(TKI_BLOCK) tki_gate_kernel(const tki_gate_args args) {
    const unsigned across = (unsigned)tki_ceil_div(args.columns, TKI_WARP_COLUMNS);
    const int64_t row = (int64_t)(blockIdx.x / across) * TKI_WARPS + threadIdx.y;
    const int64_t c = (int64_t)(blockIdx.x % across) * TKI_WARP_COLUMNS + threadIdx.x * TKI_PACK;
    if (row >= args.rows || c >= args.columns) return;
    const bool backward = args.dy.data;
    const tki_gate_results results =
        tki_apply_gate(args, backward, tki_load_gate_inputs<Packs>(args, backward, row, c));
    if (!backward) {
        tki_store_output<Packs>(args.y, row, c, args.columns, results.product);
        return;
    }
    tki_store_output<Packs>(args.dfactor, row, c, args.columns, results.product);
    tki_store_output<Packs>(args.dz, row, c, args.columns, results.dz);
}

void tki_cuda_gate(tki_device *device, const tki_gate_args *args) {
    const tki_grid grid = {"gate", tki_ceil_div(args->rows, TKI_WARPS) * tki_ceil_div(args->columns, TKI_WARP_COLUMNS),
                           dim3(TKI_WARP, TKI_WARPS), 0};
    tki_with_packs(args->columns, {args->z, args->factor, args->y, args->dy, args->dz, args->dfactor},
                   [&](auto packs) { tki_launch(device, tki_gate_kernel<decltype(packs)>, grid, *args); });
}

/* ---- The same, with its result in FP8. A thread has a square, as quantize.cuh describes. ---- */

static_assert((int)TKI_FP8_SUMMED_ROWS == (int)TKI_CAST_TILE, "a tile leaves one row of sums");

/* A thread's square of y, of dz or of dfactor. */
struct tki_gate_square {
    tki_corner at; /* in the whole result */
    tki_fp8_square bytes;
    tki_pack sums; /* over its rows */
};

template <class Packs, tk_type TYPE>
TKI_DEVICE void tki_cast_gate_row(const tki_gate_to_fp8_args &args, tki_gate_square &square, int r, const tki_pack &x,
                                  uint32_t &largest) {
    const uint2 bytes = tki_cast_pack<TYPE>(Packs::rounded(args.gate.z, x), args.fp8.scale, largest);
    tki_store_plain(args.fp8, square.at.top + r, square.at.left, tki_gate_result_columns(&args.gate), bytes);
    square.bytes.set_row(r, bytes);
    tki_add_pack(square.sums, x);
}

/* Adds up the sums of the 16 squares in each column of a tile. The first of those stores the total if it `is_inside`
 * the result. The whole block has to call it. */
TKI_DEVICE void tki_store_tile_sums(const tki_gate_to_fp8_args &args, const tki_gate_square &square, bool is_inside) {
    enum { LANES_ACROSS = 8, WARPS_ACROSS = 2 };
    __shared__ __align__(16) tki_pack of_warps[TKI_WARPS][LANES_ACROSS];
    const unsigned lane = threadIdx.x % TKI_WARP, warp = threadIdx.x / TKI_WARP;
    tki_pack sums = square.sums;
    TKI_EACH (i, TKI_PACK) {
        sums.v[i] += __shfl_xor_sync(TKI_ALL_LANES, sums.v[i], LANES_ACROSS);
        sums.v[i] += __shfl_xor_sync(TKI_ALL_LANES, sums.v[i], 2 * LANES_ACROSS);
    }
    __syncthreads();
    if (lane < LANES_ACROSS) of_warps[warp][lane] = sums;
    __syncthreads();
    if (lane >= LANES_ACROSS || warp >= WARPS_ACROSS || !is_inside) return;
    for (unsigned below = warp + WARPS_ACROSS; below < TKI_WARPS; below += WARPS_ACROSS)
        tki_add_pack(sums, of_warps[below][lane]);
    const int64_t row = square.at.top / TKI_CAST_TILE;
    tki_store_floats(args.sums + row * tki_gate_result_columns(&args.gate) + square.at.left, TKI_PACK, sums);
}

template <class Packs, bool BACKWARD>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_gate_to_fp8_kernel(const tki_gate_to_fp8_args args) {
    constexpr tk_type TYPE = BACKWARD ? TK_E5M2 : TK_E4M3;
    const tki_gate_args &gate = args.gate;
    const tki_corner at = tki_corner_of_square(gate.columns);
    const bool is_inside = at.top < tki_round_up(gate.rows, TKI_FP8_MULTIPLE) && at.left < gate.columns;
    const bool has_dfactor = BACKWARD && gate.factor.data;
    tki_gate_square first = {at, {}, {}}; /* of y or of dz */
    tki_gate_square dfactor = {{at.top, at.left + gate.columns}, {}, {}};
    uint32_t largest = 0;
    if (is_inside) {
        TKI_EACH (batch, TKI_PACK / Packs::AT_ONCE) {
            tki_gate_inputs<Packs> inputs[Packs::AT_ONCE];
            TKI_EACH (i, Packs::AT_ONCE) {
                const int64_t row = tki_min(at.top + batch * Packs::AT_ONCE + i, gate.rows - 1);
                inputs[i] = tki_load_gate_inputs<Packs>(gate, BACKWARD, row, at.left);
            }
            TKI_EACH (i, Packs::AT_ONCE) {
                const int r = batch * Packs::AT_ONCE + i;
                if (at.top + r >= gate.rows) continue; /* The padding stays zeros. */
                const tki_gate_results results = tki_apply_gate(gate, BACKWARD, inputs[i]);
                tki_cast_gate_row<Packs, TYPE>(args, first, r, BACKWARD ? results.dz : results.product, largest);
                if (has_dfactor) tki_cast_gate_row<Packs, TYPE>(args, dfactor, r, results.product, largest);
            }
        }
        first.bytes.store_transposed(args.fp8, gate.rows, first.at);
        if (has_dfactor) dfactor.bytes.store_transposed(args.fp8, gate.rows, dfactor.at);
    }
    if (BACKWARD && args.sums) {
        tki_store_tile_sums(args, first, is_inside);
        if (has_dfactor) tki_store_tile_sums(args, dfactor, is_inside);
    }
    tki_note_largest(args.fp8, largest);
}

void tki_cuda_gate_to_fp8(tki_device *device, const tki_gate_to_fp8_args *args) {
    const tki_gate_args &gate = args->gate;
    tki_with_packs(gate.columns, {gate.z, gate.factor, gate.dy}, [&](auto packs) {
        typedef decltype(packs) Packs;
        const auto kernel = gate.dy.data ? tki_gate_to_fp8_kernel<Packs, true> : tki_gate_to_fp8_kernel<Packs, false>;
        tki_launch(device, kernel, tki_grid_of_tiles("gate_to_fp8", gate.rows, gate.columns), *args);
    });
}

/* ======== cuda/matmul ============================================================================================= */

/* Matrix products, through cuBLASLt. */

TKI_API void tki_cuda_open_cublas(tki_device *device);
TKI_API void tki_cuda_close_cublas(tki_device *device);
TKI_API void tki_cuda_matmul(tki_device *device, const tki_matmul_args *args);
/* A product runs in cuBLASLt, with its epilogue if cuBLASLt can fuse that. Otherwise a plain product is followed by one
 * pass of our own. cuBLASLt's heuristic chooses an algorithm for each new problem, and the choice is cached.
 *
 * An expert's rows change with every step, and would fill the cache with problems that never come again. Such a product
 * takes the algorithm of a *typical* problem, whose size is rounded up, if cuBLASLt confirms that it suits the real
 * one. So the choice still depends on the sizes alone, and not on the order in which they came.
 *
 * cuBLASLt is column-major, so it is given the transposed problem: out^T[n, m] = b^T a^T. Its A is our b, and its B our
 * a. It computes D = epilogue(alpha A B + beta C), and can keep the input of its GELU in AUX. */

#include <cublasLt.h>

enum {
    TKI_LT_WORKSPACE = 32 << 20, /* bytes */
    TKI_LT_CHOICES = 1024,       /* entries in the cache of algorithms */
    TKI_LT_PROBES = 8            /* entries that are tried before the last of them is replaced */
};

/* The operands. The first four are matrices with layouts. */
enum { TKI_LT_A, TKI_LT_B, TKI_LT_C, TKI_LT_D, TKI_LT_BIAS, TKI_LT_AUX, TKI_LT_OPERANDS };
enum { TKI_LT_MATRICES = TKI_LT_BIAS };

/* All that the choice of an algorithm depends on. It has no padding, so its bytes can be compared. */
struct tki_lt_problem {
    int64_t m, n, k; /* m is 0 in an empty entry of the cache */
    int64_t a_transposed, b_transposed;
    int64_t epilogue; /* a cublasLtEpilogue_t */
    int64_t adds_c;
    struct {
        int64_t stride;
        int64_t type;
        int64_t alignment; /* of its address, in bytes, up to TKI_ALIGNMENT */
    } operands[TKI_LT_OPERANDS];
};

struct tki_lt_choice {
    tki_lt_problem problem;
    bool found; /* a refusal is cached too */
    cublasLtMatmulAlgo_t algorithm;
};

struct tki_lt_state {
    cublasLtHandle_t handle;
    void *workspace;
    tki_lt_choice choices[TKI_LT_CHOICES]; /* a hash table, in which a new problem may replace an old one */
};

struct tki_lt_descriptors {
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t layouts[TKI_LT_MATRICES];
};

static bool tki_lt_check(tki_device *device, cublasStatus_t status, const char *what) {
    if (status == CUBLAS_STATUS_SUCCESS) return true;
    device->broken = true;
    return tki_fail_as(device->env, TK_ERROR_DEVICE, "cuBLASLt failed in %s: %s", what, cublasLtGetStatusName(status));
}

#define TKI_LT(device, call, ...) tki_lt_check(device, call(__VA_ARGS__), #call)

void tki_cuda_open_cublas(tki_device *device) {
    tki_lt_state *cublas = (tki_lt_state *)tki_alloc(device->env, 1, sizeof *cublas, "cuBLASLt's algorithms");
    if (!cublas) return;
    tki_cuda_of(device)->cublas = cublas;
    cublas->workspace = tki_cuda_allocate(device, TKI_LT_WORKSPACE, "cuBLASLt's workspace");
    if (cublas->workspace) TKI_LT(device, cublasLtCreate, &cublas->handle);
}

void tki_cuda_close_cublas(tki_device *device) {
    tki_lt_state *cublas = tki_cuda_of(device) ? tki_cuda_of(device)->cublas : NULL;
    if (!cublas) return;
    tki_cuda_release(device, cublas->workspace);
    if (cublas->handle) TKI_LT(device, cublasLtDestroy, cublas->handle);
    tki_free(device->env, cublas);
}

template <class T>
static void tki_lt_set(tki_device *device, tki_lt_descriptors *lt, cublasLtMatmulDescAttributes_t attribute, T value) {
    TKI_LT(device, cublasLtMatmulDescSetAttribute, &lt->product, attribute, &value, sizeof value);
}

static cudaDataType tki_lt_type(tk_type type) {
    switch (type) {
    case TK_BF16: return CUDA_R_16BF;
    case TK_F16: return CUDA_R_16F;
    case TK_I32: return CUDA_R_32I;
    case TK_E4M3: return CUDA_R_8F_E4M3;
    case TK_E5M2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
    }
}

/* Describes an operand that is [rows, columns] to cuBLASLt, after any transposition. */
static void tki_lt_layout(tki_device *device, cublasLtMatrixLayout_t layout, const tki_view &view, int64_t rows,
                          int64_t columns, bool transposed) {
    const uint64_t stored_rows = transposed ? columns : rows;
    const uint64_t stored_columns = transposed ? rows : columns;
    TKI_LT(device, cublasLtMatrixLayoutInit, layout, tki_lt_type(view.type), stored_rows, stored_columns, view.stride);
}

/* Fills in the descriptors of one call. They live on the stack, so that a step allocates nothing. */
static void tki_lt_describe(tki_device *device, const tki_lt_problem &p, const tki_view *operands,
                            tki_lt_descriptors *lt) {
    const bool tf32 = tki_cuda_of(device)->tf32 && operands[TKI_LT_A].type == TK_F32;
    TKI_LT(device, cublasLtMatmulDescInit, &lt->product, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
           CUDA_R_32F);
    tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_TRANSA, (int32_t)(p.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_TRANSB, (int32_t)(p.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_EPILOGUE, (uint32_t)p.epilogue);
    /* Two E4M3 operands are a forward pass, where tensor cores may keep the sum to themselves, in fewer bits. Gradients
     * sum over far more terms, and have their partial sums moved to fp32. */
    if (operands[TKI_LT_B].type == TK_E4M3) tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_FAST_ACCUM, (int8_t)1);
    if (operands[TKI_LT_BIAS].data)
        tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands[TKI_LT_BIAS].data);
    if (operands[TKI_LT_AUX].data) {
        tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, operands[TKI_LT_AUX].data);
        tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, operands[TKI_LT_AUX].stride);
    }
    tki_lt_layout(device, &lt->layouts[TKI_LT_A], operands[TKI_LT_A], p.n, p.k, p.b_transposed);
    tki_lt_layout(device, &lt->layouts[TKI_LT_B], operands[TKI_LT_B], p.k, p.m, p.a_transposed);
    tki_lt_layout(device, &lt->layouts[TKI_LT_C], operands[TKI_LT_C], p.n, p.m, false);
    tki_lt_layout(device, &lt->layouts[TKI_LT_D], operands[TKI_LT_D], p.n, p.m, false);
}

/* Asks the heuristic for its best algorithm. Finding none is not an error. */
static void tki_lt_search(tki_device *device, tki_lt_descriptors *lt, tki_lt_choice *choice) {
    static const cublasLtMatmulPreferenceAttributes_t alignments[] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    const uint64_t workspace = TKI_LT_WORKSPACE;
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* a split k is summed in fp32, in order */
    cublasLtMatmulPreferenceOpaque_t preferences;
    TKI_LT(device, cublasLtMatmulPreferenceInit, &preferences);
    TKI_LT(device, cublasLtMatmulPreferenceSetAttribute, &preferences, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
           &workspace, sizeof workspace);
    TKI_LT(device, cublasLtMatmulPreferenceSetAttribute, &preferences, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           &reductions, sizeof reductions);
    for (int i = 0; i < TKI_LT_MATRICES; i++) {
        const uint32_t alignment = (uint32_t)choice->problem.operands[i].alignment;
        TKI_LT(device, cublasLtMatmulPreferenceSetAttribute, &preferences, alignments[i], &alignment, sizeof alignment);
    }
    cublasLtMatmulHeuristicResult_t best = {};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        tki_cuda_of(device)->cublas->handle, &lt->product, &lt->layouts[TKI_LT_A], &lt->layouts[TKI_LT_B],
        &lt->layouts[TKI_LT_C], &lt->layouts[TKI_LT_D], &preferences, 1, &best, &count);
    /* An epilogue that it does not offer may be reported as an invalid value. */
    const bool has_epilogue = choice->problem.epilogue != CUBLASLT_EPILOGUE_DEFAULT;
    const bool refused =
        status == CUBLAS_STATUS_NOT_SUPPORTED || (status == CUBLAS_STATUS_INVALID_VALUE && has_epilogue);
    choice->found = false;
    choice->algorithm = best.algo;
    if (refused) return;
    if (tki_lt_check(device, status, "cublasLtMatmulAlgoGetHeuristic")) choice->found = count > 0;
}

/* The cache's entry for a problem, after a search if the problem is new. */
static tki_lt_choice *tki_lt_choose(tki_device *device, const tki_lt_problem &problem, const tki_view *operands) {
    int64_t words[sizeof problem / sizeof(int64_t)];
    memcpy(words, &problem, sizeof problem);
    uint64_t hash = 0;
    for (int64_t word : words) hash = tki_key_at(hash, (uint64_t)word);
    tki_lt_choice *choice = NULL;
    for (uint64_t probe = 0; probe < TKI_LT_PROBES; probe++) {
        choice = &tki_cuda_of(device)->cublas->choices[(hash + probe) % TKI_LT_CHOICES];
        if (memcmp(&choice->problem, &problem, sizeof problem) == 0) return choice;
        const bool is_empty = choice->problem.m == 0;
        if (is_empty) break;
    }
    choice->problem = problem;
    tki_lt_descriptors lt;
    tki_lt_describe(device, problem, operands, &lt);
    tki_lt_search(device, &lt, choice);
    return choice;
}

static cublasLtEpilogue_t tki_lt_epilogue(const tki_epilogue &then) {
    const bool bias = then.bias.data != NULL;
    if (!then.activation) return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    if (then.save_z.data) return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
}

static tki_lt_problem tki_lt_problem_of(const tki_matmul_args &args, const tki_epilogue &then,
                                        const tki_view *operands) {
    tki_lt_problem problem = {};
    problem.m = args.m;
    problem.n = args.n;
    problem.k = args.k;
    problem.a_transposed = args.a_transposed;
    problem.b_transposed = args.b_transposed;
    problem.epilogue = tki_lt_epilogue(then);
    problem.adds_c = then.residual.data || then.out.accumulate;
    for (int i = 0; i < TKI_LT_OPERANDS; i++) {
        const uintptr_t address = (uintptr_t)operands[i].data | TKI_ALIGNMENT;
        problem.operands[i].stride = operands[i].stride;
        problem.operands[i].type = operands[i].type;
        problem.operands[i].alignment = (int64_t)(address & -address); /* its lowest set bit */
    }
    return problem;
}

/* Rounds up to one of four sizes in each doubling, all of which FP8 can take. */
static int64_t tki_typical_size(int64_t size) {
    int64_t step = TKI_FP8_MULTIPLE;
    while (8 * step < size) step *= 2;
    return tki_round_up(size, step);
}

/* The choice for the typical problem of a product whose size varies, or NULL if it does not suit the real one, `lt`. */
static tki_lt_choice *tki_lt_choose_typical(tki_device *device, tki_matmul_args args, const tki_epilogue &then,
                                            const tki_view *real_operands, tki_lt_descriptors *lt) {
    tki_view operands[TKI_LT_OPERANDS];
    memcpy(operands, real_operands, sizeof operands);
    if (args.m_varies) args.m = tki_typical_size(args.m);
    if (args.k_varies) args.k = tki_typical_size(args.k);
    /* Where a size is the length of an operand's rows, the stride follows it. */
    if (args.k_varies && args.b_transposed) operands[TKI_LT_A].stride = args.k;
    if (args.k_varies && !args.a_transposed) operands[TKI_LT_B].stride = args.k;
    if (args.m_varies && args.a_transposed) operands[TKI_LT_B].stride = args.m;
    tki_lt_choice *choice = tki_lt_choose(device, tki_lt_problem_of(args, then, operands), operands);
    if (device->env->failed || !choice->found) return NULL;

    cublasLtMatmulHeuristicResult_t needs = {};
    const cublasStatus_t status = cublasLtMatmulAlgoCheck(
        tki_cuda_of(device)->cublas->handle, &lt->product, &lt->layouts[TKI_LT_A], &lt->layouts[TKI_LT_B],
        &lt->layouts[TKI_LT_C], &lt->layouts[TKI_LT_D], &choice->algorithm, &needs);
    return status == CUBLAS_STATUS_SUCCESS && needs.workspaceSize <= TKI_LT_WORKSPACE ? choice : NULL;
}

/* Runs the product that `lt` describes. Returns false, with no error, if cuBLASLt refuses the algorithm, as it may even
 * for one that its own heuristic chose. */
static bool tki_lt_run(tki_device *device, const tki_matmul_args &args, bool adds_c, const tki_view *operands,
                       tki_lt_descriptors *lt, const cublasLtMatmulAlgo_t &algorithm) {
    const tki_cuda *cuda = tki_cuda_of(device);
    const float alpha = tki_is_fp8(args.a.type) ? args.unscale : 1;
    const float beta = adds_c ? 1 : 0;
    const cublasStatus_t status =
        cublasLtMatmul(cuda->cublas->handle, &lt->product, &alpha, operands[TKI_LT_A].data, &lt->layouts[TKI_LT_A],
                       operands[TKI_LT_B].data, &lt->layouts[TKI_LT_B], &beta, operands[TKI_LT_C].data,
                       &lt->layouts[TKI_LT_C], operands[TKI_LT_D].data, &lt->layouts[TKI_LT_D], &algorithm,
                       cuda->cublas->workspace, TKI_LT_WORKSPACE, cuda->stream);
    return status != CUBLAS_STATUS_NOT_SUPPORTED && tki_lt_check(device, status, "cublasLtMatmul");
}

/* Runs the product with an epilogue that tki_lt_fuses accepts. Returns false, with no error, if cuBLASLt has no
 * algorithm for it. */
static bool tki_lt_multiply(tki_device *device, const tki_matmul_args &args, const tki_epilogue &then) {
    tki_view operands[TKI_LT_OPERANDS];
    operands[TKI_LT_A] = args.b;
    operands[TKI_LT_B] = args.a;
    operands[TKI_LT_C] = then.residual.data ? then.residual : then.out;
    operands[TKI_LT_D] = then.out;
    operands[TKI_LT_BIAS] = then.bias;
    operands[TKI_LT_AUX] = then.save_z;
    const tki_lt_problem problem = tki_lt_problem_of(args, then, operands);
    tki_lt_descriptors lt;
    tki_lt_describe(device, problem, operands, &lt);
    if (!tki_cuda_enter(device)) return false;
    if (args.m_varies || args.k_varies) {
        const tki_lt_choice *typical = tki_lt_choose_typical(device, args, then, operands, &lt);
        if (typical && tki_lt_run(device, args, problem.adds_c, operands, &lt, typical->algorithm)) return true;
        if (device->env->failed) return false;
    }
    tki_lt_choice *choice = tki_lt_choose(device, problem, operands);
    if (device->env->failed || !choice->found) return false;
    choice->found = tki_lt_run(device, args, problem.adds_c, operands, &lt, choice->algorithm);
    return choice->found;
}

/* Whether to ask cuBLASLt to fuse the whole epilogue. */
static bool tki_lt_fuses(const tki_matmul_args &args) {
    const tki_epilogue &then = args.then;
    if (tki_is_fp8(args.a.type)) {
        /* FP8 may have GELU only where z is not kept, so recomputation would change bits. It has no fp32 bias. */
        if (then.activation) return false;
        if (then.bias.data && then.bias.type == TK_F32) return false;
    }
    const tki_view others[] = {then.bias, then.residual, then.save_z};
    for (const tki_view &view : others)
        if (view.data && (view.type != then.out.type || (uintptr_t)view.data % TKI_PACK_ALIGNMENT)) return false;
    if (then.dropout.threshold || then.saved_z.data) return false;
    if (!then.activation) return !then.save_z.data;

    /* Its GELU is documented as the tanh form. In 16 bits, even the exact form would be within the rounding. */
    if (then.activation != TK_GELU_TANH || then.out.type == TK_F32) return false;
    /* It would add the residual before GELU, where ours comes after. */
    if (then.residual.data) return false;
    /* Keeping z takes rows of whole packs. We ask that even if z is not kept, so recomputation changes no bit. */
    return then.out.stride % TKI_PACK == 0 && then.save_z.stride % TKI_PACK == 0;
}

/* Applies the epilogue, and any norm, in one pass over a product that was stored without them. */
static void tki_finish_plain_product(tki_device *device, const tki_matmul_args *args) {
    if (args->norm) {
        tki_cuda_epilogue_and_norm(device, &args->then, args->norm);
        return;
    }
    tki_map_args map = {};
    map.rows = args->m;
    map.columns = args->n;
    map.x = args->then.out;
    map.scale = 1;
    map.then = args->then;
    tki_cuda_map(device, &map);
}

void tki_cuda_matmul(tki_device *device, const tki_matmul_args *args) {
    bool fused = false;
    if (tki_lt_fuses(*args)) fused = tki_lt_multiply(device, *args, args->then);
    if (fused) {
        if (args->norm) tki_cuda_norm(device, args->norm);
        return;
    }
    tki_epilogue plain = {};
    plain.out = args->then.out;
    if (!tki_lt_multiply(device, *args, plain))
        tki_fail_as(device->env, TK_ERROR_DEVICE,
                    "cuBLASLt has no algorithm for a product of [%lld, %lld] and [%lld, %lld]", (long long)args->m,
                    (long long)args->k, (long long)args->k, (long long)args->n);
    tki_finish_plain_product(device, args);
}

/* ======== cuda/passes ============================================================================================= */

/* The three passes of FlashAttention: y, dq, and dk with dv. Each is written once, for every engine.
 *
 * A *team* of four warps owns ROWS rows of one head, and keeps their output in registers. The rows of the other side
 * are *streamed* past it, STEP rows in each step. The y and dq passes own queries and stream keys and values. The dkv
 * pass owns keys and streams queries. Every sum has one owner, so there is no atomic. The price is that both backward
 * passes form the scores.
 *
 * An *engine* (tiles.cuh, warpgroups.cuh) supplies the two matrix products for one kind of hardware:
 *     tile         rows of one head that have been fetched, with zeros past the last
 *     has_dropout  whether there is dropout
 *     has_mask     whether there is a block mask
 *     read         a pack of a tile of own rows
 *     scores       starts s[own, streamed] = own[:, head] streamed[:, head]^T
 *     accumulate   starts out[own, columns] += s[own, streamed] streamed[:, columns]
 *     wait_for<N>  waits for a result, and for every product that was started but the latest N
 *
 * The engine's kernel fetches the tiles. It calls a pass's `begin` once, `step` for each streamed tile, and `end`. A
 * step may leave its last products running, and the pass's `wait` waits for them.
 *
 * A pass also has three constants. OWNS_QUERIES tells its side, and OWN_OPERANDS is the number of its tiles of own
 * rows. It reads the first KEPT_OPERANDS of those in every step, and the others only in `begin`. */

/* It is finite, so that the difference of two masked scores is not NaN. */
#define TKI_MASKED_SCORE (-1e30F)
#define TKI_METHOD __device__ __forceinline__

enum { TKI_TEAM_WARPS = 4, TKI_TEAM = TKI_TEAM_WARPS * TKI_WARP, TKI_STREAMED_OPERANDS = 2 };

/* ---- Fragments, and where they lie ---- */

/* A thread's part of a [64 STRIPS, COLUMNS] matrix, as tki_mma holds it. Each warp has STRIPS strips of 16 rows. A
 * thread holds two rows of each strip and two columns of every eight, so four neighbouring lanes share a row.
 * Throughout, r and c count the rows and columns that a thread holds, and row(r) and column(c) place them. */
template <int STRIPS, int COLUMNS> struct tki_fragment {
    enum { HELD_ROWS = 2 * STRIPS, HELD_COLUMNS = COLUMNS / 4 };
    float v[STRIPS][COLUMNS / 8][4];

    TKI_METHOD float &at(int r, int c) { return v[r / 2][c / 2][r % 2 * 2 + c % 2]; }
    TKI_DEVICE int warp_row() { return (int)(threadIdx.x % TKI_TEAM / TKI_WARP) * 16 * STRIPS; }
    TKI_DEVICE int row(int r) { return warp_row() + 8 * r + (int)(threadIdx.x % TKI_WARP / 4); }
    TKI_DEVICE int column(int c) { return c / 2 * 8 + (int)(threadIdx.x % 4) * 2 + c % 2; }

    /* Rounds columns 16 k to 16 k + 15 of a strip. The result is laid out as the left operand of a product. */
    TKI_METHOD void narrow(tk_type type, uint32_t a[4], int strip, int k) {
        TKI_EACH (i, 4) {
            const float *pair = &v[strip][2 * k + i / 2][i % 2 * 2];
            a[i] = tki_narrow_pair(type, pair[0], pair[1]);
        }
    }
};

/* Rows of one head, from some row on. */
struct tki_head_rows {
    tki_view view;
    int count, head_size;
};

/* The rows that a team owns, and the heads that it streams past them. */
struct tki_owned_rows {
    int sample;
    int head;                 /* a query head if the rows are queries, and else a KV head */
    int first;                /* the first row */
    int left;                 /* the first column, within the head */
    int first_head, end_head; /* the streamed heads, of which there are several if keys serve a group of heads */

    /* A regular call has the same of these everywhere, so a kernel that takes no other keeps them in no register. */
    int queries, keys;                 /* of the sample */
    int row;                           /* where a sequence starts. Its `sample` is then 0. */
    int dropout_sample, dropout_query; /* what a sequence adds to those coordinates */

    template <bool QUERIES> TKI_METHOD int count() const { return QUERIES ? queries : keys; }
};

TKI_DEVICE uint64_t tki_query_key(const tki_attention_args &args, const tki_owned_rows &at, int query) {
    return tki_dropout_query_key(&args.dropout, at.sample + at.dropout_sample, at.head, at.dropout_query + query);
}

/* Numbers the work of a pass, as [samples, own heads, per_head] items. */
struct tki_work_items {
    tki_divisor per_head;
    tki_divisor heads;
    tki_divisor group; /* the query heads of each KV head */
    int64_t count;

    /* An item's sample and heads, as in a regular call. The caller fills in its first row and column. */
    template <class Pass> TKI_METHOD tki_owned_rows head_of(const tki_attention_args &args, unsigned item) const {
        const int head = (int)tki_remainder(tki_quotient(item, per_head), heads);
        const int streamed = Pass::OWNS_QUERIES ? (int)tki_quotient(head, group) : head * (int)group.value;
        tki_owned_rows at = {};
        at.queries = (int)args.length;
        at.keys = (int)args.length;
        at.sample = (int)tki_quotient(tki_quotient(item, per_head), heads);
        at.head = head;
        at.first_head = streamed;
        at.end_head = streamed + (Pass::OWNS_QUERIES ? 1 : (int)group.value);
        return at;
    }
};

template <class Pass>
static tki_work_items tki_work_items_of(tki_device *device, const tki_attention_args &args, int64_t per_head) {
    const int64_t heads = Pass::OWNS_QUERIES ? args.heads : args.kv_heads;
    const int64_t count = args.samples * heads * per_head;
    tki_work_items items = {};
    if (count > 1 << 30) {
        tki_fail_as(device->env, TK_ERROR_UNSUPPORTED, "attention: %lld tiles are too many for one launch",
                    (long long)count);
        return items;
    }
    items.per_head = tki_divisor_of(per_head);
    items.heads = tki_divisor_of(heads);
    items.group = tki_divisor_of(args.heads / args.kv_heads);
    items.count = count;
    return items;
}

/* The queries' rows of a view, or else the keys', from `first` on. */
template <bool QUERIES>
TKI_DEVICE tki_head_rows tki_rows_from(const tki_attention_args &args, const tki_view &view, const tki_owned_rows &at,
                                       int head, int first) {
    const int64_t row = at.sample * args.length + at.row + first;
    return {tki_view_at(view, row, head * args.head_size), at.count<QUERIES>() - first, (int)args.head_size};
}

/* ---- Writing a team's output ---- */

/* Four neighbouring lanes each have one pair of elements of each of four packs. Two rounds of swaps transpose that, so
 * that the lane with number `lane` among them ends with the whole pack of that number. */
TKI_DEVICE void tki_transpose_pairs(tki_pack &x, int lane) {
    TKI_EACH (round, 2) {
        TKI_EACH (i, TKI_PACK) {
            const int bit = 1 << round;
            if (i & (2 * bit)) continue;
            float &low = x.v[i], &high = x.v[i | (2 * bit)];
            const float taken = __shfl_xor_sync(TKI_ALL_LANES, lane & bit ? low : high, bit);
            low = lane & bit ? taken : low;
            high = lane & bit ? high : taken;
        }
    }
}

/* Writes factor x a team's output to its rows of `view`, in whole packs, 16 x 16 elements a warp at a time. */
template <class Packs, bool OWNS_QUERIES, int STRIPS, int COLUMNS>
TKI_DEVICE void tki_store_tile(const tki_attention_args &args, const tki_view &view, const tki_owned_rows &at,
                               tki_fragment<STRIPS, COLUMNS> &out, float factor) {
    const tki_head_rows to = tki_rows_from<OWNS_QUERIES>(args, view, at, at.head, at.first);
    const int lane = (int)(threadIdx.x % 4);
    TKI_EACH (strip, STRIPS)
        TKI_EACH (k, COLUMNS / 16) {
            tki_pack x;
            TKI_EACH (i, TKI_PACK) x.v[i] = out.v[strip][2 * k + i / 2 % 2][i / 4 * 2 + i % 2] * factor;
            tki_transpose_pairs(x, lane);
            const int row = out.row(2 * strip + lane / 2);
            const int column = at.left + 16 * k + lane % 2 * TKI_PACK;
            if (row < to.count && column < to.head_size) tki_store_output<Packs>(to.view, row, column, to.head_size, x);
        }
}

/* A reduce-scatter between two lanes whose numbers differ in `bit`. The lower gets the sum of their `a`, and the higher
 * the sum of their `b`. */
TKI_DEVICE float tki_reduce_scatter_lanes(float a, float b, int bit) {
    return (threadIdx.x & bit ? b : a) + __shfl_xor_sync(TKI_ALL_LANES, threadIdx.x & bit ? a : b, bit);
}

/* If `view` is present, writes factor x the column sums of each warp's 16 rows. A bias takes them for its gradient. */
template <int STRIPS, int COLUMNS>
TKI_DEVICE void tki_store_column_sums(const tki_attention_args &args, const tki_view &view, const tki_owned_rows &at,
                                      tki_fragment<STRIPS, COLUMNS> &out, float factor) {
    static_assert(TKI_SUMMED_POSITIONS == 16 && STRIPS == 1, "a warp's rows make one sum");
    const int lane = (int)(threadIdx.x % TKI_WARP);
    const int rows = (int)args.length - at.first;
    if (COLUMNS > TKI_MAX_SUMMED_HEAD_SIZE || !view.data || out.warp_row() >= rows) return;
    float *to = (float *)view.data + tki_sums_row(&args, at.sample, at.first + out.warp_row()) * view.stride +
                at.head * args.head_size;
    TKI_EACH (k, COLUMNS / 16) {
        float x[4] = {};
        TKI_EACH (r, 2)
            TKI_EACH (c, 4) x[c] += out.row(r) < rows ? out.at(r, 4 * k + c) : 0;
        /* Lanes that are 4, 8 and 16 apart hold the same columns of other rows. */
        const float low = tki_reduce_scatter_lanes(x[0], x[1], 4);
        const float high = tki_reduce_scatter_lanes(x[2], x[3], 4);
        const float half = tki_reduce_scatter_lanes(low, high, 8);
        const float sum = half + __shfl_xor_sync(TKI_ALL_LANES, half, 16);
        const int column = at.left + 16 * k + out.column(lane / 4);
        if (lane < 16 && column < args.head_size) to[column] = sum * factor;
    }
}

/* ---- Masks: causal, sliding-window and block-sparse ---- */

/* The first (x) and the last (y) of the keys that a query sees, or of the queries that see a key, leaving the block
 * mask aside. The first may be negative. */
template <bool QUERY>
TKI_DEVICE int2 tki_visible_range(const tki_attention_args &args, const tki_owned_rows &at, int row) {
    const int last = at.count<!QUERY>() - 1;
    const int behind = (int)args.window - 1;
    if (QUERY) return make_int2(row - behind, args.causal ? min(row, last) : last);
    return make_int2(args.causal ? row : 0, min(row, last - behind) + behind);
}

/* The streamed rows that `rows` own rows need, leaving the block mask aside. The range begins on a whole step. */
template <class Pass>
TKI_DEVICE tki_range tki_streamed_range(const tki_attention_args &args, const tki_owned_rows &at, int rows) {
    enum { STEP = Pass::engine::STEP };
    const int begin = max(0, tki_visible_range<Pass::OWNS_QUERIES>(args, at, at.first).x) / STEP * STEP;
    const bool has_rows = at.first < at.count<Pass::OWNS_QUERIES>();
    const int end = has_rows ? tki_visible_range<Pass::OWNS_QUERIES>(args, at, at.first + rows - 1).y + 1 : 0;
    return {begin, end};
}

/* The first unbroken run of `steps` that the block mask leaves in a streamed head. It is empty if none is left. */
template <class Pass>
TKI_DEVICE tki_range tki_next_steps(const tki_attention_args &args, const tki_owned_rows &at, int rows, int head,
                                    tki_range steps) {
    if (!Pass::engine::has_mask(args)) return steps;
    const tki_mask_side *mask = Pass::OWNS_QUERIES ? &args.mask.by_query : &args.mask.by_key;
    const int query_head = Pass::OWNS_QUERIES ? at.head : head;
    steps = tki_next_allowed(mask, query_head, {at.first, min(at.first + rows, at.count<Pass::OWNS_QUERIES>())}, steps);
    if (steps.begin < steps.end) steps.begin &= -Pass::engine::STEP; /* down to a whole step */
    return steps;
}

/* What the backward passes need to know of a query. The dq pass leaves it in the workspace for the dkv pass. */
struct __align__(16) tki_query_stats {
    float shift; /* -log2 of its softmax's denominator */
    float dy_y;  /* dy . y, which the FlashAttention paper calls D */
    uint64_t dropout_key;
};

/* The index of a query's log_sum, and of its tki_query_stats. */
TKI_DEVICE int64_t tki_query_index(const tki_attention_args &args, const tki_owned_rows &at, int head, int query) {
    return at.row * args.heads + (at.sample * args.heads + head) * at.queries + query;
}

/* A step's streamed rows: keys and values, or else queries, their dy and their tki_query_stats. */
template <class Engine> struct tki_streamed {
    int head, first;
    typename Engine::tile tiles[2];
    const tki_query_stats *queries;
};

/* Bit c is set if a thread's column(c) is less than column(0) + count. */
TKI_DEVICE uint32_t tki_held_below(int count) {
    const int held = count / 8 * 2 + min(count % 8, 2);
    if (count <= 0) return 0;
    return held >= 32 ? ~0U : (1U << held) - 1;
}

/* Takes a bit for each of a thread's columns, and clears those that the block mask hides from the row `own`. The
 * columns lie among the streamed rows from `first`, which is column(0), to `last`. */
TKI_DEVICE uint32_t tki_held_unmasked(const tki_mask_side &mask, int head, int own, int first, int last,
                                      uint32_t held) {
    const uint32_t *row = tki_mask_row(&mask, head, own);
    const int block = (int)mask.block.value;
    uint32_t index = tki_quotient(mask.first_other + first, mask.block);
#pragma unroll 1
    for (int start = (int)(index * block - mask.first_other) - first; start <= last - first; start += block, index++) {
        const bool visible = (row[index / 32] >> (index % 32)) & 1;
        if (!visible) held &= tki_held_below(start) | ~tki_held_below(start + block);
    }
    return held;
}

/* Sets the hidden elements of s[own, streamed] to `masked`. Most steps lie wholly below the diagonal and within the
 * window, which the first and last own rows show, and those return at once. */
template <class Engine, bool OWNS_QUERIES>
TKI_DEVICE void tki_apply_masks(const tki_attention_args &args, typename Engine::scores_type &s,
                                const tki_owned_rows &at, const tki_streamed<Engine> &rows, float masked) {
    const tki_mask_side &blocks = OWNS_QUERIES ? args.mask.by_query : args.mask.by_key;
    const int own = at.first, streamed = rows.first;
    const int last_own = at.count<OWNS_QUERIES>() - 1, last = at.count<!OWNS_QUERIES>() - 1;
    const bool all_seen = !Engine::has_mask(args) &&
                          tki_visible_range<OWNS_QUERIES>(args, at, own + Engine::ROWS - 1).x <= streamed &&
                          tki_visible_range<OWNS_QUERIES>(args, at, own).y >= streamed + Engine::STEP - 1;
    if (__builtin_expect(all_seen, 1)) return;
    TKI_EACH (r, s.HELD_ROWS) {
        const int2 reach = tki_visible_range<OWNS_QUERIES>(args, at, own + s.row(r));
        const int first_held = streamed + s.column(0);
        uint32_t seen = tki_held_below(reach.y + 1 - first_held) & ~tki_held_below(reach.x - first_held);
        if (Engine::has_mask(args))
            seen = tki_held_unmasked(blocks, OWNS_QUERIES ? at.head : rows.head, min(own + s.row(r), last_own),
                                     min(first_held, last), min(streamed + Engine::STEP - 1, last), seen);
        TKI_EACH (c, s.HELD_COLUMNS) s.at(r, c) = seen & (1U << c) ? s.at(r, c) : masked;
    }
}

/* ---- The passes ---- */

enum { TKI_MAX_PASS_OPERANDS = 5 };

/* A pass's operands: its own ones, and then the two that are streamed. */
struct tki_pass_operands {
    tki_view views[TKI_MAX_PASS_OPERANDS];
};

/* y[queries, head] = dropout(softmax(scale q k^T)) v, by the online softmax: whenever a row's maximum rises, its sum
 * and its y so far shrink to match. Keeps the log of each query's denominator for the backward passes. */
template <class Engine> struct tki_y_pass {
    typedef Engine engine;
    enum { OWNS_QUERIES = true, OWN_OPERANDS = 1, KEPT_OPERANDS = 1, HELD_ROWS = Engine::output_type::HELD_ROWS };
    static __host__ __device__ tki_pass_operands operands(const tki_attention_args &a) { return {{a.q, a.k, a.v}}; }

    typename Engine::tile q;
    typename Engine::output_type y;
    float row_max[HELD_ROWS]; /* of the scores so far, before `scale` */
    float row_sum[HELD_ROWS]; /* each of a row's four threads sums its own columns */
    uint64_t dropout_keys[HELD_ROWS];

    TKI_METHOD void begin(const tki_attention_args &args, const tki_owned_rows &at, const typename Engine::tile *own) {
        q = own[0];
        y = {};
        TKI_EACH (r, HELD_ROWS) {
            row_max[r] = TKI_MASKED_SCORE / 2; /* far above a masked score, whose weight is then 0 */
            row_sum[r] = 0;
            dropout_keys[r] = Engine::has_dropout(args) ? tki_query_key(args, at, at.first + y.row(r)) : 0;
        }
    }

    TKI_METHOD void step(const tki_attention_args &args, const tki_owned_rows &at, const tki_streamed<Engine> &keys) {
        const float scale = args.scale * TKI_LOG2_E;
        typename Engine::scores_type p;
        Engine::scores(p, q, keys.tiles[0]);
        Engine::template wait_for<0>(p);
        tki_apply_masks<Engine, true>(args, p, at, keys, TKI_MASKED_SCORE);
        TKI_EACH (r, HELD_ROWS) {
            float largest = row_max[r];
            TKI_EACH (c, p.HELD_COLUMNS) largest = fmaxf(largest, p.at(r, c));
            largest = tki_reduce_lanes<4>(largest, tki_larger());
            const float shrink = tki_exp2((row_max[r] - largest) * scale);
            const float shift = -largest * scale;
            row_max[r] = largest;
            row_sum[r] *= shrink;
            TKI_EACH (c, y.HELD_COLUMNS) y.at(r, c) *= shrink;
            TKI_EACH (c, p.HELD_COLUMNS) {
                p.at(r, c) = tki_exp2(fmaf(p.at(r, c), scale, shift));
                row_sum[r] += p.at(r, c);
            }
        }
        if (Engine::has_dropout(args))
            TKI_EACH (r, HELD_ROWS)
                TKI_EACH (c, p.HELD_COLUMNS)
                    p.at(r, c) *= tki_dropout_factor(args.dropout, dropout_keys[r], keys.first + p.column(c));
        Engine::accumulate(y, p, keys.tiles[1], at.left);
    }

    TKI_METHOD void wait() { Engine::template wait_for<0>(y); }

    TKI_METHOD void end(const tki_attention_args &args, const tki_owned_rows &at) {
        TKI_EACH (r, HELD_ROWS) {
            const int query = at.first + y.row(r);
            const float sum = tki_reduce_lanes<4>(row_sum[r], tki_plus());
            const bool sees_no_key = Engine::has_mask(args) && sum == 0;
            const float inverse = sees_no_key ? 0 : __fdividef(1, sum);
            TKI_EACH (c, y.HELD_COLUMNS) y.at(r, c) *= inverse;
            if (query < at.queries && at.left + y.column(0) == 0)
                args.log_sums[tki_query_index(args, at, at.head, query)] =
                    sees_no_key ? TKI_LOG_OF_NOTHING : row_max[r] * args.scale + logf(sum);
        }
        tki_store_tile<typename Engine::packs, OWNS_QUERIES>(args, args.y, at, y, 1);
    }
};

/* What both backward passes do first in a step. Over [own, streamed] rows, it forms
 *     p = dropout(softmax(scale q k^T))    and    ds = softmax (dropout(dy v^T) - dy . y).
 * The exponentials run while dy v^T does. query(r, c) is the tki_query_stats of an element. */
template <class Engine, bool OWNS_QUERIES, class Query>
TKI_DEVICE void tki_softmax_backward(const tki_attention_args &args, const tki_owned_rows &at,
                                     const typename Engine::tile (&own)[2], const tki_streamed<Engine> &streamed,
                                     typename Engine::scores_type &p, typename Engine::scores_type &ds, Query query) {
    Engine::scores(p, own[0], streamed.tiles[0]);
    Engine::scores(ds, own[1], streamed.tiles[1]);
    Engine::template wait_for<1>(p);
    TKI_EACH (c, p.HELD_COLUMNS)
        TKI_EACH (r, p.HELD_ROWS) p.at(r, c) = tki_exp2(fmaf(p.at(r, c), args.scale * TKI_LOG2_E, query(r, c).shift));
    tki_apply_masks<Engine, OWNS_QUERIES>(args, p, at, streamed, 0);
    Engine::template wait_for<0>(ds);
    if (Engine::has_dropout(args)) {
        TKI_EACH (c, p.HELD_COLUMNS)
            TKI_EACH (r, p.HELD_ROWS) {
                const int key = OWNS_QUERIES ? streamed.first + p.column(c) : at.first + p.row(r);
                const float weight = p.at(r, c);
                p.at(r, c) *= tki_dropout_factor(args.dropout, query(r, c).dropout_key, key);
                ds.at(r, c) = p.at(r, c) * ds.at(r, c) - weight * query(r, c).dy_y;
            }
    } else {
        TKI_EACH (c, p.HELD_COLUMNS)
            TKI_EACH (r, p.HELD_ROWS) ds.at(r, c) = p.at(r, c) * (ds.at(r, c) - query(r, c).dy_y);
    }
}

/* dq[queries, head] = scale ds k. It also computes each tki_query_stats, and so has to run before the dkv pass. */
template <class Engine> struct tki_dq_pass {
    typedef Engine engine;
    enum { OWNS_QUERIES = true, OWN_OPERANDS = 3, KEPT_OPERANDS = 2, HELD_ROWS = Engine::output_type::HELD_ROWS };
    static __host__ __device__ tki_pass_operands operands(const tki_attention_args &a) {
        return {{a.q, a.dy, a.y, a.k, a.v}};
    }

    typename Engine::tile q_and_dy[2];
    typename Engine::output_type dq;
    tki_query_stats queries[HELD_ROWS];

    TKI_METHOD void begin(const tki_attention_args &args, const tki_owned_rows &at, const typename Engine::tile *own) {
        TKI_EACH (r, HELD_ROWS) {
            const int query = min(at.first + dq.row(r), at.queries - 1);
            queries[r].shift = -TKI_LOG2_E * args.log_sums[tki_query_index(args, at, at.head, query)];
            queries[r].dy_y = 0;
            queries[r].dropout_key = Engine::has_dropout(args) ? tki_query_key(args, at, query) : 0;
        }
        for (int c = (int)(threadIdx.x % 4) * TKI_PACK; c < args.head_size; c += 4 * TKI_PACK)
            TKI_EACH (r, HELD_ROWS) {
                const tki_pack dy = Engine::read(own[1], dq.row(r), c);
                const tki_pack y = Engine::read(own[2], dq.row(r), c);
                TKI_EACH (i, TKI_PACK) queries[r].dy_y += dy.v[i] * y.v[i];
            }
        TKI_EACH (r, HELD_ROWS) queries[r].dy_y = tki_reduce_lanes<4>(queries[r].dy_y, tki_plus());
        q_and_dy[0] = own[0];
        q_and_dy[1] = own[1];
        dq = {};
    }

    TKI_METHOD void step(const tki_attention_args &args, const tki_owned_rows &at, const tki_streamed<Engine> &keys) {
        typename Engine::scores_type p, ds;
        tki_softmax_backward<Engine, true>(args, at, q_and_dy, keys, p, ds,
                                           [&](int r, int) -> const tki_query_stats & { return queries[r]; });
        Engine::accumulate(dq, ds, keys.tiles[0], at.left);
    }

    TKI_METHOD void wait() { Engine::template wait_for<0>(dq); }

    TKI_METHOD void end(const tki_attention_args &args, const tki_owned_rows &at) {
        TKI_EACH (r, HELD_ROWS)
            if (at.first + dq.row(r) < at.queries && at.left + dq.column(0) == 0)
                ((tki_query_stats *)args.workspace)[tki_query_index(args, at, at.head, at.first + dq.row(r))] =
                    queries[r];
        tki_store_tile<typename Engine::packs, OWNS_QUERIES>(args, args.dq, at, dq, args.scale);
        tki_store_column_sums(args, args.dq_sums, at, dq, args.scale);
    }
};

/* dv[keys, head] = p^T dy and dk[keys, head] = scale ds^T q, summed over the queries of every head that uses this KV
 * head. Its own rows are keys, so the fragments p and ds are already transposed. */
template <class Engine> struct tki_dkv_pass {
    typedef Engine engine;
    enum { OWNS_QUERIES = false, OWN_OPERANDS = 2, KEPT_OPERANDS = 2 };
    static __host__ __device__ tki_pass_operands operands(const tki_attention_args &a) {
        return {{a.k, a.v, a.q, a.dy}};
    }

    typename Engine::tile k_and_v[2];
    typename Engine::output_type dk, dv;

    TKI_METHOD void begin(const tki_attention_args &, const tki_owned_rows &, const typename Engine::tile *own) {
        k_and_v[0] = own[0];
        k_and_v[1] = own[1];
        dv = {};
        dk = {};
    }

    TKI_METHOD void step(const tki_attention_args &args, const tki_owned_rows &at, const tki_streamed<Engine> &rows) {
        typename Engine::scores_type p, ds;
        tki_softmax_backward<Engine, false>(args, at, k_and_v, rows, p, ds, [&](int, int c) -> const tki_query_stats & {
            return rows.queries[p.column(c)];
        });
        Engine::accumulate(dv, p, rows.tiles[1], at.left);
        Engine::accumulate(dk, ds, rows.tiles[0], at.left);
    }

    TKI_METHOD void wait() {
        Engine::template wait_for<0>(dv);
        Engine::template wait_for<0>(dk);
    }

    TKI_METHOD void end(const tki_attention_args &args, const tki_owned_rows &at) {
        tki_store_tile<typename Engine::packs, OWNS_QUERIES>(args, args.dk, at, dk, args.scale);
        tki_store_tile<typename Engine::packs, OWNS_QUERIES>(args, args.dv, at, dv, 1);
        tki_store_column_sums(args, args.dk_sums, at, dk, args.scale);
        tki_store_column_sums(args, args.dv_sums, at, dv, 1);
    }
};

/* ======== cuda/tiles ============================================================================================== */

/* Two engines of attention (see passes.cuh) that run on any GPU, and the kernel that they share. tki_tensor_cores uses
 * mma.sync on 16-bit operands, as FlashAttention-2 does. tki_plain_tiles uses fp32 arithmetic, and takes everything
 * else.
 *
 * A block owns one tile, and is usually one team. Where the output would not fit in one team's registers, the block has
 * two teams that share its tiles. Each forms all of the scores, and keeps half of the output's columns.
 *
 * The streamed tiles are double-buffered: the block copies the next step's while it multiplies this step's. Its dynamic
 * shared memory holds the own tiles, and then two stages of streamed ones. */

enum {
    TKI_TILE_STAGES = 2,
    TKI_LEAST_SHARED_BYTES = 99 << 10 /* a block's limit on sm_86, 89 and 120. The other GPUs allow more. */
};

struct tki_tiles_job {
    tki_attention_args args;
    tki_work_items items; /* one for each block. A head has [tiles of rows, parts] of them. */
    tki_divisor parts;    /* the blocks among which a head's columns are split */
};

/* Where a pass's tiles lie in dynamic shared memory, in bytes. If they do not all fit side by side, the stages overlay
 * the own tiles that only `begin` reads. */
template <class Pass> struct tki_tiles_layout {
    enum {
        OWN_TILE = Pass::engine::ROWS * Pass::engine::ROW_BYTES,
        STREAMED_TILE = Pass::engine::STEP * Pass::engine::ROW_BYTES,
        ALL_OWN = Pass::OWN_OPERANDS * OWN_TILE,
        ALL_STAGES = TKI_TILE_STAGES * TKI_STREAMED_OPERANDS * STREAMED_TILE,
        STATS = TKI_TILE_STAGES * Pass::engine::STEP * (int)sizeof(tki_query_stats), /* in static shared memory */
        OVERLAID = ALL_OWN + ALL_STAGES + STATS > TKI_LEAST_SHARED_BYTES,
        FIRST_STAGE = OVERLAID ? Pass::KEPT_OPERANDS * OWN_TILE : ALL_OWN,
        TOTAL = FIRST_STAGE + ALL_STAGES
    };
    static_assert(ALL_OWN <= TOTAL, "the stages must cover the tiles that they overlay");
    static_assert(TOTAL + STATS <= TKI_LEAST_SHARED_BYTES, "the tiles must fit on every GPU");
};

template <class Pass> static __global__ void tki_tiles_kernel(const __grid_constant__ tki_tiles_job job);

/* What the two engines share. Their products have ended when they return, so there is nothing to wait for. */
template <int STRIPS, int STEP_, int COLUMNS_, int TEAMS_ = 1> struct tki_block_engine {
    enum { ROWS = 64 * STRIPS, STEP = STEP_, COLUMNS = COLUMNS_ }; /* COLUMNS is of one team's output */
    enum { TEAMS = TEAMS_, THREADS = TEAMS * TKI_TEAM };           /* of a block */
    typedef tki_fragment<STRIPS, STEP> scores_type;
    typedef tki_fragment<STRIPS, COLUMNS> output_type;

    TKI_DEVICE bool has_dropout(const tki_attention_args &args) { return args.dropout.threshold; }
    TKI_DEVICE bool has_mask(const tki_attention_args &args) { return args.mask.by_query.bits; }
    template <int PENDING, class Fragment> TKI_DEVICE void wait_for(Fragment &) {}

    template <class Pass> static void launch(tki_device *device, const tki_attention_args &args) {
        const int64_t parts = tki_ceil_div(args.head_size, TEAMS * COLUMNS);
        const int64_t tiles = tki_ceil_div(Pass::OWNS_QUERIES ? args.length : tki_key_count(&args), ROWS);
        const tki_tiles_job job = {args, tki_work_items_of<Pass>(device, args, tiles * parts), tki_divisor_of(parts)};
        const tki_grid grid = {"attention", job.items.count, dim3(THREADS), tki_tiles_layout<Pass>::TOTAL};
        tki_launch(device, tki_tiles_kernel<Pass>, grid, job);
    }
};

/* For whole, aligned packs of a 16-bit type, and heads of exactly HEAD columns. A tile is in shared memory. */
template <tk_type TYPE, int HEAD, int STRIPS, int STEP, int TEAMS = 1>
struct tki_tensor_cores : tki_block_engine<STRIPS, STEP, HEAD / TEAMS, TEAMS> {
    /* The eight rows of an ldmatrix are an odd number of 16 bytes apart, so that they lie in different banks. That
     * takes 16 bytes of padding after each row. The widest heads have no room for so much, so their rows are PAIRED: in
     * every 16 rows, row i + 8 directly follows row i, and the padding follows the pair. Either way, 16 rows take
     * 16 PITCH elements. */
    enum { PAIRED = HEAD > 128, PITCH = PAIRED ? HEAD + 4 : HEAD + 8, ROW_BYTES = 2 * PITCH };
    typedef tki_block_engine<STRIPS, STEP, HEAD / TEAMS, TEAMS> base;
    typedef tki_whole_packs<TYPE> packs;
    typedef const uint16_t *tile;

    /* The index in a tile of a row's first element. */
    TKI_DEVICE int start_of(int row) {
        if (!PAIRED) return row * PITCH;
        const int pair = row / 16 * 8 + row % 8;
        return pair * 2 * PITCH + row / 8 % 2 * HEAD;
    }

    /* Starts to copy COUNT rows, a pack a thread in each round. Rows past the last become zeros. */
    template <int COUNT> TKI_DEVICE tile fetch(char *storage, const tki_head_rows &rows) {
        enum { ROW_THREADS = HEAD / TKI_PACK, THREADS = base::THREADS, ROWS_AT_ONCE = THREADS / ROW_THREADS };
        static_assert(THREADS % ROW_THREADS || COUNT % ROWS_AT_ONCE == 0, "a round would pass the last row");
        const int first = (int)(threadIdx.x / ROW_THREADS);
        const int column = (int)(threadIdx.x % ROW_THREADS) * TKI_PACK;
        const uint16_t *start = (const uint16_t *)rows.view.data;
        const uint16_t *from = start + first * rows.view.stride + column;
        TKI_EACH (round, (COUNT + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE) {
            const int row = first + round * ROWS_AT_ONCE;
            if (THREADS % ROW_THREADS == 0 || (first < ROWS_AT_ONCE && row < COUNT))
                tki_copy_async((uint16_t *)storage + start_of(row) + column, row < rows.count ? from : start,
                               row < rows.count);
            from += ROWS_AT_ONCE * rows.view.stride;
        }
        return (tile)storage;
    }

    TKI_DEVICE tki_pack read(tile own, int row, int column) {
        return packs::widen(*(const uint4 *)(own + start_of(row) + column));
    }

    /* d[16, 16] += a[16, 16] b[16, 16], as two products of 8 columns. */
    TKI_DEVICE void multiply(float (*d)[4], const uint32_t a[4], const uint32_t b[4]) {
        TKI_EACH (half, 2) {
            if (TYPE == TK_BF16) {
                tki_mma_bf16(d[half], a, b[2 * half], b[2 * half + 1]);
            } else {
                tki_mma_f16(d[half], a, b[2 * half], b[2 * half + 1]);
            }
        }
    }

    TKI_DEVICE void scores(tki_fragment<STRIPS, STEP> &s, tile own, tile streamed) {
        const int lane = (int)threadIdx.x % TKI_WARP;
        /* Each lane points ldmatrix at one row of one 8 x 8 quarter of a 16 x 16 operand. */
        own += start_of(s.warp_row() + lane % 16) + lane / 16 * 8;
        streamed += start_of(lane / 16 * 8 + lane % 8) + lane / 8 % 2 * 8;
        s = {};
        TKI_EACH (k, HEAD / 16) {
            uint32_t a[STRIPS][4], b[4];
            TKI_EACH (strip, STRIPS) tki_ldmatrix(a[strip], own + 16 * (strip * PITCH + k));
            TKI_EACH (n, STEP / 16) {
                tki_ldmatrix(b, streamed + 16 * (n * PITCH + k));
                TKI_EACH (strip, STRIPS) multiply(&s.v[strip][2 * n], a[strip], b);
            }
        }
    }

    TKI_DEVICE void accumulate(typename base::output_type &out, tki_fragment<STRIPS, STEP> &s, tile streamed,
                               int left) {
        const int lane = (int)threadIdx.x % TKI_WARP;
        streamed += start_of(lane % 16) + lane / 16 * 8;
        if (TEAMS > 1) streamed += left; /* A lone team has the whole head. */
        TKI_EACH (k, STEP / 16) {
            uint32_t a[STRIPS][4], b[4];
            TKI_EACH (strip, STRIPS) s.narrow(TYPE, a[strip], strip, k);
            TKI_EACH (n, base::COLUMNS / 16) {
                tki_ldmatrix_transposed(b, streamed + 16 * (k * PITCH + n));
                TKI_EACH (strip, STRIPS) multiply(&out.v[strip][2 * n], a[strip], b);
            }
        }
    }
};

/* For any type, head size and alignment. Each product stages slices of its operands in shared memory as floats, and a
 * block computes COLUMNS of a head's output. */
struct tki_plain_tiles : tki_block_engine<1, 32, 64> {
    enum { SLICE = 32, ROW_BYTES = 0 }; /* a tile stays in global memory */
    typedef tki_any_packs packs;
    typedef tki_head_rows tile;
    /* The operands of a product. The extra column puts neighbouring rows in different banks. */
    struct work {
        float left[ROWS][SLICE + 1];
        float right[STEP][COLUMNS + 1];
    };

    TKI_DEVICE work &shared() {
        __shared__ work slices;
        return slices;
    }

    template <int COUNT> TKI_DEVICE tile fetch(char *, const tki_head_rows &rows) { return rows; }

    TKI_DEVICE tki_pack read(const tile &rows, int row, int column) {
        return row < rows.count && column < rows.head_size ? tki_load_pack(rows.view, row, column, rows.head_size)
                                                           : tki_pack();
    }

    /* Copies `width` columns of a tile, from column `left` on, to shared memory. */
    template <int COUNT, int PITCH>
    TKI_DEVICE void stage(float (&to)[COUNT][PITCH], const tile &rows, int left, int width) {
        for (int piece = (int)threadIdx.x; piece < COUNT * width / TKI_PACK; piece += TKI_TEAM) {
            const int row = piece / (width / TKI_PACK);
            const int column = piece % (width / TKI_PACK) * TKI_PACK;
            const tki_pack x = read(rows, row, left + column);
            TKI_EACH (i, TKI_PACK) to[row][column + i] = x.v[i];
        }
    }

    /* Adds one outer product to a thread's sums. `left` points to the factor of its first row. `right` points to that
     * of its first column, and the factors of neighbouring columns are `step` floats apart. */
    template <int COUNT>
    TKI_DEVICE void add_product(tki_fragment<1, COUNT> &sums, const float *left, const float *right, int step) {
        const float upper = left[0], lower = left[8 * (SLICE + 1)];
        TKI_EACH (i, COUNT / 8) {
            const float even = right[8 * i * step], odd = right[(8 * i + 1) * step];
            float(&to)[4] = sums.v[0][i];
            to[0] += upper * even;
            to[1] += upper * odd;
            to[2] += lower * even;
            to[3] += lower * odd;
        }
    }

    TKI_DEVICE void scores(scores_type &s, const tile &own, const tile &streamed) {
        work &w = shared();
        scores_type sums = {};
        for (int left = 0; left < own.head_size; left += SLICE) {
            __syncthreads();
            stage(w.left, own, left, SLICE);
            stage(w.right, streamed, left, SLICE);
            __syncthreads();
            for (int k = 0; k < SLICE && left + k < own.head_size; k++)
                add_product(sums, &w.left[s.row(0)][k], &w.right[s.column(0)][k], COLUMNS + 1);
        }
        s = sums;
    }

    TKI_DEVICE void accumulate(output_type &out, scores_type &s, const tile &streamed, int left) {
        work &w = shared();
        __syncthreads();
        TKI_EACH (r, s.HELD_ROWS)
            TKI_EACH (c, s.HELD_COLUMNS) w.left[s.row(r)][s.column(c)] = s.at(r, c);
        stage(w.right, streamed, left, COLUMNS);
        __syncthreads();
        output_type sums = out;
        for (int k = 0; k < STEP && k < streamed.count; k++)
            add_product(sums, &w.left[out.row(0)][k], &w.right[k][out.column(0)], 1);
        out = sums;
    }
};

/* This block's tile, and this team's columns of it. Under a causal mask the last queries and the first keys have the
 * most work, so they go first. */
template <class Pass> TKI_DEVICE tki_owned_rows tki_owned_rows_of(const tki_tiles_job &job) {
    typedef typename Pass::engine Engine;
    const unsigned rising = tki_remainder(blockIdx.x, job.items.per_head);
    const unsigned item = Pass::OWNS_QUERIES ? job.items.per_head.value - 1 - rising : rising;
    tki_owned_rows at = job.items.head_of<Pass>(job.args, blockIdx.x);
    if (job.args.sequences) {
        const tki_sequence sequence = job.args.sequences[at.sample];
        at.sample = 0;
        at.row = sequence.row;
        at.queries = sequence.length;
        at.dropout_sample = sequence.sample;
        at.dropout_query = sequence.index;
    }
    at.keys = at.queries + (int)job.args.extra_keys;
    at.first = (int)tki_quotient(item, job.parts) * Engine::ROWS;
    at.left = (int)tki_remainder(item, job.parts) * Engine::TEAMS * Engine::COLUMNS;
    if (Engine::TEAMS > 1) at.left += (int)(threadIdx.x / TKI_TEAM) * Engine::COLUMNS;
    return at;
}

/* Runs a pass over one tile.
 * Asking for two teams on a multiprocessor leaves a thread all 255 registers, so the compiler spills none. */
template <class Pass>
static __global__ void __launch_bounds__(Pass::engine::THREADS, 2 / Pass::engine::TEAMS)
    tki_tiles_kernel(const __grid_constant__ tki_tiles_job job) {
    typedef typename Pass::engine Engine;
    typedef tki_tiles_layout<Pass> Layout;
    const tki_attention_args &args = job.args;
    TKI_DYNAMIC_SHARED(memory);
    __shared__ tki_query_stats queries[TKI_TILE_STAGES][Pass::OWNS_QUERIES ? 1 : Engine::STEP];
    const tki_pass_operands operands = Pass::operands(args);
    const tki_owned_rows at = tki_owned_rows_of<Pass>(job);
    if (at.first >= at.count<Pass::OWNS_QUERIES>()) return; /* The grid has the longest sequence's tiles for each. */
    const tki_range range = tki_streamed_range<Pass>(args, at, Engine::ROWS);

    /* Starts to copy one step's rows into a stage. */
    const auto fetch = [&](int stage, int head, int first) {
        tki_streamed<Engine> rows = {head, first, {}, queries[stage]};
        TKI_EACH (i, TKI_STREAMED_OPERANDS) {
            char *to = memory + Layout::FIRST_STAGE + (TKI_STREAMED_OPERANDS * stage + i) * Layout::STREAMED_TILE;
            rows.tiles[i] = Engine::template fetch<Engine::STEP>(
                to, tki_rows_from<!Pass::OWNS_QUERIES>(args, operands.views[Pass::OWN_OPERANDS + i], at, head, first));
        }
        const int query = first + (int)threadIdx.x;
        if (!Pass::OWNS_QUERIES && threadIdx.x < Engine::STEP) {
            const bool exists = query < at.queries;
            const int64_t index = tki_query_index(args, at, head, exists ? query : 0);
            tki_copy_async(&queries[stage][threadIdx.x], (tki_query_stats *)args.workspace + index, exists);
        }
        return rows;
    };

    typename Engine::tile own[Pass::OWN_OPERANDS];
    TKI_EACH (i, Pass::OWN_OPERANDS)
        own[i] = Engine::template fetch<Engine::ROWS>(
            memory + i * Layout::OWN_TILE,
            tki_rows_from<Pass::OWNS_QUERIES>(args, operands.views[i], at, at.head, at.first));

    /* Finds the next step, and fetches it as `next`. `steps` is what is left of a run of steps in `head`. Once there
     * are no more, `head` is at.end_head. */
    int head = at.first_head;
    tki_range steps = {range.begin, range.begin};
    tki_streamed<Engine> next = {};
    const auto fetch_next = [&](int stage) {
        while (steps.begin >= steps.end && head < at.end_head) {
            if (steps.begin >= range.end) {
                head++;
                steps.begin = range.begin;
            }
            if (head < at.end_head)
                steps = tki_next_steps<Pass>(args, at, Engine::ROWS, head, {steps.begin, range.end});
        }
        if (head < at.end_head) next = fetch(stage, head, steps.begin);
        steps.begin += Engine::STEP;
    };

    /* The first step's rows arrive together with the own rows, unless they have to wait for the room. */
    if (!Layout::OVERLAID) fetch_next(0);
    tki_copy_wait();
    __syncthreads();
    Pass pass;
    pass.begin(args, at, own);
    if (Layout::OVERLAID) {
        __syncthreads();
        fetch_next(0);
        tki_copy_wait();
        __syncthreads();
    }
    for (int stage = 1; head < at.end_head; stage ^= 1) {
        const tki_streamed<Engine> now = next;
        fetch_next(stage);
        pass.step(args, at, now);
        tki_copy_wait();
        __syncthreads();
    }
    pass.end(args, at);
}

/* ======== cuda/warpgroups ========================================================================================= */

/* Hopper's engine of attention (see passes.cuh), and its kernel, which is warp-specialized as in FlashAttention-3.
 *
 * The kernel is persistent: a block stays on its multiprocessor and works through its share of the tiles. It has three
 * warpgroups. The first is the producer, which only starts TMA copies, as far ahead as shared memory allows. The other
 * two are the consumers, or teams. They own 64 rows of a tile each and share the streamed rows. They run freely, so
 * that one can have the tensor cores while the other is in its softmax.
 *
 * The producer and the consumers meet only at the barriers of tki_ring_barriers. They walk the same tiles and steps in
 * the same order, by tki_each_tile and tki_each_run, so no message has to say what a slot holds. */

/* A tile in shared memory is made of panels of 64 columns, in TMA's 128-byte swizzle. */
enum { TKI_PANEL = 64, TKI_PANEL_ROW_BYTES = 128, TKI_PANEL_ALIGNMENT = 1024 };

enum {
    TKI_TEAMS = 2,
    TKI_HOPPER_SHARED_BYTES = 227 << 10, /* a block's limit */
    TKI_HOPPER_TILE_BYTES = 225 << 10,   /* the bytes of shared memory for tiles */
    TKI_DOUBLED_OWN_BYTES = 72 << 10,    /* the teams' own tiles are double-buffered if one set takes at most this */
    TKI_MAX_STEP_SLOTS = 8,
    TKI_PRODUCER_REGISTERS = 40, /* of a thread. The three warpgroups together nearly fill the 65536. */
    TKI_CONSUMER_REGISTERS = 232
};

TKI_DEVICE void tki_arrive_as_warp(uint64_t *barrier) {
    __syncwarp();
    if (threadIdx.x % TKI_WARP == 0) tki_barrier_arrive(barrier);
}

/* A place in a ring of slots. The producer and each consumer keep their own. */
struct tki_ring_cursor {
    int slot;
    int parity; /* flips with each trip round the ring */
};

/* The barriers of a ring of slots in shared memory, which one thread fills and some warps read, in order. */
template <int SLOTS> struct tki_ring_barriers {
    uint64_t filled[SLOTS]; /* a phase ends when the slot's copies have arrived */
    uint64_t used[SLOTS];   /* a phase ends when every reading warp has released the slot */

    TKI_METHOD void init(int warps) {
        TKI_EACH (i, SLOTS) {
            tki_barrier_init(&filled[i], 1);
            tki_barrier_init(&used[i], warps);
        }
    }

    TKI_DEVICE void advance(tki_ring_cursor &cursor) {
        cursor.slot++;
        if (cursor.slot == SLOTS) cursor = {0, cursor.parity ^ 1};
    }

    /* Waits for the slot to be free, and returns the barrier for the copies that fill it. */
    TKI_METHOD uint64_t *claim(const tki_ring_cursor &cursor, int bytes) {
        tki_barrier_wait(&used[cursor.slot], cursor.parity ^ 1);
        tki_barrier_expect(&filled[cursor.slot], bytes);
        return &filled[cursor.slot];
    }

    TKI_METHOD void await(const tki_ring_cursor &cursor) { tki_barrier_wait(&filled[cursor.slot], cursor.parity); }

    TKI_METHOD void release(tki_ring_cursor &cursor) {
        tki_arrive_as_warp(&used[cursor.slot]);
        advance(cursor);
    }
};

struct tki_warpgroups_job {
    CUtensorMap operands[TKI_MAX_PASS_OPERANDS]; /* each has the axes column, row, head and sample */
    CUtensorMap queries;                         /* likewise, for the dkv pass: a row is one tki_query_stats */
    tki_attention_args args;
    /* An item is two tiles of a head, one from each end, so that under a causal mask all items are equal work. */
    tki_work_items pairs;
};

template <class Pass> static __global__ void tki_warpgroups_kernel(const __grid_constant__ tki_warpgroups_job job);

/* A tensor of 16-bit elements, by column, row, head and sample, and the box of it that one copy takes. */
struct tki_boxed_tensor {
    void *data;
    cuuint64_t columns, rows, heads, samples;
    cuuint64_t row_bytes, head_bytes, sample_bytes; /* the strides */
    cuuint32_t box_columns, box_rows;
};

/* Describes a tensor to TMA. A box that is a panel wide is swizzled. */
static void tki_encode_tensor_map(tki_device *device, CUtensorMap *map, const tki_boxed_tensor &tensor) {
    enum { AXES = 4 };
    const cuuint64_t sizes[AXES] = {tensor.columns, tensor.rows, tensor.heads, tensor.samples};
    const cuuint64_t strides[AXES - 1] = {tensor.row_bytes, tensor.head_bytes, tensor.sample_bytes};
    const cuuint32_t box[AXES] = {tensor.box_columns, tensor.box_rows, 1, 1};
    const cuuint32_t steps[AXES] = {1, 1, 1, 1};
    const CUtensorMapSwizzle swizzle =
        tensor.box_columns == TKI_PANEL ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
    const auto encode = (decltype(&cuTensorMapEncodeTiled))tki_cuda_of(device)->encode_tensor_map;
    const CUresult status = encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, AXES, tensor.data, sizes, strides, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status == CUDA_SUCCESS) return;
    device->broken = true;
    tki_fail_as(device->env, TK_ERROR_DEVICE, "CUDA failed in cuTensorMapEncodeTiled: error %d", (int)status);
}

/* Each has kernels of its own, so that the commoner ones pay nothing for the others. The last may have dropout too. */
enum tki_extras { TKI_NO_EXTRAS, TKI_WITH_DROPOUT, TKI_WITH_MASK };

/* The engine, for whole, aligned packs of a 16-bit type. A head of fewer than HEAD columns is padded with zeros. */
template <tk_type TYPE, int HEAD, int STEP_, tki_extras EXTRAS> struct tki_warpgroups {
    enum { ROWS = 64, STEP = STEP_, PANELS = HEAD / TKI_PANEL };
    typedef tki_fragment<1, STEP> scores_type;
    typedef tki_fragment<1, HEAD> output_type;
    typedef tki_whole_packs<TYPE> packs;
    typedef const char *tile; /* [PANELS] panels, as tki_wgmma takes them */

    TKI_DEVICE bool has_mask(const tki_attention_args &) { return EXTRAS == TKI_WITH_MASK; }
    TKI_DEVICE bool has_dropout(const tki_attention_args &args) {
        return EXTRAS == TKI_WITH_DROPOUT || (has_mask(args) && args.dropout.threshold);
    }

    /* The byte offset of the pack at [row, column] in a tile of `rows` rows. The xor is the swizzle. */
    TKI_DEVICE int offset(int rows, int row, int column) {
        return (column / TKI_PANEL * rows + row) * TKI_PANEL_ROW_BYTES + ((column / TKI_PACK ^ row) & 7) * 16;
    }

    /* A tile's address as a wgmma descriptor holds it: 18 bits, of which the lowest four are left out. */
    TKI_DEVICE uint32_t operand_of(tile rows) { return tki_shared_address(rows) % (1 << 18) / 16; }

    TKI_DEVICE tki_pack read(tile own, int row, int column) {
        return packs::widen(*(const uint4 *)(own + offset(ROWS, row, column)));
    }

    /* wgmma writes registers behind the compiler's back, so their other uses must not move across its fences. */
    template <class Fragment> TKI_DEVICE void pin(Fragment &x) {
        TKI_EACH (r, x.HELD_ROWS)
            TKI_EACH (c, x.HELD_COLUMNS) tki_pin(x.at(r, c));
    }

    TKI_DEVICE void scores(scores_type &s, tile own, tile streamed) {
        const uint32_t a = operand_of(own), b = operand_of(streamed);
        tki_wgmma_begin();
        /* The product of the first 16 columns overwrites s, and the others add to it. */
        tki_wgmma_transposed<TYPE == TK_BF16, STEP, false>(s.v[0], a, b);
        TKI_EACH (k, HEAD / 16)
            if (k)
                tki_wgmma_transposed<TYPE == TK_BF16, STEP, true>(s.v[0], a + offset(ROWS, 0, 16 * k) / 16,
                                                                  b + offset(STEP, 0, 16 * k) / 16);
        tki_wgmma_commit();
    }

    TKI_DEVICE void accumulate(output_type &out, scores_type &s, tile streamed, int) {
        const uint32_t operand = operand_of(streamed);
        uint32_t a[STEP / 16][4];
        TKI_EACH (k, STEP / 16) s.narrow(TYPE, a[k], 0, k);
        TKI_EACH (i, STEP / 4) tki_pin(a[i / 4][i % 4]);
        /* Without this, the branch around dropout lets the compiler move the rescaling of `out` past the fence. */
        if (EXTRAS == TKI_WITH_MASK) pin(out);
        tki_wgmma_begin();
        TKI_EACH (k, STEP / 16)
            TKI_EACH (n, PANELS)
                tki_wgmma<TYPE == TK_BF16>(&out.v[0][8 * n], a[k], operand + offset(STEP, 16 * k, TKI_PANEL * n) / 16);
        tki_wgmma_commit();
    }

    template <int PENDING, class Fragment> TKI_DEVICE void wait_for(Fragment &x) {
        tki_wgmma_wait<PENDING>();
        pin(x);
    }

    template <class Pass> static void launch(tki_device *device, const tki_attention_args &args);
};

/* A block's shared memory. */
template <class Pass> struct tki_warpgroups_storage {
    typedef typename Pass::engine Engine;
    typedef char own_tiles[Pass::OWN_OPERANDS][Engine::PANELS][Engine::ROWS * TKI_PANEL_ROW_BYTES];
    struct alignas(TKI_PANEL_ALIGNMENT) step_tiles {
        char tiles[2][Engine::PANELS][Engine::STEP * TKI_PANEL_ROW_BYTES];
    };
    enum {
        STEP_QUERIES = Pass::OWNS_QUERIES ? 0 : Engine::STEP,
        STEP_BYTES = sizeof(step_tiles) + STEP_QUERIES * sizeof(tki_query_stats),
        OWN_SLOTS = TKI_TEAMS * sizeof(own_tiles) <= TKI_DOUBLED_OWN_BYTES ? 2 : 1,
        FITTING = (TKI_HOPPER_TILE_BYTES - TKI_TEAMS * OWN_SLOTS * sizeof(own_tiles)) / STEP_BYTES,
        SLOTS = (int)FITTING < TKI_MAX_STEP_SLOTS ? (int)FITTING : (int)TKI_MAX_STEP_SLOTS
    };

    own_tiles own[TKI_TEAMS][OWN_SLOTS];
    step_tiles steps[SLOTS];
    tki_query_stats queries[SLOTS][Pass::OWNS_QUERIES ? 1 : Engine::STEP]; /* a box goes to a multiple of 128 bytes */
    tki_ring_barriers<OWN_SLOTS> own_rings[TKI_TEAMS];
    tki_ring_barriers<SLOTS> ring;
};

/* Calls visit(the tile, the team's rows in it) for each of the block's tiles.
 *
 * The block takes every gridDim.x-th pair. n is twice the pair's number, plus 0 for its late tile and 1 for its early
 * one. The teams swap halves between the two, which evens out their work too. */
template <class Pass, class Visit> TKI_DEVICE void tki_each_tile(const tki_warpgroups_job &job, int team, Visit visit) {
    enum { ROWS = Pass::engine::ROWS };
    const unsigned tiles = ((unsigned)job.args.length + TKI_TEAMS * ROWS - 1) / (TKI_TEAMS * ROWS);
#pragma unroll 1
    for (unsigned n = 2 * blockIdx.x; n < 2 * (unsigned)job.pairs.count; n += n % 2 ? 2 * gridDim.x - 1 : 1) {
        const unsigned pair = tki_remainder(n / 2, job.pairs.per_head);
        if (n % 2 && 2 * pair + 1 == tiles) continue; /* the middle tile has no partner */
        tki_owned_rows tile = job.pairs.head_of<Pass>(job.args, n / 2);
        tki_owned_rows own = tile;
        tile.first = (int)(n % 2 ? pair : tiles - 1 - pair) * TKI_TEAMS * ROWS;
        own.first = tile.first + (n % 2 ? TKI_TEAMS - 1 - team : team) * ROWS;
        visit(tile, own);
    }
}

/* The producer's thread for one team: copies that team's own rows of each tile. */
template <class Pass>
TKI_DEVICE void tki_copy_own_tiles(const tki_warpgroups_job &job, tki_warpgroups_storage<Pass> &storage, int team) {
    tki_ring_cursor cursor = {};
    tki_each_tile<Pass>(job, team, [&](const tki_owned_rows &, const tki_owned_rows &at) {
        uint64_t *barrier = storage.own_rings[team].claim(cursor, sizeof storage.own[team][0]);
        TKI_EACH (i, Pass::OWN_OPERANDS)
            TKI_EACH (panel, Pass::engine::PANELS)
                tki_copy_box(storage.own[team][cursor.slot][i][panel], &job.operands[i],
                             make_int4(panel * TKI_PANEL, at.first, at.head, at.sample), barrier);
        storage.own_rings[team].advance(cursor);
    });
}

/* Calls visit(streamed head, steps) for each unbroken run of a tile's steps. */
template <class Pass, class Visit>
TKI_DEVICE void tki_each_run(const tki_attention_args &args, const tki_owned_rows &tile, Visit visit) {
    enum { ROWS = TKI_TEAMS * Pass::engine::ROWS, STEP = Pass::engine::STEP };
    const tki_range range = tki_streamed_range<Pass>(args, tile, ROWS);
    for (int head = tile.first_head; head < tile.end_head; head++) {
        int from = range.begin;
        do {
            const tki_range steps = tki_next_steps<Pass>(args, tile, ROWS, head, {from, range.end});
            visit(head, steps);
            from = (steps.end + STEP - 1) & -STEP; /* up to a whole step */
        } while (Pass::engine::has_mask(args) && from < range.end);
    }
}

/* The producer's thread for the streamed rows: copies every step of each tile, for both teams. */
template <class Pass>
TKI_DEVICE void tki_copy_steps(const tki_warpgroups_job &job, tki_warpgroups_storage<Pass> &storage) {
    typedef typename Pass::engine Engine;
    tki_ring_cursor cursor = {};
    tki_each_tile<Pass>(job, 0, [&](const tki_owned_rows &tile, const tki_owned_rows &) {
        tki_each_run<Pass>(job.args, tile, [&](int head, tki_range steps) {
#pragma unroll 1
            for (int first = steps.begin; first < steps.end; first += Engine::STEP, storage.ring.advance(cursor)) {
                uint64_t *barrier = storage.ring.claim(cursor, storage.STEP_BYTES);
                TKI_EACH (i, TKI_STREAMED_OPERANDS)
                    TKI_EACH (panel, Engine::PANELS)
                        tki_copy_box(storage.steps[cursor.slot].tiles[i][panel], &job.operands[Pass::OWN_OPERANDS + i],
                                     make_int4(panel * TKI_PANEL, first, head, tile.sample), barrier);
                if (!Pass::OWNS_QUERIES)
                    tki_copy_box(storage.queries[cursor.slot], &job.queries, make_int4(0, first, head, tile.sample),
                                 barrier);
            }
        });
    });
}

/* A consumer's place in the ring of steps, which it keeps from one tile to the next. */
template <class Pass> struct tki_consumer {
    typedef typename Pass::engine Engine;
    tki_warpgroups_storage<Pass> &storage;
    tki_ring_cursor next;

    /* Releases each of `all` steps, since the other team may need them, but computes only those within `own`. */
    TKI_METHOD void take_steps(Pass &pass, const tki_attention_args &args, const tki_owned_rows &at, int head,
                               tki_range all, tki_range own) {
#pragma unroll 1
        for (int first = all.begin; first < all.end; first += Engine::STEP) {
            storage.ring.await(next);
            const auto &tiles = storage.steps[next.slot].tiles;
            if (first >= own.begin && first < own.end) {
                pass.step(args, at, {head, first, {tiles[0][0], tiles[1][0]}, storage.queries[next.slot]});
                pass.wait();
            }
            storage.ring.release(next);
        }
    }
};

/* A consumer: runs the pass over the team's rows of each tile. */
template <class Pass>
TKI_DEVICE void tki_run_consumer(const tki_warpgroups_job &job, tki_warpgroups_storage<Pass> &storage, int team) {
    const tki_attention_args &args = job.args;
    tki_consumer<Pass> worker = {storage, {}};
    tki_ring_cursor own_cursor = {};
    tki_each_tile<Pass>(job, team, [&](const tki_owned_rows &tile, const tki_owned_rows &at) {
        const tki_range reached = tki_streamed_range<Pass>(args, at, Pass::engine::ROWS);
        const char *own[Pass::OWN_OPERANDS];
        TKI_EACH (i, Pass::OWN_OPERANDS) own[i] = storage.own[team][own_cursor.slot][i][0];
        Pass pass;
        storage.own_rings[team].await(own_cursor);
        pass.begin(args, at, own);
        tki_each_run<Pass>(args, tile,
                           [&](int head, tki_range steps) { worker.take_steps(pass, args, at, head, steps, reached); });
        storage.own_rings[team].release(own_cursor);
        pass.end(args, at);
    });
}

/* Runs a pass. Built for any architecture but sm_90a it is empty, and is never launched. */
template <class Pass>
static __global__ void __launch_bounds__((TKI_TEAMS + 1) * TKI_TEAM, 1)
    tki_warpgroups_kernel(const __grid_constant__ tki_warpgroups_job job) {
#if TKI_HAS_HOPPER
    TKI_DYNAMIC_SHARED(memory);
    const uint32_t padding = (0 - tki_shared_address(memory)) % TKI_PANEL_ALIGNMENT;
    auto &storage = *(tki_warpgroups_storage<Pass> *)(memory + padding);
    /* The shuffle tells the compiler that this is the same in all lanes. */
    const int warp = __shfl_sync(TKI_ALL_LANES, (int)(threadIdx.x / TKI_WARP), 0);
    if (threadIdx.x == 0) {
        storage.ring.init(TKI_TEAM_WARPS * TKI_TEAMS);
        TKI_EACH (team, TKI_TEAMS) storage.own_rings[team].init(TKI_TEAM_WARPS);
    }
    __syncthreads();
    if (warp < TKI_TEAM_WARPS) {
        /* The producer has a thread for each ring, in warps of their own so that none holds up another. */
        tki_lower_registers<TKI_PRODUCER_REGISTERS>();
        if (threadIdx.x % TKI_WARP == 0 && warp < TKI_TEAMS) tki_copy_own_tiles(job, storage, warp);
        if (threadIdx.x == (TKI_TEAM_WARPS - 1) * TKI_WARP) tki_copy_steps(job, storage);
    } else {
        tki_raise_registers<TKI_CONSUMER_REGISTERS>();
        tki_run_consumer(job, storage, warp / TKI_TEAM_WARPS - 1);
    }
#else
    (void)job;
#endif
}

/* An operand [samples x length, heads x head_size], in boxes of a panel's width. */
static tki_boxed_tensor tki_boxed_operand(const tki_attention_args &args, tki_view view, int64_t heads, int box_rows) {
    tki_boxed_tensor tensor = {};
    tensor.data = view.data;
    tensor.columns = args.head_size;
    tensor.rows = args.length;
    tensor.heads = heads;
    tensor.samples = args.samples;
    tensor.row_bytes = view.stride * sizeof(uint16_t);
    tensor.head_bytes = args.head_size * sizeof(uint16_t);
    tensor.sample_bytes = tensor.row_bytes * args.length;
    tensor.box_columns = TKI_PANEL;
    tensor.box_rows = box_rows;
    return tensor;
}

/* The workspace, which holds tki_query_stats[samples, heads, length]. */
static tki_boxed_tensor tki_boxed_queries(const tki_attention_args &args, int box_rows) {
    tki_boxed_tensor tensor = {};
    tensor.data = args.workspace;
    tensor.columns = sizeof(tki_query_stats) / sizeof(uint16_t);
    tensor.rows = args.length;
    tensor.heads = args.heads;
    tensor.samples = args.samples;
    tensor.row_bytes = sizeof(tki_query_stats);
    tensor.head_bytes = tensor.row_bytes * args.length;
    tensor.sample_bytes = tensor.head_bytes * args.heads;
    tensor.box_columns = (cuuint32_t)tensor.columns;
    tensor.box_rows = box_rows;
    return tensor;
}

template <tk_type TYPE, int HEAD, int STEP, tki_extras EXTRAS>
template <class Pass>
void tki_warpgroups<TYPE, HEAD, STEP, EXTRAS>::launch(tki_device *device, const tki_attention_args &args) {
    tki_warpgroups_job job = {};
    job.args = args;
    job.pairs = tki_work_items_of<Pass>(device, args, tki_ceil_div(args.length, 2 * TKI_TEAMS * ROWS));
    if (!tki_cuda_enter(device)) return;

    const tki_pass_operands operands = Pass::operands(args);
    const int64_t own_heads = Pass::OWNS_QUERIES ? args.heads : args.kv_heads;
    const int64_t streamed_heads = Pass::OWNS_QUERIES ? args.kv_heads : args.heads;
    for (int i = 0; i < Pass::OWN_OPERANDS; i++)
        tki_encode_tensor_map(device, &job.operands[i], tki_boxed_operand(args, operands.views[i], own_heads, ROWS));
    for (int i = Pass::OWN_OPERANDS; i < Pass::OWN_OPERANDS + TKI_STREAMED_OPERANDS; i++)
        tki_encode_tensor_map(device, &job.operands[i],
                              tki_boxed_operand(args, operands.views[i], streamed_heads, STEP));
    if (!Pass::OWNS_QUERIES) tki_encode_tensor_map(device, &job.queries, tki_boxed_queries(args, STEP));

    constexpr int shared_bytes = (int)sizeof(tki_warpgroups_storage<Pass>) + TKI_PANEL_ALIGNMENT;
    static_assert(shared_bytes <= TKI_HOPPER_SHARED_BYTES, "the tiles must fit on Hopper");
    const tki_grid grid = {"attention", tki_min(job.pairs.count, tki_cuda_of(device)->multiprocessors),
                           dim3((TKI_TEAMS + 1) * TKI_TEAM), shared_bytes};
    tki_launch(device, tki_warpgroups_kernel<Pass>, grid, job);
}

/* ======== cuda/attention ========================================================================================== */

/* Attention and its gradients. This module only chooses an engine; passes.cuh has the maths. */

TKI_API void tki_cuda_attention(tki_device *device, const tki_attention_args *args);
TKI_API void tki_cuda_attention_backward(tki_device *device, const tki_attention_args *args);
/* Chooses the fastest engine that can run a call: Hopper's warpgroups, then mma.sync, then plain arithmetic. The choice
 * depends on the build, the type, the head size and the alignment. Each branch here instantiates three kernels. */

/* Launches the forward pass or the two backward ones, each with its own engine. */
template <class Forward, class ForDq, class ForDkv = ForDq>
static void tki_attend_by(tki_device *device, const tki_attention_args &args, bool backward) {
    if (!backward) {
        Forward::template launch<tki_y_pass<Forward>>(device, args);
        return;
    }
    ForDq::template launch<tki_dq_pass<ForDq>>(device, args);
    if (args.dk.data || args.dv.data) ForDkv::template launch<tki_dkv_pass<ForDkv>>(device, args);
}

/* The tiles are as large as registers allow, within the 99 KB of shared memory that every sm_8x has. */
template <tk_type TYPE, int HEAD>
static void tki_attend_by_mma(tki_device *device, const tki_attention_args &args, bool backward) {
    enum { FORWARD_STRIPS = HEAD <= 64 ? 2 : 1, FORWARD_STEP = 64, BACKWARD_STEP = HEAD <= 64 ? 64 : 32 };
    typedef tki_tensor_cores<TYPE, HEAD, FORWARD_STRIPS, FORWARD_STEP> Forward;
    typedef tki_tensor_cores<TYPE, HEAD, 1, BACKWARD_STEP> Backward;
    tki_attend_by<Forward, Backward>(device, args, backward);
}

/* A head of 256 leaves room for 192 rows in shared memory, which sets the steps. One output takes 128 of a thread's
 * registers, so dk and dv together need two teams. */
template <tk_type TYPE>
static void tki_attend_wide_by_mma(tki_device *device, const tki_attention_args &args, bool backward) {
    enum { HEAD = 256, FORWARD_STEP = 32, BACKWARD_STEP = 16, DKV_TEAMS = 2 };
    typedef tki_tensor_cores<TYPE, HEAD, 1, FORWARD_STEP> Forward;
    typedef tki_tensor_cores<TYPE, HEAD, 1, BACKWARD_STEP> ForDq;
    typedef tki_tensor_cores<TYPE, HEAD, 1, BACKWARD_STEP, DKV_TEAMS> ForDkv;
    tki_attend_by<Forward, ForDq, ForDkv>(device, args, backward);
}

template <tk_type TYPE, int HEAD, tki_extras EXTRAS>
static void tki_attend_with_extras(tki_device *device, const tki_attention_args &args, bool backward) {
    enum { FORWARD_STEP = 128, BACKWARD_STEP = 64 };
    typedef tki_warpgroups<TYPE, HEAD, FORWARD_STEP, EXTRAS> Forward;
    typedef tki_warpgroups<TYPE, HEAD, BACKWARD_STEP, EXTRAS> Backward;
    tki_attend_by<Forward, Backward>(device, args, backward);
}

template <tk_type TYPE, int HEAD>
static void tki_attend_on_hopper(tki_device *device, const tki_attention_args &args, bool backward) {
    if (args.mask.by_query.bits) {
        tki_attend_with_extras<TYPE, HEAD, TKI_WITH_MASK>(device, args, backward);
    } else if (args.dropout.threshold) {
        tki_attend_with_extras<TYPE, HEAD, TKI_WITH_DROPOUT>(device, args, backward);
    } else {
        tki_attend_with_extras<TYPE, HEAD, TKI_NO_EXTRAS>(device, args, backward);
    }
}

/* Returns false, and launches nothing, unless the operands are whole packs of TYPE and an engine has the head size. */
template <tk_type TYPE>
static bool tki_try_tensor_cores(tki_device *device, const tki_attention_args &args, bool backward) {
    if (!tki_has_whole_packs(TYPE, args.head_size,
                             {args.q, args.k, args.v, args.y, args.dy, args.dq, args.dk, args.dv}))
        return false;
    const bool is_regular = !args.sequences && !args.extra_keys; /* Hopper's copies are described for one length. */
    const bool on_hopper = is_regular && tki_cuda_of(device)->encode_tensor_map != NULL;
    if (on_hopper && args.head_size <= 64) {
        tki_attend_on_hopper<TYPE, 64>(device, args, backward);
        return true;
    }
    if (on_hopper && args.head_size <= 128) {
        tki_attend_on_hopper<TYPE, 128>(device, args, backward);
        return true;
    }
    switch (args.head_size) {
    case 32: tki_attend_by_mma<TYPE, 32>(device, args, backward); return true;
    case 64: tki_attend_by_mma<TYPE, 64>(device, args, backward); return true;
    case 80: tki_attend_by_mma<TYPE, 80>(device, args, backward); return true;
    case 96: tki_attend_by_mma<TYPE, 96>(device, args, backward); return true;
    case 128: tki_attend_by_mma<TYPE, 128>(device, args, backward); return true;
    case 256: tki_attend_wide_by_mma<TYPE>(device, args, backward); return true;
    default: return false;
    }
}

static void tki_cuda_attend(tki_device *device, const tki_attention_args &args, bool backward) {
    if (tki_try_tensor_cores<TK_BF16>(device, args, backward)) return;
    if (tki_try_tensor_cores<TK_F16>(device, args, backward)) return;
    tki_attend_by<tki_plain_tiles, tki_plain_tiles>(device, args, backward);
}

void tki_cuda_attention(tki_device *device, const tki_attention_args *args) { tki_cuda_attend(device, *args, false); }

void tki_cuda_attention_backward(tki_device *device, const tki_attention_args *args) {
    tki_cuda_attend(device, *args, true);
}

/* ======== cuda/position =========================================================================================== */

/* The small kernels around attention: RoPE, the merging of partial results, and decoding with a KV cache. */

TKI_API void tki_cuda_rope(tki_device *device, const tki_rope_args *args);
TKI_API void tki_cuda_merge(tki_device *device, const tki_merge_args *args);
TKI_API void tki_cuda_decode(tki_device *device, const tki_decode_args *args);
/* Three independent kernels. RoPE rotates queries and keys, and with negated angles it is its own backward pass. Merge
 * joins attention over two sets of keys, for context parallelism. Decode is attention for one new token. */

#include <float.h>

/* The channels that those of the pack at c are paired with, half of the rotated channels away. A channel that is not
 * rotated may get anything. */
template <class Packs>
TKI_DEVICE typename Packs::stored tki_load_partners(const tki_rope_args &args, const tki_view &head, int c) {
    const int pairs = (int)args.pairs;
    return Packs::load(head, 0, c < pairs ? c + pairs : c - pairs, args.head_size);
}

/* The same for a pack that may have channels of both halves. */
template <>
__device__ __forceinline__ tki_pack tki_load_partners<tki_any_packs>(const tki_rope_args &args, const tki_view &head,
                                                                     int c) {
    const int pairs = (int)args.pairs;
    if (c + TKI_PACK <= pairs || c >= pairs)
        return tki_load_pack(head, 0, c < pairs ? c + pairs : c - pairs, args.head_size);
    tki_pack partners;
    TKI_EACH (i, TKI_PACK) {
        const int partner = c + i < pairs ? c + i + pairs : c + i - pairs;
        partners.v[i] = tki_load_pack(head, 0, partner, partner + 1).v[0];
    }
    return partners;
}

/* y[rows, heads, head_size] = x cos(angle) + partner sin(angle), where the first of a pair has the negative angle.
 * A thread has the same pack of every head of a row, since those share their angles. */
template <class Packs>
static __global__ void __launch_bounds__(TKI_BLOCK, TKI_ONE_ON_SM_120_ELSE(0))
    tki_rope_kernel(const __grid_constant__ tki_rope_args args) {
    const int64_t thread = (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x;
    const int64_t packs = tki_ceil_div(args.head_size, TKI_PACK);
    const int64_t row = thread / packs;
    const int c = (int)(thread % packs) * TKI_PACK;
    const int rotated = 2 * (int)args.pairs;
    if (row >= args.rows) return;
    const uint32_t position = (uint32_t)tki_position_of_row(&args.position_map, row, args.positions);
    tki_pack sines, cosines;
    TKI_EACH (i, TKI_PACK) {
        /* A phase counts 2^-32 of a circle, so the product wraps round at whole circles. */
        const uint32_t phase = c + i < rotated ? tki_channel_frequency(&args, c + i) * position : 0;
        sincospif((float)(int32_t)phase * 0x1p-31F, &sines.v[i], &cosines.v[i]);
        sines.v[i] *= args.scale;
        cosines.v[i] *= args.scale;
    }
    for (int64_t first = 0; first < args.heads; first += Packs::AT_ONCE) {
        typename Packs::stored own[Packs::AT_ONCE], others[Packs::AT_ONCE] = {};
        TKI_EACH (h, Packs::AT_ONCE) {
            const tki_view head = tki_view_at(args.x, row, tki_min(first + h, args.heads - 1) * args.head_size);
            own[h] = Packs::load(head, 0, c, args.head_size);
            if (c < rotated && !args.interleaved) others[h] = tki_load_partners<Packs>(args, head, c);
        }
        TKI_EACH (h, Packs::AT_ONCE) {
            const tki_pack x = Packs::widen(own[h]), partners = Packs::widen(others[h]);
            const int64_t left = (first + h) * args.head_size;
            tki_pack y;
            TKI_EACH (i, TKI_PACK) {
                const float partner = args.interleaved ? x.v[i ^ 1] : partners.v[i];
                y.v[i] = c + i < rotated ? x.v[i] * cosines.v[i] + partner * sines.v[i] : x.v[i];
            }
            if (first + h < args.heads) tki_store_output<Packs>(args.y, row, left + c, left + args.head_size, y);
        }
    }
}

void tki_cuda_rope(tki_device *device, const tki_rope_args *args) {
    const int64_t threads = args->rows * tki_ceil_div(args->head_size, TKI_PACK);
    const tki_grid grid = {"rope", tki_ceil_div(threads, TKI_BLOCK), dim3(TKI_BLOCK), 0};
    /* The head and each half of its rotated channels must be whole packs. The `or` is a multiple of 8 if both are. */
    const int64_t widths = args->head_size | (args->interleaved ? 0 : args->pairs);
    tki_with_packs(widths, {args->x, args->y},
                   [&](auto packs) { tki_launch(device, tki_rope_kernel<decltype(packs)>, grid, *args); });
}

/* y[length, heads, head_size] = kept y + share part, by the shares of the two in the softmax's new denominator.
 * A thread has one head of a row. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_merge_kernel(const __grid_constant__ tki_merge_args args) {
    const int64_t thread = (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x;
    const int64_t row = thread / args.heads;
    const int64_t left = thread % args.heads * args.head_size;
    const int64_t end = left + args.head_size;
    if (row >= args.length) return;
    float kept;
    const float share = tki_merge_share(&args, row, thread % args.heads, &kept);
    for (int64_t c = left; c < end; c += TKI_PACK) {
        const tki_pack part = tki_load_pack(args.part, row, c, end);
        tki_pack y = args.y.accumulate ? tki_load_pack(args.y, row, c, end) : tki_pack();
        TKI_EACH (i, TKI_PACK) y.v[i] = y.v[i] * kept + part.v[i] * share;
        tki_any_packs::store(args.y, row, c, end, y);
    }
}

void tki_cuda_merge(tki_device *device, const tki_merge_args *args) {
    const tki_grid grid = {"merge", tki_ceil_div(args->length * args->heads, TKI_BLOCK), dim3(TKI_BLOCK), 0};
    tki_launch(device, tki_merge_kernel, grid, *args);
}

/* y[heads, head_size] = softmax(scale q k^T) v for one query. A block has one head of one sequence. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_decode_kernel(const __grid_constant__ tki_decode_args args) {
    __shared__ tki_pack sums[TKI_BLOCK];
    const int size = (int)args.head_size;
    const int packs = (size + TKI_PACK - 1) / TKI_PACK;
    const int own = (int)threadIdx.x;
    const unsigned head = blockIdx.x % (unsigned)args.heads;
    const tki_decode_query query = tki_decode_query_of(&args, blockIdx.x / (unsigned)args.heads, head);
    float *scores = query.scores;

    /* The softmax, in which a thread takes whole keys. */
    float top = -FLT_MAX;
    float total = 0;
    for (int64_t j = own; j < query.keys; j += TKI_BLOCK) {
        const bool seen = tki_mask_allows(&query.mask, head, 0, j);
        float dot = 0;
        for (int c = 0; seen && c < size; c += TKI_PACK) {
            const tki_pack q = tki_load_pack(query.q, 0, c, size);
            const tki_pack k = tki_load_pack(query.k, j, c, size);
            TKI_EACH (i, TKI_PACK) dot += q.v[i] * k.v[i];
        }
        const float score = seen ? dot * args.scale : -INFINITY;
        scores[j] = score;
        top = fmaxf(top, score);
    }
    top = tki_reduce_block(top, tki_larger());
    for (int64_t j = own; j < query.keys; j += TKI_BLOCK) {
        const float weight = __expf(scores[j] - top);
        scores[j] = weight;
        total += weight;
    }
    total = tki_reduce_block(total, tki_plus());

    /* The weighted sum. The keys are dealt into shares, and a thread sums one pack of the values of one share. */
    const int c = own % packs * TKI_PACK;
    const int shares = TKI_BLOCK / packs;
    tki_pack y = {};
    for (int64_t j = own / packs; j < query.keys && own < shares * packs; j += shares) {
        if (!tki_mask_allows(&query.mask, head, 0, j)) continue;
        const tki_pack v = tki_load_pack(query.v, j, c, size);
        TKI_EACH (i, TKI_PACK) y.v[i] += scores[j] * v.v[i];
    }
    sums[own] = y;
    __syncthreads();
    if (own >= packs) return;
    for (int share = 1; share < shares; share++) tki_add_pack(y, sums[share * packs + own]);
    TKI_EACH (i, TKI_PACK) y.v[i] /= total == 0 ? 1 : total;
    tki_store_output(query.y, 0, c, size, y);
}

void tki_cuda_decode(tki_device *device, const tki_decode_args *args) {
    tki_launch(device, tki_decode_kernel, {"decode", args->samples * args->heads, dim3(TKI_BLOCK), 0}, *args);
}

/* ======== cuda/mixing ============================================================================================= */

/* A mixture of experts' routing and combining. */

TKI_API void tki_cuda_route(tki_device *device, const tki_route_args *args);
TKI_API void tki_cuda_route_backward(tki_device *device, const tki_route_args *args);
TKI_API void tki_cuda_combine(tki_device *device, const tki_combine_args *args);
TKI_API void tki_cuda_combine_backward(tki_device *device, const tki_combine_args *args);
/* A *route* is one token's choice of one expert. Routing sorts the routes by expert and then by token, and a route's
 * place in that order is its *slot*. The arithmetic for one token is in device/routing.h, which the CPU shares. The
 * sort counts and uses no atomic, so the slots are the same on every run. */

TKI_DEVICE int64_t tki_thread_number() { return (int64_t)blockIdx.x * TKI_BLOCK + threadIdx.x; }

static tki_grid tki_grid_of(const char *name, int64_t threads) {
    return {name, tki_ceil_div(threads, TKI_BLOCK), dim3(TKI_BLOCK), 0};
}

/* Sinkhorn's iteration, which rescales the affinities[tokens, experts] by token and by expert in turn. It leaves the
 * experts' factors at the start of the workspace. It is one block, so that it can tell when to stop, and a thread keeps
 * to its own tokens. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_balance_kernel(const tki_route_args args) {
    float counted = 0; /* the tokens that are not ignored */
    float change = 1;  /* of the experts' factors in the last round, on average */
    for (int64_t t = threadIdx.x; t < args.tokens; t += TKI_BLOCK) {
        tki_set_affinities(&args, t);
        counted += (float)tki_token_counts(&args, t);
    }
    for (int64_t e = threadIdx.x; e < args.experts; e += TKI_BLOCK) args.workspace[e] = 1;
    counted = tki_reduce_block(counted, tki_plus());
    for (int round = 0; round < TKI_SINKHORN_ROUNDS && change > TKI_SINKHORN_TOLERANCE; round++) {
        for (int64_t t = threadIdx.x; t < args.tokens; t += TKI_BLOCK) tki_balance_token(&args, t, counted);
        change = 0;
        for (int64_t e = 0; e < args.experts; e++) {
            const float before = args.workspace[e];
            float sum = 0;
            for (int64_t t = threadIdx.x; t < args.tokens; t += TKI_BLOCK)
                sum += tki_affinities(&args, t)[e] * tki_token_factors(&args)[t];
            const float factor = 1 / ((tki_reduce_block(sum, tki_plus()) + TKI_SINKHORN_EPSILON) * (float)args.experts);
            change += fabsf(factor - before) / (float)args.experts;
            if (threadIdx.x == 0) args.workspace[e] = factor;
        }
        __syncthreads();
    }
}

/* Runs a function of device/routing.h on every token. */
template <void (*STEP)(const tki_route_args *, int64_t)>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_token_kernel(const tki_route_args args) {
    if (tki_thread_number() < args.tokens) STEP(&args, tki_thread_number());
}

/* A counting sort of choices[tokens x active], which writes slots, sources and counts. A block has one expert, and a
 * thread a range of the routes. A thread's first slot comes after all routes to lower experts, and after those to this
 * expert in earlier threads. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_route_sort_kernel(const tki_route_args args) {
    __shared__ int found[TKI_BLOCK];
    const int expert = (int)blockIdx.x;
    const int routes = (int)(args.tokens * args.active);
    const int share = (int)tki_ceil_div(routes, TKI_BLOCK);
    const int first = (int)tki_min((int64_t)threadIdx.x * share, routes);
    const int end = (int)tki_min((int64_t)first + share, routes);

    int lower = 0;   /* routes to lower experts */
    int own = 0;     /* routes to this one */
    int counted = 0; /* those of them whose token is not ignored */
    for (int i = first; i < end; i++) {
        lower += args.choices[i] < expert ? 1 : 0;
        own += args.choices[i] == expert ? 1 : 0;
        counted += args.choices[i] == expert && tki_token_counts(&args, i / (int)args.active) ? 1 : 0;
    }
    found[threadIdx.x] = own;
    int slot = tki_reduce_block(lower, tki_plus());
    own = tki_reduce_block(own, tki_plus());
    counted = tki_reduce_block(counted, tki_plus());
    if (threadIdx.x == 0) {
        args.counts[expert] = own;
        args.counts[args.experts + expert] = counted;
    }

    for (unsigned earlier = 0; earlier < threadIdx.x; earlier++) slot += found[earlier];
    for (int i = first; i < end; i++) {
        if (args.choices[i] != expert) continue;
        const int token = i / (int)args.active;
        const int taken = slot++;
        args.slots[i] = taken;
        args.sources[taken] = token;
    }
}

void tki_cuda_route(tki_device *device, const tki_route_args *args) {
    const tki_grid tokens = tki_grid_of("route", args->tokens);
    if (args->workspace) tki_launch(device, tki_route_balance_kernel, tki_grid_of("route", 1), *args);
    tki_launch(device, tki_route_token_kernel<tki_route_token>, tokens, *args);
    tki_launch(device, tki_route_sort_kernel, tki_grid_of("route", args->experts * TKI_BLOCK), *args);
    if (args->terms) tki_launch(device, tki_route_token_kernel<tki_route_terms>, tokens, *args);
}

void tki_cuda_route_backward(tki_device *device, const tki_route_args *args) {
    tki_launch(device, tki_route_token_kernel<tki_route_token_backward>, tki_grid_of("route_backward", args->tokens),
               *args);
}

/* out[t, :] = epilogue(the sum over the token's routes of weight x[slot, :]). A thread has one pack of a token. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_combine_kernel(const tki_combine_args args) {
    const int64_t packs = tki_ceil_div(args.columns, TKI_PACK);
    const int64_t t = tki_thread_number() / packs;
    const int64_t c = tki_thread_number() % packs * TKI_PACK;
    if (t >= args.tokens) return;
    tki_pack sum = {};
    for (int64_t route = t * args.active; route < (t + 1) * args.active; route++) {
        const tki_pack x = tki_load_pack(args.x, args.slots[route], c, args.columns);
        const float weight = args.weights ? args.weights[route] : 1;
        TKI_EACH (i, TKI_PACK) sum.v[i] += weight * x.v[i];
    }
    tki_apply_epilogue<tki_any_packs>(args.then, t, c, args.columns, sum);
}

void tki_cuda_combine(tki_device *device, const tki_combine_args *args) {
    tki_launch(device, tki_combine_kernel, tki_grid_of("combine", args->tokens * tki_ceil_div(args->columns, TKI_PACK)),
               *args);
}

/* dx[slot, :] = weight dy[t, :], and dweights[route] = dy[t, :] . x[slot, :]. A warp has one route. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_combine_backward_kernel(const tki_combine_args args) {
    const int64_t route = tki_thread_number() / TKI_WARP;
    if (route >= args.tokens * args.active) return;
    const int64_t slot = args.slots[route];
    const int64_t t = route / args.active;
    const float weight = args.weights[route];
    float dot = 0;
    for (int64_t c = threadIdx.x % TKI_WARP * TKI_PACK; c < args.columns; c += TKI_WARP_COLUMNS) {
        tki_pack dy = tki_load_pack(args.dy, t, c, args.columns);
        const tki_pack x = tki_load_pack(args.x, slot, c, args.columns);
        TKI_EACH (i, TKI_PACK) {
            dot += dy.v[i] * x.v[i];
            dy.v[i] *= weight;
        }
        tki_any_packs::store(args.dx, slot, c, args.columns, dy);
    }
    dot = tki_reduce_lanes<TKI_WARP>(dot, tki_plus());
    if (threadIdx.x % TKI_WARP == 0) args.dweights[route] = dot;
}

void tki_cuda_combine_backward(tki_device *device, const tki_combine_args *args) {
    tki_launch(device, tki_combine_backward_kernel,
               tki_grid_of("combine_backward", args->tokens * args->active * TKI_WARP), *args);
}

/* ======== cuda/loss =============================================================================================== */

/* Cross-entropy, and its gradient in the same kernel. */

TKI_API void tki_cuda_cross_entropy(tki_device *device, const tki_cross_entropy_args *args);
/* A block takes one row of logits in two passes. The first finds the row's maximum and its sum of exponentials
 * together, by the online softmax. The second overwrites the row with its gradient. Between them, the start of the row
 * stays in shared memory and the rest in the L2 cache, so the logits are read from DRAM only once. */

#include <float.h>

/* Two blocks fit on any multiprocessor, and so few rows are in progress that the rest of each stays in the cache. */
enum { TKI_LOSS_THREADS = 512, TKI_MOST_KEPT_LOGITS = 24 << 10 };

struct tki_loss_job {
    tki_cross_entropy_args args;
    int kept; /* columns of a row that stay in shared memory between its two passes */
};

/* Calls visit(column, logits) for each of a thread's packs in a range of a row. From `vocab` on they are -infinity. */
template <class Packs, class Visit>
TKI_DEVICE void tki_each_logits(const tki_view &row, int begin, int end, int vocab, Visit visit) {
    enum { AT_ONCE = Packs::AT_ONCE };
    const int slab = (int)blockDim.x * TKI_PACK; /* the columns that the block covers with a pack a thread */
    for (int first = begin + (int)threadIdx.x * TKI_PACK; first < end; first += AT_ONCE * slab) {
        typename Packs::stored loaded[AT_ONCE] = {};
        TKI_EACH (j, AT_ONCE)
            if (first + j * slab < min(end, vocab)) loaded[j] = Packs::load(row, 0, first + j * slab, vocab);
        TKI_EACH (j, AT_ONCE) {
            const int column = first + j * slab;
            if (column >= end) break;
            tki_pack x = Packs::widen(loaded[j]);
            if (column > vocab - TKI_PACK)
                TKI_EACH (i, TKI_PACK) x.v[i] = i < vocab - column ? x.v[i] : -INFINITY;
            visit(column, x);
        }
    }
}

/* losses[row] = -log softmax(logits[row, :vocab])[target], and then logits[row, :] = weight (softmax - one-hot).
 * A thread reads only those of the kept columns that it copied itself, so they need no barrier. */
template <class Packs>
static __global__ void __launch_bounds__(TKI_LOSS_THREADS, 2) tki_cross_entropy_kernel(const tki_loss_job job) {
    TKI_DYNAMIC_SHARED(memory);
    const tki_cross_entropy_args &args = job.args;
    const tki_view row = tki_view_at(args.logits, blockIdx.x, 0);
    const tki_view copy = tki_view_of(memory, row.type, 0);
    const int kept = Packs::AT_ONCE > 1 ? job.kept : 0; /* cp.async takes only whole packs */
    for (int c = (int)threadIdx.x * TKI_PACK; c < kept; c += (int)blockDim.x * TKI_PACK)
        tki_copy_async((uint16_t *)memory + c, (const uint16_t *)row.data + c, true);

    const bool counts = args.targets[blockIdx.x] != TK_IGNORE;
    const int64_t target = args.targets[blockIdx.x] - args.first_id;
    const int vocab = counts ? (int)args.vocab : 0;                   /* an ignored row is all padding */
    const int hot = target >= 0 && target < vocab ? (int)target : -1; /* the target's column, if this rank has it */
    /* The kept columns come last, which gives their copy time to arrive. */
    const auto each_pack = [&](int end, auto visit) {
        tki_each_logits<Packs>(row, kept, end, vocab, visit);
        tki_copy_wait();
        tki_each_logits<Packs>(copy, 0, min(kept, end), vocab, visit);
    };

    /* The first pass, unless the ranks that share the vocabulary have made it already. */
    tki_softmax_stats all = {};
    if (counts && args.rank_stats) all = tki_merge_softmax_stats(&args, blockIdx.x);
    if (counts && !args.rank_stats) {
        if (hot >= 0) all.at_target = tki_load_pack(row, 0, hot, hot + 1).v[0];
        float top = -FLT_MAX, sum = 0;
        each_pack(vocab, [&](int, const tki_pack &x) {
            const float before = top;
            TKI_EACH (i, TKI_PACK) top = fmaxf(top, x.v[i]);
            sum *= tki_exp2((before - top) * TKI_LOG2_E);
            TKI_EACH (i, TKI_PACK) sum += tki_exp2((x.v[i] - top) * TKI_LOG2_E);
        });
        all.top = tki_reduce_block(top, tki_larger());
        all.sum = tki_reduce_block(sum * __expf(top - all.top), tki_plus());
    }
    if (threadIdx.x == 0 && args.stats) args.stats[blockIdx.x] = all;
    const float row_weight = args.weights ? args.weights[blockIdx.x] : 1;
    if (threadIdx.x == 0 && !args.stats)
        args.losses[blockIdx.x] = counts ? row_weight * (logf(all.sum) - (all.at_target - all.top)) : 0;

    /* The second pass. Only the target's pack and those with padding need more than the softmax. */
    const float weight = row_weight * args.weight;
    const float factor = counts ? weight / all.sum : 0;
    const int gradient_columns = args.gradient && !args.stats ? (int)args.padded : 0;
    each_pack(gradient_columns, [&](int column, tki_pack x) {
        TKI_EACH (i, TKI_PACK) x.v[i] = tki_exp2((x.v[i] - all.top) * TKI_LOG2_E) * factor;
        if (column == (hot & -TKI_PACK) || column > vocab - TKI_PACK) {
            TKI_EACH (i, TKI_PACK) {
                const float one_hot = column + i == hot ? weight : 0;
                x.v[i] = i >= vocab - column ? 0 : x.v[i] - one_hot;
            }
        }
        Packs::store(row, 0, column, args.padded, x);
    });
}

void tki_cuda_cross_entropy(tki_device *device, const tki_cross_entropy_args *args) {
    if (args->padded > 1 << 30)
        tki_fail_as(device->env, TK_ERROR_UNSUPPORTED, "a GPU holds at most 2^30 ids of a vocabulary");
    enum { LEAST_PACKS = 4 }; /* of a thread, before a block gets another warp */
    const int64_t warps = tki_ceil_div(args->padded, (int64_t)LEAST_PACKS * TKI_WARP_COLUMNS);
    const dim3 threads((unsigned)tki_min(TKI_LOSS_THREADS, TKI_WARP * warps));
    tki_with_packs(args->padded, {args->logits}, [&](auto packs) {
        const int kept = packs.AT_ONCE > 1 ? (int)tki_min(args->padded, TKI_MOST_KEPT_LOGITS) : 0;
        const tki_grid grid = {"cross_entropy", args->rows, threads, kept * (int)sizeof(uint16_t)};
        tki_launch(device, tki_cross_entropy_kernel<decltype(packs)>, grid, tki_loss_job{*args, kept});
    });
}

/* ======== cuda/soft_loss ========================================================================================== */

/* The head's loss with its options. */

TKI_API void tki_cuda_logit_stats(tki_device *device, const tki_soft_loss_args *args);
TKI_API void tki_cuda_soft_loss(tki_device *device, const tki_soft_loss_args *args);
/* device/soft_loss.h has the formulas and their letters. A block has one row of logits, and a thread every 256th pack
 * of it. The statistics take one pass, in which a thread's sums shrink whenever its maximum rises. */

#include <float.h>

/* A pack of the block's row, after the cap. */
TKI_DEVICE tki_pack tki_load_capped(const tki_view &view, int64_t column, int64_t columns, float cap) {
    tki_pack x = tki_load_pack(view, blockIdx.x, column, columns);
    if (cap > 0)
        TKI_EACH (i, TKI_PACK) x.v[i] = cap * tanhf(__fdividef(x.v[i], cap));
    return x;
}

/* Shrinks the sums to fit new tops, which are at least the old ones. */
TKI_DEVICE void tki_raise_tops(tki_logit_stats &stats, float top, float teacher_top, float cooling) {
    const float teacher_shrink = __expf((stats.teacher_top - teacher_top) * cooling);
    stats.sum *= __expf(stats.top - top);
    stats.warm_sum *= __expf((stats.top - top) * cooling);
    stats.teacher_sum *= teacher_shrink;
    stats.gap *= teacher_shrink;
    stats.top = top;
    stats.teacher_top = teacher_top;
}

TKI_DEVICE void tki_add_logits(const tki_soft_loss_args &args, int64_t column, float cooling, tki_logit_stats &stats) {
    const int64_t count = args.vocab - column;
    const int64_t target = args.targets[blockIdx.x] - args.first_id;
    const tki_pack z = tki_load_capped(args.logits, column, args.vocab, args.loss.cap);
    tki_pack u = {};
    if (args.teacher.data) u = tki_load_capped(args.teacher, column, args.vocab, args.loss.teacher_cap);
    float top = stats.top, teacher_top = stats.teacher_top;
    TKI_EACH (i, TKI_PACK) {
        if (i >= count) continue;
        top = fmaxf(top, z.v[i]);
        teacher_top = fmaxf(teacher_top, u.v[i]);
    }
    tki_raise_tops(stats, top, teacher_top, cooling);
    TKI_EACH (i, TKI_PACK) {
        if (i >= count) continue;
        stats.sum += __expf(z.v[i] - top);
        stats.total += z.v[i];
        if (column + i == target) stats.at_target = z.v[i];
        if (!args.teacher.data) continue;
        const float share = __expf((u.v[i] - teacher_top) * cooling);
        stats.warm_sum += __expf((z.v[i] - top) * cooling);
        stats.teacher_sum += share;
        if (share != 0) stats.gap += share * (u.v[i] - z.v[i]) * cooling; /* u may be -infinity */
    }
}

static __global__ void __launch_bounds__(TKI_BLOCK) tki_logit_stats_kernel(const tki_soft_loss_args args) {
    tki_logit_stats *out = args.stats + args.rank * args.rows + blockIdx.x;
    if (args.targets[blockIdx.x] == TK_IGNORE) {
        if (threadIdx.x == 0) *out = tki_logit_stats();
        return;
    }
    const float cooling = __fdividef(1, args.loss.temperature);
    tki_logit_stats stats = {-FLT_MAX, 0, 0, 0, 0, args.teacher.data ? -FLT_MAX : 0, 0, 0};
    for (int64_t c = threadIdx.x * TKI_PACK; c < args.vocab; c += TKI_BLOCK * TKI_PACK)
        tki_add_logits(args, c, cooling, stats);
    const float top = tki_reduce_block(stats.top, tki_larger());
    const float teacher_top = tki_reduce_block(stats.teacher_top, tki_larger());
    tki_raise_tops(stats, top, teacher_top, cooling);
    stats.sum = tki_reduce_block(stats.sum, tki_plus());
    stats.at_target = tki_reduce_block(stats.at_target, tki_plus());
    stats.total = tki_reduce_block(stats.total, tki_plus());
    stats.warm_sum = tki_reduce_block(stats.warm_sum, tki_plus());
    stats.teacher_sum = tki_reduce_block(stats.teacher_sum, tki_plus());
    stats.gap = tki_reduce_block(stats.gap, tki_plus());
    if (threadIdx.x == 0) *out = stats;
}

/* A pack of dlogits = dz (1 - (z / cap)^2), which is 0 past the vocabulary. */
TKI_DEVICE tki_pack tki_soft_gradient(const tki_soft_loss_args &args, const tki_logit_stats &stats,
                                      const tki_soft_slopes &slopes, int64_t column) {
    const float cooling = __fdividef(1, args.loss.temperature);
    const float inverse_cap = args.loss.cap > 0 ? __fdividef(1, args.loss.cap) : 0;
    const int64_t target = args.targets[blockIdx.x] - args.first_id;
    const tki_pack z = tki_load_capped(args.logits, column, args.vocab, args.loss.cap);
    tki_pack u = {}, dlogits;
    if (args.teacher.data) u = tki_load_capped(args.teacher, column, args.vocab, args.loss.teacher_cap);
    TKI_EACH (i, TKI_PACK) {
        float dz = __expf(z.v[i] - stats.top) * slopes.plain - slopes.even;
        if (column + i == target) dz -= slopes.hot;
        if (args.teacher.data) {
            dz += __expf((z.v[i] - stats.top) * cooling) * slopes.warm;
            dz -= __expf((u.v[i] - stats.teacher_top) * cooling) * slopes.teacher;
        }
        if (inverse_cap > 0) dz *= 1 - (z.v[i] * inverse_cap) * (z.v[i] * inverse_cap);
        dlogits.v[i] = column + i < args.vocab ? dz : 0;
    }
    return dlogits;
}

static __global__ void __launch_bounds__(TKI_BLOCK)
    tki_soft_loss_kernel(const __grid_constant__ tki_soft_loss_args args) {
    const bool counts = args.targets[blockIdx.x] != TK_IGNORE;
    const float weight = args.weights ? args.weights[blockIdx.x] : 1;
    const tki_logit_stats stats = tki_merge_logit_stats(&args.loss, args.stats + blockIdx.x, args.ranks, args.rows);
    if (threadIdx.x == 0) {
        if (args.losses) args.losses[blockIdx.x] = counts ? weight * tki_soft_loss_of(&args.loss, &stats) : 0;
        if (args.log_probs) args.log_probs[blockIdx.x] = counts ? tki_target_log_prob(&stats) : 0;
    }
    if (!args.dlogits.data) return;
    const tki_soft_slopes slopes = tki_soft_slopes_of(&args.loss, &stats, weight * args.weight);
    for (int64_t c = threadIdx.x * TKI_PACK; c < args.padded; c += TKI_BLOCK * TKI_PACK) {
        tki_pack dlogits = {};
        if (counts && c < args.vocab) dlogits = tki_soft_gradient(args, stats, slopes, c);
        tki_any_packs::store(args.dlogits, blockIdx.x, c, args.padded, dlogits);
    }
}

void tki_cuda_logit_stats(tki_device *device, const tki_soft_loss_args *args) {
    tki_launch(device, tki_logit_stats_kernel, {"logit_stats", args->rows, dim3(TKI_BLOCK), 0}, *args);
}

void tki_cuda_soft_loss(tki_device *device, const tki_soft_loss_args *args) {
    tki_launch(device, tki_soft_loss_kernel, {"soft_loss", args->rows, dim3(TKI_BLOCK), 0}, *args);
}

/* ======== cuda/update ============================================================================================= */

/* The passes over gradients and weights: their norms, their initial values, Adam, and Muon's. */

TKI_API void tki_cuda_measure(tki_device *device, const tki_measure_args *args);
TKI_API void tki_cuda_init(tki_device *device, const tki_init_args *args);
TKI_API void tki_cuda_adam(tki_device *device, const tki_adam_args *args);
TKI_API void tki_cuda_momentum(tki_device *device, const tki_momentum_args *args);
TKI_API void tki_cuda_normalize(tki_device *device, const tki_normalize_args *args);
TKI_API void tki_cuda_descend(tki_device *device, const tki_descend_args *args);
/* These kernels work on flat arrays of any alignment. A model has many small tensors, so measuring and Adam are
 * multi-tensor kernels: one launch takes a list of *runs* of elements, and each block finds its own run. */

/* The first element of this thread's pack of a flat array. */
TKI_DEVICE int64_t tki_flat_index() { return ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) * TKI_PACK; }

/* A thread for each pack of a flat array. */
static tki_grid tki_flat_grid(const char *name, int64_t count) {
    const int64_t threads = tki_min(TKI_BLOCK, TKI_WARP * tki_ceil_div(count, TKI_WARP_COLUMNS));
    return {name, tki_ceil_div(count, threads * TKI_PACK), dim3((unsigned)threads), 0};
}

/* Thread 0 writes the block's totals, or adds them. */
TKI_DEVICE void tki_reduce_totals(const tki_totals &own, tki_totals *to, bool accumulate) {
    const double sum = tki_reduce_block(own.sum, tki_plus());
    const long long zeros = tki_reduce_block((long long)own.zeros, tki_plus());
    const uint32_t largest = tki_reduce_block(own.largest, tki_larger());
    if (threadIdx.x > 0) return;
    const tki_totals before = accumulate ? *to : tki_totals();
    *to = {before.sum + sum, before.zeros + zeros, max(before.largest, largest)};
}

/* The runs of one launch. Each has blocks of its own, in order. */
template <class Args> struct tki_list_job {
    Args runs[TKI_MOST_LISTED];
    int64_t ends[TKI_MOST_LISTED]; /* the block after each run's last. Unused entries repeat the total. */
    int64_t share;                 /* the elements of a block */
    tki_totals *block_totals;      /* only for measuring */

    /* Finds this block's run by bisection, and sets `first` to the block's first element in it. */
    __device__ __forceinline__ const Args &find(int64_t &first) const {
        int run = 0;
        for (int span = TKI_MOST_LISTED / 2; span; span /= 2) run += blockIdx.x >= ends[run + span - 1] ? span : 0;
        first = (blockIdx.x - (run ? ends[run - 1] : 0)) * share;
        return runs[run];
    }
    __host__ __device__ int64_t blocks() const { return ends[TKI_MOST_LISTED - 1]; }
};

template <class Args> static tki_list_job<Args> tki_list_job_of(const Args *run, int64_t share) {
    tki_list_job<Args> job = {};
    job.share = share;
    int64_t blocks = 0;
    for (int i = 0; i < TKI_MOST_LISTED; i++) {
        if (run) {
            job.runs[i] = *run;
            blocks += tki_ceil_div(run->count, share);
            run = run->next;
        }
        job.ends[i] = blocks;
    }
    return job;
}

typedef tki_list_job<tki_measure_args> tki_measure_job;

/* The sum, the zeros and the largest magnitude of a block's elements, into block_totals[block]. A block that is alone
 * adds them to the result itself. Sums are in double precision, where no square of a float overflows. SQUARES is the
 * usual case of a 2-norm, which needs no pow. */
template <bool SQUARES>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_measure_kernel(const __grid_constant__ tki_measure_job job) {
    int64_t first;
    const tki_measure_args args = job.find(first);
    const int64_t end = tki_min(args.count, first + job.share);
    tki_totals own = {};
    for (int64_t at = first + threadIdx.x * TKI_PACK; at < end; at += blockDim.x * TKI_PACK) {
        const tki_pack x = tki_load_pack(args.x, 0, at, end);
        int zeros = (int)tki_min(TKI_PACK, end - at); /* the zeros past the end do not count */
        TKI_EACH (i, TKI_PACK) {
            const uint32_t size = __float_as_uint(x.v[i]) & TKI_MAGNITUDE_BITS;
            const double wide = x.v[i];
            if (SQUARES) {
                own.sum += wide * wide;
            } else {
                own.sum += args.power == 0 ? wide : pow(fabs(wide) / args.unit, args.power);
            }
            own.largest = max(own.largest, size);
            zeros -= size != 0 ? 1 : 0;
        }
        own.zeros += zeros;
    }
    if (SQUARES) own.sum /= args.unit * args.unit;
    tki_reduce_totals(own, gridDim.x == 1 ? args.totals : job.block_totals + blockIdx.x, gridDim.x == 1);
}

/* Adds all the blocks' totals to the result, in one block. */
static __global__ void __launch_bounds__(TKI_BLOCK)
    tki_measure_finish_kernel(const __grid_constant__ tki_measure_job job) {
    tki_totals own = {};
    for (int64_t block = threadIdx.x; block < job.blocks(); block += blockDim.x) {
        const tki_totals other = job.block_totals[block];
        own = {own.sum + other.sum, own.zeros + other.zeros, max(own.largest, other.largest)};
    }
    tki_reduce_totals(own, job.runs[0].totals, true);
}

void tki_cuda_measure(tki_device *device, const tki_measure_args *args) {
    int64_t count = 0;
    for (const tki_measure_args *run = args; run; run = run->next) count += run->count;
    /* Each run may end in a block that is not full, and block_totals has to have room for those too. */
    const int64_t share = tki_ceil_div(count, TKI_MEASURE_BLOCKS - TKI_MOST_LISTED);
    enum { LEAST_PACKS = 4 }; /* of a thread */
    tki_measure_job job = tki_list_job_of(args, tki_round_up(share, (int64_t)LEAST_PACKS * TKI_BLOCK * TKI_PACK));
    job.block_totals = tki_cuda_of(device)->block_totals;
    tki_grid grid = tki_flat_grid("measure", count);
    grid.blocks = job.blocks();
    tki_launch(device, args->power == 2 ? tki_measure_kernel<true> : tki_measure_kernel<false>, grid, job);
    if (grid.blocks > 1) tki_launch(device, tki_measure_finish_kernel, {"measure", 1, dim3(TKI_BLOCK), 0}, job);
}

/* The fp32 master weights of the pack at `at`. A master of bf16 is stored as the bf16 weight, which is its high half
 * rounded, and a signed 16-bit remainder: see tki_weights_split. */
TKI_DEVICE tki_pack tki_load_masters(const tki_weights &weights, int64_t at, int64_t count) {
    if (weights.type != TK_BF16)
        return tki_load_floats((const float *)(weights.master ? weights.master : weights.data) + at, count - at);
    const tki_halves high = tki_load_halves((const uint16_t *)weights.data + at, count - at);
    const tki_halves low = tki_load_halves((const uint16_t *)weights.master + at, count - at);
    tki_pack w;
    TKI_EACH (i, TKI_PACK) {
        const uint32_t rounded = (high.v[i / 2] >> (i % 2 * 16)) << 16;
        const int16_t remainder = (int16_t)(low.v[i / 2] >> (i % 2 * 16));
        w.v[i] = __uint_as_float(rounded + (uint32_t)remainder);
    }
    return w;
}

/* Stores master weights, and the rounded weights that the model computes with. */
TKI_DEVICE void tki_store_masters(const tki_weights &weights, int64_t at, int64_t count, const tki_pack &w) {
    if (weights.type != TK_BF16) {
        if (weights.master) tki_store_floats((float *)weights.master + at, count - at, w);
        tki_any_packs::store(tki_view_of(weights.data, weights.type, 0), 0, at, count, w);
        return;
    }
    tki_halves high = {}, low = {};
    TKI_EACH (i, TKI_PACK) {
        /* A GPU's NaN is 0x7FFFFFFF, which would round to -0, so the usual quiet NaN takes its place. */
        const uint32_t bits = isnan(w.v[i]) ? 0x7FC00000U : __float_as_uint(w.v[i]);
        high.v[i / 2] |= ((bits + TKI_HALF_BF16_STEP) >> 16) << (i % 2 * 16);
        low.v[i / 2] |= (bits & 0xFFFFU) << (i % 2 * 16);
    }
    tki_store_halves((uint16_t *)weights.data + at, count - at, high);
    tki_store_halves((uint16_t *)weights.master + at, count - at, low);
}

/* weights[i] = mean + deviation x draw number first + i. The product and the sum round separately, as on the CPU. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_init_kernel(const tki_init_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    tki_pack w;
    float pair[2] = {0, 0}; /* normal draws come two at a time */
    TKI_EACH (i, TKI_PACK) {
        const int64_t draw = args.first + at + i;
        if (args.deviation != 0 && (i == 0 || draw % 2 == 0)) tki_normal_pair(pair, args.key, draw - draw % 2);
        float unit;
        if (args.uniform) {
            unit = tki_flat_draw(args.key, draw);
        } else {
            unit = draw % 2 ? pair[1] : pair[0];
        }
        w.v[i] = __fadd_rn(args.mean, __fmul_rn(args.deviation, unit));
    }
    tki_store_masters(args.weights, at, args.count, w);
}

void tki_cuda_init(tki_device *device, const tki_init_args *args) {
    tki_launch(device, tki_init_kernel, tki_flat_grid("init", args->count), *args);
}

/* Adam on a pack a thread. One pass unscales and clips the gradients, updates the moments and the masters, rounds the
 * weights, and zeroes the gradients. tki_adam_args gives the formulas. ALL_FP32 is the usual case, in which no
 * run has 16-bit gradients. */
template <bool ALL_FP32>
static __global__ void __launch_bounds__(TKI_BLOCK)
    tki_adam_kernel(const __grid_constant__ tki_list_job<tki_adam_args> job) {
    int64_t first;
    const tki_adam_args &args = job.find(first);
    const int64_t at = first + threadIdx.x * TKI_PACK;
    const int64_t left = args.count - at;
    if (left <= 0) return;
    const tki_view gradient_view = tki_view_of(args.gradients, ALL_FP32 ? TK_F32 : args.gradient_type, 0);
    const tki_pack gradients = tki_any_packs::load(gradient_view, 0, at, args.count);
    tki_pack m = tki_load_floats(args.m + at, left);
    tki_pack v = tki_load_floats(args.v + at, left);
    tki_pack w = tki_load_masters(args.weights, at, args.count);
    TKI_EACH (i, TKI_PACK) {
        const float g = args.gradient_scale * gradients.v[i] + args.l2 * w.v[i];
        m.v[i] += args.one_minus_beta1 * (g - m.v[i]);
        v.v[i] += args.one_minus_beta2 * (g * g - v.v[i]);
        w.v[i] = args.shrink * w.v[i] - args.rate * (m.v[i] / (sqrtf(v.v[i]) * args.v_correction + args.epsilon));
    }
    tki_store_masters(args.weights, at, args.count, w);
    tki_store_floats(args.m + at, left, m);
    tki_store_floats(args.v + at, left, v);
    tki_any_packs::store(gradient_view, 0, at, args.count, tki_pack());
}

void tki_cuda_adam(tki_device *device, const tki_adam_args *args) {
    const tki_list_job<tki_adam_args> job = tki_list_job_of(args, (int64_t)TKI_BLOCK * TKI_PACK);
    bool all_fp32 = true;
    for (const tki_adam_args *run = args; run; run = run->next)
        if (run->gradient_type != TK_F32) all_fp32 = false;
    const tki_grid grid = {"adam", job.blocks(), dim3(TKI_BLOCK), 0};
    tki_launch(device, all_fp32 ? tki_adam_kernel<true> : tki_adam_kernel<false>, grid, job);
}

/* Updates Muon's momentum, writes the direction that follows from it, and zeroes the gradients. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_momentum_kernel(const tki_momentum_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    const tki_pack gradients = tki_any_packs::load(args.gradients, 0, at, args.count);
    tki_pack m = tki_load_floats(args.m + at, args.count - at);
    tki_pack direction;
    TKI_EACH (i, TKI_PACK) {
        const float g = args.gradient_scale * gradients.v[i];
        m.v[i] += args.one_minus_momentum * (g - m.v[i]);
        direction.v[i] = m.v[i] + args.look_ahead * (g - m.v[i]);
    }
    tki_store_floats(args.m + at, args.count - at, m);
    tki_any_packs::store(args.gradients, 0, at, args.count, tki_pack());
    if (args.direction.data) tki_any_packs::store(args.direction, 0, at, args.count, direction);
}

void tki_cuda_momentum(tki_device *device, const tki_momentum_args *args) {
    tki_launch(device, tki_momentum_kernel, tki_flat_grid("momentum", args->count), *args);
}

static __global__ void __launch_bounds__(TKI_BLOCK) tki_normalize_kernel(const tki_normalize_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    const float factor = tki_normalizing_factor(&args);
    tki_pack x = tki_any_packs::load(args.x, 0, at, args.count);
    TKI_EACH (i, TKI_PACK) x.v[i] *= factor;
    tki_any_packs::store(args.y, 0, at, args.count, x);
}

void tki_cuda_normalize(tki_device *device, const tki_normalize_args *args) {
    tki_launch(device, tki_normalize_kernel, tki_flat_grid("normalize", args->count), *args);
}

static __global__ void __launch_bounds__(TKI_BLOCK) tki_descend_kernel(const tki_descend_args args) {
    const int64_t at = tki_flat_index();
    if (at >= args.count) return;
    const tki_pack direction = tki_any_packs::load(args.direction, 0, at, args.count);
    tki_pack w = tki_load_masters(args.weights, at, args.count);
    TKI_EACH (i, TKI_PACK) w.v[i] = args.shrink * w.v[i] - args.rate * direction.v[i];
    tki_store_masters(args.weights, at, args.count, w);
}

void tki_cuda_descend(tki_device *device, const tki_descend_args *args) {
    tki_launch(device, tki_descend_kernel, tki_flat_grid("descend", args->count), *args);
}

/* ======== cuda/nccl =============================================================================================== */

/* The transport over NCCL, which TRAINKIT_NCCL builds in. comm/transport.h gives the contracts. */

#ifdef TRAINKIT_NCCL
TKI_API void tki_nccl_identify(tki_device *device, tki_unique_id *id);
TKI_API void tki_nccl_open(tki_channel *world, const tki_unique_id *id, void *callers);
TKI_API void tki_nccl_split(tki_channel *world, tki_channel *part, int color);
TKI_API void tki_nccl_start(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket);
TKI_API void tki_nccl_wait(tki_channel *channel, int64_t ticket);
TKI_API void tki_nccl_poll(tki_channel *world);
TKI_API void tki_nccl_abort(tki_channel *world);
TKI_API void tki_nccl_close(tki_channel *channel);
#endif
/* Each channel, which is a group of ranks, has a *link*: a nonblocking communicator and a stream of its own. A batch of
 * exchanges is one NCCL group call on that stream. One event makes it follow the context's stream, and another lets
 * that stream wait for it. These streams have the highest priority, so that an exchange does not queue behind the
 * blocks of the kernel that it is meant to overlap.
 *
 * Kernels of two communicators deadlock if two GPUs start them in opposite orders and cannot run both at once. So each
 * batch also follows the one before it on any other link, unless NCCL has been asked to keep that order itself.
 *
 * An NCCL kernel whose peer has died never ends, and the rank's thread may be stuck waiting for the GPU. So each rank
 * has a watchdog thread, which aborts all of its communicators after a timeout or an error. That frees the GPU.
 * The stuck thread may hold a lock of the driver, as a kernel's first launch does, and then any CUDA call would block.
 * So the watchdog makes none while it watches. It reads counters in pinned memory, which the links' streams write.
 *
 * One lock guards all the state here, and every use of a communicator. It is never held in a call that may wait for the
 * GPU or set the context's error. A failure under the lock goes to a separate tki_env, whose first error aborts every
 * communicator. The rank's thread then adopts that error through tki_cuda_poll_errors. */

#ifdef TRAINKIT_NCCL
#include <nccl.h>
#include <stdlib.h>

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 18, 0)
#error "TRAINKIT_NCCL needs NCCL 2.18 or later, for ncclCommSplit"
#endif

enum { TKI_NCCL_RING = 64 }; /* the batches of a channel by which the host may run ahead of the GPU */

#define TKI_NCCL_WATCH_SECONDS 0.01 /* between the watchdog's rounds */
/* A wait spins for this long before it sleeps, since a launch takes microseconds and a new connection far longer. */
#define TKI_NCCL_SPIN_SECONDS 0.01

/* How far a link's stream has got, in launches. The GPU writes it, and the watchdog reads it. */
struct tki_nccl_progress {
    int64_t reached;
    int64_t finished;
};

/* A channel's state. */
struct tki_nccl_link {
    ncclComm_t comm; /* atomic: a thread of NCCL's sets it at the end of a split */
    bool ended;      /* it has been aborted, or is being destroyed */
    struct tki_nccl *nccl;
    tki_nccl_link *next;
    cudaStream_t stream;
    /* A batch's events, by its ticket modulo the ring. */
    cudaEvent_t reached[TKI_NCCL_RING]; /* on the context's stream, before the batch */
    cudaEvent_t done[TKI_NCCL_RING];    /* on this stream, after it */
    int64_t started;                    /* the latest ticket that is on the stream */
    int64_t launches;                   /* so far. A batch that comes in parts takes several. */
    tki_nccl_progress *progress;        /* in pinned memory */
    int64_t watched;                    /* the latest launch that the watchdog has seen running */
    double deadline;                    /* of that launch */
};

/* What all of a rank's channels share with its watchdog. */
struct tki_nccl {
    tki_nccl_link first; /* the world's link, which heads the list of all */
    tki_monitor monitor; /* the lock */
    tki_thread watchdog;
    bool watching;         /* the watchdog has made its one CUDA call */
    tki_env env;           /* takes the failures that happen under the lock */
    tki_device device;     /* a copy of the rank's device, whose errors go to that env */
    tki_channel world;     /* likewise, of the rank's world */
    ncclComm_t awaited;    /* the communicator whose call may be in progress */
    bool orders_launches;  /* NCCL itself keeps the host's order among communicators */
    tki_nccl_link *latest; /* the open link that launched last, or NULL. Only the rank's thread uses it. */
    bool must_leak;        /* a split that we cannot abort may yet write to first.comm, so this is never freed */
};

static tki_nccl_link *tki_link_of(const tki_channel *channel) { return (tki_nccl_link *)channel->state; }
static ncclComm_t tki_nccl_comm(tki_nccl_link *link) { return __atomic_load_n(&link->comm, __ATOMIC_ACQUIRE); }

static bool tki_nccl_check(tki_env *env, ncclResult_t status, const char *what) {
    if (status == ncclSuccess || status == ncclInProgress) return true;
    const char *detail = ncclGetLastError(NULL);
    return tki_fail_as(env, TK_ERROR_RANKS, "NCCL failed at or before %s: %s%s%s", what, ncclGetErrorString(status),
                       *detail ? ": " : "", detail);
}

/* These are for the holder of the lock. After a failure the communicators are gone, so no call is made. */
#define TKI_NCCL(nccl, call, ...) (!(nccl)->env.failed && tki_nccl_check(&(nccl)->env, call(__VA_ARGS__), #call))

/* Whether a communicator's last call is still in progress. An asynchronous error becomes a failure here. */
static bool tki_nccl_is_busy(tki_nccl *nccl, ncclComm_t comm, const char *what) {
    ncclResult_t state = ncclSuccess;
    if (!TKI_NCCL(nccl, ncclCommGetAsyncError, comm, &state)) return false;
    if (!tki_nccl_check(&nccl->env, state, what)) return false;
    return state == ncclInProgress;
}

/* An error is already set, so the status has nowhere to go. */
static void tki_nccl_abort_link(tki_nccl_link *link) {
    const ncclComm_t comm = tki_nccl_comm(link);
    if (!comm || link->ended) return;
    link->ended = true;
    ncclCommAbort(comm);
}

/* Called, with the lock held, by the first failure in nccl->env. */
static void tki_nccl_abort_all(void *listener) {
    tki_nccl *nccl = (tki_nccl *)listener;
    /* The rank's thread is told first, because an aborted exchange looks like a finished one. */
    __atomic_store_n(&tki_cuda_of(&nccl->device)->alert, &nccl->env, __ATOMIC_SEQ_CST);

    /* Within a group call, all kernels are told to stop before NCCL waits for any. */
    const bool grouped = ncclGroupStart() == ncclSuccess;
    /* NCCL does wait for a call in progress, which the others' kernels may be holding up, so the others come first. */
    for (tki_nccl_link *link = &nccl->first; link; link = link->next)
        if (tki_nccl_comm(link) != nccl->awaited) tki_nccl_abort_link(link);
    /* If that call is a split, it may yet produce a communicator, which comes after the world's in the list. */
    for (tki_nccl_link *link = &nccl->first; link; link = link->next) tki_nccl_abort_link(link);
    if (grouped) ncclGroupEnd();
}

/* The caller holds the lock. This waits for a communicator to complete its last call, releases the lock, and returns
 * whether the context has no error. */
static bool tki_nccl_wait_and_unlock(tki_channel *channel, ncclComm_t comm, const char *what) {
    tki_nccl *nccl = tki_link_of(channel)->nccl;
    nccl->awaited = comm;
    const double began = tki_seconds();
    while (tki_nccl_is_busy(nccl, comm, what)) {
        const double waited = tki_seconds() - began;
        if (waited > channel->timeout) tki_fail_to_wait(&nccl->world);
        tki_unlock(&nccl->monitor);
        tki_pause(waited > TKI_NCCL_SPIN_SECONDS);
        tki_lock(&nccl->monitor);
    }
    tki_unlock(&nccl->monitor);
    return tki_cuda_poll_errors(channel->device);
}

/* The watchdog's look at one link. A launch's time counts from when the GPU reaches it, so that a long queue of other
 * work is not taken for a hang. */
static void tki_nccl_inspect(tki_nccl *nccl, tki_nccl_link *link) {
    if (tki_nccl_comm(link)) tki_nccl_is_busy(nccl, tki_nccl_comm(link), "an exchange");
    const int64_t reached = __atomic_load_n(&link->progress->reached, __ATOMIC_ACQUIRE);
    const int64_t finished = __atomic_load_n(&link->progress->finished, __ATOMIC_ACQUIRE);
    if (finished >= reached) return;
    if (link->watched != reached) {
        link->watched = reached;
        link->deadline = tki_seconds() + nccl->world.timeout;
    } else if (tki_seconds() > link->deadline) {
        tki_fail_to_wait(&nccl->world);
    }
}

/* The watchdog thread. It ends when the world closes, or after a failure. */
static void *tki_nccl_watch(void *argument) {
    tki_nccl *nccl = (tki_nccl *)argument;
    tki_lock(&nccl->monitor);
    tki_cuda_enter(&nccl->device); /* An abort on a thread with no current device would open GPU 0. */
    nccl->watching = true;
    tki_notify(&nccl->monitor);
    while (!nccl->first.ended && !nccl->env.failed) {
        const char *alarm = nccl->world.alarm ? __atomic_load_n(nccl->world.alarm, __ATOMIC_ACQUIRE) : NULL;
        if (alarm) tki_fail_as(&nccl->env, TK_ERROR_RANKS, "%s", alarm);
        for (tki_nccl_link *link = &nccl->first; link; link = link->next) tki_nccl_inspect(nccl, link);
        tki_monitor_wait(&nccl->monitor, tki_seconds() + TKI_NCCL_WATCH_SECONDS);
    }
    tki_unlock(&nccl->monitor);
    return NULL;
}

struct tki_progress_job {
    int64_t *counter;
    int64_t value;
};

static __global__ void tki_progress_kernel(tki_progress_job job) { *job.counter = job.value; }

/* Sets one of a link's counters to its number of launches, once its stream gets here. */
static void tki_nccl_report_progress(tki_device *device, const tki_nccl_link *link, int64_t *counter) {
    const tki_progress_job job = {counter, link->launches};
    tki_launch(device, tki_progress_kernel, {"an exchange", 1, dim3(1), 0, link->stream}, job);
}

/* Creates a link's stream, its counters and its events. */
static bool tki_nccl_create_stream(tki_device *device, tki_nccl_link *link) {
    int lowest = 0;
    int highest = 0;
    if (!tki_cuda_enter(device)) return false;
    if (!TKI_CUDA(device, cudaDeviceGetStreamPriorityRange, &lowest, &highest)) return false;
    if (!TKI_CUDA(device, cudaStreamCreateWithPriority, &link->stream, cudaStreamNonBlocking, highest)) return false;
    if (!TKI_CUDA(device, cudaMallocHost, (void **)&link->progress, sizeof *link->progress)) return false;
    memset(link->progress, 0, sizeof *link->progress);
    tki_nccl_report_progress(device, link, &link->progress->reached); /* This loads the kernel before any exchange. */
    for (int i = 0; i < TKI_NCCL_RING; i++) {
        if (!TKI_CUDA(device, cudaEventCreateWithFlags, &link->reached[i], cudaEventDisableTiming)) return false;
        if (!TKI_CUDA(device, cudaEventCreateWithFlags, &link->done[i], cudaEventDisableTiming)) return false;
    }
    return !device->env->failed;
}

static void tki_nccl_destroy_stream(tki_device *device, tki_nccl_link *link) {
    for (int i = 0; i < TKI_NCCL_RING; i++) {
        if (link->reached[i]) TKI_CUDA(device, cudaEventDestroy, link->reached[i]);
        if (link->done[i]) TKI_CUDA(device, cudaEventDestroy, link->done[i]);
    }
    if (!link->stream) return;
    TKI_CUDA(device, cudaStreamSynchronize, link->stream); /* It may have yet to write a counter. */
    TKI_CUDA(device, cudaStreamDestroy, link->stream);
    if (link->progress) TKI_CUDA(device, cudaFreeHost, link->progress);
}

/* Refuses the release whose nonblocking communicators hang at random, and finds out who keeps the order of launches. It
 * asks the library that was loaded, which need not be the header's. */
static bool tki_nccl_check_release(tki_env *env, tki_nccl *nccl) {
    int version = 0;
    if (!tki_nccl_check(env, ncclGetVersion(&version), "ncclGetVersion")) return false;
    const int first_that_hangs = NCCL_VERSION(2, 26, 0);
    const int first_that_is_mended = NCCL_VERSION(2, 27, 0);
    if (version >= first_that_hangs && version < first_that_is_mended)
        return tki_fail_as(env, TK_ERROR_UNSUPPORTED,
                           "NCCL 2.26.%d can hang with the nonblocking communicators that trainkit uses: install 2.27 "
                           "or later",
                           version - first_that_hangs);
    const char *setting = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    const bool knows_the_setting = version >= NCCL_VERSION(2, 26, 0);
    nccl->orders_launches = knows_the_setting && setting && strcmp(setting, "1") == 0;
    return true;
}

void tki_nccl_identify(tki_device *device, tki_unique_id *id) {
    static_assert(sizeof(ncclUniqueId) == sizeof *id, "an id is passed on whole");
    if (tki_cuda_enter(device)) tki_nccl_check(device->env, ncclGetUniqueId((ncclUniqueId *)id), "ncclGetUniqueId");
}

/* Makes the world a duplicate of the caller's communicator, which is never ours to abort. The split blocks if that one
 * does. It is called with the lock held, and releases it. */
static void tki_nccl_duplicate(tki_nccl *nccl, tki_channel *world, ncclComm_t callers, ncclConfig_t *config) {
    const int ours = tki_cuda_of(world->device)->ordinal;
    int theirs = ours;
    if (TKI_NCCL(nccl, ncclCommCuDevice, callers, &theirs) && theirs != ours)
        tki_fail(&nccl->env, "the ncclComm_t is on GPU %d, but the context is on GPU %d", theirs, ours);
    (void)TKI_NCCL(nccl, ncclCommCount, callers, &world->size);
    (void)TKI_NCCL(nccl, ncclCommUserRank, callers, &world->rank);
    const bool began = TKI_NCCL(nccl, ncclCommSplit, callers, 0, world->rank, &nccl->first.comm, config);
    tki_nccl_wait_and_unlock(world, callers, "ncclCommSplit");
    nccl->must_leak = began && !tki_nccl_comm(&nccl->first);
}

void tki_nccl_open(tki_channel *world, const tki_unique_id *id, void *callers) {
    tki_device *device = world->device;
    tki_nccl *nccl = (tki_nccl *)tki_alloc(device->env, 1, sizeof *nccl, "NCCL");
    if (!nccl) return;
    tki_monitor_open(&nccl->monitor);
    nccl->env.on_failure = tki_nccl_abort_all;
    nccl->env.listener = nccl;
    nccl->device = *device;
    nccl->device.env = &nccl->env;
    nccl->world = *world;
    nccl->world.device = &nccl->device;
    nccl->first.nccl = nccl;
    world->state = &nccl->first;
    if (!tki_nccl_check_release(device->env, nccl)) return;
    if (!tki_nccl_create_stream(device, &nccl->first)) return;
    if (!tki_thread_start(device->env, &nccl->watchdog, tki_nccl_watch, nccl, "NCCL's watchdog")) return;

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclUniqueId unique;
    memcpy(&unique, id, sizeof unique);
    tki_lock(&nccl->monitor);
    while (!nccl->watching) tki_monitor_wait(&nccl->monitor, tki_seconds() + TKI_NCCL_WATCH_SECONDS);
    if (callers) {
        tki_nccl_duplicate(nccl, world, (ncclComm_t)callers, &config);
        return;
    }
    (void)TKI_NCCL(nccl, ncclCommInitRankConfig, &nccl->first.comm, world->size, unique, world->rank, &config);
    tki_nccl_wait_and_unlock(world, nccl->first.comm, "ncclCommInitRankConfig");
}

void tki_nccl_split(tki_channel *world, tki_channel *part, int color) {
    tki_nccl *nccl = tki_link_of(world)->nccl;
    tki_nccl_link *link = (tki_nccl_link *)tki_alloc(world->device->env, 1, sizeof *link, "a group of ranks");
    if (!link) return;
    link->nccl = nccl;
    part->state = link;
    if (!tki_nccl_create_stream(world->device, link)) return;
    tki_lock(&nccl->monitor);
    link->next = nccl->first.next;
    nccl->first.next = link;
    (void)TKI_NCCL(nccl, ncclCommSplit, nccl->first.comm, color, world->rank, &link->comm, NULL);
    tki_nccl_wait_and_unlock(world, nccl->first.comm, "ncclCommSplit");
}

static ncclDataType_t tki_nccl_type(tk_type type) {
    switch (type) {
    case TK_BF16: return ncclBfloat16;
    case TK_F16: return ncclFloat16;
    case TK_I32: return ncclInt32;
    default: return ncclFloat32;
    }
}

/* Adds one exchange to the open group call. An all-to-all is a send and a receive for each peer. */
static ncclResult_t tki_nccl_post(const tki_channel *channel, tk_exchange e) {
    const ncclDataType_t type = tki_nccl_type(e.type);
    const ncclComm_t comm = tki_link_of(channel)->comm;
    const cudaStream_t stream = tki_link_of(channel)->stream;
    const size_t count = (size_t)e.count;
    switch (e.kind) {
    case TK_ALL_REDUCE: return ncclAllReduce(e.from, e.to, count, type, ncclSum, comm, stream);
    case TK_REDUCE_SCATTER: return ncclReduceScatter(e.from, e.to, count, type, ncclSum, comm, stream);
    case TK_ALL_GATHER: return ncclAllGather(e.from, e.to, count, type, comm, stream);
    case TK_BROADCAST: return ncclBroadcast(e.from, e.to, count, type, e.peer, comm, stream);
    case TK_SEND: return ncclSend(e.from, count, type, e.peer, comm, stream);
    case TK_RECEIVE: return ncclRecv(e.to, count, type, e.peer, comm, stream);
    case TK_ALL_TO_ALL: break;
    }
    const size_t row = count * (size_t)tki_type_size(e.type);
    ncclResult_t status = ncclSuccess;
    for (int peer = 0; peer < channel->size && status == ncclSuccess; peer++) {
        status = ncclSend((const char *)e.from + peer * row, count, type, peer, comm, stream);
        if (status == ncclSuccess) status = ncclRecv((char *)e.to + peer * row, count, type, peer, comm, stream);
    }
    return status;
}

/* Makes a link's stream wait for all that a batch has to follow. */
static bool tki_nccl_order_batch(const tki_channel *channel, int64_t ticket) {
    tki_device *device = channel->device;
    const tki_nccl_link *link = tki_link_of(channel);
    const cudaEvent_t reached = link->reached[ticket % TKI_NCCL_RING];
    if (!TKI_CUDA(device, cudaEventRecord, reached, tki_cuda_of(device)->stream)) return false;
    if (!TKI_CUDA(device, cudaStreamWaitEvent, link->stream, reached, 0)) return false;
    if (!tki_cuda_follow_move(device, link->stream, channel->upload)) return false;

    const tki_nccl_link *latest = link->nccl->latest;
    if (link->nccl->orders_launches || !latest || latest == link) return true;
    return TKI_CUDA(device, cudaStreamWaitEvent, link->stream, latest->done[latest->started % TKI_NCCL_RING], 0);
}

/* Makes a batch one group call. The caller holds the lock. */
static void tki_nccl_post_batch(const tki_channel *channel, const tk_exchange *batch, int64_t count) {
    tki_nccl *nccl = tki_link_of(channel)->nccl;
    if (nccl->env.failed) return;
    if (!tki_nccl_check(&nccl->env, ncclGroupStart(), "ncclGroupStart")) return;
    ncclResult_t status = ncclSuccess;
    for (int64_t i = 0; i < count && status == ncclSuccess; i++) status = tki_nccl_post(channel, batch[i]);
    const ncclResult_t end_status = ncclGroupEnd(); /* before any abort, which an open group would put off */
    tki_nccl_check(&nccl->env, status == ncclSuccess ? end_status : status, "an exchange");
}

/* It returns only once the batch is on its stream, so all ranks launch in one order across communicators. */
void tki_nccl_start(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket) {
    tki_device *device = channel->device;
    tki_nccl_link *link = tki_link_of(channel);
    tki_nccl *nccl = link->nccl;
    const cudaEvent_t done = link->done[ticket % TKI_NCCL_RING];
    if (!tki_cuda_enter(device)) return;
    /* A new batch takes over the events of the one a whole ring ago, so it waits if that is unfinished. */
    const bool is_new_batch = ticket != link->started;
    if (is_new_batch && !TKI_CUDA(device, cudaEventSynchronize, done)) return;
    if (!tki_nccl_order_batch(channel, ticket)) return;
    link->launches++;
    tki_nccl_report_progress(device, link, &link->progress->reached);

    tki_lock(&nccl->monitor);
    tki_nccl_post_batch(channel, batch, count);
    if (!tki_nccl_wait_and_unlock(channel, link->comm, "an exchange")) return;
    if (!TKI_CUDA(device, cudaEventRecord, done, link->stream)) return;
    tki_nccl_report_progress(device, link, &link->progress->finished);
    link->started = ticket;
    nccl->latest = link;
}

void tki_nccl_wait(tki_channel *channel, int64_t ticket) {
    tki_device *device = channel->device;
    const tki_nccl_link *link = tki_link_of(channel);
    if (ticket <= link->started - TKI_NCCL_RING) return; /* it finished before its events were reused */
    if (!tki_cuda_enter(device)) return;
    TKI_CUDA(device, cudaStreamWaitEvent, tki_cuda_of(device)->stream, link->done[ticket % TKI_NCCL_RING], 0);
}

void tki_nccl_poll(tki_channel *world) { tki_cuda_poll_errors(world->device); }

/* Adopting the context's error aborts every communicator. NCCL's abort may return before its kernels have left the
 * buffers, so this then waits for the streams. */
void tki_nccl_abort(tki_channel *world) {
    if (!world->state) return;
    tki_nccl *nccl = tki_link_of(world)->nccl;
    tki_lock(&nccl->monitor);
    tki_adopt_error(&nccl->env, world->device->env);
    tki_unlock(&nccl->monitor);
    for (const tki_nccl_link *link = &nccl->first; link; link = link->next)
        if (link->stream) TKI_CUDA(world->device, cudaStreamSynchronize, link->stream);
}

/* Lets a link's exchanges complete, under the watchdog's timeout, unless there has been an error. */
static void tki_nccl_finalize(tki_channel *channel) {
    tki_nccl_link *link = tki_link_of(channel);
    if (!tki_cuda_enter(channel->device)) return;
    if (!TKI_CUDA(channel->device, cudaStreamSynchronize, link->stream)) return;
    tki_lock(&link->nccl->monitor);
    (void)TKI_NCCL(link->nccl, ncclCommFinalize, link->comm);
    tki_nccl_wait_and_unlock(channel, link->comm, "ncclCommFinalize");
}

/* Takes a link away from the watchdog. Returns its communicator, or NULL if an abort has already destroyed that. */
static ncclComm_t tki_nccl_unlink(tki_nccl_link *link) {
    tki_nccl *nccl = link->nccl;
    tki_lock(&nccl->monitor);
    const ncclComm_t comm = nccl->env.failed ? NULL : link->comm;
    for (tki_nccl_link *before = &nccl->first; before; before = before->next)
        if (before->next == link) before->next = link->next;
    link->ended = true;
    tki_notify(&nccl->monitor);
    tki_unlock(&nccl->monitor);
    return comm;
}

void tki_nccl_close(tki_channel *channel) {
    tki_device *device = channel->device;
    tki_nccl_link *link = tki_link_of(channel);
    if (!link) return;
    tki_nccl *nccl = link->nccl;
    const bool is_world = link == &nccl->first;
    tki_nccl_finalize(channel);
    if (nccl->latest == link) nccl->latest = NULL;
    const ncclComm_t comm = tki_nccl_unlink(link);
    if (is_world) {
        tki_thread_join(&nccl->watchdog);
        tki_cuda_poll_errors(device); /* the last chance, since the alert points into what is about to be freed */
        tki_cuda_of(device)->alert = NULL;
        tki_monitor_close(&nccl->monitor);
    }
    channel->state = NULL;
    if (comm) tki_nccl_check(device->env, ncclCommDestroy(comm), "ncclCommDestroy");
    tki_nccl_destroy_stream(device, link);
    if (!nccl->must_leak) tki_free(device->env, is_world ? (void *)nccl : link);
}
#endif /* TRAINKIT_NCCL */

/* ======== cuda/cuda =============================================================================================== */

/* The CUDA backend. */

/* The CUDA backend's tables, which gather the functions of the other files in this folder. device/kernels.h says what
 * each kernel computes. Start reading at device.cuh and packs.cuh; norm.cu is a typical kernel, and passes.cuh is
 * attention.
 *
 * The tests run this source on a CPU emulator. For its sake every kernel takes one struct and starts through
 * tki_launch, and inline PTX and dynamic shared memory are confined to hardware.cuh and hopper.cuh. */

int tk_cuda_count(void) {
    int count = 0;
    if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
    tki_cuda_clear_status();
    return 0;
}

static void tki_cuda_open(tki_device *device, tki_device_options options) {
    tki_cuda_open_device(device, options);
    tki_cuda_open_cublas(device);
}

static void tki_cuda_close(tki_device *device) {
    tki_cuda_close_mover(device);
    tki_cuda_close_cublas(device);
    tki_cuda_close_device(device);
}

/* The tables are filled at compile time, so that they are read-only data. */
#ifdef TRAINKIT_NCCL
static constexpr tki_transport tki_make_nccl_transport() {
    tki_transport table = {};
    table.name = "NCCL";
    table.split = tki_nccl_split;
    table.start = tki_nccl_start;
    table.wait = tki_nccl_wait;
    table.poll = tki_nccl_poll;
    table.abort = tki_nccl_abort;
    table.close = tki_nccl_close;
    table.identify = tki_nccl_identify;
    table.open = tki_nccl_open;
    return table;
}

static constexpr tki_transport tki_nccl_transport = tki_make_nccl_transport();
#endif

static constexpr tki_mover tki_cuda_mover = {tki_cuda_pin, tki_cuda_unpin, tki_cuda_move, tki_cuda_wait_for_move};

static constexpr tk_backend tki_make_cuda_backend() {
    tk_backend table = {};
    table.version = TKI_BACKEND_VERSION;
    table.open = tki_cuda_open;
    table.close = tki_cuda_close;
    table.available = tki_cuda_available;
    table.allocate = tki_cuda_allocate;
    table.release = tki_cuda_release;
    table.zero = tki_cuda_zero;
    table.upload = tki_cuda_upload;
    table.download = tki_cuda_download;
    table.copy = tki_cuda_copy;
    table.lap = tki_cuda_lap;
    table.annotate = tki_cuda_annotate;
    table.devices = tki_cuda_devices;
#ifdef TRAINKIT_NCCL
    table.transport = &tki_nccl_transport;
#endif
    table.mover = &tki_cuda_mover;
#define TKI_CUDA_ENTRY(name, type) table.name = tki_cuda_##name;
    TKI_KERNELS(TKI_CUDA_ENTRY)
#undef TKI_CUDA_ENTRY
    return table;
}

const tk_backend *tk_cuda(void) {
    static constexpr tk_backend table = tki_make_cuda_backend();
    return &table;
}

#endif /* TRAINKIT_CUDA_IMPLEMENTATION */
