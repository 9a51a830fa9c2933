/* Gradient norms, clipping and unscaling. See clip.h. */
#include "optim/clip.h"

#include "params/fp8.h"

#include <float.h>
#include <math.h>

enum { TKI_INFINITY_BITS = 0x7F800000 }; /* of a float */

/* What to add up: |x / unit|^power for each element x. */
typedef struct tki_norm_terms {
    bool of_weights; /* otherwise of the gradients */
    double power, unit;
} tki_norm_terms;

static tki_norm_terms tki_squared_terms(bool of_weights) {
    tki_norm_terms terms = TK_ZERO;
    terms.of_weights = of_weights;
    terms.power = 2;
    terms.unit = 1;
    return terms;
}

/* Whether this rank is the one that counts its slice. Local gradients differ among replicas, so each counts its own. */
static bool tki_counts_in_norm(const tki_param *param, bool of_weights) {
    if (of_weights || !param->owner->local) return param->counted;
    const tk_place *places = param->owner->object.tk->mesh.places;
    const bool first_tensor_copy = param->split.ranks || places[TK_GROUP_TENSOR].rank == 0;
    return first_tensor_copy && tki_first_stage(param) == places[TK_GROUP_PIPELINE].rank;
}

/* Adds the slices that this rank counts to `totals` on the device or, unless `counted`, those that are mere copies. */
static void tki_measure_params(const tk_params *params, tki_norm_terms terms, bool counted, tki_totals *totals) {
    tki_measure_args list[TKI_MOST_LISTED];
    int listed = 0;
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *param = &params->list[i];
        if (!param->count || (!terms.of_weights && !tki_is_trained(param))) continue;
        if (tki_counts_in_norm(param, terms.of_weights) != counted) continue;
        tki_measure_args args = TK_ZERO;
        args.count = param->count;
        args.x = terms.of_weights ? tki_view_of(param->weights.data, param->weights.type, 0) : tki_gradients_of(param);
        args.power = terms.power;
        args.unit = terms.unit;
        args.totals = totals;
        list[listed] = args;
        if (listed > 0) list[listed - 1].next = &list[listed];
        listed++;
        if (listed == TKI_MOST_LISTED) {
            tki_run_measure(params->object.tk->device, list);
            listed = 0;
        }
    }
    if (listed > 0) tki_run_measure(params->object.tk->device, list);
}

/* The totals over all ranks. Copies add nothing to them, except that an overflow in any copy shows. */
static tki_totals tki_totals_of(tk_params *params, tki_norm_terms terms) {
    enum { TKI_COUNTED_SLICES, TKI_COPIED_SLICES, TKI_SLICE_KINDS };
    tk_context *tk = params->object.tk;
    tki_totals totals = TK_ZERO;
    tki_totals own[TKI_SLICE_KINDS] = {totals, totals};
    tki_totals *on_device = (tki_totals *)params->totals->data;
    if (!terms.of_weights) tki_settle_gradients(params);
    tki_zero(tk->device, on_device, sizeof own);
    tki_measure_params(params, terms, true, &on_device[TKI_COUNTED_SLICES]);
    tki_measure_params(params, terms, false, &on_device[TKI_COPIED_SLICES]);
    tki_download(tk->device, own, on_device, sizeof own);
    if (own[TKI_COPIED_SLICES].largest >= TKI_INFINITY_BITS)
        own[TKI_COUNTED_SLICES].largest = own[TKI_COPIED_SLICES].largest;

    const tki_totals *all =
        (const tki_totals *)tki_gather(&tk->mesh, TK_GROUP_WORLD, &own[TKI_COUNTED_SLICES], sizeof *own);
    for (int rank = 0; all && rank < tk->mesh.world.size; rank++) {
        totals.sum += all[rank].sum;
        totals.zeros += all[rank].zeros;
        totals.largest = (uint32_t)tki_max(totals.largest, all[rank].largest);
    }
    return totals;
}

/* The p-norm of the gradients as they are stored, given the sum of their squares and their largest magnitude. */
static double tki_stored_gradient_norm(tk_params *params, double p, double squares, double largest) {
    if (tki_is_infinity(p) || largest == 0) return largest;
    if (p == 2) return sqrt(squares);
    /* Other orders take a second pass. It works in units of the largest element, so that no power overflows. */
    tki_norm_terms terms = TK_ZERO;
    terms.power = p;
    terms.unit = largest;
    return largest * pow(tki_totals_of(params, terms).sum, 1 / p);
}

tk_gradient_stats tki_measure_gradients(tk_params *params, double p, double *largest) {
    tk_gradient_stats stats = TK_ZERO;
    if (!params) return stats;
    tk_context *tk = params->object.tk;
    const bool infinite = tki_is_infinity(p);
    if (!infinite && !tki_is_at_least(p, 0)) tki_fail(&tk->env, "a norm's order is positive or infinite, not %g", p);
    if (!tk_ok(tk)) return stats;
    if (!infinite && p == 0) p = 2;

    const tki_totals totals = tki_totals_of(params, tki_squared_terms(false));
    const int local_replicas = tki_unsummed_replicas(params); /* 1 if the replicas have summed their gradients */
    stats.zeros = totals.zeros / local_replicas;
    if (totals.largest >= TKI_INFINITY_BITS) {
        tki_mark_overflow(&stats);
        return stats;
    }
    const double largest_stored = tki_float_of(totals.largest);
    stats.norm = tki_stored_gradient_norm(params, p, totals.sum, largest_stored);
    /* Each of n replicas stores 1 / n of its local gradient. This factor gives the power mean of their own norms. */
    const double replica_factor = pow(local_replicas, infinite ? 1 : 1 - 1 / p);
    stats.norm *= replica_factor / tki_gradient_scale(params);
    *largest = largest_stored * local_replicas;
    return stats;
}

tk_gradient_stats tk_measure_gradients(tk_params *params, double p) {
    double largest;
    return tki_measure_gradients(params, p, &largest);
}

double tk_weight_norm(tk_params *params) {
    const tk_context *tk = tki_params_context(params);
    if (!tk_ok(tk)) return tki_nan();
    const double squares = tki_totals_of(params, tki_squared_terms(true)).sum;
    return tk_ok(tk) ? sqrt(squares) : tki_nan();
}

void tki_scale_gradients(tk_params *params, double factor) {
    /* A subnormal factor would lose its digits as one float, so it is applied as two. */
    if (factor < FLT_MIN) {
        tki_multiply_gradients(params, FLT_MIN);
        factor /= FLT_MIN;
    }
    tki_multiply_gradients(params, factor);
}

double tki_clip_factor(tk_context *tk, double limit, double norm) {
    if (tki_is_infinity(fabs(limit))) return 1;
    if (!tki_is_finite(limit)) tki_fail(&tk->env, "the limit of the gradient norm is not a number");
    const double padded_norm = norm + 1e-6; /* as in torch.nn.utils.clip_grad_norm_ */
    return limit > 0 && limit < padded_norm ? limit / padded_norm : 1;
}

tk_gradient_stats tk_clip(tk_params *params, double limit, double p) {
    const tk_gradient_stats stats = tk_measure_gradients(params, p);
    if (params && !stats.overflow) tki_scale_gradients(params, tki_clip_factor(params->object.tk, limit, stats.norm));
    return stats;
}

void tki_update_scaler(tk_context *tk, tk_scaler *scaler, bool overflow) {
    if (!tk_ok(tk) || tk_scaler_update(scaler, overflow)) return;
    tki_fail_as(
        &tk->env, TK_ERROR_NOT_FINITE,
        "the gradients were infinite or NaN in %lld steps in a row at a loss scale of %g, and none of those steps "
        "changed the weights; lower the learning rate or the scale, or look for the first non-finite value",
        (long long)scaler->stuck, scaler->scale);
}

tk_gradient_stats tk_unscale(tk_params *params, tk_scaler *scaler) {
    const tk_gradient_stats none = TK_ZERO;
    if (!params) return none;
    tk_context *tk = params->object.tk;
    if (!scaler) tki_fail(&tk->env, "tk_unscale: there is no scaler");
    if (params->scaler.scale != 1 || params->scaler.window)
        tki_fail(&tk->env, "tk_unscale: the set has a scaler of its own, which tk_step applies");
    tki_check_no_pass_waits(params, "tk_unscale");
    tki_check_gradients_are_whole(params, "tk_unscale");
    tk_gradient_stats stats = tk_measure_gradients(params, 2);
    if (!tk_ok(tk) || !scaler || !tki_check_scaler(tk, *scaler)) return stats;
    const bool fp8_saturated = !tki_fp8_update(params);
    if (fp8_saturated) tki_mark_overflow(&stats);
    if (!stats.overflow) tki_scale_gradients(params, 1 / scaler->scale);
    stats.norm /= scaler->scale;
    tki_update_scaler(tk, scaler, stats.overflow);
    return stats;
}
