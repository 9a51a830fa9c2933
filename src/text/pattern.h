/* A compiled regular expression. It finds the matches that a backtracking matcher would, in two passes that each take
 * one look into a table for each byte, whatever the pattern and the text.
 *
 * Call a character node of the graph (nfa.h) "live" at a place in the text if it can take the character there and go on
 * to a match. Which nodes are live depends only on that character and on which are live after it. So a deterministic
 * automaton, whose states are sets of live nodes, can read the text backwards and note the state at each place.
 * The second pass walks the graph forwards. At each fork it knows which way leads to a match, and never has to turn
 * back. Look-ahead is free, because a state already tells what follows. */
#pragma once
#include "text/alphabet.h"

enum { TKI_PATTERN_MOST_STATES = 1024 };

/* A state is the offset of its row in `table`. A row has an entry for each node, and then one for each class.
 * - That of a node which has just taken a character, or of TKI_NFA_START, is the node that takes the next one,
 *   or else TKI_NFA_ACCEPT or TKI_NFA_FAIL.
 * - That of a class is the state one character earlier, if the character is of that class.
 * The first row is for the later bytes of a character, and changes nothing. The second is for the end of the text. */
typedef struct tki_pattern {
    tki_alphabet alphabet;
    uint8_t byte_classes[256];
    int lone_bytes; /* a byte below this is a character by itself */
    int32_t *table;
    int node_count, row_size;
    uint8_t *sides; /* [classes, classes]: what tki_pattern_sides returns */
} tki_pattern;

typedef struct tki_match {
    int64_t from, to;
} tki_match;

/* Fills a zeroed pattern, which has to be closed after a failure too. */
TKI_API void tki_pattern_compile(tki_pattern *pattern, tki_regex_source source);
/* Makes the pattern read each byte as one character, that of `codes`[byte], instead of reading UTF-8. */
TKI_API void tki_pattern_read_bytes_as(tki_pattern *pattern, const int32_t *codes);
TKI_API void tki_pattern_close(tki_env *env, tki_pattern *pattern);

/* The first pass. It writes size + 1 states. */
TKI_API void tki_pattern_scan(const tki_pattern *pattern, const char *text, int64_t size, int32_t *states);

/* The second pass: the leftmost match after one that ended at `last_end`, which is -1 at first. As in `tokenizers`, an
 * empty match just there does not count. If no match begins before `size`, both ends of the result are `size`. */
static inline tki_match tki_pattern_next(const tki_pattern *pattern, const int32_t *states, int64_t size,
                                         int64_t last_end) {
    for (int64_t from = tki_max(last_end, 0); from < size; from++) {
        int32_t node = pattern->table[states[from] + TKI_NFA_START];
        if (node == TKI_NFA_FAIL) continue;
        tki_match match = {from, from};
        while (node != TKI_NFA_ACCEPT) {
            match.to++;
            const int32_t *row = pattern->table + states[match.to];
            node = row[node];
        }
        if (match.to > last_end) return match;
    }
    const tki_match none = {size, size};
    return none;
}

/* The bit of tki_pattern_sides for one case: whether the character on each side of a cut is part of a match. */
static inline int tki_sides_bit(bool left_matches, bool right_matches) {
    return 1 << (2 * (int)left_matches + (int)right_matches);
}

/* Returns 0 if cutting some text between these two characters could change its matches. Otherwise it returns a bit for
 * each case that may arise there. */
static inline int tki_pattern_sides(const tki_pattern *pattern, int32_t left, int32_t right) {
    const tki_alphabet *alphabet = &pattern->alphabet;
    return pattern->sides[alphabet->classes[left] * alphabet->count + alphabet->classes[right]];
}
