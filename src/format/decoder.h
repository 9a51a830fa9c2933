/* The hook by which a program gives the loader file formats that the library does not have. */
#pragma once
#include "base/env.h"

/* BEGIN PUBLIC */
/* What one call of a decoder's `read` has done. */
typedef struct tk_file_chunk {
    int64_t bytes;      /* that were written; 0 at the file's end */
    double share;       /* of the file that has been read so far, from 0 to 1 */
    const char *error;  /* if set, why the file cannot be read; it has to last until the file is closed */
    tk_error_kind code; /* of that error; default TK_ERROR_CONTENT */
} tk_file_chunk;

/* Turns the files of another format into text or JSONL, which the loader then reads as if the file held that. */
typedef struct tk_file_decoder {
    const char *name; /* of the format, for messages */
    /* The format is a table, which becomes one line of JSON for each row. Otherwise it is a compression, and the loader
     * tells text from JSONL as usual. */
    bool gives_rows;
    /* Whether the file is in this format. `bytes` are all of its content. */
    bool (*takes)(void *user, const char *path, const char *bytes, int64_t size);
    /* Returns a handle for the other two, or NULL if memory runs out. Other errors are for `read` to report. */
    void *(*open)(void *user, const char *path);
    /* Writes the next bytes: at least 1 unless the file has ended, and at most `room`. */
    tk_file_chunk (*read)(void *file, char *to, int64_t room);
    void (*close)(void *file);
    void *user;
} tk_file_decoder;
/* END PUBLIC */
