/* Direct preference optimization (Rafailov et al., 2023) of a pretrained model.
 *     cc -O2 -I. -DTRAINKIT_IMPLEMENTATION examples/dpo.c -o dpo -lm -pthread
 *     ./dpo --model FOLDER --data pairs.jsonl --output tuned
 * A line of the data is {"prompt": "...", "chosen": "...", "rejected": "..."}.
 *
 * A completion's reward is beta log(p / p_reference), where the reference is the model before training. The loss of a
 * pair is -log sigmoid(the chosen one's reward - the rejected one's). */
#include "post_training.h"

static const double BETA = 0.1;

/* The model ends with this in place of its usual head. `user` points to the reference. */
static tk_tensor dpo_head(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    if (!inputs.targets.id) return tk_head(tk, "head", x, inputs.targets, standard); /* as in generation */

    /* Both are [sample, position, 1], and 0 in the prompt. A loss is minus a log-probability. */
    const tk_tensor log_probs = tk_head_log_probs(tk, "head", x, inputs.targets, standard);
    const tk_tensor reference_losses = tk_call_frozen(tk, *(tk_model *const *)user, inputs);
    const tk_tensor log_ratios = tk_per_sample(tk, tk_add(tk, log_probs, reference_losses), TK_SAMPLE_SUM);
    const tk_tensor rewards = tk_scale(tk, log_ratios, BETA);
    tk_output(tk, "rewards", rewards);

    const tk_tensor pairs = tk_reshape(tk, rewards, (tk_shape){2, {-1, 2}});
    const tk_tensor chosen = tk_slice(tk, pairs, 1, 0, 1);
    const tk_tensor rejected = tk_slice(tk, pairs, 1, 1, 1);
    const tk_tensor margins = tk_subtract(tk, chosen, rejected);
    return tk_sample_loss(tk, tk_scale(tk, tk_apply(tk, margins, TK_LOG_SIGMOID), -1));
}

static double mean_margin(const float *rewards, int rows) {
    double sum = 0;
    for (int i = 0; i < rows; i += 2) sum += rewards[i] - rewards[i + 1];
    return 2 * sum / rows;
}

static void train(tk_context *tk, const options *o) {
    tk_hf_claim *claim = claim_output(tk, o);
    tk_model *reference = load_frozen(tk, o->model);

    tk_gpt_desc gpt = config_of(tk, o->model);
    gpt.head = dpo_head;
    gpt.user = (const void *)&reference;
    gpt.group = 2; /* A pair stays in one micro-batch, on one rank. */
    tk_model *policy = tk_gpt(tk, gpt);
    tk_hf_load(policy, o->model);
    tk_optimizer *adamw = tk_adam(tk_params_of(policy), tk_adamw_defaults());
    tk_loader *data = load_data(tk, o, gpt, gpt.group);

    float *rewards = (float *)calloc((size_t)o->batch, sizeof *rewards);
    const tk_batch_output output = {.name = "rewards", .values = rewards, .per_sample = true};
    for (int step = 1; step <= o->steps && tk_ok(tk); step++) {
        tk_batch batch = tk_next(data);
        batch.outputs = &output;
        batch.output_count = 1;
        const double loss = tk_forward_backward(policy, batch);
        update(adamw, o, o->steps);
        if (tk_ok(tk) && is_first_rank(tk))
            printf("step %d loss %.4f margin %.4f\n", step, loss, mean_margin(rewards, o->batch));
    }
    free(rewards);
    tk_hf_save(policy, o->output, (tk_hf_desc){.tokenizer = o->model, .base = o->model, .claim = claim});
}

int main(int argc, char **argv) {
    const options defaults = {.model = REQUIRED,
                              .data = REQUIRED,
                              .output = REQUIRED,
                              .lr = 5e-6,
                              .steps = 100,
                              .batch = 16,
                              .micro_batch = 4,
                              .length = 1024};
    return run_example((example){"dpo --model FOLDER --data PAIRS --output FOLDER", train, defaults}, argc, argv);
}
