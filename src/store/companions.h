/* A model's companions: the small files that go with its weights, such as config.json and the tokenizer's.
 * They are read into memory once, so a checkpoint or an export gets the files that the run began with, whatever has
 * happened to their folders since. */
#pragma once
#include "context/context.h"
#include "format/json.h"

/* BEGIN PUBLIC */
/* The small files that go with a model's weights, such as config.json and the tokenizer's, held in memory. Give them to
 * tk_save, tk_hf_save or tk_peft_save, which store copies. */
typedef struct tk_companions tk_companions;

/* END PUBLIC */

typedef struct tki_companion {
    char *name;  /* the usual name of such a file, with no folder in it */
    char *bytes; /* followed by a NUL */
    int64_t size;
} tki_companion;

struct tk_companions {
    tki_object object;
    tki_companion *files; /* no two have the same name */
    int64_t count, capacity;
};

/* These work on a struct that starts as all zero, and that no context has to own. */
/* Adds a copy of the bytes under that name, in place of any file that has it. */
TKI_API void tki_companions_put(tki_env *env, tk_companions *companions, const char *name, const char *bytes,
                                int64_t size);
TKI_API void tki_companions_remove(tki_env *env, tk_companions *companions, const char *name);
TKI_API void tki_companions_close(tki_env *env, tk_companions *companions);

/* NULL if there is no such file, or `companions` is NULL. */
TKI_API const tki_companion *tki_companions_find(const tk_companions *companions, const char *name);
/* The object in a JSON file, until that is replaced; an empty one if there is no such file. */
TKI_API tki_json tki_companions_json(tki_env *env, const tk_companions *companions, const char *name);
TKI_API bool tki_companions_have_tokenizer(const tk_companions *companions);
