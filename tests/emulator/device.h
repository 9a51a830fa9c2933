/* The CUDA language for a host compiler. Forced in ahead of CUDA source with -include; emulator.mk has the flags. */
#pragma once
#define TKI_CUDA_EMULATED 1

/* The tag lets shared.cpp find these arrays in the symbol table. Write `__shared__`, not `static __shared__`. */
#define __shared__ static __attribute__((used, abi_tag("emulator_shared")))
#define __launch_bounds__(...)
#define __noinline__ /* empty, because the C++ library writes __attribute__((__noinline__)) */

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>
#include <string.h>

#include <functional>
#include <type_traits>
#include <utility>

#include "emulator.h"
#include "grid.h"
#include "hopper.h"
#include "race.h"
#include "shared.h"
#include "warp.h"

/* Instrumenting every inlined copy of every helper takes the compiler minutes and gigabytes. */
#undef __forceinline__
#define __forceinline__ inline

#ifdef EMULATOR_RACE
/* The compiler leaves these to ThreadSanitizer's library, which is not linked. */
extern "C" void *memcpy(void *, const void *, size_t) noexcept __asm__("emulator_memcpy");
extern "C" void *memset(void *, int, size_t) noexcept __asm__("emulator_memset");
#endif

/* Launches */

namespace emulator {

template <class T> void check_argument(const T &argument) {
    if constexpr (std::is_pointer_v<T> && !std::is_function_v<std::remove_pointer_t<T>>)
        check_kernel_pointer((const void *)argument);
}

template <class... Parameters> constexpr size_t parameter_bytes() {
    size_t bytes = 0;
    ((bytes = (bytes + alignof(Parameters) - 1) / alignof(Parameters) * alignof(Parameters) + sizeof(Parameters)), ...);
    return bytes;
}

template <class... Parameters, class... Arguments>
cudaError_t launch_kernel(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...), Arguments &&...arguments) {
    return [&](Parameters... values) {
        (check_argument(values), ...);
        return launch(*config, (const void *)kernel, parameter_bytes<Parameters...>(), [=] { kernel(values...); });
    }(std::forward<Arguments>(arguments)...);
}

} // namespace emulator

/* The toolkit's template drops the parameters' types, which a launch that runs later needs. */
#define cudaLaunchKernelEx emulator::launch_kernel

template <class T> cudaError_t cudaFuncSetAttribute(T *kernel, cudaFuncAttribute attribute, int value) {
    return cudaFuncSetAttribute((const void *)kernel, attribute, value);
}

/* Barriers and warp collectives */

constexpr int warpSize = 32;

inline void __syncthreads(int line = __builtin_LINE()) { emulator::sync_block(line); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return emulator::ballot(mask, predicate != 0); }

#define EMULATOR_SHUFFLE(name, kind)                                                           \
    template <class T> inline T name(unsigned mask, T value, int lane, int width = warpSize) { \
        static_assert(sizeof(T) <= 8, "a shuffle moves at most 64 bits");                      \
        uint64_t bits = 0;                                                                     \
        __builtin_memcpy(&bits, &value, sizeof value);                                         \
        bits = emulator::shuffle(emulator::Shuffle::kind, mask, bits, lane, width);            \
        __builtin_memcpy((void *)&value, &bits, sizeof value);                                 \
        return value;                                                                          \
    }
EMULATOR_SHUFFLE(__shfl_sync, index)
EMULATOR_SHUFFLE(__shfl_xor_sync, butterfly)
EMULATOR_SHUFFLE(__shfl_down_sync, down)
EMULATOR_SHUFFLE(__shfl_up_sync, up)

/* Atomics. Threads switch only at barriers and collectives, so a plain update is atomic. */

#define EMULATOR_ATOMIC(name, T, updated)                                       \
    __attribute__((no_sanitize("thread"))) inline T name(T *address, T value) { \
        emulator::race::access(address, sizeof(T), emulator::race::atomic);     \
        T old = *address;                                                       \
        *address = updated;                                                     \
        return old;                                                             \
    }
EMULATOR_ATOMIC(atomicAdd, int, (int)((unsigned)old + (unsigned)value))
EMULATOR_ATOMIC(atomicAdd, unsigned, old + value)
EMULATOR_ATOMIC(atomicAdd, unsigned long long, old + value)
EMULATOR_ATOMIC(atomicAdd, float, old + value)
EMULATOR_ATOMIC(atomicAdd, double, old + value)
EMULATOR_ATOMIC(atomicMax, int, old > value ? old : value)
EMULATOR_ATOMIC(atomicMax, unsigned, old > value ? old : value)
EMULATOR_ATOMIC(atomicMax, long long, old > value ? old : value)
EMULATOR_ATOMIC(atomicMax, unsigned long long, old > value ? old : value)

/* Arithmetic. The fast forms are as exact as the C library's. */

template <class A, class B> inline std::common_type_t<A, B> min(A a, B b) {
    using T = std::common_type_t<A, B>;
    if constexpr (std::is_floating_point_v<T>) return fmin((T)a, (T)b);
    return (T)a < (T)b ? (T)a : (T)b;
}

template <class A, class B> inline std::common_type_t<A, B> max(A a, B b) {
    using T = std::common_type_t<A, B>;
    if constexpr (std::is_floating_point_v<T>) return fmax((T)a, (T)b);
    return (T)a > (T)b ? (T)a : (T)b;
}

/* Macros, because glibc declares these names for itself. */
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define rsqrtf(x) (1.0f / sqrtf(x))
#define sincospif(x, sine, cosine) (*(sine) = (float)sin(M_PI * (x)), *(cosine) = (float)cos(M_PI * (x)))

inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned)((uint64_t)a * b >> 32); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

/* What src/cuda/hardware.cuh leaves out. Its other functions are in warp.h and shared.h. */

#define TKI_DYNAMIC_SHARED(name) char *const name = emulator::shared::dynamic()

inline float tki_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
