/* Tokenizers: text to ids and back, as Hugging Face's `tokenizers` does it. */
#pragma once
#include "context/context.h"

/* BEGIN PUBLIC */
typedef struct tk_tokenizer tk_tokenizer;

typedef struct tk_tokenizer_info {
    int64_t vocab;                  /* the highest id + 1, added tokens included */
    int32_t begin_token, end_token; /* the ids of the BOS and EOS tokens; -1 for none */
    bool adds_begin;                /* whether transformers would put begin_token in front of a text */
    uint64_t fingerprint;           /* changes whenever the ids of a text or the fields above could */
    /* Changes whenever the ids of a text could. It does not depend on which tokens are named as the begin and the end,
     * or on the names and the spelling of the files. It is 0 for one token a byte. */
    uint64_t ids_fingerprint;
} tk_tokenizer_info;

/* The results of encoding lie in the tokenizer's memory until it next encodes, and those of decoding until it next
 * decodes. They are all zero after an error. */
typedef struct tk_tokens {
    const int32_t *ids;
    int64_t count;
} tk_tokens;

typedef struct tk_bytes {
    const char *bytes; /* those that a tokenizer returns are followed by a NUL */
    int64_t count;
} tk_bytes;

/* `path` is a tokenizer.json, a vocab.json with its merges.txt beside it, or their folder. A NULL path gives a
 * tokenizer in which each byte is a token. BPE is implemented, and a model, step or option that is not is an
 * error that names it. Returns NULL on failure. */
TK_API tk_tokenizer *tk_tokenizer_load(tk_context *tk, const char *path);
/* Describes the tokenizer. For NULL, the vocabulary is 0 and there are no begin and end tokens. */
TK_API tk_tokenizer_info tk_tokenizer_info_of(const tk_tokenizer *tokenizer);

/* The ids of a text. It adds no special tokens, but finds those that the text spells out. Any bytes will do, including
 * NUL and invalid UTF-8. A long text is shared among the context's threads, and its ids do not depend on their number.
 */
TK_API tk_tokens tk_encode(tk_tokenizer *tokenizer, const char *text, int64_t bytes);
/* The ids that a model should be given for a prompt or a document. If the tokenizer adds a begin token, they start
 * with exactly one, whether or not the text spells it out. Otherwise they are those of tk_encode. */
TK_API tk_tokens tk_encode_prompt(tk_tokenizer *tokenizer, const char *text, int64_t bytes);
/* Encodes each of `count` texts by itself, on those threads. Returns their ids one after another, and writes how many
 * each has to `counts`. */
TK_API tk_tokens tk_encode_many(tk_tokenizer *tokenizer, const tk_bytes *texts, int64_t count, int64_t *counts);
/* Encodes a text that arrives in pieces, which may end anywhere. The results, one after another, are the ids of the
 * whole. The tokenizer holds back what the next piece could change, about a word, until a piece is the `last`. */
TK_API tk_tokens tk_encode_piece(tk_tokenizer *tokenizer, const char *text, int64_t bytes, bool last);

/* Is given some bytes, which last until it returns. */
typedef void (*tk_text_fn)(void *user, const char *bytes, int64_t count);
/* Gives `take` each word of a text, in order and on the caller's thread. Words are what the normalizer and the
 * pre-tokenizer leave for BPE to merge within, so added tokens are left out. With one token a byte, each byte is a
 * word. It counts as encoding, and `take` must not use the tokenizer. */
TK_API void tk_split_words(tk_tokenizer *tokenizer, const char *text, int64_t bytes, tk_text_fn take, void *user);

/* The text of these ids, special tokens spelled out. An id that has no token is an error. */
TK_API tk_bytes tk_decode(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count);
/* Decodes ids that arrive in pieces. The results, one after another, are the text of the whole, and none but the `last`
 * ends inside a UTF-8 character. To print a continuation with its first space, pass the prompt as the first piece. */
TK_API tk_bytes tk_decode_piece(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count, bool last);
/* How many bytes a token adds to the text before it, as a measure such as bits a byte needs. It is 0 for a special
 * token, which stands for no text, and -1 for an id that has no token and after an error. The call counts as decoding,
 * but leaves a text that arrives in pieces as it is. */
TK_API int64_t tk_token_bytes(tk_tokenizer *tokenizer, int32_t id);

/* Optional: tk_close frees a tokenizer too. */
TK_API void tk_tokenizer_free(tk_tokenizer *tokenizer);
/* END PUBLIC */

/* A text's ids without the begin tokens at their start, if the tokenizer adds one. The caller then adds that one. */
TKI_API tk_tokens tki_skip_begin_tokens(const tk_tokenizer *tokenizer, tk_tokens tokens);
/* The ids of a text that follows other text, so that it gets no space in front. */
TKI_API tk_tokens tki_encode_continuation(tk_tokenizer *tokenizer, const char *text, int64_t bytes);
/* The first place from `from` on at which a cut changes none of the text's words, whatever follows the text. Returns
 * the text's size if there is none. With no tokenizer, any place will do. */
TKI_API int64_t tki_next_cut_between_words(const tk_tokenizer *tokenizer, tk_bytes text, int64_t from);
