/* A recursive descent over expressions. From the loosest to the tightest, the operators are:
 *
 *     if else;  or;  and;  not;  comparisons;  + -;  ~;  * / // %;  **;  filters and tests;  signs;  . [] ()
 *
 * Unlike in Python, ** groups from the left, and a sign binds more tightly than it does. */
#include "jinja_parser.h"

/* ---- Tokens and nodes ---- */

static bool is_word(const jinja_token *token, const char *word) {
    const bool can_be_word = token->kind == JINJA_TOKEN_NAME || token->kind == JINJA_TOKEN_SYMBOL;
    return can_be_word && jinja_spells(jinja_bytes(token->value), word);
}

bool jinja_comes_next(const jinja_parser *p, const char *word) { return is_word(p->token, word); }

void jinja_skip_token(jinja_parser *p) {
    p->run->line = p->token->line;
    p->token++;
}

bool jinja_accept(jinja_parser *p, const char *word) {
    if (!jinja_comes_next(p, word)) return false;
    jinja_skip_token(p);
    return true;
}

static _Noreturn void refuse_token(jinja_parser *p, const char *expected) {
    const jinja_token *token = p->token;
    p->run->line = token->line;
    if (token->kind == JINJA_TOKEN_NAME || token->kind == JINJA_TOKEN_SYMBOL)
        jinja_fail(p->run, "expected %s, not \"%s\"", expected, jinja_excerpt(p->run, jinja_bytes(token->value)));
    jinja_fail(p->run, "expected %s, not %s", expected, jinja_kind_name(token->value));
}

void jinja_expect(jinja_parser *p, const char *word) {
    if (!jinja_accept(p, word)) refuse_token(p, arena_format(p->run->memory, "\"%s\"", word));
}

static jinja_value take_value(jinja_parser *p) {
    const jinja_value value = p->token->value;
    jinja_skip_token(p);
    return value;
}

jinja_value jinja_expect_name(jinja_parser *p) {
    if (p->token->kind != JINJA_TOKEN_NAME) refuse_token(p, "a name");
    return take_value(p);
}

void jinja_nest(jinja_parser *p) {
    if (++p->nesting > JINJA_MOST_NESTING)
        jinja_fail(p->run, "brackets or blocks are nested more than %d levels deep", JINJA_MOST_NESTING);
}

jinja_node *jinja_new_node(jinja_parser *p, jinja_node_kind kind, jinja_node *left) {
    jinja_node *node = jinja_take(p->run, 1, sizeof *node);
    node->kind = kind;
    node->line = p->run->line;
    node->left = left;
    return node;
}

void jinja_append_node(jinja_node_list *list, jinja_node *node) {
    if (list->last) {
        list->last->next = node;
    } else {
        list->first = node;
    }
    list->last = node;
    list->count++;
}

jinja_node *jinja_with_items(jinja_node *node, jinja_node_list items) {
    node->items = items.first;
    node->item_count = items.count;
    return node;
}

static jinja_node *constant(jinja_parser *p, jinja_value value) {
    jinja_node *node = jinja_new_node(p, JINJA_NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

jinja_node *jinja_attribute_node(jinja_parser *p, jinja_node *owner, jinja_value name) {
    const bool may_be_method = jinja_is_method_name(jinja_bytes(name));
    jinja_node *node = jinja_new_node(p, may_be_method ? JINJA_NODE_ATTRIBUTE : JINJA_NODE_FIELD, owner);
    node->value = name;
    return node;
}

/* Moves past the comma before another item and returns true, or past the closing bracket and returns false. */
static bool has_more_items(jinja_parser *p, const jinja_node_list *items, const char *closing) {
    if (items->count > 0 && !jinja_accept(p, ",")) {
        jinja_expect(p, closing);
        return false;
    }
    return !jinja_accept(p, closing);
}

/* NOLINTBEGIN(misc-no-recursion): jinja_nest limits the depth */

/* ---- Literals and names ---- */

jinja_node *jinja_parse_tuple(jinja_parser *p, jinja_node *(*parse_item)(jinja_parser *p)) {
    jinja_node *first = parse_item(p);
    if (!jinja_comes_next(p, ",")) return first;
    jinja_node_list items = {0};
    jinja_append_node(&items, first);
    while (jinja_accept(p, ",")) {
        if (jinja_comes_next(p, ")") || jinja_comes_next(p, "}}") || jinja_comes_next(p, "%}")) break;
        jinja_append_node(&items, parse_item(p));
    }
    return jinja_with_items(jinja_new_node(p, JINJA_NODE_TUPLE, NULL), items);
}

static jinja_node *parse_list(jinja_parser *p) {
    jinja_node *list = jinja_new_node(p, JINJA_NODE_LIST, NULL);
    jinja_node_list items = {0};
    while (has_more_items(p, &items, "]")) jinja_append_node(&items, jinja_parse_expression(p));
    return jinja_with_items(list, items);
}

static jinja_node *parse_dict(jinja_parser *p) {
    jinja_node *dict = jinja_new_node(p, JINJA_NODE_DICT, NULL);
    jinja_node_list items = {0};
    while (has_more_items(p, &items, "}")) {
        jinja_append_node(&items, jinja_parse_expression(p));
        jinja_expect(p, ":");
        jinja_append_node(&items, jinja_parse_expression(p));
    }
    return jinja_with_items(dict, items);
}

/* A list or a tuple of constants is made once, since `role in ["user", "tool"]` may be asked for every message. */
static jinja_node *folded(jinja_parser *p, jinja_node *node) {
    if (node->kind != JINJA_NODE_LIST && node->kind != JINJA_NODE_TUPLE) return node;
    for (const jinja_node *item = node->items; item; item = item->next)
        if (item->kind != JINJA_NODE_CONSTANT) return node;
    jinja_value *values = jinja_take(p->run, node->item_count, sizeof *values);
    jinja_value sequence = jinja_tuple(values, 0);
    for (const jinja_node *item = node->items; item; item = item->next) values[sequence.count++] = item->value;
    if (node->kind == JINJA_NODE_LIST) sequence.kind = JINJA_LIST;
    return constant(p, sequence);
}

/* Strings that follow one another are joined. */
static jinja_node *parse_strings(jinja_parser *p) {
    jinja_value string = take_value(p);
    while (p->token->kind == JINJA_TOKEN_STRING) jinja_add_string(p->run, &string, take_value(p));
    /* Threads share the template's strings, so nothing may be added to them in place. */
    string.buffer = NULL;
    return constant(p, string);
}

static jinja_node *parse_primary(jinja_parser *p) {
    if (p->token->kind == JINJA_TOKEN_STRING) return parse_strings(p);
    if (p->token->kind == JINJA_TOKEN_NUMBER) return constant(p, take_value(p));
    if (jinja_accept(p, "true") || jinja_accept(p, "True")) return constant(p, jinja_bool(true));
    if (jinja_accept(p, "false") || jinja_accept(p, "False")) return constant(p, jinja_bool(false));
    if (jinja_accept(p, "none") || jinja_accept(p, "None")) return constant(p, jinja_none());
    if (jinja_accept(p, "[")) return folded(p, parse_list(p));
    if (jinja_accept(p, "{")) return parse_dict(p);
    if (jinja_accept(p, "(")) {
        if (jinja_accept(p, ")")) return constant(p, jinja_tuple(NULL, 0));
        jinja_node *inside = jinja_parse_tuple(p, jinja_parse_expression);
        jinja_expect(p, ")");
        return folded(p, inside);
    }
    if (p->token->kind != JINJA_TOKEN_NAME) refuse_token(p, "an expression");
    jinja_node *name = constant(p, take_value(p));
    name->kind = JINJA_NODE_NAME;
    return name;
}

/* ---- What follows a value ---- */

static jinja_node *parse_argument(jinja_parser *p) {
    if (jinja_accept(p, "*")) return jinja_new_node(p, JINJA_NODE_SPREAD, jinja_parse_expression(p));
    if (jinja_accept(p, "**")) return jinja_new_node(p, JINJA_NODE_SPREAD_KEYWORDS, jinja_parse_expression(p));
    if (p->token->kind != JINJA_TOKEN_NAME || !is_word(p->token + 1, "=")) return jinja_parse_expression(p);
    const jinja_value name = take_value(p);
    jinja_expect(p, "=");
    jinja_node *keyword = jinja_new_node(p, JINJA_NODE_KEYWORD, jinja_parse_expression(p));
    keyword->value = name;
    return keyword;
}

/* Reads the arguments after the opening bracket into the node's items. */
static jinja_node *parse_arguments(jinja_parser *p, jinja_node *call) {
    jinja_node_list arguments = {0};
    bool has_special = false; /* an argument with a name or a star */
    while (has_more_items(p, &arguments, ")")) {
        jinja_node *argument = parse_argument(p);
        const bool is_special = argument->kind == JINJA_NODE_KEYWORD || argument->kind == JINJA_NODE_SPREAD ||
                                argument->kind == JINJA_NODE_SPREAD_KEYWORDS;
        if (has_special && !is_special) jinja_fail(p->run, "an argument without a name follows one with a name");
        has_special = is_special;
        jinja_append_node(&arguments, argument);
    }
    return jinja_with_items(call, arguments);
}

static jinja_node *parse_slice_bound(jinja_parser *p) {
    if (jinja_comes_next(p, ":") || jinja_comes_next(p, "]")) return constant(p, jinja_none());
    return jinja_parse_expression(p);
}

/* Reads an index or a slice, after the opening bracket. */
static jinja_node *parse_subscript(jinja_parser *p, jinja_node *owner) {
    jinja_node *node = jinja_new_node(p, JINJA_NODE_SUBSCRIPT, owner);
    jinja_node *first = jinja_comes_next(p, ":") ? constant(p, jinja_none()) : jinja_parse_expression(p);
    if (jinja_accept(p, ":")) {
        jinja_node_list bounds = {0};
        jinja_append_node(&bounds, first);
        jinja_append_node(&bounds, parse_slice_bound(p));
        jinja_append_node(&bounds, jinja_accept(p, ":") ? parse_slice_bound(p) : constant(p, jinja_none()));
        node->kind = JINJA_NODE_SLICE;
        jinja_with_items(node, bounds);
    } else {
        node->right = first;
    }
    jinja_expect(p, "]");
    return node;
}

static jinja_node *parse_after_dot(jinja_parser *p, jinja_node *owner) {
    if (p->token->value.kind != JINJA_INTEGER) return jinja_attribute_node(p, owner, jinja_expect_name(p));
    jinja_node *node = jinja_new_node(p, JINJA_NODE_SUBSCRIPT, owner);
    node->right = constant(p, take_value(p));
    return node;
}

static jinja_node *parse_postfixes(jinja_parser *p, jinja_node *node) {
    for (;;) {
        if (jinja_accept(p, ".")) {
            node = parse_after_dot(p, node);
        } else if (jinja_accept(p, "[")) {
            node = parse_subscript(p, node);
        } else if (jinja_accept(p, "(")) {
            node = parse_arguments(p, jinja_new_node(p, JINJA_NODE_CALL, node));
        } else {
            return node;
        }
    }
}

jinja_node *jinja_parse_filter(jinja_parser *p, jinja_node *subject) {
    jinja_node *filter = jinja_new_node(p, JINJA_NODE_FILTER, subject);
    filter->value = jinja_expect_name(p);
    filter->builtin = jinja_find_filter(jinja_bytes(filter->value));
    return jinja_accept(p, "(") ? parse_arguments(p, filter) : filter;
}

/* A test may have one argument without brackets, as in `n is divisibleby 3`. */
static bool starts_test_argument(const jinja_parser *p) {
    if (p->token->kind == JINJA_TOKEN_SYMBOL) return jinja_comes_next(p, "[") || jinja_comes_next(p, "{");
    return !jinja_comes_next(p, "else") && !jinja_comes_next(p, "or") && !jinja_comes_next(p, "and");
}

static jinja_node *parse_test(jinja_parser *p, jinja_node *subject) {
    const bool is_negated = jinja_accept(p, "not");
    jinja_node *test = jinja_new_node(p, JINJA_NODE_TEST, subject);
    test->value = jinja_expect_name(p);
    test->builtin = jinja_find_test(jinja_bytes(test->value));
    if (jinja_accept(p, "(")) {
        parse_arguments(p, test);
    } else if (starts_test_argument(p)) {
        if (jinja_comes_next(p, "is")) jinja_fail(p->run, "one test follows another without brackets");
        test->items = parse_postfixes(p, parse_primary(p));
        test->item_count = 1;
    }
    return is_negated ? jinja_new_node(p, JINJA_NODE_NOT, test) : test;
}

/* ---- Operators ---- */

/* Moves past an operator from `first` to `last` if one comes next, and returns a node that holds it. Otherwise NULL. */
static jinja_node *accept_operator(jinja_parser *p, jinja_node_kind kind, jinja_operator first, jinja_operator last) {
    for (int operation = first; operation <= (int)last; operation++) {
        if (!jinja_accept(p, jinja_operator_name((jinja_operator)operation))) continue;
        jinja_node *node = jinja_new_node(p, kind, NULL);
        node->operation = (jinja_operator)operation;
        return node;
    }
    return NULL;
}

static jinja_node *parse_signed(jinja_parser *p) {
    jinja_node *sign = accept_operator(p, JINJA_NODE_SIGN, JINJA_ADD, JINJA_SUBTRACT);
    if (!sign) return parse_postfixes(p, parse_primary(p));
    jinja_nest(p);
    sign->left = parse_signed(p);
    p->nesting--;
    return sign;
}

static jinja_node *parse_filtered(jinja_parser *p) {
    jinja_node *node = parse_signed(p);
    for (;;) {
        if (jinja_accept(p, "|")) {
            node = jinja_parse_filter(p, node);
        } else if (jinja_accept(p, "is")) {
            node = parse_test(p, node);
        } else if (jinja_accept(p, "(")) {
            node = parse_arguments(p, jinja_new_node(p, JINJA_NODE_CALL, node));
        } else {
            return node;
        }
    }
}

static jinja_node *parse_arithmetic(jinja_parser *p, jinja_operator first, jinja_operator last,
                                    jinja_node *(*parse_operand)(jinja_parser *p)) {
    jinja_node *left = parse_operand(p);
    for (jinja_node *node; (node = accept_operator(p, JINJA_NODE_ARITHMETIC, first, last));) {
        node->left = left;
        node->right = parse_operand(p);
        left = node;
    }
    return left;
}

static jinja_node *parse_power(jinja_parser *p) {
    return parse_arithmetic(p, JINJA_POWER, JINJA_POWER, parse_filtered);
}

static jinja_node *parse_product(jinja_parser *p) {
    return parse_arithmetic(p, JINJA_MULTIPLY, JINJA_MODULO, parse_power);
}

static jinja_node *parse_concatenation(jinja_parser *p) {
    jinja_node *first = parse_product(p);
    if (!jinja_comes_next(p, "~")) return first;
    jinja_node_list parts = {0};
    jinja_append_node(&parts, first);
    while (jinja_accept(p, "~")) jinja_append_node(&parts, parse_product(p));
    return jinja_with_items(jinja_new_node(p, JINJA_NODE_CONCATENATE, NULL), parts);
}

static jinja_node *parse_sum(jinja_parser *p) {
    return parse_arithmetic(p, JINJA_ADD, JINJA_SUBTRACT, parse_concatenation);
}

static jinja_node *accept_comparison(jinja_parser *p) {
    const bool is_not_in = jinja_comes_next(p, "not") && is_word(p->token + 1, "in");
    if (is_not_in) jinja_skip_token(p);
    jinja_node *operand = accept_operator(p, JINJA_NODE_OPERAND, JINJA_EQUAL, JINJA_IN);
    if (operand && is_not_in) operand->operation = JINJA_NOT_IN;
    return operand;
}

static jinja_node *parse_comparison(jinja_parser *p) {
    jinja_node *first = parse_sum(p);
    jinja_node_list operands = {0};
    for (jinja_node *operand; (operand = accept_comparison(p));) {
        operand->left = parse_sum(p);
        jinja_append_node(&operands, operand);
    }
    if (operands.count == 0) return first;
    return jinja_with_items(jinja_new_node(p, JINJA_NODE_COMPARE, first), operands);
}

static jinja_node *parse_not(jinja_parser *p) {
    if (!jinja_accept(p, "not")) return parse_comparison(p);
    jinja_nest(p);
    jinja_node *node = jinja_new_node(p, JINJA_NODE_NOT, parse_not(p));
    p->nesting--;
    return node;
}

static jinja_node *parse_and(jinja_parser *p) {
    jinja_node *node = parse_not(p);
    while (jinja_accept(p, "and")) {
        node = jinja_new_node(p, JINJA_NODE_AND, node);
        node->right = parse_not(p);
    }
    return node;
}

jinja_node *jinja_parse_unconditional(jinja_parser *p) {
    jinja_node *node = parse_and(p);
    while (jinja_accept(p, "or")) {
        node = jinja_new_node(p, JINJA_NODE_OR, node);
        node->right = parse_and(p);
    }
    return node;
}

jinja_node *jinja_parse_expression(jinja_parser *p) {
    jinja_nest(p);
    jinja_node *node = jinja_parse_unconditional(p);
    while (jinja_accept(p, "if")) {
        node = jinja_new_node(p, JINJA_NODE_CONDITIONAL, node);
        node->condition = jinja_parse_unconditional(p);
        if (jinja_accept(p, "else")) node->right = jinja_parse_expression(p);
    }
    p->nesting--;
    return node;
}

/* NOLINTEND(misc-no-recursion) */
