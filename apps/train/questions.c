/* Each line is an object with "ctx" (or "ctx_a" and "ctx_b"), "endings" and "label". The text that is scored is the
 * context, a space and the ending, with nothing cleaned up or added, as in llm.c's hellaswag.py.
 *
 * The library's loader does the reading, so compression, byte order marks, other formats of rows and the file and line
 * of an error are as for any data. It offers each line to read_line, which keeps the question and gives the loader only
 * a stand-in. No batch is ever taken from that loader. */
#include "questions.h"

#include "apps/cli/json.h"
#include "apps/cli/printable.h"
#include "apps/formats/decoders.h"
#include "metrics.h"

#include <string.h>

typedef struct reader {
    question_set set;
    int64_t question_capacity, ending_capacity;
    arena scratch; /* is cleared for each line */
    tk_tokenizer *tokenizer;
    int64_t vocab; /* of the model */
} reader;

bool asks_questions(const options *o) {
    const bool is_turned_off = o->val_limit.kind && o->val_limit.amount == 0;
    return o->multiple_choice_file && !is_turned_off;
}

/* ---- A line's members. Each function returns what is wrong, or NULL. ---- */

static tk_bytes joined_by_space(arena *memory, tk_bytes first, tk_bytes second) {
    text_builder text = {.memory = memory};
    add_bytes(&text, first.bytes, first.count);
    add_text(&text, " ");
    add_bytes(&text, second.bytes, second.count);
    return built_text(&text);
}

/* HellaSwag's "ctx" is "ctx_a", followed by a space and "ctx_b" unless that is empty. */
static const char *read_context(reader *r, json row, tk_bytes *context) {
    const json whole = json_get(row, "ctx");
    if (json_given(whole)) {
        *context = whole.text;
        return whole.kind == JSON_STRING ? NULL : "\"ctx\" is not a string";
    }
    const json start = json_get(row, "ctx_a");
    const json rest = json_get(row, "ctx_b");
    if (!json_given(start)) return "the question has neither \"ctx\" nor \"ctx_a\", as one in HellaSwag's format does";
    if (start.kind != JSON_STRING) return "\"ctx_a\" is not a string";
    if (json_given(rest) && rest.kind != JSON_STRING) return "\"ctx_b\" is not a string";
    *context = rest.text.count ? joined_by_space(&r->scratch, start.text, rest.text) : start.text;
    return NULL;
}

static const char *check_endings(json endings) {
    if (!json_given(endings)) return "the question has no \"endings\"";
    if (endings.kind != JSON_ARRAY) return "\"endings\" is not a list of strings";
    for (int64_t i = 0; i < endings.count; i++)
        if (endings.items[i].kind != JSON_STRING) return "\"endings\" is not a list of strings";
    return endings.count < 2 ? "\"endings\" has fewer than two, so there is nothing to choose" : NULL;
}

/* `datasets` saves HellaSwag's labels as strings, and pandas may turn whole numbers into reals. */
static bool find_number(json value, double *number) {
    if (value.kind == JSON_STRING) return parse_real(value.text.bytes, number);
    *number = value.real;
    return json_is_number(value);
}

/* A test split has no "label" or, as `datasets` saves it, an empty one or -1. */
static const char *read_label(reader *r, json row, int64_t ending_count, int64_t *label) {
    const json value = json_get(row, "label");
    double number = 0;
    const bool is_number = find_number(value, &number) && is_finite(number);
    if (!json_given(value) || json_is(value, "") || (is_number && number == -1))
        return "the question has no label, so it cannot be marked; HellaSwag's test split has none, so give its "
               "validation split";
    const bool is_in_range = is_number && number >= 0 && number < (double)ending_count;
    if (!is_in_range || number != (double)(int64_t)number)
        return arena_format(&r->scratch, "\"label\" has to be the number of the right ending, from 0 to %lld",
                            (long long)ending_count - 1);
    *label = (int64_t)number;
    return NULL;
}

/* ---- Tokens ---- */

/* The text's tokens, after the begin token if the tokenizer adds one, in memory that outlasts the next encoding. */
static tk_tokens encode_into(arena *memory, tk_tokenizer *tokenizer, tk_bytes text) {
    const tk_tokens tokens = tk_encode_prompt(tokenizer, text.bytes, text.count);
    int32_t *ids = arena_take(memory, tokens.count * (int64_t)sizeof *ids);
    for (int64_t i = 0; i < tokens.count; i++) ids[i] = tokens.ids[i];
    return (tk_tokens){ids, tokens.count};
}

static int64_t common_prefix_length(tk_tokens a, tk_tokens b) {
    int64_t length = 0;
    while (length < a.count && length < b.count && a.ids[length] == b.ids[length]) length++;
    return length;
}

/* The context and the ending are encoded as one text, since some tokenizers put a space of their own before each text.
 * The ending's tokens start where they first differ from those of the context alone. */
static const char *add_ending(reader *r, tk_tokens context, tk_bytes whole_text) {
    question_set *set = &r->set;
    const tk_tokens whole = encode_into(&set->memory, r->tokenizer, whole_text);
    const int64_t given = common_prefix_length(context, whole);
    if (given == 0) return "the context has no token of its own, so nothing could predict an ending's first";
    if (given == whole.count) return "one of the endings has no tokens";
    for (int64_t i = 0; i < whole.count; i++)
        if (whole.ids[i] >= r->vocab)
            return arena_format(&r->scratch, "the token %d is outside the model's vocabulary of %lld", whole.ids[i],
                                (long long)r->vocab);
    set->endings = arena_grow(&set->memory, set->endings, &r->ending_capacity, set->ending_count + 1, sizeof(ending));
    set->endings[set->ending_count++] = (ending){whole.ids, whole.count, whole.count - given};
    return NULL;
}

/* ---- Lines ---- */

static const char *add_question(reader *r, json row) {
    if (row.kind != JSON_OBJECT) return "the line is not a JSON object, as each question has to be";
    question_set *set = &r->set;
    const json endings = json_get(row, "endings");
    question q = {.first_ending = set->ending_count, .ending_count = endings.count};
    tk_bytes context = {0};
    const char *problem = read_context(r, row, &context);
    if (!problem) problem = check_endings(endings);
    if (!problem) problem = read_label(r, row, endings.count, &q.label);
    if (problem) return problem;

    const tk_tokens context_tokens = encode_into(&r->scratch, r->tokenizer, context);
    for (int64_t i = 0; i < endings.count; i++) {
        problem = add_ending(r, context_tokens, joined_by_space(&r->scratch, context, endings.items[i].text));
        if (problem) return problem;
    }
    set->questions = arena_grow(&set->memory, set->questions, &r->question_capacity, set->question_count + 1, sizeof q);
    set->questions[set->question_count++] = q;
    return NULL;
}

static bool read_line(void *user, tk_bytes line, tk_data_record *record) {
    static const int32_t stand_in[] = {0, 0};
    reader *r = user;
    arena_clear(&r->scratch);
    const parsed_json row = parse_json(&r->scratch, line);
    *record = (tk_data_record){.ids = stand_in, .count = sizeof stand_in / sizeof *stand_in};
    if (row.error) {
        record->error = strstr(row.error, "column"); /* The loader knows the line. */
    } else if (!is_utf8(line.bytes, line.count)) {
        record->error = "the text is not UTF-8; save the file in that encoding";
    } else {
        record->error = add_question(r, row.value);
    }
    return true;
}

/* Each rank reads for itself, in a context of its own. An error is passed on without its code, since the flags that the
 * trainer suggests for each code are those of the training data. */
static question_set read_file(const options *o, tk_context *tk, int64_t vocab) {
    tk_context *own = tk_open((tk_context_desc){.backend = tk_shapes_only(), .threads = 1, .ranks.count = 1});
    reader r = {.tokenizer = tk_tokenizer_load(own, o->tokenizer), .vocab = vocab};
    const tk_file_decoder decoders[] = {parquet_decoder(), json_array_decoder(), zstd_decoder()};
    /* With no version and no cache, the loader offers every line every time, and writes nothing. */
    const tk_dataset file = {
        .path = o->multiple_choice_file, .format = TK_DATA_JSONL, .user = &r, .read_line = read_line};
    tk_load(own, (tk_loader_desc){.batch = 1,
                                  .length = 1,
                                  .datasets = &file,
                                  .dataset_count = 1,
                                  .on_demand = true,
                                  .decoders = decoders,
                                  .decoder_count = sizeof decoders / sizeof *decoders});
    if (!tk_ok(own)) fail(tk, "--multiple_choice_file: %s", tk_error(own));
    tk_close(own);
    arena_clear(&r.scratch);
    return r.set;
}

/* Ranks with different questions would run different batches, and wait for each other in vain. */
static void check_same_questions(const options *o, tk_context *tk, const question_set *set) {
    uint32_t hash = 0;
    for (const ending *e = set->endings; e && e < set->endings + set->ending_count; e++)
        for (int64_t i = 0; i < e->count; i++) hash = 31 * hash + (uint32_t)e->tokens[i];
    double largest[] = {hash, -(double)hash};
    tk_largest_over(tk, TK_GROUP_WORLD, largest, sizeof largest / sizeof *largest);
    if (largest[0] != -largest[1]) fail(tk, "%s: the ranks have found different questions", o->multiple_choice_file);
}

question_set read_questions(const options *o, tk_context *tk, int64_t vocab) {
    if (!asks_questions(o) || !tk_ok(tk)) return (question_set){0};
    question_set set = read_file(o, tk, vocab);
    check_same_questions(o, tk, &set);
    if (tk_ok(tk)) return set;
    arena_clear(&set.memory);
    return (question_set){0};
}
