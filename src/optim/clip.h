/* Gradient norms, clipping and unscaling. */
#pragma once
#include "params/access.h"

/* BEGIN PUBLIC */
/* Of all the gradients that are not frozen, on all ranks, as one vector that has each element once. */
typedef struct tk_gradient_stats {
    double norm;   /* with the loss scale taken out; NaN on overflow */
    int64_t zeros; /* elements that are exactly 0 */
    bool overflow; /* some element is infinite or NaN, in any copy */
} tk_gradient_stats;

/* `p` is the norm's order: any positive number or INFINITY. Here and below, 0 means 2. */
TK_API tk_gradient_stats tk_measure_gradients(tk_params *params, double p);
/* The 2-norm of all the weights, frozen ones too, as the ops read them. */
TK_API double tk_weight_norm(tk_params *params);
/* Multiplies the gradients by limit / (norm + 1e-6) if that is below 1, and returns their stats from before.
 * An overflow or a limit of 0 or less changes nothing. tk_step can do the same with one pass fewer. */
TK_API tk_gradient_stats tk_clip(tk_params *params, double limit, double p);
/* Loss scaling for an optimizer of your own, with a scaler that you hold in place of the set's. Divides the gradients
 * by its scale unless they overflowed, in which case you should skip the update. Then updates the scaler. */
TK_API tk_gradient_stats tk_unscale(tk_params *params, tk_scaler *scaler);
/* END PUBLIC */

/* Also sets `largest` to the size of the largest element, loss scale and all, unless there is an overflow. */
TKI_API tk_gradient_stats tki_measure_gradients(tk_params *params, double p, double *largest);
TKI_API void tki_scale_gradients(tk_params *params, double factor);
TKI_API double tki_clip_factor(tk_context *tk, double limit, double norm);
/* tk_scaler_update, with an error when the patience runs out. */
TKI_API void tki_update_scaler(tk_context *tk, tk_scaler *scaler, bool overflow);
