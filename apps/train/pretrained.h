/* The pretrained model or the adapter that a run starts from, and the base that its checkpoints depend on. */
#pragma once
#include "options.h"

/* Fills in o->pretrained, turns names on the Hub into folders, and gives the flags of LoRA an adapter's values. It
 * exits if a model is not to be found. */
void find_pretrained(options *o);
/* Loads the weights of a run that starts from no checkpoint, if it has any to load. */
void load_pretrained(const options *o, tk_model *model);
/* The folder to which the run's checkpoints may leave its frozen weights, or NULL if they have to hold them. */
const char *base_for_checkpoints(const options *o);
