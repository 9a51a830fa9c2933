/* A hash table that counts words. Running out of memory ends the program. */
#pragma once
#include "apps/cli/arena.h"

typedef struct counted_word {
    const char *bytes; /* NULL in an empty slot */
    int64_t count;
    uint32_t hash;
    int32_t size;
} counted_word;

/* It starts as all zero. It is probed linearly, its capacity is a power of two, and it is at most half full. */
typedef struct word_table {
    counted_word *slots;
    int64_t capacity;
    int64_t words;
    arena memory; /* holds the words' bytes */
} word_table;

/* One occurrence of a word, which is not empty. The bytes are not copied. */
counted_word one_word(const char *bytes, int32_t size);
/* Adds the word's count to the table's. A new word is copied. */
void add_word(word_table *table, counted_word word);
/* Frees the table's memory, which leaves it empty. */
void clear_word_table(word_table *table);
