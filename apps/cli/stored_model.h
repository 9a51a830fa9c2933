/* Reading a trained model and its tokenizer from a Hugging Face folder, a PEFT adapter or a checkpoint, for generate
 * and export. */
#pragma once
#include "base_model.h"
#include "flags.h"

/* The value of --base_model, and its row for a program's table of flags. */
extern const char *given_base_model;
#define BASE_MODEL_FLAG                                                                             \
    {                                                                                               \
        .kind = FLAG_TEXT, .name = "base_model", .value = &given_base_model, .choices = "DIR|NAME", \
        .help = BASE_MODEL_HELP                                                                     \
    }

typedef struct stored_model {
    const char *folder;              /* of a model or an adapter; NULL if the model is in a checkpoint */
    const tk_checkpoint *checkpoint; /* likewise */
    bool is_adapter;
    tk_gpt_desc gpt;
    base_model pretrained;                  /* what an adapter goes on, or what a checkpoint's run began from */
    const char *base;                       /* the folder with the config that the model came from, or NULL */
    const char *tokenizer;                  /* the weights' own, or NULL if they have none */
    const char *lost_tokenizer, *lost_base; /* paths that a checkpoint of release 1.0.0 names, and that are gone */
} stored_model;

/* `path` is a checkpoint, or a folder of them, of which the latest is taken. */
stored_model open_checkpoint_model(tk_context *tk, const char *path);
/* A model or an adapter, in a folder or by its name on the Hub. A folder that holds neither may hold checkpoints. */
stored_model open_stored_model(tk_context *tk, const char *name);
/* The path of the tokenizer to use, which is NULL for one token a byte. `given` is --tokenizer, or NULL. Unless
 * `replace` is set, it has to give texts the same ids as the weights' own tokenizer. */
const char *choose_tokenizer(tk_context *tk, const stored_model *stored, const char *given, bool replace);
tk_model *load_stored_model(tk_context *tk, const stored_model *stored);
/* If the context's error is TK_ERROR_BASE, this adds BASE_HINT to it once. The calls above do so themselves. */
void explain_missing_base(tk_context *tk);
