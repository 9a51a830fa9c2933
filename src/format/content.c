#include "format/content.h"

#include <string.h>

bool tki_begins_with(const char *bytes, int64_t size, const char *magic) {
    return size >= (int64_t)strlen(magic) && memcmp(bytes, magic, strlen(magic)) == 0;
}

int64_t tki_bom_size(const char *bytes, int64_t size) { return tki_begins_with(bytes, size, "\xEF\xBB\xBF") ? 3 : 0; }

/* With no byte order mark, UTF-16 shows as ASCII characters that each have a zero byte on the same side. */
static bool tki_is_bare_utf16(const char *bytes, int64_t size) {
    if (size < 4) return false;
    int zero = bytes[0] != 0;
    for (int64_t i = 0; i + 1 < tki_min(size, 32); i += 2) {
        unsigned char c = (unsigned char)bytes[i + 1 - zero];
        if (bytes[i + zero] || c > '~' || (c < ' ' && c != '\t' && c != '\n' && c != '\r')) return false;
    }
    return true;
}

const char *tki_foreign_content(const char *bytes, int64_t size) {
    const char *const utf16 = "UTF-16 text; save it as UTF-8";
    const char *const arrow = "an Arrow file; the trainer reads the folders that save_to_disk writes";
    const char *const known[][2] = {
        {"version https://git-lfs", "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"},
        {"\xFF\xFE", utf16},
        {"\xFE\xFF", utf16},
        {"\x1F\x8B", "compressed with gzip; unpack it first"},
        {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it first"},
        {"\xFD\x37\x7A\x58\x5A", "compressed with xz; unpack it first"},
        {"PK\x03\x04", "a zip archive or a PyTorch checkpoint; unpack or convert it first"},
        {"\xFF\xFF\xFF\xFF", arrow},
        {"ARROW1", arrow},
        {"PAR1\x15", "a Parquet file; convert it to JSONL"},
    };
    for (int i = 0; i < TKI_COUNT(known); i++)
        if (tki_begins_with(bytes, size, known[i][0])) return known[i][1];
    return tki_is_bare_utf16(bytes, size) ? utf16 : NULL;
}
