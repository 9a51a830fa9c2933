/* Running a model on the samples that are being generated, which are called *drafts*, through its own forward function.
 *
 * With a KV cache, each call of attention keeps its keys and values. A first, packed pass takes the drafts' prompts,
 * and each later pass takes one new token of every draft. Drafts with the same prompt share its pass. Once a draft
 * fills the context, every position moves at each token, and its part of the cache starts again. A draft whose cache
 * has only the start of its prompt catches up a few dozen tokens at a time, each as a sequence of its own.
 *
 * That is right only if nothing else in the model mixes positions or depends on the length. An op that does marks the
 * model as uncachable. From then on, each pass is the whole prefix of a single draft. */
#pragma once
#include "model/model.h"

typedef struct tki_draft {
    int32_t *tokens; /* the prompt, what has been drawn, and room for the rest */
    int64_t prompt, length;
    int64_t cached; /* how many of its tokens the cache holds */
    bool done;
    bool has_previous_prompt; /* Its prompt is that of the draft before it. */
    const float *logits;      /* for its next token, if the latest pass has made them; otherwise NULL */
} tki_draft;

typedef struct tki_drafts {
    tk_model *model;
    tki_draft *list;
    int64_t count;
    tki_cache cache;
    float *logits;            /* [count, vocab] */
    int64_t longest;          /* of what the drafts that are not done see, as of the latest cached pass */
    uint64_t one_token_trace; /* of the model, or 0 until that is needed */
} tki_drafts;

/* Makes that many drafts, as zeros for the caller to fill in, none of which will grow past `longest`. It has to be
 * closed even if it fails. */
TKI_API tki_drafts tki_drafts_open(tk_model *model, int64_t count, int64_t longest);
TKI_API void tki_drafts_close(tki_drafts *drafts);
/* Leaves only the draft's first `kept` tokens in the cache. */
TKI_API void tki_rewind_draft(tki_drafts *drafts, tki_draft *draft, int64_t kept);
/* Runs the model exactly once, on drafts that are not done, and gives those their logits. None gets any if the pass
 * shows that the cache cannot serve the model, or while it catches up. If all are done it runs one token, to keep in
 * step with other ranks. */
TKI_API void tki_advance_drafts(tki_drafts *drafts);
