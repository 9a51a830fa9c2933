/* Finding checkpoints, and resuming from them. */
#pragma once
#include "store/slices.h"

/* BEGIN PUBLIC */
typedef struct tk_checkpoint tk_checkpoint;

/* Opens a checkpoint's folder or, in a folder of checkpoints, the one with the highest step that is whole. The ranks
 * share the work of checking every byte. Returns NULL with no error if the folder is missing or has no checkpoint,
 * and with an error that names a file if all that it has are damaged. */
TK_API tk_checkpoint *tk_checkpoint_open(tk_context *tk, const char *path);
/* The same, but it reads only manifests and companions, so it is quick however large the checkpoint is. The ranks'
 * files are not checked, so tk_checkpoint_open may pass over the one that this finds, and tk_resume refuses it. */
TK_API tk_checkpoint *tk_checkpoint_peek(tk_context *tk, const char *path);
/* Its pointers last as long as the checkpoint. All zero for NULL. */
TK_API tk_checkpoint_info tk_checkpoint_info_of(const tk_checkpoint *checkpoint);
/* Loads it into the run's model, optimizer and loader, whatever ranks, backend and precision wrote it, and returns its
 * step. With NULL it returns 0. With only a model or only `params` it loads the weights alone. It leaves out states
 * that no rule uses. Hyperparameters stay as you set them, the scaler's too: with the same ones the run goes on bit for
 * bit. A model of another shape is an error (TK_ERROR_MISMATCH) that names the difference, before anything changes. So
 * is another seed than the checkpoint's, if the run has an optimizer or a loader and does not set `new_seed`. Weights
 * that the checkpoint leaves out come from its base model. If that is missing or differs, the error is TK_ERROR_BASE.
 */
TK_API int64_t tk_resume(const tk_checkpoint *checkpoint, tk_run run);
/* Loads only the weights of the parameters that match, and leaves all else as it is. The checkpoint may be of another
 * model, but has to have each of those in the same shape; that is checked before any weight changes. Unlike tk_resume,
 * it takes a NULL checkpoint for an error, and a parameter that the checkpoint leaves to its base model too. */
TK_API void tk_checkpoint_load_some(const tk_checkpoint *checkpoint, tk_params *params, const char *pattern);
/* Frees it before tk_close would, and leaves its files alone. It accepts NULL. */
TK_API void tk_checkpoint_free(tk_checkpoint *checkpoint);
/* The highest step among a folder's checkpoints, whole or not, or -1. It reads no file, and needs no other rank. */
TK_API int64_t tk_latest_step(tk_context *tk, const char *folder);
/* END PUBLIC */

/* "folder/step-1000" and a suffix, for the caller to free. */
TKI_API char *tki_step_path(tki_env *env, const char *folder, int64_t step, const char *suffix);

/* A walk through a folder's checkpoints, whole or not, from the highest step down. */
typedef struct tki_step_walk {
    const char *folder;
    int64_t *steps; /* In rising order. The step that was last returned is steps[count]. */
    int64_t count;  /* The steps that are left. */
} tki_step_walk;

/* Lists the folder, and returns the first step. Each returns -1 if none is left. The caller frees `steps`. */
TKI_API int64_t tki_highest_step(tki_env *env, tki_step_walk *walk, const char *folder);
TKI_API int64_t tki_lower_step(tki_env *env, tki_step_walk *walk);

/* Whether a run is one that can be saved or loaded. If not, it sets an error that names `call`. It fills in the
 * run's `params`, and makes their catalog, so every rank calls it. */
TKI_API bool tki_check_run(tk_context *tk, const char *call, tk_run *run);
