/* Runs on shapes alone. See trace.h. */
#include "model/trace.h"

#include "device/shapes.h"

/* It runs as a pipeline runs another stage's chunk, so it takes no memory and gathers no weights. */
uint64_t tki_trace_of(tk_model *model, tki_sequences *sequences, tki_pass_kind kind) {
    tk_context *tk = model->object.tk;
    if (!sequences || !tk_ok(tk)) return 0;
    tki_device shapes = TK_ZERO;
    shapes.backend = tk_shapes_only();
    shapes.env = &tk->env;
    const tki_scope outer_scope = tk->graph->scope;
    const int computed = model->stages.computed;
    uint64_t trace = 0;
    tk->device = &shapes;
    tk->graph->pipeline.shapes_only = true;
    tk->graph->scope.tape = NULL;
    tk->graph->scope.sequences = sequences;
    model->stages.computed = TKI_NO_CHUNK;
    model->frame.habits.trace = &trace;

    const int64_t mark = tki_mark(tk);
    const tk_inputs inputs = tki_blank_inputs(tk, kind);
    if (tk_ok(tk)) tki_run_model(model, inputs);
    tki_release(tk, sequences->counted);
    sequences->counted = NULL;
    tki_unwind(tk, mark);

    model->frame.habits.trace = NULL;
    model->stages.computed = computed;
    tk->graph->scope = outer_scope;
    tk->graph->pipeline.shapes_only = false;
    tk->device = &tk->own_device;
    return trace;
}

uint64_t tki_trace_of_length(tk_model *model, int64_t length) {
    const tki_pass_kind for_logits = {true, false, false};
    tki_sequences *sequences = tki_plain_rectangle(model->object.tk, 1, length);
    const uint64_t trace = tki_trace_of(model, sequences, for_logits);
    tki_release_sequences(model->object.tk, sequences);
    return trace;
}

/* A packed line may be longer than the model's context, and the model may refuse that. Its refusal is only an answer,
 * so it must not stay the context's error, or reach the other ranks. Returns 0 for it. */
static uint64_t tki_trace_unless_refused(tk_model *model, tki_sequences *sequences, tki_pass_kind kind) {
    tki_env *env = &model->object.tk->env;
    const tki_env before = *env;
    env->on_failure = NULL;
    const uint64_t trace = tki_trace_of(model, sequences, kind);
    const tki_env after = *env;
    *env = before;
    if (!after.failed) return trace;
    if (after.code != TK_ERROR_INVALID && after.code != TK_ERROR_CALLER) tki_adopt_error(env, &after);
    return 0;
}

bool tki_packs_alike(tk_model *model, tki_sequences *rectangle, tki_sequences *packed, tki_pass_kind kind) {
    const tki_habits *habits = &model->frame.habits;
    if (habits->mixes_positions) return false;
    if (model->is_built_in) return true;
    const uint64_t trace = tki_trace_of(model, rectangle, kind);
    if (habits->mixes_positions || !tk_ok(model->object.tk)) return false;
    return tki_trace_unless_refused(model, packed, kind) == trace && !habits->mixes_positions;
}
