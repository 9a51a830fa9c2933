/* Casts to FP8. */
#pragma once
#include "cuda/packs.cuh"

TKI_API void tki_cuda_quantize(tki_device *device, const tki_quantize_args *args);
