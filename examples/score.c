/* Scores texts with a checkpoint from reward_model.c.
 *     cc -O2 -I. -DTRAINKIT_IMPLEMENTATION examples/score.c -o score -lm -pthread
 *     ./score scorer "Two and two make four." "Two and two make a crowd."
 * A text is a prompt joined to its completion. As in training, it is scored at its last token, with no end token. */
#include "trainkit.h"

#include <stdio.h>
#include <string.h>

/* reward_model.c's head, for one text at a time. A model has to end in a loss, so the score serves as that too. */
static tk_tensor score_head(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    (void)inputs;
    (void)standard;
    (void)user;
    const tk_tensor of_tokens = tk_linear(tk, "score", x, (tk_linear_desc){.width = 1, .no_bias = true});
    const tk_tensor scores = tk_per_sample(tk, of_tokens, TK_SAMPLE_LAST);
    tk_output(tk, "scores", scores);
    return tk_sample_loss(tk, scores);
}

static float score_of(tk_model *model, tk_tokens text) {
    float score = 0;
    const tk_batch_output output = {.name = "scores", .values = &score, .per_sample = true};
    const tk_batch batch = {
        .tokens = text.ids, .samples = 1, .length = text.count, .outputs = &output, .output_count = 1};
    tk_score unused = {0};
    tk_evaluate(model, batch, &unused);
    return score;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: score CHECKPOINT TEXT...\n");
        return 2;
    }
    tk_context *tk = tk_open((tk_context_desc){0});
    const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, argv[1]);
    if (!checkpoint) tk_fail(tk, "the folder has no checkpoint");
    const tk_checkpoint_info info = tk_checkpoint_info_of(checkpoint);
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, info.companions);
    tk_gpt_desc gpt = info.gpt;
    gpt.head = score_head;
    tk_model *model = tk_gpt(tk, gpt);
    tk_resume(checkpoint, (tk_run){.model = model});

    for (int i = 2; i < argc; i++) {
        const float score = score_of(model, tk_encode_prompt(tokenizer, argv[i], (int64_t)strlen(argv[i])));
        if (tk_ok(tk)) printf("%.4f\n", score);
    }
    if (!tk_ok(tk)) fprintf(stderr, "%s\n", tk_error(tk));
    return tk_close(tk);
}
