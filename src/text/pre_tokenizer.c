/* Runs the steps of a pre-tokenizer, and tells what a cut would do to their result. */
#include "text/pre_tokenizer.h"

#include "text/bpe.h"

#include <string.h>

enum { TKI_MATCH_BATCH = 256 }; /* matches for whose words room is made at a time */

/* A split sees a word as a row of segments: the matches, and the gaps between them. This says whether two segments that
 * follow each other go into one word, given which of them are delimiters. */
static inline bool tki_segments_join(tki_behavior behavior, bool first_delimits, bool second_delimits) {
    switch (behavior) {
    case TKI_SPLIT_MERGED_WITH_PREVIOUS: return !first_delimits && second_delimits;
    case TKI_SPLIT_MERGED_WITH_NEXT: return first_delimits && !second_delimits;
    case TKI_SPLIT_CONTIGUOUS: return first_delimits == second_delimits;
    default: return false;
    }
}

/* Makes words of the segments of one word. */
typedef struct tki_word_writer {
    tki_behavior behavior;
    tki_match *next;    /* where the next word goes */
    int64_t offset;     /* of the old word in its text */
    int64_t from;       /* where in the old word the unfinished one begins */
    bool last_delimits; /* whether the last segment was a delimiter */
} tki_word_writer;

static inline void tki_finish_word(tki_word_writer *writer, int64_t at) {
    const bool is_removed = writer->behavior == TKI_SPLIT_REMOVED && writer->last_delimits;
    if (writer->from < at && !is_removed) {
        writer->next->from = writer->offset + writer->from;
        writer->next->to = writer->offset + at;
        writer->next++;
    }
    writer->from = at;
}

static inline void tki_begin_segment(tki_word_writer *writer, int64_t at, bool delimits) {
    if (!tki_segments_join(writer->behavior, writer->last_delimits, delimits)) tki_finish_word(writer, at);
    writer->last_delimits = delimits;
}

/* Appends to `ranges` the words into which the step splits one word. */
static void tki_split_word(const tki_pre_step *step, tki_scratch *scratch, const char *text, tki_match word,
                           tki_buffer *ranges) {
    const int64_t size = word.to - word.from;
    int32_t *states = (int32_t *)tki_buffer_room(scratch, &scratch->states, (size + 1) * (int64_t)sizeof *states);
    if (!states) return;
    tki_pattern_scan(&step->pattern, text + word.from, size, states);
    tki_word_writer writer = {step->behavior, NULL, word.from, 0, false};
    int64_t last_end = -1;
    while (last_end < size) {
        /* A match and the gap before it each finish a word at most, and the end finishes one more. */
        tki_match *first = (tki_match *)tki_buffer_room(scratch, ranges, (2 * TKI_MATCH_BATCH + 1) * sizeof *first);
        if (!first) return;
        writer.next = first;
        for (int i = 0; i < TKI_MATCH_BATCH && last_end < size; i++) {
            const tki_match match = tki_pattern_next(&step->pattern, states, size, last_end);
            const int64_t gap = tki_max(last_end, 0);
            if (gap < match.from) tki_begin_segment(&writer, gap, step->invert);
            if (match.from < size) tki_begin_segment(&writer, match.from, !step->invert);
            last_end = match.to;
        }
        if (last_end == size) tki_finish_word(&writer, size);
        ranges->size += (writer.next - first) * (int64_t)sizeof *first;
    }
}

void tki_append_marked(tki_scratch *scratch, tki_buffer *buffer, const char *at, const char *end, int32_t mark) {
    char spelled[4] = "";
    const int mark_size = tki_put_char(spelled, mark);
    int64_t spaces = 0;
    for (const char *c = at; c < end; c++) spaces += *c == ' ' ? 1 : 0;
    const int64_t size = end - at + spaces * (mark_size - 1);
    char *to = (char *)tki_buffer_room(scratch, buffer, size + (int64_t)sizeof spelled);
    if (!to) return;
    for (; at < end; at++) {
        if (*at == ' ') {
            memcpy(to, spelled, sizeof spelled);
            to += mark_size;
        } else {
            *to++ = *at;
        }
    }
    buffer->size += size;
}

/* Whether the step puts a space in front of a word that lies at this place. */
static bool tki_needs_prefix(const tki_pre_step *step, tki_text_piece word) {
    const int32_t first = tki_char_at(word.at, word.end).code;
    if (first == ' ' || first == step->mark) return false;
    if (word.place == TKI_AT_START) return step->prefix != TKI_PREFIX_NEVER;
    return word.place == TKI_AFTER_TOKEN && step->prefix == TKI_PREFIX_ALWAYS;
}

/* Writes the words anew into `text`, and their ranges into `ranges`. `place` is that of a word at offset 0. */
static void tki_mark_spaces(const tki_pre_step *step, tki_scratch *scratch, tki_words words, tki_text_place place,
                            tki_buffer *text, tki_buffer *ranges) {
    const char *const space = " ";
    text->size = 0;
    for (int64_t i = 0; i < words.count; i++) {
        const tki_match old = words.ranges[i];
        const tki_text_piece word = {words.text + old.from, words.text + old.to, old.from ? TKI_AFTER_TOKEN : place};
        tki_match range = {text->size, 0};
        if (tki_needs_prefix(step, word)) tki_append_marked(scratch, text, space, space + 1, step->mark);
        tki_append_marked(scratch, text, word.at, word.end, step->mark);
        range.to = text->size;
        tki_buffer_add(scratch, ranges, &range, sizeof range);
    }
}

/* A step reads from one buffer of a pair and writes to the other, so each pair is swapped before it is written. */
static tki_buffer *tki_swap_buffers(tki_buffer *pair) {
    const tki_buffer read = pair[0];
    pair[0] = pair[1];
    pair[1] = read;
    pair[0].size = 0;
    return &pair[0];
}

tki_words tki_pre_tokenize(const tki_pre_tokenizer *pre_tokenizer, tki_scratch *scratch, tki_text_piece piece) {
    const tki_match whole = {0, piece.end - piece.at};
    tki_buffer *ranges = tki_swap_buffers(scratch->ranges);
    tki_buffer_add(scratch, ranges, &whole, sizeof whole);
    tki_words words = {piece.at, (const tki_match *)(void *)ranges->bytes, 1};
    for (int i = 0; i < pre_tokenizer->count && !scratch->out_of_room; i++) {
        const tki_pre_step *step = &pre_tokenizer->steps[i];
        ranges = tki_swap_buffers(scratch->ranges);
        if (step->splits) {
            for (int64_t k = 0; k < words.count; k++)
                tki_split_word(step, scratch, words.text, words.ranges[k], ranges);
            /* From here on, a word that follows a cut is a new word and no longer the rest of one. */
            if (piece.place == TKI_AFTER_CUT) piece.place = TKI_AFTER_TOKEN;
        } else {
            tki_buffer *text = tki_swap_buffers(scratch->marked);
            tki_mark_spaces(step, scratch, words, piece.place, text, ranges);
            words.text = text->bytes;
        }
        words.ranges = (const tki_match *)(void *)ranges->bytes;
        words.count = ranges->size / (int64_t)sizeof(tki_match);
    }
    if (scratch->out_of_room) words.count = 0;
    return words;
}

tki_neighbours tki_neighbouring_bytes(tki_neighbours characters) {
    char left[4] = "", right[4] = "";
    const int left_size = tki_put_char(left, characters.left);
    tki_put_char(right, characters.right);
    const tki_neighbours bytes = {left[left_size - 1] & 0xFF, right[0] & 0xFF};
    return bytes;
}

/* Whether no word of the split spans a cut that has a match, or a gap, on each side. */
static bool tki_split_ends_word(const tki_pre_step *step, bool left_matches, bool right_matches) {
    const bool in_one_gap = !left_matches && !right_matches;
    if (in_one_gap) return step->behavior == TKI_SPLIT_REMOVED && step->invert;
    return !tki_segments_join(step->behavior, left_matches != step->invert, right_matches != step->invert);
}

static tki_cut_effect tki_effect_on_split(const tki_pre_step *step, tki_neighbours neighbours) {
    if (step->reads_bytes) {
        const tki_neighbours bytes = tki_neighbouring_bytes(neighbours);
        neighbours.left = tki_byte_spelling(bytes.left);
        neighbours.right = tki_byte_spelling(bytes.right);
    }
    const int sides = tki_pattern_sides(&step->pattern, neighbours.left, neighbours.right);
    if (!sides) return TKI_CUT_CHANGES_WORDS;
    for (int left = 0; left < 2; left++) {
        for (int right = 0; right < 2; right++) {
            const bool may_arise = sides & tki_sides_bit(left, right);
            if (may_arise && !tki_split_ends_word(step, left, right)) return TKI_CUT_DIVIDES_WORD;
        }
    }
    return TKI_CUT_KEEPS_WORDS;
}

/* Once a step is sure to end a word at the cut, the later ones cannot see across it. */
tki_cut_effect tki_effect_of_cut(const tki_pre_tokenizer *pre_tokenizer, tki_neighbours *neighbours) {
    bool follows_split = false;
    for (int i = 0; i < pre_tokenizer->count; i++) {
        const tki_pre_step *step = &pre_tokenizer->steps[i];
        if (step->splits) {
            const tki_cut_effect effect = tki_effect_on_split(step, *neighbours);
            if (effect != TKI_CUT_DIVIDES_WORD) return effect;
            follows_split = true;
        } else {
            if (neighbours->right == ' ') neighbours->right = step->mark;
            const bool gains_prefix = follows_split && step->prefix == TKI_PREFIX_ALWAYS;
            if (gains_prefix && neighbours->right != step->mark) return TKI_CUT_CHANGES_WORDS;
        }
    }
    return TKI_CUT_DIVIDES_WORD;
}

bool tki_adds_prefix(const tki_pre_tokenizer *pre_tokenizer) {
    for (int i = 0; i < pre_tokenizer->count; i++)
        if (pre_tokenizer->steps[i].prefix != TKI_PREFIX_NEVER) return true;
    return false;
}

void tki_pre_tokenizer_close(tki_env *env, tki_pre_tokenizer *pre_tokenizer) {
    for (int i = 0; i < pre_tokenizer->count; i++) tki_pattern_close(env, &pre_tokenizer->steps[i].pattern);
}
