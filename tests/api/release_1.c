/* A program written against release 1.0.0, which has to build and pass with every later one. Never edit it: add a file
 * for a later release. It reads input.txt, and writes to the current folder. */
#define TRAINKIT_IMPLEMENTATION
#include "trainkit.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#if TK_VERSION_NUMBER < 10000
#error "this needs trainkit 1.0.0"
#endif

enum { STEPS = 6, LENGTH = 8 };

static bool expect(tk_context *tk, bool holds, const char *what) {
    if (!holds) tk_fail(tk, what);
    return holds;
}

static void square_forward(tk_context *tk, const tk_op_call *call) {
    const float *x = call->inputs[0].data;
    float *y = call->outputs[0].data;
    expect(tk, call->inputs[0].type == TK_F32, "an op gets fp32");
    for (int64_t i = 0; i < call->inputs[0].count; i++) y[i] = x[i] * x[i];
}

static void square_backward(tk_context *tk, const tk_op_call *call) {
    const float *x = call->inputs[0].data, *dy = call->output_gradients[0].data;
    float *dx = call->input_gradients[0].data;
    if (!expect(tk, dx != NULL, "an op gets room for its gradient")) return;
    for (int64_t i = 0; i < call->inputs[0].count; i++) dx[i] = 2 * x[i] * dy[i];
}

static tk_tensor square(tk_context *tk, tk_tensor x) {
    return tk_op(tk, "square",
                 (tk_op_desc){.cpu = {square_forward, square_backward}, .inputs = {x}, .reach = TK_REACH_ELEMENT});
}

static void use_a_tape(tk_context *tk) {
    const tk_tensor x =
        tk_tensor_new(tk, (tk_tensor_desc){.shape = {2, {1, 2}}, .values = (float[]){3, -2}, .needs_gradient = true});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){.iteration = 0});
    const tk_tensor y = tk_matmul(tk, square(tk, x), tk_transpose(tk, x, 0, 1)); /* the sum of the cubes */
    tk_backward(tape, y, tk_filled(tk, tk_shape_of(tk, y), 1));
    float sum = 0, gradient[2] = {0};
    tk_read(tk, y, 0, 1, &sum);
    tk_read(tk, tk_gradient_of(tk, x), 0, 2, gradient);
    expect(tk, sum == 19 && gradient[0] == 27 && gradient[1] == 12, "a tape gives gradients");
}

static void descend(tk_context *tk, tk_update *update, const void *args) {
    update->weights =
        tk_subtract(tk, update->weights, tk_scale(tk, update->gradient, update->lr * *(const double *)args));
}

static void use_own_buffers(tk_context *tk) {
    static float weights[] = {1, 1}, gradients[] = {3, 4};
    const tk_segment segments[] = {{.name = "adam", .weights = weights, .gradients = gradients, .count = 1},
                                   {.name = "rule", .weights = weights + 1, .gradients = gradients + 1, .count = 1}};
    tk_optimizer *optimizer = tk_adam(tk_params_wrap(tk, segments, 2), tk_adamw_defaults());
    const double factor = 0.5;
    tk_set_rule(optimizer, "rule",
                (tk_rule){.name = "sgd", .update = descend, .args = &factor, .args_size = sizeof factor});
    const tk_step_result step = tk_step(optimizer, (tk_step_desc){.lr = 0.1, .clip = 1});
    expect(tk, fabs(step.gradients.norm - 5) < 1e-6 && !step.skipped, "a step measures its gradients");
    expect(tk, fabs(weights[0] - 0.899) < 1e-6 && fabs(weights[1] - 0.96) < 1e-6, "a step clips, and follows its rule");
}

static tk_tensor block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_qkv a = tk_qkv_project(tk, "qkv", tk_rmsnorm(tk, "norm1", x), layer);
    a.q = tk_rope(tk, tk_rmsnorm(tk, "q_norm", a.q), layer);
    a.k = tk_rope(tk, a.k, layer);
    x = tk_linear(tk, "out", tk_attention(tk, "attn", a, layer),
                  (tk_linear_desc){.width = layer->width, .split = TK_ROWS, .residual = x});
    return tk_gpt_mlp(tk, square(tk, tk_layernorm(tk, "norm2", x)), x, layer);
}

static tk_gpt_desc small_llama(void) {
    tk_gpt_desc gpt = tk_gpt_preset(TK_LLAMA, 2, 16, 2, 256);
    gpt.context = LENGTH;
    gpt.residual_dropout = 0.1;
    return gpt;
}

typedef struct outcome {
    const char *folder;
    int64_t until;
    double losses[STEPS];
} outcome;

static void train(tk_context *tk, void *user) {
    outcome *o = user;
    tk_gpt_desc gpt = small_llama();
    gpt.block = block;
    tk_run run = {.model = tk_gpt(tk, gpt),
                  .schedule = {.style = TK_COSINE, .peak = 0.03, .warmup = 1, .steps = STEPS}};
    tk_set_recompute(run.model, (tk_recompute){.group = 1});
    run.loader = tk_load(tk, (tk_loader_desc){.path = "input.txt", .batch = 4, .length = LENGTH, .micro_batch = 2});
    run.optimizer = tk_adam(tk_params_of(run.model), tk_adamw_defaults());
    tk_set_lr_scale(run.optimizer, "*.q_norm.*", 2);
    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){.folder = o->folder, .keep = 1});
    tk_checkpoint *latest = tk_checkpoint_open(tk, o->folder);
    run.step = tk_resume(latest, run);
    tk_checkpoint_free(latest);
    for (; run.step < o->until && tk_ok(tk); run.step++) {
        const double loss = tk_forward_backward(run.model, tk_next(run.loader));
        tk_step(run.optimizer, (tk_step_desc){.lr = tk_lr(run.schedule, tk_updates(run.optimizer)), .clip = 1});
        if (tk_world_of(tk).rank == 0) o->losses[run.step] = loss;
    }
    tk_save(saver, run);
    if (!tk_ok(tk)) puts(tk_error(tk));
}

static void resume_on_other_ranks(tk_context *tk) {
    outcome whole = {.folder = "whole", .until = STEPS}, broken = {.folder = "broken", .until = STEPS / 2};
    const tk_context_desc alone = {.seed = 1, .threads = 1};
    const tk_context_desc four = {
        .seed = 1, .threads = 1, .ranks = {.count = 4}, .layout = {.tensor = 2, .zero_stage = 3}};
    expect(tk, !tk_run_ranks(alone, train, &whole) && !tk_run_ranks(alone, train, &broken), "one rank trains");
    broken.until = STEPS;
    expect(tk, !tk_run_ranks(four, train, &broken), "four ranks resume");
    for (int i = 0; i < STEPS; i++) expect(tk, fabs(whole.losses[i] - broken.losses[i]) < 1e-4, "the losses agree");
    expect(tk, whole.losses[STEPS - 1] < whole.losses[0] - 0.5, "the loss falls");
}

static bool count_token(void *user, int32_t token) { return ++*(int *)user < 3 && token >= 0; }

static void export_and_generate(tk_context *tk) {
    tk_model *models[2] = {tk_gpt(tk, small_llama())};
    tk_write_weights(tk_params_of(models[0]), "norm.weight", 0, 2, (float[]){-30, 30});
    tk_hf_save(models[0], "exported", (tk_hf_desc){.type = TK_F32});
    tk_hf_load(models[1] = tk_gpt(tk, tk_hf_config(tk, "exported")), "exported");
    tk_tokenizer *bytes = tk_tokenizer_load(tk, NULL);
    const tk_tokens prompt = tk_encode(bytes, "t", 1);
    int32_t tokens[2][LENGTH] = {{0}};
    for (int i = 0; i < 2 && tk_ok(tk); i++) {
        int seen = 0;
        tokens[i][0] = prompt.ids[0];
        const tk_generate_desc desc = {
            .tokens = tokens[i], .prompt = 1, .count = 5, .go_on = count_token, .user = &seen};
        expect(tk, tk_generate(models[i], desc) == 3, "generation stops when it is told to");
    }
    expect(tk, memcmp(tokens[0], tokens[1], sizeof tokens[0]) == 0, "an export generates the same");
    expect(tk, tk_decode(bytes, tokens[0], 4).count == 4, "a byte is a token");
}

int main(void) {
    tk_context *tk = tk_open((tk_context_desc){.seed = 1, .threads = 1});
    const bool refused = !tk_load(tk, (tk_loader_desc){.path = "absent.txt", .batch = 1, .length = 1}) &&
                         strstr(tk_error(tk), "absent.txt");
    expect(tk, tk_clear_error(tk) && refused, "an error names its cause, and can be cleared");
    use_a_tape(tk);
    use_own_buffers(tk);
    resume_on_other_ranks(tk);
    export_and_generate(tk);
    puts(tk_ok(tk) ? "all as promised" : tk_error(tk));
    return tk_close(tk);
}
