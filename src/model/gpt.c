#include "model/gpt.h"

#include <math.h>
#include <stdio.h>

enum { TKI_MAX_LAYERS = 1 << 14, TKI_MAX_WIDTH = TKI_MAX_NORM_WIDTH };

tk_gpt_desc tk_gpt_preset(tk_family family, int64_t layers, int64_t width, int64_t heads, int64_t vocab) {
    tk_gpt_desc gpt = TK_ZERO;
    gpt.family = family;
    gpt.layers = layers, gpt.width = width, gpt.heads = heads, gpt.vocab = vocab;
    gpt.init_deviation = 0.02;
    gpt.norm_epsilon = 1e-5;
    gpt.output_init = TK_INIT_SCALED;
    gpt.begin_token = gpt.pad_token = -1;
    if (family == TK_GPT2) {
        gpt.context = 1024, gpt.activation = TK_GELU_TANH, gpt.tied = true;
        gpt.embedding_dropout = gpt.attention_dropout = gpt.residual_dropout = 0.1;
        return gpt;
    }
    gpt.positions = TK_POSITIONS_ROTARY, gpt.rope.share = 1, gpt.rope.base = 1e4;
    if (family == TK_GPT_NEOX) {
        gpt.context = 2048, gpt.activation = TK_GELU, gpt.rope.share = 0.25, gpt.parallel_residual = true;
        gpt.init = TK_INIT_SMALL, gpt.output_init = TK_INIT_WANG;
        return gpt;
    }
    gpt.context = 4096, gpt.activation = TK_SILU;
    gpt.rms = gpt.gated = gpt.no_bias = gpt.no_mlp_bias = true;
    if (family == TK_LLAMA) return gpt;
    gpt.context = 32768, gpt.hidden = width > 0 ? tki_size_mul(width, 7) / 2 : 0, gpt.kv_heads = heads % 8 ? heads : 8;
    if (family == TK_LLAMA3) gpt.context = 8192, gpt.rope.base = 5e5;
    if (family == TK_MISTRAL) gpt.window = 4096;
    if (family == TK_MIXTRAL) gpt.rope.base = 1e6, gpt.mixture.experts = 8, gpt.mixture.active = 2;
    return gpt;
}

static tk_tensor tki_gpt_norm(tk_context *tk, const char *name, tk_tensor x, bool rms) {
    return rms ? tk_rmsnorm(tk, name, x) : tk_layernorm(tk, name, x);
}

tk_tensor tk_gpt_mlp(tk_context *tk, tk_tensor x, tk_tensor residual, const tk_layer *layer) {
    const tk_layer missing = TK_ZERO;
    if (!layer) layer = &missing;
    const tk_experts_desc experts = {layer->mixture,    layer->width, layer->hidden,
                                     layer->activation, layer->gated, layer->residual_dropout,
                                     residual,          layer->init,  layer->output_init};
    if (layer->mixture.experts) return tk_experts(tk, "experts", x, experts);
    tk_linear_desc up = TK_ZERO, down = TK_ZERO;
    up.width = layer->hidden, up.activation = layer->activation, up.gated = layer->gated, up.init = layer->init;
    down.width = layer->width, down.dropout = layer->residual_dropout, down.residual = residual,
    down.init = layer->output_init;
    up.no_bias = down.no_bias = layer->no_mlp_bias;
    up.split = TK_COLUMNS, down.split = TK_ROWS;
    return tk_linear(tk, "down", tk_linear(tk, "up", x, up), down);
}

tk_tensor tk_gpt_block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_qkv qkv = tk_qkv_project(tk, "qkv", tki_gpt_norm(tk, "norm1", x, layer && layer->rms), layer);
    if (!layer || !tk_ok(tk)) return qkv.q;
    if (layer->rotary) qkv.q = tk_rope(tk, qkv.q, layer), qkv.k = tk_rope(tk, qkv.k, layer);
    tk_tensor normed = TK_ZERO;
    tk_linear_desc out = TK_ZERO;
    out.width = layer->width, out.no_bias = layer->no_bias, out.init = layer->output_init, out.split = TK_ROWS;
    out.dropout = layer->residual_dropout, out.residual = x;
    if (!layer->parallel_residual) out.norm = "norm2", out.rms = layer->rms, out.normed = &normed;
    const tk_tensor attended = tk_linear(tk, "out", tk_attention(tk, "attn", qkv, layer), out);
    if (layer->parallel_residual) normed = tki_gpt_norm(tk, "norm2", x, layer->rms);
    return tk_gpt_mlp(tk, normed, attended, layer);
}

static tk_init tki_gpt_init(const tk_gpt_desc *gpt, tk_init_method method) {
    const double layers = (double)gpt->layers, width = (double)gpt->width, s = gpt->init_deviation;
    const double deviations[] = {
        s, s / sqrt(2 * layers), s / sqrt(layers), sqrt(2 / (5 * width)), 2 / (layers * sqrt(width)), 1, 1, 0};
    tk_init init = tk_normal(0, deviations[method]);
    init.xavier = method >= TK_INIT_XAVIER_NORMAL, init.uniform = method == TK_INIT_XAVIER_UNIFORM;
    return init;
}

typedef struct tki_gpt_layer {
    tk_layer layer;
    tk_layer_fn block;
} tki_gpt_layer;

static void tki_gpt_run_layer(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const tki_gpt_layer *self = (const tki_gpt_layer *)args;
    out[0] = self->block(tk, in[0], &self->layer);
}

static tk_layer tki_gpt_layer_of(const tk_gpt_desc *gpt, int64_t index) {
    tk_layer layer = TK_ZERO;
    layer.index = index, layer.count = gpt->layers;
    layer.width = gpt->width, layer.hidden = gpt->hidden;
    layer.heads = gpt->heads, layer.kv_heads = gpt->kv_heads, layer.head_size = gpt->head_size,
    layer.window = gpt->window;
    layer.activation = gpt->activation;
    layer.attention_dropout = gpt->attention_dropout, layer.residual_dropout = gpt->residual_dropout;
    layer.init = tki_gpt_init(gpt, gpt->init), layer.output_init = tki_gpt_init(gpt, gpt->output_init);
    layer.no_bias = gpt->no_bias, layer.no_mlp_bias = gpt->no_mlp_bias, layer.gated = gpt->gated, layer.rms = gpt->rms;
    layer.parallel_residual = gpt->parallel_residual, layer.mixture = gpt->mixture;
    layer.rotary = gpt->positions == TK_POSITIONS_ROTARY, layer.rope = gpt->rope;
    layer.context = gpt->context, layer.user = gpt->user;
    return layer;
}

/* Drops x, so that it is kept only if the backward pass needs it, and returns its successor. */
static tk_tensor tki_replace(tk_context *tk, tk_tensor x, tk_tensor next) {
    tk_drop(tk, x);
    return next;
}

static tk_tensor tki_gpt_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    const tk_gpt_desc *gpt = (const tk_gpt_desc *)args;
    const tk_embedding_desc tokens = {gpt->width, 0, tki_gpt_init(gpt, gpt->init)};
    tk_tensor x = tk_embedding(tk, "tokens", inputs.tokens, tokens);
    if (gpt->positions == TK_POSITIONS_LEARNED) x = tki_replace(tk, x, tk_add_positions(tk, "positions", x));
    if (!tki_is_within(gpt->embedding_dropout, 0, 0))
        x = tki_replace(tk, x, tk_dropout(tk, "dropout", x, gpt->embedding_dropout));
    for (int64_t i = 0; i < gpt->layers; i++) {
        char name[32];
        snprintf(name, sizeof name, "block.%d", (int)i);
        const tki_gpt_layer layer = {tki_gpt_layer_of(gpt, i), gpt->block};
        tk_tensor next;
        const tk_block_desc block = {tki_gpt_run_layer, &x, 1, &next, 1, &layer, sizeof layer};
        tk_block(tk, name, block);
        x = tki_replace(tk, x, next);
    }
    const tk_head_desc head = {gpt->tied ? "tokens" : NULL, tokens.init};
    return tk_head(tk, "head", tki_gpt_norm(tk, "norm", x, gpt->rms), inputs.targets, head);
}

void tki_gpt_defaults(tk_gpt_desc *gpt) {
    if (!gpt->hidden)
        gpt->hidden = gpt->gated ? tki_round_up(tki_size_mul(gpt->width, 8) / 3, 64) : tki_size_mul(gpt->width, 4);
    if (!gpt->kv_heads) gpt->kv_heads = gpt->heads;
    if (!gpt->head_size && gpt->heads > 0) gpt->head_size = gpt->width / gpt->heads;
    if (!gpt->block) gpt->block = tk_gpt_block;
    if (tki_is_within(gpt->rope.share, 0, 0)) gpt->rope.share = 1;
    if (tki_is_within(gpt->rope.base, 0, 0)) gpt->rope.base = 1e4;
    tk_model_desc model = TK_ZERO;
    model.init_deviation = gpt->init_deviation, model.norm_epsilon = gpt->norm_epsilon;
    tki_model_defaults(&model);
    gpt->init_deviation = model.init_deviation, gpt->norm_epsilon = model.norm_epsilon;
}

tk_model *tk_gpt(tk_context *tk, tk_gpt_desc gpt) {
    if (!tk_ok(tk)) return NULL;
    if ((unsigned)gpt.family > TK_MIXTRAL) tki_fail(&tk->env, "no model family is numbered %d", gpt.family);
    if ((unsigned)gpt.positions > TK_POSITIONS_NONE || (unsigned)gpt.init > TK_INIT_ZERO ||
        (unsigned)gpt.output_init > TK_INIT_ZERO)
        tki_fail(&tk->env, "no kind of positions is numbered %d, or no init method %d or %d", gpt.positions, gpt.init,
                 gpt.output_init);
    if (gpt.layers < 1 || gpt.layers > TKI_MAX_LAYERS)
        tki_fail(&tk->env, "a GPT has 1 to %d layers, not %lld", TKI_MAX_LAYERS, (long long)gpt.layers);
    if (gpt.width < 1 || gpt.width > TKI_MAX_WIDTH)
        tki_fail(&tk->env, "a GPT's width is 1 to %d, not %lld", TKI_MAX_WIDTH, (long long)gpt.width);
    if (gpt.heads < 1 || (!gpt.head_size && gpt.width % gpt.heads))
        tki_fail(&tk->env, "%lld heads do not divide a width of %lld", (long long)gpt.heads, (long long)gpt.width);
    if (gpt.kv_heads < 0 || (gpt.kv_heads && gpt.heads % gpt.kv_heads))
        tki_fail(&tk->env, "%lld heads of keys and values do not divide %lld heads", (long long)gpt.kv_heads,
                 (long long)gpt.heads);
    if (!tk_ok(tk)) return NULL;
    tki_agree(&tk->mesh, (uint64_t)gpt.heads, "the number of heads"); /* which no parameter's shape shows */
    tki_gpt_defaults(&gpt);
    const tk_model_desc desc = {
        tki_gpt_forward,    &gpt,    sizeof gpt, gpt.vocab, gpt.context, gpt.init_deviation, gpt.norm_epsilon,
        gpt.vocab_multiple, gpt.lora};
    tk_model *model = tk_model_new(tk, desc);
    if (model) ((tk_gpt_desc *)model->own_args)->lora = model->desc.lora; /* with its defaults, and its own strings */
    return model;
}

const tk_gpt_desc *tki_gpt_desc_of(const tk_model *model) {
    return model->desc.forward == tki_gpt_forward ? (const tk_gpt_desc *)model->desc.args : NULL;
}
