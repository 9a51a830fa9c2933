/* The 256 tokens that byte-level BPE starts from.
 *
 * A tokenizer.json spells each byte as a visible character. The visible bytes of Latin-1 spell themselves, and the
 * others take the characters from U+0100 on. The tokens are numbered in the order of those characters, as in GPT-2 and
 * in `tokenizers`, so ! is the first. */
#pragma once
#include <stdint.h>

enum { BYTE_TOKENS = 256 };

typedef struct alphabet {
    int32_t token_of_byte[BYTE_TOKENS];
    int32_t character_of_token[BYTE_TOKENS];
} alphabet;

alphabet byte_alphabet(void);
