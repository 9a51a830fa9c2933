#include "store/hf_export.h"

#include "device/shapes.h"
#include "format/safetensors.h"
#include "model/lora.h"
#include "store/hf_companions.h"
#include "store/hf_names.h"

#include <stdio.h>
#include <string.h>

typedef struct tki_hf_export {
    tki_env *env;
    tk_model *model;
    char *stage; /* the hidden folder in which the files are made */
    tk_hf_desc desc;
    bool writes; /* the other ranks only help to join the tensors */
    bool moving; /* the old model is gone, and some of the new one is still in the stage */
    float *buffer;
    tki_text index; /* its entries */
    int64_t bytes;
} tki_hf_export;

/* Moves past the tensors of the next shard, and returns how many there are. */
static int64_t tki_hf_skip_shard(const tki_hf_export *job, tki_hf_tensor *last) {
    int64_t count = 0, bytes = 0;
    for (tki_hf_tensor next = *last; tki_hf_next(job->model, false, &next); *last = next, count++)
        if ((bytes += next.count * tki_type_size(job->desc.type)) > job->desc.shard_bytes && count) break;
    return count;
}

static void tki_hf_save_tensor(const tki_hf_export *job, const tki_hf_tensor *tensor, tki_safetensors_writer *writer) {
    for (int64_t done = 0; done < tensor->count && !job->env->failed;) {
        const tk_range run = tki_hf_run(tensor, done);
        tki_read_merged(job->model, tensor->param, run.first, run.count, job->buffer);
        done += run.count;
        if (!job->writes || job->env->failed) continue;
        float *values = job->buffer, *stored = job->buffer + run.count;
        if (tensor->transposed)
            stored = values, values = tki_transposed_copy(values, tensor->shape.size[1], tensor->shape.size[0]);
        for (int64_t i = 0; job->desc.type == TK_F16 && i < run.count; i++)
            if (tki_is_at_least(fabsf(values[i]), 65520))
                tki_fail(job->env, "%s has a weight of %g, which fp16 cannot hold", tensor->param, values[i]);
        tki_narrow(stored, job->desc.type, values, run.count);
        tki_safetensors_append(job->env, writer, stored, run.count * tki_type_size(job->desc.type));
    }
}

/* The `count` tensors that follow `before`. */
static void tki_hf_save_shard(tki_hf_export *job, const char *name, tki_hf_tensor before, int64_t count) {
    char *path = tki_join_path(job->env, job->stage, name);
    tki_safetensors_writer writer = TK_ZERO;
    tki_hf_tensor tensor = before;
    if (path && job->writes) tki_safetensors_create(job->env, &writer, path);
    for (int64_t i = 0; i < count && job->writes && tki_hf_next(job->model, false, &tensor); i++) {
        tki_safetensors_declare(job->env, &writer, tensor.name, job->desc.type, tensor.shape.rank, tensor.shape.size);
        tki_text_add(job->env, &job->index, "%s\n    \"%s\": \"%s\"", job->bytes ? "," : "", tensor.name, name);
        job->bytes += tensor.count * tki_type_size(job->desc.type);
    }
    for (int64_t i = 0; i < count && tki_hf_next(job->model, false, &before); i++)
        tki_hf_save_tensor(job, &before, &writer);
    if (job->writes) tki_safetensors_finish(job->env, &writer);
    tki_free(job->env, path);
}

static void tki_hf_save_weights(tki_hf_export *job) {
    int shards = 0;
    for (tki_hf_tensor last = TK_ZERO; tki_hf_skip_shard(job, &last);) shards++;
    tki_hf_tensor last = TK_ZERO;
    for (int shard = 1; shard <= shards; shard++) {
        char name[64];
        snprintf(name, sizeof name, "model-%05d-of-%05d.safetensors", shard, shards);
        const tki_hf_tensor before = last;
        tki_hf_save_shard(job, shards > 1 ? name : TKI_HF_SINGLE, before, tki_hf_skip_shard(job, &last));
    }
    if (!job->writes || job->env->failed) return;
    tki_text text = TK_ZERO;
    tki_text_add(job->env, &text, "{\n  \"metadata\": {\"total_size\": %lld},\n  \"weight_map\": {%s\n  }\n}\n",
                 (long long)job->bytes, job->index.bytes);
    if (shards > 1) tki_write_into(job->env, job->stage, TKI_HF_INDEX, text.bytes, text.size);
    tki_text_close(job->env, &text);
}

/* The folder has no config.json meanwhile, so that no reader takes a mixture of two models for one. */
static void tki_hf_move_in(tki_hf_export *job, const char *folder, bool with_tokenizer) {
    static const char *const replaced[] = {"config.json", TKI_HF_SINGLE, TKI_HF_INDEX};
    tki_env *env = job->env;
    tki_listing staged;
    tki_list_folder(env, &staged, job->stage);
    char **paths = (char **)tki_alloc(env, 2 * staged.count + TKI_COUNT(replaced), sizeof(char *), "paths");
    if (paths) { /* nothing that is left to do can then run out of memory halfway */
        char **from = paths + TKI_COUNT(replaced), **to = from + staged.count;
        int64_t config = 0;
        for (int i = 0; i < TKI_COUNT(replaced); i++) paths[i] = tki_join_path(env, folder, replaced[i]);
        for (int64_t i = 0; i < staged.count; i++) {
            from[i] = tki_join_path(env, job->stage, staged.names[i]),
            to[i] = tki_join_path(env, folder, staged.names[i]);
            if (to[i] && tki_path_kind_of(to[i]) >= TKI_PATH_FOLDER)
                tki_fail(env, "%s: cannot write: it is a folder, a pipe or a device", to[i]);
            if (strcmp(staged.names[i], replaced[0]) == 0) config = i;
        }
        tki_hf_set_aside(env, folder, job->stage, with_tokenizer);
        job->moving = !env->failed;
        for (int i = 0; i < TKI_COUNT(replaced); i++) tki_remove_file(env, paths[i]);
        for (int64_t i = 1; i <= staged.count; i++)
            tki_rename(env, from[(config + i) % staged.count], to[(config + i) % staged.count]);
        job->moving &= env->failed;
        tki_sync_folder(env, folder);
        for (char **path = paths; path < to + staged.count; path++) tki_free(env, *path);
    }
    tki_free(env, paths);
    tki_listing_close(env, &staged);
}

/* A companion that cannot be copied is an error, but one that does not cost the weights. */
static void tki_hf_finish(tki_hf_export *job, const char *folder, const tk_gpt_desc *gpt) {
    tki_env side;
    tki_env_init(&side, job->env->allocator);
    if (job->desc.tokenizer) tki_hf_copy_tokenizer(&side, job->desc.tokenizer, job->stage, gpt);
    if (job->desc.base) tki_hf_copy_settings(&side, job->desc.base, job->stage, gpt);
    tki_hf_move_in(job, folder, job->desc.tokenizer || gpt->vocab <= 256);
    if (side.failed) tki_fail(job->env, "%s (the weights are saved in %s)", side.message, folder);
}

void tk_hf_save(tk_model *model, const char *folder, tk_hf_desc desc) {
    const tk_gpt_desc *gpt = tki_hf_model(model, "tk_hf_save", folder);
    if (!gpt) return;
    tk_context *tk = model->object.tk;
    tki_env *env = &tk->env;
    if (tk->device->backend == tk_shapes_only()) tki_fail(env, "tk_hf_save: shapes have no weights to save");
    if (desc.shard_bytes < 0) tki_fail(env, "tk_hf_save: a shard cannot have %lld bytes", (long long)desc.shard_bytes);
    if (!desc.shard_bytes) desc.shard_bytes = 5000000000;
    tki_text config = tki_hf_config_text(tk, *gpt, desc.type);
    tki_hf_export job = TK_ZERO;
    job.env = env, job.model = model, job.desc = desc, job.writes = tk->mesh.world.rank == 0;
    job.buffer = tki_hf_buffer(model), job.stage = tki_join_path(env, folder, ".trainkit-export");
    const bool stages = job.writes && job.stage;
    if (stages) tki_remove_folder(job.stage); /* a killed export leaves it */
    if (stages) tki_make_folders(env, job.stage);
    if (job.buffer && !env->failed) tki_hf_save_weights(&job);
    if (stages && tki_write_into(env, job.stage, "config.json", config.bytes, config.size))
        tki_hf_finish(&job, folder, gpt);
    if (stages && !job.moving) tki_remove_folder(job.stage);
    tki_agree(&tk->mesh, 0, "saving"); /* no rank goes on before the folder is whole */
    tki_free(env, job.buffer);
    tki_free(env, job.stage);
    tki_text_close(env, &job.index);
    tki_text_close(env, &config);
}
