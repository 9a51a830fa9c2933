/* New tokens go at the end of tokenizer.json's added_tokens, with the ids after the tokenizer's last. transformers
 * takes them from there, so no other file has to list them. */
#include "store/new_tokens.h"

#include "base/utf8.h"
#include "format/members.h"

#include <string.h>

static bool tki_is_utf8_text(const char *text) {
    const char *const end = text + strlen(text);
    for (const char *at = text; at < end; at += tki_utf8_size(at, end))
        if (!tki_utf8_size(at, end)) return false;
    return true;
}

/* `tokenizers` gives an added token the id of the vocabulary's entry with the same spelling, if there is one. */
static bool tki_is_spelled_in(tki_json file, const char *text) {
    const tki_json vocab = tki_json_get(tki_json_get(file, "model"), "vocab");
    if (tki_json_get(vocab, text).kind) return true;
    const tki_json added = tki_json_get(file, "added_tokens");
    if (!tki_json_given(added)) return false;
    for (tki_json token = tki_json_first(added); token.kind; tki_json_next(&token))
        if (tki_json_is(tki_json_get(token, "content"), text)) return true;
    return false;
}

static void tki_check_new_token(tki_json file, const char *const *texts, int64_t index) {
    tki_env *env = file.env;
    const char *text = texts[index];
    if (!text || !*text || !tki_is_utf8_text(text)) {
        tki_fail(env, "new token %lld is empty, or is not UTF-8", (long long)index + 1);
        return;
    }
    if (tki_is_spelled_in(file, text)) tki_fail(env, "\"%s\" is a token already", text);
    for (int64_t earlier = 0; earlier < index; earlier++)
        if (strcmp(texts[earlier], text) == 0) tki_fail(env, "the new token \"%s\" is given twice", text);
}

/* Adds the member added_tokens, with the file's entries and then the new ones. */
static void tki_write_added_tokens(tki_json file, tki_text *text, const char *const *texts, tk_range ids) {
    tki_env *env = file.env;
    tki_text_add(env, text, ",\n  \"added_tokens\": [");
    const tki_json added = tki_json_get(file, "added_tokens");
    if (tki_json_given(added)) {
        for (tki_json token = tki_json_first(added); token.kind; tki_json_next(&token)) {
            tki_text_json(env, text, token.at, tki_json_size(token));
            tki_text_add(env, text, ",\n    ");
        }
    }
    for (int64_t i = 0; i < ids.count; i++) {
        tki_text_add(env, text, "%s{\"id\": %lld, \"content\": ", i ? ",\n    " : "", (long long)ids.first + i);
        tki_text_string(env, text, texts[i]);
        tki_text_add(env, text,
                     ", \"single_word\": false, \"lstrip\": false, \"rstrip\": false, \"normalized\": false, "
                     "\"special\": true}");
    }
    tki_text_add(env, text, "]");
}

tk_range tk_companions_add_tokens(tk_companions *companions, tk_tokenizer *tokenizer, const char *const *texts,
                                  int64_t count) {
    const tk_range none = {0, 0};
    if (!companions || !tk_ok(companions->object.tk)) return none;
    tki_env *env = &companions->object.tk->env;
    if (!tokenizer || !texts || count < 1) tki_fail(env, "tk_companions_add_tokens: needs a tokenizer and new tokens");
    if (!tki_companions_find(companions, "tokenizer.json"))
        tki_fail_as(env, TK_ERROR_UNSUPPORTED, "tokens can be added only to a model that has a tokenizer.json");
    if (!texts || env->failed) return none;
    const tki_json file = tki_companions_json(env, companions, "tokenizer.json");
    for (int64_t i = 0; i < count && !env->failed; i++) tki_check_new_token(file, texts, i);
    if (env->failed) return none;

    const tk_range ids = {tk_tokenizer_info_of(tokenizer).vocab, count};
    tki_text text = TK_ZERO;
    tki_write_added_tokens(file, &text, texts, ids);
    tki_members_finish(env, &text, file, "");
    if (!env->failed) tki_companions_put(env, companions, "tokenizer.json", text.bytes, text.size);
    tki_text_close(env, &text);
    return env->failed ? none : ids;
}
