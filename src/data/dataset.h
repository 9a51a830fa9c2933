/* A dataset is numbered samples that can be read in any order. There are three kinds: the windows of a stream of
 * tokens, rows of ids, and random ids. Shards of tokens, text with no tokenizer and a callback's ids are read in place.
 * All else is first converted to a shard, which is again a stream or rows. */
#pragma once
#include "data/cache.h"
#include "data/fingerprint.h"

typedef struct tki_dataset {
    char *name;
    tk_data_format format;
    int64_t length; /* most positions in a sample: the loader's length for rows, and otherwise its window */
    int64_t vocab;
    int64_t first;   /* the first of its samples that the loader's `from` and `to` select */
    int64_t samples; /* how many they select */

    /* These are as in tk_loader_info. */
    int64_t files, files_left_out, files_held_out;
    char *left_out;
    bool is_text, has_own_ids;
    const char *table_format;
    int64_t longest, tokens;
    uint64_t fingerprint;

    /* Puts up to length + 1 ids in `ids`, and what each but the last predicts in `targets`. Returns the positions that
     * the sample has before it is truncated. It allocates nothing, and any one thread may call it. */
    int64_t (*read)(tki_env *env, const struct tki_dataset *dataset, int64_t sample, int32_t *ids, int32_t *targets);

    /* What `read` reads from. */
    tki_corpus corpus;                                 /* the files of a stream */
    tk_data_record (*row)(void *user, int64_t number); /* the source of rows */
    void *user;
    uint64_t key;      /* the seed of random ids */
    tki_cached cached; /* the shard of converted data */
} tki_dataset;

/* What a dataset needs of its loader while it is opened. */
typedef struct tki_dataset_setup {
    tk_context *tk;
    const tk_loader_desc *desc; /* with its defaults filled in */
    tki_exclusions exclusions;
    tki_hash_budget *budget;
    tki_names *identities; /* gets those of the dataset's files */
} tki_dataset_setup;

/* The dataset starts as zero and may not move. Close it even if this fails. */
TKI_API void tki_dataset_open(tki_dataset *dataset, tk_dataset source, const tki_dataset_setup *setup);
TKI_API void tki_dataset_close(tki_env *env, tki_dataset *dataset);
