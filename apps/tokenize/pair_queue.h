/* A priority queue of pairs of tokens, in the order in which BPE merges them. The most frequent pair is first. Among
 * equals it is the one with the lowest left token, and then with the lowest right token, as in `tokenizers`. */
#pragma once
#include <stdint.h>

typedef struct queued_pair {
    int64_t count;
    int32_t left, right;
    uint32_t number; /* the caller's name for the pair */
} queued_pair;

/* It starts as all zero, and the owner frees `entries`. */
typedef struct pair_queue {
    queued_pair *entries;
    int64_t size, capacity;
} pair_queue;

void push_pair(pair_queue *queue, queued_pair pair);
/* Removes and returns the first pair. The queue must not be empty. */
queued_pair pop_pair(pair_queue *queue);
