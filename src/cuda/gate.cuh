/* Gated activations, such as SwiGLU, with their results in 16 or 32 bits or in FP8. */
#pragma once
#include "cuda/epilogue.cuh"

TKI_API void tki_cuda_gate(tki_device *device, const tki_gate_args *args);
TKI_API void tki_cuda_gate_to_fp8(tki_device *device, const tki_gate_to_fp8_args *args);
