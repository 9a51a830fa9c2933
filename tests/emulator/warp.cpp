#include "warp.h"

#include <cuda_fp16.h>
#include <string.h>

#include "fragments.h"
#include "grid.h"
#include "process.h"
#include "race.h"
#include "shared.h"

namespace emulator {

static void perform_sync(void *const[32], uint32_t mask) { race::sync_warp(mask, true); }

void sync_warp(uint32_t mask) {
    static const Collective collective = {"__syncwarp", perform_sync};
    converge(collective, mask, nullptr);
}

static void perform_ballot(void *const operands[32], uint32_t mask) {
    uint32_t votes = 0;
    for (int lane = 0; lane < 32; lane++)
        if (mask >> lane & 1) votes |= *(uint32_t *)operands[lane] << lane;
    for (int lane = 0; lane < 32; lane++)
        if (mask >> lane & 1) *(uint32_t *)operands[lane] = votes;
    race::sync_warp(mask, false);
}

uint32_t ballot(uint32_t mask, bool predicate) {
    static const Collective collective = {"__ballot_sync", perform_ballot};
    uint32_t votes = predicate;
    converge(collective, mask, &votes);
    return votes;
}

struct Exchange {
    uint64_t given, taken;
    unsigned source;
};

static void perform_shuffle(void *const operands[32], uint32_t mask) {
    for (int lane = 0; lane < 32; lane++) {
        if (!(mask >> lane & 1)) continue;
        Exchange &own = *(Exchange *)operands[lane];
        if (mask >> own.source & 1) own.taken = ((Exchange *)operands[own.source])->given;
    }
    race::sync_warp(mask, false);
}

uint64_t shuffle(Shuffle kind, uint32_t mask, uint64_t value, int operand, int width) {
    static const Collective collectives[] = {{"__shfl_sync", perform_shuffle},
                                             {"__shfl_xor_sync", perform_shuffle},
                                             {"__shfl_down_sync", perform_shuffle},
                                             {"__shfl_up_sync", perform_shuffle}};
    if (width < 1 || width > 32 || width & (width - 1)) kernel_fault("a shuffle of width %d", width);
    int lane = current_thread % 32, first = lane & -width, source = lane;
    operand &= 31;
    switch (kind) {
    case Shuffle::index: source = first + (operand & (width - 1)); break;
    case Shuffle::butterfly: source = lane ^ operand; break;
    case Shuffle::down: source = lane + operand; break;
    case Shuffle::up: source = lane - operand < first ? lane : lane - operand; break;
    }
    Exchange exchange = {value, ~0ull, (unsigned)(source < first + width ? source : lane)};
    converge(collectives[(int)kind], mask, &exchange);
    return exchange.taken;
}

static void require_whole_warp(const char *name, uint32_t mask) {
    if (mask != ~0u) kernel_fault("%s in a warp of fewer than 32 threads", name);
}

struct Fragments {
    uint16_t a[8], b[4];
    float d[4];
};

float f16_values[1 << 16];

__attribute__((constructor)) static void tabulate_f16() {
    for (int bits = 0; bits < 1 << 16; bits++) f16_values[bits] = __half2float(__half_raw{(uint16_t)bits});
}

template <float widen(uint16_t)> static void perform_mma(void *const operands[32], uint32_t mask) {
    typedef float Quad __attribute__((vector_size(16)));
    require_whole_warp("mma", mask);
    float a[16][16];
    alignas(Quad) float b[16][8], product[16][8];
    for (int lane = 0; lane < 32; lane++) {
        const Fragments &f = *(Fragments *)operands[lane];
#pragma GCC unroll 8
        for (int e = 0; e < 8; e++) a[mma_a(lane, e).row][mma_a(lane, e).column] = widen(f.a[e]);
#pragma GCC unroll 4
        for (int e = 0; e < 4; e++) b[mma_b(lane, e).row][mma_b(lane, e).column] = widen(f.b[e]);
    }
    for (int m = 0; m < 16; m++) {
        Quad left = {}, right = {};
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) left += a[m][k] * *(Quad *)b[k], right += a[m][k] * *(Quad *)(b[k] + 4);
        *(Quad *)product[m] = left, *(Quad *)(product[m] + 4) = right;
    }
    for (int lane = 0; lane < 32; lane++)
#pragma GCC unroll 4
        for (int e = 0; e < 4; e++)
            ((Fragments *)operands[lane])->d[e] += product[mma_d(lane, e).row][mma_d(lane, e).column];
    counts.mmas++;
    race::sync_warp(mask, false);
}

static void mma(const Collective &collective, float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    Fragments f;
    memcpy(f.a, a, sizeof f.a), memcpy(f.b, &b0, 4), memcpy(f.b + 2, &b1, 4), memcpy(f.d, d, sizeof f.d);
    converge(collective, ~0u, &f);
    memcpy(d, f.d, sizeof f.d);
}

struct Rows {
    uint16_t given[8], taken[8];
};

template <Place source(int, int)> static void perform_ldmatrix(void *const operands[32], uint32_t mask) {
    require_whole_warp("ldmatrix", mask);
    for (int lane = 0; lane < 32; lane++)
#pragma GCC unroll 8
        for (int e = 0; e < 8; e++)
            ((Rows *)operands[lane])->taken[e] = ((Rows *)operands[source(lane, e).row])->given[source(lane, e).column];
    race::sync_warp(mask, false);
}

/* A lane reads its row as it arrives, since ldmatrix does not wait for other lanes' earlier writes. */
static void ldmatrix(const Collective &collective, uint32_t r[4], const void *row) {
    Rows rows;
    shared::check_row("ldmatrix", row);
    memcpy(rows.given, row, sizeof rows.given);
    converge(collective, ~0u, &rows);
    memcpy(r, rows.taken, sizeof rows.taken);
}

} // namespace emulator

using namespace emulator;

void tki_mma_bf16(float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    static const Collective collective = {"mma on bf16", perform_mma<from_bf16>};
    mma(collective, d, a, b0, b1);
}

void tki_mma_f16(float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    static const Collective collective = {"mma on f16", perform_mma<from_f16>};
    mma(collective, d, a, b0, b1);
}

void tki_ldmatrix(uint32_t r[4], const void *row) {
    static const Collective collective = {"ldmatrix", perform_ldmatrix<ldmatrix_source>};
    race::access(row, 16, race::read);
    ldmatrix(collective, r, row);
}

void tki_ldmatrix_transposed(uint32_t r[4], const void *row) {
    static const Collective collective = {"ldmatrix.trans", perform_ldmatrix<ldmatrix_transposed_source>};
    race::access(row, 16, race::read);
    ldmatrix(collective, r, row);
}
