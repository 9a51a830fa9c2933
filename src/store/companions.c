/* A model's small files, as a list in memory; see companions.h. */
#include "store/companions.h"

#include <string.h>

const tki_companion *tki_companions_find(const tk_companions *companions, const char *name) {
    for (int64_t i = 0; companions && i < companions->count; i++)
        if (strcmp(companions->files[i].name, name) == 0) return &companions->files[i];
    return NULL;
}

tki_json tki_companions_json(tki_env *env, const tk_companions *companions, const char *name) {
    const tki_companion *file = tki_companions_find(companions, name);
    return file ? tki_json_parse(env, name, file->bytes, file->size) : tki_json_parse(env, name, "{}", 2);
}

bool tki_companions_have_tokenizer(const tk_companions *companions) {
    return tki_companions_find(companions, "tokenizer.json") || tki_companions_find(companions, "vocab.json");
}

void tki_companions_put(tki_env *env, tk_companions *companions, const char *name, const char *bytes, int64_t size) {
    companions->files = (tki_companion *)tki_grow(env, companions->files, &companions->capacity, companions->count + 1,
                                                  sizeof(tki_companion), "a model's files");
    tki_companion file = TK_ZERO;
    file.name = tki_copy_string(env, name);
    file.bytes = (char *)tki_alloc(env, size + 1, 1, "a model's files");
    file.size = size;
    if (!file.bytes) {
        tki_free(env, file.name);
        return;
    }
    if (size) memcpy(file.bytes, bytes, (size_t)size);

    const tki_companion *earlier = tki_companions_find(companions, name);
    if (earlier) {
        tki_free(env, earlier->name);
        tki_free(env, earlier->bytes);
        companions->files[earlier - companions->files] = file;
    } else {
        companions->files[companions->count++] = file;
    }
}

void tki_companions_remove(tki_env *env, tk_companions *companions, const char *name) {
    const tki_companion *file = tki_companions_find(companions, name);
    if (!file) return;
    tki_free(env, file->name);
    tki_free(env, file->bytes);
    companions->count--;
    companions->files[file - companions->files] = companions->files[companions->count];
}

void tki_companions_close(tki_env *env, tk_companions *companions) {
    for (int64_t i = 0; i < companions->count; i++) {
        tki_free(env, companions->files[i].name);
        tki_free(env, companions->files[i].bytes);
    }
    tki_free(env, companions->files);
    companions->files = NULL;
    companions->count = 0;
    companions->capacity = 0;
}
