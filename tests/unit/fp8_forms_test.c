/* Where FP8 products get their operands: from the kernels that make them, and from weights that are cast once. */
#include "cpu/cpu.h"
#include "model/watch.h"
#include "models.h"

/* ---- A CPU that counts the kernels that write FP8 ---- */

typedef struct cast_counts {
    int weights, others; /* the casts that are passes of their own */
    int norms, gates;
} cast_counts;

static cast_counts counted;

/* The batches here have fewer than 16 rows, and weights have at least that many. */
static void count_quantize(tki_device *device, const tki_quantize_args *args) {
    if (args->rows >= TKI_FP8_MULTIPLE) {
        counted.weights++;
    } else {
        counted.others++;
    }
    tki_cpu_backend()->quantize(device, args);
}

static void count_norm(tki_device *device, const tki_norm_to_fp8_args *args) {
    counted.norms++;
    tki_cpu_backend()->norm_to_fp8(device, args);
}

static void count_gate(tki_device *device, const tki_gate_to_fp8_args *args) {
    counted.gates++;
    tki_cpu_backend()->gate_to_fp8(device, args);
}

static tk_context *open_counting(tk_type precision) {
    static tk_backend table;
    table = *tki_cpu_backend();
    table.quantize = count_quantize;
    table.norm_to_fp8 = count_norm;
    table.gate_to_fp8 = count_gate;
    counted = (cast_counts){0};
    return tk_open((tk_context_desc){.backend = &table, .precision = precision, .threads = 1, .seed = 1});
}

/* ---- Activations ---- */

typedef struct mlp_options {
    int64_t hidden;
    bool gated;
    bool unfused; /* It is written with general ops, none of which can write FP8. */
} mlp_options;

static tk_tensor unfused_up(tk_context *tk, tk_tensor x, const mlp_options *o) {
    const tk_linear_desc up = {.width = o->gated ? 2 * o->hidden : o->hidden};
    const tk_tensor z = tk_linear(tk, "up", tk_scale(tk, x, 1), up);
    if (!o->gated) return tk_activate(tk, z, TK_SILU);
    const tk_tensor gate = tk_activate(tk, tk_slice(tk, z, 2, 0, o->hidden), TK_SILU);
    return tk_multiply(tk, gate, tk_slice(tk, z, 2, o->hidden, o->hidden));
}

/* The norm's result is read twice: by an FP8 product, and later as a residual. */
static void mlp(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const mlp_options *o = args;
    const tk_tensor x = tk_layernorm(tk, "norm", in[0]);
    const tk_linear_desc up = {.width = o->hidden, .gated = o->gated, .activation = TK_SILU};
    const tk_tensor hidden = o->unfused ? unfused_up(tk, x, o) : tk_linear(tk, "up", x, up);
    out[0] = tk_linear(tk, "down", hidden, (tk_linear_desc){.width = TINY_WIDTH, .residual = x});
}

static tk_tensor mlp_model(tk_context *tk, tk_inputs inputs, const void *args) {
    tk_tensor x = tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = TINY_WIDTH});
    tk_block(tk, "block", (tk_block_desc){mlp, &x, 1, &x, 1, args, sizeof(mlp_options)});
    return tk_head(tk, "head", x, inputs.targets, (tk_head_desc){0});
}

/* The gradients of a second step, whose scales the first has set. */
static tiny_values second_gradients(tk_context *tk, tk_model *model) {
    tk_optimizer *adam = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_set_fp8(tk_params_of(model), (tk_fp8){.history = 4});
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 0, 3, 5));
    tk_step(adam, (tk_step_desc){0});
    counted = (cast_counts){0};
    tk_forward_backward(model, tiny_batch(&rows, 0, 3, 5));
    const tiny_values gradients = tiny_gradients(tk_params_of(model));
    CHECK(tk_close(tk) == 0);
    return gradients;
}

/* With 24 hidden channels only the gated `up` is in FP8, and its gate is too narrow to write FP8. */
TEST(kernels_that_write_fp8_give_the_gradients_of_separate_ops) {
    static const struct {
        mlp_options options;
        int gates;
    } cases[] = {{{.hidden = 32}, 2}, {{.hidden = 32, .gated = true}, 2}, {{.hidden = 24, .gated = true}, 0}};
    static tiny_values fused, unfused;
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        mlp_options options = cases[i].options;
        tk_context *tk = open_counting(TK_F32);
        fused = second_gradients(tk, tiny_model(tk, mlp_model, &options));
        CHECKF(counted.norms == 1 && counted.gates == cases[i].gates, "case %d", i);
        options.unfused = true;
        tk = open_counting(TK_F32);
        unfused = second_gradients(tk, tiny_model(tk, mlp_model, &options));
        CHECKF(counted.norms == 0 && counted.gates == 0, "case %d", i);
        CHECK_NEAR(tiny_distance(&fused, &unfused), 0, 1e-6);
    }
}

/* A watch makes each norm and gate store its result, which is then cast. */
TEST(a_watch_changes_no_bit_in_fp8) {
    static const tk_family families[] = {TK_GPT2, TK_LLAMA, TK_GPT_NEOX};
    static tiny_values unwatched, watched;
    for (int i = 0; i < TKI_COUNT(families); i++) {
        tk_context *tk = open_counting(TK_BF16);
        unwatched = second_gradients(tk, tk_gpt(tk, tiny_gpt_for_fp8(families[i])));
        CHECK(counted.norms == 4 && counted.gates == 4);
        tk = open_counting(TK_BF16);
        tk_model *model = tk_gpt(tk, tiny_gpt_for_fp8(families[i]));
        tk_watch_finite(model, true);
        watched = second_gradients(tk, model);
        CHECK(counted.norms == 0 && tiny_same(&watched, &unwatched));
    }
}

/* ---- Weights ---- */

/* A layer has 4 matrices, or with two experts 6. */
TEST(each_weight_is_cast_once_a_step) {
    for (tk_family family = TK_GPT2; family <= TK_MIXTRAL; family += TK_MIXTRAL) {
        tk_context *tk = open_counting(TK_BF16);
        tiny_train_in_fp8(tk, tiny_gpt_for_fp8(family), 8, 1); /* 3 steps of 4 micro-batches, recomputed */
        CHECKF(counted.weights == 3 * 2 * (family == TK_MIXTRAL ? 6 : 4), "%d casts", counted.weights);
        CHECK(tk_close(tk) == 0);
    }
}

static double loss_in_fp8(tk_model *model) {
    tiny_rows rows;
    return tk_forward_backward(model, tiny_batch(&rows, 0, 3, 5));
}

TEST(a_weight_that_is_written_within_a_step_is_cast_again) {
    const mlp_options options = {.hidden = 32};
    double losses[2];
    for (int earlier_passes = 0; earlier_passes < 2; earlier_passes++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_model *model = tiny_model(tk, mlp_model, &options);
        tk_set_fp8(tk_params_of(model), (tk_fp8){.history = 4});
        if (earlier_passes) loss_in_fp8(model);
        tiny_fill(model, "block.down.weight", 4);
        losses[earlier_passes] = loss_in_fp8(model);
        CHECK(tk_close(tk) == 0);
    }
    CHECK(losses[0] == losses[1]);
}

TEST(a_weight_has_its_amax_after_a_discarded_pass) {
    const mlp_options options = {.hidden = 32};
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tiny_model(tk, mlp_model, &options);
    tk_params *params = tk_params_of(model);
    tk_optimizer *adam = tk_adam(params, tk_adamw_defaults());
    tk_set_fp8(params, (tk_fp8){.history = 4});
    tiny_fill(model, "block.down.weight", 4);
    loss_in_fp8(model);
    tk_zero_gradients(params);
    loss_in_fp8(model);
    tk_step(adam, (tk_step_desc){0});
    CHECK(tk_fp8_scales_of(params, "block.down.weight").weight == 448.0 / 4);
    CHECK(tk_close(tk) == 0);
}

static void train_an_mlp(tk_context *tk) {
    static const mlp_options options = {.hidden = 16, .gated = true};
    tk_model *model = tiny_model(tk, mlp_model, &options);
    tk_set_fp8(tk_params_of(model), (tk_fp8){.history = 2});
    loss_in_fp8(model);
}

TEST(deferred_values_survive_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, train_an_mlp);
}
