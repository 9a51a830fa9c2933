/* The table of word_table.h. A word's first slot is given by the low bits of its hash. */
#include "word_table.h"

#include "apps/cli/flags.h"

#include <stdlib.h>
#include <string.h>

enum { LEAST_CAPACITY = 256 };

/* A product's high bits depend on all the bits of its factors, so those are the hash. */
counted_word one_word(const char *bytes, int32_t size) {
    const uint64_t golden_ratio = 0x9E3779B97F4A7C15ULL; /* its fraction, times 2^64 */
    uint64_t hash = (uint64_t)size;
    for (int32_t i = 0; i < size; i++) {
        hash = (hash << 8 | hash >> 56) ^ (unsigned char)bytes[i];
        hash *= golden_ratio;
    }
    return (counted_word){.bytes = bytes, .count = 1, .hash = (uint32_t)(hash >> 32), .size = size};
}

static bool is_same_word(const counted_word *a, const counted_word *b) {
    return a->hash == b->hash && a->size == b->size && memcmp(a->bytes, b->bytes, (size_t)a->size) == 0;
}

/* The slot that holds the word, or else the empty one where it belongs. */
static counted_word *find_slot(const word_table *table, const counted_word *word) {
    const int64_t mask = table->capacity - 1;
    int64_t at = word->hash & mask;
    while (table->slots[at].bytes && !is_same_word(&table->slots[at], word)) at = (at + 1) & mask;
    return &table->slots[at];
}

static void grow(word_table *table) {
    counted_word *const old_slots = table->slots;
    const int64_t old_capacity = table->capacity;
    table->capacity = old_capacity ? 2 * old_capacity : LEAST_CAPACITY;
    table->slots = needed(calloc((size_t)table->capacity, sizeof *table->slots));
    for (int64_t i = 0; i < old_capacity; i++)
        if (old_slots[i].bytes) *find_slot(table, &old_slots[i]) = old_slots[i];
    free(old_slots);
}

void add_word(word_table *table, counted_word word) {
    if (2 * table->words >= table->capacity) grow(table);
    counted_word *slot = find_slot(table, &word);
    if (slot->bytes) {
        slot->count += word.count;
        return;
    }
    *slot = word;
    slot->bytes = arena_copy(&table->memory, word.bytes, word.size).bytes;
    table->words++;
}

void clear_word_table(word_table *table) {
    free(table->slots);
    arena_clear(&table->memory);
    *table = (word_table){0};
}
