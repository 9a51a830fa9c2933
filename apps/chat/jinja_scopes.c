/* Gives every variable a slot, by Jinja's rules. A name that a scope sets anywhere is a variable of that whole scope,
 * and starts as a copy of the one that it hides. If no scope around it mentions the name, and the first thing that the
 * scope does with it is to set it outside any `if`, it starts undefined, even if the template is given such a variable.
 *
 * So each scope is walked twice: to see what it does with each name, and then to write the slots into its nodes and to
 * go into its inner scopes. */
#include "jinja_tree.h"

typedef struct name_use {
    jinja_value name;
    bool is_set;
    bool is_first_set; /* It is set outside any `if` before anything else is done with it. */
    int64_t slot;
} name_use;

typedef struct scope_walk {
    jinja_run *run;
    jinja_program *program;
    jinja_dict *globals;
    const struct scope_walk *outer;
    jinja_scope *scope;
    jinja_dict *numbers; /* of each name among `uses` */
    name_use *uses;
    int64_t use_count, use_capacity;
    bool is_second_walk;
    bool is_loop_body;
    int64_t macro_slot; /* the first slot of the macro around it, or 0 */
} scope_walk;

static int64_t new_slot(const scope_walk *walk) { return walk->program->slot_count++; }

static name_use *find_use(const scope_walk *walk, jinja_value name) {
    const jinja_value *number = jinja_dict_find(walk->run, walk->numbers, name);
    return number ? &walk->uses[number->integer] : NULL;
}

static void note_use(scope_walk *walk, jinja_value name, bool sets, bool is_conditional) {
    name_use *use = find_use(walk, name);
    if (!use) {
        jinja_dict_set(walk->run, walk->numbers, name, jinja_integer(walk->use_count));
        walk->uses = jinja_grow(walk->run, walk->uses, &walk->use_capacity, walk->use_count + 1, sizeof *use);
        use = &walk->uses[walk->use_count++];
        *use = (name_use){.name = name, .is_first_set = sets && !is_conditional};
    }
    if (sets) use->is_set = true;
}

static int64_t global_slot(const scope_walk *walk, jinja_value name) {
    const jinja_value *known = jinja_dict_find(walk->run, walk->globals, name);
    if (known) return known->integer;
    const tk_bytes text = jinja_bytes(name);
    const bool is_special =
        jinja_spells(text, "varargs") || jinja_spells(text, "kwargs") || jinja_spells(text, "caller");
    if (is_special && walk->macro_slot)
        jinja_fail(walk->run, "a macro's \"%s\" is not implemented", jinja_excerpt(walk->run, text));
    const int64_t slot = new_slot(walk);
    jinja_dict_set(walk->run, walk->globals, name, jinja_integer(slot));
    return slot;
}

/* The slot that the name has outside the scope's own variables, or -1 if no scope around it mentions it. */
static int64_t outer_slot(const scope_walk *walk, jinja_value name) {
    const bool is_loop = jinja_spells(jinja_bytes(name), "loop");
    for (const scope_walk *around = walk; around; around = around->outer) {
        const name_use *use = around == walk ? NULL : find_use(around, name);
        if (use) return use->slot;
        if (!is_loop || !around->is_loop_body) continue;
        if (!around->scope->loop_slot) around->scope->loop_slot = new_slot(walk);
        return around->scope->loop_slot;
    }
    return -1;
}

static void choose_slots(scope_walk *walk) {
    jinja_scope *scope = walk->scope;
    scope->variables = jinja_take(walk->run, walk->use_count, sizeof *scope->variables);
    for (int64_t i = 0; i < walk->use_count; i++) {
        name_use *use = &walk->uses[i];
        int64_t hidden = outer_slot(walk, use->name);
        if (hidden < 0 && !use->is_first_set) hidden = global_slot(walk, use->name);
        use->slot = use->is_set ? new_slot(walk) : hidden;
        if (use->is_set)
            scope->variables[scope->variable_count++] = (jinja_variable){use->slot, hidden, jinja_bytes(use->name)};
    }
}

static void visit_name(scope_walk *walk, jinja_node *name, bool sets, bool is_conditional) {
    if (walk->is_second_walk) {
        name->slot = find_use(walk, name->value)->slot;
        return;
    }
    if (sets && jinja_spells(jinja_bytes(name->value), "loop"))
        for (const scope_walk *around = walk; around; around = around->outer)
            if (around->is_loop_body) jinja_fail(walk->run, "\"loop\" cannot be set inside a loop");
    note_use(walk, name->value, sets, is_conditional);
}

void jinja_need_builtin(jinja_run *run, const jinja_node *node) {
    if (node->builtin || (node->kind != JINJA_NODE_FILTER && node->kind != JINJA_NODE_TEST)) return;
    run->line = node->line;
    jinja_fail(run, "the %s \"%s\" is not implemented", node->kind == JINJA_NODE_TEST ? "test" : "filter",
               jinja_excerpt(run, jinja_bytes(node->value)));
}

static void visit(scope_walk *walk, jinja_node *node, bool is_conditional);

/* NOLINTBEGIN(misc-no-recursion): jinja_descend and the parser limit the depth */

static void visit_targets(scope_walk *walk, jinja_node *target, bool is_conditional) {
    for (; target; target = target->next) {
        if (target->kind == JINJA_NODE_NAME) visit_name(walk, target, true, is_conditional);
        visit_targets(walk, target->items, is_conditional);
        visit(walk, target->left, is_conditional);
    }
}

static void visit_contents(scope_walk *walk) {
    visit_targets(walk, walk->scope->parameters, false);
    for (const jinja_node *parameter = walk->scope->parameters; parameter; parameter = parameter->next)
        visit(walk, parameter->right, false);
    visit(walk, walk->scope->condition, false);
    visit(walk, walk->scope->statements, false);
}

static void walk_scope(scope_walk *walk) {
    const int first_line = walk->run->line;
    walk->numbers = jinja_new_dict(walk->run, 0).dict;
    visit_contents(walk);
    walk->run->line = first_line;
    choose_slots(walk);
    walk->is_second_walk = true;
    visit_contents(walk);
}

static void visit_inner_scope(const scope_walk *outer, jinja_node *owner, jinja_scope *scope) {
    if (!scope || !outer->is_second_walk) return;
    scope_walk walk = {.run = outer->run,
                       .program = outer->program,
                       .globals = outer->globals,
                       .outer = outer,
                       .scope = scope,
                       .is_loop_body = owner->kind == JINJA_NODE_FOR && scope == owner->scope,
                       .macro_slot = outer->macro_slot};
    walk.run->line = owner->line;
    if (owner->kind == JINJA_NODE_MACRO) {
        owner->slot = outer->macro_slot;
        scope->first_slot = new_slot(&walk);
        walk.macro_slot = scope->first_slot;
    }
    walk_scope(&walk);
    scope->end_slot = walk.program->slot_count;
}

/* Visits a node and those that follow it. */
static void visit(scope_walk *walk, jinja_node *node, bool is_conditional) {
    for (; node; node = node->next) {
        walk->run->line = node->line;
        jinja_descend(walk->run);
        if (node->kind == JINJA_NODE_NAME) visit_name(walk, node, false, is_conditional);
        /* As in Jinja, a filter that is missing is an error at once, unless an `if` might pass it by. */
        if (!is_conditional) jinja_need_builtin(walk->run, node);
        const bool is_inside_if = is_conditional || node->kind == JINJA_NODE_IF || node->kind == JINJA_NODE_CONDITIONAL;
        visit(walk, node->condition, is_inside_if);
        visit(walk, node->left, is_inside_if);
        visit(walk, node->right, is_inside_if);
        visit(walk, node->items, is_inside_if);
        visit_targets(walk, node->target, is_inside_if);
        visit_inner_scope(walk, node, node->filter);
        visit_inner_scope(walk, node, node->scope);
        visit_inner_scope(walk, node, node->otherwise);
        jinja_ascend(walk->run);
    }
}

/* NOLINTEND(misc-no-recursion) */

void jinja_assign_slots(jinja_run *run, jinja_program *program) {
    scope_walk walk = {.run = run, .program = program, .globals = jinja_new_dict(run, 0).dict, .scope = &program->top};
    /* Slot 0 holds the number of the call for macros that are in no other macro, which is always 0. */
    program->slot_count = 1;
    program->globals = walk.globals;
    walk_scope(&walk);
}
