/* Learns the merges of byte-pair encoding (BPE) from counted words.
 *
 * Each word starts as the tokens of its bytes. The pair of neighbours that is most frequent in the text becomes a new
 * token, wherever it stands, and that is repeated. Tokens are numbered from 0 here: first the bytes, as in alphabet.h,
 * and then one for each merge. */
#pragma once
#include "counter.h"

typedef struct merge {
    int32_t left, right;
} merge;

typedef struct learned_merges {
    merge *merges; /* in the order of their ranks; the caller frees them */
    int64_t count;
    int64_t distinct_words;
    int64_t text_bytes, text_tokens; /* the size of the text's words before the merges, and after them */
} learned_merges;

/* Learns `wanted` merges, or fewer if each word is one token by then. It clears the tables of words. The result does
 * not depend on the order of the words in them. */
learned_merges learn_merges(word_counts *words, int64_t wanted);
