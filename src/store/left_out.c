/* Takes from a base model what a checkpoint leaves out; see left_out.h. */
#include "store/left_out.h"

/* Returns the name of one parameter that is left out, or NULL if none is. */
static const char *tki_list_left_out(tki_left_out *left_out, const tki_manifest *manifest, const tk_params *params,
                                     const char *pattern) {
    tki_env *env = &params->object.tk->env;
    left_out->params = (bool *)tki_alloc(env, params->count, sizeof(bool), "reading a checkpoint");
    left_out->checksums = (uint64_t *)tki_alloc(env, params->count, sizeof(uint64_t), "reading a checkpoint");
    if (!left_out->params || !left_out->checksums) return NULL;
    const char *example = NULL;
    tki_json listed = manifest->base_checksums;
    listed.env = env; /* The one that it was parsed with is gone. */
    for (tki_json member = tki_json_first(listed); member.kind; tki_json_next(&member)) {
        char *name = tki_json_string(tki_json_key(member));
        const tki_param *param = tki_params_find(params, name);
        tki_free(env, name);
        if (!param || (pattern && !tki_matches(pattern, param->info.name))) continue;
        if (param->adapter) tki_json_fail(member, "an adapter cannot be left to the base model");
        left_out->params[param - params->list] = true;
        left_out->checksums[param - params->list] = tki_read_digits(member, 16);
        example = param->info.name;
    }
    return example;
}

static void tki_add_stored_values(const tki_hf_import *import, const tki_hf_stored *stored, tki_checksum *sum) {
    for (int64_t done = 0; done < stored->tensor->count; done += TKI_HF_PIECE) {
        const int64_t count = tki_min(TKI_HF_PIECE, stored->tensor->count - done);
        if (!tki_hf_read(import, stored, done, count)) return;
        tki_checksum_add(sum, import->buffer, count * (int64_t)sizeof(float));
    }
}

static void tki_compare_checksums(tki_left_out *left_out) {
    const tki_hf_import *import = &left_out->import;
    const tk_params *params = import->model->params;
    tki_checksum sum = TK_ZERO;
    for (tki_hf_tensor tensor = import->start; tki_hf_next(import->model, import->bare, &tensor);) {
        const tki_hf_stored *stored = tki_hf_find(import, &tensor);
        if (!stored) return;
        tki_add_stored_values(import, stored, &sum);
        const tki_param *param = tki_params_find(params, tensor.param);
        if (!tki_hf_ends_param(&tensor)) continue;
        if (tki_number_of_checksum(&sum) != left_out->checksums[param - params->list])
            tki_fail_as(import->env, TK_ERROR_MISMATCH, "it has other values for %s", tensor.param);
        memset(&sum, 0, sizeof sum);
    }
}

void tki_left_out_open(tki_left_out *left_out, const tki_manifest *manifest, tk_run run, const char *pattern) {
    if (!manifest->info.base) return;
    tki_env *env = &run.params->object.tk->env;
    const char *folder = run.base ? run.base : manifest->info.base;
    const char *example = tki_list_left_out(left_out, manifest, run.params, pattern);
    if (!example) return;
    if (!run.model) {
        tki_fail_as(env, TK_ERROR_BASE, "%s: leaves %s to the base model in %s; tk_hf_load_some loads it from there",
                    manifest->path, example, folder);
        return;
    }
    if (!tki_hf_check_model(run.model, "tk_resume", folder)) return;

    tki_env *reading = &left_out->reading;
    tki_env_init(reading, env->allocator);
    left_out->import.start.choice.wanted = left_out->params;
    left_out->import.embedding_may_be_head = true;
    if (tki_path_kind_of(folder) != TKI_PATH_FOLDER) tki_fail_as(reading, TK_ERROR_FILE, "there is no such folder");
    tki_hf_import_open(&left_out->import, reading, run.model, folder);
    tki_compare_checksums(left_out);
    if (reading->failed && reading->code == TK_ERROR_MEMORY) tki_adopt_error(env, reading);
    if (reading->failed)
        tki_fail_as(env, TK_ERROR_BASE, "%s: leaves the frozen weights to its base model, which is not in %s: %s",
                    manifest->path, folder, reading->message);
}

void tki_left_out_load(tki_left_out *left_out) {
    if (!left_out->import.model) return;
    tki_hf_load_all(&left_out->import);
    tki_adopt_error(&left_out->import.model->object.tk->env, &left_out->reading);
}

void tki_left_out_close(tki_env *env, tki_left_out *left_out) {
    if (left_out->import.model) tki_hf_import_close(&left_out->import);
    tki_free(env, left_out->checksums);
    tki_free(env, left_out->params);
}
