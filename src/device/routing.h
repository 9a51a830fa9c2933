/* The arithmetic of a mixture's router for one token t, which every backend shares. tki_route_args has the contract.
 *
 * A route is one of a token's choices of an expert. A backend calls these in order: for Sinkhorn, tki_set_affinities
 * and then rounds of tki_balance_token; tki_route_token; and, once it has counted the routes, tki_route_terms. */
#pragma once
#include "device/kernels.h"

enum { TKI_SINKHORN_ROUNDS = 100 };
#define TKI_SINKHORN_TOLERANCE 1e-4F
#define TKI_SINKHORN_EPSILON 1e-8F

/* Whether a token has a target. One with none is routed, but has no part in the balance or in the auxiliary losses. */
TKI_INLINE bool tki_token_counts(const tki_route_args *args, int64_t t) {
    return !args->targets || args->targets[t] != TK_IGNORE;
}

/* [experts]: how many routes each expert has from tokens that count. */
TKI_INLINE int32_t *tki_counted_routes(const tki_route_args *args) { return args->counts + args->experts; }

/* Sinkhorn's workspace has a factor for each expert, a factor for each token, and then each token's affinities. */
TKI_INLINE float *tki_expert_factors(const tki_route_args *args) { return args->workspace; }
TKI_INLINE float *tki_token_factors(const tki_route_args *args) { return args->workspace + args->experts; }
TKI_INLINE float *tki_affinities(const tki_route_args *args, int64_t t) {
    return args->workspace + args->experts + args->tokens + t * args->experts;
}

TKI_INLINE float tki_top_logit(const tki_route_args *args, int64_t t) {
    float top = args->logits[t * args->experts];
    for (int64_t e = 1; e < args->experts; e++) top = fmaxf(top, args->logits[t * args->experts + e]);
    return top;
}

TKI_INLINE float tki_router_log_sum_exp(const tki_route_args *args, int64_t t) {
    const float top = tki_top_logit(args, t);
    float sum = 0;
    for (int64_t e = 0; e < args->experts; e++) sum += expf(args->logits[t * args->experts + e] - top);
    return top + logf(sum);
}

/* A token's affinities are exp(logit - its largest logit). */
TKI_INLINE void tki_set_affinities(const tki_route_args *args, int64_t t) {
    const float top = tki_top_logit(args, t);
    for (int64_t e = 0; e < args->experts; e++)
        tki_affinities(args, t)[e] = expf(args->logits[t * args->experts + e] - top);
}

/* Gives a token the factor that scales its row to a sum of 1 / `counted`, the number of tokens that count. */
TKI_INLINE void tki_balance_token(const tki_route_args *args, int64_t t, float counted) {
    float sum = 0;
    for (int64_t e = 0; e < args->experts; e++) sum += tki_affinities(args, t)[e] * tki_expert_factors(args)[e];
    tki_token_factors(args)[t] = tki_token_counts(args, t) ? 1 / counted / (sum + TKI_SINKHORN_EPSILON) : 0;
}

/* The best expert that is not among the token's first `made` choices. It returns a valid one even if scores are NaN. */
TKI_INLINE int32_t tki_next_choice(const tki_route_args *args, int64_t t, int64_t made) {
    int32_t best = -1;
    float best_score = 0;
    for (int32_t e = 0; e < args->experts; e++) {
        bool taken = false;
        for (int64_t j = 0; j < made; j++)
            if (args->choices[t * args->active + j] == e) taken = true;
        const float score = args->workspace ? tki_affinities(args, t)[e] * tki_expert_factors(args)[e]
                                            : args->logits[t * args->experts + e];
        if (!taken && (best < 0 || score > best_score)) {
            best = e;
            best_score = score;
        }
    }
    return best;
}

/* Whether a route's weight is its expert's probability among all experts. */
TKI_INLINE bool tki_weights_are_probabilities(const tki_route_args *args) {
    return args->router == TK_ROUTER_TOP_UNNORMALIZED || (args->router == TK_ROUTER_SINKHORN && args->active > 1);
}

/* Sets the token's choices, and their weights as tk_router describes them. */
TKI_INLINE void tki_route_token(const tki_route_args *args, int64_t t) {
    const int64_t k = args->active;
    const float *z = args->logits + t * args->experts;
    int32_t *chosen = args->choices + t * k;
    float *weights = args->weights + t * k;
    for (int64_t j = 0; j < k; j++) {
        if (args->router == TK_ROUTER_BALANCED) {
            chosen[j] = (int32_t)((t * k + j) % args->experts);
        } else {
            chosen[j] = tki_next_choice(args, t, j);
        }
    }

    if (args->router == TK_ROUTER_SINKHORN && k == 1) {
        weights[0] = 1 / (1 + expf(-z[chosen[0]]));
    } else if (tki_weights_are_probabilities(args)) {
        const float log_sum = tki_router_log_sum_exp(args, t);
        for (int64_t j = 0; j < k; j++) weights[j] = expf(z[chosen[j]] - log_sum);
    } else {
        /* The softmax over the chosen ones. */
        float top = z[chosen[0]];
        for (int64_t j = 1; j < k; j++) top = fmaxf(top, z[chosen[j]]);
        float sum = 0;
        for (int64_t j = 0; j < k; j++) {
            weights[j] = expf(z[chosen[j]] - top);
            sum += weights[j];
        }
        for (int64_t j = 0; j < k; j++) weights[j] /= sum;
    }
}

/* aux_loss x experts / all counted routes. */
TKI_INLINE float tki_load_factor(const tki_route_args *args) {
    int64_t all = 0;
    for (int64_t e = 0; e < args->experts; e++) all += tki_counted_routes(args)[e];
    return all > 0 ? args->aux_loss * (float)args->experts / (float)all : 0;
}

/* A token's load-balancing loss: that factor, times the sum over the experts of routes x probability. */
TKI_INLINE float tki_aux_term(const tki_route_args *args, int64_t t, float log_sum) {
    float sum = 0;
    for (int64_t e = 0; e < args->experts; e++)
        sum += (float)tki_counted_routes(args)[e] * expf(args->logits[t * args->experts + e] - log_sum);
    return sum * tki_load_factor(args);
}

/* Sets the token's load-balancing loss and its z-loss. */
TKI_INLINE void tki_route_terms(const tki_route_args *args, int64_t t) {
    const float log_sum = tki_router_log_sum_exp(args, t);
    args->terms[t] = tki_token_counts(args, t) ? tki_aux_term(args, t, log_sum) : 0;
    args->terms[args->tokens + t] = tki_token_counts(args, t) ? args->z_loss * log_sum * log_sum : 0;
}

/* Sets the token's dlogits. With p the softmax over all experts, w the weights and dot = w . dw, they are the sum of:
 *     loss_weight p (load factor x routes - aux term)    from the load-balancing loss
 *     loss_weight p 2 z_loss log_sum                     from the z-loss
 *     w (dw - dot) at the chosen experts                 from weights that are a softmax over the chosen, or a sigmoid
 *     w dw at the chosen experts, and -p dot at all      instead, from weights that are a softmax over all */
TKI_INLINE void tki_route_token_backward(const tki_route_args *args, int64_t t) {
    const int64_t k = args->active;
    const float *w = args->weights + t * k;
    const float *dw = args->dweights + t * k;
    float *dz = args->dlogits + t * args->experts;
    const float log_sum = tki_router_log_sum_exp(args, t);
    const float loss_weight = tki_token_counts(args, t) ? args->loss_weight : 0;
    const float load_factor = loss_weight * tki_load_factor(args);

    float dot = 0;
    for (int64_t j = 0; j < k; j++) dot += w[j] * dw[j];
    const bool softmax_over_all = tki_weights_are_probabilities(args);
    const float dot_at_all = softmax_over_all ? dot : 0;
    const float dot_at_chosen = softmax_over_all ? 0 : dot;

    const float common = loss_weight * (2 * args->z_loss * log_sum - tki_aux_term(args, t, log_sum)) - dot_at_all;
    for (int64_t e = 0; e < args->experts; e++) {
        const float p = expf(args->logits[t * args->experts + e] - log_sum);
        dz[e] = p * (common + load_factor * (float)tki_counted_routes(args)[e]);
    }
    for (int64_t j = 0; j < k; j++) dz[args->choices[t * k + j]] += w[j] * (dw[j] - dot_at_chosen);
}
