#include "cuda/cuda.cuh"

#include "cuda/attention.cuh"
#include "cuda/each.cuh"
#include "cuda/loss.cuh"
#include "cuda/matmul.cuh"
#include "cuda/mixing.cuh"
#include "cuda/mover.cuh"
#include "cuda/nccl.cuh"
#include "cuda/position.cuh"
#include "cuda/quantize.cuh"
#include "cuda/update.cuh"

int tk_cuda_count(void) {
    int count = 0;
    if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
    cudaGetLastError();
    return 0;
}

static void tki_cuda_open(tki_device *device, tki_device_options options) {
    tki_cuda_open_device(device, options);
    tki_cuda_open_products(device);
}

static void tki_cuda_close(tki_device *device) {
    tki_cuda_close_mover(device);
    tki_cuda_close_products(device);
    tki_cuda_close_device(device);
}

#ifdef TRAINKIT_NCCL
static const tki_transport tki_nccl_table = {"NCCL",         tki_nccl_split,    tki_nccl_start,
                                             tki_nccl_wait,  tki_nccl_poll,     tki_nccl_abort,
                                             tki_nccl_close, tki_nccl_identify, tki_nccl_open};
#define TKI_CUDA_TRANSPORT (&tki_nccl_table)
#else
#define TKI_CUDA_TRANSPORT NULL
#endif

#define TKI_CUDA_ENTRY(name, type) tki_cuda_##name,

const tk_backend *tk_cuda(void) {
    static const tki_mover mover = {tki_cuda_pin, tki_cuda_unpin, tki_cuda_move, tki_cuda_land};
    static const tk_backend table = {
        TKI_BACKEND_VERSION, tki_cuda_open,      tki_cuda_close, tki_cuda_available,
        tki_cuda_allocate,   tki_cuda_release,   tki_cuda_zero,  tki_cuda_upload,
        tki_cuda_download,   tki_cuda_copy,      tki_cuda_lap,   tki_cuda_annotate,
        tki_cuda_devices,    TKI_CUDA_TRANSPORT, &mover,         TKI_KERNELS(TKI_CUDA_ENTRY)};
    return &table;
}
