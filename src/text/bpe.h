/* Byte-pair encoding (BPE): a vocabulary, its merges, and the ids of one word.
 *
 * A word starts as a list of symbols, which are the tokens of its bytes or characters. The two neighbours whose merge
 * has the lowest rank are then joined, the leftmost first, until no merge applies. A byte-level vocabulary, as GPT-2's,
 * spells each byte as a visible character. Any other is made of characters. With byte fallback, as in Llama 2's, tokens
 * such as <0x0A> stand for the bytes of a character that it lacks. */
#pragma once
#include "base/names.h"
#include "text/unicode.h"

/* Each thread has a direct-mapped cache of the ids of recent short words. */
enum { TKI_CACHED_WORDS = 1 << 14, TKI_CACHED_IDS = 6 };
typedef struct tki_cached_word {
    uint64_t key[3];             /* up to 23 bytes of the word, and its size in the last byte */
    int32_t ids[TKI_CACHED_IDS]; /* padded with -1 */
} tki_cached_word;

/* A token's name is a C string, so a NUL in it is written as these two bytes, which UTF-8 never has. */
#define TKI_NUL_IN_NAME "\xC0\x80"

typedef struct tki_bpe {
    tki_names names;     /* the tokens as their file spells them: the model's, then the added ones */
    int64_t model_names; /* how many of those are the model's */
    int32_t *ids;        /* for each name, its id */
    int32_t *numbers;    /* for each id, its place in `names` + 1; 0 if no token has that id */
    int64_t ids_capacity, numbers_capacity;
    int64_t vocab;                  /* the highest id + 1 */
    tki_pairs merges;               /* two ids to the rank of their merge and the id that it makes */
    tki_pairs char_ids;             /* (character, 0) to its token; empty in a byte-level vocabulary */
    tki_pairs seams;                /* the two characters, as names spell them, that meet in the middle of some merge */
    int32_t byte_ids[256];          /* -1 for a byte that has no token */
    bool lacks_bytes;               /* whether there is such a byte */
    bool merges_bytes;              /* whether a merge takes a token of byte fallback */
    int32_t unknown;                /* the id that stands for what has no token; with -1 that is dropped */
    bool fuse_unknown;              /* a run of such bytes or characters gives that id once */
    bool ignore_merges;             /* a word that is in the vocabulary is one token, whatever the merges would give */
    bool byte_level, byte_fallback; /* at most one is set */
} tki_bpe;

/* The id of the token that is spelled so, or -1. */
TKI_API int32_t tki_bpe_find(const tki_bpe *bpe, const char *name);
/* The character that spells a byte in a byte-level vocabulary. */
TKI_API int32_t tki_byte_spelling(int byte);
/* The inverse: the byte that a character spells, or -1. */
TKI_API int tki_spelled_byte(int32_t code);
/* The byte of a token such as <0x0A>, or -1. */
TKI_API int tki_fallback_byte(const char *name);

/* tki_char_at and tki_char_before for a token's name. */
TKI_API tki_char tki_name_char_at(const char *at, const char *end);
TKI_API tki_char tki_name_char_before(const char *start, const char *at);

/* Whether any word has the same ids if it is divided between these two: bytes if the vocabulary is byte-level, and
 * characters if not. */
TKI_API bool tki_bpe_can_divide(const tki_bpe *bpe, int32_t left, int32_t right);
/* Appends the word's ids to scratch->ids. The word lies in a text that may be read up to `text_end`. */
TKI_API void tki_bpe_encode(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size,
                            const char *text_end);
TKI_API void tki_bpe_close(tki_env *env, tki_bpe *bpe);
