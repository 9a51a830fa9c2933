#include "data/blend.h"

#include <math.h>

static double tki_weight_of(const tk_dataset *dataset) { return dataset->weight > 0 ? dataset->weight : 1; }

/* The turns are dealt in integers, so that ties fall the same way in every build. */
tki_turn *tki_blend(tki_env *env, const tk_dataset *datasets, int64_t count) {
    tki_turn *next = (tki_turn *)tki_alloc(env, count, sizeof *next, "a blend");
    double total = 0, sum = 0;
    for (int64_t i = 0; i < count; i++) {
        total += tki_weight_of(&datasets[i]);
        if (!datasets[i].weight != !datasets[0].weight)
            tki_fail(env, "tk_load: dataset %lld has a weight of 0; give every dataset one, or none",
                     (long long)(datasets[0].weight ? i : 0));
    }
    for (int32_t i = 0, dealt = 0; next && i < count; dealt += next[i++].of) {
        sum += tki_weight_of(&datasets[i]);
        next[i].dataset = i;
        next[i].of = (i == count - 1 ? TKI_BLEND_PERIOD : (int32_t)lround(sum / total * TKI_BLEND_PERIOD)) - dealt;
        if (!next[i].of)
            tki_fail(env, "tk_load: dataset %d has less than 1/%d of the weight, and would never be read", i,
                     TKI_BLEND_PERIOD);
    }
    tki_turn *turns = (tki_turn *)tki_alloc(env, TKI_BLEND_PERIOD, sizeof *turns, "a blend");
    for (int64_t turn = 0; next && turns && turn < TKI_BLEND_PERIOD; turn++) {
        int64_t best = 0, longest = INT64_MIN;
        for (int64_t i = 0; i < count; i++) {
            const int64_t lag = next[i].of * tki_max(turn, 1) - (int64_t)next[i].before * TKI_BLEND_PERIOD;
            if (lag > longest) best = i, longest = lag;
        }
        turns[turn] = next[best];
        next[best].before++;
    }
    tki_free(env, next);
    return turns;
}
