#include "store/hf_import.h"

#include "format/safetensors.h"
#include "store/hf_names.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct tki_hf_stored {
    const tki_safetensors *file;
    const tki_stored *tensor;
    bool used;
} tki_hf_stored;

typedef struct tki_hf_import {
    tki_env *env;
    tk_model *model;
    char *path; /* of the one file, or of the index */
    tki_names file_names, names;
    tki_safetensors *files;
    tki_hf_stored *stored; /* numbered as the names are */
    int64_t capacity;
    bool bare;
    float *buffer;
} tki_hf_import;

/* Sets the path to that file of the folder, and returns whether it is there. */
static bool tki_hf_try(tki_hf_import *import, const char *folder, const char *name) {
    tki_free(import->env, import->path);
    import->path = tki_join_path(import->env, folder, name);
    return import->path && tki_path_kind_of(import->path) != TKI_PATH_MISSING;
}

static void tki_hf_read_index(tki_hf_import *import) {
    tki_file index = TK_ZERO;
    if (tki_file_map(import->env, &index, import->path)) {
        const tki_json map =
            tki_json_get(tki_json_parse(import->env, import->path, index.bytes, index.size), "weight_map");
        for (tki_json entry = tki_json_first(map); entry.kind; tki_json_next(&entry)) {
            char *name = tki_json_string(entry);
            if (name && (strpbrk(name, "/\\") || !name[strspn(name, ".")]))
                tki_json_fail(entry, "the shard \"%s\" is not a file of this folder", name);
            if (name) tki_names_add(import->env, &import->file_names, name);
            tki_free(import->env, name);
        }
    }
    tki_file_close(import->env, &index);
}

static void tki_hf_list_files(tki_hf_import *import, const char *folder) {
    const char *const single = TKI_HF_SINGLE;
    if (!tki_hf_try(import, folder, single) && tki_hf_try(import, folder, TKI_HF_INDEX)) {
        tki_hf_read_index(import);
        return;
    }
    if (!tki_hf_try(import, folder, single) &&
        (tki_hf_try(import, folder, "pytorch_model.bin") || tki_hf_try(import, folder, "pytorch_model.bin.index.json")))
        tki_fail(import->env,
                 "%s: the weights are in pytorch_model.bin, not in safetensors; convert them in Python with "
                 "AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder)",
                 folder);
    tki_hf_try(import, folder, single);
    tki_names_add(import->env, &import->file_names, single);
}

static void tki_hf_open_file(tki_hf_import *import, tki_safetensors *file, const char *path) {
    if (!path || !tki_safetensors_open(import->env, file, path)) return;
    for (const tki_stored *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
        if (tki_names_find(&import->names, tensor->name) >= 0)
            tki_fail(import->env, "%s: another shard has %s too", path, tensor->name);
        import->stored = (tki_hf_stored *)tki_grow(import->env, import->stored, &import->capacity,
                                                   import->names.count + 1, sizeof(tki_hf_stored), "tensors' names");
        const int64_t number = import->env->failed ? -1 : tki_names_add(import->env, &import->names, tensor->name);
        if (number < 0) return;
        import->stored[number].file = file, import->stored[number].tensor = tensor;
    }
}

static void tki_hf_check_layers(const tki_hf_import *import, int64_t layers) {
    int64_t stored = 0;
    for (int64_t i = 0; i < import->names.count; i++) {
        const char *name = import->names.text[i], *dot = strchr(name, '.');
        if (!import->bare && dot) name = dot + 1;
        if (tki_starts_with(name, "h.") || tki_starts_with(name, "layers."))
            stored = tki_max(stored, tki_min(strtoll(strchr(name, '.') + 1, NULL, 10), INT32_MAX) + 1);
    }
    if (stored != layers)
        tki_fail(import->env, "%s holds %lld layers, but the model has %lld", import->path, (long long)stored,
                 (long long)layers);
}

static bool tki_hf_read(const tki_hf_import *import, const tki_hf_stored *stored, int64_t first, int64_t count,
                        float *to) {
    return stored && tki_safetensors_read(import->env, stored->file, stored->tensor, first, count, to);
}

static const tki_hf_stored *tki_hf_find(const tki_hf_import *import, const tki_hf_tensor *wanted) {
    const int64_t number = import->stored ? tki_names_find(&import->names, wanted->name) : -1;
    if (number < 0) tki_fail(import->env, "%s has no tensor %s", import->path, wanted->name);
    if (number < 0) return NULL;
    tki_hf_stored *stored = &import->stored[number];
    tk_shape shape = {(int)tki_min(stored->tensor->rank, TK_MAX_RANK), {0}};
    memcpy(shape.size, stored->tensor->shape, sizeof shape.size);
    if (!tki_same_shape(shape, wanted->shape))
        tki_fail(import->env, "%s: %s is %s, but the model needs %s", stored->file->file.path, wanted->name,
                 tki_describe(shape).text, tki_describe(wanted->shape).text);
    stored->used = true;
    return tki_hf_read(import, stored, 0, 1, import->buffer) ? stored : NULL;
}

/* A file may store a tied head a second time. */
static void tki_hf_check_tied_head(const tki_hf_import *import, const char *name) {
    tki_hf_tensor tensor = TK_ZERO;
    if (tki_names_find(&import->names, name) < 0 || !tki_hf_next(import->model, import->bare, &tensor)) return;
    const tki_hf_stored *tokens = tki_hf_find(import, &tensor);
    snprintf(tensor.name, sizeof tensor.name, "%s", name);
    const tki_hf_stored *head = tki_hf_find(import, &tensor);
    for (int64_t done = 0; done < tensor.count; done += TKI_HF_PIECE) {
        const int64_t count = tki_min(TKI_HF_PIECE, tensor.count - done);
        if (tki_hf_read(import, tokens, done, count, import->buffer) &&
            tki_hf_read(import, head, done, count, import->buffer + count) &&
            memcmp(import->buffer, import->buffer + count, (size_t)count * sizeof(float)) != 0)
            tki_fail(import->env, "%s: %s differs from the embedding, but the model ties the two", import->path, name);
    }
}

static void tki_hf_check_all(tki_hf_import *import, const tk_gpt_desc *gpt) {
    static const char *const buffers[] = {"*.attn.bias", "*.attn.masked_bias", "*.attention.bias",
                                          "*.attention.masked_bias", "*rotary_emb.inv_freq"};
    tki_hf_tensor first = TK_ZERO;
    import->bare = tki_hf_next(import->model, true, &first) && tki_names_find(&import->names, first.name) >= 0;
    tki_hf_check_layers(import, gpt->layers);
    for (tki_hf_tensor tensor = TK_ZERO; tki_hf_next(import->model, import->bare, &tensor);)
        tki_hf_find(import, &tensor);
    if (gpt->tied) tki_hf_check_tied_head(import, gpt->family == TK_GPT_NEOX ? "embed_out.weight" : "lm_head.weight");
    for (int64_t i = 0; i < import->names.count; i++) {
        for (int b = 0; b < TKI_COUNT(buffers); b++)
            import->stored[i].used |= tki_matches(buffers[b], import->names.text[i]);
        if (!import->stored[i].used)
            tki_fail(import->env, "%s: the model has no place for the tensor %s", import->path, import->names.text[i]);
    }
}

static void tki_hf_load_tensor(const tki_hf_import *import, const tki_hf_tensor *tensor) {
    const tki_hf_stored *stored = tki_hf_find(import, tensor);
    for (int64_t done = 0; done < tensor->count;) {
        const tk_range run = tki_hf_run(tensor, done);
        if (!tki_hf_read(import, stored, done, run.count, import->buffer)) return;
        const float *values = tensor->transposed
                                  ? tki_transposed_copy(import->buffer, tensor->shape.size[0], tensor->shape.size[1])
                                  : import->buffer;
        tk_write_weights(import->model->params, tensor->param, run.first, run.count, values);
        done += run.count;
    }
}

void tk_hf_load(tk_model *model, const char *folder) {
    const tk_gpt_desc *gpt = tki_hf_model(model, "tk_hf_load", folder);
    if (!gpt) return;
    tki_hf_import import = TK_ZERO;
    tki_env *env = import.env = &model->object.tk->env;
    import.model = model;
    tki_hf_list_files(&import, folder);
    import.files = (tki_safetensors *)tki_alloc(env, import.file_names.count, sizeof(tki_safetensors), "shards");
    for (int64_t i = 0; import.files && i < import.file_names.count; i++) {
        char *path = tki_join_path(env, folder, import.file_names.text[i]);
        tki_hf_open_file(&import, &import.files[i], path);
        tki_free(env, path);
    }
    if ((import.buffer = tki_hf_buffer(model))) tki_hf_check_all(&import, gpt);
    for (tki_hf_tensor tensor = TK_ZERO; tki_hf_next(model, import.bare, &tensor);)
        tki_hf_load_tensor(&import, &tensor);
    for (int64_t i = 0; import.files && i < import.file_names.count; i++) tki_safetensors_close(env, &import.files[i]);
    void *const memory[] = {import.files, import.stored, import.buffer, import.path};
    for (int i = 0; i < TKI_COUNT(memory); i++) tki_free(env, memory[i]);
    tki_names_close(env, &import.file_names);
    tki_names_close(env, &import.names);
}
