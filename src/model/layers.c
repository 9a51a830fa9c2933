/* The layers. Each turns its name into a full one, asks the running model for its parameters under that name, says how
 * the ranks divide them, and calls an op. Like every call, a layer does nothing once an error is set, and it accepts a
 * NULL context. So none needs to check the result of the call before. */
#include "model/layers.h"

#include "model/lora.h"
#include "ops/attention.h"
#include "ops/concat.h"
#include "ops/constants.h"
#include "ops/embedding.h"
#include "ops/qkv.h"

/* ---- Parameters ---- */

static const tki_param_placement tki_placed_whole = TK_ZERO;
static const tk_init tki_standard_init = TK_ZERO;

static tki_param_placement tki_placed_as_vocabulary(void) {
    tki_param_placement placement = TK_ZERO;
    placement.vocabulary = true;
    return placement;
}

int64_t tki_width_of(tk_context *tk, const char *name, tk_tensor x) {
    const tki_value *value = tki_peek_any_real(tk, name, x);
    if (!value) return 0;
    const tk_shape shape = tki_whole_shape(value);
    return shape.size[shape.rank - 1];
}

static tk_tensor tki_weight(tk_context *tk, const char *owner, tk_shape shape, tk_init init,
                            tki_param_placement placement) {
    const tk_param_desc desc = {shape, TK_ROLE_WEIGHT, init};
    return tki_param_of(tk, owner, "weight", desc, placement);
}

/* A bias, or the gain of a norm, which is named "weight" as in PyTorch. */
static tk_tensor tki_vector(tk_context *tk, const char *owner, int64_t count, tk_role role,
                            tki_param_placement placement) {
    const tk_shape shape = {1, {count}};
    const tk_param_desc desc = {shape, role, tki_standard_init};
    return tki_param_of(tk, owner, role == TK_ROLE_BIAS ? "bias" : "weight", desc, placement);
}

static tki_norm_desc tki_norm_params(tk_context *tk, const char *full_name, int64_t width, tk_norm_desc kind) {
    const tk_model *model = tki_running_model(tk, full_name);
    tki_norm_desc desc = TK_ZERO;
    desc.name = full_name;
    desc.centered = !kind.rms;
    desc.epsilon = model ? model->desc.norm_epsilon : 0;
    if (kind.no_gain) return desc;
    desc.gain = tki_vector(tk, full_name, width, TK_ROLE_GAIN, tki_placed_whole);
    if (desc.centered) desc.bias = tki_vector(tk, full_name, width, TK_ROLE_BIAS, tki_placed_whole);
    return desc;
}

/* ---- Linears and experts ---- */

/* A gated linear has rows for two halves. A width that is not positive is left for the shape's check to report. */
static int64_t tki_weight_rows(int64_t width, bool gated) {
    return gated && width > 0 ? tki_size_mul(2, width) : width;
}

/* A weight is [out, in], so TK_COLUMNS, which divides the output's channels, splits its first axis. */
static tki_param_placement tki_linear_placement(tk_split split, const int64_t *pieces) {
    tki_param_placement placement = TK_ZERO;
    placement.split = split != TK_WHOLE;
    placement.axis = split == TK_ROWS ? 1 : 0;
    placement.pieces = split == TK_COLUMNS ? pieces : NULL;
    placement.fused_rows = pieces;
    placement.in_product = true;
    return placement;
}

/* tk_linear. If `pieces` is not NULL, the output has pieces of those widths, and the tensor group divides each. */
static tk_tensor tki_linear_layer(tk_context *tk, const char *name, tk_tensor x, tk_linear_desc desc,
                                  const int64_t *pieces) {
    name = tki_full_name(tk, name);
    if (tk && (desc.norm == NULL) != (desc.normed == NULL))
        tki_fail(&tk->env, "%s: a fused norm needs both its name and a place for its result", name);
    if (tk && (unsigned)desc.split > TK_ROWS) tki_fail(&tk->env, "%s: no split is numbered %d", name, desc.split);

    const int64_t halves[TKI_MOST_PIECES] = {desc.width, desc.width, 0};
    if (desc.gated) pieces = halves;
    const tki_param_placement placement = tki_linear_placement(desc.split, pieces);
    const int64_t rows = tki_weight_rows(desc.width, desc.gated);
    const tk_shape shape = tki_shape_2d(rows, tki_width_of(tk, name, x));
    const tk_tensor weight = tki_weight(tk, name, shape, desc.init, placement);

    tki_epilogue_desc epilogue = TK_ZERO;
    epilogue.activation = desc.activation;
    epilogue.dropout = desc.dropout;
    epilogue.residual = desc.residual;
    /* A tied weight keeps the placement of its first use, so the bias follows the weight, and not desc.split alone. */
    const bool splits_output = desc.split == TK_COLUMNS && tki_is_split_along(tki_use(tk, name, weight), 0);
    if (!desc.no_bias)
        epilogue.bias = tki_vector(tk, name, rows, TK_ROLE_BIAS, splits_output ? placement : tki_placed_whole);

    tki_norm_desc norm = TK_ZERO;
    if (desc.normed) {
        const tk_norm_desc kind = {desc.rms, desc.no_gain};
        norm = tki_norm_params(tk, tki_full_name(tk, desc.norm), desc.width, kind);
        desc.normed->id = 0;
    }
    const tki_lora_linear linear = {name, weight, epilogue.bias, placement, tki_adapted_parts(tk, name, rows, pieces)};
    if (!linear.parts.count)
        return tki_linear(tk, name, x, weight, epilogue, desc.gated, desc.normed ? &norm : NULL, desc.normed);

    /* An adapter's term comes between the product and the activation, so what follows it cannot be fused. */
    const int64_t mark = tki_mark(tk);
    tki_value *sum = tki_use(tk, name, tki_adapted(tk, &linear, x));
    epilogue.bias.id = 0;
    const tk_tensor y = tki_finish_op(tk, mark, name, tki_gate_and_epilogue(tk, name, sum, epilogue, desc.gated));
    if (desc.normed) *desc.normed = tki_norm(tk, y, norm);
    return y;
}

tk_tensor tk_linear(tk_context *tk, const char *name, tk_tensor x, tk_linear_desc desc) {
    return tki_linear_layer(tk, name, x, desc, NULL);
}

/* The expert group divides a stack [experts, out, in] along its first axis, and the tensor group along `axis`. */
static tki_param_placement tki_experts_placement(int axis, const int64_t *pieces) {
    tki_param_placement placement = TK_ZERO;
    placement.split = true;
    placement.axis = axis;
    placement.pieces = pieces;
    placement.fused_rows = pieces;
    placement.experts = true;
    placement.in_product = true;
    return placement;
}

tk_tensor tk_experts(tk_context *tk, const char *name, tk_tensor x, tk_experts_desc desc) {
    enum { OUT_AXIS = 1, IN_AXIS = 2 };
    name = tki_full_name(tk, name);
    const int64_t experts = desc.mixture.experts;
    const int64_t in = tki_width_of(tk, name, x);
    const int64_t halves[TKI_MOST_PIECES] = {desc.hidden, desc.hidden, 0};
    const tk_shape up_shape = {3, {experts, tki_weight_rows(desc.hidden, desc.gated), in}};
    const tk_shape down_shape = {3, {experts, desc.width, desc.hidden}};
    const tk_param_desc router = {tki_shape_2d(experts, in), TK_ROLE_WEIGHT, desc.init};
    const tk_param_desc up = {up_shape, TK_ROLE_WEIGHT, desc.init};
    const tk_param_desc down = {down_shape, TK_ROLE_WEIGHT, desc.output_init};

    tki_mixture_desc mixture = TK_ZERO;
    mixture.mixture = desc.mixture;
    mixture.router = tki_param_of(tk, name, "router.weight", router, tki_placed_whole);
    mixture.up = tki_param_of(tk, name, "up.weight", up, tki_experts_placement(OUT_AXIS, desc.gated ? halves : NULL));
    mixture.down = tki_param_of(tk, name, "down.weight", down, tki_experts_placement(IN_AXIS, NULL));
    mixture.gated = desc.gated;
    mixture.activation = desc.activation;
    mixture.epilogue.dropout = desc.dropout;
    mixture.epilogue.residual = desc.residual;
    return tki_mixture(tk, name, x, mixture);
}

/* ---- Norms and embeddings ---- */

tk_tensor tk_norm(tk_context *tk, const char *name, tk_tensor x, tk_norm_desc desc) {
    name = tki_full_name(tk, name);
    return tki_norm(tk, x, tki_norm_params(tk, name, tki_width_of(tk, name, x), desc));
}

tk_tensor tk_layernorm(tk_context *tk, const char *name, tk_tensor x) {
    const tk_norm_desc desc = TK_ZERO;
    return tk_norm(tk, name, x, desc);
}

tk_tensor tk_rmsnorm(tk_context *tk, const char *name, tk_tensor x) {
    tk_norm_desc desc = TK_ZERO;
    desc.rms = true;
    return tk_norm(tk, name, x, desc);
}

tk_tensor tk_embedding(tk_context *tk, const char *name, tk_tensor ids, tk_embedding_desc desc) {
    name = tki_full_name(tk, name);
    const tk_model *model = tki_running_model(tk, name);
    const int64_t vocab = model ? model->desc.vocab : 0;
    const int64_t count = desc.count ? desc.count : vocab;
    const tki_param_placement placement = count == vocab ? tki_placed_as_vocabulary() : tki_placed_whole;
    const tk_tensor table = tki_weight(tk, name, tki_shape_2d(count, desc.width), desc.init, placement);
    const tki_epilogue_desc nothing = TK_ZERO;
    return tki_embed(tk, name, ids, table, nothing);
}

tk_tensor tk_add_positions(tk_context *tk, const char *name, tk_tensor x) {
    name = tki_full_name(tk, name);
    const tk_model *model = tki_running_model(tk, name);
    const tk_shape shape = tki_shape_2d(model ? model->desc.context : 0, tki_width_of(tk, name, x));
    const tk_tensor table = tki_weight(tk, name, shape, tki_standard_init, tki_placed_whole);
    const tk_tensor no_ids = TK_ZERO;
    tki_epilogue_desc add_x = TK_ZERO;
    add_x.residual = x;
    return tki_embed(tk, name, no_ids, table, add_x);
}

/* ---- Attention ---- */

tk_qkv tk_qkv_project(tk_context *tk, const char *name, tk_tensor x, const tk_layer *layer) {
    tk_qkv qkv = TK_ZERO;
    const char *full_name = tki_full_name(tk, name);
    if (tk && (!layer || layer->heads < 1 || layer->head_size < 1 || layer->kv_heads < 0))
        tki_fail(&tk->env, "%s: the layer has to give its heads and their size", full_name);
    if (!tk_ok(tk) || !layer) return qkv;
    const int64_t kv_heads = layer->kv_heads ? layer->kv_heads : layer->heads;
    const int ranks = tk_place_in(tk, TK_GROUP_TENSOR).size;
    if (layer->heads % ranks || kv_heads % ranks)
        tki_fail(&tk->env, "%s: the tensor degree, %d, does not divide %lld heads with %lld for keys and values",
                 full_name, ranks, (long long)layer->heads, (long long)kv_heads);

    const int64_t heads[3] = {layer->heads, kv_heads, kv_heads};
    int64_t widths[3];
    tk_linear_desc desc = TK_ZERO;
    for (int i = 0; i < 3; i++) {
        widths[i] = tki_size_mul(heads[i], layer->head_size);
        desc.width = tki_size_add(desc.width, widths[i]);
    }
    desc.no_bias = layer->no_bias;
    desc.init = layer->init;
    desc.split = TK_COLUMNS;
    const tk_tensor packed = tki_linear_layer(tk, name, x, desc, widths);

    tk_tensor parts[3];
    tki_unpack_qkv(tk, full_name, packed, heads, layer->head_size, parts);
    qkv.q = parts[0];
    qkv.k = parts[1];
    qkv.v = parts[2];
    return qkv;
}

tk_tensor tk_rope(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_layer missing = TK_ZERO;
    if (!layer) layer = &missing;
    return tki_rope(tk, x, layer->head_size, &layer->rope);
}

/* Attention for a v[sample, position, heads, narrow] whose heads are narrower than those of q and k. The kernels take
 * one head size, so v is padded with zeros, and the channels that those give are dropped from the result. */
static tk_tensor tki_attention_of_narrow_v(tk_context *tk, const char *name, tk_qkv qkv, tk_shape v_shape,
                                           tki_attention_desc desc) {
    enum { CHANNEL_AXIS = 3 };
    const int64_t mark = tki_mark(tk);
    const int64_t samples = v_shape.size[0], positions = v_shape.size[1];
    const int64_t narrow = v_shape.size[CHANNEL_AXIS];
    const tk_shape padding = {1, {desc.head_size - narrow}};
    const tk_shape by_head = {4, {samples, positions, -1, desc.head_size}};
    const tk_shape joined = {3, {samples, positions, -1}};

    const tk_tensor padded_v = tk_concat(tk, qkv.v, tk_filled(tk, padding, 0), CHANNEL_AXIS);
    const tk_tensor operands[3] = {qkv.q, qkv.k, padded_v};
    tk_tensor y = tki_attention(tk, name, operands, desc);
    y = tk_reshape(tk, y, by_head);
    y = tk_slice(tk, y, CHANNEL_AXIS, 0, narrow);
    y = tk_reshape(tk, y, joined);
    return tki_finish_op(tk, mark, NULL, tki_use(tk, name, y));
}

tk_tensor tk_attention(tk_context *tk, const char *name, tk_qkv qkv, const tk_layer *layer) {
    const tk_layer missing = TK_ZERO;
    if (!layer) layer = &missing;
    name = tki_full_name(tk, name);
    tki_attention_desc desc = TK_ZERO;
    desc.head_size = layer->head_size;
    desc.causal = !layer->bidirectional;
    desc.window = layer->window;
    desc.dropout = layer->attention_dropout;
    desc.scale = layer->attention_scale;
    desc.mask = layer->mask;

    const tki_value *v = tki_use(tk, name, qkv.v);
    if (v) {
        const tk_shape shape = tki_whole_shape(v);
        if (shape.rank >= 4 && shape.size[3] < layer->head_size)
            return tki_attention_of_narrow_v(tk, name, qkv, shape, desc);
    }
    const tk_tensor operands[3] = {qkv.q, qkv.k, qkv.v};
    return tki_attention(tk, name, operands, desc);
}
