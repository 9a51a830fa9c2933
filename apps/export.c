/* Turns a checkpoint or a PEFT adapter into a Hugging Face folder or an adapter's, or copies a model with new tokens.
 */
#define _POSIX_C_SOURCE 200809L
#include "apps/cli/arena.h"
#include "apps/cli/flags.h"
#include "apps/cli/printable.h"
#include "apps/cli/stored_model.h"
#include "apps/cli/text.h"

#include <stdio.h>
#include <string.h>

static const char *checkpoint, *model_id, *add_tokens, *model_dir, *adapter_dir, *tokenizer_path;
static int save_dtype;
static double max_shard_size_gb;
static bool overwrite, replace_tokenizer;

#define ROW(kind_, name_, value_, ...) \
    { .kind = (kind_), .name = (name_), .value = &(value_), __VA_ARGS__ }

static flag flags[] = {
    ROW(FLAG_TEXT, "checkpoint", checkpoint, .choices = "DIR",
        .help = "the checkpoint to export, or a folder of them to take the latest from"),
    ROW(FLAG_TEXT, "model_id", model_id, .choices = "DIR|NAME",
        .help = "in place of --checkpoint: an adapter to merge into its model, or a model to add tokens to"),
    BASE_MODEL_FLAG,
    ROW(FLAG_TEXT, "add_tokens", add_tokens, .choices = "TEXT,...",
        .help = "special tokens to add; their embeddings start as the mean of the others"),
    ROW(FLAG_TEXT, "model_dir", model_dir, .choices = "DIR",
        .help = "the Hugging Face folder to write, with any adapters merged in"),
    ROW(FLAG_TEXT, "adapter_dir", adapter_dir, .choices = "DIR",
        .help = "a folder to write the LoRA adapters to, in PEFT's format"),
    ROW(FLAG_SWITCH, "overwrite", overwrite, .standard = "0",
        .help = "replace another model or adapter in --model_dir or --adapter_dir"),
    ROW(FLAG_TEXT, "tokenizer", tokenizer_path, .choices = "PATH",
        .help = "a tokenizer.json or its folder, to copy into the result [the checkpoint's or the model's]"),
    ROW(FLAG_SWITCH, "replace_tokenizer", replace_tokenizer, .standard = "0",
        .help = "allow a --tokenizer other than the one that the weights were trained with"),
    ROW(FLAG_CHOICE, "save_dtype", save_dtype, .standard = "fp32", .choices = "fp32|bf16|fp16",
        .help = "the type in which the weights are saved"),
    ROW(FLAG_REAL, "max_shard_size_gb", max_shard_size_gb, .standard = "5", .most = 1e6,
        .help = "the most gigabytes of weights in one file"),
};

static const char usage[] =
    "Turns a checkpoint or an adapter into a Hugging Face folder, or adds tokens. For example:\n"
    "  build/export --checkpoint checkpoints/step-1000 --model_dir my-gpt\n"
    "  build/export --checkpoint checkpoints --adapter_dir my-adapter\n"
    "  build/export --model_id my-adapter --model_dir merged\n"
    "  build/export --model_id gpt2 --add_tokens '<|user|>,<|end|>' --model_dir gpt2-for-chat\n";

/* A checkpoint's manifest holds the checksum of each of its files, so its text stands for the checkpoint's content. */
static const char *manifest_text(tk_context *tk, const char *folder) {
    const char *path = formatted("%s/manifest.json", folder);
    FILE *file = fopen(path, "rb");
    const long size = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    char *text = NULL;
    if (size > 0 && fseek(file, 0, SEEK_SET) == 0) text = kept_memory((size_t)size + 1);
    if (text && fread(text, 1, (size_t)size, file) == (size_t)size) {
        text[size] = '\0';
    } else {
        tk_fail_as(tk, TK_ERROR_FILE, formatted("%s: cannot read it", path));
    }
    if (file) fclose(file);
    return text;
}

static tk_hf_desc stored_as_asked(void) {
    return (tk_hf_desc){.type = (tk_type)save_dtype, .shard_bytes = 1 + (int64_t)(max_shard_size_gb * 1e9)};
}

/* The same source may be exported again into one folder, and no other. */
static tk_hf_claim_desc claim_for(tk_context *tk, const stored_model *stored) {
    if (stored->checkpoint)
        return (tk_hf_claim_desc){manifest_text(tk, tk_checkpoint_info_of(stored->checkpoint).path), overwrite};
    const unsigned long long adapter = tk_hf_fingerprint(tk, stored->folder);
    const unsigned long long base = tk_hf_fingerprint(tk, stored->base);
    return (tk_hf_claim_desc){formatted("%llx on %llx", adapter, base), overwrite};
}

static void check_destinations(tk_context *tk, const stored_model *stored) {
    const bool needs_base = adapter_dir || stored->is_adapter || tk_checkpoint_info_of(stored->checkpoint).base;
    if (needs_base) refuse_base_as_model_dir(&stored->pretrained, model_dir);
    if (model_dir) tk_hf_check(tk, stored->gpt);
    if (!adapter_dir) return;
    refuse_model_as_adapter_dir(adapter_dir);
    if (!stored->gpt.lora.rank) tk_fail(tk, "the checkpoint has no adapters, so it can go only to a --model_dir");
    if (!stored->pretrained.name) tk_fail_as(tk, TK_ERROR_BASE, "the checkpoint names no base model");
}

/* Another copy of the same tokenizer may have another template than the one that the weights were trained with. */
static void keep_chat_template(const stored_model *stored, tk_companions *companions) {
    if (!stored->tokenizer) return;
    arena memory = {0};
    const tk_bytes source = read_whole_file(&memory, formatted("%s/chat_template.jinja", stored->tokenizer));
    if (source.bytes) tk_companions_set_chat_template(companions, source.bytes);
    arena_clear(&memory);
}

/* All that both kinds of folder get. */
static tk_hf_desc export_desc_of(tk_context *tk, const stored_model *stored) {
    const tk_checkpoint_info info = tk_checkpoint_info_of(stored->checkpoint);
    const char *tokenizer = choose_tokenizer(tk, stored, tokenizer_path, replace_tokenizer);
    if (tokenizer_path) tk_tokenizer_free(tk_tokenizer_load(tk, tokenizer)); /* it has to be one */
    if (stored->lost_base && tk_ok(tk))
        notice("the run's %s is not there, so the folder gets none of its other files", stored->lost_base);
    tk_hf_desc desc = stored_as_asked();
    desc.label = stored->checkpoint ? formatted("step %lld", (long long)info.step) : "the adapter";
    desc.end_token = setting_named(info.settings, "end_token");
    tk_companions *companions = tk_companions_load(tk, stored->base, tokenizer);
    if (tokenizer_path && !replace_tokenizer) keep_chat_template(stored, companions);
    desc.companions = companions;
    return desc;
}

static void print_saved(const tk_context *tk, const char *what, const char *folder) {
    if (tk_ok(tk)) printf("saved %s in %s\n", what, make_printable(formatted("%s", folder)));
}

static void convert(tk_context *tk) {
    stored_model stored = checkpoint ? open_checkpoint_model(tk, checkpoint) : open_stored_model(tk, model_id);
    if (!tk_ok(tk)) return;
    if (!stored.checkpoint && !stored.is_adapter)
        usage_error("%s is a whole model already: give --add_tokens to copy it with new tokens", model_id);
    check_destinations(tk, &stored);
    if (!tk_ok(tk)) return;

    tk_hf_desc for_model = export_desc_of(tk, &stored);
    tk_hf_desc for_adapter = for_model;
    const tk_hf_claim_desc claim = claim_for(tk, &stored);
    if (model_dir) for_model.claim = tk_hf_claim_open(tk, model_dir, claim);
    if (is_same_folder(model_dir, adapter_dir)) tk_fail(tk, "--adapter_dir has to be another folder than --model_dir");
    if (adapter_dir && tk_ok(tk)) {
        fetch_base(&stored.pretrained);
        for_adapter.base = base_to_compare(&stored.pretrained);
        for_adapter.claim = tk_hf_claim_open(tk, adapter_dir, claim);
    }

    tk_model *model = load_stored_model(tk, &stored);
    if (adapter_dir) {
        tk_peft_save(model, adapter_dir, peft_base_of(&stored.pretrained), for_adapter);
        print_saved(tk, for_adapter.label, adapter_dir);
    }
    if (model_dir) {
        tk_hf_save(model, model_dir, for_model);
        print_saved(tk, stored.is_adapter ? "the merged model" : for_model.label, model_dir);
    }
}

/* Splits --add_tokens at its commas, and drops the spaces around each token. Returns their number. */
static int64_t list_new_tokens(const char ***texts) {
    *texts = kept_memory((strlen(add_tokens) + 1) * sizeof **texts);
    int64_t count = 0;
    for (const char *at = add_tokens; at; count++) {
        at += strspn(at, " ");
        int size = (int)strcspn(at, ",");
        const char *next = at[size] ? at + size + 1 : NULL;
        while (size > 0 && at[size - 1] == ' ') size--;
        (*texts)[count] = formatted("%.*s", size, at);
        at = next;
    }
    return count;
}

static void copy_with_new_tokens(tk_context *tk) {
    const char *folder = model_folder(model_id, HUB_ALL_FILES);
    if (is_adapter(folder)) usage_error("%s is an adapter: merge it first, by leaving out --add_tokens", model_id);
    /* The copy may lack something of the original, such as a vision tower. */
    if (is_same_folder(folder, model_dir)) tk_fail(tk, "--model_dir has to be another folder than --model_id");
    tk_gpt_desc gpt = tk_hf_config(tk, folder);
    tk_companions *companions = tk_companions_load(tk, folder, folder);
    const char **texts;
    const int64_t count = list_new_tokens(&texts);
    const tk_range ids = tk_companions_add_tokens(companions, tk_tokenizer_load(tk, folder), texts, count);
    /* A tokenizer may have had tokens with no row, as the smallest Gemmas' have. Those get a row too. */
    tk_range rows = {ids.first < gpt.vocab ? ids.first : gpt.vocab, 0};
    rows.count = ids.first + ids.count - rows.first;
    if (ids.first + ids.count > gpt.vocab) gpt.vocab = ids.first + ids.count;
    gpt.init = TK_INIT_ZERO;
    gpt.output_init = TK_INIT_ZERO;

    const char *owner = formatted("%llx with %s", (unsigned long long)tk_hf_fingerprint(tk, folder), add_tokens);
    tk_hf_desc desc = stored_as_asked();
    desc.companions = companions;
    desc.claim = tk_hf_claim_open(tk, model_dir, (tk_hf_claim_desc){owner, overwrite});
    tk_model *model = tk_gpt(tk, gpt);
    tk_hf_load_adding_tokens(model, folder, rows);
    tk_hf_save(model, model_dir, desc);
    if (tk_ok(tk))
        printf("saved the model in %s, with the new ids %lld to %lld\n", make_printable(formatted("%s", model_dir)),
               (long long)ids.first, (long long)(ids.first + ids.count - 1));
}

int main(int argc, char **argv) {
    parse_flags((flag_table){flags, sizeof flags / sizeof *flags, usage, NULL}, argc, argv);
    const bool has_flags_of_conversion = checkpoint || tokenizer_path || adapter_dir || given_base_model;
    if (add_tokens && (!model_id || !model_dir || has_flags_of_conversion))
        usage_error("to add tokens, give --model_id DIR, --add_tokens and --model_dir DIR, and no --checkpoint, "
                    "--tokenizer, --adapter_dir or --base_model");
    if (!checkpoint == !model_id || (!model_dir && !adapter_dir))
        usage_error("give --checkpoint DIR or an adapter's --model_id, and --model_dir DIR or --adapter_dir DIR; "
                    "--help has examples");
    tk_context *tk = tk_open((tk_context_desc){.ranks.count = 1});
    if (add_tokens) {
        copy_with_new_tokens(tk);
    } else {
        convert(tk);
    }
    explain_missing_base(tk);
    const char *hint = "";
    if (tk_error_code(tk) == TK_ERROR_EXISTS)
        hint = formatted("; choose another %s, or add --overwrite 1", adapter_dir ? "folder" : "--model_dir");
    if (!tk_ok(tk)) print_error("%s%s", tk_error(tk), hint);
    return tk_close(tk);
}
