/* A part is one file of a dataset. It is read and not mapped, and keeps its descriptor only while the process has
 * plenty. So there may be any number of parts, and a file that is truncated or rewritten during the run gives an error.
 */
#pragma once
#include "base/file.h"
#include "data/source.h"
#include "format/input.h"

enum { TKI_READ_AT_ONCE = 1 << 15 }; /* bytes, which fit on any thread's stack */

typedef struct tki_part {
    tki_file file; /* with the size and the times that it had at tk_load */
    tki_identity identity;
    tk_data_format format;
    tki_packing packing;
    uint64_t ends_hash; /* of its first and last piece, which tells a file that was only touched from a new one */
    uint64_t hash;      /* its term in the fingerprint */

    /* In a stream: */
    const char *memory;   /* the bytes, if they are not in a file */
    int64_t offset;       /* of the first token */
    int64_t start, count; /* `start` counts the tokens of earlier parts */
    int width;            /* in bytes; negative for signed tokens */
} tki_part;

/* The decoder that makes rows of the part's file, or NULL if the file is not such a table. */
static inline const tk_file_decoder *tki_table_decoder(const tki_part *part) {
    return part->packing.decoder && part->packing.decoder->gives_rows ? part->packing.decoder : NULL;
}

/* Notes what the part's file holds now, and gives up its mapping and any descriptor that the process cannot spare. */
TKI_API void tki_part_set_aside(tki_env *env, tki_part *part);
/* Opens the part's file for reading, and sets an error if it was truncated or rewritten. A file that was only touched,
 * or has grown, is accepted. */
TKI_API bool tki_part_visit(tki_env *env, tki_file *visit, const tki_part *part, const char *working_folder);
/* Makes the same check, and closes the file again. */
TKI_API bool tki_part_check(tki_env *env, const tki_part *part, const char *working_folder);
/* Makes the same check, and reads bytes. It allocates nothing. */
TKI_API bool tki_part_read(tki_env *env, const tki_part *part, const char *working_folder, int64_t offset, void *to,
                           int64_t bytes);
/* Sets an error if the file is shorter `now` than it was. */
TKI_API bool tki_check_not_truncated(tki_env *env, const tki_file *file, const tki_file *now);

enum { TKI_HASHED_PIECE = 4096 }; /* bytes */

/* The XXH64 of all that was added. */
TKI_API uint64_t tki_hash_value(const tki_checksum *sum);
/* Adds a range of the file's bytes to the sum. */
TKI_API void tki_hash_range(tki_env *env, tki_checksum *sum, const tki_file *file, int64_t offset, int64_t bytes);
/* The hash of the file's first `size` bytes. If those are more than `pieces` pieces, it covers only that many, evenly
 * spaced from the very start to the very end, and the size. `pieces` is at least 2. */
TKI_API uint64_t tki_hash_pieces(tki_env *env, const tki_file *file, int64_t size, int64_t pieces);
/* Where item `index` of `count` lies when they are evenly spaced from 0 to `last`. `count` is at least 2. */
static inline int64_t tki_evenly_spaced(int64_t index, int64_t count, int64_t last) {
    return index == count - 1 ? last : last / (count - 1) * index;
}
