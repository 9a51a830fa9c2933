/* The frequencies of rotary position embeddings (RoPE), and the ways of scaling them for a longer context. */
#pragma once
#include "base/env.h"
#include "device/kernels.h"

/* BEGIN PUBLIC */
/* How RoPE is stretched over a longer context than the original one. A pair's *turns* are those that it makes in the
 * original context. */
typedef enum tk_rope_scaling {
    /* Pairs with fewer than `low` turns are slowed by `factor`, those with more than `high` are not, and those between
     * are blended by their turns. */
    TK_ROPE_LLAMA3,
    TK_ROPE_LINEAR, /* All pairs are slowed by `factor`. */
    TK_ROPE_YARN,   /* As for Llama 3, but they are blended by their numbers. `low` and `high` default to 1 and 32. */
    /* Pair i is slowed by short_factors[i] or, if the longest sequence of the whole batch exceeds the original context,
     * by long_factors[i]. `factor` only sets the default of `attention_factor`. */
    TK_ROPE_LONGROPE
} tk_rope_scaling;

/* The most pairs of rotated channels that a head can have under LongRoPE. */
#define TK_MAX_ROPE_FACTORS 64

/* Pair i of a head's r rotated channels is rotated by position x base^(-2 i / r). */
typedef struct tk_rope_desc {
    double share;     /* the fraction of a head's channels that is rotated, from its start; default 1 */
    double base;      /* default 10000 */
    bool interleaved; /* pairs are (2 i, 2 i + 1), and not (i, i + r / 2) */

    /* The rest scales it, unless `factor` is 0. */
    double factor, low, high;
    int64_t original_context;
    tk_rope_scaling scaling;
    /* YaRN and LongRoPE multiply the rotated channels by this. The default is their paper's, for `factor`. */
    double attention_factor;
    float short_factors[TK_MAX_ROPE_FACTORS], long_factors[TK_MAX_ROPE_FACTORS];

    bool reversed; /* Pairs turn the other way, as in nanochat. */
} tk_rope_desc;
/* END PUBLIC */

/* The description with its defaults filled in, and with zeros in the fields that its scaling does not use. */
TKI_API tk_rope_desc tki_resolved_rope(tk_rope_desc desc);
/* Whether two descriptions rotate alike. */
TKI_API bool tki_same_rope(const tk_rope_desc *a, const tk_rope_desc *b);
/* Checks the description, and sets the kernel's pairs, their frequencies and its scale, for args->head_size. `longest`
 * is the length of the batch's longest sequence. */
TKI_API bool tki_set_frequencies(tki_env *env, const char *name, const tk_rope_desc *desc, int64_t longest,
                                 tki_rope_args *args);
