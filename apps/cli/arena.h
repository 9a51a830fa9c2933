/* Memory that is taken piece by piece and freed all at once, and texts that grow in it. As elsewhere in the programs,
 * running out of memory ends the process with a message. */
#pragma once
#include "trainkit.h"

#include <stdarg.h>

/* It starts as all zero. */
typedef struct arena {
    struct arena_block *newest;
    int64_t bytes; /* that have been taken since it was last cleared */
} arena;

/* Zeroed memory, aligned for any type. */
void *arena_take(arena *memory, int64_t bytes);
/* Frees all that was taken. The arena can be used again. */
void arena_clear(arena *memory);
/* A copy of the bytes, followed by a NUL. */
tk_bytes arena_copy(arena *memory, const char *bytes, int64_t count);
/* A text as printf would write it. */
char *arena_format(arena *memory, const char *format, ...) __attribute__((format(printf, 2, 3)));
char *arena_vformat(arena *memory, const char *format, va_list arguments) __attribute__((format(printf, 2, 0)));
/* An array that has room for `needed` items, and starts with the `*capacity` items of the old one. */
void *arena_grow(arena *memory, void *items, int64_t *capacity, int64_t needed, int64_t item_size);

/* A text that grows. It starts as {.memory = ...}. */
typedef struct text_builder {
    arena *memory;
    char *bytes;
    int64_t count, capacity;
} text_builder;

void add_bytes(text_builder *text, const char *bytes, int64_t count);
void add_text(text_builder *text, const char *string);
/* Adds a Unicode code point as UTF-8. */
void add_character(text_builder *text, int32_t code);
/* The text so far. It is followed by a NUL, and its pointer is never NULL. */
tk_bytes built_text(const text_builder *text);

/* A whole file, followed by a NUL. If it cannot be read, the pointer is NULL and errno says why. */
tk_bytes read_whole_file(arena *memory, const char *path);
