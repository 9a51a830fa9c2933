/* Cases for device code. */
#include <algorithm>
#include <chrono>

#include "../../../src/cuda/hardware.cuh"
#include "cases.h"

/* Barriers and races */

/* Each thread reads what an earlier one wrote, so threads that run in rising order need no barrier. */
template <bool warp_only> static __global__ void pass_along(float *out, bool bug) {
    __shared__ float values[64];
    int t = threadIdx.x, distance = warp_only ? t % 32 > 0 : t / 32 * 32;
    values[t] = t;
    if (!bug) warp_only ? __syncwarp() : __syncthreads();
    out[t] = values[t - distance] + distance;
}

CASE(barrier) {
    Buffer<float> out(64);
    for (int i = 0; i < 16; i++) { /* enough for any shuffle to show */
        OK(launch({1, 64}, pass_along<false>, out.data, bug));
        CHECK(out.read() == ramp(64));
    }
}

CASE(warp_barrier) {
    Buffer<float> out(64);
    OK(launch({1, 64}, pass_along<true>, out.data, bug));
    CHECK(out.read() == ramp(64));
}

static __global__ void sync_halves(float *out, bool bug) {
    __shared__ float values[32];
    int t = threadIdx.x, partner = t ^ (bug ? 16 : 8);
    values[t] = t;
    __syncwarp(t < 16 ? 0xffff : 0xffff0000);
    out[partner] = values[partner];
}

CASE(half_warp_barrier) {
    Buffer<float> out(32);
    OK(launch({1, 32}, sync_halves, out.data, bug));
    CHECK(out.read() == ramp(32));
}

/* Every thread reads a value, which the last of them then overwrites. */
static __global__ void overwrite(float *out, bool bug) {
    __shared__ float value;
    if (threadIdx.x == 0) value = 1;
    __syncthreads();
    out[threadIdx.x] = value;
    bug ? __syncwarp() : __syncthreads();
    if (threadIdx.x == 63) value = 2;
}

CASE(write_after_read) {
    Buffer<float> out(64);
    OK(launch({1, 64}, overwrite, out.data, bug));
    CHECK(out.read() == std::vector<float>(64, 1));
}

static __global__ void count_blocks(int *total, int *largest, bool bug) {
    if (bug)
        *total += 1;
    else
        atomicAdd(total, 1);
    atomicMax(largest, (int)blockIdx.x);
}

CASE(between_blocks) {
    Buffer<int> out(std::vector<int>(2, 0));
    OK(launch({6, 1}, count_blocks, out.data, out.data + 1, bug));
    CHECK(out.read() == std::vector<int>({6, 5}));
}

/* Neighbours may share a word, but not a byte. */
static __global__ void copy_bytes(char *out, size_t bytes) {
    const char text[] = "abcd";
    memcpy(out + 3 * threadIdx.x, text, bytes);
}

CASE(neighbouring_bytes) {
    Buffer<char> out(100);
    OK(launch({1, 32}, copy_bytes, out.data, bug ? 4 : 3));
    CHECK(out.read()[95] == 'c');
}

enum Divergence { returned, elsewhere, other_call, other_barrier };

static __global__ void diverge(Divergence how, bool bug) {
    if (threadIdx.x >= 32) return; /* barriers do not wait for these */
    if (bug && threadIdx.x == 5) {
        if (how == elsewhere || how == other_barrier) __syncthreads();
        if (how == other_call) __ballot_sync(~0u, 1);
        return;
    }
    if (how != other_barrier) __shfl_xor_sync(~0u, 1, 1);
    __syncthreads();
}

static void run_diverge(Divergence how, bool bug) {
    OK(launch({2, 64}, diverge, how, bug));
    OK(cudaDeviceSynchronize());
}

CASE(lane_returned) { run_diverge(returned, bug); }
CASE(lane_at_barrier) { run_diverge(elsewhere, bug); }
CASE(lane_in_other_call) { run_diverge(other_call, bug); }
CASE(different_barriers) { run_diverge(other_barrier, bug); }

/* Bounds and alignment */

static __global__ void fill(float *out, int count) {
    if ((int)threadIdx.x < count) out[threadIdx.x] = threadIdx.x;
}

CASE(global_overrun) {
    Buffer<float> out(33);
    OK(launch({1, 64}, fill, out.data, 33 + bug));
    CHECK(out.read() == ramp(33));
}

static __device__ __noinline__ void relay(float *out, float *volatile through, int offset) {
    through[threadIdx.x + offset] = threadIdx.x;
    __syncthreads();
    out[threadIdx.x] = through[threadIdx.x + offset];
}

template <int count> static __global__ void __launch_bounds__(count) relay_static(float *out, int offset) {
    __shared__ __align__(16) float values[count];
    relay(out, values, offset);
}

static __global__ void relay_dynamic(float *out, int offset) {
    TKI_DYNAMIC_SHARED(memory);
    relay(out, (float *)memory, offset);
}

CASE(static_overrun) {
    Buffer<float> out(33);
    OK(launch({1, 33}, relay_static<33>, out.data, bug));
    CHECK(out.read() == ramp(33));
}

CASE(dynamic_overrun) {
    Buffer<float> out(33);
    OK(launch({1, 33, 33 * sizeof(float)}, relay_dynamic, out.data, bug));
    CHECK(out.read() == ramp(33));
}

static __global__ void copy_wide(float *out, const float *in) { *(uint4 *)out = *(const uint4 *)in; }

CASE(misaligned) {
    Buffer<float> in(ramp(8)), out(4);
    OK(launch({1, 1}, copy_wide, out.data, in.data + 2 * bug));
    CHECK(out.read() == ramp(4));
}

static __global__ void peek_at_shared(float *out) {
    __shared__ float fixed;
    TKI_DYNAMIC_SHARED(memory);
    out[2 * blockIdx.x] = fixed, out[2 * blockIdx.x + 1] = *(float *)memory;
    fixed = *(float *)memory = 1;
}

CASE(starts_as_nan) {
    Buffer<float> out(std::vector<float>(8, 0));
    for (int i = 0; i < 2; i++) {
        for (float value : Buffer<float>(8).read()) CHECK(isnan(value));
        OK(launch({4, 1, 4}, peek_at_shared, out.data));
        for (float value : out.read()) CHECK(isnan(value));
    }
}

/* These are mapped from a file, all but their ends. The second round finds what the first has written. */
CASE(large_memory_starts_as_nan) {
    const size_t count = (11 << 18) + 3;
    const auto is_nan = [](float value) { return __float_as_uint(value) == ~0u; };
    for (int round = 0; round < 2; round++) {
        Buffer<float> in_front(1), device(count);
        float *pinned;
        OK(cudaMallocHost(&pinned, count * sizeof(float)));
        const std::vector<float> values = device.read();
        CHECK(std::all_of(values.begin(), values.end(), is_nan) && std::all_of(pinned, pinned + count, is_nan));
        memset(pinned, 0, count * sizeof(float));
        OK(cudaMemcpy(device.data, pinned, count * sizeof(float), cudaMemcpyHostToDevice));
        OK(cudaFreeHost(pinned));
    }
}

static __global__ void large_static(int at) {
    __shared__ char bytes[40 << 10];
    bytes[at] = 0;
}

CASE(too_much_shared) {
    OK(launch({1, 1, (8u << 10) + bug}, large_static, 0));
    OK(cudaDeviceSynchronize());
}

/* Asynchronous copies */

enum Mistake { none, no_wait, late_wait, source_overrun, target_overrun };

/* Each thread stages 4 floats for a thread of the other warp. The last stages zeros. */
static __global__ void stage(float *out, const float *in, Mistake mistake) {
    __shared__ __align__(16) float tile[256];
    int t = threadIdx.x;
    tki_copy_async(tile + 4 * (t + (mistake == target_overrun)), in + 4 * t, t < 63 || mistake == source_overrun);
    if (mistake != no_wait && mistake != late_wait) tki_copy_wait();
    __syncthreads();
    if (mistake == late_wait) tki_copy_wait();
    ((float4 *)out)[t ^ 32] = ((float4 *)tile)[t ^ 32];
}

static void run_stage(Mistake mistake) {
    std::vector<float> expected = ramp(252);
    Buffer<float> in(expected), out(256);
    OK(launch({1, 64}, stage, out.data, in.data, mistake));
    expected.resize(256);
    CHECK(out.read() == expected);
}

CASE(copy_wait) { run_stage(bug ? no_wait : none); }
CASE(copy_late_wait) { run_stage(bug ? late_wait : none); }
CASE(copy_source_overrun) { run_stage(bug ? source_overrun : none); }
CASE(copy_target_overrun) { run_stage(bug ? target_overrun : none); }

/* Collectives */

static __global__ void exchange(int *wrong) {
    int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z), lane = t % 32;
    int64_t wide = (int64_t)lane << 40;
    int errors = __shfl_sync(~0u, t, 3) != t - lane + 3;
    errors += __shfl_sync(~0u, lane, 9, 8) != lane / 8 * 8 + 1;
    errors += __shfl_xor_sync(~0u, wide, 5) != (wide ^ 5ll << 40);
    errors += __shfl_down_sync(~0u, 0.5 * lane, 3, 16) != 0.5 * (lane % 16 < 13 ? lane + 3 : lane);
    errors += __shfl_up_sync(~0u, (float)lane, 2) != (lane < 2 ? lane : lane - 2);
    unsigned odd = __ballot_sync(~0u, lane & 1);
    errors += odd != 0xaaaaaaaa || __ffs(odd) != 2 || __popc(odd) != 16;
    if (lane & 1) errors += __ballot_sync(odd, lane < 4) != 0xa;
    atomicAdd(wrong + blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z), 1 + 1000 * errors);
}

CASE(shuffles) {
    Buffer<int> out(std::vector<int>(24, 0));
    OK(launch({{2, 3, 4}, {8, 4, 3}}, exchange, out.data));
    CHECK(out.read() == std::vector<int>(24, 96));
}

/* d[16, 16] = repeats a[16, 16] b[16, 16]. b is stored as [k, n] or, if `by_columns`, as [n, k]. */
template <class T>
static __global__ void multiply(float *d, const T *a, const T *b, bool by_columns, int repeats, bool synced) {
    TKI_DYNAMIC_SHARED(memory);
    T *tiles = (T *)memory;
    int lane = threadIdx.x;
    tki_copy_async(tiles + 8 * lane, a + 8 * lane, true);
    tki_copy_async(tiles + 256 + 8 * lane, b + 8 * lane, true);
    tki_copy_wait();
    if (synced) __syncwarp();
    uint32_t fa[4], fb[4];
    tki_ldmatrix(fa, tiles + lane % 16 * 16 + lane / 16 * 8);
    if (by_columns)
        tki_ldmatrix(fb, tiles + 256 + (lane % 8 + lane / 16 * 8) * 16 + lane / 8 % 2 * 8);
    else
        tki_ldmatrix_transposed(fb, tiles + 256 + lane % 16 * 16 + lane / 16 * 8);
    auto mma = std::is_same_v<T, __half> ? tki_mma_f16 : tki_mma_bf16;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float sums[4] = {};
        for (int i = 0; i < repeats; i++) mma(sums, fa, fb[2 * half], fb[2 * half + 1]);
        for (int i = 0; i < 4; i++) d[(lane / 4 + i / 2 * 8) * 16 + 8 * half + lane % 4 * 2 + i % 2] = sums[i];
    }
}

template <class T> static void run_multiply(bool by_columns, int repeats, bool synced) {
    std::vector<T> a(256), b(256);
    for (int i = 0; i < 256; i++) a[i] = (i * 37 % 61 - 30) / 4.0f, b[i] = (i * 29 % 53 - 26) / 8.0f;
    std::vector<float> expected(256);
    for (int m = 0; m < 16; m++)
        for (int n = 0; n < 16; n++)
            for (int k = 0; k < 16; k++)
                expected[16 * m + n] += repeats * (float)a[16 * m + k] * (float)b[by_columns ? 16 * n + k : 16 * k + n];
    Buffer<T> device_a(a), device_b(b);
    Buffer<float> d(256);
    OK(launch({1, 32, 1024}, multiply<T>, d.data, device_a.data, device_b.data, by_columns, repeats, synced));
    CHECK(d.read() == expected);
}

CASE(product) {
    for (bool by_columns : {false, true}) {
        run_multiply<__nv_bfloat16>(by_columns, 2, !bug);
        run_multiply<__half>(by_columns, 2, !bug);
    }
    CHECK(emulator_counted().mmas == 16);
}

static __global__ void load_rows(int offset) {
    TKI_DYNAMIC_SHARED(memory);
    uint32_t r[4];
    tki_ldmatrix(r, memory + 16 * threadIdx.x + offset);
}

static void run_load_rows(int offset) {
    OK(launch({1, 32, 512}, load_rows, offset));
    OK(cudaDeviceSynchronize());
}

CASE(ldmatrix_overrun) { run_load_rows(bug ? 16 : 0); }
CASE(ldmatrix_misaligned) { run_load_rows(bug ? 8 : 0); }

/* The emulator's speed. Not a test. */

static __global__ void shuffle_often(int times) {
    for (int i = 0; i < times; i++) __shfl_xor_sync(~0u, i, 1);
}

template <class Work> static void measure(const char *what, double count, Work work) {
    auto start = std::chrono::steady_clock::now();
    work();
    OK(cudaDeviceSynchronize());
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    printf("%.2fM %s a second\n", count / 1e6 / seconds.count(), what);
}

CASE(speed) {
    measure("threads", 256 * 40000, [] { OK(launch({40000, 256}, shuffle_often, 0)); });
    measure("switches", 256 * 4000 * 20, [] { OK(launch({4000, 256}, shuffle_often, 19)); });
    measure("mma", 200 * 2048, [] {
        for (int i = 0; i < 200; i++) run_multiply<__nv_bfloat16>(false, 1024, true);
    });
}
