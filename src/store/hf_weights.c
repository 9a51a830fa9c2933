/* Opens the safetensors files of a Hugging Face folder, and finds their tensors by name. Only the headers are read
 * until a caller asks for data. A name is in at most one shard, and a shard is always a file of the folder itself. */
#include "store/hf_weights.h"

#include "context/ranks.h"
#include "model/families.h"
#include "store/digest.h"

#include <stdio.h>
#include <stdlib.h>

/* Sets the path to that file of the folder, and returns whether it is there. */
static bool tki_hf_try(tki_env *env, tki_hf_weights *weights, const char *folder, const char *name) {
    tki_free(env, weights->path);
    weights->path = tki_join_path(env, folder, name);
    return weights->path && tki_path_kind_of(weights->path) != TKI_PATH_MISSING;
}

static void tki_hf_read_index(tki_env *env, tki_hf_weights *weights) {
    tki_file index = TK_ZERO;
    if (tki_file_map(env, &index, weights->path)) {
        const tki_json map = tki_json_get(tki_json_parse(env, weights->path, index.bytes, index.size), "weight_map");
        for (tki_json entry = tki_json_first(map); entry.kind; tki_json_next(&entry)) {
            char *name = tki_json_string(entry);
            const bool leaves_folder = name && (strpbrk(name, "/\\") || strspn(name, ".") == strlen(name));
            if (leaves_folder) tki_json_fail(entry, "the shard \"%s\" is not a file of this folder", name);
            if (name) tki_names_add(env, &weights->file_names, name);
            tki_free(env, name);
        }
    }
    tki_file_close(env, &index);
}

static void tki_hf_list_files(tki_env *env, tki_hf_weights *weights, const char *folder) {
    if (!tki_hf_try(env, weights, folder, TKI_HF_SINGLE)) {
        if (tki_hf_try(env, weights, folder, TKI_HF_INDEX)) {
            tki_hf_read_index(env, weights);
            return;
        }
        if (tki_hf_try(env, weights, folder, "pytorch_model.bin") ||
            tki_hf_try(env, weights, folder, "pytorch_model.bin.index.json"))
            tki_fail_as(env, TK_ERROR_UNSUPPORTED,
                        "%s: the weights are in pytorch_model.bin, not in safetensors; convert them in Python with "
                        "AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder)",
                        folder);
        tki_hf_try(env, weights, folder, TKI_HF_SINGLE); /* opening it reports that it is missing */
    }
    tki_names_add(env, &weights->file_names, TKI_HF_SINGLE);
}

/* A model that sees images too has its text model under "language_model", in one of two places. This is the name that
 * the tensor has in a folder of the text model alone. `room` may be needed for it. */
static const char *tki_hf_name_in_text_model(const char *name, char room[TKI_MAX_NAME]) {
    const char *const outside = "language_model.";
    const char *const inside = "model.language_model.";
    if (tki_starts_with(name, outside)) return name + strlen(outside);
    if (!tki_starts_with(name, inside)) return name;
    snprintf(room, TKI_MAX_NAME, "model.%s", name + strlen(inside));
    return room;
}

/* The name that one of an adapter's tensors has without PEFT's additions. `room` may be needed for it. */
static const char *tki_hf_name_in_base(const char *name, char room[TKI_MAX_NAME]) {
    if (tki_starts_with(name, TKI_PEFT_PREFIX)) name += strlen(TKI_PEFT_PREFIX);
    const char *infix = strstr(name, TKI_PEFT_BASE_LAYER ".");
    if (!infix) return name;
    snprintf(room, TKI_MAX_NAME, "%.*s%s", (int)(infix - name), name, infix + strlen(TKI_PEFT_BASE_LAYER));
    return room;
}

static void tki_hf_open_file(tki_env *env, tki_hf_weights *weights, tki_safetensors *file, const char *path) {
    if (!path || !tki_safetensors_open(env, file, path)) return;
    for (const tki_stored *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
        char in_base[TKI_MAX_NAME], in_text_model[TKI_MAX_NAME];
        const char *name = weights->of_adapter ? tki_hf_name_in_base(tensor->name, in_base) : tensor->name;
        name = tki_hf_name_in_text_model(name, in_text_model);
        if (tki_names_find(&weights->names, name) >= 0)
            tki_fail_as(env, TK_ERROR_CONTENT, "%s: another shard has %s too", path, tensor->name);
        weights->stored = (tki_hf_stored *)tki_grow(env, weights->stored, &weights->capacity, weights->names.count + 1,
                                                    sizeof(tki_hf_stored), "tensors' names");
        const int64_t number = env->failed ? -1 : tki_names_add(env, &weights->names, name);
        if (number < 0) return;
        weights->stored[number].file = file;
        weights->stored[number].tensor = tensor;
    }
}

static bool tki_hf_open_listed_files(tki_env *env, tki_hf_weights *weights, const char *folder) {
    weights->files = (tki_safetensors *)tki_alloc(env, weights->file_names.count, sizeof(tki_safetensors), "shards");
    for (int64_t i = 0; weights->files && i < weights->file_names.count; i++) {
        char *path = tki_join_path(env, folder, weights->file_names.text[i]);
        tki_hf_open_file(env, weights, &weights->files[i], path);
        tki_free(env, path);
    }
    return !env->failed;
}

bool tki_hf_weights_open(tki_env *env, tki_hf_weights *weights, const char *folder) {
    memset(weights, 0, sizeof *weights);
    tki_hf_list_files(env, weights, folder);
    return tki_hf_open_listed_files(env, weights, folder);
}

bool tki_hf_adapter_open(tki_env *env, tki_hf_weights *weights, const char *folder) {
    memset(weights, 0, sizeof *weights);
    weights->of_adapter = true;
    const bool has_pickle = tki_hf_try(env, weights, folder, "adapter_model.bin");
    if (!tki_hf_try(env, weights, folder, TKI_PEFT_WEIGHTS) && has_pickle)
        tki_fail_as(env, TK_ERROR_UNSUPPORTED,
                    "%s: the weights are in adapter_model.bin, not in safetensors; convert them in Python with "
                    "AutoPeftModelForCausalLM.from_pretrained(folder).save_pretrained(folder)",
                    folder);
    tki_names_add(env, &weights->file_names, TKI_PEFT_WEIGHTS);
    return tki_hf_open_listed_files(env, weights, folder);
}

uint64_t tki_hf_weights_stamp(const tki_hf_weights *weights) {
    uint64_t stamp = 0;
    for (int64_t i = 0; i < weights->file_names.count; i++) {
        const tki_file *file = &weights->files[i].file;
        const tki_path_status status = tki_path_status_of(file->path);
        stamp = tki_key_named(stamp, status.identity.text);
        stamp = tki_key_at(stamp, (uint64_t)file->size);
        stamp = tki_key_at(stamp, (uint64_t)file->modified);
    }
    return stamp | 1;
}

void tki_hf_weights_close(tki_env *env, tki_hf_weights *weights) {
    for (int64_t i = 0; weights->files && i < weights->file_names.count; i++)
        tki_safetensors_close(env, &weights->files[i]);
    tki_free(env, weights->files);
    tki_free(env, weights->stored);
    tki_free(env, weights->path);
    tki_names_close(env, &weights->file_names);
    tki_names_close(env, &weights->names);
}

tki_hf_stored *tki_hf_weights_find(const tki_hf_weights *weights, const char *name) {
    char room[TKI_MAX_NAME];
    const int64_t number =
        weights->stored ? tki_names_find(&weights->names, tki_hf_name_in_text_model(name, room)) : -1;
    return number < 0 ? NULL : &weights->stored[number];
}

/* The first stored tensor that has any family's name for the weight of our layer. `prefix` is a pattern. */
static tki_hf_stored *tki_hf_stored_weight(const tki_hf_weights *weights, const char *prefix, const char *layer) {
    tki_family family;
    for (int row = 0; tki_family_row(row, &family); row++) {
        char pattern[TKI_MAX_NAME];
        snprintf(pattern, sizeof pattern, "%s%s.weight", prefix,
                 tki_layer_names_of(&family.hf.tensors, layer)->theirs[0]);
        for (int64_t i = 0; i < weights->names.count; i++)
            if (tki_matches(pattern, weights->names.text[i])) return &weights->stored[i];
    }
    return NULL;
}

tki_hf_stored *tki_hf_stored_head(const tki_hf_weights *weights) { return tki_hf_stored_weight(weights, "", "head."); }

tki_hf_stored *tki_hf_stored_embedding(const tki_hf_weights *weights) {
    return tki_hf_stored_weight(weights, "*", "tokens.");
}

bool tki_hf_values_differ(tki_env *env, const tki_hf_stored *a, const tki_hf_stored *b) {
    if (a->tensor->count != b->tensor->count) return true;
    float of_a[4096], of_b[4096];
    for (int64_t done = 0; done < a->tensor->count; done += TKI_COUNT(of_a)) {
        const int64_t count = tki_min(TKI_COUNT(of_a), a->tensor->count - done);
        if (!tki_safetensors_read(env, a->file, a->tensor, done, count, of_a) ||
            !tki_safetensors_read(env, b->file, b->tensor, done, count, of_b))
            return false;
        if (memcmp(of_a, of_b, (size_t)count * sizeof(float)) != 0) return true;
    }
    return false;
}

bool tki_hf_head_differs(tki_env *env, const tki_hf_weights *weights) {
    const tki_hf_stored *head = tki_hf_stored_head(weights);
    const tki_hf_stored *tokens = tki_hf_stored_embedding(weights);
    return head && tokens && tki_hf_values_differ(env, head, tokens);
}

/* ---- The fingerprint ----
 * Checkpoints store it, so its definition must not change. It is the XXH64 of the bytes of config.json and then, for
 * each tensor in the order of their names: the name and the dtype, each with its NUL; each size of the shape, as 8
 * little-endian bytes; and the data. Of more than 1 MiB of data it takes 16 pieces of 64 KiB, where piece i starts at
 * byte i * ((bytes - 64 KiB) / 15). */

enum { TKI_HF_SAMPLES = 16, TKI_HF_SAMPLE_BYTES = 1 << 16 };

static void tki_hf_sum_tensor(tki_env *env, tki_checksum *sum, const tki_hf_stored *stored) {
    const tki_stored *tensor = stored->tensor;
    tki_checksum_add(sum, tensor->name, (int64_t)strlen(tensor->name) + 1);
    tki_checksum_add(sum, tensor->dtype, (int64_t)strlen(tensor->dtype) + 1);
    tki_checksum_add(sum, tensor->shape, tensor->rank * (int64_t)sizeof(int64_t));
    const int64_t stride = tki_max(TKI_HF_SAMPLE_BYTES, (tensor->bytes - TKI_HF_SAMPLE_BYTES) / (TKI_HF_SAMPLES - 1));
    char piece[TKI_HF_SAMPLE_BYTES];
    for (int64_t i = 0; i < TKI_HF_SAMPLES && i * stride < tensor->bytes; i++) {
        const int64_t size = tki_min(TKI_HF_SAMPLE_BYTES, tensor->bytes - i * stride);
        if (tki_file_read(env, &stored->file->file, tensor->offset + i * stride, piece, size))
            tki_checksum_add(sum, piece, size);
    }
}

static int tki_hf_compare_stored(const void *a, const void *b) {
    return strcmp(((const tki_hf_stored *)a)->tensor->name, ((const tki_hf_stored *)b)->tensor->name);
}

static bool tki_hf_has_file(tki_env *env, const char *folder, const char *name) {
    char *path = tki_join_path(env, folder, name);
    const bool is_there = path && tki_path_kind_of(path) != TKI_PATH_MISSING;
    tki_free(env, path);
    return is_there;
}

static uint64_t tki_hf_fingerprint_of(tki_env *env, const char *folder) {
    const bool has_model = tki_hf_has_file(env, folder, TKI_HF_SINGLE) || tki_hf_has_file(env, folder, TKI_HF_INDEX);
    const bool is_adapter = !has_model && tki_hf_has_file(env, folder, TKI_PEFT_CONFIG);
    tki_checksum sum = TK_ZERO;
    char *path = tki_join_path(env, folder, is_adapter ? TKI_PEFT_CONFIG : "config.json");
    tki_file config = TK_ZERO;
    if (path && tki_file_map(env, &config, path)) tki_checksum_add(&sum, config.bytes, config.size);
    tki_file_close(env, &config);
    tki_free(env, path);

    tki_hf_weights weights;
    const bool is_open =
        is_adapter ? tki_hf_adapter_open(env, &weights, folder) : tki_hf_weights_open(env, &weights, folder);
    if (is_open && weights.stored) {
        /* After this sort, tki_hf_weights_find no longer works, but nothing here calls it. */
        qsort(weights.stored, (size_t)weights.names.count, sizeof(tki_hf_stored), tki_hf_compare_stored);
        for (int64_t i = 0; i < weights.names.count; i++) tki_hf_sum_tensor(env, &sum, &weights.stored[i]);
    }
    tki_hf_weights_close(env, &weights);
    return tki_number_of_checksum(&sum);
}

uint64_t tk_hf_fingerprint(tk_context *tk, const char *folder) {
    if (!tk_ok(tk)) return 0;
    if (!folder || !*folder) {
        tki_fail(&tk->env, "tk_hf_fingerprint: no folder was given");
        return 0;
    }
    const uint64_t own = tk->mesh.world.rank == 0 ? tki_hf_fingerprint_of(&tk->env, folder) : 0;
    const uint64_t *all = (const uint64_t *)tki_gather_over(tk, TK_GROUP_WORLD, &own, sizeof own);
    return all ? all[0] : 0;
}
