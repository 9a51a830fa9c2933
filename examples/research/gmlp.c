/* gMLP and aMLP (Liu and others, 2021): a layer that mixes positions by a learned matrix in place of attention. It is
 * GPT-NeoX's, with the residual that the paper has and NeoX lacks. */
#include "research.h"

static tk_tensor norm(tk_context *tk, const char *name, tk_tensor x, const tk_layer *layer) {
    return layer->rms ? tk_rmsnorm(tk, name, x) : tk_layernorm(tk, name, x);
}

/* g'[t] = bias[t] + the sum over s <= t of weight[t, s] g[s]. It starts as all ones. */
static tk_tensor mix_positions(tk_context *tk, tk_tensor g, int64_t context) {
    const int64_t length = tk_shape_of(tk, g).size[1];
    tk_tensor weight =
        tk_param(tk, "spatial.weight", (tk_param_desc){{2, {context, context}}, TK_ROLE_WEIGHT, tk_normal(0, 0)});
    tk_tensor bias = tk_param(tk, "spatial.bias", (tk_param_desc){{2, {context, 1}}, TK_ROLE_BIAS, tk_normal(1, 0)});
    weight = tk_lower_triangle(tk, tk_slice(tk, tk_slice(tk, weight, 0, 0, length), 1, 0, length), 0);
    g = tk_matmul(tk, weight, g);
    return tk_add(tk, g, tk_slice(tk, bias, 0, 0, length));
}

/* One causal head. */
static tk_tensor tiny_attention(tk_context *tk, tk_tensor z, int64_t width) {
    const tk_tensor all = tk_linear(tk, "attn_qkv", z, (tk_linear_desc){.width = 3 * width});
    tk_tensor parts[3];
    for (int i = 0; i < 3; i++) parts[i] = tk_slice(tk, all, -1, i * width, width);
    return tk_attention(tk, "attn", (tk_qkv){parts[0], parts[1], parts[2]}, &(tk_layer){.head_size = width});
}

tk_tensor gmlp_layer(tk_context *tk, tk_tensor x, const tk_layer *layer, int64_t attention_width) {
    const int64_t hidden = 4 * layer->width;
    const tk_tensor z = tk_linear(tk, "up", norm(tk, "norm1", x, layer),
                                  (tk_linear_desc){2 * hidden, .no_bias = true, .activation = layer->activation,
                                                   .init = layer->init, .split = TK_COLUMNS});
    tk_tensor gate =
        mix_positions(tk, norm(tk, "gate_norm", tk_slice(tk, z, -1, hidden, hidden), layer), layer->context);
    if (attention_width)
        gate = tk_linear(tk, "attn_out", tiny_attention(tk, z, attention_width),
                         (tk_linear_desc){.width = hidden, .residual = gate});
    return tk_linear(
        tk, "down", tk_multiply(tk, tk_slice(tk, z, -1, 0, hidden), gate),
        (tk_linear_desc){layer->width, .no_bias = true, .residual = x, .init = layer->output_init, .split = TK_ROWS});
}

static tk_tensor gmlp_block(tk_context *tk, tk_tensor x, const tk_layer *layer) { return gmlp_layer(tk, x, layer, 0); }
static tk_tensor amlp_block(tk_context *tk, tk_tensor x, const tk_layer *layer) { return gmlp_layer(tk, x, layer, 64); }

const experiment gmlp[] = {{"gmlp", .block = gmlp_block}, {"amlp", .block = amlp_block}, {0}};
