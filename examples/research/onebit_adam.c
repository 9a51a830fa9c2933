/* 1-bit Adam (Tang and others, 2021), as DeepSpeed defines it. After a warm-up the second moment is frozen, and the
 * replicas exchange the signs of their first moments in place of gradients. What that loses is added to the next
 * step's. It is made of general ops, so it runs on any device. */
#include "research.h"

enum { BITS = 24 }; /* that a float holds exactly */

typedef struct onebit {
    tk_adam_desc adam;
    int64_t freeze_step;
} onebit;

static int64_t round_up(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple * multiple; }

/* Each replica averages one chunk. */
static int64_t chunk_of(int64_t count, int64_t replicas) { return round_up(count, 8 * replicas) / replicas; }

/* A replica's own state is its error on all chunks, and then its error on the mean of its own. */
static int64_t error_count(const tk_context *tk, int64_t count, const void *args) {
    (void)args;
    const int64_t replicas = tk_place_in(tk, TK_GROUP_REPLICA).size;
    return replicas > 1 ? (replicas + 1) * chunk_of(count, replicas) : 0;
}

static tk_tensor rows_of(tk_context *tk, tk_tensor x, int64_t rows) {
    return tk_reshape(tk, x, (tk_shape){2, {rows, -1}});
}
static tk_tensor flat(tk_context *tk, tk_tensor x) { return tk_reshape(tk, x, (tk_shape){1, {-1}}); }

static tk_tensor padded(tk_context *tk, tk_tensor x, int64_t more) {
    return more ? tk_concat(tk, x, tk_filled(tk, (tk_shape){1, {more}}, 0), -1) : x;
}

/* scale where the bit is 1, and -scale where it is 0. */
static tk_tensor signed_by(tk_context *tk, tk_tensor bits, tk_tensor scale) {
    return tk_multiply(tk, tk_subtract(tk, tk_scale(tk, bits, 2), tk_constant(tk, 1)), scale);
}

/* Sends row r of x, or its only row, to replica r as signs and x's root mean square. Returns the row from each. */
static tk_tensor exchange(tk_context *tk, tk_tensor x, tk_tensor *error) {
    const int64_t replicas = tk_place_in(tk, TK_GROUP_REPLICA).size, rows = tk_shape_of(tk, x).size[0];
    const int64_t chunk = tk_shape_of(tk, x).size[1], words = round_up(chunk, BITS) / BITS;
    float values[BITS];
    for (int i = 0; i < BITS; i++) values[i] = (float)(1 << i);
    const tk_tensor powers = tk_tensor_new(tk, (tk_tensor_desc){{1, {BITS}}, .values = values});

    tk_tensor scale = tk_apply(tk, tk_reduce(tk, flat(tk, tk_multiply(tk, x, x)), 0, TK_MEAN), TK_SQRT);
    tk_tensor bits = tk_at_least(tk, x, tk_constant(tk, 0));
    *error = flat(tk, tk_subtract(tk, x, signed_by(tk, bits, scale)));
    bits = tk_reshape(tk, padded(tk, bits, words * BITS - chunk), (tk_shape){3, {rows, words, BITS}});
    tk_tensor packed = rows_of(tk, tk_reduce(tk, tk_multiply(tk, bits, powers), -1, TK_SUM), rows);
    scale = tk_multiply(tk, scale, tk_filled(tk, (tk_shape){2, {replicas, 1}}, 1));

    const tk_tensor message = tk_all_to_all(tk, tk_concat(tk, packed, scale, 1), TK_GROUP_REPLICA);

    packed = tk_reshape(tk, tk_slice(tk, message, 1, 0, words), (tk_shape){3, {replicas, words, 1}});
    const tk_tensor shifted = tk_apply(tk, tk_divide(tk, packed, powers), TK_FLOOR);
    bits = tk_subtract(tk, shifted, tk_scale(tk, tk_apply(tk, tk_scale(tk, shifted, 0.5), TK_FLOOR), 2));
    return signed_by(tk, tk_slice(tk, rows_of(tk, bits, replicas), 1, 0, chunk), tk_slice(tk, message, 1, words, 1));
}

static tk_tensor compressed_mean(tk_context *tk, tk_tensor m, tk_tensor *errors) {
    const int64_t replicas = tk_place_in(tk, TK_GROUP_REPLICA).size, count = tk_shape_of(tk, m).size[0];
    const int64_t chunk = chunk_of(count, replicas), all = replicas * chunk;
    tk_tensor sent = tk_slice(tk, *errors, 0, 0, all), averaged = tk_slice(tk, *errors, 0, all, chunk);
    m = exchange(tk, rows_of(tk, tk_add(tk, padded(tk, m, all - count), sent), replicas), &sent);
    m = exchange(tk, tk_add(tk, tk_reduce(tk, m, 0, TK_MEAN), averaged), &averaged);
    *errors = tk_concat(tk, sent, averaged, 0);
    return tk_slice(tk, flat(tk, m), 0, 0, count);
}

static tk_tensor blend(tk_context *tk, tk_tensor old, tk_tensor fresh, double beta) {
    return tk_add(tk, tk_scale(tk, old, beta), tk_scale(tk, fresh, 1 - beta));
}

/* There is no bias correction. */
static void update(tk_context *tk, tk_update *u, const void *args) {
    const onebit *o = args;
    tk_tensor m = blend(tk, u->states[0], u->gradient, o->adam.beta1), v = u->states[1];
    if (u->number <= o->freeze_step) {
        v = blend(tk, v, tk_multiply(tk, u->gradient, u->gradient), o->adam.beta2);
    } else {
        if (u->own_state.id) m = compressed_mean(tk, m, &u->own_state);
        m = tk_multiply(tk, m, tk_apply(tk, v, TK_SIGN)); /* a weight that the warm-up never reached would jump */
    }
    const tk_tensor step = tk_divide(tk, m, tk_add(tk, tk_apply(tk, v, TK_SQRT), tk_constant(tk, o->adam.epsilon)));
    u->weights = tk_add(tk, tk_scale(tk, u->weights, 1 - u->lr * u->weight_decay), tk_scale(tk, step, -u->lr));
    u->states[0] = m, u->states[1] = v;
}

void use_onebit_adam(tk_optimizer *optimizer, tk_adam_desc adam, int64_t freeze_step) {
    const onebit o = {adam, freeze_step};
    tk_set_rule(optimizer, "*",
                (tk_rule){"onebit_adam", update, &o, sizeof o, .states = 2, .sliced = true, .local_after = freeze_step,
                          .own_count = error_count});
}

static void optimizer(tk_optimizer *optimizer, tk_adam_desc adam, int64_t steps) {
    use_onebit_adam(optimizer, adam, (steps + 3) / 4);
}

const experiment onebit_adam[] = {{"onebit_adam", .optimizer = optimizer}, {0}};
