/* A scenario is some work on a model whose results have to be the same in every layout and on every backend. */
#pragma once
#include "ranks/ranks.h"
#include "unit/models.h"

typedef struct scenario_result {
    double loss, term; /* The term is the model's first auxiliary loss, if it has one. */
    tiny_values gradients;
    tiny_values outputs; /* anything else, which is compared if there is any */
} scenario_result;

/* `micro_batch` is 0 or 2. The scenario fills in the result, which starts as zeros. */
typedef void (*scenario_fn)(tk_context *tk, int64_t micro_batch, scenario_result *result);

/* Trains on one batch, and fills in the loss, the term and the gradients. */
void scenario_train(tk_model *model, tk_batch batch, scenario_result *result);
/* The result on one CPU thread in fp32, with the batch in one piece. */
void scenario_alone(scenario_fn scenario, scenario_result *result);
void scenario_compare(const scenario_result *got, const scenario_result *want, double tolerance, const char *what);
/* Checks the scenario against that, in micro-batches, in layouts that have every kind of parallelism between them. A
 * model needs two blocks, and heads that two ranks can divide. */
void scenario_in_every_layout(scenario_fn scenario);

/* Six samples of unequal length, whose targets the first rows of the vocabulary can predict. Some are masked. */
tk_batch scenario_batch(tiny_rows *rows, int64_t micro_batch);
