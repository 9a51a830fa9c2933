/* Whether a run fits its device. */
#pragma once
#include "options.h"

/* Sets an error, with the bytes needed and what would help, if it does not. */
void check_fit(const options *o, tk_context *tk, tk_gpt_desc gpt);
