/* First the columns are found, then each message is brought into the usual form, and last the forms of rows are put
 * together from those. As in the library's own rules, a column that says what to train on is followed or refused. */
#include "conversation.h"

#include "apps/cli/flags.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#define MESSAGES_COLUMNS "messages|conversations|conversation"
#define QUESTION_COLUMNS "instruction|instructions|prompt|question|query|input"
#define ANSWER_COLUMNS "output|completion|response|answer"
#define INPUT_COLUMNS "input|context"
#define SYSTEM_COLUMNS "system|system_prompt|system_message"

typedef struct reader {
    arena *memory;
    conversation result;
    int64_t capacity, trained_capacity;
} reader;

__attribute__((format(printf, 2, 3))) static void refuse(reader *r, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (!r->result.error) r->result.error = arena_vformat(r->memory, format, arguments);
    va_end(arguments);
}

/* ---- Columns ---- */

/* The place of a column's name among these, or -1. A space or a hyphen is as good as _, and a remark in brackets does
 * not count. */
static int place_of_name(const char *names, json column) {
    char name[32];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(column.key.bytes, "("), column.key.bytes);
    trim_end(name);
    for (char *c = name; *c; c++)
        if (*c == ' ' || *c == '-') *c = '_';
    return place_of_word(names, name);
}

json find_column(json row, const char *names) {
    json found = {0};
    int first_place = INT32_MAX;
    for (int64_t i = 0; row.kind == JSON_OBJECT && i < row.count; i++) {
        const int place = place_of_name(names, row.items[i]);
        if (place < 0 || place >= first_place || !json_given(row.items[i])) continue;
        found = row.items[i];
        first_place = place;
    }
    return found;
}

static json named_or_usual(json row, const char *named, const char *usual) {
    if (!named) return find_column(row, usual);
    const json exact = json_get(row, named);
    return exact.kind ? exact : find_column(row, named);
}

static bool is_empty(json value) {
    const bool has_size = value.kind == JSON_STRING || value.kind == JSON_ARRAY || value.kind == JSON_OBJECT;
    return !json_given(value) || (has_size && !value.text.count && !value.count);
}

/* A table's cell holds a list of messages as its text. */
static bool is_message_list(json value) {
    if (value.kind != JSON_STRING) return value.kind == JSON_ARRAY;
    const char *text = value.text.bytes;
    const bool starts_like_list = text[0] == '[' && text[1 + strspn(text + 1, " \r\n")] == '{';
    const bool has_role = strstr(text, "\"role\":") || strstr(text, "'role':");
    return starts_like_list && has_role && (strstr(text, "\"content\":") || strstr(text, "'content':"));
}

static bool has_name(json column, const char *names) { return place_of_name(names, column) >= 0; }

row_form form_of_row(json row, column_names names) {
    if (names.messages) return MESSAGE_LIST;
    const json prompt = named_or_usual(row, names.prompt, QUESTION_COLUMNS);
    const json completion = named_or_usual(row, names.completion, ANSWER_COLUMNS);
    /* An answer to a plain question is a text, even if it spells messages. */
    const bool has_lists = is_message_list(prompt) || completion.kind == JSON_ARRAY;
    if (names.prompt || names.completion) return has_lists ? MESSAGE_LISTS : INSTRUCTION;

    const json messages = find_column(row, MESSAGES_COLUMNS);
    const bool is_text_of_list = messages.kind == JSON_STRING && messages.text.bytes[0] == '[';
    if (messages.kind == JSON_ARRAY || is_text_of_list) return MESSAGE_LIST;
    if (find_column(row, "prompt").kind == JSON_STRING && find_column(row, "completion").kind == JSON_STRING &&
        !has_lists)
        return PLAIN_COMPLETION;
    if (!prompt.kind || !completion.kind) return NO_CONVERSATION;
    if (has_lists) return MESSAGE_LISTS;
    return has_name(prompt, "instruction|instructions") ? INSTRUCTION : QUESTION;
}

/* The value itself or, if it is a text, the JSON that it spells. */
static json unquoted(reader *r, json value, const char *what) {
    if (value.kind != JSON_STRING) return value;
    const parsed_json parsed = parse_json(r->memory, value.text);
    if (parsed.error) refuse(r, "%s is a text that is not JSON: %s", what, parsed.error);
    return parsed.value;
}

/* ---- Messages ---- */

json new_message(arena *memory, const char *role, tk_bytes content) {
    const json message = json_with(memory, (json){0}, "role", json_string(role));
    return json_with(memory, message, "content", (json){.kind = JSON_STRING, .text = content});
}

/* An answer that is empty is one that has yet to be written, and would teach the model to say nothing. */
static void add_message(reader *r, json message, bool trained) {
    if (is_empty(json_get(message, "content")) && is_empty(json_get(message, "tool_calls"))) trained = false;
    json *all = &r->result.messages;
    all->items = arena_grow(r->memory, all->items, &r->capacity, all->count + 1, sizeof message);
    r->result.trained = arena_grow(r->memory, r->result.trained, &r->trained_capacity, all->count + 1, sizeof(bool));
    r->result.trained[all->count] = trained;
    all->items[all->count++] = message;
}

/* The role that templates know, or NULL. ShareGPT's function_call is an answer that calls a tool. */
static const char *usual_role(json role) {
    if (role.kind != JSON_STRING) return NULL;
    if (json_is(role, "function_call")) return "assistant";
    char word[32];
    snprintf(word, sizeof word, "%s", role.text.bytes + strspn(role.text.bytes, " "));
    trim_end(word);
    static const char *const spellings[][2] = {{"user", "user|human"},
                                               {"assistant", "assistant|gpt|chatgpt|model|bot|ai|bing|bard"},
                                               {"system", "system"},
                                               {"developer", "developer"},
                                               {"tool", "tool|function|observation|ipython"}};
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++)
        if (place_of_word(spellings[i][1], word) >= 0) return spellings[i][0];
    return NULL;
}

/* A list of parts, such as [{"type": "text", "text": "Hi"}], gives their texts with nothing between them. */
static tk_bytes text_of_content(reader *r, json content, const char *what) {
    if (content.kind == JSON_STRING) return content.text;
    if (content.kind != JSON_ARRAY) refuse(r, "%s has no content that is a text or a list of text parts", what);
    text_builder text = {.memory = r->memory};
    for (int64_t i = 0; content.kind == JSON_ARRAY && i < content.count; i++) {
        const json part = content.items[i];
        const json type = json_get(part, "type");
        const json piece = part.kind == JSON_STRING ? part : json_get(part, "text");
        const bool is_text = !json_given(type) || (type.kind == JSON_STRING &&
                                                   place_of_word("text|input_text|output_text", type.text.bytes) >= 0);
        if (!is_text || piece.kind != JSON_STRING)
            refuse(r, "%s has a part that is not text, such as an image; only text can be trained on", what);
        add_bytes(&text, piece.text.bytes, piece.text.count);
    }
    return built_text(&text);
}

/* Each call becomes {"type": "function", "function": {"name": ..., "arguments": ...}}, with any id that it has. */
static json usual_calls(reader *r, json calls, const char *what) {
    calls = unquoted(r, calls, arena_format(r->memory, "the tool call of %s", what));
    if (calls.kind != JSON_ARRAY) calls = json_appended(r->memory, (json){0}, calls);
    json usual = {.kind = JSON_ARRAY, .items = arena_take(r->memory, calls.count * (int64_t)sizeof calls)};
    for (; usual.count < calls.count; usual.count++) {
        json call = calls.items[usual.count];
        if (call.kind == JSON_OBJECT && !json_given(json_get(call, "function")))
            call = json_with(r->memory, call, "function", call);
        if (json_get(json_get(call, "function"), "name").kind != JSON_STRING) {
            refuse(r, "%s has a tool call with no \"name\"", what);
            break;
        }
        usual.items[usual.count] = json_with(r->memory, call, "type", json_string("function"));
    }
    return usual;
}

/* OpenAI's files give an answer a weight of 0 or 1, and other tools' a switch. */
static bool is_trained(reader *r, json message, const char *what) {
    const json mark = find_column(message, "weight|train|training|loss");
    if (json_get(message, "masked").integer) return false;
    if (!mark.kind) return true;
    if (mark.kind == JSON_BOOL) return mark.integer;
    if (!json_is_number(mark) || (mark.real != 0 && mark.real != 1))
        refuse(r, "%s has a \"%s\" other than 0 or 1, which is not implemented", what, mark.key.bytes);
    return mark.real == 1;
}

/* Members that are null are what a table fills in, and templates would take them for given. */
static json without_nulls(arena *memory, json object) {
    json kept = {.kind = JSON_OBJECT, .items = arena_take(memory, object.count * (int64_t)sizeof object)};
    for (int64_t i = 0; i < object.count; i++)
        if (json_given(object.items[i])) kept.items[kept.count++] = object.items[i];
    return kept;
}

static void read_message(reader *r, json message, const char *what, bool may_be_trained) {
    message = unquoted(r, message, what);
    const json spelled_role = find_column(message, "role|from");
    const char *role = usual_role(spelled_role);
    if (!role) {
        if (spelled_role.kind == JSON_STRING)
            refuse(r, "%s has the role \"%.40s\", not system, user, assistant or tool", what, spelled_role.text.bytes);
        refuse(r, "%s is not an object with a \"role\" and a \"content\", or with \"from\" and \"value\"", what);
        return;
    }
    json content = find_column(message, "content|value");
    json calls = find_column(message, "tool_calls|function_call");
    if (json_is(spelled_role, "function_call")) {
        calls = content;
        content = json_string("");
    }
    const bool has_calls = !is_empty(calls);
    if (has_calls && !content.kind) content = json_string("");

    json usual = without_nulls(r->memory, message);
    usual = json_with(r->memory, usual, "role", json_string(role));
    usual =
        json_with(r->memory, usual, "content", (json){.kind = JSON_STRING, .text = text_of_content(r, content, what)});
    usual = json_with(r->memory, usual, "tool_calls", has_calls ? usual_calls(r, calls, what) : (json){0});
    const bool is_answer = strcmp(role, "assistant") == 0;
    const json reasoning = find_column(message, "reasoning_content|thinking|reasoning");
    if (reasoning.kind == JSON_STRING) usual = json_with(r->memory, usual, "reasoning_content", reasoning);
    const bool is_marked_out = is_answer && !is_trained(r, message, what);
    if (is_marked_out) r->result.has_weights = true;
    add_message(r, usual, is_answer && may_be_trained && !is_marked_out);
}

static void read_messages(reader *r, json column, bool may_be_trained) {
    const char *name = arena_format(r->memory, "\"%s\"", column.key.bytes);
    const json list = unquoted(r, column, name);
    if (list.kind != JSON_ARRAY) refuse(r, "%s is not a list of messages", name);
    for (int64_t i = 0; i < list.count && !r->result.error; i++)
        read_message(r, list.items[i], arena_format(r->memory, "message %lld of %s", (long long)i + 1, name),
                     may_be_trained);
}

/* ---- Rows ---- */

static json required_column(reader *r, json row, const char *named, const char *usual) {
    const json column = named_or_usual(row, named, usual);
    if (json_given(column)) return column;
    if (named) refuse(r, "the row has no \"%s\", or it is null", named);
    refuse(r, "the row has none of the columns %s, or it is null", usual);
    return json_string("");
}

/* A table's reader makes a number of an answer such as 42. */
static tk_bytes text_of_column(reader *r, json column) {
    if (column.kind == JSON_INTEGER)
        return json_string(arena_format(r->memory, "%lld", (long long)column.integer)).text;
    if (column.kind == JSON_STRING) return column.text;
    refuse(r, "\"%s\" is not a text", column.key.bytes);
    return json_string("").text;
}

/* Alpaca's "history" is a list of earlier exchanges, each a pair of texts. */
static void read_history(reader *r, json row) {
    const json column = find_column(row, "history");
    const json history = is_empty(column) ? (json){0} : unquoted(r, column, "\"history\"");
    for (int64_t i = 0; i < history.count && !r->result.error; i++) {
        const json pair = history.items[i];
        if (pair.kind != JSON_ARRAY || pair.count != 2 || pair.items[0].kind != JSON_STRING ||
            pair.items[1].kind != JSON_STRING) {
            refuse(r, "\"history\" is not a list of pairs of texts");
            return;
        }
        add_message(r, new_message(r->memory, "user", pair.items[0].text), false);
        add_message(r, new_message(r->memory, "assistant", pair.items[1].text), true);
    }
}

/* Whether the text has the phrase as whole words. */
static bool has_phrase(const char *text, tk_bytes phrase) {
    const size_t size = strlen(phrase.bytes);
    for (const char *at = size ? strstr(text, phrase.bytes) : NULL; at; at = strstr(at + 1, phrase.bytes))
        if ((at == text || !isalnum((unsigned char)at[-1])) && !isalnum((unsigned char)at[size])) return true;
    return false;
}

/* What the question is about follows it after a blank line. A column that the user has not named may also be what the
 * question was made from, and then the question has it already. */
static tk_bytes whole_question(reader *r, json row, json question, json answer) {
    text_builder text = {.memory = r->memory};
    const tk_bytes asked = text_of_column(r, question);
    add_bytes(&text, asked.bytes, asked.count);
    for (const json *column = row.items; column < row.items + row.count; column++) {
        const bool is_used = column->key.bytes == question.key.bytes || column->key.bytes == answer.key.bytes;
        if (is_used || is_empty(*column) || !has_name(*column, INPUT_COLUMNS)) continue;
        const tk_bytes input = text_of_column(r, *column);
        if (!has_name(question, "instruction|instructions") && has_phrase(asked.bytes, input)) continue;
        if (text.count) add_text(&text, "\n\n");
        add_bytes(&text, input.bytes, input.count);
    }
    if (!text.count) refuse(r, "the row has an answer, but its question is missing or empty");
    return built_text(&text);
}

/* With two columns that could both be the question or the answer, a guess might train on the wrong one. */
static void refuse_rivals(reader *r, json row, json chosen, const char *names, const char *flag_name) {
    for (const json *column = row.items; column < row.items + row.count; column++) {
        const bool is_rival = column->key.bytes != chosen.key.bytes && has_name(*column, names) && !is_empty(*column);
        if (is_rival && !has_name(*column, INPUT_COLUMNS))
            refuse(r, "the row has both \"%s\" and \"%s\"; choose one with --%s", chosen.key.bytes, column->key.bytes,
                   flag_name);
    }
}

static void read_pair(reader *r, json row, row_form form, column_names names) {
    const bool is_plain = form == PLAIN_COMPLETION;
    const json prompt = required_column(r, row, names.prompt, is_plain ? "prompt" : QUESTION_COLUMNS);
    const json completion = required_column(r, row, names.completion, is_plain ? "completion" : ANSWER_COLUMNS);
    if (r->result.error) return;
    if (!names.prompt && !is_plain) refuse_rivals(r, row, prompt, QUESTION_COLUMNS, "prompt_column");
    if (!names.completion && !is_plain) refuse_rivals(r, row, completion, ANSWER_COLUMNS, "completion_column");
    const json choices = find_column(row, "choices|options");
    if (!names.prompt && !is_empty(choices))
        refuse(r, "the model would not see \"%s\"; put it into the question, or name that with --prompt_column",
               choices.key.bytes);

    read_history(r, row);
    const bool has_lists = form == MESSAGE_LISTS;
    if (prompt.kind == JSON_ARRAY || (has_lists && is_message_list(prompt))) {
        read_messages(r, prompt, false);
    } else {
        add_message(r, new_message(r->memory, "user", whole_question(r, row, prompt, completion)), false);
    }
    if (completion.kind == JSON_ARRAY || (has_lists && is_message_list(completion))) {
        read_messages(r, completion, true);
    } else {
        add_message(r, new_message(r->memory, "assistant", text_of_column(r, completion)), true);
    }
}

/* Some datasets keep the last answer out of their messages. */
static void refuse_answer_apart(reader *r, json row) {
    const json all = r->result.messages;
    const json answer = find_column(row, ANSWER_COLUMNS);
    if (is_empty(answer) || (all.count && json_is(json_get(all.items[all.count - 1], "role"), "assistant"))) return;
    refuse(r,
           "the messages end before \"%s\"; if that answers them, name the two with --prompt_column and "
           "--completion_column",
           answer.key.bytes);
}

const char *unused_columns(arena *memory, json row, column_names names) {
    const json prompt = named_or_usual(row, names.prompt, QUESTION_COLUMNS);
    const json completion = named_or_usual(row, names.completion, ANSWER_COLUMNS);
    text_builder list = {.memory = memory};
    for (const json *column = row.items; column < row.items + row.count; column++) {
        const bool is_used =
            column->key.bytes == prompt.key.bytes || column->key.bytes == completion.key.bytes ||
            has_name(*column, INPUT_COLUMNS "|" SYSTEM_COLUMNS "|history|tools|functions|chat_template_kwargs");
        if (is_used || column->kind != JSON_STRING || !column->key.count) continue;
        add_text(&list, arena_format(memory, "%s\"%s\"", list.count ? ", " : "", column->key.bytes));
    }
    return list.bytes;
}

/* A system prompt in a column of its own comes first, unless the messages start with the same one. */
static void read_system_prompt(reader *r, json row) {
    const json column = find_column(row, SYSTEM_COLUMNS);
    if (!is_empty(column)) add_message(r, new_message(r->memory, "system", text_of_column(r, column)), false);
}

static void drop_repeated_system_prompt(reader *r, json row) {
    json *all = &r->result.messages;
    const json column = find_column(row, SYSTEM_COLUMNS);
    if (is_empty(column) || all->count < 2 || !json_is(json_get(all->items[1], "role"), "system")) return;
    if (!json_is(json_get(all->items[1], "content"), json_get(all->items[0], "content").text.bytes))
        refuse(r, "\"%s\" differs from the system prompt among the messages; remove one of them", column.key.bytes);
    all->items++;
    all->count--;
    r->result.trained++;
}

static void refuse_unusable_columns(reader *r, json row) {
    const json label = json_get(row, "label");
    if ((label.kind == JSON_BOOL && !label.integer) || json_is(label, "False") || json_is(label, "false") ||
        json_is(label, "FALSE"))
        refuse(r, "\"label\" is false, which marks an answer not to learn; remove such rows, or the column");
    const json weight = find_column(row, "loss_weight|loss_weights|sample_weight|loss_mask|completion_mask");
    if (weight.kind)
        refuse(r, "\"%s\" is not implemented for conversations; remove the column to train without it",
               weight.key.bytes);
}

/* A column that is there twice, in whatever case, has no one meaning. */
static void refuse_repeated_columns(reader *r, json row) {
    static const char meaningful[] = MESSAGES_COLUMNS "|" QUESTION_COLUMNS "|" ANSWER_COLUMNS "|" SYSTEM_COLUMNS;
    uint32_t seen = 0;
    for (const json *column = row.items; column < row.items + row.count; column++) {
        const int place = place_of_name(meaningful, *column);
        if (place < 0) continue;
        if (seen >> place & 1) refuse(r, "the row has \"%s\" twice", column->key.bytes);
        seen |= 1U << place;
    }
}

/* An optional column of that kind, which may be given as its text. */
static json optional_column(reader *r, json row, const char *names, json_kind kind) {
    const json column = find_column(row, names);
    if (is_empty(column)) return (json){0};
    const json value = unquoted(r, column, arena_format(r->memory, "\"%s\"", column.key.bytes));
    if (is_empty(value)) return (json){0};
    if (value.kind != kind)
        refuse(r, "\"%s\" is not %s", column.key.bytes, kind == JSON_ARRAY ? "a list" : "an object");
    for (int64_t i = 0; value.kind == JSON_ARRAY && i < value.count; i++)
        value.items[i] = unquoted(r, value.items[i], "a tool");
    return value;
}

conversation conversation_of_row(arena *memory, json row, row_form form, column_names names) {
    reader r = {.memory = memory, .result.messages.kind = JSON_ARRAY};
    if (row.kind != JSON_OBJECT) return (conversation){.error = "the row is not an object"};
    refuse_repeated_columns(&r, row);
    refuse_unusable_columns(&r, row);
    read_system_prompt(&r, row);
    if (form == MESSAGE_LIST) {
        const json column = required_column(&r, row, names.messages, MESSAGES_COLUMNS);
        if (!r.result.error) read_messages(&r, column, true);
        if (!r.result.error) refuse_answer_apart(&r, row);
    } else {
        read_pair(&r, row, form, names);
    }
    drop_repeated_system_prompt(&r, row);
    r.result.tools = optional_column(&r, row, "tools|functions", JSON_ARRAY);
    r.result.variables = optional_column(&r, row, "chat_template_kwargs", JSON_OBJECT);
    return r.result;
}
