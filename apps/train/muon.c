/* A run with Muon has three rates: --lr for the blocks' matrices, one for the token embedding, and one for the rest.
 * The other two are kept as factors on --lr, so all three follow one schedule, and a lower --lr lowers them all. */
#include "muon.h"

#include <math.h>

#define GIVEN(name) flag_given(o->table, &o->name)

/* These are near those of nanochat and modded-nanogpt, and were chosen on small models. */
static void offer_pretraining_defaults(options *o) {
    const char *const origin = "the default for Muon";
    offer_flag(o->table, "lr", "0.03", origin);
    offer_flag(o->table, "weight_decay", "0.02", origin);
    offer_flag(o->table, "beta1", "0.8", origin);
    offer_flag(o->table, "adam_epsilon", "1e-10", origin);
    if (GIVEN(lr_decay_style)) return;
    offer_flag(o->table, "lr_decay_style", "wsd_linear", origin);
    offer_flag(o->table, "plateau", "0.4", origin);
    offer_flag(o->table, "warmup", "0", origin);
}

static bool has_own_scale(const options *o) { return o->muon_lr_scaling == TK_MUON_ORIGINAL; }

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
    /* A trained model gets the small rate of any fine-tune, so Muon's steps have to be of the size of AdamW's. */
    if (is_fine_tuning(o))
        offer_flag(o->table, "muon_lr_scaling", "match_rms_adamw", "the default for a pretrained model");
    if (has_own_scale(o) && !is_fine_tuning(o)) offer_pretraining_defaults(o);
    if (o->lr == 0 && (GIVEN(adam_lr) || GIVEN(embedding_lr)))
        usage_error("--adam_lr and --embedding_lr follow the schedule of --lr, so that cannot be 0; see --freeze");
}

adam_rates adam_rates_of(const options *o, const tk_gpt_desc *gpt) {
    adam_rates rates = {1, 1};
    /* Adam moves each of the head's weights by about its rate, so a wider model's logits would move further. */
    if (has_own_scale(o)) rates.others = sqrt(128 / (double)gpt->width) / 3;
    if (o->adam_lr > 0) rates.others = o->adam_lr / o->lr;
    rates.embedding = rates.others;
    const bool has_large_embedding = gpt->init == TK_INIT_NANOCHAT && !gpt->tied;
    if (has_own_scale(o) && has_large_embedding) rates.embedding = 10;
    if (o->embedding_lr > 0) rates.embedding = o->embedding_lr / o->lr;
    return rates;
}

void use_muon(const options *o, tk_context *tk, tk_optimizer *optimizer, const tk_gpt_desc *gpt) {
    /* Every parameter gets Adam's factor. Muon's matrices and the embedding then trade it for their own. */
    const adam_rates rates = adam_rates_of(o, gpt);
    tk_multiply_lr_scale(optimizer, "*", rates.others);
    tk_multiply_lr_scale(optimizer, "tokens.weight", rates.embedding / rates.others);

    tk_muon_desc muon = tk_muon_defaults();
    muon.momentum = o->muon_momentum;
    muon.rounds = (int)o->muon_ns_steps;
    muon.scaling = (tk_muon_scaling)o->muon_lr_scaling;
    muon.lr_scale = 1 / rates.others;
    muon.weight_decay = o->weight_decay;
    tk_set_muon(optimizer, NULL, muon);
    if (tk_error_code(tk) == TK_ERROR_NO_MATCH)
        usage_error("--optimizer muon has nothing to train, as --freeze covers all of the blocks' matrices");
}
