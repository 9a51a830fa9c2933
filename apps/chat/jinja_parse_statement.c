/* A recursive descent over a template's text and tags. */
#include "jinja_parser.h"

static jinja_scope *new_scope(jinja_parser *p) { return jinja_take(p->run, 1, sizeof(jinja_scope)); }

static jinja_node *parse_variable(jinja_parser *p) {
    static const char *const constants[] = {"true", "True", "false", "False", "none", "None", NULL};
    const jinja_value name = jinja_expect_name(p);
    for (int i = 0; constants[i]; i++)
        if (jinja_spells(jinja_bytes(name), constants[i])) jinja_fail(p->run, "%s cannot be set", constants[i]);
    jinja_node *node = jinja_new_node(p, JINJA_NODE_NAME, NULL);
    node->value = name;
    return node;
}

/* A variable, or several in brackets. */
static jinja_node *parse_target(jinja_parser *p) {
    if (!jinja_accept(p, "(")) return parse_variable(p);
    jinja_nest(p);
    jinja_node *inside = jinja_parse_tuple(p, parse_target);
    p->nesting--;
    jinja_expect(p, ")");
    return inside;
}

/* The same, or a namespace's attribute. */
static jinja_node *parse_set_target(jinja_parser *p) {
    jinja_node *target = parse_target(p);
    if (target->kind != JINJA_NODE_NAME || !jinja_accept(p, ".")) return target;
    return jinja_attribute_node(p, target, jinja_expect_name(p));
}

/* ---- Blocks ---- */

/* A tag that has a body, such as {% for %}. */
typedef struct block {
    const char *name, *end;
    int line;
} block;

static block start_block(const jinja_parser *p, const char *name, const char *end) {
    return (block){name, end, p->run->line};
}

static jinja_node *parse_statements(jinja_parser *p);

/* NOLINTBEGIN(misc-no-recursion): jinja_nest limits the depth */

/* Reads from the end of a tag up to the word of the tag that ends the body. */
static jinja_node *parse_body(jinja_parser *p, block around) {
    jinja_accept(p, ":");
    jinja_expect(p, "%}");
    jinja_nest(p);
    jinja_node *statements = parse_statements(p);
    p->nesting--;
    if (p->token->kind != JINJA_TOKEN_END) return statements;
    p->run->line = around.line;
    jinja_fail(p->run, "\"%s\" has no \"%s\"", around.name, around.end);
}

static jinja_scope *parse_scope(jinja_parser *p, block around, bool is_in_loop) {
    const bool was_in_loop = p->is_in_loop;
    p->is_in_loop = is_in_loop;
    jinja_scope *scope = new_scope(p);
    scope->statements = parse_body(p, around);
    p->is_in_loop = was_in_loop;
    return scope;
}

static jinja_node *parse_if(jinja_parser *p) {
    const block tag = start_block(p, "if", "endif");
    jinja_node *node = jinja_new_node(p, JINJA_NODE_IF, NULL);
    jinja_node_list branches = {0};
    do {
        jinja_node *branch = jinja_new_node(p, JINJA_NODE_BRANCH, NULL);
        /* Jinja takes a conditional expression after `if` and `elif` only in brackets. */
        branch->condition = jinja_parse_tuple(p, jinja_parse_unconditional);
        branch->items = parse_body(p, tag);
        jinja_append_node(&branches, branch);
    } while (jinja_accept(p, "elif"));
    if (jinja_accept(p, "else")) {
        jinja_node *branch = jinja_new_node(p, JINJA_NODE_BRANCH, NULL);
        branch->items = parse_body(p, tag);
        jinja_append_node(&branches, branch);
    }
    jinja_expect(p, tag.end);
    return jinja_with_items(node, branches);
}

static jinja_node *parse_for(jinja_parser *p) {
    const block tag = start_block(p, "for", "endfor");
    jinja_node *node = jinja_new_node(p, JINJA_NODE_FOR, NULL);
    jinja_parser at_target = *p;
    jinja_node *target = jinja_parse_tuple(p, parse_target);
    jinja_expect(p, "in");
    node->left = jinja_parse_tuple(p, jinja_parse_unconditional);
    if (jinja_accept(p, "if")) {
        /* The filter may run ahead of the body, so it needs variables of its own. */
        node->filter = new_scope(p);
        node->filter->parameters = jinja_parse_tuple(&at_target, parse_target);
        node->filter->condition = jinja_parse_expression(p);
    }
    if (jinja_accept(p, "recursive")) jinja_fail(p->run, "recursive loops are not implemented");
    node->scope = parse_scope(p, tag, true);
    node->scope->parameters = target;
    if (jinja_accept(p, "else")) node->otherwise = parse_scope(p, tag, p->is_in_loop);
    jinja_expect(p, tag.end);
    return node;
}

/* Reads the optional filters and the body of a block whose output becomes a value. */
static jinja_node *parse_capture(jinja_parser *p, block tag, bool starts_with_filter) {
    jinja_node *capture = jinja_new_node(p, JINJA_NODE_CAPTURE, NULL);
    jinja_node *filtered = starts_with_filter ? jinja_parse_filter(p, capture) : capture;
    while (jinja_accept(p, "|")) filtered = jinja_parse_filter(p, filtered);
    capture->scope = parse_scope(p, tag, p->is_in_loop);
    jinja_expect(p, tag.end);
    return filtered;
}

static jinja_node *parse_set(jinja_parser *p) {
    const block tag = start_block(p, "set", "endset");
    jinja_node *node = jinja_new_node(p, JINJA_NODE_SET, NULL);
    node->target = jinja_parse_tuple(p, parse_set_target);
    node->left = jinja_accept(p, "=") ? jinja_parse_tuple(p, jinja_parse_expression) : parse_capture(p, tag, false);
    return node;
}

static jinja_node *parse_filter_block(jinja_parser *p) {
    const block tag = start_block(p, "filter", "endfilter");
    jinja_node *node = jinja_new_node(p, JINJA_NODE_OUTPUT, NULL);
    node->left = parse_capture(p, tag, true);
    return node;
}

static jinja_node *parse_with(jinja_parser *p) {
    const block tag = start_block(p, "with", "endwith");
    jinja_node *node = jinja_new_node(p, JINJA_NODE_WITH, NULL);
    jinja_node_list targets = {0};
    jinja_node_list values = {0};
    while (!jinja_comes_next(p, "%}")) {
        if (targets.count > 0) jinja_expect(p, ",");
        jinja_append_node(&targets, jinja_parse_tuple(p, parse_target));
        jinja_expect(p, "=");
        jinja_append_node(&values, jinja_parse_expression(p));
    }
    node->left = jinja_with_items(jinja_new_node(p, JINJA_NODE_TUPLE, NULL), values);
    jinja_node *parameters = jinja_with_items(jinja_new_node(p, JINJA_NODE_TUPLE, NULL), targets);
    node->scope = parse_scope(p, tag, p->is_in_loop);
    node->scope->parameters = parameters;
    jinja_expect(p, tag.end);
    return node;
}

static jinja_node *parse_parameters(jinja_parser *p) {
    jinja_node_list parameters = {0};
    jinja_expect(p, "(");
    while (!jinja_accept(p, ")")) {
        if (parameters.count > 0) jinja_expect(p, ",");
        jinja_node *parameter = parse_variable(p);
        if (jinja_accept(p, "=")) {
            parameter->right = jinja_parse_expression(p);
        } else if (parameters.last && parameters.last->right) {
            jinja_fail(p->run, "a parameter without a default follows one that has a default");
        }
        jinja_append_node(&parameters, parameter);
    }
    return parameters.first;
}

static jinja_node *parse_macro(jinja_parser *p) {
    const block tag = start_block(p, "macro", "endmacro");
    jinja_node *node = jinja_new_node(p, JINJA_NODE_MACRO, NULL);
    node->target = parse_variable(p);
    jinja_node *parameters = parse_parameters(p);
    node->scope = parse_scope(p, tag, false);
    node->scope->parameters = parameters;
    jinja_expect(p, tag.end);
    return node;
}

/* transformers runs the body as a macro of its own, so `break` cannot leave it. */
static jinja_node *parse_generation(jinja_parser *p) {
    const block tag = start_block(p, "generation", "endgeneration");
    jinja_node *node = jinja_new_node(p, JINJA_NODE_GENERATION, NULL);
    node->scope = parse_scope(p, tag, false);
    jinja_expect(p, tag.end);
    p->has_generation_marks = true;
    return node;
}

static jinja_node *loop_control(jinja_parser *p, jinja_node_kind kind, const char *word) {
    if (!p->is_in_loop) jinja_fail(p->run, "\"%s\" is not directly inside a loop", word);
    return jinja_new_node(p, kind, NULL);
}

/* Reads a statement from its first word up to its last %}. */
static jinja_node *parse_tag(jinja_parser *p) {
    if (jinja_accept(p, "if")) return parse_if(p);
    if (jinja_accept(p, "for")) return parse_for(p);
    if (jinja_accept(p, "set")) return parse_set(p);
    if (jinja_accept(p, "macro")) return parse_macro(p);
    if (jinja_accept(p, "generation")) return parse_generation(p);
    if (jinja_accept(p, "filter")) return parse_filter_block(p);
    if (jinja_accept(p, "with")) return parse_with(p);
    if (jinja_accept(p, "break")) return loop_control(p, JINJA_NODE_BREAK, "break");
    if (jinja_accept(p, "continue")) return loop_control(p, JINJA_NODE_CONTINUE, "continue");
    const jinja_value name = jinja_expect_name(p);
    jinja_fail(p->run, "the tag \"%s\" is not implemented", jinja_excerpt(p->run, jinja_bytes(name)));
}

static bool ends_body(const jinja_parser *p) {
    if (p->token->kind != JINJA_TOKEN_NAME) return false;
    const bool is_end = jinja_starts_with(jinja_bytes(p->token->value), (tk_bytes){"end", 3});
    return is_end || jinja_comes_next(p, "elif") || jinja_comes_next(p, "else");
}

/* Reads up to the template's end, or up to the word of a tag that ends a body. */
static jinja_node *parse_statements(jinja_parser *p) {
    jinja_node_list statements = {0};
    while (p->token->kind != JINJA_TOKEN_END) {
        jinja_node *statement;
        if (jinja_accept(p, "{{")) {
            statement = jinja_new_node(p, JINJA_NODE_OUTPUT, NULL);
            statement->left = jinja_parse_tuple(p, jinja_parse_expression);
            jinja_expect(p, "}}");
        } else if (jinja_accept(p, "{%")) {
            if (ends_body(p)) break;
            statement = parse_tag(p);
            jinja_expect(p, "%}");
        } else {
            const jinja_value text = p->token->value;
            jinja_skip_token(p);
            statement = jinja_new_node(p, JINJA_NODE_OUTPUT, jinja_new_node(p, JINJA_NODE_CONSTANT, NULL));
            statement->left->value = text;
        }
        jinja_append_node(&statements, statement);
    }
    return statements.first;
}

/* NOLINTEND(misc-no-recursion) */

jinja_program *jinja_parse(jinja_run *run, tk_bytes source) {
    jinja_parser p = {.run = run, .token = jinja_tokenize(run, source)};
    jinja_program *program = jinja_take(run, 1, sizeof *program);
    program->top.statements = parse_statements(&p);
    if (p.token->kind != JINJA_TOKEN_END)
        jinja_fail(run, "\"%s\" belongs to no open block", jinja_excerpt(run, jinja_bytes(jinja_expect_name(&p))));
    program->has_generation_marks = p.has_generation_marks;
    return program;
}
