/* A line of JSONL becomes one record: a row of ids, a prompt with its completion, or a document. A preference
 * becomes two, which share a prompt. A column that says what to train on is either followed or refused, and other
 * columns are passed over. The trainer's reader of Arrow files, in apps/train/arrow_rows.c, has the same rules. */
#include "data/jsonl.h"

#include "format/json.h"

#include <string.h>

/* The columns that mean something, in the order of their names in tki_pick_columns. */
enum {
    TKI_COLUMN_IDS,
    TKI_COLUMN_LABELS,
    TKI_COLUMN_ATTENTION_MASK,
    TKI_COLUMN_TEXT,
    TKI_COLUMN_PROMPT,
    TKI_COLUMN_COMPLETION,
    TKI_COLUMN_PREFERRED, /* false for a completion that a preference dataset rejects */
    TKI_COLUMN_POSITIONS,
    TKI_COLUMN_CHOSEN,
    TKI_COLUMN_REJECTED,
    TKI_FIRST_LOSS_MASK,                          /* 1 for each token that is a target */
    TKI_FIRST_PACKING = TKI_FIRST_LOSS_MASK + 10, /* an entry for each sequence that is packed into the row */
    TKI_FIRST_REFUSED = TKI_FIRST_PACKING + 2,    /* what the loss cannot follow */
    TKI_FIRST_SYSTEM = TKI_FIRST_REFUSED + 4,     /* a system prompt that is kept apart from the prompt */
    TKI_FIRST_INPUT = TKI_FIRST_SYSTEM + 2,       /* what a prompt asks about, or was made from */
    TKI_COLUMNS = TKI_FIRST_INPUT + 2
};

static void tki_pick_columns(tki_json row, const char *text_column, tki_json *columns) {
    const char *const names[TKI_COLUMNS] = {"input_ids", "labels", "attention_mask", text_column ? text_column : "text",
                                            "prompt", "completion", "label", "position_ids", "chosen", "rejected",
                                            /* The loss masks. */
                                            "completion_mask", "assistant_masks", "assistant_mask",
                                            "assistant_tokens_mask", "loss_mask", "loss_masks", "response_mask",
                                            "action_mask", "label_mask", "target_mask",
                                            /* The lists of packed sequences. */
                                            "seq_lengths", "seq_start_id",
                                            /* Those that are refused. */
                                            "shift_labels", "loss_weight", "loss_weights", "sample_weight",
                                            /* Those that belong in the prompt. */
                                            "system", "system_prompt", "input", "context"};
    tki_json_pick(row, names, columns, TKI_COLUMNS);
}

/* A row of ids while its columns are applied. */
typedef struct tki_id_row {
    int32_t *ids, *labels; /* `labels` has room from the start, and is filled once `has_labels` is set */
    bool has_labels;
    int64_t count;
    int64_t first, end; /* the entries that are not padding are `first` to end - 1 */
} tki_id_row;

static void tki_check_list_size(tki_json list, int64_t size, const tki_id_row *row) {
    if (size != row->count)
        tki_json_fail(list, "\"%.*s\" has %lld entries, and \"input_ids\" has %lld", list.name_size, list.name,
                      (long long)size, (long long)row->count);
}

/* Reads an entry of a mask, which is 0, 1 or a boolean, and moves to the next. */
static bool tki_take_bit(tki_json *item) {
    if (item->kind == TKI_JSON_BOOL) {
        const bool set = tki_json_bool(*item);
        tki_json_next(item);
        return set;
    }
    const tki_json place = *item;
    const int64_t bit = tki_json_take_integer(item);
    if (bit != 0 && bit != 1)
        tki_json_fail(place, "\"%.*s\" holds %lld, not 0 or 1", place.name_size, place.name, (long long)bit);
    return bit == 1;
}

/* Reads a list of ids or labels, and returns how many there are. */
static int64_t tki_read_ids(tki_json array, bool is_labels, int64_t vocab, int32_t *to) {
    int64_t size = 0;
    tki_json_expect(array, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(array); item.kind; size++) {
        array.at = item.at; /* so that an error names this entry's column */
        const int64_t id = tki_json_take_integer(&item);
        if (!tki_is_id(id, is_labels, vocab))
            tki_json_fail_as(array, TK_ERROR_VOCABULARY, "%s", tki_not_an_id(id, is_labels, vocab).text);
        to[size] = (int32_t)id;
    }
    return size;
}

/* Megatron's labels are the next tokens, while Hugging Face's and ours are the tokens themselves. Taking the one for
 * the other would teach the token after next. Enough targets have to differ from their ids to rule out chance. */
static bool tki_labels_are_shifted(const tki_id_row *row) {
    enum { TKI_ENOUGH_TARGETS = 8 };
    int64_t shifted = 0;
    for (int64_t i = 0; i + 1 < row->count; i++) {
        if (row->labels[i] == TK_IGNORE) continue;
        if (row->labels[i] != row->ids[i + 1]) return false;
        if (row->labels[i] != row->ids[i]) shifted++;
    }
    return shifted >= TKI_ENOUGH_TARGETS;
}

static void tki_read_labels(tki_id_row *row, tki_json labels, int64_t vocab) {
    tki_check_list_size(labels, tki_read_ids(labels, true, vocab, row->labels), row);
    row->has_labels = true;
    if (!labels.env->failed && tki_labels_are_shifted(row))
        tki_json_fail(labels, "\"labels\" is shifted already; entry i has to be the label of token i, not of the next");
}

static void tki_apply_attention_mask(tki_id_row *row, tki_json mask) {
    int64_t size = 0;
    row->first = 0;
    row->end = 0;
    tki_json_expect(mask, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(mask); item.kind; size++) {
        mask.at = item.at;
        if (!tki_take_bit(&item)) continue;
        if (row->end && row->end != size)
            tki_json_fail(mask, "\"attention_mask\" has a 0 between 1s; only the ends of a row can be padding");
        if (!row->end) row->first = size;
        row->end = size + 1;
    }
    tki_check_list_size(mask, size, row);
}

/* A token stays a target only if the labels and every mask agree that it is one. */
static void tki_apply_loss_mask(tki_id_row *row, tki_json mask) {
    const int32_t *before = row->has_labels ? row->labels : row->ids;
    int64_t size = 0;
    tki_json_expect(mask, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(mask); item.kind; size++) {
        const bool is_target = tki_take_bit(&item);
        if (size < row->count) row->labels[size] = is_target ? before[size] : TK_IGNORE;
    }
    tki_check_list_size(mask, size, row);
    row->has_labels = true;
}

static void tki_refuse_packing(tki_json column) {
    tki_json_fail_as(column, TK_ERROR_UNSUPPORTED,
                     "\"%.*s\" packs several sequences into the row, which is not implemented; give each its own row",
                     column.name_size, column.name);
}

/* Positions that start again mark where one packed sequence ends and the next begins. */
static void tki_check_positions(const tki_id_row *row, tki_json positions) {
    int64_t previous = 0;
    int64_t place = 0;
    for (tki_json item = tki_json_first(positions); item.kind && place < row->end; place++) {
        const int64_t position = tki_json_take_integer(&item);
        if (place > row->first && position <= previous) tki_refuse_packing(positions);
        previous = position;
    }
}

static void tki_check_one_sequence(tki_json sequences) {
    if (sequences.kind != TKI_JSON_ARRAY) return;
    tki_json second = tki_json_first(sequences);
    tki_json_next(&second);
    if (second.kind) tki_refuse_packing(sequences);
}

static tk_data_record tki_record_of_ids(const tki_jsonl *jsonl, const tki_json *columns) {
    tki_id_row row = TK_ZERO;
    row.ids = (int32_t *)(void *)jsonl->room;
    row.count = tki_read_ids(columns[TKI_COLUMN_IDS], false, jsonl->vocab, row.ids);
    row.labels = row.ids + row.count;
    row.end = row.count;
    if (tki_json_given(columns[TKI_COLUMN_LABELS])) tki_read_labels(&row, columns[TKI_COLUMN_LABELS], jsonl->vocab);
    if (tki_json_given(columns[TKI_COLUMN_ATTENTION_MASK]))
        tki_apply_attention_mask(&row, columns[TKI_COLUMN_ATTENTION_MASK]);
    for (int i = TKI_FIRST_LOSS_MASK; i < TKI_FIRST_PACKING; i++)
        if (tki_json_given(columns[i])) tki_apply_loss_mask(&row, columns[i]);
    if (tki_json_given(columns[TKI_COLUMN_POSITIONS])) tki_check_positions(&row, columns[TKI_COLUMN_POSITIONS]);
    for (int i = TKI_FIRST_PACKING; i < TKI_FIRST_REFUSED; i++) tki_check_one_sequence(columns[i]);

    tk_data_record record = TK_ZERO;
    record.ids = row.ids + row.first;
    record.labels = row.has_labels ? row.labels + row.first : NULL;
    record.count = row.end - row.first;
    return record;
}

/* A model would learn to answer without the part of its prompt that is in another column. Datasets often keep the input
 * that a prompt was made from, so an input that the prompt contains is no loss. `room` is scratch memory. */
static void tki_check_prompt_is_whole(const tki_json *columns, const char *prompt, char *room) {
    for (int i = TKI_FIRST_SYSTEM; i < TKI_COLUMNS; i++) {
        if (columns[i].kind != TKI_JSON_STRING) continue;
        const int64_t size = tki_json_unquote(columns[i], room);
        room[size] = '\0';
        if (size == 0 || (i >= TKI_FIRST_INPUT && strstr(prompt, room))) continue;
        tki_json_fail_as(columns[i], TK_ERROR_UNSUPPORTED,
                         "the model would not see \"%.*s\"; put it into the prompt, and remove the column",
                         columns[i].name_size, columns[i].name);
    }
}

static tk_data_record tki_record_of_prompt(const tki_jsonl *jsonl, const tki_json *columns) {
    const tki_json preferred = columns[TKI_COLUMN_PREFERRED];
    if (preferred.kind == TKI_JSON_BOOL && !tki_json_bool(preferred))
        tki_json_fail_as(preferred, TK_ERROR_UNSUPPORTED,
                         "\"label\" is false, which marks a completion not to learn; remove such rows, or the column");
    tk_data_record record = TK_ZERO;
    record.prompt.bytes = jsonl->room;
    record.prompt.count = tki_json_unquote(columns[TKI_COLUMN_PROMPT], jsonl->room);
    jsonl->room[record.prompt.count] = '\0';
    char *const completion = jsonl->room + record.prompt.count + 1;
    tki_check_prompt_is_whole(columns, record.prompt.bytes, completion);
    record.text.bytes = completion;
    record.text.count = tki_json_unquote(columns[TKI_COLUMN_COMPLETION], completion);
    return record;
}

/* With no prompt, each of the two texts is a whole conversation. */
static tk_data_record tki_record_of_preference(tki_jsonl *jsonl, const tki_json *columns) {
    tk_data_record record = TK_ZERO;
    record.prompt.bytes = jsonl->room;
    if (tki_json_given(columns[TKI_COLUMN_PROMPT]))
        record.prompt.count = tki_json_unquote(columns[TKI_COLUMN_PROMPT], jsonl->room);
    jsonl->room[record.prompt.count] = '\0';
    char *const chosen = jsonl->room + record.prompt.count + 1;
    tki_check_prompt_is_whole(columns, record.prompt.bytes, chosen);
    record.text.bytes = chosen;
    record.text.count = tki_json_unquote(columns[TKI_COLUMN_CHOSEN], chosen);
    char *const rejected = chosen + record.text.count;
    jsonl->rejected.bytes = rejected;
    jsonl->rejected.count = tki_json_unquote(columns[TKI_COLUMN_REJECTED], rejected);
    return record;
}

static tk_data_record tki_record_of_text(const tki_jsonl *jsonl, const tki_json *columns) {
    tk_data_record record = TK_ZERO;
    record.text.bytes = jsonl->room;
    record.text.count = tki_json_unquote(columns[TKI_COLUMN_TEXT], jsonl->room);
    return record;
}

static bool tki_has_column(tki_json column, bool counts_null) {
    return counts_null ? column.kind != TKI_JSON_ABSENT : tki_json_given(column);
}

/* The kind that the row's columns give it. A column that is null counts only with `counts_null`. */
static tki_row_kind tki_kind_of_row(const tki_jsonl *jsonl, const tki_json *columns, bool counts_null) {
    if (jsonl->takes_pairs && tki_has_column(columns[TKI_COLUMN_CHOSEN], counts_null)) return TKI_ROWS_OF_PREFERENCES;
    if (tki_has_column(columns[TKI_COLUMN_IDS], counts_null)) return TKI_ROWS_OF_IDS;
    if (jsonl->takes_pairs) return TKI_ROWS_UNSEEN; /* Neighbouring texts are not a pair. */
    if (tki_has_column(columns[TKI_COLUMN_PROMPT], counts_null) &&
        tki_has_column(columns[TKI_COLUMN_COMPLETION], counts_null))
        return TKI_ROWS_OF_PROMPTS;
    return tki_has_column(columns[TKI_COLUMN_TEXT], counts_null) ? TKI_ROWS_OF_TEXT : TKI_ROWS_UNSEEN;
}

/* The first row decides the kind of all. A later row of another kind is an error, since its columns would be lost. */
static void tki_choose_kind(tki_jsonl *jsonl, tki_json row, const tki_json *columns) {
    const char *const described[] = {"", "\"input_ids\"", "\"text\"", "\"prompt\" and \"completion\"", "\"chosen\""};
    const tki_row_kind kind = tki_kind_of_row(jsonl, columns, false);
    if (!jsonl->kind) jsonl->kind = kind;
    if (!jsonl->kind) jsonl->kind = tki_kind_of_row(jsonl, columns, true); /* so that the error names the null */
    if (!jsonl->kind && jsonl->takes_pairs) {
        tki_json_fail_as(row, TK_ERROR_DATA_COLUMN, "the row is not a pair, which has \"chosen\" and \"rejected\"");
    } else if (!jsonl->kind) {
        tki_json_fail_as(
            row, TK_ERROR_DATA_COLUMN,
            "the row has no \"input_ids\", \"text\", or \"prompt\" and \"completion\"; name its text column");
    } else if (kind && kind != jsonl->kind) {
        tki_json_fail(row, "this row has %s, but the first has %s; put each kind of row in a dataset of its own",
                      described[kind], described[jsonl->kind]);
    }
}

static void tki_refuse_unused_columns(const tki_jsonl *jsonl, const tki_json *columns) {
    for (int i = TKI_FIRST_LOSS_MASK; i < TKI_FIRST_PACKING && jsonl->kind != TKI_ROWS_OF_IDS; i++)
        if (tki_json_given(columns[i]))
            tki_json_fail(columns[i], "\"%.*s\" marks tokens, but the row has no \"input_ids\"", columns[i].name_size,
                          columns[i].name);
    for (int i = TKI_FIRST_REFUSED; i < TKI_FIRST_SYSTEM; i++)
        if (tki_json_given(columns[i]))
            tki_json_fail_as(columns[i], TK_ERROR_UNSUPPORTED,
                             "\"%.*s\" is not implemented; remove the column to train without it", columns[i].name_size,
                             columns[i].name);
}

/* Datasets of preferences have many names for the prompt, so in a row with none, any other text might be it. */
static void tki_check_preference(tki_json row, const tki_json *columns) {
    if (columns[TKI_COLUMN_CHOSEN].kind == TKI_JSON_ARRAY)
        tki_json_fail_as(columns[TKI_COLUMN_CHOSEN], TK_ERROR_UNSUPPORTED,
                         "\"chosen\" is a list of messages; apply the chat template first, and save the texts");
    if (tki_json_given(columns[TKI_COLUMN_PROMPT])) return;
    for (tki_json item = tki_json_first(row); item.kind; tki_json_next(&item)) {
        const bool is_answer = item.at == columns[TKI_COLUMN_CHOSEN].at || item.at == columns[TKI_COLUMN_REJECTED].at;
        if (item.kind == TKI_JSON_STRING && !is_answer && !tki_json_is(item, ""))
            tki_json_fail_as(
                item, TK_ERROR_DATA_COLUMN,
                "the row has no \"prompt\"; if \"%.*s\" is that, rename it, and otherwise add an empty one",
                item.name_size, item.name);
    }
}

static tki_json tki_parse_row(tki_env *env, const char *line, const char *end) {
    const char *at = tki_json_skip_space(line, end);
    tki_json row = TK_ZERO; /* a place for errors, until the line is parsed */
    row.env = env;
    row.text = line;
    row.end = end;
    row.at = at;
    row.name = "";
    if (at < end && *at == '[')
        tki_json_fail_as(row, TK_ERROR_DATA_FORMAT,
                         "this is a JSON array; JSONL has one object a line, with no brackets or commas");
    if (at < end && *at == '{' && tki_json_skip_space(at + 1, end) == end)
        tki_json_fail_as(row, TK_ERROR_DATA_FORMAT, "this object spans several lines; JSONL has one object a line");
    const char *carriage_return = (const char *)memchr(at, '\r', (size_t)(end - at));
    if (carriage_return && tki_json_skip_space(carriage_return, end) < end)
        tki_json_fail(row, "a line ends in CR alone; save the file with LF or CRLF line ends");
    if (end - line >= TKI_MOST_LINE_BYTES)
        tki_json_fail_as(row, TK_ERROR_UNSUPPORTED, "the line is longer than %d MiB", TKI_MOST_LINE_MIB);
    return tki_json_parse_part(env, NULL, line, at, end);
}

static tk_data_record tki_record_of_row(tki_jsonl *jsonl, const tki_json *columns) {
    if (jsonl->kind == TKI_ROWS_OF_IDS) return tki_record_of_ids(jsonl, columns);
    if (jsonl->kind == TKI_ROWS_OF_PROMPTS) return tki_record_of_prompt(jsonl, columns);
    if (jsonl->kind == TKI_ROWS_OF_PREFERENCES) return tki_record_of_preference(jsonl, columns);
    return tki_record_of_text(jsonl, columns);
}

tk_data_record tki_jsonl_record(tki_jsonl *jsonl, const char *line, const char *end) {
    const tki_json row = tki_parse_row(&jsonl->env, line, end);
    tki_json columns[TKI_COLUMNS];
    tki_json_expect(row, TKI_JSON_OBJECT);
    tki_pick_columns(row, jsonl->text_column, columns);
    if (jsonl->text_column) {
        jsonl->kind = TKI_ROWS_OF_TEXT;
        if (!columns[TKI_COLUMN_TEXT].kind)
            tki_json_fail_as(row, TK_ERROR_DATA_COLUMN, "\"%s\" is missing", jsonl->text_column);
    } else {
        tki_choose_kind(jsonl, row, columns);
        tki_refuse_unused_columns(jsonl, columns);
        if (jsonl->kind == TKI_ROWS_OF_PREFERENCES) tki_check_preference(row, columns);
    }
    /* Each id and each label comes from two bytes of the line or more. */
    jsonl->room = (char *)tki_grow(&jsonl->env, jsonl->room, &jsonl->capacity, 2 * (end - line), 1, "a row");
    tk_data_record failed = TK_ZERO;
    failed.error = jsonl->env.message;
    if (jsonl->env.failed) return failed;
    const tk_data_record record = tki_record_of_row(jsonl, columns);
    return jsonl->env.failed ? failed : record;
}
