/* The scales of FP8 training. */
#pragma once
#include "params/params.h"

/* BEGIN PUBLIC */
typedef struct tk_fp8 {
    int history;      /* the steps whose largest magnitudes are kept, commonly 1024; 0 turns FP8 off */
    bool most_recent; /* a scale follows the newest of those, rather than the largest */
} tk_fp8;

/* Trains the linear layers and experts within a model's blocks in FP8: their inputs and weights as E4M3, and their
 * outputs' gradients as E5M2. A layer whose widths are not multiples of 16 stays in the context's precision, as does
 * everything with no tape. Scales start at 1, each tk_step or tk_unscale sets them from the tensors that all ranks have
 * seen, and checkpoints keep them. No tape may be waiting when they change. A GPU has to be sm_89 or later. */
TK_API void tk_set_fp8(tk_params *params, tk_fp8 fp8);

typedef struct tk_fp8_scales {
    double input, weight, gradient;
} tk_fp8_scales;

/* What the operands of that weight's layer are multiplied by before they are rounded; zeros if it is not in FP8. */
TK_API tk_fp8_scales tk_fp8_scales_of(const tk_params *params, const char *name);
/* END PUBLIC */

enum { TKI_MOST_FP8_HISTORY = 1 << 16 };

typedef struct tki_fp8 {
    tki_object object;
    tk_fp8 desc;
    int64_t count; /* of scalings */
    tki_scaling *scalings;
    float *records;    /* [count, 1 + history]: each one's scale, and its largest magnitudes from the newest back */
    tki_span *largest; /* [count] */
    double *gathered;  /* likewise, on the host */
} tki_fp8;

/* A weight's TKI_SCALINGS rows of the records, or NULL. After changing them, call tki_fp8_adopt. */
TKI_API float *tki_fp8_records(const tki_param *param);
TKI_API void tki_fp8_adopt(tk_params *params);
/* Forgets the passes since the scales were set. */
TKI_API void tki_fp8_forget(tk_params *params);
/* Sets the scales from the passes since the last call. Returns false if a tensor of those was not finite, which
 * saturation would hide. */
TKI_API bool tki_fp8_update(tk_params *params);
