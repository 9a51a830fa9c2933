/* See transformers.h. */
#include "transformers.h"

#define GIVEN(name) flag_given(o->table, &o->name)

void apply_transformers_flags(options *o) {
    if (o->use_peft) offer_flag(o->table, "lora_rank", "16", "--use_peft");
    if (o->use_peft) offer_flag(o->table, "lora_alpha", "32", "--use_peft");
    if (o->use_cpu) offer_flag(o->table, "device", "cpu", "--use_cpu");
    if (o->early_stopping_patience) offer_flag(o->table, "load_best_model_at_end", "1", "--early_stopping_patience");
    if (o->sample_freq) offer_flag(o->table, "sample_tokens", "64", "--sample_freq");
    if (GIVEN(eval_strategy) && o->eval_strategy == EVERY_FEW_STEPS && !GIVEN(validation_freq))
        offer_flag(o->table, "validation_freq", formatted("%lld", (long long)o->logging_freq), "--eval_strategy");
    if (GIVEN(save_strategy) && o->save_strategy == EVERY_FEW_STEPS)
        offer_flag(o->table, "checkpoint_freq", "500", "--save_strategy");
}

void check_best_flags(const options *o) {
    if (o->early_stopping_patience && !o->load_best_model_at_end)
        usage_error("--early_stopping_patience and --load_best_model_at_end 0 contradict each other");
    if (!o->load_best_model_at_end || o->dry_run || o->max_steps == 0) return;
    const char *label = flag_label(o->table, &o->load_best_model_at_end);
    if (!o->validates) usage_error("%s needs held-out data: give --test_dir or --split", label);
    if (GIVEN(eval_strategy) && o->eval_strategy == NEVER) usage_error("%s contradicts --eval_strategy no", label);
    if (!o->save_final_model && !o->checkpoint_dir && !o->adapter_dir)
        usage_error("%s needs a place for the best checkpoint: give --model_dir or --checkpoint_dir", label);
}
