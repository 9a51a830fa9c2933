/* Writes the values in a chunk of DuckDB's result as JSON. */
#pragma once
#include "apps/cli/json.h"

#ifdef TRAINKIT_DUCKDB
#include <duckdb.h>

/* A column of a chunk, or a part of a nested one. */
typedef struct column {
    tk_bytes name;
    duckdb_type type;
    void *data;
    uint64_t *validity;
    struct column *children; /* a struct's fields, or the one column of a list's items */
    int64_t child_count;
    uint64_t array_size;
} column;

/* The chunk's columns as the fields of one struct, with no names yet. It lasts as long as the chunk and the arena. */
column columns_of_chunk(arena *memory, duckdb_data_chunk chunk);
bool is_null(const column *values, uint64_t row);
/* A cell of a column of strings. A null is empty. */
tk_bytes string_at(const column *strings, uint64_t row);
void add_value(text_builder *text, const column *values, uint64_t row);
#endif
