/* The kernels that are little more than an epilogue, and sums over rows. */
#pragma once
#include "cuda/epilogue.cuh"

TKI_API void tki_cuda_map(tki_device *device, const tki_map_args *args);
TKI_API void tki_cuda_embed(tki_device *device, const tki_embed_args *args);
TKI_API void tki_cuda_embed_backward(tki_device *device, const tki_embed_args *args);

/* Sums pieces[count, parts, columns] over its first axis, into out[part][columns]. An output may be absent. */
struct tki_sum_job {
    tki_view out[3];
    const float *pieces;
    int64_t count, parts, columns;
};
TKI_API void tki_cuda_sum_pieces(tki_device *device, const tki_sum_job &job);
