/* Group relative policy optimization (Shao et al., 2024), on a task whose answers a program can check.
 *     cc -O2 -I. -DTRAINKIT_IMPLEMENTATION examples/grpo.c -o grpo -lm -pthread
 *     ./grpo --model FOLDER --output tuned
 * For a task of your own, change make_question and reward_of.
 *
 * A step samples GROUP answers to each question. An answer's advantage is its reward, standardized within its group.
 * Each of its tokens gets PPO's clipped loss and a penalty for leaving the reference, averaged over all tokens. */
#include "post_training.h"

#include <math.h>

enum { GROUP = 8, NEW_TOKENS = 3, UPDATES_PER_STEP = 2, MOST_ROWS = 256, MOST_PROMPT = 61 };
enum { LENGTH = MOST_PROMPT + NEW_TOKENS };
static const double CLIP = 0.2, KL_WEIGHT = 0.02;

/* Writes question number `number`, such as "The largest of 3 7 2 is", and returns its answer. */
static long make_question(const tk_context *tk, uint64_t number, char text[MOST_PROMPT]) {
    long largest = 0;
    text += sprintf(text, "The largest of");
    for (uint64_t i = 0; i < 2 + number % 3; i++) {
        const long digit = 1 + (long)(9 * tk_uniform(tk, "questions", number, i));
        text += sprintf(text, " %ld", digit);
        if (digit > largest) largest = digit;
    }
    sprintf(text, " is");
    return largest;
}

static float reward_of(tk_bytes completion, long answer) {
    return completion.bytes && strtol(completion.bytes, NULL, 10) == answer ? 1 : 0;
}

/* The model ends with this in place of its usual head. `user` points to the reference. */
static tk_tensor grpo_head(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    if (!inputs.targets.id) return tk_head(tk, "head", x, inputs.targets, standard); /* while sampling */
    const tk_tensor log_probs = tk_head_log_probs(tk, "head", x, inputs.targets, standard);

    /* With d = log(p_reference / p), e^d - d - 1 estimates the KL divergence. A loss is minus a log-probability. */
    const tk_tensor reference_losses = tk_call_frozen(tk, *(tk_model *const *)user, inputs);
    const tk_tensor d = tk_scale(tk, tk_add(tk, reference_losses, log_probs), -1);
    const tk_tensor kl = tk_subtract(tk, tk_apply(tk, d, TK_EXP), tk_add(tk, d, tk_constant(tk, 1)));
    tk_add_loss(tk, "kl", tk_scale(tk, kl, KL_WEIGHT));

    const tk_tensor advantages = tk_input(tk, "advantages", (tk_input_desc){.width = 1});
    const tk_tensor old_log_probs = tk_input(tk, "old_log_probs", (tk_input_desc){.width = 1});
    const tk_tensor ratios = tk_apply(tk, tk_subtract(tk, log_probs, old_log_probs), TK_EXP);
    const tk_tensor gains = tk_multiply(tk, ratios, advantages);
    const tk_tensor clipped_gains = tk_multiply(tk, tk_clamp(tk, ratios, 1 - CLIP, 1 + CLIP), advantages);
    return tk_loss(tk, tk_scale(tk, tk_minimum(tk, gains, clipped_gains), -1));
}

/* One step's samples. Row i answers question i / GROUP. */
typedef struct rollouts {
    int32_t prompts[MOST_ROWS / GROUP][MOST_PROMPT], tokens[MOST_ROWS][LENGTH], targets[MOST_ROWS][LENGTH];
    int64_t prompt_lengths[MOST_ROWS / GROUP], lengths[MOST_ROWS];
    long answers[MOST_ROWS / GROUP];
    float log_probs[MOST_ROWS][LENGTH], rewards[MOST_ROWS], advantages[MOST_ROWS];
} rollouts;

static void sample(tk_context *tk, tk_model *policy, tk_tokenizer *tokenizer, rollouts *r, int rows, int step) {
    const uint64_t first_row = (uint64_t)step * (uint64_t)rows;
    for (int i = 0; i < rows / GROUP; i++) {
        char text[MOST_PROMPT];
        r->answers[i] = make_question(tk, first_row / GROUP + (uint64_t)i, text);
        const tk_tokens prompt = tk_encode_prompt(tokenizer, text, (int64_t)strlen(text));
        if (prompt.count > MOST_PROMPT) tk_fail(tk, "a question has more than MOST_PROMPT tokens");
        if (!tk_ok(tk)) return;
        memcpy(r->prompts[i], prompt.ids, (size_t)prompt.count * sizeof *prompt.ids);
        r->prompt_lengths[i] = prompt.count;
    }
    const int32_t end_token = tk_tokenizer_info_of(tokenizer).end_token;
    tk_generate_batch(policy, (tk_generate_batch_desc){.prompts = r->prompts[0],
                                                       .prompt_count = rows / GROUP,
                                                       .prompt_length = MOST_PROMPT,
                                                       .prompt_lengths = r->prompt_lengths,
                                                       .samples = GROUP,
                                                       .count = NEW_TOKENS,
                                                       .stop_tokens = &end_token,
                                                       .stop_count = end_token >= 0 ? 1 : 0,
                                                       .temperature = 1,
                                                       .draw = first_row,
                                                       .tokens = r->tokens[0],
                                                       .lengths = r->lengths,
                                                       .log_probs = r->log_probs[0]});
}

/* Rewards a row, and makes it a sample: position t predicts token t + 1, if that is one of the answer's. */
static void score_row(tk_tokenizer *tokenizer, rollouts *r, int row) {
    const int64_t prompt = r->prompt_lengths[row / GROUP];
    const tk_bytes completion = tk_decode(tokenizer, r->tokens[row] + prompt, r->lengths[row] - prompt);
    r->rewards[row] = reward_of(completion, r->answers[row / GROUP]);
    r->lengths[row]--;
    for (int64_t t = 0; t < r->lengths[row]; t++) {
        r->targets[row][t] = t + 1 < prompt ? TK_IGNORE : r->tokens[row][t + 1];
        r->log_probs[row][t] = r->log_probs[row][t + 1];
    }
}

/* Gives a group its advantages, and returns its mean reward. */
static double standardize(const float *rewards, float *advantages) {
    double mean = 0, variance = 0;
    for (int i = 0; i < GROUP; i++) mean += rewards[i] / (double)GROUP;
    for (int i = 0; i < GROUP; i++) variance += pow(rewards[i] - mean, 2) / (GROUP - 1);
    for (int i = 0; i < GROUP; i++) advantages[i] = (float)((rewards[i] - mean) / (sqrt(variance) + 1e-4));
    return mean;
}

static void train(tk_context *tk, const options *o) {
    if (o->batch % GROUP || o->batch > MOST_ROWS) tk_fail(tk, "--batch has to be a multiple of 8, and at most 256");
    tk_hf_claim *claim = claim_output(tk, o);
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, o->model);
    tk_model *reference = load_frozen(tk, o->model);

    tk_gpt_desc gpt = config_of(tk, o->model);
    gpt.head = grpo_head;
    gpt.user = (const void *)&reference;
    tk_model *policy = tk_gpt(tk, gpt);
    tk_hf_load(policy, o->model);
    tk_optimizer *adamw = tk_adam(tk_params_of(policy), tk_adamw_defaults());

    rollouts r = {0};
    const tk_batch_input inputs[] = {{"advantages", r.advantages, .per_sample = true},
                                     {.name = "old_log_probs", .values = r.log_probs[0]}};
    const tk_batch batch = {r.tokens[0], r.targets[0],   o->batch,         LENGTH,
                            r.lengths,   o->micro_batch, .inputs = inputs, .input_count = 2};
    for (int step = 1; step <= o->steps; step++) {
        sample(tk, policy, tokenizer, &r, o->batch, step);
        if (!tk_ok(tk)) return;
        double reward = 0;
        for (int row = 0; row < o->batch; row++) score_row(tokenizer, &r, row);
        for (int row = 0; row < o->batch; row += GROUP)
            reward += standardize(r.rewards + row, r.advantages + row) * GROUP / o->batch;
        for (int i = 0; i < UPDATES_PER_STEP; i++) {
            tk_forward_backward(policy, batch);
            update(adamw, o, (int64_t)o->steps * UPDATES_PER_STEP);
        }
        if (tk_ok(tk) && is_first_rank(tk))
            printf("step %d reward %.3f kl %.4f\n", step, reward, tk_loss_term_at(policy, 0).value / KL_WEIGHT);
    }
    tk_hf_save(policy, o->output, (tk_hf_desc){.tokenizer = o->model, .base = o->model, .claim = claim});
}

int main(int argc, char **argv) {
    const options defaults = {.model = REQUIRED, .output = REQUIRED, .lr = 1e-5, .steps = 40, .batch = 64};
    return run_example((example){"grpo --model FOLDER --output FOLDER", train, defaults}, argc, argv);
}
