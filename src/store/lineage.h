/* Which run the checkpoints of a set of parameters belong to. A run gets an id at its first save, each of its manifests
 * holds the id, and a set that goes on from a checkpoint inherits it. That is how a saver tells its run's checkpoints
 * from others.
 */
#pragma once
#include "store/manifest.h"

/* The id of the set's run, which is a new one if the set was neither saved nor resumed. Only rank 0's counts. */
TKI_API uint64_t tki_run_id_of(const tk_params *params);
/* The step that the set was last saved as or resumed from, or INT64_MAX if it belongs to no run. */
TKI_API int64_t tki_checkpointed_step(const tk_params *params);
/* Notes that the set is in the state of that run's checkpoint at that step. */
TKI_API void tki_join_run(tk_params *params, uint64_t run_id, int64_t step);
/* Notes that the set's next save begins a new run. */
TKI_API void tki_leave_run(tk_params *params);
/* Whether a set of this context has saved that run or goes on from it. */
TKI_API bool tki_is_own_run(const tk_context *tk, uint64_t run_id);
