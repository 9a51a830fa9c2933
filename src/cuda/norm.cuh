/* LayerNorm and RMSNorm. */
#pragma once
#include "cuda/elementwise.cuh"

TKI_API void tki_cuda_norm(tki_device *device, const tki_norm_args *args);
/* The same, after taking x through an epilogue in place: bias, dropout, residual and norm in one pass. */
TKI_API void tki_cuda_epilogue_and_norm(tki_device *device, const tki_epilogue *then, const tki_norm_args *args);
TKI_API void tki_cuda_norm_to_fp8(tki_device *device, const tki_norm_to_fp8_args *args);
TKI_API void tki_cuda_norm_backward(tki_device *device, const tki_norm_args *args);
