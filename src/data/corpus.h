/* A corpus is the files behind one data path, all of one format. Opening it finds the files, detects what each holds,
 * leaves out those that only lie beside the data, and refuses common mistakes, such as a test split in the training
 * folder. Each file is mapped just long enough to tell what it holds. */
#pragma once
#include "data/part.h"
#include "data/walk.h"

enum { TKI_LLMC_16 = 20240520, TKI_LLMC_32 = 20240801 }; /* the first four bytes of a shard */

typedef struct tki_corpus {
    tk_data_format format; /* of every part; never TK_DATA_AUTO */
    tki_part *parts;       /* of a Megatron pair, the .bin */
    int64_t count, capacity;
    char *working_folder;   /* where relative paths start, even if the program moves on to another */
    int64_t files_left_out; /* for having another format */
    tki_file left_out;      /* the largest of those */
    int64_t files_held_out;
    bool sampled; /* the parts' hashes cover only pieces of them */
} tki_corpus;

/* Finds the files of a tk_dataset's path that hold data. Close the corpus whether or not this succeeds. */
TKI_API bool tki_corpus_open(tki_env *env, tki_corpus *corpus, const tk_dataset *source, const tk_loader_desc *desc,
                             tki_exclusions exclusions);
/* A new last part, all zero; NULL on failure. */
TKI_API tki_part *tki_corpus_add(tki_env *env, tki_corpus *corpus);
TKI_API void tki_corpus_close(tki_env *env, tki_corpus *corpus);
/* The path with `suffix` in place of its .bin or .idx, or after it if it has neither; for the caller to free. */
TKI_API char *tki_megatron_path(tki_env *env, const char *path, const char *suffix);
/* The next newline, or `end`. */
TKI_API const char *tki_line_end(const char *at, const char *end);
/* A little-endian integer of `width` bytes, at any alignment. A negative width means that it is signed. */
TKI_API int64_t tki_integer_at(const char *at, int width);
