/* Making and freeing the state of a model's steps. See trainer.h. */
#include "train/trainer.h"

static void tki_trainer_destroy(tki_object *object) {
    tki_trainer *trainer = (tki_trainer *)object;
    tki_env *env = &object->tk->env;
    tki_free(env, trainer->rounds);
    tki_free(env, trainer->actions.list);
    tki_free(env, trainer->chunk_runs);
}

bool tki_need_trainer(tk_model *model) {
    if (!model->trainer)
        model->trainer = (tki_trainer *)tki_object_new(model->object.tk, sizeof(tki_trainer), tki_trainer_destroy,
                                                       "the state of a step");
    return model->trainer != NULL;
}
