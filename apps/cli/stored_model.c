/* Opens a model for build/generate and build/export, whether it is in a checkpoint, a Hugging Face folder or an
 * adapter. */
#define _POSIX_C_SOURCE 200809L
#include "stored_model.h"

#include "text.h"

#include <string.h>
#include <unistd.h>

enum { BYTE_VOCAB = 256 };

const char *given_base_model;

static bool exists(const char *path) { return access(path, F_OK) == 0; }

void explain_missing_base(tk_context *tk) {
    if (tk_error_code(tk) != TK_ERROR_BASE || strstr(tk_error(tk), BASE_HINT)) return;
    const char *message = formatted("%s (" BASE_HINT ")", tk_error(tk));
    tk_clear_error(tk);
    tk_fail_as(tk, TK_ERROR_BASE, message);
}

static void refuse_own_block(tk_context *tk, tk_checkpoint_info info) {
    const char *layers = setting_named(info.settings, "attention_config");
    if (info.own_block && layers)
        tk_fail_as(tk, TK_ERROR_UNSUPPORTED,
                   formatted("the checkpoint's layers are %s, and only the trainer runs those: a "
                             "Hugging Face folder cannot hold sparse attention or gMLP",
                             layers));
    if (!info.gpt.layers || info.own_block)
        tk_fail_as(tk, TK_ERROR_UNSUPPORTED,
                   "the checkpoint's model has a block of its program's own, which only that program has");
}

/* A checkpoint of release 1.0.0 has no companions, but only the paths that the trainer was given. */
static void follow_settings(stored_model *stored, const tk_setting *settings) {
    const char *tokenizer = setting_named(settings, "tokenizer");
    const char *base = setting_named(settings, "hf_pretrained_model_name_or_dir");
    if (given_base_model) {
        const bool is_bases_tokenizer = tokenizer && base && strcmp(tokenizer, base) == 0;
        base = stored->pretrained.folder;
        if (is_bases_tokenizer) tokenizer = base;
    }
    if (tokenizer && exists(tokenizer)) {
        stored->tokenizer = tokenizer;
    } else {
        stored->lost_tokenizer = tokenizer;
    }
    if (base && exists(base)) {
        stored->base = base;
    } else {
        stored->lost_base = base;
    }
}

stored_model open_checkpoint_model(tk_context *tk, const char *path) {
    stored_model stored = {.checkpoint = tk_checkpoint_open(tk, path)};
    /* An unfinished run has its checkpoints in the folder of its model. */
    if (!stored.checkpoint) stored.checkpoint = tk_checkpoint_open(tk, formatted("%s/checkpoints", path));
    if (!stored.checkpoint) {
        tk_fail_as(tk, TK_ERROR_FILE, formatted("%s: there is no checkpoint", path));
        return stored;
    }
    const tk_checkpoint_info info = tk_checkpoint_info_of(stored.checkpoint);
    if (info.passed_over) notice("passing over a damaged checkpoint: %s", info.damage);
    refuse_own_block(tk, info);
    stored.gpt = info.gpt;
    stored.pretrained = base_of_checkpoint(info, given_base_model, HUB_ALL_FILES);
    if (info.base) fetch_base(&stored.pretrained);
    if (info.companions) {
        stored.base = info.companions;
        stored.tokenizer = has_tokenizer(info.companions) ? info.companions : NULL;
    } else {
        follow_settings(&stored, info.settings);
    }
    return stored;
}

static stored_model open_adapter(tk_context *tk, const char *folder) {
    stored_model stored = {.folder = folder, .is_adapter = true};
    stored.pretrained = base_of_adapter(tk, folder, given_base_model, HUB_ALL_FILES);
    explain_missing_base(tk);
    stored.base = stored.pretrained.folder;
    stored.gpt = tk_peft_config(tk, folder, stored.base);
    if (has_tokenizer(folder)) {
        stored.tokenizer = folder;
    } else if (has_tokenizer(stored.base)) {
        stored.tokenizer = stored.base;
    }
    return stored;
}

stored_model open_stored_model(tk_context *tk, const char *name) {
    const char *path = model_folder(name, HUB_ALL_FILES);
    if (is_adapter(path)) return open_adapter(tk, path);
    const bool has_config = exists(formatted("%s/config.json", path));
    const bool is_checkpoint = exists(formatted("%s/manifest.json", path));
    const bool has_checkpoints = tk_latest_step(tk, path) >= 0 || exists(formatted("%s/checkpoints", path));
    if (!has_config && (is_checkpoint || has_checkpoints)) return open_checkpoint_model(tk, path);
    if (given_base_model) usage_error("--base_model goes with an adapter or a checkpoint, and %s is neither", name);
    note_unused_adapter(path);
    return (stored_model){
        .folder = path, .gpt = tk_hf_config(tk, path), .base = path, .tokenizer = has_tokenizer(path) ? path : NULL};
}

/* Whether the tokenizer's ids are the bytes of a text, as those of an exported model of bytes are. */
static bool gives_bytes(tk_tokenizer *tokenizer) {
    if (tk_tokenizer_info_of(tokenizer).vocab != BYTE_VOCAB) return false;
    for (int byte = 0; byte < BYTE_VOCAB; byte++) {
        const char text = (char)byte;
        const tk_tokens tokens = tk_encode(tokenizer, &text, 1);
        if (tokens.count != 1 || tokens.ids[0] != byte) return false;
    }
    return true;
}

static uint64_t ids_fingerprint_of(tk_context *tk, const char *path) {
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, path);
    const uint64_t fingerprint = gives_bytes(tokenizer) ? 0 : tk_tokenizer_info_of(tokenizer).ids_fingerprint;
    tk_tokenizer_free(tokenizer);
    return fingerprint;
}

const char *choose_tokenizer(tk_context *tk, const stored_model *stored, const char *given, bool replace) {
    if (!given) {
        if (replace) usage_error("--replace_tokenizer needs a --tokenizer");
        if (stored->lost_tokenizer)
            tk_fail_as(
                tk, TK_ERROR_FILE,
                formatted("the run's tokenizer, %s, is not there: give it with --tokenizer", stored->lost_tokenizer));
        return stored->tokenizer;
    }
    const char *path = model_folder(given, HUB_SMALL_FILES);
    /* Nothing is known of the tokens of a larger model that has no tokenizer. */
    const bool has_own = stored->tokenizer || (!stored->lost_tokenizer && stored->gpt.vocab <= BYTE_VOCAB);
    if (!has_own || replace) return path;
    const uint64_t theirs = ids_fingerprint_of(tk, path);
    if (ids_fingerprint_of(tk, stored->tokenizer) != theirs)
        tk_fail_as(tk, TK_ERROR_MISMATCH,
                   formatted("--tokenizer %s gives texts other ids than the tokenizer that the weights were trained "
                             "with; leave it out, or add --replace_tokenizer 1",
                             given));
    return path;
}

tk_model *load_stored_model(tk_context *tk, const stored_model *stored) {
    tk_gpt_desc gpt = stored->gpt;
    gpt.init = TK_INIT_ZERO;
    gpt.output_init = TK_INIT_ZERO;
    tk_model *model = tk_gpt(tk, gpt);
    if (stored->checkpoint) {
        tk_resume(stored->checkpoint, (tk_run){.model = model, .new_seed = true, .base = stored->pretrained.folder});
        explain_missing_base(tk);
    } else if (stored->is_adapter) {
        tk_peft_load(model, stored->folder, stored->base);
    } else {
        tk_hf_load(model, stored->folder);
    }
    return model;
}
