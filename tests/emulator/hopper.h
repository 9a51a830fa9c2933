/* What sm_90a adds: barriers in shared memory, the tile copier and wgmma. src/cuda/hopper.cuh gives the contracts.
 * Each does its work as late as it may, so that a missing wait reads NaNs or stale numbers. */
#pragma once
#include <cuda.h>
#include <stdint.h>
#include <vector_types.h>

namespace emulator::hopper {

/* Whether the GPUs are Hoppers: with EMULATOR_CAPABILITY=90. */
bool present();
/* The driver's cuTensorMapEncodeTiled, for the maps that the copier here can follow. */
extern const decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
/* Faults if the block leaves a copy or a product that nothing waited for. */
void end_block();

/* 64 columns. `a` is in registers; or else it is NULL, `a_operand` is in shared memory, and b is transposed. */
void multiply(bool bf16, float (*d)[4], const uint32_t *a, uint32_t a_operand, uint32_t b, bool add);
void wait(int pending);

} // namespace emulator::hopper

/* The race detector does not follow these barriers, so in its mode the backend counts as built without them. */
#ifdef EMULATOR_RACE
#define TKI_HAS_HOPPER false
#else
#define TKI_HAS_HOPPER true
#endif

uint32_t tki_shared_address(const void *memory);
void tki_barrier_init(uint64_t *barrier, int arrivals);
void tki_barrier_arrive(uint64_t *barrier);
void tki_barrier_expect(uint64_t *barrier, int bytes);
void tki_barrier_wait(uint64_t *barrier, int parity);
void tki_copy_box(void *shared, const CUtensorMap *map, int4 corner, uint64_t *barrier);
void tki_wgmma_begin();
void tki_wgmma_commit();

template <int COUNT> void tki_lower_registers() {}
template <int COUNT> void tki_raise_registers() {}
template <class T> void tki_pin(T &) {}
template <int PENDING> void tki_wgmma_wait() { emulator::hopper::wait(PENDING); }

template <bool BF16, int N, bool ADD> void tki_wgmma_transposed(float (*d)[4], uint32_t a, uint32_t b) {
    for (int n = 0; n < N; n += 64) emulator::hopper::multiply(BF16, d + n / 8, nullptr, a, b + n * 128 / 16, ADD);
}
template <bool BF16> void tki_wgmma(float (*d)[4], const uint32_t a[4], uint32_t b) {
    emulator::hopper::multiply(BF16, d, a, 0, b, true);
}
