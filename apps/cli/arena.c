/* An arena is a list of blocks, of which only the newest is being filled. */
#include "arena.h"

#include "flags.h"

#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { USUAL_BLOCK_BYTES = 1 << 14, ALIGNMENT = _Alignof(max_align_t) };

typedef struct arena_block {
    struct arena_block *older;
    int64_t used, size;
    max_align_t room[];
} arena_block;

void *arena_take(arena *memory, int64_t bytes) {
    bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    arena_block *block = memory->newest;
    if (!block || block->size - block->used < bytes) {
        const int64_t size = bytes > USUAL_BLOCK_BYTES ? bytes : USUAL_BLOCK_BYTES;
        block = needed(calloc(1, sizeof *block + (size_t)size));
        block->older = memory->newest;
        block->size = size;
        memory->newest = block;
    }
    void *taken = (char *)block->room + block->used;
    block->used += bytes;
    memory->bytes += bytes;
    return taken;
}

void arena_clear(arena *memory) {
    while (memory->newest) {
        arena_block *older = memory->newest->older;
        free(memory->newest);
        memory->newest = older;
    }
    memory->bytes = 0;
}

tk_bytes arena_copy(arena *memory, const char *bytes, int64_t count) {
    char *copy = arena_take(memory, count + 1);
    if (count) memcpy(copy, bytes, (size_t)count);
    return (tk_bytes){copy, count};
}

char *arena_vformat(arena *memory, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    const int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    char *text = arena_take(memory, (int64_t)length + 1);
    vsnprintf(text, (size_t)length + 1, format, arguments);
    return text;
}

char *arena_format(arena *memory, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = arena_vformat(memory, format, arguments);
    va_end(arguments);
    return text;
}

void *arena_grow(arena *memory, void *items, int64_t *capacity, int64_t needed, int64_t item_size) {
    if (items && needed <= *capacity) return items;
    const int64_t larger = needed > 2 * *capacity ? needed : 2 * *capacity;
    void *grown = arena_take(memory, larger * item_size);
    if (items) memcpy(grown, items, (size_t)(*capacity * item_size));
    *capacity = larger;
    return grown;
}

void add_bytes(text_builder *text, const char *bytes, int64_t count) {
    text->bytes = arena_grow(text->memory, text->bytes, &text->capacity, text->count + count + 1, 1);
    if (count) memcpy(text->bytes + text->count, bytes, (size_t)count);
    text->count += count;
    text->bytes[text->count] = '\0';
}

void add_text(text_builder *text, const char *string) { add_bytes(text, string, (int64_t)strlen(string)); }

void add_character(text_builder *text, int32_t code) {
    static const unsigned char lead_bits[] = {[1] = 0x00, [2] = 0xC0, [3] = 0xE0, [4] = 0xF0};
    int size = 1;
    if (code >= 0x80) size = 2;
    if (code >= 0x800) size = 3;
    if (code >= 0x10000) size = 4;
    char bytes[4];
    for (int i = size - 1; i > 0; i--) {
        bytes[i] = (char)(0x80 | (code & 0x3F));
        code >>= 6;
    }
    bytes[0] = (char)(lead_bits[size] | code);
    add_bytes(text, bytes, size);
}

tk_bytes built_text(const text_builder *text) { return (tk_bytes){text->bytes ? text->bytes : "", text->count}; }

tk_bytes read_whole_file(arena *memory, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return (tk_bytes){0};
    text_builder text = {.memory = memory};
    char piece[1 << 14];
    for (size_t size; (size = fread(piece, 1, sizeof piece, file)) > 0;) add_bytes(&text, piece, (int64_t)size);
    const int problem = ferror(file) ? errno : 0;
    fclose(file);
    errno = problem;
    return problem ? (tk_bytes){0} : built_text(&text);
}
