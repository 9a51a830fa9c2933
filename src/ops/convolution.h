/* A short causal convolution of each channel along the positions, as in Mamba and in Canon layers:
 *     y[position, c] = the sum over t of weight[c, t] x[position - (taps - 1 - t), c]
 * It saves x and the weight. Each tap gathers the rows that it reads, by a list that follows the description of the
 * pass's sequences. Under context parallelism those rows may be on any rank, so x is gathered whole. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* Convolves x[sample, position, channels] with weight[channels, taps], whose last tap multiplies the position itself.
 * That is PyTorch's depthwise conv1d with taps - 1 zeros in front. It never reads across the start of a sample or of a
 * document. It turns generation's cache off. */
TK_API tk_tensor tk_causal_convolution(tk_context *tk, tk_tensor x, tk_tensor weight);
/* END PUBLIC */
