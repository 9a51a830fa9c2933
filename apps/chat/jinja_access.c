/* Looking into values. Indices count from the end if they are negative, and a string's count characters. */
#include "jinja_access.h"

#include "jinja_builtins.h"
#include "jinja_iterate.h"
#include "jinja_string.h"

jinja_value jinja_get_field(jinja_run *run, jinja_value owner, jinja_value name) {
    const jinja_value *found = NULL;
    /* The sandbox hides attributes that start with an underscore. A dict's keys are not attributes. */
    const bool is_hidden = name.count > 0 && name.bytes[0] == '_';
    if (owner.kind == JINJA_DICT || (owner.kind == JINJA_NAMESPACE && !is_hidden))
        found = jinja_dict_find(run, owner.dict, name);
    if (found) return *found;
    if (owner.kind == JINJA_LOOP) return jinja_loop_attribute(run, owner.loop, jinja_bytes(name));
    jinja_need_defined(run, owner);
    return jinja_undefined(jinja_bytes(name));
}

jinja_value jinja_get_attribute(jinja_run *run, jinja_value owner, jinja_value name) {
    const jinja_builtin *method = jinja_find_method(owner.kind, jinja_bytes(name));
    if (!method) return jinja_get_field(run, owner, name);
    if (method->changes_receiver) return jinja_undefined(jinja_bytes(name));
    jinja_value *receiver = jinja_take(run, 1, sizeof *receiver);
    *receiver = owner;
    return (jinja_value){.kind = JINJA_FUNCTION, .builtin = method, .receiver = receiver};
}

static jinja_value item_at(jinja_run *run, jinja_value owner, int64_t index) {
    const jinja_value missing = {.kind = JINJA_UNDEFINED};
    if (owner.kind == JINJA_STRING) {
        const tk_bytes text = jinja_bytes(owner);
        const int64_t at = jinja_move(run, text, index < 0 ? text.count : 0, index);
        if (at < 0 || at == text.count) return missing;
        return jinja_substring(owner, at, at + jinja_character_at(text, at).size);
    }
    if (!jinja_is_list_or_tuple(owner) && owner.kind != JINJA_RANGE) return missing;
    if (index < 0) index += owner.count;
    if (index < 0 || index >= owner.count) return missing;
    if (owner.kind == JINJA_RANGE) return jinja_integer(owner.integer + index * owner.step);
    return owner.items[index];
}

jinja_value jinja_get_item(jinja_run *run, jinja_value owner, jinja_value key) {
    jinja_need_defined(run, owner);
    if (owner.kind == JINJA_DICT && jinja_is_hashable(run, key)) {
        const jinja_value *found = jinja_dict_find(run, owner.dict, key);
        if (found) return *found;
    }
    if (key.kind == JINJA_STRING) return jinja_get_attribute(run, owner, key);
    if (jinja_is_integral(key)) return item_at(run, owner, key.integer);
    return (jinja_value){.kind = JINJA_UNDEFINED};
}

/* ---- Slices ---- */

/* The items that a slice takes. */
typedef struct selection {
    int64_t first, count, step;
} selection;

/* A slice's start or stop as an index from `least` to `most`. */
static int64_t clamped(int64_t index, int64_t length, int64_t least, int64_t most) {
    if (index < 0) index += length;
    if (index < least) return least;
    return index > most ? most : index;
}

static selection select_items(int64_t length, jinja_value start, jinja_value stop, int64_t step) {
    /* Any longer step takes one item too. This keeps the arithmetic from overflowing. */
    if (step > length) step = length + 1;
    if (step < -length) step = -length - 1;
    const int64_t least = step > 0 ? 0 : -1;
    const int64_t most = length + least;
    int64_t first = step > 0 ? least : most;
    int64_t end = step > 0 ? most : least;
    if (jinja_is_given(start)) first = clamped(start.integer, length, least, most);
    if (jinja_is_given(stop)) end = clamped(stop.integer, length, least, most);
    const int64_t distance = step > 0 ? end - first : first - end;
    const int64_t stride = step > 0 ? step : -step;
    return (selection){first, distance > 0 ? (distance - 1) / stride + 1 : 0, step};
}

/* The byte at which a slice starts or stops. It reads only as far as it has to, since messages can be long. */
static int64_t byte_of_bound(jinja_run *run, tk_bytes text, jinja_value bound, int64_t if_none) {
    if (!jinja_is_given(bound)) return if_none;
    const bool is_from_end = bound.integer < 0;
    const int64_t at = jinja_move(run, text, is_from_end ? text.count : 0, bound.integer);
    if (at >= 0) return at;
    return is_from_end ? 0 : text.count;
}

static jinja_value slice_string(jinja_run *run, jinja_value string, jinja_value start, jinja_value stop, int64_t step) {
    const tk_bytes text = jinja_bytes(string);
    if (step == 1) {
        const int64_t first = byte_of_bound(run, text, start, 0);
        const int64_t end = byte_of_bound(run, text, stop, text.count);
        return jinja_substring(string, first, end > first ? end : first);
    }
    const selection chosen = select_items(jinja_count_characters(run, text), start, stop, step);
    jinja_value result = jinja_substring(string, 0, 0);
    int64_t at = 0;
    for (int64_t i = 0; i < chosen.count; i++) {
        at = jinja_move(run, text, at, i == 0 ? chosen.first : chosen.step);
        jinja_add_character(run, &result, jinja_character_at(text, at).code);
    }
    return result;
}

static jinja_value slice_items(jinja_run *run, jinja_value owner, selection chosen) {
    jinja_value result = {.kind = owner.kind, .count = chosen.count};
    if (chosen.count == 0) return result;
    if (owner.kind == JINJA_RANGE) {
        result.integer = owner.integer + chosen.first * owner.step;
        result.step = chosen.count > 1 ? chosen.step * owner.step : 1;
    } else if (chosen.step == 1) {
        result.items = owner.items + chosen.first;
        result.buffer = owner.buffer;
    } else {
        jinja_value *items = jinja_take(run, chosen.count, sizeof *items);
        jinja_spend(run, chosen.count);
        for (int64_t i = 0; i < chosen.count; i++) items[i] = owner.items[chosen.first + i * chosen.step];
        result.items = items;
    }
    return result;
}

static void check_bound(jinja_run *run, jinja_value bound) {
    if (jinja_is_given(bound) && !jinja_is_integral(bound))
        jinja_fail(run, "a slice takes integers, not %s", jinja_kind_name(bound));
}

jinja_value jinja_get_slice(jinja_run *run, jinja_value owner, jinja_value start, jinja_value stop, jinja_value step) {
    jinja_need_defined(run, owner);
    if (owner.kind != JINJA_STRING && owner.kind != JINJA_RANGE && !jinja_is_list_or_tuple(owner))
        jinja_fail(run, "%s cannot be sliced", jinja_kind_name(owner));
    check_bound(run, start);
    check_bound(run, stop);
    check_bound(run, step);
    const int64_t stride = jinja_is_given(step) ? step.integer : 1;
    if (stride == 0) jinja_fail(run, "the step of a slice is zero");
    if (owner.kind == JINJA_STRING) return slice_string(run, owner, start, stop, stride);
    return slice_items(run, owner, select_items(owner.count, start, stop, stride));
}
