/* The pool of device memory, and its accounts. */
#pragma once
#include "device/backend.h"

/* BEGIN PUBLIC */
typedef enum tk_memory_kind {
    TK_MEMORY_WEIGHTS, /* with their masters */
    TK_MEMORY_GRADIENTS,
    TK_MEMORY_OPTIMIZER,
    TK_MEMORY_ACTIVATIONS, /* with their gradients, and kernels' workspaces */
    TK_MEMORY_TOTAL,       /* taken from the device: all of the above, and the pool's free space */
    TK_MEMORY_HOST         /* taken from the host for what is offloaded, which none of the above counts */
} tk_memory_kind;

typedef struct tk_memory {
    int64_t now, peak; /* bytes */
} tk_memory;
/* END PUBLIC */

/* Memory in use, and the free room that follows it. A region taken from the device starts with a span of no bytes. */
typedef struct tki_span {
    char *data;
    int64_t bytes, room;
    tk_memory_kind kind;
    int64_t region; /* its number */
    struct tki_span *previous, *next, *next_open;
} tki_span;

typedef struct tki_pool {
    tki_device *device;
    const tki_mover *mover; /* if its memory is pinned */
    tki_span *first, *last; /* regions in the order of their making, and each region's spans by address */
    tki_span *first_open;   /* those of them that have room, in the same order */
    int64_t regions_made, activation_room;
    tk_memory accounts[TK_MEMORY_TOTAL + 1];
    tki_recycler records;
} tki_pool;

/* Uninitialised memory at TKI_ALIGNMENT, or NULL and an error. */
TKI_API tki_span *tki_pool_take(tki_pool *pool, int64_t bytes, tk_memory_kind kind);
TKI_API void tki_pool_give(tki_pool *pool, tki_span *span);
/* Returns the regions that hold nothing to the device. */
TKI_API void tki_pool_trim(tki_pool *pool);
TKI_API void tki_pool_close(tki_pool *pool);
