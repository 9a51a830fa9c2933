/* RoPE's frequencies. Each kind of scaling gives a pair a factor on its frequency, as transformers' functions do. */
#include "ops/frequencies.h"

#include <math.h>
#include <string.h>

#define TKI_TWO_PI 6.283185307179586

static double tki_or_default(double value, double standard) { return tki_is_within(value, 0, 0) ? standard : value; }

static double tki_usual_attention_factor(const tk_rope_desc *desc) {
    if (desc->scaling == TK_ROPE_YARN) return 1 + 0.1 * log(desc->factor);
    return sqrt(1 + log(desc->factor) / log((double)desc->original_context));
}

tk_rope_desc tki_resolved_rope(tk_rope_desc desc) {
    tk_rope_desc rope = TK_ZERO;
    rope.share = tki_or_default(desc.share, 1);
    rope.base = tki_or_default(desc.base, 10000);
    rope.interleaved = desc.interleaved;
    rope.reversed = desc.reversed;
    rope.attention_factor = 1;
    if (tki_is_within(desc.factor, 0, 0)) return rope;

    rope.scaling = desc.scaling;
    rope.factor = desc.factor;
    if (desc.scaling == TK_ROPE_LINEAR) return rope;
    rope.original_context = desc.original_context;
    if (desc.scaling == TK_ROPE_LLAMA3) {
        rope.low = desc.low;
        rope.high = desc.high;
        return rope;
    }
    rope.attention_factor = tki_or_default(desc.attention_factor, tki_usual_attention_factor(&desc));
    if (desc.scaling == TK_ROPE_YARN) {
        rope.low = tki_or_default(desc.low, 1);
        rope.high = tki_or_default(desc.high, 32);
    } else {
        memcpy(rope.short_factors, desc.short_factors, sizeof rope.short_factors);
        memcpy(rope.long_factors, desc.long_factors, sizeof rope.long_factors);
    }
    return rope;
}

bool tki_same_rope(const tk_rope_desc *a, const tk_rope_desc *b) {
    const tk_rope_desc x = tki_resolved_rope(*a);
    const tk_rope_desc y = tki_resolved_rope(*b);
    if (x.share != y.share || x.base != y.base || x.interleaved != y.interleaved || x.reversed != y.reversed)
        return false;
    if (x.scaling != y.scaling || (x.scaling != TK_ROPE_LONGROPE && x.factor != y.factor)) return false;
    if (x.low != y.low || x.high != y.high || x.original_context != y.original_context) return false;
    for (int i = 0; i < TK_MAX_ROPE_FACTORS; i++)
        if (x.short_factors[i] != y.short_factors[i] || x.long_factors[i] != y.long_factors[i]) return false;
    return x.attention_factor == y.attention_factor;
}

/* ---- Checks ---- */

static bool tki_check_pair_factors(tki_env *env, const char *name, const tk_rope_desc *rope, int64_t pairs) {
    bool valid = pairs <= TK_MAX_ROPE_FACTORS;
    const double least = 0.5; /* so that no pair turns by half a circle at each position */
    for (int64_t i = 0; i < TK_MAX_ROPE_FACTORS; i++) {
        const float short_factor = rope->short_factors[i];
        const float long_factor = rope->long_factors[i];
        if (i < pairs && !(tki_is_at_least(short_factor, least) && tki_is_at_least(long_factor, least))) valid = false;
        if (i >= pairs && (short_factor != 0 || long_factor != 0)) valid = false;
    }
    if (valid) return true;
    return tki_fail(env,
                    "%s: LongRoPE needs a short and a long factor of at least %g for each of the %lld pairs, and takes "
                    "at most %d pairs",
                    name, least, (long long)pairs, TK_MAX_ROPE_FACTORS);
}

static bool tki_check_rope_scaling(tki_env *env, const char *name, const tk_rope_desc *rope, int64_t pairs) {
    if ((unsigned)rope->scaling > TK_ROPE_LONGROPE)
        return tki_fail(env, "%s: no scaling of RoPE is numbered %d", name, rope->scaling);
    const bool blends = rope->scaling == TK_ROPE_LLAMA3 || rope->scaling == TK_ROPE_YARN;
    const bool has_band = !blends || (tki_is_positive(rope->low) && tki_is_positive(rope->high - rope->low));
    const bool has_context = rope->scaling == TK_ROPE_LINEAR || rope->original_context > 0;
    if (!tki_is_at_least(rope->factor, 1) || !has_band || !has_context)
        return tki_fail(env,
                        "%s: RoPE's scaling needs a factor of at least 1, 0 < low < high and an original context, not "
                        "%g, %g, %g and %lld",
                        name, rope->factor, rope->low, rope->high, (long long)rope->original_context);
    if (!tki_is_positive(rope->attention_factor))
        return tki_fail(env, "%s: RoPE's attention factor is positive, not %g", name, rope->attention_factor);
    if (rope->scaling == TK_ROPE_YARN && rope->base == 1) return tki_fail(env, "%s: YaRN needs a base above 1", name);
    return rope->scaling != TK_ROPE_LONGROPE || tki_check_pair_factors(env, name, rope, pairs);
}

/* ---- The factors ---- */

/* A pair that keeps this share of its frequency, limited to the range from 0 to 1, and is slowed in the rest. */
static double tki_blended_factor(const tk_rope_desc *rope, double kept) {
    kept = fmin(1, fmax(0, kept));
    return kept + (1 - kept) / rope->factor;
}

/* The number, which is not whole, of the pair that makes that many turns in the original context. */
static double tki_pair_with_turns(const tk_rope_desc *rope, int64_t pairs, double turns) {
    return (double)pairs * log((double)rope->original_context / (turns * TKI_TWO_PI)) / log(rope->base);
}

static double tki_yarn_factor(const tk_rope_desc *rope, int64_t pairs, int64_t pair) {
    const double last_kept = fmax(floor(tki_pair_with_turns(rope, pairs, rope->high)), 0);
    const double first_slowed = fmin(ceil(tki_pair_with_turns(rope, pairs, rope->low)), 2 * (double)pairs - 1);
    const double width = first_slowed == last_kept ? 0.001 : first_slowed - last_kept;
    return tki_blended_factor(rope, 1 - ((double)pair - last_kept) / width);
}

/* `frequency` is in turns for each position. */
static double tki_frequency_factor(const tk_rope_desc *rope, int64_t pairs, int64_t pair, double frequency,
                                   bool is_long) {
    const double turns = frequency * (double)rope->original_context;
    switch (rope->scaling) {
    case TK_ROPE_LLAMA3: return tki_blended_factor(rope, (turns - rope->low) / (rope->high - rope->low));
    case TK_ROPE_LINEAR: return 1 / rope->factor;
    case TK_ROPE_YARN: return tki_yarn_factor(rope, pairs, pair);
    case TK_ROPE_LONGROPE: break;
    }
    return 1.0 / (is_long ? rope->long_factors[pair] : rope->short_factors[pair]);
}

bool tki_set_frequencies(tki_env *env, const char *name, const tk_rope_desc *desc, int64_t longest,
                         tki_rope_args *args) {
    const tk_rope_desc rope = tki_resolved_rope(*desc);
    if (!tki_is_within(rope.share, 0, 1) || !tki_is_at_least(rope.base, 1))
        return tki_fail(env, "%s: RoPE's share is 0 to 1 and its base at least 1, not %g and %g", name, rope.share,
                        rope.base);
    const int64_t rotated = (int64_t)((double)args->head_size * rope.share);
    const bool scaled = !tki_is_within(rope.factor, 0, 0);
    if (scaled && !tki_check_rope_scaling(env, name, &rope, rotated / 2)) return false;
    if (rotated % 2 != 0 || rotated == 0)
        return tki_fail(env, "%s: RoPE rotates pairs of channels, but %g of a head of %lld is %lld", name, rope.share,
                        (long long)args->head_size, (long long)rotated);

    const double full_circle = 0x1p32; /* in the kernel's units */
    args->pairs = rotated / 2;
    args->interleaved = rope.interleaved;
    args->scale = (float)rope.attention_factor;
    for (int64_t i = 0; i < args->pairs; i++) {
        double frequency = pow(rope.base, -(double)i / (double)args->pairs) / TKI_TWO_PI;
        if (scaled)
            frequency *= tki_frequency_factor(&rope, args->pairs, i, frequency, longest > rope.original_context);
        args->frequencies[i] = (uint32_t)llround(frequency * full_circle);
        if (rope.reversed) args->frequencies[i] = 0 - args->frequencies[i];
    }
    return true;
}
