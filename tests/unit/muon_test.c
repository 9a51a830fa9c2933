/* Muon on one rank. tests/reference/check_parity.py compares whole runs with torch.optim.Muon. */
#include "models.h"
#include "store/saver.h"

#include <math.h>

enum { SHORT = 3, LONG = 12, ELEMENTS = SHORT * LONG };

/* A matrix of the caller's, whose weights start as ones. */
typedef struct own_matrix {
    float weights[ELEMENTS], gradients[ELEMENTS];
    int64_t rows;
    tk_optimizer *optimizer;
} own_matrix;

static void wrap_matrix(tk_context *tk, own_matrix *m, int64_t rows, tk_muon_desc muon) {
    *m = (own_matrix){.rows = rows};
    for (int i = 0; i < ELEMENTS; i++) m->weights[i] = 1;
    const tk_segment segment = {"w", m->weights, m->gradients, ELEMENTS, .whole_count = ELEMENTS, .rows = rows};
    m->optimizer = tk_adam(tk_params_wrap(tk, &segment, 1), tk_adamw_defaults());
    tk_set_muon(m->optimizer, "w", muon);
}

/* Element i of the matrix with these singular values. Its singular vectors are rows of a rotation and of cosines. */
static double with_singular_values(const double values[SHORT], int64_t rows, int64_t i) {
    static const double rotation[SHORT][SHORT] = {{1, 2, 2}, {2, 1, -2}, {2, -2, 1}}; /* times 3 */
    const int64_t on_short = rows == SHORT ? i / LONG : i % SHORT;
    const int64_t on_long = rows == SHORT ? i % LONG : i / SHORT;
    double sum = 0;
    for (int k = 0; k < SHORT; k++) {
        const double cosine = sqrt(2.0 / LONG) * cos(acos(-1) * ((double)on_long + 0.5) * (k + 1) / LONG);
        sum += rotation[k][on_short] / 3 * values[k] * cosine;
    }
    return sum;
}

/* What Newton-Schulz does to singular values, one number at a time. */
static void orthogonalize_values(double s[SHORT], int rounds) {
    const double norm = sqrt(s[0] * s[0] + s[1] * s[1] + s[2] * s[2]);
    for (int k = 0; k < SHORT; k++) {
        s[k] /= norm;
        for (int round = 0; round < rounds; round++) s[k] *= 3.4445 - 4.7750 * pow(s[k], 2) + 2.0315 * pow(s[k], 4);
    }
}

/* All gradients share their singular vectors, so the whole run can be followed in the singular values alone. */
static void check_singular_values(int64_t rows, tk_muon_desc muon, double factor_of_shape) {
    static const double gradients[][SHORT] = {{3, -0.5, 0.02}, {-1, 4, 0.1}, {0.3, 0.2, -0.6}};
    const double lr = 0.1;
    tk_context *tk = tiny_open(TK_F32);
    own_matrix m;
    wrap_matrix(tk, &m, rows, muon);
    tk_set_lr_scale(m.optimizer, "w", 0.25);
    tk_multiply_lr_scale(m.optimizer, "w", 2);
    const double rate = lr * 0.5 * muon.lr_scale;
    double momentum[SHORT] = {0}, moved[SHORT] = {0}, start = 1;
    for (int step = 0; step < TKI_COUNT(gradients); step++) {
        const double *g = gradients[step];
        for (int i = 0; i < ELEMENTS; i++) m.gradients[i] = (float)with_singular_values(g, rows, i);
        tk_step(m.optimizer, (tk_step_desc){.lr = lr, .clip = 2});

        const double clipping = fmin(1, 2 / sqrt(g[0] * g[0] + g[1] * g[1] + g[2] * g[2]));
        double direction[SHORT];
        for (int k = 0; k < SHORT; k++) {
            momentum[k] = muon.momentum * momentum[k] + clipping * g[k];
            direction[k] = muon.nesterov ? clipping * g[k] + muon.momentum * momentum[k] : momentum[k];
        }
        orthogonalize_values(direction, muon.ns_steps);
        const double shrink = 1 - rate * muon.weight_decay;
        start *= shrink;
        for (int k = 0; k < SHORT; k++) moved[k] = shrink * moved[k] - rate * factor_of_shape * direction[k];
    }
    for (int i = 0; i < ELEMENTS; i++) {
        CHECK_NEAR(m.weights[i], start + with_singular_values(moved, rows, i), 5e-6);
        CHECK(m.gradients[i] == 0);
    }
    CHECK(tk_close(tk) == 0);
}

TEST(muon_maps_each_singular_value_by_its_polynomial) {
    tk_muon_desc muon = tk_muon_defaults();
    check_singular_values(SHORT, muon, 1);
    check_singular_values(LONG, muon, 2);
    muon = (tk_muon_desc){0.6, false, 2, TK_MUON_MATCH_ADAMW, .lr_scale = 3, .weight_decay = 0.7};
    check_singular_values(SHORT, muon, 0.2 * sqrt(LONG));
    check_singular_values(LONG, muon, 0.2 * sqrt(LONG));
}

TEST(muon_only_decays_a_matrix_with_no_gradient_and_skips_an_overflow) {
    tk_context *tk = tiny_open(TK_F32);
    own_matrix m;
    wrap_matrix(tk, &m, SHORT, tk_muon_defaults());
    m.gradients[5] = INFINITY;
    CHECK(tk_step(m.optimizer, (tk_step_desc){.lr = 1}).skipped);
    CHECK(!tk_step(m.optimizer, (tk_step_desc){.lr = 1}).skipped);
    for (int i = 0; i < ELEMENTS; i++) CHECK(m.weights[i] == 0.9F);
    CHECK(tk_close(tk) == 0);
}

static tk_optimizer *muon_for(tk_model *model) {
    return tk_muon(tk_params_of(model), tk_muon_defaults(), tk_adamw_defaults());
}

static void take_muon_steps(tk_model *model, tk_optimizer *optimizer, int steps) {
    tiny_rows rows;
    for (int step = 0; step < steps; step++) {
        tk_forward_backward(model, tiny_batch(&rows, (uint64_t)tk_updates(optimizer), 4, 12));
        tk_step(optimizer, (tk_step_desc){.lr = 0.02});
    }
}

TEST(by_default_muon_takes_the_blocks_matrices_and_one_state_for_each) {
    tk_context *tk = tiny_open(TK_F32);
    tk_params *params = tk_params_of(tk_gpt(tk, tiny_family(TK_QWEN3_MOE, 2)));
    tk_freeze(params, "block.0.out.weight");
    const tk_optimizer *optimizer = tk_muon(params, tk_muon_defaults(), tk_adamw_defaults());
    CHECK(tk_memory_of(tk, TK_MEMORY_OPTIMIZER).peak == tk_memory_of(tk, TK_MEMORY_OPTIMIZER).now);
    for (int64_t i = 0; i < params->count; i++) {
        const char *name = params->list[i].info.name;
        const bool is_muons = tki_matches("*.qkv.weight|block.1.out.weight|*.up.weight|*.down.weight", name);
        CHECKF(tki_uses_muon(&optimizer->entries[i]) == is_muons, "%s", name);
        if (is_muons) CHECK(optimizer->entries[i].states[0] && !optimizer->entries[i].states[1]);
    }
    CHECK(tk_close(tk) == 0);
}

/* The rounds are in bf16 there, and the loss scale must leave no trace. */
TEST(muon_in_16_bits_follows_muon_in_fp32) {
    tiny_values moved[3];
    for (int type = TK_F32; type < TKI_COUNT(moved); type++) {
        tk_context *tk = tiny_open((tk_type)type);
        tk_model *model = tk_gpt(tk, tiny_family(TK_LLAMA, 1));
        tk_set_scaler(tk_params_of(model), tk_static_scaler(type == TK_F16 ? 256 : 1));
        tk_freeze(tk_params_of(model), "tokens.*|head.*|*norm*");
        const tiny_values start = tiny_weights(tk_params_of(model));
        take_muon_steps(model, muon_for(model), 2);
        moved[type] = tiny_weights(tk_params_of(model));
        for (int64_t i = 0; i < start.count; i++) moved[type].at[i] -= start.at[i];
        CHECKF(tiny_distance(&moved[type], &moved[TK_F32]) < 0.125, "type %d", type); /* 64 roundings of bf16 */
        CHECK(tk_close(tk) == 0);
    }
}

static void train_with_muon(tk_context *tk) {
    tk_model *model = tk_gpt(tk, tiny_family(TK_NANOCHAT, 1));
    take_muon_steps(model, muon_for(model), 1);
}

TEST(muon_survives_each_failed_allocation) { test_each_allocation((tk_context_desc){.threads = 1}, train_with_muon); }

static void change_nothing(tk_context *tk, tk_update *update, const void *args) {
    (void)tk;
    (void)update;
    (void)args;
}

/* examples/research/muon.c has such a rule. Its state is a sum of the gradients, where ours is their average. */
TEST(muon_does_not_take_the_state_of_a_users_rule_called_muon) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_run run = {.model = model, .optimizer = tk_adam(tk_params_of(model), tk_adamw_defaults())};
    tk_set_rule(run.optimizer, "*.up.weight", (tk_rule){.name = "muon", .update = change_nothing, .states = 1});
    const char *folder = test_path("users_muon");
    tk_save(tk_saver_open(tk, (tk_saver_desc){.folder = folder}), run);
    tk_optimizer_free(run.optimizer);

    run.optimizer = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_set_muon(run.optimizer, "*.up.weight", tk_muon_defaults());
    CHECK_OK(tk);
    tk_resume(tk_checkpoint_open(tk, folder), run);
    CHECK_ERROR(tk, "has no optimizer state for block.0.up.weight");
    tk_close(tk);
}

TEST(what_muon_cannot_take_is_refused) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_optimizer *optimizer = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_muon_desc muon = tk_muon_defaults();
    tk_set_muon(optimizer, "*.qkv.*", muon);
    CHECK_ERROR(tk, "block.0.qkv.bias is not a matrix");
    tk_set_muon(optimizer, "tokens.weight", muon);
    CHECK_ERROR(tk, "tokens.weight is an embedding or a head");
    tk_set_muon(optimizer, "*.up.weight", (tk_muon_desc){0});
    CHECK_ERROR(tk, "tk_muon_defaults()");
    muon.momentum = 1;
    tk_set_muon(optimizer, "*.up.weight", muon);
    CHECK_ERROR(tk, "momentum must be at least 0 and below 1");
    take_muon_steps(model, optimizer, 1);
    tk_set_muon(optimizer, "*.up.weight", tk_muon_defaults());
    CHECK_ERROR(tk, "tk_set_muon", "would lose its state");

    const tiny_buffers buffers = tiny_wrap(tk, TK_F32, 12);
    optimizer = tk_adam(buffers.params, tk_adamw_defaults());
    tk_set_muon(optimizer, "matrix", tk_muon_defaults());
    CHECK_ERROR(tk, "matrix is a segment that does not give its whole_count and its rows");
    CHECK(!tk_muon(buffers.params, tk_muon_defaults(), tk_adamw_defaults()));
    CHECK_ERROR(tk, "no block has a linear layer");
    tk_close(tk);
    tiny_unwrap(&buffers);
}
