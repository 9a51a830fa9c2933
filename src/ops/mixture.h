/* A mixture of experts as one op. For each token x[in], the router chooses some experts e and their weights w:
 *     y[out] = the sum of w[e] down[e] activation(up[e] x)
 *
 * A route is one token's choice of one expert. The routes are sorted by expert, so that each expert's rows make one
 * matrix, and a route's place in that order is its slot. If the expert group divides the experts, the sorted rows are
 * dispatched to the ranks that have theirs. If the tensor group divides the hidden channels, every rank routes alike
 * and computes a partial y, and the ranks sum those.
 *
 * It saves its inputs, the routing, the results of `up` and of `down`, and any rows that were dispatched to this rank.
 * The backward pass sorts x and applies the activation again. */
#pragma once
#include "ops/gate.h"
#include "ops/map.h"

/* BEGIN PUBLIC */
/* No token is ever dropped. The two losses are means over the positions that have a target, and only those count toward
 * a balance. aux_loss, the Sinkhorn router and the balanced one look at the micro-batch, so they alone make a result
 * depend on how the batch is split.
 * With `active` 1, TK_ROUTER_TOP gives the chosen expert the weight 1, as transformers does, so the model's loss gives
 * the router no gradient. To train a router that chooses one expert, use TK_ROUTER_SINKHORN. */
typedef struct tk_mixture {
    int64_t experts, active; /* how many experts there are, and how many of them each token takes */
    tk_router router;
    /* The factor on the load-balancing loss, which is the number of experts times the sum, over the experts, of each
     * one's share of the routes times its mean probability. */
    double aux_loss;
    double z_loss; /* the factor on logsumexp(the router's logits)^2 */
} tk_mixture;
/* END PUBLIC */

enum { TKI_MAX_EXPERTS = 1024 };

typedef struct tki_mixture_desc {
    tk_mixture mixture;
    tk_tensor router; /* [experts, in] */
    tk_tensor up;     /* [experts, hidden, in], or with twice `hidden` if it is gated */
    tk_tensor down;   /* [experts, out, hidden] */
    bool gated;
    tk_activation activation;
    tki_epilogue_desc epilogue; /* applied to y */
} tki_mixture_desc;

TKI_API tk_tensor tki_mixture(tk_context *tk, const char *name, tk_tensor x, tki_mixture_desc desc);
