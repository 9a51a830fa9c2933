/* Blends one set's weights into another's. Where each rank has the same slice of a parameter in both sets, it blends
 * that slice on its device, and no weights travel. Otherwise the ranks read the parameter through the host, a piece at
 * a time. All ranks take the same way, so that the copies of a slice keep the same bits.
 *
 * Both ways compute to + share (from - to). A factor of 1 - share would lose most digits of a small share in fp32. */
#include "params/average.h"

#include "params/masters.h"

enum { TKI_BLENDED_AT_ONCE = 1 << 18 }; /* elements, on the way through the host */

typedef struct tki_weight_blend {
    tk_context *tk;
    tk_params *to, *from;
    const char *pattern;
    float share;
    float *room; /* two pieces on the host; NULL if no parameter goes that way */
} tki_weight_blend;

static bool tki_same_segment_place(const tki_segment_place *a, const tki_segment_place *b) {
    if (!a->whole_count || !b->whole_count) return true; /* Nothing is known that tells them apart. */
    return a->whole_count == b->whole_count && a->first == b->first && a->rows == b->rows;
}

static void tki_check_blend_source(const tki_weight_blend *blend, const tki_param *to) {
    tki_env *env = &blend->tk->env;
    const char *name = to->info.name;
    const tki_param *from = tki_params_find(blend->from, name);
    if (!from) {
        tki_fail_as(env, TK_ERROR_MISMATCH, "tk_blend_weights: the target has %s, but the source does not", name);
    } else if (!tki_same_shape(to->info.shape, from->info.shape)) {
        tki_fail_as(env, TK_ERROR_MISMATCH, "tk_blend_weights: the target's %s is %s, but the source's is %s", name,
                    tki_describe(to->info.shape).text, tki_describe(from->info.shape).text);
    } else if (!tki_same_segment_place(&to->place, &from->place)) {
        tki_fail_as(env, TK_ERROR_MISMATCH, "tk_blend_weights: the two segments %s are different parts of their whole",
                    name);
    }
}

static bool tki_check_weight_blend(const tki_weight_blend *blend) {
    tk_context *tk = blend->tk;
    if (tki_params_context(blend->from) != tk)
        return tki_fail(&tk->env, "tk_blend_weights: the source has to be a set of the target's context");
    if (blend->from == blend->to) return tki_fail(&tk->env, "tk_blend_weights: the source is the target itself");
    if (blend->from->wrapped != blend->to->wrapped)
        return tki_fail(&tk->env, "tk_blend_weights: one set is a model's, and the other is made of segments");
    if (tk->graph && !tki_outside_blocks(tk, "tk_blend_weights")) return false;
    if (!tki_params_match(blend->to, "tk_blend_weights", blend->pattern)) return false;
    for (const tki_param *p = blend->to->list; p < blend->to->list + blend->to->count; p++)
        if (tki_matches(blend->pattern, p->info.name)) tki_check_blend_source(blend, p);
    return tk_ok(tk);
}

static bool tki_splits_are_alike(const tki_tensor_split *a, const tki_tensor_split *b) {
    if (!a->ranks || !b->ranks) return a->ranks == b->ranks;
    if (a->axis != b->axis) return false;
    return memcmp(a->pieces, b->pieces, sizeof a->pieces) == 0 && memcmp(a->shares, b->shares, sizeof a->shares) == 0;
}

/* Whether the parameter is to be blended, and this rank's slice of the source has other elements than its own. */
static bool tki_lacks_source_slice(const tki_weight_blend *blend, const tki_param *to) {
    if (!to->count || !tki_matches(blend->pattern, to->info.name)) return false;
    const tki_param *from = tki_params_find(blend->from, to->info.name);
    const bool same_held = to->held.first == from->held.first && to->held.count == from->held.count;
    const bool same_slice = to->first == from->first && to->count == from->count;
    return !same_held || !tki_splits_are_alike(&to->split, &from->split) || !same_slice;
}

static bool tki_holds_on_any_rank(tk_context *tk, bool condition) {
    double any = condition ? 1 : 0;
    tk_largest_over(tk, TK_GROUP_WORLD, &any, 1);
    return any != 0;
}

static bool tki_blend_needs_host(const tki_weight_blend *blend) {
    if (blend->to->wrapped) return false; /* Segments of one size are the same slice. */
    bool lacks = false;
    for (int64_t i = 0; i < blend->to->count && !lacks; i++) lacks = tki_lacks_source_slice(blend, &blend->to->list[i]);
    return tki_holds_on_any_rank(blend->tk, lacks);
}

static void tki_blend_on_device(const tki_weight_blend *blend, const tki_param *to) {
    const tk_shape shape = {1, {to->count}};
    const tki_strided source = tki_masters_of(tki_params_find(blend->from, to->info.name)->weights);
    tki_each_args formula = tki_copy_of(shape, source);
    if (blend->share != 1) {
        /* The formula is a (b - c), and its result is added to the target. */
        formula = tki_formula_of(TKI_SOFTMAX_SLOPE, shape, tki_strided_constant(blend->share), source);
        formula.in[2] = tki_masters_of(to->weights);
        formula.accumulate = true;
    }
    tki_compute_masters(blend->tk, to->weights, to->count, formula);
}

static void tki_blend_through_host(const tki_weight_blend *blend, const tki_param *to) {
    const char *name = to->info.name;
    float *values = blend->room;
    float *old = blend->room + TKI_BLENDED_AT_ONCE;
    for (int64_t first = 0; first < to->info.count && tk_ok(blend->tk); first += TKI_BLENDED_AT_ONCE) {
        const int64_t count = tki_min(TKI_BLENDED_AT_ONCE, to->info.count - first);
        tk_read_weights(blend->from, name, first, count, values);
        if (blend->share != 1) {
            tk_read_weights(blend->to, name, first, count, old);
            for (int64_t i = 0; i < count; i++) values[i] = old[i] + blend->share * (values[i] - old[i]);
        }
        tk_write_weights(blend->to, name, first, count, values);
    }
}

void tk_blend_weights(tk_params *to, tk_params *from, const char *pattern, double share) {
    tk_context *tk = tki_params_context(to ? to : from);
    if (!tk_ok(tk)) return;
    if (!to || !from) {
        tki_fail(&tk->env, "tk_blend_weights: it needs a target and a source");
        return;
    }
    if (!tki_is_within(share, 0, 1)) {
        tki_fail(&tk->env, "tk_blend_weights: the share must be from 0 to 1, not %g", share);
        return;
    }
    tki_weight_blend blend = {tk, to, from, pattern, (float)share, NULL};
    if (!tki_check_weight_blend(&blend) || share == 0) return;
    if (tki_blend_needs_host(&blend))
        blend.room = (float *)tki_alloc(&tk->env, TKI_BLENDED_AT_ONCE, 2 * sizeof(float), "blending weights");

    for (tki_param *p = to->list; p < to->list + to->count && tk_ok(tk); p++) {
        if (!tki_matches(pattern, p->info.name) || !tki_weights_will_change(to, p)) continue;
        if (blend.room && tki_holds_on_any_rank(tk, tki_lacks_source_slice(&blend, p))) {
            tki_blend_through_host(&blend, p);
        } else {
            tki_blend_on_device(&blend, p);
        }
    }
    tki_free(&tk->env, blend.room);
}
