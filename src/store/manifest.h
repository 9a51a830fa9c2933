/* A checkpoint's manifest.json. docs/checkpoint-format.md describes the format. */
#pragma once
#include "base/checksum.h"
#include "data/loader.h"
#include "format/json.h"
#include "model/gpt.h"
#include "optim/adam.h"
#include "optim/schedule.h"
#include "store/catalog.h"
#include "store/companions.h"

/* BEGIN PUBLIC */
typedef struct tk_setting {
    const char *name, *value;
} tk_setting;

/* What a checkpoint is made of, or is loaded into. It needs a model or, for buffers of your own, only their
 * optimizer or their `params`. */
typedef struct tk_run {
    /* A checkpoint holds the model's fp32 master weights, its loss scaler, and its count of batches, on which the
     * dropout masks depend. */
    tk_model *model;
    tk_optimizer *optimizer; /* It holds the optimizer's state and tk_updates. */
    tk_loader *loader;       /* It holds the loader's position. */
    /* These three are stored, and come back in tk_checkpoint_info. The step also names the checkpoint. */
    int64_t step;
    tk_schedule schedule;
    const tk_setting *settings; /* Your configuration. The names are distinct, and a NULL name ends the list. */
    bool pinned;   /* The checkpoint is never pruned, by later runs either, and does not count toward `keep`. */
    bool diverged; /* You think that the run has diverged, so the checkpoint must not push out a sound one. */
    bool new_seed; /* tk_resume may go on under another seed than the checkpoint's. */
    const tk_companions *companions; /* tk_save stores a copy of these files in the checkpoint. */
    /* A set from tk_params_wrap, in place of a model. The default is the optimizer's. A checkpoint holds its fp32
     * master weights and its loss scaler. tk_segment says on which other layouts of ranks it resumes. */
    tk_params *params;
    /* Optional: the Hugging Face folder that the model was loaded from. tk_save then leaves out each parameter that was
     * frozen when it came from there, unless it or the folder has been written to since. Such a checkpoint needs that
     * model from then on. tk_resume reads it from this folder or, without one, from where it was at the save. */
    const char *base;
} tk_run;

typedef struct tk_checkpoint_info {
    const char *path; /* of its folder; NULL if there is no checkpoint */
    int64_t step;
    uint64_t seed;
    tk_type precision;
    int64_t ranks;     /* how many ranks wrote it */
    tk_gpt_desc gpt;   /* Its layers are 0 unless the model came from tk_gpt. Its block is always NULL. */
    bool own_block;    /* The model had a block function of the caller's. */
    int64_t iteration; /* the model's count of batches */
    tk_scaler scaler;
    int64_t updates; /* -1 if it has no optimizer */
    tk_adam_desc adam;
    int64_t consumed; /* -1 if it has no loader */
    int64_t samples;  /* the samples in an epoch of that loader */
    tk_schedule schedule;
    const tk_setting *settings;
    int64_t passed_over; /* how many newer checkpoints were skipped as damaged */
    const char *damage;  /* what is wrong with the newest of those */
    bool pinned;
    bool diverged;          /* The run said so, or a weight is infinite or NaN. */
    const char *companions; /* The folder that holds the run's companions, or NULL if it had none. */
    const char *base;       /* Where the base model was that has the weights which it leaves out; NULL if it has all. */
} tk_checkpoint_info;
/* END PUBLIC */

#define TKI_MANIFEST "manifest.json"
#define TKI_COMPANIONS_FOLDER "companions"
/* The latest version of the format. A checkpoint gets the first one that has all the options of its model. */
enum { TKI_CHECKPOINT_VERSION = 2, TKI_MOST_MANIFEST_BYTES = 1 << 26 };

typedef struct tki_file_name {
    char text[48];
} tki_file_name;

/* "rank-00003" and a suffix. */
TKI_API tki_file_name tki_rank_file(int64_t rank, const char *suffix);

/* What decides whether a checkpoint may be pruned. */
typedef struct tki_standing {
    uint64_t run_id; /* See store/lineage.h. */
    bool pinned, diverged;
} tki_standing;

/* A manifest's text is made by these calls, in this order. The first writes all that comes before the files. */
TKI_API void tki_manifest_begin(tki_env *env, tki_text *text, tk_run run);
/* The entry of a file that has been written. */
TKI_API void tki_manifest_add_file(tki_env *env, tki_text *text, int64_t rank, const tki_checksum *sum);
TKI_API void tki_manifest_add_standing(tki_env *env, tki_text *text, tki_standing standing);
TKI_API void tki_manifest_add_companions(tki_env *env, tki_text *text, const tk_companions *companions);
TKI_API void tki_manifest_end(tki_env *env, tki_text *text);

/* A file of a checkpoint, as its manifest describes it. */
typedef struct tki_listed_file {
    char *path;
    int64_t bytes;
    uint64_t checksum;
} tki_listed_file;

typedef struct tki_manifest {
    char *path, *text;
    tk_checkpoint_info info; /* without its path and what was passed over */
    tki_standing standing;
    tki_json parameters;
    tki_json base_checksums; /* of the parameters that are left to info.base */
    tki_listed_file *files;  /* The ranks' come first, in their order, and then the companions. */
    int64_t file_count, file_capacity;
    bool sealed; /* Its checksum is right. If it still cannot be read, a later trainkit may have written it. */
} tki_manifest;

/* A number of 64 bits. They are stored as strings, since many readers of JSON would round them. */
TKI_API uint64_t tki_read_digits(tki_json json, int base);
/* Reads a folder's manifest and checks its checksum. Close it whether or not this succeeds. */
TKI_API bool tki_manifest_open(tki_env *env, tki_manifest *manifest, const char *folder);
TKI_API void tki_manifest_close(tki_env *env, tki_manifest *manifest);
/* Sets an error that names the first difference, unless the run has the shape of the manifest's. With a pattern, only
 * the parameters that match are compared, and the manifest may have others. */
TKI_API bool tki_manifest_fits(const tki_manifest *manifest, tk_run run, const char *pattern);
