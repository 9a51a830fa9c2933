#include "models.h"

#include <math.h>
#include <stdlib.h>

enum { GUARD_BYTES = 64, GUARD = 0xA5 };

tk_context *tiny_open(tk_type precision) {
    return tk_open((tk_context_desc){.seed = 1, .precision = precision, .threads = 1, .ranks.count = 1});
}

tk_gpt_desc tiny_gpt(int64_t layers) {
    tk_gpt_desc gpt = tk_gpt_preset(TK_GPT2, layers, TINY_WIDTH, 2, TINY_VOCAB);
    gpt.context = TINY_CONTEXT;
    gpt.init_deviation = 0.2;
    gpt.vocab_multiple = 8;
    return gpt;
}

tk_gpt_desc tiny_gpt_without_dropout(int64_t layers) {
    tk_gpt_desc gpt = tiny_gpt(layers);
    gpt.embedding_dropout = gpt.attention_dropout = gpt.residual_dropout = 0;
    return gpt;
}

/* Gives the second layer, or the model's short lengths, what the published models have only later. */
static void vary_newer_family(tk_gpt_desc *gpt) {
    const tk_layer_set second = {"01"};
    gpt->kv_heads = 2;
    if (gpt->family == TK_QWEN2 || gpt->family == TK_GEMMA3) {
        gpt->window = 5;
        gpt->full_layers = second;
    }
    if (gpt->family == TK_QWEN3)
        gpt->rope = (tk_rope_desc){.base = 100, .factor = 4, .original_context = 16, .scaling = TK_ROPE_YARN};
    if (gpt->family == TK_QWEN3_MOE) {
        gpt->mixture = (tk_mixture){.experts = 3, .active = 2, .router = TK_ROUTER_TOP_UNNORMALIZED};
        gpt->dense_layers = second;
    }
    if (gpt->family == TK_GEMMA3) gpt->logit_cap = 3;
    if (gpt->family == TK_SMOLLM3) gpt->unrotated_layers = second;
    if (gpt->family == TK_PHI3)
        gpt->rope = (tk_rope_desc){.factor = 2,
                                   .original_context = 6,
                                   .scaling = TK_ROPE_LONGROPE,
                                   .short_factors = {1, 1.5F},
                                   .long_factors = {3, 7}};
}

tk_gpt_desc tiny_family(tk_family family, int64_t layers) {
    tk_gpt_desc gpt = tk_gpt_preset(family, layers, TINY_WIDTH, 4, TINY_VOCAB);
    gpt.context = TINY_CONTEXT, gpt.hidden = 24, gpt.vocab_multiple = 8;
    gpt.init_deviation = 0.2, gpt.init = gpt.output_init = TK_INIT_NORMAL;
    gpt.embedding_dropout = gpt.attention_dropout = gpt.residual_dropout = 0.1;
    if (family == TK_GPT_NEOX) gpt.rope.share = 0.5;
    if (family == TK_LLAMA3)
        gpt.rope = (tk_rope_desc){.base = 100, .factor = 4, .low = 1, .high = 3, .original_context = 16};
    if (family == TK_LLAMA3 || family == TK_MISTRAL || family == TK_MIXTRAL) {
        gpt.kv_heads = 2;
        gpt.head_size = 6;
    }
    if (family == TK_MISTRAL || family == TK_MIXTRAL) gpt.window = 5;
    if (family == TK_MIXTRAL) gpt.mixture.experts = 3;
    if (family >= TK_QWEN2) vary_newer_family(&gpt);
    return gpt;
}

tk_model *tiny_model(tk_context *tk, tk_model_fn forward, const void *args) {
    return tk_model_new(
        tk, (tk_model_desc){
                .forward = forward, .args = args, .vocab = TINY_VOCAB, .context = TINY_CONTEXT, .init_deviation = 0.2});
}

tk_model *tiny_five_token_model(tk_context *tk, int64_t padded) {
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.vocab = 5, gpt.vocab_multiple = padded, gpt.tied = false;
    tk_model *model = tk_gpt(tk, gpt);
    if (!model) return NULL;
    tiny_fill(model, "norm.weight", 0);
    tiny_fill(model, "norm.bias", 1);
    const tki_param *head = tki_params_find(model->params, "head.weight");
    CHECK(head->stored == padded * TINY_WIDTH);
    for (int64_t i = 0; i < head->stored; i++)
        ((float *)head->weights.data)[i] = i < head->info.count ? 0 : 100.0F / TINY_WIDTH;
    return model;
}

void tiny_fill(tk_model *model, const char *name, float value) {
    const tki_param *param = model ? tki_params_find(model->params, name) : NULL;
    CHECKF(param, "no parameter is named %s", name);
    for (int64_t i = 0; param && i < param->info.count; i++) tk_write_weights(model->params, name, i, 1, &value);
}

int64_t tiny_draw(uint64_t seed, uint64_t index, int64_t low, int64_t high) {
    return low + (int64_t)(tki_key_at(tki_key_at(0, seed), index) % (uint64_t)(high - low + 1));
}

tk_batch tiny_batch(tiny_rows *rows, uint64_t seed, int64_t samples, int64_t length) {
    if (samples > TINY_MOST_SAMPLES || samples * length > TKI_COUNT(rows->tokens)) abort();
    for (int64_t i = 0; i < samples * length; i++) {
        rows->tokens[i] = (int32_t)tiny_draw(seed, (uint64_t)i, 0, TINY_VOCAB - 1);
        rows->targets[i] = (rows->tokens[i] + 1) % TINY_VOCAB;
    }
    for (int64_t i = 0; i < samples; i++) rows->lengths[i] = length;
    return (tk_batch){rows->tokens, rows->targets, samples, length, .lengths = rows->lengths};
}

tk_batch tiny_ragged_batch(tiny_rows *rows, uint64_t seed, int64_t samples, int64_t length) {
    const tk_batch batch = tiny_batch(rows, seed, samples, length);
    for (int64_t i = 0; i < samples; i++) rows->lengths[i] = tiny_draw(seed + 1000, (uint64_t)i, 1, length);
    for (int64_t i = 0; i < samples * length; i++)
        if (i % length && !tiny_draw(seed + 2000, (uint64_t)i, 0, 3)) rows->targets[i] = TK_IGNORE;
    return batch;
}

tk_inputs tiny_inputs(tk_context *tk, tk_batch batch) {
    const tk_shape shape = {2, {batch.samples, batch.length}};
    tk_inputs inputs = {tk_tensor_new(tk, (tk_tensor_desc){.shape = shape, .ids = batch.tokens}), {0}};
    if (batch.targets) inputs.targets = tk_tensor_new(tk, (tk_tensor_desc){.shape = shape, .ids = batch.targets});
    return inputs;
}

/* Makes room for `count` more values, as zeros. */
static float *extend(tiny_values *values, int64_t count) {
    if (values->count + count > TINY_MOST_VALUES) abort();
    values->count += count;
    return memset(values->at + values->count - count, 0, (size_t)count * sizeof(float));
}

static tiny_values read_all(tk_params *params, void (*read)(tk_params *, const char *, int64_t, int64_t, float *)) {
    tiny_values values;
    values.count = 0;
    tk_param_info param;
    for (int64_t i = 0; (param = tk_param_at(params, i)).name; i++)
        read(params, param.name, 0, param.count, extend(&values, param.count));
    return values;
}

tiny_values tiny_weights(tk_params *params) { return read_all(params, tk_read_weights); }
tiny_values tiny_gradients(tk_params *params) { return read_all(params, tk_read_gradients); }

tiny_values tiny_logits(tk_context *tk, tk_model *model, const int32_t *tokens, int64_t samples, int64_t length) {
    tiny_values values = {0};
    const tk_inputs inputs = tiny_inputs(tk, (tk_batch){.tokens = tokens, .samples = samples, .length = length});
    const tk_tensor logits = tk_forward(model, inputs);
    const int64_t count = tki_elements(tk_shape_of(tk, logits));
    tk_read(tk, logits, 0, count, extend(&values, count));
    tk_drop(tk, logits);
    tk_drop(tk, inputs.tokens);
    return values;
}

tiny_values tiny_stored(const char *path, const char *name) {
    tiny_values values = {0};
    tki_env env;
    tki_env_init(&env, (tk_allocator){0});
    tki_safetensors reader;
    const tki_stored *tensor = tki_safetensors_open(&env, &reader, path) ? tki_safetensors_find(&reader, name) : NULL;
    if (tensor) tki_safetensors_read(&env, &reader, tensor, 0, tensor->count, extend(&values, tensor->count));
    CHECKF(tensor && !env.failed, "cannot read %s of %s: %s", name, path, env.message);
    tki_safetensors_close(&env, &reader);
    return values;
}

double tiny_norm(const tiny_values *values) {
    double sum = 0;
    for (int64_t i = 0; i < values->count; i++) sum += (double)values->at[i] * values->at[i];
    return sqrt(sum);
}

double tiny_distance(const tiny_values *got, const tiny_values *want) {
    if (got->count != want->count || !want->count) return tki_float_of(0x7F800000);
    double sum = 0;
    for (int64_t i = 0; i < want->count; i++) {
        const double difference = (double)got->at[i] - want->at[i];
        sum += difference * difference;
    }
    return sqrt(sum) / tiny_norm(want);
}

bool tiny_same(const tiny_values *a, const tiny_values *b) {
    return a->count == b->count && !memcmp(a->at, b->at, (size_t)a->count * sizeof(float)) && tiny_norm(a) != 0;
}

bool tiny_weights_are(tk_params *params, const tiny_values *want) {
    const tiny_values got = tiny_weights(params);
    return tiny_same(&got, want);
}

bool tiny_gradients_are(tk_params *params, const tiny_values *want) {
    const tiny_values got = tiny_gradients(params);
    return tiny_same(&got, want);
}

static void *guarded_new(int64_t count, int64_t size) {
    const size_t bytes = (size_t)((count + 1) * size) + (size_t)2 * GUARD_BYTES;
    char *memory = malloc(bytes);
    if (!memory) abort();
    memset(memory, GUARD, bytes);
    return memset(memory + GUARD_BYTES + size, 0, (size_t)(count * size));
}

static void guarded_free(void *data, int64_t count, int64_t size) {
    unsigned char *before = (unsigned char *)data - size - GUARD_BYTES, *after = (unsigned char *)data + count * size;
    bool whole = true;
    for (int i = 0; i < GUARD_BYTES; i++) whole &= before[size + i] == GUARD && after[i] == GUARD;
    CHECKF(whole, "a write went past a buffer of %lld elements", (long long)count);
    free(before);
}

tiny_buffers tiny_wrap(tk_context *tk, tk_type type, int64_t matrix_count) {
    tiny_buffers buffers = {{{"matrix", NULL, NULL, matrix_count, TK_ROLE_WEIGHT, .type = type},
                             {"bias", NULL, NULL, 1, TK_ROLE_BIAS, .type = type},
                             {"gain", NULL, NULL, 33, TK_ROLE_GAIN, .type = type}},
                            NULL};
    for (tk_segment *s = buffers.segments; s < buffers.segments + TINY_SEGMENTS; s++) {
        s->weights = guarded_new(s->count, tki_type_size(type));
        s->gradients = guarded_new(s->count, sizeof(float));
        tki_normals(s->gradients, s->role, 0, s->count);
        tki_narrow(s->weights, type, s->gradients, s->count);
        memset(s->gradients, 0, (size_t)s->count * sizeof(float));
    }
    buffers.params = tk_params_wrap(tk, buffers.segments, TINY_SEGMENTS);
    return buffers;
}

tiny_values tiny_fill_gradients(const tiny_buffers *buffers, uint64_t seed, float size) {
    tiny_values values = {0};
    for (const tk_segment *s = buffers->segments; s < buffers->segments + TINY_SEGMENTS; s++) {
        tki_normals(s->gradients, tki_key_at(seed, s->role), 0, s->count);
        for (int64_t i = 0; i < s->count; i++) s->gradients[i] *= i % 7 == 6 ? 0 : size;
        memcpy(extend(&values, s->count), s->gradients, (size_t)s->count * sizeof(float));
    }
    return values;
}

void tiny_unwrap(const tiny_buffers *buffers) {
    for (const tk_segment *s = buffers->segments; s < buffers->segments + TINY_SEGMENTS; s++) {
        guarded_free(s->weights, s->count, tki_type_size(s->type));
        guarded_free(s->gradients, s->count, sizeof(float));
    }
}

tk_gpt_desc tiny_gpt_for_fp8(tk_family family) {
    tk_gpt_desc gpt = tiny_family(family, 2);
    gpt.width = gpt.hidden = 32, gpt.heads = gpt.kv_heads = 2, gpt.head_size = 16, gpt.init_deviation = 0.1;
    if (family == TK_MIXTRAL) gpt.mixture.experts = 2, gpt.mixture.aux_loss = 0;
    return gpt;
}

tiny_values tiny_train_in_fp8(tk_context *tk, tk_gpt_desc gpt, int history, int recompute_group) {
    tk_model *model = tk_gpt(tk, gpt);
    tk_optimizer *adam = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_set_fp8(tk_params_of(model), (tk_fp8){.history = history});
    tk_set_recompute(model, (tk_recompute){.group = recompute_group});
    tiny_rows rows;
    tk_batch batch = tiny_batch(&rows, 0, 4, 4);
    batch.micro_batch = 1;
    for (int step = 0; step < 3; step++) {
        if (step) tk_step(adam, (tk_step_desc){0});
        tk_forward_backward(model, batch);
    }
    return tiny_gradients(tk_params_of(model));
}

tiny_values tiny_fp8_gradients(tk_context *tk, tk_gpt_desc gpt, int history, int recompute_group) {
    const tiny_values gradients = tiny_train_in_fp8(tk, gpt, history, recompute_group);
    CHECK_OK(tk);
    tk_close(tk);
    return gradients;
}
