/* Reads a model's companions from the disk. Each is kept under its usual name, whatever its file was called, so that a
 * folder of the copies loads as the same model and tokenizer. */
#include "store/companions_read.h"

#include "base/file.h"
#include "base/names.h"
#include "format/content.h"
#include "format/members.h"
#include "store/hf_tokenizer.h"
#include "text/tokenizer_files.h"

#include <string.h>

/* The files that hold a tokenizer's vocabulary, and those that add to it. */
static const char *const tki_vocabulary_files[] = {"tokenizer.json", "vocab.json", "merges.txt"};
static const char *const tki_tokenizer_extras[] = {"tokenizer_config.json", "special_tokens_map.json",
                                                   "added_tokens.json",     "tokenizer.model",
                                                   "chat_template.jinja",   "chat_template.json"};

bool tki_is_tokenizer_file(const char *name) {
    for (int i = 0; i < TKI_COUNT(tki_vocabulary_files); i++)
        if (strcmp(name, tki_vocabulary_files[i]) == 0) return true;
    for (int i = 0; i < TKI_COUNT(tki_tokenizer_extras); i++)
        if (strcmp(name, tki_tokenizer_extras[i]) == 0) return true;
    return false;
}

/* Reads the file at `path` as the companion `name`. transformers refuses a byte order mark, and the spellings that our
 * reader allows beyond JSON's, so the copy has neither. */
static void tki_read_companion(tki_env *env, tk_companions *companions, const char *name, const char *path) {
    tki_file file = TK_ZERO;
    if (tki_file_map(env, &file, path)) {
        if (tki_matches("*.json", name)) {
            tki_text json = TK_ZERO;
            tki_json_expect(tki_json_parse(env, path, file.bytes, file.size), TKI_JSON_OBJECT);
            tki_text_json(env, &json, file.bytes, file.size);
            tki_companions_put(env, companions, name, json.bytes, json.size);
            tki_text_close(env, &json);
        } else {
            const int64_t mark = tki_bom_size(file.bytes, file.size);
            tki_companions_put(env, companions, name, file.bytes + mark, file.size - mark);
        }
    }
    tki_file_close(env, &file);
}

/* Reads the file whose path is `stem` followed by `name`, if there is one. */
static void tki_read_companion_at(tki_env *env, tk_companions *companions, const char *stem, const char *name) {
    tki_text path = TK_ZERO;
    tki_text_add(env, &path, "%s%s", stem ? stem : "", name);
    if (!env->failed && tki_path_kind_of(path.bytes)) tki_read_companion(env, companions, name, path.bytes);
    tki_text_close(env, &path);
}

void tki_companions_read_base(tki_env *env, tk_companions *companions, const char *base) {
    if (tki_path_kind_of(base) != TKI_PATH_FOLDER)
        tki_fail_as(env, TK_ERROR_FILE, "%s: the base model's folder is not there", base);
    char *stem = tki_join_path(env, base, "");
    tki_read_companion_at(env, companions, stem, "config.json");
    tki_read_companion_at(env, companions, stem, "generation_config.json");
    tki_free(env, stem);
}

static void tki_read_tokenizer_extras(tki_env *env, tk_companions *companions, const char *stem) {
    for (int i = 0; i < TKI_COUNT(tki_tokenizer_extras); i++)
        tki_read_companion_at(env, companions, stem, tki_tokenizer_extras[i]);
}

/* A tokenizer that is named by its main file. As in tk_tokenizer_load, the files beside it count only if it has its
 * usual name, so that the copies load as the same tokenizer. */
static void tki_read_tokenizer_file(tki_env *env, tk_companions *companions, const char *path) {
    const bool is_vocab = tki_matches("*vocab.json", path);
    const char *usual_name = is_vocab ? "vocab.json" : "tokenizer.json";
    const char *slash = strrchr(path, '/');
    const bool has_usual_name = strcmp(slash ? slash + 1 : path, usual_name) == 0;
    tki_read_companion(env, companions, usual_name, path);
    if (!is_vocab && !has_usual_name) return;

    char *stem = tki_copy_string(env, path);
    if (!stem) return;
    stem[strlen(path) - strlen(usual_name)] = '\0';
    if (!is_vocab) tki_read_companion_at(env, companions, stem, "vocab.json");
    tki_read_companion_at(env, companions, stem, "merges.txt");
    if (has_usual_name) tki_read_tokenizer_extras(env, companions, stem);
    tki_free(env, stem);
}

/* A copy of the base's tokenizer.json that was given without its neighbours still goes with the base's chat template.
 */
static void tki_inherit_chat_template(tki_env *env, tk_companions *companions, const char *base) {
    const tki_companion *ours = tki_companions_find(companions, "tokenizer.json");
    if (!ours || tki_companions_find(companions, "tokenizer_config.json") ||
        tki_companions_find(companions, "chat_template.jinja"))
        return;
    tk_companions of_base = TK_ZERO;
    char *stem = tki_join_path(env, base, "");
    tki_read_companion_at(env, &of_base, stem, "tokenizer.json");
    const tki_companion *theirs = tki_companions_find(&of_base, "tokenizer.json");
    if (theirs && strcmp(ours->bytes, theirs->bytes) == 0)
        tki_read_companion_at(env, companions, stem, "chat_template.jinja");
    tki_free(env, stem);
    tki_companions_close(env, &of_base);
}

/* A tokenizer whose files name no end token takes that of the config.json beside it. That config is left behind unless
 * it is the base's, so the copies have to name the token themselves. */
static void tki_keep_end_token(tki_env *env, tk_companions *companions, const char *tokenizer) {
    if (env->failed || tki_hf_names_end_token(env, companions)) return;
    tki_env trial; /* a tokenizer that trainkit cannot run can still be carried along */
    tki_env_init(&trial, env->allocator);
    tki_tokenizer_files loaded = TK_ZERO;
    tki_read_tokenizer(&trial, &loaded, tokenizer);
    if (!trial.failed) tki_hf_name_end_token(env, companions, loaded.end_token);
    if (trial.failed && trial.code == TK_ERROR_MEMORY) tki_adopt_error(env, &trial);
    tki_encoding_close(&trial, &loaded.encoding);
}

void tki_companions_read_tokenizer(tki_env *env, tk_companions *companions, const char *tokenizer, const char *base) {
    const bool is_base = base && strcmp(base, tokenizer) == 0;
    if (tki_path_kind_of(tokenizer) == TKI_PATH_FOLDER) {
        char *stem = tki_join_path(env, tokenizer, "");
        for (int i = 0; i < TKI_COUNT(tki_vocabulary_files); i++)
            tki_read_companion_at(env, companions, stem, tki_vocabulary_files[i]);
        tki_read_tokenizer_extras(env, companions, stem);
        tki_free(env, stem);
        const bool found =
            tki_companions_have_tokenizer(companions) || tki_companions_find(companions, "tokenizer.model");
        if (!found && !is_base)
            tki_fail_as(env, TK_ERROR_FILE, "%s: has neither tokenizer.json nor vocab.json and merges.txt", tokenizer);
    } else {
        tki_read_tokenizer_file(env, companions, tokenizer);
    }
    if (is_base) return;
    if (base) tki_inherit_chat_template(env, companions, base);
    tki_keep_end_token(env, companions, tokenizer);
}

/* A model whose tokens are bytes has no tokenizer for its chat template to go with. */
static void tki_read_template_of_bytes(tki_env *env, tk_companions *companions, const char *base) {
    char *stem = tki_join_path(env, base, "");
    tki_read_companion_at(env, companions, stem, "chat_template.jinja");
    tki_free(env, stem);
}

static void tki_companions_destroy(tki_object *object) {
    tki_companions_close(&object->tk->env, (tk_companions *)object);
}

tk_companions *tk_companions_load(tk_context *tk, const char *base, const char *tokenizer) {
    tk_companions *companions =
        (tk_companions *)tki_object_new(tk, sizeof *companions, tki_companions_destroy, "a model's files");
    if (!tk || !companions) return NULL;
    if (base) tki_companions_read_base(&tk->env, companions, base);
    if (tokenizer) tki_companions_read_tokenizer(&tk->env, companions, tokenizer, base);
    if (base && !tokenizer) tki_read_template_of_bytes(&tk->env, companions, base);
    if (tk_ok(tk)) return companions;
    tk_companions_free(companions);
    return NULL;
}

/* Readers differ in which of the three places they prefer, so only one may have a template. */
void tk_companions_set_chat_template(tk_companions *companions, const char *source) {
    if (!companions || !tk_ok(companions->object.tk)) return;
    tki_env *env = &companions->object.tk->env;
    if (!source) {
        tki_fail(env, "tk_companions_set_chat_template: the template is NULL");
        return;
    }
    tki_companions_put(env, companions, "chat_template.jinja", source, (int64_t)strlen(source));
    tki_companions_remove(env, companions, "chat_template.json");
    if (!tki_companions_find(companions, "tokenizer_config.json")) return;
    tki_text config = TK_ZERO;
    tki_members_finish(env, &config, tki_companions_json(env, companions, "tokenizer_config.json"), "chat_template");
    tki_companions_put(env, companions, "tokenizer_config.json", config.bytes, config.size);
    tki_text_close(env, &config);
}

void tk_companions_free(tk_companions *companions) { tki_object_free((tki_object *)companions); }
