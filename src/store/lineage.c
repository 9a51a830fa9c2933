/* Keeps the id of a run; see lineage.h. */
#include "store/lineage.h"

#include "base/random.h"
#include "base/system.h"

/* A set of parameters that was saved or resumed points to one. The context owns it, so that a run's checkpoints can
 * still be discarded after its set has been freed. */
typedef struct tki_lineage {
    tki_object object;
    uint64_t run_id;
    int64_t step; /* that the set was last saved as or resumed from */
} tki_lineage;

/* Its address also tells these objects from the context's others. */
static void tki_lineage_destroy(tki_object *object) { ((tki_lineage *)object)->run_id = 0; }

uint64_t tki_run_id_of(const tk_params *params) {
    if (params->lineage) return params->lineage->run_id;
    const uint64_t nanoseconds = (uint64_t)(tki_seconds() * 1e9);
    return tki_key_at(nanoseconds, (uint64_t)(uintptr_t)params);
}

int64_t tki_checkpointed_step(const tk_params *params) { return params->lineage ? params->lineage->step : INT64_MAX; }

void tki_join_run(tk_params *params, uint64_t run_id, int64_t step) {
    tk_context *tk = params->object.tk;
    if (!params->lineage)
        params->lineage = (tki_lineage *)tki_object_new(tk, sizeof(tki_lineage), tki_lineage_destroy, "a run's id");
    if (!params->lineage) return;
    params->lineage->run_id = run_id;
    params->lineage->step = step;
}

void tki_leave_run(tk_params *params) {
    tki_object_free((tki_object *)params->lineage);
    params->lineage = NULL;
}

bool tki_is_own_run(const tk_context *tk, uint64_t run_id) {
    for (const tki_object *object = tk->newest; object; object = object->older)
        if (object->destroy == tki_lineage_destroy && ((const tki_lineage *)object)->run_id == run_id) return true;
    return false;
}
