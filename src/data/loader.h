/* Loaders: the samples of datasets, shuffled and put into batches. */
#pragma once
#include "context/ranks.h"
#include "data/batch.h"
#include "data/source.h"

/* BEGIN PUBLIC */
/* What a loader found in its data. The counts are sums over the datasets. */
typedef struct tk_loader_info {
    tk_data_format format;   /* the format of the first dataset; never TK_DATA_AUTO */
    int64_t samples;         /* samples in an epoch */
    int64_t consumed;        /* samples handed out so far */
    int64_t checked;         /* samples that tk_load read in order to check them */
    int64_t truncated;       /* checked rows that are longer than a sample, and are truncated */
    int64_t without_targets; /* checked rows that have nothing to predict, at least once they are truncated */
    int64_t files;           /* files that the samples come from */
    int64_t files_left_out;  /* files that were skipped for having another format than the data beside them */
    const char *left_out;    /* the path of one of those, the largest of its folder; it lasts as long as the loader */
    bool has_text;           /* whether any samples depend on the tokenizer */
    int32_t end_token;       /* the id that follows each document and completion; -1 if none is added or masked at */
    /* A hash of the data's content. It does not depend on paths, dates, the tokenizer or the other options. It covers
     * every byte of data that is converted. Other data is covered in full up to 512 MiB, and by evenly spaced pieces
     * beyond that. */
    uint64_t fingerprint;
    int64_t longest;          /* the positions of the longest sample; only an upper bound if there are very many rows */
    int64_t tokens;           /* tokens in an epoch, after truncation; -1 if there are too many rows to count them */
    bool has_rows;            /* whether any dataset is made of rows, and is not a stream */
    int64_t files_held_out;   /* files that were skipped because tk_loader_desc.held_out has them */
    bool has_own_ids;         /* whether any dataset's read_line has made rows of ids, now or for the cache */
    const char *table_format; /* the name of the decoder that made the first dataset's rows, or NULL */
} tk_loader_info;

/* Opens the data. Every rank calls this together. Returns NULL on failure.
 * Data that is converted (JSONL, gzip, and text with a tokenizer) is checked in full. Of other data the first few
 * million ids are checked now, and the rest when a batch needs them. Its files are read as batches need them, so they
 * must not change while the loader lives; a truncated one gives an error. In the child of a fork, a loader goes on
 * without its thread. One that reads a callback's ids can do so only if it was loaded with `on_demand`. */
TK_API tk_loader *tk_load(tk_context *tk, tk_loader_desc desc);
/* The next batch, in the loader's memory, which lasts until its next call. The batch is as long as its longest sample
 * or, with data-parallel ranks, the data's, and at least 1; the others are padded with token 0 and target TK_IGNORE. It
 * is all zero after an error, and once a single pass is over. Only this rank's share is read, and other samples have a
 * length of 0. Allocates nothing. */
TK_API tk_batch tk_next(tk_loader *loader);
/* Waits for this rank's share of the next batch, and returns why tk_next would fail, or NULL. It sets no error and
 * keeps the position, so ranks can agree to save their work first. tk_next does not read the batch again. The text
 * lasts until the next call on the loader. */
TK_API const char *tk_next_problem(tk_loader *loader);
/* Describes the loader's data and its position. For NULL, the counts are 0. */
TK_API tk_loader_info tk_loader_info_of(const tk_loader *loader);
/* Goes on as if `consumed` samples had been handed out, in constant time. 0 starts a single pass again. */
TK_API void tk_seek(tk_loader *loader, int64_t consumed);
/* Sets the size of the batches that follow. It can be at most the size that tk_load was given. */
TK_API void tk_set_batch(tk_loader *loader, int64_t samples);
/* Optional: tk_close frees a loader too. Until it is freed, its thread may call a dataset's callback. */
TK_API void tk_loader_free(tk_loader *loader);
/* END PUBLIC */
