/* The CUDA backend. */
#pragma once
#include "device/backend.h"

/* BEGIN PUBLIC */
/* The CUDA backend, to be given as tk_context_desc.backend. If there is no driver, or no GPU with the number that was
 * asked for, tk_open sets an error that says so. */
TK_API const tk_backend *tk_cuda(void);
/* The number of GPUs that this process can see. It is 0 if there is no driver. */
TK_API int tk_cuda_count(void);
/* Whether this build can run on the GPU with that number. It cannot if the GPU is missing or older than sm_80, if the
 * build has no code for it, or if the driver is too old. The reason is then written to `why_not`, which holds `size`
 * bytes. This may start an empty kernel on the GPU's default stream, and make it the thread's current device. */
TK_API bool tk_cuda_supports(int device, char *why_not, size_t size);
/* END PUBLIC */
