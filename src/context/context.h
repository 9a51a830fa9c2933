/* A context is all that one rank has: its sticky error, its seed, its device and pools, and its place in the mesh.
 *
 * It also owns every object that is made from it. They form a list, which tk_close destroys newest first, so an object
 * may rely on older ones until its end. A context that failed to open is still whole enough for every call. */
#pragma once
#include "comm/connect.h"
#include "device/pool.h"

/* BEGIN PUBLIC */
typedef struct tk_context tk_context;

typedef struct tk_context_desc {
    uint64_t seed;             /* seeds weights, dropout, shuffling and sampling; 0 is a seed like any other */
    tk_type precision;         /* of weights and activations; gradients and master weights are always fp32 */
    const tk_backend *backend; /* default: the CPU */
    int threads;               /* default: this rank's share of the cores that may be used */
    const char *isa;           /* the CPU's instruction set, such as "amx" or "avx2"; default: the best that it has */
    tk_allocator allocator;    /* default: malloc and free */
    int device;                /* the number of the GPU; further ranks on a machine take the next ones */
    void *stream;              /* a cudaStream_t of yours to work on; default: a new one */
    bool tf32;                 /* lets a GPU round the operands of fp32 products to 10 bits, for speed */
    tk_ranks ranks;            /* how to find the other ranks; default: from the launcher */
    tk_layout layout;          /* how they share the work; default: data parallelism */
} tk_context_desc;

/* Opens a context, and joins the other ranks if a launcher started several. It returns NULL only if the context itself
 * could not be allocated; every call accepts that NULL. */
TK_API tk_context *tk_open(tk_context_desc desc);
/* Frees the context and all that was made from it. Returns 0, or 1 if an error was set, as main would. In the child of
 * a fork it frees only what the child made, since the devices, connections and files of the rest are the parent's.
 * For that reason it is an error there to exchange with other ranks, and no error there reaches them. */
TK_API int tk_close(tk_context *tk);

/* Whether no error is set; false for NULL. */
TK_API bool tk_ok(const tk_context *tk);
/* The first error's message, or "". It lives until the error is cleared or the context is closed. */
TK_API const char *tk_error(const tk_context *tk);
/* The first error's code, or TK_ERROR_NONE. For NULL it is TK_ERROR_MEMORY. */
TK_API tk_error_kind tk_error_code(const tk_context *tk);
/* Sets an error of your own, from a block or a callback, unless one is set already. Its code is TK_ERROR_CALLER. */
TK_API void tk_fail(tk_context *tk, const char *message);
/* The same with a code of your choice, for example to pass on the error of another context. */
TK_API void tk_fail_as(tk_context *tk, tk_error_kind code, const char *message);
/* Forgets the error, and returns tk_ok. An error stays if it came from tk_open, if the device failed, or if there are
 * several ranks. If a pass or a tk_step failed midway, this zeroes the gradients that it was working on. Where that
 * loses the gradients of other passes too, tk_step is an error until you call tk_zero_gradients. Weights that a failed
 * tk_step has already updated keep their new values. */
TK_API bool tk_clear_error(tk_context *tk);

/* The device in words, such as "CPU (avx2, 8 threads)". */
TK_API const char *tk_device_name(const tk_context *tk);
/* The threads that the context has for work on the host: those asked for, or else this rank's share of the cores. It is
 * 0 after an error. */
TK_API int tk_threads_of(const tk_context *tk);
/* The cudaStream_t on which a GPU's work is queued, for kernels of your own; NULL on the CPU. */
TK_API void *tk_stream_of(const tk_context *tk);
/* Returns once the device has done all the work that was queued. */
TK_API void tk_wait(tk_context *tk);
/* The memory of one kind that this context holds. All kinds but TK_MEMORY_HOST are on the device. */
TK_API tk_memory tk_memory_of(const tk_context *tk, tk_memory_kind kind);

/* Draw number `index` of a named sequence, uniform on [0, 1). It depends on the seed, the name and the two numbers
 * alone, so every rank draws the same. */
TK_API double tk_uniform(const tk_context *tk, const char *name, uint64_t sequence, uint64_t index);

/* The work that this rank has done since the context was opened. */
typedef struct tk_work {
    double flops; /* Those of the model's matrix products and attention, including recomputation. */
    /* The bytes that this rank has sent, for each tk_exchange_kind. Collectives are counted as rings: among n ranks,
     * one sends its `count` elements n - 1 times, an all-reduce 2 (n - 1) / n times, and a broadcast once. */
    int64_t bytes[16];
    /* Only tk_shapes_only counts these. `calls` is the number of kernels and copies. `traffic` is the bytes that they
     * would read and write on a GPU, apart from matrix products and attention. */
    double calls, traffic;
} tk_work;

/* Subtract two of these for the work of a step. */
TK_API tk_work tk_work_of(const tk_context *tk);
/* The bytes to leave free for NCCL, which allocates a communicator's buffers only once exchanges need them. This is an
 * allowance of 768 MiB for each different group of several ranks, and 0 if the ranks do not exchange over NCCL. On
 * tk_shapes_only it is what the layout would need over NCCL. */
TK_API int64_t tk_nccl_reserve_of(const tk_context *tk);
/* The bytes that the device has left beyond that reserve, or 0 if it cannot tell. If it can, they are at least 1. */
TK_API int64_t tk_memory_available(tk_context *tk);
/* END PUBLIC */

/* The first member of each object that tk_close has to free. */
typedef struct tki_object {
    tk_context *tk;
    void (*destroy)(struct tki_object *object); /* frees what the object holds; the rest of it may still be zero */
    void (*recover)(struct tki_object *object); /* optional: tk_clear_error calls it, to undo what the failure left */
    struct tki_object *older;
    int64_t process; /* the process that made it; the child of a fork does not destroy what it inherited */
} tki_object;

struct tk_context {
    tki_env env;
    uint64_t seed;
    tk_type precision;
    int threads;        /* for work on the host: as asked for, or this rank's share of the cores */
    tki_device *device; /* where ops run: own_device, except while a model's parameters are being found */
    tki_pool *pool;     /* likewise */
    tki_device own_device;
    tki_pool own_pool, host_pool;
    tki_mesh mesh;
    struct tki_graph *graph; /* made by the first tensor */
    tki_object *newest;      /* the head of the list of objects */
    int64_t process;         /* the process that opened it */
};

/* tk_open for one of the threads of a team. `team` may be NULL. */
TKI_API tk_context *tki_open(tk_context_desc desc, tki_team *team);

/* A zeroed object of `bytes`, or NULL. tk_close destroys objects newest first. */
TKI_API void *tki_object_new(tk_context *tk, int64_t bytes, void (*destroy)(tki_object *object), const char *what);
TKI_API void tki_object_free(tki_object *object);
