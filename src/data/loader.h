/* Loaders: the samples of datasets, shuffled and put into batches. */
#pragma once
#include "context/ranks.h"
#include "data/batch.h"
#include "data/source.h"

/* BEGIN PUBLIC */
typedef struct tk_loader tk_loader;

/* The counts are sums over the datasets. */
typedef struct tk_loader_info {
    tk_data_format format;   /* of the first dataset; never TK_DATA_AUTO */
    int64_t samples;         /* in an epoch */
    int64_t consumed;        /* samples handed out so far */
    int64_t checked;         /* samples that tk_load tried, */
    int64_t truncated;       /* the rows among them that are longer than a sample, and are cut, */
    int64_t without_targets; /* and those that have nothing to predict, or nothing left after the cut */
    int64_t files;           /* that the samples come from */
    int64_t files_left_out;  /* for having another format than the data beside them */
    const char *left_out;    /* the path of one of those, the largest of its folder; it lasts as long as the loader */
    bool has_text;           /* some samples depend on the tokenizer */
    int32_t end_token;       /* that follows each document and completion; -1 if there are none */
} tk_loader_info;

/* Opens the data, on every rank together. Returns NULL on failure. Whatever is converted is checked in full; of other
 * data the first few million ids are, and the rest when a batch needs them. Files are mapped, not copied, and must not
 * change while the loader lives. */
TK_API tk_loader *tk_load(tk_context *tk, tk_loader_desc desc);
/* The next batch, in the loader's memory, which lasts until its next call. The batch is as long as its longest sample
 * and at least 1; the others are padded with token 0 and target TK_IGNORE. It is all zero after an error, and once a
 * single pass is over. Only this rank's share is read, and other samples have a length of 0. Allocates nothing. */
TK_API tk_batch tk_next(tk_loader *loader);
/* Counts of 0 for NULL. */
TK_API tk_loader_info tk_loader_info_of(const tk_loader *loader);
/* Goes on as if `consumed` samples had been handed out, in constant time. 0 starts a single pass again. */
TK_API void tk_seek(tk_loader *loader, int64_t consumed);
/* Makes the batches that follow this many samples, at most as many as tk_load was given. */
TK_API void tk_set_batch(tk_loader *loader, int64_t samples);
/* Optional: tk_close frees a loader too. Until one of them, it may call a dataset's callback. */
TK_API void tk_loader_free(tk_loader *loader);
/* END PUBLIC */
