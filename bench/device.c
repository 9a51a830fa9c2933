/* Finds the backend that --device asks for. */
#include "device.h"

#include "apps/cli/gpu.h"

const tk_backend *choose_backend(int device, int gpu) {
    if (device == DEVICE_CPU) return NULL;
    return choose_gpu((gpu_request){.required = device == DEVICE_CUDA, .gpu = gpu, .ranks = 1});
}
