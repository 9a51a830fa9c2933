/* A shard is the form in which converted data is kept, in a file or in memory. It is written in one pass, so its index
 * and its footer come last. It holds one of two things:
 *
 *     a stream:  tokens of 1, 2 or 4 bytes | footer
 *     rows:      512 rows | index page | 512 rows | index page | ... | the offset of each index page | footer
 *
 * A row is int32 ids, and then as many labels if it has any. An index page is a tki_row_place for each row before it.
 * The structs below are stored as they are, so a change to them needs a new TKI_SHARD_VERSION. */
#pragma once
#include "base/file.h"
#include "data/source.h"

enum { TKI_SHARD_VERSION = 3, TKI_PAGE_ROWS = 512 };

typedef struct tki_shard_footer {
    int64_t version;
    int64_t size;         /* the bytes before the footer */
    int64_t width;        /* the bytes of a stream's token; 0 for rows */
    int64_t count;        /* of tokens or rows */
    int64_t largest;      /* the largest id or label */
    int64_t is_text;      /* whether the ids came from a tokenizer */
    int64_t has_own_ids;  /* whether they came from tk_dataset.read_line */
    int64_t longest;      /* the number of ids in the longest row */
    int64_t ids;          /* the number of ids in all rows */
    uint64_t fingerprint; /* of the data that was converted */
    uint64_t check;       /* a hash of the fields above and the cache key */
} tki_shard_footer;

typedef struct tki_row_place {
    int64_t offset;
    int32_t count, has_labels;
} tki_row_place;

typedef struct tki_shard_writer {
    tki_writer file; /* if it is not open, `bytes` collects the whole shard */
    char *bytes;     /* what is not in the file yet */
    int64_t used, capacity;
    tki_shard_footer footer;           /* so far */
    tki_row_place page[TKI_PAGE_ROWS]; /* the index page that is being filled */
    int64_t *page_offsets;             /* of those that were written */
    int64_t page_offsets_capacity;
} tki_shard_writer;

/* Passes on an error from work in the cache folder. One of the file system becomes TK_ERROR_CACHE. */
TKI_API void tki_adopt_cache_error(tki_env *env, const tki_env *other);
/* A shard takes either tokens or rows. `width` is 1, 2 or 4, and the same each time. */
TKI_API void tki_shard_add_tokens(tki_env *env, tki_shard_writer *writer, const int32_t *ids, int64_t count, int width);
TKI_API void tki_shard_add_row(tki_env *env, tki_shard_writer *writer, tk_data_record row);
/* Writes the rest of the index, and the footer. The file and `bytes` are left to the caller. */
TKI_API void tki_shard_finish(tki_env *env, tki_shard_writer *writer, uint64_t key);

typedef struct tki_shard {
    const char *bytes;
    tki_shard_footer footer;
} tki_shard;

/* Reads the footer, and returns whether the bytes are a whole shard of this version and key. */
TKI_API bool tki_shard_open(tki_shard *shard, const char *bytes, int64_t size, uint64_t key);
/* A tk_dataset.read for a tki_shard of rows. */
TKI_API tk_data_record tki_shard_row(void *shard, int64_t number);
