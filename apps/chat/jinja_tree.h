/* A compiled template: its syntax tree, in which every variable has been given a slot in one array of values. */
#pragma once
#include "jinja_builtins.h"
#include "jinja_operators.h"

/* Each comment names the fields of jinja_node that the kind uses. */
typedef enum jinja_node_kind {
    /* Expressions */
    JINJA_NODE_CONSTANT,   /* value */
    JINJA_NODE_NAME,       /* the variable called `value`, in `slot`; a macro's parameter may have a default, `right` */
    JINJA_NODE_LIST,       /* [items] */
    JINJA_NODE_TUPLE,      /* (items) */
    JINJA_NODE_DICT,       /* {items}, in which each key is followed by its value */
    JINJA_NODE_FIELD,      /* left.value, where nothing has a method of that name */
    JINJA_NODE_ATTRIBUTE,  /* left.value, where something has */
    JINJA_NODE_SUBSCRIPT,  /* left[right] */
    JINJA_NODE_SLICE,      /* left[items], of which there are three */
    JINJA_NODE_CALL,       /* left(items) */
    JINJA_NODE_FILTER,     /* left | value(items); `builtin` is NULL if it is not implemented */
    JINJA_NODE_TEST,       /* left is value(items); likewise */
    JINJA_NODE_NOT,        /* not left */
    JINJA_NODE_SIGN,       /* operation left */
    JINJA_NODE_ARITHMETIC, /* left operation right */
    JINJA_NODE_AND,        /* left and right */
    JINJA_NODE_OR,         /* left or right */
    JINJA_NODE_CONCATENATE, /* items, with ~ between them */
    JINJA_NODE_COMPARE,     /* left, followed by items that are JINJA_NODE_OPERAND */
    JINJA_NODE_CONDITIONAL, /* left if condition else right; `right` is optional */
    JINJA_NODE_CAPTURE,     /* the output of `scope`, which is the inside of a set block or a filter block */
    /* Parts of expressions */
    JINJA_NODE_OPERAND,         /* operation left */
    JINJA_NODE_KEYWORD,         /* the argument value=left */
    JINJA_NODE_SPREAD,          /* the arguments *left */
    JINJA_NODE_SPREAD_KEYWORDS, /* the arguments **left */
    /* Statements */
    JINJA_NODE_OUTPUT,     /* {{ left }}, which is a constant for plain text */
    JINJA_NODE_IF,         /* items that are JINJA_NODE_BRANCH */
    JINJA_NODE_FOR,        /* a loop over `left` that runs `scope`, with the optional scopes `filter` and `otherwise` */
    JINJA_NODE_SET,        /* set target = left */
    JINJA_NODE_WITH,       /* `scope`, whose parameters get the items of `left` */
    JINJA_NODE_MACRO,      /* macro target, which runs `scope`; `slot` is the first slot of the macro around it, or 0 */
    JINJA_NODE_GENERATION, /* {% generation %} around `scope` */
    JINJA_NODE_BREAK,
    JINJA_NODE_CONTINUE,
    /* Parts of statements */
    JINJA_NODE_BRANCH /* if condition: the statements `items`; an else has no condition */
} jinja_node_kind;

typedef struct jinja_node {
    jinja_node_kind kind;
    int line;
    struct jinja_node *next; /* in a list of items or statements */
    struct jinja_node *left, *right, *condition;
    struct jinja_node *items;
    int64_t item_count;
    struct jinja_node *target; /* a name, a tuple of targets, or a namespace's attribute */
    struct jinja_scope *scope, *filter, *otherwise;
    jinja_value value;
    int64_t slot;
    jinja_operator operation;
    const jinja_builtin *builtin;
} jinja_node;

/* On entering a scope, a variable starts with the value of the one that it hides. */
typedef struct jinja_variable {
    int64_t slot;
    int64_t hidden_slot; /* -1 if it starts undefined */
    tk_bytes name;
} jinja_variable;

/* A part of the template that has variables of its own, such as the body of a loop. What it sets is not seen outside.
 */
typedef struct jinja_scope {
    jinja_node *parameters; /* a list of targets that get their values from outside */
    jinja_node *statements;
    jinja_node *condition; /* in place of statements, for a loop's filter */
    jinja_variable *variables;
    int64_t variable_count;
    int64_t loop_slot;            /* of the variable `loop` in a loop's body, or 0 if nothing reads that */
    int64_t first_slot, end_slot; /* of a macro, with its inner scopes; the first holds the number of the call */
} jinja_scope;

typedef struct jinja_program {
    jinja_scope top;
    int64_t slot_count;
    const jinja_dict *globals; /* the slot of each name that may come from outside the template */
    bool has_generation_marks;
} jinja_program;

/* The first builds the tree, and the second then gives the variables their slots. */
jinja_program *jinja_parse(jinja_run *run, tk_bytes source);
void jinja_assign_slots(jinja_run *run, jinja_program *program);
/* Fails if the node is a filter or a test that is not implemented. */
void jinja_need_builtin(jinja_run *run, const jinja_node *node);
