/* The scales of FP8 training, by delayed scaling.
 *
 * Each FP8 layer has three *scalings*: of its input, its weight and its output's gradient. While a step runs, kernels
 * note each one's largest magnitude (its amax) on the device. The step's end adds the largest over all ranks to a
 * history, and sets the scale that maps the history's largest to the FP8 type's. Scales live on the host and change
 * only then, so all micro-batches and recomputations of a step use the same ones. A weight is therefore cast only once
 * a step, and keeps its two FP8 forms, unless it is gathered on demand: then those would undo its sharding. */
#pragma once
#include "params/params.h"

/* BEGIN PUBLIC */
typedef struct tk_fp8 {
    int history;      /* The largest magnitudes of this many steps are kept, commonly 1024. 0 turns FP8 off. */
    bool most_recent; /* A scale follows the newest of those, rather than the largest. */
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
    float *records;       /* [count, 1 + history]: each one's scale, and its largest magnitudes from the newest back */
    tki_span *largest;    /* [count] on the device: the bits of each one's largest magnitude in this step */
    double *gathered;     /* [count] on the host: the same, over all ranks */
    tki_kept_forms *kept; /* [count / TKI_SCALINGS]: each weight's */
    tki_span *forms;      /* the memory of those; NULL if no weight keeps its forms */
} tki_fp8;

/* A weight's TKI_SCALINGS rows of the records, or NULL. After changing them, call tki_fp8_adopt. */
TKI_API float *tki_fp8_records(const tki_param *param);
/* Takes the scales from the records, and starts a new step. */
TKI_API void tki_fp8_adopt(tk_params *params);
/* Makes each weight's next use cast it again. */
TKI_API void tki_fp8_expire_forms(tk_params *params);
/* Forgets the magnitudes that passes have noted since the scales were set. */
TKI_API void tki_fp8_forget(tk_params *params);
/* Sets the scales from the passes since the last call. Returns false if a tensor of those was not finite, which
 * saturation would hide. */
TKI_API bool tki_fp8_update(tk_params *params);
