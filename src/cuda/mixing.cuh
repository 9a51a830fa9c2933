/* A mixture of experts' routing and combining. */
#pragma once
#include "cuda/epilogue.cuh"

TKI_API void tki_cuda_route(tki_device *device, const tki_route_args *args);
TKI_API void tki_cuda_route_backward(tki_device *device, const tki_route_args *args);
TKI_API void tki_cuda_combine(tki_device *device, const tki_combine_args *args);
TKI_API void tki_cuda_combine_backward(tki_device *device, const tki_combine_args *args);
