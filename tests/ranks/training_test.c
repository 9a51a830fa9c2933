/* Any layout gives the numbers of one process. */
#include "model/generate.h"
#include "model/watch.h"
#include "ranks/ranks.h"
#include "unit/models.h"

#include <math.h>
#include <stdlib.h>

enum { STEPS = 2, PROMPT = 3, GENERATED = 2 };

static tk_tensor qk_norm_block(tk_context *tk, tk_tensor x, const tk_layer *gpt_layer) {
    tk_layer layer = *gpt_layer;
    layer.heads = 8, layer.kv_heads = 4, layer.head_size = 6, layer.window = 5;
    tk_qkv a = tk_qkv_project(tk, "qkv", tk_rmsnorm(tk, "norm1", x), &layer);
    a.q = tk_rmsnorm(tk, "q_norm", a.q);
    a.k = tk_layernorm(tk, "k_norm", a.k);
    x = tk_linear(tk, "out", tk_attention(tk, "attn", a, &layer),
                  (tk_linear_desc){.width = layer.width, .split = TK_ROWS, .residual = x});
    const tk_linear_desc up = {.width = 24, .split = TK_COLUMNS, .activation = TK_RELU2, .dropout = 0.2};
    return tk_linear(tk, "down", tk_linear(tk, "up", tk_rmsnorm(tk, "norm2", x), up),
                     (tk_linear_desc){.width = layer.width, .split = TK_ROWS, .residual = x, .no_bias = true});
}

/* Gives each op a tensor that is cut in a way that does not suit it, and ties weights between blocks. */
static tk_tensor awkward_block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const int64_t width = layer->width;
    tk_tensor normed;
    const tk_tensor columns = tk_linear(
        tk, "columns", x,
        (tk_linear_desc){.width = width, .split = TK_COLUMNS, .residual = x, .norm = "fused", .normed = &normed});
    const tk_tensor plain = tk_linear(tk, "/shared", columns, (tk_linear_desc){.width = width, .dropout = 0.1});
    const tk_tensor again = tk_linear(tk, "again", columns, (tk_linear_desc){.width = width, .split = TK_COLUMNS});
    tk_qkv a = tk_qkv_project(tk, "qkv", normed, layer);
    a.q = tk_dropout(tk, "q_dropout", tk_rope(tk, a.q, layer), 0.2);
    a.k = tk_linear(tk, "per_head", a.k, (tk_linear_desc){.width = layer->head_size, .activation = TK_SILU});
    a.v = tk_add(tk, plain, tk_rope(tk, tk_scale(tk, again, 0.5), &(tk_layer){.head_size = 8}));
    const tk_tensor mixed = tk_add_positions(tk, "/positions", tk_attention(tk, "attn", a, layer));
    const tk_tensor words = tk_linear(tk, "/tokens", mixed, (tk_linear_desc){.width = TINY_VOCAB, .dropout = 0.3});
    const tk_tensor rows =
        tk_linear(tk, "rows", plain,
                  (tk_linear_desc){.width = width, .split = TK_ROWS, .activation = TK_GELU_TANH, .gated = true});
    const tk_tensor local = tk_linear(tk, "/shared", tk_add_positions(tk, "more", rows),
                                      (tk_linear_desc){.width = width, .residual = again});
    const tk_tensor unsplit =
        tk_linear(tk, "twice", rows, (tk_linear_desc){.width = width, .no_bias = true, .residual = local});
    const tk_tensor last =
        tk_linear(tk, "twice", rows, (tk_linear_desc){.width = width, .split = TK_COLUMNS, .residual = unsplit});
    return tk_layernorm(tk, "end", tk_linear(tk, "back", words, (tk_linear_desc){.width = width, .residual = last}));
}

typedef struct outcome {
    tiny_values start, gradients, end, watched;
    double losses[STEPS], norms[STEPS];
    int64_t count, updates;
    tk_score score;
    int32_t text[PROMPT + GENERATED];
} outcome;

typedef struct trial {
    uint64_t seed;
    int ranks;
    tk_context_desc desc;
    tk_gpt_desc gpt;
    tk_recompute recompute;
    const char *frozen;
    int64_t samples, micro_batch;
    double norm_p, tolerance;
    bool twice; /* two batches to a step */
    outcome alone;
} trial;

/* Before training, whose rounding four layers would magnify. Only the last stage of a pipeline sees the activation. */
static void watch(tk_context *tk, tk_model *model, tiny_values *seen) {
    const tk_place stage = tk_place_in(tk, TK_GROUP_PIPELINE);
    tk_watch(model, "block.3.qkv", NULL, NULL);
    tiny_logits(tk, model, (const int32_t[]){1, 2, 3}, 1, 3);
    const tk_array watched = stage.rank == stage.size - 1 ? tk_fetch(model, "block.3.qkv", false) : (tk_array){0};
    if (watched.values) memcpy(seen->at, watched.values, (size_t)(seen->count = watched.count) * sizeof(float));
    tk_unwatch(model);
}

static void train(tk_context *tk, const trial *t, outcome *o) {
    tk_model *model = tk_gpt(tk, t->gpt);
    tk_params *params = tk_params_of(model);
    if (t->frozen) tk_freeze(params, t->frozen);
    tk_set_recompute(model, t->recompute);
    if (t->desc.precision == TK_F16) tk_set_scaler(params, tk_static_scaler(64));
    /* A large epsilon, or Adam would make full steps of the rounding noise in a key's bias. */
    tk_optimizer *adamw = tk_adam(params, (tk_adam_desc){0.9, 0.95, 1e-2, 0.5, false});
    tk_set_weight_decay(adamw, "*.1.qkv.bias", 3);
    o->start = tiny_weights(params), o->count = tk_weight_count(params);
    if (o != &t->alone) o->watched = t->alone.watched;
    watch(tk, model, &o->watched);
    tiny_rows rows;
    for (uint64_t step = 0; step < STEPS; step++) {
        for (uint64_t half = 0; half <= t->twice; half++) {
            tk_batch batch = tiny_ragged_batch(&rows, t->seed + 2 * step + half, t->samples, 9);
            batch.micro_batch = t->micro_batch;
            o->losses[step] = tk_forward_backward(model, batch);
        }
        if (step) o->gradients = tiny_gradients(params);
        o->norms[step] = tk_step(adamw, (tk_step_desc){.lr = 0.05, .clip = 0.3, .norm_p = t->norm_p}).gradients.norm;
    }
    o->end = tiny_weights(params), o->updates = tk_updates(adamw);
    tk_evaluate(model, tiny_ragged_batch(&rows, t->seed + 9, 5, 7), &o->score);
    tk_generate(model, (tk_generate_desc){.tokens = o->text, .prompt = PROMPT, .count = GENERATED, .temperature = 1});
    CHECK_OK(tk);
}

static double off_by(double got, double want) { return fabs(got / want - 1); }

static void train_and_compare(tk_context *tk, void *user) {
    const trial *t = user;
    outcome *o = calloc(1, sizeof *o);
    if (!o) abort();
    train(tk, t, o);
    const outcome *want = &t->alone;
    const double errors[] = {
        1e3 * tiny_distance(&o->start, &want->start), tiny_distance(&o->gradients, &want->gradients),
        tiny_distance(&o->end, &want->end),           tiny_distance(&o->watched, &want->watched),
        off_by(o->losses[0], want->losses[0]),        off_by(o->losses[1], want->losses[1]),
        off_by(o->norms[0], want->norms[0]),          off_by(o->norms[1], want->norms[1]),
        off_by(o->score.loss, want->score.loss)};
    const tk_layout l = t->desc.layout;
    for (int i = 0; i < TKI_COUNT(errors); i++)
        CHECKF(errors[i] <= t->tolerance,
               "seed %d, %d ranks, tensor %d (sequence %d), context %d, expert %d, pipeline %d x %d, stage %d by %d: "
               "number %d is off by %g",
               (int)t->seed, t->ranks, l.tensor, l.sequence_parallel, l.context, l.expert, l.pipeline, l.virtual_stages,
               l.zero_stage, l.shard_degree, i, errors[i]);
    CHECK(o->count == want->count && o->updates == STEPS);
    CHECK(o->score.targets == want->score.targets && o->score.samples == 5);
    CHECK(t->desc.precision != TK_F32 || memcmp(o->text, want->text, sizeof o->text) == 0);
    free(o);
}

/* Gives each degree in turn, from a random one on, a share of the ranks that are left. */
static int draw_layout(tk_layout *l, uint64_t seed, bool mixture) {
    static const char *const placements[] = {"PDT", "DPT", "TPD"};
    static const int partitions[][4] = {{0, 4}, {3, 1}, {0, 1, 3}, {2, 1, 1}, {0, 2, 1, 1}, {1, 1, 1, 1}};
    uint64_t n = 100;
    int data, ranks = 1, *const degrees[] = {&l->tensor, &l->context, &l->pipeline, &data};
    for (int64_t i = 0, first = tiny_draw(seed, n++, 0, 3); i < 4; i++) {
        int *degree = degrees[(first + i) % 4];
        *degree = (int)tiny_draw(seed, n++, i ? 1 : 2,
                                 tki_min(tiny_draw(seed, 50 + (uint64_t)i, 0, 1) ? 2 : 4, MOST_RANKS / ranks));
        if (degree == &l->tensor && *degree == 3) *degree = 2;
        ranks *= *degree;
    }
    const int middle = data * l->context;
    l->placement = placements[tiny_draw(seed, n++, 0, 2)];
    l->sequence_parallel = tiny_draw(seed, n++, 0, 1), l->context_gathers = tiny_draw(seed, n++, 0, 1);
    l->zero_stage = (int)tiny_draw(seed, n++, 0, 3), l->bucket_bytes = tiny_draw(seed, n++, 0, 2) * 2000;
    if (l->zero_stage && tiny_draw(seed, n++, 0, 1)) l->shard_degree = middle % 3 == 0 ? 3 : 2 - middle % 2;
    if (mixture && middle % 2 == 0) l->expert = middle % 4 == 0 && tiny_draw(seed, n++, 0, 1) ? 4 : 2;
    l->shuffle_tokens = tiny_draw(seed, n++, 0, 1);
    l->virtual_stages = l->pipeline == 2 ? (int)tiny_draw(seed, n++, 1, 2) : 1;
    l->active_micro_batches = l->virtual_stages > 1 ? 0 : (int)tiny_draw(seed, n++, 0, 2);
    const int64_t split = l->pipeline > 1 ? tiny_draw(seed, n++, 0, 3) : 3;
    const int64_t chunks = (int64_t)l->pipeline * l->virtual_stages;
    if (split < 2) l->partition = partitions[2 * (chunks - 2) + split];
    l->balanced = split == 2;
    l->offload_activations = !tiny_draw(seed, n++, 0, 2), l->offload_horizon = (int)tiny_draw(seed, n++, 1, 3);
    l->offload_optimizer = !tiny_draw(seed, n++, 0, 3), l->offload_weights = !tiny_draw(seed, n++, 0, 3);
    return ranks;
}

static trial *drawn_trial(uint64_t seed, tk_type precision) {
    static const char *const frozen[] = {NULL, NULL, "tokens.*", "block.0.*", "*.bias"};
    static const double orders[] = {2, 2, 1.5, INFINITY};
    trial *t = calloc(1, sizeof *t);
    if (!t) abort();
    uint64_t n = 0;
    tk_layout *l = &t->desc.layout;
    const tk_family dense[] = {TK_GPT2,    TK_GEMMA3,  TK_GPT_NEOX, TK_PHI3,    TK_LLAMA3, TK_QWEN3,
                               TK_MISTRAL, TK_GRANITE, TK_QWEN2,    TK_SMOLLM3, TK_LLAMA};
    const bool has_experts = seed % 4 == 3;
    tk_family family = dense[seed / 4 % TKI_COUNT(dense)];
    if (precision != TK_F32) family = TK_GPT2; /* The tolerances for 16 bits are for this model's roundings. */
    if (has_experts) family = seed % 8 == 3 ? TK_MIXTRAL : TK_QWEN3_MOE;
    t->seed = t->desc.seed = seed, t->ranks = draw_layout(l, seed, has_experts), t->desc.precision = precision;
    t->gpt = tiny_gpt(4);
    t->gpt.heads = 4, t->gpt.tied = tiny_draw(seed, n++, 0, 1),
    t->gpt.block = seed % 4 == 1 ? qk_norm_block : awkward_block;
    t->gpt.vocab_multiple = tiny_draw(seed, n++, 0, 1) ? 1 : 8;
    if (seed % 4 == 0 || has_experts) {
        t->gpt = tiny_family(family, 4);
        if (l->expert) t->gpt.mixture.experts = 4;
        if (l->tensor == 4) t->gpt.kv_heads = 4;
        t->gpt.no_bias = false, t->gpt.mixture.z_loss = 0.1;
    }
    t->recompute.group = (int)tiny_draw(seed, n++, 0, 2);
    t->recompute.first = t->recompute.group ? (int)tiny_draw(seed, n++, 0, 2) : 0;
    t->frozen = frozen[tiny_draw(seed, n++, 0, 4)];
    t->samples = tiny_draw(seed, n++, 1, 12), t->micro_batch = tiny_draw(seed, n++, 0, 3);
    t->norm_p = orders[tiny_draw(seed, n++, 0, 3)], t->twice = !tiny_draw(seed, n++, 0, 2);
    return t;
}

static void run_trial(trial *t) {
    tk_context *alone =
        tk_open((tk_context_desc){.seed = t->seed, .precision = t->desc.precision, .threads = 1, .ranks.count = 1});
    train(alone, t, &t->alone);
    tk_close(alone);
    on_ranks(t->ranks, t->desc, train_and_compare, t);
    free(t);
}

/* TRIALS=N draws more of them. */
TEST(random_layouts_equal_one_process) {
    const char *wanted = getenv("TRIALS");
    const uint64_t trials = wanted ? strtoull(wanted, NULL, 10) : strcmp(ranks_transport, "threads") == 0 ? 90 : 9;
    for (uint64_t seed = 0; seed < trials; seed++) {
        trial *t = drawn_trial(seed, TK_F32);
        t->tolerance = 2e-5;
        run_trial(t);
    }
}

/* Masters that differ in a last bit may round to different weights, so these agree to a few 16-bit roundings. */
TEST(sixteen_bits_equal_one_process_at_each_stage) {
    for (int stage = 0; stage <= 3; stage++) {
        trial *t = drawn_trial(20 * (uint64_t)stage, stage % 2 ? TK_BF16 : TK_F16);
        t->ranks = 2, t->desc.layout = (tk_layout){.zero_stage = stage, .context = 1 + stage / 2};
        t->tolerance = t->desc.precision == TK_BF16 ? 0x1p-5 : 0x1p-8;
        run_trial(t);
    }
}
