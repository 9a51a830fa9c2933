/* The trainer's checkpoints: resuming, when to save, and stopping on a signal. */
#pragma once
#include "learner.h"

typedef struct checkpoints {
    const options *o;
    tk_context *tk;
    tk_saver *saver;        /* NULL without --checkpoint_dir */
    tk_checkpoint *resumed; /* NULL for a fresh start */
    bool weights_alone;
    tk_run run;
    int64_t begun, announced; /* the steps of the latest save, and of the latest that is known to be whole */
} checkpoints;

/* Checks the flags of checkpoints, and exits if they are wrong. */
void derive_checkpoints(options *o);
/* Takes the folder, and finds the checkpoint to resume from. It comes before any slow work, so that mistakes show
 * early. */
checkpoints open_checkpoints(const options *o, tk_context *tk);
/* What the run has behind it. */
tk_progress progress_of(const checkpoints *c);
/* Loads that checkpoint, if any. */
void resume(checkpoints *c, learner l, tk_loader *data, tk_schedule schedule);
bool is_save_due(const options *o, int64_t step);
/* Does nothing if that step is saved already. */
void save(checkpoints *c, int64_t step);
/* The step of a save that has become whole since the last call, or -1. With `wait` it waits for the latest. */
int64_t newly_saved(checkpoints *c, bool wait);

/* From now on SIGTERM, SIGINT and SIGPIPE only ask the run to stop. A second SIGINT ends it at once. */
void catch_signals(void);
void release_signals(void);
/* The signal that has come, or 0. */
int caught_signal(void);
