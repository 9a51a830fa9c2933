#include "base/utf8.h"

#include <string.h>

int tki_utf8_size(const char *at, const char *end) {
    const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    uint32_t code = (unsigned char)*at;
    if (code < 0x80) return 1;
    int size = code >= 0xF0 ? 4 : code >= 0xE0 ? 3 : 2;
    if (code < 0xC0 || code > 0xF4 || end - at < size) return 0;
    code &= 0x7FU >> size;
    for (int i = 1; i < size; i++) {
        if ((at[i] & 0xC0) != 0x80) return 0;
        code = code << 6 | (uint32_t)(at[i] & 0x3F);
    }
    return code >= least[size] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF) ? size : 0;
}

void tki_make_printable(char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        const int size = tki_utf8_size(text, end), lead = *text & 0xFF;
        const bool printable = size && lead >= ' ' && lead != 0x7F && (lead != 0xC2 || (text[1] & 0xFF) >= 0xA0);
        if (!printable) *text = '?';
        text += printable ? size : 1;
    }
}
