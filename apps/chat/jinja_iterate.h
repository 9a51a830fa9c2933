/* Going through the items of a value, and the `loop` variable of a for loop. */
#pragma once
#include "jinja_value.h"

typedef struct jinja_iterator {
    jinja_value source;
    int64_t position; /* an item's number, or a byte's in a string */
} jinja_iterator;

/* As in Python, a generator computes each item when it is asked for, and gives it only once. A kind of generator keeps
 * its state in a struct that starts with this one. */
typedef struct jinja_generator {
    bool (*advance)(jinja_run *run, struct jinja_generator *generator, jinja_value *item);
} jinja_generator;

typedef struct jinja_loop {
    jinja_iterator rest;
    int64_t index;  /* of the current item; it starts as -1 */
    int64_t length; /* -1 until it is asked for */
    jinja_value previous, current, next;
    bool has_next; /* The next item has been taken from `rest` already. */
} jinja_loop;

bool jinja_is_iterable(jinja_value value);
/* A string gives its characters, a dict its keys, and an undefined value nothing. */
jinja_iterator jinja_iterate(jinja_run *run, jinja_value source);
/* Returns false at the end. */
bool jinja_next(jinja_run *run, jinja_iterator *iterator, jinja_value *item);
/* Python's list(value) and len(value). */
jinja_value jinja_to_list(jinja_run *run, jinja_value value);
int64_t jinja_length(jinja_run *run, jinja_value value);

jinja_loop jinja_start_loop(jinja_run *run, jinja_value source);
/* Moves on to the next item. Returns false at the end. */
bool jinja_advance_loop(jinja_run *run, jinja_loop *loop);
/* Such as loop.last, or an undefined value. */
jinja_value jinja_loop_attribute(jinja_run *run, jinja_loop *loop, tk_bytes name);
