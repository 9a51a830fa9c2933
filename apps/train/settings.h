/* What a checkpoint records about the trainer's run: its flags, and a few facts whose names start with "run.".
 * Those that the other programs read too are in apps/cli/base_model.h. */
#pragma once
#include "options.h"

#include <stdio.h>

#define GIVEN_FLAGS "run.given"     /* "a|b": the flags that had a value other than by the table's default */
#define STARTED_IN "run.started_in" /* the folder that the flags' paths are relative to */
#define TEMPORARY "run.temporary"   /* "1" if the checkpoints are to go once the model is saved */
#define RUN_ID "run.id"             /* these six are the fields of a run_identity */
#define RUN_PARENT "run.parent"
#define RUN_RECIPE "run.recipe"
#define DATA_FINGERPRINT "run.data"
#define BASE_FINGERPRINT "run.base"
#define UNDER_ADAPTER_FINGERPRINT "run.under_adapter"
#define PLANNED_STEPS "run.steps"            /* the run's length */
#define FITTED_MICRO_BATCH "run.micro_batch" /* --train_batch_size, after it was fitted to the memory */
#define RUN_HEALTH "run.health"              /* the state of the watch for divergence */
#define RUN_TOKENS "run.tokens"              /* these two are the run's totals */
#define RUN_SECONDS "run.seconds"

/* Each flag that has a value, and GIVEN_FLAGS. The list ends with a setting that has no name. */
const tk_setting *settings_of(const options *o);
/* A new list of both lists' settings, without those that have no value. It lasts as long as the program. */
tk_setting *joined_settings(const tk_setting *first, const tk_setting *second);
/* The value of a setting in the checkpoint that the run starts from, or NULL. */
const char *saved_setting(const options *o, const char *name);

/* Adds a text to a hash that starts as 0. Checkpoints store such hashes, so the formula is fixed. */
uint64_t hash_text(uint64_t hash, const char *text);
/* A hash of the values of the flags that have all of `with` and none of `without` among their attributes. Flags that
 * are at their defaults are left out, so it depends neither on the table's order nor on flags that are added to it. */
uint64_t hash_flags(const options *o, unsigned with, unsigned without);

/* The text as one word for a shell, with a ? for each character that a terminal should not get. */
const char *shell_word(const char *text);
/* Prints the flags that are not at their defaults as a shell would take them, several to a line. */
void print_flags(FILE *file, const options *o);
