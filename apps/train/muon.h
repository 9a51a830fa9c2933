/* --optimizer muon: its defaults, and the rates of the parameters that it leaves to Adam. */
#pragma once
#include "options.h"

/* Gives the flags that were left out the values that suit Muon, and checks Muon's own. */
void settle_muon_flags(options *o);

/* The peak rates beside Muon's, as factors on --lr. */
typedef struct adam_rates {
    double embedding, others;
} adam_rates;

adam_rates adam_rates_of(const options *o, const tk_gpt_desc *gpt);
/* Hands the blocks' matrices to Muon. The factors of --lr_scales have to be set already, and stay in effect. */
void use_muon(const options *o, tk_context *tk, tk_optimizer *optimizer, const tk_gpt_desc *gpt);
