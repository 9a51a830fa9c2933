/* Every operation on sets is one walk along the edges of two of them. char_set.h describes a set. */
#include "text/char_set.h"

#include "base/random.h"
#include "text/char_tables.h"

#include <stdlib.h>
#include <string.h>

/* A character is in the set if an odd number of edges are at or below it. */
bool tki_char_set_has(tki_char_set set, int32_t code) {
    int low = 0;
    int high = set.count;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (set.edges[middle] <= code) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low % 2 == 1;
}

void tki_char_set_close(tki_env *env, tki_char_set *set) {
    tki_free(env, set->edges);
    set->edges = NULL;
    set->count = 0;
}

static int32_t tki_edge_or_none(tki_char_set set, int index) {
    return index < set.count ? set.edges[index] : INT32_MAX;
}

/* Leaves in `set` the characters that are in at least `least` and at most `most` of the two sets. */
static void tki_char_set_combine(tki_env *env, tki_char_set *set, tki_char_set other, int least, int most) {
    tki_char_set result = TK_ZERO;
    result.edges = (int32_t *)tki_alloc(env, set->count + other.count + 1, sizeof(int32_t), "a set of characters");
    if (!result.edges) return;
    int own_passed = 0;
    int other_passed = 0;
    while (own_passed < set->count || other_passed < other.count) {
        const int32_t own_edge = tki_edge_or_none(*set, own_passed);
        const int32_t other_edge = tki_edge_or_none(other, other_passed);
        const int32_t edge = (int32_t)tki_min(own_edge, other_edge);
        if (own_edge == edge) own_passed++;
        if (other_edge == edge) other_passed++;
        const int holders = own_passed % 2 + other_passed % 2;
        const bool is_inside = holders >= least && holders <= most;
        const bool was_inside = result.count % 2 == 1;
        if (is_inside != was_inside) result.edges[result.count++] = edge;
    }
    tki_char_set_close(env, set);
    *set = result;
}

void tki_char_set_unite(tki_env *env, tki_char_set *set, tki_char_set other) {
    tki_char_set_combine(env, set, other, 1, 2);
}

void tki_char_set_intersect(tki_env *env, tki_char_set *set, tki_char_set other) {
    tki_char_set_combine(env, set, other, 2, 2);
}

void tki_char_set_negate(tki_env *env, tki_char_set *set) {
    int32_t edges[] = {0, TKI_CHARS};
    const tki_char_set everything = {edges, 2};
    tki_char_set_combine(env, set, everything, 1, 1);
}

void tki_char_set_add_range(tki_env *env, tki_char_set *set, int32_t first, int32_t last) {
    int32_t edges[] = {first, last + 1};
    const tki_char_set range = {edges, 2};
    tki_char_set_unite(env, set, range);
}

static void tki_char_set_add_packed(tki_env *env, tki_char_set *set, const int32_t *differences, int count) {
    tki_char_set unpacked = {(int32_t *)tki_alloc(env, count, sizeof(int32_t), "a set of characters"), count};
    if (!unpacked.edges) return;
    int32_t edge = 0;
    for (int i = 0; i < count; i++) {
        edge += differences[i];
        unpacked.edges[i] = edge;
    }
    tki_char_set_unite(env, set, unpacked);
    tki_char_set_close(env, &unpacked);
}

bool tki_char_set_add_named(tki_env *env, tki_char_set *set, const char *name) {
    const int32_t *differences = tki_named_edges;
    bool found = false;
    for (int i = 0; i < TKI_COUNT(tki_named_sets); i++) {
        const char *known = tki_named_sets[i].name;
        const bool is_subcategory = strlen(name) == 1 && strlen(known) == 2 && known[0] == name[0];
        if (is_subcategory || strcmp(known, name) == 0) {
            tki_char_set_add_packed(env, set, differences, tki_named_sets[i].count);
            found = true;
        }
        differences += tki_named_sets[i].count;
    }
    return found;
}

static int tki_compare_codes(const void *first, const void *second) {
    return *(const int32_t *)first - *(const int32_t *)second;
}

/* Adds the letter that the set lacks of each pair in the table of which it has one. */
static void tki_complete_case_pairs(tki_env *env, tki_char_set *set) {
    enum { TKI_CASE_PAIRS = TKI_COUNT(tki_case_pairs) / 2 };
    int32_t missing[TKI_CASE_PAIRS];
    int count = 0;
    int32_t letter = 0;
    for (int i = 0; i < TKI_COUNT(tki_case_pairs); i += 2) {
        letter += tki_case_pairs[i];
        const int32_t first = letter - tki_case_pairs[i + 1];
        const bool has_letter = tki_char_set_has(*set, letter);
        if (has_letter != tki_char_set_has(*set, first)) missing[count++] = has_letter ? first : letter;
    }
    qsort(missing, (size_t)count, sizeof *missing, tki_compare_codes);

    int32_t edges[2 * TKI_CASE_PAIRS];
    tki_char_set added = {edges, 0};
    for (int i = 0; i < count; i++) {
        const bool begins_range = i == 0 || missing[i] > missing[i - 1] + 1;
        if (begins_range) {
            edges[added.count] = missing[i];
            added.count += 2;
        }
        edges[added.count - 1] = missing[i] + 1;
    }
    tki_char_set_unite(env, set, added);
}

/* The table ties each letter to the first of its cases. One pass adds those first ones, and a second adds the rest. */
void tki_char_set_add_cases(tki_env *env, tki_char_set *set) {
    tki_complete_case_pairs(env, set);
    tki_complete_case_pairs(env, set);
}

bool tki_begins_long_fold(tki_char_set first, tki_char_set second) {
    for (int i = 0; i < TKI_COUNT(tki_long_folds); i += 2)
        if (tki_char_set_has(first, tki_long_folds[i]) && tki_char_set_has(second, tki_long_folds[i + 1])) return true;
    return false;
}

uint64_t tki_char_tables_fingerprint(void) {
    uint64_t hash = 0;
    for (int i = 0; i < TKI_COUNT(tki_named_edges); i++) hash = tki_key_at(hash, (uint64_t)tki_named_edges[i]);
    for (int i = 0; i < TKI_COUNT(tki_case_pairs); i++) hash = tki_key_at(hash, (uint64_t)tki_case_pairs[i]);
    return hash;
}
