/* Decides what a PEFT adapter's folder holds, and hf_export.c writes it.
 *
 * PEFT has three ways to keep trained parameters beside the adapters: whole modules, the biases of the modules that
 * have adapters, and all biases. The export takes the fewest that cover what was trained. Frozen tensors that those
 * take in are stored too, with the base's own values, so the function is always the same. */
#include "store/peft_export.h"

#include "store/origin.h"
#include "store/peft_names.h"

#include <stdio.h>

typedef struct tki_peft_export {
    tki_env *env;
    tk_model *model;
    bool in_language_model; /* The base sees images too, and has the model as its language_model. */
    tki_peft_description description;
    tki_names modules; /* all of the model's */
    tki_hf_tensor *tensors;
    int64_t count, capacity;
} tki_peft_export;

typedef struct tki_peft_name {
    char text[2 * TKI_MAX_NAME];
} tki_peft_name;

/* The name that a module or a tensor has in the base's class. */
static tki_peft_name tki_peft_name_in_base(const tki_peft_export *job, const char *name) {
    const bool is_nested = job->in_language_model && tki_starts_with(name, "model.");
    tki_peft_name full;
    snprintf(full.text, sizeof full.text, "%s%.*s", is_nested ? "model.language_" : "", TKI_MAX_NAME + 128, name);
    return full;
}

/* ---- Which modules have adapters, and which are trained ---- */

/* The further modules that get a copy of a tensor. */
typedef struct tki_peft_heads {
    const char *names[2];
    int count;
} tki_peft_heads;

/* A trained embedding that is tied is stored as the head too. So is a trained head that has a name of its own, as
 * GPT-NeoX's has: transformers 5 calls them all lm_head, and PEFT passes over the name that its model lacks. */
static tki_peft_heads tki_peft_heads_of(const tki_peft_export *job, const tki_peft_tensor *tensor) {
    tki_peft_heads heads = TK_ZERO;
    const char *param = tensor->of_base.param;
    if (!tensor->of_base.of_vocabulary || tensor->is_frozen) return heads;
    const tk_gpt_desc *gpt = tki_gpt_desc_of(job->model);
    if (!gpt && tki_params_find(job->model->params, param)->tied)
        tki_fail_as(job->env, TK_ERROR_UNSUPPORTED, "an adapter cannot hold %s, which is tied in a model of your own",
                    param);
    if (!gpt || (!gpt->tied && strcmp(param, "head.weight") != 0)) return heads;
    const tki_hf_layout layout = tki_family_of(gpt->family).hf.tensors;
    const char *of_family = tki_layer_names_of(&layout, "head.")->theirs[0];
    if (gpt->tied) heads.names[heads.count++] = of_family;
    if (strcmp(of_family, "lm_head") != 0) heads.names[heads.count++] = "lm_head";
    return heads;
}

/* A module's weight comes before its bias. */
static void tki_peft_note_trained(tki_peft_export *job, const tki_peft_tensor *tensor, const char *module) {
    tki_peft_description *description = &job->description;
    /* Their modules have other names in each version of transformers, and PEFT passes over names that it lacks. */
    if (tki_matches("*.experts.*", tensor->of_base.param))
        tki_fail_as(job->env, TK_ERROR_UNSUPPORTED, "an adapter cannot hold experts or their router, but %s is trained",
                    tensor->of_base.param);
    if (tensor->is_bias && tki_names_find(&description->saved, module) < 0) {
        const tki_peft_biases needed = tensor->is_adapted ? TKI_BIASES_OF_TARGETS : TKI_ALL_BIASES;
        if (needed > description->biases) description->biases = needed;
    } else if (!tensor->is_adapted) {
        tki_names_add(job->env, &description->saved, module);
    }
    const tki_peft_heads heads = tki_peft_heads_of(job, tensor);
    for (int i = 0; i < heads.count; i++) tki_names_add(job->env, &description->saved, heads.names[i]);
    if (heads.count) description->ties_head = tki_gpt_desc_of(job->model)->tied;
}

static void tki_peft_describe(tki_peft_export *job) {
    for (tki_peft_tensor tensor = TK_ZERO; tki_peft_next(job->model, &tensor);) {
        const tki_peft_name module = tki_peft_name_in_base(job, tensor.module);
        tki_names_add(job->env, &job->modules, module.text);
        if (!tensor.is_frozen) tki_peft_note_trained(job, &tensor, module.text);
        if (!tensor.has_adapter) continue;
        tki_names_add(job->env, &job->description.targets, module.text);
        if (tensor.of_base.transposed) job->description.transposed = true;
    }
}

/* ---- The tensors ---- */

/* Lists a tensor under the name of a module, and what follows that. */
static void tki_peft_add_tensor(tki_peft_export *job, tki_hf_tensor tensor, const char *module, const char *infix,
                                const char *ending) {
    job->tensors = (tki_hf_tensor *)tki_grow(job->env, job->tensors, &job->capacity, job->count + 1, sizeof tensor,
                                             "an adapter's tensors");
    if (job->env->failed) return;
    snprintf(tensor.name, sizeof tensor.name, TKI_PEFT_PREFIX "%.*s%.16s%.32s", TKI_MAX_NAME + 160, module, infix,
             ending);
    job->tensors[job->count++] = tensor;
}

static bool tki_peft_stores(const tki_peft_description *description, const tki_peft_tensor *tensor,
                            const char *module) {
    if (!tensor->is_frozen || tki_names_find(&description->saved, module) >= 0) return true;
    const tki_peft_biases needed = tensor->is_adapted ? TKI_BIASES_OF_TARGETS : TKI_ALL_BIASES;
    return tensor->is_bias && description->biases >= needed;
}

static void tki_peft_list_tensors(tki_peft_export *job) {
    for (tki_peft_tensor tensor = TK_ZERO; tki_peft_next(job->model, &tensor);) {
        const tki_peft_name module = tki_peft_name_in_base(job, tensor.module);
        const char *ending = tensor.of_base.name + strlen(tensor.module);
        if (tki_peft_stores(&job->description, &tensor, module.text))
            tki_peft_add_tensor(job, tensor.of_base, module.text, tensor.is_adapted ? TKI_PEFT_BASE_LAYER : "", ending);
        const tki_peft_heads heads = tki_peft_heads_of(job, &tensor);
        for (int i = 0; i < heads.count; i++) tki_peft_add_tensor(job, tensor.of_base, heads.names[i], "", ending);
        if (!tensor.has_adapter) continue;
        tki_peft_add_tensor(job, tensor.a, module.text, ".lora_A", ".weight");
        tki_peft_add_tensor(job, tensor.b, module.text, ".lora_B", ".weight");
    }
}

/* ---- The whole ---- */

static tki_peft_export tki_peft_export_of(tk_model *model) {
    tki_peft_export job = TK_ZERO;
    job.env = &model->object.tk->env;
    job.model = model;
    job.description.lora = model->desc.lora;
    return job;
}

static void tki_peft_export_close(tki_peft_export *job) {
    tki_names_close(job->env, &job->description.targets);
    tki_names_close(job->env, &job->description.saved);
    tki_names_close(job->env, &job->modules);
    tki_free(job->env, job->tensors);
}

/* An adapter's folder has no config of the model, so it cannot change an option such as RoPE's scaling. */
static void tki_peft_check_options_of_base(tk_model *model, const char *base) {
    tk_context *tk = model->object.tk;
    if (!tki_gpt_desc_of(model) || (model->hf_names && model->hf_names->config)) return;
    tk_gpt_desc ours = *tki_gpt_desc_of(model);
    if (model->hf_names) ours.block = NULL; /* The caller has vouched for it. */
    const tk_gpt_desc theirs = tk_hf_config(tk, base);
    const char *difference = tk_ok(tk) ? tki_hf_difference_from_base(ours, theirs) : NULL;
    if (difference)
        tki_fail_as(&tk->env, TK_ERROR_UNSUPPORTED,
                    "the model cannot be saved as an adapter, since its base in %s would not give it %s", base,
                    difference);
}

bool tk_peft_check(tk_model *model, const char *base) {
    if (!tki_hf_check_model(model, "tk_peft_check", base ? base : ".")) return false;
    tki_peft_export job = tki_peft_export_of(model);
    if (!model->desc.lora.rank) tki_fail_as(job.env, TK_ERROR_UNSUPPORTED, "the model has no adapters to save");
    tki_peft_describe(&job);
    tki_peft_export_close(&job);
    if (base) tki_peft_check_options_of_base(model, base);
    if (base && !job.env->failed) tki_check_frozen_weights(model, base);
    return !job.env->failed;
}

static bool tki_peft_base_sees_images(tki_env *env, const tk_hf_desc *desc) {
    tk_companions read = TK_ZERO;
    if (!desc->companions && desc->base) tki_companions_read_base(env, &read, desc->base);
    const tki_json config = tki_companions_json(env, desc->companions ? desc->companions : &read, "config.json");
    const bool sees_images = tki_json_given(tki_json_get(config, "text_config"));
    tki_companions_close(env, &read);
    return sees_images;
}

static void tki_peft_refuse_models_folder(tki_env *env, const char *folder) {
    char *config = tki_join_path(env, folder, "config.json");
    if (config && tki_path_kind_of(config) != TKI_PATH_MISSING)
        tki_fail_as(env, TK_ERROR_EXISTS, "%s: has a config.json, and an adapter never replaces a model", folder);
    tki_free(env, config);
}

void tk_peft_save(tk_model *model, const char *folder, tk_peft_base base, tk_hf_desc desc) {
    if (!tki_hf_check_destination(model, "tk_peft_save", folder, &desc) || !tk_peft_check(model, desc.base)) return;
    tki_peft_export job = tki_peft_export_of(model);
    tki_peft_refuse_models_folder(job.env, folder);
    job.description.base = base;
    job.in_language_model = tki_peft_base_sees_images(job.env, &desc);
    tki_peft_describe(&job);
    tki_peft_list_tensors(&job);
    /* A short name would stand for modules of the vision tower too. */
    tki_text config = tki_peft_config_text(job.env, &job.description, job.in_language_model ? NULL : &job.modules);
    const tki_hf_adapter adapter = {job.tensors, job.count, config.bytes};
    if (!job.env->failed) tki_hf_export_folder(model, folder, desc, &adapter);
    tki_text_close(job.env, &config);
    tki_peft_export_close(&job);
}
