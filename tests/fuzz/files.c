/* Inputs as files, and what stands in for mappings and checksums. */
#define _POSIX_C_SOURCE 200809L
#include "base/file.h"
#include "base/names.h"
#include "data/corpus.h"
#include "format/content.h"
#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

enum { MOST_FILES = 8, LONGEST_NAME = 63 };

typedef struct file_name {
    char text[LONGEST_NAME + 1];
} file_name;

/* The name that the line announces, or an empty one. */
static file_name name_on(const char *line, const char *end) {
    file_name name = {""};
    const int64_t size = end - line - 8;
    if (size < 1 || size > LONGEST_NAME || memcmp(line, "==> ", 4) != 0 || memcmp(end - 4, " <==", 4) != 0) return name;
    memcpy(name.text, line + 4, (size_t)size);
    if (*name.text == '.' || strchr(name.text, '/')) *name.text = '\0';
    return name;
}

static void write_file(const char *name, const char *bytes, int64_t size) {
    const bool packs = tki_matches("*.gz", name) && !tki_begins_with(bytes, size, "\x1F\x8B");
    gzFile file = gzopen(name, packs ? "wb1" : "wbT");
    REQUIRE(file && gzwrite(file, bytes, (unsigned)size) == size && gzclose(file) == Z_OK);
}

void unpack(tk_bytes input) {
    static file_name names[MOST_FILES];
    static int count;
    while (count) unlink(names[--count].text);
    const char *const end = input.bytes + input.count, *content = input.bytes;
    for (const char *line = input.bytes, *stop; line < end; line = stop + 1) {
        stop = tki_line_end(line, end);
        const file_name next = name_on(line, stop);
        if (stop == end) break;
        if (!*next.text || count == MOST_FILES) continue;
        if (count) write_file(names[count - 1].text, content, tki_max(line - content - 1, 0));
        names[count++] = next, content = stop + 1;
    }
    if (count) write_file(names[count - 1].text, content, end - content);
}

/* The readers are compiled with these for mmap and munmap, so that a read past a file's last byte is seen. */
void *fuzz_mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
    (void)address, (void)protection, (void)flags;
    void *bytes = malloc(size);
    REQUIRE(bytes && pread(descriptor, bytes, size, offset) == (ssize_t)size);
    return bytes;
}

int fuzz_munmap(void *bytes, size_t size) {
    (void)size;
    free(bytes);
    return 0;
}

/* These replace src/base/checksum.c: every checksum is zero, so that a changed checkpoint is still read. */
void tki_checksum_add(tki_checksum *sum, const void *from, int64_t bytes) {
    (void)from;
    sum->size += bytes;
}

tki_digest tki_checksum_digest(const tki_checksum *sum) {
    (void)sum;
    return (tki_digest){"0000000000000000"};
}
