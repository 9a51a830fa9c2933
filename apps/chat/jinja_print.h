/* Values as text: Python's str, repr and json.dumps, and its two ways to fill in a format. */
#pragma once
#include "jinja_value.h"

typedef struct jinja_json_style {
    bool is_ascii, sorts_keys, is_indented;
    tk_bytes indent;
    tk_bytes item_separator, key_separator;
} jinja_json_style;

/* Python's str(value). A string is returned as it is, and an undefined value gives an empty one. */
jinja_value jinja_to_string(jinja_run *run, jinja_value value);
void jinja_add_repr(jinja_run *run, jinja_value *text, jinja_value value);
jinja_value jinja_to_json(jinja_run *run, jinja_value value, const jinja_json_style *style);

/* Python's format % values. */
jinja_value jinja_percent_format(jinja_run *run, jinja_value format, jinja_value values);
/* Python's format.format(*positional, **keywords), for the fields {}, {0} and {name}. */
jinja_value jinja_brace_format(jinja_run *run, jinja_value format, jinja_value positional, const jinja_dict *keywords);
