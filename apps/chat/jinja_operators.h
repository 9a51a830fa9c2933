/* Python's arithmetic and comparisons. Integers have 64 bits here, and an overflow is an error. */
#pragma once
#include "jinja_value.h"

typedef enum jinja_operator {
    JINJA_ADD,
    JINJA_SUBTRACT,
    JINJA_MULTIPLY,
    JINJA_DIVIDE,
    JINJA_FLOOR_DIVIDE,
    JINJA_MODULO,
    JINJA_POWER,
    JINJA_EQUAL,
    JINJA_NOT_EQUAL,
    JINJA_LESS,
    JINJA_LESS_OR_EQUAL,
    JINJA_GREATER,
    JINJA_GREATER_OR_EQUAL,
    JINJA_IN,
    JINJA_NOT_IN
} jinja_operator;

/* How a template spells it. */
const char *jinja_operator_name(jinja_operator operation);

/* For the operators up to JINJA_POWER, and for the others. */
jinja_value jinja_calculate(jinja_run *run, jinja_operator operation, jinja_value a, jinja_value b);
bool jinja_compare(jinja_run *run, jinja_operator operation, jinja_value a, jinja_value b);
/* -value for JINJA_SUBTRACT, and +value for JINJA_ADD. */
jinja_value jinja_apply_sign(jinja_run *run, jinja_operator sign, jinja_value value);

/* A sorted copy of `count` entries, of which each is a key followed by a value. Equal keys keep their order. */
const jinja_value *jinja_sort_entries(jinja_run *run, const jinja_value *entries, int64_t count, bool descending);
