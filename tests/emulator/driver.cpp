#include "driver.h"

#include <algorithm>
#include <condition_variable>
#include <set>
#include <utility>
#include <vector>

#include "process.h"

namespace emulator::driver {

using Devices = uint64_t; /* a bit for each */

struct NcclKernel {
    int device;
    streams::Point end;
};

/* These outlive static destructors, which may still call the runtime. */
static auto &nccl_kernels = *new std::vector<NcclKernel>;
static auto &loaded = *new std::set<std::pair<int, const void *>>; /* by device and kernel */
static auto &unlocked = *new std::condition_variable_any;
static Devices locked;
static bool separate_processes;

static Devices only(int device) { return Devices(1) << device; }

void note_nccl_kernel(int device, const streams::Point &end) {
    auto has_ended = [](const NcclKernel &kernel) { return streams::passed(kernel.end); };
    nccl_kernels.erase(std::remove_if(nccl_kernels.begin(), nccl_kernels.end(), has_ended), nccl_kernels.end());
    nccl_kernels.push_back({device, end});
}

bool is_locked(int device) { return locked & only(device); }

/* It needs no timeout, since the thread that holds the lock reports a deadlock. */
static void wait_for_locks(Devices devices) {
    unlocked.wait(mutex, [devices] { return !(locked & devices); });
}

void wait_until_unlocked(int device) { wait_for_locks(only(device)); }

static void wait_for_nccl_under_locks(Devices devices) {
    wait_for_locks(devices);
    std::vector<streams::Point> ends;
    for (const NcclKernel &kernel : nccl_kernels)
        if (devices & only(kernel.device)) ends.push_back(kernel.end);
    locked |= devices;
    for (const streams::Point &end : ends) streams::wait(end);
    locked &= ~devices;
    unlocked.notify_all();
}

void change_mappings(int device) { wait_for_nccl_under_locks(separate_processes ? only(device) : ~Devices(0)); }

void load_kernel(int device, const void *kernel) {
    const bool is_first_launch = loaded.emplace(device, kernel).second;
    if (is_first_launch) wait_for_nccl_under_locks(only(device));
}

} // namespace emulator::driver

using namespace emulator;

void emulator_separate_processes(bool separate) {
    Lock lock(mutex);
    driver::separate_processes = separate;
}

void emulator_unload_kernels(void) {
    Lock lock(mutex);
    driver::loaded.clear();
}
