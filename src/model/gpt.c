/* The built-in transformer: an embedding, a stack of blocks, a norm and a head. It is one forward function, written on
 * public calls as a user's own would be, so it holds no code for devices, ranks or generation. It never looks at the
 * family: all that it does follows from the options. */
#include "model/gpt.h"

#include <math.h>
#include <stdio.h>

enum { TKI_MAX_WIDTH = TKI_MAX_NORM_WIDTH };

/* ---- One layer ---- */

static tk_tensor tki_gpt_norm(tk_context *tk, const char *name, tk_tensor x, const tk_layer *layer) {
    const tk_norm_desc desc = {layer->rms, layer->no_gain};
    return tk_norm(tk, name, x, desc);
}

/* A multiplier of 0 stands for none. */
static bool tki_multiplies(double multiplier) { return multiplier != 0 && multiplier != 1; }

/* The input of attention or of the MLP. */
static tk_tensor tki_branch_input(tk_context *tk, const char *norm, tk_tensor x, const tk_layer *layer) {
    return layer->norm_placement == TK_NORM_AFTER ? x : tki_gpt_norm(tk, norm, x, layer);
}

/* Whether a branch's last linear can add the residual itself, since nothing comes between the two. */
static bool tki_fuses_residual(const tk_layer *layer) {
    return layer->norm_placement == TK_NORM_BEFORE && !tki_multiplies(layer->residual_scale);
}

/* residual + residual_scale x norm(y), for a branch whose result y does not have the residual yet. */
static tk_tensor tki_join_branch(tk_context *tk, const char *norm, tk_tensor y, tk_tensor residual,
                                 const tk_layer *layer) {
    if (layer->norm_placement != TK_NORM_BEFORE) y = tki_gpt_norm(tk, norm, y, layer);
    if (tki_multiplies(layer->residual_scale)) y = tk_scale(tk, y, layer->residual_scale);
    return residual.id ? tk_add(tk, y, residual) : y;
}

static tk_tensor tki_gpt_experts(tk_context *tk, tk_tensor x, tk_tensor residual, const tk_layer *layer) {
    tk_experts_desc experts = TK_ZERO;
    experts.mixture = layer->mixture;
    experts.width = layer->width;
    experts.hidden = layer->hidden;
    experts.activation = layer->activation;
    experts.gated = layer->gated;
    experts.dropout = layer->residual_dropout;
    experts.residual = residual;
    experts.init = layer->init;
    experts.output_init = layer->output_init;
    return tk_experts(tk, "experts", x, experts);
}

static tk_tensor tki_gpt_feed_forward(tk_context *tk, tk_tensor x, tk_tensor residual, const tk_layer *layer) {
    if (layer->mixture.experts) return tki_gpt_experts(tk, x, residual, layer);

    tk_linear_desc up = TK_ZERO;
    up.width = layer->hidden;
    up.no_bias = layer->no_mlp_bias;
    up.activation = layer->activation;
    up.gated = layer->gated;
    up.init = layer->init;
    up.split = TK_COLUMNS;
    const tk_tensor hidden = tk_linear(tk, "up", x, up);

    tk_linear_desc down = TK_ZERO;
    down.width = layer->width;
    down.no_bias = layer->no_mlp_bias;
    down.dropout = layer->residual_dropout;
    down.residual = residual;
    down.init = layer->output_init;
    down.split = TK_ROWS;
    return tk_linear(tk, "down", hidden, down);
}

tk_tensor tk_gpt_mlp(tk_context *tk, tk_tensor x, tk_tensor residual, const tk_layer *layer) {
    const tk_layer missing = TK_ZERO; /* Its sizes of 0 make the linears report an error. */
    if (!layer) layer = &missing;
    if (tki_fuses_residual(layer)) return tki_gpt_feed_forward(tk, x, residual, layer);
    const tk_tensor none = TK_ZERO;
    return tki_join_branch(tk, "down_norm", tki_gpt_feed_forward(tk, x, none, layer), residual, layer);
}

static tk_qkv tki_gpt_qk_norm(tk_context *tk, tk_qkv qkv, const tk_layer *layer) {
    qkv.q = tki_gpt_norm(tk, "q_norm", qkv.q, layer);
    qkv.k = tki_gpt_norm(tk, "k_norm", qkv.k, layer);
    return qkv;
}

/* The heads' results, before the linear that joins them. */
static tk_tensor tki_gpt_attention(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_qkv qkv = tk_qkv_project(tk, "qkv", x, layer);
    /* A gain has to come before RoPE, which mixes channels. Without one, the norm comes after it, as in nanochat. */
    if (layer->qk_norm && !layer->no_gain) qkv = tki_gpt_qk_norm(tk, qkv, layer);
    if (layer->rotary) {
        qkv.q = tk_rope(tk, qkv.q, layer);
        qkv.k = tk_rope(tk, qkv.k, layer);
    }
    if (layer->qk_norm && layer->no_gain) qkv = tki_gpt_qk_norm(tk, qkv, layer);
    return tk_attention(tk, "attn", qkv, layer);
}

/* attended = x + attention(norm1(x)), and the result is attended + MLP(norm2(attended)). With a parallel residual, the
 * MLP reads norm2(x) instead. */
tk_tensor tk_gpt_block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_layer missing = TK_ZERO;
    if (!layer) layer = &missing;
    const tk_tensor heads = tki_gpt_attention(tk, tki_branch_input(tk, "norm1", x, layer), layer);

    tk_tensor mlp_input = TK_ZERO;
    tk_linear_desc out = TK_ZERO;
    out.width = layer->width;
    out.no_bias = layer->no_bias || layer->no_out_bias;
    out.dropout = layer->residual_dropout;
    out.init = layer->output_init;
    out.split = TK_ROWS;
    if (tki_fuses_residual(layer)) out.residual = x;
    if (tki_fuses_residual(layer) && !layer->parallel_residual) { /* The second norm reads this linear's result. */
        out.norm = "norm2";
        out.rms = layer->rms;
        out.no_gain = layer->no_gain;
        out.normed = &mlp_input;
    }
    tk_tensor attended = tk_linear(tk, "out", heads, out);
    if (!tki_fuses_residual(layer)) attended = tki_join_branch(tk, "out_norm", attended, x, layer);
    if (!out.normed) mlp_input = tki_branch_input(tk, "norm2", layer->parallel_residual ? x : attended, layer);
    return tk_gpt_mlp(tk, mlp_input, attended, layer);
}

/* ---- The whole model ---- */

static bool tki_is_init_method(tk_init_method method) { return (unsigned)method <= TK_INIT_NANOCHAT; }

static double tki_gpt_deviation(const tk_gpt_desc *gpt, tk_init_method method) {
    const double layers = (double)gpt->layers;
    const double width = (double)gpt->width;
    switch (method) {
    case TK_INIT_NORMAL: return gpt->init_deviation;
    case TK_INIT_SCALED: return gpt->init_deviation / sqrt(2 * layers);
    case TK_INIT_SINGLE_RESIDUAL: return gpt->init_deviation / sqrt(layers);
    case TK_INIT_SMALL: return sqrt(2 / (5 * width));
    case TK_INIT_WANG: return 2 / (layers * sqrt(width));
    case TK_INIT_XAVIER_NORMAL:
    case TK_INIT_XAVIER_UNIFORM: return 1; /* Each weight's shape then scales it. */
    case TK_INIT_NANOCHAT: return 1 / sqrt(width);
    case TK_INIT_ZERO: break;
    }
    return 0;
}

static tk_init tki_gpt_init(const tk_gpt_desc *gpt, tk_init_method method) {
    tk_init init = tk_normal(0, tki_gpt_deviation(gpt, method));
    init.xavier = method == TK_INIT_XAVIER_NORMAL || method == TK_INIT_XAVIER_UNIFORM;
    init.uniform = method == TK_INIT_XAVIER_UNIFORM || method == TK_INIT_NANOCHAT;
    return init;
}

static tk_init tki_embedding_init(const tk_gpt_desc *gpt) {
    if (gpt->init == TK_INIT_NANOCHAT && !gpt->tied) return tk_normal(0, 1);
    return tki_gpt_init(gpt, gpt->init);
}

static tk_init tki_head_init(const tk_gpt_desc *gpt) {
    if (gpt->init == TK_INIT_NANOCHAT) return tk_normal(0, 0.001);
    return tki_gpt_init(gpt, gpt->init);
}

static void tki_set_attention_of_layer(tk_layer *layer, const tk_gpt_desc *gpt) {
    layer->heads = gpt->heads;
    layer->head_size = gpt->head_size;
    layer->kv_heads = gpt->kv_heads;
    layer->qk_norm = gpt->qk_norm;
    layer->attention_scale = gpt->attention_scale;
    layer->window = tk_has_layer(&gpt->full_layers, layer->index) ? 0 : gpt->window;
    layer->rotary = gpt->positions == TK_POSITIONS_ROTARY && !tk_has_layer(&gpt->unrotated_layers, layer->index);
    layer->rope = gpt->rope;
    if (layer->window && gpt->window_rope_base > 0) {
        layer->rope.base = gpt->window_rope_base;
        layer->rope.factor = 0;
    }
}

tk_layer tki_gpt_layer_of(const tk_gpt_desc *gpt, int64_t index) {
    tk_layer layer = TK_ZERO;
    layer.index = index;
    layer.count = gpt->layers;
    layer.width = gpt->width;
    layer.hidden = gpt->hidden;
    layer.context = gpt->context;
    tki_set_attention_of_layer(&layer, gpt);
    layer.activation = gpt->activation;
    layer.gated = gpt->gated;
    if (!tk_has_layer(&gpt->dense_layers, index)) layer.mixture = gpt->mixture;
    if (layer.mixture.experts && gpt->expert_hidden) layer.hidden = gpt->expert_hidden;
    layer.norm_placement = gpt->norm_placement;
    layer.residual_scale = gpt->residual_scale;
    layer.rms = gpt->rms;
    layer.no_gain = gpt->no_gain;
    layer.parallel_residual = gpt->parallel_residual;
    layer.no_bias = gpt->no_bias;
    layer.no_out_bias = gpt->no_out_bias;
    layer.no_mlp_bias = gpt->no_mlp_bias;
    layer.attention_dropout = gpt->attention_dropout;
    layer.residual_dropout = gpt->residual_dropout;
    layer.init = tki_gpt_init(gpt, gpt->init);
    layer.output_init = tki_gpt_init(gpt, gpt->output_init);
    layer.user = gpt->user;
    return layer;
}

/* The arguments of a layer's block, which keeps a copy of them in case it is recomputed. */
typedef struct tki_gpt_layer {
    tk_layer layer;
    tk_layer_fn block;
} tki_gpt_layer;

static void tki_gpt_layer_body(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const tki_gpt_layer *self = (const tki_gpt_layer *)args;
    out[0] = self->block(tk, in[0], &self->layer);
}

static tk_tensor tki_gpt_run_layer(tk_context *tk, const tk_gpt_desc *gpt, int64_t index, tk_tensor x) {
    char name[32];
    snprintf(name, sizeof name, "block.%d", (int)index);
    const tki_gpt_layer args = {tki_gpt_layer_of(gpt, index), gpt->block};
    tk_tensor y = TK_ZERO;
    tk_block_desc block = TK_ZERO;
    block.run = tki_gpt_layer_body;
    block.inputs = &x;
    block.input_count = 1;
    block.outputs = &y;
    block.output_count = 1;
    block.args = &args;
    block.args_size = sizeof args;
    tk_block(tk, name, block);
    return y;
}

/* Drops x, so that it is kept only if the backward pass needs it, and returns its successor. */
static tk_tensor tki_replace(tk_context *tk, tk_tensor x, tk_tensor next) {
    tk_drop(tk, x);
    return next;
}

/* transformers rounds Gemma's sqrt(width) to the type of its weights, as Gemma did in training. */
static double tki_embedding_multiplier(const tk_context *tk, const tk_gpt_desc *gpt) {
    const double multiplier = gpt->embedding_scale > 0 ? gpt->embedding_scale : 1;
    if (!gpt->embedding_sqrt_width) return multiplier;
    float root = (float)sqrt((double)gpt->width);
    float narrowed;
    tki_narrow(&narrowed, tk->precision, &root, 1);
    tki_widen(&root, &narrowed, tk->precision, 1);
    return multiplier * root;
}

static tk_tensor tki_gpt_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    const tk_gpt_desc *gpt = (const tk_gpt_desc *)args;
    const tk_norm_desc norm = {gpt->rms, gpt->no_gain};
    tk_embedding_desc tokens = TK_ZERO;
    tokens.width = gpt->width;
    tokens.init = tki_embedding_init(gpt);
    tk_tensor x = tk_embedding(tk, "tokens", inputs.tokens, tokens);
    const double multiplier = tki_embedding_multiplier(tk, gpt);
    if (tki_multiplies(multiplier)) x = tki_replace(tk, x, tk_scale(tk, x, multiplier));
    if (gpt->positions == TK_POSITIONS_LEARNED) x = tki_replace(tk, x, tk_add_positions(tk, "positions", x));
    if (gpt->embedding_norm) x = tki_replace(tk, x, tk_norm(tk, "embedding_norm", x, norm));
    if (!tki_is_within(gpt->embedding_dropout, 0, 0)) /* A NaN goes in too, to be refused. */
        x = tki_replace(tk, x, tk_dropout(tk, "dropout", x, gpt->embedding_dropout));

    for (int64_t i = 0; i < gpt->layers; i++) x = tki_replace(tk, x, tki_gpt_run_layer(tk, gpt, i, x));

    tk_tensor normed = tk_norm(tk, "norm", x, norm);
    if (tki_multiplies(gpt->logit_divisor))
        normed = tki_replace(tk, normed, tk_scale(tk, normed, 1 / gpt->logit_divisor));
    tk_head_desc head = TK_ZERO;
    head.cap = gpt->logit_cap;
    head.tied_to = gpt->tied ? "tokens" : NULL;
    head.init = tki_head_init(gpt);
    if (gpt->head) return gpt->head(tk, normed, inputs, head, gpt->user);
    return tk_head(tk, "head", normed, inputs.targets, head);
}

/* ---- Making one ---- */

/* A gated MLP has three matrices in place of two, so 8/3 x width gives it as many weights as 4 x width does. */
static int64_t tki_gpt_usual_hidden(const tk_gpt_desc *gpt) {
    if (gpt->gated) return tki_round_up(tki_size_mul(gpt->width, 8) / 3, 64);
    return tki_size_mul(gpt->width, 4);
}

void tki_gpt_defaults(tk_gpt_desc *gpt) {
    if (!gpt->hidden) gpt->hidden = tki_gpt_usual_hidden(gpt);
    if (!gpt->kv_heads) gpt->kv_heads = gpt->heads;
    if (!gpt->head_size && gpt->heads > 0) gpt->head_size = gpt->width / gpt->heads;
    if (!gpt->block) gpt->block = tk_gpt_block;
    if (tki_is_within(gpt->rope.share, 0, 0)) gpt->rope.share = 1;
    if (tki_is_within(gpt->rope.base, 0, 0)) gpt->rope.base = 1e4;

    tk_model_desc model = TK_ZERO;
    model.init_deviation = gpt->init_deviation;
    model.norm_epsilon = gpt->norm_epsilon;
    tki_model_defaults(&model);
    gpt->init_deviation = model.init_deviation;
    gpt->norm_epsilon = model.norm_epsilon;
}

static bool tki_check_gpt_variations(tki_env *env, const tk_gpt_desc *gpt) {
    if ((unsigned)gpt->norm_placement > TK_NORM_AROUND)
        return tki_fail(env, "no placement of norms is numbered %d", gpt->norm_placement);
    if (!tki_is_layer_set(&gpt->full_layers) || !tki_is_layer_set(&gpt->unrotated_layers) ||
        !tki_is_layer_set(&gpt->dense_layers))
        return tki_fail(env, "a set of layers is a string of up to %d zeros and ones", TK_MAX_LAYER_PATTERN);
    const double largest = 1e30; /* well within a float's range, as its inverse is */
    const double multipliers[] = {gpt->embedding_scale, gpt->attention_scale, gpt->residual_scale, gpt->logit_divisor,
                                  gpt->window_rope_base};
    for (int i = 0; i < TKI_COUNT(multipliers); i++)
        if (!tki_is_within(multipliers[i], 0, 0) && !tki_is_within(multipliers[i], 1 / largest, largest))
            return tki_fail(env, "a GPT's multipliers and its window_rope_base are positive or 0, not %g",
                            multipliers[i]);
    return true;
}

/* Checks what no layer or op would. */
static bool tki_check_gpt(tki_env *env, const tk_gpt_desc *gpt) {
    if (!tki_is_family(gpt->family)) return tki_fail(env, "no model family is numbered %d", gpt->family);
    if ((unsigned)gpt->positions > TK_POSITIONS_NONE)
        return tki_fail(env, "no kind of positions is numbered %d", gpt->positions);
    if (!tki_is_init_method(gpt->init)) return tki_fail(env, "no init method is numbered %d", gpt->init);
    if (!tki_is_init_method(gpt->output_init)) return tki_fail(env, "no init method is numbered %d", gpt->output_init);
    if (gpt->layers < 1 || gpt->layers > TKI_MAX_LAYERS)
        return tki_fail(env, "a GPT has 1 to %d layers, not %lld", TKI_MAX_LAYERS, (long long)gpt->layers);
    if (gpt->vocab < 1) return tki_fail(env, "a GPT's vocabulary is 1 to 2^31 - 1, not %lld", (long long)gpt->vocab);
    if (gpt->width < 1 || gpt->width > TKI_MAX_WIDTH)
        return tki_fail(env, "a GPT's width is 1 to %d, not %lld", TKI_MAX_WIDTH, (long long)gpt->width);
    if (gpt->heads < 1 || (!gpt->head_size && gpt->width % gpt->heads))
        return tki_fail(env, "%lld heads do not divide a width of %lld", (long long)gpt->heads, (long long)gpt->width);
    if (gpt->kv_heads < 0 || (gpt->kv_heads && gpt->heads % gpt->kv_heads))
        return tki_fail(env, "%lld heads of keys and values do not divide %lld heads", (long long)gpt->kv_heads,
                        (long long)gpt->heads);
    return tki_check_gpt_variations(env, gpt);
}

tk_model *tk_gpt(tk_context *tk, tk_gpt_desc gpt) {
    if (!tk_ok(tk) || !tki_check_gpt(&tk->env, &gpt)) return NULL;
    /* The ranks compare their parameters' shapes, but those do not show the number of heads. */
    tki_agree(&tk->mesh, (uint64_t)gpt.heads, "the number of heads");
    tki_gpt_defaults(&gpt);

    tk_model_desc desc = TK_ZERO;
    desc.forward = tki_gpt_forward;
    desc.args = &gpt;
    desc.args_size = sizeof gpt;
    desc.vocab = gpt.vocab;
    desc.context = gpt.context;
    desc.init_deviation = gpt.init_deviation;
    desc.norm_epsilon = gpt.norm_epsilon;
    desc.vocab_multiple = gpt.vocab_multiple;
    desc.lora = gpt.lora;
    desc.group = gpt.group;
    desc.frozen = gpt.frozen;
    tk_model *model = tk_model_new(tk, desc);
    if (!model) return NULL;
    model->is_built_in = gpt.block == tk_gpt_block && !gpt.head;
    /* The model's copy of `lora` has its defaults filled in, and strings that do not depend on the caller's. */
    ((tk_gpt_desc *)model->own_args)->lora = model->desc.lora;
    return model;
}

const tk_gpt_desc *tki_gpt_desc_of(const tk_model *model) {
    return model->desc.forward == tki_gpt_forward ? (const tk_gpt_desc *)model->desc.args : NULL;
}
