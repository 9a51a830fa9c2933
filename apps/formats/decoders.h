/* The file formats that the trainer reads beyond the library's. Each is a tk_file_decoder, which gives the loader text
 * or JSONL, so folders, the cache and the rules for columns are the same for all of them. */
#pragma once
#include "trainkit.h"

tk_file_decoder parquet_decoder(void);
/* CSV and TSV, plain or compressed. */
tk_file_decoder csv_decoder(void);
/* A JSON array of objects, plain or compressed. */
tk_file_decoder json_array_decoder(void);
/* Text or JSONL in zstd. It has to come after the others, which unpack their own files. */
tk_file_decoder zstd_decoder(void);
