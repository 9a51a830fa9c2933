/* Decides whether rows are conversations. See chat_rows.h. */
#include "chat_rows.h"

#include "apps/cli/printable.h"
#include "settings.h"

#define GIVEN(name) flag_given(o->table, &o->name)

/* Raise this whenever the same row would give other tokens, other targets or an error, so that the cache is rebuilt. */
enum { CHAT_RULES = 1 };

static bool refuses_chat(const options *o) { return GIVEN(chat) && !o->chat; }

static column_names names_of(const options *o) {
    return (column_names){o->messages_column, o->prompt_column, o->completion_column};
}

void derive_chat(options *o, tk_tokenizer *tokenizer) {
    static arena memory; /* The options point into it. */
    const bool names_pair = o->prompt_column || o->completion_column;
    if (o->messages_column && names_pair)
        usage_error("--messages_column contradicts --prompt_column and --completion_column");
    if (o->text_column && (o->messages_column || names_pair || o->chat))
        usage_error("--text_column reads documents, which contradicts --chat 1 and the columns of conversations");
    if (o->messages_column && refuses_chat(o)) usage_error("--messages_column and --chat 0 contradict each other");
    const char *copies = o->start.unasked ? NULL : o->start.info.companions;
    const chat_request request = {.given = o->chat_template,
                                  .variables = o->chat_template_kwargs,
                                  .tokenizer = o->tokenizer,
                                  .base = copies ? copies : o->hf_pretrained_model_name_or_dir,
                                  .end_token = o->end_token};
    o->model_chat = find_model_chat(&memory, request, tokenizer);
}

const chat_encoder *encoder_of(chats *all) {
    if (!all->is_open) all->encoder = open_chat_encoder(&all->memory, &all->o->model_chat, all->tokenizer);
    if (!all->tokenizer) all->encoder.error = all->o->tokenizer_problem;
    all->is_open = true;
    return &all->encoder;
}

/* Whether the library has a meaning of its own for the row, as documents or as prompts to join. */
static bool has_usual_columns(json row) {
    const bool has_pair =
        json_get(row, "prompt").kind == JSON_STRING && json_get(row, "completion").kind == JSON_STRING;
    return has_pair || json_given(json_get(row, "text"));
}

/* Whether a dataset whose first row has this form is ours to read, and not the library's. */
static bool takes_form(const options *o, json row, row_form form) {
    if (o->messages_column || o->prompt_column || o->completion_column) return true;
    if (form == NO_CONVERSATION || json_given(json_get(row, "input_ids"))) return false;
    if (o->chat) return true;
    if (form == PLAIN_COMPLETION) return !has_usual_columns(row); /* Its header has capitals. */
    if (refuses_chat(o)) return false;
    if (!has_usual_columns(row)) return true;
    /* The row can be read in two ways. A mere question and answer may be no more than notes on its text. */
    return form != QUESTION && o->model_chat.source;
}

/* A misspelt header would otherwise lose a part of each question without a word. */
static void begin_dataset(chat_rows *rows, json row) {
    const options *o = rows->all->o;
    const row_form form = form_of_row(row, names_of(o));
    if (!takes_form(o, row, form)) return;
    rows->form = form;
    const char *unused = form == MESSAGE_LIST ? NULL : unused_columns(&rows->memory, row, names_of(o));
    if (unused) notice("these columns are not part of the conversations: %s", unused);
}

/* Without a template, only a prompt and its completion can be joined. */
static tk_data_record joined_record(conversation c) {
    if (c.error) return (tk_data_record){.error = c.error};
    if (c.messages.count != 2 || c.tools.count)
        return (tk_data_record){.error = "the row is more than a prompt and its completion, so it needs --chat 1"};
    return (tk_data_record){.prompt = json_get(c.messages.items[0], "content").text,
                            .text = json_get(c.messages.items[1], "content").text};
}

static tk_data_record record_of_row(chat_rows *rows, json row) {
    const options *o = rows->all->o;
    const conversation c = conversation_of_row(&rows->memory, row, rows->form, names_of(o));
    const bool is_joined = refuses_chat(o) || (rows->form == PLAIN_COMPLETION && !o->chat);
    if (is_joined) return joined_record(c);
    return encode_conversation(encoder_of(rows->all), &rows->memory, c, !o->assistant_only_loss);
}

static bool read_line(void *user, tk_bytes line, tk_data_record *record) {
    chat_rows *rows = user;
    if (rows->has_begun && rows->form == NO_CONVERSATION) return false;
    arena_clear(&rows->memory);
    const parsed_json row = parse_json(&rows->memory, line);
    if (!rows->has_begun && row.value.kind == JSON_OBJECT) begin_dataset(rows, row.value);
    rows->has_begun = true;
    if (rows->form == NO_CONVERSATION) return false;
    if (row.error) {
        record->error = strstr(row.error, "column"); /* The loader knows the line. */
    } else if (!is_utf8(line.bytes, line.count)) {
        record->error = "the text is not UTF-8; save the file in that encoding";
    } else {
        *record = record_of_row(rows, row.value);
    }
    return true;
}

/* A hash of all that a record depends on, apart from its row and the tokenizer's ids. */
static uint64_t version_of(const options *o) {
    const char *const texts[] = {o->messages_column, o->prompt_column, o->completion_column};
    uint64_t version = hash_text(o->model_chat.hash,
                                 formatted("%d %d %d %d", CHAT_RULES, GIVEN(chat), o->chat, o->assistant_only_loss));
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) version = hash_text(version, texts[i] ? texts[i] : "");
    const json variables = o->model_chat.variables;
    for (int64_t i = 0; i < variables.count; i++) version = hash_bytes(version, variables.items[i].text);
    return version;
}

void offer_chat_rows(chat_rows *rows, tk_dataset *dataset) {
    if (rows->all->o->text_column) return;
    dataset->read_line = read_line;
    dataset->user = rows;
    dataset->version = version_of(rows->all->o);
}
