/* The pattern compiler. An input's first line is a pattern, and the rest is a text. */
#include "text/pattern.h"
#include "fuzz.h"

#include <string.h>

enum { MOST_TEXT = 48, MOST_MOVES = 3000 };

/* A backtracking matcher, which is what the tables have to agree with. */
typedef struct walker {
    const tki_nfa *nfa;
    tk_bytes text;
    int moves; /* it gives up after MOST_MOVES */
} walker;

/* The end of the first match from this node and this place, or -1. */
/* NOLINTNEXTLINE(misc-no-recursion): the moves are limited */
static int64_t walk(walker *w, int at_node, int64_t at) {
    if (at_node == TKI_NFA_ACCEPT) return at;
    if (at_node == TKI_NFA_FAIL || ++w->moves > MOST_MOVES) return -1;
    const tki_nfa_node *node = &w->nfa->nodes[at_node];
    if (node->kind == TKI_NFA_FIXED) return walk(w, node->next, at);
    if (node->kind == TKI_NFA_CHAR) {
        if (at == w->text.count) return -1;
        const tki_char next = tki_char_at(w->text.bytes + at, w->text.bytes + w->text.count);
        return tki_char_set_has(node->set, next.code) ? walk(w, node->next, at + next.size) : -1;
    }
    const int64_t tried = walk(w, node->tried, at);
    if (node->kind == TKI_NFA_FORK) return tried >= 0 ? tried : walk(w, node->next, at);
    const bool passes = (tried >= 0) == (node->kind == TKI_NFA_AHEAD);
    return passes ? walk(w, node->next, at) : -1;
}

static tki_match next_by_walking(walker *w, int64_t last_end) {
    const tk_bytes text = w->text;
    for (int64_t at = tki_max(last_end, 0); at < text.count;) {
        const int64_t end = walk(w, TKI_NFA_START, at);
        if (end > last_end) return (tki_match){at, end};
        at += tki_char_at(text.bytes + at, text.bytes + text.count).size;
    }
    return (tki_match){text.count, text.count};
}

static void check_matches(const tki_pattern *pattern, walker *w, const int32_t *states) {
    for (int64_t last_end = -1; last_end < w->text.count;) {
        const tki_match got = tki_pattern_next(pattern, states, w->text.count, last_end);
        const tki_match want = next_by_walking(w, last_end);
        REQUIRE(w->moves > MOST_MOVES || (got.from == want.from && got.to == want.to));
        last_end = got.to;
    }
}

/* Where the pattern allows a cut, the text before it has the states that it has in the whole. */
static void check_cuts(const tki_pattern *pattern, tk_bytes text, const int32_t *states) {
    for (int64_t at = 1; at < text.count; at++) {
        if (tki_continues_char(text.bytes[at])) continue;
        const int32_t left = tki_char_before(text.bytes, text.bytes + at).code;
        const int32_t right = tki_char_at(text.bytes + at, text.bytes + text.count).code;
        if (!tki_pattern_sides(pattern, left, right)) continue;
        int32_t alone[MOST_TEXT + 1];
        tki_pattern_scan(pattern, text.bytes, at, alone);
        REQUIRE(memcmp(alone, states, (size_t)at * sizeof *states) == 0);
    }
}

void fuzz_pattern(tk_context *tk, tk_bytes input) {
    tki_env *env = &tk->env;
    const char *line_end = input.count ? memchr(input.bytes, '\n', (size_t)input.count) : NULL;
    if (!line_end) return;
    const tki_regex_source source = {input.bytes, line_end - input.bytes, false, tki_json_parse(env, "input", "0", 1)};
    const tk_bytes text = {line_end + 1, tki_min(input.count - source.size - 1, MOST_TEXT)};
    tki_pattern pattern = {0};
    tki_regex regex = {0};
    tki_pattern_compile(&pattern, source);
    tki_regex_parse(&regex, source);
    tki_nfa *nfa = tki_nfa_build(&regex, source.place);
    if (nfa) {
        int32_t states[MOST_TEXT + 1];
        tki_pattern_scan(&pattern, text.bytes, text.count, states);
        check_matches(&pattern, &(walker){nfa, text, 0}, states);
        check_cuts(&pattern, text, states);
    }
    tki_free(env, nfa);
    tki_regex_close(env, &regex);
    tki_pattern_close(env, &pattern);
}
