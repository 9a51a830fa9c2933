/* Calling one model inside another, with no gradient: a teacher, or the reference of DPO and GRPO. */
#pragma once
#include "model/model.h"

/* BEGIN PUBLIC */
/* Runs another model of the context within the running one, with no dropout and no gradient, on the same samples and
 * named inputs. In a pipeline it has to have been made `frozen`, and runs on the stage that calls it.
 *
 * With no targets, tk_head's logits come back wide. Given to tk_head_desc.teacher, they are never all in memory. With
 * targets, its losses come back as a wide [sample, position, 1] that ops can take. With no options and no weights,
 * those are minus the targets' log-probabilities. */
TK_API tk_tensor tk_call_frozen(tk_context *tk, tk_model *model, tk_inputs inputs);
/* END PUBLIC */
