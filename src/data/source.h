/* The public description of data: its formats, its records, a dataset, and a loader's options. It also has the checks
 * of a record that every reader shares. */
#pragma once
#include "format/decoder.h"
#include "text/tokenizer.h"

/* BEGIN PUBLIC */
/* Data is either rows, each of which is a sample, or a stream of tokens. A stream's files are joined and cut into
 * samples of window + 1 tokens, which start `window` apart. A shorter tail is left out. Text and JSONL may be
 * compressed with gzip, if TRAINKIT_ZLIB is defined. */
typedef enum tk_data_format {
    /* Detects the format from the content and the name. Archives other than gzip, UTF-16, Git LFS pointers, binary
     * data, CSV and TSV tables, and JSON that is not rows are refused, unless one of the loader's decoders takes them.
     */
    TK_DATA_AUTO,
    TK_DATA_TEXT, /* a stream, whatever the bytes are, with no special tokens added */
    /* One object a line, each of which becomes a tk_data_record. The first row's keys decide among "input_ids" (with
     * optional "labels" and "attention_mask"), "prompt" with "completion", and "text". Entries whose mask is 0 are
     * dropped from both ends of a row, and refused elsewhere. A loss mask, such as "completion_mask", chooses the
     * targets. Columns that cannot be followed are refused: packed rows, shifted labels, weights, "label": false, and a
     * part of the prompt in another column, such as "system". docs/data.md has their names. */
    TK_DATA_JSONL,
    TK_DATA_MEGATRON,  /* a stream in NAME.bin and NAME.idx; the path is either, or NAME */
    TK_DATA_LLMC,      /* a stream in llm.c's shards */
    TK_DATA_UINT16,    /* a stream of bare ids, as nanoGPT writes; TK_DATA_AUTO takes any other *.bin for this */
    TK_DATA_UINT32,    /* the same with 32-bit ids */
    TK_DATA_SYNTHETIC, /* uniform ids that depend on the seed and the sample's number, 65536 samples an epoch */
    TK_DATA_CALLBACK   /* the records of tk_dataset.read */
} tk_data_format;

/* A record is one of three things, and all records of a dataset are the same one:
 * - ids: a row. Position i predicts labels[i + 1], or ids[i + 1] if there are no labels, unless that is TK_IGNORE. A
 * row is truncated to the loader's length + 1 ids.
 * - text: a document. Documents that are not empty form a stream, each followed by the end token.
 * - prompt and text: a row of the two joined and the end token, in which the prompt's tokens are not targets.
 * Texts start with the begin token if the tokenizer adds one. The begin and end tokens appear once, even if a text
 * spells them out already. */
typedef struct tk_data_record {
    const int32_t *ids, *labels; /* [count]; the labels are optional */
    int64_t count;
    tk_bytes text, prompt; /* each is present if its pointer is not NULL, even if it is empty */
    const char *error;     /* if set, why the record cannot be read */
} tk_data_record;

typedef struct tk_dataset {
    /* A file, a folder with its subfolders, or a pattern, in which * and ? stay within a name and ** is any number of
     * folders. Each file is taken once, in the order of the names' bytes, without hidden ones and the outputs of runs.
     * Unless the format is given as text, files of other formats are left out, and so are a folder's README and
     * licence. For a callback, this is its name in messages. */
    const char *path;
    tk_data_format format;   /* default: the callback if there is one, else the loader's */
    const char *text_column; /* reads JSONL as documents, with their text under this key; default: the loader's */
    double weight;           /* its share of a blend; give all datasets one, or none to follow their sizes */

    /* Returns record `number`, from 0 to records - 1. It has to be the same each time, and its memory has to last until
     * the next call. Texts are read once, in order, during tk_load. Rows of ids are read then for the fingerprint: all
     * in order, or a sample if there are very many. They are read again as batches need them, by one thread at a time,
     * which may be the loader's. */
    tk_data_record (*read)(void *user, int64_t number);
    void *user;
    int64_t records;
    uint64_t version; /* change it whenever the texts change; with 0, their tokens are kept in memory, not cached */

    /* Optional, for files of JSONL: it is offered each line, in order, with `user`. It returns false to leave the line
     * to the usual columns, or else fills in the record, whose memory has to last until the next call. The results are
     * cached, so `version` has to change with whatever they depend on, apart from the files and the tokenizer. With
     * a `version` of 0, unless the loader names a `cache`, nothing is cached and every rank is offered every line. */
    bool (*read_line)(void *user, tk_bytes line, tk_data_record *record);
} tk_dataset;

typedef struct tk_loader tk_loader;

typedef struct tk_loader_desc {
    const char *path;      /* of the one dataset, as in tk_dataset */
    int64_t batch;         /* samples in a whole (global) batch */
    int64_t length;        /* the most positions that a sample can have */
    int64_t micro_batch;   /* copied to each tk_batch; default: batch */
    int64_t vocab;         /* ids must be below it; default: any that is not negative; synthetic data needs it */
    tk_data_format format; /* default: detected from the files */
    bool in_order;         /* no shuffling; otherwise the order depends on the context's seed and the epoch */
    bool once; /* one pass, whose last batch may be partial; otherwise a batch runs on into the next epoch */

    /* A blend of several datasets, in place of `path`. Without weights, and in a single pass, an epoch has every sample
     * once. With weights, the datasets take turns, each through epochs of its own. */
    const tk_dataset *datasets;
    int64_t dataset_count;
    double from, to; /* the range of each dataset's samples to use, as fractions from 0 to 1; `to` defaults to 1 */

    tk_tokenizer *tokenizer; /* default: a token is a byte, and the end token is 0 */
    const char *end_token;   /* the end token's text; default: the one that the tokenizer's or the model's files name */
    const char *text_column; /* as in tk_dataset, for the datasets that name none */
    /* The folder in which JSONL, gzip and tokenized text are kept once converted. The default is
     * $XDG_CACHE_HOME/trainkit or ~/.cache/trainkit, except that files of under 4 MiB in all are converted in memory if
     * they are not gzip. */
    const char *cache;
    /* Called on every rank while any converts a dataset: a few times a second, and with a share of 1 at the end. */
    void (*progress)(void *user, const char *path, double share);
    void *progress_user;
    bool on_demand; /* read each batch in tk_next; otherwise a thread reads one batch ahead */

    int64_t window; /* positions in a sample of a stream or of synthetic data, at most `length`; default: `length` */
    /* Another loader, such as that of the validation data. Its files are left out of folders and patterns, however they
     * are spelled or linked. It is an error if one is named directly, or if a dataset has no others. A dataset with the
     * very same path as one of that loader's keeps all its files. */
    const tk_loader *held_out;
    /* Paths of files and folders that are never taken from a folder or a pattern. They need not exist. The array ends
     * with NULL. */
    const char *const *ignored;
    /* Gives the batches tk_batch's document mask, with the end token. Every dataset has to be a stream, and one of ids
     * needs the tokenizer that they came from. */
    bool document_mask;
    /* Rows come in groups of this many, as a model's `group` takes them; default 1. Shuffling, splits and ranks keep a
     * group together. With 2, JSONL has to have ids, or on each line "chosen", "rejected" and an optional "prompt",
     * which give two rows. */
    int64_t group;
    /* Optional: further formats of files. Each file goes to the first decoder that takes it. In a folder, tables are
     * left out beside shards, and beside more JSONL than they are. */
    const tk_file_decoder *decoders;
    int64_t decoder_count;
} tk_loader_desc;
/* END PUBLIC */

#define TKI_MOST_VOCAB ((int64_t)1 << 31)

/* Whether the number is from 0 to vocab - 1, or is a label's TK_IGNORE. */
static inline bool tki_is_id(int64_t id, bool is_label, int64_t vocab) {
    return (uint64_t)id < (uint64_t)vocab || (is_label && id == TK_IGNORE);
}

/* A part of an error message, returned by value. */
typedef struct tki_cause {
    char text[96];
} tki_cause;

/* What is wrong with a number that tki_is_id refuses. */
TKI_API tki_cause tki_not_an_id(int64_t id, bool is_label, int64_t vocab);
/* What is wrong with a callback's record, given the dataset's first; NULL if nothing. */
TKI_API const char *tki_record_problem(tk_data_record record, tk_data_record first);
/* Sets an error, which names the call, unless each of the decoders is complete. */
TKI_API bool tki_check_decoders(tki_env *env, const char *call, const tk_loader_desc *desc);
