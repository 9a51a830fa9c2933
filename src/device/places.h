/* Where the rows of a pass lie in their samples, as the kernels read that. autograd/sequences.h has the whole picture.
 *
 * A pass's tensors are [lines, positions, ...]. If each line is one sample from its start, a row's place follows from
 * its number. Otherwise the kernels get tables. */
#pragma once
#include "base/api.h"

/* Consecutive tokens of one sample that attend only to each other: the sample, or a document of it, or padding. */
typedef struct tki_sequence {
    int32_t row, length; /* among the rows of the pass, before context parallelism divides them */
    int32_t sample;      /* counted from the pass's first */
    int32_t index;       /* of its first token in the sample */
    int32_t position;    /* of its first token, for RoPE: 0 unless generation's cache holds earlier ones */
    int32_t is_padding;
} tki_sequence;

/* The same for one token. */
typedef struct tki_place {
    int32_t sample, index, position;
} tki_place;

/* Maps a rank's positions to those of the whole line. Under context parallelism, a rank holds two ranges of it. */
typedef struct tki_position_map {
    int64_t first;           /* where the first range starts */
    int64_t half;            /* its length */
    int64_t skipped;         /* the positions between the two ranges */
    const tki_place *places; /* optional, and used in place of the above: one for each of the rank's tokens */
} tki_position_map;

TKI_INLINE int64_t tki_global_position(const tki_position_map *map, int64_t position) {
    return map->first + position + (position < map->half ? 0 : map->skipped);
}

/* The position of one of a rank's tokens, of which each line has `positions`. */
TKI_INLINE int64_t tki_position_of_row(const tki_position_map *map, int64_t row, int64_t positions) {
    if (map->places) return map->places[row].position;
    return tki_global_position(map, row % positions);
}
