/* The operands of a product, and how they get their FP8 forms.
 *
 * An FP8 kernel needs both operands stored with the summed axis last. So a matrix has two FP8 forms, plain and
 * transposed, and the forward and backward products take different ones. A *factor* holds a matrix and those forms.
 * They come from one of three places:
 *
 *     The kernel that makes the matrix writes them, if its value is deferred (tki_recipe in autograd/value.h).
 *     A weight keeps them from its first use in a step, unless ranks or the host hold it in slices.
 *     Otherwise, a pass of its own casts the matrix. */
#pragma once
#include "autograd/tape.h"

/* The FP8 forms that a weight keeps. A stack of experts has its matrices end to end in each. */
typedef struct tki_kept_forms {
    uint8_t *plain, *transposed;
    bool up_to_date; /* with the weights, their scale and their amax */
} tki_kept_forms;

/* How one tensor is quantized to FP8. */
typedef struct tki_scaling {
    tk_type type;
    float scale;
    uint32_t *largest;    /* the amax, on the device: the bits of max |x| since the scale was set */
    tki_kept_forms *kept; /* optional, and only a weight's */
} tki_scaling;

/* A weight has three scalings: for its layer's input, for itself, and for the gradient of the layer's output. */
enum { TKI_OF_INPUT, TKI_OF_WEIGHT, TKI_OF_GRADIENT, TKI_SCALINGS };

/* A weight's scalings if its products are to be FP8 here: in training, and within a block. Otherwise NULL. */
TKI_API const tki_scaling *tki_scalings_of(const tk_context *tk, const tki_value *weight);
/* Whether an op's result with that many columns may be the input of an FP8 product, and so should be deferred. */
TKI_API bool tki_may_feed_fp8(const tk_context *tk, int64_t columns);

/* An operand x[rows, columns]. With a scaling, a product takes one of its FP8 forms, and makes that if it is absent. */
typedef struct tki_factor {
    tki_view x;
    tki_value *deferred; /* in place of x, if that has not been computed */
    const tki_scaling *scaling;
    tki_value *plain, *transposed;
    bool rows_vary; /* from step to step */
} tki_factor;

/* In all three, `scalings` may be NULL. `which` picks one of them. */
TKI_API tki_factor tki_factor_of(tki_view x, const tki_scaling *scalings, int which);
/* The value may be deferred only if there are scalings. */
TKI_API tki_factor tki_factor_of_value(tki_value *x, const tki_scaling *scalings, int which);
/* Matrix number `index` of a weight [..., out, in], with the forms that it keeps. */
TKI_API tki_factor tki_factor_of_weight(tk_context *tk, const tki_value *weight, const tki_scaling *scalings,
                                        int64_t index);

/* Makes the chosen FP8 forms in one pass, if the factor has a scaling. They last until the stack is unwound. */
TKI_API void tki_quantize(tk_context *tk, tki_factor *factor, int64_t rows, int64_t columns, bool plain,
                          bool transposed);
