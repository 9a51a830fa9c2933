/* JSON as a tree of values in an arena. The programs read conversations and small configuration files with it. */
#pragma once
#include "arena.h"

enum { JSON_MOST_DEPTH = 128 };

typedef enum json_kind {
    JSON_ABSENT, /* what a lookup gives if it finds nothing */
    JSON_NULL,
    JSON_BOOL,
    JSON_INTEGER,
    JSON_REAL,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT
} json_kind;

typedef struct json {
    json_kind kind;
    int64_t integer;    /* of an integer, or 0 or 1 for a bool */
    double real;        /* of either kind of number */
    tk_bytes text;      /* of a string; it is followed by a NUL, and may hold some too */
    struct json *items; /* of an array, or the members of an object, in their order */
    int64_t count;
    tk_bytes key; /* of an object's member; it is followed by a NUL */
} json;

typedef struct parsed_json {
    json value;
    const char *error; /* NULL, or what is wrong, such as "line 3, column 7: expected a colon" */
} parsed_json;

/* Beside JSON it takes a byte order mark, and what Python prints for the same values: True, False, None, NaN, Infinity,
 * strings in single quotes, and NumPy's arrays of objects. An integer that does not fit 64 bits becomes a real. */
parsed_json parse_json(arena *memory, tk_bytes text);
/* The same for a file, whose path starts an error. If there is no such file, the value is absent, with no error. */
parsed_json read_json_file(arena *memory, const char *path);

/* The member with that key, or the last one if there are several. It is absent if `object` is not an object. */
json json_get(json object, const char *key);
/* Whether the value is there, and is not null. */
static inline bool json_given(json value) { return value.kind != JSON_ABSENT && value.kind != JSON_NULL; }
static inline bool json_is_number(json value) { return value.kind == JSON_INTEGER || value.kind == JSON_REAL; }
/* Whether the value is that string. */
bool json_is(json value, const char *string);

/* These make values. A string is not copied. The other two copy the items, and leave the old container as it is. */
json json_string(const char *string);
json json_appended(arena *memory, json array, json item);
/* The object with that member in place of any that has the key. An absent value only removes those. */
json json_with(arena *memory, json object, const char *key, json value);

/* Adds a string in JSON's quotes, escaped as Python's json.dumps does with ensure_ascii=False. */
void add_json_string(text_builder *text, tk_bytes string);
