/* Reads the vocabulary, the merges and the added tokens, then finds the files, then chooses the special tokens.
 * tki_read_tokenizer, at the end, has the order. Errors are sticky, so most steps do not check for an earlier one. */
#include "text/tokenizer_files.h"

#include "base/file.h"
#include "base/names.h"
#include "format/content.h"
#include "text/pre_tokenizer_json.h"
#include "text/tokenizer_facts.h"
#include "text/tokenizer_steps.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TKI_MOST_TOKENS = 1 << 24 };
/* From each byte of a text, the search for added tokens may read as far as the longest one. This bounds its time. */
enum { TKI_MOST_ADDED_BYTES = 1024 };

/* tokenizer_facts.h says what a fact is. */
static void tki_note_fact(tki_tokenizer_files *files, const char *name, int64_t a, int64_t b) {
    files->ids_fingerprint += tki_hash_fact(name, a, b);
}

/* Puts TKI_NUL_IN_NAME for each NUL, and returns the new size. There is room, since JSON takes six bytes for one. */
static int64_t tki_spell_nuls(char *name, int64_t size) {
    int64_t new_size = size;
    for (int64_t i = 0; i < size; i++) new_size += name[i] ? 0 : 1;
    char *to = name + new_size;
    for (int64_t i = size - 1; i >= 0; i--) {
        if (name[i]) {
            *--to = name[i];
        } else {
            *--to = TKI_NUL_IN_NAME[1];
            *--to = TKI_NUL_IN_NAME[0];
        }
    }
    return new_size;
}

/* Appends the name of a token, which may hold any character, and a NUL after it. */
static void tki_append_token_name(tki_text *text, tki_json value) {
    if (!tki_json_expect(value, TKI_JSON_STRING)) return;
    const int64_t needed = text->size + tki_json_size(value); /* the quotes leave room for the NUL */
    text->bytes = (char *)tki_grow(value.env, text->bytes, &text->capacity, needed, 1, "a token");
    if (value.env->failed) return;
    char *name = text->bytes + text->size;
    int64_t size = tki_json_unquote(value, name);
    if (memchr(name, '\0', (size_t)size)) size = tki_spell_nuls(name, size);
    name[size] = '\0';
    text->size += size + 1;
}

/* Reads a name into `memory`, in place of what was there. Returns it, or NULL on failure. */
static char *tki_read_token_name(tki_text *memory, tki_json value) {
    memory->size = 0;
    tki_append_token_name(memory, value);
    return value.env->failed ? NULL : memory->bytes;
}

/* Adds a token to the vocabulary. Here and below, `place` is where in the file an error is reported. */
static void tki_define_token(tki_tokenizer_files *files, tki_json place, const char *name, int64_t id) {
    tki_bpe *bpe = &files->encoding.bpe;
    tki_env *env = place.env;
    const int64_t number = bpe->names.count;
    if (id < 0 || id >= TKI_MOST_TOKENS) tki_json_fail(place, "the id %lld is not from 0 to 2^24 - 1", (long long)id);
    if (env->failed) return;
    bpe->ids = (int32_t *)tki_grow(env, bpe->ids, &bpe->ids_capacity, number + 1, sizeof(int32_t), "a vocabulary");
    bpe->numbers =
        (int32_t *)tki_grow(env, bpe->numbers, &bpe->numbers_capacity, id + 1, sizeof(int32_t), "a vocabulary");
    if (env->failed) return;
    if (tki_names_add(env, &bpe->names, name) != number) tki_json_fail(place, "the token \"%s\" is there twice", name);
    if (bpe->numbers[id])
        tki_json_fail(place, "\"%s\" and \"%s\" both have the id %lld", bpe->names.text[bpe->numbers[id] - 1], name,
                      (long long)id);
    bpe->ids[number] = (int32_t)id;
    bpe->numbers[id] = (int32_t)number + 1;
    bpe->vocab = tki_max(bpe->vocab, id + 1);
    tki_note_fact(files, name, id, -1);
}

/* Notes the tokens that a word can start as. */
static void tki_index_first_symbols(tki_env *env, tki_bpe *bpe) {
    for (int byte = 0; byte < 256; byte++) {
        char name[8] = "";
        if (bpe->byte_level) tki_put_char(name, tki_byte_spelling(byte));
        if (bpe->byte_fallback) snprintf(name, sizeof name, "<0x%02X>", byte & 0xFF);
        bpe->byte_ids[byte] = *name ? tki_bpe_find(bpe, name) : -1;
        if (bpe->byte_ids[byte] < 0) bpe->lacks_bytes = true;
    }
    for (int64_t i = 0; i < bpe->model_names && !bpe->byte_level; i++) {
        const char *name = bpe->names.text[i];
        const int64_t size = (int64_t)strlen(name);
        const tki_char first = tki_name_char_at(name, name + size + 1);
        if (first.size == size) tki_pairs_set(env, &bpe->char_ids, first.code, 0, bpe->ids[i], 0);
    }
}

static void tki_read_vocab(tki_tokenizer_files *files, tki_json vocab) {
    tki_bpe *bpe = &files->encoding.bpe;
    tki_text memory = TK_ZERO;
    tki_json_expect(vocab, TKI_JSON_OBJECT);
    for (tki_json item = tki_json_first(vocab); item.kind; tki_json_next(&item)) {
        const char *name = tki_read_token_name(&memory, tki_json_key(item));
        if (name) tki_define_token(files, item, name, tki_json_integer(item));
    }
    tki_text_close(vocab.env, &memory);
    bpe->model_names = bpe->names.count;
    if (!bpe->model_names) tki_json_fail(vocab, "the vocabulary is empty");
    if (!vocab.env->failed) tki_index_first_symbols(vocab.env, bpe);
}

/* `text` holds the two tokens with a NUL between them. They are joined in place. */
static void tki_define_merge(tki_tokenizer_files *files, tki_json place, char *text, int32_t rank) {
    tki_bpe *bpe = &files->encoding.bpe;
    char *seam = text + strlen(text);
    const char *second = seam + 1;
    const size_t second_size = strlen(second);
    const int32_t left = *text ? tki_bpe_find(bpe, text) : -1;
    const int32_t right = *second ? tki_bpe_find(bpe, second) : -1;
    if (left < 0 || right < 0) {
        tki_json_fail(place, "the merge has \"%s\", which is not a token", left < 0 ? text : second);
        return;
    }
    if (bpe->byte_fallback && (tki_fallback_byte(text) >= 0 || tki_fallback_byte(second) >= 0))
        bpe->merges_bytes = true;
    const int32_t before_seam = tki_name_char_before(text, seam).code;
    const int32_t after_seam = tki_name_char_at(second, second + second_size).code;
    tki_pairs_set(place.env, &bpe->seams, before_seam, after_seam, 0, 0);
    memmove(seam, second, second_size + 1);
    const int32_t merged = tki_bpe_find(bpe, text);
    if (merged < 0) tki_json_fail(place, "the merge makes \"%s\", which is not a token", text);
    tki_pairs_set(place.env, &bpe->merges, left, right, rank, merged);
    tki_note_fact(files, " merge", (int64_t)tki_pair_key(left, right), rank);
}

/* A merge that is written as "first second". */
static void tki_define_spaced_merge(tki_tokenizer_files *files, tki_json place, char *text, int32_t rank) {
    char *space = strchr(text, ' ');
    if (!space || strchr(space + 1, ' ')) {
        tki_json_fail(place, "a merge is two tokens with a space between them, not \"%.100s\"", text);
        return;
    }
    *space = '\0';
    tki_define_merge(files, place, text, rank);
}

/* A merge that is written as ["first", "second"]. `joined` is memory to work in. */
static void tki_define_listed_merge(tki_tokenizer_files *files, tki_json pair, tki_text *joined, int32_t rank) {
    tki_json item = tki_json_first(pair);
    tki_read_token_name(joined, item);
    tki_json_next(&item);
    const bool has_second = item.kind != TKI_JSON_ABSENT;
    if (has_second) tki_append_token_name(joined, item);
    tki_json_next(&item);
    if (!has_second || item.kind) tki_json_fail(pair, "a merge is a pair of tokens");
    if (!pair.env->failed) tki_define_merge(files, pair, joined->bytes, rank);
}

static void tki_read_merges(tki_tokenizer_files *files, tki_json merges) {
    tki_text joined = TK_ZERO;
    int32_t rank = 0;
    tki_json_expect(merges, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(merges); item.kind; tki_json_next(&item)) {
        if (item.kind == TKI_JSON_ARRAY) {
            tki_define_listed_merge(files, item, &joined, rank);
        } else {
            char *text = tki_read_token_name(&joined, item);
            if (text) tki_define_spaced_merge(files, item, text, rank);
        }
        rank++;
    }
    tki_text_close(merges.env, &joined);
}

/* merges.txt has one merge a line. It is not JSON, but a tki_json can still name a line and a column in errors. */
static void tki_read_merges_file(tki_env *env, tki_tokenizer_files *files, const tki_file *file) {
    if (env->failed) return;
    const char *foreign = tki_foreign_content(file->bytes, file->size);
    if (foreign || !file->size) {
        tki_fail_as(env, TK_ERROR_CONTENT, "%s: is %s", file->path, foreign ? foreign : "empty");
        return;
    }
    tki_json place = TK_ZERO;
    place.env = env;
    place.path = file->path;
    place.text = file->bytes + tki_bom_size(file->bytes, file->size);
    place.end = file->bytes + file->size;
    place.at = place.text;
    place.name = "";
    tki_text line = TK_ZERO;
    int32_t rank = 0;
    while (place.at < place.end && !env->failed) {
        const char *stop = place.at;
        while (stop < place.end && *stop != '\n' && *stop != '\r') stop++;
        line.size = 0;
        tki_text_add(env, &line, "%.*s", (int)tki_min(stop - place.at, INT32_MAX), place.at);
        if (line.size != stop - place.at) tki_json_fail(place, "the line holds a NUL character");
        while (line.size && strchr(" \t", line.bytes[line.size - 1])) line.bytes[--line.size] = '\0';
        if (line.size && strncmp(line.bytes, "#version", strlen("#version")) != 0) {
            tki_define_spaced_merge(files, place, line.bytes, rank);
            rank++;
        }
        place.at = stop < place.end ? stop + 1 : stop;
    }
    tki_text_close(env, &line);
}

/* If every byte has a token, nothing becomes the unknown token, so it need not exist. */
static void tki_read_unknown_token(tki_bpe *bpe, tki_json value) {
    if (!tki_json_given(value)) return;
    tki_text memory = TK_ZERO;
    const char *name = tki_read_token_name(&memory, value);
    if (name) bpe->unknown = tki_bpe_find(bpe, name);
    if (name && bpe->unknown < 0 && bpe->lacks_bytes) tki_json_fail(value, "the unk_token \"%s\" is not a token", name);
    tki_text_close(value.env, &memory);
}

static void tki_refuse_subword_affix(tki_json value, const char *key) {
    if (tki_json_given(value) && !tki_json_is(value, "")) tki_not_implemented(value, key);
}

/* The model is megabytes long, so its members are picked in one pass. */
static void tki_read_model(tki_tokenizer_files *files, tki_json model) {
    enum { TYPE, VOCAB, MERGES, DROPOUT, PREFIX, SUFFIX, UNKNOWN, FUSE, FALLBACK, IGNORE, KEYS };
    const char *const keys[KEYS] = {
        "type",      "vocab",    "merges",        "dropout",      "continuing_subword_prefix", "end_of_word_suffix",
        "unk_token", "fuse_unk", "byte_fallback", "ignore_merges"};
    tki_json values[KEYS];
    tki_bpe *bpe = &files->encoding.bpe;
    tki_json_expect(model, TKI_JSON_OBJECT);
    tki_json_pick(model, keys, values, KEYS);
    if (values[TYPE].kind && !tki_json_is(values[TYPE], "BPE")) tki_not_implemented(values[TYPE], "the model");
    if (tki_json_given(values[DROPOUT]) && tki_json_double(values[DROPOUT]) != 0)
        tki_not_implemented(values[DROPOUT], "dropout");
    tki_refuse_subword_affix(values[PREFIX], keys[PREFIX]);
    tki_refuse_subword_affix(values[SUFFIX], keys[SUFFIX]);

    const bool byte_fallback = tki_json_bool_or(values[FALLBACK], false);
    bpe->byte_fallback = byte_fallback && !bpe->byte_level;
    bpe->fuse_unknown = tki_json_bool_or(values[FUSE], false);
    bpe->ignore_merges = tki_json_bool_or(values[IGNORE], false);

    tki_read_vocab(files, values[VOCAB]);
    if (byte_fallback && bpe->byte_level && bpe->lacks_bytes)
        tki_not_implemented(model, "byte_fallback together with ByteLevel and a vocabulary that lacks some bytes");
    tki_read_merges(files, values[MERGES]);
    tki_read_unknown_token(bpe, values[UNKNOWN]);
}

/* Returns the TKI_ADDED bits. A token is normalized by default unless it is special. */
static int tki_read_token_options(tki_json token, bool special_by_default) {
    if (token.kind == TKI_JSON_STRING) return special_by_default ? TKI_ADDED_SPECIAL : TKI_ADDED_NORMALIZED;
    enum { LSTRIP, RSTRIP, SINGLE_WORD, NORMALIZED, SPECIAL, KEYS };
    const char *const keys[KEYS] = {"lstrip", "rstrip", "single_word", "normalized", "special"};
    tki_json values[KEYS];
    tki_json_pick(token, keys, values, KEYS);
    const bool special = tki_json_bool_or(values[SPECIAL], special_by_default);
    int options = special ? TKI_ADDED_SPECIAL : 0;
    if (tki_json_bool_or(values[LSTRIP], false)) options |= TKI_ADDED_LSTRIP;
    if (tki_json_bool_or(values[RSTRIP], false)) options |= TKI_ADDED_RSTRIP;
    if (tki_json_bool_or(values[SINGLE_WORD], false)) options |= TKI_ADDED_SINGLE_WORD;
    if (tki_json_bool_or(values[NORMALIZED], !special)) options |= TKI_ADDED_NORMALIZED;
    return options;
}

/* Adds a token that is given as a string or as an object with options, unless it was added before. Returns its id,
 * which has to be `stated` if that is not negative. */
static int32_t tki_add_token(tki_tokenizer_files *files, tki_json token, int64_t stated, bool special) {
    const int options = tki_read_token_options(token, special);
    char *content = tki_json_string(token.kind == TKI_JSON_STRING ? token : tki_json_get(token, "content"));
    if (!content) return -1;
    tki_bpe *bpe = &files->encoding.bpe;
    if (!*content) tki_json_fail(token, "an added token is empty");
    if (strlen(content) > TKI_MOST_ADDED_BYTES)
        tki_json_fail_as(token, TK_ERROR_UNSUPPORTED, "an added token is longer than %d bytes", TKI_MOST_ADDED_BYTES);
    int32_t id = tki_bpe_find(bpe, content);
    if (id < 0) {
        id = (int32_t)bpe->names.count; /* as `tokenizers` numbers them, whatever the file states */
        tki_define_token(files, token, content, id);
    }
    if (stated >= 0 && stated != id)
        tki_json_fail(token, "the added token \"%s\" has the id %lld, but the tokens before it make it %d", content,
                      (long long)stated, id);
    if (!token.env->failed && !tki_pairs_find(&files->encoding.added_ids, id, 0)) {
        tki_register_added_token(token.env, &files->encoding, content, id, options);
        tki_note_fact(files, " added", id, options & ~(TKI_ADDED_NORMALIZED | TKI_ADDED_SPECIAL));
        if (options & TKI_ADDED_NORMALIZED) files->normalized_tokens_hash += tki_hash_fact(" normalized", id, 0);
    }
    /* A token that was added as a plain one becomes special if a later file names it as such. */
    const bool is_special = special || (options & TKI_ADDED_SPECIAL);
    if (is_special && !token.env->failed) tki_pairs_set(token.env, &files->encoding.special_ids, id, 0, 0, 0);
    tki_free(token.env, content);
    return id;
}

/* The members "truncation" and "padding" are ignored, as transformers does. They are left over from the last call
 * before the file was saved. */
static void tki_read_tokenizer_json(tki_tokenizer_files *files, tki_json whole) {
    enum { MODEL, NORMALIZER, PRE_TOKENIZER, DECODER, POST_PROCESSOR, ADDED, KEYS };
    const char *const keys[KEYS] = {"model",   "normalizer",     "pre_tokenizer",
                                    "decoder", "post_processor", "added_tokens"};
    tki_json values[KEYS];
    tki_encoding *encoding = &files->encoding;
    tki_json_pick(whole, keys, values, KEYS);
    if (values[MODEL].kind != TKI_JSON_OBJECT)
        tki_json_fail(whole, "there is no \"model\": this is not a tokenizer.json");
    tki_read_normalizer(encoding, values[NORMALIZER]);
    tki_read_pre_tokenizer(encoding, values[PRE_TOKENIZER]);
    tki_unicode_open(whole.env, &encoding->unicode, encoding->nfc);
    tki_read_model(files, values[MODEL]);
    tki_read_decoder(encoding, values[DECODER]);
    if (tki_json_given(values[ADDED])) {
        for (tki_json item = tki_json_first(values[ADDED]); item.kind; tki_json_next(&item))
            tki_add_token(files, item, tki_json_integer(tki_json_get(item, "id")), false);
    }
    const tki_json begin = tki_read_post_processor(values[POST_PROCESSOR]);
    if (!begin.kind) return;
    const int64_t id = tki_json_integer(begin);
    if (id < 0 || id >= encoding->bpe.vocab) tki_json_fail(begin, "no token has the id %lld", (long long)id);
    files->adds_begin = true;
    files->begin_token = (int32_t)id;
}

/* The files of a tokenizer, which stay mapped while it is read. */
enum {
    TKI_FILE_MAIN,              /* tokenizer.json or vocab.json */
    TKI_FILE_MERGES,            /* merges.txt */
    TKI_FILE_CONFIG,            /* tokenizer_config.json */
    TKI_FILE_SPECIAL,           /* special_tokens_map.json */
    TKI_FILE_ADDED,             /* added_tokens.json */
    TKI_FILE_MODEL_CONFIG,      /* config.json */
    TKI_FILE_GENERATION_CONFIG, /* generation_config.json */
    TKI_TOKENIZER_FILES
};

/* Maps the file whose path is the first `size` bytes of `stem`, then `name`. */
static void tki_map_beside(tki_env *env, tki_file *file, const char *stem, size_t size, const char *name, bool needed) {
    tki_text path = TK_ZERO;
    tki_text_add(env, &path, "%.*s%s", (int)size, stem, name);
    if (path.size && (needed || tki_path_kind_of(path.bytes))) tki_file_map(env, file, path.bytes);
    tki_text_close(env, &path);
}

/* The object that a file holds. A file that is not there counts as an empty one. */
static tki_json tki_parse_mapped(tki_env *env, const tki_file *file) {
    const tki_json whole =
        file->bytes ? tki_json_parse(env, file->path, file->bytes, file->size) : tki_json_parse(env, "", "{}", 2);
    tki_json_expect(whole, TKI_JSON_OBJECT);
    return whole;
}

/* The path of the file that holds a folder's vocabulary, for the caller to free; NULL on failure. */
static char *tki_find_vocabulary_file(tki_env *env, const char *folder) {
    const char *const names[] = {"tokenizer.json", "vocab.json"};
    tki_listing listing = TK_ZERO;
    char *path = NULL;
    for (int i = 0; i < TKI_COUNT(names) && !path && !env->failed; i++) {
        path = tki_join_path(env, folder, names[i]);
        if (!path || tki_path_kind_of(path)) continue;
        tki_free(env, path);
        path = NULL;
    }
    /* Files of other formats are looked for too, so that the error can name the format. */
    if (!path) tki_list_folder(env, &listing, folder);
    for (int64_t i = 0; i < listing.count && !path; i++) {
        const char *name = listing.names[i];
        if (tki_matches("*.model|*.model.v*|*.spm|*.tiktoken", name)) path = tki_join_path(env, folder, name);
    }
    tki_listing_close(env, &listing);
    if (!path) tki_fail_as(env, TK_ERROR_FILE, "%s: has neither tokenizer.json nor vocab.json and merges.txt", folder);
    return path;
}

/* Maps the file that holds the vocabulary, and those beside it that belong to it. */
static void tki_map_tokenizer_files(tki_env *env, tki_file *mapped, const char *path) {
    const tki_file *main_file = &mapped[TKI_FILE_MAIN];
    if (!tki_file_map(env, &mapped[TKI_FILE_MAIN], path)) return;
    const char *other_format = tki_foreign_tokenizer(main_file->bytes, main_file->size);
    if (other_format) {
        tki_fail_as(
            env, TK_ERROR_UNSUPPORTED,
            "%s: %s's format is not implemented; AutoTokenizer's save_pretrained converts it to a tokenizer.json", path,
            other_format);
        return;
    }
    if (tki_matches("*vocab.json", path))
        tki_map_beside(env, &mapped[TKI_FILE_MERGES], path, strlen(path) - strlen("vocab.json"), "merges.txt", true);

    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    const size_t folder = (size_t)(name - path);
    const bool is_vocab = strcmp(name, "vocab.json") == 0;
    if (!is_vocab && strcmp(name, "tokenizer.json") != 0) return;
    tki_map_beside(env, &mapped[TKI_FILE_CONFIG], path, folder, "tokenizer_config.json", false);
    tki_map_beside(env, &mapped[TKI_FILE_SPECIAL], path, folder, "special_tokens_map.json", false);
    if (is_vocab) tki_map_beside(env, &mapped[TKI_FILE_ADDED], path, folder, "added_tokens.json", false);
    tki_map_beside(env, &mapped[TKI_FILE_MODEL_CONFIG], path, folder, "config.json", false);
    tki_map_beside(env, &mapped[TKI_FILE_GENERATION_CONFIG], path, folder, "generation_config.json", false);
}

static void tki_map_tokenizer(tki_env *env, tki_file *mapped, const char *path) {
    if (tki_path_kind_of(path) != TKI_PATH_FOLDER) {
        tki_map_tokenizer_files(env, mapped, path);
        return;
    }
    char *inside = tki_find_vocabulary_file(env, path);
    if (inside) tki_map_tokenizer_files(env, mapped, inside);
    tki_free(env, inside);
}

/* vocab.json and merges.txt do not say how to split a text. They are taken for GPT-2's unless the config objects. */
static void tki_read_gpt2_files(tki_tokenizer_files *files, const tki_file *mapped, tki_json config) {
    tki_env *env = config.env;
    const tki_json kind = tki_json_get(config, "tokenizer_class");
    if (tki_json_given(kind) && !tki_json_is(kind, "GPT2Tokenizer") && !tki_json_is(kind, "GPT2TokenizerFast"))
        tki_not_implemented(kind, "with no tokenizer.json, the tokenizer_class");
    const bool add_prefix_space = tki_json_bool_or(tki_json_get(config, "add_prefix_space"), false);
    tki_add_byte_level(&files->encoding, config, add_prefix_space, true);
    files->adds_begin = tki_json_bool_or(tki_json_get(config, "add_bos_token"), false);
    tki_unicode_open(env, &files->encoding.unicode, false);
    tki_read_vocab(files, tki_parse_mapped(env, &mapped[TKI_FILE_MAIN]));
    tki_read_merges_file(env, files, &mapped[TKI_FILE_MERGES]);
}

typedef struct tki_numbered_token {
    int64_t id;
    tki_json token;
} tki_numbered_token;

/* By id, and then by the place in the file. */
static int tki_compare_numbered_tokens(const void *first, const void *second) {
    const tki_numbered_token *a = (const tki_numbered_token *)first;
    const tki_numbered_token *b = (const tki_numbered_token *)second;
    if (a->id != b->id) return a->id < b->id ? -1 : 1;
    if (a->token.at != b->token.at) return a->token.at < b->token.at ? -1 : 1;
    return 0;
}

/* "added_tokens_decoder" has members such as "7": {"content": "<s>"}, and added_tokens.json such as "<s>": 7. */
static tki_numbered_token tki_read_numbered_token(tki_json member) {
    tki_numbered_token numbered;
    if (member.kind == TKI_JSON_OBJECT) {
        numbered.id = strtoll(member.name, NULL, 10);
        numbered.token = member;
    } else {
        numbered.id = tki_json_integer(member);
        numbered.token = tki_json_key(member);
    }
    return numbered;
}

/* Adds the tokens of either kind of object, in the order of their ids. */
static void tki_add_numbered_tokens(tki_tokenizer_files *files, tki_json tokens) {
    if (!tki_json_given(tokens)) return;
    tki_numbered_token *list = NULL;
    int64_t count = 0, capacity = 0;
    for (tki_json item = tki_json_first(tokens); item.kind; tki_json_next(&item)) {
        const tki_numbered_token next = tki_read_numbered_token(item);
        list = (tki_numbered_token *)tki_grow(tokens.env, list, &capacity, count + 1, sizeof *list, "added tokens");
        if (!tokens.env->failed) list[count++] = next;
    }
    if (count) qsort(list, (size_t)count, sizeof *list, tki_compare_numbered_tokens);
    for (int64_t i = 0; i < count && !tokens.env->failed; i++) tki_add_token(files, list[i].token, list[i].id, false);
    tki_free(tokens.env, list);
}

/* A member of the tokenizer's config or of its map of special tokens. The map is the older of the two, and gives way to
 * a config that has the newer "added_tokens_decoder". */
static tki_json tki_special_member(tki_json config, tki_json map, const char *key) {
    const bool config_wins = tki_json_get(config, "added_tokens_decoder").kind;
    const tki_json value = tki_json_get(config_wins ? config : map, key);
    if (value.kind) return value;
    return tki_json_get(config_wins ? map : config, key);
}

static bool tki_names_a_token(tki_json value) { return tki_json_given(value) && !tki_json_is(value, ""); }

/* transformers adds a special token that is named if the tokenizer lacks it. Returns its id, or -1 if none is named. */
static int32_t tki_add_special_token(tki_tokenizer_files *files, tki_json value) {
    return tki_names_a_token(value) ? tki_add_token(files, value, -1, true) : -1;
}

/* The id of the first of the names, which end with NULL, that is an added token; or -1. */
static int32_t tki_first_added_token(const tki_env *env, const tki_encoding *encoding, const char *const *names) {
    for (; *names && !env->failed; names++) {
        const int32_t id = tki_bpe_find(&encoding->bpe, *names);
        if (id >= 0 && tki_pairs_find(&encoding->added_ids, id, 0)) return id;
    }
    return -1;
}

enum { TKI_MOST_STOP_IDS = 64 };
typedef struct tki_stop_ids {
    int32_t ids[TKI_MOST_STOP_IDS];
    int count;
} tki_stop_ids;

/* The "eos_token_id" of one of a model's configs, which is an id or a list. An id that has no token is left out: it is
 * a default of the model's class, which was never set for this tokenizer. */
static tki_stop_ids tki_read_stop_ids(tki_env *env, const tki_bpe *bpe, const tki_file *file) {
    tki_stop_ids stops = TK_ZERO;
    tki_json item = tki_json_get(tki_parse_mapped(env, file), "eos_token_id");
    const bool is_list = item.kind == TKI_JSON_ARRAY;
    if (is_list) item = tki_json_first(item);
    while (tki_json_given(item) && stops.count < TKI_MOST_STOP_IDS) {
        const int64_t id = tki_json_integer(item);
        if (!env->failed && id >= 0 && id < bpe->vocab && bpe->numbers[id]) stops.ids[stops.count++] = (int32_t)id;
        if (!is_list) break;
        tki_json_next(&item);
    }
    return stops;
}

/* The end token that the model's configs name, or -1. It has to be one at which generation stops, and
 * generation_config.json decides that if it names any. Among those, config.json's comes first. */
static int32_t tki_end_token_of_model(tki_env *env, const tki_bpe *bpe, const tki_file *mapped) {
    const tki_stop_ids model = tki_read_stop_ids(env, bpe, &mapped[TKI_FILE_MODEL_CONFIG]);
    const tki_stop_ids generation = tki_read_stop_ids(env, bpe, &mapped[TKI_FILE_GENERATION_CONFIG]);
    for (int i = 0; i < model.count; i++)
        for (int k = 0; k < generation.count; k++)
            if (model.ids[i] == generation.ids[k]) return model.ids[i];
    if (generation.count) return generation.ids[0];
    return model.count ? model.ids[0] : -1;
}

/* Adds the special tokens that the files name, and chooses the begin and end tokens. The tokenizer's own files decide
 * first, then the model's configs. If no file has a word on it, an added token with a usual name is taken. */
static void tki_read_special_tokens(tki_tokenizer_files *files, tki_json config, const tki_file *mapped) {
    tki_env *env = config.env;
    const tki_json map = tki_parse_mapped(env, &mapped[TKI_FILE_SPECIAL]);
    const char *const usual_begin[] = {"<|begin_of_text|>", "<s>", "<bos>", "<|endoftext|>", NULL};
    const tki_json begin = tki_special_member(config, map, "bos_token");
    int32_t begin_token = tki_add_special_token(files, begin);
    if (!begin.kind) begin_token = tki_first_added_token(env, &files->encoding, usual_begin);
    if (files->begin_token < 0) files->begin_token = begin_token; /* the post-processor's stays */

    const tki_json end = tki_special_member(config, map, "eos_token");
    files->end_token = tki_add_special_token(files, end);

    const char *const singles[] = {"unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};
    for (int i = 0; i < TKI_COUNT(singles); i++)
        tki_add_special_token(files, tki_special_member(config, map, singles[i]));
    const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (int i = 0; i < TKI_COUNT(lists); i++) {
        const tki_json list = tki_special_member(config, map, lists[i]);
        if (!tki_names_a_token(list)) continue;
        for (tki_json item = tki_json_first(list); item.kind; tki_json_next(&item))
            tki_add_token(files, item, -1, true);
    }

    const char *const usual_end[] = {"<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>", NULL};
    if (files->end_token < 0) files->end_token = tki_end_token_of_model(env, &files->encoding.bpe, mapped);
    if (files->end_token < 0 && !end.kind) files->end_token = tki_first_added_token(env, &files->encoding, usual_end);
}

/* Adds the options to the facts that were noted while the files were read. */
static void tki_finish_fingerprints(tki_tokenizer_files *files) {
    const tki_encoding *encoding = &files->encoding;
    files->ids_fingerprint += tki_hash_options(encoding);

    /* Added tokens are found in two passes, with the normalizer between them. Which pass finds a token cannot matter if
     * there is no normalizer and one pass finds them all. */
    const bool two_passes = encoding->raw_tokens.edges.count && encoding->normalized_tokens.edges.count;
    if (tki_has_normalizer(encoding) || two_passes) files->ids_fingerprint += files->normalized_tokens_hash;

    /* A cache has to follow this release's Unicode tables too, while a model keeps its tokenizer when they grow. */
    files->fingerprint = files->ids_fingerprint + tki_hash_unicode_tables(encoding);
    files->fingerprint += tki_hash_fact(" begin", files->begin_token, files->adds_begin);
    files->fingerprint += tki_hash_fact(" end", files->end_token, 0);
}

void tki_read_tokenizer(tki_env *env, tki_tokenizer_files *files, const char *path) {
    tki_file mapped[TKI_TOKENIZER_FILES];
    memset(mapped, 0, sizeof mapped);
    files->begin_token = -1;
    files->encoding.bpe.unknown = -1;
    files->encoding.space_mark = TKI_NO_SPACE_MARK;
    tki_map_tokenizer(env, mapped, path);
    const tki_json config = tki_parse_mapped(env, &mapped[TKI_FILE_CONFIG]);
    const tki_json split = tki_json_get(config, "split_special_tokens");
    if (tki_json_bool_or(split, false)) tki_not_implemented(split, "split_special_tokens");
    const bool is_gpt2 = mapped[TKI_FILE_MERGES].bytes;
    if (is_gpt2) {
        tki_read_gpt2_files(files, mapped, config);
    } else {
        tki_read_tokenizer_json(files, tki_parse_mapped(env, &mapped[TKI_FILE_MAIN]));
    }
    const tki_json listed = tki_json_get(config, "added_tokens_decoder");
    tki_add_numbered_tokens(files, listed.kind ? listed : tki_parse_mapped(env, &mapped[TKI_FILE_ADDED]));
    if (is_gpt2 && !env->failed && tki_bpe_find(&files->encoding.bpe, "<|endoftext|>") >= 0) {
        const char *as_json = "\"<|endoftext|>\""; /* GPT2Tokenizer takes it as special even if no file says so */
        tki_add_token(files, tki_json_parse(env, path, as_json, (int64_t)strlen(as_json)), -1, true);
    }
    tki_read_special_tokens(files, config, mapped);
    if (files->begin_token < 0) files->adds_begin = false;
    tki_finish_fingerprints(files);
    for (int i = 0; i < TKI_TOKENIZER_FILES; i++) tki_file_close(env, &mapped[i]);
}
