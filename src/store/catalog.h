/* The tensors that a checkpoint has for a set of parameters, and which rank saves each part of them.
 *
 * Every rank of a model knows all of its parameters, and those are the tensors. A rank of a wrapped set knows only its
 * own segments, so the ranks first pool them into a *catalog*. A segment is a *piece* of one of its tensors:
 *   - One with a whole_count is a piece of the tensor of its name, at the place that it gives.
 *   - One that is not split is all of that tensor.
 *   - Any other is a tensor of its own, named after its rank's place in the groups that split it: "w (tensor 1/2)".
 * Of the ranks that have the same piece, the first saves it. */
#pragma once
#include "params/storage.h"

/* Makes the catalog of a wrapped set, unless it has one. Every rank calls it, before any of the calls below. It sets an
 * error unless the pieces of each tensor cover it exactly once. */
TKI_API bool tki_need_catalog(tk_params *params);

/* A tensor of a checkpoint. */
typedef struct tki_saved_tensor {
    const char *name;
    tk_shape shape;
    const tki_param *own; /* this rank's parameter for it; NULL if only other ranks have segments of it */
} tki_saved_tensor;

/* The tensors are numbered alike on all ranks. */
TKI_API int64_t tki_saved_tensor_count(const tk_params *params);
TKI_API tki_saved_tensor tki_saved_tensor_at(const tk_params *params, int64_t index);
/* The number of the tensor of that name, or -1. */
TKI_API int64_t tki_find_saved_tensor(const tk_params *params, const char *name);
/* The tensor that a parameter is saved in. */
TKI_API tki_saved_tensor tki_saved_tensor_of(const tki_param *param);

/* Whether this rank is the one that saves its slice. */
TKI_API bool tki_saves_slice(const tki_param *param);
/* tki_find_in_slice for an index in the saved tensor. */
TKI_API tk_range tki_find_saved_element(const tki_param *param, int64_t index);
