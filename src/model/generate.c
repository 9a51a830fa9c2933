/* Samples tokens from a model: drafts.h runs it, and sampling.h chooses. The draw for a token depends only on the seed,
 * the caller's `draw`, the sample's number and the position, and so not on which samples are generated together. */
#include "model/generate.h"

#include "comm/host.h"
#include "model/drafts.h"
#include "model/sampling.h"

/* How the drafts of one call draw their tokens. */
typedef struct tki_drawing {
    tk_context *tk;
    tki_sampling sampling;
    int64_t vocab;
    int64_t count;  /* the most new tokens of a draft */
    float *weights; /* [vocab]: room to work in */
} tki_drawing;

static tki_drawing tki_drawing_open(tk_model *model, const char *call, tki_sampling sampling, int64_t count) {
    tk_context *tk = model->object.tk;
    tki_drawing drawing = {tk, sampling, model->desc.vocab, count, NULL};
    tki_check_sampling(&tk->env, call, &sampling);
    if (!drawing.vocab) tki_fail(&tk->env, "%s: the model has no vocabulary", call);
    drawing.weights = (float *)tki_alloc(&tk->env, drawing.vocab, sizeof(float), "logits");
    return drawing;
}

/* Appends a token to a draft that has logits, and returns it. On failure it returns -1, and the draft is done. */
static int32_t tki_draw_token(const tki_drawing *drawing, tki_draft *draft, uint64_t draw) {
    const uint64_t key = tki_key_at(tki_key_named(drawing->tk->seed, "generate"), draw);
    const double uniform = tki_uniform(key, (uint64_t)draft->length);
    const int32_t token = tki_sample(draft->logits, drawing->weights, drawing->vocab, &drawing->sampling, uniform);
    if (token < 0) {
        tki_fail_as(&drawing->tk->env, TK_ERROR_NOT_FINITE, "tk_generate: a logit for position %lld is not finite",
                    (long long)draft->length);
    } else {
        draft->tokens[draft->length++] = token;
    }
    draft->done = token < 0 || draft->length - draft->prompt == drawing->count;
    return token;
}

static tki_draft tki_draft_of(int32_t *tokens, int64_t prompt, int64_t count) {
    tki_draft draft = TK_ZERO;
    draft.tokens = tokens;
    draft.prompt = prompt;
    draft.length = prompt;
    draft.done = count == 0;
    return draft;
}

/* ---- One sample ---- */

/* A token is penalised once, however often the text has it. */
static void tki_penalize_repeats(const tki_drawing *drawing, const tki_draft *draft, float *logits, double penalty) {
    float *const before = drawing->weights;
    memcpy(before, logits, (size_t)drawing->vocab * sizeof *logits);
    for (const int32_t *token = draft->tokens; token < draft->tokens + draft->length; token++) {
        if (*token < 0 || *token >= drawing->vocab) continue;
        const double logit = before[*token];
        logits[*token] = (float)(logit < 0 ? logit * penalty : logit / penalty);
    }
}

/* Completes the only draft, and returns the number of new tokens. */
static int64_t tki_generate_one(tki_drafts *drafts, const tki_drawing *drawing, const tk_generate_desc *desc) {
    tki_draft *draft = &drafts->list[0];
    const int64_t cached = draft->cached;
    *draft = tki_draft_of(desc->tokens, desc->prompt, desc->count);
    draft->cached = cached;
    while (!draft->done && tk_ok(drawing->tk)) {
        tki_advance_drafts(drafts);
        if (!draft->logits) continue;
        if (desc->repetition_penalty > 0)
            tki_penalize_repeats(drawing, draft, drafts->logits, desc->repetition_penalty);
        const int32_t token = tki_draw_token(drawing, draft, desc->draw);
        if (token >= 0 && desc->go_on && !desc->go_on(desc->user, token)) draft->done = true;
    }
    return draft->length - desc->prompt;
}

int64_t tk_generate(tk_model *model, tk_generate_desc desc) {
    tk_context *tk = tki_model_context(model);
    if (!tki_outside_blocks(tk, "tk_generate")) return 0;
    if (!desc.tokens || desc.prompt < 1 || desc.count < 0 || !tki_is_at_least(desc.temperature, 0)) {
        tki_fail(&tk->env,
                 "tk_generate needs a prompt of at least 1 token, and a count and a temperature of at least 0");
        return 0;
    }
    const tki_sampling sampling = {desc.temperature, desc.top_k, desc.top_p};
    const tki_drawing drawing = tki_drawing_open(model, "tk_generate", sampling, desc.count);
    if (!tki_is_at_least(desc.repetition_penalty, 0))
        tki_fail(&tk->env, "tk_generate: a repetition penalty cannot be %g", desc.repetition_penalty);
    const int64_t longest = tki_size_add(desc.prompt, tki_min(desc.count, TKI_TOO_LARGE));
    int64_t drawn = 0;
    if (desc.cache) {
        tki_drafts *kept = tki_kv_cache_resume(desc.cache, model, desc.tokens, desc.prompt, longest);
        if (kept) drawn = tki_generate_one(kept, &drawing, &desc);
        if (kept) tki_kv_cache_remember(desc.cache);
    } else {
        tki_drafts drafts = tki_drafts_open(model, 1, longest);
        if (drafts.count) drawn = tki_generate_one(&drafts, &drawing, &desc);
        tki_drafts_close(&drafts);
    }
    tki_free(&tk->env, drawing.weights);
    return drawn;
}

/* ---- Many samples ---- */

static int64_t tki_prompt_length(const tk_generate_batch_desc *desc, int64_t prompt) {
    return desc->prompt_lengths ? desc->prompt_lengths[prompt] : desc->prompt_length;
}

static int64_t tki_result_length(const tk_generate_batch_desc *desc) {
    return tki_size_add(desc->prompt_length, tki_min(desc->count, TKI_TOO_LARGE));
}

static bool tki_check_generate_batch(tki_env *env, const tk_generate_batch_desc *desc) {
    if (!desc->prompts || !desc->tokens || !desc->lengths || (desc->stop_count && !desc->stop_tokens))
        return tki_fail(env, "tk_generate_batch lacks its prompts, its stop tokens, or room for tokens and lengths");
    if (desc->prompt_count < 1 || desc->prompt_length < 1 || desc->samples < 1 || desc->count < 0 ||
        desc->stop_count < 0 || desc->micro_batch < 0)
        return tki_fail(env, "tk_generate_batch needs a prompt of at least 1 token, and no count can be negative");
    if (tki_size_mul(tki_size_mul(desc->prompt_count, desc->samples), tki_result_length(desc)) == TKI_TOO_LARGE)
        return tki_fail(env, "tk_generate_batch: the samples have too many tokens to count");
    for (int64_t i = 0; i < desc->prompt_count; i++)
        if (tki_prompt_length(desc, i) < 1 || tki_prompt_length(desc, i) > desc->prompt_length)
            return tki_fail(env, "tk_generate_batch: prompt %lld has a length of %lld, which is not 1 to %lld",
                            (long long)i, (long long)tki_prompt_length(desc, i), (long long)desc->prompt_length);
    return true;
}

static bool tki_is_stop_token(const tk_generate_batch_desc *desc, int32_t token) {
    for (int64_t i = 0; i < desc->stop_count; i++)
        if (desc->stop_tokens[i] == token) return true;
    return false;
}

/* Makes the drafts of those samples, in their rows of the result. */
static tki_drafts tki_start_samples(tk_model *model, const tk_generate_batch_desc *desc, tk_range samples) {
    int64_t longest_prompt = 1;
    for (int64_t sample = samples.first; sample < samples.first + samples.count; sample++)
        longest_prompt = tki_max(longest_prompt, tki_prompt_length(desc, sample / desc->samples));
    tki_drafts drafts = tki_drafts_open(model, samples.count, longest_prompt + desc->count);
    for (int64_t i = 0; i < drafts.count; i++) {
        const int64_t sample = samples.first + i;
        const int64_t prompt = sample / desc->samples;
        int32_t *row = desc->tokens + sample * tki_result_length(desc);
        drafts.list[i] = tki_draft_of(row, tki_prompt_length(desc, prompt), desc->count);
        drafts.list[i].has_previous_prompt = i > 0 && sample % desc->samples > 0;
        memcpy(row, desc->prompts + prompt * desc->prompt_length, (size_t)drafts.list[i].prompt * sizeof *row);
    }
    return drafts;
}

/* A pass may gather weights and send tokens to experts, so the ranks all run one as long as any of them needs it. */
static bool tki_any_rank_goes_on(tk_context *tk, const tki_drafts *drafts) {
    double goes_on = 0;
    for (int64_t i = 0; i < drafts->count; i++)
        if (!drafts->list[i].done) goes_on = 1;
    tk_largest_over(tk, TK_GROUP_DATA, &goes_on, 1);
    return goes_on > 0 && tk_ok(tk);
}

static void tki_generate_samples(tk_model *model, const tk_generate_batch_desc *desc, const tki_drawing *drawing,
                                 tk_range samples) {
    tki_drafts drafts = tki_start_samples(model, desc, samples);
    while (tki_any_rank_goes_on(drawing->tk, &drafts)) {
        tki_advance_drafts(&drafts);
        for (int64_t i = 0; i < drafts.count; i++) {
            tki_draft *draft = &drafts.list[i];
            const int64_t sample = samples.first + i;
            const int32_t token = draft->logits ? tki_draw_token(drawing, draft, desc->draw + (uint64_t)sample) : -1;
            if (token < 0) continue;
            const int64_t at = sample * tki_result_length(desc) + draft->length - 1;
            if (desc->log_probs) desc->log_probs[at] = tki_log_prob_of(draft->logits, drawing->vocab, token);
            if (tki_is_stop_token(desc, token)) draft->done = true;
        }
    }
    for (int64_t i = 0; i < drafts.count; i++) desc->lengths[samples.first + i] = drafts.list[i].length;
    tki_drafts_close(&drafts);
}

static void tki_clear_results(const tk_generate_batch_desc *desc) {
    const size_t samples = (size_t)(desc->prompt_count * desc->samples);
    const size_t tokens = samples * (size_t)tki_result_length(desc);
    memset(desc->tokens, 0, tokens * sizeof *desc->tokens);
    memset(desc->lengths, 0, samples * sizeof *desc->lengths);
    if (desc->log_probs) memset(desc->log_probs, 0, tokens * sizeof *desc->log_probs);
}

/* All ranks that run one copy of the model have the same samples. The first of them gives those to the others. */
static void tki_share_results(tk_context *tk, const tk_generate_batch_desc *desc) {
    if (tk_place_in(tk, TK_GROUP_DATA).size == 1) return;
    const bool is_first = tk_place_in(tk, TK_GROUP_TENSOR).rank == 0 && tk_place_in(tk, TK_GROUP_CONTEXT).rank == 0 &&
                          tk_place_in(tk, TK_GROUP_PIPELINE).rank == 0;
    if (!is_first) tki_clear_results(desc);
    const int64_t samples = desc->prompt_count * desc->samples;
    const int64_t tokens = samples * tki_result_length(desc);
    tki_merge_over_ranks(&tk->mesh, desc->tokens, tokens);
    tki_merge_over_ranks(&tk->mesh, desc->lengths, 2 * samples); /* Each is two words. */
    if (desc->log_probs) tki_merge_over_ranks(&tk->mesh, desc->log_probs, tokens);
}

void tk_generate_batch(tk_model *model, tk_generate_batch_desc desc) {
    tk_context *tk = tki_model_context(model);
    if (desc.samples == 0) desc.samples = 1;
    if (!tki_outside_blocks(tk, "tk_generate_batch") || !tki_check_generate_batch(&tk->env, &desc)) return;
    const tki_sampling sampling = {desc.temperature, desc.top_k, desc.top_p};
    const tki_drawing drawing = tki_drawing_open(model, "tk_generate_batch", sampling, desc.count);
    tki_clear_results(&desc);

    const int64_t samples = desc.prompt_count * desc.samples;
    const tk_range share = tk_share_of(tk, samples);
    const int64_t largest_share = tki_ceil_div(samples, tk_place_in(tk, TK_GROUP_DATA).size);
    const int64_t at_once = desc.micro_batch ? tki_min(desc.micro_batch, largest_share) : largest_share;
    for (int64_t done = 0; done < largest_share && tk_ok(tk); done += at_once) {
        const tk_range part = {share.first + done, tki_max(0, tki_min(at_once, share.count - done))};
        tki_generate_samples(model, &desc, &drawing, part);
    }
    if (tk_ok(tk)) tki_share_results(tk, &desc);
    tki_free(&tk->env, drawing.weights);
}
