/* What a run says before its first step. Only rank 0 calls these. */
#pragma once
#include "checkpoints.h"
#include "data.h"
#include "destination.h"
#include "report.h"

/* The model, the data, the length and the rate. */
void print_summary(report *r, learner l, const tk_gpt_desc *gpt, const feeds *data, run_course course);
/* What fit_to_memory has changed, if anything. */
void print_fit(report *r, const options *sized);
/* Where the run starts from, and where its result goes. */
void print_places(report *r, const checkpoints *saves, const destination *result);
/* With --show_samples: the next samples of training, as text. The loader stays where it is. */
void print_samples(report *r, const feeds *data);
