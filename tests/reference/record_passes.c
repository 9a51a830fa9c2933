/* Takes the place of tk_forward_backward in an example. Pass number N leaves its batch, its loss, the weights and their
 * gradients in the working folder, as bare arrays in files named N.NAME. */
#include "comm/connect.h"
#include "context/ranks.h"
#include "train/step.h"

#include <stdio.h>
#include <stdlib.h>

static int passes; /* Only the first rank uses this. */

static void store(const char *kind, const char *name, const void *data, int64_t bytes) {
    char path[512];
    snprintf(path, sizeof path, "%d.%s%s", passes, kind, name);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, (size_t)bytes, file) != (size_t)bytes || fclose(file) != 0) abort();
}

static void store_batch(tk_batch batch) {
    const int64_t positions = batch.samples * batch.length;
    store("", "tokens", batch.tokens, 4 * positions);
    store("", "targets", batch.targets, 4 * positions);
    store("", "lengths", batch.lengths, 8 * batch.samples);
    for (const tk_batch_input *input = batch.inputs; input < batch.inputs + batch.input_count; input++)
        store("", input->name, input->values, 4 * (input->per_sample ? batch.samples : positions));
}

double recorded_forward_backward(tk_model *model, tk_batch batch) {
    tk_context *tk = tki_model_context(model);
    const double loss = tk_forward_backward(model, batch);
    if (!tk_ok(tk)) return loss;
    const bool stores = tk_world_of(tk).rank == 0;
    tk_params *params = tk_params_of(model);
    for (int64_t i = 0; tk_param_at(params, i).name; i++) {
        const tk_param_info param = tk_param_at(params, i);
        float *values = malloc((size_t)param.count * sizeof *values);
        tk_read_weights(params, param.name, 0, param.count, values);
        if (stores) store("weights.", param.name, values, 4 * param.count);
        tk_read_gradients(params, param.name, 0, param.count, values);
        if (stores) store("gradients.", param.name, values, 4 * param.count);
        free(values);
    }
    if (!stores) return loss;
    double total = loss;
    for (int64_t i = 0; tk_loss_term_at(model, i).name; i++) total += tk_loss_term_at(model, i).value;
    store("", "loss", &total, sizeof total);
    store_batch(batch);
    passes++;
    return loss;
}
