/* The tokenizers' hash map and buffers, which scratch.h describes. */
#include "text/scratch.h"

#include <string.h>

enum { TKI_LEAST_PAIR_SLOTS = 256 };

static bool tki_pairs_grow(tki_env *env, tki_pairs *map) {
    tki_pairs larger = *map;
    larger.capacity = tki_max(4 * map->capacity, TKI_LEAST_PAIR_SLOTS);
    larger.slots = (tki_pair *)tki_alloc(env, larger.capacity, sizeof(tki_pair), "a tokenizer's table");
    if (!larger.slots) return false;
    for (int64_t i = 0; i < map->capacity; i++)
        if (map->slots[i].key) *tki_pairs_slot(&larger, map->slots[i].key) = map->slots[i];
    tki_free(env, map->slots);
    *map = larger;
    return true;
}

void tki_pairs_set(tki_env *env, tki_pairs *map, int32_t a, int32_t b, int32_t first, int32_t second) {
    if (2 * map->count >= map->capacity) {
        if (!tki_pairs_grow(env, map)) return;
    }
    const tki_pair entry = {tki_pair_key(a, b), first, second};
    tki_pair *slot = tki_pairs_slot(map, entry.key);
    if (!slot->key) map->count++;
    *slot = entry;
}

static void tki_buffer_grow(tki_env *env, tki_buffer *buffer, int64_t needed) {
    const int64_t capacity = tki_max(needed, 2 * buffer->capacity);
    char *moved = (char *)tki_alloc_raw(env, capacity, "a tokenizer's buffer");
    if (!moved) return;
    if (buffer->size) memcpy(moved, buffer->bytes, (size_t)buffer->size);
    tki_free(env, buffer->bytes);
    buffer->bytes = moved;
    buffer->capacity = capacity;
}

void *tki_buffer_room(tki_scratch *scratch, tki_buffer *buffer, int64_t bytes) {
    const int64_t needed = tki_size_add(buffer->size, tki_max(bytes, 1));
    if (needed > buffer->capacity) {
        if (scratch->env) tki_buffer_grow(scratch->env, buffer, needed);
        if (needed > buffer->capacity) scratch->out_of_room = true;
    }
    return scratch->out_of_room ? NULL : buffer->bytes + buffer->size;
}

void tki_buffer_add(tki_scratch *scratch, tki_buffer *buffer, const void *from, int64_t bytes) {
    if (!bytes) return;
    void *to = tki_buffer_room(scratch, buffer, bytes);
    if (!to) return;
    memcpy(to, from, (size_t)bytes);
    buffer->size += bytes;
}

void tki_scratch_close(tki_env *env, tki_scratch *scratch) {
    tki_free(env, scratch->ids.bytes);
    tki_free(env, scratch->normalized.bytes);
    for (int i = 0; i < 2; i++) {
        tki_free(env, scratch->marked[i].bytes);
        tki_free(env, scratch->ranges[i].bytes);
    }
    tki_free(env, scratch->states.bytes);
    tki_free(env, scratch->symbols.bytes);
    tki_free(env, scratch->window.bytes);
    tki_free(env, scratch->word_cache);
}
