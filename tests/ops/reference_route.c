/* The reference for a mixture's router. Its backward pass is finite differences of the forward formulas. */
#include "ops/reference_route.h"

#include <math.h>
#include <stdlib.h>

static bool counts(const tki_route_args *a, int64_t t) { return !a->targets || a->targets[t] != TK_IGNORE; }

/* Token t, with `nudge` added to the logit of the expert `nudged`. */
typedef struct token {
    const tki_route_args *a;
    int64_t t, nudged;
    double nudge;
} token;

/* exp(logit). */
static double affinity(token x, int64_t e) {
    return exp(x.a->logits[x.t * x.a->experts + e] + (e == x.nudged ? x.nudge : 0));
}

static double total(token x) {
    double sum = 0;
    for (int64_t e = 0; e < x.a->experts; e++) sum += affinity(x, e);
    return sum;
}

/* Of the token's choice number j. */
static double weight(token x, int64_t j) {
    const int32_t *chosen = x.a->choices + x.t * x.a->active;
    const double own = affinity(x, chosen[j]);
    if (x.a->router == TK_ROUTER_SINKHORN) return x.a->active == 1 ? own / (1 + own) : own / total(x);
    if (x.a->router == TK_ROUTER_TOP_UNNORMALIZED) return own / total(x);
    double sum = 0;
    for (int64_t i = 0; i < x.a->active; i++) sum += affinity(x, chosen[i]);
    return own / sum;
}

static double aux_term(token x) {
    if (!counts(x.a, x.t)) return 0;
    const int32_t *counted_routes = x.a->counts + x.a->experts;
    double sum = 0;
    double routes = 0;
    for (int64_t e = 0; e < x.a->experts; e++) {
        sum += counted_routes[e] * affinity(x, e);
        routes += counted_routes[e];
    }
    return x.a->aux_loss * (double)x.a->experts * sum / routes / total(x);
}

static double z_term(token x) { return counts(x.a, x.t) ? x.a->z_loss * pow(log(total(x)), 2) : 0; }

/* Sinkhorn's rounds: finds a factor for each expert with which all get the same load. */
static void balance(const tki_route_args *a, double *factors) {
    double *sums = calloc((size_t)a->experts, sizeof *sums);
    double counted = 0;
    double change = 1;
    if (!sums) abort();
    for (int64_t t = 0; t < a->tokens; t++)
        if (counts(a, t)) counted++;
    for (int round = 0; round < 100 && change > 1e-4; round++) {
        for (token x = {.a = a}; x.t < a->tokens; x.t++) {
            double row = 0;
            for (int64_t e = 0; e < a->experts; e++) row += affinity(x, e) * factors[e];
            for (int64_t e = 0; e < a->experts && counts(a, x.t); e++) sums[e] += affinity(x, e) / row / counted;
        }
        change = 0;
        for (int64_t e = 0; e < a->experts; e++) {
            const double next = 1 / (double)a->experts / (sums[e] + 1e-8);
            change += fabs(next - factors[e]) / (double)a->experts;
            factors[e] = next;
            sums[e] = 0;
        }
    }
    free(sums);
}

/* An expert's place in the token's order is the number that beat it. */
static void choose(token x, const double *factors) {
    const tki_route_args *a = x.a;
    for (int32_t e = 0; e < a->experts; e++) {
        int64_t place = 0;
        for (int32_t other = 0; other < a->experts; other++) {
            const double lead = affinity(x, other) * factors[other] - affinity(x, e) * factors[e];
            if (lead > 0 || (lead == 0 && other < e)) place++;
        }
        if (a->router == TK_ROUTER_BALANCED) place = (e + a->experts - x.t * a->active % a->experts) % a->experts;
        if (place < a->active) a->choices[x.t * a->active + place] = e;
    }
}

/* Gives each route its slot in the order of the experts. Counts each expert's routes, and those of tokens that count.
 */
static void sort_by_expert(const tki_route_args *a) {
    int32_t slot = 0;
    for (int32_t e = 0; e < a->experts; e++) {
        a->counts[e] = 0;
        a->counts[a->experts + e] = 0;
        for (int64_t route = 0; route < a->tokens * a->active; route++) {
            if (a->choices[route] != e) continue;
            const int64_t t = route / a->active;
            a->slots[route] = slot;
            a->sources[slot] = (int32_t)t;
            slot++;
            a->counts[e]++;
            if (counts(a, t)) a->counts[a->experts + e]++;
        }
    }
}

void plain_route(const tki_route_args *a) {
    double *factors = calloc((size_t)a->experts, sizeof *factors);
    if (!factors) abort();
    for (int64_t e = 0; e < a->experts; e++) factors[e] = 1;
    if (a->workspace) balance(a, factors);
    for (token x = {.a = a}; x.t < a->tokens; x.t++) {
        choose(x, factors);
        for (int64_t j = 0; j < a->active; j++) a->weights[x.t * a->active + j] = (float)weight(x, j);
    }
    sort_by_expert(a);
    for (token x = {.a = a}; a->terms && x.t < a->tokens; x.t++) {
        a->terms[x.t] = (float)aux_term(x);
        a->terms[a->tokens + x.t] = (float)z_term(x);
    }
    free(factors);
}

/* The token's part of the loss, to first order in its weights. */
static double objective(token x) {
    double sum = x.a->loss_weight * (aux_term(x) + z_term(x));
    for (int64_t j = 0; j < x.a->active; j++) sum += x.a->dweights[x.t * x.a->active + j] * weight(x, j);
    return sum;
}

void plain_route_backward(const tki_route_args *a) {
    const double step = 1e-5;
    for (int64_t t = 0; t < a->tokens; t++) {
        for (int64_t e = 0; e < a->experts; e++) {
            const double above = objective((token){.a = a, .t = t, .nudged = e, .nudge = step});
            const double below = objective((token){.a = a, .t = t, .nudged = e, .nudge = -step});
            a->dlogits[t * a->experts + e] = (float)((above - below) / (2 * step));
        }
    }
}
