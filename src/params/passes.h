/* Keeping a model's gradients true across the passes that add to them.
 *
 * A pass is one run of a model on a tape, from its forward to its backward pass. A set counts the passes that wait and
 * the writes to its gradients. From those it knows when its weights may not change, and when a pass that failed or was
 * abandoned has left a part of its gradient behind. */
#pragma once
#include "params/reduce.h"

/* What tki_begin_pass hands on to tki_end_forward. */
typedef struct tki_pass {
    tk_params *params;
    int64_t writes_before; /* the set's count of writes when the pass began */
    bool unscaled;         /* its gradient does not carry the loss scale */
    bool wrote_early;      /* its forward pass has added to the gradients, as tk_head's does */
    bool finished;         /* its backward pass has run to the end */
} tki_pass;

/* These two go before and after the forward pass, on the open tape. The first returns NULL on failure, which the
 * second accepts. */
TKI_API tki_pass *tki_begin_pass(tk_params *params);
TKI_API void tki_end_forward(tki_pass *pass);

/* These two go around work that is to change the gradients as a whole or not at all, such as the passes of a batch.
 * If it fails after a write, tk_clear_error discards the gradients. */
TKI_API void tki_begin_gradient_work(tk_params *params);
TKI_API void tki_end_gradient_work(tk_params *params);
/* Has tk_clear_error discard the gradients that an update has not consumed. */
TKI_API void tki_note_failed_step(tk_params *params);

/* Whether no tape waits to run backward through the weights. If one does, it sets an error that names `call`. */
TKI_API bool tki_check_no_pass_waits(const tk_params *params, const char *call);
/* Whether the gradients are the sum of whole passes. If not, it sets an error that names `call`. */
TKI_API bool tki_check_gradients_are_whole(const tk_params *params, const char *call);
/* Zeroes the gradients, a model's or the caller's, and forgets their passes. No sum of them may be in flight. */
TKI_API void tki_reset_gradients(tk_params *params);
/* Multiplies every gradient that is trained. */
TKI_API void tki_multiply_gradients(tk_params *params, double factor);
