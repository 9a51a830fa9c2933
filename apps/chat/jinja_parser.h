/* What the parser of statements needs from the parser of expressions. */
#pragma once
#include "jinja_lexer.h"
#include "jinja_tree.h"

enum { JINJA_MOST_NESTING = 100 /* of brackets and blocks in the source */ };

typedef struct jinja_parser {
    jinja_run *run;
    const jinja_token *token; /* the next one */
    int nesting;
    bool is_in_loop;
    bool has_generation_marks;
} jinja_parser;

/* A list of nodes that grows at its end. It starts as all zero. */
typedef struct jinja_node_list {
    jinja_node *first, *last;
    int64_t count;
} jinja_node_list;

/* A node on the line of the token that was taken last. */
jinja_node *jinja_new_node(jinja_parser *p, jinja_node_kind kind, jinja_node *left);
void jinja_append_node(jinja_node_list *list, jinja_node *node);
jinja_node *jinja_with_items(jinja_node *node, jinja_node_list items);

/* A word is a name or a symbol. The first looks at the next token, the second moves past it if it is the word, and the
 * third fails if it is not. */
bool jinja_comes_next(const jinja_parser *p, const char *word);
bool jinja_accept(jinja_parser *p, const char *word);
void jinja_expect(jinja_parser *p, const char *word);
jinja_value jinja_expect_name(jinja_parser *p);
void jinja_skip_token(jinja_parser *p);
/* Counts one more level of nesting, until the caller lowers `nesting` again. */
void jinja_nest(jinja_parser *p);

jinja_node *jinja_parse_expression(jinja_parser *p);
/* An expression that stops before an `if`, as the sequence of a for loop does. */
jinja_node *jinja_parse_unconditional(jinja_parser *p);
/* One item, or a tuple of several that commas separate. */
jinja_node *jinja_parse_tuple(jinja_parser *p, jinja_node *(*parse_item)(jinja_parser *p));
/* A filter's name and arguments, after the |. */
jinja_node *jinja_parse_filter(jinja_parser *p, jinja_node *subject);
/* The attribute of that name. */
jinja_node *jinja_attribute_node(jinja_parser *p, jinja_node *owner, jinja_value name);
