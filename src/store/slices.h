/* A rank's file of a checkpoint. It holds that rank's slices of the fp32 master weights and of the optimizer's states,
 * each with a map that says where it lies in the whole parameter. Nothing is gathered to save. To resume, each rank
 * goes through all the files and takes what overlaps its own slices, so the layout of ranks may change in between.
 *
 * Each element is in exactly one file: of the ranks that hold the same slice, only one saves it (catalog.h).
 * Every run here has its `params` filled in, by tki_check_run. */
#pragma once
#include "format/safetensors.h"
#include "store/manifest.h"

/* A parameter's slices are numbered: its master weights, and then each of the optimizer's states. */
enum { TKI_MASTERS = 0, TKI_FIRST_STATE = 1, TKI_SLICES_OF_PARAM = TKI_FIRST_STATE + TK_MAX_STATES };

/* A tensor on its way to a file. */
typedef struct tki_slice {
    tki_weights from;
    int64_t count;
    bool on_host;    /* It never was on the device. */
    bool is_weights; /* Its values that are not finite are counted. */
} tki_slice;

/* What writing a rank's file has found out. */
typedef struct tki_receipt {
    tki_checksum sum;
    int64_t not_finite; /* The count of its weights that are infinite or NaN. */
} tki_receipt;

/* A file that is being written. It starts as all zero, and may be used again for another file. */
typedef struct tki_slices {
    tki_safetensors_writer writer;
    tki_receipt receipt;
    tki_slice *list;
    int64_t count;
    tki_device *device; /* where the slices are; NULL once they are in the copy */
    char *copy;         /* host memory, for a save in the background */
    int64_t copy_bytes;
} tki_slices;

/* Begins the file with the slices that this rank saves. All of the file's own memory is from `env`, which need not be
 * the context's. tki_slices_write has to follow, also after an error. */
TKI_API void tki_slices_begin(tki_env *env, tki_slices *slices, const char *path, tk_run run);
/* Takes room for the copy from the context's allocator. This has to come before tki_slices_copy. */
TKI_API void tki_slices_reserve(tk_context *tk, tki_slices *slices, tk_run run);
/* Copies the slices to host memory, so that training may go on. */
TKI_API void tki_slices_copy(tk_context *tk, tki_slices *slices);
/* Writes and syncs the file. After tki_slices_copy, any thread may call it. */
TKI_API bool tki_slices_write(tki_env *env, tki_slices *slices);

/* This rank's slice of that number, of the parameter at `index`. Its data is NULL if there is no such state. */
TKI_API tki_weights tki_slice_of(tk_run run, int64_t index, int slice);
/* Whether a run takes more from a checkpoint than its weights. */
static inline bool tki_continues_training(tk_run run) { return run.optimizer || run.loader; }

/* What to take from a checkpoint's files. */
typedef struct tki_slice_request {
    tk_run run;
    const char *pattern;  /* of the parameters; NULL for all */
    bool load;            /* Otherwise the elements are only counted. */
    double growth;        /* the run's new loss scale divided by the one that it was saved with */
    const bool *left_out; /* Optional: for each parameter, whether its weights are in the base model instead. */
} tki_slice_request;

static inline bool tki_is_requested(const tki_slice_request *request, const tki_param *param) {
    return !request->pattern || tki_matches(request->pattern, param->info.name);
}
/* Counts the elements of this rank's slices that a file has, adding to found[parameter][slice], and may load them. */
TKI_API void tki_slices_read(const char *path, const tki_slice_request *request, int64_t *found);
