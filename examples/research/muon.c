/* Muon (Jordan and others, 2024): a matrix moves along its momentum with the singular values brought near 1. The step
 * is scaled to the size of AdamW's (Liu and others, 2025), so one learning rate serves the other parameters too. */
#include "research.h"

#include <math.h>

/* Five Newton-Schulz rounds of x = a x + (b s + c s s) x, with s = x x^T. A stack of matrices works too. */
static tk_tensor orthogonalize(tk_context *tk, tk_tensor x) {
    const tk_tensor squares = tk_reduce(tk, tk_reduce(tk, tk_multiply(tk, x, x), -1, TK_SUM), -2, TK_SUM);
    x = tk_divide(tk, x, tk_add(tk, tk_apply(tk, squares, TK_SQRT), tk_constant(tk, 1e-7)));
    for (int round = 0; round < 5; round++) {
        const tk_tensor s = tk_matmul(tk, x, tk_transpose(tk, x, -1, -2));
        const tk_tensor factor = tk_add(tk, tk_scale(tk, s, -4.7750), tk_scale(tk, tk_matmul(tk, s, s), 2.0315));
        x = tk_add(tk, tk_scale(tk, x, 3.4445), tk_matmul(tk, factor, x));
    }
    return x;
}

static void update(tk_context *tk, tk_update *u, const void *args) {
    const double momentum = *(const double *)args;
    const int64_t rows = u->param.shape.size[u->param.shape.rank - 2],
                  columns = u->param.shape.size[u->param.shape.rank - 1];
    u->states[0] = tk_add(tk, tk_scale(tk, u->states[0], momentum), u->gradient);
    tk_tensor step = tk_add(tk, tk_scale(tk, u->states[0], momentum), u->gradient); /* Nesterov's */
    step = rows <= columns ? orthogonalize(tk, step)
                           : tk_transpose(tk, orthogonalize(tk, tk_transpose(tk, step, -1, -2)), -1, -2);
    const double rate = u->lr * 0.2 * sqrt((double)(rows > columns ? rows : columns));
    u->weights = tk_add(tk, tk_scale(tk, u->weights, 1 - u->lr * u->weight_decay), tk_scale(tk, step, -rate));
}

/* Embeddings, the head and the gains stay with AdamW. */
static void optimizer(tk_optimizer *optimizer, tk_adam_desc adam, int64_t steps) {
    static const double momentum = 0.95;
    (void)adam, (void)steps;
    tk_set_rule(optimizer, "*.qkv.weight|*.out.weight|*.up.weight|*.down.weight",
                (tk_rule){"muon", update, &momentum, .states = 1});
}

const experiment muon[] = {{"muon", .optimizer = optimizer}, {0}};
