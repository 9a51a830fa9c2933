/* The two containers that tokenizers are made of: a hash map whose keys and values are pairs of integers, and growing
 * buffers that also work on a worker thread, which may not allocate. */
#pragma once
#include "base/env.h"

typedef struct tki_pair {
    uint64_t key; /* 0 in an empty slot */
    int32_t first, second;
} tki_pair;

/* Maps two integers that are not negative to two others. It starts as all zero. The table is probed linearly, its
 * capacity is a power of two, and it is at most half full. */
typedef struct tki_pairs {
    tki_pair *slots;
    int64_t count, capacity;
} tki_pairs;

/* Never 0, which marks an empty slot. */
static inline uint64_t tki_pair_key(int32_t a, int32_t b) { return ((uint64_t)a + 1) << 32 | (uint32_t)b; }

/* The slot that holds the key, or else the empty one where it belongs. */
static inline tki_pair *tki_pairs_slot(const tki_pairs *map, uint64_t key) {
    const uint64_t mask = (uint64_t)map->capacity - 1;
    const uint64_t hash = (key ^ (key >> 29)) * 0x9E3779B97F4A7C15ULL; /* 2^64 / the golden ratio */
    uint64_t at = (hash >> 32) & mask;
    while (map->slots[at].key && map->slots[at].key != key) at = (at + 1) & mask;
    return &map->slots[at];
}

/* The entry, or NULL. */
static inline const tki_pair *tki_pairs_find(const tki_pairs *map, int32_t a, int32_t b) {
    const tki_pair *slot = map->slots ? tki_pairs_slot(map, tki_pair_key(a, b)) : NULL;
    return slot && slot->key ? slot : NULL;
}

/* Adds the entry, or replaces it. */
TKI_API void tki_pairs_set(tki_env *env, tki_pairs *map, int32_t a, int32_t b, int32_t first, int32_t second);

typedef struct tki_buffer {
    char *bytes;
    int64_t size, capacity;
} tki_buffer;

/* One thread's memory for encoding. Only the caller's thread may allocate, so a worker has no `env`. If a worker's
 * buffer is too small, it sets `out_of_room` and the caller does that piece of work again. */
typedef struct tki_scratch {
    tki_env *env;
    bool out_of_room;
    tki_buffer ids;        /* the result, as int32_t */
    tki_buffer normalized; /* the text after the normalizer */
    tki_buffer marked[2];  /* the same with the spaces that the pre-tokenizer adds or replaces */
    tki_buffer ranges[2];  /* the words, before and after a step of the pre-tokenizer */
    tki_buffer states;     /* temporary: a pattern's state at each byte */
    tki_buffer symbols;    /* temporary: a word before its merges, or the characters that NFC works on */
    tki_buffer window;     /* temporary: the part of a word that is being merged */
    struct tki_cached_word *word_cache;
    /* If this is set, it is given each word, and BPE does not run. */
    void (*take_word)(void *user, const char *bytes, int64_t count);
    void *user;
} tki_scratch;

/* Makes room for `bytes` more, and returns where they go. The buffer's size stays as it is. Returns NULL once the
 * scratch is out of room. */
TKI_API void *tki_buffer_room(tki_scratch *scratch, tki_buffer *buffer, int64_t bytes);
/* Appends the bytes, unless the scratch is out of room. */
TKI_API void tki_buffer_add(tki_scratch *scratch, tki_buffer *buffer, const void *from, int64_t bytes);
TKI_API void tki_scratch_close(tki_env *env, tki_scratch *scratch);
