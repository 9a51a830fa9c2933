/* Sets of layers. See layer_set.h. */
#include "model/layer_set.h"

#include <string.h>

static int64_t tki_layer_pattern_length(const tk_layer_set *set) {
    int64_t count = 0;
    while (count < TK_MAX_LAYER_PATTERN && set->pattern[count]) count++;
    return count;
}

bool tk_has_layer(const tk_layer_set *set, int64_t layer) {
    if (!set || layer < 0 || !set->pattern[0]) return false;
    return set->pattern[layer % tki_layer_pattern_length(set)] == '1';
}

bool tki_is_layer_set(const tk_layer_set *set) {
    const int64_t count = tki_layer_pattern_length(set);
    return set->pattern[count] == '\0' && (int64_t)strspn(set->pattern, "01") == count;
}

tk_layer_set tki_every_nth_layer(int64_t period) {
    tk_layer_set set = TK_ZERO;
    memset(set.pattern, '0', (size_t)period);
    set.pattern[period - 1] = '1';
    return set;
}

static bool tki_repeats_after(const bool *members, int64_t layers, int64_t period) {
    for (int64_t i = period; i < layers; i++)
        if (members[i] != members[i - period]) return false;
    return true;
}

bool tki_layer_set_of(const bool *members, int64_t layers, tk_layer_set *set) {
    memset(set, 0, sizeof *set);
    for (int64_t period = 1; period <= tki_min(layers, TK_MAX_LAYER_PATTERN); period++) {
        if (!tki_repeats_after(members, layers, period)) continue;
        if (period == 1 && !members[0]) return true;
        for (int64_t i = 0; i < period; i++) set->pattern[i] = members[i] ? '1' : '0';
        return true;
    }
    return false;
}
