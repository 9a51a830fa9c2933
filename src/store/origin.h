/* Whether a model's frozen weights are those of a Hugging Face folder, its *base*. An adapter is of use only with that
 * folder, and a checkpoint can leave those weights out.
 *
 * A frozen parameter that is loaded from a folder notes its origin: a stamp of the folder's files, and the checksum of
 * the values. Any write to the parameter erases the note. So while the files keep their stamp, nothing has to be read.
 */
#pragma once
#include "store/hf_import.h"

/* The stamp that the folder has now, or 0 unless some parameters came from it, and the same ones on all ranks. Every
 * rank calls it. `folder` may be NULL. */
TKI_API uint64_t tki_stamp_of_base(const tk_params *params, const char *folder);
/* Sets an error, with the code TK_ERROR_BASE, unless the folder has each frozen weight just as the model has it. Every
 * rank calls it. */
TKI_API bool tki_check_frozen_weights(tk_model *model, const char *folder);
