/* A run with Muon has three rates: --lr for the blocks' matrices, one for the token embedding, and one for the rest.
 * The other two are kept as factors on --lr, so all three follow one schedule, and a lower --lr lowers them all. */
#include "muon.h"

#include <math.h>

#define GIVEN(name) flag_given(o->table, &o->name)

/* With the other scaling, Muon's steps are as large as AdamW's, and so AdamW's defaults suit it. */
static bool has_original_scaling(const options *o) { return o->muon_lr_scaling == TK_MUON_ORIGINAL; }

static bool follows_pretraining_recipe(const options *o) {
    return o->optimizer == OPTIMIZER_MUON && has_original_scaling(o) && !is_fine_tuning(o);
}

/* These are near those of nanochat and modded-nanogpt, and were chosen on small models. */
static void offer_pretraining_defaults(options *o) {
    const char *const origin = "the default for Muon";
    offer_flag(o->table, "lr", "0.03", origin);
    offer_flag(o->table, "weight_decay", "0.02", origin);
    offer_flag(o->table, "beta1", "0.8", origin);
    offer_flag(o->table, "adam_epsilon", "1e-10", origin);
    offer_flag(o->table, "lr_decay_style", "wsd_linear", origin);
    offer_flag(o->table, "warmup", "0", origin);
}

/* The decay starts after 40% of the run, however much of that the warm-up takes. */
double default_plateau(const options *o, double steps, double warmup) {
    return follows_pretraining_recipe(o) ? fmax(0, 0.4 * steps - warmup) : 0;
}

/* The usual rates of the two scalings are far apart, and it is easy to type one out of habit. */
static void note_unusual_rate(const options *o) {
    if (follows_pretraining_recipe(o) && o->lr > 0 && o->lr <= 1e-3)
        notice("--lr %g is very low for Muon, whose default is 0.03; for a rate of AdamW's, add --muon_lr_scaling "
               "match_rms_adamw",
               o->lr);
    if (!has_original_scaling(o) && o->lr >= 1e-2)
        notice("--lr %g is very high for --muon_lr_scaling match_rms_adamw, which takes AdamW's rates", o->lr);
}

void settle_muon_flags(options *o) {
    if (o->optimizer != OPTIMIZER_MUON) {
        if (GIVEN(adam_lr) || GIVEN(embedding_lr) || GIVEN(muon_momentum) || GIVEN(muon_ns_steps) ||
            GIVEN(muon_lr_scaling))
            notice("--adam_lr, --embedding_lr and the flags of Muon have no effect without --optimizer muon");
        return;
    }
    if (o->lora_rank)
        usage_error("--optimizer muon trains the blocks' own matrices, which LoRA freezes: leave one out");
    if (o->muon_momentum == 1) usage_error("--muon_momentum must be below 1");
    if (!o->use_adamw) usage_error("Muon always decays as AdamW does, which contradicts --use_adamw 0");
    /* A trained model gets the small rate of any fine-tune, so Muon's steps have to be of the size of AdamW's. */
    if (is_fine_tuning(o))
        offer_flag(o->table, "muon_lr_scaling", "match_rms_adamw", "the default for a pretrained model");
    if (follows_pretraining_recipe(o)) offer_pretraining_defaults(o);
    if (o->lr == 0 && (GIVEN(adam_lr) || GIVEN(embedding_lr)))
        usage_error("--adam_lr and --embedding_lr follow the schedule of --lr, so that cannot be 0; see --freeze");
    note_unusual_rate(o);
}

adam_rates adam_rates_of(const options *o, const tk_gpt_desc *gpt) {
    adam_rates rates = {1, 1};
    /* Adam moves each of the head's weights by about its rate, so a wider model's logits would move further. */
    if (has_original_scaling(o)) rates.others = sqrt(128 / (double)gpt->width) / 3;
    if (o->adam_lr > 0) rates.others = o->adam_lr / o->lr;
    rates.embedding = rates.others;
    /* nanochat's embedding starts with a deviation of 1, where others have 0.02. */
    const bool has_large_embedding = gpt->init == TK_INIT_NANOCHAT && !gpt->tied;
    if (follows_pretraining_recipe(o) && has_large_embedding) rates.embedding = 10;
    if (o->embedding_lr > 0) rates.embedding = o->embedding_lr / o->lr;
    return rates;
}

/* Patterns cannot name "the rest". So every parameter gets the rest's factor, and Muon's matrices and the embedding
 * divide it out again. */
tk_optimizer *new_muon(const options *o, tk_params *params, tk_adam_desc adam, adam_rates rates) {
    tk_muon_desc muon = tk_muon_defaults();
    muon.momentum = o->muon_momentum;
    muon.ns_steps = (int)o->muon_ns_steps;
    muon.scaling = (tk_muon_scaling)o->muon_lr_scaling;
    muon.lr_scale = 1 / rates.others;
    muon.weight_decay = o->weight_decay;
    adam.weight_decay = 0;
    return tk_muon(params, muon, adam);
}

void apply_adam_rates(tk_optimizer *optimizer, adam_rates rates) {
    tk_multiply_lr_scale(optimizer, "*", rates.others);
    tk_multiply_lr_scale(optimizer, "tokens.weight", rates.embedding / rates.others);
}
