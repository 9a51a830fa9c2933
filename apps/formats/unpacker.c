/* The two compressions, each behind its optional library, and the decoder for zstd. */
#include "unpacker.h"

#include "apps/cli/flags.h"
#include "decoders.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#ifdef TRAINKIT_ZLIB
#include <zlib.h>
#endif
#ifdef TRAINKIT_ZSTD
#include <zstd.h>
#endif

enum { PIECE_BYTES = 1 << 16 };

struct unpacker {
    FILE *file;
    double size;
    compression packed_with;
    void *stream; /* the library's */
    char piece[PIECE_BYTES];
    size_t used, count; /* of the piece, which is what libzstd works on */
    bool in_frame;      /* libzstd has begun a frame, and has not finished it */
    char error[256];
    tk_error_kind code;
};

compression compression_of(const char *bytes, int64_t size) {
    if (size >= 2 && memcmp(bytes, "\x1F\x8B", 2) == 0) return GZIP;
    if (size < 4) return UNCOMPRESSED;
    const bool is_skippable_frame = (bytes[0] & 0xF0) == 0x50 && memcmp(bytes + 1, "\x2A\x4D\x18", 3) == 0;
    return is_skippable_frame || memcmp(bytes, "\x28\xB5\x2F\xFD", 4) == 0 ? ZSTD : UNCOMPRESSED;
}

static void refuse(unpacker *u, tk_error_kind code, const char *problem, const char *detail) {
    if (u->code) return;
    u->code = code;
    snprintf(u->error, sizeof u->error, "%s: %s", problem, detail);
}

static size_t read_file(unpacker *u, char *to, size_t room) {
    const size_t size = fread(to, 1, room, u->file);
    if (ferror(u->file)) refuse(u, TK_ERROR_FILE, "cannot read it", strerror(errno));
    return size;
}

#ifdef TRAINKIT_ZLIB
static void start_gzip(unpacker *u, const char *path) {
    u->stream = gzopen(path, "rb");
    if (!u->stream) refuse(u, TK_ERROR_FILE, "cannot open it", strerror(errno));
}

static tk_file_chunk next_of_gzip(unpacker *u, char *to, int64_t room) {
    const int size = gzread(u->stream, to, room < INT_MAX ? (unsigned)room : INT_MAX);
    int status;
    gzerror(u->stream, &status);
    if (status != Z_OK)
        refuse(u, TK_ERROR_CONTENT, "the gzip data is damaged",
               status == Z_BUF_ERROR ? "it ends early" : zError(status));
    return (tk_file_chunk){.bytes = size, .share = (double)gzoffset(u->stream) / u->size};
}
#else
static void start_gzip(unpacker *u, const char *path) {
    (void)path;
    refuse(u, TK_ERROR_NOT_BUILT, "is compressed with gzip, and zlib was left out",
           "unpack it, or install zlib's headers (zlib1g-dev on Debian) and build again");
}
#endif

#ifdef TRAINKIT_ZSTD
static void start_zstd(unpacker *u) {
    enum { LONGEST_WINDOW_BITS = 31 }; /* what `zstd --long=31` writes, as some large corpora are */
    u->stream = ZSTD_createDStream();
    if (!u->stream) refuse(u, TK_ERROR_MEMORY, "out of memory", "could not start libzstd");
    if (u->stream) ZSTD_DCtx_setParameter(u->stream, ZSTD_d_windowLogMax, LONGEST_WINDOW_BITS);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): libzstd writes to it */
static tk_file_chunk next_of_zstd(unpacker *u, char *to, int64_t room) {
    ZSTD_outBuffer out = {to, (size_t)room, 0};
    while (!out.pos && !u->code) {
        if (u->used == u->count) {
            u->count = read_file(u, u->piece, sizeof u->piece);
            u->used = 0;
        }
        if (!u->count && !u->in_frame) break;
        ZSTD_inBuffer in = {u->piece, u->count, u->used};
        const size_t status = ZSTD_decompressStream(u->stream, &out, &in);
        u->used = in.pos;
        u->in_frame = status != 0;
        if (ZSTD_isError(status)) refuse(u, TK_ERROR_CONTENT, "the zstd data is damaged", ZSTD_getErrorName(status));
        if (!u->count && !out.pos) refuse(u, TK_ERROR_CONTENT, "the zstd data is damaged", "it ends early");
    }
    return (tk_file_chunk){.bytes = (int64_t)out.pos, .share = (double)ftell(u->file) / u->size};
}
#else
static void start_zstd(unpacker *u) {
    refuse(u, TK_ERROR_NOT_BUILT, "is compressed with zstd, and libzstd was left out",
           "unpack it, or install libzstd's headers (libzstd-dev on Debian) and build again");
}
#endif

unpacker *open_unpacker(const char *path) {
    unpacker *u = calloc(1, sizeof *u);
    if (!u) return NULL;
    struct stat status;
    u->file = fopen(path, "rb");
    if (!u->file || stat(path, &status) != 0) {
        refuse(u, TK_ERROR_FILE, "cannot open it", strerror(errno));
        return u;
    }
    u->size = (double)status.st_size + 1; /* An empty file must not divide by 0. */
    char magic[4];
    u->packed_with = compression_of(magic, (int64_t)read_file(u, magic, sizeof magic));
    rewind(u->file);
    if (u->packed_with == GZIP) start_gzip(u, path);
    if (u->packed_with == ZSTD) start_zstd(u);
    return u;
}

static tk_file_chunk next_bytes(unpacker *u, char *to, int64_t room) {
#ifdef TRAINKIT_ZLIB
    if (u->packed_with == GZIP) return next_of_gzip(u, to, room);
#endif
#ifdef TRAINKIT_ZSTD
    if (u->packed_with == ZSTD) return next_of_zstd(u, to, room);
#endif
    const size_t size = read_file(u, to, (size_t)room);
    return (tk_file_chunk){.bytes = (int64_t)size, .share = (double)ftell(u->file) / u->size};
}

tk_file_chunk unpack_next(unpacker *u, char *to, int64_t room) {
    const tk_file_chunk piece = u->code ? (tk_file_chunk){0} : next_bytes(u, to, room);
    return u->code ? (tk_file_chunk){.error = u->error, .code = u->code} : piece;
}

void close_unpacker(unpacker *u) {
    if (!u) return;
#ifdef TRAINKIT_ZLIB
    if (u->packed_with == GZIP && u->stream) gzclose(u->stream);
#endif
#ifdef TRAINKIT_ZSTD
    if (u->packed_with == ZSTD) ZSTD_freeDStream(u->stream);
#endif
    if (u->file) fclose(u->file);
    free(u);
}

void peek_text(const char *path, char *to, int64_t room) {
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    unpacker *u = needed(open_unpacker(path));
    int64_t size = 0;
    while (size < room) {
        const int64_t added = unpack_next(u, to + size, room - size).bytes;
        if (!added) break;
        size += added;
    }
    close_unpacker(u);
    to[size] = '\0';
    const size_t mark = strlen(byte_order_mark);
    if (strncmp(to, byte_order_mark, mark) == 0) memmove(to, to + mark, (size_t)size + 1 - mark);
}

bool has_extension(const char *path, const char *extensions) {
    char ending[32];
    const size_t length = strlen(path);
    snprintf(ending, sizeof ending, "%s", length < sizeof ending ? path : path + length + 1 - sizeof ending);
    char *dot = strrchr(ending, '.');
    if (dot && place_of_word("gz|zst|zstd", dot + 1) >= 0) {
        *dot = '\0';
        dot = strrchr(ending, '.');
    }
    return dot && place_of_word(extensions, dot + 1) >= 0;
}

/* ---- The decoder ---- */

static bool is_zstd(void *user, const char *path, const char *bytes, int64_t size) {
    (void)user;
    (void)path;
    return compression_of(bytes, size) == ZSTD;
}

static void *open_zstd(void *user, const char *path) {
    (void)user;
    return open_unpacker(path);
}

static tk_file_chunk read_zstd(void *file, char *to, int64_t room) { return unpack_next(file, to, room); }

static void close_zstd(void *file) { close_unpacker(file); }

tk_file_decoder zstd_decoder(void) {
    return (tk_file_decoder){
        .name = "zstd", .takes = is_zstd, .open = open_zstd, .read = read_zstd, .close = close_zstd};
}
