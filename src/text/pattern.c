/* Builds the table that pattern.h describes, by the subset construction, and works out where a text may be cut. */
#include "text/pattern.h"

#include "base/random.h"

#include <string.h>

enum { TKI_INSIDE_ROW, TKI_END_ROW }; /* the first two rows of the table */
enum { TKI_NODE_SET_WORDS = TKI_NFA_MOST_NODES / 64 };

typedef struct tki_node_set {
    uint64_t words[TKI_NODE_SET_WORDS];
} tki_node_set;

static bool tki_node_set_has(const tki_node_set *set, int node) { return (set->words[node / 64] >> (node % 64)) & 1; }

static void tki_node_set_add(tki_node_set *set, int node) { set->words[node / 64] |= (uint64_t)1 << (node % 64); }

static bool tki_node_sets_meet(const tki_node_set *a, const tki_node_set *b) {
    for (int i = 0; i < TKI_NODE_SET_WORDS; i++)
        if (a->words[i] & b->words[i]) return true;
    return false;
}

/* What is known of a class of characters. All but `takers` is for tki_find_sides. */
typedef struct tki_class_facts {
    tki_node_set takers;    /* the nodes that take it */
    tki_node_set disturbed; /* the nodes that, before it, may do otherwise than at the end of a text */
    bool may_begin_match, may_begin_none;
} tki_class_facts;

typedef struct tki_pattern_builder {
    tki_pattern *pattern;
    const tki_nfa *nfa;
    tki_json place;
    tki_class_facts classes[TKI_MOST_CHAR_CLASSES];
    tki_node_set *live; /* for each row */
    int rows;
    int64_t live_capacity, table_capacity;
    tki_pairs rows_by_hash; /* (the hash of a row's live nodes, how many before it had that hash) to the row */
} tki_pattern_builder;

static int32_t *tki_pattern_row(const tki_pattern *pattern, int row) {
    return pattern->table + (int64_t)row * pattern->row_size;
}

/* Adds a row that is still to be filled. The table may move. */
static void tki_add_pattern_row(tki_pattern_builder *builder, const tki_node_set *live) {
    tki_env *env = builder->place.env;
    tki_pattern *pattern = builder->pattern;
    const int64_t rows = builder->rows + 1;
    if (rows > TKI_PATTERN_MOST_STATES)
        tki_json_fail_as(builder->place, TK_ERROR_UNSUPPORTED, "the pattern needs an automaton of more than %d states",
                         TKI_PATTERN_MOST_STATES);
    builder->live =
        (tki_node_set *)tki_grow(env, builder->live, &builder->live_capacity, rows, sizeof *live, "a pattern");
    pattern->table = (int32_t *)tki_grow(env, pattern->table, &builder->table_capacity, rows * pattern->row_size,
                                         sizeof(int32_t), "a pattern's table");
    if (!env->failed) builder->live[builder->rows++] = *live;
}

/* The row of the state in which these nodes are live. It is added if it is new. */
static int tki_row_of_live_nodes(tki_pattern_builder *builder, const tki_node_set *live) {
    uint64_t mixed = 0;
    for (int i = 0; 64 * i < builder->nfa->count; i++) mixed = tki_key_at(mixed, live->words[i]);
    const int32_t hash = (int32_t)(mixed & INT32_MAX);
    for (int32_t attempt = 0;; attempt++) {
        const tki_pair *known = tki_pairs_find(&builder->rows_by_hash, hash, attempt);
        if (known && memcmp(&builder->live[known->first], live, sizeof *live) == 0) return known->first;
        if (known) continue;
        tki_add_pattern_row(builder, live);
        if (builder->place.env->failed) return TKI_END_ROW;
        tki_pairs_set(builder->place.env, &builder->rows_by_hash, hash, attempt, builder->rows - 1, 0);
        return builder->rows - 1;
    }
}

/* Fills the part of a row that is for the second pass. */
static void tki_fill_node_entries(const tki_nfa *nfa, const tki_node_set *live, int32_t *row) {
    int16_t outcomes[TKI_NFA_MOST_NODES] = {0}; /* of a walk from each node: the live node it comes to, or its end */
    for (int i = 0; i < nfa->count; i++) {
        const int at = nfa->order[i];
        const tki_nfa_node *node = &nfa->nodes[at];
        const bool tried_matches = outcomes[node->tried] != TKI_NFA_FAIL;
        const bool passes = node->kind == (tried_matches ? TKI_NFA_AHEAD : TKI_NFA_NOT_AHEAD);
        if (at == TKI_NFA_ACCEPT || tki_node_set_has(live, at)) {
            outcomes[at] = (int16_t)at;
        } else if (node->kind == TKI_NFA_FORK) {
            outcomes[at] = outcomes[tried_matches ? node->tried : node->next];
        } else if (passes) {
            outcomes[at] = outcomes[node->next];
        }
    }
    for (int i = 0; i < nfa->count; i++) row[i] = outcomes[nfa->nodes[i].next];
}

/* Whether an entry of a row is a node that takes a character. */
static bool tki_goes_on(int32_t entry) { return entry > TKI_NFA_START; }

/* Fills the part of a row that is for the first pass. A node is live one character earlier if it takes that character,
 * and can go on to a match from here. */
static void tki_fill_class_entries(tki_pattern_builder *builder, int row) {
    const tki_pattern *pattern = builder->pattern;
    tki_node_set viable = TK_ZERO;
    for (int node = 0; node < pattern->node_count; node++)
        if (tki_pattern_row(pattern, row)[node] != TKI_NFA_FAIL) tki_node_set_add(&viable, node);
    for (int c = 0; c < pattern->alphabet.count; c++) {
        tki_node_set live = builder->classes[c].takers;
        for (int i = 0; i < TKI_NODE_SET_WORDS; i++) live.words[i] &= viable.words[i];
        const int earlier = tki_row_of_live_nodes(builder, &live);
        tki_pattern_row(pattern, row)[pattern->node_count + c] = earlier * pattern->row_size;
    }
}

static void tki_fill_pattern_table(tki_pattern_builder *builder) {
    const tki_env *env = builder->place.env;
    const tki_nfa *nfa = builder->nfa;
    tki_pattern *pattern = builder->pattern;
    pattern->node_count = nfa->count;
    pattern->row_size = nfa->count + pattern->alphabet.count;
    for (int c = 0; c < pattern->alphabet.count; c++) {
        for (int node = 0; node < nfa->count; node++)
            if (tki_char_set_has(nfa->nodes[node].set, pattern->alphabet.examples[c]))
                tki_node_set_add(&builder->classes[c].takers, node);
    }
    const tki_node_set none = TK_ZERO;
    tki_add_pattern_row(builder, &none);   /* TKI_INSIDE_ROW */
    tki_row_of_live_nodes(builder, &none); /* TKI_END_ROW */
    if (env->failed) return;
    for (int node = TKI_NFA_START + 1; node < nfa->count; node++) tki_pattern_row(pattern, TKI_INSIDE_ROW)[node] = node;
    for (int row = TKI_END_ROW; row < builder->rows && !env->failed; row++) {
        tki_fill_node_entries(nfa, &builder->live[row], tki_pattern_row(pattern, row));
        tki_fill_class_entries(builder, row);
    }
}

/* The nodes that have just taken a character, and in this state do otherwise than at the end of a text. Of one in a
 * look-ahead it matters only whether it fails. */
static tki_node_set tki_disturbed_nodes(const tki_pattern_builder *builder, int row) {
    const int32_t *here = tki_pattern_row(builder->pattern, row);
    const int32_t *at_end = tki_pattern_row(builder->pattern, TKI_END_ROW);
    tki_node_set disturbed = TK_ZERO;
    for (int node = 0; node < builder->nfa->count; node++) {
        bool differs = here[node] != at_end[node];
        if (builder->nfa->nodes[node].in_look_ahead)
            differs = (here[node] == TKI_NFA_FAIL) != (at_end[node] == TKI_NFA_FAIL);
        if (differs) tki_node_set_add(&disturbed, node);
    }
    return disturbed;
}

/* Gathers the facts of each class from all the states that can hold just before a character of it. It uses the memory
 * of `live`, which is no longer needed, for the disturbed nodes of each row. */
static void tki_gather_class_facts(tki_pattern_builder *builder) {
    const tki_pattern *pattern = builder->pattern;
    tki_node_set *disturbed = builder->live;
    for (int row = TKI_END_ROW; row < builder->rows; row++) disturbed[row] = tki_disturbed_nodes(builder, row);
    for (int row = TKI_END_ROW; row < builder->rows; row++) {
        for (int c = 0; c < pattern->alphabet.count; c++) {
            tki_class_facts *facts = &builder->classes[c];
            const int32_t state = tki_pattern_row(pattern, row)[pattern->node_count + c];
            const tki_node_set *more = &disturbed[state / pattern->row_size];
            for (int i = 0; i < TKI_NODE_SET_WORDS; i++) facts->disturbed.words[i] |= more->words[i];
            const bool begins_match = tki_goes_on(pattern->table[state + TKI_NFA_START]);
            facts->may_begin_match |= begins_match;
            facts->may_begin_none |= !begins_match;
        }
    }
}

/* A cut changes no match if every node that takes the left character then does what it would at the end of a text.
 * No match crosses the cut then, and all states before it are the same. Those after it never depend on what is before.
 */
static void tki_find_sides(tki_pattern_builder *builder) {
    tki_pattern *pattern = builder->pattern;
    const int count = pattern->alphabet.count;
    pattern->sides = (uint8_t *)tki_alloc(builder->place.env, count, count, "a pattern's table");
    if (!pattern->sides) return;
    tki_gather_class_facts(builder);
    const int32_t *at_end = tki_pattern_row(pattern, TKI_END_ROW);
    tki_node_set last_nodes = TK_ZERO; /* those with which a match can end at such a cut */
    for (int node = 0; node < pattern->node_count; node++)
        if (at_end[node] == TKI_NFA_ACCEPT && !builder->nfa->nodes[node].in_look_ahead)
            tki_node_set_add(&last_nodes, node);

    for (int left = 0; left < count; left++) {
        const tki_node_set *takers = &builder->classes[left].takers;
        const int32_t state = at_end[pattern->node_count + left];
        const bool may_match = tki_node_sets_meet(takers, &last_nodes);
        const bool may_not_match = !tki_goes_on(pattern->table[state + TKI_NFA_START]);
        for (int right = 0; right < count; right++) {
            const tki_class_facts *facts = &builder->classes[right];
            if (tki_node_sets_meet(takers, &facts->disturbed)) continue;
            int sides = 0;
            if (may_match && facts->may_begin_match) sides |= tki_sides_bit(true, true);
            if (may_match && facts->may_begin_none) sides |= tki_sides_bit(true, false);
            if (may_not_match && facts->may_begin_match) sides |= tki_sides_bit(false, true);
            if (may_not_match && facts->may_begin_none) sides |= tki_sides_bit(false, false);
            pattern->sides[left * count + right] = (uint8_t)sides;
        }
    }
}

static void tki_build_pattern(tki_pattern *pattern, const tki_nfa *nfa, tki_json place) {
    tki_alphabet_build(&pattern->alphabet, nfa, place);
    tki_pattern_builder *builder = (tki_pattern_builder *)tki_alloc(place.env, 1, sizeof *builder, "a pattern");
    if (!builder) return;
    builder->pattern = pattern;
    builder->nfa = nfa;
    builder->place = place;
    pattern->lone_bytes = 0x80;
    memcpy(pattern->byte_classes, pattern->alphabet.classes, (size_t)pattern->lone_bytes);
    tki_fill_pattern_table(builder);
    tki_find_sides(builder);
    tki_free(place.env, builder->live);
    tki_free(place.env, builder->rows_by_hash.slots);
    tki_free(place.env, builder);
}

void tki_pattern_compile(tki_pattern *pattern, tki_regex_source source) {
    tki_env *env = source.place.env;
    tki_regex regex = TK_ZERO;
    tki_regex_parse(&regex, source);
    tki_nfa *nfa = tki_nfa_build(&regex, source.place);
    if (nfa) tki_build_pattern(pattern, nfa, source.place);
    tki_free(env, nfa);
    tki_regex_close(env, &regex);
}

void tki_pattern_read_bytes_as(tki_pattern *pattern, const int32_t *codes) {
    pattern->lone_bytes = 256;
    for (int byte = 0; byte < 256; byte++) pattern->byte_classes[byte] = pattern->alphabet.classes[codes[byte]];
}

void tki_pattern_close(tki_env *env, tki_pattern *pattern) {
    tki_free(env, pattern->alphabet.classes);
    tki_free(env, pattern->table);
    tki_free(env, pattern->sides);
}

void tki_pattern_scan(const tki_pattern *pattern, const char *text, int64_t size, int32_t *states) {
    const int32_t *by_class = pattern->table + pattern->node_count;
    const int lone_bytes = pattern->lone_bytes;
    int32_t state = TKI_END_ROW * pattern->row_size;
    states[size] = state;
    for (int64_t at = size - 1; at >= 0; at--) {
        const int byte = text[at] & 0xFF;
        int char_class = pattern->byte_classes[byte];
        if (byte >= lone_bytes) {
            const tki_char wide = tki_char_before(text, text + at + 1);
            char_class = pattern->alphabet.classes[wide.code];
            for (int i = 1; i < wide.size; i++) states[at--] = TKI_INSIDE_ROW;
        }
        const int32_t *column = by_class + char_class;
        state = column[state];
        states[at] = state;
    }
}
