/* A KV cache that outlives a call of tk_generate. See kv_cache.c. */
#pragma once
#include "model/drafts.h"

/* BEGIN PUBLIC */
/* Keys and values that are kept from one call of tk_generate to the next, as in a conversation. A call then runs the
 * model only on the tokens after those that its prompt shares with the text before. Make a new one after the weights
 * have changed. */
typedef struct tk_kv_cache tk_kv_cache;

/* An empty cache, which grows with the text. Returns NULL on failure. */
TK_API tk_kv_cache *tk_kv_cache_new(tk_model *model);
/* Frees a cache before tk_close would. Its model cannot be freed until then. It accepts NULL. */
TK_API void tk_kv_cache_free(tk_kv_cache *cache);
/* END PUBLIC */

/* The cache's one draft, which has room for `longest` tokens, and whose `cached` counts what the prompt can use again.
 * NULL on failure. */
TKI_API tki_drafts *tki_kv_cache_resume(tk_kv_cache *cache, tk_model *model, const int32_t *prompt, int64_t length,
                                        int64_t longest);
/* Notes which tokens the cache holds, once the draft is done. */
TKI_API void tki_kv_cache_remember(tk_kv_cache *cache);
