/* Choosing a token. See sampling.h. */
#include "model/sampling.h"

#include <math.h>

typedef enum tki_keep_by { TKI_KEEP_BY_NUMBER, TKI_KEEP_BY_SUM } tki_keep_by;

/* The number, or the sum, of the weights that are at least `bar`. */
static double tki_amount_above(const float *weights, int64_t vocab, tki_keep_by by, float bar) {
    double amount = 0;
    for (int64_t i = 0; i < vocab; i++)
        if (weights[i] >= bar) amount += by == TKI_KEEP_BY_NUMBER ? 1 : weights[i];
    return amount;
}

/* Keeps the fewest of the largest weights whose number or sum reaches `wanted`, zeroes the rest, and returns the sum.
 * Positive floats are in the order of their bits, so the smallest to keep is found a bit at a time, with no sort. */
static double tki_keep_largest(float *weights, int64_t vocab, tki_keep_by by, double wanted) {
    const uint32_t top_bit = 1U << 29; /* No weight is above 1, whose bits are 0x3F800000. */
    uint32_t bar = 0;
    for (uint32_t bit = top_bit; bit; bit >>= 1)
        if (tki_amount_above(weights, vocab, by, tki_float_of(bar | bit)) >= wanted) bar |= bit;
    double total = 0;
    for (int64_t i = 0; i < vocab; i++) {
        if (weights[i] < tki_float_of(bar)) weights[i] = 0;
        total += weights[i];
    }
    return total;
}

int32_t tki_sample(const float *logits, float *weights, int64_t vocab, const tki_sampling *desc, double uniform) {
    int32_t best = 0;
    float largest = logits[0];
    for (int32_t i = 0; i < vocab; i++) {
        if (!tki_is_finite(logits[i])) return -1;
        if (logits[i] <= largest) continue;
        largest = logits[i];
        best = i;
    }
    if (desc->temperature == 0) return best;

    const double top = largest;
    double total = 0;
    for (int64_t i = 0; i < vocab; i++) {
        weights[i] = (float)exp((logits[i] - top) / desc->temperature);
        total += weights[i];
    }
    if (desc->top_k && desc->top_k < vocab)
        total = tki_keep_largest(weights, vocab, TKI_KEEP_BY_NUMBER, (double)desc->top_k);
    if (desc->top_p > 0 && desc->top_p < 1)
        total = tki_keep_largest(weights, vocab, TKI_KEEP_BY_SUM, desc->top_p * total);

    double left = uniform * total;
    for (int32_t i = 0; i < vocab; i++) {
        left -= weights[i];
        if (left < 0) return i;
    }
    return best; /* Rounding has left a remainder. */
}

float tki_log_prob_of(const float *logits, int64_t vocab, int32_t token) {
    float top = logits[0];
    for (int64_t i = 1; i < vocab; i++)
        if (logits[i] > top) top = logits[i];
    double sum = 0;
    for (int64_t i = 0; i < vocab; i++) sum += expf(logits[i] - top);
    return (float)((double)logits[token] - top - log(sum));
}

bool tki_check_sampling(tki_env *env, const char *call, const tki_sampling *sampling) {
    if (!tki_is_at_least(sampling->temperature, 0))
        return tki_fail(env, "%s needs a temperature of at least 0, not %g", call, sampling->temperature);
    if (sampling->top_k < 0 || !tki_is_within(sampling->top_p, 0, 1))
        return tki_fail(env, "%s: top_k is at least 0 and top_p is 0 to 1, not %lld and %g", call,
                        (long long)sampling->top_k, sampling->top_p);
    return true;
}
