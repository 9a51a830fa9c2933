/* The sticky error and the host allocator: what every module needs of a context. */
#pragma once
#include "base/api.h"

/* BEGIN PUBLIC */
/* Where host memory comes from. `allocate` returns memory aligned as malloc's is, or NULL. Both functions are called
 * only from inside a trainkit call, on the caller's thread. */
typedef struct tk_allocator {
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory);
    void *user;
} tk_allocator;
/* END PUBLIC */

typedef struct tki_env {
    tk_allocator allocator;
    bool failed;
    char message[1024];
    void (*on_failure)(void *listener); /* optional: called when the first error has been set */
    void *listener;
} tki_env;

/* An environment with no error, on malloc and free if `allocator` is empty. */
TKI_API void tki_env_init(tki_env *env, tk_allocator allocator);

/* Keeps the message if it is the first, made printable. Always returns false. */
TKI_API bool tki_fail(tki_env *env, const char *format, ...) TKI_PRINTF(2, 3);

/* Uninitialised memory, or NULL and an error that names `what`. NULL too once an error is set. */
TKI_API void *tki_alloc_raw(tki_env *env, int64_t bytes, const char *what);
/* The same for `count` zeroed items. */
TKI_API void *tki_alloc(tki_env *env, int64_t count, int64_t size, const char *what);
TKI_API void tki_free(tki_env *env, void *memory);
TKI_API char *tki_copy_string(tki_env *env, const char *text);

/* Returns `items`, moved if need be to hold `needed` of them; new ones are zero. On failure it returns `items`
 * unchanged and sets the error, so `list = tki_grow(env, list, ...)` loses nothing. */
TKI_API void *tki_grow(tki_env *env, void *items, int64_t *capacity, int64_t needed, int64_t size, const char *what);

/* Small records that come and go in every step. They are reused, so that a step asks the system for nothing. */
typedef struct tki_recycler {
    struct tki_recycled *idle[64]; /* by log2 of the size */
    struct tki_recycled *all;
} tki_recycler;

TKI_API void *tki_recycler_take(tki_env *env, tki_recycler *recycler, int64_t bytes); /* zeroed */
TKI_API void tki_recycler_give(tki_recycler *recycler, void *record);
TKI_API void tki_recycler_close(tki_env *env, tki_recycler *recycler); /* frees records still in use too */
