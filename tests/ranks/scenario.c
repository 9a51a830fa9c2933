/* Running a scenario in several layouts. See scenario.h. */
#include "ranks/scenario.h"

#include <math.h>
#include <stdlib.h>

void scenario_train(tk_model *model, tk_batch batch, scenario_result *result) {
    result->loss = tk_forward_backward(model, batch);
    result->term = tk_loss_term_at(model, 0).value;
    if (model) result->gradients = tiny_gradients(tk_params_of(model));
}

void scenario_alone(scenario_fn scenario, scenario_result *result) {
    tk_context *tk = tiny_open(TK_F32);
    memset(result, 0, sizeof *result);
    scenario(tk, 0, result);
    CHECK_OK(tk);
    tk_close(tk);
}

void scenario_compare(const scenario_result *got, const scenario_result *want, double tolerance, const char *what) {
    CHECKF(fabs(got->loss - want->loss) <= tolerance * fabs(want->loss), "%s: the loss is %.8g, not %.8g", what,
           got->loss, want->loss);
    CHECKF(fabs(got->term - want->term) <= tolerance * fabs(want->term), "%s: the term is %.8g, not %.8g", what,
           got->term, want->term);
    const double gradients = want->gradients.count ? tiny_distance(&got->gradients, &want->gradients) : 0;
    const double outputs = want->outputs.count ? tiny_distance(&got->outputs, &want->outputs) : 0;
    CHECKF(gradients <= tolerance && outputs <= tolerance, "%s: the gradients are off by %.2g, and the outputs by %.2g",
           what, gradients, outputs);
}

typedef struct layout_trial {
    scenario_fn scenario;
    const scenario_result *want;
    const char *name;
} layout_trial;

static void run_trial_on_rank(tk_context *tk, void *user) {
    const layout_trial *trial = user;
    scenario_result *got = calloc(1, sizeof *got);
    if (!got) abort();
    trial->scenario(tk, 2, got);
    if (CHECKF(tk_ok(tk), "%s: %s", trial->name, tk_error(tk))) scenario_compare(got, trial->want, 1e-5, trial->name);
    free(got);
}

void scenario_in_every_layout(scenario_fn scenario) {
    static const struct {
        const char *name;
        int ranks;
        tk_layout layout;
    } layouts[] = {
        {"data 4 with ZeRO-3", 4, {.zero_stage = 3}}, /* Some ranks have no sample in some rounds. */
        {"tensor 2 with sequence parallelism, data 2", 4, {.tensor = 2, .sequence_parallel = true}},
        {"context 3 with offload", 3, {.context = 3, .offload_activations = true}},
        {"pipeline 2, context 2 by gathering", 4, {.pipeline = 2, .context = 2, .context_gathers = true}},
    };
    static scenario_result want;
    scenario_alone(scenario, &want);
    CHECK(want.gradients.count + want.outputs.count > 0);
    for (int i = 0; i < TKI_COUNT(layouts); i++) {
        layout_trial trial = {scenario, &want, layouts[i].name};
        on_ranks(layouts[i].ranks, (tk_context_desc){.seed = 1, .layout = layouts[i].layout}, run_trial_on_rank,
                 &trial);
    }
}

tk_batch scenario_batch(tiny_rows *rows, int64_t micro_batch) {
    static const int64_t lengths[] = {13, 3, 1, 9, 6, 12};
    tk_batch batch = tiny_batch(rows, 5, TKI_COUNT(lengths), 13);
    memcpy(rows->lengths, lengths, sizeof lengths);
    for (int64_t i = 2; i < batch.samples * batch.length; i += 5) rows->targets[i] = TK_IGNORE;
    batch.micro_batch = micro_batch;
    return batch;
}
