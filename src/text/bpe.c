/* The merges of one word. bpe.h explains the model. */
#include "text/bpe.h"

#include <stdlib.h>
#include <string.h>

enum { TKI_BPE_STRIDE = 256 }; /* new symbols of a long word that are merged at a time */

int32_t tki_bpe_find(const tki_bpe *bpe, const char *name) {
    const int64_t number = tki_names_find(&bpe->names, name);
    return number < 0 ? -1 : bpe->ids[number];
}

/* Visible Latin-1 bytes spell themselves. The other 68 are spelled by the characters from U+0100 on, in three runs. */
enum {
    TKI_SPELLING_OF_NUL = 0x100,        /* the bytes 0x00 to 0x20 */
    TKI_SPELLING_OF_DELETE = 0x121,     /* 0x7F to 0xA0 */
    TKI_SPELLING_OF_SOFT_HYPHEN = 0x143 /* 0xAD */
};

int32_t tki_byte_spelling(int byte) {
    if (byte <= ' ') return TKI_SPELLING_OF_NUL + byte;
    if (byte >= 0x7F && byte <= 0xA0) return TKI_SPELLING_OF_DELETE + (byte - 0x7F);
    return byte == 0xAD ? TKI_SPELLING_OF_SOFT_HYPHEN : byte;
}

int tki_spelled_byte(int32_t code) {
    if (code < TKI_SPELLING_OF_NUL) return tki_byte_spelling(code) == code ? code : -1;
    if (code < TKI_SPELLING_OF_DELETE) return code - TKI_SPELLING_OF_NUL;
    if (code < TKI_SPELLING_OF_SOFT_HYPHEN) return 0x7F + (code - TKI_SPELLING_OF_DELETE);
    return code == TKI_SPELLING_OF_SOFT_HYPHEN ? 0xAD : -1;
}

int tki_fallback_byte(const char *name) {
    if (strncmp(name, "<0x", 3) != 0) return -1;
    const char *digits = name + 3;
    if (strspn(digits, "0123456789ABCDEF") != 2 || strcmp(digits + 2, ">") != 0) return -1;
    return (int)strtol(digits, NULL, 16);
}

/* tki_bpe_find without the added tokens, which are matched before a text is split into words. */
static int32_t tki_model_token(const tki_bpe *bpe, const char *name) {
    const int64_t number = *name ? tki_names_find(&bpe->names, name) : -1;
    return number < 0 || number >= bpe->model_names ? -1 : bpe->ids[number];
}

tki_char tki_name_char_at(const char *at, const char *end) {
    const tki_char nul = {0, 2};
    return *at == TKI_NUL_IN_NAME[0] ? nul : tki_char_at(at, end);
}

tki_char tki_name_char_before(const char *start, const char *at) {
    const tki_char nul = {0, 2};
    return at - start >= nul.size && at[-nul.size] == TKI_NUL_IN_NAME[0] ? nul : tki_char_before(start, at);
}

/* The token of a byte in a byte-level vocabulary, or of a character in another; or -1. */
static int32_t tki_own_token(const tki_bpe *bpe, int32_t unit) {
    if (bpe->byte_level) return bpe->byte_ids[unit];
    const tki_pair *found = tki_pairs_find(&bpe->char_ids, unit, 0);
    return found ? found->first : -1;
}

/* A token that spans the two would come from a merge with that seam. That argument needs both to start as their own
 * tokens, or as byte tokens that never merge: what is dropped or unknown brings other neighbours together. */
bool tki_bpe_can_divide(const tki_bpe *bpe, int32_t left, int32_t right) {
    if (bpe->ignore_merges) return false;
    const bool needs_own_tokens = bpe->lacks_bytes || bpe->merges_bytes;
    if (needs_own_tokens && (tki_own_token(bpe, left) < 0 || tki_own_token(bpe, right) < 0)) return false;
    if (bpe->byte_level) return !tki_pairs_find(&bpe->seams, tki_byte_spelling(left), tki_byte_spelling(right));
    return !tki_pairs_find(&bpe->seams, left, right);
}

static bool tki_falls_back(const tki_bpe *bpe, const char *at, int size) {
    for (int i = 0; i < size; i++)
        if (bpe->byte_ids[at[i] & 0xFF] < 0) return false;
    return true;
}

/* Writes the ids that a word starts as. Returns their number, which is at most its size. As in `tokenizers`, an unknown
 * token waits for the next character that has its own, so it comes after any byte tokens between them. */
static int64_t tki_first_symbols(const tki_bpe *bpe, const char *at, const char *end, int32_t *symbols) {
    int64_t count = 0;
    bool unknown_waits = false;
    while (at < end) {
        tki_char unit = {*at & 0xFF, 1};
        if (!bpe->byte_level) unit = tki_char_at(at, end);
        const int32_t id = tki_own_token(bpe, unit.code);
        if (id >= 0) {
            if (unknown_waits) symbols[count++] = bpe->unknown;
            unknown_waits = false;
            symbols[count++] = id;
        } else if (tki_falls_back(bpe, at, unit.size)) {
            for (int i = 0; i < unit.size; i++) symbols[count++] = bpe->byte_ids[at[i] & 0xFF];
        } else if (bpe->unknown >= 0) {
            if (unknown_waits && !bpe->fuse_unknown) symbols[count++] = bpe->unknown;
            unknown_waits = true;
        }
        at += unit.size;
    }
    if (unknown_waits) symbols[count++] = bpe->unknown;
    return count;
}

/* A token of a word that is being merged. It is stored at the place of its first symbol. */
typedef struct tki_bpe_part {
    int32_t id;
    int32_t width;    /* in symbols, so the next token is this many places on */
    int32_t previous; /* the place of the token before, or -1 */
    int32_t merged;   /* the id that it would make with the next token */
} tki_bpe_part;

/* A merge's priority has its rank in the high 32 bits and its place in the low ones, so the least priority is that of
 * the leftmost merge of the lowest rank. */
#define TKI_NO_MERGE UINT64_MAX

/* `tree` is a tournament tree of priorities. Leaf count + i is for merging the token at i with the next one. Node n is
 * the lesser of nodes 2n and 2n + 1, so node 1 names the merge to make. */
typedef struct tki_bpe_window {
    uint64_t *tree;      /* [2 * count] */
    tki_bpe_part *parts; /* [count] */
    int64_t count;
} tki_bpe_window;

/* Looks up the merge of the token at `at` with the next one, notes what it would make, and returns its priority. */
static uint64_t tki_find_merge(const tki_bpe *bpe, tki_bpe_window window, int64_t at) {
    tki_bpe_part *part = &window.parts[at];
    if (at + part->width == window.count) return TKI_NO_MERGE;
    const tki_pair *merge = tki_pairs_find(&bpe->merges, part->id, part[part->width].id);
    if (!merge) return TKI_NO_MERGE;
    part->merged = merge->second;
    return ((uint64_t)merge->first << 32) | (uint64_t)at;
}

/* Changes a leaf, and the nodes above it. */
static void tki_set_merge_priority(tki_bpe_window window, int64_t at, uint64_t priority) {
    for (int64_t node = window.count + at; node > 1; node /= 2) {
        window.tree[node] = priority;
        const uint64_t sibling = window.tree[node ^ 1];
        if (sibling < priority) priority = sibling;
    }
    window.tree[1] = priority;
}

/* Joins the token at `at` with the next one, which changes the merges on both sides of it. */
static void tki_make_merge(const tki_bpe *bpe, tki_bpe_window window, int32_t at) {
    tki_bpe_part *part = &window.parts[at];
    const int32_t previous = part->previous;
    const int32_t absorbed = at + part->width;
    part->id = part->merged;
    part->width += window.parts[absorbed].width;
    if (at + part->width < window.count) part[part->width].previous = at;
    tki_set_merge_priority(window, absorbed, TKI_NO_MERGE);
    tki_set_merge_priority(window, at, tki_find_merge(bpe, window, at));
    if (previous >= 0) tki_set_merge_priority(window, previous, tki_find_merge(bpe, window, previous));
}

/* Makes every merge among `count` symbols. The result lies in scratch->window, and is NULL if there is no room. */
static const tki_bpe_part *tki_merge_window(const tki_bpe *bpe, tki_scratch *scratch, const int32_t *symbols,
                                            int64_t count) {
    const int64_t bytes_of_symbol = sizeof(tki_bpe_part) + 2 * sizeof(uint64_t);
    const int64_t bytes = count > INT32_MAX ? TKI_TOO_LARGE : count * bytes_of_symbol;
    uint64_t *tree = (uint64_t *)tki_buffer_room(scratch, &scratch->window, bytes);
    if (!tree) return NULL;
    const tki_bpe_window window = {tree, (tki_bpe_part *)(tree + 2 * count), count};
    for (int64_t i = count - 1; i >= 0; i--) {
        tki_bpe_part *part = &window.parts[i];
        part->id = symbols[i];
        part->width = 1;
        part->previous = (int32_t)i - 1;
        part->merged = -1;
        tree[count + i] = tki_find_merge(bpe, window, i);
    }
    for (int64_t i = count - 1; i > 0; i--) tree[i] = tree[2 * i] < tree[2 * i + 1] ? tree[2 * i] : tree[2 * i + 1];
    while (tree[1] != TKI_NO_MERGE) tki_make_merge(bpe, window, (int32_t)(tree[1] & INT32_MAX));
    return window.parts;
}

/* Writes a word's ids, and returns their number.
 *
 * A long word is merged one window at a time, which takes linear time. A list of tokens is a word's encoding exactly if
 * each two neighbours are the encoding of their own text. So a window overlaps the last few tokens that were found. If
 * it begins with the token that was there, the tokens before it are still right. If not, the overlap is doubled. */
static int64_t tki_merge_word(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size, int32_t *ids) {
    enum { TKI_LEAST_OVERLAP = 2 };
    int32_t *symbols = (int32_t *)tki_buffer_room(scratch, &scratch->symbols, 2 * size * (int64_t)sizeof *symbols);
    if (!symbols) return 0;
    int32_t *widths = symbols + size; /* for each of `ids`, the symbols that it covers */
    const int64_t symbol_count = tki_first_symbols(bpe, word, word + size, symbols);
    int64_t count = 0;
    int64_t covered = 0; /* symbols, by those `count` tokens */
    int64_t overlap = TKI_LEAST_OVERLAP;
    while (covered < symbol_count) {
        const int64_t kept = tki_max(count - overlap, 0);
        int64_t from = covered;
        for (int64_t i = kept; i < count; i++) from -= widths[i];
        const int64_t to = tki_min(covered + tki_max(covered - from, TKI_BPE_STRIDE), symbol_count);
        const tki_bpe_part *parts = tki_merge_window(bpe, scratch, symbols + from, to - from);
        if (!parts) return 0;
        if (kept > 0 && parts[0].width != widths[kept]) {
            overlap *= 2;
            continue;
        }
        count = kept;
        for (int64_t at = 0; at < to - from; at += parts[at].width) {
            ids[count] = parts[at].id;
            widths[count] = parts[at].width;
            count++;
        }
        covered = to;
        overlap = TKI_LEAST_OVERLAP;
    }
    return count;
}

/* The id of a word that is a token as it stands, or -1. */
static int32_t tki_whole_word(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size) {
    char *name = (char *)tki_buffer_room(scratch, &scratch->symbols, 2 * size + 1);
    if (!name) return -1;
    char *to = name;
    for (int64_t i = 0; i < size; i++) {
        if (bpe->byte_level) {
            to += tki_put_char(to, tki_byte_spelling(word[i] & 0xFF));
        } else if (word[i] == TKI_NUL_IN_NAME[0]) {
            return -1; /* the word is not UTF-8 */
        } else if (word[i]) {
            *to++ = word[i];
        } else {
            *to++ = TKI_NUL_IN_NAME[0];
            *to++ = TKI_NUL_IN_NAME[1];
        }
    }
    *to = '\0';
    return tki_model_token(bpe, name);
}

static int64_t tki_encode_uncached(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size,
                                   int32_t *ids) {
    if (bpe->ignore_merges) {
        ids[0] = tki_whole_word(bpe, scratch, word, size);
        if (ids[0] >= 0) return 1;
    }
    return tki_merge_word(bpe, scratch, word, size, ids);
}

/* The only slot that can hold this key. The factors are SplitMix64's, and the top bits are the best mixed. */
static inline tki_cached_word *tki_word_cache_slot(const tki_scratch *scratch, const uint64_t *key) {
    const uint64_t folded = key[0] ^ (key[0] >> 31) ^ (key[1] * 0xBF58476D1CE4E5B9ULL) ^ key[2];
    const uint64_t hash = folded * 0x9E3779B97F4A7C15ULL;
    return &scratch->word_cache[(hash >> 48) % TKI_CACHED_WORDS];
}

/* Writes the cache's key for a word of at most 23 bytes. If the text goes on for long enough, three wide reads and a
 * mask do that with no loop over the word, whose end the processor could not predict. */
static inline void tki_make_word_key(uint64_t *key, const char *word, int64_t size, const char *text_end) {
    static const uint64_t ones_then_zeros[6] = {UINT64_MAX, UINT64_MAX, UINT64_MAX, 0, 0, 0};
    uint64_t bytes[3] = {0, 0, 0};
    uint64_t mask[3];
    if (text_end - word >= (int64_t)sizeof bytes) {
        memcpy(bytes, word, sizeof bytes);
    } else {
        memcpy(bytes, word, (size_t)size);
    }
    memcpy(mask, (const char *)ones_then_zeros + sizeof mask - size, sizeof mask);
    const unsigned char last_bytes[sizeof(uint64_t)] = {0, 0, 0, 0, 0, 0, 0, 1};
    uint64_t one_in_last_byte;
    memcpy(&one_in_last_byte, last_bytes, sizeof one_in_last_byte);
    key[0] = bytes[0] & mask[0];
    key[1] = bytes[1] & mask[1];
    key[2] = (bytes[2] & mask[2]) | ((uint64_t)size * one_in_last_byte);
}

/* It makes room for TKI_CACHED_IDS at least, so that a hit in the cache is one copy of a fixed size. */
void tki_bpe_encode(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size, const char *text_end) {
    int32_t *ids = (int32_t *)tki_buffer_room(scratch, &scratch->ids, (size + TKI_CACHED_IDS) * (int64_t)sizeof *ids);
    if (!ids) return;
    uint64_t key[3] = {0, 0, 0};
    const bool fits_key = size < (int64_t)sizeof key;
    if (fits_key) tki_make_word_key(key, word, size, text_end);
    tki_cached_word *cached = tki_word_cache_slot(scratch, key);
    int64_t count = 0;
    if (fits_key && cached->key[0] == key[0] && cached->key[1] == key[1] && cached->key[2] == key[2]) {
        memcpy(ids, cached->ids, sizeof cached->ids);
        for (int i = 0; i < TKI_CACHED_IDS; i++) count += cached->ids[i] >= 0 ? 1 : 0;
    } else {
        count = tki_encode_uncached(bpe, scratch, word, size, ids);
        if (fits_key && count <= TKI_CACHED_IDS && !scratch->out_of_room) {
            memcpy(cached->key, key, sizeof key);
            for (int i = 0; i < TKI_CACHED_IDS; i++) cached->ids[i] = i < count ? ids[i] : -1;
        }
    }
    scratch->ids.size += count * (int64_t)sizeof *ids;
}

void tki_bpe_close(tki_env *env, tki_bpe *bpe) {
    tki_names_close(env, &bpe->names);
    tki_free(env, bpe->ids);
    tki_free(env, bpe->numbers);
    tki_free(env, bpe->merges.slots);
    tki_free(env, bpe->char_ids.slots);
    tki_free(env, bpe->seams.slots);
}
