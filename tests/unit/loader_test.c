#define _XOPEN_SOURCE 700
#include "base/random.h"
#include "context/ranks.h"
#include "data.h"
#include "format/json.h"
#include "store/saver.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static tk_loader *load(tk_context *tk, const char *path, int64_t batch, int64_t length) {
    return tk_load(tk, (tk_loader_desc){.path = path, .batch = batch, .length = length, .in_order = true});
}

TEST(text_is_cut_into_windows_and_runs_on_across_epochs) {
    tk_context *tk = open_seeded(1);
    tk_loader *loader = load(tk,
                             test_text("a.txt", "\xEF\xBB\xBF"
                                                "ABCDEF\xFFH"),
                             2, 2);
    CHECK_NEXT(loader, "65>66 66>67;67>68 68>69;");
    CHECK_NEXT(loader, "69>70 70>255;65>66 66>67;");
    tk_loader_info info = tk_loader_info_of(loader);
    CHECK(info.format == TK_DATA_TEXT && info.samples == 3 && info.consumed == 4 && !info.truncated && info.files == 1);
    CHECK(tk_next(loader).micro_batch == 2);
    CHECK(tk_close(tk) == 0);
}

TEST(a_single_pass_ends_with_a_partial_batch) {
    tk_context *tk = open_seeded(1);
    tk_loader *loader = tk_load(
        tk,
        (tk_loader_desc){
            .path = test_text("a", "ABCD"), .batch = 2, .length = 1, .micro_batch = 1, .in_order = true, .once = true});
    for (int pass = 0; pass < 2; pass++) {
        CHECK(tk_next(loader).micro_batch == 1);
        CHECK_NEXT(loader, "67>68;");
        CHECK(!tk_next(loader).tokens && !tk_next(loader).samples && tk_loader_info_of(loader).consumed == 3);
        tk_seek(loader, 0);
    }
    tk_seek(loader, 99);
    CHECK_NEXT(loader, "");
    tk_loader_free(loader);
    CHECK(tk_close(tk) == 0);
}

TEST(a_short_stream_is_refused) {
    tk_context *tk = open_seeded(1);
    CHECK(!load(tk, test_text("a", ""), 1, 4));
    CHECK_ERROR(tk, "/a: is too short: it has 0 tokens", "needs 5");
    CHECK(!load(tk, test_text("a", "A"), 1, 4));
    CHECK_ERROR(tk, "/a: is too short: it has 1 tokens", "needs 5");
    CHECK(!load(tk, test_text("a", "ABCD"), 1, 4));
    CHECK_ERROR(tk, "/a: is too short: it has 4 tokens", "needs 5");
    CHECK(tk_loader_info_of(load(tk, test_text("a", "ABCDE"), 1, 4)).samples == 1);
    tk_close(tk);
}

TEST(a_folder_of_text_is_one_stream) {
    tk_context *tk = open_seeded(1);
    const char *const files[][2] = {{"d/4", "\xEF\xBB\xBF"
                                            "DE"},
                                    {"d/3", ""},
                                    {"d/2", "C"},
                                    {"d/1", "AB"},
                                    {"d/0", ""},
                                    {"d/5", ""},
                                    {"d/.hidden", "x"},
                                    {"d/.sub/file", "y"}};
    for (int i = 0; i < TKI_COUNT(files); i++) test_text(files[i][0], files[i][1]);
    CHECK_NEXT(load(tk, test_path("d"), 1, 4), "65>66 66>67 67>68 68>69;");
    CHECK_NEXT(load(tk, test_path("d/"), 4, 1), "65>66;66>67;67>68;68>69;");
    test_text("e/sub/.file", "text");
    load(tk, test_path("e"), 1, 1);
    CHECK_ERROR(tk, "/e: holds no files");
    load(tk, test_path("missing"), 1, 1);
    CHECK_ERROR(tk, "/missing: cannot open");
    tk_load(tk, (tk_loader_desc){.path = test_path("d"), .batch = 1, .length = 1, .format = TK_DATA_JSONL});
    CHECK_ERROR(tk, "/d: holds no JSONL files");
    tk_close(tk);
}

TEST(markers_past_4_gib_are_read_back) {
    tk_context *tk = open_seeded(1);
    const char *path = test_text("sparse", "");
    const int64_t places[] = {((int64_t)1 << 31) + 1, ((int64_t)1 << 32) + 3, ((int64_t)5 << 30) - 2};
    int descriptor = open(path, O_WRONLY);
    for (int i = 0; i < 3; i++) CHECK(pwrite(descriptor, (char[]){'A', (char)('B' + i)}, 2, places[i]) == 2);
    close(descriptor);
    tk_loader_desc desc = {
        .path = path, .batch = 1, .length = 1, .vocab = 256, .format = TK_DATA_TEXT, .in_order = true};
    tk_loader *loader = tk_load(tk, desc);
    int64_t samples = tk_loader_info_of(loader).samples;
    CHECK(samples == ((int64_t)5 << 30) - 1);
    for (int i = 0; i < 6; i++) {
        tk_seek(loader, places[i % 3] + samples * 1000 * (i / 3));
        CHECK_NEXT(loader, ((const char *[]){"65>66;", "65>67;", "65>68;"})[i % 3]);
    }
    const tk_run run = {.model = tk_gpt(tk, tk_gpt_preset(TK_LLAMA, 1, 8, 1, 256)), .loader = loader};
    tk_seek(loader, places[1] + samples * 1000);
    tk_save(tk_saver_open(tk, (tk_saver_desc){.folder = test_path("saves")}), run);
    tk_seek(loader, 0);
    tk_resume(tk_checkpoint_open(tk, test_path("saves")), run);
    CHECK_NEXT(loader, "65>67;");
    tk_seek(loader, INT64_MAX - 1);
    CHECK(tk_next(loader).samples == 1);
    CHECK(tk_next(loader).samples == 0);
    CHECK_ERROR(tk, "cannot count past 2^63");
    tk_close(tk);
}

/* The first tokens of two epochs of 50 samples, from sample `from` on. */
static void read_order(uint64_t seed, int64_t batch, int64_t from, int32_t order[100]) {
    char text[51];
    for (int i = 0; i < 51; i++) text[i] = (char)('A' + i);
    tk_context *tk = open_seeded(seed);
    tk_loader *loader = tk_load(tk, (tk_loader_desc){.path = test_file("a", text, 51), .batch = batch, .length = 1});
    tk_seek(loader, from);
    while (from < 100 && CHECK_OK(tk)) {
        tk_batch next = tk_next(loader);
        for (int64_t i = 0; i < next.samples && from < 100; i++) order[from++] = next.tokens[i] - 'A';
    }
    tk_close(tk);
}

TEST(the_order_depends_on_the_seed_and_the_epoch_alone) {
    int32_t order[100] = {0}, other[100] = {0}, seen[2][50] = {{0}};
    read_order(1, 7, 0, order);
    for (int i = 0; i < 100; i++) CHECK(seen[i / 50][order[i]]++ == 0);
    CHECK(memcmp(order, order + 50, sizeof order / 2) != 0);
    for (int from = 49; from <= 51; from++) {
        read_order(1, from - 48, from, other);
        CHECK(!memcmp(order + from, other + from, (size_t)(100 - from) * sizeof *order));
    }
    read_order(2, 7, 0, other);
    CHECK(memcmp(order, other, sizeof order / 2) != 0);
}

static const char rows[] = "\xEF\xBB\xBF\r\n"
                           "{\"input_ids\": [1, 2, 3]}\r\n"
                           "{\"labels\":[-100,-100,9],\"meta\":{\"input_ids\":\"]\"},\"input_ids\":[4,5,6]}\n"
                           " \t\n"
                           "{\"input_ids\": [1, 2, 3, 4, 5, 6], \"labels\": null}\n"
                           "{\"input_ids\": [7]}\n"
                           "{\"input_ids\": [0, 0, 7, 8, 9, 0], \"attention_mask\": [0, 0, 1, 1, 1, 0]}\n"
                           "{\"input_ids\": [1, 2, 0, 0, 0], \"attention_mask\": [true, true, false, false, false]}\n"
                           "{\"input_ids\": []}\n"
                           "{\"input_ids\": [1, 2], \"attention_mask\": [0, 0]}";

TEST(jsonl_rows_are_shifted_cut_and_padded) {
    tk_context *tk = open_seeded(1);
    tk_loader *loader = load(tk, test_text("rows", rows), 2, 3);
    CHECK_NEXT(loader, "1>2 2>3;4>_ 5>9;");
    CHECK_NEXT(loader, "1>2 2>3 3>4;|0>_ |0>_ |0>_;");
    CHECK_NEXT(loader, "7>8 8>9;1>2 |0>_;");
    CHECK_NEXT(loader, "|0>_;|0>_;");
    tk_loader_info info = tk_loader_info_of(loader);
    CHECK(info.format == TK_DATA_JSONL && info.samples == 8 && info.truncated == 1);
    CHECK(tk_close(tk) == 0);
}

TEST(random_rows_read_back) {
    enum { ROWS = 300, LENGTH = 9 };
    tk_context *tk = open_seeded(1);
    tki_text text = {0};
    int64_t real[ROWS], truncated = 0;
    for (int row = 0; row < ROWS; row++) {
        int left = (int)(tki_key_at(1, (uint64_t)row) % 3), right = (int)(tki_key_at(2, (uint64_t)row) % 3);
        real[row] = 1 + (int64_t)(tki_key_at(3, (uint64_t)row) % 13);
        truncated += real[row] > LENGTH + 1;
        const char *const keys[] = {"input_ids", "labels", "attention_mask"};
        for (int field = 0; field < 3; field++) {
            int key = (field + row) % 3;
            tki_text_add(&tk->env, &text, "%s\"%s\":[", field ? "]," : "{", keys[key]);
            for (int i = -left; i < real[row] + right; i++) {
                const int values[] = {100 * row + i + 2, i % 4 ? row + i + 2 : TK_IGNORE, i >= 0 && i < real[row]};
                tki_text_add(&tk->env, &text, "%s%d", i > -left ? "," : "", values[key]);
            }
        }
        tki_text_add(&tk->env, &text, "]}\n");
    }
    tk_loader *loader = load(tk, test_text("rows", text.bytes), 3, LENGTH);
    CHECK(tk_loader_info_of(loader).truncated == truncated);
    for (int64_t first = 0; first < ROWS && CHECK_OK(tk); first += 3) {
        tk_batch batch = tk_next(loader);
        for (int64_t i = 0; i < batch.samples * batch.length; i++) {
            int64_t row = first + i / batch.length, at = i % batch.length, length = tki_min(real[row] - 1, LENGTH);
            CHECK(batch.lengths[row - first] == length && length <= batch.length);
            CHECK(batch.tokens[i] == (at < length ? 100 * row + at + 2 : 0));
            CHECK(batch.targets[i] == (at < length && (at + 1) % 4 ? row + at + 3 : TK_IGNORE));
        }
    }
    tki_text_close(&tk->env, &text);
    tk_close(tk);
}

static void check_bad_row(tk_context *tk, const char *row, const char *cause) {
    char text[256];
    snprintf(text, sizeof text, "{\"input_ids\":[0,49]}\n\n%s\n{\"input_ids\":[0,49]}\n", row);
    CHECK(!tk_load(tk, (tk_loader_desc){.path = test_text("rows", text), .batch = 1, .length = 1, .vocab = 50}));
    CHECK_ERROR(tk, "/rows, line 3, column ", cause);
}

TEST(a_bad_row_is_named_at_load) {
    tk_context *tk = open_seeded(1);
    const char *const cases[][2] = {
        {"{\"input_ids\":[1,2", "18: invalid JSON"},
        {"{\"input_ids\":[1,2]},", "expected nothing after the value"},
        {"[1,2]", "this is a JSON array"},
        {"{", "this object spans several lines"},
        {"{\"input_ids\":[1]}\r{\"input_ids\":[2]}", "ends in CR alone"},
        {"7", "expected an object, found 7"},
        {"{\"body\":\"hi\"}", "\"input_ids\" is missing"},
        {"{\"text\":\"hi\"}", "has \"text\", but the first has \"input_ids\""},
        {"{\"input_ids\":\"1 2\"}", "expected an array in \"input_ids\", found a string"},
        {"{\"input_ids\":[[1,2]]}", "expected a whole number in \"input_ids\", found an array"},
        {"{\"input_ids\":[1,2.5]}", "found 2.5"},
        {"{\"input_ids\":[1],\"input_ids\":[1]}", "is there twice"},
        {"{\"input_ids\":[1,-100]}", "id -100 is negative"},
        {"{\"input_ids\":[1,2],\"labels\":1}", "expected an array in \"labels\""},
        {"{\"input_ids\":[1,2],\"labels\":[1]}", "\"labels\" has 1 entries, and \"input_ids\" has 2"},
        {"{\"input_ids\":[1,2],\"attention_mask\":[1,1,1]}", "\"attention_mask\" has 3 entries"},
        {"{\"input_ids\":[1,2],\"attention_mask\":[1,2]}", "holds 2, not 0 or 1"},
        {"{\"input_ids\":[1,2,3],\"attention_mask\":[1,0,1]}", "has a 0 between 1s"},
    };
    for (int i = 0; i < TKI_COUNT(cases); i++) check_bad_row(tk, cases[i][0], cases[i][1]);
    tk_close(tk);
}

TEST(ids_outside_the_vocabulary_are_named_at_load) {
    tk_context *tk = open_seeded(1);
    const long long ids[] = {50, 63, 65535, -1, 4294967297};
    for (int i = 0; i < TKI_COUNT(ids); i++) {
        char row[128], cause[128];
        const char *why = ids[i] < 0 ? "negative" : "outside the vocabulary of 50";
        snprintf(row, sizeof row, "{\"input_ids\":[1,2,%lld]}", ids[i]);
        snprintf(cause, sizeof cause, "column 19: id %lld is %s", ids[i], why);
        check_bad_row(tk, row, cause);
        snprintf(row, sizeof row, "{\"labels\":[1,%lld],\"input_ids\":[1,2]}", ids[i]);
        snprintf(cause, sizeof cause, "column 14: label %lld is %s", ids[i], why);
        check_bad_row(tk, row, cause);
    }
    CHECK_NEXT(load(tk, test_text("a", "{\"input_ids\":[0,2147483647]}"), 1, 1), "0>2147483647;");
    load(tk, test_text("a", "{\"input_ids\":[0,2147483648]}"), 1, 1);
    CHECK_ERROR(tk, "id 2147483648 is outside");
    tk_load(tk, (tk_loader_desc){.path = test_text("a", "a\nb\x80"), .batch = 1, .length = 3, .vocab = 128});
    CHECK_ERROR(tk, "/a, token 3, offset 3: id 128 is outside the vocabulary of 128");
    tk_close(tk);
}

TEST(a_cut_jsonl_file_loses_whole_rows_or_is_refused) {
    tk_context *tk = open_seeded(1);
    for (size_t size = 6; size < sizeof rows; size++) {
        tk_loader *loader = load(tk, test_file("cut.jsonl", rows, size), 8, 3);
        size_t last = size;
        while (strchr(" \t\r\n", rows[--last])) continue;
        bool whole = rows[last] == '}' && rows[last + 1] != ',';
        CHECKF(whole == (tk_next(loader).samples == 8), "cut at %zu", size);
        if (!whole) CHECK_ERROR(tk, "cut.jsonl, line ");
        tk_loader_free(loader);
    }
    load(tk, test_text("cut.jsonl", "\n"), 1, 1);
    CHECK_ERROR(tk, "cut.jsonl: holds no rows");
    tk_close(tk);
}

#define BYTES(literal) literal, sizeof(literal) - 1

TEST(mistaken_files_are_named_unless_text_is_forced) {
    tk_context *tk = open_seeded(1);
    const struct {
        const char *bytes;
        size_t size;
        const char *cause;
    } cases[] = {
        {BYTES("\x1F\x8B\x08\x00"), "gzip"},
        {BYTES("\x28\xB5\x2F\xFD"), "zstd"},
        {BYTES("\xFD"
               "7zXZ\0"),
         "xz"},
        {BYTES("PAR1\x15\x04"), "Parquet"},
        {BYTES("\xFF\xFEh\0i\0"), "UTF-16"},
        {BYTES("\xFE\xFF\0h\0i"), "UTF-16"},
        {BYTES("\0h\0i"), "UTF-16"},
        {BYTES("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"},
        {BYTES("\x7F"
               "ELF\0"),
         "binary data"},
        {BYTES("a\x01\x02\x03"), "binary data"},
        {BYTES("[\n {\"input_ids\": [1, 2]}\n]"), "JSON array"},
        {BYTES("[1, 2, 3]\n"), "JSON array"},
        {BYTES("{\n \"input_ids\": [1, 2]\n}"), "spans several lines"},
        {BYTES("{\"body\": \"a\"}\n{\"body\": \"b\"}\n"), "name its text column"},
        {BYTES("{\"body\": \"a\"}\n"), "but not rows"},
        {BYTES("\xFF\xFF\xFF\xFF\x10"), "Arrow"},
        {BYTES("{\"input_ids\": [1, 2,"), "invalid JSON"},
        {BYTES("{'input_ids': [1, 2]}"), "double quotes"},
    };
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        tk_loader_desc desc = {.path = test_file("data", cases[i].bytes, cases[i].size), .batch = 1, .length = 1};
        CHECKF(!tk_load(tk, desc), "case %d was accepted", i);
        CHECK_ERROR(tk, desc.path, cases[i].cause);
        desc.format = TK_DATA_TEXT;
        CHECK(tk_loader_info_of(tk_load(tk, desc)).samples == (int64_t)cases[i].size - 1);
    }
    tk_close(tk);
}

TEST(text_that_resembles_json_is_text) {
    tk_context *tk = open_seeded(1);
    const char *const texts[] = {"{\\rtf1 hello}",
                                 "[Enter HAMLET]\nTo be",
                                 "[1] A footnote",
                                 "{\"Hi,\" she said}",
                                 "1984",
                                 "{\"a\": 1}\nis an object",
                                 "[![badge](x)] {\"input_ids\": [1]}",
                                 "caf\xE9\x1B[0m\f\x1A"};
    for (int i = 0; i < TKI_COUNT(texts); i++)
        CHECKF(tk_loader_info_of(load(tk, test_text("a", texts[i]), 1, 1)).format == TK_DATA_TEXT, "%s", texts[i]);
    tk_close(tk);
}

TEST(stray_files_beside_jsonl_are_left_out) {
    tk_context *tk = open_seeded(1);
    test_text("d/README.md", "Rows look like\n{\"input_ids\": [8, 9]}\n");
    test_text("d/dataset_info.json", "{\"features\": {\"input_ids\": {\"dtype\": \"int32\"}}}");
    test_text("d/vocab.json", "{\"a\": 1, \"text\": 2}");
    test_text("d/raw.zip", "PK\x03\x04");
    test_text("d/b.json", "{\"input_ids\": [3, 4]}");
    test_text("d/a.jsonl", "{\"input_ids\": [1, 2]}");
    test_text("d/c.jsonl", "");
    tk_loader *loader = load(tk, test_path("d"), 3, 1);
    CHECK_NEXT(loader, "1>2;3>4;1>2;");
    const tk_loader_info info = tk_loader_info_of(loader);
    CHECK(info.files == 3 && info.files_left_out == 4 && strstr(info.left_out, "d/dataset_info.json"));
    test_text("d/e.jsonl", "\n{\"input_ids\": [-1]}");
    load(tk, test_path("d"), 1, 1);
    CHECK_ERROR(tk, "d/e.jsonl, line 2");
    test_text("d/e.jsonl", "");
    test_text("d/f.jsonl.zst", "\x28\xB5\x2F\xFD");
    load(tk, test_path("d"), 1, 1);
    CHECK_ERROR(tk, "d/f.jsonl.zst: is compressed with zstd");
    tk_close(tk);
}

TEST(synthetic_ids_are_uniform_and_follow_the_seed) {
    int32_t first[3][1000];
    for (int run = 0; run < 3; run++) {
        tk_context *tk = open_seeded(run == 2);
        tk_loader_desc desc = {
            .batch = 4 + run, .length = 1000, .vocab = 5, .format = TK_DATA_SYNTHETIC, .in_order = true};
        tk_loader *loader = tk_load(tk, desc);
        tk_batch batch = tk_next(loader);
        if (!CHECK_OK(tk)) return;
        int counts[5] = {0};
        for (int i = 0; i < 4000; i++) counts[batch.tokens[i]]++;
        for (int id = 0; id < 5; id++) CHECK_NEAR(counts[id], 800, 100);
        CHECK(!memcmp(batch.tokens + 1, batch.targets, 999 * sizeof(int32_t)));
        CHECK(memcmp(batch.tokens, batch.tokens + 1000, sizeof first[0]) != 0);
        CHECK(tk_loader_info_of(loader).samples == 65536 && tk_loader_info_of(loader).files == 0);
        memcpy(first[run], batch.tokens, sizeof first[0]);
        tk_close(tk);
    }
    CHECK(!memcmp(first[0], first[1], sizeof first[0]) && memcmp(first[0], first[2], sizeof first[0]) != 0);
}

TEST(a_misused_loader_gives_an_error) {
    tk_context *tk = open_seeded(1);
    const char *path = test_text("a", "text");
    const struct {
        tk_loader_desc desc;
        const char *cause;
    } cases[] = {
        {{.path = path, .length = 2}, "must be at least 1, not 0 and 2"},
        {{.path = path, .batch = 1, .length = -1}, "must be at least 1"},
        {{.path = path, .batch = 1, .length = 1, .micro_batch = -1}, "micro_batch is -1"},
        {{.path = path, .batch = 1, .length = 1, .vocab = -1}, "vocab must be"},
        {{.path = path, .batch = 1, .length = 1, .format = (tk_data_format)99}, "unknown format 99"},
        {{.path = path, .batch = INT64_MAX, .length = INT64_MAX}, "out of memory"},
        {{.batch = 1, .length = 1}, "needs the path"},
        {{.path = path, .batch = 1, .length = 1, .from = 0.5, .to = 0.5}, "from < to"},
        {{.path = path, .batch = 1, .length = 1, .to = NAN}, "from < to"},
        {{.path = path, .batch = 1, .length = 1, .format = TK_DATA_CALLBACK}, "callback"},
        {{.path = path, .batch = 1, .length = 1, .datasets = &(tk_dataset){0}, .dataset_count = 1}, "either a path"},
        {{.batch = 1, .length = 1, .dataset_count = 1}, "either a path"},
        {{.batch = 1, .length = 1, .datasets = &(tk_dataset){.path = path, .weight = -1}, .dataset_count = 1},
         "weight"},
        {{.batch = 1, .length = 1, .format = TK_DATA_SYNTHETIC}, "needs a vocab"},
    };
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        CHECK(!tk_load(tk, cases[i].desc));
        CHECK_ERROR(tk, cases[i].cause);
    }
    tk_loader *loader = load(tk, path, 1, 1);
    tk_seek(loader, -1);
    tk_seek(loader, 2);
    CHECK(!tk_next(loader).samples && !load(tk, path, 1, 1) && tk_loader_info_of(loader).consumed == 0);
    CHECK_ERROR(tk, "tk_seek: the position -1 is negative");
    tk_seek(NULL, 0);
    tk_loader_free(NULL);
    CHECK(!load(NULL, path, 1, 1) && !tk_next(NULL).samples && !tk_loader_info_of(NULL).samples);
    tk_close(tk);
}

static void use_loaders(tk_context *tk) {
    tk_loader *loaders[] = {
        load(tk, test_path("text"), 2, 2), load(tk, test_path("rows"), 2, 2),
        tk_load(tk, (tk_loader_desc){.batch = 2, .length = 2, .vocab = 9, .format = TK_DATA_SYNTHETIC})};
    if (!tk_ok(tk)) return;
    const test_heap *heap = tk->env.allocator.user;
    int64_t calls = heap->calls;
    for (int i = 0; i < 30; i++) CHECK(tk_next(loaders[i % 3]).samples == 2 && heap->calls == calls);
}

TEST(loaders_survive_each_failed_allocation_and_batches_need_none) {
    test_text("text/a", "some text");
    test_text("text/b", "and more");
    test_text("rows/README", "a stray file");
    test_text("rows/a.jsonl", rows);
    test_each_allocation((tk_context_desc){.threads = 1}, use_loaders);
}

static const char preferences[] = "{\"prompt\": \"A\", \"chosen\": \"B\", \"rejected\": \"CD\"}\n"
                                  "{\"chosen\": \"EF\", \"rejected\": \"EG\"}\n";

TEST(a_preference_gives_its_chosen_row_and_then_its_rejected_one) {
    tk_context *tk = open_seeded(1);
    const char *path = test_text("a.jsonl", preferences);
    tk_loader *loader = load_with(tk, (tk_loader_desc){.path = path, .batch = 2, .length = 4, .group = 2});
    CHECK_NEXT(loader, "65>66 66>0 |0>_;65>67 67>68 68>0;");
    CHECK_NEXT(loader, "69>70 70>0;69>71 71>0;");
    tk_seek(loader, 1);
    CHECK_ERROR(tk, "the position 1 is inside a group");
    tk_set_batch(loader, 1);
    CHECK_ERROR(tk, "1 rows are not whole groups");
    load_with(tk, (tk_loader_desc){.path = path, .batch = 3, .group = 2});
    CHECK_ERROR(tk, "a batch of 3 rows is not made of groups of 2");
    load_with(tk, (tk_loader_desc){.path = path});
    CHECK_ERROR(tk, "line 1", "the row has no");

    const char *const refused[][2] = {
        {"{\"chosen\": \"B\"}", "\"rejected\""},
        {"{\"chosen\": [{\"role\": \"user\"}], \"rejected\": \"C\"}", "\"chosen\""},
        {"{\"question\": \"A\", \"chosen\": \"B\", \"rejected\": \"C\"}", "if \"question\" is that"},
        {"{\"system\": \"S\", \"prompt\": \"A\", \"chosen\": \"B\", \"rejected\": \"C\"}", "would not see \"system\""},
        {"{\"input_ids\": [1, 2]}", "its 1 rows do not make whole groups of 2"},
        {"{\"prompt\": \"A\", \"completion\": \"B\"}", "the row is not a pair"}};
    for (int i = 0; i < TKI_COUNT(refused); i++) {
        load_with(tk, (tk_loader_desc){.path = test_text("b.jsonl", refused[i][0]), .batch = 2, .group = 2});
        CHECK_ERROR(tk, refused[i][1]);
    }
    load_with(tk, (tk_loader_desc){.path = test_text("c.txt", "ABCD"), .batch = 2, .group = 2});
    CHECK_ERROR(tk, "is a stream of tokens, but groups are made of rows");
    tk_close(tk);
}

static tk_data_record numbered_row(void *user, int64_t number) {
    int32_t *ids = user;
    ids[0] = (int32_t)number;
    return (tk_data_record){.ids = ids, .count = 2};
}

/* Two ranks share three groups, so a share of the rows would end inside a group. */
static void read_groups(tk_context *tk, void *user) {
    enum { GROUP = 3, BATCH = 3 * GROUP, ROWS = 8 * GROUP };
    int32_t ids[2][2] = {{0}};
    const tk_dataset datasets[] = {{.read = numbered_row, .user = ids[0], .records = ROWS},
                                   {.read = numbered_row, .user = ids[1], .records = ROWS}};
    const tk_loader_desc desc = {.batch = BATCH,
                                 .length = 1,
                                 .once = *(const bool *)user,
                                 .datasets = datasets,
                                 .dataset_count = 2,
                                 .from = 0.3,
                                 .group = GROUP};
    tk_loader *loader = tk_load(tk, desc);
    const tk_range groups = tk_share_of(tk, BATCH / GROUP);
    double seen[ROWS] = {0};
    for (int step = 0; step < 4 && tk_ok(tk); step++) {
        const tk_batch batch = tk_next(loader);
        for (int64_t i = groups.first * GROUP; i < (groups.first + groups.count) * GROUP; i++) {
            CHECK(batch.lengths[i] == 1 && batch.tokens[i] % GROUP == i % GROUP);
            CHECK(batch.tokens[i] / GROUP == batch.tokens[i - i % GROUP] / GROUP);
            seen[batch.tokens[i]]++;
        }
    }
    tk_sum_over(tk, TK_GROUP_WORLD, seen, ROWS);
    for (int row = 0; row < ROWS; row++) CHECK(seen[row] == (row < 2 * GROUP ? 0 : 2));
}

TEST(groups_stay_whole_through_shuffling_splits_blends_and_ranks) {
    for (int pass = 0; pass < 2; pass++) {
        bool once = pass;
        CHECK(tk_run_ranks((tk_context_desc){.seed = 1, .threads = 1, .ranks = {.count = 2}}, read_groups, &once) == 0);
    }
}
