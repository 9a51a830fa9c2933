/* Mixtures of experts. See mixture.h. */
#include "ops/mixture.h"

#include "ops/shuffle.h"

/* A node's inputs and extras. */
enum { TKI_MIXTURE_X, TKI_ROUTER, TKI_UP, TKI_DOWN, TKI_MIXTURE_INPUTS };
enum { TKI_ROUTING, TKI_UP_RESULTS, TKI_DOWN_RESULTS, TKI_TARGETS, TKI_RECEIVED_ROWS, TKI_MIXTURE_EXTRAS };

/* A node's state. A copy of the plan's counts follows it. */
typedef struct tki_mixture_state {
    tki_route_args route;
    tk_activation activation;
    bool gated;
    bool in_fp8;
    bool expert_parallel;
    tki_dispatch plan;   /* with a run for each of a rank's experts */
    int64_t expert_rows; /* that this rank's experts get, or 1 if they get none */
} tki_mixture_state;

/* ---- Steps that both passes take ---- */

typedef enum tki_expert_product {
    TKI_FORM_Y,     /* y = x weight^T */
    TKI_FORM_X,     /* x = y weight, for an input's gradient */
    TKI_FORM_WEIGHT /* weight = y^T x, for a weight's gradient */
} tki_expert_product;

/* Runs one product for each expert, on its rows of x[rows, in] and y[rows, out] and its matrix of weight[experts, out,
 * in]. Only TKI_FORM_WEIGHT takes a `dweight`. Nothing runs if the output is absent. */
static void tki_multiply_experts(tk_context *tk, tki_expert_product product, const tki_mixture_state *state,
                                 const tki_value *param, tki_view x, tki_view dweight, tki_view y) {
    const int64_t out = param->shape.size[1];
    const int64_t in = param->shape.size[2];
    const tki_scaling *scalings = state->in_fp8 && param->param.provider ? param->param.provider->scalings : NULL;
    for (int64_t expert = 0; expert < param->shape.size[0] && tk_ok(tk); expert++) {
        const int64_t rows = tki_rows_received(tk, state->plan, expert);
        if (rows == 0) continue;
        const int64_t mark = tki_mark(tk);
        tki_factor x_factor = tki_factor_of(x, scalings, TKI_OF_INPUT);
        tki_factor y_factor = tki_factor_of(y, scalings, TKI_OF_GRADIENT);
        x_factor.rows_vary = true;
        y_factor.rows_vary = true;
        if (product == TKI_FORM_Y) {
            const tki_factor weight = tki_factor_of_weight(tk, param, scalings, expert);
            tki_multiply_factors(tk, y, x_factor, weight, TKI_B_TRANSPOSED, rows, out, in);
        } else if (product == TKI_FORM_X) {
            const tki_factor weight = tki_factor_of_weight(tk, param, scalings, expert);
            tki_multiply_factors(tk, x, y_factor, weight, TKI_NEITHER, rows, in, out);
        } else {
            const tki_view matrix = tki_view_at(dweight, expert * out, 0);
            tki_multiply_factors(tk, matrix, y_factor, x_factor, TKI_A_TRANSPOSED, out, in, rows);
        }
        tki_unwind(tk, mark);
        x = tki_view_at(x, rows, 0);
        y = tki_view_at(y, rows, 0);
    }
}

/* A new value with a row for each route of this rank's tokens. */
static tki_value *tki_rows_by_slot(tk_context *tk, const tki_route_args *route, int64_t columns) {
    return tki_value_new(tk, tk->precision, tki_shape_2d(route->tokens * route->active, columns));
}

/* A new value with a row for each route to this rank's experts. */
static tki_value *tki_rows_by_expert(tk_context *tk, const tki_mixture_state *state, int64_t columns) {
    return tki_value_new(tk, tk->precision, tki_shape_2d(state->expert_rows, columns));
}

/* Where the rows of `home` are while the experts work on them. Without expert parallelism, that is `home` itself. */
static tki_view tki_room_at_experts(tk_context *tk, const tki_mixture_state *state, tki_view home) {
    if (!state->expert_parallel || !home.data) return home;
    return tki_matrix(tki_rows_by_expert(tk, state, home.stride));
}

static void tki_move_expert_rows(tk_context *tk, const tki_mixture_state *state, tki_view home, tki_view at_experts,
                                 tki_dispatch_direction direction) {
    if (state->expert_parallel && home.data) tki_dispatch_rows(tk, state->plan, home, at_experts, direction);
}

/* Each slot's token. It is an embedding's lookup, with x as the table. */
static tki_view tki_sorted_rows(tk_context *tk, const tki_route_args *route, const tki_value *x) {
    tki_embed_args args = TK_ZERO;
    args.rows = route->tokens * route->active;
    args.columns = tki_columns(x);
    args.lookup.ids = route->sources;
    args.lookup.positions = 1;
    args.lookup.count = route->tokens;
    args.table = tki_matrix(x);
    args.then.out = tki_matrix(tki_rows_by_slot(tk, route, args.columns));
    tki_run_embed(tk->device, &args);
    return args.then.out;
}

/* The activation of z, the results of `up`. */
static tki_view tki_hidden_rows(tk_context *tk, const tki_mixture_state *state, const tki_value *z) {
    tki_gate_args args = tki_gate_of(z, state->activation, state->gated);
    args.y = tki_matrix(tki_rows_by_expert(tk, state, args.columns));
    tki_run_gate(tk->device, &args);
    return args.y;
}

/* The arguments for summing each token's rows of x[slots, columns], with the router's weights. */
static tki_combine_args tki_combine_of(const tki_route_args *route, tki_view x, int64_t columns) {
    tki_combine_args args = TK_ZERO;
    args.tokens = route->tokens;
    args.active = route->active;
    args.columns = columns;
    args.slots = route->slots;
    args.weights = route->weights;
    args.x = x;
    return args;
}

/* The router's arrays lie end to end in one value, so that they are saved as one. This is its size in 32-bit words. */
static int64_t tki_routing_words(const tki_route_args *route) {
    return route->tokens * route->experts + 4 * route->tokens * route->active + 2 * route->experts;
}

static void tki_point_at_routing(tki_route_args *route, const tki_value *routing) {
    const int64_t routes = route->tokens * route->active;
    route->logits = (float *)routing->data;
    route->weights = (float *)routing->data + route->tokens * route->experts;
    route->choices = (int32_t *)(route->weights + routes);
    route->slots = route->choices + routes;
    route->sources = route->slots + routes;
    route->counts = route->sources + routes;
}

/* ---- Backward ---- */

/* Takes the gradient of the experts' results back through them, and gives `up` and `down` their gradients. Returns that
 * of the experts' inputs, or an absent view if x needs none. Both are by slot. */
static tki_view tki_experts_backward(tk_context *tk, const tki_node *node, const tki_value *x, tki_view dslots) {
    const tki_mixture_state *state = (const tki_mixture_state *)node->state;
    tki_value *up = node->inputs[TKI_UP].value;
    tki_value *down = node->inputs[TKI_DOWN].value;
    const tki_value *z = node->extras[TKI_UP_RESULTS].value;
    const tki_view dresults = tki_room_at_experts(tk, state, dslots);
    tki_move_expert_rows(tk, state, dslots, dresults, TKI_TO_EXPERTS);

    const tki_view hidden = tki_hidden_rows(tk, state, z);
    const tki_view dz = tki_matrix(tki_value_new(tk, z->type, z->shape));
    const tki_view ddown = tki_gradient_view(tk, down, tki_columns(down));
    tki_multiply_experts(tk, TKI_FORM_WEIGHT, state, down, hidden, ddown, dresults);
    const tki_view dhidden = hidden; /* which is no longer needed */
    tki_multiply_experts(tk, TKI_FORM_X, state, down, dhidden, tki_matrix(NULL), dresults);
    tki_run_gate_backward(tk, tki_gate_of(z, state->activation, state->gated), dhidden, dz);

    const tki_value *received = node->extras[TKI_RECEIVED_ROWS].value;
    const tki_view rows = state->expert_parallel ? tki_matrix(received) : tki_sorted_rows(tk, &state->route, x);
    const tki_view dup = tki_gradient_view(tk, up, tki_columns(up));
    tki_multiply_experts(tk, TKI_FORM_WEIGHT, state, up, rows, dup, dz);
    if (!node->inputs[TKI_MIXTURE_X].value->needs_gradient) return tki_matrix(NULL);
    const tki_view drows = rows; /* likewise */
    tki_multiply_experts(tk, TKI_FORM_X, state, up, drows, tki_matrix(NULL), dz);
    if (!state->expert_parallel || !drows.data) return drows;
    const tki_view home = tki_matrix(tki_rows_by_slot(tk, &state->route, tki_columns(x)));
    tki_move_expert_rows(tk, state, home, drows, TKI_BACK_HOME);
    return home;
}

/* Takes dy back through the weighted sum and the router's choice. It overwrites the saved results of `down` with their
 * gradient. Returns the gradient of the router's logits in that type, or NULL on failure. */
static const tki_value *tki_routing_backward(tk_context *tk, const tki_node *node, tki_route_args route, tk_type type) {
    const tk_shape shape = tki_shape_2d(route.tokens, route.experts);
    tki_value *dlogits_in_fp32 = tki_value_new(tk, TK_F32, shape);
    tki_value *dlogits = tki_value_new(tk, type, shape);
    if (!dlogits_in_fp32 || !dlogits) return NULL;
    const tki_value *results = node->extras[TKI_DOWN_RESULTS].value;
    tki_combine_args combine = tki_combine_of(&route, tki_matrix(results), tki_columns(results));
    combine.dy = tki_matrix(node->outputs[0].value->gradient);
    combine.dx = combine.x;
    combine.dweights = tki_workspace(tk, route.tokens, route.active);
    tki_run_combine_backward(tk->device, &combine);

    route.dweights = combine.dweights;
    route.dlogits = (float *)dlogits_in_fp32->data;
    tki_run_route_backward(tk->device, &route);
    tki_copy(tk, dlogits, dlogits_in_fp32, false);
    return dlogits;
}

/* dx = dlogits router + the gradients of each token's slots, and drouter = dlogits^T x. */
static void tki_mixture_backward(tk_context *tk, tki_node *node) {
    /* Saved values may have moved since the forward pass, so their addresses are read again. */
    tki_route_args *route = &((tki_mixture_state *)node->state)->route;
    tki_point_at_routing(route, node->extras[TKI_ROUTING].value);
    route->targets = (const int32_t *)tki_matrix(node->extras[TKI_TARGETS].value).data;
    tki_value *input = node->inputs[TKI_MIXTURE_X].value;
    tki_value *router = node->inputs[TKI_ROUTER].value;
    const tki_value *x = tki_gathered(tk, input);
    const tki_value *dlogits = tki_routing_backward(tk, node, *route, input->type);
    if (!x || !dlogits) return;
    const tki_view dresults = tki_matrix(node->extras[TKI_DOWN_RESULTS].value);
    const tki_view dslots = tki_experts_backward(tk, node, x, dresults);

    const int64_t in = tki_columns(x);
    tki_value *dx = input->needs_gradient ? tki_value_new(tk, x->type, x->shape) : NULL;
    if (dx) {
        tki_multiply(tk, tki_matrix(dx), tki_matrix(dlogits), tki_matrix(router), TKI_NEITHER, route->tokens, in,
                     route->experts);
        tki_combine_args sum = tki_combine_of(route, dslots, in);
        sum.weights = NULL;
        sum.then.out = tki_matrix(dx);
        sum.then.out.accumulate = true;
        tki_run_combine(tk->device, &sum);
    }

    /* The tensor group sums its partial dx while it forms drouter. */
    const bool tensor_parallel = node->inputs[TKI_UP].value->split.ranks;
    if (tensor_parallel) dx = tki_start_sum(tk, dx, input->split);
    const tki_view drouter = tki_gradient_view(tk, router, in);
    tki_multiply(tk, drouter, tki_matrix(dlogits), tki_matrix(x), TKI_A_TRANSPOSED, route->experts, in, route->tokens);
    if (tensor_parallel) tki_end_sum(tk);
    if (dx) tki_add_gradient(tk, input, dx);
}

/* ---- Forward ---- */

/* Reads back how many routes each expert has. A backend that only follows shapes leaves zeros, and gets even counts. */
static void tki_download_expert_counts(tk_context *tk, const tki_route_args *route, int32_t *counts) {
    const int64_t experts = route->experts;
    tki_download(tk->device, counts, route->counts, experts * (int64_t)sizeof *counts);
    int64_t counted = 0;
    for (int64_t e = 0; e < experts; e++) counted += counts[e];
    if (counted) return;
    const int64_t routes = route->tokens * route->active;
    for (int64_t e = 0; e < experts; e++) {
        const int64_t extra = e < routes % experts ? 1 : 0;
        counts[e] = (int32_t)(routes / experts + extra);
    }
}

/* Runs the router, reports its losses and sets counts[experts]. Returns the value that holds its arrays. */
static tki_value *tki_route_tokens(tk_context *tk, const tki_value *x, const tki_value *router, tki_route_args *route,
                                   int32_t *counts) {
    const int64_t tokens = route->tokens;
    const int64_t experts = route->experts;
    tki_value *routing = tki_value_new(tk, TK_F32, tki_shape_2d(1, tki_routing_words(route)));
    if (!routing) return NULL;
    tki_point_at_routing(route, routing);
    const bool training = tk->graph->scope.tape;
    if (training && route->router == TK_ROUTER_SINKHORN) route->workspace = tki_workspace(tk, tokens + 1, experts + 1);
    if (training && (route->aux_loss > 0 || route->z_loss > 0)) route->terms = tki_workspace(tk, 2, tokens);

    const tki_view logits = tki_view_of(routing->data, TK_F32, experts);
    tki_multiply(tk, logits, tki_matrix(x), tki_matrix(router), TKI_B_TRANSPOSED, tokens, experts, tki_columns(x));
    tki_run_route(tk->device, route);
    if (route->aux_loss > 0) tki_report_loss(tk, "aux_loss", route->terms, tokens);
    if (route->z_loss > 0) tki_report_loss(tk, "z_loss", route->terms ? route->terms + tokens : NULL, tokens);
    tki_download_expert_counts(tk, route, counts);
    return tk_ok(tk) ? routing : NULL;
}

/* counts[ranks, experts] comes with this rank's counts in its first row, and leaves with each rank's in its own. */
static void tki_plan_dispatch(tk_context *tk, tki_mixture_state *state, int32_t *counts) {
    const int64_t ranks = tk_place_in(tk, TK_GROUP_EXPERT).size;
    const int64_t experts = state->route.experts;
    const int32_t *all =
        (const int32_t *)tki_gather_over(tk, TK_GROUP_EXPERT, counts, experts * (int64_t)sizeof *counts);
    for (int64_t i = 0; i < ranks * experts; i++) counts[i] = all ? all[i] : counts[i % experts];
    state->plan.runs = experts / ranks;
    state->plan.counts = counts;
    state->expert_parallel = ranks > 1;
    int64_t rows = 0;
    for (int64_t run = 0; run < state->plan.runs; run++) rows += tki_rows_received(tk, state->plan, run);
    state->expert_rows = tki_max(rows, 1);
}

/* Fills z with the results of `up`, by expert, and `results` with those of `down`, by slot. Returns the rows that were
 * dispatched to this rank, or NULL without expert parallelism. */
static tki_value *tki_experts_forward(tk_context *tk, const tki_mixture_state *state, tki_value *const *inputs,
                                      const tki_value *x, const tki_value *z, tki_view results) {
    const tki_value *up = inputs[TKI_UP];
    const tki_value *down = inputs[TKI_DOWN];
    tki_value *received = state->expert_parallel ? tki_rows_by_expert(tk, state, tki_columns(x)) : NULL;
    const tki_view sorted = tki_sorted_rows(tk, &state->route, x);
    const tki_view rows = received ? tki_matrix(received) : sorted;
    const tki_view results_at_experts = tki_room_at_experts(tk, state, results);
    tki_move_expert_rows(tk, state, sorted, tki_matrix(received), TKI_TO_EXPERTS);
    tki_multiply_experts(tk, TKI_FORM_Y, state, up, rows, tki_matrix(NULL), tki_matrix(z));
    const tki_view hidden = tki_hidden_rows(tk, state, z);
    tki_multiply_experts(tk, TKI_FORM_Y, state, down, hidden, tki_matrix(NULL), results_at_experts);
    tki_move_expert_rows(tk, state, results, results_at_experts, TKI_BACK_HOME);
    return received;
}

/* The state, as far as it is known before routing. */
static tki_mixture_state tki_mixture_state_of(const tk_context *tk, const tki_mixture_desc *desc,
                                              tki_value *const *inputs, int64_t tokens, const tki_value *targets) {
    tki_mixture_state state = TK_ZERO;
    state.activation = desc->activation;
    state.gated = desc->gated;
    state.in_fp8 = tki_scalings_of(tk, inputs[TKI_UP]) || tki_scalings_of(tk, inputs[TKI_DOWN]);
    state.route.tokens = tokens;
    state.route.experts = desc->mixture.experts;
    state.route.active = desc->mixture.active;
    state.route.router = desc->mixture.router;
    state.route.targets = targets ? (const int32_t *)targets->data : NULL;
    state.route.aux_loss = (float)desc->mixture.aux_loss;
    state.route.z_loss = (float)desc->mixture.z_loss;
    /* The tensor group sums its gradients, so only its first rank adds those of the router's losses. */
    const tk_tape *tape = tk->graph->scope.tape;
    if (tape && inputs[TKI_UP]->split.rank == 0) state.route.loss_weight = (float)tape->desc.loss_weight;
    return state;
}

static void tki_record_mixture(tk_context *tk, const char *name, tki_value *const *inputs, tki_value *y,
                               tki_value *const *extras, tki_mixture_state state) {
    static const tki_op op = {tki_mixture_backward, NULL, false};
    const size_t count_bytes = (size_t)(state.route.experts * tk->mesh.layout.expert) * sizeof(int32_t);
    tki_node_desc desc = tki_node_desc_of(&op, name, inputs, TKI_MIXTURE_INPUTS, &y);
    desc.extra_count = TKI_MIXTURE_EXTRAS;
    desc.state_bytes = sizeof state + count_bytes;
    tki_node *node = tki_record(tk, desc);
    if (!node) return;
    tki_mixture_state *saved = (tki_mixture_state *)node->state;
    state.plan.counts = (const int32_t *)memcpy(saved + 1, state.plan.counts, count_bytes);
    *saved = state;
    for (int i = 0; i < TKI_MIXTURE_INPUTS; i++) tki_save(&node->inputs[i]);
    for (int i = 0; i < TKI_MIXTURE_EXTRAS; i++) tki_save_extra(node, i, extras[i]);
}

/* `counts` is room for [ranks of the expert group, experts]. */
static tki_value *tki_mixture_forward(tk_context *tk, const char *name, tki_value *const *inputs, tki_value *targets,
                                      const tki_mixture_desc *desc, int32_t *counts) {
    const tki_value *x = tki_gathered(tk, inputs[TKI_MIXTURE_X]);
    if (!x || !inputs[TKI_UP] || !inputs[TKI_DOWN]) return NULL;
    tki_mixture_state state = tki_mixture_state_of(tk, desc, inputs, tki_rows(x), targets);
    tki_value *routing = tki_route_tokens(tk, x, inputs[TKI_ROUTER], &state.route, counts);
    tki_plan_dispatch(tk, &state, counts);

    const int64_t out = inputs[TKI_DOWN]->shape.size[1];
    tk_shape shape = x->shape;
    shape.size[shape.rank - 1] = out;
    tki_value *z = tki_rows_by_expert(tk, &state, inputs[TKI_UP]->shape.size[1]);
    tki_value *results = tki_rows_by_slot(tk, &state.route, out);
    tki_value *y = tki_value_new(tk, x->type, shape);
    if (!routing || !y) return NULL;
    tki_value *received = tki_experts_forward(tk, &state, inputs, x, z, tki_matrix(results));
    tki_combine_args combine = tki_combine_of(&state.route, tki_matrix(results), out);
    combine.then.out = tki_matrix(y);
    tki_run_combine(tk->device, &combine);

    tki_value *extras[TKI_MIXTURE_EXTRAS];
    extras[TKI_ROUTING] = routing;
    extras[TKI_UP_RESULTS] = z;
    extras[TKI_DOWN_RESULTS] = results;
    extras[TKI_TARGETS] = targets;
    extras[TKI_RECEIVED_ROWS] = received;
    tki_record_mixture(tk, name, inputs, y, extras, state);
    return y;
}

/* Runs the mixture. With `shuffles`, the tokens and their targets are first spread over the expert group. */
static tki_value *tki_shuffle_and_mix(tk_context *tk, const char *name, tki_value **inputs,
                                      const tki_mixture_desc *desc, bool shuffles) {
    const int64_t ranks = tk->mesh.layout.expert;
    const int64_t bytes = ranks * (ranks + desc->mixture.experts) * (int64_t)sizeof(int32_t);
    int32_t *shuffle_counts = (int32_t *)tki_recycler_take(&tk->env, &tk->graph->records, bytes);
    if (!shuffle_counts) return NULL;
    int32_t *expert_counts = shuffle_counts + ranks * ranks;

    tk_shape shape = tki_whole_shape(inputs[TKI_MIXTURE_X]);
    const int64_t tokens = tki_elements(shape) / shape.size[shape.rank - 1];
    tki_value *targets = tk->graph->scope.targets;
    if (targets && tki_elements(targets->shape) != tokens) targets = NULL; /* they are not these tokens' */
    if (shuffles) {
        tki_plan_shuffle(tk, tokens, shuffle_counts);
        inputs[TKI_MIXTURE_X] = tki_shuffled(tk, name, inputs[TKI_MIXTURE_X], shuffle_counts);
        targets = tki_shuffled(tk, name, targets, shuffle_counts);
    }
    tki_value *y = tk_ok(tk) ? tki_mixture_forward(tk, name, inputs, targets, desc, expert_counts) : NULL;
    if (shuffles && y) {
        shape.size[shape.rank - 1] = tki_columns(y);
        y = tki_unshuffled(tk, name, y, shuffle_counts, shape);
    }
    tki_recycler_give(&tk->graph->records, shuffle_counts);
    return y;
}

static bool tki_check_mixture(tk_context *tk, const char *name, const tki_mixture_desc *desc, tk_shape x) {
    const tk_mixture mixture = desc->mixture;
    const double largest_factor = 1e30; /* well within a float's range */
    if (mixture.active < 1 || mixture.active > mixture.experts || mixture.experts > TKI_MAX_EXPERTS)
        return tki_fail(&tk->env, "%s: a token cannot take %lld of %lld experts, of which there are at most %d", name,
                        (long long)mixture.active, (long long)mixture.experts, TKI_MAX_EXPERTS);
    if ((unsigned)mixture.router > TK_ROUTER_TOP_UNNORMALIZED || !tki_is_activation(desc->activation))
        return tki_fail(&tk->env, "%s: no router is numbered %d, or no activation %d", name, mixture.router,
                        desc->activation);
    if (!tki_is_within(mixture.aux_loss, 0, largest_factor) || !tki_is_within(mixture.z_loss, 0, largest_factor))
        return tki_fail(&tk->env, "%s: a router's losses have finite factors from 0 up, not %g and %g", name,
                        mixture.aux_loss, mixture.z_loss);
    if (tki_elements(x) / x.size[x.rank - 1] > INT32_MAX / mixture.active)
        return tki_fail(&tk->env, "%s: %s has 2^31 routes or more", name, tki_describe(x).text);
    return true;
}

tk_tensor tki_mixture(tk_context *tk, const char *name, tk_tensor input, tki_mixture_desc desc) {
    const int64_t mark = tki_mark(tk);
    tki_value *x = tki_use_real(tk, name, input);
    tki_value *router = tki_use_real(tk, name, desc.router);
    tki_value *up = tki_use_real(tk, name, desc.up);
    tki_value *down = tki_use_real(tk, name, desc.down);
    if (!x || !router || !up || !down || !tki_check_mixture(tk, name, &desc, tki_whole_shape(x)))
        return tki_finish_op(tk, mark, name, NULL);
    if (desc.mixture.router == TK_ROUTER_BALANCED) tki_note_row_numbers(tk);

    const bool tensor_parallel = up->split.ranks && down->split.ranks;
    if (!tensor_parallel) {
        up = tki_whole(tk, name, up);
        down = tki_whole(tk, name, down);
    }
    const bool shuffles = tk->mesh.layout.shuffle_tokens && tk->mesh.layout.expert > 1 && tk->graph->scope.tape;
    const bool stays_split = tensor_parallel && !shuffles && tki_is_split_along(x, TKI_TOKENS);
    if (!stays_split) x = tki_as_rows(tk, name, tki_whole(tk, name, x));
    if (!x || !up) return tki_finish_op(tk, mark, name, NULL);

    tki_value *inputs[TKI_MIXTURE_INPUTS];
    inputs[TKI_MIXTURE_X] = x;
    inputs[TKI_ROUTER] = tki_applied_to(tk, name, router, &up->split);
    inputs[TKI_UP] = up;
    inputs[TKI_DOWN] = down;
    tki_value *y = tk_ok(tk) ? tki_shuffle_and_mix(tk, name, inputs, &desc, shuffles) : NULL;
    if (tensor_parallel) y = tki_summed(tk, name, y);
    return tki_finish_op(tk, mark, name, tki_unfused_epilogue(tk, name, y, desc.epilogue));
}
