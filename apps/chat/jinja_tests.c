/* The tests that follow `is`, and that filters such as `select` take by name. */
#include "jinja_builtins.h"
#include "jinja_iterate.h"
#include "jinja_operators.h"

/* The variant is the kind. */
static jinja_value is_kind(const jinja_call *call) { return jinja_bool(call->subject.kind == call->builtin->variant); }

static jinja_value is_defined(const jinja_call *call) { return jinja_bool(call->subject.kind != JINJA_UNDEFINED); }

/* The variant is 1 for true, and 0 for false. */
static jinja_value is_that_bool(const jinja_call *call) {
    return jinja_bool(call->subject.kind == JINJA_BOOL && call->subject.integer == call->builtin->variant);
}

static jinja_value is_number(const jinja_call *call) { return jinja_bool(jinja_is_number(call->subject)); }

static jinja_value is_iterable(const jinja_call *call) { return jinja_bool(jinja_is_iterable(call->subject)); }

/* To Jinja, that is anything with a length and subscripts, even a dict or an undefined value. */
static jinja_value is_sequence(const jinja_call *call) {
    const jinja_value value = call->subject;
    return jinja_bool(jinja_is_iterable(value) && !jinja_is_view(value) && value.kind != JINJA_GENERATOR);
}

static jinja_value is_callable(const jinja_call *call) {
    const jinja_kind kind = call->subject.kind;
    return jinja_bool(kind == JINJA_FUNCTION || kind == JINJA_MACRO || kind == JINJA_LOOP || kind == JINJA_UNDEFINED);
}

static jinja_value is_escaped(const jinja_call *call) { return jinja_bool(call->subject.is_markup); }

static jinja_value leaves_remainder(const jinja_call *call, jinja_value divisor, int remainder) {
    const jinja_value left = jinja_calculate(call->run, JINJA_MODULO, call->subject, divisor);
    return jinja_bool(jinja_equal(call->run, left, jinja_integer(remainder)));
}

static jinja_value is_even(const jinja_call *call) { return leaves_remainder(call, jinja_integer(2), 0); }

static jinja_value is_odd(const jinja_call *call) { return leaves_remainder(call, jinja_integer(2), 1); }

static jinja_value is_divisible(const jinja_call *call) { return leaves_remainder(call, call->parameters[0], 0); }

/* Python's `is`. For two equal strings, say, its answer depends on how Python happens to store them. */
static jinja_value is_same(const jinja_call *call) {
    const jinja_value a = call->subject;
    const jinja_value b = call->parameters[0];
    if (a.kind != b.kind || a.kind == JINJA_UNDEFINED) return jinja_bool(false);
    if (a.kind == JINJA_DICT || a.kind == JINJA_NAMESPACE) return jinja_bool(a.dict == b.dict);
    const bool is_equal = jinja_equal(call->run, a, b);
    const bool is_small_integer = jinja_is_integral(a) && a.integer >= -5 && a.integer <= 256;
    if (!is_equal || a.kind == JINJA_NONE || is_small_integer) return jinja_bool(is_equal);
    jinja_fail(call->run, "\"sameas\" is not implemented for %s", jinja_kind_name(a));
}

/* The variant is the operator. */
static jinja_value compares(const jinja_call *call) {
    const jinja_operator operation = (jinja_operator)call->builtin->variant;
    return jinja_bool(jinja_compare(call->run, operation, call->subject, call->parameters[0]));
}

static const jinja_builtin tests[] = {
    {"defined", is_defined, .most = 0},
    {"undefined", is_kind, .variant = JINJA_UNDEFINED},
    {"none", is_kind, .variant = JINJA_NONE},
    {"boolean", is_kind, .variant = JINJA_BOOL},
    {"integer", is_kind, .variant = JINJA_INTEGER},
    {"float", is_kind, .variant = JINJA_FLOAT},
    {"string", is_kind, .variant = JINJA_STRING},
    {"mapping", is_kind, .variant = JINJA_DICT},
    {"true", is_that_bool, .variant = 1},
    {"false", is_that_bool, .variant = 0},
    {"number", is_number, .most = 0},
    {"iterable", is_iterable, .most = 0},
    {"sequence", is_sequence, .most = 0},
    {"callable", is_callable, .most = 0},
    {"escaped", is_escaped, .most = 0},
    {"even", is_even, .most = 0},
    {"odd", is_odd, .most = 0},
    {"divisibleby", is_divisible, .least = 1, .most = 1, .keywords = {"num"}},
    {"sameas", is_same, .least = 1, .most = 1, .keywords = {"other"}},
    {"in", compares, .least = 1, .most = 1, .keywords = {"seq"}, .variant = JINJA_IN},
    {"equalto", compares, .least = 1, .most = 1, .variant = JINJA_EQUAL},
    {"eq", compares, .least = 1, .most = 1, .variant = JINJA_EQUAL},
    {"==", compares, .least = 1, .most = 1, .variant = JINJA_EQUAL},
    {"ne", compares, .least = 1, .most = 1, .variant = JINJA_NOT_EQUAL},
    {"!=", compares, .least = 1, .most = 1, .variant = JINJA_NOT_EQUAL},
    {"lessthan", compares, .least = 1, .most = 1, .variant = JINJA_LESS},
    {"lt", compares, .least = 1, .most = 1, .variant = JINJA_LESS},
    {"<", compares, .least = 1, .most = 1, .variant = JINJA_LESS},
    {"le", compares, .least = 1, .most = 1, .variant = JINJA_LESS_OR_EQUAL},
    {"<=", compares, .least = 1, .most = 1, .variant = JINJA_LESS_OR_EQUAL},
    {"greaterthan", compares, .least = 1, .most = 1, .variant = JINJA_GREATER},
    {"gt", compares, .least = 1, .most = 1, .variant = JINJA_GREATER},
    {">", compares, .least = 1, .most = 1, .variant = JINJA_GREATER},
    {"ge", compares, .least = 1, .most = 1, .variant = JINJA_GREATER_OR_EQUAL},
    {">=", compares, .least = 1, .most = 1, .variant = JINJA_GREATER_OR_EQUAL},
    {0},
};

const jinja_builtin *jinja_find_test(tk_bytes name) { return jinja_find_in_table(tests, name); }
