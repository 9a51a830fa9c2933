/* The CUDA backend's tables, which gather the functions of the other files in this folder. device/kernels.h says what
 * each kernel computes. Start reading at device.cuh and packs.cuh; norm.cu is a typical kernel, and passes.cuh is
 * attention.
 *
 * The tests run this source on a CPU emulator. For its sake every kernel takes one struct and starts through
 * tki_launch, and inline PTX and dynamic shared memory are confined to hardware.cuh and hopper.cuh. */
#include "cuda/cuda.cuh"

#include "cuda/attention.cuh"
#include "cuda/each.cuh"
#include "cuda/gate.cuh"
#include "cuda/loss.cuh"
#include "cuda/matmul.cuh"
#include "cuda/mixing.cuh"
#include "cuda/mover.cuh"
#include "cuda/nccl.cuh"
#include "cuda/position.cuh"
#include "cuda/quantize.cuh"
#include "cuda/soft_loss.cuh"
#include "cuda/update.cuh"

int tk_cuda_count(void) {
    int count = 0;
    if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
    tki_cuda_clear_status();
    return 0;
}

static void tki_cuda_open(tki_device *device, tki_device_options options) {
    tki_cuda_open_device(device, options);
    tki_cuda_open_cublas(device);
}

static void tki_cuda_close(tki_device *device) {
    tki_cuda_close_mover(device);
    tki_cuda_close_cublas(device);
    tki_cuda_close_device(device);
}

/* The tables are filled at compile time, so that they are read-only data. */
#ifdef TRAINKIT_NCCL
static constexpr tki_transport tki_make_nccl_transport() {
    tki_transport table = {};
    table.name = "NCCL";
    table.split = tki_nccl_split;
    table.start = tki_nccl_start;
    table.wait = tki_nccl_wait;
    table.poll = tki_nccl_poll;
    table.abort = tki_nccl_abort;
    table.close = tki_nccl_close;
    table.identify = tki_nccl_identify;
    table.open = tki_nccl_open;
    return table;
}

static constexpr tki_transport tki_nccl_transport = tki_make_nccl_transport();
#endif

static constexpr tki_mover tki_cuda_mover = {tki_cuda_pin, tki_cuda_unpin, tki_cuda_move, tki_cuda_wait_for_move};

static constexpr tk_backend tki_make_cuda_backend() {
    tk_backend table = {};
    table.version = TKI_BACKEND_VERSION;
    table.open = tki_cuda_open;
    table.close = tki_cuda_close;
    table.available = tki_cuda_available;
    table.allocate = tki_cuda_allocate;
    table.release = tki_cuda_release;
    table.zero = tki_cuda_zero;
    table.upload = tki_cuda_upload;
    table.download = tki_cuda_download;
    table.copy = tki_cuda_copy;
    table.lap = tki_cuda_lap;
    table.annotate = tki_cuda_annotate;
    table.devices = tki_cuda_devices;
#ifdef TRAINKIT_NCCL
    table.transport = &tki_nccl_transport;
#endif
    table.mover = &tki_cuda_mover;
#define TKI_CUDA_ENTRY(name, type) table.name = tki_cuda_##name;
    TKI_KERNELS(TKI_CUDA_ENTRY)
#undef TKI_CUDA_ENTRY
    return table;
}

const tk_backend *tk_cuda(void) {
    static constexpr tk_backend table = tki_make_cuda_backend();
    return &table;
}
