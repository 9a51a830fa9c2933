/* Iterators, and loops. A loop looks ahead only when it is asked for something such as loop.last, because its filter
 * may depend on what its body has done so far. */
#include "jinja_iterate.h"

#include "jinja_string.h"

bool jinja_is_iterable(jinja_value value) {
    if (jinja_is_list_or_tuple(value) || jinja_is_view(value)) return true;
    return value.kind == JINJA_UNDEFINED || value.kind == JINJA_STRING || value.kind == JINJA_RANGE ||
           value.kind == JINJA_DICT || value.kind == JINJA_GENERATOR;
}

jinja_iterator jinja_iterate(jinja_run *run, jinja_value source) {
    if (!jinja_is_iterable(source)) jinja_fail(run, "%s has no items to go through", jinja_kind_name(source));
    return (jinja_iterator){.source = source};
}

static bool next_generated(jinja_run *run, jinja_generator *generator, jinja_value *item) {
    jinja_descend(run);
    const bool has_item = generator->advance(run, generator, item);
    jinja_ascend(run);
    return has_item;
}

bool jinja_next(jinja_run *run, jinja_iterator *iterator, jinja_value *item) {
    const jinja_value *source = &iterator->source;
    const int64_t at = iterator->position;
    jinja_spend(run, 1);
    if (source->kind == JINJA_UNDEFINED) return false;
    if (source->kind == JINJA_GENERATOR) return next_generated(run, source->generator, item);
    if (at == (source->kind == JINJA_DICT ? source->dict->count : source->count)) return false;
    iterator->position++;
    if (source->kind == JINJA_STRING) {
        iterator->position = at + jinja_character_at(jinja_bytes(*source), at).size;
        *item = jinja_substring(*source, at, iterator->position);
        item->is_markup = false;
    } else if (source->kind == JINJA_DICT) {
        *item = jinja_dict_key(source->dict, at);
    } else if (source->kind == JINJA_RANGE) {
        *item = jinja_integer(source->integer + at * source->step);
    } else {
        *item = source->items[at];
    }
    return true;
}

static jinja_value remaining_items(jinja_run *run, jinja_iterator *iterator) {
    jinja_value list = jinja_empty_list();
    for (jinja_value item; jinja_next(run, iterator, &item);) jinja_add_item(run, &list, item);
    return list;
}

jinja_value jinja_to_list(jinja_run *run, jinja_value value) {
    if (jinja_is_list_or_tuple(value) || jinja_is_view(value)) {
        value.kind = JINJA_LIST;
        return value;
    }
    jinja_iterator iterator = jinja_iterate(run, value);
    return remaining_items(run, &iterator);
}

int64_t jinja_length(jinja_run *run, jinja_value value) {
    if (value.kind == JINJA_UNDEFINED) return 0;
    if (value.kind == JINJA_STRING) return jinja_count_characters(run, jinja_bytes(value));
    if (value.kind == JINJA_DICT) return value.dict->count;
    if (value.kind == JINJA_GENERATOR || !jinja_is_iterable(value))
        jinja_fail(run, "%s has no length", jinja_kind_name(value));
    return value.count;
}

/* ---- Loops ---- */

jinja_loop jinja_start_loop(jinja_run *run, jinja_value source) {
    return (jinja_loop){.rest = jinja_iterate(run, source), .index = -1, .length = -1};
}

static bool look_ahead(jinja_run *run, jinja_loop *loop) {
    if (!loop->has_next) loop->has_next = jinja_next(run, &loop->rest, &loop->next);
    return loop->has_next;
}

bool jinja_advance_loop(jinja_run *run, jinja_loop *loop) {
    if (!look_ahead(run, loop)) return false;
    loop->previous = loop->current;
    loop->current = loop->next;
    loop->has_next = false;
    loop->index++;
    return true;
}

static int64_t loop_length(jinja_run *run, jinja_loop *loop) {
    if (loop->length >= 0) return loop->length;
    if (loop->rest.source.kind == JINJA_GENERATOR) {
        const jinja_value rest = remaining_items(run, &loop->rest);
        loop->rest = jinja_iterate(run, rest);
        loop->length = loop->index + 1 + loop->has_next + rest.count;
    } else {
        loop->length = jinja_length(run, loop->rest.source);
    }
    return loop->length;
}

jinja_value jinja_loop_attribute(jinja_run *run, jinja_loop *loop, tk_bytes name) {
    if (jinja_spells(name, "index0")) return jinja_integer(loop->index);
    if (jinja_spells(name, "index")) return jinja_integer(loop->index + 1);
    if (jinja_spells(name, "first")) return jinja_bool(loop->index == 0);
    if (jinja_spells(name, "last")) return jinja_bool(!look_ahead(run, loop));
    if (jinja_spells(name, "length")) return jinja_integer(loop_length(run, loop));
    if (jinja_spells(name, "revindex")) return jinja_integer(loop_length(run, loop) - loop->index);
    if (jinja_spells(name, "revindex0")) return jinja_integer(loop_length(run, loop) - loop->index - 1);
    if (jinja_spells(name, "previtem") && loop->index > 0) return loop->previous;
    if (jinja_spells(name, "nextitem") && look_ahead(run, loop)) return loop->next;
    /* Only recursive loops, which are not implemented, have other depths. */
    if (jinja_spells(name, "depth")) return jinja_integer(1);
    if (jinja_spells(name, "depth0")) return jinja_integer(0);
    return jinja_undefined(name);
}
