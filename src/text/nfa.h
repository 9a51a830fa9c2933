/* A regular expression as a graph of nodes: a nondeterministic automaton whose forks have an order of preference.
 * A backtracking matcher would walk it depth first, and the first walk to reach TKI_NFA_ACCEPT is the match.
 * Every cycle takes a character, since the parser refuses to repeat what can be empty. */
#pragma once
#include "text/regex.h"

enum { TKI_NFA_MOST_NODES = 2048 };

/* The first three nodes. The `next` of the start is where the pattern begins. */
enum { TKI_NFA_FAIL, TKI_NFA_ACCEPT, TKI_NFA_START };

typedef enum tki_nfa_kind {
    TKI_NFA_FIXED,    /* one of those three */
    TKI_NFA_CHAR,     /* takes a character of `set`, and goes to `next` */
    TKI_NFA_FORK,     /* goes to `tried`, or to `next` if that leads to no match */
    TKI_NFA_AHEAD,    /* goes to `next` if `tried` leads to a match */
    TKI_NFA_NOT_AHEAD /* goes to `next` if it does not */
} tki_nfa_kind;

typedef struct tki_nfa_node {
    tki_nfa_kind kind;
    int tried, next;
    tki_char_set set;   /* it belongs to the tree */
    bool in_look_ahead; /* what it takes is no part of the match */
} tki_nfa_node;

typedef struct tki_nfa {
    tki_nfa_node nodes[TKI_NFA_MOST_NODES];
    int order[TKI_NFA_MOST_NODES]; /* each node stands after all that it reaches without taking a character */
    int count;
} tki_nfa;

/* Returns the graph, for the caller to free before the tree; or NULL, with an error at `place`. */
TKI_API tki_nfa *tki_nfa_build(const tki_regex *regex, tki_json place);
