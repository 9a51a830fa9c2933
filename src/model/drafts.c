/* The passes of generation. See drafts.h. */
#include "model/drafts.h"

#include "model/trace.h"
#include "ops/read.h"

enum { TKI_MOST_CAUGHT_UP = 64 }; /* tokens of a draft in one pass */

tki_drafts tki_drafts_open(tk_model *model, int64_t count, int64_t longest) {
    tki_env *env = &model->object.tk->env;
    tki_drafts drafts = TK_ZERO;
    drafts.model = model;
    drafts.cache.samples = count;
    drafts.cache.room = tki_min(longest, model->desc.context);
    if (tki_size_mul(count, drafts.cache.room) > INT32_MAX)
        tki_fail(env, "%lld samples of %lld tokens are too many to generate at once", (long long)count,
                 (long long)drafts.cache.room);
    drafts.list = (tki_draft *)tki_alloc(env, tki_max(count, 1), sizeof(tki_draft), "generation");
    drafts.logits =
        (float *)tki_alloc(env, tki_size_mul(tki_max(count, 1), model->desc.vocab), sizeof(float), "logits");
    if (!env->failed) drafts.count = count;
    return drafts;
}

void tki_drafts_close(tki_drafts *drafts) {
    tk_context *tk = drafts->model->object.tk;
    for (int64_t i = drafts->cache.count - 1; i >= 0; i--) tki_release(tk, drafts->cache.layers[i]);
    tki_free(&tk->env, drafts->cache.layers);
    tki_free(&tk->env, drafts->logits);
    tki_free(&tk->env, drafts->list);
}

/* The tokens that a draft's next one sees. */
static int64_t tki_visible_length(const tki_drafts *drafts, const tki_draft *draft) {
    return tki_min(draft->length, drafts->model->desc.context);
}

/* Runs the model on one line of tokens. A tape that the caller has open records nothing of this. */
static tk_tensor tki_logits_of_line(tk_model *model, const int32_t *tokens, int64_t length, tki_sequences *sequences) {
    tk_context *tk = model->object.tk;
    const tki_scope outer_scope = tk->graph->scope;
    tk_inputs inputs = TK_ZERO;
    inputs.tokens = tki_handle(tk, tki_ids_new(tk, tki_shape_2d(1, length), tokens));
    tk->graph->scope.tape = NULL;
    tk->graph->scope.sequences = sequences;
    const tk_tensor logits = tk_forward(model, inputs);
    tk->graph->scope = outer_scope;
    return logits;
}

/* Where a draft's logits are: in row `index` if the model has returned those of `count` last positions alone, as
 * tk_head does, and otherwise in row `last` of the line's `length`. */
typedef struct tki_logits_place {
    int64_t index, count;
    int64_t last, length;
} tki_logits_place;

static void tki_read_logits(tki_drafts *drafts, tki_draft *draft, tk_tensor output, tki_logits_place place) {
    tk_context *tk = drafts->model->object.tk;
    const int64_t vocab = drafts->model->desc.vocab;
    const tk_shape shape = tki_shape_of(tk, output);
    const bool only_last = shape.size[1] == place.count;
    const tk_shape expected = {3, {1, only_last ? place.count : place.length, vocab}};
    if (!tki_same_shape(shape, expected))
        tki_fail(&tk->env, "tk_generate: the model returned %s, not logits %s", tki_describe(shape).text,
                 tki_describe(expected).text);
    float *logits = drafts->logits + (draft - drafts->list) * vocab;
    tk_read(tk, output, (only_last ? place.index : place.last) * vocab, vocab, logits);
    if (tk_ok(tk)) draft->logits = logits;
}

/* ---- Without the cache ---- */

static void tki_advance_without_cache(tki_drafts *drafts, tki_draft *draft) {
    const int64_t length = tki_visible_length(drafts, draft);
    const tk_tensor output = tki_logits_of_line(drafts->model, draft->tokens + draft->length - length, length, NULL);
    const tki_logits_place place = {0, 1, length - 1, length};
    tki_read_logits(drafts, draft, output, place);
}

/* ---- With it ---- */

/* Whether all that the draft sees has to go through the model, since the cache has none of it in the right place. */
static bool tki_starts_afresh(const tki_drafts *drafts, const tki_draft *draft) {
    return !draft->done && (draft->cached == 0 || draft->length > drafts->model->desc.context);
}

static bool tki_shares_previous_pass(const tki_draft *draft) {
    return draft->has_previous_prompt && draft->length == draft->prompt && draft[-1].length == draft->prompt;
}

/* How many of the draft's last tokens a pass of that kind takes. */
static int64_t tki_tokens_in_pass(const tki_drafts *drafts, const tki_draft *draft, bool afresh) {
    if (!afresh) return draft->done ? 0 : tki_min(draft->length - draft->cached, TKI_MOST_CAUGHT_UP);
    return tki_starts_afresh(drafts, draft) && !tki_shares_previous_pass(draft) ? tki_visible_length(drafts, draft) : 0;
}

/* Sets one draft's rows of every layer to those of another. */
static void tki_copy_cache_of(tk_context *tk, const tki_cache *cache, int64_t to, int64_t from) {
    for (int64_t i = 0; i < cache->count; i++) {
        if (!cache->layers[i]->memory.span) continue; /* It belongs to another stage of a pipeline. */
        const tki_view layer = tki_matrix(cache->layers[i]);
        const tki_view source = tki_view_at(layer, from * cache->room, 0);
        tki_copy_rows(tk, tki_view_at(layer, to * cache->room, 0), source, cache->room, layer.stride);
    }
}

void tki_rewind_draft(tki_drafts *drafts, tki_draft *draft, int64_t kept) {
    const tki_cache *cache = &drafts->cache;
    const int64_t first_row = (draft - drafts->list) * cache->room + kept;
    for (int64_t i = 0; i < cache->count && kept < draft->cached; i++) {
        if (!cache->layers[i]->memory.span) continue; /* It belongs to another stage of a pipeline. */
        const tki_view layer = tki_matrix(cache->layers[i]);
        tki_copy_rows(drafts->model->object.tk, tki_view_at(layer, first_row, 0), tki_matrix(NULL),
                      draft->cached - kept, layer.stride);
    }
    draft->cached = kept;
}

/* LongRoPE changes when the longest draft crosses the model's short context, and then no cached key is right. */
static void tki_follow_longest_draft(tki_drafts *drafts) {
    const int64_t short_context = drafts->model->frame.habits.short_context;
    tki_draft *end = drafts->list + drafts->count;
    const bool was_long = drafts->longest > short_context;
    drafts->longest = 0;
    for (const tki_draft *draft = drafts->list; draft < end; draft++)
        if (!draft->done) drafts->longest = tki_max(drafts->longest, tki_visible_length(drafts, draft));
    if (!short_context || was_long == (drafts->longest > short_context)) return;
    for (tki_draft *draft = drafts->list; draft < end; draft++) tki_rewind_draft(drafts, draft, 0);
}

/* The next pass takes the drafts that start afresh if there are any, and otherwise all that are not done. */
static tki_sequences *tki_describe_cached_pass(tki_drafts *drafts) {
    const tki_draft *end = drafts->list + drafts->count;
    bool afresh = false;
    for (const tki_draft *draft = drafts->list; draft < end; draft++)
        if (tki_starts_afresh(drafts, draft)) afresh = true;
    tki_sequences_desc desc = {drafts->count, 1, 0, drafts->count, false};
    for (const tki_draft *draft = drafts->list; draft < end; draft++)
        desc.line_length += tki_tokens_in_pass(drafts, draft, afresh);
    if (!afresh) desc.most_sequences = desc.line_length;

    tki_sequences *sequences = tki_sequences_new(drafts->model->object.tk, desc);
    for (const tki_draft *draft = drafts->list; sequences && draft < end; draft++) {
        const int64_t tokens = tki_tokens_in_pass(drafts, draft, afresh);
        tki_sequence sequence = TK_ZERO;
        sequence.length = afresh ? (int32_t)tokens : 1;
        sequence.sample = (int32_t)(draft - drafts->list);
        for (int64_t added = 0; added < tokens; added += sequence.length) {
            sequence.position = afresh ? 0 : (int32_t)(draft->cached + added);
            sequence.index = sequence.position;
            tki_add_sequence(sequences, sequence);
        }
    }
    return sequences;
}

/* The pass gives the model other lengths than the drafts', so it has to do the same at all of those. Only a model that
 * asks for shapes can tell them apart. */
static void tki_check_cache_fits(tki_drafts *drafts, const tki_sequences *sequences) {
    tk_model *model = drafts->model;
    tki_habits *habits = &model->frame.habits;
    if (habits->uncachable || !habits->asks_shapes) return;
    if (!drafts->one_token_trace) drafts->one_token_trace = tki_trace_of_length(model, 1);
    int64_t checked = 1;
    for (const tki_sequence *s = sequences->list; s < sequences->list + sequences->count && !habits->uncachable; s++) {
        const int64_t length = (int64_t)s->position + s->length;
        if (length != checked && tki_trace_of_length(model, length) != drafts->one_token_trace)
            habits->uncachable = true;
        checked = length;
    }
    if (habits->uncachable || sequences->count == 1) return;
    if (tki_trace_of_length(model, sequences->line_length) != drafts->one_token_trace) habits->uncachable = true;
}

static tk_tensor tki_run_cached_pass(tki_drafts *drafts, tki_sequences *sequences) {
    tk_context *tk = drafts->model->object.tk;
    const int64_t bytes = sequences->line_length * (int64_t)sizeof(int32_t);
    int32_t *tokens = (int32_t *)tki_recycler_take(&tk->env, &tk->graph->records, bytes);
    for (const tki_sequence *s = sequences->list; tokens && s < sequences->list + sequences->count; s++) {
        tki_draft *draft = &drafts->list[s->sample];
        const int32_t *visible = draft->tokens + draft->length - tki_visible_length(drafts, draft);
        memcpy(tokens + s->row, visible + s->position, (size_t)s->length * sizeof *tokens);
        if (s->position == 0) tki_rewind_draft(drafts, draft, 0);
    }
    sequences->cache = &drafts->cache;
    drafts->cache.calls = 0;
    tki_upload_sequences(tk, sequences);
    const tk_tensor output = tki_logits_of_line(drafts->model, tokens, sequences->line_length, sequences);
    tki_recycler_give(&tk->graph->records, tokens);
    return output;
}

/* Hands the results of a pass to its drafts, and to those that shared their prompts. */
static void tki_finish_cached_pass(tki_drafts *drafts, const tki_sequences *sequences, tk_tensor output) {
    tk_context *tk = drafts->model->object.tk;
    const tki_draft *end = drafts->list + drafts->count;
    for (int64_t i = 0; i < sequences->count && tk_ok(tk); i++) {
        const tki_sequence sequence = sequences->list[i];
        tki_draft *draft = &drafts->list[sequence.sample];
        const tki_logits_place place = {i, sequences->count, sequence.row + sequence.length - 1,
                                        sequences->line_length};
        draft->cached = (int64_t)sequence.position + sequence.length;
        if (draft->cached == tki_visible_length(drafts, draft)) tki_read_logits(drafts, draft, output, place);
        for (tki_draft *twin = draft + 1; twin < end && tki_shares_previous_pass(twin); twin++) {
            tki_copy_cache_of(tk, &drafts->cache, twin - drafts->list, sequence.sample);
            twin->cached = draft->cached;
            twin->logits = draft->logits;
        }
    }
}

/* Returns whether it has run the model. */
static bool tki_advance_with_cache(tki_drafts *drafts) {
    const tki_habits *habits = &drafts->model->frame.habits;
    tki_follow_longest_draft(drafts);
    tki_sequences *sequences = tki_describe_cached_pass(drafts);
    if (!sequences) return false;
    sequences->longest_in_batch = drafts->longest;
    tki_check_cache_fits(drafts, sequences);
    const bool runs = !habits->uncachable;
    if (runs) {
        const bool was_checked = habits->asks_shapes;
        const tk_tensor output = tki_run_cached_pass(drafts, sequences);
        if (!was_checked) tki_check_cache_fits(drafts, sequences);
        if (!habits->uncachable) tki_finish_cached_pass(drafts, sequences, output);
    }
    tki_release_sequences(drafts->model->object.tk, sequences);
    return runs;
}

void tki_advance_drafts(tki_drafts *drafts) {
    tk_context *tk = drafts->model->object.tk;
    const int64_t mark = tki_mark(tk);
    tki_draft *first_live = NULL;
    for (int64_t i = drafts->count - 1; i >= 0; i--) {
        drafts->list[i].logits = NULL;
        if (!drafts->list[i].done) first_live = &drafts->list[i];
    }
    if (!first_live) {
        const int32_t any_token = 0;
        tki_logits_of_line(drafts->model, &any_token, 1, NULL);
    } else if (drafts->model->frame.habits.uncachable || !tki_advance_with_cache(drafts)) {
        tki_advance_without_cache(drafts, first_live);
    }
    tki_unwind(tk, mark);
}
