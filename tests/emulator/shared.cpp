#include "shared.h"

#include <sanitizer/asan_interface.h>
#include <string.h>

#include <algorithm>
#include <map>

#include "emulator.h"
#include "hopper.h"
#include "race.h"
#include "symbols.h"

namespace emulator::shared {

using Arrays = std::vector<symbols::Symbol>;

struct Copy {
    void *to;
    const void *from; /* null for zeros */
};

/* The margins are for ASan. The odd one in front gives no more alignment than is promised. */
constexpr size_t margin = 4096 + 16;
alignas(1024) static char buffer[margin + hopper_limit + margin];
static size_t dynamic_bytes;

/* These outlive static destructors, which may still run kernels. */
static auto &by_kernel = *new std::map<const void *, Arrays>;
static auto *const pending = new std::vector<Copy>[max_threads];
static Arrays *in_use;
static size_t pending_count;

static void fill(const Arrays &arrays) {
    for (auto &array : arrays) memset(array.address, 0xff, array.bytes);
}

static const Arrays &all_arrays() {
    static const Arrays &all = *[] {
        auto *found = new Arrays;
        for (auto &symbol : symbols::all())
            if (strstr(symbol.name, "B15emulator_shared")) found->push_back(symbol);
        fill(*found);
        return found;
    }();
    return all;
}

size_t opt_in_limit() { return hopper::present() ? hopper_limit : 99 << 10; }

char *dynamic() { return buffer + margin; }
uint32_t address_of(const void *memory) { return (uint32_t)((const char *)memory - buffer); }
const char *at_address(uint32_t address) { return buffer + address; }

bool holds(const void *memory, size_t bytes) {
    auto inside = [&](const char *start, size_t size) {
        return bytes <= size && (uintptr_t)memory - (uintptr_t)start <= size - bytes;
    };
    if (inside(dynamic(), dynamic_bytes)) return true;
    static const symbols::Symbol *latest;
    if (latest && inside(latest->address, latest->bytes)) return true;
    const Arrays &all = all_arrays();
    if (all.empty() || memory >= all.back().address + all.back().bytes) return false;
    auto next =
        std::upper_bound(all.begin(), all.end(), memory, [](auto at, auto &array) { return at < array.address; });
    if (next == all.begin()) return false;
    latest = &next[-1];
    return inside(latest->address, latest->bytes);
}

void check_row(const char *what, const void *address) {
    if ((uintptr_t)address % 16) kernel_fault("%s: the shared address %p is not aligned to 16 bytes", what, address);
    if (!holds(address, 16)) kernel_fault("%s: 16 bytes at %p are outside shared memory", what, address);
}

void begin_launch(const Grid &grid) {
    all_arrays();
    if (in_use) fill(*in_use);
    in_use = &by_kernel[grid.kernel];
    dynamic_bytes = grid.dynamic_shared;
    ASAN_POISON_MEMORY_REGION(buffer, sizeof buffer);
    ASAN_UNPOISON_MEMORY_REGION(dynamic(), dynamic_bytes);
}

void begin_block() {
    fill(*in_use);
    memset(dynamic(), 0xff, dynamic_bytes);
    for (unsigned t = 0; pending_count; t++) pending_count -= pending[t].size(), pending[t].clear();
}

void find_arrays_in_use(const Grid &grid) {
    fill(*in_use);
    for (auto &array : all_arrays())
        if (array.address[0] != '\xff' || memcmp(array.address, array.address + 1, array.bytes - 1))
            in_use->push_back(array);
    size_t bytes = 0, limit = grid.opted_in ? opt_in_limit() : default_limit;
    for (auto &array : *in_use) bytes += array.bytes;
    if (bytes > default_limit || bytes + dynamic_bytes > limit)
        kernel_fault("%zu static and %zu dynamic bytes are too much shared memory", bytes, dynamic_bytes);
}

} // namespace emulator::shared

using namespace emulator;

void tki_copy_async(void *to, const void *from, bool valid) {
    shared::check_row("cp.async", to);
    if (valid) {
        if ((uintptr_t)from % 16) kernel_fault("cp.async: the global address %p is not aligned to 16 bytes", from);
        if (!emulator_is_device(from, 16)) kernel_fault("cp.async: 16 bytes at %p are outside device memory", from);
        race::access(from, 16, race::read);
    }
    race::access(to, 16, race::write);
    memset(to, 0xff, 16);
    shared::pending[current_thread].push_back({to, valid ? from : nullptr});
    shared::pending_count++;
}

void tki_copy_wait(void) {
    auto &copies = shared::pending[current_thread];
    for (auto [to, from] : copies) {
        if (from) race::access(from, 16, race::read);
        race::access(to, 16, race::write);
        from ? memcpy(to, from, 16) : memset(to, 0, 16);
    }
    shared::pending_count -= copies.size();
    copies.clear();
}
