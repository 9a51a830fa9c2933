/* --optimizer muon: its defaults, and the rates of the parameters that it leaves to Adam. */
#pragma once
#include "options.h"

/* Gives the flags that were left out the values that suit Muon, and checks Muon's own. */
void settle_muon_flags(options *o);
/* The steps at the peak rate where --plateau is not given, for a run of `steps` with that many of warm-up. */
double default_plateau(const options *o, double steps, double warmup);

/* The peak rates beside Muon's, as factors on --lr. */
typedef struct adam_rates {
    double embedding, others;
} adam_rates;

adam_rates adam_rates_of(const options *o, const tk_gpt_desc *gpt);
/* Muon for the blocks' matrices, and this Adam for the rest. */
tk_optimizer *new_muon(const options *o, tk_params *params, tk_adam_desc adam, adam_rates rates);
/* Completes that optimizer. It multiplies the factors of --lr_scales, so those have to be set first. */
void apply_adam_rates(tk_optimizer *optimizer, adam_rates rates);
