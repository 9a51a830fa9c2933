#include "streams.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "driver.h"
#include "heap.h"
#include "process.h"

namespace emulator::streams {

struct Work {
    std::function<bool()> attempt; /* false: not ready yet */
    std::vector<Point> after;
    std::string joint; /* the name of work that depends on other streams in ways we cannot see, or empty */
    bool reached = false;
};

struct Stream {
    int device;
    bool blocking, destroyed = false;
    int priority = lowest_priority;
    std::deque<Work> queue;
    uint64_t done = 0;
    uint64_t last_joint = 0; /* the count at the end of the last joint item */
    uint64_t last_used = 0;  /* `activity` when it last got work */
    Stream(int device, bool blocking) : device(device), blocking(blocking) {}
};

using Shared = std::shared_ptr<Stream>;

static thread_local int selected;
int current_device() { return selected; }
void select_device(int device) { selected = device; }

/* By handle. Handles are never reused, and those up to max_devices are the legacy default streams' (device + 1).
 * These outlive static destructors, which may still use streams. */
static auto &all = *new std::map<uintptr_t, Shared>;
static auto &changed = *new std::condition_variable_any;
static uintptr_t last_handle = 4096;
static uint64_t activity; /* grows whenever work is queued, reached or finished */

static Shared legacy(int device) {
    Shared &stream = all[device + 1];
    if (!stream) stream = std::make_shared<Stream>(device, true);
    return stream;
}

static Shared find(cudaStream_t handle) {
    if (!handle || handle == cudaStreamLegacy) return legacy(selected);
    auto found = all.find((uintptr_t)handle);
    if ((uintptr_t)handle <= max_devices || found == all.end() || found->second->destroyed)
        emulator_fault("use of %p, which is not a live stream", (void *)handle);
    return found->second;
}

static Point end_of(const Shared &stream) { return {stream, stream->done + stream->queue.size()}; }
Point end_of(cudaStream_t stream) { return end_of(find(stream)); }
bool passed(const Point &point) { return !point.stream || point.stream->done >= point.count; }

cudaStream_t create(bool blocking, int priority) {
    all[++last_handle] = std::make_shared<Stream>(selected, blocking);
    all[last_handle]->priority = std::clamp(priority, highest_priority, lowest_priority);
    return (cudaStream_t)last_handle;
}

int priority_of(cudaStream_t stream) { return find(stream)->priority; }

void destroy(cudaStream_t handle) {
    if (!handle || handle == cudaStreamLegacy) emulator_fault("cudaStreamDestroy of the default stream");
    find(handle)->destroyed = true;
    for (auto i = all.begin(); i != all.end();)
        i = i->second->destroyed && i->second->queue.empty() ? all.erase(i) : std::next(i);
}

/* The legacy default stream and the blocking streams of its device wait for each other's earlier work. */
static std::vector<Point> implicit_waits(const Shared &stream) {
    std::vector<Point> points;
    if (!stream->blocking) return points;
    Shared null = legacy(stream->device);
    for (auto &[handle, other] : all)
        if (other->device == stream->device && other->blocking && (stream == null) != (other == null) &&
            !other->queue.empty())
            points.push_back(end_of(other));
    return points;
}

static Point push(const Shared &stream, std::function<bool()> attempt, const Point &after, const char *joint) {
    Work work = {std::move(attempt), implicit_waits(stream), joint};
    if (!passed(after)) work.after.push_back(after);
    stream->queue.push_back(std::move(work));
    stream->last_used = ++activity;
    if (*joint) {
        stream->last_joint = end_of(stream).count;
        changed.notify_all();
    }
    return end_of(stream);
}

Point enqueue(cudaStream_t stream, std::function<void()> run, Point after) {
    std::function<bool()> attempt;
    if (run) attempt = [run = std::move(run)] { return run(), true; };
    return push(find(stream), std::move(attempt), after, "");
}

/* Runs what `point` needs, as far as that is ready, and returns whether it has passed. */
static bool advance(Point point) {
    if (passed(point)) return true;
    Stream &stream = *point.stream;
    /* Running other streams as late as possible shows a read that comes too early; running them as early as possible
     * shows a write that does. */
    if (settings().order == Order::reverse || (settings().order == Order::shuffle && random_below(2)))
        for (uint64_t count = point.count; count > stream.done; count--)
            for (Point other : std::vector<Point>(stream.queue[count - stream.done - 1].after))
                if (!advance(other)) count = std::min(count, stream.done + 1);
    while (!passed(point)) {
        Work &work = stream.queue.front();
        for (const Point &other : work.after)
            if (!advance(other)) return false;
        activity += !work.reached;
        work.reached = true;
        if (work.attempt) {
            heap::expose(work.joint.empty() ? 1ull << stream.device : ~0ull);
            if (!work.attempt()) return false;
        }
        stream.queue.pop_front();
        stream.done++, activity++;
    }
    return true;
}

[[noreturn]] static void report_deadlock() {
    std::string stuck;
    for (auto &[handle, stream] : all)
        if (!stream->queue.empty() && stream->queue.front().reached)
            stuck += "; device " + std::to_string(stream->device) + " waits in " + stream->queue.front().joint;
    emulator_fault("deadlock: no stream has moved for %d s%s", settings().timeout, stuck.c_str());
}

/* Joint work can change its answer with no activity that we see, so it is also retried at intervals. */
static void reach(const Point &point) {
    using namespace std::chrono;
    auto moved = steady_clock::now();
    for (uint64_t seen = activity; !advance(point); seen = activity) {
        for (auto &[handle, stream] : all) advance({stream, stream->last_joint});
        if (activity == seen) {
            heap::expose(0);
            changed.notify_all();
            changed.wait_for(mutex, 10ms, [&] { return activity != seen; });
        }
        if (activity != seen) moved = steady_clock::now();
        if (steady_clock::now() - moved > seconds(settings().timeout)) report_deadlock();
    }
}

bool poll(const Point &point) {
    for (uint64_t seen = ~activity; seen != activity && !advance(point);) {
        seen = activity;
        for (auto &[handle, stream] : all) advance({stream, stream->last_joint});
    }
    heap::expose(0);
    changed.notify_all();
    return passed(point);
}

void poll_joint_streams(int device) {
    for (auto &[handle, stream] : all)
        if (stream->device == device && stream->last_joint && !stream->queue.empty()) poll(end_of(stream));
}

static void wait_for_all(const std::vector<Point> &points) {
    if (std::all_of(points.begin(), points.end(), passed)) return;
    counts.waits++;
    for (const Point &point : points) reach(point);
    heap::expose(0);
    changed.notify_all();
}

void wait(const Point &point) { wait_for_all({point}); }

void wait_for_stream(cudaStream_t handle) {
    Shared stream = find(handle);
    std::vector<Point> points = {end_of(stream)};
    if (stream == legacy(stream->device))
        for (const Point &point : implicit_waits(stream)) points.push_back(point);
    wait_for_all(points);
}

void wait_for_device(int device) {
    std::vector<Point> points;
    for (auto &[handle, stream] : all)
        if (stream->device == device) points.push_back(end_of(stream));
    /* The newest work first, since it is what may lack a dependency on the older. */
    std::sort(points.begin(), points.end(),
              [](const Point &a, const Point &b) { return a.stream->last_used > b.stream->last_used; });
    wait_for_all(points);
}

__attribute__((destructor)) static void check_leaks() {
    int live = 0;
    for (auto &[handle, stream] : all) live += handle > max_devices && !stream->destroyed;
    if (live) emulator_fault("leaked %d streams", live);
}

} // namespace emulator::streams

using namespace emulator;

void emulator_enqueue(cudaStream_t stream, void (*run)(void *), void *user) {
    Lock lock(mutex);
    const int device = streams::find(stream)->device;
    driver::wait_until_unlocked(device);
    driver::load_kernel(device, (const void *)run);
    streams::enqueue(stream, [=] { run(user); });
}

void emulator_enqueue_joint(cudaStream_t stream, bool (*attempt)(void *), void *user, const char *what) {
    Lock lock(mutex);
    auto bound = [=] { return attempt(user); };
    streams::push(streams::find(stream), bound, {}, *what ? what : "joint work");
}

int emulator_capability(void) { return settings().capability; }

int emulator_stream_device(cudaStream_t stream) {
    Lock lock(mutex);
    return streams::find(stream)->device;
}
