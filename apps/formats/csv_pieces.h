/* Cuts a CSV or TSV file, plain or compressed, into pieces of whole rows, each in a temporary file. DuckDB keeps all
 * that a query has read of such a file in memory, so it gets one piece at a time. */
#pragma once
#include "unpacker.h"

#include <stdio.h>

enum { LONGEST_CSV_ROW = 1 << 24 }; /* bytes */

/* It starts as {source, separator}. */
typedef struct csv_pieces {
    unpacker *source;
    char separator;
    FILE *file;   /* holds the latest piece */
    double share; /* of the source that has been read */

    char block[1 << 16]; /* what the source gave last */
    int64_t used, count;
    bool in_quotes;
    bool within_cell; /* The cell has begun with something other than a quote, so a quote is a plain character. */
    bool after_row;   /* The latest character was a line end outside quotes. */
} csv_pieces;

/* Replaces the piece by the next one, and returns its size or an error. The size is 0 at the source's end. */
tk_file_chunk next_csv_piece(csv_pieces *p);
/* It closes the source too. */
void close_csv_pieces(csv_pieces *p);
