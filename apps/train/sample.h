/* Text that the model generates during a run and at its end. */
#pragma once
#include "data.h"

/* Runs a sample's passes on shapes alone, for a plan of the memory. */
void rehearse_sample(const options *o, learner l);
/* All ranks generate the sample, and one that `prints` shows it, with a ? for ids that the tokenizer lacks. A model
 * that trains on conversations answers the prompt, and any other continues it. */
void print_sample(const options *o, learner l, const feeds *data, const tk_gpt_desc *gpt, bool prints);
