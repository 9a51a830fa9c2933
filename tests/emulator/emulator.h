/* What the emulator offers to its library stand-ins and to tests, in C and C++. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;

/* Prints "emulator: " and the message to stderr, and ends the process with status 70. For faults that real hardware
 * would punish silently or not at all. */
void emulator_fault(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));

/* Launches a library's kernel. `run` is called later, in the stream's order, with device memory accessible. */
void emulator_enqueue(struct CUstream_st *stream, void (*run)(void *user), void *user);
/* Puts work on a stream that needs other streams, perhaps of other host threads, to get somewhere too. `attempt` is
 * first called when the stream gets there, and again until it returns true; false means "not ready yet" and holds the
 * stream up. It may use the memory of every device, may be called on any host thread, and must not block. While the
 * host waits for such work, every other stream runs up to its last such item. After EMULATOR_TIMEOUT seconds (default
 * 60) in which no stream gets or finishes work, that is a deadlock: a fault that names `what`, which is copied. */
void emulator_enqueue_joint(struct CUstream_st *stream, bool (*attempt)(void *user), void *user, const char *what);
/* The emulator's one lock, which is recursive, and is held around every `run` and `attempt`. A stand-in may guard its
 * own state with it, but must not hold it while it waits for a stream or for another thread. */
void emulator_lock(void);
void emulator_unlock(void);

/* The device of a stream. The null stream is that of the calling thread's current device. */
int emulator_stream_device(struct CUstream_st *stream);
/* Of every device, such as 89. */
int emulator_capability(void);
/* Whether the whole range lies in one live device allocation. */
bool emulator_is_device(const void *memory, size_t bytes);
/* The device of that allocation, or -1. */
int emulator_device_of(const void *memory, size_t bytes);

/* Totals since the process began. */
typedef struct emulator_counts {
    int64_t launches, mmas, wgmmas;
    int64_t allocations;         /* of device and pinned memory */
    int64_t waits;               /* calls in which the host had to wait for work on a stream */
    int64_t pageable_copies;     /* to the device, from memory that is not pinned */
    int64_t low_priority_nccl;   /* NCCL's launches on a stream that does not have the highest priority */
    int64_t ranges, open_ranges; /* NVTX pushes, and those not yet popped */
} emulator_counts;
emulator_counts emulator_counted(void);

/* Makes the `nth` call from now (from 1) of the runtime or of a stand-in fail with an error status; 0 for none.
 * Returns the number of such calls since it was last called. Calls that free or destroy still do their work. */
int64_t emulator_fail_call(int64_t nth);
/* Counts a call, and returns whether it is the one to fail. */
bool emulator_call_fails(void);

/* Whether each GPU behaves as if a process of its own drove it. At first they share one, in which an allocation or a
 * free waits for the NCCL kernels of all. driver.h has the rules. */
void emulator_separate_processes(bool separate);
/* Makes the next launch of every kernel its first. */
void emulator_unload_kernels(void);

/* For at most so many seconds, an asynchronous copy that starts to read at this address holds its stream up. */
void emulator_stall_copies(const void *from, double seconds);
/* Ends that, and returns whether its time had yet to run out. */
bool emulator_resume_copies(void);

/* Sets what ncclGetVersion reports, which at first is the header's version. */
void emulator_nccl_set_version(int version);
/* Gives each of that device's communicators an asynchronous error. */
void emulator_nccl_disconnect(int device);
/* Those that have been neither destroyed nor aborted. Any at the end of the process are a fault. */
int emulator_nccl_communicators(void);

#ifdef __cplusplus
}
#endif
