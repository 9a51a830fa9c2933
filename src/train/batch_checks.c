/* What a batch has to be. See batch_checks.h. */
#include "train/batch_checks.h"

tk_range tki_share_of_batch(const tk_model *model, const tk_batch *batch) {
    const int64_t group = model->desc.group;
    const tk_range groups = tk_share_of(model->object.tk, batch->samples / group);
    const tk_range samples = {groups.first * group, groups.count * group};
    return samples;
}

static void tki_check_in_vocabulary(const tk_model *model, const char *what, int32_t id, int64_t sample,
                                    int64_t position) {
    const int64_t vocab = model->desc.vocab;
    if (id >= 0 && id < vocab) return;
    tki_fail_as(&model->object.tk->env, TK_ERROR_VOCABULARY,
                "sample %lld, position %lld: the %s %d is outside the vocabulary of %lld", (long long)sample,
                (long long)position, what, id, (long long)vocab);
}

static void tki_check_sample(const tk_model *model, const tk_batch *batch, int64_t sample) {
    tki_env *env = &model->object.tk->env;
    const int64_t length = tki_sample_length(batch, sample);
    if (length < 0 || length > batch->length)
        tki_fail(env, "sample %lld has a length of %lld in a batch of length %lld", (long long)sample,
                 (long long)length, (long long)batch->length);
    if (length == 0 && model->desc.group > 1)
        tki_fail(env, "sample %lld is empty, so its group is not whole; give the loader the model's group",
                 (long long)sample);
    if (length > model->desc.context)
        tki_fail(env, "a sample of %lld positions is longer than the model's context of %lld", (long long)length,
                 (long long)model->desc.context);
    for (int64_t i = 0; i < length && !env->failed; i++) {
        const int64_t at = sample * batch->length + i;
        if (batch->tokens) tki_check_in_vocabulary(model, "id", batch->tokens[at], sample, i);
        if (batch->targets && batch->targets[at] != TK_IGNORE)
            tki_check_in_vocabulary(model, "target", batch->targets[at], sample, i);
        if (batch->weights && !tki_is_finite(batch->weights[at]))
            tki_fail(env, "sample %lld, position %lld: the weight is not finite", (long long)sample, (long long)i);
    }
}

static void tki_check_batch_sizes(const tk_model *model, const tk_batch *batch, const char *call) {
    tki_env *env = &model->object.tk->env;
    const int64_t group = model->desc.group;
    const bool lacks_tokens = model->desc.vocab > 0 && !batch->tokens;
    if (lacks_tokens || batch->samples < 1 || batch->length < 1 || batch->micro_batch < 0)
        tki_fail(env, "%s: the batch is empty: %lld samples of length %lld, in micro-batches of %lld", call,
                 (long long)batch->samples, (long long)batch->length, (long long)batch->micro_batch);
    if (batch->samples % group || batch->micro_batch % group)
        tki_fail(
            env,
            "%s: the model takes groups of %lld samples, which do not fill a batch of %lld in micro-batches of %lld",
            call, (long long)group, (long long)batch->samples, (long long)batch->micro_batch);
    if (!model->desc.vocab && (batch->tokens || batch->targets))
        tki_fail(env, "%s: the batch has tokens or targets, but the model has no vocabulary", call);
    if (batch->document_mask && (batch->end_token < 0 || batch->end_token >= model->desc.vocab))
        tki_fail_as(env, TK_ERROR_VOCABULARY, "%s: the end token %d is outside the vocabulary of %lld", call,
                    batch->end_token, (long long)model->desc.vocab);
    if (batch->input_count < 0 || (batch->input_count && !batch->inputs) || batch->output_count < 0 ||
        (batch->output_count && !batch->outputs))
        tki_fail(env, "%s: the batch's inputs or outputs do not agree with their counts", call);
}

static void tki_check_batch_input(tki_env *env, const tk_batch *batch, int64_t index) {
    const tk_batch_input *input = &batch->inputs[index];
    if (!input->name) {
        tki_fail(env, "the batch's input %lld has no name", (long long)index);
        return;
    }
    if ((input->values == NULL) == (input->ids == NULL) || input->width < 0)
        tki_fail(env, "the input \"%s\" needs either values or ids, and a width that is not negative", input->name);
    for (int64_t earlier = 0; earlier < index; earlier++)
        if (strcmp(batch->inputs[earlier].name, input->name) == 0)
            tki_fail(env, "the batch has two inputs named \"%s\"", input->name);
}

static void tki_check_batch_output(const tk_model *model, const tk_batch *batch, int64_t index) {
    tki_env *env = &model->object.tk->env;
    const tk_batch_output *output = &batch->outputs[index];
    if (!output->name || !output->values || output->width < 0 || tki_output_elements(batch, output) == TKI_TOO_LARGE) {
        tki_fail(env, "the batch's output %lld needs a name, room, and a width that is not negative", (long long)index);
        return;
    }
    if (tki_names_find(&model->discovery.outputs, output->name) < 0)
        tki_fail_as(env, TK_ERROR_NO_MATCH, "the batch asks for the output \"%s\", which the model does not have",
                    output->name);
    for (int64_t earlier = 0; earlier < index; earlier++)
        if (strcmp(batch->outputs[earlier].name, output->name) == 0)
            tki_fail(env, "the batch has two outputs named \"%s\"", output->name);
}

bool tki_check_batch(const tk_model *model, const tk_batch *batch, const char *call) {
    tk_context *tk = tki_model_context(model);
    if (!tki_outside_blocks(tk, call)) return false;
    tki_check_batch_sizes(model, batch, call);
    for (int64_t i = 0; i < batch->input_count && tk_ok(tk); i++) tki_check_batch_input(&tk->env, batch, i);
    for (int64_t i = 0; i < batch->output_count && tk_ok(tk); i++) tki_check_batch_output(model, batch, i);
    const tk_range share = tki_share_of_batch(model, batch);
    for (int64_t i = 0; i < share.count && tk_ok(tk); i++) tki_check_sample(model, batch, share.first + i);
    return tk_ok(tk);
}
