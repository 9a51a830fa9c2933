/* Models with adapters; see adapters.h. */
#include "adapters.h"

#include "store/peft_names.h"

void tiny_scramble_trained(tk_model *model, uint64_t seed) {
    tk_params *params = tk_params_of(model);
    tiny_values values;
    for (int64_t i = 0; tk_param_at(params, i).name; i++) {
        const tk_param_info param = tk_param_at(params, i);
        if (param.frozen) continue;
        const uint64_t key = tki_key_named(seed, param.name);
        for (int64_t j = 0; j < param.count; j++) values.at[j] = (float)tiny_draw(key, (uint64_t)j, -64, 64) / 256;
        tk_write_weights(params, param.name, 0, param.count, values.at);
    }
}

tk_gpt_desc tiny_adapted(tk_context *tk, tk_family family, const char *layers) {
    tk_gpt_desc gpt = tiny_family(family, 2);
    gpt.embedding_dropout = 0;
    gpt.attention_dropout = 0;
    gpt.residual_dropout = 0;
    gpt.lora = tk_peft_lora(tk, family, (tk_lora){.rank = 3, .alpha = 5, .layers = layers});
    return gpt;
}

tiny_values tiny_outputs(tk_context *tk, tk_model *model) {
    static const int32_t tokens[] = {1, 5, 2, 7, 3};
    return tiny_logits(tk, model, tokens, 1, TKI_COUNT(tokens));
}
