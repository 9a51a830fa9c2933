/* Trains a reward model: a pretrained trunk, under a head that gives each text one score.
 *     cc -O2 -I. -DTRAINKIT_IMPLEMENTATION examples/reward_model.c -o reward_model -lm -pthread
 *     ./reward_model --model FOLDER --data pairs.jsonl --output scorer
 * A line of the data is {"prompt": "...", "chosen": "...", "rejected": "..."}.
 *
 * The loss of a pair is Bradley and Terry's: -log sigmoid(the chosen text's score - the rejected one's). The result is
 * a checkpoint, with which score.c scores texts. */
#include "post_training.h"

/* The model ends with this in place of its usual head. Only the last token has seen the whole text. */
static tk_tensor score_head(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    (void)inputs;
    (void)standard;
    (void)user;
    const tk_tensor of_tokens = tk_linear(tk, "score", x, (tk_linear_desc){.width = 1, .no_bias = true});
    const tk_tensor scores = tk_per_sample(tk, of_tokens, TK_SAMPLE_LAST);
    tk_output(tk, "scores", scores);

    const tk_tensor pairs = tk_reshape(tk, scores, (tk_shape){2, {-1, 2}});
    const tk_tensor chosen = tk_slice(tk, pairs, 1, 0, 1);
    const tk_tensor rejected = tk_slice(tk, pairs, 1, 1, 1);
    const tk_tensor margins = tk_subtract(tk, chosen, rejected);
    return tk_sample_loss(tk, tk_scale(tk, tk_apply(tk, margins, TK_LOG_SIGMOID), -1));
}

/* The share of the pairs whose chosen text has the higher score. */
static double accuracy_of(const float *scores, int rows) {
    int right = 0;
    for (int i = 0; i < rows; i += 2)
        if (scores[i] > scores[i + 1]) right++;
    return 2.0 * right / rows;
}

static void train(tk_context *tk, const options *o) {
    if (tk_latest_step(tk, o->output) >= 0) tk_fail_as(tk, TK_ERROR_EXISTS, "the folder has a checkpoint already");
    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){.folder = o->output});
    const tk_companions *tokenizer_files = tk_companions_load(tk, o->model, o->model);

    tk_gpt_desc gpt = config_of(tk, o->model);
    gpt.head = score_head;
    gpt.group = 2; /* A pair stays in one micro-batch, on one rank. */
    tk_model *model = tk_gpt(tk, gpt);
    tk_hf_load_some(model, o->model, NULL); /* all but score.weight, which the folder does not have */
    tk_optimizer *adamw = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_loader *data = load_data(tk, o, gpt, gpt.group);

    float *scores = (float *)calloc((size_t)o->batch, sizeof *scores);
    const tk_batch_output output = {.name = "scores", .values = scores, .per_sample = true};
    for (int step = 1; step <= o->steps && tk_ok(tk); step++) {
        tk_batch batch = tk_next(data);
        batch.outputs = &output;
        batch.output_count = 1;
        const double loss = tk_forward_backward(model, batch);
        update(adamw, o, o->steps);
        if (tk_ok(tk) && is_first_rank(tk))
            printf("step %d loss %.4f accuracy %.2f\n", step, loss, accuracy_of(scores, o->batch));
    }
    free(scores);
    tk_save(saver, (tk_run){.model = model, .step = o->steps, .companions = tokenizer_files});
}

int main(int argc, char **argv) {
    const options defaults = {.model = REQUIRED,
                              .data = REQUIRED,
                              .output = REQUIRED,
                              .lr = 2e-5,
                              .steps = 100,
                              .batch = 16,
                              .micro_batch = 4,
                              .length = 1024};
    const char *usage = "reward_model --model FOLDER --data PAIRS --output FOLDER";
    return run_example((example){usage, train, defaults}, argc, argv);
}
