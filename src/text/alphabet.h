/* Sorts all characters into classes whose members a pattern cannot tell apart, so that its tables need a column for
 * each class and not for each character. */
#pragma once
#include "text/nfa.h"

enum { TKI_MOST_CHAR_CLASSES = 256 };

typedef struct tki_alphabet {
    uint8_t *classes; /* [TKI_CHARS]: the class of each character */
    int count;
    int32_t examples[TKI_MOST_CHAR_CLASSES]; /* a character of each class */
} tki_alphabet;

/* Fills a zeroed alphabet, or sets an error at `place`. The caller frees `classes`. */
TKI_API void tki_alphabet_build(tki_alphabet *alphabet, const tki_nfa *nfa, tki_json place);
