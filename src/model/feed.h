/* A batch's arrays on their way to and from a pass: its tokens, targets and weights, and its named inputs and outputs.
 *
 * The batch has a rectangle of samples in host memory. The description of the pass (autograd/sequences.h) says which of
 * its elements each row of this rank has. A named input is uploaded when and where the model asks for it, so only the
 * stage that needs one gets it, and a recomputed block simply asks again. */
#pragma once
#include "data/batch.h"
#include "model/model.h"

/* BEGIN PUBLIC */
/* The tensor that tk_input makes of one of the batch's inputs. */
typedef enum tk_input_kind {
    TK_INPUT_VALUES, /* a wide [sample, position, width]; padding is 0 in a model that mixes positions */
    TK_INPUT_IDS,    /* ids [sample, position], with 0 for padding */
    TK_INPUT_TARGETS /* the same with TK_IGNORE for padding, as tk_add_head needs */
} tk_input_kind;

typedef struct tk_input_desc {
    tk_input_kind kind;
    int64_t width; /* default 1, which ids always have */
    /* The tensor is [samples, width], like a result of tk_per_sample. Without this, an input that the batch has for
     * each sample is repeated at each of its positions. */
    bool per_sample;
} tk_input_desc;

/* The running pass's part of the batch's input of that name, in any block. It has no gradient. Only passes that have a
 * batch have inputs, so a model that also generates asks for them only when it has targets. */
TK_API tk_tensor tk_input(tk_context *tk, const char *name, tk_input_desc desc);
/* Copies x to the batch's output of that name, and does nothing if it has none. x is [sample, position, width], or
 * [samples, width] as from tk_per_sample. */
TK_API void tk_output(tk_context *tk, const char *name, tk_tensor x);
/* END PUBLIC */

/* The output that tk_head and tk_head_log_probs have. */
#define TKI_LOG_PROBS_OUTPUT "log_probs"

/* Notes that the running model has an output of that name. Returns the batch's room for it, or NULL. */
TKI_API const tk_batch_output *tki_wanted_output(tk_context *tk, const char *name);
/* Uploads the tokens and targets of the pass that the scope describes, and gives the description its weights. */
TKI_API tk_inputs tki_feed_batch(tk_context *tk);
