/* Reads records from files or a callback, and writes their ids to a shard.
 * - Plain text is one stream, with no special tokens added.
 * - Documents form a stream too, and each prompt with its completion becomes a row. Both wait in a queue, so that the
 *   tokenizer's threads get many at a time.
 * - Rows of ids are copied.
 * A document or a completion is followed by one end token, and a text gets one begin token if the tokenizer adds it,
 * whether or not the data spells them out.
 *
 * For tk_read_texts the files are read in the same way, but the tki_pass functions hand on the texts themselves. */
#include "data/convert.h"

#include "base/names.h"
#include "base/random.h"
#include "data/jsonl.h"
#include "format/content.h"
#include "format/input.h"
#include "format/json.h"
#include "text/encoding.h"

#include <string.h>

enum { TKI_ENCODED_AT_ONCE = 1 << 20 }; /* bytes */
enum { TKI_MOST_QUEUED = 4096 };        /* records */
enum { TKI_MOST_WORD_MIB = 32 };        /* of text that the tokenizer may hold back because it cannot be cut */
enum { TKI_PASSED_PIECE = 1 << 16 };    /* A text that is passed on is cut at the first chance after this many bytes. */

/* Raise this whenever the same data would give other tokens, other targets or an error, so that older shards are
 * not used. */
enum { TKI_CONVERSION_RULES = 3 };

/* A record that waits to be encoded. */
typedef struct tki_queued_record {
    int64_t number;      /* for messages */
    int64_t size;        /* of its prompt and its text together */
    int64_t prompt_size; /* 0 for a document */
} tki_queued_record;

typedef struct tki_record_queue {
    tki_queued_record *records; /* [TKI_MOST_QUEUED]; NULL until the first text */
    int64_t count;
    char *text; /* each record's prompt and text, one after another */
    int64_t text_size, text_capacity;
    tk_bytes *inputs;   /* [TKI_MOST_QUEUED, 2] for tk_encode_many: a record's prompt, and the whole record */
    int64_t *id_counts; /* [TKI_MOST_QUEUED, 2]: its answer */
} tki_record_queue;

typedef struct tki_converter {
    tki_env *env;
    const tk_loader_desc *desc;
    const tk_dataset *source;
    tki_shard_writer *shard;
    int width;            /* the bytes of a token in a stream */
    tk_text_fn take_text; /* If this is set, it is given the texts, and there is no shard. */
    void *take_user;

    tki_conversion_progress progress;
    void *progress_user;
    double bytes_done, bytes_total; /* of the earlier files, and of all */
    const char *path;               /* what a message names */
    const char *unit;               /* what the number in a message counts, such as "line" */
    bool is_table;                  /* The file's lines are a decoder's, so their columns say nothing to the user. */

    tk_tokenizer *tokenizer;
    int32_t begin_token; /* -1 for none */
    int32_t end_token;
    char *end_text; /* the end token as a text spells it */
    int64_t end_text_size;
    bool end_takes_space; /* a space in front of the end token is part of it */

    bool has_first;
    tk_data_record first; /* of the lines; only its kind may be looked at */
    bool has_prompts;     /* the records become rows, and not a stream */
    tki_record_queue queue;
    int32_t *ids; /* one record's ids, and then its labels */
    int64_t ids_capacity;
} tki_converter;

uint64_t tki_conversion_key(const tki_conversion *conversion) {
    const tk_dataset *source = conversion->source;
    const tk_loader_desc *desc = conversion->desc;
    uint64_t key = tki_key_at(TKI_SHARD_VERSION, tk_tokenizer_info_of(desc->tokenizer).fingerprint);
    key = tki_key_at(key, TKI_CONVERSION_RULES);
    key = tki_key_named(key, desc->end_token ? desc->end_token : "");
    if (desc->group == 2) key = tki_key_named(key, "preferences");
    if (source->read_line) key = tki_key_at(key, source->version);
    if (!source->read) return tki_key_named(key, source->text_column ? source->text_column : "");
    key = tki_key_named(key, source->path);
    key = tki_key_at(key, source->version);
    return tki_key_at(key, (uint64_t)source->records);
}

static void tki_refuse_record(const tki_converter *c, int64_t number, tk_error_kind code, const char *cause) {
    tki_fail_as(c->env, code, "%s, %s %lld: %s", c->path, c->unit, (long long)number, cause);
}

/* Whether the tokenizer gave a result. Its error is not ours if it belongs to another context. */
static bool tki_check_tokenizer_result(const tki_converter *c, tk_tokens tokens) {
    if (tokens.ids) return true;
    return tki_fail(c->env, "tk_load: the tokenizer belongs to a context that has an error");
}

static void tki_check_ids_fit_vocab(const tki_converter *c, int64_t number, const int32_t *ids, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (ids[i] >= c->desc->vocab)
            tki_refuse_record(c, number, TK_ERROR_VOCABULARY, tki_not_an_id(ids[i], false, c->desc->vocab).text);
}

static int64_t tki_common_prefix_length(tk_tokens a, tk_tokens b) {
    int64_t length = 0;
    while (length < a.count && length < b.count && a.ids[length] == b.ids[length]) length++;
    return length;
}

/* Writes a record: the begin token, the ids of the whole text, and the end token. One token may span the end of the
 * prompt, so the prompt was encoded alone too, and only the tokens on which the two agree are masked. */
static void tki_add_encoded(tki_converter *c, int64_t number, tk_tokens prompt, tk_tokens whole) {
    prompt = tki_skip_begin_tokens(c->tokenizer, prompt);
    whole = tki_skip_begin_tokens(c->tokenizer, whole);
    const int64_t begin_count = c->begin_token >= 0 ? 1 : 0;
    const int64_t count = begin_count + whole.count + 1;
    c->ids = (int32_t *)tki_grow(c->env, c->ids, &c->ids_capacity, 2 * count, sizeof *c->ids, "a document");
    if (c->env->failed) return;
    int32_t *const ids = c->ids;
    if (begin_count) ids[0] = c->begin_token;
    memcpy(ids + begin_count, whole.ids, (size_t)whole.count * sizeof *ids);
    ids[count - 1] = c->end_token;
    tki_check_ids_fit_vocab(c, number, ids, count);
    if (!c->has_prompts) {
        tki_shard_add_tokens(c->env, c->shard, ids, count, c->width);
        return;
    }
    int32_t *const labels = ids + count;
    const int64_t masked = begin_count + tki_common_prefix_length(prompt, whole);
    for (int64_t i = 0; i < count; i++) labels[i] = i < masked ? TK_IGNORE : ids[i];
    tk_data_record row = TK_ZERO;
    row.ids = ids;
    row.labels = labels;
    row.count = count;
    tki_shard_add_row(c->env, c->shard, row);
}

/* Encodes and writes the queued records, which empties the queue. */
static void tki_encode_queue(tki_converter *c) {
    tki_record_queue *queue = &c->queue;
    if (!queue->count || c->env->failed) return;
    const char *text = queue->text;
    for (int64_t i = 0; i < queue->count; i++) {
        const tk_bytes prompt = {text, queue->records[i].prompt_size};
        const tk_bytes whole = {text, queue->records[i].size};
        queue->inputs[2 * i] = prompt;
        queue->inputs[2 * i + 1] = whole;
        text += whole.count;
    }
    const tk_tokens all = tk_encode_many(c->tokenizer, queue->inputs, 2 * queue->count, queue->id_counts);
    if (!tki_check_tokenizer_result(c, all)) return;
    const int32_t *ids = all.ids;
    for (int64_t i = 0; i < queue->count; i++) {
        const tk_tokens prompt = {ids, queue->id_counts[2 * i]};
        const tk_tokens whole = {ids + prompt.count, queue->id_counts[2 * i + 1]};
        tki_add_encoded(c, queue->records[i].number, prompt, whole);
        ids += prompt.count + whole.count;
    }
    queue->count = 0;
    queue->text_size = 0;
}

/* An end token follows other text, so it is first encoded without the space that some tokenizers put in front of a
 * text. An added token that is found after the normalizer needs that space. */
static tk_tokens tki_encode_end_token(tk_tokenizer *tokenizer, const char *text) {
    const int64_t size = (int64_t)strlen(text);
    if (tki_encode_continuation(tokenizer, text, size).count != 1 && tk_encode(tokenizer, text, size).count == 1)
        return tk_encode(tokenizer, text, size);
    return tki_encode_continuation(tokenizer, text, size);
}

int32_t tki_end_token_of(tki_env *env, const tk_loader_desc *desc) {
    const char *named = desc->end_token;
    if (!named) return desc->tokenizer ? tk_tokenizer_info_of(desc->tokenizer).end_token : 0;
    const int32_t byte = (unsigned char)*named;
    tk_tokens tokens = {&byte, (int64_t)strlen(named)}; /* with no tokenizer, each byte is a token */
    if (desc->tokenizer) tokens = tki_encode_end_token(desc->tokenizer, named);
    if (tokens.count == 1) return tokens.ids[0];
    tki_fail_as(env, TK_ERROR_END_TOKEN, "the end token \"%s\" is %lld tokens, not one", named,
                (long long)tokens.count);
    return -1;
}

/* Finds out how a text spells the end token. */
static void tki_spell_end_token(tki_converter *c) {
    const char *named = c->desc->end_token;
    tk_bytes spelling = {named, named ? (int64_t)strlen(named) : 0};
    if (!named) spelling = tk_decode(c->tokenizer, &c->end_token, 1);
    c->end_text = (char *)tki_alloc(c->env, spelling.count + 1, 1, "the end token");
    if (!c->end_text || !spelling.bytes) return;
    memcpy(c->end_text, spelling.bytes, (size_t)spelling.count);
    c->end_text_size = spelling.count;

    tki_text spaced = TK_ZERO;
    tki_text_add(c->env, &spaced, " %s", c->end_text);
    const tk_tokens tokens = tki_encode_continuation(c->tokenizer, spaced.bytes, spaced.size);
    c->end_takes_space = tokens.count == 1 && tokens.ids[0] == c->end_token;
    tki_text_close(c->env, &spaced);
}

static bool tki_is_white_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

/* The size of a text without the end token that it may end in. Chat templates put a line break after that token, so
 * white space there goes too. The spelling is compared and not the ids, since a line break that serves as the end token
 * may merge with what comes before it. */
static int64_t tki_size_before_end_token(const tki_converter *c, tk_bytes text) {
    for (int64_t end = text.count; c->end_text_size > 0 && end >= c->end_text_size; end--) {
        const int64_t start = end - c->end_text_size;
        if (memcmp(text.bytes + start, c->end_text, (size_t)c->end_text_size) == 0) {
            const bool takes_space = c->end_takes_space && start > 0 && text.bytes[start - 1] == ' ';
            return takes_space ? start - 1 : start;
        }
        if (!tki_is_white_space(text.bytes[end - 1])) break;
    }
    return text.count;
}

/* Prepares for texts once the first is seen. Rows of ids need neither an end token nor a queue. */
static void tki_begin_texts(tki_converter *c, bool has_prompts) {
    const tk_tokenizer_info info = tk_tokenizer_info_of(c->tokenizer);
    c->begin_token = info.adds_begin ? info.begin_token : -1;
    c->end_token = tki_end_token_of(c->env, c->desc);
    if (c->end_token < 0) {
        tki_fail_as(c->env, TK_ERROR_END_TOKEN, "%s: its texts need an end token, and the tokenizer names none",
                    c->path);
        return;
    }
    tki_spell_end_token(c);
    c->has_prompts = has_prompts;
    c->shard->footer.is_text = true;
    c->shard->footer.width = has_prompts ? 0 : c->width;
    tki_record_queue *queue = &c->queue;
    queue->records = (tki_queued_record *)tki_alloc(c->env, TKI_MOST_QUEUED, sizeof *queue->records, "documents");
    queue->inputs = (tk_bytes *)tki_alloc(c->env, TKI_MOST_QUEUED, 2 * sizeof *queue->inputs, "documents");
    queue->id_counts = (int64_t *)tki_alloc(c->env, TKI_MOST_QUEUED, 2 * sizeof *queue->id_counts, "documents");
}

/* Copies the record to the queue, and encodes the queue if it is then full. */
static void tki_queue_record(tki_converter *c, int64_t number, tk_bytes prompt, tk_bytes text) {
    tki_record_queue *queue = &c->queue;
    const tki_queued_record queued = {number, tki_size_add(prompt.count, text.count), prompt.count};
    const int64_t needed = queue->text_size + queued.size + 1;
    queue->text = (char *)tki_grow(c->env, queue->text, &queue->text_capacity, needed, 1, "documents");
    if (c->env->failed) return;
    char *to = queue->text + queue->text_size;
    if (prompt.bytes) memcpy(to, prompt.bytes, (size_t)prompt.count);
    memcpy(to + prompt.count, text.bytes, (size_t)text.count);
    queue->text_size += queued.size;
    queue->records[queue->count++] = queued;
    if (queue->count == TKI_MOST_QUEUED || queue->text_size >= TKI_ENCODED_AT_ONCE) tki_encode_queue(c);
}

/* Passes on a document, or a prompt joined to its completion. The queue's memory is free to hold those two. */
static void tki_pass_record(tki_converter *c, int64_t number, tk_data_record record) {
    if (!record.text.bytes) {
        tki_refuse_record(c, number, TK_ERROR_DATA_FORMAT, "the row holds token ids, not text");
        return;
    }
    tk_bytes rest = record.text;
    if (record.prompt.count) {
        tki_record_queue *queue = &c->queue;
        rest.count += record.prompt.count;
        queue->text = (char *)tki_grow(c->env, queue->text, &queue->text_capacity, rest.count, 1, "a document");
        if (c->env->failed) return;
        memcpy(queue->text, record.prompt.bytes, (size_t)record.prompt.count);
        memcpy(queue->text + record.prompt.count, record.text.bytes, (size_t)record.text.count);
        rest.bytes = queue->text;
    }
    while (rest.count && !c->env->failed) {
        const int64_t size = tki_next_cut_between_words(c->tokenizer, rest, TKI_PASSED_PIECE);
        c->take_text(c->take_user, rest.bytes, size);
        rest.bytes += size;
        rest.count -= size;
    }
}

static void tki_add_record(tki_converter *c, int64_t number, tk_data_record record) {
    if (c->env->failed) return;
    if (c->take_text) {
        tki_pass_record(c, number, record);
        return;
    }
    if (!record.text.bytes) {
        tki_shard_add_row(c->env, c->shard, record);
        return;
    }
    if (!c->queue.records) tki_begin_texts(c, record.prompt.bytes != NULL);
    const bool is_empty_document = !c->has_prompts && !record.text.count;
    if (is_empty_document) return;
    record.text.count = tki_size_before_end_token(c, record.text);
    tki_queue_record(c, number, record.prompt, record.text);
}

static void tki_report_file_progress(const tki_converter *c, const tki_input *input) {
    c->progress(c->progress_user, (c->bytes_done + (double)tki_input_place(input)) / c->bytes_total);
}

/* Each line has to give the kind of record that the first did, whoever reads it. */
static void tki_add_record_of_line(tki_converter *c, int64_t number, tk_data_record record) {
    if (!c->has_first) c->first = record;
    c->has_first = true;
    const char *problem = tki_record_problem(record, c->first);
    if (problem) tki_refuse_record(c, number, TK_ERROR_CONTENT, problem);
    tki_add_record(c, number, record);
}

/* Returns whether the dataset's own function has taken the line. */
static bool tki_offer_line(tki_converter *c, int64_t number, tk_bytes line) {
    tk_data_record record = TK_ZERO;
    if (!c->source->read_line || line.count >= TKI_MOST_LINE_BYTES) return false;
    if (!c->source->read_line(c->source->user, line, &record)) return false;
    if (c->shard && record.ids && !record.error) {
        c->shard->footer.has_own_ids = true;
        tki_check_ids_fit_vocab(c, number, record.ids, record.count);
    }
    tki_add_record_of_line(c, number, record);
    return true;
}

/* The error of a line starts with its column, and gets the file and the line here. */
static void tki_refuse_line(const tki_converter *c, const tki_env *of_line, int64_t number) {
    const char *const message = of_line->message;
    if (!c->is_table) {
        tki_fail_as(c->env, of_line->code, "%s, line %lld, %s", c->path, (long long)number, message);
        return;
    }
    const char *cause = tki_matches("column *: *", message) ? strstr(message, ": ") + strlen(": ") : message;
    tki_refuse_record(c, number, of_line->code, cause);
}

static void tki_add_line(tki_converter *c, tki_jsonl *jsonl, int64_t number, tk_bytes line) {
    if (tki_offer_line(c, number, line)) return;
    tk_data_record record = tki_jsonl_record(jsonl, line.bytes, line.bytes + line.count);
    if (record.error) tki_refuse_line(c, &jsonl->env, number);
    tki_add_record_of_line(c, number, record);
    if (jsonl->kind != TKI_ROWS_OF_PREFERENCES) return;
    record.text = jsonl->rejected;
    tki_add_record(c, number, record);
}

/* Blank lines are skipped. A line that is too long is passed on as far as it was read, for the JSONL reader to say why.
 */
static void tki_convert_lines(tki_converter *c, tki_input *input, tki_jsonl *jsonl) {
    const char *foreign = tki_foreign_content(input->at, input->end - input->at);
    if (foreign) tki_fail_as(c->env, TK_ERROR_DATA_FORMAT, "%s: is %s", c->path, foreign);
    c->unit = c->is_table ? "row" : "line";
    int64_t number = 1;
    while (!c->env->failed && (input->at != input->end || !input->finished)) {
        const char *end = tki_line_end(input->at, input->at + tki_min(input->end - input->at, TKI_MOST_LINE_BYTES));
        const bool too_long = end - input->at == TKI_MOST_LINE_BYTES;
        const bool is_unfinished = end == input->end && !input->finished;
        if (is_unfinished && !too_long) {
            tki_input_more(c->env, input);
            continue;
        }
        /* Files that cat has joined keep their byte order marks, so any line may start with one. */
        if (!too_long) input->at += tki_bom_size(input->at, end - input->at);
        const tk_bytes line = {input->at, end - input->at};
        if (too_long || tki_json_skip_space(input->at, end) < end) tki_add_line(c, jsonl, number, line);
        input->at = end < input->end ? end + 1 : end;
        number++;
        tki_report_file_progress(c, input);
    }
    tki_encode_queue(c);
}

static void tki_refuse_long_word(const tki_converter *c, int64_t offset) {
    tki_fail_as(c->env, TK_ERROR_UNSUPPORTED, "%s, offset %lld: a word or a run of white space is longer than %d MiB",
                c->path, (long long)offset, TKI_MOST_WORD_MIB);
}

static void tki_convert_text(tki_converter *c, tki_input *input) {
    c->unit = "in the text after offset";
    c->shard->footer.is_text = true;
    int64_t offset = 0;
    int64_t held_back = 0; /* bytes that the tokenizer has taken since it last gave a token */
    bool last = false;
    while (!last && !c->env->failed) {
        if (input->at == input->end) tki_input_more(c->env, input);
        const int64_t size = tki_min(input->end - input->at, TKI_ENCODED_AT_ONCE);
        last = input->finished && input->at + size == input->end;
        const tk_tokens tokens = tk_encode_piece(c->tokenizer, input->at, size, last);
        if (tki_check_tokenizer_result(c, tokens)) tki_check_ids_fit_vocab(c, offset, tokens.ids, tokens.count);
        tki_shard_add_tokens(c->env, c->shard, tokens.ids, tokens.count, c->width);
        input->at += size;
        offset += size;
        held_back = tokens.count ? 0 : held_back + size;
        if (held_back > (TKI_MOST_WORD_MIB << 20)) tki_refuse_long_word(c, offset - held_back);
        tki_report_file_progress(c, input);
    }
    if (c->env->failed) tk_encode_piece(c->tokenizer, "", 0, true); /* so that it holds nothing back */
}

/* Passes on a file of plain text, in pieces that end between words. */
static void tki_pass_text(tki_converter *c, tki_input *input) {
    const int64_t longest_piece = TKI_PASSED_PIECE + (TKI_MOST_WORD_MIB << 20);
    int64_t offset = 0;
    int64_t search_from = TKI_PASSED_PIECE;
    while (!c->env->failed && (input->at != input->end || !input->finished)) {
        const tk_bytes window = {input->at, tki_min(input->end - input->at, longest_piece)};
        const int64_t size = tki_next_cut_between_words(c->tokenizer, window, search_from);
        if (size == longest_piece) {
            tki_refuse_long_word(c, offset + TKI_PASSED_PIECE);
        } else if (size == window.count && !input->finished) {
            search_from = tki_max(size - TKI_CUT_LOOKAHEAD, TKI_PASSED_PIECE);
            tki_input_more(c->env, input);
        } else {
            c->take_text(c->take_user, input->at, size);
            input->at += size;
            offset += size;
            search_from = TKI_PASSED_PIECE;
            tki_report_file_progress(c, input);
        }
    }
}

static void tki_convert_files(tki_converter *c, const tki_corpus *corpus) {
    tki_jsonl jsonl = TK_ZERO;
    tki_env_init(&jsonl.env, c->env->allocator);
    jsonl.text_column = c->source->text_column;
    jsonl.vocab = c->desc->vocab;
    jsonl.takes_pairs = c->desc->group == 2;
    c->bytes_total = 1; /* so that empty files do not divide by 0 */
    for (int64_t i = 0; i < corpus->count; i++) c->bytes_total += (double)corpus->parts[i].file.size;
    for (int64_t i = 0; i < corpus->count && !c->env->failed; i++) {
        const tki_part *part = &corpus->parts[i];
        c->path = part->file.path;
        c->is_table = tki_table_decoder(part) != NULL;
        tki_input input;
        if (tki_input_open(c->env, &input, &part->file, part->packing)) {
            if (part->format == TK_DATA_JSONL) {
                tki_convert_lines(c, &input, &jsonl);
            } else if (c->shard) {
                tki_convert_text(c, &input);
            } else if (c->take_text) {
                tki_pass_text(c, &input);
            }
        }
        tki_input_close(c->env, &input);
        c->bytes_done += (double)part->file.size;
    }
    tki_free(c->env, jsonl.room);
}

static void tki_convert_callback(tki_converter *c, const tk_dataset *source) {
    c->path = source->path;
    c->unit = "record";
    tk_data_record first = TK_ZERO;
    for (int64_t i = 0; i < source->records && !c->env->failed; i++) {
        const tk_data_record record = source->read(source->user, i);
        if (i == 0) first = record;
        const char *problem = tki_record_problem(record, first);
        if (problem) tki_refuse_record(c, i, record.error ? TK_ERROR_CONTENT : TK_ERROR_INVALID, problem);
        tki_add_record(c, i, record);
        c->progress(c->progress_user, (double)i / (double)source->records);
    }
    tki_encode_queue(c);
}

/* The fewest bytes that hold each id of the vocabulary. */
static int tki_token_width_for(int64_t vocab) {
    if (vocab <= UINT8_MAX + 1) return 1;
    return vocab <= UINT16_MAX + 1 ? 2 : 4;
}

static void tki_converter_close(tki_converter *c) {
    tki_free(c->env, c->queue.records);
    tki_free(c->env, c->queue.inputs);
    tki_free(c->env, c->queue.id_counts);
    tki_free(c->env, c->queue.text);
    tki_free(c->env, c->ids);
    tki_free(c->env, c->end_text);
    if (!c->desc->tokenizer) tk_tokenizer_free(c->tokenizer);
}

static tki_converter tki_converter_for(const tki_conversion *conversion, tki_conversion_progress progress,
                                       void *progress_user) {
    tki_converter c = TK_ZERO;
    c.env = &conversion->tk->env;
    c.desc = conversion->desc;
    c.source = conversion->source;
    c.progress = progress;
    c.progress_user = progress_user;
    c.tokenizer = c.desc->tokenizer;
    return c;
}

void tki_convert(const tki_conversion *conversion, tki_shard_writer *shard, tki_conversion_progress progress,
                 void *progress_user) {
    tki_converter c = tki_converter_for(conversion, progress, progress_user);
    c.shard = shard;
    if (!c.tokenizer) c.tokenizer = tk_tokenizer_load(conversion->tk, NULL);
    c.width = tki_token_width_for(tk_tokenizer_info_of(c.tokenizer).vocab);
    if (conversion->source->read) {
        tki_convert_callback(&c, conversion->source);
    } else {
        tki_convert_files(&c, conversion->corpus);
    }
    tki_converter_close(&c);
}

void tki_pass_texts(const tki_conversion *conversion, tk_text_fn take, void *user, tki_conversion_progress progress,
                    void *progress_user) {
    tki_converter c = tki_converter_for(conversion, progress, progress_user);
    c.take_text = take;
    c.take_user = user;
    tki_convert_files(&c, conversion->corpus);
    tki_converter_close(&c);
}
