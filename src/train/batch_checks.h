/* Checking a batch before any of it runs, so that an error names the caller's own sample and position. */
#pragma once
#include "data/batch.h"
#include "model/model.h"

/* This rank's samples of a batch, which are whole groups of the model's. */
TKI_API tk_range tki_share_of_batch(const tk_model *model, const tk_batch *batch);
/* Whether the model can run this rank's share; if not, it sets an error. It accepts a model that is NULL. */
TKI_API bool tki_check_batch(const tk_model *model, const tk_batch *batch, const char *call);
