/* The stages from a text to its ids, which encoding.h lists. They stand here from the last to the first. */
#include "text/encoding.h"

#include <string.h>

enum { TKI_ANY_CHAR = TKI_CHARS };

static bool tki_is_unicode_space(const tki_encoding *encoding, int32_t code) {
    return (encoding->unicode.kinds[code] & TKI_CHAR_CLASS) == TKI_CHAR_SPACE;
}

/* Added tokens are found both before and after spaces are replaced, so U+2581 and the space count as one character. */
static int32_t tki_as_space(int32_t code) { return code == TKI_METASPACE_CODE ? ' ' : code; }

static void tki_mark_inseparable(tki_env *env, tki_encoding *encoding, int32_t left, int32_t right) {
    tki_pairs_set(env, &encoding->inseparable, tki_as_space(left), tki_as_space(right), 0, 0);
}

static bool tki_are_inseparable(const tki_encoding *encoding, int32_t left, int32_t right) {
    return tki_pairs_find(&encoding->inseparable, tki_as_space(left), tki_as_space(right)) != NULL;
}

/* With a vocabulary of characters, such as Gemma's, a whole document may be one word. But two characters that no merge
 * can span divide it just as well, and short words are cached. A pair inside an ASCII word is not worth looking up. */
static void tki_encode_in_parts(const tki_bpe *bpe, tki_scratch *scratch, const char *at, const char *end,
                                const char *text_end) {
    const char *part = at;
    int32_t last = 0;
    while (at < end) {
        const tki_char next = tki_char_at(at, end);
        const bool in_ascii_word = last >= 'A' && next.code >= 'A' && next.code < 0x80;
        if (at > part && !in_ascii_word && tki_bpe_can_divide(bpe, last, next.code)) {
            tki_bpe_encode(bpe, scratch, part, at - part, text_end);
            part = at;
        }
        last = next.code;
        at += next.size;
    }
    tki_bpe_encode(bpe, scratch, part, end - part, text_end);
}

/* Stages 4 and 5, for a normalized piece that holds no added token and is not empty. */
static void tki_encode_words(const tki_encoding *encoding, tki_scratch *scratch, tki_text_piece piece) {
    const tki_words words = tki_pre_tokenize(&encoding->pre_tokenizer, scratch, piece);
    if (!words.count) return;
    const char *text_end = words.text + words.ranges[words.count - 1].to;
    for (int64_t i = 0; i < words.count; i++) {
        const char *at = words.text + words.ranges[i].from;
        const char *end = words.text + words.ranges[i].to;
        if (scratch->take_word) {
            scratch->take_word(scratch->user, at, end - at);
        } else if (encoding->bpe.byte_level) {
            tki_bpe_encode(&encoding->bpe, scratch, at, end - at, text_end);
        } else {
            tki_encode_in_parts(&encoding->bpe, scratch, at, end, text_end);
        }
    }
}

/* Stage 2. Leaves the result in scratch->normalized. */
static void tki_normalize(const tki_encoding *encoding, tki_scratch *scratch, tki_text_piece piece) {
    tki_buffer *normalized = &scratch->normalized;
    normalized->size = 0;
    if (encoding->prepend && piece.place != TKI_AFTER_CUT)
        tki_buffer_add(scratch, normalized, TKI_METASPACE, TKI_METASPACE_SIZE);
    if (encoding->nfc) {
        tki_buffer *composed = &scratch->marked[0]; /* which the pre-tokenizer does not need yet */
        composed->size = 0;
        tki_append_nfc(&encoding->unicode, scratch, encoding->replace ? composed : normalized, piece.at, piece.end);
        if (!encoding->replace || scratch->out_of_room) return;
        piece.at = composed->bytes;
        piece.end = composed->bytes + composed->size;
    }
    if (encoding->replace) {
        tki_append_marked(scratch, normalized, piece.at, piece.end, TKI_METASPACE_CODE);
    } else {
        tki_buffer_add(scratch, normalized, piece.at, piece.end - piece.at);
    }
}

static void tki_trie_add(tki_env *env, tki_token_trie *trie, const char *text, int32_t id, int options) {
    trie->begins[*text & 0xFF] = true;
    int32_t node = 0;
    for (const char *c = text; *c; c++) {
        const tki_pair *edge = tki_pairs_find(&trie->edges, node, *c & 0xFF);
        const int32_t next = edge ? edge->first : (int32_t)trie->edges.count + 1;
        tki_pairs_set(env, &trie->edges, node, *c & 0xFF, next, 0);
        node = next;
    }
    tki_pairs_set(env, &trie->edges, node, TKI_TRIE_END, id, options);
}

/* No cut may fall inside an added token, nor beside one whose match or effect depends on its neighbour. */
static void tki_forbid_cuts_in_token(tki_env *env, tki_encoding *encoding, const char *text, int options) {
    const char *end = text + strlen(text);
    const bool single_word = options & TKI_ADDED_SINGLE_WORD;
    int32_t last = TKI_ANY_CHAR;
    for (const char *at = text; at < end;) {
        const tki_char next = tki_char_at(at, end);
        if (at > text || single_word) tki_mark_inseparable(env, encoding, last, next.code);
        last = next.code;
        at += next.size;
    }
    const bool adds_space = encoding->prepend || tki_adds_prefix(&encoding->pre_tokenizer);
    const bool affects_next = (options & TKI_ADDED_RSTRIP) || adds_space;
    if (single_word || affects_next) tki_mark_inseparable(env, encoding, last, TKI_ANY_CHAR);
}

void tki_register_added_token(tki_env *env, tki_encoding *encoding, const char *content, int32_t id, int options) {
    tki_scratch scratch = TK_ZERO;
    scratch.env = env;
    tki_token_trie *trie = &encoding->raw_tokens;
    if (options & TKI_ADDED_NORMALIZED) {
        trie = &encoding->normalized_tokens;
        const tki_text_piece whole = {content, content + strlen(content), TKI_AT_START};
        tki_normalize(encoding, &scratch, whole);
        tki_buffer_add(&scratch, &scratch.normalized, "", 1);
        if (!scratch.out_of_room) content = scratch.normalized.bytes;
    }
    const int64_t number = tki_names_add(env, &encoding->contents, content);
    tki_pairs_set(env, &encoding->added_ids, id, 0, (int32_t)number, 0);
    tki_trie_add(env, trie, content, id, options);
    tki_forbid_cuts_in_token(env, encoding, content, options);
    tki_scratch_close(env, &scratch);
}

/* An added token in a text. */
typedef struct tki_token_match {
    const char *at, *end;
    int32_t id; /* -1 if there is none */
    int options;
} tki_token_match;

/* The longest token that begins at `at`. */
static tki_token_match tki_trie_match(const tki_token_trie *trie, const char *at, const char *end) {
    tki_token_match match = {at, at, -1, 0};
    int32_t node = 0;
    for (const char *c = at; c < end; c++) {
        const tki_pair *edge = tki_pairs_find(&trie->edges, node, *c & 0xFF);
        if (!edge) break;
        node = edge->first;
        const tki_pair *token = tki_pairs_find(&trie->edges, node, TKI_TRIE_END);
        if (!token) continue;
        match.end = c + 1;
        match.id = token->first;
        match.options = token->second;
    }
    return match;
}

static bool tki_touches_word(const tki_encoding *encoding, tki_text_piece text, tki_token_match match) {
    const uint8_t *kinds = encoding->unicode.kinds;
    if (match.at > text.at && (kinds[tki_char_before(text.at, match.at).code] & TKI_CHAR_WORD)) return true;
    return match.end < text.end && (kinds[tki_char_at(match.end, text.end).code] & TKI_CHAR_WORD);
}

/* The leftmost token from `at` on. If there is none, the match is empty and lies at the end of the text. */
static tki_token_match tki_next_added_token(const tki_encoding *encoding, const tki_token_trie *trie,
                                            tki_text_piece text, const char *at) {
    const tki_token_match none = {text.end, text.end, -1, 0};
    if (!trie->edges.count) return none;
    for (; at < text.end; at++) {
        if (!trie->begins[*at & 0xFF]) continue;
        const tki_token_match match = tki_trie_match(trie, at, text.end);
        if (match.id < 0) continue;
        const bool refused = (match.options & TKI_ADDED_SINGLE_WORD) && tki_touches_word(encoding, text, match);
        if (!refused) return match;
        at = match.end - 1;
    }
    return none;
}

/* Widens a match by the white space that its token takes. All before `rest` is taken already. */
static tki_token_match tki_take_white_space(const tki_encoding *encoding, tki_text_piece text, const char *rest,
                                            tki_token_match match) {
    while ((match.options & TKI_ADDED_LSTRIP) && match.at > rest) {
        const tki_char before = tki_char_before(text.at, match.at);
        if (!tki_is_unicode_space(encoding, before.code)) break;
        match.at -= before.size;
    }
    if (!(match.options & TKI_ADDED_RSTRIP)) return match;
    if (match.end < rest) match.end = rest;
    while (match.end < text.end) {
        const tki_char after = tki_char_at(match.end, text.end);
        if (!tki_is_unicode_space(encoding, after.code)) break;
        match.end += after.size;
    }
    return match;
}

typedef void (*tki_piece_encoder)(const tki_encoding *encoding, tki_scratch *scratch, tki_text_piece piece);

/* Stage 1 or 3: appends the ids of the trie's tokens, and has `encode` append those of the pieces between them. */
static void tki_encode_around_tokens(const tki_encoding *encoding, tki_scratch *scratch, tki_text_piece text,
                                     const tki_token_trie *trie, tki_piece_encoder encode) {
    tki_text_piece piece = text;
    const char *search = text.at; /* as in `tokenizers`, it goes on inside the white space that a token took */
    while (!scratch->out_of_room) {
        const tki_token_match match = tki_next_added_token(encoding, trie, text, search);
        const tki_token_match token = tki_take_white_space(encoding, text, piece.at, match);
        search = match.end;
        /* A token with lstrip gives way to the white space that the one before it took, and may have nothing left. */
        if ((token.options & TKI_ADDED_LSTRIP) && token.end <= piece.at) continue;
        piece.end = token.at;
        if (piece.at < piece.end) encode(encoding, scratch, piece);
        if (token.id < 0) return;
        tki_buffer_add(scratch, &scratch->ids, &token.id, sizeof token.id);
        piece.at = token.end;
        piece.place = TKI_AFTER_TOKEN;
    }
}

/* Stages 2 to 5. */
static void tki_encode_raw_piece(const tki_encoding *encoding, tki_scratch *scratch, tki_text_piece piece) {
    if (tki_has_normalizer(encoding)) {
        tki_normalize(encoding, scratch, piece);
        if (scratch->out_of_room) return;
        piece.at = scratch->normalized.bytes;
        piece.end = piece.at + scratch->normalized.size;
    }
    tki_encode_around_tokens(encoding, scratch, piece, &encoding->normalized_tokens, tki_encode_words);
}

void tki_encode_text(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end,
                     bool continues) {
    const tki_text_piece text = {at, end, continues ? TKI_AFTER_CUT : TKI_AT_START};
    tki_encode_around_tokens(encoding, scratch, text, &encoding->raw_tokens, tki_encode_raw_piece);
}

/* What a cut has to leave as it is. The ids can stay the same even if a word is divided. */
typedef enum tki_cut_keeps { TKI_SAME_IDS, TKI_SAME_WORDS } tki_cut_keeps;

/* Whether stages 4 and 5 give the same result if a text is cut between these characters of the raw text. */
static bool tki_words_allow_cut(const tki_encoding *encoding, tki_neighbours neighbours, tki_cut_keeps keeps) {
    if (encoding->replace && neighbours.right == ' ') neighbours.right = TKI_METASPACE_CODE;
    const tki_cut_effect effect = tki_effect_of_cut(&encoding->pre_tokenizer, &neighbours);
    if (effect != TKI_CUT_DIVIDES_WORD) return effect == TKI_CUT_KEEPS_WORDS;
    if (keeps == TKI_SAME_WORDS) return false;
    if (encoding->bpe.byte_level) neighbours = tki_neighbouring_bytes(neighbours);
    return tki_bpe_can_divide(&encoding->bpe, neighbours.left, neighbours.right);
}

static bool tki_is_safe_cut(const tki_encoding *encoding, const char *start, const char *at, const char *end,
                            tki_cut_keeps keeps) {
    if (at <= start || end - at < TKI_CUT_LOOKAHEAD || tki_continues_char(*at)) return false;
    const uint8_t *kinds = encoding->unicode.kinds;
    const tki_char left = tki_char_before(start, at);
    const tki_char right = tki_char_at(at, end);

    /* Added tokens look across white space. */
    if (tki_is_unicode_space(encoding, left.code)) return false;
    const tki_neighbours neighbours = {left.code, right.code};
    if (!tki_words_allow_cut(encoding, neighbours, keeps)) return false;
    /* NFC must leave both neighbours as they are, and could join the character after `right` to it. */
    const tki_char after = tki_char_at(at + right.size, end);
    if ((kinds[left.code] | kinds[right.code] | kinds[after.code]) & TKI_CHAR_UNSTABLE) return false;
    return !tki_are_inseparable(encoding, left.code, right.code) &&
           !tki_are_inseparable(encoding, left.code, TKI_ANY_CHAR) &&
           !tki_are_inseparable(encoding, TKI_ANY_CHAR, right.code);
}

bool tki_can_cut(const tki_encoding *encoding, const char *start, const char *at, const char *end) {
    return tki_is_safe_cut(encoding, start, at, end, TKI_SAME_IDS);
}

bool tki_can_cut_between_words(const tki_encoding *encoding, const char *start, const char *at, const char *end) {
    return tki_is_safe_cut(encoding, start, at, end, TKI_SAME_WORDS);
}

void tki_encoding_close(tki_env *env, tki_encoding *encoding) {
    tki_bpe_close(env, &encoding->bpe);
    tki_unicode_close(env, &encoding->unicode);
    tki_pre_tokenizer_close(env, &encoding->pre_tokenizer);
    tki_free(env, encoding->raw_tokens.edges.slots);
    tki_free(env, encoding->normalized_tokens.edges.slots);
    tki_names_close(env, &encoding->contents);
    tki_free(env, encoding->added_ids.slots);
    tki_free(env, encoding->special_ids.slots);
    tki_free(env, encoding->inseparable.slots);
}
