/* The trainer's rows of conversations, and its JSON arrays. */
#define JOINED_HEADER
#include "apps/chat/encode.h"
#include "apps/formats/csv_header.h"
#include "apps/formats/decoders.h"
#include "fuzz.h"

static const char source[] = "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
                             "{{ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}{% endfor %}";

typedef struct row_reader {
    chat_encoder encoder;
    arena memory;
} row_reader;

/* A target is always the token itself. */
static bool read_row(void *user, tk_bytes line, tk_data_record *record) {
    row_reader *reader = user;
    const column_names names = {0};
    arena_clear(&reader->memory);
    const json row = parse_json(&reader->memory, line).value;
    const row_form form = form_of_row(row, names);
    if (!form) return false;
    const conversation c = conversation_of_row(&reader->memory, row, form, names);
    *record = encode_conversation(&reader->encoder, &reader->memory, c, false);
    for (int64_t i = 0; i < record->count; i++)
        REQUIRE(record->labels[i] == TK_IGNORE || record->labels[i] == record->ids[i]);
    return true;
}

void fuzz_rows(tk_context *tk, tk_bytes input) {
    arena memory = {0};
    REQUIRE(find_csv_header(arena_copy(&memory, input.bytes, input.count).bytes).columns >= 1);
    unpack(input);
    tk_tokenizer *bytes = tk_tokenizer_load(tk, NULL);
    model_chat found = find_model_chat(&memory, (chat_request){0}, bytes);
    found.source = source;
    found.origin = "the fuzzer";
    row_reader reader = {.encoder = open_chat_encoder(&memory, &found, bytes)};
    REQUIRE(!reader.encoder.error && !reader.encoder.untrainable);
    const tk_file_decoder decoder = json_array_decoder();
    read_decoded_batches(tk, &(tk_dataset){.path = ".", .user = &reader, .read_line = read_row}, &decoder);
    arena_clear(&reader.memory);
    arena_clear(&memory);
}
