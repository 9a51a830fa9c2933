/* Linking cuBLASLt costs every start 0.1 s and 150 MB, so the CUDA backend is a library that is loaded on demand. */
#define _POSIX_C_SOURCE 200809L
#include "gpu.h"

#include "flags.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PATH_BYTES = 4096, REASON_BYTES = 1024 };

/* Whether there is a file at that path from this program's folder. */
static bool find_near_program(const char *relative, char path[PATH_BYTES]) {
    const size_t bytes = strlen(relative) + 1;
    const ssize_t length = readlink("/proc/self/exe", path, PATH_BYTES - bytes);
    path[length > 0 ? length : 0] = 0;
    char *slash = strrchr(path, '/');
    if (slash) memcpy(slash + 1, relative, bytes);
    return slash && access(path, F_OK) == 0;
}

/* The program itself has the backend if it was linked with the emulator. An installed one has it under ../lib. */
static void *open_backend(const char **why_not) {
    static char path[PATH_BYTES], reason[PATH_BYTES];
    void *library = dlopen(NULL, RTLD_NOW);
    if (library && dlsym(library, "tk_cuda")) return library;
    *why_not = "the CUDA backend is not built; `make cuda` puts libtrainkit_cuda.so beside this program";
    if (!find_near_program("libtrainkit_cuda.so", path) &&
        !find_near_program("../lib/trainkit/libtrainkit_cuda.so", path))
        return NULL;
    library = dlopen(path, RTLD_NOW);
    if (library) return library;
    snprintf(reason, sizeof reason, "the CUDA backend does not load: %s", dlerror());
    *why_not = reason;
    return NULL;
}

/* The backend's public functions. */
typedef struct cuda_library {
    void *handle;
    int (*count)(void);
    bool (*supports)(int device, char *why_not, size_t size);
    const tk_backend *(*backend)(void);
} cuda_library;

/* ISO C has no cast from dlsym's result to a function, so its bytes are copied. */
static bool find_function(void *handle, const char *name, void *function) {
    const void *symbol = dlsym(handle, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

static bool load_backend(cuda_library *cuda, const char **why_not) {
    cuda->handle = open_backend(why_not);
    if (!cuda->handle) return false;
    if (find_function(cuda->handle, "tk_cuda_count", &cuda->count) &&
        find_function(cuda->handle, "tk_cuda_supports", &cuda->supports) &&
        find_function(cuda->handle, "tk_cuda", &cuda->backend))
        return true;
    *why_not = "the CUDA backend is of another version than this program; `make cuda` builds it again";
    dlclose(cuda->handle);
    return false;
}

/* The backend if it can run on each GPU that this process's ranks will take. Otherwise NULL, with the reason. */
static const tk_backend *find_gpus(gpu_request request, const char **why_not) {
    static char reason[REASON_BYTES];
    cuda_library cuda;
    if (!load_backend(&cuda, why_not)) return NULL;
    *why_not = reason;
    const int count = cuda.count();
    if (count == 0) {
        cuda.supports(0, reason, sizeof reason);
        dlclose(cuda.handle);
        return NULL;
    }
    /* A wrong number is the user's mistake, and no reason to use the CPU. tk_open reports it. */
    if (request.gpu >= count) return cuda.backend();
    /* The ranks of a machine take its GPUs in turn, as in tk_open. */
    const int first = request.gpu + request.local_rank % count;
    for (int i = 0; i < request.ranks && i < count; i++)
        if (!cuda.supports((first + i) % count, reason, sizeof reason)) return NULL;
    return cuda.backend();
}

const tk_backend *find_gpu(const char **why_not) { return find_gpus((gpu_request){.ranks = 0}, why_not); }

const tk_backend *choose_gpu(gpu_request request) {
    const char *why_not = NULL;
    const tk_backend *backend = find_gpus(request, &why_not);
    if (backend) return backend;
    if (request.required) {
        print_error("--device cuda: %s", why_not);
        exit(1);
    }
    notice("using the CPU: %s", why_not);
    return NULL;
}
