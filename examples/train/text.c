#define _POSIX_C_SOURCE 200809L
#include "text.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool has_tokenizer(const char *folder) {
    static const char *const files[] = {"tokenizer.json", "vocab.json", "tokenizer.model"};
    for (size_t i = 0; folder && i < sizeof files / sizeof *files; i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%s", folder, files[i]);
        if (access(path, F_OK) == 0) return true;
    }
    return false;
}

/* The length of the well-formed UTF-8 sequence for a printable character above ASCII at `bytes`, or 0. */
static int64_t utf8_length(const unsigned char *bytes, int64_t count) {
    const int32_t lead = bytes[0];
    const int64_t length = lead < 0xC2 || lead > 0xF4 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if (!length || length > count) return 0;
    int32_t code = lead & 0x7F >> length;
    for (int64_t i = 1; i < length; i++) {
        if (bytes[i] >> 6 != 2) return 0;
        code = code << 6 | (bytes[i] & 0x3F);
    }
    const int32_t least = length == 2 ? 0xA0 : length == 3 ? 0x800 : 0x10000;
    return code >= least && code <= 0x10FFFF && code >> 11 != 0x1B ? length : 0;
}

void print_safely(tk_bytes text) {
    const unsigned char *bytes = (const unsigned char *)text.bytes;
    const int64_t count = text.count;
    for (int64_t i = 0; i < count;) {
        const int byte = bytes[i];
        const bool plain = byte == '\n' || byte == '\t' || (byte >= ' ' && byte < 0x7F);
        const int64_t end = i + (plain ? 1 : utf8_length(bytes + i, count - i));
        if (end == i && bytes[i++] != '\r') putchar('?');
        while (i < end) putchar(bytes[i++]);
    }
}

const char *setting_named(const tk_setting *settings, const char *name) {
    for (; settings && settings->name; settings++)
        if (strcmp(settings->name, name) == 0) return settings->value;
    return NULL;
}
