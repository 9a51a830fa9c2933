/* The public tokenizer: many texts on many threads, texts that arrive in pieces, and decoding.
 *
 * Texts are cut into spans, at places where a cut changes no id. Worker threads encode the spans into slots of one
 * buffer, and the caller then joins the slots in order. Workers may not allocate, so the caller encodes any span for
 * which a worker had too little room. The ids thus do not depend on the number of threads. */
#include "text/tokenizer.h"

#include "base/threads.h"
#include "text/tokenizer_files.h"

#include <string.h>

enum {
    TKI_SPAN = 1 << 14,        /* a span ends at the first possible cut after this many bytes */
    TKI_SPAN_SLACK = 32,       /* its slot has room for an id for each byte, and for this many more */
    TKI_WORKER_ROOM = 1 << 19, /* bytes in each of a worker's own buffers */
    TKI_MOST_ENCODERS = 64     /* threads */
};
#define TKI_ID_SIZE ((int64_t)sizeof(int32_t))

typedef struct tki_text_span {
    const char *at, *end;
    bool continues; /* it follows a cut */
    int64_t text;   /* the number of the text that it is part of */
    int64_t slot;   /* the offset of its ids in `worker_ids`, in bytes */
    int64_t count;  /* of those ids; -1 if the caller has to encode it */
} tki_text_span;

/* A text that is being decoded. */
typedef struct tki_decoding {
    bool begun;   /* its first byte has been decoded */
    char tail[4]; /* the start of an unfinished character, which is held back */
    int tail_size;
} tki_decoding;

struct tk_tokenizer {
    tki_object object;
    tki_tokenizer_files files; /* with no vocabulary, each byte is a token */
    tki_scratch own;           /* the caller's; its ids are the result of encoding */
    tki_buffer spans;          /* the tki_text_spans of the current call */
    tki_buffer worker_ids;
    tki_buffer decoded; /* the result of decoding */

    tki_threads *threads; /* started by the first long text */
    tki_scratch *workers;
    int worker_count;

    tki_buffer held;       /* the text that tk_encode_piece has not encoded yet */
    bool continues;        /* whether it has encoded any before that */
    tki_decoding decoding; /* of tk_decode_piece */
};

static void tki_stop_workers(tki_env *env, tk_tokenizer *tokenizer) {
    tki_threads_close(env, tokenizer->threads);
    for (int i = 0; tokenizer->workers && i < tokenizer->worker_count; i++)
        tki_scratch_close(env, &tokenizer->workers[i]);
    tki_free(env, tokenizer->workers);
    tokenizer->threads = NULL;
    tokenizer->workers = NULL;
}

static void tki_tokenizer_destroy(tki_object *object) {
    tk_tokenizer *tokenizer = (tk_tokenizer *)object;
    tki_env *env = &object->tk->env;
    tki_stop_workers(env, tokenizer);
    tki_scratch_close(env, &tokenizer->own);
    tki_encoding_close(env, &tokenizer->files.encoding);
    tki_free(env, tokenizer->spans.bytes);
    tki_free(env, tokenizer->worker_ids.bytes);
    tki_free(env, tokenizer->decoded.bytes);
    tki_free(env, tokenizer->held.bytes);
}

static tki_cached_word *tki_new_word_cache(tki_env *env) {
    return (tki_cached_word *)tki_alloc(env, TKI_CACHED_WORDS, sizeof(tki_cached_word), "a tokenizer's recent words");
}

tk_tokenizer *tk_tokenizer_load(tk_context *tk, const char *path) {
    tk_tokenizer *tokenizer =
        (tk_tokenizer *)tki_object_new(tk, sizeof *tokenizer, tki_tokenizer_destroy, "a tokenizer");
    if (!tokenizer) return NULL;
    tokenizer->own.env = &tk->env;
    tokenizer->worker_count = (int)tki_min(tk->threads, TKI_MOST_ENCODERS);
    if (path) {
        tki_read_tokenizer(&tk->env, &tokenizer->files, path);
        tokenizer->own.word_cache = tki_new_word_cache(&tk->env);
    }
    if (tk_ok(tk)) return tokenizer;
    tk_tokenizer_free(tokenizer);
    return NULL;
}

static bool tki_is_bytewise(const tk_tokenizer *tokenizer) { return !tokenizer->files.encoding.bpe.vocab; }

tk_tokenizer_info tk_tokenizer_info_of(const tk_tokenizer *tokenizer) {
    tk_tokenizer_info info = TK_ZERO;
    info.begin_token = -1;
    info.end_token = -1;
    if (!tokenizer) return info;
    if (tki_is_bytewise(tokenizer)) {
        info.vocab = 256;
        return info;
    }
    const tki_tokenizer_files *files = &tokenizer->files;
    info.vocab = files->encoding.bpe.vocab;
    info.begin_token = files->begin_token;
    info.end_token = files->end_token;
    info.adds_begin = files->adds_begin;
    info.fingerprint = files->fingerprint;
    info.ids_fingerprint = files->ids_fingerprint;
    return info;
}

/* Whether a call can go ahead with `count` items at `items`. */
static bool tki_begin_call(tk_tokenizer *tokenizer, const char *call, const void *items, int64_t count) {
    if (!tokenizer || !tk_ok(tokenizer->object.tk)) return false;
    tokenizer->own.out_of_room = false; /* the error may have been cleared */
    if (count >= 0 && (items || !count)) return true;
    return tki_fail(tokenizer->own.env, "%s: got %s and a count of %lld", call, items ? "a pointer" : "NULL",
                    (long long)count);
}

static bool tki_start_workers(tk_tokenizer *tokenizer) {
    if (tokenizer->threads) return true;
    tki_scratch *own = &tokenizer->own;
    tki_env *env = own->env;
    tokenizer->workers = (tki_scratch *)tki_alloc(env, tokenizer->worker_count, sizeof(tki_scratch), "a tokenizer");
    for (int i = 0; tokenizer->workers && i < tokenizer->worker_count; i++) {
        tki_scratch *worker = &tokenizer->workers[i];
        tki_buffer_room(own, &worker->normalized, TKI_WORKER_ROOM);
        for (int k = 0; k < 2; k++) {
            tki_buffer_room(own, &worker->marked[k], TKI_WORKER_ROOM);
            tki_buffer_room(own, &worker->ranges[k], TKI_WORKER_ROOM);
        }
        tki_buffer_room(own, &worker->states, TKI_WORKER_ROOM);
        tki_buffer_room(own, &worker->symbols, TKI_WORKER_ROOM);
        tki_buffer_room(own, &worker->window, TKI_WORKER_ROOM);
        worker->word_cache = tki_new_word_cache(env);
    }
    tokenizer->threads = tki_threads_open(env, tokenizer->worker_count);
    if (!tokenizer->threads) tki_stop_workers(env, tokenizer);
    return tokenizer->threads != NULL;
}

static int64_t tki_span_slot_size(const tki_text_span *span) {
    return (span->end - span->at + TKI_SPAN_SLACK) * TKI_ID_SIZE;
}

static const char *tki_span_end(const tk_tokenizer *tokenizer, const char *at, const char *end) {
    if (tki_is_bytewise(tokenizer) || end - at < TKI_SPAN) return end;
    const char *cut = at + TKI_SPAN;
    while (cut < end && !tki_can_cut(&tokenizer->files.encoding, at, cut, end)) cut++;
    return cut;
}

/* Fills tokenizer->spans, and returns the size of all their slots. */
static int64_t tki_cut_into_spans(tk_tokenizer *tokenizer, const tk_bytes *texts, int64_t count, bool continues) {
    tokenizer->spans.size = 0;
    tki_text_span span = TK_ZERO;
    span.count = -1;
    for (int64_t i = 0; i < count; i++) {
        if (!texts[i].count) continue;
        const char *end = texts[i].bytes + texts[i].count;
        span.text = i;
        span.continues = continues;
        for (span.at = texts[i].bytes; span.at < end; span.at = span.end) {
            span.end = tki_span_end(tokenizer, span.at, end);
            tki_buffer_add(&tokenizer->own, &tokenizer->spans, &span, sizeof span);
            span.slot += tki_span_slot_size(&span);
            span.continues = true;
        }
    }
    return span.slot;
}

/* The task works on a copy of its thread's scratch, so each span finds the buffers empty. */
static void tki_span_task(const void *job, int64_t task, int thread) {
    const tk_tokenizer *tokenizer = (const tk_tokenizer *)job;
    tki_text_span *span = (tki_text_span *)tokenizer->spans.bytes + task;
    tki_scratch scratch = tokenizer->workers[thread];
    scratch.ids.bytes = tokenizer->worker_ids.bytes + span->slot;
    scratch.ids.capacity = tki_span_slot_size(span);
    tki_encode_text(&tokenizer->files.encoding, &scratch, span->at, span->end, span->continues);
    if (!scratch.out_of_room) span->count = scratch.ids.size / TKI_ID_SIZE;
}

static void tki_encode_on_workers(tk_tokenizer *tokenizer, int64_t span_count, int64_t size_of_slots) {
    if (!tki_start_workers(tokenizer)) return;
    if (!tki_buffer_room(&tokenizer->own, &tokenizer->worker_ids, size_of_slots)) return;
    tki_threads_run(tokenizer->threads, tki_span_task, tokenizer, span_count);
}

static void tki_encode_bytewise(tki_scratch *scratch, const char *text, int64_t size) {
    int32_t *ids = (int32_t *)tki_buffer_room(scratch, &scratch->ids, size * TKI_ID_SIZE);
    if (!ids) return;
    for (int64_t i = 0; i < size; i++) ids[i] = text[i] & 0xFF;
    scratch->ids.size += size * TKI_ID_SIZE;
}

/* Appends a span's ids to the result, and encodes it first if no worker has. */
static void tki_collect_span(tk_tokenizer *tokenizer, const tki_text_span *span) {
    tki_scratch *own = &tokenizer->own;
    if (span->count >= 0) {
        tki_buffer_add(own, &own->ids, tokenizer->worker_ids.bytes + span->slot, span->count * TKI_ID_SIZE);
    } else if (tki_is_bytewise(tokenizer)) {
        tki_encode_bytewise(own, span->at, span->end - span->at);
    } else {
        tki_encode_text(&tokenizer->files.encoding, own, span->at, span->end, span->continues);
    }
}

/* All encoding goes through this. Returns the texts' ids one after another, and writes their numbers to `counts`. */
static tk_tokens tki_encode_texts(tk_tokenizer *tokenizer, const tk_bytes *texts, int64_t count, int64_t *counts,
                                  bool continues) {
    tki_scratch *own = &tokenizer->own;
    int64_t bytes = 0;
    for (int64_t i = 0; i < count; i++) {
        counts[i] = 0;
        bytes += texts[i].count;
    }
    const int64_t size_of_slots = tki_cut_into_spans(tokenizer, texts, count, continues);
    const int64_t span_count = tokenizer->spans.size / (int64_t)sizeof(tki_text_span);
    const bool worth_threads = !tki_is_bytewise(tokenizer) && span_count > 1 && bytes >= 2 * (int64_t)TKI_SPAN;
    if (worth_threads && tokenizer->worker_count > 1) tki_encode_on_workers(tokenizer, span_count, size_of_slots);

    own->ids.size = 0;
    for (int64_t i = 0; i < span_count && !own->env->failed; i++) {
        const tki_text_span *span = (const tki_text_span *)tokenizer->spans.bytes + i;
        const int64_t before = own->ids.size;
        tki_collect_span(tokenizer, span);
        counts[span->text] += (own->ids.size - before) / TKI_ID_SIZE;
    }
    tki_buffer_room(own, &own->ids, 0); /* so that an empty result has a pointer too, since NULL means an error */
    tk_tokens tokens = TK_ZERO;
    if (own->env->failed) return tokens;
    tokens.ids = (const int32_t *)own->ids.bytes;
    tokens.count = own->ids.size / TKI_ID_SIZE;
    return tokens;
}

static tk_tokens tki_encode_one(tk_tokenizer *tokenizer, const char *call, const char *text, int64_t bytes,
                                bool continues) {
    const tk_tokens none = TK_ZERO;
    if (!tki_begin_call(tokenizer, call, text, bytes)) return none;
    const tk_bytes whole = {text, bytes};
    int64_t count;
    return tki_encode_texts(tokenizer, &whole, 1, &count, continues);
}

tk_tokens tk_encode(tk_tokenizer *tokenizer, const char *text, int64_t bytes) {
    return tki_encode_one(tokenizer, "tk_encode", text, bytes, false);
}

tk_tokens tki_encode_continuation(tk_tokenizer *tokenizer, const char *text, int64_t bytes) {
    return tki_encode_one(tokenizer, "tk_encode", text, bytes, true);
}

tk_tokens tki_skip_begin_tokens(const tk_tokenizer *tokenizer, tk_tokens tokens) {
    const tki_tokenizer_files *files = &tokenizer->files;
    while (files->adds_begin && tokens.count > 0 && tokens.ids[0] == files->begin_token) {
        tokens.ids++;
        tokens.count--;
    }
    return tokens;
}

tk_tokens tk_encode_prompt(tk_tokenizer *tokenizer, const char *text, int64_t bytes) {
    const tk_tokens plain = tki_encode_one(tokenizer, "tk_encode_prompt", text, bytes, false);
    if (!plain.ids || !tokenizer->files.adds_begin) return plain;
    const int64_t kept = tki_skip_begin_tokens(tokenizer, plain).count;
    tki_scratch *own = &tokenizer->own;
    tk_tokens prompt = TK_ZERO;
    if (!tki_buffer_room(own, &own->ids, sizeof(int32_t))) return prompt;
    int32_t *ids = (int32_t *)(void *)own->ids.bytes; /* making room may have moved them */
    memmove(ids + 1, ids + (plain.count - kept), (size_t)kept * sizeof *ids);
    ids[0] = tokenizer->files.begin_token;
    prompt.ids = ids;
    prompt.count = 1 + kept;
    return prompt;
}

tk_tokens tk_encode_many(tk_tokenizer *tokenizer, const tk_bytes *texts, int64_t count, int64_t *counts) {
    bool ok = tki_begin_call(tokenizer, "tk_encode_many", counts ? texts : NULL, count);
    for (int64_t i = 0; ok && i < count; i++)
        ok = tki_begin_call(tokenizer, "tk_encode_many", texts[i].bytes, texts[i].count);
    tk_tokens tokens = TK_ZERO;
    if (ok) tokens = tki_encode_texts(tokenizer, texts, count, counts, false);
    if (!tokens.ids && counts) {
        for (int64_t i = 0; i < count; i++) counts[i] = 0;
    }
    return tokens;
}

/* The last place at which the held text can be cut, or 0. An earlier call has ruled out those up to `searched`. */
static int64_t tki_last_cut(const tk_tokenizer *tokenizer, int64_t searched) {
    const tki_buffer *held = &tokenizer->held;
    for (int64_t cut = held->size; cut > searched; cut--)
        if (tki_can_cut(&tokenizer->files.encoding, held->bytes, held->bytes + cut, held->bytes + held->size))
            return cut;
    return 0;
}

tk_tokens tk_encode_piece(tk_tokenizer *tokenizer, const char *text, int64_t bytes, bool last) {
    tk_tokens tokens = TK_ZERO;
    if (!tokenizer) return tokens;
    tki_buffer *held = &tokenizer->held;
    const int64_t searched = tki_max(held->size - TKI_CUT_LOOKAHEAD, 0);
    if (tki_begin_call(tokenizer, "tk_encode_piece", text, bytes)) tki_buffer_add(&tokenizer->own, held, text, bytes);
    tk_bytes ready = {held->bytes, held->size};
    if (!last && !tki_is_bytewise(tokenizer)) ready.count = tki_last_cut(tokenizer, searched);
    int64_t count;
    if (tk_ok(tokenizer->object.tk)) tokens = tki_encode_texts(tokenizer, &ready, 1, &count, tokenizer->continues);

    if (last || !tokens.ids) { /* an error ends the text too */
        held->size = 0;
        tokenizer->continues = false;
    } else if (ready.count) {
        held->size -= ready.count;
        memmove(held->bytes, held->bytes + ready.count, (size_t)held->size);
        tokenizer->continues = true;
    }
    return tokens;
}

void tk_split_words(tk_tokenizer *tokenizer, const char *text, int64_t bytes, tk_text_fn take, void *user) {
    if (!tki_begin_call(tokenizer, "tk_split_words", text, bytes)) return;
    tki_scratch *own = &tokenizer->own;
    if (!take) {
        tki_fail(own->env, "tk_split_words: needs a function that takes the words");
    } else if (tki_is_bytewise(tokenizer)) {
        for (int64_t i = 0; i < bytes; i++) take(user, text + i, 1);
    } else if (bytes > 0) {
        own->ids.size = 0; /* The ids of added tokens still go there. */
        own->take_word = take;
        own->user = user;
        tki_encode_text(&tokenizer->files.encoding, own, text, text + bytes, false);
        own->take_word = NULL;
    }
}

int64_t tki_next_cut_between_words(const tk_tokenizer *tokenizer, tk_bytes text, int64_t from) {
    if (!tokenizer || tki_is_bytewise(tokenizer)) return tki_min(from, text.count);
    const char *const end = text.bytes + text.count;
    for (int64_t cut = from; cut < text.count; cut++)
        if (tki_can_cut_between_words(&tokenizer->files.encoding, text.bytes, text.bytes + cut, end)) return cut;
    return text.count;
}

static void tki_decode_byte(tk_tokenizer *tokenizer, int byte) {
    char *to = (char *)tki_buffer_room(&tokenizer->own, &tokenizer->decoded, 1);
    if (!to) return;
    *to = (char)byte;
    tokenizer->decoded.size++;
}

/* Whether each character of the token's name spells a byte. In a byte-level vocabulary that fails only for a token that
 * was added from outside the model, or that has characters outside the byte-level alphabet. */
static bool tki_spells_bytes(const tki_bpe *bpe, int32_t id, const char *name) {
    if (!bpe->byte_level || bpe->numbers[id] > bpe->model_names) return false;
    for (const char *end = name + strlen(name); name < end;) {
        const tki_char next = tki_char_at(name, end);
        if (tki_spelled_byte(next.code) < 0) return false;
        name += next.size;
    }
    return true;
}

/* Appends the bytes that a token of the vocabulary stands for, which are no more than those of its name. */
static void tki_decode_token(tk_tokenizer *tokenizer, int32_t id) {
    const tki_encoding *encoding = &tokenizer->files.encoding;
    const tki_bpe *bpe = &encoding->bpe;
    const char *name = bpe->names.text[bpe->numbers[id] - 1];
    const int byte = bpe->byte_fallback ? tki_fallback_byte(name) : -1;
    if (byte >= 0) {
        tki_decode_byte(tokenizer, byte);
        return;
    }
    const bool spells_bytes = tki_spells_bytes(bpe, id, name);
    const tki_pair *added = spells_bytes ? NULL : tki_pairs_find(&encoding->added_ids, id, 0);
    if (added) name = encoding->contents.text[added->first];

    const char *end = name + strlen(name);
    char *to = (char *)tki_buffer_room(&tokenizer->own, &tokenizer->decoded, end - name);
    if (!to) return;
    while (name < end) {
        const tki_char next = tki_name_char_at(name, end);
        if (spells_bytes) {
            *to++ = (char)tki_spelled_byte(next.code);
        } else if (next.code == encoding->space_mark) {
            *to++ = ' ';
        } else {
            to += tki_put_char(to, next.code);
        }
        name += next.size;
    }
    tokenizer->decoded.size = to - tokenizer->decoded.bytes;
}

static bool tki_has_token(const tk_tokenizer *tokenizer, int32_t id) {
    if (id < 0 || id >= tk_tokenizer_info_of(tokenizer).vocab) return false;
    return tki_is_bytewise(tokenizer) || tokenizer->files.encoding.bpe.numbers[id];
}

static void tki_decode_ids(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count) {
    tki_env *env = tokenizer->own.env;
    const bool bytewise = tki_is_bytewise(tokenizer);
    const int64_t vocab = tk_tokenizer_info_of(tokenizer).vocab;
    for (int64_t i = 0; i < count && !env->failed; i++) {
        const int32_t id = ids[i];
        if (!tki_has_token(tokenizer, id)) {
            tki_fail_as(env, TK_ERROR_VOCABULARY,
                        "tk_decode: no token has the id %d, at place %lld; the vocabulary has %lld", id, (long long)i,
                        (long long)vocab);
        } else if (bytewise) {
            tki_decode_byte(tokenizer, id);
        } else {
            if (tokenizer->files.encoding.spaces_tokens) tki_decode_byte(tokenizer, ' ');
            tki_decode_token(tokenizer, id);
        }
    }
}

/* The size of a UTF-8 character that begins with this byte. */
static int tki_announced_size(int first_byte) {
    if (first_byte >= 0xF0) return 4;
    if (first_byte >= 0xE0) return 3;
    return first_byte >= 0xC0 ? 2 : 1;
}

/* How many of the last bytes begin a character that they do not finish. */
static int tki_unfinished_bytes(const char *bytes, int64_t size) {
    for (int back = 1; back < 4 && back <= size; back++) {
        const char byte = bytes[size - back];
        if (!tki_continues_char(byte)) return back < tki_announced_size(byte & 0xFF) ? back : 0;
    }
    return 0;
}

/* Makes a result of the decoded bytes. It holds back an unfinished character, and drops the space that encoding put in
 * front of the text. */
static tk_bytes tki_finish_decoding(tk_tokenizer *tokenizer, tki_decoding *state, bool last) {
    tki_buffer *text = &tokenizer->decoded;
    tk_bytes result = TK_ZERO;
    if (!tki_buffer_room(&tokenizer->own, text, 1)) return result;
    const bool strips_space = !state->begun && tokenizer->files.encoding.strip && text->size && *text->bytes == ' ';
    if (text->size) state->begun = true;
    state->tail_size = last ? 0 : tki_unfinished_bytes(text->bytes, text->size);
    text->size -= state->tail_size;
    memcpy(state->tail, text->bytes + text->size, (size_t)state->tail_size);
    text->bytes[text->size] = '\0';
    const int skipped = strips_space ? 1 : 0;
    result.bytes = text->bytes + skipped;
    result.count = text->size - skipped;
    return result;
}

static tk_bytes tki_decode(tk_tokenizer *tokenizer, tki_decoding *state, const int32_t *ids, int64_t count, bool last) {
    tokenizer->decoded.size = 0;
    if (tki_begin_call(tokenizer, "tk_decode", ids, count)) {
        tki_buffer_add(&tokenizer->own, &tokenizer->decoded, state->tail, state->tail_size);
        tki_decode_ids(tokenizer, ids, count);
    }
    tk_bytes result = TK_ZERO;
    if (!tokenizer->own.env->failed) result = tki_finish_decoding(tokenizer, state, last);
    if (last || !result.bytes) memset(state, 0, sizeof *state);
    return result;
}

tk_bytes tk_decode(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count) {
    const tk_bytes none = TK_ZERO;
    tki_decoding fresh = TK_ZERO;
    return tokenizer ? tki_decode(tokenizer, &fresh, ids, count, true) : none;
}

tk_bytes tk_decode_piece(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count, bool last) {
    const tk_bytes none = TK_ZERO;
    return tokenizer ? tki_decode(tokenizer, &tokenizer->decoding, ids, count, last) : none;
}

int64_t tk_token_bytes(tk_tokenizer *tokenizer, int32_t id) {
    if (!tki_begin_call(tokenizer, "tk_token_bytes", &id, 1) || !tki_has_token(tokenizer, id)) return -1;
    if (tki_pairs_find(&tokenizer->files.encoding.special_ids, id, 0)) return 0;
    tokenizer->decoded.size = 0;
    tki_decode_ids(tokenizer, &id, 1);
    return tokenizer->own.env->failed ? -1 : tokenizer->decoded.size;
}

void tk_tokenizer_free(tk_tokenizer *tokenizer) { tki_object_free((tki_object *)tokenizer); }
