/* The inline PTX that every GPU from sm_80 on has, and dynamic shared memory. Each function is one instruction. The
 * tests' emulator has a twin of each, so a new one needs a twin in tests/emulator/. */
#pragma once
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
