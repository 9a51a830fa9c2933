/* Writes a Hugging Face folder, of a model or of a PEFT adapter. All ranks join each tensor, a piece at a time, and
 * rank 0 converts and writes it, so no rank holds the whole model. Every file is made in a hidden folder, the stage,
 * and hf_claim.c moves them in once all are whole. */
#include "store/hf_export.h"

#include "device/shapes.h"
#include "format/members.h"
#include "model/lora.h"
#include "store/hf_tokenizer.h"
#include "store/hf_weights.h"

#include <stdio.h>
#include <string.h>

enum { TKI_HF_BYTE_VOCAB = 256 };

typedef struct tki_hf_export {
    tki_env *env;
    tk_model *model;
    tk_hf_desc desc;
    const tki_hf_adapter *adapter; /* NULL if the whole model is written */
    tk_hf_claim *claim;
    bool writes; /* the other ranks only help to join the tensors */
    float *buffer;
    tki_text index; /* its entries */
    int64_t bytes;
    tki_hf_record staged; /* the files that are in the stage */
} tki_hf_export;

/* ---- The weights ---- */

/* Moves past the tensors of the next shard, and returns how many there are. */
static int64_t tki_hf_skip_shard(const tki_hf_export *job, tki_hf_tensor *last) {
    int64_t count = 0, bytes = 0;
    for (tki_hf_tensor next = *last; tki_hf_next(job->model, false, &next); count++) {
        bytes += next.count * tki_type_size(job->desc.type);
        if (bytes > job->desc.shard_bytes && count) break;
        *last = next;
    }
    return count;
}

/* Refuses weights that are not finite, or that would not be once they are rounded to the export's type. */
static void tki_hf_check_values(const tki_hf_export *job, const char *param, const float *values, int64_t count) {
    /* The largest number of fp16, or of bf16, plus half of its last place. */
    const float rounds_to_infinity = job->desc.type == TK_F16 ? 65520 : 3.3961775e38F;
    for (int64_t i = 0; i < count && !job->env->failed; i++) {
        if (!tki_is_finite(values[i])) {
            tki_fail_as(job->env, TK_ERROR_NOT_FINITE,
                        "%s has a weight that is infinite or NaN, so nothing is exported", param);
        } else if (job->desc.type != TK_F32 && fabsf(values[i]) >= rounds_to_infinity) {
            tki_fail_as(job->env, TK_ERROR_UNSUPPORTED, "%s has a weight of %g, which %s cannot hold", param, values[i],
                        job->desc.type == TK_F16 ? "fp16" : "bf16");
        }
    }
}

static void tki_hf_save_tensor(const tki_hf_export *job, const tki_hf_tensor *tensor, tki_safetensors_writer *writer) {
    for (int64_t done = 0; done < tensor->count && !job->env->failed;) {
        const tk_range run = tki_hf_run(tensor, done);
        if (job->adapter) {
            tk_read_weights(job->model->params, tensor->param, run.first, run.count, job->buffer);
        } else {
            tki_read_merged(job->model, tensor->param, run.first, run.count, job->buffer);
        }
        done += run.count;
        if (!job->writes || job->env->failed) continue;
        for (int64_t i = 0; tensor->offset != 0 && i < run.count; i++) job->buffer[i] -= tensor->offset;
        /* The buffer has two halves, and each step writes to the one that it does not read. */
        float *values = job->buffer;
        float *stored = job->buffer + run.count;
        if (tensor->transposed) {
            values = tki_transposed_copy(job->buffer, tensor->shape.size[1], tensor->shape.size[0]);
            stored = job->buffer;
        }
        tki_hf_check_values(job, tensor->param, values, run.count);
        tki_narrow(stored, job->desc.type, values, run.count);
        tki_safetensors_append(job->env, writer, stored, run.count * tki_type_size(job->desc.type));
    }
}

/* Starts the file of these tensors, and lists them in the index. */
static void tki_hf_begin_file(tki_hf_export *job, tki_safetensors_writer *writer, const char *name,
                              const tki_hf_tensor *tensors, int64_t count) {
    char *path = tki_join_path(job->env, job->claim->stage, name);
    if (path) tki_safetensors_create(job->env, writer, path);
    tki_free(job->env, path);
    for (const tki_hf_tensor *tensor = tensors; tensor < tensors + count && !job->env->failed; tensor++) {
        tki_safetensors_declare(job->env, writer, tensor->name, job->desc.type, tensor->shape.rank, tensor->shape.size);
        tki_text_add(job->env, &job->index, "%s\n    \"%s\": \"%s\"", job->bytes ? "," : "", tensor->name, name);
        job->bytes += tensor->count * tki_type_size(job->desc.type);
    }
}

static void tki_hf_save_file(tki_hf_export *job, const char *name, const tki_hf_tensor *tensors, int64_t count) {
    tki_safetensors_writer writer = TK_ZERO;
    tki_checksum sum = TK_ZERO;
    if (job->writes) tki_hf_begin_file(job, &writer, name, tensors, count);
    writer.file.checksum = &sum;
    for (int64_t i = 0; i < count; i++) tki_hf_save_tensor(job, &tensors[i], &writer);
    if (job->writes && tki_safetensors_finish(job->env, &writer))
        tki_hf_record_note(job->env, &job->staged, job->claim->stage, name, tki_checksum_digest(&sum));
}

/* Saves the `count` tensors that follow `tensor`. */
static void tki_hf_save_shard(tki_hf_export *job, const char *name, tki_hf_tensor tensor, int64_t count) {
    tki_hf_tensor *tensors = (tki_hf_tensor *)tki_alloc(job->env, count, sizeof tensor, "a shard's tensors");
    if (!tensors) return;
    for (int64_t i = 0; i < count && tki_hf_next(job->model, false, &tensor); i++) tensors[i] = tensor;
    tki_hf_save_file(job, name, tensors, count);
    tki_free(job->env, tensors);
}

static void tki_hf_stage_file(tki_hf_export *job, const char *name, const char *bytes, int64_t size) {
    if (tki_write_into(job->env, job->claim->stage, name, bytes, size))
        tki_hf_record_note(job->env, &job->staged, job->claim->stage, name, tki_digest_of_bytes(bytes, size));
}

static void tki_hf_save_weights(tki_hf_export *job) {
    int shards = 0;
    for (tki_hf_tensor last = TK_ZERO; tki_hf_skip_shard(job, &last);) shards++;
    tki_hf_tensor last = TK_ZERO;
    for (int shard = 1; shard <= shards; shard++) {
        char name[64];
        snprintf(name, sizeof name, "model-%05d-of-%05d.safetensors", shard, shards);
        const tki_hf_tensor before = last;
        const int64_t count = tki_hf_skip_shard(job, &last);
        tki_hf_save_shard(job, shards > 1 ? name : TKI_HF_SINGLE, before, count);
    }
    if (shards == 1 || !job->writes || job->env->failed) return;
    tki_text text = TK_ZERO;
    tki_text_add(job->env, &text, "{\n  \"metadata\": {\"total_size\": %lld},\n  \"weight_map\": {%s\n  }\n}\n",
                 (long long)job->bytes, job->index.bytes);
    tki_hf_stage_file(job, TKI_HF_INDEX, text.bytes, text.size);
    tki_text_close(job->env, &text);
}

/* ---- The other files ---- */

/* Puts the token at the head of the list. If the list is full, its last token gives way. */
static void tki_hf_put_first(tk_end_tokens *tokens, int64_t id) {
    int64_t place = 0;
    while (place < tokens->count && tokens->ids[place] != id) place++;
    if (place == tokens->count && tokens->count < TK_MAX_END_TOKENS) tokens->count++;
    for (int64_t i = tki_min(place, TK_MAX_END_TOKENS - 1); i > 0; i--) tokens->ids[i] = tokens->ids[i - 1];
    tokens->ids[0] = id;
}

/* A byte tokenizer names no end token, so the config has to. The loader ends a document of bytes with 0. */
static void tki_hf_ensure_end_byte(tk_end_tokens *tokens) {
    for (int64_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] >= 0 && tokens->ids[i] < TKI_HF_BYTE_VOCAB) return;
    tki_hf_put_first(tokens, 0);
}

static void tki_hf_gather_companions(tki_env *env, tk_companions *files, const tk_hf_desc *desc) {
    if (desc->companions) {
        for (int64_t i = 0; i < desc->companions->count; i++) {
            const tki_companion *file = &desc->companions->files[i];
            tki_companions_put(env, files, file->name, file->bytes, file->size);
        }
        return;
    }
    if (desc->base) tki_companions_read_base(env, files, desc->base);
    if (desc->tokenizer) tki_companions_read_tokenizer(env, files, desc->tokenizer, desc->base);
}

/* What the export says of the model. Of one that tk_gpt did not make, only the vocabulary is known. */
static tk_gpt_desc tki_hf_exported_desc(const tk_model *model) {
    tk_gpt_desc gpt = tk_gpt_preset(TK_GPT2, 1, 1, 1, model->desc.vocab);
    if (tki_gpt_desc_of(model)) gpt = *tki_gpt_desc_of(model);
    if (model->hf_names) gpt.block = NULL; /* The caller has vouched for it. */
    return gpt;
}

static const char *tki_hf_own_config(const tk_model *model) { return model->hf_names ? model->hf_names->config : NULL; }

static const char *tki_hf_config_name(const tki_hf_export *job) {
    return job->adapter ? TKI_PEFT_CONFIG : "config.json";
}

/* `base` is the config that the model came from, and may be absent. */
static void tki_hf_put_config(tki_env *env, tk_companions *files, const tki_hf_export *job, const tk_gpt_desc *gpt,
                              tki_json base) {
    const char *own = job->adapter ? job->adapter->config : tki_hf_own_config(job->model);
    if (own) {
        tki_companions_put(env, files, tki_hf_config_name(job), own, (int64_t)strlen(own));
        return;
    }
    tki_text text = tki_hf_config_text(env, *gpt, job->desc.type, base);
    tki_companions_put(env, files, "config.json", text.bytes, text.size);
    tki_text_close(env, &text);
}

/* Turns the companions that the model came with into those of the export, config.json among them. */
static void tki_hf_adapt_companions(tki_env *env, tk_companions *files, const tki_hf_export *job) {
    tk_gpt_desc gpt = tki_hf_exported_desc(job->model);
    const int64_t trained = job->desc.end_token ? tki_hf_added_token_id(env, files, job->desc.end_token) : -1;
    if (trained >= 0) {
        tki_hf_put_first(&gpt.end_tokens, trained);
        tki_hf_name_end_token(env, files, trained);
    }
    const bool has_tokenizer = tki_companions_have_tokenizer(files) || tki_companions_find(files, "tokenizer.model");
    if (gpt.vocab == TKI_HF_BYTE_VOCAB && !has_tokenizer) {
        tki_hf_add_byte_tokenizer(env, files);
        tki_hf_ensure_end_byte(&gpt.end_tokens);
    }
    tki_hf_settle_tokenizer(env, files, &gpt);

    /* An adapter has no config.json, so only this file can list its end tokens. */
    const bool needs_end_tokens = job->adapter && gpt.end_tokens.count;
    if (tki_gpt_desc_of(job->model) && (needs_end_tokens || tki_companions_find(files, "generation_config.json"))) {
        tki_text text = TK_ZERO;
        tki_hf_write_end_tokens(env, &text, &gpt.end_tokens);
        tki_members_finish(env, &text, tki_companions_json(env, files, "generation_config.json"), "");
        tki_companions_put(env, files, "generation_config.json", text.bytes, text.size);
        tki_text_close(env, &text);
    }
    tki_hf_put_config(env, files, job, &gpt, tki_companions_json(env, files, "config.json"));
}

/* The config comes last, so that it is also the last to be moved in. An adapter leaves its base's config.json behind.
 */
static void tki_hf_stage_companions(tki_hf_export *job, const tk_companions *files) {
    const tki_companion *config = tki_companions_find(files, tki_hf_config_name(job));
    for (int64_t i = 0; i < files->count; i++) {
        const tki_companion *file = &files->files[i];
        if (file == config || strcmp(file->name, "config.json") == 0) continue;
        tki_hf_stage_file(job, file->name, file->bytes, file->size);
    }
    if (config) tki_hf_stage_file(job, config->name, config->bytes, config->size);
}

/* Rank 0 adds the other files to the staged weights, and moves them all in. A companion that cannot be read is an
 * error, but the weights are saved all the same. */
static void tki_hf_finish(tki_hf_export *job) {
    tki_env *env = job->env;
    tki_env reading;
    tki_env_init(&reading, env->allocator);
    tk_companions files = TK_ZERO;
    tki_hf_gather_companions(&reading, &files, &job->desc);
    tki_hf_adapt_companions(&reading, &files, job);
    if (reading.failed) {
        tki_companions_close(env, &files);
        const tki_json no_base = TK_ZERO;
        const tk_gpt_desc gpt = tki_hf_exported_desc(job->model);
        tki_hf_put_config(env, &files, job, &gpt, no_base);
    }
    tki_hf_stage_companions(job, &files);
    /* An export that lacks its companions is not the one that the label stands for. */
    job->staged.label = tki_copy_string(env, job->desc.label && !reading.failed ? job->desc.label : "");

    bool keep_tokenizer = !job->desc.claim && job->model->desc.vocab > TKI_HF_BYTE_VOCAB;
    for (int64_t i = 0; i < files.count; i++)
        if (tki_is_tokenizer_file(files.files[i].name)) keep_tokenizer = false;
    tki_companions_close(env, &files);
    if (env->failed) {
        tki_remove_folder(job->claim->stage);
        return;
    }
    tki_hf_move_in(job->claim, &job->staged, keep_tokenizer);
    if (reading.failed)
        tki_fail_as(env, reading.code, "%s (the weights are saved in %s)", reading.message, job->claim->path);
}

/* ---- The whole ---- */

/* Adds each of the model's tensors, as its name and its shape. */
static void tki_hf_list_tensors(tki_env *env, tk_model *model, tki_names *list) {
    for (tki_hf_tensor tensor = TK_ZERO; tki_hf_next(model, false, &tensor);) {
        char entry[sizeof tensor.name + 128];
        snprintf(entry, sizeof entry, "%s %.120s", tensor.name, tki_describe(tensor.shape).text);
        tki_names_add(env, list, entry);
    }
}

static void tki_hf_check_all_are_in(tki_env *env, const tki_names *some, const tki_names *all, const char *problem) {
    for (int64_t i = 0; i < some->count && !env->failed; i++)
        if (tki_names_find(all, some->text[i]) < 0)
            tki_fail_as(env, TK_ERROR_MISMATCH, "tk_hf_save: the model %s: %s", problem, some->text[i]);
}

/* A caller who has vouched for a block or a head may still have changed its parameters. Those of the standard model are
 * found on shapes alone. */
static bool tki_hf_check_family_tensors(tk_model *model) {
    tki_env *env = &model->object.tk->env;
    tk_context *shapes = tki_open_shapes_beside(model->object.tk);
    tk_gpt_desc gpt = tki_hf_exported_desc(model);
    const tk_lora no_adapters = TK_ZERO;
    gpt.head = NULL;
    gpt.lora = no_adapters;
    tk_model *standard = tk_gpt(shapes, gpt);
    tki_names ours = TK_ZERO, theirs = TK_ZERO;
    if (standard) tki_hf_list_tensors(env, standard, &theirs);
    if (!tk_ok(shapes)) tki_fail_as(env, tk_error_code(shapes), "%s", tk_error(shapes));
    tk_close(shapes);
    tki_hf_list_tensors(env, model, &ours);
    tki_hf_check_all_are_in(env, &theirs, &ours, "lacks a tensor of its family");
    tki_hf_check_all_are_in(env, &ours, &theirs, "has a tensor that its family lacks, so it needs a config of its own");
    tki_names_close(env, &ours);
    tki_names_close(env, &theirs);
    return !env->failed;
}

bool tki_hf_check_destination(tk_model *model, const char *call, const char *folder, const tk_hf_desc *desc) {
    if (!tki_hf_check_model(model, call, folder)) return false;
    tk_context *tk = model->object.tk;
    tki_env *env = &tk->env;
    if (tk->device->backend == tk_shapes_only()) tki_fail(env, "%s: shapes have no weights to save", call);
    if (desc->shard_bytes < 0) tki_fail(env, "%s: a shard cannot have %lld bytes", call, (long long)desc->shard_bytes);
    if (!tki_is_real_type(desc->type)) tki_fail(env, "%s: weights cannot be stored as type %d", call, desc->type);
    if (desc->claim && desc->claim->object.tk != tk) tki_fail(env, "%s: the claim is another context's", call);
    if (desc->claim && strcmp(desc->claim->path, folder) != 0)
        tki_fail(env, "%s: the claim is on %s, and not on %s", call, desc->claim->path, folder);
    return tk_ok(tk);
}

/* Whether transformers would compute what the model does. */
static bool tki_hf_check_function(tk_model *model) {
    tk_context *tk = model->object.tk;
    tki_env *env = &tk->env;
    if (tki_hf_own_config(model)) return true;
    if (!tki_gpt_desc_of(model))
        return tki_fail(env, "tk_hf_save: the model needs the text of its config in tk_hf_names");
    if (!tk_hf_check(tk, tki_hf_exported_desc(model))) return false;
    return !model->hf_names || tki_hf_check_family_tensors(model);
}

static void tki_hf_write_folder(tki_hf_export *job) {
    if (job->writes && !tki_hf_open_stage(job->claim)) return;
    tki_free(job->env, job->claim->label);
    job->claim->label = NULL;
    const tki_hf_tensor start = TK_ZERO;
    job->buffer = tki_hf_buffer(job->model, &start);
    if (job->buffer && job->adapter) {
        tki_hf_save_file(job, TKI_PEFT_WEIGHTS, job->adapter->tensors, job->adapter->count);
    } else if (job->buffer) {
        tki_hf_save_weights(job);
    }
    if (!job->writes) return;
    if (job->env->failed) {
        tki_remove_folder(job->claim->stage);
    } else {
        tki_hf_finish(job);
    }
}

void tki_hf_export_folder(tk_model *model, const char *folder, tk_hf_desc desc, const tki_hf_adapter *adapter) {
    tk_context *tk = model->object.tk;
    tki_env *env = &tk->env;
    if (!desc.shard_bytes) desc.shard_bytes = 5000000000;
    tki_hf_export job = TK_ZERO;
    job.env = env;
    job.model = model;
    job.desc = desc;
    job.adapter = adapter;
    job.writes = tk->mesh.world.rank == 0;
    job.claim = desc.claim ? desc.claim : tki_hf_claim_briefly(tk, folder);
    if (!job.claim) return;
    tki_hf_write_folder(&job);
    if (!desc.claim) tk_hf_claim_free(job.claim);
    tki_agree(&tk->mesh, 0, "saving"); /* no rank goes on before the folder is whole */
    if (desc.claim && tk_ok(tk)) desc.claim->label = tki_copy_string(env, desc.label ? desc.label : "");
    tki_free(env, job.buffer);
    tki_text_close(env, &job.index);
    tki_hf_record_close(env, &job.staged);
}

void tk_hf_save(tk_model *model, const char *folder, tk_hf_desc desc) {
    if (tki_hf_check_destination(model, "tk_hf_save", folder, &desc) && tki_hf_check_function(model))
        tki_hf_export_folder(model, folder, desc, NULL);
}
