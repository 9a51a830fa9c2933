/* Formulas on a GPU. */
#pragma once
#include "cuda/packs.cuh"

TKI_API void tki_cuda_each(tki_device *device, const tki_each_args *args);
