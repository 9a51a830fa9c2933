/* Runs statements, loops and macros, and marks which message each part of the output was printed for. */
#include "jinja_render.h"

#include "jinja_iterate.h"
#include "jinja_print.h"

#include <string.h>

static void run_statements(jinja_renderer *r, const jinja_node *statement);

/* ---- Which message is being printed ---- */

/* The message that a loop's item is, as in jinja_value. Some templates first copy the messages into new dicts, so it
 * goes by where the item's role or content came from. */
static int32_t message_of(jinja_run *run, jinja_value item) {
    if (item.kind != JINJA_DICT) return 0;
    if (item.message == JINJA_TOOL_RESPONSE) return item.message;
    const jinja_value *role = jinja_dict_find(run, item.dict, jinja_literal("role"));
    if (!role) return 0;
    if (role->message) return role->message;
    const jinja_value *content = jinja_dict_find(run, item.dict, jinja_literal("content"));
    return content ? content->message : 0;
}

void jinja_note_subscript(jinja_renderer *r, const jinja_node *index, jinja_value item) {
    jinja_iteration *iteration = r->iteration;
    if (!iteration || iteration->message || index->kind != JINJA_NODE_NAME) return;
    if (index->slot == iteration->target->slot) iteration->message = message_of(r->run, item);
}

static int32_t current_message(const jinja_renderer *r) {
    for (const jinja_iteration *iteration = r->iteration; iteration; iteration = iteration->outer)
        if (iteration->message > 0) return iteration->message;
    return 0;
}

/* ---- Variables ---- */

static void enter_scope(jinja_renderer *r, const jinja_scope *scope) {
    jinja_spend(r->run, scope->variable_count / 4);
    for (int64_t i = 0; i < scope->variable_count; i++) {
        const jinja_variable *variable = &scope->variables[i];
        if (variable->hidden_slot < 0) {
            r->slots[variable->slot] = jinja_undefined(variable->name);
        } else {
            r->slots[variable->slot] = r->slots[variable->hidden_slot];
        }
    }
}

/* NOLINTBEGIN(misc-no-recursion): jinja_descend and the parser limit the depth */

static void assign(jinja_renderer *r, const jinja_node *target, jinja_value value) {
    jinja_run *run = r->run;
    jinja_spend(run, 1);
    if (target->kind == JINJA_NODE_NAME) {
        r->slots[target->slot] = value;
        return;
    }
    run->line = target->line;
    if (target->kind == JINJA_NODE_TUPLE) {
        const jinja_value list = jinja_to_list(run, value);
        if (list.count != target->item_count)
            jinja_fail(run, "%lld values are unpacked into %lld variables", (long long)list.count,
                       (long long)target->item_count);
        const jinja_value *item = list.items;
        for (const jinja_node *part = target->items; part; part = part->next) assign(r, part, *item++);
        return;
    }
    const jinja_value owner = r->slots[target->left->slot];
    if (owner.kind != JINJA_NAMESPACE)
        jinja_fail(run, "only a namespace's attributes can be set, and this is %s", jinja_kind_name(owner));
    jinja_dict_set(run, owner.dict, target->value, value);
}

static void run_scope(jinja_renderer *r, const jinja_scope *scope) {
    enter_scope(r, scope);
    run_statements(r, scope->statements);
}

/* ---- Macros, and other output that becomes a string ---- */

static jinja_value capture(jinja_renderer *r, const jinja_node *statements, int line) {
    const jinja_output outer = r->output;
    r->output = (jinja_output){.text = jinja_literal("")};
    run_statements(r, statements);
    r->run->line = line;
    const jinja_value text = jinja_captured(r->run, r->output, &r->captures);
    r->output = outer;
    return text;
}

jinja_value jinja_capture_scope(jinja_renderer *r, const jinja_node *block) {
    enter_scope(r, block->scope);
    return capture(r, block->scope->statements, block->line);
}

static const jinja_value *keyword_argument(jinja_run *run, jinja_arguments arguments, jinja_value name) {
    for (int64_t i = 0; i < arguments.keyword_count; i++)
        if (jinja_equal(run, arguments.keywords[2 * i], name)) return &arguments.keywords[2 * i + 1];
    return NULL;
}

/* The argument for the parameter at that place, or NULL. */
static const jinja_value *argument_for(jinja_run *run, jinja_arguments arguments, const jinja_node *parameter,
                                       int64_t place) {
    if (place < arguments.positional_count) return &arguments.positional[place];
    return keyword_argument(run, arguments, parameter->value);
}

static void bind_parameters(jinja_renderer *r, const jinja_node *macro, jinja_arguments arguments) {
    jinja_run *run = r->run;
    int64_t used = 0;
    int64_t place = 0;
    for (const jinja_node *parameter = macro->scope->parameters; parameter; parameter = parameter->next) {
        const jinja_value *argument = argument_for(run, arguments, parameter, place++);
        assign(r, parameter, argument ? *argument : jinja_undefined(jinja_bytes(parameter->value)));
        if (argument) used++;
    }
    if (used < arguments.positional_count + arguments.keyword_count)
        jinja_fail(run, "the macro \"%s\" got an argument for which it has no parameter",
                   jinja_excerpt(run, jinja_bytes(macro->target->value)));
    /* A default may use the other parameters. */
    place = 0;
    for (const jinja_node *parameter = macro->scope->parameters; parameter; parameter = parameter->next) {
        const bool is_given = argument_for(run, arguments, parameter, place++);
        if (!is_given && parameter->right) assign(r, parameter, jinja_evaluate(r, parameter->right));
    }
}

jinja_value jinja_call_macro(jinja_renderer *r, jinja_value macro, jinja_arguments arguments) {
    jinja_run *run = r->run;
    const int line = run->line;
    const jinja_node *definition = macro.macro;
    const jinja_scope *scope = definition->scope;
    if (r->slots[definition->slot].integer != macro.defining_call)
        jinja_fail(run, "calling a macro outside the macro that defined it is not implemented");

    const int64_t count = scope->end_slot - scope->first_slot;
    const size_t size = (size_t)count * sizeof *r->slots;
    jinja_spend(run, count);
    r->saved = jinja_grow(run, r->saved, &r->saved_capacity, r->saved_count + count, sizeof *r->saved);
    memcpy(r->saved + r->saved_count, r->slots + scope->first_slot, size);
    r->saved_count += count;

    jinja_descend(run);
    r->slots[scope->first_slot] = jinja_integer(++r->calls);
    enter_scope(r, scope);
    bind_parameters(r, definition, arguments);
    const jinja_value text = capture(r, scope->statements, line);
    jinja_ascend(run);

    r->saved_count -= count;
    memcpy(r->slots + scope->first_slot, r->saved + r->saved_count, size);
    return text;
}

/* ---- Loops ---- */

/* The items that pass the `if` of a loop. */
typedef struct filtered_items {
    jinja_generator generator;
    jinja_renderer *renderer;
    const jinja_scope *filter;
    jinja_iterator source;
} filtered_items;

static bool next_filtered(jinja_run *run, jinja_generator *generator, jinja_value *item) {
    filtered_items *items = (filtered_items *)generator;
    for (jinja_value candidate; jinja_next(run, &items->source, &candidate);) {
        assign(items->renderer, items->filter->parameters, candidate);
        if (!jinja_truth(jinja_evaluate(items->renderer, items->filter->condition))) continue;
        *item = candidate;
        return true;
    }
    return false;
}

static jinja_value items_of_loop(jinja_renderer *r, const jinja_node *node) {
    const jinja_value source = jinja_evaluate(r, node->left);
    r->run->line = node->line;
    if (!node->filter) return source;
    filtered_items *items = jinja_take(r->run, 1, sizeof *items);
    *items = (filtered_items){{next_filtered}, r, node->filter, jinja_iterate(r->run, source)};
    return (jinja_value){.kind = JINJA_GENERATOR, .generator = &items->generator};
}

static void run_iteration(jinja_renderer *r, const jinja_scope *body, jinja_value item) {
    jinja_iteration iteration = {.target = body->parameters, .outer = r->iteration};
    jinja_iteration *outer = r->iteration;
    const int64_t first = r->output.text.count;
    if (r->keeps_marks) iteration.message = message_of(r->run, item);
    enter_scope(r, body);
    assign(r, body->parameters, item);
    r->iteration = &iteration;
    run_statements(r, body->statements);
    r->iteration = outer;
    if (iteration.message && r->output.text.count > first)
        jinja_add_mark(r->run, &r->output, JINJA_MARK_ITERATION, first, iteration.message);
}

static void run_for(jinja_renderer *r, const jinja_node *node) {
    const jinja_scope *body = node->scope;
    jinja_loop unnamed = jinja_start_loop(r->run, items_of_loop(r, node));
    jinja_loop *loop = &unnamed;
    if (body->loop_slot) {
        /* The template could keep `loop` in a namespace, so it has to outlast this function. */
        loop = jinja_take(r->run, 1, sizeof *loop);
        *loop = unnamed;
    }
    /* Jinja runs the `else` unless the body has run to its end at least once. */
    bool has_finished_body = false;
    while (jinja_advance_loop(r->run, loop)) {
        if (body->loop_slot) r->slots[body->loop_slot] = (jinja_value){.kind = JINJA_LOOP, .loop = loop};
        run_iteration(r, body, loop->current);
        const jinja_flow flow = r->flow;
        r->flow = JINJA_GOES_ON;
        r->run->line = node->line;
        if (flow == JINJA_BREAKS) break;
        if (flow == JINJA_GOES_ON) has_finished_body = true;
    }
    if (node->otherwise && !has_finished_body) run_scope(r, node->otherwise);
}

/* ---- The other statements ---- */

static void run_output(jinja_renderer *r, const jinja_node *node) {
    const jinja_value value = jinja_evaluate(r, node->left);
    r->run->line = node->line;
    if (r->flow == JINJA_GOES_ON) jinja_emit(r->run, &r->output, jinja_to_string(r->run, value));
}

static void run_if(jinja_renderer *r, const jinja_node *node) {
    const jinja_node *branch = node->items;
    while (branch && branch->condition && !jinja_truth(jinja_evaluate(r, branch->condition))) branch = branch->next;
    if (branch) run_statements(r, branch->items);
}

static void run_set(jinja_renderer *r, const jinja_node *node) {
    const jinja_value value = jinja_evaluate(r, node->left);
    if (r->flow == JINJA_GOES_ON) assign(r, node->target, value);
}

static void run_with(jinja_renderer *r, const jinja_node *node) {
    const jinja_value values = jinja_evaluate(r, node->left);
    enter_scope(r, node->scope);
    assign(r, node->scope->parameters, values);
    run_statements(r, node->scope->statements);
}

static void define_macro(jinja_renderer *r, const jinja_node *node) {
    const int64_t call = r->slots[node->slot].integer;
    assign(r, node->target, (jinja_value){.kind = JINJA_MACRO, .macro = node, .defining_call = call});
}

static void run_generation(jinja_renderer *r, const jinja_node *node) {
    const int64_t first = r->output.text.count;
    run_scope(r, node->scope);
    if (r->keeps_marks) jinja_add_mark(r->run, &r->output, JINJA_MARK_GENERATION, first, current_message(r));
}

static void run_loop_control(jinja_renderer *r, const jinja_node *node) {
    r->flow = node->kind == JINJA_NODE_BREAK ? JINJA_BREAKS : JINJA_CONTINUES;
}

static void run_statements(jinja_renderer *r, const jinja_node *statement) {
    static void (*const runners[])(jinja_renderer *, const jinja_node *) = {[JINJA_NODE_OUTPUT] = run_output,
                                                                            [JINJA_NODE_IF] = run_if,
                                                                            [JINJA_NODE_FOR] = run_for,
                                                                            [JINJA_NODE_SET] = run_set,
                                                                            [JINJA_NODE_WITH] = run_with,
                                                                            [JINJA_NODE_MACRO] = define_macro,
                                                                            [JINJA_NODE_GENERATION] = run_generation,
                                                                            [JINJA_NODE_BREAK] = run_loop_control,
                                                                            [JINJA_NODE_CONTINUE] = run_loop_control};
    for (; statement && r->flow == JINJA_GOES_ON; statement = statement->next) {
        r->run->line = statement->line;
        jinja_descend(r->run);
        runners[statement->kind](r, statement);
        jinja_ascend(r->run);
    }
}

/* NOLINTEND(misc-no-recursion) */

jinja_output jinja_render(jinja_run *run, const jinja_program *program, jinja_value *slots, bool keeps_marks) {
    jinja_renderer r = {.run = run, .slots = slots, .output.text = jinja_literal(""), .keeps_marks = keeps_marks};
    slots[0] = jinja_integer(0);
    run_scope(&r, &program->top);
    jinja_check_captures(run, r.captures);
    return r.output;
}
