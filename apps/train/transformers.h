/* The flags of transformers' Trainer and of TRL that stand for others. Those that are only other names are in table.c.
 */
#pragma once
#include "options.h"

/* It only offers values, so a typed flag wins. */
void apply_transformers_flags(options *o);
/* Checks the flags of the best checkpoint, once the data's and the destination's are settled. */
void check_best_flags(const options *o);
