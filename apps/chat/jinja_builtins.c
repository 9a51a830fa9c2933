/* Calling a builtin, and the global functions: Jinja's own, and the two that transformers adds. */
#define _POSIX_C_SOURCE 200809L
#include "jinja_builtins.h"

#include "jinja_iterate.h"
#include "jinja_operators.h"
#include "jinja_print.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

enum { MOST_RANGE_ITEMS = 100000 /* as in Jinja's sandbox */, STEPS_PER_TIME_FIELD = 64 };

const jinja_builtin *jinja_find_in_table(const jinja_builtin *table, tk_bytes name) {
    if (name.count == 0) return NULL;
    for (const jinja_builtin *row = table; row->name; row++)
        if (row->name[0] == name.bytes[0] && jinja_spells(name, row->name)) return row;
    return NULL;
}

static int parameter_named(const jinja_call *call, tk_bytes name) {
    const jinja_builtin *builtin = call->builtin;
    for (int i = 0; i < builtin->most; i++)
        if (builtin->keywords[i] && jinja_spells(name, builtin->keywords[i])) return i;
    jinja_fail(call->run, "\"%s\" has no argument named \"%s\"", builtin->name, jinja_excerpt(call->run, name));
}

static void bind_parameters(jinja_call *call) {
    const jinja_builtin *builtin = call->builtin;
    const jinja_arguments given = call->arguments;
    if (given.positional_count > builtin->most) jinja_fail(call->run, "\"%s\" got too many arguments", builtin->name);
    for (int i = 0; i < JINJA_MOST_PARAMETERS; i++) call->parameters[i].kind = JINJA_OMITTED;
    for (int64_t i = 0; i < given.positional_count; i++) call->parameters[i] = given.positional[i];
    for (int64_t i = 0; i < given.keyword_count; i++) {
        const int place = parameter_named(call, jinja_bytes(given.keywords[2 * i]));
        if (call->parameters[place].kind != JINJA_OMITTED)
            jinja_fail(call->run, "\"%s\" got the argument \"%s\" twice", builtin->name, builtin->keywords[place]);
        call->parameters[place] = given.keywords[2 * i + 1];
    }
    for (int i = 0; i < builtin->least; i++)
        if (call->parameters[i].kind == JINJA_OMITTED)
            jinja_fail(call->run, "\"%s\" got too few arguments", builtin->name);
}

jinja_value jinja_call_builtin(jinja_run *run, const jinja_builtin *builtin, jinja_value subject,
                               jinja_arguments arguments) {
    if (builtin->changes_receiver)
        jinja_fail(run, "the method \"%s\" changes its value, which chat templates may not do", builtin->name);
    if (!builtin->function)
        jinja_fail(run, "the %s \"%s\" is not implemented", subject.kind == JINJA_OMITTED ? "function" : "method",
                   builtin->name);
    jinja_call call = {.run = run, .builtin = builtin, .subject = subject, .arguments = arguments};
    if (builtin->most != JINJA_ANY_ARGUMENTS) bind_parameters(&call);
    jinja_descend(run);
    const jinja_value result = builtin->function(&call);
    jinja_ascend(run);
    return result;
}

jinja_value jinja_string_argument(const jinja_call *call, jinja_value argument) {
    if (argument.kind == JINJA_STRING) return argument;
    jinja_need_defined(call->run, argument);
    jinja_fail(call->run, "\"%s\" takes a string, not %s", call->builtin->name, jinja_kind_name(argument));
}

int64_t jinja_integer_argument(const jinja_call *call, jinja_value argument, int64_t if_omitted) {
    if (argument.kind == JINJA_OMITTED) return if_omitted;
    if (jinja_is_integral(argument)) return argument.integer;
    jinja_need_defined(call->run, argument);
    jinja_fail(call->run, "\"%s\" takes an integer, not %s", call->builtin->name, jinja_kind_name(argument));
}

static void set_entries(jinja_run *run, jinja_dict *dict, const jinja_value *entries, int64_t count) {
    for (int64_t i = 0; i < count; i++) jinja_dict_set(run, dict, entries[2 * i], entries[2 * i + 1]);
}

jinja_value jinja_keyword_dict(const jinja_call *call) {
    const jinja_value result = jinja_new_dict(call->run, call->arguments.keyword_count);
    set_entries(call->run, result.dict, call->arguments.keywords, call->arguments.keyword_count);
    return result;
}

/* ---- The global functions ---- */

static jinja_value make_range(const jinja_call *call) {
    jinja_run *run = call->run;
    const bool has_start = call->parameters[1].kind != JINJA_OMITTED;
    const int64_t start = has_start ? jinja_integer_argument(call, call->parameters[0], 0) : 0;
    const int64_t stop = jinja_integer_argument(call, call->parameters[has_start ? 1 : 0], 0);
    const int64_t step = jinja_integer_argument(call, call->parameters[2], 1);
    if (step == 0) jinja_fail(run, "the step of a range is zero");
    /* The number of items is (stop - start) / step, rounded up. This is its negative. */
    const jinja_value back = jinja_calculate(run, JINJA_SUBTRACT, jinja_integer(start), jinja_integer(stop));
    const int64_t negative_count = jinja_calculate(run, JINJA_FLOOR_DIVIDE, back, jinja_integer(step)).integer;
    if (negative_count < -MOST_RANGE_ITEMS) jinja_fail(run, "a range has more than %d items", MOST_RANGE_ITEMS);
    const int64_t count = negative_count < 0 ? -negative_count : 0;
    return (jinja_value){.kind = JINJA_RANGE, .integer = start, .count = count, .step = step};
}

static void set_pairs(jinja_run *run, jinja_dict *dict, jinja_value pairs) {
    jinja_need_defined(run, pairs);
    jinja_iterator iterator = jinja_iterate(run, pairs);
    for (jinja_value item; jinja_next(run, &iterator, &item);) {
        const jinja_value pair = jinja_to_list(run, item);
        if (pair.count != 2) jinja_fail(run, "a dict is made of pairs, not of %lld items each", (long long)pair.count);
        set_entries(run, dict, pair.items, 1);
    }
}

/* The variant is the result's kind: a dict or a namespace. */
static jinja_value make_dict(const jinja_call *call) {
    const jinja_arguments given = call->arguments;
    if (given.positional_count > 1) jinja_fail(call->run, "\"%s\" got too many arguments", call->builtin->name);
    jinja_value result = jinja_new_dict(call->run, given.keyword_count);
    if (given.positional_count == 1) {
        const jinja_value start = given.positional[0];
        if (start.kind == JINJA_DICT) {
            set_entries(call->run, result.dict, start.dict->entries, start.dict->count);
        } else {
            set_pairs(call->run, result.dict, start);
        }
    }
    set_entries(call->run, result.dict, given.keywords, given.keyword_count);
    result.kind = (uint8_t)call->builtin->variant;
    return result;
}

static jinja_value raise_exception(const jinja_call *call) {
    const jinja_value message = jinja_to_string(call->run, call->parameters[0]);
    jinja_fail(call->run, "the template says: %s", jinja_excerpt(call->run, jinja_bytes(message)));
}

/* Adds the field whose % is at `at`, such as %d or %-d, and returns the place after it. */
static int64_t add_time_field(jinja_run *run, jinja_value *text, tk_bytes format, int64_t at, struct timespec now) {
    const int size = at + 1 < format.count && format.bytes[at + 1] == '-' ? 3 : 2;
    char field[4] = "";
    if (size <= format.count - at) memcpy(field, format.bytes + at, (size_t)size);
    const char letter = field[size - 1];
    if (!letter || !strchr("aAbBcCdDefFgGhHIjklmMnpPrRsStTuUVwWxXyYzZ%", letter))
        jinja_fail(run, "\"strftime_now\" got a format with a field that is not implemented");
    jinja_spend(run, STEPS_PER_TIME_FIELD);
    char printed[128] = "";
    struct tm local;
    if (letter == 'f') {
        snprintf(printed, sizeof printed, "%06ld", now.tv_nsec / 1000);
    } else if (letter != 'z' && letter != 'Z' && localtime_r(&now.tv_sec, &local)) {
        /* Python's datetime.now() has no time zone, so those two fields are empty. */
        if (strftime(printed, sizeof printed, field, &local) == 0) printed[0] = '\0';
    }
    jinja_add_text(run, text, printed);
    return at + size;
}

static jinja_value strftime_now(const jinja_call *call) {
    const tk_bytes format = jinja_bytes(jinja_string_argument(call, call->parameters[0]));
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    jinja_value text = jinja_literal("");
    for (int64_t at = 0; at < format.count;) {
        if (format.bytes[at] == '%') {
            at = add_time_field(call->run, &text, format, at, now);
        } else {
            jinja_add_bytes(call->run, &text, jinja_between(format, at, at + 1));
            at++;
        }
    }
    return text;
}

static const jinja_builtin functions[] = {
    {"range", make_range, .least = 1, .most = 3},
    {"dict", make_dict, .most = JINJA_ANY_ARGUMENTS, .variant = JINJA_DICT},
    {"namespace", make_dict, .most = JINJA_ANY_ARGUMENTS, .variant = JINJA_NAMESPACE},
    {"raise_exception", raise_exception, .least = 1, .most = 1, .keywords = {"message"}},
    {"strftime_now", strftime_now, .least = 1, .most = 1, .keywords = {"format"}},
    {.name = "cycler"},
    {.name = "joiner"},
    {.name = "lipsum"},
    {0},
};

const jinja_builtin *jinja_find_function(tk_bytes name) { return jinja_find_in_table(functions, name); }
