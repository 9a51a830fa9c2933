/* What tokenizers need of Unicode: UTF-8, the classes of characters, and normalization form C (NFC).
 * Any bytes are accepted. One that is not valid UTF-8 reads as a character of its own, and is written back as it was.
 */
#pragma once
#include "text/scratch.h"

/* What is known of a character: one of four classes, and three flags. */
enum {
    TKI_CHAR_OTHER,
    TKI_CHAR_LETTER,       /* \p{L} */
    TKI_CHAR_NUMBER,       /* \p{N} */
    TKI_CHAR_SPACE,        /* \s */
    TKI_CHAR_CLASS = 3,    /* the bits that hold one of those four */
    TKI_CHAR_DIGIT = 4,    /* the Digits pre-tokenizer takes it for a digit */
    TKI_CHAR_WORD = 8,     /* \w */
    TKI_CHAR_UNSTABLE = 16 /* NFC may replace it, move it or join it to the one before */
};

enum {
    TKI_CHARS = 0x110000,     /* the number of code points */
    TKI_INVALID_BYTE = 0xDC00 /* a byte that is not UTF-8 reads as this surrogate plus its value, as in Python */
};

typedef struct tki_unicode {
    uint8_t *kinds;              /* [TKI_CHARS]: the TKI_CHAR bits of each character */
    tki_pairs combining_classes; /* (character, 0) to its combining class, if that is not 0 */
    tki_pairs parts;             /* (character, 0) to the two that it decomposes into; the second may be 0 */
    tki_pairs composed;          /* two characters to the one that they compose */
    uint64_t fingerprint;        /* of the tables */
} tki_unicode;

typedef struct tki_char {
    int32_t code;
    int size; /* in bytes of UTF-8 */
} tki_char;

/* Unpacks the tables; those of NFC only if it is wanted. */
TKI_API void tki_unicode_open(tki_env *env, tki_unicode *unicode, bool nfc);
TKI_API void tki_unicode_close(tki_env *env, tki_unicode *unicode);

/* Whether the byte has the form 10xxxxxx, with which no character begins. */
static inline bool tki_continues_char(char byte) { return (byte & 0xC0) == 0x80; }
/* tki_char_at for a character that is not ASCII. */
TKI_API tki_char tki_wide_char_at(const char *at, const char *end);
/* The character that begins at `at`, which is before `end`. */
static inline tki_char tki_char_at(const char *at, const char *end) {
    const tki_char ascii = {(unsigned char)*at, 1};
    return ascii.code < 0x80 ? ascii : tki_wide_char_at(at, end);
}
/* The character that ends at `at`, which is after `start`. */
TKI_API tki_char tki_char_before(const char *start, const char *at);
/* Writes a character's 1 to 4 bytes, and returns their number. */
TKI_API int tki_put_char(char *to, int32_t code);

/* Appends the text in NFC to one of the scratch's buffers, other than `symbols`. */
TKI_API void tki_append_nfc(const tki_unicode *unicode, tki_scratch *scratch, tki_buffer *buffer, const char *at,
                            const char *end);
