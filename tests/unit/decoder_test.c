/* A program's own formats of files, and its own reader of lines. */
#include "base/file.h"
#include "unit/data.h"

#include <stdlib.h>
#include <string.h>

/* These formats are a first letter and then the text, with ' for ". A ! stands for damage. They give a byte a call. */
static bool starts_with_its_letter(void *letter, const char *path, const char *bytes, int64_t size) {
    (void)path;
    return size > 0 && bytes[0] == *(const char *)letter;
}

static void *open_lettered(void *letter, const char *path) {
    (void)letter;
    FILE *file = fopen(path, "rb");
    if (file) fgetc(file);
    return file;
}

static tk_file_chunk read_lettered(void *file, char *to, int64_t room) {
    const int c = fgetc(file);
    if (c == '!' || room < 1) return (tk_file_chunk){.error = "is damaged"};
    *to = (char)(c == '\'' ? '"' : c);
    return (tk_file_chunk){.bytes = c != EOF};
}

static void close_lettered(void *file) { fclose(file); }

static const tk_file_decoder decoders[] = {
    {"a T table", true, starts_with_its_letter, open_lettered, read_lettered, close_lettered, "T"},
    {"a U table", true, starts_with_its_letter, open_lettered, read_lettered, close_lettered, "U"},
    {"Z", false, starts_with_its_letter, open_lettered, read_lettered, close_lettered, "Z"}};

static tk_loader *load_decoded(tk_context *tk, tk_dataset dataset) {
    return load_with(tk, (tk_loader_desc){.datasets = &dataset,
                                          .dataset_count = 1,
                                          .length = 2,
                                          .vocab = 256,
                                          .cache = test_path("cache"),
                                          .decoders = decoders,
                                          .decoder_count = TKI_COUNT(decoders)});
}

static tk_loader *load_file(tk_context *tk, const char *content) {
    return load_decoded(tk, (tk_dataset){.path = test_text("file", content)});
}

TEST(a_decoded_file_is_read_as_the_rows_or_the_text_that_it_holds) {
    tk_context *tk = open_seeded(0);
    tk_loader *table = load_file(tk, "T{'input_ids': [1, 2, 3], 'loss_mask': [0, 0, 1]}");
    CHECK_NEXT(table, "1>_ 2>3;");
    CHECK(table && strcmp(tk_loader_info_of(table).table_format, "a T table") == 0);
    CHECK_NEXT(load_file(tk, "Z{'text': 'ab'}\n"), "97>98 98>0;");
    CHECK_NEXT(load_file(tk, "Zabc"), "97>98 98>99;");
    CHECK_NEXT(load_decoded(tk, (tk_dataset){.path = test_text("a", "Tab"), .format = TK_DATA_TEXT}), "84>97 97>98;");
    CHECK(tk_close(tk) == 0);
}

TEST(an_error_in_a_decoded_file_names_the_file_and_the_row) {
    tk_context *tk = open_seeded(0);
    load_file(tk, "T{'text': 'ab'}\n\n{'text': 7}");
    CHECK_ERROR(tk, "file, row 3: expected a string");
    load_file(tk, "Zabc!");
    CHECK(tk_error_code(tk) == TK_ERROR_CONTENT);
    CHECK_ERROR(tk, "file: is damaged");
    tk_load(tk, (tk_loader_desc){
                    .path = "a", .batch = 1, .length = 1, .decoders = &(tk_file_decoder){0}, .decoder_count = 1});
    CHECK_ERROR(tk, "decoder 0 lacks");
    CHECK(tk_close(tk) == 0);
}

TEST(a_table_is_left_out_beside_more_jsonl_and_is_otherwise_not_mixed_with_it) {
    tk_context *tk = open_seeded(0);
    const tk_dataset folder = {.path = test_path("d")};
    tki_make_folders(&tk->env, folder.path);
    test_text("d/a", "T{'input_ids': [1, 2, 3]}");
    test_text("d/b", "T{'input_ids': [4, 5, 6]}");
    test_text("d/notes", "Z!");
    CHECK(tk_loader_info_of(load_decoded(tk, folder)).samples == 2);
    test_text("d/c", "U{'input_ids': [7, 8, 9]}");
    load_decoded(tk, folder);
    CHECK_ERROR(tk, "d/a and ", "d/c differ in format");
    test_text("d/c", "{\"input_ids\": [7, 8, 9]}");
    load_decoded(tk, folder);
    CHECK_ERROR(tk, "d/c differ in format");
    test_text("d/c", "{\"input_ids\": [7, 8, 9], \"notes\": \"which make this the larger part\"}");
    tk_loader *rows = load_decoded(tk, folder);
    CHECK_NEXT(rows, "7>8 8>9;");
    CHECK(tk_loader_info_of(rows).files_left_out == 3 && tk_close(tk) == 0);
}

typedef struct line_reader {
    int32_t ids[3];
    int calls;
} line_reader;

/* It takes the lines that are arrays, and makes their size the last id. */
static bool read_arrays(void *user, tk_bytes line, tk_data_record *record) {
    line_reader *reader = user;
    reader->calls++;
    if (line.bytes[0] != '[') return false;
    reader->ids[2] = (int32_t)line.count;
    *record = (tk_data_record){.ids = reader->ids, .count = 3, .error = line.count == 2 ? "it is empty" : NULL};
    return true;
}

TEST(a_reader_of_lines_makes_rows_that_are_cached_under_its_version) {
    tk_context *tk = open_seeded(0);
    line_reader reader = {{1, 2}, 0};
    tk_dataset rows = {
        .path = test_text("a.jsonl", "[1]\n{\"input_ids\": [5, 6, 7]}\n"), .user = &reader, .read_line = read_arrays};
    tk_loader *loader = load_decoded(tk, rows);
    CHECK_NEXT(loader, "1>2 2>3;");
    CHECK_NEXT(loader, "5>6 6>7;");
    reader.ids[0] = 9;
    loader = load_decoded(tk, rows);
    CHECK_NEXT(loader, "1>2 2>3;");
    CHECK(reader.calls == 2 && tk_loader_info_of(loader).has_own_ids && tk_loader_info_of(loader).has_text);
    rows.version++;
    CHECK_NEXT(load_decoded(tk, rows), "9>2 2>3;");

    test_text("a.jsonl", "[1]\n[]\n");
    load_decoded(tk, rows);
    CHECK_ERROR(tk, "a.jsonl, line 2: it is empty");
    test_text("a.jsonl", "[1]\n{\"text\": \"abc\"}\n");
    load_decoded(tk, rows);
    CHECK_ERROR(tk, "line 2: it is not of the first record's kind");
    reader.ids[0] = 256;
    load_decoded(tk, rows);
    CHECK_ERROR(tk, "line 1: id 256 is outside the vocabulary");
    CHECK(tk_close(tk) == 0);
}
