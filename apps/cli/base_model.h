/* Finding the base model that an adapter goes on, or that a checkpoint of LoRA leaves its frozen weights to. */
#pragma once
#include "hub.h"
#include "trainkit.h"

/* The settings in which the trainer's checkpoints keep the fields of a base_model, and their own place. */
#define BASE_NAME "run.base_name"
#define BASE_PINNED "run.base_pinned"
#define BASE_FOLDER "run.base_folder"
#define SAVED_IN "run.saved_in" /* the real path of the checkpoints' folder */

/* What a program adds to an error with the code TK_ERROR_BASE. */
#define BASE_HINT "give the folder or the name of the original model as --base_model"
/* The help of --base_model. */
#define BASE_MODEL_HELP "the model that an adapter or a LoRA checkpoint was trained on [the one that it records]"

/* All zero if there is none. The texts last as long as the program. */
typedef struct base_model {
    const char *name;   /* as it was typed: a folder, or a name on the Hub */
    const char *pinned; /* for a name on the Hub, that name with @ and its commit */
    const char *folder; /* where it is, or else where it was last seen */
} base_model;

/* model_folder, which for an adapter always has the weights too, since they tell which linears are adapted. */
const char *model_or_adapter_folder(const char *name, hub_files files);
/* Whether the folder holds a PEFT adapter, and no whole model. */
bool is_adapter(const char *folder);
/* Gives a notice if the folder holds an adapter beside a whole model, which is the one that is read. */
void note_unused_adapter(const char *folder);

/* The model of that name, for which model_folder has given that folder. */
base_model base_at(const char *name, const char *folder);
/* In both, `given` is --base_model or NULL. The first sets an error if the base is not to be found. */
base_model base_of_adapter(tk_context *tk, const char *adapter, const char *given, hub_files files);
base_model base_of_checkpoint(tk_checkpoint_info info, const char *given, hub_files files);
/* Downloads a checkpoint's base again if it came from the Hub and its folder has gone. */
void fetch_base(base_model *base);
/* Its folder, for tk_peft_check. If that has gone, it gives a notice and returns NULL. */
const char *base_to_compare(const base_model *base);
/* What an adapter's config is to say of it. */
tk_peft_base peft_base_of(const base_model *base);

bool is_same_folder(const char *a, const char *b);
/* Exit with a usage error if writing there would destroy a model. Either folder may be NULL. */
void refuse_model_as_adapter_dir(const char *adapter_dir);
void refuse_base_as_model_dir(const base_model *base, const char *model_dir);
