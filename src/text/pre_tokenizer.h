/* The pre-tokenizer, which splits a text into the words that BPE works on. It is a list of steps, and each step turns a
 * list of words into another. All of `tokenizers`' pre-tokenizers that we implement are made of two kinds of step:
 * one splits each word by a pattern, and the other marks its spaces. */
#pragma once
#include "text/pattern.h"

enum { TKI_MOST_PRE_STEPS = 16 };

/* A piece of a text. What comes before it decides whether it gets a space in front. */
typedef enum tki_text_place { TKI_AT_START, TKI_AFTER_CUT, TKI_AFTER_TOKEN } tki_text_place;
typedef struct tki_text_piece {
    const char *at, *end;
    tki_text_place place;
} tki_text_piece;

/* Which words get a space in front, if they have none. Fingerprints hold these values. */
typedef enum tki_prefix { TKI_PREFIX_NEVER, TKI_PREFIX_FIRST, TKI_PREFIX_ALWAYS } tki_prefix;

/* What a split does with its delimiters. Fingerprints hold these values too. */
typedef enum tki_behavior {
    TKI_SPLIT_ISOLATED,
    TKI_SPLIT_REMOVED,
    TKI_SPLIT_MERGED_WITH_PREVIOUS,
    TKI_SPLIT_MERGED_WITH_NEXT,
    TKI_SPLIT_CONTIGUOUS
} tki_behavior;

typedef struct tki_pre_step {
    bool splits; /* otherwise it marks spaces */

    tki_pattern pattern;
    uint64_t source_hash; /* of what the pattern was made from */
    tki_behavior behavior;
    bool invert;      /* the delimiters are what lies between the matches, and not the matches */
    bool reads_bytes; /* it follows ByteLevel, so it sees each byte as the character that spells it */

    int32_t mark; /* the character that it puts for each space, which may be the space */
    tki_prefix prefix;
} tki_pre_step;

typedef struct tki_pre_tokenizer {
    tki_pre_step steps[TKI_MOST_PRE_STEPS];
    int count;
} tki_pre_tokenizer;

/* Each word is a range of `text`, and none is empty. */
typedef struct tki_words {
    const char *text;
    const tki_match *ranges;
    int64_t count;
} tki_words;

/* Splits a piece that is not empty. The result lies in the scratch, and has no words if that is out of room. */
TKI_API tki_words tki_pre_tokenize(const tki_pre_tokenizer *pre_tokenizer, tki_scratch *scratch, tki_text_piece piece);

/* Two characters that stand next to each other. */
typedef struct tki_neighbours {
    int32_t left, right;
} tki_neighbours;

/* What it does to the words of a text if the text is cut in two. */
typedef enum tki_cut_effect {
    TKI_CUT_CHANGES_WORDS, /* anything may happen */
    TKI_CUT_DIVIDES_WORD,  /* a word may fall into two there, and all others stay */
    TKI_CUT_KEEPS_WORDS
} tki_cut_effect;

/* The effect of a cut between these characters, in any text. The left one must not be a space. For
 * TKI_CUT_DIVIDES_WORD, it changes the characters to what the steps make of them. */
TKI_API tki_cut_effect tki_effect_of_cut(const tki_pre_tokenizer *pre_tokenizer, tki_neighbours *neighbours);
/* The bytes that meet between two characters. */
TKI_API tki_neighbours tki_neighbouring_bytes(tki_neighbours characters);

/* Whether some step can put a space in front of a word. */
TKI_API bool tki_adds_prefix(const tki_pre_tokenizer *pre_tokenizer);
/* Appends a text to a buffer, with the character `mark` for each space. */
TKI_API void tki_append_marked(tki_scratch *scratch, tki_buffer *buffer, const char *at, const char *end, int32_t mark);
TKI_API void tki_pre_tokenizer_close(tki_env *env, tki_pre_tokenizer *pre_tokenizer);
