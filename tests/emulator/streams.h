/* Lazy streams: work runs only when the host waits for it or for something that depends on it, so a missing
 * dependency gives a wrong result every time. Callers hold the lock exactly once. */
#pragma once
#include <cuda_runtime_api.h>

#include <functional>
#include <memory>

namespace emulator::streams {

struct Stream;

/* The moment at which a stream has finished its first `count` items. With no stream, one that has always passed. */
struct Point {
    std::shared_ptr<Stream> stream;
    uint64_t count = 0;
};

/* The calling host thread's. Functions, as gcc's UBSan can mistake an extern thread_local for a null pointer. */
int current_device();
void select_device(int device);

/* As in CUDA, a lower number is a higher priority. It changes no order here. */
constexpr int lowest_priority = 0, highest_priority = -5;

cudaStream_t create(bool blocking, int priority);
int priority_of(cudaStream_t stream);
/* Work that is still queued runs later, as usual. Any further use of the handle is a fault. */
void destroy(cudaStream_t stream);

/* Queues `run`, which may be empty, to follow the stream's earlier work and `after`. Returns the point of its end. */
Point enqueue(cudaStream_t stream, std::function<void()> run, Point after = {});

/* The point at which the stream's work so far has finished. */
Point end_of(cudaStream_t stream);

bool passed(const Point &point);
/* Runs what the point needs as far as that is ready, without waiting, and returns whether it has passed. */
bool poll(const Point &point);
/* Polls the end of each of the device's streams that has had joint work. */
void poll_joint_streams(int device);
void wait(const Point &point);
void wait_for_stream(cudaStream_t stream);
void wait_for_device(int device);

} // namespace emulator::streams
