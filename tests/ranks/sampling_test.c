/* Batched generation, against one sample at a time and against the logits of whole texts. */
#include "model/generate.h"
#include "ops/reduction.h"
#include "ranks/scenario.h"

#include <math.h>

enum { PROMPTS = 3, LONGEST = 29, SAMPLES = 3, COUNT = 6, ROWS = PROMPTS * SAMPLES, ROW = LONGEST + COUNT, STOP = 2 };

/* The longest runs past the context. */
static const int64_t prompt_lengths[PROMPTS] = {4, LONGEST, 1};

typedef struct generated {
    int32_t prompts[PROMPTS][LONGEST];
    int32_t tokens[ROWS][ROW];
    int64_t lengths[ROWS];
    float log_probs[ROWS][ROW];
} generated;

static tk_generate_batch_desc batch_desc(generated *g, int64_t micro_batch) {
    static const int32_t stop_tokens[] = {TINY_VOCAB + 5, STOP};
    for (int p = 0; p < PROMPTS; p++)
        for (int i = 0; i < LONGEST; i++)
            g->prompts[p][i] = (int32_t)tiny_draw((uint64_t)p, (uint64_t)i, 0, TINY_VOCAB - 1);
    return (tk_generate_batch_desc){.prompts = g->prompts[0],
                                    .prompt_count = PROMPTS,
                                    .prompt_length = LONGEST,
                                    .prompt_lengths = prompt_lengths,
                                    .samples = SAMPLES,
                                    .count = COUNT,
                                    .stop_tokens = stop_tokens,
                                    .stop_count = 2,
                                    .temperature = 1.5,
                                    .draw = 10,
                                    .top_k = 9,
                                    .micro_batch = micro_batch,
                                    .tokens = g->tokens[0],
                                    .lengths = g->lengths,
                                    .log_probs = g->log_probs[0]};
}

static bool goes_on(void *user, int32_t token) {
    (void)user;
    return token != STOP;
}

static double log_prob_after(tk_context *tk, tk_model *model, const int32_t *tokens, int64_t at) {
    const int64_t seen = tki_min(at, TINY_CONTEXT);
    const tiny_values logits = tiny_logits(tk, model, tokens + at - seen, 1, seen);
    const float *last = logits.at + (seen - 1) * TINY_VOCAB;
    double sum = 0;
    for (int id = 0; id < TINY_VOCAB; id++) sum += exp((double)last[id]);
    return last[tokens[at]] - log(sum);
}

static void check_samples(tk_context *tk, tk_model *model, const generated *g) {
    int stopped = 0;
    for (int row = 0; row < ROWS; row++) {
        int32_t alone[ROW] = {0};
        const int64_t prompt = prompt_lengths[row / SAMPLES];
        memcpy(alone, g->prompts[row / SAMPLES], (size_t)prompt * sizeof *alone);
        const tk_generate_desc desc = {alone, prompt, COUNT, 1.5, 10 + (uint64_t)row, 9, .go_on = goes_on};
        const int64_t length = prompt + tk_generate(model, desc);
        CHECKF(g->lengths[row] == length && memcmp(alone, g->tokens[row], sizeof alone) == 0, "sample %d", row);
        if (length < prompt + COUNT) stopped++;
        for (int64_t i = 0; i < ROW; i++) {
            const double wanted = i >= prompt && i < length ? log_prob_after(tk, model, alone, i) : 0;
            CHECK_NEAR(g->log_probs[row][i], wanted, 1e-5);
        }
    }
    CHECK(stopped > 0 && stopped < ROWS);
}

static tk_tensor adds_the_mean(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    return tk_gpt_block(tk, tk_add(tk, x, tk_reduce(tk, x, 1, TK_MEAN)), layer);
}

static tk_tensor scales_by_its_length(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    return tk_gpt_block(tk, tk_scale(tk, x, 1 + (double)tk_shape_of(tk, x).size[1] / 10), layer);
}

TEST(each_sample_of_a_batch_is_what_it_would_be_alone) {
    static const struct {
        tk_family family;
        tk_layer_fn block;
    } kinds[] = {{TK_GPT2, NULL}, {TK_MIXTRAL, NULL}, {TK_LLAMA, adds_the_mean}, {TK_LLAMA, scales_by_its_length}};
    for (int i = 0; i < TKI_COUNT(kinds); i++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tiny_family(kinds[i].family, 2);
        gpt.block = kinds[i].block;
        tk_model *model = tk_gpt(tk, gpt);
        generated g;
        tk_generate_batch(model, batch_desc(&g, 0));
        if (CHECK_OK(tk)) {
            CHECK(model->frame.habits.uncachable == (kinds[i].block != NULL));
            check_samples(tk, model, &g);
        }
        tk_close(tk);
    }
}

/* The outputs are the lengths, the tokens and the log-probabilities. */
static void generate_all(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    generated g = {0};
    tk_generate_batch(tk_gpt(tk, tiny_family(TK_MISTRAL, 2)), batch_desc(&g, micro_batch));
    tiny_values *out = &result->outputs;
    for (int row = 0; row < ROWS; row++) {
        out->at[out->count++] = (float)g.lengths[row];
        for (int i = 0; i < ROW; i++) {
            out->at[out->count++] = (float)g.tokens[row][i];
            out->at[out->count++] = g.log_probs[row][i];
        }
    }
}

TEST(batched_generation_is_alike_in_every_layout) { scenario_in_every_layout(generate_all); }

/* The turns of a conversation: after the first, one that adds to the text, one that rewrites its middle, one that
 * repeats the prompt, one that runs past the context, and one that comes back from there. */
static void hold_turns(tk_model *model, tk_kv_cache *cache, tiny_values *out) {
    static const struct {
        int64_t kept, added;
    } turns[] = {{0, 3}, {6, 4}, {5, 3}, {8, 0}, {10, TINY_CONTEXT - 12}, {7, 2}};
    int32_t tokens[TINY_CONTEXT + COUNT] = {0};
    for (int turn = 0; turn < TKI_COUNT(turns); turn++) {
        const int64_t prompt = turns[turn].kept + turns[turn].added;
        for (int64_t i = turns[turn].kept; i < prompt; i++)
            tokens[i] = (int32_t)tiny_draw((uint64_t)turn, (uint64_t)i, 0, TINY_VOCAB - 1);
        tk_generate(model, (tk_generate_desc){tokens, prompt, COUNT, 0.3, .cache = cache});
        for (int64_t i = 0; i < prompt + COUNT; i++) out->at[out->count++] = (float)tokens[i];
    }
}

TEST(a_kept_cache_gives_the_same_texts_for_less_work) {
    for (int family = 0; family <= TK_NANOCHAT; family++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_model *model = tk_gpt(tk, tiny_family((tk_family)family, 2));
        tiny_values plain = {0}, kept = {0};
        hold_turns(model, NULL, &plain);
        const double plain_flops = tk->device->flops;
        tk_kv_cache *cache = tk_kv_cache_new(model);
        hold_turns(model, cache, &kept);
        CHECKF(tiny_distance(&kept, &plain) == 0, "family %d", family);
        CHECK(tk->device->flops - plain_flops < plain_flops);
        tk_kv_cache_free(cache);
        CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0 && tk_close(tk) == 0);
    }
}

static void hold_turns_with_a_cache(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    (void)micro_batch;
    tk_model *model = tk_gpt(tk, tiny_family(TK_MISTRAL, 2));
    hold_turns(model, tk_kv_cache_new(model), &result->outputs);
}

TEST(a_kept_cache_is_alike_in_every_layout) { scenario_in_every_layout(hold_turns_with_a_cache); }

TEST(a_kept_cache_belongs_to_one_model_and_keeps_it_alive) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_kv_cache *cache = tk_kv_cache_new(model);
    int32_t tokens[2] = {0};
    tk_generate(tk_gpt(tk, tiny_gpt(1)), (tk_generate_desc){tokens, 1, 1, .cache = cache});
    CHECK_ERROR(tk, "belongs to another model");
    tk_model_free(model);
    CHECK_ERROR(tk, "a KV cache");
    CHECK(tk_close(tk) == 0);
}

/* With one new token, the prompt's pass is all the work. */
TEST(the_samples_of_a_prompt_share_its_pass) {
    double flops[2];
    for (int64_t samples = 1; samples <= 2; samples++) {
        tk_context *tk = tiny_open(TK_F32);
        generated g;
        tk_generate_batch_desc desc = batch_desc(&g, 0);
        desc.samples = samples;
        desc.count = 1;
        tk_generate_batch(tk_gpt(tk, tiny_gpt(1)), desc);
        flops[samples - 1] = tk->device->flops;
        CHECK(tk_close(tk) == 0);
    }
    CHECK(flops[0] > 0 && flops[0] == flops[1]);
}

TEST(prompts_that_cannot_be_continued_are_refused) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    generated g;
    tk_generate_batch_desc desc = batch_desc(&g, 0);
    desc.prompt_lengths = (const int64_t[]){4, 0, 1};
    tk_generate_batch(model, desc);
    CHECK_ERROR(tk, "prompt 1 has a length of 0");
    desc = batch_desc(&g, 0);
    desc.lengths = NULL;
    tk_generate_batch(model, desc);
    CHECK_ERROR(tk, "room for tokens and lengths");
    desc = batch_desc(&g, 0);
    g.prompts[2][0] = TINY_VOCAB;
    tk_generate_batch(model, desc);
    CHECK_ERROR(tk, "id 11 is outside the vocabulary");
    CHECK(tk_close(tk) == 0);
}

static void generate_once(tk_context *tk) {
    generated g;
    tk_generate_batch(tk_gpt(tk, tiny_gpt(1)), batch_desc(&g, 4));
}

TEST(batched_generation_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, generate_once);
}
