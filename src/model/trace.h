/* Asking a model what it would do, by running it on shapes alone.
 *
 * Packing and generation's cache both give a model other shapes than its author had in mind. That is right only if it
 * then runs the same ops with the same arguments. A *trace* is a hash of those. */
#pragma once
#include "model/model.h"

/* The trace of a pass with that description, which may not have its tables or its cache yet. It computes nothing, and
 * adds to the model's habits. */
TKI_API uint64_t tki_trace_of(tk_model *model, tki_sequences *sequences, tki_pass_kind kind);
/* The trace of the pass that makes logits for one sample of that length. */
TKI_API uint64_t tki_trace_of_length(tk_model *model, int64_t length);
/* Whether the model gives the packed pass the results that it would give the rectangle. */
TKI_API bool tki_packs_alike(tk_model *model, tki_sequences *rectangle, tki_sequences *packed, tki_pass_kind kind);
