/* Losses of the caller's own, in fp32. No gradient flows into a loss: the backward pass starts here, from the tape's
 * loss weight. A loss for each position saves the targets. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* These two take one number for each sample and position of a model's pass. Those whose target is TK_IGNORE count as 0,
 * and the others are averaged over the global batch, as tk_head's are. In a batch with no targets, all but padding
 * count. */

/* Ends a model with a loss of yours: return this in the place of tk_head's losses. The batch's weights multiply it. */
TK_API tk_tensor tk_loss(tk_context *tk, tk_tensor x);
/* Trains on an auxiliary loss too, from any block. It does nothing in a pass that computes no loss. Calls with one name
 * add up in tk_loss_term_at; a model has at most 8 names. */
TK_API void tk_add_loss(tk_context *tk, const char *name, tk_tensor x);

/* Ends a model with a loss on whole samples, which is computed from results of tk_per_sample. x has the same number of
 * elements for each sample, or for each of the model's groups of samples. The loss is their mean over the global
 * batch. On a tape of your own, each sample counts as a target does. */
TK_API tk_tensor tk_sample_loss(tk_context *tk, tk_tensor x);
/* END PUBLIC */

/* The factor that the batch gives each position's loss, if there is one and a tensor of that shape has its positions.
 */
TKI_API const tki_value *tki_batch_weights(const tk_context *tk, tk_shape shape);
