/* Each direction has a stream of its own, since a GPU can copy both ways at once. One event makes a move follow the
 * context's work so far, and another lets later work wait for it. The host waits for neither. The two directions are
 * ordered only through the context's stream: once that waits for a move, all later moves follow it. */
#include "cuda/mover.cuh"

enum { TKI_MOVE_RING = 256 };

/* The moves in one direction. */
struct tki_move_queue {
    cudaStream_t stream;
    cudaEvent_t reached; /* on the context's stream, where the latest move was asked for */
    /* By number, modulo the ring. If a later move has taken an event over, that only makes a wait longer. */
    cudaEvent_t done[TKI_MOVE_RING];
    int64_t started; /* the latest move's number */
    int64_t landed;  /* that of the latest which the context's stream waits for */
};

struct tki_moves {
    tki_move_queue queues[TKI_MOVE_DIRECTIONS];
};

static bool tki_open_move_queue(tki_device *device, tki_move_queue *queue) {
    if (!TKI_CUDA(device, cudaStreamCreateWithFlags, &queue->stream, cudaStreamNonBlocking)) return false;
    if (!TKI_CUDA(device, cudaEventCreateWithFlags, &queue->reached, cudaEventDisableTiming)) return false;
    for (cudaEvent_t &event : queue->done)
        if (!TKI_CUDA(device, cudaEventCreateWithFlags, &event, cudaEventDisableTiming)) return false;
    return true;
}

static void tki_close_move_queue(tki_device *device, const tki_move_queue *queue) {
    for (cudaEvent_t event : queue->done)
        if (event) TKI_CUDA(device, cudaEventDestroy, event);
    if (queue->reached) TKI_CUDA(device, cudaEventDestroy, queue->reached);
    if (queue->stream) TKI_CUDA(device, cudaStreamDestroy, queue->stream);
}

/* Creates the state on its first use. Returns NULL after an error. */
static tki_moves *tki_moves_of(tki_device *device) {
    tki_cuda *cuda = tki_cuda_of(device);
    if (!tki_cuda_enter(device)) return NULL;
    if (cuda->moves) return cuda->moves;
    tki_moves *moves = (tki_moves *)tki_alloc(device->env, 1, sizeof *moves, "the CUDA backend");
    if (!moves) return NULL;
    cuda->moves = moves;
    for (tki_move_queue &queue : moves->queues)
        if (!tki_open_move_queue(device, &queue)) return NULL;
    return moves;
}

void *tki_cuda_pin(tki_device *device, int64_t bytes, const char *what) {
    void *memory = NULL;
    if (!tki_moves_of(device)) return NULL;
    const cudaError_t status = cudaMallocHost(&memory, (size_t)bytes);
    if (status == cudaErrorMemoryAllocation) {
        tki_cuda_clear_status();
        tki_fail_as(device->env, TK_ERROR_MEMORY, "out of memory: could not pin %lld bytes of host memory for %s",
                    (long long)bytes, what);
        return NULL;
    }
    if (!tki_cuda_check(device, status, "cudaMallocHost")) return NULL;
    memset(memory, 0, (size_t)bytes);
    return memory;
}

void tki_cuda_unpin(tki_device *device, void *memory) {
    const tki_cuda *cuda = tki_cuda_of(device);
    TKI_CUDA(device, cudaSetDevice, cuda->ordinal);
    TKI_CUDA(device, cudaStreamSynchronize, cuda->stream);
    for (const tki_move_queue &queue : cuda->moves->queues) TKI_CUDA(device, cudaStreamSynchronize, queue.stream);
    TKI_CUDA(device, cudaFreeHost, memory);
}

tki_move_ticket tki_cuda_move(tki_device *device, tki_move_direction direction, void *to, const void *from,
                              int64_t bytes) {
    const tki_move_ticket none = {direction, 0};
    tki_moves *moves = tki_moves_of(device);
    if (!moves) return none;
    tki_move_queue *queue = &moves->queues[direction];
    const tki_move_ticket ticket = {direction, queue->started + 1};
    if (!TKI_CUDA(device, cudaEventRecord, queue->reached, tki_cuda_of(device)->stream)) return none;
    if (!TKI_CUDA(device, cudaStreamWaitEvent, queue->stream, queue->reached, 0)) return none;
    if (!TKI_CUDA(device, cudaMemcpyAsync, to, from, (size_t)bytes, cudaMemcpyDefault, queue->stream)) return none;
    if (!TKI_CUDA(device, cudaEventRecord, queue->done[ticket.number % TKI_MOVE_RING], queue->stream)) return none;
    queue->started = ticket.number;
    return ticket;
}

bool tki_cuda_follow_move(tki_device *device, cudaStream_t stream, tki_move_ticket ticket) {
    if (!ticket.number) return true;
    const tki_move_queue *queue = &tki_cuda_of(device)->moves->queues[ticket.direction];
    return TKI_CUDA(device, cudaStreamWaitEvent, stream, queue->done[ticket.number % TKI_MOVE_RING], 0);
}

/* Makes later work wait for a move. It runs after an error too, since the move's memory is about to be freed. */
void tki_cuda_wait_for_move(tki_device *device, tki_move_ticket ticket) {
    const tki_cuda *cuda = tki_cuda_of(device);
    tki_move_queue *queue = &cuda->moves->queues[ticket.direction];
    if (ticket.number <= queue->landed) return;
    if (!TKI_CUDA(device, cudaSetDevice, cuda->ordinal)) return;
    queue->landed = ticket.number;
    tki_cuda_follow_move(device, cuda->stream, ticket);
}

void tki_cuda_close_mover(tki_device *device) {
    tki_moves *moves = device->state ? tki_cuda_of(device)->moves : NULL;
    if (!moves) return;
    TKI_CUDA(device, cudaSetDevice, tki_cuda_of(device)->ordinal);
    for (const tki_move_queue &queue : moves->queues) tki_close_move_queue(device, &queue);
    tki_free(device->env, moves);
}
