/* A kept cache is one draft that stays open, and a copy of the tokens whose keys and values it holds. The next prompt
 * may differ from those anywhere, since a chat template can rewrite earlier turns. So the cache is cut back to what the
 * two have in common. */
#include "model/kv_cache.h"

#include <string.h>

struct tk_kv_cache {
    tki_object object;
    tki_drafts drafts;
    int32_t *tokens;
    int64_t count, capacity;
};

static void tki_kv_cache_destroy(tki_object *object) {
    tk_kv_cache *cache = (tk_kv_cache *)object;
    cache->drafts.model->params->users--;
    tki_drafts_close(&cache->drafts);
    tki_free(&object->tk->env, cache->tokens);
}

tk_kv_cache *tk_kv_cache_new(tk_model *model) {
    tk_context *tk = tki_model_context(model);
    if (!tki_outside_blocks(tk, "tk_kv_cache_new")) return NULL;
    tk_kv_cache *cache = (tk_kv_cache *)tki_object_new(tk, sizeof *cache, tki_kv_cache_destroy, "a KV cache");
    if (!cache) return NULL;
    cache->drafts.model = model;
    model->params->users++;
    return cache;
}

void tk_kv_cache_free(tk_kv_cache *cache) { tki_object_free((tki_object *)cache); }

/* A larger cache starts empty. It at least doubles, so all the tokens that are run again are fewer than it can hold. */
static void tki_make_room_in_kv_cache(tk_kv_cache *cache, int64_t longest) {
    tk_model *model = cache->drafts.model;
    const int64_t room = cache->drafts.count ? cache->drafts.cache.room : 0;
    if (room >= tki_min(longest, model->desc.context)) return;
    tki_drafts_close(&cache->drafts);
    tki_pool_trim(model->object.tk->pool);
    cache->drafts = tki_drafts_open(model, 1, tki_max(longest, 2 * room));
    cache->count = 0;
}

tki_drafts *tki_kv_cache_resume(tk_kv_cache *cache, tk_model *model, const int32_t *prompt, int64_t length,
                                int64_t longest) {
    tk_context *tk = model->object.tk;
    if (cache->drafts.model != model) tki_fail(&tk->env, "tk_generate: the KV cache belongs to another model");
    if (tk_ok(tk)) tki_make_room_in_kv_cache(cache, longest);
    if (!tk_ok(tk)) return NULL;
    /* The prompt's last token always runs, for its logits. */
    int64_t shared = 0;
    while (shared < tki_min(cache->count, length - 1) && cache->tokens[shared] == prompt[shared]) shared++;
    tki_rewind_draft(&cache->drafts, &cache->drafts.list[0], shared);
    return &cache->drafts;
}

void tki_kv_cache_remember(tk_kv_cache *cache) {
    tki_env *env = &cache->object.tk->env;
    const tki_draft *draft = &cache->drafts.list[0];
    cache->count = 0;
    cache->tokens =
        (int32_t *)tki_grow(env, cache->tokens, &cache->capacity, draft->cached + 1, sizeof(int32_t), "a KV cache");
    if (env->failed)
        cache->drafts.count = 0; /* A pass that failed may have written rows, so the next call starts anew. */
    /* Past the context, the cache holds the text's end and not its start. */
    if (env->failed || draft->length > cache->drafts.model->desc.context) return;
    memcpy(cache->tokens, draft->tokens, (size_t)draft->cached * sizeof *cache->tokens);
    cache->count = draft->cached;
}
