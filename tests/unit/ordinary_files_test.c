/* Files as people and their tools save them. docs/limits.md has the table. */
#include "data.h"
#include "models.h"
#include "store/hf_export.h"
#include "store/hf_import.h"
#include "store/saver.h"

#define BOM "\xEF\xBB\xBF"
#define LFS_POINTER "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12368\n"

/* The file's text, which lasts until the next call. */
static char *text_in(const char *path) {
    static char text[16384];
    FILE *file = fopen(path, "rb");
    text[file ? fread(text, 1, sizeof text - 1, file) : 0] = '\0';
    CHECKF(file && fclose(file) == 0, "cannot read %s", path);
    return text;
}

static void copy_fixture(tk_context *tk, const char *fixture, const char *folder) {
    tki_listing listing;
    tki_list_folder(&tk->env, &listing, fixture);
    tki_make_folders(&tk->env, test_path(folder));
    for (int64_t i = 0; i < listing.count; i++) {
        char *path = tki_join_path(&tk->env, fixture, listing.names[i]);
        tki_file file = {0};
        if (tki_path_kind_of(path) == TKI_PATH_FILE && tki_file_map(&tk->env, &file, path))
            tki_write_into(&tk->env, test_path(folder), listing.names[i], file.bytes, file.size);
        tki_file_close(&tk->env, &file);
        tki_free(&tk->env, path);
    }
    tki_listing_close(&tk->env, &listing);
}

TEST(a_config_may_be_spelled_as_in_python) {
    tk_context *tk = open_seeded(1);
    test_text("mon modèle/config.json",
              BOM "\r\n{\"rope_theta\": 5.e2, \"rms_norm_eps\": 1e-4, \"hidden_size\": 64.,\r\n\r\n"
                  "\t\"attention_dropout\": .5, \"mlp_bias\": True, \"attention_bias\": False, \"head_dim\": None,\r\n"
                  "\"unread\": [NaN, Infinity, -Infinity], \"model_type\": \"llama\"}");
    const tk_gpt_desc gpt = tk_hf_config(tk, test_path("mon modèle"));
    CHECK_OK(tk);
    CHECK(gpt.rope.base == 500 && gpt.norm_epsilon == 1e-4 && gpt.width == 64 && gpt.attention_dropout == 0.5);
    CHECK(!gpt.no_mlp_bias && gpt.no_bias && gpt.head_size == 0);
    test_text("config.json", "{\"model_type\": \"gpt2\", \"attn_pdrop\": NaN}");
    tk_hf_config(tk, test_path(""));
    CHECK_ERROR(tk, "expected a finite number in \"attn_pdrop\", found NaN");
    test_text("config.json", "{\"model_type\": \"gpt2\", \"bos_token_id\": -Infinity}");
    tk_hf_config(tk, test_path(""));
    CHECK_ERROR(tk, "expected a finite number in \"bos_token_id\", found -Infinity");
    tk_close(tk);
}

TEST(rows_may_hold_nan_and_come_from_joined_files) {
    tk_context *tk = open_seeded(1);
    const char *rows = BOM "{\"score\": NaN, \"input_ids\": [1, 2]}\r\n" BOM "\r\n" BOM
                           "{\"input_ids\": [3., 4, 0], \"attention_mask\": [True, True, False]}";
    CHECK_NEXT(load_with(tk, (tk_loader_desc){.path = test_text("données 1", rows), .batch = 2}), "1>2;3>4;");
    load_with(tk, (tk_loader_desc){.path = test_text("rows", "{\"input_ids\": [1, NaN]}")});
    CHECK_ERROR(tk, "line 1, column 19", "found NaN");
    tk_close(tk);
}

TEST(stray_files_beside_text_are_not_learned) {
    tk_context *tk = open_seeded(1);
    tk_loader_desc desc = {.path = test_path("d"), .batch = 3};
    test_text("d/README.md", "XY"), test_text("d/LICENSE", "Z");
    load_with(tk, desc);
    CHECK_ERROR(tk, "/d: holds no data, only notes");
    test_text("d/desktop.ini", "[.ShellClassInfo]"), test_file("d/Thumbs.db", "\xD0\xCF\0", 3);
    test_text("d/a.txt:Zone.Identifier", "[ZoneTransfer]"), test_text("d/a.txt", "ABC");
    tk_loader *loader = load_with(tk, desc);
    CHECK_NEXT(loader, "65>66;66>67;65>66;");
    const tk_loader_info info = tk_loader_info_of(loader);
    CHECK(info.files == 1 && info.files_left_out == 2 && strstr(info.left_out, "README.md"));
    desc.path = test_path("d/*");
    CHECK_NEXT(load_with(tk, desc), "90>88;88>89;89>65;");
    test_text("d/License.txt", "L"), test_text("d/README_zh.md", "R"), test_text("d/#a.txt#", "A");
    CHECK(tk_loader_info_of(load_with(tk, (tk_loader_desc){.path = test_path("d")})).files_left_out == 5);
    test_file("d/cover.png", "\x89PNG\0", 5);
    load_with(tk, (tk_loader_desc){.path = test_path("d")});
    CHECK_ERROR(tk, "cover.png: holds binary data", "to leave it out, choose files by a pattern");
    tk_close(tk);
}

TEST(an_export_copies_its_companions_as_standard_json) {
    tk_context *tk = tiny_open(TK_F32);
    char settings[400];
    snprintf(settings, sizeof settings, BOM "{\"do_sample\": True, \"%0199d\\\"\": [.5, 1., None]}", 0);
    test_text("old/generation_config.json", settings);
    test_text("old/vocab.json", BOM "{\"True\\\" .\": 0.}"), test_text("old/merges.txt", BOM "True .\n");
    const tk_hf_desc desc = {.tokenizer = test_path("old"), .base = test_path("old")};
    tk_hf_save(tk_gpt(tk, tk_gpt_preset(TK_GPT2, 1, 8, 2, 8)), test_path("new"), desc);
    CHECK_OK(tk);
    CHECK(strcmp(text_in(test_path("new/vocab.json")), "{\"True\\\" .\": 0.0}") == 0);
    CHECK(strcmp(text_in(test_path("new/merges.txt")), "True .\n") == 0);
    const char *written = text_in(test_path("new/generation_config.json"));
    CHECKF(strstr(written, "\"do_sample\": true") && strstr(written, "0\\\"\": [0.5, 1.0, null]"), "%s", written);
    tk_close(tk);
}

TEST(a_checkpoint_that_git_has_changed_says_how) {
    tk_context *tk = open_seeded(1);
    copy_fixture(tk, "tests/fixtures/checkpoint-v1", "saved");
    test_text("saved/rank-00002.safetensors", LFS_POINTER);
    tk_checkpoint_open(tk, test_path("saved"));
    CHECK_ERROR(tk, "rank-00002.safetensors", "a Git LFS pointer");
    test_text("saved/manifest.json", "{\r\n  \"version\": 1\r\n}\r\n");
    tk_checkpoint_open(tk, test_path("saved"));
    CHECK_ERROR(tk, "manifest.json", "changed to CRLF");
    test_text("saved/manifest.json", LFS_POINTER);
    tk_checkpoint_open(tk, test_path("saved"));
    CHECK_ERROR(tk, "manifest.json: is a Git LFS pointer");
    tk_close(tk);
}

TEST(a_name_in_an_index_or_a_manifest_cannot_leave_its_folder) {
    tk_context *tk = tiny_open(TK_F32);
    tk_model *model = tk_gpt(tk, tk_gpt_preset(TK_GPT2, 1, 8, 2, 8));
    const char *const names[] = {"/a", "..\\\\a", "\\u002e\\u002e\\u002fa", "..", ""};
    tki_text text = {0};
    for (int i = 0; i < TKI_COUNT(names); i++, text.size = 0) {
        tki_text_add(&tk->env, &text, "{\"weight_map\": {\"a\": \"%s\"}}", names[i]);
        test_text("model.safetensors.index.json", text.bytes);
        tk_hf_load(model, test_path(""));
        CHECK_ERROR(tk, "is not a file of this folder");
    }
    tki_manifest_begin(&tk->env, &text, (tk_run){.model = model, .params = tk_params_of(model)});
    tki_text_add(&tk->env, &text, "\"../rank-00000.safetensors\": {\"bytes\": 0, \"xxh64\": \"ef46db3751d8e999\"}");
    tki_manifest_end(&tk->env, &text);
    test_text("saved/manifest.json", text.bytes), test_text("rank-00000.safetensors", "");
    CHECK(!tk_checkpoint_open(tk, test_path("saved")));
    CHECK_ERROR(tk, "this is not the next rank's file");
    tki_text_close(&tk->env, &text);
    tk_close(tk);
}

TEST(a_message_holds_nothing_that_a_terminal_would_obey) {
    tk_context *tk = open_seeded(1);
    test_text("config.json", "{\"model_type\": \"é\\u001b[2J\\u009b2J\\u007f\"}");
    tk_hf_config(tk, test_path(""));
    CHECK_ERROR(tk, "\"é?[2J??2J?\"");
    load_with(tk, (tk_loader_desc){.path = test_path("a\x9B.\xE2\x82")});
    CHECK_ERROR(tk, "/a?.??: cannot open");
    tk_close(tk);
}
