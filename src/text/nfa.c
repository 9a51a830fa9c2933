/* Thompson's construction, from the end of the pattern to its start: each part is told the node that follows it, and
 * returns the node at which it begins. A count is written out as copies. */
#include "text/nfa.h"

typedef struct tki_nfa_builder {
    tki_nfa *nfa;
    const tki_regex *regex;
    tki_json place;
    int open_look_aheads;
} tki_nfa_builder;

/* After a failure it returns TKI_NFA_FAIL, and the graph is thrown away. */
static int tki_nfa_add(tki_nfa_builder *builder, tki_nfa_kind kind, int tried, int next) {
    tki_nfa *nfa = builder->nfa;
    if (nfa->count == TKI_NFA_MOST_NODES) {
        tki_json_fail_as(builder->place, TK_ERROR_UNSUPPORTED,
                         "with its counts written out, the pattern has more than %d parts", TKI_NFA_MOST_NODES);
        return TKI_NFA_FAIL;
    }
    tki_nfa_node *node = &nfa->nodes[nfa->count];
    node->kind = kind;
    node->tried = tried;
    node->next = next;
    node->in_look_ahead = builder->open_look_aheads > 0;
    return nfa->count++;
}

static int tki_nfa_emit(tki_nfa_builder *builder, int part, int next);

/* NOLINTNEXTLINE(misc-no-recursion): the parser limits the depth */
static int tki_nfa_emit_look_ahead(tki_nfa_builder *builder, tki_nfa_kind kind, int part, int next) {
    builder->open_look_aheads++;
    const int tried = tki_nfa_emit(builder, part, TKI_NFA_ACCEPT);
    builder->open_look_aheads--;
    return tki_nfa_add(builder, kind, tried, next);
}

/* Makes a fork choose between one more round of a repeat and leaving it. */
static void tki_nfa_aim_fork(tki_nfa_node *fork, tki_regex_greed greed, int again, int leave) {
    fork->tried = greed == TKI_REGEX_LAZY ? leave : again;
    fork->next = greed == TKI_REGEX_LAZY ? again : leave;
}

/* NOLINTNEXTLINE(misc-no-recursion): the parser limits the depth */
static int tki_nfa_emit_repeat(tki_nfa_builder *builder, const tki_regex_node *repeat, int next) {
    const tki_env *env = builder->place.env;
    tki_nfa_node *nodes = builder->nfa->nodes;
    const int child = repeat->last_child;
    int leave = next; /* where it goes if it stops before its most */
    if (repeat->greed == TKI_REGEX_POSSESSIVE) leave = tki_nfa_emit_look_ahead(builder, TKI_NFA_NOT_AHEAD, child, next);

    int entry = next;
    int required = repeat->least;
    if (repeat->most == TKI_REGEX_UNBOUNDED) {
        const int fork = tki_nfa_add(builder, TKI_NFA_FORK, 0, 0);
        const int again = tki_nfa_emit(builder, child, fork);
        tki_nfa_aim_fork(&nodes[fork], repeat->greed, again, leave);
        entry = required ? again : fork;
        required--; /* the loop's own copy serves as the last of them */
    } else {
        for (int i = repeat->least; i < repeat->most && !env->failed; i++) {
            const int again = tki_nfa_emit(builder, child, entry);
            entry = tki_nfa_add(builder, TKI_NFA_FORK, 0, 0);
            tki_nfa_aim_fork(&nodes[entry], repeat->greed, again, leave);
        }
    }
    for (int i = 0; i < required && !env->failed; i++) entry = tki_nfa_emit(builder, child, entry);
    return entry;
}

/* NOLINTNEXTLINE(misc-no-recursion): the parser limits the depth */
static int tki_nfa_emit(tki_nfa_builder *builder, int part, int next) {
    const tki_regex_node *parts = builder->regex->nodes;
    const int last = parts[part].last_child;
    int entry = next;
    switch (parts[part].kind) {
    case TKI_REGEX_CHAR:
        entry = tki_nfa_add(builder, TKI_NFA_CHAR, 0, next);
        builder->nfa->nodes[entry].set = parts[part].set;
        break;
    case TKI_REGEX_SEQUENCE:
        for (int child = last; child; child = parts[child].previous) entry = tki_nfa_emit(builder, child, entry);
        break;
    case TKI_REGEX_CHOICE:
        entry = tki_nfa_emit(builder, last, next);
        for (int child = parts[last].previous; child; child = parts[child].previous) {
            const int tried = tki_nfa_emit(builder, child, next);
            entry = tki_nfa_add(builder, TKI_NFA_FORK, tried, entry);
        }
        break;
    case TKI_REGEX_REPEAT: entry = tki_nfa_emit_repeat(builder, &parts[part], next); break;
    case TKI_REGEX_AHEAD: entry = tki_nfa_emit_look_ahead(builder, TKI_NFA_AHEAD, last, next); break;
    case TKI_REGEX_NOT_AHEAD: entry = tki_nfa_emit_look_ahead(builder, TKI_NFA_NOT_AHEAD, last, next); break;
    }
    return entry;
}

/* Only the fork of a loop points to a later node, so few passes are needed. */
static void tki_nfa_order(tki_nfa *nfa) {
    bool is_placed[TKI_NFA_MOST_NODES] = {false};
    int placed = 0;
    while (placed < nfa->count) {
        for (int i = 0; i < nfa->count; i++) {
            const tki_nfa_node *node = &nfa->nodes[i];
            const bool stops = node->kind == TKI_NFA_FIXED || node->kind == TKI_NFA_CHAR;
            const bool is_ready = stops || (is_placed[node->tried] && is_placed[node->next]);
            if (is_placed[i] || !is_ready) continue;
            is_placed[i] = true;
            nfa->order[placed++] = i;
        }
    }
}

tki_nfa *tki_nfa_build(const tki_regex *regex, tki_json place) {
    tki_nfa *nfa = (tki_nfa *)tki_alloc(place.env, 1, sizeof *nfa, "a pattern");
    if (!nfa) return NULL;
    nfa->count = TKI_NFA_START + 1;
    tki_nfa_builder builder = {nfa, regex, place, 0};
    const int entry = tki_nfa_emit(&builder, regex->root, TKI_NFA_ACCEPT);
    if (place.env->failed) {
        tki_free(place.env, nfa);
        return NULL;
    }
    nfa->nodes[TKI_NFA_START].next = entry;
    tki_nfa_order(nfa);
    return nfa;
}
