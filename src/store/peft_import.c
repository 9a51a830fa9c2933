/* Reads a PEFT adapter. Its config gives the numbers, and its stored tensors tell which linears have adapters and what
 * else was trained. So target_modules, which may be a regular expression, never has to be matched. Each stored tensor
 * is marked as the walk finds a place for it, and one that is left over is an error. */
#include "store/peft_import.h"

#include "store/peft_names.h"

#include <stdio.h>

/* ---- What the folder holds ---- */

static bool tki_peft_unties_head(tki_env *env, const tki_peft_options *options, const tki_hf_weights *weights) {
    const bool has_either = tki_hf_stored_head(weights) || tki_hf_stored_embedding(weights);
    return has_either && (options->may_untie_head || tki_hf_head_differs(env, weights));
}

static const tki_hf_stored *tki_peft_take(const tki_hf_weights *weights, const char *name) {
    tki_hf_stored *stored = tki_hf_weights_find(weights, name);
    if (stored) stored->used = true;
    return stored;
}

/* The folder's own copy of one of the base's tensors, or NULL. A tied embedding may be there as the head, too, and a
 * head may have another family's name. */
static const tki_hf_stored *tki_peft_take_copy(const tk_model *model, const tki_hf_weights *weights,
                                               const tki_hf_tensor *tensor) {
    const tk_gpt_desc *gpt = tki_gpt_desc_of(model);
    const tki_hf_stored *copy = tki_peft_take(weights, tensor->name);
    const bool is_tied_embedding = gpt && gpt->tied && tensor->of_vocabulary;
    const bool is_missing_head = !copy && strcmp(tensor->param, "head.weight") == 0;
    tki_hf_stored *head = is_tied_embedding || is_missing_head ? tki_hf_stored_head(weights) : NULL;
    if (head) head->used = true;
    return copy ? copy : head;
}

/* The tensor whose name is this one's without the infix, or NULL. */
static const tki_hf_stored *tki_peft_without_infix(const tki_hf_weights *weights, const char *name, const char *infix) {
    const char *at = strstr(name, infix);
    if (!at) return NULL;
    char plain[TKI_MAX_NAME];
    snprintf(plain, sizeof plain, "%.*s.%s", (int)(at - name), name, at + strlen(infix));
    return tki_hf_weights_find(weights, plain);
}

/* Whether a tensor adds nothing to one that has a place. At times PEFT stores a tensor of its modules_to_save twice
 * more: once again, and as it was before training. And peft_export.c stores GPT-NeoX's head under both of its names. */
static bool tki_peft_is_redundant(tki_env *env, const tki_hf_weights *weights, int64_t index) {
    const char *name = weights->names.text[index];
    const tki_hf_stored *trained = tki_peft_without_infix(weights, name, ".original_module.");
    if (trained) return trained->used;
    const tki_hf_stored *twin = tki_peft_without_infix(weights, name, ".modules_to_save.");
    if (strcmp(name, "embed_out.weight") == 0) twin = tki_hf_weights_find(weights, "lm_head.weight");
    if (strcmp(name, "lm_head.weight") == 0) twin = tki_hf_weights_find(weights, "embed_out.weight");
    return twin && twin->used && !tki_hf_values_differ(env, twin, &weights->stored[index]);
}

static void tki_peft_refuse_unused(tki_env *env, const tki_hf_weights *weights) {
    const char *const advice = "; only linears of the blocks can have adapters, and no embedding, head or expert";
    for (int64_t i = 0; i < weights->names.count; i++) {
        if (weights->stored[i].used || tki_peft_is_redundant(env, weights, i)) continue;
        const char *name = weights->stored[i].tensor->name;
        tki_fail_as(env, TK_ERROR_UNSUPPORTED, "%s: the model has no place for the tensor %s%s", weights->path, name,
                    tki_matches("*.lora_*", name) ? advice : "");
    }
}

/* ---- The model's description ---- */

/* Some of a model's names, beside all that are of their kind. */
typedef struct tki_peft_selection {
    tki_names all, chosen;
} tki_peft_selection;

static void tki_peft_select(tki_env *env, tki_peft_selection *selection, const char *name, bool is_chosen) {
    tki_names_add(env, &selection->all, name);
    if (is_chosen) tki_names_add(env, &selection->chosen, name);
}

/* Closes the selection, and returns a pattern of just the chosen names, or NULL if there are none. It has "block.*.out"
 * for a name that is chosen in every block. */
static const char *tki_peft_pattern_of(tk_context *tk, tki_peft_selection *selection) {
    tki_env *env = &tk->env;
    tki_names choices = TK_ZERO;
    for (int64_t i = 0; i < selection->chosen.count; i++) {
        const char *name = selection->chosen.text[i];
        char in_any_block[TKI_MAX_NAME + 16];
        if (tki_starts_with(name, "block.")) {
            snprintf(in_any_block, sizeof in_any_block, "block.*%s", strchr(name + strlen("block."), '.'));
            if (tki_matches_only(in_any_block, &selection->all, &selection->chosen)) name = in_any_block;
        }
        tki_names_add(env, &choices, name);
    }
    tki_text pattern = TK_ZERO;
    for (int64_t i = 0; i < choices.count; i++) tki_text_add(env, &pattern, "%s%s", i ? "|" : "", choices.text[i]);
    const char *kept = tki_kept_text(tk, pattern.bytes);
    tki_text_close(env, &pattern);
    tki_names_close(env, &choices);
    tki_names_close(env, &selection->chosen);
    tki_names_close(env, &selection->all);
    return kept;
}

/* Walks a model that has every adapter, on shapes alone, and keeps in `gpt` those that the folder has. */
static void tki_peft_follow_tensors(tk_context *tk, const tki_hf_weights *weights, tk_gpt_desc *gpt) {
    tki_env *env = &tk->env;
    tk_context *shapes = tki_open_shapes_beside(tk);
    tk_model *model = tk_gpt(shapes, *gpt);
    tki_peft_selection layers = TK_ZERO;
    tki_peft_selection trained = TK_ZERO;
    for (tki_peft_tensor tensor = TK_ZERO; model && tki_peft_next(model, &tensor);) {
        const tki_hf_stored *copy = tki_peft_take_copy(model, weights, &tensor.of_base);
        tki_peft_select(env, &trained, tensor.of_base.param, copy != NULL);
        if (copy && tensor.of_base.of_vocabulary && copy->tensor->rank == 2) gpt->vocab = copy->tensor->shape[0];
        if (!tensor.has_adapter) continue;
        const tki_hf_stored *a = tki_peft_take(weights, tensor.a.name);
        const tki_hf_stored *b = tki_peft_take(weights, tensor.b.name);
        tki_peft_select(env, &layers, tensor.part.text, a || b);
    }
    if (!tk_ok(shapes)) tki_fail_as(env, tk_error_code(shapes), "%s", tk_error(shapes));
    tk_close(shapes);

    tki_peft_refuse_unused(env, weights);
    if (!layers.chosen.count) tki_fail_as(env, TK_ERROR_CONTENT, "%s: holds no adapter", weights->path);
    gpt->lora.layers = tki_peft_pattern_of(tk, &layers);
    gpt->lora.trained = tki_peft_pattern_of(tk, &trained);
}

tk_gpt_desc tk_peft_config(tk_context *tk, const char *folder, const char *base) {
    tk_gpt_desc gpt = tk_hf_config(tk, base);
    if (!tk_ok(tk)) return gpt;
    const tki_peft_options options = tki_peft_read_config(tk, folder);
    if (!tk_ok(tk)) return gpt;
    tki_env *env = &tk->env;
    gpt.lora = tk_peft_lora(tk, gpt.family, options.lora);
    tki_hf_read_generation_file(env, folder, &gpt.end_tokens);
    tki_hf_weights weights;
    if (tki_hf_adapter_open(env, &weights, folder)) {
        if (tki_peft_unties_head(env, &options, &weights)) gpt.tied = false;
        tki_peft_follow_tensors(tk, &weights, &gpt);
    }
    tki_hf_weights_close(env, &weights);
    return gpt;
}

/* ---- The weights ---- */

static void tki_peft_check_options(const tki_hf_import *adapter, const tki_peft_options *options) {
    const tk_lora *ours = &adapter->model->desc.lora;
    const tk_lora *theirs = &options->lora;
    const char *path = adapter->weights.path;
    if (ours->rank != theirs->rank || ours->alpha != theirs->alpha)
        tki_fail_as(adapter->env, TK_ERROR_MISMATCH,
                    "%s: has the rank %lld and the alpha %.17g, but the model has %lld and %.17g", path,
                    (long long)theirs->rank, theirs->alpha, (long long)ours->rank, ours->alpha);
    if (adapter->gpt && adapter->gpt->tied && tki_peft_unties_head(adapter->env, options, &adapter->weights))
        tki_fail_as(adapter->env, TK_ERROR_MISMATCH,
                    "%s: keeps the head and the embedding apart, but the model ties them", path);
}

static void tki_peft_check_tensors(const tki_hf_import *adapter) {
    for (tki_peft_tensor tensor = TK_ZERO; tki_peft_next(adapter->model, &tensor);) {
        if (tki_peft_take_copy(adapter->model, &adapter->weights, &tensor.of_base))
            tki_hf_find(adapter, &tensor.of_base);
        if (!tensor.has_adapter) continue;
        if (tensor.shares_a)
            tki_fail_as(adapter->env, TK_ERROR_MISMATCH,
                        "%s: has an A for %s alone, but the model has one for all of %s", adapter->weights.path,
                        tensor.module, tensor.part.text);
        tki_hf_find(adapter, &tensor.a);
        tki_hf_find(adapter, &tensor.b);
    }
    tki_peft_refuse_unused(adapter->env, &adapter->weights);
}

static void tki_peft_load_tensors(const tki_hf_import *adapter) {
    for (tki_peft_tensor tensor = TK_ZERO; tki_peft_next(adapter->model, &tensor);) {
        if (tki_peft_take_copy(adapter->model, &adapter->weights, &tensor.of_base))
            tki_hf_load_tensor(adapter, &tensor.of_base, NULL);
        if (!tensor.has_adapter) continue;
        tki_hf_load_tensor(adapter, &tensor.a, NULL);
        tki_hf_load_tensor(adapter, &tensor.b, NULL);
    }
}

/* An embedding or a head that the adapter holds is not read from the base, where it may have fewer rows. */
static void tki_peft_load_base(const tki_hf_import *adapter, const char *folder) {
    tk_model *model = adapter->model;
    bool *wanted = (bool *)tki_alloc(adapter->env, model->params->count, sizeof *wanted, "loading an adapter");
    if (!wanted) return;
    tki_hf_import base = TK_ZERO;
    base.embedding_may_be_head = true;
    tki_hf_import_open(&base, adapter->env, model, folder);
    tki_hf_tensor in_base = TK_ZERO; /* The base's names may lack their prefix, which the adapter's never do. */
    for (tki_hf_tensor tensor = TK_ZERO; tki_hf_next(model, false, &tensor);) {
        tki_hf_next(model, base.bare, &in_base);
        const bool is_replaced = tensor.of_vocabulary && tki_peft_take_copy(model, &adapter->weights, &tensor);
        wanted[tki_params_find(model->params, tensor.param) - model->params->list] = !is_replaced;
        if (is_replaced) tki_peft_take(&base.weights, in_base.name);
    }
    base.start.choice.wanted = wanted;
    if (base.buffer) tki_hf_check_all(&base);
    tki_hf_load_all(&base);
    tki_hf_import_close(&base);
    tki_free(adapter->env, wanted);
}

void tk_peft_load(tk_model *model, const char *folder, const char *base) {
    if (!tki_hf_check_model(model, "tk_peft_load", folder)) return;
    tk_context *tk = model->object.tk;
    const tki_peft_options options = tki_peft_read_config(tk, folder);
    tki_hf_import adapter = TK_ZERO;
    adapter.of_adapter = true;
    tki_hf_import_open(&adapter, &tk->env, model, folder);
    if (tk_ok(tk)) tki_peft_check_options(&adapter, &options);
    if (tk_ok(tk)) tki_peft_check_tensors(&adapter);
    if (base) tki_peft_load_base(&adapter, base);
    tki_peft_load_tensors(&adapter);
    tki_hf_import_close(&adapter);
}
