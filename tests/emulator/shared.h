/* Shared memory, static and dynamic, which every block finds full of NaN bytes, and asynchronous copies into it. */
#pragma once
#include "grid.h"

namespace emulator::shared {

/* Of static and dynamic bytes together. A kernel may opt in to what Hopper allows, on that, or else to what sm_86 and
 * sm_89 allow, the least of any target. */
constexpr size_t default_limit = 48 << 10, hopper_limit = 227 << 10;
size_t opt_in_limit();

char *dynamic();
/* Between pointers into the dynamic memory and the 32-bit addresses of PTX. */
uint32_t address_of(const void *memory);
const char *at_address(uint32_t address);
/* Whether the whole range lies in one __shared__ array, or in the launch's dynamic shared memory. */
bool holds(const void *memory, size_t bytes);
/* Faults, naming `what`, unless 16 aligned bytes of shared memory are at the address. */
void check_row(const char *what, const void *address);

void begin_launch(const Grid &grid);
void begin_block();
/* Learns which static arrays the kernel writes. Only those are refilled for each block, and count against its limit. */
void find_arrays_in_use(const Grid &grid);

} // namespace emulator::shared

/* The target holds NaN bytes until the same thread waits. */
void tki_copy_async(void *shared, const void *global, bool valid);
void tki_copy_wait(void);
