#include "model/generate.h"
#include "model/watch.h"
#include "models.h"

#include <math.h>

TEST(greedy_generation_takes_the_largest_logit_of_the_last_context_tokens) {
    enum { CONTEXT = 6, TOTAL = 20 };
    for (int variant = 0; variant < 6; variant++) {
        const int64_t prompt = variant % 2 ? CONTEXT + 3 : 1;
        tk_context *tk = tiny_open((tk_type)(variant / 2));
        tk_gpt_desc gpt = tiny_gpt(1);
        gpt.context = CONTEXT, gpt.tied = false, gpt.init_deviation = 1;
        tk_model *model = tk_gpt(tk, gpt);
        tiny_rows rows;
        tiny_batch(&rows, 1, 1, TOTAL + 1);
        const tiny_rows before = rows;
        tk_tape *open = tk_record(tk, (tk_tape_desc){0}); /* which must not turn dropout on */
        tk_generate(model, (tk_generate_desc){rows.tokens, prompt, .count = TOTAL - prompt});
        tk_tape_free(open);
        CHECK(!memcmp(rows.tokens, before.tokens, (size_t)prompt * 4) && rows.tokens[TOTAL] == before.tokens[TOTAL]);
        int changes = 0;
        for (int64_t at = prompt; at < TOTAL; at++) {
            const int64_t length = tki_min(at, CONTEXT);
            const tiny_values logits = tiny_logits(tk, model, rows.tokens + at - length, 1, length);
            const float *last = logits.at + (length - 1) * TINY_VOCAB;
            for (int i = 0; i < TINY_VOCAB; i++) CHECK(last[i] <= last[rows.tokens[at]]);
            changes += rows.tokens[at] != rows.tokens[at - 1];
        }
        CHECK(changes > 3 && tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0);
        CHECK(tk_close(tk) == 0);
    }
}

TEST(samples_follow_the_softmax_and_are_never_padding) {
    enum { DRAWS = 1500 };
    const float logits[5] = {0, 1, -1, 2, -30};
    for (int64_t padded = 8; padded <= 128; padded *= 16) {
        const double temperature = padded == 8 ? 1 : 2.5;
        tk_context *tk = tiny_open(TK_F32);
        tk_model *model = tiny_five_token_model(tk, padded);
        double total = 0;
        for (int64_t i = 0; i < 5; i++) {
            tk_write_weights(tk_params_of(model), "head.weight", i * TINY_WIDTH, 1, &logits[i]);
            total += exp(logits[i] / temperature);
        }
        int counts[5] = {0};
        for (uint64_t draw = 0; draw < DRAWS / 3; draw++) {
            int32_t tokens[4] = {0};
            tk_generate(model, (tk_generate_desc){tokens, 1, 3, temperature, .draw = draw});
            for (int i = 1; i < 4; i++)
                if (CHECK(tokens[i] >= 0 && tokens[i] < 5)) counts[tokens[i]]++;
        }
        for (int i = 0; i < 5; i++) {
            const double p = exp(logits[i] / temperature) / total;
            CHECK_NEAR(counts[i], DRAWS * p, 4 * sqrt(DRAWS * p * (1 - p)));
        }
        int32_t tokens[2] = {0};
        tk_generate(model, (tk_generate_desc){tokens, 1, 1, .temperature = 1e-300});
        CHECK(tokens[1] == 3);
        CHECK(tk_close(tk) == 0);
    }
}

TEST(a_sample_depends_on_its_draw_and_not_on_how_it_is_cut) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    int32_t whole[16] = {2}, cut[16] = {2}, other[16] = {2};
    tk_generate(model, (tk_generate_desc){whole, 1, 15, 1, .draw = 7});
    tk_generate(model, (tk_generate_desc){other, 1, 15, 1, .draw = 8});
    tk_generate(model, (tk_generate_desc){cut, 1, 5, 1, .draw = 7});
    tk_generate(model, (tk_generate_desc){cut, 6, 0, 1, .draw = 7});
    tk_generate(model, (tk_generate_desc){cut, 6, 10, 1, .draw = 7});
    CHECK(!memcmp(whole, cut, sizeof whole) && memcmp(whole, other, sizeof whole) != 0);
    CHECK(tk_close(tk) == 0);
}

TEST(top_k_and_top_p_keep_the_likeliest) {
    const float probabilities[5] = {0.05F, 0.4F, 0.15F, 0.25F, 0.15F};
    const struct {
        int64_t k;
        double p;
        int kept; /* a bit for each token */
    } cases[] = {{1, 0, 2},     {2, 0, 10},    {3, 0, 30},    {9, 1, 31}, {0, 0.39, 2},
                 {0, 0.41, 10}, {0, 0.66, 30}, {0, 0.96, 31}, {2, 0.6, 2}};
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tiny_five_token_model(tk, 8);
    for (int64_t i = 0; i < 5; i++)
        tk_write_weights(tk_params_of(model), "head.weight", i * TINY_WIDTH, 1, &(float){logf(probabilities[i])});
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        int32_t tokens[201] = {0};
        int seen = 0;
        tk_generate(model, (tk_generate_desc){tokens, 1, 200, 1, .top_k = cases[i].k, .top_p = cases[i].p});
        for (int at = 1; at <= 200; at++) seen |= 1 << tokens[at];
        CHECKF(seen == cases[i].kept, "case %d drew the tokens %#x", i, (unsigned)seen);
    }
    tk_generate(model, (tk_generate_desc){(int32_t[2]){0}, 1, 1, .top_p = 2});
    CHECK_ERROR(tk, "top_p is 0 to 1");
    tk_close(tk);
}

/* The logits that each token was drawn from, and the positions that the model ran on in all. */
typedef struct transcript {
    tiny_values logits;
    int64_t positions, tokens_left;
} transcript;

static void transcribe(void *user, tk_array array) {
    transcript *t = user;
    if (strcmp(array.name, "norm") == 0) t->positions += array.shape.size[1];
    for (int i = 0; strcmp(array.name, "head") == 0 && i < TINY_VOCAB; i++)
        t->logits.at[t->logits.count++] = array.values[array.count - TINY_VOCAB + i];
}

static bool count_down(void *user, int32_t token) { return token >= 0 && --((transcript *)user)->tokens_left; }

static tk_tensor two_way_block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_layer both = *layer;
    both.bidirectional = true;
    return tk_gpt_block(tk, x, &both);
}

TEST(the_cache_gives_the_logits_of_the_whole_prefix_from_one_position_each) {
    enum { PROMPT = 4, NEW = 9 };
    enum { BALANCED = TK_NANOCHAT + 1, TWO_WAY }; /* These come after the families, and cannot use the cache. */
    for (int variant = 0; variant <= TWO_WAY; variant++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tiny_family(variant < BALANCED ? (tk_family)variant : TK_MIXTRAL, 2);
        gpt.logit_cap = 0; /* A watch on the head would see its logits before the cap. */
        if (variant == BALANCED) gpt.mixture.router = TK_ROUTER_BALANCED;
        if (variant == TWO_WAY) gpt.block = two_way_block;
        tk_model *model = tk_gpt(tk, gpt);
        transcript t = {.tokens_left = NEW};
        int32_t tokens[TINY_CONTEXT] = {3, 1, 4, 1};
        tk_watch(model, "norm", transcribe, &t);
        tk_watch(model, "head", transcribe, &t);
        CHECK(tk_generate(model, (tk_generate_desc){tokens, PROMPT, 20, 2, .go_on = count_down, .user = &t}) == NEW);
        const int64_t run_again = variant == TK_PHI3 ? gpt.rope.original_context : 0; /* where LongRoPE changes */
        CHECK(t.positions == (variant >= BALANCED ? NEW * PROMPT + NEW * (NEW - 1) / 2 : PROMPT + NEW - 1 + run_again));
        tk_unwatch(model);
        tiny_values want = {0};
        for (int64_t length = PROMPT; length < PROMPT + NEW; length++) {
            const tiny_values all = tiny_logits(tk, model, tokens, 1, length);
            for (int i = 0; i < TINY_VOCAB; i++) want.at[want.count++] = all.at[all.count - TINY_VOCAB + i];
        }
        CHECK_NEAR(tiny_distance(&t.logits, &want), 0, 2e-6);
        CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0 && tk_close(tk) == 0);
    }
}

/* The catching up of a kept cache takes several passes here. */
TEST(a_kept_cache_runs_only_the_new_tokens_and_gives_their_logits) {
    enum { KEPT = 20, LONG = 170 };
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_family(TK_LLAMA, 2);
    gpt.context = LONG + 1;
    tk_model *model = tk_gpt(tk, gpt);
    int32_t tokens[LONG + 1];
    for (int i = 0; i < LONG; i++) tokens[i] = (int32_t)tiny_draw(1, (uint64_t)i, 0, TINY_VOCAB - 1);
    transcript plain = {0}, kept = {0};
    tk_watch(model, "head", transcribe, &plain);
    tk_generate(model, (tk_generate_desc){tokens, LONG, .count = 1});
    tk_unwatch(model);

    tk_kv_cache *cache = tk_kv_cache_new(model);
    tokens[KEPT]++;
    tokens[KEPT] %= TINY_VOCAB;
    tk_generate(model, (tk_generate_desc){tokens, LONG, 1, .cache = cache});
    tokens[KEPT] = (int32_t)tiny_draw(1, KEPT, 0, TINY_VOCAB - 1);
    tk_watch(model, "norm", transcribe, &kept);
    tk_watch(model, "head", transcribe, &kept);
    tk_generate(model, (tk_generate_desc){tokens, LONG, 1, .cache = cache});
    CHECK(kept.positions == LONG - KEPT);
    for (int i = 1; i <= TINY_VOCAB; i++)
        CHECK_NEAR(kept.logits.at[kept.logits.count - i], plain.logits.at[plain.logits.count - i], 1e-5);
    CHECK(tk_close(tk) == 0);
}

TEST(a_repetition_penalty_scales_the_logit_of_each_earlier_token_once) {
    enum { PROMPT = 4, NEW = 12 };
    const double penalty = 1.7;
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    int32_t tokens[PROMPT + NEW] = {3, 1, 3, 1}, plain[PROMPT + NEW] = {3, 1, 3, 1};
    tk_generate(model, (tk_generate_desc){plain, PROMPT, .count = NEW});
    tk_generate(model, (tk_generate_desc){tokens, PROMPT, NEW, 0, .repetition_penalty = penalty});
    CHECK(memcmp(tokens, plain, sizeof tokens) != 0);
    for (int length = PROMPT; length < PROMPT + NEW; length++) {
        tiny_values all = tiny_logits(tk, model, tokens, 1, length);
        float *logits = all.at + all.count - TINY_VOCAB;
        int best = 0;
        for (int id = 0; id < TINY_VOCAB; id++) {
            bool is_repeat = false;
            for (int i = 0; i < length; i++) is_repeat |= tokens[i] == id;
            if (is_repeat) logits[id] *= (float)(logits[id] < 0 ? penalty : 1 / penalty);
            if (logits[id] > logits[best]) best = id;
        }
        CHECK(tokens[length] == best);
    }
    CHECK(tk_close(tk) == 0);
}

static tk_tensor headless_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    return tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = 4});
}

TEST(generation_refuses_bad_prompts_and_bad_logits) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    int32_t tokens[3] = {1, TINY_VOCAB, -9};
    const tk_generate_desc impossible[] = {
        {NULL, 1, .count = 1}, {tokens, 0, .count = 1}, {tokens, 1, .count = -1}, {tokens, 1, 1, .temperature = -1}};
    for (int i = 0; i < TKI_COUNT(impossible); i++) {
        tk_generate(model, impossible[i]);
        CHECK_ERROR(tk, "tk_generate needs a prompt");
    }
    const tk_generate_desc desc = {tokens, 2, .count = 1};
    tk_generate(model, desc);
    CHECK_ERROR(tk, "id 11 is outside the vocabulary of 11");
    tokens[1] = 0;
    tk_generate(tiny_model(tk, headless_forward, NULL), desc);
    CHECK_ERROR(tk, "returned [1, 2, 4], not logits [1, 2, 11]");
    tiny_fill(model, "norm.bias", (float)tki_nan());
    tk_generate(model, desc);
    CHECK_ERROR(tk, "a logit for position 2 is not finite");
    CHECK(tokens[2] == -9);
    tk_close(tk);
}
