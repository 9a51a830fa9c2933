/* Opens a corpus, which corpus.h describes. First come the guesses about one file's format, then the gathering of a
 * path's files, and then the checks of a folder as a whole. tki_corpus_open, at the end, has the order. */
#include "data/corpus.h"

#include "base/names.h"
#include "format/content.h"
#include "format/input.h"
#include "format/json.h"

#include <stdio.h>
#include <string.h>

enum { TKI_SNIFFED_BYTES = 8192 };

const char *tki_line_end(const char *at, const char *end) {
    const char *newline = at < end ? (const char *)memchr(at, '\n', (size_t)(end - at)) : NULL;
    return newline ? newline : end;
}

static const char *tki_name_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

int64_t tki_integer_at(const char *at, int width) {
    const int size = width < 0 ? -width : width;
    uint64_t bits = 0;
    for (int i = 0; i < size; i++) bits |= (uint64_t)(unsigned char)at[i] << (8 * i);
    if (width > 0) return (int64_t)bits;
    const int unused_bits = 64 - 8 * size;
    return (int64_t)(bits << unused_bits) >> unused_bits; /* which extends the sign */
}

/* Whether the text is one JSON array or object. */
static bool tki_is_json(const char *at, const char *end) {
    tki_env scratch = TK_ZERO;
    const tki_json_kind kind = tki_json_parse_part(&scratch, "", at, at, end).kind;
    return kind == TKI_JSON_ARRAY || kind == TKI_JSON_OBJECT;
}

static bool tki_is_quote(char c) { return c == '"' || c == '\''; }

/* Whether `key` is a key here, in any quotes, as it would be in a row. It does not count before an object, where it
 * describes a column, or before a number, where it is in a tokenizer's vocabulary. */
static bool tki_mentions(const char *key, const char *at, const char *end) {
    const int size = (int)strlen(key);
    for (; end - at > size + 2; at++) {
        const bool is_quoted_key = tki_is_quote(*at) && at[size + 1] == *at && memcmp(at + 1, key, (size_t)size) == 0;
        if (!is_quoted_key) continue;
        const char *colon = tki_json_skip_space(at + size + 2, end);
        if (colon >= end || *colon != ':') continue;
        const char *value = tki_json_skip_space(colon + 1, end);
        if (value < end && *value != '{' && (*value < '0' || *value > '9')) return true;
    }
    return false;
}

/* Whether the text is meant as JSONL. Broken rows count, so that they give an error and are not learned as text. */
static bool tki_holds_rows(const char *at, const char *end) {
    const char *first = tki_json_skip_space(at, end);
    const char *brace = first;
    if (first < end && *first == '[') brace = tki_json_skip_space(first + 1, end);
    if (brace == end || *brace != '{') return false;
    const char *key = tki_json_skip_space(brace + 1, end);
    if (key == end || !tki_is_quote(*key)) return false;

    const char *line_end = tki_line_end(first, end);
    const char *sniffed_end = first + tki_max(line_end - first, tki_min(end - first, TKI_SNIFFED_BYTES));
    if (tki_mentions("input_ids", key, sniffed_end)) return true;
    if (tki_mentions("text", key, line_end) || tki_mentions("prompt", key, line_end)) return true;
    if (tki_mentions("messages", key, line_end) || tki_mentions("conversations", key, line_end)) return true;
    /* With no key that we know, it takes two lines of JSON. */
    const char *second = tki_json_skip_space(line_end, end);
    return second < end && tki_is_json(first, line_end) && tki_is_json(second, tki_line_end(second, end));
}

/* Text has no NUL, and at most about 5% control characters other than white space and a terminal's escapes. */
static bool tki_is_binary(const char *at, const char *end) {
    const int64_t size = tki_min(end - at, TKI_SNIFFED_BYTES);
    int64_t controls = 0;
    for (int64_t i = 0; i < size; i++) {
        const unsigned char c = (unsigned char)at[i];
        if (c == 0) return true;
        if (c < '\b' || (c > '\r' && c < ' ' && c != '\x1B')) controls++;
    }
    return controls > 1 + size / 20;
}

static void tki_check_plain_text(tki_env *env, const tki_file *file, tki_packing packing, bool among_others) {
    tki_input input;
    if (tki_input_open(env, &input, file, packing)) {
        const char *first = tki_json_skip_space(input.at, input.end);
        const char *cause = NULL;
        const char *foreign = tki_foreign_content(input.at, input.end - input.at);
        if (foreign) tki_fail_as(env, TK_ERROR_DATA_FORMAT, "%s: is %s", file->path, foreign);
        if (tki_is_binary(input.at, input.end)) {
            cause = "holds binary data";
        } else if (tki_is_table(file->path, input.at, input.end - input.at)) {
            cause = "is a CSV or TSV table; save it as JSONL or, for the trainer, name it *.csv or *.tsv";
        } else if (tki_is_json(first, input.end)) {
            cause = *first == '[' ? "is a JSON array, not JSONL with one object a line" : "is JSON, but not rows";
        } else if (tki_matches("*.json|*.json.gz", file->path)) {
            cause = "is named as JSON, but is not JSONL with one object a line and nothing between them, nor an array "
                    "of objects";
        }
        if (cause)
            tki_fail_as(env, TK_ERROR_DATA_FORMAT, "%s: %s; %sto train on its bytes, give the format as text",
                        file->path, cause,
                        among_others ? "to leave it out, choose files by a pattern such as /*.txt; " : "");
    }
    tki_input_close(env, &input);
}

/* Whether the file starts with a likely 16-bit id that is also how gzip or UTF-16 starts. */
static bool tki_starts_like_an_id(const tki_file *file) {
    if (file->size < 2) return false;
    const int64_t id = tki_integer_at(file->bytes, 2);
    return id == 0x8B1F || id == 0xFEFF || id == 0xFFFE || !file->bytes[0] || !file->bytes[1];
}

/* Bare ids have no magic number, so one of another format counts only if ids are unlikely to spell it. */
static void tki_check_bare_ids(tki_env *env, const tki_file *file) {
    const char *foreign = tki_foreign_content(file->bytes, file->size);
    if (foreign && !tki_starts_like_an_id(file))
        tki_fail_as(env, TK_ERROR_DATA_FORMAT, "%s: is %s", file->path, foreign);
    /* In 32-bit ids, every second 16 bits are the high half of an id, which stays tiny for any real vocabulary. */
    enum { TKI_ENOUGH_BYTES = 256, TKI_MOST_HIGH_HALF = 7, TKI_LEAST_LOW_HALF = 16 };
    int low_bits = 0, high_bits = 0;
    for (int64_t at = 0; at + 4 <= tki_min(file->size, TKI_SNIFFED_BYTES); at += 4) {
        low_bits |= (int)tki_integer_at(file->bytes + at, 2);
        high_bits |= (int)tki_integer_at(file->bytes + at + 2, 2);
    }
    if (file->size >= TKI_ENOUGH_BYTES && low_bits >= TKI_LEAST_LOW_HALF && high_bits <= TKI_MOST_HIGH_HALF)
        tki_fail_as(env, TK_ERROR_DATA_FORMAT,
                    "%s: seems to hold 32-bit ids: put its Megatron .idx beside it, or give the format as uint32",
                    file->path);
}

/* Text and bare ids are what a file is taken for if nothing else fits, so they get a closer look. */
static void tki_check_guessed_format(tki_env *env, const tki_part *part, bool among_others) {
    if (part->format != TK_DATA_TEXT && part->format != TK_DATA_UINT16) return;
    tki_file file;
    if (tki_file_visit(env, &file, &part->file, NULL) && tki_file_add_mapping(env, &file)) {
        if (part->format == TK_DATA_TEXT) {
            tki_check_plain_text(env, &file, part->packing, among_others);
        } else {
            tki_check_bare_ids(env, &file);
        }
    }
    tki_file_leave(&file, &part->file);
}

char *tki_megatron_path(tki_env *env, const char *path, const char *suffix) {
    tki_text text = TK_ZERO;
    size_t stem = strlen(path);
    if (tki_matches("*.bin", path) || tki_matches("*.idx", path)) stem -= strlen(".bin");
    tki_text_add(env, &text, "%.*s%s", (int)stem, path, suffix);
    return text.bytes;
}

static bool tki_has_index(tki_env *env, const char *path) {
    char *index = tki_megatron_path(env, path, ".idx");
    const bool found = index && tki_path_kind_of(index) == TKI_PATH_FILE;
    tki_free(env, index);
    return found;
}

/* Text, unless the file is meant as something else. */
static tk_data_format tki_format_of(tki_env *env, const tki_part *part) {
    const tki_file *file = &part->file;
    const char *name = tki_name_of(file->path);
    if (tki_table_decoder(part)) return TK_DATA_JSONL;
    const int64_t magic = file->size >= 4 ? tki_integer_at(file->bytes, 4) : 0;
    if (magic == TKI_LLMC_16 || magic == TKI_LLMC_32) return TK_DATA_LLMC;
    if (tki_matches("*.bin", name)) return tki_has_index(env, file->path) ? TK_DATA_MEGATRON : TK_DATA_UINT16;
    if (tki_matches("*.jsonl", name) || tki_matches("*.ndjson", name)) return TK_DATA_JSONL;
    if (strstr(name, "json") && tki_foreign_content(file->bytes, file->size)) return TK_DATA_JSONL; /* or an error */
    tki_env trial; /* A file that a decoder cannot read may only lie beside the data. If not, its error comes again. */
    tki_env_init(&trial, env->allocator);
    tki_env *reading = part->packing.decoder ? &trial : env;
    tki_input input;
    const bool rows = tki_input_open(reading, &input, file, part->packing) && tki_holds_rows(input.at, input.end);
    tki_input_close(reading, &input);
    if (trial.failed && trial.code == TK_ERROR_MEMORY) tki_adopt_error(env, &trial);
    return rows ? TK_DATA_JSONL : TK_DATA_TEXT;
}

tki_part *tki_corpus_add(tki_env *env, tki_corpus *corpus) {
    corpus->parts =
        (tki_part *)tki_grow(env, corpus->parts, &corpus->capacity, corpus->count + 1, sizeof(tki_part), "data files");
    return env->failed ? NULL : &corpus->parts[corpus->count++];
}

/* What tki_corpus_open knows while it goes through the files of a path. */
typedef struct tki_gathering {
    tki_env *env;
    tki_corpus *corpus;
    const tk_loader_desc *desc;
    const tki_names *held_out; /* optional */
    bool named_directly;       /* the path is one file, and not a folder or a pattern */
    tki_names seen;            /* the files so far, so that links do not double any */
    char *first_held_out;      /* the path of a file that was held out */
} tki_gathering;

/* People send a run's log and metrics to files of any name, often beside the data, so those are told by their start. */
static bool tki_is_trainers_output(const tki_file *file) {
    char head[2048];
    const int64_t size = tki_min(file->size, sizeof head - 1);
    memcpy(head, file->bytes, (size_t)size);
    head[size] = '\0';
    if (tki_matches("{\"step\": *", head))
        return tki_matches("*, \"grad_norm\": *|*, \"val_loss\": *|*, \"acc_norm\": *|*, \"choice_norm\": *", head);
    if (tki_matches("notice: using the CPU: *", head)) return true;
    const bool starts_like_log =
        tki_matches("notice: *|converting *|the configuration, *", head) || (*head >= '1' && *head <= '9');
    return starts_like_log && tki_matches("* parameters in * on *\ndata: *\nsteps: *", head);
}

/* A file that the caller calls text is not a table, and is unpacked only if its name agrees. */
static tki_packing tki_packing_of(const tki_gathering *gathering, const tki_file *file) {
    const tk_data_format named = gathering->corpus->format;
    const bool may_be_packed = named != TK_DATA_TEXT || tki_matches("*.gz|*.zst|*.zstd", file->path);
    tki_packing packing = TK_ZERO;
    for (int64_t i = 0; may_be_packed && i < gathering->desc->decoder_count && !packing.decoder; i++) {
        const tk_file_decoder *decoder = &gathering->desc->decoders[i];
        if (decoder->gives_rows && named == TK_DATA_TEXT) continue;
        if (decoder->takes(decoder->user, file->path, file->bytes, file->size)) packing.decoder = decoder;
    }
    packing.gzip = may_be_packed && !packing.decoder && tki_begins_with(file->bytes, file->size, "\x1F\x8B");
    return packing;
}

static void tki_add_part(tki_gathering *gathering, const char *path, tki_identity identity) {
    tki_env *env = gathering->env;
    const tk_data_format named = gathering->corpus->format;
    tki_part *part = tki_corpus_add(env, gathering->corpus);
    if (!part || !tki_file_open(env, &part->file, path) || !tki_file_add_mapping(env, &part->file)) return;
    const tki_file *file = &part->file;
    if (!gathering->named_directly && tki_is_trainers_output(file)) {
        tki_file_close(env, &part->file);
        gathering->corpus->count--;
        return;
    }
    part->identity = identity;
    part->packing = tki_packing_of(gathering, file);

    /* A format that the caller named holds for a single file. In a folder, it chooses among the files. */
    const bool bare_ids = (named == TK_DATA_UINT16 || named == TK_DATA_UINT32) && tki_matches("*.bin", path);
    const bool trusted = named == TK_DATA_TEXT || (named && gathering->named_directly) || bare_ids;
    part->format = trusted ? named : tki_format_of(env, part);
    if (part->format != TK_DATA_TEXT && part->format != TK_DATA_JSONL) memset(&part->packing, 0, sizeof part->packing);
    if (part->format == TK_DATA_TEXT) part->offset = tki_bom_size(file->bytes, file->size);
    tki_part_set_aside(env, part);
}

/* Notes the file, and returns whether it is new. The size and the time are for file systems with no real inodes. */
static bool tki_is_first_visit(tki_gathering *gathering, tki_path_status status) {
    char key[96];
    snprintf(key, sizeof key, "%s %lld %lld", status.identity.text, (long long)status.size, (long long)status.modified);
    const int64_t before = gathering->seen.count;
    return tki_names_add(gathering->env, &gathering->seen, key) == before;
}

/* A tki_file_found. Megatron's NAME and NAME.idx both stand for NAME.bin. */
static void tki_add_file(void *user, const char *found, bool in_held_out_folder) {
    tki_gathering *gathering = (tki_gathering *)user;
    tki_env *env = gathering->env;
    tki_path_status status = tki_path_status_of(found);
    const bool indexed = status.kind ? tki_matches("*.idx", found) : tki_has_index(env, found);
    char *tokens = indexed && gathering->corpus->format != TK_DATA_TEXT ? tki_megatron_path(env, found, ".bin") : NULL;
    const char *path = tokens ? tokens : found;
    if (tokens) status = tki_path_status_of(tokens);
    if (tki_is_first_visit(gathering, status)) {
        if (in_held_out_folder || tki_has_identity(gathering->held_out, status.identity)) {
            gathering->corpus->files_held_out++;
            if (!gathering->first_held_out) gathering->first_held_out = tki_copy_string(env, path);
        } else {
            tki_add_part(gathering, path, status.identity);
        }
    }
    tki_free(env, tokens);
}

static bool tki_is_upper_case(char c) { return c >= 'A' && c <= 'Z'; }
static bool tki_is_lower_case(char c) { return c >= 'a' && c <= 'z'; }

/* Whether the first `size` bytes of the text fit a pattern that is written in lower case. */
static bool tki_name_fits(const char *pattern, const char *text, size_t size) {
    char lowered[256];
    snprintf(lowered, sizeof lowered, "%.*s", (int)size, text);
    for (char *at = lowered; *at; at++)
        if (tki_is_upper_case(*at)) *at = (char)(*at - 'A' + 'a');
    return tki_matches(pattern, lowered);
}

/* Takes the format away from the texts that describe a folder, so that they are left out. */
static void tki_mark_notes(tki_corpus *corpus) {
    const char *const notes = "readme|readme.*|readme_*|readme-*|licen?e|licen?e.*|licen?e-*|copying|#*#";
    for (int64_t i = 0; i < corpus->count; i++) {
        tki_part *part = &corpus->parts[i];
        const char *name = tki_name_of(part->file.path);
        if (part->format == TK_DATA_TEXT && tki_name_fits(notes, name, strlen(name))) part->format = TK_DATA_AUTO;
    }
}

/* Shards often lie beside the text that they came from. But a small file of JSON beside books is likelier to describe
 * them than to be the data. */
static void tki_check_rows_outweigh_text(tki_env *env, const tki_corpus *corpus, const tki_part *rows) {
    int64_t row_bytes = 0;
    int64_t text_bytes = 0;
    const tki_part *text = NULL;
    for (const tki_part *part = corpus->parts; part < corpus->parts + corpus->count; part++) {
        if (part->format == TK_DATA_JSONL) row_bytes += part->file.size;
        if (part->format != TK_DATA_TEXT || tki_matches("*.json", part->file.path)) continue;
        text_bytes += part->file.size;
        if (!text || part->file.size > text->file.size) text = part;
    }
    if (text && text_bytes > row_bytes)
        tki_fail_as(env, TK_ERROR_DATA_FORMAT,
                    "%s is %s, but there is more plain text beside it, such as %s: choose "
                    "files by a pattern such as /*.txt or /*.jsonl",
                    rows->file.path, tki_table_decoder(rows) ? rows->packing.decoder->name : "JSONL", text->file.path);
}

static void tki_refuse_two_formats(tki_env *env, const tki_part *first, const tki_part *second) {
    tki_fail_as(env, TK_ERROR_DATA_FORMAT,
                "%s and %s differ in format: name one format, or choose files by a pattern with *", first->file.path,
                second->file.path);
}

/* A table often describes the data beside it, or is what that was made from. So tables lose their format beside shards
 * and beside more JSONL. Otherwise two kinds of rows are an error, since they may be copies of each other. */
static void tki_settle_tables(tki_env *env, tki_corpus *corpus) {
    tki_part *const end = corpus->parts + corpus->count;
    int64_t table_bytes = 0;
    int64_t jsonl_bytes = 0;
    bool has_shards = false;
    for (const tki_part *part = corpus->parts; part < end; part++) {
        if (tki_table_decoder(part)) {
            table_bytes += part->file.size;
        } else if (part->format == TK_DATA_JSONL) {
            jsonl_bytes += part->file.size;
        } else if (part->format != TK_DATA_AUTO && part->format != TK_DATA_TEXT) {
            has_shards = corpus->format != TK_DATA_JSONL;
        }
    }
    const tki_part *first_rows = NULL;
    for (tki_part *part = corpus->parts; part < end; part++) {
        if (tki_table_decoder(part) && (has_shards || jsonl_bytes > table_bytes)) part->format = TK_DATA_AUTO;
        if (part->format != TK_DATA_JSONL) continue;
        if (!first_rows) first_rows = part;
        if (tki_table_decoder(part) != tki_table_decoder(first_rows)) tki_refuse_two_formats(env, first_rows, part);
    }
}

/* Any format of rows or ids wins over text. Two of those are an error. */
static tk_data_format tki_choose_format(tki_env *env, const tki_corpus *corpus) {
    const tki_part *chosen = NULL;
    for (int64_t i = 0; i < corpus->count; i++) {
        const tki_part *part = &corpus->parts[i];
        if (part->format == TK_DATA_AUTO || part->format == TK_DATA_TEXT) continue;
        if (!chosen) chosen = part;
        if (part->format != chosen->format) tki_refuse_two_formats(env, chosen, part);
    }
    if (chosen && chosen->format == TK_DATA_JSONL) tki_check_rows_outweigh_text(env, corpus, chosen);
    return chosen ? chosen->format : TK_DATA_TEXT;
}

/* Leaves out the files of other formats, which only lie beside the data. The largest is kept for a message. */
static void tki_keep_one_format(tki_env *env, tki_corpus *corpus) {
    const bool may_be_rows = !corpus->format || corpus->format == TK_DATA_JSONL;
    if (corpus->count && may_be_rows) tki_settle_tables(env, corpus);
    if (!corpus->format) corpus->format = tki_choose_format(env, corpus);
    int64_t kept = 0;
    for (int64_t i = 0; i < corpus->count; i++) {
        tki_part *part = &corpus->parts[i];
        if (part->format == corpus->format) {
            corpus->parts[kept++] = *part;
        } else if (corpus->left_out.path && corpus->left_out.size >= part->file.size) {
            tki_file_close(env, &part->file);
        } else {
            tki_file_close(env, &corpus->left_out);
            corpus->left_out = part->file;
        }
    }
    corpus->files_left_out = corpus->count - kept;
    corpus->count = kept;
}

#define TKI_TRAINING_WORDS "train|training"
#define TKI_HELD_OUT_WORDS "val|valid|validation|test|testing|dev|eval|evaluation|heldout|holdout"

/* Whether the name has one of the words, in any case. A word is a run of letters, and a capital may start a new one. */
static bool tki_has_word(const char *name, size_t size, const char *words) {
    for (size_t start = 0; start < size;) {
        size_t end = start;
        while (end < size && tki_is_upper_case(name[end])) end++;
        while (end < size && tki_is_lower_case(name[end])) end++;
        if (end > start && tki_name_fits(words, name + start, end - start)) return true;
        start = end > start ? end : start + 1;
    }
    return false;
}

typedef enum tki_split { TKI_SPLIT_UNNAMED, TKI_SPLIT_TRAINING, TKI_SPLIT_HELD_OUT } tki_split;

/* The split that a path below the data's folder names. The innermost name that speaks of one decides. */
static tki_split tki_split_of(const char *path) {
    tki_split split = TKI_SPLIT_UNNAMED;
    while (*path) {
        const size_t size = strcspn(path, "/");
        if (tki_has_word(path, size, TKI_TRAINING_WORDS)) {
            split = TKI_SPLIT_TRAINING;
        } else if (tki_has_word(path, size, TKI_HELD_OUT_WORDS)) {
            split = TKI_SPLIT_HELD_OUT;
        }
        path += size;
        if (*path == '/') path++;
    }
    return split;
}

static const char *tki_path_below(const char *folder, const tki_part *part) {
    const char *below = part->file.path + strlen(folder);
    return below + strspn(below, "/");
}

/* Many datasets keep their splits in one folder. A subfolder that is just called test, or the like, is a split even if
 * the files beside it do not say that they are for training. */
static void tki_check_one_split(tki_env *env, const tki_corpus *corpus, const char *folder) {
    const char *last[] = {NULL, NULL, NULL}; /* by tki_split */
    const char *in_split_folder = NULL;
    for (int64_t i = 0; i < corpus->count; i++) {
        const char *path = tki_path_below(folder, &corpus->parts[i]);
        const size_t size = strcspn(path, "/");
        last[tki_split_of(path)] = path;
        if (path[size] && tki_name_fits(TKI_HELD_OUT_WORDS, path, size)) in_split_folder = path;
    }
    const char *trained = last[TKI_SPLIT_TRAINING];
    const char *held_out = last[TKI_SPLIT_HELD_OUT];
    if (!trained && in_split_folder) {
        trained = last[TKI_SPLIT_UNNAMED];
        held_out = in_split_folder;
    }
    if (trained && held_out)
        tki_fail_as(env, TK_ERROR_DATA_FORMAT,
                    "%s: holds both %s and %s: give the second as the held-out data, name a file, or add a pattern "
                    "such as /**/*train* or, for all, /*",
                    folder, trained, held_out);
}

/* Many people keep a packed copy or a backup beside a file. A copy's name sorts after its original's. */
static void tki_check_no_copies(tki_env *env, const tki_corpus *corpus, const char *folder) {
    tki_names earlier = TK_ZERO;
    for (int64_t i = 0; i < corpus->count && !env->failed; i++) {
        const char *path = tki_path_below(folder, &corpus->parts[i]);
        char *original = tki_matches("*.gz|*.zst|*.bak|*.old|*.orig|*~", path) ? tki_copy_string(env, path) : NULL;
        if (original) {
            char *suffix = strrchr(original, tki_matches("*~", path) ? '~' : '.');
            if (suffix) *suffix = '\0';
            if (tki_names_find(&earlier, original) >= 0)
                tki_fail_as(env, TK_ERROR_DATA_FORMAT,
                            "%s: %s seems to be a copy of %s: choose by a pattern or, for all, add /*", folder, path,
                            original);
        }
        tki_free(env, original);
        tki_names_add(env, &earlier, path);
    }
    tki_names_close(env, &earlier);
}

/* Says why a path has given no data. */
static void tki_refuse_empty(const tki_gathering *gathering, const char *path, tk_data_format named) {
    tki_env *env = gathering->env;
    if (gathering->first_held_out && gathering->named_directly) {
        tki_fail(env, "%s: is in the held-out data too; to use it for both, give both the very same path",
                 gathering->first_held_out);
    } else if (gathering->first_held_out) {
        tki_fail(env,
                 "%s: all its files, such as %s, are in the held-out data too; to use them for both, give both the "
                 "very same path",
                 path, gathering->first_held_out);
    } else if (!gathering->corpus->files_left_out) {
        tki_fail_as(env, TK_ERROR_FILE, "%s: %s no files, apart from hidden ones and the outputs of runs", path,
                    tki_path_kind_of(path) ? "holds" : "matches");
    } else if (!named) {
        tki_fail_as(env, TK_ERROR_DATA_FORMAT, "%s: holds no data, only notes such as a README", path);
    } else {
        tki_fail_as(env, TK_ERROR_DATA_FORMAT, "%s: holds no %s", path,
                    named == TK_DATA_JSONL ? "JSONL files" : "such shards");
    }
}

bool tki_corpus_open(tki_env *env, tki_corpus *corpus, const tk_dataset *source, const tk_loader_desc *desc,
                     tki_exclusions exclusions) {
    const char *const path = source->path;
    const tk_data_format format = source->format;
    memset(corpus, 0, sizeof *corpus);
    corpus->format = format;
    corpus->working_folder = tki_working_folder(env);
    const bool is_folder = tki_path_kind_of(path) == TKI_PATH_FOLDER;
    const bool named_directly = !is_folder && !tki_is_pattern(path);
    tki_gathering gathering = TK_ZERO;
    gathering.env = env;
    gathering.corpus = corpus;
    gathering.desc = desc;
    gathering.held_out = exclusions.held_out;
    gathering.named_directly = named_directly;
    if (named_directly) {
        tki_add_file(&gathering, path, false);
    } else {
        tki_walk(env, path, exclusions, tki_add_file, &gathering);
    }
    if (is_folder && !format && !env->failed) tki_mark_notes(corpus);
    if (!env->failed) tki_keep_one_format(env, corpus);
    if (!corpus->count) tki_refuse_empty(&gathering, path, format);
    tki_names_close(env, &gathering.seen);
    tki_free(env, gathering.first_held_out);
    if (is_folder && !env->failed) {
        tki_check_no_copies(env, corpus, path);
        tki_check_one_split(env, corpus, path);
    }
    for (int64_t i = 0; !format && !env->failed && i < corpus->count; i++)
        tki_check_guessed_format(env, &corpus->parts[i], corpus->count > 1);
    return !env->failed;
}

void tki_corpus_close(tki_env *env, tki_corpus *corpus) {
    for (int64_t i = 0; i < corpus->count; i++) tki_file_close(env, &corpus->parts[i].file);
    tki_file_close(env, &corpus->left_out);
    tki_free(env, corpus->parts);
    tki_free(env, corpus->working_folder);
    memset(corpus, 0, sizeof *corpus);
}
