/* Evaluates expressions by walking their trees. A node sets the run's line after its operands have been evaluated, so
 * that an error names the line of the operation that failed. */
#include "jinja_access.h"
#include "jinja_iterate.h"
#include "jinja_print.h"
#include "jinja_render.h"

/* Most calls have no more arguments than this, and take no memory for them from the arena. */
enum { USUAL_ARGUMENTS = 4 };

static void add_keyword(jinja_run *run, jinja_value *keywords, jinja_value name, jinja_value value) {
    if (name.kind != JINJA_STRING) jinja_fail(run, "the name of an argument is %s", jinja_kind_name(name));
    for (int64_t i = 0; i < keywords->count; i += 2)
        if (jinja_equal(run, keywords->items[i], name))
            jinja_fail(run, "the argument \"%s\" is given twice", jinja_excerpt(run, jinja_bytes(name)));
    jinja_add_item(run, keywords, name);
    jinja_add_item(run, keywords, value);
}

static void add_spread_keywords(jinja_run *run, jinja_value *keywords, jinja_value spread) {
    if (spread.kind != JINJA_DICT) jinja_fail(run, "** takes a dict, not %s", jinja_kind_name(spread));
    for (int64_t i = 0; i < spread.dict->count; i++)
        add_keyword(run, keywords, jinja_dict_key(spread.dict, i), jinja_dict_value(spread.dict, i));
}

/* NOLINTBEGIN(misc-no-recursion): jinja_descend limits the depth */

/* ---- Calls ---- */

static jinja_arguments evaluate_arguments(jinja_renderer *r, const jinja_node *call,
                                          jinja_value usual[USUAL_ARGUMENTS]) {
    jinja_run *run = r->run;
    jinja_value positional = {.kind = JINJA_LIST, .items = usual};
    jinja_value keywords = jinja_empty_list();
    for (const jinja_node *argument = call->items; argument; argument = argument->next) {
        if (argument->kind == JINJA_NODE_KEYWORD) {
            add_keyword(run, &keywords, argument->value, jinja_evaluate(r, argument->left));
        } else if (argument->kind == JINJA_NODE_SPREAD_KEYWORDS) {
            add_spread_keywords(run, &keywords, jinja_evaluate(r, argument->left));
        } else if (argument->kind == JINJA_NODE_SPREAD) {
            const jinja_value spread = jinja_to_list(run, jinja_evaluate(r, argument->left));
            jinja_add_items(run, &positional, spread.items, spread.count);
        } else if (positional.items == usual && positional.count < USUAL_ARGUMENTS) {
            usual[positional.count] = jinja_evaluate(r, argument);
            positional.count++;
        } else {
            jinja_add_item(run, &positional, jinja_evaluate(r, argument));
        }
    }
    run->line = call->line;
    return (jinja_arguments){positional.items, positional.count, keywords.items, keywords.count / 2};
}

static jinja_value call_builtin(jinja_renderer *r, const jinja_node *call, const jinja_builtin *builtin,
                                jinja_value subject) {
    jinja_value usual[USUAL_ARGUMENTS];
    return jinja_call_builtin(r->run, builtin, subject, evaluate_arguments(r, call, usual));
}

static jinja_value call_value(jinja_renderer *r, const jinja_node *call, jinja_value callee) {
    if (callee.kind == JINJA_MACRO) {
        jinja_value usual[USUAL_ARGUMENTS];
        return jinja_call_macro(r, callee, evaluate_arguments(r, call, usual));
    }
    if (callee.kind == JINJA_FUNCTION) {
        const jinja_value no_subject = {.kind = JINJA_OMITTED};
        return call_builtin(r, call, callee.builtin, callee.receiver ? *callee.receiver : no_subject);
    }
    r->run->line = call->line;
    jinja_need_defined(r->run, callee);
    jinja_fail(r->run, "%s cannot be called", jinja_kind_name(callee));
}

static jinja_value evaluate_call(jinja_renderer *r, const jinja_node *node) {
    const jinja_node *callee = node->left;
    if (callee->kind != JINJA_NODE_ATTRIBUTE && callee->kind != JINJA_NODE_FIELD)
        return call_value(r, node, jinja_evaluate(r, callee));
    const jinja_value owner = jinja_evaluate(r, callee->left);
    const jinja_builtin *method = jinja_find_method(owner.kind, jinja_bytes(callee->value));
    if (method) return call_builtin(r, node, method, owner);
    r->run->line = callee->line;
    const jinja_value field = jinja_get_field(r->run, owner, callee->value);
    if (field.kind == JINJA_UNDEFINED)
        jinja_fail(r->run, "%s has no method \"%s\"", jinja_kind_name(owner),
                   jinja_excerpt(r->run, jinja_bytes(callee->value)));
    return call_value(r, node, field);
}

static jinja_value evaluate_filter_or_test(jinja_renderer *r, const jinja_node *node) {
    jinja_need_builtin(r->run, node);
    return call_builtin(r, node, node->builtin, jinja_evaluate(r, node->left));
}

/* ---- Containers ---- */

static jinja_value evaluate_sequence(jinja_renderer *r, const jinja_node *node) {
    jinja_value *items = jinja_take(r->run, node->item_count, sizeof *items);
    jinja_value sequence = {.kind = node->kind == JINJA_NODE_LIST ? JINJA_LIST : JINJA_TUPLE, .items = items};
    for (const jinja_node *item = node->items; item; item = item->next)
        items[sequence.count++] = jinja_evaluate(r, item);
    return sequence;
}

static jinja_value evaluate_dict(jinja_renderer *r, const jinja_node *node) {
    const jinja_value result = jinja_new_dict(r->run, node->item_count / 2);
    for (const jinja_node *item = node->items; item; item = item->next->next) {
        const jinja_value key = jinja_evaluate(r, item);
        const jinja_value value = jinja_evaluate(r, item->next);
        r->run->line = item->line;
        jinja_dict_set(r->run, result.dict, key, value);
    }
    return result;
}

static jinja_value evaluate_attribute(jinja_renderer *r, const jinja_node *node) {
    const jinja_value owner = jinja_evaluate(r, node->left);
    r->run->line = node->line;
    if (node->kind == JINJA_NODE_FIELD) return jinja_get_field(r->run, owner, node->value);
    return jinja_get_attribute(r->run, owner, node->value);
}

static jinja_value evaluate_subscript(jinja_renderer *r, const jinja_node *node) {
    const jinja_value owner = jinja_evaluate(r, node->left);
    const jinja_value key = jinja_evaluate(r, node->right);
    r->run->line = node->line;
    const jinja_value item = jinja_get_item(r->run, owner, key);
    if (r->keeps_marks && key.kind == JINJA_INTEGER) jinja_note_subscript(r, node->right, item);
    return item;
}

static jinja_value evaluate_slice(jinja_renderer *r, const jinja_node *node) {
    const jinja_value owner = jinja_evaluate(r, node->left);
    const jinja_value start = jinja_evaluate(r, node->items);
    const jinja_value stop = jinja_evaluate(r, node->items->next);
    const jinja_value step = jinja_evaluate(r, node->items->next->next);
    r->run->line = node->line;
    return jinja_get_slice(r->run, owner, start, stop, step);
}

/* ---- Operators ---- */

static jinja_value evaluate_not(jinja_renderer *r, const jinja_node *node) {
    return jinja_bool(!jinja_truth(jinja_evaluate(r, node->left)));
}

static jinja_value evaluate_sign(jinja_renderer *r, const jinja_node *node) {
    const jinja_value operand = jinja_evaluate(r, node->left);
    r->run->line = node->line;
    return jinja_apply_sign(r->run, node->operation, operand);
}

static jinja_value evaluate_arithmetic(jinja_renderer *r, const jinja_node *node) {
    const jinja_value left = jinja_evaluate(r, node->left);
    const jinja_value right = jinja_evaluate(r, node->right);
    r->run->line = node->line;
    return jinja_calculate(r->run, node->operation, left, right);
}

/* `and` and `or` give the operand that decides. */
static jinja_value evaluate_logical(jinja_renderer *r, const jinja_node *node) {
    const jinja_value left = jinja_evaluate(r, node->left);
    const bool left_decides = jinja_truth(left) == (node->kind == JINJA_NODE_OR);
    return left_decides ? left : jinja_evaluate(r, node->right);
}

static jinja_value evaluate_concatenation(jinja_renderer *r, const jinja_node *node) {
    jinja_value text = jinja_to_string(r->run, jinja_evaluate(r, node->items));
    text.is_markup = false;
    for (const jinja_node *part = node->items->next; part; part = part->next)
        jinja_add_string(r->run, &text, jinja_to_string(r->run, jinja_evaluate(r, part)));
    return text;
}

/* As in Python, a < b < c means a < b and b < c. */
static jinja_value evaluate_comparison(jinja_renderer *r, const jinja_node *node) {
    jinja_value left = jinja_evaluate(r, node->left);
    for (const jinja_node *operand = node->items; operand; operand = operand->next) {
        const jinja_value right = jinja_evaluate(r, operand->left);
        r->run->line = operand->line;
        if (!jinja_compare(r->run, operand->operation, left, right)) return jinja_bool(false);
        left = right;
    }
    return jinja_bool(true);
}

static jinja_value evaluate_conditional(jinja_renderer *r, const jinja_node *node) {
    if (jinja_truth(jinja_evaluate(r, node->condition))) return jinja_evaluate(r, node->left);
    return node->right ? jinja_evaluate(r, node->right) : (jinja_value){.kind = JINJA_UNDEFINED};
}

jinja_value jinja_evaluate(jinja_renderer *r, const jinja_node *node) {
    /* With a table rather than a switch, each level of a recursion has only its own function's variables on the stack.
     */
    static jinja_value (*const evaluators[])(jinja_renderer *,
                                             const jinja_node *) = {[JINJA_NODE_LIST] = evaluate_sequence,
                                                                    [JINJA_NODE_TUPLE] = evaluate_sequence,
                                                                    [JINJA_NODE_DICT] = evaluate_dict,
                                                                    [JINJA_NODE_FIELD] = evaluate_attribute,
                                                                    [JINJA_NODE_ATTRIBUTE] = evaluate_attribute,
                                                                    [JINJA_NODE_SUBSCRIPT] = evaluate_subscript,
                                                                    [JINJA_NODE_SLICE] = evaluate_slice,
                                                                    [JINJA_NODE_CALL] = evaluate_call,
                                                                    [JINJA_NODE_FILTER] = evaluate_filter_or_test,
                                                                    [JINJA_NODE_TEST] = evaluate_filter_or_test,
                                                                    [JINJA_NODE_NOT] = evaluate_not,
                                                                    [JINJA_NODE_SIGN] = evaluate_sign,
                                                                    [JINJA_NODE_ARITHMETIC] = evaluate_arithmetic,
                                                                    [JINJA_NODE_AND] = evaluate_logical,
                                                                    [JINJA_NODE_OR] = evaluate_logical,
                                                                    [JINJA_NODE_CONCATENATE] = evaluate_concatenation,
                                                                    [JINJA_NODE_COMPARE] = evaluate_comparison,
                                                                    [JINJA_NODE_CONDITIONAL] = evaluate_conditional,
                                                                    [JINJA_NODE_CAPTURE] = jinja_capture_scope};
    r->run->steps++;
    if (node->kind == JINJA_NODE_CONSTANT) return node->value;
    if (node->kind == JINJA_NODE_NAME) return r->slots[node->slot];
    jinja_descend(r->run);
    const jinja_value value = evaluators[node->kind](r, node);
    jinja_ascend(r->run);
    return value;
}

/* NOLINTEND(misc-no-recursion) */
