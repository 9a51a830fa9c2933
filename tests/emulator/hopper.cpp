#include "hopper.h"

#include <string.h>

#include <map>
#include <utility>
#include <vector>

#include "emulator.h"
#include "fragments.h"
#include "grid.h"
#include "process.h"
#include "shared.h"
#include "warp.h"

namespace emulator::hopper {

bool present() { return settings().capability == 90; }

/* The tile copier */

struct Map {
    const char *data;
    uint64_t sizes[4], strides[4];
    uint32_t columns, rows;
    bool swizzled;
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

/* The driver's documented rules. */
static CUresult encode(CUtensorMap *to, CUtensorMapDataType type, cuuint32_t rank, void *data, const cuuint64_t *sizes,
                       const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps,
                       CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                       CUtensorMapFloatOOBfill fill) {
    const bool swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
    if (type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || rank != 4 || box[2] * box[3] != 1 || interleave || fill ||
        steps[0] * steps[1] * steps[2] * steps[3] != 1 || (swizzle && (!swizzled || box[0] < 64)))
        emulator_fault("such a tensor map is not emulated");
    bool valid = (uintptr_t)to % 64 == 0 && (uintptr_t)data % 16 == 0 && box[0] % 8 == 0 && (!swizzled || box[0] == 64);
    Map map = {(const char *)data, {}, {2}, box[0], box[1], swizzled};
    for (int i = 0; i < 4; i++) {
        map.sizes[i] = sizes[i];
        if (i) map.strides[i] = strides[i - 1];
        valid &= sizes[i] - 1 < 1ull << 32 && box[i] - 1 < 256;
        valid &= !i || (map.strides[i] % 16 == 0 && map.strides[i] < 1ull << 40);
    }
    memcpy(to, &map, sizeof map);
    return !valid ? CUDA_ERROR_INVALID_VALUE : emulator_call_fails() ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

const decltype(&cuTensorMapEncodeTiled) encode_tensor_map = encode;

struct Copy {
    char *to;
    Map map;
    int4 corner;
};

static void perform(const Copy &copy) {
    const Map &map = copy.map;
    const uint32_t start = tki_shared_address(copy.to);
    for (uint32_t row = 0; row < map.rows; row++)
        for (uint32_t column = 0; column < map.columns; column += 8) {
            const int at[] = {copy.corner.x + (int)column, copy.corner.y + (int)row, copy.corner.z, copy.corner.w};
            const char *from = map.data;
            bool inside = true;
            for (int i = 0; i < 4; i++) inside &= (uint64_t)at[i] < map.sizes[i];
            for (int i = 0; i < 4 && inside; i++) from += at[i] * map.strides[i];
            const size_t bytes = inside ? 2 * std::min<uint64_t>(8, map.sizes[0] - at[0]) : 0;
            if (bytes && !emulator_is_device(from, bytes)) kernel_fault("a box reads %p, outside device memory", from);
            const uint32_t address = start + 2 * (row * map.columns + column);
            char *to = copy.to + ((map.swizzled ? swizzled(address) : address) - start);
            memset(to, 0, 16), memcpy(to, from, bytes);
        }
}

/* Barriers */

struct Barrier {
    int arrivals, missing, parity;
    int64_t bytes; /* expected, less those of the copies that have started */
    std::vector<Copy> copies;
    std::vector<unsigned> waiting;
};

/* These outlive static destructors, which may still run kernels. */
static auto &barriers = *new std::map<const uint64_t *, Barrier>;

static Barrier &find(const uint64_t *address) {
    auto found = barriers.find(address);
    if (found == barriers.end()) kernel_fault("%p is not an initialised barrier", (const void *)address);
    return found->second;
}

/* Ends the phase if it can. One with copies lasts until a thread waits for it. */
static void settle(Barrier &barrier, bool wanted) {
    if (barrier.missing || barrier.bytes || (!barrier.copies.empty() && !wanted && barrier.waiting.empty())) return;
    for (const Copy &copy : std::exchange(barrier.copies, {})) perform(copy);
    barrier.missing = barrier.arrivals, barrier.parity ^= 1;
    for (unsigned thread : std::exchange(barrier.waiting, {})) resume(thread);
}

/* Products */

struct Product {
    bool bf16, add, a_in_registers;
    float (*d)[4];
    uint16_t a[8];
    uint32_t a_operand, b;
};

struct Batches {
    std::vector<Product> products;
    std::vector<size_t> sizes; /* of those that are committed */
    size_t uncommitted;
    bool begun;
};
static auto *const batches = new Batches[max_threads]();

/* Widens `count` elements of a row of the panel that an operand points into, and puts them `step` apart. */
static void read_row(const Product &product, uint32_t operand, int row, int count, float *to, int step) {
    const bool bf16 = product.bf16;
    for (int column = 0; column < count; column += 8) {
        const char *from = shared::at_address(swizzled(16 * operand + 128 * row + 2 * column));
        shared::check_row("wgmma", from);
        uint16_t bits[8];
        memcpy(bits, from, sizeof bits);
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) to[(column + i) * step] = bf16 ? from_bf16(bits[i]) : from_f16(bits[i]);
    }
}

/* The warp's 16 rows of the oldest product of each of its lanes. */
static void perform_product(void *const operands[32], uint32_t mask) {
    typedef float Quad __attribute__((vector_size(16)));
    if (mask != ~0u) kernel_fault("wgmma in a warp of fewer than 32 threads");
    const Product &first = *(const Product *)operands[0];
    float a[16][16];
    alignas(Quad) float b[16][64], d[16][64];
    for (int lane = 0; lane < 32; lane++) {
        const Product &own = *(const Product *)operands[lane];
        if (own.b != first.b || own.a_operand != first.a_operand || own.a_in_registers != first.a_in_registers)
            kernel_fault("the lanes' wgmma operands differ");
        for (int e = 0; own.a_in_registers && e < 8; e++)
            a[mma_a(lane, e).row][mma_a(lane, e).column] = own.bf16 ? from_bf16(own.a[e]) : from_f16(own.a[e]);
    }
    if (first.a_in_registers) {
        for (int k = 0; k < 16; k++) read_row(first, first.b, k, 64, b[k], 1);
    } else {
        for (int m = 0; m < 16; m++) read_row(first, first.a_operand, current_thread / 32 % 4 * 16 + m, 16, a[m], 1);
        for (int n = 0; n < 64; n++) read_row(first, first.b, n, 16, &b[0][0] + n, 64);
    }
    for (int m = 0; m < 16; m++)
        for (int n = 0; n < 64; n += 32) {
            Quad sums[8] = {};
            for (int k = 0; k < 16; k++)
#pragma GCC unroll 8
                for (int i = 0; i < 8; i++) sums[i] += a[m][k] * *(Quad *)&b[k][n + 4 * i];
            memcpy(&d[m][n], sums, sizeof sums);
        }
    for (int lane = 0; lane < 32; lane++)
#pragma GCC unroll 32
        for (int e = 0; e < 32; e++) {
            float &to = ((const Product *)operands[lane])->d[e / 4][e % 4];
            to = (first.add ? to : 0) + d[wgmma_d(lane, e).row][wgmma_d(lane, e).column];
        }
    counts.wgmmas++;
}

void multiply(bool bf16, float (*d)[4], const uint32_t *a, uint32_t a_operand, uint32_t b, bool add) {
    Batches &own = batches[current_thread];
    if (!own.begun) kernel_fault("wgmma with no fence before it");
    Product product = {bf16, add, a != nullptr, d, {}, a_operand, b};
    if (a) memcpy(product.a, a, sizeof product.a);
    own.products.push_back(product), own.uncommitted++;
}

void wait(int pending) {
    static const Collective collective = {"wgmma", perform_product};
    Batches &own = batches[current_thread];
    for (; own.sizes.size() > (size_t)pending; own.sizes.erase(own.sizes.begin())) {
        for (size_t i = 0; i < own.sizes[0]; i++) converge(collective, ~0u, &own.products[i]);
        own.products.erase(own.products.begin(), own.products.begin() + own.sizes[0]);
    }
}

void end_block() {
    if (barriers.empty()) return;
    for (const auto &[address, barrier] : barriers)
        if (!barrier.copies.empty()) kernel_fault("the block ends with a box still being copied");
    for (unsigned thread = 0; thread < max_threads; thread++)
        if (!batches[thread].products.empty()) kernel_fault("the block ends with a wgmma still running");
    barriers.clear();
}

} // namespace emulator::hopper

using namespace emulator;
using namespace emulator::hopper;

uint32_t tki_shared_address(const void *memory) { return shared::address_of(memory); }

void tki_barrier_init(uint64_t *barrier, int arrivals) {
    if (!shared::holds(barrier, sizeof *barrier))
        kernel_fault("a barrier at %p is outside shared memory", (void *)barrier);
    barriers[barrier] = {arrivals, arrivals, 0, 0, {}, {}};
}

void tki_barrier_expect(uint64_t *address, int bytes) {
    Barrier &barrier = find(address);
    if (!barrier.missing--) kernel_fault("an arrival at a barrier whose phase has had all of its own");
    barrier.bytes += bytes;
    settle(barrier, false);
}

void tki_barrier_arrive(uint64_t *barrier) {
    tki_barrier_expect(barrier, 0);
    give_way();
}

void tki_barrier_wait(uint64_t *address, int parity) {
    Barrier &barrier = find(address);
    if (barrier.parity == parity) settle(barrier, true);
    while (barrier.parity == parity) barrier.waiting.push_back(current_thread), suspend();
}

void tki_copy_box(void *to, const CUtensorMap *map, int4 corner, uint64_t *address) {
    Copy copy = {(char *)to, {}, corner};
    memcpy(&copy.map, map, sizeof copy.map);
    const size_t bytes = 2 * copy.map.rows * copy.map.columns;
    if (!shared::holds(to, bytes) || tki_shared_address(to) % (copy.map.swizzled ? 1024 : 128))
        kernel_fault("a box of %zu bytes at %p is misaligned, or outside shared memory", bytes, to);
    memset(to, 0xff, bytes);
    Barrier &barrier = find(address);
    barrier.bytes -= (int64_t)bytes;
    barrier.copies.push_back(copy);
    settle(barrier, false);
}

void tki_wgmma_begin() { batches[current_thread].begun = true; }

void tki_wgmma_commit() {
    Batches &own = batches[current_thread];
    own.sizes.push_back(std::exchange(own.uncommitted, 0));
    own.begun = false;
}
