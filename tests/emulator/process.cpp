#include "process.h"

#include <nvtx3/nvToolsExt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

namespace emulator {

std::recursive_mutex mutex;
emulator_counts counts;
static int64_t calls, failing_call;
static thread_local int range_depth;

static int64_t number(const char *name, int64_t fallback, int64_t most) {
    const char *text = getenv(name);
    if (!text || !*text) return fallback;
    char *end;
    long long value = strtoll(text, &end, 10);
    if (*end || value < 0 || value > most)
        emulator_fault("%s is '%s', not a number from 0 to %lld", name, text, (long long)most);
    return value;
}

static Order order() {
    const char *text = getenv("EMULATOR_ORDER");
    if (!text || !*text || !strcmp(text, "forward")) return Order::forward;
    if (!strcmp(text, "reverse")) return Order::reverse;
    if (!strcmp(text, "shuffle")) return Order::shuffle;
    emulator_fault("EMULATOR_ORDER is '%s', not forward, reverse or shuffle", text);
}

const Settings &settings() {
    static const Settings read = {(int)number("EMULATOR_DEVICES", 1, max_devices),
                                  (size_t)number("EMULATOR_MEMORY", 16ll << 30, 1ll << 38),
                                  (int)number("EMULATOR_CAPABILITY", 89, 999),
                                  (int)number("EMULATOR_TIMEOUT", 60, 1000000),
                                  order(),
                                  (uint64_t)number("EMULATOR_SEED", 1, INT64_MAX),
                                  (int)number("EMULATOR_LAUNCH_ERROR", 0, 999)};
    return read;
}

uint32_t random_below(uint32_t n) {
    static uint64_t state = settings().seed;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((state >> 32) * n >> 32);
}

} // namespace emulator

using namespace emulator;

void emulator_fault(const char *format, ...) {
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fflush(stdout);
    fprintf(stderr, "emulator: %s\n", message);
    _exit(70);
}

void emulator_lock(void) { mutex.lock(); }
void emulator_unlock(void) { mutex.unlock(); }

emulator_counts emulator_counted(void) {
    Lock lock(mutex);
    return counts;
}

int64_t emulator_fail_call(int64_t nth) {
    Lock lock(mutex);
    int64_t before = calls;
    calls = 0;
    failing_call = nth;
    return before;
}

bool emulator_call_fails(void) {
    Lock lock(mutex);
    return ++calls == failing_call;
}

int nvtxRangePushA(const char *name) {
    Lock lock(mutex);
    if (!name) emulator_fault("nvtxRangePushA without a name");
    counts.ranges++, counts.open_ranges++;
    return range_depth++;
}

int nvtxRangePop(void) {
    Lock lock(mutex);
    if (!range_depth) emulator_fault("nvtxRangePop without a push");
    counts.open_ranges--;
    return --range_depth;
}
