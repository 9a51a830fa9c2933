/* Turns lines of JSONL into records. jsonl.c has the rules for the columns. */
#pragma once
#include "data/source.h"

enum { TKI_MOST_LINE_MIB = 128, TKI_MOST_LINE_BYTES = TKI_MOST_LINE_MIB << 20 }; /* with the line's end */

typedef enum tki_row_kind {
    TKI_ROWS_UNSEEN,
    TKI_ROWS_OF_IDS,
    TKI_ROWS_OF_TEXT,
    TKI_ROWS_OF_PROMPTS,
    TKI_ROWS_OF_PREFERENCES
} tki_row_kind;

typedef struct tki_jsonl {
    tki_env env;             /* of its own, whose error has a column but no file or line */
    const char *text_column; /* optional */
    int64_t vocab;
    bool takes_pairs;  /* The loader's group is 2, so a line may hold a preference. */
    tki_row_kind kind; /* of the first row */
    tk_bytes rejected; /* After a preference, the completion of its second record. The first has the chosen one. */
    char *room;        /* for a record's arrays; the owner frees it */
    int64_t capacity;
} tki_jsonl;

/* The record on a line, which lasts until the next call. The caller skips blank lines, unless they are too long. */
TKI_API tk_data_record tki_jsonl_record(tki_jsonl *jsonl, const char *line, const char *end);
