/* The filters for lists, dicts and whatever else has items. As in Jinja, some return a generator: it is true even if it
 * has no items, it has no length, and it does nothing until an item is asked for. */
#include "jinja_access.h"
#include "jinja_builtins.h"
#include "jinja_iterate.h"
#include "jinja_operators.h"
#include "jinja_print.h"
#include "jinja_string.h"

#include <string.h>

/* ---- What an `attribute` argument names ---- */

/* A part of a path is an index if it is all digits. */
static jinja_value key_in_path(tk_bytes part) {
    enum { MOST_DIGITS = 18 };
    if (part.count == 0 || part.count > MOST_DIGITS) return jinja_string(part);
    int64_t index = 0;
    for (int64_t i = 0; i < part.count; i++) {
        if (part.bytes[i] < '0' || part.bytes[i] > '9') return jinja_string(part);
        index = 10 * index + (part.bytes[i] - '0');
    }
    return jinja_integer(index);
}

/* Returns the part of a text from `*at` to the next separator, and moves `*at` past both. */
static tk_bytes next_part(jinja_run *run, tk_bytes text, const char *separator, int64_t *at) {
    const int64_t start = *at;
    const int64_t found = jinja_find(run, text, (tk_bytes){separator, 1}, start);
    const int64_t end = found < 0 ? text.count : found;
    *at = end + 1;
    return jinja_between(text, start, end);
}

static jinja_value item_or_fallback(jinja_run *run, jinja_value owner, jinja_value key, jinja_value fallback) {
    const jinja_value item = jinja_get_item(run, owner, key);
    return item.kind == JINJA_UNDEFINED && jinja_is_given(fallback) ? fallback : item;
}

/* Follows a path such as "function.name". With no path, the result is the item itself. */
static jinja_value follow_path(jinja_run *run, jinja_value item, jinja_value path, jinja_value fallback) {
    if (!jinja_is_given(path)) return item;
    if (path.kind != JINJA_STRING) return item_or_fallback(run, item, path, fallback);
    for (int64_t at = 0; at <= path.count;) {
        const jinja_value key = key_in_path(next_part(run, jinja_bytes(path), ".", &at));
        item = item_or_fallback(run, item, key, fallback);
    }
    return item;
}

/* What an item is compared by. Filters ignore case unless they are told otherwise. */
static jinja_value comparison_key(jinja_run *run, jinja_value item, jinja_value path, jinja_value case_sensitive) {
    const jinja_value key = follow_path(run, item, path, jinja_none());
    if (key.kind != JINJA_STRING || jinja_truth(case_sensitive)) return key;
    return jinja_recase(run, key, JINJA_ALL_LOWER);
}

/* ---- Filters that give their result at once ---- */

static jinja_value filter_length(const jinja_call *call) {
    return jinja_integer(jinja_length(call->run, call->subject));
}

static jinja_value filter_list(const jinja_call *call) { return jinja_to_list(call->run, call->subject); }

static jinja_value filter_first(const jinja_call *call) {
    jinja_iterator iterator = jinja_iterate(call->run, call->subject);
    jinja_value item;
    return jinja_next(call->run, &iterator, &item) ? item : (jinja_value){.kind = JINJA_UNDEFINED};
}

static jinja_value filter_last(const jinja_call *call) {
    jinja_value items = call->subject;
    if (items.kind == JINJA_GENERATOR) jinja_fail(call->run, "\"last\" cannot take a generator");
    if (items.kind != JINJA_STRING) items = jinja_to_list(call->run, items);
    return jinja_get_item(call->run, items, jinja_integer(-1));
}

static jinja_value filter_join(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value separator = jinja_literal("");
    if (call->parameters[0].kind != JINJA_OMITTED) separator = jinja_to_string(run, call->parameters[0]);
    jinja_value text = jinja_literal("");
    jinja_iterator iterator = jinja_iterate(run, call->subject);
    jinja_value item;
    for (int64_t i = 0; jinja_next(run, &iterator, &item); i++) {
        if (i > 0) jinja_add_string(run, &text, separator);
        item = follow_path(run, item, call->parameters[1], jinja_none());
        jinja_add_string(run, &text, jinja_to_string(run, item));
    }
    return text;
}

static jinja_value filter_sum(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value sum = call->parameters[1].kind == JINJA_OMITTED ? jinja_integer(0) : call->parameters[1];
    if (sum.kind == JINJA_STRING) jinja_fail(run, "\"sum\" cannot add strings");
    jinja_iterator iterator = jinja_iterate(run, call->subject);
    for (jinja_value item; jinja_next(run, &iterator, &item);)
        sum = jinja_calculate(run, JINJA_ADD, sum, follow_path(run, item, call->parameters[0], jinja_none()));
    return sum;
}

/* The variant is the comparison by which an item beats the best one so far. */
static jinja_value filter_extreme(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value best = {.kind = JINJA_UNDEFINED};
    jinja_value best_key = {.kind = JINJA_OMITTED};
    jinja_iterator iterator = jinja_iterate(run, call->subject);
    for (jinja_value item; jinja_next(run, &iterator, &item);) {
        const jinja_value key = comparison_key(run, item, call->parameters[1], call->parameters[0]);
        const bool is_first = best_key.kind == JINJA_OMITTED;
        if (!is_first && !jinja_compare(run, (jinja_operator)call->builtin->variant, key, best_key)) continue;
        best = item;
        best_key = key;
    }
    return best;
}

/* Sorts entries by their keys, and returns a list of their values. */
static jinja_value sorted_values(const jinja_call *call, const jinja_value *entries, int64_t count,
                                 jinja_value reverse) {
    const jinja_value *sorted = jinja_sort_entries(call->run, entries, count, jinja_truth(reverse));
    jinja_value list = jinja_empty_list();
    jinja_reserve(call->run, &list, count);
    for (int64_t i = 0; i < count; i++) jinja_add_item(call->run, &list, sorted[2 * i + 1]);
    return list;
}

/* A list of what the item has at each of the paths, which commas separate. */
static jinja_value sort_key(jinja_run *run, jinja_value item, jinja_value paths, jinja_value case_sensitive) {
    jinja_value key = jinja_empty_list();
    if (paths.kind != JINJA_STRING) {
        jinja_add_item(run, &key, comparison_key(run, item, paths, case_sensitive));
        return key;
    }
    for (int64_t at = 0; at <= paths.count;) {
        const jinja_value path = jinja_string(next_part(run, jinja_bytes(paths), ",", &at));
        jinja_add_item(run, &key, comparison_key(run, item, path, case_sensitive));
    }
    return key;
}

static jinja_value filter_sort(const jinja_call *call) {
    const jinja_value list = jinja_to_list(call->run, call->subject);
    jinja_value *entries = jinja_take(call->run, 2 * list.count, sizeof *entries);
    for (int64_t i = 0; i < list.count; i++) {
        entries[2 * i] = sort_key(call->run, list.items[i], call->parameters[2], call->parameters[1]);
        entries[2 * i + 1] = list.items[i];
    }
    return sorted_values(call, entries, list.count, call->parameters[0]);
}

static const jinja_dict *dict_subject(const jinja_call *call) {
    if (call->subject.kind == JINJA_DICT) return call->subject.dict;
    jinja_need_defined(call->run, call->subject);
    jinja_fail(call->run, "\"%s\" takes a dict, not %s", call->builtin->name, jinja_kind_name(call->subject));
}

static jinja_value filter_dictsort(const jinja_call *call) {
    const jinja_value by = call->parameters[1];
    const bool is_by_value = jinja_equal(call->run, by, jinja_literal("value"));
    if (by.kind != JINJA_OMITTED && !is_by_value && !jinja_equal(call->run, by, jinja_literal("key")))
        jinja_fail(call->run, "\"dictsort\" sorts by \"key\" or by \"value\"");
    const jinja_dict *dict = dict_subject(call);
    jinja_value *entries = jinja_take(call->run, 2 * dict->count, sizeof *entries);
    for (int64_t i = 0; i < dict->count; i++) {
        const jinja_value compared = is_by_value ? jinja_dict_value(dict, i) : jinja_dict_key(dict, i);
        entries[2 * i] = comparison_key(call->run, compared, jinja_none(), call->parameters[0]);
        entries[2 * i + 1] = jinja_dict_pair(dict, i);
    }
    return sorted_values(call, entries, dict->count, call->parameters[2]);
}

/* ---- Filters that give a generator ---- */

typedef struct lazy_filter {
    jinja_generator generator;
    jinja_call call; /* with its own copy of the arguments */
    bool has_started;
    jinja_iterator source;
    int64_t given;    /* items so far, for `items` and `reverse` */
    jinja_dict *seen; /* keys so far, for `unique` */
} lazy_filter;

static const jinja_value *copy_of(jinja_run *run, const jinja_value *values, int64_t count) {
    jinja_value *copy = jinja_take(run, count, sizeof *copy);
    if (count) memcpy(copy, values, (size_t)count * sizeof *copy);
    return copy;
}

static jinja_value make_generator(const jinja_call *call, jinja_generator generator) {
    const jinja_arguments given = call->arguments;
    lazy_filter *filter = jinja_take(call->run, 1, sizeof *filter);
    filter->generator = generator;
    filter->call = *call;
    filter->call.arguments.positional = copy_of(call->run, given.positional, given.positional_count);
    filter->call.arguments.keywords = copy_of(call->run, given.keywords, 2 * given.keyword_count);
    return (jinja_value){.kind = JINJA_GENERATOR, .generator = &filter->generator};
}

static bool next_of_subject(lazy_filter *filter, jinja_value *item) {
    if (!filter->has_started) filter->source = jinja_iterate(filter->call.run, filter->call.subject);
    filter->has_started = true;
    return jinja_next(filter->call.run, &filter->source, item);
}

/* Calls the filter or the test that the positional argument at `place` names, with the arguments after that. */
static jinja_value call_named(const jinja_call *call, int place, bool is_test, jinja_value item) {
    jinja_arguments rest = call->arguments;
    if (rest.positional_count <= place) jinja_fail(call->run, "\"%s\" got too few arguments", call->builtin->name);
    const tk_bytes name = jinja_bytes(jinja_string_argument(call, rest.positional[place]));
    const jinja_builtin *named = is_test ? jinja_find_test(name) : jinja_find_filter(name);
    if (!named)
        jinja_fail(call->run, "the %s \"%s\" is not implemented", is_test ? "test" : "filter",
                   jinja_excerpt(call->run, name));
    rest.positional += place + 1;
    rest.positional_count -= place + 1;
    return jinja_call_builtin(call->run, named, item, rest);
}

static jinja_value mapped_attribute(const jinja_call *call) {
    return follow_path(call->run, call->subject, call->parameters[0], call->parameters[1]);
}

static bool next_mapped(jinja_run *run, jinja_generator *generator, jinja_value *item) {
    static const jinja_builtin by_attribute = {"map", mapped_attribute, .least = 1, .most = 2,
                                               .keywords = {"attribute", "default"}};
    lazy_filter *filter = (lazy_filter *)generator;
    const jinja_call *call = &filter->call;
    if (!jinja_truth(call->subject) || !next_of_subject(filter, item)) return false;
    if (call->arguments.positional_count == 0) {
        *item = jinja_call_builtin(run, &by_attribute, *item, call->arguments);
    } else {
        *item = call_named(call, 0, false, *item);
    }
    return true;
}

static jinja_value filter_map(const jinja_call *call) { return make_generator(call, (jinja_generator){next_mapped}); }

/* The bits of the variant of select, reject, selectattr and rejectattr. */
enum { REJECTS = 1, TESTS_ATTRIBUTE = 2 };

static bool is_selected(const jinja_call *call, jinja_value item) {
    const jinja_arguments given = call->arguments;
    int place_of_test = 0;
    if (call->builtin->variant & TESTS_ATTRIBUTE) {
        if (given.positional_count == 0) jinja_fail(call->run, "\"%s\" got too few arguments", call->builtin->name);
        item = follow_path(call->run, item, given.positional[0], jinja_none());
        place_of_test = 1;
    }
    if (given.positional_count > place_of_test) item = call_named(call, place_of_test, true, item);
    return call->builtin->variant & REJECTS ? !jinja_truth(item) : jinja_truth(item);
}

static bool next_selected(jinja_run *run, jinja_generator *generator, jinja_value *item) {
    (void)run;
    lazy_filter *filter = (lazy_filter *)generator;
    if (!jinja_truth(filter->call.subject)) return false;
    while (next_of_subject(filter, item))
        if (is_selected(&filter->call, *item)) return true;
    return false;
}

static jinja_value filter_select(const jinja_call *call) {
    return make_generator(call, (jinja_generator){next_selected});
}

static bool next_unique(jinja_run *run, jinja_generator *generator, jinja_value *item) {
    lazy_filter *filter = (lazy_filter *)generator;
    if (!filter->seen) filter->seen = jinja_new_dict(run, 0).dict;
    while (next_of_subject(filter, item)) {
        const jinja_value key = comparison_key(run, *item, filter->call.parameters[1], filter->call.parameters[0]);
        if (jinja_dict_find(run, filter->seen, key)) continue;
        jinja_dict_set(run, filter->seen, key, jinja_none());
        return true;
    }
    return false;
}

static jinja_value filter_unique(const jinja_call *call) {
    return make_generator(call, (jinja_generator){next_unique});
}

static bool next_pair(jinja_run *run, jinja_generator *generator, jinja_value *item) {
    (void)run;
    lazy_filter *filter = (lazy_filter *)generator;
    if (filter->call.subject.kind == JINJA_UNDEFINED) return false;
    const jinja_dict *dict = dict_subject(&filter->call);
    if (filter->given == dict->count) return false;
    *item = jinja_dict_pair(dict, filter->given++);
    return true;
}

static jinja_value filter_items(const jinja_call *call) { return make_generator(call, (jinja_generator){next_pair}); }

static bool next_from_end(jinja_run *run, jinja_generator *generator, jinja_value *item) {
    (void)run;
    lazy_filter *filter = (lazy_filter *)generator;
    const jinja_value list = filter->call.subject;
    if (filter->given == list.count) return false;
    filter->given++;
    *item = list.items[list.count - filter->given];
    return true;
}

/* A string gives a string, a generator gives a list, and anything else gives a generator. */
static jinja_value filter_reverse(const jinja_call *call) {
    const jinja_kind kind = call->subject.kind;
    jinja_call on_items = *call;
    if (kind != JINJA_STRING) on_items.subject = jinja_to_list(call->run, call->subject);
    if (kind == JINJA_STRING || kind == JINJA_GENERATOR)
        return jinja_get_slice(call->run, on_items.subject, jinja_none(), jinja_none(), jinja_integer(-1));
    return make_generator(&on_items, (jinja_generator){next_from_end});
}

static const jinja_builtin filters[] = {
    {"length", filter_length, .most = 0},
    {"count", filter_length, .most = 0},
    {"list", filter_list, .most = 0},
    {"first", filter_first, .most = 0},
    {"last", filter_last, .most = 0},
    {"join", filter_join, .most = 2, .keywords = {"d", "attribute"}},
    {"sum", filter_sum, .most = 2, .keywords = {"attribute", "start"}},
    {"min", filter_extreme, .most = 2, .keywords = {"case_sensitive", "attribute"}, .variant = JINJA_LESS},
    {"max", filter_extreme, .most = 2, .keywords = {"case_sensitive", "attribute"}, .variant = JINJA_GREATER},
    {"sort", filter_sort, .most = 3, .keywords = {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", filter_dictsort, .most = 3, .keywords = {"case_sensitive", "by", "reverse"}},
    {"map", filter_map, .most = JINJA_ANY_ARGUMENTS},
    {"select", filter_select, .most = JINJA_ANY_ARGUMENTS},
    {"reject", filter_select, .most = JINJA_ANY_ARGUMENTS, .variant = REJECTS},
    {"selectattr", filter_select, .most = JINJA_ANY_ARGUMENTS, .variant = TESTS_ATTRIBUTE},
    {"rejectattr", filter_select, .most = JINJA_ANY_ARGUMENTS, .variant = TESTS_ATTRIBUTE | REJECTS},
    {"unique", filter_unique, .most = 2, .keywords = {"case_sensitive", "attribute"}},
    {"items", filter_items, .most = 0},
    {"reverse", filter_reverse, .most = 0},
    {0},
};

const jinja_builtin *jinja_find_sequence_filter(tk_bytes name) { return jinja_find_in_table(filters, name); }
