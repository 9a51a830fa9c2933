/* Reading a file's text from start to end through a window, which the reader uses up at the front and asks to extend.
 *
 * The text is read piece by piece, through zlib or a decoder if it needs one, so a file that shrinks meanwhile gives an
 * error. There are two exceptions. If the caller has mapped a plain file, the window is all of it. And a line of
 * several MiB is mapped rather than copied. */
#pragma once
#include "base/file.h"
#include "format/decoder.h"

/* How a file holds its text. All zero is a plain file, and at most one of the two is set. */
typedef struct tki_packing {
    bool gzip;
    const tk_file_decoder *decoder;
} tki_packing;

static inline bool tki_is_packed(tki_packing packing) { return packing.gzip || packing.decoder; }

typedef struct tki_input {
    const char *at, *end; /* the window; the reader moves `at` past what it has used */
    const tki_file *file;
    tki_file visit; /* the same file, open */
    int64_t taken;  /* the bytes of the file that have been read */
    const tk_file_decoder *decoder;
    void *stream;     /* zlib's or the decoder's; NULL for a plain file */
    char *compressed; /* the piece of the file that zlib is working on */
    bool finished;    /* nothing comes after `end` */
    char *buffer;     /* holds the window, unless that is in a mapping */
    int64_t capacity;
} tki_input;

/* Puts the first piece in the window, without a byte order mark. Close the input whether or not this succeeds. */
TKI_API bool tki_input_open(tki_env *env, tki_input *input, const tki_file *file, tki_packing packing);
/* Extends the window, which may move in memory. Returns false if the input had finished, and on failure. */
TKI_API bool tki_input_more(tki_env *env, tki_input *input);
TKI_API void tki_input_close(tki_env *env, tki_input *input);

/* How many bytes into the file the reader is. For a packed file it is only as exact as the last piece that was read. */
static inline int64_t tki_input_place(const tki_input *input) {
    return input->stream ? input->taken : input->taken - (input->end - input->at);
}
