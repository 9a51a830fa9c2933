/* The values that a template computes with. They behave as the Python objects of the same names do.
 *
 * Strings and lists never change, so a slice shares the memory of the whole. One that was built by adding to it lies in
 * a buffer with spare room, and the first value to be made by adding more takes that room. A template that collects n
 * messages with `ns.all = ns.all + [message]` therefore takes time and memory in proportion to n. */
#pragma once
#include "jinja_run.h"
#include "jinja_unicode.h"

typedef enum jinja_kind {
    JINJA_UNDEFINED, /* Its `bytes` and `count` are the name that was not found, if it has one. */
    JINJA_OMITTED,   /* an argument that was not given; a template never sees this */
    JINJA_NONE,
    JINJA_BOOL,
    JINJA_INTEGER,
    JINJA_FLOAT,
    JINJA_STRING,
    JINJA_LIST,
    JINJA_TUPLE,
    JINJA_KEYS, /* This and the next two are what a dict's methods of those names return. They have `items`. */
    JINJA_VALUES,
    JINJA_ITEMS,
    JINJA_RANGE, /* `count` integers from `integer` on, `step` apart */
    JINJA_DICT,
    JINJA_NAMESPACE, /* It has a `dict`, which `set` may change. */
    JINJA_GENERATOR,
    JINJA_LOOP,
    JINJA_MACRO,
    JINJA_FUNCTION /* a `builtin`, with its `receiver` if it is a method */
} jinja_kind;

/* In place of a message's number: a tool's result that an assistant's message carries under "tool_responses". */
enum { JINJA_TOOL_RESPONSE = -1 };

typedef struct jinja_value {
    uint8_t kind;   /* a jinja_kind */
    bool is_markup; /* The string went through `safe`, so + escapes the HTML in a string that is joined to it. */
    /* These three say where a value came from, so that the assistant's turns can be found in the output. */
    bool is_from_prompt;     /* The string holds content of a message that is not the assistant's. */
    bool starts_with_prompt; /* It starts with such content, rather than with the template's own text. */
    int32_t message;         /* It is the role or the content of this message, counting from 1. Otherwise this is 0. */
    union {
        int64_t integer; /* also 0 or 1 for a bool */
        double real;
        const char *bytes; /* UTF-8, with no NUL after it */
        const struct jinja_value *items;
        struct jinja_dict *dict;
        struct jinja_generator *generator;
        struct jinja_loop *loop;
        const struct jinja_node *macro;
        const struct jinja_builtin *builtin;
    };
    int64_t count; /* of bytes or items */
    union {
        struct jinja_buffer *buffer; /* that a string or a list lies in, or NULL */
        int64_t step;
        const struct jinja_value *receiver;
        int64_t defining_call; /* of a macro: the number of the macro call in which it was defined */
    };
} jinja_value;

typedef struct jinja_buffer {
    char *free, *end;              /* the spare room */
    struct jinja_capture *capture; /* the marks in it, if it holds the output of a macro or of a set block */
} jinja_buffer;

typedef struct jinja_dict {
    jinja_value *entries; /* Each key is followed by its value, in the order in which the keys came. */
    int64_t count, capacity;
    int64_t *table; /* Only a large dict has this hash table, whose cells are 0, or an entry's number plus 1. */
    int64_t table_size;
} jinja_dict;

static inline jinja_value jinja_none(void) { return (jinja_value){.kind = JINJA_NONE}; }
static inline jinja_value jinja_bool(bool truth) { return (jinja_value){.kind = JINJA_BOOL, .integer = truth}; }
static inline jinja_value jinja_integer(int64_t n) { return (jinja_value){.kind = JINJA_INTEGER, .integer = n}; }
static inline jinja_value jinja_float(double real) { return (jinja_value){.kind = JINJA_FLOAT, .real = real}; }
static inline jinja_value jinja_empty_list(void) { return (jinja_value){.kind = JINJA_LIST}; }

/* These do not copy the text or the items. */
static inline jinja_value jinja_string(tk_bytes text) {
    return (jinja_value){.kind = JINJA_STRING, .bytes = text.bytes, .count = text.count};
}
static inline jinja_value jinja_undefined(tk_bytes name) {
    return (jinja_value){.kind = JINJA_UNDEFINED, .bytes = name.bytes, .count = name.count};
}
static inline jinja_value jinja_tuple(const jinja_value *items, int64_t count) {
    return (jinja_value){.kind = JINJA_TUPLE, .items = items, .count = count};
}
jinja_value jinja_literal(const char *string);

static inline tk_bytes jinja_bytes(jinja_value string) { return (tk_bytes){string.bytes, string.count}; }
static inline bool jinja_is_integral(jinja_value v) { return v.kind == JINJA_BOOL || v.kind == JINJA_INTEGER; }
static inline bool jinja_is_number(jinja_value v) { return jinja_is_integral(v) || v.kind == JINJA_FLOAT; }
static inline bool jinja_is_list_or_tuple(jinja_value v) { return v.kind == JINJA_LIST || v.kind == JINJA_TUPLE; }
static inline bool jinja_is_view(jinja_value v) { return v.kind >= JINJA_KEYS && v.kind <= JINJA_ITEMS; }
static inline bool jinja_is_given(jinja_value v) { return v.kind != JINJA_OMITTED && v.kind != JINJA_NONE; }
static inline double jinja_real(jinja_value n) { return n.kind == JINJA_FLOAT ? n.real : (double)n.integer; }

/* These look at the bits, so that they hold at any level of optimisation. */
bool jinja_is_finite(double real);
bool jinja_is_nan(double real);

/* What a message calls a value's kind, such as "a string". */
const char *jinja_kind_name(jinja_value value);
/* Fails if the value is undefined, with its name. */
void jinja_need_defined(jinja_run *run, jinja_value value);
/* Python's bool(value). An omitted argument is false. */
bool jinja_truth(jinja_value value);
/* Python's a == b. */
bool jinja_equal(jinja_run *run, jinja_value a, jinja_value b);

/* These lengthen a string or a list. Other values that share its memory stay as they are. */
void jinja_add_bytes(jinja_run *run, jinja_value *string, tk_bytes more);
void jinja_add_text(jinja_run *run, jinja_value *string, const char *more);
void jinja_add_string(jinja_run *run, jinja_value *string, jinja_value more);
void jinja_add_character(jinja_run *run, jinja_value *string, int32_t code);
void jinja_add_items(jinja_run *run, jinja_value *list, const jinja_value *items, int64_t count);
void jinja_add_item(jinja_run *run, jinja_value *list, jinja_value item);
/* Moves a string or a list into a buffer with room for that many more bytes or items, unless it has that room. */
void jinja_reserve(jinja_run *run, jinja_value *sequence, int64_t more);

/* An empty dict with room for that many entries. */
jinja_value jinja_new_dict(jinja_run *run, int64_t capacity);
/* The key's value, or NULL. A key such as a list is an error. */
const jinja_value *jinja_dict_find(jinja_run *run, const jinja_dict *dict, jinja_value key);
void jinja_dict_set(jinja_run *run, jinja_dict *dict, jinja_value key, jinja_value value);
/* Whether the value can be a dict's key. */
bool jinja_is_hashable(jinja_run *run, jinja_value value);

static inline jinja_value jinja_dict_key(const jinja_dict *dict, int64_t i) { return dict->entries[2 * i]; }
static inline jinja_value jinja_dict_value(const jinja_dict *dict, int64_t i) { return dict->entries[2 * i + 1]; }
static inline jinja_value jinja_dict_pair(const jinja_dict *dict, int64_t i) {
    return jinja_tuple(&dict->entries[2 * i], 2);
}
