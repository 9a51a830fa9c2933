/* The head's loss with its options. */
#pragma once
#include "cuda/packs.cuh"

TKI_API void tki_cuda_logit_stats(tki_device *device, const tki_soft_loss_args *args);
TKI_API void tki_cuda_soft_loss(tki_device *device, const tki_soft_loss_args *args);
