/* Numbers the visible bytes, and then the others. */
#include "alphabet.h"

#include <stdbool.h>

enum { DELETE = 0x7F, NO_BREAK_SPACE = 0xA0, SOFT_HYPHEN = 0xAD, FIRST_STAND_IN = 0x100 };

static bool is_visible(int byte) {
    if (byte < DELETE) return byte > ' ';
    return byte > NO_BREAK_SPACE && byte != SOFT_HYPHEN;
}

alphabet byte_alphabet(void) {
    alphabet bytes;
    int32_t token = 0;
    for (int byte = 0; byte < BYTE_TOKENS; byte++) {
        if (!is_visible(byte)) continue;
        bytes.token_of_byte[byte] = token;
        bytes.character_of_token[token] = byte;
        token++;
    }
    int32_t stand_in = FIRST_STAND_IN;
    for (int byte = 0; byte < BYTE_TOKENS; byte++) {
        if (is_visible(byte)) continue;
        bytes.token_of_byte[byte] = token;
        bytes.character_of_token[token] = stand_in;
        token++;
        stand_in++;
    }
    return bytes;
}
