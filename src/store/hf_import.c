/* Loads a Hugging Face folder's weights into a model. It walks the model's tensors twice: first to check that the
 * folder has each of them, in the right shape, and no others unless only some are wanted; then to copy them. So a
 * folder that does not fit changes no weight. Every rank reads every tensor, a piece at a time, and keeps what is its
 * own. */
#include "store/hf_import.h"

#include <stdlib.h>
#include <string.h>

/* Whether the name starts with what any family calls its list of blocks, as "layers.0.mlp" does. */
static bool tki_hf_starts_with_blocks(const char *name) {
    tki_family family;
    for (int i = 0; tki_family_row(i, &family); i++) {
        const char *blocks = family.hf.tensors.blocks;
        if (tki_starts_with(name, blocks) && name[strlen(blocks)] == '.') return true;
    }
    return false;
}

static bool tki_hf_names_are_bare(const tki_hf_weights *weights) {
    for (int64_t i = 0; i < weights->names.count; i++)
        if (tki_hf_starts_with_blocks(weights->names.text[i])) return true;
    return false;
}

/* The number of the block that a stored tensor is in, or -1. */
static int64_t tki_hf_block_of(const char *name, bool bare) {
    const char *end_of_prefix = strchr(name, '.');
    if (!bare && end_of_prefix) name = end_of_prefix + 1;
    if (!tki_hf_starts_with_blocks(name)) return -1;
    const char *number = strchr(name, '.') + 1;
    return tki_min(strtoll(number, NULL, 10), INT32_MAX);
}

/* A wrong number of layers is a likely mistake, and deserves a clearer error than a missing tensor. */
static void tki_hf_check_layers(const tki_hf_import *import) {
    int64_t stored = 0;
    for (int64_t i = 0; i < import->weights.names.count; i++)
        stored = tki_max(stored, tki_hf_block_of(import->weights.names.text[i], import->bare) + 1);
    if (stored != import->gpt->layers)
        tki_fail_as(import->env, TK_ERROR_MISMATCH, "%s holds %lld layers, but the model has %lld",
                    import->weights.path, (long long)stored, (long long)import->gpt->layers);
}

bool tki_hf_read(const tki_hf_import *import, const tki_hf_stored *stored, int64_t first, int64_t count) {
    if (!stored || !import->buffer) return false;
    return tki_safetensors_read(import->env, stored->file, stored->tensor, first, count, import->buffer);
}

/* Whether the tensor has a row for each token, and the model has new ones. */
static bool tki_hf_has_new_rows(const tki_hf_import *import, const tki_hf_tensor *tensor) {
    return import->new_tokens.count > 0 && tensor->of_vocabulary;
}

/* The shape that the folder's tensor has to have. It may lack the new tokens' rows, if those are the model's last. */
static tk_shape tki_hf_needed_shape(const tki_hf_import *import, const tki_hf_tensor *wanted, tk_shape stored) {
    const tk_range tokens = import->new_tokens;
    tk_shape shape = wanted->shape;
    const bool grows = tki_hf_has_new_rows(import, wanted) && tokens.first + tokens.count == shape.size[0];
    if (grows && stored.size[0] >= tokens.first && stored.size[0] < shape.size[0]) shape.size[0] = stored.size[0];
    return shape;
}

const tki_hf_stored *tki_hf_find(const tki_hf_import *import, const tki_hf_tensor *wanted) {
    tki_hf_stored *stored = tki_hf_weights_find(&import->weights, wanted->name);
    /* A tied model may store its embedding under the head's name alone. */
    if (!stored && import->gpt && import->gpt->tied && strcmp(wanted->param, "tokens.weight") == 0)
        stored = tki_hf_stored_head(&import->weights);
    const bool is_head = strcmp(wanted->param, "head.weight") == 0;
    if (!stored && is_head && import->of_adapter) stored = tki_hf_stored_head(&import->weights);
    if (!stored && is_head && import->embedding_may_be_head) stored = tki_hf_stored_embedding(&import->weights);
    if (!stored) {
        tki_fail_as(import->env, TK_ERROR_MISMATCH, "%s has no tensor %s", import->weights.path, wanted->name);
        return NULL;
    }
    tk_shape shape = TK_ZERO;
    shape.rank = (int)tki_min(stored->tensor->rank, TK_MAX_RANK);
    memcpy(shape.size, stored->tensor->shape, sizeof shape.size);
    if (!tki_same_shape(shape, tki_hf_needed_shape(import, wanted, shape)))
        tki_fail_as(import->env, TK_ERROR_MISMATCH, "%s: %s is %s, but the model needs %s", stored->file->file.path,
                    stored->tensor->name, tki_describe(shape).text, tki_describe(wanted->shape).text);
    stored->used = true;
    const bool has_readable_type = tki_hf_read(import, stored, 0, 1);
    return has_readable_type ? stored : NULL;
}

/* A file may store a tied head a second time. */
static void tki_hf_check_tied_head(const tki_hf_import *import) {
    tki_hf_stored *head = tki_hf_stored_head(&import->weights);
    if (!head) return;
    head->used = true;
    if (tki_hf_head_differs(import->env, &import->weights))
        tki_fail_as(import->env, TK_ERROR_MISMATCH, "%s: %s differs from the embedding, but the model ties the two",
                    import->weights.path, head->tensor->name);
}

static void tki_hf_check_chosen(const tki_hf_import *import) {
    for (tki_hf_tensor tensor = import->start; tki_hf_next(import->model, import->bare, &tensor);)
        tki_hf_find(import, &tensor);
}

void tki_hf_check_all(const tki_hf_import *import) {
    /* Older versions of transformers stored these constants beside the weights. */
    const char *const constants =
        "*.attn.bias|*.attn.masked_bias|*.attention.bias|*.attention.masked_bias|*rotary_emb.inv_freq";
    const tki_hf_weights *weights = &import->weights;
    const char *const vision = "*vision_tower.*|*multi_modal_projector.*";
    if (!import->model->hf_names) tki_hf_check_layers(import);
    tki_hf_check_chosen(import);
    if (import->gpt && import->gpt->tied) tki_hf_check_tied_head(import);
    for (int64_t i = 0; i < weights->names.count; i++)
        if (!weights->stored[i].used && !tki_matches(constants, weights->names.text[i]) &&
            !tki_matches(vision, weights->names.text[i]))
            tki_fail_as(import->env, TK_ERROR_MISMATCH, "%s: the model has no place for the tensor %s", weights->path,
                        weights->names.text[i]);
}

/* Sets each new token's row to the mean of the stored rows before the first of them. */
static void tki_hf_start_new_rows(const tki_hf_import *import, const tki_hf_tensor *tensor,
                                  const tki_hf_stored *stored) {
    const tk_range tokens = import->new_tokens;
    const int64_t width = tensor->shape.size[1];
    double *sums = (double *)tki_alloc(import->env, width, sizeof *sums, "the mean of the tokens' rows");
    for (int64_t done = 0; sums && done < tokens.first * width; done += TKI_HF_PIECE) {
        const int64_t count = tki_min(TKI_HF_PIECE, tokens.first * width - done);
        if (!tki_hf_read(import, stored, done, count)) break;
        for (int64_t i = 0; i < count; i++) sums[(done + i) % width] += import->buffer[i];
    }
    for (int64_t done = 0; sums && done < tokens.count * width; done += TKI_HF_PIECE) {
        const int64_t count = tki_min(TKI_HF_PIECE, tokens.count * width - done);
        for (int64_t i = 0; i < count; i++)
            import->buffer[i] = (float)(sums[(done + i) % width] / (double)tokens.first);
        tk_write_weights(import->model->params, tensor->param, tokens.first * width + done, count, import->buffer);
    }
    tki_free(import->env, sums);
}

const float *tki_hf_converted(const tki_hf_import *import, const tki_hf_tensor *tensor, int64_t count) {
    for (int64_t i = 0; tensor->offset != 0 && i < count; i++) import->buffer[i] += tensor->offset;
    if (!tensor->transposed) return import->buffer;
    return tki_transposed_copy(import->buffer, tensor->shape.size[0], tensor->shape.size[1]);
}

void tki_hf_load_tensor(const tki_hf_import *import, const tki_hf_tensor *tensor, tki_checksum *sum) {
    const tki_hf_stored *stored = tki_hf_find(import, tensor);
    if (!stored || !import->buffer) return;
    for (int64_t done = 0; done < stored->tensor->count;) {
        tk_range run = tki_hf_run(tensor, done);
        run.count = tki_min(run.count, stored->tensor->count - done);
        if (!tki_hf_read(import, stored, done, run.count)) return;
        if (sum) tki_checksum_add(sum, import->buffer, run.count * (int64_t)sizeof(float));
        const float *values = tki_hf_converted(import, tensor, run.count);
        tk_write_weights(import->model->params, tensor->param, run.first, run.count, values);
        done += run.count;
    }
    if (tki_hf_has_new_rows(import, tensor)) tki_hf_start_new_rows(import, tensor, stored);
}

void tki_hf_load_all(const tki_hf_import *import) {
    if (import->env->failed) return;
    tk_model *model = import->model;
    const uint64_t stamp = tki_hf_weights_stamp(&import->weights);
    tki_checksum sum = TK_ZERO;
    for (tki_hf_tensor tensor = import->start; tki_hf_next(model, import->bare, &tensor);) {
        tki_param *param = tki_params_find(model->params, tensor.param);
        const bool stays_as_stored = param->info.frozen && !tki_hf_has_new_rows(import, &tensor);
        tki_hf_load_tensor(import, &tensor, stays_as_stored ? &sum : NULL);
        if (import->env->failed || !tk_ok(model->object.tk)) return;
        if (!stays_as_stored || !tki_hf_ends_param(&tensor)) continue;
        param->origin.stamp = stamp;
        param->origin.checksum = tki_number_of_checksum(&sum);
        memset(&sum, 0, sizeof sum);
    }
}

void tki_hf_import_open(tki_hf_import *import, tki_env *env, tk_model *model, const char *folder) {
    import->env = env;
    import->model = model;
    import->gpt = tki_gpt_desc_of(model);
    if (import->of_adapter) {
        tki_hf_adapter_open(env, &import->weights, folder);
    } else {
        tki_hf_weights_open(env, &import->weights, folder);
    }
    import->bare = tki_hf_names_are_bare(&import->weights);
    import->buffer = tki_hf_buffer(model, &import->start);
}

void tki_hf_import_close(tki_hf_import *import) {
    tki_free(import->env, import->buffer);
    tki_hf_weights_close(import->env, &import->weights);
}

static void tki_hf_load_chosen(tk_model *model, const char *folder, tki_hf_choice choice, tk_range new_tokens) {
    tki_hf_import import = TK_ZERO;
    import.new_tokens = new_tokens;
    import.start.choice = choice;
    tki_hf_import_open(&import, &model->object.tk->env, model, folder);
    if (choice.pattern || choice.standard_only) {
        tki_hf_check_chosen(&import);
    } else if (import.buffer) {
        tki_hf_check_all(&import);
    }
    tki_hf_load_all(&import);
    tki_hf_import_close(&import);
}

static const tk_range tki_no_new_tokens = {0, 0};

void tk_hf_load(tk_model *model, const char *folder) {
    const tki_hf_choice all = TK_ZERO;
    if (tki_hf_check_model(model, "tk_hf_load", folder)) tki_hf_load_chosen(model, folder, all, tki_no_new_tokens);
}

void tk_hf_load_adding_tokens(tk_model *model, const char *folder, tk_range tokens) {
    const tki_hf_choice all = TK_ZERO;
    if (!tki_hf_check_model(model, "tk_hf_load_adding_tokens", folder)) return;
    const int64_t vocab = model->desc.vocab;
    if (tokens.first < 1 || tokens.count < 0 || tokens.count > vocab - tokens.first) {
        tki_fail_as(&model->object.tk->env, TK_ERROR_VOCABULARY,
                    "tk_hf_load_adding_tokens: %lld tokens from id %lld on do not fit after the old ones in a "
                    "vocabulary of %lld",
                    (long long)tokens.count, (long long)tokens.first, (long long)vocab);
        return;
    }
    tki_hf_load_chosen(model, folder, all, tokens);
}

void tk_hf_load_some(tk_model *model, const char *folder, const char *pattern) {
    if (!tki_hf_check_model(model, "tk_hf_load_some", folder)) return;
    if (pattern && !tki_params_match(model->params, "tk_hf_load_some", pattern)) return;
    tki_hf_tensor first = TK_ZERO;
    first.choice.pattern = pattern;
    first.choice.standard_only = !pattern;
    if (tki_hf_next(model, false, &first)) {
        tki_hf_load_chosen(model, folder, first.choice, tki_no_new_tokens);
    } else {
        tki_fail_as(&model->object.tk->env, TK_ERROR_NO_MATCH,
                    "tk_hf_load_some: a folder holds none of the chosen parameters, such as LoRA's");
    }
}
