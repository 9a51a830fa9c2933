/* The sizes of batches and the lengths of runs, as DeepSpeed and NeMo derive them. */
#pragma once
#include "base/api.h"

/* BEGIN PUBLIC */
/* global = micro x accumulation x ranks, in samples. */
typedef struct tk_batching {
    int64_t global, micro, accumulation;
    int64_t ranks; /* data-parallel; default 1 */
    /* Optional: the global batch rises from the start by increments, in equal stages over so many samples. */
    int64_t ramp_start, ramp_increment, ramp_samples;
} tk_batching;

/* Fills in those of the first four that are 0: any two of three give the third, and with `global` or `micro` alone
 * there is no accumulation. Returns NULL, or what is wrong in words; a size that does not divide is then rounded up. */
TK_API const char *tk_derive_batching(tk_batching *batching);
/* These three take what that has accepted. The global batch after `consumed` samples: see tk_set_batch. */
TK_API int64_t tk_batch_after(tk_batching batching, int64_t consumed);

typedef enum tk_limit_kind { TK_UNLIMITED, TK_LIMIT_BATCHES, TK_LIMIT_SHARE } tk_limit_kind;

/* A limit on the batches of an epoch or of a validation. All zero is none. */
typedef struct tk_limit {
    tk_limit_kind kind;
    double amount; /* global batches, or a share from 0 to 1 of all that there are */
} tk_limit;

/* What a resumed run has behind it, perhaps in batches of another size. */
typedef struct tk_progress {
    int64_t steps, samples;
} tk_progress;

/* The steps, with those that are done, that take `epochs` passes over so many samples. The last is rounded up. A limit
 * shortens an epoch. */
TK_API int64_t tk_steps_for(tk_batching batching, int64_t samples, double epochs, tk_limit limit, tk_progress done);
/* How many of a validation's `available` micro-batches to run: whole global batches, and at least one of those unless
 * the limit is 0 or there are fewer. -1 if a share above 0 comes to less than one micro-batch. */
TK_API int64_t tk_validation_batches(tk_batching batching, int64_t available, tk_limit limit);
/* END PUBLIC */
