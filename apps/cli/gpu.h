/* Finding the CUDA backend: in the program itself, or in libtrainkit_cuda.so beside it. */
#pragma once
#include "trainkit.h"

/* The backend if it is there and CUDA sees a GPU. Otherwise NULL, with the reason in *why_not. */
const tk_backend *find_gpu(const char **why_not);

/* The GPUs that a process would use, and whether it can do without them. */
typedef struct gpu_request {
    bool required;  /* as with --device cuda */
    int gpu;        /* the value of --gpu, which is the GPU of this machine's first rank */
    int local_rank; /* the place on this machine of the process's first rank */
    int ranks;      /* the number of ranks in the process */
} gpu_request;

/* The backend if it can run on all of those GPUs. Otherwise this prints the reason, and exits if they are required or
 * else returns NULL, which stands for the CPU. */
const tk_backend *choose_gpu(gpu_request request);
