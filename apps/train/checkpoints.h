/* The trainer's checkpoints: the one that it starts from, and those that it saves. */
#pragma once
#include "health.h"
#include "identity.h"
#include "learner.h"
#include "totals.h"

/* The values of the settings that change from one save to the next. */
typedef struct state_texts {
    health_text health;
    char tokens[32], seconds[32];
} state_texts;

typedef struct checkpoints {
    const options *o;
    tk_context *tk;
    const char *folder;
    tk_saver *saver;        /* NULL if the run saves nothing */
    bool temporary;         /* Nobody asked for them, so they go once the model is saved. */
    tk_checkpoint *resumed; /* NULL for a fresh start */
    tk_run run;
    state_texts *state; /* The run's settings point into it. */
    const running_totals *totals;
    int64_t begun, announced; /* the steps of the latest save, and of the latest that is known to be whole */
    double saved_at;          /* the time of the latest save, or of the start */
    int64_t period;           /* steps between two saves; 0 for no such saves */
} checkpoints;

/* Locks --checkpoint_dir, and verifies the checkpoint to start from. It comes before any slow work, so that mistakes
 * show early. */
checkpoints open_checkpoints(const options *o, tk_context *tk);
/* Without --checkpoint_dir, the checkpoints go into the folder of the model or the adapter, which may be NULL. */
void save_beside_result(checkpoints *c, const char *result_dir);
/* An unfinished run that was found in --model_dir goes on only if it has this run's recipe. */
void settle_unasked_resume(checkpoints *c, const run_identity *identity);
/* Whether the checkpoints that the run saves will leave its frozen weights to the base model. */
bool leave_out_base(const checkpoints *c);
/* Whether the run goes on from a checkpoint's step, and does not merely take its weights. */
bool goes_on(const checkpoints *c);
/* Whether that step was the last one of the run that saved it. */
bool had_finished(const checkpoints *c);
/* What the run has behind it. */
tk_progress progress_of(const checkpoints *c);

/* What each checkpoint records beside the flags. */
typedef struct run_facts {
    run_identity identity;
    int64_t steps, micro_batch;
    const running_totals *totals; /* Each save reads them anew. */
} run_facts;

/* Loads the checkpoint to start from, if there is one, into `run`, and keeps `run` as what each save is made of. */
void resume(checkpoints *c, tk_run run, run_facts facts);
/* Whether the flags ask for a save at this step, and whether they do by the clock. */
bool is_save_due(const checkpoints *c, int64_t step);
bool is_save_overdue(const checkpoints *c);
/* Brings the health and the totals among the run's settings up to date, as a save needs them. */
void record_state(const checkpoints *c, const health *h);
/* Does nothing if that step is saved already. */
void save(checkpoints *c, int64_t step, const health *h);
/* The step of a save that has become whole since the last call, or -1. With `wait` it waits for the latest. */
int64_t newly_saved(checkpoints *c, bool wait);
