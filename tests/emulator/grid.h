/* Runs a kernel: one block at a time and a fiber for each thread. A thread runs until it has to wait, and a warp runs
 * as far ahead of the others as barriers allow. */
#pragma once
#include <cuda_runtime_api.h>
#include <stdint.h>

#include <functional>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

constexpr unsigned max_threads = 1024;

struct Grid {
    const void *kernel;
    dim3 blocks, threads;
    size_t dynamic_shared;
    bool opted_in;                /* to more shared memory than the default */
    std::function<void()> thread; /* calls the kernel with its arguments */
};
void run_grid(const Grid &grid);

/* The runtime's side of cudaLaunchKernelEx, and its check of each argument that is a pointer. */
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, size_t parameter_bytes,
                   std::function<void()> thread);
void check_kernel_pointer(const void *pointer);

/* Whether the calling host thread is running a kernel. The rest is for use only then. */
bool in_kernel();
/* The running thread's number within its block. */
extern unsigned current_thread;
/* emulator_fault, naming the kernel, block and thread too. */
[[noreturn]] void kernel_fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Waits until every thread of the block that has not returned is at the barrier on this line. */
void sync_block(int line);

/* Stops the running thread until another resumes it. */
void suspend();
void resume(unsigned thread);
/* Lets the thread that was resumed last run first. */
void give_way();

struct Collective {
    const char *name;
    /* Does the work, once. operands[lane] is what each lane of `mask` brought. */
    void (*perform)(void *const operands[32], uint32_t mask);
};
/* Waits until every lane that is named in `mask`, and exists, has called with the same collective and mask. */
void converge(const Collective &collective, uint32_t mask, void *operands);

} // namespace emulator
