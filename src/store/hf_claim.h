/* Claims on the folders that exports go into. A claim keeps other jobs out, finds out early whether an export could
 * be put there without destroying anything, and in the end moves the export's files in. Only rank 0 touches the disk.
 */
#pragma once
#include "base/lock.h"
#include "context/context.h"
#include "store/hf_record.h"

/* BEGIN PUBLIC */
/* A lock on the folder that an export will go into, with the right to replace some of its files. */
typedef struct tk_hf_claim tk_hf_claim;

typedef struct tk_hf_claim_desc {
    const char *owner; /* names the run: an export may replace what an export of the same owner wrote */
    bool overwrite;    /* it may replace any other model, tokenizer or config.json too */
} tk_hf_claim_desc;

/* Reserves a folder for tk_hf_save or tk_peft_save. Call it before training, so that no work goes into a model that
 * cannot be stored. It makes the folder, locks it and tries a write. The error is TK_ERROR_BUSY if another claim holds
 * the folder, and TK_ERROR_EXISTS if it has a file of a model, such as config.json, weights or a tokenizer, that no
 * export of this owner wrote or that was edited since. Any other files may be there, checkpoints too. Returns NULL on
 * failure. */
TK_API tk_hf_claim *tk_hf_claim_open(tk_context *tk, const char *folder, tk_hf_claim_desc desc);
/* The label of the export in the folder, if that is this owner's and is whole; otherwise NULL. It is the same on all
 * ranks, and lasts until the next export. */
TK_API const char *tk_hf_label_of(const tk_hf_claim *claim);
/* Gives the folder up before tk_close would. With no export, nothing of the claim is left. It accepts NULL. */
TK_API void tk_hf_claim_free(tk_hf_claim *claim);
/* END PUBLIC */

/* What an export may replace. */
typedef enum tki_hf_rights {
    TKI_HF_OWN_FILES, /* only the unedited files of its owner's exports */
    TKI_HF_A_MODEL,   /* any file of a model, but not a config.json that belongs to something else */
    TKI_HF_ANYTHING
} tki_hf_rights;

struct tk_hf_claim {
    tki_object object;
    char *path;
    char *stage; /* the hidden folder inside it in which an export's files are made */
    tki_digest owner;
    tki_hf_rights rights;
    tki_folder_lock lock;
    char *label;
};

/* The claim of a tk_hf_save that was given none. It has no owner, and may replace a model. */
TKI_API tk_hf_claim *tki_hf_claim_briefly(tk_context *tk, const char *folder);
/* Gives rank 0 an empty stage. */
TKI_API bool tki_hf_open_stage(tk_hf_claim *claim);
/* Moves the staged files, which `staged` lists, into the folder. If they cannot go there, they stay in a folder of
 * their own that the error names. The folder's tokenizer stays if `keep_tokenizer` is set. */
TKI_API void tki_hf_move_in(tk_hf_claim *claim, tki_hf_record *staged, bool keep_tokenizer);
