/* Which matrix element each lane of a warp holds, for mma.m16n8k16 and ldmatrix.m8n8.x4 on 16-bit elements.
 * Elements are numbered in register order: 16-bit element e is half e % 2 (low first) of register e / 2. */
#pragma once

namespace emulator {

struct Place {
    int row, column;
};

/* d[16, 8] += a[16, 16] b[16, 8]. A lane has 8 elements of a[m, k], 4 of b[k, n] and 4 floats of d[m, n]. */
constexpr Place mma_a(int lane, int e) { return {lane / 4 + 8 * (e / 2 % 2), 2 * (lane % 4) + e % 2 + 8 * (e / 4)}; }
constexpr Place mma_b(int lane, int e) { return {2 * (lane % 4) + e % 2 + 8 * (e / 2), lane / 4}; }
constexpr Place mma_d(int lane, int e) { return {lane / 4 + 8 * (e / 2), 2 * (lane % 4) + e % 2}; }

/* The source of a lane's 8 elements: `row` is the lane that gave the address, `column` the element at that address. */
constexpr Place ldmatrix_source(int lane, int e) { return {8 * (e / 2) + lane / 4, 2 * (lane % 4) + e % 2}; }
constexpr Place ldmatrix_transposed_source(int lane, int e) { return {8 * (e / 2) + 2 * (lane % 4) + e % 2, lane / 4}; }

/* d[64, 64] of wgmma.m64n64k16, for the first warp of four. Its a is mma's. */
constexpr Place wgmma_d(int lane, int e) { return {mma_d(lane, e % 4).row, 8 * (e / 4) + mma_d(lane, e % 4).column}; }

/* Where the 128-byte swizzle puts the byte that would be at an address of shared memory. */
constexpr unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

} // namespace emulator
