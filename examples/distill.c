/* Distillation (Hinton et al., 2015): a student learns a teacher's probabilities for every token.
 *     cc -O2 -I. -DTRAINKIT_IMPLEMENTATION examples/distill.c -o distill -lm -pthread
 *     ./distill --model STUDENT --teacher TEACHER --data text.txt --output distilled
 * The two folders have to share a tokenizer. The data is anything that the trainer reads as text or JSONL.
 *
 * The loss is TARGET_SHARE of the cross-entropy, and the rest of TEMPERATURE^2 KL(teacher || student). The head forms
 * both models' logits a chunk at a time, so neither is ever whole in memory. */
#include "post_training.h"

static const double TEMPERATURE = 2, TARGET_SHARE = 0.25;

/* The student ends with this in place of its usual head. `user` points to the teacher. */
static tk_tensor student_head(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc head, const void *user) {
    if (inputs.targets.id) {
        const tk_inputs without_targets = {.tokens = inputs.tokens}; /* so that the teacher returns logits */
        head.teacher = tk_call_frozen(tk, *(tk_model *const *)user, without_targets);
        head.temperature = TEMPERATURE;
        head.target_share = TARGET_SHARE;
    }
    return tk_head(tk, "head", x, inputs.targets, head);
}

static uint64_t tokenizer_of(tk_context *tk, const char *folder) {
    return tk_tokenizer_info_of(tk_tokenizer_load(tk, folder)).ids_fingerprint;
}

static void train(tk_context *tk, const options *o) {
    tk_hf_claim *claim = claim_output(tk, o);
    if (tokenizer_of(tk, o->model) != tokenizer_of(tk, o->teacher))
        tk_fail(tk, "the student and the teacher have different tokenizers");
    tk_model *teacher = load_frozen(tk, o->teacher);

    tk_gpt_desc gpt = config_of(tk, o->model);
    gpt.head = student_head;
    gpt.user = (const void *)&teacher;
    tk_model *student = tk_gpt(tk, gpt);
    tk_hf_load(student, o->model);
    tk_optimizer *adamw = tk_adam(tk_params_of(student), tk_adamw_defaults());
    tk_loader *data = load_data(tk, o, gpt, 1);

    for (int step = 1; step <= o->steps && tk_ok(tk); step++) {
        const double loss = tk_forward_backward(student, tk_next(data));
        update(adamw, o, o->steps);
        if (tk_ok(tk) && is_first_rank(tk)) printf("step %d loss %.4f\n", step, loss);
    }
    tk_hf_save(student, o->output, (tk_hf_desc){.tokenizer = o->model, .base = o->model, .claim = claim});
}

int main(int argc, char **argv) {
    const options defaults = {.model = REQUIRED,
                              .teacher = REQUIRED,
                              .data = REQUIRED,
                              .output = REQUIRED,
                              .lr = 5e-5,
                              .steps = 100,
                              .batch = 8,
                              .micro_batch = 4,
                              .length = 256};
    const char *usage = "distill --model FOLDER --teacher FOLDER --data TEXT --output FOLDER";
    return run_example((example){usage, train, defaults}, argc, argv);
}
