/* What the lanes of a warp do together. */
#pragma once
#include <stdint.h>

namespace emulator {

enum class Shuffle { index, butterfly, down, up };

void sync_warp(uint32_t mask);
uint32_t ballot(uint32_t mask, bool predicate);
/* A lane that takes from one outside the mask gets NaN bytes. */
uint64_t shuffle(Shuffle kind, uint32_t mask, uint64_t value, int lane, int width);

extern float f16_values[1 << 16];
inline float from_f16(uint16_t bits) { return f16_values[bits]; }
inline float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, (uint32_t)bits << 16); }

} // namespace emulator

/* src/cuda/hardware.cuh gives the contracts. */
void tki_mma_bf16(float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1);
void tki_mma_f16(float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1);
void tki_ldmatrix(uint32_t r[4], const void *row);
void tki_ldmatrix_transposed(uint32_t r[4], const void *row);
