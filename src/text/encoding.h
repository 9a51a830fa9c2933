/* A text's way to its ids, in the stages of Hugging Face's `tokenizers`:
 * 1. Added tokens, such as <|endoftext|>, are found in the raw text.
 * 2. Each piece between them goes through the normalizer.
 * 3. The added tokens that are marked "normalized" are found in the result.
 * 4. The pre-tokenizer splits each remaining piece into words.
 * 5. BPE turns each word into ids.
 * Threads and streaming need to cut a text without changing its ids. tki_can_cut says where that is safe. */
#pragma once
#include "text/bpe.h"
#include "text/pre_tokenizer.h"

/* U+2581, which stands for a space in a vocabulary from SentencePiece. */
#define TKI_METASPACE "\xE2\x96\x81"
enum { TKI_METASPACE_CODE = 0x2581, TKI_METASPACE_SIZE = 3, TKI_NO_SPACE_MARK = -1 };

/* The options of an added token. */
enum {
    TKI_ADDED_LSTRIP = 1,      /* it takes the white space before it */
    TKI_ADDED_RSTRIP = 2,      /* it takes the white space after it */
    TKI_ADDED_SINGLE_WORD = 4, /* it does not match next to a word character */
    TKI_ADDED_NORMALIZED = 8,  /* it is looked for after the normalizer */
    TKI_ADDED_SPECIAL = 16     /* it stands for no text, as a document's end does; no id depends on this */
};

/* Added tokens by their bytes. Node 0 is the root, and `edges` maps (node, byte) to the next node. If a token ends at a
 * node, (node, TKI_TRIE_END) gives its id and its options. */
enum { TKI_TRIE_END = 256 };
typedef struct tki_token_trie {
    tki_pairs edges;
    bool begins[256]; /* whether any token begins with this byte */
} tki_token_trie;

typedef struct tki_encoding {
    tki_bpe bpe;
    tki_unicode unicode;

    tki_token_trie raw_tokens, normalized_tokens; /* the added tokens of stage 1 and of stage 3 */
    tki_names contents;                           /* their texts, normalized if they are found so */
    tki_pairs added_ids;                          /* (id, 0) to the place of its text in `contents` */
    tki_pairs special_ids;                        /* has (id, 0) for each of them that is special */

    /* The normalizer. */
    bool nfc;
    bool prepend; /* puts a U+2581 in front */
    bool replace; /* puts a U+2581 for each space */

    tki_pre_tokenizer pre_tokenizer;
    tki_pairs inseparable; /* neighbouring characters that an added token can span or depend on */

    /* The decoder. */
    int32_t space_mark; /* the character that it turns into a space, or TKI_NO_SPACE_MARK */
    bool spaces_tokens; /* it puts a space before each token */
    bool strip;         /* it drops a text's first space */
} tki_encoding;

static inline bool tki_has_normalizer(const tki_encoding *encoding) {
    return encoding->nfc || encoding->prepend || encoding->replace;
}

/* Makes texts find an added token. The normalizer and the pre-tokenizer have to be set. */
TKI_API void tki_register_added_token(tki_env *env, tki_encoding *encoding, const char *content, int32_t id,
                                      int options);

/* Appends the ids of a text to scratch->ids. One that `continues` follows a cut. */
TKI_API void tki_encode_text(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end,
                             bool continues);
/* Whether the text has the same ids if it is cut at `at`, whatever follows `end`. It looks at 4 bytes before and
 * TKI_CUT_LOOKAHEAD after, and says no if those after are not there. */
enum { TKI_CUT_LOOKAHEAD = 8 };
TKI_API bool tki_can_cut(const tki_encoding *encoding, const char *start, const char *at, const char *end);
/* The same, but the text also has to have the same words. */
TKI_API bool tki_can_cut_between_words(const tki_encoding *encoding, const char *start, const char *at,
                                       const char *end);
TKI_API void tki_encoding_close(tki_env *env, tki_encoding *encoding);
