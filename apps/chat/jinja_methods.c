/* The methods of Python's strings, lists and dicts, and of a loop. The tables also name the methods that are not
 * implemented, because a template can tell that they are there: `schema.title` is defined if `schema` is a string. */
#include "jinja_access.h"
#include "jinja_builtins.h"
#include "jinja_iterate.h"
#include "jinja_print.h"
#include "jinja_string.h"

/* ---- Strings ---- */

static tk_bytes text_parameter(const jinja_call *call, int place) {
    return jinja_bytes(jinja_string_argument(call, call->parameters[place]));
}

static bool works_from_right(const jinja_call *call) { return call->builtin->variant & JINJA_RIGHT; }

/* The variant is the sides. */
static jinja_value string_strip(const jinja_call *call) {
    if (jinja_is_given(call->parameters[0])) text_parameter(call, 0);
    return jinja_strip(call->run, call->subject, call->parameters[0], (jinja_side)call->builtin->variant);
}

/* The variant is the recasing. */
static jinja_value string_recase(const jinja_call *call) {
    return jinja_recase(call->run, call->subject, (jinja_recasing)call->builtin->variant);
}

/* Markup escapes the strings that are put into it. */
static jinja_value insertion(const jinja_call *call, jinja_value argument) {
    if (call->subject.is_markup) return jinja_escape(call->run, jinja_to_string(call->run, argument));
    return jinja_string_argument(call, argument);
}

static jinja_value string_replace(const jinja_call *call) {
    const tk_bytes old = text_parameter(call, 0);
    const jinja_value replacement = insertion(call, call->parameters[1]);
    const int64_t most = jinja_integer_argument(call, call->parameters[2], -1);
    return jinja_replace(call->run, call->subject, old, replacement, most);
}

static jinja_value string_join(const jinja_call *call) {
    jinja_value text = jinja_literal("");
    text.is_markup = call->subject.is_markup;
    jinja_iterator iterator = jinja_iterate(call->run, call->parameters[0]);
    jinja_value item;
    for (int64_t i = 0; jinja_next(call->run, &iterator, &item); i++) {
        if (i > 0) jinja_add_string(call->run, &text, call->subject);
        jinja_add_string(call->run, &text, insertion(call, item));
    }
    return text;
}

static jinja_value string_format(const jinja_call *call) {
    const jinja_value positional = jinja_tuple(call->arguments.positional, call->arguments.positional_count);
    return jinja_brace_format(call->run, call->subject, positional, jinja_keyword_dict(call).dict);
}

/* Where a separator lies in a text. `first` is -1 if there is none. */
typedef struct gap {
    int64_t first, end;
} gap;

static gap find_separator(const jinja_call *call, tk_bytes text) {
    const tk_bytes separator = text_parameter(call, 0);
    if (separator.count == 0) jinja_fail(call->run, "\"%s\" got an empty separator", call->builtin->name);
    const int64_t first = works_from_right(call) ? jinja_find_last(call->run, text, separator)
                                                 : jinja_find(call->run, text, separator, 0);
    return (gap){first, first + separator.count};
}

/* The first or the last character that is white space. */
static gap find_space(const jinja_call *call, tk_bytes text) {
    const bool from_right = works_from_right(call);
    for (int64_t passed = 0; passed < text.count;) {
        jinja_spend(call->run, 1);
        const jinja_character next =
            from_right ? jinja_character_before(text, text.count - passed) : jinja_character_at(text, passed);
        const int64_t first = from_right ? text.count - passed - next.size : passed;
        if (jinja_is_space(next.code)) return (gap){first, first + next.size};
        passed += next.size;
    }
    return (gap){-1, -1};
}

/* The variant is the side that it starts from. */
static jinja_value string_split(const jinja_call *call) {
    jinja_run *run = call->run;
    const bool from_right = works_from_right(call);
    const bool is_at_spaces = !jinja_is_given(call->parameters[0]);
    const int64_t most = jinja_integer_argument(call, call->parameters[1], -1);
    jinja_value parts = jinja_empty_list();
    jinja_value rest = call->subject;
    for (;;) {
        if (is_at_spaces) rest = jinja_strip(run, rest, jinja_none(), (jinja_side)call->builtin->variant);
        if (is_at_spaces && rest.count == 0) break;
        const gap found = is_at_spaces ? find_space(call, jinja_bytes(rest)) : find_separator(call, jinja_bytes(rest));
        if (found.first < 0 || parts.count == most) {
            jinja_add_item(run, &parts, rest);
            break;
        }
        const jinja_value before = jinja_substring(rest, 0, found.first);
        const jinja_value after = jinja_substring(rest, found.end, rest.count);
        jinja_add_item(run, &parts, from_right ? after : before);
        rest = from_right ? before : after;
    }
    return from_right ? jinja_get_slice(run, parts, jinja_none(), jinja_none(), jinja_integer(-1)) : parts;
}

static jinja_value string_partition(const jinja_call *call) {
    const jinja_value string = call->subject;
    gap found = find_separator(call, jinja_bytes(string));
    if (found.first < 0) found = works_from_right(call) ? (gap){0, 0} : (gap){string.count, string.count};
    jinja_value *parts = jinja_take(call->run, 3, sizeof *parts);
    parts[0] = jinja_substring(string, 0, found.first);
    parts[1] = jinja_substring(string, found.first, found.end);
    parts[2] = jinja_substring(string, found.end, string.count);
    return jinja_tuple(parts, 3);
}

static jinja_value string_splitlines(const jinja_call *call) {
    return jinja_split_lines(call->run, call->subject, jinja_truth(call->parameters[0]));
}

/* The part of the string between the characters that the second and third parameters give, which a search looks at.
 * Its pointer is NULL if it would start beyond its end, where not even an empty string is found. */
static tk_bytes searched_part(const jinja_call *call) {
    jinja_run *run = call->run;
    const jinja_value string = call->subject;
    const jinja_value start = call->parameters[1];
    const jinja_value from_start = jinja_get_slice(run, string, start, jinja_none(), jinja_none());
    const jinja_value up_to_end = jinja_get_slice(run, string, jinja_none(), call->parameters[2], jinja_none());
    const int64_t first = string.count - from_start.count;
    const bool is_from_start = jinja_is_given(start) && start.integer > 0;
    if (first > up_to_end.count || (is_from_start && jinja_move(run, jinja_bytes(string), 0, start.integer) < 0))
        return (tk_bytes){0};
    return jinja_between(jinja_bytes(string), first, up_to_end.count);
}

static bool has_affix(const jinja_call *call, tk_bytes text, jinja_value affix) {
    const tk_bytes wanted = jinja_bytes(jinja_string_argument(call, affix));
    jinja_spend_on_bytes(call->run, wanted.count);
    if (!text.bytes) return false;
    return works_from_right(call) ? jinja_ends_with(text, wanted) : jinja_starts_with(text, wanted);
}

/* This is startswith or endswith, by the side that the variant is. A tuple gives several affixes to try. */
static jinja_value string_has_affix(const jinja_call *call) {
    const tk_bytes text = searched_part(call);
    const jinja_value *given = &call->parameters[0];
    const jinja_value affixes = given->kind == JINJA_TUPLE ? *given : jinja_tuple(given, 1);
    for (int64_t i = 0; i < affixes.count; i++)
        if (has_affix(call, text, affixes.items[i])) return jinja_bool(true);
    return jinja_bool(false);
}

static jinja_value string_remove_affix(const jinja_call *call) {
    const jinja_value string = call->subject;
    const jinja_value affix = call->parameters[0];
    if (!has_affix(call, jinja_bytes(string), affix)) return string;
    if (works_from_right(call)) return jinja_substring(string, 0, string.count - affix.count);
    return jinja_substring(string, affix.count, string.count);
}

static jinja_value string_find(const jinja_call *call) {
    jinja_run *run = call->run;
    const tk_bytes wanted = text_parameter(call, 0);
    const tk_bytes text = searched_part(call);
    if (!text.bytes) return jinja_integer(-1);
    const int64_t found =
        works_from_right(call) ? jinja_find_last(run, text, wanted) : jinja_find(run, text, wanted, 0);
    if (found < 0) return jinja_integer(-1);
    const tk_bytes before = {call->subject.bytes, text.bytes + found - call->subject.bytes};
    return jinja_integer(jinja_count_characters(run, before));
}

static jinja_value string_index(const jinja_call *call) {
    const jinja_value place = string_find(call);
    if (place.integer < 0) jinja_fail(call->run, "\"%s\" did not find its argument", call->builtin->name);
    return place;
}

static jinja_value string_count(const jinja_call *call) {
    const tk_bytes wanted = text_parameter(call, 0);
    const tk_bytes text = searched_part(call);
    if (!text.bytes) return jinja_integer(0);
    if (wanted.count == 0) return jinja_integer(jinja_count_characters(call->run, text) + 1);
    int64_t count = 0;
    for (int64_t at = jinja_find(call->run, text, wanted, 0); at >= 0; count++)
        at = jinja_find(call->run, text, wanted, at + wanted.count);
    return jinja_integer(count);
}

static jinja_value consists_of(const jinja_call *call, bool (*is_in_class)(int32_t code)) {
    const tk_bytes text = jinja_bytes(call->subject);
    for (int64_t at = 0; at < text.count;) {
        jinja_spend(call->run, 1);
        const jinja_character next = jinja_character_at(text, at);
        if (!is_in_class(next.code)) return jinja_bool(false);
        at += next.size;
    }
    return jinja_bool(text.count > 0);
}

static jinja_value string_isdigit(const jinja_call *call) { return consists_of(call, jinja_is_digit); }

static jinja_value string_isspace(const jinja_call *call) { return consists_of(call, jinja_is_space); }

static const jinja_builtin string_methods[] = {
    {"strip", string_strip, .most = 1, .variant = JINJA_BOTH_SIDES},
    {"lstrip", string_strip, .most = 1, .variant = JINJA_LEFT},
    {"rstrip", string_strip, .most = 1, .variant = JINJA_RIGHT},
    {"split", string_split, .most = 2, .keywords = {"sep", "maxsplit"}, .variant = JINJA_LEFT},
    {"rsplit", string_split, .most = 2, .keywords = {"sep", "maxsplit"}, .variant = JINJA_RIGHT},
    {"startswith", string_has_affix, .least = 1, .most = 3, .variant = JINJA_LEFT},
    {"endswith", string_has_affix, .least = 1, .most = 3, .variant = JINJA_RIGHT},
    {"removeprefix", string_remove_affix, .least = 1, .most = 1, .variant = JINJA_LEFT},
    {"removesuffix", string_remove_affix, .least = 1, .most = 1, .variant = JINJA_RIGHT},
    {"partition", string_partition, .least = 1, .most = 1, .variant = JINJA_LEFT},
    {"rpartition", string_partition, .least = 1, .most = 1, .variant = JINJA_RIGHT},
    {"find", string_find, .least = 1, .most = 3, .variant = JINJA_LEFT},
    {"rfind", string_find, .least = 1, .most = 3, .variant = JINJA_RIGHT},
    {"index", string_index, .least = 1, .most = 3, .variant = JINJA_LEFT},
    {"rindex", string_index, .least = 1, .most = 3, .variant = JINJA_RIGHT},
    {"count", string_count, .least = 1, .most = 3},
    {"replace", string_replace, .least = 2, .most = 3},
    {"splitlines", string_splitlines, .most = 1, .keywords = {"keepends"}},
    {"join", string_join, .least = 1, .most = 1},
    {"format", string_format, .most = JINJA_ANY_ARGUMENTS},
    {"lower", string_recase, .variant = JINJA_ALL_LOWER},
    {"upper", string_recase, .variant = JINJA_ALL_UPPER},
    {"capitalize", string_recase, .variant = JINJA_CAPITALIZED},
    {"title", string_recase, .variant = JINJA_TITLE_METHOD},
    {"isdigit", string_isdigit, .most = 0},
    {"isspace", string_isspace, .most = 0},
    {.name = "casefold"},
    {.name = "center"},
    {.name = "encode"},
    {.name = "expandtabs"},
    {.name = "format_map"},
    {.name = "isalnum"},
    {.name = "isalpha"},
    {.name = "isascii"},
    {.name = "isdecimal"},
    {.name = "isidentifier"},
    {.name = "islower"},
    {.name = "isnumeric"},
    {.name = "isprintable"},
    {.name = "istitle"},
    {.name = "isupper"},
    {.name = "ljust"},
    {.name = "maketrans"},
    {.name = "rjust"},
    {.name = "swapcase"},
    {.name = "translate"},
    {.name = "zfill"},
    {0},
};

/* ---- Lists, tuples and ranges ---- */

static jinja_value list_index(const jinja_call *call) {
    jinja_iterator iterator = jinja_iterate(call->run, call->subject);
    jinja_value item;
    for (int64_t i = 0; jinja_next(call->run, &iterator, &item); i++)
        if (jinja_equal(call->run, item, call->parameters[0])) return jinja_integer(i);
    jinja_fail(call->run, "\"index\" did not find its argument");
}

static jinja_value list_count(const jinja_call *call) {
    jinja_iterator iterator = jinja_iterate(call->run, call->subject);
    int64_t count = 0;
    for (jinja_value item; jinja_next(call->run, &iterator, &item);)
        if (jinja_equal(call->run, item, call->parameters[0])) count++;
    return jinja_integer(count);
}

/* Nothing can change a list or a dict, so it can serve as its own copy. */
static jinja_value copy(const jinja_call *call) { return call->subject; }

static const jinja_builtin tuple_methods[] = {
    {"index", list_index, .least = 1, .most = 1},
    {"count", list_count, .least = 1, .most = 1},
    {0},
};

static const jinja_builtin list_methods[] = {
    {"index", list_index, .least = 1, .most = 1},
    {"count", list_count, .least = 1, .most = 1},
    {"copy", copy, .most = 0},
    {"append", .changes_receiver = true},
    {"clear", .changes_receiver = true},
    {"extend", .changes_receiver = true},
    {"insert", .changes_receiver = true},
    {"pop", .changes_receiver = true},
    {"remove", .changes_receiver = true},
    {"reverse", .changes_receiver = true},
    {"sort", .changes_receiver = true},
    {0},
};

/* ---- Dicts ---- */

static jinja_value dict_get(const jinja_call *call) {
    const jinja_value *found = jinja_dict_find(call->run, call->subject.dict, call->parameters[0]);
    if (found) return *found;
    return call->parameters[1].kind == JINJA_OMITTED ? jinja_none() : call->parameters[1];
}

/* The variant is the result's kind. */
static jinja_value dict_view(const jinja_call *call) {
    const jinja_dict *dict = call->subject.dict;
    const jinja_kind kind = (jinja_kind)call->builtin->variant;
    jinja_value *items = jinja_take(call->run, dict->count, sizeof *items);
    jinja_spend(call->run, dict->count);
    for (int64_t i = 0; i < dict->count; i++) {
        if (kind == JINJA_KEYS) items[i] = jinja_dict_key(dict, i);
        if (kind == JINJA_VALUES) items[i] = jinja_dict_value(dict, i);
        if (kind == JINJA_ITEMS) items[i] = jinja_dict_pair(dict, i);
    }
    return (jinja_value){.kind = (uint8_t)kind, .items = items, .count = dict->count};
}

static const jinja_builtin dict_methods[] = {
    {"get", dict_get, .least = 1, .most = 2},
    {"items", dict_view, .variant = JINJA_ITEMS},
    {"keys", dict_view, .variant = JINJA_KEYS},
    {"values", dict_view, .variant = JINJA_VALUES},
    {"copy", copy, .most = 0},
    {.name = "fromkeys"},
    {"clear", .changes_receiver = true},
    {"pop", .changes_receiver = true},
    {"popitem", .changes_receiver = true},
    {"setdefault", .changes_receiver = true},
    {"update", .changes_receiver = true},
    {0},
};

/* ---- Loops ---- */

static jinja_value loop_cycle(const jinja_call *call) {
    const jinja_arguments given = call->arguments;
    if (given.positional_count == 0 || given.keyword_count > 0)
        jinja_fail(call->run, "\"cycle\" takes one or more arguments without names");
    return given.positional[call->subject.loop->index % given.positional_count];
}

static const jinja_builtin loop_methods[] = {
    {"cycle", loop_cycle, .most = JINJA_ANY_ARGUMENTS},
    {.name = "changed"},
    {0},
};

const jinja_builtin *jinja_find_method(jinja_kind receiver, tk_bytes name) {
    switch (receiver) {
    case JINJA_STRING: return jinja_find_in_table(string_methods, name);
    case JINJA_LIST: return jinja_find_in_table(list_methods, name);
    case JINJA_RANGE:
    case JINJA_TUPLE: return jinja_find_in_table(tuple_methods, name);
    case JINJA_DICT: return jinja_find_in_table(dict_methods, name);
    case JINJA_LOOP: return jinja_find_in_table(loop_methods, name);
    default: return NULL;
    }
}

bool jinja_is_method_name(tk_bytes name) {
    return jinja_find_method(JINJA_STRING, name) || jinja_find_method(JINJA_LIST, name) ||
           jinja_find_method(JINJA_DICT, name) || jinja_find_method(JINJA_LOOP, name);
}
