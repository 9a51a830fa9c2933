/* Splits texts into words and counts those, on several threads. The counts do not depend on the number of threads. */
#pragma once
#include "word_table.h"

/* A longer word is counted as pieces of this many bytes, so no token is longer. */
enum { LONGEST_WORD = 4096 };

/* Each distinct word is in one of the tables, in no particular order. */
enum { WORD_TABLES = 64 };
typedef struct word_counts {
    word_table tables[WORD_TABLES];
} word_counts;

typedef struct counter counter;

/* The words are those of the tokenizer at that path. `threads` includes the caller's. */
counter *start_counting(const char *tokenizer_path, int threads);
/* Copies a text, which will be split by itself. It is a tk_text_fn, whose `user` is the counter. */
void count_text(void *user, const char *bytes, int64_t size);
/* Waits until all texts are counted, and frees the counter. The caller clears the tables. */
word_counts finish_counting(counter *c);
