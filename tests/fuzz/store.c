/* Hugging Face folders and checkpoints. */
#include "fuzz.h"
#include "store/hf_config.h"
#include "store/hf_import.h"
#include "store/peft_import.h"
#include "store/resume.h"

/* NULL for one that would take long to build. */
static tk_model *small_model(tk_context *tk, tk_gpt_desc gpt) {
    const int64_t sizes[] = {gpt.width,     gpt.hidden,   gpt.vocab,     gpt.context,       gpt.heads,
                             gpt.head_size, gpt.kv_heads, gpt.lora.rank, gpt.vocab_multiple};
    for (int i = 0; i < TKI_COUNT(sizes); i++)
        if (sizes[i] > 128) return NULL;
    gpt.init = gpt.output_init = TK_INIT_ZERO;
    return gpt.layers > 4 || gpt.mixture.experts > 8 ? NULL : tk_gpt(tk, gpt);
}

/* config.json, generation_config.json, an index and its shards. */
void fuzz_model(tk_context *tk, tk_bytes input) {
    unpack(input);
    const tk_gpt_desc gpt = tk_hf_config(tk, ".");
    tk_hf_load(small_model(tk, gpt), ".");
}

/* A PEFT adapter, with its base in the same folder. */
void fuzz_adapter(tk_context *tk, tk_bytes input) {
    unpack(input);
    tk_peft_load(small_model(tk, tk_peft_config(tk, ".", ".")), ".", ".");
}

/* The manifest, and the ranks' files with the places of their slices. */
void fuzz_checkpoint(tk_context *tk, tk_bytes input) {
    unpack(input);
    const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, ".");
    tk_model *model = checkpoint ? small_model(tk, tk_checkpoint_info_of(checkpoint).gpt) : NULL;
    if (!model) return;
    const tk_run run = {
        .model = model, .optimizer = tk_adam(tk_params_of(model), tk_adamw_defaults()), .new_seed = true};
    REQUIRE(tk_resume(checkpoint, run) == tk_checkpoint_info_of(checkpoint).step || !tk_ok(tk));
}
