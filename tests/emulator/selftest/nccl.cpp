/* The NCCL stand-in: its results, and each rule that it enforces. */
#include "../emulator.h"
#include "faults.h"

#include <atomic>
#include <functional>
#include <math.h>
#include <nccl.h>
#include <stdlib.h>
#include <thread>
#include <vector>

namespace {

using Floats = std::vector<float>;

struct Rank {
    int rank;
    ncclComm_t comm;
    cudaStream_t stream;
    float *x, *y; /* 16 each on the device; x[i] starts as 10 rank + i */

    template <class T> void put(float *to, std::vector<T> values) {
        CHECK(!cudaMemcpyAsync(to, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream));
        CHECK(!cudaStreamSynchronize(stream));
    }
    template <class T = float> std::vector<T> get(const float *from, size_t count) {
        std::vector<T> values(count);
        CHECK(!cudaMemcpyAsync(values.data(), from, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
        CHECK(!cudaStreamSynchronize(stream));
        return values;
    }
    ncclResult_t sum(size_t count, ncclComm_t on = nullptr) {
        return ncclAllReduce(x, y, count, ncclFloat, ncclSum, on ? on : comm, stream);
    }
    ncclResult_t send(size_t count, int peer, ncclComm_t on = nullptr) {
        return ncclSend(x, count, ncclFloat, peer, on ? on : comm, stream);
    }
    ncclResult_t receive(size_t count, int peer, ncclComm_t on = nullptr) {
        return ncclRecv(y, count, ncclFloat, peer, on ? on : comm, stream);
    }
    ncclComm_t split(int color, int key) {
        ncclComm_t part;
        CHECK(!ncclCommSplit(comm, color, key, &part, nullptr));
        return part;
    }
};

void on_threads(int count, std::function<void(int, ncclUniqueId)> body) {
    ncclUniqueId id;
    CHECK(!ncclGetUniqueId(&id));
    std::vector<std::thread> threads;
    for (int i = 0; i < count; i++) threads.emplace_back(body, i, id);
    for (std::thread &thread : threads) thread.join();
}

void on_ranks(int size, std::function<void(Rank &)> body) {
    std::atomic<int> finished = 0;
    on_threads(size, [&](int rank, ncclUniqueId id) {
        Rank r = {rank, nullptr, nullptr, nullptr, nullptr};
        CHECK(!cudaSetDevice(rank) && !cudaStreamCreateWithFlags(&r.stream, cudaStreamNonBlocking));
        CHECK(!cudaMalloc((void **)&r.x, 64) && !cudaMalloc((void **)&r.y, 64));
        Floats start;
        for (int i = 0; i < 16; i++) start.push_back(10 * rank + i);
        r.put(r.x, start), r.put(r.y, Floats(16));
        CHECK(!ncclCommInitRank(&r.comm, size, id, rank));
        body(r);
        CHECK(!cudaStreamSynchronize(r.stream) && !ncclCommDestroy(r.comm));
        finished++;
        while (finished < size) std::this_thread::yield(); /* A free could get between two other ranks' launches. */
        CHECK(!cudaFree(r.x) && !cudaFree(r.y) && !cudaStreamDestroy(r.stream));
    });
}

#define EACH(...) [](Rank &r) { __VA_ARGS__; }

void refuses(const char *message, std::function<void(Rank &)> body, int size = 2) {
    expect_fault(message, [&] { on_ranks(size, body); });
}

ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state;
    CHECK(!ncclCommGetAsyncError(comm, &state));
    return state;
}

/* Checks that a call is in progress, and waits for its end. */
void settle(ncclComm_t comm) {
    CHECK(state_of(comm) == ncclInProgress);
    while (state_of(comm) == ncclInProgress) std::this_thread::yield();
    CHECK(state_of(comm) == ncclSuccess);
}

ncclConfig_t nonblocking() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return config;
}

ncclComm_t nonblocking_copy(Rank &r) {
    ncclConfig_t config = nonblocking();
    ncclComm_t copy;
    CHECK(!ncclCommSplit(r.comm, 0, r.rank, &copy, &config) && copy);
    return copy;
}

void do_nothing(void *) {}

void allocate_and_free() {
    void *memory;
    CHECK(!cudaMalloc(&memory, 4) && !cudaFree(memory));
}

/* Rank 1 does something after rank 0 has launched a sum, and only then launches its own. */
void be_late(Rank &r, const std::function<void()> &something) {
    static std::atomic<int> ready, launched;
    const int round = ready++ / 2 + 1;
    while (ready < 2 * round) std::this_thread::yield();
    if (r.rank == 1) {
        while (launched < round) std::this_thread::yield();
        something();
    }
    r.sum(1);
    if (r.rank == 0) launched++;
    CHECK(r.get(r.y, 1) == Floats{10});
}

/* Rank 0 launches a kernel behind a sum that rank 1 never joins. Another thread does something, and then aborts. */
void abort_behind_a_launch(const std::function<void(Rank &)> &something) {
    on_ranks(2, [&](Rank &r) {
        ncclComm_t copy = r.split(0, r.rank);
        if (r.rank == 1) return (void)ncclCommDestroy(copy);
        r.sum(1, copy);
        std::thread watchdog([&] {
            std::this_thread::sleep_for(std::chrono::milliseconds(300));
            something(r);
            ncclCommAbort(copy);
        });
        emulator_enqueue(nullptr, do_nothing, nullptr);
        watchdog.join();
    });
}

} // namespace

CASE(nccl_collectives_give_results_worked_by_hand) {
    on_ranks(3, [](Rank &r) {
        for (auto [op, wanted] : {std::pair(ncclSum, Floats{30, 33}),
                                  {ncclProd, {0, 231}},
                                  {ncclMax, {20, 21}},
                                  {ncclMin, {0, 1}},
                                  {ncclAvg, {10, 11}}})
            CHECK(!ncclAllReduce(r.x, r.y, 2, ncclFloat, op, r.comm, r.stream) && r.get(r.y, 2) == wanted);
        CHECK(!ncclReduceScatter(r.x, r.y, 2, ncclFloat, ncclSum, r.comm, r.stream));
        CHECK(r.get(r.y, 3) == Floats({30.f + 6 * r.rank, 33.f + 6 * r.rank, 0}));
        CHECK(!ncclAllGather(r.x, r.y, 2, ncclFloat, r.comm, r.stream));
        CHECK(r.get(r.y, 7) == Floats({0, 1, 10, 11, 20, 21, 0}));
        CHECK(!ncclBroadcast(r.rank == 1 ? r.x : nullptr, r.y, 2, ncclFloat, 1, r.comm, r.stream));
        CHECK(r.get(r.y, 3) == Floats({10, 11, 10}));
        CHECK(!ncclReduceScatter(r.x, r.x + 2 * r.rank, 2, ncclFloat, ncclSum, r.comm, r.stream));
        CHECK(!ncclAllGather(r.x + 2 * r.rank, r.x, 2, ncclFloat, r.comm, r.stream));
        CHECK(r.get(r.x, 6) == Floats({30, 33, 36, 39, 42, 45}));
    });
}

CASE(nccl_reduces_in_the_type_of_the_buffers) {
    on_ranks(3, [](Rank &r) {
        auto reduced = [&](auto value, ncclDataType_t type, ncclRedOp_t op) {
            r.put(r.x, std::vector{value});
            CHECK(!ncclAllReduce(r.x, r.x, 1, type, op, r.comm, r.stream));
            return r.get<decltype(value)>(r.x, 1)[0];
        };
        CHECK((float)reduced(__nv_bfloat16(r.rank ? 1.f : 256.f), ncclBfloat16, ncclSum) == 256);
        CHECK((float)reduced(__half(r.rank ? 1.f : 256.f), ncclHalf, ncclSum) == 258);
        CHECK(reduced((int64_t(1) << 60) + r.rank, ncclInt64, ncclSum) == (int64_t(3) << 60) + 3);
        CHECK(reduced(r.rank - 1, ncclInt32, ncclMin) == -1);
        CHECK(reduced(1 + 0x1p-40, ncclDouble, ncclSum) == 3 + 0x3p-40);
        CHECK(reduced(r.rank == 1 ? 5.f : NAN, ncclFloat, ncclMax) == 5);
    });
}

CASE(nccl_splits_by_color_and_key) {
    on_ranks(4, [](Rank &r) {
        ncclComm_t part = r.split(r.rank == 3 ? NCCL_SPLIT_NOCOLOR : r.rank % 2, -r.rank);
        CHECK(!part == (r.rank == 3));
        if (!part) return;
        int size, rank;
        CHECK(!ncclCommCount(part, &size) && size == (r.rank == 1 ? 1 : 2));
        CHECK(!ncclCommUserRank(part, &rank) && rank == (r.rank == 0));
        CHECK(!r.sum(2, part) && r.get(r.y, 2) == (r.rank == 1 ? Floats{10, 11} : Floats{20, 22}));
        CHECK(!ncclCommDestroy(part));
    });
}

CASE(nccl_runs_a_group_at_its_outermost_end) {
    on_ranks(3, [](Rank &r) {
        int previous = (r.rank + 2) % 3;
        CHECK(!ncclGroupStart() && !ncclGroupStart());
        CHECK(!r.send(2, (r.rank + 1) % 3) && !r.receive(2, previous));
        CHECK(!ncclSend(r.x + 5, 1, ncclFloat, r.rank, r.comm, r.stream));
        CHECK(!ncclRecv(r.y + 2, 1, ncclFloat, r.rank, r.comm, r.stream));
        CHECK(!ncclGroupEnd() && r.get(r.y, 3) == Floats(3));
        CHECK(!ncclGroupEnd() && r.get(r.y, 3) == Floats({10.f * previous, 10.f * previous + 1, 10.f * r.rank + 5}));
    });
}

CASE(nccl_group_waits_for_all_its_streams) {
    on_ranks(2, [](Rank &r) {
        cudaStream_t other;
        CHECK(!cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking) && !cudaMemsetAsync(r.x, 0, 4, other));
        CHECK(!ncclGroupStart() && !r.sum(2));
        CHECK(!ncclAllReduce(r.x + 2, r.y + 2, 1, ncclFloat, ncclSum, r.comm, other) && !ncclGroupEnd());
        CHECK(r.get(r.y, 3) == Floats({0, 12, 14}));
        CHECK(!cudaStreamSynchronize(other) && !cudaStreamDestroy(other));
    });
}

CASE(nccl_abort_frees_a_stream) {
    static pthread_barrier_t aborted;
    pthread_barrier_init(&aborted, nullptr, 2);
    on_ranks(2, [](Rank &r) {
        ncclComm_t part = r.split(0, 0);
        if (r.rank == 0) CHECK(!r.sum(1, part));
        std::thread watchdog([&] { usleep(100000), CHECK(!ncclCommAbort(part)); });
        CHECK(r.get(r.y, 1)[0] == 0);
        watchdog.join();
        pthread_barrier_wait(&aborted);
        CHECK(!r.sum(1) && r.get(r.y, 1)[0] == 10);
    });
}

CASE(nccl_nonblocking_calls_complete_when_polled) {
    on_threads(2, [](int rank, ncclUniqueId id) {
        ncclConfig_t config = nonblocking();
        ncclComm_t comm, part;
        int device;
        CHECK(!cudaSetDevice(rank + 1) && ncclCommInitRankConfig(&comm, 2, id, rank, &config) == ncclInProgress);
        settle(comm);
        CHECK(!ncclCommSplit(comm, 0, rank, &part, nullptr) && !part);
        settle(comm);
        CHECK(part && !ncclCommCuDevice(part, &device) && device == rank + 1);
        CHECK(ncclCommFinalize(part) == ncclInProgress);
        settle(part);
        CHECK(!ncclCommDestroy(part) && !ncclCommDestroy(comm));
    });
    on_ranks(2, [](Rank &r) {
        ncclComm_t comm = nonblocking_copy(r);
        CHECK(!ncclGroupStart() && !r.sum(1, comm) && ncclGroupEnd() == ncclInProgress && r.get(r.y, 1)[0] == 0);
        settle(comm);
        CHECK(r.get(r.y, 1)[0] == 10 && !ncclCommDestroy(comm));
    });
}

CASE(nccl_nonblocking_calls_that_lack_a_rank_last_until_an_abort) {
    on_ranks(2, [](Rank &r) {
        ncclComm_t comms[] = {nonblocking_copy(r), nonblocking_copy(r)}, part = nullptr;
        if (r.rank) CHECK(!ncclCommSplit(comms[0], 0, 0, &part, nullptr) && ncclCommFinalize(comms[1]));
        for (ncclComm_t comm : comms) {
            for (int i = 0; r.rank && i < 5; i++) CHECK(state_of(comm) == ncclInProgress);
            CHECK(!ncclCommAbort(comm));
        }
        CHECK(!part == !r.rank && !ncclCommAbort(part));
    });
    CHECK(emulator_nccl_communicators() == 0);
}

CASE(nccl_refuses_use_before_completion) {
    refuses("used while a launch is in progress", EACH(ncclComm_t c = nonblocking_copy(r); r.sum(1, c), r.sum(1, c)));
    refuses("the two have no order", EACH(r.sum(1, nonblocking_copy(r)), r.sum(1)));
    refuses("used while ncclCommSplit is in progress",
            EACH(ncclComm_t c = nonblocking_copy(r), part; ncclCommSplit(c, 0, 0, &part, nullptr), r.sum(1, c)));
    refuses("used while ncclCommFinalize is in progress",
            EACH(ncclComm_t c = nonblocking_copy(r); ncclCommFinalize(c), ncclCommDestroy(c)));
    refuses("used after ncclCommFinalize", EACH(ncclCommFinalize(r.comm), r.sum(1)));
    refuses("NCCL_CONFIG_INITIALIZER", EACH(ncclConfig_t zero = {}; ncclCommSplit(r.comm, 0, 0, &r.comm, &zero)));
    expect_fault("leaked 2 communicators", [] { on_ranks(2, EACH(r.split(0, 0))), exit(0); });
}

CASE(nccl_reports_a_lost_connection) {
    on_ranks(2, [](Rank &r) {
        if (r.rank) emulator_nccl_disconnect(1);
        CHECK(state_of(r.comm) == (r.rank ? ncclRemoteError : ncclSuccess));
    });
}

CASE(nccl_fails_on_demand) {
    on_ranks(1, [](Rank &r) {
        CHECK((emulator_fail_call(1), r.sum(2)) == ncclUnhandledCudaError);
        CHECK(!ncclGroupStart() && !r.sum(2) && (emulator_fail_call(1), r.sum(2)) && ncclGroupEnd());
        CHECK(r.get(r.y, 2) == Floats(2) && !r.sum(2) && r.get(r.y, 2) == Floats({0, 1}));
    });
}

CASE(nccl_catches_ranks_that_disagree_on_a_collective) {
    /* Either rank may come first, so each side is looked for alone. */
    for (const char *message :
         {"ranks disagree on a collective", "rank 0 of communicator 1 calls ncclAllReduce(2 float32, sum)",
          "rank 1 of communicator 1 calls ncclAllReduce(3 float32, sum)"})
        refuses(message, EACH(r.sum(2 + r.rank)));
    const char *message = "ranks disagree on a collective";
    refuses(message, EACH(r.rank == 2 ? r.sum(2) : ncclAllGather(r.x, r.y, 2, ncclFloat, r.comm, r.stream)), 3);
    refuses(message, EACH(ncclAllGather(r.x, r.y, 2, r.rank ? ncclHalf : ncclBfloat16, r.comm, r.stream)));
    refuses(message, EACH(ncclAllReduce(r.x, r.y, 2, ncclFloat, r.rank ? ncclSum : ncclAvg, r.comm, r.stream)));
    refuses(message, EACH(ncclBroadcast(r.x, r.y, 2, ncclFloat, r.rank, r.comm, r.stream)));
    refuses(message, EACH(r.rank ? (void)r.sum(0) : (void)r.split(0, 0)));
    refuses("ranks disagree on a transfer", EACH(r.rank ? r.send(2, 0) : r.receive(3, 1)));
}

CASE(nccl_catches_ranks_that_disagree_on_order) {
    refuses("ranks disagree on the order of communicators", [](Rank &r) {
        ncclComm_t comms[] = {r.comm, r.split(0, 0)};
        ncclGroupStart(), r.sum(1, comms[r.rank]), r.sum(1, comms[!r.rank]), ncclGroupEnd();
    });
    refuses("ranks disagree on the order of communicators", [](Rank &r) {
        ncclComm_t comms[] = {r.comm, r.split(0, 0)};
        ncclGroupStart(), r.send(1, !r.rank, comms[r.rank]), r.receive(1, !r.rank, comms[!r.rank]), ncclGroupEnd();
    });
}

CASE(nccl_catches_deadlocks) {
    setenv("EMULATOR_TIMEOUT", "1", 1);
    refuses("calls ncclAllReduce(1 float32, sum)", EACH(if (r.rank) r.sum(1)));
    refuses("calls ncclSend(1 float32", EACH(r.send(1, !r.rank), r.receive(1, !r.rank)));
    refuses("calls ncclSend(1 float32", [](Rank &r) {
        cudaStream_t other;
        cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
        r.send(1, !r.rank), ncclRecv(r.y, 1, ncclFloat, !r.rank, r.comm, other);
    });
    refuses("not every rank calls ncclCommSplit", EACH(if (r.rank) r.split(0, 0)));
    expect_fault("not every rank calls ncclCommInitRank", [] {
        on_threads(1, [](int, ncclUniqueId id) {
            ncclComm_t comm;
            ncclCommInitRank(&comm, 2, id, 0);
        });
    });
}

CASE(nccl_refuses_bad_arguments) {
    static float host[16];
    refuses("not in place", EACH(ncclReduceScatter(r.x, r.x, 2, ncclFloat, ncclSum, r.comm, r.stream)));
    refuses("not in place", EACH(ncclAllGather(r.x, r.x, 2, ncclFloat, r.comm, r.stream)));
    refuses("not in place", EACH(r.y = r.x + 1, r.sum(2)));
    refuses("the send buffer is not within",
            EACH(ncclReduceScatter(r.x, r.y, 9, ncclFloat, ncclSum, r.comm, r.stream)));
    refuses("the receive buffer is not within", EACH(ncclAllGather(r.x, r.y, 9, ncclFloat, r.comm, r.stream)));
    refuses("the send buffer is not within", EACH(r.x = host, r.sum(1)));
    refuses("the receive buffer is not within", EACH(cudaSetDevice(3), cudaMalloc((void **)&r.y, 4), r.sum(1)));
    refuses("the stream is on another GPU", EACH(cudaSetDevice(3), r.stream = nullptr, r.sum(1)));
    refuses("not aligned to its type", EACH(ncclSend(r.x + 1, 1, ncclDouble, 0, r.comm, r.stream)));
    refuses("there is no such rank", EACH(r.send(1, 2)));
    refuses("null or destroyed", EACH(ncclCommDestroy(r.comm), r.sum(1)));
    refuses("color -2 is negative", EACH(r.split(-2, 0)));
    expect_fault("ncclGroupEnd without ncclGroupStart", [] { ncclGroupEnd(); });
}

CASE(nccl_refuses_bad_communicators) {
    struct Case {
        const char *message;
        int device, size, rank;
        char last_byte;
    };
    for (Case second : {Case{"share GPU 0", 0, 2, 1, 0},
                        {"disagree on their number", 1, 3, 1, 0},
                        {"rank 0 of 2 is out of range or taken", 1, 2, 0, 0},
                        {"rank 2 of 2 is out of range", 1, 2, 2, 0},
                        {"the id is not one from ncclGetUniqueId", 1, 2, 1, 1}})
        expect_fault(second.message, [&] {
            on_threads(2, [&](int thread, ncclUniqueId id) {
                Case c = thread ? second : Case{"", 0, 2, 0, 0};
                ncclComm_t comm;
                id.internal[sizeof id - 1] ^= c.last_byte;
                cudaSetDevice(c.device), ncclCommInitRank(&comm, c.size, id, c.rank);
            });
        });
}

CASE(nccl_kernels_hold_up_allocations_and_frees_in_their_process) {
    setenv("EMULATOR_TIMEOUT", "1", 1);
    const char *const stuck = "device 0 waits in NCCL";
    refuses(stuck, EACH(be_late(r, [&] { cudaMalloc((void **)&r.x, 4); })));
    refuses(stuck, EACH(be_late(r, [&] { cudaMallocHost((void **)&r.x, 4); })));
    refuses(stuck, EACH(float *spare; cudaMalloc((void **)&spare, 4); be_late(r, [&] { cudaFree(spare); })));
    refuses(stuck, EACH(float *spare; cudaMallocHost((void **)&spare, 4); be_late(r, [&] { cudaFreeHost(spare); })));
    emulator_separate_processes(true);
    on_ranks(2, EACH(be_late(r, allocate_and_free)));
}

CASE(nccl_kernels_hold_up_a_first_launch_and_the_calls_behind_it) {
    setenv("EMULATOR_TIMEOUT", "1", 1);
    emulator_separate_processes(true);
    auto call_cuda = [](Rank &) {
        size_t free, total;
        CHECK(!cudaMemGetInfo(&free, &total));
    };
    expect_fault("device 0 waits in NCCL", [&] { abort_behind_a_launch(call_cuda); });
    abort_behind_a_launch([](Rank &) {});
    abort_behind_a_launch(call_cuda); /* The kernel is loaded by now. */
}

CASE(nccl_orders_two_communicators_only_if_it_is_asked_to) {
    auto sum_on_two_streams = [](Rank &r) {
        ncclComm_t copy = r.split(0, r.rank);
        cudaStream_t other;
        CHECK(!cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
        r.sum(1);
        ncclAllReduce(r.x + 1, r.y + 1, 1, ncclFloat, ncclSum, copy, other);
        CHECK(!cudaStreamSynchronize(other) && !cudaStreamDestroy(other) && !ncclCommDestroy(copy));
        CHECK(r.get(r.y, 2) == (Floats{10, 12}));
    };
    unsetenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    refuses("nothing orders the kernels of two communicators", sum_on_two_streams);
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
    on_ranks(2, sum_on_two_streams);
}
