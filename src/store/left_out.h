/* Loads the frozen weights that a checkpoint leaves out, from its base model's folder. The manifest has a checksum of
 * each of them, and all are compared before any weight changes. */
#pragma once
#include "store/hf_import.h"
#include "store/manifest.h"

/* It starts as all zero, and stays so for a checkpoint that leaves nothing out. */
typedef struct tki_left_out {
    bool *params;        /* for each of the run's parameters, whether it is left out */
    uint64_t *checksums; /* of those that are */
    tki_env reading;     /* has the errors of the base's files, which get an explanation on their way to the context */
    tki_hf_import import;
} tki_left_out;

/* Finds those among the parameters that match, or among all, and checks them in the base. Close it in any case. */
TKI_API void tki_left_out_open(tki_left_out *left_out, const tki_manifest *manifest, tk_run run, const char *pattern);
TKI_API void tki_left_out_load(tki_left_out *left_out);
TKI_API void tki_left_out_close(tki_env *env, tki_left_out *left_out);
