#ifdef EMULATOR_RACE
#include "race.h"

#include <string.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "emulator.h"
#include "grid.h"
#include "heap.h"
#include "shared.h"
#include "symbols.h"

namespace emulator::race {

/* One clock ticks at every block, barrier and collective. An access at time 0 is none. */
struct Stamp {
    uint64_t time : 54, thread : 10;
};

/* Accesses that may overlap each other: the latest, and the one farthest from it of those not known to precede it.
 * A later access that races with any of them all but always races with one of these two. */
struct Group {
    Stamp latest, farthest;
};

struct Cell {
    Stamp write;
    Group reads, atomics;
};

/* A cell stands for 1 << shift bytes, which shrinks to the smallest access that the page has seen. */
constexpr size_t page_bytes = 1024;
struct Page {
    unsigned shift = 4;
    std::vector<Cell> cells = std::vector<Cell>(page_bytes >> 4);
};

/* What lane b did before max(whole, pair[a][b]) precedes what lane a does now. */
struct WarpClock {
    uint64_t whole, pair[32][32];
};

enum Distance { ordered, other_lane, other_warp, other_block };

static uint64_t now, block_start, last_barrier;
static WarpClock reads_over[max_threads / 32], published[max_threads / 32];
static auto &pages = *new std::unordered_map<uintptr_t, Page>; /* outlives static destructors */

/* The pages that were used last, by their numbers' low bits. */
static struct Recent {
    uintptr_t number;
    Page *page;
} recent[256];

static Page &page_of(uintptr_t address) {
    const uintptr_t number = address / page_bytes;
    Recent &slot = recent[number % std::size(recent)];
    if (slot.number != number) slot = {number, &pages[number]};
    return *slot.page;
}

void begin_block() { block_start = ++now; }
void sync_block() { last_barrier = ++now; }
void end_launch() { pages.clear(), memset(recent, 0, sizeof recent); }

static void join(WarpClock &clock, uint32_t mask) {
    if (mask == ~0u) {
        clock.whole = now;
        return;
    }
    uint64_t known[32] = {};
    for (int a = 0; a < 32; a++)
        if (mask >> a & 1)
            for (int b = 0; b < 32; b++) known[b] = a == b ? now : std::max(known[b], clock.pair[a][b]);
    for (int a = 0; a < 32; a++)
        if (mask >> a & 1) memcpy(clock.pair[a], known, sizeof known);
}

void sync_warp(uint32_t mask, bool publishes) {
    now++;
    join(reads_over[current_thread / 32], mask);
    if (publishes) join(published[current_thread / 32], mask);
}

static inline Distance distance(Stamp earlier, const WarpClock *clocks, bool global) {
    if (earlier.time < block_start) return earlier.time && global ? other_block : ordered;
    if (earlier.time < last_barrier || earlier.thread == current_thread) return ordered;
    if (earlier.thread / 32u != current_thread / 32) return other_warp;
    const WarpClock &clock = clocks[current_thread / 32];
    return earlier.time < std::max(clock.whole, clock.pair[current_thread % 32][earlier.thread % 32]) ? ordered
                                                                                                      : other_lane;
}

struct Access {
    const void *memory, *code;
    Kind kind;
    bool global;
};

[[noreturn]] static void report(const Access &access, Stamp earlier, Kind earlier_kind) {
    static const char *const names[] = {"a read", "a write", "an atomic"};
    kernel_fault("race on %s memory at %p: %s follows %s by thread %u of %s\n    at %s",
                 access.global ? "global" : "shared", access.memory, names[access.kind], names[earlier_kind],
                 (unsigned)earlier.thread,
                 earlier.time < block_start ? "another block" : "this block with no barrier between",
                 symbols::describe((const char *)access.code - 1).c_str());
}

static void visit(Cell &cell, const Access &access) {
    auto away = [&](Stamp stamp, Kind kind) {
        return distance(stamp, kind == read ? reads_over : published, access.global);
    };
    auto check = [&](Stamp stamp, Kind kind) {
        if (away(stamp, kind) != ordered) report(access, stamp, kind);
    };
    check(cell.write, write);
    if (access.kind != read) check(cell.reads.latest, read), check(cell.reads.farthest, read);
    if (access.kind != atomic) check(cell.atomics.latest, atomic), check(cell.atomics.farthest, atomic);
    Stamp stamp = {now, current_thread};
    if (access.kind == write) {
        cell.write = stamp;
        return;
    }
    Group &group = access.kind == read ? cell.reads : cell.atomics;
    if (away(group.latest, access.kind) >= away(group.farthest, access.kind)) group.farthest = group.latest;
    group.latest = stamp;
}

static void refine(Page &page, unsigned shift) {
    std::vector<Cell> finer(page_bytes >> shift);
    for (size_t i = 0; i < finer.size(); i++) finer[i] = page.cells[i >> (page.shift - shift)];
    page = {shift, std::move(finer)};
}

static void track(const void *memory, size_t bytes, Kind kind, const void *code) {
    if (!in_kernel()) return;
    /* The linker may have chosen instrumented copies of the library templates used below. */
    static bool busy;
    if (busy) return;
    busy = true;
    Access access = {memory, code, kind, heap::owner(memory) >= 0};
    if (access.global || shared::holds(memory, 1))
        for (uintptr_t at = (uintptr_t)memory, end = at + bytes; at < end;) {
            Page &page = page_of(at);
            unsigned shift = __builtin_ctzll(at | end);
            if (shift < page.shift) refine(page, shift);
            for (uintptr_t stop = std::min(end, (at / page_bytes + 1) * page_bytes); at < stop; at += 1 << page.shift)
                visit(page.cells[at % page_bytes >> page.shift], access);
        }
    busy = false;
}

#define TRACK(memory, bytes, kind) track(memory, bytes, kind, __builtin_return_address(0))

void access(const void *memory, size_t bytes, Kind kind) { TRACK(memory, bytes, kind); }

/* What -fsanitize=thread calls. */
extern "C" {

void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit(void *) {}
void __tsan_vptr_update(void *, void *) {}
void __tsan_read_range(void *memory, size_t bytes) { TRACK(memory, bytes, read); }
void __tsan_write_range(void *memory, size_t bytes) { TRACK(memory, bytes, write); }

#define ACCESS_HOOKS(bytes)                                               \
    void __tsan_read##bytes(void *memory) { TRACK(memory, bytes, read); } \
    void __tsan_write##bytes(void *memory) { TRACK(memory, bytes, write); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void *emulator_memcpy(void *to, const void *from, size_t bytes) {
    TRACK(from, bytes, read), TRACK(to, bytes, write);
    return memcpy(to, from, bytes);
}

void *emulator_memset(void *to, int value, size_t bytes) {
    TRACK(to, bytes, write);
    return memset(to, value, bytes);
}

/* The atomics of host code in the same file, which must simply work. */
#define UPDATE_HOOK(T, bits, name, builtin)                           \
    T __tsan_atomic##bits##_##name(volatile void *at, T value, int) { \
        return builtin((T *)at, value, __ATOMIC_SEQ_CST);             \
    }
#define COMPARE_HOOK(T, bits, strength)                                                                               \
    bool __tsan_atomic##bits##_compare_exchange_##strength(volatile void *at, void *expected, T value, int, int) {    \
        return __atomic_compare_exchange_n((T *)at, (T *)expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
    }
#define ATOMIC_HOOKS(T, bits)                                                                                         \
    T __tsan_atomic##bits##_load(const volatile void *at, int) { return __atomic_load_n((T *)at, __ATOMIC_SEQ_CST); } \
    void __tsan_atomic##bits##_store(volatile void *at, T value, int) {                                               \
        __atomic_store_n((T *)at, value, __ATOMIC_SEQ_CST);                                                           \
    }                                                                                                                 \
    UPDATE_HOOK(T, bits, exchange, __atomic_exchange_n)                                                               \
    UPDATE_HOOK(T, bits, fetch_add, __atomic_fetch_add)                                                               \
    UPDATE_HOOK(T, bits, fetch_sub, __atomic_fetch_sub)                                                               \
    UPDATE_HOOK(T, bits, fetch_and, __atomic_fetch_and)                                                               \
    UPDATE_HOOK(T, bits, fetch_or, __atomic_fetch_or)                                                                 \
    UPDATE_HOOK(T, bits, fetch_xor, __atomic_fetch_xor)                                                               \
    COMPARE_HOOK(T, bits, strong)                                                                                     \
    COMPARE_HOOK(T, bits, weak)
ATOMIC_HOOKS(uint8_t, 8)
ATOMIC_HOOKS(uint16_t, 16)
ATOMIC_HOOKS(uint32_t, 32)
ATOMIC_HOOKS(uint64_t, 64)
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}
}

} // namespace emulator::race
#endif
