/* Reads a file's bytes from start to end, through zlib or libzstd if it is compressed. */
#pragma once
#include "trainkit.h"

typedef enum compression { UNCOMPRESSED, GZIP, ZSTD } compression;

/* What a file that starts with these bytes is compressed with. */
compression compression_of(const char *bytes, int64_t size);

typedef struct unpacker unpacker;

/* These three are as in tk_file_decoder. */
unpacker *open_unpacker(const char *path);
tk_file_chunk unpack_next(unpacker *u, char *to, int64_t room);
void close_unpacker(unpacker *u);

/* Writes the first `room` bytes of a file's text, without a byte order mark, and a NUL after them. The text is empty
 * if the file cannot be read. */
void peek_text(const char *path, char *to, int64_t room);
/* Whether the file's name has one of these endings, such as "csv|tsv", in any case and before any .gz or .zst. */
bool has_extension(const char *path, const char *extensions);
