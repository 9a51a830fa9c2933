/* Turns a JSON array of objects into JSONL, a piece at a time. It follows only strings and brackets, to tell where each
 * object ends. Whatever else is wrong within an object, the reader of its line finds. */
#include "decoders.h"
#include "unpacker.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PEEKED_BYTES = 256, PIECE_BYTES = 1 << 16 };

typedef struct array_file {
    unpacker *source;
    char piece[PIECE_BYTES];
    tk_file_chunk read; /* what the source gave for that piece */
    int64_t used;
    long long line;  /* line breaks so far */
    long long depth; /* of brackets within the current row; 0 between rows */
    bool in_array;   /* between the outer brackets */
    bool in_string, is_escaped;
    bool owes_newline; /* A row has ended, and its line break has not been written. */
    char error[160];
} array_file;

static const char *after_space(const char *text) { return text + strspn(text, " \t\r\n"); }

/* A file that is named as JSONL is taken too if its objects were printed over several lines. */
static bool is_json_array(void *user, const char *path, const char *bytes, int64_t size) {
    (void)user;
    const bool may_be_json = size > 0 && (compression_of(bytes, size) || strchr("[{ \t\r\n\xEF", bytes[0]));
    if (!may_be_json) return false;
    char text[PEEKED_BYTES + 1];
    peek_text(path, text, PEEKED_BYTES);
    const char *first = after_space(text);
    if (*first == '{') return has_extension(path, "jsonl|ndjson") && strchr("\r\n", first[1]);
    if (*first != '[') return false;
    const char *row = after_space(first + 1);
    return *row == '{' && *after_space(row + 1) == '"';
}

static void *open_json_array(void *user, const char *path) {
    (void)user;
    array_file *f = calloc(1, sizeof *f);
    if (f) f->source = open_unpacker(path);
    if (f && f->source) return f;
    free(f);
    return NULL;
}

static void refuse(array_file *f, const char *cause) {
    if (!*f->error) snprintf(f->error, sizeof f->error, "line %lld: %s", f->line + 1, cause);
}

static void follow_string(array_file *f, char c) {
    if (c == '\n' || c == '\r') refuse(f, "a string does not end on its line; write a line break as \\n");
    if (c == '"' && !f->is_escaped) f->in_string = false;
    f->is_escaped = c == '\\' && !f->is_escaped;
}

static void follow_row(array_file *f, char c) {
    if (c == '"') f->in_string = true;
    if (c == '{' || c == '[') f->depth++;
    if (c == '}' || c == ']') f->depth--;
    if (!f->depth) f->owes_newline = true;
}

/* Between rows there is only punctuation, and the byte order marks of files that were joined. */
static void follow_gap(array_file *f, char c) {
    if (c == '{') {
        f->depth = 1;
    } else if (c == (f->in_array ? ']' : '[')) {
        f->in_array = !f->in_array;
    } else if (!c || !strchr(", \t\r\n\xEF\xBB\xBF", c)) {
        refuse(f, "expected a row, which is an object in { }");
    }
}

/* Moves past one byte of the source, and returns whether it belongs to a row. */
static bool follow(array_file *f, char c) {
    if (f->in_string) {
        follow_string(f, c);
    } else if (f->depth) {
        follow_row(f, c);
    } else {
        follow_gap(f, c);
    }
    if (c == '\n') f->line++;
    return f->depth || f->owes_newline;
}

static tk_file_chunk read_json_array(void *file, char *to, int64_t room) {
    array_file *f = file;
    int64_t written = 0;
    while (written < room && !*f->error) {
        if (f->owes_newline) {
            to[written++] = '\n';
            f->owes_newline = false;
        } else if (f->used < f->read.bytes) {
            const char c = f->piece[f->used++];
            if (follow(f, c)) to[written++] = (char)(c == '\n' || c == '\r' ? ' ' : c);
        } else {
            f->read = unpack_next(f->source, f->piece, sizeof f->piece);
            f->used = 0;
            if (f->read.error) return f->read;
            if (f->read.bytes) continue;
            if (f->depth || f->in_array) refuse(f, "the file ends before its brackets are closed");
            break;
        }
    }
    return (tk_file_chunk){.bytes = written, .share = f->read.share, .error = *f->error ? f->error : NULL};
}

static void close_json_array(void *file) {
    close_unpacker(((array_file *)file)->source);
    free(file);
}

tk_file_decoder json_array_decoder(void) {
    return (tk_file_decoder){.name = "a JSON array",
                             .gives_rows = true,
                             .takes = is_json_array,
                             .open = open_json_array,
                             .read = read_json_array,
                             .close = close_json_array};
}
