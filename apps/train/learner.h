/* A model and its optimizer, set up as the options say. The real run and the dry run share this. */
#pragma once
#include "layers.h"

typedef struct learner {
    tk_context *tk;
    tk_model *model;
    tk_optimizer *optimizer;
    layer_masks *masks;
} learner;

learner make_learner(const options *o, tk_context *tk, tk_gpt_desc gpt);
/* Frees what its context does not own. The model cannot run after that. */
void close_learner(learner l);
/* The parameters that are not frozen. */
int64_t trained_count(learner l);
void note_layers_without_fp8(const options *o, learner l);
tk_step_result update(const options *o, learner l, double lr);
