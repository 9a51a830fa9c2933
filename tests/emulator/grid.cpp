#include "grid.h"

#include <stdarg.h>
#include <stdio.h>

#include <algorithm>
#include <numeric>

#include "fiber.h"
#include "hopper.h"
#include "process.h"
#include "race.h"
#include "shared.h"
#include "symbols.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

struct Thread {
    Fiber fiber;
    uint3 index;
    uint32_t mask;
    const Collective *collective; /* with `mask`, what it waits in when its bit of Warp::waiting is set */
};

struct Warp {
    uint32_t lanes, waiting, at_barrier;
    void *operands[32];
};

unsigned current_thread;
static thread_local bool running;
static const Grid *grid;
static Order order;
static Fiber host;
static Thread threads[max_threads];
static Warp warps[max_threads / 32];
static unsigned warp_count, live, at_barrier, suspended;
static int barrier_line;
static uint16_t ready[max_threads]; /* a stack */
static unsigned ready_count;

bool in_kernel() { return running; }

void kernel_fault(const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    emulator_fault("%s\n    in thread %u of block (%u, %u, %u) of %s", message, current_thread, blockIdx.x, blockIdx.y,
                   blockIdx.z, symbols::describe(grid->kernel).c_str());
}

/* Puts a rising list into the order of a stack, whose last entry runs first. */
static void arrange(uint16_t *list, unsigned n) {
    if (order == Order::forward) std::reverse(list, list + n);
    if (order == Order::shuffle)
        for (unsigned i = n; i > 1; i--) std::swap(list[i - 1], list[random_below(i)]);
}

static void wake(unsigned warp, uint32_t lanes) {
    uint16_t *first = ready + ready_count, *end = first;
    for (; lanes; lanes &= lanes - 1) *end++ = (uint16_t)(32 * warp + __builtin_ctz(lanes));
    arrange(first, end - first);
    ready_count = end - ready;
}

static void open_barrier() {
    uint16_t list[max_threads / 32];
    std::iota(list, list + warp_count, 0);
    arrange(list, warp_count);
    for (unsigned i = 0; i < warp_count; i++) {
        wake(list[i], warps[list[i]].at_barrier);
        warps[list[i]].at_barrier = 0;
    }
    at_barrier = 0;
    race::sync_block();
}

/* Nothing can run, and not everything is at the barrier, so some collective lacks a lane. */
[[noreturn]] static void report_divergence() {
    unsigned w = 0;
    while (!warps[w].waiting) w++;
    const Warp &warp = warps[w];
    current_thread = 32 * w + __builtin_ctz(warp.waiting);
    const Thread &thread = threads[current_thread];
    for (unsigned lane = 0;; lane++) {
        const Thread &other = threads[32 * w + lane];
        if (!(thread.mask >> lane & 1)) continue;
        if (!(warp.waiting >> lane & 1))
            kernel_fault("%s with mask %#x is not reached by lane %u, which %s", thread.collective->name, thread.mask,
                         lane, warp.at_barrier >> lane & 1 ? "is at __syncthreads" : "has returned");
        if (other.collective != thread.collective || other.mask != thread.mask)
            kernel_fault("%s with mask %#x is not reached by lane %u, which is at %s with mask %#x",
                         thread.collective->name, thread.mask, lane, other.collective->name, other.mask);
    }
}

/* Goes on with the next ready thread, which may be the caller, or with the host when the block has ended. */
static void run_next(Fiber &from) {
    if (!ready_count) {
        if (!live) return fiber_switch(from, host);
        if (suspended) kernel_fault("deadlock: %u threads wait at a barrier in shared memory", suspended);
        if (at_barrier < live) report_divergence();
        open_barrier();
    }
    current_thread = ready[--ready_count];
    Thread &next = threads[current_thread];
    threadIdx = next.index;
    if (&next.fiber != &from) fiber_switch(from, next.fiber);
}

void sync_block(int line) {
    if (at_barrier++ && line != barrier_line)
        kernel_fault("threads are at different __syncthreads, on lines %d and %d", barrier_line, line);
    barrier_line = line;
    warps[current_thread / 32].at_barrier |= 1u << current_thread % 32;
    run_next(threads[current_thread].fiber);
}

void suspend() {
    suspended++;
    run_next(threads[current_thread].fiber);
}

void resume(unsigned thread) { suspended--, ready[ready_count++] = (uint16_t)thread; }

void give_way() {
    if (!ready_count) return;
    ready[ready_count] = ready[ready_count - 1], ready[ready_count - 1] = (uint16_t)current_thread;
    ready_count++;
    run_next(threads[current_thread].fiber);
}

static bool all_agree(const Thread *lanes, const Thread &with) {
    for (uint32_t rest = with.mask; rest; rest &= rest - 1) {
        const Thread &other = lanes[__builtin_ctz(rest)];
        if (other.collective != with.collective || other.mask != with.mask) return false;
    }
    return true;
}

void converge(const Collective &collective, uint32_t mask, void *operands) {
    unsigned w = current_thread / 32, lane = current_thread % 32;
    Thread &thread = threads[current_thread];
    Warp &warp = warps[w];
    if (!(mask >> lane & 1)) kernel_fault("%s with mask %#x, which leaves out the caller", collective.name, mask);
    mask &= warp.lanes;
    thread.collective = &collective, thread.mask = mask;
    warp.operands[lane] = operands;
    warp.waiting |= 1u << lane;
    if ((warp.waiting & mask) == mask && all_agree(threads + 32 * w, thread)) {
        collective.perform(warp.operands, mask);
        warp.waiting &= ~mask;
        wake(w, mask);
    }
    run_next(thread.fiber);
}

/* A fiber serves the thread of its number in every block of every launch. */
static void thread_main() {
    for (;;) {
        grid->thread();
        live--;
        run_next(threads[current_thread].fiber);
    }
}

static uint3 index_in(dim3 size, uint64_t n) {
    return {(unsigned)(n % size.x), (unsigned)(n / size.x % size.y), (unsigned)(n / size.x / size.y)};
}

static void run_block(uint64_t block, unsigned thread_count) {
    blockIdx = index_in(gridDim, block);
    shared::begin_block();
    race::begin_block();
    live = at_barrier = thread_count;
    for (unsigned w = 0; w < warp_count; w++)
        warps[w].lanes = warps[w].at_barrier = ~0u >> (32 - std::min(32u, thread_count - 32 * w));
    run_next(host);
    hopper::end_block();
}

void run_grid(const Grid &launched) {
    grid = &launched;
    order = settings().order;
    gridDim = grid->blocks, blockDim = grid->threads;
    unsigned thread_count = blockDim.x * blockDim.y * blockDim.z;
    warp_count = (thread_count + 31) / 32;
    for (unsigned t = 0; t < thread_count; t++) {
        if (!threads[t].fiber.stack) fiber_create(threads[t].fiber, thread_main);
        threads[t].index = index_in(blockDim, t);
    }

    /* A step that shares no factor with the count visits every block once. */
    uint64_t blocks = (uint64_t)gridDim.x * gridDim.y * gridDim.z, block = 0, step = 1;
    if (order == Order::reverse) block = step = blocks - 1;
    if (order == Order::shuffle) {
        block = random_below(UINT32_MAX) % blocks;
        do step = random_below(UINT32_MAX);
        while (std::gcd(step, blocks) != 1);
    }

    host = {};
    running = true;
    shared::begin_launch(launched);
    for (uint64_t i = 0; i < blocks; i++, block = (block + step) % blocks) {
        run_block(block, thread_count);
        if (i == 0 || i == blocks - 1) shared::find_arrays_in_use(launched);
    }
    race::end_launch();
    running = false;
}

} // namespace emulator
