/* Fills the window of input.h from a plain file, from zlib or from a decoder. */
#include "format/input.h"

#include "format/content.h"

#include <string.h>

enum { TKI_INPUT_PIECE = 1 << 18 }; /* the bytes of a usual read */
enum { TKI_MOST_KEPT = 1 << 21 };   /* A window with this many unused bytes is mapped instead of copied. */

/* Reads the file's next bytes, at most `room` of them, and returns how many. */
static int64_t tki_take_bytes(tki_env *env, tki_input *input, char *to, int64_t room) {
    const int64_t size = tki_min(room, input->file->size - input->taken);
    if (!tki_file_read(env, &input->visit, input->taken, to, size)) return 0;
    input->taken += size;
    return size;
}

#ifdef TRAINKIT_ZLIB
#include <zlib.h>

enum { TKI_COMPRESSED_PIECE = 1 << 16, TKI_MOST_INFLATED = 1 << 30 };
enum { TKI_GZIP_WINDOW = 16 + MAX_WBITS }; /* The 16 asks zlib for a gzip header. */

static void *tki_zlib_alloc(void *env, uInt count, uInt size) { return tki_alloc((tki_env *)env, count, size, "zlib"); }
static void tki_zlib_free(void *env, void *memory) { tki_free((tki_env *)env, memory); }

static void tki_start_inflating(tki_env *env, tki_input *input) {
    input->compressed = (char *)tki_alloc_raw(env, TKI_COMPRESSED_PIECE, "zlib");
    z_stream *z = (z_stream *)tki_alloc(env, 1, sizeof *z, "zlib");
    if (!z) return;
    input->stream = z;
    z->zalloc = tki_zlib_alloc;
    z->zfree = tki_zlib_free;
    z->opaque = env;
    if (inflateInit2(z, TKI_GZIP_WINDOW) != Z_OK)
        tki_fail_as(env, TK_ERROR_NOT_BUILT, "%s: zlib does not start", input->file->path);
}

/* Gives zlib more of the file once it has used what it had. Returns whether it has any. */
static bool tki_feed_zlib(tki_env *env, tki_input *input) {
    z_stream *z = (z_stream *)input->stream;
    if (!z->avail_in) {
        z->next_in = (Bytef *)input->compressed;
        z->avail_in = (uInt)tki_take_bytes(env, input, input->compressed, TKI_COMPRESSED_PIECE);
    }
    return z->avail_in > 0;
}

/* Returns how many bytes it wrote. A file may be several members, and be padded with zeros. */
static int64_t tki_inflate_into(tki_env *env, tki_input *input, char *to, int64_t room) {
    z_stream *z = (z_stream *)input->stream;
    z->next_out = (Bytef *)to;
    z->avail_out = (uInt)tki_min(room, TKI_MOST_INFLATED);
    while (z->avail_out && !input->finished && !env->failed) {
        tki_feed_zlib(env, input);
        const int status = inflate(z, Z_NO_FLUSH);
        if (status == Z_STREAM_END) {
            while (tki_feed_zlib(env, input) && *z->next_in == 0) {
                z->next_in++;
                z->avail_in--;
            }
            input->finished = z->avail_in == 0;
            inflateReset(z);
        } else if (status != Z_OK) {
            tki_fail_as(env, TK_ERROR_CONTENT, "%s, offset %lld: the gzip data is damaged: %s", input->file->path,
                        (long long)(input->taken - z->avail_in), z->msg ? z->msg : "it ends early");
        }
    }
    return (char *)z->next_out - to;
}
#else
static void tki_start_inflating(tki_env *env, tki_input *input) {
    tki_fail_as(env, TK_ERROR_NOT_BUILT,
                "%s: is compressed with gzip, and zlib was left out: unpack it, or build with -DTRAINKIT_ZLIB and "
                "-lz, as make does once zlib's headers are installed",
                input->file->path);
}
#endif

static void tki_start_decoding(tki_env *env, tki_input *input, const tk_file_decoder *decoder) {
    input->decoder = decoder;
    input->stream = decoder->open(decoder->user, input->file->path);
    if (!input->stream) tki_fail_as(env, TK_ERROR_MEMORY, "out of memory: could not open %s", input->file->path);
}

/* Fills the room unless the file ends first, so that a guess at the format sees whole lines. */
static int64_t tki_decode_into(tki_env *env, tki_input *input, char *to, int64_t room) {
    int64_t size = 0;
    while (size < room && !input->finished) {
        const tk_file_chunk piece = input->decoder->read(input->stream, to + size, room - size);
        if (piece.error) {
            tki_fail_as(env, piece.code ? piece.code : TK_ERROR_CONTENT, "%s: %s", input->file->path, piece.error);
            return 0;
        }
        size += piece.bytes;
        input->finished = piece.bytes == 0;
        input->taken = (int64_t)(piece.share * (double)input->file->size);
    }
    return size;
}

/* Writes the text's next bytes, and returns how many. */
static int64_t tki_next_text(tki_env *env, tki_input *input, char *to, int64_t room) {
    if (input->decoder) return tki_decode_into(env, input, to, room);
#ifdef TRAINKIT_ZLIB
    if (input->stream) return tki_inflate_into(env, input, to, room);
#endif
    const int64_t size = tki_take_bytes(env, input, to, room);
    input->finished = input->taken == input->file->size;
    return size;
}

/* Doubles the window of a plain file through a mapping, so that a very long line takes no memory. The last byte is
 * read first, which gives the error if the file has shrunk. */
static bool tki_map_more(tki_env *env, tki_input *input, int64_t kept) {
    const int64_t start = input->taken - kept;
    const int64_t end = tki_min(input->taken + kept, input->file->size);
    char last;
    if (!tki_file_read(env, &input->visit, end - 1, &last, 1)) return false;
    if (!input->visit.bytes && !tki_file_add_mapping(env, &input->visit)) return false;
    input->at = input->visit.bytes + start;
    input->end = input->visit.bytes + end;
    input->taken = end;
    input->finished = end == input->file->size;
    return true;
}

bool tki_input_more(tki_env *env, tki_input *input) {
    if (input->finished || env->failed) return false;
    const int64_t kept = input->end - input->at;
    if (!input->stream && kept >= TKI_MOST_KEPT) return tki_map_more(env, input, kept);
    /* By the time of the first mapping, the buffer has grown to hold TKI_MOST_KEPT. */
    if (kept) memmove(input->buffer, input->at, (size_t)kept);
    int64_t piece = TKI_INPUT_PIECE;
    if (!input->stream) piece = tki_min(piece, input->file->size + 1); /* A small file gets a small buffer. */
    input->buffer =
        (char *)tki_grow(env, input->buffer, &input->capacity, tki_max(2 * kept, piece), 1, "a file's text");
    if (env->failed) return false;
    const int64_t added = tki_next_text(env, input, input->buffer + kept, input->capacity - kept);
    input->at = input->buffer;
    input->end = input->buffer + kept + added;
    return !env->failed;
}

bool tki_input_open(tki_env *env, tki_input *input, const tki_file *file, tki_packing packing) {
    memset(input, 0, sizeof *input);
    input->file = file;
    if (file->bytes && !tki_is_packed(packing)) {
        input->at = file->bytes;
        input->end = file->bytes + file->size;
        input->taken = file->size;
        input->finished = true;
    } else if (tki_file_visit(env, &input->visit, file, NULL)) {
        input->visit.size = file->size; /* so that a read can tell that the file has shrunk */
        if (packing.gzip) tki_start_inflating(env, input);
        if (packing.decoder) tki_start_decoding(env, input, packing.decoder);
        tki_input_more(env, input);
    }
    if (!env->failed) input->at += tki_bom_size(input->at, input->end - input->at);
    return !env->failed;
}

void tki_input_close(tki_env *env, tki_input *input) {
    if (input->decoder && input->stream) {
        input->decoder->close(input->stream);
        input->stream = NULL;
    }
#ifdef TRAINKIT_ZLIB
    if (input->stream) inflateEnd((z_stream *)input->stream);
#endif
    if (input->file) tki_file_leave(&input->visit, input->file);
    tki_free(env, input->stream);
    tki_free(env, input->compressed);
    tki_free(env, input->buffer);
    memset(input, 0, sizeof *input);
}
