/* Where a run's result goes. */
#pragma once
#include "options.h"

/* The folder of checkpoints that a run has when it names only this --model_dir or --adapter_dir. */
const char *checkpoints_in(const char *result_dir);
/* The folder that the flags send checkpoints to, or NULL if they name no place. */
const char *checkpoint_folder(const options *o);
/* Fills in what the flags imply about saving, and exits if they are wrong. */
void derive_destination(options *o);
/* The paths that are never data, up to a NULL: those that the run writes to, and its tokenizer's file. */
const char *const *outputs_of(const options *o);

/* One rank's hold on the folder of the final model, or on that of the final adapter. */
typedef struct destination {
    const char *model_dir; /* NULL if the run writes no such folder */
    bool of_adapter;
    bool made;    /* The flags named no place, so the folder is a new one. */
    bool exports; /* Otherwise the folder gets only checkpoints, since transformers has no such model. */
    tk_hf_claim *claim;
    const char *label; /* that tells this run's finished model from any other */
    bool has_result;   /* The folder holds a model with that label already. */
} destination;

static inline const char *kind_of_result(const destination *d) { return d->of_adapter ? "adapter" : "model"; }

/* All ranks together choose the folder. One is made only for a run that has steps to take. */
destination choose_destination(const options *o, tk_context *tk, bool trains);
destination adapter_destination(const options *o);
/* Locks the folder, and sets an error if the export would fail or would destroy a model that is not this run's. */
void claim_destination(destination *d, const options *o, tk_context *tk, const char *run_id, const char *result_id);
/* Sets an error if the folder's disk has no room for so many bytes. */
void check_disk_space(tk_context *tk, const char *folder, double bytes);
void export_model(destination *d, const options *o, tk_model *model, const tk_companions *companions);
void release_destination(destination *d, const tk_context *tk);
