/* See csv_pieces.h. Only quotes are followed here, since a line break within them does not end a row. */
#include "csv_pieces.h"

#include <string.h>

enum { PIECE_BYTES = 1 << 22 };

static bool is_line_end(char c) { return c == '\n' || c == '\r'; }

/* A doubled quote within a cell closes the quotes and opens them again. */
static void follow(csv_pieces *p, char c) {
    p->after_row = !p->in_quotes && is_line_end(c);
    if (c == '"' && !p->within_cell) {
        p->in_quotes = !p->in_quotes;
    } else if (!p->in_quotes && (c == p->separator || p->after_row)) {
        p->within_cell = false;
    } else if (!p->in_quotes && !strchr(" \xEF\xBB\xBF", c)) { /* Spaces and a byte order mark may precede a quote. */
        p->within_cell = true;
    }
}

/* Moves through the block, and returns whether a piece that has `size` bytes before it ends there. */
static bool find_end(csv_pieces *p, int64_t size) {
    for (; p->used < p->count; p->used++, size++) {
        const char c = p->block[p->used];
        if (size >= PIECE_BYTES && p->after_row && !is_line_end(c)) return true;
        follow(p, c);
    }
    return false;
}

tk_file_chunk next_csv_piece(csv_pieces *p) {
    const tk_file_chunk unwritable = {.error = "cannot write a piece of it to a temporary file", .code = TK_ERROR_FILE};
    if (p->file) fclose(p->file);
    p->file = tmpfile();
    if (!p->file) return unwritable;
    int64_t size = 0;
    for (bool has_ended = false; !has_ended;) {
        if (p->used == p->count) {
            const tk_file_chunk block = unpack_next(p->source, p->block, sizeof p->block);
            if (block.error) return block;
            p->used = 0;
            p->count = block.bytes;
            p->share = block.share;
        }
        const int64_t first = p->used;
        has_ended = !p->count || find_end(p, size);
        size += (int64_t)fwrite(p->block + first, 1, (size_t)(p->used - first), p->file);
        if (size > PIECE_BYTES + LONGEST_CSV_ROW)
            return (tk_file_chunk){.error = "has a row of more than 16 MiB, or a quote that is never closed"};
    }
    if (p->in_quotes) return (tk_file_chunk){.error = "has a quote that is never closed"};
    if (fflush(p->file) != 0 || ferror(p->file)) return unwritable;
    rewind(p->file);
    return (tk_file_chunk){.bytes = size};
}

void close_csv_pieces(csv_pieces *p) {
    if (p->file) fclose(p->file);
    close_unpacker(p->source);
}
