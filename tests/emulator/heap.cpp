#include "heap.h"

#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <vector>

#include "grid.h"
#include "process.h"

namespace emulator::heap {

using Allocations = std::map<char *, size_t>;

constexpr size_t gap = 4096;       /* between allocations, for ASan to see overruns */
constexpr size_t growth = 2 << 20; /* a huge page */
constexpr size_t large = 8 << 20;  /* an allocation of which most may never be touched */

/* These outlive static destructors, which may still free memory. */
static Allocations &on_device = *new Allocations, &pinned = *new Allocations;
static char *base;
static size_t span; /* of each device's addresses */
static size_t extent[max_devices], in_use[max_devices];
static uint64_t exposed;
static struct sigaction earlier_handler;

static size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }
static char *start_of(int device) { return base + device * span; }

static void protect(char *start, size_t bytes, bool accessible) {
    if (mprotect(start, bytes, accessible ? PROT_READ | PROT_WRITE : PROT_NONE)) emulator_fault("mprotect failed");
}

static int open_nans() {
    const int file = memfd_create("NaNs", MFD_CLOEXEC);
    const std::vector<char> nans(large, '\xff');
    if (file < 0 || write(file, nans.data(), large) != (ssize_t)large) emulator_fault("cannot make a file of NaNs");
    return file;
}

/* The whole pages of a large range become private copies of a file, so they cost nothing until they are used. */
static void fill_with_nans(char *start, size_t bytes, size_t page) {
    if (bytes < large) return (void)memset(start, 0xff, bytes);
    static const int nans = open_nans();
    const size_t front = -(uintptr_t)start % page, back = (bytes - front) % page;
    for (size_t at = front; at < bytes - back; at += large)
        if (mmap(start + at, std::min(large, bytes - back - at), PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, nans, 0) == MAP_FAILED)
            emulator_fault("mmap failed");
    memset(start, 0xff, front), memset(start + bytes - back, 0xff, back);
}

static void on_segfault(int, siginfo_t *info, void *) {
    int device = owner(info->si_addr);
    if (in_kernel()) {
        if (device < 0) kernel_fault("access to the invalid address %p", info->si_addr);
        kernel_fault("access to %p, which is %s", info->si_addr,
                     exposed >> device & 1 ? "beyond all device memory" : "memory of another device");
    }
    if (device >= 0) emulator_fault("the host accessed memory of device %d at %p", device, info->si_addr);
    sigaction(SIGSEGV, &earlier_handler, nullptr); /* the access repeats, and goes to that handler */
}

static void reserve() {
    span = round_up(2 * settings().memory + (1 << 30), growth);
    void *range = mmap(nullptr, span * settings().devices + growth, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) emulator_fault("cannot reserve addresses for device memory: lower EMULATOR_MEMORY");
    base = (char *)round_up((uintptr_t)range, growth);
    madvise(base, span * settings().devices, MADV_HUGEPAGE); /* if granted, each mprotect has few pages to change */
    struct sigaction action = {};
    action.sa_sigaction = on_segfault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &earlier_handler);
}

void *allocate(int device, size_t bytes) {
    if (bytes > settings().memory - in_use[device]) return nullptr;
    if (!base) reserve();
    char *start = start_of(device), *place = start + gap;
    for (auto next = on_device.lower_bound(start); next != on_device.end() && next->first < start + span; ++next) {
        if (place + bytes + gap <= next->first) break;
        place = next->first + round_up(next->second, 256) + gap;
    }
    size_t end = round_up(place - start + bytes + gap, growth);
    if (end > span) return nullptr;
    if (end > extent[device]) {
        ASAN_POISON_MEMORY_REGION(start + extent[device], end - extent[device]);
        extent[device] = end;
    }
    ASAN_UNPOISON_MEMORY_REGION(place, bytes);
    size_t first = (place - start) / growth * growth;
    protect(start + first, end - first, true);
    fill_with_nans(place, bytes, growth); /* so that its neighbours keep their huge pages */
    protect(start + first, end - first, exposed >> device & 1);
    on_device[place] = bytes;
    in_use[device] += bytes;
    counts.allocations++;
    return place;
}

/* Undoes the mapping of fill_with_nans. */
static void restore_huge_pages(char *start, size_t bytes) {
    const size_t front = -(uintptr_t)start % growth, whole = (bytes - front) / growth * growth;
    const int access = exposed >> owner(start) & 1 ? PROT_READ | PROT_WRITE : PROT_NONE;
    if (mmap(start + front, whole, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) ==
        MAP_FAILED)
        emulator_fault("mmap failed");
    madvise(start + front, whole, MADV_HUGEPAGE);
}

void release(void *memory) {
    auto found = on_device.find((char *)memory);
    if (found == on_device.end()) emulator_fault("cudaFree of %p, which is not a live device allocation", memory);
    ASAN_POISON_MEMORY_REGION(memory, round_up(found->second, 256));
    if (found->second >= large) restore_huge_pages(found->first, found->second);
    in_use[owner(memory)] -= found->second;
    on_device.erase(found);
}

/* A large one is a mapping of its own, between inaccessible margins. */
void *allocate_pinned(size_t bytes) {
    void *memory;
    if (bytes > 1ull << 38) return nullptr;
    if (bytes < large) {
        if (posix_memalign(&memory, 256, bytes)) return nullptr;
    } else {
        memory = mmap(nullptr, bytes + 2 * growth, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) return nullptr;
        memory = (char *)memory + growth;
        protect((char *)memory, bytes, true);
    }
    pinned[(char *)memory] = bytes;
    counts.allocations++;
    fill_with_nans((char *)memory, bytes, sysconf(_SC_PAGESIZE));
    return memory;
}

void release_pinned(void *memory) {
    auto found = pinned.find((char *)memory);
    if (found == pinned.end()) emulator_fault("cudaFreeHost of %p, which is not live pinned memory", memory);
    if (found->second < large) free(memory);
    if (found->second >= large) munmap((char *)memory - growth, found->second + 2 * growth);
    pinned.erase(found);
}

static bool holds(const Allocations &allocations, const void *memory, size_t bytes) {
    auto found = allocations.upper_bound((char *)memory);
    if (found == allocations.begin()) return false;
    --found;
    size_t offset = (uintptr_t)memory - (uintptr_t)found->first;
    return offset <= found->second && bytes <= found->second - offset;
}

size_t used(int device) { return in_use[device]; }
bool is_pinned(const void *memory, size_t bytes) { return holds(pinned, memory, bytes); }

int owner(const void *address) {
    size_t offset = (uintptr_t)address - (uintptr_t)base;
    if (offset < span) return 0;
    return offset < span * settings().devices ? (int)(offset / span) : -1;
}

void expose(uint64_t devices) {
    for (uint64_t changed = exposed ^ devices; changed; changed &= changed - 1) {
        int device = __builtin_ctzll(changed);
        if (extent[device]) protect(start_of(device), extent[device], devices >> device & 1);
    }
    exposed = devices;
}

__attribute__((destructor)) static void check_leaks() {
    if (!on_device.empty())
        emulator_fault("leaked %zu device allocations, the first of %zu bytes", on_device.size(),
                       on_device.begin()->second);
    if (!pinned.empty()) emulator_fault("leaked %zu pinned allocations", pinned.size());
}

} // namespace emulator::heap

using namespace emulator;

int emulator_device_of(const void *memory, size_t bytes) {
    Lock lock(mutex);
    return heap::holds(heap::on_device, memory, bytes) ? heap::owner(memory) : -1;
}

bool emulator_is_device(const void *memory, size_t bytes) { return emulator_device_of(memory, bytes) >= 0; }
