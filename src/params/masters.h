/* Computing with fp32 master weights on the device, whatever type the weights have. */
#pragma once
#include "ops/strided.h"

/* A flat array as an operand of the general kernel. */
TKI_API tki_strided tki_flat_operand(void *data, tk_type type);
/* The master values as an operand. For memory that has no masters, such as gradients, it is the values themselves. */
TKI_API tki_strided tki_masters_of(tki_weights memory);
/* Computes `count` masters by a formula of that many elements, and rounds them into the weights. */
TKI_API void tki_compute_masters(tk_context *tk, tki_weights to, int64_t count, tki_each_args formula);
