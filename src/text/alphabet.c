/* The edges of all the sets divide Unicode into intervals. These start as one class, and each set then divides every
 * class into the intervals that it has and those that it lacks. */
#include "text/alphabet.h"

#include <string.h>

/* An interval ends where the next begins. */
typedef struct tki_char_interval {
    int32_t first;
    int char_class;
} tki_char_interval;

/* Sets marks[c] to 1 for each character c at which an interval begins, and returns their number. */
static int tki_mark_intervals(const tki_nfa *nfa, uint8_t *marks) {
    int count = 1;
    marks[0] = 1;
    for (int i = 0; i < nfa->count; i++) {
        const tki_char_set set = nfa->nodes[i].set;
        for (int k = 0; k < set.count; k++) {
            if (set.edges[k] == TKI_CHARS || marks[set.edges[k]]) continue;
            marks[set.edges[k]] = 1;
            count++;
        }
    }
    return count;
}

/* Numbers the classes anew, and returns how many there are now. */
static int tki_divide_classes(tki_char_interval *intervals, int count, tki_char_set set) {
    int numbers[TKI_MOST_CHAR_CLASSES][2] = {{0}}; /* the new class + 1, by the old one and by membership */
    int classes = 0;
    int passed = 0; /* edges of the set */
    for (int i = 0; i < count; i++) {
        if (passed < set.count && set.edges[passed] == intervals[i].first) passed++;
        int *number = &numbers[intervals[i].char_class][passed % 2];
        if (!*number) *number = ++classes;
        intervals[i].char_class = *number - 1;
    }
    return classes;
}

void tki_alphabet_build(tki_alphabet *alphabet, const tki_nfa *nfa, tki_json place) {
    tki_env *env = place.env;
    uint8_t *table = (uint8_t *)tki_alloc(env, TKI_CHARS, 1, "a pattern's classes");
    alphabet->classes = table;
    if (!table) return;
    const int count = tki_mark_intervals(nfa, table);
    tki_char_interval *intervals = (tki_char_interval *)tki_alloc(env, count + 1, sizeof *intervals, "a pattern");
    if (!intervals) return;
    for (int i = 1; i < count; i++) {
        const int32_t from = intervals[i - 1].first + 1;
        const uint8_t *mark = (const uint8_t *)memchr(table + from, 1, (size_t)(TKI_CHARS - from));
        intervals[i].first = (int32_t)(mark - table);
    }
    intervals[count].first = TKI_CHARS;

    alphabet->count = 1;
    for (int i = 0; i < nfa->count && !env->failed; i++) {
        if (nfa->nodes[i].kind == TKI_NFA_CHAR)
            alphabet->count = tki_divide_classes(intervals, count, nfa->nodes[i].set);
        if (alphabet->count > TKI_MOST_CHAR_CLASSES)
            tki_json_fail_as(place, TK_ERROR_UNSUPPORTED, "the pattern tells more than %d kinds of character apart",
                             TKI_MOST_CHAR_CLASSES);
    }
    for (int i = 0; i < count && !env->failed; i++) {
        const tki_char_interval interval = intervals[i];
        memset(table + interval.first, interval.char_class, (size_t)(intervals[i + 1].first - interval.first));
        alphabet->examples[interval.char_class] = interval.first;
    }
    tki_free(env, intervals);
}
