#include "data/jsonl.h"

#include "format/json.h"

#include <string.h>

/* The entries of a row that are not padding: `first` to end - 1. */
typedef struct tki_row_span {
    int64_t first, end;
} tki_row_span;

/* Returns the size of the mask. */
static int64_t tki_read_mask(tki_json mask, tki_row_span *span) {
    int64_t size = 0;
    span->first = span->end = 0;
    tki_json_expect(mask, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(mask); item.kind; size++) {
        mask.at = item.at;
        bool is_bool = item.kind == TKI_JSON_BOOL;
        int64_t bit = is_bool ? tki_json_bool(item) : tki_json_take_integer(&item);
        if (is_bool) tki_json_next(&item);
        if (bit == 0) continue;
        if (bit != 1) tki_json_fail(mask, "\"attention_mask\" holds %lld, not 0 or 1", (long long)bit);
        if (span->end && span->end != size)
            tki_json_fail(mask, "\"attention_mask\" has a 0 between 1s; only the ends of a row can be padding");
        if (!span->end) span->first = size;
        span->end = size + 1;
    }
    return size;
}

/* Returns how many there are. */
static int64_t tki_read_ids(tki_json array, bool is_labels, int64_t vocab, int32_t *to) {
    int64_t size = 0;
    tki_json_expect(array, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(array); item.kind; size++) {
        array.at = item.at;
        const int64_t id = tki_json_take_integer(&item);
        if (!tki_is_id(id, is_labels, vocab)) tki_json_fail(array, "%s", tki_not_an_id(id, is_labels, vocab).text);
        to[size] = (int32_t)id;
    }
    return size;
}

/* `fields` are the ids, the labels and the mask. */
static tk_data_record tki_record_of_ids(const tki_jsonl *jsonl, const tki_json fields[3]) {
    int32_t *const ids = (int32_t *)(void *)jsonl->room;
    const int64_t count = tki_read_ids(fields[0], false, jsonl->vocab, ids);
    tki_row_span span = {0, count};
    for (int i = 1; i < 3; i++) {
        if (!tki_json_given(fields[i])) continue;
        const int64_t size =
            i == 1 ? tki_read_ids(fields[i], true, jsonl->vocab, ids + count) : tki_read_mask(fields[i], &span);
        if (size != count)
            tki_json_fail(fields[i], "\"%.*s\" has %lld entries, and \"input_ids\" has %lld", fields[i].name_size,
                          fields[i].name, (long long)size, (long long)count);
    }
    tk_data_record record = TK_ZERO;
    if (jsonl->env.failed) return record;
    record.ids = ids + span.first;
    record.labels = tki_json_given(fields[1]) ? record.ids + count : NULL;
    record.count = span.end - span.first;
    return record;
}

static tki_json tki_parse_row(tki_env *env, const char *line, const char *end) {
    const char *at = tki_json_skip_space(line, end);
    const tki_json row = {env, NULL, line, end, at, "", 0, false, TKI_JSON_ABSENT};
    if (at < end && *at == '[')
        tki_json_fail(row, "this is a JSON array; JSONL has one object a line, with no brackets or commas");
    if (at < end && *at == '{' && tki_json_skip_space(at + 1, end) == end)
        tki_json_fail(row, "this object spans several lines; JSONL has one object a line");
    const char *carriage_return = (const char *)memchr(at, '\r', (size_t)(end - at));
    if (carriage_return && tki_json_skip_space(carriage_return, end) < end)
        tki_json_fail(row, "a line ends in CR alone; save the file with LF or CRLF line ends");
    if (end - line >= TKI_MOST_LINE_BYTES) tki_json_fail(row, "the line is longer than %d MiB", TKI_MOST_LINE_MIB);
    return tki_json_parse_part(env, NULL, line, at, end);
}

tk_data_record tki_jsonl_record(tki_jsonl *jsonl, const char *line, const char *end) {
    enum { TKI_IDS, TKI_LABELS, TKI_MASK, TKI_TEXT, TKI_PROMPT, TKI_COMPLETION, TKI_KEYS };
    const char *const column = jsonl->text_column;
    const char *const keys[] = {"input_ids", "labels",    "attention_mask", column ? column : "text",
                                "prompt",    "completion"};
    const tki_json row = tki_parse_row(&jsonl->env, line, end);
    tki_json fields[TKI_KEYS];
    tki_json_expect(row, TKI_JSON_OBJECT);
    tki_json_pick(row, keys, fields, TKI_KEYS);
    if (!jsonl->kind)
        jsonl->kind = column                                                   ? TKI_ROWS_OF_TEXT
                      : fields[TKI_IDS].kind                                   ? TKI_ROWS_OF_IDS
                      : fields[TKI_PROMPT].kind && fields[TKI_COMPLETION].kind ? TKI_ROWS_OF_PROMPTS
                      : fields[TKI_TEXT].kind                                  ? TKI_ROWS_OF_TEXT
                                                                               : TKI_ROWS_UNSEEN;
    if (!jsonl->kind)
        tki_json_fail(row,
                      "the row has no \"input_ids\", \"text\", or \"prompt\" and \"completion\"; name its text column");
    /* A number takes two bytes of the line or more. */
    jsonl->room = (char *)tki_grow(&jsonl->env, jsonl->room, &jsonl->capacity, 2 * (end - line), 1, "a row");
    tk_data_record record = TK_ZERO;
    if (jsonl->env.failed) {
        record.error = jsonl->env.message;
        return record;
    }
    if (jsonl->kind == TKI_ROWS_OF_IDS) record = tki_record_of_ids(jsonl, fields);
    if (jsonl->kind == TKI_ROWS_OF_PROMPTS) {
        record.prompt.bytes = jsonl->room;
        record.prompt.count = tki_json_unquote(fields[TKI_PROMPT], jsonl->room);
    }
    if (jsonl->kind != TKI_ROWS_OF_IDS) {
        char *const text = jsonl->room + record.prompt.count;
        record.text.bytes = text;
        record.text.count = tki_json_unquote(fields[record.prompt.bytes ? TKI_COMPLETION : TKI_TEXT], text);
    }
    record.error = jsonl->env.failed ? jsonl->env.message : NULL;
    return record;
}
