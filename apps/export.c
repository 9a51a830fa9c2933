/* Turns a checkpoint into a Hugging Face folder, or copies such a folder with new tokens. */
#define _POSIX_C_SOURCE 200809L
#include "apps/cli/flags.h"
#include "apps/cli/printable.h"
#include "apps/cli/stored_model.h"
#include "apps/cli/text.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

static const char *checkpoint, *model_id, *add_tokens, *model_dir, *tokenizer_path;
static int save_dtype;
static double max_shard_size_gb;
static bool overwrite, replace_tokenizer;

#define ROW(kind_, name_, value_, ...) \
    { .kind = (kind_), .name = (name_), .value = &(value_), __VA_ARGS__ }

static flag flags[] = {
    ROW(FLAG_TEXT, "checkpoint", checkpoint, .choices = "DIR", .help = "a checkpoint, or their folder for the latest"),
    ROW(FLAG_TEXT, "model_id", model_id, .choices = "DIR", .help = "instead, a Hugging Face folder to add tokens to"),
    ROW(FLAG_TEXT, "add_tokens", add_tokens, .choices = "TEXT,...",
        .help = "new special tokens, whose rows start as the mean of the others"),
    ROW(FLAG_TEXT, "model_dir", model_dir, .choices = "DIR", .help = "the folder to write"),
    ROW(FLAG_SWITCH, "overwrite", overwrite, .standard = "0", .help = "replace another model in that folder"),
    ROW(FLAG_TEXT, "tokenizer", tokenizer_path, .choices = "PATH",
        .help = "a tokenizer.json or its folder, to copy [the checkpoint's]"),
    ROW(FLAG_SWITCH, "replace_tokenizer", replace_tokenizer, .standard = "0",
        .help = "accept a --tokenizer whose ids are not the weights'"),
    ROW(FLAG_CHOICE, "save_dtype", save_dtype, .standard = "fp32", .choices = "fp32|bf16|fp16",
        .help = "the type of the weights"),
    ROW(FLAG_REAL, "max_shard_size_gb", max_shard_size_gb, .standard = "5", .most = 1e6,
        .help = "the most gigabytes of weights in one file"),
};

static const char usage[] = "Turns a checkpoint into a Hugging Face folder, or adds tokens to one. For example:\n"
                            "  export --checkpoint checkpoints/step-1000 --model_dir my-gpt\n"
                            "  export --model_id gpt2 --add_tokens '<|user|>,<|end|>' --model_dir gpt2-for-chat\n";

/* A checkpoint's manifest holds the checksum of each of its files, so its text stands for the checkpoint's content. As
 * the owner of the export, it lets the same checkpoint be exported again, and no other. */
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

static void convert(tk_context *tk) {
    const stored_model stored = open_checkpoint_model(tk, checkpoint);
    if (!tk_hf_check(tk, stored.gpt)) return;
    const tk_checkpoint_info info = tk_checkpoint_info_of(stored.checkpoint);
    const char *tokenizer = choose_tokenizer(tk, &stored, tokenizer_path, replace_tokenizer);
    if (tokenizer_path) tk_tokenizer_free(tk_tokenizer_load(tk, tokenizer_path)); /* it has to be one */
    if (stored.lost_base && tk_ok(tk))
        notice("the run's %s is not there, so the folder gets none of its other files", stored.lost_base);

    tk_hf_desc desc = stored_as_asked();
    desc.label = formatted("step %lld", (long long)info.step);
    desc.end_token = setting_named(info.settings, "end_token");
    desc.companions = tk_companions_read(tk, stored.base, tokenizer);
    desc.claim = tk_hf_claim(tk, model_dir, (tk_hf_claim_desc){manifest_text(tk, info.path), overwrite});
    tk_hf_save(load_stored_model(tk, &stored), model_dir, desc);
    if (tk_ok(tk)) printf("saved step %lld in %s\n", (long long)info.step, make_printable(formatted("%s", model_dir)));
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

static bool is_same_folder(const char *a, const char *b) {
    struct stat of_a, of_b;
    return stat(a, &of_a) == 0 && stat(b, &of_b) == 0 && of_a.st_dev == of_b.st_dev && of_a.st_ino == of_b.st_ino;
}

static void copy_with_new_tokens(tk_context *tk) {
    /* The copy may lack something of the original, such as a vision tower. */
    if (is_same_folder(model_id, model_dir)) tk_fail(tk, "--model_dir has to be another folder than --model_id");
    tk_gpt_desc gpt = tk_hf_config(tk, model_id);
    tk_companions *companions = tk_companions_read(tk, model_id, model_id);
    const char **texts;
    const int64_t count = list_new_tokens(&texts);
    const tk_range ids = tk_companions_add_tokens(companions, tk_tokenizer_load(tk, model_id), texts, count);
    /* A tokenizer may have had tokens with no row, as the smallest Gemmas' have. Those get a row too. */
    tk_range rows = {ids.first < gpt.vocab ? ids.first : gpt.vocab, 0};
    rows.count = ids.first + ids.count - rows.first;
    if (ids.first + ids.count > gpt.vocab) gpt.vocab = ids.first + ids.count;
    gpt.init = TK_INIT_ZERO;
    gpt.output_init = TK_INIT_ZERO;

    const char *owner = formatted("%llx with %s", (unsigned long long)tk_hf_fingerprint(tk, model_id), add_tokens);
    tk_hf_desc desc = stored_as_asked();
    desc.companions = companions;
    desc.claim = tk_hf_claim(tk, model_dir, (tk_hf_claim_desc){owner, overwrite});
    tk_model *model = tk_gpt(tk, gpt);
    tk_hf_load_adding_tokens(model, model_id, rows);
    tk_hf_save(model, model_dir, desc);
    if (tk_ok(tk))
        printf("saved the model in %s, with the new ids %lld to %lld\n", make_printable(formatted("%s", model_dir)),
               (long long)ids.first, (long long)(ids.first + ids.count - 1));
}

int main(int argc, char **argv) {
    parse_flags((flag_table){flags, sizeof flags / sizeof *flags, usage, NULL}, argc, argv);
    const bool adds_tokens = model_id || add_tokens;
    if (adds_tokens && (!model_id || !add_tokens || !model_dir || checkpoint || tokenizer_path))
        usage_error(
            "to add tokens, give --model_id DIR, --add_tokens and --model_dir DIR, and no --checkpoint or --tokenizer");
    if (!adds_tokens && (!checkpoint || !model_dir))
        usage_error("give --checkpoint DIR and --model_dir DIR; see --help");
    tk_context *tk = tk_open((tk_context_desc){.ranks.count = 1});
    if (adds_tokens) {
        copy_with_new_tokens(tk);
    } else {
        convert(tk);
    }
    const char *hint = tk_error_code(tk) == TK_ERROR_EXISTS ? "; choose another --model_dir, or add --overwrite 1" : "";
    if (!tk_ok(tk)) print_error("%s%s", tk_error(tk), hint);
    return tk_close(tk);
}
