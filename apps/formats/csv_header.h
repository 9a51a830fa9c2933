/* Finds the header of a CSV or TSV file. DuckDB is then told the exact shape of the table, since its own guesses can
 * skip rows that do not fit without a word. */
#pragma once
#include <stdint.h>

typedef struct csv_header {
    char separator;
    int64_t columns;
    int64_t lines_before; /* blank ones, a title, or Excel's "sep=;" */
} csv_header;

/* `text` is the start of the file. */
csv_header find_csv_header(const char *text);
