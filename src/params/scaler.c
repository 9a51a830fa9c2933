#include "params/scaler.h"

#include <float.h>

tk_scaler tk_static_scaler(double scale) {
    tk_scaler scaler = TK_ZERO;
    scaler.scale = scale;
    scaler.patience = 20;
    return scaler;
}

tk_scaler tk_dynamic_scaler(void) {
    tk_scaler scaler = tk_static_scaler(65536);
    scaler.window = 1000;
    scaler.min_scale = 1;
    scaler.hysteresis = 2;
    return scaler;
}

bool tk_scaler_update(tk_scaler *scaler, bool overflow) {
    if (!scaler) return false;
    if (!overflow) {
        const bool doubles = scaler->window > 0 && ++scaler->clean >= scaler->window;
        if (doubles && scaler->scale <= FLT_MAX / 2) scaler->scale *= 2;
        if (doubles) scaler->clean = 0;
        if (doubles || scaler->consecutive) scaler->forgiven = 0;
        scaler->stuck = 0;
        return true;
    }
    const bool can_fall = scaler->window > 0 && scaler->scale > scaler->min_scale;
    scaler->clean = 0;
    scaler->stuck += !can_fall;
    if (scaler->forgiven + 1 < scaler->hysteresis) {
        scaler->forgiven++;
    } else if (can_fall) {
        scaler->scale = scaler->scale / 2 > scaler->min_scale ? scaler->scale / 2 : scaler->min_scale;
    }
    return scaler->patience <= 0 || scaler->stuck < scaler->patience;
}
