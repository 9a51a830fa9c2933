/* Parses a regular expression into a tree. The syntax is Oniguruma's, which `tokenizers` uses, and docs/tokenizers.md
 * lists the part of it that is implemented. Anything else is an error that names it. */
#pragma once
#include "format/json.h"
#include "text/char_set.h"

enum {
    TKI_REGEX_MOST_BYTES = 8192,
    TKI_REGEX_MOST_DEPTH = 32, /* of groups, classes and quantifiers inside each other */
    TKI_REGEX_UNBOUNDED = INT32_MAX
};

/* What a pattern is made from. */
typedef struct tki_regex_source {
    const char *text;
    int64_t size;
    bool is_literal; /* each character stands for itself */
    tki_json place;  /* where errors are reported */
} tki_regex_source;

typedef enum tki_regex_kind {
    TKI_REGEX_CHAR,     /* one character of `set` */
    TKI_REGEX_SEQUENCE, /* its children, one after another */
    TKI_REGEX_CHOICE,   /* the first of its children with which the rest matches */
    TKI_REGEX_REPEAT,   /* its child, from `least` to `most` times */
    TKI_REGEX_AHEAD,    /* nothing, if its child matches here */
    TKI_REGEX_NOT_AHEAD /* nothing, if it does not */
} tki_regex_kind;

/* A possessive repeat never gives a character back. Its child is always a TKI_REGEX_CHAR. */
typedef enum tki_regex_greed { TKI_REGEX_GREEDY, TKI_REGEX_LAZY, TKI_REGEX_POSSESSIVE } tki_regex_greed;

/* Nodes refer to each other by their places in the list, and 0 stands for none. */
typedef struct tki_regex_node {
    tki_regex_kind kind;
    int last_child;
    int previous; /* the child of the same parent that comes before this one */
    tki_char_set set;
    int least, most;
    tki_regex_greed greed;
    bool can_be_empty; /* it can match without taking a character */
} tki_regex_node;

typedef struct tki_regex {
    tki_regex_node *nodes;
    int64_t count, capacity;
    int root;
} tki_regex;

/* Fills a zeroed tree, which has to be closed after a failure too. */
TKI_API void tki_regex_parse(tki_regex *regex, tki_regex_source source);
TKI_API void tki_regex_close(tki_env *env, tki_regex *regex);
