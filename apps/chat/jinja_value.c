/* Values: their truth and equality, strings and lists that grow, and dicts. */
#include "jinja_value.h"

#include <string.h>

enum { LEAST_SPARE_BYTES = 64, MOST_ENTRIES_WITHOUT_TABLE = 16 };

jinja_value jinja_literal(const char *string) { return jinja_string((tk_bytes){string, (int64_t)strlen(string)}); }

static uint64_t magnitude_bits(double real) {
    uint64_t bits;
    memcpy(&bits, &real, sizeof bits);
    return bits & (UINT64_MAX >> 1);
}

static const uint64_t infinity_bits = 0x7FF0000000000000;

bool jinja_is_finite(double real) { return magnitude_bits(real) < infinity_bits; }

bool jinja_is_nan(double real) { return magnitude_bits(real) > infinity_bits; }

const char *jinja_kind_name(jinja_value value) {
    static const char *const names[] = {[JINJA_UNDEFINED] = "an undefined value",
                                        [JINJA_OMITTED] = "nothing",
                                        [JINJA_NONE] = "none",
                                        [JINJA_BOOL] = "a boolean",
                                        [JINJA_INTEGER] = "an integer",
                                        [JINJA_FLOAT] = "a float",
                                        [JINJA_STRING] = "a string",
                                        [JINJA_LIST] = "a list",
                                        [JINJA_TUPLE] = "a tuple",
                                        [JINJA_KEYS] = "the keys of a dict",
                                        [JINJA_VALUES] = "the values of a dict",
                                        [JINJA_ITEMS] = "the items of a dict",
                                        [JINJA_RANGE] = "a range",
                                        [JINJA_DICT] = "a dict",
                                        [JINJA_NAMESPACE] = "a namespace",
                                        [JINJA_GENERATOR] = "a generator",
                                        [JINJA_LOOP] = "a loop",
                                        [JINJA_MACRO] = "a macro",
                                        [JINJA_FUNCTION] = "a function"};
    return names[value.kind];
}

void jinja_need_defined(jinja_run *run, jinja_value value) {
    if (value.kind != JINJA_UNDEFINED) return;
    if (value.count == 0) jinja_fail(run, "a value is undefined");
    jinja_fail(run, "\"%s\" is undefined", jinja_excerpt(run, jinja_bytes(value)));
}

bool jinja_truth(jinja_value value) {
    switch (value.kind) {
    case JINJA_UNDEFINED:
    case JINJA_OMITTED:
    case JINJA_NONE: return false;
    case JINJA_BOOL:
    case JINJA_INTEGER: return value.integer != 0;
    case JINJA_FLOAT: return magnitude_bits(value.real) != 0;
    case JINJA_STRING:
    case JINJA_LIST:
    case JINJA_TUPLE:
    case JINJA_KEYS:
    case JINJA_VALUES:
    case JINJA_ITEMS:
    case JINJA_RANGE: return value.count > 0;
    case JINJA_DICT: return value.dict->count > 0;
    default: return true;
    }
}

/* ---- Strings and lists that grow ---- */

void jinja_reserve(jinja_run *run, jinja_value *sequence, int64_t more) {
    const bool is_string = sequence->kind == JINJA_STRING;
    const int64_t item_size = is_string ? 1 : (int64_t)sizeof(jinja_value);
    const char *start = is_string ? sequence->bytes : (const char *)sequence->items;
    const int64_t size = sequence->count * item_size;
    const jinja_buffer *old = sequence->buffer;
    if (old && start + size == old->free && more * item_size <= old->end - old->free) return;

    const int64_t capacity = 2 * size + more * item_size + LEAST_SPARE_BYTES;
    jinja_buffer *buffer = jinja_take(run, (int64_t)sizeof *buffer + capacity, 1);
    jinja_spend_on_bytes(run, size);
    void *room = buffer + 1;
    if (size) memcpy(room, start, (size_t)size);
    buffer->free = (char *)room + size;
    buffer->end = (char *)room + capacity;
    sequence->buffer = buffer;
    if (is_string) {
        sequence->bytes = room;
    } else {
        sequence->items = room;
    }
}

static void append(jinja_run *run, jinja_value *sequence, const void *items, int64_t count, int64_t item_size) {
    if (count == 0) return;
    jinja_reserve(run, sequence, count);
    jinja_spend_on_bytes(run, count * item_size);
    memcpy(sequence->buffer->free, items, (size_t)(count * item_size));
    sequence->buffer->free += count * item_size;
    sequence->count += count;
}

void jinja_add_bytes(jinja_run *run, jinja_value *string, tk_bytes more) {
    append(run, string, more.bytes, more.count, 1);
}

void jinja_add_text(jinja_run *run, jinja_value *string, const char *more) {
    append(run, string, more, (int64_t)strlen(more), 1);
}

void jinja_add_string(jinja_run *run, jinja_value *string, jinja_value more) {
    if (string->count == 0) string->starts_with_prompt = more.starts_with_prompt;
    append(run, string, more.bytes, more.count, 1);
    if (more.is_from_prompt) string->is_from_prompt = true;
}

void jinja_add_character(jinja_run *run, jinja_value *string, int32_t code) {
    char bytes[4];
    const int size = jinja_encode(bytes, code);
    append(run, string, bytes, size, 1);
}

void jinja_add_items(jinja_run *run, jinja_value *list, const jinja_value *items, int64_t count) {
    append(run, list, items, count, sizeof *items);
}

void jinja_add_item(jinja_run *run, jinja_value *list, jinja_value item) { jinja_add_items(run, list, &item, 1); }

/* ---- Equality and dicts, which need each other ---- */

/* NOLINTBEGIN(misc-no-recursion): jinja_descend limits the depth */

static bool strings_equal(jinja_run *run, jinja_value a, jinja_value b) {
    if (a.count != b.count) return false;
    if (a.bytes == b.bytes) return true;
    jinja_spend_on_bytes(run, a.count);
    return memcmp(a.bytes, b.bytes, (size_t)a.count) == 0;
}

static bool numbers_equal(jinja_value a, jinja_value b) {
    if (jinja_is_integral(a) && jinja_is_integral(b)) return a.integer == b.integer;
    if (jinja_is_nan(jinja_real(a)) || jinja_is_nan(jinja_real(b))) return false;
    /* A double would round a large integer. */
    const long double left = a.kind == JINJA_FLOAT ? a.real : (long double)a.integer;
    const long double right = b.kind == JINJA_FLOAT ? b.real : (long double)b.integer;
    return left == right;
}

static bool items_equal(jinja_run *run, jinja_value a, jinja_value b) {
    bool equal = a.count == b.count;
    jinja_descend(run);
    for (int64_t i = 0; equal && i < a.count; i++) equal = jinja_equal(run, a.items[i], b.items[i]);
    jinja_ascend(run);
    return equal;
}

static bool dicts_equal(jinja_run *run, const jinja_dict *a, const jinja_dict *b) {
    if (a == b) return true;
    bool equal = a->count == b->count;
    jinja_descend(run);
    for (int64_t i = 0; equal && i < a->count; i++) {
        const jinja_value *other = jinja_dict_find(run, b, jinja_dict_key(a, i));
        equal = other && jinja_equal(run, jinja_dict_value(a, i), *other);
    }
    jinja_ascend(run);
    return equal;
}

static bool ranges_equal(jinja_value a, jinja_value b) {
    return a.count == b.count && (a.count < 1 || a.integer == b.integer) && (a.count < 2 || a.step == b.step);
}

bool jinja_equal(jinja_run *run, jinja_value a, jinja_value b) {
    jinja_spend(run, 1);
    if (jinja_is_number(a) && jinja_is_number(b)) return numbers_equal(a, b);
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case JINJA_UNDEFINED:
    case JINJA_NONE: return true;
    case JINJA_STRING: return strings_equal(run, a, b);
    case JINJA_LIST:
    case JINJA_TUPLE: return items_equal(run, a, b);
    case JINJA_RANGE: return ranges_equal(a, b);
    case JINJA_DICT: return dicts_equal(run, a.dict, b.dict);
    case JINJA_NAMESPACE: return a.dict == b.dict;
    case JINJA_GENERATOR: return a.generator == b.generator;
    case JINJA_LOOP: return a.loop == b.loop;
    case JINJA_MACRO: return a.macro == b.macro;
    default: jinja_fail(run, "comparing %s is not implemented", jinja_kind_name(a));
    }
}

bool jinja_is_hashable(jinja_run *run, jinja_value value) {
    if (value.kind == JINJA_LIST || value.kind == JINJA_DICT) return false;
    if (value.kind == JINJA_KEYS || value.kind == JINJA_ITEMS) return false;
    if (value.kind != JINJA_TUPLE) return true;
    bool is_hashable = true;
    jinja_descend(run);
    jinja_spend(run, value.count);
    for (int64_t i = 0; is_hashable && i < value.count; i++) is_hashable = jinja_is_hashable(run, value.items[i]);
    jinja_ascend(run);
    return is_hashable;
}

/* The FNV-1a hash of a string's bytes, or of a number's as a double, since 1 and 1.0 are the same key. */
static uint64_t hash_of(jinja_run *run, jinja_value key) {
    uint64_t number = 0;
    if (jinja_is_number(key)) number = magnitude_bits(jinja_real(key));
    tk_bytes bytes = {(const char *)&number, sizeof number};
    if (key.kind == JINJA_STRING) bytes = jinja_bytes(key);
    jinja_spend_on_bytes(run, bytes.count);
    uint64_t hash = 0xCBF29CE484222325;
    for (int64_t i = 0; i < bytes.count; i++) hash = (hash ^ (uint8_t)bytes.bytes[i]) * 0x100000001B3;
    return hash ^ hash >> 32;
}

/* The table's cell that holds the key, or else the empty one where it would go. */
static int64_t *cell_of(jinja_run *run, const jinja_dict *dict, jinja_value key) {
    const uint64_t mask = (uint64_t)dict->table_size - 1;
    uint64_t at = hash_of(run, key) & mask;
    while (dict->table[at] && !jinja_equal(run, jinja_dict_key(dict, dict->table[at] - 1), key)) at = (at + 1) & mask;
    return &dict->table[at];
}

/* The number of the key's entry, or -1. */
static int64_t entry_of(jinja_run *run, const jinja_dict *dict, jinja_value key) {
    const bool is_string = key.kind == JINJA_STRING;
    if (!is_string && !jinja_is_hashable(run, key))
        jinja_fail(run, "%s cannot be the key of a dict", jinja_kind_name(key));
    if (dict->table) return *cell_of(run, dict, key) - 1;
    for (int64_t i = 0; i < dict->count; i++) {
        const jinja_value *other = &dict->entries[2 * i];
        if (is_string && other->count != key.count) continue;
        if (jinja_equal(run, *other, key)) return i;
    }
    return -1;
}

const jinja_value *jinja_dict_find(jinja_run *run, const jinja_dict *dict, jinja_value key) {
    const int64_t entry = entry_of(run, dict, key);
    return entry < 0 ? NULL : &dict->entries[2 * entry + 1];
}

/* NOLINTEND(misc-no-recursion) */

jinja_value jinja_new_dict(jinja_run *run, int64_t capacity) {
    jinja_dict *dict = jinja_take(run, 1, sizeof *dict);
    dict->entries = jinja_take(run, 2 * capacity, sizeof *dict->entries);
    dict->capacity = capacity;
    return (jinja_value){.kind = JINJA_DICT, .dict = dict};
}

/* Enters the newest entry into the hash table, which is kept at most half full. */
static void index_last_entry(jinja_run *run, jinja_dict *dict) {
    int64_t first = dict->count - 1;
    if (2 * dict->count > dict->table_size) {
        dict->table_size = dict->table ? 2 * dict->table_size : (int64_t)4 * MOST_ENTRIES_WITHOUT_TABLE;
        dict->table = jinja_take(run, dict->table_size, sizeof *dict->table);
        first = 0;
    }
    for (int64_t i = first; i < dict->count; i++) *cell_of(run, dict, jinja_dict_key(dict, i)) = i + 1;
}

void jinja_dict_set(jinja_run *run, jinja_dict *dict, jinja_value key, jinja_value value) {
    int64_t entry = entry_of(run, dict, key);
    if (entry < 0) {
        entry = dict->count;
        dict->entries = jinja_grow(run, dict->entries, &dict->capacity, entry + 1, 2 * (int64_t)sizeof key);
        dict->entries[2 * entry] = key;
        dict->count++;
        if (dict->count > MOST_ENTRIES_WITHOUT_TABLE) index_last_entry(run, dict);
    }
    dict->entries[2 * entry + 1] = value;
}
