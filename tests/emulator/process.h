/* What is one to a process: the settings from the environment, the lock and the counts. */
#pragma once
#include <mutex>

#include "emulator.h"

namespace emulator {

constexpr int max_devices = 64;

enum class Order { forward, reverse, shuffle };

struct Settings {
    int devices;      /* EMULATOR_DEVICES, 1; 0 is a machine with no driver */
    size_t memory;    /* EMULATOR_MEMORY, 16 GiB: the bytes of each device */
    int capability;   /* EMULATOR_CAPABILITY, 89 */
    int timeout;      /* EMULATOR_TIMEOUT, 60: the seconds without progress that make a deadlock */
    Order order;      /* EMULATOR_ORDER, forward: of threads, blocks and streams */
    uint64_t seed;    /* EMULATOR_SEED, 1: for the shuffled order */
    int launch_error; /* EMULATOR_LAUNCH_ERROR, 0: the cudaError_t that every launch returns */
};
const Settings &settings();

/* Everything in the emulator runs under this lock, kernels included. */
extern std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

extern emulator_counts counts;

/* The next number in [0, n) of the seeded sequence. */
uint32_t random_below(uint32_t n);

} // namespace emulator
