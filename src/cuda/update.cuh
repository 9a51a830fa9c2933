/* The passes over gradients and weights: their norms, their initial values, Adam, and Muon's. */
#pragma once
#include "cuda/packs.cuh"

TKI_API void tki_cuda_measure(tki_device *device, const tki_measure_args *args);
TKI_API void tki_cuda_init(tki_device *device, const tki_init_args *args);
TKI_API void tki_cuda_adam(tki_device *device, const tki_adam_args *args);
TKI_API void tki_cuda_momentum(tki_device *device, const tki_momentum_args *args);
TKI_API void tki_cuda_normalize(tki_device *device, const tki_normalize_args *args);
TKI_API void tki_cuda_descend(tki_device *device, const tki_descend_args *args);
