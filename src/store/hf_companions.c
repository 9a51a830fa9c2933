#include "store/hf_companions.h"

#include "base/file.h"
#include "base/names.h"
#include "format/content.h"

#include <string.h>

enum { TKI_HF_TOKENIZER, TKI_HF_TOKENIZER_CONFIG, TKI_HF_SETTINGS = 8, TKI_HF_COMPANIONS };
static const char *const tki_hf_companions[TKI_HF_COMPANIONS] = {
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",     "vocab.json",
    "merges.txt",     "tokenizer.model",       "chat_template.jinja",     "generation_config.json"};

/* Returns false, with no error, if the folder has no such file. */
static bool tki_hf_map_companion(tki_env *env, tki_file *file, const char *folder, int which) {
    char *path = tki_join_path(env, folder, tki_hf_companions[which]);
    const bool found = path && tki_path_kind_of(path) && tki_file_map(env, file, path);
    tki_free(env, path);
    return found;
}

/* transformers refuses a byte order mark, and the spellings that we allow beyond JSON's. */
static void tki_hf_copy_file(tki_env *env, const char *path, const char *folder, int which) {
    const char *const name = tki_hf_companions[which];
    tki_file file = TK_ZERO;
    tki_text json = TK_ZERO;
    if (tki_file_map(env, &file, path) && tki_matches("*.json", name)) {
        tki_text_json(env, &json, file.bytes, file.size);
        tki_write_into(env, folder, name, json.bytes, json.size);
    } else if (!env->failed) {
        const int64_t mark = tki_bom_size(file.bytes, file.size);
        tki_write_into(env, folder, name, file.bytes + mark, file.size - mark);
    }
    tki_text_close(env, &json);
    tki_file_close(env, &file);
}

/* Writes the text, which is a JSON object's members with a comma in front of each, and those of `old` that it lacks. */
static void tki_hf_write_amended(tki_env *env, tki_text *text, tki_json old, const char *folder, int which) {
    tki_text whole = TK_ZERO;
    if (text->size) tki_text_add(env, &whole, "{%s\n}", text->bytes + 1);
    const tki_json ours = tki_json_parse(env, "", whole.bytes, whole.size);
    for (tki_json item = old.kind ? tki_json_first(old) : old; item.kind; tki_json_next(&item)) {
        char *key = tki_json_string(tki_json_key(item));
        if (key && !tki_json_get(ours, key).kind) {
            tki_text_add(env, text, ",\n  ");
            tki_text_string(env, text, key);
            tki_text_add(env, text, ": ");
            tki_text_json(env, text, item.at, tki_json_size(item));
        }
        tki_free(env, key);
    }
    tki_text_add(env, text, "\n}\n");
    if (!env->failed) text->bytes[0] = '{';
    tki_write_into(env, folder, tki_hf_companions[which], text->bytes, text->size);
    tki_text_close(env, &whole);
    tki_text_close(env, text);
}

/* Where no class is named, transformers takes that of the model's family, which splits texts in its own way. */
static void tki_hf_name_class(tki_env *env, const char *folder, const tk_gpt_desc *gpt) {
    tki_file config = TK_ZERO, tokenizer = TK_ZERO;
    tki_json old = TK_ZERO, added = TK_ZERO;
    if (tki_hf_map_companion(env, &config, folder, TKI_HF_TOKENIZER_CONFIG))
        old = tki_json_parse(env, tki_hf_companions[TKI_HF_TOKENIZER_CONFIG], config.bytes, config.size);
    const bool named = old.kind && tki_json_given(tki_json_get(old, "tokenizer_class"));
    const bool whole = !named && tki_hf_map_companion(env, &tokenizer, folder, TKI_HF_TOKENIZER);
    if (whole)
        added = tki_json_get(tki_json_parse(env, tki_hf_companions[TKI_HF_TOKENIZER], tokenizer.bytes, tokenizer.size),
                             "added_tokens");
    char *merges = tki_join_path(env, folder, "merges.txt");
    if (!named && merges && (whole || tki_path_kind_of(merges))) {
        tki_text text = TK_ZERO;
        tki_text_add(env, &text, ",\n  \"tokenizer_class\": \"%s\"",
                     whole ? "PreTrainedTokenizerFast" : "GPT2Tokenizer");
        const char *const keys[] = {"bos_token", "eos_token"};
        const int64_t ids[] = {gpt->begin_token, gpt->end_tokens.count ? gpt->end_tokens.ids[0] : -1};
        for (int i = 0; i < 2 && tki_json_given(added); i++) {
            tki_json item = tki_json_first(added);
            while (item.kind && tki_json_integer(tki_json_get(item, "id")) != ids[i]) tki_json_next(&item);
            const tki_json content = tki_json_get(item, "content");
            if (content.kind && !(old.kind && tki_json_get(old, keys[i]).kind))
                tki_text_add(env, &text, ",\n  \"%s\": %.*s", keys[i], (int)tki_json_size(content), content.at);
        }
        tki_hf_write_amended(env, &text, old, folder, TKI_HF_TOKENIZER_CONFIG);
    }
    tki_free(env, merges);
    tki_file_close(env, &tokenizer);
    tki_file_close(env, &config);
}

void tki_hf_copy_tokenizer(tki_env *env, const char *source, const char *folder, const tk_gpt_desc *gpt) {
    tki_text path = TK_ZERO;
    const bool is_folder = tki_path_kind_of(source) == TKI_PATH_FOLDER;
    const size_t ending = tki_matches("*tokenizer.json", source) ? strlen("tokenizer.json")
                          : tki_matches("*vocab.json", source)   ? strlen("vocab.json")
                                                                 : 0;
    if (!is_folder && (!ending || !tki_path_kind_of(source))) tki_hf_copy_file(env, source, folder, TKI_HF_TOKENIZER);
    for (int i = 0; (is_folder || ending) && i < TKI_HF_SETTINGS; i++, path.size = 0) {
        tki_text_add(env, &path, "%.*s%s%s", (int)(strlen(source) - (is_folder ? 0 : ending)), source,
                     is_folder ? "/" : "", tki_hf_companions[i]);
        if (!env->failed && tki_path_kind_of(path.bytes)) tki_hf_copy_file(env, path.bytes, folder, i);
    }
    tki_text_close(env, &path);
    tki_hf_name_class(env, folder, gpt);
}

void tki_hf_copy_settings(tki_env *env, const char *source, const char *folder, const tk_gpt_desc *gpt) {
    tki_file file = TK_ZERO;
    if (tki_hf_map_companion(env, &file, source, TKI_HF_SETTINGS)) {
        tki_text text = TK_ZERO;
        tki_hf_write_end_tokens(env, &text, &gpt->end_tokens);
        tki_hf_write_amended(env, &text, tki_json_parse(env, file.path, file.bytes, file.size), folder,
                             TKI_HF_SETTINGS);
    }
    tki_file_close(env, &file);
}

void tki_hf_set_aside(tki_env *env, const char *folder, const char *fresh, bool with_tokenizer) {
    for (int i = with_tokenizer ? 0 : TKI_HF_SETTINGS; i < TKI_HF_COMPANIONS; i++) {
        char *old = tki_join_path(env, folder, tki_hf_companions[i]);
        char *successor = tki_join_path(env, fresh, tki_hf_companions[i]);
        tki_text aside = TK_ZERO;
        if (successor && tki_path_kind_of(old) && !tki_path_kind_of(successor))
            tki_text_add(env, &aside, "%s.old", old);
        if (aside.size) tki_rename(env, old, aside.bytes);
        tki_text_close(env, &aside);
        tki_free(env, successor);
        tki_free(env, old);
    }
}
