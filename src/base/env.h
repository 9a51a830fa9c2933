/* An environment is what every module needs of a context: its error and its host allocator.
 *
 * The error is sticky. The first one is kept, and every allocation fails after it. So a function can make a series of
 * calls and test only the last, and NULL from an allocation always means that an error is set. */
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

/* What kind of error is set. A program decides by this code, and shows the message to people. A later release may add
 * codes, and may give a narrower one to an error that is now TK_ERROR_INVALID. */
typedef enum tk_error_kind {
    TK_ERROR_NONE,
    TK_ERROR_INVALID,     /* A call was given something that its contract does not allow. */
    TK_ERROR_CALLER,      /* The program called tk_fail. */
    TK_ERROR_MEMORY,      /* The host or the device is out of memory. */
    TK_ERROR_DEVICE,      /* The device or its driver failed. */
    TK_ERROR_RANKS,       /* Another rank failed, the ranks disagree, or the transport between them failed. */
    TK_ERROR_TIMEOUT,     /* Another rank did not answer in time. */
    TK_ERROR_NOT_BUILT,   /* This needs an optional library that the build left out. */
    TK_ERROR_UNSUPPORTED, /* A model or a file uses something that trainkit, or the format to write, does not have. */
    TK_ERROR_NO_MATCH,    /* A pattern matches no name. */
    TK_ERROR_NOT_FINITE,  /* Values or gradients became infinite or NaN. */
    TK_ERROR_FILE,        /* The system could not open, read, write or move a file. */
    TK_ERROR_CONTENT,     /* A file is damaged, or does not follow its format. */
    TK_ERROR_BUSY,        /* Another run has locked the folder. */
    TK_ERROR_EXISTS,      /* Writing would destroy a file that this run did not write. */
    TK_ERROR_MISMATCH,    /* A checkpoint or stored weights do not fit the model, the optimizer or the seed. */
    TK_ERROR_VOCABULARY,  /* A token id is outside the vocabulary. */
    TK_ERROR_DATA_FORMAT, /* The format of the data is ambiguous, or is not one that the loader reads. */
    TK_ERROR_DATA_COLUMN, /* A row has none of the columns that the loader knows. */
    TK_ERROR_DATA_SIZE,   /* The data is too short for one sample, or has too few samples for the split. */
    TK_ERROR_END_TOKEN,   /* The texts need an end token, and none is named or the named one is not a single token. */
    TK_ERROR_CACHE,       /* The folder for converted data cannot be used. */
    TK_ERROR_BASE         /* The base model of a checkpoint or an adapter is missing, or has other weights. */
} tk_error_kind;
/* END PUBLIC */

typedef struct tki_env {
    tk_allocator allocator;
    bool failed;
    tk_error_kind code; /* like the message, it means nothing unless `failed` is set */
    char message[1024];
    void (*on_failure)(void *listener); /* optional: called when the first error has been set */
    void *listener;
} tki_env;

/* An environment with no error, on malloc and free if `allocator` is empty. */
TKI_API void tki_env_init(tki_env *env, tk_allocator allocator);

/* Keeps the code and the message, made printable, if this is the first error. Always returns false. */
TKI_API bool tki_fail_as(tki_env *env, tk_error_kind code, const char *format, ...) TKI_PRINTF(3, 4);
/* The same for the commonest code, TK_ERROR_INVALID. */
TKI_API bool tki_fail(tki_env *env, const char *format, ...) TKI_PRINTF(2, 3);
/* Passes on the error of another environment, such as a thread's, if it has one. Returns whether `env` has none. */
TKI_API bool tki_adopt_error(tki_env *env, const tki_env *other);

/* Uninitialised memory, or NULL and an error that names `what`. NULL too once an error is set. */
TKI_API void *tki_alloc_raw(tki_env *env, int64_t bytes, const char *what);
/* The same for `count` zeroed items. */
TKI_API void *tki_alloc(tki_env *env, int64_t count, int64_t size, const char *what);
/* It accepts NULL, and works when an error is set. */
TKI_API void tki_free(tki_env *env, void *memory);
/* A copy for the caller to free, or NULL. */
TKI_API char *tki_copy_string(tki_env *env, const char *text);

/* Returns `items`, moved if need be to hold `needed` of them; new ones are zero. On failure it returns `items`
 * unchanged and sets the error, so `list = tki_grow(env, list, ...)` loses nothing. */
TKI_API void *tki_grow(tki_env *env, void *items, int64_t *capacity, int64_t needed, int64_t size, const char *what);

/* An allocator for the small records that come and go in every step. It rounds each size up to a power of two and
 * keeps a free list for each, so that a repeated step asks the system for nothing. It starts as all zero. */
typedef struct tki_recycler {
    struct tki_recycled *idle[64]; /* the free lists, by log2 of the size */
    struct tki_recycled *all;      /* every record, in use or not */
} tki_recycler;

/* A zeroed record, or NULL and an error. */
TKI_API void *tki_recycler_take(tki_env *env, tki_recycler *recycler, int64_t bytes);
TKI_API void tki_recycler_give(tki_recycler *recycler, void *record);
/* Frees all records, even those that are still in use. */
TKI_API void tki_recycler_close(tki_env *env, tki_recycler *recycler);
