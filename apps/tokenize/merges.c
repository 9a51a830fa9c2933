/* Pairs are counted once, and each merge then corrects the counts only where it changes a word.
 *
 * The distinct words lie end to end in one array, with a cell for each byte and a boundary between words. A token stays
 * in the cell of its first byte, so nothing ever moves. Each pair has a list of the places where it stands, and a merge
 * visits only those. Two facts keep this simple:
 * - Every pair that a merge creates has the new token in it. So a pair gets all its places at once, in rising order,
 *   and its list never grows. A place that the pair has lost stays in the list, and is skipped.
 * - For the same reason a pair's count can only fall. So the queue may hold a count that is too high, which is
 *   corrected when that pair comes up. */
#include "merges.h"

#include "alphabet.h"
#include "grow.h"
#include "pair_queue.h"
#include "report.h"

#include <stdio.h>

/* Each cell gives rise to at most two pairs, so this many let 32 bits number both. */
enum { MOST_CELLS = 2000000000 };
enum { BOUNDARY = INT32_MAX }; /* in place of a token */
enum { NO_PAIR = 0 };          /* Pairs are numbered from 1. */

typedef struct cell {
    int64_t word_count; /* how often the text has the cell's word */
    /* The token that starts here. It is negative inside a token, and in a token's last cell it is the offset of the
     * first. */
    int32_t token;
    uint32_t pair; /* of the token that starts here and the next one */
} cell;

typedef struct pair {
    int64_t count; /* in the text */
    int32_t left, right;
    int64_t first_place; /* where its list starts in `places` */
    int32_t place_count;
} pair;

typedef struct token {
    int32_t size; /* in bytes, and so in cells */
    /* The latest pairs that have a newer token after this one, and before it. They stand in for a hash table. */
    uint32_t pair_as_left, pair_as_right;
} token;

typedef struct place_list {
    int32_t *items; /* indices of cells */
    int64_t count, capacity;
} place_list;

typedef struct learner {
    cell *cells;
    token *tokens;
    pair *pairs;
    int64_t pair_count, pair_capacity;
    uint32_t pairs_of_bytes[BYTE_TOKENS][BYTE_TOKENS];
    place_list places;    /* the lists of all pairs, one after another */
    place_list uncounted; /* where pairs stand that have not been counted yet, in rising order */
    pair_queue queue;
    learned_merges result;
} learner;

static void note_uncounted(learner *l, int32_t place) {
    place_list *list = &l->uncounted;
    const bool is_noted = list->count > 0 && list->items[list->count - 1] == place;
    if (is_noted) return;
    list->items = with_room(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count] = place;
    list->count++;
}

static int64_t cells_needed(const word_counts *words) {
    int64_t cells = 1; /* the boundary before the first word */
    for (const word_table *table = words->tables; table < words->tables + WORD_TABLES; table++)
        for (int64_t i = 0; i < table->capacity; i++)
            if (table->slots[i].bytes) cells += table->slots[i].size + 1;
    return cells;
}

/* Writes a word and the boundary after it from that place on, and returns the next place. */
static int32_t lay_out_word(learner *l, const alphabet *bytes, counted_word word, int32_t place) {
    for (int32_t i = 0; i < word.size; i++) {
        const int32_t byte_token = bytes->token_of_byte[(unsigned char)word.bytes[i]];
        l->cells[place + i] = (cell){.word_count = word.count, .token = byte_token};
        if (i + 1 < word.size) note_uncounted(l, place + i);
    }
    l->cells[place + word.size] = (cell){.token = BOUNDARY};
    l->result.distinct_words++;
    l->result.text_bytes += word.count * word.size;
    return place + word.size + 1;
}

static void lay_out_words(learner *l, word_counts *words) {
    const int64_t cell_count = cells_needed(words);
    if (cell_count > MOST_CELLS) fail("the distinct words take more than 2 GB; train on a part of the text");
    l->cells = needed(malloc((size_t)cell_count * sizeof *l->cells));
    l->cells[0] = (cell){.token = BOUNDARY};
    const alphabet bytes = byte_alphabet();
    int32_t place = 1;
    for (word_table *table = words->tables; table < words->tables + WORD_TABLES; table++) {
        for (int64_t i = 0; i < table->capacity; i++)
            if (table->slots[i].bytes) place = lay_out_word(l, &bytes, table->slots[i], place);
        clear_word_table(table);
    }
    l->result.text_tokens = l->result.text_bytes;
}

/* Where the number of a new pair is kept. Unless both its tokens are bytes, the higher one is the latest token. */
static uint32_t *number_of_new_pair(learner *l, int32_t left, int32_t right) {
    if (left < BYTE_TOKENS && right < BYTE_TOKENS) return &l->pairs_of_bytes[left][right];
    if (left < right) return &l->tokens[left].pair_as_left;
    return &l->tokens[right].pair_as_right;
}

/* Counts the pair that stands at a place. Pairs from `first_new` on are the ones that are being counted now. */
static void count_pair_at(learner *l, int32_t place, int64_t first_new) {
    cell *here = &l->cells[place];
    const int32_t left = here->token;
    const int32_t right = here[l->tokens[left].size].token;
    uint32_t *number = number_of_new_pair(l, left, right);
    if (*number < first_new) {
        l->pairs = with_room(l->pairs, &l->pair_capacity, l->pair_count + 1, sizeof *l->pairs);
        l->pairs[l->pair_count] = (pair){.left = left, .right = right};
        *number = (uint32_t)l->pair_count;
        l->pair_count++;
    }
    here->pair = *number;
    l->pairs[*number].count += here->word_count;
    l->pairs[*number].place_count++;
}

static void queue_pair(learner *l, uint32_t number) {
    const pair *queued = &l->pairs[number];
    push_pair(&l->queue, (queued_pair){queued->count, queued->left, queued->right, number});
}

/* Counts the uncounted pairs, queues them, and sorts their places into a list for each. */
static void count_new_pairs(learner *l) {
    const place_list *uncounted = &l->uncounted;
    const int64_t first_new = l->pair_count;
    for (int64_t i = 0; i < uncounted->count; i++) count_pair_at(l, uncounted->items[i], first_new);

    place_list *places = &l->places;
    places->items =
        with_room(places->items, &places->capacity, places->count + uncounted->count, sizeof *places->items);
    for (int64_t number = first_new; number < l->pair_count; number++) {
        pair *new_pair = &l->pairs[number];
        new_pair->first_place = places->count;
        places->count += new_pair->place_count;
        new_pair->place_count = 0; /* It rises again as the list is filled. */
        queue_pair(l, (uint32_t)number);
    }
    for (int64_t i = 0; i < uncounted->count; i++) {
        const int32_t place = uncounted->items[i];
        pair *new_pair = &l->pairs[l->cells[place].pair];
        places->items[new_pair->first_place + new_pair->place_count] = place;
        new_pair->place_count++;
    }
    l->uncounted.count = 0;
}

/* Takes the pair to merge next from the queue. Returns NO_PAIR if none is left. */
static uint32_t most_frequent_pair(learner *l) {
    while (l->queue.size > 0) {
        const queued_pair first = pop_pair(&l->queue);
        const int64_t count = l->pairs[first.number].count;
        if (count == first.count) return first.number;
        if (count > 0) queue_pair(l, first.number);
    }
    return NO_PAIR;
}

/* The place of the token or the boundary that ends just before this place. */
static int32_t place_before(const learner *l, int32_t place) {
    const int32_t last = place - 1;
    const bool is_inside_token = l->cells[last].token < 0;
    return is_inside_token ? last + l->cells[last].token : last;
}

static void uncount_pair_at(learner *l, int32_t place) {
    cell *here = &l->cells[place];
    if (here->pair == NO_PAIR) return;
    l->pairs[here->pair].count -= here->word_count;
    here->pair = NO_PAIR;
}

/* Joins the token at `place` with the next one. That ends their pair and the two beside it, and begins two others. */
static void merge_at(learner *l, int32_t place, int32_t new_token) {
    cell *const cells = l->cells;
    const int32_t before = place_before(l, place);
    const int32_t second = place + l->tokens[cells[place].token].size;
    const int32_t last = place + l->tokens[new_token].size - 1;
    uncount_pair_at(l, before);
    uncount_pair_at(l, place);
    uncount_pair_at(l, second);

    cells[place].token = new_token;
    cells[second].token = place - second;
    cells[last].token = place - last;
    l->result.text_tokens -= cells[place].word_count;

    if (cells[before].token != BOUNDARY) note_uncounted(l, before);
    if (cells[last + 1].token != BOUNDARY) note_uncounted(l, place);
}

/* The places are taken from left to right, so a run such as "aaa" becomes "aa" and "a", as it does in encoding. */
static void merge_pair(learner *l, uint32_t number) {
    const pair merged = l->pairs[number];
    const int32_t new_token = (int32_t)(BYTE_TOKENS + l->result.count);
    l->tokens[new_token].size = l->tokens[merged.left].size + l->tokens[merged.right].size;
    l->result.merges[l->result.count] = (merge){merged.left, merged.right};
    l->result.count++;
    for (int32_t i = 0; i < merged.place_count; i++) {
        const int32_t place = l->places.items[merged.first_place + i];
        if (l->cells[place].pair == number) merge_at(l, place, new_token);
    }
}

static void show_merges_progress(const learned_merges *so_far, int64_t wanted) {
    if (!is_progress_due()) return;
    char line[128];
    snprintf(line, sizeof line, "merging: %lld of %lld, in %lld distinct words", (long long)so_far->count,
             (long long)wanted, (long long)so_far->distinct_words);
    show_progress(line);
}

learned_merges learn_merges(word_counts *words, int64_t wanted) {
    learner *l = needed(calloc(1, sizeof *l));
    l->result.merges = needed(calloc((size_t)wanted + 1, sizeof *l->result.merges));
    l->tokens = needed(calloc((size_t)(BYTE_TOKENS + wanted), sizeof *l->tokens));
    for (int i = 0; i < BYTE_TOKENS; i++) l->tokens[i].size = 1;
    l->pair_count = NO_PAIR + 1;
    lay_out_words(l, words);

    while (l->result.count < wanted) {
        show_merges_progress(&l->result, wanted);
        count_new_pairs(l);
        const uint32_t number = most_frequent_pair(l);
        if (number == NO_PAIR) break;
        merge_pair(l, number);
    }

    const learned_merges result = l->result;
    free(l->cells);
    free(l->tokens);
    free(l->pairs);
    free(l->places.items);
    free(l->uncounted.items);
    free(l->queue.entries);
    free(l);
    return result;
}
