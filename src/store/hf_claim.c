/* Claims a folder, and moves an export into it; see hf_claim.h. */
#include "store/hf_claim.h"

#include "base/names.h"
#include "context/ranks.h"
#include "format/json.h"
#include "store/companions_read.h"

#include <stdio.h>

#define TKI_HF_LOCK ".trainkit-model-lock"

/* Paths are made on the stack, so that a move never runs out of memory halfway. */
enum { TKI_HF_LONGEST_FOLDER = 3700 };
typedef struct tki_hf_path {
    char text[4096];
} tki_hf_path;

static tki_hf_path tki_hf_path_in(const char *folder, const char *name) {
    tki_hf_path path;
    const char *slash = folder[strlen(folder) - 1] == '/' ? "" : "/";
    const int length = snprintf(path.text, sizeof path.text, "%s%s%s", folder, slash, name);
    if (length >= (int)sizeof path.text) path.text[0] = '\0'; /* A path that was cut short could name another file. */
    return path;
}

/* ---- What is in the folder ---- */

static bool tki_hf_is_safetensors_file(const char *name) {
    return tki_matches("model.safetensors|model.safetensors.index.json|model-*-of-*.safetensors", name);
}

static bool tki_hf_is_weights_file(const char *name) {
    return tki_hf_is_safetensors_file(name) ||
           tki_matches("pytorch_model.bin|pytorch_model.bin.index.json|pytorch_model-*-of-*.bin", name);
}

/* Whether a reader would take the file for a part of the folder's model. An export has to replace or displace each.
 * transformers lets an adapter_config.json lead it to another model altogether. */
static bool tki_hf_is_model_file(const char *name) {
    return tki_hf_is_weights_file(name) || tki_is_tokenizer_file(name) ||
           tki_matches("config.json|generation_config.json|adapter_config.json", name) ||
           tki_matches("adapter_model.safetensors|adapter_model.bin", name);
}

/* The model's files in a folder, and which of them are the claim's own. */
typedef struct tki_hf_contents {
    tki_hf_record record; /* empty unless it has the claim's owner */
    tki_listing files;
    bool *own;
} tki_hf_contents;

static void tki_hf_contents_read(tki_env *env, const tk_hf_claim *claim, tki_hf_contents *contents) {
    tki_hf_record_read(env, &contents->record, claim->path);
    if (!*claim->owner.text || strcmp(contents->record.owner.text, claim->owner.text) != 0)
        tki_hf_record_close(env, &contents->record);

    tki_listing *files = &contents->files;
    tki_list_folder(env, files, claim->path);
    int64_t kept = 0;
    for (int64_t i = 0; i < files->count; i++) {
        if (tki_hf_is_model_file(files->names[i])) {
            files->names[kept++] = files->names[i];
        } else {
            tki_free(env, files->names[i]);
        }
    }
    files->count = kept;
    contents->own = (bool *)tki_alloc(env, kept + 1, sizeof(bool), "a folder's names");
    for (int64_t i = 0; contents->own && i < kept; i++)
        contents->own[i] = tki_hf_record_vouches(env, &contents->record, claim->path, files->names[i]);
}

static void tki_hf_contents_close(tki_env *env, tki_hf_contents *contents) {
    tki_hf_record_close(env, &contents->record);
    tki_listing_close(env, &contents->files);
    tki_free(env, contents->own);
}

/* Whether the folder holds exactly the files of a finished export of the claim's owner. */
static bool tki_hf_contents_are_whole(const tki_hf_contents *contents) {
    for (int64_t i = 0; i < contents->files.count; i++)
        if (!contents->own[i]) return false;
    return contents->record.finished && contents->files.count == contents->record.count;
}

/* Other programs have a config.json too. A model's names its type, and has its class or its weights to show for it. */
static bool tki_hf_is_models_config(tki_env *env, const char *path, const tki_listing *files) {
    bool has_weights = false;
    for (int64_t i = 0; i < files->count && !has_weights; i++) has_weights = tki_hf_is_weights_file(files->names[i]);
    tki_env trial;
    tki_env_init(&trial, env->allocator);
    tki_file file = TK_ZERO;
    bool is_models = false;
    if (tki_file_map(&trial, &file, path)) {
        const tki_json config = tki_json_parse(&trial, path, file.bytes, file.size);
        is_models = tki_json_get(config, "model_type").kind == TKI_JSON_STRING &&
                    (has_weights || tki_json_given(tki_json_get(config, "architectures")));
    }
    tki_file_close(&trial, &file);
    if (trial.failed && trial.code == TK_ERROR_MEMORY) tki_adopt_error(env, &trial);
    return is_models;
}

/* Sets an error unless the claim has the right to replace each of the files, and the system would let it. */
static bool tki_hf_check_contents(tki_env *env, const tk_hf_claim *claim, const tki_hf_contents *contents) {
    for (int64_t i = 0; i < contents->files.count && !env->failed; i++) {
        const char *name = contents->files.names[i];
        const tki_hf_path path = tki_hf_path_in(claim->path, name);
        if (claim->rights == TKI_HF_OWN_FILES && !contents->own[i]) {
            const bool edited = tki_hf_record_lists(&contents->record, name);
            tki_fail_as(env, TK_ERROR_EXISTS, "%s: %s, and an export would replace it", path.text,
                        edited ? "it has been edited since it was exported" : "this run did not write it");
        }
        if (claim->rights == TKI_HF_A_MODEL && strcmp(name, "config.json") == 0 &&
            !tki_hf_is_models_config(env, path.text, &contents->files))
            tki_fail_as(env, TK_ERROR_EXISTS, "%s: it does not describe a model, and an export would replace it",
                        path.text);
        tki_check_replaceable(env, path.text);
    }
    if (env->failed) return false;
    const tki_hf_path record = tki_hf_path_in(claim->path, TKI_HF_RECORD);
    return tki_check_replaceable(env, record.text);
}

/* ---- Claiming ---- */

static bool tki_hf_lock(tk_hf_claim *claim) {
    tki_env *env = &claim->object.tk->env;
    if (tki_lock_folder(env, &claim->lock, claim->path, TKI_HF_LOCK)) return true;
    return tki_fail_as(env, TK_ERROR_BUSY, "%s: another run is going to save its model there", claim->path);
}

/* Does on a small scale what an export does: it writes a file in a hidden folder, and moves it out. */
static void tki_hf_try_writing(tki_env *env, const tk_hf_claim *claim) {
    static const char content[4096] = "";
    const tki_hf_path folder = tki_hf_path_in(claim->path, ".trainkit-trial");
    const tki_hf_path written = tki_hf_path_in(folder.text, "file");
    const tki_hf_path moved = tki_hf_path_in(claim->path, ".trainkit-trial-file");
    tki_make_folders(env, folder.text);
    tki_write_file(env, written.text, content, sizeof content);
    tki_rename(env, written.text, moved.text);
    tki_remove_file(env, moved.text);
    tki_remove_folder(folder.text);
}

/* Rank 0's part of tk_hf_claim_open. */
static void tki_hf_inspect(tk_hf_claim *claim) {
    tki_env *env = &claim->object.tk->env;
    tki_hf_contents contents = TK_ZERO;
    tki_hf_contents_read(env, claim, &contents);
    if (tki_hf_check_contents(env, claim, &contents) && tki_hf_contents_are_whole(&contents))
        claim->label = tki_copy_string(env, contents.record.label);
    tki_hf_contents_close(env, &contents);
    tki_hf_try_writing(env, claim);
}

/* Gives every rank the label that rank 0 found. */
static void tki_hf_share_label(tk_hf_claim *claim) {
    tk_context *tk = claim->object.tk;
    const int64_t own_size = claim->label ? (int64_t)strlen(claim->label) + 1 : 0;
    const int64_t *sizes = (const int64_t *)tki_gather_over(tk, TK_GROUP_WORLD, &own_size, sizeof own_size);
    if (!sizes || !sizes[0]) return;
    const int64_t size = tki_round_up(sizes[0], 4); /* Ranks exchange whole 32-bit words. */
    char *own = (char *)tki_alloc(&tk->env, size, 1, "an export's label");
    if (own && claim->label) memcpy(own, claim->label, (size_t)own_size);
    const char *labels = (const char *)tki_gather_over(tk, TK_GROUP_WORLD, own, size);
    if (labels && !claim->label) claim->label = tki_copy_string(&tk->env, labels);
    tki_free(&tk->env, own);
}

static void tki_hf_claim_destroy(tki_object *object) {
    tk_hf_claim *claim = (tk_hf_claim *)object;
    tki_env *env = &object->tk->env;
    tki_unlock_folder(env, &claim->lock);
    tki_free(env, claim->label);
    tki_free(env, claim->stage);
    tki_free(env, claim->path);
}

tk_hf_claim *tki_hf_claim_briefly(tk_context *tk, const char *folder) {
    tk_hf_claim *claim = (tk_hf_claim *)tki_object_new(tk, sizeof *claim, tki_hf_claim_destroy, "a folder's claim");
    if (!claim) return NULL;
    if (strlen(folder) > TKI_HF_LONGEST_FOLDER)
        tki_fail_as(&tk->env, TK_ERROR_FILE, "the path of the model's folder is longer than %d bytes",
                    TKI_HF_LONGEST_FOLDER);
    claim->rights = TKI_HF_A_MODEL;
    claim->path = tki_copy_string(&tk->env, folder);
    claim->stage = tki_join_path(&tk->env, folder, ".trainkit-export");
    if (tk_ok(tk) && tk->mesh.world.rank == 0) tki_hf_lock(claim);
    return claim;
}

tk_hf_claim *tk_hf_claim_open(tk_context *tk, const char *folder, tk_hf_claim_desc desc) {
    if (!tk_ok(tk)) return NULL;
    if (!folder || !*folder || !desc.owner || !*desc.owner) {
        tki_fail(&tk->env, "tk_hf_claim_open: needs a folder and an owner");
        return NULL;
    }
    tk_hf_claim *claim = tki_hf_claim_briefly(tk, folder);
    if (!claim) return NULL;
    claim->owner = tki_digest_of_bytes(desc.owner, (int64_t)strlen(desc.owner));
    claim->rights = desc.overwrite ? TKI_HF_ANYTHING : TKI_HF_OWN_FILES;
    if (tk_ok(tk) && tk->mesh.world.rank == 0) tki_hf_inspect(claim);
    tki_hf_share_label(claim);
    if (tk_ok(tk)) return claim;
    tk_hf_claim_free(claim);
    return NULL;
}

const char *tk_hf_label_of(const tk_hf_claim *claim) { return claim ? claim->label : NULL; }

void tk_hf_claim_free(tk_hf_claim *claim) { tki_object_free((tki_object *)claim); }

/* ---- Moving an export in ---- */

/* The first of "folder/NAMESUFFIX", "folder/NAMESUFFIX2" and so on that is not taken. */
static tki_hf_path tki_hf_unused_path(const char *folder, const char *name, const char *suffix) {
    tki_hf_path path = tki_hf_path_in(folder, name);
    const size_t end = strlen(path.text);
    snprintf(path.text + end, sizeof path.text - end, "%s", suffix);
    for (int number = 2; tki_path_kind_of(path.text); number++)
        snprintf(path.text + end, sizeof path.text - end, "%s%d", suffix, number);
    return path;
}

/* Gives the stage a visible name that no export touches. */
static bool tki_hf_keep_stage(tki_env *env, const tk_hf_claim *claim, tki_hf_path *kept) {
    *kept = tki_hf_unused_path(claim->path, "rescued-model", "");
    return tki_rename(env, claim->stage, kept->text);
}

/* An earlier export may have left its stage behind. One that holds a whole model is kept, and any other is removed. */
bool tki_hf_open_stage(tk_hf_claim *claim) {
    tki_env *env = &claim->object.tk->env;
    if (env->failed || !tki_hf_lock(claim)) return false;
    tki_hf_record left = TK_ZERO;
    tki_hf_record_read(env, &left, claim->stage);
    tki_hf_path kept;
    if (tki_hf_record_is_whole(env, &left, claim->stage)) tki_hf_keep_stage(env, claim, &kept);
    tki_hf_record_close(env, &left);
    if (env->failed) return false;
    tki_remove_folder(claim->stage);
    return tki_make_folders(env, claim->stage);
}

static bool tki_hf_move_file(tki_env *env, const char *name, const char *from_folder, const char *to_folder) {
    const tki_hf_path from = tki_hf_path_in(from_folder, name);
    const tki_hf_path to = tki_hf_path_in(to_folder, name);
    return tki_rename(env, from.text, to.text);
}

/* Records both the outgoing and the incoming files as the owner's, so that it may finish a move that was cut short. */
static void tki_hf_announce_move(tki_env *env, const tk_hf_claim *claim, const tki_hf_record *outgoing,
                                 const tki_hf_record *staged) {
    tki_hf_record both = TK_ZERO;
    both.owner = claim->owner;
    for (int64_t i = 0; i < outgoing->count; i++) tki_hf_record_add(env, &both, outgoing->entries[i]);
    for (int64_t i = 0; i < staged->count; i++) tki_hf_record_add(env, &both, staged->entries[i]);
    tki_hf_record_write(env, &both, claim->path);
    tki_hf_record_close(env, &both);
}

/* Clears away the files of the earlier model that the new one does not replace, since a reader would mix the two.
 * The config goes first, so that the folder is no model or adapter at all until the move has ended. */
static void tki_hf_displace(tki_env *env, const tk_hf_claim *claim, const tki_hf_contents *contents,
                            const tki_hf_record *staged, bool keep_tokenizer) {
    const tki_hf_path config = tki_hf_path_in(claim->path, "config.json");
    const tki_hf_path adapter_config = tki_hf_path_in(claim->path, "adapter_config.json");
    tki_remove_file(env, config.text);
    if (tki_hf_record_lists(staged, "adapter_config.json")) tki_remove_file(env, adapter_config.text);
    for (int64_t i = 0; i < contents->files.count && !env->failed; i++) {
        const char *name = contents->files.names[i];
        if (tki_hf_record_lists(staged, name) || (keep_tokenizer && tki_is_tokenizer_file(name))) continue;
        const tki_hf_path path = tki_hf_path_in(claim->path, name);
        if (contents->own[i] || tki_hf_is_safetensors_file(name)) {
            tki_remove_file(env, path.text);
        } else {
            const tki_hf_path aside = tki_hf_unused_path(claim->path, name, ".old");
            tki_rename(env, path.text, aside.text);
        }
    }
}

/* Moves the files in the record's order, in which the config is the last. After a failure it moves them back, so that
 * the stage holds the whole model again. */
static void tki_hf_move_staged(tki_env *env, const tk_hf_claim *claim, const tki_hf_record *staged) {
    int64_t moved = 0;
    while (moved < staged->count && tki_hf_move_file(env, staged->entries[moved].name, claim->stage, claim->path))
        moved++;
    if (moved == staged->count) return;
    tki_env undo;
    tki_env_init(&undo, env->allocator);
    for (int64_t i = 0; i < moved; i++) tki_hf_move_file(&undo, staged->entries[i].name, claim->path, claim->stage);
}

/* Fails with the error of the move, and says where the model is instead. */
static void tki_hf_rescue(tk_hf_claim *claim, const tki_env *move) {
    tki_env *env = &claim->object.tk->env;
    tki_env rescue;
    tki_env_init(&rescue, env->allocator);
    tki_hf_path kept;
    const char *place = tki_hf_keep_stage(&rescue, claim, &kept) ? kept.text : claim->stage;
    tki_fail_as(env, move->code, "%s; the new model is in %s instead", move->message, place);
}

void tki_hf_move_in(tk_hf_claim *claim, tki_hf_record *staged, bool keep_tokenizer) {
    tki_env *env = &claim->object.tk->env;
    tki_env move; /* its error becomes the context's only once the model is safe */
    tki_env_init(&move, env->allocator);
    staged->owner = claim->owner;
    staged->finished = true;
    tki_hf_record_write(&move, staged, claim->stage);

    tki_hf_contents contents = TK_ZERO;
    tki_hf_contents_read(&move, claim, &contents);
    if (tki_hf_check_contents(&move, claim, &contents)) {
        tki_hf_announce_move(&move, claim, &contents.record, staged);
        tki_hf_displace(&move, claim, &contents, staged, keep_tokenizer);
        tki_hf_move_staged(&move, claim, staged);
    }
    tki_hf_contents_close(&move, &contents);
    if (move.failed) {
        tki_hf_rescue(claim, &move);
        return;
    }
    tki_hf_move_file(env, TKI_HF_RECORD, claim->stage, claim->path);
    tki_sync_folder(env, claim->path);
    tki_remove_folder(claim->stage);
}
