/* From a number for each token to one for each sample: y[sample, :] = the sum, the mean or the last of x[its tokens,
 * :]. It follows the description of the pass's sequences, so it works in packed passes and under context parallelism,
 * whose ranks all get the whole result. It saves nothing. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* The sum over a sample's positions, their mean, or the value at its last one. */
typedef enum tk_sample_reduction { TK_SAMPLE_SUM, TK_SAMPLE_MEAN, TK_SAMPLE_LAST } tk_sample_reduction;

/* Reduces x[sample, position, width] over each sample's own positions, never its padding, to a wide [samples, width].
 * A sample with no positions gives zeros. Any general op may then work along the samples, and tk_sample_loss can end
 * the model. It turns generation's cache off. */
TK_API tk_tensor tk_per_sample(tk_context *tk, tk_tensor x, tk_sample_reduction reduction);
/* END PUBLIC */
