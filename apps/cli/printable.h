/* What may be shown on a terminal. Files and their names can hold its commands. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The size of the character at `text`, which has `count` bytes; 0 for a control character, and for what is not UTF-8.
 */
static inline int64_t printable_size(const char *text, int64_t count) {
    const int32_t lead = *text & 0xFF;
    if (lead < 0x7F) return lead >= ' ' ? 1 : 0;
    if (lead < 0xC2 || lead > 0xF4) return 0;
    int64_t size = 2;
    if (lead >= 0xE0) size = 3;
    if (lead >= 0xF0) size = 4;
    if (size > count) return 0;
    int32_t code = lead & (0x7F >> size);
    for (int64_t i = 1; i < size; i++) {
        if ((text[i] & 0xC0) != 0x80) return 0;
        code = code << 6 | (text[i] & 0x3F);
    }
    /* Below these are longer spellings than need be and, for two bytes, the C1 control characters. */
    const int32_t least_code[] = {[2] = 0xA0, [3] = 0x800, [4] = 0x10000};
    const int is_surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code >= least_code[size] && code <= 0x10FFFF && !is_surrogate ? size : 0;
}

/* Whether the text is UTF-8, with or without control characters. */
static inline bool is_utf8(const char *text, int64_t count) {
    for (int64_t i = 0; i < count;) {
        const unsigned char lead = (unsigned char)text[i];
        const bool is_c1_control = lead == 0xC2 && i + 1 < count && (text[i + 1] & 0xE0) == 0x80;
        int64_t size = lead < 0x80 ? 1 : printable_size(text + i, count - i);
        if (is_c1_control) size = 2;
        if (!size) return false;
        i += size;
    }
    return true;
}

/* Puts a ? for each byte that is not part of such a character, and returns the line. */
static inline char *make_printable(char *line) {
    for (char *at = line, *end = line + strlen(line); at < end;) {
        const int64_t size = printable_size(at, end - at);
        if (!size) *at = '?';
        at += size ? size : 1;
    }
    return line;
}
