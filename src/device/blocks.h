/* Block masks, as the kernels of attention read them. */
#pragma once
#include "base/api.h"

/* Divides numbers below 2^31 by a product, which is far quicker on a GPU. */
typedef struct tki_divisor {
    uint32_t value, factor;
    int shift;
} tki_divisor;

static inline tki_divisor tki_divisor_of(int64_t value) {
    int shift = 31;
    while ((int64_t)1 << (shift - 31) < value) shift++;
    const tki_divisor by = {(uint32_t)value, (uint32_t)tki_ceil_div((int64_t)1 << shift, value), shift};
    return by;
}

TKI_INLINE uint32_t tki_quotient(uint32_t n, tki_divisor by) { return (uint32_t)((uint64_t)n * by.factor >> by.shift); }
TKI_INLINE uint32_t tki_remainder(uint32_t n, tki_divisor by) { return n - tki_quotient(n, by) * by.value; }

/* A mask from the side of the queries or of the keys: a row for each block of its own positions, with a bit for each
 * block of the other side that it meets. */
typedef struct tki_mask_side {
    const uint32_t *bits; /* [heads, blocks, words]; NULL if all positions meet */
    int64_t head_words;   /* from one head's rows to the next one's; 0 if they share them */
    uint32_t words;
    tki_divisor block;
    uint32_t first_own, first_other; /* where a kernel's positions 0 lie in the mask */
} tki_mask_side;

TKI_INLINE const uint32_t *tki_mask_row(const tki_mask_side *mask, int64_t head, int64_t own) {
    return mask->bits + head * mask->head_words +
           (uint64_t)tki_quotient(mask->first_own + (uint32_t)own, mask->block) * mask->words;
}

TKI_INLINE bool tki_meets(const tki_mask_side *mask, int64_t head, int64_t own, int64_t other) {
    const uint32_t block = tki_quotient(mask->first_other + (uint32_t)other, mask->block);
    return !mask->bits || tki_mask_row(mask, head, own)[block / 32] >> block % 32 & 1;
}

/* The positions from `begin` to before `end`. */
typedef struct tki_stretch {
    int begin, end;
} tki_stretch;

TKI_INLINE tki_stretch tki_stretch_of(int64_t begin, int64_t end) {
    const tki_stretch stretch = {(int)begin, (int)end};
    return stretch;
}

/* The first of `others` that meets some of `own`, or unless `met` the first that meets none; or else their end. */
TKI_INLINE int tki_first_met(const tki_mask_side *mask, int64_t head, tki_stretch own, tki_stretch others, bool met) {
    const uint32_t *top = tki_mask_row(mask, head, own.begin), *bottom = tki_mask_row(mask, head, own.end - 1);
    const uint32_t last = tki_quotient(mask->first_other + (uint32_t)others.end - 1, mask->block);
    const uint32_t first = tki_quotient(mask->first_other + (uint32_t)others.begin, mask->block);
    for (uint32_t block = first; block <= last; block = (block | 31) + 1) {
        uint32_t word = top[block / 32];
        for (const uint32_t *row = bottom; row != top; row -= mask->words) word |= row[block / 32];
        word = (met ? word : ~word) >> block % 32;
        if (!word) continue;
#ifdef __CUDA_ARCH__
        block += __ffs(word) - 1;
#else
        block += (uint32_t)__builtin_ctz(word);
#endif
        if (block <= last) return block == first ? others.begin : (int)(block * mask->block.value - mask->first_other);
    }
    return others.end;
}

/* The first unbroken stretch of `others` in which each meets some of `own`. If it is empty, none does. */
TKI_INLINE tki_stretch tki_next_met(const tki_mask_side *mask, int64_t head, tki_stretch own, tki_stretch others) {
    if (mask->bits && others.begin < others.end) others.begin = tki_first_met(mask, head, own, others, true);
    if (mask->bits && others.begin < others.end) others.end = tki_first_met(mask, head, own, others, false);
    return others;
}

typedef struct tki_block_mask {
    tki_mask_side by_query, by_key;
    double hidden; /* the share of attention's pairs that it hides, for the count of the work */
} tki_block_mask;

/* The part of a whole mask that starts at a query and a key. */
static inline tki_block_mask tki_mask_from(tki_block_mask mask, int64_t query, int64_t key) {
    mask.by_query.first_own = mask.by_key.first_other = (uint32_t)query;
    mask.by_query.first_other = mask.by_key.first_own = (uint32_t)key;
    return mask;
}
