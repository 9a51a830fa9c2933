/* Sets of a model's layers, for the options that differ from layer to layer. */
#pragma once
#include "base/env.h"

/* BEGIN PUBLIC */
/* The most digits in a set's pattern. */
#define TK_MAX_LAYER_PATTERN 255

/* A pattern with a 1 for each layer that is in the set, and a 0 for each that is not. It repeats as often as the model
 * needs, so "0001" is every fourth layer. An empty one is no layer. */
typedef struct tk_layer_set {
    char pattern[TK_MAX_LAYER_PATTERN + 1];
} tk_layer_set;

/* Whether the layer of that number, from 0, is in the set. */
TK_API bool tk_has_layer(const tk_layer_set *set, int64_t layer);
/* END PUBLIC */

/* Whether it is a string of only 0 and 1. */
TKI_API bool tki_is_layer_set(const tk_layer_set *set);
/* The last layer of each run of `period`, which is 1 to TK_MAX_LAYER_PATTERN. */
TKI_API tk_layer_set tki_every_nth_layer(int64_t period);
/* Makes the shortest pattern that has just those of the first `layers` for which `members` is true. Returns false if
 * that would be too long. */
TKI_API bool tki_layer_set_of(const bool *members, int64_t layers, tk_layer_set *set);
