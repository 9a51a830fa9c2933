/* A head's logits where no gradient is needed: y[..., vocab] = cap tanh(x[..., width] table[vocab, width]^T / cap), in
 * fp32. Generation samples from these, and a frozen model returns them.
 *
 * They are deferred (tki_recipe in autograd/value.h), so a student's head can form its teacher's a chunk at a time. */
#pragma once
#include "ops/strided.h"

/* A cap of 0 is none. The result is split as the table's rows are. */
TKI_API tk_tensor tki_deferred_logits(tk_context *tk, const char *name, tk_tensor x, tk_tensor table, double cap);

typedef struct tki_logits_source {
    const tki_value *x, *table; /* x is whole, and its rows are evenly spaced. */
    float cap;
} tki_logits_source;

/* What these logits are to be made of. It is all zeros unless they are a result of the above that is still deferred. */
TKI_API tki_logits_source tki_source_of_logits(const tki_value *logits);
