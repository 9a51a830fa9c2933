/* A block that normalises each head's queries and keys, and has a squared ReLU. As it stands it runs on a GPU, in 16
 * bits, recomputed, sharded and pipelined, and its parameters land in checkpoints. */
#include "research.h"

/* Parameters are created on first use, by name, under the block's scope. */
static tk_tensor block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_qkv a = tk_qkv_project(tk, "qkv", tk_rmsnorm(tk, "norm1", x), layer);
    a.q = tk_rope(tk, tk_rmsnorm(tk, "q_norm", a.q), layer);
    a.k = tk_rope(tk, tk_rmsnorm(tk, "k_norm", a.k), layer);
    x = tk_linear(tk, "out", tk_attention(tk, "attn", a, layer),
                  (tk_linear_desc){.width = layer->width, .split = TK_ROWS, .residual = x});
    tk_tensor h = tk_linear(tk, "up", tk_rmsnorm(tk, "norm2", x),
                            (tk_linear_desc){.width = 4 * layer->width, .split = TK_COLUMNS, .activation = TK_RELU2});
    return tk_linear(tk, "down", h, (tk_linear_desc){.width = layer->width, .split = TK_ROWS, .residual = x});
}

const experiment qk_norm[] = {{"qk_norm", .block = block}, {0}};
