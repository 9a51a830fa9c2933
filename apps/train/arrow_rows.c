/* A row becomes one record: ids, a prompt with its completion, or a document. A column that says what to train on is
 * either followed or refused, and other columns are passed over. The library's jsonl.c has the same rules. */
#include "arrow_rows.h"

#include "arrow.h"

#include <stdlib.h>
#include <string.h>

/* The columns that mean something, in the order of their names. */
enum {
    IDS,
    LABELS,
    ATTENTION_MASK,
    TEXT,
    PROMPT,
    COMPLETION,
    PREFERRED, /* false for a completion that a preference dataset rejects */
    POSITIONS,
    FIRST_LOSS_MASK,                      /* 1 for each token that is a target */
    FIRST_PACKING = FIRST_LOSS_MASK + 10, /* an entry for each sequence that is packed into the row */
    FIRST_REFUSED = FIRST_PACKING + 2,    /* what the loss cannot follow */
    FIRST_SYSTEM = FIRST_REFUSED + 4,     /* a system prompt that is kept apart from the prompt */
    FIRST_INPUT = FIRST_SYSTEM + 2,       /* what a prompt asks about, or was made from */
    COLUMNS = FIRST_INPUT + 2
};

static const char *const column_names[] = {
    "input_ids", "labels", "attention_mask", "text", "prompt", "completion", "label", "position_ids",
    /* The loss masks. */
    "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask", "loss_masks",
    "response_mask", "action_mask", "label_mask", "target_mask",
    /* The lists of packed sequences. */
    "seq_lengths", "seq_start_id",
    /* Those that are refused. */
    "shift_labels", "loss_weight", "loss_weights", "sample_weight",
    /* Those that belong in the prompt. */
    "system", "system_prompt", "input", "context"};
_Static_assert(sizeof column_names / sizeof *column_names == COLUMNS && (int)COLUMNS == (int)ARROW_MOST_COLUMNS,
               "each column has a name");

arrow_rows begin_rows(const char *text_column) {
    arrow_rows rows = {0};
    memcpy(rows.names, column_names, sizeof column_names);
    if (text_column) {
        rows.names[TEXT] = text_column;
        rows.text_is_named = true;
        rows.kind = ROWS_OF_TEXT;
    }
    return rows;
}

void close_rows(arrow_rows *rows) {
    free(rows->ids.bytes);
    free(rows->labels.bytes);
    free(rows->other.bytes);
    free(rows->prompt.bytes);
    free(rows->text.bytes);
}

static row_kind kind_of(const arrow_file *file) {
    if (file->columns[IDS].values) return ROWS_OF_IDS;
    if (file->columns[PROMPT].values && file->columns[COMPLETION].values) return ROWS_OF_PROMPTS;
    return ROWS_OF_TEXT;
}

static void check_strings(arrow_reader *reader, const arrow_file *file, int index) {
    const arrow_column *column = &file->columns[index];
    const char *names = file->all_names;
    const bool has_chats =
        strstr(names, " messages") || strstr(names, " conversations") || strstr(names, " instruction");
    if (!column->values && has_chats) {
        arrow_refuse(reader, TK_ERROR_DATA_FORMAT, NO_CHATS_IN_ARROW);
    } else if (!column->values) {
        arrow_refuse(reader, TK_ERROR_DATA_COLUMN, "has no column \"%s\"; name its text column among:%s", column->name,
                     file->all_names);
    } else if (column->values != ARROW_STRINGS) {
        arrow_refuse(reader, TK_ERROR_CONTENT, "column \"%s\" does not hold strings", column->name);
    }
}

static void check_lists(arrow_reader *reader, const arrow_file *file) {
    for (int i = 0; i < FIRST_REFUSED; i++) {
        const arrow_column *column = &file->columns[i];
        const bool is_mask = i == ATTENTION_MASK || (i >= FIRST_LOSS_MASK && i < FIRST_PACKING);
        const bool is_list = is_mask || i == IDS || i == LABELS || i == POSITIONS;
        if (!is_list || !column->values || column->values == ARROW_INTEGER_LISTS) continue;
        if (is_mask && column->values == ARROW_FLOAT_LISTS) continue;
        arrow_refuse(reader, TK_ERROR_CONTENT, "column \"%s\" does not hold lists of integers", column->name);
    }
}

static void refuse_unused_columns(const arrow_rows *rows, arrow_reader *reader, const arrow_file *file) {
    for (int i = FIRST_LOSS_MASK; i < FIRST_PACKING && rows->kind != ROWS_OF_IDS; i++)
        if (file->columns[i].values)
            arrow_refuse(reader, TK_ERROR_CONTENT, "\"%s\" marks tokens, but there is no \"input_ids\"",
                         rows->names[i]);
    for (int i = FIRST_REFUSED; i < FIRST_SYSTEM; i++)
        if (file->columns[i].values)
            arrow_refuse(reader, TK_ERROR_UNSUPPORTED,
                         "\"%s\" is not implemented; remove the column to train without it", rows->names[i]);
}

void check_columns(arrow_rows *rows, arrow_reader *reader, const arrow_file *file) {
    if (!rows->kind) rows->kind = kind_of(file);
    if (!rows->text_is_named) {
        if (kind_of(file) != rows->kind)
            arrow_refuse(reader, TK_ERROR_CONTENT, "does not have the first file's kind of rows; its columns are:%s",
                         file->all_names);
        refuse_unused_columns(rows, reader, file);
    }
    if (rows->kind == ROWS_OF_IDS) {
        check_lists(reader, file);
    } else if (rows->kind == ROWS_OF_PROMPTS) {
        check_strings(reader, file, PROMPT);
        check_strings(reader, file, COMPLETION);
    } else {
        check_strings(reader, file, TEXT);
    }
}

static void require_value(arrow_row row, int column) {
    if (!arrow_has_value(row, column))
        arrow_refuse(row.reader, TK_ERROR_CONTENT, "\"%s\" is null", row.file->columns[column].name);
}

static tk_bytes read_text(arrow_row row, int column, arrow_buffer *into) {
    require_value(row, column);
    return arrow_read_string(row, column, into);
}

/* A list with an entry for each of the `count` ids. NULL if the row has no such list, or after an error. */
static int32_t *read_entries_of_ids(arrow_row row, int column, int64_t count, arrow_buffer *into) {
    if (!arrow_has_value(row, column)) return NULL;
    const int64_t size = arrow_read_list(row, column, into);
    if (size != count)
        arrow_refuse(row.reader, TK_ERROR_CONTENT, "\"%s\" has %lld entries, and \"input_ids\" has %lld",
                     row.file->columns[column].name, (long long)size, (long long)count);
    return row.reader->code ? NULL : into->bytes;
}

/* Megatron's labels are the next tokens, while Hugging Face's and ours are the tokens themselves. Taking the one for
 * the other would teach the token after next. Enough targets have to differ from their ids to rule out chance. */
static bool labels_are_shifted(tk_data_record record) {
    enum { ENOUGH_TARGETS = 8 };
    int64_t shifted = 0;
    for (int64_t i = 0; i + 1 < record.count; i++) {
        if (record.labels[i] == TK_IGNORE) continue;
        if (record.labels[i] != record.ids[i + 1]) return false;
        if (record.labels[i] != record.ids[i]) shifted++;
    }
    return shifted >= ENOUGH_TARGETS;
}

/* Returns the labels under which a token stays a target only if the record's own labels and this mask agree on it. */
static const int32_t *apply_loss_mask(arrow_rows *rows, arrow_row row, int column, tk_data_record record) {
    /* With no labels yet, the mask is read into their memory and replaced by them, entry by entry. */
    const int32_t *mask = read_entries_of_ids(row, column, record.count, record.labels ? &rows->other : &rows->labels);
    if (!mask) return record.labels;
    const int32_t *before = record.labels ? record.labels : record.ids;
    int32_t *labels = rows->labels.bytes;
    for (int64_t i = 0; i < record.count; i++) {
        if (mask[i] != 0 && mask[i] != 1)
            arrow_refuse(row.reader, TK_ERROR_CONTENT, "\"%s\" holds %d, not 0 or 1", rows->names[column], mask[i]);
        labels[i] = mask[i] ? before[i] : TK_IGNORE;
    }
    return labels;
}

/* The entries that are left once those whose attention mask is 0 are dropped from both ends. */
static tk_range without_padding(arrow_rows *rows, arrow_row row, int64_t count) {
    const int32_t *mask = read_entries_of_ids(row, ATTENTION_MASK, count, &rows->other);
    if (!mask) return (tk_range){0, count};
    int64_t first = 0;
    int64_t end = count;
    while (first < end && !mask[first]) first++;
    while (first < end && !mask[end - 1]) end--;
    for (int64_t i = first; i < end; i++)
        if (mask[i] != 1)
            arrow_refuse(row.reader, TK_ERROR_CONTENT,
                         "\"attention_mask\" has a %d; it takes 1s, with 0s only at the ends of a row", mask[i]);
    return (tk_range){first, end - first};
}

static void refuse_packing(arrow_row row, int column) {
    arrow_refuse(row.reader, TK_ERROR_UNSUPPORTED,
                 "\"%s\" packs several sequences into the row, which is not implemented; give each its own row",
                 row.file->columns[column].name);
}

/* Positions that start again mark where one packed sequence ends and the next begins. */
static void check_one_sequence(arrow_rows *rows, arrow_row row, tk_range kept) {
    const int64_t size = arrow_has_value(row, POSITIONS) ? arrow_read_list(row, POSITIONS, &rows->other) : 0;
    const int32_t *positions = rows->other.bytes;
    for (int64_t i = kept.first + 1; i < kept.first + kept.count && i < size; i++)
        if (positions[i] <= positions[i - 1]) refuse_packing(row, POSITIONS);
    for (int i = FIRST_PACKING; i < FIRST_REFUSED; i++) {
        if (row.file->columns[i].values != ARROW_INTEGER_LISTS || !arrow_has_value(row, i)) continue;
        if (arrow_read_list(row, i, &rows->other) > 1) refuse_packing(row, i);
    }
}

static tk_data_record record_of_ids(arrow_rows *rows, arrow_row row) {
    tk_data_record record = {0};
    require_value(row, IDS);
    record.count = arrow_read_list(row, IDS, &rows->ids);
    if (row.reader->code) return record;
    record.ids = rows->ids.bytes;
    record.labels = read_entries_of_ids(row, LABELS, record.count, &rows->labels);
    if (record.labels && labels_are_shifted(record))
        arrow_refuse(row.reader, TK_ERROR_CONTENT,
                     "\"labels\" is shifted already; entry i has to be the label of token i, not of the next");
    for (int i = FIRST_LOSS_MASK; i < FIRST_PACKING; i++) record.labels = apply_loss_mask(rows, row, i, record);

    const tk_range kept = without_padding(rows, row, record.count);
    check_one_sequence(rows, row, kept);
    record.ids += kept.first;
    if (record.labels) record.labels += kept.first;
    record.count = kept.count;
    return record;
}

/* A model would learn to answer without the part of its prompt that is in another column. Datasets often keep the input
 * that a prompt was made from, so an input that the prompt contains is no loss. */
static void check_prompt_is_whole(arrow_rows *rows, arrow_row row, const char *prompt) {
    for (int i = FIRST_SYSTEM; i < COLUMNS; i++) {
        if (row.file->columns[i].values != ARROW_STRINGS || !arrow_has_value(row, i)) continue;
        const tk_bytes part = arrow_read_string(row, i, &rows->other);
        if (part.count == 0 || (i >= FIRST_INPUT && strstr(prompt, part.bytes))) continue;
        arrow_refuse(row.reader, TK_ERROR_UNSUPPORTED,
                     "the model would not see \"%s\"; put it into the prompt, and remove the column", rows->names[i]);
    }
}

static tk_data_record record_of_prompt(arrow_rows *rows, arrow_row row) {
    const bool is_judged = row.file->columns[PREFERRED].values == ARROW_BOOLEANS && arrow_has_value(row, PREFERRED);
    if (is_judged && !arrow_read_boolean(row, PREFERRED))
        arrow_refuse(row.reader, TK_ERROR_UNSUPPORTED,
                     "\"label\" is false, which marks a completion not to learn; remove such rows, or the column");
    tk_data_record record = {0};
    record.prompt = read_text(row, PROMPT, &rows->prompt);
    if (record.prompt.bytes) check_prompt_is_whole(rows, row, record.prompt.bytes);
    record.text = read_text(row, COMPLETION, &rows->text);
    return record;
}

tk_data_record record_of(arrow_rows *rows, arrow_row row) {
    if (rows->kind == ROWS_OF_IDS) return record_of_ids(rows, row);
    if (rows->kind == ROWS_OF_PROMPTS) return record_of_prompt(rows, row);
    return (tk_data_record){.text = read_text(row, TEXT, &rows->text)};
}
