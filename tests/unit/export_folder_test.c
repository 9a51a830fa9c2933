/* What an export does to its folder: claims, the files that it keeps and replaces, and the base's fingerprint. */
#define _POSIX_C_SOURCE 200809L
#include "context/ranks.h"
#include "models.h"
#include "store/hf_export.h"
#include "store/hf_import.h"
#include "store/hf_weights.h"

#include <math.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK_FAILS(tk, code, ...) (CHECK(tk_error_code(tk) == (code)), CHECK_ERROR(tk, __VA_ARGS__))

static const char *text_of(const char *name) {
    static char text[8192];
    FILE *file = fopen(test_path(name), "rb");
    text[file ? fread(text, 1, sizeof text - 1, file) : 0] = '\0';
    if (file) fclose(file);
    return text;
}

/* All names in a folder, each followed by a space. */
static const char *names_in(tk_context *tk, const char *folder) {
    static char names[1024];
    tki_listing listing;
    tki_list_folder(&tk->env, &listing, test_path(folder));
    *names = '\0';
    for (int64_t i = 0; i < listing.count; i++)
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s ", listing.names[i]);
    tki_listing_close(&tk->env, &listing);
    return names;
}

#define CHECK_NAMES(tk, folder, want) CHECKF(strcmp(names_in(tk, folder), want) == 0, "%s", names_in(tk, folder))

static tk_hf_claim *claim_out(tk_context *tk, const char *owner, bool overwrite) {
    return tk_hf_claim_open(tk, test_path("out"), (tk_hf_claim_desc){owner, overwrite});
}

static void export_as(tk_context *tk, tk_model *model, const char *owner, tk_hf_desc desc) {
    desc.claim = claim_out(tk, owner, false);
    tk_hf_save(model, test_path("out"), desc);
    tk_hf_claim_free(desc.claim);
}

static bool holds(tk_context *tk, const char *folder, tk_model *model) {
    const tiny_values want = tiny_weights(tk_params_of(model));
    tk_model *loaded = tk_gpt(tk, tk_hf_config(tk, test_path(folder)));
    tk_hf_load(loaded, test_path(folder));
    return CHECK_OK(tk) && tiny_weights_are(tk_params_of(loaded), &want);
}

TEST(a_claim_locks_its_folder_and_leaves_nothing_behind) {
    tk_context *tk = tiny_open(TK_F32), *other = tiny_open(TK_F32);
    const char *folder = test_path("a/b/out/");
    test_text("a/notes", "");
    CHECK(tk_hf_claim_open(tk, folder, (tk_hf_claim_desc){.owner = "run"}));
    CHECK(!tk_hf_claim_open(other, folder, (tk_hf_claim_desc){"run", true}));
    CHECK_FAILS(other, TK_ERROR_BUSY, "another run");
    tk_hf_save(tk_gpt(other, tiny_gpt(1)), folder, (tk_hf_desc){0});
    CHECK_FAILS(other, TK_ERROR_BUSY, "another run");
    CHECK(tk_close(tk) == 0);
    CHECK_NAMES(other, "a", "notes ");
    CHECK(tk_close(other) == 0);
}

TEST(a_claim_refuses_files_that_its_owner_did_not_export) {
    tk_context *tk = tiny_open(TK_F32);
    const char *const foreign[] = {"out/config.json", "out/vocab.json", "out/model-00001-of-00002.safetensors",
                                   "out/pytorch_model.bin"};
    for (int i = 0; i < TKI_COUNT(foreign); i++) {
        const char *path = test_text(foreign[i], "{}");
        CHECK(!claim_out(tk, "run", false));
        CHECK_FAILS(tk, TK_ERROR_EXISTS, foreign[i], "did not write");
        remove(path);
    }
    test_text("out/README.md", "mine");
    test_text("out/checkpoints/config.json", "mine");
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    export_as(tk, model, "run", (tk_hf_desc){.shard_bytes = 1000});
    export_as(tk, model, "run", (tk_hf_desc){.label = "step 2"});
    CHECK_NAMES(tk, "out", ".trainkit-model.json README.md checkpoints config.json model.safetensors ");
    CHECK(!claim_out(tk, "another run", false));
    CHECK_FAILS(tk, TK_ERROR_EXISTS, "did not write");

    char edited[8192];
    snprintf(edited, sizeof edited, "%s", text_of("out/config.json"));
    edited[2] = '\t';
    test_text("out/config.json", edited);
    CHECK(!claim_out(tk, "run", false));
    CHECK_FAILS(tk, TK_ERROR_EXISTS, "config.json", "edited");
    tk_hf_claim *claim = claim_out(tk, "run", true);
    CHECK(claim && !tk_hf_label_of(claim));
    tk_hf_save(model, test_path("out"), (tk_hf_desc){.claim = claim});
    CHECK(holds(tk, "out", model) && tk_close(tk) == 0);
}

static void read_label(tk_context *tk, void *folder) {
    const char *label = tk_hf_label_of(tk_hf_claim_open(tk, folder, (tk_hf_claim_desc){.owner = "run"}));
    if (!label || strcmp(label, "step 7") != 0) tk_fail(tk, "wrong label");
    double ranks = 1; /* no rank leaves before all have their label */
    tk_sum_over(tk, TK_GROUP_WORLD, &ranks, 1);
}

TEST(a_claim_gives_the_label_of_its_owners_whole_model_on_every_rank) {
    tk_context *tk = tiny_open(TK_F32);
    export_as(tk, tk_gpt(tk, tiny_gpt(1)), "run", (tk_hf_desc){.label = "step 7"});
    CHECK(tk_run_ranks((tk_context_desc){.threads = 1, .ranks.count = 3}, read_label, (void *)test_path("out")) == 0);
    tk_hf_claim *claim = claim_out(tk, "another run", true);
    CHECK(claim && !tk_hf_label_of(claim));
    tk_hf_claim_free(claim);
    remove(test_path("out/model.safetensors"));
    claim = claim_out(tk, "run", false);
    CHECK(claim && !tk_hf_label_of(claim) && tk_close(tk) == 0);
}

TEST(a_claim_finds_a_dangling_link) {
    tk_context *tk = tiny_open(TK_F32);
    CHECK(symlink("nowhere", test_path("out")) == 0 && !claim_out(tk, "run", true));
    CHECK_FAILS(tk, TK_ERROR_FILE, "link whose target is missing");
    tk_close(tk);
}

TEST(a_claim_finds_another_users_files_in_a_sticky_folder) {
    if (geteuid() != 0) {
        test_skip("run the tests as root, who can make another user's files");
        return;
    }
    test_text("out/config.json", "{}");
    CHECK(chmod(test_path(""), 0755) == 0 && chmod(test_path("out"), 01777) == 0);
    const pid_t child = fork();
    if (child == 0) {
        tk_context *tk = setuid(65534) == 0 ? tiny_open(TK_F32) : NULL;
        claim_out(tk, "run", true);
        _exit(tk_error_code(tk) != TK_ERROR_FILE || !strstr(tk_error(tk), "config.json: cannot be replaced"));
    }
    int status = 1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

TEST(a_model_that_cannot_be_moved_in_stays_where_no_export_removes_it) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1)), *later = tk_gpt(tk, tiny_gpt(2));
    const tk_hf_desc desc = {.claim = claim_out(tk, "run", false)};
    test_text("out/config.json", "mine");
    tk_hf_save(model, test_path("out"), desc);
    CHECK_FAILS(tk, TK_ERROR_EXISTS, "config.json", test_path("out/rescued-model"));
    CHECK(strcmp(text_of("out/config.json"), "mine") == 0);
    remove(test_path("out/config.json"));
    tk_hf_save(later, test_path("out"), desc);
    CHECK(holds(tk, "out", later) && holds(tk, "out/rescued-model", model));

    /* So does one that had to stay in the stage. */
    CHECK(rename(test_path("out/rescued-model"), test_path("out/.trainkit-export")) == 0);
    tk_hf_save(later, test_path("out"), desc);
    CHECK(holds(tk, "out/rescued-model", model) && tk_close(tk) == 0);
}

TEST(with_no_claim_a_model_is_replaced_but_no_other_config_and_no_old_file) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    test_text("project/config.json", "{\"port\": 80}");
    tk_hf_save(model, test_path("project"), (tk_hf_desc){0});
    CHECK_FAILS(tk, TK_ERROR_EXISTS, "does not describe a model", "rescued-model");
    CHECK(strcmp(text_of("project/config.json"), "{\"port\": 80}") == 0);

    tk_hf_save(tk_gpt(tk, tiny_gpt(2)), test_path("out"), (tk_hf_desc){.shard_bytes = 1000});
    test_text("out/generation_config.json", "newer");
    test_text("out/generation_config.json.old", "older");
    tk_hf_save(model, test_path("out"), (tk_hf_desc){0});
    CHECK_NAMES(tk, "out",
                ".trainkit-model.json config.json generation_config.json.old generation_config.json.old2 "
                "model.safetensors ");
    CHECK(strcmp(text_of("out/generation_config.json.old"), "older") == 0);
    CHECK(holds(tk, "out", model) && tk_close(tk) == 0);
}

TEST(non_finite_weights_are_not_exported) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *sound = tk_gpt(tk, tiny_gpt(1)), *diverged = tk_gpt(tk, tiny_gpt(1));
    tk_hf_save(sound, test_path("out"), (tk_hf_desc){0});
    for (int type = TK_F32; type <= TK_F16; type++) {
        tiny_fill(diverged, "norm.weight", type == TK_BF16 ? INFINITY : NAN);
        tk_hf_save(diverged, test_path("out"), (tk_hf_desc){.type = (tk_type)type});
        CHECK_FAILS(tk, TK_ERROR_NOT_FINITE, "norm.weight");
    }
    tk_hf_save(diverged, test_path("new"), (tk_hf_desc){0});
    CHECK_ERROR(tk, "norm.weight");
    CHECK(holds(tk, "out", sound) && !tki_path_kind_of(test_path("new")) && tk_close(tk) == 0);
}

TEST(an_export_keeps_what_still_applies_of_its_base) {
    tk_context *tk = tiny_open(TK_F32);
    test_text("base/config.json",
              "{\"model_type\": \"llama\", \"architectures\": [\"LlamaForCausalLM\"], \"auto_map\": {\"A\": \"m.M\"}, "
              "\"pretraining_tp\": 1, \"dtype\": \"float16\", \"rope_parameters\": {\"rope_theta\": 5}, "
              "\"hidden_size\": 16, \"num_attention_heads\": 2, \"num_hidden_layers\": 1, \"intermediate_size\": 8, "
              "\"vocab_size\": 9, \"eos_token_id\": 1}");
    test_text("base/generation_config.json", "{\"eos_token_id\": 1}");
    test_text("base/chat_template.jinja", "{{ messages }}");
    test_text("base/special_tokens_map.json", "{\"eos_token\": \"<a>\"}");
    test_text("base/tokenizer.json",
              "{\"added_tokens\": [{\"id\": 1, \"content\": \"<a>\"}, {\"id\": 2, \"content\": \"<b>\"}]}");
    tk_gpt_desc gpt = tk_hf_config(tk, test_path("base"));
    gpt.rope.base = 7;
    const tk_companions *companions = tk_companions_load(tk, test_path("base"), test_path("base"));
    tki_remove_folder(test_path("base"));
    tk_hf_save(tk_gpt(tk, gpt), test_path("out"), (tk_hf_desc){.companions = companions, .end_token = "<b>"});
    const char *config = text_of("out/config.json");
    CHECKF(strstr(config, "pretraining_tp") && strstr(config, "\"eos_token_id\": [2, 1]") &&
               !strstr(config, "auto_map") && !strstr(config, "float16"),
           "%s", config);
    CHECK(tk_hf_config(tk, test_path("out")).rope.base == 7);
    CHECK(strstr(text_of("out/generation_config.json"), "[2, 1]"));
    CHECK(strstr(text_of("out/tokenizer_config.json"), "\"eos_token\": \"<b>\""));
    CHECK(strstr(text_of("out/special_tokens_map.json"), "\"eos_token\": \"<b>\""));
    CHECK(strcmp(text_of("out/chat_template.jinja"), "{{ messages }}") == 0);

    test_text("base/config.json",
              "{\"model_type\": \"llama\", \"architectures\": [\"Custom\"], \"auto_map\": {\"A\": \"m.M\"}}");
    tk_hf_config(tk, test_path("base"));
    CHECK_FAILS(tk, TK_ERROR_UNSUPPORTED, "auto_map");
    tk_close(tk);
}

/* tests/reference/check_exports.py computes this number from the definition. */
TEST(the_fingerprint_of_a_model_is_pinned_and_follows_its_content) {
    tk_context *tk = tiny_open(TK_F32);
    const uint64_t pinned = tk_hf_fingerprint(tk, "tests/fixtures/gpt2_tied");
    CHECKF(pinned == 0x14cfe8735ef7d54dULL, "%llx", (unsigned long long)pinned);

    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.vocab = 20000; /* a table of more than 1 MiB */
    tk_model *model = tk_gpt(tk, gpt);
    tk_hf_save(model, test_path("whole"), (tk_hf_desc){0});
    tk_hf_save(model, test_path("shards"), (tk_hf_desc){.shard_bytes = 1000});
    const uint64_t whole = tk_hf_fingerprint(tk, test_path("whole"));
    CHECK(whole == tk_hf_fingerprint(tk, test_path("shards")));
    const float one = 1;
    tk_write_weights(tk_params_of(model), "tokens.weight", (int64_t)19990 * TINY_WIDTH, 1, &one);
    tk_hf_save(model, test_path("shards"), (tk_hf_desc){0});
    CHECK(whole != tk_hf_fingerprint(tk, test_path("shards")));
    test_text("whole/config.json", "{}");
    CHECK(whole != tk_hf_fingerprint(tk, test_path("whole")) && tk_close(tk) == 0);
}

static void claim_and_export(tk_context *tk) {
    tk_hf_fingerprint(tk, "tests/fixtures/gpt2_tied");
    tk_hf_desc desc = {.claim = claim_out(tk, "run", false), .label = "label"};
    desc.companions = tk_companions_load(tk, "tests/fixtures/gpt2_tied", NULL);
    tk_hf_save(tk_gpt(tk, tk_gpt_preset(TK_GPT2, 1, 8, 2, 256)), test_path("out"), desc);
    tki_remove_folder(test_path("out/rescued-model")); /* or each run would have one more name to list */
}

TEST(a_claimed_export_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, claim_and_export);
}
