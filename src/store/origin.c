/* Compares frozen weights with the folder that they came from; see origin.h. */
#include "store/origin.h"

static bool tki_any_has_origin(const tk_params *params) {
    for (int64_t i = 0; i < params->count; i++)
        if (params->list[i].origin.stamp) return true;
    return false;
}

/* A folder that has gone or is damaged has the stamp 0, and is no error. */
static uint64_t tki_stamp_of_folder(tki_env *env, const char *folder) {
    tki_env trial;
    tki_env_init(&trial, env->allocator);
    tki_hf_weights weights;
    const uint64_t stamp = tki_hf_weights_open(&trial, &weights, folder) ? tki_hf_weights_stamp(&weights) : 0;
    tki_hf_weights_close(&trial, &weights);
    if (trial.failed && trial.code == TK_ERROR_MEMORY) tki_adopt_error(env, &trial);
    return stamp;
}

/* Each machine may have a copy of the folder, with a stamp of its own. So the ranks compare only what follows from it.
 */
uint64_t tki_stamp_of_base(const tk_params *params, const char *folder) {
    tk_context *tk = params->object.tk;
    if (!tki_any_has_origin(params)) return 0;
    const uint64_t stamp = folder && *folder ? tki_stamp_of_folder(&tk->env, folder) : 0;
    int64_t from_folder = 0;
    for (int64_t i = 0; i < params->count; i++)
        if (tki_came_from(&params->list[i], stamp)) from_folder++;
    const int64_t *all = (const int64_t *)tki_gather_over(tk, TK_GROUP_WORLD, &from_folder, sizeof from_folder);
    for (int rank = 0; all && rank < tk->mesh.world.size; rank++)
        if (all[rank] != from_folder) return 0;
    return all && from_folder ? stamp : 0;
}

/* `room` is as large as the import's buffer. */
static void tki_compare_with_stored(const tki_hf_import *import, const tki_hf_tensor *tensor, float *room) {
    const tki_hf_stored *stored = tki_hf_find(import, tensor);
    for (int64_t done = 0; stored && done < tensor->count;) {
        const tk_range run = tki_hf_run(tensor, done);
        if (!tki_hf_read(import, stored, done, run.count)) return;
        const float *theirs = tki_hf_converted(import, tensor, run.count);
        tk_read_weights(import->model->params, tensor->param, run.first, run.count, room);
        if (memcmp(room, theirs, (size_t)run.count * sizeof *room) != 0)
            tki_fail_as(import->env, TK_ERROR_MISMATCH, "its %s has other values", stored->tensor->name);
        done += run.count;
    }
}

bool tki_check_frozen_weights(tk_model *model, const char *folder) {
    tki_env *env = &model->object.tk->env;
    const tk_params *params = model->params;
    const uint64_t stamp = tki_stamp_of_base(params, folder);
    bool *in_doubt = (bool *)tki_alloc(env, params->count, sizeof *in_doubt, "comparing weights");
    if (!in_doubt) return false;
    for (int64_t i = 0; i < params->count; i++)
        in_doubt[i] = params->list[i].info.frozen && !tki_came_from(&params->list[i], stamp);

    tki_env trial;
    tki_env_init(&trial, env->allocator);
    tki_hf_import import = TK_ZERO;
    import.start.choice.wanted = in_doubt;
    import.embedding_may_be_head = true;
    tki_hf_import_open(&import, &trial, model, folder);
    float *room = tki_hf_buffer(model, &import.start);
    for (tki_hf_tensor tensor = import.start; room && !trial.failed && tki_hf_next(model, import.bare, &tensor);)
        tki_compare_with_stored(&import, &tensor, room);
    if (trial.failed && trial.code == TK_ERROR_MEMORY) tki_adopt_error(env, &trial);
    if (trial.failed)
        tki_fail_as(env, TK_ERROR_BASE, "%s is not the base that the adapter was trained on: %s", folder,
                    trial.message);
    tki_hf_import_close(&import);
    tki_free(env, room);
    tki_free(env, in_doubt);
    return !env->failed;
}
