/* Stands in for NCCL, between host threads that each drive one emulated GPU.
 *
 * What would hang or corrupt memory on real GPUs is a fault. Calls are compared between ranks when they are issued. A
 * GPU then runs its launches one at a time in order of issue, the least that NCCL promises, so a program that needs two
 * to overlap deadlocks here. A launch is one call, or one outermost group. NCCL keeps that order between communicators
 * only under NCCL_LAUNCH_ORDER_IMPLICIT=1, so without that it is a fault if the program's streams do not keep it.
 *
 * A nonblocking communicator does nothing until it is polled, and is in progress at least at the first poll. */
#include "driver.h"
#include "process.h"
#include "streams.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <nccl.h>
#include <set>
#include <stdlib.h>
#include <string.h>
#include <string>
#include <utility>
#include <vector>

#define REQUIRE(condition, ...) ((condition) ? (void)0 : emulator_fault("NCCL: " __VA_ARGS__))

namespace {
struct Clique;
}

/* Never freed, so that use after destruction is seen. */
struct ncclComm {
    Clique *clique;
    int rank, device;
    bool blocking;
    bool destroyed = false, aborted = false, finalized = false, polled = false, launching = false;
    ncclResult_t state = ncclSuccess;
    const char *call = "";              /* the one in progress, */
    std::function<bool()> proceed = {}; /* which this moves along until it returns true, */
    std::function<void()> cancel = {};  /* and what an abort leaves of it */
};

namespace {

using emulator::Lock;

enum Kind { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, SPLIT, SEND, RECEIVE };
const char *const kind_names[] = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather", "ncclBroadcast",
                                  "ncclCommSplit", "ncclSend",          "ncclRecv"};
const char *const type_names[] = {"int8",   "uint8",   "int32",   "uint32",  "int64",
                                  "uint64", "float16", "float32", "float64", "bfloat16"};
const char *const op_names[] = {"sum", "prod", "max", "min", "avg"};
const size_t type_sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct Call {
    Kind kind;
    ncclComm *comm;
    cudaStream_t stream = nullptr;
    const void *from = nullptr;
    void *to = nullptr;
    size_t count = 0;
    ncclDataType_t type = ncclInt8;
    ncclRedOp_t op = ncclSum;
    int peer = 0; /* or the root */
    int color = 0, key = 0;
};

/* The matching calls of all ranks, or a send and its receive. */
struct Meeting {
    std::map<int, Call> calls; /* by rank, or by kind for a send and a receive */
    size_t needed = 0, arrived = 0;
    uint64_t id = 0;
};

/* The ranks of one communicator. */
struct Clique {
    int number = 0, size = 0;
    std::map<int, ncclComm> ranks;
    /* Those that lack a call, oldest first, by sender and receiver; -1 and -1 for collectives. */
    std::map<std::pair<int, int>, std::deque<std::shared_ptr<Meeting>>> open;
    bool is_whole() const { return (int)ranks.size() == size; }
};

struct Launch {
    std::vector<std::pair<ncclComm *, std::shared_ptr<Meeting>>> parts;
    std::set<cudaStream_t> streams;
    size_t arrived = 0;
    int device = 0;
    bool started = false, finished = false;
};

/* A launch's item on one of its streams. */
struct Item {
    std::shared_ptr<Launch> launch;
    bool arrived;
};

/* Guarded by the emulator's lock. */
uint64_t last_id;
std::map<std::pair<uint64_t, int>, Clique> cliques;          /* by id and color */
std::map<int, std::deque<std::shared_ptr<Launch>>> launches; /* unfinished, by GPU */
std::condition_variable_any joined;
int live_comms;
int reported_version = NCCL_VERSION_CODE;
/* The calls that one GPU has issued and a second has yet to match, with collectives apart from transfers. */
std::map<std::tuple<int, int, bool>, std::deque<Call>> ahead;

thread_local int group_depth;
thread_local bool group_failed;
thread_local std::vector<Call> group;

std::string describe(const Call &c) {
    std::string text = "rank " + std::to_string(c.comm->rank) + " of communicator " +
                       std::to_string(c.comm->clique->number) + " calls " + kind_names[c.kind];
    if (c.kind == SPLIT) return text;
    text += "(" + std::to_string(c.count) + " " + type_names[c.type];
    if (c.kind <= REDUCE_SCATTER) text += std::string(", ") + op_names[c.op];
    if (c.kind >= BROADCAST) text += (c.kind == BROADCAST ? ", root " : ", peer ") + std::to_string(c.peer);
    return text + ")";
}

void agree(bool holds, const char *subject, const Call &first, const Call &second) {
    REQUIRE(holds, "ranks disagree on %s: %s, but %s", subject, describe(first).c_str(), describe(second).c_str());
}

void check_comm(ncclComm *comm) { REQUIRE(comm && !comm->destroyed, "the communicator is null or destroyed"); }

void check_idle(ncclComm *comm) {
    check_comm(comm);
    REQUIRE(!comm->proceed, "the communicator is used while %s is in progress", comm->call);
}

void check_usable(ncclComm *comm) {
    check_idle(comm);
    REQUIRE(!comm->finalized, "the communicator is used after ncclCommFinalize");
}

template <class Act> void for_each_live(int device, Act act) {
    for (auto &[id, clique] : cliques)
        for (auto &[rank, comm] : clique.ranks)
            if (comm.device == device && !comm.destroyed) act(comm);
}

/* Finishes a call now, or leaves that to the polls of a nonblocking communicator. The caller holds the lock, once. */
ncclResult_t complete(ncclComm *comm, const char *call, std::function<bool()> proceed) {
    joined.notify_all();
    if (!comm->blocking) {
        comm->call = call, comm->proceed = proceed, comm->polled = false;
        return ncclInProgress;
    }
    REQUIRE(joined.wait_for(emulator::mutex, std::chrono::seconds(emulator::settings().timeout), proceed),
            "deadlock: not every rank calls %s", call);
    return ncclSuccess;
}

bool is_blocking(const ncclConfig_t *config, bool otherwise) {
    const ncclConfig_t blank = NCCL_CONFIG_INITIALIZER;
    REQUIRE(!config || (config->size == blank.size && config->magic == blank.magic),
            "the configuration did not start as NCCL_CONFIG_INITIALIZER");
    return config ? config->blocking != 0 : otherwise;
}

ncclComm *join(Clique &clique, int size, int rank, int device, bool blocking) {
    if (!clique.size) clique.number = (int)cliques.size(), clique.size = size;
    REQUIRE(size == clique.size, "ranks disagree on their number: %d and %d", clique.size, size);
    REQUIRE(rank >= 0 && rank < size && !clique.ranks.count(rank), "rank %d of %d is out of range or taken", rank,
            size);
    for (auto &[other, comm] : clique.ranks)
        REQUIRE(comm.device != device, "ranks %d and %d share GPU %d", other, rank, device);
    live_comms++;
    joined.notify_all();
    return &(clique.ranks[rank] = {&clique, rank, device, blocking});
}

void check_arguments(const Call &c) {
    Lock lock(emulator::mutex);
    check_usable(c.comm);
    int rank = c.comm->rank, size = c.comm->clique->size, device = c.comm->device;
    REQUIRE((unsigned)c.type <= ncclBfloat16 && (unsigned)c.op < ncclNumOps,
            "the type or the reduction is not implemented");
    auto require = [&](bool holds, const char *otherwise) {
        REQUIRE(holds, "%s, but %s", describe(c).c_str(), otherwise);
    };
    require(c.peer >= 0 && c.peer < size, "there is no such rank");
    require(emulator_stream_device(c.stream) == device, "the stream is on another GPU");

    size_t bytes = c.count * type_sizes[c.type];
    size_t read = c.kind == RECEIVE || (c.kind == BROADCAST && rank != c.peer) ? 0
                  : c.kind == REDUCE_SCATTER                                   ? size * bytes
                                                                               : bytes;
    size_t written = c.kind == SEND ? 0 : c.kind == ALL_GATHER ? size * bytes : bytes;
    require(!read || emulator_device_of(c.from, read) == device,
            "the send buffer is not within one allocation on its GPU");
    require(!written || emulator_device_of(c.to, written) == device,
            "the receive buffer is not within one allocation on its GPU");
    uintptr_t from = (uintptr_t)c.from, to = (uintptr_t)c.to;
    require((from | to) % type_sizes[c.type] == 0, "a buffer is not aligned to its type");
    bool apart = !read || !written || from + read <= to || to + written <= from;
    if (c.kind == REDUCE_SCATTER) from += rank * bytes;
    if (c.kind == ALL_GATHER) to += rank * bytes;
    require(apart || from == to, "the buffers overlap and are not in place (at rank x count, for a shard)");
}

/* Any two GPUs must issue the collectives that they share in one order, whichever communicators those are on. Their
 * transfers must take the communicators in one order too. */
void check_order(const Call &c) {
    bool collective = c.kind < SEND;
    for (auto &[rank, peer] : c.comm->clique->ranks)
        if (peer.aborted) return;
    for (auto &[rank, peer] : c.comm->clique->ranks) {
        if (&peer == c.comm || (!collective && rank != c.peer)) continue;
        std::deque<Call> &theirs = ahead[{peer.device, c.comm->device, collective}];
        if (theirs.empty()) {
            ahead[{c.comm->device, peer.device, collective}].push_back(c);
            continue;
        }
        const Call &t = theirs.front();
        agree(t.comm == &peer, "the order of communicators", t, c);
        agree(!collective ||
                  (t.kind == c.kind && t.count == c.count && t.type == c.type && t.op == c.op && t.peer == c.peer),
              "a collective", t, c);
        theirs.pop_front();
    }
}

std::shared_ptr<Meeting> meet(const Call &c) {
    check_order(c);
    bool collective = c.kind < SEND;
    int rank = c.comm->rank, seat = collective ? rank : c.kind;
    auto route = collective ? std::pair(-1, -1) : c.kind == SEND ? std::pair(rank, c.peer) : std::pair(c.peer, rank);
    auto &open = c.comm->clique->open[route];
    size_t at = 0, needed = collective ? c.comm->clique->size : 2;
    while (at < open.size() && open[at]->calls.count(seat)) at++;
    if (at == open.size()) open.emplace_back(new Meeting{{}, needed, 0, ++last_id});
    std::shared_ptr<Meeting> meeting = open[at];
    for (auto &[other, t] : meeting->calls)
        agree(collective || (t.count == c.count && t.type == c.type), "a transfer", t, c);
    meeting->calls.emplace(seat, c);
    if (meeting->calls.size() == needed) open.pop_front();
    return meeting;
}

/* Rounds to the buffers' type after every rank, as a ring does. As in NCCL, max and min drop a NaN. */
template <class Stored, class Wide = Stored> void reduce(const Meeting &meeting, void *result, size_t count) {
    Stored *total = (Stored *)result;
    for (auto &[rank, c] : meeting.calls)
        for (size_t i = 0; i < count; i++) {
            Wide x = (Wide)total[i], y = (Wide)((const Stored *)c.from)[i];
            if (rank == 0)
                x = y;
            else if (c.op == ncclMax || c.op == ncclMin)
                x = x != x || (c.op == ncclMax ? y > x : y < x) ? y : x;
            else
                x = c.op == ncclProd ? x * y : x + y;
            if (c.op == ncclAvg && rank + 1 == (int)meeting.needed) x /= (Wide)meeting.needed;
            total[i] = (Stored)x;
        }
}
void (*const reducers[])(const Meeting &, void *, size_t) = {
    reduce<int8_t>,   reduce<uint8_t>,       reduce<int32_t>, reduce<uint32_t>, reduce<int64_t>,
    reduce<uint64_t>, reduce<__half, float>, reduce<float>,   reduce<double>,   reduce<__nv_bfloat16, float>};

void exchange(const Meeting &meeting) {
    const Call &first = meeting.calls.begin()->second;
    size_t bytes = first.count * type_sizes[first.type];
    if (!bytes) return;
    if (first.kind == SEND) return (void)memmove(meeting.calls.at(RECEIVE).to, first.from, bytes);
    size_t shards = first.kind == REDUCE_SCATTER || first.kind == ALL_GATHER ? meeting.needed : 1;
    std::vector<char> whole(shards * bytes);
    if (first.kind <= REDUCE_SCATTER) reducers[first.type](meeting, whole.data(), shards * first.count);
    if (first.kind == BROADCAST) memcpy(whole.data(), meeting.calls.at(first.peer).from, bytes);
    if (first.kind == ALL_GATHER)
        for (auto &[rank, c] : meeting.calls) memcpy(&whole[rank * bytes], c.from, bytes);
    bool scatter = first.kind == REDUCE_SCATTER;
    for (auto &[rank, c] : meeting.calls)
        memcpy(c.to, &whole[scatter ? rank * bytes : 0], scatter ? bytes : whole.size());
}

/* An aborted rank leaves at once, and its peers wait until they abort too. */
void arrive(Meeting &meeting) {
    for (auto &[seat, c] : meeting.calls)
        if (c.comm->aborted) return;
    if (++meeting.arrived == meeting.needed) exchange(meeting);
}

/* Starts the launch once all its streams have come to it, and returns whether it has finished. */
bool advance(Launch &launch) {
    if (launch.arrived < launch.streams.size()) return false;
    /* Backwards, since the calls of a group are concurrent and none may depend on an earlier one. */
    if (!std::exchange(launch.started, true))
        for (size_t i = launch.parts.size(); i--;) arrive(*launch.parts[i].second);
    for (auto &[comm, meeting] : launch.parts)
        if (meeting->arrived < meeting->needed && !comm->aborted) return false;
    return launch.finished = true;
}

bool orders_implicitly() {
    const char *setting = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return setting && !strcmp(setting, "1");
}

/* Whether a launch that its streams have come to would overtake an earlier one on another communicator. */
bool overtakes(const Launch &launch) {
    const ncclComm *comm = launch.parts[0].first;
    for (const std::shared_ptr<Launch> &earlier : launches[launch.device]) {
        if (earlier.get() == &launch) break;
        const ncclComm *other = earlier->parts[0].first;
        if (other != comm && !other->aborted && !comm->aborted) return true;
    }
    return false;
}

bool attempt(void *user) {
    Item *item = (Item *)user;
    REQUIRE(item->arrived || item->launch->finished || orders_implicitly() || !overtakes(*item->launch),
            "nothing orders the kernels of two communicators on GPU %d", item->launch->device);
    item->launch->arrived += !std::exchange(item->arrived, true);
    auto &queue = launches[item->launch->device];
    while (!queue.empty() && advance(*queue.front())) queue.pop_front();
    if (!item->launch->finished) return false;
    delete item;
    return true;
}

void put_on_streams(const std::vector<Call> &calls) {
    auto launch = std::make_shared<Launch>();
    launch->device = calls[0].comm->device;
    launches[launch->device].push_back(launch);
    for (const Call &c : calls) {
        launch->parts.emplace_back(c.comm, meet(c));
        launch->streams.insert(c.stream);
    }
    std::string what = "NCCL: " + describe(calls[0]) + (calls.size() > 1 ? " in a group" : "");
    int selected = emulator::streams::current_device();
    emulator::streams::select_device(launch->device); /* any thread may poll */
    for (cudaStream_t stream : launch->streams) {
        emulator_enqueue_joint(stream, attempt, new Item{launch, false}, what.c_str());
        emulator::driver::note_nccl_kernel(launch->device, emulator::streams::end_of(stream));
        if (emulator::streams::priority_of(stream) != emulator::streams::highest_priority)
            emulator::counts.low_priority_nccl++;
    }
    emulator::streams::select_device(selected);
    calls[0].comm->launching = false;
}

ncclResult_t launch_group() {
    std::vector<Call> calls = std::exchange(group, {});
    if (std::exchange(group_failed, false)) return ncclUnhandledCudaError;
    if (calls.empty()) return ncclSuccess;
    Lock lock(emulator::mutex);
    ncclComm *comm = calls[0].comm;
    for (const Call &c : calls) {
        check_usable(c.comm);
        REQUIRE(c.comm->device == comm->device, "a group on several GPUs is not implemented");
        REQUIRE(c.comm == comm || (c.comm->blocking && comm->blocking),
                "a group on a nonblocking communicator and another is not implemented");
    }
    for_each_live(comm->device, [](ncclComm &other) {
        REQUIRE(!other.launching, "another communicator's launch is in progress, so the two have no order");
    });
    comm->launching = true;
    /* A nonblocking communicator launches on a thread of its own, so it is that thread which the driver holds up. */
    if (comm->blocking) emulator::driver::wait_until_unlocked(comm->device);
    return complete(comm, "a launch", [calls] {
        if (emulator::driver::is_locked(calls[0].comm->device)) return false;
        put_on_streams(calls);
        return true;
    });
}

ncclResult_t issue(const Call &call) {
    bool fails = emulator_call_fails();
    check_arguments(call);
    group.push_back(call);
    group_failed |= fails;
    return !group_depth ? launch_group() : fails ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t retire(ncclComm *comm, bool abort) {
    Lock lock(emulator::mutex);
    if (!comm) return ncclSuccess;
    abort ? check_comm(comm) : check_idle(comm);
    comm->destroyed = true, comm->aborted = abort, live_comms--;
    if (comm->proceed && comm->cancel) comm->cancel();
    comm->proceed = nullptr, comm->cancel = nullptr;
    auto cancelled = [&](const Call &c) { return abort && c.comm->clique == comm->clique; };
    for (auto &[gpus, calls] : ahead) calls.erase(std::remove_if(calls.begin(), calls.end(), cancelled), calls.end());
    /* Wakes the threads that wait for a stream. */
    if (abort)
        emulator_enqueue_joint(
            nullptr, [](void *) { return true; }, nullptr, "ncclCommAbort");
    return emulator_call_fails() ? ncclUnhandledCudaError : ncclSuccess;
}

__attribute__((destructor)) void check_leaks() { REQUIRE(!live_comms, "leaked %d communicators", live_comms); }

} // namespace

void emulator_nccl_disconnect(int device) {
    Lock lock(emulator::mutex);
    for_each_live(device, [](ncclComm &comm) { comm.state = ncclRemoteError; });
}

int emulator_nccl_communicators(void) {
    Lock lock(emulator::mutex);
    return live_comms;
}

void emulator_nccl_set_version(int version) {
    Lock lock(emulator::mutex);
    reported_version = version;
}

ncclResult_t ncclGetVersion(int *version) {
    Lock lock(emulator::mutex);
    if (emulator_call_fails()) return ncclInternalError;
    *version = reported_version;
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t) { return ""; }
const char *ncclGetErrorString(ncclResult_t result) { return result == ncclSuccess ? "no error" : "emulated failure"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    if (emulator_call_fails()) return ncclSystemError;
    Lock lock(emulator::mutex);
    /* At both ends, so that an id of which only a part was passed on is refused. */
    uint64_t words[sizeof *id / 8] = {++last_id};
    std::end(words)[-1] = ~last_id;
    memcpy(id, words, sizeof *id);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    if (emulator_call_fails()) return ncclSystemError;
    Lock lock(emulator::mutex);
    uint64_t words[sizeof id / 8];
    memcpy(words, &id, sizeof id);
    REQUIRE(std::end(words)[-1] == ~words[0], "the id is not one from ncclGetUniqueId");
    REQUIRE(!group_depth, "ncclCommInitRank in a group is not implemented");
    Clique &clique = cliques[{words[0], 0}];
    *comm = join(clique, size, rank, emulator_stream_device(nullptr), is_blocking(config, true));
    return complete(*comm, "ncclCommInitRank with this id", [&clique] { return clique.is_whole(); });
}

/* As in NCCL, it is the parent that blocks or is in progress, the status does not say which, and an abort of the parent
 * leaves a part that needs its own. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part, ncclConfig_t *config) {
    if (emulator_call_fails()) return ncclSystemError;
    Lock lock(emulator::mutex);
    check_usable(comm);
    REQUIRE(!group_depth, "ncclCommSplit in a group is not implemented");
    REQUIRE(color >= NCCL_SPLIT_NOCOLOR, "color %d is negative", color);
    Call call = {SPLIT, comm};
    call.color = color, call.key = key;
    std::shared_ptr<Meeting> meeting = meet(call);
    bool blocking = is_blocking(config, comm->blocking);
    auto made = std::make_shared<ncclComm *>();
    *part = nullptr;
    complete(comm, "ncclCommSplit", [=] {
        if (meeting->calls.size() < meeting->needed) return false;
        if (color == NCCL_SPLIT_NOCOLOR) return true;
        int size = 0, rank = 0;
        for (auto &[other, c] : meeting->calls)
            if (c.color == color) size++, rank += std::pair(c.key, other) < std::pair(key, comm->rank);
        if (!*made) *made = join(cliques[{meeting->id, color}], size, rank, comm->device, blocking);
        if (!(*made)->clique->is_whole()) return false;
        __atomic_store_n(part, *made, __ATOMIC_RELEASE);
        return true;
    });
    if (comm->proceed && color != NCCL_SPLIT_NOCOLOR)
        comm->cancel = [=] { *part = *made ? *made : join(cliques[{++last_id, 0}], 1, 0, comm->device, blocking); };
    return ncclSuccess;
}

/* It waits for every rank, the most that nccl.h allows. */
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    if (emulator_call_fails()) return ncclSystemError;
    Lock lock(emulator::mutex);
    check_usable(comm);
    comm->finalized = true;
    auto &ranks = comm->clique->ranks;
    return complete(comm, "ncclCommFinalize", [&ranks] {
        return std::all_of(ranks.begin(), ranks.end(), [](auto &peer) { return peer.second.finalized; });
    });
}

/* A real GPU works whether or not the host waits. So while a watchdog asks about an idle communicator, NCCL's streams
 * run as far as they can. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    Lock lock(emulator::mutex);
    check_comm(comm);
    if (emulator_call_fails()) return ncclInternalError;
    if (!comm->proceed) emulator::streams::poll_joint_streams(comm->device);
    if (comm->proceed && std::exchange(comm->polled, true) && comm->proceed())
        comm->proceed = nullptr, comm->cancel = nullptr;
    *state = comm->proceed && comm->state == ncclSuccess ? ncclInProgress : comm->state;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return retire(comm, false); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return retire(comm, true); }

ncclResult_t ncclCommCount(const ncclComm_t comm, int *count) {
    Lock lock(emulator::mutex);
    check_idle(comm);
    return emulator_call_fails() ? ncclInternalError : (*count = comm->clique->size, ncclSuccess);
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
    Lock lock(emulator::mutex);
    check_idle(comm);
    return emulator_call_fails() ? ncclInternalError : (*rank = comm->rank, ncclSuccess);
}

ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device) {
    Lock lock(emulator::mutex);
    check_idle(comm);
    return emulator_call_fails() ? ncclInternalError : (*device = comm->device, ncclSuccess);
}

ncclResult_t ncclGroupStart() { return emulator_call_fails() ? ncclInternalError : (group_depth++, ncclSuccess); }

ncclResult_t ncclGroupEnd() {
    REQUIRE(group_depth > 0, "ncclGroupEnd without ncclGroupStart");
    group_failed |= emulator_call_fails();
    return --group_depth ? ncclSuccess : launch_group();
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return issue({ALL_REDUCE, comm, stream, from, to, count, type, op});
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return issue({REDUCE_SCATTER, comm, stream, from, to, count, type, op});
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return issue({ALL_GATHER, comm, stream, from, to, count, type});
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return issue({BROADCAST, comm, stream, from, to, count, type, ncclSum, root});
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return issue({SEND, comm, stream, from, nullptr, count, type, ncclSum, peer});
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return issue({RECEIVE, comm, stream, nullptr, to, count, type, ncclSum, peer});
}
